"""Constrained maximum likelihood: the margins one by one, and then everything together."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.dependence import probe_independence
from sgdyn.counts.likelihood import Likelihood, Point
from sgdyn.counts.margins import Separation, fit_margin
from sgdyn.counts.optimize import Newton, Solution

# A pair is held at zero if its bound is nearer than this, in standard errors or as a correlation,
_LEAST_REACH = 1e-8
# or if its information has left the range in which it can be computed.
_INFORMATION_RANGE = (1e-200, 1e100)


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
    widths : ndarray
        The length of each pair's valid range at independence, or infinity if none is imposed.
    """

    solution: Solution
    independent: Solution
    held: Flags
    widths: Floats


def estimate(
    likelihood: Likelihood, constrain: bool, maxiter: int, start: Floats | None = None
) -> Estimate:
    """Maximise the likelihood, or raise `Separation`."""
    independent, limits = _fit_independent(likelihood, maxiter, start)
    solution = independent
    ranges: Floats = np.empty((0, 2))
    if likelihood.pairs:
        scores, information, ranges = probe_independence(likelihood, independent.x)
        omega, pair_limits = _start_pairs(
            scores, information, ranges, likelihood.standardized, constrain
        )
        limits = np.hstack([limits, pair_limits])
        starts = [np.append(independent.x, omega * share) for share in (1.0, 0.0)]
        if start is not None and (limits[0] < limits[1]).all():
            starts.insert(0, np.clip(start, *limits))
        for point in map(likelihood.evaluate, starts):
            if point.is_finite:
                break
        else:
            raise ValueError(
                "A count has no variance left in some rows, so its correlation is undefined there. "
                "Use dependence='omega', or fewer regressors."
            )
        solution = Newton(likelihood, limits, constrain).maximize(point, maxiter)
        solution.converged &= independent.converged
    widths = np.where(constrain, ranges[:, 1] - ranges[:, 0], np.inf)
    return Estimate(solution, independent, (solution.x == limits).any(axis=0), widths)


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
def _start_pairs(
    scores: Floats, information: Floats, ranges: Floats, standardized: bool, constrain: bool
) -> tuple[Floats, Floats]:
    """Return a valid first step from independence for the pairs' parameters, and their limits."""
    bounds = np.where(scores > 0, ranges[:, 1], ranges[:, 0])
    movable = (_INFORMATION_RANGE[0] < information) & (information < _INFORMATION_RANGE[1])
    if constrain:
        movable &= np.abs(bounds) * (1 if standardized else np.sqrt(information)) > _LEAST_REACH
    shares = np.where(movable, np.minimum(scores / information / bounds, 1), 0)
    # The valid set is convex, so shares of the pairs' own ranges may add up to one.
    omega = np.where(shares > 0, bounds * shares / max(shares.sum() / 0.95, 1), 0)
    return omega, np.where(movable, [[-np.inf], [np.inf]], 0.0)
