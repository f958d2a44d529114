"""Absorbed effects against dummies, fixest, a linear programme and enumeration."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import linprog

import sgdyn
from sgdyn.counts.families.equation import FAMILIES

POISSON = {"family": "poisson", "kernel": "independent"}
model = sgdyn.SarmanovCount.from_formula


def scattered(seed, n_rows=240, mean=3.0):
    """An unbalanced panel in no order, with three crossed factors."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.integers(size, size=n_rows) for name, size in SIZES.items()})
    effects = sum(0.5 * rng.normal(size=size)[data[name]] for name, size in SIZES.items())
    data["x"], data["z"] = rng.normal(size=(2, n_rows)) + 0.5 * effects
    data["size"], data["w"] = rng.uniform(0.5, 2, (2, n_rows))
    shock = rng.gamma(3, 1 / 3, n_rows) * mean * data["size"] * np.exp(effects)
    return data.assign(a=rng.poisson(shock * np.exp(0.3 * data.x)), b=rng.poisson(shock))


SIZES = {"firm": 30, "year": 5, "market": 8}


@pytest.mark.parametrize("factors", ["firm", "year + firm", "firm + year + market", "year:market"])
def test_poisson_fit_is_that_with_dummies(factors):
    data = scattered(0, mean=12)  # so that no level is without events
    result = model(f"a ~ x + z | {factors}", data, exposure="size", **POISSON).fit(
        cov_type="nonrobust"
    )
    dummies = " + ".join(
        ":".join(f"C({part})" for part in term.split(":")) for term in factors.split(" + ")
    )
    peer = smf.poisson(f"a ~ x + z + {dummies}", data, exposure=data["size"]).fit(disp=0)
    assert_allclose(result.params[["x", "z"]], peer.params[["x", "z"]], rtol=1e-8)
    assert_allclose(result.bse[["x", "z"]], peer.bse[["x", "z"]], rtol=1e-5)
    assert_allclose([result.llf, result.aic, result.llnull], [peer.llf, peer.aic, peer.llnull])
    assert_allclose(result.predict(data), peer.predict(), rtol=1e-7)
    assert_allclose(result.get_margeff().margeff, peer.params[["x", "z"]] * data.a.mean())


def test_errors_of_predictions_are_those_with_dummies():
    data = scattered(1)
    data["a"] = np.random.default_rng(1).binomial(12, 0.3, len(data))  # no Pearson scaling
    absorbed, dummies = (
        model(formula, data, **POISSON).fit(cov_type="nonrobust")
        for formula in ("a ~ x + z | firm", "a ~ x + z + C(firm)")
    )
    for options in ({}, {"average": True}, {"which": "event", "event": "a > 2"}):
        ours, theirs = (fit.get_prediction(data[:50], **options) for fit in (absorbed, dummies))
        assert_allclose(ours.se, theirs.se, rtol=1e-4)
    ours, theirs = (fit.get_margeff().margeff for fit in (absorbed, dummies))
    assert_allclose(ours, theirs[:2], rtol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_averaged_probabilities_are_free_of_the_effects_noise(alpha):
    rng = np.random.default_rng(7)
    data = pd.DataFrame({"firm": np.arange(9000) // 3, "x": rng.normal(size=9000)})
    means = np.exp(rng.normal(-0.5, 0.7, 3000).repeat(3) + 0.3 * data.x)
    data["y"] = rng.poisson(means * (rng.gamma(1 / alpha, alpha, 9000) if alpha else 1))
    zeros = (1 + alpha * means) ** (-1 / alpha) if alpha else np.exp(-means)
    result = model("y ~ x | firm", data).fit()
    chance = result.get_prediction(which="event", event="y > 0", average=True)
    assert abs(chance.predicted - (1 - zeros.mean())).item() < 2 * chance.se.item()
    effect = result.get_margeff(which="event", event="y > 0")
    truth = np.mean(0.3 * zeros * means / (1 + alpha * means))
    assert abs(effect.margeff - truth).item() < 2 * effect.margeff_se.item()


# From fixest 0.14.2's fepois, with cluster = ~id and fixef.rm = "infinite_coef"
FIXEST = {
    ("docvis", "id"): (0.039345116717, -0.025342325332, 0.05481612303, 0.0155024046, 16906),
    ("hospvis", "id + year"): (-0.06557257995, -0.03723654164, 0.1875465288, 0.0621159202, 4009),
    ("hospvis", "id + year + age"): (-0.1483322848, -0.035439568, 0.1929408916, 0.05531682, 4009),
}


@pytest.mark.parametrize(("count", "factors"), FIXEST)
def test_slopes_errors_and_rows_are_fixests(real_data, count, factors):
    data = real_data("german_health_1984_88")
    result = model(f"{count} ~ outwork + hhninc | {factors}", data).fit(
        cov_type="cluster", cov_kwds={"groups": "id"}
    )
    *numbers, n_kept = FIXEST[count, factors]
    assert_allclose(result.params[1:3], numbers[:2], rtol=1e-6)
    assert_allclose(result.bse[1:3], numbers[2:], rtol=1e-4)
    assert (result.predict() > 1e-8).sum() == n_kept
    assert f"{len(data) - n_kept:,} rows" in str(result.summary())


def test_weights_and_two_way_clusters_are_fixests(real_data):
    data = real_data("german_health_1984_88")
    result = model("docvis ~ outwork + hhninc | id + year", data, weights="age").fit(
        cov_type="cluster", cov_kwds={"groups": ["id", "year"]}
    )
    assert_allclose(result.params[1:3], [0.027885947999, -0.027397022333], rtol=1e-6)
    assert_allclose(result.bse[1:3], [0.038930588485, 0.014698845012], rtol=1e-4)


def separated_rows(design, counts):
    """The zeros that some direction lowers while it moves no positive count."""
    zeros, size = counts == 0, design.shape[1]
    found = linprog(
        np.r_[np.zeros(size), -np.ones(zeros.sum())],
        np.hstack([design[zeros], np.eye(zeros.sum())]),
        np.zeros(zeros.sum()),
        np.hstack([design[~zeros], np.zeros(((~zeros).sum(), zeros.sum()))]),
        np.zeros((~zeros).sum()),
        [(None, None)] * size + [(0, 1)] * zeros.sum(),
    )
    rows = np.zeros(len(counts), bool)
    rows[zeros] = found.x[size:] > 0.5
    return rows


def test_exactly_the_separated_rows_are_left_out():
    beyond_empty_levels = 0
    for seed in range(12):
        data = scattered(seed, n_rows=100, mean=0.25)
        design = pd.get_dummies(data[["x", *SIZES]], columns=list(SIZES)).to_numpy(float)
        try:
            result = model("a ~ x | firm + year + market", data, **POISSON).fit()
        except ValueError:
            kept = ~separated_rows(design, data.a.to_numpy())
            assert np.linalg.matrix_rank(design[kept]) == kept.sum()
            continue
        left_out = separated_rows(design, data.a.to_numpy())
        assert_allclose(result.predict()[left_out], 0, atol=1e-8)
        counted = result.model.spec.layout.absorbed.counts[0]
        assert counted.n_empty_rows + counted.n_separated == left_out.sum()
        # The Poisson's first-order conditions
        assert_allclose(result.resid @ design, 0, atol=1e-6)
        beyond_empty_levels += counted.n_separated > 0
    assert beyond_empty_levels


def test_a_category_without_events_is_left_out_and_counted():
    data = scattered(2)
    data["kind"] = np.where((data.a == 0) & (data.z < 0), "none", np.where(data.z > 1, "b", "a"))
    result = model("a + b ~ x + kind | firm + year", data).fit()
    rest = model("a ~ x + kind | firm + year", data[data.kind != "none"]).fit()
    assert result.held == ["a_kind[T.none]"]
    assert_allclose(result.params[["a_x", "a_kind[T.b]"]], rest.params[["x", "kind[T.b]"]])
    assert f"{(data.kind == 'none').sum()} separated rows" in " ".join(
        str(result.summary()).split()
    )
    assert result.predict(data[:5].assign(kind="none")).a.max() < 1e-8


def test_order_labels_and_the_scale_of_weights_change_nothing():
    data = scattered(3)
    other = data.sample(frac=1, random_state=0).assign(firm=lambda d: "f" + d.firm.astype(str))
    other = other.assign(w=other.w * 1e6, year=other.year.astype("category"))
    one, two = (model("a + b ~ x | firm + year", each, weights="w").fit() for each in (data, other))
    assert_allclose(one.params, two.params, rtol=1e-6)
    assert_allclose(one.bse, two.bse, rtol=1e-5)
    assert_allclose(one.test_dispersion().statistic, two.test_dispersion().statistic, rtol=1e-6)


@pytest.mark.parametrize("cov_type", ["robust", "HC1", "nonrobust"])
def test_frequency_weights_are_repeated_rows(cov_type):
    data = scattered(4).assign(n=lambda d: 1 + d.market % 3)
    weighted = model("a + b ~ x | firm + year", data, freq_weights="n").fit(cov_type=cov_type)
    repeated = model("a + b ~ x | firm + year", data.loc[data.index.repeat(data.n)]).fit(
        cov_type=cov_type
    )
    assert_allclose(weighted.params, repeated.params, rtol=1e-6)
    assert_allclose(weighted.bse, repeated.bse, rtol=1e-5)


def test_default_errors_are_near_the_jackknifes_where_a_firm_dominates(monkeypatch):
    data = scattered(5).query("firm < 15")
    data.loc[data.firm == 0, "a"] *= 8
    slopes = [
        model("a ~ x + z | firm", data[data.firm != firm], **POISSON).fit().params[1:]
        for firm in (-1, *data.firm.unique())
    ]
    jackknife = np.linalg.norm(np.array(slopes[1:]) - slopes[0].to_numpy(), axis=0)
    fitted = model("a ~ x + z | firm", data, **POISSON)
    plain = fitted.fit(cov_type="cluster", cov_kwds={"groups": "firm"}).bse[1:]
    with_floor = fitted.fit().bse[1:]
    monkeypatch.setattr("sgdyn.counts.fit.lone_clusters.find_lone", lambda *_: [])
    assert_allclose(unfloored := fitted.fit().bse[1:], jackknife, rtol=0.1)
    assert (with_floor >= unfloored).all()
    assert (plain / jackknife).min() < 0.85


def test_a_poisson_population_has_no_excess_variance():
    """Every outcome of a firm with three periods, weighted by its probability."""
    means = np.array([0.2, 0.5, 1.1])
    outcomes = np.array(list(product(range(11), repeat=3)))
    weights = stats.poisson.pmf(outcomes, means).prod(axis=1)
    data = pd.DataFrame({"y": outcomes.ravel(), "w": weights.repeat(3)})
    data = data.assign(firm=data.index // 3, x=np.tile(np.log(means), len(outcomes)))
    result = model("y ~ 1 | firm", data, offset="x", weights="w", family="double_poisson").fit()
    assert_allclose(result.params["theta"], 1, atol=1e-4)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "poisson"])
def test_every_family_recovers_its_dispersion_and_dependence(family):
    rng = np.random.default_rng(6)
    data = pd.DataFrame({"firm": np.arange(9000) // 3, "x": rng.normal(size=9000)})
    data["effect"] = rng.normal(0, 0.5, 3000).repeat(3)
    truth = [1.0, 0.3, 1.0, 0.6, 0.5, -0.2, 1.0, 0.6, 0.4]
    data[["a", "b"]] = sgdyn.SarmanovCount.simulate_formula(
        "a + b ~ x + effect", data, truth, family=family, kernel="gaussian_copula", rng=rng
    )[["a", "b"]]
    result = model("a + b ~ x | firm", data, family=family).fit()
    gaps = (result.params - np.array(truth)[[0, 1, 3, 4, 5, 7, 8]]) / result.bse
    assert (abs(gaps[~gaps.index.str.contains("Intercept")]) < 3).all()
