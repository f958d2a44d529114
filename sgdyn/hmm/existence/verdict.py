"""The test of distinct groups against one population, and its verdict in words."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Sentences, Table
from sgdyn._base.types import Integers
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.data.tiles import TiledPanel
from sgdyn.hmm.existence.distinct import DistinctGroups, find_distinct

# A fit has found the distinct groups if it places this share of the rows as they do.
_SAME_GROUPS = 0.75


@dataclass(frozen=True, repr=False)
class GroupTest(PrintsSummary):
    """The test of distinct groups against one population of persistent firms.

    Attributes
    ----------
    statistic, pvalue : float
        The likelihood ratio of the best groups that are all apart, and their p-value. If firms are
        not seen to move, that is the chance of groups as clear in one flat population. The two are
        0 and 1 if no groups are apart, and NaN if the panel has too few rows to tell.
    n_distinct : int
        The number of distinct groups, at the 5% level. It is 1 if there are none.
    k_groups : int
        The number of groups in the fit.
    agreement : float
        The share of rows that the fit places as the distinct groups do. It is NaN if there are
        none, or if the fit has more groups or splits none of them from another.
    table : DataFrame
        For each number of groups tried: the likelihood ratio ``statistic`` against one, the
        ``distance`` between the closest two, how many of the ``pairs`` are ``apart``, and the
        ``pvalue`` if all are.
    nobs : int
        The rows used, which are a sample of a large panel's.
    design_effect : float
        How many rows of a firm are worth one independent row.
    untested : str
        What else the fit's groups may differ in: "categories", "slopes", both or nothing. The test
        is of their positions on the numeric variables.
    """

    statistic: float
    pvalue: float
    n_distinct: int
    k_groups: int
    agreement: float
    table: pd.DataFrame
    nobs: int
    design_effect: float
    untested: str = ""

    @property
    def distinct(self) -> bool:
        """Whether the fit's groups are all distinct."""
        return bool(self.agreement >= _SAME_GROUPS)

    @property
    def evidence(self) -> str:
        """The p-value, as it is printed."""
        if np.isnan(self.pvalue):
            return "too few rows to test" if self.nobs else "no numeric variable to test"
        return "p < 0.001" if self.pvalue < 0.001 else f"p = {self.pvalue:.3f}"

    @property
    def verdict(self) -> str:
        """One line that says whether the fit's groups are distinct."""
        k, n = self.k_groups, self.n_distinct
        if np.isnan(self.pvalue):
            claim = "Whether groups are distinct is unknown"
        elif self.untested and not (self.distinct and k <= n):
            # Groups may well differ in what the test does not see.
            found = f"{n if n > 1 else 'no'} distinct groups"
            claim = f"The numeric means show {found}; {self.untested} are not tested"
        elif k == 1:
            claim = f"The panel has {n if n > 1 else 'no'} distinct groups"
        elif n == 1:
            claim = "These groups are not distinct: they divide one population"
        elif k > n:
            claim = f"These groups are not all distinct: the panel has {n}, not {k}"
        elif not self.distinct:
            claim = f"These groups are not distinct, but {n} other groups are"
        elif k < n:
            claim = f"These groups are distinct, but the panel has {n}, not {k}"
        else:
            claim = f"These {k} groups are distinct"
        return f"{claim} ({self.evidence})."

    def summary(self) -> Summary:
        """Return the verdict and the table behind it."""
        lead = Sentences([self.verdict], "Distinct groups, or one population?")
        if self.table.empty:
            return Summary([lead])
        headers = {"statistic": "LR against one", "distance": "closest pair (std. dev.)"}
        table = Table(
            self.table.rename_axis("groups"),
            name="candidates",
            headers=headers,
            formats={"statistic": ".1f", "distance": ".1f"},
            labels=[f"{k}{'*' * (k == self.n_distinct)}" for k in self.table.index],
        )
        note = (
            f"{'* The distinct groups. ' * (self.n_distinct > 1)}From {self.nobs:,} rows. One "
            "population may be persistent, skewed, heavy-tailed or flat, and may share shocks. "
            "Groups get a p-value only if all pairs are apart: few rows lie between them, firms "
            "jump between them, or they explain all of the firms' persistence."
        )
        return Summary([lead, table], [note])


def judge_fit(spec: GroupSpec, panel: TiledPanel, fitted: Integers) -> GroupTest:
    """Compare a fit, whose groups are `fitted` at each step, with the panel's distinct groups."""
    emission, found = spec.emission, find_distinct(panel, spec.emission, spec.time_effects)
    parts = {
        "categories": emission.n_numeric < emission.n_variables,
        "slopes": emission.n_switching,
    }
    return GroupTest(
        statistic=found.statistic,
        pvalue=found.pvalue,
        n_distinct=found.n_distinct,
        k_groups=spec.k_groups,
        agreement=_agreement(found, fitted, spec.k_groups),
        table=found.table.copy(),
        nobs=found.nobs,
        design_effect=found.design_effect,
        untested=" and ".join(name for name, present in parts.items() if present),
    )


def _agreement(found: DistinctGroups, fitted: Integers, k_groups: int) -> float:
    """Give each distinct group to the fitted one with most of its rows, and count those rows."""
    shared = np.zeros((found.n_distinct, k_groups))
    np.add.at(shared, (found.groups, fitted[found.steps]), 1)
    if not 1 < k_groups == len(set(shared.argmax(axis=1))):
        return np.nan
    return float(shared.max(axis=1).sum() / shared.sum())
