"""Maximising one count's likelihood: its starting values, and the caps on its dispersion.

1. Start from the user's values, a fit to a share of the rows, or a rough Poisson regression.
2. Take Newton steps to a rough optimum, and then to full accuracy.
3. After each, if the dispersion seems to head for 0 or infinity, refit with it held at its cap.
   Keep that fit if it is no worse.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families.equation import Equation, log_shift
from sgdyn.counts.families.poisson import Poisson
from sgdyn.counts.families.wrappers import Inflated
from sgdyn.counts.fit.sqp import Newton, Solution
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, Point
from sgdyn.counts.numerics.quadratic import inverse_root

# A large sample starts from the fit to this share of its rows, or to the least number. Newton's
# early steps are then cheap, and few are left for all the rows.
_PILOT_SHARE, _LEAST_PILOT_ROWS = 1 / 16, 8192
_START_ITERATIONS = 50  # for fits that only supply a start, and so need not converge
_ROUGH_TOLERANCE, _ROUGH_ITERATIONS = 1e-3, 20  # enough to see where the dispersion is heading
_TWO_POINT_EXCESS = 0.1  # about twice the expected number of rows that take a third value
_NEARLY_LOGARITHMIC = 20.0  # an alpha at which little is left to gain on the way to infinity
_LEAST_START_DISPERSION = 0.01  # for a dispersion formula, after a fit at the lower limit
_WILD_LOSS = 100.0  # of log-likelihood for each event counted; a sane start loses a few units
_WILD_LOG_DISPERSION = 4.0  # a factor of 55; an unfinished fit beyond it is taken to be diverging


@dataclass(kw_only=True)
class NoOptimum(Exception):
    """The likelihood keeps rising as some parameters of one count go to infinity."""

    role: str  # the predictor to which they belong
    position: int = 0  # which count it is


def fit_margin(
    likelihood: CountLikelihood, maxiter: int, start: Floats | None = None, final: bool = True
) -> tuple[Solution, Floats]:
    """Fit one count without extra zeros. Also return its parameters' limits, equal if held.

    `start` may hold the mean's coefficients alone. Unless the fit is `final`, its Hessian may be
    that of the step before the last. What runs off to infinity is left to `separation`.
    """
    if likelihood.equation.varying:
        return _fit_varying(likelihood, maxiter, start)
    limits = margin_limits(likelihood)
    point = _first_point(likelihood, limits, start)
    iterations = 0
    # The way to an infinite dispersion is slow, so look for it before converging as well as after.
    stages = [(_ROUGH_TOLERANCE, _ROUGH_ITERATIONS), (None, maxiter)]
    may_stop_early = likelihood.equation.scaled or likelihood.equation.truncated or not final
    for tolerance, most in stages if may_stop_early else stages[1:]:
        allowed = min(most, maxiter - iterations)
        solution = Newton(likelihood, limits).maximize(point, allowed, tolerance)
        point, iterations = solution.point, iterations + solution.iterations
        if capped := fit_at_cap(likelihood, limits, point, maxiter):
            solution, limits = capped
            break
        if not final and solution.is_final:
            solution = solution.stepped()
            break
    solution.iterations = iterations
    return checked(likelihood, solution), limits


def margin_limits(likelihood: CountLikelihood) -> Floats:
    """Return the lower and upper limits of one count's parameters."""
    limits = np.empty((2, likelihood.parameters.size))
    limits[0], limits[1] = -np.inf, np.inf
    if likelihood.equation.has_scalar_dispersion:
        limits[:, likelihood.parameters.first("dispersion")] = dispersion_limits(likelihood)
    return limits


def dispersion_limits(likelihood: CountLikelihood) -> tuple[float, float]:
    """Return the range within which one count's dispersion is estimated."""
    return likelihood.equation.dispersion_limits(max(likelihood.sample.counts.max(), 1))


def _fit_varying(
    likelihood: CountLikelihood, maxiter: int, start: Floats | None
) -> tuple[Solution, Floats]:
    """Fit a dispersion formula, from the fit with one dispersion."""
    simpler = likelihood.modified(varying=False)
    x = fit_margin(simpler, _START_ITERATIONS)[0].x
    low, high = dispersion_limits(likelihood)
    if simpler.equation.scaled and not low < x[simpler.parameters.first("dispersion")] < high:
        raise NoOptimum(role="dispersion")
    limits = margin_limits(likelihood)
    solution = maximize_from(likelihood, limits, [start, widen(likelihood, x)], maxiter)
    return checked(likelihood, solution), limits


def widen(likelihood: CountLikelihood, x: Floats) -> Floats:
    """Turn parameters with one dispersion into those of a dispersion formula, if there is one."""
    equation, (regressors,) = likelihood.equation, likelihood.sample.regressors
    if not equation.varying:
        return x
    place = likelihood.parameters.first("dispersion")
    coefficients = x[:place] / x[place] if replace(equation, varying=False).scaled else x[:place]
    # On the log scale the likelihood is flat at the lower limit, and Newton's method would stay.
    is_inside = x[place] > dispersion_limits(likelihood)[0]
    dispersion = x[place] if is_inside else _LEAST_START_DISPERSION
    return np.append(coefficients, constant(regressors["dispersion"], np.log(dispersion)))


def constant(design: Floats, value: float) -> Floats:
    """Return the coefficients that bring a predictor nearest to one value in every row."""
    return np.linalg.lstsq(design @ design.T, value * design.sum(axis=1))[0]


def maximize_from(
    likelihood: CountLikelihood, limits: Floats, starts: Sequence[Floats | None], maxiter: int
) -> Solution:
    """Maximise from the first start at which the likelihood exists."""
    for start in starts:
        if start is not None and (point := likelihood.evaluate(np.clip(start, *limits))).is_finite:
            return Newton(likelihood, limits).maximize(point, maxiter)
    return Solution(point.x, replace(point, loglike=-np.inf), False, 0, np.nan, False)


class Pilot(NamedTuple):
    """A rough fit to a share of a large sample's rows."""

    likelihood: CountLikelihood
    x: Floats

    def completing(self, start: Floats | None) -> Floats:
        """Return a start for all the rows, which keeps any coefficients of the mean in `start`."""
        return self.x if start is None else np.append(start, self.x[len(start) :])


def fit_pilots(likelihood: CountLikelihood, start: Floats | None) -> Iterator[Pilot]:
    """Fit ever larger shares of the rows, if there are so many that this pays.

    Each starts from the last, and those that go badly are passed over.
    """
    sizes, size = [], len(likelihood.sample)
    while size > 4 * _LEAST_PILOT_ROWS:
        sizes.append(size := max(int(_PILOT_SHARE * size), _LEAST_PILOT_ROWS))
    x = start
    for size in reversed(sizes):
        part = replace(likelihood, sample=likelihood.sample.subsample(size))
        with suppress(NoOptimum):
            solution, _ = fit_margin(part, _START_ITERATIONS, x, final=False)
            # A pilot that lacks a rare category's events sends its coefficient far away.
            if solution.converged and solution.iterations < _ROUGH_ITERATIONS:
                pilot = Pilot(part, solution.x)
                x = pilot.completing(start)
                yield pilot


def _first_point(likelihood: CountLikelihood, limits: Floats, start: Floats | None) -> Point:
    """Evaluate the first of these that works: the given start, a pilot fit, a Poisson fit."""
    equation, is_whole = likelihood.equation, start is not None and len(start) == limits.shape[1]
    if not is_whole and (pilots := list(fit_pilots(likelihood, start))):
        start = pilots[-1].completing(start)
    if start is not None:
        start = start if len(start) == limits.shape[1] else _with_dispersion(likelihood, start)
        if is_plausible(point := likelihood.evaluate(np.clip(start, *limits)), likelihood):
            return point
    x = start_poisson(likelihood, refine=bool(equation.family.dispersion_names))
    return likelihood.evaluate(_with_dispersion(likelihood, x))


def _with_dispersion(likelihood: CountLikelihood, coefficients: Floats) -> Floats:
    """Add a rough dispersion, if the family has one, to rough coefficients of the log mean."""
    sample, equation = likelihood.sample, likelihood.equation
    if not equation.family.dispersion_names:
        return coefficients
    (regressors,) = sample.regressors
    log_means = coefficients @ regressors["mean"] + log_shift(regressors)
    means = np.exp(np.maximum(log_means, -30))
    guess = equation.family.start_dispersion(sample.counts[0], means, sample.weights)
    low, high = dispersion_limits(likelihood)
    dispersion = min(max(guess, low), high)
    return np.append(coefficients * dispersion if equation.scaled else coefficients, dispersion)


def is_plausible(point: Point, likelihood: CountLikelihood) -> bool:
    """Tell whether a start is near enough to the data for Newton's method to come back from it."""
    sample = likelihood.sample
    size = (sample.counts @ sample.weights + sample.weights.sum()).sum()
    return point.is_finite and point.loglike > -_WILD_LOSS * size


def start_poisson(likelihood: CountLikelihood, refine: bool) -> Floats:
    """Return rough coefficients of a Poisson regression."""
    (counts,), weights = likelihood.sample.counts, likelihood.sample.weights
    (regressors,) = likelihood.sample.regressors
    design, shift = regressors["mean"], log_shift(regressors)
    # One step of reweighted least squares, from means between each count and the average.
    sizes = np.exp(shift - shift.max()) * np.ones(len(counts))
    means = (counts + sizes * (weights @ counts) / (weights @ sizes)) / 2 + 1e-10
    weighted = design * (weights * means)
    response = np.log(means) - shift + counts / means - 1
    x = np.linalg.lstsq(weighted @ design.T, weighted @ response)[0]
    if not refine:
        return x
    poisson = replace(likelihood, equations=[Equation(Poisson)])
    newton = Newton(poisson, margin_limits(poisson))
    solution = newton.maximize(poisson.evaluate(x), _START_ITERATIONS, 0.1 * weights.sum())
    # That last step may still be long in a few rows.
    further = (solution.point.x if solution.next_x is None else solution.next_x) - solution.x
    return solution.x + further / max(np.abs(further @ design).max(), 1)


def fit_at_cap(
    likelihood: CountLikelihood, limits: Floats, point: Point, maxiter: int
) -> tuple[Solution, Floats] | None:
    """Return the fit with the dispersion at a cap, and its limits, if no worse than `point`."""
    equation = likelihood.equation
    if not (equation.has_scalar_dispersion and point.is_finite):
        return None
    place = likelihood.parameters.first("dispersion")
    side = int(point.x[place] > 1)  # 0 for the lower limit, and 1 for the upper
    is_logarithmic = equation.truncated and equation.family.logarithmic_at_cap
    if equation.scaled:
        follow = _start_at_ceiling if side else _start_at_floor
    elif is_logarithmic and point.x[place] > _NEARLY_LOGARITHMIC:
        follow = _start_logarithmic
    else:
        return None
    start = follow(likelihood, point, limits[side, place])
    held = limits.copy()
    held[:, place] = limits[side, place]
    solution = None if start is None else maximize_from(likelihood, held, [start], maxiter)
    if not (solution and solution.converged and solution.point.loglike > point.loglike - 1e-8):
        return None
    # At the floor the slope must not lead away, as it does if `point` is merely unfinished.
    return (solution, held) if side or solution.point.gradient[place] < _ROUGH_TOLERANCE else None


def _start_logarithmic(likelihood: CountLikelihood, point: Point, cap: float) -> Floats | None:
    """Raise a truncated negative binomial's alpha to its cap, keeping its product with the mean."""
    design = likelihood.sample.regressors[0]["mean"]
    place = likelihood.parameters.first("dispersion")
    return np.append(point.x[:place] + constant(design, np.log(point.x[place] / cap)), cap)


def _start_at_floor(likelihood: CountLikelihood, point: Point, floor: float) -> Floats | None:
    """Follow a bent ridge down to the least dispersion, if the fit is near the geometric."""
    sample, place = likelihood.sample, likelihood.parameters.first("dispersion")
    dispersion = point.x[place]
    mean = np.average(sample.counts[0], weights=sample.weights)
    if not likelihood.equation.family.bends_to_geometric or dispersion * (1 + mean) > 0.5:
        return None
    # The geometric with the data's mean is safe in every row, and the rest is concave.
    ratio = np.log(mean / (1 + mean)) - floor * np.log(floor)
    return np.r_[constant(sample.regressors[0]["mean"], ratio), floor, point.x[place + 1 :]]


def _start_at_ceiling(likelihood: CountLikelihood, point: Point, cap: float) -> Floats | None:
    """Follow the ridge up to the cap, if every row's mass has gathered on two adjacent counts."""

    def excess_variance(chunk: CountLikelihood) -> float:
        (margin,) = chunk.margins(point.x, derivatives=False)
        margin = margin.base if isinstance(margin, Inflated) else margin
        fraction = margin.mean().value % 1
        return float(chunk.sample.weights @ (margin.variance().value - fraction * (1 - fraction)))

    # The first rows alone usually show that it has not.
    for part in (likelihood.on_rows(slice(_LEAST_PILOT_ROWS)), likelihood):
        if sum(part.map_chunks(excess_variance)) > _TWO_POINT_EXCESS:
            return None
    root = inverse_root(-point.hessian, np.empty((0, len(point.x))))
    place = likelihood.parameters.first("dispersion")
    ridge = root @ root[place]
    return point.x + ridge / ridge[place] * (cap - point.x[place])


def checked(likelihood: CountLikelihood, solution: Solution) -> Solution:
    """Return a solution, unless it has no likelihood or its log(mu) is running off to infinity."""
    equation, (regressors,) = likelihood.equation, likelihood.sample.regressors
    scales_mu = equation.varying and replace(equation, varying=False).scaled
    if scales_mu and not solution.converged:
        x = likelihood.parameters.coefficients(solution.x, 0)
        if np.abs(equation.dispersion_predictor(x, regressors)).max() > _WILD_LOG_DISPERSION:
            raise NoOptimum(role="dispersion")
    if not solution.point.is_finite:
        raise NoOptimum(role="mean")
    return solution
