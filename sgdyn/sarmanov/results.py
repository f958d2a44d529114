"""Estimates of the joint count model, and what follows from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc, comb
from statsmodels.base.model import LikelihoodModelResults

from sgdyn._base.checks import require_alpha, require_choice, show
from sgdyn._base.saving import State
from sgdyn._base.summary import Summary
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.bracket import pair_matrix
from sgdyn.counts.choice import residual_correlations
from sgdyn.counts.dependence import measure_dependence, score_statistic
from sgdyn.counts.dispersion import dispersion_score_statistic, poisson_loglike
from sgdyn.counts.estimate import Estimate, null_loglike
from sgdyn.counts.inference import one_step
from sgdyn.counts.likelihood import Likelihood
from sgdyn.sarmanov.covariance import Covariance
from sgdyn.sarmanov.prediction import Predictions
from sgdyn.sarmanov.report import summarize

if TYPE_CHECKING:
    from sgdyn.sarmanov.model import SarmanovCount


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
    objective: float  # the log-likelihood, or the pairwise one
    pairwise: bool
    independent_params: Floats
    independent_llf: float
    constrain: bool
    at_boundary: bool
    converged: bool
    iterations: int
    kkt_residual: float
    n_jobs: int


class SarmanovResults(Predictions, kind="sarmanov"):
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
    cov_type : str
    mle_retvals : dict
        ``converged``, ``iterations`` and ``kkt_residual``.
    """

    # Computed from the rows when first asked for, and kept when those are removed.
    _LASTING = ("llf", "llnull", "_dependence", "_score_statistic", "_residual_correlation")

    def __init__(self, model: "SarmanovCount", fit: _Fit, errors: Covariance) -> None:
        super().__init__(model, fit.params)
        self._fit, self._errors = fit, errors
        self.cov_type = errors.cov_type
        self.params_one_step = pd.Series(fit.one_step, self.params.index)
        self.held = self.params.index[fit.held].tolist()
        self.at_boundary = fit.at_boundary
        self.converged = fit.converged
        self.mle_retvals = {
            name: getattr(fit, name) for name in ("converged", "iterations", "kkt_residual")
        }

    @classmethod
    def _from_estimate(
        cls,
        model: "SarmanovCount",
        likelihood: Likelihood,
        fit: Estimate,
        constrain: bool,
        errors: Covariance,
    ) -> Self:
        solution, coordinates = fit.solution, model._coordinates
        params = coordinates.to_natural(solution.x)
        jacobian = coordinates.natural_jacobian(solution.x)
        variance = errors.score_variance(model, likelihood, solution.x)
        step, covariance = one_step(likelihood, fit, variance)
        independent = np.append(fit.independent.x, np.zeros(len(likelihood.pairs)))
        record = _Fit(
            params=params,
            one_step=params + jacobian @ step,
            covariance=jacobian @ covariance @ jacobian.T,
            held=fit.held,
            objective=solution.point.loglike,
            pairwise=likelihood.is_pairwise,
            independent_params=coordinates.to_natural(independent),
            independent_llf=fit.independent.point.loglike,
            constrain=bool(constrain),
            at_boundary=solution.binding,
            converged=bool(solution.converged),
            iterations=solution.iterations,
            kkt_residual=solution.kkt_residual,
            n_jobs=likelihood.n_jobs,
        )
        return cls(model, record, errors)

    @cached_property
    def llf(self) -> float:
        """The log-likelihood. After a pairwise fit it is the full one, by a lattice rule."""
        if not self._fit.pairwise:
            return self._fit.objective
        likelihood = self._likelihood()
        logs = likelihood.full_row_loglikes(self.model._working(self.params))
        return float(likelihood.sample.weights @ logs)

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of the same model with an intercept alone in each predictor."""
        return null_loglike(self._likelihood(), self._fit.constrain)

    @property
    def llr(self) -> float:
        """The likelihood ratio against `llnull`."""
        return 2 * (self.llf - self.llnull)

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared."""
        return 1 - self.llf / self.llnull

    @cached_property
    def _covariance(self) -> Floats:
        return self._fit.covariance

    @property
    def bse(self) -> pd.Series:
        """Standard errors, of the kind `cov_type`; NaN for a held parameter."""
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

    @cached_property
    def _residual_correlation(self) -> Floats:
        if not self.model._pairs:
            return np.empty(0)
        return residual_correlations(self._likelihood(), self.model._working(self.params))

    @cached_property
    def _dependence(self) -> State:
        if not self.model._pairs:
            ends = np.empty((0, 2))
            return {"ranges": ends, "correlations": np.empty(0), "bounds": ends, "invalid_rows": 0}
        likelihood = self._likelihood()
        found = dict(vars(measure_dependence(likelihood, self.model._working(self.params))))
        found["invalid_rows"] = int(likelihood.sample.weights @ found.pop("invalid"))
        return found

    @property
    def correlation(self) -> pd.DataFrame:
        """The model's correlations given the regressors, averaged over the rows."""
        names = self.model.count_names
        return pd.DataFrame(pair_matrix(self._dependence["correlations"], len(names)), names, names)

    @property
    def correlation_bounds(self) -> pd.DataFrame:
        """The ``lower`` and ``upper`` limit of each pair's `correlation`.

        They keep every row valid, with the margins and the other pairs at their estimates. For the
        copula they are the most that the two margins allow.
        """
        names = self.model.count_names
        pairs = [(names[j], names[k]) for j, k in self.model._pairs]
        index = pd.MultiIndex.from_tuples(pairs, names=["first", "second"])
        return pd.DataFrame(self._dependence["bounds"], index, ["lower", "upper"], copy=True)

    @property
    def invalid_rows(self) -> int:
        """The number of rows in which some combination of counts has a negative probability."""
        return self._dependence["invalid_rows"]

    def test_independence(self, method: str | None = None) -> ChiSquareTest:
        """Test that the counts are independent, given the regressors.

        Parameters
        ----------
        method : {"lr", "score", "wald"}, optional
            The likelihood ratio, the score test at the independent fit, or the Wald test. A bound
            that binds lowers the likelihood ratio, but not the others. The default is "lr", or
            after robust or clustered errors "wald", which alone uses them and leaves out held
            pairs. After a pairwise fit "lr" is twice the sum of the pairs' gains.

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
        if method == "wald":
            places = np.arange(len(self.params))[self.model._blocks[-1]]
            places = places[~self._fit.held[places]]
            values, block = self._fit.one_step[places], self._covariance[np.ix_(places, places)]
            statistic, df = _wald_statistic(values, block), len(places)
        elif method == "score":
            statistic = self._score_statistic
        else:
            share = len(self.model.count_names) - 1 if self._fit.pairwise else 1
            statistic = max(2 * share * (self._fit.objective - self._fit.independent_llf), 0.0)
        return ChiSquareTest(statistic, float(chdtrc(df, statistic)), df)

    @property
    def _default_test(self) -> str:
        return "lr" if self.cov_type == "nonrobust" else "wald"

    def test_dispersion(self, count: str | None = None) -> ChiSquareTest:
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
        if (
            self._default_test != "lr"
            or self._fit.pairwise
            or any(own.varying for own in one_sided)
        ):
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
        super()._drop_data()
        self._errors = replace(self._errors, codes=None)

    def _state(self) -> State:
        computed = {name: vars(self)[name] for name in self._LASTING if name in vars(self)}
        return {
            "model": self.model._state(),
            "fit": vars(self._fit),
            "errors": vars(self._errors),
            "computed": computed,
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        # The model's module imports this one.
        from sgdyn.sarmanov.model import SarmanovCount

        model = SarmanovCount._from_state(state["model"])
        result = cls(model, _Fit(**state["fit"]), Covariance(**state["errors"]))
        result.__dict__.update(state["computed"])
        return result


def _wald_statistic(values: Floats, covariance: Floats) -> float:
    if not (len(values) and np.isfinite(covariance).all()):
        return np.nan
    sizes = np.sqrt(np.diag(covariance))
    scores = values / sizes
    return float(scores @ np.linalg.lstsq(covariance / np.outer(sizes, sizes), scores)[0])
