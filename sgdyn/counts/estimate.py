"""Constrained maximum likelihood: the margins one by one, and then everything together."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError, block_diag, cho_factor, cho_solve

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.dependence import probe_independence
from sgdyn.counts.likelihood import Likelihood, Point
from sgdyn.counts.margins import Separation, fit_margin
from sgdyn.counts.optimize import Newton, Solution

# A pair is held at zero if it can move by less than this many standard errors.
_LEAST_REACH = 1e-8
_LEAST_INFORMATION = 1e-200


@dataclass
class Estimate:
    """A fit, in the likelihood's own parameters.

    Attributes
    ----------
    solution : Solution
    independent : Solution
        The fit without dependence.
    held : ndarray of bool
        The parameters that stopped at a limit, or that the data cannot move.
    """

    solution: Solution
    independent: Solution
    held: Flags


def estimate(
    likelihood: Likelihood, constrain: bool, maxiter: int, start: Floats | None = None
) -> Estimate:
    """Maximise the likelihood, or raise `Separation`."""
    independent, limits = _fit_independent(likelihood, maxiter, start)
    solution = independent
    if likelihood.pairs:
        omega, pair_limits = _start_pairs(likelihood, independent.x, constrain)
        limits = np.hstack([limits, pair_limits])
        starts = [np.append(independent.x, omega * share) for share in (1.0, 0.0)]
        if start is not None and (limits[0] < limits[1]).all():
            starts.insert(0, np.clip(start, *limits))
        for point in map(likelihood.evaluate, starts):
            if point.is_finite:
                break
        solution = Newton(likelihood, limits, constrain).maximize(point, maxiter)
        solution.converged &= independent.converged
    return Estimate(solution, independent, (solution.x == limits).any(axis=0))


def _fit_independent(
    likelihood: Likelihood, maxiter: int, start: Floats | None
) -> tuple[Solution, Floats]:
    fits, limits = [], []
    for position, block in enumerate(likelihood.blocks[:-1]):
        try:
            fit, own_limits = fit_margin(
                likelihood.margin(position), maxiter, None if start is None else start[block]
            )
        except Separation as separation:
            separation.position = position
            raise
        fits.append(fit)
        limits.append(own_limits)
    point = Point(
        np.concatenate([fit.point.x for fit in fits]),
        sum(fit.point.loglike for fit in fits),
        np.concatenate([fit.point.gradient for fit in fits]),
        block_diag(*(fit.point.hessian for fit in fits)),
    )
    solution = Solution(
        np.concatenate([fit.x for fit in fits]),
        point,
        converged=all(fit.converged for fit in fits),
        iterations=max(fit.iterations for fit in fits),
        kkt_residual=sum(fit.kkt_residual for fit in fits),
        binding=False,
    )
    return solution, np.hstack(limits)


@np.errstate(all="ignore")
def _start_pairs(likelihood: Likelihood, margins: Floats, constrain: bool) -> tuple[Floats, Floats]:
    """Return a valid first step from independence for the pairs' parameters, and their limits."""
    scores, information, ranges = probe_independence(likelihood, margins)
    bounds = np.where(scores > 0, ranges[:, 1], ranges[:, 0])
    movable = (information > _LEAST_INFORMATION) & np.isfinite(information)
    if constrain:
        movable &= np.abs(bounds) * np.sqrt(information) > _LEAST_REACH
    shares = np.where(movable, np.minimum(scores / information / bounds, 1), 0)
    # The valid set is convex, so shares of the pairs' own ranges may add up to one.
    omega = np.where(shares > 0, bounds * shares / max(shares.sum() / 0.95, 1), 0)
    return omega, np.where(movable, [[-np.inf], [np.inf]], 0.0)


def one_step(likelihood: Likelihood, fit: Estimate) -> tuple[Floats, Floats]:
    """Return the Newton step that ignores validity, and the estimates' covariance.

    The estimate plus this step is asymptotically normal whether the truth is inside the valid
    set or on its boundary. Held parameters get zeros.
    """
    solution, free = fit.solution, ~fit.held
    within = np.ix_(free, free)
    covariance = np.zeros_like(solution.point.hessian)
    try:
        covariance[within] = _invert(-solution.point.hessian[within])
    except LinAlgError:
        # On a boundary the likelihood need not be concave across it.
        scores = likelihood.row_scores(solution.x)[free]
        try:
            covariance[within] = _invert(scores * likelihood.sample.weights @ scores.T)
        except LinAlgError:
            covariance[within] = np.nan
    return covariance @ solution.point.gradient * solution.binding, covariance


def _invert(information: Floats) -> Floats:
    factor = cho_factor(information, check_finite=False)
    return cho_solve(factor, np.eye(len(information)), check_finite=False)
