"""Estimates of the joint count model, and what follows from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc
from statsmodels.base.model import LikelihoodModelResults

from sgdyn._base.checks import require_alpha, require_choice, show
from sgdyn._base.formulas import caller_context
from sgdyn._base.results import Results
from sgdyn._base.saving import State
from sgdyn._base.summary import Summary
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.dependence import measure_dependence, score_statistic
from sgdyn.counts.estimate import Estimate, estimate
from sgdyn.counts.inference import one_step
from sgdyn.counts.likelihood import Likelihood
from sgdyn.counts.margins import Separation
from sgdyn.counts.sample import Sample
from sgdyn.sarmanov.data import label_rows
from sgdyn.sarmanov.report import summarize

if TYPE_CHECKING:
    from sgdyn.sarmanov.model import SarmanovCount

_NULL_ITERATIONS = 200


class ChiSquareTest(NamedTuple):
    """A test statistic, its p-value and its degrees of freedom."""

    statistic: float
    pvalue: float
    df: int


@dataclass(frozen=True)
class _Fit:
    """All that fitting leaves behind, in the parameters that users read."""

    params: Floats
    one_step: Floats
    covariance: Floats
    held: Flags
    llf: float
    independent_params: Floats
    independent_llf: float
    constrain: bool
    at_boundary: bool
    converged: bool
    iterations: int
    kkt_residual: float
    n_jobs: int


class SarmanovResults(Results, kind="sarmanov"):
    """A fitted `SarmanovCount`.

    Attributes
    ----------
    params : Series
        The maximum likelihood estimates, valid in every row unless fitted with constrain=False.
    params_one_step : Series
        The estimates plus one Newton step that ignores validity. Intervals and Wald tests are
        centred here, so that they hold on a boundary. Equal to `params` if no bound binds.
    held : list of str
        Parameters that stopped at a limit or that the data cannot move. They have no standard
        error, and the others' treat them as known.
    at_boundary : bool
        Whether the requirement of non-negative probabilities binds.
    converged : bool
        Whether the Karush-Kuhn-Tucker conditions hold.
    mle_retvals : dict
        ``converged``, ``iterations`` and ``kkt_residual``.
    """

    model: "SarmanovCount"
    # Computed from the rows when first asked for, and kept when those are removed.
    _LASTING = ("llnull", "_dependence", "_score_statistic", "_residual_correlation")

    def __init__(self, model: "SarmanovCount", fit: _Fit) -> None:
        super().__init__(model, fit.params)
        self._fit = fit
        self.params_one_step = pd.Series(fit.one_step, self.params.index)
        self.held = self.params.index[fit.held].tolist()
        self.at_boundary = fit.at_boundary
        self.converged = fit.converged
        self.mle_retvals = {
            name: getattr(fit, name) for name in ("converged", "iterations", "kkt_residual")
        }

    @classmethod
    def _from_estimate(
        cls, model: "SarmanovCount", likelihood: Likelihood, fit: Estimate, constrain: bool
    ) -> Self:
        solution, coordinates = fit.solution, model._coordinates
        params = coordinates.to_natural(solution.x)
        jacobian = coordinates.natural_jacobian(solution.x)
        step, covariance = one_step(likelihood, fit)
        independent = np.append(fit.independent.x, np.zeros(len(likelihood.pairs)))
        record = _Fit(
            params=params,
            one_step=params + jacobian @ step,
            covariance=jacobian @ covariance @ jacobian.T,
            held=fit.held,
            llf=solution.point.loglike,
            independent_params=coordinates.to_natural(independent),
            independent_llf=fit.independent.point.loglike,
            constrain=bool(constrain),
            at_boundary=solution.binding,
            converged=bool(solution.converged),
            iterations=solution.iterations,
            kkt_residual=solution.kkt_residual,
            n_jobs=likelihood.n_jobs,
        )
        return cls(model, record)

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self._fit.llf

    @property
    def aic(self) -> float:
        """Akaike's criterion, counting every parameter."""
        return 2 * (self.df_modelwc - self.llf)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, counting every parameter, with n the number of rows used."""
        return float(np.log(self.nobs)) * self.df_modelwc - 2 * self.llf

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of the same model with an intercept alone for each count."""
        likelihood = self._likelihood()
        counts, weights = likelihood.sample.counts, likelihood.sample.weights
        sample = Sample(counts, [np.ones((1, len(weights)))] * len(counts), weights).collapse()[0]
        try:
            null = estimate(
                replace(likelihood, sample=sample), self._fit.constrain, _NULL_ITERATIONS
            )
        except Separation:
            return np.nan
        return null.solution.point.loglike if null.solution.converged else np.nan

    @cached_property
    def _covariance(self) -> Floats:
        return self._fit.covariance

    @property
    def bse(self) -> pd.Series:
        """Standard errors, from the observed information; NaN for a held parameter."""
        return super().bse.mask(self._fit.held)

    @property
    def tvalues(self) -> pd.Series:
        """`params_one_step` over the standard errors."""
        return self.params_one_step / self.bse

    def _limits(self, alpha: float) -> tuple[Floats, Floats]:
        low, high = super()._limits(alpha)
        step = self._fit.one_step - self._fit.params
        return low + step, high + step

    def _on_arrays(self) -> LikelihoodModelResults:
        plain = super()._on_arrays()
        plain.params = self._fit.one_step
        return plain

    def _restrictions(self, hypotheses: Any) -> Any:
        restrictions = super()._restrictions(hypotheses)
        matrix = np.atleast_2d(restrictions[0] if isinstance(restrictions, tuple) else restrictions)
        if matrix.shape[1] == len(self.params):
            for name in self.params.index[self._fit.held & matrix.any(axis=0)]:
                raise ValueError(f"{show(name)} is held fixed and cannot be tested; see summary().")
        return restrictions

    def predict(self, exog: Any = None, transform: bool = True, which: str = "mean") -> Any:
        """Predict each count.

        Parameters
        ----------
        exog : DataFrame, array_like or list of them, optional
            New rows, in the form that the model was given. By default the model's own.
        transform : bool, default True
            For a model from formulas, False means that `exog` holds the designs themselves.
        which : {"mean", "linear", "var"}, default "mean"
            The exact mean, log(mu), or the exact variance. In the double Poisson families mu is
            only near the mean.

        Returns
        -------
        DataFrame, or Series for one count
            Under the input's index, with NaN in rows that have a missing value.
        """
        return self.model._predict(self.params, exog, transform, which, caller_context())

    @property
    def fittedvalues(self) -> Any:
        """The exact means, under the input's index."""
        return self.predict()

    @property
    def resid(self) -> Any:
        """The counts less their exact means."""
        means, rows = self.predict().to_numpy(), self.model._rows
        residuals = rows.counts - means[rows.used].reshape(rows.counts.shape)
        return label_rows(residuals, rows.index, rows.used, self.model.count_names)

    @property
    def resid_pearson(self) -> Any:
        """The residuals over their exact standard deviations."""
        return self.resid / np.sqrt(np.maximum(self.predict(which="var").to_numpy(), 1e-300))

    @cached_property
    def _residual_correlation(self) -> Floats:
        if not self.model._pairs:
            return np.empty(0)
        matrix = self.resid_pearson.corr().to_numpy()
        return np.array([matrix[pair] for pair in self.model._pairs])

    @cached_property
    def _dependence(self) -> State:
        if not self.model._pairs:
            return {"ranges": np.empty((0, 2)), "loadings": np.empty(0), "invalid_rows": 0}
        likelihood = self._likelihood()
        found = measure_dependence(likelihood, self.model._working(self.params))
        invalid_rows = int(likelihood.sample.weights @ found.invalid)
        return {"ranges": found.ranges, "loadings": found.loadings, "invalid_rows": invalid_rows}

    @property
    def correlation(self) -> pd.DataFrame:
        """The model's correlations given the regressors, averaged over the rows."""
        names = self.model.count_names
        matrix = np.eye(len(names))
        values = self._fit.params[self.model._blocks[-1]] * self._dependence["loadings"]
        for (j, k), value in zip(self.model._pairs, values, strict=True):
            matrix[j, k] = matrix[k, j] = value
        return pd.DataFrame(matrix, names, names)

    @property
    def correlation_bounds(self) -> pd.DataFrame:
        """The ``lower`` and ``upper`` limit of each pair's `correlation`.

        They keep every row valid, with the margins and the other pairs at their estimates.
        """
        names, loadings = self.model.count_names, self._dependence["loadings"][:, None]
        pairs = [(names[j], names[k]) for j, k in self.model._pairs]
        index = pd.MultiIndex.from_tuples(pairs, names=["first", "second"])
        bounds = np.where(loadings > 0, self._dependence["ranges"], 0) * loadings
        return pd.DataFrame(bounds, index, ["lower", "upper"])

    @property
    def invalid_rows(self) -> int:
        """The number of rows in which some combination of counts has a negative probability."""
        return self._dependence["invalid_rows"]

    def test_independence(self, method: str = "lr") -> ChiSquareTest:
        """Test that the counts are independent, given the regressors.

        Parameters
        ----------
        method : {"lr", "score"}, default "lr"
            The likelihood ratio, or the score test at the independent fit. A bound that binds
            lowers the likelihood ratio, but not the score.

        Returns
        -------
        ChiSquareTest
            ``statistic``, ``pvalue`` and ``df``.
        """
        require_choice("method", method, ("lr", "score"))
        df = len(self.model._pairs)
        if not df:
            raise ValueError("The test needs two or more counts, fitted with kernel='laplace'.")
        ratio = max(2 * (self.llf - self._fit.independent_llf), 0.0)
        statistic = ratio if method == "lr" else self._score_statistic
        return ChiSquareTest(statistic, float(chdtrc(df, statistic)), df)

    @cached_property
    def _score_statistic(self) -> float:
        if not self.model._pairs:
            return np.nan
        return score_statistic(
            self._likelihood(), self.model._working(self._fit.independent_params)
        )

    def summary(self, *, title: str | None = None, alpha: float = 0.05) -> Summary:
        """Summarise the fit: a block for each count, and then the dependence.

        Parameters
        ----------
        title : str, optional
        alpha : float, default 0.05
            The intervals have level 1 - alpha.

        Returns
        -------
        Summary
            Prints as text, and has ``as_latex`` and ``as_html``.
        """
        require_alpha(alpha)
        return summarize(self, title, alpha)

    def _likelihood(self) -> Likelihood:
        self.model._require_data()
        return replace(self.model._likelihood, n_jobs=self._fit.n_jobs)

    def _drop_data(self) -> None:
        for name in self._LASTING:
            getattr(self, name)

    def _state(self) -> State:
        computed = {name: vars(self)[name] for name in self._LASTING if name in vars(self)}
        return {"model": self.model._state(), "fit": vars(self._fit), "computed": computed}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        # The model's module imports this one.
        from sgdyn.sarmanov.model import SarmanovCount

        result = cls(SarmanovCount._from_state(state["model"]), _Fit(**state["fit"]))
        result.__dict__.update(state["computed"])
        return result
