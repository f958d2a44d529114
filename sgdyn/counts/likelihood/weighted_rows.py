"""The rows that a likelihood sums over, laid out for speed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from sgdyn._base.parallel import thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.counts.families.equation import Regressors

_PROBE_ROWS = 8192  # a large sample is sorted for equal rows only if this many of them show some
# Merging equal rows costs about as much as it saves unless it removes a fifth of them.
_WORTHWHILE_SHARE = 0.8
_PART_ROWS = 2**16  # one thread's task, which is long beside the cost of handing it over


@dataclass(frozen=True)
class WeightedRows:
    """Counts, regressors and weights, with the rows along the last axis."""

    counts: Floats  # shape (counts, rows)
    # One a count; see `Regressors`. Counts with the same design share one array.
    regressors: Sequence[Regressors]
    weights: Floats  # real and non-negative; a row of weight zero still has to be valid
    # The sampling weight of each observation behind a row, if the user gave any. It is already in
    # `weights`, which is this times the number of such observations.
    sampling: Floats | None = None
    dependence: Floats | None = None  # the design of every pair's dependence, if that varies

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def unit_weights(self) -> Floats | float:
        """The weight of one observation in each row."""
        return 1.0 if self.sampling is None else self.sampling

    @property
    def lightest(self) -> float:
        """The least weight of one observation."""
        return 1.0 if self.sampling is None else float(self.sampling.min(initial=1))

    @property
    def frequencies(self) -> Floats:
        """How many observations each row stands for."""
        return self.weights if self.sampling is None else np.rint(self.weights / self.sampling)

    @property
    def squared_weights(self) -> Floats:
        """The sum of its observations' squared weights, by which a row adds to a variance."""
        return self.weights if self.sampling is None else self.weights * self.sampling

    @property
    def effective_size(self) -> float:
        """Kish's number of unweighted observations that would be as informative."""
        total = float(self.weights.sum())
        return total if self.sampling is None else total * (total / self.squared_weights.sum())

    def take(self, rows: slice | Integers, weights: Floats | None = None) -> Self:
        """Return some of the rows, as views if `rows` is a slice."""

        def pick(array: Floats) -> Floats:
            return array[..., rows] if isinstance(rows, slice) else array.take(rows, axis=-1)

        taken = {key: pick(array) for key, array in self._distinct_arrays().items()}
        regressors = [
            {role: taken[id(array)] for role, array in given.items()} for given in self.regressors
        ]
        weights = self.weights[rows] if weights is None else weights
        optional = (
            None if each is None else pick(each) for each in (self.sampling, self.dependence)
        )
        return type(self)(pick(self.counts), regressors, weights, *optional)

    def select(self, positions: list[int]) -> Self:
        """Return some of the counts alone."""
        counts = self.counts[positions[0], None] if len(positions) == 1 else self.counts[positions]
        return replace(self, counts=counts, regressors=[self.regressors[k] for k in positions])

    def subsample(self, size: int) -> Self:
        """Return rows spread over the sample, the same ones at every call."""
        if size not in self._subsamples:
            rows = np.random.default_rng(0).choice(len(self), size, replace=False, shuffle=False)
            self._subsamples[size] = self.take(np.sort(rows))
        return self._subsamples[size]

    @cached_property
    def _subsamples(self) -> dict[int, Self]:
        """Those taken so far, by size: rival families are tried on the same ones."""
        return {}

    def collapse(self) -> tuple[Self, Integers | slice]:
        """Merge equal rows into weights. Also return where each original row went."""
        if len(self) > 4 * _PROBE_ROWS:
            probe = self.subsample(_PROBE_ROWS).fingerprints()
            if len(np.unique(probe)) > _PROBE_ROWS * (1 - 0.1 * _PROBE_ROWS / len(self)):
                return self, slice(None)
        distinct, positions = np.unique(self.fingerprints(), return_inverse=True)
        if len(distinct) > _WORTHWHILE_SHARE * len(self):
            return self, slice(None)
        kept = np.empty(len(distinct), np.intp)
        kept[positions] = np.arange(len(self))
        twins = kept[positions]
        if not all(np.array_equal(column[twins], column) for column in self._columns()):
            return self, slice(None)
        return self.take(kept, np.bincount(positions, self.weights).astype(float)), positions

    def patterns(self) -> tuple[Self, Integers]:
        """Merge rows with equal regressors, whatever their counts. Also return where each went."""
        merged, positions = replace(self, counts=np.zeros_like(self.counts)).collapse()
        return merged, np.arange(len(self))[positions]

    def _distinct_arrays(self) -> dict[int, Floats]:
        return {id(array): array for given in self.regressors for array in given.values()}

    def _columns(self) -> list[Floats]:
        arrays = [self.counts, *self._distinct_arrays().values(), self.sampling, self.dependence]
        return [column for array in arrays if array is not None for column in np.atleast_2d(array)]

    def fingerprints(self) -> Floats:
        """Return a random combination of each row's values, which is equal for equal rows."""
        # Not a matrix product, whose rounding varies with a row's position.
        total, columns = np.zeros(len(self)), self._columns()
        for factor, column in zip(_random_factors(len(columns)), columns, strict=True):
            total += factor * column
        return total


@lru_cache(maxsize=16)
def _random_factors(size: int) -> list[float]:
    return list(np.random.default_rng(0).uniform(1, 2, size))


def orthonormalize(exog: Floats, n_jobs: int = 1) -> tuple[Floats, Floats]:
    """Return a design with uncorrelated regressors of unit size, and the basis that gives it.

    `exog` has one row an observation, and the result is ``(exog @ basis).T``. Newton's method
    then loses no digits to regressors in large units or far from zero.
    """
    parts = [slice(start, start + _PART_ROWS) for start in range(0, len(exog), _PART_ROWS)]
    design = np.empty(exog.shape[::-1])
    with thread_map(n_jobs, len(parts)) as mapper:
        gram = np.sum([*mapper(lambda rows: exog[rows].T @ exog[rows], parts)], axis=0) / len(exog)
        sizes = np.sqrt(np.diag(gram))
        values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
        basis = vectors / np.sqrt(np.maximum(values, 1e-15)) / sizes[:, None]
        list(mapper(lambda rows: np.matmul(basis.T, exog[rows].T, out=design[:, rows]), parts))
    return design, basis
