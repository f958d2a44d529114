"""What a result needs to know of the estimator behind it.

A model with absorbed effects has an estimator of its own, which maximises no joint likelihood.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

import numpy as np

from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.types import Floats
from sgdyn.counts.fit.choice import residual_correlations
from sgdyn.counts.fit.dependence import Dependence, measure_dependence, score_statistic
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate, record_absorbed
from sgdyn.sarmanov.inference.covariance import Covariance
from sgdyn.sarmanov.inference.fit_record import FitRecord, record_fit, refind_estimate

Found = TypeVar("Found")


class _Estimator(Generic[Found]):
    """One fit. `data` gives the model's rows, or refuses if they have been removed."""

    has_likelihood: ClassVar[bool]  # whether tests may rest on the likelihood

    def __init__(
        self, spec: CountSpec, record: FitRecord, data: Callable[[], CountData], found: Found | None
    ) -> None:
        self.spec, self.record, self.data, self._found = spec, record, data, found

    @property
    def estimate(self) -> Found:
        """The fit in working parameters, which a result that was loaded finds again."""
        if self._found is None:
            with single_threaded_blas():
                self._found = self._refind()
        return self._found

    def _refind(self) -> Found:
        raise NotImplementedError

    def _record_with(self, errors: Covariance) -> FitRecord:
        raise NotImplementedError

    def record_to_resample(self, errors: Covariance) -> FitRecord:
        """Return the record for a bootstrap of the clusters in `errors`, if there are any.

        Resamples hide the noise of one or a few clusters that identify a coefficient, so that is
        taken from the default errors for those clusters, whichever kind the fit had.
        """
        record = self.record
        if errors.n_clusters and not (errors is record.errors and errors.by_leverage):
            with single_threaded_blas(), np.errstate(all="ignore"):
                default = self._record_with(replace(errors, cov_type="cluster", by_leverage=True))
            record = replace(record, lone_moves=default.lone_moves)
            if default.lone_names(self.spec):
                record = replace(
                    record, covariance=default.covariance, directions=default.directions
                )
        return replace(record, errors=replace(errors, cov_type="bootstrap"))

    def loglike(self) -> float:
        """Return the full log-likelihood at the estimates."""
        likelihood, x = self._at_estimate()
        return float(likelihood.sample.weights @ likelihood.full_row_loglikes(x))

    def _at_estimate(self) -> tuple[CountLikelihood, Floats]:
        """Return the plain likelihood, and the estimates in its working parameters."""
        data, record = self.data(), self.record
        x = data.coordinates.to_working(record.params)
        return replace(data.likelihood, n_jobs=record.n_jobs), x


class LikelihoodEstimator(_Estimator[Estimate]):
    """Maximum likelihood, in one step or two."""

    has_likelihood = True
    n_effects = 0

    def _refind(self) -> Estimate:
        return refind_estimate(self.spec, self.data(), self.record)

    def _record_with(self, errors: Covariance) -> FitRecord:
        record = record_fit(self.spec, self.data(), self.estimate, self.record.constrain, errors)
        return record.under(self.record.constraints) if self.record.constraints else record

    def loglike(self) -> float:
        """Return the full log-likelihood, which is usually what the fit maximised."""
        record = self.record
        return super().loglike() if record.pairwise or record.adjusted else record.objective

    def null_data(self) -> CountData:
        """Return the rows to which the model without regressors is fitted."""
        return self.data()

    def dependence(self) -> Dependence:
        """Measure the dependence, in a model that has pairs."""
        return measure_dependence(*self._at_estimate())

    def residual_correlations(self) -> Floats:
        """Return each pair's correlation of Pearson residuals."""
        return residual_correlations(*self._at_estimate())

    def score_statistic(self) -> float:
        """Return the score statistic for independence."""
        return score_statistic(self.estimate.likelihood, self.estimate.without_dependence)


class AbsorbedEstimator(_Estimator[AbsorbedEstimate]):
    """Poisson means with absorbed effects, and then moments for the dispersion and dependence."""

    has_likelihood = False

    @property
    def n_effects(self) -> int:
        """The number of free effects. One of each count's is its intercept, and is left out."""
        assert self.spec.layout.absorbed
        return sum(each.n_effects - 1 for each in self.spec.layout.absorbed.counts)

    def _refind(self) -> AbsorbedEstimate:
        panel = self.data().panel
        assert panel
        return AbsorbedEstimate(self.spec, panel)

    def _record_with(self, errors: Covariance) -> FitRecord:
        record = self.record
        return record_absorbed(self.spec, self.estimate, record.constrain, errors, record.n_jobs)

    def null_data(self) -> CountData:
        """Return the rows without their effects."""
        return CountData(self.spec, replace(self.data().rows, effects=None), None)

    def dependence(self) -> Dependence:
        """Measure the dependence, in a model that has pairs."""
        return self.estimate.measure(self.record.params)

    def residual_correlations(self) -> Floats:
        """Return each pair's correlation of residuals, corrected for the fitted effects."""
        return self.estimate.fit.correlations.values

    def score_statistic(self) -> float:
        """Return NaN: there is no score test."""
        return np.nan


def estimator_of(
    spec: CountSpec,
    record: FitRecord,
    data: Callable[[], CountData],
    found: Estimate | AbsorbedEstimate | None,
) -> LikelihoodEstimator | AbsorbedEstimator:
    """Return a fit's estimator. `found` is the estimate, unless the fit was loaded."""
    if spec.layout.absorbed:
        assert not isinstance(found, Estimate)
        return AbsorbedEstimator(spec, record, data, found)
    assert not isinstance(found, AbsorbedEstimate)
    return LikelihoodEstimator(spec, record, data, found)
