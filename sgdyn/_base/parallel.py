"""Parallel work and progress bars. No result may depend on the number of workers."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_PATIENCE = 2.0  # seconds before a bar appears unasked, so that quick calls print nothing
_ORDER_FOR_THREADS = 2000  # One thread factors a smaller matrix in a moment.


def n_workers(n_jobs: int) -> int:
    """Return how many of this machine's threads `n_jobs` stands for."""
    import joblib  # it takes longer to import than a small fit takes, and such a fit needs none

    return int(joblib.effective_n_jobs(max(_n_cores() + 1 + n_jobs, 1) if n_jobs < 0 else n_jobs))


@cache
def _n_cores() -> int:
    """Count the cores once: joblib reads the system's limits, which is as slow as a short pass."""
    import joblib

    return int(joblib.cpu_count())


def run_tasks(
    function: Callable[[Task], Outcome], tasks: Iterable[Task], n_jobs: int
) -> list[Outcome]:
    """Run independent tasks in threads, or on the backend that `joblib.parallel_config` names."""
    return list(stream_tasks(function, tasks, n_jobs, "list"))


def stream_tasks(
    function: Callable[[Task], Outcome],
    tasks: Iterable[Task],
    n_jobs: int,
    return_as: str = "generator",
) -> Iterator[Outcome]:
    """Yield the outcomes of `run_tasks` in order, each as soon as it is there."""
    import joblib

    tasks = list(tasks)
    workers = n_jobs if len(tasks) > 1 else 1
    with single_threaded_blas():
        parallel = joblib.Parallel(workers, prefer="threads", return_as=return_as)
        yield from parallel(map(joblib.delayed(function), tasks))


@contextmanager
def thread_map(n_jobs: int, n_parts: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """Yield a `map` that shares out the parts of one pass over the data, in order.

    joblib looks for results every 10 ms, which is longer than such a pass takes.
    """
    workers = min(n_workers(n_jobs), n_parts) if n_parts > 1 else 1
    if workers <= 1:
        yield map
    else:
        with ThreadPoolExecutor(workers) as pool:
            yield pool.map


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def reuse_freed_memory() -> None:
    """Have the C library keep one pass's temporary arrays for the next pass.

    glibc returns them to the system until it has once freed a larger block (M_MMAP_THRESHOLD in
    mallopt(3)). Without this block, never written to, mid-sized fits take up to twice as long.
    """
    np.empty(2**21)


class single_threaded_blas:
    """Keep BLAS from competing with our own threads.

    The limit is global, so it is lifted only when the last of several concurrent fits ends.
    threadpoolctl cannot limit Apple's Accelerate.
    """

    _lock = threading.Lock()
    _limit = ExitStack()
    _users: ClassVar[list[Any]] = []

    def __enter__(self) -> None:
        reuse_freed_memory()  # every long computation of either model begins here
        with self._lock:
            if not self._users:
                self._limit.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
            self._users.append(self)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users.remove(self)
            if not self._users:
                self._limit.close()


def blas_for_matrix(order: int) -> AbstractContextManager[None]:
    """Let BLAS use its threads only on a large matrix, for they spin idly long after their work."""
    return single_threaded_blas() if order < _ORDER_FOR_THREADS else nullcontext()


class Progress:
    """A progress bar that tasks advance, and that stops them once its `with` block is left.

    Threads cannot be interrupted, so after Ctrl-C each task ends at its next `advance`.

    With `show=None` the bar appears in a terminal or notebook once the work has taken two seconds.
    `ended` is the signal to stop, if that is shared with another bar.
    """

    def __init__(
        self,
        total: int | None = None,
        label: str = "",
        show: bool | None = False,
        ended: threading.Event | None = None,
    ) -> None:
        self._ended = ended or threading.Event()
        self._lock = threading.Lock()
        self._total, self._label, self._show = total, label, show
        self._due = time.monotonic() + (_PATIENCE if show is None else 0 if show else math.inf)
        self._done = 0
        self._bar: Any = None

    def advance(self, steps: int = 1) -> None:
        """Record finished steps."""
        with self._lock:
            if self._ended.is_set():
                raise CancelledError
            self._done += steps
            if self._bar is not None:
                self._bar.update(steps)
            elif time.monotonic() >= self._due:
                self._bar = self._open_bar()

    def _open_bar(self) -> Any:
        # A bar of text, because tqdm's widget warns in a notebook that lacks ipywidgets.
        from tqdm import tqdm

        # A notebook is no terminal, and colours standard error as it does a warning.
        in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        return tqdm(
            total=self._total,
            initial=self._done,
            desc=self._label,
            leave=False,
            file=sys.stdout if in_notebook else sys.stderr,
            disable=False if self._show or in_notebook else None,
        )

    def silent(self) -> Self:
        """Return a twin for inner work, which stops with this one but does not move its bar."""
        return type(self)(ended=self._ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._ended.set()
            if self._bar is not None:
                self._bar.close()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        # A worker in another process cannot reach the bar.
        return type(self), ()
