"""Many time effects, without their matrix, have the errors of the whole information."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sgdyn
from sgdyn.hmm.mle import covariance, information, time_profile


def make_panel(n_firms, n_periods):
    """Groups that overlap, shocks, holes, a period with no row, and firms that come and go."""
    rng = np.random.default_rng(0)
    firm, period = np.divmod(np.arange(n_firms * n_periods), n_periods)
    group = (rng.random(len(firm)) < 0.1).cumsum() % 2
    rows = rng.standard_t(8, (len(firm), 3)) + rng.normal(size=(n_periods, 3))[period]
    panel = pd.DataFrame(rows + np.outer(group, [2.5, 1, 0]), columns=["a", "b", "x"])
    panel = panel.assign(firm=firm, period=period, kind=rng.random(len(firm)) < 0.3 + 0.3 * group)
    panel["b"] = panel.b.mask((rng.random(len(firm)) < 0.1) | (period == 3))
    return panel[(period != 5) & (period >= firm % 3) & (period < n_periods - firm % 4)]


def fit(panel, formula="a + b", cov_type="cluster", **options):
    keys = {"entity": "firm", "time": "period", "time_effects": True}
    model = sgdyn.StrategicGroupHMM.from_formula(formula, panel, 2, **keys, **options)
    return model.fit(starts=2, cov_type=cov_type)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "t", "controls_formula": "x"},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in [
                {"cov_type": "nonrobust", "covariance": "tied"},
                {"dynamics": "static"},
                {"formula": "a + b + C(kind)"},
                {"switching_formula": "lag(a)", "exit": True},
                {"transition_formula": "x", "initial": "entrants"},
            ]
        ),
    ],
    ids=str,
)
def test_the_errors_are_those_of_the_whole_information(options, monkeypatch):
    whole = fit(make_panel(20, 24), **options)
    whole.summary()
    factored = without_the_matrix(whole, monkeypatch)
    scale = np.outer(whole.bse, whole.bse)
    assert_allclose(np.nan_to_num((factored.cov_params() - whole.cov_params()) / scale), 0, 0, 1e-4)
    assert_allclose(factored.conf_int(), whole.conf_int(), 1e-4, 1e-4)
    assert_allclose(factored.table("time_effects"), whole.table("time_effects"), 1e-4, 1e-4)
    hypothesis = "time[9, a] - time[20, b] = mean[0, a]"
    assert_allclose(factored.t_test(hypothesis).sd, whole.t_test(hypothesis).sd, rtol=1e-4)
    assert isinstance(factored._value_covariance, covariance.FactoredCovariance)


def without_the_matrix(result, monkeypatch):
    """Return the same fit, whose time effects count as many, and whose Hessians must lack them."""
    hessian = information.hessian

    def narrow_hessian(likelihood, values):
        assert not len(time_profile.time_places(likelihood.emission))
        return hessian(likelihood, values)

    monkeypatch.setattr(time_profile, "has_many_effects", lambda likelihood: True)
    monkeypatch.setattr(information, "hessian", narrow_hessian)
    return type(result)(result.model, result._record)


def test_factors_give_draws_and_outlast_the_data(monkeypatch):
    result = without_the_matrix(fit(make_panel(20, 24)), monkeypatch)
    factors = result._value_covariance
    correlations = factors.scaled(covariance.per_error(factors))
    scores = factors.draw_scores(10_000, np.random.default_rng(0))
    assert_allclose(np.cov(scores.T), correlations.among(np.arange(scores.shape[1])), atol=0.06)
    result.save(file := io.BytesIO(), remove_data=True)
    loaded = sgdyn.load(io.BytesIO(file.getvalue()))
    assert loaded.summary().as_csv() == result.summary().as_csv()


def test_the_effect_that_follows_from_the_others_is_as_certain_as_they():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(8, 300, 1)) + rng.normal(size=(8, 1, 1))
    rows[rng.random(rows.shape) < 0.2] = np.nan
    rows[:, 0] = rng.normal(size=(8, 1))  # the first of the fullest periods
    limits = sgdyn.StrategicGroupHMM(rows, 1, time_effects=True).fit().interval("time_effects")
    widths = limits.upper - limits.lower
    assert widths.iloc[0] < 1.5 * widths.median()


@pytest.mark.slow
def test_a_posterior_needs_no_matrix_either(monkeypatch):
    whole = fit(make_panel(40, 14)).model.fit_gibbs(500, 100)
    errors = whole.bse
    result = without_the_matrix(whole, monkeypatch)
    assert_allclose(result.bse, errors, rtol=0.02)
    result.save(file := io.BytesIO(), remove_data=True)
    assert_allclose(sgdyn.load(io.BytesIO(file.getvalue())).cov_params(), result.cov_params())
