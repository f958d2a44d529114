"""What the kernels and the likelihood ask of one count's distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.jets import Jet

_LOG_NEGLIGIBLE = -32.0
_WHOLE_CELLS = 1024  # a table that spans more counts groups them
_CELLS_PER_FOLD = 64  # grouped cells are no wider than their count over this
_BATCH_ROWS = 1024


class Distribution(ABC):
    """One count's law in each of a set of rows, as jets in that count's predictors.

    Attributes
    ----------
    width : int
        The number of predictors, or 0 without derivatives.
    lowest : int
        The smallest count that can occur.
    """

    width: int
    lowest = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows, without derivatives."""

    @abstractmethod
    def logpmf(self, counts: Floats) -> Jet:
        """Return the log mass at one count a row."""

    @abstractmethod
    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        """Return the log mass at each count and strictly beyond it, and if beyond is above.

        The side is one from which the other follows without cancellation.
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

    def repeat(self, times: int) -> Self:
        """Return the law with each row repeated, to go with a raveled (rows, times) array."""
        return self.take(np.repeat(np.arange(len(self)), times))

    def table(self) -> tuple[Floats, Floats]:
        """Return increasing counts that span the law, and their masses, each (rows, cells).

        Over a wide span one count stands for its neighbours, which costs sums about 1e-5.
        """
        low, high = self._span()
        length = high - low + 1
        widest = np.where(length > _WHOLE_CELLS, 2 * length / _WHOLE_CELLS, 1)[:, None]
        n_cells = min(length.max(initial=1), _WHOLE_CELLS)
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

    def _span(self) -> tuple[Floats, Floats]:
        """Return counts outside which the mass is negligible."""
        plain = self.take(slice(None))
        deviation, mean = np.sqrt(np.maximum(plain.variance().value, 0)), plain.mean().value
        ends = []
        for direction in (-1, 1):
            reach = 6 * deviation + 1
            for _ in range(100):
                end = np.maximum(np.rint(mean + direction * reach), self.lowest)
                heavy = plain.logpmf(end).value + np.log1p(deviation) > _LOG_NEGLIGIBLE
                heavy &= (end > self.lowest) | (direction > 0)
                if not heavy.any():
                    break
                reach = np.where(heavy, 1.4 * reach + 1, reach)
            ends.append(end)
        return ends[0], ends[1]


def in_batches(function: Callable[[slice], Floats], n_rows: int) -> Floats:
    """Join a function's values on a few rows at a time, so that its tables stay small."""
    starts = range(0, max(n_rows, 1), _BATCH_ROWS)
    return np.concatenate([function(slice(start, start + _BATCH_ROWS)) for start in starts], -1)
