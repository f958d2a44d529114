"""Limits that are found one draw at a time are those of all the draws together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdyn.hmm.analysis.draws import equal_tails


@pytest.mark.parametrize("count", [1, 2, 20, 41, 200])
@pytest.mark.parametrize("alpha", [1e-6, 0.05, 0.5, 0.999])
def test_the_tails_are_numpys_quantiles(count, alpha):
    draws = np.random.default_rng(count).normal(size=(count, 7, 3)).round(1)  # with ties
    expected = np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0)
    assert_allclose(equal_tails(iter(draws), count, alpha), expected, atol=1e-12)
