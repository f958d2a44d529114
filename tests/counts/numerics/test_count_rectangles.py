"""Normal rectangles and boxes against high-precision and one-factor integrals."""

import re
from ast import literal_eval
from itertools import pairwise
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from sgdyn._base.parallel import Progress
from sgdyn.counts.numerics.rectangles import box_log_probabilities, rectangle

INF = np.inf
CORRELATIONS = [-0.9999, -0.95, -0.6, 0.0, 0.05, 0.4, 0.89, 0.99, 0.9999]


def exact_rectangle(left, right, bottom, top, rho):
    """Integrate over the first score, in panels that shrink towards every sharp feature."""
    with mp.workdps(30):
        rho = mp.mpf(rho)
        sd = mp.sqrt(1 - rho**2)

        def density(x):
            low, high = (bottom - rho * x) / sd, (top - rho * x) / sd
            if low > 0:
                low, high = -high, -low
            return mp.npdf(x) * (mp.ncdf(high) - mp.ncdf(low))

        features = [0, left, right, bottom / rho, top / rho, bottom * rho, top * rho]
        features = np.clip([float(x) for x in features if mp.isfinite(x)], left, right)
        mode = max(features, key=density)
        steps = np.r_[0, 2.0 ** np.arange(-20, 5), -(2.0 ** np.arange(-20, 5))]
        cuts = np.r_[mode + steps, np.add.outer(features, float(sd) * np.arange(-8, 9, 2)).ravel()]
        cuts = np.unique(np.clip(cuts, max(left, mode - 16), min(right, mode + 16)))
        nodes, weights = np.polynomial.legendre.leggauss(12)
        total = mp.fsum(
            (b - a) / 2 * weight * density(mp.mpf(a) + (b - a) / 2 * (node + 1))
            for a, b in pairwise(cuts)
            for node, weight in zip(nodes, weights, strict=True)
        )
        return float(mp.log(total))


def random_ends(rng, shape, spread, narrowest=1e-3):
    lower = spread * rng.standard_normal(shape)
    upper = lower + np.exp(rng.uniform(np.log(narrowest), 1.5, shape))
    kind = rng.integers(5, size=shape)
    return np.where(kind == 0, -INF, lower), np.where(kind == 1, INF, upper)


def log_interval(lower, upper):
    near = special.log_ndtr(np.minimum(upper, -lower))
    return near + np.log(-np.expm1(special.log_ndtr(np.minimum(lower, -upper)) - near))


def one_factor(lower, upper, loadings):
    factor = np.linspace(-60, 60, 4001)[:, None, None]
    center, sd = factor * loadings[:, None], np.sqrt(1 - loadings**2)[:, None]
    terms = log_interval((lower - center) / sd, (upper - center) / sd).sum(axis=1)
    return special.logsumexp(terms + stats.norm.logpdf(factor[:, 0]), axis=0) + np.log(0.03)


def factor_correlation(loadings):
    return np.outer(loadings, loadings) + np.diag(1 - loadings**2)


def assert_matches_mpmath(left, right, bottom, top, rho):
    found = rectangle(np.array([[left], [bottom]]), np.array([[right], [top]]), rho, False)
    assert_allclose(found.value, exact_rectangle(left, right, bottom, top, rho), 2e-15, 1e-10)


@pytest.mark.parametrize(
    "case",
    [
        (-INF, 0.3, 0.5, 1.4, 0.4),
        (40.0, INF, -INF, -40.0, 0.9),
        (12.0, 12.1, -INF, 0.2, 0.6),
        (30.0, INF, 15.0, INF, 0.5),
        (1.0, 1.001, -2.0, -1.999, -0.3),
        (0.5, 1.0, 0.9, 2.0, 0.9999),
        (3.0, 4.0, 3.0, INF, -0.9999),
    ],
)
def test_rectangle_matches_mpmath(case):
    assert_matches_mpmath(*case)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1, 4, 30])
@pytest.mark.parametrize("rho", [rho for rho in CORRELATIONS if rho])
def test_random_rectangles_match_mpmath(rho, spread):
    lower, upper = random_ends(np.random.default_rng(spread), (2, 5), spread)
    for (left, bottom), (right, top) in zip(lower.T, upper.T, strict=True):
        assert_matches_mpmath(left, right, bottom, top, rho)


@pytest.mark.parametrize("spread", [1, 4, 30])
@pytest.mark.parametrize("rho", CORRELATIONS)
def test_rectangles_add_up_to_their_margin(rho, spread):
    rng = np.random.default_rng(0)
    lower, upper = random_ends(rng, 2000, spread, narrowest=0.01)
    cuts = np.sort(spread * rng.standard_normal((4, 2000)), axis=0)
    cuts = [np.full(2000, -INF), *cuts, np.full(2000, INF)]
    parts = [
        rectangle(np.array([lower, bottom]), np.array([upper, top]), rho, False).value
        for bottom, top in pairwise(cuts)
    ]
    assert_allclose(special.logsumexp(parts, axis=0), log_interval(lower, upper), 2e-15, 1e-10)


@pytest.mark.parametrize("spread", [1, 15])
@pytest.mark.parametrize("rho", CORRELATIONS)
def test_rectangle_derivatives_match_finite_differences(rho, spread):
    lower, upper = random_ends(np.random.default_rng(1), (2, 300), spread, narrowest=0.05)
    jet = rectangle(lower, upper, rho, True)
    assert_array_equal(jet.value, rectangle(lower, upper, rho, False).value)
    in_rho = rectangle(lower, upper, rho, True, fixed=True)
    assert_array_equal(in_rho.data, [jet.value, jet.gradient[4], jet.hessian[4, 4]])
    for position, direction in enumerate(np.eye(5)):
        step = 1e-4 * (1 - rho**2) ** (1 if position == 4 else 0.5)
        ahead, behind, far_ahead, far_behind = (
            rectangle(lower + move[0:4:2, None], upper + move[1:4:2, None], rho + move[4], True)
            for move in np.outer([1, -1, 2, -2], step * direction)
        )
        slopes = ((ahead - behind) * 8.0 - (far_ahead - far_behind)).data[:6] / (12 * step)
        found = np.vstack([jet.gradient[position], jet.hessian[position]])
        sizes = 1 + np.vstack([abs(jet.value), [abs(jet.gradient).max(axis=0)] * 5])
        assert np.all(abs(found - slopes) <= 1e-5 * abs(found) + 1e-10 * sizes / step)
    infinite = np.isinf([lower[0], upper[0], lower[1], upper[1]])
    assert not jet.gradient[:4][infinite].any()
    assert not jet.hessian[:4].transpose(0, 2, 1)[infinite].any()


def test_whole_empty_and_missing_rectangles():
    lower = np.array([[-INF, 1.0, INF, np.nan], [-INF, 0.0, 0.0, 0.0]])
    upper = np.array([[INF, 1.0, INF, 1.0], [INF, 1.0, 1.0, 1.0]])
    for rho in (0.3, 0.99):
        assert_allclose(rectangle(lower, upper, rho, True).value, [0, -INF, -INF, np.nan], 0, 1e-12)
    assert rectangle(lower[:, :0], upper[:, :0], 0.3, True).data.shape == (31, 0)
    with pytest.raises(ValueError, match="rho"):
        rectangle(lower, upper, 1.0, False)
    with pytest.raises(ValueError, match="shape"):
        rectangle(lower, upper[:, :2], 0.0, False)


@pytest.mark.parametrize("spread", [1, 8])
@pytest.mark.parametrize("size", [3, 6, 10])
def test_boxes_match_one_factor_integrals(size, spread):
    rng = np.random.default_rng(size)
    loadings = rng.uniform(-0.8, 0.8, size)
    lower, upper = random_ends(rng, (size, 30), spread)
    found = box_log_probabilities(lower, upper, factor_correlation(loadings), 1, Progress())
    assert_allclose(found, one_factor(lower, upper, loadings), 0, 1e-3)


def test_box_matches_scipy():
    rng = np.random.default_rng(2)
    correlation = np.corrcoef(rng.standard_normal((4, 10)))
    lower, upper = np.array([-INF, -0.5, 0.2, -INF]), np.array([0.4, 1.0, INF, 1.5])
    expected = stats.multivariate_normal(cov=correlation, seed=0).cdf(upper, lower_limit=lower)
    found = box_log_probabilities(lower[:, None], upper[:, None], correlation, 1, Progress())
    assert_allclose(np.exp(found), expected, 1e-3)


def test_boxes_do_not_depend_on_threads():
    lower, upper = random_ends(np.random.default_rng(3), (3, 700), 1)
    upper[0, 5], lower[1, 9] = lower[0, 5], np.nan
    correlation = factor_correlation(np.full(3, 0.6))
    one, two = (box_log_probabilities(lower, upper, correlation, n, Progress()) for n in (1, 2))
    assert_array_equal(one, two)
    assert_array_equal(one[~np.isfinite(one)], [-INF, np.nan])
    with pytest.raises(ValueError, match="positive definite"):
        box_log_probabilities(lower, upper, 2 - np.eye(3), 1, Progress())


@pytest.mark.filterwarnings("ignore:Descending")  # mpmath 1.3 has no other order
def test_the_compiled_terms_of_mills_ratio_follow_from_their_definition():
    source = (Path(__file__).parents[3] / "sgdyn/_native/tails/normal.pxi").read_text()
    compiled = literal_eval(re.search(r"MILLS_TERMS = (\[.*?\])", source, re.DOTALL)[1])

    def scaled_ratio(t):
        if t == 1:  # no node, but chebyfit looks here to judge its error
            return mp.mpf(1)
        x = 5 * (1 + t) / (1 - t)
        return (x + 5) * mp.ncdf(-x) / mp.npdf(x)

    with mp.workdps(50):
        derived = mp.chebyfit(scaled_ratio, [-1, 1], 24)
    assert_allclose(compiled, np.array(derived, float), rtol=1e-14)
