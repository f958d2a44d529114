"""Distributions made from another: in other predictors, without zeros, or with more of them."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pandas.util import cache_readonly
from scipy.special import expit

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import count_kernels
from sgdyn.counts.families.distribution import LOG_NEGLIGIBLE, WHOLE_CELLS, Distribution, Placement
from sgdyn.counts.numerics.jets import Jet

# Log odds of an extra zero at which there is exactly none. Even a chance of 1e-13 would change a
# copula's likelihood, by swamping the lower tail of a large count.
NO_INFLATION = -30.0
_LOG_RARELY_POSITIVE = -18.0  # 1 - P(0) keeps only half its digits below this


class Modified(Distribution):
    """A distribution that rests on another, `base`."""

    def __init__(self, base: Distribution) -> None:
        self.base, self.width = base, base.width

    def __len__(self) -> int:
        return len(self.base)

    def lift(self, jet: Jet) -> Jet:
        """Carry a jet in the base's predictors over to this distribution's."""
        return jet


class Linked(Modified):
    """A family whose index and dispersion are functions, `inner`, of the predictors."""

    def __init__(self, base: Distribution, inner: Sequence[Jet]) -> None:
        super().__init__(base)
        self.inner, self.width = inner, inner[0].width

    def lift(self, jet: Jet) -> Jet:
        """Apply the chain rule."""
        return jet.chain(self.inner)

    def take(self, rows: slice | Integers, derivatives: bool = False) -> Any:
        if not (derivatives and self.width):
            return self.base.take(rows)
        return Linked(self.base.take(rows, True), [jet.take(rows) for jet in self.inner])

    def coordinates(self) -> Placement:
        return self.base.coordinates()

    def logpmf(self, counts: Floats) -> Jet:
        return self.lift(self.base.logpmf(counts))

    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        mass, beyond, upper = self.base.split(counts)
        return self.lift(mass), self.lift(beyond), upper

    def log_laplace(self, rate: float) -> Jet:
        return self.lift(self.base.log_laplace(rate))

    def mean(self, rate: float = 0.0) -> Jet:
        return self.lift(self.base.mean(rate))

    def variance(self) -> Jet:
        return self.lift(self.base.variance())


class Truncated(Modified):
    """A distribution given that the count is not zero."""

    lowest = 1

    def __init__(self, base: Distribution, zero_and_rest: tuple[Jet, Jet] | None = None) -> None:
        super().__init__(base)
        self._zero_and_rest = zero_and_rest

    @property
    def zero_and_rest(self) -> tuple[Jet, Jet]:
        """The base's log chance of a zero, and of any other count."""
        if self._zero_and_rest is None:
            zero, beyond, upper = self.base.split(np.zeros(len(self)))
            self._zero_and_rest = zero, beyond.where(upper, zero.complement())
        return self._zero_and_rest

    def take(self, rows: slice | Integers, derivatives: bool = False) -> Self:
        base = self.base.take(rows, derivatives)
        if not self._zero_and_rest:
            return type(self)(base)
        zero, rest = (jet if base.width else Jet(jet.data[:1], 0) for jet in self._zero_and_rest)
        return type(self)(base, (zero.take(rows), rest.take(rows)))

    def coordinates(self) -> Placement:
        points, law_at = self.base.coordinates()
        return points, lambda at: Truncated(law_at(at))

    def logpmf(self, counts: Floats) -> Jet:
        return (self.base.logpmf(counts) - self.zero_and_rest[1]).where(counts > 0, -np.inf)

    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        zero, rest = self.zero_and_rest
        mass, beyond, upper = self.base.split(counts)
        below = beyond.where(~upper & (counts > 1), 0.0)
        below = (below + (zero - below).complement()).where(counts > 1, -np.inf)
        return (mass - rest).where(counts > 0, -np.inf), beyond.where(upper, below) - rest, upper

    def log_laplace(self, rate: float) -> Jet:
        rest = self.zero_and_rest[1]
        transform = self.base.log_laplace(rate) + self._log_positive(rate) - rest
        # Where nearly all of the base's mass is at zero the difference may cancel. The count is
        # then 1, except in a negative binomial's logarithmic limit, where nothing cancels.
        exact = rest.value > _LOG_RARELY_POSITIVE
        if exact.all():
            return transform
        return transform.where(exact | (self.mean().value > 1.0001), -rate)

    def mean(self, rate: float = 0.0) -> Jet:
        return self.base.mean(rate) * (-self._log_positive(rate)).exp()

    def variance(self) -> Jet:
        zero, rest = self.zero_and_rest
        scaled, mean = self.base.variance() * (-rest).exp(), self.mean()
        return scaled - mean * mean * zero.exp()

    def _log_positive(self, rate: float) -> Jet:
        """Return the base's log chance of a positive count, after weighting by exp(-rate y)."""
        zero, rest = self.zero_and_rest
        return (zero - self.base.log_laplace(rate)).complement() if rate else rest


class Inflated(Modified):
    """A mixture of a distribution with zeros, whose log odds are one more predictor."""

    def __init__(self, base: Distribution, log_odds: Floats) -> None:
        super().__init__(base)
        self._log_odds = np.where(log_odds < NO_INFLATION + 1e-6, -np.inf, log_odds)
        self.width += bool(base.width)

    @cache_readonly
    def log_base_share(self) -> Jet:
        """The log chance that a count is no extra zero."""
        certain = Jet.constant(np.zeros(len(self)), self.base.width)
        return self._mix(certain, np.zeros(len(self), bool))

    def lift(self, jet: Jet) -> Jet:
        """Append the log odds to the predictors."""
        return jet.widen(self.width)

    def take(self, rows: slice | Integers, derivatives: bool = False) -> Self:
        return type(self)(self.base.take(rows, derivatives), self._log_odds[rows])

    def coordinates(self) -> Placement:
        (points, law_at), log_odds = self.base.coordinates(), self._log_odds
        if (log_odds == log_odds[0]).all():
            return points, lambda at: Inflated(law_at(at), np.full(at.shape[1], log_odds[0]))
        return np.vstack([points, log_odds]), lambda at: Inflated(law_at(at[:-1]), at[-1])

    def logpmf(self, counts: Floats) -> Jet:
        return self._mix(self.base.logpmf(counts), counts == 0)

    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        mass, beyond, upper = self.base.split(counts)
        return self._mix(mass, counts == 0), self._mix(beyond, ~upper & (counts > 0)), upper

    def log_laplace(self, rate: float) -> Jet:
        return self._mix(self.base.log_laplace(rate), np.ones(len(self), bool))

    def mean(self, rate: float = 0.0) -> Jet:
        share = self.log_base_share
        if rate:
            share = share + self.lift(self.base.log_laplace(rate)) - self.log_laplace(rate)
        return self.lift(self.base.mean(rate)) * share.exp()

    def variance(self) -> Jet:
        variance, mean = self.lift(self.base.variance()), self.lift(self.base.mean())
        impossible = Jet.constant(np.full(len(self), -np.inf), self.base.width)
        extra = self._mix(impossible, np.ones(len(self), bool))
        return (variance + mean * mean * extra.exp()) * self.log_base_share.exp()

    def span(self, log_negligible: Floats | float = LOG_NEGLIGIBLE) -> tuple[Floats, Floats]:
        """Return 0 and the base's upper end, which may lie beyond a gap."""
        return np.zeros(len(self)), self.base.span(log_negligible)[1]

    def table(self, whole_cells: int = WHOLE_CELLS) -> tuple[Floats, Floats]:
        """Return the base's table behind a cell for the extra zeros."""
        counts, mass = self.base.table(whole_cells)
        mass = np.column_stack([expit(self._log_odds), mass * expit(-self._log_odds)[:, None]])
        return np.column_stack([np.zeros(len(self)), counts]), mass

    def _mix(self, log_mass: Jet, holds_zero: Flags) -> Jet:
        """Carry the base's log chance of an event over to the mixture."""
        data, flags = np.ascontiguousarray(log_mass.data), holds_zero.view(np.uint8)
        return Jet(count_kernels.inflate_jets(data, self._log_odds, flags), self.width)
