"""Time every public call of the group model, on a small and a large panel.

    python benchmarks/group_calls.py [--seed 0] [--shape FIRMS PERIODS VARIABLES GROUPS]

Calls run once each, in order, as in a study: a later one reuses what an earlier one computed.
"""

import argparse
import io
import time

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import pyplot
from panels import simulate

import sgdyn

SHAPES = [(63, 12, 8, 3), (10_000, 40, 8, 5)]
PLOTS = ["profiles", "transitions", "membership", "shares", "residuals"]


def draw(figure):
    figure.savefig(io.BytesIO())
    pyplot.close(figure)


def time_calls(shape, missing, rng):
    panel = simulate(rng, *shape).panel
    panel[rng.random(panel.shape) < missing] = np.nan
    outcome, times = rng.standard_normal(shape[0] * shape[1]), {}

    def timed(name, call):
        start = time.perf_counter()
        value = call()
        times[name] = time.perf_counter() - start
        return value

    def after_fit(kind, result):
        calls = {
            "bse": lambda: result.bse,
            "summary": lambda: str(result.summary()),
            "membership": lambda: result.membership,
            "viterbi": result.viterbi,
            "switches": result.switches,
            "test_asymmetry": result.test_asymmetry,
            "test_outcome": lambda: result.test_outcome(outcome),
            "residual_checks": result.residual_checks,
            "predict": lambda: result.predict(panel),
            "forecast": lambda: result.forecast(5, "interval"),
            "simulate": result.simulate,
            "save": lambda: result.save(io.BytesIO()),
        }
        for name, call in calls.items():
            timed(f"{kind}: {name}", call)
        for name in PLOTS:
            timed(f"{kind}: plot_{name}", lambda name=name: draw(getattr(result, f"plot_{name}")()))

    model = timed("constructor", lambda: sgdyn.StrategicGroupHMM(panel, shape[3]))
    ml = timed("fit", model.fit)
    after_fit("ML", ml)
    timed("ML: test_homogeneity", ml.test_homogeneity)
    # The large panel takes a tenth of the default draws.
    post = timed("fit_gibbs", lambda: model.fit_gibbs(*(() if panel.size < 1e6 else (250, 50))))
    after_fit("Gibbs", post)
    timed("Gibbs: diagnostics", post.diagnostics)
    timed("Gibbs: plot_trace", lambda: draw(post.plot_trace()))
    timed("Gibbs: log_marginal_likelihood", post.log_marginal_likelihood)
    timed("select_groups, K - 1 to K", lambda: sgdyn.select_groups(model, [shape[3] - 1, shape[3]]))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", type=int, nargs=4)
    parser.add_argument("--missing", type=float, default=0, help="share of missing cells")
    options = parser.parse_args()
    matplotlib.use("agg")
    rng = np.random.default_rng(options.seed)
    columns = {
        " x ".join(map(str, shape)): time_calls(shape, options.missing, rng)
        for shape in ([options.shape] if options.shape else SHAPES)
    }
    print(pd.DataFrame(columns).to_string(float_format="{:.3f}".format))
    print("Seconds, by firms x periods x variables x groups.")


if __name__ == "__main__":
    main()
