"""The tariff study: how many plans two cellular duopolists offer."""

from sgdyn._base.summary import Summary, Table, number
from sgdyn.datasets import tariffs
from sgdyn.replicate.report import Report
from sgdyn.sarmanov.model import SarmanovCount
from sgdyn.sarmanov.results import SarmanovResults

_FORMULAS = ["incumbent ~ year92", "entrant ~ year92"]


def study(report: Report, seed: int) -> None:
    """Fit independent and Sarmanov double Poisson models to the 592 markets."""
    report.begin(
        "Tariff plans of US cellular duopolists",
        "The numbers of tariff plans that the incumbent and the entrant offered in 592 markets, "
        "1984-88 and 1992, from the cross-tables in Miravete (2009). The study's other covariates "
        "are not public, so its coefficients cannot be reproduced number for number.",
    )
    markets = tariffs()
    report.working("fitting the count models")
    fits = {
        label: SarmanovCount.from_formula(_FORMULAS, markets, kernel=kernel).fit()
        for label, kernel in [("independent", "independent"), ("Sarmanov", "laplace")]
    }
    report.table("tariffs_comparison", _side_by_side(fits))
    report.table("tariffs_sarmanov", fits["Sarmanov"].summary())


def _side_by_side(fits: dict[str, SarmanovResults]) -> Summary:
    def cell(fit: SarmanovResults, name: str) -> str:
        return f"{number(fit.params[name])} ({number(fit.bse[name])})" if name in fit.params else ""

    names = dict.fromkeys(name for fit in fits.values() for name in fit.params.index)
    rows = [[name, *(cell(fit, name) for fit in fits.values())] for name in names]
    rows.append(["correlation", *(number(fit.correlation.iloc[0, 1]) for fit in fits.values())])
    rows.append(["log-likelihood", *(f"{fit.llf:.3f}" for fit in fits.values())])
    table = Table(rows, ["", *fits], "Double Poisson regressions, with (standard errors)")
    return Summary([table], ["A theta above 1 means that a count is underdispersed."])
