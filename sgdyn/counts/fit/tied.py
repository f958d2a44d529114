"""The first step of a constrained fit: the counts without dependence, under linear restrictions.

Counts that share a coefficient cannot be fitted alone, so the sum of their own log-likelihoods is
maximised. As in any two-step fit, a wrong dependence then cannot bias a coefficient.

1. Move the counts' own fits to the nearest point that meets the restrictions.
2. Take Newton steps that keep them.
3. Restrict what still runs off to infinity, and allow for many regressors.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import orth

from sgdyn._base.types import Floats
from sgdyn.counts.fit.margins import is_plausible, margin_limits
from sgdyn.counts.fit.separate import Separate, with_leverage
from sgdyn.counts.fit.separation import MarginFit, find_separation
from sgdyn.counts.fit.sqp import Newton, Solution
from sgdyn.counts.likelihood.blocks import block_diag
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.leverage import predictor_inverses
from sgdyn.counts.likelihood.restrictions import open_directions, with_rows
from sgdyn.counts.numerics.quadratic import constrained_step, inverse_root

_MISS = 1e-6  # a restriction of unit length that is missed by more than this is not met
_RIDGE = 1e-8  # of information for each row, so that a flat direction has a nearest point too
# Restrictions far from the data are approached by halves, with a few Newton steps after each.
_MOST_STAGES, _STAGE_ITERATIONS = 30, 10


class Infeasible(Exception):
    """No valid model that gives the data a probability meets the restrictions."""


def nearest_allowed(
    x: Floats, metric: Floats, restrictions: Floats, levels: Floats, limits: Floats
) -> Floats:
    """Return the nearest point within `limits` at which the restrictions have their `levels`."""
    free = limits[0] < limits[1]
    move = np.zeros(len(x))
    move[free] = np.linalg.lstsq(restrictions[:, free], levels - restrictions @ x)[0]
    basis = open_directions(free, restrictions)
    root = basis @ inverse_root(basis.T @ metric @ basis, np.empty((0, basis.shape[1])))
    sides, places = np.nonzero(np.isfinite(limits) & basis.any(axis=1))
    inwards = 1 - 2 * sides
    room = (x + move - limits)[sides, places] * inwards
    with np.errstate(all="ignore"):
        move += constrained_step(
            root, -metric @ move, room, np.eye(len(x))[places] * inwards[:, None]
        )[0]
    return require_met(np.clip(x + move, *limits), restrictions, levels)


def require_met(x: Floats, restrictions: Floats, levels: Floats) -> Floats:
    """Return parameters, unless they miss the restrictions."""
    if not (np.abs(restrictions @ x - levels) < _MISS * (1 + np.abs(levels))).all():
        raise Infeasible
    return x


def fit_tied(
    likelihood: CountLikelihood, separate: Separate, levels: Floats, maxiter: int
) -> tuple[Separate, Floats]:
    """Refit the counts that the likelihood's restrictions involve, given their `separate` fits.

    Also return further restrictions, which hold any infinite coefficients where they stopped.
    """
    parameters, matrix = likelihood.parameters, likelihood.restrictions
    assert matrix is not None
    on_margins = ~matrix[:, parameters.dependence].any(axis=1)
    tied = [k for k, block in enumerate(parameters.counts) if matrix[on_margins, block].any()]
    if not tied:
        return separate, matrix[:0]
    columns = np.r_[tuple(parameters.counts[k] for k in tied)]
    together = CountLikelihood(
        replace(likelihood.sample.select(tied), dependence=None),
        [likelihood.equations[k] for k in tied],
        n_jobs=likelihood.n_jobs,
        restrictions=matrix[on_margins][:, columns],
    )
    before = [separate.fits[k] for k in tied]
    limits = np.hstack([_limits(together, k, fit) for k, fit in enumerate(before)])
    start = np.concatenate([fit.rotation @ fit.solution.x for fit in before])
    solution = _maximize(together, start, levels[on_margins], limits, maxiter)
    fits = _apart(together, solution, limits)
    endless = _endless_moves(together, fits)
    together = replace(together, restrictions=with_rows(together.restrictions, endless))
    has_many = ["leverage" in fit.likelihood.sample.regressors[0] for fit in before]
    if any(has_many) and (adjusted := _adjusted(together, fits, has_many, solution, maxiter)):
        parts = zip(adjusted, fits, strict=True)
        fits = [replace(fit, separations=plain.separations) for fit, plain in parts]

    refitted = dict(zip(tied, fits, strict=True))
    held = np.zeros((len(endless), parameters.size))
    held[:, columns] = endless
    every_fit = [refitted.get(k, fit) for k, fit in enumerate(separate.fits)]
    return replace(separate, fits=every_fit), held


def _limits(together: CountLikelihood, position: int, alone: MarginFit) -> Floats:
    """Return a count's limits. What its own fit stopped at a cap stays there, unless restricted."""
    assert together.restrictions is not None
    limits, first = margin_limits(alone.likelihood), together.parameters.counts[position].start
    separated = {found.role for found in alone.separations}
    for role, block in together.parameters.of_count(position).items():
        if role not in separated and not together.restrictions[:, block].any():
            within = slice(block.start - first, block.stop - first)
            limits[:, within] = alone.limits[:, within]
    return limits


def _maximize(
    together: CountLikelihood, start: Floats, levels: Floats, limits: Floats, maxiter: int
) -> Solution:
    matrix, point, share = together.restrictions, together.evaluate(start), 1.0
    assert matrix is not None
    for _ in range(_MOST_STAGES):
        # The Hessian's sizes serve as a metric even where it is not concave.
        values, axes = np.linalg.eigh(point.hessian)
        metric = axes * (np.abs(values) + _RIDGE * together.sample.weights.sum()) @ axes.T
        target = nearest_allowed(point.x, metric, matrix, levels, limits)
        trial = together.evaluate(target if share == 1 else point.x + share * (target - point.x))
        if not is_plausible(trial, together):
            share /= 2
        elif share == 1:
            return Newton(together, limits).maximize(trial, maxiter)
        else:
            point, share = Newton(together, limits).maximize(trial, _STAGE_ITERATIONS).point, 1.0
    raise Infeasible


def _apart(together: CountLikelihood, solution: Solution, limits: Floats) -> list[MarginFit]:
    """Split a fit of several counts into one for each."""
    # Of equal dispersions that reach their limit together, rounding leaves all but one beside it.
    x = solution.x
    for limit in limits:
        x = np.where(np.isclose(x, limit, rtol=1e-12, atol=1e-14), limit, x)
    fits = []
    for position, block in enumerate(together.parameters.counts):
        margin = together.margin(position)
        part = replace(solution, x=x[block], point=margin.evaluate(x[block]))
        fits.append(MarginFit(margin, part, limits[:, block], np.eye(len(part.x))))
    return fits


def _endless_moves(together: CountLikelihood, fits: list[MarginFit]) -> Floats:
    """Note each count's separations, and return the moves along them that are not restricted."""
    directions = []
    for fit in fits:
        equation = fit.likelihood.equation
        for role in equation.roles:
            if role != "dispersion" or equation.varying:
                found = find_separation(fit.likelihood, fit.solution.point, fit.limits, role)
                fit.separations += [found] if found else []
        none = np.empty((len(fit.solution.x), 0))
        directions.append(np.hstack([none, *(found.directions for found in fit.separations)]))
    flat = block_diag(*directions)
    if not flat.size:
        return flat.T
    flat = orth(flat)
    sizes, axes = np.linalg.eigh((changes := together.restrictions @ flat).T @ changes)
    return (flat @ axes[:, sizes < _MISS**2]).T


def _adjusted(
    together: CountLikelihood,
    fits: list[MarginFit],
    has_many: list[bool],
    solution: Solution,
    maxiter: int,
) -> list[MarginFit] | None:
    """Refit with the leverages of the counts that have many regressors, or None if that fails.

    A coefficient that two counts share uses up half a row of each.
    """
    parameters, limits = together.parameters, np.hstack([fit.limits for fit in fits])
    blocks, free = [block.params for block in parameters.blocks], limits[0] < limits[1]
    inverses = predictor_inverses(solution.point.hessian, free, blocks, together.restrictions)
    margins = [
        with_leverage(fit, inverses[parameters.predictor("mean", k)]) if many else fit.likelihood
        for k, (fit, many) in enumerate(zip(fits, has_many, strict=True))
    ]
    regressors = [margin.sample.regressors[0] for margin in margins]
    together = replace(together, sample=replace(together.sample, regressors=regressors))
    refit = Newton(together, limits).maximize(together.evaluate(solution.x), maxiter)
    refit.iterations += solution.iterations
    return _apart(together, refit, limits) if refit.converged else None
