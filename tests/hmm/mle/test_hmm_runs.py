"""The search's compiled runs, its threads, its nudges and its folds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from statsmodels.datasets import grunfeld

from sgdyn import StrategicGroupHMM
from sgdyn._base.parallel import Progress
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components import likelihood as likelihoods
from sgdyn.hmm.mle import crew, folds, search
from sgdyn.hmm.mle.starts import Starts


@pytest.fixture(scope="module")
def likelihood():
    rng = np.random.default_rng(0)
    panel = rng.normal(size=(30, 1, 2)) + 0.5 * rng.normal(size=(30, 6, 2))
    panel[::4, 2] = np.nan
    return StrategicGroupHMM(panel, 3).observed.likelihood


def outcomes(likelihood, n_jobs):
    starts, rng = Starts(likelihood), np.random.default_rng(1)
    with crew.helpers(n_jobs, Progress()) as helpers:
        team = crew.Crew(starts, helpers)
        attempts = [crew.Attempt(starts.fresh(rng)) for _ in range(12)]
        return starts, team.finish(team.submit(attempts, np.empty(0)), None)


def test_a_run_describes_the_maximum_that_it_ends_at(likelihood):
    starts, runs = outcomes(likelihood, 1)
    run, emission = max(runs, key=lambda run: np.nan_to_num(run.loglike)), likelihood.emission
    assert likelihood.loglike(run.values) == pytest.approx(run.loglike, abs=1e-3)
    assert_array_equal(run.groups, likelihood.viterbi(run.values)[starts.steps])
    laws = map(multivariate_normal, emission.means(run.values), emission.covariances(run.values))
    rows = likelihood.panel.rows(starts.steps)
    assert_allclose(run.fits, [np.bincount(starts.spells, law.logpdf(rows)) for law in laws])


def test_neither_threads_nor_pauses_for_progress_change_a_run(likelihood, monkeypatch):
    alone = outcomes(likelihood, 1)[1]
    monkeypatch.setattr(likelihoods, "_OPERATIONS_PER_CALL", 1)
    for one, other in zip(alone, outcomes(likelihood, 3)[1], strict=True):
        assert_array_equal([one.loglike, *one.values], [other.loglike, *other.values])


def test_overlaps_and_margins():
    rng = np.random.default_rng(2)
    one, other = rng.integers(3, size=(2, 50)).repeat(2, axis=1).astype(np.int8)
    shared = np.eye(3)[one].T @ np.eye(3)[other]
    dice = 2 * shared / (shared.sum(axis=1)[:, None] + shared.sum(axis=0))
    overlaps, bound = hmm_kernels.overlaps(one, other, 3)
    assert_allclose([*overlaps.ravel(), bound], [*dice.ravel(), dice.max(axis=1).mean()])

    fits, kept = rng.normal(size=(5, 40)).astype(np.float32), np.array([4, 0, 2])
    winners, margins = hmm_kernels.best_fitting(fits, kept)
    assert_array_equal(winners, fits[kept].argmax(axis=0))
    leads = np.diff(np.sort(fits[kept], axis=0), axis=0)[-1]
    assert_allclose(margins, np.bincount(winners, leads), rtol=1e-6)


def test_a_fold_is_scored_under_the_other_firms_own_maximum(likelihood):
    rng = np.random.default_rng(3)
    rivals = search.search(likelihood, 16, rng, 1, Progress()).rivals
    scores = folds.held_out(likelihood, rivals, Progress(), np.arange(0, 30, 2), rng)
    training, testing = (
        likelihood.on(likelihood.panel.select(np.arange(j, 30, 2))) for j in (1, 0)
    )
    near = search.search_near(training, rivals, rng, Progress()).modes[0]
    assert near.loglike > training.loglike(rivals[0]) + 5
    assert scores.sum() < testing.loglike(rivals[0]) - 5


@pytest.mark.slow
def test_every_seed_finds_the_state_of_a_single_year_of_earthquakes(real_data):
    quakes = real_data("earthquakes").quakes.to_numpy()[None, :, None]
    model = StrategicGroupHMM(quakes, 6, family="poisson")
    assert all(model.fit(rng=seed).llf > -321.79 for seed in range(20))


@pytest.mark.slow
def test_seeds_agree_on_few_firms_with_time_effects():
    formula = "np.log(invest) + np.log(value) + np.log(capital)"
    model = StrategicGroupHMM.from_formula(
        formula, grunfeld.load_pandas().data, 5, entity="firm", time="year", time_effects=True
    )
    assert sum(model.fit(rng=seed).llf > -205.07 for seed in range(10)) >= 9
