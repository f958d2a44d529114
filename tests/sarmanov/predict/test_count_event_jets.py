"""The exact derivatives of events and of moments given them, against differences of the values."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sgdyn import SarmanovCount
from sgdyn.sarmanov.predict.laws import law_of_rows
from sgdyn.sarmanov.predict.predictor import Predictor

INFLATED, HURDLE = {"inflation_formula": "x"}, {"inflation_formula": "1", "zero_truncated": True}
MODELS = [
    ("gaussian_copula", "negbin", INFLATED | {"dependence_formula": "x"}),
    ("laplace", "double_poisson", HURDLE),
    ("waiting_time", "gamma_count", INFLATED),
    ("gaussian_copula", "gamma_count", HURDLE | {"dispersion_formula": "x"}),
    ("gaussian_copula", "com_poisson", {"parameterization": "mu", "exposure": "w"}),
    ("laplace", "negbin1", {"dependence": "rho"}),
    ("laplace", "poisson", {"dependence_formula": "x", "zero_truncated": [True, False]}),
    ("rank", "negbin", INFLATED | {"dispersion_formula": "x"}),
    ("waiting_time", "gamma_count", HURDLE),
    ("waiting_time", "gamma_count", {"zero_truncated": [True, False]}),
    ("independent", "double_poisson_stirling", INFLATED),
]
QUESTIONS = [
    {"which": "event", "event": "a > b"},
    {"which": "event", "event": "2 <= a <= 4 or b == 0", "given": "b < 3"},
    {"which": "var", "given": "a + b > 2", "only": [1]},
]


def model_at(kernel, family, options, mean):
    """Return a model of three rows, and parameters that keep them valid."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, 40), "w": rng.uniform(1, 2, 40)})
    data["a"], data["b"] = rng.poisson(2, (2, 40))
    if options.get("zero_truncated") == [True, False]:
        data["a"] += 1
    model = SarmanovCount.from_formula("a + b ~ x", data, kernel=kernel, family=family, **options)
    params = rng.uniform(0.02, 0.1, len(model.param_names))
    for role, _, place in model.spec.parameters.blocks:
        params[place.start] += {"mean": np.log(mean), "dispersion": 0.5}.get(role, 0)
    return model.spec, model.observed.rows.take(slice(3)), params


def assert_exact(predictor, params, step=3e-4):
    places = predictor.places
    jet = predictor.jet(params, range(len(places)))
    assert_allclose(jet.value, predictor(params)[:, 0], rtol=1e-12)
    # One direction that mixes all the predictors tests every slope and curvature.
    direction = np.random.default_rng(1).uniform(0.5, 1.5, len(places))
    far_below, below, above, far_above = (
        predictor(params, dict(zip(places, k * step * direction[:, None], strict=True)))[:, 0]
        for k in (-2, -1, 1, 2)
    )
    slope = (8 * (above - below) - (far_above - far_below)) / (12 * step)
    bend = (16 * (above + below) - (far_above + far_below) - 30 * jet.value) / (12 * step**2)
    assert_allclose(direction @ jet.gradient, slope, rtol=1e-7)
    assert_allclose(np.einsum("j,jkn,k", direction, jet.hessian, direction), bend, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [*MODELS[:3], *(pytest.param(model, marks=pytest.mark.slow) for model in MODELS[3:])],
    ids=str,
)
def test_jets_match_differences(model):
    spec, rows, params = model_at(*model, mean=2)
    for question in QUESTIONS:
        assert_exact(Predictor(spec, rows, **question), params)


@pytest.mark.parametrize("mean", [300, pytest.param(1e6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", ["gaussian_copula", "rank"])
def test_jets_at_means_whose_sums_skip_most_terms(kernel, mean):
    spec, rows, params = model_at(kernel, "negbin", INFLATED, mean)
    assert_exact(Predictor(spec, rows, **QUESTIONS[0]), params, step=3e-3)


def test_rows_whose_dependence_is_shrunk_do_not_spoil_the_grid_of_the_others():
    spec, rows, params = model_at("laplace", "poisson", {}, mean=1)
    params[-1], params[[1, 3]] = 3.0, (0.5, -0.5)
    rows = rows.take(np.zeros(3000, int))
    rows.designs[0][:, 1] = np.linspace(-1, 1, len(rows))
    shrunk = law_of_rows(spec, params, rows).shrinkage < 1
    assert 0.1 < shrunk.mean() < 0.9
    ask = partial(Predictor, spec, **QUESTIONS[0])
    many, few = (ask(some).jet(params, [0]) for some in (rows, rows.take(slice(0, None, 300))))
    assert_allclose(many.value[::300], few.value, rtol=1e-9)
    assert_allclose(many.gradient[:, ::300], few.gradient, rtol=1e-6)
    assert_allclose(many.hessian[0, :, ::300], few.hessian[0], atol=1e-5)
