"""What exit, a mask of moves and the first group's options add to a summary."""

import numpy as np
import pandas as pd

from sgdyn._base.summary import Section
from sgdyn._base.tables import Table
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.report.group_findings import GroupFindings
from sgdyn.hmm.report.group_tables import by_group, group_label, odds_table


def describe_chain(spec: GroupSpec, fit: GroupFindings, alpha: float) -> Section:
    """Return the section, which is empty for a model with none of these options."""
    rule, notes = spec.rule, []
    tables: list[Table] = []
    has_errors = bool(rule.logits) and fit.interval("means").lower.notna().any()
    rows: dict[str, pd.DataFrame] = {}
    if rule.ends.entrant_share is not None and has_errors:
        rows |= {f"share of {who}": fit.interval(who) for who in ("founders", "entrants")}
    if rule.exit:
        rows["chance of exit a period"] = fit.interval("exit")
        if has_errors:
            rows["expected life (periods)"] = fit.interval("expected_lifetimes")
    if rows:
        frame = pd.concat(rows, names=["quantity"])
        formats = {label: ",.1f" if "life" in label else ".3f" for label in rows}
        title = f"Entry and exit, with {100 * (1 - alpha):g}% intervals"
        tables.append(by_group(spec, frame, title, "entry_and_exit", formats=formats))
    if rule.first:
        tables.append(_first_odds(fit.initial_odds_ratios(), group_label(spec.groups[0]), alpha))
        if spec.sample.starters:
            notes.append("The shares of first rows are those of a firm at the covariates' means.")
    if rule.exit and spec.k_groups > 1 and not rule.frozen:
        notes.append(
            "Transition probabilities are those of the firms that remain. In the long-run shares, "
            "a new firm replaces each one that leaves."
        )
    if rule.exit and rule.exit.slopes.size:
        notes.append(
            "The chance of exit is at the covariates' means, and its odds are against remaining."
        )
    if rule.masked:
        notes.append(
            f"allowed_moves rules out {np.count_nonzero(~rule.moves)} of the moves, which are "
            "exactly 0 and no parameters."
        )
        if not rule.keeps_mask(np.lexsort(spec.emission.means(fit.values).T[::-1])):
            notes[-1] += (
                f" THE GROUPS DO NOT ASCEND IN {spec.sample.variables[0]}, so check that these "
                "are the moves that you meant."
            )
    return Section(tables=tables, notes=notes)


def _first_odds(ratios: pd.DataFrame, baseline: str, alpha: float) -> Table:
    labels = [f"{group}: {name}" for group, name in ratios.index]
    style = {"alpha": alpha, "labels": labels, "corner": "group: covariate"}
    return odds_table(ratios, f"First group against {baseline}", "initial_odds_ratios", **style)
