"""Mixing functions psi, with E psi = 0. An instance is one count's psi in a set of rows."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from pandas.util import cache_readonly

from sgdyn._base.types import Floats, Integers
from sgdyn._native import count_kernels
from sgdyn.counts.families.distribution import (
    LOG_NEGLIGIBLE,
    Distribution,
    MassTable,
    standard_scores,
)
from sgdyn.counts.families.margin_law import Sides
from sgdyn.counts.numerics.jets import Jet

_LARGEST_LOG = 600.0  # whose exponential still leaves room for its derivatives


class Kernel(ABC):
    """A bounded function of one count, whose products over pairs of counts carry the dependence.

    If `standardized`, psi is divided by E[y psi] / sd(y), which makes a pair's coefficient its
    correlation. Only `Laplace` does so.
    """

    tabulates: ClassVar[bool] = True  # whether `loading` and `moments` sum over counts, slowly

    def __init__(self, margin: Distribution, standardized: bool, n_jobs: int = 1) -> None:
        self.margin, self.standardized, self.n_jobs = margin, standardized, n_jobs

    @abstractmethod
    def at(self, counts: Floats) -> Jet:
        """Return psi at one count a row."""

    @abstractmethod
    def at_extreme(self, side: Floats) -> Jet:
        """Return one end of psi's range in each row, chosen by a 0 or a 1."""

    def extremes(self) -> Floats:
        """Return the values at both ends, shape (2, rows)."""
        return np.array([self.at_extreme(np.full(len(self.margin), side)).value for side in (0, 1)])

    def within(self, rows: Integers, low: Floats, high: Floats, sides: Sides) -> Jet:
        """Return the mean of psi over ranges of counts in some rows, given the ranges' `sides`."""
        raise NotImplementedError

    def loading(self) -> Floats:
        """Return E[y psi] / sd(y). A pair's correlation is its coefficient times two of these."""
        return self._sums[0]

    def square_loading(self) -> Floats:
        """Return E[(y - mean)^2 psi] / var(y)."""
        return self._sums[1]

    def moments(self) -> tuple[Floats, Floats]:
        """Return E psi^2, and E psi^3 / E psi^2."""
        return self._sums[2], self._sums[3] / self._sums[2]

    @cached_property
    def _sums(self) -> Floats:
        def from_table(margin: Distribution, table: MassTable) -> Floats:
            counts, mass = table
            psi, scores = self.on_table(margin, counts, mass), standard_scores(table)
            psi[mass == 0] = 0
            return (mass * psi * np.array([scores, scores**2, psi, psi**2])).sum(axis=2)

        return self.margin.each_row(from_table, self.n_jobs)

    def on_table(self, margin: Distribution, counts: Floats, mass: Floats) -> Floats:
        """Return psi in the cells of some rows' table."""
        kernel = type(self)(margin.repeat(counts.shape[1]), self.standardized)
        return kernel.at(counts.ravel()).value.reshape(counts.shape)


class Rank(Kernel):
    """psi(y) = 1 - F(y) - F(y - 1): the chance of a larger count less that of a smaller one."""

    def at(self, counts: Floats) -> Jet:
        mass, beyond, upper = self.margin.split(counts)
        return (beyond.exp() * 2.0 + mass.exp() - 1.0) * np.where(upper, 1.0, -1.0)

    def at_extreme(self, side: Floats) -> Jet:
        """Return psi at the lowest count (side 0) or in the limit of large counts (side 1)."""
        lowest = np.full(len(side), float(self.margin.lowest))
        return (-self.margin.logpmf(lowest).exp() + 1.0).where(side == 0, -1.0)

    def within(self, rows: Integers, low: Floats, high: Floats, sides: Sides) -> Jet:
        return sides.above.exp() - sides.below.exp()

    def on_table(self, margin: Distribution, counts: Floats, mass: Floats) -> Floats:
        return 1 - 2 * mass.cumsum(axis=1) + mass


class Laplace(Kernel):
    """psi(y) = exp(-y) - L, where L = E exp(-y)."""

    tabulates = False
    _LOG_CEILING = 150.0  # keeps products of standardised values finite where L underflows

    def __init__(self, margin: Distribution, standardized: bool, n_jobs: int = 1) -> None:
        super().__init__(margin, standardized, n_jobs)
        if standardized:
            self._scale = self._loading_over_transform**-1
        self._log_transform = margin.log_laplace(1.0)

    @cache_readonly
    def _loading_over_transform(self) -> Jet:
        # The variance goes first: its sums include the mean's.
        return self.margin.variance() ** -0.5 * (self.margin.mean(1.0) - self.margin.mean())

    def at(self, counts: Floats) -> Jet:
        if self.standardized:
            return ((-self._log_transform - counts).exp(self._LOG_CEILING) - 1.0) * self._scale
        psi = self._log_transform.exp()
        psi.data *= -1
        psi.value[:] += count_kernels.exponential(-1.0 * counts)
        return psi

    def at_extreme(self, side: Floats) -> Jet:
        """Return psi at the lowest count (side 0) or in the limit of large counts (side 1)."""
        return self.at(np.where(side, 1e100, self.margin.lowest))

    def extremes(self) -> Floats:
        log_transform, lowest = self._log_transform.value, self.margin.lowest
        if self.standardized:
            top = np.expm1(np.minimum(-lowest - log_transform, self._LOG_CEILING))
            return np.stack([top * self._scale.value, -self._scale.value])
        transform = count_kernels.exponential(log_transform)
        return np.array([[np.exp(-lowest)], [0.0]]) - transform

    def within(self, rows: Integers, low: Floats, high: Floats, sides: Sides) -> Jet:
        # psi lies between its extremes, and its share of the first is exp(-steps).
        first, last = low - self.margin.lowest, high - self.margin.lowest
        share = Jet.constant(np.exp(-np.maximum(first, 0)), self.margin.width)
        if len(wide := np.flatnonzero(low < high)):
            sums = self._discounted_mass(rows[wide], first[wide], last[wide])
            share.data[:, wide] = (sums * (-sides.inside.take(wide)).exp(_LARGEST_LOG)).data
        top, bottom = (self.at_extreme(np.full(len(self.margin), side)) for side in (0, 1))
        return bottom.take(rows) + (top - bottom).take(rows) * share

    def _discounted_mass(self, rows: Integers, first: Floats, last: Floats) -> Jet:
        """Sum the mass times exp(-steps) over ranges of steps above the lowest count."""
        distinct, owners = np.unique(rows, return_inverse=True)
        # Later terms are rounding error, even times the largest valid coefficient, about 1 / L.
        depth = np.fmin(-self._log_transform.value[distinct].min(), self._LOG_CEILING)
        size = int(depth - LOG_NEGLIGIBLE)
        steps = np.tile(np.arange(size, dtype=float), len(distinct))
        margin = self.margin.take(distinct.repeat(size), derivatives=True)
        terms = (margin.logpmf(steps + margin.lowest) - steps).exp().data
        terms = terms.reshape(len(terms), -1, size)
        rising, falling = np.zeros((2, *terms.shape[:2], size + 1))
        terms.cumsum(axis=2, out=rising[..., 1:])
        terms[..., ::-1].cumsum(axis=2, out=falling[..., -2::-1])
        up, down = (Jet(sums.reshape(len(sums), -1), margin.width) for sums in (rising, falling))
        start, end = np.clip([first, last + 1], 0, size).astype(np.intp) + owners * (size + 1)
        # The difference of the two smaller sums loses the fewest digits.
        to_end, from_start = up.take(end), down.take(start)
        is_low = to_end.value < from_start.value
        return (to_end - up.take(start)).where(is_low, from_start - down.take(end))

    def loading(self) -> Floats:
        if self.standardized:
            return np.ones(len(self.margin))
        # A count that cannot vary correlates with nothing.
        loading = self._loading_over_transform.value
        return np.where(np.isfinite(loading), loading, 0) * np.exp(self._log_transform.value)

    def moments(self) -> tuple[Floats, Floats]:
        first = self._log_transform.value
        second, third = (self.margin.log_laplace(rate).value for rate in (2.0, 3.0))
        # This is 1, unless psi is standardised.
        size = -np.diff(self.extremes(), axis=0)[0] * np.exp(self.margin.lowest)
        share = -np.expm1(2 * first - second)
        skew = (np.exp(third - second) - np.exp(first) * (1 + 2 * share)) / share
        return size**2 * np.exp(second) * share, size * skew
