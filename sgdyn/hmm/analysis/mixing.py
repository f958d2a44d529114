"""How well the Gibbs sampler's chains have mixed: R-hat and effective sample sizes."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from sgdyn._base.parallel import Progress, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.mle.time_profile import time_places

STATISTICS = "r_hat", "ess_bulk", "ess_tail"
# Time effects mix alike, so of more than the first number the second stand for all.
_MOST_JUDGED_EFFECTS, _JUDGED_EFFECTS = 500, 50
_DRAWS_FOR_THREADS = 4000  # Shorter chains would only make the threads wait for each other.
_DRAWS_PER_BATCH = 2**16  # 0.5 MB, so that temporary arrays stay in the cache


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


def _normal_scores(series: Floats) -> Floats:
    """Replace each value's (chain, draw) draws by the normal quantiles of their ranks (Blom's).

    Equal draws share their average rank. scipy's `rankdata` also keeps them in their order, which
    takes several times as long.
    """
    draws = series.reshape(len(series), -1)
    n = draws.shape[1]
    order = np.argsort(draws) + n * np.arange(len(draws))[:, None]
    firsts = np.flatnonzero(np.diff(draws.take(order), prepend=-np.inf))
    counts = np.diff(firsts, append=draws.size)
    by_half_rank = ndtri((np.arange(2, 2 * n + 1) / 2 - 3 / 8) / (n + 1 / 4))
    scores = np.empty(draws.size)
    scores[order.ravel()] = by_half_rank[2 * (firsts % n) + counts - 1].repeat(counts)
    return scores.reshape(series.shape)


def _even(series: Floats) -> Floats:
    """Drop the middle one of an odd number of draws, which is in neither half of its chain."""
    length = series.shape[-1]
    return np.delete(series, length // 2, axis=-1) if length % 2 else series


def _statistic(name: str, series: Floats) -> Floats:
    """Return one of `STATISTICS` for (value, chain, draw) draws.

    arviz-stats would rank the draws and find their quantiles one value at a time, which takes
    longer than the statistics do. So it is given them ready.
    """
    from arviz_stats.base import array_stats

    if name == "ess_bulk":
        return np.asarray(array_stats.ess(_normal_scores(_even(series)), method="mean"))
    if name == "ess_tail":
        limits = np.quantile(series, [0.05, 0.95], axis=(1, 2), keepdims=True)
        return np.min(array_stats.ess(1.0 * (series <= limits), method="mean"), axis=0)
    # R-hat needs two chains, so a lone one is compared with itself, half against half.
    if series.shape[1] == 1:
        series = series[..., series.shape[2] % 2 :].reshape(len(series), 2, -1)
    series = _even(series)
    # Chains may differ in their centres, or in their distances from the centre.
    distances = abs(series - np.median(series, axis=(1, 2), keepdims=True))
    r_hats = [array_stats.rhat(_normal_scores(of), method="split") for of in (series, distances)]
    return np.fmax(*r_hats)


def diagnose(
    draws: Floats, positions: Integers, statistics: Sequence[str], n_jobs: int, disp: bool | None
) -> pd.DataFrame:
    """Return some `STATISTICS` of the (chain, draw, value) draws at some positions."""

    def of_batch(batch: Integers) -> Floats:
        series = np.ascontiguousarray(np.moveaxis(draws[..., batch], -1, 0))
        progress.advance(len(batch))
        return np.column_stack([_statistic(name, series) for name in statistics])

    n_draws = draws[..., 0].size
    size = max(_DRAWS_PER_BATCH // n_draws, 1)
    batches = np.split(positions, range(size, len(positions), size))
    with (
        # arviz-stats silences all warnings for a moment. Threads that do so at once restore each
        # other's silence, which would outlast this call.
        warnings.catch_warnings(),
        thread_map(n_jobs if n_draws > _DRAWS_FOR_THREADS else 1, len(batches)) as mapper,
        Progress(len(positions), "Diagnostics", disp) as progress,
    ):
        return pd.DataFrame(np.vstack(list(mapper(of_batch, batches))), positions, list(statistics))
