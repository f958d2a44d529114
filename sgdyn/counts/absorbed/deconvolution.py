"""The spread of the true main effects, recovered from the levels' noisy totals.

Their law is fitted on a grid, with no shape imposed, by the EM algorithm for the nonparametric
maximum likelihood of a mixture (Laird 1978). Each level's posterior then follows from its total.

Effects are absorbed because they go with the regressors. So the law is that of their distance from
a regression on what is known of each level, as in Mundlak (1978).
"""

from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.absorbed.levels import reciprocal
from sgdyn.counts.absorbed.residuals import Residuals
from sgdyn.counts.absorbed.spread import Spread
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.fit.margins import NoOptimum, fit_margin
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

_POINTS = 128  # of the grid
_BELOW = 5.0  # it starts this far below the effect that gives the smallest level one event
_EM_STEPS = 200  # later steps only sharpen the law's bumps, which no average can see
_MOST_LEVELS = 4096  # enough to fit that law, and as many as are held in memory at once
_LARGEST_LOG = 300.0  # of an expected total, so that products of it cannot overflow
_FLAT = 1e-8  # a direction with this share of the largest spread is rounding error
_LEVELS_PER_SLOPE = 10  # with fewer, the regression would add more noise than it removes
# A regression that needs more steps is running off, as when only the longest levels have events.
_REGRESSION_STEPS = 12
_POISSON = 1e-12  # an excess at which the negative binomial's formula gives the Poisson's


class LevelTotals(NamedTuple):
    """What each main level's total says of its effect. Its variance is noise mu + excess mu^2."""

    events: Floats
    log_sizes: Floats  # of its expected total at an effect of 0
    noise: Floats
    excess: Floats
    n_rows: Floats

    @classmethod
    def of(cls, residuals: Residuals, spread: Spread, origin: float) -> Self:
        """Collect them, for effects that are measured from `origin`."""
        levels, means, frequencies = residuals.levels, residuals.means, residuals.frequencies
        sizes = levels.main_sums(frequencies, means.shares)
        noise: Floats = np.ones(len(sizes))
        excess: Floats = np.zeros(len(sizes))
        if spread.equation.family is NegativeBinomial:
            squares = levels.main_sums(frequencies, means.shares**2)
            excess = spread.dispersion * squares * reciprocal(sizes) ** 2
        elif spread.equation.family.dispersion_names:
            noise = residuals.prior.noise(residuals.cells, spread.variances(residuals.cells))
        log_sizes = np.log(np.where(sizes > 0, sizes, 1)) + means.log_divisors + origin
        n_rows = levels.main_sums(frequencies, np.ones(len(frequencies)))
        return cls(sizes * means.totals, log_sizes, noise, excess, n_rows)

    def centres(self) -> Floats:
        """Predict every effect from its level's size and length."""
        known = np.array([np.ones(len(self.events)), self.log_sizes, np.log(self.n_rows.clip(1))])
        sample = np.flatnonzero(self.n_rows)
        # In a balanced panel the lengths are all equal, and perhaps the sizes too.
        axes, spreads, _ = np.linalg.svd(known[:, sample], full_matrices=False)
        design = (axes / spreads.clip(1e-300))[:, spreads > _FLAT * spreads[0]].T @ known
        if len(sample) < _LEVELS_PER_SLOPE * len(design):
            return np.zeros(len(self.events))
        offset = self.log_sizes[sample].clip(-_LARGEST_LOG, _LARGEST_LOG)
        regressors = {"mean": design.take(sample, 1) * np.sqrt(len(sample)), "offset": offset}
        rows = WeightedRows(np.rint(self.events[None, sample]), [regressors], np.ones(len(sample)))
        likelihood = CountLikelihood(rows, [Equation(NegativeBinomial)])
        with suppress(NoOptimum):
            solution, _ = fit_margin(likelihood, _REGRESSION_STEPS, final=False)
            if solution.converged:
                return solution.x[:-1] @ design * np.sqrt(len(sample))
        return np.zeros(len(self.events))

    def likelihoods(self, levels: Integers | slice, grid: Floats) -> Floats:
        """Return the quasi-likelihood of some levels at each effect, scaled to a top of 1."""
        events, log_sizes, noise, excess, _ = (each[levels, None] for each in self)
        logs, excess = np.minimum(log_sizes + grid, _LARGEST_LOG), np.maximum(excess, _POISSON)
        values = (events * logs - (events + 1 / excess) * np.log1p(excess * np.exp(logs))) / noise
        return np.exp(values - values.max(axis=1, keepdims=True))


class Posteriors:
    """Each main level's effect on one count, given its total and the law fitted to them all."""

    def __init__(self, totals: LevelTotals) -> None:
        self._centres = totals.centres()
        self._totals = totals = totals._replace(log_sizes=totals.log_sizes + self._centres)
        with np.errstate(divide="ignore"):
            self._fitted = np.log(totals.events) - totals.log_sizes
            doubts = totals.noise / totals.events + totals.excess
        ends = self._fitted[totals.events > 0].min() - _BELOW, self._fitted.max()
        self._grid, step = np.linspace(*ends, _POINTS, retstep=True)
        self._is_coarse = doubts > step**2  # a level measured more finely keeps its estimate
        # The law is fitted to levels that are evenly spaced in their totals and sizes. A random
        # choice would add an error that the intervals know nothing of.
        every = len(doubts) // _MOST_LEVELS + 1
        self.sample = np.lexsort([totals.log_sizes, totals.events])[every // 2 :: every]
        likelihoods = totals.likelihoods(self.sample, self._grid)
        self._prior = np.full(_POINTS, 1 / _POINTS)
        for _ in range(_EM_STEPS):
            self._prior *= 1 / (likelihoods @ self._prior) @ likelihoods / len(likelihoods)
        self._prior += 1e-12  # for a level that the sample left out

    def _masses(self, levels: Integers) -> Floats:
        masses = self._totals.likelihoods(levels, self._grid) * self._prior
        return masses / masses.sum(axis=1, keepdims=True)

    def quantiles(self, levels: Integers, chances: Floats) -> Floats:
        """Return the posterior quantile of each row's effect, given its level and its chance."""
        found, rows = self._fitted[levels], np.flatnonzero(self._is_coarse[levels])
        rows = rows[np.argsort(levels[rows], kind="stable")]
        for start in range(0, len(rows), 4 * _MOST_LEVELS):
            part = rows[start : start + 4 * _MOST_LEVELS]
            distinct, places = np.unique(levels[part], return_inverse=True)
            # With each level's number added, one sorted list serves them all.
            below = np.cumsum(self._masses(distinct), axis=1) + np.arange(len(distinct))[:, None]
            points = np.searchsorted(below.ravel(), places + chances[part]) - _POINTS * places
            found[part] = self._grid[points.clip(0, _POINTS - 1)]
        return found + self._centres[levels]

    def normal_moments(self, levels: Integers) -> Floats:
        """Return the posterior means and variances of some effects' normal scores, as two rows."""
        prior = self._prior / self._prior.sum()
        scores = ndtri(np.cumsum(prior) - prior / 2)
        scores -= prior @ scores
        scores /= np.sqrt(prior @ scores**2)
        parts = np.array_split(levels, len(levels) // _MOST_LEVELS + 1)
        powers = np.column_stack([scores, scores**2])
        means, squares = np.vstack([self._masses(part) @ powers for part in parts]).T
        return np.array([means, squares - means**2])
