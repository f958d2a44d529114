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
    result = model.fit(cov_type="robust")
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
        ({"cov_kwds": {"groups": "firm"}}, "needs cov_kwds"),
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
        return SarmanovCount.from_formula(formula, data, family=family, kernel="rank").fit()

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
    scores = residuals**2 - data.a
    assert result.test_dispersion().statistic == pytest.approx(
        scores.sum() ** 2 / (scores @ scores)
    )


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
