"""Analytic scores and Hessians in the kernels' values.

By Louis's formula, the Hessian is the expected complete-data Hessian plus the covariance of the
complete-data score, both given the rows. It is built as ``half + half.T``, in chunks of steps.
"""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, pairwise
from operator import iadd
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.mle.logit_information import EndTerms, LogitTerms

# A Hessian of this size takes 1.2 GB, and each of up to four parts of a panel holds one.
MOST_PARAMETERS, _MOST_PARTS = 12_000, 4
# A chunk's work arrays hold about the first of these many numbers (8 MB), and at most the second.
_NUMBERS_PER_CHUNK, _MOST_NUMBERS = 2**20, 2**22
_SHORTEST_PART = 4096  # steps; a shorter one is done before a thread would have started


class _Chunk(NamedTuple):
    """Consecutive steps; `hmm_kernels.ScoreCovariance` explains the arrays."""

    steps: Integers
    backward: Floats
    slopes: Floats
    smoothed: Floats
    columns: Integers
    scores: Floats
    extra: Floats | None
    curvature: Floats | None
    logit: LogitTerms | None
    ends: EndTerms | None

    def expected(self, runs: Integers, n_values: int) -> Floats:
        """Return the expected score of each run of steps, given each step's run from 0 up."""
        arrays = self.slopes, self.smoothed, self.columns, self.scores, self.extra
        return hmm_kernels.expected_scores(*arrays, runs.astype(np.intp), n_values)


def _chunk_steps(likelihood: PanelLikelihood, values: Floats) -> int:
    emission = likelihood.emission
    by_group = emission.shift or emission.n_switching or likelihood.rule.logits
    per_value = emission.k_groups + emission.n_variables * bool(emission.shift) if by_group else 2
    per_step = len(values) * per_value
    # Logits put two more such arrays beside the partners: their scores, and the history.
    numbers = _NUMBERS_PER_CHUNK // (3 if likelihood.rule.logits else 1)
    # Each chunk also builds the groups' own Hessians, which for many variables needs long chunks.
    steps = max(min(numbers // per_step, _SHORTEST_PART), emission.group_size)
    return max(min(steps, _MOST_NUMBERS // per_step), 16)


def _parts(starts: Integers, n_steps: int, n_values: int) -> list[tuple[int, int]]:
    """Cut the steps, at some of the `starts`, into a few ranges for threads to share."""
    count = np.clip(n_steps // max(_SHORTEST_PART, 2 * n_values), 1, _MOST_PARTS)
    boundaries = np.r_[starts, n_steps]
    cuts = boundaries[np.searchsorted(boundaries, np.linspace(0, n_steps, count + 1))]
    return list(pairwise(np.unique(cuts).tolist()))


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
        yield _Chunk(
            steps, backward, slopes, smoothed, columns, scores, extra, hessians, logit, ends
        )
        del scores, hessians, extra  # before the next are built


def _add_shift_rows(
    likelihood: PanelLikelihood, values: Floats, chunk: _Chunk, partners: Floats, half: Floats
) -> None:
    """Add the shift's rows to half of the Hessian: its scores are the means' times a regressor."""
    emission, panel, steps = likelihood.emission, likelihood.panel, chunk.steps
    shift, p, weights = emission.shift, emission.n_numeric, chunk.smoothed.T[..., None]
    assert shift is not None
    places = slice(emission.groups_size, emission.size)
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
) -> list[Iterator[tuple[Integers, Floats]]]:
    """Return each cluster's part of the gradient, where a cluster is a run of steps.

    Each iterator covers one part of the panel, and yields some clusters and their scores at a time.
    """
    membership, n_steps = likelihood.membership(values), likelihood.panel.n_steps

    def of_part(span: tuple[int, int]) -> Iterator[tuple[Integers, Floats]]:
        unfinished = np.zeros(len(values))
        for chunk in _chunks(likelihood, values, membership, span, curvature=False):
            of_step = cluster_of_step[chunk.steps]
            clusters = np.arange(of_step[0], of_step[-1] + 1)
            scores = chunk.expected(of_step - of_step[0], len(values))
            scores[0] += unfinished
            following = chunk.steps[-1] + 1
            goes_on = following < n_steps and cluster_of_step[following] == clusters[-1]
            unfinished, finished = scores[-1] * goes_on, len(clusters) - goes_on
            yield clusters[:finished], likelihood.rule.through_initial(values, scores[:finished])

    starts = np.flatnonzero(np.diff(cluster_of_step, prepend=-1))
    return [of_part(span) for span in _parts(starts, n_steps, len(values))]


def all_scores(likelihood: PanelLikelihood, values: Floats, cluster_of_step: Integers) -> Floats:
    """Return `cluster_scores` as one (cluster, value) array."""
    scores = np.empty((cluster_of_step[-1] + 1, len(values)))
    for clusters, finished in chain(*cluster_scores(likelihood, values, cluster_of_step)):
        scores[clusters] = finished
    return scores


def firm_scores(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the gradient of each firm's log-likelihood."""
    return all_scores(likelihood, values, likelihood.panel.firm_of_step)


def _half_of_part(
    likelihood: PanelLikelihood, values: Floats, membership: Membership, span: tuple[int, int]
) -> Floats:
    """Return half of the Hessian of a range of whole firms."""
    emission, rule, k = likelihood.emission, likelihood.rule, likelihood.k_groups
    halved = np.ones(len(values) - emission.groups_size)
    if rule.moving:
        halved[rule.moving.table] = halved[rule.moving.slopes] = 0
    sums = hmm_kernels.ScoreCovariance(k, emission.group_size, halved)
    shape = k, min(_chunk_steps(likelihood, values), span[1] - span[0]), len(values)
    partners = np.empty(shape) if emission.shift or rule.first or rule.exit else None
    history = np.empty(shape) if rule.moving else None
    for chunk in _chunks(likelihood, values, membership, span, curvature=True):
        expected = chunk.expected(np.arange(len(chunk.steps)), len(values))
        sums.add(
            chunk.backward,
            chunk.slopes,
            chunk.smoothed,
            chunk.columns,
            chunk.scores,
            chunk.extra,
            expected,
            partners,
            history,
        )
        if chunk.logit and history is not None:
            chunk.logit.add_rows(sums.half, chunk.smoothed, history, expected)
        if emission.shift and partners is not None:
            _add_shift_rows(likelihood, values, chunk, partners[:, : len(chunk.steps)], sums.half)
        if chunk.ends and partners is not None:
            chunk.ends.add_rows(sums.half, chunk.smoothed, partners)
        _add_group_curvature(chunk, sums.half)
        del chunk, expected  # before the next is built
    return sums.half


def _add_group_curvature(chunk: _Chunk, half: Floats) -> None:
    """Add half of each group's expected Hessian."""
    assert chunk.curvature is not None
    for group, curvature in enumerate(chunk.curvature):
        block = slice(group * len(curvature), (group + 1) * len(curvature))
        half[block, block] += curvature / 2


def hessian(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the Hessian of the log-likelihood."""
    panel = likelihood.panel
    if len(values) > MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors are limited to {MOST_PARAMETERS:,} means, covariances and "
            f"probabilities; this model has {len(values):,}. Use fewer groups or variables."
        )
    membership = likelihood.membership(values)
    parts = _parts(panel.first_steps, panel.n_steps, len(values))
    with single_threaded_blas(), thread_map(likelihood.n_jobs, len(parts)) as mapper:
        half = reduce(iadd, mapper(partial(_half_of_part, likelihood, values, membership), parts))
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
    information, slopes = hessian(likelihood, values), likelihood.slope_places
    information *= -1
    information[slopes, slopes] += likelihood.rule.ridge * likelihood.rule.penalty_weights
    return information
