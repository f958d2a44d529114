"""The estimation sample: the checks that it must pass, and what is known of it without its rows."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import refuse_cells, require_full_rank, show
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.layout import TiledPanel
from sgdyn.hmm.panel import Panel
from sgdyn.hmm.periods import PeriodGrid

# Squares, and products of four standardised values, must not overflow.
_LARGEST_VALUE = 1e70
_SMALLEST_SPREAD = 1e-70


@dataclass(frozen=True)
class Sample:
    """Names, units and counts of the panel that a model was built on."""

    variables: pd.Index
    entity_name: Hashable
    time_name: Hashable
    grid: PeriodGrid
    center: Floats
    scale: Floats
    n_periods: int
    n_firms: int
    n_rows: int
    n_dropped_rows: int
    n_gaps: int
    n_missing_cells: int

    @classmethod
    def of(cls, panel: Panel) -> Self:
        """Describe a panel, refusing variables that no group model could use."""
        names, rows = panel.variables, panel.values[panel.observed_rows]
        if len(names) > hmm_kernels.MOST_VARIABLES:
            raise ValueError(
                f"There are {len(names):,} variables; the limit is {hmm_kernels.MOST_VARIABLES}."
            )
        _refuse_huge_values(panel)
        missing = np.isnan(rows)
        center, scale = np.empty((2, len(names)))
        for j, name in enumerate(names):
            column = rows[:, j][~missing[:, j]]
            if not column.size:
                raise ValueError(f"Column {show(name)} is missing in every row. Leave it out.")
            require_full_rank(column[:, None], [name], center=True)
            center[j], scale[j] = column.mean(), column.std()
            if scale[j] < _SMALLEST_SPREAD:
                raise ValueError(f"Column {show(name)} varies by only {scale[j]:.3g}. Rescale it.")
        complete = rows[~missing.any(axis=1)] if missing.any() else rows
        if len(complete) > 2 * len(names):
            varying = (complete != complete[0]).any(axis=0)
            require_full_rank(
                complete if varying.all() else complete[:, varying], names[varying], center=True
            )
        return cls(
            variables=names,
            entity_name=panel.entity.name,
            time_name=panel.time.name,
            grid=panel.grid,
            center=center,
            scale=scale,
            n_periods=int((panel.first_periods + panel.lengths).max()),
            n_firms=len(panel.lengths),
            n_rows=len(rows),
            n_dropped_rows=len(panel.index) - len(rows),
            n_gaps=int(panel.lengths.sum()) - len(rows),
            n_missing_cells=int(missing.sum()),
        )

    def period_labels(self, periods: Integers | None = None) -> pd.Index:
        """Label some periods, or all of the sample's."""
        periods = np.arange(self.n_periods) if periods is None else periods
        return self.grid.labels(periods).rename(self.time_name)

    def standardize(self, panel: Panel) -> Floats:
        """Return a panel's observed rows in this sample's standard units."""
        _refuse_huge_values(panel)
        rows = panel.values[panel.observed_rows]
        rows -= self.center
        rows /= self.scale
        return rows

    def tile(self, panel: Panel) -> TiledPanel:
        """Lay a panel out for the kernels."""
        rows = self.standardize(panel)
        return TiledPanel(rows, panel.observed_steps, panel.lengths, panel.first_periods)

    def state(self) -> dict[str, Any]:
        """Return what `from_state` needs."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `state`."""
        return replace(cls(**state), grid=PeriodGrid(**state["grid"]))


def _refuse_huge_values(panel: Panel) -> None:
    huge = (panel.values > _LARGEST_VALUE) | (panel.values < -_LARGEST_VALUE)
    labels = pd.DataFrame(panel.values, panel.index, panel.variables, copy=False)
    refuse_cells(huge, panel.values, labels, f"the limit is {_LARGEST_VALUE:g}.")


def explain_collapse(panel: Panel, k_groups: int) -> str:
    """Say why every run of EM may have ended in a collapsed group."""
    message = f"The data do not support {k_groups} groups: in every run, one of them collapsed"
    rows = pd.DataFrame(panel.values[panel.observed_rows])
    commonest = [column.value_counts(normalize=True).head(1) for _, column in rows.items()]
    j = int(np.argmax([share.iloc[0] for share in commonest]))
    if commonest[j].iloc[0] * len(rows) > rows.shape[1] + 1 and commonest[j].iloc[0] >= 0.05:
        return (
            f"{message} on tied values. Column {show(panel.variables[j])} is "
            f"{commonest[j].index[0]:.10g} in {commonest[j].iloc[0]:.0%} of rows. Leave it out, "
            "use covariance='tied', or use fit_gibbs, whose prior prevents this."
        )
    return (
        f"{message} on a few of the {len(rows):,} rows. Look for outliers, or use fewer groups, "
        "covariance='tied', or fit_gibbs, whose prior prevents this."
    )
