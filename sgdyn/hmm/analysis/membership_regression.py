"""Least squares of an outcome on the membership probabilities, with controls and absorbed effects.

If the outcome depends on the model's variables only through the group, its expectation is linear in
the probabilities, with the groups' means as coefficients. Averages within assigned or sampled
groups would shrink the differences instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.analysis.draws import split_rows
from sgdyn.hmm.components.shift import indicators

# Columns whose variance, or whose part that the others leave, is under this share add nothing.
COLLINEAR = 1e-10
# Clusters are left out a batch at a time, whose rows hold about this many numbers.
_NUMBERS_PER_BATCH = 2**19
# All factors but the largest are solved for together, which takes about a second at this size.
MOST_CROSSED_LEVELS = 2000


class OutcomeRows(NamedTuple):
    """The rows that have an outcome, in order of their clusters: firms, or blocks of periods."""

    steps: Integers
    outcome: Floats
    clusters: Integers
    controls: Floats  # (row, control)
    factors: Integers  # (row, factor): the levels whose effects are absorbed

    def select(self, kept: Flags) -> Self:
        """Return some of the rows."""
        parts: dict[str, Any] = {name: part[kept] for name, part in self._asdict().items()}
        return self._replace(**parts)


class Absorber:
    """Takes the effects of some factors out of columns, or their means if there is no factor.

    The largest factor goes by its means. The others are regressed on what that leaves, which is
    exact at once and so suits the many columns that plausible probabilities bring.
    """

    def __init__(self, factors: Integers) -> None:
        coded = [np.unique(column, return_inverse=True)[1] for column in factors.T]
        self.factors: list[Integers] = []
        for codes in sorted(coded, key=lambda codes: -codes.max()):
            if not any(is_constant_within(codes, finer) for finer in self.factors):
                self.factors.append(codes)
        largest, *others = self.factors or [np.zeros(len(factors), dtype=np.intp)]
        self._largest, self._sizes = largest, np.bincount(largest)[:, None]
        self._sums = indicators(largest, len(self._sizes)).T
        self.rank, self._crossed = len(self._sizes), None
        if (n_crossed := sum(codes.max() + 1 for codes in others)) > MOST_CROSSED_LEVELS:
            raise ValueError(
                f"Besides the largest, the effects have {n_crossed:,} levels; the limit is "
                f"{MOST_CROSSED_LEVELS:,}."
            )
        if others:
            dummies = sparse.hstack([indicators(codes, codes.max() + 1) for codes in others], "csr")
            counts = self._sums @ dummies
            shares = sparse.diags_array(1 / self._sizes[:, 0]) @ counts
            gram = (dummies.T @ dummies).toarray()
            gram -= (counts.T @ shares).toarray()
            spreads, axes = np.linalg.eigh(gram)
            free = spreads > COLLINEAR * len(factors)
            axes *= free / np.sqrt(np.where(free, spreads, 1))
            self._crossed = dummies, shares, axes @ axes.T
            self.rank += int(free.sum())

    def _effects(self, columns: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the largest factor's effects, the others', and the products that they explain."""
        sums = self._sums @ columns
        means, crossed = sums / self._sizes, np.empty((0, columns.shape[1]))
        explained = sums.T @ means
        if self._crossed:
            dummies, shares, inverse = self._crossed
            left = dummies.T @ columns - shares.T @ sums
            crossed = inverse @ left
            means, explained = means - shares @ crossed, explained + left.T @ crossed
        return means, crossed, explained

    def __call__(self, columns: Floats) -> Floats:
        """Return what the effects leave of some columns."""
        means, crossed, _ = self._effects(columns)
        within = columns - (means if len(means) == 1 else means.take(self._largest, axis=0))
        if self._crossed:
            within -= self._crossed[0] @ crossed
        return within

    def gram(self, columns: Floats) -> Floats:
        """Return the products of what the effects leave, for columns that are not far from 0."""
        return columns.T @ columns - self._effects(columns)[2]

    def inflation(self, clusters: Integers) -> Floats:
        """Return how much larger each row's residual would be, had its cluster set no effect."""
        factor = np.ones(len(clusters))
        for codes in self.factors:
            if not is_constant_within(clusters, codes):
                cells = clusters.astype(np.int64) * (codes.max() + 1) + codes
                _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
                share = counts[cell] / np.bincount(codes)[codes]
                factor /= np.where(share < 1, 1 - share, 1)
        return factor


def is_constant_within(codes: Integers, finer: Integers) -> bool:
    """Tell whether each level of the `finer` factor lies in one level of the other."""
    examples = np.zeros(finer.max() + 1, dtype=codes.dtype)
    examples[finer] = codes
    return bool((examples[finer] == codes).all())


def is_absorbed(columns: Floats, within: Floats) -> Flags:
    """Flag the columns of which nothing but rounding is left `within` the effects."""
    # A constant's spread about its first value is exactly 0, which about its mean it need not be.
    spread, left = (
        np.einsum("t...,t...->...", each, each) for each in (columns - columns[0], within)
    )
    return (spread == 0) | (left <= COLLINEAR * spread)


def _orthonormalize(columns: Floats, used: Flags) -> Floats:
    """Overwrite the first columns with a basis of the `used` ones, and return that basis."""
    gram = columns.T @ columns
    # Their units must not decide which of them count as collinear.
    factors = used / np.sqrt(np.where(used, np.diag(gram), 1))
    sizes, axes = np.linalg.eigh(gram * np.outer(factors, factors))
    varying = sizes > COLLINEAR * sizes.max(initial=0)
    weights = axes[:, varying] / np.sqrt(sizes[varying]) * factors[:, None]
    for batch in split_rows(columns):
        batch[:, : weights.shape[1]] = batch @ weights
    return columns[:, : weights.shape[1]]


def _of_rows(by_step: Floats, steps: Integers) -> Floats:
    return by_step if len(by_step) == len(steps) else by_step.take(steps, axis=0)


class Projection(NamedTuple):
    """As much of a `MembershipRegression` as it takes to repeat it on other probabilities."""

    steps: Integers
    absorb: Absorber
    held: Floats
    outcome: Floats
    mean: float  # of the outcome, before anything was taken out

    def solve(self, gram: Floats, products: Floats) -> Floats:
        """Return the coefficients that average to the outcome's mean."""
        return np.linalg.lstsq(gram, products)[0] + self.mean

    def slopes_under(self, probabilities: Floats) -> Floats:
        """Return the groups' coefficients under other plausible (step, group) probabilities."""
        chosen = _of_rows(probabilities, self.steps)
        # The held columns are orthonormal, so projecting them out takes only these products.
        along, sums = self.held.T @ chosen, np.einsum("tk->k", chosen)
        gram = self.absorb.gram(chosen) - along.T @ along + np.outer(sums, sums) / len(chosen)
        return self.solve(gram, self.outcome @ chosen)


class MembershipRegression:
    """The groups' coefficients, which are their means at the rows' average controls and effects.

    Parameters
    ----------
    rows : OutcomeRows
    probabilities : (step, group) ndarray
    absorb : Absorber, optional
        That of the rows' factors, if another regression has built it already.
    copy : bool, default True
        False overwrites the rows' controls, which are most of the memory if there are many.
    """

    def __init__(
        self,
        rows: OutcomeRows,
        probabilities: Floats,
        absorb: Absorber | None = None,
        copy: bool = True,
    ) -> None:
        self.rows, self.absorb, self._by_step = (
            rows,
            absorb or Absorber(rows.factors),
            probabilities,
        )
        self.starts = np.flatnonzero(np.diff(rows.clusters, prepend=-1))
        controls = rows.controls.copy("F") if copy else rows.controls
        self.absorbed_controls = np.zeros(controls.shape[1], dtype=bool)
        for j, column in enumerate(controls.T):
            within = self.absorb(column[:, None])[:, 0]
            self.absorbed_controls[j] = is_absorbed(column, within)
            column[:] = within
        self.held = _orthonormalize(controls, ~self.absorbed_controls)
        # What the effects and the controls leave of the outcome, and of the probabilities
        self.outcome = self._partial_out(rows.outcome[:, None])[:, 0]
        self.variation = self._partial_out(self.probabilities)
        # The design is the variation plus these shares, to which the variation is orthogonal.
        self._shares = self.probabilities.mean(axis=0)
        self.gram = self.variation.T @ self.variation
        self.gram += len(self.outcome) * np.outer(self._shares, self._shares)
        mean = float(rows.outcome.mean())
        self.projection = Projection(rows.steps, self.absorb, self.held, self.outcome, mean)
        self.slopes = self.projection.solve(self.gram, self.variation.T @ self.outcome)
        self.residuals = self.outcome - self.variation @ self.slopes

    @property
    def probabilities(self) -> Floats:
        """The rows' probabilities of the groups."""
        return _of_rows(self._by_step, self.rows.steps)

    def _partial_out(self, columns: Floats) -> Floats:
        within = self.absorb(columns)
        if self.held.size:
            within -= self.held @ (self.held.T @ within)
        return within

    def outside_largest_cluster(self, columns: Floats) -> Floats:
        """Return each column's sum of squares without the cluster that has most of it."""
        weights = np.add.reduceat(columns**2, self.starts)
        return weights.sum(axis=0) - weights.max(axis=0)

    @property
    def least_variation(self) -> float:
        """The rows' worth of evidence on the difference between groups that has least."""
        # The probabilities sum to 1, so the smallest eigenvalue is always 0.
        weakest = np.linalg.eigvalsh(self.variation.T @ self.variation)[1]
        return min(weakest, self.outside_largest_cluster(self.variation).min())

    @property
    def is_explained(self) -> bool:
        """Whether the effects and the controls leave nothing of the outcome."""
        return bool(is_absorbed(self.rows.outcome, self.outcome))

    def covariance(self) -> Floats:
        """Leave out one cluster at a time, which stays accurate when a group has few."""
        root = np.linalg.inv(np.linalg.cholesky(self.gram))

        def basis(rows: Integers) -> Floats:
            return np.dstack([(self.variation[rows] + self._shares) @ root.T, self.held[rows]])

        residuals = self.residuals * self.absorb.inflation(self.rows.clusters)
        shifts = (
            _shifts_without(basis, residuals, self.starts, len(root), self.held.shape[1]) @ root
        )
        return shifts.T @ shifts * (1 - 1 / len(shifts))

    def df(self, contrasts: Floats) -> Floats:
        """Return Satterthwaite's degrees of freedom, from each cluster's share of the variance."""
        levers = np.linalg.solve(self.gram, contrasts.T).T
        df = np.empty(len(levers))
        for j, lever in enumerate(levers):
            shares = np.add.reduceat(
                (self.variation @ lever + self._shares @ lever) ** 2, self.starts
            )
            df[j] = shares.sum() ** 2 / (shares @ shares) - 1
        return np.maximum(df, 1)


def _shifts_without(
    basis: Callable[[Integers], Floats],
    residuals: Floats,
    starts: Integers,
    count: int,
    n_held: int,
) -> Floats:
    """Return how far the first `count` coefficients of orthonormal columns rest on each cluster.

    `basis` gives some (cluster, row)s of those columns, and of `n_held` more.
    """
    size, lengths = count + n_held, np.diff(starts, append=len(residuals))
    shifts = np.empty((len(starts), count))
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        # A direction that one cluster decides alone has no score, and must only stay solvable.
        identity = (1 + COLLINEAR) * np.eye(min(length, size))
        n_batches = min(len(alike) * length * size // _NUMBERS_PER_BATCH + 1, len(alike))
        for batch in np.array_split(alike, n_batches):
            rows = starts[batch, None] + np.arange(length)
            design, errors = basis(rows), residuals[rows, None]
            if length < size:  # Woodbury's identity gives the same from the smaller matrix.
                moved = design.mT @ np.linalg.solve(identity - design @ design.mT, errors)
            else:
                moved = np.linalg.solve(identity - design.mT @ design, design.mT @ errors)
            shifts[batch] = moved[:, :count, 0]
    return shifts
