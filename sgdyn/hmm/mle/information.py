"""Analytic scores and Hessians in the kernels' values.

By Louis's formula, the Hessian is the expected complete-data Hessian plus the covariance of the
complete-data score, both given the rows. It is built as ``half + half.T``, in chunks of steps.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.mle.logit_information import EndTerms, LogitTerms

# A Hessian of this size takes 1.2 GB, and each of up to four parts of a panel holds one.
MOST_PARAMETERS, _MOST_PARTS = 12_000, 4
# These keep each of a chunk's work arrays under 64 MB.
_STEPS_PER_CHUNK, _NUMBERS_PER_CHUNK = 1024, 2**23
# A step with a smaller chance of a group adds less than rounding to that group's rows.
_NEGLIGIBLE_SHARE = 1e-16


class _Chunk(NamedTuple):
    """Consecutive steps; `hmm_kernels.score_covariance` explains the arrays."""

    steps: Integers
    backward: Floats
    slopes: Floats
    smoothed: Floats
    columns: Integers
    scores: Floats
    extra: Floats | None
    expected: Floats
    curvature: Floats | None
    logit: LogitTerms | None
    ends: EndTerms | None


def _chunk_steps(likelihood: PanelLikelihood, values: Floats) -> int:
    emission = likelihood.emission
    per_step = len(values) * (emission.k_groups + emission.n_variables * bool(emission.shift))
    # Each chunk also builds the groups' own Hessians, which for many variables needs long chunks.
    most = max(_STEPS_PER_CHUNK, 3 * emission.group_size)
    return int(np.clip(_NUMBERS_PER_CHUNK // per_step, 16, most))


def _chunks(
    likelihood: PanelLikelihood,
    values: Floats,
    membership: Membership,
    span: tuple[int, int],
    curvature: bool,
) -> Iterator[_Chunk]:
    panel, emission, rule = likelihood.panel, likelihood.emission, likelihood.rule
    k = likelihood.k_groups
    # The entries of the table that enter the likelihood as they are, and not through a logit
    is_linear = rule.allowed.copy()
    is_linear[1:] &= not rule.frozen
    for choice in rule.logits:
        is_linear.ravel()[choice.table] = False
    for steps in likelihood.chunks(*span, _chunk_steps(likelihood, values)):
        arrivals = likelihood.arrivals(values, membership.filtered, steps)
        rows, before, forecast, backward, _ = arrivals
        backward[panel.is_first[steps]] = 0
        slopes = before[:, :, None] * is_linear[rows, :k] / forecast[:, None]
        smoothed = membership.smoothed[steps]
        scores, hessians = emission.derivatives(
            values, emission.inputs(values, panel, steps), smoothed if curvature else None
        )
        columns = emission.size + rule.n_coefficients + rows * rule.width
        expected = np.zeros((len(smoothed), len(values)))
        np.multiply(scores.swapaxes(0, 1), smoothed[:, :, None], out=emission.by_group(expected))
        extra, logit, ends = None, None, None
        if emission.shift or rule.logits:
            extra = np.zeros((k, len(steps), len(values) - emission.groups_size))
            if emission.shift:
                design = emission.shift.design(panel.period_of_step[steps], panel.controls[steps])
                by_shift = design.toarray()[:, :, None] * scores[:, :, None, : emission.n_numeric]
                extra[..., : emission.shift.size] = by_shift.reshape(k, len(steps), -1)
            if rule.n_slopes:
                logit = LogitTerms(likelihood, values, steps, arrivals)
                logit.add_scores(extra)
            if rule.first or rule.exit:
                ends = EndTerms(likelihood, values, steps)
                ends.add_scores(extra)
            expected[:, emission.groups_size :] = np.einsum("knv,nk->nv", extra, smoothed)
        each = np.arange(len(smoothed))[:, None]
        for source in range(k):
            expected[each, columns[:, source, None] + np.arange(k)] += slopes[:, source] * smoothed
        yield _Chunk(
            steps,
            backward,
            slopes,
            smoothed,
            columns,
            scores,
            extra,
            expected,
            hessians,
            logit,
            ends,
        )


def _add_shift_rows(
    likelihood: PanelLikelihood, values: Floats, chunk: _Chunk, partners: Floats, half: Floats
) -> None:
    """Add the shift's rows to half of the Hessian: its scores are the means' times a regressor."""
    emission, panel, steps = likelihood.emission, likelihood.panel, chunk.steps
    shift, p, weights = emission.shift, emission.n_numeric, chunk.smoothed.T[..., None]
    assert shift is not None
    assert chunk.extra is not None
    places = slice(emission.groups_size, emission.size)
    partners[..., places] -= weights / 2 * chunk.extra[..., : shift.size]
    by_step = chunk.scores[..., :p].transpose(1, 2, 0) @ partners.swapaxes(0, 1)

    rows = emission.inputs(values, panel, steps)
    curvature = emission.mean_curvature(values, rows) * weights[..., None]
    emission.by_group(by_step)[:] += curvature.transpose(1, 2, 0, 3)
    design = shift.design(panel.period_of_step[steps], panel.controls[steps])
    among_means = curvature[..., :p].sum(axis=0) / 2
    emission.effects(by_step)[:] += among_means[:, :, None] * design.toarray()[:, None, :, None]
    half[places] += (design.T @ by_step.reshape(len(steps), -1)).reshape(shift.size, -1)


def cluster_scores(
    likelihood: PanelLikelihood, values: Floats, cluster_of_step: Integers
) -> Iterator[tuple[Integers, Floats]]:
    """Yield some clusters of consecutive steps at a time, with each one's part of the gradient."""
    membership, n_steps = likelihood.membership(values), likelihood.panel.n_steps
    unfinished = np.zeros(len(values))
    for chunk in _chunks(likelihood, values, membership, (0, n_steps), curvature=False):
        clusters, starts = np.unique(cluster_of_step[chunk.steps], return_index=True)
        scores = np.add.reduceat(chunk.expected, starts)
        scores[0] += unfinished
        following = chunk.steps[-1] + 1
        goes_on = following < n_steps and cluster_of_step[following] == clusters[-1]
        unfinished, finished = scores[-1] * goes_on, len(clusters) - goes_on
        yield clusters[:finished], likelihood.rule.through_initial(values, scores[:finished])


def firm_scores(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the gradient of each firm's log-likelihood."""
    scores = np.empty((likelihood.panel.n_firms, len(values)))
    for firms, finished in cluster_scores(likelihood, values, likelihood.panel.firm_of_step):
        scores[firms] = finished
    return scores


def hessian(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the Hessian of the log-likelihood."""
    panel, k, width = likelihood.panel, likelihood.k_groups, likelihood.emission.group_size
    if len(values) > MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors are limited to {MOST_PARAMETERS:,} means, covariances and "
            f"probabilities; this model has {len(values):,}. Use fewer groups or variables."
        )
    membership = likelihood.membership(values)

    def half_of_part(span: tuple[int, int]) -> Floats:
        half, memory = np.zeros((len(values), len(values))), np.zeros((k, len(values)))
        partners = np.empty((k, min(_chunk_steps(likelihood, values), panel.n_steps), len(values)))
        history = np.empty_like(partners) if likelihood.rule.n_slopes else None
        for chunk in _chunks(likelihood, values, membership, span, curvature=True):
            assert chunk.curvature is not None
            hmm_kernels.score_covariance(
                chunk.backward,
                chunk.slopes,
                chunk.smoothed,
                chunk.columns,
                chunk.scores,
                chunk.extra,
                chunk.expected,
                memory,
                partners,
                half,
                history,
            )
            if chunk.logit and history is not None:
                chunk.logit.add_rows(half, chunk.smoothed, history, chunk.expected)
            own_partners = partners[:, : len(chunk.steps)]
            if chunk.ends:
                chunk.ends.halve(own_partners, chunk.smoothed)
            if likelihood.emission.shift:
                _add_shift_rows(likelihood, values, chunk, own_partners, half)
            if chunk.ends:
                chunk.ends.add_rows(half, chunk.smoothed, own_partners)
            for group, scores in enumerate(chunk.scores):
                block = slice(group * width, (group + 1) * width)
                # Where groups are far apart, most steps add nothing to most groups. Picking the
                # others copies them, which pays only if it leaves out a good part.
                live = np.flatnonzero(chunk.smoothed[:, group] > _NEGLIGIBLE_SHARE)
                steps = live if len(live) < 0.7 * len(scores) else slice(len(scores))
                half[block] += scores[steps].T @ partners[group, steps]
                half[block, block] += chunk.curvature[group] / 2
        return half

    n_parts = int(np.clip(panel.n_steps // max(4096, 2 * len(values)), 1, _MOST_PARTS))
    boundaries = np.r_[panel.first_steps, panel.n_steps]
    cuts = boundaries[np.searchsorted(boundaries, np.linspace(0, panel.n_steps, n_parts + 1))]
    with single_threaded_blas(), thread_map(likelihood.n_jobs, n_parts) as mapper:
        half = np.asarray(sum(mapper(half_of_part, pairwise(cuts.tolist()))))
    return _through_initial(likelihood, values, half + half.T, membership)


def _through_initial(
    likelihood: PanelLikelihood, values: Floats, hessian: Floats, membership: Membership
) -> Floats:
    """Apply the chain rule, if the initial distribution follows from the matrix."""
    rule, firsts = likelihood.rule, membership.smoothed[likelihood.panel.first_steps].sum(axis=0)
    if (bend := rule.curvature_of_initial(values, firsts)) is not None:
        hessian = rule.through_initial(values, rule.through_initial(values, hessian).T)
        hessian[-len(bend) :, -len(bend) :] += bend
    return hessian


def penalized_information(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the observed information, with that of the penalty on the slopes."""
    information, slopes = -hessian(likelihood, values), likelihood.slope_places
    information[slopes, slopes] += likelihood.rule.ridge * likelihood.rule.penalty_weights
    return information
