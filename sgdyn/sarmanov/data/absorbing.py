"""Fitting the absorbed effects when a model is built, and naming the regressors that they hide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sgdyn._base.checks import show
from sgdyn._base.types import Floats
from sgdyn._base.wording import list_names
from sgdyn.counts.absorbed.deconvolution import LevelTotals
from sgdyn.counts.absorbed.errors import level_variances
from sgdyn.counts.absorbed.levels import Levels, is_constant_within
from sgdyn.counts.absorbed.means import Unidentified
from sgdyn.counts.absorbed.panel import PanelFit, PanelRows
from sgdyn.counts.absorbed.residuals import Residuals
from sgdyn.counts.fit.estimate import REFIT_ITERATIONS
from sgdyn.sarmanov.data.absorbed import CountEffects
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec


def fit_panel(spec: CountSpec, rows: Rows, automatic: Sequence[int] = ()) -> PanelFit:
    """Fit each count's slopes, effects and dispersion."""
    assert rows.levels is not None
    levels = Levels(np.ascontiguousarray(rows.levels.T))
    # A formula puts the intercept first.
    designs = [design[:, 1:].T for design in rows.designs]
    offsets: list[Floats | None] = []
    for offset, exposure in zip(rows.offsets, rows.exposures, strict=True):
        if exposure is not None:
            offset = np.log(exposure) + (0 if offset is None else offset)
        offsets.append(None if offset is None else levels.sort(offset))
    panel = PanelRows(
        levels,
        levels.sort(rows.counts.T),
        [designs[roles["mean"]] for roles in spec.layout.design_of],
        offsets,
        levels.sort(rows.weights),
        1.0 if rows.sampling is None else levels.sort(rows.sampling),
        spec.n_jobs,
    )
    try:
        fit = PanelFit.of(panel, spec.equations, REFIT_ITERATIONS, automatic)
    except Unidentified as failure:
        raise ValueError(_explain(spec, panel, failure)) from None
    for name, residuals in zip(spec.count_names, fit.residuals, strict=True):
        if residuals.n_observations <= residuals.n_parameters:
            raise ValueError(
                f"The absorbed effects and the regressors fit {show(name)} exactly, so nothing is "
                "left to estimate an error from. A factor needs levels with several rows."
            )
    return fit


def with_effects(spec: CountSpec, fit: PanelFit) -> CountSpec:
    """Return the specification with the families that were chosen, and the fitted effects."""
    assert spec.layout.absorbed
    islands = [
        (overlap.factors[0], overlap.factors[1], overlap.sets[0], overlap.sets[1])
        for overlap in fit.rows.levels.all_overlaps
        if len(overlap.factors) == 2 and np.ptp(overlap.sets[0])
    ]
    counts = fit.rows.each_count(lambda position: _count_effects(fit, position))
    absorbed = replace(
        spec.layout.absorbed, counts=counts, main=fit.rows.levels.main, islands=islands
    )
    if spec.pairs:
        absorbed = replace(
            absorbed,
            correlations=np.nan_to_num(fit.correlations.values),
            shrunk=list(map(_shrunk_effects, fit.residuals)),
        )
    families = [spread.equation.family.name for spread in fit.spreads]
    return replace(
        spec,
        layout=replace(spec.layout, absorbed=absorbed),
        options=replace(spec.options, family=families),
        family_choices=fit.choices,
    )


def _count_effects(fit: PanelFit, position: int) -> CountEffects:
    residuals, levels = fit.residuals[position], fit.rows.levels
    frequencies = np.rint(fit.rows.weights / fit.rows.unit)
    is_empty = [totals == 0 for totals in residuals.level_totals]
    in_empty = np.zeros(len(frequencies), bool)
    for flags, codes in zip(is_empty, levels.codes, strict=True):
        if flags.any():
            in_empty |= flags[codes]
    n_empty_rows = int(frequencies @ in_empty)
    variances, common = level_variances(residuals, fit.spreads[position])
    means = residuals.means
    effects, origins = _centred(residuals, means.main_effects, means.other_effects)
    return CountEffects(
        effects,
        variances,
        _centred(residuals, means.main_responses, means.other_responses)[0],
        common,
        np.array(LevelTotals.of(residuals, fit.spreads[position], float(origins[levels.main]))),
        residuals.n_effects(list(range(len(is_empty)))),
        sum(map(int, map(np.count_nonzero, is_empty))),
        n_empty_rows,
        int(frequencies.sum()) - residuals.n_observations - n_empty_rows,
    )


def _shrunk_effects(residuals: Residuals) -> Floats:
    """Return the main effects of the shrunk means, from the origin of the fitted ones."""
    levels, means = residuals.levels, residuals.means
    _, origins = _centred(residuals, means.main_effects, means.other_effects)
    with np.errstate(divide="ignore"):
        logs = np.log(levels.main_sums(means.weights, residuals.cells.means))
    return logs - means.log_divisors - origins[levels.main]


def intercept_terms(residuals: Residuals) -> tuple[float, Floats]:
    """Return the intercept that centres a count's effects, and how far it falls with each slope."""
    means = residuals.means
    _, origins = _centred(residuals, means.main_effects, means.other_effects)
    _, responses = _centred(residuals, means.main_responses, means.other_responses)
    return float(origins.sum()), responses.sum(axis=0)


def _centred(residuals: Residuals, main: Floats, others: Floats) -> tuple[list[Floats], Floats]:
    """Return each factor's values less their average over the events, and those averages."""
    by_factor = residuals.levels.by_factor(main, others)
    averages = [
        totals @ np.nan_to_num(values, neginf=0) / totals.sum()
        for values, totals in zip(by_factor, residuals.level_totals, strict=True)
    ]
    centred = [values - average for values, average in zip(by_factor, averages, strict=True)]
    return centred, np.array(averages)


def _explain(spec: CountSpec, panel: PanelRows, failure: Unidentified) -> str:
    """Say in one line why the first of some regressors has no estimate."""
    assert spec.layout.absorbed
    position, column = failure.position, failure.columns[0]
    name, values = (
        show(spec.layout.regressors(position)[1 + column]),
        panel.levels.sort(panel.designs[position][column]),
    )
    rest = [show(spec.layout.regressors(position)[1 + place]) for place in failure.columns[1:]]
    advice = f"Leave it out{f', and also {list_names(rest, 2)}' * bool(rest)}."
    factors = list(zip(spec.layout.absorbed.names, panel.levels.codes, strict=True))
    for factor, codes in factors:
        if is_constant_within(values, codes):
            return (
                f"{name} is constant within each {show(factor)}, whose effects absorb it. {advice}"
            )
    for factor, codes in factors:
        live = (np.bincount(codes, panel.counts[position]) > 0)[codes]
        if is_constant_within(values[live], codes[live]):
            count = show(spec.count_names[position])
            return f"{name} varies only in each {show(factor)} whose {count} is always 0. {advice}"
    return f"{name} is collinear with the absorbed effects and any regressors before it. {advice}"
