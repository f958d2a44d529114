"""Constrained maximum likelihood: the margins one by one, and then everything together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.bracket import pair_matrix
from sgdyn.counts.copula import LARGEST_CORRELATION, CopulaLikelihood
from sgdyn.counts.dependence import Probe, latent_products, probe_independence
from sgdyn.counts.likelihood import Likelihood, Point
from sgdyn.counts.margins import NoOptimum, fit_margin, is_plausible, margin_limits
from sgdyn.counts.optimize import Newton, Solution

# A pair is held at zero if its bound is nearer than this, in standard errors or as a correlation,
_LEAST_REACH = 1e-8
# or if its information has left the range in which it can be computed.
_INFORMATION_RANGE = (1e-200, 1e100)
_REFIT_ITERATIONS = 200
_PROFILE_TOLERANCE = 1e-3
_FLAT = 1e-5  # a loss of log-likelihood that does not tell a correlation from its cap


@dataclass
class Independent:
    """The margins fitted one by one.

    Attributes
    ----------
    solution : Solution
    limits : ndarray, shape (2, parameters)
        Equal for a parameter that is held.
    probe : Probe, optional
        For the kernel that is about to be fitted, if it is known already.
    """

    solution: Solution
    limits: Floats
    probe: Probe | None = None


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
    likelihood: Likelihood,
    constrain: bool,
    maxiter: int,
    start: Floats | None = None,
    independent: Independent | None = None,
) -> Estimate:
    """Maximise the likelihood, from the independent fit if it is known, or raise `NoOptimum`."""
    independent = independent or fit_independent(likelihood, maxiter, start)
    solution, limits = replace(independent.solution), independent.limits
    widths = np.full(len(likelihood.pairs), np.inf)
    if likelihood.pairs:
        if isinstance(likelihood, CopulaLikelihood):
            omega, pair_limits = _start_copula(likelihood, solution.x)
        else:
            probe = independent.probe or probe_independence(likelihood, solution.x)
            omega, pair_limits = _start_pairs(probe, likelihood.standardized, constrain)
            widths = np.where(constrain, probe.ranges[:, 1] - probe.ranges[:, 0], np.inf)
        limits = np.hstack([limits, pair_limits])
        starts = [np.append(solution.x, omega * share) for share in (1.0, 0.0)]
        points: Iterator[Point] = map(likelihood.evaluate, starts)
        if start is not None and (limits[0] < limits[1]).all():
            given = likelihood.evaluate(np.clip(start, *limits))
            points = iter([given]) if is_plausible(given, likelihood) else points
        for point in points:
            if point.is_finite:
                break
        else:
            raise ValueError(
                "A count has no variance left in some rows, so its correlation is undefined there. "
                "Use dependence='omega', or fewer regressors."
            )
        solution = Newton(likelihood, limits, constrain).maximize(point, maxiter)
        if isinstance(likelihood, CopulaLikelihood):
            solution = _hold_unbounded_pairs(likelihood, solution, limits)
        solution.converged &= independent.solution.converged
    return Estimate(solution, independent.solution, (solution.x == limits).any(axis=0), widths)


def null_loglike(likelihood: Likelihood, constrain: bool) -> float:
    """Return the greatest log-likelihood with intercepts alone, or NaN if none is found."""
    sample, ones = likelihood.sample, np.ones((1, len(likelihood.sample)))
    regressors = [
        {role: array if array.ndim == 1 else ones for role, array in own.items()}
        for own in sample.regressors
    ]
    null = replace(
        likelihood,
        sample=replace(sample, regressors=regressors).collapse()[0],
        specifications=[replace(own, varying=False) for own in likelihood.specifications],
    )
    try:
        solution = estimate(null, constrain, _REFIT_ITERATIONS).solution
    except NoOptimum:
        return np.nan
    if not solution.converged:
        return np.nan
    if null.is_pairwise:
        return float(null.sample.weights @ null.full_row_loglikes(solution.x))
    return solution.point.loglike


def refit_limits(likelihood: Likelihood, x: Floats, held: Flags) -> Floats:
    """Return the parameters' limits, with those that a fit held, or left at a limit, fixed."""
    limits = np.hstack(
        [
            *(margin_limits(likelihood.margin(k)) for k in range(len(likelihood.specifications))),
            np.repeat([[-np.inf], [np.inf]], len(likelihood.pairs), axis=1),
        ]
    )
    fixed = held | np.isclose(x, limits, rtol=1e-9, atol=0).any(axis=0)
    limits[:, fixed] = x[fixed]
    return limits


def polish_margins(likelihood: Likelihood, x: Floats, held: Flags) -> Floats:
    """Give the independent fit, which only had to start the joint one, its last digits."""
    x, limits = x.copy(), refit_limits(likelihood, x, held)
    for position, block in enumerate(likelihood.blocks[:-1]):
        margin = likelihood.margin(position)
        x[block] = Newton(margin, limits[:, block]).maximize(margin.evaluate(x[block]), 0).x
    return x


def profile(
    likelihood: Likelihood,
    x: Floats,
    top: float | None,
    held: Flags,
    place: int,
    values: Floats,
    constrain: bool,
) -> Floats:
    """Return the maximum with one parameter at each value, or NaN where none is found.

    Given `top`, the log-likelihood at the estimate `x`, each is found only roughly.
    """
    limits = refit_limits(likelihood, x, held)
    loglikes = np.full(len(values), np.nan)
    # Each fit starts from its neighbour on the side of the estimate.
    for side in (values >= x[place], values < x[place]):
        start = x.copy()
        for position in sorted(np.flatnonzero(side), key=lambda k: abs(values[k] - x[place])):
            start[place] = limits[:, place] = values[position]
            if (point := likelihood.evaluate(start)).is_finite:
                # The residual says what is left to gain, well enough where that is a small share.
                tolerance = top and _PROFILE_TOLERANCE * max(top - point.loglike, 0.1)
                newton = Newton(likelihood, limits, constrain)
                solution = newton.maximize(point, _REFIT_ITERATIONS, tolerance)
                if solution.converged:
                    start = solution.x
                    loglikes[position] = solution.point.loglike + solution.kkt_residual / 2
    return loglikes


def fit_independent(likelihood: Likelihood, maxiter: int, start: Floats | None) -> Independent:
    """Fit each count alone, or raise `NoOptimum`."""
    fits, limits = [], []
    for position, block in enumerate(likelihood.blocks[:-1]):
        margin, own = likelihood.margin(position), None if start is None else start[block]
        try:
            fit, own_limits = fit_margin(margin, maxiter, own, final=not likelihood.pairs)
        except NoOptimum as failure:
            failure.position = position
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
    return Independent(solution, np.hstack(limits))


@np.errstate(all="ignore")
def _start_pairs(probe: Probe, standardized: bool, constrain: bool) -> tuple[Floats, Floats]:
    """Return a valid first step from independence for the pairs' parameters, and their limits."""
    scores, information, ranges = probe.scores, probe.information, probe.ranges
    bounds = np.where(scores > 0, ranges[:, 1], ranges[:, 0])
    movable = (_INFORMATION_RANGE[0] < information) & (information < _INFORMATION_RANGE[1])
    if constrain:
        movable &= np.abs(bounds) * (1 if standardized else np.sqrt(information)) > _LEAST_REACH
    shares = np.where(movable, np.minimum(scores / information / bounds, 1), 0)
    # The valid set is convex, so shares of the pairs' own ranges may add up to one.
    omega = np.where(shares > 0, bounds * shares / max(shares.sum() / 0.95, 1), 0)
    return omega, np.where(movable, [[-np.inf], [np.inf]], 0.0)


def _start_copula(likelihood: Likelihood, x: Floats) -> tuple[Floats, Floats]:
    """Return the correlations of the expected normal scores, allowing for their coarseness."""
    products = latent_products(likelihood, x) / likelihood.sample.weights.sum()
    pairs = np.triu_indices(len(products), 1)
    sizes = np.sqrt(np.outer(np.diag(products), np.diag(products)))[pairs] + 1e-300
    omega = products[pairs] / sizes / np.clip(sizes, 0.3, 1)
    lowest = np.linalg.eigvalsh(pair_matrix(omega, len(products)))[0]
    omega /= max((1 - lowest) / 0.95, 1)
    return omega, np.repeat([[-np.inf], [np.inf]], len(omega), axis=1)


def _hold_unbounded_pairs(likelihood: Likelihood, solution: Solution, limits: Floats) -> Solution:
    """Hold each correlation that is as likely at its cap, as when two counts never occur together.

    Two counts move to the cap. More stay put, since their matrix must remain positive definite.
    """
    total = len(likelihood.specifications)
    for position, (j, k) in enumerate(likelihood.pairs, likelihood.blocks[-1].start):
        omega, blocks = solution.x[position], likelihood.blocks
        if (
            -solution.point.hessian[position, position] > 1
            and abs(omega) < LARGEST_CORRELATION - 1e-7
        ):
            continue
        pair = replace(
            likelihood,
            sample=likelihood.sample.select([j, k]),
            specifications=[likelihood.specifications[j], likelihood.specifications[k]],
        )
        here = np.concatenate([solution.x[blocks[j]], solution.x[blocks[k]], [omega]])
        capped = np.append(here[:-1], np.copysign(LARGEST_CORRELATION, omega))
        loss = pair.sample.weights @ (pair.row_loglikes(here) - pair.row_loglikes(capped))
        if loss < _FLAT:
            if total == 2:
                solution = replace(solution, x=capped, binding=False)
            limits[:, position] = solution.x[position]
    return solution
