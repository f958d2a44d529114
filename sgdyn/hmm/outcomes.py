"""Whether outcomes that the model did not use differ between groups."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import fdtrc, stdtr, stdtrit
from statsmodels.stats.multitest import multipletests

from sgdyn._base.checks import require_integer, show
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Table, hypothesis_table, pvalue
from sgdyn._base.types import Flags, Floats
from sgdyn._base.wording import counted, list_names
from sgdyn.hmm.analysis import variance_split
from sgdyn.hmm.analysis.membership_regression import (
    MembershipRegression,
    OutcomeRows,
    Projection,
    is_absorbed,
    is_constant_within,
)
from sgdyn.hmm.analysis.outcome_inputs import Columns, pair_rows
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.mle.clusters import find_clusters

# A group needs this many rows' worth of outcomes outside any one firm.
_LEAST_ROWS = 0.25
# If the grouping variables leave membership less variance than this, they decide it outright.
_LEAST_NET_VARIANCE = 1e-6
# A variable's curves are logarithms from this far beyond its extremes, in their distances from its
# mean. Nearer ones missed U-shaped outcomes in simulations. Curves need this many rows a variable.
_MARGIN, _ROWS_FOR_CURVES = 0.25, 30
_MOST_NAMED = 6  # controls in a note, which must stay a few lines
_NET_MEANING = (
    "Net differences hold the grouping variables fixed. An outcome that merely follows those has "
    "raw differences even without any groups."
)


@dataclass(frozen=True, repr=False)
class OutcomeTest(PrintsSummary):
    """Groups' mean outcomes, and the test that they are equal.

    Attributes
    ----------
    means, differences : DataFrame
        By group and by pair of groups: ``estimate``, ``std_err``, ``lower`` and ``upper``, and
        for a difference its ``pvalue``, not adjusted for the number of pairs. Means are those at
        the average of the sample's controls and effects.
    statistic, pvalue : float
        The F test that all means are equal.
    df : tuple of (int, float)
        Its degrees of freedom.
    nobs, n_firms : int
        The rows and the firms that have an outcome; blocks of periods, if firms are under five.
    net_differences, net_statistic, net_pvalue, net_df, net_nobs
        The same, net of a smooth effect of each grouping variable, in the rows that have them all.
        They are NaN if those rows are too few, or if the variables decide the group outright.
    controls, absorbed_controls, effects : tuple
        The names of the controls, of those that the effects left nothing of, and of the effects.
    lead : int
    """

    name: str
    means: pd.DataFrame
    differences: pd.DataFrame
    statistic: float
    pvalue: float
    df: tuple[int, float]
    nobs: int
    n_firms: int
    alpha: float
    net_differences: pd.DataFrame
    net_statistic: float
    net_pvalue: float
    net_df: tuple[int, float]
    net_nobs: int
    clusters: str = "firms"
    controls: tuple[Hashable, ...] = ()
    absorbed_controls: tuple[Hashable, ...] = ()
    effects: tuple[Hashable, ...] = ()
    lead: int = 0

    def summary(self) -> Summary:
        """Return the tables "means", "differences" and "tests"."""
        kinds = {"raw": self.differences, "net": self.net_differences}
        tests = {
            "raw": (self.statistic, *self.df, self.pvalue, self.nobs),
            "net": (self.net_statistic, *self.net_df, self.net_pvalue, self.net_nobs),
        }
        notes = [f"Errors are clustered by {self.n_firms:,} {self.clusters}", _NET_MEANING]
        notes[0] += ", and allow for uncertain membership."
        if np.isnan(self.net_pvalue):
            del kinds["net"], tests["net"]
            notes[1] = (
                "There are no net differences. Too few rows have all the grouping variables, or "
                "those decide the group outright."
            )
        pairs = pd.concat(kinds, names=["kind"]).reorder_levels([1, 2, 0])
        pairs = pairs.iloc[np.arange(len(pairs)).reshape(len(kinds), -1).T.ravel()]
        labels = [f"{one} - {other}, {kind}" for one, other, kind in pairs.index]
        columns = ["statistic", "df_num", "df_denom", "pvalue", "rows"]
        adjusted = "Adjusted mean" if self.controls or self.effects else "Mean"
        tables = [
            Table(self.means, f"{adjusted} of {self.name} by group", "means", alpha=self.alpha),
            Table(pairs, "Differences", "differences", alpha=self.alpha, labels=labels, corner=""),
            hypothesis_table(
                pd.DataFrame(tests.values(), list(tests), columns), "Equal means", "F"
            ),
        ]
        return Summary(tables, [*_describe_design(self), *notes])


def _describe_design(test: OutcomeTest) -> Iterator[str]:
    def spell(names: tuple[Hashable, ...]) -> str:
        return list_names(map(str, names), _MOST_NAMED)

    lead = f"The outcome is that of {counted(test.lead, 'period')} later."
    parts = {
        lead: test.lead,
        f"Fixed effects: {spell(test.effects)}.": test.effects,
        f"Controls: {spell(test.controls)}.": test.controls,
        f"Constant or absorbed: {spell(test.absorbed_controls)}.": test.absorbed_controls,
    }
    if any(parts.values()):
        yield " ".join(text for text, used in parts.items() if used)


class OutcomeTests(PrintsSummary, Mapping[Hashable, OutcomeTest]):
    """Several outcomes' tests, as a dictionary of `OutcomeTest` by name."""

    def __init__(self, tests: Mapping[Hashable, OutcomeTest]) -> None:
        self._tests = dict(tests)

    def __getitem__(self, name: Hashable) -> OutcomeTest:
        return self._tests[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._tests)

    def __len__(self) -> int:
        return len(self._tests)

    def _stacked(self, name: str) -> pd.DataFrame:
        return pd.concat(
            {key: getattr(test, name) for key, test in self.items()}, names=["outcome"]
        )

    @property
    def means(self) -> pd.DataFrame:
        """All the outcomes' means, by outcome and group."""
        return self._stacked("means")

    @property
    def differences(self) -> pd.DataFrame:
        """All the outcomes' raw differences, by outcome and pair of groups."""
        return self._stacked("differences")

    @property
    def tests(self) -> pd.DataFrame:
        """Each outcome's F ``statistic``, ``pvalue``, ``net_pvalue`` and ``rows``.

        ``holm_pvalue`` is `pvalue` adjusted for the number of outcomes, by Holm's method.
        """
        rows = [(test.statistic, test.pvalue, test.net_pvalue, test.nobs) for test in self.values()]
        columns = ["statistic", "pvalue", "net_pvalue", "rows"]
        table = pd.DataFrame(rows, pd.Index(list(self), name="outcome"), columns)
        table.insert(2, "holm_pvalue", multipletests(table.pvalue, method="holm")[1])
        return table

    def summary(self) -> Summary:
        """Return the tables "means" and "tests"."""
        first = next(iter(self.values()))
        adjusted = "Adjusted means" if first.controls or first.effects else "Means"
        means = Table(self.means, f"{adjusted} by group", "means", alpha=first.alpha)
        tests = hypothesis_table(self.tests, "Equal means", "F")
        tests = replace(
            tests,
            headers={**tests.headers, "holm_pvalue": "Holm's p", "net_pvalue": "net p"},
            formats=dict.fromkeys(["pvalue", "holm_pvalue", "net_pvalue"], pvalue),
        )
        note = (
            f"Errors are clustered by {first.clusters}, and allow for uncertain membership. Holm's "
            f"p allows for testing {len(self)} outcomes."
        )
        return Summary([means, tests], [*_describe_design(first), note, _NET_MEANING])


class GroupFit(NamedTuple):
    """A fit, as far as outcomes need it."""

    likelihood: PanelLikelihood
    values: Floats
    membership: Membership
    groups: pd.Index


class _Comparison(NamedTuple):
    means: pd.DataFrame
    differences: pd.DataFrame
    statistic: float
    pvalue: float
    df: tuple[int, float]


class _Estimates(NamedTuple):
    """What a comparison needs of a regression, so that the rest can be freed before the refits."""

    slopes: Floats
    covariance: Floats
    df: Floats  # of each row of `_contrasts`
    is_explained: bool
    n_clusters: int
    absorbed_controls: Flags
    projection: Projection

    @classmethod
    def of(cls, regression: MembershipRegression) -> Self:
        return cls(
            regression.slopes,
            regression.covariance(),
            regression.df(_contrasts(len(regression.slopes))),
            regression.is_explained,
            len(regression.starts),
            regression.absorbed_controls,
            regression.projection,
        )


def _contrasts(k: int) -> Floats:
    """Return the weights of each group's coefficient, and then those of each pair's difference."""
    one, other = np.triu_indices(k, 1)
    return np.vstack([np.eye(k), np.eye(k)[one] - np.eye(k)[other]])


def _compare(estimates: _Estimates, groups: pd.Index, alpha: float) -> _Comparison:
    """Return the groups' coefficients, their differences, and the test that all are equal."""
    k, covariance, estimate = len(groups), estimates.covariance, estimates.slopes
    contrasts = _contrasts(k)
    value = contrasts @ estimate
    error = np.sqrt(np.einsum("cj,jk,ck->c", contrasts, covariance, contrasts))
    margin = -stdtrit(estimates.df, alpha / 2) * error
    table = pd.DataFrame(
        {"estimate": value, "std_err": error, "lower": value - margin, "upper": value + margin}
    )
    one, other = np.triu_indices(k, 1)
    pairs = pd.MultiIndex.from_arrays([groups[one], groups[other]], names=["group", "minus"])
    means, differences, df = table[:k].set_axis(groups), table[k:].set_axis(pairs), estimates.df[k:]
    differences["pvalue"] = 2 * stdtr(df, -abs(differences.estimate / differences.std_err))
    basis = contrasts[k : 2 * k - 1]
    wald = basis @ estimate @ np.linalg.solve(basis @ covariance @ basis.T, basis @ estimate)
    statistic, degrees = float(wald) / (k - 1), (k - 1, float(df.min()))
    return _Comparison(means, differences, statistic, float(fdtrc(*degrees, statistic)), degrees)


def _compare_net(net: _Estimates | None, raw: _Comparison, alpha: float) -> _Comparison:
    if net is None:
        return _Comparison(raw.means, raw.differences * np.nan, np.nan, np.nan, (raw.df[0], np.nan))
    if net.is_explained:
        # The outcome is itself a grouping variable, and all that is left to test is rounding.
        return _Comparison(
            raw.means, (raw.differences * 0).abs().assign(pvalue=1.0), 0.0, 1.0, raw.df
        )
    return _compare(net, raw.means.index, alpha)


def _curves(variables: Floats) -> Iterator[Floats]:
    """Yield two columns for each variable, which bend at its low end and at its high end.

    Groups cut from a variable would otherwise stand in for any curvature in its effect. Ranks
    would also bend in the gaps between real groups, and so absorb their differences.
    """
    for column in variables.T:
        for gaps in (column - column.min(), column.max() - column):
            yield np.log1p(gaps / (_MARGIN * gaps.mean() + 1e-300))


def _with_variables(fit: GroupFit, rows: OutcomeRows) -> OutcomeRows | None:
    """Add the grouping variables and their curves to the controls, if enough rows have them all."""
    likelihood = fit.likelihood
    variables = likelihood.panel.rows(rows.steps)
    if likelihood.emission.shift:
        # Groups are cut from the shifted rows, and the outcome may follow either kind.
        variables = np.hstack([variables, likelihood.shifted_rows(fit.values, rows.steps)])
    if not (complete := ~np.isnan(variables.sum(axis=1))).all():
        rows, variables = rows.select(complete), variables[complete]
    n_rows, n_straight = len(variables), rows.controls.shape[1] + variables.shape[1]
    if n_rows < 2 * (n_straight + likelihood.k_groups):
        return None
    n_curved = variables.shape[1] * (n_rows >= _ROWS_FOR_CURVES * variables.shape[1])
    controls = np.empty((n_rows, n_straight + 2 * n_curved), order="F")
    np.concatenate([rows.controls, variables], axis=1, out=controls[:, :n_straight])
    for j, curve in enumerate(_curves(controls[:, n_straight - n_curved : n_straight])):
        controls[:, n_straight + j] = curve
    return rows._replace(controls=controls)


def _net_regression(
    fit: GroupFit, raw: MembershipRegression, probabilities: Floats
) -> MembershipRegression | None:
    """Hold the grouping variables fixed too, if that leaves the groups something to explain."""
    if (extended := _with_variables(fit, raw.rows)) is None:
        return None
    absorb = raw.absorb if extended.steps is raw.rows.steps else None
    regression = MembershipRegression(extended, probabilities, absorb, copy=False)
    if regression.outside_largest_cluster(regression.probabilities).min() < _LEAST_ROWS:
        return None
    enough = regression.least_variation >= _LEAST_NET_VARIANCE * len(extended.steps)
    return regression if enough else None


def _require_evidence(
    raw: MembershipRegression, name: Hashable, groups: pd.Index, clusters: str, within_firms: bool
) -> None:
    """Refuse a regression in which the groups' differences have no standard error."""
    if (weights := raw.outside_largest_cluster(raw.probabilities)).min() < _LEAST_ROWS:
        raise ValueError(
            f"Group {groups[weights.argmin()]} has values of {show(name)} from fewer than two "
            f"{clusters}, so its mean has no standard error."
        )
    if raw.is_explained:
        outcome = raw.rows.outcome[:, None]
        by = "effects" if is_absorbed(outcome, raw.absorb(outcome)) else "controls"
        raise ValueError(
            f"Column {show(name)} does not vary once the {by} are held fixed, so the groups cannot "
            "differ in it."
        )
    if (raw.held.size or raw.absorb.factors) and raw.least_variation < _LEAST_ROWS:
        group = groups[raw.outside_largest_cluster(raw.variation).argmin()]
        raise ValueError(
            f"With firm effects, differences rest on the firms that change group, and too few with "
            f"{show(name)} move between group {group} and the others. Leave the firm effects out."
            if within_firms
            else f"The controls and effects all but decide who is in group {group}, so its "
            "difference from the others cannot be measured."
        )


def _with_doubt(
    found: list[_Estimates], likelihood: PanelLikelihood, plausible: Floats, which: str
) -> list[_Estimates]:
    """Add the spread of the coefficients under `which` probabilities at the plausible values."""
    if not len(plausible):
        return found

    def refit(_: Floats, membership: Membership) -> list[Floats]:
        return [each.projection.slopes_under(getattr(membership, which)) for each in found]

    refits = np.array(list(likelihood.at_each(plausible, refit))).swapaxes(0, 1)
    return [
        each._replace(covariance=each.covariance + np.cov(slopes, rowvar=False))
        for each, slopes in zip(found, refits, strict=True)
    ]


def test_outcomes(
    fit: GroupFit,
    plausible: Floats,
    columns: Columns,
    outcome: Any,
    controls: Any,
    effects: Any,
    lead: int,
    alpha: float,
) -> OutcomeTest | OutcomeTests:
    """Regress outcomes on the membership probabilities, without and with the grouping variables.

    Errors add the spread that the rows of `plausible` values give the coefficients.
    """
    if len(fit.groups) < 2:
        raise ValueError("Comparing outcomes takes at least two groups.")
    panel, lead = columns.panel, require_integer("lead", lead, 0, fit.likelihood.panel.n_steps)
    outcomes, several = columns.outcomes(outcome)
    held, factors = columns.controls(controls), columns.effects(effects)
    _, cluster_of_step, in_blocks = find_clusters(fit.likelihood.panel)
    clusters = "blocks of periods" if in_blocks else "firms"
    firms = panel.entities.get_indexer(panel.entity)[panel.observed_rows]
    within_firms = any(
        is_constant_within(firms, codes[panel.observed_rows] + 1) for codes in factors.values()
    )
    # Smoothing would let the outcome's own period into the membership that is to precede it. But a
    # firm's effect draws on all of its periods, and then so must its probabilities.
    which = "filtered" if lead and not within_firms else "smoothed"

    def regress(name: Hashable, column: pd.Series) -> list[_Estimates]:
        probabilities = getattr(fit.membership, which)
        rows = pair_rows(panel, cluster_of_step, column, held.to_numpy(), [*factors.values()], lead)
        raw = MembershipRegression(rows, probabilities)
        _require_evidence(raw, name, fit.groups, clusters, within_firms)
        found, net = [_Estimates.of(raw)], _net_regression(fit, raw, probabilities)
        del raw, rows
        return [*found, _Estimates.of(net)] if net else found

    def test(name: Hashable, column: pd.Series) -> OutcomeTest:
        raw, *others = _with_doubt(regress(name, column), fit.likelihood, plausible, which)
        compared, net = _compare(raw, fit.groups, alpha), others[0] if others else None
        netted = _compare_net(net, compared, alpha)._asdict()
        return OutcomeTest(
            name=str(name),
            **compared._asdict(),
            **{f"net_{field}": value for field, value in netted.items() if field != "means"},
            nobs=len(raw.projection.steps),
            net_nobs=len(net.projection.steps) if net else 0,
            n_firms=raw.n_clusters,
            alpha=alpha,
            clusters=clusters,
            controls=tuple(held.columns),
            absorbed_controls=tuple(held.columns[raw.absorbed_controls]),
            effects=tuple(factors),
            lead=lead,
        )

    # One outcome at a time, since each holds its own copy of the controls
    with single_threaded_blas():
        tests = {name: test(name, column) for name, column in outcomes.items()}
    return OutcomeTests(tests) if several else next(iter(tests.values()))


def split_variances(fit: GroupFit, columns: Columns, outcome: Any) -> pd.DataFrame:
    """Return each outcome's shares of variance."""
    if len(fit.groups) < 2:
        raise ValueError("Splitting the variance takes at least two groups.")
    panel, (outcomes, several) = columns.panel, columns.outcomes(outcome)
    factors = list(columns.effects([panel.entity.name, panel.time.name]).values())
    clusters, no_controls = find_clusters(fit.likelihood.panel).of_step, panel.values[:, :0]
    with single_threaded_blas():
        shares = {
            name: variance_split.split_variance(
                pair_rows(panel, clusters, column, no_controls, factors, 0), *fit[:3]
            )
            for name, column in outcomes.items()
        }
    return pd.concat(shares, names=["outcome"]) if several else next(iter(shares.values()))
