"""How well the Gibbs sampler's chains have mixed: R-hat and effective sample sizes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sgdyn._base.parallel import Progress, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.mle.time_profile import time_places

STATISTICS = "r_hat", "ess_bulk", "ess_tail"
# Time effects mix alike, so of more than the first number the second stand for all.
_MOST_JUDGED_EFFECTS, _JUDGED_EFFECTS = 500, 50
_DRAWS_FOR_THREADS = 4000  # Shorter chains would only make the threads wait for each other.


def estimated(spec: GroupSpec, covariances: bool) -> Integers:
    """Return where the estimated values are, with or without the covariances."""
    emission, rule = spec.emission, spec.rule
    positions = np.arange(emission.size + rule.size)
    chosen = emission.headline
    if covariances:
        chosen = np.flatnonzero(emission.sources == positions[: emission.size])
    chances = rule.table(positions)[rule.free_rows][rule.is_estimated[rule.free_rows]]
    return np.r_[chosen, emission.size + rule.free_coefficients, chances]


def judged(spec: GroupSpec) -> Integers:
    """Return where the values are by which a summary judges the chains."""
    times = time_places(spec.emission)
    every = len(times) // _JUDGED_EFFECTS if len(times) > _MOST_JUDGED_EFFECTS else 1
    skipped = np.setdiff1d(times, times[::every])
    return np.setdiff1d(estimated(spec, covariances=False), skipped, assume_unique=True)


def diagnose(
    draws: Floats, positions: Integers, statistics: Sequence[str], n_jobs: int, disp: bool | None
) -> pd.DataFrame:
    """Return some `STATISTICS` of the (chain, draw, value) draws at some positions."""
    from arviz_stats.base import array_stats

    def of_value(position: int) -> list[float]:
        series = np.ascontiguousarray(draws[..., position])
        # R-hat needs two chains, so a lone one is compared with itself, half against half.
        halves = series if len(series) > 1 else series[:, series.size % 2 :].reshape(2, -1)
        compute = {
            "r_hat": lambda: array_stats.rhat(halves),
            "ess_bulk": lambda: array_stats.ess(series, method="bulk"),
            "ess_tail": lambda: array_stats.ess(series, method="tail", prob=(0.05, 0.95)),
        }
        progress.advance()
        return [float(compute[name]()) for name in statistics]

    n_jobs = n_jobs if draws[..., 0].size > _DRAWS_FOR_THREADS else 1
    with (
        thread_map(n_jobs, len(positions)) as mapper,
        Progress(len(positions), "Diagnostics", disp) as progress,
    ):
        return pd.DataFrame(mapper(of_value, positions), positions, list(statistics))
