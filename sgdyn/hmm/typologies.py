"""Two typologies side by side: how far they agree, and which of their groups correspond."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import align, require_choice, require_data, show
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Facts, Table
from sgdyn._base.types import Integers
from sgdyn.hmm.analysis.matching import find_rows
from sgdyn.hmm.analysis.overlap import adjusted_rand, cross_counts, partners
from sgdyn.hmm.data.panel import Panel

# Groups are matched by their rows if the fits share at least this part of each group's.
_LEAST_SHARED = 0.1
_MOST_LABELS = 1000  # More can only be a number or the firms' names, given by mistake.


class Typology(NamedTuple):
    """Each row's group, and the groups' means; `remove_data` leaves only those."""

    means: pd.DataFrame  # a row for each group, and no column if the groups are only labels
    panel: Panel | None = None
    codes: Integers = np.empty(0, dtype=np.intp)  # for each of the panel's rows; -1 for no group

    @property
    def groups(self) -> pd.Index:
        """The groups' labels."""
        return self.means.index

    @classmethod
    def from_labels(cls, labels: object, panel: Panel) -> Self:
        """Read a user's own labels for the rows of a panel."""
        codes, groups = pd.factorize(align(labels, panel.index, "labels"), sort=True)
        if len(groups) > _MOST_LABELS:
            raise ValueError(f"There are {len(groups):,} labels; the limit is {_MOST_LABELS:,}.")
        return cls(pd.DataFrame(index=groups), panel, codes)


@dataclass(frozen=True, repr=False)
class Agreement(PrintsSummary):
    """How far two typologies put the rows that they share in the same groups.

    Attributes
    ----------
    adjusted_rand : float
        1 for the same partition under any labels, and about 0 for unrelated ones. It is NaN if
        no rows are shared.
    share : float
        The rows that are in corresponding groups, once those are paired one to one.
    nobs : int
        The shared rows.
    crosstab : DataFrame
        Their number in each group of this fit (rows) and of the other typology (columns).
    """

    adjusted_rand: float
    share: float
    nobs: int
    crosstab: pd.DataFrame

    def summary(self) -> Summary:
        """Return the tables "facts" and "crosstab"."""
        facts = {
            "Adjusted Rand index": self.adjusted_rand,
            "Share in paired groups": self.share,
            "Shared rows": self.nobs,
        }
        title = "Rows by this fit's group (down) and the other's (across)"
        tables = (
            Facts(facts, "Agreement between typologies"),
            Table(self.crosstab, title, "crosstab"),
        )
        notes = ["The typologies have no firm in common in any period."] * (self.nobs == 0)
        return Summary(tables, notes)


def _shared_counts(ours: Typology, theirs: Typology) -> Integers:
    """Count the rows of the same firm and period by both groups; none if either has no data."""
    shape = len(ours.groups), len(theirs.groups)
    if not (ours.panel and theirs.panel):
        return np.zeros(shape, dtype=int)
    codes = theirs.codes
    if theirs.panel is not ours.panel:
        seen = theirs.panel.observed_rows
        rows = find_rows(ours.panel, theirs.panel.entity.iloc[seen], theirs.panel.time.iloc[seen])
        codes = np.append(codes[seen], -1)[rows]
    shared = ours.panel.observed_rows[codes[ours.panel.observed_rows] >= 0]
    return cross_counts(ours.codes[shared], codes[shared], shape)


def measure_agreement(ours: Typology, theirs: Typology) -> Agreement:
    """Compare two typologies on the rows that both have."""
    require_data(ours.panel and theirs.panel)
    counts = _shared_counts(ours, theirs)
    table = pd.DataFrame(counts, ours.groups, theirs.groups.rename("other"))
    if (n_rows := int(counts.sum())) < 2:
        return Agreement(np.nan, np.nan, n_rows, table)
    paired = partners(counts)
    matching = counts[paired >= 0, paired[paired >= 0]].sum()
    return Agreement(adjusted_rand(counts), float(matching / n_rows), n_rows, table)


def match_typologies(ours: Typology, theirs: Typology, by: str) -> tuple[Integers, list[Hashable]]:
    """Return our groups in the order of their partners, and their new labels in that order.

    A group without a partner comes last, under a label that the other typology does not use.
    """
    require_choice("by", by, ("auto", "rows", "means"))
    counts = _shared_counts(ours, theirs)
    variables = ours.means.columns.intersection(theirs.means.columns)
    if by == "auto":
        sizes = np.bincount(ours.codes[ours.codes >= 0], minlength=len(counts))
        ample = (counts.sum(axis=1) >= _LEAST_SHARED * sizes).all()
        by = "rows" if ample or variables.empty else "means"
    if by == "rows" and counts.any():
        paired = partners(counts)
    elif by == "means" and len(variables):
        paired = partners(-_distances(ours, theirs, variables))
    else:
        lacking = "variable" if by == "means" else "row" + " and no variable" * variables.empty
        raise ValueError(f"The typologies share no {lacking}, so their groups cannot be matched.")
    order = np.argsort(np.where(paired < 0, len(theirs.groups), paired), kind="stable")
    taken = set(map(str, theirs.groups))
    spare = (number for number in count(len(taken)) if str(number) not in taken)
    return order, [theirs.groups[k] if k >= 0 else next(spare) for k in paired[order]]


def _distances(ours: Typology, theirs: Typology, variables: pd.Index) -> np.ndarray:
    """Return the squared distances between the groups' means, in our rows' standard deviations."""
    assert ours.panel
    scale = np.nanstd(ours.panel.values[:, ours.panel.variables.get_indexer(variables)], axis=0)
    gaps = ours.means[variables].to_numpy()[:, None] - theirs.means[variables].to_numpy()
    return ((gaps / scale) ** 2).sum(axis=-1)


def new_names(groups: pd.Index, names: Any) -> list[Hashable]:
    """Return a name for each group, from a list of all or from new names by the present ones."""
    if isinstance(names, Mapping | pd.Series):
        if unknown := set(dict(names)) - set(groups):
            raise ValueError(f"There is no group {show(unknown.pop())} among {groups.tolist()}.")
        names = [names.get(group, group) for group in groups]
    if isinstance(names, str) or len(names) != len(groups):
        raise ValueError(f"Give {len(groups)} names, one for each group; got {names!r}.")
    return list(names)
