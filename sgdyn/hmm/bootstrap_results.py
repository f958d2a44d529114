"""A maximum-likelihood fit whose uncertainty comes from the bootstrap."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.resampling import Resamples
from sgdyn._base.saving import State
from sgdyn._base.types import Floats, Integers
from sgdyn._base.uncertainty import Uncertainty, with_normal_columns
from sgdyn.hmm.ml_results import KEPT_BY_ML, MLResults
from sgdyn.hmm.mle import covariance
from sgdyn.hmm.mle.curvature import unseen_errors
from sgdyn.hmm.mle.ml_record import MLRecord
from sgdyn.hmm.mle.resample import ResamplingRecord

_VALUES_PER_BATCH = 250  # An `Uncertainty` holds a whole covariance matrix, which this keeps small.


class BootstrapResults(MLResults, kind="groups-bootstrap"):
    """Results of `MLResults.bootstrap`: the same estimates, with errors from the resamples.

    Attributes
    ----------
    method : {"firms", "parametric"}
    nrep, n_failed : int
        The resamples that were drawn, and those that gave no estimate.
    failures : dict
        The number of those, by reason.
    """

    _KEPT_WITHOUT_DATA = KEPT_BY_ML  # The resamples give the covariance again.
    _MIRRORS_DRAWS = False

    def __init__(self, model: Any, record: MLRecord, resampling: ResamplingRecord) -> None:
        super().__init__(model, record._replace(cov_type="bootstrap"))
        self._resampling, self.method = resampling, resampling.method
        self._resamples = Resamples(resampling.values, resampling.failures)
        self.nrep, self.n_failed = self._resamples.nrep, self._resamples.n_failed
        self.failures = self._resamples.failures

    @property
    def resamples(self) -> pd.DataFrame:
        """Each usable resample's parameters, with its groups matched to this fit's."""
        params = self._parameters.from_values(self._resamples.values)
        return pd.DataFrame(params, columns=self.params.index)

    @property
    def _deviations(self) -> Floats:
        return self._widened(self._resamples.values - self._values)

    def _widened(self, deviations: Floats, slopes: Floats | None = None) -> Floats:
        """Widen deviations of the values, or of functions of them that have some `slopes`."""
        kept = self._resampling.kept_errors
        kept = kept if slopes is None else kept * slopes
        widened = with_normal_columns(deviations * self._resampling.widening, kept)
        # The copies of a value that all groups share must stay copies.
        sources = self._emission.sources
        copies = np.flatnonzero(sources >= 0)
        widened[:, copies] = widened[:, sources[copies]]
        return widened

    def _uncertainties(self, estimates: Floats, deviations: Floats) -> Iterator[Uncertainty]:
        for first in range(0, len(estimates), _VALUES_PER_BATCH):
            batch = slice(first, first + _VALUES_PER_BATCH)
            known = estimates[batch], np.zeros_like(estimates[batch]), deviations[:, batch]
            yield Uncertainty.from_deviations(*known, self._resampling.interval)

    @cached_property
    def _value_covariance(self) -> covariance.Covariance:
        # No resample of firms can show a move that no firm made.
        unseen = unseen_errors(self._emission, self._rule, self._values, self._record.trials)
        return covariance.of_draws(self._deviations).plus(unseen)

    def _mean_variances(self) -> Floats:
        factors = self._emission.by_group(self._resampling.widening)[:, :1]
        return self._emission.means(self._resamples.values).var(axis=0, ddof=1) * factors**2

    def _plausible(self, count: int) -> Floats:
        return self._resamples.values[:count]

    def _value_limits(self, alpha: float) -> Floats:
        limits, draws = super()._value_limits(alpha), self._resamples.values
        emission, rule = self._emission, self._rule
        centre = emission.unbounded(self._values)
        slopes = emission.unbounded_slopes(self._values)
        deviations = self._widened(emission.unbounded(draws) - centre, slopes)
        ends = np.hstack([each.limits(alpha) for each in self._uncertainties(centre, deviations)])
        # A value that no resample moves has both limits at its estimate.
        ends = np.where(deviations.any(axis=0), ends, centre)
        ends = self._parameters.natural(emission.bounded(ends))
        # A probability keeps Wilson's interval, stretched to hold the resamples' percentiles.
        places = np.r_[
            emission.probability_places.ravel(), rule.table(np.arange(len(centre))).ravel()
        ]
        lower, upper = np.quantile(draws[:, places], [alpha / 2, 1 - alpha / 2], axis=0)
        ends[:, places] = np.minimum(limits[0, places], lower), np.maximum(limits[1, places], upper)
        return ends

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of zero, from the resamples."""
        parameters = self._parameters
        deviations = self._deviations[:, parameters.free] * parameters.units
        batches = self._uncertainties(self.params.to_numpy(), deviations)
        pvalues = np.concatenate([each.pvalues for each in batches])
        return pd.Series(pvalues, self.params.index).mask(self._held)

    def _reordered(self, model: Any, order: Integers) -> Self:
        places, old = self._likelihood.permutation(order), self._resampling
        moved = {
            name: getattr(old, name)[..., places] for name in ("values", "widening", "kept_errors")
        }
        return type(self)(model, self._reordered_record(order), old._replace(**moved))

    def _describe_fit(self) -> tuple[dict[str, Any], list[str]]:
        facts, notes = super()._describe_fit()
        facts["Errors"] = "bootstrap of firms" if self.method == "firms" else "param. bootstrap"
        places = np.flatnonzero(~np.isnan(self._resampling.kept_errors))
        of_groups = places < self._emission.groups_size
        if of_groups.any():
            notes.append(
                "The degrees of freedom are at a limit in too many resamples for those to vary "
                "them, and keep the error of the observed information."
            )
        if kept := np.count_nonzero(~of_groups):
            notes.append(
                f"{kept:,} slopes or effects rest on too few firms or moves for resampling to vary "
                "them, and keep the errors of the observed information."
            )
        if self.n_failed:
            notes.append(self._resamples.failure_note())
        return facts | self._resamples.facts(), notes

    @property
    def _allows_autocorrelation(self) -> bool:
        return self.method == "firms"

    def _state(self) -> State:
        return super()._state() | {"resampling": self._resampling._asdict()}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        model = cls.model_class.from_saved(state["model"])
        return cls(model, MLRecord(**state["fit"]), ResamplingRecord(**state["resampling"]))

    @classmethod
    def _from_format_1(cls, state: State) -> State:
        state["resampling"] = state["fit"].pop("resampling")
        return super()._from_format_1(state)
