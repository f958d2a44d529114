"""Short panels of rare counts: the dispersion, and averages that involve both counts."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sgdyn
from sgdyn.sarmanov.data import count_data

model = sgdyn.SarmanovCount.from_formula


def panel(seed, n_firms, mean, alpha, spread=0.7, n_markets=None):
    """Three periods, in which the firms' effects on two counts correlate at 0.8."""
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(3 * n_firms), 3)
    year = rng.integers(n_markets, size=len(firm)) if n_markets else year
    effects = spread * rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], n_firms)[firm].T
    x = rng.normal(size=len(firm))
    means = np.exp(effects + 0.4 * x + 0.2 * rng.normal(size=year.max() + 1)[year])
    means *= mean / means.mean()
    a, b = rng.poisson(means * rng.gamma(1 / alpha, alpha, means.shape))
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "a": a, "b": b}), means


def alphas(n_samples, *world, **options):
    """Return the default fit's alpha in each sample, or NaN where it takes another family."""
    samples = (panel(seed, *world, **options)[0] for seed in range(n_samples))
    fits = (model("a ~ x | firm + year", each).fit() for each in samples)
    return np.array([fit.params.get("alpha", np.nan) for fit in fits])


def test_alpha_is_reported_whether_it_came_out_large_or_small():
    found = alphas(20, 300, 0.3, 0.5)
    assert np.isfinite(found).sum() >= 18
    assert np.nanmin(found) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "options", "tolerance"),
    # Three standard errors of each median
    [(0.3, {}, 0.11), (10, {"spread": 1.5}, 0.025)],
)
def test_alpha_is_centred_on_the_truth(mean, options, tolerance):
    assert np.nanmedian(alphas(400, 300, mean, 0.5, **options)) == pytest.approx(0.5, rel=tolerance)


@pytest.mark.slow
def test_a_second_factor_with_many_levels_inflates_alpha_little():
    """The effects use up 45% of the rows, which leaves a bias of about 5%."""
    assert 0.48 < np.median(alphas(200, 300, 3, 0.5, n_markets=100)) < 0.55


@pytest.mark.slow
def test_slopes_cover_beside_a_second_factor_with_many_levels():
    samples = (panel(seed, 300, 3, 0.5, n_markets=100)[0] for seed in range(400))
    fits = (model("a ~ x | firm + year", each, family="poisson").fit() for each in samples)
    low, high = np.array([fit.conf_int().loc["x"] for fit in fits]).T
    assert np.mean((low < 0.4) & (high > 0.4)) > 0.92  # 95%, less three standard errors


@pytest.mark.parametrize(("family", "intercept"), [("negbin1", 0.0), ("double_poisson", 1.5)])
def test_a_ratio_of_variance_to_mean_survives_very_unequal_rows_in_a_firm(family, intercept):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"firm": np.arange(6000) // 3, "x": rng.normal(size=6000)})
    data["effect"] = rng.normal(0, 0.6, 2000).repeat(3)
    data = sgdyn.SarmanovCount.simulate_formula(
        "a ~ x + effect", data, [intercept, 0.9, 1, 2], family=family, rng=rng
    )
    result = model("a ~ x | firm", data, family=family).fit()
    assert abs(result.params.iloc[-1] - 2) < 3 * result.bse.iloc[-1] < 1


def test_averaged_joint_chances_keep_the_correlation_of_the_effects():
    data, means = panel(0, 3000, 0.3, 0.5, spread=1.0)
    truth = np.mean(np.prod(1 - (1 + 0.5 * means) ** -2, axis=0))
    result = model("a + b ~ x | firm + year", data).fit()
    chance = result.get_prediction(which="event", event="a > 0 and b > 0", average=True)
    assert abs(chance.predicted - truth).item() < 2 * chance.se.item()
    with pytest.raises(ValueError, match="nothing to predict"):
        result.get_prediction(data.assign(x=np.nan), which="var", average=True)


@pytest.mark.parametrize("kernel", ["auto", "rank"])
def test_predicted_correlations_average_to_the_summarys(kernel):
    data = panel(1, 200, 0.5, 0.5)[0].assign(b=lambda d: d.b + (d.a > 2))
    result = model("a + b ~ x | firm + year", data, kernel=kernel).fit()
    result.save(file := io.BytesIO(), remove_data=True)
    file.seek(0)
    average = result.get_prediction(which="correlation", average=True).predicted.item()
    by_row = (
        result.predict(which="correlation"),
        sgdyn.load(file).predict(data, which="correlation"),
    )
    expected = result.correlation.loc["a", "b"]
    assert expected > 0.03
    assert_allclose([average, *map(np.mean, by_row)], expected, rtol=2e-3)


def test_the_german_panels_averages(real_data):
    data = real_data("german_health_1984_88")
    result = model("docvis + hospvis ~ outwork + hhninc | id + year", data).fit()
    average = result.get_prediction(which="correlation", average=True).predicted.item()
    assert average == pytest.approx(result.correlation.iloc[0, 1], abs=1e-4)
    both = "docvis > 0 and hospvis > 0"
    ((low, high),) = np.array(
        result.get_prediction(which="event", event=both, average=True).conf_int()
    )
    assert low < data.eval(both).mean() < high


def test_a_loaded_result_refits_its_effects_only_when_they_are_needed(monkeypatch):
    result = model("a + b ~ x | firm + year", panel(2, 60, 2, 0.5)[0]).fit()
    result.save(file := io.BytesIO())
    file.seek(0)
    refits, fit_panel = [], count_data.fit_panel
    monkeypatch.setattr(count_data, "fit_panel", lambda *args: refits.append(1) or fit_panel(*args))
    loaded = sgdyn.load(file)
    assert_allclose(loaded.predict(), result.predict())
    assert not refits
    assert_allclose(loaded.test_dispersion(), result.test_dispersion())
    assert_allclose(loaded.model.fit().bse, result.bse)
    assert len(refits) == 1


@pytest.mark.slow
def test_a_million_rows_take_under_five_times_their_own_memory():
    data, _ = panel(3, 333_333, 2, 0.5)
    data = data.assign(**{f"z{k}": np.cos(np.arange(len(data)) * k) for k in range(1, 5)})
    data["firm"] //= 7
    tracemalloc.start()
    model("a + b ~ x + z1 + z2 + z3 + z4 | firm + year", data).fit()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * data.memory_usage().sum() + 50e6
