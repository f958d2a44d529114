"""Newton's method under constraints: sequential quadratic programming (SQP).

It maximises loglike(x) within limits on x, subject to c(x) >= 0, where c is the bracket at every
corner of every row, or for the copula the eigenvalues of its correlation matrix. Each iteration

1. linearises the few constraints that are "watched", being nearest to failing;
2. maximises the quadratic model of the Lagrangian under them (`constrained_step`);
3. stops if the Karush-Kuhn-Tucker (KKT) conditions hold;
4. accepts the step if it raises loglike - penalty * violation. If not, it corrects the step for the
   constraints' curvature, and then shortens it.

For SQP and its line search, see Nocedal and Wright (2006), Numerical Optimization.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.likelihood.blocks import block_diag
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, Point
from sgdyn.counts.likelihood.restrictions import open_directions
from sgdyn.counts.numerics.quadratic import constrained_step, inverse_root

# On the KKT residual, for each unit of weight. The last step then moves an index by about 1e-6.
_TOLERANCE = 1e-12
_LEAST_SHARE = 1e-4  # of that tolerance, under sampling weights; less is lost in rounding
_LOOSEST_TOLERANCE = 1e-6  # also accepted where rounding keeps the residual from falling
VIOLATION_TOLERANCE = 1e-7  # so small a violation is removed at the end, at no visible loss
_SHORT_STEP = 1e-4  # a last step this short is taken without evaluating it
_FINAL_RESIDUAL, _CONTRACTION = 5e-5, 1e-2  # the step from there leaves about its square
_LARGEST_NEW_VIOLATION = 0.5  # the bracket is 1 at independence, so more is far outside
_MOST_WATCHED = 400  # bounds the cost of each quadratic problem
_MOST_BACKTRACKS = 40  # each keeps 0.4 of the step, which is then lost in rounding


@dataclass
class Solution:
    """Where the search ended."""

    x: Floats
    point: Point  # the last evaluation; `x` may lie one negligible step beyond it
    converged: bool
    iterations: int
    # The squared gradient of the Lagrangian in the metric of its Hessian, plus the complementarity
    # gap: about twice the log-likelihood that is left to gain.
    kkt_residual: float
    binding: bool  # whether a validity constraint has a positive multiplier
    next_x: Floats | None = None  # where one more step from `point` would lead
    is_final: bool = False  # whether convergence is plainly quadratic, so that is the optimum

    def stepped(self) -> "Solution":
        """Return the quadratic model's view of the solution at `next_x`."""
        assert self.next_x is not None
        point, move = self.point, self.next_x - self.point.x
        gradient = point.gradient + point.hessian @ move
        loglike = point.loglike + float((point.gradient + gradient) @ move) / 2
        point = replace(point, x=self.next_x, loglike=loglike, gradient=gradient)
        return replace(self, x=self.next_x, point=point, kkt_residual=0.0)


def side_by_side(solutions: Sequence[Solution]) -> Solution:
    """Join fits that share no parameter: their log-likelihoods add up."""
    points = [solution.point for solution in solutions]
    point = Point(
        np.concatenate([point.x for point in points]),
        sum(point.loglike for point in points),
        np.concatenate([point.gradient for point in points]),
        block_diag(*(point.hessian for point in points)),
    )
    return Solution(
        np.concatenate([solution.x for solution in solutions]),
        point,
        converged=all(solution.converged for solution in solutions),
        iterations=max(solution.iterations for solution in solutions),
        kkt_residual=sum(solution.kkt_residual for solution in solutions),
        binding=any(solution.binding for solution in solutions),
    )


@dataclass
class _Step:
    direction: Floats
    multipliers: Floats  # of the watched constraints
    # -1 or 1 for a parameter that the step takes to its lower or upper limit; None if there is none
    at_limit: Integers | None
    residual: float

    def is_short(self, x: Floats) -> bool:
        return bool((np.abs(self.direction) < _SHORT_STEP * (1 + np.abs(x))).all())


class Newton:
    """Maximises a likelihood within limits on the parameters, keeping every row valid.

    `limits` has shape (2, parameters), and equal ones hold a parameter fixed. Without `constrain`
    the validity constraints are ignored. The likelihood's restrictions keep their first values.
    """

    def __init__(self, likelihood: CountLikelihood, limits: Floats, constrain: bool = True) -> None:
        self._likelihood = likelihood
        self._total_weight = float(likelihood.sample.weights.sum())
        self._limits = limits
        self._constrain = constrain
        self._free = limits[0] < limits[1]
        tied = likelihood.restrictions
        self._open = None if tied is None else open_directions(self._free, tied)[self._free]
        self._all_free = all(self._free.tolist())
        self._watched: Integers = np.empty(0, np.intp)
        self._multipliers: Floats = np.empty(0)
        self._at_limit: Integers | None = None
        self._penalty = 0.0

    @np.errstate(all="ignore")
    def maximize(self, point: Point, maxiter: int, tolerance: float | None = None) -> Solution:
        """Iterate from an evaluated point until the KKT conditions hold."""
        # The coefficient of a category of light rows must converge as well as the others.
        share = max(self._likelihood.sample.lightest, _LEAST_SHARE)
        tolerance = tolerance or min(_TOLERANCE * self._total_weight, _LOOSEST_TOLERANCE) * share
        if not self._constrain:
            point = _without_constraints(point)
        self._watch(point)
        previous, rough = np.inf, tolerance > _LOOSEST_TOLERANCE or not self._likelihood.pairs
        for iteration in range(maxiter + 1):
            self._linearize(point)
            step = self._solve(point, self._values)
            valid = point.violation < VIOLATION_TOLERANCE
            # Where the likelihood is flat a step can gain nothing and still be long.
            if valid and step.residual < tolerance and ((short := step.is_short(point.x)) or rough):
                next_x = self._move(point.x, step)
                x = (next_x if short else point.x).copy()
                solution = self._finish(x, point, step, iteration, True)
                solution.next_x = next_x
                limit = min(_FINAL_RESIDUAL, previous * _CONTRACTION)
                solution.is_final = bool(iteration and step.residual < limit)
                return solution
            stalled = previous < tolerance or previous <= step.residual
            if valid and stalled and step.residual < _LOOSEST_TOLERANCE:
                break
            trial = self._search(point, step) if iteration < maxiter else None
            if trial is None:
                break
            point, previous = trial, step.residual
        converged = valid and step.residual < _LOOSEST_TOLERANCE
        return self._finish(point.x.copy(), point, step, iteration, converged)

    def _evaluate(self, x: Floats) -> Point:
        point = self._likelihood.evaluate(x)
        return point if self._constrain else _without_constraints(point)

    def _watch(self, point: Point) -> None:
        """Add a point's tightest constraints to the working set."""
        if not len(point.tightest):
            return
        new = point.tightest[(point.tightest[:, None] != self._watched).all(axis=1)]
        self._watched = np.concatenate([self._watched, new])
        self._multipliers = np.concatenate([self._multipliers, np.zeros(len(new))])

    def _linearize(self, point: Point) -> None:
        """Build the quadratic model of the Lagrangian."""
        values, jacobian, curvature = self._likelihood.constraints(
            point.x, self._watched, self._multipliers
        )
        normals, free = jacobian[self._multipliers > 0] if len(values) else jacobian, self._free
        if self._at_limit is not None:
            normals = np.vstack([normals, np.eye(len(point.x))[self._at_limit != 0]])
        lagrangian = point.hessian + curvature
        if (basis := self._open) is not None:
            curvature = -basis.T @ lagrangian[np.ix_(free, free)] @ basis
            self._root = np.zeros((len(free), basis.shape[1]))
            self._root[free] = basis @ inverse_root(curvature, normals[:, free] @ basis)
        elif self._all_free:
            self._root = inverse_root(-lagrangian, normals)
        else:
            self._root = np.zeros((len(free), free.sum()))
            self._root[free] = inverse_root(-lagrangian[np.ix_(free, free)], normals[:, free])
        self._values, self._jacobian = values, jacobian

    def _solve(self, point: Point, values: Floats) -> _Step:
        if not len(values):
            # Most steps of a count alone are plain Newton steps, for which the rest is overhead.
            whitened = point.gradient @ self._root
            direction = self._root @ whitened
            moved = point.x + direction
            if moved.tolist() == self._within_limits(moved).tolist():
                return _Step(direction, values, None, float(whitened @ whitened))
        sides, positions = np.nonzero(np.isfinite(self._limits) & self._free)
        room = np.abs(point.x[positions] - self._limits[sides, positions])
        values = np.concatenate([values, room])
        inwards = np.eye(len(point.x))[positions] * (1 - 2 * sides)[:, None]
        normals = np.concatenate([self._jacobian, inwards])
        direction, multipliers, size = constrained_step(self._root, point.gradient, values, normals)
        reached = multipliers[len(self._watched) :] > 0
        at_limit = None
        if reached.any():
            at_limit = np.zeros(len(point.x), np.intp)
            at_limit[positions[reached]] = 2 * sides[reached] - 1
        residual = size + float(multipliers @ np.abs(values))
        return _Step(direction, multipliers[: len(self._watched)], at_limit, residual)

    def _within_limits(self, x: Floats) -> Floats:
        return np.minimum(np.maximum(x, self._limits[0]), self._limits[1])

    def _move(self, x: Floats, step: _Step, fraction: float = 1.0) -> Floats:
        moved = self._within_limits(x + fraction * step.direction)
        if fraction < 1 or step.at_limit is None:
            return moved
        return np.select([step.at_limit < 0, step.at_limit > 0], list(self._limits), moved)

    def _search(self, point: Point, step: _Step) -> Point | None:
        """Find a better point along a step, by the likelihood less a penalty on the violation."""
        if not np.isfinite(step.residual):
            return None
        trial = self._evaluate(self._move(point.x, step))
        if self._accept(point, trial, step, 1.0):
            return trial
        if trial.violation > 0:
            # The step crossed constraints that were unwatched, or that curve away from it.
            self._watch(trial)
            self._linearize(point)
            step, first = self._solve(point, self._values), step
            reached = self._likelihood.constraints(trial.x, self._watched, self._multipliers)[0]
            corrected = self._solve(point, reached - self._jacobian @ first.direction)
            if np.isfinite(corrected.residual):
                trial = self._evaluate(self._move(point.x, corrected))
                if self._accept(point, trial, step, 1.0):
                    return trial
        for fraction in 0.4 ** np.arange(1, _MOST_BACKTRACKS):
            trial = self._evaluate(self._move(point.x, step, fraction))
            if self._accept(point, trial, step, fraction):
                return trial
        return None

    def _accept(self, point: Point, trial: Point, step: _Step, fraction: float) -> bool:
        """Judge a trial point, and if it is better carry the step's multipliers over to it."""
        if not trial.is_finite or trial.violation > max(point.violation, _LARGEST_NEW_VIOLATION):
            return False
        # The penalty must exceed the multipliers, or a violation would pay for itself.
        needed = 1.5 * sum(step.multipliers.tolist())
        penalty = max(needed, (needed + self._penalty) / 2)
        promised = point.gradient @ step.direction + penalty * point.violation
        gained = trial.loglike - point.loglike + penalty * (point.violation - trial.violation)
        rounding = 1e-13 * (abs(point.loglike) + 10 * self._total_weight)
        # The step must deliver a small share of the gain that its slope promises.
        if gained < 1e-4 * fraction * promised - rounding:
            return False
        self._penalty, self._at_limit = penalty, step.at_limit
        if len(self._watched):
            kept = np.lexsort([self._values, step.multipliers == 0])[:_MOST_WATCHED]
            self._watched, self._multipliers = self._watched[kept], step.multipliers[kept]
        self._watch(trial)
        return True

    def _finish(
        self, x: Floats, point: Point, step: _Step, iterations: int, converged: bool
    ) -> Solution:
        """Remove any violation v that is left, by dividing the dependence by 1 + v."""
        if len(self._watched):
            values = self._likelihood.constraints(x, self._watched, self._multipliers)[0]
            pairs, violation = self._likelihood.parameters.dependence, -values.min(initial=0.0)
            x[pairs] /= np.where(self._free[pairs], 1 + violation, 1)
            point = point if converged else self._evaluate(x)
        binding = bool((step.multipliers > 0).any())
        return Solution(x, point, converged, iterations, float(step.residual), binding)


def _without_constraints(point: Point) -> Point:
    return replace(point, tightest=point.tightest[:0], slack=point.slack[:0])
