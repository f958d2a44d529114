"""The search where most runs collapse, and where time effects bend to a few firms."""

import numpy as np
import pytest
from statsmodels.datasets import grunfeld

from sgdyn import StrategicGroupHMM
from sgdyn._base.parallel import Progress
from sgdyn.hmm.mle.breeding import Breeder
from sgdyn.hmm.mle.crew import Helpers
from sgdyn.hmm.mle.starts import Start


def test_a_start_that_cannot_begin_gives_no_maximum():
    rng = np.random.default_rng(0)
    likelihood = StrategicGroupHMM(rng.normal(size=(5, 8, 2)), 3).observed.likelihood
    breeder = Breeder(likelihood, rng, Helpers(Progress()))
    # Two groups are empty. EM from the values alone would stay with three identical groups.
    breeder.climb([Start(breeder.starts.neutral, np.zeros(40, dtype=np.int8))])
    assert (breeder.runs, breeder.population.modes) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize(("k", "llf"), [(4, -3684.22), (5, -3592.29)])
def test_seeds_agree_on_few_firms_of_very_unequal_size(k, llf):
    data, keys = grunfeld.load_pandas().data, {"entity": "firm", "time": "year"}
    model = StrategicGroupHMM.from_formula(
        "invest + value + capital", data, k, time_effects=True, **keys
    )
    assert sum(model.fit(rng=seed).llf > llf for seed in range(10)) >= 8


@pytest.mark.slow
def test_seeds_agree_on_a_coarsely_rounded_variable(real_data):
    data = real_data("german_health_1984_88").query("id % 8 == 0")
    formula = "hhninc + np.log1p(docvis) + educ"
    model = StrategicGroupHMM.from_formula(formula, data, 4, entity="id", time="year")
    assert all(model.fit(rng=seed).llf > -9910.76 for seed in range(5))
