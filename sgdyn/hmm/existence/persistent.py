"""Groups of persistent firms: a model in which one group is a fair rival to several.

A row is its group's mean plus a deviation. The deviation is predicted from the firm's earlier
deviations, by a regression on a few summaries of them, its *memory*. What is left is Student's t,
with one scale matrix for all groups. Persistence, firm effects and heavy tails therefore need no
groups to explain them, and a firm that changes group must jump.

Arrays have the stretches of `Histories` on their last axis.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, gammaln

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.existence.histories import Histories
from sgdyn.hmm.existence.rows import RIDGE

# Each summary is a sum of past deviations that decays at this rate, over this power of their
# number: the last one, their mean, the mean while it rests on few, and a mean of the recent ones.
_DECAYS, _POWERS = np.array([0, 1, 1, 0.7]), np.array([0.0, 1, 2, 0])
# A small panel uses only the first two or three, to keep this many rows for each slope.
_ROWS_PER_SLOPE = 15
# The degrees of freedom to choose from, about evenly spaced in their effect
_TAIL_DFS = np.array([2, 3, 4.5, 7, 12, 25, 100])
# A fit stops once an iteration gains less log-likelihood than this.
_TOLERANCE = 0.25
# A kind of row's spread moves little until its cells outnumber these.
_PRIOR_CELLS = 20
# So many rows are enough to choose among `_TAIL_DFS`.
_ROWS_FOR_TAILS = 1000
# A fit without memory starts near its maximum, and needs few iterations. Its test has a low level,
# since a false alarm loses real groups.
_REFIT, _MEMORY_LEVEL = 4, 0.001
_TINY = 1e-300  # keeps an empty sum from dividing by 0


@dataclass(frozen=True)
class Estimates:
    """The model's parameters. Pairs hold that of a firm's first row, then that of later rows."""

    means: Floats  # (group, variable)
    initial: Floats  # (group,)
    transition: Floats  # (from, to)
    slopes: Floats  # (variable, summary * variable)
    shocks: Floats  # (shock, variable)
    scales: Floats  # a pair of (variable, variable) matrices
    tail_dfs: Floats  # a pair
    spreads: Floats  # (kind,), which multiply the scale matrix


class Expectation(NamedTuple):
    """What the rows say about the groups. "From" is the group in the step before."""

    loglike: float
    pairs: Floats  # (step, from, to, stretch) probabilities, given all rows
    squares: Floats  # (step, from, to, stretch) squared Mahalanobis distances
    memory: Floats  # (step, from, summary * variable, stretch)
    predicted: Floats  # (step, from, variable, stretch) deviations


class Fit(NamedTuple):
    """Parameters, with the log-likelihood and the (step, group, stretch) membership there."""

    parameters: Estimates
    loglike: float
    membership: Floats


def start(data: Histories, membership: Floats) -> Estimates:
    """Estimate the parameters as if a (step, group, stretch) membership were known."""
    (n_steps, k, n), p = membership.shape, data.values.shape[1]
    n_summaries = int(np.clip(data.counted[1:].sum() // (_ROWS_PER_SLOPE * p), 2, len(_DECAYS)))
    totals = np.einsum("tkn,tpn->kp", membership, data.values * data.seen)
    means = totals / (np.einsum("tkn,tpn->kp", membership, data.seen) + RIDGE)
    deviations = data.values - means.T @ membership
    variances = _mean_square(deviations, data.seen) + RIDGE
    # A first guess at each variable's autocorrelation stands in for the past of a missing cell.
    changes = _mean_square(np.diff(deviations, axis=0), data.seen[1:] & data.seen[:-1])
    lasting = (1 - changes / variances / 2).clip(0, 0.999)
    sums, memory = np.zeros((n_summaries, p, n)), np.zeros((n_steps, 1, n_summaries * p, n))
    for step in range(n_steps):
        memory[step] = (sums / max(step, 1) ** _POWERS[:n_summaries, None, None]).reshape(-1, n)
        latest = np.where(data.remembered[step], deviations[step], lasting[:, None] * sums[0])
        sums = _DECAYS[:n_summaries, None, None] * sums + latest

    blank = Estimates(
        means,
        np.full(k, 1 / k),
        np.eye(k),
        np.eye(p, n_summaries * p) * lasting[:, None],
        np.zeros((data.shock.max() + 1, p)),
        np.array([np.diag(variances), np.diag(variances * (1 - lasting**2))]),
        np.full(2, _TAIL_DFS[3]),
        np.ones(data.kind.max() + 1),
    )
    pairs = np.r_[membership[:1], membership[:-1]][:, :, None] * membership[:, None]
    memory = memory.repeat(k, axis=1)
    squares = np.broadcast_to(data.n_seen[:, None, None], pairs.shape)
    known = Expectation(0, pairs, squares, memory, blank.slopes @ memory)
    return replace(_maximize(data, blank, known), means=means, spreads=blank.spreads)


def _mean_square(values: Floats, seen: Flags) -> Floats:
    return np.square(values * seen).sum(axis=(0, 2)) / seen.sum(axis=(0, 2)).clip(1)


def climb(data: Histories, parameters: Estimates, iterations: int) -> Fit:
    """Improve the parameters, and return the best that were seen."""
    best = None
    for iteration in range(iterations):
        expectation = _expect(data, parameters)
        gain = expectation.loglike - best.loglike if best else np.inf
        if best is None or gain > 0:
            best = Fit(parameters, expectation.loglike, expectation.pairs.sum(axis=1))
        if iteration == iterations - 1 or (iteration > 2 and not gain > _TOLERANCE):
            break
        parameters = _maximize(data, parameters, expectation)
    assert best is not None
    return best


def needs_memory(data: Histories, fit: Fit) -> bool:
    """Tell whether a firm's past predicts more than its group does, by a likelihood ratio."""
    full = fit.parameters
    bare = replace(
        full, slopes=full.slopes[:, :0], scales=full.scales[[0, 0]], spreads=full.spreads**0
    )
    ratio = 2 * (fit.loglike - climb(data, bare, _REFIT).loglike)
    return bool(ratio > chdtri(full.slopes.size, _MEMORY_LEVEL))


def precisions(scales: Floats, patterns: Flags) -> tuple[Floats, Floats]:
    """Return the inverse and log-determinant of the part of each matrix that each pattern sees."""
    both = patterns[:, :, None] & patterns[:, None]
    padded = np.where(both, scales[..., None, :, :], np.eye(patterns.shape[1]))
    return np.linalg.inv(padded) * both, np.linalg.slogdet(padded)[1]


def _t_constant(df: Floats, n_seen: Integers) -> Floats:
    return gammaln((df + n_seen) / 2) - gammaln(df / 2) - n_seen / 2 * np.log(np.pi * df)


def _row_facts(data: Histories, parameters: Estimates) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each row's precision matrix, its log-determinant, spread and degrees of freedom."""
    inverses, log_determinants = precisions(parameters.scales, data.patterns)
    later = np.minimum(np.arange(len(data.values)), 1)[:, None]
    spread = parameters.spreads[data.kind] * data.volatility
    by_row = later, data.pattern
    return inverses, log_determinants[by_row], spread, parameters.tail_dfs[later]


def _expect(data: Histories, parameters: Estimates) -> Expectation:
    """Filter and smooth.

    A firm's memory depends on its whole path. As in Kim's filter, the paths that end in one group
    share their average memory. That uses only earlier rows, so the result is a true likelihood.
    """
    (n_steps, p, n), means = data.values.shape, parameters.means
    k, n_summaries = len(means), parameters.slopes.shape[1] // p
    inverses, log_determinants, spread, df = _row_facts(data, parameters)
    constant = np.take_along_axis(_t_constant(df, np.arange(p + 1)), data.n_seen, axis=1)
    constant -= (log_determinants + data.n_seen * np.log(spread)) / 2
    shocks = parameters.shocks[data.shock].swapaxes(1, 2)
    # Later rows have the second scale matrix, whose inverses follow those of the first.
    pattern = data.pattern + len(data.patterns) * (np.arange(n_steps) > 0)[:, None]
    divisors = np.arange(n_steps).clip(1)[:, None] ** _POWERS[:n_summaries]
    of_rows = data.values, shocks, data.remembered.view(np.uint8), pattern
    of_model = inverses.reshape(-1, p, p), means, parameters.slopes, parameters.transition
    kernel = hmm_kernels.HistoryFilter(
        (*of_rows, spread, (df + data.n_seen) / 2, df[:, 0]),
        (*of_model, parameters.initial, _DECAYS, divisors),
    )
    evidence, (pairs, squares) = np.empty((n_steps, n)), np.empty((2, n_steps, k, k, n))
    memory, predicted = np.empty((n_steps, k, n_summaries * p, n)), np.empty((n_steps, k, p, n))
    kernel.expect(evidence, pairs, squares, memory, predicted)
    loglike = (constant + np.log(evidence))[data.counted].sum()
    return Expectation(loglike, pairs, squares, memory, predicted)


def _maximize(data: Histories, parameters: Estimates, expectation: Expectation) -> Estimates:
    """Take one step of weighted least squares in each part of the parameters."""
    _, pairs, squares, memory, predicted = expectation
    k, p = parameters.means.shape
    inverses, _, spread, df = _row_facts(data, parameters)
    # Under the t distribution a far row counts less.
    weights = pairs * (data.present * (df + data.n_seen) / spread)[:, None, None]
    weights /= df[:, None, None] + squares

    # A row's error is its deviation from the "to" group less the prediction from the "from" group.
    deviations = data.values[:, None] - parameters.means[:, :, None]
    both = _complete(data, parameters.scales, inverses, np.hstack([deviations, predicted]))
    deviations, predicted = both[:, :k], both[:, k:]
    from_weights, to_weights = weights.sum(axis=2)[:, :, None], weights.sum(axis=1)[:, :, None]
    from_errors = np.einsum("tjkn,tkpn->tjpn", weights, deviations) - from_weights * predicted
    to_errors = to_weights * deviations - np.einsum("tjkn,tjpn->tkpn", weights, predicted)
    mean_step = _mean_step(parameters, weights.sum(3), from_errors.sum(3), to_errors.sum(3))
    shock_step = data.mean_by_shock(to_errors.sum(axis=1), to_weights.sum(axis=1))

    # Regress the errors of later rows on the memory.
    from_errors[0] = to_errors[0] = 0
    moments = _products(from_weights * memory, memory)
    moments += (1e-6 * np.diag(moments) + RIDGE) * np.eye(len(moments))
    covariances = _products(from_errors, memory)
    slope_step = np.linalg.solve(moments, covariances.T).T
    outer = _products(to_errors, deviations) - _products(from_errors, predicted)
    outer -= slope_step @ covariances.T
    later = data.present & (data.kind > 0)
    scale = (outer + outer.T) / 2 / max(later.sum(), 1)
    first_scale, first_df = _overall_scale(data, parameters, inverses, pairs.sum(axis=1))

    # Missing cells were given their expected values, which lack this much variance.
    shares = np.bincount(data.pattern[data.present], minlength=len(data.patterns))
    precision = np.einsum("m,smpq->spq", shares / shares.sum(), inverses)
    hidden = parameters.scales - parameters.scales @ precision @ parameters.scales

    typical = np.einsum("tjkn,tjkn->tn", pairs, squares)
    moves = np.einsum("tjkn,tn->jk", pairs, later) + 0.5 / k
    initial = pairs[0].sum(axis=(0, 2)) + 0.5
    return Estimates(
        parameters.means + mean_step,
        initial / initial.sum(),
        moves / moves.sum(axis=1, keepdims=True),
        parameters.slopes + slope_step,
        parameters.shocks + shock_step,
        np.array([first_scale, scale]) + hidden + RIDGE * np.eye(p),
        np.array([first_df, _tail_df(typical[later], data.n_seen[later])]),
        parameters.spreads * _spread_step(data, typical, df),
    )


def _products(one: Floats, other: Floats) -> Floats:
    """Sum the outer products of (..., variable, stretch) vectors."""
    return (one @ other.swapaxes(-1, -2)).sum(axis=(0, 1))


def _complete(data: Histories, scales: Floats, inverses: Floats, errors: Floats) -> Floats:
    """Replace the missing cells of (step, any, variable, stretch) errors by expected values."""
    step, stretch = np.nonzero(data.present & (data.n_seen < scales.shape[-1]))
    filling = (scales[:, None] @ inverses)[
        np.minimum(step, len(scales) - 1), data.pattern[step, stretch]
    ]
    errors[step, :, :, stretch] = errors[step, :, :, stretch] @ filling.swapaxes(1, 2)
    return errors


def _overall_scale(
    data: Histories, parameters: Estimates, inverses: Floats, membership: Floats
) -> tuple[Floats, float]:
    """Return the scale matrix and tail of all deviations. First rows are too few for their own."""
    means, scale, df = parameters.means, parameters.scales[:1], parameters.tail_dfs[0]
    values = data.values - data.shared_part(means.T @ membership)
    deviations = _complete(data, scale, inverses[:1], values[:, None] - means[:, :, None])
    squares = (deviations * (np.linalg.inv(scale) @ deviations)).sum(axis=2) / data.volatility
    weights = (data.present * (df + data.n_seen) / data.volatility)[:, None] / (df + squares)
    outer = _products(deviations * (membership * weights)[:, :, None], deviations)
    typical = (membership * squares).sum(axis=1)[data.present]
    return outer / len(typical), _tail_df(typical, data.n_seen[data.present])


def _spread_step(data: Histories, squares: Floats, df: Floats) -> Floats:
    """Return the factors that bring each kind of row's errors to their expected size."""
    weights, kind = (df + data.n_seen) / (df + squares), data.kind.ravel()
    found, expected = (
        np.bincount(kind, (weights * each).ravel()) + _PRIOR_CELLS
        for each in (squares, data.n_seen)
    )
    factors = found / expected
    # What all later rows have in common is left to their scale matrix.
    factors[1:] *= expected[1:].sum() / (found[1:].sum() + _TINY)
    return factors


def _mean_step(
    parameters: Estimates, flows: Floats, from_errors: Floats, to_errors: Floats
) -> Floats:
    """Return the least-squares change in the means, from each step's sums by group.

    An error falls with the mean of the row's group, and rises with that of the group before, by
    as much as the memory carries forward.
    """
    n_steps, k, p = to_errors.shape
    steps, n_summaries = np.arange(n_steps)[:, None], parameters.slopes.shape[1] // p
    precision = np.linalg.inv(parameters.scales)[np.minimum(steps[:, 0], 1)]
    remembered = (np.cumsum(_DECAYS**steps, axis=0) - _DECAYS**steps) / steps.clip(1) ** _POWERS
    slopes = parameters.slopes.reshape(p, n_summaries, p)
    carried = np.einsum("ts,psq->tpq", remembered[:, :n_summaries], slopes)
    pull = precision @ carried
    gradient = (to_errors @ precision - from_errors @ pull).sum(axis=0)

    def total(by_group: Floats, by_variable: Floats) -> Floats:
        return np.tensordot(by_group, by_variable, (0, 0)).swapaxes(1, 2).reshape(k * p, k * p)

    cross = total(flows.swapaxes(1, 2), pull)
    information = total(flows.sum(axis=1)[:, None] * np.eye(k), precision) - cross - cross.T
    information += total(flows.sum(axis=2)[:, None] * np.eye(k), carried.swapaxes(1, 2) @ pull)
    # The weight of one more row keeps an empty group where it is.
    information += np.kron(np.eye(k), precision[0])
    return np.linalg.solve(information, gradient.ravel()).reshape(k, p)


def _tail_df(squares: Floats, n_seen: Integers) -> float:
    """Return the degrees of freedom that fit some squared distances best, each at its own scale."""
    if not len(squares):
        return _TAIL_DFS[-1]
    every = -(-len(squares) // _ROWS_FOR_TAILS)
    squares, n_seen, dfs = squares[::every], n_seen[::every], _TAIL_DFS[:, None]
    scale = np.ones(dfs.shape)
    for _ in range(3):
        weights = (dfs + n_seen) / (dfs + squares / scale)
        scale = ((weights @ squares + RIDGE) / (weights @ n_seen))[:, None]
    counts = np.bincount(n_seen)
    loglike = _t_constant(dfs, np.arange(len(counts))) @ counts - n_seen.sum() / 2 * np.log(
        scale[:, 0]
    )
    loglike -= ((dfs + n_seen) / 2 * np.log1p(squares / scale / dfs)).sum(axis=1)
    return _TAIL_DFS[loglike.argmax()]
