"""The defaults on data whose means are right and whose law is not the model's."""

import io

import count_reference as reference
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import sgdyn
from sgdyn import SarmanovCount
from sgdyn.counts.families.by_mean import ByMean
from sgdyn.counts.families.equation import FAMILIES

SOLVED = ["double_poisson", "double_poisson_stirling", "com_poisson", "gamma_count"]


def frail(n_rows, spread=1.0, seed=0):
    """Counts with log E[a] = 0.8 + 0.5 x and log E[b] = -0.7 + 0.4 d, and a lognormal frailty."""
    rng = np.random.default_rng(seed)
    x, d = rng.normal(size=n_rows), rng.integers(2, size=n_rows)
    frailty = rng.lognormal(-(spread**2) / 2, spread, n_rows)
    a, b = rng.poisson(frailty * np.exp([0.8 + 0.5 * x, -0.7 + 0.4 * d]))
    return pd.DataFrame({"a": a, "b": b, "x": x, "d": d, "hours": rng.uniform(1, 9, n_rows)})


def notes(result):
    return " ".join(result.summary().notes)


@pytest.mark.parametrize("family", SOLVED)
@pytest.mark.parametrize("dispersion", [1e-3, 0.2, 1.0, 7.0, 300.0])
@pytest.mark.parametrize("n_rows", [20, 400], ids=["one by one", "interpolated"])
def test_the_solved_law_has_the_mean_that_was_asked_for(family, dispersion, n_rows):
    means = np.exp(np.random.default_rng(0).uniform(-12, 1, n_rows))
    law = ByMean(FAMILIES[family], np.log(means), np.array([dispersion]), derivatives=False)
    counts = np.tile(np.arange(400.0), n_rows)
    with np.errstate(all="ignore"):
        mass = np.exp(law.repeat(400).logpmf(counts).value)
    assert_allclose((mass * counts).reshape(n_rows, -1).sum(axis=1), means, rtol=1e-9)


@pytest.mark.parametrize("family", ["auto", "double_poisson", "com_poisson"])
def test_coefficients_are_semi_elasticities_under_a_wrong_law(family):
    result = SarmanovCount.from_formula("a + b ~ x + d", frail(20_000), family=family).fit()
    truth = {"a_Intercept": 0.8, "a_x": 0.5, "a_d": 0, "b_Intercept": -0.7, "b_x": 0, "b_d": 0.4}
    assert ((result.params - pd.Series(truth)) / result.bse).abs().max() < 3
    assert result.bse[list(truth)].max() < 0.03
    assert_allclose(np.log(result.predict()), result.predict(which="linear"), atol=1e-12)


@pytest.mark.parametrize("family", reference.FAMILIES)
def test_the_unit_of_exposure_moves_the_intercept_alone(family):
    data = frail(300, 0.5)
    hours, minutes, offset = (
        SarmanovCount.from_formula("a ~ x", data, family=family, **options).fit()
        for options in (
            {"exposure": "hours"},
            {"exposure": 60 * data.hours},
            {"offset": np.log(data.hours)},
        )
    )
    assert_allclose(offset.params, hours.params, rtol=1e-7)
    assert_allclose(minutes.params.iloc[1:], hours.params.iloc[1:], rtol=1e-6)
    assert hours.params.iloc[0] - minutes.params.iloc[0] == pytest.approx(np.log(60))


def test_a_dispersion_formula_has_no_effect_on_the_mean():
    result = SarmanovCount.from_formula(
        "a ~ x", frail(500, 0.5), family="double_poisson", dispersion_formula="d"
    ).fit()
    assert result.get_margeff().margeff["d"] == 0
    assert "nan" not in str(result.get_margeff().summary())


def test_each_count_gets_the_family_that_suits_it_and_the_reason():
    data = frail(1500).assign(b=np.random.default_rng(1).binomial(4, 0.5, 1500))
    result = SarmanovCount.from_formula("a + b ~ x", data).fit()
    assert result.model.family == ["negbin", "double_poisson"]
    negbin, double = (
        SarmanovCount.from_formula("a ~ x", data, family=family).fit().llf
        for family in result.model.family
    )
    assert f"a is negative binomial: its log-likelihood is {negbin - double:.1f} above" in notes(
        result
    )
    assert "b is double Poisson" in notes(result)
    assert SarmanovCount.from_formula("a + b ~ x", data, family=["poisson", "auto"]).family == [
        "poisson",
        "double_poisson",
    ]
    result.save(file := io.BytesIO(), remove_data=True)
    assert str(sgdyn.load(io.BytesIO(file.getvalue())).summary()) == str(result.summary())


def test_poisson_counts_stay_double_poisson():
    counts = np.random.default_rng(2).poisson(2, (40, 200))
    assert sum(SarmanovCount(own).family == ["negbin"] for own in counts) <= 1


def test_a_cap_that_would_pin_the_coefficients_is_avoided():
    """A common yes-or-no outcome, whose exponential mean reaches 1 in some rows."""
    rng = np.random.default_rng(3)
    x = rng.uniform(-1, 1, 400)
    data = pd.DataFrame({"x": x, "rare": rng.random(400) < 0.1 * np.exp(x)})
    data["common"] = rng.random(400) < stats.norm.cdf(1 + 2 * x)
    result, poisson = (
        SarmanovCount.from_formula("rare + common ~ x", data, family=family).fit()
        for family in ("auto", "poisson")
    )
    assert result.model.family == ["double_poisson", "negbin"]
    assert ((result.params - poisson.params) / poisson.bse).abs().max() < 0.5


@pytest.fixture(scope="module", params=["laplace", "rank", "gaussian_copula"])
def two_step(request):
    data = frail(400, 0.25)
    options = {"family": ["negbin", "double_poisson"], "kernel": request.param}
    model = SarmanovCount.from_formula(["a ~ x", "b ~ d"], data, **options)
    return model.fit(method="two_step", cov_type="HC0")


def stacked_equations(model, params):
    """Each row's scores: its margins' at no dependence, and then the joint model's for omega."""

    def apart(margins):
        return reference.loglikeobs(model, np.append(margins, 0))

    def joint(omega):
        return reference.loglikeobs(model, np.append(params[:-1], omega))

    parts = (reference.differences(apart, params[:-1]), reference.differences(joint, params[-1:]))
    return np.hstack(parts)


def test_two_steps_solve_the_stacked_equations_and_take_their_sandwich(two_step):
    model, params = two_step.model, two_step.params.to_numpy()
    assert not two_step.at_boundary
    scores = stacked_equations(model, params)
    assert_allclose(scores.sum(axis=0), 0, atol=1e-4)
    slopes = reference.differences(lambda x: stacked_equations(model, x).sum(axis=0), params, 1e-3)
    bread = np.linalg.inv(slopes)
    expected = bread @ scores.T @ scores @ bread.T
    sizes = np.outer(two_step.bse, two_step.bse)
    assert_allclose(two_step.cov_params() / sizes, expected / sizes, atol=1e-3)
    assert two_step.llf == pytest.approx(reference.loglikeobs(model, params).sum(), abs=1e-7)


def test_two_steps_that_trust_the_model_give_each_count_its_own_errors(two_step):
    model = two_step.model
    result = model.fit(method="two_step", cov_type="nonrobust")
    alone = SarmanovCount(model.endog[:, 0], model.exog[0], family="negbin")
    assert_allclose(result.bse.iloc[:3], alone.fit(cov_type="nonrobust").bse, rtol=1e-6)
    joint = model.fit(cov_type="nonrobust")
    assert result.bse.iloc[-1] == pytest.approx(joint.bse.iloc[-1], rel=0.05)
    table = sgdyn.compare({"two steps": result, "joint": joint})
    assert 0 < table.llf["joint"] - table.llf["two steps"] < 0.1


@pytest.mark.parametrize("dependence", ["omega", "rho"])
def test_on_the_bound_two_steps_stop_at_the_margins_own_range(dependence):
    options = {"kernel": "laplace" if dependence == "omega" else "auto", "dependence": dependence}
    markets = sgdyn.datasets.tariffs()
    model = SarmanovCount.from_formula("incumbent + entrant ~ year92", markets, **options)
    result = model.fit(method="two_step" if dependence == "omega" else "auto")
    alone = SarmanovCount.from_formula("incumbent ~ year92", markets).fit()
    assert (model.kernel, result.fit_method, result.at_boundary) == ("laplace", "two_step", True)
    assert_allclose(result.params.iloc[:3], alone.params, rtol=1e-9)
    assert_allclose(result.conf_int().iloc[:3], alone.conf_int(), rtol=1e-7)

    def lowest(value):
        return reference.corners(model, np.append(result.params.iloc[:-1], value)).min()

    assert result.params.iloc[-1] == pytest.approx(optimize.brentq(lowest, 0, 100), rel=1e-7)
    assert result.params_one_step.iloc[-1] > result.params.iloc[-1]


def test_a_joint_fit_says_when_the_dependence_has_moved_a_coefficient():
    data = frail(20_000, 1.3)
    named = SarmanovCount.from_formula(
        "a + b ~ x + d", data, family="poisson", kernel="gaussian_copula"
    )
    joint, apart = named.fit(), named.fit(method="two_step")
    assert joint.fit_method == "ml"
    table = joint.summary().tables[-1]
    assert table.title == "Coefficients that the dependence moves"
    rows = {row[0]: row[1:] for row in table.data[1:]}
    assert float(rows["b_Intercept"][1]) == pytest.approx(apart.params["b_Intercept"], abs=1e-4)
    assert "method='two_step'" in notes(joint)
    assert "moves" not in str(apart.summary())
    assert abs(apart.params["b_Intercept"] + 0.7) < 3 * apart.bse["b_Intercept"]


def firm_panel(rng, periods, counts):
    firm, x = np.repeat(np.arange(50), periods), rng.normal(size=50 * periods)
    means = np.exp(rng.normal(2, 0.4, 50)[firm] + 0.3 * x)
    return pd.DataFrame({"firm": firm, "x": x} | counts(means))


@pytest.mark.parametrize(
    ("family", "name", "truth"),
    [("double_poisson", "theta", 1), ("com_poisson", "nu", 1), ("negbin", "alpha", 0.3)],
)
def test_firm_dummies_do_not_bias_the_dispersion(family, name, truth):
    rng = np.random.default_rng(4)

    def counts(means):
        return {"a": rng.poisson(means * (rng.gamma(1 / 0.3, 0.3, 150) if name == "alpha" else 1))}

    fits = [
        SarmanovCount.from_formula(
            "a ~ x + C(firm)", firm_panel(rng, 3, counts), family=family
        ).fit()
        for _ in range(12)
    ]
    estimates, errors = np.transpose([(fit.params[name], fit.bse[name]) for fit in fits])
    assert estimates.mean() == pytest.approx(truth, rel=0.13)
    assert 0.6 < errors.mean() / estimates.std(ddof=1) < 1.6
    assert fits[0].llf == pytest.approx(fits[0].model.loglike(fits[0].params))
    assert "Cox and Reid" in notes(fits[0])


@pytest.mark.parametrize(
    ("kernel", "omega"),
    [("auto", 0.4), pytest.param("gaussian_copula", 0.4, marks=pytest.mark.slow), ("rank", 0.5)],
)
def test_firm_dummies_do_not_inflate_the_dependence(kernel, omega):
    rng = np.random.default_rng(5)

    def counts(means):
        u, v = rng.random((2, len(means)))
        if kernel == "rank":
            # The second uniform given the first, under the density 1 + omega (1 - 2u) (1 - 2v)
            tilt = omega * (1 - 2 * u)
            v = 2 * v / (1 + tilt + np.sqrt((1 + tilt) ** 2 - 4 * tilt * v))
        else:
            v = stats.norm.cdf(
                omega * stats.norm.ppf(u) + np.sqrt(1 - omega**2) * stats.norm.ppf(v)
            )
        return {"a": stats.poisson.ppf(u, means), "b": stats.poisson.ppf(v, means)}

    options = {"family": "poisson", "kernel": kernel}
    found = [
        SarmanovCount.from_formula("a + b ~ x + C(firm)", firm_panel(rng, 3, counts), **options)
        .fit()
        .params.iloc[-1]
        for _ in range(25)
    ]
    assert abs(np.mean(found) - omega) < 2.5 * stats.sem(found)


def test_extra_zeros_favour_the_negative_binomial():
    """On a near tie the double Poisson would put the count part's intercept 0.2 too low."""
    rng = np.random.default_rng(5)
    errors = []
    for _ in range(8):
        x = rng.normal(size=500)
        y = rng.poisson(np.exp(0.5 + 0.5 * x) * rng.gamma(2, 0.5, 500)) * (rng.random(500) > 0.3)
        fit = SarmanovCount.from_formula("y ~ x", {"y": y, "x": x}, inflation_formula="1").fit()
        errors.append(fit.params.Intercept - 0.5)
    assert abs(np.mean(errors)) < 0.06


def test_a_large_sample_settles_a_plain_choice_on_some_of_its_rows():
    rng = np.random.default_rng(6)
    exog = np.column_stack([np.ones(40_000), rng.normal(size=40_000)])
    counts = rng.poisson(np.exp(exog @ [1.5, 0.8]) * rng.gamma(1, 1, 40_000))
    chosen = SarmanovCount(counts, exog)
    rival = SarmanovCount(counts, exog, family="double_poisson")
    (choice,) = chosen.spec.family_choices
    assert choice.estimated
    assert choice.gain == pytest.approx(chosen.fit().llf - rival.fit().llf, rel=0.2)
