"""Standard errors, and a centre for intervals that holds on the boundary of the valid set."""

import numpy as np
from scipy.linalg import LinAlgError, block_diag, cho_factor, cho_solve
from scipy.sparse import csr_array

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.dependence import information_floor
from sgdyn.counts.estimate import Estimate
from sgdyn.counts.likelihood import Likelihood

FEW_TOGETHER = 10


def score_variance(likelihood: Likelihood, x: Floats, clusters: csr_array | None) -> Floats:
    """Return the variance of the total score, from that of the rows or of clusters of them.

    `clusters` holds the weight that each cluster gives to each row.
    """

    def on_chunk(chunk: Likelihood) -> tuple[Floats, Floats]:
        scores = chunk.row_scores(x)
        return scores @ chunk.sample.weights, scores * chunk.sample.weights @ scores.T

    # The scores add up to zero only where no bound binds, so they are centred.
    weight = likelihood.sample.weights.sum()
    if clusters is None:
        totals, products = zip(*likelihood.map_chunks(on_chunk), strict=True)
        total = np.sum(totals, axis=0)
        return np.sum(products, axis=0) - np.outer(total, total) / weight
    sums = clusters @ likelihood.row_scores(x).T
    sums -= np.outer(clusters.sum(axis=1), sums.sum(axis=0) / weight)
    return sums.T @ sums


def one_step(
    likelihood: Likelihood, fit: Estimate, variance: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return what turns a score into a Newton step that ignores validity, and a covariance.

    That is the covariance of the estimate plus the step, a sum which is asymptotically normal
    inside the valid set and on its boundary. Held parameters get zeros. Given the `variance` of the
    score, the covariance is a sandwich.
    """
    point, free = fit.solution.point, ~fit.held
    pairs = slice(len(fit.independent.x), None)
    information = -point.hessian
    variance = None if variance is None else variance.copy()
    if fit.solution.binding and likelihood.kernel:
        # Much of a pair's information lies in rare cells. A sample that lacks them tends to reach
        # the bound, and its observed information would make the step overshoot.
        floor = information_floor(likelihood, fit.solution.x)
        for matrix in (information,) if variance is None else (information, variance):
            matrix[pairs, pairs] += np.diag(np.maximum(floor - np.diag(matrix)[pairs], 0))
    covariance = _invert(information, free)
    if np.isnan(covariance).any():
        # The likelihood need not be concave across a boundary. The margins and the pairs are
        # orthogonal at independence, and each block is concave by itself.
        among_pairs = information[pairs, pairs]
        if likelihood.kernel is None:
            # A copula's block is diagonal, and can be convex where the matrix is on its bound.
            among_pairs = np.abs(among_pairs)
        information = block_diag(-fit.independent.point.hessian, among_pairs)
        covariance = _invert(information, free)
    gain, plain = covariance.copy(), covariance
    if variance is not None:
        covariance = _sandwich(plain, variance)

    # A range narrower than the pair's standard error says more about the pair than the data do.
    # The margins use that, lest they follow a step far out of range.
    narrow = np.diag(plain)[pairs] > fit.widths**2
    if narrow.any():
        places = pairs.start + np.flatnonzero(narrow)
        added = fit.widths[narrow] ** -2 - 1 / plain[places, places]
        information[places, places] += added
        informed = _invert(information, free)
        gain[: pairs.start] = informed[: pairs.start]
        if variance is not None:
            variance[places, places] += added
            informed = _sandwich(informed, variance)
        informed[pairs, pairs] = covariance[pairs, pairs]
        covariance = informed
    # A copula's matrix has no likelihood beyond its bound, so there is no step to take.
    return gain if likelihood.kernel else np.zeros_like(gain), covariance


def sparse_pairs(likelihood: Likelihood) -> tuple[int, ...]:
    """Find the pairs of rare counts that occur together in too few rows for a normal error."""
    sample, weights = likelihood.sample, likelihood.sample.weights
    occurs = sample.counts > [[own.truncated] for own in likelihood.specifications]
    rare = occurs @ weights < weights.sum() / 2
    return tuple(
        place
        for place, (j, k) in enumerate(likelihood.pairs)
        if rare[j] and rare[k] and weights[occurs[j] & occurs[k]].sum() < FEW_TOGETHER
    )


def added_events(
    likelihood: Likelihood, fit: Estimate, sparse: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """Return what two more joint events would add to each parameter, and to its variance.

    A sparse pair's omega is linear in the number of such events, whose Wald interval is too short
    upwards. Agresti and Coull mend that of a rate in this way.
    """
    x, first = fit.solution.x, likelihood.blocks[-1].start
    each, moved = np.zeros(len(x)), [pair for pair in sparse if not fit.held[first + pair]]
    if likelihood.kernel and moved:
        # An event moves the estimate by the slope of its variance.
        here, there = (
            information_floor(likelihood, np.where(np.arange(len(x)) < first, x, omega))[moved]
            for omega in (0.0, 1e-6)
        )
        each[first:][moved] = (1 / there - 1 / here) / 1e-6
    return 2 * each, 2 * each**2


def _sandwich(bread: Floats, variance: Floats) -> Floats:
    """Multiply through a square root, so that rounding cannot make a variance negative."""
    sizes = np.sqrt(np.maximum(np.diag(variance), 1e-300))
    values, vectors = np.linalg.eigh(variance / sizes / sizes[:, None])
    half = bread * sizes @ vectors * np.sqrt(np.maximum(values, 0))
    return half @ half.T


def _invert(information: Floats, free: Flags) -> Floats:
    """Invert the block of the free parameters, or give NaN if it is not positive definite."""
    within = np.ix_(free, free)
    inverse = np.zeros_like(information)
    try:
        factor = cho_factor(information[within], check_finite=False)
        inverse[within] = cho_solve(factor, np.eye(free.sum()), check_finite=False)
    except LinAlgError:
        inverse[within] = np.nan
    return inverse
