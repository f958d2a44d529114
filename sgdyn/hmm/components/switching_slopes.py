"""Each group's own slopes: a row's mean is mean[k] + regressors @ slopes[k] in group k."""

from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any, Self

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.emission import CompiledPrior, Emission
from sgdyn.hmm.components.extended import Extended
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.shift import Shift
from sgdyn.hmm.data.regressors import RegressorUnits
from sgdyn.hmm.data.tiles import TiledPanel


class Switching(Extended):
    """A normal or t emission whose groups' values end with their (regressor, variable) slopes.

    The regressors are standardised, so a group's mean is that at their averages over all rows.
    """

    base: Normal

    def __init__(self, base: Normal, regressors: RegressorUnits) -> None:
        p, n = base.n_variables, len(regressors)
        super().__init__(base, p, n * p)
        self.regressors, self.n_switching, self.least_rows = regressors, n, base.least_rows + n
        # The kernel sums the regressors as a shift's last controls; see `Shift.sums`.
        self._shift = base.shift or Shift.empty(p)
        self._sums_shape = self.k_groups, len(self._shift.scale) + n, 1 + p + self._n_common + n
        self._first_sum = self.k_groups * (1 + base.n_moments)

    @property
    def _n_common(self) -> int:
        return len(self._shift.controls)

    def with_base(self, base: Any) -> Self:
        return type(self)(base, self.regressors)

    def compile(
        self, panel: TiledPanel, guarded: bool = False, prior: CompiledPrior | None = None
    ) -> hmm_kernels.Emission:
        kernel = self.base.compile(panel, guarded, prior, self.n_switching)
        return hmm_kernels.Joint(np.r_[self.base_places, self.extra_places.ravel()], kernel)

    def restrictions(self) -> list[Emission]:
        """Add the model whose groups share their slopes."""
        shift, base = self._shift, self.base
        controls = [*shift.controls, *self.regressors.names]
        scale = np.r_[shift.scale[shift.n_periods :], self.regressors.scale]
        common = Shift(shift.cells, shift.periods, controls, scale)
        shared = type(base)(self.k_groups, self.n_variables, base.covariance, common)
        return [*super().restrictions(), shared]

    def embed(self, nested: Any, values: Floats) -> Floats:
        if nested.n_switching:
            return super().embed(nested, values)
        slopes = nested.effects(values)[-self.n_switching :]
        return self.joined(values[: self.base.size], np.tile(slopes.ravel(), self.k_groups))

    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        keys = product(groups, self.regressors.names, variables)
        of_slopes = ["switching[{}, {}, {}]".format(*key) for key in keys]
        return self.joined(np.array(self.base.names(groups, variables), object), of_slopes).tolist()

    def units(self, center: Floats, scale: Floats) -> tuple[Floats, Floats]:
        origins, factors = self.base.units(center, scale)
        of_slopes = np.tile(np.outer(1 / self.regressors.scale, scale).ravel(), self.k_groups)
        return self.joined(origins, 0), self.joined(factors, of_slopes)

    def slopes(self, values: np.ndarray) -> np.ndarray:
        return self.extra(values).reshape(*values.shape[:-1], self.k_groups, self.n_switching, -1)

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.by_group(values)[..., : self.n_variables]

    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the means at the regressors' averages, and the spreads around the regressions."""
        return self.base.marginals(self.inner(values))

    def _residual_rows(self, values: Floats, rows: Floats) -> Floats:
        """Return the rows less each group's slopes' part, as (group, row, variable)."""
        return rows[:, : self.n_variables] - rows[:, self.n_variables :] @ self.slopes(values)

    def _scores(self, values: Floats, rows: Floats) -> Floats:
        means, spreads = self.marginals(values)
        return (self._residual_rows(values, rows).swapaxes(0, 1) - means) / spreads

    def tails(self, values: Floats, rows: Floats, side: Integers, seed: int) -> Floats:
        return self.cdf(values, side[:, None] * self._scores(values, rows))

    def distances(self, values: Floats, rows: Floats) -> Floats:
        return abs(self._scores(values, rows))

    def quantiles(self, draws: Floats, weights: Floats, level: float) -> Floats:
        """Return the quantiles at the regressors' averages."""
        return self.base.quantiles(self.inner(draws), weights, level)

    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        """Draw rows at the regressors' averages."""
        return self.base.simulate(self.inner(values), groups, rng)

    def around(self, centres: Floats, spreads: Floats) -> Floats:
        return self.joined(self.base.around(centres, spreads), 0)

    def _sums(self, totals: Floats) -> Floats:
        return totals[self._first_sum :][: np.prod(self._sums_shape)].reshape(self._sums_shape)

    def base_totals(self, totals: Floats) -> Floats:
        sums, n = self._sums(totals), self.n_switching
        rest = totals[self._first_sum + sums.size :]
        return np.concatenate([totals[: self._first_sum], sums[:, :-n, :-n].ravel(), rest])

    def is_thin(self, values: Floats, totals: Floats) -> bool:
        return bool(self.sizes(totals).min() < 2 * self.least_rows) or super().is_thin(
            values, totals
        )

    def _first_order(self, values: Floats, totals: Floats) -> tuple[Floats, Floats]:
        """Return each slope's gradient, and its information if groups and cells were all known."""
        sums, p = self._sums(totals)[:, -self.n_switching :], self.n_variables
        precisions = np.linalg.inv(self.covariances(values))
        excess = sums[..., 1 : 1 + p] - sums[..., :1] * self.means(values)[:, None]
        information = np.einsum("kaa,kii->kai", sums[..., -self.n_switching :], precisions)
        return (excess @ precisions).ravel(), information.ravel()

    def gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> Floats:
        of_base = self.base.gradient(self.inner(values), self.base_totals(totals), panel)
        return self.joined(of_base, self._first_order(values, totals)[0])

    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        slope, information = self._first_order(values, totals)
        slope[self._pooled_slopes(values)] = 0
        of_slopes = (abs(slope) / np.sqrt(np.maximum(information, np.finfo(float).tiny))).max()
        of_base = self.base.largest_gradient(self.inner(values), self.base_totals(totals), panel)
        return max(float(of_slopes), of_base)

    def _pooled_slopes(self, values: Floats) -> Flags:
        return np.tile(self.pooled_cells(values), self.n_switching).ravel()

    def held(self, values: Floats) -> list[Flags]:
        of_slopes = self._pooled_slopes(values)
        return [self.joined(flags, of_slopes) for flags in self.base.held(self.inner(values))]

    def _with_slopes(self, by_value: Floats, rows: Floats) -> Floats:
        """Extend (group, row, ..., value) derivatives: a slope's are its mean's times x."""
        p = self.n_variables
        regressors = rows[:, p:].reshape(len(rows), *[1] * (by_value.ndim - 3), -1, 1)
        of_slopes = regressors * by_value[..., None, :p]
        return np.concatenate([by_value, of_slopes.reshape(*by_value.shape[:-1], -1)], axis=-1)

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        residuals, first = self._residual_rows(values, rows), self.base.group_size
        scores, of_base = self.base.derivatives(self.inner(values), residuals, weights)
        if weights is None or of_base is None:
            return self._with_slopes(scores, rows), None
        curvature = self.mean_curvature(values, rows).reshape(self.k_groups, len(rows), -1)
        weighted = weights.T[:, None] * rows[:, self.n_variables :].T
        hessians = np.empty((self.k_groups, self.group_size, self.group_size))
        hessians[:, first:] = (weighted @ curvature).reshape(self.k_groups, -1, self.group_size)
        hessians[:, :first, first:] = hessians[:, first:, :first].swapaxes(1, 2)
        hessians[:, :first, :first] = of_base
        return self._with_slopes(scores, rows), hessians

    def mean_curvature(self, values: Floats, rows: Floats) -> Floats:
        residuals = self._residual_rows(values, rows)
        return self._with_slopes(self.base.mean_curvature(self.inner(values), residuals), rows)
