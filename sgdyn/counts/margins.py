"""Fitting one count alone, which is also where an optimum at infinity is recognised."""

from dataclasses import dataclass, replace

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families import Poisson
from sgdyn.counts.likelihood import Likelihood, Point
from sgdyn.counts.optimize import Newton, Solution
from sgdyn.counts.quadratic import inverse_root

# A large sample starts from the fit to this share of its rows, or to the least number.
_PILOT_SHARE = 1 / 16
_LEAST_PILOT_ROWS = 8192
_START_ITERATIONS = 50
_ROUGH_TOLERANCE = 1e-3
_TWO_POINT_EXCESS = 0.1  # about twice the expected number of rows that take a third value
# On a slope towards infinity Newton's method ends with almost no information about some row's
# index, yet with steps that still move it by about 1, unless rounding has swallowed those too.
_WEAK_VARIANCE = 1e4
_PERSISTENT_STEP = 0.3
_INFINITE_VARIANCE = 1e12
_PERFECT_LOGLIKE = -1e-3  # a dispersion at its cap can stop the steps just short of a perfect fit


@dataclass
class Separation(Exception):
    """The likelihood keeps rising as some coefficients of one count go to infinity.

    Attributes
    ----------
    directions : ndarray, shape (coefficients, any)
        The ways in which they can go.
    rows : ndarray of bool
        The rows that are then predicted perfectly.
    position : int
        Which count it is.
    """

    directions: Floats
    rows: Flags
    position: int = 0


def fit_margin(
    likelihood: Likelihood, maxiter: int, start: Floats | None = None
) -> tuple[Solution, Floats]:
    """Fit a model of one count. Also return its parameters' limits, equal for any that is held."""
    limits = _limits(likelihood)
    point = _first_point(likelihood, limits, start)
    iterations = 0
    # The way to an infinite dispersion is slow, so look for it before converging as well as after.
    for tolerance in (_ROUGH_TOLERANCE, None):
        solution = Newton(likelihood, limits).maximize(point, maxiter - iterations, tolerance)
        point, iterations = solution.point, iterations + solution.iterations
        if capped := _fit_at_cap(likelihood, limits, point, maxiter):
            solution, limits[0, -1] = capped, limits[1, -1]
            break
    solution.iterations = iterations
    _refuse_separation(likelihood, solution.point)
    return solution, limits


def _limits(likelihood: Likelihood) -> Floats:
    limits = np.repeat([[-np.inf], [np.inf]], likelihood.blocks[0].stop, axis=1)
    (family,) = likelihood.families
    if family.dispersion_names:
        limits[:, -1] = family.dispersion_limits(max(likelihood.sample.counts.max(), 1))
    return limits


def _first_point(likelihood: Likelihood, limits: Floats, start: Floats | None) -> Point:
    """Evaluate the first of these that works: the given start, a pilot fit, a Poisson fit."""
    sample = likelihood.sample
    if start is None and len(sample) > 4 * _LEAST_PILOT_ROWS:
        pilot = sample.subsample(max(int(_PILOT_SHARE * len(sample)), _LEAST_PILOT_ROWS))
        try:
            start = fit_margin(replace(likelihood, sample=pilot), _START_ITERATIONS)[0].x
        except Separation:
            start = None
    if start is not None and (point := likelihood.evaluate(np.clip(start, *limits))).is_finite:
        return point
    return likelihood.evaluate(_start_from_poisson(likelihood, limits))


def _start_from_poisson(likelihood: Likelihood, limits: Floats) -> Floats:
    (family,), (counts,), (design,) = (
        likelihood.families,
        likelihood.sample.counts,
        likelihood.sample.designs,
    )
    weights = likelihood.sample.weights
    # One step of reweighted least squares, from means between each count and the average.
    means = (counts + np.average(counts, weights=weights)) / 2 + 1e-10
    weighted = design * (weights * means)
    x = np.linalg.lstsq(weighted @ design.T, weighted @ (np.log(means) + counts / means - 1))[0]
    if not family.dispersion_names:
        return x
    poisson = replace(likelihood, families=[Poisson])
    rough = 0.1 * weights.sum()
    x = Newton(poisson, limits[:, :-1]).maximize(poisson.evaluate(x), _START_ITERATIONS, rough).x
    means = np.exp(np.maximum(x @ design, -30))
    dispersion = np.clip(family.start_dispersion(counts, means, weights), *limits[:, -1])
    return np.append(x * dispersion if family.scaled_index else x, dispersion)


def _fit_at_cap(
    likelihood: Likelihood, limits: Floats, point: Point, maxiter: int
) -> Solution | None:
    """Return the fit with the dispersion at its upper limit, if that is no worse than `point`.

    It is tried only if every row's mass has gathered on two adjacent counts.
    """
    if not likelihood.families[0].scaled_index or point.x[-1] <= 1:
        return None

    def excess_variance(chunk: Likelihood) -> float:
        (margin,) = chunk.margins(point.x, derivatives=False)
        fraction = margin.mean().value % 1
        return float(chunk.sample.weights @ (margin.variance().value - fraction * (1 - fraction)))

    pilot = replace(likelihood, sample=likelihood.sample.take(slice(_LEAST_PILOT_ROWS)))
    if any(
        sum(part.map_chunks(excess_variance)) > _TWO_POINT_EXCESS for part in (pilot, likelihood)
    ):
        return None
    root = inverse_root(-point.hessian, np.empty((0, len(point.x))))
    ridge = root @ root[-1]
    held = limits.copy()
    held[0, -1] = cap = limits[1, -1]
    start = likelihood.evaluate(np.clip(point.x + ridge / ridge[-1] * (cap - point.x[-1]), *held))
    if not start.is_finite:
        return None
    solution = Newton(likelihood, held).maximize(start, maxiter)
    return (
        solution if solution.converged and solution.point.loglike > point.loglike - 1e-8 else None
    )


def _refuse_separation(likelihood: Likelihood, point: Point) -> None:
    (design,) = likelihood.sample.designs
    information, directions = np.linalg.eigh(-point.hessian[: len(design), : len(design)])
    information = np.maximum(np.abs(information), 1e-300)
    # No row of an orthonormal design has a greater squared length.
    longest = len(design) * likelihood.sample.weights.sum()
    weak = information * _WEAK_VARIANCE < longest
    information, directions = information[weak], directions[:, weak]
    shifts = np.abs(directions.T @ design)
    largest = shifts.max(axis=1)
    moving = (
        largest * np.abs(point.gradient[: len(design)] @ directions)
        > _PERSISTENT_STEP * information
    )
    moving |= point.loglike > _PERFECT_LOGLIKE
    flat = largest**2 > np.where(moving, _WEAK_VARIANCE, _INFINITE_VARIANCE) * information
    if flat.any():
        moved = shifts[flat].sum(axis=0)
        raise Separation(directions[:, flat], moved > 1e-3 * moved.max())
