"""Absorbed effects for averages of probabilities and variances, and for correlations.

Fitted effects are the true ones plus noise, so they are too spread out. That does not bias an
average of means, which are linear in them, but with three rows a level it can take a third off an
effect on P(y > 0). So in other averages each row takes a value from its level's posterior. Together
those are spread as the true effects are, and correlate across the counts as those do.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.absorbed.deconvolution import LevelTotals, Posteriors
from sgdyn.counts.absorbed.joint_effects import joint_chances
from sgdyn.sarmanov.data.absorbed import Absorbed
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec

LINEAR_IN_EFFECTS = ("mean", "linear", "mean-main")
# Multiples of these square roots fill the unit interval evenly, and independently of each other.
_STEPS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29])


def with_effects_for(
    spec: CountSpec, params: Floats, rows: Rows, which: str, averaged: bool, given: Any = None
) -> Rows:
    """Return the rows with the absorbed effects at which a kind of prediction is taken."""
    if which == "correlation":
        return _with_shrunk_effects(spec, rows)
    is_linear = which in LINEAR_IN_EFFECTS and not given
    return with_drawn_effects(spec, params, rows) if averaged and not is_linear else rows


def with_drawn_effects(spec: CountSpec, params: Floats, rows: Rows) -> Rows:
    """Return the rows with quantiles of their main effects' posteriors in place of the estimates.

    The quantiles are spread evenly over rows with similar means, so no seed is involved.
    """
    absorbed = spec.layout.absorbed
    if not (absorbed and len(rows)) or rows.levels is None or rows.effects is None:
        return rows
    levels = rows.levels[:, absorbed.main]
    posteriors = [Posteriors(LevelTotals(*count.main_totals)) for count in absorbed.counts]
    chances: Floats = np.empty((len(posteriors), len(rows)))
    for position, of_count in enumerate(chances):
        mean = spec.predictors(position)[0]
        keys = rows.design(mean.design) @ params[mean.params], rows.effects[:, position]
        of_count[np.lexsort(keys)] = (0.5 + np.arange(len(rows)) * _STEPS[position]) % 1
    if len(posteriors) > 1:
        chances = joint_chances(posteriors, absorbed.correlation_matrix, levels, chances)
    drawn = [each.quantiles(levels, at) for each, at in zip(posteriors, chances, strict=True)]
    return _with_main_effects(absorbed, rows, drawn)


def _with_shrunk_effects(spec: CountSpec, rows: Rows) -> Rows:
    """Return the rows with the main effects at which the fit matched the counts' correlations.

    A correlation at these averages to the summary's. At the fitted effects it would be 0 in every
    level that happened to have no events.
    """
    absorbed = spec.layout.absorbed
    if not (absorbed and absorbed.shrunk) or rows.levels is None or rows.effects is None:
        return rows
    levels = rows.levels[:, absorbed.main]
    return _with_main_effects(absorbed, rows, [values[levels] for values in absorbed.shrunk])


def _with_main_effects(absorbed: Absorbed, rows: Rows, main_effects: list[Floats]) -> Rows:
    assert rows.levels is not None
    effects = np.array(main_effects)
    for total, count in zip(effects, absorbed.counts, strict=True):
        for factor in set(range(len(count.values))) - {absorbed.main}:
            total += count.values[factor][rows.levels[:, factor]]
    return replace(rows, effects=effects.T)
