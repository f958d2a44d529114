"""The joint count model, as statsmodels users expect to meet it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn._base.checks import require_choice, require_frame, require_integer
from sgdyn._base.formulas import Context, caller_context
from sgdyn._base.model import Model
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.saving import State
from sgdyn._base.types import Floats, Seed
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.joint.law import COPULA
from sgdyn.sarmanov.bootstrap import SarmanovBootstrap
from sgdyn.sarmanov.data import reading
from sgdyn.sarmanov.data.constraints import read_constraints, require_constrainable
from sgdyn.sarmanov.data.count_data import MAXITER, CountData, absorb_effects, settle_choices
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec, Options
from sgdyn.sarmanov.data.data_layout import DataLayout
from sgdyn.sarmanov.data.support import ABSORBED, METHODS, require_support
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate, record_absorbed
from sgdyn.sarmanov.inference.covariance import Covariance
from sgdyn.sarmanov.inference.fit_record import Constraints, find_estimate, record_fit
from sgdyn.sarmanov.predict.drawn_effects import with_effects_for
from sgdyn.sarmanov.predict.predictor import Predictor
from sgdyn.sarmanov.predict.simulation import blank_sample, draw_counts, named_params
from sgdyn.sarmanov.results import SarmanovResults


class SarmanovCount(Model, results=(SarmanovResults, SarmanovBootstrap)):
    """Regression for one or more counts, joined by Sarmanov's bracket or a Gaussian copula.

    Each of `family`, `zero_truncated`, `offset`, `exposure`, `exog_dispersion` and `exog_infl`
    takes one value for all counts, or a list with one each.

    Parameters
    ----------
    endog : array_like, shape (rows,) or (rows, counts)
        Whole numbers from 0 to 1e9, in at most ten columns.
    exog : array_like or list of array_like, optional
        One design for all counts, or a list with one each. No intercept is added to a design;
        the default is an intercept alone. Rows with a missing value are dropped.
    family : str, default "auto"
        "double_poisson", "double_poisson_stirling", "com_poisson", "gamma_count", "negbin",
        "negbin1" or "poisson". "auto" is "double_poisson" unless "negbin" fits clearly better.
    parameterization : {"mean", "mu"}, default "mean"
        The regressors explain the log of the exact mean, before any truncation or inflation; or
        the log of the family's own mu, as published. Only the first gives semi-elasticities.
    kernel : str, default "auto"
        "laplace", "rank", "waiting_time", "gaussian_copula" or "independent". "auto" is "laplace"
        where that can carry the data's dependence, and otherwise "gaussian_copula".
    dependence : {"omega", "rho"}, default "omega"
        Hold the bracket's coefficient, or the correlation, the same in every row. "rho" goes with
        the Laplace kernel.
    zero_truncated : bool, default False
        Whether a count starts at 1.
    offset : array_like, optional
        Added to the log of the mean, or of mu.
    exposure : array_like, optional
        Multiplies the exact mean, before any truncation. For "gamma_count" with
        parameterization="mu" it is time.
    freq_weights : array_like, optional
        How many times each row occurs.
    weights : array_like, optional
        Sampling or decay weights: positive numbers, of which only the ratios matter. A row of
        weight 0 is left out.
    exog_dispersion : array_like, optional
        A design for the log of the dispersion.
    exog_infl : array_like, optional
        A design for the log odds of an extra zero. With `zero_truncated` it explains all the
        zeros, as in a hurdle model.
    exog_dependence : array_like, optional
        One design for the dependence of every pair. It explains omega itself under a Sarmanov
        kernel, and atanh(omega) under the copula, which kernel="auto" then takes.
    n_jobs : int, default -1
        Threads for large data, -1 for one a core. No result depends on it.

    Attributes
    ----------
    family : list of str
        The families in use, never "auto".
    parameterization : str
    kernel : str
        The kernel in use, never "auto".
    dependence : str
    zero_truncated : list of bool
    count_names : list of str
    endog : ndarray, shape (rows used, counts)
    exog : list of ndarray
        Each count's design.
    n_dropped : int
        The number of rows left out for a missing value.

    Examples
    --------
    >>> import sgdyn
    >>> formulas = ["incumbent ~ year92", "entrant ~ year92"]
    >>> result = sgdyn.SarmanovCount.from_formula(formulas, sgdyn.datasets.tariffs()).fit()
    >>> result.model.kernel, round(result.llf, 2)
    ('gaussian_copula', -1942.04)
    """

    _data_attr = ("endog", "exog", "_observed")
    bootstrap_class = SarmanovBootstrap  #: :meta private:

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        *,
        family: str | Sequence[str] = "auto",
        parameterization: str = "mean",
        kernel: str = "auto",
        dependence: str = "omega",
        zero_truncated: bool | Sequence[bool] = False,
        offset: Any = None,
        exposure: Any = None,
        freq_weights: Any = None,
        weights: Any = None,
        exog_dispersion: Any = None,
        exog_infl: Any = None,
        exog_dependence: Any = None,
        n_jobs: int = -1,
    ) -> None:
        designs = {"mean": exog, "dispersion": exog_dispersion, "inflation": exog_infl}
        designs["dependence"] = exog_dependence
        vectors = dict(offset=offset, exposure=exposure, freq_weights=freq_weights, weights=weights)
        layout, rows, n_dropped = reading.from_arrays(endog, designs, vectors)
        indexed = any(isinstance(table, pd.Series | pd.DataFrame) for table in (endog, exog))
        choices = Options(family, zero_truncated, kernel, dependence, parameterization)
        self._build(layout, rows, n_dropped, None, indexed, choices, n_jobs)

    @classmethod
    def from_formula(
        cls,
        formula: str | Sequence[str],
        data: pd.DataFrame,
        *,
        family: str | Sequence[str] = "auto",
        parameterization: str = "mean",
        kernel: str = "auto",
        dependence: str = "omega",
        zero_truncated: bool | Sequence[bool] = False,
        offset: Any = None,
        exposure: Any = None,
        freq_weights: Any = None,
        weights: Any = None,
        dispersion_formula: str | Sequence[str | None] | None = None,
        inflation_formula: str | Sequence[str | None] | None = None,
        dependence_formula: str | None = None,
        n_jobs: int = -1,
        eval_env: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build the model from formulas.

        Parameters
        ----------
        formula : str or list of str
            One a count, as "y ~ x". Counts with the same regressors can share one: "y1 + y2 ~ x".
            Up to three factors after a bar are absorbed as fixed effects: "y ~ x | firm + year".
        data : DataFrame
        family, parameterization, kernel, dependence, zero_truncated, n_jobs
            As for the class.
        offset, exposure, freq_weights, weights : str or array_like, optional
            As for the class, or the name of a column.
        dispersion_formula, inflation_formula : str or list of str, optional
            Regressors, as "x1 + x2" or "1", for the log of the dispersion and for the log odds of
            an extra zero. In a list, None leaves a count without.
        dependence_formula : str, optional
            Regressors for the dependence of every pair; see `exog_dependence`.
        eval_env : dict, optional
            The variables and functions that the formulas may use; by default the caller's.

        Returns
        -------
        SarmanovCount
        """
        data = require_frame(data)
        others = {"dispersion": dispersion_formula, "inflation": inflation_formula}
        others["dependence"] = dependence_formula
        vectors = dict(offset=offset, exposure=exposure, freq_weights=freq_weights, weights=weights)
        context = caller_context() if eval_env is None else eval_env
        layout, rows, n_dropped = reading.from_formulas(formula, data, others, vectors, context)
        frame = reading.keep_frame(data, layout, rows)
        reading.refuse_circular_counts(layout, frame)
        choices = Options(family, zero_truncated, kernel, dependence, parameterization)
        return cls._build(cls.__new__(cls), layout, rows, n_dropped, frame, True, choices, n_jobs)

    def _build(
        self,
        layout: DataLayout,
        rows: Rows,
        n_dropped: int,
        frame: pd.DataFrame | None,
        indexed: bool,
        choices: Options,
        n_jobs: int,
    ) -> Self:
        """Check the options and the rows, and settle any "auto"."""
        asked = choices.checked(len(layout.count_names))
        automatic = [position for position, name in enumerate(asked.family) if name == "auto"]
        varies = layout.dependence_design is not None
        # Opposite signs may cancel, so the average dependence cannot show what range is needed.
        # Absorbed effects spread the means so widely that the Laplace kernel's range is narrow.
        usual = COPULA if (varies or layout.absorbed) and asked.dependence == "omega" else "laplace"
        kernel = usual if asked.kernel == "auto" else asked.kernel
        options = replace(
            asked,
            family=["double_poisson" if name == "auto" else name for name in asked.family],
            kernel=kernel if len(asked.family) > 1 else "independent",
        )
        nobs, named = int(rows.frequencies.sum()), asked.kernel != "auto"
        n_jobs, weighted = _checked_jobs(n_jobs), rows.sampling is not None
        spec = CountSpec(
            layout, options, nobs, n_dropped, indexed, named, n_jobs, weighted=weighted
        )
        with single_threaded_blas():
            reading.check_rows(layout, rows, spec.equations)
            if layout.absorbed:
                return self._adopt(*absorb_effects(spec, rows, frame, automatic))
            return self._adopt(*settle_choices(spec, CountData(spec, rows, frame), automatic))

    def _adopt(self, spec: CountSpec, data: CountData | None) -> Self:
        counts = spec.count_names
        super().__init__(spec.param_names, counts if len(counts) > 1 else counts[0], spec.nobs)
        self.spec, self._observed, options = spec, data, spec.options
        self.count_names, self.n_dropped = spec.count_names, spec.n_dropped
        self.family, self.parameterization = options.family, options.parameterization
        self.kernel, self.dependence = options.kernel, options.dependence
        self.zero_truncated = options.zero_truncated
        self.df_model = sum(len(spec.layout.regressors(k)) - 1 for k in range(len(self.family)))
        if data:
            self.endog = data.rows.counts
            self.exog = [data.rows.designs[places["mean"]] for places in spec.layout.design_of]
        return self

    @property
    def observed(self) -> CountData:
        """The model's own rows, unless `remove_data` has dropped them.

        :meta private:
        """
        self._require_data()
        assert self._observed
        return self._observed

    def fit(
        self,
        start_params: Any = None,
        *,
        method: str = "auto",
        constrain: bool = True,
        cov_type: str = "robust",
        cov_kwds: dict[str, Any] | None = None,
        maxiter: int = MAXITER,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> SarmanovResults:
        """Estimate the model by Newton's method.

        Parameters
        ----------
        start_params : array_like, optional
            By default each count is first fitted alone.
        method : {"auto", "two_step", "ml"}, default "auto"
            "two_step" fits each count alone and then the dependence, so that a wrong dependence
            cannot bias a coefficient. "ml" maximises the joint likelihood. "auto" is "two_step"
            under kernel="auto", and "ml" for a named kernel.
        constrain : bool, default True
            Keep every probability non-negative in every row. False reproduces published fits that
            do not; the result then counts the `invalid_rows`. It needs kernel="laplace".
        cov_type : {"robust", "nonrobust", "HC0", "HC1", "cluster"}, default "robust"
            "robust" is the sandwich with each row's or cluster's residuals corrected for its
            leverage, and "cluster" the uncorrected one of statsmodels and fixest.
            "nonrobust" trusts the model, but for the pairs of a copula of three or more counts.
        cov_kwds : dict, optional
            ``{"groups": ...}`` clusters the errors, on a column, a Series or one label a row.
            A list of two, as ``["firm", "year"]``, clusters two ways. Tests and intervals then use
            Student's t, with one degree of freedom less than the (fewer) clusters.
        maxiter : int, default 200
        n_jobs : int, optional
            Threads, in place of the model's.
        disp : bool, optional
            Print the outcome of the maximisation, as in statsmodels.

        Returns
        -------
        SarmanovResults

        Raises
        ------
        ValueError
            If the regressors predict a count perfectly in every row.
        """
        options = method, constrain, cov_type, cov_kwds, maxiter, n_jobs, disp
        return self._fit(None, start_params, *options)

    def fit_constrained(
        self,
        constraints: Any = None,
        start_params: Any = None,
        *,
        shared: str | Sequence[str] | None = None,
        method: str = "auto",
        constrain: bool = True,
        cov_type: str = "robust",
        cov_kwds: dict[str, Any] | None = None,
        maxiter: int = MAXITER,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> SarmanovResults:
        """Estimate the model under linear constraints, within a count or across counts.

        With "two_step" the first step maximises the sum of the counts' own log-likelihoods.

        Parameters
        ----------
        constraints : str, list of str, dict or (R, q), optional
            As in statsmodels: ``"a_x = b_x, a_z = 1"``, or arrays such that ``R @ params = q``. A
            name without its levels stands for a whole term, so ``"a_C(home) = b_C(away)"`` gives
            each level one coefficient in both.
        start_params, method, constrain, cov_type, cov_kwds, maxiter, n_jobs, disp
            As for `fit`.
        shared : str or list of str, optional
            Terms, as in the formulas, that have the same coefficients in every count's mean.

        Returns
        -------
        SarmanovResults
            Its ``params`` keep all their names. ``df_modelwc``, ``aic`` and ``bic`` count those
            that are free.

        Raises
        ------
        ValueError
            If the constraints contradict each other, or put a parameter outside its range.

        Examples
        --------
        >>> import sgdyn
        >>> data = sgdyn.datasets.tariffs()
        >>> model = sgdyn.SarmanovCount.from_formula("incumbent + entrant ~ year92", data)
        >>> model.fit_constrained(shared="year92").params.filter(like="year92").round(3).tolist()
        [0.144, 0.144]
        """
        options = method, constrain, cov_type, cov_kwds, maxiter, n_jobs, disp
        return self._fit(read_constraints(self.spec, constraints, shared), start_params, *options)

    def _fit(
        self,
        constraints: Constraints | None,
        start_params: Any,
        method: str,
        constrain: bool,
        cov_type: str,
        cov_kwds: dict[str, Any] | None,
        maxiter: int,
        n_jobs: int | None,
        disp: bool | None,
    ) -> SarmanovResults:
        spec, data = self.spec, self.observed
        if not constrain:
            require_support("constrain=False", kernel=self.kernel)
        covariance = Covariance.checked(spec, data, cov_type, cov_kwds, depth=4)
        maxiter = require_integer("maxiter", maxiter, 0)
        n_jobs = spec.n_jobs if n_jobs is None else _checked_jobs(n_jobs)
        start = None if start_params is None else self._check_params(start_params)
        require_choice("method", method, ("auto", *METHODS))
        if method == "auto":
            method = "ml" if spec.kernel_named and not data.panel else "two_step"
        if data.panel:
            # For independent Poisson counts the two methods are one fit.
            is_plain = not spec.pairs and set(self.family) == {"poisson"}
            beside = ["fit_constrained"] * bool(constraints)
            require_support(ABSORBED, method=None if is_plain else method, beside=beside)
        if constraints:
            require_constrainable(spec, constraints[0], method)
        with single_threaded_blas():
            fit: Estimate | AbsorbedEstimate
            if data.panel:
                fit = AbsorbedEstimate(spec, data.panel)
                record = record_absorbed(spec, fit, constrain, covariance, n_jobs)
            else:
                fit = find_estimate(
                    spec, data, method, constrain, maxiter, start, n_jobs, constraints
                )
                record = record_fit(spec, data, fit, constrain, covariance)
                record = record.under(constraints) if constraints else record
        if disp:
            print(f"Objective {record.objective:.4f}, {record.iterations} iterations.")
        if not record.converged:
            warnings.warn(
                f"The fit stopped after {record.iterations} iterations with a KKT residual "
                f"of {record.kkt_residual:.2g}. Raise maxiter, or simplify the model.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return SarmanovResults(self, record, fit)

    @property
    def freq_weights(self) -> Floats:
        """How many times each row used occurs."""
        return self.observed.rows.frequencies

    @property
    def weights(self) -> Floats:
        """The sampling weight of each row used, scaled to a mean of 1."""
        rows = self.observed.rows
        return np.ones(len(rows)) if rows.sampling is None else rows.sampling

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood; minus infinity if an observed probability is not positive."""
        return float(self.loglikeobs(params).sum())

    def loglikeobs(self, params: Any) -> Floats:
        """Return the log-likelihood of each row used, times its weights."""
        data = self.observed
        logs = data.likelihood.full_row_loglikes(self._working(params))
        # A mean that overflows leaves the observed count no probability.
        return np.where(np.isnan(logs), -np.inf, logs)[data.positions] * data.rows.weights

    def score(self, params: Any) -> Floats:
        """Return the gradient of the log-likelihood, the pairwise one where that is fitted."""
        point = self.observed.likelihood.evaluate(self._working(params))
        return point.gradient @ self._jacobian(params)

    def score_obs(self, params: Any) -> Floats:
        """Return each used row's share of `score`, shape (rows, parameters)."""
        data = self.observed
        scores = data.likelihood.row_scores(self._working(params)).T @ self._jacobian(params)
        return scores[data.positions] * data.rows.weights[:, None]

    def hessian(self, params: Any) -> Floats:
        """Return the derivatives of `score`."""
        data, params = self.observed, self._check_params(params)
        point = data.likelihood.evaluate(self._working(params))
        return data.coordinates.natural_hessian(params, point.gradient, point.hessian)

    def predict(
        self,
        params: Any,
        exog: Any = None,
        transform: bool = True,
        which: str = "mean",
        exposure: Any = None,
        offset: Any = None,
        y_values: Any = None,
        given: Any = None,
        event: str | None = None,
    ) -> Any:
        """Predict at any parameters; see `SarmanovResults.predict`."""
        rows = self.read_rows(exog, transform, exposure, offset, caller_context())
        params = self._check_params(params)
        rows = with_effects_for(self.spec, params, rows, which, averaged=False)
        predictor = Predictor(self.spec, rows, which, y_values, given, self.endog, event)
        return predictor.label(predictor(params))

    def simulate(
        self,
        params: Any,
        exog: Any = None,
        transform: bool = True,
        *,
        exposure: Any = None,
        offset: Any = None,
        rng: Seed = None,
    ) -> Any:
        """Draw the counts at any parameters; see `SarmanovResults.simulate`.

        A dependence that would make a probability negative is refused.
        """
        rows = self.read_rows(exog, transform, exposure, offset, caller_context())
        return draw_counts(self.spec, self._check_params(params), rows, rng, as_chosen=True)

    @classmethod
    def simulate_formula(
        cls,
        formula: str | Sequence[str],
        data: pd.DataFrame | int,
        params: Any,
        *,
        rng: Seed = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Add counts to a table of regressors, drawn from parameters that you choose.

        Parameters
        ----------
        formula : str or list of str
            As for `from_formula`. The counts need not be in the data; any that are, are replaced.
        data : DataFrame or int
            The regressors, or a number of rows if there are none.
        params : dict, Series or array_like
            Under the names that a fit gives them, such as "a_x" and "omega_a_b", or in that order.
        rng : int, Generator or RandomState, optional
        **options
            Those of `from_formula`. An omega needs `kernel`. By default a count's family follows
            from the name of its dispersion, and is Poisson if it has none.

        Returns
        -------
        DataFrame
            A copy of the data with the counts, which are missing in incomplete rows.
        """
        blank, options = blank_sample(formula, data, params, options)
        model = cls.from_formula(formula, blank, eval_env=caller_context(), **options)
        counts = pd.DataFrame(model.simulate(params, rng=rng))
        return blank.assign(**{name: column.array for name, column in counts.items()})

    def read_rows(
        self,
        exog: Any,
        transform: bool,
        exposure: Any,
        offset: Any,
        context: Context,
        counts: bool = False,
    ) -> Rows:
        """Read new rows, each of weight 1, or return the model's own if `exog` is None.

        :meta private:
        """
        given = {"offset": offset, "exposure": exposure}
        if exog is None:
            return self.spec.layout.with_vectors(self.observed.rows, given)
        return self.spec.layout.new_rows(exog, transform, given, context, counts)

    def _check_params(self, params: Any) -> Floats:
        self.spec.require_valid(vector := super()._check_params(named_params(self.spec, params)))
        return vector

    def _working(self, params: Any) -> Floats:
        return self.observed.coordinates.to_working(self._check_params(params))

    def _jacobian(self, params: Any) -> Floats:
        return self.observed.coordinates.working_jacobian(self._check_params(params))

    def to_saved(self) -> State:
        """Return plain data for `from_saved`.

        :meta private:
        """
        data = self._observed
        kept = {"rows": data and vars(data.rows), "variables": data and data.variables(self.spec)}
        return self.spec.state() | kept

    @classmethod
    def from_saved(cls, state: State) -> Self:
        """Rebuild a model that was saved.

        :meta private:
        """
        spec, data = CountSpec.from_state(state), None
        if state["rows"] is not None:
            data = CountData(spec, Rows(**state["rows"]), state["variables"])
        return cls._adopt(cls.__new__(cls), spec, data)


def _checked_jobs(n_jobs: Any) -> int:
    """As in joblib, -1 means every core, -2 all but one, and so on."""
    return require_integer("n_jobs", n_jobs, -1024)
