"""The strategic-group model as users call it."""

import copy
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn._base.checks import require_choice, require_integer, require_unique
from sgdyn._base.formulas import Terms, caller_context
from sgdyn._base.model import Model
from sgdyn._base.parallel import Progress
from sgdyn._base.saving import State
from sgdyn._base.types import Floats, Seed
from sgdyn._native import hmm_kernels
from sgdyn.hmm import em, gibbs, information, newdata, search
from sgdyn.hmm.emissions import COVARIANCES, Normal
from sgdyn.hmm.gibbs_results import GibbsResults
from sgdyn.hmm.likelihood import Likelihood, require_valid
from sgdyn.hmm.ml_results import MLResults
from sgdyn.hmm.panel import Panel, as_frame, find_keys, without_keys
from sgdyn.hmm.parameters import Parameters
from sgdyn.hmm.posterior import Posterior
from sgdyn.hmm.prior import GroupPrior, in_order
from sgdyn.hmm.sample import Sample, explain_collapse
from sgdyn.hmm.starts import Starts
from sgdyn.hmm.transitions import RULES
from sgdyn.hmm.variables import Variables


class CollapseError(ValueError):
    """The likelihood has no maximum in which every group keeps some spread."""


class StrategicGroupHMM(Model):
    """Hidden Markov model of strategic groups in a panel of firms.

    Each firm belongs, in each period, to one of `k_groups` unseen groups. Its variables are
    normal with the group's mean and covariance, and it moves between groups by a Markov chain
    (Ebbes, Grewal and DeSarbo 2010).

    Parameters
    ----------
    endog : DataFrame or array
        The variables: a frame with an (entity, time) MultiIndex, an (N, T, p) array, or rows with
        `entity` and `time`. Rows may come in any order, periods may be skipped, and NaN marks a
        missing cell.
    k_groups : int
        The number of groups.
    entity, time : str or array, optional
        The names of columns or index levels, or one value a row.
    covariance : {"full", "diagonal", "tied"}, default "full"
        Each group's own matrix, its own variances alone, or one matrix for all groups.
    dynamics : {"markov", "static", "independent", "by_period"}, default "markov"
        One transition matrix, fixed membership, membership drawn anew each period, or one matrix
        a period.

    Examples
    --------
    >>> import sgdyn
    >>> banks = sgdyn.datasets.simulated_banks()
    >>> model = sgdyn.StrategicGroupHMM.from_formula(
    ...     "current_ratio + debt_equity + np.log(assets)", banks, 3, entity="bank", time="year"
    ... )
    >>> banks["estimate"] = model.fit().membership
    """

    _data_attr = ("endog", "_panel", "_tiled")

    def __init__(
        self,
        endog: Any,
        k_groups: int,
        *,
        entity: Any = None,
        time: Any = None,
        covariance: str = "full",
        dynamics: str = "markov",
    ) -> None:
        frame, labelled = as_frame(endog), isinstance(endog, pd.DataFrame | pd.Series)
        panel = Panel(without_keys(frame, entity, time), *find_keys(frame, entity, time, labelled))
        self._sample = Sample.of(panel)
        self._variables: Variables | None = None
        self._specify(k_groups, covariance, dynamics)
        self._attach(panel)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: pd.DataFrame,
        k_groups: int,
        *,
        entity: Any = None,
        time: Any = None,
        subset: Any = None,
        **options: Any,
    ) -> Self:
        """Build the model from a list of variables.

        Parameters
        ----------
        formula : str
            Variables joined by "+", such as ``"equity + I(cost / assets) + np.log(assets)"``.
        data : DataFrame
        k_groups : int
        entity, time : str or array, optional
            As in the constructor. Without them `data` needs an (entity, time) MultiIndex.
        subset : array, optional
            The rows to use, as for ``data.loc``.
        **options
            The constructor's other options.

        Returns
        -------
        StrategicGroupHMM
        """
        data = pd.DataFrame(data)
        entity, time = (key.set_axis(data.index) for key in find_keys(data, entity, time))
        if subset is not None:
            data, entity, time = data.loc[subset], entity.loc[subset], time.loc[subset]
        variables, frame = Variables.learn(formula, data, caller_context())
        model = cls(frame, k_groups, entity=entity, time=time, **options)
        model._variables = variables
        return model

    def _specify(
        self,
        k_groups: int,
        covariance: str,
        dynamics: str,
        group_names: Sequence[Hashable] | None = None,
    ) -> None:
        self.k_groups = require_integer("k_groups", k_groups, 1, hmm_kernels.MOST_GROUPS)
        require_choice("covariance", covariance, COVARIANCES)
        require_choice("dynamics", dynamics, RULES)
        sample = self._sample
        if self.k_groups > 1 or dynamics == "by_period":
            sample.require_moves(dynamics)
        self.covariance, self.dynamics = covariance, dynamics
        names = range(self.k_groups) if group_names is None else group_names
        require_unique([str(name) for name in names], "groups")
        self.groups = pd.Index(names, name="group")
        self._emission = Normal(self.k_groups, len(sample.variables), covariance)
        self._rule = RULES[dynamics](self.k_groups, sample.period_labels())
        self._parameters = Parameters(self._emission, self._rule, sample.center, sample.scale)
        param_names = self._parameters.names(list(self.groups), list(sample.variables))
        super().__init__(param_names, list(sample.variables), sample.n_rows)
        self.df_model = self.nparams

    def _attach(self, panel: Panel) -> None:
        self._panel, self._tiled, self.endog = panel, self._sample.tile(panel), panel.values

    def _with(self, **options: Any) -> Self:
        """Return the model of the same data under other options."""
        twin = copy.copy(self)
        twin._specify(**self._options() | options)
        twin.endog = self.endog
        return twin

    def _options(self) -> State:
        return {"k_groups": self.k_groups, "covariance": self.covariance, "dynamics": self.dynamics}

    @property
    def _likelihood(self) -> Likelihood:
        self._require_data()
        return Likelihood(self._tiled, self._emission, self._rule)

    def _values(self, params: Any) -> Floats:
        return self._parameters.to_values(self._check_params(params))

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood, which is minus infinity at invalid parameters."""
        return self._likelihood.loglike(self._values(params)) + self._log_jacobian.sum()

    def loglikeobs(self, params: Any) -> Floats:
        """Return each firm's log-likelihood, by ascending entity: firms are what is independent."""
        by_step = self._likelihood.membership(self._values(params)).loglike
        return np.add.reduceat(by_step, self._tiled.first_steps) + self._log_jacobian

    @property
    def _log_jacobian(self) -> Floats:
        """What takes each firm's log-likelihood from standard units to the data's."""
        return np.dot(self._panel.cell_counts, -np.log(self._sample.scale))

    def score(self, params: Any) -> Floats:
        """Return the gradient of the log-likelihood."""
        values = self._values(params)
        with self._likelihood.at(values) as engine:
            gradient = self._likelihood.gradient(engine.get(), engine.expect())
        return gradient @ self._parameters.jacobian

    def score_obs(self, params: Any) -> Floats:
        """Return the gradient of each firm's log-likelihood."""
        scores = information.firm_scores(self._likelihood, self._values(params))
        return scores @ self._parameters.jacobian

    def hessian(self, params: Any) -> Floats:
        """Return the Hessian of the log-likelihood."""
        jacobian = self._parameters.jacobian
        return jacobian.T @ information.hessian(self._likelihood, self._values(params)) @ jacobian

    def predict(
        self, params: Any, exog: Any = None, which: str = "smoothed", **options: Any
    ) -> pd.DataFrame:
        """Return membership probabilities at some parameters; see the results' ``predict``."""
        new = newdata.NewRows(exog, caller_context(), **options)
        return newdata.predict(self, self._values(params), new, which)

    def fit(
        self,
        start_params: Any = None,
        method: str = "search",
        maxiter: int = 10_000,
        tol: float = 1e-8,
        *,
        starts: int = search.DEFAULT_STARTS,
        cov_type: str = "nonrobust",
        rng: Seed = 0,
        n_jobs: int = -1,
        disp: bool | None = None,
    ) -> MLResults:
        """Fit by maximum likelihood.

        Parameters
        ----------
        start_params : array, optional
            Climb from here to the nearest maximum, with no search.
        method : {"search", "em"}, default "search"
            "search" runs accelerated EM from many starts and from variations on the best maxima.
            "em" is one run of plain EM.
        maxiter : int, default 10000
            The most iterations of the final run.
        tol : float, default 1e-8
            The gain in log-likelihood below which that run stops, once the gradient has vanished
            too. With "em" the gain alone decides, and 0 runs all `maxiter` iterations.
        starts : int, default 96
            The size of the search: it runs in rounds of half this many starts.
        cov_type : {"nonrobust", "cluster"}, default "nonrobust"
            Standard errors from the observed information, or clustered by firm.
        rng : int or Generator, default 0
        n_jobs : int, default -1
            The number of threads; -1 is one a core. It changes no result.
        disp : bool, optional
            Whether to show progress. By default a long fit shows it in a terminal.

        Returns
        -------
        MLResults
        """
        require_choice("method", method, ("search", "em"))
        require_choice("cov_type", cov_type, ("nonrobust", "cluster"))
        require_integer("maxiter", maxiter, 0)
        require_integer("starts", starts, 1)
        if cov_type == "cluster" and self.nparams >= self._sample.n_firms:
            raise ValueError(
                f"Errors clustered by firm need more firms than parameters; there are "
                f"{self._sample.n_firms:,} firms and {self.nparams:,} parameters."
            )
        likelihood, generator = self._likelihood, np.random.default_rng(rng)
        with (
            Progress(None, "EM starts", disp) as progress,
            likelihood.threaded(n_jobs, guarded=True) as engine,
        ):
            runs = 1
            if start_params is not None:
                require_valid(engine, values := self._values(start_params))
                modes = [search.describe(likelihood, engine, values)]
            elif method == "em":
                values = Starts(likelihood).scattered(generator).values
                modes = [search.describe(likelihood, engine, values)]
            else:
                modes, runs = search.search(likelihood, starts, generator, n_jobs, progress)
            climb = em.polish if method == "search" else em.iterate
            modes = search.refine(likelihood, engine, modes, climb, maxiter, tol, progress)
        if not modes:
            raise CollapseError(explain_collapse(self._sample, self._panel, self.k_groups))
        result = MLResults._from_modes(self, modes, runs, cov_type)
        if not result.converged and tol > 0:
            message = f"EM stopped after {result.iterations:,} iterations, short of a maximum."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return result

    def fit_gibbs(
        self,
        draws: int | None = None,
        burn: int = 500,
        chains: int = 4,
        prior: GroupPrior | None = None,
        *,
        thin: int | None = None,
        start_params: Any = None,
        rng: Seed = 0,
        n_jobs: int = -1,
        disp: bool | None = None,
    ) -> GibbsResults:
        """Sample the posterior by forward filtering and backward sampling.

        The chains start from the modes that the search of `fit` finds, and jump between those
        that carry mass.

        Parameters
        ----------
        draws : int, optional
            The draws to keep from each chain. By default 2,500, thinned as the panel needs.
        burn : int, default 500
            The sweeps to discard first.
        chains : int, default 4
        prior : GroupPrior, optional
            By default the published prior, applied to standardised variables.
        thin : int, optional
            The sweeps for each kept draw. If `draws` is given the default is 1. Otherwise it is
            up to 16, by how slowly the burn-in mixes.
        start_params : array, optional
            Start all chains here, with no search and no jumps.
        rng : int or Generator, default 0
        n_jobs : int, default -1
            The number of threads; -1 is one a core. It changes no result.
        disp : bool, optional
            Whether to show progress. By default a long run shows it in a terminal.

        Returns
        -------
        GibbsResults
        """
        plan = gibbs.Lengths.checked(draws, burn, chains, thin)
        if not isinstance(prior, GroupPrior | None):
            raise TypeError(f"prior must be a sgdyn.GroupPrior; got {type(prior).__name__}.")
        prior = in_order(prior or GroupPrior(), self._sample.variables)
        posterior, generator = self._posterior(prior), np.random.default_rng(rng)
        plan.refuse_too_many_draws(posterior)
        if start_params is None:
            with Progress(None, "EM starts", disp) as progress:
                starts = gibbs.find_starts(self._likelihood, generator, n_jobs, progress)
        else:
            starts = [self._values(start_params)]
        with Progress(chains * (burn + plan.draws), "Gibbs draws", disp) as progress:
            run = gibbs.sample(posterior, starts, plan, generator, n_jobs, progress)
        return GibbsResults(self, run.draws, thin=run.thin, modes=run.modes, burn=burn, prior=prior)

    def _posterior(self, prior: GroupPrior) -> Posterior:
        return Posterior(self._likelihood, prior, self._sample.center, self._sample.scale)

    def _state(self) -> State:
        rows = None
        if self.endog is not None:
            frame = pd.DataFrame(self.endog, self._panel.index, self._panel.variables, copy=False)
            rows = {"variables": frame, "entity": self._panel.entity, "time": self._panel.time}
        return {
            "options": self._options() | {"group_names": self.groups},
            "sample": self._sample.state(),
            "terms": self._variables and self._variables.state(),
            "rows": rows,
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        model = cls.__new__(cls)
        model._sample = Sample.from_state(state["sample"])
        model._variables = state["terms"] and Variables([Terms(**term) for term in state["terms"]])
        model._specify(**state["options"])
        if state["rows"] is not None:
            model._attach(Panel(**state["rows"], grid=model._sample.grid))
        return model
