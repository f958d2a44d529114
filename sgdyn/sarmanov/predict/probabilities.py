"""What can be predicted from a joint law: moments and probabilities, perhaps given some counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_choice, show
from sgdyn._base.parallel import Progress
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.joint.event_chances import MOST_INTEGRALS, event_chances, event_jet, moments_given
from sgdyn.counts.joint.events import Event, Joined, counts_in
from sgdyn.counts.joint.law import JointLaw
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.jets import Jet, quotient

GRIDS = ("prob", "joint", "total")
MOST_CELLS = 50_000_000  # 400 MB of probabilities
# A batch of cells, or of rows with a table each, stays in the cache and moves the progress bar.
_CELLS_PER_BATCH, _ROWS_PER_BATCH = 2**14, 256
_LEFT_OFF_GRID = 1e-9  # of a count's mass in any row, which no printed digit shows


@dataclass
class Question:
    """One kind of prediction, with what it needs besides the law."""

    which: str
    names: list[str]  # of all the counts
    unknown: list[int]  # the positions of those to predict
    y_values: Any  # as in `predict`
    largest: Floats  # the sample's largest value of each count, and last of their total
    event: tuple[str, Event] | None  # its text, and what that means
    known: dict[int, Floats]  # the given counts by position, each with one value a row
    condition: tuple[str, Event] | None  # or the given event
    # The default grid's ends, which stay as the first answer found them
    _ends: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The answer's labels
        self.columns = pd.Index(
            self.event[:1] if self.event else [self.names[k] for k in self.unknown]
        )

    @property
    def involved(self) -> list[int]:
        """The positions of the counts that the answer depends on."""
        asked = counts_in(self.event[1]) if self.event else self._chosen()
        return sorted({*asked, *self._given})

    @property
    def most_together(self) -> int:
        """The most counts that one probability involves."""
        if self.which in ("mean", "var", "prob"):
            return max(len({position, *self._given}) for position in self._chosen())
        return len(self.involved)

    @property
    def _given(self) -> list[int]:
        return counts_in(self.condition[1]) if self.condition else list(self.known)

    def answer(self, law: JointLaw) -> Floats:
        """Return the predictions as (rows, columns), and label the `columns`."""
        if self.which in ("mean", "var"):
            return np.column_stack([self._moment(law, position) for position in self.unknown])
        answers = {
            "cov": self._cov,
            "correlation": self._correlation,
            "event": self._event,
            "prob": self._prob,
            "joint": self._joint,
            "total": self._total,
        }
        values, self.columns = answers[self.which](law)
        return values

    def jet(self, law: JointLaw) -> Jet:
        """Return an event's chance, or one count's moment given an event, with its derivatives.

        They are in the predictors of the counts `involved`, and then in those counts' `omega`.
        """
        if not self.event:
            return self._moment_given_event(law, *self.unknown)

        def chance(event: Event) -> Jet:
            with Progress(len(law), "Probabilities", None) as progress:
                return event_jet(law, event, self.involved, progress)

        if not self.condition:
            return chance(self.event[1])
        given = chance(self.condition[1])
        self._require_possible(given.value > 0, slice(None))
        return quotient(chance(Joined((self.event[1], self.condition[1]), every=True)), given)

    def _cov(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        labels = pd.MultiIndex.from_product([self.names] * 2)
        return law.covariance().reshape(-1, len(law)).T, labels

    def _correlation(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        return law.select(self.unknown).correlations().T, self._pair_labels

    @cached_property
    def _pair_labels(self) -> pd.Index:
        pairs = list(combinations([self.names[k] for k in self.unknown], 2))
        return pd.MultiIndex.from_tuples(pairs, names=["first", "second"])

    def _event(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        assert self.event
        event, condition = self.event[1], self._log_condition(law, slice(None))
        if self.condition:
            chances = _chances_of(law, Joined((event, self.condition[1]), every=True), {})
            chances = np.minimum(chances / np.exp(condition), 1)
        else:
            chances = _chances_of(law, event, self.known)
        return chances[:, None], self.columns

    def _values(self, law: JointLaw, position: int) -> Integers:
        """Return the values at which to predict one count, or with position -1 the total."""
        values = self.y_values
        if isinstance(values, Mapping) and position >= 0:
            values = values.get(self.names[position])
        if isinstance(values, range):
            _refuse_size(len(values))
        if values is not None:
            return pd.unique(_whole(np.ravel(values), "y_values"))
        if position not in self._ends:
            # Given a rare condition, that much less may be left out of the count's own law.
            beyond = _LEFT_OFF_GRID * np.exp(self._log_condition(law, slice(None)))
            beyond = np.maximum(beyond, 1e-300)
            margins = law.margins if position < 0 else [law.margins[position]]
            end = np.max(sum(margin.ppf(beyond, from_above=True) for margin in margins))
            self._ends[position] = int(min(max(end, self.largest[position]), 2.0**53))
        _refuse_size(self._ends[position])
        return np.arange(self._ends[position] + 1)

    def _chosen(self) -> list[int]:
        if isinstance(self.y_values, Mapping):
            for name in self.y_values:
                require_choice("a key of y_values", name, [self.names[k] for k in self.unknown])
            return [self.names.index(name) for name in self.y_values]
        return self.unknown

    def _prob(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        values = {position: self._values(law, position) for position in self._chosen()}
        _refuse_size(len(law) * sum(map(len, values.values())))
        parts = [self._chances(law, [k], ys[:, None]) for k, ys in values.items()]
        labels = [(self.names[k], y) for k, ys in values.items() for y in ys]
        index = pd.MultiIndex.from_tuples(labels, names=["count", "y"])
        return np.hstack(parts), index if len(self.names) > 1 else index.droplevel(0)

    def _joint(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        chosen = self._chosen()
        names = [self.names[position] for position in chosen]
        listed = not isinstance(self.y_values, Mapping | range) and np.ndim(self.y_values) == 2
        if listed or isinstance(self.y_values, tuple):
            cells = _whole(np.atleast_2d(self.y_values), "y_values")
            if cells.shape[1] != len(chosen):
                raise ValueError(f"Each cell of y_values needs a value for {', '.join(names)}.")
        else:
            axes = [self._values(law, position) for position in chosen]
            _refuse_size(len(law) * prod(map(len, axes)))
            cells = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
        return self._chances(law, chosen, cells), pd.MultiIndex.from_arrays(cells.T, names=names)

    def _total(self, law: JointLaw) -> tuple[Floats, pd.Index]:
        if self.known:
            raise ValueError("which='total' takes `given` as an event, such as 'a == 1'.")
        totals, parts = self._values(law, -1), len(self.names)
        _refuse_size(len(law) * sum(comb(int(total) + parts - 1, parts - 1) for total in totals))
        splits = [_splits(total, parts) for total in totals]
        chances = self._chances(law, self.unknown, np.vstack(splits))
        starts = np.cumsum([0, *map(len, splits[:-1])])
        return np.add.reduceat(chances, starts, axis=1), pd.Index(totals, name="total")

    def _moment_given_event(self, law: JointLaw, position: int) -> Jet:
        assert self.condition
        with Progress(len(law), "Moments", None) as progress:
            mean, variance = moments_given(law, self.condition[1], position, progress)
        self._require_possible(np.isfinite(mean.value), slice(None))
        return mean if self.which == "mean" else variance

    def _moment(self, law: JointLaw, position: int) -> Floats:
        margin = law.margins[position]
        if self.condition:
            return self._moment_given_event(law, position).value
        if not self.known:
            return margin.mean() if self.which == "mean" else margin.variance()
        self._log_condition(law, slice(None))  # refuses given counts that cannot occur
        known = np.array(list(self.known.values()))
        moments = law.select([*self.known, position]).last_moments(known)[self.which != "mean"]
        left = np.flatnonzero(~np.isfinite(moments))
        if len(left):
            moments[left] = self._summed_moment(law, position, left)
        return moments

    def _summed_moment(self, law: JointLaw, position: int, chosen: Integers) -> Floats:
        margin = law.margins[position]

        @np.errstate(all="ignore")
        def on_rows(rows: Integers) -> Floats:
            part = margin.take(rows)
            counts, mass = part.distribution.table()
            each = np.repeat(rows, counts.shape[1])
            ratios = self._log_conditional(law, [position], each, counts.reshape(1, -1))
            apart = part.logpmf(counts.T).T
            mass = mass * np.exp(ratios.reshape(counts.shape) - np.maximum(apart, -1e300))
            if (abs(mass.sum(axis=1) - 1) > 1e-3).any():
                raise ValueError("The counts in `given` are too unlikely to condition a moment on.")
            mean = np.average(counts, axis=1, weights=mass)
            spread = np.average((counts - mean[:, None]) ** 2, axis=1, weights=mass)
            progress.advance(len(rows))
            return mean if self.which == "mean" else spread

        with Progress(len(chosen), "Moments", None) as progress:
            return in_batches(
                lambda part: on_rows(chosen[part]), len(chosen), _ROWS_PER_BATCH, law.n_jobs
            )

    def _chances(self, law: JointLaw, positions: Sequence[int], cells: Integers) -> Floats:
        """Return each row's probability of each of some cells, which hold one value a position."""
        size = len(law) * len(cells)
        slow = law.integrates(len({*positions, *self._given}))
        _refuse_size(size, MOST_INTEGRALS if slow else MOST_CELLS)

        def on_batch(part: slice) -> Floats:
            rows, columns = np.divmod(np.arange(*part.indices(size)), len(cells))
            progress.advance(len(rows))
            return self._log_conditional(law, positions, rows, cells[columns].T)

        with Progress(size, "Probabilities", None) as progress:
            logs = in_batches(on_batch, size, _CELLS_PER_BATCH, law.n_jobs)
        return np.exp(logs, out=logs).reshape(len(law), len(cells))

    def _log_conditional(
        self, law: JointLaw, positions: Sequence[int], rows: Integers, counts: Any
    ) -> Floats:
        """Return the log probability of some counts in some ascending rows, given the known."""
        known = [values[rows] for values in self.known.values()]
        both = law.select([*positions, *self.known]).take(rows).logpmf(np.vstack([counts, *known]))
        if not self._given:
            return both
        if self.condition and len(some := np.flatnonzero(both > -np.inf)):
            cells = dict(zip(positions, np.asarray(counts, float)[:, some], strict=True))
            chances = event_chances(law.take(rows[some]), self.condition[1], cells, Progress())
            both[some] += np.log(chances)
        distinct, repeats = np.unique(rows, return_inverse=True)
        return both - self._log_condition(law, distinct)[repeats]

    def _log_condition(self, law: JointLaw, rows: Integers | slice) -> Floats:
        """Return the log probability of what is given, which must be possible."""
        if self.condition:
            logs = np.log(_chances_of(law.take(rows), self.condition[1], {}))
        elif self.known:
            counts = np.array([values[rows] for values in self.known.values()])
            logs = law.select(list(self.known)).take(rows).logpmf(counts)
        else:
            return np.zeros(())
        self._require_possible(np.isfinite(logs), rows)
        return logs

    def _require_possible(self, possible: Flags, rows: Integers | slice) -> None:
        if possible.all():
            return
        values = [
            f"{show(self.names[k])} = {y[rows][np.argmin(possible)]:g}"
            for k, y in self.known.items()
        ]
        given = repr(self.condition[0]) if self.condition else ", ".join(values)
        raise ValueError(f"The model gives {given} no chance, so it cannot be given.")


def _chances_of(law: JointLaw, event: Event, known: dict[int, Floats]) -> Floats:
    with Progress(len(law), "Probabilities", None) as progress:
        return event_chances(law, event, known, progress)


def _splits(total: int, parts: int) -> Integers:
    """List the ways to write a total as an ordered sum of counts, by stars and bars."""
    ends = total + parts - 1
    bars = np.array([(-1, *inner, ends) for inner in combinations(range(ends), parts - 1)])
    return np.diff(bars, axis=1) - 1


def _whole(values: Any, name: str) -> Integers:
    numbers = np.asarray(values, dtype=float)
    if not numbers.size or not ((numbers >= 0) & (numbers <= 2**53) & (numbers % 1 == 0)).all():
        raise ValueError(f"{name} must hold whole numbers from 0 up; got {values}.")
    return numbers.astype(np.int64)


def _refuse_size(cells: int, limit: int = MOST_CELLS) -> None:
    if cells > limit:
        raise ValueError(
            f"This takes {cells:,} probabilities, above the limit of {limit:,}. Give fewer "
            "values, as in y_values=range(3), or fewer rows; or ask for which='event'."
        )
