"""How often the recommended number of groups is the true one, and the size of `test_groups`.

The recommendation rests on the rows alone, so one cheap fit of one group gives it.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr
from worlds import World, print_table

import sgdyn

AR = World(1, autocorrelation=0.9)
EFFECTS = World(1, autocorrelation=0.5, firm_share=0.6)
HOLES = {"gaps": 0.05, "missing": 0.1, "turnover": 0.3}
QUICK = {"cov_type": "nonrobust", "n_jobs": 1, "disp": False}
TANGLED = {"correlation": 0.6, "rotated": True}


def outliers(panel, rng):
    return panel + 30 * rng.normal(size=panel.shape) * (rng.random((*panel.shape[:2], 1)) < 0.03)


def mixed(panel, rng):
    return panel @ rng.normal(size=(panel.shape[2],) * 2)


def censored(panel, rng):
    return panel.clip(-0.7)


def effects(law, *parameters, noise, correlated=False):
    """Return what adds firm effects, drawn by a method of the generator, to a shrunken panel."""

    def spoil(panel, rng):
        drawn = getattr(rng, law)(*parameters, size=(len(panel), 1, panel.shape[2]))
        return noise * panel + (mixed(drawn, rng) if correlated else drawn)

    return spoil


def wandering(panel, rng):
    return ndtr(panel)


def one_factor(panel, rng):
    return 2 * panel[..., :1] + rng.normal(size=panel.shape)


def counts(panel, rng):
    return rng.poisson(np.exp(1.5 + 0.5 * panel))


def rare_counts(panel, rng):
    return rng.poisson(np.exp(panel - 0.5))


UNIFORM = effects("uniform", -2, 2, noise=0.3)
# Each is tried with no groups, and with two to four groups 4 apart: a world, and what spoils it.
SHAPES = {
    "autocorrelation 0.9": (AR, None),
    "firm effects": (EFFECTS, None),
    "40 firms, gaps and missing cells": (replace(EFFECTS, n_firms=40, **HOLES), None),
    "500 firms, gaps and missing cells": (replace(AR, n_firms=500, **HOLES), None),
    "20 firms": (replace(AR, n_firms=20), None),
    "skewed within groups": (replace(AR, skew=0.6), None),
    "skewed, 300 firms": (replace(EFFECTS, skew=0.6, n_firms=300, **HOLES), None),
    "log-normal": (replace(EFFECTS, log_normal=0.6), None),
    "heavy-tailed rows (t4)": (replace(AR, row_df=4), None),
    "firms' own scales (t4)": (replace(EFFECTS, firm_df=4, n_firms=100), None),
    "3% gross outliers": (EFFECTS, outliers),
    "shares between 0 and 1": (replace(AR, bounded=0.8), None),
    "common shocks and a trend": (replace(AR, shocks=1.5, trend=4, **HOLES), None),
    "1 variable": (replace(EFFECTS, n_variables=1), None),
    "10 correlated variables": (replace(EFFECTS, n_variables=10, **TANGLED), None),
    "4 periods, 100 firms": (replace(EFFECTS, n_periods=4, n_firms=100), None),
    "50 periods, 40 firms": (replace(EFFECTS, n_periods=50, n_firms=40, n_variables=3), None),
    "one series of 500 periods": (World(1, n_firms=1, n_periods=500, autocorrelation=0.7), None),
}
ONLY_WITHOUT = {
    "independent rows, skewed": (World(1, skew=0.7), None),
    "log-normal firm effects, noise 0.3": (World(1), effects("lognormal", noise=0.3)),
    "log-normal firm effects, noise 2": (World(1), effects("lognormal", noise=2)),
    "log-normal firm effects, noise 1, 500 firms, 2 variables": (
        World(1, n_firms=500, n_periods=6, n_variables=2),
        effects("lognormal", noise=1),
    ),
    "correlated log-normal firm effects, persistent noise 1": (
        AR,
        effects("lognormal", noise=1, correlated=True),
    ),
    "gamma(0.5) firm effects, noise 0.3, gaps and missing cells": (
        World(1, **HOLES),
        effects("gamma", 0.5, noise=0.3),
    ),
    "exponential firm effects, noise 0.2, 40 firms": (
        World(1, n_firms=40),
        effects("exponential", noise=0.2),
    ),
    "t3 firm effects, noise 0.5": (World(1), effects("standard_t", 3, noise=0.5)),
    "uniform firm effects": (replace(AR, n_variables=2), UNIFORM),
    "uniform firm effects, 1 variable": (replace(AR, n_variables=1), UNIFORM),
    "uniform firm effects, 4 variables": (AR, UNIFORM),
    "uniform firm effects, 30 firms": (replace(AR, n_variables=2, n_firms=30), UNIFORM),
    "uniform firm effects, 300 firms": (replace(AR, n_variables=2, n_firms=300), UNIFORM),
    "firms wander in a uniform population": (replace(AR, n_variables=2), wandering),
    "skewed along no variable": (replace(EFFECTS, skew=0.7), mixed),
    "one persistent factor": (replace(AR, n_firms=150), one_factor),
    "a quarter of the cells at a bound": (EFFECTS, censored),
    "5 firms, 200 periods": (replace(EFFECTS, n_firms=5, n_periods=200), None),
    "counts": (replace(EFFECTS, n_variables=2, n_firms=150), counts),
    "counts of mean 1 with a drifting rate, 300 firms": (
        World(1, n_firms=300, n_variables=1, autocorrelation=0.8),
        rare_counts,
    ),
}
ONLY_WITH = {
    "shares of 85 and 15%": (replace(EFFECTS, k_groups=2, shares=(0.85, 0.15)), None),
    "shares of 60, 30 and 10%": (replace(AR, k_groups=3, shares=(0.6, 0.3, 0.1)), None),
    "3 groups, 3 apart": (replace(AR, k_groups=3, distance=3), None),
    "3 groups, 20% move a period": (replace(AR, k_groups=3, moving=0.2), None),
    "3 groups, no firm moves": (replace(EFFECTS, k_groups=3, moving=0), None),
    "2 groups, no firm moves, 40 firms": (replace(EFFECTS, k_groups=2, moving=0, n_firms=40), None),
    "4 groups, no firm moves, 40 firms": (replace(EFFECTS, k_groups=4, moving=0, n_firms=40), None),
    "shares of 80 and 20%, no firm moves": (
        replace(EFFECTS, k_groups=2, moving=0, shares=(0.8, 0.2)),
        None,
    ),
    "6 groups, 120 firms": (replace(AR, k_groups=6, n_firms=120, n_variables=6), None),
    "2 groups of counts": (replace(EFFECTS, k_groups=2, n_variables=2), counts),
}
INDEPENDENT = {
    "no groups": World(1),
    "2 groups, 1.5 apart": World(2, 1.5),
    "2 groups, 2 apart": World(2, 2),
    "3 groups, 2.5 apart": World(3, 2.5),
    "4 groups, 3 apart, gaps and missing cells": World(4, 3, **HOLES),
    "2 groups, 2 apart, 1 variable": World(2, 2, n_variables=1),
    "3 groups, 4 apart, drawn anew each period": World(3, moving=2 / 3),
}
# A file, the column of its firms, and the variables
REAL = {
    "Farm Credit lenders": (
        *("fca_associations.csv", "id"),
        "equity_assets + loans_assets + realestate_share + agribusiness_share + nonaccrual_loans",
    ),
    "US banks": ("banks00_07.csv", "id", "ER + LA + np.log(Y2 / Y1) + np.log(TA) + I(TC / TA)"),
    "Countries": ("pwt1001.csv", "isocode", "np.log(rgdpe / pop) + hc + labsh + csh_i"),
}


def generators(name, replications):
    return [np.random.default_rng([*name.encode(), 3000 + seed]) for seed in range(replications)]


def run_test(world, spoil, rng):
    panel = world.draw(rng).panel
    counted = spoil in (counts, rare_counts)
    options = {"family": "poisson", "kernel": "independent"} if counted else {}
    model = sgdyn.StrategicGroupHMM(spoil(panel, rng) if spoil else panel, 1, **options)
    return model.fit(**QUICK).test_groups()


def percent(flags):
    return f"{100 * np.mean(flags):.0f}"


def enough(name, replications):
    """Give four times the panels to the worlds that are hardest to judge."""
    return replications * (4 if "uniform firm" in name or "no firm moves" in name else 1)


def right(name, worlds, spoil, replications):
    """Return the percentage of right numbers, taking the worlds in turn."""
    replications = enough(name, replications)
    turns = zip(worlds * replications, generators(name, replications), strict=False)
    return percent([run_test(each, spoil, rng).n_distinct == each.k_groups for each, rng in turns])


def size(name, world, spoil, replications):
    rngs = generators(f"no {name}", enough(name, replications))
    tests = [run_test(world, spoil, rng) for rng in rngs]
    return percent([test.pvalue < 0.05 for test in tests])


def both_ways(replications):
    for name, (world, spoil) in SHAPES.items():
        grouped = [replace(world, k_groups=k) for k in (2, 3, 4)]
        yield (
            name,
            size(name, world, spoil, replications),
            right(name, grouped, spoil, replications),
        )
    for name, (world, spoil) in ONLY_WITHOUT.items():
        yield name, size(name, world, spoil, replications), ""
    for name, (world, spoil) in ONLY_WITH.items():
        yield name, "", right(name, [world], spoil, replications)


def against_bic(replications):
    for name, world in INDEPENDENT.items():
        found = []
        for rng in generators(name, replications):
            panel = world.draw(rng).panel
            models = [sgdyn.StrategicGroupHMM(panel, k + 1) for k in range(world.k_groups + 1)]
            fits = [model.fit(starts=8, **QUICK) for model in models]
            found.append(
                (fits[0].test_groups().n_distinct, np.argmin([fit.bic for fit in fits]) + 1)
            )
        yield name, *map(percent, np.transpose(found) == world.k_groups)


def real_panels(folder):
    for name, (file, entity, formula) in REAL.items():
        data = pd.read_csv(folder / file)
        model = sgdyn.StrategicGroupHMM.from_formula(formula, data, 2, entity=entity, time="year")
        choice = sgdyn.select_groups(model, folds=0, n_jobs=1, disp=False)
        yield name, choice.recommended, choice.typology, choice.best["bic"]


def main(replications=25):
    print_table(["Panels", "No groups: % rejected", "Groups: % right"], both_ways(replications))
    print()
    print_table(["Independent rows", "Recommended", "BIC"], against_bic(replications))
    if folder := os.environ.get("SGDYN_DATA"):
        print()
        header = ["Real panel", "Recommended", "Typology", "BIC"]
        print_table(header, real_panels(Path(folder)))
