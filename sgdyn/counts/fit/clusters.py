"""The variance of a sum over rows that are correlated within clusters, in one way or in two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from sgdyn._base.types import Floats

_ROUNDING = 1e-13  # an eigenvalue of a correlation matrix that is only rounding error
# Of the sum of the two ways' variances. Taking out the cells leaves about half or more in truth, so
# much less than that is the noise of few clusters, and would give an error near 0.
_LEAST_LEFT = 0.25

# Takes one way's sums, and that way, to the sums of a jackknife.
Restore = Callable[[Floats, csr_array], Floats]


@dataclass(frozen=True)
class Clusters:
    """Each of `ways` holds the weight that each of its clusters gives to each row.

    There is one, or there are three: two ways, and then the cells in which they cross.
    """

    ways: Sequence[csr_array]

    @property
    def squared_sizes(self) -> float:
        """The variance of the weighted sum, if a cluster's rows all had one value of variance 1."""
        return float(sum(np.sum(way.sum(axis=1) ** 2) for way in self.ways[:2]))

    def variance(self, values: Floats, restore: Restore | None = None) -> Floats:
        """Return the covariance of the weighted sums of centred `values`, shape (any, rows)."""
        by_row = np.ascontiguousarray(values.T)
        sums = [restore(way @ by_row, way) if restore else way @ by_row for way in self.ways[:2]]
        sums += [cells @ by_row for cells in self.ways[2:]]
        return combine_ways(sums, is_restored=restore is not None)


def combine_ways(sums: Sequence[Floats], is_restored: bool = False) -> Floats:
    """Return a covariance, given the clusters' sums in one way, or in two and in their cells.

    Two ways add their variances, less that of the cells, which both include (Cameron, Gelbach and
    Miller 2011). `is_restored` says that the two ways' sums, not the cells', are a jackknife's.
    """
    parts = [each.T @ each for each in sums]
    if len(parts) == 1:
        return parts[0]
    return _difference(parts[0] + parts[1], parts[2], _LEAST_LEFT if is_restored else 0.0)


def small_sample_factor(n_rows: float, n_parameters: float, n_clusters: int = 0) -> float:
    """Return the factor by which statsmodels and fixest multiply a sandwich variance."""
    scale = n_clusters / (n_clusters - 1) * (n_rows - 1) if n_clusters else n_rows
    return scale / max(n_rows - n_parameters, 1)


def _difference(both: Floats, cells: Floats, least: float) -> Floats:
    """Return `both` less `cells`, but in no direction less than the share `least` of `both`.

    Directions are taken relative to `both`, so that the regressors' units do not matter.
    """
    if not np.isfinite(both + cells).all():
        return both - cells
    sizes = np.sqrt(np.maximum(np.diag(both), 1e-300))
    spreads, axes = np.linalg.eigh(both / sizes / sizes[:, None])
    kept = spreads > _ROUNDING
    root = axes[:, kept] * np.sqrt(spreads[kept]) * sizes[:, None]
    inverse = axes[:, kept] / np.sqrt(spreads[kept]) / sizes[:, None]
    shares, turn = np.linalg.eigh(inverse.T @ cells @ inverse)
    half = root @ turn * np.sqrt(np.maximum(1 - shares, least))
    return half @ half.T
