"""The normal emission: a row is N(mean[k] + shift, covariance[k]) in group k."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.emission import CompiledPrior, Emission
from sgdyn.hmm.components.shift import Shift, indicators
from sgdyn.hmm.data.sample import PanelSample
from sgdyn.hmm.data.tiles import TiledPanel

COVARIANCES = ("full", "diagonal", "tied")

# A group has collapsed when a standardised variable varies less than this, given the others.
LEAST_VARIANCE = 1e-13


class Deviations(NamedTuple):
    """The rows' deviations from each group's mean, with zeros for missing variables."""

    precisions: Floats  # (group, pattern, variable, variable)
    patterns: Integers  # each row's pattern of missing cells
    gaps: Floats  # (group, row, variable): row - mean
    pull: Floats  # precision @ gaps
    scores: Floats  # the derivatives of -gaps' precision gaps / 2 in a group's values

    @property
    def precision(self) -> Floats:
        """Each row's precision, or one for all."""
        shared = self.precisions.shape[1] == 1
        return self.precisions if shared else self.precisions[:, self.patterns]


def observed_cells(rows: Floats) -> Flags:
    """Flag the (row, variable) cells of some rows, which may be given once for each group."""
    return ~np.isnan(rows[0] if rows.ndim == 3 else rows)


class Normal(Emission):
    """Normal rows. A group's values are its mean and its covariance's lower triangle, by rows."""

    # How many more values a subclass adds to each group's, such as the degrees of freedom
    n_shapes: ClassVar[int] = 0
    _LABELS: ClassVar[tuple[str, str]] = ("var", "cov")
    outlier_note = "Correct those rows, or use family='t'."

    def __init__(
        self, k_groups: int, n_variables: int, covariance: str, shift: Shift | None = None
    ) -> None:
        self.covariance, self.lower = covariance, np.tril_indices(n_variables)
        self.n_moments = n_variables + len(self.lower[0])
        super().__init__(k_groups, n_variables, self.n_moments + self.n_shapes, shift)
        self._packed = np.zeros((n_variables, n_variables), dtype=np.intp)
        self._packed[self.lower] = self._packed[self.lower[::-1]] = np.arange(len(self.lower[0]))
        # A packed entry off the diagonal stands for two entries of the matrix.
        self._multiplicity = np.where(self.lower[0] == self.lower[1], 1.0, 2.0)
        self.least_rows = {"full": n_variables + 1, "diagonal": 2, "tied": 0.5}[covariance]

        self.sources = np.arange(self.size)
        sources = self.by_group(self.sources)
        if covariance == "diagonal":
            sources[:, n_variables : self.n_moments][:, self.lower[0] != self.lower[1]] = -1
        first_shared = n_variables if covariance == "tied" else self.n_moments
        sources[:, first_shared:] = sources[0, first_shared:]
        if shift:
            self.sources[self.groups_size :][~shift.is_free] = -1
        self._positive = self.variances(np.arange(self.size)).ravel()

    @classmethod
    def for_sample(
        cls, sample: PanelSample, k_groups: int, family: str, covariance: str, kernel: str | None
    ) -> Self:
        emission = cls(k_groups, len(sample.numeric), covariance, Shift.for_sample(sample))
        emission.unexplained = sample.unexplained
        return emission

    def compile(
        self,
        panel: TiledPanel,
        guarded: bool = False,
        prior: CompiledPrior | None = None,
        n_switching: int = 0,
    ) -> hmm_kernels.Normal:
        """Return the kernel, whose values end with the slopes on any switching regressors."""
        diagonal, tied = self.covariance == "diagonal", self.covariance == "tied"
        guards = (self.least_rows + n_switching, LEAST_VARIANCE) if guarded else (0, 0)
        prior, shift = prior or CompiledPrior(), None
        if self.shift or n_switching:
            common = self.shift or Shift.empty(self.n_variables)
            precisions = prior.shift_precision, prior.slope_precision
            shift = common.compile(panel, self.k_groups, n_switching, *precisions)
        rows = panel.tiles, panel.holes, panel.longest_block
        options = self.k_groups, diagonal, tied, *guards, shift, prior.normal
        return self._kernel(*rows, *options, df_prior=prior.df)

    def _kernel(self, *arguments: Any, df_prior: Any) -> hmm_kernels.Normal:
        return hmm_kernels.Normal(*arguments)

    def with_groups(self, k_groups: int) -> Self:
        return type(self)(k_groups, self.n_variables, self.covariance, self.shift)

    def restrictions(self) -> list[Emission]:
        """Return the emissions with simpler covariances, or with part of the shift left out."""
        options = [(self.covariance, shift) for shift in self.shift.parts()] if self.shift else []
        if self.covariance == "full":
            options += [("tied", self.shift)] + [("diagonal", self.shift)] * (self.n_variables > 1)
        return [type(self)(self.k_groups, self.n_variables, *each) for each in options]

    def embed(self, nested: "Normal", values: Floats) -> Floats:
        embedded = np.zeros(self.size)
        self.by_group(embedded)[:, : nested.group_size] = nested.by_group(values)
        if self.shift and nested.shift:
            first, effects = self.shift.n_periods - nested.shift.n_periods, nested.effects(values)
            self.effects(embedded)[first : first + len(effects)] = effects
        return embedded

    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        names = [name for group in groups for name in self._group_names(group, variables)]
        return names + (self.shift.names(variables) if self.shift else [])

    def facts(self) -> dict[str, str]:
        return {"Covariance": self.covariance}

    def _group_names(self, group: Hashable, variables: Sequence[Hashable]) -> list[str]:
        owner = "" if self.covariance == "tied" else f"{group}, "
        return [f"mean[{group}, {variable}]" for variable in variables] + [
            f"{self._LABELS[0]}[{owner}{variables[i]}]"
            if i == j
            else f"{self._LABELS[1]}[{owner}{variables[j]}, {variables[i]}]"
            for i, j in np.transpose(self.lower).tolist()
        ]

    def units(self, center: Floats, scale: Floats) -> tuple[Floats, Floats]:
        origins, factors = np.zeros(self.size), np.ones(self.size)
        self.means(origins)[:] = center
        self._moments(factors)[:] = np.r_[scale, self.pack(np.outer(scale, scale))]
        if self.shift:
            factors[self.groups_size :] = self.shift.factors(scale)
        return origins, factors

    def _moments(self, values: np.ndarray) -> np.ndarray:
        return self.by_group(values)[..., : self.n_moments]

    @property
    def headline(self) -> Integers:
        """The positions of the free values other than covariances."""
        is_headline = self.sources == np.arange(self.size)
        self._moments(is_headline)[:, self.n_variables :] = False
        return np.flatnonzero(is_headline)

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.by_group(values)[..., : self.n_variables]

    def covariances(self, values: Floats) -> Floats:
        return self.by_group(values)[..., self.n_variables + self._packed]

    def variances(self, values: np.ndarray) -> np.ndarray:
        """Return the variances, as (..., group, variable)."""
        return self.by_group(values)[..., self.n_variables + np.diag(self._packed)]

    def around(self, centres: Floats, spreads: Floats) -> Floats:
        values = np.zeros(self.size)
        self.means(values)[:], values[self._positive] = centres, np.tile(spreads**2, self.k_groups)
        return values

    def pack(self, matrices: Floats) -> Floats:
        """Return the lower triangles of some matrices, by rows."""
        return matrices[..., self.lower[0], self.lower[1]]

    def displace(self, values: Floats, shifts: Floats) -> Floats:
        """Add rows of `shifts` to the values, to first order, keeping covariances definite."""
        covariance = self.covariances(values)
        halfway = covariance + self.covariances(shifts) / 2
        moved = values[: self.size] + shifts[:, : self.size]
        squared = halfway @ np.linalg.inv(covariance) @ halfway
        self._moments(moved)[..., self.n_variables :] = self.pack(squared)
        return moved

    def unbounded(self, values: Floats) -> Floats:
        """Return the values on the scales that intervals are built on: variances in logarithms."""
        result = values.copy()
        result[..., self._positive] = np.log(values[..., self._positive])
        return result

    def unbounded_slopes(self, values: Floats) -> Floats:
        slopes = np.ones_like(values)
        slopes[self._positive] /= values[self._positive]
        return slopes

    def bounded(self, unbounded: Floats) -> Floats:
        values = unbounded.copy()
        values[..., self._positive] = np.exp(unbounded[..., self._positive].clip(-200, 200))
        return values

    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each variable's mean and standard deviation in each group."""
        return self.means(values), np.sqrt(self.variances(values))

    def cdf(self, values: Floats, scores: Floats) -> Floats:
        return ndtr(scores)

    def _ppf(self, values: Floats, level: float) -> float:
        return float(ndtri(level))

    def tails(self, values: Floats, rows: Floats, side: Integers, seed: int) -> Floats:
        means, spreads = self.marginals(values)
        return self.cdf(values, side[:, None] * (rows[:, None] - means) / spreads)

    def quantiles(self, draws: Floats, weights: Floats, level: float) -> Floats:
        """Find each variable's quantile in mixtures, between the points of a fine grid."""
        means, deviations = self.marginals(draws)
        spreads = np.sqrt((deviations**2).mean(axis=0) + means.var(axis=0))
        typical, quantiles = draws.mean(axis=0), np.empty((len(weights), self.n_variables))
        # The grid is dense near each centre, and reaches 4 spreads beyond the groups' quantiles.
        reach = np.arcsinh(abs(self._ppf(typical, level)) + 4)
        scores = np.sinh(np.linspace(-reach, reach, 4096))[:, None]
        for j, (centre, spread) in enumerate(zip(means.mean(axis=0).T, spreads.T, strict=True)):
            grid = np.sort(centre + spread * scores, axis=None)
            table = self.cdf(typical, (grid[:, None] - centre) / spread)
            high, share = hmm_kernels.first_reaching(weights, table, level)
            quantiles[:, j] = grid[high] - share * (grid[high] - grid[high - 1])
        return quantiles

    def _noise(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        return rng.standard_normal((len(groups), self.n_variables))

    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        rows = self._noise(values, groups, rng)
        for k, root in enumerate(np.linalg.cholesky(self.covariances(values))):
            rows[groups == k] = rows[groups == k] @ root.T + self.means(values)[k]
        return rows

    def _sums(self, totals: Floats) -> Floats:
        return totals[: self.k_groups * (1 + self.n_moments)].reshape(self.k_groups, -1)

    def sizes(self, totals: Floats) -> Floats:
        return self._sums(totals)[:, 0]

    def is_thin(self, values: Floats, totals: Floats) -> bool:
        """Leave out the rows that time effects fit exactly, up to one a period in a tight group.

        Their number is the largest eigenvalue of the sum, over the periods, of the group's share
        ``(sum_j n_jt P_j)^-1 n_kt P_k`` of the precision of that period's effect.
        """
        spare = self.sizes(totals) - 2 * self.least_rows
        if self.shift and 0 <= spare.min() < self.shift.n_periods:
            sums = self.shift.sums(totals[self._sums(totals).size :], self.k_groups)
            precisions = np.linalg.inv(self.covariances(values))[:, None]
            weighted = sums[:, : self.shift.n_periods, :1, None] * precisions
            pooled = weighted.sum(axis=0) + 1e-12 * np.eye(self.n_variables)  # for empty periods
            spare -= np.linalg.eigvals((np.linalg.inv(pooled) @ weighted).sum(axis=1)).real.max(1)
        return bool(spare.min() < 0)

    def _first_order(self, values: Floats, totals: Floats) -> Floats:
        """Return each value's gradient, and its information if groups and cells were all known."""
        sums, sizes, p = self._sums(totals), self.sizes(totals)[:, None], self.n_variables
        weight, first, second = sums[:, :1], sums[:, 1 : 1 + p], sums[:, 1 + p + self._packed]
        mean, covariance = self.means(values), self.covariances(values)
        precision = np.linalg.inv(covariance)
        excess = first - weight * mean
        scatter = second - sizes[..., None] * covariance
        scatter -= excess[:, :, None] * mean[:, None] + mean[:, :, None] * first[:, None]
        by_covariance = self.pack(precision @ scatter @ precision) * self._multiplicity / 2
        diagonal = np.diagonal(precision, axis1=1, axis2=2)
        products = self.pack(diagonal[:, :, None] * diagonal[:, None] + precision**2)

        derivatives = np.zeros((2, self.size))
        self._moments(derivatives)[:] = (
            np.hstack([np.einsum("kij,kj->ki", precision, excess), by_covariance]),
            sizes * np.hstack([diagonal, products * self._multiplicity**2 / 4]),
        )
        if self.shift:
            by_shift = self.shift.derivatives(totals[sums.size :], mean, precision)
            derivatives[:, self.groups_size :] = by_shift
        return derivatives

    def gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> Floats:
        return self._first_order(values, totals)[0]

    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        free = (self.sources >= 0) & ~self._pooled_values(values)
        slope, information = (
            np.bincount(self.sources[free], row[free]) for row in self._first_order(values, totals)
        )
        return float(
            (abs(slope) / np.sqrt(np.maximum(information, np.finfo(float).tiny))).max(initial=0)
        )

    def _pooled_values(self, values: Floats) -> Flags:
        """Flag the values that `pooled_cells` fix."""
        flags, pooled = np.zeros(self.size, dtype=bool), self.pooled_cells(values)
        self.means(flags)[:] = pooled
        if self.covariance != "tied":
            touched = pooled[:, self.lower[0]] | pooled[:, self.lower[1]]
            self._moments(flags)[:, self.n_variables :] = touched
        return flags

    def held(self, values: Floats) -> list[Flags]:
        """Hold a group's distribution of a variable that it hardly shows."""
        return [self._pooled_values(values)]

    def notes(self, values: Floats, groups: list[str], variables: Sequence[Hashable]) -> list[str]:
        """Say which means are not their group's own."""
        return [
            f"{variables[j]} is hardly ever observed in {groups[k]}, which is given the whole "
            "panel's distribution of it, with no interval."
            for k, j in np.argwhere(self.pooled_cells(values))
        ]

    def _deviations(self, values: Floats, rows: Floats) -> Deviations:
        observed = observed_cells(rows)
        gaps = rows - self.means(values)[:, None]
        examples, patterns = np.zeros(1, dtype=np.intp), np.zeros(len(observed), dtype=np.intp)
        if not observed.all():
            codes = observed @ (np.uint64(1) << np.arange(self.n_variables, dtype=np.uint64))
            _, examples, patterns = np.unique(codes, return_index=True, return_inverse=True)
            gaps[:, ~observed] = 0
        kept = observed[examples, :, None] & observed[examples, None, :]
        padded = np.where(kept, self.covariances(values)[:, None], np.eye(self.n_variables))
        precisions = np.linalg.inv(padded) * kept
        if len(examples) == 1:
            pull = gaps @ precisions[:, 0]
        else:
            pull = np.einsum("knij,knj->kni", precisions[:, patterns], gaps)
        scores = hmm_kernels.distance_scores(np.ascontiguousarray(pull))
        return Deviations(precisions, patterns, gaps, pull, scores)

    def _add_logdet_scores(self, scores: Floats, terms: Deviations) -> Floats:
        """Add, in place, the derivatives of minus half the log-determinant."""
        by_pattern = np.zeros((*terms.precisions.shape[:2], self.n_moments))
        by_pattern[..., self.n_variables :] = self.pack(terms.precisions) * self._multiplicity / 2
        scores -= by_pattern if by_pattern.shape[1] == 1 else by_pattern.take(terms.patterns, 1)
        return scores

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        terms = self._deviations(values, rows)
        hessians = None if weights is None else self._hessians(terms, weights.T, weights.T)
        return self._add_logdet_scores(terms.scores, terms), hessians

    def _hessians(self, terms: Deviations, weights: Floats, scaled: Floats) -> Floats:
        """Sum the log-determinant's Hessians by `weights`, and the distance's by `scaled`."""
        p, (i, j) = self.n_variables, self.lower
        # Every second derivative is a precision times a sum over that pattern's rows.
        k, n_patterns = terms.precisions.shape[:2]
        cells = (n_patterns * np.arange(k)[:, None] + terms.patterns).ravel()
        members = indicators(cells, k * n_patterns).T
        totals = (members @ weights.ravel()).reshape(k, n_patterns, 1)
        members.data = scaled.ravel()
        by_score = members @ terms.scores.reshape(len(cells), -1)
        sums = np.column_stack([np.bincount(cells, members.data), by_score])
        sums, packed = sums.reshape(k, n_patterns, -1), self.pack(terms.precisions)
        at, half = self._packed, self._multiplicity / 2
        # The sums are of 1, of the pulls, and of their products less half of the precision.
        sums[..., 1 + p :] /= half
        sums[..., 1 + p :] -= totals * packed / 2
        hessians = np.empty((self.k_groups, self.n_moments, self.n_moments))
        for hessian, precision, of_group in zip(hessians, packed, sums, strict=True):
            first = precision.T @ of_group[:, : 1 + p]
            hessian[:p, :p] = first[at, 0]
            hessian[:p, p:] = (first[at[:, i], 1 + j] + first[at[:, j], 1 + i]) * half
            hessian[p:, :p] = hessian[:p, p:].T
            # A product of a precision and a sum, in both orders
            pair = precision, of_group[:, 1 + p :]
            second = np.vstack(pair).T @ np.vstack(pair[::-1])
            hessian[p:, p:] = second.take(self._pairings[0])
            hessian[p:, p:] += second.take(self._pairings[1])
            hessian[p:, p:] *= half
            hessian[p:, p:] *= half[:, None]
        return np.negative(hessians, out=hessians)

    @cached_property
    def _pairings(self) -> list[Integers]:
        """For covariances (i, j) and (k, l), the flat places of (ik, jl) and of (il, jk)."""
        at, (i, j) = self._packed, self.lower
        return [at[i][:, a] * len(i) + at[j][:, b] for a, b in ((i, j), (j, i))]

    def mean_curvature(self, values: Floats, rows: Floats) -> Floats:
        return self._mean_rows(self._deviations(values, rows))

    def _mean_rows(self, terms: Deviations) -> Floats:
        precision, pull, (i, j) = terms.precision, terms.pull[:, :, None], self.lower
        cross = precision[..., i] * pull[..., j] + precision[..., j] * pull[..., i]
        square = np.broadcast_to(precision, (*cross.shape[:-1], self.n_variables))
        return -np.concatenate([square, cross * (self._multiplicity / 2)], axis=-1)
