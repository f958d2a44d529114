"""Check weights, clusters, varying dependence and constraints: coverage, and football forecasts.

    SGDYN_DATA=folder python benchmarks/count_options_study.py [--samples 1000]

Real data are left out unless SGDYN_DATA names the folder that holds them.
"""

import argparse
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from sgdyn import SarmanovCount

SLOPE, ALPHA = 0.4, 0.5


def pair(rng, x, rho):
    """Two negative binomial counts whose latent scores correlate at `rho`."""
    first, noise = rng.normal(size=(2, len(x)))
    scores = {"a": first, "b": rho * first + np.sqrt(1 - rho**2) * noise}
    law = stats.nbinom(1 / ALPHA, 1 / (1 + ALPHA * np.exp(0.5 + SLOPE * x)))
    return pd.DataFrame({"x": x} | {name: law.ppf(stats.norm.cdf(z)) for name, z in scores.items()})


def covers(result, name, truth):
    low, high = result.conf_int().loc[name]
    return low <= truth <= high


def weighted(rng):
    data = pair(rng, rng.normal(size=500), 0.0)
    fit = SarmanovCount.from_formula("a + b ~ x", data, weights=rng.lognormal(size=500)).fit()
    return covers(fit, "a_x", SLOPE)


def varying(rng):
    x, z = rng.normal(size=400), rng.integers(0, 2, 400)
    data = pair(rng, x, np.tanh(-0.3 + 0.7 * z)).assign(z=z)
    fit = SarmanovCount.from_formula("a + b ~ x", data, dependence_formula="z + x").fit()
    return covers(fit, "atanh_omega_a_b_z", 0.7)


def shared(rng):
    model = SarmanovCount.from_formula("a + b ~ x", pair(rng, rng.normal(size=300), 0.6))
    return covers(model.fit_constrained(shared="x"), "a_x", SLOPE)


def clustered(firms, years, groups, rng, absorbed=False, shocks=1):
    """Return whether the default interval covers, and whether that of cov_type="cluster" does."""
    firm, year = np.divmod(np.arange(firms * years), years)
    # Absorbed effects take up a shock that is the same for all, so these have unequal loadings.
    of_firm = rng.normal(size=years)[year] if absorbed else 1
    of_year = rng.normal(size=firms)[firm] if absorbed else "year" in groups

    def shock(size):
        by_firm, by_year = rng.normal(size=firms)[firm], rng.normal(size=years)[year]
        return size * shocks * (of_firm * by_firm + of_year * by_year)

    x = 0.7 * rng.normal(size=len(firm)) + shock(0.5)
    a = rng.poisson(np.exp(0.5 + 0.3 * x + shock(0.3)))
    formula = "a ~ x | firm + year" if absorbed else "a ~ x"
    model = SarmanovCount.from_formula(formula, {"x": x, "a": a, "firm": firm, "year": year})
    return covers_by_kind(model, groups, 0.3)


def dominated(rng):
    """As `clustered`, where one firm of 50 has 45% of the events, and x and the shocks persist."""
    firm, year = np.divmod(np.arange(1000), 20)
    of_x, shocks = rng.normal(size=(2, 50, 20)).cumsum(axis=2).reshape(2, -1)
    x, a = (
        rng.normal(size=1000) + of_x / 3,
        rng.poisson(np.where(firm, 1, 40) * np.exp(1 + shocks / 10)),
    )
    data = {"x": x, "a": a, "firm": firm, "year": year}
    return covers_by_kind(SarmanovCount.from_formula("a ~ x | firm + year", data), ["firm"], 0)


def covers_by_kind(model, groups, slope):
    fits = (model.fit(cov_type=kind, cov_kwds={"groups": groups}) for kind in ("robust", "cluster"))
    return [covers(fit, "x", slope) for fit in fits]


BOTH = ["firm", "year"]
WORLDS = {
    "500 rows with lognormal weights; a slope": weighted,
    "400 rows; a dummy's effect on the dependence": varying,
    "300 rows; a slope that two correlated counts share": shared,
    "5 clusters of 60 rows": partial(clustered, 5, 60, ["firm"]),
    "50 firms, of which one dominates": dominated,
    "50 firms by 10 years": partial(clustered, 50, 10, BOTH),
    "30 firms by 30 years": partial(clustered, 30, 30, BOTH),
    "100 firms by 5 years": partial(clustered, 100, 5, BOTH),
    "50 by 10, with no shocks": partial(clustered, 50, 10, BOTH, shocks=0),
    "50 by 10, absorbed": partial(clustered, 50, 10, BOTH, absorbed=True),
    "30 by 30, absorbed": partial(clustered, 30, 30, BOTH, absorbed=True),
}
PLACEBOS = {
    "football_epl": ("homeTeamGoals", ["homeTeam", "awayTeam"]),
    "german_health_1984_88": ("docvis", ["age", "year"]),
}
FORECASTS = {
    "stacked Poisson": {"family": "poisson", "kernel": "independent"},
    "family='poisson'": {"family": "poisson"},
    "the defaults": {},
}


def placebo(data, count, groups, rng):
    """As `clustered`, for real counts and an irrelevant regressor with shocks in both ways."""
    codes = [pd.factorize(data[way])[0] for way in groups]
    x = 0.5 * rng.normal(size=len(data)) + sum(rng.normal(size=way.max() + 1)[way] for way in codes)
    model = SarmanovCount.from_formula(f"{count} ~ x", data.assign(x=x), family="poisson")
    return covers_by_kind(model, groups, 0)


def seasons(folder):
    """Yield the matches before each of three dates a season, their weights, and the next 95."""
    games = pd.read_csv(Path(folder) / "football_epl.csv", parse_dates=["gameDate"])
    games = games.rename(columns={"homeTeamGoals": "home", "awayTeamGoals": "away"})
    games = games.sort_values("gameDate")
    for season in games.seasonId.unique()[1:]:
        current = games[games.seasonId == season]
        for today in current.gameDate.iloc[[95, 190, 285]]:
            past = games[(games.seasonId >= season - 1) & (games.gameDate < today)]
            decay = np.exp(-0.002 * (today - past.gameDate).dt.days)
            yield past, decay, current[current.gameDate >= today][:95]


def fit_teams(past, decay, **options):
    model = SarmanovCount.from_formula(
        "home + away ~ homeTeam + awayTeam", past, weights=decay, **options
    )
    return model.fit_constrained("home_homeTeam = away_awayTeam, home_awayTeam = away_homeTeam")


def football(folder):
    """Print the held-out scores, and what the defaults lose where the goals are truly Poisson."""
    dates, rng, scores = list(seasons(folder)), np.random.default_rng(0), {}
    for name, options in FORECASTS.items():
        fits = ((fit_teams(past, decay, **options), ahead) for past, decay, ahead in dates)
        scores[name] = np.concatenate([fit.loglikeobs(ahead) for fit, ahead in fits])
        gaps = scores[name] - scores["stacked Poisson"]
        error = gaps.std() * np.sqrt(len(gaps))
        print(
            f"football, {name}: {scores[name].sum():,.1f}, a gap of {gaps.sum():.1f} ({error:.1f})"
        )
    found, poisson = [], FORECASTS["stacked Poisson"]
    for past, decay, ahead in dates:
        truth = fit_teams(past, decay, **poisson)
        for _ in range(10):
            before = past.assign(**truth.simulate(rng=rng))
            after = ahead.assign(**truth.simulate(ahead, rng=rng))
            plain, default = fit_teams(before, decay, **poisson), fit_teams(before, decay)
            gap = len(dates) * np.sum(default.loglikeobs(after) - plain.loglikeobs(after))
            found.append({"gap": gap, "theta": default.params.filter(like="theta").mean()})
    print("Poisson goals:", pd.DataFrame(found).agg(["mean", "sem"]).round(3), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1000)
    seeds = range(parser.parse_args().samples)
    warnings.filterwarnings("ignore", "With .* clusters for")
    folder, worlds = os.environ.get("SGDYN_DATA"), dict(WORLDS)
    for name, variables in PLACEBOS.items() if folder else ():
        worlds[name] = partial(placebo, pd.read_csv(Path(folder) / f"{name}.csv"), *variables)
    for name, world in worlds.items():
        shares = 100 * np.mean([world(np.random.default_rng(seed)) for seed in seeds], axis=0)
        print(f"{name}: {shares.round(1)} of 100 intervals cover", flush=True)
    if folder:
        football(folder)


if __name__ == "__main__":
    main()
