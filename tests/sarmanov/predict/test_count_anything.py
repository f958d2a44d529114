"""Whatever the options, every call after a fit gives sound numbers or a refusal in plain words."""

import gc
import io
import pickle
import traceback
import warnings
import weakref
from contextlib import contextmanager

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import sgdyn
from sgdyn.counts.families.equation import FAMILIES

OPTIONS = [
    {"weights": "w"},
    {"freq_weights": "times"},
    {"exposure": "w"},
    {"offset": "x"},
    {"inflation_formula": "d"},
    {"inflation_formula": "1", "zero_truncated": True},
    {"dispersion_formula": "d"},
    {"dependence_formula": "x"},
    {"dependence_formula": "g"},
    {"parameterization": "mu"},
    {"dependence": "rho"},
    {"dispersion_formula": "x"},
    {"inflation_formula": "x"},
]
FITS = [
    {},
    {"method": "ml"},
    {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}},
    {"cov_type": "cluster", "cov_kwds": {"groups": ["firm", "year"]}},
    {"cov_kwds": {"groups": "firm"}},
    {"cov_kwds": {"groups": ["firm", "year"]}},
    {"cov_type": "nonrobust"},
    {"cov_type": "HC1"},
    {"method": "two_step"},
    {"constrain": False},
    {"shared": "x"},
    {"constraints": "a_x = 0.3"},
]
BOOTSTRAPS = [
    {},
    {},
    {"k_steps": 2, "interval": "percentile"},
    {"groups": "firm", "one_step": False},
    {"method": "parametric"},
    {"method": "rescaled", "interval": "equal_tailed"},
    {"method": "subsample"},
]


@contextmanager
def may_refuse(refusals):
    """Let through a ValueError that sgdyn itself words, and its warnings about a fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", ".*(clusters|resamples)")
        try:
            yield
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            line = traceback.extract_tb(error.__traceback__)[-1].line
            if not (frame.f_globals["__name__"].startswith("sgdyn") and line.startswith("raise")):
                raise
            refusals.append(str(error))


def random_fit(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    n, names = pick(30, 80, 250), pick("ab", "ab", "ab", "a", "abc")
    firm, year = np.divmod(np.arange(n), 5)
    data = pd.DataFrame({"firm": firm, "year": year, "x": rng.normal(size=n)})
    data = data.assign(d=rng.integers(2, size=n), g=rng.choice(list("pqr"), n))
    data = data.assign(w=rng.lognormal(0, 0.7, n), times=rng.integers(4, size=n))
    shock = pick(0, 0.4, 1) * rng.normal(size=n)
    for name in names:
        means = pick(0.2, 2, 2, 30) * np.exp(0.3 * data.x + pick(1, 1, -1) * shock)
        data[name] = rng.poisson(means) * (rng.random(n) > pick(0, 0, 0.3))
    data.loc[pick([], [3]), "x"] = np.nan
    kernel = pick(
        "auto", "auto", "laplace", "rank", "gaussian_copula", "independent", "waiting_time"
    )
    family = "gamma_count" if kernel == "waiting_time" else pick("auto", "auto", *FAMILIES)
    formula = " + ".join(names) + " ~ " + pick("x", "x + g", "x * d", "x | firm", "x + d | year")
    options, fit = pick({}, *OPTIONS) | pick({}, {}, *OPTIONS), pick({}, *FITS)
    if "|" in formula:  # absorbed effects refuse most of the others
        options, fit = pick({}, *OPTIONS[:4]), pick({}, *FITS[2:8])
    print(n, formula, family, kernel, options, fit)
    if "dependence" in options:
        kernel = "laplace"
    model = sgdyn.SarmanovCount.from_formula(formula, data, family=family, kernel=kernel, **options)
    is_tied = {"shared", "constraints"} & set(fit)
    return (model.fit_constrained if is_tied else model.fit)(**fit), data.dropna().head(3)


def calls_after(result, rows):
    """Return the calls by name. Each checks what must hold of its own answer."""
    names = result.model.count_names
    event = "a > b" if len(names) > 1 else "a > 1"
    chance = {"which": "event", "event": event}

    def events():
        both = [result.predict(rows, which="event", event=text) for text in (event, f"not {event}")]
        assert_allclose(sum(both), 1, rtol=1e-8)

    def given():
        share = result.predict(rows, which="event", event="a > 0").to_numpy()[:, None]
        two = np.array([result.predict(rows, given=f"a {sign} 0") for sign in ">="])
        two = two.reshape(2, 3, -1)
        two[0][share[:, 0] < 1e-9] = 0  # a level that is always 0 cannot be given more
        means = np.reshape(result.predict(rows), (3, -1))
        assert_allclose(share * two[0] + (1 - share) * two[1], means, rtol=1e-6, atol=1e-8)

    def grid():
        chances = result.predict(rows.head(1), which="prob")
        assert_allclose(chances.sum(axis=1), len(names))

    def known_counts():
        # Summed over a's values, b's chance given a is its own.
        row, other = rows.head(1), {names[-1]: 1}
        joint = result.predict(row, which="joint", y_values={"a": 0} | other).iloc[0, 0]
        zero = result.predict(row, which="event", event="a == 0").iloc[0]
        found = result.predict(row, which="prob", y_values=other, given={"a": 0}).iloc[0, 0]
        assert_allclose(found * zero, joint, rtol=1e-8, atol=1e-14)
        assert (result.predict(rows, which="var", given={"a": 1}).dropna() >= 0).all(axis=None)

    def moments():
        variances = np.reshape(result.predict(rows, which="var"), (3, -1))
        matrices = np.reshape(result.predict(rows, which="cov"), (3, len(names), len(names)))
        assert_allclose(np.diagonal(matrices, axis1=1, axis2=2), variances, rtol=1e-9)
        assert np.linalg.eigvalsh(matrices).min() >= -1e-9 * variances.max()

    def totals():
        small = result.predict(rows, which="event", event=" + ".join(names) + " < 3")
        chances = result.predict(rows, which="total", y_values=range(3))
        # A copula of three counts takes a lattice rule, which has two digits at the very worst.
        is_rough = len(names) > 2 and result.model.kernel == "gaussian_copula"
        assert_allclose(chances.sum(axis=1), small, rtol=1e-2 if is_rough else 1e-8)

    def distribution():
        law = result.get_distribution(rows)
        law = law["a"] if len(names) > 1 else law
        assert (law.cdf(law.ppf(0.9)) >= 0.9 - 1e-9).all()
        assert (result.loglikeobs(rows) <= 1e-9).all()

    def hypotheses():
        alone = result.t_test(f"{names[-1]}_x = 1" if len(names) > 1 else "x = 1")
        assert 0 <= alone.pvalue <= 1 or result._record.constraints
        assert "x = 1" in str(alone.summary())

    def intervals(**options):
        found = result.get_prediction(rows, **options)
        limits = found.conf_int().to_numpy().reshape(3, -1, 2)
        # An absorbed level without events has no standard error.
        known = np.isfinite(limits).all(axis=2) | (not result.fixed_effects)
        (low, high), predicted = limits[known].T, np.reshape(found.predicted, (3, -1))[known]
        room = 1e-9 * np.abs(high).max(initial=0)
        assert np.all((low - room <= predicted) & (predicted <= high + room))

    def effects(**options):
        found = result.get_margeff(**options)
        assert np.isfinite(found.margeff).all() or "No effect is given" in str(found)

    def simulated():
        assert (result.simulate(rng=0).dropna() >= 0).all(axis=None)
        assert np.isfinite(result.resid_quantile().dropna()).all(axis=None)

    def saved():
        assert str(pickle.loads(pickle.dumps(result)).summary()) == str(result.summary())

    def without_data():
        file = io.BytesIO()
        pickle.loads(pickle.dumps(result)).save(file, remove_data=True)
        bare = sgdyn.load(io.BytesIO(file.getvalue()))
        assert str(bare.summary()) == str(result.summary())
        assert_allclose(bare.predict(rows, **chance), result.predict(rows, **chance))

    def plots():
        for name in ("rootogram", "residuals", "joint", "correlation", "dependence"):
            getattr(result, f"plot_{name}")(**{"by": "x"} if name == "correlation" else {})
            plt.close("all")

    return {
        "summary": lambda: result.summary(eform=True, drop="x").as_latex(),
        "table": lambda: str(sgdyn.table(result)),
        "terms": lambda: (str(result.wald_test_terms()), result.llr_pvalue),
        "hypotheses": hypotheses,
        "independence": result.test_independence,
        "score test": lambda: result.test_independence("score"),
        "dispersion": result.test_dispersion,
        "events": events,
        "given": given,
        "grid": grid,
        "known counts": known_counts,
        "moments": moments,
        "totals": totals,
        "distribution": distribution,
        "residuals": lambda: (result.resid_pearson, result.llf_by_count, result.prsquared),
        "mean": intervals,
        "mean given an event": lambda: intervals(given="a > 0"),
        "variance": lambda: intervals(which="var"),
        "event": lambda: intervals(**chance),
        "zero": lambda: intervals(which="prob-zero"),
        "nonzero": lambda: intervals(which="mean-nonzero"),
        "correlation": lambda: intervals(which="correlation"),
        "effects": lambda: effects(dummy=True),
        "effects on an event": lambda: effects(at="mean", **chance),
        "effects on the correlation": lambda: effects(at="median", which="correlation"),
        "elasticities given an event": lambda: effects(at="mean", method="eydx", given="a > 0"),
        "average effects on an event": lambda: effects(dummy=True, which="event", event="a > 1"),
        "simulate": simulated,
        "save": saved,
        "remove_data": without_data,
        "plots": plots,
    }


@pytest.mark.parametrize(
    "seeds",
    [range(2), *(pytest.param(range(k, k + 8), marks=pytest.mark.slow) for k in (2, 14))],
    ids=str,
)
def test_everything_follows_any_fit(seeds):
    answered, refusals = 0, []
    for seed in seeds:
        rng, results = np.random.default_rng(seed), []
        with may_refuse(refusals):
            fit, rows = random_fit(rng)
            results.append(fit)
            results.append(fit.bootstrap(8, **BOOTSTRAPS[rng.integers(len(BOOTSTRAPS))]))
        for result in results:
            for name, call in calls_after(result, rows).items():
                with may_refuse(refusals):
                    # The resamples change no plot's code, and plots are slow.
                    if name != "plots" or (result is fit and seeds.start):
                        call()
                        answered += 1
    assert answered > 3 * len(refusals), refusals


@pytest.mark.slow
def test_waiting_times_converge_where_the_peak_passes_between_counts():
    rng = np.random.default_rng(2)
    x, shock = rng.normal(size=(2, 60))
    counts = rng.poisson(2 * np.exp(0.3 * x + shock), (2, 60)).T
    options = {"family": "gamma_count", "kernel": "waiting_time"}
    fit = sgdyn.SarmanovCount(counts, np.c_[np.ones(60), x], **options).fit()
    assert fit.converged
    assert fit.at_boundary
    assert fit.mle_retvals["iterations"] < 40
    assert fit.invalid_rows == 0
    assert fit.llnull < fit.llf


def test_a_result_lets_go_of_its_rows():
    fit = sgdyn.SarmanovCount.from_formula(
        "incumbent + entrant ~ year92", sgdyn.datasets.tariffs()
    ).fit()
    rows = weakref.ref(fit.model.observed)
    fit.remove_data()
    gc.collect()
    assert rows() is None
