"""What a count's residuals say of its variance, once each level has fitted its own effect.

With three rows a level, a fitted mean holds a third of the count that it should explain, and the
residuals are too small. So every square or product of them is compared with its own expectation,
which is exact for the main factor and allows for the other factors and the slopes by leverage.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn._native import level_kernels
from sgdyn.counts.absorbed.levels import Levels, Overlap, reciprocal
from sgdyn.counts.absorbed.means import Means
from sgdyn.counts.absorbed.shrinkage import Cells, Prior


@dataclass(frozen=True)
class Residuals:
    """One count's sorted rows at the fit. `unit` is the weight of one observation in each."""

    levels: Levels
    means: Means
    counts: Floats
    unit: Floats | float

    @property
    def values(self) -> Floats:
        """The counts less their fitted means."""
        return self.counts - self.means.fitted

    @cached_property
    def live(self) -> Flags:
        """Which rows are not left out."""
        return (self.means.fitted > 0) & (self.means.weights > 0)

    @cached_property
    def overlaps(self) -> list[Overlap]:
        """What the factors have in common among those rows."""
        return self.levels.overlaps(self.live)

    @cached_property
    def level_totals(self) -> list[Floats]:
        """For each factor, the weighted count of each level."""
        return self.levels.by_factor(self.means.totals, self.means.other_totals)

    def n_effects(self, factors: list[int]) -> int:
        """Return the rank of some factors' dummies."""
        rank = sum(int(np.count_nonzero(self.level_totals[factor])) for factor in factors)
        for overlap in self.overlaps:
            if set(overlap.factors) <= set(factors):
                sets = overlap.sets[0][self.level_totals[overlap.factors[0]] > 0]
                rank += overlap.sign * len(np.unique(sets))
        return rank

    @cached_property
    def n_observations(self) -> int:
        """The rows that are not left out, counted by their frequency weights."""
        return round(float(self.frequencies @ self.live))

    @cached_property
    def n_parameters(self) -> int:
        """The slopes and effects that those rows identify."""
        n_slopes = len(self.means.slopes) - len(self.means.flat)
        return n_slopes + self.n_effects(list(range(len(self.levels.sizes))))

    @cached_property
    def own_share(self) -> Floats:
        """The share of a row's count that its main level's effect takes up."""
        return self.unit * self.means.shares if np.ndim(self.unit) else self.means.shares

    @cached_property
    def other_leverage(self) -> Floats:
        """The share that the other factors and the slopes take up besides.

        It is proportional to the row's mean. The shrunk one is taken, since the fitted one would
        give the most leverage to the rows whose counts happened to be large.
        """
        leverage = self._variance_through_others(self.level_totals)
        leverage *= self.cells.means
        leverage *= self.unit
        return np.maximum(np.minimum(leverage, 1 - self.own_share, out=leverage), 0, out=leverage)

    def _variance_through_others(self, of_totals: list[Floats]) -> Floats:
        """Return the variance that the other factors and the slopes give to each row's log mean.

        `of_totals` holds the variances of `level_totals`. The factors' parts add, less what they
        have in common. That is exact in a balanced panel, and in any panel the leverages at the
        fitted means sum to the number of parameters.
        """
        levels, means, totals = self.levels, self.means, self.level_totals
        by_level = np.zeros(levels.n_others)
        for factor, places in levels.places.items():
            by_level[places] = of_totals[factor] * reciprocal(totals[factor]) ** 2
        for overlap in self.overlaps:
            factor = next(k for k in overlap.factors if k != levels.main)
            sets = overlap.sets[overlap.factors.index(factor)]
            variances, sums = (
                np.bincount(sets, each[factor]).astype(float)[sets] for each in (of_totals, totals)
            )
            by_level[levels.places[factor]] += overlap.sign * variances * reciprocal(sums) ** 2
        n_slopes = len(means.slopes) - len(means.flat)
        of_slopes = n_slopes * of_totals[levels.main].sum() / means.totals.sum() ** 2
        return levels.add_others(by_level, np.full(len(self.counts), of_slopes))

    def borrowed_excess(self) -> Floats:
        """Return what to add to the b of `excess` if kappa is the same at every mean.

        The slopes and the other factors' effects then take most of their error from the rows with
        the largest means, and pass it on to all. `excess` allows only for rows like the row itself.
        """
        levels, shrunk = self.levels, self.cells.means
        squared = shrunk * shrunk
        main = levels.main_sums(self.squared_weights, squared)
        others = levels.other_sums(self.squared_weights, squared[None])[:, 0]
        del squared
        # The mean of the rows that the error comes from is the ratio of its two parts.
        typical = self._variance_through_others(levels.by_factor(main, others))
        linear = self._variance_through_others(self.level_totals)
        linear *= self.unit
        np.divide(typical, linear, out=typical, where=linear > 0)
        np.maximum(typical, 0, out=typical)
        typical -= shrunk
        typical *= self.other_leverage
        typical *= self.means.fitted
        return typical

    @cached_property
    def squared_weights(self) -> Floats:
        """The weights by which rows add to the variance of a weighted sum."""
        return self.means.weights * self.unit if np.ndim(self.unit) else self.means.weights

    @cached_property
    def largest(self) -> float:
        """The largest count, or 1."""
        return max(self.counts.max(), 1)

    @cached_property
    def frequencies(self) -> Floats:
        """How many observations each row stands for, or 0 if it is separated."""
        return self.means.weights / self.unit if np.ndim(self.unit) else self.means.weights

    @cached_property
    def prior(self) -> Prior:
        """The law of the main effects."""
        return Prior.fit(self.levels, self.means, self.counts, self.frequencies)

    @cached_property
    def cells(self) -> Cells:
        """The rows' shrunk means."""
        return Cells(self.prior.shrink(self.means.totals), self.means.weights)

    def excess(
        self, has_one_kappa: bool = False, precisions: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return two values a row, a and b, such that a - kappa b has an expectation of 0.

        The count's variance is mu + kappa mu^2. So a is the squared residual less its expectation
        for a Poisson count, and under that law its level's sum has mean 0 whatever the total.

        A row's residual holds some of its level's other rows' variance. They have the row's own
        kappa if `has_one_kappa`, as in the negative binomial. Otherwise they have its kappa mu.

        With `precisions` the residuals are from main effects that weight each row by its own. The
        main levels' totals under those effects are returned too.
        """
        means, units = self.means, self.unit if isinstance(self.unit, np.ndarray) else None
        rows = self.counts, means.shares, means.weights, units, precisions, self.other_leverage
        return level_kernels.excess(self.levels.starts, *rows, has_one_kappa)
