"""The incomplete gamma functions and the gamma-count law against mpmath and closed forms."""

from functools import cache
from itertools import product

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from sgdyn.counts.numerics.incomplete_gamma import (
    gamma_count_cumulants,
    gamma_count_logpmf,
    log_gamma_tail,
)

SHAPES = [0.01, 0.13, 0.7, 2.0, 9.0, 100.0]


def exact_tail(s, x, upper):
    """The smaller tail from Kummer's series or Legendre's fraction."""
    if s == 0:
        return mp.mpf(not upper)
    front = mp.exp(s * mp.log(x) - x - mp.loggamma(s))
    if x < s + 5 * mp.sqrt(s) + 10:
        lower = front / s * mp.hyp1f1(1, s + 1, x, maxterms=10**6)
        return 1 - lower if upper else lower
    fraction = mp.mpf(0)
    for k in range(400, 0, -1):
        fraction = k * (k - s) / (x - s + 2 * k + 1 - fraction)
    tail = front / (x - s + 1 - fraction)
    return tail if upper else 1 - tail


def exact_mass(count, log_mu, shape):
    x, upper = shape * mp.exp(log_mu), count < mp.exp(log_mu)
    return abs(exact_tail(shape * count, x, upper) - exact_tail(shape * (count + 1), x, upper))


def exact_jet(function, first, second):
    """The value and derivatives, by central differences in high precision."""
    with mp.workdps(80):
        h = mp.mpf(10) ** -18
        moves = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)]
        here, east, west, north, south, ahead, behind = (
            function(first + i * h, second + j * h) for i, j in moves
        )
        across, along = (east - 2 * here + west) / h**2, (north - 2 * here + south) / h**2
        mixed = ((ahead - 2 * here + behind) / h**2 - across - along) / 2
        slopes = [(east - west) / (2 * h), (north - south) / (2 * h)]
        return np.array([here, *slopes, across, mixed, mixed, along], dtype=float)


def assert_tail_matches(s, x):
    for upper in (False, True):
        expected = exact_jet(lambda s, x, upper=upper: mp.log(exact_tail(s, x, upper)), s, x)
        found = log_gamma_tail(s, x, upper, True).data[:, 0]
        assert_allclose(found[0], expected[0], 1e-12, 1e-40)
        assert_allclose(found[1:6], expected[1:6], 1e-10, 1e-18)
        # This one is a difference of terms as large as the slope over x.
        assert_allclose(found[6], expected[6], 1e-10, 1e-18 + 1e-14 * abs(expected[2]) / x)


def assert_mass_matches(count, mu, shape):
    expected = exact_jet(lambda *at: mp.log(exact_mass(count, *at)), np.log(mu), shape)
    found = gamma_count_logpmf(count, np.log(mu), shape, True).data[:, 0]
    assert_allclose(found[0], expected[0], 1e-14, 1e-12)
    # In the logarithms of both parameters, derivatives are of order 1 or more.
    scale = shape ** np.array([0, 1, 0, 1, 1, 2])
    assert_allclose(found[1:3] * scale[:2], expected[1:3] * scale[:2], 1e-9, 1e-9)
    assert_allclose(found[3:] * scale[2:], expected[3:] * scale[2:], 1e-7, 1e-7 + 1e-10 * mu)


@pytest.mark.parametrize(
    ("s", "x"),
    [
        *[(1e-8, 1e-8), (1e-8, 0.9), (0.01, 1e-8), (0.3, 0.5), (0.5, 1.0), (3.0, 2.5)],
        *[(16.5, 16.0), (63.0, 16.0), (900.0, 1.0), (2.5, 1e7), (1e4, 1.003e4), (1e7, 9e6)],
    ],
)
def test_tail_matches_mpmath(s, x):
    assert_tail_matches(s, x)


@pytest.mark.slow
@pytest.mark.parametrize("s", [1e-8, 1e-3, 0.2, 0.99, 1.5, 7.0, 20.0, 150.0, 1e4, 1e7])
def test_tail_matches_mpmath_over_its_range(s):
    near = s + np.sqrt(s) * np.array([-8, -2, -0.1, 0, 1, 6])
    for x in [1e-8, 1e-3, 0.6, 1.0, 4.0, 17.0, 300.0, 1e7, 0.26 * s, *near[near > 0]]:
        assert_tail_matches(s, x)


def test_tail_at_the_edges():
    x = np.array([1e-3, 0.5, 30.0])
    lower = log_gamma_tail(0.0, x, False, True)
    assert_array_equal(lower.value, 0)
    assert_allclose(lower.gradient[0], -special.exp1(x), 1e-13)
    assert_array_equal(log_gamma_tail(0.0, x, True, False).value, -np.inf)
    assert np.isnan(log_gamma_tail([-1, np.nan, 1], [1, 1, 0], False, False).value).all()


@pytest.mark.parametrize(
    ("count", "mu", "shape"),
    [
        *[(0, 1e-6, 0.01), (1, 1e-6, 100.0), (2, 3.0, 0.7), (121, 3.0, 2.0), (1, 1.5, 100.0)],
        *[(3, 1e5, 0.5), (101_000, 1e5, 0.01), (40, 2.0, 1e-4), (990, 1e3, 9.0)],
        # On either side of where the slopes at the two ends suffice
        *[(3000, 1e5, 4e-5), (4000, 1e5, 4e-5), (500, 500.0, 8e-3), (90_000, 1e5, 4e-5)],
    ],
)
def test_mass_matches_mpmath(count, mu, shape):
    assert_mass_matches(count, mu, shape)


@pytest.mark.slow
@pytest.mark.parametrize(("mu", "shape"), list(product([1e-6, 0.4, 6.0, 300.0, 1e5], SHAPES)))
def test_mass_matches_mpmath_over_its_range(mu, shape):
    near = np.round(mu + np.sqrt(mu / shape) * np.array([-6, -1, 0, 2, 10]))
    for count in {0, 1, 5, *near[near > 0]}:
        assert_mass_matches(int(count), mu, shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mu", "shape", "rate"), [(0.3, 0.1, 0), (2.0, 0.05, 1), (4.5, 30.0, 2), (60.0, 1.7, 1)]
)
def test_cumulants_match_mpmath(mu, shape, rate):
    @cache
    def cumulants(log_mu, a):
        center = mu * np.exp(-rate / shape)
        counts = range(int(center + 12 * np.sqrt(center / shape) + 30 / shape + 5))
        terms = [exact_mass(y, log_mu, a) * mp.exp(-rate * y) for y in counts]
        total, first, second = (mp.fdot(terms, [y**k for y in counts]) for k in range(3))
        return mp.log(total), first / total, second / total - (first / total) ** 2

    for k, jet in enumerate(gamma_count_cumulants(np.log(mu), shape, rate, True)):
        expected = exact_jet(lambda *at, k=k: cumulants(*at)[k], np.log(mu), shape)
        assert_allclose(jet.value, expected[0], 1e-13, 1e-16)
        assert_allclose(jet.data[1:, 0], expected[1:], 1e-10, 1e-12)


def test_mass_of_many_rows_matches_scipy():
    rng = np.random.default_rng(0)
    counts, mu = rng.integers(0, 80, 500), rng.uniform(20, 60, 500)
    for shape in (0.4, rng.choice([0.2, 0.4], 500)):
        s, x = shape * counts, shape * mu
        expected = special.gammaincc(s + shape, x) - special.gammaincc(s, x)
        found = gamma_count_logpmf(counts, np.log(mu), shape, False).value
        assert_allclose(np.exp(found), expected, 1e-11, 1e-15)
    assert np.isnan(gamma_count_logpmf([-1, np.nan, 1], 0.0, [1, 1, -1e9], False).value).all()


@pytest.mark.parametrize("rate", [0, 1, 3])
def test_unit_shape_is_poisson(rate):
    mu = np.geomspace(1e-6, 1e5, 40)
    log_laplace, mean, variance = gamma_count_cumulants(np.log(mu), 1.0, rate, False)
    assert_allclose(log_laplace.value, mu * np.expm1(-rate), 1e-12)
    assert_allclose([mean.value, variance.value], [mu * np.exp(-rate)] * 2, 1e-12)


@pytest.mark.parametrize("rate", [0, 1, 2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_cumulants_match_plain_sums(shape, rate):
    for mu in [1e-6, 0.02, 1.5, 20.0, 70.0, 240.0, 300.0, 4e3, 1e5]:
        center = mu * np.exp(-rate / shape)
        reach = 12 * np.sqrt(center / shape) + 40 / shape + 5
        counts = np.arange(max(int(center - reach), 0), center + reach)
        terms = gamma_count_logpmf(counts, np.log(mu), shape, False).value - rate * counts
        weights = np.exp(terms - terms.max())
        mean = np.average(counts, weights=weights)
        variance = np.average((counts - mean) ** 2, weights=weights)
        found = [jet.value[0] for jet in gamma_count_cumulants(np.log(mu), shape, rate, False)]
        assert_allclose(found[0], special.logsumexp(terms), 1e-13, 1e-13)
        # The sums above inherit the rounding of their log masses.
        assert_allclose(found[1:], [mean, variance], 1e-12 + 1e-14 * abs(found[0]))


@pytest.mark.parametrize("rate", [0, 1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_cumulant_derivatives_match_finite_differences(shape, rate):
    log_mu = np.log([1e-3, 0.6, 2.2, 35.0, 400.0, 1e5])
    jets = gamma_count_cumulants(log_mu, shape, rate, True)
    for position, step in enumerate([1e-3 / (1 + shape), 1e-3 * shape / (1 + shape)]):
        moved = [
            gamma_count_cumulants(log_mu + by_log, shape + by_shape, rate, True)
            for by_log, by_shape in np.outer([1, -1, 2, -2], step * np.eye(2)[position])
        ]
        for jet, ahead, behind, far_ahead, far_behind in zip(jets, *moved, strict=True):
            slopes = ((ahead - behind) * 8.0 - (far_ahead - far_behind)).data[:3] / (12 * step)
            found = np.vstack([jet.gradient[position], jet.hessian[position]])
            sizes = abs(jet.data[:3]) + abs(jet.value) / np.array([[1], [1], [shape]])
            assert np.all(abs(found - slopes) <= 1e-6 * abs(found) + 1e-10 * sizes / step)


@pytest.mark.parametrize("rate", [0, 1])
@pytest.mark.parametrize("shape", [0.05, 0.7, 30.0])
def test_shared_series_match_single_rows(shape, rate):
    log_mu = np.random.default_rng(0).normal(1, 2, 3000)
    shared = gamma_count_cumulants(log_mu, shape, rate, True)
    # One other shape keeps the rows from sharing.
    single = gamma_count_cumulants(log_mu[:201], np.r_[np.full(200, shape), 1.0], rate, True)
    for found, expected in zip(shared, single, strict=True):
        assert_allclose(found.value[:200], expected.value[:200], 1e-12)
        error = abs(found.data[:, :200] - expected.data[:, :200])
        assert np.all(error <= 1e-9 * abs(expected.data[:, :200]).max(axis=0))


def test_cumulants_of_no_rows_and_bad_rows():
    assert gamma_count_cumulants(np.empty(0), 2.0, 1, True)[0].data.shape == (7, 0)
    mean = gamma_count_cumulants([np.nan, 0.0, 0.0, 0.0], [1.0, -1.0, 0.0, 1.0], 1, False)[1]
    assert_allclose(mean.value, [np.nan, np.nan, np.nan, np.exp(-1)])
    with pytest.raises(ValueError, match="rate"):
        gamma_count_cumulants(0.0, 1.0, -1, False)
