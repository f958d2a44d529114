"""The default errors with clusters, against refits that leave each cluster out."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import sgdyn

POISSON = {"family": "poisson", "kernel": "independent"}
TWO_WAYS = {"cov_kwds": {"groups": ["firm", "year"]}}
model = sgdyn.SarmanovCount.from_formula


def panel(seed, n_firms=12, n_years=8, absorbed=False):
    """Shocks to firms and to years. Those that survive absorbed effects have unequal loadings."""
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(n_firms * n_years), n_years)
    of_firm = rng.normal(size=n_years)[year] if absorbed else 1
    of_year = rng.normal(size=n_firms)[firm] if absorbed else 1
    shocks = of_firm * rng.normal(size=(2, n_firms))[:, firm]
    shocks += of_year * rng.normal(size=(2, n_years))[:, year]
    x = 0.7 * rng.normal(size=len(firm)) + 0.5 * shocks[0]
    a, b = rng.poisson(np.exp(1.5 + 0.3 * x + 0.3 * shocks[1]), (2, len(x)))
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "a": a, "b": b})


def left_out(counts, design, clusters):
    """Return the jackknife variance from statsmodels, by one Newton step without each cluster."""
    params = sm.Poisson(counts, design).fit(disp=0, tol=1e-12).params
    rests = [sm.Poisson(counts[clusters != k], design[clusters != k]) for k in np.unique(clusters)]
    moves = np.array([np.linalg.solve(rest.hessian(params), rest.score(params)) for rest in rests])
    return moves.T @ moves


def test_one_way_is_the_jackknife():
    data = panel(0)
    expected = left_out(data.a.to_numpy(), sm.add_constant(data.x.to_numpy()), data.year.to_numpy())
    result = model("a ~ x", data, **POISSON).fit(cov_kwds={"groups": "year"})
    assert_allclose(result.bse, np.diag(expected) ** 0.5, rtol=0.005)
    assert result.df_resid_inference == 7


def test_two_ways_add_their_jackknives_less_the_plain_cells():
    data = panel(1)
    counts, design = data.a.to_numpy(), sm.add_constant(data.x.to_numpy())
    expected = sum(left_out(counts, design, data[way].to_numpy()) for way in ("firm", "year"))
    expected -= sm.Poisson(counts, design).fit(disp=0, cov_type="HC0").cov_params()
    result = model("a ~ x", data, **POISSON).fit(**TWO_WAYS)
    assert_allclose(result.bse, np.diag(expected) ** 0.5, rtol=0.005)
    result.save(file := io.BytesIO(), remove_data=True)
    file.seek(0)
    assert "as in a jackknife" in " ".join(str(sgdyn.load(file).summary()).split())


def test_a_shared_slope_has_the_jackknife_of_the_stacked_regression():
    data = panel(2)
    design = np.column_stack([np.eye(2).repeat(len(data), axis=0), np.tile(data.x, 2)])
    expected = left_out(np.r_[data.a, data.b], design, np.tile(data.year, 2))
    result = model("a + b ~ x", data, **POISSON).fit_constrained(
        shared="x", cov_kwds={"groups": "year"}
    )
    assert_allclose(result.bse["a_x"], expected[2, 2] ** 0.5, rtol=0.005)


def test_merged_rows_and_dummies_for_the_clusters_change_nothing():
    data = panel(3).assign(x=lambda d: 1.0 * (d.x > 0), a=lambda d: d.a.clip(2, 5))
    apart = data.assign(x=data.x + 1e-10 * np.arange(len(data)))
    merged, unmerged = (model("a + b ~ x", each).fit(**TWO_WAYS) for each in (data, apart))
    assert_allclose(merged.bse, unmerged.bse, rtol=1e-4)
    with pytest.warns(UserWarning, match="12 clusters for 13 parameters, joint tests fail"):
        dummies = model("a ~ x + C(firm)", data, **POISSON).fit(cov_kwds={"groups": "firm"})
    absorbed = model("a ~ x | firm", data, **POISSON).fit()
    assert_allclose(dummies.bse["x"], absorbed.bse["x"], rtol=1e-3)


def test_two_ways_that_cancel_leave_an_error():
    """On a chessboard every firm's and every year's residuals add up to nearly 0."""
    data = panel(4, 8, 8).assign(a=lambda d: 3 + 4 * ((d.firm + d.year) % 2) + (d.index == 0))
    fitted = model("a ~ 1", data, **POISSON)
    one_way = fitted.fit(cov_kwds={"groups": "firm"}).bse
    assert_allclose(fitted.fit(**TWO_WAYS).bse, one_way / np.sqrt(2))


@pytest.mark.slow
@pytest.mark.parametrize("effects", ["", " | firm + year"])
@pytest.mark.parametrize("shape", [(50, 10), (30, 30)])
def test_two_way_intervals_cover(shape, effects):
    panels = (panel(seed, *shape, absorbed=bool(effects)) for seed in range(1000))
    limits = np.array(
        [
            model("a ~ x" + effects, each, **POISSON).fit(**TWO_WAYS).conf_int().loc["x"]
            for each in panels
        ]
    )
    # 2.5 standard errors of the share, either side of 95%
    assert 0.933 < np.mean((limits[:, 0] < 0.3) & (limits[:, 1] > 0.3)) < 0.967
