"""Further fits to compare an estimate with: simpler models, and the profile of a dependence."""

from dataclasses import replace

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.fit.estimate import REFIT_ITERATIONS, Estimate, estimate
from sgdyn.counts.fit.margins import NoOptimum
from sgdyn.counts.fit.separate import fit_separately
from sgdyn.counts.fit.sqp import VIOLATION_TOLERANCE, Newton, Solution
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.restrictions import restrictions_within
from sgdyn.counts.likelihood.second_step import freeze_margins

_PROFILE_TOLERANCE = 1e-3  # a share of the profile's depth that no plot can show


def refit(likelihood: CountLikelihood, constrain: bool) -> Solution | None:
    """Fit a simpler model from nothing, for a comparison. Return None if that fails."""
    try:
        separate = fit_separately(likelihood, REFIT_ITERATIONS)
    except NoOptimum:
        return None
    solution = estimate(likelihood, separate, constrain, REFIT_ITERATIONS).solution
    return solution if solution.converged else None


def null_loglike(likelihood: CountLikelihood, constrain: bool) -> float:
    """Return the greatest log-likelihood with intercepts alone, or NaN if none is found."""
    sample, ones = likelihood.sample, np.ones((1, len(likelihood.sample)))
    regressors = [
        {role: array if array.ndim == 1 else ones for role, array in given.items()}
        for given in sample.regressors
    ]
    merged, _ = replace(sample, regressors=regressors, sampling=None, dependence=None).collapse()
    null = replace(likelihood, sample=merged).modified(varying=False)
    if (solution := refit(null, constrain)) is None:
        return np.nan
    if null.is_pairwise:
        return float(null.sample.weights @ null.full_row_loglikes(solution.x))
    return solution.point.loglike


def profile(fit: Estimate, pair: int, values: Floats, constrain: bool, rough: bool) -> Floats:
    """Return the maximum with one pair's parameter at each value, or NaN where none is found.

    After two steps only the other pairs move.
    """
    likelihood, x, limits = fit.likelihood, fit.solution.x, fit.limits.copy()
    pairs, level = likelihood.parameters.dependence, 0.0
    if likelihood.two_step:
        likelihood, x, limits = freeze_margins(likelihood, x), x[pairs], limits[:, pairs]
        level = fit.independent.point.loglike
    place, top = likelihood.parameters.first("dependence", pair), fit.solution.point.loglike - level
    loglikes = np.full(len(values), np.nan)
    if restrictions_within(likelihood.restrictions, slice(place, place + 1)) is not None:
        raise ValueError("This pair's dependence is constrained, so it has no profile of its own.")
    # Each fit starts from its neighbour on the side of the estimate.
    for side in (values >= x[place], values < x[place]):
        start = x.copy()
        for position in sorted(np.flatnonzero(side), key=lambda k: abs(values[k] - x[place])):
            start[place] = limits[:, place] = values[position]
            point = likelihood.evaluate(start)
            if (limits[0] == limits[1]).all():
                is_valid = not constrain or point.violation < VIOLATION_TOLERANCE
                loglikes[position] = point.loglike if is_valid else np.nan
            elif point.is_finite:
                # The residual says what is left to gain, well enough where that is a small share.
                tolerance = _PROFILE_TOLERANCE * max(top - point.loglike, 0.1) if rough else None
                newton = Newton(likelihood, limits, constrain)
                solution = newton.maximize(point, REFIT_ITERATIONS, tolerance)
                if solution.converged:
                    start = solution.x
                    loglikes[position] = solution.point.loglike + solution.kkt_residual / 2
    return level + loglikes
