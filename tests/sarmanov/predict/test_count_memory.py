"""Reusing one count's terms between nudges changes no correlation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sgdyn import SarmanovCount
from sgdyn.counts.numerics.memory import Memory
from sgdyn.sarmanov.predict.laws import law_of_rows


@pytest.mark.parametrize("options", [{}, {"inflation_formula": "x", "dispersion_formula": "x"}])
@pytest.mark.parametrize("kernel", ["gaussian_copula", "rank"])
def test_laws_that_share_a_memory_keep_their_own_correlations(kernel, options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, 40), "w": rng.uniform(1, 2, 40)})
    data["a"], data["b"] = rng.poisson(2, (2, 40))
    model = SarmanovCount.from_formula(
        "a + b ~ x", data, kernel=kernel, family="negbin", exposure="w", **options
    )
    spec, memory = model.spec, Memory()
    params = rng.uniform(0.1, 0.5, len(model.param_names))
    nudges = [{}, *({place: np.array([0.01])} for place in range(len(spec.parameters.blocks)))]
    for part in (slice(5), slice(5, 10)):
        for nudge in nudges:
            given = spec, params, model.observed.rows.take(part), nudge
            shared = law_of_rows(*given, memory=memory)
            assert_array_equal(shared.correlations(), law_of_rows(*given).correlations())


def test_a_full_memory_drops_what_was_used_longest_ago():
    memory, computed = Memory(), []
    for key in "abacab":
        # Two of these fit, and three do not.
        memory(key, compute=lambda key=key: computed.append(key) or np.empty(2**20))
    assert computed == list("abcb")
