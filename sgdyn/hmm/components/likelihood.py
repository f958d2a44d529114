"""An emission and a transition rule on a panel, in standardised units.

*Values* are all the numbers that the kernels use, in one vector: the emission's, then the rule's.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import entr

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.transitions import Markov
from sgdyn.hmm.data.tiles import TiledPanel

# Compiled loops return to Python, for progress and Ctrl-C, after about this many operations.
_OPERATIONS_PER_CALL = 2e8
_WORTH_A_THREAD = 1e6  # operations; a shorter pass is over before another thread has woken
_MOST_DRAWS_AT_ONCE = 4  # Each holds the probabilities of the whole panel.
# A chunk has at most so many steps, and so many entries (2 MB) in its steps' transition matrices.
_STEPS_PER_CHUNK, _MOVES_PER_CHUNK = 8192, 2**18

Outcome = TypeVar("Outcome")


class Membership(NamedTuple):
    """Each step's group probabilities, and its part of its firm's log-likelihood."""

    filtered: Floats
    smoothed: Floats
    loglike: Floats


class Arrivals(NamedTuple):
    """The moves into some steps. A firm's first step is a sure move out of "group 0"."""

    rows: Integers  # (step, from): the row of the rule's table that governs the move
    before: Floats  # (step, group): the chance of the previous step's group, given the earlier rows
    forecast: Floats  # the same for this step's group
    backward: Floats  # (step, from, to): the chance of the previous group, given this one
    matrices: Floats  # (step, from, to): the transition probabilities


@dataclass(frozen=True)
class PanelLikelihood:
    """The likelihood of a panel. Its passes over the panel use up to `n_jobs` threads."""

    panel: TiledPanel
    emission: Emission
    rule: Markov
    n_jobs: int = -1

    @property
    def k_groups(self) -> int:
        """The number of groups."""
        return self.emission.k_groups

    @property
    def slope_places(self) -> Integers:
        """Where the rule's slopes are among the values."""
        return self.emission.size + np.arange(self.rule.n_coefficients)

    def on(self, panel: TiledPanel) -> Self:
        """Return the same model on another panel."""
        return replace(self, panel=panel)

    def sample(self, n_steps: int, rng: np.random.Generator, fit: Floats | None = None) -> Self:
        """Return the model on a sample of about `n_steps`, or itself if that is over half.

        The sample takes whole firms, or stretches of long ones, so that it has at least 200 pieces.
        Given each step's log-likelihood as `fit`, the pieces that fit worst are added, 1 for 50.
        """
        panel = self.panel
        if panel.n_steps < 2 * n_steps:
            return self
        offsets = np.arange(panel.n_steps) - panel.first_steps[panel.firm_of_step]
        starts = np.flatnonzero(offsets % (n_steps // 200) == 0)
        lengths = np.diff(starts, append=panel.n_steps)
        count = len(starts) * n_steps // panel.n_steps
        chosen = rng.permutation(len(starts))[:count]
        if fit is not None:
            excess = np.add.reduceat(fit - fit.mean(), starts) / np.sqrt(lengths)
            chosen = np.r_[chosen, np.argsort(excess)[: count // 50]]
        chosen = np.unique(chosen)
        return self.on(panel.stretches(starts[chosen], lengths[chosen]))

    @property
    def pass_cost(self) -> int:
        """Roughly the number of operations in one pass, which sizes batches of work."""
        k, panel, emission = self.k_groups, self.panel, self.emission
        per_cell, n_controls = emission.groups_size + k * (2 * k + 20), panel.controls.shape[1]
        if emission.shift or n_controls:
            per_cell += k * (1 + n_controls) * (panel.n_variables + n_controls)
        if self.rule.n_slopes:
            per_cell += k * k * (20 + (2 + len(self.rule.covariates)) ** 2 // 2)
        if self.rule.exit:
            per_cell += k * (20 + (2 + panel.covariates.shape[1]) ** 2)
        solving = (n_controls * panel.n_variables) ** 3 // 2
        fixed = 20_000 + solving + k * emission.m_step_cost
        return panel.n_cells * per_cell * (2 if panel.n_holes.any() else 1) + fixed

    @property
    def passes_per_call(self) -> int:
        """How many passes take a few tens of milliseconds."""
        return max(int(_OPERATIONS_PER_CALL / self.pass_cost), 1)

    def engine(
        self, mapper: Callable[..., Iterable[Any]] = map, guarded: bool = False
    ) -> hmm_kernels.Engine:
        """Return a new engine. If `guarded`, it refuses a collapsed group."""
        emission = self.emission.compile(self.panel, guarded)
        return hmm_kernels.Engine(
            self.panel.native, emission, self.rule.compile(self.panel), mapper
        )

    @contextmanager
    def threaded(self, guarded: bool = False) -> Iterator[hmm_kernels.Engine]:
        """Yield an engine that shares a large panel among threads."""
        with thread_map(self.n_jobs, self.panel.n_parts) as mapper:
            yield self.engine(mapper, guarded)

    @contextmanager
    def at(self, values: Floats) -> Iterator[hmm_kernels.Engine]:
        """Yield an engine that is set to `values`."""
        with self.threaded() as engine:
            require_valid(engine, values)
            yield engine

    def loglike(self, values: Floats) -> float:
        """Return the log-likelihood, or minus infinity outside the parameter space."""
        with self.threaded() as engine:
            return engine.evaluate() if engine.set(values) else -np.inf

    def gradient(self, values: Floats, totals: tuple[Floats, Floats]) -> Floats:
        """Return the gradient in every value, given the totals of an E-step there."""
        by_emission = self.emission.gradient(values, totals[0], self.panel)
        return np.r_[by_emission, self.rule.gradient(values, totals[1])]

    def membership(self, draws: Floats) -> Membership:
        """Filter and smooth at one vector of values, or average over rows of them."""
        draws = np.atleast_2d(draws)
        sums = self._zeros()
        with self.threaded() as engine:
            for values in draws:
                self._add_membership(engine, values, sums)
        for total in sums:
            total /= len(draws)
        return sums

    def at_each(
        self, draws: Floats, use: Callable[[Floats, Membership], Outcome]
    ) -> Iterator[Outcome]:
        """Filter and smooth at each row of values, and yield what `use` makes of each in turn.

        Threads share the rows, which speeds up `use` too, and a single long firm.
        """
        per_thread = threading.local()

        def at(values: Floats) -> Outcome:
            if not hasattr(per_thread, "engine"):
                per_thread.engine = self.engine()
            self._add_membership(per_thread.engine, values, membership := self._zeros())
            return use(values, membership)

        n_threads = _MOST_DRAWS_AT_ONCE if self.pass_cost > _WORTH_A_THREAD else 1
        with single_threaded_blas(), thread_map(self.n_jobs, n_threads) as mapper:
            for first in range(0, len(draws), _MOST_DRAWS_AT_ONCE):
                yield from mapper(at, draws[first : first + _MOST_DRAWS_AT_ONCE])

    def _add_membership(self, engine: hmm_kernels.Engine, values: Floats, sums: Membership) -> None:
        require_valid(engine, values)
        if not self.rule.exit:
            engine.smooth(*sums)
            return
        # The kernel's filter has already seen whether the firm lasts another period.
        engine.smooth(filtered := np.zeros_like(sums.filtered), sums.smoothed, sums.loglike)
        filtered /= self.rule.fate_chances(values, self.panel, slice(None))
        sums.filtered[:] += filtered / np.einsum("tk->t", filtered)[:, None]

    def _zeros(self) -> Membership:
        shape = self.panel.n_steps, self.k_groups
        return Membership(np.zeros(shape), np.zeros(shape), np.zeros(shape[0]))

    def arrivals(self, values: Floats, filtered: Floats, steps: Integers) -> Arrivals:
        """Describe the moves into some steps, before their rows are seen."""
        k, first = self.k_groups, self.panel.is_first[steps]
        # Under static membership a group that has underflowed can still win in the end.
        before = np.maximum(filtered[steps - 1], 1e-200)
        if self.rule.exit:
            before *= self.rule.fate_chances(values, self.panel, steps - 1)
            before /= before.sum(axis=1, keepdims=True)
        before[first] = np.eye(k)[0]
        periods = self.panel.period_of_step[steps]
        rows = 1 + k * self.rule.matrix_into(periods)[:, None] + np.arange(k)
        rows[first] = 0
        matrices = self.rule.matrices_at(values, periods, self.panel.covariates[steps - 1])
        firms = self.panel.firm_of_step[steps[first]]
        matrices[first] = self.rule.first_chances(values, self.panel, firms)[:, None]
        joint = before[:, :, None] * matrices
        forecast = np.maximum(np.einsum("tjk->tk", joint), np.finfo(float).tiny)
        return Arrivals(rows, before, forecast, joint / forecast[:, None], matrices)

    def shifted_rows(self, values: Floats, steps: Integers) -> Floats:
        """Return the rows of some steps, less their shift."""
        return self.panel.rows(steps) - self.emission.shifts(values, self.panel, steps)

    def chunks(
        self, start: int = 0, stop: int | None = None, size: int | None = None
    ) -> list[Integers]:
        """Cut a range of steps into pieces whose work arrays stay small."""
        size = size or min(_STEPS_PER_CHUNK, _MOVES_PER_CHUNK // self.k_groups**2)
        steps = np.arange(start, self.panel.n_steps if stop is None else stop)
        return [steps[first : first + size] for first in range(0, len(steps), size)]

    def entropy(self, values: Floats, membership: Membership) -> float:
        """Return the entropy of the firms' paths, given their rows."""
        total = entr(membership.smoothed[self.panel.last_steps]).sum()
        for steps in self.chunks():
            backward = self.arrivals(values, membership.filtered, steps).backward
            total += np.einsum("tjk,tk->", entr(backward), membership.smoothed[steps])
        return float(total)

    def viterbi(self, values: Floats) -> Integers:
        """Return each step's group on its firm's most probable path."""
        path = np.zeros(self.panel.n_steps, dtype=np.int32)
        with self.at(values) as engine:
            engine.viterbi(path)
        return path

    def permutation(self, order: Integers) -> Integers:
        """Return the positions of the values after old group `order[k]` becomes group k."""
        emission = np.arange(self.emission.size)
        self.emission.by_group(emission)[:] = self.emission.by_group(emission)[order]
        return np.r_[emission, self.emission.size + self.rule.permutation(order)]

    def standard_order(self, values: Floats) -> Integers:
        """Return the groups by ascending mean of the first variable, if the mask lets them move."""
        order = self.ascending(values)
        return order if self.rule.keeps_mask(order) else np.arange(self.k_groups)

    def in_standard_order(self, values: Floats) -> Floats:
        """Return the values with their groups in that order."""
        return values[self.permutation(self.standard_order(values))]

    def ascending(self, values: Floats) -> Integers:
        """Return the groups by ascending mean of the first variable."""
        return np.lexsort(self.emission.means(values).T[::-1])

    def is_misordered(self, values: Floats) -> bool:
        """Tell whether the mask rules out other moves than it names for groups in that order."""
        return self.rule.masked and not self.rule.keeps_mask(self.ascending(values))


def require_valid(engine: hmm_kernels.Engine, values: Floats) -> None:
    """Set an engine's values, refusing those outside the parameter space."""
    if not engine.set(np.ascontiguousarray(values)):
        raise ValueError(
            "The parameters are invalid: each covariance matrix must be positive definite, each "
            "probability, those of staying, of the first group and of a first category included, "
            "in [0, 1], and each parameter of a count within its bounds."
        )
