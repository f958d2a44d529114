"""Predictions, marginal effects, simulation, residuals and plots."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from published import PublishedCount
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime

import sgdyn
from sgdyn import SarmanovCount


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 500
    frame = pd.DataFrame(
        {
            "x": rng.uniform(0.5, 2, n),
            "kids": rng.poisson(1.5, n),
            "d": rng.integers(2, size=n),
            "g": rng.choice(list("abc"), n),
            "years": rng.uniform(0.5, 2, n),
        },
        index=rng.permutation(n) + 1000,
    )
    frailty = rng.gamma(6, 1 / 6, n)
    rate = np.exp(-0.6 + 0.3 * frame.x + 0.3 * frame.d + 0.3 * (frame.g == "c")) * frailty
    return frame.assign(
        u=rng.poisson(rate), v=rng.poisson(0.9 * frailty), w=rng.poisson(2 * rate * frame.years)
    )


@pytest.fixture(scope="module", params=["laplace", "gaussian_copula"])
def joint(request, data):
    return SarmanovCount.from_formula(["u ~ x + d", "v ~ x"], data, kernel=request.param).fit()


@pytest.fixture(scope="module")
def poissons(data):
    formula = "u ~ x + kids + d"
    ours = PublishedCount.from_formula(formula, data, family="poisson").fit()
    return ours, smf.poisson(formula, data).fit(disp=0, tol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"at": "mean"},
        {"at": "median", "method": "eydx"},
        {"at": "zero"},
        {"method": "eyex"},
        {"at": "mean", "method": "dyex"},
        {"dummy": True},
        {"at": "mean", "dummy": True, "count": True},
        {"atexog": {1: 1.2}},
    ],
    ids=str,
)
def test_marginal_effects_match_statsmodels(poissons, options):
    ours, theirs = (fit.get_margeff(**options) for fit in poissons)
    assert_allclose(ours.summary_frame(), theirs.summary_frame(), rtol=1e-5, atol=1e-8)


def test_effects_in_each_row_match_statsmodels(poissons, data):
    ours, theirs = (fit.get_margeff(at="all").margeff for fit in poissons)
    assert ours.index.equals(data.index)
    assert_allclose(ours, theirs, rtol=1e-6)


def test_a_variable_moves_in_all_its_terms_and_formulas(data):
    model = SarmanovCount.from_formula(
        ["w ~ x + I(x**2) + g * d", "u ~ g"],
        data,
        kernel="independent",
        exposure=["years", None],
        dispersion_formula=["x", None],
    )
    result = model.fit()

    changes = {"up": {"x": data.x + 1e-4}, "down": {"x": data.x - 1e-4}}
    changes |= {"on": {"d": 1}, "off": {"d": 0}} | {g: {"g": g} for g in "abc"}
    changed = pd.concat({name: data.assign(**values) for name, values in changes.items()})

    def by_hand(params):
        means = model.predict(params, changed).groupby(level=0).mean()
        slope = (means.w["up"] - means.w["down"]) / 2e-4
        levels = [means[count][g] - means[count]["a"] for count in "wu" for g in "bc"]
        return np.array([slope, means.w["on"] - means.w["off"], *levels])

    labels = [("w", "x"), ("w", "d"), *((count, f"g[T.{g}]") for count in "wu" for g in "bc")]
    effects = result.get_margeff(dummy=True)
    jacobian = approx_fprime(result.params.to_numpy(), by_hand, 1e-4, centered=True)
    assert set(effects.margeff.index) == set(labels)
    assert_allclose(effects.margeff[labels], by_hand(result.params), rtol=1e-6)
    expected = np.sqrt(np.diag(jacobian @ result.cov_params().to_numpy() @ jacobian.T))
    assert_allclose(effects.margeff_se[labels], expected, rtol=1e-4)
    assert max(map(len, str(effects.summary()).splitlines())) <= 78
    loaded = pickle.loads(pickle.dumps(result))
    assert str(loaded.get_margeff(dummy=True)) == str(effects)


def test_the_coding_of_a_regressor_does_not_change_its_effect(data):
    def effects(formula):
        result = SarmanovCount.from_formula(formula, data, family="poisson").fit()
        return result.get_margeff(dummy=True).summary_frame().iloc[:, :2]

    for coded in ("0 + C(g)", "C(g, Sum)"):
        assert_allclose(effects(f"u ~ {coded}"), effects("u ~ g"), rtol=1e-6)
    for coded in ("poly(x, 2)", "center(x) + I(center(x) ** 2)"):
        assert_allclose(effects(f"u ~ {coded}"), effects("u ~ x + I(x**2)"), rtol=1e-5)
    assert effects("u ~ I(kids > 1)").iloc[0, 0] == pytest.approx(
        data.u.groupby(data.kids > 1).mean().diff().iloc[1]
    )
    kinked = effects("u ~ x + np.maximum(x, 1.5)")
    assert_allclose(effects("u ~ x + I((x - 1.5) * (x > 1.5))"), kinked, rtol=1e-5)
    jumping = SarmanovCount.from_formula("u ~ x + I(x > 1.5)", data, family="poisson").fit()
    slope = jumping.params["x"] * data.u.mean()
    assert jumping.get_margeff().margeff.to_dict() == {"x": pytest.approx(slope)}
    for steps in (
        "I(kids > 1) * d",
        "I(x > 1.5) * d",
        "kids + C(kids >= 2)",
        "kids + np.floor(kids / 2)",
    ):
        with pytest.raises(ValueError, match="changes in steps"):
            effects(f"u ~ {steps}")


def test_a_term_that_reads_other_rows_is_not_applied_to_new_ones(data):
    result = SarmanovCount.from_formula("u ~ I(x - x.mean())", data).fit()
    assert len(result.get_margeff().margeff) == 1
    with pytest.raises(ValueError, match="depends on other rows"):
        result.predict(data.head(1))


def test_averaging_weights_are_matched_by_label(joint, data):
    average = joint.get_prediction(average=True, agg_weights=data.d.sort_values()).predicted
    assert_allclose(average.iloc[0], joint.predict()[data.d == 1].mean())


def test_compare_knows_a_sample_by_its_weighted_rows(data):
    def fit(frame, **options):
        return SarmanovCount.from_formula("u + v ~ d", frame, kernel="laplace", **options).fit()

    weights = 1 + data.kids.to_numpy()
    weighted = fit(data, freq_weights=weights)
    table = sgdyn.compare({"a": weighted, "b": fit(data.loc[data.index.repeat(weights)])})
    assert table.delta_bic.max() < 1e-5
    for rival in (
        fit(data, freq_weights=weights[::-1]),
        fit(data.assign(v=np.sort(data.v)), freq_weights=weights),
    ):
        with pytest.raises(ValueError, match="different samples"):
            sgdyn.compare({"a": weighted, "b": rival})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("u ~ u + x", r"own regressors \(u ~ u\)"),
        (["u ~ v", "v ~ np.log1p(u)"], "own regressors"),
        ("u ~ typed", "both 'A ' and 'a'"),
        ("u ~ g + np.logg(x)", r"no attribute 'logg'\]$"),
    ],
)
def test_formulas_that_cannot_be_meant(data, formula, message):
    frame = data.assign(typed=data.g.mask((data.g == "a") & (data.d == 1), "A "))
    with pytest.raises(ValueError, match=message):
        SarmanovCount.from_formula(formula, frame)


def test_a_users_variable_named_c_leaves_the_formula_alone(data):
    C = np.eye(2)
    assert SarmanovCount.from_formula("u ~ C(d)", data).nparams == len(C) + 1


def test_too_few_clusters_warn(joint):
    with pytest.warns(UserWarning, match="3 clusters for 8 parameters"):
        joint.model.fit(cov_type="cluster", cov_kwds={"groups": "g"}, disp=0)


def test_a_dispersion_near_or_at_its_cap_is_explained(real_data):
    german = real_data("german_health_1984")
    summary = (
        PublishedCount.from_formula("docvis + hospvis ~ outwork + kids + age", german)
        .fit()
        .summary()
    )
    products = next(
        table for table in summary.tables if table.title == "docvis: coefficients times theta"
    )
    # The likelihood ratio for outwork is 46.4.
    assert float(products.data[2][3]) == pytest.approx(np.sqrt(46.4), rel=0.15)
    survey = real_data("ahs_1977")
    result = PublishedCount.from_formula(
        "hospdays ~ " + " + ".join(survey.columns[:12]), survey
    ).fit()
    assert "a few rows may make these effects" in " ".join(result.get_margeff().summary().notes)
    with pytest.raises(ValueError, match="no finite mean"):
        result.get_margeff(dummy=True)


def test_effects_count_weights_as_repeated_rows(data):
    weights = 1 + data.kids
    fits = [
        SarmanovCount.from_formula("u ~ x + d", data, freq_weights=weights).fit(),
        SarmanovCount.from_formula("u ~ x + d", data.loc[data.index.repeat(weights)]).fit(),
    ]
    for at in ("overall", "mean", "median"):
        assert_allclose(
            *(fit.get_margeff(at).summary_frame() for fit in fits), rtol=1e-5, atol=1e-9
        )


@pytest.mark.parametrize("options", [{}, {"average": True}, {"which": "linear"}], ids=str)
def test_prediction_errors_match_statsmodels(poissons, data, options):
    ours, theirs = (fit.get_prediction(data.head(7), **options) for fit in poissons)
    assert_allclose(ours.predicted, theirs.predicted, rtol=1e-6)
    assert_allclose(ours.se, theirs.se, rtol=1e-5)
    if "average" not in options:
        assert_allclose(ours.conf_int(), theirs.conf_int(), rtol=1e-5)


def test_probabilities_and_their_errors_match_statsmodels(poissons, data):
    options = {"which": "prob", "y_values": np.arange(4), "average": True}
    ours, theirs = (fit.get_prediction(data.head(7), **options) for fit in poissons)
    assert_allclose(ours.predicted.iloc[0], theirs.predicted, rtol=1e-6)
    assert_allclose(ours.se.iloc[0], theirs.se, rtol=1e-4)
    frame, law = poissons[0].get_prediction().summary_frame(), poissons[1].get_distribution()
    assert_allclose(frame[["obs_ci_lower", "obs_ci_upper"]].T, law.interval(0.95))
    assert_allclose(poissons[0].get_distribution().cdf(2), law.cdf(2), rtol=1e-6)


def test_every_prediction_follows_from_the_joint_table(joint, data):
    rows, y = data.head(3), np.arange(40)
    table = joint.predict(rows, which="joint", y_values=y).to_numpy().reshape(3, 40, 40)
    assert_allclose(table.sum(axis=(1, 2)), 1, rtol=1e-9)

    def predict(which, **options):
        return joint.predict(rows, which=which, **options)

    assert_allclose(predict("prob", y_values=y)["v"], table.sum(axis=1), atol=1e-10)
    means = np.c_[table.sum(axis=2) @ y, table.sum(axis=1) @ y]
    assert_allclose(predict("mean"), means, rtol=1e-8)
    assert_allclose(predict("cov")["u", "v"], table @ y @ y - means.prod(axis=1), rtol=1e-4)
    assert_allclose(predict("joint", y_values=(2, 1))[2, 1], table[:, 2, 1])
    draws = predict("joint", y_values=[(k, k) for k in y]).sum(axis=1)
    assert_allclose(draws, np.trace(table, axis1=1, axis2=2))
    totals = predict("total", y_values=[3, 0])
    assert_allclose(totals[3], sum(table[:, k, 3 - k] for k in range(4)))
    assert_allclose(totals[0], table[:, 0, 0])

    conditional = table[range(3), :, [0, 4, 1]]
    conditional /= conditional.sum(axis=1, keepdims=True)
    given = {"v": [0, 4, 1]}
    assert_allclose(predict("prob", y_values=y, given=given), conditional, atol=1e-10)
    assert_allclose(predict("mean", given=given), conditional @ y, rtol=1e-7)
    assert_allclose(
        predict("var", given=given), conditional @ y**2 - (conditional @ y) ** 2, rtol=1e-6
    )
    assert_allclose(np.exp(joint.loglikeobs(rows)), table[range(3), rows.u, rows.v])
    assert_allclose(joint.get_distribution(rows).pmf([2, 1]), table[:, 2, 1])


def test_errors_of_a_conditional_mean(joint, data):
    rows, given = data.head(2), {"v": 2}

    def mean(params):
        return joint.model.predict(params, rows, given=given)

    jacobian = approx_fprime(joint.params.to_numpy(), lambda at: mean(at).to_numpy(), centered=True)
    expected = np.sqrt(np.diag(jacobian @ joint.cov_params().to_numpy() @ jacobian.T))
    assert_allclose(joint.get_prediction(rows, given=given).se, expected, rtol=1e-4)


def test_three_counts_sum_out_and_add_up(data):
    result = SarmanovCount.from_formula("u + v + w ~ d", data, kernel="laplace").fit()
    rows, y = data.head(2), range(25)
    table = result.predict(rows, which="joint", y_values=y).to_numpy().reshape(2, 25, 25, 25)
    pair = result.predict(rows, which="joint", y_values={"w": [1], "u": [2]})
    assert_allclose(pair[1, 2], table[:, 2, :, 1].sum(axis=1), rtol=1e-8)
    total = np.add.outer(np.add.outer(y, y), y) == 3
    assert_allclose(result.predict(rows, which="total", y_values=3)[3], table[:, total].sum(axis=1))


def test_incomplete_rows_keep_their_place(joint, data):
    rows = data.head(4).assign(x=[1, np.nan, 1, 1])
    missing = [False, True, False, False]
    assert joint.simulate(rows, rng=0).u.isna().tolist() == missing
    assert joint.loglikeobs(rows).isna().tolist() == missing
    assert np.isnan(joint.get_distribution(rows)["u"].ppf(0.5)).tolist() == missing
    assert joint.get_prediction(rows).summary_frame()["u", "se"].isna().tolist() == missing
    conditional = joint.predict(rows, given={"v": [0, 1, np.nan, 2]})
    assert conditional.index.equals(rows.index)
    assert conditional.isna().tolist() == [False, True, True, False]


def test_own_rows_score_the_log_likelihood(joint):
    assert joint.loglikeobs().sum() == pytest.approx(joint.llf)


def test_simulation_has_the_fitted_table_and_normal_residuals(joint, data):
    rows = data.iloc[[0] * 20_000].reset_index(drop=True)
    draws = joint.simulate(rows, rng=1)
    expected = 20_000 * joint.predict(rows.head(1), which="joint", y_values=range(3)).iloc[0]
    observed = draws.value_counts()[expected.index]
    rest = 20_000 - observed.sum(), 20_000 - expected.sum()
    assert stats.chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue > 0.01
    for family, fits in [("double_poisson", True), ("poisson", False)]:
        refit = SarmanovCount(draws.v, family=family).fit()
        assert (stats.kstest(refit.resid_quantile(), "norm").pvalue > 0.01) == fits


def test_a_far_outlier_has_a_finite_residual():
    counts = np.r_[np.random.default_rng(0).poisson(2, 5000), 400]
    result = SarmanovCount(counts, family="poisson").fit()
    assert 55 < result.resid_quantile().iloc[-1] < 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"which": "pmf"}, "which must be one of"),
        ({"y_values": [1]}, "y_values go with"),
        ({"which": "prob", "y_values": [1.5]}, "whole numbers"),
        ({"which": "joint", "y_values": range(10**5)}, "above the limit"),
        ({"which": "total", "y_values": [10**9]}, "above the limit"),
        ({"which": "joint", "y_values": (1, 2, 3)}, "needs a value for u, v"),
        ({"given": {"z": 1}}, "a key of `given`"),
        ({"given": {"u": 1, "v": 1}}, "not all"),
        ({"given": {"v": -1}}, "no chance"),
    ],
)
def test_bad_questions_are_explained(joint, options, message):
    with pytest.raises(ValueError, match=message):
        joint.predict(**options)


def test_plots_show_the_fit(joint, data):
    fitted = joint.plot_rootogram().axes[0].lines[0].get_ydata() ** 2
    assert_allclose(fitted[:3], joint.predict(which="prob", y_values=range(3))["u"].sum())
    assert fitted.sum() == pytest.approx(500)
    zeros = (
        ((data.u == 0) & (data.v == 0)).sum(),
        joint.predict(which="joint", y_values=(0, 0)).sum().iloc[0],
    )
    assert joint.plot_joint().axes[0].texts[0].get_text() == "{}\n({:.0f})".format(*zeros)
    assert len(joint.plot_residuals().axes) == 2
    values, profile = joint.plot_dependence().axes[0].lines[0].get_data()
    assert values[profile.argmax()] == joint.params.iloc[-1]
    assert profile.max() == pytest.approx(joint.llf)
    plt.close("all")
