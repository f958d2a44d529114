"""The tables and notes of a group model's summary."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.summary import PrintedFrame, Summary
from sgdyn._base.tables import CrossTable, Facts, Sentences, Table, number
from sgdyn._base.tables.formats import Format
from sgdyn._base.tables.terms import MOST_DUMMIES, TermFilter, fold_lines
from sgdyn._base.types import Floats
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.components.student import LEAST_DF, MOST_DF
from sgdyn.hmm.mle import artefacts
from sgdyn.hmm.report.chain_summary import describe_chain
from sgdyn.hmm.report.group_findings import GroupFindings
from sgdyn.hmm.report.group_tables import by_group, group_label, odds_table

# Residual autocorrelation worth a note: this large, and this many standard errors from 0
NOTABLE_AUTOCORRELATION, _NOTABLE_Z = 0.2, 4
_NO_SLOPE = 1e-6  # standard errors; a move that is never seen has a slope of 0 but for rounding
_LIMITS = ["estimate", "lower", "upper"]


def summarize(spec: GroupSpec, fit: GroupFindings, title: str, alpha: float) -> Summary:
    """Build the summary of either kind of fit."""
    sample, level = spec.sample, f"{100 * (1 - alpha):g}% intervals"
    notes = [*fit.notes]
    first, last = sample.period_labels(np.array([0, sample.n_periods - 1]))
    facts = {
        "Groups": spec.k_groups,
        "Dynamics": spec.rule.description,
        **spec.emission.facts(),
        "Firms": sample.n_firms,
        "Rows": sample.n_rows,
        "Periods": f"{first} to {last}",
        "Step": sample.grid.spacing,
    }
    groups = [group_label(group) for group in spec.groups]
    tables: list[Table] = [Facts(facts | fit.facts, title)]
    if fit.verdict:
        tables.append(Sentences([fit.verdict]))

    tables.append(profiles := _profiles(spec, fit, level))
    if spec.emission.labels(list(sample.variables)):
        tables.append(_count_parameters(spec, fit, level))
    if sample.switching:
        tables.append(_own_slopes(spec, fit, level))
    if sample.controls:
        tables.append(_shift(fit, "control_effects", f"Controls: slopes, with {level}"))
        if tables[-1].folded:
            notes.append("table('control_effects') holds the slopes of every control.")
    unprinted = {}
    if spec.time_effects:
        time_effects = partial(_shift, fit, "time_effects", f"Time effects, with {level}")
        if sample.n_periods <= MOST_DUMMIES:
            tables.append(time_effects())
        else:
            unprinted["time_effects"] = time_effects
            notes.append(
                f"table('time_effects') holds the effects of {sample.n_periods:,} periods."
            )

    has_errors = bool(profiles.frame.lower.notna().any())
    tables.append(_sizes(spec, fit, has_errors, level))
    if spec.k_groups > 1 and not spec.rule.frozen:
        tables.append(_transitions(spec, fit, level))
        if spec.dynamics == "markov" and has_errors:
            index, lower, upper = fit.interval("mobility").iloc[0]
            notes.append(f"Shorrocks' mobility index is {index:.3f} [{lower:.3f}, {upper:.3f}].")
    if spec.rule.n_slopes or (spec.rule.exit and spec.rule.exit.slopes.size):
        tables.append(_odds_ratios(fit, alpha))
        notes += _covariate_notes(fit) if spec.k_groups > 1 else []
    chain = describe_chain(spec, fit, alpha)
    tables += chain.tables
    notes += chain.notes
    notes += _option_notes(spec, fit, groups) + _data_notes(spec, fit, groups)
    return Summary(tables, notes, unprinted)


def _stacked(spec: GroupSpec, rows: dict[str, Floats]) -> pd.DataFrame:
    """Join quantities, each with an estimate for each group or a row of estimate and limits."""
    frames = {
        label: pd.DataFrame(numbers, spec.groups.rename("group")).reindex(columns=range(3))
        for label, numbers in rows.items()
    }
    return pd.concat(frames, names=["quantity"]).set_axis(_LIMITS, axis=1)


def _precision(rows: Floats, least: float = 0.01) -> Format:
    """Return a format with two digits of the narrowest of some (estimate, lower, upper).

    It has two digits of `least` times the largest number, too.
    """
    largest = abs(rows[np.isfinite(rows)]).max(initial=0) or 1.0
    if largest >= 1e7 or largest < 1e-4:
        return ".3e"
    margins = (rows[:, 2] - rows[:, 1]) / 2
    margin = margins[margins > 0].min(initial=largest * least)
    return f".{int(max(1 - np.floor(np.log10(max(margin, largest * 1e-9))), 0))}f"


def _precisions(frame: pd.DataFrame, least: float = 0.01) -> dict[Any, Format]:
    by_variable = frame[_LIMITS].groupby(level="variable", sort=False)
    return {name: _precision(part.to_numpy(), least) for name, part in by_variable}


def _profiles(spec: GroupSpec, fit: GroupFindings, level: str) -> CrossTable:
    deviations = spec.emission.marginals(spec.parameters.natural(fit.values))[1]
    frame = fit.interval("means").assign(std_dev=deviations.ravel())
    spread = spec.emission.spread_name.replace("standard deviations", "std. dev.").rstrip("s")
    is_level = ~frame.index.get_level_values("variable").isin(spec.sample.numeric)
    frame.loc[is_level, "std_dev"] = np.nan
    what = ["means"] * bool(len(spec.sample.numeric)) + ["probabilities"] * bool(is_level.any())
    title = f"Profiles: {' and '.join(what)}, with {level}"
    formats = _precisions(frame[~is_level])
    style: dict[str, Any] = {"headers": {"std_dev": spread}, "formats": formats, "format": ".3f"}
    return by_group(spec, frame, title, "profiles", **style)


def _own_slopes(spec: GroupSpec, fit: GroupFindings, level: str) -> CrossTable:
    frame = fit.interval("switching_effects")
    rows = frame.groupby(level=[1, 2], sort=False)
    style: dict[str, Any] = {
        "formats": {row: _precision(part.to_numpy(), 0.1) for row, part in rows},
        "labels": [f"{variable} on {regressor}" for (regressor, variable), _ in rows],
    }
    title = f"Each group's own slopes, with {level}"
    return by_group(spec, frame, title, "switching_effects", **style)


def _sizes(spec: GroupSpec, fit: GroupFindings, has_errors: bool, level: str) -> CrossTable:
    rows = {"rows": fit.sizes, "share of rows": fit.sizes / fit.sizes.sum()}
    if spec.k_groups > 1:
        rows["share of firms' first rows"] = fit.interval("initial").to_numpy()
    counted = fit.turnover
    has_exits = bool(counted and counted.exits.any())
    if counted and (has_exits or counted.entries.any()):
        rows |= {"firms entering": counted.entries, "firms leaving": counted.exits}
    if spec.k_groups > 1 and spec.dynamics == "markov" and has_errors:
        rows["long-run share"] = fit.interval("stationary").to_numpy()
        label = "expected stay (periods)" + " without exit" * has_exits
        if not spec.rule.exit:  # With it the stay counts exit, and is the next row.
            rows[label] = fit.interval("expected_durations").to_numpy()
    if has_exits and has_errors:
        stays = fit.stays()[["stay_with_exit", "lower", "upper"]].to_numpy()
        rows["expected stay (periods) with exit"] = stays
    formats = {label: ".3f" if "share" in label else ",.1f" for label in rows}
    return by_group(spec, _stacked(spec, rows), f"Sizes, with {level}", "sizes", formats=formats)


def _covariate_notes(fit: GroupFindings) -> list[str]:
    notes = [
        "Stays, long-run shares and mobility follow from each group's chances of moving, averaged "
        "over its firms."
        if fit.averages_moves
        else "Stays, long-run shares and mobility are those of a firm at the covariates' means."
    ]
    if len(fit.grouping_covariates):
        notes.append(
            "* Also a grouping variable, or made from one. Its odds ratio measures nearness to the "
            "boundary between two groups, and is no cause of moves."
        )
    return notes


def _transitions(spec: GroupSpec, fit: GroupFindings, level: str) -> CrossTable:
    frame = fit.interval("transition")
    # A forbidden move is no estimate, and so has no interval.
    frame.loc[np.resize(~spec.rule.moves, len(frame)), ["lower", "upper"]] = np.nan
    labels = [
        f"{row[0]}: {group_label(row[1])}" if frame.index.nlevels > 2 else group_label(row)
        for row in frame.index.droplevel("to").unique()
    ]
    where = " at the covariates' means" if spec.rule.n_slopes else ""
    title = f"Transition probabilities{where}, with {level}"
    style: dict[str, Any] = {"labels": labels, "corner": "from \\ to", "format": ".3f"}
    return by_group(spec, frame, title, "transition", "to", **style)


def printed_asymmetry(moves: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """Make the result of `test_asymmetry` print as a table."""
    headers = {"difference": "diff.", "probability": "P(diff.>0)"}
    title = "Is a move likelier than its reverse?"
    return PrintedFrame.of(Table(moves, title, "tests", alpha=alpha, headers=headers, format=".3f"))


def printed_checks(checks: pd.DataFrame) -> pd.DataFrame:
    """Make the result of `residual_checks` print as a table."""
    headers = {name: name.replace("_", " ").replace("correlation", "corr.") for name in checks}
    title = "Checks of the residuals"
    return PrintedFrame.of(Table(checks, title, "tests", headers=headers, format=".3f"))


def _odds_ratios(fit: GroupFindings, alpha: float) -> Table:
    ratios = fit.odds_ratios()
    ratios["slope"] = ratios.slope.mask(abs(ratios.slope) < _NO_SLOPE * ratios.std_err, 0)
    labels = [
        f"{source} to {target}: {name}{'*' * (name in fit.grouping_covariates)}"
        for source, target, name in ratios.index
    ]
    style = {"alpha": alpha, "labels": labels, "corner": "move: covariate"}
    return odds_table(ratios, "Moves against staying", "odds_ratios", **style)


def _shift(fit: GroupFindings, name: str, title: str) -> CrossTable:
    """Lay out the time effects or the controls' slopes, with a column for each variable."""
    frame = fit.interval(name)
    folded = fold_lines(TermFilter().folded(frame.index.unique(0).map(str)))
    formats = _precisions(frame, 1)
    return CrossTable(
        frame, title, name, across="variable", corner="", formats=formats, folded=folded
    )


def _count_parameters(spec: GroupSpec, fit: GroupFindings, level: str) -> CrossTable:
    emission, names = spec.emission, spec.sample.variables
    limits = fit.conf_int().T.iloc[:, : emission.size]
    by_value = emission.by_group(np.vstack([fit.values[: emission.size], limits])).T
    rows = {
        f"{role}: {counts}": numbers
        for (role, counts), numbers in zip(emission.labels(list(names)), by_value, strict=True)
    }
    formats: dict[str, Format] = dict.fromkeys(rows, partial(number, digits=3))
    covariances = emission.covariances(fit.values)
    for j, k in emission.pairs:
        sizes = np.sqrt(covariances[:, j, j] * covariances[:, k, k]) + 1e-300
        rows[f"correlation: {names[j]}, {names[k]}"] = covariances[:, j, k] / sizes
    title, frame = f"Count parameters, with {level}", _stacked(spec, rows)
    return by_group(spec, frame, title, "count_parameters", formats=formats, format=".3f")


def where_profiles_are(spec: GroupSpec) -> list[str]:
    """Say at which values of any regressors the groups have their means."""
    where = ["in the average period"] * spec.time_effects
    where += ["at the controls' means"] * bool(spec.sample.controls)
    where += ["at the switching regressors' means"] * bool(spec.sample.switching)
    return [f"The profiles are those {' and '.join(where)}."] if where else []


def _option_notes(spec: GroupSpec, fit: GroupFindings, groups: list[str]) -> list[str]:
    emission, notes = spec.emission, []
    if np.isfinite(emission.df(fit.values)):
        limits = fit.interval("tail_df").iloc[0]
        # The cap stands for infinity, where the t is the normal.
        df, lower, upper = (f"{each:,.2f}" for each in limits.mask(limits > MOST_DF / 2, np.inf))
        notes.append(f"The t distribution has {df} [{lower}, {upper}] degrees of freedom.")
        if np.isclose(limits.estimate, [LEAST_DF, MOST_DF]).any():
            is_normal = bool(limits.estimate > MOST_DF / 2)
            notes[-1] += f" That is their limit{': the normal family would do' * is_normal}."
    notes += where_profiles_are(spec)
    return notes + emission.notes(fit.values, groups, list(spec.sample.variables))


def _data_notes(spec: GroupSpec, fit: GroupFindings, groups: list[str]) -> list[str]:
    sample, notes = spec.sample, []
    needed = "an entity, a time" + ", a control" * bool(sample.controls or sample.switching)
    needed += " or its lag," * bool(spec.lags and (sample.controls or sample.switching))
    counts = {
        f"Rows left out for lack of {needed} or any variable": sample.n_dropped_rows,
        "Unobserved periods inside firms' histories": sample.n_gaps,
        "Missing cells in rows that were used": sample.n_missing_cells,
        "Moves whose covariates are an earlier period's, or the means": sample.n_carried,
    }
    notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
    if fit.turnover and (n_partial := fit.turnover.n_partial):
        (last,) = sample.period_labels(np.array([sample.n_periods - 1 - n_partial]))
        notes.append(
            f"Most firms have no row after {last}. They count as not yet reported, and not as "
            "having left: `forecast` continues each from its own last row."
        )
    if (outlying := sample.outlying_variable) is not None:
        notes.append(
            f"One row holds {sample.leverage[outlying]:.0%} of the variance of "
            f"{sample.variables[outlying]}, and may have taken a group. Check that cell, take "
            "logarithms, or use family='t'."
        )
    remedy = spec.emission.outlier_note
    notes += artefacts.describe_artefacts(fit.artefacts, groups, sample.variables, remedy)
    for group, size in zip(groups, fit.sizes, strict=True):
        if size < 0.5:
            notes.append(f"Empty, and so only the prior: {group}. Try fewer groups.")
        elif size < 2 * max(spec.emission.least_rows, 2):
            notes.append(f"Too few rows to be trusted: {group}, with {size:.1f}.")
    if fit.autocorrelation is None:
        return notes
    correlations, pairs = np.nan_to_num(fit.autocorrelation)
    j = correlations.argmax()
    if correlations[j] > max(NOTABLE_AUTOCORRELATION, _NOTABLE_Z / np.sqrt(pairs[j] + 1)):
        notes.append(
            f"Residuals are autocorrelated within firms, up to {correlations[j]:.2f} for "
            f"{sample.variables[j]}. These intervals take rows as independent given their groups, "
            "and are too narrow. Those of a fit with cov_type='cluster' allow for it."
        )
    return notes
