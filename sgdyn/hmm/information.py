"""Analytic scores and Hessians in the kernels' values, and the covariance that follows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.emissions import Normal
from sgdyn.hmm.likelihood import Likelihood, Membership
from sgdyn.hmm.parameters import directions
from sgdyn.hmm.transitions import Markov

MOST_PARAMETERS = 12_000
_STEPS_PER_CHUNK = 1024
_MOST_PARTS = 4
# A row of a transition matrix with fewer expected departures than this is not estimated.
_LEAST_DEPARTURES = 1e-6


class _Chunk(NamedTuple):
    """Consecutive steps; `hmm_kernels.score_covariance` explains the arrays."""

    steps: Integers
    backward: Floats
    slopes: Floats
    smoothed: Floats
    columns: Integers
    scores: Floats
    expected: Floats
    curvature: Floats | None


def _chunks(
    likelihood: Likelihood,
    values: Floats,
    membership: Membership,
    span: tuple[int, int],
    curvature: bool,
) -> Iterator[_Chunk]:
    panel, emission, rule = likelihood.panel, likelihood.emission, likelihood.rule
    k = likelihood.k_groups
    estimated = rule.sources >= 0
    for steps in likelihood.chunks(*span, _STEPS_PER_CHUNK):
        rows, before, forecast, backward = likelihood.arrivals(values, membership.filtered, steps)
        backward[panel.is_first[steps]] = 0
        slopes = (before * estimated[rows])[:, :, None] / forecast[:, None]
        smoothed = membership.smoothed[steps]
        scores, hessians = emission.derivatives(
            values, panel.rows(steps), smoothed if curvature else None
        )
        columns = emission.size + rows * k
        expected = np.zeros((len(smoothed), len(values)))
        np.multiply(scores.swapaxes(0, 1), smoothed[:, :, None], out=emission.by_group(expected))
        each = np.arange(len(smoothed))[:, None]
        for source in range(k):
            expected[each, columns[:, source, None] + np.arange(k)] += slopes[:, source] * smoothed
        yield _Chunk(steps, backward, slopes, smoothed, columns, scores, expected, hessians)


def firm_scores(likelihood: Likelihood, values: Floats) -> Floats:
    """Return the gradient of each firm's log-likelihood."""
    panel = likelihood.panel
    scores = np.zeros((panel.n_firms, len(values)))
    membership = likelihood.membership(values)
    for chunk in _chunks(likelihood, values, membership, (0, panel.n_steps), curvature=False):
        firms, starts = np.unique(panel.firm_of_step[chunk.steps], return_index=True)
        scores[firms] += np.add.reduceat(chunk.expected, starts)
    return scores


def hessian(likelihood: Likelihood, values: Floats) -> Floats:
    """Return the Hessian of the log-likelihood."""
    panel, k, own = likelihood.panel, likelihood.k_groups, likelihood.emission.group_size
    if len(values) > MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors are limited to {MOST_PARAMETERS:,} means, covariances and "
            f"probabilities; this model has {len(values):,}. Use fewer groups or variables."
        )
    membership = likelihood.membership(values)

    def half_of_part(span: tuple[int, int]) -> Floats:
        half, memory = np.zeros((len(values), len(values))), np.zeros((k, len(values)))
        partners = np.empty((k, min(_STEPS_PER_CHUNK, panel.n_steps), len(values)))
        for chunk in _chunks(likelihood, values, membership, span, curvature=True):
            assert chunk.curvature is not None
            hmm_kernels.score_covariance(
                chunk.backward,
                chunk.slopes,
                chunk.smoothed,
                chunk.columns,
                chunk.scores,
                chunk.expected,
                memory,
                partners,
                half,
            )
            for group, scores in enumerate(chunk.scores):
                block = slice(group * own, (group + 1) * own)
                half[block] += scores.T @ partners[group, : len(scores)]
                half[block, block] += chunk.curvature[group] / 2
        return half

    # Each part holds a matrix of its own, so a large model takes few.
    n_parts = int(np.clip(panel.n_steps // max(4096, 4 * len(values)), 1, _MOST_PARTS))
    boundaries = np.r_[panel.first_steps, panel.n_steps]
    cuts = boundaries[np.searchsorted(boundaries, np.linspace(0, panel.n_steps, n_parts + 1))]
    with single_threaded_blas(), thread_map(-1, n_parts) as mapper:
        half = np.asarray(sum(mapper(half_of_part, pairwise(cuts.tolist()))))
    return half + half.T


def departures(likelihood: Likelihood, totals: tuple[Floats, Floats]) -> Floats:
    """Return the expected counts behind each row of the rule's table, pooled where rows repeat."""
    rule = likelihood.rule
    counts = np.zeros((len(rule.sources) + 1, rule.k_groups))
    np.add.at(counts, rule.sources, rule.table(totals[1]))
    return counts[rule.sources] * (rule.sources >= 0)[:, None]


def covariance(likelihood: Likelihood, values: Floats, trials: Floats, clustered: bool) -> Floats:
    """Return the covariance of all values at a maximum; NaN if they are not at one.

    `trials` is the expected number of draws from each row of the rule's table. A probability of
    exactly 0 has no curvature to measure. It is held fixed for the other values' sake.
    """
    emission, rule = likelihood.emission, likelihood.rule
    baselines, held = _held(rule, values, trials)
    _, moving = directions(emission, rule, baselines, held)

    inverse = _invert(-(moving.T @ hessian(likelihood, values) @ moving))
    if clustered:
        influence = firm_scores(likelihood, values) @ moving @ inverse
        inverse = influence.T @ influence * len(influence) / (len(influence) - 1)
    return moving @ inverse @ moving.T + unseen_covariance(emission, rule, values, trials)


def _held(rule: Markov, values: Floats, trials: Floats) -> tuple[Integers, Flags]:
    """Return each row's largest probability, and which ones have no curvature to measure."""
    table = rule.table(values)
    held = (table <= hmm_kernels.LEAST_PROBABILITY) | (trials < _LEAST_DEPARTURES)[:, None]
    return table.argmax(axis=1), held


def unseen_covariance(emission: Normal, rule: Markov, values: Floats, trials: Floats) -> Floats:
    """Give each probability at 0 the variance of Jeffreys' posterior after no success."""
    baselines, held = _held(rule, values, trials)
    free, _ = directions(emission, rule, baselines, held)
    everything, all_directions = directions(emission, rule, baselines)
    is_held = ~np.isin(everything, free)
    n = trials[(everything[is_held] - emission.size) // rule.k_groups]
    at_zero = all_directions[:, is_held]
    return (at_zero.multiply(0.5 * (n + 0.5) / (n + 1) ** 2 / (n + 2)) @ at_zero.T).toarray()


def _invert(information: Floats) -> Floats:
    """Invert an information matrix. Where it is flat the variance is huge, not undefined."""
    scale = 1 / np.sqrt(np.maximum(abs(np.diag(information)), 1e-6))
    outer = np.outer(scale, scale)
    for ridge in (0, 1e-9, 1e-5):
        try:
            root = linalg.cho_factor(information * outer + ridge * np.eye(len(scale)))
        except linalg.LinAlgError:
            continue
        return linalg.cho_solve(root, np.eye(len(scale))) * outer
    return np.full_like(information, np.nan)
