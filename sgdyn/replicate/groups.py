"""The strategic-group studies: Grunfeld's firms, and simulated banks with groups and without."""

import numpy as np
import pandas as pd
from statsmodels.datasets import grunfeld

from sgdyn._base.summary import Summary
from sgdyn._base.tables import Table
from sgdyn._base.tables.side_by_side import table
from sgdyn.datasets import simulated_banks
from sgdyn.hmm.gibbs_results import GibbsResults
from sgdyn.hmm.model import StrategicGroupHMM
from sgdyn.hmm.report.group_tables import group_label
from sgdyn.hmm.selection import select_groups
from sgdyn.replicate.clustering import cluster_each_period, count_switches, match
from sgdyn.replicate.report import Report

_BANKS = (
    "current_ratio + debt_equity + borrowing_assets + loans_securities + loans_deposits"
    " + np.log(assets)"
)
_SIMULATED = "SIMULATED banks"


def grunfeld_study(report: Report, seed: int) -> None:
    """Group eleven manufacturers by size, investment and valuation."""
    report.begin(
        "Strategic groups on a real panel: Grunfeld's firms",
        "Eleven US manufacturers, 1935-54 (Grunfeld 1958, as shipped with statsmodels), described "
        "by the logarithms of market value, investment and capital. "
        "The model is that of Ebbes, Grewal and DeSarbo (2010), whose own data are proprietary.",
    )
    frame = grunfeld.load_pandas().data.set_index(["firm", "year"])[["value", "invest", "capital"]]
    model = StrategicGroupHMM(np.log(frame).add_prefix("log "), 3)
    report.working("searching for the maximum likelihood")
    report.table("grunfeld_ml", model.fit(rng=seed).summary("Grunfeld's firms"), show=False)
    report.working("running four Gibbs chains")
    result = model.fit_gibbs(rng=seed)
    report.table("grunfeld_gibbs", result.summary("Grunfeld's firms"))
    report.table("grunfeld_members", _members(result))
    report.working("drawing")
    for name in ("profiles", "membership"):
        report.plot(f"grunfeld_{name}", getattr(result, f"plot_{name}")())


def _members(result: GibbsResults) -> Summary:
    years = result.smoothed_probabilities.groupby(level="firm").sum()
    years = years.loc[years.idxmax(axis=1).sort_values(kind="stable").index]
    years = years.rename(columns=group_label)
    note = f"Changes of likeliest group from one year to the next: {len(result.switches())}."
    return Summary([Table(years, "Expected years in each group", format=".1f")], [note])


def bank_study(report: Report, seed: int) -> None:
    """Recover the three groups of a simulated panel, and compare with yearly clustering."""
    report.begin(
        "Strategic groups on a SIMULATED panel of 63 banks",
        "These data are simulated, with the three groups that Ebbes, Grewal and DeSarbo describe. "
        "The numbers below show that the method recovers a known truth. They say nothing about "
        "real banks, and do not replicate the published tables.",
    )
    banks = simulated_banks()
    model = StrategicGroupHMM.from_formula(_BANKS, banks, 3, entity="bank", time="year")
    report.working("comparing 1 to 4 groups")
    choice = select_groups(model, range(1, 5), rng=seed)
    report.table("simulated_banks_choice", choice.summary(f"{_SIMULATED}: how many groups?"))
    report.plot("simulated_banks_choice", choice.plot())

    report.working("running four Gibbs chains")
    result = model.fit_gibbs(rng=seed)
    leveraged, lending = result.means.debt_equity.idxmax(), result.means.loans_deposits.idxmax()
    names = {leveraged: "leveraged", lending: "lending"}
    result = result.rename_groups([names.get(group, "balanced") for group in range(3)])
    report.table("simulated_banks_gibbs", result.summary(_SIMULATED))
    for which in ("profiles", "transition"):
        for_paper = table(result, which, caption=f"{_SIMULATED}: {which}")
        report.table(f"simulated_banks_{which}", for_paper.summary(), show=False)
    report.table("simulated_banks_test", result.test_groups().summary())
    report.table("simulated_banks_asymmetry", _asymmetry(result))
    report.table(
        "simulated_banks_roa", result.test_outcome(banks.roa.rename("simulated ROA")).summary()
    )
    report.table("simulated_banks_baseline", _baseline(result, banks, seed))

    report.working("drawing")
    for name in ("profiles", "transitions", "membership", "shares"):
        figure = getattr(result, f"plot_{name}")()
        figure.suptitle(_SIMULATED, fontsize=10)
        report.plot(f"simulated_banks_{name}", figure)


def population_study(report: Report, seed: int) -> None:
    """Show that the criteria find groups in one persistent population, and the test does not."""
    report.begin(
        "No strategic groups: a SIMULATED panel of one population",
        "These 63 banks are simulated with no groups at all, but each keeps most of its own "
        "ratios from year to year. Information criteria take that for groups. The recommendation "
        "and the test should not.",
    )
    banks = simulated_banks(groups=False)
    model = StrategicGroupHMM.from_formula(_BANKS, banks, 3, entity="bank", time="year")
    report.working("comparing 1 to 4 groups")
    choice = select_groups(model, range(1, 5), folds=0, rng=seed)
    report.table("one_population_choice", choice.summary(f"{_SIMULATED}: how many groups?"))
    report.table("one_population_test", choice.test.summary())
    report.plot("one_population_choice", choice.plot())


def _asymmetry(result: GibbsResults) -> Summary:
    moves = result.test_asymmetry()
    title = f"{_SIMULATED}: is a move likelier than its reverse?"
    headers = {"difference": "diff.", "probability": "P(diff.>0)"}
    labels = [" to ".join(pair) for pair in moves.index]
    return Summary(
        [
            Table(
                moves,
                title,
                alpha=0.05,
                headers=headers,
                format=".3f",
                labels=labels,
                corner="move",
            )
        ]
    )


def _baseline(result: GibbsResults, banks: pd.DataFrame, seed: int) -> Summary:
    shape = banks.bank.nunique(), -1
    truth = banks.true_group.cat.codes.to_numpy().reshape(shape)
    methods = {
        "the truth": truth,
        "hidden Markov model": result.membership.cat.codes.to_numpy().reshape(shape),
        "k-means, year by year": cluster_each_period(
            result.model.endog.reshape(*truth.shape, -1), 3, seed
        ),
    }
    rows = [
        (*count_switches(groups, truth), np.mean(match(groups, truth, 3) == truth))
        for groups in methods.values()
    ]
    frame = pd.DataFrame(
        rows, list(methods), ["switches reported", "of them spurious", "rows right"]
    )
    title = f"{_SIMULATED}: against clustering each year alone"
    return Summary([Table(frame, title, formats={"rows right": ".1%"})])
