"""Sarmanov's bracket, 1 + sum of omega_jk psi_j psi_k over pairs of counts.

The joint mass is the product of the margins times this bracket, so it must not be negative.
Derivatives are in a list of predictors: each count's, in order, and then one for each pair.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import count_kernels
from sgdyn.counts.numerics.jets import Jet


def count_pairs(n_counts: int) -> list[tuple[int, int]]:
    """List the pairs of counts in the order of their parameters."""
    return list(combinations(range(n_counts), 2))


def pair_matrix(values: Floats, n_counts: int) -> Floats:
    """Spread one value a pair over a symmetric matrix, with ones on its diagonal.

    Any further axis of `values` follows the matrix's two.
    """
    matrix = np.zeros((n_counts, n_counts, *np.shape(values)[1:]))
    for k in range(n_counts):
        matrix[k, k] = 1
    for (j, k), value in zip(count_pairs(n_counts), values, strict=False):
        matrix[j, k] = matrix[k, j] = value
    return matrix


def bracket_terms(
    psi: Sequence[Jet], omega: Floats, weights: Floats, order: int, *, logarithm: bool
) -> tuple[Floats, Floats, Floats]:
    """Return the bracket or its logarithm at one point of each row, with derivatives up to `order`.

    `omega` may have a column a row. The Hessians are weighted, and only their upper triangles are
    complete.
    """
    columns = omega[:, None] if omega.ndim == 1 else omega
    by_row = np.broadcast_to(columns, (len(omega), len(weights)))
    jets, weights = [np.ascontiguousarray(jet.data) for jet in psi], np.ascontiguousarray(weights)
    return count_kernels.bracket_terms(jets, by_row, weights, order, logarithm)


@cache
def corner_sides(n_counts: int) -> Integers:
    """Return which end of its range each psi takes at each corner, shape (corners, counts)."""
    return np.arange(2**n_counts)[:, None] >> np.arange(n_counts) & 1


class Corners:
    """The bracket at its corners, where every psi is at one end of its range.

    It is linear in each psi, so it is lowest at one of these. `extremes` holds each count's ends,
    shape (2, rows), and `omega` may have a column a row. `values` has shape (corners, rows).
    """

    def __init__(self, extremes: Sequence[Floats], omega: Floats) -> None:
        self._extremes, self._omega = extremes, omega
        matrix = pair_matrix(omega.reshape(len(omega), -1), len(extremes))
        # Each count doubles the corners. `slopes` are the bracket's in the psi still to come.
        values = np.ones((1, extremes[0].shape[1]))
        slopes = np.zeros((len(extremes), *values.shape))
        for k, ends in enumerate(extremes):
            shape = (2 * len(values), values.shape[1])
            values = (values + ends[:, None] * slopes[0]).reshape(shape)
            slopes = slopes[1:, None] + (matrix[k, k + 1 :, None] * ends)[:, :, None]
            slopes = slopes.reshape(len(slopes), *shape)
        self.values = values

    def tightest(self, size: int) -> tuple[Integers, Floats]:
        """Return low constraints as row * corners + corner, and their values.

        They are the lowest corner of the lowest rows, and the lowest row of the lowest corners.
        """
        rows = _smallest(self.values.min(axis=0), size)
        lowest_rows = self.values.argmin(axis=1)
        corners = _smallest(self.values[np.arange(len(lowest_rows)), lowest_rows], 4 * size)
        corners_of_rows = self.values[:, rows].argmin(axis=0)
        rows, corners = np.append(rows, lowest_rows[corners]), np.append(corners_of_rows, corners)
        return rows * len(self.values) + corners, self.values[corners, rows]

    def ranges(self) -> Floats:
        """Return each pair's valid range with the other pairs held, shape (pairs, 2)."""
        ranges = self.row_ranges()
        return np.column_stack([ranges[:, 0].max(axis=1), ranges[:, 1].min(axis=1)])

    def row_ranges(self) -> Floats:
        """Return the same in each row, shape (pairs, 2, rows)."""
        ranges = np.empty((len(self._omega), 2, self.values.shape[1]))
        n_counts = len(self._extremes)
        for pair, (j, k) in enumerate(count_pairs(n_counts)):
            # Count j is bit j of a corner's number.
            shape = (2 ** (n_counts - k - 1), 2, 2 ** (k - j - 1), 2, 2**j, -1)
            room = self.values.reshape(shape).min(axis=(0, 2, 4))
            products = self._extremes[k][:, None] * self._extremes[j]
            limits = (self._omega[pair] * products - room) / products
            ranges[pair, 0] = np.where(products > 0, limits, -np.inf).max(axis=(0, 1))
            ranges[pair, 1] = np.where(products < 0, limits, np.inf).min(axis=(0, 1))
        return ranges


def _smallest(values: Floats, size: int) -> Integers:
    return np.argpartition(values, min(size, len(values) - 1))[:size]
