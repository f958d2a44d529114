"""Coverage, size and bias with absorbed firm and year effects, in panels that break the model.

Alpha is given over its true value. The regressor correlates with the firms' effects and persists.
Run as `python benchmarks/absorbed_study.py --reps 1000`.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats

import sgdyn

SLOPES = 0.4, -0.2
# Each world's mean count, spread of the log effects, alpha, and what joins the counts
WORLDS = {
    "Poisson, mean 3": (3.0, 0.7, 0.0, None),
    "Poisson, mean 0.3": (0.3, 0.7, 0.0, None),
    "Poisson, very unequal firms": (10.0, 1.5, 0.0, None),
    "negative binomial, mean 3": (3.0, 0.7, 1.0, None),
    "negative binomial, mean 0.3": (0.3, 0.7, 1.0, None),
    "negative binomial, very unequal firms": (10.0, 1.5, 0.5, None),
    "Poisson, copula": (3.0, 0.7, 0.0, "copula"),
    "negative binomial, copula": (3.0, 0.7, 1.0, "copula"),
    "negative binomial, copula, mean 0.3": (0.3, 0.7, 1.0, "copula"),
    "a shared shock": (3.0, 0.7, 0.5, "shock"),
    "a shared shock, mean 0.3": (0.3, 0.7, 0.5, "shock"),
    "100 markets for the years": (3.0, 0.7, 0.5, None),
    "100 markets for the years, mean 0.3": (0.3, 0.7, 0.5, None),
}
BOTH = "a > 0 and b > 0"


def draw_counts(world, means, rng):
    """Draw both counts at means of shape (2, rows)."""
    _, _, alpha, joint = WORLDS[world]
    if joint == "copula":
        law = stats.nbinom(1 / alpha, 1 / (1 + alpha * means)) if alpha else stats.poisson(means)
        latent = rng.normal(size=(3, means.shape[1]))
        return law.ppf(stats.norm.cdf((latent[0] + latent[1:]) / np.sqrt(2)))
    shape = means.shape[1:] if joint else means.shape
    return rng.poisson(means * (rng.gamma(1 / alpha, alpha, shape) if alpha else 1))


def panel(world, n_firms, n_periods, rng):
    """Return a panel, and its true means."""
    mean, spread, *_ = WORLDS[world]
    firm, period = np.divmod(np.arange(n_firms * n_periods), n_periods)
    year = rng.integers(100, size=len(firm)) if "markets" in world else period
    firms, x = rng.normal(size=(3, n_firms)), rng.normal(size=(n_firms, n_periods))
    x[:, 1:] += 0.5 * x[:, :-1]
    x = x.ravel() + 0.5 * firms[0, firm]
    effects = spread * (firms[0] + firms[1:])[:, firm] / np.sqrt(2)
    means = np.exp(np.outer(SLOPES, x) + effects + 0.2 * rng.normal(size=(2, 100))[:, year])
    means *= mean / means.mean(axis=1, keepdims=True)
    a, b = draw_counts(world, means, rng)
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "a": a, "b": b}), means


def covers(limits, truth):
    low, high = np.atleast_2d(limits).T
    return 100 * np.mean((low <= truth) & (high >= truth))


def one_run(world, n_firms, n_periods, seed):
    (_, _, alpha, joint), rng = WORLDS[world], np.random.default_rng(seed)
    data, means = panel(world, n_firms, n_periods, rng)
    result = sgdyn.SarmanovCount.from_formula("a + b ~ x | firm + year", data, n_jobs=1).fit()
    limits = result.conf_int()
    residuals = (data[["a", "b"]].to_numpy().T - means) / np.sqrt(means + alpha * means**2)
    rho = residuals.prod(axis=0).mean() if joint else 0
    found = {
        "slopes cover": covers(limits.loc[["a_x", "b_x"]], SLOPES),
        # This is `correlation`, without the time that its bounds take.
        "correlation bias": result.model.spec.layout.absorbed.correlations[0] - rho,
    }
    if not alpha:
        found["dispersion rejects"] = 100 * (result.test_dispersion().pvalue < 0.05)
    elif "a_alpha" in limits.index:
        found["alpha"] = result.params["a_alpha"] / alpha
        found["alpha covers"] = covers(limits.loc["a_alpha"], alpha)
    if alpha:
        found["negbin"] = 100 * ("alpha" in found)
    if not joint:
        found["independence rejects"] = 100 * (result.test_independence().pvalue < 0.05)
    elif alpha and n_periods < 5 and means.mean() < 1:
        # The true chance is the share in 20 more draws of the panel.
        truth = (draw_counts(world, np.tile(means, 20), rng) > 0).all(axis=0).mean()
        chance = result.get_prediction(which="event", event=BOTH, average=True)
        found["both occur covers"] = covers(chance.conf_int(), truth)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=1000)
    parser.add_argument("--firms", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    rows = {}
    for number, (world, n_periods) in enumerate(product(WORLDS, (3, 10))):
        runs = (
            delayed(one_run)(world, options.firms, n_periods, [number, rep])
            for rep in range(options.reps)
        )
        found = pd.DataFrame(Parallel(options.jobs)(runs))
        rows[world, n_periods] = found.mean()
        if "alpha" in found:
            rows[world, n_periods]["median alpha"] = found.alpha.median()
    print(pd.DataFrame(rows).T.round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
