"""The estimation sample: the checks that it must pass, and what is known of it without its rows."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import refuse_cells, show
from sgdyn._base.collinearity import require_full_rank
from sgdyn._base.limits import require_counts
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.data.levels import LevelsByName
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.periods import PeriodGrid
from sgdyn.hmm.data.regressors import ROLES, RegressorUnits, refuse_explained, unexplained_shares
from sgdyn.hmm.data.tiles import Feedback, TiledPanel, last_full_period, ranges

# The variables' units: standard deviations, those after clipping 5% in each tail, or whole counts
Scaling = Literal["standard", "winsorized", "counts"]

# Each period then has a matrix to estimate.
MOST_PERIODS_BY_PERIOD = 1000
# Squares, and products of four standardised values, must not overflow.
_LARGEST_VALUE = 1e70
_SMALLEST_SPREAD = 1e-70
# Each step of EM solves for all the controls' slopes at once.
MOST_CONTROL_SLOPES = 1000
# Each is a row and a column of the Hessian.
MOST_TIME_EFFECTS = 10_000
_LONGEST_OWN_LAG = 12  # a year of months
_PAIRS_TO_SCREEN = 50  # of rows; unrelated columns hardly agree in so many


@dataclass(frozen=True)
class PanelSample:
    """Names, units and counts of the panel that a model was built on."""

    variables: pd.Index  # the numeric ones, and then a column for each of the `levels`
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
    first_unlinked_period: int  # the first that no firm is seen moving into, or `n_periods`
    leverage: Floats  # each variable's largest share of its sum of squares that comes from one row
    controls: RegressorUnits
    covariates: RegressorUnits
    n_carried: int  # the moves whose covariates come from an earlier period, or from the mean
    cells: Integers | None  # with time effects, how many rows show each variable in each period
    unexplained: Floats | float  # each variable's share of variance that periods and controls leave
    largest: Floats | None  # with counts, each one's largest value
    switching: RegressorUnits = field(default_factory=RegressorUnits)
    starters: RegressorUnits = field(default_factory=RegressorUnits)
    n_entrants: int = 0  # firms whose first row is after the sample's first period
    n_exits: int = 0  # firms whose last row is before its last full period
    levels: LevelsByName = field(default_factory=dict)
    given_variables: pd.Index | None = None  # with `levels`: the variables in the user's order
    own_lags: tuple[tuple[int, int, int], ...] = ()  # (control, variable, periods); see `feedback`

    @classmethod
    def of(
        cls,
        panel: Panel,
        scaling: Scaling = "standard",
        time_effects: bool = False,
        levels: LevelsByName | None = None,
        given_variables: pd.Index | None = None,
    ) -> Self:
        """Describe a panel, refusing variables that no group model could use."""
        names, rows, levels = panel.variables, panel.values[panel.observed_rows], levels or {}
        widths = [len(found) for found in levels.values()]
        if (p := len(names) - sum(widths)) > hmm_kernels.MOST_VARIABLES:
            raise ValueError(
                f"There are {p:,} variables; the limit is {hmm_kernels.MOST_VARIABLES}."
            )
        _refuse_huge_values(panel)
        missing = np.isnan(rows)
        for j in np.flatnonzero(missing.all(axis=0)):
            raise ValueError(f"Column {show(names[j])} is missing in every row. Leave it out.")
        center, scale, leverage = np.array([[0.0], [1.0], [0.0]]).repeat(len(names), axis=1)
        if scaling == "counts":
            require_count_cells(panel)
        else:
            units = _units(rows[:, :p], names[:p], robust=scaling == "winsorized")
            center[:p], scale[:p], leverage[:p] = units
        last_periods = panel.first_periods + panel.lengths - 1
        n_periods = int(last_periods.max()) + 1
        steps = panel.observed_steps
        periods = ranges(panel.first_periods, panel.lengths)
        moves = (np.diff(steps) == 1) & ~np.isin(steps[1:], np.cumsum(panel.lengths))
        linked = np.bincount(periods[steps[1:][moves]], minlength=n_periods + 1)[1:] > 0
        shift = _describe_shift(panel, p, periods[steps], time_effects)
        covariates, n_carried = _describe_covariates(panel)
        return cls(
            variables=names,
            entity_name=panel.entity.name,
            time_name=panel.time.name,
            grid=panel.grid,
            center=center,
            scale=scale,
            n_periods=n_periods,
            n_firms=len(panel.lengths),
            n_rows=len(rows),
            n_dropped_rows=len(panel.index) - len(rows),
            n_gaps=int(panel.lengths.sum()) - len(rows),
            n_missing_cells=int(
                missing[:, :p].sum() + missing[:, p + np.cumsum(widths, dtype=int) - 1].sum()
            ),
            first_unlinked_period=int(linked.argmin()) + 1,
            leverage=leverage,
            covariates=covariates,
            n_carried=n_carried,
            largest=np.nanmax(rows, axis=0) if scaling == "counts" else None,
            starters=_describe_starters(panel),
            n_entrants=int(panel.entrants.sum()),
            n_exits=int((last_periods < last_full_period(panel.first_periods, last_periods)).sum()),
            levels=levels,
            given_variables=given_variables if levels else None,
            own_lags=_find_own_lags(panel),
            **shift,
        )

    @property
    def numeric(self) -> pd.Index:
        """The variables that are not categorical."""
        return self.variables[: len(self.variables) - sum(map(len, self.levels.values()))]

    @property
    def feedback(self) -> tuple[Feedback, ...]:
        """The controls and switching regressors that are lags of variables, in standard units."""
        center = np.r_[self.controls.center, self.switching.center]
        scale = np.r_[self.controls.scale, self.switching.scale]
        return tuple(
            Feedback(a, j, n, (self.center[j] - center[a]) / scale[a], self.scale[j] / scale[a])
            for a, j, n in self.own_lags
        )

    @property
    def outlying_variable(self) -> int | None:
        """The position of a variable whose variance comes largely from one row."""
        worst = int(self.leverage.argmax())
        return worst if self.leverage[worst] > max(0.2, 25 / self.n_rows) else None

    def require_moves(self, dynamics: str) -> None:
        """Refuse dynamics whose transition matrices the panel says nothing about."""
        if dynamics in ("markov", "by_period") and self.n_rows == self.n_firms:
            raise ValueError(
                "No firm has more than one row, so no move can be seen. "
                + (
                    f"{self.n_dropped_rows:,} rows were left out: if the firm is named on its "
                    "first row only, fill that column with .ffill()."
                    if self.n_dropped_rows >= self.n_rows
                    else "Use dynamics='static'."
                )
            )
        if dynamics == "by_period" and self.first_unlinked_period < self.n_periods:
            before, after = self.period_labels(self.first_unlinked_period + np.array([-1, 0]))
            raise ValueError(
                f"No firm has rows in both {before} and {after}, so dynamics='by_period' cannot "
                "estimate the matrix between them."
            )
        if dynamics == "by_period" and self.n_periods > MOST_PERIODS_BY_PERIOD:
            raise ValueError(
                f"dynamics='by_period' takes up to {MOST_PERIODS_BY_PERIOD:,} periods; the panel "
                f"has {self.n_periods:,}."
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

    def regressors(self, panel: Panel) -> tuple[Floats, Floats]:
        """Return each step's controls and covariates in standard units, NaN where it has none.

        The controls end with the switching regressors.
        """
        controls, switching, covariates = (
            getattr(self, role).standardize(panel.by_step(getattr(panel, role)))
            for role in ("controls", "switching", "covariates")
        )
        return np.hstack([controls, switching]) if self.switching else controls, covariates

    def tile(self, panel: Panel) -> TiledPanel:
        """Lay a panel out for the kernels."""
        chains = panel.observed_steps, panel.lengths, panel.first_periods
        starters = self.starters.standardize(panel.at_entry(panel.starters))
        regressors = *self.regressors(panel), starters
        return TiledPanel(
            self.standardize(panel),
            *chains,
            *regressors,
            feedback=self.feedback,
            entrants=panel.entrants,
        )

    def state(self) -> dict[str, Any]:
        """Return what `from_state` needs."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `state`."""
        parts: dict[str, Any] = {
            role: RegressorUnits(**state[role]) for role in ROLES if role in state
        }
        parts["grid"] = PeriodGrid(**state["grid"])
        return cls(**state | parts)


def _units(rows: Floats, names: pd.Index, robust: bool) -> Floats:
    """Return each variable's centre, scale and leverage, refusing what groups would collapse on."""
    missing = np.isnan(rows)
    center, scale, leverage = units = np.empty((3, len(names)))
    for j, name in enumerate(names):
        column = rows[:, j][~missing[:, j]]
        require_full_rank(column[:, None], [name], center=True)
        center[j], scale[j] = column.mean(), column.std()
        if scale[j] < _SMALLEST_SPREAD:
            raise ValueError(f"Column {show(name)} varies by only {scale[j]:.3g}. Rescale it.")
        low, high = column.min(), column.max()
        if len(column) > 10 and ((column == low) | (column == high)).all():
            raise ValueError(
                f"Column {show(name)} takes only the values {low:.10g} and {high:.10g}, on "
                f"which normal groups collapse. Make it categorical, as in C({name})."
            )
        leverage[j] = (max(high - center[j], center[j] - low) / scale[j]) ** 2 / len(column)
        # Outliers must not set the units in which the prior and the starts are stated.
        if robust and np.diff(ends := np.quantile(column, [0.05, 0.95])) > _SMALLEST_SPREAD:
            clipped = column.clip(*ends)
            center[j], scale[j], leverage[j] = clipped.mean(), clipped.std(), 0
    complete = rows[~missing.any(axis=1)] if missing.any() else rows
    if len(complete) > 2 * len(names):
        varying = (complete != complete[0]).any(axis=0)
        require_full_rank(
            complete if varying.all() else complete[:, varying], names[varying], center=True
        )
    return units


def require_count_cells(panel: Panel) -> None:
    """Refuse a panel with a cell that is neither a count nor missing."""
    require_counts(panel.values, pd.DataFrame(panel.values, panel.index, panel.variables))


def _describe_shift(panel: Panel, p: int, periods: Integers, time_effects: bool) -> dict[str, Any]:
    """Check what moves the means of the `p` numeric variables, given each observed row's period."""
    fields: dict[str, Any] = {"controls": RegressorUnits(), "cells": None, "unexplained": 1.0}
    roles = [role for role in ("controls", "switching") if getattr(panel, role) is not None]
    options = ["time_effects"] * time_effects + [ROLES[role].formula_option for role in roles]
    if not options:
        return fields
    if not p:
        raise ValueError(
            f"{options[0]} does not cover categorical variables, and there is no numeric one."
        )
    table = pd.DataFrame(panel.values[panel.observed_rows, :p], columns=panel.variables[:p])
    if time_effects:
        if (size := p * (periods.max() + 1)) > MOST_TIME_EFFECTS:
            raise ValueError(
                f"There would be {size:,} time effects; the limit is {MOST_TIME_EFFECTS:,}."
            )
        by_variable = [np.bincount(periods, shown) for shown in table.notna().to_numpy().T]
        fields["cells"] = np.array(by_variable, int).T
    room = min(hmm_kernels.MOST_CONTROLS, MOST_CONTROL_SLOPES // p)
    for role in roles:
        given = getattr(panel, role).iloc[panel.observed_rows].reset_index(drop=True)
        what = "controls" if role == "controls" else "switching regressors"
        fields[role] = RegressorUnits.of(given.columns, given.to_numpy(), what, room)
        for name in given.columns.intersection(table.columns):
            other = "a variable" if name in panel.variables else "a control"
            raise ValueError(f"Column {show(name)} is both {other} and a {what[:-1]}.")
        table, room = pd.concat([given, table], axis=1), room - given.shape[1]
    refuse_explained(table, periods if time_effects else None)
    return fields | {"unexplained": unexplained_shares(table, p, periods if time_effects else None)}


def _find_own_lags(panel: Panel) -> tuple[tuple[int, int, int], ...]:
    """Find the controls that repeat a variable some periods later.

    The values tell, and not the formula, so that a lag is found however the user made it.
    """
    frames = [frame for frame in (panel.controls, panel.switching) if frame is not None]
    if not frames:
        return ()
    steps, rows = panel.observed_steps, panel.observed_rows
    firms = np.searchsorted(np.cumsum(panel.lengths), steps, side="right")
    found: dict[int, tuple[int, int, int]] = {}
    for periods in range(1, min(panel.lengths.max(), _LONGEST_OWN_LAG + 1)):
        before = np.searchsorted(steps, steps - periods)
        paired = np.flatnonzero((steps[before] == steps - periods) & (firms[before] == firms))
        # A few pairs rule out nearly all candidates.
        few = paired[:: len(paired) // _PAIRS_TO_SCREEN + 1]
        screened = np.hstack([frame.to_numpy()[rows[few]] for frame in frames])
        equal = _agree(screened[:, :, None], panel.values[rows[before[few]], None])
        for a, j in np.argwhere(equal).tolist():
            later = np.hstack([frame.to_numpy() for frame in frames])[rows[paired], a]
            if _agree(later, panel.values[rows[before[paired]], j]) and np.ptp(later):
                found.setdefault(a, (a, j, periods))
    return tuple(found.values())


def _agree(later: Floats, earlier: Floats) -> Any:
    """Tell whether columns are equal, to the digits of a saved file, wherever both are known."""
    close = abs(later - earlier) <= 1e-6 * abs(earlier)
    return (close | np.isnan(earlier)).all(axis=0) & close.any(axis=0)


def _describe_starters(panel: Panel) -> RegressorUnits:
    if panel.starters is None:
        return RegressorUnits()
    rows, most = panel.at_entry(panel.starters), ROLES["starters"].limit.most
    complete = rows[~np.isnan(rows).any(axis=1)]
    return RegressorUnits.of(
        panel.starters.columns, complete, "covariates of the first group", most
    )


def _describe_covariates(panel: Panel) -> tuple[RegressorUnits, int]:
    if panel.covariates is None:
        return RegressorUnits(), 0
    leaving = np.delete(panel.by_step(panel.covariates), np.cumsum(panel.lengths) - 1, axis=0)
    known = ~np.isnan(leaving).any(axis=1)
    what, most = "transition covariates", hmm_kernels.MOST_COVARIATES
    units = RegressorUnits.of(panel.covariates.columns, leaving[known], what, most)
    return units, int((~known).sum())


def _refuse_huge_values(panel: Panel) -> None:
    huge = (panel.values > _LARGEST_VALUE) | (panel.values < -_LARGEST_VALUE)
    labels = pd.DataFrame(panel.values, panel.index, panel.variables, copy=False)
    refuse_cells(huge, panel.values, labels, f"the limit is {_LARGEST_VALUE:g}.")
