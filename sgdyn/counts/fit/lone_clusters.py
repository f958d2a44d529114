"""The error of a coefficient that one or a few clusters identify, such as a treated state's.

A *lone* cluster has some direction of the coefficients to itself, or shares it with only a few. The
fit matches one treated state exactly, so that neither a sandwich nor a jackknife sees its noise.
Two show only how far they differ, which is often little by chance. So each is taken to have at
least the variance of independent rows, plus whatever more the other clusters show in the same
contrast, after Conley and Taber (2011).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.fit.jackknife import FULL_LEVERAGE, Jackknife

# Absorbed years pass part of a lone cluster's leverage to the others, as much as its share of the
# events. So with more leverage than this, the effects are fitted again without the cluster.
_SUSPECT = 0.25
_ENOUGH_CLUSTERS = 8  # of equal weight; the jackknife of so many holds its level by itself
# A cluster that leads only through its size is left to the jackknife, or most small samples would
# have one. Its odds of a direction's information must be this many times its odds of the weight.
_BEYOND_SIZE = 1.5
# A sample of rows clears large data at once, if it shows this share of its due information.
_SAMPLED_ROWS, _WELL_SPREAD = 4096 * _ENOUGH_CLUSTERS, 0.5
_CHUNK_CELLS = 2**18  # of a design, multiplied at once so that they stay in the cache
_MOST_SHARE = 0.9  # of one comparison cluster; with more its residuals show nothing
_EQUAL = 1e-6  # values that differ by this share differ only by rounding
_ROUNDING = 1e-13  # an eigenvalue of a correlation matrix that is only rounding error


class Lone(NamedTuple):
    """A cluster, and the moves of the coefficients about which few others say anything, or none."""

    cluster: int
    rows: Integers
    axes: Floats  # orthonormal rows, which times the covariance's root are those moves
    shares: Floats  # the cluster's part of the information along each

    @property
    def is_alone(self) -> bool:
        """Whether it has these directions to itself."""
        return bool(self.shares.min() > FULL_LEVERAGE)


class ClusterMoves(NamedTuple):
    """Moves of the coefficients, as rows, whose squares sum to covariances."""

    seen: Floats  # by leaving out each cluster
    unseen: Floats  # what the lone clusters lack of their due noise; the errors add it to `seen`
    lone: Floats  # all of their due noise
    model: Floats  # the covariance of independent rows that follow the model


class RowNoise(NamedTuple):
    """The rows' weighted scores in one linear predictor."""

    scores: Floats
    variances: Floats  # if the model is right
    squares: Floats  # as observed; a row that stands for several observations sums theirs
    regressors: Floats  # as the user gave them, in any units; their dummies may mark periods
    periods: Integers | None = None  # an absorbed factor that cuts across the clusters
    has_effects: bool = False  # whether absorbed effects fit each cluster's own level


def find_lone(
    jackknife: Jackknife, root: Floats, codes: Integers, without: Callable[[int], Floats] | None
) -> list[Lone]:
    """Find the clusters that are alone in some directions, or among few, given each row's cluster.

    `without` gives the information when a cluster is left out, if that is less than the other rows'
    part of it because absorbed effects would be fitted again.
    """
    if not len(root) or _is_well_spread(jackknife, root, codes):
        return []
    leverages, step = np.zeros(len(codes)), max(_CHUNK_CELLS // len(root), 1)
    for start in range(0, len(codes), step):
        for part in _whitened(jackknife, root, rows := slice(start, start + step)):
            leverages[rows] += np.einsum("kn,kn->n", part, part)
    sizes = jackknife.sizes(codes)
    alone: list[Lone] = []
    leading: list[Lone] = []
    for cluster in np.flatnonzero(np.bincount(codes, leverages) > 1 / _ENOUGH_CLUSTERS).tolist():
        members = np.flatnonzero(codes == cluster)
        axes, shares = _shares(np.hstack([*_whitened(jackknife, root, members)]))
        if without and shares.max() > _SUSPECT:
            shares, axes = np.linalg.eigh(np.eye(len(root)) - root @ without(cluster) @ root.T)
        is_full = shares > FULL_LEVERAGE
        raised = _BEYOND_SIZE * sizes[cluster]
        least = max(1 / _ENOUGH_CLUSTERS, raised / (raised + 1 - sizes[cluster]))
        for found, chosen in (alone, is_full), (leading, ~is_full & (shares > least)):
            if chosen.any():
                found.append(Lone(cluster, members, axes[:, chosen].T, shares[chosen]))
    # Student's t already allows for a sample that has few clusters in all.
    return alone + _among_few(leading, min(_ENOUGH_CLUSTERS, np.count_nonzero(sizes) / 2))


def _among_few(leading: Sequence[Lone], enough: float) -> list[Lone]:
    """Keep the axes that rest on fewer than `enough` clusters.

    The effective number of clusters is one over the sum of their squared shares, as with
    Herfindahl's index. Only the leading ones add much to that sum.
    """
    if not leading:
        return []
    axes = np.vstack([each.axes for each in leading])
    index = sum((each.shares @ (each.axes @ axes.T) ** 2) ** 2 for each in leading)
    flags = np.split(index > 1 / enough, np.cumsum([len(each.shares) for each in leading])[:-1])
    return [
        each._replace(axes=each.axes[kept], shares=each.shares[kept])
        for each, kept in zip(leading, flags, strict=True)
        if kept.any()
    ]


def restore_with_lone(
    jackknife: Jackknife,
    scores: Floats,
    codes: Integers,
    noises: Callable[[], Sequence[RowNoise]],
    without: Callable[[int], Floats] | None = None,
) -> tuple[Floats, ClusterMoves]:
    """Return the clusters' restored scores, and their moves. `without` is as in `find_lone`."""
    root = _root(jackknife.inverse)
    lones = find_lone(jackknife, root, codes, without)
    restored = jackknife.restore(scores, codes, [one.cluster for one in lones if not one.is_alone])
    seen = restored @ jackknife.inverse
    unseen, due = [seen[:0]], [seen[:0]]
    covariances = _due_noise(lones, jackknife, root, noises(), codes) if lones else []
    for lone, covariance in zip(lones, covariances, strict=True):
        directions = lone.axes @ root
        shown = directions @ restored[lone.cluster]
        if lone.is_alone:
            # The little score that absorbed effects leave it there is no measure of its noise.
            seen[lone.cluster] -= shown @ directions
            shown[:] = 0
        # Each has its own floor. One for their sum leaves joint tests too little variance.
        unseen.append(_positive_root(covariance - np.outer(shown, shown)) @ directions)
        due.append(_positive_root(covariance) @ directions)
    return restored, ClusterMoves(seen, np.vstack(unseen), np.vstack(due), root)


def _due_noise(
    lones: Sequence[Lone],
    jackknife: Jackknife,
    root: Floats,
    noises: Sequence[RowNoise],
    codes: Integers,
) -> list[Floats]:
    """Return the covariance that each lone cluster's score should have, along its axes."""
    ends = np.cumsum([len(each.design) for each in jackknife.predictors])
    covariances: list[Floats] = [np.zeros((len(lone.axes),) * 2) for lone in lones]
    for (design, curvatures), noise, end in zip(jackknife.predictors, noises, ends, strict=True):
        # The rows' own overdispersion counts, since users fit the Poisson without believing it.
        dispersion = max(noise.squares.sum() / max(noise.variances.sum(), 1e-300), 1)
        noise = noise._replace(variances=noise.variances * dispersion)
        contrasts = [
            lone.axes @ root[:, end - len(design) : end] @ design[:, lone.rows] for lone in lones
        ]
        placebos = _Placebos(lones, contrasts, codes, curvatures, noise)
        for lone, own, covariance in zip(lones, contrasts, covariances, strict=True):
            covariance += own * noise.variances[lone.rows] @ own.T + placebos.excess(own, lone.rows)
    return covariances


class _Placebos:
    """The clusters that take a lone one's contrasts, period by period, to show their noise.

    A contrast is how far a direction moves each of the lone cluster's rows.
    """

    def __init__(
        self,
        lones: Sequence[Lone],
        contrasts: Sequence[Floats],
        codes: Integers,
        curvatures: Floats,
        noise: RowNoise,
    ) -> None:
        self._codes, self._curvatures, self._noise = codes, curvatures, noise
        alone = [place for place, lone in enumerate(lones) if lone.is_alone]
        clusters = np.array([lones[place].cluster for place in alone], np.intp)
        dummied = np.array([_is_level(contrasts[place]) for place in alone], bool)
        # Dummies for the clusters make them all lone, but leave them their contrasts over time.
        has_dummies = dummied.sum() > codes.max() / 2
        self._has_effects = noise.has_effects or has_dummies
        excluded = clusters[~dummied] if has_dummies else clusters
        # The fit has used up much of any lone cluster's noise, but where most are lone they serve.
        among_few = [lone.cluster for lone in lones if not lone.is_alone]
        if len(among_few) <= codes.max() / 2:
            excluded = np.r_[excluded, among_few]
        self._others = ~np.isin(codes, excluded) & (curvatures > 0)

    def excess(self, contrasts: Floats, rows: Integers) -> Floats | float:
        """Return the covariance that shocks shared among the `rows` add to their contrasts."""
        others, curvatures, noise = self._others, self._curvatures, self._noise
        if (self._has_effects and _is_level(contrasts)) or not others.any():
            return 0.0
        periods = self._periods(contrasts, rows)
        # A period that the lone cluster lacks takes its average.
        level = _averages(contrasts, curvatures[rows], np.zeros_like(rows), 1)
        like = level + _averages(
            contrasts - level, curvatures[rows], periods[rows], periods.max() + 1
        )
        like, clusters, weights = like[:, periods[others]], self._codes[others], curvatures[others]
        sizes = np.bincount(clusters, weights)
        if self._has_effects:
            like -= _averages(like, weights, clusters, len(sizes))[:, clusters]
        sums = np.array([np.bincount(clusters, each * noise.scores[others]) for each in like])
        shrinkage = 1 - np.minimum(sizes / sizes.sum(), _MOST_SHARE)
        root = _positive_root(sums / shrinkage @ sums.T - like * noise.variances[others] @ like.T)
        # The excess grows with a cluster's size if its rows are correlated in small sets, and with
        # the square of its size if all are. The larger of the two is safe in both cases.
        size = curvatures[rows].sum()
        return root.T @ root * max(size / sizes.sum(), size**2 / (sizes @ sizes))

    def _periods(self, contrasts: Floats, rows: Integers) -> Integers:
        """Number all rows by an absorbed factor, or else by dummies that the contrasts follow."""
        if self._noise.periods is not None:
            return self._noise.periods
        periods = np.zeros(len(self._codes), np.intp)
        if _is_level(contrasts):
            return periods
        own = self._dummies[:, rows]
        for place in np.flatnonzero(own.any(axis=1) & ~own.all(axis=1)):
            if _is_level(contrasts[:, own[place]]):
                periods[self._dummies[place]] = place + 1
        return periods

    @cached_property
    def _dummies(self) -> Flags:
        """The rows in which each dummy is on, for those that some comparison cluster has on."""
        dummies = []
        for column in self._noise.regressors:
            rounding = _EQUAL * np.ptp(column)
            is_on = column > column.max() - rounding
            if (is_on | (column < column.min() + rounding)).all() and is_on[self._others].any():
                dummies.append(is_on)
        return np.array(dummies, bool).reshape(-1, len(self._codes))


def _is_level(contrasts: Floats) -> bool:
    """Tell whether contrasts move all their rows alike."""
    return bool(np.ptp(contrasts, axis=1).max() <= _EQUAL * max(np.abs(contrasts).max(), _EQUAL))


def _averages(values: Floats, weights: Floats, codes: Integers, size: int) -> Floats:
    """Average each row of `values` by code, with 0 for a code that has no weight."""
    sums = np.array([np.bincount(codes, each * weights, size) for each in values])
    return sums / np.maximum(np.bincount(codes, weights, size), 1e-300)


def _is_well_spread(jackknife: Jackknife, root: Floats, codes: Integers) -> bool:
    """Tell from a sample that each of several sets of clusters informs every direction.

    Too few clusters could not be in all the sets, and one of those would say next to nothing.
    """
    if len(codes) < 4 * _SAMPLED_ROWS:
        return False
    sample = np.sort(np.random.default_rng(0).integers(len(codes), size=_SAMPLED_ROWS))
    sets = codes[sample] % _ENOUGH_CLUSTERS
    for rows in (sample[sets == each] for each in range(_ENOUGH_CLUSTERS)):
        part = np.hstack([*_whitened(jackknife, root, rows)])
        if not np.linalg.eigvalsh(part @ part.T)[0] > _WELL_SPREAD * len(rows) / len(codes):
            return False
    return True


def _whitened(jackknife: Jackknife, root: Floats, rows: Integers | slice) -> Iterator[Floats]:
    """Yield each predictor's rows, scaled so that the squares of all rows sum to the identity."""
    start = 0
    for design, curvatures in jackknife.predictors:
        yield root[:, start : start + len(design)] @ design[:, rows] * np.sqrt(curvatures[rows])
        start += len(design)


def _shares(whitened: Floats) -> tuple[Floats, Floats]:
    """Return the axes of some rows' information, as columns, and their share of it along each."""
    if len(whitened) < whitened.shape[1]:
        shares, axes = np.linalg.eigh(whitened @ whitened.T)
        return axes, shares
    axes, roots, _ = np.linalg.svd(whitened, full_matrices=False)
    return axes, roots**2


def _root(covariance: Floats) -> Floats:
    """Return independent rows whose squares sum to a covariance, or none if it is not finite."""
    if not np.isfinite(covariance).all():
        return covariance[:0]
    sizes = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    spreads, axes = np.linalg.eigh(covariance / sizes / sizes[:, None])
    kept = spreads > _ROUNDING
    return (axes[:, kept] * np.sqrt(spreads[kept])).T * sizes


def _positive_root(matrix: Floats) -> Floats:
    """Return rows whose squares sum to the positive part of a symmetric matrix."""
    spreads, axes = np.linalg.eigh(matrix)
    return (axes * np.sqrt(np.maximum(spreads, 0))).T
