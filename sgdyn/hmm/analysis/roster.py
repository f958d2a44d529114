"""Who is in each group: every firm's usual group, and how typical of it the firm is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_integer, show
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.data.panel import Panel


@dataclass(frozen=True)
class Members:
    """A fit's rows with their groups. Arrays have one entry an observed row, firm by firm."""

    spec: GroupSpec
    data: GroupData
    values: Floats
    smoothed: Floats  # (step, group), gaps included

    @cached_property
    def steps(self) -> Integers:
        """Each row's step."""
        return self.data.panel.observed_steps

    @cached_property
    def firm(self) -> Integers:
        """Each row's firm."""
        return self.data.likelihood.panel.firm_of_step[self.steps]

    @cached_property
    def period(self) -> Integers:
        """Each row's period."""
        return self.data.likelihood.panel.period_of_step[self.steps]

    @cached_property
    def chances(self) -> Floats:
        """Each row's probability of each group."""
        return self.smoothed[self.steps]

    @cached_property
    def group(self) -> Integers:
        """Each row's likeliest group."""
        return self.chances.argmax(axis=1)

    @cached_property
    def rows(self) -> Floats:
        """The variables in standard units, less what periods and regressors add to them."""
        emission, panel = self.spec.emission, self.data.likelihood.panel
        expected = emission.expected(self.values, self.chances, panel.controls[self.steps])
        by_own_slopes = expected - self.chances @ emission.means(self.values)
        shifts = emission.shifts(self.values, panel, self.steps)
        return panel.rows(self.steps) - shifts - by_own_slopes

    def by_row(self, column: pd.Series) -> pd.Series:
        """Pick the observed rows from a column that has one entry for each row of the input."""
        return column.iloc[self.data.panel.observed_rows].reset_index(drop=True)

    def standing(self, time: Any) -> Flags:
        """Flag the rows that stand for the firms: one period's, or those in their usual group."""
        if time is not None:
            return self.period == self._find_period(time)
        counts = np.zeros((self.spec.sample.n_firms, self.spec.k_groups))
        # The probabilities settle a tie, and are too small to outweigh one row.
        votes = np.eye(self.spec.k_groups)[self.group] + self.chances / (len(self.firm) + 1)
        np.add.at(counts, self.firm, votes)
        return self.group == counts.argmax(axis=1)[self.firm]

    def _find_period(self, time: Any) -> int:
        periods = np.unique(self.period)
        labels = self.spec.sample.period_labels(periods)
        if pd.api.types.is_scalar(time):
            # A period may be named as the tables print it, or as the data spell it.
            spelt = self.by_row(self.data.panel.time).astype(str) == str(time)
            if len(found := np.r_[periods[labels.astype(str) == str(time)], self.period[spelt]]):
                return int(found[0])
            if time in labels and len(found := np.atleast_1d(periods[labels.get_loc(time)])) == 1:
                return int(found[0])
        raise ValueError(
            f"time={show(time)} is not one period of the panel, which runs from {labels[0]} to "
            f"{labels[-1]}."
        )

    def typicality(self, standing: Flags) -> pd.DataFrame:
        """Describe the firms by their `standing` rows: by group, the most typical first."""
        means, spreads = self.spec.emission.marginals(self.values)
        firm, group = self.firm[standing], self.group[standing]
        scores = (self.rows[standing] - means[group]) / np.maximum(spreads[group], 1e-12)
        by_firm = pd.DataFrame(
            {
                "group": group,
                "probability": self.chances[standing].max(axis=1),
                "distance": pd.DataFrame(scores**2).mean(axis=1),
            }
        ).groupby(firm)
        table = by_firm.mean().assign(group=by_firm.group.first(), periods=by_firm.size())
        table["distance"] **= 0.5
        # A firm that only passes through a group's centre is no typical member.
        usual = self.group == table.group.reindex(self.firm).to_numpy()
        table["share"] = pd.Series(usual).groupby(self.firm).mean()
        brief = table.periods < table.periods.groupby(table.group).transform("median") / 2
        return table.iloc[np.lexsort([table.distance, brief, table.group])]


def firm_names(panel: Panel, names: pd.Series | None, preferred: Flags | None = None) -> pd.Series:
    """Return each firm's latest name, in its `preferred` observed rows if they have one.

    A firm without a name keeps its identifier.
    """
    found = pd.Series(panel.entities, dtype=object)
    if names is not None:
        firm = np.searchsorted(np.cumsum(panel.lengths), panel.observed_steps, "right")
        known = pd.Series(names.to_numpy(object)[panel.observed_rows], firm, dtype=object)
        found.update(known.groupby(level=0).last())
        if preferred is not None:
            found.update(known[preferred].groupby(level=0).last())
    return found


def roster(members: Members, time: Any, top: int | None, names: pd.Series | None) -> pd.DataFrame:
    """List the firms by group; the results' method of the same name describes the table."""
    spec, firm, standing = members.spec, members.firm, members.standing(time)
    table = members.typicality(standing)
    if top is not None:
        table = table.groupby("group").head(require_integer("top", top, 1))
    firms, spans = table.index.to_numpy(), pd.Series(members.period).groupby(firm)
    moved = (np.diff(members.group) != 0) & (np.diff(firm) == 0)
    columns = {
        "first": spec.sample.period_labels(spans.min().to_numpy()[firms]),
        "last": spec.sample.period_labels(spans.max().to_numpy()[firms]),
        "share": table.share.to_numpy(),
        "moves": np.bincount(firm[1:][moved], minlength=spec.sample.n_firms)[firms],
        "probability": table.probability.to_numpy(),
        "distance": table.distance.to_numpy(),
    }
    if names is not None:
        known = firm_names(members.data.panel, names, standing if time is not None else None)
        columns = {"name": known.to_numpy()[firms]} | columns
    keys = [spec.groups[table.group], members.data.panel.entities[firms]]
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays(keys))
