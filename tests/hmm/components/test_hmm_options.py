"""Transition covariates, shifts and heavy tails: each alone, and together."""

import io
import pickle
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from options_reference import (
    OPTIONS,
    World,
    build,
    check_derivatives,
    coverage_by_kind,
    heights,
    three_groups,
)

import sgdyn
from sgdyn.hmm.components.support import EMISSIONS, SUPPORT
from sgdyn.hmm.components.transitions import RULES


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (18, 4)) for name in OPTIONS),
        ("logit", (2, 37)),
        pytest.param("all", (2, 37), marks=pytest.mark.slow),
    ],
)
def test_likelihood_and_derivatives(name, shape):
    world = three_groups(OPTIONS[name])
    frame = world.simulate(np.random.default_rng(0), *shape, holes=0.15)
    model = build(frame, 3, **OPTIONS[name])
    params = world.params(model, frame)
    assert model.loglike(params) == pytest.approx(world.loglike(frame), rel=1e-11)
    check_derivatives(model, params)


@pytest.mark.parametrize("name", OPTIONS)
def test_both_fits_recover_the_truth(name):
    world = three_groups(OPTIONS[name])
    frame = world.simulate(np.random.default_rng(1), 250, 8, holes=0.05)
    model = build(frame, 3, **OPTIONS[name])
    truth, fit = world.params(model, frame), model.fit(starts=8)
    assert fit.converged
    assert fit.llf == pytest.approx(fit.modes.llf[0], abs=1e-6)
    assert abs((fit.params - truth) / fit.bse).max() < 3.7
    assert (fit.membership == frame.truth).mean() > 0.85
    posterior = model.fit_gibbs(500, 100, 1, start_params=fit.params)
    assert abs((posterior.params - fit.params) / fit.bse).max() < 1
    assert_allclose(posterior.bse, fit.bse, rtol=0.35)
    assert np.diff(heights(model, truth * 0.7, 40)).min() > -1e-9


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("method", ["fit", "fit_gibbs"])
def test_intervals_cover(name, method):
    def replicate(rng):
        world = World.of(OPTIONS[name])
        frame = world.simulate(rng, 100, 8, holes=0.05)
        model = build(frame, **OPTIONS[name])
        truth = world.params(model, frame)
        if method == "fit":
            return model.fit(truth), truth
        return model.fit_gibbs(1000, 100, 1, start_params=truth, rng=rng), truth

    coverage = coverage_by_kind(map(replicate, np.random.default_rng(2).spawn(500)))
    assert coverage.between(0.91, 0.99).all()


@pytest.fixture(scope="module")
def everything():
    frame = World().simulate(np.random.default_rng(3), 60, 6, holes=0.05)
    return frame, build(frame, **OPTIONS["all"])


@pytest.mark.parametrize("kind", ["ml", "gibbs", "bootstrap"])
def test_every_question_works_and_survives_saving(everything, kind):
    frame, model = everything
    result = model.fit(World().params(model, frame))
    if kind == "gibbs":
        result = model.fit_gibbs(40, 20, 2, start_params=result.params)
        assert {"slopes", "time_effects", "control_effects", "tail_df"} < set(result.draws)
        assert "slope[0, 1, x]" in result.diagnostics().index
    if kind == "bootstrap":
        result = result.bootstrap(20)
    result = result.rename_groups(["low", "high"])
    assert max(map(len, str(result.summary()).splitlines())) <= 78
    assert_allclose(result.predict(frame, history=False), result.smoothed_probabilities)
    later = result.predict(frame[frame.time > 2]).dropna()
    assert_allclose(later, result.smoothed_probabilities.loc[later.index])
    assert result.switches().probability.between(0, 1).all()
    assert abs(result.residual_checks()["std"] - 1).max() < 0.15
    plt.close(result.plot_barriers())
    for remove_data in (False, True):
        result.save(stream := io.BytesIO(), remove_data=remove_data)
        loaded = pickle.loads(stream.getvalue())
        assert str(loaded.summary()) == str(result.summary())
        pd.testing.assert_frame_equal(loaded.odds_ratios(), result.odds_ratios())
        assert_allclose(loaded.predict(frame, history=False), result.smoothed_probabilities)


def test_simulations_and_forecasts_follow_the_model():
    world, rng = World(), np.random.default_rng(4)
    frame = world.simulate(rng, 4000, 4)
    model = build(frame, **OPTIONS["all"])
    truth = world.params(model, frame)
    result = model.fit(truth, method="em", maxiter=0, tol=0)
    simulated = result.simulate(rng=rng)
    refit = build(frame.assign(**simulated.reset_index()), **OPTIONS["all"]).fit(truth)
    assert abs((refit.params - truth) / refit.bse).max() < 3.7
    assert result.simulate(3, 9).shape == (27, 3)

    # One more period, in which the regressors and the shock stay as they were
    x, z = (frame[name].to_numpy().reshape(-1, 4)[:, [0, 1, 2, 3, 3]] for name in "xz")
    world.shocks[4] = world.shocks[3]
    panel, _ = world.draw(rng, x, z)
    known = frame.assign(y1=panel[:, :4, 0].ravel(), y2=panel[:, :4, 1].ravel())
    past = build(known, **OPTIONS["all"]).fit(truth, method="em", maxiter=0, tol=0)
    last = past.filtered_probabilities[known.time == 3].to_numpy()
    ahead = np.einsum("nj,njk->nk", last, world.matrices(x[:, 3]))
    assert_allclose(past.forecast(), ahead, atol=1e-12)
    means = ahead @ world.means + world.shocks[4] + z[:, 4, None] * world.control
    assert_allclose(past.forecast(which="mean"), means, atol=1e-12)
    limits = past.forecast(which="interval", alpha=0.1, carry=False).to_numpy().reshape(-1, 2, 2)
    assert_allclose((panel[:, 4, :, None] < limits).mean(axis=0), [[0.05, 0.95]] * 2, atol=0.012)


@pytest.mark.slow
def test_select_groups_keeps_the_options(everything):
    choice = sgdyn.select_groups(everything[1], [1, 2], folds=2)
    assert choice.best["bic"] == choice.best["heldout"] == 2
    assert choice.results[2].llnull == pytest.approx(choice.results[1].llf)
    assert "slope[0, 1, x]" in choice.results[2].params


def test_units_and_the_order_of_rows_change_nothing(everything):
    frame, model = everything
    other = frame.assign(x=frame.x * 1e4 + 1e6, z=frame.z / 1e3 - 5).sample(frac=1, random_state=0)
    one, two = (own.fit(starts=4, n_jobs=1) for own in (model, build(other, **OPTIONS["all"])))
    assert two.llf == pytest.approx(one.llf, abs=1e-6)
    assert_allclose(*(np.log(fit.odds_ratios().odds_ratio) for fit in (two, one)), rtol=1e-4)
    assert_allclose(two.control_effects / 1e3, one.control_effects, rtol=1e-4)


def test_arrays_give_the_formulas_fit(everything):
    frame, model = everything
    panel = frame[["y1", "y2", "x", "z"]].to_numpy().reshape(60, 6, 4)
    with_constant = np.dstack([np.ones((60, 6)), panel[..., 3]])
    arrays = sgdyn.StrategicGroupHMM(
        panel[..., :2],
        2,
        family="t",
        time_effects=True,
        exog=with_constant,
        exog_transition=panel[..., 2],
    )
    params = World().params(model, frame)
    assert arrays.loglike(params.to_numpy()) == pytest.approx(model.loglike(params))
    with pytest.raises(ValueError, match="lack column 'z1'"):
        arrays.predict(params.to_numpy(), panel[..., :2])


# Each entry of the support table, and each family and dynamics, as arguments
SETTINGS = {
    "covariance": {"covariance": "tied"},
    "diagonal": {"covariance": "diagonal"},
    "kernel": {"kernel": "laplace"},
    "time_effects": {"time_effects": True},
    "controls_formula": {"controls_formula": "z"},
    "transition_formula": {"transition_formula": "x"},
    "fit_gibbs": {},
    "t": {"family": "t"},
    "counts": {"family": "poisson", "kernel": "laplace"},
} | {name: {"dynamics": name} for name in RULES if name != "markov"}
PAIRS = [
    (one, other)
    for one, other in combinations(SETTINGS, 2)
    if not (SETTINGS[one].keys() & SETTINGS[other].keys()) - {"kernel"}
]


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_each_pair_works_or_is_refused_by_name(pair):
    options, rng = SETTINGS[pair[0]] | SETTINGS[pair[1]], np.random.default_rng(5)
    frame = World.of(options).simulate(rng, 60, 4, holes=0.05)
    emission = next((name for name in pair if name in EMISSIONS), "normal")
    if emission == "counts":
        frame[["y1", "y2"]] = 0 * frame[["y1", "y2"]] + rng.poisson(1 + 6 * frame[["truth"] * 2])

    def fit():
        model = build(frame, **options)
        if "fit_gibbs" in pair and emission == "counts":
            model.fit_gibbs()
        result = model.fit(starts=1 if emission == "counts" else 8, n_jobs=1)
        assert result.converged
        if emission != "counts":
            posterior = model.fit_gibbs(30, 10, 1, start_params=result.params)
            assert abs(posterior.means - result.means).max(axis=None) < 1
        assert np.isfinite(result.bse.filter(regex="^(?!omega)")).all()

    refused = [
        name
        for name in (name.replace("diagonal", "covariance") for name in pair)
        if name in SUPPORT
        and (
            emission not in SUPPORT[name].emissions
            or options.get("dynamics", "markov") not in SUPPORT[name].dynamics
        )
    ]
    if refused:
        with pytest.raises(ValueError, match=f"^({'|'.join(refused)}).* does not"):
            fit()
    else:
        fit()


def test_the_manual_shows_the_support_table():
    page = (Path(__file__).parents[3] / "docs" / "groups_extensions.md").read_text("utf-8")
    assert f"| | {' | '.join(EMISSIONS)} | `dynamics` |" in page
    for name, (emissions, dynamics) in SUPPORT.items():
        cells = ["yes" if emission in emissions else "no" for emission in EMISSIONS]
        rules = "any" if dynamics == tuple(RULES) else ", ".join(f"`{rule}`" for rule in dynamics)
        assert f"| `{name}` | {' | '.join(cells)} | {rules} |" in page
