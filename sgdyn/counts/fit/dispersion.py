"""Tests that some counts are Poisson, in whatever else the model does to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.families.poisson import Poisson
from sgdyn.counts.fit.clusters import Clusters
from sgdyn.counts.fit.comparisons import refit
from sgdyn.counts.fit.estimate import REFIT_ITERATIONS
from sgdyn.counts.fit.separate import fit_alone, with_leverage
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood

# A row's score has a variance of 1/2 if the count is Poisson. The test allows for ten times that.
_MOST_VARIANCE = 5.0


def poisson_loglike(
    likelihood: CountLikelihood, positions: Sequence[int], constrain: bool
) -> float:
    """Return the greatest log-likelihood with those counts Poisson; NaN if it is not found."""
    equations = list(likelihood.equations)
    for k in positions:
        equations[k] = replace(equations[k], family=Poisson, varying=False)
    solution = refit(replace(likelihood, equations=equations), constrain)
    return np.nan if solution is None else solution.point.loglike


def overdispersion_scores(
    likelihood: CountLikelihood, positions: Sequence[int], clusters: Clusters | None
) -> tuple[Floats, Floats]:
    """Return each count's score for overdispersion at its Poisson fit, and their covariance.

    Each count is fitted alone, so the test holds whatever the dependence between them. The
    covariance is empirical, so it needs only that the variance be the Poisson's.
    """
    parts = [_row_scores(likelihood.margin(k)) for k in positions]
    scores, leverage = (np.array(part) for part in zip(*parts, strict=True))
    weights, squares = likelihood.sample.weights, likelihood.sample.squared_weights
    if clusters is None:
        # Squared residuals share their fit, so their sum varies more than they show.
        restored = scores / np.sqrt(np.maximum(1 - leverage, 0.01))
        covariance, size = restored * squares @ restored.T, squares.sum()
    else:
        covariance, size = clusters.variance(scores), clusters.squared_sizes
    # A few huge counts would inflate the score's variance, and hide the plainest overdispersion.
    roots = np.sqrt(np.minimum(_MOST_VARIANCE * size / np.maximum(np.diag(covariance), 1e-300), 1))
    return scores @ weights, covariance * np.outer(roots, roots)


def _row_scores(margin: CountLikelihood) -> tuple[Floats, Floats]:
    """Return each row's score for overdispersion, and its leverage.

    For a plain count the score is ((y - m)^2 - y + h m) / 2m: that of the negative binomial with a
    constant ratio of variance to mean, with Dean and Lawless's (1989) allowance for the leverage h.
    Under dummies for firms its expectation is exactly zero. What the other parameters absorb of it
    is taken out.
    """
    null = fit_alone(margin.modified(family=Poisson, varying=False), REFIT_ITERATIONS)
    adjusted = with_leverage(null)
    wider = adjusted.modified(family=NegativeBinomial)
    place, alpha = wider.parameters.first("dispersion"), wider.parameters.predictor("dispersion")
    x, free = np.insert(null.solution.x, place, 0.0), np.insert(null.free, place, False)

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Floats]:
        _, gradient, hessian = chunk.weighted_terms(x)
        given = chunk.sample.regressors[0]
        law = adjusted.equation.family_law(given["first_fit"], np.zeros(1), given, False, False)
        means = law.mean().value
        # The test is of variance = (1 + a) m, and the family's alpha is a / m.
        gradient[alpha] /= means
        hessian[alpha] /= means
        hessian[:, alpha] /= means
        return gradient, chunk.assemble(gradient, hessian, np.array([len(means)]))[1][0]

    gradients, hessians = zip(*wider.map_chunks(on_chunk), strict=True)
    scores, hessian = wider.expand(np.hstack(gradients)), np.sum(hessians, axis=0)
    absorbed = np.linalg.lstsq(hessian[np.ix_(free, free)], hessian[free, place])[0]
    return scores[place] - absorbed @ scores[free], adjusted.sample.regressors[0]["leverage"]
