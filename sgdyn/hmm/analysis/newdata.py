"""Membership of new rows, and simulation, at given values."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.checks import (
    plain_spelling,
    refuse_respellings,
    require_choice,
    require_data,
    require_integer,
    show,
)
from sgdyn._base.formulas import Context
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.data.lags import row_keys
from sgdyn.hmm.data.levels import collapse, expand
from sgdyn.hmm.data.panel import Panel, as_frame, find_keys
from sgdyn.hmm.data.regressors import ROLES, evaluate_regressors
from sgdyn.hmm.data.tiles import TiledPanel, ranges
from sgdyn.hmm.mle.resample import simulate_chains, simulate_panel

MOST_NEW_CELLS = 200_000_000  # numbers in one forecast or simulation, which take 1.6 GB


class Chains(NamedTuple):
    """New rows, and a likelihood of them that may begin with the firms' earlier rows."""

    panel: Panel
    likelihood: PanelLikelihood
    steps: Integers | slice  # where the steps of `panel` are among those of the likelihood


def read_chains(
    spec: GroupSpec,
    data: GroupData | None,
    exog: Any,
    context: Context,
    entity: Any = None,
    time: Any = None,
    history: bool = True,
    n_jobs: int = -1,
) -> Chains:
    """Read the new rows `exog`, or else the sample's, in a form that the kernels can filter."""
    if exog is None:
        panel, likelihood = require_data(data)
        return Chains(panel, spec.likelihood(likelihood.panel, n_jobs), slice(None))
    sample, frame = spec.sample, as_frame(exog)
    known = [*frame.columns, *frame.index.names]
    if entity is None and time is None and {sample.entity_name, sample.time_name} <= set(known):
        entity, time = sample.entity_name, sample.time_name
    named = isinstance(exog, pd.DataFrame | dict)
    keys = find_keys(frame, entity, time, named)
    past = None
    if spec.lags and named:
        earlier = data.panel.past if history and data else None
        frame, past = _with_lags(spec, frame, row_keys(*keys, sample.grid), earlier, context)
    regressors = {
        role: evaluate_regressors(
            getattr(sample, role).names, spec.formulas.get(role), frame, context
        )
        for role in ROLES
    }
    _refuse_empty_lags(spec, frame)
    variables = expand(_variables(spec, frame, named, context), sample.levels)
    panel = Panel(variables, *keys, sample.grid, **regressors, past=past)
    spec.emission.require_possible(panel)
    refuse_respellings(panel.entities, panel.entity.name, "number the firms")
    _warn_of_new_periods(spec, panel)
    if history and data:
        tiled, steps = _after_history(spec, data, panel)
        return Chains(panel, spec.likelihood(tiled, n_jobs), steps)
    if history and panel.first_periods.min() > 0:
        warnings.warn(
            "This result's data were removed, so no firm can continue from its earlier rows. "
            "Include them in the new data, or pass history=False.",
            stacklevel=3,
        )
    return Chains(panel, spec.likelihood(sample.tile(panel), n_jobs), slice(None))


def _with_lags(
    spec: GroupSpec,
    frame: pd.DataFrame,
    keys: pd.MultiIndex,
    earlier: pd.DataFrame | None,
    context: Context,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add the lags to new rows, which may reach into the sample's; also return the panel's past."""
    past = frame.set_axis(keys)
    if earlier is not None:
        shared = earlier.columns.intersection(frame.columns)
        past = pd.concat([past, earlier.loc[~earlier.index.isin(keys), shared]])
    return spec.lags.add_columns(frame, keys, context, earlier), past


def _refuse_empty_lags(spec: GroupSpec, frame: pd.DataFrame) -> None:
    """Say why no new row counts as observed, if that is for want of the rows before them."""
    formulas = [spec.formulas[role] for role in ("controls", "switching") if role in spec.formulas]
    for call in (name for terms in formulas for name in terms.columns or ()):
        if call in spec.lags.calls and call in frame and frame[call].isna().all():
            raise ValueError(
                f"No row has {call}, which needs the same firm's earlier row. Add those rows to "
                "the new data: the sample's serve only for its own firms, with history=True, and "
                "not after remove_data."
            )


def _warn_of_new_periods(spec: GroupSpec, panel: Panel) -> None:
    if not (spec.time_effects and (shift := spec.emission.shift)):
        return
    periods = np.unique(ranges(panel.first_periods, panel.lengths)[panel.observed_steps])
    if (new := periods[shift.nearest(periods) != periods]).size:
        label, nearest = spec.sample.period_labels(np.r_[new[0], shift.nearest(new[:1])])
        warnings.warn(
            f"The fit has no time effect for {label}, which takes that of {nearest}. A shock since "
            "then will look like switching: refit with the new rows to estimate it.",
            stacklevel=4,
        )


def _variables(spec: GroupSpec, frame: pd.DataFrame, named: bool, context: Context) -> pd.DataFrame:
    sample = spec.sample
    names = sample.variables if sample.given_variables is None else sample.given_variables
    if not named:
        if frame.shape[1] != len(names):
            raise ValueError(f"The new data have {frame.shape[1]} variables, not {len(names)}.")
        return frame.set_axis(names, axis=1)
    if names.isin(frame.columns).all():
        return frame[names]
    if spec.terms is None:
        raise ValueError(f"The new data lack column {show(names[~names.isin(frame.columns)][0])}.")
    return spec.terms.evaluate(frame, context)


def _after_history(spec: GroupSpec, data: GroupData, panel: Panel) -> tuple[TiledPanel, Integers]:
    """Put each known firm's earlier rows from the sample in front of its new ones."""
    old = data.likelihood.panel
    firms = data.panel.entities.get_indexer(panel.entities)
    _refuse_lookalikes(data.panel.entities, panel.entities[firms < 0])
    lead = np.where(firms < 0, 0, np.maximum(panel.first_periods - old.first_periods[firms], 0))
    lengths = lead + panel.lengths
    reused = np.minimum(lead, old.lengths[firms])
    panel.refuse_long_gaps(int(lengths.sum()), len(panel.observed_rows) + int(reused.sum()))

    starts = np.cumsum(lengths) - lengths
    old_steps = ranges(old.first_steps[firms], reused)
    new_steps = ranges(starts + lead, panel.lengths)
    seen = old.observed[old_steps]
    steps = np.r_[ranges(starts, reused)[seen], new_steps[panel.observed_steps]]
    rows = np.vstack([old.rows(old_steps[seen]), spec.sample.standardize(panel)])
    regressors = []
    given = zip((old.controls, old.covariates), spec.sample.regressors(panel), strict=True)
    for earlier, later in given:
        joined = np.full((lengths.sum(), later.shape[1]), np.nan)
        joined[ranges(starts, reused)], joined[new_steps] = earlier[old_steps], later
        regressors.append(joined)
    starters = spec.sample.starters.standardize(panel.at_entry(panel.starters))
    starters[lead > 0] = old.starters[firms[lead > 0]]
    entrants = np.where(lead > 0, old.entrants[firms], panel.entrants)
    chains = lengths, panel.first_periods - lead
    controls, covariates = regressors
    tiled = TiledPanel(
        rows,
        steps,
        *chains,
        controls,
        covariates,
        starters,
        feedback=old.feedback,
        entrants=entrants,
    )
    return tiled, new_steps


def _refuse_lookalikes(known: pd.Index, new: pd.Index) -> None:
    if not len(new) or known.dtype.kind == new.dtype.kind == "i":
        return
    spelt = dict(zip(plain_spelling(known), known, strict=True))
    for plain, firm in zip(plain_spelling(new), new, strict=True):
        if plain in spelt:
            raise ValueError(
                f"The new data have firm {show(firm)} where the sample has {show(spelt[plain])}. "
                "Spell them alike, or pass history=False."
            )


def predict(chains: Chains, draws: Floats, groups: pd.Index, which: str) -> pd.DataFrame:
    """Return each row's group probabilities, averaged over rows of values."""
    require_choice("which", which, ("smoothed", "filtered"))
    panel, likelihood, steps = chains
    probabilities = getattr(likelihood.membership(draws), which)[steps]
    return pd.DataFrame(panel.by_row(probabilities), panel.index, groups)


def balanced_shape(spec: GroupSpec, n_firms: Any, n_periods: Any) -> tuple[int, int] | None:
    """Return the size of a panel to simulate, or None for one like the sample."""
    if n_firms is None and n_periods is None:
        return None
    firms = spec.sample.n_firms if n_firms is None else n_firms
    periods = spec.sample.n_periods if n_periods is None else n_periods
    return require_integer("n_firms", firms, 1), require_integer("n_periods", periods, 1)


def label_groups(labels: pd.Index, groups: Integers, index: pd.Index) -> pd.Series:
    """Label one group a row, where -1 stands for none."""
    if not labels.equals(pd.RangeIndex(len(labels))):
        return pd.Series(pd.Categorical.from_codes(groups, labels), index, name="group")
    series = pd.Series(groups, index, np.int64, "group")
    return series.astype("Int64").mask(groups < 0) if (groups < 0).any() else series


def simulate(
    spec: GroupSpec,
    data: GroupData | None,
    values: Floats,
    shape: tuple[int, int] | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Draw a panel like the sample, or a balanced one of (firms, periods), with its groups."""
    sample = spec.sample
    if shape is None:
        panel, likelihood = require_data(data)
        rows, groups = simulate_chains(likelihood, values, rng)
        rows, groups = panel.by_row(rows), panel.by_row(groups, -1)
        index = pd.MultiIndex.from_arrays([panel.entity, panel.time])
    else:
        n_firms, n_periods = shape
        refuse_too_many_cells(n_firms * n_periods * len(sample.variables))
        blank = np.zeros((n_firms * n_periods, len(sample.variables)))
        lengths = np.full(n_firms, n_periods)
        widths = len(sample.controls) + len(sample.switching), len(sample.covariates)
        controls, covariates = (np.zeros((len(blank), width)) for width in widths)
        at_means = controls, covariates, np.zeros((n_firms, len(sample.starters)))
        chains = np.arange(len(blank)), lengths, np.zeros_like(lengths)
        tiled = TiledPanel(blank, *chains, *at_means, feedback=sample.feedback)
        drawn, groups = simulate_panel(spec.likelihood(tiled), values, rng)
        rows = drawn.panel.rows(slice(None))
        firms = pd.RangeIndex(n_firms, name=sample.entity_name)
        # Under exit a firm has no rows after it has left.
        periods = sample.period_labels(np.arange(n_periods))[drawn.panel.period_of_step]
        index = pd.MultiIndex.from_arrays([firms[drawn.panel.firm_of_step], periods])
    frame = pd.DataFrame(sample.center + sample.scale * rows, index, sample.variables)
    if sample.levels:
        frame = collapse(frame, sample.levels)[sample.given_variables]
    name = "true_group" if "group" in frame.columns else "group"
    return frame.assign(**{name: label_groups(spec.groups, groups, index).array})


def refuse_too_many_cells(count: int) -> None:
    """Refuse a forecast or a simulation that would not fit in memory."""
    if count > MOST_NEW_CELLS:
        raise ValueError(f"This would take {count:,} numbers; the limit is {MOST_NEW_CELLS:,}.")
