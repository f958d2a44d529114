"""Tests of independence and of equidispersion."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc, comb, fdtrc

from sgdyn._base.checks import require_choice
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import hypothesis_table
from sgdyn._base.types import Floats
from sgdyn.counts.fit.dispersion import overdispersion_scores, poisson_loglike
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.absorbed_record import absorbed_overdispersion
from sgdyn.sarmanov.inference.fit_record import FitRecord

_METHODS = {"lr": "Likelihood ratio", "score": "Score", "wald": "Wald"}
_REPEATED = 1e-12  # an eigenvalue of a correlation matrix this small is a constraint, or rounding


class _TestFields(NamedTuple):
    statistic: float
    pvalue: float
    df: int


class ChiSquareTest(PrintsSummary, _TestFields):
    """A test's ``statistic``, its ``pvalue`` and its ``df``, as a tuple that prints as a table.

    Attributes
    ----------
    df_denom : float
        With clusters, their number less 1. The p-value then refers statistic / df to F.
    """

    df_denom: float = np.inf
    _title, _hypothesis = "Test", ""

    def summary(self) -> Summary:
        """Return the test as a table."""
        return self._summarize({self._hypothesis: self._asdict()})

    def _summarize(self, tests: dict[str, dict[str, Any]]) -> Summary:
        note = f"With clusters the p-value is that of chi2 / df under F(df, {self.df_denom:.0f})."
        return Summary([hypothesis_table(tests, self._title)], [note] * (self.df_denom < np.inf))

    def describing(self, title: str, hypothesis: str, df_denom: float) -> Self:
        """Say what is tested, for `summary`, and return the test.

        :meta private:
        """
        self._title, self._hypothesis, self.df_denom = title, hypothesis, df_denom
        return self


class DispersionTest(ChiSquareTest):
    """The test of all the counts together, as a `ChiSquareTest`, and that of each.

    Attributes
    ----------
    by_count : DataFrame
        Each count's ``statistic``, ``pvalue``, ``df`` and ``direction``, which is
        "overdispersed" or "underdispersed" whether or not the test rejects.
    method : {"score", "lr"}
    """

    by_count: pd.DataFrame
    method: str

    def summary(self) -> Summary:
        """Return the tests as a table."""
        tests = self.by_count.to_dict("index")
        if len(tests) > 1:
            tests[self._hypothesis] = self._asdict() | {"direction": ""}
        return self._summarize(tests)


def independence_test(
    spec: CountSpec,
    record: FitRecord,
    method: str,
    covariance: Floats,
    score_statistic: Callable[[], float],
) -> ChiSquareTest:
    """Compute `SarmanovResults.test_independence`."""
    require_choice("method", method, tuple(_METHODS))
    if not spec.pairs:
        raise ValueError(
            "The test needs two or more counts, and a kernel such as kernel='laplace'."
        )
    places = np.arange(len(record.params))[spec.parameters.dependence]
    if method == "wald":
        places = places[~record.held[places] & (np.diag(covariance)[places] != 0)]
        sparse = np.isin(places - spec.parameters.dependence.start, record.sparse)
        values = np.where(sparse, record.params[places], record.one_step[places])
        test = wald_test(values, covariance[np.ix_(places, places)], record.errors.df)
    else:
        _require_plain_likelihood(spec, record, method)
        # A pairwise objective is the sum over the pairs, divided by the number that a count is in.
        factor = len(spec.count_names) - 1 if record.pairwise else 1
        ratio = max(2 * factor * (record.objective - record.independent_llf), 0.0)
        statistic = score_statistic() if method == "score" else ratio
        test = ChiSquareTest(statistic, float(chdtrc(len(places), statistic)), len(places))
    return test.describing(f"{_METHODS[method]} test", "independence", record.errors.df)


def _require_plain_likelihood(spec: CountSpec, record: FitRecord, method: str) -> None:
    """Refuse a likelihood ratio or a score test where it has no chi-squared distribution."""
    if spec.layout.absorbed:
        raise ValueError(
            f"method={method!r} does not allow for absorbed effects. Use method='wald'."
        )
    if record.errors.n_clusters or spec.weighted:
        what = "clusters" if record.errors.n_clusters else "weights"
        raise ValueError(
            f"method={method!r} takes the rows as independent and alike, and with {what} it "
            f"rejects far too often. Use method='wald', or fit without {what}."
        )
    if record.constrains(spec.parameters.dependence):
        raise ValueError(
            f"method={method!r} does not allow for constraints on the dependence. Use "
            "method='wald'."
        )


def dispersion_test(
    spec: CountSpec, data: CountData, record: FitRecord, count: str | None
) -> DispersionTest:
    """Compute `SarmanovResults.test_dispersion`."""
    if count is not None:
        require_choice("count", count, spec.count_names)
    tested = {
        position: equation
        for position, equation in enumerate(spec.equations)
        if equation.family.dispersion_names and count in (None, spec.count_names[position])
    }
    if not tested:
        raise ValueError("A Poisson count has no dispersion to test. Fit another family.")
    positions = list(tested)
    if data.panel:
        scores, covariance = absorbed_overdispersion(data.panel, positions, record.errors)
    else:
        likelihood = replace(data.likelihood, n_jobs=record.n_jobs)
        clusters = record.errors.clusters(data)
        with single_threaded_blas():  # as in the fit, whose matrices these are
            scores, covariance = overdispersion_scores(likelihood, positions, clusters)
    by_ratio = record.errors.trusts_model and not (
        record.pairwise or record.adjusted or record.constraints or spec.layout.absorbed
    )
    by_ratio &= not any(
        equation.varying and not equation.family.poisson_dispersion for equation in tested.values()
    )

    def test(chosen: list[int]) -> ChiSquareTest:
        if by_ratio:
            x = data.coordinates.to_working(record.params)
            return _dispersion_ratio(spec, likelihood, x, record, [positions[k] for k in chosen])
        return wald_test(scores[chosen], covariance[np.ix_(chosen, chosen)], record.errors.df)

    each = [test([k]) for k in range(len(tested))]
    together = DispersionTest(*(test(list(range(len(each)))) if len(each) > 1 else each[0]))
    together.by_count = pd.DataFrame(each, [spec.count_names[k] for k in positions])
    together.by_count["direction"] = np.where(scores > 0, "overdispersed", "underdispersed")
    together.method = "lr" if by_ratio else "score"
    title = f"{_METHODS[together.method]} test of a Poisson variance"
    return together.describing(title, "all together", record.errors.df)


def _dispersion_ratio(
    spec: CountSpec, likelihood: CountLikelihood, x: Floats, record: FitRecord, positions: list[int]
) -> ChiSquareTest:
    """Return the likelihood ratio test that some counts are Poisson."""
    if record.method == "ml":
        gain = record.objective - poisson_loglike(likelihood, positions, record.constrain)
    else:
        # Two steps maximise each count's own likelihood, and not the joint one.
        gain = 0.0
        for position in positions:
            margin, block = likelihood.margin(position), spec.parameters.counts[position]
            fitted = float(margin.sample.weights @ margin.row_loglikes(x[block]))
            gain += fitted - poisson_loglike(margin, [0], True)
    statistic = 0.0 if gain < 1e-8 else 2 * gain  # so small a gain is the optimiser's tolerance
    df = sum(len(spec.predictors(position)[1].names) for position in positions)
    # Each alpha stays at 0 half the time, and then takes no degree of freedom.
    one_sided = sum(not spec.equations[k].family.poisson_dispersion for k in positions)
    stuck = np.arange(one_sided + 1)
    tails = np.where(stuck < df, chdtrc(df - stuck, statistic), statistic == 0)
    return ChiSquareTest(statistic, float(comb(one_sided, stuck) @ tails / 2**one_sided), df)


def wald_test(values: Floats, covariance: Floats, df_denom: float) -> ChiSquareTest:
    """Test that some estimates are all 0, with a degree of freedom for each that is independent."""
    if not (covariance.any() and np.isfinite(covariance).all()):
        return ChiSquareTest(np.nan, np.nan, len(values))
    # An estimate without variance says nothing, and takes no degree of freedom.
    sizes = np.sqrt(np.where(np.diag(covariance) != 0, np.diag(covariance), np.inf))
    scores, correlations = values / sizes, covariance / np.outer(sizes, sizes)
    solved, _, df, _ = np.linalg.lstsq(correlations, scores, rcond=_REPEATED)
    statistic = float(scores @ solved)
    pvalue = fdtrc(df, df_denom, statistic / df) if df_denom < np.inf else chdtrc(df, statistic)
    return ChiSquareTest(statistic, float(pvalue), int(df))
