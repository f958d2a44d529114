"""Sarmanov's bracket, 1 + sum of omega_jk psi_j psi_k over pairs of counts.

Derivatives are in a list of predictors: each count's own, in order, and then one a pair.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, combinations, pairwise

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.jets import Jet


def count_pairs(n_counts: int) -> list[tuple[int, int]]:
    """List the pairs of counts in the order of their parameters."""
    return list(combinations(range(n_counts), 2))


def pair_matrix(values: Floats, n_counts: int) -> Floats:
    """Spread one value a pair over a symmetric matrix, with ones on its diagonal."""
    matrix = np.eye(n_counts)
    for (j, k), value in zip(count_pairs(n_counts), values, strict=False):
        matrix[j, k] = matrix[k, j] = value
    return matrix


def consecutive_slices(sizes: Sequence[int]) -> list[slice]:
    """Cut a vector into blocks of the given sizes."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class Bracket:
    """The bracket at one point of each row.

    Attributes
    ----------
    value : ndarray, shape (rows,)
    """

    def __init__(self, psi: Sequence[Jet], omega: Floats) -> None:
        self._psi = psi
        self._pairs = list(zip(count_pairs(len(psi)), omega, strict=True))
        self._blocks = consecutive_slices([jet.width for jet in psi])
        # The bracket's slope in each psi.
        self._slopes = np.zeros((len(psi), len(psi[0].value)))
        self.value = np.ones(len(psi[0].value))
        for (j, k), coefficient in self._pairs:
            term = coefficient * psi[k].value
            self._slopes[j] += term
            self._slopes[k] += coefficient * psi[j].value
            self.value += term * psi[j].value

    def gradient(self) -> Floats:
        """Return the first derivatives, shape (predictors, rows)."""
        first_pair = self._blocks[-1].stop
        gradient = np.empty((first_pair + len(self._pairs), len(self.value)))
        for block, jet, slope in zip(self._blocks, self._psi, self._slopes, strict=True):
            np.multiply(jet.gradient, slope, out=gradient[block])
        for position, ((j, k), _) in enumerate(self._pairs, first_pair):
            np.multiply(self._psi[j].value, self._psi[k].value, out=gradient[position])
        return gradient

    def add_curvature(self, hessian: Floats, scale: Floats) -> None:
        """Add `scale` times the second derivatives to the upper triangle of per-row Hessians."""
        psi, blocks = self._psi, self._blocks
        for block, jet, slope in zip(blocks, psi, self._slopes, strict=True):
            hessian[block, block] += jet.hessian * (slope * scale)
        scaled = [jet.gradient * scale for jet in psi]
        for position, ((j, k), coefficient) in enumerate(self._pairs, blocks[-1].stop):
            hessian[blocks[j], blocks[k]] += scaled[j][:, None] * (coefficient * psi[k].gradient)
            hessian[blocks[j], position] += scaled[j] * psi[k].value
            hessian[blocks[k], position] += scaled[k] * psi[j].value


@cache
def corner_sides(n_counts: int) -> Integers:
    """Return which end of its range each psi takes at each corner, shape (corners, counts)."""
    return np.arange(2**n_counts)[:, None] >> np.arange(n_counts) & 1


@cache
def _corner_terms(n_counts: int) -> Floats:
    """Flag which of a pair's four products enters each corner, shape (corners, pairs, 4)."""
    sides = corner_sides(n_counts)
    first, second = np.transpose(count_pairs(n_counts))
    return np.eye(4)[2 * sides[:, first] + sides[:, second]]


class Corners:
    """The bracket with every psi at an end of its range, where it is smallest.

    Parameters
    ----------
    extremes : list of ndarray, each of shape (2, rows)
    omega : ndarray

    Attributes
    ----------
    values : ndarray, shape (corners, rows)
    """

    def __init__(self, extremes: Sequence[Floats], omega: Floats) -> None:
        self._omega = omega
        self._terms = _corner_terms(len(extremes))
        n_rows = extremes[0].shape[1]
        self._products = np.empty((len(omega), 4, n_rows))
        for products, (j, k) in zip(self._products, count_pairs(len(extremes)), strict=True):
            np.multiply(extremes[j][:, None], extremes[k], out=products.reshape(2, 2, n_rows))
        coefficients = (self._terms * omega[:, None]).reshape(len(self._terms), -1)
        self.values = coefficients @ self._products.reshape(-1, n_rows)
        self.values += 1

    def tightest(self, size: int) -> tuple[Integers, Floats]:
        """Return the lowest corners of the lowest rows, as row * corners + corner, and values."""
        rows = _smallest(self.values.min(axis=0), size)
        values = self.values[:, rows]
        corners, columns = np.unravel_index(_smallest(values.ravel(), 2 * size), values.shape)
        return rows[columns] * len(values) + corners, values[corners, columns]

    def ranges(self) -> Floats:
        """Return each pair's valid range with the other pairs held, shape (pairs, 2)."""
        ranges = np.empty((len(self._omega), 2))
        for pair, products in enumerate(self._products):
            room = np.stack(
                [self.values[flags].min(axis=0) for flags in self._terms[:, pair].T > 0]
            )
            limits = (self._omega[pair] * products - room) / products
            ranges[pair, 0] = np.where(products > 0, limits, -np.inf).max()
            ranges[pair, 1] = np.where(products < 0, limits, np.inf).min()
        return ranges


def _smallest(values: Floats, size: int) -> Integers:
    return np.argpartition(values, min(size, len(values) - 1))[:size]
