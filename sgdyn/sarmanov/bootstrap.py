"""A count model's results with errors from resamples."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_alpha, require_choice
from sgdyn._base.parallel import Progress, single_threaded_blas
from sgdyn._base.saving import State
from sgdyn._base.tables.estimates import estimates_frame
from sgdyn._base.types import Floats
from sgdyn._base.uncertainty import INTERVALS, Uncertainty
from sgdyn._base.wording import counted, list_names
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.joint.law import KERNELS
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate
from sgdyn.sarmanov.inference.bootstrap_record import BootstrapRecord
from sgdyn.sarmanov.inference.fit_record import FitRecord
from sgdyn.sarmanov.results import SarmanovResults

# In a larger sample the errors are so small that an effect is linear in them, and is not
# recomputed.
_MOST_RECOMPUTED_ROWS = 10_000
_NAMES = {
    "pairs": "the pairs bootstrap, which draws all {n:,} {units} with replacement",
    "rescaled": "the rescaled bootstrap, which draws {m:,} of the {n:,} {units} with replacement",
    "subsample": "subsampling, which draws {m:,} of the {n:,} {units} without replacement",
    "parametric": "the parametric bootstrap, which draws new counts from the fitted model",
}


class SarmanovBootstrap(SarmanovResults, kind="sarmanov-bootstrap"):
    """A fitted `SarmanovCount` whose standard errors, intervals and p-values rest on resamples.

    The estimates are those of the fit. `t_test`, `wald_test` and `get_prediction` use the
    resamples' covariance with the normal distribution.

    Attributes
    ----------
    method : str
    m : int
        The rows or clusters in a resample.
    k_steps : int or None
    nrep : int
        The number of resamples, failed ones included.
    failures : dict
        How many resamples gave no estimate, by reason.
    """

    _correlation_uncertainty: Uncertainty

    def __init__(
        self,
        model: Any,
        record: FitRecord,
        resampled: BootstrapRecord,
        estimate: Estimate | AbsorbedEstimate | None = None,
    ) -> None:
        super().__init__(model, record, estimate)
        self._resampled = resampled
        self._correlation_uncertainty = replace(resampled.uncertainty()[len(self.params) :], most=1)
        self.method, self.m = resampled.scheme.method, resampled.scheme.m
        self.k_steps = resampled.k_steps
        self.nrep, self.failures = resampled.resamples.nrep, dict(resampled.resamples.failures)

    @property
    def n_failed(self) -> int:
        """The number of resamples that gave no estimate."""
        return self._resampled.resamples.n_failed

    @property
    def resamples(self) -> pd.DataFrame:
        """Each usable resample's constrained estimates, not rescaled."""
        values = self._resampled.resamples.values[:, 0, : len(self.params)]
        return pd.DataFrame(values, columns=self.params.index, copy=True)

    @cached_property
    def _linearised_draws(self) -> Floats:
        """The draws, linearised in each coefficient that is estimated times its dispersion.

        That coefficient is a ratio with no finite variance, so a few draws would dominate.
        """
        resampled = self._resampled
        constrained, stepped = np.moveaxis(resampled.resamples.values, 1, 0)
        deviations = constrained - resampled.estimates
        for position, equation in enumerate(self._spec.equations):
            if equation.scaled:
                mean, dispersion = [*self._spec.parameters.of_count(position).values()][:2]
                deviations[:, mean] *= constrained[:, dispersion] / resampled.estimates[dispersion]
        return resampled.estimates + deviations + (stepped - constrained) * resampled.one_step

    @cached_property
    def _directions(self) -> Floats:
        deviations = self._resampled.uncertainty(self._linearised_draws).deviations
        assert deviations is not None
        centred = (deviations - deviations.mean(axis=0))[:, : len(self.params)]
        return np.linalg.qr(centred, mode="r") / np.sqrt(len(centred) - 1)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        covariance = self._directions.T @ self._directions
        known = self._resampled.uncertainty()[: len(self.params)]
        return replace(known, covariance=covariance, ranges=self._spec.ranges)

    def _carry(
        self, estimates: Floats, jacobian: Floats, function: Callable[[Floats], Floats]
    ) -> Uncertainty:
        resampled, size = self._resampled, len(self.params)
        shifts = jacobian @ resampled.shifts[:size]
        if self.nobs > _MOST_RECOMPUTED_ROWS:
            moves = (self._linearised_draws - resampled.estimates)[:, :size] @ jacobian.T
            return resampled.of(estimates, shifts, estimates + moves)
        constrained, stepped = np.moveaxis(resampled.resamples.values[..., :size], 1, 0)
        draws = []
        with single_threaded_blas(), Progress(len(constrained), "Resamples", None) as progress:
            for params in constrained:
                draws.append(function(params))
                progress.advance()
        steps = (stepped - constrained) @ jacobian.T * resampled.one_step
        return resampled.of(estimates, shifts, draws + steps)

    def conf_int(self, alpha: float = 0.05, interval: str | None = None) -> pd.DataFrame:
        """Return intervals for the parameters.

        Parameters
        ----------
        alpha : float, default 0.05
            The intervals have level 1 - alpha.
        interval : {"symmetric", "equal_tailed", "percentile"}, optional
            By default the kind that `bootstrap` was given.

        Returns
        -------
        DataFrame
            The lower limit in column 0 and the upper in column 1, as in statsmodels.
        """
        interval = self._resampled.interval if interval is None else interval
        require_choice("interval", interval, INTERVALS)
        require_alpha(alpha)
        known = replace(self._uncertainty.without(self._record.held), interval=interval)
        return pd.DataFrame(np.column_stack(known.limits(alpha)), self.params.index)

    def correlation_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each pair's average `correlation`, with its standard error and interval.

        Parameters
        ----------
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            With the columns ``correlation``, ``se``, ``t``, ``pvalue``, ``lower`` and ``upper``.
        """
        require_alpha(alpha)
        frame = estimates_frame(self._correlation_uncertainty, self.correlation_bounds.index, alpha)
        return frame.set_axis(["correlation", "se", "t", "pvalue", "lower", "upper"], axis=1)

    def _error_facts(self) -> dict[str, str]:
        resampled = self._resampled
        facts = super()._error_facts() | {"Covariance type": f"{self.method} bootstrap"}
        if self.method == "subsample":
            facts["Covariance type"] = "subsampling"
        return facts | resampled.resamples.facts()

    def _error_notes(self) -> Iterator[str]:
        resampled, units = self._resampled, "clusters" if self._record.errors.n_clusters else "rows"
        name = _NAMES[self.method].format(units=units, n=resampled.scheme.n_units, m=self.m)
        refit = "with a finite optimum is refitted in full"
        if self.k_steps:
            refit = f"takes {counted(self.k_steps, 'constrained Newton step')}"
        yield (
            f"Standard errors, p-values and {resampled.interval.replace('_', '-')} intervals come "
            f"from {name}. Each resample {refit}, and t is over the resamples' standard error."
        )
        if not resampled.one_step and self._record.constrain and KERNELS[self.model.kernel]:
            yield (
                "With one_step=False the constrained estimate itself is resampled. Near the bound, "
                "and on it, such intervals can cover less often than they claim."
            )
        if sparse := ", ".join(self._record.sparse_names(self._spec)):
            yield f"No resample can show the error of {sparse}, which is therefore the fit's own."
        if absent := [self._spec.param_names[place] for place in resampled.absent]:
            yield (
                f"Many resamples lack the categories behind {list_names(absent)}. Those drop out "
                "of such a resample, and their errors are the fit's own."
            )
        yield from self._record.errors.notes()
        if self.n_failed:
            yield f"{resampled.resamples.failure_note()} The tables rest on the others."

    def _state(self) -> State:
        return super()._state() | {"bootstrap": self._resampled.state()}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        records = FitRecord.from_state(state["fit"]), BootstrapRecord.from_state(state["bootstrap"])
        return cls(cls.model_class.from_saved(state["model"]), *records)
