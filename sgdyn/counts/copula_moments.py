"""Covariances of counts that a Gaussian copula joins, from tables of their margins."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from sgdyn._base.types import Floats
from sgdyn.counts.bracket import count_pairs
from sgdyn.counts.distribution import Distribution, in_batches
from sgdyn.counts.rectangles import rectangle

Table = tuple[Floats, Floats]  # as from `Distribution.table`

_TOLERANCE = 1e-11  # on a correlation
_MOST_TERMS = 1000
# The series is slow for a strong correlation of coarse counts, but those have few cells.
_STRONG = 0.95
_FEW_CELLS = 4096


def covariances(tables: Sequence[Table], omega: Floats) -> Floats:
    """Return each pair's covariance in each row, shape (pairs, rows).

    By Mehler's formula it is the sum of omega^n times the counts' n-th Hermite coefficients.
    `omega` may have a column a row.
    """
    series = [_Hermite(table) for table in tables]
    result = np.zeros((len(omega), len(tables[0][0])))
    for total, (j, k), rho in zip(result, count_pairs(len(tables)), omega, strict=True):
        size = np.abs(rho).max()
        if size > _STRONG and tables[j][0].shape[1] * tables[k][0].shape[1] <= _FEW_CELLS:
            total[:] = _sum_orthants(tables[j], tables[k], rho)
            continue
        for order in range(1, _MOST_TERMS + 1):
            (first, first_left), (second, second_left) = series[j][order], series[k][order]
            total += rho**order * first * second
            if size ** (order + 1) * np.sqrt(first_left * second_left) < _TOLERANCE:
                break
    return result


def covariance_bounds(first: Table, second: Table) -> Floats:
    """Return the least and the greatest covariance that two margins allow, shape (2, rows)."""
    (x, p), (y, q) = ((_centred(table), table[1]) for table in (first, second))
    return np.array([_ordered_product(x, p, y[:, ::step], q[:, ::step]) for step in (-1, 1)])


def latent_variance(margin: Distribution) -> Floats:
    """Return the variance of the latent normal's mean given the count."""

    def on_rows(rows: slice) -> Floats:
        table = margin.take(rows).table()
        gaps = np.diff(_density(_thresholds(table)), prepend=0, append=0)
        return (gaps**2 / np.maximum(table[1], 1e-300)).sum(axis=1)

    return in_batches(on_rows, len(margin))


class _Hermite:
    """A count's coefficients as a function of its latent normal, computed as they are needed."""

    def __init__(self, table: Table) -> None:
        self._scores = _thresholds(table)
        self._current = np.diff(table[0]) * _density(self._scores)
        self._previous = np.zeros_like(self._current)
        self._variance = np.maximum((_centred(table) ** 2 * table[1]).sum(axis=1), 1e-300)
        self._left = self._variance.copy()
        self._terms: list[tuple[Floats, float]] = []

    def __getitem__(self, order: int) -> tuple[Floats, float]:
        """Return the coefficients, and the largest share of a variance that later ones hold."""
        for n in range(len(self._terms), order):
            coefficients = self._current.sum(axis=1) / np.sqrt(n + 1)
            self._left -= coefficients**2
            self._terms.append((coefficients, (self._left / self._variance).max(initial=0)))
            following = self._scores * self._current - np.sqrt(n) * self._previous
            self._previous, self._current = self._current, following / np.sqrt(n + 1)
        return self._terms[order - 1]


def _centred(table: Table) -> Floats:
    counts, mass = table
    return counts - (counts * mass).sum(axis=1, keepdims=True)


def _density(scores: Floats) -> Floats:
    return np.exp(-0.5 * scores**2) / np.sqrt(2 * np.pi)


def _thresholds(table: Table) -> Floats:
    """Return the normal scores at which the count steps from one cell to the next."""
    mass = table[1]
    below, above = mass.cumsum(axis=1)[:, :-1], mass[:, ::-1].cumsum(axis=1)[:, -2::-1]
    return np.copysign(ndtri(np.maximum(np.minimum(below, above), 1e-300)), below - above)


def _sum_orthants(first: Table, second: Table, rho: float | Floats) -> Floats:
    """Return the covariance by Hoeffding's identity."""
    rows, columns = _thresholds(first), _thresholds(second)
    steps, total = np.diff(second[0]), np.zeros(len(rows))
    rho = np.repeat(np.broadcast_to(rho, len(rows)), columns.shape[1])
    for scores, step in zip(rows.T, np.diff(first[0]).T, strict=True):
        low = np.array([np.repeat(scores, columns.shape[1]), columns.ravel()])
        both = np.exp(rectangle(low, np.full_like(low, np.inf), rho, False).value)
        total += step * (both.reshape(columns.shape) * steps).sum(axis=1)
    return total - _centred(first)[:, 0] * _centred(second)[:, 0]


def _ordered_product(x: Floats, p: Floats, y: Floats, q: Floats) -> Floats:
    """Return E[x y] when one uniform draw picks the cell of both tables."""
    cuts = np.hstack([p.cumsum(axis=1)[:, :-1], q.cumsum(axis=1)[:, :-1]])
    order = np.argsort(cuts, axis=1, kind="stable")
    lengths = np.diff(np.take_along_axis(cuts, order, axis=1), prepend=0, append=1)
    in_first = np.pad((order < p.shape[1] - 1).cumsum(axis=1), [(0, 0), (1, 0)])
    in_second = np.arange(in_first.shape[1]) - in_first
    products = np.take_along_axis(x, in_first, axis=1) * np.take_along_axis(y, in_second, axis=1)
    return (lengths * products).sum(axis=1)
