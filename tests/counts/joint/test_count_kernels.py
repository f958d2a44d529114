"""Each kernel's derivatives and optimum, the choice between kernels, and many counts."""

import count_reference as reference
import numpy as np
import pytest
from numpy.testing import assert_allclose
from published import PublishedCount
from scipy import integrate, optimize, stats

import sgdyn
from sgdyn import SarmanovCount
from sgdyn.counts.families.gamma_count import GammaCount
from sgdyn.counts.joint.waiting_time import WaitingTime
from sgdyn.sarmanov.predict.laws import count_jet, law_of_rows
from sgdyn.sarmanov.report import count_plots as plots

CASES = [
    (family, kernel)
    for family in reference.FAMILIES
    for kernel in reference.kernels(family)
    if kernel != "independent"
]


def full_model(family, kernel, zeros, n_counts=2, parameterization="mean"):
    """Return a model in which the first count has every part, and parameters off its optimum."""
    rng = np.random.default_rng(len(family + kernel))
    counts, exog = reference.shared_shock(rng, 25, n_counts)
    model = SarmanovCount(
        np.minimum(counts, 5) + (zeros == "truncated"),
        exog[:, :2],
        family=family,
        parameterization=parameterization,
        kernel=kernel,
        offset=rng.normal(0, 0.2, 25),
        exposure=[rng.uniform(0.5, 2, 25), *[None] * (n_counts - 1)],
        exog_dispersion=[None if family == "poisson" else exog[:, ::2], *[None] * (n_counts - 1)],
        **reference.zero_options(zeros, exog[:, :1]),
    )
    return model, reference.random_params(rng, model)


def directional(function, x, direction, step=1e-5):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.parametrize("zeros", ["truncated", "inflated", "hurdle"])
@pytest.mark.parametrize(("family", "kernel"), CASES)
@pytest.mark.parametrize("parameterization", ["mean", "mu"])
def test_likelihood_and_derivatives_with_every_part(family, kernel, zeros, parameterization):
    model, params = full_model(family, kernel, zeros, parameterization=parameterization)
    assert_allclose(model.loglikeobs(params), reference.loglikeobs(model, params), rtol=1e-8)
    way = np.random.default_rng(0).normal(size=len(params))
    slopes = directional(model.loglikeobs, params, way)
    assert_allclose(model.score_obs(params) @ way, slopes, rtol=1e-6, atol=1e-7)
    assert_allclose(model.hessian(params) @ way, directional(model.score, params, way), 1e-6, 1e-6)


@pytest.mark.parametrize("zeros", ["plain", "hurdle"])
@pytest.mark.parametrize("family", reference.FAMILIES)
@pytest.mark.parametrize("parameterization", ["mean", "mu"])
def test_the_mean_has_the_right_derivatives_in_its_predictors(family, zeros, parameterization):
    model, params = full_model(family, "independent", zeros, parameterization=parameterization)
    for k in range(2):
        # Every design starts with ones, so its first coefficient moves the predictor.
        places = [block.params.start for block in model.spec.predictors(k)]
        jet = count_jet(model.spec, params, model.observed.rows, k, "mean")
        slopes = reference.differences(
            lambda x, k=k: count_jet(model.spec, x, model.observed.rows, k, "mean").data, params
        )
        slopes = slopes[: 1 + jet.width, :, places].transpose(0, 2, 1)
        assert_allclose(jet.gradient, slopes[0], rtol=1e-6, atol=1e-8)
        assert_allclose(jet.hessian, slopes[1:], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("kernel", ["laplace", "rank", "waiting_time", "gaussian_copula"])
def test_constraints_of_three_counts_have_the_right_derivatives(kernel):
    model, params = full_model("gamma_count", kernel, "truncated", n_counts=3)
    rng, likelihood, x = np.random.default_rng(1), model.observed.likelihood, model._working(params)
    chosen = np.arange(2) if kernel == "gaussian_copula" else rng.choice(25 * 8, 20)
    multipliers, way = rng.random(len(chosen)), rng.normal(size=len(x))
    _, jacobian, hessian = likelihood.constraints(x, chosen, multipliers)
    values, slopes = (
        directional(lambda x, k=k: likelihood.constraints(x, chosen, multipliers)[k], x, way)
        for k in (0, 1)
    )
    assert_allclose(jacobian @ way, values, rtol=1e-6, atol=1e-8)
    assert_allclose(hessian @ way, multipliers @ slopes, rtol=1e-6, atol=1e-7)


def test_waiting_time_matches_the_integral_over_arrival_times():
    """Give the two first arrivals beyond each count Sarmanov's density, and integrate it."""
    mu, shape, omega = np.array([1.7, 0.9]), np.array([2.0, 1.3]), 3.0

    def both_arrived(m, n):
        laws = [
            stats.gamma(a * k, scale=1 / (a * u)) for a, u, k in zip(shape, mu, (m, n), strict=True)
        ]
        if not (m and n):
            return laws[bool(n)].cdf(1) if m or n else 1.0
        nodes, weights = np.polynomial.legendre.leggauss(60)
        # Squaring the nodes smooths the densities at 0.
        t, weights = ((nodes + 1) / 2) ** 4, weights * 2 * ((nodes + 1) / 2) ** 3
        means = [
            integrate.quad(lambda s, law=law: law.pdf(s) * np.exp(-s), 0, 60)[0] for law in laws
        ]
        bracket = 1 + omega * np.outer(*(np.exp(-t) - mean for mean in means))
        return weights @ (np.outer(*(law.pdf(t) for law in laws)) * bracket) @ weights

    cells = np.array(list(np.ndindex(3, 3)))
    survival = np.array([[both_arrived(m, n) for n in range(4)] for m in range(4)])
    model = PublishedCount(cells, family="gamma_count", kernel="waiting_time")
    logs = model.loglikeobs([np.log(mu[0]), shape[0], np.log(mu[1]), shape[1], omega])
    assert_allclose(np.exp(logs), np.diff(np.diff(survival), axis=0).ravel(), rtol=1e-7)


@pytest.mark.parametrize("shape", [0.02, 0.7, 2.86, 40.0])
def test_waiting_time_finds_the_ends_of_its_range(shape):
    margin = GammaCount(shape * np.log([1e-6, 0.3, 3.6, 25.0]), shape, derivatives=False)
    counts = np.tile(np.arange(1500.0), 4)
    psi = WaitingTime(margin.repeat(1500), False).at(counts).value.reshape(4, -1)
    assert_allclose(WaitingTime(margin, False).extremes(), [psi.min(axis=1), psi.max(axis=1)], 1e-9)


@pytest.mark.parametrize(
    ("kernel", "zeros"), [("rank", "plain"), ("laplace", "truncated"), ("waiting_time", "plain")]
)
def test_kkt_conditions_hold_on_the_bound(kernel, zeros):
    counts, exog = reference.shared_shock(np.random.default_rng(0), 100, 2, shock=3.0)
    options = reference.zero_options(zeros, None)
    model = SarmanovCount(counts + 1, exog, family="gamma_count", kernel=kernel, **options)
    result = model.fit()
    params = result.params.to_numpy()
    values = reference.corners(model, params)
    assert result.at_boundary
    assert values.min() > -1e-9
    gradient = reference.differences(lambda x: reference.loglikeobs(model, x).sum(), params, 1e-6)
    assert values.min() < 1e-7
    normals = reference.differences(lambda x: reference.corners(model, x)[values < 1e-7], params)
    assert optimize.nnls(normals.T, -gradient)[1] < 1e-5 * np.linalg.norm(gradient)


def simulate(rng, family, kernel, params, exog, **options):
    template = np.tile([[1], [2]], (len(exog) // 2, options.pop("n_counts", 2)))
    model = SarmanovCount(template, exog, family=family, kernel=kernel, **options)
    return law_of_rows(model.spec, np.asarray(params), model.observed.rows).sample(rng).T


@pytest.mark.parametrize(("family", "kernel"), CASES)
def test_simulations_recover_their_parameters(family, kernel):
    rng = np.random.default_rng(2)
    exog = np.column_stack([np.ones(4000), np.arange(4000) % 3 - 1])
    spread = {"poisson": [], "negbin": [0.3], "negbin1": [0.6]}.get(family, [1.5])
    truth = np.array([0.5, 0.2, *spread, -0.8, 0.2, -0.3, *spread, 0.55])
    options = {"exog_infl": [exog[:, :1], None], "zero_truncated": [False, True]}
    counts = simulate(rng, family, kernel, truth, exog, **options)
    result = SarmanovCount(counts, exog, family=family, kernel=kernel, **options).fit()
    miss = result.params - truth
    assert miss @ np.linalg.solve(result.cov_params(), miss) < stats.chi2.isf(1e-4, len(truth))


def test_three_counts_maximise_the_pairwise_likelihood():
    counts, exog = reference.shared_shock(np.random.default_rng(3), 120, 3, shock=1.0)
    model = PublishedCount(counts, exog[:, :2], kernel="gaussian_copula")
    result, pairs = model.fit(), [(0, 1, 0), (0, 2, 1), (1, 2, 2)]
    params = result.params.to_numpy()

    def pairwise(x):
        return sum(reference.pair_loglikeobs(model, x, *pair) for pair in pairs)

    scores = reference.differences(pairwise, params)
    assert_allclose(scores.sum(axis=0), 0, atol=1e-5)
    bread = np.linalg.inv(2 * reference.differences(model.score, params))
    assert_allclose(result.cov_params(), bread @ scores.T @ scores @ bread, atol=1e-7)
    apart = PublishedCount(counts, exog[:, :2], kernel="independent").fit()
    gains = pairwise(params).sum() - 2 * apart.llf
    assert result.test_independence()[::2] == pytest.approx((2 * gains, 3))

    tables, omega = reference.unpack(model, params)
    cdfs = [np.pad(table.cumsum(axis=1), [(0, 0), (1, 0)]) for table in tables]
    ends = [
        [cdf[range(120), y + side] for cdf, y in zip(cdfs, counts.T, strict=True)]
        for side in (0, 1)
    ]
    matrix = np.eye(3)
    matrix[np.triu_indices(3, 1)] = matrix[np.tril_indices(3, -1)] = omega
    normal = stats.multivariate_normal(cov=matrix, seed=0)
    boxes = [
        normal.cdf(high, lower_limit=low)
        for low, high in stats.norm.ppf(ends).transpose(2, 0, 1)[:8]
    ]
    assert_allclose(np.exp(model.loglikeobs(params)[:8]), boxes, rtol=1e-3, atol=2e-5)
    assert result.llf == pytest.approx(model.loglike(params), abs=0.01)


def test_counts_that_never_meet_hold_the_copula_at_its_cap():
    counts = np.repeat([[0, 0], [1, 0], [2, 0], [0, 1], [0, 2]], [900, 40, 3, 50, 2], axis=0)
    result = SarmanovCount(counts, family="poisson", kernel="gaussian_copula").fit()
    assert result.converged
    assert (result.held, result.params.iloc[-1]) == (["omega_y1_y2"], -0.9999)
    assert result.model.loglike(result.params) == pytest.approx(result.llf, abs=1e-5)
    assert np.isfinite(result.bse.iloc[:2]).all()
    # E[y1 y2] is 0, so the covariance is minus the product of the means.
    exact = -np.sqrt(np.exp(result.params.iloc[:2].sum()))
    assert result.correlation.iloc[0, 1] == pytest.approx(exact, rel=1e-6)
    assert result.correlation_bounds.iloc[0, 0] == pytest.approx(exact, rel=1e-6)
    assert "never occur together" in " ".join(result.summary().notes)


@pytest.mark.parametrize("n_counts", [2, 3, 5])
def test_the_latent_matrix_stays_positive_definite(n_counts):
    """Each row has exactly one event, or with two counts the same number of each."""
    rng = np.random.default_rng(4)
    counts = rng.multinomial(1, np.full(n_counts, 1 / n_counts), 300)
    counts = np.tile(rng.poisson(3, (300, 1)), 2) if n_counts == 2 else counts
    result = SarmanovCount(counts, family="poisson").fit()
    matrix = np.eye(n_counts)
    matrix[np.triu_indices(n_counts, 1)] = result.params.iloc[n_counts:]
    assert result.converged
    assert np.linalg.eigvalsh(matrix, "U")[0] == pytest.approx(1e-4, rel=1e-3)
    assert np.isfinite(result.llf)
    assert np.isfinite(result.bse.iloc[:n_counts]).all()


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_ten_counts_are_valid_at_every_corner(kernel):
    counts, exog = reference.shared_shock(np.random.default_rng(5), 300, 10, shock=0.6)
    model = SarmanovCount(counts, exog[:, :2], family="negbin", kernel=kernel)
    result = model.fit()
    assert result.converged
    if kernel == "laplace":
        assert reference.corners(model, result.params).min() == pytest.approx(0, abs=1e-9)
    else:
        assert_allclose(model.score(result.params)[result.bse.notna()], 0, atol=1e-4)
    assert (result.correlation.to_numpy() > 0).mean() > 0.9


@pytest.mark.slow
def test_auto_keeps_laplace_for_a_laplace_model():
    rng = np.random.default_rng(6)
    exog = np.column_stack([np.ones(500), np.arange(500) % 2])
    tables = [reference.mass("double_poisson", np.exp(exog @ [0, s]), 1.2) for s in (0.2, -0.2)]
    one, other = (table @ np.exp(-reference.SUPPORT) for table in tables)
    omega = 0.5 / max((one * (1 - other)).max(), ((1 - one) * other).max())
    kernels = [
        SarmanovCount(reference.draw_pair(rng, *tables, omega), exog).kernel for _ in range(200)
    ]
    assert kernels.count("laplace") >= 190


def test_auto_takes_the_copula_and_says_why():
    tariffs = SarmanovCount.from_formula("incumbent + entrant ~ year92", sgdyn.datasets.tariffs())
    result = tariffs.fit()
    assert tariffs.kernel == "gaussian_copula"
    assert result.correlation.iloc[0, 1] == pytest.approx(0.38, abs=0.01)
    assert "too narrow a range" in result.summary().notes[1]
    rng = np.random.default_rng(7)
    strong = SarmanovCount(rng.poisson(0.2, (500, 2)) + rng.poisson(0.8, (500, 1))).fit()
    assert "cannot reach the data's dependence" in strong.summary().notes[1]


@pytest.mark.parametrize("kernel", ["rank", "gaussian_copula"])
def test_the_average_correlation_and_score_test_match_plain_sums(kernel):
    counts, exog = reference.shared_shock(np.random.default_rng(8), 150, 2)
    result = SarmanovCount(counts, exog, kernel=kernel).fit()
    matrices = law_of_rows(
        result.model.spec, np.asarray(result.params), result.model.observed.rows
    ).covariance()
    average = np.mean(matrices[0, 1] / np.sqrt(matrices[0, 0] * matrices[1, 1]))
    assert result.correlation.iloc[0, 1] == pytest.approx(average, rel=1e-9)

    null = result._record.independent_params
    tables, psi = reference.unpack(result.model, null)[0], reference.psi_tables(result.model, null)
    if kernel == "gaussian_copula":
        heights = [stats.norm.pdf(stats.norm.ppf(np.minimum(own.cumsum(1), 1))) for own in tables]
        parts = zip(heights, tables, strict=True)
        psi = [np.where(f > 1e-13, -np.diff(h, prepend=0) / (f + 1e-300), 0) for h, f in parts]
    score = psi[0][range(150), counts[:, 0]] @ psi[1][range(150), counts[:, 1]]
    variance = (tables[0] * psi[0] ** 2).sum(axis=1) @ (tables[1] * psi[1] ** 2).sum(axis=1)
    assert result.test_independence("score").statistic == pytest.approx(score**2 / variance, 1e-7)


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_the_profile_matches_a_general_optimiser(kernel):
    counts, exog = reference.shared_shock(np.random.default_rng(9), 200, 2, shock=0.1)
    model = SarmanovCount(counts, exog[:, :1], kernel=kernel)
    result = model.fit()
    values = result.params.iloc[-1] + np.array([-0.2, 0, 0.1])

    def maximum(omega):
        found = optimize.minimize(
            lambda x: (-model.loglike([*x, omega]), -model.score([*x, omega])[:-1]),
            result.params.iloc[:-1],
            jac=True,
            bounds=[(None, None), (0.05, None)] * 2,
            tol=1e-13,
        )
        return -found.fun

    expected = list(map(maximum, values))
    assert_allclose(
        plots._profile(result.model.spec, result._record, result._estimate, 0, values),
        expected,
        atol=1e-7,
    )


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
@pytest.mark.parametrize("method", ["ml", "two_step"])
def test_a_large_samples_profile_is_right_to_the_eye(kernel, method, monkeypatch):
    counts, exog = reference.shared_shock(np.random.default_rng(9), 400, 2, shock=1.0)
    result = SarmanovCount(counts, exog, kernel=kernel).fit(method=method)
    values = result.params.iloc[-1] * np.linspace(0, 1, 9)
    exact = plots._profile(result.model.spec, result._record, result._estimate, 0, values)
    monkeypatch.setattr(plots, "_EXACT_PROFILE_ROWS", 1)
    assert_allclose(
        plots._profile(result.model.spec, result._record, result._estimate, 0, values),
        exact,
        atol=0.01 * np.ptp(exact),
    )
