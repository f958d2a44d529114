"""Time effects and controls, which add the same amount to every group's mean."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.data.sample import PanelSample
from sgdyn.hmm.data.tiles import TILE, TiledPanel


class Shift:
    """Its values are (regressor, variable), where the regressors are any periods, then controls.

    Controls are standardised, and each variable's period effects average 0 over its observed
    cells. A group's mean is therefore that of an average row.

    Parameters
    ----------
    cells : (period, variable) ndarray
        How many rows of the sample show each variable. It has no rows without time effects.
    periods, controls : sequence
        Their labels. The controls are a panel's first ones, and any others are ignored.
    scale : ndarray
        The controls' units.
    unexplained : ndarray or float
        The share of each variable's variance that a pooled regression on the regressors leaves.
    """

    def __init__(
        self,
        cells: Integers,
        periods: Sequence[Hashable],
        controls: Sequence[Hashable],
        scale: Floats,
        unexplained: Floats | float = 1.0,
    ) -> None:
        self.unexplained = unexplained
        self.cells, self.periods, self.controls = cells, periods, controls
        self.n_periods, self.n_variables = cells.shape
        self.scale = np.r_[np.ones(self.n_periods), scale]
        self.size = len(self.scale) * self.n_variables
        self.shares = cells / np.maximum(cells.sum(axis=0), 1)

        places = np.arange(self.size).reshape(-1, self.n_variables)
        is_free = np.ones(places.shape, dtype=bool)
        is_free[: self.n_periods] = cells > 0
        # The effects average 0, so that of the period with most rows is `balance` times the others.
        self.balance = sparse.csc_array((self.size, self.size))
        if self.n_periods:
            known, every = np.flatnonzero(cells.any(axis=1)), np.arange(self.n_periods)
            self._nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, every)]
            fullest = cells.argmax(axis=0)
            is_free[fullest, np.arange(self.n_variables)] = False
            period, j = np.nonzero(is_free[: self.n_periods])
            entries = -cells[period, j] / cells[fullest[j], j]
            where = places[fullest[j], j], places[period, j]
            self.balance = sparse.csc_array((entries, where), self.balance.shape)
        self.is_free = is_free.ravel()

    @classmethod
    def for_sample(cls, sample: PanelSample) -> "Shift | None":
        """Return the shift of a sample, if it has time effects or controls."""
        controls = list(sample.controls.names), sample.controls.scale, sample.unexplained
        if sample.cells is not None:
            return cls(sample.cells, list(sample.period_labels()[: len(sample.cells)]), *controls)
        no_cells = np.empty((0, len(sample.numeric)), dtype=int)
        return cls(no_cells, [], *controls) if sample.controls else None

    @classmethod
    def empty(cls, n_variables: int) -> "Shift":
        """Return a shift with no value, whose kernel can still sum some switching regressors."""
        return cls(np.empty((0, n_variables), dtype=int), [], [], np.empty(0))

    def parts(self) -> list["Shift | None"]:
        """Return what is left of this shift without its time effects, or without its controls."""
        if not (self.n_periods and len(self.controls)):
            return [None]
        return [
            Shift(self.cells[:0], [], self.controls, self.scale[self.n_periods :]),
            Shift(self.cells, self.periods, [], np.empty(0)),
        ]

    def names(self, variables: Sequence[Hashable]) -> list[str]:
        """Name every value."""
        labels = [f"time[{period}" for period in self.periods]
        labels += [f"control[{name}" for name in self.controls]
        return [f"{label}, {variable}]" for label in labels for variable in variables]

    def factors(self, scale: Floats) -> Floats:
        """Return what takes each value to the data's units, given the variables' scale."""
        return np.outer(1 / self.scale, scale).ravel()

    def nearest(self, periods: Integers) -> Integers:
        """Return the sample's period whose effect applies in each of some periods."""
        return self._nearest.take(periods, mode="clip")

    def design(self, periods: Integers, controls: Floats) -> sparse.csr_array:
        """Return the regressors of some steps."""
        controls = controls[:, : len(self.controls)]
        columns = np.broadcast_to(np.arange(self.n_periods, len(self.scale)), controls.shape)
        if self.n_periods:
            columns = np.column_stack([self.nearest(periods), columns])
            controls = np.column_stack([np.ones(len(periods)), controls])
        entries = controls.ravel(), columns.ravel(), columns.shape[1] * np.arange(len(columns) + 1)
        return sparse.csr_array(entries, (len(columns), len(self.scale)))

    def compile(
        self,
        panel: TiledPanel,
        k_groups: int,
        n_switching: int,
        prior_precision: Floats | None,
        switching_precision: Floats | None,
    ) -> hmm_kernels.Shift:
        """Return the kernel, which also sums the panel's last `n_switching` controls."""
        period = np.zeros((panel.n_cells // TILE, TILE), dtype=np.int32)
        common, movable = period[:, 0].copy(), self.cells > 0
        if self.n_periods:
            by_step = np.where(panel.observed, self.nearest(panel.period_of_step), -1)
            period = panel.by_cell(by_step.astype(np.int32), fill=-1).reshape(-1, TILE)
            latest = period.max(axis=1, keepdims=True).clip(0)
            period = np.where(period < 0, latest, period)
            common = np.where((period == latest).all(axis=1), latest[:, 0], np.int32(-1))
            # A resample may lack a period, whose effect then stays as it is.
            seen = panel.cells_by_period[: self.n_periods] > 0
            movable &= np.pad(seen, ((0, self.n_periods - len(seen)), (0, 0)))
        precision = np.zeros((len(self.scale) + n_switching, self.n_variables))
        if prior_precision is not None:
            precision[: len(self.scale)] = prior_precision.reshape(-1, self.n_variables)
        if switching_precision is not None:
            precision[len(self.scale) :] = switching_precision
        controls, n_common = panel.control_tiles, len(self.controls)
        if ignored := range(n_common, controls.shape[1] - n_switching):
            controls = np.ascontiguousarray(np.delete(controls, ignored, axis=1))
        return hmm_kernels.Shift(
            k_groups,
            controls,
            n_common,
            period.ravel(),
            common,
            _in_tiles(self.shares),
            _in_tiles(movable),
            precision,
        )

    def sums(self, totals: Floats, k_groups: int) -> Floats:
        """View the (group, regressor x) sums of x times (1, row, controls) that begin `totals`."""
        shape = k_groups, len(self.scale), 1 + self.n_variables + len(self.controls)
        return totals[: np.prod(shape)].reshape(shape)

    def derivatives(self, totals: Floats, means: Floats, precisions: Floats) -> Floats:
        """Return the values' gradient and information, from totals that begin with the shift's."""
        sums, p = self.sums(totals, len(means)), self.n_variables
        excess = sums[..., 1 : 1 + p] - sums[..., :1] * means[:, None]
        controls = np.einsum("kaa->ka", sums[:, self.n_periods :, 1 + p :])
        squares = np.hstack([sums[:, : self.n_periods, 0], controls])
        information = np.einsum("kr,kii->ri", squares, precisions)
        return np.array([(excess @ precisions).sum(axis=0).ravel(), information.ravel()])


def indicators(labels: Integers, count: int) -> sparse.csr_array:
    """Return one row a label, with a 1 in that label's column."""
    entries = np.ones(len(labels)), labels, np.arange(len(labels) + 1)
    return sparse.csr_array(entries, (len(labels), count))


def _in_tiles(by_period: np.ndarray) -> Floats:
    padded = np.pad(by_period.astype(float), ((0, -len(by_period) % TILE), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, TILE, by_period.shape[1]).swapaxes(1, 2))
