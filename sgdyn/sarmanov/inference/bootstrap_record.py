"""Running a count model's bootstrap from its options, and the record that this leaves."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sgdyn._base.checks import require_choice, require_integer
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.randomness import as_generator
from sgdyn._base.resampling import Resamples
from sgdyn._base.saving import State
from sgdyn._base.types import Floats
from sgdyn._base.uncertainty import INTERVALS, Uncertainty, with_normal_columns
from sgdyn.counts.bootstrap.refits import CAPPED
from sgdyn.counts.fit.dependence import Dependence
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.absorbed_bootstrap import AbsorbedResampler
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate
from sgdyn.sarmanov.inference.count_resampler import METHODS, CountResampler, Scheme
from sgdyn.sarmanov.inference.fit_record import FitRecord

_MOST_STEPS = 100  # a full refit takes fewer
# The draws must fit in memory: this many values take 800 MB, constrained and after one more step.
_MOST_RESAMPLES, _MOST_VALUES = 1_000_000, 50_000_000
# Simulated rows are held in memory, and numpy draws without replacement from under a billion.
_MOST_ROWS = {"parametric": 50_000_000, "subsample": 999_999_999}


@dataclass(frozen=True)
class BootstrapRecord:
    """All that a bootstrap leaves behind. Its vectors hold the parameters, then correlations."""

    scheme: Scheme
    resamples: Resamples  # values of shape (resamples, 2, estimates): constrained, and one step on
    estimates: Floats  # in the full sample
    shifts: Floats  # how far its unconstrained step moves them
    fixed_errors: Floats  # the standard errors of what cannot be resampled, and NaN for the rest
    k_steps: int | None
    one_step: bool
    interval: str
    absent: tuple[int, ...] = ()  # the parameters whose category many resamples lack
    df: float = np.inf  # the number of clusters less 1, if those are resampled

    def uncertainty(self, draws: Floats | None = None) -> Uncertainty:
        """Return the uncertainty of the parameters and correlations, from these or their draws."""
        draws = self.resamples.values[:, int(self.one_step)] if draws is None else draws
        shifts = self.shifts * self.one_step
        deviations = self.scheme.deviations(draws, self.estimates, shifts)
        deviations = with_normal_columns(deviations, self.fixed_errors)
        known = Uncertainty.from_deviations(self.estimates, shifts, deviations, self.interval)
        return replace(known, df=self.df)

    def of(self, estimates: Floats, shifts: Floats, draws: Floats) -> Uncertainty:
        """Return the uncertainty of other quantities, given their values in the resamples."""
        shifts = shifts * self.one_step
        deviations = self.scheme.deviations(draws, estimates, shifts)
        known = Uncertainty.from_deviations(estimates, shifts, deviations, self.interval)
        return replace(known, df=self.df)

    def state(self) -> State:
        """Return plain data for `from_state`."""
        return vars(self) | {"scheme": vars(self.scheme), "resamples": vars(self.resamples)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        scheme, resamples = Scheme(**state["scheme"]), Resamples(**state["resamples"])
        return replace(cls(**state), scheme=scheme, resamples=resamples)


def run_bootstrap(
    spec: CountSpec,
    data: CountData,
    record: FitRecord,
    fit: Estimate | AbsorbedEstimate,
    dependence: Dependence,
    *,
    nrep: int,
    method: str,
    k_steps: int | None,
    m: int | str | None,
    interval: str,
    one_step: bool,
    rng: Any,
    n_jobs: int,
    disp: bool | None,
) -> BootstrapRecord:
    """Check the options of `SarmanovResults.bootstrap`, and resample the rows or their clusters."""
    require_choice("method", method, METHODS)
    require_choice("interval", interval, INTERVALS)
    most_resamples = min(_MOST_RESAMPLES, _MOST_VALUES // spec.parameters.size)
    nrep = require_integer("nrep", nrep, 2, most_resamples)
    if k_steps is not None:
        k_steps = require_integer("k_steps", k_steps, 1, _MOST_STEPS)
    if m is not None and method in ("pairs", "parametric"):
        raise ValueError(f"m goes with method='rescaled' or 'subsample', not with {method!r}.")
    if isinstance(fit, AbsorbedEstimate) and (method != "pairs" or k_steps):
        raise ValueError("With absorbed effects the bootstrap takes method='pairs' and no k_steps.")
    errors, invalid_rows = record.errors, dependence.invalid_rows
    if errors.n_crossed:
        raise ValueError(
            "The bootstrap resamples clusters in one way only. Name that way with groups=, or keep "
            "the fit's two-way errors."
        )
    if errors.n_clusters and method == "parametric":
        raise ValueError(
            "The parametric bootstrap draws independent rows, so it cannot respect clusters. "
            "Choose another method, or fit without clusters."
        )
    if method == "parametric" and invalid_rows:
        raise ValueError(
            f"The fit is no distribution in {invalid_rows:,} rows, so counts cannot be "
            "drawn from it. Choose another method, or fit with constrain=True."
        )
    if spec.nobs > _MOST_ROWS.get(method, np.inf):
        raise ValueError(
            f"method={method!r} takes at most {_MOST_ROWS[method]:,} rows, weights included; the "
            f"model has {spec.nobs:,}. Use method='pairs'."
        )
    if not record.converged:
        raise ValueError("The fit did not converge, so there is no estimate to resample around.")

    one_step = bool(one_step)
    if isinstance(fit, AbsorbedEstimate):
        clusters = AbsorbedResampler.checked(spec, fit, record)
        found = clusters.run(nrep, rng, n_jobs, disp).checked("You could merge rare categories.", 4)
        estimates, stepped = clusters.values(fit.estimates)
        known = estimates, stepped - estimates, np.full(len(estimates), np.nan)
        return BootstrapRecord(
            clusters.scheme, found, *known, None, one_step, interval, df=errors.df
        )
    with single_threaded_blas(), np.errstate(all="ignore"):
        resampler = CountResampler(spec, data, record, fit, dependence.correlations)
        if isinstance(m, str):
            require_choice("m, unless it is a number,", m, ["auto"])
            rng = as_generator(rng)  # so that the pilots and the resamples draw apart
            scheme = resampler.choose_scheme(method, k_steps, one_step, rng, n_jobs, disp)
        else:
            scheme = resampler.scheme(method, m)
        found = resampler.run(scheme, [k_steps], nrep, rng, n_jobs, disp)
    remedies = ["merge rare categories"]
    remedies += ["use parameterization='mean'"] * (CAPPED in found.failures)
    remedies += ["raise m"] * (scheme.m < scheme.n_units)
    remedies += ["use method='parametric'"] * (method != "parametric" and not errors.n_clusters)
    found.checked(f"You could {', or '.join(remedies)}.", 4)
    known = resampler.estimates, resampler.shifts, resampler.fixed_errors
    values, replaced = resampler.completed(found.values[:, 0], scheme)
    absent = tuple(np.flatnonzero(replaced).tolist())
    found = replace(found, values=values)
    return BootstrapRecord(scheme, found, *known, k_steps, one_step, interval, absent, errors.df)
