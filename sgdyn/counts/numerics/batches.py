"""Work on many rows: a batch at a time, or on a few rows that stand for all."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sgdyn._base.parallel import reuse_freed_memory, single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers

_FIRST_ROWS = 5000  # unless a fifth of these repeat another, equal rows are not looked for


def in_batches(
    function: Callable[[slice], Floats], n_rows: int, batch_rows: int, n_jobs: int
) -> Floats:
    """Apply a function to slices of rows, in `n_jobs` threads, and join along the last axis."""
    reuse_freed_memory()
    if n_rows <= batch_rows:
        return function(slice(0, n_rows))

    @np.errstate(all="ignore")
    def run(start: int) -> Floats:
        return function(slice(start, start + batch_rows))

    starts = range(0, n_rows, batch_rows)
    with single_threaded_blas(), thread_map(n_jobs, len(starts)) as mapper:
        # Each part is moved to its place as it comes, so the parts are never all held at once.
        for start, part in zip(starts, mapper(run, starts), strict=True):
            if not start:
                whole = np.empty((*part.shape[:-1], n_rows), part.dtype)
            whole[..., start : start + batch_rows] = part
    return whole


def spread_rows(means: Floats, weights: Floats, size: int) -> Integers:
    """Choose rows that stand for all in equal shares, given means of shape (counts, rows).

    Evenly spaced ranks do that far better than a random choice. The rows are cut into strips by the
    first count's mean, and ranked within each by the others'.
    """
    first, *others = np.log(means + 1e-300)
    order = np.argsort(first)
    if others:
        strips = np.floor(weights[order].cumsum() / weights.sum() * (int(np.sqrt(size)) - 1e-6))
        rest = np.sum(others, axis=0)[order]
        order = order[np.argsort(strips + (rest - rest.min()) / (2 * np.ptp(rest) + 1e-9))]
    reached = weights[order].cumsum()
    return order[np.searchsorted(reached, (np.arange(size) + 0.5) / size * reached[-1])]


def distinct_points(points: Floats) -> tuple[Floats, Integers | slice]:
    """Merge equal points if they are many, as under dummies, and say which each has become."""
    # Irrational multiples give different points different sums.
    multiples = np.sqrt(np.arange(len(points)) + np.pi)
    first = multiples @ points[:, :_FIRST_ROWS]
    if len(pd.unique(first)) > 0.8 * len(first):
        return points, slice(None)
    copies, distinct = pd.factorize(multiples @ points)
    merged = np.empty((len(points), len(distinct)))
    merged[:, copies] = points
    return merged, copies
