"""Robust and clustered standard errors, and the tests of dispersion and independence."""

import count_reference as reference
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from sgdyn import SarmanovCount


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    counts, exog = reference.shared_shock(rng, 400, 2, shock=0.1)
    columns = {"a": counts[:, 0], "b": counts[:, 1], "x": exog[:, 1].round(1)}
    return pd.DataFrame(columns | {"firm": rng.integers(40, size=400)}, rng.permutation(400))


def clustered(groups):
    return {"cov_type": "cluster", "cov_kwds": {"groups": groups}}


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "cluster"])
def test_sandwiches_match_statsmodels(data, cov_type):
    errors = clustered(data.firm) if cov_type == "cluster" else {"cov_type": cov_type}
    ours = SarmanovCount.from_formula("a ~ x", data, family="poisson").fit(**errors)
    theirs = sm.Poisson(data.a, sm.add_constant(data.x)).fit(disp=0, **errors)
    # statsmodels leaves HC1's correction out of likelihood models.
    factor = 400 / 398 if cov_type == "HC1" else 1
    assert_allclose(ours.cov_params(), factor * theirs.cov_params(), rtol=1e-6)


@pytest.mark.parametrize("kernel", ["laplace", "gaussian_copula"])
def test_a_joint_sandwich_and_its_wald_test(data, kernel):
    model = SarmanovCount.from_formula("a + b ~ x", data, kernel=kernel)
    result = model.fit(cov_type="HC0")
    scores = reference.differences(lambda x: reference.loglikeobs(model, x), result.params.values)
    bread = np.linalg.inv(model.hessian(result.params))
    assert_allclose(result.cov_params(), bread @ scores.T @ scores @ bread, rtol=1e-5, atol=1e-8)
    assert result.test_independence().statistic == pytest.approx(result.tvalues.iloc[-1] ** 2)
    assert "Independence Wald" in str(result.summary())


def test_clusters_follow_their_rows(data):
    data.loc[[3, 50], "x"] = np.nan
    model = SarmanovCount.from_formula("a + b ~ x", data)
    expected = SarmanovCount.from_formula("a + b ~ x", data.dropna()).fit(**clustered("firm"))
    firms = data.firm
    for groups in ("firm", firms.sort_index(), firms.values, data.dropna().firm, firms.astype(str)):
        assert_allclose(model.fit(**clustered(groups)).bse, expected.bse, rtol=1e-8)
    expected.remove_data()
    assert "Clusters: 40" in " ".join(str(expected.summary()).split())


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ({"cov_type": "HC3"}, "cov_type must be one of"),
        ({"cov_type": "cluster"}, "needs cov_kwds"),
        ({"cov_type": "HC1", "cov_kwds": {"groups": "firm"}}, "needs cov_kwds"),
        (clustered("town"), "no column 'town'"),
        (clustered(np.zeros(400)), "at least two clusters"),
        (clustered(np.arange(9)), "each of 400 rows"),
        (clustered(pd.Series(range(399))), "lacks row 399"),
        (clustered(["", "a", "b", "c"] * 100), "Row 62 has no cluster"),
        ({"constrain": False}, "needs kernel='laplace'"),
    ],
)
def test_bad_options_are_refused(data, errors, message):
    with pytest.raises(ValueError, match=message):
        SarmanovCount.from_formula("a + b ~ x", data, kernel="rank").fit(**errors)


def test_the_dispersion_test_is_the_ratio_against_poisson(data):
    def fit(formula, family):
        model = SarmanovCount.from_formula(formula, data, family=family, kernel="rank")
        return model.fit(cov_type="nonrobust")

    result = fit("a + b ~ x", "double_poisson")
    for count, family, df in [(None, "poisson", 2), ("b", ["double_poisson", "poisson"], 1)]:
        ratio = 2 * (result.llf - fit("a + b ~ x", family).llf)
        assert_allclose(result.test_dispersion(count), [ratio, stats.chi2.sf(ratio, df), df], 1e-6)
    exog = sm.add_constant(data.x)
    wide, narrow = (peer(data.a, exog).fit(disp=0) for peer in (sm.NegativeBinomial, sm.Poisson))
    half = stats.chi2.sf(2 * (wide.llf - narrow.llf), 1) / 2
    assert fit("a ~ x", "negbin").test_dispersion().pvalue == pytest.approx(half, rel=1e-5)
    with pytest.raises(ValueError, match="no dispersion to test"):
        fit("a ~ x", "poisson").test_dispersion()


def test_the_robust_dispersion_test_has_the_known_negative_binomial_score(data):
    result = SarmanovCount.from_formula("a ~ 1", data, family="negbin").fit(cov_type="robust")
    residuals = data.a - data.a.mean()
    # Dean and Lawless's score, with a leverage of 1 / 400 in each row.
    scores = residuals**2 - data.a + data.a.mean() / 400
    assert result.test_dispersion().statistic == pytest.approx(
        scores.sum() ** 2 / (scores @ scores) * (1 - 1 / 400)
    )


def test_the_dispersion_test_gives_each_count_and_its_direction():
    rng = np.random.default_rng(1)
    counts = {"wide": rng.negative_binomial(2, 0.4, 300), "narrow": rng.binomial(5, 0.6, 300)}
    model = SarmanovCount(pd.DataFrame(counts | {"even": rng.poisson(3, 300)}))
    for cov_type in ("robust", "nonrobust"):
        result = model.fit(cov_type=cov_type)
        statistic, _, df = test = result.test_dispersion()
        each = test.by_count
        assert each.direction[:2].tolist() == ["overdispersed", "underdispersed"]
        assert (each.pvalue < 0.001).tolist() == [True, True, False]
        assert_allclose(result.test_dispersion("narrow"), each.loc["narrow"].iloc[:3].astype(float))
        assert (df, statistic > each.statistic.max()) == (3, True)
        assert "underdispersed" in str(test).splitlines()[5]


def test_a_few_huge_counts_do_not_hide_overdispersion():
    counts = np.r_[np.random.default_rng(3).poisson(3, 198), 300, 800]
    assert SarmanovCount(counts).fit().test_dispersion().pvalue < 1e-10


def test_the_default_errors_are_the_sandwich_with_leverages(data):
    exog = sm.add_constant(data.x.to_numpy())
    peer = sm.GLM(data.a.to_numpy(), exog, sm.families.Poisson()).fit(tol=1e-12)
    h = peer.get_hat_matrix_diag()
    squares = peer.resid_response**2 / (1 - h) / (1 - np.maximum(h - h.mean(), 0)) ** 2
    # The restored scores no longer add up to zero, and are centred.
    total = exog.T @ (np.sqrt(squares) * np.sign(peer.resid_response))
    middle = exog.T * squares @ exog - np.outer(total, total) / 400
    expected = peer.cov_params() @ middle @ peer.cov_params()
    result = SarmanovCount.from_formula("a ~ x", data, family="poisson").fit()
    assert result.cov_type == "robust"
    assert_allclose(result.cov_params(), expected, rtol=1e-6)


def test_a_row_with_its_own_dummy_keeps_the_models_error(data):
    data = data.assign(own=np.arange(400) == 0, a=np.r_[4, data.a[1:]])
    result = SarmanovCount.from_formula("a ~ own", data, family="poisson").fit()
    assert result.get_prediction(data[:1], which="linear").se.item() == pytest.approx(4**-0.5)


@pytest.mark.filterwarnings("ignore:With 40 clusters")
@pytest.mark.parametrize("cov_type", ["robust", "HC1", "cluster"])
@pytest.mark.parametrize("kernel", ["independent", "auto"])
def test_a_counts_errors_do_not_depend_on_the_other_counts(data, cov_type, kernel):
    errors = clustered("firm") if cov_type == "cluster" else {"cov_type": cov_type}
    alone = SarmanovCount.from_formula("a ~ x", data).fit(**errors)
    joint = SarmanovCount.from_formula(["a ~ x", "b ~ C(firm)"], data, kernel=kernel).fit(**errors)
    assert_allclose(joint.cov_params().iloc[:3, :3], alone.cov_params(), rtol=1e-7)


def test_a_cubic_in_the_year_has_the_errors_of_the_centred_one(data):
    years, found = np.random.default_rng(2).integers(2005, 2017, 400), []
    for frame in (data.assign(t=years), data.assign(t=years - 2010)):
        result = SarmanovCount.from_formula("a ~ t + I(t**2) + I(t**3)", frame).fit()
        boot = result.bootstrap(20, k_steps=1)
        linear = boot.resamples.iloc[:, :4] @ result.model.exog[0][0]
        assert boot.get_prediction(frame[:1], which="linear").se.item() == pytest.approx(
            linear.std(), rel=1e-3
        )
        errors = [result.get_prediction(frame[:2], which=which).se for which in ("mean", "var")]
        test = result.wald_test(np.eye(5)[1:4], scalar=True)
        found.append(np.r_[*errors, result.get_margeff().margeff_se, test.statistic])
    assert_allclose(*found, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["double_poisson", "negbin"])
@pytest.mark.parametrize("n_counts", [2, 3])
def test_sizes_under_independent_poisson_counts(family, n_counts):
    rng = np.random.default_rng(1)
    exog = sm.add_constant(np.arange(1000) % 2)
    pvalues = []
    for _ in range(600):
        counts = rng.poisson(2 + exog[:, 1:], (1000, n_counts))
        result = SarmanovCount(counts, exog, family=family, kernel="gaussian_copula").fit()
        tests = [result.test_independence(method) for method in ("lr", "score", "wald")]
        pvalues.append([test.pvalue for test in (*tests, result.test_dispersion())])
    assert_allclose(np.mean(np.less(pvalues, 0.05), axis=0), 0.05, atol=0.027)
