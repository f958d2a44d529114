"""The labels and the layouts that a group model's tables share."""

from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.tables import CrossTable, Table
from sgdyn.hmm.components.group_spec import GroupSpec


def group_label(group: object) -> str:
    """Spell a group's name or number."""
    return f"group {group}" if isinstance(group, int | np.integer) else str(group)


def by_group(
    spec: GroupSpec,
    frame: pd.DataFrame,
    title: str,
    name: str,
    across: str = "group",
    **options: Any,
) -> CrossTable:
    """Lay out estimates, and any limits, with a column for each group."""
    headers = {group: group_label(group) for group in spec.groups} | options.pop("headers", {})
    options.setdefault("corner", "")
    return CrossTable(frame, title, name, across=across, headers=headers, **options)


def odds_table(ratios: pd.DataFrame, subject: str, name: str, **options: Any) -> Table:
    """Lay out a logit's slopes and odds ratios, with the evidence that the fit has for them."""
    evidence = "probability" if "probability" in ratios else "pvalue"
    return Table(
        ratios[["slope", "odds_ratio", "lower", "upper", evidence]],
        f"{subject}: slopes a unit; odds ratios a std. dev., or a dummy",
        name,
        headers={"odds_ratio": "odds ratio", "probability": "P(>1)", "pvalue": "P>|z|"},
        **options,
    )
