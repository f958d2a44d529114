"""Moments of counts that a Gaussian copula joins, from tables of their margins."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.special import ndtr, ndtri

from sgdyn._base.types import Floats
from sgdyn.counts.families.distribution import Distribution, MassTable, standard_scores
from sgdyn.counts.joint.bracket import count_pairs
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.memory import Recall, afresh, fingerprint
from sgdyn.counts.numerics.rectangles import rectangle

_TOLERANCE = 1e-11  # on a correlation; far below any digit that is printed
_MOST_TERMS = 1000  # the series' terms fall as omega^n, so without a cap it has no end near 1
# The series is slow for a strong correlation of coarse counts, but those have few cells to sum.
_STRONG, _FEW_CELLS = 0.95, 4096
_TERM_CELLS, _ORTHANT_ROWS = 2**21, 1024  # the sizes of batches, which bound the memory
# Beyond this normal score Hermite's polynomials grow too large for the series' tolerance.
_FARTHEST_SCORE = 5.0
_LENGTHS_PER_DOUBLING = 4  # rounding a series up to one of these adds under a fifth to its terms


def correlations(
    margins: Sequence[Distribution], omega: Floats, n_jobs: int, recalls: Sequence[Recall] = ()
) -> Floats:
    """Return each pair's correlation in each row, shape (pairs, rows).

    By Mehler's formula it is the sum of omega^n times the counts' n-th Hermite coefficients.
    `omega` may have a column a row. Each count's own of `recalls` may know its coefficients.
    """
    recalls = recalls or [afresh] * len(margins)
    omega = np.broadcast_to(omega.reshape(len(omega), -1), (len(omega), len(margins[0])))
    strong = np.abs(omega) > _STRONG
    found: Floats = np.empty(omega.shape)
    if not strong.all():
        found = _sum_series(margins, np.where(strong, 0, omega), n_jobs, recalls)
    for pair, counts in enumerate(count_pairs(len(margins))):
        if len(rows := np.flatnonzero(strong[pair])):
            both = [margins[position].take(rows) for position in counts]
            of_rows = [partial(recalls[position], fingerprint(strong[pair])) for position in counts]
            found[pair, rows] = _strong_correlations(both, omega[pair, rows], n_jobs, of_rows)
    return found


def _strong_correlations(
    both: Sequence[Distribution], rho: Floats, n_jobs: int, recalls: Sequence[Recall]
) -> Floats:
    def by_orthants(rows: slice) -> Floats:
        first, second = (margin.take(rows).table() for margin in both)
        return _sum_orthants(first, second, rho[rows])

    widest = [law.take(law.mean().value.argmax(0, keepdims=True)).table() for law in both]
    if widest[0][0].size * widest[1][0].size <= _FEW_CELLS:
        return in_batches(by_orthants, len(rho), _ORTHANT_ROWS, n_jobs)
    return _sum_series(both, rho[None], n_jobs, recalls)[0]


def _sum_series(
    margins: Sequence[Distribution], omega: Floats, n_jobs: int, recalls: Sequence[Recall]
) -> Floats:
    size, pairs = _rounded_up(np.abs(omega).max(initial=1e-3)), count_pairs(len(margins))
    n_rows, batch_rows = omega.shape[1], _TERM_CELLS // len(margins) // _n_terms(size)
    inner_jobs = n_jobs if n_rows <= batch_rows else 1

    def terms(margin: Distribution, rows: slice) -> Floats:
        return margin.take(rows).each_row(partial(_hermite_terms, size, 1), inner_jobs)

    def by_series(rows: slice) -> Floats:
        series = [
            recall(size, rows.start, rows.stop, compute=partial(terms, margin, rows))
            for margin, recall in zip(margins, recalls, strict=True)
        ]
        parts = zip(pairs, omega[:, rows] / size, strict=True)
        # The series starts at the first power.
        return np.array([x * polyval(x, series[j] * series[k], False) for (j, k), x in parts])

    return in_batches(by_series, n_rows, batch_rows, n_jobs)


def series_terms(margin: Distribution, reach: float) -> Floats:
    """Return a count's Hermite coefficients, shape (terms, rows), for omegas up to `reach`.

    Two counts' n-th terms multiply to the coefficient of (omega / reach)^n in their correlation.
    """
    return margin.each_row(partial(_hermite_terms, reach, 1), 1)


def conditional_powers(
    margin: Distribution, rho: Floats, low: Floats, high: Floats, n_jobs: int
) -> Floats:
    """Return the first two moments of a standardised count, shape (2, rows).

    They are given that a latent normal, which correlates with the count's at `rho`, lies between
    `low` and `high`. A row is NaN where the series would not serve.
    """
    strong = np.abs(rho) > _STRONG
    if strong.all():
        return np.full((2, len(low)), np.nan)
    size = np.abs(rho[~strong]).max(initial=1e-3)
    ratio = np.where(strong, np.nan, rho / size)
    batch_rows = _TERM_CELLS // 4 // _n_terms(size)
    inner_jobs = n_jobs if len(low) <= batch_rows else 1

    def on_rows(rows: slice) -> Floats:
        terms = margin.take(rows).each_row(partial(_hermite_terms, size**2, 2), inner_jobs)
        ends = np.clip([low[rows], high[rows]], -40, 40)
        # The mean of the n-th polynomial over an interval follows from the one before at its ends.
        chance = np.abs(np.diff(ndtr(ends * -np.copysign(1, ends.sum(axis=0))), axis=0))
        current, previous = _density(ends) / chance, np.zeros_like(ends)
        moments, power = np.repeat([[0.0], [1.0]], ends.shape[1], axis=1), np.ones(1)
        for n, coefficients in enumerate(terms.reshape(-1, 2, ends.shape[1]), 1):
            power = power * ratio[rows]
            moments += coefficients * (power / np.sqrt(n) * (current[0] - current[1]))
            previous, current = current, (ends * current - np.sqrt(n - 1) * previous) / np.sqrt(n)
        far = (ends[0] > _FARTHEST_SCORE) | (ends[1] < -_FARTHEST_SCORE)
        return np.where(far, np.nan, moments)

    return in_batches(on_rows, len(low), batch_rows, n_jobs)


def correlation_bounds(first: MassTable, second: MassTable) -> Floats:
    """Return the least and the greatest correlation that two margins allow, shape (2, rows)."""
    (x, p), (y, q) = ((standard_scores(table), table[1]) for table in (first, second))
    return np.array([_ordered_product(x, p, y[:, ::step], q[:, ::step]) for step in (-1, 1)])


def latent_variance(margin: Distribution, n_jobs: int) -> Floats:
    """Return the variance of the latent normal's mean given the count."""

    def from_table(_: Distribution, table: MassTable) -> Floats:
        gaps = np.diff(_density(_thresholds(table)), prepend=0, append=0)
        return (gaps**2 / np.maximum(table[1], 1e-300)).sum(axis=1)[None]

    return margin.each_row(from_table, n_jobs)[0]


def _rounded_up(size: float) -> float:
    """Round a bound on omega up, so that nearby omegas can use the same coefficients."""
    steps = np.floor(_LENGTHS_PER_DOUBLING * np.log2(-np.log(size)))
    return float(np.exp(-np.exp2(steps / _LENGTHS_PER_DOUBLING)))


def _n_terms(ratio: float) -> int:
    return int(min(np.log(_TOLERANCE) / np.log(ratio) + 1, _MOST_TERMS))


def _hermite_terms(ratio: float, n_powers: int, _: Distribution, table: MassTable) -> Floats:
    """Return the coefficients of a standardised count's powers in its latent normal.

    The n-th is scaled by the n-th power of the root of `ratio`, to the size at which it matters.
    The shape is (terms * powers, rows).
    """
    scores, values = _thresholds(table), standard_scores(table)
    steps = np.diff([values, values**2][:n_powers])
    current, previous = _density(scores), np.zeros_like(scores)
    terms = np.zeros((_n_terms(ratio ** (1 / n_powers)), n_powers, len(scores)))
    left = np.ones(len(scores))  # the share of the variance that later terms hold
    for n, term in enumerate(terms, 1):
        term[:] = np.einsum("prc,rc->pr", steps, current) / np.sqrt(n)
        left -= term[0] ** 2
        term *= ratio ** (n / 2)
        if n_powers == 1 and ratio**n * left.max(initial=0) < _TOLERANCE / 100:
            break
        previous, current = current, (scores * current - np.sqrt(n - 1) * previous) / np.sqrt(n)
    return terms.reshape(-1, len(scores))


def _density(scores: Floats) -> Floats:
    return np.exp(-0.5 * scores**2) / np.sqrt(2 * np.pi)


def _thresholds(table: MassTable) -> Floats:
    """Return the normal scores at which the count steps from one cell to the next."""
    mass = table[1]
    below, above = mass.cumsum(axis=1)[:, :-1], mass[:, ::-1].cumsum(axis=1)[:, -2::-1]
    return np.copysign(ndtri(np.maximum(np.minimum(below, above), 1e-300)), below - above)


def _sum_orthants(first: MassTable, second: MassTable, rho: Floats) -> Floats:
    """Return the correlation by Hoeffding's identity: E[x y] sums P(X > i, Y > j) over cells."""
    rows, columns = _thresholds(first), _thresholds(second)
    x, y = standard_scores(first), standard_scores(second)
    steps, total, rho = np.diff(y), np.zeros(len(rows)), np.repeat(rho, columns.shape[1])
    for scores, step in zip(rows.T, np.diff(x).T, strict=True):
        low = np.array([np.repeat(scores, columns.shape[1]), columns.ravel()])
        both = np.exp(rectangle(low, np.full_like(low, np.inf), rho, False).value)
        total += step * (both.reshape(columns.shape) * steps).sum(axis=1)
    return total - x[:, 0] * y[:, 0]


def _ordered_product(x: Floats, p: Floats, y: Floats, q: Floats) -> Floats:
    """Return E[x y] when one uniform draw picks the cell of both tables."""
    cuts = np.hstack([p.cumsum(axis=1)[:, :-1], q.cumsum(axis=1)[:, :-1]])
    order = np.argsort(cuts, axis=1, kind="stable")
    lengths = np.diff(np.take_along_axis(cuts, order, axis=1), prepend=0, append=1)
    in_first = np.pad((order < p.shape[1] - 1).cumsum(axis=1), [(0, 0), (1, 0)])
    in_second = np.arange(in_first.shape[1]) - in_first
    products = np.take_along_axis(x, in_first, axis=1) * np.take_along_axis(y, in_second, axis=1)
    return (lengths * products).sum(axis=1)
