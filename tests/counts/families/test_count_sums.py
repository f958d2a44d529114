"""The compiled sums against mpmath, at every vector level that the machine runs."""

from functools import cache
from importlib import import_module

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from sgdyn._native.cpu import supported_levels
from sgdyn.counts import families
from sgdyn.counts.families.equation import FAMILIES

MUS = [1e-6, 0.03, 0.3, 3.7, 41.5, 600.0, pytest.param(1e4, marks=pytest.mark.slow)]
THETAS = [0.01, 0.13, 0.5, 1.0, 7.0, 100.0]
SERIES = ["double_poisson", "double_poisson_stirling", "com_poisson"]


@pytest.fixture(autouse=True, params=supported_levels())
def level(request, monkeypatch):
    kernels = import_module(f"sgdyn._native.count_kernels_{request.param}")
    for module in (families.family, families.negbin, families.double_poisson):
        monkeypatch.setattr(module, "count_kernels", kernels)
    with mp.workdps(40):
        yield


@cache
def count_terms(y):
    y_log_y = y * mp.log(y) if y else mp.mpf(0)
    return y_log_y - y - mp.loggamma(y + 1), y - y_log_y


@cache
def stirling_term(y, theta):
    theta = mp.mpf(theta)
    return theta * y * mp.log(theta) - mp.loggamma(theta * y + 1)


def log_weight(family, y, index, theta):
    if family == "double_poisson":
        base, slope = count_terms(y)
        return base + theta * slope + mp.mpf(index) * y
    if family == "com_poisson":
        return theta * sum(count_terms(y)) + mp.mpf(index) * y
    return stirling_term(y, theta) + mp.mpf(index) * y


@cache
def exact_sums(family, index, theta):
    """Return the log sum, the mean and the variance, term by term outwards from mu."""
    mode = int(mp.exp(index / theta))
    logs = {y: log_weight(family, y, index, theta) for y in (mode, mode + 1)}
    floor = min(logs.values()) - 45
    for y, step in ((mode + 2, 1), (mode - 1, -1)):
        while y >= 0 and logs[y - step] > floor:
            logs[y] = log_weight(family, y, index, theta)
            y += step
    top = max(logs, key=logs.get)
    weights = [mp.exp(value - logs[top]) for value in logs.values()]
    total = mp.fsum(weights)
    shift = mp.fdot(weights, [y - top for y in logs]) / total
    variance = mp.fdot(weights, [(y - top) ** 2 for y in logs]) / total - shift**2
    return logs[top] + mp.log(total), top + shift, variance


def assert_logs_agree(actual, exact):
    assert abs(actual - exact) <= 1e-12 * max(abs(exact), 1)


def check_series(family, mu, theta):
    index = theta * np.log(mu)
    log_sum, mean, variance = exact_sums(family, index, theta)
    log_laplace = exact_sums(family, mp.mpf(index) - 1, theta)[0] - log_sum
    # One row is summed directly; among many it is interpolated.
    for rows in (np.array([index]), np.r_[index, index + np.linspace(-0.5, 0.2, 3000) * theta]):
        margin = FAMILIES[family](rows, theta, derivatives=False)
        assert_logs_agree(margin.log_laplace(1.0).value[0], log_laplace)
        assert_allclose(margin.mean().value[0], float(mean), rtol=1e-12, atol=1e-300)
        assert_allclose(margin.variance().value[0], float(variance), rtol=1e-12, atol=1e-300)
        for y in {0, 1, int(mu), int(mean + 2 * mp.sqrt(variance)) + 1, int(3 * mu) + 200}:
            actual = margin.logpmf(np.full(len(rows), float(y))).value[0]
            assert_logs_agree(actual, log_weight(family, y, index, theta) - log_sum)


@pytest.mark.parametrize("family", SERIES)
@pytest.mark.parametrize("theta", THETAS)
@pytest.mark.parametrize("mu", MUS)
def test_double_poisson_on_a_grid(family, mu, theta):
    check_series(family, mu, theta)


@pytest.mark.slow
@pytest.mark.parametrize("family", SERIES)
def test_double_poisson_at_random(family):
    for mu, theta in 10 ** np.random.default_rng(0).uniform([-6, -2], [4, 2], (400, 2)):
        check_series(family, mu, theta)


@pytest.mark.parametrize("family", SERIES)
@pytest.mark.parametrize("index", [-4.0, -0.15, -0.01])
def test_double_poisson_at_the_smallest_theta(family, index):
    log_sum, mean, _ = exact_sums(family, index, 1e-8)
    margin = FAMILIES[family](np.array([index]), 1e-8, derivatives=False)
    assert_logs_agree(margin.logpmf(np.zeros(1)).value[0], -log_sum)
    assert margin.mean().value[0] == pytest.approx(float(mean), rel=1e-12)


def test_the_two_forms_differ_at_small_means():
    efron, stirling = (
        FAMILIES[name](0.5 * np.log([0.3]), 0.5, derivatives=False) for name in SERIES[:2]
    )
    zero = [np.exp(margin.logpmf(np.zeros(1)).value[0]) for margin in (efron, stirling)]
    assert_allclose([*zero, efron.mean().value[0]], [0.673, 0.608, 0.467], atol=5e-4)


def negbin_logpmf(y, index, alpha):
    mu = mp.exp(index)
    if not alpha:
        return y * index - mu - mp.loggamma(y + 1)
    size = 1 / mp.mpf(alpha)
    choose = mp.loggamma(y + size) - mp.loggamma(size) - mp.loggamma(y + 1)
    return choose + y * mp.log(mu / size) - (y + size) * mp.log1p(mu / size)


@pytest.mark.parametrize("alpha", [0.0, 1e-9, 1e-3, 0.08, 0.09, 1.0, 100.0])
@pytest.mark.parametrize("mu", MUS)
def test_negative_binomial(mu, alpha):
    counts = [0, 1, 11, int(mu), int(mu + 2 * mu**0.5), int(3 * mu) + 200]
    index = mp.mpf(np.log(mu))
    margin = FAMILIES["negbin"](np.full(len(counts), float(index)), alpha, derivatives=True)
    jet = margin.logpmf(np.array(counts, float))
    for row, y in enumerate(counts):
        assert_logs_agree(jet.value[row], negbin_logpmf(y, index, alpha))
        if alpha:
            _, *exact = mp.diffs(lambda a, y=y: negbin_logpmf(y, index, a), mp.mpf(alpha), 2)
            actual = [jet.gradient[1, row], jet.hessian[1, 1, row]]
            assert_allclose(actual, np.array(exact, float), rtol=1e-9, atol=1e-11)
    thinned = -mp.exp(index) * mp.expm1(-1)
    exact = -mp.log1p(alpha * thinned) / alpha if alpha else -thinned
    assert_logs_agree(margin.log_laplace(1.0).value[0], exact)


@pytest.mark.parametrize("family", [*SERIES, "negbin"])
@pytest.mark.parametrize(
    ("mu", "spread"), [(1e-5, 1), (3, 1), (3, 40), (60, 0.2), (300, 300), (5000, 1), (5000, 200)]
)
def test_tails_match_sums_of_the_mass(family, mu, spread):
    """The mass matches mpmath above. `spread` is about the variance over the mean."""
    theta = max(spread - 1, 0) / mu if family == "negbin" else 1 / spread
    index, support = np.log(mu) * (1 if family == "negbin" else theta), np.arange(30_000.0)
    near = mu + np.sqrt(mu * spread) * np.r_[-4:9]
    counts = np.unique(np.rint([0, 1, 24, 25, 39, 41, *near]).clip(0))

    def margin(rows):
        return FAMILIES[family](np.full(len(rows), index), theta, derivatives=True)

    every = margin(support).logpmf(support)
    _, beyond, upper = margin(counts).split(counts)
    for row, y in enumerate(counts):
        side = support > y if upper[row] else support < y
        if not side.any():
            assert beyond.value[row] == -np.inf
            continue
        total = logsumexp(every.value[side])
        shares = np.exp(every.value[side] - total)
        gradient = every.gradient[:, side] @ shares
        centred = every.gradient[:, side] - gradient[:, None]
        hessian = every.hessian[:, :, side] @ shares + centred * shares @ centred.T
        assert total < np.log(0.9995)
        assert beyond.value[row] == pytest.approx(total, rel=1e-11, abs=1e-10)
        assert_allclose(beyond.gradient[:, row], gradient, rtol=1e-7, atol=1e-9)
        assert_allclose(beyond.hessian[:, :, row], hessian, atol=1e-7 * np.abs(hessian).max())


@pytest.mark.parametrize(("index", "shape"), [(-0.3, 1e-5), (-2.0, 1e-3), (-2.0, 0.01), (2.0, 3.0)])
def test_gamma_count_down_to_shapes_where_mu_underflows(index, shape):
    def margin(x, rows=1):
        return FAMILIES["gamma_count"](np.full(rows, x[0]), x[1], derivatives=True)

    def jets(x):
        one = margin(x)
        parts = [one.log_laplace(1.0), one.mean(1.0), one.variance(), *one.split(np.ones(1))[:2]]
        return np.array([jet.data[:, 0] for jet in parts])

    x, a, y = np.array([index, shape]), mp.mpf(shape), np.arange(150.0)
    arrived = [1, *(mp.gammainc(a * n, 0, a * mp.exp(index / a), regularized=True) for n in y + 1)]
    logs = np.array([mp.log(step) for step in -np.diff(arrived)], float)
    assert_allclose(margin(x, 150).logpmf(y).value, logs, rtol=1e-11)
    mass, tilted = np.exp(logs), np.exp(logs - y)
    moments = [np.log(tilted.sum()), tilted @ y / tilted.sum(), mass @ y**2 - (mass @ y) ** 2]
    assert_allclose(jets(x)[:3, 0], moments, rtol=1e-10)
    steps = np.diag([1e-5, 1e-4 * shape])
    slopes = np.stack([(jets(x + h) - jets(x - h)) / (2 * h.sum()) for h in steps], axis=-1)
    assert_allclose(jets(x)[:, 1:], slopes[:, :3].reshape(5, 6), rtol=1e-5, atol=1e-7)


def test_an_index_out_of_range_spoils_only_its_own_row():
    index = np.linspace(-1, 1, 500)
    spoiled = index.copy()
    spoiled[[0, 100, 200, 300]] = np.nan, np.inf, -np.inf, 1e3
    clean, mixed = (
        FAMILIES["double_poisson"](rows, 0.7, derivatives=False).mean().value
        for rows in (index, spoiled)
    )
    clean[[0, 100, 200, 300]] = np.nan
    assert_allclose(mixed, clean, rtol=1e-12)
