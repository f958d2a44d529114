"""The Gibbs steps for the categories' probabilities and for the groups' own slopes."""

import numpy as np
import pandas as pd
import pytest
from hmm_reference import assert_same_quantiles
from scipy import stats
from scipy.special import logsumexp
from variables_reference import LEVELS, World

from sgdyn import GroupPrior
from sgdyn._base.parallel import Progress
from sgdyn.hmm.bayes.marginal_likelihood import bridge
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.components.categorical import Categorical
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.mixed import Mixed
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.shift import Shift
from sgdyn.hmm.components.student import Student
from sgdyn.hmm.components.switching_slopes import Switching
from sgdyn.hmm.components.transitions import Markov
from sgdyn.hmm.data.regressors import RegressorUnits
from sgdyn.hmm.data.tiles import TiledPanel

SCALE, SPREAD = np.array([[6, 2], [2, 4.0]]), np.array([[0.5, 0.2], [0.2, 0.4]])
SHIFT_SD, TAIL, LEVEL_COUNT = np.array([0.6, 0.9]), (4.0, 0.8), 1.5
CENTRES, COUNTS = np.array([[-1.5, 0], [1, 1.5]]), np.array([[3, 1], [1.5, 2]])
# Which parts each model has
PARTS = {
    "categorical": {"levels"},
    "mixed": {"numeric", "levels"},
    "slopes": {"numeric", "slopes"},
    "all": {"numeric", "levels", "slopes", "t", "control"},
}


def draw_prior(parts, centres, counts, rng, n):
    """Draw values from the prior, in a way that shares no code with it."""
    own = []
    if "numeric" in parts:
        covariances = stats.invwishart(9, SCALE).rvs((n, 2), random_state=rng)
        own.append(centres + rng.multivariate_normal([0, 0], SPREAD, (n, 2)))
        own.append(covariances[..., [0, 1, 1], [0, 0, 1]])
    if "t" in parts:
        own.append(np.repeat(1 + rng.gamma(TAIL[0], 1 / TAIL[1], (n, 1, 1)), 2, axis=1))
    if "slopes" in parts:
        own.append((SHIFT_SD * rng.normal(size=(n, 2, 2, 2))).reshape(n, 2, 4))
    if "levels" in parts:
        own += [rng.dirichlet([LEVEL_COUNT] * len(each), (n, 2)) for each in LEVELS.values()]
    control = SHIFT_SD * rng.normal(size=(n, 2)) if "control" in parts else np.empty((n, 0))
    eta, *rows = (rng.dirichlet(row, n) for row in [(2, 2), *counts])
    initial = eta[:, :1] * rows[0] + eta[:, 1:] * rows[1]
    return np.hstack([np.concatenate(own, axis=-1).reshape(n, -1), control, initial, *rows, eta])


def tiny_posterior(parts, rng, centres, counts, n_firms):
    """Return a posterior on three periods with a gap and missing cells, and what redraws them."""
    firm, time = np.indices((n_firms, 3)).reshape(2, -1)
    w, v, z = rng.normal(0.8, 1, (3, len(firm)))
    frame = pd.DataFrame({"id": firm, "time": time, "w": w, "v": v + w / 2, "z": z})
    blank = np.zeros((len(frame), 7))
    blank[4] = blank[2, 0] = blank[-3, :2] = blank[1, 2:5] = np.nan
    columns = [0, 1] * ("numeric" in parts) + [2, 3, 4, 5, 6] * ("levels" in parts)
    steps = np.flatnonzero(~np.isnan(blank[:, columns]).all(axis=1))
    controls = frame[["z"] * ("control" in parts) + ["w", "v"] * ("slopes" in parts)].to_numpy()
    chains = np.full(n_firms, 3), np.zeros(n_firms, dtype=int)
    tiled = TiledPanel(blank[steps][:, columns], steps, *chains, controls)

    shift = Shift(np.empty((0, 2), int), [], ["z"], np.ones(1)) if "control" in parts else None
    emission = (Student if "t" in parts else Normal)(2, 2, "full", shift)
    if "slopes" in parts:
        emission = Switching(
            emission, RegressorUnits(pd.Index(["w", "v"]), np.zeros(2), np.ones(2))
        )
    if "levels" in parts:
        emission = Mixed(emission, [3, 2]) if "numeric" in parts else Categorical(2, [3, 2])
    prior = GroupPrior(
        centres, SPREAD, 9, SCALE, counts, 2, False, 1, SHIFT_SD, *TAIL, level_counts=LEVEL_COUNT
    )
    likelihood = PanelLikelihood(tiled, emission, Markov(2, range(3)))
    posterior = Posterior(likelihood, prior, np.zeros(len(columns)), np.ones(len(columns)))
    tile, lane = np.divmod(tiled.cell_of_step[steps], 16)

    def redraw(values):
        rule, means = posterior.likelihood.rule, emission.means(values)
        world = {"initial": rule.initial(values), "matrix": rule.matrices(values)[0]}
        world |= {"df": emission.df(values), "control": (0, 0), "slopes": np.zeros((2, 2, 2))}
        if "numeric" in parts:
            world |= {"means": means[:, :2], "scales": emission.covariances(values)}
        if "slopes" in parts:
            world["slopes"] = emission.slopes(values)
        if "control" in parts:
            world["control"] = emission.effects(values)[0]
        if "levels" in parts:
            world |= {"kind": means[:, -5:-2], "exports": means[:, -2:]}
        numeric, codes, _ = World(**world).draw(np.c_[w, v + w / 2, z], (n_firms, 3), rng)
        rows = (np.c_[numeric, np.eye(3)[codes[0]], np.eye(2)[codes[1]]] + blank)[steps]
        if "numeric" in parts:
            tiled.first_columns(2).tiles[tile, :, lane] = rows[:, :2]
        if "levels" in parts:
            tiled.level_tiles(5)[tile, :, lane] = np.nan_to_num(rows[:, 2:])

    return posterior, redraw


@pytest.mark.parametrize(
    ("name", "steps"),
    [("all", 2400), *(pytest.param(name, 18_000, marks=pytest.mark.slow) for name in PARTS)],
)
def test_geweke(name, steps):
    """Alternating sweeps with fresh data must leave the prior as it is."""
    rng = np.random.default_rng(1)
    posterior, redraw = tiny_posterior(PARTS[name], rng, CENTRES, COUNTS, 4)
    direct = draw_prior(PARTS[name], CENTRES, COUNTS, rng, 40_000)
    pivot, draws = np.zeros(12), np.empty((steps, posterior.size))
    sampler = posterior.sampler(pivot, rng)
    values = direct[0]
    for step in range(steps):
        redraw(values)
        if name in ("categorical", "mixed"):  # Only these samplers keep sums of the old rows.
            sampler = posterior.sampler(pivot, rng)
        assert sampler.set(values)
        posterior.sweep(sampler, draws[step : step + 1], 3, lambda _: None)
        values = draws[step]
    assert_same_quantiles(draws, direct)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categorical", "all"])
def test_the_marginal_likelihood_is_the_prior_mean_of_the_likelihood(name):
    rng, centres, counts = np.random.default_rng(2), np.zeros((2, 2)), 1 + 2 * np.eye(2)
    posterior, redraw = tiny_posterior(PARTS[name], rng, centres, counts, 2)
    direct = draw_prior(PARTS[name], centres, counts, rng, 200_000)
    redraw(direct[0])
    engine = posterior.likelihood.engine()
    logs = [engine.set(values) * engine.evaluate() for values in direct[1:]]
    sampler = posterior.sampler(np.zeros(6), rng)
    sampler.set(direct[0])
    posterior.sweep(sampler, draws := np.empty((8000, posterior.size)), 2, lambda _: None)
    estimate = bridge(posterior, draws[None], rng, 1, Progress())
    assert estimate.value == pytest.approx(logsumexp(logs) - np.log(len(logs)), abs=0.15)
