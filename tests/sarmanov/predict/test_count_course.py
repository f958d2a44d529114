"""Simulation from chosen parameters, tests of terms, and what weights and clusters change."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from sgdyn import SarmanovCount

TRUTH = {"a_Intercept": 0.2, "a_x": 0.5, "b_Intercept": -0.3, "b_x": -0.2}
POISSON = {"family": "poisson", "kernel": "laplace"}


@pytest.fixture(scope="module")
def markets():
    rng, n = np.random.default_rng(0), 400
    columns = {"x": rng.uniform(-1, 1, n), "g": rng.choice(list("pqr"), n), "z": rng.random(n)}
    return pd.DataFrame(columns | {"firm": np.arange(n) % 12, "w": rng.uniform(0.2, 3, n)})


@pytest.fixture(scope="module")
def data(markets):
    truth = TRUTH | {"atanh_omega_a_b_Intercept": -0.4, "atanh_omega_a_b_z": 1.0}
    options = {"kernel": "gaussian_copula", "dependence_formula": "z"}
    return SarmanovCount.simulate_formula("a + b ~ x", markets, truth, rng=0, **options)


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"omega_a_b": 1.5}, POISSON),
        ({"omega_a_b_Intercept": -0.8, "omega_a_b_z": 2.0}, POISSON | {"dependence_formula": "z"}),
        (
            {"a_alpha": 0.4, "atanh_omega_a_b_Intercept": 0.5, "atanh_omega_a_b_z": -1.0},
            {"kernel": "gaussian_copula", "dependence_formula": "z"},
        ),
    ],
)
def test_chosen_parameters_are_recovered(markets, more, options):
    truth, rows = pd.Series(TRUTH | more), pd.concat([markets] * 25, ignore_index=True)
    drawn = SarmanovCount.simulate_formula("a + b ~ x", rows, truth, rng=1, **options)
    options = {"family": ["negbin", "poisson"]} | options
    fit = SarmanovCount.from_formula("a + b ~ x", drawn, **options).fit()
    assert "a" not in rows
    assert ((fit.params - truth[fit.params.index]).abs() < 3.5 * fit.bse).all()
    assert fit.tvalues.abs().iloc[-1] > 5


def test_simulation_reads_the_callers_functions_and_keeps_gaps(markets):
    def double(x):
        return 2 * x

    gaps = markets.assign(x=markets.x.mask(markets.index == 3))
    drawn = SarmanovCount.simulate_formula("y ~ double(x)", gaps, [3, 1], family="poisson", rng=0)
    assert drawn.y.isna().to_numpy().nonzero()[0].tolist() == [3]
    assert drawn.y.mean() == pytest.approx(np.exp(3 + 2 * gaps.x).mean(), rel=0.03)
    assert len(SarmanovCount.simulate_formula("y ~ 1", 7, {"Intercept": 0, "theta": 2})) == 7


@pytest.mark.parametrize(
    ("formula", "params", "options", "message"),
    [
        ("a + b ~ x", TRUTH | {"omega_a_b": 9}, POISSON, r"negative in .* \(omega_a_b = "),
        ("a + b ~ x", TRUTH | {"omega_a_b": 0.5}, {}, "Name the kernel"),
        ("a + b ~ x", TRUTH | {"omega": 0.5}, POISSON, "lack 'omega_a_b', and have the unknown"),
        ("a + b ~ x", [0, 0, 0, 0], {}, "Name the family"),
        ("a + b ~ x | firm", TRUTH, {}, "Absorbed effects"),
        (["a ~ x", "b ~ a"], TRUTH, {}, "simulate it first"),
        ("np.log(a) ~ x", TRUTH, {}, "must read like"),
    ],
)
def test_bad_choices_are_refused(markets, formula, params, options, message):
    with pytest.raises(ValueError, match=message):
        SarmanovCount.simulate_formula(formula, markets, params, **options)


def test_the_ratio_and_the_terms_match_statsmodels(data):
    formula = "b ~ g * x + z"
    ours = SarmanovCount.from_formula(formula, data, family="poisson").fit(cov_type="nonrobust")
    theirs = smf.poisson(formula, data).fit(disp=0, tol=1e-12)
    assert ours.llr_pvalue == pytest.approx(theirs.llr_pvalue, rel=1e-6)
    found, expected = (f.wald_test_terms(combine_terms=["z"], scalar=True) for f in (ours, theirs))
    expected = expected.table.iloc[:-1].astype(float)
    assert_allclose(found.table.loc[expected.index], expected, rtol=1e-6)
    assert list(ours.wald_test_terms(skip_single=True).table.index) == ["g", "g:x"]
    assert "g:x" in str(found)


@pytest.mark.parametrize("counts", ["a", "a + b"])
def test_overdispersion_does_not_make_idle_regressors_matter(counts):
    rng = np.random.default_rng(3)
    pvalues = []
    for _ in range(100):
        draws = rng.poisson(5 * rng.lognormal(size=(300, 1)), (300, 2))
        sample = pd.DataFrame(draws, columns=["a", "b"]).assign(x=rng.normal(size=300))
        fit = SarmanovCount.from_formula(f"{counts} ~ x", sample, family="poisson").fit()
        pvalues.append(fit.llr_pvalue)
    assert np.mean(np.less(pvalues, 0.05)) <= 0.12  # 5% and three standard errors
    assert "LLR p-value" not in str(fit.summary())


def test_after_robust_errors_the_ratio_and_the_wald_test_must_both_reject(data):
    model = SarmanovCount.from_formula("a ~ z", data, family="poisson")
    fit, ratio = model.fit(), smf.poisson("a ~ z", data).fit(disp=0, tol=1e-12).llr_pvalue
    assert_allclose(fit.llr_pvalue, max(ratio, fit.pvalues["z"]), rtol=1e-6)
    assert "LLR p-value" in str(model.fit(cov_type="nonrobust").summary())


def test_each_count_has_its_own_log_likelihood(data):
    fit = SarmanovCount.from_formula("a + b ~ x", data, family="poisson").fit()
    expected = [smf.poisson(f"{count} ~ x", data).fit(disp=0).llf for count in "ab"]
    fit.remove_data()
    assert_allclose(pickle.loads(pickle.dumps(fit)).llf_by_count[["a", "b"]], expected)


def test_few_clusters_give_students_t_everywhere(data):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}}
    fit = SarmanovCount.from_formula("a ~ 0 + g + z", data, family="poisson").fit(**options)
    assert fit.t_test("z = 0").pvalue == pytest.approx(2 * stats.t(11).sf(abs(fit.tvalues["z"])))
    assert fit.wald_test_terms().table.pvalue["z"] == pytest.approx(fit.pvalues["z"])
    joint = fit.wald_test("g[p] = g[q], g[q] = g[r], z = 0")
    assert fit.llr_pvalue == pytest.approx(stats.f(3, 11).sf(joint.statistic))
    linear = fit.get_prediction(data.head(2), which="linear").summary_frame()
    assert_allclose(linear.ci_upper - linear.predicted, stats.t(11).ppf(0.975) * linear.se)
    effects = fit.get_margeff()
    assert_allclose(effects.pvalues, 2 * stats.t(11).sf(effects.tvalues.abs()))


@pytest.mark.filterwarnings("ignore:With 12 clusters")
@pytest.mark.parametrize("formula", ["a ~ x + C(firm)", "a ~ C(firm)"])
def test_clusters_cannot_test_their_own_dummies(data, formula):
    model = SarmanovCount.from_formula(formula, data, family="poisson")
    tests = model.fit(cov_type="cluster", cov_kwds={"groups": "firm"}).wald_test_terms()
    assert np.isnan(tests.table.pvalue["C(firm)"])
    assert "own dummies" in " ".join(str(tests).split())


def test_terms_allow_for_constraints(data):
    model = SarmanovCount.from_formula("a + b ~ x + g", data, **POISSON)
    fit = model.fit_constrained("a_g[T.q] = a_g[T.r], b_x = 0")
    table = fit.wald_test_terms().table
    assert table.df_constraint[["a_g", "b_g", "b_x"]].tolist() == [1, 2, 0]
    assert table.pvalue["a_g"] == pytest.approx(fit.pvalues["a_g[T.q]"])
    assert fit.aic == pytest.approx(2 * 7 - 2 * fit.llf)


def test_weights_act_through_their_ratios(data):
    def outputs(weights):
        model = SarmanovCount.from_formula("a + b ~ x", data, weights=weights, family="poisson")
        fit = model.fit()
        event = {"which": "event", "event": "a > b"}
        average = fit.get_prediction(average=True, **event)
        assert average.predicted.item() == pytest.approx(
            np.average(fit.predict(**event), weights=weights)
        )
        line = fit.plot_residuals().axes[0].lines[1].get_xydata().ravel()
        effects = np.ravel(fit.get_margeff("median", **event).summary_frame())
        return np.r_[average.se, effects, fit.llr_pvalue, fit.llf_by_count, line]

    assert_allclose(outputs(data.w), outputs(1e6 * data.w), rtol=1e-4)
    plt.close("all")


@pytest.mark.slow
def test_the_plot_shows_the_average_correlation(data):
    options = {"family": "poisson", "dependence_formula": "z + g"}
    fit = SarmanovCount.from_formula("a + b ~ x", data, **options).fit()
    panels = {ax.get_xlabel(): ax.lines[1] for ax in fit.plot_dependence().axes}
    plt.close("all")

    def average(**values):
        covariance = fit.predict(data.assign(**values), which="cov")
        return (covariance["a", "b"] / np.sqrt(covariance["a", "a"] * covariance["b", "b"])).mean()

    assert_allclose(panels["g"].get_ydata(), [average(g=level) for level in "pqr"])
    z, drawn = panels["z"].get_xydata()[-1]
    assert drawn == pytest.approx(average(z=z))
    effect = fit.get_margeff(which="correlation").margeff["z"]
    assert effect == pytest.approx((average(z=data.z + 1e-4) - average()) / 1e-4, rel=1e-3)
