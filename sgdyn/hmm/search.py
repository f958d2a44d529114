"""The global search: many starts, then variations on the best maxima until none improves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress, run_tasks
from sgdyn._base.types import Floats
from sgdyn._native import hmm_kernels
from sgdyn.hmm import em
from sgdyn.hmm.likelihood import Likelihood
from sgdyn.hmm.starts import Parent, Starts

DEFAULT_STARTS, MOST_STARTS = 96, 1_000_000
# For an M-step that runs in Python
INTERPRETED_STARTS = 16
_TASKS_PER_ROUND = 8
_PLAIN_ITERATIONS = 12
_MOST_ITERATIONS = 300
_ROUGH_TOLERANCE = 1e-4
# Runs that end this close in log-likelihood, with the same group sizes, found the same maximum.
_SAME_HEIGHT = 0.02
_PARENTS = 8
_MOST_ROUNDS = 40
# A larger panel is searched on a sample of about this many rows, or this many for each value.
_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_VALUE = 2
_INTERPRETED_SAMPLE_ROWS = 100_000
_MOST_SAMPLES = 5
# A sample's maxima within this of its best are climbed on the whole panel.
_RIVAL_GAP = 50


@dataclass
class Mode:
    """A local maximum, with its groups in the standard order.

    A *thin* one has a group of hardly more rows than its covariance matrix needs. Such a group
    can fit a few rows by chance, so thin maxima rank below all others.
    """

    values: Floats
    loglike: float
    sizes: Floats
    thin: bool
    found: int = 1
    iterations: int = 0
    parent: Parent | None = None

    @property
    def rank(self) -> tuple[bool, float]:
        """A key that sorts the best first."""
        return self.thin, -self.loglike

    def matches(self, other: "Mode") -> bool:
        """Tell whether two runs ended at the same maximum."""
        return abs(self.loglike - other.loglike) < _SAME_HEIGHT and bool(
            abs(np.sort(self.sizes) - np.sort(other.sizes)).max() < 0.5 + 0.002 * self.sizes.sum()
        )


def describe(likelihood: Likelihood, engine: hmm_kernels.Engine, values: Floats) -> Mode:
    """Put the groups in order, and measure the height and the groups' sizes."""
    values = values[likelihood.permutation(likelihood.standard_order(values))]
    engine.set(values)
    sizes = likelihood.emission.sizes(engine.expect()[0])
    return Mode(values, engine.loglike, sizes, sizes.min() < 2 * likelihood.emission.least_rows)


class Search(NamedTuple):
    """The local maxima found, the best first, and the number of runs; none if all collapsed."""

    modes: list[Mode]
    runs: int


def search(
    likelihood: Likelihood,
    n_starts: int,
    rng: np.random.Generator,
    n_jobs: int,
    progress: Progress,
) -> Search:
    """Search a panel, or samples of it until one brings no better maximum of the whole."""
    wanted = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_VALUE * likelihood.emission.size)
    if likelihood.emission.interpreted:
        wanted = _INTERPRETED_SAMPLE_ROWS
    sample = likelihood.sample(wanted, rng)
    if sample is likelihood:
        return _explore(likelihood, n_starts, rng, n_jobs, progress)
    modes: list[Mode] = []
    runs = 0
    with likelihood.threaded(n_jobs, guarded=True) as engine:
        for attempt in range(_MOST_SAMPLES):
            found, count = _explore(sample, n_starts // 2 + 1, rng, n_jobs, progress)
            best, runs = modes[0] if modes else None, runs + count
            for mode in found[:_PARENTS]:
                if found[0].loglike - mode.loglike < _RIVAL_GAP:
                    finished = _finish(likelihood, engine, mode.values, progress)
                    modes = merge(modes, [replace(whole, found=mode.found) for whole in finished])
            if attempt and (not modes or modes[0] is best):
                break
            # A small group that the sample missed shows as rows that fit badly.
            fit = likelihood.membership(modes[0].values).loglike if modes else None
            sample = likelihood.sample(wanted, rng, fit)
    return Search(modes, runs)


def merge(modes: list[Mode], new: list[Mode]) -> list[Mode]:
    """Add maxima to a ranked list, counting those that it already holds."""
    modes = list(modes)
    for mode in new:
        twin = next((known for known in modes if known.matches(mode)), None)
        if twin is None:
            modes.append(mode)
        else:
            twin.found += mode.found
    return sorted(modes, key=lambda mode: mode.rank)


def _explore(
    likelihood: Likelihood,
    n_starts: int,
    rng: np.random.Generator,
    n_jobs: int,
    progress: Progress,
) -> Search:
    starts = Starts(likelihood)

    def one_round(modes: list[Mode], n_runs: int) -> list[Mode]:
        parents = [_as_parent(likelihood, mode) for mode in modes[:_PARENTS]]
        shares = [
            len(part) for part in np.array_split(range(n_runs), _TASKS_PER_ROUND) if len(part)
        ]
        tasks = zip(shares, rng.spawn(len(shares)), strict=True)
        found = run_tasks(partial(_climb, starts, parents, progress), tasks, n_jobs)
        return merge(modes, [mode for batch in found for mode in batch])

    if likelihood.k_groups == 1:
        return Search(one_round([], 1), 1)
    size = (n_starts + 1) // 2
    modes, rounds, idle = one_round([], size), 1, 0
    while idle < _patience(modes) and rounds < _MOST_ROUNDS:
        best = modes[0] if modes else None
        modes, rounds = one_round(modes, size), rounds + 1
        idle = idle + 1 if not modes or modes[0] is best else 0
    return Search(modes, rounds * size)


def _patience(modes: list[Mode]) -> int:
    """Return how many rounds may pass without a new best.

    A better maximum can hide longer where maxima are many and the best one is rarely reached.
    """
    rarity = sum(mode.found for mode in modes) / modes[0].found if modes else 1
    return int(np.clip(min(len(modes) / 10, rarity), 1, 6))


def _as_parent(likelihood: Likelihood, mode: Mode) -> Parent:
    if mode.parent is None:
        groups = likelihood.viterbi(mode.values)[likelihood.panel.observed]
        mode.parent = Parent(mode.values, groups)
    return mode.parent


def _climb(
    starts: Starts,
    parents: list[Parent],
    progress: Progress,
    task: tuple[int, np.random.Generator],
) -> list[Mode]:
    """Draw some starts, and take each to its maximum."""
    likelihood, (n_runs, rng) = starts.likelihood, task
    engine = likelihood.engine(guarded=True)
    modes = []
    for _ in range(n_runs):
        if parents and rng.random() < 0.75:
            first = parents[min(rng.geometric(0.35), len(parents)) - 1]
            start = starts.vary(first, parents[rng.integers(len(parents))], rng)
        else:
            start = starts.fresh(rng)
        if starts.place(engine, start):
            run = em.iterate(
                likelihood, engine, engine.get(), _PLAIN_ITERATIONS, _ROUGH_TOLERANCE, progress
            )
            modes += _finish(likelihood, engine, run.values, progress)
        progress.advance()
    return modes


def _finish(
    likelihood: Likelihood, engine: hmm_kernels.Engine, values: Floats, progress: Progress
) -> list[Mode]:
    run = em.accelerate(likelihood, engine, values, _MOST_ITERATIONS, _ROUGH_TOLERANCE, progress)
    return [describe(likelihood, engine, run.values)] if run.loglike > -np.inf else []


def refine(
    likelihood: Likelihood,
    engine: hmm_kernels.Engine,
    modes: list[Mode],
    climb: Callable[..., em.Run],
    maxiter: int,
    tol: float,
    progress: Progress,
) -> list[Mode]:
    """Converge the best mode and its closest rivals fully. One may collapse on the way."""
    polished: list[Mode] = []
    while modes and (not polished or _is_close_rival(modes[0], polished)):
        rough, *modes = modes
        run = climb(likelihood, engine, rough.values, maxiter, tol, progress)
        if run.loglike > -np.inf:
            mode = describe(likelihood, engine, run.values)
            polished.append(replace(mode, found=rough.found, iterations=run.iterations))
    return merge(merge([], polished), modes)


def _is_close_rival(mode: Mode, polished: list[Mode]) -> bool:
    return len(polished) < 4 and abs(polished[0].loglike - mode.loglike) < 1
