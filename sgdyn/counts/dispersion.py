"""Tests that some counts are Poisson, in whatever else the model does to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from sgdyn._base.types import Floats
from sgdyn.counts.estimate import estimate
from sgdyn.counts.families import Poisson
from sgdyn.counts.likelihood import Likelihood
from sgdyn.counts.margins import fit_margin

_ITERATIONS = 200


def poisson_loglike(likelihood: Likelihood, positions: Sequence[int], constrain: bool) -> float:
    """Return the greatest log-likelihood with those counts Poisson; NaN if it is not found."""
    solution = estimate(_with_poisson(likelihood, positions), constrain, _ITERATIONS).solution
    return solution.point.loglike if solution.converged else np.nan


def dispersion_score_statistic(
    likelihood: Likelihood, positions: Sequence[int], clusters: csr_array | None
) -> float:
    """Return the score statistic for one dispersion a count, with an empirical variance.

    Each count is fitted alone, so it holds whatever the dependence between them.
    """
    scores = np.array([_efficient_scores(likelihood.margin(k)) for k in positions])
    weights = likelihood.sample.weights
    if clusters is None:
        variance = scores * weights @ scores.T
    else:
        sums = clusters @ scores.T
        variance = sums.T @ sums
    total = scores @ weights
    return float(total @ np.linalg.lstsq(variance, total)[0])


def _with_poisson(likelihood: Likelihood, positions: Sequence[int]) -> Likelihood:
    specifications = [
        replace(own, family=Poisson, varying=False) if position in positions else own
        for position, own in enumerate(likelihood.specifications)
    ]
    return replace(likelihood, specifications=specifications)


def _efficient_scores(margin: Likelihood) -> Floats:
    """Return each row's score for the dispersion, less what the other parameters absorb."""
    (own,), place = margin.specifications, len(margin.sample.regressors[0]["mean"])
    null, limits = fit_margin(_with_poisson(margin, [0]), _ITERATIONS)
    wider = replace(margin, specifications=[replace(own, varying=False)])
    x = np.insert(null.x, place, own.family.poisson_dispersion)
    free = np.insert(limits[0] < limits[1], place, False)
    hessian, scores = wider.evaluate(x).hessian, wider.row_scores(x)
    absorbed = np.linalg.lstsq(hessian[np.ix_(free, free)], hessian[free, place])[0]
    return scores[place] - absorbed @ scores[free]
