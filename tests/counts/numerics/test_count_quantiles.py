"""The compiled normal quantile."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import ndtri_exp

from sgdyn._native import tail_kernels


def test_normal_quantiles_match_scipy_in_both_tails():
    logs = -np.r_[np.geomspace(1e-200, 1e3, 2000), np.linspace(0, 3, 500), 1e100, np.inf, np.nan]
    assert_allclose(tail_kernels.normal_quantiles(logs), ndtri_exp(logs), rtol=2e-14, atol=2e-15)
