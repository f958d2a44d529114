"""Interpolation in several dimensions, and the gamma counts that rest on it."""

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.chebyshev import chebval3d
from numpy.testing import assert_allclose
from scipy.special import gammaincc

from sgdyn._native import tail_kernels
from sgdyn.counts.families.gamma_count import GammaCount
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.numerics.incomplete_gamma import gamma_count_cumulants
from sgdyn.counts.numerics.sparse_grids import on_sparse_grid
from sgdyn.counts.numerics.surfaces import Surface, Tolerance, on_full_grid

BOX = np.array([[-1.0, 0.0, 2.0], [2.0, 1.0, 2.5]])


@pytest.mark.parametrize("on_grid", [on_full_grid, on_sparse_grid])
def test_a_smooth_function_is_matched_and_a_kinked_one_is_declined(on_grid):
    def smooth(at):
        return np.array([np.sin(3 * at[0] * at[1]) * at[2], np.exp(-(at[0] ** 2))])

    points = np.random.default_rng(0).uniform(*BOX, (500, 3)).T
    surface = on_grid(smooth, BOX, Tolerance(1e-11), 1e4)
    assert_allclose(surface(points), smooth(points), atol=1e-10)
    assert_allclose(surface.trimmed(Tolerance(1e-11))(points), smooth(points), atol=1e-10)
    assert on_grid(lambda at: np.abs(at[:1]), BOX, Tolerance(1e-11), 1e4) is None
    assert on_grid(lambda at: np.nan * at[:1], BOX, Tolerance(1e-11), 1e4) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda at: np.log1p(np.exp(at.sum(axis=0) / 4)),
        lambda at: np.cos(at[0] / 2) * np.sin(at[4] / 2),  # symmetric, and flat along three axes
        lambda at: 0 * at[0],
    ],
)
def test_a_sparse_grid_serves_five_dimensions(function):
    box, asked = np.repeat([[-1.0], [1.0]], 5, axis=1), []

    def recorded(at):
        asked.append(at)
        return function(at)[None]

    surface = on_sparse_grid(recorded, box, Tolerance(1e-10), 2e4)
    points = np.random.default_rng(0).uniform(-1, 1, (5, 500))
    assert_allclose(surface(points)[0], function(points), rtol=0, atol=2e-10)
    assert np.unique(np.hstack(asked), axis=1).shape == np.hstack(asked).shape


def test_a_function_that_vanishes_at_the_first_nodes_is_not_taken_for_zero():
    asked = []
    on_sparse_grid(lambda at: asked.append(at) or 0 * at[:1], BOX, Tolerance(1e-10), 1e4)
    first = np.array([pd.Series(along).mode()[0] for along in asked[0]])

    def hidden(at):
        return np.prod(at.T - first, axis=1)[None]

    surface = on_sparse_grid(hidden, BOX, Tolerance(1e-10), 1e4)
    assert surface is None or np.allclose(surface(BOX.T), hidden(BOX.T))


def test_series_with_gaps_match_numpys_in_any_order():
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(4, 3, 5, 3)) * (rng.random((4, 3, 5, 3)) < [0.5, 0, 1])
    degrees, points = np.argwhere(np.ones((4, 3, 5))), rng.uniform(-1, 1, (3, 70))
    box = np.repeat([[-1.0], [1.0]], 3, axis=1)
    for order in (np.arange(60), rng.permutation(60)):
        surface = Surface(box, degrees[order], dense.reshape(60, 3)[order].T)
        assert_allclose(surface(points), chebval3d(*points, dense), atol=1e-13)


def test_whole_and_grouped_tables_each_get_a_grid_of_their_own_accuracy():
    rng, tabulated = np.random.default_rng(0), []
    mean, alpha = np.exp(rng.normal(4.5, 0.4, 8000)), np.exp(rng.normal(-1.4, 0.05, 8000))

    def squared_variation(law, table):
        tabulated.append(len(law))
        counts, mass = table
        return ((counts**2 * mass).sum(axis=1) / (counts * mass).sum(axis=1) ** 2)[None]

    law = NegativeBinomial(np.log(mean), alpha, derivatives=False)
    (found,), expected = law.each_row(squared_variation, 1), 1 + 1 / mean + alpha
    whole = np.diff(law.span(), axis=0)[0] < 1024
    assert 0.3 < whole.mean() < 0.7
    assert_allclose(found[whole], expected[whole], rtol=1e-10)
    assert_allclose(found, expected, rtol=3e-5)
    assert sum(tabulated) < 2000


def test_gamma_counts_with_their_own_shapes_match_the_sums():
    rng = np.random.default_rng(0)
    log_mu, shape = rng.normal(0.5, 0.3, 6000), np.exp(rng.normal(-0.2, 0.2, 6000))
    for rate in (0.0, 1.0):
        found = [jet.data[:, :300] for jet in gamma_count_cumulants(log_mu, shape, rate, True)]
        exact = tail_kernels.gamma_count_cumulant_jets(log_mu[:300], shape[:300], rate, True)
        assert_allclose(found, exact, rtol=1e-10, atol=1e-10)
    law = GammaCount.at_mean(log_mu, shape, derivatives=False).take(slice(300))
    assert_allclose(law.mean().value, np.exp(log_mu[:300]), rtol=1e-11)


@pytest.mark.parametrize("shape", [0.02, 0.3, 1.0, 1.2])
@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_gamma_cumulants_match_sums_of_scipys_tails(shape, rate):
    time, counts = np.array([0.3, 2.0, 9.0, 45.0]), np.arange(8000.0)[:, None]
    mass = np.diff(gammaincc(shape * (counts + 1), time), axis=0, prepend=0) * np.exp(
        -rate * counts
    )
    mean = (mass * counts).sum(axis=0) / mass.sum(axis=0)
    variance = (mass * (counts - mean) ** 2).sum(axis=0) / mass.sum(axis=0)
    found = [jet.value for jet in gamma_count_cumulants(np.log(time / shape), shape, rate, False)]
    assert_allclose(found, [np.log(mass.sum(axis=0)), mean, variance], rtol=1e-11, atol=1e-13)
