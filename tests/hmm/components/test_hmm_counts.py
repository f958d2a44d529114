import io
import pickle
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from options_reference import build, check_derivatives, coverage_by_kind, heights
from scipy import stats
from scipy.special import logsumexp

import sgdyn
from sgdyn.hmm.components.count_m_step import CountMStep

MATRIX, INITIAL = np.array([[0.93, 0.07], [0.05, 0.95]]), np.array([0.5, 0.5])
POISSON = {"family": "poisson", "kernel": "rank"}


def rank_table(mu, omega):
    """Return the joint mass of two Poisson counts under the rank kernel."""
    y = np.arange(40)[:, None]
    mass, psi = (
        stats.poisson.pmf(y, mu).T,
        (stats.poisson.sf(y, mu) - stats.poisson.cdf(y - 1, mu)).T,
    )
    return np.outer(*mass) * (1 + omega * np.outer(*psi))


def simulate(rng, mus, omegas, n_firms, n_periods, holes=0.0):
    tables = np.array([rank_table(*own) for own in zip(mus, omegas, strict=True)])
    groups = np.empty((n_firms, n_periods), dtype=int)
    for t in range(n_periods):
        groups[:, t] = rng.random(n_firms) < (MATRIX[groups[:, t - 1], 1] if t else INITIAL[1])
    cumulative = tables.reshape(2, -1).cumsum(axis=1)[groups.ravel()]
    counts = np.transpose(np.divmod((cumulative < rng.random((groups.size, 1))).sum(1), 40)) * 1.0
    counts[rng.random(counts.shape) < holes] = np.nan
    firm, time = np.indices(groups.shape).reshape(2, -1)
    frame = pd.DataFrame({"id": firm, "time": time, "truth": groups.ravel()})
    own = np.column_stack([np.log(mus), omegas]).ravel()
    params = np.r_[own, INITIAL[1], MATRIX[0, 1], MATRIX[1, 0]]
    return frame.assign(y1=counts[:, 0], y2=counts[:, 1]), params, tables


MUS, OMEGAS = [[1, 3], [5, 1.5]], [0.6, -0.6]


def test_the_likelihood_sums_over_paths_and_missing_counts():
    frame, params, tables = simulate(np.random.default_rng(0), MUS, OMEGAS, 12, 4, holes=0.25)
    total = 0
    for _, firm in frame.groupby("id"):
        rows = firm[["y1", "y2"]].to_numpy()
        seen = np.flatnonzero(~np.isnan(rows).all(axis=1))
        cells = [[slice(None) if np.isnan(y) else int(y) for y in row] for row in rows]
        masses = [
            [table[*cell].sum() for table in tables] for cell in cells[seen[0] : seen[-1] + 1]
        ]
        paths = np.array(list(product(range(2), repeat=len(masses))))
        logs = np.log(masses)[range(len(masses)), paths].sum(axis=1) + np.log(INITIAL[paths[:, 0]])
        total += logsumexp(logs + np.log(MATRIX[paths[:, :-1], paths[:, 1:]]).sum(axis=1))
    assert build(frame, **POISSON).loglike(params) == pytest.approx(total, rel=1e-10)
    assert build(frame, **POISSON).loglike(params * [1, 1, 5, 1, 1, 1, 1, 1, 1]) == -np.inf


def test_derivatives_with_missing_counts_and_covariates():
    frame = simulate(np.random.default_rng(1), MUS, OMEGAS, 15, 4, holes=0.15)[0]
    model = build(frame, family="double_poisson", kernel="laplace", transition_formula="id")
    groups = [0.1, 1.2, 1, 0.8, 0.5, 1.5, 0.9, 0.4, 1.1, -0.5]
    check_derivatives(model, [*groups, 0.05, -0.1, 0.4, 0.1, 0.2])


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("double_poisson", "laplace"),
        ("double_poisson", "gaussian_copula"),
        ("com_poisson", "rank"),
        ("negbin", "laplace"),
        pytest.param("gamma_count", "waiting_time", marks=pytest.mark.slow),
        ("double_poisson_stirling", "independent"),
    ],
)
def test_one_group_is_an_intercept_only_count_model(family, kernel):
    counts = sgdyn.datasets.tariffs()[["incumbent", "entrant"]]
    options = {"family": family, "kernel": kernel}
    peer = sgdyn.SarmanovCount(counts, parameterization="mu", **options).fit(cov_type="nonrobust")
    model = sgdyn.StrategicGroupHMM(counts.to_numpy().reshape(-1, 2, 2), 1, **options)
    fit = model.fit(cov_type="nonrobust")
    assert fit.converged
    assert fit.llf == pytest.approx(peer.llf, abs=1e-6)
    assert_allclose(fit.params, peer.params, rtol=1e-4, atol=1e-6)
    assert_allclose(fit.means.iloc[0], peer.predict().mean(), rtol=1e-5)
    if not peer.at_boundary:
        assert_allclose(fit.bse, peer.bse, rtol=1e-3)


@pytest.mark.slow
def test_three_counts_of_which_no_row_has_all():
    rng = np.random.default_rng(8)
    panel = rng.poisson(np.repeat([1, 5], 30)[:, None, None], (60, 4, 3)).astype(float)
    np.put_along_axis(panel, rng.integers(3, size=(60, 4, 1)), np.nan, axis=2)
    model = sgdyn.StrategicGroupHMM(panel, 2, dynamics="static", **POISSON)
    fit = model.fit(starts=1, n_jobs=1)
    assert fit.converged
    assert_allclose(fit.means, np.nanmean(panel.reshape(2, -1, 3), axis=1), rtol=0.05)
    check_derivatives(model, fit.params * 0.8)


@pytest.mark.slow
def test_groups_that_differ_only_in_dependence_are_recovered():
    frame, *_ = simulate(np.random.default_rng(2), [[3, 3]] * 2, [0.9, -0.9], 300, 15)
    fit = build(frame, **POISSON).fit(starts=2, n_jobs=1)
    omegas = fit.params.filter(like="omega")
    assert fit.converged
    assert_allclose(np.sort(omegas), [-0.9, 0.9], atol=0.25)
    assert ((fit.membership == omegas.argmin()) == frame.truth).mean() > 0.65


@pytest.mark.parametrize("omegas", [OMEGAS, [1, -1]], ids=["inside", "on the bound"])
def test_em_never_lowers_the_likelihood(omegas):
    frame = simulate(np.random.default_rng(3), MUS, omegas, 40, 6, holes=0.1)[0]
    model = build(frame, family="double_poisson", kernel="laplace")
    gains = np.diff(heights(model, [0.5, 1, 0.7, 1, 0, 1, 1, 0.5, 1, 0, 0.5, 0.3, 0.3], 20))
    assert gains.min() > -1e-9
    assert gains.sum() > 10


@pytest.fixture(scope="module")
def fitted():
    frame, truth, tables = simulate(np.random.default_rng(4), MUS, OMEGAS, 200, 8, holes=0.05)
    return frame, truth, tables, build(frame, **POISSON).fit(starts=2, n_jobs=1)


def test_recovery_and_the_questions_after_it(fitted):
    frame, truth, _, fit = fitted
    assert abs((fit.params - truth) / fit.bse).max() < 3
    assert_allclose(fit.means, np.exp(fit.params.filter(like="log_mu")).to_numpy().reshape(2, 2))
    assert_allclose(fit.interval("means").iloc[0, 1:], np.exp(fit.conf_int().iloc[0]), rtol=1e-3)
    checks = fit.residual_checks()
    assert_allclose(checks[["mean", "std", "autocorrelation"]], [[0, 1, 0]] * 2, atol=0.08)
    assert_allclose(fit.predict(frame, history=False), fit.smoothed_probabilities)
    assert fit.switches().probability.between(0, 1).all()
    plt.close(fit.plot_profiles())
    refit = build(fit.simulate(rng=1).reset_index(), **POISSON).fit(fit.params)
    assert abs((refit.params - fit.params) / fit.bse).max() < 3
    fit.save(stream := io.BytesIO(), remove_data=True)
    assert str(pickle.loads(stream.getvalue()).summary()) == str(fit.summary())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["firms", "parametric"])
def test_bootstrap(fitted, method):
    fit = fitted[-1]
    boot = fit.bootstrap(50, method)
    assert_allclose(boot.bse, fit.bse, rtol=0.35)
    assert_allclose(boot.interval("means"), fit.interval("means"), rtol=0.04)
    boot.save(stream := io.BytesIO(), remove_data=True)
    assert str(pickle.loads(stream.getvalue()).summary()) == str(boot.summary())


def test_forecast_intervals_are_the_mixtures_quantiles(fitted):
    _, truth, tables, fit = fitted
    result = fit.model.fit(truth, method="em", maxiter=0, tol=0)
    cumulative = result.forecast().to_numpy() @ tables.sum(axis=2).cumsum(axis=1)
    expected = (cumulative[..., None] < [0.025, 0.975]).sum(axis=1)
    assert_allclose(result.forecast(which="interval")["y1"], expected)


def test_a_group_that_never_shows_a_count():
    frame = simulate(np.random.default_rng(5), [[1, 3], [9, 1e-9]], [0.3, 0], 50, 6)[0]
    fit = build(frame, family="double_poisson", kernel="laplace").fit(starts=2)
    assert fit.converged
    held = ["log_mu[1, y2]", "theta[1, y2]", "omega[1, y1, y2]"]
    assert fit.bse.index[fit.bse.isna()].tolist() == held
    assert fit.means.iloc[1, 1] < 1e-6 < fit.interval("means").upper.iloc[3] < 0.05


@pytest.mark.parametrize("mean", [15, 500])
@pytest.mark.slow
def test_counts_too_large_for_the_laplace_kernel_still_fit(mean):
    rng = np.random.default_rng(7)
    panel = rng.poisson(mean * np.repeat([1, 3], 20)[:, None, None], (40, 4, 2))
    model = sgdyn.StrategicGroupHMM(panel, 2, family="double_poisson", kernel="laplace")
    fit = model.fit(starts=1, n_jobs=1)
    assert fit.converged
    assert_allclose(fit.means, panel.reshape(2, -1, 2).mean(axis=1), rtol=1e-3)
    # The data say nothing about omega, so its error is either missing or vast.
    assert not fit.bse["omega[1, y1, y2]"] < 1e4


def test_an_interrupt_in_the_m_step_stops_the_fit(fitted, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(CountMStep, "tabulate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted[-1].model.fit(fitted[1])


def test_refusals(fitted):
    frame, fit = fitted[0], fitted[-1]
    for kernel in (None, "auto"):
        with pytest.raises(ValueError, match="need a named kernel"):
            build(frame, family="negbin", kernel=kernel)
    with pytest.raises(ValueError, match="two counts only"):
        sgdyn.StrategicGroupHMM(np.ones((5, 5, 3)), 2, family="poisson", kernel="gaussian_copula")
    with pytest.raises(ValueError, match="fit_gibbs does not cover counts"):
        fit.model.fit_gibbs()
    for bad in (-1, 0.5):
        with pytest.raises(ValueError, match=f"'y1' is {bad} in row 0.*a count"):
            build(frame.assign(y1=bad), **POISSON)
        with pytest.raises(ValueError, match="a count"):
            fit.predict(frame.assign(y1=bad))


@pytest.mark.slow
def test_select_groups(fitted):
    assert set(sgdyn.select_groups(fitted[-1].model, [1, 2], folds=2).best.values()) == {2}


@pytest.mark.slow
def test_intervals_cover():
    def replicate(rng):
        frame, truth, _ = simulate(rng, MUS, OMEGAS, 150, 8, holes=0.05)
        return build(frame, **POISSON).fit(truth), truth

    coverage = coverage_by_kind(map(replicate, np.random.default_rng(6).spawn(200)))
    assert coverage.between(0.91, 0.99).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["double_poisson", "negbin"])
def test_the_german_health_panel_converges(real_data, family):
    options = {"entity": "id", "time": "year", "family": family, "kernel": "laplace"}
    data = real_data("german_health_1984_88")
    fit = sgdyn.StrategicGroupHMM.from_formula("docvis + hospvis", data, 2, **options).fit()
    assert fit.converged
    # The double Poisson cannot be as dispersed as the hospital visits of the sicker group.
    capped = ["log_mu[1, hospvis]", "theta[1, hospvis]"] if family == "double_poisson" else []
    assert fit.bse.index[fit.bse.isna()].tolist() == capped
    assert fit.llf > fit.llnull + 1000


def test_a_log_mu_that_reflects_a_cap_has_no_error():
    counts = np.random.default_rng(0).negative_binomial(0.1, 0.05, (100, 4, 1)).astype(float)
    fit = sgdyn.StrategicGroupHMM(counts, 1, family="double_poisson").fit()
    assert fit.bse.isna().all()
    assert fit.means.iloc[0, 0] == pytest.approx(counts.mean(), rel=1e-5)
    assert "held at its cap" in " ".join(fit.summary().notes)


@pytest.mark.slow
def test_double_poisson_groups_of_opposite_dependence_are_recovered():
    frame, params, _ = simulate(np.random.default_rng(3), MUS, OMEGAS, 300, 8)
    fit = build(frame, family="double_poisson", kernel="rank").fit(starts=2)
    truth = np.insert(params, [1, 2, 4, 5], 1.0)
    assert abs((fit.params - truth) / fit.bse).max() < 3.5


@pytest.mark.parametrize("family", ["double_poisson", "com_poisson", "gamma_count"])
@pytest.mark.parametrize("n_firms", [6, 40])
def test_draws_around_a_group_that_shows_two_values_keep_its_mean(family, n_firms):
    rng = np.random.default_rng(n_firms)
    low, high = rng.random((n_firms, 6, 1)) < 0.2, rng.poisson(9, (n_firms, 6, 1))
    counts = np.vstack([low, high]).astype(float)
    counts[0, 3:] = 9
    fit = sgdyn.StrategicGroupHMM(counts, 2, family=family).fit(starts=2)
    assert fit.switches().probability.iloc[0] > 0.9
    means = fit.model.spec.emission.means(fit._plausible(400))[:, 0, 0]
    zeros_and_ones = counts[:n_firms][counts[:n_firms] < 9]
    assert np.median(means) == pytest.approx(zeros_and_ones.mean(), abs=0.01)
    assert means.std() == pytest.approx(stats.sem(zeros_and_ones), rel=0.5)
