"""The default errors of a coefficient that one or a few clusters identify."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import sgdyn

BY_FIRM = {"cov_kwds": {"groups": "firm"}}
POOLED, ABSORBED = "a ~ x + treat", "a ~ x + treat | firm + year"


def placebo(seed, start=0, level=0.3, drift=0.0, n_firms=30, n_years=20, n_treated=1, size=1):
    """The first firms are treated from year `start`, to no effect. Firm 0 has its own `size`."""
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(n_firms * n_years), n_years)
    x, walks = rng.normal(size=len(firm)), rng.normal(size=(n_firms, n_years)).cumsum(axis=1)
    index = 1 + 0.3 * x + level * rng.normal(size=n_firms)[firm] + drift * walks.ravel()
    a, b = rng.poisson(np.exp(index) * np.where(firm, 1, size), (2, len(x)))
    treat = 1.0 * (firm < n_treated) * (year >= start)
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "treat": treat, "a": a, "b": b})


def event_study(seed, n_treated, n_firms=40, n_leads=5):
    """Fit some leads of a treatment that has no effect, before it or after."""
    data = placebo(seed, 15, drift=0.05, n_firms=n_firms, n_treated=n_treated)
    leads = (15 - data.year).where((data.firm < n_treated) & (data.year >= 15 - n_leads), 0)
    leads = leads.clip(lower=0)
    return fit("a ~ C(lead) + treat | firm + year", data.assign(lead=leads))


def fit(formula, data, family="poisson", **options):
    return sgdyn.SarmanovCount.from_formula(formula, data, family=family).fit(**BY_FIRM, **options)


def notes(result):
    return " ".join(str(result.summary()).split())


def test_the_error_is_the_spread_of_the_other_firms():
    data = placebo(0).assign(a=lambda d: d.a + 5)
    means = data.groupby("firm").a.mean()
    data.loc[data.firm == 0, "a"] = round(means[1:].mean())
    # A new firm's mean against that of 29 others, as in a prediction interval
    expected = means[1:].std() / means[1:].mean() * np.sqrt(1 + 1 / 29)
    assert_allclose(fit("a ~ treat", data).bse["treat"], expected, rtol=0.03)


@pytest.mark.parametrize(("n_treated", "n_firms"), [(2, 100), (3, 100), (2, 5000)])
def test_a_few_treated_firms_that_agree_still_have_an_error(n_treated, n_firms):
    data = placebo(0, n_firms=n_firms, n_treated=n_treated).assign(a=lambda d: d.a + 5)
    means = data.groupby("firm").a.mean()[n_treated:]
    data.loc[data.treat == 1, "a"] = round(means.mean())
    # Their scores are 0, but their mean has 1 / n of the variance of any other firm's.
    expected = means.std() / means.mean() * np.sqrt(1 / n_treated + 1 / len(means))
    result = fit("a ~ treat", data)
    assert_allclose(result.bse["treat"], expected, rtol=0.03)
    assert "Identified by one or a few clusters: treat." in notes(result)


def test_a_small_treated_firm_does_not_hide_the_noise_of_a_large_one():
    data = placebo(0, 10, level=0, drift=0.1, n_firms=24, n_treated=2, size=10)
    alone = fit(ABSORBED, data.assign(treat=data.treat * (data.firm == 0)))
    assert 0.8 < fit(ABSORBED, data).bse["treat"] / alone.bse["treat"] < 1.25


@pytest.mark.parametrize("n_treated", [12, 200])
def test_a_joint_test_counts_the_clusters_that_it_rests_on(n_treated):
    result = event_study(0, n_treated, n_firms=400)
    test = result.wald_test([name for name in result.params.index if "lead" in name])
    row = result.wald_test_terms().table.loc["C(lead)"]
    assert_allclose([row.pvalue, row.df_denom], [test.pvalue, test.df_denom])
    # Hotelling's limit for the firms that inform the leads: the treated, or all if half are
    df = 11 if n_treated == 12 else 399
    limit = stats.f.ppf(0.95, 5, df - 4) * df / (df - 4)
    assert_allclose(stats.f.ppf(0.95, 5, test.df_denom), limit, rtol=0.25)
    assert result.wald_test("treat").df_denom == 399
    usual = result.model.fit(cov_type="cluster").wald_test_terms().table
    assert (usual.df_denom == 399).all()


def test_more_restrictions_than_treated_firms_are_refused():
    result = event_study(0, 9, n_firms=400, n_leads=12)
    assert np.isnan(result.wald_test_terms().table.pvalue["C(lead)"])
    with pytest.raises(ValueError, match=r"12 restrictions needs more clusters.*about (8|9|10)\."):
        result.wald_test([name for name in result.params.index if "lead" in name])


def test_two_ways_count_their_clusters_apart():
    data = placebo(8, level=0, n_years=30)
    data[list("pqrs")] = np.random.default_rng(0).normal(size=(len(data), 4))
    model = sgdyn.SarmanovCount.from_formula("a ~ x + p + q + r + s", data, family="poisson")
    fits = (model.fit(cov_kwds={"groups": way}) for way in ("firm", "year", ["firm", "year"]))
    *apart, both = (each.wald_test(np.eye(6, dtype=object)[1:]).df_denom for each in fits)
    assert both == pytest.approx(min(apart))
    assert both > 8


@pytest.mark.parametrize("given", [{"x": 0}, ("x = 0", "treat = 0"), [[0, np.nan, 1]]])
def test_other_kinds_of_hypothesis_are_refused(given):
    with pytest.raises(ValueError, match="Give hypotheses as text"):
        fit(POOLED, placebo(0)).wald_test(given)


@pytest.mark.parametrize("formula", ["a ~ x", "a ~ x | firm"])
def test_a_bootstrap_of_few_clusters_has_the_tails_of_t(formula):
    result = fit(formula, placebo(7, n_firms=6))
    booted = result.bootstrap(400, rng=0)
    reach = np.ptp(booted.conf_int().loc["x"].to_numpy()) / 2
    # Resampling 6 clusters also shrinks a variance by 5 / 6.
    assert_allclose(reach / booted.bse["x"], stats.t.ppf(0.975, 5) * np.sqrt(6 / 5), rtol=0.12)


@pytest.mark.parametrize("n_firms", [30, 5000])
def test_without_shared_shocks_it_is_about_the_models(n_firms):
    data = placebo(1, start=10, n_firms=n_firms).sample(frac=1, random_state=0)
    result = fit(ABSORBED, data)
    own = data[data.firm == 0].groupby("treat").a.sum()
    assert 0.98 < result.bse["treat"] / np.sqrt((1 / own).sum()) < 1.25
    result.save(file := io.BytesIO(), remove_data=True)
    file.seek(0)
    assert "Identified by one or a few clusters: treat." in notes(sgdyn.load(file))


@pytest.mark.filterwarnings("ignore:.*a slope had no finite estimate")  # firm 0 was not drawn
@pytest.mark.parametrize("formula", [POOLED, ABSORBED])
def test_the_bootstrap_has_that_error_too(formula):
    result = fit(formula, placebo(2, start=10))
    booted = result.bootstrap(60, rng=0)
    assert_allclose(booted.bse["treat"], result.bse["treat"], rtol=0.3)
    unclustered = result.model.fit(cov_type="HC0").bootstrap(60, groups="firm", rng=0)
    usual = result.model.fit(cov_type="cluster", **BY_FIRM).bootstrap(60, rng=0)
    assert_allclose([unclustered.bse, usual.bse], [booted.bse] * 2, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:With 30 clusters")
@pytest.mark.parametrize(
    ("effects", "period"),
    [("+ C(firm) + C(year)", "year"), ("+ C(year) | firm", "year"), ("+ post | firm", "post")],
)
def test_dummies_mark_the_periods_as_absorbed_ones_do(effects, period):
    data = placebo(6, start=10, drift=0.1).assign(post=lambda d: 1 * (d.year >= 10))
    expected = fit(f"{POOLED} | firm + {period}", data).bse["treat"]
    assert_allclose(fit(POOLED + effects, data).bse["treat"], expected, rtol=0.05)


@pytest.mark.filterwarnings("ignore:With 30 clusters")
def test_dummies_for_the_clusters_leave_the_slopes_alone(monkeypatch):
    data, formula = placebo(3, drift=0.1), "a + b ~ x + C(firm)"
    result = fit(formula, data, "negbin")
    assert "a_Intercept, 29 terms of a_C(firm), b_Intercept" in notes(result)
    monkeypatch.setattr("sgdyn.counts.fit.lone_clusters.find_lone", lambda *_: [])
    others = ["a_x", "b_x", "a_alpha", "omega_a_b"]
    assert_allclose(result.bse[others], fit(formula, data, "negbin").bse[others], rtol=1e-6)


def test_the_usual_errors_are_statsmodels():
    data = placebo(4)
    peer = smf.poisson(POOLED, data).fit(disp=0, cov_type="cluster", cov_kwds={"groups": data.firm})
    assert_allclose(fit(POOLED, data, cov_type="cluster").bse, peer.bse, rtol=1e-5)


def test_a_regressor_of_many_clusters_gets_no_note():
    data = placebo(5).assign(treat=lambda d: 1.0 * (d.firm < 15) * (d.year >= 10))
    assert "a few clusters" not in notes(fit(POOLED, data)) + notes(fit(ABSORBED, data))


DESIGNS = pytest.mark.parametrize(
    ("formula", "start", "drift"),
    [
        (POOLED, 0, 0.0),
        (ABSORBED, 10, 0.0),
        (ABSORBED, 10, 0.1),
        (POOLED + " + C(firm) + C(year)", 10, 0.1),
    ],
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With 30 clusters")
@DESIGNS
def test_a_placebo_is_rejected_no_more_than_it_should_be(formula, start, drift):
    fits = (fit(formula, placebo(seed, start, drift=drift)) for seed in range(1000))
    share = np.mean([each.pvalues["treat"] < 0.05 for each in fits])
    print(f"rejected in {share:.1%}")
    assert 0.01 < share < 0.067  # 2.5 standard errors above 5%


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With .* clusters")
@DESIGNS
@pytest.mark.parametrize(("n_treated", "n_firms"), [(2, 24), (3, 50)])
def test_nor_is_that_of_a_few_firms(formula, start, drift, n_treated, n_firms):
    design = {"drift": drift, "n_firms": n_firms, "n_treated": n_treated}
    fits = (fit(formula, placebo(seed, start, **design)) for seed in range(1000))
    rows = [(each.params["treat"], each.bse["treat"], each.pvalues["treat"]) for each in fits]
    estimates, errors, pvalues = np.transpose(rows)
    share, width = np.mean(pvalues < 0.05), np.median(errors) / estimates.std()
    print(f"rejected in {share:.1%}; the median error is {width:.2f} times the true one")
    assert share < 0.067
    assert width < np.sqrt(2)  # what the jackknife of two firms gives on average


@pytest.mark.slow
def test_nor_where_one_of_two_treated_firms_is_large():
    panels = (placebo(seed, 10, 0, 0.1, 24, n_treated=2, size=10) for seed in range(1000))
    share = np.mean([fit(ABSORBED, data).pvalues["treat"] < 0.05 for data in panels])
    print(f"rejected in {share:.1%}")
    assert 0.01 < share < 0.067


@pytest.mark.slow
@pytest.mark.parametrize("n_treated", [3, 6, 8, 12, 20])
@pytest.mark.parametrize(("n_leads", "n_firms"), [(5, 40), (11, 40), (11, 200)])
def test_nor_are_parallel_trends(n_treated, n_leads, n_firms):
    fits = (event_study(seed, n_treated, n_firms, n_leads) for seed in range(400))
    pvalues = np.array([each.wald_test_terms().table.pvalue["C(lead)"] for each in fits])
    share = np.mean(pvalues < 0.05)
    print(f"rejected in {share:.1%}, and refused in {np.isnan(pvalues).mean():.0%}")
    assert share < 0.077  # 2.5 standard errors above 5%
