"""Drawing and refitting a count model's resamples, and choosing their size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sgdyn._base.checks import require_integer
from sgdyn._base.parallel import Progress
from sgdyn._base.resampling import Resamples, resample
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.bootstrap.refits import Refitter
from sgdyn.counts.bootstrap.stack import Reweighting, Simulation
from sgdyn.counts.fit.dependence import average_correlations, representative_rows
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.fit.inference import one_step
from sgdyn.counts.fit.scores import measure_scores
from sgdyn.counts.joint.law import joint_law
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.fit_record import FitRecord, principal_directions

METHODS = ("pairs", "rescaled", "subsample", "parametric")
# A smaller resample must still identify every coefficient. With five rows expected, it misses a
# category less than once in a hundred.
_ROWS_PER_PARAMETER, _ROWS_PER_CATEGORY = 10, 5
# Resamples are refitted in batches, which spread Python's overhead and still fit the cache.
_MOST_BATCH, _BATCH_ROWS, _BATCH_HESSIAN_CELLS = 256, 2**17, 2**20
# A resample's correlation is needed only as a change from the estimate's, so few rows serve.
_CORRELATION_CELLS, _LEAST_CORRELATION_ROWS = 1024, 4
_LEAST_VARYING_ROWS = 128  # these must also stand for the regressors of the dependence
# m="auto" tries sizes from a half to a twenty-fifth of the sample. It compares their quantiles in
# steps of 1/40, each of which then rests on ten resamples.
_SIZE_RATIO, _MOST_SIZES, _PILOT_RESAMPLES = 0.7, 8, 399
_UNSEEN = 1e-10  # a share of a variance that is only rounding
_MOST_GAPS = 0.03  # a category of three rows is missing from 5% of resamples, and one of four 2%


@dataclass(frozen=True)
class Scheme:
    """How resamples are drawn."""

    method: str
    n_units: int  # the rows of the full sample, or its clusters
    m: int  # how many of them a resample has

    @property
    def scale(self) -> float:
        """The ratio of the full sample's standard error to the spread of the resamples."""
        left = self.n_units - self.m if self.method == "subsample" else self.n_units
        return float(np.sqrt(self.m / left))

    def deviations(self, draws: Floats, estimates: Floats, shifts: Floats) -> Floats:
        """Turn draws into draws of the estimate less the truth, on the full sample's scale."""
        # Simulated samples come from the constrained estimate, and the others from the data.
        centres = estimates if self.method == "parametric" else estimates + shifts
        deviations = self.scale * (draws - centres)
        # The draws of a held parameter differ only by rounding.
        deviations[:, np.ptp(draws, axis=0) <= 1e-12 * np.abs(estimates)] = 0
        return deviations


class CountResampler:
    """Draws resamples of one fit, and gives for each its parameters and then its correlations.

    It holds no pandas objects, and pickles for workers in other processes.
    Its `estimates`, `shifts` and `fixed_errors` are those of `BootstrapRecord`.
    """

    def __init__(
        self,
        spec: CountSpec,
        data: CountData,
        record: FitRecord,
        fit: Estimate,
        correlations: Floats,
    ) -> None:
        clusters = record.errors.clusters(data)
        self._clusters = clusters.ways[0] if clusters else None
        stacked = measure_scores(fit, None, False) if fit.likelihood.is_stacked else None
        gain, covariance = map(np.nan_to_num, one_step(fit, stacked))
        # Each resample runs in one thread.
        self._likelihood = likelihood = replace(fit.likelihood, n_jobs=1)
        self._x = x = fit.solution.x
        self._coordinates, self._rotation = data.coordinates, fit.rotation
        self._kernel, self._n_rows = spec.kernel, spec.nobs
        self._covariance = np.nan_to_num(record.covariance)
        self.n_units = spec.nobs if self._clusters is None else self._clusters.shape[0]
        limits = fit.limits.copy()
        first = likelihood.parameters.dependence.start
        # Resampling cannot fill a cell that is all but empty, so these pairs keep the fit's errors.
        kept = np.union1d(record.sparse, np.flatnonzero(record.held[first:])).astype(np.intp)
        kept = kept[:0] if likelihood.varies else kept
        if not likelihood.kernel:
            limits[:, first + kept] = x[first + kept]
        self._refitter = Refitter(likelihood, x, limits, gain * record.constrain, record.constrain)
        least = _LEAST_VARYING_ROWS if likelihood.varies else _LEAST_CORRELATION_ROWS
        self._few_rows = representative_rows(likelihood, x, _CORRELATION_CELLS, least)
        self.estimates = np.append(record.params, correlations)
        self._offset = self.estimates - self._values(x[None])[0]
        jacobian = self._coordinates.natural_jacobian(fit.rotation @ x) @ fit.rotation
        self._slopes = np.vstack([jacobian, self._correlation_slopes(np.diag(covariance))])
        shift = record.one_step - record.params
        step = fit.rotation.T @ data.coordinates.working_jacobian(record.params) @ shift
        self.shifts = np.append(shift, self._slopes[len(x) :] @ step)
        self.fixed_errors = np.full(len(self.estimates), np.nan)
        errors = np.sqrt(np.diag(record.covariance))[first + kept]
        self.fixed_errors[first + kept] = errors
        self.fixed_errors[len(x) + kept] = errors * abs(self._slopes[len(x) + kept, first + kept])

    def _values(self, points: Floats) -> Floats:
        params = self._coordinates.to_natural(self._rotation @ points.T).T
        return np.hstack([params, average_correlations(self._few_rows, points)])

    def _correlation_slopes(self, variances: Floats) -> Floats:
        """Differentiate the correlations, by steps that are tiny beside the standard errors."""
        sizes = 1e-4 * np.minimum(np.sqrt(np.abs(variances)), 1 + np.abs(self._x).clip(max=10))
        slopes, moved = np.zeros((len(sizes), len(self._likelihood.pairs))), sizes > 0
        if moved.any():
            steps = np.diag(sizes)[moved]
            ahead, behind = (
                average_correlations(self._few_rows, self._x + side * steps) for side in (1, -1)
            )
            slopes[moved] = np.nan_to_num((ahead - behind) / (2 * sizes[moved, None]))
        return slopes.T

    def run(
        self,
        scheme: Scheme,
        stops: Sequence[int | None],
        nrep: int,
        rng: Any,
        n_jobs: int,
        disp: bool | None,
    ) -> Resamples:
        """Return resamples whose values have shape (resamples, stops, 2, estimates).

        The first of each two is the constrained estimate, and the second the one-step estimate. A
        parameter is NaN in a resample that lacks its category; see `completed`.
        """
        likelihood = self._likelihood
        source: Reweighting | Simulation
        if scheme.method == "parametric":
            margins = likelihood.margins(self._x, derivatives=False)
            omega = likelihood.valid_omega(self._x)
            law = joint_law(margins, omega, self._kernel, likelihood.standardized, n_jobs=1)
            source = Simulation(likelihood.sample, law)
        else:
            replacement = scheme.method != "subsample"
            source = Reweighting(likelihood.sample, self._clusters, scheme.m, replacement)
        size = min(_BATCH_ROWS // source.n_rows, _BATCH_HESSIAN_CELLS // len(self._x) ** 2)
        draw = partial(self._draw, source, stops)
        return resample(draw, nrep, int(np.clip(size, 1, _MOST_BATCH)), rng, n_jobs, disp)

    @np.errstate(all="ignore")
    def _draw(
        self,
        source: Reweighting | Simulation,
        stops: Sequence[int | None],
        size: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> list[Floats | str]:
        values, failures = [], np.full(size, "", object)
        for refits in self._refitter.refit(source.draw(size, rng), stops, progress):
            failures = np.where(failures == "", refits.failures, failures)
            refits.x[failures != ""] = self._x
            constrained = self._values(refits.x) + self._offset
            stepped = constrained + (refits.one_step - refits.x) @ self._slopes.T
            values.append([constrained, stepped])
        stacked = np.moveaxis(np.array(values), 2, 0)
        failures[~np.isfinite(stacked).all(axis=(1, 2, 3)) & (failures == "")] = "a mean overflowed"
        if refits.unseen is not None:
            slopes = self._slopes[: len(self._x)]
            lacking = np.vecdot(slopes @ refits.unseen, slopes) > _UNSEEN * np.vecdot(
                slopes, slopes
            )
            np.copyto(stacked[..., : len(slopes)], np.nan, where=lacking[:, None, None])
        return [failure or draw for failure, draw in zip(failures, stacked, strict=True)]

    def completed(self, values: Floats, scheme: Scheme) -> tuple[Floats, Flags]:
        """Fill the gaps in `values`, shape (resamples, 2, estimates), from the fit's covariance.

        A gap gets a normal draw, given that resample's other parameters. So does every resample of
        a parameter that has many gaps, which are flagged: the few rows or the one cluster behind it
        cannot show its error.
        """
        gaps = np.isnan(values[:, 0])
        replaced, lacking = gaps.mean(axis=0) > _MOST_GAPS, np.flatnonzero(gaps.any(axis=0))
        if not len(lacking):
            return values, replaced
        seen = np.flatnonzero(
            ~gaps[:, : len(self._x)].any(axis=0) & (np.diag(self._covariance) > 0)
        )
        sizes = np.sqrt(np.diag(self._covariance))[seen]
        across = self._covariance[np.ix_(seen, lacking)] / sizes[:, None]
        among = self._covariance[np.ix_(seen, seen)] / np.outer(sizes, sizes)
        slopes = np.linalg.lstsq(among, across, _UNSEEN)[0]
        left = self._covariance[np.ix_(lacking, lacking)] - across.T @ slopes
        root = principal_directions(left - np.diag(np.minimum(np.diag(left), 0)))
        noise = np.random.default_rng(0).standard_normal((len(values), 1, len(root)))
        noise = (noise - noise.mean(axis=0)) / noise.std(axis=0, ddof=1) @ root / scheme.scale
        centres = self.estimates + np.outer([0, scheme.method != "parametric"], self.shifts)
        drawn = values.copy()
        drawn[..., lacking] = (
            centres[:, lacking] + (values - centres)[..., seen] / sizes @ slopes + noise
        )
        return np.where((gaps | replaced)[:, None], drawn, values), replaced

    def scheme(self, method: str, m: int | None) -> Scheme:
        """Check a resample's size, or take the default."""
        n = self.n_units
        if method in ("pairs", "parametric"):
            return Scheme(method, n, n)
        if m is None:
            return Scheme(method, n, max(min(max(round(n**0.75), self._least_size), n // 2), 1))
        widest = max(block.stop - block.start for block in self._likelihood.parameters.counts)
        least = 2 if self._clusters is not None else max(widest, 2)
        return Scheme(method, n, require_integer("m", m, least, n - (method == "subsample")))

    @cached_property
    def _least_size(self) -> int:
        """Enough units for the parameters, and for the rarest category's positive counts."""
        sample, rows = self._likelihood.sample, _ROWS_PER_PARAMETER * len(self._x)
        for equation, counts, regressors in zip(
            self._likelihood.equations, sample.counts, sample.regressors, strict=True
        ):
            positive = counts > equation.truncated
            design = regressors["mean"][:, positive]
            inverse = np.linalg.pinv(design * sample.frequencies[positive] @ design.T)
            # In a category of c rows the leverage is 1 / c.
            leverage = (design * (inverse @ design)).sum(axis=0).max(initial=0)
            rows = max(rows, _ROWS_PER_CATEGORY * leverage * self._n_rows)
        return int(np.ceil(rows * self.n_units / self._n_rows))

    def choose_scheme(
        self,
        method: str,
        k_steps: int | None,
        stepped: bool,
        rng: np.random.Generator,
        n_jobs: int,
        disp: bool | None,
    ) -> Scheme:
        """Take the size at which the errors' distribution changes least on going smaller.

        This is Bickel and Sakov's rule, with the mean gap between quantiles as the distance.
        """
        n = self.n_units
        sizes = np.unique(np.ceil(n / 2 * _SIZE_RATIO ** np.arange(_MOST_SIZES)).astype(int))[::-1]
        sizes = sizes[sizes >= max(self._least_size, np.sqrt(n))]
        schemes, quantiles = [], []
        for m in sizes if len(sizes) > 2 else ():
            scheme = Scheme(method, n, int(m))
            found = self.run(scheme, [k_steps], _PILOT_RESAMPLES, rng, n_jobs, disp)
            if found.n_failed > 0.05 * found.nrep:
                break
            draws = self.completed(found.values[:, 0], scheme)[0][:, int(stepped)]
            errors = scheme.deviations(draws, self.estimates, stepped * self.shifts)
            quantiles.append(np.quantile(errors, np.arange(1, 40) / 40, axis=0))
            schemes.append(scheme)
        if len(schemes) < 2:
            return Scheme(method, n, max(n // 2, 1))
        spreads = np.std(quantiles[0], axis=0)
        gaps = np.abs(np.diff(quantiles, axis=0))[..., spreads > 0] / spreads[spreads > 0]
        return schemes[gaps.mean(axis=(1, 2)).argmin()]
