"""Results of a maximum-likelihood fit."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_choice, require_integer
from sgdyn._base.parallel import Progress
from sgdyn._base.randomness import as_generator
from sgdyn._base.saving import State
from sgdyn._base.types import Flags, Floats, Integers, Seed
from sgdyn._base.uncertainty import INTERVALS
from sgdyn.hmm import homogeneity
from sgdyn.hmm.analysis.draws import split_rows
from sgdyn.hmm.analysis.level_limits import level_limits
from sgdyn.hmm.analysis.mobility import score_limit
from sgdyn.hmm.analysis.transition_effects import Slopes
from sgdyn.hmm.components.choice import SLOPE_SD
from sgdyn.hmm.data.sample import MOST_PERIODS_BY_PERIOD
from sgdyn.hmm.mle import covariance, curvature, sandwich
from sgdyn.hmm.mle.clusters import critical_values, stretch
from sgdyn.hmm.mle.covariance import Covariance, WholeCovariance
from sgdyn.hmm.mle.ml_record import MLRecord
from sgdyn.hmm.mle.resample import GroupResampler, ResamplingRecord, kept_errors, widening
from sgdyn.hmm.results import KEPT_BY_ALL, GroupResults

_SIMULATED_TABLES = 10_000  # A simulated 95% limit then errs by about 0.03 standard errors.
KEPT_BY_ML = (*KEPT_BY_ALL, "_added_variances", "_entropy")


class MLResults(GroupResults, kind="groups-ml"):
    """Results of `StrategicGroupHMM.fit`.

    Attributes
    ----------
    params, bse : Series
        Means, covariances and probabilities in the data's units, with their standard errors. The
        probabilities of staying and of the first group follow from the others, and are not listed.
    cov_type : {"cluster", "nonrobust"}
        Whether errors allow for any dependence within a firm, or are the observed information's.
    llf, aic, bic, icl : float
        BIC's n is the number of rows.
    converged : bool
        Whether the gradient vanishes, or presses a probability against 0.
    iterations : int
        The EM iterations of the final run.
    """

    _KEPT_WITHOUT_DATA = (*KEPT_BY_ML, "_value_covariance")
    _CODECS: ClassVar = {"_value_covariance": covariance.CODEC}
    _MIRRORS_DRAWS = True

    def __init__(self, model: Any, record: MLRecord) -> None:
        super().__init__(model, record.values, record.cov_type, record.n_jobs)
        self._record, self.converged, self.iterations = record, record.converged, record.iterations

    @property
    def mle_retvals(self) -> dict[str, int]:
        """Convergence and iterations, where statsmodels keeps them."""
        return {"converged": self.converged, "iterations": self.iterations}

    @property
    def modes(self) -> pd.DataFrame:
        """The local maxima that the search met, this one first.

        Each has its ``llf``, its ``gap`` below the first, how many runs ``found`` it, whether it is
        ``thin`` (has a group of so few rows that it may fit them by chance or, under the t
        family, one that only collects outliers, or is out of the order that a mask of moves is
        for, which ranks it last), and each group's expected rows.
        """
        llf = self._record.modes["llf"]
        table = {"llf": llf, "gap": llf[0] - llf}
        table |= {"found": self._record.modes["found"], "thin": self._record.modes["thin"]}
        return self._mode_table(table, self._record.modes["sizes"])

    @cached_property
    def _entropy(self) -> float:
        return self._likelihood.entropy(self._values, self._membership)

    @property
    def icl(self) -> float:
        """BIC plus twice the entropy of the firms' paths, which favours distinct groups."""
        return self.bic + 2 * self._entropy

    @cached_property
    def _curvature(self) -> curvature.Curvature:
        return curvature.invert_information(self._likelihood, self._values, self._record.trials)

    def _covariance_of_values(self, clustered: bool) -> Covariance:
        """Return the sandwich, or the inverse information."""
        likelihood, values, (_, moving, free) = self._likelihood, self._values, self._curvature
        if clustered:
            free = sandwich.clustered(likelihood, values, self._curvature, self._cluster_shares)
        return curvature.of_all_values(likelihood, values, self._record.trials, moving, free)

    @cached_property
    def _value_covariance(self) -> Covariance:
        return self._covariance_of_values(self.cov_type == "cluster")

    @cached_property
    def _added_variances(self) -> Floats | None:
        """What clustering adds to each value's variance."""
        if not self._support:
            return None
        return self._variances - self._covariance_of_values(False).variances

    @property
    def bse(self) -> pd.Series:
        """Standard errors; NaN for a count parameter that is held at a limit."""
        return super().bse.mask(self._held)

    @property
    def _held(self) -> Flags:
        """Flag the parameters that have no standard error."""
        emission, held = self._emission, np.zeros(len(self._values), dtype=bool)
        held[: emission.size] = emission.without_errors(self._values)
        held |= self._variances == 0
        return held[self._parameters.free]

    def _limits(self, alpha: float) -> tuple[Floats, Floats]:
        lower, upper = np.where(self._held, np.nan, super()._limits(alpha))
        return lower, upper

    def _probabilities_at(self, z: Floats) -> Floats:
        """Return the rule's table with each entry moved `z` standard errors, (row, group) last."""
        rule = self._rule
        table, variances = rule.table(self._values), rule.table(self._variances)
        trials = self._record.trials[:, None]
        if self._added_variances is not None:
            # Dependent trials count as fewer (Korn and Graubard), which keeps the interval's skew.
            added = rule.table(self._added_variances).clip(0) / np.maximum(variances, 1e-300)
            trials = trials * (1 - np.nan_to_num(added))
        moved = score_limit(table, variances, trials, z)
        return np.where(rule.is_estimated, moved, table)

    def _value_limits(self, alpha: float) -> Floats:
        z = critical_values(self._value_df, alpha)
        emission, errors = self._emission, np.sqrt(self._variances)
        margins = z * errors * emission.unbounded_slopes(self._values)
        limits = emission.bounded(emission.unbounded(self._values) + margins)
        if self._added_variances is not None:
            limits[1] *= sandwich.skew_factors(emission, self._values, self._added_variances, alpha)
        self._rule.table(limits)[:] = self._probabilities_at(self._rule.table(z))
        if (places := emission.probability_places).size:
            fit = self._values, errors**2, self._value_df, self._sizes
            limits[:, places] = level_limits(emission, *fit, alpha)
        return self._parameters.natural(limits)

    def _mean_limits(self, alpha: float) -> Floats:
        limits, z = self._value_limits(alpha), critical_values(self._value_df, alpha)
        variances = self._mean_variances()
        return self._emission.mean_limits(self._values, limits, z, variances, self._sizes)

    def _normal_scores(self, count: int, first: int) -> Floats:
        """Draw the errors of the values from `first` on, in their standard deviations.

        They are normal, and stretched to reach Student's 95% limits.
        """
        if not self._has_errors:
            raise ValueError("The estimates are not at a maximum, so they have no intervals.")
        among = self._value_covariance
        if first:
            among = WholeCovariance(among.among(np.arange(first, len(self._values))))
        half = among.draw_scores(count // 2, np.random.default_rng(0))
        half *= stretch(self._value_df[first:])
        return np.vstack([half, -half])

    def _tables_at(self, z: Floats) -> Floats:
        """Turn rows of normal draws into the rule's values, with the intervals' spread."""
        rule = self._rule
        tables = self._probabilities_at(rule.table(z))
        largest = np.eye(rule.width, dtype=bool)[rule.table(self._values).argmax(axis=1)]
        tables[:, largest] = (1 - (tables * ~largest).sum(axis=-1)).clip(0)
        errors = np.sqrt(self._variances)
        values = self._values[-rule.size :] + errors[-rule.size :] * z[:, -rule.size :]
        rule.table(values)[:] = tables / tables.sum(axis=-1, keepdims=True)
        return values

    @cached_property
    def _plausible_tables(self) -> Floats:
        count = int(np.clip(2e6 // self._rule.size, 1000, _SIMULATED_TABLES))
        scores = self._normal_scores(count, self._emission.size)
        for batch in split_rows(scores):
            batch[:] = self._tables_at(batch)
        return scores

    def _mobility_limits(self, alpha: float) -> Floats:
        """Combine the intervals of the chances of staying (Zou and Donner's MOVER).

        Simulated matrices would not do: each move that was never seen pushes their index up.
        """
        rule, k = self._rule, self.model.k_groups
        places = np.einsum("mkk->mk", rule.matrices(np.arange(len(self._values))))
        covariances = np.array([self._value_covariance.among(each) for each in places])
        errors = np.sqrt(self._variances[places]) + 1e-150
        lower, upper = (self._value_limits(alpha)[:, places] - self._values[places]) / errors
        up, down = (
            np.sqrt(np.einsum("mi,mij,mj->m", z, covariances, z).clip(0)) for z in (lower, upper)
        )
        index = self._lives.estimate("mobility").to_numpy()
        return (index + np.array([-down, up]) / max(k - 1, 1)).clip(0, k / max(k - 1, 1))

    def _plausible(self, count: int) -> Floats:
        errors, z = np.sqrt(self._variances), self._normal_scores(count, 0)
        return np.hstack([self._emission.displace(self._values, errors * z), self._tables_at(z)])

    def _weigh_differences(self, differences: Floats) -> dict[str, Floats]:
        tail = np.minimum((differences <= 0).sum(axis=0), (differences >= 0).sum(axis=0))
        return {"pvalue": np.minimum(2 * (tail + 1) / (len(differences) + 1), 1)}

    def _weigh_slopes(self, which: Slopes) -> dict[str, Floats]:
        return {"pvalue": which.pick(self._spec, self.pvalues)}

    def test_homogeneity(
        self, nrep: int = 199, *, rng: Seed = 0, n_jobs: int = -1, disp: bool | None = None
    ) -> homogeneity.HomogeneityTest:
        """Test one transition matrix against one a period, from a fit of either model.

        The likelihood ratio is referred to the chi-square distribution if every move is expected
        ten times in every period, and otherwise to a parametric bootstrap.

        Parameters
        ----------
        nrep : int, default 199
            The bootstrap's replications.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        HomogeneityTest
            With ``statistic``, ``pvalue``, ``df`` and ``method``.
        """
        model = self.model
        moving = model.dynamics in ("markov", "by_period") and model.k_groups > 1
        if not moving or self._sample.n_periods < 3 or self._rule.n_slopes:
            raise ValueError(
                "The test needs two groups, three periods, and dynamics 'markov' or 'by_period', "
                "without transition covariates."
            )
        if self._sample.n_periods > MOST_PERIODS_BY_PERIOD:
            raise ValueError(
                f"The test fits one matrix a period, for up to {MOST_PERIODS_BY_PERIOD:,} periods; "
                f"the panel has {self._sample.n_periods:,}."
            )
        likelihood, generator = replace(self._likelihood, n_jobs=n_jobs), as_generator(rng)
        with Progress(require_integer("nrep", nrep, 1, 10**6), "Replications", disp) as progress:
            return homogeneity.test_homogeneity(likelihood, self._values, nrep, generator, progress)

    def bootstrap(
        self,
        nrep: int = 999,
        method: str = "firms",
        *,
        starts: int = 0,
        interval: str = "symmetric",
        rng: Seed = 0,
        n_jobs: int = -1,
        disp: bool | None = None,
    ) -> Any:
        """Return this fit with standard errors, intervals and tests that rest on resamples.

        Parameters
        ----------
        nrep : int, default 999
        method : {"firms", "parametric"}, default "firms"
            Draw whole firms with replacement, which allows for any dependence within a firm, or
            simulate the fitted model on the sample's rows, gaps and missing cells.
        starts : int, default 0
            Each resample climbs from this fit. Given a number, it also gets a search of that size,
            so that the errors include the doubt about which maximum is the highest.
        interval : {"symmetric", "equal_tailed", "percentile"}, default "symmetric"
            How intervals follow from the resamples, for all but probabilities.
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
            The number of workers; -1 is one a core. It changes no result.
        disp : bool, optional
            Whether to show progress. By default a long run shows it in a terminal.

        Returns
        -------
        BootstrapResults
            With all that this result has, and ``resamples`` and ``failures``.
        """
        require_choice("interval", interval, INTERVALS)
        likelihood, values = replace(self._likelihood, n_jobs=n_jobs), self._values
        drawn = GroupResampler(likelihood, values, method, starts).run(nrep, rng, n_jobs, disp)
        factors: Floats = np.ones(len(values))
        if method == "firms":
            factors = widening(likelihood, self._membership.smoothed)
        plain = partial(self._covariance_of_values, clustered=False)
        kept = kept_errors(likelihood, values, plain, drawn.values, factors)
        resampling = ResamplingRecord(method, interval, drawn.values, drawn.failures, factors, kept)
        return self.model.bootstrap_class(self.model, self._record, resampling)

    def _reordered_record(self, order: Integers) -> MLRecord:
        likelihood, record = self._likelihood, self._record
        values = record.values[likelihood.permutation(order)]
        with likelihood.at(values) as engine:
            trials = self._rule.counts(engine.expect()[1]).sum(axis=1)
        modes = record.modes | {"sizes": record.modes["sizes"][:, order]}
        return record._replace(values=values, modes=modes, trials=trials)

    def _reordered(self, model: Any, order: Integers) -> Self:
        return type(self)(model, self._reordered_record(order))

    def _describe_fit(self) -> tuple[dict[str, Any], list[str]]:
        found, thin, llf = (self._record.modes[name] for name in ("found", "thin", "llf"))
        facts = {
            "Method": "maximum likelihood",
            "Converged": "yes" if self.converged else "NO",
            "Runs at this maximum": f"{found[0]:,} of {self._record.runs:,}",
            "Log-likelihood": self.llf,
            "AIC": self.aic,
            "BIC (n = rows)": self.bic,
            "Errors": "clustered" if self.cov_type == "cluster" else "observed inf.",
        }
        notes = []
        if not self.converged:
            notes.append("The gradient has not vanished: these estimates are not a maximum.")
        if not self._has_errors:
            notes.append("There are no intervals: the likelihood does not curve down here.")
        elif self._support:
            notes.append(
                f"Intervals allow for persistence: errors are clustered by "
                f"{self._support.description}, with Student's t on those behind each estimate."
            )
        if found[0] <= 2 and self._record.runs > 20:
            notes.append(
                "Few runs reached this maximum, so a higher one may exist. Raise `starts`."
            )
        if not thin[0] and (llf[thin] > llf[0]).any():
            notes.append(
                "A higher maximum, which spends a group on a few rows or on outliers"
                + " or has the groups in another order than allowed_moves is for"
                * self._rule.masked
                + ", was set aside: see `modes`."
            )
        rule = self._rule
        if ((rule.table(self._values) == 0) & rule.is_estimated)[1:].any():
            notes.append("A move estimated at 0 has the interval of an event that was never seen.")
        if len(rule.free_coefficients) and rule.ridge:
            notes.append(
                f"A normal penalty, of standard deviation {SLOPE_SD} on each standardised slope, "
                "keeps rare moves' slopes finite. The log-likelihood is given without it."
            )
        return facts, notes

    def _state(self) -> State:
        return super()._state() | {"fit": self._record._asdict()}

    @classmethod
    def _from_format_1(cls, state: State) -> State:
        """Keep format 1's clustered errors: the plain sandwich, with the normal's quantiles."""
        state = super()._from_format_1(state)
        values = state["fit"]["values"] = state["values"]
        if state["fit"]["cov_type"] == "cluster" and "value_covariance" not in state["computed"]:
            likelihood = cls.model_class.from_saved(state["model"]).observed.likelihood
            state["computed"]["value_covariance"] = sandwich.unadjusted(
                likelihood, values, state["fit"]["trials"]
            ).to_saved()
        return state

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return cls(cls.model_class.from_saved(state["model"]), MLRecord(**state["fit"]))
