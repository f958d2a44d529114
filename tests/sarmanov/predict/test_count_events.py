"""Events, the parts of a count, and grids that lose nothing, against sums over a joint table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.tools.numdiff import approx_fprime

from sgdyn import SarmanovCount
from sgdyn.counts.numerics.sums import range_weights

GRID = np.arange(45)
EVENTS = {
    "a > b": lambda a, b: a > b,
    "a = b": lambda a, b: a == b,
    "b > 0": lambda a, b: (b > 0) & (a >= 0),
    "a > 0 & b > 0": lambda a, b: (a > 0) & (b > 0),
    "a + b < 2.5 or a - b >= 3": lambda a, b: (a + b < 2.5) | (a - b >= 3),
    "not 1 <= a <= 3 and b != 2": lambda a, b: ~((a >= 1) & (a <= 3)) & (b != 2),
    "2*a == b | 0.1*a > b/3": lambda a, b: (2 * a == b) | (3 * a > 10 * b),
    "a > b and b > a": lambda a, b: a != a + 0 * b,
    "a >= 0": lambda a, b: a + b >= 0,
}
MODELS = {
    "copula": {"kernel": "gaussian_copula", "family": "negbin", "dependence_formula": "d"},
    "laplace": {"kernel": "laplace", "family": "double_poisson", "inflation_formula": ["1", None]},
    "rho": {"kernel": "laplace", "family": "poisson", "dependence": "rho"},
    "rank": {"kernel": "rank", "family": "poisson", "dependence_formula": "d"},
    "waiting": {"kernel": "waiting_time", "family": "gamma_count"},
    "hurdle": {
        "kernel": "gaussian_copula",
        "family": "poisson",
        "zero_truncated": True,
        "inflation_formula": "x",
    },
    "apart": {"kernel": "independent", "family": "poisson"},
}


def cases(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(3), 300
    frame = pd.DataFrame({"x": rng.uniform(-1, 1, n), "d": rng.integers(2, size=n)})
    frailty = rng.gamma(10, 0.1, n)
    return frame.assign(
        a=rng.poisson(np.exp(0.5 + 0.3 * frame.x) * frailty) * (rng.random(n) > 0.15),
        b=rng.poisson(np.exp(0.3 - 0.2 * frame.x + 0.2 * frame.d) * frailty),
        c=rng.poisson(frailty),
    )


@pytest.fixture(scope="module", params=cases(MODELS, "copula", "laplace"))
def fit(request, data):
    return SarmanovCount.from_formula("a + b ~ x + d", data, **MODELS[request.param]).fit()


def table_of(fit, rows):
    return fit.predict(rows, which="joint", y_values=GRID).to_numpy().reshape(-1, 45, 45)


def test_events_are_sums_over_the_joint_table(fit, data):
    table = table_of(fit, data.head(3))
    for event, holds in EVENTS.items():
        found = fit.predict(data.head(3), which="event", event=event)
        assert found.name == event
        assert_allclose(found, table[:, holds(GRID[:, None], GRID)].sum(axis=1), atol=1e-11)


@pytest.mark.parametrize("given", ["a > b", "a > 0 & b > 0", "b > 0"])
def test_an_event_can_be_given(fit, data, given):
    rows = data.head(2)
    table = table_of(fit, rows) * EVENTS[given](GRID[:, None], GRID)
    table /= table.sum(axis=(1, 2), keepdims=True)
    of_a, of_b = table.sum(axis=2), table.sum(axis=1)

    def predict(which, **options):
        return fit.predict(rows, which=which, given=given, **options)

    assert_allclose(predict("mean"), np.column_stack([of_a @ GRID, of_b @ GRID]), rtol=1e-9)
    assert_allclose(predict("var")["a"], of_a @ GRID**2 - (of_a @ GRID) ** 2, rtol=1e-8)
    assert_allclose(predict("prob", y_values=range(4))["b"], of_b[:, :4], atol=1e-11)
    assert_allclose(predict("joint", y_values=(2, 1))[2, 1], table[:, 2, 1], rtol=1e-9)
    assert_allclose(predict("total", y_values=2)[2], table[:, [2, 1, 0], [0, 1, 2]].sum(axis=1))
    assert_allclose(predict("event", event="a == b"), table[:, GRID, GRID].sum(axis=1), atol=1e-11)


def test_an_event_given_known_counts_and_far_in_the_tail(fit, data):
    rows = data.head(2)
    table = table_of(fit, rows)
    found = fit.predict(rows, which="event", event="b > a", given={"a": [0, 3]})
    expected = [table[i, a, a + 1 :].sum() / table[i, a].sum() for i, a in enumerate([0, 3])]
    assert_allclose(found, expected, rtol=1e-9)
    rare = table[:, GRID[:, None] + GRID == 40].sum(axis=1)
    assert_allclose(fit.predict(rows, which="event", event="a + b == 40"), rare, rtol=1e-7)


def test_default_grids_lose_nothing(fit, data):
    rows = data.head(2).assign(x=[0, 5])
    assert_allclose(fit.predict(rows, which="joint").sum(axis=1), 1, atol=3e-9)
    assert_allclose(fit.predict(rows, which="total").sum(axis=1), 1, atol=3e-9)
    assert_allclose(fit.predict(rows, which="prob").sum(axis=1), 2, atol=3e-9)
    assert_allclose(fit.predict(rows, which="prob", given={"a": 9}).sum(axis=1), 1, atol=3e-9)


@pytest.mark.parametrize("name", cases(["copula", "laplace", "rank"], "rank"))
@pytest.mark.parametrize(
    "options",
    [{"which": "event", "event": "a > b"}, {"which": "correlation"}, {"which": "prob-zero"}],
    ids=lambda options: options["which"],
)
def test_errors_and_effects_match_differences_in_the_parameters(data, name, options):
    model = SarmanovCount.from_formula("a + b ~ x + d", data, **MODELS[name])
    fit, rows = model.fit(), data.head(40)

    def errors(function):
        jacobian = np.atleast_2d(
            approx_fprime(fit.params.to_numpy(), function, 1e-4, centered=True)
        )
        return np.sqrt(np.diag(jacobian @ fit.cov_params().to_numpy() @ jacobian.T))

    def predicted(params, **values):
        return pd.DataFrame(model.predict(params, rows.assign(**values), **options)).iloc[:, 0]

    def by_hand(params):
        at = {"x": data.x.mean(), "d": data.d.mean()}
        ends = [{"x": at["x"] + 1e-3}, {"x": at["x"] - 1e-3}, {"d": 1}, {"d": 0}]
        points = pd.DataFrame([at | end for end in ends])
        high, low, on, off = np.asarray(model.predict(params, points, **options)).reshape(4, -1)[
            :, 0
        ]
        return np.array([(high - low) / 2e-3, on - off])

    found = np.asarray(fit.get_prediction(rows, **options).se).reshape(40, -1)[:, 0]
    assert_allclose(found, errors(predicted), rtol=1e-3)
    average = np.ravel(fit.get_prediction(rows, average=True, **options).se)[0]
    assert_allclose(average, errors(lambda params: predicted(params).mean()), rtol=1e-3)
    effects = fit.get_margeff("mean", dummy=True, **options)
    assert_allclose(effects.margeff.iloc[:2], by_hand(fit.params), rtol=1e-3)
    assert_allclose(effects.margeff_se.iloc[:2], errors(by_hand), rtol=1e-3)


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_events_of_three_counts(data, kernel):
    fit = SarmanovCount.from_formula("a + b + c ~ x", data, family="poisson", kernel=kernel).fit()
    row, y = data.head(1), np.arange(14)
    table = fit.predict(row, which="joint", y_values=y).to_numpy().reshape(14, 14, 14)
    a, b, c = np.meshgrid(y, y, y, indexing="ij")
    for event, holds in [("a + b + c > 0", a + b + c > 0), ("a > b > c", (a > b) & (b > c))]:
        found = fit.predict(row, which="event", event=event)
        assert_allclose(found, table[holds].sum(), rtol=1e-5)


@pytest.mark.parametrize("mean", [3, 700, 1e6])
def test_the_difference_of_poisson_counts_is_skellam(data, mean):
    model = SarmanovCount.from_formula("a + b ~ 1", data, family="poisson", kernel="independent")
    other = mean + np.sqrt(mean)
    params, law = np.log([mean, other]), stats.skellam(mean, other)
    for event, expected in [("a > b", law.sf(0)), ("a - b == 2", law.pmf(2))]:
        found = model.predict(params, data.head(1), which="event", event=event)
        assert_allclose(found, expected, rtol=1e-7)


def test_long_sums_take_few_terms_and_find_a_jump():
    law, asked = stats.nbinom(0.5, 1e-5), []

    def terms(rows, values):
        asked.append(np.array([law.pmf(values), law.pmf(values) * (values > 12_345)]))
        return asked[-1]

    weights = range_weights(terms, np.zeros(1), law.isf([1e-14]), np.array([8 * law.std()]))
    assert_allclose(np.hstack(asked) @ weights, [1, law.sf(12_345)], rtol=1e-10)
    assert len(weights) < 2000


@pytest.mark.parametrize("hurdle", [False, True])
def test_the_parts_match_statsmodels(data, hurdle):
    exog = sm.add_constant(data[["x"]])
    ours = SarmanovCount(
        data.a, exog, family="poisson", exog_infl=np.ones(300), zero_truncated=hurdle
    )
    ours = ours.fit()
    if hurdle:
        # Its zero part has another link, which matters only with regressors.
        theirs = HurdleCountModel(data.a, exog)
        params = np.r_[np.log(-np.log((data.a == 0).mean())), 0, ours.params.iloc[:2]]
    else:
        theirs, params = sm.ZeroInflatedPoisson(data.a, exog), np.roll(ours.params, 1)
    for which in ("mean-main", "prob-main", "prob-zero", "mean-nonzero"):
        assert_allclose(ours.predict(which=which), theirs.predict(params, which=which), rtol=1e-6)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("__import__('pathlib').Path('ran').touch() > a", "none of the counts"),
        ("a.real > 0", "none of the counts"),
        ("x > 0", "'x' is none of the counts"),
        ("a", "compares nothing"),
        ("a * b > 1", "can only be added"),
        ("a / 0 > 1", "can only be added"),
        ("a > 9**9**9**9", "can only be added"),
        ("a(b) > 1", "can only be added"),
        ("1 > 0", "depends on no count"),
        ("a > ", "Cannot read"),
        ("a > 1e999", "Cannot read"),
        ("a > 1 # or not", "no meaning"),
        ("", "Cannot read"),
        ("-" * 1990 + "a > 0", "Cannot read"),
        ("a > 0 or " * 300, "at most 2,000 letters"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unreadable_event_is_refused(data, event, message):
    model = SarmanovCount.from_formula("a + b ~ 1", data, family="poisson", kernel="independent")
    with pytest.raises(ValueError, match=message):
        model.predict([0, 0], which="event", event=event)


def test_counts_keep_their_own_names_in_an_event(data):
    counts = data[["a", "b"]].set_axis(["home goals", "R&D"], axis=1)
    fit = SarmanovCount(counts, family="poisson").fit()
    plain = SarmanovCount(data[["a", "b"]], family="poisson").fit()
    expected = plain.predict(which="event", event="a >= b and b != 0")
    for event in ("home goals ≥ R&D & R&D <> 0", "!(`home goals` < `R&D` || `R&D` = 0)"):
        assert_allclose(fit.predict(which="event", event=event), expected)
    with pytest.raises(ValueError, match="no chance"):
        fit.predict(given="R&D < 0")
    with pytest.raises(ValueError, match="go together"):
        fit.predict(event="R&D > 0")


@pytest.mark.parametrize(
    "options", [{"which": "event", "event": "a > b"}, {"which": "correlation"}, {"given": "b > 0"}]
)
def test_many_rows_get_what_each_would_alone(data, options):
    fit = SarmanovCount.from_formula("a + b ~ x + d", data, kernel="gaussian_copula").fit()
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=20_000), "d": rng.random(20_000)})
    many, few = (fit.get_prediction(some, **options) for some in (rows, rows.head(4)))
    assert_allclose(many.predicted.head(4), few.predicted, rtol=1e-9)
    assert_allclose(many.se.head(4), few.se, rtol=1e-5)


def test_a_narrow_count_far_above_its_extra_zeros_is_not_missed(data):
    options = {"family": "poisson", "kernel": "independent", "inflation_formula": "1"}
    model = SarmanovCount.from_formula("a + b ~ 1", data, **options)
    params, row = [np.log(1e6), 0, np.log(1e6), 0], data.head(1)
    tie = 0.25 + 0.25 * stats.skellam(1e6, 1e6).pmf(0)
    assert_allclose(model.predict(params, row, which="event", event="a == b"), tie, rtol=1e-9)
    assert_allclose(model.predict(params, row, given="a > 0"), [[1e6, 5e5]], rtol=1e-9)
    assert_allclose(model.predict(params, row, given="999999 < a < 1000001")["a"], 1e6, rtol=1e-12)


def test_equal_rows_share_their_work(data):
    fit = SarmanovCount.from_formula("a + b ~ d", data, **MODELS["laplace"]).fit()
    each, two = (fit.get_prediction(rows, given="a > b") for rows in (data, {"d": [0, 1]}))
    assert_allclose(each.summary_frame(), two.summary_frame().iloc[data.d], rtol=1e-6)


def test_a_level_that_is_always_zero_cannot_be_given_more(data):
    panel = data.assign(firm=np.arange(300) // 5)
    panel.loc[panel.firm < 3, "a"] = 0
    fit = SarmanovCount.from_formula("a + b ~ x | firm", panel).fit()
    never = panel.groupby("firm").a.transform("max") == 0
    for given in ("a > 0", {"a": 1}):
        assert_array_equal(fit.predict(given=given).isna().to_numpy().reshape(300, -1)[:, 0], never)
    effects = fit.get_margeff("all", which="event", event="b > 0", given="a > 0").margeff
    assert_array_equal(effects["x"].isna(), never)


def test_a_tail_far_longer_than_the_standard_deviation_is_summed(data):
    model = SarmanovCount.from_formula("a + b ~ 1", data, family="negbin1", kernel="independent")
    means = model.predict([0, 1e5, 0, 1], data.head(1), given="a >= 0")
    assert_allclose(means, 1, rtol=1e-7)
