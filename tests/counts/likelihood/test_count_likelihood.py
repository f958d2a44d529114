"""The joint likelihood and its derivatives, against plain sums and finite differences."""

from dataclasses import replace
from importlib import import_module

import count_reference as reference
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgdyn import SarmanovCount
from sgdyn._native.cpu import supported_levels
from sgdyn.counts.families.equation import FAMILIES, Equation
from sgdyn.counts.fit.comparisons import refit
from sgdyn.counts.joint.mixing import Laplace
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

MIXES = [
    *([family] for family in reference.FAMILIES),
    *([family] * 2 for family in reference.FAMILIES),
    reference.FAMILIES,
]


@pytest.fixture(params=MIXES, ids="+".join)
def families(request):
    return request.param


@pytest.fixture(params=["omega", "rho"])
def case(request, families):
    """A model whose counts have different designs, and parameters away from its optimum."""
    rng = np.random.default_rng(len("".join(families)))
    counts, exog = reference.shared_shock(rng, 120, len(families))
    designs = [exog[:, : 3 - k % 2] for k in range(len(families))]
    model = SarmanovCount(
        counts, designs, family=families, kernel="laplace", dependence=request.param
    )
    params = rng.normal(0, 0.2, model.nparams)
    for position, name in enumerate(model.param_names):
        if name.endswith(("theta", "alpha", "nu", "shape")):
            params[position] = rng.uniform(0.5, 1.5)
        elif name.startswith("rho"):
            params[position] /= 10
    return model, params


def test_loglike_matches_the_printed_formulas(case):
    model, params = case
    assert_allclose(model.loglikeobs(params), reference.loglikeobs(model, params), rtol=1e-11)


def test_derivatives_match_finite_differences(case):
    model, params = case
    scores = reference.differences(model.loglikeobs, params)
    assert_allclose(model.score_obs(params), scores, rtol=1e-6, atol=1e-7)
    assert_allclose(model.score(params), model.score_obs(params).sum(axis=0), atol=1e-10)
    hessian = reference.differences(model.score, params)
    assert_allclose(model.hessian(params), hessian, rtol=1e-6, atol=1e-6)


def test_predictions_use_exact_moments(case):
    model, params = case
    means, variances = np.stack(
        [reference.moments(table) for table in reference.unpack(model, params)[0]], axis=-1
    )
    assert_allclose(model.predict(params), means.squeeze(), rtol=1e-11)
    assert_allclose(model.predict(params, which="var"), variances.squeeze(), rtol=1e-11)


@pytest.mark.parametrize("standardized", [False, True])
def test_constraint_derivatives_match_finite_differences(standardized):
    rng = np.random.default_rng(1)
    counts, exog = reference.shared_shock(rng, 20, 4)
    sample = WeightedRows(
        counts.T.astype(float, order="C"), [{"mean": 0.2 * exog.T.copy()}] * 4, np.ones(20)
    )
    likelihood = CountLikelihood(
        sample,
        [Equation(FAMILIES[name]) for name in reference.FAMILIES[:4]],
        Laplace,
        standardized,
    )
    x = rng.uniform(0.2, 0.5, likelihood.parameters.size)
    chosen, multipliers = rng.choice(20 * 16, 30), rng.random(30)

    def part(position):
        return lambda x: likelihood.constraints(x, chosen, multipliers)[position]

    assert_allclose(part(1)(x), reference.differences(part(0), x), rtol=1e-6, atol=1e-7)
    curvature = np.tensordot(multipliers, reference.differences(part(1), x), 1)
    assert_allclose(part(2)(x), curvature, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("family", ["double_poisson", "double_poisson_stirling"])
@pytest.mark.parametrize(("mu", "theta"), [(5.0, 0.02), (3000.0, 0.4)])
def test_integrated_sums_have_the_right_derivatives(family, mu, theta):
    def jets(x):
        margin = FAMILIES[family](x[:1].copy(), x[1], derivatives=True)
        parts = [margin.variance(), margin.mean(), margin.logpmf(np.array([mu + 40]))]
        return np.array([jet.data[:, 0] for jet in parts])

    x = np.array([theta * np.log(mu), theta])
    slopes = reference.differences(jets, x, step=1e-6 * theta)
    assert_allclose(jets(x)[:, 1:], slopes[:, :3].reshape(3, 6), rtol=1e-6)


@pytest.mark.parametrize("level", supported_levels())
def test_assembly_matches_einsum(level):
    rng = np.random.default_rng(2)
    shared, other = rng.normal(size=(11, 700))[:, 50:651], rng.normal(size=(5, 601))
    designs = [shared, None, other, shared, None, None]
    gradient, hessian = rng.normal(size=(6, 601)), rng.normal(size=(6, 6, 601))
    ends = np.array([3, 300, 601])
    totals, uppers = import_module(f"sgdyn._native.gram_kernels_{level}").assemble(
        designs, gradient, hessian, ends
    )
    blocks = [np.ones((1, 601)) if design is None else design for design in designs]
    columns, owner = np.vstack(blocks), np.repeat(range(6), [len(block) for block in blocks])
    products = np.einsum("ai,bi,abi->abi", columns, columns, hessian[np.ix_(owner, owner)])
    for total, upper, rows in zip(totals, uppers, np.split(range(601), ends[:-1]), strict=True):
        assert_allclose(total, (columns * gradient[owner])[:, rows].sum(axis=1), atol=1e-11)
        assert_allclose(np.triu(upper), np.triu(products[..., rows].sum(axis=2)), atol=1e-11)


def test_real_weights_equal_repeated_rows():
    rng = np.random.default_rng(3)
    counts, exog = reference.shared_shock(rng, 200, 2, shock=1.0)
    repeats = rng.integers(1, 4, 200)
    sample = WeightedRows(
        counts.T.astype(float, order="C"), [{"mean": exog.T.copy()}] * 2, repeats / 7
    )
    weighted = CountLikelihood(
        sample, [Equation(FAMILIES[name]) for name in ("double_poisson", "negbin")], Laplace
    )
    rows = np.repeat(np.arange(200), repeats)
    repeated = replace(weighted, sample=sample.take(rows, np.ones(len(rows))))
    first, second = (refit(model, True) for model in (weighted, repeated))
    assert first.binding
    assert_allclose(first.x, second.x, atol=1e-8)
    assert 7 * first.point.loglike == pytest.approx(second.point.loglike, abs=1e-7)


def test_large_fits_do_not_depend_on_threads():
    model = SarmanovCount(
        *reference.shared_shock(np.random.default_rng(4), 40_000, 2, shock=1.0), kernel="laplace"
    )
    alone, shared = model.fit(n_jobs=1), model.fit(n_jobs=3)
    assert alone.at_boundary
    assert_array_equal(alone.params, shared.params)
    assert_array_equal(alone.cov_params(), shared.cov_params())
    assert reference.corners(model, alone.params).min() == pytest.approx(0, abs=1e-10)


def test_large_copulas_do_not_depend_on_threads_and_thinning_keeps_the_correlation(monkeypatch):
    model = SarmanovCount(*reference.shared_shock(np.random.default_rng(4), 17_000, 2, shock=1.0))
    alone, shared = (model.fit(n_jobs=n_jobs, cov_type="robust") for n_jobs in (1, 3))
    assert model.kernel == "gaussian_copula"
    assert_array_equal(alone.params, shared.params)
    assert_array_equal(alone.cov_params(), shared.cov_params())
    exact = alone.correlation
    monkeypatch.setattr("sgdyn.counts.fit.dependence._TABLE_CELLS", 1)
    assert 0 < (shared.correlation - exact).abs().max(axis=None) < 1e-4


@pytest.mark.parametrize("kernel", ["rank", "gaussian_copula"])
def test_one_job_starts_no_threads(kernel, monkeypatch):
    """Inflated counts need a table for each row, which is work in many batches."""
    counts, exog = reference.shared_shock(np.random.default_rng(3), 1500, 2)
    monkeypatch.setattr("sgdyn._base.parallel.ThreadPoolExecutor", None)
    model = SarmanovCount(
        counts, exog, exog_infl=exog[:, :1], family="poisson", kernel=kernel, n_jobs=1
    )
    assert model.fit().converged
