"""What the pairs' parameters imply over all rows: correlations, valid ranges and scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.joint.bracket import Corners, count_pairs
from sgdyn.counts.joint.copula_moments import correlation_bounds, correlations, latent_variance
from sgdyn.counts.joint.latent_cells import latent_means, valid_ranges
from sgdyn.counts.joint.mixing import Kernel
from sgdyn.counts.likelihood.copula import CopulaLikelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.second_step import SecondStep, freeze_margins
from sgdyn.counts.numerics.batches import in_batches, spread_rows

# A bracket this little below zero is rounding error in a row that sits on its bound.
_ROUNDING = 1e-9
# An average that needs a table for each row is taken over rows that stand for all: as many as
# have this many cells, which bounds the time, but no fewer than keep the average accurate.
_TABLE_CELLS, _LEAST_TABLE_ROWS = 2**20, 512
_BATCH_ROWS = 1024  # bounds the memory of each thread's tables


class Dependence(NamedTuple):
    """The dependence at one parameter vector, with one entry a pair."""

    # Shape (pairs, 2); valid in every row with the other pairs held. NaN if no value is, or if the
    # dependence has regressors.
    ranges: Floats
    correlations: Floats  # averaged over the rows
    bounds: Floats  # shape (pairs, 2); the lowest and highest that each correlation can be
    invalid_rows: int  # how many rows have a negative probability, counted by their weights
    shrunk_rows: int = 0  # and how many needed a copula's varying correlations shrunk


class Probe(NamedTuple):
    """What the independent fit shows of each pair under a Sarmanov kernel."""

    scores: Floats  # the slope of the log-likelihood
    information: Floats  # minus its curvature
    ranges: Floats  # shape (pairs, 2); valid in every row with the other pairs at zero


def measure_dependence(likelihood: CountLikelihood, x: Floats) -> Dependence:
    """Measure the dependence at `x`, in a model that has pairs."""
    if isinstance(likelihood, CopulaLikelihood):
        return _measure_copula(likelihood, x)
    omega = x[likelihood.parameters.dependence]

    def sum_by_row(chunk: CountLikelihood) -> Floats:
        mixing, by_row = chunk.mixing_at(x), chunk.omega(x)
        ranges = Corners([kernel.extremes() for kernel in mixing], by_row).row_ranges()
        loadings = pair_products(chunk, [kernel.loading() for kernel in mixing])[:, None]
        values = np.where(loadings > 0, np.concatenate([by_row[:, None], ranges], axis=1), 0)
        return values * loadings @ chunk.sample.weights

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Flags]:
        corners = chunk.corners(x)
        return corners.ranges(), corners.values.min(axis=0) < -_ROUNDING

    def sum_loadings(chunk: CountLikelihood) -> Floats:
        return pair_sums(chunk, [kernel.loading() for kernel in chunk.mixing_at(x)])

    parts, invalid = zip(*likelihood.map_chunks(on_chunk), strict=True)
    invalid_rows = int(likelihood.sample.frequencies @ np.concatenate(invalid))
    ranges = intersect(parts)
    if likelihood.varies:
        sums = np.sum(_thinned(likelihood, x).map_chunks(sum_by_row), axis=0)
        means = sums / likelihood.sample.weights.sum()
        return Dependence(np.full_like(ranges, np.nan), means[:, 0], means[:, 1:], invalid_rows)
    ranges[ranges[:, 0] > ranges[:, 1] + _ROUNDING * np.abs(ranges[:, 1])] = np.nan
    loadings = np.sum(_thinned(likelihood, x).map_chunks(sum_loadings), axis=0)
    loadings /= likelihood.sample.weights.sum()
    bounds = np.where(loadings[:, None] > 0, ranges, 0) * loadings[:, None]
    return Dependence(ranges, omega * loadings, bounds, invalid_rows)


def average_correlations(likelihood: CountLikelihood, points: Floats) -> Floats:
    """Return each pair's correlation at each of many points, averaged over a few rows."""
    size, weights = len(likelihood.sample), likelihood.sample.weights
    rows, owners = np.tile(np.arange(size), len(points)), np.arange(len(points)).repeat(size)

    batches = replace(likelihood, n_jobs=1)  # the threads go to the batches themselves

    def on_rows(part: slice) -> Floats:
        chunk, x = batches.on_rows(rows[part]), points[owners[part]].T
        omega = chunk.valid_omega(x)
        if not chunk.kernel:
            return correlations(chunk.margins(x, derivatives=False), omega, 1)
        return omega * pair_products(chunk, [kernel.loading() for kernel in chunk.mixing_at(x)])

    if not likelihood.pairs:
        return np.empty((len(points), 0))
    by_row = in_batches(on_rows, len(rows), _BATCH_ROWS, likelihood.n_jobs)
    return (by_row.reshape(-1, len(points), size) @ weights).T / weights.sum()


def _measure_copula(likelihood: CountLikelihood, x: Floats) -> Dependence:
    def on_chunk(chunk: CountLikelihood) -> Floats:
        margins = chunk.margins(x, derivatives=False)

        def on_rows(rows: slice) -> Floats:
            tables = [margin.take(rows).table() for margin in margins]
            return np.array([correlation_bounds(tables[j], tables[k]) for j, k in chunk.pairs])

        bounds = in_batches(on_rows, len(chunk.sample), _LEAST_TABLE_ROWS // 4, chunk.n_jobs)
        parts = [correlations(margins, chunk.valid_omega(x), chunk.n_jobs)[:, None], bounds]
        return np.concatenate(parts, axis=1) @ chunk.sample.weights

    sums = np.sum(_thinned(likelihood, x).map_chunks(on_chunk), axis=0)
    means = sums / likelihood.sample.weights.sum()
    omega = likelihood.omega(x)
    if not likelihood.varies:
        ranges = valid_ranges(omega, len(likelihood.equations))
        return Dependence(ranges, means[:, 0], means[:, 1:], 0)
    shrunk = likelihood.sample.frequencies @ (likelihood.valid_omega(x) != omega).any(axis=0)
    return Dependence(np.full((len(omega), 2), np.nan), means[:, 0], means[:, 1:], 0, int(shrunk))


def _thinned(likelihood: CountLikelihood, x: Floats) -> CountLikelihood:
    """Return the model on rows that stand for all, if summing over their counts would be slow."""
    if likelihood.kernel and not likelihood.kernel.tabulates:
        return likelihood
    return representative_rows(likelihood, x, _TABLE_CELLS, _LEAST_TABLE_ROWS)


def representative_rows(
    likelihood: CountLikelihood, x: Floats, n_cells: int, least: int
) -> CountLikelihood:
    """Return the model on rows spread by their means, whose tables have about `n_cells` in all."""
    patterns, _ = replace(likelihood.sample, sampling=None).patterns()
    likelihood = replace(likelihood, sample=patterns)
    if len(likelihood.sample) <= least:
        return likelihood

    def on_chunk(chunk: CountLikelihood) -> list[Floats]:
        return [margin.mean().value for margin in chunk.margins(x, derivatives=False)]

    means = np.hstack(likelihood.map_chunks(on_chunk))
    widest = likelihood.on_rows(means.argmax(axis=1)).margins(x, derivatives=False)
    cells = max(margin.table()[0].shape[1] for margin in widest)
    size = max(n_cells // cells, least)
    if len(likelihood.sample) <= size:
        return likelihood
    weights = likelihood.sample.weights
    if likelihood.varies:
        # A correlation follows its own predictor far more closely than it does the means.
        omega = likelihood.omega(x).sum(axis=0)
        means = np.vstack([1 + omega - omega.min(), means])
    rows, shares = spread_rows(means, weights, size), np.full(size, weights.sum() / size)
    return replace(likelihood, sample=likelihood.sample.take(rows, shares))


def probe_independence(frozen: SecondStep) -> Probe:
    """Look at the pairs from the independent fit."""

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Floats, Floats]:
        mixing = chunk.mixing([])
        psi = [kernel.at(y).value for kernel, y in zip(mixing, chunk.sample.counts, strict=True)]
        squares = [values**2 for values in psi]
        return pair_sums(chunk, psi), pair_sums(chunk, squares), ranges_at_independence(mixing)

    scores, information, ranges = zip(*frozen.map_chunks(on_chunk), strict=True)
    return Probe(np.sum(scores, axis=0), np.sum(information, axis=0), intersect(ranges))


def ranges_at_independence(mixing: Sequence[Kernel]) -> Floats:
    """Return each pair's valid range with the other pairs at zero, shape (pairs, 2)."""
    ends = [kernel.extremes() for kernel in mixing]
    # The bracket is 1 + omega * product, so the largest product of each sign sets a bound.
    sizes = [
        [np.fmax.reduce(products, None, initial=0), np.fmin.reduce(products, None, initial=0)]
        for products in (ends[j][:, None] * ends[k] for j, k in count_pairs(len(mixing)))
    ]
    return [-1, 1] / np.abs(sizes)


def latent_products(frozen: SecondStep) -> Floats:
    """Return the sums of products of the counts' expected normal scores, shape (counts, counts).

    Off the diagonal they are the copula's scores at independence.
    """

    def on_chunk(chunk: CountLikelihood) -> Floats:
        means = np.array([latent_means(*given["known"][:3]) for given in chunk.sample.regressors])
        return means * chunk.sample.weights @ means.T

    return np.sum(frozen.map_chunks(on_chunk), axis=0)


def information_floor(likelihood: CountLikelihood, x: Floats) -> Floats:
    """Return a lower bound on each pair's expected information, which is exact at independence.

    With p the product of two psi and B the bracket, the information is E[p^2 / B] under
    independence. By the Cauchy-Schwarz inequality that is at least E[p^2]^2 / E[p^2 B]. The result
    has shape (pairs, coefficients, coefficients).
    """

    def on_chunk(chunk: CountLikelihood) -> Floats:
        variances, skews = np.stack([kernel.moments() for kernel in chunk.mixing_at(x)], axis=1)
        omega = chunk.omega(x).reshape(len(chunk.pairs), -1)
        floors = pair_products(chunk, variances) / (1 + omega * pair_products(chunk, skews))
        return _pair_grams(chunk, np.where(np.isfinite(floors) & (floors > 0), floors, 0))

    return np.sum(_for_information(likelihood, x).map_chunks(on_chunk), axis=0)


def score_statistic(likelihood: CountLikelihood, x: Floats) -> float:
    """Return the score statistic for independence, given the independent fit.

    As E psi = 0, the pairs' scores are uncorrelated with each other and with the margins'.
    """

    def latent_information(chunk: CountLikelihood) -> Floats:
        margins = chunk.margins(x, derivatives=False)
        variances = [latent_variance(margin, chunk.n_jobs) for margin in margins]
        return _pair_grams(chunk, pair_products(chunk, variances))

    if isinstance(likelihood, CopulaLikelihood):
        variances = np.sum(_for_information(likelihood, x).map_chunks(latent_information), axis=0)
    else:
        variances = information_floor(likelihood, x)
    at_zero = freeze_margins(likelihood, x).evaluate(x[likelihood.parameters.dependence])
    scores = at_zero.gradient.reshape(len(variances), -1) / likelihood.pair_share
    return float(np.vecdot(scores, (np.linalg.pinv(variances) @ scores[..., None])[..., 0]).sum())


def _for_information(likelihood: CountLikelihood, x: Floats) -> CountLikelihood:
    """Thin the rows, unless the dependence has regressors, whose rare values would then be lost."""
    return likelihood if likelihood.varies else _thinned(likelihood, x)


def _pair_grams(chunk: CountLikelihood, by_row: Floats) -> Floats:
    """Carry each pair's information about its predictor, by row, over to its coefficients."""
    weighted, design = by_row * chunk.sample.weights, chunk.sample.dependence
    if design is None:
        return weighted.sum(axis=1)[:, None, None]
    return np.array([design * each @ design.T for each in weighted])


def with_loadings(likelihood: CountLikelihood, x: Floats) -> CountLikelihood:
    """Give the counts that have leverages what the pairs' adjustment needs; see `leverage`."""
    regressors = likelihood.sample.regressors
    adjusted = [k for k, given in enumerate(regressors) if "leverage" in given]
    if len(adjusted) < 2 or not likelihood.pairs:
        return likelihood

    def on_chunk(chunk: CountLikelihood) -> Floats:
        margins = chunk.margins(x, derivatives=False)
        if chunk.kernel:
            return np.array([kernel.loading() for kernel in chunk.mixing(margins)])
        return np.sqrt(np.clip([latent_variance(margin, chunk.n_jobs) for margin in margins], 0, 1))

    loadings = np.nan_to_num(np.hstack(likelihood.map_chunks(on_chunk)))
    regressors = [
        {**given, "loading": loadings[k]} if k in adjusted else given
        for k, given in enumerate(regressors)
    ]
    return replace(likelihood, sample=replace(likelihood.sample, regressors=regressors))


def pair_products(chunk: CountLikelihood, values: Sequence[Floats] | Floats) -> Floats:
    """Multiply the two counts' values in each pair, shape (pairs, rows)."""
    return np.array([values[j] * values[k] for j, k in chunk.pairs])


def pair_sums(chunk: CountLikelihood, values: Sequence[Floats]) -> Floats:
    """Return each pair's weighted sum of products."""
    return pair_products(chunk, values) @ chunk.sample.weights


def intersect(ranges: Sequence[Floats]) -> Floats:
    """Return what the chunks' ranges have in common, shape (pairs, 2)."""
    lows, highs = np.transpose(ranges)
    return np.array([lows.max(axis=1), highs.min(axis=1)]).T
