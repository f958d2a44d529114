"""How often the default search reaches the best known maximum of real panels."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from statsmodels.datasets import grunfeld
from worlds import print_table

from sgdyn import StrategicGroupHMM
from sgdyn.hmm.mle.ml_record import CollapseError

GROUPS = range(3, 7)
FCA = "equity_assets + loans_assets + realestate_share + agribusiness_share"
# Converged fits of one maximum agree to far less than this.
SAME_HEIGHT = 0.01


class Panel(NamedTuple):
    file: str
    formula: str
    rows: str = "year > 0"
    family: str = "normal"
    # The highest log-likelihood that any earlier search has found, for each of GROUPS
    known: tuple[float, ...] = (-np.inf,) * len(GROUPS)
    time_effects: bool = False


PANELS = {
    "FCA5": Panel(
        "fca_associations",
        f"{FCA} + nonaccrual_loans",
        known=(16390.9473, 16972.5854, 17382.6559, 17782.0308),
    ),
    "FCA_SIZE": Panel(
        "fca_associations",
        f"{FCA} + np.log(assets)",
        known=(9082.7687, 9676.4163, 10209.5684, 10646.5918),
    ),
    "BANK5": Panel(
        "banks00_07",
        "ER + LA + np.log(Y2 / Y1) + np.log(TA) + I(TC / TA)",
        known=(21734.0123, 22948.4495, 23596.6507, 24172.1786),
    ),
    # Of the rest, the search was tuned only to the schooling and to Grunfeld.
    "Lenders' earnings": Panel(
        "fca_associations", "equity_assets + roa + expense_assets + np.log(assets)"
    ),
    "Countries' trade": Panel(
        "pwt1001", "np.log(rgdpe / pop) + csh_x + csh_m + np.log(pop)", "year % 4 == 3"
    ),
    "Countries' factors": Panel(
        "pwt1001", "np.log(rgdpe / emp) + hc + labsh + ctfp", "year >= 2010"
    ),
    "Households": Panel(
        "german_health_1984_88", "np.log(hhninc + 0.1) + np.sqrt(docvis) + age", "id > 4500"
    ),
    "Households' schooling": Panel(
        "german_health_1984_88",
        "hhninc + np.log1p(docvis) + educ",
        "id % 8 == 0",
        known=(-10333.5416, -9910.7502, -9083.7935, -8847.22),
    ),
    "Grunfeld, time effects": Panel(
        "grunfeld",
        "invest + value + capital",
        known=(-np.inf, -3684.2165, -3592.28, -np.inf),
        time_effects=True,
    ),
    "Visits (Poisson)": Panel(
        "german_health_1984_88", "docvis + hospvis", "id % 4 == 0", "poisson"
    ),
    "Earthquakes (Poisson)": Panel(
        "earthquakes", "quakes", family="poisson", known=(-np.inf, -326.2850, -np.inf, -321.78)
    ),
}


def read(file):
    if file == "grunfeld":
        return grunfeld.load_pandas().data.rename(columns={"firm": "id"})
    return pd.read_csv(Path(os.environ["SGDYN_DATA"]) / f"{file}.csv")


def build(panel, k_groups):
    data = read(panel.file).query(panel.rows)
    data["firm"] = data.get("id", data.get("isocode", 0))
    options = {"family": panel.family, "time_effects": panel.time_effects}
    if panel.family != "normal":
        options["kernel"] = "independent"
    return StrategicGroupHMM.from_formula(
        panel.formula, data, k_groups, entity="firm", time="year", **options
    )


def height(model, seed):
    try:
        return model.fit(rng=seed, n_jobs=1).llf
    except CollapseError:
        return -np.inf


def cell(model, known, replications):
    """Count the seeds that reach the best of all their fits and of `known`."""
    heights = np.array([height(model, 100 + seed) for seed in range(replications)])
    if heights.max() == -np.inf:
        return "collapses"
    gaps = max(known, heights.max()) - heights
    hits = int(np.count_nonzero(gaps < SAME_HEIGHT))
    return str(hits) + f", {gaps.max():.1f} short" * (hits < replications)


def row(name, replications):
    panel = PANELS[name]
    models = [build(panel, k) for k in GROUPS]
    cells = [
        cell(model, known, replications) for model, known in zip(models, panel.known, strict=True)
    ]
    return name, f"{models[0].nobs:,}", replications, *cells


def main(replications=20):
    if "SGDYN_DATA" not in os.environ:
        print("Set SGDYN_DATA to the folder of reference data sets.")
        return
    header = ["Panel", "Rows", "Seeds", *(f"{k} groups" for k in GROUPS)]
    print_table(header, (row(name, replications) for name in PANELS))
