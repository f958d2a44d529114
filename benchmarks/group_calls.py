"""Every public call of the group model, on panels of many shapes. calls.py runs it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from panels import simulate
from timing import Stopwatch, save_and_load

import sgdyn

PLOTS = ["profiles", "transitions", "membership", "shares", "residuals"]
MOST_REFITTED_ROWS = 10_000  # Calls that refit have no limit but on their growth, which exit shows.
# What each mix adds to the formula, and to the model's arguments. Every option is in one of them.
OPTIONS = {
    "exit, covariates": ("", {"exit": True, "transition_formula": "z + lag(x0)"}),
    "mask, first group": (
        "",
        {"allowed_moves": "adjacent", "initial": "entrants", "initial_formula": "z"},
    ),
    "category, stationary start": (" + C(kind)", {"initial": "stationary", "covariance": "tied"}),
    "slopes, autoregression": ("", {"switching_formula": "z", "controls_formula": "lag(x0)"}),
    "t, by period": ("", {"family": "t", "time_effects": True, "dynamics": "by_period"}),
    "counts": ("", {"family": "negbin", "kernel": "laplace"}),
    "static": ("", {"dynamics": "static", "covariance": "diagonal"}),
    "independent, copula": (
        "",
        {"dynamics": "independent", "family": "poisson", "kernel": "gaussian_copula"},
    ),
    "time effects": ("", {"time_effects": True}),
}


class Shape(NamedTuple):
    firms: int
    periods: int
    variables: int = 8
    groups: int = 3
    spread: float = 1.0
    missing: float = 0.0
    unequal: bool = False
    option: str | None = None


SHAPES = {
    "SMALL": Shape(63, 12),
    "a tenth of LARGE": Shape(1000, 40, groups=5),
    "LARGE panel": Shape(10_000, 40, groups=5),
    "1 firm by 100,000 periods": Shape(1, 100_000, 4, spread=1.5),
    "200,000 firms by 3 periods": Shape(200_000, 3, 4, spread=1.5),
    "unequal lengths, missing cells": Shape(1000, 1000, 4, spread=1.5, missing=0.2, unequal=True),
    "1 variable, overlapping": Shape(500, 20, 1, 2),
    "40 variables": Shape(500, 20, 40, 2),
    "12 groups": Shape(500, 20, groups=12, spread=2),
    "1,000 time effects": Shape(20, 250, 4, spread=2, option="time effects"),
    "10,000 time effects": Shape(20, 2500, 4, spread=2, option="time effects"),
    "static": Shape(500, 20, 3, spread=2, option="static"),
    "independent, copula": Shape(500, 20, 2, spread=2, option="independent, copula"),
}
GROWTH = [("a tenth of LARGE", "LARGE panel"), ("1,000 time effects", "10,000 time effects")]
for option in list(OPTIONS)[:6]:
    GROWTH.append((f"{option}, 10,000 rows", f"{option}, 100,000 rows"))
    for name, firms in zip(GROWTH[-1], (500, 5000), strict=True):
        SHAPES[name] = Shape(firms, 20, 3, spread=2, option=option)


def prepare(name, rng):
    """Return what builds the model, and the bytes of its input."""
    shape = SHAPES[name]
    more, options = OPTIONS.get(shape.option, ("", {}))
    staying = 1 if options.get("dynamics") == "static" else 0.9
    panel, groups, *_ = simulate(rng, *shape[:4], staying, shape.spread)
    if "kernel" in options:
        panel = rng.poisson(np.exp(1 + panel / 3)).astype(float)
    panel[rng.random(panel.shape) < shape.missing] = np.nan
    index = pd.MultiIndex.from_product(map(range, shape[:2]), names=["firm", "period"])
    frame = pd.DataFrame(panel.reshape(len(index), -1), index).add_prefix("x")
    y, z, noise = rng.standard_normal((3, len(frame)))
    table = frame.assign(y=y, z=z, kind=(groups.ravel() + (noise > 0.5)) % 3)
    lengths = np.full(shape.firms, shape.periods)
    if shape.unequal:
        lengths = np.ceil(2 * (1 + rng.pareto(0.8, shape.firms)))
    if "exit" in options:
        lengths = 1 + rng.geometric(0.02, shape.firms)
    entries = rng.integers(-5, 5, shape.firms) * (options.get("initial") == "entrants")
    periods = np.arange(shape.periods)
    kept = ((periods >= entries[:, None]) & (periods < lengths[:, None])).ravel()
    frame, table = frame[kept], table[kept].reset_index()
    model, keys = sgdyn.StrategicGroupHMM, {"entity": "firm", "time": "period"}
    formula = " + ".join(frame) + more
    builders = {
        "from_formula": partial(model.from_formula, formula, table, shape.groups, **keys, **options)
    }
    if not shape.option:
        builders["constructor"] = partial(model, frame, shape.groups)
    return builders, table.memory_usage().sum()


def fit_once(builders):
    result = builders["from_formula"]().fit()
    returned = result.bse, result.smoothed_probabilities, result.filtered_probabilities
    return sum(table.to_numpy().nbytes for table in returned)


def quick_calls(result, table):
    """Return the calls that make no search, as far as the result's model and panel allow them."""
    model, n_firms = result.model, table.firm.nunique()
    other = table.kind.to_numpy()
    calls = {
        "bse": lambda: result.bse,
        "summary": lambda: str(result.summary()),
        "CSV": lambda: result.summary().as_csv(),
        "table": lambda: str(sgdyn.table(result)),
        "table with errors": lambda: str(sgdyn.table(result, beneath="std_err")),
        "conf_int": lambda: (result.conf_int(), result.pvalues),
        "t_test": lambda: str(result.t_test(result.params.index[0])),
        "wald_test": lambda: str(result.wald_test(result.params.index[0])),
        "llnull": lambda: result.llnull,
        "test_groups": result.test_groups,
        "membership": lambda: result.membership,
        "viterbi": result.viterbi,
        "switches": result.switches,
        "test_asymmetry": result.test_asymmetry,
        "residual_checks": result.residual_checks,
        "predict": lambda: result.predict(table),
        "viterbi of new rows": lambda: result.viterbi(table),
        "loglikeobs of new rows": lambda: result.loglikeobs(table, "row"),
        "forecast": lambda: result.forecast(5, "interval"),
        "forecast of groups": lambda: result.forecast(5),
        "forecast of means": lambda: result.forecast(5, "mean", carry=False),
        "simulate": result.simulate,
        "turnover": result.turnover,
        "roster": result.roster,
        "interval of shares": lambda: result.interval("shares"),
        "agreement": lambda: str(result.agreement(other)),
        "align_to": lambda: result.align_to(other),
        "compare": lambda: sgdyn.compare({"one": result, "two": result}, by="agreement"),
    }
    if n_firms > 1 and result.sizes.min() > 30:
        design = {"controls": "z + lag(y)", "effects": ["firm", "year"], "lead": 1}
        calls["test_outcome"] = lambda: str(result.test_outcome("y"))
        calls["split_variance"] = lambda: result.split_variance("y")
        if table.period.max() > 2 and model.dynamics != "static":
            calls["test_outcome with effects"] = lambda: str(result.test_outcome("y", **design))
    if not result.is_bayesian:
        calls["icl"] = lambda: result.icl
    if model.time_effects:
        calls["table of time effects"] = lambda: result.table("time_effects")
    if model.exit:
        calls["survival"] = result.survival
    if model.exog_transition is not None:
        calls |= {"odds_ratios": result.odds_ratios, "average_effects": result.average_effects}
    if model.exog_initial is not None:
        calls["initial_odds_ratios"] = result.initial_odds_ratios
    return calls


def refitting_calls(result, table):
    """Return the calls that refit, and so show their progress."""
    model, last, several = result.model, table.period.max(), table.firm.nunique() > 1
    stationary = model.spec.moves.initial == "stationary"
    calls = {"backtest, 1 refit": lambda: str(result.backtest(max(last - 1, 2), refits=1))}
    if several:
        calls["stability, 2 refits"] = lambda: str(result.stability(2, starts=4))
    if model.exog_transition is not None:
        calls["test_covariate"] = result.test_covariate
    elif last <= 100 and model.dynamics in ("markov", "by_period") and not stationary:
        calls["test_homogeneity, 4 draws"] = lambda: result.test_homogeneity(4)
    if model.dynamics == "markov" and not stationary:
        calls["test_break"] = lambda: result.test_break(max(last // 2, 2))
    return calls


def time_calls(builders, rng):
    watch, table = Stopwatch(), builders["from_formula"].args[1]

    def after_fit(kind, result):
        for name, call in quick_calls(result, table).items():
            watch.time(f"{kind} {name}", call)
        save_and_load(watch, f"{kind} ", result)
        further = ["barriers"] * (model.exog_transition is not None)
        for name in PLOTS + further + ["map"] * (model.endog.shape[1] > 1):
            watch.time_plot(f"{kind} plot_{name}", getattr(result, f"plot_{name}"))

    model, *_ = [watch.time(name, build, waits=True) for name, build in builders.items()]
    ml, k = watch.time_fit("fit", model.fit), model.k_groups
    after_fit("ML", ml)
    refits = len(table) <= MOST_REFITTED_ROWS or model.exit
    for name, call in refitting_calls(ml, table).items() if refits else ():
        watch.time(name, call, waits=True)
    method = "firms" if table.firm.nunique() > 1 else "parametric"
    resampled = watch.time("bootstrap, 4 draws", lambda: ml.bootstrap(4, method), waits=True)
    watch.time("bootstrap summary", lambda: str(resampled.summary()))
    if model.has_density:
        # All but the smallest panel take a tenth of the default draws.
        draws = () if len(table) < 1000 else (250, 50)
        post = watch.time_fit("fit_gibbs", lambda: model.fit_gibbs(*draws))
        after_fit("Gibbs", post)
        watch.time("diagnostics", post.diagnostics)
        watch.time_plot("plot_trace", post.plot_trace)
        if refits and model.spec.moves.allowed_moves is None:
            watch.time("log_marginal_likelihood", post.log_marginal_likelihood, waits=True)
    if refits and k < 4:
        watch.time("select_groups", lambda: sgdyn.select_groups(model, [k - 1, k]), waits=True)
    return watch
