"""A group model's fit as columns of a paper's table, as a rule one for each group."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd

from sgdyn._base.checks import require_choice
from sgdyn._base.summary import Summary
from sgdyn._base.tables import CrossTable, Table
from sgdyn._base.tables.columns import Column, FitColumns
from sgdyn._base.types import Floats
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.report.group_summary import where_profiles_are
from sgdyn.hmm.report.group_tables import group_label

_CONTENTS = {
    "profiles": "Group means",
    "transition": "Probabilities of moving from the row's group to the column's",
    "sizes": "Group sizes",
    "control_effects": "Slopes of the controls",
    "switching_effects": "Each group's own slopes, by regressor and then variable",
    "initial_odds_ratios": (
        "Odds ratios of starting in each group against the first, for a rise of one standard "
        "deviation, or from 0 to 1 in a dummy"
    ),
    "odds_ratios": (
        "Odds ratios of moving to the column's group against staying, for a rise of one standard "
        "deviation, or from 0 to 1 in a dummy"
    ),
}
# The tables that can show standard errors, and their quantities
_QUANTITIES = {"profiles": "means"} | {
    name: name for name in ("transition", "control_effects", "switching_effects", "time_effects")
}
# For each kind of errors that a summary names, what is said of intervals and of standard errors
_ERRORS = {
    kind: (f"Intervals {rest}.", f"Standard errors {rest}.")
    for kind, rest in {
        "clustered": "allow for dependence within firms",
        "observed inf.": "come from the observed information",
        "bootstrap of firms": "come from a bootstrap of firms",
        "param. bootstrap": "come from a parametric bootstrap",
    }.items()
} | {
    "widened": (
        "Posterior intervals are widened for dependence within firms.",
        "Standard errors are the posterior's standard deviations, widened for dependence within "
        "firms.",
    ),
    "the posterior's": (
        "Intervals are the posterior's.",
        "Standard errors are the posterior's standard deviations.",
    ),
}


def group_columns(
    spec: GroupSpec,
    summary: Summary,
    parameters: Callable[[], pd.DataFrame],
    converged: bool,
    which: str | None,
    options: dict[str, Any],
    errors: Callable[[str], Floats],
) -> FitColumns:
    """Gather one of the summary's tables, or for "coefficients" the `parameters`.

    `errors` gives the standard errors of a quantity, by the name that `interval` has for it.
    """
    which = "profiles" if which is None else which
    names = [name for name in summary.table_names if name not in ("facts", "verdict")]
    require_choice("content", which, [*names, "coefficients"])
    if options:
        raise TypeError(f"{next(iter(options))!r} is no option of a table of {which!r}.")
    if which == "coefficients":
        columns, content = [Column("Groups", _readable(parameters()))], "Parameters"
    else:
        table = summary.named(which)[0]
        content = _content(spec, table)
        is_odds = which.endswith("odds_ratios")
        columns = _by_destination(table, spec.groups) if is_odds else _columns(table)
    if which in ("profiles", "transition"):
        shares = summary.table("sizes").loc["share of rows", "estimate"]
        # A column beyond the groups', such as that of exits, has no share.
        for column, share in zip(columns, shares, strict=False):
            column.facts["Share of observations"] = share

    remarks = where_profiles_are(spec) if which == "profiles" else []
    if which == "coefficients":
        remarks.append("Parentheses name the group, or a move's two groups, and any variable.")
        remarks += ["A move's slope is in log odds a unit."] * ("odds_ratios" in names)
    known = summary.table("facts")["value"]
    kind = known.get("Errors", known.get("Intervals"))
    on_intervals, on_errors = _ERRORS.get(kind, ("", ""))
    facts = {"Firms": known["Firms"], "Observations": known["Rows"]}
    facts |= {label: known[label] for label in ["Log-likelihood"] if label in known}
    fit = FitColumns(
        columns,
        content,
        on_errors if which == "coefficients" else on_intervals,
        facts=facts,
        remarks=remarks + ["The fit did not converge."] * (not converged),
        beneath="std_err" if which == "coefficients" else "interval",
        is_regression=which == "control_effects",
        error_type=kind,
    )
    if which not in _QUANTITIES:
        return fit

    def with_errors() -> FitColumns:
        frame = table.frame.assign(std_err=errors(_QUANTITIES[which]))
        frame["std_err"] = frame.std_err.where(frame.lower.notna())
        parts = zip(columns, _columns(replace(table, frame=frame)), strict=True)
        return replace(
            fit, columns=[replace(old, terms=new.terms) for old, new in parts], errors=on_errors
        )

    return replace(fit, with_errors=with_errors)


def _content(spec: GroupSpec, table: Table) -> str:
    """Say what the numbers of one of the summary's tables are."""
    content = _CONTENTS.get(table.name, table.title.partition(", with")[0])
    if table.name == "transition":
        content += ", at the covariates' means" * bool(spec.rule.n_slopes)
        content += ", among firms that remain" * bool(spec.rule.exit)
    if table.name == "profiles" and spec.sample.levels:
        content += ", or the probabilities of a variable's categories"
    return content


def _readable(parameters: pd.DataFrame) -> pd.DataFrame:
    """Spell "mean[0, x]" as "mean (0, x)", and drop the tests of what cannot be below 0."""
    kinds = parameters.index.str.partition("[").get_level_values(0)
    has_test = ~kinds.isin(["cov", "var", "scale", "tail_df", "initial", "transition", "exit"])
    readable = parameters.assign(pvalue=parameters.pvalue.where(has_test))
    return readable.set_axis(parameters.index.str.replace(r"\[(.*)\]$", r" (\1)", regex=True))


def _columns(table: Table) -> list[Column]:
    if not isinstance(table, CrossTable):
        return [Column("", table.frame.set_axis(table.labels or table.frame.index.to_flat_index()))]
    rows = table.frame.index.droplevel(table.across).unique()
    columns = []
    for key, part in table.frame.groupby(level=table.across, sort=False):
        terms = part.droplevel(table.across).reindex(rows)
        terms.index = table.labels if table.name == "transition" else rows.to_flat_index()
        columns.append(Column(str(table.headers.get(key, key)), terms))
    return columns


def _by_destination(table: Table, groups: pd.Index) -> list[Column]:
    """Give each group that a firm can move to or start in a column of odds ratios."""
    frame = table.frame.rename(columns={"odds_ratio": "estimate"})
    across = frame.index.nlevels - 2  # the covariate is last, and any origin first
    rows = frame.index.droplevel(across).unique()
    labels = [(f"From {group_label(row[0])}", row[1]) for row in rows] if across else rows
    destinations = frame.index.unique(across)
    return [
        Column(
            group_label(key),
            frame.xs(key, level=across)
            .reindex(rows)
            .set_axis(pd.Index(labels, tupleize_cols=False)),
        )
        for key in dict.fromkeys([*groups, *destinations])
        if key in destinations
    ]
