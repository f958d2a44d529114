"""The fitted distribution of the counts in each row, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.bracket import Bracket, Corners, count_pairs, pair_matrix
from sgdyn.counts.copula import copula_logpmf
from sgdyn.counts.copula_moments import covariances
from sgdyn.counts.distribution import Distribution, in_batches
from sgdyn.counts.kernels import Kernel

_MOST_PROPOSALS = 2**16  # in one round of rejection sampling, beyond one a row
_LARGEST_WHOLE = 2.0**53
_TAIL_ROUNDING = 1e-10


class MarginLaw:
    """One count's distribution in each row.

    Arguments broadcast against the rows, which are the last axis.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    def __len__(self) -> int:
        return len(self.distribution)

    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows."""
        return type(self)(self.distribution.take(rows))

    @np.errstate(all="ignore")
    def mean(self) -> Floats:
        """Return the exact mean."""
        return self.distribution.mean().value

    @np.errstate(all="ignore")
    def variance(self) -> Floats:
        """Return the exact variance."""
        return np.maximum(self.distribution.variance().value, 0)

    @np.errstate(all="ignore")
    def logpmf(self, counts: Any) -> Floats:
        """Return the log mass, which is minus infinity off the support."""
        law, y, shape = self._flatten(counts)
        possible = (y >= 0) & (y == np.floor(y)) & np.isfinite(y)
        logs = law.logpmf(np.where(possible, y, 0)).value
        return np.select([possible, np.isnan(y)], [logs, np.nan], -np.inf).reshape(shape)

    def log_cdf(self, counts: Any) -> Floats:
        """Return log P(Y <= y)."""
        law, y, shape = self._flatten(counts)
        return _log_tails(law, y)[0].reshape(shape)

    def log_sf(self, counts: Any) -> Floats:
        """Return log P(Y > y)."""
        law, y, shape = self._flatten(counts)
        return _log_tails(law, y)[1].reshape(shape)

    @np.errstate(all="ignore")
    def ppf(self, chances: Any, from_above: bool = False) -> Floats:
        """Return the least count at which the distribution function reaches each chance.

        `from_above` gives the chances of exceeding the count, which keeps tiny ones exact.
        """
        law, given, shape = self._flatten(chances)
        u, rest = (1 - given, given) if from_above else (given, 1 - given)
        scores = -ndtri(given) if from_above else ndtri(given)
        mean, deviation = law.mean().value, np.sqrt(np.maximum(law.variance().value, 0))
        # The answer lies in (low, high]. Steps double until both are known, and then halve.
        low, high = np.full(len(u), law.lowest - 1.0), np.full(len(u), np.inf)
        trial = np.maximum(np.rint(mean + deviation * scores), law.lowest)
        step = np.ceil(deviation / 4) + (deviation == 0)
        high[u == 0], high[~((u >= 0) & (u <= 1) & np.isfinite(mean))] = law.lowest, np.nan
        rows = np.flatnonzero((u > 0) & (rest > 0) & np.isfinite(mean))
        while len(rows):
            y = trial[rows]
            below, above = _log_tails(law.take(rows), y)
            # The margin keeps ppf(cdf(y)) at y despite rounding.
            short = np.where(
                u[rows] < 0.5,
                below < np.log(u[rows]) * (1 + _TAIL_ROUNDING),
                np.exp(above) > rest[rows] * (1 + _TAIL_ROUNDING) + (0 if from_above else 1e-16),
            )
            low[rows], high[rows] = np.where(short, y, low[rows]), np.where(short, high[rows], y)
            middle = np.floor((low[rows] + high[rows]) / 2)
            trial[rows] = np.clip(middle, y - step[rows], y + step[rows])
            step[rows] *= 2
            rows = rows[(high[rows] - low[rows] > 1) & (trial[rows] < _LARGEST_WHOLE)]
        return high.reshape(shape)

    def _flatten(self, values: Any) -> tuple[Distribution, Floats, tuple[int, ...]]:
        values, rows = np.broadcast_arrays(np.asarray(values, float), np.arange(len(self)))
        law = (
            self.distribution
            if rows.shape == (len(self),)
            else self.distribution.take(rows.ravel())
        )
        return law, values.flatten(), values.shape


@np.errstate(all="ignore")
def _log_tails(law: Distribution, counts: Floats) -> tuple[Floats, Floats]:
    """Return log P(Y <= y) and log P(Y > y)."""
    inside = (counts >= law.lowest) & np.isfinite(counts)
    mass, beyond, upper = law.split(np.where(inside, np.floor(counts), law.lowest))
    own = beyond.where(upper, beyond.logaddexp(mass))
    own.value[:] = np.minimum(own.value, 0)
    other = own.complement().value
    cases = [inside & upper, inside, counts < law.lowest, counts == np.inf]
    return (
        np.select(cases, [other, own.value, -np.inf, 0.0], np.nan),
        np.select(cases, [own.value, other, 0.0, -np.inf], np.nan),
    )


@dataclass(frozen=True)
class JointLaw:
    """Independent counts in each row; subclasses join them.

    Attributes
    ----------
    margins : list of MarginLaw
    omega : ndarray
        One parameter a pair.
    """

    margins: Sequence[MarginLaw]
    omega: Floats

    def __len__(self) -> int:
        return len(self.margins[0])

    def select(self, positions: Sequence[int]) -> "JointLaw":
        """Return the law of some of the counts, in the given order."""
        margins = [self.margins[position] for position in positions]
        if len(margins) == 1:
            return JointLaw(margins, np.empty(0))
        matrix = pair_matrix(self.omega, len(self.margins))[np.ix_(positions, positions)]
        return replace(self, margins=margins, omega=matrix[np.triu_indices(len(margins), 1)])

    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows, which may repeat."""
        return replace(self, margins=[margin.take(rows) for margin in self.margins])

    @np.errstate(all="ignore")
    def logpmf(self, counts: Any) -> Floats:
        """Return the log probability of counts of shape (counts, rows)."""
        counts = np.broadcast_to(np.asarray(counts, float), (len(self.margins), len(self)))
        apart = np.sum([own.logpmf(y) for own, y in zip(self.margins, counts, strict=True)], axis=0)
        possible = np.flatnonzero(np.isfinite(apart))
        law = self if len(possible) == len(self) else self.take(possible)
        if len(possible):
            apart[possible] = law._join(counts.take(possible, axis=1), apart[possible])
        return apart

    @np.errstate(all="ignore")
    def covariance(self) -> Floats:
        """Return the covariance matrices, shape (counts, counts, rows)."""
        variances = np.array([margin.variance() for margin in self.margins])
        matrix = np.eye(len(variances))[:, :, None] * variances
        for (j, k), values in zip(count_pairs(len(matrix)), self._covariances(), strict=False):
            matrix[j, k] = matrix[k, j] = values
        return matrix

    def sample(self, rng: np.random.Generator) -> Floats:
        """Draw the counts once in each row, shape (counts, rows)."""
        return np.array([margin.ppf(rng.random(len(self))) for margin in self.margins])

    def _join(self, counts: Floats, apart: Floats) -> Floats:
        return apart

    def _covariances(self) -> Floats:
        return np.empty((0, len(self)))


@dataclass(frozen=True)
class CopulaLaw(JointLaw):
    """Counts joined by a Gaussian copula, whose latent correlations are `omega`."""

    def sample(self, rng: np.random.Generator) -> Floats:
        """Draw the counts once in each row, shape (counts, rows)."""
        root = np.linalg.cholesky(pair_matrix(self.omega, len(self.margins)))
        chances = ndtr(root @ rng.standard_normal((len(root), len(self))))
        return np.array([own.ppf(u) for own, u in zip(self.margins, chances, strict=True)])

    def _join(self, counts: Floats, apart: Floats) -> Floats:
        return copula_logpmf([own.distribution for own in self.margins], self.omega, counts, -1)

    def _covariances(self) -> Floats:
        def on_rows(rows: slice) -> Floats:
            tables = [margin.distribution.take(rows).table() for margin in self.margins]
            return covariances(tables, self.omega)

        return in_batches(on_rows, len(self))


@dataclass(frozen=True)
class SarmanovLaw(JointLaw):
    """Counts joined by Sarmanov's bracket.

    Attributes
    ----------
    kernel : type
    standardized : bool
    shrinkage : ndarray
        The share of `omega` that applies in each row.
    """

    kernel: type[Kernel]
    standardized: bool
    shrinkage: Floats

    @np.errstate(all="ignore")
    def made_valid(self) -> Self:
        """Shrink the dependence in each row until no probability is negative."""

        def lowest_corner(rows: slice) -> Floats:
            ends = [kernel.extremes() for kernel in self.take(rows)._mixing()]
            return Corners(ends, self.omega).values.min(axis=0)

        lowest = in_batches(lowest_corner, len(self))
        return replace(self, shrinkage=1 / (1 - np.minimum(lowest, 0)))

    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows, which may repeat."""
        return replace(super().take(rows), shrinkage=self.shrinkage[rows])

    @np.errstate(all="ignore")
    def sample(self, rng: np.random.Generator) -> Floats:
        """Draw the counts once in each row, each given the earlier ones."""
        matrix = pair_matrix(self.omega, len(self.margins))
        counts, psi = np.empty((2, len(matrix), len(self)))
        bracket = np.ones(len(self))
        for k, kernel in enumerate(self._mixing()):
            slope = self.shrinkage * (matrix[k, :k] @ psi[:k])
            counts[k] = self._draw_tilted(kernel, slope / bracket, rng)
            psi[k] = kernel.at(counts[k]).value
            bracket += slope * psi[k]
        return counts

    def _draw_tilted(self, kernel: Kernel, tilt: Floats, rng: np.random.Generator) -> Floats:
        """Draw from the margin's mass times 1 + tilt psi, by rejection."""
        ceiling = 1 + (tilt * kernel.extremes()).max(axis=0)
        counts, waiting = np.full(len(tilt), np.nan), np.flatnonzero(np.isfinite(ceiling))
        while len(waiting):
            tries = np.minimum(np.rint(ceiling[waiting]), 1 + _MOST_PROPOSALS // len(waiting))
            rows = np.repeat(waiting, tries.astype(int))
            margin = kernel.margin.take(rows)
            proposed = MarginLaw(margin).ppf(rng.random(len(rows)))
            height = 1 + tilt[rows] * self.kernel(margin, self.standardized).at(proposed).value
            refused = rng.random(len(rows)) * ceiling[rows] > height
            done, first = np.unique(rows[~refused], return_index=True)
            counts[done] = proposed[~refused][first]
            waiting = np.setdiff1d(waiting, done, assume_unique=True)
        return counts

    def _mixing(self) -> list[Kernel]:
        return [self.kernel(own.distribution, self.standardized) for own in self.margins]

    def _join(self, counts: Floats, apart: Floats) -> Floats:
        psi = [kernel.at(y) for kernel, y in zip(self._mixing(), counts, strict=True)]
        excess = self.shrinkage * (Bracket(psi, self.omega).value - 1)
        return apart + np.log1p(np.maximum(excess, -1))

    def _covariances(self) -> Floats:
        parts = zip(self._mixing(), self.margins, strict=True)
        loadings = [kernel.loading() * np.sqrt(margin.variance()) for kernel, margin in parts]
        products = [loadings[j] * loadings[k] for j, k in count_pairs(len(loadings))]
        return self.omega[:, None] * self.shrinkage * np.array(products)
