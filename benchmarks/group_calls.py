"""Every public call of the group model, on panels of many shapes. calls.py runs it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from panels import simulate
from timing import Stopwatch, save_and_load

import sgdyn

PLOTS = ["profiles", "transitions", "membership", "shares", "residuals"]


class Shape(NamedTuple):
    firms: int
    periods: int
    variables: int = 8
    groups: int = 3
    spread: float = 1.0
    missing: float = 0.0
    unequal: bool = False


SHAPES = {
    "SMALL": Shape(63, 12),
    "a tenth of LARGE": Shape(1000, 40, groups=5),
    "LARGE panel": Shape(10_000, 40, groups=5),
    "1 firm by 100,000 periods": Shape(1, 100_000, 4, spread=1.5),
    "200,000 firms by 3 periods": Shape(200_000, 3, 4, spread=1.5),
    "unequal lengths": Shape(2000, 1000, 4, spread=1.5, unequal=True),
    "1 variable": Shape(1000, 20, 1, 2, spread=3),
    "40 variables": Shape(500, 20, 40, 2),
    "12 groups": Shape(500, 20, groups=12, spread=2),
    "20% missing cells": Shape(500, 20, missing=0.2),
    "overlapping groups": Shape(500, 20, spread=0.3),
    "separated groups": Shape(500, 20, spread=4),
}
GROWTH = [("a tenth of LARGE", "LARGE panel")]


def prepare(name, rng):
    """Return what builds the model, and the bytes of its input."""
    shape = SHAPES[name]
    panel = simulate(rng, *shape[:4], spread=shape.spread).panel
    panel[rng.random(panel.shape) < shape.missing] = np.nan
    index = pd.MultiIndex.from_product(map(range, shape[:2]), names=["firm", "period"])
    frame = pd.DataFrame(panel.reshape(len(index), -1), index).add_prefix("x")
    if shape.unequal:
        lengths = np.ceil(2 * (1 + rng.pareto(0.8, shape.firms)))
        frame = frame[(np.arange(shape.periods) < lengths[:, None]).ravel()]
    model, keys = sgdyn.StrategicGroupHMM, {"entity": "firm", "time": "period"}
    formula, table = " + ".join(frame), frame.reset_index()
    builders = {
        "from_formula": partial(model.from_formula, formula, table, shape.groups, **keys),
        "constructor": partial(model, frame, shape.groups),
    }
    return builders, table.memory_usage().sum()


def fit_once(builders):
    result = builders["constructor"]().fit()
    returned = result.cov_params(), result.smoothed_probabilities, result.filtered_probabilities
    return sum(table.to_numpy().nbytes for table in returned)


def time_calls(builders, rng):
    watch, frame = Stopwatch(), builders["constructor"].args[0]
    outcome = rng.standard_normal(len(frame))

    def after_fit(kind, result):
        calls = {
            "bse": lambda: result.bse,
            "summary": lambda: str(result.summary()),
            "membership": lambda: result.membership,
            "viterbi": result.viterbi,
            "switches": result.switches,
            "test_asymmetry": result.test_asymmetry,
            "residual_checks": result.residual_checks,
            "predict": lambda: result.predict(frame),
            "forecast": lambda: result.forecast(5, "interval"),
            "simulate": result.simulate,
        }
        if n_firms > 1 and result.sizes.min() > 30:
            calls["test_outcome"] = lambda: result.test_outcome(outcome)
        for name, call in calls.items():
            watch.time(f"{kind} {name}", call)
        save_and_load(watch, f"{kind} ", result)
        for name in PLOTS:
            watch.time_plot(f"{kind} plot_{name}", getattr(result, f"plot_{name}"))

    watch.time("from_formula", builders["from_formula"], waits=True)
    model = watch.time("constructor", builders["constructor"], waits=True)
    n_firms, k = frame.index.levshape[0], model.k_groups
    ml = watch.time_fit("fit", model.fit)
    after_fit("ML", ml)
    if frame.index.levshape[1] <= 100:
        watch.time("test_homogeneity, 4 draws", lambda: ml.test_homogeneity(4), waits=True)
    method = "firms" if n_firms > 1 else "parametric"
    watch.time("bootstrap, 4 draws", lambda: ml.bootstrap(4, method), waits=True)
    # All but the smallest panel take a tenth of the default draws.
    draws = () if len(frame) < 1000 else (250, 50)
    post = watch.time_fit("fit_gibbs", lambda: model.fit_gibbs(*draws))
    after_fit("Gibbs", post)
    watch.time("diagnostics", post.diagnostics)
    watch.time_plot("plot_trace", post.plot_trace)
    watch.time("log_marginal_likelihood", post.log_marginal_likelihood, waits=True)
    watch.time("select_groups", lambda: sgdyn.select_groups(model, [k - 1, k]), waits=True)
    return watch
