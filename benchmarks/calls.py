"""Time every public call of both models, on inputs of many shapes.

    python benchmarks/calls.py [--seed 0] [--model groups|counts] [--only TEXT] [--csv FILE]

Calls run once each, in order, as in a study: a later one reuses what an earlier one computed. It
prints each shape's fits and slowest other call, every call that took longer than both a second and
its fit, the growth at ten times the rows, the peak memory of a fit, and the cost of the import.
"""

import argparse
import os
import subprocess
import sys
import tracemalloc
import warnings

import count_calls
import group_calls
import numpy as np
import pandas as pd

MODELS = {"groups": group_calls, "counts": count_calls}
IMPORT = """
from time import perf_counter as now
start = now(); import statsmodels.base.model
middle = now(); import sgdyn
print(middle - start, now() - middle)
"""


def peak_bytes(model, builders):
    """Return the most that a fit allocates at once, and the size of what it returns."""
    tracemalloc.start()
    returned = model.fit_once(builders)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, returned


def run_shape(model, shape, seed):
    rng = np.random.default_rng(seed)
    builders, size = model.prepare(shape, rng)
    watch = model.time_calls(builders, rng)
    slowest = max(watch.allowed, key=watch.get)
    waits = "; ".join(f"{name} {watch[name]:.2f}" for name in watch if name not in watch.allowed)
    print(f"{shape}: {waits}; then at most {watch[slowest]:.2f} ({slowest})", flush=True)
    for name, allowed in watch.allowed.items():
        if watch[name] > allowed:
            print(f"    TOO SLOW: {name} took {watch[name]:.2f} s, and may take {allowed:.2f}")
    if any(shape in pair for pair in model.GROWTH):
        peak, returned = peak_bytes(model, builders)
        watch["peak memory"] = peak / 1e6
        allowed = 5 * (size + returned) + 50e6
        verdict = "TOO LARGE: " if peak > allowed else ""
        print(f"    {verdict}peak {peak / 1e6:.1f} MB, and may be {allowed / 1e6:.0f}")
    return watch


def report_growth(model, watches):
    for small, large in model.GROWTH:
        if small in watches and large in watches:
            before, after = pd.Series(watches[small]), pd.Series(watches[large])
            # A call of a few milliseconds is mostly noise.
            ratios = (after / before.clip(lower=0.02)).dropna()
            memory = ratios.pop("peak memory")
            print(
                f"From {small} to {large}: time grows at most {ratios.max():.1f}x "
                f"({ratios.idxmax()}), and memory {memory:.1f}x"
            )


def report_import():
    # Installed packages have their bytecode, which the first run writes if it is missing.
    command, settings = [sys.executable, "-c", IMPORT], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output(command, env=settings).split() for _ in range(7)]
    theirs, ours = np.array(runs, float).min(axis=0)
    print(f"import sgdyn adds {ours:.3f} s, or {ours / theirs:.0%}, to statsmodels.base.model")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--only", default="", help="run the shapes whose name contains this")
    parser.add_argument("--csv", help="write every call's seconds to this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    every = {}
    for model in [MODELS[options.model]] if options.model else MODELS.values():
        shapes = [shape for shape in model.SHAPES if options.only in shape]
        watches = {shape: run_shape(model, shape, options.seed) for shape in shapes}
        report_growth(model, watches)
        every |= watches
    if options.csv:
        pd.DataFrame(every).T.to_csv(options.csv, float_format="%.4f")
    if not options.only:
        report_import()


if __name__ == "__main__":
    main()
