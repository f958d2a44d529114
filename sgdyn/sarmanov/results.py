"""Estimates of the joint count model, and all that users ask of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.checks import require_alpha, show
from sgdyn._base.formulas import caller_context
from sgdyn._base.results import Results
from sgdyn._base.saving import State
from sgdyn._base.summary import Summary
from sgdyn._base.tables.columns import FitColumns
from sgdyn._base.types import Floats, Seed
from sgdyn._base.uncertainty import Uncertainty
from sgdyn._base.wald_test import WaldTest
from sgdyn.counts.families.margin_law import MarginLaw
from sgdyn.counts.fit.comparisons import null_loglike
from sgdyn.counts.fit.dependence import Dependence
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.joint.bracket import pair_matrix
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.effects import MarginalEffects, marginal_effects
from sgdyn.sarmanov.fitted import CountDistribution, JointDistribution
from sgdyn.sarmanov.hypotheses import (
    ChiSquareTest,
    DispersionTest,
    dispersion_test,
    independence_test,
)
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate
from sgdyn.sarmanov.inference.bootstrap_record import run_bootstrap
from sgdyn.sarmanov.inference.covariance import Covariance
from sgdyn.sarmanov.inference.estimators import estimator_of
from sgdyn.sarmanov.inference.fit_record import FitRecord, principal_directions
from sgdyn.sarmanov.inference.wald_tests import (
    SpanningContrast,
    matrix_of,
    weakest_wald_test,
    well_conditioned,
)
from sgdyn.sarmanov.intervals import Prediction, averaging_weights, predict_with_errors
from sgdyn.sarmanov.predict.drawn_effects import with_effects_for
from sgdyn.sarmanov.predict.event_text import parse_event
from sgdyn.sarmanov.predict.laws import count_law, law_of_rows, quantile_scores
from sgdyn.sarmanov.predict.predictor import Predictor, require_rows, where_possible
from sgdyn.sarmanov.predict.simulation import checked_law, draw_counts
from sgdyn.sarmanov.predict.targets import find_targets
from sgdyn.sarmanov.report import count_plots
from sgdyn.sarmanov.report.correlation_plot import plot_correlation
from sgdyn.sarmanov.report.count_columns import count_columns
from sgdyn.sarmanov.report.count_findings import Findings
from sgdyn.sarmanov.report.count_summary import summarize
from sgdyn.sarmanov.term_tests import TermTests, slopes_pvalue, term_tests

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class SarmanovResults(Results, kind="sarmanov"):
    """A fitted `SarmanovCount`.

    Attributes
    ----------
    params : Series
        The estimates, valid in every row unless fitted with constrain=False.
    fit_method : {"two_step", "ml"}
    params_one_step : Series
        The estimates plus one Newton step that ignores validity. Intervals and Wald tests span
        this and `params`, so that they hold on a boundary. Equal to `params` unless a bound binds
        or two rare counts hardly occur together.
    held : list of str
        Parameters that stopped at a limit or that the data cannot move. They have no standard
        error, and the others' treat them as known.
    at_boundary : bool
        Whether the requirement of non-negative probabilities binds.
    converged : bool
        Whether the Karush-Kuhn-Tucker conditions hold.
    cov_type : str
    mle_retvals : dict
        ``converged``, ``iterations`` and ``kkt_residual``.
    """

    _KEPT_WITHOUT_DATA = (
        "llf",
        "llnull",
        "llf_by_count",
        "_dependence",
        "_score_statistic",
        "_residual_correlation",
    )
    _RECORDS: ClassVar[dict[str, Any]] = {"_dependence": Dependence}
    _correlation_uncertainty: Uncertainty | None = None

    def __init__(
        self, model: Any, record: FitRecord, estimate: Estimate | AbsorbedEstimate | None = None
    ) -> None:
        super().__init__(model, record.params)
        self._record, self._spec = record, replace(model.spec, n_jobs=record.n_jobs)
        self._estimator = estimator_of(self._spec, record, lambda: model.observed, estimate)
        self.cov_type, self.fit_method = record.errors.cov_type, record.method
        self.df_resid = self.nobs - record.n_free
        self.df_model -= record.n_tied_slopes(self._spec)
        self._use_t = bool(np.isfinite(record.errors.df))
        self.df_resid_inference = record.errors.df if self._use_t else self.df_resid
        self.params_one_step = pd.Series(record.one_step, self.params.index)
        self.held = list(compress(model.param_names, record.held))
        self.at_boundary, self.converged = record.at_boundary, record.converged
        self.mle_retvals = {
            name: getattr(record, name) for name in ("converged", "iterations", "kkt_residual")
        }

    @property
    def _estimate(self) -> Estimate | AbsorbedEstimate:
        return self._estimator.estimate

    @property
    def fixed_effects(self) -> dict[str, pd.DataFrame]:
        """Each absorbed factor's effects on the log means: a row a level, and a column a count.

        They average 0 over a count's events, and are minus infinity where it is always 0.
        """
        absorbed = self._spec.layout.absorbed
        return absorbed.frames(self._spec.count_names) if absorbed else {}

    def _rows_for(self, rows: Rows, which: str, averaged: bool, given: Any = None) -> Rows:
        return with_effects_for(self._spec, self._record.params, rows, which, averaged, given)

    def _data_for(self, which: str, averaged: bool, given: Any = None) -> CountData:
        data = self.model.observed
        rows = self._rows_for(data.rows, which, averaged, given)
        return data if rows is data.rows else replace(data, rows=rows)

    def _rows_to_average(self) -> tuple[CountSpec, Floats, Rows]:
        return self._spec, self._record.params, self._data_for("prob", averaged=True).rows

    def _fitted_rows(self) -> tuple[CountSpec, Floats, Rows]:
        return self._spec, self._record.params, self.model.observed.rows

    # The likelihood

    @cached_property
    def llf(self) -> float:
        """The log-likelihood. After a pairwise fit it is the full one, by a lattice rule."""
        return self._estimator.loglike()

    @cached_property
    def llf_by_count(self) -> pd.Series:
        """Each count's own log-likelihood at the estimates. The rest of `llf` is dependence."""
        spec, params, rows = self._fitted_rows()
        margins = [count_law(spec, params, rows, k) for k in range(len(spec.count_names))]
        parts = zip(margins, rows.counts.T, strict=True)
        logs = [rows.weights @ MarginLaw(law, spec.n_jobs).logpmf(y) for law, y in parts]
        return pd.Series(logs, spec.count_names, name="loglike")

    @property
    def df_modelwc(self) -> int:
        """The number of parameters, with any absorbed effects and less any constraints."""
        return self._record.n_free + self._estimator.n_effects

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of the same model with an intercept alone in each predictor."""
        plain, two_step = self._estimator.null_data().likelihood, self.fit_method == "two_step"
        likelihood = replace(plain, n_jobs=self._record.n_jobs, two_step=two_step)
        return null_loglike(likelihood, self._record.constrain)

    @property
    def llr(self) -> float:
        """The likelihood ratio against `llnull`."""
        return 2 * (self.llf - self.llnull)

    @property
    def llr_pvalue(self) -> float:
        """The p-value of the test that no regressor matters; NaN if there is none.

        After nonrobust errors it is that of `llr`. After robust ones it is the larger of that and
        the Wald test's that all slopes are 0. With weights, clusters, constraints or absorbed
        effects the ratio is not chi-squared, so it is the Wald test's alone.
        """
        spec, record = self._spec, self._record
        # The ratio rejects too often if the family's variance is too small, and the Wald test if
        # the rows are few. So both must reject, where both apply.
        pvalues = []
        if self._has_likelihood_ratio:
            df = record.n_free - len(spec.parameters.blocks)
            pvalues.append(chdtrc(df, np.maximum(self.llr, 0)) if df else np.nan)
        if not self._trusts_likelihood_ratio:
            pvalues.append(slopes_pvalue(*self._for_term_tests(), lambda: self.model.observed.rows))
        return float(np.max(pvalues))

    @property
    def _has_likelihood_ratio(self) -> bool:
        spec, record = self._spec, self._record
        is_plain = self._estimator.has_likelihood and not spec.weighted
        return is_plain and not (record.errors.n_clusters or record.constraints)

    @property
    def _trusts_likelihood_ratio(self) -> bool:
        return self._has_likelihood_ratio and self._record.errors.trusts_model

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared."""
        return 1 - self.llf / self.llnull

    # Standard errors, intervals and tests

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        record = self._record
        shifts = record.one_step - record.params
        known = Uncertainty(record.params, shifts, record.covariance, df=record.errors.df)
        return replace(known, ranges=self._spec.ranges, wholes=record.wholes)

    @cached_property
    def _directions(self) -> Floats:
        return self._record.directions

    @cached_property
    def _covariance(self) -> Floats:
        return self._uncertainty.covariance

    @property
    def bse(self) -> pd.Series:
        """Standard errors, of the kind `cov_type`; NaN for a held parameter."""
        errors = np.sqrt(np.diag(self._covariance))
        return pd.Series(np.where(self._record.held, np.nan, errors), self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        """Estimates over standard errors; on a bound, the lesser ratio of the two estimates."""
        return pd.Series(self._uncertainty.ratios, self.params.index).mask(self._record.held)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values, which agree with `conf_int`."""
        return pd.Series(self._uncertainty.pvalues, self.params.index).mask(self._record.held)

    def _limits(self, alpha: float) -> tuple[Floats, Floats]:
        return self._uncertainty.without(self._record.held).limits(alpha)

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test linear hypotheses one by one, as in statsmodels, under any printed name."""
        test_at = self._test_along_step("t_test", r_matrix, cov_p=cov_p, use_t=use_t)
        stepped = self._uncertainty.shifts.any()
        test = SpanningContrast(test_at(0), test_at(1)) if stepped else test_at(0)
        return self._labelled(test, r_matrix)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test linear hypotheses jointly, as in statsmodels, under any printed name."""
        options = {"use_f": use_f, "df_constraints": df_constraints, "scalar": scalar}
        test_at = self._test_along_step(
            "wald_test", r_matrix, cov_p=cov_p, invcov=invcov, **options
        )
        test = weakest_wald_test(test_at) if self._uncertainty.shifts.any() else test_at(0)
        return WaldTest.of(test, r_matrix)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: str | Sequence[str] | None = None,
        scalar: bool = True,
    ) -> TermTests:
        """Test that each term is 0, such as all the dummies of a category together.

        Parameters
        ----------
        skip_single : bool, default False
            Leave out the terms that have one coefficient.
        extra_constraints : list of (str, array_like), optional
            More rows: a label, and a matrix whose product with `params` is tested for 0.
        combine_terms : list of str, optional
            For each variable, a row that tests all the terms that name it, in every count.
        scalar : bool, default True
            As in statsmodels; the table always holds plain numbers.

        Returns
        -------
        TermTests
            Prints as a table, and has statsmodels' ``table`` and ``summary_frame()``.
        """
        extra = [(name, np.atleast_2d(matrix)) for name, matrix in extra_constraints or ()]
        if any(matrix.shape[1] != len(self.params) for _, matrix in extra):
            raise ValueError(f"extra_constraints take matrices of {len(self.params)} columns.")
        return term_tests(*self._for_term_tests(), skip_single, extra, combine_terms or ())

    def _for_term_tests(self) -> tuple[CountSpec, FitRecord, Callable[..., ContrastResults]]:
        return self._spec, replace(self._record, directions=self._directions), self.wald_test

    def _test_along_step(
        self, name: str, hypotheses: Any, **options: Any
    ) -> Callable[[float], ContrastResults]:
        """Return statsmodels' test as a function of the share of the unconstrained step taken."""
        restrictions, plain = self._restrictions(hypotheses), self._on_arrays()
        plain.use_t, plain.df_resid_inference = self._use_t, self.df_resid_inference
        params, shifts = plain.params, self._uncertainty.shifts
        if options["cov_p"] is None and options.get("invcov") is None:
            matrix = matrix_of(restrictions)
            if name == "wald_test" and self._use_t and matrix.shape[1] == len(params):
                plain.df_resid_inference = self._record.denominator_df(matrix)
            restrictions, covariance, basis = well_conditioned(
                restrictions, self._directions, jointly=name == "wald_test"
            )
            plain.normalized_cov_params, params, shifts = covariance, basis @ params, basis @ shifts

        def test_at(share: float) -> ContrastResults:
            plain.params = params + share * shifts
            return getattr(plain, name)(restrictions, **options)

        return test_at

    def _restrictions(self, hypotheses: Any) -> Any:
        restrictions = super()._restrictions(hypotheses)
        matrix = matrix_of(restrictions)
        if matrix.shape[1] == len(self.params):
            for name in self.params.index[self._record.held & matrix.any(axis=0)]:
                raise ValueError(f"{show(name)} is held fixed and cannot be tested; see summary().")
        return restrictions

    def _carry(
        self, estimates: Floats, jacobian: Floats, function: Callable[[Floats], Floats]
    ) -> Uncertainty:
        """Return the uncertainty of a function of the parameters, by the delta method."""
        moves, shifts = jacobian @ self._directions.T, jacobian @ self._uncertainty.shifts
        return Uncertainty(estimates, shifts, moves @ moves.T, df=self._record.errors.df)

    def test_independence(self, method: str | None = None) -> ChiSquareTest:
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
        return independence_test(
            self._spec, self._record, method, self._covariance, lambda: self._score_statistic
        )

    @property
    def _default_test(self) -> str:
        has_likelihood = self._record.errors.trusts_model and self._estimator.has_likelihood
        return "lr" if has_likelihood else "wald"

    @cached_property
    def _score_statistic(self) -> float:
        return self._estimator.score_statistic() if self._spec.pairs else np.nan

    def test_dispersion(self, count: str | None = None) -> DispersionTest:
        """Test that counts are equidispersed: that their variance is the Poisson's.

        This is a score test with a sandwich variance, which allows for the degrees of freedom that
        the coefficients use up. After nonrobust errors it is the likelihood ratio against a refit,
        allowing for `alpha` being on its limit at 0, wherever that has a known distribution.

        Parameters
        ----------
        count : str, optional
            By default, all the counts that have a dispersion.

        Returns
        -------
        DispersionTest
            ``statistic``, ``pvalue`` and ``df``, and in ``by_count`` each count's, with its
            direction.
        """
        return dispersion_test(self._spec, self.model.observed, self._record, count)

    def bootstrap(
        self,
        nrep: int = 999,
        method: str | None = None,
        *,
        k_steps: int | None = None,
        m: int | str | None = None,
        groups: Any = None,
        interval: str = "symmetric",
        one_step: bool = True,
        rng: Seed = 0,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> Any:
        """Return this fit with standard errors, intervals and p-values from resamples.

        Parameters
        ----------
        nrep : int, default 999
        method : {"pairs", "rescaled", "subsample", "parametric"}, optional
            Draw all the rows with replacement, which is the default; `m` of them with replacement;
            `m` without; or new counts from the fitted model.
        k_steps : int, optional
            Take this many constrained Newton steps from the estimate, in place of a full refit.
        m : int or "auto", optional
            The rows or clusters in a resample. By default their number to the power 3/4, raised
            for many parameters or a rare category, but at most half. "auto" chooses from the data.
        groups : str, Series or array_like, optional
            Resample these clusters in place of rows. By default those of the fit, if it had any.
        interval : {"symmetric", "equal_tailed", "percentile"}, default "symmetric"
        one_step : bool, default True
            End each resample with a Newton step that ignores the bound, which makes every method
            hold near it. False resamples the constrained estimate itself.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, optional
            Workers, -1 for one a core; by default the fit's. The result does not depend on it.
        disp : bool, optional
            Show a progress bar. By default it appears after two seconds.

        Returns
        -------
        SarmanovBootstrap
            A result of the same kind, which also has the ``resamples`` and counts the ``failures``.
        """
        spec, data, record = self._spec, self.model.observed, self._record
        errors = record.errors
        if groups is not None:
            errors = Covariance.checked(spec, data, "cluster", {"groups": groups})
        record = self._estimator.record_to_resample(errors)
        resampled = run_bootstrap(
            spec,
            data,
            record,
            self._estimate,
            self._dependence,
            nrep=nrep,
            method="pairs" if method is None else method,
            k_steps=k_steps,
            m=m,
            interval=interval,
            one_step=one_step,
            rng=rng,
            n_jobs=record.n_jobs if n_jobs is None else n_jobs,
            disp=disp,
        )
        # The model names that class, which is a subclass of this one.
        result = self.model.bootstrap_class(self.model, record, resampled, self._estimate)
        result.__dict__.update(self._computed())
        return result

    # The dependence

    @cached_property
    def _residual_correlation(self) -> Floats:
        return self._estimator.residual_correlations() if self._spec.pairs else np.empty(0)

    @cached_property
    def _dependence(self) -> Dependence:
        if not self._spec.pairs:
            return Dependence(np.empty((0, 2)), np.empty(0), np.empty((0, 2)), 0)
        return self._estimator.dependence()

    @property
    def correlation(self) -> pd.DataFrame:
        """The model's correlations given the regressors, averaged over the rows."""
        names = self.model.count_names
        return pd.DataFrame(pair_matrix(self._dependence.correlations, len(names)), names, names)

    @property
    def correlation_bounds(self) -> pd.DataFrame:
        """The ``lower`` and ``upper`` limit of each pair's `correlation`.

        They keep every row valid, with the margins and the other pairs at their estimates. For the
        copula they are the most that the two margins allow.
        """
        names = self.model.count_names
        pairs = [(names[j], names[k]) for j, k in self._spec.pairs]
        index = pd.MultiIndex.from_tuples(pairs, names=["first", "second"])
        return pd.DataFrame(self._dependence.bounds, index, ["lower", "upper"], copy=True)

    @property
    def invalid_rows(self) -> int:
        """The number of rows in which some combination of counts has a negative probability."""
        return self._dependence.invalid_rows

    # Predictions, effects and residuals

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        which: str = "mean",
        exposure: Any = None,
        offset: Any = None,
        y_values: Any = None,
        given: Mapping[str, Any] | str | None = None,
        event: str | None = None,
    ) -> Any:
        """Predict moments or probabilities of the counts.

        In a new row where the fitted dependence would make a probability negative, it is shrunk
        into that row's valid range.

        Parameters
        ----------
        exog : DataFrame, array_like or list of them, optional
            New rows, in the form that the model was given. By default the model's own.
        transform : bool, default True
            For a model from formulas, False means that `exog` holds the designs themselves.
        which : str, default "mean"
            "mean", "linear" or "var": each count's exact mean, linear predictor (with any offset
            and log exposure) or exact variance. "cov" or "correlation": the pairs'. "prob",
            "joint" or "total": the probabilities of each count's values, of the counts' values
            together, or of their sum. "event": that of `event`. "mean-main" or "prob-main": the
            mean of the count part of an inflated or hurdle model, or the chance of that part.
            "prob-zero" or "mean-nonzero": the chance of a 0, or the mean of the other counts.
        exposure, offset : array_like, float or str, or a list with one a count, optional
            New rows need those that the fit had, unless they hold the columns that it named.
        y_values : array_like or dict, optional
            The values whose probabilities are wanted. By default they run from 0 until no row has
            1e-9 left, and at least to the sample's largest. A dict gives them by count, and sums
            the other counts out. For "joint" they span a grid, but a tuple is one cell, and a list
            of tuples is a list of cells.
        given : dict or str, optional
            Known counts to condition on, such as ``{"Fire": 1}``, with one value or one for each
            row; or an event, such as ``"Fire > 0"``.
        event : str, optional
            Comparisons of sums of counts and numbers, joined by "and", "or" and "not", such as
            ``"home > away and home + away <= 3"``. It is parsed, and never run as code.

        Returns
        -------
        DataFrame, or Series for one moment or an event
            Under the input's index, with NaN in rows that have a missing value.
        """
        rows = self.model.read_rows(exog, transform, exposure, offset, caller_context())
        rows = self._rows_for(rows, which, averaged=False)
        predictor = Predictor(self._spec, rows, which, y_values, given, self.model.endog, event)
        return predictor.label(predictor(self._record.params))

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        which: str = "mean",
        row_labels: Any = None,
        average: bool = False,
        agg_weights: Any = None,
        y_values: Any = None,
        *,
        exposure: Any = None,
        offset: Any = None,
        given: Mapping[str, Any] | str | None = None,
        event: str | None = None,
    ) -> Prediction:
        """Predict with standard errors and intervals.

        Parameters
        ----------
        exog, transform, which, y_values, exposure, offset, given, event
            As for `predict`.
        row_labels : array_like, optional
            Labels in place of the input's index.
        average : bool, default False
            Predict the average over the rows.
        agg_weights : array_like, optional
            Each row's weight in that average, times any weight of the model's own rows.

        Returns
        -------
        Prediction
            With ``predicted``, ``se``, ``conf_int()`` and ``summary_frame()``.
        """
        rows = self.model.read_rows(exog, transform, exposure, offset, caller_context())
        rows = self._rows_for(rows, which, average, given)
        predictor = Predictor(self._spec, rows, which, y_values, given, self.model.endog, event)
        shares = averaging_weights(predictor.rows, agg_weights)[None]
        return self._with_errors(predictor, shares if average else None, row_labels)

    def _with_errors(
        self, predictor: Predictor, shares: Floats | None, row_labels: Any = None
    ) -> Prediction:
        known = replace(self._uncertainty, df=self._record.errors.df), self._directions
        return predict_with_errors(predictor, *known, shares, row_labels)

    def get_distribution(
        self, exog: Any = None, transform: bool = True, *, exposure: Any = None, offset: Any = None
    ) -> CountDistribution | JointDistribution:
        """Return the fitted distribution of each row.

        Parameters
        ----------
        exog, transform, exposure, offset
            As for `predict`.

        Returns
        -------
        CountDistribution or JointDistribution
            For one count it has ``pmf``, ``cdf``, ``ppf``, ``rvs`` and moments, as in scipy. For
            several it has the joint ``pmf``, ``cov`` and ``rvs``, and each count's own by name.
        """
        rows = self.model.read_rows(exog, transform, exposure, offset, caller_context())
        law, names = checked_law(self._spec, self._record.params, rows), self.model.count_names
        if len(names) == 1:
            return CountDistribution(law, rows.used)
        return JointDistribution(law, rows.used, names)

    def simulate(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        exposure: Any = None,
        offset: Any = None,
        rng: Seed = None,
    ) -> Any:
        """Draw the counts once in each row, from the fitted joint distribution.

        Parameters
        ----------
        exog, transform, exposure, offset
            As for `predict`.
        rng : int, Generator or RandomState, optional

        Returns
        -------
        DataFrame, or Series for one count
            Under the input's index.
        """
        rows = self.model.read_rows(exog, transform, exposure, offset, caller_context())
        return draw_counts(self._spec, self._record.params, rows, rng, as_chosen=False)

    def loglikeobs(
        self, data: Any = None, transform: bool = True, *, exposure: Any = None, offset: Any = None
    ) -> pd.Series:
        """Return each row's log-likelihood at the estimates, without any weight.

        Parameters
        ----------
        data : DataFrame or dict, optional
            Held-out rows with their counts. For a model from arrays, a frame of the counts and
            the regressors, or ``{"counts": ..., "mean": ...}``. By default the model's own.
        transform, exposure, offset
            As for `predict`.

        Returns
        -------
        Series
            Under the input's index.
        """
        rows = self.model.read_rows(data, transform, exposure, offset, caller_context(), True)
        logs = checked_law(self._spec, self._record.params, rows).logpmf(rows.counts.T)
        for position, counts in enumerate(rows.counts.T):
            logs[rows.impossible(position, counts)] = -np.inf
        return rows.label(logs[:, None], ["loglike"])

    @property
    def fittedvalues(self) -> Any:
        """The exact means, under the input's index."""
        return self.predict()

    @property
    def resid(self) -> Any:
        """The counts less their exact means."""
        means, rows = self.predict().to_numpy(), self.model.observed.rows
        residuals = rows.counts - means[rows.used].reshape(rows.counts.shape)
        return rows.label(residuals, self.model.count_names)

    resid_response = resid

    @property
    def resid_pearson(self) -> Any:
        """The residuals over their exact standard deviations."""
        return self.resid / np.sqrt(np.maximum(self.predict(which="var").to_numpy(), 1e-300))

    def resid_quantile(self, rng: Seed = 0) -> Any:
        """Return randomised quantile residuals (Dunn and Smyth 1996).

        If a count's margin is right, they are standard normal.

        Parameters
        ----------
        rng : int, Generator or RandomState, default 0

        Returns
        -------
        DataFrame, or Series for one count
            Under the input's index.
        """
        spec, params, rows = self._fitted_rows()
        scores = quantile_scores(law_of_rows(spec, params, rows), rows.counts, rng)
        return rows.label(scores, spec.count_names)

    def get_margeff(
        self,
        at: str = "overall",
        method: str = "dydx",
        atexog: Mapping[Any, Any] | None = None,
        dummy: bool = False,
        count: bool = False,
        *,
        which: str = "mean",
        event: str | None = None,
        given: str | None = None,
    ) -> MarginalEffects:
        """Return each regressor's effect on each count's exact mean, or on another prediction.

        An effect runs through all the model's formulas together, at the rows' own exposure. A
        variable that enters several terms, as in ``x + I(x**2) + x:z``, has one effect through all
        of them.

        Parameters
        ----------
        at : {"overall", "mean", "median", "zero", "all"}, default "overall"
            The average of the rows' effects; the effect at the means or medians of the designs'
            columns, or at 0; or each row's effect.
        method : {"dydx", "eyex", "dyex", "eydx"}, default "dydx"
            "e" marks a logarithm, so "eyex" is the elasticity.
        atexog : dict, optional
            Values at which to hold some regressors, by name.
        dummy : bool, default False
            For a 0/1 regressor, take the change from 0 to 1; for a category, from the baseline.
        count : bool, default False
            For a regressor that is itself a count, take half the change from x - 1 to x + 1.
        which : str, default "mean"
            What the effects are on: "mean", "var", "event", "correlation", "mean-main",
            "prob-main", "prob-zero" or "mean-nonzero", as for `predict`.
        event, given : str, optional
            The event for which="event", and an event to condition on, as for `predict`.

        Returns
        -------
        MarginalEffects
            With ``margeff``, ``margeff_se``, ``conf_int()``, ``summary()`` and ``summary_frame()``.
        """
        spec, errors = self._spec, self.bse.fillna(0).to_numpy()
        data = self._data_for(which, at == "overall", given)
        targets = find_targets(spec, data.rows, errors, which, event, given)
        if given is not None:
            rows = where_possible(data.rows, parse_event(given, spec.count_names))
            require_rows(rows)
            data = replace(data, rows=rows)
        fitted = spec, data, self._record, self._carry
        return marginal_effects(*fitted, targets, at, method, atexog, dummy, count)

    # Tables and plots

    def summary(
        self,
        *,
        title: str | None = None,
        alpha: float = 0.05,
        eform: bool = False,
        keep: str | Sequence[str] | None = None,
        drop: str | Sequence[str] | None = None,
    ) -> Summary:
        """Summarise the fit: a block for each count, and then the dependence.

        Parameters
        ----------
        title : str, optional
        alpha : float, default 0.05
            The intervals have level 1 - alpha.
        eform : bool, default False
            Show exp(coef), the rate ratios.
        keep, drop : str or list of str, optional
            Regressors to show, or to leave out: columns, terms or variables by name, with "*" for
            any text. Without `keep`, a term of more than ten dummies is one line.

        Returns
        -------
        Summary
            Prints as text, and has ``as_latex``, ``as_html``, ``as_csv`` and ``to_excel``.
        """
        require_alpha(alpha)
        return summarize(self._findings(), title, alpha, eform, keep, drop)

    def paper_columns(self, which: str | None, alpha: float, /, **options: Any) -> FitColumns:
        """Return the numbers that `sgdyn.table` sets side by side.

        :meta private:
        """

        def effects(**given: Any) -> Summary:
            return self.get_margeff(**given).summary(alpha)

        return count_columns(self._findings(), which, alpha, options, effects)

    def _findings(self) -> Findings:
        # A file of format 1 that has no data lacks these.
        has_loglikes = self.model.endog is not None or "llf_by_count" in vars(self)
        return Findings(
            self._spec,
            self._record,
            self._uncertainty,
            self._carry,
            self._correlation_uncertainty,
            self._dependence,
            self._residual_correlation,
            self._error_facts(),
            self._fit_facts(),
            list(self._error_notes()),
            self.llf_by_count.to_numpy() if has_loglikes else None,
        )

    def _fit_facts(self) -> dict[str, float]:
        facts = {"Log-likelihood": self.llf, "LL-Null": self.llnull}
        if self._trusts_likelihood_ratio and np.isfinite(self.llr_pvalue):
            facts["LLR p-value"] = self.llr_pvalue
        facts |= {"AIC": self.aic, "BIC": self.bic}
        test = self.test_independence() if self._spec.pairs else None
        if test and test.df and np.isfinite(test.statistic):
            name = "LR" if self._default_test == "lr" else "Wald"
            facts[f"Independence {name} ({test.df} df)"] = test.statistic
            facts["Independence p-value"] = test.pvalue
        return facts

    def _error_facts(self) -> dict[str, str]:
        sandwich = (
            self._record.pairwise and self.cov_type == "nonrobust" and self.fit_method == "ml"
        )
        facts = {"Covariance type": "robust" if sandwich else self.cov_type}
        return facts | self._record.errors.facts()

    def _error_notes(self) -> Iterator[str]:
        yield from self._record.errors.notes()
        if self._record.pairwise and self.cov_type == "nonrobust":
            whose = "the" if self.fit_method == "ml" else "the pairs'"
            yield f"Under the pairwise likelihood {whose} standard errors are sandwich ones."

    def plot_rootogram(self, fig: Figure | None = None) -> Figure:
        """Hang each count's observed frequencies from the fitted ones, on a square-root scale.

        A bar that ends below 0 marks a value that the model expects too seldom. Widely spread
        counts are pooled in the ranges that the labels give, and a 0 that occurs is never pooled.

        Parameters
        ----------
        fig : Figure, optional

        Returns
        -------
        Figure
        """
        return count_plots.plot_rootogram(*self._rows_to_average(), fig)

    def plot_joint(
        self, pair: Sequence[str] | None = None, ax: Axes | None = None, fig: Figure | None = None
    ) -> Figure:
        """Plot two counts' cross-table, observed over (fitted), coloured by each cell's misfit.

        Widely spread counts are pooled in the ranges that the labels give, and a 0 that occurs is
        never pooled.

        Parameters
        ----------
        pair : (str, str), optional
            By default the first two counts.
        ax : Axes, optional
        fig : Figure, optional

        Returns
        -------
        Figure
        """
        return count_plots.plot_joint(*self._rows_to_average(), pair, ax, fig)

    def plot_residuals(self, fig: Figure | None = None, rng: Seed = 0) -> Figure:
        """Plot each count's randomised quantile residuals against the normal's quantiles.

        Parameters
        ----------
        fig : Figure, optional
        rng : int, Generator or RandomState, default 0

        Returns
        -------
        Figure
        """
        return count_plots.plot_residuals(*self._fitted_rows(), fig, rng)

    def plot_dependence(
        self, pair: Sequence[str] | None = None, ax: Axes | None = None, fig: Figure | None = None
    ) -> Figure:
        """Plot the profile likelihood of one pair's dependence, with the bounds on it.

        The other parameters are refitted at each value, but after two steps the margins stay as
        they are. In a large model that is done at a few values, and a spline joins them. A
        dependence that varies by row has no one profile, so this is then `plot_correlation`.

        Parameters
        ----------
        pair : (str, str), optional
            By default the first two counts.
        ax : Axes, optional
        fig : Figure, optional

        Returns
        -------
        Figure
        """
        if self._spec.varying_dependence:
            return self.plot_correlation(pair=pair, ax=ax, fig=fig)
        errors, ranges = self.bse.to_numpy(), self._dependence.ranges
        return count_plots.plot_dependence(
            self._spec, self._record, self._estimate, errors, ranges, pair, ax, fig
        )

    def plot_correlation(
        self,
        by: str | Sequence[str] | None = None,
        pair: Sequence[str] | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
        fig: Figure | None = None,
    ) -> Figure:
        """Plot a pair's average correlation as a regressor changes, with confidence intervals.

        The regressor is set to each value in every row, and the others stay as they are. Of more
        than 1,000 rows, that many stand for all.

        Parameters
        ----------
        by : str or list of str, optional
            One panel each. By default the variables of the dependence formula, or else all.
        pair : (str, str), optional
            By default the first two counts.
        alpha : float, default 0.05
            The intervals have level 1 - alpha.
        ax : Axes, optional
        fig : Figure, optional

        Returns
        -------
        Figure
        """

        def averages(predictor: Predictor, shares: Floats) -> Floats:
            found = self._with_errors(predictor, shares)
            return np.column_stack([found.predicted, found.conf_int(alpha)]).T

        data = self._data_for("correlation", averaged=True)
        return plot_correlation(self._spec, data, averages, by, pair, ax, fig)

    # Saving

    def _drop_data(self) -> None:
        super()._drop_data()
        self._record = replace(self._record, errors=self._record.errors.without_rows())

    def remove_data(self) -> None:
        """Drop every row of the data. The estimates and ``summary()`` remain."""
        super().remove_data()
        emptied = self.model
        self._estimator = estimator_of(self._spec, self._record, lambda: emptied.observed, None)

    def _state(self) -> State:
        return super()._state() | {"fit": self._record.state()}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return cls(cls.model_class.from_saved(state["model"]), FitRecord.from_state(state["fit"]))

    @classmethod
    def _from_format_1(cls, state: State) -> State:
        """Format 1 knew only the families' own mu, and plain maximum likelihood."""
        model, fit, layout = state["model"], state["fit"], state["model"]["layout"]
        model["options"]["parameterization"] = "mu"
        model |= {"kernel_named": True, "n_jobs": -1, "family_choices": []}
        layout["left_sides"] = [{"formula": f"0 + {side}"} for side in layout["left_sides"]]
        fit |= {"method": "ml", "adjusted": (), "limits": [], "drift": 0 * fit["params"]}
        fit |= {"errors": state["errors"], "directions": principal_directions(fit["covariance"])}
        state["computed"] = {name.lstrip("_"): value for name, value in state["computed"].items()}
        return state
