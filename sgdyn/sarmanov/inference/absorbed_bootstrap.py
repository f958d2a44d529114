"""Resampling the clusters of a fit with absorbed effects.

A cluster that is drawn twice brings its levels twice, each copy with its own effects. That is
the same as doubling their weights, so nothing is copied.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError

from sgdyn._base.checks import show
from sgdyn._base.parallel import Progress
from sgdyn._base.resampling import Resamples, resample
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn.counts.absorbed.means import Unidentified
from sgdyn.counts.absorbed.panel import PanelFit
from sgdyn.counts.fit.estimate import REFIT_ITERATIONS
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate
from sgdyn.sarmanov.inference.count_resampler import Scheme
from sgdyn.sarmanov.inference.fit_record import FitRecord

_BATCH = 8  # resamples in one task; a refit takes milliseconds, and so does handing out a task
_NO_ESTIMATE = "a slope had no finite estimate"


@dataclass(frozen=True)
class AbsorbedResampler:
    """Draws clusters, and gives for each resample its parameters and then its correlations."""

    found: AbsorbedEstimate
    record: FitRecord
    clusters: Integers  # of the sorted rows
    common_errors: Floats  # of each count's intercept, with its slopes taken as known

    @classmethod
    def checked(
        cls, spec: CountSpec, found: AbsorbedEstimate, record: FitRecord
    ) -> "AbsorbedResampler":
        """Refuse clusters that cut through the levels of every factor."""
        assert spec.layout.absorbed
        levels, absorbed, errors = found.fit.rows.levels, spec.layout.absorbed, record.errors
        clusters = None if errors.codes is None or errors.n_crossed else levels.sort(errors.codes)
        if clusters is None or not levels.nested_in(clusters):
            name = show(absorbed.names[0])
            raise ValueError(
                f"With absorbed effects the bootstrap must draw whole levels of {name}, or groups "
                f"of them. Pass groups={name}."
            )
        common = np.sqrt([each.common_variance for each in absorbed.counts])
        return cls(found, record, clusters, common)

    @property
    def scheme(self) -> Scheme:
        """All the clusters, drawn with replacement."""
        return Scheme("pairs", self.record.errors.n_clusters, self.record.errors.n_clusters)

    def values(self, estimates: Floats) -> Floats:
        """Return the parameters and correlations, as constrained and after one more step."""
        valid, free = self.found.params(estimates)
        dependence, pairs = self.found.dependence, self.found.pairs
        unbounded = np.append(free, estimates[len(estimates) - len(dependence.curves) :])
        bounded = np.append(valid, dependence.correlations(valid[pairs]))
        return np.array([bounded if self.record.constrain else unbounded, unbounded])

    def run(self, nrep: int, rng: Seed, n_jobs: int, disp: bool | None) -> Resamples:
        """Return resamples whose values have shape (resamples, 2, estimates)."""
        return resample(self._draw, nrep, _BATCH, rng, n_jobs, disp)

    @np.errstate(all="ignore")
    def _draw(self, size: int, rng: np.random.Generator, progress: Progress) -> list[Floats | str]:
        draws, n_units = [], self.scheme.n_units
        for _ in range(size):
            progress.advance()
            drawn = rng.integers(n_units, size=n_units)
            draw = self._refit(np.bincount(drawn, minlength=n_units)[self.clusters])
            # The effects are conditioned on, so their common level varies as in the fit.
            noise = rng.normal(size=len(self.common_errors)) * self.common_errors
            if not isinstance(draw, str):
                draw[:, self.found.intercepts] += noise
                # Copies of the few clusters that identify a slope agree, and hide their noise.
                if (moves := self.record.lone_moves) is not None:
                    draw[:, : moves.shape[1]] += rng.normal(size=len(moves)) @ moves
            draws.append(draw)
        return draws

    def _refit(self, copies: Integers) -> Floats | str:
        fit = self.found.fit
        equations = [spread.equation for spread in fit.spreads]
        rows = fit.rows.repeated(copies)
        if not (rows.counts @ rows.weights).all():
            return "a count was always 0"
        try:
            refit = PanelFit.of(rows, equations, REFIT_ITERATIONS, starts=fit.means)
        except (Unidentified, LinAlgError):
            return _NO_ESTIMATE
        if any(
            len(new.flat) > len(old.flat) for new, old in zip(refit.means, fit.means, strict=True)
        ):
            return _NO_ESTIMATE
        estimates = self.found.estimates_of(refit)
        if not (all(means.converged for means in refit.means) and np.isfinite(estimates).all()):
            return "the refit did not converge"
        return self.values(estimates)
