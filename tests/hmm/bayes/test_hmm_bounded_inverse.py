"""The inverse information behind a widened posterior, against its definition."""

import numpy as np
import pytest

from sgdyn.hmm.mle import sandwich


@pytest.mark.parametrize("least", [-1, 0.01, 0.4, 100])
def test_the_spread_bounds_only_flat_directions(least):
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((20, 6)) * np.arange(1, 7)
    spread = np.cov(draws.T)
    root = np.linalg.cholesky(spread + np.diag(np.diag(spread)) * 6 / 20)
    axes = root @ np.linalg.qr(rng.standard_normal((6, 6)))[0]
    sizes = np.array([least, 50, 60, 70, 80, 90])
    precision = np.linalg.inv(axes / sizes @ axes.T)
    expected = axes / np.where(sizes > 0.5, sizes, 1) @ axes.T
    found = sandwich._inverse_within(draws, precision, np.arange(6))
    np.testing.assert_allclose(found, expected, rtol=1e-8)
