"""What users do with absorbed effects: their formulas, mistakes, and all that follows a fit."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sgdyn

model = sgdyn.SarmanovCount.from_formula
FORMULA = "patents + trademarks ~ np.log(research) | firm + year"


@pytest.fixture(scope="module")
def data():
    return sgdyn.datasets.simulated_patents().query("firm <= 80")


@pytest.fixture(scope="module")
def result(data):
    return model(FORMULA, data).fit()


@pytest.mark.parametrize(
    "side",
    [
        "np.log(research)|C(firm)+`year`",
        "0 + np.log(research) | firm + year",
        "np.log(research) - 1 | firm + year + industry",  # industry is nested in firm
    ],
)
def test_spellings_of_one_model(data, result, side):
    other = model(f"patents + trademarks ~ {side}", data).fit()
    assert_allclose(other.params, result.params, rtol=1e-6)
    assert_allclose(other.aic, result.aic)


def test_factors_may_be_in_the_index_or_crossed_and_bars_in_calls(data, result):
    assert_allclose(model(FORMULA, data.set_index(["firm", "year"])).fit().params, result.params)
    side = "I((research > 5) | (year == 2013))"
    colon, caret = (model(f"patents ~ {side} | firm + industry{mark}year", data) for mark in ":^")
    assert_allclose(colon.fit().params, caret.fit().params)
    assert colon.fit().fixed_effects["industry:year"].index.names == ["industry", "year"]


def test_effects_add_up_to_the_predictions(data, result):
    effects, params = result.fixed_effects, result.params
    logs = params["patents_Intercept"] + params["patents_np.log(research)"] * np.log(data.research)
    logs += sum(data[name].map(effects[name].patents) for name in ("firm", "year"))
    assert np.isneginf(logs).any()
    assert_allclose(result.predict(data).patents, np.exp(logs), atol=1e-8)
    assert result.get_prediction().se.patents.isna().equals(np.isneginf(logs))


def test_a_missing_level_drops_its_row(data):
    holed = data.assign(firm=data.firm.mask(data.index % 50 == 0))
    fitted = model(FORMULA, holed).fit()
    assert fitted.model.n_dropped == holed.firm.isna().sum()
    assert_allclose(fitted.params, model(FORMULA, holed.dropna()).fit().params)
    assert fitted.predict(holed).patents.isna().equals(holed.firm.isna())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (
            "patents ~ research + industry | firm",
            r"constant within each 'firm'.*and also .* and 1 more",
        ),
        ("patents ~ research + year | firm + year", "'year' is constant within each 'year'"),
        ("patents ~ I(firm + year) | firm + year", "collinear with the absorbed effects"),
        ("patents ~ research | frim", "no column 'frim' to absorb. The columns begin 'firm'"),
        ("patents ~ research | firm + blank", "Column 'blank' is empty"),
        ("patents ~ research | firm | year", "After one |"),
        ("patents ~ research | ", "After one |"),
        ("patents ~ research | np.log(firm)", "After one |"),
        ("patents ~ 1 | firm + year + industry + research", "1 to 3 columns"),
        ("patents ~ 1 | firm:year", "fit 'patents' exactly"),
        (["patents ~ research | firm", "trademarks ~ research"], "the same factors"),
    ],
)
def test_mistakes_are_named_in_one_line(data, formula, message):
    with pytest.raises(ValueError, match=message.replace("|", r"\|")) as caught:
        model(formula, data.assign(blank=np.nan)).fit()
    assert len(str(caught.value)) < 200


def test_new_rows_need_levels_that_the_fit_links(data, result):
    with pytest.raises(ValueError, match=r"levels of 'firm' that the fit lacked.*9999"):
        result.predict(data[:3].assign(firm=9999))
    nested = model("patents ~ research | firm + industry", data).fit()
    with pytest.raises(ValueError, match="No fitted rows link the firm and the industry"):
        nested.predict(data.assign(industry=data.industry.iloc[0]))


@pytest.mark.parametrize("kernel", ["gaussian_copula", "laplace", "rank", "independent"])
def test_all_that_follows_a_fit(data, kernel, tmp_path):
    fitted = model(FORMULA, data, kernel=kernel).fit()
    assert fitted.cov_type == "cluster"
    assert fitted.invalid_rows == 0
    assert np.isfinite([fitted.llf, fitted.llr_pvalue, *fitted.bse]).all()
    assert_allclose(fitted.loglikeobs(data).sum(), fitted.llf)
    assert (fitted.simulate(rng=0)[fitted.predict() < 1e-8].fillna(0) == 0).all(axis=None)
    booted = fitted.bootstrap(8)
    for each in (fitted, booted):
        each.save(tmp_path / "fit")
        assert str(sgdyn.load(tmp_path / "fit").summary()) == str(each.summary())
    assert np.isfinite(booted.get_margeff().margeff_se).all()
    if kernel == "gaussian_copula":
        for name in ("rootogram", "joint", "residuals", "dependence"):
            assert getattr(fitted, f"plot_{name}")().axes
        plt.close("all")
        before = fitted.get_prediction(data[:9]).summary_frame()
        fitted.save(tmp_path / "bare", remove_data=True)
        after = sgdyn.load(tmp_path / "bare").get_prediction(data[:9]).summary_frame()
        pd.testing.assert_frame_equal(before, after)


def test_a_resample_is_the_fit_to_copies_of_its_firms(data, result):
    resample = result.bootstrap(2, rng=3).resamples.iloc[0]
    firms = np.sort(data.firm.unique())
    drawn = firms[np.random.default_rng(3).spawn(1)[0].integers(len(firms), size=len(firms))]
    copies = pd.concat([data[data.firm == firm].assign(firm=k) for k, firm in enumerate(drawn)])
    refit = model(FORMULA, copies, family=result.model.family).fit().params
    slopes = refit.index.str.contains("research")
    assert_allclose(resample[slopes], refit[slopes], rtol=1e-6)


def test_firms_are_resampled_though_the_years_are_more(data):
    firms = data.groupby("firm")[["patents", "trademarks"]].sum().min(axis=1).nlargest(5).index
    few = data[data.firm.isin(firms)].sort_values("firm", kind="stable")
    assert few.year.nunique() > len(firms)
    resample = model(FORMULA, few).fit().bootstrap(2, rng=3).resamples.iloc[0]
    drawn = np.sort(firms)[np.random.default_rng(3).spawn(1)[0].integers(5, size=5)]
    copies = pd.concat([few[few.firm == firm].assign(firm=k) for k, firm in enumerate(drawn)])
    refit = model(FORMULA, copies).fit().params
    slopes = refit.index.str.contains("research")
    assert_allclose(resample[slopes], refit[slopes], rtol=1e-6)


def test_the_bootstrap_draws_whole_levels(data, result):
    assert result.bootstrap(4, groups=data.firm // 2).m == 41
    with pytest.raises(ValueError, match="whole levels of 'firm'"):
        result.bootstrap(4, groups=data.index % 20)
    with pytest.raises(ValueError, match="method='pairs'"):
        result.bootstrap(4, "subsample")


def test_threads_change_nothing():
    data = pd.concat([sgdyn.datasets.simulated_patents(seed) for seed in range(9)])
    one, two = (model(FORMULA, data, n_jobs=n_jobs).fit() for n_jobs in (1, 2))
    assert one.params.equals(two.params)
    assert one.bse.equals(two.bse)


def test_a_level_without_events_cannot_have_one(data, result):
    is_empty = data.groupby("firm").patents.transform("sum") == 0
    assert np.isneginf(result.loglikeobs(data.assign(patents=1))).equals(is_empty)
    assert result.predict(given={"patents": 1}).isna().equals(is_empty)


def test_every_average_correlation_is_about_the_same(result):
    average = result.get_prediction(which="correlation", average=True).predicted
    assert_allclose(average, result.correlation.iloc[0, 1], rtol=0.05)


@pytest.mark.parametrize("mean", [300, 1e4])
def test_a_kernel_that_can_carry_nothing_is_held(data, mean):
    counts = np.random.default_rng(0).poisson(mean, (2, len(data)))
    large = data.assign(patents=counts[0], trademarks=counts[1])
    fitted = model(FORMULA, large, family="poisson", kernel="laplace").fit()
    assert fitted.held == ["omega_patents_trademarks"]
    assert "omega" in str(fitted.summary())


def test_one_event_a_level_says_nothing_of_the_dispersion(data):
    once = data.assign(patents=1 * (data.year == 2011 + data.firm % 8))
    test = model("patents + trademarks ~ 1 | firm", once).fit().test_dispersion()
    assert np.isnan(test.by_count.pvalue["patents"])
    assert test.df == 1
