"""Standard errors under absorbed effects, from each row's influence on each estimate."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from sgdyn._base.types import Floats, Integers
from sgdyn._native import level_kernels
from sgdyn.counts.absorbed.means import information_of_rows
from sgdyn.counts.absorbed.panel import PanelFit
from sgdyn.counts.absorbed.residuals import Residuals
from sgdyn.counts.absorbed.spread import Spread
from sgdyn.counts.fit.jackknife import Jackknife, RowInformation, restore_by_size
from sgdyn.counts.fit.lone_clusters import ClusterMoves, RowNoise, restore_with_lone

_MOST_LEVERAGE = 0.85  # of a row; one with more has its effect nearly to itself, and adds nothing


def cluster_influences(
    fit: PanelFit, with_pairs: bool, clusters: Integers | None, by_leverage: bool
) -> ClusterMoves:
    """Return each cluster's influence on each count's slopes and dispersion, then the correlations.

    Without `clusters` every observation is one. The moves have a column for each estimate.
    """
    rows = fit.rows
    restored = clusters if by_leverage else None  # the clusters of the jackknife, if there is one
    shared = 1.0 if clusters is not None else shared_fit(fit.residuals)

    def of_moments(influences: Floats, weights: Floats) -> Floats:
        sums = cluster_sums(fit, influences, weights * shared, clusters)
        return sums if restored is None else restore_by_size(sums, restored, weights)

    def of_count(position: int) -> ClusterMoves:
        residuals, spread = fit.residuals[position], fit.spreads[position]
        means = residuals.means
        scores = cluster_sums(fit, means.within, means.weights * residuals.values, clusters)
        if restored is not None and len(means.slopes):
            moves = _jackknife(fit, position, scores, restored)
        else:
            moves = ClusterMoves(scores @ means.inverse, *[scores[:0]] * 3)
        if spread.influences is None:
            return moves
        of_dispersion = of_moments(spread.influences[None], means.weights)
        padded = (np.pad(each, [(0, 0), (0, 1)]) for each in moves[1:])
        return ClusterMoves(np.hstack([moves.seen, of_dispersion]), *padded)

    parts = rows.each_count(of_count)
    if with_pairs:
        of_pairs = of_moments(fit.correlations.influences, rows.weights)
        parts.append(ClusterMoves(of_pairs, *[of_pairs[:0]] * 3))
    seen, *others = zip(*parts, strict=True)
    return ClusterMoves(np.hstack(seen), *(block_diag(*each) for each in others))


def _jackknife(fit: PanelFit, position: int, scores: Floats, clusters: Integers) -> ClusterMoves:
    """Return how far each cluster moves one count's slopes, and the moves that this cannot show."""
    residuals, levels = fit.residuals[position], fit.rows.levels
    means, counts = residuals.means, fit.rows.counts[position]
    information = RowInformation(means.within, means.weights * means.fitted)

    def noises() -> list[RowNoise]:
        nested = levels.nested_in(clusters)
        crossing = [codes for factor, codes in enumerate(levels.codes) if factor not in nested]
        noise = RowNoise(
            scores=means.weights * residuals.values,
            variances=residuals.squared_weights * fit.spreads[position].row_variances(residuals),
            squares=residuals.squared_weights * residuals.values**2,
            regressors=levels.sort(fit.rows.designs[position]),
            periods=crossing[0] if crossing else None,
            has_effects=bool(nested),
        )
        return [noise]

    def without(cluster: int) -> Floats:
        return information_of_rows(levels, means, counts, clusters != cluster)

    jackknife = Jackknife([information], means.inverse)
    return restore_with_lone(jackknife, scores, clusters, noises, without)[1]


def cluster_sums(
    fit: PanelFit, columns: Floats, weights: Floats, clusters: Integers | None
) -> Floats:
    """Sum weighted columns in each cluster. A row that stands for several is as many clusters."""
    if clusters is None:
        return (columns * (weights * np.sqrt(fit.rows.unit / fit.rows.weights))).T
    return level_kernels.level_sums(clusters[None], clusters.max() + 1, weights, columns)


def shared_fit(residuals: Sequence[Residuals]) -> Floats:
    """Return the factor by which a sum of squared residuals varies more than its rows show.

    They share their level's effect. A row that has the effect to itself adds nothing.
    """
    leverage = np.max([each.own_share + each.other_leverage for each in residuals], axis=0)
    return 1 / np.sqrt(1 - np.minimum(leverage, _MOST_LEVERAGE))


def model_variance(residuals: Residuals, spread: Spread) -> Floats:
    """Return the covariance of a count's slopes if its family's variance is right."""
    means = residuals.means
    variances = means.weights * spread.row_variances(residuals)
    return means.inverse @ (means.within * variances @ means.within.T) @ means.inverse


def level_variances(residuals: Residuals, spread: Spread) -> tuple[list[Floats], float]:
    """Return the variance of each level's effect, by factor, and that of their common level.

    The slopes are taken as known. A Poisson count's variance is scaled up by Pearson's statistic,
    since users fit that family for its slopes without believing it.
    """
    levels = residuals.levels
    weights, variances = residuals.squared_weights, spread.row_variances(residuals)
    if not spread.equation.family.dispersion_names:
        live = residuals.means.weights * residuals.live
        pearson = live @ (residuals.values**2 / np.maximum(variances, 1e-300))
        left = 1 - residuals.n_parameters / residuals.n_observations
        weights = weights * max(pearson / (live.sum() * left), 1)
    main, others = (
        levels.main_sums(weights, variances),
        levels.other_sums(weights, variances[None]),
    )
    sums = zip(levels.by_factor(main, others[:, 0]), residuals.level_totals, strict=True)
    by_level = [each / np.where(totals > 0, totals, np.inf) ** 2 for each, totals in sums]
    return by_level, float(main.sum() / residuals.means.totals.sum() ** 2)
