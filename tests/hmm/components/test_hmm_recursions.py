import numpy as np
import pytest
from hmm_reference import Truth, at, chains, punch_holes, two_groups
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr, logsumexp, softmax
from statsmodels.tools.numdiff import approx_fprime

from sgdyn import StrategicGroupHMM

STRUCTURES = [
    {"covariance": "full", "dynamics": "markov"},
    {"covariance": "diagonal", "dynamics": "by_period"},
    {"covariance": "tied", "dynamics": "independent"},
    {"covariance": "full", "dynamics": "static"},
]


def marginals(paths, weights, k):
    return np.einsum("n,ntk->tk", weights, np.eye(k)[paths])


# 18 firms fill one wide block and leave two for narrow ones.
@pytest.mark.parametrize("options", STRUCTURES, ids=str)
@pytest.mark.parametrize(("k", "p"), [(2, 1), (3, 4)])
def test_recursions_match_enumerated_paths(options, k, p):
    rng = np.random.default_rng(k)
    truth = Truth.random(rng, k, p, periods=5, **options)
    panel = punch_holes(truth.simulate(rng, 18, 5)[0], rng)
    model = StrategicGroupHMM(panel, k, **options)
    result = at(model, truth)
    smoothed, filtered = result.smoothed_probabilities, result.filtered_probabilities
    viterbi, loglikes, entropy = result.viterbi(), [], 0

    for firm, first, rows in chains(panel):
        paths, joint = truth.paths(rows, first)
        span = (firm, slice(first, first + len(rows) - 1))
        loglikes.append(logsumexp(joint))
        entropy += entr(softmax(joint)).sum()
        assert_allclose(smoothed.loc[span, :], marginals(paths, softmax(joint), k), atol=1e-12)
        assert_array_equal(viterbi.loc[span], paths[joint.argmax()])
        for t in range(len(rows)):
            paths, joint = truth.paths(rows[: t + 1], first)
            expected = marginals(paths, softmax(joint), k)[-1]
            assert_allclose(filtered.loc[firm, first + t], expected, atol=1e-12)
    assert_allclose(model.loglikeobs(result.params), loglikes, rtol=1e-12)
    assert_allclose(result.llf, sum(loglikes), rtol=1e-12)
    assert_allclose((result.icl - result.bic) / 2, entropy, rtol=1e-9)


def test_em_counts_each_periods_moves_whether_or_not_firms_are_in_step():
    rng = np.random.default_rng(4)
    truth = Truth.random(rng, 3, 2, periods=5, dynamics="by_period")
    panel = truth.simulate(rng, 32, 5)[0]
    # One block has whole firms, and the other firms that enter late or leave early.
    panel[16::2, 0] = panel[17::2, -1] = np.nan
    counts = np.zeros_like(truth.matrices)
    for _, first, rows in chains(panel):
        paths, joint = truth.paths(rows, first)
        for t in range(len(rows) - 1):
            np.add.at(counts[first + t], (paths[:, t], paths[:, t + 1]), softmax(joint))
    model = StrategicGroupHMM(panel, 3, dynamics="by_period")
    stepped = model.fit(truth.params(model), method="em", maxiter=1, tol=0)
    expected = counts / counts.sum(axis=2, keepdims=True)
    assert_allclose(stepped.transition, expected.reshape(-1, 3), rtol=1e-10)


def peer(truth, **options):
    hmm = GaussianHMM(len(truth.means), "full", init_params="", covars_prior=0, **options)
    hmm.startprob_, hmm.transmat_ = truth.initial, truth.matrices[0]
    hmm.means_, hmm.covars_ = truth.means, truth.covariances
    return hmm


def unequal_firms(truth, lengths, rng):
    rows = np.vstack([truth.simulate(rng, 1, length)[0][0] for length in lengths])
    time = np.concatenate([np.arange(length) for length in lengths])
    entity = np.repeat(np.arange(len(lengths)), lengths)
    return rows, StrategicGroupHMM(rows, len(truth.means), entity=entity, time=time)


@pytest.mark.parametrize("seed", range(6))
def test_likelihood_and_em_match_hmmlearn_on_unequal_firms(seed):
    rng = np.random.default_rng(seed)
    truth = Truth.random(rng, rng.integers(2, 6), rng.integers(1, 8), spread=1.5)
    lengths = [*rng.integers(1, 12, rng.integers(1, 60)), 16, 17, 300]
    rows, model = unequal_firms(truth, lengths, rng)
    result = at(model, truth)
    assert_allclose(result.llf, peer(truth).score(rows, lengths), rtol=1e-11)
    assert_allclose(
        result.smoothed_probabilities, peer(truth).predict_proba(rows, lengths), atol=1e-9
    )
    assert_array_equal(result.viterbi(), peer(truth).predict(rows, lengths))

    ours = model.fit(result.params, method="em", maxiter=4, tol=0)
    theirs = peer(truth, n_iter=4, tol=-np.inf).fit(rows, lengths)
    order = theirs.means_[:, 0].argsort()
    assert ours.iterations == 4
    assert_allclose(ours.means, theirs.means_[order], atol=1e-8)
    assert_allclose(ours.covariances, theirs.covars_[order], atol=1e-8)
    assert_allclose(ours.transition, theirs.transmat_[np.ix_(order, order)], atol=1e-8)


def test_far_outliers_do_not_underflow():
    truth = two_groups()
    panel = truth.simulate(np.random.default_rng(0), 5, 4)[0]
    panel[0, 1], panel[1, 2] = 1e4, -300
    model = StrategicGroupHMM(panel, 2)
    expected = [logsumexp(pad(truth, 3).paths(rows)[1]) for rows in panel]
    assert_allclose(model.loglikeobs(truth.params(model)), expected, rtol=1e-9)


def pad(truth, n_matrices):
    return Truth(
        truth.means, truth.covariances, truth.initial, truth.matrices.repeat(n_matrices, 0)
    )


def test_static_membership_survives_overwhelming_early_evidence():
    truth = pad(two_groups(distance=60, matrix=np.eye(2)), 4)
    panel = np.random.default_rng(0).normal(size=(3, 5, 2))
    panel[0, 1:] += truth.means[1]
    result = at(StrategicGroupHMM(panel, 2, dynamics="static"), truth)
    assert_allclose(result.llf, sum(logsumexp(truth.paths(rows)[1]) for rows in panel), rtol=1e-11)
    assert result.filtered_probabilities.loc[0].idxmax(axis=1).tolist()[::4] == [0, 1]
    assert (result.membership.loc[0] == 1).all()


@pytest.mark.parametrize("options", STRUCTURES, ids=str)
@pytest.mark.parametrize("cells", [0, 0.25])
def test_derivatives_match_finite_differences(options, cells):
    rng = np.random.default_rng(1)
    truth = Truth.random(rng, 3, 3, periods=4, **options)
    # More steps than the Hessian takes in one chunk, so that a firm straddles two.
    panel = punch_holes(truth.simulate(rng, 350, 4)[0], rng, cells, rows=0.1)
    model = StrategicGroupHMM(panel, 3, **options)
    params = truth.params(model).to_numpy()

    def differentiate(function):
        return approx_fprime(params, function, epsilon=1e-5, centered=True)

    assert_allclose(model.score(params), differentiate(model.loglike), rtol=1e-6, atol=1e-4)
    assert_allclose(model.score_obs(params), differentiate(model.loglikeobs), rtol=1e-5, atol=1e-5)
    assert_allclose(model.hessian(params), differentiate(model.score), rtol=1e-5, atol=1e-3)


def test_hessian_where_sure_steps_and_doubtful_ones_alternate():
    rng = np.random.default_rng(3)
    truth = Truth.random(rng, 3, 2, periods=6)
    truth.means[:] = [[0, 0], [1, 1], [30, 30]]
    model = StrategicGroupHMM(truth.simulate(rng, 60, 6)[0], 3)
    params = truth.params(model).to_numpy()
    doubts = 1 - at(model, truth).smoothed_probabilities.max(axis=1)
    assert min((doubts == 0).sum(), (doubts > 1e-3).sum()) > 64
    differences = approx_fprime(params, model.score, epsilon=1e-6, centered=True)
    assert_allclose(model.hessian(params), differences, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("options", STRUCTURES, ids=str)
def test_em_never_loses_height_with_missing_cells(options):
    rng = np.random.default_rng(2)
    truth = Truth.random(rng, 2, 3, periods=6, spread=2, **options)
    model = StrategicGroupHMM(punch_holes(truth.simulate(rng, 60, 6)[0], rng, 0.3), 2, **options)
    heights = [model.fit(method="em", maxiter=count, tol=0).llf for count in range(12)]
    assert (np.diff(heights) > 0).all()
    best = model.fit()
    assert best.converged
    interior = best.params != 0
    assert abs(model.score(best.params) * best.bse)[interior].max() < 2e-3
