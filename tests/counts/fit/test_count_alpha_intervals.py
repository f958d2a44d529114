"""The interval for alpha in small samples, where its estimate is low and skewed."""

import numpy as np
import pytest

import sgdyn


def fit(seed, family, n_rows=40, **options):
    rng = np.random.default_rng(seed)
    design = np.c_[np.ones(n_rows), rng.normal(size=(n_rows, 4))]
    means = 3 * np.exp(0.2 * design[:, 1:].sum(axis=1))
    shapes = 2 * means / 3 if family == "negbin1" else 2
    counts = rng.poisson(means * rng.gamma(shapes, 1 / shapes, n_rows))
    return sgdyn.SarmanovCount(counts, design, family=family).fit(**options)


@pytest.mark.parametrize(("family", "alpha"), [("negbin", 0.5), ("negbin1", 1.5)])
def test_forty_rows_cover_alpha(family, alpha):
    low, high = np.transpose([fit(seed, family).conf_int().loc["alpha"] for seed in range(200)])
    # Three standard errors below 95%. The symmetric interval covers about 81%.
    assert np.mean((low < alpha) & (alpha < high)) > 0.903


def test_only_the_default_interval_of_alpha_is_lopsided():
    for cov_type, lopsided in (("robust", ["alpha"]), ("HC0", []), ("nonrobust", [])):
        result = fit(1, "negbin", 200, cov_type=cov_type)
        limits, reach = result.conf_int(), 1.959963984540054 * result.bse
        assert np.allclose(limits[0], result.params - reach)
        assert limits.index[~np.isclose(limits[1], result.params + reach)].tolist() == lopsided
