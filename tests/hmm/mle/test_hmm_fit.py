from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hmm_reference import FCA5, Truth, punch_holes, real_model, two_groups
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.stats.proportion import proportion_confint
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn import StrategicGroupHMM

BEST_KNOWN = [
    ("FCA5", 2, 15529.5345, [1220, 375]),
    ("FCA5", 3, 16390.9473, [690, 592, 314]),
    ("FCA5", 4, 16972.5854, [597, 476, 280, 241]),
    ("BANK5", 3, 21734.0123, [1697, 979, 976]),
    ("BANK5", 4, 22948.4495, [1141, 1067, 736, 707]),
]


@pytest.mark.parametrize(("name", "k", "llf", "sizes"), BEST_KNOWN)
def test_default_fit_reaches_the_best_known_optimum(real_data, name, k, llf, sizes):
    result = real_model(real_data, name, k).fit()
    assert result.converged
    assert result.llf == pytest.approx(llf, abs=0.002)
    assert_allclose(sorted(result.smoothed_probabilities.sum(), reverse=True), sizes, atol=0.51)
    assert result.means.iloc[:, 0].is_monotonic_increasing
    assert (result.bse > 0).all()
    assert result.modes.llf[0] == pytest.approx(result.llf)
    assert (result.modes.gap[1:][~result.modes.thin] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "k", "llf", "sizes"), BEST_KNOWN)
def test_other_seeds_reach_it_too(real_data, name, k, llf, sizes):
    model = real_model(real_data, name, k)
    assert sum(abs(model.fit(rng=seed).llf - llf) < 0.002 for seed in range(1, 21)) >= 19


def test_units_shifts_and_row_order_change_no_membership(real_data):
    data = real_data("fca_associations")
    changed = data.sample(frac=1, random_state=0)
    changed["equity_assets"] *= 1e6
    changed["loans_assets"] += 1000
    models = [
        StrategicGroupHMM.from_formula(FCA5, frame, 2, entity="id", time="year")
        for frame in (data, changed)
    ]
    plain, scaled = (model.fit() for model in models)
    pd.testing.assert_series_equal(scaled.membership.sort_index(), plain.membership)
    assert_allclose(scaled.bse.iloc[0], 1e6 * plain.bse.iloc[0], rtol=1e-4)
    assert_allclose(scaled.llf, plain.llf - len(data) * np.log(1e6), atol=1e-4)
    plain, scaled = (model.fit_gibbs(draws=200, thin=1) for model in models)
    pd.testing.assert_series_equal(scaled.membership.sort_index(), plain.membership)


def test_one_group_is_the_multivariate_normal():
    rows = np.random.default_rng(0).normal([5, -2], [2, 0.1], size=(40, 5, 2))
    result = StrategicGroupHMM(rows, 1).fit(cov_type="nonrobust")
    rows = rows.reshape(-1, 2)
    covariance = np.cov(rows.T, bias=True)
    assert_allclose(
        result.llf, stats.multivariate_normal(rows.mean(0), covariance).logpdf(rows).sum()
    )
    assert_allclose(result.bse[:2], rows.std(0) / np.sqrt(200))
    assert_allclose(result.bse["var[0, y1]"], covariance[0, 0] * np.sqrt(2 / 200))
    assert result.aic == pytest.approx(-2 * result.llf + 2 * 5)
    assert result.bic == pytest.approx(-2 * result.llf + 5 * np.log(200))
    assert "Transition" not in str(result.summary())


def test_standard_errors_invert_the_hessian():
    model = StrategicGroupHMM(two_groups().simulate(np.random.default_rng(0), 80, 6)[0], 2)
    result = model.fit(cov_type="nonrobust")
    inverse = np.linalg.inv(-model.hessian(result.params))
    assert_allclose(result.cov_params(), inverse, atol=1e-10)


def test_visible_groups_give_wilson_intervals_even_for_a_move_never_seen():
    truth = two_groups(distance=40, matrix=((0.9, 0.1), (0, 1)))
    panel, groups = truth.simulate(np.random.default_rng(0), 50, 6)
    result = StrategicGroupHMM(panel, 2).fit(cov_type="nonrobust")
    counts = pd.crosstab(groups[:, :-1].ravel(), groups[:, 1:].ravel()).to_numpy()
    wilson = proportion_confint(counts.ravel(), counts.sum(axis=1).repeat(2), method="wilson")
    assert result.converged
    assert result.params["transition[1, 0]"] == 0
    assert_allclose(result.interval("transition")[["lower", "upper"]].T, wilson, atol=1e-6)
    assert (result.bse > 0).all()
    assert result.interval("expected_durations").loc[1].tolist()[::2] == [np.inf, np.inf]
    assert "never seen" in str(result.summary())


def test_a_probability_started_at_zero_leaves_it():
    model = StrategicGroupHMM(two_groups(1.5).simulate(np.random.default_rng(0), 200, 8)[0], 2)
    best = model.fit()
    start = best.params.copy()
    start["transition[0, 1]"] = 0
    assert model.fit(start).llf == pytest.approx(best.llf, abs=1e-5)


def test_converged_follows_the_gradient():
    model = StrategicGroupHMM(two_groups(1.5).simulate(np.random.default_rng(0), 200, 8)[0], 2)
    with pytest.warns(ConvergenceWarning):
        early = model.fit(method="em", tol=0.5)
    assert not early.converged
    assert "not a maximum" in str(early.summary())
    assert model.fit(early.params).converged


def test_a_fit_on_one_thread_has_a_result_on_one_thread(monkeypatch):
    data = two_groups().simulate(np.random.default_rng(0), 14_000, 5)[0]
    model, pools = StrategicGroupHMM(data, 2), []

    def counted(workers):
        pools.append(workers)
        return ThreadPoolExecutor(workers)

    monkeypatch.setattr("sgdyn._base.parallel.ThreadPoolExecutor", counted)
    for n_jobs in (1, 2):
        fit = model.fit(two_groups().params(model), n_jobs=n_jobs)
        fit.llf, fit.bse, fit.resid, fit.viterbi(), fit.predict(data)
        fit.forecast(which="interval", carry=False)
        _ = model.fit_gibbs(10, 5, chains=1, start_params=fit.params, n_jobs=n_jobs).membership
        assert set(pools) == {n_jobs} - {1}


def test_threads_change_nothing_on_a_panel_of_several_parts():
    model = StrategicGroupHMM(two_groups().simulate(np.random.default_rng(0), 14_000, 5)[0], 2)
    assert model.observed.likelihood.panel.n_parts > 1
    one, two = (model.fit(starts=8, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_array_equal(one.params, two.params)
    assert (abs(one.params - two_groups().params(model)) < 4 * one.bse).all()
    one, two = (
        model.fit_gibbs(10, 5, chains=1, start_params=one.params, n_jobs=n_jobs)
        for n_jobs in (1, 2)
    )
    assert_array_equal(one.draws["covariances"], two.draws["covariances"])


def test_one_long_series():
    truth = Truth.random(np.random.default_rng(0), 3, 2, spread=3)
    model = StrategicGroupHMM(truth.simulate(np.random.default_rng(1), 1, 21_000)[0], 3)
    result = model.fit(starts=16)
    assert model.observed.likelihood.panel.n_cells < 21_016
    assert result.converged
    assert_allclose(result.transition, truth.matrices[0], atol=0.02)


def test_too_many_groups_end_in_a_clear_error_or_a_reported_empty_group():
    model = StrategicGroupHMM(np.random.default_rng(0).normal(size=(3, 3, 3)), 6)
    with pytest.raises(ValueError, match="do not support 6 groups"):
        model.fit()
    posterior = model.fit_gibbs(draws=200)
    assert np.isfinite(posterior.params).all()
    assert "Empty, and so only the prior" in str(posterior.summary())


def test_a_collapse_on_ties_names_the_column():
    panel, groups = two_groups(distance=8).simulate(np.random.default_rng(0), 60, 6)
    panel[:, :, 1] *= groups
    model = StrategicGroupHMM(panel, 2)
    start = two_groups(distance=8).params(model)
    with pytest.raises(ValueError, match=r"tied values\. Column 'y2' is 0"):
        model.fit(start)


def test_an_outlier_is_named_by_both_fits():
    panel = two_groups().simulate(np.random.default_rng(0), 60, 6)[0]
    panel[7, 2, 1] = 400
    model = StrategicGroupHMM(panel, 2)
    with pytest.raises(ValueError, match=r"outlier\. Column 'y2' is 400 in row \(7, 2\)"):
        model.fit()
    notes = " ".join(model.fit_gibbs(200).summary().notes)
    assert "One row holds 100% of the variance of y2" in notes
    assert "Too few rows to be trusted" in notes


def test_the_search_finds_a_group_too_rare_for_its_first_sample():
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1, 2], [4500, 5497, 3])[:, None].repeat(5, axis=1)
    panel = rng.normal(size=(*groups.shape, 2)) + np.array([[0, 0], [3, 0], [1, 12]])[groups]
    for seed in range(2):
        assert StrategicGroupHMM(panel, 3).fit(starts=16, rng=seed).sizes.round().min() == 15


@pytest.mark.slow
def test_intervals_cover_when_most_moves_are_never_seen():
    reps = 500
    neighbours = np.eye(5, k=1) + np.eye(5, k=-1)
    matrix = 0.97 * np.eye(5) + 0.03 * neighbours / neighbours.sum(axis=1, keepdims=True)
    truth = Truth(8.0 * np.arange(5)[:, None], np.ones((5, 1, 1)), np.full(5, 0.2), matrix[None])
    rng, hits = np.random.default_rng(0), []
    for _ in range(reps):
        model = StrategicGroupHMM(truth.simulate(rng, 63, 12)[0], 5)
        result = model.fit(truth.params(model))
        tables = pd.concat([result.interval("mobility"), result.interval("stationary")])
        targets = [0.15 / 4, *np.array([1, 2, 2, 2, 1]) / 8]
        hits.append((tables.lower <= targets) & (targets <= tables.upper))
    print(np.mean(hits, axis=0))
    assert np.mean(hits, axis=0).min() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / reps)


def test_variables_never_seen_together_have_an_unknown_covariance():
    panel = np.random.default_rng(0).normal(size=(20, 4, 2))
    panel[:10, :, 0] = panel[10:, :, 1] = np.nan
    assert StrategicGroupHMM(panel, 1).fit().bse["cov[0, y1, y2]"] > 100
    errors = StrategicGroupHMM(panel, 1).fit(cov_type="nonrobust").bse
    assert errors["cov[0, y1, y2]"] > 100
    assert errors["mean[0, y1]"] == pytest.approx(np.nanstd(panel[..., 0]) / np.sqrt(40), rel=1e-3)


def test_penn_world_table_with_its_missing_cells(real_data):
    data = real_data("pwt1001")
    model = StrategicGroupHMM.from_formula(
        "np.log(rgdpe / pop) + hc + labsh + csh_i", data, 2, entity="isocode", time="year"
    )
    result = model.fit(starts=8)
    used = data[["rgdpe", "hc", "labsh", "csh_i"]].notna().any(axis=1)
    assert result.converged
    assert result.nobs == used.sum()
    assert result.membership[used].notna().all()
    posterior = model.fit_gibbs(100, 50, chains=2, thin=1, start_params=result.params)
    assert (abs(posterior.params - result.params) < 2 * result.bse).all()


@pytest.mark.slow
def test_intervals_cover():
    reps = 1000
    truth, rng = two_groups(2.0, ((0.95, 0.05), (0.15, 0.85))), np.random.default_rng(3)
    targets = {
        "means": truth.means.ravel(),
        "transition": truth.matrices[0].ravel(),
        "expected_durations": [20, 1 / 0.15],
        "stationary": [0.75, 0.25],
        "mobility": [0.2],
    }
    hits = {name: [] for name in targets}
    for _ in range(reps):
        model = StrategicGroupHMM(punch_holes(truth.simulate(rng, 63, 12)[0], rng, 0.1, 0.05), 2)
        result = model.fit(truth.params(model))
        for name, target in targets.items():
            table = result.interval(name)
            hits[name].append((table.lower <= target) & (target <= table.upper))
    for name, covered in hits.items():
        print(name, np.mean(covered))
        assert abs(np.mean(covered) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / reps), name
