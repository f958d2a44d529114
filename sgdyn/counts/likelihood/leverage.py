"""Allowing for the degrees of freedom that a count's coefficients use up.

A row's leverage h is the share of its own residual that the fit absorbs. With a dummy for each firm
and three periods it is a third, so Poisson residuals have two thirds of the Poisson variance.
Maximum likelihood takes that for underdispersion, and overstates the dependence between counts.

Cox and Reid (1987) mend this by taking half the log determinant of the coefficients' information
from the likelihood. With the leverages and the means fixed at a first fit, that adds to each row

    h / 2 log(variance)         for a count's dispersion, and
    h / 2 log(1 - rho^2)        for a pair's dependence,

which in a normal regression is restricted maximum likelihood. Neither term involves a coefficient.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import pinvh

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families.equation import Coefficients, Equation, Regressors
from sgdyn.counts.likelihood.blocks import block_diag, definite_inverse
from sgdyn.counts.likelihood.restrictions import restricted_inverse
from sgdyn.counts.numerics.jets import Jet

# With fewer regressors than this no table of dummies is involved, and the fit stays the published
# maximum likelihood.
_FEWEST_REGRESSORS = 10
_NEARLY_SINGULAR = 1e-10  # a smaller share of the information may be rounding, and is left out


def has_many_regressors(n_regressors: int, n_rows: float) -> bool:
    """Tell whether a dispersion's bias, about p / n, passes a third of its error, sqrt(2 / n).

    A smaller bias costs a 95% interval under 1.5 points of its coverage.
    """
    return n_regressors >= _FEWEST_REGRESSORS and n_regressors**2 > n_rows / 4.5


def leverages(design: Floats, curvatures: Floats, inverse: Floats) -> Floats:
    """Return each row's leverage, from 0 to 1, given a design of shape (regressors, rows).

    `curvatures` is the information that one such row has about its predictor, and `inverse` comes
    from `inverse_information`.
    """
    return np.clip(curvatures * np.einsum("kn,kn->n", inverse @ design, design), 0, 1)


def inverse_information(hessian: Floats, free: Flags, restrictions: Floats | None = None) -> Floats:
    """Invert minus the Hessian of one predictor's coefficients, with zeros for the held ones."""

    def invert(matrix: Floats) -> Floats:
        if not np.isfinite(matrix).all():
            return np.zeros_like(matrix)
        inverse = definite_inverse(matrix, _NEARLY_SINGULAR)
        return pinvh(matrix, check_finite=False) if inverse is None else inverse

    return restricted_inverse(-hessian, free, restrictions, invert)


def predictor_inverses(
    hessian: Floats, free: Flags, blocks: Sequence[slice], restrictions: Floats | None
) -> list[Floats]:
    """Return each predictor's `inverse_information`, in which restrictions pool those they tie."""
    if restrictions is None:
        return [inverse_information(hessian[block, block], free[block]) for block in blocks]
    apart = block_diag(*(hessian[block, block] for block in blocks))
    pooled = inverse_information(apart, free, restrictions)
    return [pooled[block, block] for block in blocks]


def dispersion_term(
    equation: Equation, x: Coefficients, given: Regressors, derivatives: bool
) -> Jet:
    """Return each row's addition to the log-likelihood, as a jet in the dispersion's predictor.

    `given` holds the first fit's "leverage", and its predictor of the mean as "first_fit".
    """
    dispersion = equation.dispersion_predictor(x, given)
    law = equation.family_law(given["first_fit"], dispersion, given, derivatives, False)
    # Dividing by the mean, which is fixed, makes the term 0 for a Poisson count.
    ratio = (law.variance() * (1 / law.mean().value)).log().where(given["leverage"] > 0, 0.0)
    along = ratio.data[[0, 2, 6]] if derivatives else ratio.data
    return Jet(along * given["leverage"] / 2, int(derivatives))


def pair_term(first: Regressors, second: Regressors, omega: Jet, sarmanov: bool) -> Jet:
    """Return each row's addition to a pair's log-likelihood, as a jet in its predictor.

    Each count's "loading" takes omega to the correlation of the counts.
    """
    # If only one count has the dummies, its smaller residuals cancel out of the correlation.
    share = np.minimum(first["leverage"], second["leverage"])
    if sarmanov:
        # The bracket's information is the squared product of the residuals, which shrinks twice.
        share = share * (1 - share)
    rho = omega * (first["loading"] * second["loading"])
    return (-(rho * rho) + 1.0).log() * (share / 2)
