"""The Gibbs steps for the logit's coefficients, the shift and the degrees of freedom."""

import numpy as np
import pytest
from hmm_reference import assert_same_quantiles
from options_reference import OPTIONS, World, build
from scipy import stats
from scipy.special import logsumexp

from sgdyn import GroupPrior
from sgdyn._base.parallel import Progress
from sgdyn.hmm.bayes.marginal_likelihood import bridge
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.logit import Logit
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.shift import Shift
from sgdyn.hmm.components.student import Student
from sgdyn.hmm.components.transitions import Markov
from sgdyn.hmm.data.tiles import TiledPanel

SCALE, SPREAD = np.array([[6, 2], [2, 4.0]]), np.array([[0.5, 0.2], [0.2, 0.4]])
COUNTS = np.array([[3, 1, 0.7], [1.5, 2, 1], [1, 2, 4]])
SLOPE_SD, SHIFT_SD, TAIL = 0.8, np.array([0.6, 0.9]), (4.0, 0.8)


def draw_prior(likelihood, centres, counts, rng, n):
    """Draw values from the prior, in a way that shares no code with it."""
    emission, rule, k = likelihood.emission, likelihood.rule, likelihood.k_groups
    own = [
        centres + rng.multivariate_normal([0, 0], SPREAD, (n, k)),
        emission.pack(stats.invwishart(9, SCALE).rvs((n, k), random_state=rng)),
    ]
    if isinstance(emission, Student):
        own.append(np.repeat(1 + rng.gamma(TAIL[0], 1 / TAIL[1], (n, 1, 1)), k, axis=1))
    parts = [np.concatenate(own, axis=-1)]
    if emission.shift:
        periods, cells = SHIFT_SD * rng.normal(size=(n, 3, 2)), emission.shift.cells
        periods -= cells * (cells * periods).sum(1, keepdims=True) / (cells**2).sum(0)
        parts += [periods, SHIFT_SD * rng.normal(size=(n, 2))]
    table = np.stack([rng.dirichlet(row, n) for row in [np.full(k, 2), *counts]], axis=1)
    if rule.n_slopes:
        parts.append(SLOPE_SD * rng.normal(size=(n, k, k)) * (1 - np.eye(k)))
    else:
        table = np.concatenate([table[:, :1] @ table[:, 1:], table[:, 1:], table[:, :1]], axis=1)
    return np.hstack([part.reshape(n, -1) for part in [*parts, table]])


def world_of(likelihood, values):
    emission, rule = likelihood.emission, likelihood.rule
    effects = emission.effects(values) if emission.shift else np.zeros((4, 2))
    return World(
        emission.means(values),
        emission.covariances(values),
        rule.initial(values),
        np.log(rule.matrices(values)[0]),
        rule.slopes(values).sum(axis=-1),
        effects[:3],
        effects[3],
        emission.df(values) if isinstance(emission, Student) else np.inf,
    )


def tiny_posterior(options, rng, centres, counts, n_firms):
    """Return a posterior on three periods with gaps and missing cells, and its regressors."""
    k, (x, z) = len(centres), rng.normal(0.3, 1, (2, n_firms, 3))
    blank = np.zeros((n_firms, 3, 2))
    blank[1, 1] = blank[0, 2, 0] = blank[-1, 0, 1] = np.nan
    rows = blank.reshape(-1, 2)
    steps = np.flatnonzero(~np.isnan(rows).all(axis=1))
    shifted, moving = "time_effects" in options, "transition_formula" in options
    chains = np.full(n_firms, 3), np.zeros(n_firms, dtype=int)
    regressors = z.reshape(-1, 1) if shifted else None, x.reshape(-1, 1) if moving else None
    tiled = TiledPanel(rows[steps], steps, *chains, *regressors)
    shift = Shift(tiled.cells_by_period, range(3), ["z"], np.ones(1)) if shifted else None
    emission = (Student if "family" in options else Normal)(k, 2, "full", shift)
    rule = Logit(k, range(3), ["x"], np.ones(1)) if moving else Markov(k, range(3))
    prior = GroupPrior(centres, SPREAD, 9, SCALE, counts, 2, False, SLOPE_SD, SHIFT_SD, *TAIL)
    posterior = Posterior(PanelLikelihood(tiled, emission, rule), prior, np.zeros(2), np.ones(2))
    tile, lane = np.divmod(tiled.cell_of_step[steps], 16)

    def redraw(values):
        panel = world_of(posterior.likelihood, values).draw(rng, x, z)[0] + blank
        tiled.tiles[tile, :, lane] = panel.reshape(-1, 2)[steps]

    return posterior, redraw


@pytest.mark.parametrize(
    ("name", "steps"),
    [("all", 2400), *(pytest.param(name, 45_000, marks=pytest.mark.slow) for name in OPTIONS)],
)
def test_geweke(name, steps):
    """Alternating sweeps with fresh data must leave the prior as it is."""
    rng, centres = np.random.default_rng(1), np.array([[-2, 0], [0, 1.5], [2, 0]])
    posterior, redraw = tiny_posterior(OPTIONS[name], rng, centres, COUNTS, 5)
    n = 40_000
    direct = draw_prior(posterior.likelihood, centres, COUNTS, rng, n)
    pivot, draws = np.zeros(posterior.likelihood.panel.n_steps), np.tile(direct[0], (steps, 1))
    sampler = posterior.sampler(pivot, rng)
    for step in range(steps):
        redraw(draws[step - 1])
        if name == "logit":  # Only this sampler keeps sums of the old rows.
            sampler = posterior.sampler(pivot, rng)
        assert sampler.set(draws[step - 1])
        posterior.sweep(sampler, draws[step : step + 1], 3, lambda _: None)

    assert_same_quantiles(draws, direct)


@pytest.mark.slow
def test_the_marginal_likelihood_is_the_prior_mean_of_the_likelihood():
    rng, centres, counts = np.random.default_rng(2), np.zeros((2, 2)), 1 + 2 * np.eye(2)
    posterior, redraw = tiny_posterior(OPTIONS["all"], rng, centres, counts, 3)
    direct = draw_prior(posterior.likelihood, centres, counts, rng, 60_000)
    redraw(direct[0])
    engine = posterior.likelihood.engine()
    logs = [engine.set(values) * engine.evaluate() for values in direct[1:]]
    sampler = posterior.sampler(np.zeros(posterior.likelihood.panel.n_steps), rng)
    sampler.set(direct[0])
    posterior.sweep(sampler, draws := np.empty((8000, posterior.size)), 2, lambda _: None)
    estimate = bridge(posterior, draws[None], rng, 1, Progress())
    assert estimate.value == pytest.approx(logsumexp(logs) - np.log(len(logs)), abs=0.15)


def test_priors_in_the_datas_units():
    frame = World().simulate(np.random.default_rng(3), 30, 4)
    model = build(frame.assign(x=frame.x * 100, z=frame.z * 10), **OPTIONS["all"])
    prior = GroupPrior(standardize=False, slope_sd=1e-5, shift_sd=[1e-4, 1e-3])
    result = model.fit_gibbs(600, 50, 1, prior, start_params=model.fit(starts=2).params)
    names = ["slope[0, 1, x]", "control[z, y1]", "control[z, y2]"]
    np.testing.assert_allclose(result.bse[names], [1e-5, 1e-4, 1e-3], rtol=0.2)
