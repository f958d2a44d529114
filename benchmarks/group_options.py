"""What each option of the group model costs, against the plain model on the same panel.

    python benchmarks/group_options.py [--seed 0] [--repeats 5]

An iteration or a sweep costs the extra processor time of a longer public call, on one thread, over
its extra work. Each time is the best of the repeats, which take the options in turn.
"""

import argparse
import time

import numpy as np
import pandas as pd
from panels import simulate

import sgdyn

# Firms, periods, variables and groups; then the iterations or sweeps that are timed
SIZES = {"SMALL": ((63, 12, 8, 3), 3000), "LARGE": ((10_000, 40, 8, 5), 10)}


def models(rng, shape):
    panel = simulate(rng, *shape).panel
    two = rng.standard_normal((*shape[:2], 2))
    options = {
        "plain": {},
        "2 transition covariates": {"exog_transition": two},
        "time effects": {"time_effects": True},
        "2 controls": {"exog": two},
        "time effects and 2 controls": {"time_effects": True, "exog": two},
        "t": {"family": "t"},
    }
    built = {name: sgdyn.StrategicGroupHMM(panel, shape[3], **own) for name, own in options.items()}
    holed = np.where(rng.random(panel.shape) < 0.1, np.nan, panel)
    return built | {"10% of cells missing": sgdyn.StrategicGroupHMM(holed, shape[3])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), []
    for size, (shape, steps) in SIZES.items():
        built = models(rng, shape)
        starts = {name: model.fit(starts=2).params for name, model in built.items()}
        for _ in range(options.repeats):
            for name, model in built.items():
                for length in (8, 8 + steps):
                    began = time.process_time()
                    model.fit(starts[name], "em", length, 0, n_jobs=1)
                    middle = time.process_time()
                    model.fit_gibbs(8, length, 1, start_params=starts[name], n_jobs=1)
                    seconds = {"EM": middle - began, "Gibbs": time.process_time() - middle}
                    for work, own in seconds.items():
                        rows.append((name, size, work, length > 8, own / steps / model.nobs))
    table = pd.DataFrame(rows, columns=["option", "size", "work", "long", "seconds"])
    best = table.pivot_table("seconds", ["long", "option"], ["work", "size"], "min", sort=False)
    each = best.loc[True] - best.loc[False]
    print((each / each.loc["plain"]).round(1).to_string())
    print("Plain, in nanoseconds a firm-period:", *(1e9 * each.loc["plain"]).round(1))


if __name__ == "__main__":
    main()
