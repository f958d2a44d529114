"""Mixing functions psi, with E psi = 0. An instance is one count's psi in a set of rows."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families import Family
from sgdyn.counts.jets import Jet


class Kernel(ABC):
    """A bounded function of one count, whose products over pairs of counts carry the dependence.

    Parameters
    ----------
    margin : Family
    standardized : bool
        Divide psi by Q = E[y psi] / sd(y), which makes a pair's coefficient its correlation.
    """

    def __init__(self, margin: Family, standardized: bool) -> None:
        self.margin = margin
        self.standardized = standardized

    @abstractmethod
    def at(self, counts: Floats) -> Jet:
        """Return psi at one count a row."""

    @abstractmethod
    def at_extreme(self, side: Floats) -> Jet:
        """Return one end of psi's range in each row, chosen by a 0 or a 1."""

    @abstractmethod
    def extremes(self) -> Floats:
        """Return the values at both ends, shape (2, rows)."""

    @abstractmethod
    def loading(self) -> Floats:
        """Return E[y psi] / sd(y). A pair's correlation is its coefficient times two of these."""

    @abstractmethod
    def moments(self) -> tuple[Floats, Floats]:
        """Return E psi^2, and E psi^3 / E psi^2."""


class Laplace(Kernel):
    """psi(y) = exp(-y) - L, where L = E exp(-y)."""

    # Keeps products of standardised values finite where L underflows.
    _LOG_CEILING = 150.0

    def __init__(self, margin: Family, standardized: bool) -> None:
        super().__init__(margin, standardized)
        if standardized:
            self._scale = self._loading_over_transform**-1
        self._log_transform = margin.log_laplace(1.0)

    @cached_property
    def _loading_over_transform(self) -> Jet:
        # The variance goes first: its sums include the mean's.
        return self.margin.variance() ** -0.5 * (self.margin.mean(1.0) - self.margin.mean())

    def at(self, counts: Floats) -> Jet:
        """Return psi at one count a row."""
        if self.standardized:
            return ((-self._log_transform + -counts).exp(self._LOG_CEILING) + -1.0) * self._scale
        psi = self._log_transform.exp()
        psi.data *= -1
        psi.value[:] += np.exp(-counts)
        return psi

    def at_extreme(self, side: Floats) -> Jet:
        """Return psi at a count of 0 (side 0) or in the limit of large counts (side 1)."""
        return self.at(np.where(side, 1e100, 0.0))

    def extremes(self) -> Floats:
        """Return the values at both ends, shape (2, rows)."""
        log_transform = self._log_transform.value
        if self.standardized:
            top = np.expm1(np.minimum(-log_transform, self._LOG_CEILING))
            return np.stack([top * self._scale.value, -self._scale.value])
        transform = np.exp(log_transform)
        return np.stack([1 - transform, -transform])

    def loading(self) -> Floats:
        """Return E[y psi] / sd(y)."""
        if self.standardized:
            return np.ones_like(self.margin.index)
        # A count that cannot vary correlates with nothing.
        loading = np.nan_to_num(self._loading_over_transform.value, posinf=0, neginf=0)
        return loading * np.exp(self._log_transform.value)

    def moments(self) -> tuple[Floats, Floats]:
        """Return E psi^2, and E psi^3 / E psi^2."""
        first = self._log_transform.value
        second, third = (self.margin.log_laplace(rate).value for rate in (2.0, 3.0))
        size = -np.diff(self.extremes(), axis=0)[0]  # 1, unless psi is standardised
        share = -np.expm1(2 * first - second)
        skew = (np.exp(third - second) - np.exp(first) * (1 + 2 * share)) / share
        return size**2 * np.exp(second) * share, size * skew


# Independent counts have no mixing function.
KERNELS: dict[str, type[Kernel] | None] = {"laplace": Laplace, "independent": None}
