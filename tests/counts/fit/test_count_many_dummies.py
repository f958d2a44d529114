"""A dispersion beside a moderate number of dummies, where maximum likelihood is too tight."""

import numpy as np

import sgdyn


def test_forty_dummies_on_820_rows_leave_alpha_unbiased():
    design, alphas = np.eye(40)[np.arange(820) % 40], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        means = np.exp(1.5 + design @ rng.normal(0, 0.3, 40))
        counts = rng.poisson(means * rng.gamma(2, 0.5, 820))
        alphas.append(sgdyn.SarmanovCount(counts, design, family="negbin").fit().params["alpha"])
    # Three standard errors of the mean; maximum likelihood averages 0.462.
    assert abs(np.mean(alphas) - 0.5) < 0.018
