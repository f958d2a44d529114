"""What the kernels and the likelihood ask of one count's distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.numerics.batches import distinct_points, in_batches
from sgdyn.counts.numerics.interpolation import interpolate
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.surfaces import in_most_rows

MassTable = tuple[Floats, Floats]  # counts and their masses, each of shape (rows, cells)

# The few numbers in which the rows differ, shape (numbers, rows), and a function that gives the
# same law at any other such numbers. The first rises with the count.
Placement = tuple[Floats, Callable[[Floats], "Distribution"]]
OfTable = Callable[["Distribution", MassTable], Floats]  # gives shape (values, rows)

LOG_NEGLIGIBLE = -32.0  # a table leaves out tails of about 1e-14
WHOLE_CELLS = 1024  # a table that spans more counts groups them, to bound its size
# A grid's nodes take finer tables. Its corners may be far wider than any of its rows, and the
# errors of a few nodes do not average out as those of many rows do.
_NODE_CELLS = 8 * WHOLE_CELLS
_CELLS_PER_FOLD = 64  # a grouped cell is no wider than its count over this, to keep its error small
_BATCH_ROWS = 1024  # tables held at once, which bounds the memory
# Interpolation cannot be more exact than the tables are: those of whole counts, and grouped ones.
_TABLE_TOLERANCE, _GROUPED_TOLERANCE = 1e-12, 3e-5


class Distribution(ABC):
    """One count's law in each of a set of rows, as jets in that count's predictors.

    Costly parts are kept by pandas' `cache_readonly`. In Python 3.11 `functools.cached_property`
    has one lock for all instances, so threads on different rows would wait for each other.
    """

    width: int  # the number of predictors, or 0 without derivatives
    lowest = 0  # the smallest count that can occur

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: slice | Integers, derivatives: bool = False) -> Self:
        """Return the law of some rows. Any derivatives are dropped, unless they are asked for."""

    @abstractmethod
    def logpmf(self, counts: Floats) -> Jet:
        """Return the log mass at one count a row."""

    @abstractmethod
    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        """Return log P(Y = y), the log of one tail, and whether that is P(Y > y) or P(Y < y).

        The tail is one from which the other follows by subtraction without losing digits.
        """

    @abstractmethod
    def log_laplace(self, rate: float) -> Jet:
        """Return log E exp(-rate y)."""

    @abstractmethod
    def mean(self, rate: float = 0.0) -> Jet:
        """Return the exact mean, after weighting the mass by exp(-rate y)."""

    @abstractmethod
    def variance(self) -> Jet:
        """Return the exact variance."""

    @abstractmethod
    def coordinates(self) -> Placement:
        """Return what tells the rows apart: often the family's index alone."""

    def each_row(self, function: OfTable, n_jobs: int) -> Floats:
        """Apply a function of the law and its table to every row, giving shape (values, rows).

        Where it can, this interpolates, so the values must be smooth in the `coordinates` and of
        one scale.
        """

        def in_rows(law: Distribution, whole_cells: int = WHOLE_CELLS) -> Floats:
            def on_batch(rows: slice) -> Floats:
                some = law.take(rows)
                return function(some, some.table(whole_cells))

            return in_batches(on_batch, len(law), _BATCH_ROWS * WHOLE_CELLS // whole_cells, n_jobs)

        if len(self) <= _BATCH_ROWS // 8:
            return in_rows(self)
        points, law_at = self.coordinates()
        if not np.isfinite(points).all():
            return in_rows(self)
        if len(points) > 1:
            # Rows on a grid of two counts' predictors repeat each count's few laws many times.
            merged, copies = distinct_points(points)
            if not isinstance(copies, slice):
                return law_at(merged).each_row(function, n_jobs)[..., copies]
        low, high = (self.take(points.argmax(axis=1)) if len(points) == 1 else self).span()
        is_grouped = high - low >= WHOLE_CELLS
        if is_grouped.any() and not is_grouped.all():
            # A grid has one error for all its rows, so those with whole tables get their own.
            groups = np.flatnonzero(is_grouped), np.flatnonzero(~is_grouped)
            parts = [self.take(rows).each_row(function, n_jobs) for rows in groups]
            return np.concatenate(parts, axis=-1)[..., np.argsort(np.concatenate(groups))]
        share = _GROUPED_TOLERANCE if is_grouped[0] else _TABLE_TOLERANCE

        def tolerance(samples: Floats) -> float:
            return float(share * abs(samples).max(axis=0).min())

        if len(points) == 1:
            return interpolate(lambda index: in_rows(law_at(index[None])), points[0], tolerance)
        return in_most_rows(
            lambda grid: in_rows(law_at(grid), _NODE_CELLS),
            lambda rows: in_rows(self.take(rows)),
            points,
            tolerance(in_rows(self.take(slice(_BATCH_ROWS // 8)))),
        )

    def repeat(self, times: int) -> Self:
        """Return the law with each row repeated, to go with a raveled (rows, times) array."""
        return self.take(np.repeat(np.arange(len(self)), times))

    def table(self, whole_cells: int = WHOLE_CELLS) -> MassTable:
        """Return increasing counts that span the law, and their masses, each (rows, cells).

        Over a span above `whole_cells` one count stands for its neighbours, which costs sums about
        1e-5.
        """
        low, high = self.span()
        length = high - low + 1
        widest = np.where(length > whole_cells, 2 * length / whole_cells, 1)[:, None]
        n_cells = min(length.max(initial=1), whole_cells)
        n_cells += _CELLS_PER_FOLD * np.log(widest.max(initial=1))
        growing = np.exp(np.arange(int(n_cells) + _CELLS_PER_FOLD) / _CELLS_PER_FOLD - 1)
        widths = np.minimum(widest, np.maximum(low[:, None] / _CELLS_PER_FOLD, growing))
        widths = 2 * np.floor(widths / 2) + 1
        ends = widths.cumsum(axis=1)
        needed = slice(1 + (ends < length[:, None]).sum(axis=1).max(initial=0))
        counts = (low[:, None] + ends - (widths + 1) / 2)[:, needed]
        logs = self.repeat(counts.shape[1]).logpmf(counts.ravel()).value
        mass = np.exp(logs).reshape(counts.shape) * widths[:, needed]
        return counts, mass / mass.sum(axis=1, keepdims=True)

    @np.errstate(all="ignore")
    def span(self, log_negligible: Floats | float = LOG_NEGLIGIBLE) -> tuple[Floats, Floats]:
        """Return counts outside which the mass is negligible."""
        plain = self.take(slice(None))
        deviation, mean = np.sqrt(np.maximum(plain.variance().value, 0)), plain.mean().value
        # A tail is about its first term times the distance over which it decays.
        log_length, ends = np.log1p(np.fmax(deviation, deviation**2 / mean - 1)), []
        for direction in (-1, 1):
            reach = 6 * deviation + 1
            for _ in range(100):
                end = np.maximum(np.rint(mean + direction * reach), self.lowest)
                heavy = plain.logpmf(end).value + log_length > log_negligible
                heavy &= (end > self.lowest) | (direction > 0)
                if not heavy.any():
                    break
                reach = np.where(heavy, 1.4 * reach + 1, reach)
            ends.append(end)
        return ends[0], ends[1]


def standard_scores(table: MassTable) -> Floats:
    """Return a table's counts less their mean, over their standard deviation."""
    counts, mass = table
    centred = counts - (counts * mass).sum(axis=1, keepdims=True)
    return centred / np.sqrt(np.maximum((centred**2 * mass).sum(axis=1, keepdims=True), 1e-150))
