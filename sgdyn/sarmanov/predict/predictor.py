"""One kind of prediction on some rows, as a function of the parameters."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import align, require_choice, show, to_floats
from sgdyn._base.types import Floats
from sgdyn.counts.families.parts import PARTS
from sgdyn.counts.joint.events import Event
from sgdyn.counts.joint.law import COPULA, SarmanovLaw
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.data.inputs import present
from sgdyn.sarmanov.predict.across_rows import AcrossRows
from sgdyn.sarmanov.predict.event_text import parse_event
from sgdyn.sarmanov.predict.laws import (
    NO_NUDGES,
    OF_ONE_COUNT,
    Nudges,
    count_law,
    law_of_rows,
    require_finite_means,
)
from sgdyn.sarmanov.predict.probabilities import GRIDS, Question

# The scale on which each kind of prediction gets its interval, so that it stays in its range.
SCALES = {"mean": "log", "linear": "plain", "var": "log", "cov": "plain", "correlation": "atanh"}
SCALES |= dict.fromkeys([*GRIDS, "event"], "logit")
SCALES |= {part: "log" if part.startswith("mean") else "logit" for part in PARTS}
_ROUNDING = 1e-12  # a row on its bound is shrunk by no more than this


class Predictor:
    """Answers one question about some rows, at any parameters.

    `which`, `y_values`, `given` and `event` are as in `SarmanovResults.predict`. The default
    `y_values` run at least to the largest of `sample_counts`, shape (rows, counts). `only` confines
    moments and correlations to some of the counts.
    """

    def __init__(
        self,
        spec: CountSpec,
        rows: Rows,
        which: str,
        y_values: Any = None,
        given: Any = None,
        sample_counts: Floats | None = None,
        event: Any = None,
        only: Sequence[int] = (),
    ) -> None:
        _check_options(spec, which, y_values, given, event)
        self.spec, self.which, names = spec, which, spec.count_names
        condition = parse_event(given, names) if isinstance(given, str) else None
        rows = where_possible(rows, condition) if condition else rows
        self.rows, known = _read_given(names, rows, {} if condition or given is None else given)
        largest = np.zeros(len(names) + 1)
        if which in GRIDS and y_values is None and sample_counts is not None:
            largest = np.r_[sample_counts.max(axis=0), sample_counts.sum(axis=1).max()]
        self.question = Question(
            which,
            names,
            [k for k in only or range(len(names)) if k not in known],
            y_values,
            largest,
            (event, parse_event(event, names)) if which == "event" else None,
            known,
            (given, condition) if condition else None,
        )
        # Whether each column is a function of one count's predictors, with exact derivatives
        self.is_by_count = which in ("linear", *OF_ONE_COUNT) and not (known or condition)
        self._shrinkage: Floats = np.ones(1)
        self._across = None
        is_costly = which in ("event", "correlation") or (condition and which not in GRIDS)
        if is_costly and not known and not self._takes_lattice:
            self._across = AcrossRows(spec, self.places, in_logs=which != "correlation")

    @property
    def places(self) -> list[int]:
        """The positions among `all_predictors` of those that the predictions depend on."""
        spec, counts = self.spec, set(self.question.involved)
        return [
            place
            for place, (role, owner, _) in enumerate(spec.parameters.blocks)
            if counts.issuperset(spec.pairs[owner] if role == "dependence" else [owner])
        ]

    @property
    def is_rough(self) -> bool:
        """Whether the predictions may rest on a lattice rule or on grouped tables."""
        tabulates = self.which in ("mean", "var") and self.question.known
        return bool(tabulates) or self.which in ("cov", "correlation") or self._takes_lattice

    @property
    def _takes_lattice(self) -> bool:
        if self.which == "correlation":
            return False
        return self.spec.kernel == COPULA and self.question.most_together > 2

    @np.errstate(all="ignore")
    def __call__(self, params: Floats, nudges: Nudges = NO_NUDGES) -> Floats:
        """Return the predictions of the complete rows, as (rows, columns).

        Calls with `nudges` follow one without, whose columns they keep.
        """
        spec, rows, positions = self.spec, self.rows, range(len(self.spec.count_names))
        if not len(rows) and self.is_by_count:
            return np.empty((0, len(positions)))
        require_rows(rows)
        if self.which == "linear":
            return np.column_stack([self._linear(params, position) for position in positions])
        if not nudges:
            laws = [count_law(spec, params, rows, k) for k in positions]
            means = np.array([law.mean().value for law in laws]).T
            for position in positions:
                require_finite_means(spec, params, rows, position, means[:, position])
            if self.is_by_count and self.which == "mean":
                return means
            if self.which in PARTS:
                return np.column_stack([PARTS[self.which](law).value for law in laws])
            law = law_of_rows(spec, params, rows)
            # Later calls differentiate, and must not meet the kink at the bound.
            self._shrinkage = law.shrinkage if isinstance(law, SarmanovLaw) else np.ones(1)

        def answer(shrinkage: Floats, some: Rows, moves: Nudges) -> Floats:
            moved = law_of_rows(spec, params, some, moves, shrinkage) if moves else law
            return self.question.answer(moved)

        if self._across and self._shrinkage.min() > 1 - _ROUNDING:
            values = self._across(partial(answer, np.ones(1)), params, rows, nudges)
            if values is not None:
                return np.minimum(values, 1) if self.which == "event" else values
        return answer(self._shrinkage, rows, nudges)

    def on_rows(self, rows: Rows) -> Self:
        """Return the same question of other rows. No count may be known row by row."""
        twin = copy.copy(self)
        twin.rows = rows
        return twin

    def _linear(self, params: Floats, position: int) -> Floats:
        block, given = self.spec.predictors(position)[0], self.rows.regressors(position, {})
        shift = given.get("offset", 0.0) + np.log(given.get("exposure", 1.0))
        return self.rows.design(block.design) @ params[block.params] + shift

    def label(self, values: Floats, index: pd.Index | None = None) -> Any:
        """Label predictions of the rows, or of what `index` names. One number is a Series."""
        if index is None:
            frame = self.rows.frame(values, self.question.columns)
        else:
            frame = pd.DataFrame(values, index, self.question.columns, copy=False)
        lone = len(self.question.columns) == 1 and self.which not in ("cov", *GRIDS)
        return frame.iloc[:, 0] if lone else frame


def require_rows(rows: Rows) -> None:
    """Refuse rows of which none is complete."""
    if not len(rows):
        raise ValueError(
            "Every row has a missing value, or rules out what is given, so there is nothing to "
            "predict."
        )


def where_possible(rows: Rows, condition: Event) -> Rows:
    """Drop the absorbed levels in which a count that is always 0 rules a condition out."""
    if rows.effects is None:
        return rows
    highest = np.where(np.isneginf(rows.effects.T), 0, np.inf)
    return rows.keeping(condition.truth(np.zeros_like(highest), highest) > 0)


def _check_options(spec: CountSpec, which: str, y_values: Any, given: Any, event: Any) -> None:
    require_choice("which", which, SCALES)
    if y_values is not None and which not in GRIDS:
        raise ValueError(f"y_values go with which={GRIDS}, not with {which!r}.")
    if (event is None) == (which == "event"):
        raise ValueError(
            "which='event' and `event` go together, as in which='event', "
            f"event='{spec.count_names[0]} > 0'."
        )
    if which in ("linear", "cov", "correlation", *PARTS) and given is not None and len(given):
        raise ValueError(f"which={which!r} takes no `given`.")
    if which == "correlation" and not spec.pairs:
        raise ValueError("This model has no dependence, so its correlations are 0.")


def _read_given(names: list[str], rows: Rows, given: Any) -> tuple[Rows, dict[int, Floats]]:
    """Return the rows that have all the given counts, and those counts by position."""
    if not isinstance(given, Mapping) or len(given) >= len(names):
        raise ValueError(
            f"`given` is a dict of some, not all, of the counts {names}, or an event such as "
            f"'{names[0]} > 0'."
        )
    columns = {}
    for name, values in given.items():
        require_choice("a key of `given`", name, names)
        if isinstance(values, str):
            raise ValueError(
                f"A dict in `given` holds the counts' values; got {values!r}. Write a condition as "
                f"an event, such as given='{name} > 0'."
            )
        each = np.full(len(rows.index), values) if np.isscalar(values) else values
        columns[name] = align(each, rows.index, f"given count {show(name)}")
    if not columns:
        return rows, {}
    known = to_floats(pd.concat(columns, axis=1))[rows.used]
    complete = present([known], len(rows))
    for name, values in zip(given, known.T, strict=True):
        complete &= ~rows.impossible(names.index(name), values)
    by_position = dict(zip(map(names.index, given), known[complete].T, strict=True))
    return rows.keeping(complete), by_position
