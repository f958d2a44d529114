"""The compiled M-step of dependent counts, against the exact one that ends a fit."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdyn import StrategicGroupHMM
from sgdyn._base.parallel import Progress
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.count_m_step import CountMStep
from sgdyn.hmm.components.count_stand_ins import SummedLaws
from sgdyn.hmm.mle import search

KERNELS = "laplace", "rank", "gaussian_copula"
CASES = [
    *zip(hmm_kernels.COUNT_FAMILIES, KERNELS * 3, strict=False),
    ("double_poisson", "independent"),
    ("gamma_count", "waiting_time"),
]


def counts(seed, n_counts, means, shape=3.0):
    """Draw two groups' counts with a shared frailty, strong enough to reach Sarmanov's bound."""
    rng = np.random.default_rng(seed)
    groups = (np.arange(40)[:, None] + (np.arange(5) > 2) * (np.arange(40)[:, None] < 9)) % 2
    frailty = rng.gamma(shape, 1 / shape, (40, 5, 1))
    panel = rng.poisson(np.array(means)[groups, None] * frailty * np.ones(n_counts)).astype(float)
    panel[rng.random(panel.shape) < 0.05] = np.nan
    return panel


def check_against_the_exact_step(family, kernel, panel):
    exact = StrategicGroupHMM(panel, 2, family=family, kernel=kernel).observed.likelihood
    emission, is_exact = exact.emission.stand_in()
    assert is_exact
    assert isinstance(emission.solver, SummedLaws)
    compiled = replace(exact, emission=emission)
    best = search.search(compiled, 1, np.random.default_rng(0), 1, Progress()).modes[0]
    engine = compiled.engine(guarded=True)
    assert engine.set(best.values)
    engine.climb(500, 1e-7)
    values, height = engine.get(), engine.evaluate()
    assert exact.loglike(values) == pytest.approx(height, abs=1e-5)
    if emission.falls_short(values):
        return
    with exact.at(values) as slow:
        slow.em(2, 0)
        assert -1e-6 < slow.evaluate() - height < 0.02
        assert_allclose(exact.emission.means(slow.get()), emission.means(values), 0.01, 1e-4)


@pytest.mark.parametrize(("family", "kernel"), CASES)
def test_the_compiled_step_has_the_exact_likelihood_and_its_maximum(family, kernel):
    n_counts = 3 if kernel == "rank" else 2
    check_against_the_exact_step(family, kernel, counts(0, n_counts, (1.5, 9)))


@pytest.mark.slow
@pytest.mark.parametrize("means", [(0, 3), (0.1, 2), (2, 8), (10, 25)])
@pytest.mark.parametrize("shape", [0.7, 1e6])
@pytest.mark.parametrize(
    ("family", "kernel"),
    [*product(hmm_kernels.COUNT_FAMILIES[1:], KERNELS), ("gamma_count", "waiting_time")],
)
def test_the_same_for_rare_large_and_dispersed_counts(family, kernel, shape, means):
    check_against_the_exact_step(family, kernel, counts(1, 2, means, shape))


@pytest.mark.parametrize("kernel", ["laplace", "waiting_time"])
def test_the_final_climb_reaches_the_bound_without_pythons_step(kernel, monkeypatch):
    panel = counts(0, 2, (1.5, 9), 0.7)
    with monkeypatch.context() as patch:
        patch.delattr(CountMStep, "maximize")
        result = StrategicGroupHMM(panel, 2, family="gamma_count", kernel=kernel).fit(starts=1)
    assert result.converged
    exact, values = result.model.observed.likelihood, result._values
    assert exact.emission.on_bound(values).any()
    with exact.at(values) as slow:
        slow.em(1, 0)
        assert slow.evaluate() == pytest.approx(exact.loglike(values), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["rank", "waiting_time", "gaussian_copula"])
def test_the_same_for_gamma_counts_in_the_hundreds(kernel):
    check_against_the_exact_step("gamma_count", kernel, counts(1, 2, (100, 500), 200))


@pytest.mark.slow
def test_a_correlation_beyond_the_compiled_cap_is_reached():
    panel = counts(2, 2, (25, 25), 0.5).clip(max=150)
    result = StrategicGroupHMM(panel, 2, family="negbin", kernel="gaussian_copula").fit(starts=2)
    assert result.converged
    assert result.params.filter(like="omega").max() > 0.96
