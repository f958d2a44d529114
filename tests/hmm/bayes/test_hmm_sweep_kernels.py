"""The sweep's parts at sizes that the Geweke tests are too small to reach.

Those have two groups and two variables on a single tile. The kernels take up to eight groups in a
vector, variables four at a time, and rows through queues that wrap around.
"""

import joblib
import numpy as np
import pytest
from hmm_reference import Truth, at, punch_holes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sgdyn import GroupPrior, StrategicGroupHMM
from sgdyn._native import hmm_kernels
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.data import holes

LANES = hmm_kernels.TILE


def test_each_lane_of_a_stream_is_numpys_sfc64():
    uniforms = hmm_kernels.stream_samples(np.random.SFC64(3), np.ones((50, LANES)))[0]
    for lane, seeds in enumerate(np.random.SFC64(3).random_raw((LANES, 3))):
        twin = np.random.SFC64()
        twin.state = twin.state | {"state": {"state": np.append(seeds, np.uint64(1))}}
        assert_array_equal(uniforms[:, lane], (twin.random_raw(50) >> np.uint64(12)) / 2.0**52)


def test_a_streams_normals_and_gammas_have_their_distributions():
    shapes = np.tile(np.r_[0.5, 1, np.geomspace(1.01, 1e7, LANES - 2)], (20_000, 1))
    _, normals, gammas = hmm_kernels.stream_samples(np.random.SFC64(0), shapes)
    assert stats.kstest(normals.ravel(), "norm").pvalue > 0.01
    # The polar method makes them in pairs, which must not share their size.
    assert stats.pearsonr(*(normals.reshape(-1, 2) ** 2).T).pvalue > 0.01
    assert (
        stats.binomtest((abs(normals) > 3).sum(), normals.size, stats.norm.sf(3) * 2).pvalue > 0.01
    )
    assert stats.kstest(stats.gamma.cdf(gammas, shapes), "uniform").pvalue.min() > 0.01 / LANES


@pytest.mark.parametrize(("k", "p"), [(9, 7), (17, 13), (4, 1)])
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_many_groups_have_the_enumerated_likelihood_with_missing_cells(k, p, covariance):
    rng = np.random.default_rng(k)
    truth = Truth.random(rng, k, p, covariance=covariance)
    panel = truth.simulate(rng, 30 * k, 2)[0]
    panel[:, :, 1:] = np.where(rng.random(panel[:, :, 1:].shape) < 0.2, np.nan, panel[:, :, 1:])
    model = StrategicGroupHMM(panel, k, covariance=covariance)
    by_firm = model.loglikeobs(truth.params(model))
    assert_allclose(by_firm[:5], [np.logaddexp.reduce(truth.paths(f)[1]) for f in panel[:5]])


def test_after_many_changes_of_group_the_draws_follow_their_exact_conditionals():
    k, p, rng = 10, 6, np.random.default_rng(0)
    truth = Truth.random(rng, k, p)
    panel = truth.simulate(rng, 90, 9)[0]
    panel[np.arange(9) >= rng.integers(3, 10, (90, 1))] = np.nan
    model = StrategicGroupHMM(panel, k)
    sample, likelihood = model.spec.sample, model.observed.likelihood
    posterior = Posterior(likelihood, GroupPrior(), sample.center, sample.scale)
    tiled, emission = likelihood.panel, likelihood.emission
    rows = tiled.rows(slice(None))
    sampler = posterior.sampler(np.zeros(tiled.n_steps), rng)
    sampler.set(before := posterior.start_at(at(model, truth)._values))

    normals, chances = [], []
    for _ in range(60):
        sampler.sweep(after := np.empty((1, posterior.size)), np.empty((1, k * k), np.int32), 1)
        groups, means = sampler.paths()[tiled.cell_of_step], emission.means(after[0])
        for group, precision in enumerate(np.linalg.inv(emission.covariances(before))):
            own = rows[groups == group]
            root = np.linalg.cholesky(np.eye(p) / 25 + len(own) * precision)
            normals.append(root.T @ means[group] - np.linalg.solve(root, precision @ own.sum(0)))
            scale = np.linalg.cholesky(np.eye(p) + (own - means[group]).T @ (own - means[group]))
            wishart = scale.T @ np.linalg.solve(emission.covariances(after[0])[group], scale)
            bartlett = np.linalg.cholesky(wishart)
            normals.append(bartlett[np.tril_indices(p, -1)])
            chances.append(stats.chi2.cdf(np.diag(bartlett) ** 2, p + 2 + len(own) - np.arange(p)))
        before = after[0]
    assert stats.kstest(np.concatenate(normals), "norm").pvalue > 0.01
    assert stats.kstest(np.ravel(chances), "uniform").pvalue > 0.01


@pytest.mark.parametrize("name", ["plain", "t", "regressors"])
def test_with_missing_cells_the_posterior_of_many_groups_surrounds_the_maximum(name):
    k, p, rng = 9, 5, np.random.default_rng(1)
    truth = Truth.random(rng, k, p, spread=4)
    panel, groups = truth.simulate(rng, 700, 6)
    options = {}
    if name == "t":
        options = {"family": "t"}
        spread = np.sqrt(rng.gamma(2.5, 1 / 2.5, (700, 6, 1)))
        panel = truth.means[groups] + (panel - truth.means[groups]) / spread
    if name == "regressors":
        control, regressor = rng.normal(size=(2, 700, 6, 1))
        options = {"exog": control, "exog_switching": regressor, "time_effects": True}
        panel += 0.5 * control + regressor * rng.normal(0, 0.5, (k, p))[groups]
    panel = punch_holes(panel, rng, 0.15, rows=0.02)
    model = StrategicGroupHMM(panel, k, **options)
    start = truth.params(StrategicGroupHMM(panel, k))
    if name == "t":
        start.index = start.index.str.replace("^(var|cov)", "scale", regex=True)
        start["tail_df"] = 5
    ml = model.fit(start.reindex(model.param_names, fill_value=0))
    # The weakest prior. The default would pull the scales of a t by half a standard deviation.
    prior = GroupPrior(cov_df=p - 0.99, cov_scale=1e-4)
    post = model.fit_gibbs(300, 30, 1, prior, start_params=ml.params, cov_type="nonrobust")
    # In the posterior's standard deviations. Its skew and the chain's noise give 0.1 to 0.15.
    gaps = ((post.params - ml.params) / post.bse).filter(regex="^(?!transition|initial)")
    assert np.sqrt(np.mean(gaps**2)) < 0.25


@pytest.mark.slow
def test_chains_in_other_processes_give_the_same_draws():
    truth = Truth.random(np.random.default_rng(0), 2, 2, spread=3)
    model = StrategicGroupHMM(truth.simulate(np.random.default_rng(0), 30, 5)[0], 2)
    # Arrays above a megabyte reach a worker as read-only files.
    options = {"draws": 10_000, "burn": 10, "chains": 2, "start_params": truth.params(model)}
    with joblib.parallel_config("loky"):
        remote = model.fit_gibbs(**options, n_jobs=2)
    assert_array_equal(remote.draws["means"], model.fit_gibbs(**options).draws["means"])


@pytest.mark.parametrize("shape", [(70, 5), (2, 300)], ids=["wide", "narrow"])
def test_cutting_the_table_of_patterns_into_segments_changes_no_result(shape, monkeypatch):
    rng = np.random.default_rng(2)
    truth = Truth.random(rng, 2, 7, spread=2)
    panel = punch_holes(truth.simulate(rng, *shape)[0], rng)

    def estimates(n_segments):
        model = StrategicGroupHMM(panel, 2)
        assert len(np.unique(model.observed.likelihood.panel.holes.tiles[:-1, 2])) in n_segments
        ml = model.fit(truth.params(model), method="em", maxiter=3, tol=0)
        return ml.params, model.fit_gibbs(8, 0, 1, start_params=ml.params).params

    whole = estimates([1])
    monkeypatch.setattr(holes, "_ENTRIES_PER_SEGMENT", 300)
    assert_allclose(estimates(range(3, 20)), whole, atol=1e-9)
