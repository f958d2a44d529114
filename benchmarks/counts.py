"""Time the joint double Poisson fit beside two independent statsmodels fits.

    SGDYN_DATA=folder python benchmarks/counts.py [--seed 0] [--repeats 3] [--only health]

Each time runs from the constructor to the standard errors, and is the best of the repeats, which
take turns. The health survey is left out unless SGDYN_DATA names the folder of ahs_1977.csv.
"""

import argparse
import os
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import sgdyn
from sgdyn._native import LEVEL


def health_survey(rng):
    survey = pd.read_csv(Path(os.environ["SGDYN_DATA"]) / "ahs_1977.csv")
    regressors = sm.add_constant(survey.iloc[:, :12].to_numpy())
    return survey[["doctorco", "prescrib"]].to_numpy(float), regressors


def simulated(rng, rows, mean=2.0, regressors=10, dummies=0):
    """Two overdispersed counts that share a part of their gamma frailty."""
    columns = [np.ones((rows, 1)), rng.standard_normal((rows, regressors))]
    if dummies:
        columns.append(rng.integers(dummies + 1, size=(rows, 1)) == np.arange(dummies))
    exog = np.hstack(columns)
    slopes = rng.normal(0, 0.4 / np.sqrt(regressors), (exog.shape[1], 2))
    slopes[0] = np.log(mean)
    frailty = (rng.gamma(1, size=(rows, 1)) + rng.gamma(3, size=(rows, 2))) / 4
    return rng.poisson(np.exp(exog @ slopes) * frailty).astype(float), exog


CASES = {
    "health survey": health_survey,
    "1,000,000 rows": partial(simulated, rows=1_000_000),
    "100 rows": partial(simulated, rows=100, regressors=2),
    "mean 0.01": partial(simulated, rows=100_000, mean=0.01),
    "mean 500": partial(simulated, rows=100_000, mean=500),
    "mean 100,000": partial(simulated, rows=100_000, mean=100_000),
    "200 dummies": partial(simulated, rows=20_000, regressors=2, dummies=200),
}


def fit_joint(counts, exog):
    result = sgdyn.SarmanovCount(counts, exog).fit()
    if not result.converged:
        raise RuntimeError("sgdyn did not converge, so its time would mean nothing.")
    return result.bse


def fit_apart(model, counts, exog):
    with warnings.catch_warnings(action="ignore"):
        return [model(column, exog).fit(disp=0, maxiter=200).bse for column in counts.T]


FITS = {
    "sgdyn": fit_joint,
    "2 NegativeBinomial": partial(fit_apart, sm.NegativeBinomial),
    "2 Poisson": partial(fit_apart, sm.Poisson),
}


def measure(counts, exog, repeats):
    seconds = dict.fromkeys(FITS, np.inf)
    for _ in range(repeats):
        for name, fit in FITS.items():
            # BLAS threads spin for a while after their last job, which would slow the next fit.
            time.sleep(0.2)
            start = time.perf_counter()
            fit(counts, exog)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    tracemalloc.start()
    fit_joint(counts, exog)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {f"{name} (s)": f"{value:.4f}" for name, value in seconds.items()} | {
        "speed-up": f"{seconds['2 NegativeBinomial'] / seconds['sgdyn']:.1f}x",
        "input (MB)": f"{(counts.nbytes + exog.nbytes) / 1e6:.1f}",
        "peak (MB)": f"{peak / 1e6:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    options = parser.parse_args()
    rows = {
        name: measure(*make(np.random.default_rng(options.seed)), options.repeats)
        for name, make in CASES.items()
        if options.only in name and (make is not health_survey or os.environ.get("SGDYN_DATA"))
    }
    print(f"{os.cpu_count()} cores, {LEVEL} kernels, statsmodels {sm.__version__}")
    print(pd.DataFrame(rows).T.to_string())
    print("The speed-up is over the negative binomial fits. The peak is sgdyn's, beyond the input.")


if __name__ == "__main__":
    main()
