"""Whether the firms' positions form several heaps, or one that is flat on top.

Groups between which no firm moves show only in where the firms stand. Two normal groups fit a flat
population far better than one does, and a search through all directions soon finds a chance gap in
it. So the evidence is measured against a rival that may be flat, and is judged by what the same
search finds in evenly spread populations: the least favourable ones that have a single mode.
"""

from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, ndtr, xlogy

from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.existence.histories import Histories
from sgdyn.hmm.existence.persistent import Fit
from sgdyn.hmm.existence.rows import RIDGE

# Standardised places are rounded to these points, which blurs them by 0.03.
_GRID = np.linspace(-5, 5, 101)
# The chance of a place that neither shape explains, so that no single firm decides
_STRAY = 1e-3
# Two groups are neighbours unless a third sees them at an angle whose cosine is below this. At 75
# degrees that keeps the sides of a triangle or a square, and drops the square's diagonals.
_BETWEEN = 0.25
# Among few firms the shape is noisy, and it helps to count how tight the groups are. The weight
# changes the power alone, since the simulated populations are scored in the same way.
_TIGHTNESS = 2
# Simulated populations, with the starts and the rounds of the search in each
_POPULATIONS, _STARTS, _ROUNDS = 300, 8, 5
# This top share of their evidence is smoothed as an exponential tail, as a likelihood ratio has.
_TAIL = 0.1
# Chance evidence falls as firms are added, so this many stand safely for any more.
_MOST_FIRMS = 100
# Firms' own noise rounds a population's edges, here by this share of its standard deviation.
_EDGE = 0.15


class Clarity(NamedTuple):
    """What the best groups show in each of some populations."""

    evidence: Floats
    kurtosis: Floats  # Mardia's, of the directions in which the groups do not differ


def flat_pvalue(data: Histories, fit: Fit) -> float:
    """Return the chance that one flat population shows groups as clear as the fit's."""
    positions, groups = _positions(data, fit)
    (n, p), k = positions.shape, fit.membership.shape[1]
    if n <= p + k or np.bincount(groups, minlength=k).min() == 0:
        return 1.0
    groups = _regroup(positions, groups, k)[0]
    found = _clarity(positions[None], groups[None], k)
    flat = _chance_clarity(min(n, _MOST_FIRMS), p, k, p)
    if p < k:
        return _tail_share(flat.evidence, found.evidence[0])
    # A search is luckier the more directions are flat, and the firms' kurtosis across the groups
    # shows whether those directions are. Evidence is credited with the luck that it cannot owe to
    # them, and must then stand against both kinds of population.
    rounded = _chance_clarity(min(n, _MOST_FIRMS), p, k, k - 1)
    luck = max(flat.evidence.mean() - rounded.evidence.mean(), 0)
    span = flat.kurtosis.mean(), rounded.kurtosis.mean()
    ours, *by_chance = (
        each.evidence + np.interp(each.kurtosis, span, [0, luck]) for each in (found, flat, rounded)
    )
    return max(_tail_share(each, ours[0]) for each in by_chance)


def _tail_share(simulated: Floats, value: float) -> float:
    """Return the chance of a value at least as large."""
    start = np.quantile(simulated, 1 - _TAIL)
    if value > start:
        return float(
            _TAIL * np.exp((start - value) / (simulated[simulated > start] - start).mean())
        )
    return float(np.mean(simulated >= value))


def _positions(data: Histories, fit: Fit) -> tuple[Floats, Integers]:
    """Return each firm's mean over its rows in its usual group, and that group."""
    means = fit.parameters.means
    stretches = np.arange(len(data.firm))
    of_firm = sparse.csr_array((np.ones(len(stretches)), (stretches, data.firm)))
    membership = fit.membership * data.counted[:, None]
    groups = (membership.sum(axis=0) @ of_firm).argmax(axis=0)
    usual = groups[data.firm]
    weights = np.take_along_axis(membership, usual[None, None], axis=1) * data.seen
    deviations = data.values - data.shared_part(means.T @ fit.membership) - means[usual].T
    totals, counts = ((each.sum(axis=0) @ of_firm).T for each in (weights * deviations, weights))
    return means[groups] + totals / (counts + RIDGE), groups


@cache
def _shapes() -> tuple[Floats, Floats]:
    """Return (point, shape) log-probabilities of two normal groups, and of one flat population.

    The groups vary in their shares and distance. The population is a slab that may slope and have
    rounded edges, which takes in the uniform, the normal and the exponential.
    """
    x = _GRID[:, None, None]
    share, distance = expit(np.linspace(-3, 3, 19))[:, None], np.geomspace(2, 16, 19)
    z = x * np.sqrt(1 + share * (1 - share) * distance**2) + share * distance
    two = (1 - share) * np.exp(-(z**2) / 2) + share * np.exp(-((z - distance) ** 2) / 2)

    # The slab exp(slope * u) on [0, 1], plus normal noise that is `edge` of the whole spread
    slope, edge = np.sinh(np.linspace(-3, 3, 16))[:, None], np.geomspace(0.1, 0.9, 8)
    mean = 1 / -np.expm1(-slope) - 1 / slope
    spread = np.sqrt((1 / slope**2 - 1 / (2 * np.sinh(slope / 2)) ** 2) / (1 - edge**2))
    noise, one = edge * spread, []
    # Sharp edges follow the outermost firms, and not quite the mean and the variance.
    for stretch, shift in np.stack(np.meshgrid([0.92, 1, 1.08], [-0.1, 0, 0.1]), -1).reshape(-1, 2):
        u = mean + spread * (stretch * x + shift)
        ends = (np.array([1 - u, -u]) / noise - slope * noise) * np.sign(slope)
        one.append(np.exp(slope * u) * abs(ndtr(ends[0]) - ndtr(ends[1])))

    def logs(densities: Floats) -> Floats:
        densities = densities.reshape(len(_GRID), -1)
        return np.log(densities / densities.sum(axis=0) + _STRAY / len(_GRID))

    return logs(two), logs(np.hstack(one))


def _whitened(positions: Floats, members: Floats) -> tuple[Floats, Floats]:
    """Return (..., firm, variable) positions and the groups' means, in within-group units."""
    sizes = members.sum(axis=-2)[..., None] + RIDGE
    means = members.swapaxes(-1, -2) @ positions / sizes
    left = positions - members @ means
    within = left.swapaxes(-1, -2) @ left / positions.shape[-2]
    root = np.linalg.cholesky(np.linalg.inv(within + RIDGE * np.eye(positions.shape[-1])))
    return positions @ root, means @ root


def _nearest(points: Floats, means: Floats) -> Integers:
    return (points @ means.swapaxes(-1, -2) - (means**2).sum(axis=-1)[..., None, :] / 2).argmax(-1)


def _regroup(positions: Floats, groups: Integers, k: int) -> tuple[Integers, Floats]:
    """Move each firm to its nearest group a few times. Return the groups and whitened positions."""
    points, means = _whitened(positions, np.eye(k)[groups])
    for _ in range(_ROUNDS):
        groups = _nearest(points, means)
        points, means = _whitened(positions, np.eye(k)[groups])
    return groups, points


def _clarity(positions: Floats, groups: Integers, k: int) -> Clarity:
    """Describe the groups of each (population, firm, variable)."""
    members = np.eye(k)[groups]
    points, means = _whitened(positions, members)
    across = np.linalg.svd(means[:, 1:] - means[:, :1])[2][:, k - 1 :]
    squares = np.square((points - members @ means) @ across.swapaxes(1, 2)).sum(axis=2)
    return Clarity(_evidence(points, means, members), np.square(squares).mean(axis=1))


def _evidence(positions: Floats, means: Floats, members: Floats) -> Floats:
    """Return each population's mean evidence of neighbouring groups, from whitened positions.

    A pair's evidence is the log-likelihood ratio of two groups to one flat population, for its
    firms' places on the line through its means, plus a reward for being tight. That is the
    log-likelihood ratio of the classified places to one normal, which is 0 for a uniform's halves.
    """
    (two, one), (n, k) = _shapes(), members.shape[1:]
    total, count = np.zeros((2, len(positions)))
    for a, b in combinations(range(k), 2):
        to_a, to_b = (np.delete(means - means[:, [end]], [a, b], axis=1) for end in (a, b))
        lengths = np.linalg.norm(to_a, axis=2) * np.linalg.norm(to_b, axis=2)
        neighbours = ((to_a * to_b).sum(axis=2) >= _BETWEEN * lengths).all(axis=1)
        inside = members[..., a] + members[..., b] + 1e-300
        places = np.einsum("snp,sp->sn", positions, means[:, b] - means[:, a])
        places -= np.average(places, 1, inside, keepdims=True)
        places /= np.sqrt(np.average(places**2, 1, inside, keepdims=True)) + RIDGE
        points = np.searchsorted((_GRID[1:] + _GRID[:-1]) / 2, places)
        counts = np.zeros((len(places), len(_GRID)))
        np.add.at(counts, (np.arange(len(places))[:, None], points), inside.round())
        shape = (counts @ two).max(axis=1) - (counts @ one).max(axis=1)
        sides = np.einsum("sn,snk->sk", places, members[..., [a, b]])
        size, sizes = inside.sum(axis=1), members[..., [a, b]].sum(axis=1) + RIDGE
        left = (1 - (sides**2 / sizes).sum(axis=1) / size).clip(RIDGE)
        tightness = xlogy(sizes, sizes / sizes.sum(axis=1, keepdims=True)).sum(axis=1)
        tightness -= size / 2 * np.log(left)
        total += neighbours * (shape + _TIGHTNESS * min(_MOST_FIRMS / n, 1) * tightness)
        count += neighbours
    return total / np.maximum(count, 1)


@lru_cache(maxsize=256)
def _chance_clarity(n: int, p: int, k: int, n_flat: int) -> Clarity:
    """Search `n` firms for `k` groups, with `n_flat` variables uniform and others normal."""
    rng = np.random.default_rng(0)
    shape = _POPULATIONS, 1, n, p
    positions = rng.uniform(-(3**0.5), 3**0.5, shape) + _EDGE * rng.normal(size=shape)
    positions[..., n_flat:] = rng.normal(size=shape)[..., n_flat:]
    guesses = _nearest(positions, rng.normal(size=(_POPULATIONS, _STARTS, k, p)) / 2)
    groups, points = _regroup(positions, guesses, k)
    # Wilks' criterion: in within-group units, the best groups leave the whole most spread out.
    centred = points - points.mean(axis=-2, keepdims=True)
    best = np.linalg.slogdet(centred.swapaxes(-1, -2) @ centred)[1].argmax(axis=1)
    return _clarity(positions[:, 0], groups[np.arange(_POPULATIONS), best], k)
