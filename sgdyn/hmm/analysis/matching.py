"""Finding in a panel the period of a time, and the rows of another table."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype

from sgdyn._base.checks import plain_spelling, show
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.periods import PeriodGrid
from sgdyn.hmm.data.tiles import ranges


def period_of_step(panel: Panel) -> Integers:
    """Return the period of each of a panel's steps."""
    return ranges(panel.first_periods, panel.lengths)


def read_period(panel: Panel, time: Hashable, option: str, earliest: int) -> int:
    """Return the first period at or after a time, which must be the `earliest` or later."""
    if not pd.api.types.is_scalar(time) or pd.isna(time):
        raise ValueError(f"{option} must be one time, as in column {show(panel.time.name)}.")
    last = int((panel.first_periods + panel.lengths).max()) - 1
    if last < earliest:
        raise ValueError(f"This takes at least {earliest + 1} periods; the panel has {last + 1}.")
    grid = panel.grid
    # The grid's own unit, and not its step, has a place for a time between two periods.
    unit = grid.step if isinstance(grid.step, float) else 1
    with suppress(ValueError):
        offset = _periods_on_grid(replace(grid, step=unit), pd.Series([time]))[0]
        if earliest <= (period := np.ceil(offset / (grid.step / unit))) <= last:
            return int(period)
    low, high = grid.labels(np.array([earliest, last]))
    raise ValueError(f"{option} must be one of the periods from {low} to {high}; got {show(time)}.")


def find_rows(panel: Panel, entity: pd.Series, time: pd.Series, lead: int = 0) -> Integers:
    """Return which of other rows has the firm and the period of each of a panel's, or -1.

    With a `lead`, it is the row of that many periods later.
    """
    firms = _find_firms(panel.entities, pd.Index(entity))
    usable = np.flatnonzero((firms >= 0) & time.notna().to_numpy())
    if not len(usable):
        return np.full(len(panel.index), -1)
    periods = _periods_on_grid(panel.grid, time.iloc[usable])
    usable, periods = usable[~np.isnan(periods)], periods[~np.isnan(periods)].astype(np.int64)
    ours = panel.by_row(np.repeat(np.arange(len(panel.lengths)), panel.lengths), -1)
    our_periods = panel.by_row(period_of_step(panel), 0)
    if len(outside := np.flatnonzero((ours < 0) & (panel.entity.notna() & panel.time.notna()))):
        # A row without variables may still hold an outcome, or a control to be lagged.
        ours[outside] = panel.entities.get_indexer(panel.entity.iloc[outside])
        our_periods[outside] = panel.grid.periods(panel.time.iloc[outside])
    n_firms = len(panel.entities)
    theirs = pd.Index((periods - lead) * n_firms + firms[usable])
    if theirs.has_duplicates:
        row = usable[theirs.duplicated().argmax()]
        raise ValueError(
            f"{panel.entity.name} {show(entity.iloc[row])} has more than one row for "
            f"{panel.time.name} {show(time.iloc[row])}. Keep one row for each (entity, time)."
        )
    found = theirs.get_indexer(our_periods * n_firms + ours)
    return np.where((found >= 0) & (ours >= 0), usable[found], -1)


def _periods_on_grid(grid: PeriodGrid, time: pd.Series) -> Floats:
    """Return each time's period, or NaN between two, as for yearly rows and a five-yearly fit."""
    if is_integer_dtype(grid.labels(np.zeros(1, dtype=int))) and hasattr(time, "dt"):
        time = time.dt.year  # Dates beside a fit to plain years
    try:
        return grid.periods(time).astype(float)
    except ValueError:
        codes, distinct = pd.factorize(time)
        periods = np.full(len(distinct), np.nan)
        for place in range(len(distinct)):
            with suppress(ValueError):
                periods[place] = grid.periods(pd.Series(distinct[[place]]))[0]
        if np.isnan(periods).all():
            raise
        return periods[codes]


def _find_firms(known: pd.Index, names: pd.Index) -> Integers:
    """Find firms by name, or by plain spelling where two files store the same names differently."""
    codes, distinct = names.factorize()
    places = known.get_indexer(distinct)
    if (places < 0).any() and not known.dtype.kind == distinct.dtype.kind == "i":
        spelt = plain_spelling(known)
        if spelt.is_unique:
            places = np.where(places < 0, spelt.get_indexer(plain_spelling(distinct)), places)
    return np.append(places, -1)[codes]
