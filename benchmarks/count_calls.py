"""Every public call of the count model, on samples of many shapes. calls.py runs it."""

from functools import partial

import numpy as np
import pandas as pd
from counts import simulated
from timing import Stopwatch, save_and_load

import sgdyn

PLOTS = ("plot_rootogram", "plot_joint", "plot_residuals")
# Every family once, and every kernel at least once
PAIRINGS = {
    "poisson": "independent",
    "negbin": "rank",
    "negbin1": "gaussian_copula",
    "double_poisson": "laplace",
    "double_poisson_stirling": "rank",
    "com_poisson": "gaussian_copula",
    "gamma_count": "waiting_time",
}
# Each has the arguments of `simulated`, and the model's options.
SHAPES = {
    **{f"{n:,} rows": ({"rows": n}, {}) for n in (100, 10_000, 100_000, 1_000_000)},
    **{f"mean {mean:,}": ({"rows": 10_000, "mean": mean}, {}) for mean in (0.01, 500, 100_000)},
    "60 rows at a mean of 40, waiting_time": (
        {"rows": 60, "mean": 40, "regressors": 2},
        {"family": "gamma_count", "kernel": "waiting_time"},
    ),
    "200 dummies": ({"rows": 20_000, "regressors": 2, "dummies": 200}, {}),
    **{
        f"{d} counts, {kernel}": (
            {"rows": 2000, "mean": 1, "regressors": 3, "n_counts": d},
            {"kernel": kernel},
        )
        for d, kernel in ((4, "laplace"), (10, "gaussian_copula"))
    },
    **{
        f"{family}, {kernel}": (
            {"rows": 5000, "regressors": 4},
            {"family": family, "kernel": kernel},
        )
        for family, kernel in PAIRINGS.items()
    },
}
# Each has the options of `from_formula`, the end of the formula, and the options of the fit.
# The first ones run at two sizes, which shows their growth.
GROWING = {
    "weights and two-way clusters": (
        {"weights": "weight"},
        "",
        {"cov_kwds": {"groups": ["firm", "year"]}},
    ),
    "inflation": ({"inflation_formula": "x1 + x2"}, "", {}),
    "dispersion formula": ({"dispersion_formula": "x1 + x2"}, "", {}),
    "dependence formula": ({"dependence_formula": "x1 + x2"}, "", {}),
    "absorbed effects": ({}, " | firm + year", {}),
}
OPTIONS = GROWING | {
    "hurdle": ({"inflation_formula": "x1", "zero_truncated": True}, "", {}),
    "gamma_count's dispersion": ({"dispersion_formula": "x1", "family": "gamma_count"}, "", {}),
    "laplace's dependence": ({"dependence_formula": "x1 + x2", "kernel": "laplace"}, "", {}),
    "shared term and frequencies": ({"freq_weights": "times"}, "", {"shared": "x1"}),
    "mu, rho and exposure": (
        {"parameterization": "mu", "kernel": "laplace", "dependence": "rho", "exposure": "time"},
        "",
        {"cov_type": "nonrobust"},
    ),
}
SHAPES |= {
    f"{name}, {rows:,} rows": ({"rows": rows, "regressors": 4}, *option)
    for name, option in OPTIONS.items()
    for rows in ((10_000, 100_000) if name in GROWING else (10_000,))
}
GROWTH = [("10,000 rows", "100,000 rows"), ("100,000 rows", "1,000,000 rows")]
GROWTH += [(f"{name}, 10,000 rows", f"{name}, 100,000 rows") for name in GROWING]


def prepare(shape, rng):
    """Return what builds and fits the model, and the bytes of its input."""
    sizes, options, ending, fit_options = (*SHAPES[shape], "", {})[:4]
    counts, exog = simulated(rng, **sizes)
    if "inflation_formula" in options:
        counts *= rng.logistic(size=counts.shape) > 0.4 * exog[:, [1]] - 1
    frames = [
        pd.DataFrame(block, columns=[f"{letter}{k + 1}" for k in range(block.shape[1])])
        for letter, block in (("y", counts), ("x", exog[:, 1:]))
    ]
    formula = " ~ ".join(" + ".join(frame) for frame in frames) + ending
    firm, year = np.divmod(np.arange(len(counts)), 10)
    data = pd.concat(frames, axis=1).assign(firm=firm, year=year, weight=rng.random(len(counts)))
    data = data.assign(times=rng.integers(1, 4, len(data)), time=rng.uniform(0.8, 1.2, len(data)))
    build = partial(sgdyn.SarmanovCount.from_formula, formula, data, **options)
    # The options are given by formula. The constructor is timed on the other shapes.
    quickest = (
        build if len(SHAPES[shape]) > 2 else partial(sgdyn.SarmanovCount, counts, exog, **options)
    )

    def fit():
        model = quickest()
        return (model.fit_constrained if "shared" in fit_options else model.fit)(**fit_options)

    return {"from_formula": build, "fit": fit}, counts.nbytes + exog.nbytes


def fit_once(builders):
    result = builders["fit"]()
    return result.bse.to_numpy().nbytes + result.cov_params().to_numpy().nbytes


def quick_calls(result):
    """Return the calls that must take no longer than a second, or than the fit."""
    model, above = result.model, {"which": "event", "event": "y1 > y2"}
    calls = {
        "summary": lambda: str(result.summary()),
        "table": lambda: str(sgdyn.table(result, "margeff")),
        "get_margeff": result.get_margeff,
        "predict": result.predict,
        "predict prob": lambda: result.predict(which="prob", y_values=range(5)),
        "predict cov": lambda: result.predict(which="cov"),
        "predict given": lambda: result.predict(given={"y1": model.endog[:, 0]}),
        "predict prob-zero": lambda: result.predict(which="prob-zero"),
        "predict one count's event": lambda: result.predict(which="event", event="y1 > 2"),
        "predict event": lambda: result.predict(**above),
        "predict given an event": lambda: result.predict(given="y1 > 0"),
        "get_prediction": lambda: result.get_prediction().summary_frame(),
        "get_prediction event": lambda: result.get_prediction(average=True, **above),
        "get_margeff event": lambda: result.get_margeff(**above),
        "get_margeff given an event": lambda: result.get_margeff("mean", given="y1 > 0"),
        "get_distribution": lambda: result.get_distribution()["y1"].ppf(0.9),
        "resid_pearson": lambda: result.resid_pearson,
        "t_test": lambda: (result.t_test("y1_x1 = y2_x2"), result.wald_test("y1_x1, y2_x2")),
        "simulate": result.simulate,
        "resid_quantile": result.resid_quantile,
        "wald_test_terms": lambda: (result.wald_test_terms(), result.llr_pvalue),
    }
    if model.family[0] != "poisson":
        calls["test_dispersion"] = result.test_dispersion
    if model.kernel != "independent":
        calls["test_independence"] = result.test_independence
        calls["predict correlation"] = lambda: result.predict(which="correlation")
        calls["get_margeff correlation"] = lambda: result.get_margeff(which="correlation")
    return calls


def time_calls(builders, rng):
    watch = Stopwatch()
    watch.time("from_formula", builders["from_formula"], waits=True)
    # The constructor fits the margins, when it has to choose a kernel.
    result = watch.time_fit("constructor and fit", builders["fit"])
    model, counts = result.model, result.model.endog
    if result._record.pairwise:
        watch.time("llf", lambda: (result.llf, result.llnull), waits=True)
    for name, call in quick_calls(result).items():
        watch.time(name, call)
    cell = tuple(np.median(counts, axis=0).round())
    joint = partial(result.predict, which="joint", y_values=cell)
    watch.time("predict joint", joint, waits=result._record.pairwise)
    watch.time("loglikeobs", result.loglikeobs, waits=result._record.pairwise)
    if counts.shape[1] == 2:
        watch.time("predict total", partial(result.predict, which="total", y_values=range(3)))
    save_and_load(watch, "", result)
    plots = {name: getattr(result, name) for name in PLOTS}
    if model.kernel != "independent":
        plots["plot_correlation"] = partial(result.plot_correlation, "x1")
        if not any(name.startswith("omega") for name in result.held):
            plots["plot_dependence"] = result.plot_dependence
    for name, plot in plots.items():
        watch.time_plot(name, plot)
    nrep = 4 if len(counts) > 20_000 else 20
    # A bootstrap draws clusters in one way.
    resample = partial(
        result.bootstrap, nrep, groups="firm" if result._record.errors.n_crossed else None
    )
    boot = watch.time(f"bootstrap, {nrep} draws", resample, True)
    watch.time("bootstrap summary", lambda: str(boot.summary()))
    watch.time("bootstrap get_margeff", boot.get_margeff)
    return watch
