"""Fitting counts with absorbed effects: the means, then each dispersion, then the dependence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from numpy.polynomial import Polynomial

from sgdyn._base.parallel import thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.counts.absorbed.correlation import LARGEST_OMEGA, Correlations, invert
from sgdyn.counts.absorbed.levels import Levels
from sgdyn.counts.absorbed.means import Means, Unidentified, fit_means
from sgdyn.counts.absorbed.residuals import Residuals
from sgdyn.counts.absorbed.spread import Spread, choose_spread, fit_spread
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.fit.separate import FamilyChoice
from sgdyn.counts.joint.bracket import Corners, pair_matrix
from sgdyn.counts.joint.law import COPULA, KERNELS
from sgdyn.counts.likelihood.copula import joint_likelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

Outcome = TypeVar("Outcome")

# Stands for an effect of minus infinity wherever a law is computed: a mean of about 1e-11.
LOWEST_EFFECT = -25.0
_THREADED_ROWS = 20_000  # with fewer, threads only wait for each other's Python
_CORNER_CELLS = 2**20  # corners held at once, which bounds the memory


@dataclass(frozen=True)
class PanelRows:
    """Rows in the order of their `levels`, along the last axis of each array."""

    levels: Levels
    counts: Floats  # shape (counts, rows)
    designs: list[Floats]  # one a count, without the intercept, and alone in the user's order
    offsets: list[Floats | None]
    weights: Floats
    unit: Floats | float  # the weight of one observation in each row; see `WeightedRows`
    n_jobs: int = 1

    def each_count(self, function: Callable[[int], Outcome]) -> list[Outcome]:
        """Apply a function to each count's position, in threads if the rows are many."""

        def run(position: int) -> Outcome:
            with np.errstate(all="ignore"):
                return function(position)

        n_jobs = self.n_jobs if len(self.weights) > _THREADED_ROWS else 1
        with thread_map(n_jobs, len(self.counts)) as mapper:
            return list(mapper(run, range(len(self.counts))))

    def repeated(self, copies: Integers) -> Self:
        """Return the panel with each row's cluster copied, each copy with its own effects."""
        unit = self.unit * np.maximum(copies, 1)
        return replace(self, weights=self.weights * copies, unit=unit, n_jobs=1)


@dataclass(frozen=True)
class PanelFit:
    """Each count's own fit."""

    rows: PanelRows
    residuals: list[Residuals]
    spreads: list[Spread]
    choices: list[FamilyChoice | None]  # None for a count whose family was named

    @classmethod
    def of(
        cls,
        rows: PanelRows,
        equations: Sequence[Equation],
        maxiter: int,
        automatic: Sequence[int] = (),
        starts: Sequence[Means] | None = None,
    ) -> Self:
        """Fit each count, choosing the family of the `automatic` ones, or raise `Unidentified`."""

        def fit_count(k: int) -> tuple[Residuals, Spread, FamilyChoice | None]:
            given = rows.designs[k], rows.counts[k], rows.weights, rows.offsets[k]
            try:
                means = fit_means(rows.levels, *given, maxiter, starts[k] if starts else None)
            except Unidentified as failure:
                failure.position = k
                raise
            residuals = Residuals(rows.levels, means, rows.counts[k], rows.unit)
            if k in automatic:
                return residuals, *choose_spread(residuals, equations[k])
            return residuals, fit_spread(residuals, equations[k]), None

        residuals, spreads, choices = zip(*rows.each_count(fit_count), strict=True)
        return cls(rows, list(residuals), list(spreads), list(choices))

    @property
    def means(self) -> list[Means]:
        """Each count's slopes and effects."""
        return [each.means for each in self.residuals]

    @cached_property
    def correlations(self) -> Correlations:
        """The correlations of the counts."""
        return Correlations(self.residuals, self.spreads)

    def likelihood(
        self, kernel: str, omega: Floats, shrunk: bool
    ) -> tuple[CountLikelihood, Floats]:
        """Return the joint law at the fitted or the shrunk means, and its parameters."""
        means = [each.cells.means if shrunk else each.means.fitted for each in self.residuals]
        regressors = [
            {"mean": np.log(np.maximum(each, np.exp(LOWEST_EFFECT)))[None]} for each in means
        ]
        sample = WeightedRows(self.rows.counts, regressors, self.rows.weights)
        equations = [spread.equation for spread in self.spreads]
        x = [[1.0, each.dispersion][: len(each.equation.roles)] for each in self.spreads]
        likelihood = replace(joint_likelihood(sample, equations, kernel), n_jobs=self.rows.n_jobs)
        return likelihood, np.concatenate([*x, omega])

    def dependence(self, kernel: str) -> "PanelDependence":
        """Return the dependence under a named kernel."""
        n_counts = len(self.spreads)
        if kernel == "independent":
            return PanelDependence([], n_counts, None)
        curves = self.correlations.curves(KERNELS[kernel])
        if kernel == COPULA:
            return PanelDependence(curves, n_counts, None)
        likelihood, x = self.likelihood(kernel, np.zeros(len(curves)), shrunk=False)
        parts = likelihood.map_chunks(lambda chunk: [psi.extremes() for psi in chunk.mixing_at(x)])
        return PanelDependence(curves, n_counts, np.concatenate(parts, axis=-1))


@dataclass(frozen=True)
class PanelDependence:
    """Takes the pairs' correlations to a kernel's parameters."""

    curves: list[Polynomial]  # see `Correlations.curves`
    n_counts: int
    extremes: Floats | None  # of each count's psi in each row, for a Sarmanov kernel

    def omegas(self, correlations: Floats) -> tuple[Floats, Floats]:
        """Return valid parameters, and those that give the correlations whether valid or not.

        The first are the second times the largest factor up to 1 that leaves a distribution.
        """
        free = np.array([invert(*pair) for pair in zip(self.curves, correlations, strict=True)])
        if not len(free):
            return free, free
        if self.extremes is None:
            shortfall = (
                1 - np.linalg.eigvalsh(pair_matrix(free, self.n_counts))[0]
            ) / LARGEST_OMEGA
        else:
            size = max(_CORNER_CELLS >> self.n_counts, 1)
            starts = range(0, self.extremes.shape[-1], size)
            batches = (Corners(list(self.extremes[..., k : k + size]), free) for k in starts)
            shortfall = 1 - min(corners.values.min() for corners in batches)
        return free / max(shortfall, 1), free

    def correlations(self, omegas: Floats) -> Floats:
        """Return the average correlations at some parameters."""
        return np.array([curve(omega) for curve, omega in zip(self.curves, omegas, strict=True)])

    def slopes(self, omegas: Floats) -> Floats:
        """Return the derivative of each pair's correlation in its parameter."""
        pairs = zip(self.curves, omegas, strict=True)
        return np.array([curve.deriv()(omega) for curve, omega in pairs])
