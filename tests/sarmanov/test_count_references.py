"""Published fits, and fits by a separate implementation with plain sums and SLSQP."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from published import PublishedCount
from scipy import stats

import sgdyn
from sgdyn import SarmanovCount

TARIFFS = ["incumbent ~ year92", "entrant ~ year92"]


def health_model(real_data, counts, **options):
    survey = real_data("ahs_1977")
    formula = f"{counts} ~ {' + '.join(survey.columns[:12])}"
    return PublishedCount.from_formula(formula, survey, **{"kernel": "laplace"} | options)


@pytest.mark.parametrize(
    ("options", "llf", "thetas", "dependence"),
    [
        ({"kernel": "independent"}, -1986.9261, [2.4529, 1.7415], None),
        ({}, -1968.2107, [2.4560, 1.7875], 15.950),
        ({"dependence": "rho"}, -1971.6577, [2.4414, 1.7852], 0.04743),
        (
            {"dependence": "rho", "family": "double_poisson_stirling"},
            -1972.0273,
            [2.4570, 1.8045],
            0.04782,
        ),
        ({"kernel": "rank"}, -1951.8061, [2.4104, 1.7501], 1.0001),
        ({"zero_truncated": True}, -1949.3858, [2.4765, 1.7137], 47.66),
        ({"family": "gamma_count"}, -1967.1876, [2.8572, 2.0373], 15.824),
    ],
)
def test_tariffs(options, llf, thetas, dependence):
    result = PublishedCount.from_formula(
        TARIFFS, sgdyn.datasets.tariffs(), **{"kernel": "laplace"} | options
    ).fit()
    assert result.llf == pytest.approx(llf, abs=2e-3)
    assert_allclose(result.params.filter(regex="theta|shape"), thetas, atol=1e-4)
    assert result.at_boundary == (dependence is not None)
    assert result.invalid_rows == 0
    if dependence:
        assert result.params.iloc[-1] == pytest.approx(dependence, rel=1e-4)
        assert result.correlation.iloc[0, 1] == pytest.approx(result.correlation_bounds.iloc[0, 1])


def test_tariffs_take_the_copula():
    result = PublishedCount.from_formula(TARIFFS, sgdyn.datasets.tariffs()).fit()
    assert result.llf == pytest.approx(-1942.0361, abs=2e-3)
    assert_allclose(result.params.filter(regex="theta|omega"), [2.4491, 1.7403, 0.39657], atol=1e-4)


def test_copulas_on_health_data(real_data):
    formula, data = "docvis + hospvis ~ outwork + kids", real_data("german_health_1984")
    german = PublishedCount.from_formula(formula, data, family="negbin", kernel="gaussian_copula")
    australian = health_model(real_data, "doctorco + prescrib", kernel="gaussian_copula")
    for model, llf, omega in [(german, -9615.3173, 0.3572), (australian, -8582.8773, 0.3269)]:
        result = model.fit()
        assert result.llf == pytest.approx(llf, abs=2e-3)
        assert result.params.iloc[-1] == pytest.approx(omega, abs=1e-4)


def test_soybeans_show_their_dependence_to_the_copula(real_data):
    result = PublishedCount.from_formula("seeds + tpods ~ K + C(water)", real_data("soybean")).fit()
    assert result.llf == pytest.approx(-547.4482, abs=2e-3)
    assert result.params.iloc[-1] == pytest.approx(0.9571, abs=1e-4)
    assert result.correlation.iloc[0, 1] > 0.95


def test_fertility_matches_winkelmann_1995(real_data):
    data = real_data("fertility")
    formula = f"children ~ {' + '.join(data.columns[1:])}"
    result = PublishedCount.from_formula(formula, data, family="gamma_count").fit()
    log_shape = np.log(result.params["shape"])
    assert result.llf == pytest.approx(-2078.22, abs=0.01)
    assert_allclose([log_shape, log_shape + result.params["Intercept"]], [0.364, 1.557], atol=1e-3)


def test_tariff_coefficients():
    result = PublishedCount.from_formula(TARIFFS, sgdyn.datasets.tariffs(), kernel="laplace").fit()
    expected = {
        "incumbent_Intercept": 1.27036,
        "incumbent_year92": 0.15572,
        "entrant_Intercept": 1.25881,
        "entrant_year92": 0.12122,
    }
    assert_allclose(result.params[list(expected)], list(expected.values()), atol=1e-5)
    assert result.test_independence().statistic == pytest.approx(37.4308, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "llf", "alphas", "rhos", "invalid_rows"),
    [
        ("poisson", -15843.56, [], [0.0453, 0.1473, -0.0316, 0.0788, 0.0362, -0.0712], 2137),
        (
            "negbin",
            -14584.67,
            [1.094, 8.912, 0.307, 0.742],
            [0.0141, 0.1587, -0.0421, 0.0412, 0.0171, -0.0818],
            2534,
        ),
    ],
)
def test_famoye_2014_table_2(real_data, family, llf, alphas, rhos, invalid_rows):
    counts = "doctorco + nondocco + prescrib + nonpresc"
    result = health_model(real_data, counts, family=family, dependence="rho").fit(constrain=False)
    assert result.llf == pytest.approx(llf, abs=0.01)
    assert_allclose(result.params.filter(like="_alpha"), alphas, atol=1e-3)
    assert_allclose(result.params.filter(like="rho_"), rhos, atol=1e-4)
    assert result.invalid_rows == invalid_rows
    assert f"not a distribution in {invalid_rows:,} rows" in str(result.summary())


def test_german_visits_match_rpbnb(real_data):
    formula, data = "docvis + hospvis ~ outwork + kids", real_data("german_health_1984")
    result = PublishedCount.from_formula(formula, data, family="negbin", kernel="laplace").fit()
    assert result.llf == pytest.approx(-9642.6153, abs=2e-3)
    # rpbnb stops a thousandth of a standard error short: its coefficients have a lower likelihood.
    published = np.r_[1.056658, 0.515786, -0.313821, result.params.iloc[3:]]
    assert_allclose((result.params - published) / result.bse, 0, atol=1e-3)
    assert result.model.loglike(published) < result.llf
    assert result.params.iloc[-1] == pytest.approx(1.6516, abs=1e-4)
    assert not result.at_boundary


@pytest.mark.parametrize(
    ("family", "llf", "omega"),
    [("negbin", -8543.1060, 1.6241), ("double_poisson", -8603.3898, 1.4896)],
)
def test_health_survey_on_its_bound(real_data, family, llf, omega):
    result = health_model(real_data, "doctorco + prescrib", family=family).fit()
    assert result.llf == pytest.approx(llf, abs=2e-3)
    assert result.params["omega_doctorco_prescrib"] == pytest.approx(omega, abs=1e-4)
    assert result.at_boundary
    assert result.invalid_rows == 0


@pytest.mark.parametrize("kernel", ["laplace", "independent"])
def test_soybean_means_are_too_large_for_laplace(real_data, kernel):
    formula = "seeds + tpods ~ K + C(water)"
    result = PublishedCount.from_formula(formula, real_data("soybean"), kernel=kernel).fit()
    assert result.llf == pytest.approx(-638.8105, abs=2e-3)
    assert result.held == (["omega_seeds_tpods"] if kernel == "laplace" else [])
    assert ("no evidence of independence" in " ".join(result.summary().notes)) == bool(result.held)


@pytest.mark.parametrize(
    ("family", "llf", "log_dispersion"),
    [("double_poisson", -121.7930, -0.8659), ("gamma_count", -121.6509, -0.9273)],
)
def test_sitophilus_matches_flexcm(real_data, family, llf, log_dispersion):
    data = real_data("sitophilus")
    result = PublishedCount.from_formula("ninsect ~ extract", data, family=family).fit()
    assert result.llf == pytest.approx(llf, abs=2e-3)
    assert np.log(result.params.iloc[-1]) == pytest.approx(log_dispersion, abs=1e-4)


@pytest.mark.parametrize("family", ["double_poisson_stirling", "com_poisson", "gamma_count"])
def test_three_families_end_in_the_geometric(real_data, family):
    data = real_data("german_health_1984")
    result = PublishedCount.from_formula("docvis ~ outwork", data, family=family).fit()
    means = data.groupby("outwork")["docvis"].transform("mean")
    assert len(result.held) == 1
    assert result.llf == pytest.approx(
        stats.nbinom.logpmf(data.docvis, 1, 1 / (1 + means)).sum(), abs=2e-3
    )
    assert_allclose(result.fittedvalues, means, rtol=1e-6)


def test_german_doctor_visits_have_no_finite_theta(real_data):
    data = real_data("german_health_1984")
    result = PublishedCount.from_formula("docvis ~ outwork + kids", data).fit()
    assert result.llf == pytest.approx(-8360.5835, abs=2e-3)
    assert result.converged
    assert result.held == ["theta"]
    assert result.bse.isna().tolist() == [False, False, False, True]
    # In an exponential family the residuals are orthogonal to the regressors.
    assert_allclose(result.resid @ result.model.exog[0], 0, atol=1e-6)
    assert_allclose(result.fittedvalues + result.resid, data["docvis"], atol=1e-12)
    (note,) = result.summary().notes
    assert "theta has no finite optimum" in note
    assert "negbin" in note


@pytest.mark.parametrize(
    ("name", "formula", "llf", "params"),
    [
        ("tariffs", "incumbent ~ year92", -948.6162, [1.27204, 0.15564, 2.4529]),
        (
            "fertility",
            "children ~ years_school + age_marriage",
            -2142.2457,
            [2.55163, -0.10091, -0.03360, 1.2054],
        ),
        (
            "soybean",
            "seeds ~ K + C(water)",
            -350.1942,
            [4.84709, 0.21054, 0.25638, 0.26232, 0.2348],
        ),
        (
            "ahs_1977",
            "doctorco ~ sex + age + illness",
            -3430.3930,
            [-2.32929, 0.23005, 0.86193, 0.34022, 0.1185],
        ),
    ],
)
def test_the_double_poisson_by_its_mean(real_data, name, formula, llf, params):
    result = SarmanovCount.from_formula(formula, real_data(name), family="double_poisson").fit()
    assert result.llf == pytest.approx(llf, abs=2e-3)
    assert_allclose(result.params.iloc[:-1], params[:-1], atol=1e-5)
    assert result.params["theta"] == pytest.approx(params[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "count", "regressors", "family", "hurdle", "llf"),
    [
        ("french_motor_claims", "Damage", "DrivGender + VehGas + Area", "poisson", 0, -1169.5529),
        ("french_motor_claims", "Fire", "DrivGender + VehGas + Area", "negbin", 1, -166.0323),
        ("french_motor_claims", "Windscreen", "DrivGender + VehGas + Area", "negbin", 0, -3152.169),
        ("hunting_bioko", "OT", "METHOD + SEX + C(ALT)", "negbin", 0, -1254.3642),
        ("football_epl", "homeTeamGoals", "homeTeam", "poisson", 0, -4694.7361),
    ],
)
def test_zero_models_reach_pscl(real_data, name, count, regressors, family, hurdle, llf):
    """R's zeroinfl and hurdle, on the first 15,000 rows, where some category is at a limit."""
    options = {"family": family, "inflation_formula": regressors, "zero_truncated": bool(hurdle)}
    model = SarmanovCount.from_formula(
        f"{count} ~ {regressors}", real_data(name)[:15_000], **options
    )
    result = model.fit()
    assert result.held
    assert result.llf == pytest.approx(llf, abs=2e-3)
    assert np.isfinite(result.bse.drop(result.held)).all()


HEALTH = "sex + age + agesq + income + levyplus + freepoor + freepera + illness + actdays + hscore"
SIX_COUNTS = {
    "ahs_1977": "doctorco + nondocco + hospadmi + hospdays + prescrib + nonpresc"
    f" ~ {HEALTH} + chcond1 + chcond2",
    "french_motor_claims": "Damage + Fire + Other + Theft + TPL + Windscreen ~ DrivGender + VehGas"
    " + BonusMalus",
}
PAIRS = {
    "german_health_1984": ("docvis + hospvis ~ outwork + kids + age", {}),
    "german_health_1984_88": ("docvis + hospvis ~ outwork + kids + age + female", {}),
    "french_motor_claims": ("Fire + Theft ~ DrivAge + DrivGender + VehGas", {}),
    "football_epl": ("homeTeamGoals + awayTeamGoals ~ homeTeam + awayTeam", {}),
    "hunting_bioko": ("BD + OT ~ SEX + METHOD + ALT", {"exposure": "OFFSET"}),
    "shunters": ("x + y ~ 1", {}),
    "bacon_eggs": ("x1 + x2 ~ 1", {"freq_weights": "y"}),
    "soybean": ("seeds + tpods ~ K + C(water)", {}),
    "fertility": ("children ~ german + years_school + religion + age_marriage", {}),
    "sitophilus": ("ninsect ~ extract", {}),
}


def assert_valid_optimum(result):
    assert result.converged
    assert result.mle_retvals["kkt_residual"] < 1e-6
    assert result.invalid_rows == 0
    assert np.isfinite(result.bse.drop(result.held)).all()
    # With many regressors the fit maximises an adjusted likelihood, whose score this is not.
    if not (result.at_boundary or result._record.adjusted):
        # Twice what a Newton step would gain, from the score itself.
        score = result.model.score(result.params)
        if result.fit_method == "two_step":
            score[: result.model.spec.parameters.dependence.start] = 0
        assert score @ result.cov_params() @ score < 1e-5


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "double_poisson_stirling", "kernel": "laplace"},
        pytest.param({"family": "negbin"}, marks=pytest.mark.slow),
    ],
    ids=["default", "stirling", "negbin"],
)
def test_real_data_converge_to_a_valid_model(real_data, name, options):
    formula, parts = PAIRS[name]
    result = SarmanovCount.from_formula(formula, real_data(name), **parts, **options).fit()
    assert_valid_optimum(result)
    assert result.llf >= result.llnull - 1e-8
    assert max(map(len, str(result.summary()).splitlines())) <= 78


@pytest.mark.parametrize("name", PAIRS)
def test_default_coefficients_are_near_those_of_the_simple_rivals(real_data, name):
    formula, parts = PAIRS[name]
    default, *rivals = (
        SarmanovCount.from_formula(formula, real_data(name), family=family, **parts).fit()
        for family in ("auto", "poisson", "negbin")
    )
    names = [name for name in rivals[0].params.index if not name.startswith("omega")]
    gaps = [((default.params - rival.params) / rival.bse)[names].abs().max() for rival in rivals]
    assert min(gaps) < 1


@pytest.mark.parametrize("name", SIX_COUNTS)
@pytest.mark.parametrize("kernel", ["laplace", "auto"])
def test_six_real_counts_converge(real_data, name, kernel):
    model = SarmanovCount.from_formula(SIX_COUNTS[name], real_data(name), kernel=kernel)
    assert model.kernel == ("gaussian_copula" if kernel == "auto" else kernel)
    assert_valid_optimum(model.fit())
