"""Fitting one count alone, which is also where an optimum at infinity is recognised."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families import Poisson
from sgdyn.counts.likelihood import Likelihood, Point
from sgdyn.counts.modified import Inflated
from sgdyn.counts.optimize import Newton, Solution
from sgdyn.counts.quadratic import inverse_root
from sgdyn.counts.specification import Specification

# A large sample starts from the fit to this share of its rows, or to the least number.
_PILOT_SHARE = 1 / 16
_LEAST_PILOT_ROWS = 8192
_START_ITERATIONS = 50
_ROUGH_TOLERANCE = 1e-3
_ROUGH_ITERATIONS = 20
_TWO_POINT_EXCESS = 0.1  # about twice the expected number of rows that take a third value
# On a slope towards infinity Newton's method ends with almost no information about some row's
# index, yet with steps that still move it by about 1, unless rounding has swallowed those too.
_WEAK_VARIANCE = 1e4
_PERSISTENT_STEP = 0.3
_INFINITE_VARIANCE = 1e12
_PERFECT_LOGLIKE = -1e-3  # a dispersion at its cap can stop the steps just short of a perfect fit
_NO_INFLATION = -30.0  # the log odds of an extra zero, where the data want none
_LEAST_GAIN = 1e-6
_WILD_LOSS = 100.0  # of log-likelihood, for each event that was counted
_WILD_LOG_DISPERSION = 4.0


@dataclass(kw_only=True)
class NoOptimum(Exception):
    """The likelihood keeps rising as some parameters of one count go to infinity.

    Attributes
    ----------
    role : str
        The predictor to which they belong.
    position : int
        Which count it is.
    """

    role: str
    position: int = 0


@dataclass(kw_only=True)
class Separation(NoOptimum):
    """Some regressors drive a predictor to infinity in some rows.

    Attributes
    ----------
    directions : ndarray, shape (coefficients, any)
        The ways in which they can go.
    rows : ndarray of bool
        The rows that are then predicted perfectly.
    """

    directions: Floats
    rows: Flags


def fit_margin(
    likelihood: Likelihood, maxiter: int, start: Floats | None = None, final: bool = True
) -> tuple[Solution, Floats]:
    """Fit a model of one count. Also return its parameters' limits, equal for any that is held.

    Unless the fit is `final`, its Hessian may be that of the step before the last.
    """
    (own,) = likelihood.specifications
    if own.inflated:
        return _fit_inflated(likelihood, maxiter, start)
    if own.varying:
        return _fit_varying(likelihood, maxiter, start)
    limits = margin_limits(likelihood)
    point = _first_point(likelihood, limits, start)
    iterations = 0
    # The way to an infinite dispersion is slow, so look for it before converging as well as after.
    for tolerance, most in ((_ROUGH_TOLERANCE, _ROUGH_ITERATIONS), (None, maxiter)):
        allowed = min(most, maxiter - iterations)
        solution = Newton(likelihood, limits).maximize(point, allowed, tolerance)
        point, iterations = solution.point, iterations + solution.iterations
        if capped := _fit_at_cap(likelihood, limits, point, maxiter):
            solution, limits[:, -1] = capped, capped.x[-1]
            break
        if not final and solution.is_final and (last := solution.next_point):
            solution = replace(solution, x=last.x, point=last, kkt_residual=0.0)
            break
    solution.iterations = iterations
    _refuse_separation(likelihood, solution.point, "mean")
    return solution, limits


def margin_limits(likelihood: Likelihood) -> Floats:
    """Return the lower and upper limits of one count's parameters."""
    limits = np.repeat([[-np.inf], [np.inf]], likelihood.blocks[0].stop, axis=1)
    if likelihood.specifications[0].has_scalar_dispersion:
        limits[:, _dispersion_place(likelihood)] = _dispersion_limits(likelihood)
    return limits


def _dispersion_place(likelihood: Likelihood) -> int:
    return len(likelihood.sample.regressors[0]["mean"])


def _dispersion_limits(likelihood: Likelihood) -> tuple[float, float]:
    largest = max(likelihood.sample.counts.max(), 1)
    return likelihood.specifications[0].family.dispersion_limits(largest)


def _fit_varying(
    likelihood: Likelihood, maxiter: int, start: Floats | None
) -> tuple[Solution, Floats]:
    """Fit a dispersion formula, from the fit with one dispersion."""
    (own,) = likelihood.specifications
    simpler = replace(likelihood, specifications=[replace(own, varying=False)])
    x = fit_margin(simpler, _START_ITERATIONS)[0].x
    low, high = _dispersion_limits(likelihood)
    if own.family.scaled_index and not low < x[-1] < high:
        raise NoOptimum(role="dispersion")
    limits = margin_limits(likelihood)
    solution = _maximize_from(likelihood, limits, [start, _widen(likelihood, x)], maxiter)
    _refuse_flat_dispersion(likelihood, solution)
    return solution, limits


def _fit_inflated(
    likelihood: Likelihood, maxiter: int, start: Floats | None
) -> tuple[Solution, Floats]:
    """Fit extra zeros, from the fit without them, which it is if they add nothing."""
    (own,), sample = likelihood.specifications, likelihood.sample
    design, limits = sample.regressors[0]["inflation"], margin_limits(likelihood)
    plain = replace(likelihood, specifications=[replace(own, inflated=False)])
    positive = plain.on_rows(np.flatnonzero(sample.counts[0]))
    zeros = np.average(sample.counts[0] == 0, weights=sample.weights)
    if own.truncated:
        simple, held = fit_margin(positive, maxiter)
        limits[:, : held.shape[1]] = held
        guesses = [np.append(simple.x, _constant(design, np.log((zeros + 1e-9) / (1 - zeros))))]
    else:
        simple, held = fit_margin(
            replace(plain, specifications=[Specification(own.family)]), maxiter
        )
        guesses = [
            np.append(_widen(plain, x), _constant(design, np.log(share / (1 - share))))
            # Extra zeros and a wide dispersion are rival accounts of the data, so try both.
            for x, share in [
                (simple.x, 0.01 + 0.1 * zeros),
                (_poisson_like(positive), 0.01 + 0.7 * zeros),
            ]
        ]
    fits = [_maximize_from(likelihood, limits, [start, guess], maxiter) for guess in guesses]
    solution = max(fits, key=lambda fit: fit.point.loglike + _LEAST_GAIN * fit.converged)
    if capped := _fit_at_cap(likelihood, limits, solution.point, maxiter):
        place = _dispersion_place(likelihood)
        solution, limits[:, place] = capped, capped.x[place]
    # A hurdle that is never met, or extra zeros that the family already explains, add nothing.
    if own.varying and not own.truncated:
        with suppress(NoOptimum):
            simple, held = fit_margin(plain, maxiter)
    if len(simple.x) == plain.blocks[0].stop:
        none = _constant(design, _NO_INFLATION)
        point = likelihood.evaluate(np.append(simple.x, none))
        if point.loglike > solution.point.loglike - _LEAST_GAIN:
            return replace(simple, x=point.x, point=point), np.hstack([held, [none, none]])
    if own.varying:
        _refuse_flat_dispersion(likelihood, solution)
    for role in ("mean", "inflation"):
        _refuse_separation(likelihood, solution.point, role)
    return solution, limits


def _poisson_like(likelihood: Likelihood) -> Floats:
    """Return a Poisson fit's parameters, in the count's family with one dispersion."""
    family = likelihood.specifications[0].family
    x = _start_poisson(likelihood, refine=True)
    return np.append(x, [max(family.poisson_dispersion, 0.1)] * len(family.dispersion_names))


def _widen(likelihood: Likelihood, x: Floats) -> Floats:
    """Turn parameters with one dispersion into those of a dispersion formula, if there is one."""
    (own,), (regressors,) = likelihood.specifications, likelihood.sample.regressors
    if not own.varying:
        return x
    dispersion = x[-1] or 0.01
    coefficients = x[:-1] / x[-1] if own.family.scaled_index else x[:-1]
    return np.append(coefficients, _constant(regressors["dispersion"], np.log(dispersion)))


def _constant(design: Floats, value: float) -> Floats:
    """Return the coefficients that bring a predictor nearest to one value in every row."""
    return np.linalg.lstsq(design @ design.T, value * design.sum(axis=1))[0]


def _maximize_from(
    likelihood: Likelihood, limits: Floats, starts: list[Floats | None], maxiter: int
) -> Solution:
    """Maximise from the first start at which the likelihood exists."""
    for start in starts:
        if start is not None and (point := likelihood.evaluate(np.clip(start, *limits))).is_finite:
            return Newton(likelihood, limits).maximize(point, maxiter)
    return Solution(point.x, replace(point, loglike=-np.inf), False, 0, np.nan, False)


def _first_point(likelihood: Likelihood, limits: Floats, start: Floats | None) -> Point:
    """Evaluate the first of these that works: the given start, a pilot fit, a Poisson fit."""
    sample, family = likelihood.sample, likelihood.specifications[0].family
    if start is None and len(sample) > 4 * _LEAST_PILOT_ROWS:
        pilot = sample.subsample(max(int(_PILOT_SHARE * len(sample)), _LEAST_PILOT_ROWS))
        try:
            start = fit_margin(replace(likelihood, sample=pilot), _START_ITERATIONS, final=False)[
                0
            ].x
        except NoOptimum:
            start = None
    if start is not None and is_plausible(
        point := likelihood.evaluate(np.clip(start, *limits)), likelihood
    ):
        return point
    x = _start_poisson(likelihood, refine=bool(family.dispersion_names))
    if not family.dispersion_names:
        return likelihood.evaluate(x)
    means = np.exp(np.maximum(x @ sample.regressors[0]["mean"] + _shift(likelihood), -30))
    guess = family.start_dispersion(sample.counts[0], means, sample.weights)
    dispersion = np.clip(guess, *limits[:, -1])
    return likelihood.evaluate(np.append(x * dispersion if family.scaled_index else x, dispersion))


def is_plausible(point: Point, likelihood: Likelihood) -> bool:
    """Tell whether a start is near enough to the data for Newton's method to come back from it."""
    sample = likelihood.sample
    size = (1 + sample.counts).sum(axis=0) @ sample.weights
    return point.is_finite and point.loglike > -_WILD_LOSS * size


def _shift(likelihood: Likelihood) -> Floats:
    (regressors,) = likelihood.sample.regressors
    return regressors.get("offset", 0.0) + np.log(regressors.get("exposure", 1.0))


def _start_poisson(likelihood: Likelihood, refine: bool) -> Floats:
    """Return rough coefficients of a Poisson regression."""
    (counts,), weights = likelihood.sample.counts, likelihood.sample.weights
    design, shift = likelihood.sample.regressors[0]["mean"], _shift(likelihood)
    # One step of reweighted least squares, from means between each count and the average.
    sizes = np.exp(shift - np.max(shift)) * np.ones(len(counts))
    means = (counts + sizes * (weights @ counts) / (weights @ sizes)) / 2 + 1e-10
    weighted = design * (weights * means)
    response = np.log(means) - shift + counts / means - 1
    x = np.linalg.lstsq(weighted @ design.T, weighted @ response)[0]
    if not refine:
        return x
    poisson = replace(likelihood, specifications=[Specification(Poisson)])
    newton = Newton(poisson, margin_limits(poisson))
    solution = newton.maximize(poisson.evaluate(x), _START_ITERATIONS, 0.1 * weights.sum())
    # That last step may still be long in a few rows.
    further = (solution.next_point or solution.point).x - solution.x
    return solution.x + further / max(np.abs(further @ design).max(), 1)


def _fit_at_cap(
    likelihood: Likelihood, limits: Floats, point: Point, maxiter: int
) -> Solution | None:
    """Return the fit with the dispersion at one of its limits, if that is no worse than `point`."""
    if not (likelihood.specifications[0].scaled and point.is_finite):
        return None
    place = _dispersion_place(likelihood)
    side = int(point.x[place] > 1)
    start = (_start_at_ceiling if side else _start_at_floor)(likelihood, point, limits[side, place])
    held = limits.copy()
    held[:, place] = limits[side, place]
    solution = None if start is None else _maximize_from(likelihood, held, [start], maxiter)
    if not (solution and solution.converged and solution.point.loglike > point.loglike - 1e-8):
        return None
    # At the floor the slope must not lead away, as it does if `point` is merely unfinished.
    return solution if side or solution.point.gradient[place] < _ROUGH_TOLERANCE else None


def _start_at_floor(likelihood: Likelihood, point: Point, floor: float) -> Floats | None:
    """Follow a bent ridge down to the least dispersion, if the fit is near the geometric."""
    sample, place = likelihood.sample, _dispersion_place(likelihood)
    dispersion = point.x[place]
    mean = np.average(sample.counts[0], weights=sample.weights)
    if not likelihood.specifications[0].family.bends_to_geometric or dispersion * (1 + mean) > 0.5:
        return None
    # The geometric with the data's mean is safe in every row, and the rest is concave.
    ratio = np.log(mean / (1 + mean)) - floor * np.log(floor)
    return np.r_[_constant(sample.regressors[0]["mean"], ratio), floor, point.x[place + 1 :]]


def _start_at_ceiling(likelihood: Likelihood, point: Point, cap: float) -> Floats | None:
    """Follow the ridge up to the cap, if every row's mass has gathered on two adjacent counts."""

    def excess_variance(chunk: Likelihood) -> float:
        (margin,) = chunk.margins(point.x, derivatives=False)
        margin = margin.base if isinstance(margin, Inflated) else margin
        fraction = margin.mean().value % 1
        return float(chunk.sample.weights @ (margin.variance().value - fraction * (1 - fraction)))

    pilot = replace(likelihood, sample=likelihood.sample.take(slice(_LEAST_PILOT_ROWS)))
    if any(
        sum(part.map_chunks(excess_variance)) > _TWO_POINT_EXCESS for part in (pilot, likelihood)
    ):
        return None
    root = inverse_root(-point.hessian, np.empty((0, len(point.x))))
    place = _dispersion_place(likelihood)
    ridge = root @ root[place]
    return point.x + ridge / ridge[place] * (cap - point.x[place])


def _refuse_flat_dispersion(likelihood: Likelihood, solution: Solution) -> None:
    """Refuse a dispersion formula that has run off to a limit in some rows."""
    (own,), (regressors,) = likelihood.specifications, likelihood.sample.regressors
    _refuse_separation(likelihood, solution.point, "dispersion")
    logs = solution.x[own.blocks(regressors)["dispersion"]] @ regressors["dispersion"]
    if not solution.converged and np.abs(logs).max() > _WILD_LOG_DISPERSION:
        raise NoOptimum(role="dispersion")
    try:
        _refuse_separation(likelihood, solution.point, "mean")
    except Separation:
        # The fit with one dispersion found none, so the coefficients are following the dispersion.
        raise NoOptimum(role="dispersion") from None


def _refuse_separation(likelihood: Likelihood, point: Point, role: str) -> None:
    (own,), (regressors,) = likelihood.specifications, likelihood.sample.regressors
    design, block = regressors[role], own.blocks(regressors)[role]
    if not point.is_finite:
        raise NoOptimum(role=role)
    information, directions = np.linalg.eigh(-point.hessian[block, block])
    information = np.maximum(np.abs(information), 1e-300)
    # No row of an orthonormal design has a greater squared length.
    longest = len(design) * likelihood.sample.weights.sum()
    weak = information * _WEAK_VARIANCE < longest
    information, directions = information[weak], directions[:, weak]
    shifts = np.abs(directions.T @ design)
    largest = shifts.max(axis=1)
    moving = largest * np.abs(point.gradient[block] @ directions) > _PERSISTENT_STEP * information
    moving |= point.loglike > _PERFECT_LOGLIKE
    flat = largest**2 > np.where(moving, _WEAK_VARIANCE, _INFINITE_VARIANCE) * information
    if flat.any():
        moved = shifts[flat].sum(axis=0)
        raise Separation(role=role, directions=directions[:, flat], rows=moved > 1e-3 * moved.max())
