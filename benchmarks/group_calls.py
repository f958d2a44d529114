"""Time every public call of the group model, on a small and a large panel.

    python benchmarks/group_calls.py [--seed 0] [--shape FIRMS PERIODS VARIABLES GROUPS]

Calls run once each, in order, as in a study: a later one reuses what an earlier one computed.
"""

import argparse
import io

import numpy as np
import pandas as pd
from panels import simulate
from timing import Stopwatch

import sgdyn

SHAPES = [(63, 12, 8, 3), (10_000, 40, 8, 5)]
PLOTS = ["profiles", "transitions", "membership", "shares", "residuals"]


def time_calls(shape, missing, rng):
    panel = simulate(rng, *shape).panel
    panel[rng.random(panel.shape) < missing] = np.nan
    outcome, watch = rng.standard_normal(shape[0] * shape[1]), Stopwatch()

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
            watch.time(f"{kind}: {name}", call)
        for name in PLOTS:
            watch.time_plot(f"{kind}: plot_{name}", getattr(result, f"plot_{name}"))

    model = watch.time("constructor", lambda: sgdyn.StrategicGroupHMM(panel, shape[3]))
    ml = watch.time("fit", model.fit)
    after_fit("ML", ml)
    watch.time("ML: test_homogeneity", ml.test_homogeneity)
    # The large panel takes a tenth of the default draws.
    post = watch.time(
        "fit_gibbs", lambda: model.fit_gibbs(*(() if panel.size < 1e6 else (250, 50)))
    )
    after_fit("Gibbs", post)
    watch.time("Gibbs: diagnostics", post.diagnostics)
    watch.time_plot("Gibbs: plot_trace", post.plot_trace)
    watch.time("Gibbs: log_marginal_likelihood", post.log_marginal_likelihood)
    watch.time(
        "select_groups, K - 1 to K", lambda: sgdyn.select_groups(model, [shape[3] - 1, shape[3]])
    )
    return watch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", type=int, nargs=4)
    parser.add_argument("--missing", type=float, default=0, help="share of missing cells")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    columns = {
        " x ".join(map(str, shape)): time_calls(shape, options.missing, rng)
        for shape in ([options.shape] if options.shape else SHAPES)
    }
    print(pd.DataFrame(columns).to_string(float_format="{:.3f}".format))
    print("Seconds, by firms x periods x variables x groups.")


if __name__ == "__main__":
    main()
