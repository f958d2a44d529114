"""The test for distinct groups is worked out once for a panel, and each fit is compared with it."""

import gc

import numpy as np
import pandas as pd

import sgdyn
from sgdyn.hmm.existence import distinct


def test_fits_share_one_answer_and_each_has_its_own_agreement(monkeypatch):
    rng = np.random.default_rng(0)
    groups = (rng.integers(2, size=(30, 1)) + (rng.random((30, 6)) < 0.2).cumsum(axis=1)) % 2
    panel = 6 * groups[..., None] + rng.normal(size=(30, 6, 1))
    alone = sgdyn.StrategicGroupHMM(panel, 2).fit().test_groups()

    ladders, fit_ladder = [], distinct.fit_ladder
    monkeypatch.setattr(distinct, "fit_ladder", lambda *x: ladders.append(1) or fit_ladder(*x))
    choice = sgdyn.select_groups(sgdyn.StrategicGroupHMM(panel, 2), [1, 2], folds=2)
    one, two = (result.test_groups() for result in choice.results.values())
    assert len(ladders) == 1
    assert np.isnan(one.agreement)
    assert two.agreement == alone.agreement > 0.95
    one.table.iloc[:, 0] = 0.0
    pd.testing.assert_frame_equal(two.table, alone.table)

    kept = len(distinct._ANSWERS)
    del choice
    gc.collect()
    assert len(distinct._ANSWERS) < kept
