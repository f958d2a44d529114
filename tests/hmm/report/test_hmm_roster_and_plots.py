"""The roster, the map, and what the other plots show."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from numpy.testing import assert_allclose
from statsmodels.multivariate.cancorr import CanCorr
from statsmodels.stats.proportion import proportion_confint

import sgdyn
from sgdyn import StrategicGroupHMM

VARIABLES = ["current_ratio", "debt_equity", "loans_deposits"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def banks():
    banks = sgdyn.datasets.simulated_banks().sample(frac=0.9, random_state=0)
    return banks.assign(name="$" + banks.bank + np.where(banks.year > 6, " new$", " old$"))


def fit(data, formula=" + ".join(VARIABLES), k=3, **options):  # noqa: B008
    model = StrategicGroupHMM.from_formula(formula, data, k, entity="bank", time="year", **options)
    return model.fit(starts=4)


@pytest.fixture(scope="module")
def result(banks):
    return fit(banks)


def points(figure):
    """Return the firms' places and areas, in the order of their first coordinate."""
    firms = [each for each in figure.axes[0].collections if each.zorder == 3]
    places = [each.get_offsets() for each in firms]
    sizes = [np.resize(each.get_sizes(), len(each.get_offsets())) for each in firms]
    table = np.c_[np.vstack(places), np.concatenate(sizes)]
    return table[table[:, 0].argsort()]


def texts(figure):
    return {text.get_text() for text in figure.findobj(plt.Text)}


def test_the_roster_is_what_pandas_makes_of_the_membership(result, banks):
    rows = banks.assign(group=result.membership).sort_values(["bank", "year"])
    roster = result.roster().reset_index("group")
    assert sorted(roster.index) == sorted(set(banks.bank))
    for bank, own in rows.groupby("bank"):
        line, counts = roster.loc[bank], own.group.value_counts()
        group = int(line.group)
        usual = own[own.group == group]
        scores = (usual[VARIABLES] - result.means.loc[group]) ** 2 / np.diag(
            result.covariances[group]
        )
        assert counts[group] == counts.max()
        assert (line["first"], line["last"]) == (own.year.min(), own.year.max())
        assert line.moves == np.count_nonzero(np.diff(own.group))
        chance = result.smoothed_probabilities.loc[usual.index, group].mean()
        expected = len(usual) / len(own), chance, np.sqrt(scores.mean(axis=None))
        assert_allclose(line[["share", "probability", "distance"]].astype(float), expected)


def test_a_periods_roster_has_its_firms_groups_and_names(result, banks):
    roster, rows = result.roster(3, names="name"), banks[banks.year == 3]
    assert set(roster.index) == set(zip(result.membership[rows.index], rows.bank, strict=True))
    assert set(roster.name) == set(rows.name)
    assert all(own.distance.is_monotonic_increasing for _, own in roster.groupby("group"))
    assert result.roster(names="name").name.str.endswith("new$").all()
    pd.testing.assert_frame_equal(
        result.roster(3, top=2), result.roster("3").groupby("group").head(2)
    )


def test_periods_may_be_dates(banks):
    result = fit(banks.assign(year=pd.to_datetime((banks.year + 2000).astype(str) + "-12-31")), k=2)
    for time in ("2003", "2003-12-31", pd.Timestamp("2003-12-31")):
        assert len(result.roster(time)) == (banks.year == 3).sum()


def test_the_map_of_a_period_shows_the_data_with_areas_in_proportion(result, banks):
    drawn = points(result.plot_map("debt_equity", "current_ratio", time=5, size="assets"))
    rows = banks[banks.year == 5].sort_values("debt_equity")
    assert_allclose(drawn[:, :2], rows[["debt_equity", "current_ratio"]])
    large = drawn[:, 2] > drawn[:, 2].min()
    assert_allclose(drawn[large, 2] / drawn[:, 2].max(), rows.assets[large] / rows.assets.max())


@pytest.mark.parametrize("family", ["normal", "t"])
def test_an_ellipse_holds_four_fifths_of_its_group(banks, family):
    tails = np.random.default_rng(0).standard_t(3, len(banks))
    result = fit(banks.assign(debt_equity=banks.debt_equity + tails), k=2, family=family)
    drawn = result.simulate(2000, 5, rng=0)
    for group, ellipse in enumerate(result.plot_map(*VARIABLES[:2]).axes[0].patches):
        rows = drawn.loc[drawn.group == group, VARIABLES[:2]]
        assert Path(ellipse.get_xy()).contains_points(rows).mean() == pytest.approx(0.8, abs=0.025)


def test_the_default_axes_are_the_canonical_variates(banks):
    # Groups this far apart are certain, so that the model's moments are those of their rows.
    apart = 8 * banks[VARIABLES].std().to_numpy() * np.diag([1, 2, 3])[banks.true_group.cat.codes]
    banks = banks.assign(**(banks[VARIABLES] + apart))
    result = fit(banks)
    variates = CanCorr(result.smoothed_probabilities.iloc[:, :2], banks[VARIABLES]).x_cancoef
    expected = banks.loc[banks.year == 5, VARIABLES].to_numpy() @ variates
    drawn = points(result.plot_map(time=5))[:, :2]
    order = expected[:, 0].argsort()
    # An axis has no natural sign.
    matches = [
        abs(np.corrcoef(drawn.T, expected[own].T)[[0, 1], [2, 3]]) for own in (order, order[::-1])
    ]
    assert np.max(matches, axis=0) == pytest.approx(1, abs=1e-6)


def test_time_effects_and_missing_cells_leave_every_firm_on_the_map(banks):
    shifted = banks.assign(debt_equity=banks.debt_equity + banks.year)
    shifted.loc[shifted.index[::7], "current_ratio"] = np.nan
    figure = fit(shifted, time_effects=True).plot_map(*VARIABLES[:2], time=12)
    assert len(points(figure)) == (banks.year == 12).sum()
    assert points(figure)[:, 1].mean() == pytest.approx(shifted.debt_equity.mean(), abs=0.3)


def test_chosen_firms_are_named_clear_of_each_other_and_followed_over_time(result, banks):
    chosen = sorted(set(banks.bank))[:12]
    figure = result.plot_map(*VARIABLES[:2], firms=chosen, paths="$sim20 new$", names="name")
    figure.canvas.draw()
    tags = [text for text in figure.axes[0].texts if text.get_text().startswith(r"\$sim")]
    boxes = [plt.Text.get_window_extent(tag) for tag in tags]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 13
    (path,) = (each.get_offsets() for each in figure.axes[0].collections if each.zorder == 5)
    assert_allclose(path, banks[banks.bank == "sim20"].sort_values("year")[VARIABLES[:2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "roa", "y": "debt_equity"}, "'roa' is not among the numeric variables"),
        ({"x": "debt_equity"}, "two different variables"),
        ({"time": 13}, "runs from 1 to 12"),
        ({"firms": ["nobody"]}, "firms has 'nobody'"),
        ({"size": "roa"}, "must be positive"),
    ],
)
def test_bad_options_of_the_map_are_named(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.plot_map(**options)


def test_sure_shares_have_wilsons_limits_and_are_drawn_as_counts():
    panel = np.random.default_rng(0).normal(size=(50, 4, 1))
    panel[:15] += 30
    panel[40:, 3] = np.nan
    result = StrategicGroupHMM(panel, 2).fit(starts=2)
    small = result.sizes.idxmin()
    limits = result.interval("shares", 0.1).xs(small, level="group")
    expected = proportion_confint(15, np.array([50, 50, 50, 40]), 0.1, "wilson")
    assert_allclose(limits[["lower", "upper"]].T, expected, atol=1e-9)
    assert_allclose(limits.estimate, result.shares[small])
    figure = result.plot_shares(counts=True)
    assert_allclose(figure.axes[0].lines[small].get_ydata(), 15)
    assert "3\n(40)" in texts(figure)
    with pytest.raises(NotImplementedError, match="does not support plot_map"):
        result.plot_map()


def test_every_plot_takes_labels_and_the_rug_marks_a_groups_own_values(banks):
    result = fit(banks, "current_ratio + I(debt_equity/2)", transition_formula="roa")
    labels = {"I(debt_equity/2)": "Debt ($)", "roa": "Debt ($)", "year": "Debt ($)"}
    for name in ("profiles", "map", "residuals", "barriers", "membership", "shares"):
        shown = texts(getattr(result, f"plot_{name}")(labels=labels))
        assert any(text.startswith(r"Debt (\$)") for text in shown), name
    small = result.sizes.idxmin()
    rug = result.plot_barriers().axes[small].collections[-1].get_segments()
    assert_allclose(
        np.array(rug)[:, 0, 0], np.sort(banks.roa[result.membership == small]), atol=1e-12
    )
    result.remove_data()
    assert len(result.plot_barriers().axes) == 3
    with pytest.raises(ValueError, match="needs the data"):
        result.roster()


def test_exit_is_drawn_beside_the_moves_that_are_allowed(banks):
    staying = banks[banks.year <= 6 + banks.bank.str[3:].astype(int) % 12]
    mask = np.array([[1, 1], [0, 1]], bool)
    result = fit(staying, k=2, exit=True, allowed_moves=mask, transition_formula="roa")
    assert {"exit", "not allowed"} <= texts(result.plot_transitions())
    curves = [
        [line for line in ax.lines if line.get_ls() == ":"] for ax in result.plot_barriers().axes
    ]
    assert list(map(len, curves)) == [2, 1]
    center = result.model.spec.sample.covariates.center[0]
    drawn = [np.interp(center, *own[-1].get_data()) for own in curves]
    assert_allclose(drawn, result.exit_probabilities, rtol=0.01)


def test_the_map_leaves_out_categories_and_takes_out_own_slopes(banks):
    sign = np.where(banks.true_group == "balanced", 1, -1)
    x = np.random.default_rng(0).normal(size=len(banks))
    data = banks.assign(x=x, y=banks.current_ratio + sign * (20 + 3 * x), large=banks.assets > 6000)
    result = fit(data, "y + debt_equity + C(large)", 2, switching_formula="x")
    places = points(result.plot_map(time=5))[:, 0]
    assert (abs(abs(places - 1.1) - 20) < 1).all()
    assert result.roster().distance.max() < 3
    assert "Size: True" in texts(result.plot_profiles(labels={"large": "Size"}))


def test_the_default_map_says_that_it_is_adjusted_and_labels_a_logarithm():
    formula, banks = (
        "current_ratio + debt_equity + np.log(assets)",
        sgdyn.datasets.simulated_banks(),
    )
    model = sgdyn.StrategicGroupHMM.from_formula(
        formula, banks, 3, entity="bank", time="year", time_effects=True
    )
    ax = model.fit(starts=4).plot_map(labels={"assets": "Assets"}).axes[0]
    assert "adjusted" in ax.get_xlabel()
    assert "log Assets" in ax.get_xlabel() + ax.get_ylabel()
