"""A panel's distinct groups, found from its rows alone."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.types import Integers
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.data.tiles import TiledPanel
from sgdyn.hmm.existence.flatness import flat_pvalue
from sgdyn.hmm.existence.histories import Histories
from sgdyn.hmm.existence.ladder import (
    CLOSE,
    degrees_of_freedom,
    fit_ladder,
    likelihood_ratio,
    price,
)
from sgdyn.hmm.existence.overlap import Pair
from sgdyn.hmm.existence.persistent import Fit
from sgdyn.hmm.existence.rows import HistoryRows, prepare, without_own_past

# The verdict's level
_ALPHA = 0.05
# The most groups that are looked for, and the rows that each needs
_MOST_GROUPS, _ROWS_PER_GROUP = 10, 10
# Chance seldom splits a group into parts that are far apart, so such parts pay less than `price`.
_FAR_PRICE = 0.6
# Bonferroni's factor for more than two groups, which in a flat crowd are three or four
_LATER_GUESSES = 2
_COLUMNS = ["statistic", "distance", "apart", "pairs", "pvalue"]


class DistinctGroups(NamedTuple):
    """What a panel shows, whatever was fitted to it. `GroupTest` explains the first six fields."""

    statistic: float
    pvalue: float
    n_distinct: int
    table: pd.DataFrame
    nobs: int
    design_effect: float
    steps: Integers  # the panel's steps that were used, if there are distinct groups
    groups: Integers  # the group at each of those


# All fits to a panel share its answer, for as long as the panel lasts. A panel is laid out for one
# set of numeric variables, one scaling and one choice of time effects, so those need no key.
_ANSWERS: WeakKeyDictionary[TiledPanel, DistinctGroups] = WeakKeyDictionary()


def find_distinct(panel: TiledPanel, emission: Emission, time_effects: bool) -> DistinctGroups:
    """Find the groups that are distinct in a panel's numeric variables."""
    if not (n_numeric := emission.n_numeric):
        return _unknown(0)
    if panel not in _ANSWERS:
        values, steps = panel.rows(slice(None))[:, :n_numeric], np.arange(panel.n_steps)
        rows = HistoryRows(values, panel.firm_of_step, panel.period_of_step, panel.controls, steps)
        with single_threaded_blas():
            rows = without_own_past(rows).keep(np.isfinite(values).sum(axis=1) > 0)
            rows = prepare(rows, emission.scaling == "counts", time_effects)
            _ANSWERS[panel] = _choose_from_ladder(rows)
    return _ANSWERS[panel]


def _unknown(n_rows: int) -> DistinctGroups:
    nobody, table = np.empty(0, dtype=np.intp), pd.DataFrame(columns=_COLUMNS)
    return DistinctGroups(np.nan, np.nan, 1, table, n_rows, 1.0, nobody, nobody)


def _choose_from_ladder(rows: HistoryRows) -> DistinctGroups:
    """Fit ever more groups to prepared rows, and test the best fit whose groups are all apart."""
    n_rows, p = rows.values.shape
    most = min(_MOST_GROUPS, n_rows // _ROWS_PER_GROUP)
    if most < 2 or not p:
        return _unknown(n_rows)

    data = Histories(rows)
    (one, _), *ladder = fit_ladder(data, rows.change_root, most)
    lines, worths = [], {}
    for k, (fit, pairs) in enumerate(ladder, 2):
        ratio, apart = likelihood_ratio(data, one, fit), sum(bool(pair.sign) for pair in pairs)
        pvalue = np.nan
        if apart == len(pairs):
            pvalue = _pvalue(data, fit, pairs, ratio)
            # Slices of a flat crowd fit well, and must not crowd out fewer groups that are real.
            if pvalue < _ALPHA or not pairs[0].still:
                worths[k] = ratio - 2 * price(p) * _charge(k, pairs)
        lines.append((ratio, pairs[0].distance, apart, len(pairs), pvalue))
    table = pd.DataFrame(lines, pd.RangeIndex(2, len(ladder) + 2, name="k_groups"), _COLUMNS)
    found = _unknown(n_rows)._replace(table=table, design_effect=_design_effect(data))
    if table.pvalue.isna().all():
        return found._replace(statistic=0.0, pvalue=1.0)
    k = max(worths, key=worths.__getitem__) if worths else int(table.pvalue.idxmin())
    found = found._replace(statistic=float(table.statistic[k]), pvalue=float(table.pvalue[k]))
    if found.pvalue >= _ALPHA:
        return found
    groups = ladder[k - 2][0].membership.argmax(axis=1)[data.counted]
    return found._replace(n_distinct=k, steps=data.origin[data.counted], groups=groups)


def _pvalue(data: Histories, fit: Fit, pairs: list[Pair], ratio: float) -> float:
    """Return the p-value of groups that are all apart, whose likelihood `ratio` is given."""
    k, p = fit.parameters.means.shape
    if pairs[0].still:
        # Two groups are the first guess; more have several numbers to be lucky with.
        return min(flat_pvalue(data, fit) * (1 if k == 2 else _LATER_GUESSES), 1.0)
    return float(chdtrc((k - 1) * degrees_of_freedom(p), ratio))


def _charge(k: int, pairs: list[Pair]) -> float:
    """Return how many groups' prices a fit pays, beyond those of two groups."""
    if all(pair.far for pair in pairs):
        return _FAR_PRICE * (k - 2)
    # Any of several groups may split by chance, so a close pair among them pays twice.
    return k - 2 + (pairs[0].distance < CLOSE and k > 2)


def _design_effect(data: Histories) -> float:
    """Return the variance of a firm's summed rows over what it would be for independent rows."""
    values = data.values * data.seen * data.counted[:, None]
    of_sums = np.square(values.sum(axis=0)).sum(axis=1)
    ratios = of_sums / np.square(values).sum(axis=(0, 2)).clip(1e-9)
    return max(float(ratios.mean()), 1.0)
