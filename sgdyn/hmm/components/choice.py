"""A multinomial logit within a transition rule: of the next group, of the first, or of exit."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels

# Maximum likelihood puts a normal penalty of this spread on each standardised slope, so that a
# covariate that separates the moves still has a finite estimate.
SLOPE_SD = 2.5


class Covariates(NamedTuple):
    """The names of a logit's covariates, and the units that the kernels have them in."""

    names: Sequence[Hashable] = ()
    scale: Floats = np.empty(0)


class Sums(NamedTuple):
    """A logit's totals from an E-step, each by (source, target)."""

    counts: Floats
    made: Floats  # each covariate's sum over the choices made
    expected: Floats  # the sum of 1, and then of each covariate, over the choices expected
    squares: Floats  # the same for the covariates' squares


class Priors(NamedTuple):
    """The sampler's priors, in arrays that are laid out as a rule's values."""

    counts: Floats  # of the table's Dirichlet priors
    precisions: Floats  # of the normal priors on the slopes


@dataclass(frozen=True)
class LogitChoice:
    """Source j chooses target k with a chance in proportion to ``table[j, k] exp(x slopes[j, k])``.

    Each source's target in `baselines` has slopes of 0. Covariates are standardised, so the table
    is an average firm's. Places count back from the end of the values, where the rule's are.
    """

    table: Integers  # (source, target) places
    slopes: Integers  # (source, target, covariate) places
    baselines: Integers
    floors: Floats  # (source, target)
    covariates: Covariates
    lead: Integers  # the places of a distribution that its kernel carries along, if any
    pairwise: bool = False  # whether the penalty treats all targets alike

    @property
    def places(self) -> Integers:
        """The places of its kernel's values."""
        return np.r_[self.slopes.ravel(), self.lead, self.table.ravel()]

    @property
    def free(self) -> Integers:
        """The places of the slopes that are parameters."""
        targets = np.arange(self.table.shape[1])
        return self.slopes[(self.floors > 0) & (targets != self.baselines[:, None])].ravel()

    @property
    def totals_size(self) -> int:
        """The length of its kernel's totals."""
        terms = 1 + len(self.covariates.names)
        return len(self.places) + self.table.size * terms * (terms + 1) // 2

    def chances(self, values: Floats, covariates: Floats) -> Floats:
        """Return the (row, source, target) probabilities at rows of covariates."""
        most, slopes = hmm_kernels.LARGEST_EXPONENT, values[self.slopes]
        # With the rows last, each operation runs along them and not along a few targets.
        weights = np.tensordot(slopes, covariates[:, : slopes.shape[2]], (2, 1))
        np.exp(weights.clip(-most, most, out=weights), out=weights)
        weights *= np.maximum(values[self.table], self.floors)[..., None]
        weights /= weights.sum(axis=1, keepdims=True)
        np.maximum(weights, self.floors[..., None], out=weights)
        return np.ascontiguousarray(weights.transpose(2, 0, 1))

    def per_probability(self, amounts: Floats | float, values: Floats) -> Floats:
        """Divide by the table, with 0 for the choices that are ruled out."""
        return amounts / np.where(self.floors, np.maximum(values[self.table], self.floors), np.inf)

    def sums(self, totals: Floats) -> Sums:
        """Name the parts of its kernel's totals."""
        terms = np.arange(1 + len(self.covariates.names))
        cuts = np.cumsum([len(self.lead), self.table.size, self.slopes.size])
        _, counts, made, moments = np.split(totals, cuts)
        moments, first = moments.reshape(*self.table.shape, -1), terms * (terms + 1) // 2
        return Sums(
            counts.reshape(self.table.shape),
            made.reshape(self.slopes.shape),
            moments[..., first],
            moments[..., (first + terms)[1:]],
        )

    def compile(
        self, tiles: Floats, ridge: float, longest_block: int, priors: Priors | None
    ) -> hmm_kernels.Logit:
        """Return the compiled counterpart, given the covariates as (tile, covariate, lane)."""
        lead = np.full(len(self.lead), hmm_kernels.LEAST_PROBABILITY)
        floors = np.r_[lead, self.floors.ravel()].reshape(-1, self.table.shape[1])
        reach = np.maximum(tiles.max(axis=(0, 2)), -tiles.min(axis=(0, 2)))
        arguments = floors, self.baselines, tiles, reach, ridge, longest_block, self.pairwise
        if priors is None:
            return hmm_kernels.Logit(*arguments)
        return hmm_kernels.SampledLogit(
            *arguments,
            prior_counts=priors.counts[self.places[self.slopes.size :]],
            prior_precision=priors.precisions[self.slopes[0, 0]],
        )
