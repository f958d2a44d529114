"""The strategic-group model as users call it."""

import copy
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn._base.checks import (
    require_choice,
    require_data,
    require_flag,
    require_frame,
    require_integer,
    snapshot,
)
from sgdyn._base.formulas import caller_context
from sgdyn._base.model import Model
from sgdyn._base.parallel import Progress
from sgdyn._base.randomness import as_generator
from sgdyn._base.saving import State
from sgdyn._base.types import Flags, Floats, Seed
from sgdyn.hmm.analysis import newdata
from sgdyn.hmm.bayes import gibbs
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.bayes.prior import GroupPrior, in_order
from sgdyn.hmm.bootstrap_results import BootstrapResults
from sgdyn.hmm.components import support
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.components.move_options import MoveOptions
from sgdyn.hmm.data.lags import row_keys
from sgdyn.hmm.data.levels import expand, find_levels
from sgdyn.hmm.data.panel import Panel, as_frame, find_keys, without_keys
from sgdyn.hmm.data.reading import read_table
from sgdyn.hmm.data.regressors import ROLES, read_regressors
from sgdyn.hmm.data.sample import PanelSample
from sgdyn.hmm.data.subsets import shows_exit, subpanel
from sgdyn.hmm.gibbs_results import GibbsResults
from sgdyn.hmm.ml_results import MLResults
from sgdyn.hmm.mle import information, search
from sgdyn.hmm.mle.ml_record import MAXITER, TOLERANCE, find_maximum

_COV_TYPES = ("cluster", "nonrobust")


class StrategicGroupHMM(Model, results=(MLResults, BootstrapResults, GibbsResults)):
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
    family : str, default "normal"
        "normal"; "t", with estimated degrees of freedom; or a count family of `SarmanovCount`.
    kernel : str, optional
        What joins several counts, by one of the names of `SarmanovCount` but "auto".
    time_effects : bool, default False
        Whether each period shifts all groups' means.
    exog : DataFrame or array, optional
        Controls that shift all groups' means. A row that lacks one counts as unobserved.
    exog_transition : DataFrame or array, optional
        Covariates that make each move a multinomial logit, from their values in the period that
        the firm leaves. A period without them takes the firm's last known ones.
    exog_switching : DataFrame or array, optional
        Regressors on which each group has its own slopes. A row that lacks one counts as
        unobserved.
    categorical : list, optional
        The names of the variables that are categories. Within a group they are independent of each
        other and of the numeric variables.
    exit : bool, default False
        Whether leaving the panel before its end is a move, with a probability for each group that
        depends on any transition covariates.
    allowed_moves : (K, K) array of bool or {"adjacent", "upward", "downward"}, optional
        The moves, from row to column, that may happen. Groups are numbered by ascending mean of
        the first variable.
    initial : {"free", "entrants", "stationary"}, default "free"
        A firm's first group has one distribution, one for founders and another for later entrants,
        or the chain's long-run shares.
    exog_initial : DataFrame or array, optional
        Covariates that make a firm's first group a multinomial logit, from their values in its
        first row.
    penalize_slopes : bool, default True
        Whether `fit` keeps the logits' slopes finite by a weak penalty.

    Examples
    --------
    >>> import sgdyn
    >>> banks = sgdyn.datasets.simulated_banks()
    >>> model = sgdyn.StrategicGroupHMM.from_formula(
    ...     "current_ratio + debt_equity + np.log(assets)", banks, 3, entity="bank", time="year"
    ... )
    >>> banks["estimate"] = model.fit().membership
    """

    _data_attr = ("endog", *(role.array_option for role in ROLES.values()), "frame", "_observed")
    exog_switching: Any
    exog_transition: Any
    exog_initial: Any
    frame: pd.DataFrame | None = None  #: The table that `from_formula` read. It is not saved.
    bootstrap_class = BootstrapResults  #: :meta private:

    def __init__(
        self,
        endog: Any,
        k_groups: int,
        *,
        entity: Any = None,
        time: Any = None,
        covariance: str = "full",
        dynamics: str = "markov",
        family: str = "normal",
        kernel: str | None = None,
        time_effects: bool = False,
        exog: Any = None,
        exog_transition: Any = None,
        exog_switching: Any = None,
        categorical: Any = None,
        exit: bool = False,
        allowed_moves: Any = None,
        initial: str = "free",
        exog_initial: Any = None,
        penalize_slopes: bool = True,
    ) -> None:
        require_flag("time_effects", time_effects)
        scaling = support.emission_class(family).scaling
        moves = MoveOptions.checked(exit, allowed_moves, initial, penalize_slopes)
        given = {"controls": exog, "switching": exog_switching}
        given |= {"covariates": exog_transition, "starters": exog_initial}
        roles = {name: role for name, role in ROLES.items() if given[name] is not None}
        used = [role.formula_option for role in roles.values()]
        used += ["time_effects"] * bool(time_effects) + ["C(x)"] * (categorical is not None)
        support.refuse_unsupported(family, covariance, kernel, dynamics, used)

        frame, labelled = as_frame(endog), isinstance(endog, pd.DataFrame | pd.Series)
        keys = find_keys(frame, entity, time, labelled)
        regressors: dict[str, Any] = {
            name: read_regressors(
                given[name], frame.index, labelled, role.array_option, role.prefix
            )
            for name, role in roles.items()
        }
        variables = without_keys(frame, *keys)
        levels = find_levels(variables, categorical)
        panel = Panel(expand(variables, levels), *keys, **regressors)
        sample = PanelSample.of(panel, scaling, time_effects, levels, variables.columns.copy())
        spec = GroupSpec(sample, k_groups, covariance, dynamics, family, kernel, moves=moves)
        self._adopt(spec, spec.observe(panel))

    def _adopt(self, spec: GroupSpec, data: GroupData | None) -> Self:
        """Take a specification and its rows, and show them under statsmodels' names."""
        names, sample = spec.value_names, spec.sample
        free_names = [names[position] for position in spec.parameters.free]
        super().__init__(free_names, list(sample.variables), sample.n_rows)
        self.spec, self._observed, self.df_model = spec, data, self.nparams
        self.k_groups, self.groups, self.dynamics = spec.k_groups, spec.groups, spec.dynamics
        self.family, self.kernel, self.covariance = spec.family, spec.kernel, spec.covariance
        self.has_density = support.emission_class(spec.family).scaling != "counts"
        self.time_effects, self.exit = spec.time_effects, spec.moves.exit
        self.endog = data.panel.values if data else None
        for name, role in ROLES.items():
            frame = getattr(data.panel, name) if data else None
            setattr(self, role.array_option, None if frame is None else frame.to_numpy())
        return self

    @property
    def observed(self) -> GroupData:
        """The rows, unless `remove_data` has dropped them.

        :meta private:
        """
        return require_data(self._observed)

    def with_options(self, group_names: Any = None, **options: Any) -> Self:
        """Return the model of the same rows under other options.

        :meta private:
        """
        scaling = support.emission_class(options.get("family", self.family)).scaling
        if scaling != support.emission_class(self.family).scaling:
            options = {"kernel": self.kernel if scaling == "counts" else None} | options
            return self._on(self.observed.panel, group_names=group_names, **options)
        spec, data = replace(self.spec, group_names=group_names, **options), self._observed
        if data:
            data = GroupData(data.panel, spec.likelihood(data.likelihood.panel))
        return StrategicGroupHMM._adopt(copy.copy(self), spec, data)

    def with_rows(self, keep: Flags) -> Self:
        """Return the same model of some of the input's rows, whose lags stay as they are.

        It omits any regressor that those rows cannot estimate, and exit if they show none.

        :meta private:
        """
        panel = subpanel(self.observed.panel, keep)
        moves = self.spec.moves._replace(exit=self.exit and shows_exit(panel))
        model = self._on(panel, moves=moves)
        model.frame = None if self.frame is None else self.frame.iloc[keep]
        return model

    def _on(self, panel: Panel, **options: Any) -> Self:
        """Return the model of a panel, described and standardised afresh."""
        scaling, old = support.emission_class(options.get("family", self.family)).scaling, self.spec
        categories = old.sample.levels, old.sample.given_variables
        sample = PanelSample.of(panel, scaling, old.time_effects, *categories)
        spec = replace(old, sample=sample, **options)
        return StrategicGroupHMM._adopt(copy.copy(self), spec, spec.observe(panel))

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
        controls_formula: str | None = None,
        transition_formula: str | None = None,
        switching_formula: str | None = None,
        initial_formula: str | None = None,
        **options: Any,
    ) -> Self:
        """Build the model from a list of variables.

        In any formula ``lag(x)``, ``lag(x, 2)`` and ``diff(x)`` go back within a firm.

        Parameters
        ----------
        formula : str
            Variables joined by "+", such as ``"equity + I(cost / assets) + np.log(assets)"``.
            ``C(x)`` is a categorical one.
        data : DataFrame
        k_groups : int
        entity, time : str or array, optional
            As in the constructor. Without them `data` needs an (entity, time) MultiIndex.
        subset : array, optional
            The rows to use, as for ``data.loc``. A lag may reach into the others.
        controls_formula, transition_formula, switching_formula, initial_formula : str, optional
            The right-hand sides that give `exog`, `exog_transition`, `exog_switching` and
            `exog_initial`, such as ``"size + lag(roa)"``.
        **options
            The constructor's other options.

        Returns
        -------
        StrategicGroupHMM
        """
        texts = {"controls": controls_formula, "switching": switching_formula}
        texts |= {"covariates": transition_formula, "starters": initial_formula}
        for name, role in ROLES.items():
            if texts[name] is not None and options.get(role.array_option) is not None:
                raise ValueError(f"Give {role.formula_option} or {role.array_option}, not both.")
        if options.get("categorical") is not None:
            raise ValueError("In a formula, write C(x) for a categorical variable.")
        data, context = require_frame(data), caller_context()
        read = read_table(formula, texts, data, (entity, time), subset, context)
        model = cls(k_groups=k_groups, **options | read.arguments)
        model.spec.terms, model.spec.formulas, model.spec.lags = (
            read.terms,
            read.formulas,
            read.lags,
        )
        model.frame, panel = snapshot(read.table, ()), model.observed.panel
        if read.lags:
            keys = row_keys(panel.entity, panel.time, panel.grid)
            panel.past = read.table[read.lagged_columns].copy().set_axis(keys)
        return model

    def _values(self, params: Any) -> Floats:
        return self.spec.parameters.to_values(self._check_params(params))

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood, which is minus infinity at invalid parameters."""
        panel, likelihood = self.observed
        return likelihood.loglike(self._values(params)) + self.spec.log_jacobian(panel).sum()

    def loglikeobs(self, params: Any) -> Floats:
        """Return each firm's log-likelihood, by ascending entity: firms are what is independent."""
        panel, likelihood = self.observed
        by_step = likelihood.membership(self._values(params)).loglike
        by_firm = np.add.reduceat(by_step, likelihood.panel.first_steps)
        return by_firm + self.spec.log_jacobian(panel)

    def score(self, params: Any) -> Floats:
        """Return the gradient of the log-likelihood."""
        values, likelihood = self._values(params), self.observed.likelihood
        with likelihood.at(values) as engine:
            gradient = likelihood.gradient(engine.get(), engine.expect())
        return gradient @ self.spec.parameters.jacobian

    def score_obs(self, params: Any) -> Floats:
        """Return the gradient of each firm's log-likelihood."""
        scores = information.firm_scores(self.observed.likelihood, self._values(params))
        return scores @ self.spec.parameters.jacobian

    def hessian(self, params: Any) -> Floats:
        """Return the Hessian of the log-likelihood."""
        jacobian = self.spec.parameters.jacobian
        hessian = information.hessian(self.observed.likelihood, self._values(params))
        return jacobian.T @ hessian @ jacobian

    def predict(
        self, params: Any, exog: Any = None, which: str = "smoothed", **options: Any
    ) -> pd.DataFrame:
        """Return membership probabilities at some parameters; see the results' ``predict``."""
        chains = newdata.read_chains(self.spec, self._observed, exog, caller_context(), **options)
        return newdata.predict(chains, self._values(params), self.groups, which)

    def fit(
        self,
        start_params: Any = None,
        method: str = "search",
        maxiter: int = MAXITER,
        tol: float = TOLERANCE,
        *,
        starts: int | None = None,
        cov_type: str = "cluster",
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
        starts : int, optional
            The size of the search: half this many fresh starts, and then variations for a time in
            proportion. The default is 64, and 16 for counts.
        cov_type : {"cluster", "nonrobust"}, default "cluster"
            "cluster" allows for any dependence among a firm's rows, or within blocks of periods
            if there are fewer than five firms. "nonrobust" takes the observed information, which
            holds only if rows are independent given their groups.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
            The most threads for the fit and its result; -1 is one a core. It changes no number.
        disp : bool, optional
            Whether to show progress. By default a long fit shows it in a terminal.

        Returns
        -------
        MLResults
        """
        require_choice("method", method, ("search", "em"))
        require_choice("cov_type", cov_type, _COV_TYPES)
        require_integer("maxiter", maxiter, 0)
        if starts is not None:
            require_integer("starts", starts, 1, search.MOST_STARTS)
        if not tol >= 0:
            raise ValueError(f"tol must be 0 or more; got {tol!r}.")
        data, start = self.observed, None if start_params is None else self._values(start_params)
        options = start, method, maxiter, tol, starts, cov_type
        result = MLResults(self, find_maximum(self.spec, data, rng, n_jobs, disp, *options))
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
        cov_type: str = "cluster",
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
        cov_type : {"cluster", "nonrobust"}, default "cluster"
            "cluster" widens the posterior's intervals to allow for dependence among a firm's rows,
            as in `fit`. "nonrobust" gives the published ones. The draws are the same.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
            The most threads for the fit and its result; -1 is one a core. It changes no number.
        disp : bool, optional
            Whether to show progress. By default a long run shows it in a terminal.

        Returns
        -------
        GibbsResults
        """
        support.require_support(["fit_gibbs"], self.family, self.dynamics)
        require_choice("cov_type", cov_type, _COV_TYPES)
        plan = gibbs.Lengths.checked(draws, burn, chains, thin)
        if not isinstance(prior, GroupPrior | None):
            raise TypeError(f"prior must be a sgdyn.GroupPrior; got {type(prior).__name__}.")
        sample = self.spec.sample
        prior = in_order(prior or GroupPrior(), sample.numeric, sample.covariates.names)
        likelihood, generator = replace(self.observed.likelihood, n_jobs=n_jobs), as_generator(rng)
        posterior = Posterior(likelihood, prior, sample.center, sample.scale)
        plan.refuse_too_many_draws(posterior)
        if start_params is None:
            with Progress(None, "EM starts", disp) as progress:
                starts = gibbs.find_starts(likelihood, generator, progress)
        else:
            starts = [self._values(start_params)]
        with Progress(chains * (burn + plan.draws), "Gibbs draws", disp) as progress:
            record = gibbs.sample(posterior, starts, plan, cov_type, generator, progress)
        return GibbsResults(self, record)

    def to_saved(self) -> State:
        """Return plain data for `from_saved`.

        :meta private:
        """
        rows = self._observed.panel.arguments() if self._observed else None
        return self.spec.state() | {"rows": rows}

    @classmethod
    def from_saved(cls, state: State) -> Self:
        """Rebuild a model that was saved.

        :meta private:
        """
        spec, rows = GroupSpec.from_state(state), state["rows"]
        data = rows and spec.observe(Panel(**rows, grid=spec.sample.grid))
        return cls._adopt(cls.__new__(cls), spec, data)
