"""Threads that make the search's runs, a round at a time.

The calling thread draws the next round and takes in the last while the others run EM, and joins
them in between. A run's outcome does not depend on the thread that makes it.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress, n_workers
from sgdyn._base.types import Floats
from sgdyn._native import hmm_kernels
from sgdyn.hmm.mle.starts import Parent, Start, Starts

# The runs of a *round* are drawn together. Two rounds are under way at a time.
ROUND = 8
# A run only has to rank its maximum; the best few are converged afterwards.
_MOST_ITERATIONS, _ROUGH_TOLERANCE = 300, 1e-4
# A run is given up when this many more iterations at its present pace would not reach its goal.
# On real panels that halves the iterations, and loses about one in twenty of the runs that would.
_LOOKAHEAD = 30


class Attempt(NamedTuple):
    """A start, the log-likelihood that its run must be able to reach, and the runs it counts as."""

    start: Start
    goal: float = -np.inf
    runs: int = 1
    is_retry: bool = False  # It carries an earlier run on.
    may_reorder: bool = True


class Outcome(NamedTuple):
    """How a run ended; `hmm_kernels.Round` explains the log-likelihood. The arrays are views."""

    attempt: Attempt
    iterations: int
    loglike: float
    values: Floats
    totals: Floats
    groups: np.ndarray
    fits: Floats
    met_known: bool  # stays as `Round` was given it if the run could not start

    @property
    def stopped_short(self) -> bool:
        """Whether the run ended as it neared a known maximum."""
        return bool(self.met_known and self.loglike > -np.inf)

    @property
    def parent(self) -> Parent:
        """The maximum, in arrays of its own. Single precision halves what the parents hold."""
        fits = np.maximum(self.fits, -1e30).astype(np.float32)
        return Parent(self.values.copy(), self.groups.copy(), fits)


class Helpers(NamedTuple):
    """The threads beside the caller's, and the progress that all report to."""

    progress: Progress
    pool: ThreadPoolExecutor | None = None
    n_threads: int = 0


@contextmanager
def helpers(n_jobs: int, progress: Progress) -> Iterator[Helpers]:
    """Yield threads, so that up to `n_jobs` work in all."""
    if (count := min(n_workers(n_jobs), ROUND) - 1) < 1:
        yield Helpers(progress)
        return
    with ThreadPoolExecutor(count) as pool:
        try:
            yield Helpers(progress, pool, count)
        except BaseException:
            # After Ctrl-C the threads must hear of it before they are waited for.
            progress.__exit__()
            raise


class Batch(NamedTuple):
    """A round that is under way."""

    attempts: list[Attempt]
    runs: hmm_kernels.Round
    columns: tuple[np.ndarray, ...]  # the arrays behind the fields of `Outcome`
    tasks: list[Future[None]]


class Crew:
    """Runs EM on one likelihood, from the starts of any number of rounds."""

    def __init__(self, starts: Starts, helpers: Helpers) -> None:
        self.starts, self.helpers = starts, helpers
        self._iterations_per_call = starts.likelihood.passes_per_call
        self._own = self._new_runner()
        self._idle: list[hmm_kernels.Runner] = []

    def _new_runner(self) -> hmm_kernels.Runner:
        starts, limits = self.starts, (_MOST_ITERATIONS, _ROUGH_TOLERANCE, _LOOKAHEAD)
        places = starts.cells, starts.steps, starts.spell_of_cell
        # Half a row of the whole panel in each group keeps a start's covariances regular.
        blur = 0.5 / len(starts.cells)
        return hmm_kernels.Runner(starts.likelihood.engine(guarded=True), *places, *limits, blur)

    def submit(self, attempts: list[Attempt], known: Floats) -> Batch | None:
        """Hand some runs to the threads, with the log-likelihoods at which they may stop short."""
        if not (n := len(attempts)):
            return None
        starts = self.starts
        begins = [self._in_order(attempt.start) for attempt in attempts]
        values = np.array([start.values for start in begins])
        groups, regroup = np.empty((n, len(starts.cells)), np.int8), np.zeros(n, np.int8)
        for run, start in enumerate(begins):
            if start.groups is not None:
                groups[run], regroup[run] = start.groups, start.steps
        goals = np.array([attempt.goal for attempt in attempts])
        loglikes, iterations = np.full(n, np.nan), np.zeros(n, dtype=np.intp)
        totals = np.empty((n, self._own.totals_size))
        fits = np.zeros((n, starts.k_groups, starts.n_spells))
        may_stop = np.array([not attempt.is_retry for attempt in attempts], np.int8)
        columns = iterations, loglikes, values, totals, groups, fits, may_stop
        runs = hmm_kernels.Round(*columns, regroup, goals, known)
        _, pool, count = self.helpers
        tasks = [pool.submit(self._help, runs) for _ in range(min(count, n))] if pool else []
        return Batch(attempts, runs, columns, tasks)

    def _in_order(self, start: Start) -> Start:
        """Number a start's groups as any mask of moves expects."""
        if not self.starts.likelihood.rule.masked:
            return start
        values = self._own.place(*start)
        return start if values is None else Start(self.starts.in_order(values))

    def finish(self, batch: Batch, following: Batch | None) -> list[Outcome]:
        """Join in a round until it is done. Waiting time goes to the following one."""
        self._work(self._own, batch.runs, len(batch.attempts))
        for task in batch.tasks:
            while following and not task.done() and self._work(self._own, following.runs, 1):
                pass
            task.result()
        self.helpers.progress.advance(len(batch.attempts))
        return [Outcome(*run) for run in zip(batch.attempts, *batch.columns, strict=True)]

    def _help(self, runs: hmm_kernels.Round) -> None:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self._new_runner()
        self._work(runner, runs, 2**30)
        self._idle.append(runner)

    def _work(self, runner: hmm_kernels.Runner, runs: hmm_kernels.Round, most: int) -> int:
        """Make up to `most` runs, returning to Python now and then for Ctrl-C."""
        begun = runner.work(runs, self._iterations_per_call, most)
        while runner.is_busy:
            self.helpers.progress.advance(0)
            begun += runner.work(runs, self._iterations_per_call, most - begun)
        return begun
