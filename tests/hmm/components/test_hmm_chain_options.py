"""Exit, masks, the first group's covariates and the stationary start: likelihood and maximum."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from chain_reference import CHAINS, CIRCLE, Chain, build, marginals
from numpy.testing import assert_allclose, assert_array_equal
from options_reference import check_derivatives, coverage_by_kind, heights
from scipy.special import logsumexp, softmax
from scipy.stats import norm

each_chain = pytest.mark.parametrize("options", CHAINS.values(), ids=CHAINS)


def simulated(options, n_firms, n_periods, seed=0, apart=3.0, gaps=0.15):
    chain = Chain.of(options, apart)
    frame = chain.simulate(np.random.default_rng(seed), n_firms, n_periods, gaps)
    model = build(frame, **options)
    return chain, frame, model, chain.params(model, frame)


def check_against_enumeration(chain, frame, model, params):
    paths = [chain.enumerate(firm, frame.time.max()) for _, firm in frame.groupby("id")]
    assert_allclose(model.loglikeobs(params), [logsumexp(logs) for _, logs in paths], rtol=1e-10)
    assert_allclose(
        model.predict(params), np.vstack([marginals(*each) for each in paths]), atol=1e-9
    )
    assert model.loglike(params) == pytest.approx(model.loglikeobs(params).sum(), rel=1e-12)
    likeliest = np.concatenate([all_paths[logs.argmax()] for all_paths, logs in paths])
    assert_array_equal(model.observed.likelihood.viterbi(model._values(params)), likeliest)
    # The filter knows of no later row, nor whether there will be one.
    filtered = model.predict(params, which="filtered")
    for row in frame.index[::5]:
        past = frame[(frame.id == frame.id[row]) & (frame.index <= row)]
        expected = marginals(*chain.enumerate(past, frame.time[row]))[-1]
        assert_allclose(filtered.loc[row], expected, atol=1e-9)


@each_chain
def test_the_recursion_sums_over_all_paths(options):
    check_against_enumeration(*simulated(options, 19, 4, apart=1.5))


@pytest.mark.parametrize("name", ["mask", "all"])
def test_rows_that_defy_the_mask_by_far_keep_their_exact_likelihood(name):
    chain, frame, _, _ = simulated(CHAINS[name], 19, 4, apart=60)
    frame["y"] = 120 - frame.y
    model = build(frame, **CHAINS[name])
    check_against_enumeration(chain, frame, model, chain.params(model, frame))


def test_em_counts_the_moves_of_rows_that_defy_the_mask():
    chain, frame, _, _ = simulated(CHAINS["mask"], 19, 4, apart=60, gaps=0)
    frame["y"] = 120 - frame.y
    model, expected = build(frame, **CHAINS["mask"]), np.zeros((3, 3))
    for _, firm in frame.groupby("id"):
        paths, logs = chain.enumerate(firm, frame.time.max())
        np.add.at(expected, (paths[:, :-1], paths[:, 1:]), softmax(logs)[:, None])
    engine = model.observed.likelihood.engine()
    assert engine.set(model._values(chain.params(model, frame)))
    assert_allclose(engine.expect()[1][3:12], expected.ravel(), atol=1e-9)


def test_a_long_series_wins_back_a_group_that_underflowed():
    chain = Chain.of(CHAINS["mask"], apart=8)
    y = np.r_[np.full(40, 16.0), np.zeros(100)] + np.random.default_rng(0).normal(size=140)
    frame = pd.DataFrame({"id": 0, "time": range(140), "y": y, "x": 0.0, "w": 0.0})
    model = build(frame, **CHAINS["mask"])
    params, densities = (
        chain.params(model, frame),
        norm.logpdf(y[:, None], chain.means, chain.spreads),
    )
    forward = np.log(chain.initial) + densities[0]
    for row in densities[1:]:
        forward = logsumexp(forward[:, None], axis=0, b=chain.matrix) + row
    assert model.loglike(params) == pytest.approx(logsumexp(forward), rel=1e-12)
    assert_allclose(model.predict(params)[0], 1)


@pytest.mark.parametrize(
    "options",
    [
        *CHAINS.values(),
        CHAINS["all"] | {"time_effects": True, "family": "t"},
        {"dynamics": "by_period", "exit": True, "allowed_moves": CIRCLE, "initial": "entrants"},
        {"dynamics": "independent", "exit": True},
        {"k_groups": 1, "exit": True, "transition_formula": "x + w"},
    ],
    ids=[*CHAINS, "shifted t", "by period", "independent", "one group"],
)
def test_derivatives_and_the_ascent_of_em(options):
    frame = Chain.of(CHAINS["all"]).simulate(np.random.default_rng(1), 60, 4, 0.15)
    model = build(frame, **options)
    start = model.fit(method="em", maxiter=2, tol=0).params * 0.98
    if "tail_df" in start:
        start["tail_df"] = 5
    check_derivatives(model, start)
    assert np.diff(heights(model, start, 25)).min() > -1e-9


@each_chain
def test_a_fit_recovers_the_truth(options):
    _, _, model, truth = simulated(options, 400, 7, apart=4)
    fit = model.fit(starts=6)
    assert fit.converged
    assert ((fit.params - truth) / fit.bse).abs().max() < 3.5
    assert fit.llf > model.loglike(truth)


@pytest.mark.slow
@each_chain
def test_the_default_intervals_cover(options):
    def fitted(seed):
        _, _, model, truth = simulated(options, 250, 8, seed, apart=4)
        return model.fit(truth), truth

    assert coverage_by_kind(map(fitted, range(200))).between(0.92, 0.985).all()


def test_a_stationary_start_is_the_fit_of_statsmodels():
    frame = Chain.of(CHAINS["stationary"], 4).simulate(np.random.default_rng(2), 1, 150)
    fit = build(frame, initial="stationary").fit(starts=4, cov_type="nonrobust")
    peer = sm.tsa.MarkovRegression(frame.y, 3, switching_variance=True)
    ours = {f"p[{j}->{k}]": fit.transition.iloc[j, k] for j, k in np.ndindex(3, 2)}
    for k in range(3):
        ours |= {f"const[{k}]": fit.means.y[k], f"sigma2[{k}]": fit.covariances[k, 0, 0]}
    at = np.array([ours[name] for name in peer.param_names])
    theirs = peer.smooth(at, cov_type="approx")
    assert fit.llf == pytest.approx(theirs.llf, rel=1e-11)
    assert_allclose(fit.smoothed_probabilities, theirs.smoothed_marginal_probabilities, atol=1e-9)
    assert abs(peer.score(at, transformed=True) * theirs.bse).max() < 1e-3
    assert_allclose(
        fit.bse[["transition[0, 1]", "transition[2, 0]", "mean[1, y]"]],
        theirs.bse[["p[0->1]", "p[2->0]", "const[1]"]],
        rtol=1e-4,
    )
    assert_allclose(fit.initial, fit.stationary)
    limits = fit.interval("initial")
    assert ((limits.lower < limits.estimate) & (limits.estimate < limits.upper)).all()


def test_a_stationary_start_converges_when_firms_never_move():
    _, frame, _, _ = simulated({"dynamics": "static"}, 150, 4, apart=8)
    fit, static = (
        build(frame, **o).fit(starts=4) for o in (CHAINS["stationary"], {"dynamics": "static"})
    )
    assert fit.converged
    assert fit.llf == pytest.approx(static.llf, abs=1e-3)


def test_without_the_penalty_known_groups_give_the_logits_of_statsmodels():
    options = CHAINS["all"] | {"allowed_moves": None, "penalize_slopes": False}
    chain = Chain.of(options | {"allowed_moves": True}, apart=30)
    frame = chain.simulate(np.random.default_rng(3), 250, 6)
    fit = build(frame, **options).fit(starts=4, cov_type="nonrobust")

    def compare(ours, peer):
        assert_allclose(ours.slope, np.asarray(peer.params)[1:].T.ravel(), atol=1e-4)
        assert_allclose(ours.std_err, np.asarray(peer.bse)[1:].T.ravel(), rtol=1e-4)

    firsts = frame.groupby("id").first().assign(entrant=lambda rows: 1.0 * (rows.time > 0))
    peer = sm.MNLogit(firsts.truth, sm.add_constant(firsts[["w", "entrant"]])).fit(disp=False)
    compare(fit.initial_odds_ratios(), peer)
    typical = [[1, firsts.w.mean(), entrant] for entrant in (0, 1)]
    ours = [fit.interval(who).estimate for who in ("founders", "entrants")]
    assert_allclose(ours, peer.predict(np.array(typical)), atol=1e-5)

    rows = frame.assign(to=frame.groupby("id").truth.shift(-1)).query("truth == 0 and time < 5")
    peer = sm.Logit(rows.to.isna(), sm.add_constant(rows.x)).fit(disp=False)
    compare(fit.odds_ratios().loc[[(0, "exit", "x")]], peer)
    effect = fit.average_effects().estimate[0, "exit", "x"]
    assert effect == pytest.approx(peer.get_margeff().margeff[0], abs=1e-5)
    rows = rows.dropna()
    compare(
        fit.odds_ratios().iloc[:2], sm.MNLogit(rows.to, sm.add_constant(rows.x)).fit(disp=False)
    )


def test_the_penalty_on_the_first_group_does_not_depend_on_the_labels():
    _, frame, model, _ = simulated(CHAINS["first"], 40, 5, apart=5)
    fit, flipped = (
        model.fit(starts=6),
        build(frame.assign(y=-frame.y), **CHAINS["first"]).fit(starts=6),
    )
    assert flipped.llf == pytest.approx(fit.llf, abs=1e-4)
    name = "initial_slope[2 vs 0, w]"
    assert flipped.params[name] == pytest.approx(-fit.params[name], abs=1e-3)
    assert flipped.bse[name] == pytest.approx(fit.bse[name], rel=1e-2)


def test_a_mask_is_for_the_groups_in_ascending_order():
    """Numbering the groups backwards would fit far better, but answer another question."""
    _, frame, model, _ = simulated(CHAINS["mask"], 80, 6, apart=5)
    fit, right = build(frame, allowed_moves="downward").fit(starts=16), model.fit(starts=8)
    assert fit.means.y.is_monotonic_increasing
    assert fit.llf < right.llf - 50
    assert not np.triu(fit.transition, 1).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_moves": [[1, 1, 1], [0, 0, 0], [1, 1, 1]]}, "strands group 1: its firms"),
        ({"allowed_moves": [[1, 1, 0], [1, 1, 0], [0, 0, 1]]}, "strands group 2: no firm can"),
        ({"allowed_moves": ~np.eye(3, dtype=bool)}, "forbids staying in group 0"),
        ({"allowed_moves": np.ones((2, 2))}, "is for 2 groups, and cannot serve 3"),
        ({"allowed_moves": np.full((3, 3), 0.5)}, "only True and False"),
        ({"allowed_moves": [1, 1, 0]}, "square table"),
        ({"allowed_moves": "up"}, "upward"),
        ({"allowed_moves": "upward", "dynamics": "independent"}, "allowed_moves does not go"),
        ({"allowed_moves": "upward", "initial": "stationary"}, "strands group 0: firms must"),
        ({"initial": "stationary", "exit": True}, "does not go with exit"),
        ({"initial": "stationary", "transition_formula": "x"}, "with transition_formula"),
        ({"initial": "stationary", "dynamics": "by_period"}, "does not go with dynamics"),
        ({"initial": "steady"}, "stationary"),
        ({"exit": "yes"}, "exit must be True or False"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        build(Chain.of(CHAINS["exit"]).simulate(np.random.default_rng(0), 12, 5), **options)


def test_a_balanced_panel_has_no_exits_or_entrants_to_explain():
    frame = Chain.of({}).simulate(np.random.default_rng(0), 12, 5).query("time > 1")
    with pytest.raises(ValueError, match="needs firms that leave"):
        build(frame, exit=True)
    with pytest.raises(ValueError, match="but all begin in it"):
        build(frame, initial="entrants")
