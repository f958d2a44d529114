"""Standard errors, and a centre for intervals that holds on the boundary of the valid set."""

import numpy as np
from scipy.linalg import LinAlgError, block_diag, cho_factor, cho_solve

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.dependence import information_floor
from sgdyn.counts.estimate import Estimate
from sgdyn.counts.likelihood import Likelihood


def one_step(likelihood: Likelihood, fit: Estimate) -> tuple[Floats, Floats]:
    """Return the Newton step that ignores validity, and the covariance of the estimate plus it.

    That sum is asymptotically normal whether the truth is inside the valid set or on its boundary.
    Held parameters get zeros.
    """
    point, free = fit.solution.point, ~fit.held
    pairs = slice(len(fit.independent.x), None)
    information = -point.hessian
    gradient = point.gradient * fit.solution.binding
    if fit.solution.binding:
        # Much of a pair's information lies in rare cells. A sample that lacks them tends to reach
        # the bound, and its observed information would make the step overshoot.
        floor = information_floor(likelihood, fit.solution.x)
        information[pairs, pairs] += np.diag(np.maximum(floor - np.diag(information)[pairs], 0))
    covariance = _invert(information, free)
    if np.isnan(covariance).any():
        # The likelihood need not be concave across a boundary. The margins and the pairs are
        # orthogonal at independence, and each block is concave by itself.
        information = block_diag(-fit.independent.point.hessian, information[pairs, pairs])
        covariance = _invert(information, free)
    step = covariance @ gradient

    # A range narrower than the pair's standard error says more about the pair than the data do.
    # The margins use that, lest they follow a step far out of range.
    narrow = np.diag(covariance)[pairs] > fit.widths**2
    if narrow.any():
        places = pairs.start + np.flatnonzero(narrow)
        information[places, places] += fit.widths[narrow] ** -2 - 1 / covariance[places, places]
        informed = _invert(information, free)
        step[: pairs.start] = informed[: pairs.start] @ gradient
        informed[pairs, pairs] = covariance[pairs, pairs]
        covariance = informed
    return step, covariance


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
