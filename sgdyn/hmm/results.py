"""What both kinds of fit report: estimates, intervals, membership, forecasts and plots."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import stdtr
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.checks import (
    require_alpha,
    require_choice,
    require_data,
    require_flag,
    require_integer,
)
from sgdyn._base.formula_engine import linear_constraints
from sgdyn._base.formulas import Context, caller_context
from sgdyn._base.model import unsupported
from sgdyn._base.randomness import as_generator
from sgdyn._base.results import Results
from sgdyn._base.saving import State
from sgdyn._base.summary import Summary
from sgdyn._base.tables.columns import FitColumns
from sgdyn._base.types import Flags, Floats, Integers, Seed
from sgdyn._base.wald_test import WaldTest
from sgdyn.hmm import move_tests, outcomes
from sgdyn.hmm.analysis import (
    asymmetry,
    forecast,
    lives,
    newdata,
    quantities,
    residuals,
    roster,
    scoring,
    switching,
    transition_effects,
)
from sgdyn.hmm.analysis.carry import Carry, learn
from sgdyn.hmm.analysis.outcome_inputs import Columns
from sgdyn.hmm.analysis.regression_forecast import forecast_of
from sgdyn.hmm.analysis.shares import PeriodShares
from sgdyn.hmm.analysis.turnover import AverageMoves, Turnover, average_moves, count_turnover
from sgdyn.hmm.analysis.wald import Restrictions, as_wald, joint_test
from sgdyn.hmm.backtest import MOST_STEPS, Backtest, run_backtest
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.existence.verdict import GroupTest, judge_fit
from sgdyn.hmm.mle import artefacts
from sgdyn.hmm.mle.clusters import ClusterSupport, Shares
from sgdyn.hmm.mle.covariance import Covariance, is_known
from sgdyn.hmm.move_tests import MovesTest
from sgdyn.hmm.report import barrier_plot, group_plots, group_summary, map_plot
from sgdyn.hmm.report.group_columns import group_columns
from sgdyn.hmm.stability import Stability, measure_stability
from sgdyn.hmm.typologies import Agreement, Typology, match_typologies, measure_agreement, new_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A method that smooths the panel at many parameter values may spend this many operations, which
# keeps it quick on a large panel. Using each step's probabilities adds about 150 to a pass.
_AVERAGING_OPERATIONS, _OPERATIONS_PER_STEP = 3e9, 150
# The cached attributes that outlast the data: the named tuples among them, and then all of them
_CACHED_TUPLES = {
    "_support": ClusterSupport,
    "_carry": Carry,
    "_turnover": Turnover,
    "_average_moves": AverageMoves,
}
KEPT_BY_ALL: tuple[str, ...] = (
    *("llf", "llnull", "_sizes", "_autocorrelation", "_grouping_covariates"),
    *("_group_test", "_artefacts", *_CACHED_TUPLES),
)


class GroupResults(Results):
    """Results of `StrategicGroupHMM`, from either fit.

    The estimates are `_values`: the emission's and then the rule's, in standard units. Each kind of
    fit says how uncertain they are, in the methods that here raise NotImplementedError.
    """

    is_bayesian: ClassVar[bool] = False
    # Whether the second half of `_plausible` mirrors the first, and so adds nothing to a variance
    _MIRRORS_DRAWS: ClassVar[bool] = False
    _KEPT_WITHOUT_DATA, _RECORDS = KEPT_BY_ALL, _CACHED_TUPLES
    # For those that hold a `Covariance`: the functions that make them plain data, and undo that
    _CODECS: ClassVar[dict[str, tuple[Any, Any]]] = {}

    get_prediction = unsupported

    def __init__(self, model: Any, values: Floats, cov_type: str, n_jobs: int) -> None:
        spec: GroupSpec = model.spec
        super().__init__(model, spec.parameters.from_values(values))
        self._values, self.cov_type, self._n_jobs = values, cov_type, n_jobs
        self._sample, self._parameters = spec.sample, spec.parameters
        self._emission, self._rule = spec.emission, spec.rule

    @property
    def _spec(self) -> GroupSpec:
        return self.model.spec

    @property
    def _data(self) -> GroupData | None:
        return None if self.model.endog is None else self.model.observed

    @property
    def _panel(self) -> Panel:
        return self.model.observed.panel

    @property
    def _likelihood(self) -> PanelLikelihood:
        return self._spec.likelihood(self.model.observed.likelihood.panel, self._n_jobs)

    def _plausible(self, count: int) -> Floats:
        """Return about `count` rows of values, drawn from the distribution of the estimates."""
        raise NotImplementedError

    @property
    def _averaged(self) -> Floats:
        """The rows of values that membership probabilities are averaged over."""
        return self._values[None]

    def _affordable(self, most: int, per_step: int = 0) -> int:
        """Return how many passes over the panel fit the budget, from 20 up to `most`."""
        if self.model.endog is None:
            return most
        likelihood = self._likelihood
        cost = likelihood.pass_cost + per_step * likelihood.panel.n_steps
        return int(np.clip(_AVERAGING_OPERATIONS / cost, 20, most))

    def _plausible_for_steps(self, most: int) -> Floats:
        """Return as many `_plausible` rows as a method can afford that uses each step's groups."""
        return self._plausible(self._affordable(most, _OPERATIONS_PER_STEP))

    @cached_property
    def _value_covariance(self) -> Covariance:
        raise NotImplementedError

    @property
    def _variances(self) -> Floats:
        return self._value_covariance.variances

    @property
    def _has_errors(self) -> bool:
        return is_known(self._value_covariance)

    @cached_property
    def _covariance(self) -> Floats:
        return self._on_arrays().whole_covariance()

    @property
    def bse(self) -> pd.Series:
        """Standard errors."""
        errors = np.sqrt(self._variances[self._parameters.free]) * self._parameters.units
        return pd.Series(errors, self.params.index)

    def _mean_variances(self) -> Floats:
        of_groups = self._value_covariance.among(np.arange(self._emission.groups_size))
        return self._emission.mean_variances(self._values, of_groups)

    def _on_arrays(self) -> Restrictions:
        return Restrictions(self.model, self.params.to_numpy(), self._value_covariance)

    def _describe_fit(self) -> tuple[dict[str, Any], list[str]]:
        """Return the facts and the notes that the summary has on this kind of fit."""
        raise NotImplementedError

    @property
    def _allows_autocorrelation(self) -> bool:
        """Whether the intervals hold when a firm's rows are dependent."""
        return self.cov_type == "cluster"

    def _value_limits(self, alpha: float) -> Floats:
        """Return the (2, value) lower and upper limits, in the data's units."""
        raise NotImplementedError

    @cached_property
    def _plausible_tables(self) -> Floats:
        """Like `_plausible` for the rule's values alone, which allows thousands of rows."""
        raise NotImplementedError

    @property
    def _value_df(self) -> Floats:
        return self._support.df if self._support else np.full(len(self._values), np.inf)

    @property
    def inference_df(self) -> pd.Series:
        """The degrees of freedom of each parameter's t ratio; infinite unless errors are clustered.

        They are the effective number of firms, or of blocks, behind the parameter, less one.
        """
        return pd.Series(self._value_df[self._parameters.free], self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of `tvalues`, from Student's distribution with `inference_df`."""
        return 2 * stdtr(self.inference_df, -self.tvalues.abs())

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Test linear hypotheses one by one, as in statsmodels, under any printed name.

        With clustered errors each has the degrees of freedom of the firms that it rests on.
        """
        test = super().t_test(r_matrix, cov_p, use_t)
        if not self._support or cov_p is not None or use_t is False:
            return test
        matrix, _ = linear_constraints(self._restrictions(r_matrix), self.model.param_names)
        df = self._support.combined_df(self._on_arrays().variance_shares(matrix))
        df = df if len(df) > 1 else df[0]
        test = ContrastResults(effect=test.effect, t=test.tvalue, sd=test.sd, df_denom=df)
        return self._labelled(test, r_matrix)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> Any:
        """Test linear hypotheses jointly, as in statsmodels, under any printed name.

        With clustered errors the p-value allows for the number of firms, which must exceed that
        of the restrictions. It is the p-value of `f_test`; ``use_f=False`` takes the chi-square's.
        """
        if not self._support or cov_p is not None or invcov is not None or use_f is False:
            return super().wald_test(r_matrix, cov_p, invcov, use_f, df_constraints, scalar)
        matrix, targets = linear_constraints(self._restrictions(r_matrix), self.model.param_names)
        weights = self._on_arrays().variance_shares(matrix)
        df = self._support.combined_df(weights.mean(axis=0, keepdims=True))[0]
        gaps, covariance = matrix @ self.params.to_numpy() - targets, self.cov_params(matrix)
        test = joint_test(gaps, covariance, df_constraints or np.linalg.matrix_rank(matrix), df)
        return WaldTest.of(test if use_f else as_wald(test), r_matrix)

    def _limits(self, alpha: float) -> tuple[Floats, Floats]:
        lower, upper = self._value_limits(alpha)[:, self._parameters.free]
        return lower, upper

    @property
    def _natural(self) -> Floats:
        return self._parameters.natural(self._values)

    @property
    def means(self) -> pd.DataFrame:
        """Each group's mean of each variable, in the average period and at average controls.

        A categorical variable has a column for each level, with its probability.
        """
        means = self._emission.means(self._natural)
        return pd.DataFrame(means, self.model.groups, self._sample.variables)

    @property
    def covariances(self) -> Floats:
        """Each group's covariance matrix of the numeric variables, as a (K, p, p) array.

        Under the t family they are infinite with 2 degrees of freedom or fewer; see `scales`.
        """
        return self.scales / (1 - 2 / self.tail_df) if self.tail_df > 2 else self.scales + np.inf

    @property
    def scales(self) -> Floats:
        """Each group's scale matrix under the t family, and otherwise `covariances`."""
        return self._emission.covariances(self._natural)

    @property
    def tail_df(self) -> float:
        """The t family's degrees of freedom, and otherwise infinity."""
        return float(self._lives.estimate("tail_df").iloc[0])

    @property
    def time_effects(self) -> pd.DataFrame:
        """What each period adds to every group's means. The effects average 0 over the rows."""
        return quantities.effect_tables(self._spec, self._natural)[0]

    @property
    def control_effects(self) -> pd.DataFrame:
        """What one more unit of each control adds to every group's means."""
        return quantities.effect_tables(self._spec, self._natural)[1]

    @property
    def switching_effects(self) -> pd.DataFrame:
        """What one more unit of each switching regressor adds to each group's means."""
        sample = self._sample
        regressors = sample.switching.names.rename("regressor")
        index = pd.MultiIndex.from_product([self.model.groups, regressors])
        slopes = self._emission.slopes(self._natural).reshape(len(index), len(sample.numeric))
        return pd.DataFrame(slopes, index, sample.numeric)

    @property
    def initial(self) -> pd.Series:
        """The distribution of a firm's group in its own first row, whichever period that is in."""
        initial = self._rule.initial(self._natural)
        return pd.Series(initial, self.model.groups, name="initial")

    @property
    def transition(self) -> pd.DataFrame:
        """The probability of moving from the row's group to the column's in one period.

        With ``dynamics="by_period"`` the rows are (period of arrival, group). With transition
        covariates this is the matrix at their means; see `average_transition`.
        """
        origins, groups = quantities.by_matrix(self._spec, "from"), self.model.groups
        rows = self._rule.matrices(self._natural).reshape(-1, len(groups))
        return pd.DataFrame(rows, origins, groups.rename("to"))

    @property
    def _moves_by_firm(self) -> AverageMoves | None:
        return self._average_moves if self._rule.n_slopes else None

    @property
    def average_transition(self) -> pd.DataFrame:
        """The chance of each move, averaged over the firms and periods in its group of origin.

        It is `transition` itself, unless that is by period or at the covariates' means.
        """
        return self._lives.average_transition()

    @property
    def expected_durations(self) -> pd.Series:
        """The expected number of periods until a firm moves or, with ``exit=True``, leaves.

        `turnover` has the stay with and without exit under any model.
        With covariates this, `stationary` and `mobility` follow from `average_transition`.
        """
        return self._lives.estimate("expected_durations")

    @property
    def stationary(self) -> pd.Series:
        """Each group's long-run share of firms, given `transition`."""
        return self._lives.estimate("stationary")

    @property
    def mobility(self) -> Any:
        """Shorrocks' index of `transition`, (K - trace) / (K - 1); a Series if that is by period.

        It is 0 if no firm moves, and 1 if groups are drawn anew each period.
        """
        index = self._lives.estimate("mobility")
        return index if self.model.dynamics == "by_period" else float(index.iloc[0])

    @property
    def exit_probabilities(self) -> pd.Series:
        """Each group's chance that a firm's period is its last, at any covariates' means.

        It needs ``exit=True``. `transition` is then that of the firms that remain.
        """
        return self._lives.estimate("exit")

    @property
    def expected_lifetimes(self) -> pd.Series:
        """The expected periods in the panel, this one included, of a firm now in each group.

        It needs ``exit=True``, and allows for the firm's later moves.
        """
        return self._lives.estimate("expected_lifetimes")

    def survival(self, steps: int = 10, alpha: float = 0.05) -> pd.DataFrame:
        """Return the chance that a firm now in each group is still in the panel later on.

        It needs ``exit=True``. Chances that differ by covariates or by period are averaged over
        each group's firms; `forecast` gives each firm's own.

        Parameters
        ----------
        steps : int, default 10
            The number of periods.
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            Columns ``estimate``, ``lower`` and ``upper``, for each (group, steps).
        """
        require_alpha(alpha)
        steps = require_integer("steps", steps, 1, lives.MOST_STEPS)
        return self._lives.survival(steps, self._plausible_tables, alpha)

    @property
    def _lives(self) -> lives.Lives:
        return lives.Lives(self._spec, self._natural, self._average_moves, self._turnover)

    def interval(self, name: str, alpha: float = 0.05) -> pd.DataFrame:
        """Return a quantity with its confidence or credible interval.

        Parameters
        ----------
        name : str
            One of "means", "initial", "transition", "expected_durations", "stationary", "mobility",
            "exit", "expected_lifetimes", "founders" and "entrants" (the two kinds of firms' first
            groups), "time_effects", "control_effects", "switching_effects", "tail_df" and "shares".
            The limits of the shares allow for each period's number of firms, and for the doubt
            about who is where.
        alpha : float, default 0.05
            The interval has level 1 - alpha.

        Returns
        -------
        DataFrame
            Columns ``estimate``, ``lower`` and ``upper``, with one row for each entry.
        """
        require_choice("name", name, (*quantities.NAMES, "shares"))
        require_alpha(alpha)
        if name == "shares":
            plausible = self._plausible_for_steps(100) if self._has_errors else np.empty(0)
            return self._period_shares.limits(self._membership.smoothed, plausible, alpha)
        if name == "mobility" and not self._moves_by_firm:
            limits = self._mobility_limits(alpha)
        elif name == "means":
            limits = self._mean_limits(alpha).reshape(2, -1)
        elif name == "initial" and self._rule.sources[0] < 0:  # a stationary start
            limits = self._simulated_limits("stationary", alpha)
        elif name in ("stationary", "mobility", "expected_lifetimes", "founders", "entrants"):
            limits = self._simulated_limits(name, alpha)
        elif name == "expected_durations":
            limits = self._lives.duration_limits(self._value_limits(alpha), alpha)
        else:
            limits, _ = quantities.evaluate(self._spec, name, self._value_limits(alpha))
        estimate = self._lives.estimate(name)
        return pd.DataFrame({"estimate": estimate, "lower": limits[0], "upper": limits[1]})

    def _simulated_limits(self, name: str, alpha: float) -> Floats:
        return self._lives.simulated_limits(name, self._plausible_tables, alpha)

    def _mean_limits(self, alpha: float) -> Floats:
        return self._emission.means(self._value_limits(alpha))

    def _mobility_limits(self, alpha: float) -> Floats:
        return self._simulated_limits("mobility", alpha)

    def _mode_table(self, columns: dict[str, Any], sizes: Floats) -> pd.DataFrame:
        rows = {f"rows[{group}]": sizes[:, k] for k, group in enumerate(self.model.groups)}
        return pd.DataFrame(columns | rows).rename_axis("mode")

    def _weigh_differences(self, differences: Floats) -> dict[str, Floats]:
        """Return a table's column of p-values or probabilities, from (draw, difference)."""
        raise NotImplementedError

    def test_asymmetry(self, alpha: float = 0.05) -> pd.DataFrame:
        """Ask whether moving from one group to another is likelier than the reverse.

        With covariates, the moves are those of a firm at their means, as in `transition`.

        Parameters
        ----------
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            For each pair of groups, once, as the (from, to) of the likelier move: the ``forward``
            and ``reverse`` probabilities, their ``difference``, and its ``lower`` and ``upper``
            limits. Maximum likelihood adds the two-sided ``pvalue``, and Gibbs the posterior
            ``probability`` that forward is larger.
        """
        require_alpha(alpha)
        fit = self._values, self._plausible_tables, self._weigh_differences
        table = asymmetry.compare_moves(self._spec, *fit, alpha)
        return group_summary.printed_asymmetry(table, alpha)

    def rename_groups(self, names: Mapping[Any, Hashable] | Sequence[Hashable]) -> Self:
        """Return this result with names for its groups, which then label every table and plot.

        Parameters
        ----------
        names : list or dict
            One name for each group, or new names by the present ones.

        Returns
        -------
        results
            A new object; this one keeps its labels.
        """
        renamed = copy.copy(self)
        renamed.model = self.model.with_options(group_names=new_names(self.model.groups, names))
        renamed.params = self.params.set_axis(renamed.model.param_names)
        return renamed

    @cached_property
    def llf(self) -> float:
        """The log-likelihood at `params`."""
        values = self._parameters.to_values(self.params.to_numpy())
        return self._likelihood.loglike(values) + self._spec.log_jacobian(self._panel).sum()

    @cached_property
    def llnull(self) -> float:
        """The highest log-likelihood with one group."""
        null = self.model.with_options(k_groups=1, dynamics="static")
        return null.fit(n_jobs=self._n_jobs, disp=False).llf

    @cached_property
    def _membership(self) -> Membership:
        return self._likelihood.membership(self._averaged)

    @cached_property
    def _cluster_shares(self) -> Shares:
        return Shares(self._likelihood, self._values, self._membership.smoothed)

    @cached_property
    def _support(self) -> ClusterSupport | None:
        return self._cluster_shares.support if self.cov_type == "cluster" else None

    @cached_property
    def _sizes(self) -> Floats:
        return self._likelihood.panel.observed @ self._membership.smoothed

    @property
    def sizes(self) -> pd.Series:
        """The expected number of rows in each group."""
        return pd.Series(self._sizes, self.model.groups, name="rows")

    @cached_property
    def _turnover(self) -> Turnover | None:
        """None in a result of format 1 that was saved without its data."""
        if self.model.endog is None:
            return None
        return count_turnover(self._likelihood, self._membership.smoothed)

    @cached_property
    def _average_moves(self) -> AverageMoves | None:
        rule = self._rule
        if self.model.endog is None or not (rule.n_slopes or rule.n_matrices > 1):
            return None
        plausible = self._plausible(self._affordable(50)) if self._has_errors else ()
        likelihood = self._likelihood
        return average_moves(likelihood, self._values, plausible, self._allows_autocorrelation)

    def turnover(self, alpha: float = 0.05) -> pd.DataFrame:
        """Count the firms that enter and leave each group, and give the stay that allows for exit.

        A firm enters if its first row is after the sample's first period, and leaves if its last
        row is before the sample's last. It counts towards each group by its probability then.
        Up to two last periods that most firms have not reached yet cause no exits.

        Parameters
        ----------
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            For each group: its ``entries`` and ``exits``; the ``exit_rate`` a period; the expected
            number of periods until a move, ``stay_without_exit``; and until a move or an exit,
            ``stay_with_exit``, with its ``lower`` and ``upper`` limits.
        """
        require_alpha(alpha)
        return self._lives.turnover_table(self._value_limits(alpha), alpha)

    @cached_property
    def _grouping_covariates(self) -> Flags:
        """Whether each transition covariate is, or is made from, a grouping variable."""
        given = self.model.exog_transition, self.model.endog
        return transition_effects.among_variables(self._sample, *given)

    @property
    def _grouping_names(self) -> pd.Index:
        return self._sample.covariates.names[self._grouping_covariates]

    def _by_row(self, by_step: Floats, columns: pd.Index) -> pd.DataFrame:
        panel = self._panel
        return pd.DataFrame(panel.by_row(by_step), panel.index, columns, copy=False)

    @property
    def smoothed_probabilities(self) -> pd.DataFrame:
        """Each row's probability of each group, given all of its firm's rows."""
        return self._by_row(self._membership.smoothed, self.model.groups)

    @property
    def filtered_probabilities(self) -> pd.DataFrame:
        """Each row's probability of each group, given its firm's rows up to that period."""
        return self._by_row(self._membership.filtered, self.model.groups)

    @property
    def membership(self) -> pd.Series:
        """Each row's likeliest group, under the input's index."""
        groups = self._membership.smoothed.argmax(axis=1)
        return newdata.label_groups(
            self.model.groups, self._panel.by_row(groups, -1), self._panel.index
        )

    def viterbi(
        self, exog: Any = None, *, entity: Any = None, time: Any = None, history: bool = True
    ) -> pd.Series:
        """Return each row's group on its firm's most probable path, at `params`.

        Parameters
        ----------
        exog, entity, time, history : optional
            New rows, as in `predict`. By default, the sample.

        Returns
        -------
        Series
            Under the index of those rows.
        """
        options = caller_context(), entity, time, history, self._n_jobs
        panel, likelihood, steps = newdata.read_chains(self._spec, self._data, exog, *options)
        path = likelihood.viterbi(self._values)[steps]
        return newdata.label_groups(self.model.groups, panel.by_row(path, -1), panel.index)

    def loglikeobs(
        self,
        exog: Any = None,
        by: str = "firm",
        *,
        entity: Any = None,
        time: Any = None,
        history: bool = True,
    ) -> pd.Series:
        """Return the log-likelihood of each firm or row, at `params` and in the data's units.

        Parameters
        ----------
        exog, entity, time, history : optional
            New rows, as in `predict`. By default, the sample, whose terms sum to `llf`.
        by : {"firm", "row"}, default "firm"
            A row's term is given its firm's earlier rows, so a low one marks a surprise.

        Returns
        -------
        Series
            Under the firms, or under the index of the rows.
        """
        require_choice("by", by, ("firm", "row"))
        options = caller_context(), entity, time, history, self._n_jobs
        chains = newdata.read_chains(self._spec, self._data, exog, *options)
        return scoring.log_likelihoods(self._spec, chains, self._values, by)

    @property
    def shares(self) -> pd.DataFrame:
        """Each group's expected share of the firms observed in each period."""
        return self._period_shares.table(self._membership.smoothed)

    @property
    def _period_shares(self) -> PeriodShares:
        return PeriodShares(self._spec, self._likelihood)

    @property
    def _members(self) -> roster.Members:
        smoothed = self._membership.smoothed
        return roster.Members(self._spec, self.model.observed, self._values, smoothed)

    def _optional_column(self, column: Any, role: str) -> pd.Series | None:
        return None if column is None else self._columns(None, {}).column(column, role)

    def roster(
        self, time: Any = None, *, top: int | None = None, names: Any = None
    ) -> pd.DataFrame:
        """List the firms by group, with each group's most typical members first.

        Parameters
        ----------
        time : optional
            The period whose firms and groups to list. By default every firm is listed under its
            usual group, the one that it is in most often.
        top : int, optional
            List only this many firms of each group.
        names : str or Series, optional
            A column with the firms' names, which the table then shows as ``name``.

        Returns
        -------
        DataFrame
            For each (group, entity): the firm's ``first`` and ``last`` period; the ``share`` of
            its rows that are in that group, and its number of ``moves``; its mean ``probability``
            of the group in those rows, or at `time`; and its ``distance`` from the group's means
            there, as the root mean square over the variables, in the group's standard deviations.
            The nearest come first, but firms with under half of the group's median number of
            rows in it come after the others.
        """
        return roster.roster(self._members, time, top, self._optional_column(names, "names"))

    def switches(self, alpha: float = 0.05) -> pd.DataFrame:
        """List the changes in `membership` from one row of a firm to its next.

        Parameters
        ----------
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            Under the entity and the time of the first row in the new group: ``from`` and ``to``;
            the ``probability`` of just that move at just that time, with ``lower`` and ``upper``
            limits that reflect the uncertain parameters; and ``ever``, the probability that the
            firm changed group at some time, which stays high when only the timing is in doubt.
        """
        require_alpha(alpha)
        fit = self._membership.smoothed, self._averaged, self._plausible_for_steps(200)
        return switching.list_switches(
            self._panel, self._likelihood, self.model.groups, *fit, alpha
        )

    @cached_property
    def _group_test(self) -> State | None:
        """The test as plain data; None in a result of format 1 saved without its data."""
        if self.model.endog is None:
            return None
        panel, fitted = self._likelihood.panel, self._membership.smoothed.argmax(axis=1)
        return vars(judge_fit(self._spec, panel, fitted))

    def test_groups(self) -> GroupTest:
        """Test for distinct groups, against one population of persistent firms.

        That population has the same missing cells, and may be skewed, heavy-tailed and subject to
        shocks. The test rests on the rows, so every fit to them has the same statistic. Its verdict
        also says whether this fit's groups are the distinct ones.

        Returns
        -------
        GroupTest
            With ``statistic``, ``pvalue``, ``n_distinct``, ``distinct`` and ``verdict``.
        """
        if self._group_test is None:
            raise ValueError("This result was saved without its data and without the test.")
        return GroupTest(**self._group_test)

    def _columns(self, data: Any, context: Context) -> Columns:
        return Columns.of(self._panel, self.model.frame, data, context)

    @property
    def _group_fit(self) -> outcomes.GroupFit:
        return outcomes.GroupFit(
            self._likelihood, self._values, self._membership, self.model.groups
        )

    def test_outcome(
        self,
        outcome: Any,
        alpha: float = 0.05,
        *,
        controls: Any = None,
        effects: Any = None,
        lead: int = 0,
        data: Any = None,
    ) -> Any:
        """Compare the groups' means of an outcome, such as the return on assets.

        The outcome is regressed on the membership probabilities. That is consistent under uncertain
        membership if it depends on the model's variables only through the group. Errors are
        clustered by firm and include the uncertainty of the parameters.

        An outcome that merely follows the grouping variables differs between any groups cut from
        them, real or not. The *net* differences hold those variables fixed, by adding a smooth
        curve of each to the regression, and so show what membership itself adds.

        Parameters
        ----------
        outcome : str, Series or array, or a list, dict or DataFrame of several
            A column's name, an expression such as ``"I(cost / assets)"``, or one value for each row
            of the input. A row that lacks the outcome, a control or an effect is left out.
        alpha : float, default 0.05
        controls : str, list of str, DataFrame or array, optional
            Regressors to hold fixed, such as ``"np.log(assets) + C(state) + lag(roa)"``.
        effects : str or list of str, optional
            Columns whose fixed effects are absorbed. "firm" and "year" stand for the model's own.
            With firm effects the differences rest on the firms that change group.
        lead : int, default 0
            Take the outcome from this many periods after the membership and the controls.
        data : DataFrame, optional
            Where to find names, if not in the table given to ``from_formula``, which a saved result
            lacks. It is matched by firm and time if it has them, and otherwise by its index.

        Returns
        -------
        OutcomeTest or OutcomeTests
            With ``means``, ``differences``, ``statistic`` and ``pvalue``, and the last three again
            as ``net_differences``, ``net_statistic`` and ``net_pvalue``. Several outcomes give a
            dictionary of those, which prints as one table.
        """
        require_alpha(alpha)
        columns = self._columns(data, caller_context())
        plausible = self._plausible_for_steps(100)
        if self._MIRRORS_DRAWS:
            plausible = plausible[: len(plausible) // 2]
        design = outcome, controls, effects, lead
        return outcomes.test_outcomes(self._group_fit, plausible, columns, *design, alpha)

    def split_variance(self, outcome: Any, *, data: Any = None) -> pd.DataFrame:
        """Split an outcome's variance into the shares of the group, the firm and the year.

        A share is the fall in the residual variance as its source enters the regression, corrected
        for degrees of freedom and for uncertain membership. Years enter first.

        Parameters
        ----------
        outcome, data
            As in `test_outcome`.

        Returns
        -------
        DataFrame
            The rows ``group``, ``firm``, ``year`` and ``residual``, which sum to 1. The column
            ``group_first`` credits the group with all that its firms have in common, and
            ``firm_first`` only with what changes when a firm moves.
        """
        columns = self._columns(data, caller_context())
        return outcomes.split_variances(self._group_fit, columns, outcome)

    def stability(
        self,
        nrep: int = 50,
        drop: float | None = None,
        *,
        starts: int | None = None,
        rng: Seed = 0,
        n_jobs: int = -1,
        disp: bool | None = None,
    ) -> Stability:
        """Ask whether other firms would have given the same groups.

        Each resample of the firms gets a search for its own maximum likelihood, which then
        classifies every row of the sample.

        Parameters
        ----------
        nrep : int, default 50
        drop : float, optional
            The share of the firms to leave out of each resample, such as 0.1. By default firms are
            drawn with replacement, which varies the fit about as much as a new sample would.
        starts : int, optional
            The size of each search; by default that of ``fit``.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        Stability
            With ``adjusted_rand``, ``groups``, ``firms`` and ``plot()``.
        """
        fit = replace(self._likelihood, n_jobs=n_jobs), self._values, self._membership.smoothed
        labels = self.model.groups, self._panel.entities
        return measure_stability(*fit, labels, nrep, drop, starts, rng, disp)

    def _typology(self, given: Any, context: Context) -> Typology:
        """Read the groups of a result, or labels for this one's rows."""
        if isinstance(given, str | list | pd.Series | np.ndarray | pd.Categorical):
            labels = self._columns(None, context).column(given, "labels")
            return Typology.from_labels(labels, self._panel)
        if not isinstance(given, GroupResults):
            raise TypeError(f"Give a group model's result, or labels; got {type(given).__name__}.")
        if given.model.endog is None:
            return Typology(given.means)
        codes = given.model.groups.get_indexer(given.membership)
        return Typology(given.means, given.model.observed.panel, codes)

    def agreement(self, other: Any) -> Agreement:
        """Measure how far another typology puts the same rows in the same groups.

        Parameters
        ----------
        other : results, str, Series or array
            A fit to any sample, variables and number of groups, whose rows are matched by firm and
            period; or a column of labels, such as an industry's own classification.

        Returns
        -------
        Agreement
            With ``adjusted_rand``, ``share`` and ``crosstab``.
        """
        context = caller_context()
        return measure_agreement(self._typology(self, context), self._typology(other, context))

    def align_to(self, other: Any, by: str = "auto") -> Self:
        """Return this result with its groups in the order, and under the names, of another's.

        Parameters
        ----------
        other : results, str, Series or array
            As in `agreement`. A group that has no counterpart there comes last, under a new number.
        by : {"auto", "rows", "means"}, default "auto"
            Pair the groups that share most rows, or that have the nearest means of the variables
            in common. "auto" goes by rows if a tenth of each group's are in both.

        Returns
        -------
        results
            A new object. Where ``allowed_moves`` or a prior tells the groups apart, they take the
            names but keep their order.
        """
        require_data(self._data)
        context = caller_context()
        ours, theirs = self._typology(self, context), self._typology(other, context)
        order, names = match_typologies(ours, theirs, by)
        if (order != np.arange(len(order))).any() and self._can_reorder(order):
            return self._reordered(self.model.with_options(group_names=names), order)
        return self.rename_groups([names[place] for place in np.argsort(order)])

    def _can_reorder(self, order: Integers) -> bool:
        """Tell whether the model is the same with its groups in another order."""
        return self._rule.keeps_mask(order)

    def _reordered(self, model: Any, order: Integers) -> Self:
        """Return this fit as a result of `model`, with old group `order[k]` as group k."""
        raise NotImplementedError

    def backtest(
        self,
        start: Any,
        steps: int = 1,
        *,
        refits: int = 20,
        alpha: float = 0.05,
        rng: Seed = 0,
        n_jobs: int = -1,
        disp: bool | None = None,
    ) -> Backtest:
        """Score forecasts of the periods from `start` on, beside repeating the last value.

        Before each of those periods the model is fitted anew, by maximum likelihood and to the
        earlier rows alone. It forecasts the firms that it last saw, as `forecast` does by default.

        Parameters
        ----------
        start : time
            The first period to forecast, such as 2015.
        steps : int, default 1
            Score each horizon up to this.
        refits : int, default 20
            The most fits. If there are more periods, evenly spaced ones are forecast.
        alpha : float, default 0.05
            The prediction intervals have level 1 - alpha.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        Backtest
            With ``scores``, ``by_period`` and ``forecasts``.
        """
        require_alpha(alpha)

        def refit(rows: Flags) -> GroupResults:
            return self.model.with_rows(rows).fit(rng=rng, n_jobs=n_jobs, disp=False)

        return run_backtest(self._panel, refit, start, steps, refits, alpha, disp)

    @property
    def _residuals(self) -> Floats:
        return residuals.quantile_residuals(self._likelihood, self._values)

    @property
    def resid(self) -> pd.DataFrame:
        """Each cell's normal score under its forecast from the firm's earlier rows.

        If the model is right, a variable's residuals are independent standard normals.
        """
        return self._by_row(self._residuals, self._sample.variables)

    @cached_property
    def _autocorrelation(self) -> Floats:
        return residuals.first_autocorrelation(self._likelihood, self._values)

    @cached_property
    def _artefacts(self) -> dict[str, Floats]:
        """The groups that only collect outliers, and the variables with a pile of tied values."""
        if self.model.endog is None:  # a result of format 1 that was saved without its data
            return {}
        rows = self.model.endog[self._panel.observed_rows]
        return artefacts.find_artefacts(self._likelihood, self._values, rows)

    def residual_checks(self) -> pd.DataFrame:
        """Check `resid` for misfit and autocorrelation.

        Returns
        -------
        DataFrame
            For each variable: the residuals' moments, Jarque and Bera's ``normality_pvalue``, which
            allows for persistence if the intervals do, and their first ``autocorrelation`` within
            firms, with its p-value.
        """
        panel, variables = self._likelihood.panel, self._sample.variables
        checks = residuals.diagnose(panel, self._residuals, variables, self._allows_autocorrelation)
        return group_summary.printed_checks(checks)

    def predict(
        self,
        exog: Any = None,
        which: str = "smoothed",
        *,
        entity: Any = None,
        time: Any = None,
        history: bool = True,
    ) -> pd.DataFrame:
        """Return the membership probabilities of new firms or periods, without a refit.

        Parameters
        ----------
        exog : DataFrame or array, optional
            New rows, in the form that the model was built from, with any controls and transition
            covariates as columns. By default, the sample.
        which : {"smoothed", "filtered"}, default "smoothed"
            Given all of the firm's rows in `exog`, or those up to each period.
        entity, time : str or array, optional
            As in the model's constructor. By default, the columns of the same names.
        history : bool, default True
            Let a firm of the sample continue from its earlier rows there. Later ones are not used.

        Returns
        -------
        DataFrame
            One column a group, under the index of `exog`.
        """
        options = caller_context(), entity, time, history, self._n_jobs
        chains = newdata.read_chains(self._spec, self._data, exog, *options)
        return newdata.predict(chains, self._averaged, self.model.groups, which)

    @cached_property
    def _carry(self) -> Carry | None:
        """None in a result of format 1 that was saved without its data."""
        return None if self.model.endog is None else learn(self._likelihood, self._values)

    def forecast(
        self,
        steps: int = 1,
        which: str = "membership",
        *,
        alpha: float = 0.05,
        exog: Any = None,
        carry: bool = True,
        include_exited: bool = False,
    ) -> pd.DataFrame:
        """Forecast each firm for the periods after its last row.

        Controls, covariates and time effects keep their values at that row. Lags among the
        controls and switching regressors move on, through the variables' own forecasts.

        Parameters
        ----------
        steps : int, default 1
            The number of periods.
        which : {"membership", "mean", "interval"}, default "membership"
            The groups' probabilities, the variables' means, or the ``lower`` and ``upper`` limits
            of the variables' prediction intervals. With ``exit=True`` the probabilities include
            that of having left, and the variables are those of a firm that remains.
        alpha : float, default 0.05
        exog : DataFrame or array, optional
            Forecast from these rows, as in `predict`.
        carry : bool, default True
            Carry each firm's own deviation from its group forward, as far as such deviations
            lasted in the sample, and take the intervals from the errors of such forecasts there.
            False gives the model's own forecasts, which return a firm to its group's mean at once.
        include_exited : bool, default False
            Also forecast the firms that have left the sample, or `exog`, as `turnover` counts them.

        Returns
        -------
        DataFrame
            With one row for each (entity, time).
        """
        require_alpha(alpha)
        require_choice("which", which, ("membership", "mean", "interval"))
        steps = require_integer("steps", steps, 1, MOST_STEPS)
        require_flag("carry", carry)
        require_flag("include_exited", include_exited)
        context = caller_context()
        chains = newdata.read_chains(self._spec, self._data, exog, context, n_jobs=self._n_jobs)
        draws, learnt = self._averaged, None
        if carry and which != "membership":
            learnt = self._carry or learn(chains.likelihood, draws.mean(axis=0))
        firms = forecast.choose_firms(chains.panel, include_exited)
        ahead = forecast_of(self._spec, chains, draws, firms, steps, learnt, context)
        return ahead.table(self._spec, chains.panel.entities, which, alpha)

    def _values_to_simulate(self, rng: np.random.Generator) -> Floats:
        return self._values

    def simulate(
        self, n_firms: int | None = None, n_periods: int | None = None, *, rng: Seed = None
    ) -> pd.DataFrame:
        """Draw a new panel from the fitted model; a Gibbs result first draws the parameters.

        Parameters
        ----------
        n_firms, n_periods : int, optional
            The size of a balanced panel, whose controls and covariates are at their means. With
            neither, the panel has the input's rows, gaps, missing cells and regressors.
        rng : int, Generator or RandomState, optional

        Returns
        -------
        DataFrame
            The variables and the true ``group``, under an (entity, time) index.
        """
        generator, shape = as_generator(rng), newdata.balanced_shape(self._spec, n_firms, n_periods)
        values = self._values_to_simulate(generator)
        return newdata.simulate(self._spec, self._data, values, shape, generator)

    def odds_ratios(self, alpha: float = 0.05, per: str = "sd") -> pd.DataFrame:
        """Return the factor by which a rise in a covariate multiplies the odds of a move.

        The odds are those of the move against staying, and with ``exit=True`` of "exit" against
        remaining.

        Parameters
        ----------
        alpha : float, default 0.05
        per : {"sd", "unit"}, default "sd"
            The rise: one standard deviation, or one unit, which a ratio may never move by. A dummy
            goes from 0 to 1 under both.

        Returns
        -------
        DataFrame
            For each (from, to, covariate): the ``odds_ratio`` for that ``rise``, with its ``lower``
            and ``upper`` limits; and the log-odds' ``slope`` a unit, with its ``std_err``. Maximum
            likelihood adds the two-sided ``pvalue``, and Gibbs the posterior ``probability`` that
            the ratio is above 1. A last column, ``grouping_variable``, marks any covariate that is
            one too: its ratio measures nearness to the groups' boundary, and is no cause of moves.
        """
        table = self._odds_ratios(transition_effects.move_slopes(self._spec), alpha, per)
        return transition_effects.marked(table, self._grouping_names)

    def initial_odds_ratios(self, alpha: float = 0.05, per: str = "sd") -> pd.DataFrame:
        """Return the factor by which a rise in a covariate multiplies the odds of a first group.

        The odds are those of beginning in that group against beginning in the first of the groups.

        Parameters
        ----------
        alpha : float, default 0.05
        per : {"sd", "unit"}, default "sd"

        Returns
        -------
        DataFrame
            For each (group, covariate), with the columns of `odds_ratios`.
        """
        return self._odds_ratios(transition_effects.first_slopes(self._spec), alpha, per)

    def _odds_ratios(
        self, which: transition_effects.Slopes, alpha: float, per: str
    ) -> pd.DataFrame:
        require_alpha(alpha)
        estimates = np.vstack([self._natural, self._value_limits(alpha)])
        table = transition_effects.tabulate_odds(self._spec, which, estimates, self.bse, per)
        return table.assign(**self._weigh_slopes(which))

    def _weigh_slopes(self, which: transition_effects.Slopes) -> dict[str, Floats]:
        """Return a table's column of p-values or probabilities, for some of the logits' slopes."""
        return self._weigh_differences(self._plausible_tables[:, which.positions])

    def test_covariate(self, name: Any = None, *, disp: bool | None = None) -> MovesTest:
        """Test that a transition covariate changes the chance of no move at all.

        The model is refitted by maximum likelihood with and without it, from this fit. The
        likelihood ratio is scaled to allow for persistent firms.

        Parameters
        ----------
        name : str or list of str, optional
            By default each covariate in turn. All the terms that it enters are tested together, as
            are a category's dummies.
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        MovesTest
            With ``statistic``, ``df`` and ``pvalue``.
        """
        transition_effects.require_covariates(self._spec, "test_covariate")
        fit = self._spec, self._likelihood, self._values
        return move_tests.test_covariates(*fit, name, self._grouping_covariates, disp)

    def test_break(self, time: Any, *, disp: bool | None = None) -> MovesTest:
        """Test that firms move in the same way before and after a date that was known beforehand.

        The test is that of `test_covariate`, on a dummy. The groups' profiles stay the same, so a
        shock that shifts all firms' variables needs ``time_effects=True``.

        Parameters
        ----------
        time : time
            The first period of the new regime: the moves into it count as after the break.
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        MovesTest
            With ``statistic``, ``df`` and ``pvalue``, and the matrices ``before`` and ``after``.
        """
        fit = self._panel, self._likelihood, self._values
        return move_tests.test_break(self._spec, *fit, time, disp)

    def average_effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the change in each transition probability for one more unit of a covariate.

        This is the derivative at `params`, averaged over the periods that firms leave, each
        weighted by the probability that the firm was then in the group of origin. A covariate that
        enters several terms, as in ``x + I(x**2)``, has one effect through all of them. With
        ``exit=True`` it also has one on "exit", and the moves are those of firms that remain.

        Parameters
        ----------
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            For each (from, to, covariate), staying included: the ``estimate``, its ``std_err``, and
            its ``lower`` and ``upper`` limits; and ``grouping_variable`` as in `odds_ratios`.
        """
        require_alpha(alpha)
        transition_effects.require_covariates(self._spec, "average_effects")
        fit = self._likelihood.panel, self._membership.smoothed, self._values
        table = transition_effects.average_effects(self._spec, *fit, self._plausible_tables, alpha)
        return transition_effects.marked(table, self._grouping_names)

    def plot_barriers(
        self,
        covariates: str | Sequence[Hashable] | None = None,
        fig: Figure | None = None,
        alpha: float = 0.05,
        *,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot the probability of each move against each covariate, with the others at their means.

        Squares and interactions move with the covariate. A rug marks its values in the group of
        origin, and beyond them a curve is dotted. A very wide band runs off the top.

        Parameters
        ----------
        covariates : str or list of str, optional
            By default the first four. Each runs from its first percentile to its last.
        fig : Figure, optional
        alpha : float, default 0.05
            The bands have level 1 - alpha at each point.
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
            With a row of axes for each group of origin.
        """
        require_alpha(alpha)
        transition_effects.require_covariates(self._spec, "plot_barriers")
        members = self._members if self._data else None
        fit = self._values, self._plausible_tables, self._grouping_names, members
        return barrier_plot.plot_barriers(self._spec, *fit, covariates, fig, alpha, labels)

    def plot_map(
        self,
        x: Hashable = None,
        y: Hashable = None,
        *,
        time: Any = None,
        size: Any = None,
        names: Any = None,
        firms: Any = None,
        paths: Any = None,
        labels: Mapping[Any, str] | None = None,
        ax: Axes | None = None,
        fig: Figure | None = None,
    ) -> Figure:
        """Draw the strategic map: a point for each firm, and an ellipse for each group.

        An ellipse holds 80% of its group's rows. Time effects and controls are taken out of the
        firms' positions, and a missing cell takes the value that the rest of its row implies.

        Parameters
        ----------
        x, y : str, optional
            Two of the model's variables. By default the axes are the two combinations of all
            variables that best separate the groups, in standard deviations within a group.
        time : optional
            The period to draw. By default each firm stands at its mean in its usual group.
        size : str or Series, optional
            A positive column, such as assets, to which the points' areas are proportional.
        names : str or Series, optional
            A column with the firms' names, to show in place of their identifiers.
        firms : list, optional
            The firms to name, by identifier or name. By default all of up to 15, and otherwise
            each group's most typical, or with `size` its largest. An empty list names none.
        paths : list or True, optional
            The firms whose paths over time to draw. True takes those that are named.
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.
        ax : Axes, optional
        fig : Figure, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        Figure
        """
        columns = self._optional_column(size, "size"), self._optional_column(names, "names")
        return map_plot.plot_map(self._members, x, y, time, *columns, firms, paths, labels, ax, fig)

    def plot_profiles(
        self,
        ax: Axes | None = None,
        fig: Figure | None = None,
        alpha: float = 0.05,
        *,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot each group's means and their intervals, in standard deviations of the whole panel.

        Parameters
        ----------
        ax : Axes, optional
        fig : Figure, optional
            Where to draw. By default, in a new figure.
        alpha : float, default 0.05
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
        """
        fit = self._values, self._sizes, self.interval("means", alpha)
        return group_plots.plot_profiles(self._spec, *fit, ax, fig, labels)

    def plot_transitions(
        self,
        ax: Axes | None = None,
        fig: Figure | None = None,
        alpha: float = 0.05,
        *,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot the transition matrix with its intervals, or each move over time if it is by period.

        Parameters
        ----------
        ax : Axes, optional
        fig : Figure, optional
            Where to draw. By default, in a new figure.
        alpha : float, default 0.05
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
        """
        transition = self.interval("transition", alpha)
        exits = self.interval("exit", alpha) if self._rule.exit else None
        return group_plots.plot_transitions(self._spec, transition, ax, fig, labels, exits)

    def plot_membership(
        self,
        ax: Axes | None = None,
        fig: Figure | None = None,
        *,
        names: Any = None,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot each firm's likeliest group over time, paler where it is less certain.

        Firms are sorted by their usual group, and named if there are at most 70. Of more than 1,500
        firms or periods, an evenly spaced selection is drawn.

        Parameters
        ----------
        ax : Axes, optional
        fig : Figure, optional
            Where to draw. By default, in a new figure.
        names : str or Series, optional
            A column with the firms' names, to show in place of their identifiers.
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
        """
        fit = self.model.observed, self._membership.smoothed
        known = self._optional_column(names, "names")
        return group_plots.plot_membership(self._spec, *fit, ax, fig, labels, known)

    def plot_shares(
        self,
        ax: Axes | None = None,
        fig: Figure | None = None,
        alpha: float = 0.05,
        *,
        counts: bool = False,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot each group's expected share of the firms observed in each period.

        The bands are those of ``interval("shares")``. Under each period is its number of firms.

        Parameters
        ----------
        ax : Axes, optional
        fig : Figure, optional
            Where to draw. By default, in a new figure.
        alpha : float, default 0.05
        counts : bool, default False
            Plot each group's number of firms in place of its share.
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
        """
        limits = self.interval("shares", alpha)
        return group_plots.plot_share_bands(self._members, limits, counts, ax, fig, labels)

    def plot_residuals(
        self, fig: Figure | None = None, lags: int = 5, *, labels: Mapping[Any, str] | None = None
    ) -> Figure:
        """Plot `resid`'s quantiles against the normal's, and its autocorrelations within firms.

        Parameters
        ----------
        fig : Figure, optional
        lags : int, default 5
        labels : dict, optional
            What to call the variables and other columns, such as ``{"roa": "Return on assets"}``.

        Returns
        -------
        Figure
        """
        panel, variables = self._likelihood.panel, self._sample.variables
        return group_plots.plot_residuals(variables, panel, self._residuals, fig, lags, labels)

    def summary(self, title: str | None = None, alpha: float = 0.05) -> Summary:
        """Summarise the groups' profiles, their sizes and the moves between them.

        Parameters
        ----------
        title : str, optional
        alpha : float, default 0.05
            The intervals have level 1 - alpha.

        Returns
        -------
        Summary
            Prints as text, and has ``as_latex``, ``as_html``, ``as_csv`` and ``to_excel``.
        """
        facts, notes = self._describe_fit()
        findings = group_summary.GroupFindings(
            values=self._values,
            sizes=self._sizes,
            facts=facts,
            notes=notes,
            verdict=None if self._group_test is None else self.test_groups().verdict,
            turnover=self._turnover,
            averages_moves=bool(self._moves_by_firm),
            grouping_covariates=self._grouping_names,
            artefacts=self._artefacts,
            autocorrelation=None if self._allows_autocorrelation else self._autocorrelation,
            interval=partial(self.interval, alpha=alpha),
            conf_int=partial(self.conf_int, alpha),
            stays=partial(self.turnover, alpha),
            odds_ratios=partial(self.odds_ratios, alpha),
            initial_odds_ratios=partial(self.initial_odds_ratios, alpha),
        )
        title = title or "Strategic groups: hidden Markov model"
        return group_summary.summarize(self._spec, findings, title, alpha)

    def paper_columns(self, which: str | None, alpha: float, /, **options: Any) -> FitColumns:
        """Return the numbers that `sgdyn.table` sets side by side.

        :meta private:
        """
        summary, estimates = self.summary(alpha=alpha), partial(self._estimates, alpha)

        def errors(name: str) -> Floats:
            return quantities.standard_errors(
                self._spec, self._variances, self._mean_variances(), name
            )

        return group_columns(self._spec, summary, estimates, self.converged, which, options, errors)

    def _computed(self) -> State:
        computed = super()._computed()
        for name, (encode, _) in self._CODECS.items():
            if computed.get(name) is not None:
                computed[name] = encode(computed[name])
        return computed

    @classmethod
    def restore(cls, version: int, state: State) -> Self:
        """Rebuild a result from its saved state, in any format so far.

        :meta private:
        """
        result = super().restore(version, state)
        for name, (_, decode) in cls._CODECS.items():
            if (saved := vars(result).get(name)) is not None:
                setattr(result, name, decode(saved))
        return result

    @classmethod
    def _from_format_1(cls, state: State) -> State:
        """Keep format 1's numbers: the normal's quantiles, and stays at the covariates' means."""
        kept = {"support": None}
        if state["model"]["options"]["dynamics"] != "by_period":
            kept["average_moves"] = None
        return state | {"computed": state["computed"] | kept}

    def _drop_data(self) -> None:
        super()._drop_data()
        for name in ("_membership", "_cluster_shares", "_curvature"):
            self.__dict__.pop(name, None)
