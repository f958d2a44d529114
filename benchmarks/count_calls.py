"""Time what follows a default fit of two counts, on a small and a large sample.

python benchmarks/count_calls.py [--seed 0] [--rows 500 200000] [--mean 2]
"""

import argparse
import io

import numpy as np
import pandas as pd
from counts import simulated
from timing import Stopwatch

import sgdyn


def time_calls(counts, exog):
    watch = Stopwatch()
    result = watch.time("fit", lambda: sgdyn.SarmanovCount(counts, exog).fit())
    calls = {
        "summary": lambda: str(result.summary()),
        "get_margeff": result.get_margeff,
        "predict": result.predict,
        "predict, prob of 5 values": lambda: result.predict(which="prob", y_values=range(5)),
        "predict, joint of 9 cells": lambda: result.predict(which="joint", y_values=range(3)),
        "predict, cov": lambda: result.predict(which="cov"),
        "predict, mean given a count": lambda: result.predict(given={"y1": counts[:, 0]}),
        "get_prediction": lambda: result.get_prediction().summary_frame(),
        "simulate": result.simulate,
        "resid_quantile": result.resid_quantile,
        "test_dispersion": result.test_dispersion,
        "save": lambda: result.save(io.BytesIO()),
    }
    for name, call in calls.items():
        watch.time(name, call)
    for name in ("plot_rootogram", "plot_joint", "plot_residuals", "plot_dependence"):
        watch.time_plot(name, getattr(result, name))
    return watch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 200_000])
    parser.add_argument("--mean", type=float, default=2)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    columns = {f"{n:,} rows": time_calls(*simulated(rng, n, options.mean)) for n in options.rows}
    print(pd.DataFrame(columns).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
