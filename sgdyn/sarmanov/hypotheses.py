"""Tests of independence and of equidispersion."""

# ruff: noqa: PT028 (these are methods of the results, not tests for pytest)

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import chdtrc, comb

from sgdyn._base.checks import require_choice
from sgdyn._base.types import Floats
from sgdyn.counts.dispersion import dispersion_score_statistic, poisson_loglike

if TYPE_CHECKING:
    from sgdyn.sarmanov.results import SarmanovResults


class ChiSquareTest(NamedTuple):
    """A test statistic, its p-value and its degrees of freedom."""

    statistic: float
    pvalue: float
    df: int


def test_independence(self: SarmanovResults, method: str | None = None) -> ChiSquareTest:
    """Test that the counts are independent, given the regressors.

    Parameters
    ----------
    method : {"lr", "score", "wald"}, optional
        The likelihood ratio, the score test at the independent fit, or the Wald test. A bound
        that binds lowers the likelihood ratio, but not the others. The default is "lr", or
        after robust or clustered errors "wald", which alone uses them and leaves out held
        pairs. With clusters the others are refused. After a pairwise fit "lr" is twice the
        sum of the pairs' gains.

    Returns
    -------
    ChiSquareTest
        ``statistic``, ``pvalue`` and ``df``.
    """
    method = self._default_test if method is None else method
    require_choice("method", method, ("lr", "score", "wald"))
    df = len(self.model._pairs)
    if not df:
        raise ValueError(
            "The test needs two or more counts, and a kernel such as kernel='laplace'."
        )
    if method != "wald" and self._errors.n_clusters:
        raise ValueError(
            f"method={method!r} takes the rows as independent, and with clusters it rejects far "
            "too often. Use method='wald', or fit without clusters."
        )
    if method == "wald":
        places = np.arange(len(self.params))[self.model._blocks[-1]]
        places = places[~self._fit.held[places]]
        sparse = np.isin(places - self.model._blocks[-1].start, self._fit.sparse)
        values = np.where(sparse, self._fit.params[places], self._fit.one_step[places])
        block = self._covariance[np.ix_(places, places)]
        statistic, df = _wald_statistic(values, block), len(places)
    elif method == "score":
        statistic = self._score_statistic
    else:
        share = len(self.model.count_names) - 1 if self._fit.pairwise else 1
        statistic = max(2 * share * (self._fit.objective - self._fit.independent_llf), 0.0)
    return ChiSquareTest(statistic, float(chdtrc(df, statistic)), df)


def test_dispersion(self: SarmanovResults, count: str | None = None) -> ChiSquareTest:
    """Test that counts are equidispersed: that their family is no better than the Poisson.

    This is the likelihood ratio against a refit, allowing for `alpha` being on its limit at 0.
    Where that has no known distribution (robust or clustered errors, a pairwise fit, a formula
    for `alpha`) it is the score test for one dispersion a count, with a sandwich variance.

    Parameters
    ----------
    count : str, optional
        By default, all the counts that have a dispersion.

    Returns
    -------
    ChiSquareTest
        ``statistic``, ``pvalue`` and ``df``.
    """
    model, likelihood = self.model, self._likelihood()
    if count is not None:
        require_choice("count", count, model.count_names)
    tested = {
        position: own
        for position, own in enumerate(model._specifications)
        if own.family.dispersion_names and count in (None, model.count_names[position])
    }
    if not tested:
        raise ValueError("A Poisson count has no dispersion to test. Fit another family.")
    one_sided = [own for own in tested.values() if not own.family.poisson_dispersion]
    if self._default_test != "lr" or self._fit.pairwise or any(own.varying for own in one_sided):
        clusters = self._errors.clusters(model)
        statistic = dispersion_score_statistic(likelihood, list(tested), clusters)
        return ChiSquareTest(statistic, float(chdtrc(len(tested), statistic)), len(tested))
    gain = self.llf - poisson_loglike(likelihood, list(tested), self._fit.constrain)
    statistic = 0.0 if gain < 1e-8 else 2 * gain
    df = sum(len(model._predictor_blocks(position)[1].names) for position in tested)
    # Each alpha stays at 0 half the time, and then takes no degree of freedom.
    stuck = np.arange(len(one_sided) + 1)
    tails = np.where(stuck < df, chdtrc(df - stuck, statistic), statistic == 0)
    return ChiSquareTest(statistic, float(comb(stuck[-1], stuck) @ tails / 2 ** stuck[-1]), df)


def _wald_statistic(values: Floats, covariance: Floats) -> float:
    if not (len(values) and np.isfinite(covariance).all()):
        return np.nan
    sizes = np.sqrt(np.diag(covariance))
    scores = values / sizes
    return float(scores @ np.linalg.lstsq(covariance / np.outer(sizes, sizes), scores)[0])
