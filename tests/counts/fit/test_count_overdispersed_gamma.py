"""Gamma counts under the Laplace kernel, on small samples far more dispersed than the Poisson."""

import numpy as np
import pytest

from sgdyn import SarmanovCount


def small_sample(seed):
    rng = np.random.default_rng(seed)
    n, mean, spread = rng.choice([20, 40, 60, 120]), rng.choice([1, 3, 15, 60]), rng.uniform(0.7, 2)
    exog = np.c_[np.ones(n), rng.normal(size=n), rng.random(n) < 0.4]
    shock = rng.normal(size=(n, 1)) * [1, rng.choice([1, 1, -1])]
    frailties = [
        np.exp(spread * shock - spread**2 / 2),
        rng.gamma(spread**-2, spread**2, (n, 1)) * [1, 1],
        (rng.random((n, 2)) > 0.4) * np.exp(0.5 * shock),
        np.exp(0.4 * shock) * np.where(np.arange(n) == 0, 30, 1)[:, None],
    ]
    return rng.poisson(mean * np.exp(0.4 * exog[:, [1]]) * frailties[seed % 4]), exog


@pytest.mark.parametrize(
    ("seeds", "parameterization"),
    [
        (range(1), "mean"),
        *(pytest.param(range(1, 80), name, marks=pytest.mark.slow) for name in ("mean", "mu")),
    ],
)
def test_the_fit_converges_above_the_independent_one(seeds, parameterization):
    for seed in seeds:
        options = {"family": "gamma_count", "parameterization": parameterization}
        joint, apart = (
            SarmanovCount(*small_sample(seed), kernel=kernel, **options).fit()
            for kernel in ("laplace", "independent")
        )
        assert joint.converged, seed
        assert joint.invalid_rows == 0
        assert joint.mle_retvals["kkt_residual"] < 1e-6
        assert joint._record.objective >= apart._record.objective - 1e-8
