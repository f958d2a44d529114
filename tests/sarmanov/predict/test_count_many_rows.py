"""Predictions and effects in many rows, from a grid or in batches, against plainer ways."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgdyn import SarmanovCount
from sgdyn.sarmanov.predict import across_rows

ABOVE = {"which": "event", "event": "a > b"}


def fitted(mean=1.0, n_rows=12_000, **options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=list("vwxz"))
    frailty = (rng.gamma(1, size=n_rows) + rng.gamma(3, size=(2, n_rows))) / 4
    counts = rng.poisson(mean * np.exp(0.1 * data[["x", "z"]].T) * frailty)
    if "inflation_formula" in options:
        counts *= rng.random(counts.shape) > 0.3
    data["a"], data["b"] = counts
    return SarmanovCount.from_formula("a + b ~ x + z", data, **{"family": "negbin"} | options).fit()


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "laplace", "inflation_formula": "v + w"},
        {"kernel": "gaussian_copula", "dispersion_formula": "v + w"},
    ],
)
def test_four_varying_predictors_get_what_each_row_would_alone(options, monkeypatch):
    def answers(fit):
        effects = [fit.get_margeff(**ABOVE), fit.get_margeff(which="correlation")]
        values = fit.predict(**ABOVE), fit.predict(which="correlation")
        return *values, *(each.margeff for each in effects), *(each.margeff_se for each in effects)

    fit, surfaces, on_sparse_grid = fitted(**options), [], across_rows.on_sparse_grid

    def recorded(*arguments):
        surfaces.append(on_sparse_grid(*arguments))
        return surfaces[-1]

    monkeypatch.setattr(across_rows, "on_sparse_grid", recorded)
    found = answers(fit)
    assert len(surfaces) == 4
    assert all(surfaces)
    for one, several in zip(answers(fitted(n_jobs=1, **options)), found, strict=True):
        assert_array_equal(one, several)
    monkeypatch.setattr(across_rows, "on_sparse_grid", lambda *_: None)
    tolerances = [(2e-10, 0), (0, 2e-10), (1e-7, 0), (0, 1e-9), (1e-6, 0), (1e-5, 0)]
    for values, expected, (rtol, atol) in zip(found, answers(fit), tolerances, strict=True):
        assert_allclose(values, expected, rtol, atol)


def test_an_all_but_certain_event_settles_on_a_grid(monkeypatch):
    fit, surfaces = fitted(kernel="laplace", inflation_formula="v + w"), []
    on_sparse_grid = across_rows.on_sparse_grid

    def recorded(*arguments):
        surfaces.append(on_sparse_grid(*arguments))
        return surfaces[-1]

    monkeypatch.setattr(across_rows, "on_sparse_grid", recorded)
    below = fit.get_prediction(which="event", event="a + b < 30")
    assert [surface is not None for surface in surfaces] == [True]
    beyond = fit.get_prediction(which="event", event="a + b >= 30")
    assert_allclose(below.predicted + beyond.predicted, 1, atol=2e-10, rtol=0)
    assert_allclose(below.se, beyond.se, atol=1e-10, rtol=0)


def test_grouped_tables_do_not_blur_the_errors_of_effects_on_a_correlation():
    fit = fitted(500.0, 300, family="gamma_count", kernel="gaussian_copula")
    data = pd.DataFrame({"x": [-0.3, 0.3], "z": 0.0})

    def effect(params):
        # A long step, over which the tables' errors are small
        return np.diff(fit.model.predict(params, data, which="correlation")).item() / 0.6

    root = np.linalg.cholesky(fit.cov_params()).T
    error = np.linalg.norm([(effect(fit.params + d) - effect(fit.params - d)) / 2 for d in root])
    found = fit.get_margeff("zero", which="correlation")
    assert_allclose(found.margeff["x"], effect(fit.params), rtol=0.02)
    assert_allclose(found.margeff_se["x"], error, rtol=0.05)


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_rows_in_batches_keep_their_own_likelihoods(kernel):
    fit = fitted(n_rows=20_000, kernel=kernel, dependence_formula="v")
    assert_allclose(fit.loglikeobs(), fit.model.loglikeobs(fit.params), rtol=1e-10)
