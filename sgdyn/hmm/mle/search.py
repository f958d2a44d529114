"""The search for the highest of the likelihood's local maxima.

1. Run EM from fresh starts, or from the maxima of a cheaper problem: a sample of a large panel, or
   a faster emission.
2. Vary the best maxima, and run EM from the variations until none improves (`breeding`).
3. Fit the nested models, and start from any that may be higher (`nested`).
4. Converge the best few fully (`refine`).
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress, single_threaded_blas
from sgdyn._base.types import Floats
from sgdyn.hmm.components.emission import DEFAULT_STARTS
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle import crew, em
from sgdyn.hmm.mle.breeding import Breeder
from sgdyn.hmm.mle.nested import nested_models, one_group_fewer, starts_from
from sgdyn.hmm.mle.population import Member, Mode, describe, merge
from sgdyn.hmm.mle.starts import Start

MOST_STARTS = 1_000_000  # more can only be a typing error
# A sample has this many rows, or this many for each value, and only a panel of four times as many
# gains by it.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_VALUE, _LEAST_SAMPLES_IN_PANEL = 10_000, 2, 4
_MOST_SAMPLES = 5  # bounds the time, should each sample bring a small gain
# A search seldom misses by more log-likelihood than this, so a nested model further below is safe.
_NESTED_GAP = 5
# With so few distinct maxima and collapses, each was met often, and nested models are skipped.
_FEW_ENDINGS = 3
# If a smaller share of fresh starts escapes collapse, the model with one group fewer is searched
# too. On real panels it was over 3/4, unless a variable was coarsely rounded or firms were few.
_FEW_SURVIVORS = 0.5
# A rough run may stop this far below its maximum, so up to four that close are all converged.
_CLOSE, _MOST_POLISHED = 1.0, 4
# On folds of real panels, this many starts beside the whole panel's maxima did as well as a search
# of 16 that began afresh, in half the time.
_STARTS_NEAR = 6


class Search(NamedTuple):
    """The maxima found, the best first, with their groups in any order; none if all collapsed."""

    modes: list[Mode]
    runs: int
    rivals: list[Floats]  # the best maximum of each of the best families


def search(
    likelihood: PanelLikelihood,
    n_starts: int,
    rng: np.random.Generator,
    n_jobs: int,
    progress: Progress,
) -> Search:
    """Find a likelihood's local maxima. A search of the default size also checks nested models."""

    def find(model: PanelLikelihood) -> Search:
        size = n_starts * model.emission.default_starts // likelihood.emission.default_starts
        return _search(replace(model, n_jobs=n_jobs), size, rng, progress)

    return _on_fastest(likelihood, find)


def _on_fastest(likelihood: PanelLikelihood, find: Callable[[PanelLikelihood], Search]) -> Search:
    """Search on a stand-in that has the same maxima, unless one of its parents falls short."""
    faster, is_exact = likelihood.emission.stand_in() or (likelihood.emission, False)
    if is_exact:
        found = find(replace(likelihood, emission=faster))
        if found.modes and not any(map(faster.falls_short, found.rivals)):
            return found
    return find(likelihood)


def _search(
    likelihood: PanelLikelihood, n_starts: int, rng: np.random.Generator, progress: Progress
) -> Search:
    n_jobs = likelihood.n_jobs
    with single_threaded_blas(), crew.helpers(n_jobs, progress) as helpers:
        plan = _Plan(copy.deepcopy(rng), helpers)
        breeder = plan.explore(likelihood, n_starts, rng)
        default = likelihood.emission.default_starts
        if n_starts >= default and breeder.endings > _FEW_ENDINGS and breeder.population.members:
            for nested in nested_models(likelihood):
                plan.overtake(breeder, nested, n_starts)
    return _found(breeder)


def search_near(
    likelihood: PanelLikelihood, rivals: list[Floats], rng: np.random.Generator, progress: Progress
) -> Search:
    """Find a panel's maxima in one thread, given the `rivals` of a panel that is much like it."""
    return _on_fastest(likelihood, lambda model: _search_near(model, rivals, rng, progress))


def _search_near(
    likelihood: PanelLikelihood, rivals: list[Floats], rng: np.random.Generator, progress: Progress
) -> Search:
    breeder = Breeder(likelihood, rng, crew.Helpers(progress))
    with single_threaded_blas():
        breeder.climb([Start(likelihood.rule.off_zero(values)) for values in rivals])
        n_starts = _STARTS_NEAR * likelihood.emission.default_starts / DEFAULT_STARTS
        if likelihood.k_groups > 1:
            breeder.climb_fresh(math.ceil(n_starts))
            breeder.evolve(_effort(likelihood, n_starts))
    return _found(breeder)


def _found(breeder: Breeder) -> Search:
    rivals = [member.mode.values for member in breeder.population.members]
    return Search(breeder.population.modes, breeder.runs, rivals)


@dataclass(frozen=True)
class _Plan:
    """The stages of a search. `seed` is its generator as it was at first."""

    seed: np.random.Generator
    helpers: crew.Helpers

    @property
    def first_rng(self) -> np.random.Generator:
        """With this, a nested model gets the very search that a fit of it makes."""
        return copy.deepcopy(self.seed)

    def explore(
        self, likelihood: PanelLikelihood, n_starts: int, rng: np.random.Generator
    ) -> Breeder:
        """Search one model, beginning with a cheaper problem if there is one."""
        breeder = Breeder(likelihood, rng, self.helpers)
        emission = likelihood.emission
        rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_VALUE * emission.size)
        if likelihood.k_groups == 1:
            breeder.climb_fresh(1)
            return breeder
        if stand_in := emission.stand_in():
            faster, is_exact = stand_in
            self._from_stand_in(breeder, replace(likelihood, emission=faster), is_exact, n_starts)
            if is_exact and breeder.population.modes:
                return breeder
            # Groups may differ in what the stand-in lacks, such as their dependence.
            breeder.climb_fresh((n_starts + 1) // 2)
        elif likelihood.panel.n_steps > _LEAST_SAMPLES_IN_PANEL * rows:
            self._from_samples(breeder, rows, n_starts)
            # Every run on every sample, the worst fitting firms included, has ended alike.
            if breeder.endings == 1 and breeder.population.members:
                return breeder
        else:
            breeder.climb_fresh((n_starts + 1) // 2)
            if breeder.survivors < _FEW_SURVIVORS * breeder.runs and likelihood.k_groups > 2:
                smaller = self.explore(one_group_fewer(likelihood), n_starts, self.first_rng)
                breeder.with_fewer_groups = smaller.population
                if not (smaller.population.modes or breeder.population.modes):
                    return breeder  # More groups only collapse sooner.
        breeder.evolve(_effort(likelihood, n_starts))
        if len(breeder.population.modes) > _FEW_ENDINGS:
            breeder.nudge(_effort(likelihood, n_starts))
        return breeder

    def _from_stand_in(
        self, breeder: Breeder, faster: PanelLikelihood, is_exact: bool, n_starts: int
    ) -> None:
        def start_at(rival: Member) -> Start:
            if is_exact:
                return Start(rival.mode.values)
            neutral = breeder.starts.neutral[: breeder.likelihood.emission.size]
            return Start(
                np.r_[neutral, rival.mode.values[faster.emission.size :]], rival.parent.groups
            )

        more = n_starts * DEFAULT_STARTS // breeder.likelihood.emission.default_starts
        scout = self.explore(faster, more, breeder.rng)
        breeder.adopt(scout, start_at, (n_starts + 1) // 2)

    def _from_samples(self, breeder: Breeder, rows: int, n_starts: int) -> None:
        """Search samples of a panel until one brings no better maximum of the whole."""
        likelihood, population, fit = breeder.likelihood, breeder.population, None
        for attempt in range(_MOST_SAMPLES):
            sample, best = likelihood.sample(rows, breeder.rng, fit), population.modes[:1]
            scout = self.explore(sample, n_starts // 2 + 1, breeder.rng)
            breeder.adopt(scout, lambda rival: Start(rival.mode.values), (n_starts + 1) // 2)
            if attempt and population.modes[:1] == best:
                break
            # A small group that the sample missed shows as rows that fit badly.
            if population.modes:
                fit = likelihood.membership(population.modes[0].values).loglike

    def overtake(self, breeder: Breeder, nested: PanelLikelihood, n_starts: int) -> None:
        """Climb from a nested model's best maximum, if that may be higher than the breeder's."""
        best, rng = breeder.population.members[0], breeder.rng
        probe = Breeder(nested, rng, self.helpers)
        start = probe.starts.without_weakest(best.parent, rng)
        probe.climb([start], best.mode.loglike - _NESTED_GAP)
        if not probe.population.modes:
            return
        # A search with a slow M-step is cut short, or those of the nested models would dominate.
        stand_in = nested.emission.stand_in()
        size = n_starts // 4 if stand_in and not stand_in[1] else n_starts
        rival = self.explore(nested, size, self.first_rng)
        for member in (*rival.population.members[:1], *probe.population.members):
            breeder.climb(starts_from(nested, member.parent, breeder.starts, rng))
        if breeder.population.members[0] is not best:
            breeder.evolve(_effort(breeder.likelihood, n_starts))


def _effort(likelihood: PanelLikelihood, n_starts: float) -> float:
    """Return the share of the default patience to spend: less where a cheaper problem led."""
    share = min(_LEAST_SAMPLES_IN_PANEL * _SAMPLE_ROWS / likelihood.panel.n_steps, 1)
    return share * likelihood.emission.search_effort * n_starts / DEFAULT_STARTS


def refine(climber: em.Climber, modes: list[Mode], climb: Callable[[Floats], em.Run]) -> list[Mode]:
    """Converge the best mode and its closest rivals fully. One may collapse or turn thin."""
    polished: list[Mode] = []
    while modes and (not polished or _is_close_rival(modes[0], polished)):
        rough, *modes = modes
        run = climb(rough.values)
        if run.loglike > -np.inf:
            mode = describe(climber.likelihood, climber.engine, run.values)
            mode.found, mode.iterations, mode.converged = rough.found, run.iterations, run.converged
            polished.append(mode)
    return merge(merge([], polished), modes)


def _is_close_rival(mode: Mode, polished: list[Mode]) -> bool:
    best = min(polished, key=lambda each: each.rank)
    close = len(polished) < _MOST_POLISHED and abs(best.loglike - mode.loglike) < _CLOSE
    return close or mode.rank < best.rank
