"""Membership of new rows, forecasts and simulation, at given values."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from sgdyn._base.checks import plain_spelling, require_choice, show
from sgdyn._base.formulas import Context
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.layout import TiledPanel, ranges
from sgdyn.hmm.likelihood import Likelihood
from sgdyn.hmm.panel import Panel, as_frame, find_keys

if TYPE_CHECKING:
    from sgdyn.hmm.model import StrategicGroupHMM

MOST_NEW_CELLS = 200_000_000


class NewRows(NamedTuple):
    """A user's new data, or None for the sample, and how to read them."""

    exog: Any
    context: Context
    entity: Any = None
    time: Any = None
    history: bool = True


class _Chains(NamedTuple):
    """A user's panel, the chains that hold it, and the step in them of each of its own steps."""

    panel: Panel
    likelihood: Likelihood
    steps: Integers | slice


def _chains(model: StrategicGroupHMM, new: NewRows) -> _Chains:
    exog, context, entity, time, history = new
    if exog is None:
        likelihood = model._likelihood
        return _Chains(model._panel, likelihood, slice(None))
    sample, frame = model._sample, as_frame(exog)
    known = [*frame.columns, *frame.index.names]
    if entity is None and time is None and {sample.entity_name, sample.time_name} <= set(known):
        entity, time = sample.entity_name, sample.time_name
    named = isinstance(exog, pd.DataFrame | dict)
    keys = find_keys(frame, entity, time, named)
    panel = Panel(_variables(model, frame, named, context), *keys, sample.grid)
    if history and model.endog is not None:
        tiled, steps = _after_history(model, panel)
        return _Chains(panel, Likelihood(tiled, model._emission, model._rule), steps)
    if history and panel.first_periods.min() > 0:
        warnings.warn(
            "This result's data were removed, so no firm can continue from its earlier rows. "
            "Include them in the new data, or pass history=False.",
            stacklevel=4,
        )
    return _Chains(panel, Likelihood(sample.tile(panel), model._emission, model._rule), slice(None))


def _variables(
    model: StrategicGroupHMM, frame: pd.DataFrame, named: bool, context: Context
) -> pd.DataFrame:
    names = model._sample.variables
    if not named:
        if frame.shape[1] != len(names):
            raise ValueError(f"The new data have {frame.shape[1]} variables, not {len(names)}.")
        return frame.set_axis(names, axis=1)
    if names.isin(frame.columns).all():
        return frame[names]
    if model._variables is None:
        raise ValueError(f"The new data lack column {show(names[~names.isin(frame.columns)][0])}.")
    return model._variables.evaluate(frame, context)


def _after_history(model: StrategicGroupHMM, panel: Panel) -> tuple[TiledPanel, Integers]:
    """Put each known firm's earlier rows from the sample in front of its new ones."""
    old = model._tiled
    firms = model._panel.entities.get_indexer(panel.entities)
    _refuse_lookalikes(model._panel.entities, panel.entities[firms < 0])
    lead = np.where(firms < 0, 0, np.maximum(panel.first_periods - old.first_periods[firms], 0))
    lengths = lead + panel.lengths
    reused = np.minimum(lead, old.lengths[firms])
    panel.refuse_long_gaps(int(lengths.sum()), len(panel.observed_rows) + int(reused.sum()))

    starts = np.cumsum(lengths) - lengths
    old_steps = ranges(old.first_steps[firms], reused)
    own_steps = ranges(starts + lead, panel.lengths)
    seen = old.observed[old_steps]
    steps = np.r_[ranges(starts, reused)[seen], own_steps[panel.observed_steps]]
    rows = np.vstack([old.rows(old_steps[seen]), model._sample.standardize(panel)])
    return TiledPanel(rows, steps, lengths, panel.first_periods - lead), own_steps


def _refuse_lookalikes(known: pd.Index, new: pd.Index) -> None:
    if not len(new) or known.dtype.kind == new.dtype.kind == "i":
        return
    if (twins := plain_spelling(known).get_indexer(plain_spelling(new))).max() >= 0:
        raise ValueError(
            f"The new data have firm {show(new[twins.argmax()])} where the sample has "
            f"{show(known[twins.max()])}. Spell them alike, or pass history=False."
        )


def predict(model: StrategicGroupHMM, draws: Floats, new: NewRows, which: str) -> pd.DataFrame:
    """Return each row's group probabilities, averaged over rows of values."""
    require_choice("which", which, ("smoothed", "filtered"))
    panel, likelihood, steps = _chains(model, new)
    probabilities = getattr(likelihood.membership(draws), which)[steps]
    return pd.DataFrame(panel.by_row(probabilities), panel.index, model.groups)


def forecast(
    model: StrategicGroupHMM, draws: Floats, steps: int, which: str, alpha: float, new: NewRows
) -> pd.DataFrame:
    """Forecast each firm for some periods after its last row, averaged over rows of values."""
    require_choice("which", which, ("membership", "mean", "interval"))
    panel, likelihood, _ = _chains(model, new)
    sample, tiled, rule = model._sample, likelihood.panel, model._rule
    refuse_too_many_cells(tiled.n_firms * steps * model.k_groups * len(sample.variables))
    periods = (tiled.first_periods + tiled.lengths)[:, None] + np.arange(steps)
    governing = rule.matrix_into(periods)
    ahead: Floats = np.zeros((tiled.n_firms, steps, model.k_groups))
    for values, membership in zip(draws, likelihood.memberships(draws), strict=True):
        current = membership.filtered[tiled.last_steps]
        for step in range(steps):
            current = np.einsum("nj,njk->nk", current, rule.matrices(values)[governing[:, step]])
            ahead[:, step] += current / len(draws)
    ahead = ahead.reshape(-1, model.k_groups)
    index = pd.MultiIndex.from_arrays(
        [panel.entities.repeat(steps), sample.period_labels(periods.ravel())]
    )
    if which == "membership":
        return pd.DataFrame(ahead, index, model.groups)

    means, deviations = model._emission.marginals(model._parameters.natural(draws))
    centres = means.mean(axis=0)
    if which == "mean":
        return pd.DataFrame(ahead @ centres, index, sample.variables)
    spreads = np.sqrt((deviations**2).mean(axis=0) + means.var(axis=0))
    limits = [_quantile(ahead, centres, spreads, level) for level in (alpha / 2, 1 - alpha / 2)]
    columns = pd.MultiIndex.from_product([sample.variables, ["lower", "upper"]])
    return pd.DataFrame(np.stack(limits, axis=-1).reshape(len(index), -1), index, columns)


def _quantile(weights: Floats, centres: Floats, spreads: Floats, level: float) -> Floats:
    """Find each variable's quantile in mixtures of normals, between the points of a fine grid."""
    quantiles = np.empty((len(weights), centres.shape[1]))
    reach = abs(ndtri(level)) + 4
    for j, (centre, spread) in enumerate(zip(centres.T, spreads.T, strict=True)):
        grid = np.sort(centre + spread * np.linspace(-reach, reach, 4096)[:, None], axis=None)
        table = ndtr((grid[:, None] - centre) / spread)
        low, high = np.zeros(len(weights), dtype=int), np.full(len(weights), len(grid) - 1)
        while (high - low).max() > 1:
            middle = (low + high) // 2
            below = np.einsum("nk,nk->n", weights, table[middle]) < level
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        at_low, at_high = (np.einsum("nk,nk->n", weights, table[end]) for end in (low, high))
        quantiles[:, j] = grid[low] + (level - at_low) / (at_high - at_low) * (
            grid[high] - grid[low]
        )
    return quantiles


def simulate_chains(
    likelihood: Likelihood, values: Floats, rng: np.random.Generator
) -> tuple[Floats, Integers]:
    """Draw each step's row and group, with the panel's gaps and missing cells."""
    groups = likelihood.rule.simulate(values, likelihood.panel, rng)
    rows = likelihood.emission.simulate(values, groups, rng)
    rows[np.isnan(likelihood.panel.rows(slice(None)))] = np.nan
    return rows, groups


def simulate(
    model: StrategicGroupHMM,
    values: Floats,
    shape: tuple[int, int] | None,
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, Integers]:
    """Draw a panel like the sample, or a balanced one of (firms, periods), and its groups."""
    sample = model._sample
    if shape is None:
        rows, groups = simulate_chains(model._likelihood, values, rng)
        panel = model._panel
        rows, groups = panel.by_row(rows), panel.by_row(groups, -1)
        index = pd.MultiIndex.from_arrays([panel.entity, panel.time])
    else:
        n_firms, n_periods = shape
        refuse_too_many_cells(n_firms * n_periods * len(sample.variables))
        blank = np.zeros((n_firms * n_periods, len(sample.variables)))
        lengths = np.full(n_firms, n_periods)
        tiled = TiledPanel(blank, np.arange(len(blank)), lengths, np.zeros_like(lengths))
        rows, groups = simulate_chains(Likelihood(tiled, model._emission, model._rule), values, rng)
        firms = pd.RangeIndex(n_firms, name=sample.entity_name)
        index = pd.MultiIndex.from_product([firms, sample.period_labels(np.arange(n_periods))])
    return pd.DataFrame(sample.center + sample.scale * rows, index, sample.variables), groups


def refuse_too_many_cells(count: int) -> None:
    """Refuse a forecast or a simulation that would not fit in memory."""
    if count > MOST_NEW_CELLS:
        raise ValueError(f"This would take {count:,} numbers; the limit is {MOST_NEW_CELLS:,}.")
