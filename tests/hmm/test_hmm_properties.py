"""Any mix of group options on an ordinary panel: all that follows a fit works, or says why not."""

import io
import traceback
import warnings
from contextlib import contextmanager

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sgdyn

# The first value of each is the usual one, and is drawn at least half of the time.
CHOICES = {
    "firms": [30, 1, 3, 8],
    "periods": [7, 2, 3, 25, 60],
    "holes": [0.05, 0, 0.3],
    "turnover": [True, False],
    "times": ["years", "quarters"],
    "variables": [
        "a + b",
        "a",
        "a + C(kind) + b",
        "C(kind) + C(flag)",
        "diff(a) + b",
        "pile",
        "counts",
    ],
    "k_groups": [2, 1, 3, 4],
    "family": ["normal", "t"],
    "covariance": ["full", "diagonal", "tied"],
    "dynamics": ["markov", "markov", "static", "independent", "by_period"],
    "time_effects": [False, False, True],
    "controls_formula": [None, "z", "lag(a)", "C(sector) + lag(z, 2)"],
    "switching_formula": [None, None, "x", "lag(b) + flag"],
    "transition_formula": [None, "x", "x + I(x ** 2)", "lag(x) + C(sector)"],
    "initial_formula": [None, None, None, "z"],
    "exit": [False, False, True],
    "allowed_moves": [None, None, "adjacent", "upward", "downward"],
    "initial": ["free", "free", "entrants", "stationary"],
    "penalize_slopes": [True, True, True, False],
    "fit": ["ml", "nonrobust", "gibbs", "gibbs", "firms", "parametric", "em"],
    "interval": ["symmetric", "equal_tailed", "percentile"],
}
OF_THE_PANEL = "firms", "periods", "holes", "turnover", "times", "variables", "fit", "interval"
COUNTS = [
    ("poisson", "independent"),
    ("negbin", "rank"),
    ("double_poisson", "laplace"),
    ("poisson", "gaussian_copula"),
]


def draw_case(rng):
    """Draw options, mending the commonest refusals so that most cases reach a fit."""
    case = {
        name: values[rng.integers(len(values)) * (rng.random() < 0.6)]
        for name, values in CHOICES.items()
    }
    if case["variables"] in ("counts", "C(kind) + C(flag)"):
        for name in (
            "family",
            "covariance",
            "time_effects",
            "controls_formula",
            "switching_formula",
        ):
            case[name] = CHOICES[name][0]
    if case["variables"] == "counts":
        case["family"], case["kernel"] = COUNTS[rng.integers(len(COUNTS))]
        case["fit"] = case["fit"].replace("gibbs", "ml")
    if case["dynamics"] != "markov":
        case["transition_formula"] = None
    if case["dynamics"] == "independent":
        case |= {"allowed_moves": None, "initial_formula": None, "initial": "free"}
    if case["initial"] == "stationary":
        case |= {"transition_formula": None, "initial_formula": None, "exit": False}
    case["turnover"] |= case["exit"] or case["initial"] == "entrants"
    case["time_effects"] &= case["firms"] > 1
    return case


def draw_panel(rng, case):
    n_firms, n_periods = shape = case["firms"], case["periods"]
    groups = (rng.integers(2, size=(n_firms, 1)) + (rng.random(shape) < 0.15).cumsum(axis=1)) % 2
    firm, period = np.indices(shape)
    a, b, x, z, roa = rng.normal(size=(5, *shape)) + rng.normal(0, 0.5, (5, n_firms, 1))
    columns = {"a": 50 + 10 * (a + 3 * groups), "b": (b - 2 * groups) / 100, "x": x, "z": z}
    columns |= {"roa": roa + groups, "flag": 1.0 * (rng.random(shape) < 0.7 * groups)}
    columns |= {"m": rng.poisson(1 + 5 * groups), "n": rng.poisson(np.exp(a / 3) * (0.2 + groups))}
    columns["kind"] = np.array(["bank", "fund", "trust"])[groups + rng.integers(2, size=shape)]
    columns["share"] = columns["flag"] * np.exp(b - 3)
    frame = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    frame = frame.mask(rng.random(frame.shape) < case["holes"] / 2)
    times = 2001 + period.ravel()
    if case["times"] == "quarters":
        times = pd.period_range("2001Q1", periods=n_periods, freq="Q")[period.ravel()]
    frame = frame.assign(id=[f"firm {i}" for i in firm.ravel()], year=times)
    frame = frame.assign(sector=firm.ravel() % 3, positive=frame.share.where(frame.share > 0))
    kept = rng.random(shape) >= case["holes"] / 2
    if case["turnover"]:
        first, last = rng.integers(-n_periods, n_periods // 2, (2, n_firms, 1))
        kept &= (period >= first) & (period < n_periods - last)
    return frame[kept.ravel()]


def fit(case, frame):
    formulas = {"counts": "m + n", "pile": "a + C(share > 0) + np.log(positive)"}
    options = {name: value for name, value in case.items() if name not in OF_THE_PANEL}
    formula = formulas.get(case["variables"], case["variables"])
    model = sgdyn.StrategicGroupHMM.from_formula(
        formula, frame, entity="id", time="year", **options
    )
    if case["fit"] == "gibbs":
        cov_type = "cluster" if case["interval"] == "symmetric" else "nonrobust"
        return model.fit_gibbs(120, 30, 2, cov_type=cov_type, n_jobs=1)
    if case["fit"] == "em":  # which stops short of a maximum
        return model.fit(method="em", maxiter=5, tol=0, n_jobs=1)
    cov_type = "nonrobust" if case["fit"] == "nonrobust" else "cluster"
    result = model.fit(maxiter=600, starts=4, cov_type=cov_type, n_jobs=1)
    if case["fit"] in ("firms", "parametric"):
        return result.bootstrap(12, case["fit"], interval=case["interval"], n_jobs=1)
    return result


@contextmanager
def may_refuse():
    """Let through the errors and the warnings that sgdyn itself words."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            yield
        except (ValueError, NotImplementedError) as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if not (last.filename.startswith(sgdyn.__path__[0]) and last.line.startswith("raise")):
                raise


def assert_probabilities(table):
    table = table.dropna(how="all")
    assert len(table)
    assert (table >= 0).all(axis=None)
    assert_allclose(table.sum(axis=1), 1)


def assert_finite(table):
    assert np.isfinite(table).all(axis=None)


def assert_ordered(table):
    assert not (table.lower > table.upper + 1e-9).any()


def check_forecast_limits(result, **options):
    assert_finite(limits := result.forecast(3, "interval", **options))
    assert_ordered(limits.stack(0, future_stack=True))


def check_saving(result, remove_data):
    result.save(file := io.BytesIO(), remove_data=remove_data)
    assert str(sgdyn.load(io.BytesIO(file.getvalue())).summary()) == str(result.summary())


def check_covariance(result):
    errors = np.sqrt(np.diag(result.cov_params()))
    assert_allclose(result.bse.fillna(pd.Series(errors, result.params.index)), errors)


def check_tables(result):
    summary = result.summary()
    assert summary.as_csv().count("\n") > summary.as_html().count("<table")
    for name in summary.table_names[2:]:
        with may_refuse():
            assert str(sgdyn.table(result, name, beneath="std_err"))


def quick_calls(result, frame):
    """Return what follows a fit without a refit or a plot, by name."""
    late, first = (
        frame[frame.year >= frame.year.sort_values().iloc[len(frame) // 2]],
        frame.id.iloc[0],
    )
    entrants = frame.assign(id=frame.id.replace(first, "newcomer"))
    calls = {
        "estimates": lambda: assert_finite(np.r_[result.llf, result.params, result.means.stack()]),
        "summary": lambda: (str(summary := result.summary()), summary.as_latex()),
        "conf_int": lambda: assert_ordered(result.conf_int().set_axis(["lower", "upper"], axis=1)),
        "smoothed": lambda: assert_probabilities(result.smoothed_probabilities),
        "predict": lambda: assert_probabilities(result.predict(late, "filtered")),
        "predict afresh": lambda: assert_probabilities(result.predict(entrants, history=False)),
        "viterbi": lambda: result.viterbi(late),
        "loglikeobs": lambda: assert_finite(result.loglikeobs(entrants)),
        "forecast": lambda: assert_probabilities(result.forecast(2)),
        "forecast means": lambda: assert_finite(result.forecast(3, "mean", include_exited=True)),
        "forecast limits": lambda: check_forecast_limits(result),
        "forecast new rows": lambda: check_forecast_limits(result, exog=late, carry=False),
        "simulate": lambda: (result.simulate(rng=0), result.simulate(4, 3, rng=0)),
        "test_outcome": lambda: str(result.test_outcome("roa", controls="lag(z)", effects="year")),
        "split_variance": lambda: str(result.split_variance("roa")),
        "t_test": lambda: str(result.t_test(np.eye(len(result.params))[:1])),
        "wald_test": lambda: str(result.wald_test(np.eye(len(result.params))[-2:])),
        "cov_params": lambda: check_covariance(result),
        "tables": lambda: check_tables(result),
        "compare": lambda: str(sgdyn.compare({"one": result, "other": result}, by="agreement")),
        "rename": lambda: str(result.rename_groups(list("wxyz")[: len(result.means)]).summary()),
        "align_to": lambda: (result.align_to(result), result.agreement(result)),
        "table": lambda: str(sgdyn.table({"one": result, "other": result})),
        "save": lambda: check_saving(result, False),
        "save without data": lambda: check_saving(result, True),
    }
    of_moves = "transition", "initial", "stationary", "expected_durations", "mobility"
    for name in (
        "means",
        "shares",
        *of_moves,
        "exit",
        "expected_lifetimes",
        "founders",
        "entrants",
    ):
        calls[f"interval {name}"] = lambda name=name: assert_ordered(result.interval(name))
    for name in ("time_effects", "control_effects", "switching_effects", "tail_df"):
        calls[f"interval {name}"] = lambda name=name: (getattr(result, name), result.interval(name))
    names = ["pvalues", "covariances", "shares", "average_transition", "modes", "llnull", "resid"]
    names += [name for name in ("icl", "resamples") if hasattr(type(result), name)]
    for name in names:
        calls[name] = lambda name=name: getattr(result, name)
    methods = "switches", "turnover", "test_asymmetry", "test_groups", "residual_checks", "roster"
    methods += "odds_ratios", "average_effects", "initial_odds_ratios", "survival"
    return calls | {name: lambda name=name: str(getattr(result, name)()) for name in methods}


def slow_calls(result, frame):
    """Return the calls that refit or draw."""
    times = frame.year.drop_duplicates().sort_values()
    middle, one = times.iloc[len(times) * 2 // 3], {"n_jobs": 1}
    calls = {
        "backtest": lambda: str(result.backtest(middle, refits=1, **one)),
        "stability": lambda: str(result.stability(3, starts=2, **one)),
        "test_break": lambda: str(result.test_break(middle)),
        "test_covariate": lambda: str(result.test_covariate()),
        "test_homogeneity": lambda: str(result.test_homogeneity(3, **one)),
        "select_groups": lambda: str(sgdyn.select_groups(result.model, [1, 2], folds=2, **one)),
    }
    if result.is_bayesian:
        calls["diagnostics"] = lambda: (result.diagnostics(), result.draws)
        calls["marginal"] = lambda: assert_finite(result.log_marginal_likelihood(**one))
    for name in (name for name in dir(type(result)) if name.startswith("plot_")):
        calls[name] = lambda name=name: plt.close(getattr(result, name)())
    return calls


def run_case(seed, kinds_of_calls, guard=may_refuse):
    """Fit one case and make its calls; return whether there was a fit."""
    rng, result = np.random.default_rng(seed), None
    frame = draw_panel(rng, case := draw_case(rng))
    with guard():
        result = fit(case, frame)
    for calls in kinds_of_calls if result else ():
        for call in calls(result, frame).values():
            with guard():
                call()
    return result is not None


def test_what_follows_a_fit():
    assert sum(run_case(seed, [quick_calls]) for seed in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 120, 10))
def test_all_that_follows_a_fit(first):
    seeds = range(first, first + 10)
    assert sum(run_case(seed, [quick_calls, slow_calls]) for seed in seeds) >= 3
