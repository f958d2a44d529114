"""What diagnosing the chains in threads must leave alone."""

import warnings

import numpy as np

from sgdyn.hmm.analysis import mixing


def test_diagnostics_in_threads_do_not_silence_later_warnings():
    draws = np.random.default_rng(0).standard_normal((4, 2500, 120))
    mixing.diagnose(draws, np.arange(1), mixing.STATISTICS, 1, False)  # Imports add filters too.
    before = list(warnings.filters)
    for _ in range(3):
        mixing.diagnose(draws, np.arange(120), ["ess_bulk"], 4, False)
    assert warnings.filters == before
