"""A panel's rows, cleared of what would pass for groups: skew, common shocks and lone outliers."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import chdtri

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.existence.scales import straighten, without_ties

# A sample of this many rows and cells settles the question, and keeps the answer under a second.
_MOST_ROWS, _MOST_CELLS = 4000, 16_000
# A sample keeps at least this many rows of a firm before it drops firms.
_LONG_HISTORY = 20
# With fewer firms in a typical period, a common shock cannot be told from the firms' own moves.
_FIRMS_FOR_SHOCKS = 6
# Each variable takes many parameters. Beyond these limits, principal components stand in.
_MOST_VARIABLES, _ROWS_PER_VARIABLE = 12, 12
# A lone row is an outlier this many typical changes away from both of its neighbours.
_SPIKE = 5
# If a larger share of the rows are such, they are no outliers.
_MOST_SPIKES = 0.25
# The least noise, as a share of the spread of all rows: too little to blur groups 4 apart
_ROUGHNESS = 0.1
# A year of months; and enough rows that no other control is a multiple of a lag by chance
_LONGEST_LAG, _LEAST_PAIRS = 12, 10
# Keeps the covariance matrix of standardised variables invertible
RIDGE = 1e-8


@dataclass(frozen=True)
class HistoryRows:
    """Rows in order of firm and then period.

    Attributes
    ----------
    values : (row, variable) ndarray
        With NaN in missing cells.
    firm, period : (row,) ndarray
    controls : (row, control) ndarray
    origin : (row,) ndarray
        Each row's step in the panel.
    """

    values: Floats
    firm: Integers
    period: Integers
    controls: Floats
    origin: Integers

    def keep(self, which: Flags | Integers) -> Self:
        """Return some of the rows, with their firms numbered from 0."""
        kept = {field.name: getattr(self, field.name)[which] for field in fields(self)}
        kept["firm"] = np.unique(kept["firm"], return_inverse=True)[1]
        return type(self)(**kept)

    @cached_property
    def later(self) -> Integers:
        """The positions of the rows that are not their firm's first."""
        return np.flatnonzero(np.diff(self.firm) == 0) + 1

    @cached_property
    def shock(self) -> Integers:
        """Which common shock each row feels: its period's, or one for all if firms are few."""
        _, shock, sizes = np.unique(self.period, return_inverse=True, return_counts=True)
        return shock if np.median(sizes[shock]) >= _FIRMS_FOR_SHOCKS else np.zeros_like(shock)

    @cached_property
    def changes(self) -> Floats:
        """The change into each of the `later` rows, less the common one; 0 where unknown."""
        changes = self.values[self.later] - self.values[self.later - 1]
        common = pd.DataFrame(changes).groupby(self.shock[self.later]).transform("median")
        return np.nan_to_num(changes - common.to_numpy())

    @cached_property
    def change_root(self) -> Floats:
        """The matrix that makes ordinary changes uncorrelated, with a typical size of 1.

        A firm seldom changes group, so its changes show the shape of the spread within groups.
        """
        p = self.values.shape[1]
        root: Floats = np.eye(p)
        weights = np.ones(len(self.later))
        # Each round weighs down the changes that are large by the last round's measure.
        for _ in range(6 if len(self.later) > 2 * p else 0):
            covariance = (self.changes.T * weights) @ self.changes / weights.sum()
            root = _inverse_root(covariance)
            squares = np.square(self.changes @ root).sum(axis=1)
            typical = np.median(squares[squares > 0]) / chdtri(p, 0.5) if squares.any() else 1
            root, weights = root / np.sqrt(typical), 1 / (1 + (squares / typical / (p + 3)) ** 2)
        return root


def _inverse_root(covariance: Floats) -> Floats:
    """Return the matrix that makes rows with this covariance uncorrelated, with variance 1."""
    sizes, directions = np.linalg.eigh(covariance)
    return directions / np.sqrt(sizes.clip(RIDGE))


def _means_by(values: Floats, labels: Integers) -> Floats:
    """Return each label's mean of each column, skipping NaN; 0 where there is none."""
    seen = ~np.isnan(values)
    sums = [np.bincount(labels, column) for column in np.where(seen, values, 0).T]
    counts = [np.bincount(labels, column) for column in seen.T]
    return (np.array(sums) / np.maximum(counts, 1)).T


def _demean(values: Floats, labels: Integers) -> Floats:
    """Subtract each label's mean from its rows."""
    return values - _means_by(values, labels)[labels]


def without_own_past(rows: HistoryRows) -> HistoryRows:
    """Drop the controls that are lags or changes of a variable, from rows with one for each step.

    The test has its own memory. Taking out a firm's last value would take its group out too.
    """
    values, controls = rows.values[:_MOST_ROWS], rows.controls[:_MOST_ROWS]
    if not controls.size:
        return rows
    seen, is_past = ~np.isnan(values).all(axis=1), np.zeros(controls.shape[1], dtype=bool)
    by_firm, later = pd.DataFrame(values).groupby(rows.firm[:_MOST_ROWS]), values
    for lag in range(1, _LONGEST_LAG + 1):
        earlier = by_firm.shift(lag).to_numpy()
        for column in np.c_[earlier, later - earlier].T:
            known = seen & ~np.isnan(column)
            if known.sum() >= _LEAST_PAIRS and np.ptp(column[known]) > 0:
                past, others = (
                    each[known] - each[known].mean(axis=0) for each in (column, controls)
                )
                is_past |= (past @ others) ** 2 > (1 - RIDGE) * (past @ past) * (others**2).sum(
                    axis=0
                )
        later = earlier
    return replace(rows, controls=rows.controls[:, ~is_past])


def prepare(rows: HistoryRows, counts: bool, time_effects: bool) -> HistoryRows:
    """Return a sample of the rows, in which one population would look symmetric and steady."""
    rng = np.random.default_rng(0)
    rows = _sample(_in_own_order(rows), rng)
    values = rows.values[:, np.fmax.reduce(rows.values) > np.fmin.reduce(rows.values)]
    if not values.size:
        return replace(rows, values=values)
    if counts:
        # Noise fills the space between whole numbers, and the root evens out the variance.
        values = np.sqrt(values + rng.random(values.shape))
    else:
        values = np.transpose([without_ties(column, rows.firm, rng) for column in values.T])
    rows = replace(rows, values=_standardize(values))
    # What the model takes out in the data's own units must go before any change of scale.
    if rows.controls.size:
        rows = _without_controls(rows)
    if time_effects:
        rows = _without_shocks(rows)
    columns = [straighten(column, rows.firm, rows.shock) for column in rows.values.T]
    rows = _fewer_variables(replace(rows, values=_standardize(np.transpose(columns))))
    return _roughened(_without_shocks(_without_spikes(rows)), rng)


def _in_own_order(rows: HistoryRows) -> HistoryRows:
    """Sort variables and firms by fingerprints of their values, whatever their names or units.

    Noise, samples and first guesses go by position, which must not be the user's to choose.
    """
    p = rows.values.shape[1]
    columns = np.c_[rows.values, rows.controls]
    columns[:, np.isnan(columns).all(axis=0)] = 0
    # Any curve would do under which different histories have different means.
    prints = _means_by(np.sin(_standardize(columns) + np.sqrt(rows.period + 2)[:, None]), rows.firm)
    variables = np.argsort(np.square(prints[:, :p]).sum(axis=0))
    firms = np.lexsort([prints[:, p:].sum(axis=1), *prints.T[variables]])
    rows = replace(rows, values=rows.values[:, variables], firm=np.argsort(firms)[rows.firm])
    return rows.keep(np.argsort(rows.firm, kind="stable"))


def _sample(rows: HistoryRows, rng: np.random.Generator) -> HistoryRows:
    """Keep the latest rows of long histories, and then random firms, if there are too many."""
    most = min(_MOST_ROWS, _MOST_CELLS // min(rows.values.shape[1], _MOST_VARIABLES))
    if len(rows.firm) > most:
        sizes = np.bincount(rows.firm)
        rows_after = np.cumsum(sizes)[rows.firm] - np.arange(len(rows.firm))
        rows = rows.keep(rows_after <= max(most // len(sizes), _LONG_HISTORY))
        order = rng.permutation(len(sizes))
        chosen = order[np.cumsum(np.bincount(rows.firm)[order]) <= most]
        rows = rows.keep(np.isin(rows.firm, chosen))
    return rows


def _standardize(values: Floats) -> Floats:
    centred = values - np.nanmedian(values, axis=0)
    return centred / np.nanmean(abs(centred), axis=0).clip(RIDGE)


def _without_controls(rows: HistoryRows) -> HistoryRows:
    """Take out the controls, by slopes that rest on changes within firms as far as they can.

    A control that differs between groups would otherwise take their difference with it.
    """
    values, sizes = rows.values.copy(), np.bincount(rows.firm)[rows.firm, None]
    for column in values.T:
        table = np.where(np.isnan(column)[:, None], np.nan, np.c_[column, rows.controls])
        table, seen = _demean(table, rows.shock), ~np.isnan(column)
        within = _demean(table, rows.firm)
        lasting, trust = table - within, np.ones(sizes.shape)
        for _ in range(2):
            weighted = (within + trust * lasting)[seen]
            slopes = np.linalg.lstsq(weighted[:, 1:], weighted[:, 0])[0]
            passing, kept = (np.nanvar(part @ np.r_[1, -slopes]) for part in (within, lasting))
            trust = np.sqrt((passing + RIDGE) / (passing + RIDGE + sizes * kept))
        column -= rows.controls @ slopes
    return replace(rows, values=values)


def _without_shocks(rows: HistoryRows) -> HistoryRows:
    """Take out period effects, estimated beside firm effects so that entry and exit are none."""
    values = _demean(rows.values, rows.shock)
    for _ in range(3):
        values = values - _means_by(_demean(values, rows.firm), rows.shock)[rows.shock]
    return replace(rows, values=values)


def _without_spikes(rows: HistoryRows) -> HistoryRows:
    """Drop each row that lies far from both of its neighbours, unless that is common."""
    p = rows.values.shape[1]
    sizes = np.linalg.norm(rows.changes @ rows.change_root, axis=1)
    before, after = np.full((2, len(rows.firm)), np.nan)
    before[rows.later], after[rows.later - 1] = sizes, sizes
    spikes = np.fmin(before, after) > _SPIKE + np.sqrt(p)
    return rows.keep(~spikes) if spikes.mean() < _MOST_SPIKES else rows


def _roughened(rows: HistoryRows, rng: np.random.Generator) -> HistoryRows:
    """Add a little noise in each direction in which firms hardly change at all.

    The fine detail of a smooth or interpolated series says nothing of where the firms stand, and
    would otherwise decide the likelihood.
    """
    complete = rows.values[~np.isnan(rows.values).any(axis=1)]
    known = complete if len(complete) > len(rows.values) / 4 else np.nan_to_num(rows.values)
    whitened = known @ rows.change_root
    variances, directions = np.linalg.eigh(whitened.T @ whitened / len(whitened))
    # An ordinary change has variance 1 here, which is twice that of the noise behind it.
    lacking = np.sqrt(np.maximum(_ROUGHNESS**2 * variances - 0.5, 0))
    noise = rng.normal(size=rows.values.shape) * lacking @ directions.T
    return replace(rows, values=rows.values + noise @ np.linalg.inv(rows.change_root))


def _fewer_variables(rows: HistoryRows) -> HistoryRows:
    most = int(np.clip(len(rows.firm) // _ROWS_PER_VARIABLE, 1, _MOST_VARIABLES))
    values = rows.values
    if values.shape[1] > most:
        values = np.nan_to_num(values)
        values = values @ np.linalg.eigh(np.cov(values.clip(-_SPIKE, _SPIKE).T))[1][:, -most:]
    return replace(rows, values=values).keep(np.isfinite(values).sum(axis=1) > 0)
