"""Which firms changed group, when, and how surely."""

from functools import partial

import numpy as np
import pandas as pd

from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.analysis.draws import equal_tails
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.data.panel import Panel

_THINNING = 10  # Whether a firm ever moved takes every step's arrival, and so fewer draws.


def list_switches(
    panel: Panel,
    likelihood: PanelLikelihood,
    labels: pd.Index,
    smoothed: Floats,
    averaged: Floats,
    plausible: Floats,
    alpha: float,
) -> pd.DataFrame:
    """Tabulate the changes of likeliest group; the results' ``switches`` describes the table.

    `smoothed` is the mean over the rows of values in `averaged`, and `plausible` ones give limits.
    """
    groups = smoothed.argmax(axis=1)
    before, after = _find_switches(likelihood, groups)
    chances = partial(_pair_probabilities, likelihood, before, after, groups)
    mean = np.zeros(len(after))

    def counted_in_mean(draw: Floats) -> Floats:
        mean[:] += draw / len(plausible)
        return draw

    draws = map(counted_in_mean, likelihood.at_each(plausible, chances))
    lower, upper = equal_tails(draws, len(plausible), alpha)
    point = mean if len(averaged) > 1 else next(likelihood.at_each(averaged, chances))
    few = averaged[::_THINNING]
    ever = np.asarray(sum(likelihood.at_each(few, partial(_ever_moved, likelihood)))) / len(few)

    rows = panel.observed_rows[np.searchsorted(panel.observed_steps, after)]
    index = pd.MultiIndex.from_arrays([panel.entity.iloc[rows], panel.time.iloc[rows]])
    table = {
        "from": labels[groups[before]],
        "to": labels[groups[after]],
        "probability": point,
        "lower": np.minimum(lower, point),
        "upper": np.maximum(upper, point),
        "ever": np.maximum(ever[likelihood.panel.firm_of_step[after]], point),
    }
    return pd.DataFrame(table, index)


def _find_switches(likelihood: PanelLikelihood, groups: Integers) -> tuple[Integers, Integers]:
    """Return the steps before and after each change of group between a firm's observed rows."""
    steps = np.flatnonzero(likelihood.panel.observed)
    before, after = steps[:-1], steps[1:]
    changed = (groups[before] != groups[after]) & ~likelihood.panel.is_first[after]
    return before[changed], after[changed]


def _pair_probabilities(
    likelihood: PanelLikelihood,
    before: Integers,
    after: Integers,
    groups: Integers,
    values: Floats,
    membership: Membership,
) -> Floats:
    """Return the probability that firms were in `groups` at both steps of some pairs."""
    each = np.arange(len(after))
    weights = np.zeros((len(after), likelihood.k_groups))
    weights[each, groups[after]] = membership.smoothed[after, groups[after]]
    for back in range((after - before).max(initial=0)):
        open_ = np.flatnonzero(after - before > back)
        backward = likelihood.arrivals(values, membership.filtered, after[open_] - back).backward
        weights[open_] = np.einsum("njk,nk->nj", backward, weights[open_])
    return weights[each, groups[before]].clip(0, 1)


def stayed(likelihood: PanelLikelihood, values: Floats, filtered: Floats) -> Floats:
    """Return P(same group one step before | this group), as (step, group)."""
    stays = np.empty_like(filtered)
    for steps in likelihood.chunks():
        stays[steps] = np.einsum("tkk->tk", likelihood.arrivals(values, filtered, steps).backward)
    return stays


def _ever_moved(likelihood: PanelLikelihood, values: Floats, membership: Membership) -> Floats:
    """Return the probability that each firm changed group at least once."""
    panel, stays = likelihood.panel, stayed(likelihood, values, membership.filtered)
    stays[panel.first_steps] = 1
    always = np.multiply.reduceat(stays, panel.first_steps) * membership.smoothed[panel.last_steps]
    return (1 - always.sum(axis=1)).clip(0, 1)
