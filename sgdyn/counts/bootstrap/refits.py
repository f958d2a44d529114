"""Constrained Newton steps from the full sample's estimate, for many resamples at once.

Each resample's objective is that of `fit.sqp`, under the full sample's constraints. Stopping after
k steps gives the k-step bootstrap (Andrews 2002).

1. Hold still the coefficients of any category that a resample lacks.
2. Step all the others together, halving any step that overshoots.
3. If full refits are wanted, hand those that have not converged to `Newton`, one by one.
4. Shrink each one's dependence until every row is valid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.bootstrap.guards import Guards
from sgdyn.counts.bootstrap.identification import identify
from sgdyn.counts.bootstrap.stack import Stack
from sgdyn.counts.fit.sqp import Newton
from sgdyn.counts.likelihood.copula import LARGEST_CORRELATION
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.restrictions import open_directions, with_rows
from sgdyn.counts.likelihood.second_step import freeze_margins
from sgdyn.counts.numerics.quadratic import constrained_steps, inverse_roots

CAPPED = "a dispersion had no finite estimate"
UNFINISHED = "the refit did not converge"

# These two bound the KKT residual, which is about a step's squared length in standard errors.
_CONVERGED = 1e-7
_SHORT = 1.0  # a last step this short is taken without evaluating it
_TOLERATED_LOSS = 0.25  # of log-likelihood, since a step along a curved bound may lose a little
_LARGEST_VIOLATION = 0.5  # the bracket is 1 at independence, so more is far outside
_VIOLATION_TOLERANCE = 1e-6  # so small a violation is removed at the end, at no visible loss
_MOST_STEPS, _MOST_HALVINGS = 16, 12  # a resample that needs more would hold up the others
_BOLD_STEPS = 5  # most resamples need no more; the rest may be going round in a circle
_MOST_ITERATIONS = 100  # of `Newton`, which starts near the optimum
_MOST_KEPT_CELLS = 2**23  # 64 MB, for the rows' Hessians at the estimate
# A resample that leaves a category without events has no finite refit, and each step lowers that
# coefficient by about 1. Two steps settle the others, and leave this one near the lower end of an
# exact interval for a few events.
_SEPARATED_STEPS = 2


@dataclass
class Refits:
    """Where each resample's steps ended."""

    x: Floats  # shape (resamples, parameters); valid in every row of the full sample
    one_step: Floats  # after one more step, which ignores validity
    failures: np.ndarray  # why a resample has no estimate, or empty
    unseen: Floats | None  # see `Stack`


@dataclass
class _Points:
    """Each resample's quadratic model, with its constraints and then the parameters' limits."""

    x: Floats
    loglike: Floats
    gradient: Floats
    hessian: Floats
    lagrangian: Floats
    watched: Integers
    values: Floats
    jacobian: Floats
    multipliers: Floats

    def take(self, chosen: Flags) -> "_Points":
        return _Points(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def put(self, places: Integers, other: "_Points") -> None:
        for field in fields(self):
            getattr(self, field.name)[places] = getattr(other, field.name)

    @property
    def violation(self) -> Floats:
        return np.maximum(-self.values.min(axis=1), 0)

    @property
    def is_finite(self) -> Flags:
        total = self.loglike + self.lagrangian.sum(axis=(1, 2)) + self.values.sum(axis=1)
        return np.isfinite(total)


class Refitter:
    """Refits a model on resamples, from the full sample's estimate `x`.

    `limits` are as for `Newton`, and `gain` is the full sample's, from `one_step`.
    """

    def __init__(
        self, likelihood: CountLikelihood, x: Floats, limits: Floats, gain: Floats, constrain: bool
    ) -> None:
        self._likelihood, self._x, self._constrain = likelihood, x, constrain
        self._gain = gain * likelihood.sample.weights.sum()
        self._limits, self._free = limits.copy(), limits[0] < limits[1]
        if not (likelihood.kernel or likelihood.varies):
            pairs, cap = likelihood.parameters.dependence, LARGEST_CORRELATION
            self._limits[:, pairs] = limits[:, pairs].clip(-cap, cap)
        self._guards = Guards(likelihood, x, constrain)
        # Every path starts at the estimate, where the rows' derivatives need computing only once.
        self._first_terms = likelihood.row_terms(x, _MOST_KEPT_CELLS)
        sides, positions = np.nonzero(np.isfinite(self._limits) & self._free)
        # The last row is no constraint, and keeps the arrays from being empty.
        normals = np.eye(len(x))[positions] * (1 - 2 * sides)[:, None]
        self._limit_normals = np.vstack([normals, np.zeros(len(x))])
        self._limit_levels = np.append((2 * sides - 1) * self._limits[sides, positions], 1)

    @np.errstate(all="ignore")
    def refit(self, stack: Stack, stops: Sequence[int | None], progress: Progress) -> list[Refits]:
        """Follow each resample's path, and report it after so many steps, or (None) at its end."""
        unseen, separated = identify(self._likelihood, self._free, stack)
        stack = moving = replace(stack, unseen=unseen)
        x = np.tile(self._x, (len(stack), 1))
        gradient, settled = np.zeros_like(x), np.zeros(len(stack), bool)
        last = _MOST_STEPS if None in stops else max(filter(None, stops))
        live, reports = np.arange(len(stack)), {}
        points = self._examine(moving, x, None, False, progress)
        for step in range(1, last + 1):
            if len(live):
                moves, residuals = self._solve(points)
                x[live] = np.clip(points.x + moves, *self._limits)
                gradient[live] = points.gradient + (points.hessian @ moves[..., None])[..., 0]
                settled[live] = residuals < _CONVERGED
                onward = residuals >= (_CONVERGED if step < last else _SHORT)
                live, points, moving = live[onward], points.take(onward), moving.select(onward)
            if len(live):
                moved = self._search(moving, points, moves[onward], step > _BOLD_STEPS, progress)
                long = (residuals[onward] >= _SHORT) | ~moved
                x[live[long]], gradient[live[long]] = points.x[long], points.gradient[long]
                moved &= ~separated[live] | (step < _SEPARATED_STEPS)
                live, points, moving = live[moved], points.take(moved), moving.select(moved)
            if step in stops:
                reports[step] = self._report(
                    stack, x, gradient, settled, np.ones_like(settled), progress
                )
            if not len(live) and step >= max(filter(None, stops), default=0):
                break
        if None in stops:
            reports[0] = self._report(stack, x, gradient, settled, separated, progress)
        return [reports[stop or 0] for stop in stops]

    def _examine(
        self, stack: Stack, x: Floats, before: _Points | None, wary: bool, progress: Progress
    ) -> _Points:
        """Build the quadratic models, with the multipliers of the step that led here."""
        known = self._first_terms if before is None and not stack.simulated else None
        loglike, gradient, hessian = stack.evaluate(self._likelihood, x, known, progress)
        binding = None
        if wary and before:
            binding = np.where(before.multipliers[:, : self._guards.size] > 0, before.watched, -1)
        watched = self._guards.watch(x, x + self._last_steps(stack, gradient), binding)
        multipliers = np.zeros((len(x), watched.shape[1] + len(self._limit_levels)))
        validity = slice(watched.shape[1])
        if before is not None:
            same = watched[:, :, None] == before.watched[:, None]
            multipliers[:] = before.multipliers
            multipliers[:, validity] = (same * before.multipliers[:, None, validity]).sum(axis=2)
        values, jacobian, curvature = self._guards.linearize(x, watched, multipliers[:, validity])
        normals = np.broadcast_to(self._limit_normals, (len(x), *self._limit_normals.shape))
        return _Points(
            x.copy(),
            loglike,
            gradient,
            hessian,
            hessian + curvature,
            watched.copy(),
            np.hstack([values, x @ self._limit_normals.T + self._limit_levels]),
            np.hstack([jacobian, normals]),
            multipliers,
        )

    def _last_steps(self, stack: Stack, gradient: Floats) -> Floats:
        return gradient @ self._gain.T / stack.totals()[:, None]

    def _solve(self, points: _Points) -> tuple[Floats, Floats]:
        """Return the steps and the KKT residuals, and set the multipliers."""
        points.lagrangian[~(usable := points.is_finite)] = -np.eye(len(self._free))
        if not self._likelihood.is_stacked:
            moves, points.multipliers, residuals = self._step(points, self._free, usable)
            return moves, np.where(usable, residuals, np.nan)
        # The margins step first, and heed only their own limits. The pairs then step from where
        # that leaves their scores and the constraints.
        pairs = np.arange(len(self._free)) >= self._likelihood.parameters.dependence.start
        validity = np.arange(points.values.shape[1]) < points.watched.shape[1]
        alone = replace(
            points,
            lagrangian=np.where(usable[:, None, None], points.hessian, points.lagrangian),
            values=np.where(validity, 1, points.values),
            jacobian=points.jacobian * ~validity[:, None],
            multipliers=0 * points.multipliers,
        )
        first, _, first_residuals = self._step(alone, self._free & ~pairs, usable)
        gradient = points.gradient + (points.hessian @ first[..., None])[..., 0]
        values = points.values + (points.jacobian @ first[..., None])[..., 0]
        basis = open_directions(self._free & pairs, self._likelihood.restrictions)
        movable = (points.jacobian @ basis).any(axis=2)
        after = replace(points, gradient=gradient, values=np.where(movable, values, 1))
        second, points.multipliers, residuals = self._step(after, self._free & pairs, usable)
        return first + second, np.where(usable, first_residuals + residuals, np.nan)

    def _step(self, points: _Points, free: Flags, usable: Flags) -> tuple[Floats, Floats, Floats]:
        """Return the steps in some of the parameters, the multipliers and the KKT residuals."""
        curvatures, normals = -points.lagrangian[:, free][..., free], points.jacobian[..., free]
        binding = (points.multipliers > 0) & usable[:, None]
        if (tied := self._likelihood.restrictions) is None:
            within = inverse_roots(curvatures, normals, binding)
        else:
            basis = open_directions(free, tied)[free]
            within = basis @ inverse_roots(basis.T @ curvatures @ basis, normals @ basis, binding)
        roots = np.zeros((len(usable), len(free), within.shape[2]))
        roots[:, free] = within
        moves, multipliers, lengths = constrained_steps(
            roots, points.gradient, points.values, points.jacobian
        )
        return moves, multipliers, lengths + (multipliers * np.abs(points.values)).sum(axis=1)

    def _search(
        self, stack: Stack, points: _Points, moves: Floats, wary: bool, progress: Progress
    ) -> Flags:
        """Move the points, halving each step that overshoots. Tell which of them moved.

        A `wary` step keeps in view the constraints that bound, and must raise the log-likelihood
        less a penalty on the worst violation, as one of `Newton` must.
        """
        # Mending a violation has its price in log-likelihood.
        price = 2 * (points.multipliers * np.maximum(-points.values, 0)).sum(axis=1)
        least = points.loglike - price - _TOLERATED_LOSS
        waiting = np.ones(len(moves), bool)
        for halvings in range(_MOST_HALVINGS):
            before = points.take(waiting)
            x = np.clip(before.x + moves[waiting] / 2**halvings, *self._limits)
            trial = self._examine(stack.select(waiting), x, before, wary, progress)
            good = trial.is_finite & (trial.loglike > least[waiting])
            good &= trial.values.min(axis=1) > -_LARGEST_VIOLATION
            if self._likelihood.is_stacked:
                # That log-likelihood is the margins'. The pairs' gain follows from their slopes.
                pairs = self._likelihood.parameters.dependence
                move = (x - before.x)[:, pairs]
                bend = (before.hessian[:, pairs, pairs] @ move[..., None])[..., 0]
                gain = np.vecdot(trial.gradient[:, pairs] - bend / 2, move)
                good &= gain > -price[waiting] - _TOLERATED_LOSS
            elif wary:
                penalty = 1.5 * before.multipliers[:, : before.watched.shape[1]].sum(axis=1)
                mended = before.violation - trial.violation
                good &= trial.loglike - before.loglike + penalty * mended > 0
            places = np.flatnonzero(waiting)[good]
            points.put(places, trial.take(good))
            waiting[places] = False
            if not waiting.any():
                break
        return ~waiting

    def _report(
        self,
        stack: Stack,
        x: Floats,
        gradient: Floats,
        settled: Flags,
        stopped: Flags,
        progress: Progress,
    ) -> Refits:
        """Make the points valid, and hand to `Newton` those neither converged nor stopped."""
        x, gradient = x.copy(), gradient.copy()
        broken = ~np.isfinite(x + gradient).all(axis=1)
        x[broken] = self._x
        violations = self._guards.violations(x)
        broken |= np.isnan(violations)
        finished = stopped | (settled & (violations < _VIOLATION_TOLERANCE))
        for k in np.flatnonzero(~finished):
            x[k], gradient[k], broken[k] = self._finish(stack.select(np.arange(len(x)) == k))
            violations[k] = 0
            progress.advance(0)
        failures = np.where(broken, UNFINISHED, "").astype(object)
        for position, block in enumerate(self._likelihood.parameters.counts):
            if self._likelihood.equations[position].scaled:
                at_limit = np.isclose(x[:, None, block], self._limits[:, block], rtol=1e-6, atol=0)
                capped = (at_limit & self._free[block]).any(axis=(1, 2))
                failures[capped & (failures == "")] = CAPPED
        one_step = x + self._last_steps(stack, gradient)
        # The bracket less 1 is proportional to the dependence, so this lifts its least value to 0.
        x[:, self._likelihood.parameters.dependence] /= 1 + violations[:, None]
        return Refits(x, one_step, failures, stack.unseen)

    def _finish(self, alone: Stack) -> tuple[Floats, Floats, bool]:
        """Return one resample's optimum and its gradient there, and whether the search failed."""
        rows = self._guards.rows if self._likelihood.kernel else self._guards.rows[:0]
        # Rows of weight 0 carry the full sample's constraints. Their counts are at least 2, since
        # a bound can take the probability of the lowest count to 0.
        counts = np.maximum(self._likelihood.sample.counts[:, rows], 2)
        guarded = replace(
            alone,
            rows=np.append(alone.rows, rows),
            counts=np.hstack([alone.counts, counts]),
            weights=np.append(alone.weights, np.zeros(len(rows))),
        ).model(self._likelihood)
        if alone.unseen is not None:
            guarded = replace(
                guarded, restrictions=with_rows(guarded.restrictions, alone.unseen[0])
            )
        point = guarded.evaluate(self._x)
        if not point.is_finite:
            return self._x, np.zeros_like(self._x), True
        if not self._likelihood.is_stacked:
            found = Newton(guarded, self._limits, self._constrain).maximize(point, _MOST_ITERATIONS)
            return found.x, found.point.gradient, not found.converged
        apart, of_counts = guarded.independent(), guarded.parameters.margins
        newton = Newton(apart, self._limits[:, of_counts])
        margins = newton.maximize(apart.evaluate(self._x[of_counts]), _MOST_ITERATIONS)
        pairs = guarded.parameters.dependence
        x = np.append(margins.x, self._x[pairs])
        frozen = freeze_margins(guarded, x)
        limits = self._limits[:, pairs]
        # Start as near to independence as what is held or restricted allows.
        basis = open_directions(self._free[pairs], frozen.restrictions)
        point = frozen.evaluate(x[pairs] - basis @ (x[pairs] @ basis))
        if not point.is_finite:
            return self._x, np.zeros_like(self._x), True
        found = Newton(frozen, limits, self._constrain).maximize(point, _MOST_ITERATIONS)
        x[pairs], gradient = found.x, np.append(np.zeros(pairs.start), found.point.gradient)
        return x, gradient, not (margins.converged and found.converged)
