"""One kind of prediction on some rows, as a function of the parameters."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import align, require_choice, show, to_floats
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.equation import log_shift
from sgdyn.counts.families.parts import PARTS
from sgdyn.counts.joint.events import Event
from sgdyn.counts.joint.law import COPULA, SarmanovLaw
from sgdyn.counts.likelihood.copula import through_tanh
from sgdyn.counts.numerics.differences import jet_by_differences
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.memory import Memory
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.data.inputs import present
from sgdyn.sarmanov.predict.across_rows import AcrossRows, JetsAcrossRows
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
# Fewer rows are passed once a nudge, which costs less than the sums at the nodes of a grid of
# differences.
_ROWS_FOR_DIFFERENCES = 8192
_UNSHRUNK: Floats = np.ones(1)

# Gives the steps for differences in some rows, which may already be nudged
StepsInRows = Callable[[Rows, Nudges], Nudges]


class Predictor:
    """Answers one question about some rows, at any parameters.

    `which`, `y_values`, `given` and `event` are as in `SarmanovResults.predict`. The default
    `y_values` run at least to the largest of `sample_counts`, shape (rows, counts). `only` confines
    moments and correlations to some of the counts. Questions about one model may share a `memory`.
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
        memory: Memory | None = None,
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
        # Derivatives come in three ways. A function of one count has that count's own jets. A sum
        # over boxes has `jet`, unless a lattice rule or each row's known counts enter. The rest
        # take differences.
        self.is_by_count = which in ("linear", *OF_ONE_COUNT) and not (known or condition)
        sums_boxes = which == "event" or (condition is not None and which not in GRIDS)
        self.has_jets = sums_boxes and not (known or self._takes_lattice)
        self._shrinkage = _UNSHRUNK
        self._across = AcrossRows(self.spec, self.places, in_logs=self.has_jets)
        self._jets_across = JetsAcrossRows(self.spec, self.places)
        self._differences_across: dict[frozenset[int], JetsAcrossRows] = {}  # by `bent`
        self._given = given
        self._memory = memory or Memory()  # a nudge leaves most of the counts as they were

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
        rows, positions = self.rows, range(len(self.spec.count_names))
        if not len(rows) and self.is_by_count:
            return np.empty((0, len(positions)))
        require_rows(rows)
        if self.which == "linear":
            return np.column_stack([self._linear(params, position) for position in positions])
        if not nudges:
            laws, means = self._checked_margins(params)
            if self.is_by_count and self.which == "mean":
                return means
            if self.which in PARTS:
                return np.column_stack([PARTS[self.which](law).value for law in laws])
            self._find_shrinkage(params)
        answer = partial(self._answer, params)
        if not (self.has_jets or self.which == "correlation"):
            return answer(self._shrinkage, rows, nudges).T
        values = self._interpolated(self._across, answer, params, nudges).T
        return np.minimum(values, 1) if self.which == "event" else values

    @np.errstate(all="ignore")
    def jet(self, params: Floats, bent: Collection[int] = ()) -> Jet:
        """Return a prediction of one number a row, with its exact derivatives in the `places`.

        Only the Hessian's rows and columns in `bent` need be filled in.
        """
        spec = self.spec
        self._prepare(params)

        def answer(shrinkage: Floats, some: Rows, moves: Nudges) -> Floats:
            law = law_of_rows(spec, params, some, moves, shrinkage, derivatives=True)
            jet, omega = self.question.jet(law), law.select(self.question.involved).omega
            if spec.kernel == COPULA and spec.varying_dependence and len(omega):
                through_tanh(jet, omega[0])
            return jet.data

        self._jets_across.bent = bent
        data = self._interpolated(self._jets_across, answer, params, NO_NUDGES)
        jet = Jet(data, len(self.places))
        jet.value.clip(0, 1 if self.which == "event" else None, out=jet.value)
        return jet

    @np.errstate(all="ignore")
    def jet_by_differences(self, params: Floats, steps: StepsInRows, bent: Collection[int]) -> Jet:
        """Return `jet` for a prediction without exact derivatives, from steps in its places."""
        places, key = self.places, frozenset(bent)

        def differences(nudged: Callable[[Nudges], Floats], by_place: Nudges) -> Jet:
            return jet_by_differences(nudged, by_place, places, [places[k] for k in bent])

        if self.which != "correlation" or len(self.rows) < _ROWS_FOR_DIFFERENCES:
            return differences(lambda moves: self(params, moves)[:, 0], steps(self.rows, NO_NUDGES))

        def answer(shrinkage: Floats, some: Rows, moves: Nudges) -> Floats:
            def nudged(further: Nudges) -> Floats:
                both = {place: moves.get(place, 0) + step for place, step in further.items()}
                return self._answer(params, shrinkage, some, {**moves, **both})[0]

            return differences(nudged, steps(some, moves)).data

        # The differences are taken at the nodes of a grid, so that the rows are passed only once.
        self._prepare(params)
        if key not in self._differences_across:
            in_rows = steps(self.rows, NO_NUDGES)
            longest = np.array([np.max(in_rows.get(place, 1.0)) for place in places])
            self._differences_across[key] = JetsAcrossRows(self.spec, places, longest)
        across = self._differences_across[key]
        across.bent = bent
        return Jet(self._interpolated(across, answer, params, NO_NUDGES), len(places))

    def by_column(self) -> list[Self]:
        """Split a prediction that `has_jets` into those of one number a row."""
        if len(self.question.columns) == 1:
            return [self]
        ask = partial(type(self), self.spec, self.rows, self.which, given=self._given)
        return [ask(only=[position]) for position in self.question.unknown]

    def _prepare(self, params: Floats) -> None:
        require_rows(self.rows)
        self._checked_margins(params)
        self._find_shrinkage(params)

    def _answer(self, params: Floats, shrinkage: Floats, rows: Rows, nudges: Nudges) -> Floats:
        law = law_of_rows(self.spec, params, rows, nudges, shrinkage, memory=self._memory)
        return self.question.answer(law).T

    def _checked_margins(self, params: Floats) -> tuple[list[Distribution], Floats]:
        """Return each count's law, and the means as (rows, counts), which must be finite."""
        spec, rows = self.spec, self.rows
        laws = [count_law(spec, params, rows, k) for k in range(len(spec.count_names))]
        means = np.array([law.mean().value for law in laws])
        for position, of_count in enumerate(means):
            require_finite_means(spec, params, rows, position, of_count)
        return laws, means.T

    def _find_shrinkage(self, params: Floats) -> None:
        law = law_of_rows(self.spec, params, self.rows)
        # Derivatives hold this fixed, so that they do not meet the kink at the bound.
        self._shrinkage = law.shrinkage if isinstance(law, SarmanovLaw) else _UNSHRUNK

    def _interpolated(
        self,
        across: AcrossRows,
        answer: Callable[[Floats, Rows, Nudges], Floats],
        params: Floats,
        nudges: Nudges,
    ) -> Floats:
        """Return `answer` as (values, rows), from a grid where the dependence is not shrunk."""
        rows, unshrunk = self.rows, partial(answer, _UNSHRUNK)
        is_shrunk = self._shrinkage < 1 - _ROUNDING
        if not is_shrunk.any():
            return across(unshrunk, params, rows, nudges)

        def part(flags: Flags) -> tuple[Rows, Nudges]:
            steps = {k: step[flags] if len(step) > 1 else step for k, step in nudges.items()}
            return rows.take(flags), steps

        shrunk = answer(self._shrinkage[is_shrunk], *part(is_shrunk))
        values = np.empty((len(shrunk), len(rows)))
        values[:, is_shrunk] = shrunk
        if not is_shrunk.all():
            values[:, ~is_shrunk] = across(unshrunk, params, *part(~is_shrunk))
        return values

    def on_rows(self, rows: Rows) -> Self:
        """Return the same question of other rows. No count may be known row by row."""
        twin = copy.copy(self)
        twin.rows = rows
        return twin

    def _linear(self, params: Floats, position: int) -> Floats:
        block, given = self.spec.predictors(position)[0], self.rows.regressors(position, {})
        return self.rows.design(block.design) @ params[block.params] + log_shift(given)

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
