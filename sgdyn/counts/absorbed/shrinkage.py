"""The means at which a row's variance is taken.

A level whose few counts happened to be low looks smaller than it is, and one without events has a
fitted mean of 0. So each main level's effect is *shrunk* towards the others as far as its total is
noisy: it takes its posterior mean under a gamma law that is fitted to all the totals.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import level_kernels
from sgdyn.counts.absorbed.levels import Levels, reciprocal
from sgdyn.counts.absorbed.means import Means
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.fit.estimate import REFIT_ITERATIONS
from sgdyn.counts.fit.margins import fit_margin
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

# Rows whose shrunk means lie within a cell of this width in logs share one variance. The error is
# of the second order, under 0.1%.
_CELL_WIDTH = 1 / 8
# Rows with less have no events to speak of, and no count is larger.
_LOG_MEANS = np.log(1e-5), np.log(1e10)
_LOG_RANGE = 30.0  # of the levels' sizes, beyond which a size only overflows


@dataclass(frozen=True)
class Cells:
    """Rows' means, sorted into narrow cells so that a family's law is computed once for each."""

    means: Floats  # of the rows
    weights: Floats

    @cached_property
    def _grid(self) -> tuple[Integers, Floats]:
        cells, sizes, sums = level_kernels.log_cells(
            self.means, self.weights, *_LOG_MEANS, _CELL_WIDTH
        )
        numbers = np.maximum(np.cumsum(sizes > 0) - 1, 0)
        return numbers.take(cells), sums[sizes > 0] / sizes[sizes > 0]

    @property
    def of_rows(self) -> Integers:
        """Each row's cell."""
        return self._grid[0]

    @property
    def logs(self) -> Floats:
        """The average logarithm of the means in each cell."""
        return self._grid[1]

    def sums(self, columns: Floats) -> Floats:
        """Sum weighted columns in each cell, giving shape (columns, cells)."""
        return level_kernels.level_sums(self.of_rows[None], len(self.logs), self.weights, columns).T


@dataclass(frozen=True)
class Prior:
    """The gamma law of one count's main effects."""

    levels: Levels
    frequencies: Floats  # of the rows, and 0 for those that are separated
    shares: Floats  # of the rows in their main levels' totals
    sizes: Floats  # takes a main level's weighted total to its number of events
    expected: Floats  # each main level's total, were all the effects equal
    variation: float  # the effects' variance over their squared mean

    @classmethod
    def fit(cls, levels: Levels, means: Means, counts: Floats, frequencies: Floats) -> Self:
        """Fit the law, by a negative binomial regression of the totals."""
        events = np.rint(levels.main_sums(frequencies, counts))
        sizes = levels.main_sums(frequencies, means.shares)
        has_rows = sizes > 0
        logs = np.log(sizes[has_rows]) + means.log_divisors[has_rows]
        logs = np.clip(logs - np.median(logs), -_LOG_RANGE, _LOG_RANGE)
        ones, expected = np.ones((1, len(logs))), np.zeros(len(sizes))
        sample = WeightedRows(events[None, has_rows], [{"mean": ones, "offset": logs}], ones[0])
        likelihood = CountLikelihood(sample, [Equation(NegativeBinomial)])
        intercept, variation = fit_margin(likelihood, REFIT_ITERATIONS, final=False)[0].x
        expected[has_rows] = np.exp(intercept + logs)
        return cls(levels, frequencies, means.shares, sizes, expected, variation)

    def shrink(self, fitted_totals: Floats, noise: Floats | None = None) -> Floats:
        """Return each row's shrunk mean, given the main levels' weighted totals.

        `noise` is each main level's ratio of variance to mean, for a family in which that is
        nearly constant. The result is then the mean at which to take its kappa, which falls as
        the mean rises: about the posterior's harmonic mean.
        """
        expected, variation = self.expected, self.variation
        events = self.sizes * fitted_totals
        if noise is None:
            totals = expected * (1 + variation * events) / (1 + variation * expected)
        else:
            # What the counts' own dispersion explains of the totals is not the effects' variation.
            importance = (noise + variation * expected) ** -2.0
            gaps = (events - expected) ** 2 - noise * expected
            variation = max(float(importance @ gaps / (importance @ expected**2)), 0)
            totals = expected * (noise + variation * events) / (noise + variation * expected)
            doubt = variation * noise / (noise + variation * events)  # the posterior's variation
            # Below a total of about 1, kappa levels off and the two kinds of mean give the same.
            totals /= 1 + doubt * totals / (totals + 1)
        rows = self.levels.spread(totals * reciprocal(self.sizes))
        rows *= self.shares
        return rows

    def noise(self, cells: Cells, variances: Floats) -> Floats:
        """Return each main level's ratio of variance to mean, given each cell's variance."""
        ratios = (variances * np.exp(-cells.logs)).take(cells.of_rows)
        ratios *= cells.means
        totals, sums = (
            self.levels.main_sums(self.frequencies, each) for each in (cells.means, ratios)
        )
        return np.where(totals > 0, sums * reciprocal(totals), 1)
