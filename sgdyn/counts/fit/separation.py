"""Parts of one count's model whose best value is infinite, and how they are held.

A category with no extra zeros sends its log odds of one to minus infinity. So does a category with
no overdispersion to its log alpha, and one with only zeros, or only ones above a hurdle, to its
log mean. The likelihood has a limit there, and the other parameters have ordinary estimates.

Newton's method runs along such a direction until nothing is left to gain. The design is then
rotated so that the direction is one working coefficient, which is held like any other.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.fit.margins import NoOptimum, checked, maximize_from
from sgdyn.counts.fit.sqp import Solution
from sgdyn.counts.likelihood.blocks import is_definite
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, Point

# On a slope towards infinity Newton's method ends with a large variance for some row's predictor,
# and steps that still move it. At the second variance rounding may have swallowed those steps.
_WEAK_VARIANCE, _INFINITE_VARIANCE = 1e4, 1e12
# Such steps are about 1 for a plain count's mean. Other predictors can near a limit more slowly.
_LONG_STEP, _SHORT_STEP = 0.3, 0.01
_PERFECT_LOGLIKE = -1e-3  # a dispersion at its cap can stop the steps just short of a perfect fit
_NEVER_PASSED = 12.0  # log odds of a zero that only a hurdle at its limit reaches
_LIGHT = 1e-2  # heavier rows cannot bring an ordinary variance up to the weak one
_MOVED = 1e-3  # a row is at the limit if it moves by this share of the most that any does


@dataclass(kw_only=True)
class Separation(NoOptimum):
    """Some regressors drive a predictor to infinity in some rows."""

    # Shape (the count's parameters, any); the ways in which they can go, with what must follow in
    # the other predictors.
    directions: Floats
    rows: Flags  # the rows that are then at the limit


class Unseen(Separation):
    """Some regressors of a hurdle model's count part vary only among the zeros."""


@dataclass
class MarginFit:
    """One count fitted alone."""

    likelihood: CountLikelihood  # with its designs rotated, if anything is held at infinity
    solution: Solution
    limits: Floats  # shape (2, parameters); equal for a parameter that is held
    rotation: Floats  # the matrix that takes these parameters to those of the given designs
    separations: list[Separation] = field(default_factory=list)  # with directions in the latter

    @property
    def free(self) -> Flags:
        """Which parameters are estimated."""
        return self.limits[0] < self.limits[1]


def hold_infinite_parts(
    likelihood: CountLikelihood, solution: Solution, limits: Floats, maxiter: int
) -> MarginFit:
    """Hold whatever has run off to infinity, and finish the rest.

    Raises `NoOptimum` where there is no rest, or where the limit takes the mean's coefficients
    with it.
    """
    equation = likelihood.equation
    fit = MarginFit(likelihood, solution, limits.copy(), np.eye(len(solution.x)))
    scales_mu = equation.varying and equation.family.scaled_index and not equation.by_mean
    for role in equation.roles:
        if role == "dispersion" and not equation.varying:
            continue
        found = find_separation(fit.likelihood, fit.solution.point, fit.limits, role)
        if found is None:
            continue
        if scales_mu and role != "inflation":
            # Only the product of log(mu) and the dispersion has a limit.
            raise NoOptimum(role="dispersion")
        if fit.solution.point.loglike > _PERFECT_LOGLIKE:
            raise replace(found, directions=fit.rotation @ found.directions)
        _hold(fit, found, maxiter)
    if equation.inflated and equation.truncated:
        _require_positive_counts(fit)
    return fit


def _require_positive_counts(fit: MarginFit) -> None:
    """Refuse a hurdle model that expects positive counts in a category that shows none."""
    sample, blocks = fit.likelihood.sample, fit.likelihood.parameters.of_count(0)
    (regressors,), x = sample.regressors, fit.solution.x
    for found in fit.separations:
        if found.role == "inflation":
            continue
        directions = (fit.rotation.T @ found.directions)[blocks[found.role]]
        shifts = directions.T @ regressors[found.role]
        positive = shifts[:, sample.counts[0] > 0]
        sizes, axes = np.linalg.eigh(positive @ positive.T)
        unseen = axes[:, sizes < _MOVED**3]
        passes = x[blocks["inflation"]] @ regressors["inflation"] < _NEVER_PASSED
        if np.abs(unseen.T @ shifts[:, passes]).max(initial=0) > _MOVED:
            raise Unseen(role=found.role, directions=found.directions @ unseen, rows=found.rows)


def find_separation(
    likelihood: CountLikelihood, point: Point, limits: Floats, role: str
) -> Separation | None:
    """Look for directions of one predictor along which the likelihood has gone flat."""
    equation, sample = likelihood.equation, likelihood.sample
    if sample.lightest < _LIGHT:
        # A category of light rows has little information too, but its estimate is finite.
        plain = replace(sample, weights=sample.frequencies, sampling=None)
        point = replace(likelihood, sample=plain).evaluate(point.x)
    (regressors,) = sample.regressors
    blocks, free = likelihood.parameters.of_count(0), limits[0] < limits[1]
    block, design = blocks[role], regressors[role]
    # No row of an orthonormal design has a greater squared length.
    longest = np.count_nonzero(free[block]) * sample.weights.sum()
    if role == "mean" and is_definite(-point.hessian[block, block], longest / _WEAK_VARIANCE):
        return None
    places = block.start + np.flatnonzero(free[block])
    design = design if free[block].all() else design[free[block]]
    # Each column moves one of this predictor's coefficients. The mean's follow the others' moves,
    # as when a truncated count's alpha goes to infinity and its mean to zero.
    moves = np.eye(len(free))[:, places]
    if role != "mean":
        followers = np.flatnonzero(free[blocks["mean"]])
        curvatures = point.hessian[followers]
        moves[followers] = -np.linalg.lstsq(curvatures[:, followers], curvatures[:, places])[0]
    information, directions = np.linalg.eigh(-moves.T @ point.hessian @ moves)
    information = np.maximum(np.abs(information), 1e-300)
    weak = information * _WEAK_VARIANCE < longest
    if not weak.any():
        return None
    information, directions = information[weak], directions[:, weak]
    # Judge row by row, since many flat directions have one eigenvalue and come out mixed.
    shifts = directions.T @ design
    squares = shifts**2
    steps = np.abs(point.gradient @ moves @ directions / information @ shifts)
    persistent = _LONG_STEP if role == "mean" and not equation.truncated else _SHORT_STEP
    moving = (steps > persistent) | (point.loglike > _PERFECT_LOGLIKE)
    running = (1 / information) @ squares > np.where(moving, _WEAK_VARIANCE, _INFINITE_VARIANCE)
    # A flat direction does most of its moving in those rows.
    flat = squares @ running > squares.sum(axis=1) / 2
    if not flat.any():
        return None
    # Scaled so that each moves its furthest row by 1.
    largest = np.abs(shifts[flat]).max(axis=1)
    moved = (np.abs(shifts[flat]) / largest[:, None]).max(axis=0)
    scaled = moves @ directions[:, flat] / largest
    return Separation(role=role, directions=scaled, rows=moved > _MOVED)


def _hold(fit: MarginFit, found: Separation, maxiter: int) -> None:
    """Turn the flat directions into the first of their predictor's coefficients, and hold those."""
    likelihood = fit.likelihood
    (regressors,) = likelihood.sample.regressors
    block, n_flat = likelihood.parameters.of_count(0)[found.role], found.directions.shape[1]
    turn = np.linalg.qr(found.directions[block], mode="complete").Q
    fit.separations.append(replace(found, directions=fit.rotation @ found.directions))
    fit.rotation[block, block] = turn
    turned = {**regressors, found.role: turn.T @ regressors[found.role]}
    fit.likelihood = replace(likelihood, sample=replace(likelihood.sample, regressors=[turned]))
    x, held = fit.solution.x.copy(), slice(block.start, block.start + n_flat)
    x[block] = turn.T @ x[block]
    fit.limits[:, held] = x[held]
    left = max(maxiter - fit.solution.iterations, min(maxiter, 20))
    finished = checked(fit.likelihood, maximize_from(fit.likelihood, fit.limits, [x], left))
    fit.solution = replace(finished, iterations=fit.solution.iterations + finished.iterations)
