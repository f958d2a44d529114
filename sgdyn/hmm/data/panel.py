"""A user's panel: which firm and period each row belongs to."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import align, refuse_respellings, require_unique, show, to_floats
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._base.wording import first_columns
from sgdyn.hmm.data.periods import PeriodGrid
from sgdyn.hmm.data.regressors import ROLES

# Steps are indexed by 32-bit integers, and those in gaps take memory without being data.
MOST_STEPS = 1_000_000_000
MOST_GAP_STEPS = 1_000_000
MOST_GAP_STEPS_PER_ROW = 20


def as_frame(endog: Any) -> pd.DataFrame:
    """Return the variables as a frame; an (N, T, p) array gets an (entity, time) index."""
    if isinstance(endog, pd.DataFrame):
        return endog
    if isinstance(endog, dict):
        return pd.DataFrame(endog)
    if isinstance(endog, pd.Series):
        return endog.to_frame("y" if endog.name is None else endog.name)
    if hasattr(endog, "to_pandas"):
        return as_frame(endog.to_pandas())
    array = np.ma.filled(endog.astype(float), np.nan) if np.ma.isMA(endog) else np.asarray(endog)
    if not 1 <= array.ndim <= 3 or not array.size:
        raise ValueError(
            f"endog must be a frame, rows or an (N, T, p) array; got shape {array.shape}."
        )
    index = None
    if array.ndim == 3:
        index = pd.MultiIndex.from_product(map(range, array.shape[:2]), names=["entity", "time"])
    rows = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    return pd.DataFrame(rows, index, [f"y{j + 1}" for j in range(rows.shape[1])], copy=False)


def find_keys(
    frame: pd.DataFrame, entity: Any, time: Any, labelled: bool = True
) -> tuple[pd.Series, pd.Series]:
    """Return each row's entity and time, from names, arrays or a two-level index.

    A Series is matched to the frame by its index, if that is `labelled` by the user.
    """
    if entity is None and time is None and frame.index.nlevels == 2:
        firms, times = (frame.index.get_level_values(level) for level in range(2))
        _refuse_swapped_levels(firms, times)
        return _key(frame, firms, "entity", False), _key(frame, times, "time", False)
    if entity is None or time is None:
        raise ValueError(
            "Say which firm and period each row belongs to: give both entity= and time=, an "
            "(entity, time) MultiIndex, or an (N, T, p) array."
        )
    return _key(frame, entity, "entity", labelled), _key(frame, time, "time", labelled)


def without_keys(frame: pd.DataFrame, entity: pd.Series, time: pd.Series) -> pd.DataFrame:
    """Drop the columns that hold the firms or the times, and refuse a saved row number."""

    # A copy under another name counts too, given ten rows. Its first nine rule most columns out.
    def is_key(column: pd.Series) -> bool:
        return any(
            column.name == key.name
            or (len(key) > 9 and all(_head(column, n) == _head(key, n) for n in (9, len(key))))
            for key in (entity, time)
        )

    for name in frame.columns[frame.columns.astype(str).str.fullmatch(r"Unnamed: \d+")]:
        raise ValueError(
            f"Column {show(name)} has no name, like the row numbers that to_csv writes. Drop it, "
            "or rename it if it is a variable."
        )
    keys = [is_key(column) for _, column in frame.items()]
    return frame.loc[:, ~np.array(keys)] if any(keys) else frame


def _head(column: pd.Series, n_rows: int) -> list[Any]:
    return column.iloc[:n_rows].to_numpy(object, na_value=None).tolist()


def _refuse_swapped_levels(first: pd.Index, second: pd.Index) -> None:
    def is_time(level: pd.Index) -> bool:
        named = str(level.name).lower() in ("time", "year", "date", "period", "quarter", "month")
        return named or isinstance(level, pd.DatetimeIndex | pd.PeriodIndex)

    if is_time(first) and not is_time(second):
        raise ValueError(
            f"The index must be (entity, time), but its first level, {show(first.name)}, looks "
            "like the time. Use .swaplevel(), or name the levels in entity= and time=."
        )


def _key(frame: pd.DataFrame, key: Any, role: str, labelled: bool) -> pd.Series:
    if np.isscalar(key):
        if key in frame.columns:
            require_unique([name for name in frame.columns if name == key], "columns")
            key = frame[key]
        elif key in frame.index.names:
            key = frame.index.get_level_values(key)
        else:
            raise ValueError(
                f"{role}={show(key)} is not a column or an index level of the data. Its columns "
                f"begin {first_columns(frame)}."
            )
    return align(key, frame.index, role, labelled).reset_index(drop=True)


class Panel:
    """Rows of variables, placed on each firm's chain.

    A firm's chain has one *step* for each period from its first observed row to its last row
    with a variable. Steps are numbered firm by firm, in an order that does not depend on the order
    of the rows. `present` flags the rows that had a variable, if some have been blanked since.
    """

    def __init__(
        self,
        variables: pd.DataFrame,
        entity: pd.Series,
        time: pd.Series,
        grid: PeriodGrid | None = None,
        controls: pd.DataFrame | None = None,
        covariates: pd.DataFrame | None = None,
        switching: pd.DataFrame | None = None,
        starters: pd.DataFrame | None = None,
        past: pd.DataFrame | None = None,
        present: Flags | None = None,
    ) -> None:
        require_unique(list(variables.columns), "variables")
        # Copies, since the user may go on to edit the table.
        self.index, self.variables = (axis.copy(deep=True) for axis in variables.axes)
        self.entity, self.time = entity.copy(), time.copy()
        # The input's rows, with NaN in missing cells and in rows that lack a control
        self.values: Floats = to_floats(variables, copy=True)
        # The regressors are floats, with the input's rows.
        self.controls, self.switching = controls, switching
        self.covariates, self.starters = covariates, starters
        self.past = past  # the columns that formulas with a lag read, by (entity, period)
        shifting = [frame for frame in (controls, switching) if frame is not None]
        # A row that lacks a control is unobserved, but still shows that its firm was there.
        shown = np.asarray(~np.isnan(self.values).all(axis=1))
        self.present: Flags = shown if present is None else present
        for frame in shifting:
            self.values[frame.isna().to_numpy().any(axis=1)] = np.nan

        keyed = np.flatnonzero((entity.notna() & time.notna()).to_numpy())
        has_data = ~np.all(np.isnan(self.values), axis=1)[keyed]
        if not has_data.any():
            needs = ", all the controls" * (controls is not None)
            needs += ", all the switching regressors" * (switching is not None)
            empty = [
                f" Column {show(key.name)} is empty." for key in (entity, time) if key.isna().all()
            ]
            raise ValueError(
                f"No row has an entity, a time{needs} and at least one variable.{''.join(empty)}"
            )
        firms, entities = pd.factorize(entity.iloc[keyed], sort=True)
        if grid is None:
            refuse_respellings(entities, entity.name, "number the firms")
            grid, periods = PeriodGrid.infer(time.iloc[keyed], firms)
            start = int(periods[has_data].min())
            grid, periods = replace(grid, origin=grid.origin + start * grid.step), periods - start
        else:
            periods = grid.periods(time.iloc[keyed])
        self.grid = grid

        first = np.full(len(entities), periods.max() + 1)
        last = np.full(len(entities), periods.min() - 1)
        np.minimum.at(first, firms[has_data], periods[has_data])
        there, arrival = self.present[keyed], first.copy()
        np.minimum.at(arrival, firms[there], periods[there])
        np.maximum.at(last, firms[there], periods[there])
        last = np.minimum(last, periods[has_data].max())
        lengths = np.maximum(last - first + 1, 0)
        self.refuse_long_gaps(int(lengths.sum()), int(has_data.sum()))
        steps = (np.cumsum(lengths) - lengths - first)[firms] + periods
        steps[(periods < first[firms]) | (periods > last[firms])] = -1

        self.entities = pd.Index(entities[lengths > 0], name=entity.name)
        self.lengths, self.first_periods = lengths[lengths > 0], first[lengths > 0]
        self.entrants: Flags = arrival[lengths > 0] > min(arrival.min(), 0)
        # -1 for a row with no entity or time, or for an empty row outside its firm's chain
        self.step_of_row: Integers = np.full(len(self.index), -1)
        self.step_of_row[keyed] = steps
        # The positions of the rows that enter the likelihood, in the order of their steps
        self.observed_rows = keyed[has_data][np.argsort(steps[has_data], kind="stable")]
        self._refuse_repeats()

    def arguments(self, rows: Flags | slice = slice(None)) -> dict[str, Any]:
        """Return the constructor's arguments for some of the input's rows, all but the grid."""
        variables = pd.DataFrame(self.values, self.index, self.variables, copy=False)
        by_row = {"variables": variables, "entity": self.entity, "time": self.time}
        by_row |= {role: getattr(self, role) for role in ROLES}
        picked = {name: None if part is None else part.iloc[rows] for name, part in by_row.items()}
        return picked | {"past": self.past, "present": self.present[rows]}

    @property
    def observed_steps(self) -> Integers:
        """The steps of `observed_rows`."""
        return self.step_of_row[self.observed_rows]

    @cached_property
    def cell_counts(self) -> Integers:
        """How often each firm shows each variable."""
        starts = np.searchsorted(self.observed_steps, np.cumsum(self.lengths) - self.lengths)
        return np.add.reduceat(~np.isnan(self.values)[self.observed_rows], starts, dtype=np.int32)

    def by_row(self, by_step: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Pick each input row's entry from an array with one entry a step."""
        rows = by_step[self.step_of_row]
        rows[self.step_of_row < 0] = fill
        return rows

    def by_step(self, frame: pd.DataFrame | None) -> Floats:
        """Place some regressors on the steps, with NaN where there is no row."""
        rows = np.empty((len(self.index), 0)) if frame is None else frame.to_numpy()
        steps = np.full((self.lengths.sum(), rows.shape[1]), np.nan)
        if frame is not None:
            # An empty row may repeat a period, and then yields to the observed one.
            for chosen in (np.flatnonzero(self.step_of_row >= 0), self.observed_rows):
                steps[self.step_of_row[chosen]] = rows[chosen]
        return steps

    def at_entry(self, frame: pd.DataFrame | None) -> Floats:
        """Return some regressors in each firm's first row."""
        if frame is None:
            return np.empty((len(self.lengths), 0))
        return self.by_step(frame)[np.cumsum(self.lengths) - self.lengths]

    def refuse_long_gaps(self, n_steps: int, n_rows: int) -> None:
        """Refuse chains that are nearly all gaps, before they take memory."""
        most = min(n_rows + max(MOST_GAP_STEPS, MOST_GAP_STEPS_PER_ROW * n_rows), MOST_STEPS)
        if n_steps > most:
            raise ValueError(
                f"In steps of {self.grid.spacing}, the firms' {n_rows:,} rows span {n_steps:,} "
                f"periods, above the limit of {most:,}. Check column {show(self.time.name)}."
            )

    def _refuse_repeats(self) -> None:
        repeats = np.flatnonzero(np.diff(self.observed_steps) == 0)
        if repeats.size:
            one, other = self.observed_rows[repeats[0] : repeats[0] + 2]
            raise ValueError(
                f"{self.entity.name} {show(self.entity.iloc[one])} has more than one row for "
                f"{self.time.name} {show(self.time.iloc[one])}: rows {show(self.index[one])} and "
                f"{show(self.index[other])}. Keep one row for each (entity, time)."
            )
