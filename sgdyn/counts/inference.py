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
    if not fit.solution.binding:
        return np.zeros(len(free)), _invert(information, free)

    # Much of a pair's information lies in rare cells. A sample that lacks them tends to reach the
    # bound, and its observed information would make the step overshoot.
    own = np.diag(information)[pairs]
    floor = information_floor(likelihood, fit.solution.x)
    information[pairs, pairs] += np.diag(np.maximum(floor - own, 0))
    covariance = _invert(information, free)
    if np.isnan(covariance).any():
        # The likelihood need not be concave across a boundary. The margins and the pairs are
        # orthogonal at independence, and each block is concave by itself.
        information = block_diag(-fit.independent.point.hessian, information[pairs, pairs])
        covariance = _invert(information, free)
    step = covariance @ point.gradient

    # A range narrower than the pair's standard error tells more about the pair than the data do.
    # The margins use that, lest they follow a step far out of range; it fades as the rows grow.
    precision = np.zeros(len(free))
    precision[pairs] = np.maximum(fit.widths, 1e-100) ** -2
    informed = _invert(information + np.diag(precision), free)
    step[: pairs.start] = informed[: pairs.start] @ point.gradient
    informed[pairs, pairs] = covariance[pairs, pairs]
    return step, informed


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
