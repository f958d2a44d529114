import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hmm_reference import Truth, at, chains, punch_holes, two_groups
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import sgdyn
from sgdyn import StrategicGroupHMM

RATIOS = "current_ratio + debt_equity + borrowing_assets + loans_securities + np.log(assets)"
NAMES = ["lever_aged", "50% & <b>", "$lending$"]


@pytest.fixture(scope="module")
def banks():
    return sgdyn.datasets.simulated_banks()


@pytest.fixture(scope="module")
def model(banks):
    return StrategicGroupHMM.from_formula(RATIOS, banks, 3, entity="bank", time="year")


@pytest.fixture(scope="module", params=["fit", "fit_gibbs"])
def result(model, request):
    return getattr(model, request.param)()


def test_the_simulated_banks_groups_are_recovered(result, banks):
    named = result.rename_groups(["leveraged", "balanced", "lending"])
    assert (named.membership.astype(str) == banks.true_group.astype(str)).mean() > 0.97
    assert named.sizes.idxmax() == "balanced"
    assert named.means["np.log(assets)"].idxmax() == "lending"
    asymmetry = named.test_asymmetry()
    assert asymmetry.loc["lending", "balanced"].lower > 0
    assert len({frozenset(pair) for pair in asymmetry.index}) == len(asymmetry) == 3
    even = asymmetry.drop("balanced", level="to").iloc[0]
    assert even.lower < 0 < even.upper
    outcome = named.test_outcome(banks.roa.sample(frac=1, random_state=0))
    assert (outcome.means.lower < [0.008, 0.010, 0.012]).all()
    assert (outcome.means.upper > [0.008, 0.010, 0.012]).all()
    assert outcome.pvalue < 1e-6


def test_what_the_matrix_implies(result):
    matrix = result.transition.to_numpy()
    assert_allclose(result.stationary @ matrix, result.stationary)
    assert_allclose(result.stationary.sum(), 1)
    assert_allclose(result.expected_durations, 1 / (1 - np.diag(matrix)))
    assert result.mobility == pytest.approx((3 - np.trace(matrix)) / 2)
    for name in ["means", "initial", "transition", "expected_durations", "stationary", "mobility"]:
        wide, narrow = result.interval(name), result.interval(name, alpha=0.5)
        assert (wide.lower < narrow.lower).all()
        assert (narrow.upper < wide.upper).all()
        assert wide.estimate.between(wide.lower, wide.upper).all()


def test_names_reach_every_table_and_plot_as_text(result, banks):
    named = result.rename_groups(NAMES)
    assert list(result.means.index) == [0, 1, 2]
    for index in [named.means.index, named.transition.columns, named.shares.columns]:
        assert list(index) == NAMES
    assert set(named.switches()["to"]) == set(named.viterbi()) == set(NAMES)
    assert set(named.simulate(rng=0).group) == set(named.forecast().columns) == set(NAMES)
    assert list(named.rename_groups({"lever_aged": "x"}).initial.index) == ["x", *NAMES[1:]]
    hypothesis = "transition[lever_aged, 50% & <b>] = 0"
    assert named.t_test(hypothesis).effect[0] == result.transition.iloc[0, 1]
    assert r"50\% \& \textless{}b\textgreater{}" in named.summary().as_latex()
    assert "<b>" not in named.summary().as_html() + named.test_outcome(banks.roa)._repr_html_()
    for name in ["profiles", "transitions", "membership", "shares"]:
        figure, ax = plt.subplots()
        assert getattr(named, f"plot_{name}")(ax=ax) is figure
        figure.canvas.draw()
        texts = ax.get_legend().get_texts() if ax.get_legend() else ax.get_yticklabels()
        assert [text.get_text() for text in texts] == [*NAMES[:2], r"\$lending\$"]
        plt.close(figure)
    with pytest.raises(ValueError, match="Two groups are named 'a'"):
        result.rename_groups(["a", "a", "b"])


@pytest.fixture(scope="module")
def awkward_model(banks):
    frame = banks.set_index(["bank", "year"])[["current_ratio", "assets", "roa"]] * [1, 1e6, 1e-6]
    frame = frame.rename(columns={"roa": "a very long name of a variable that goes on and on"})
    return StrategicGroupHMM(frame, 1, covariance="tied")


@pytest.mark.parametrize("k", [1, 2, 7])
@pytest.mark.parametrize("dynamics", ["markov", "static", "independent", "by_period"])
def test_every_summary_fits_a_terminal(awkward_model, k, dynamics):
    model = awkward_model.with_options(k_groups=k, dynamics=dynamics)
    best = model.fit(starts=4)
    for result in best, model.fit_gibbs(30, 10, 2, start_params=best.params):
        text = str(result.summary())
        assert max(map(len, text.splitlines())) <= 78
        assert "nan" not in text
        assert result.llnull == pytest.approx(awkward_model.fit().llf)


def test_switch_probabilities_match_enumeration():
    rng = np.random.default_rng(0)
    truth = Truth.random(rng, 2, 2, periods=6, spread=2.5)
    panel = punch_holes(truth.simulate(rng, 60, 6)[0], rng, 0, rows=0.25)
    result = StrategicGroupHMM(panel, 2).fit()
    matrices = np.tile(result.transition, (5, 1, 1))
    fitted = Truth(result.means.to_numpy(), result.covariances, result.initial.to_numpy(), matrices)
    expected = {}
    for firm, first, rows in chains(panel):
        paths, joint = fitted.paths(rows)
        weights = softmax(joint)
        groups, seen = (weights @ paths).round(), np.flatnonzero(~np.isnan(rows[:, 0]))
        for pair in np.c_[seen[:-1], seen[1:]][np.diff(groups[seen]) != 0]:
            chance = weights @ (paths[:, pair] == groups[pair]).all(axis=1)
            expected[firm, first + pair[1]] = [*groups[pair], chance, 1 - weights[[0, -1]].sum()]
    table = result.switches()
    assert list(table.index) == list(expected)
    assert_allclose(
        table[["from", "to", "probability", "ever"]], list(expected.values()), atol=1e-9
    )
    assert (table.lower < table.upper).all()


@pytest.mark.slow
def test_outcome_tests_hold_their_level_under_uncertain_membership():
    reps = 1000
    truth, rng, rows = two_groups(1.5), np.random.default_rng(1), []
    for _ in range(reps):
        panel, groups = truth.simulate(rng, 63, 12)
        outcome = groups + rng.normal(size=(63, 1)) + rng.normal(size=groups.shape)
        model = StrategicGroupHMM(panel, 2)
        result = model.fit(truth.params(model))
        null = result.test_outcome((outcome - groups).ravel()).pvalue
        rows.append([*result.test_outcome(outcome.ravel()).differences.iloc[0], null])
    _, _, lower, upper, _, null = np.transpose(rows)
    slack = 3 * np.sqrt(0.95 * 0.05 / reps)
    print(np.mean((lower < -1) & (upper > -1)), np.mean(null < 0.05))
    assert np.mean((lower < -1) & (upper > -1)) > 0.95 - slack
    assert np.mean(null < 0.05) < 0.05 + slack


def test_outcome_differences_are_consistent_where_assigned_groups_shrink_them():
    truth = two_groups(1.5)
    panel, groups = truth.simulate(np.random.default_rng(0), 8000, 12)
    model, outcome = StrategicGroupHMM(panel, 2), pd.Series(groups.ravel())
    result = model.fit(truth.params(model))
    difference = result.test_outcome(outcome.to_numpy()).differences.iloc[0]
    assert difference.std_err < 0.01
    assert difference.estimate == pytest.approx(-1, abs=3 * difference.std_err)
    assert outcome.groupby(result.membership.to_numpy()).mean().diff()[1] < 0.75


def test_residuals_are_standard_normal_only_if_the_model_is_right():
    rng = np.random.default_rng(2)
    panel = two_groups().simulate(rng, 300, 10)[0]
    right = StrategicGroupHMM(panel, 2).fit(starts=8, cov_type="nonrobust")
    assert stats.kstest(right.resid.y1, "norm").pvalue > 0.01
    assert (right.residual_checks().filter(like="pvalue") > 0.01).all(axis=None)
    assert "autocorrelated" not in str(right.summary())
    panel[:, :, 1] += rng.normal(size=(300, 1))
    wrong = StrategicGroupHMM(panel, 2).fit(starts=8, cov_type="nonrobust")
    assert wrong.residual_checks().autocorrelation["y2"] > 0.3
    assert "autocorrelated" in str(wrong.summary())
    assert len(wrong.plot_residuals().axes) == 2
    plt.close("all")


def test_new_periods_continue_a_firms_history(banks):
    early, late = banks[banks.year < 9], banks[banks.year > 9]
    result = StrategicGroupHMM.from_formula(RATIOS, early, 3, entity="bank", time="year").fit()
    both = StrategicGroupHMM.from_formula(
        RATIOS, pd.concat([early, late]), 3, entity="bank", time="year"
    )
    assert_allclose(result.predict(late), both.predict(result.params).loc[late.index], atol=1e-10)
    strangers = late.assign(bank="new " + late.bank)
    assert_allclose(result.predict(strangers), result.predict(late, history=False))
    assert abs(result.predict(strangers) - result.predict(late)).max(axis=None) > 0.05
    with pytest.raises(ValueError, match="where the sample has 'sim"):
        result.predict(late.assign(bank=late.bank + " "))
    with pytest.raises(ValueError, match="different index"):
        result.test_outcome(early.roa.reset_index(drop=True))
    with pytest.raises(ValueError, match="off the grid"):
        result.predict(late.assign(year=late.year + 0.5))
    with pytest.raises(ValueError, match="above the limit"):
        result.predict(late.assign(year=late.year + 10**7))
    result.remove_data()
    with pytest.warns(UserWarning, match="data were removed"):
        result.predict(late)


def test_predicting_the_sample_repeats_the_fit(result, banks):
    assert_allclose(result.predict(banks), result.smoothed_probabilities, atol=1e-12)
    assert_allclose(result.predict(which="filtered"), result.filtered_probabilities, atol=1e-12)


def test_forecasts_follow_the_chain(model):
    result = model.fit()
    last = result.filtered_probabilities.to_numpy()[11::12]
    chances = last @ np.linalg.matrix_power(result.transition, 3)
    assert_allclose(result.forecast(3).xs(15, level="year"), chances)
    assert_allclose(result.forecast(3, "mean").xs(15, level="year"), chances @ result.means)
    limits = result.forecast(3, "interval", alpha=0.1).xs(15, level="year")["current_ratio"]
    groups = stats.norm(result.means.current_ratio, np.sqrt(result.covariances[:, 0, 0]))
    for column, level in [("lower", 0.05), ("upper", 0.95)]:
        assert_allclose(
            (groups.cdf(limits[[column]].to_numpy()) * chances).sum(1), level, atol=1e-6
        )


def test_simulation_follows_the_model():
    truth, rng = two_groups(), np.random.default_rng(0)
    panel = punch_holes(truth.simulate(rng, 30, 6)[0], rng)
    result = at(StrategicGroupHMM(panel, 2), truth)
    assert (result.simulate(rng=1)[["y1", "y2"]].isna() == np.isnan(panel).reshape(-1, 2)).all(
        axis=None
    )
    large = result.simulate(20_000, 3, rng=1)
    groups = large.group.unstack()
    assert_allclose(groups[0].mean(), truth.initial[1], atol=0.01)
    assert_allclose(
        pd.crosstab(groups[1], groups[2], normalize="index"), truth.matrices[0], atol=0.015
    )
    assert_allclose(large.groupby("group").mean(), truth.means, atol=0.03)
    assert_allclose(large.groupby("group").cov(), truth.covariances.reshape(4, 2), atol=0.04)


@pytest.mark.parametrize(("n_firms", "method"), [(60, "bootstrap"), (1500, "chi2")])
def test_homogeneity_is_rejected_only_after_a_shock(n_firms, method):
    truth, rng = two_groups(4), np.random.default_rng(0)
    calm = StrategicGroupHMM(truth.simulate(rng, n_firms, 6)[0], 2).fit(starts=8)
    test = calm.test_homogeneity(nrep=49)
    assert (test.method, test.df) == (method, 8)
    assert test.pvalue > 0.05
    truth.matrices = truth.matrices.repeat(5, axis=0)
    truth.matrices[2] = [[0.4, 0.6], [0.2, 0.8]]
    panel = truth.simulate(rng, n_firms, 6)[0]
    pooled, varying = (
        StrategicGroupHMM(panel, 2, dynamics=d).fit(starts=8) for d in ("markov", "by_period")
    )
    test = varying.test_homogeneity(nrep=49)
    assert test.statistic == pytest.approx(2 * (varying.llf - pooled.llf), abs=0.02)
    assert test.pvalue <= 0.02
    assert varying.mobility.idxmax() == 3
    assert len(varying.plot_transitions().axes[0].lines) == 2
    plt.close("all")


def test_selection_finds_three_moving_groups(model):
    choice = sgdyn.select_groups(model, [1, 2, 3, 4], dynamics=["markov", "static"], folds=3)
    assert {choice.best[name] for name in ("bic", "icl", "heldout")} == {(3, "markov")}
    assert choice.table.llf[3, "markov"] == choice.results[3, "markov"].llf
    assert (choice.table.heldout < choice.table.llf).all()
    assert len(choice.plot().axes) == 4
    plt.close("all")


def test_held_out_scores_and_marginal_likelihoods(model):
    choice = sgdyn.select_groups(model, [1, 2], folds=63)
    rows = model.endog.reshape(63, 12, -1)
    others = [np.delete(rows, firm, axis=0).reshape(-1, 5) for firm in range(63)]
    scores = [
        stats.multivariate_normal(rest.mean(0), np.cov(rest.T, bias=True)).logpdf(own).sum()
        for own, rest in zip(rows, others, strict=True)
    ]
    assert choice.table.heldout[1] == pytest.approx(sum(scores))
    assert "largest tried" in str(choice)
    choice = sgdyn.select_groups(model, [2, 3], folds=0, marginal_likelihood=True)
    assert choice.best["log_marginal"] == 3
    assert (choice.table.log_marginal_se < 0.1).all()


def test_selection_reports_a_model_that_the_data_cannot_support():
    model = StrategicGroupHMM(np.random.default_rng(0).normal(size=(4, 4, 3)), 1)
    choice = sgdyn.select_groups(model, [1, 8])
    assert list(choice.results) == [1]
    assert "do not support 8 groups" in str(choice)


def test_draws_reach_arviz_and_the_trace_plot(model):
    arviz = pytest.importorskip("arviz")
    result = model.fit_gibbs(200).rename_groups(list("abc"))
    data = result.to_arviz()
    r_hat = arviz.rhat(data, var_names="means")["means"].sel(group="b", variable="debt_equity")
    assert float(r_hat) == pytest.approx(result.diagnostics().r_hat["mean[b, debt_equity]"])
    line = result.plot_trace(["transition[a, b]"]).axes[0].lines[1]
    assert_allclose(line.get_ydata(), result.draws["transition"][1, :, 0, 1])
    plt.close("all")


def test_a_selection_from_too_few_rows_recommends_nothing():
    panel = np.random.default_rng(0).normal(size=(9, 2, 1))
    panel[:4] += 10
    choice = sgdyn.select_groups(sgdyn.StrategicGroupHMM(panel, 2), [1, 2], folds=0)
    assert "unknown (too few rows to test)" in str(choice)
    assert "ecommended" not in str(choice)
    assert "one population" not in str(choice)
    assert not choice.table.recommended.any()
