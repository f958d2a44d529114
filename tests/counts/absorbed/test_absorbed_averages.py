"""Averaged probabilities where the effects go with the regressors, or with a firm's length."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sgdyn


@pytest.mark.parametrize("unbalanced", [False, True])
def test_averages_match_the_true_chances(unbalanced):
    rng = np.random.default_rng(3)
    effects = rng.normal(size=10_000)
    lengths = np.where(unbalanced & (effects + rng.normal(size=len(effects)) > 0), 6, 3)
    firm = np.repeat(np.arange(len(effects)), lengths)
    x = effects[firm] + rng.normal(size=len(firm))
    law = stats.nbinom(2, 2 / (2 + 0.4 * np.exp(0.7 * effects[firm] + 0.3 * x)))
    data = pd.DataFrame({"y": law.rvs(random_state=rng), "x": x, "firm": firm})
    result = sgdyn.SarmanovCount.from_formula("y ~ x | firm", data, family="negbin").fit()
    for event, chances in (("y == 0", law.pmf(0)), ("y >= 5", law.sf(4))):
        frame = result.get_prediction(which="event", event=event, average=True).summary_frame()
        found, error = frame.to_numpy()[0, :2]
        assert abs(found - chances.mean()) < 3 * error
