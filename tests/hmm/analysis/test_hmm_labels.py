"""Stays, odds ratios and outcomes that mean what their labels say."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hmm_reference import persistent_panel, two_groups
from numpy.testing import assert_allclose
from scipy.special import expit

import sgdyn
from sgdyn import StrategicGroupHMM


def with_turnover(rng, n_firms, exit_rates=(0.05, 0.2)):
    """Return a panel of visible groups whose firms come and go, and the groups where seen."""
    panel, groups = two_groups(40).simulate(rng, n_firms, 10)
    entered = np.arange(10) >= rng.integers(-5, 5, (n_firms, 1))
    last = entered & (rng.random(groups.shape) < np.take(exit_rates, groups))
    seen = entered & (last.cumsum(axis=1) - last == 0)
    return np.where(seen[..., None], panel, np.nan), np.where(seen, groups, -1)


def test_entries_exits_and_stays_match_a_count_by_hand():
    panel, groups = with_turnover(np.random.default_rng(0), 200)
    result = StrategicGroupHMM(panel, 2).fit(starts=4)
    table, before, after = result.turnover(), groups[:, :-1], groups[:, 1:]
    for group, row in table.iterrows():
        assert row.entries == pytest.approx(np.sum((before == -1) & (after == group)))
        assert row.exits == pytest.approx(np.sum((before == group) & (after == -1)))
        assert row.stay_with_exit == pytest.approx(1 / np.mean(after[before == group] != group))
    assert_allclose(table.stay_without_exit, result.expected_durations)
    text = " ".join(str(result.summary()).split())
    assert "firms leaving {:.1f} {:.1f}".format(*table.exits) in text
    assert "with exit {:.1f} {:.1f}".format(*table.stay_with_exit) in text
    assert "share of firms' first rows" in text


def test_a_balanced_panel_prints_no_exit():
    result = StrategicGroupHMM(two_groups().simulate(np.random.default_rng(1), 30, 5)[0], 2).fit(
        starts=4
    )
    assert "exit" not in str(result.summary())
    assert_allclose(result.turnover().stay_with_exit, result.expected_durations)


@pytest.mark.parametrize("dynamics", ["markov", "static", "independent", "by_period"])
@pytest.mark.parametrize("method", ["fit", "fit_gibbs"])
def test_turnover_outlasts_the_data_under_any_dynamics(dynamics, method, tmp_path):
    model = StrategicGroupHMM(with_turnover(np.random.default_rng(2), 60)[0], 2, dynamics=dynamics)
    result = model.fit(starts=2)
    if method == "fit_gibbs":
        result = model.fit_gibbs(100, 10, 1, start_params=result.params)
    table = result.turnover()
    assert table.stay_with_exit.between(table.lower, table.upper, "neither").all()
    assert (table.stay_with_exit < table.stay_without_exit).all()
    result.save(tmp_path / "fit.pkl", remove_data=True)
    pd.testing.assert_frame_equal(sgdyn.load(tmp_path / "fit.pkl").turnover(), table)


def moving_firms(rng, n_firms):
    """Return firms whose chance of moving is steep in a ratio, x, that differs by group."""
    groups, x = np.zeros((n_firms, 8), int), 0.01 * rng.normal(size=(n_firms, 8))
    groups[:, 0] = rng.integers(2, size=n_firms)
    for t in range(8):
        x[:, t] += 0.01 * groups[:, t]
        if t < 7:
            groups[:, t + 1] = groups[:, t] ^ (rng.random(n_firms) < expit(-4 + 200 * x[:, t]))
    columns = {"y": 30 * groups + rng.normal(size=x.shape), "x": x, "group": groups}
    index = pd.MultiIndex.from_product([range(n_firms), range(8)], names=["firm", "year"])
    return pd.DataFrame({name: own.ravel() for name, own in columns.items()}, index)


def test_stays_with_covariates_are_averaged_over_firms():
    frame = moving_firms(np.random.default_rng(3), 300)
    result = StrategicGroupHMM.from_formula("y", frame, 2, transition_formula="x").fit(starts=4)
    following = frame.group.groupby("firm").shift(-1)
    seen = pd.crosstab(frame.group, following, normalize="index").to_numpy()
    assert_allclose(result.average_transition, seen, atol=1e-6)
    assert abs(result.transition.to_numpy() - seen).max() > 0.1
    assert_allclose(result.expected_durations, 1 / (1 - np.diag(seen)), rtol=1e-5)
    assert_allclose(result.stationary @ seen, result.stationary, atol=1e-6)
    assert result.mobility == pytest.approx(2 - np.trace(seen), abs=1e-6)
    assert "averaged over its firms" in " ".join(result.summary().notes)
    per_sd, per_unit = result.odds_ratios(), result.odds_ratios(per="unit")
    spread = frame.x[following.notna()].std(ddof=0)
    assert_allclose(per_sd.odds_ratio, per_unit.odds_ratio**spread)
    assert_allclose(per_sd.slope, np.log(per_unit.odds_ratio))
    assert f"{per_sd.slope.iloc[0]:.4f}" in str(result.summary())
    assert "grouping_variable" not in per_sd


@pytest.mark.slow
def test_intervals_of_stays_cover():
    reps = 400
    rng, hits = np.random.default_rng(4), []
    large = moving_firms(rng, 100_000).group
    leaving = 1 - np.diag(pd.crosstab(large, large.groupby("firm").shift(-1), normalize="index"))
    truth = {"expected_durations": 1 / leaving, "mobility": leaving.sum()}
    truth["stationary"] = leaving[::-1] / leaving.sum()
    with_exit = 1 / (1 - np.array([0.95, 0.8]) * np.diag(two_groups().matrices[0]))
    for _ in range(reps):
        model = StrategicGroupHMM.from_formula(
            "y", moving_firms(rng, 60), 2, transition_formula="x"
        )
        result = model.fit(starts=2)
        pairs = [(result.interval(name), own) for name, own in truth.items()]
        pairs += [
            (StrategicGroupHMM(with_turnover(rng, 80)[0], 2).fit(starts=2).turnover(), with_exit)
        ]
        hits.append([np.mean((table.lower < own) & (own < table.upper)) for table, own in pairs])
    assert np.mean(hits, axis=0).min() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / reps)


@pytest.mark.parametrize("covariate", ["y", "I(y ** 2)", "twin", "total"])
def test_a_covariate_that_is_a_grouping_variable_is_marked(covariate):
    frame = moving_firms(np.random.default_rng(5), 60)
    frame["w"] = np.random.default_rng(6).normal(0, 20, len(frame))
    frame = frame.assign(twin=np.exp(frame.w / 20), total=frame.y + frame.w)
    model = StrategicGroupHMM.from_formula("y + w", frame, 2, transition_formula=f"x + {covariate}")
    result = model.fit(starts=2)
    assert result.odds_ratios().grouping_variable.tolist() == [False, True] * 2
    assert result.average_effects().grouping_variable.tolist() == [False, True] * 4
    labels = [ax.get_xlabel() for ax in result.plot_barriers().axes[-2:]]
    assert ["grouping" in label for label in labels] == [False, True]
    plt.close("all")
    result.remove_data()
    assert f"{covariate}*" in str(result.summary())
    assert "x*" not in str(result.summary())


def test_net_differences_are_those_of_least_squares_with_the_variables():
    rng = np.random.default_rng(7)
    panel, groups = two_groups(12).simulate(rng, 50, 6)
    outcome = (groups + panel[..., 0] + rng.normal(size=(50, 1)) + rng.normal(size=(50, 6))).ravel()
    panel[::7, 2, 1] = np.nan
    result = StrategicGroupHMM(panel, 2).fit(starts=4)
    test = result.test_outcome(outcome)
    rows, firms = panel.reshape(-1, 2), np.arange(300) // 6
    complete = pd.DataFrame(rows).dropna()
    low, high = (end + 0.25 * (end - complete.mean()) for end in (complete.min(), complete.max()))
    curves = np.log(abs(rows - low.to_numpy())), np.log(abs(high.to_numpy() - rows))
    design = np.column_stack([sm.add_constant(1 - groups.ravel()), rows, *curves])
    whole, *without = (
        sm.OLS(outcome[firms != firm], design[firms != firm], missing="drop").fit().params[1]
        for firm in range(-1, 50)
    )
    jackknife = np.sqrt(49 * np.mean((np.array(without) - whole) ** 2))
    assert_allclose(test.net_differences.iloc[0, :2], [whole, jackknife], rtol=1e-3)
    assert (test.nobs, test.net_nobs) == (300, 292)
    assert test.summary().table("tests").rows.tolist() == [300, 292]
    assert result.test_outcome(panel[..., 0].ravel()).net_pvalue == 1


@pytest.mark.parametrize("time_effects", [False, True])
def test_an_outcome_that_follows_the_variables_has_no_net_difference(time_effects):
    rng, rejected = np.random.default_rng(8), []
    for _ in range(10):
        panel = rng.normal(size=(80, 1, 2)) + 0.3 * rng.normal(size=(80, 8, 2))
        outcome = (
            panel.sum(axis=2) + 0.5 * rng.normal(size=(80, 1)) + 0.5 * rng.normal(size=(80, 8))
        )
        result = StrategicGroupHMM(panel, 3, time_effects=time_effects).fit(starts=2)
        test = result.test_outcome(outcome.ravel())
        rejected.append([test.pvalue < 0.05, test.net_pvalue < 0.05])
    raw, net = np.sum(rejected, axis=0)
    assert raw >= 7
    assert net <= 1


@pytest.mark.parametrize("skewed", ["variables", "outcome"])
def test_curvature_is_no_net_difference(skewed):
    rng, rejected = np.random.default_rng(10), 0
    for _ in range(8):
        level = rng.normal(size=(150, 1, 2)) + 0.3 * rng.normal(size=(150, 6, 2))
        panel, effect = (np.exp(0.7 * level), level)[:: 1 if skewed == "variables" else -1]
        outcome = effect.sum(axis=2) + 0.5 * rng.normal(size=(150, 6))
        test = StrategicGroupHMM(panel, 3).fit(starts=2).test_outcome(outcome.ravel())
        rejected += test.net_pvalue < 0.05
    assert rejected <= 2


def test_outcomes_of_one_series_and_of_rows_that_are_never_complete():
    rng = np.random.default_rng(9)
    panel, _ = persistent_panel(rng, 1, 600, firm_share=0)
    test = StrategicGroupHMM(panel, 3).fit(starts=4).test_outcome(rng.normal(size=600))
    assert "8 blocks of periods" in " ".join(test.summary().notes)
    panel, _ = two_groups(12).simulate(rng, 40, 6)
    panel[:, ::2, 0] = panel[:, 1::2, 1] = np.nan
    result = StrategicGroupHMM(panel, 2, covariance="diagonal").fit(starts=4)
    test = result.test_outcome(rng.normal(size=240))
    assert np.isnan(test.net_pvalue)
    assert "Too few rows" in str(test)


@pytest.mark.parametrize("extra", [1, 2])
def test_a_partly_reported_last_period_makes_no_exits(extra):
    panel = two_groups(40).simulate(np.random.default_rng(0), 30, 8)[0]
    panel[1:, -extra:] = panel[-3:, 3:] = np.nan
    result = StrategicGroupHMM(panel, 2).fit(starts=2)
    assert result.turnover().exits.sum() == pytest.approx(3)
    assert result.forecast().index.tolist() == [(0, 8), *((n, 8 - extra) for n in range(1, 27))]
    assert f"no row after {7 - extra}" in " ".join(result.summary().notes)
