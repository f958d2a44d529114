"""The chains' diagnostics, against arviz-stats applied to one value's raw draws at a time."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from sgdyn.hmm.analysis import mixing


@pytest.mark.parametrize("shape", [(4, 100), (3, 51), (1, 103), (2, 5), (4, 5000)])
def test_diagnostics_are_those_of_arviz(shape):
    draws = np.random.default_rng(0).standard_normal((*shape, 6))
    draws[..., 1] = draws[..., 1].round()
    draws[..., 2] += np.roll(draws[..., 2], 1, axis=1)
    draws[0, :, 3] *= 3
    draws[0, :, 4] += 0.2
    positions = np.array([4, 0, 1, 2, 3])
    table = mixing.diagnose(draws, positions, mixing.STATISTICS, 2, False)
    for position in positions:
        series = draws[..., position]
        expected = [
            array_stats.rhat(series if len(series) > 1 else series[:, 1:].reshape(2, -1)),
            array_stats.ess(series, method="bulk"),
            array_stats.ess(series, method="tail", prob=(0.05, 0.95)),
        ]
        np.testing.assert_allclose(table.loc[position], expected, rtol=1e-10)
