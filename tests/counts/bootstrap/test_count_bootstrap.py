import io
import pickle

import count_reference as reference
import numpy as np
import pandas as pd
import pytest
from bound_fits import coverage, simulate_fits
from numpy.testing import assert_allclose, assert_array_equal
from published import PublishedCount
from scipy import optimize, stats

import sgdyn
from sgdyn import SarmanovCount
from sgdyn._base.parallel import Progress
from sgdyn._base.uncertainty import INTERVALS, Uncertainty
from sgdyn.counts.bootstrap.guards import Guards
from sgdyn.counts.bootstrap.refits import Refitter
from sgdyn.counts.bootstrap.stack import Reweighting, Simulation
from sgdyn.counts.fit.dependence import measure_dependence
from sgdyn.sarmanov.inference.count_resampler import METHODS, CountResampler
from sgdyn.sarmanov.predict.laws import law_of_rows

MARKETS = sgdyn.datasets.tariffs()


def tariffs(kernel="laplace", data=MARKETS, **options):
    return SarmanovCount.from_formula(
        "incumbent + entrant ~ year92", data, kernel=kernel, **options
    )


@pytest.fixture(scope="module")
def bound():
    return tariffs().fit()


@pytest.fixture(scope="module")
def boot(bound):
    return bound.bootstrap(199)


def continuous(n_counts=2, rows=300, shock=1.0, **options):
    counts, exog = reference.shared_shock(np.random.default_rng(1), rows, n_counts, shock)
    return SarmanovCount(counts, exog, **options)


def paths(result, size, stops, m=None):
    """Return some resamples' weights on the likelihood's rows, and their refits."""
    sample = result.model.observed.likelihood.sample
    stack = Reweighting(sample, None, m or result.nobs, True).draw(size, np.random.default_rng(0))
    weights = np.zeros((size, len(sample)))
    weights[np.arange(size).repeat(stack.sizes), stack.rows] = stack.weights
    return weights, CountResampler(
        result.model.spec,
        result.model.observed,
        result._record,
        result._estimate,
        result._dependence.correlations,
    )._refitter.refit(stack, stops, Progress())


CASES = {
    "laplace": lambda: continuous(kernel="laplace", shock=2.0),
    "rho": lambda: continuous(kernel="laplace", dependence="rho", shock=2.0),
    "rank": lambda: continuous(kernel="rank", family="negbin"),
    "three": lambda: continuous(3, kernel="laplace", family="poisson"),
    "copula": lambda: continuous(kernel="gaussian_copula", family="com_poisson"),
    "pairwise": lambda: continuous(3, kernel="gaussian_copula", family="poisson"),
    "gamma": lambda: tariffs("waiting_time", family="gamma_count", zero_truncated=True),
    "exposure": lambda: continuous(kernel="laplace", exposure=np.linspace(0.7, 1.3, 300)),
    "varying": lambda: tariffs(dispersion_formula="year92"),
    "alone": lambda: continuous(1),
}


@pytest.mark.parametrize("case", CASES)
def test_a_full_refit_is_the_optimum_under_the_full_samples_constraints(case):
    """No general-purpose optimiser improves on it, with every row's corners as constraints."""
    result = CASES[case]().fit()
    likelihood = result.model.observed.likelihood
    weights, (refits,) = paths(result, 2, [None])
    assert (refits.failures == "").all()
    corners = np.arange(len(likelihood.sample) * 2 ** len(likelihood.equations))
    corners = corners if likelihood.kernel else corners[:0]
    for own, x in zip(weights, refits.x, strict=True):
        values, jacobian, _ = likelihood.constraints(x, corners, np.zeros(len(corners)))
        assert values.min(initial=0) > -1e-12
        # Karush, Kuhn and Tucker: the gradient is a non-negative sum of the active normals.
        gradient = likelihood.row_scores(x) @ own
        normals = np.vstack([jacobian[values < 1e-6], np.zeros(len(x))])
        assert optimize.nnls(normals.T, -gradient)[1] < 1e-3


@pytest.mark.parametrize("method", ["ml", "two_step"])
@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_a_refit_inside_the_bound_equals_a_weighted_fit(method, kernel):
    model = continuous(shock=0.1, kernel=kernel)
    result = model.fit(method=method)
    weights, (refits,) = paths(result, 3, [None])
    for own, x in zip(weights, refits.x, strict=True):
        options = {"family": model.family, "kernel": kernel, "freq_weights": own}
        cold = SarmanovCount(model.endog, model.exog[0], **options).fit(method=method)
        assert_allclose(model.observed.coordinates.to_natural(x), cold.params, atol=1e-6)


@pytest.mark.parametrize("case", ["laplace", "rho", "rank", "three", "varying"])
@pytest.mark.parametrize("stubborn", [False, True])
def test_a_two_step_refit_on_the_bound_keeps_the_margins_and_is_valid(case, stubborn, monkeypatch):
    if stubborn:
        monkeypatch.setattr("sgdyn.counts.bootstrap.refits._MOST_STEPS", 1)
    result = CASES[case]().fit(method="two_step")
    likelihood, pairs = result.model.observed.likelihood, result.model.spec.parameters.dependence
    weights, (refits,) = paths(result, 2, [None])
    assert result.at_boundary
    assert (refits.failures == "").all()
    corners = np.arange(len(likelihood.sample) * 2 ** len(likelihood.equations))
    for own, x in zip(weights, refits.x, strict=True):
        for position, block in enumerate(likelihood.parameters.counts):
            assert_allclose(likelihood.margin(position).row_scores(x[block]) @ own, 0, atol=1e-3)
        values, jacobian, _ = likelihood.constraints(x, corners, np.zeros(len(corners)))
        assert values.min() > -1e-12
        normals = np.vstack([jacobian[values < 1e-6], np.zeros(len(x))])[:, pairs]
        assert optimize.nnls(normals.T, -likelihood.row_scores(x)[pairs] @ own)[1] < 1e-3


def test_one_step_is_the_constrained_newton_step(bound):
    likelihood, x = bound.model.observed.likelihood, bound.model._working(bound.params)
    weights, (refits,) = paths(bound, 3, [1])
    corners = np.arange(4 * len(likelihood.sample))
    values, jacobian, _ = likelihood.constraints(x, corners, np.zeros(len(corners)))
    for own, found in zip(weights, refits.x, strict=True):
        gradient = likelihood.row_scores(x) @ own
        hessian = reference.differences(lambda at, w=own: likelihood.row_scores(at) @ w, x)
        step = optimize.minimize(
            lambda p, g=gradient, h=hessian: -g @ p - p @ h @ p / 2,
            np.zeros(len(x)),
            jac=lambda p, g=gradient, h=hessian: -g - h @ p,
            constraints=optimize.LinearConstraint(jacobian, -values),
            method="SLSQP",
            tol=1e-13,
        ).x
        assert_allclose(found[:-1], (x + step)[:-1], atol=1e-4)
        # The bound is curved, so omega is then drawn in to it.
        limit = measure_dependence(likelihood, x + step).ranges[0, 1]
        assert found[-1] == pytest.approx(min(x[-1] + step[-1], limit), rel=1e-4)


def test_steps_approach_the_refit_and_every_one_is_valid():
    result = continuous(kernel="laplace").fit()
    *steps, full = paths(result, 40, [1, 2, 3, None], m=150)[1]
    gaps = [np.median(np.abs(own.x - full.x).max(axis=1)) for own in steps]
    assert gaps[1] < gaps[0] / 3
    assert gaps[2] < gaps[1] / 10
    assert_allclose(paths(result, 40, [2], m=150)[1][0].x, steps[1].x, atol=1e-10)
    for params in result.bootstrap(20, "rescaled", k_steps=1).resamples.to_numpy():
        assert reference.corners(result.model, params).min() > -1e-9


@pytest.mark.parametrize("kernel", ["auto", "gaussian_copula"])
@pytest.mark.parametrize("method", METHODS)
def test_errors_match_the_formulas_where_those_hold(method, kernel):
    plain = tariffs(kernel).fit(cov_type="nonrobust")
    wanted = plain if method == "parametric" else plain.model.fit(cov_type="robust")
    boot = plain.bootstrap(600, method, k_steps=3)
    assert_array_equal(boot.params, plain.params)
    assert_allclose(boot.bse, wanted.bse, rtol=0.2)
    assert_allclose(boot.get_margeff().margeff_se, wanted.get_margeff().margeff_se, rtol=0.2)
    assert method in str(boot.summary()).replace("subsampling", "subsample")


def test_clusters_are_resampled_whole():
    doubled = pd.concat([MARKETS] * 4).rename_axis("market").reset_index()
    model = tariffs("independent", doubled)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": "market"})
    boot = clustered.bootstrap(400)
    assert_allclose(boot.bse, clustered.bse, rtol=0.15)
    assert_array_equal(model.fit().bootstrap(400, groups="market").bse, boot.bse)
    assert_allclose(model.fit().bootstrap(400).bse, clustered.bse / 2, rtol=0.15)
    assert_allclose(clustered.bootstrap(400, "subsample").bse, clustered.bse, rtol=0.2)
    assert "592 clusters" in " ".join(boot.summary().notes)


@pytest.mark.parametrize("rows", [slice(0, 8), slice(None)], ids=["drawn", "tabulated"])
def test_simulated_counts_follow_the_fitted_law(bound, rows):
    model = bound.model
    sample = model.observed.likelihood.sample.take(rows)
    if rows.stop:
        sample = sample.take(np.array([0]), np.array([3.0]))
    first = np.unique(model.observed.positions, return_index=True)[1][rows][: len(sample)]
    law = law_of_rows(model.spec, np.asarray(bound.params), model.observed.rows).take(first)
    source = Simulation(sample, law)
    assert (source._table is None) == bool(rows.stop)
    stack = source.draw(2000 if rows.stop else 50, np.random.default_rng(0))
    assert_array_equal(stack.totals(), sample.weights.sum())
    cell = np.average((stack.counts == [[3], [4]]).all(axis=0), weights=stack.weights)
    chance = np.average(np.exp(law.logpmf([[3], [4]])), weights=sample.weights)
    assert abs(cell - chance) < 3.5 * np.sqrt(chance / stack.weights.sum())


@pytest.mark.parametrize(("method", "parameterization"), [("ml", "mu"), ("two_step", "mean")])
def test_effects_and_correlations_are_recomputed_in_each_resample(method, parameterization):
    bound = tariffs(parameterization=parameterization).fit(method=method)
    boot = bound.bootstrap(30, "rescaled", m=148, one_step=False)
    model, effects, correlations = bound.model, [], []
    for params in boot.resamples.to_numpy():
        effects.append(model.predict(params, {"year92": [0, 1]}).diff().iloc[1])
        matrix = model.predict(params, which="cov").to_numpy().T
        correlations.append(np.mean(matrix[1] / np.sqrt(matrix[0] * matrix[3])))
    draws = boot.resamples
    for name in ("incumbent", "entrant") if parameterization == "mu" else ():
        own, theta = draws.filter(like=f"{name}_").columns[:2], f"{name}_theta"
        products = draws[own].mul(draws[theta], axis=0) - np.outer(draws[theta], bound.params[own])
        draws[own] = products / bound.params[theta]
    assert_allclose(boot.bse, draws.std() / 2)
    assert_allclose(boot.get_margeff(dummy=True).margeff_se, np.std(effects, 0, ddof=1) / 2)
    assert_allclose(boot.correlation_frame()["se"], np.std(correlations, ddof=1) / 2, rtol=1e-6)


def test_the_copulas_correlation_is_recomputed_in_each_resample():
    boot = tariffs("gaussian_copula").fit().bootstrap(10)
    model = boot.model
    found = [
        measure_dependence(model.observed.likelihood, model._working(params)).correlations
        for params in boot.resamples.to_numpy()
    ]
    assert_allclose(boot.correlation_frame()["se"], np.std(found, ddof=1), rtol=1e-6)


@pytest.mark.parametrize("k_steps", [1, None])
def test_a_category_that_a_resample_lacks_drops_out(k_steps):
    data = MARKETS.assign(rare=np.arange(592) < 1)
    result = SarmanovCount.from_formula("entrant ~ year92 + rare", data).fit()
    boot = result.bootstrap(200, k_steps=k_steps)
    assert boot.n_failed == 0
    assert_allclose(boot.bse, result.bse, rtol=0.2)
    assert "lack the categories behind rare" in " ".join(boot.summary().notes)


@pytest.mark.parametrize("method", ["two_step", "ml"])
def test_clusters_are_resampled_with_their_own_dummies(method):
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"firm": np.arange(96) // 12, "x": rng.normal(size=96)})
    for name in "ab":
        data[name] = rng.poisson(np.exp(1 + 0.3 * data.x + rng.normal(0, 0.3, 8)[data.firm]))
    options = {"family": "poisson", "kernel": "gaussian_copula"}
    result = SarmanovCount.from_formula("a + b ~ x + C(firm)", data, **options).fit(method=method)
    with pytest.warns(UserWarning, match="8 clusters"):
        boot = result.bootstrap(4, groups="firm", rng=5)
    # The same firms, each as often as it was drawn, and with no dummy for the others.
    stream = np.random.default_rng(5).spawn(1)[0]
    for times, draw in zip(stream.multinomial(8, [1 / 8] * 8, 4), boot.resamples.a_x, strict=True):
        drawn = data.assign(times=times[data.firm])
        model = SarmanovCount.from_formula(
            "a + b ~ x + C(firm)", drawn, freq_weights="times", **options
        )
        assert draw == pytest.approx(model.fit(method=method).params.a_x, abs=1e-5)


@pytest.mark.parametrize("method", ["pairs", "parametric"])
def test_resamples_without_a_categorys_events_are_kept(method):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=600), "rare": np.arange(600) < 100})
    data["y"] = np.where(data.rare, np.arange(600) < 2, rng.poisson(np.exp(0.3 * data.x)))
    result = SarmanovCount.from_formula("y ~ x + rare", data, family="poisson").fit()
    boot = result.bootstrap(400, method)
    assert boot.n_failed == 0
    assert boot.bse["x"] == pytest.approx(result.bse["x"], rel=0.15)
    # The exact interval for two events reaches down to 0.24 of them.
    reach = result.params.iloc[-1] - boot.conf_int().iloc[-1, 0]
    assert reach == pytest.approx(np.log(2 / stats.gamma.ppf(0.025, 2)), rel=0.15)


def test_the_default_size_keeps_rare_categories_and_the_data_can_choose_one(bound):
    assert continuous(rows=2000, kernel="independent").fit().bootstrap(2, "rescaled").m >= 299
    rare = SarmanovCount.from_formula("entrant ~ rare", MARKETS.assign(rare=np.arange(592) < 12))
    assert rare.fit().bootstrap(2, "subsample").m == np.ceil(5 * 592 / 12)
    chosen = bound.bootstrap(99, "rescaled", k_steps=2, m="auto")
    assert chosen.m in (296, 208, 146, 102)
    assert f"draws {chosen.m} of the 592 rows" in " ".join(chosen.summary().notes)


def test_a_seed_gives_one_result_for_any_number_of_workers():
    result = continuous(kernel="laplace").fit()
    one, two = (result.bootstrap(230, k_steps=2, rng=3, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_array_equal(one.resamples, two.resamples)
    assert not np.array_equal(one.bse, result.bootstrap(230, k_steps=2, rng=4).bse)


def rare_pair(together, kernel):
    cells = [[0, 0], [1, 0], [0, 1], [2, 0], [0, 2], [1, 1]]
    weights = [900, 40, 40, 1, 1, together]
    return SarmanovCount(cells, family="poisson", kernel=kernel, freq_weights=weights).fit()


@pytest.mark.parametrize("together", [0, 1, 4])
def test_a_sparse_pairs_interval_reaches_that_of_its_events(together):
    """Omega is linear in the expected number of joint events, which has an exact interval."""
    result = rare_pair(together, "laplace")
    params = result.params.copy()
    params.iloc[-1] = result.conf_int().iloc[-1, 1]
    events = result.nobs * result.model.predict(params, which="joint", y_values=(1, 1)).iloc[0, 0]
    assert events > 0.85 * stats.gamma.ppf(0.975, together + 1)
    assert "fewer than 10 rows" in " ".join(result.summary().notes)


@pytest.mark.parametrize(("together", "kernel"), [(0, "laplace"), (1, "gaussian_copula")])
def test_resampling_does_not_make_a_sparse_pair_precise(together, kernel):
    result = rare_pair(together, kernel)
    boot = result.bootstrap(99)
    assert boot.bse.iloc[-1] == pytest.approx(result.bse.iloc[-1])
    assert boot.test_independence().pvalue > 0.2
    assert boot.correlation_frame()["pvalue"].iloc[0] > 0.2
    held = rare_pair(0, "gaussian_copula").bootstrap(20)
    assert held.correlation_frame().drop(columns="correlation").isna().all(axis=None)


def test_a_loose_dispersion_does_not_spoil_the_errors_of_predictions():
    weights = [410, 75, 22, 7, 3, 1]
    model = PublishedCount(np.arange(6), freq_weights=weights)
    counts = np.repeat(np.arange(6), weights)
    with pytest.warns(UserWarning, match="a dispersion had no finite estimate"):
        boot = model.fit().bootstrap(300)
    error = boot.get_prediction(average=True).se.iloc[0]
    assert error == pytest.approx(stats.sem(counts), rel=0.25)


def test_limits_beyond_the_resamples_are_refused(boot):
    with pytest.raises(ValueError, match="takes at least 999"):
        boot.conf_int(0.001)


def test_held_parameters_stay_held():
    boot = tariffs("rank", family="negbin").fit().bootstrap(20)
    assert boot.held == ["incumbent_alpha", "entrant_alpha"]
    for table in (boot.bse, boot.pvalues, boot.conf_int()[0]):
        assert table.index[table.isna()].tolist() == boot.held


@pytest.mark.parametrize("remove_data", [False, True])
def test_a_saved_bootstrap_prints_the_same(boot, remove_data):
    boot.save(file := io.BytesIO(), remove_data)
    loaded = pickle.loads(file.getvalue())
    assert str(loaded.summary()) == str(boot.summary())
    assert_array_equal(loaded.resamples, boot.resamples)


def test_intervals_span_both_estimates_and_agree_with_the_tests(bound, boot):
    ends = np.sort([bound.params, bound.params_one_step], axis=0)
    margin = stats.norm.ppf(0.975) * bound.bse
    assert_allclose(bound.conf_int(), np.column_stack([ends[0] - margin, ends[1] + margin]))
    for name, limit in bound.conf_int().stack().droplevel(1).items():
        assert bound.t_test(f"{name} = {limit:.15f}").pvalue == pytest.approx(0.05)
        assert bound.wald_test(f"{name} = {limit:.15f}").pvalue == pytest.approx(0.05)
    assert bound.wald_test(f"omega_incumbent_entrant = {ends[:, -1].mean()}").statistic < 1e-12
    for interval in INTERVALS:
        low, high = boot.conf_int(interval=interval).to_numpy().T
        assert (low < ends[0]).all()
        assert (high > ends[1]).all()
    limits = bound.get_prediction({"year92": [1]}).conf_int().to_numpy().reshape(2, 2)
    assert_array_equal(np.sign(limits - bound.predict({"year92": [1]}).to_numpy().T), [[-1, 1]] * 2)


@pytest.mark.parametrize("interval", INTERVALS)
def test_zero_is_outside_an_interval_when_its_pvalue_is_small(interval):
    rng = np.random.default_rng(0)
    centres, deviations = rng.normal(0, 3, 500), rng.gamma(3, size=(199, 500)) - 3
    uncertainty = Uncertainty.from_deviations(centres, np.zeros(500), deviations, interval)
    (low, high), pvalues = uncertainty.limits(0.05), uncertainty.pvalues
    assert_array_equal((low > 0) | (high < 0), pvalues <= 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "wild"}, "method must be"),
        ({"m": 50}, "m goes with"),
        ({"method": "subsample", "m": 592}, "m must be"),
        ({"method": "rescaled", "m": "best"}, "auto"),
        ({"k_steps": 0}, "k_steps must be"),
        ({"nrep": 10**12}, "nrep must be"),
        ({"interval": "bca"}, "interval must be"),
        ({"method": "parametric", "groups": np.arange(592) // 4}, "cannot respect clusters"),
    ],
)
def test_refusals(bound, options, message):
    with pytest.raises(ValueError, match=message):
        bound.bootstrap(**options)


def test_a_resample_needs_a_row_for_each_parameter():
    with pytest.raises(ValueError, match="m must be"):
        continuous(1).fit().bootstrap(5, "subsample", m=2)


@pytest.mark.slow
def test_the_default_bootstrap_covers_on_the_bound():
    boots = [(truth, result.bootstrap(199)) for truth, result in simulate_fits(1.0, 300, 400)]
    assert coverage(boots).min() >= stats.binom.ppf(0.025, 400, 0.93) / 400


@pytest.mark.parametrize(("asked", "expected"), [({}, 3), ({"n_jobs": 2}, 2)])
def test_the_bootstrap_takes_the_fits_workers_by_default(monkeypatch, asked, expected):
    run, used = CountResampler.run, []

    def recording(self, scheme, stops, nrep, rng, n_jobs, disp):
        used.append(n_jobs)
        return run(self, scheme, stops, nrep, rng, 1, disp)

    monkeypatch.setattr(CountResampler, "run", recording)
    counts = np.random.default_rng(0).poisson(3, 60)
    SarmanovCount(counts, family="poisson").fit(n_jobs=3).bootstrap(10, **asked)
    assert used == [expected]


def test_constraints_that_tie_at_the_estimate_are_all_watched():
    likelihood = tariffs(family="poisson").observed.likelihood
    x = np.zeros(likelihood.parameters.size)  # both years have the same means
    x[-1] = 1
    guards = Guards(likelihood, x, constrain=True)
    rows, corners = np.divmod(guards.watch(x[None], x[None])[0], 4)
    assert len({*zip(rows, corners, strict=True)}) == 2 * 4


def test_a_term_with_more_coefficients_than_resamples_is_left_blank():
    data = MARKETS.assign(g=np.arange(len(MARKETS)) % 15)
    boot = SarmanovCount.from_formula("incumbent ~ year92 + C(g)", data).fit().bootstrap(9)
    assert boot.wald_test_terms().table["pvalue"].isna().tolist() == [False, False, True]


def test_refits_that_would_circle_a_curved_bound_settle_together(monkeypatch):
    rng = np.random.default_rng(0)
    exog = np.column_stack([np.ones(60), rng.normal(size=60)])
    frailty = rng.gamma(0.6, size=(60, 1)) + rng.gamma(0.4, size=(60, 2))
    counts = rng.poisson(8 * np.exp(0.3 * exog[:, 1:]) * frailty)
    result = SarmanovCount(counts, exog, family="gamma_count", kernel="waiting_time").fit()
    finish, alone = Refitter._finish, []
    monkeypatch.setattr(Refitter, "_finish", lambda *given: alone.append(0) or finish(*given))
    wary, n_wary = paths(result, 8, [None])[1][0].x, len(alone)
    monkeypatch.setattr("sgdyn.counts.bootstrap.refits._BOLD_STEPS", 99)
    assert_allclose(wary, paths(result, 8, [None])[1][0].x, atol=1e-5)
    assert n_wary < len(alone) - n_wary
