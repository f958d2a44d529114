"""The covariance of estimates when the rows of a cluster may depend on each other in any way."""

from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.special import ndtri

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.parameters import directions
from sgdyn.hmm.mle import information, time_profile
from sgdyn.hmm.mle.clusters import FEWEST_FIRMS, ClusterSupport, Shares
from sgdyn.hmm.mle.covariance import Covariance, fewer_rows, from_saved, per_error
from sgdyn.hmm.mle.curvature import (
    Curvature,
    Information,
    invert_information,
    invert_matrix,
    of_all_values,
)

# A cluster that holds nearly all of a basis has a score near 0, which rounding would decide.
_LARGEST_SHARE = 0.9
# Information under this part of the posterior's precision is the prior's doing, not sampling noise.
_LEAST_INFORMATION = 0.5
# Values are standardised, so the data say nothing about one with a variance this large.
_FLAT_VARIANCE = 100
# A design effect under this comes from a lone cluster, and says nothing about like values.
_NO_EFFECT = 1e-3
# The log of a clustered variance varies by this over its degrees of freedom: 2 if the clusters'
# pulls are normal, and twice that in simulated panels of persistent firms.
_NOISE = 4


def clustered(
    likelihood: PanelLikelihood, values: Floats, curvature: Curvature, shares: Shares
) -> Covariance:
    """Return the free values' covariance, from how far each cluster pulls the estimates.

    A cluster's pull is one Newton step on its score. Dividing it by one less the cluster's share
    gives about the change from leaving the cluster out, so this is close to the jackknife, which
    keeps its level with few clusters.
    """
    free, moving, inverse = curvature
    scoring = time_profile if time_profile.has_many_effects(likelihood) else information
    factor = np.sqrt(1 - 1 / max(len(shares.clusters.starts), 2))

    def pulls(clusters: Integers, scores: Floats) -> Floats:
        leverage = np.minimum(shares.leverage(clusters, free), _LARGEST_SHARE)
        return inverse.times(scores @ moving) * (factor / (1 - leverage))

    parts = scoring.cluster_scores(likelihood, values, shares.clusters.of_step)
    with single_threaded_blas(), thread_map(likelihood.n_jobs, len(parts)) as mapper:
        roots = mapper(lambda part: fewer_rows(starmap(pulls, part)), parts)
        root = fewer_rows([*roots, _pulls_of_penalty(likelihood, curvature)])
    effects = (root**2).sum(axis=0) * per_error(inverse) ** 2
    least = _least_design_effects(likelihood, values, curvature, effects, shares.support)
    return inverse.scaled(np.sqrt((least - effects).clip(0))).plus(root)


def _least_design_effects(
    likelihood: PanelLikelihood,
    values: Floats,
    curvature: Curvature,
    effects: Floats,
    support: ClusterSupport,
) -> Floats:
    """Return floors for the *design effects*, the clustered variances over the model's.

    Few clusters may agree by chance, and their error is then too small just when it matters.
    """
    free, emission = curvature.free, likelihood.emission
    # One cluster always agrees with itself, a slope may rest on a few moves, and where the
    # likelihood is flat there is no score at all. Those keep at least the model's variance.
    unsure = (support.effective[free] < FEWEST_FIRMS) | np.isin(free, likelihood.slope_places)
    least = 1.0 * (unsure | (curvature.inverse.variances > _FLAT_VARIANCE))

    # Like values, such as all the means, persist alike. A low effect is raised towards their
    # average, as far as chance explains their differences (James and Stein's weight).
    names = emission.names(range(emission.k_groups), range(emission.n_variables))
    labels = np.unique([name.partition("[")[0] for name in names], return_inverse=True)[1]
    kinds = 2 * labels + _logged(emission, values)
    of_emission = np.flatnonzero(free < emission.size)
    for kind in np.unique(kinds[free[of_emission]]):
        alike = of_emission[
            (kinds[free[of_emission]] == kind) & (effects[of_emission] > _NO_EFFECT)
        ]
        if len(alike) > 1 and (average := effects[alike].mean()) > 1:
            chance = np.mean(_NOISE / support.df[free[alike]])
            weight = chance / max(np.log(effects[alike]).var(ddof=1), chance)
            # Where rows are independent there is nothing to guard against.
            weight *= 1 - average**-2
            raised = effects[alike] + weight * (average - effects[alike])
            least[alike] = np.maximum(least[alike], raised)
    return least


def _logged(emission: Emission, values: Floats) -> Flags:
    """Flag the emission's values whose intervals are built on their logarithms: the variances."""
    of_emission = slice(emission.size)
    return np.isclose(
        np.exp(emission.unbounded(values)[of_emission].clip(max=200)), values[of_emission], atol=0
    )


def skew_factors(emission: Emission, values: Floats, added: Floats, alpha: float) -> Floats:
    """Return what multiplies each upper limit, given the variance that clustering has `added`.

    A variance that rests on few independent firms is usually underestimated, and its error with
    it, so that a symmetric interval misses from below. The factor is the next term in the
    expansion of the limit, z^2 s^2 for a relative error s. Other values get 1.
    """
    places, factors = np.flatnonzero(_logged(emission, values)), np.ones(len(values))
    factors[places] += ndtri(alpha / 2) ** 2 * added[places].clip(0) / values[places] ** 2
    return factors


def unadjusted(likelihood: PanelLikelihood, values: Floats, trials: Floats) -> Covariance:
    """Return all values' covariance by the plain sandwich, which results of format 1 have."""
    free, moving, inverse = curvature = invert_information(likelihood, values, trials)
    pulls = inverse.times(information.firm_scores(likelihood, values) @ moving)
    pulls *= np.sqrt(len(pulls) / (len(pulls) - 1))
    root = fewer_rows([pulls, _pulls_of_penalty(likelihood, curvature)])
    sandwich = inverse.scaled(np.zeros(len(free))).plus(root)
    return of_all_values(likelihood, values, trials, moving, sandwich)


def _pulls_of_penalty(likelihood: PanelLikelihood, curvature: Curvature) -> Floats:
    """Return a row for each slope, whose penalty has a part in the covariance but no score."""
    rule, slopes = likelihood.rule, curvature.moving[likelihood.slope_places].toarray()
    return curvature.inverse.times(np.sqrt(rule.ridge * rule.penalty_weights)[:, None] * slopes)


class Widening(NamedTuple):
    """What clustering multiplies each value's posterior spread by, and its correlations."""

    factors: Floats
    correlations: Covariance

    def to_saved(self) -> tuple[Floats, Any]:
        """Return plain data for `from_saved`."""
        return self.factors, self.correlations.to_saved()

    @classmethod
    def from_saved(cls, saved: tuple[Floats, Any]) -> Self:
        """Undo `to_saved`."""
        return cls(saved[0], from_saved(saved[1]))


def posterior_widening(likelihood: PanelLikelihood, draws: Floats, shares: Shares) -> Widening:
    """Widen a posterior for dependence within the clusters.

    The posterior's variance gains what clustering adds to the variance of the likelihood's
    estimate. What the prior and rival modes add is thus kept, but not multiplied.
    """
    emission, rule, centre = likelihood.emission, likelihood.rule, draws.mean(axis=0)
    along = directions(emission, rule, rule.table(centre).argmax(axis=1))
    curvature = Information(likelihood, centre).curvature(*along, partial(_inverse_within, draws))
    robust = clustered(likelihood, centre, curvature, shares).mapped(curvature.moving)
    plain = curvature.inverse.mapped(curvature.moving).variances
    gain = (robust.variances - plain) / np.maximum(np.maximum(draws.var(axis=0), plain), 1e-300)
    return Widening(np.sqrt((1 + gain).clip(0)), robust.scaled(per_error(robust)))


def _inverse_within(draws: Floats, precision: Floats, free: Integers) -> Floats:
    """Invert the information, but let the posterior's spread bound it where it is flat.

    The posterior mean is no maximum, so the likelihood need not curve down there.
    """
    # Few draws understate the spread in some directions, and miss others altogether.
    added = draws[:, free].var(axis=0, ddof=1) * len(free) / len(draws) + 1e-30
    # If even that part of the spread bounds no direction, the slow search for axes is needless.
    with suppress(linalg.LinAlgError):
        linalg.cholesky(precision - np.diag(_LEAST_INFORMATION / added), check_finite=False)
        return invert_matrix(precision)
    spread = np.cov(draws[:, free], rowvar=False) + np.diag(added)
    # These are the axes of `spread @ precision`, scaled so that `axes @ axes.T` is the spread.
    sizes, axes = linalg.eigh(precision, spread, type=3, check_finite=False)
    half = axes / np.sqrt(np.where(sizes > _LEAST_INFORMATION, sizes, 1))
    return half @ half.T
