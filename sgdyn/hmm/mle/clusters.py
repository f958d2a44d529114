"""The pieces of a panel that are taken as independent, and how many each estimate rests on.

A *cluster* is a firm or, where firms are too few, a block of one firm's periods. Values that draw
on the same rows, such as one group's means, have the same *basis*: each cluster's share of those
rows. A cluster with a large share pulls the estimate towards itself, and leaves few others to
measure the error by.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.components.ends import fates
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.shift import indicators
from sgdyn.hmm.data.tiles import TiledPanel

# The spread of fewer firms than this says next to nothing about an error.
FEWEST_FIRMS = 5
# Few long blocks keep the level under strong persistence; Student's t pays for their fewness.
_FEWEST_BLOCKS = 8


class StepClusters(NamedTuple):
    """Runs of consecutive steps: each one's first step, and whether they are blocks of periods."""

    starts: Integers
    of_step: Integers
    are_blocks: bool


def find_clusters(panel: TiledPanel) -> StepClusters:
    """Return the firms, or blocks of their periods if a few firms hold nearly all the rows."""
    rows = np.add.reduceat(panel.observed, panel.first_steps, dtype=float)
    if round(rows.sum() ** 2 / (rows @ rows)) >= FEWEST_FIRMS:
        return StepClusters(panel.first_steps, panel.firm_of_step, False)
    # Blocks grow faster than their number, so that ever less dependence crosses their borders.
    wanted = max(_FEWEST_BLOCKS, np.cbrt(panel.n_rows))
    blocks = np.clip(np.round(wanted * rows / rows.sum()), 1, rows)
    firm, seen = panel.firm_of_step, np.cumsum(panel.observed) - 1
    within = (seen - seen[panel.first_steps][firm]).clip(0) * blocks[firm] // rows[firm]
    begins = panel.is_first | (np.diff(within, prepend=0) != 0)
    return StepClusters(np.flatnonzero(begins), np.cumsum(begins) - 1, bool(blocks.max() > 1))


class ClusterSupport(NamedTuple):
    """How many clusters the values rest on. It outlasts the data."""

    basis: Integers  # the basis of each value
    overlap: Floats  # (basis, basis): the sum over clusters of the product of their two shares
    n_clusters: int
    are_blocks: bool

    @property
    def effective(self) -> Floats:
        """Kish's effective number of clusters behind each value."""
        return 1 / np.diag(self.overlap)[self.basis]

    @property
    def df(self) -> Floats:
        """The degrees of freedom of each value's t ratio."""
        return np.maximum(self.effective - 1, 1)

    def combined_df(self, weights: Floats) -> Floats:
        """Return the degrees of freedom of sums, given each (sum, value)'s part of the variance."""
        by_basis = weights @ indicators(self.basis, len(self.overlap))
        by_basis /= np.maximum(by_basis.sum(axis=1, keepdims=True), 1e-300)
        squares = ((by_basis @ self.overlap) * by_basis).sum(axis=1)
        return np.maximum(1 / np.maximum(squares, 1 / self.n_clusters) - 1, 1)

    @property
    def description(self) -> str:
        """Say what the clusters are."""
        noun = "blocks of periods" if self.are_blocks else "firms"
        return f"{self.n_clusters:,} {noun}"


def critical_values(df: Floats, alpha: float) -> Floats:
    """Return Student's lower and upper quantiles, or the normal's where `df` is infinite."""
    lower = np.where(np.isinf(df), ndtri(alpha / 2), stdtrit(np.minimum(df, 1e12), alpha / 2))
    return np.array([lower, -lower])


def stretch(df: Floats, alpha: float = 0.05) -> Floats:
    """Return Student's quantile over the normal's."""
    return critical_values(df, alpha)[0] / ndtri(alpha / 2)


class Shares:
    """Each cluster's share of each basis, as a sparse `matrix`, and each value's `basis`."""

    def __init__(self, likelihood: PanelLikelihood, values: Floats, smoothed: Floats) -> None:
        panel, emission = likelihood.panel, likelihood.emission
        self.clusters = find_clusters(panel)
        self._sums = indicators(self.clusters.of_step, len(self.clusters.starts)).T.tocsr()
        self._columns: list[sparse.csc_array] = []
        # Whatever is not given a narrower basis below rests on all the rows.
        self.basis = np.full(len(values), self._add(panel.observed[:, None])[0])
        shown = ~np.isnan(panel.rows(slice(None)))
        # Variables that are missing from the same rows can share a basis.
        patterns: dict[bytes, int] = {}
        twins = np.array(
            [patterns.setdefault(column.tobytes(), j) for j, column in enumerate(shown.T)]
        )
        scarcest = twins[_scarcest_variables(likelihood, values, shown.sum(axis=0))]
        for j in patterns.values():
            self._add_groups(likelihood, smoothed, shown[:, j], scarcest == j)
            if (numeric := twins[: emission.n_numeric] == j).any():
                if emission.shift:
                    self._add_shift(likelihood, smoothed, shown[:, j], numeric)
                if emission.n_switching:
                    self._add_switching(likelihood, smoothed, shown[:, j], numeric)
        self._add_moves(likelihood, smoothed)
        self.matrix = sparse.csr_array(sparse.hstack(self._columns))

        rows = self._sums @ (smoothed * panel.observed[:, None])
        in_groups = rows**2 / np.maximum(rows.sum(axis=0), 1e-300)
        self._share_of_groups = in_groups.sum(axis=1) / np.maximum(rows.sum(axis=1), 1e-300)
        self._of_controls = np.zeros(len(values), dtype=bool)
        if emission.shift:
            emission.effects(self._of_controls)[emission.shift.n_periods :] = True
        self._of_controls[emission.slopes(np.arange(len(values)))] = True

    def leverage(self, clusters: Integers, places: Integers) -> Floats:
        """Return how far some clusters pull the values at `places` towards themselves, 0 to 1.

        That is the cluster's share of the value's basis. A control's slope is estimated from what
        the groups' means leave, so the cluster's share of its groups is added.
        """
        of_basis = self.matrix[clusters].toarray()[:, self.basis[places]]
        return of_basis + np.outer(self._share_of_groups[clusters], self._of_controls[places])

    @property
    def support(self) -> ClusterSupport:
        """What the intervals need to know of the shares."""
        overlap = (self.matrix.T @ self.matrix).toarray()
        # A basis with no row at all counts as one cluster.
        np.fill_diagonal(overlap, np.where(np.diag(overlap) > 0, np.diag(overlap), 1))
        return ClusterSupport(
            self.basis, overlap, len(self.clusters.starts), self.clusters.are_blocks
        )

    def _add(self, weights: np.ndarray | sparse.csr_array) -> Integers:
        """Add a basis for each column of (step, basis) weights, and return their numbers."""
        sums = sparse.csc_array(self._sums @ weights)
        first = sum(part.shape[1] for part in self._columns)
        self._columns.append(sums @ sparse.diags_array(1 / np.maximum(sums.sum(axis=0), 1e-300)))
        return first + np.arange(sums.shape[1])

    def _add_groups(
        self, likelihood: PanelLikelihood, smoothed: Floats, shown: Flags, concerned: Flags
    ) -> None:
        """Base a value of one group on that group's rows, and a shared value on all rows."""
        emission = likelihood.emission
        by_group, common = self._add(smoothed * shown[:, None]), self._add(shown[:, None])
        bases = np.where(emission.is_unshared, by_group[:, None], common)
        emission.by_group(self.basis)[:, concerned] = bases[:, concerned]

    def _add_shift(
        self, likelihood: PanelLikelihood, smoothed: Floats, shown: Flags, concerned: Flags
    ) -> None:
        """Base a period's effect on its rows, and a slope on what only its control varies by."""
        panel, shift = likelihood.panel, likelihood.emission.shift
        assert shift is not None
        bases = []
        regressors = np.hstack([panel.controls, smoothed]) * shown[:, None]
        if shift.n_periods:
            periods = indicators(shift.nearest(panel.period_of_step), shift.n_periods)
            periods = sparse.csr_array(sparse.diags_array(shown * 1.0) @ periods)
            # Periods that have the same clusters share a basis, or `support` would need a number
            # for each pair of periods. Random weights give each set of clusters a sum of its own.
            marks = np.random.default_rng(0).random(len(self.clusters.starts))
            sums = marks @ (self._sums @ periods)
            _, distinct, twins = np.unique(sums, return_index=True, return_inverse=True)
            bases.append(self._add(periods[:, distinct])[twins])
            means = periods.T @ regressors / np.maximum(periods.sum(axis=0), 1)[:, None]
            regressors -= periods @ means
        if n_controls := len(shift.controls):
            bases.append(self._add(_variance_parts(regressors, n_controls)))
        likelihood.emission.effects(self.basis)[:, concerned] = np.concatenate(bases)[:, None]

    def _add_switching(
        self, likelihood: PanelLikelihood, smoothed: Floats, shown: Flags, concerned: Flags
    ) -> None:
        """Base a group's slope on what only its regressor varies by within that group."""
        panel, n = likelihood.panel, likelihood.emission.n_switching
        regressors = np.column_stack([panel.controls[:, -n:], np.ones(panel.n_steps)])
        places = likelihood.emission.slopes(np.arange(len(self.basis)))[..., concerned]
        for own, roots in zip(places, np.sqrt(smoothed.T * shown), strict=True):
            self.basis[own] = self._add(_variance_parts(regressors * roots[:, None], n))[:, None]

    def _add_moves(self, likelihood: PanelLikelihood, smoothed: Floats) -> None:
        """Base a row of the matrix, and its slopes, on the periods that firms spend in its group.

        A row of one period's matrix gets one trial from a firm, as the first group does, and
        the binomial's interval already allows for few of those.
        """
        panel, rule = likelihood.panel, likelihood.rule
        basis, covariates = self.basis, panel.covariates
        if rule.n_matrices == 1 and rule.sources[1] == 1:
            at_risk = smoothed.copy()
            at_risk[panel.last_steps] = 0
            self._add_choices(at_risk, covariates, rule.matrices(basis)[0], rule.slopes(basis))
        if rule.exit:
            at_risk = smoothed * np.any(fates(panel), axis=0)[:, None]
            self._add_choices(at_risk, covariates, rule.exits(basis), rule.exit_slopes(basis))

    def _add_choices(
        self, at_risk: Floats, covariates: Floats, rows: Integers, slopes: Integers
    ) -> None:
        """Fill in views of `basis`, as (group, choice) and (group, choice, covariate)."""
        rows[:] = self._add(at_risk)[:, None]
        if n_covariates := slopes.shape[-1]:
            regressors = np.column_stack([covariates, np.ones(len(covariates))])
            for group, roots in enumerate(np.sqrt(at_risk.T)):
                slopes[group] = self._add(
                    _variance_parts(regressors * roots[:, None], n_covariates)
                )


def _variance_parts(regressors: Floats, count: int) -> Floats:
    """Return each row's part in the variance of the first `count` least-squares slopes."""
    gram = regressors.T @ regressors
    # The ridge only keeps collinear columns, such as the groups beside the periods, solvable.
    ridge = 1e-9 * max(np.trace(gram), 1) * np.eye(len(gram))
    return (regressors @ np.linalg.inv(gram + ridge)[:, :count]) ** 2


def _scarcest_variables(likelihood: PanelLikelihood, values: Floats, cells: Integers) -> Integers:
    """Return for each of a group's values the least observed variable that it cannot do without."""
    emission = likelihood.emission
    if np.ptp(cells) == 0:
        return np.zeros(emission.group_size, dtype=int)
    # A value needs a variable if a row without that variable gives it no score.
    # Either row alone may happen to have a score of 0, as one a standard deviation out has.
    lacking = np.eye(len(cells), len(cells) + emission.n_switching)
    scores = [emission.derivatives(values, np.where(lacking, np.nan, x))[0] for x in (0.0, 1.0)]
    needs = ~np.any(scores, axis=(0, 1))
    scarcest = np.where(needs, cells[:, None], np.inf).argmin(axis=0)
    return np.where(needs.any(axis=0), scarcest, cells.argmax())
