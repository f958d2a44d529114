from itertools import product

import numpy as np
import pandas as pd
import pytest
from hmm_reference import Truth, assert_same_quantiles, punch_holes, real_model, two_groups
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import betaln, logsumexp, softmax

from sgdyn import GroupPrior, StrategicGroupHMM
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.transitions import RULES
from sgdyn.hmm.data.tiles import TiledPanel


def posterior_of(panel, k, prior, covariance="full", dynamics="markov"):
    """Build the posterior of an (N, T, p) panel whose chains span all periods, in its own units."""
    n, periods, p = panel.shape
    rows = panel.reshape(-1, p)
    steps = np.flatnonzero(~np.isnan(rows).all(axis=1))
    tiled = TiledPanel(rows[steps], steps, np.full(n, periods), np.zeros(n, dtype=int))
    likelihood = PanelLikelihood(
        tiled, Normal(k, p, covariance), RULES[dynamics](k, range(periods))
    )
    return Posterior(likelihood, prior, np.zeros(p), np.ones(p))


def sweep_from(posterior, values, rng, sweeps=1):
    sampler = posterior.sampler(np.zeros(posterior.likelihood.panel.n_steps), rng)
    assert sampler.set(values)
    draw = np.empty((1, posterior.size))
    posterior.sweep(sampler, draw, sweeps, lambda _: None)
    return sampler, draw[0]


@pytest.mark.parametrize(("copies", "sweeps"), [(24_000, 1), (3, 4000)], ids=["wide", "narrow"])
def test_sampled_paths_have_the_enumerated_frequencies(copies, sweeps):
    rng = np.random.default_rng(0)
    truth, eta = Truth.random(rng, 3, 2, periods=4, spread=0.7), np.array([0.7, 0.1, 0.2])
    matrix = truth.matrices[0]
    truth.initial = eta @ matrix
    rows = truth.simulate(rng, 1, 4)[0][0]
    rows[2], rows[1, 0] = np.nan, np.nan
    prior = GroupPrior(initial_counts=[1e-3, 2e-3, 3e-3], transition_counts=1e-3)
    posterior = posterior_of(np.tile(rows, (copies, 1, 1)), 3, prior)
    emission, rule = posterior.likelihood.emission, posterior.likelihood.rule
    moments = np.hstack([truth.means, emission.pack(truth.covariances)])
    values = np.r_[moments.ravel(), eta, matrix.ravel(), eta]

    sampled, tables = [], []
    for _ in range(sweeps):
        sampler, draw = sweep_from(posterior, values, rng)
        sampled.append(sampler.paths()[posterior.likelihood.panel.cell_of_step].reshape(-1, 4))
        tables.append(rule.table(draw))
    paths, joint = truth.paths(rows)
    counts = np.bincount(np.vstack(sampled) @ 3 ** np.arange(4)[::-1], minlength=81)
    expected = softmax(joint) * counts.sum()
    # The chi-square approximation needs the rare paths pooled.
    cells = np.unique(np.where(expected < 5, -1, np.arange(81)), return_inverse=True)[1]
    assert stats.chisquare(np.bincount(cells, counts), np.bincount(cells, expected)).pvalue > 0.01

    # Under so weak a prior, the next eta and matrix are the shares of the states and moves drawn.
    origins = np.einsum(
        "n,jn->jn", softmax(joint), (eta[:, None] * matrix / truth.initial)[:, paths[:, 0]]
    )
    assert_allclose(np.mean(tables, axis=0)[-1], origins.sum(axis=1), atol=0.02)
    if sweeps == 1:
        moves = origins @ np.eye(3)[paths[:, 0]]
        one_hot = np.eye(3)[paths]
        moves += np.einsum("n,ntj,ntk->jk", softmax(joint), one_hot[:, :-1], one_hot[:, 1:])
        assert_allclose(tables[0][1:4], moves / moves.sum(axis=1, keepdims=True), atol=0.015)


@pytest.mark.parametrize(
    ("covariance", "dynamics", "cells"),
    [
        ("full", "markov", 0),
        ("full", "markov", 0.3),
        ("diagonal", "by_period", 0),
        ("tied", "independent", 0.3),
        ("full", "static", 0),
    ],
)
@pytest.mark.parametrize("steps", [3000, pytest.param(60_000, marks=pytest.mark.slow)])
def test_geweke(covariance, dynamics, cells, steps):
    """Alternating sweeps with fresh data must leave the prior as it is."""
    rng, shape = np.random.default_rng(1), (4, 3, 2)
    scale, counts = np.array([[6, 2], [2, 4.0]]), np.array([[3, 1], [1.5, 2.0]])
    centres, spread = np.array([[-1, 0], [1, 0.5]]), np.array([[0.5, 0.2], [0.2, 0.4]])
    prior = GroupPrior(centres, spread, 9, scale, counts, [2, 1], standardize=False)
    blank = punch_holes(np.zeros(shape), rng, cells, rows=0.15)
    template = posterior_of(blank, 2, prior, covariance, dynamics)
    emission, rule = template.likelihood.emission, template.likelihood.rule
    tiled = template.likelihood.panel
    tile, lane = np.divmod(tiled.cell_of_step[tiled.observed], 16)

    values = np.r_[
        emission.around(centres, np.ones(centres.shape[1])),
        rule.join(np.full(2, 0.5), np.full((2, 2), 0.5)),
    ]
    draws = np.empty((steps, template.size))
    for step in range(steps):
        parts = emission.means(values), emission.covariances(values)
        panel = Truth(*parts, rule.initial(values), rule.matrices(values)).simulate(rng, 4, 3)[0]
        tiled.tiles[tile, :, lane] = (panel + blank).reshape(-1, 2)[tiled.observed]
        # Later sweeps of the three update their sums from the first one's.
        draws[step] = values = sweep_from(template, values, rng, 3)[1]

    n = 100_000
    wisharts = stats.invwishart(9, scale).rvs((n, 2), random_state=rng)
    means = centres + rng.multivariate_normal([0, 0], spread, (n, 2))
    rows = [[2, 1], *np.tile(counts, (rule.n_matrices, 1)), [2, 1]][: len(rule.sources)]
    table = rule.complete(np.stack([rng.dirichlet(row, n) for row in rows], axis=1))
    kept = np.eye(2) if covariance == "diagonal" else 1
    direct = np.concatenate([means, emission.pack(wisharts * kept)], axis=-1).reshape(n, -1)
    direct = np.hstack([direct, table.reshape(n, -1)])

    assert_same_quantiles(draws, direct)


@pytest.mark.slow
def test_simulation_based_calibration():
    reps = 2000
    rng, prior = np.random.default_rng(2), GroupPrior(0, 4, 6, 3, standardize=False)

    def label_free(means, covariances, transition):
        low = means[..., 0].argmin(axis=-1)[..., None]
        picks = (
            means[..., 0],
            means[..., 1],
            covariances[..., 0, 1],
            np.einsum("...kk->...k", transition),
        )
        both = [np.take_along_axis(pick, group, -1) for pick in picks for group in (low, 1 - low)]
        return np.concatenate(both, axis=-1)

    ranks = []
    for _ in range(reps):
        matrix = rng.dirichlet([1, 1], 2)
        covariances = stats.invwishart(6, 3 * np.eye(2)).rvs(2, random_state=rng)
        truth = Truth(
            rng.normal(0, 2, (2, 2)), covariances, rng.dirichlet([1, 1]) @ matrix, matrix[None]
        )
        model = StrategicGroupHMM(truth.simulate(rng, 12, 5)[0], 2)
        draws = model.fit_gibbs(99, 100, 1, prior, thin=20, rng=rng, n_jobs=1).draws
        sampled = label_free(draws["means"], draws["covariances"], draws["transition"])[0]
        ranks.append((sampled < label_free(truth.means, covariances, matrix)).sum(axis=0))
    uniform = (np.array(ranks) + rng.random((reps, 8))) / 100
    pvalues = stats.kstest(uniform, "uniform").pvalue
    print(pvalues)
    assert pvalues.min() > 1e-3


@pytest.fixture(scope="module")
def two_modes():
    """Three clusters of firms for two static groups, and the exact weight of each assignment."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(9, 20))
    noise = (noise - noise.mean(axis=1, keepdims=True)) / noise.std(axis=1, keepdims=True)
    panel = np.repeat([-6, 0, 6.05], 3)[:, None] + noise
    log_variance = np.linspace(-4, 12, 3000)
    variance = np.exp(log_variance)
    weights = stats.invgamma(1.5, scale=0.5).logpdf(variance) + log_variance + np.log(16 / 2999)

    def evidence(rows):
        if not (n := rows.size):
            return 0
        within = (
            -((n - 1) * np.log(2 * np.pi * variance) + np.log(n) + n * rows.var() / variance) / 2
        )
        return logsumexp(
            weights + within + stats.norm.logpdf(rows.mean(), 0, np.sqrt(25 + variance / n))
        )

    groups = np.array(list(product([False, True], repeat=9)))
    joint = [
        evidence(panel[one]) + evidence(panel[~one]) + betaln(1 + one.sum(), 10 - one.sum())
        for one in groups
    ]
    model = StrategicGroupHMM(panel[:, :, None], 2, dynamics="static")
    return model.fit_gibbs(5000, prior=GroupPrior(standardize=False)), groups, np.array(joint)


def test_two_modes_get_their_exact_weights(two_modes):
    result, groups, joint = two_modes
    exact = softmax(joint) @ (groups[:, 4] == groups[:, 0])
    assert 0.6 < exact < 0.8
    assert result.modes.share.tolist() == pytest.approx([exact, 1 - exact], abs=0.07)
    lower_means = result.draws["means"][..., 0].min(axis=-1)
    assert np.mean(lower_means > -4.5) == pytest.approx(exact, abs=0.04)


def test_sweeps_alone_stay_in_one_mode(two_modes):
    model = two_modes[0].model
    stuck = model.fit_gibbs(prior=GroupPrior(standardize=False), start_params=model.fit().params)
    assert np.mean(stuck.draws["means"][..., 0].min(axis=-1) > -4.5) in (0, 1)


def test_marginal_likelihood_matches_enumeration(two_modes):
    result, _, joint = two_modes
    value, error = result.log_marginal_likelihood()
    assert error < 0.1
    assert value == pytest.approx(logsumexp(joint), abs=4 * error)


@pytest.mark.parametrize(
    "covariance", ["full", *(pytest.param(x, marks=pytest.mark.slow) for x in ("diagonal", "tied"))]
)
def test_marginal_likelihood_matches_prior_simulation_when_labels_switch(covariance):
    rng, n = np.random.default_rng(3), 200_000
    panel = rng.normal(size=(2, 3, 2))
    roots = np.linalg.cholesky(stats.invwishart(6, 3 * np.eye(2)).rvs((n, 2), random_state=rng))
    if covariance == "diagonal":
        roots = np.sqrt(stats.invgamma(2.5, scale=1.5).rvs((n, 2, 2), rng))[..., None] * np.eye(2)
    if covariance == "tied":
        roots[:, 1] = roots[:, 0]
    means, whiteners = rng.normal(size=(n, 2, 2)), np.linalg.inv(roots)
    matrices, likelihood = rng.dirichlet([1, 1], (n, 2)), np.ones(n)
    eta = rng.dirichlet([1, 1], n)
    for rows in panel:
        weights = eta
        for row in rows:
            white = np.einsum("nkij,nkj->nki", whiteners, row - means)
            density = np.exp(-(white**2).sum(-1) / 2) / (
                2 * np.pi * roots[..., 0, 0] * roots[..., 1, 1]
            )
            weights = np.einsum("nj,njk->nk", weights, matrices) * density
        likelihood *= weights.sum(axis=1)

    model = StrategicGroupHMM(panel, 2, covariance=covariance)
    value, error = model.fit_gibbs(
        prior=GroupPrior(0, 1, 6, 3, standardize=False)
    ).log_marginal_likelihood()
    error = np.hypot(error, likelihood.std() / likelihood.mean() / np.sqrt(n))
    assert error < 0.04
    assert value == pytest.approx(np.log(likelihood.mean()), abs=4 * error)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "k"), [("FCA5", 2), ("FCA5", 3), ("BANK5", 3)])
def test_default_chains_mix_on_real_panels(real_data, name, k):
    result = real_model(real_data, name, k).fit_gibbs()
    table = result.diagnostics(covariances=False)
    assert len(table) == k * 5 + k * k + k
    assert table.r_hat.max() <= 1.01
    assert table.ess_bulk.min() >= 400
    assert "NOT MIXED" not in str(result.summary())


@pytest.fixture(scope="module")
def model():
    return StrategicGroupHMM(two_groups().simulate(np.random.default_rng(0), 60, 8)[0], 2)


def test_a_short_run_says_that_it_has_not_mixed(model):
    result = model.fit_gibbs(draws=20, burn=0, chains=1)
    assert not result.converged
    assert "NOT MIXED" in str(result.summary())


def test_posterior_agrees_with_maximum_likelihood(model):
    ml, post = model.fit(cov_type="nonrobust"), model.fit_gibbs(cov_type="nonrobust")
    assert (abs(post.params - ml.params) < ml.bse).all()
    assert_allclose(post.bse[:-3], ml.bse[:-3], rtol=0.1)
    assert_allclose(post.draws["means"].mean(axis=(0, 1)), post.means)
    initial = np.einsum("cdj,cdjk->k", post.draws["eta"], post.draws["transition"]) / 10_000
    assert_allclose(initial, post.initial)
    assert post.draws["covariances"].shape == (4, 2500, 2, 2, 2)
    assert post.llf == model.loglike(post.params)


def test_a_seed_repeats_for_any_number_of_threads(model):
    one, two, other = (
        model.fit_gibbs(50, 20, rng=s, n_jobs=n) for s, n in [(1, 1), (1, 2), (2, 2)]
    )
    assert_array_equal(one.params, two.params)
    assert not np.array_equal(one.params, other.params)


def test_switched_labels_are_undone(model):
    units = model.spec.sample.center, model.spec.sample.scale
    posterior = Posterior(model.observed.likelihood, GroupPrior(), *units)
    likelihood, start = posterior.likelihood, posterior.start_at(model.fit()._values)
    sampler = posterior.sampler(likelihood.viterbi(start), np.random.default_rng(0))
    sampler.set(start[likelihood.permutation(np.array([1, 0]))])
    draws = np.empty((200, posterior.size))
    posterior.sweep(sampler, draws, 1, lambda _: None)
    assert_allclose(draws.mean(axis=0)[:-2], start[:-2], atol=0.06)


def test_a_prior_that_differs_by_group_fixes_the_labels(model):
    prior = GroupPrior(mean=[[3, 0], [0, 0]], mean_cov=1, standardize=False)
    result = model.fit_gibbs(200, prior=prior)
    assert_allclose(result.means.y1, [3, 0], atol=0.3)
    with pytest.raises(ValueError, match="treats all groups alike"):
        result.log_marginal_likelihood()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [1, 2, 3]}, r"mean has shape \(3,\)"),
        ({"mean_cov": -1}, "mean_cov must be finite and above 0"),
        ({"cov_df": 1}, "cov_df must be finite and above 1"),
        ({"cov_scale": [[1, 2], [2, 1]]}, "cov_scale must be symmetric and positive definite"),
        ({"transition_counts": 0}, "transition_counts must be"),
    ],
)
def test_bad_priors_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit_gibbs(prior=GroupPrior(**options))


def test_a_labelled_prior_is_matched_by_name(model):
    priors = [GroupPrior(mean, 0.01) for mean in ([1, -1], pd.Series({"y2": -1, "y1": 1}))]
    assert_array_equal(*(model.fit_gibbs(20, 10, prior=prior).params for prior in priors))
    with pytest.raises(ValueError, match="must be labelled by"):
        model.fit_gibbs(prior=GroupPrior(pd.Series({"y1": 0, "other": 0})))


def test_the_summary_says_when_the_prior_decides(model):
    def notes(prior):
        return " ".join(model.fit_gibbs(100, 20, prior=prior).summary().notes)

    assert "prior" not in notes(GroupPrior())
    assert "The prior supplies" in notes(GroupPrior(cov_scale=200))
    assert "mean of y2 is far from all the data" in notes(GroupPrior([0, 20], 1))


def test_too_many_draws_are_refused_at_once(model):
    with pytest.raises(ValueError, match="GiB"):
        model.fit_gibbs(draws=10**9)
