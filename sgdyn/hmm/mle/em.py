"""Finding one local maximum of the log-likelihood, less the rule's penalty, by EM.

`iterate` is plain EM, and `accelerate` extrapolates along its path. `polish` repeats these steps:

1. Run accelerated EM until an iteration gains less than `tol`.
2. Set to 0 the tiny probabilities that EM is shrinking, and raise those that it is enlarging.
3. If there were none, stop when the first-order conditions hold, or else tighten `tol`.

An emission with a slow M-step has compiled *finishers* take these steps first, and as a rule only
has to confirm their maximum.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Floats
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.likelihood import PanelLikelihood

# A fit has converged when no derivative exceeds this, in standard errors at known membership.
GRADIENT_TOLERANCE = 1e-3
_FINAL_GRADIENT = GRADIENT_TOLERANCE / 10  # at which a climb ends, well within that
# A probability behind fewer expected moves than this is tried at exactly 0.
_NEGLIGIBLE_COUNT = 1e-3

Measure = Callable[[PanelLikelihood, Floats, tuple[Floats, Floats]], float]


class Run(NamedTuple):
    """Where EM has got to. `loglike` is minus infinity if a group has collapsed."""

    values: Floats
    loglike: float
    iterations: int = 0
    converged: bool = False  # whether the first-order conditions were seen to hold


class Climber(NamedTuple):
    """Runs EM on an engine of a likelihood, returning to Python now and then for `progress`."""

    likelihood: PanelLikelihood
    engine: hmm_kernels.Engine
    progress: Progress

    def iterate(self, values: Floats, maxiter: int, tol: float) -> Run:
        """Run plain EM. The log-likelihood is that of the last E-step."""
        if not self.engine.set(values):
            return Run(values, -np.inf)
        done = 0
        while done < maxiter:
            batch = min(self.likelihood.passes_per_call, maxiter - done)
            finished = self.engine.em(batch, tol)
            done += finished
            self.progress.advance(0)
            if finished < batch:
                break
        return Run(
            self.engine.get(), self.engine.loglike if maxiter else self.engine.evaluate(), done
        )

    def accelerate(self, values: Floats, maxiter: int, tol: float) -> Run:
        """Run EM with squared extrapolation (Varadhan and Roland 2008). It never goes downhill."""
        if not self.engine.set(values):
            return Run(values, -np.inf)
        done, batch = 0, self.likelihood.passes_per_call
        while True:
            finished, ended = self.engine.climb(min(batch, maxiter - done), tol)
            done += finished
            self.progress.advance(0)
            if ended or done >= maxiter:
                return Run(self.engine.get(), self.engine.loglike, done)

    def polish(self, values: Floats, maxiter: int, tol: float) -> Run:
        """Climb until the gradient vanishes, setting probabilities that tend to 0 to just 0."""
        likelihood, done = self.likelihood, 0
        for finisher in likelihood.emission.finishers():
            if done >= maxiter or finisher.falls_short(values):
                break
            model = replace(likelihood, emission=finisher)
            faster = Climber(model, model.engine(guarded=True), self.progress)
            # Its own gradient is not measured, so a tighter `tol` has to make that small.
            run = faster._converge(values, maxiter - done, tol / 100, _largest_rule_gradient)
            if run.loglike == -np.inf:
                break
            values, done = run.values, done + run.iterations
        if done and not self.engine.set(values):
            values = likelihood.emission.made_valid(values)
        if done and self.engine.set(values):
            totals = self.engine.expect()
            converged = bool(largest_gradient(likelihood, values, totals) < _FINAL_GRADIENT)
            if converged or done >= maxiter:
                return Run(values, self.engine.loglike, done, converged)
        run = self._converge(values, maxiter - done, tol, largest_gradient)
        return run._replace(iterations=done + run.iterations)

    def _converge(self, values: Floats, maxiter: int, tol: float, gradient: Measure) -> Run:
        """Repeat the steps at the top of this file, until a measure of the gradient is small."""
        likelihood, engine, rule, done = self.likelihood, self.engine, self.likelihood.rule, 0
        lifted = np.zeros_like(rule.allowed)
        while True:
            run = self.accelerate(values, maxiter - done, tol)
            done += max(run.iterations, 1)
            if run.loglike == -np.inf or done >= maxiter or np.array_equal(run.values, values):
                return run._replace(iterations=done)
            engine.set(run.values)
            totals = engine.expect()
            counts, growth = _growth(likelihood, run.values, totals)
            values = run.values.copy()
            table = rule.table(values)
            at_zero = table <= rule.floors
            # EM scales a probability, so it neither reaches 0 nor leaves it in good time.
            drop = (counts < _NEGLIGIBLE_COUNT) & (growth < 0) & ~at_zero & ~lifted
            lift = (counts < _NEGLIGIBLE_COUNT / 10) & (growth > GRADIENT_TOLERANCE) & ~lifted
            if drop.any() or lift.any():
                lifted |= lift
                table[drop] = 0
                table += lift * _NEGLIGIBLE_COUNT / np.maximum(counts.sum(axis=1, keepdims=True), 1)
                table /= table.sum(axis=1, keepdims=True)
            elif gradient(likelihood, values, totals) < _FINAL_GRADIENT:
                return Run(values, engine.loglike, done, converged=True)
            else:
                tol /= 10


def _growth(
    likelihood: PanelLikelihood, values: Floats, totals: tuple[Floats, Floats]
) -> tuple[Floats, Floats]:
    """Return the counts behind the probabilities, and the rate at which EM would raise each."""
    counts, current = likelihood.rule.balance(values, totals[1])
    measured = likelihood.rule.allowed & (counts.sum(axis=1, keepdims=True) > 1e-6)
    return counts, np.divide(counts - current, current, np.zeros_like(counts), where=measured)


def largest_gradient(
    likelihood: PanelLikelihood, values: Floats, totals: tuple[Floats, Floats]
) -> float:
    """Measure how far the first-order conditions are from holding, free of units."""
    by_emission = likelihood.emission.largest_gradient(values, totals[0], likelihood.panel)
    return max(by_emission, _largest_rule_gradient(likelihood, values, totals))


def _largest_rule_gradient(
    likelihood: PanelLikelihood, values: Floats, totals: tuple[Floats, Floats]
) -> float:
    by_slopes = abs(likelihood.rule.slope_gradients(values, totals[1])).max(initial=0)
    counts, growth = _growth(likelihood, values, totals)
    # A probability at 0 is optimal if EM would shrink it, but not if EM would enlarge it.
    return max(by_slopes, growth.max(), (abs(growth) * np.sqrt(counts)).max())
