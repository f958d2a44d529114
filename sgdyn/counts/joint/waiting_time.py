"""The gamma-Sarmanov kernel: the Laplace kernel on gamma arrival times, integrated to counts."""

from functools import cached_property

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import tail_kernels
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.family import Family
from sgdyn.counts.families.gamma_count import GammaCount
from sgdyn.counts.families.margin_law import Sides
from sgdyn.counts.families.wrappers import Linked, Modified
from sgdyn.counts.joint.mixing import Kernel
from sgdyn.counts.numerics.jets import Jet

# Two counts tie for the peak if psi differs by less than this share of the steps beside them.
# Newton's method finds so wide a band in a few steps, and the bound moves by a quarter as much.
_TIE_SHARE = 0.03


class WaitingTime(Kernel):
    """psi(y) = (H(y) - H(y + 1)) / f(y), for gamma counts and so for Poisson ones.

    With S the time of the n-th arrival, H(n) = E[(exp(-S) - E exp(-S)) 1(S <= 1)]. psi rises from
    the lowest count to one peak, and then falls towards exp(-1).
    """

    def __init__(self, margin: Distribution, standardized: bool, n_jobs: int = 1) -> None:
        super().__init__(margin, standardized, n_jobs)
        self._layers: list[Modified] = []
        while isinstance(margin, Modified):
            self._layers.insert(0, margin)
            margin = margin.base
        assert isinstance(margin, Family)
        self._family = margin
        self._moves_zeros = not all(isinstance(layer, Linked) for layer in self._layers)

    def at(self, counts: Floats) -> Jet:
        psi = self._lift(_psi(self._family, counts))
        return psi - self._centre if self._moves_zeros else psi

    def within(self, rows: Integers, low: Floats, high: Floats, sides: Sides) -> Jet:
        # The sum of f psi over a range is the difference of two values of H.
        part = WaitingTime(self.margin.take(rows, derivatives=True), self.standardized)
        low, log_mass = np.maximum(low, self.margin.lowest), sides.inside
        unit = log_mass - self._log_scale.take(rows) if self._moves_zeros else log_mass
        start, end = (part.log_term(arrivals) - unit for arrivals in (low, high + 1))
        mean = start.exp() - end.exp()
        if not self._moves_zeros:
            return mean
        centre = self._centre.take(rows)
        return mean - centre + (centre * (-log_mass).exp()).where(low == 0, 0.0)

    def log_term(self, arrivals: Floats) -> Jet:
        """Return the family's log H, at one number of arrivals a row."""
        return self._lift(_log_term(self._family, arrivals))

    def at_extreme(self, side: Floats) -> Jet:
        """Return psi at the lowest count (side 0) or at its peak (side 1)."""
        lowest = np.full(len(side), float(self.margin.lowest))
        if not side.any():
            return self.at(lowest)
        return self.at(np.where(side, self._peak, lowest)) + self._rounding.where(side > 0, 0.0)

    @cached_property
    def _rounding(self) -> Jet:
        """What rounds off the kink where the peak passes from one count to the next.

        A fit on the bound is drawn to such kinks, and Newton's method cannot settle on one. This
        is 0 unless the two counts all but tie, and errs on the side of validity.
        """
        plain = self._family.take(slice(None))
        around = [_psi(plain, np.maximum(self._peak + k, 0)).value for k in (-1, 0, 1)]
        gaps = around[1] - np.array(around[::2])
        rounding = Jet.constant(np.zeros(len(plain)), self.margin.width)
        first = self._peak - (gaps[0] < gaps[1])
        near = (gaps.min(axis=0) < _TIE_SHARE * gaps.max(axis=0)) & (first > self.margin.lowest)
        if not near.any():
            return rounding
        before, left, right, after = (self.at(np.maximum(first + k, 0)) for k in (-1, 0, 1, 2))
        rise, fall = left - before, right - after
        width = rise.where(rise.value < fall.value, fall) * _TIE_SHARE
        overlap = width - (left - right).where(first == self._peak, right - left)
        near &= (overlap.value > 0) & (width.value > 0)
        return (overlap * overlap * width.where(near, 1.0) ** -1 * 0.25).where(near, rounding)

    @cached_property
    def _log_scale(self) -> Jet:
        """How cutting off or adding zeros has scaled the mass of every positive count."""
        ones = np.ones(len(self.margin))
        return self.margin.logpmf(ones) - self._lift(self._family.logpmf(ones))

    @cached_property
    def _centre(self) -> Jet:
        """The mean of the family's psi once zeros are cut off or added."""
        zeros = np.zeros(len(self.margin))
        scaled_zero = self._log_scale + self._lift(self._family.logpmf(zeros))
        surplus = self.margin.logpmf(zeros).exp() - scaled_zero.exp()
        return self._lift(_psi(self._family, zeros)) * surplus

    @cached_property
    def _peak(self) -> Floats:
        """The count at which psi is greatest."""
        return tail_kernels.waiting_peaks(*(jet.value for jet in _arrivals(self._family)))

    def _lift(self, jet: Jet) -> Jet:
        for layer in self._layers:
            jet = layer.lift(jet)
        return jet


def _arrivals(family: Family) -> tuple[Jet, Jet]:
    """Return log(mu) and the shape of the waiting times, which is 1 for a Poisson count."""
    if isinstance(family, GammaCount):
        return family.log_mu, family.shape
    ones = np.ones(len(family))
    return Jet.predictor(family.index, 0, family.width), Jet.constant(ones, family.width)


def _log_term(family: Family, arrivals: Floats) -> Jet:
    """Return log H. H is 0 for no arrivals, and for infinitely many."""
    inside = (arrivals > 0) & (arrivals < np.inf)
    if not inside.any():
        return Jet.constant(np.full(len(family), -np.inf), family.width)
    log_mu, shape = _arrivals(family)
    log_time, s = log_mu + shape.log(), shape * np.where(inside, arrivals, 1)
    data = tail_kernels.waiting_term_jets(log_time.value, s.value, bool(s.width))
    log_term = Jet(data, 2).chain([log_time, s]) if s.width else Jet(data, 0)
    return log_term.where(inside, -np.inf)


def _psi(family: Family, counts: Floats) -> Jet:
    log_mass = family.logpmf(counts)
    this, following = (_log_term(family, arrivals) - log_mass for arrivals in (counts, counts + 1))
    return this.exp() - following.exp()
