"""Time the default fit of groups of counts, over that of normal groups to the same numbers.

    python benchmarks/count_groups.py [--seed 0] [--repeats 3] [--only gamma_count] [--cpu]

The panel has 500 firms, 10 periods, three groups and two counts with a shared frailty. Each time is
the best of the repeats.
"""

import argparse
import time
from functools import partial
from timeit import repeat

import numpy as np
from panels import simulate

import sgdyn
from sgdyn.counts.families.equation import FAMILIES
from sgdyn.counts.joint.law import KERNELS


def draw_counts(rng):
    groups = simulate(rng, 500, 10, 1, 3).groups
    means = np.array([[2, 6], [8, 3], [15, 12]])[groups]
    return rng.poisson(means * rng.gamma(8, 1 / 8, (*groups.shape, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument("--cpu", action="store_true", help="processor time on one thread")
    options = parser.parse_args()
    counts = draw_counts(np.random.default_rng(options.seed))
    clock, n_jobs = (time.process_time, 1) if options.cpu else (time.perf_counter, -1)

    def seconds(repeats, **model):
        fit = partial(sgdyn.StrategicGroupHMM(counts, 3, **model).fit, n_jobs=n_jobs, disp=False)
        return min(repeat(fit, timer=clock, repeat=repeats, number=1))

    normal = seconds(options.repeats + 1)  # The first fit of a process also warms it up.
    print(f"{'normal':<44}{normal:7.3f} s")
    for family in FAMILIES:
        for kernel in KERNELS:
            name = f"{family}, {kernel}"
            if options.only in name and (kernel != "waiting_time" or family == "gamma_count"):
                own = seconds(options.repeats, family=family, kernel=kernel)
                print(f"{name:<44}{own:7.3f} s {own / normal:6.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
