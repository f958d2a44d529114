"""The transition rule's mask of moves, and the likelihood's limit on threads."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import norm
from statsmodels.tools.numdiff import approx_fprime

from sgdyn._base import parallel
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.logit import Logit
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.parameters import Parameters
from sgdyn.hmm.components.transitions import ByPeriod, Markov
from sgdyn.hmm.data.tiles import TiledPanel
from sgdyn.hmm.mle import em, information

MEANS = np.array([-2.0, 0.0, 2.0])
# A ladder: a firm stays or moves up by one group.
LADDER = np.eye(3, k=1, dtype=bool)
RULED_OUT = ~(LADDER | np.eye(3, dtype=bool))
RULES = [
    Markov(3, range(4), LADDER),
    ByPeriod(3, range(4), LADDER),
    Logit(3, range(4), ["x"], np.ones(1), LADDER),
]


def ladder(rule, n_firms=120):
    rng = np.random.default_rng(0)
    steps = np.c_[rng.integers(3, size=n_firms), rng.random((n_firms, 3)) < 0.3]
    rows = MEANS[steps.cumsum(axis=1).clip(max=2)] + 0.6 * rng.normal(size=steps.shape)
    chains = np.arange(rows.size), np.full(n_firms, 4), np.zeros(n_firms, int)
    panel = TiledPanel(rows.reshape(-1, 1), *chains, None, rng.normal(size=(rows.size, 1)))
    emission = Normal(3, 1, "full")
    moves = rule.join(np.full(3, 1 / 3), np.full((3, 3), 1 / 3))
    values = np.r_[emission.around(MEANS[:, None], np.ones(1)), moves]
    return PanelLikelihood(panel, emission, rule), values, rows


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.description)
def test_a_move_that_is_ruled_out_has_no_chance_at_all(rule):
    likelihood, values, _ = ladder(rule, 1)
    # Under a floor of 1e-100, falling from the top group would explain this firm far better.
    rows = np.array([80.0, 80.0, -80.0, -80.0])
    likelihood = likelihood.on(likelihood.panel.with_rows(rows[:, None]))
    paths = np.array(list(product(range(3), repeat=4)))
    chances = rule.matrices(values)[0][paths[:, :-1], paths[:, 1:]].prod(axis=1) / 3
    expected = logsumexp(norm.logpdf(rows, MEANS[paths]).sum(axis=1), b=chances)
    assert_allclose(likelihood.loglike(values), expected, rtol=1e-12)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.description)
def test_a_fit_keeps_the_zeros_and_does_not_count_them_as_parameters(rule):
    likelihood, start, _ = ladder(rule)
    climber = em.Climber(likelihood, likelihood.engine(), parallel.Progress())
    values = climber.polish(start, 5000, 1e-9)[0]
    assert_array_equal(rule.matrices(values)[:, RULED_OUT], 0)
    assert_allclose(likelihood.emission.means(values).ravel(), MEANS, atol=0.2)

    parameters = Parameters(likelihood.emission, rule, np.zeros(1), np.ones(1))
    assert len(parameters.free) == 6 + 2 + 2 * (rule.n_matrices + len(rule.covariates))

    def score(params):
        scores = information.firm_scores(likelihood, parameters.to_values(params))
        return scores.sum(axis=0) @ parameters.jacobian

    def loglike(params):
        return likelihood.loglike(parameters.to_values(params))

    params, jacobian = parameters.from_values(start), parameters.jacobian
    assert_allclose(score(params), approx_fprime(params, loglike, centered=True), atol=1e-5)
    hessian = jacobian.T @ information.hessian(likelihood, start) @ jacobian
    assert_allclose(hessian, approx_fprime(params, score, centered=True), atol=1e-4)


def test_one_job_starts_no_thread(monkeypatch):
    likelihood, values, _ = ladder(RULES[0], 17_000)
    assert likelihood.panel.n_parts > 1
    monkeypatch.setattr(parallel, "_n_cores", lambda: 2)
    shared = likelihood.loglike(values), information.hessian(likelihood, values)
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", None)
    alone = replace(likelihood, n_jobs=1)
    assert alone.loglike(values) == shared[0]
    assert_array_equal(information.hessian(alone, values), shared[1])
