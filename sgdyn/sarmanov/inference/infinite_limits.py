"""What has no finite estimate, in the user's own names."""

from dataclasses import dataclass

import numpy as np

from sgdyn._base.checks import show
from sgdyn._base.types import Flags, Floats
from sgdyn._base.wording import list_names
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.fit.margins import NoOptimum
from sgdyn.counts.fit.separation import Separation, Unseen
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec

# A coefficient takes part in a flat direction if it moves some row by this share of the most that
# any does. Less is the rounding of that direction.
_INVOLVED = 1e-4


@dataclass(frozen=True)
class Limit:
    """One predictor of one count, which is held at an infinite limit in some rows."""

    position: int
    role: str
    n_low: int  # the rows in which the predictor is at minus infinity
    n_high: int  # and at plus infinity
    places: list[int]  # the parameters that have no finite estimate on that account


def describe_limits(spec: CountSpec, data: CountData, fit: Estimate) -> tuple[list[Limit], Floats]:
    """Return a fit's infinite limits, and a move of the parameters along all of them at once."""
    limits, drift = [], np.zeros(spec.parameters.size)
    for position, margin in enumerate(fit.separate.fits):
        (equation,), sample = margin.likelihood.equations, margin.likelihood.sample
        for found in margin.separations:
            part = margin.likelihood.parameters.of_count(0)[found.role]
            is_low = margin.solution.x[part] @ sample.regressors[0][found.role] < 0
            # Only log(mu) can run upwards, when a count takes two adjacent values.
            is_low |= found.role == "mean" and not equation.scaled
            n_low = int(sample.frequencies @ (found.rows & is_low))
            n_high = int(sample.frequencies @ (found.rows & ~is_low))
            directions, involved = _in_user_terms(spec, data, position, found)
            places = spec.parameters.counts[position].start + np.flatnonzero(involved)
            limits.append(Limit(position, found.role, n_low, n_high, places.tolist()))
            drift[places] += blend(directions[involved])
    if fit.unbounded is not None and len(fit.unbounded):
        pairs, design = spec.parameters.dependence, data.rows.design(spec.layout.dependence_design)
        directions = data.coordinates.natural_jacobian(fit.solution.x)[pairs] @ fit.unbounded.T
        sizes = np.tile(np.abs(design).max(axis=0), len(spec.pairs))
        reach = np.abs(directions).max(axis=1) * sizes
        drift[pairs] = np.where(reach > _INVOLVED * reach.max(), blend(directions), 0)
    return limits, drift


def blend(directions: Floats) -> Floats:
    """Average some columns in unequal shares, so that no two cancel in any coefficient."""
    shares = np.sqrt(np.arange(1, directions.shape[1] + 1) + 0.5)
    return directions @ shares / shares.sum()


def capped_intercepts(spec: CountSpec, data: CountData, fit: Estimate) -> list[int]:
    """Return the coefficients that only a truncated count's cap on alpha keeps finite.

    The law is then logarithmic, and the data measure only the product of alpha and the mean.
    """
    places = []
    for position, equation in enumerate(spec.equations):
        has_alpha = equation.family.mu_is_mean and equation.has_scalar_dispersion
        if not (equation.truncated and has_alpha):
            continue
        mean, alpha = spec.predictors(position)[:2]
        if fit.held[alpha.params].all() and fit.solution.x[alpha.params.start] > 1:
            design = data.rows.design(mean.design)
            constant = np.linalg.lstsq(design, np.ones(len(design)))[0]
            involved = np.abs(constant * design).max(axis=0) > _INVOLVED
            places += (mean.params.start + np.flatnonzero(involved)).tolist()
    return places


def explain(spec: CountSpec, data: CountData, failure: NoOptimum) -> str:
    """Say why a count cannot be fitted at all."""
    position, count = failure.position, show(spec.count_names[failure.position])
    if isinstance(failure, Separation):
        involved = _in_user_terms(spec, data, position, failure)[1]
        labels = spec.labels[spec.parameters.counts[position]]
        names = [show(labels[place]) for place in np.flatnonzero(involved)]
        if isinstance(failure, Unseen):
            return (
                f"{count} is never above 0 in the rows that {list_names(names)} single out, so its "
                "count above the hurdle cannot be estimated there. Put those regressors in the "
                "inflation formula too, or merge that category with another."
            )
        return (
            f"Separation: {count} is predicted perfectly, so the coefficients of "
            f"{list_names(names)} have no finite estimate. Leave out what predicts it."
        )
    if failure.role == "dispersion":
        return (
            f"No finite estimate exists: the dispersion of {count} goes to zero or infinity, in "
            "some rows or in all, and with parameterization='mu' the coefficients follow it. Use "
            "parameterization='mean', or simplify this count's dispersion formula."
        )
    return f"The likelihood of {count} cannot be computed. Check its offset and its units."


def _in_user_terms(
    spec: CountSpec, data: CountData, position: int, found: Separation
) -> tuple[Floats, Flags]:
    """Return flat directions in a count's own parameters, and which of those take part."""
    directions, reach = np.zeros_like(found.directions), np.zeros(len(found.directions))
    first = spec.parameters.counts[position].start
    for block in spec.predictors(position):
        part = slice(block.params.start - first, block.params.stop - first)
        if block.design is not None:
            directions[part] = data.bases[position][block.role] @ found.directions[part]
            sizes = np.abs(data.rows.designs[block.design]).max(axis=0)
            reach[part] = np.abs(directions[part]).max(axis=1) * sizes
    return directions, reach > _INVOLVED * min(reach.max(), 1)
