"""The covariance of some estimates: as a matrix or, where that would be huge, as its factors.

Ten thousand time effects have a hundred million covariances, and hardly anything needs them all.
Both forms answer the same questions, so that nothing else has to know which it holds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from sgdyn._base.parallel import blas_for_matrix, single_threaded_blas
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.mle.band import BandInverse

# Rows are gathered up to about this many numbers (4 MB), and then replaced by fewer.
_NUMBERS_PER_BATCH = 2**19
# Added to correlations of 1, since probabilities that sum to 1 make their matrix singular
_RIDGE = 1e-6


@dataclass(frozen=True)
class WholeCovariance:
    """A covariance matrix. It has NaN if the estimates are not at a maximum."""

    matrix: Floats

    @property
    def variances(self) -> Floats:
        """The diagonal."""
        return np.diag(self.matrix)

    def among(self, places: Integers) -> Floats:
        """Return the matrix of some of the estimates."""
        return self.matrix[np.ix_(places, places)]

    def times(self, rows: Floats) -> Floats:
        """Return ``rows @ covariance``."""
        return rows @ self.matrix

    def scaled(self, factors: Floats) -> Self:
        """Return the covariance once each estimate is multiplied by its factor."""
        matrix = self.matrix * factors
        matrix *= factors[:, None]
        return replace(self, matrix=matrix)

    def plus(self, rows: Floats | sparse.sparray) -> Self:
        """Add ``rows.T @ rows``."""
        return replace(self, matrix=self.matrix + rows.T @ rows)

    def mapped(self, moving: sparse.csc_array) -> Self:
        """Return the covariance of ``moving @ estimates``."""
        return replace(self, matrix=moving @ (moving @ self.matrix).T)

    def draw_scores(self, count: int, rng: np.random.Generator) -> Floats:
        """Return rows of normal errors, each in its own standard deviations."""
        correlations = self.scaled(per_error(self)).matrix
        correlations[np.diag_indices(len(correlations))] += _RIDGE
        with blas_for_matrix(len(correlations)):
            # LAPACK works in place on the transpose.
            root = linalg.cholesky(correlations.T, overwrite_a=True, check_finite=False)
            return rng.standard_normal((count, len(root))) @ root

    def to_saved(self) -> Any:
        """Return plain data for `from_saved`."""
        return self.matrix


@dataclass(frozen=True)
class FactoredCovariance:
    """``root.T @ root``, plus any `effects` of time at their `places`, each times its scale."""

    root: Floats
    effects: BandInverse | None = None
    places: Any = ()
    scales: Any = ()

    @cached_property
    def variances(self) -> Floats:
        """The diagonal."""
        variances = np.einsum("rv,rv->v", self.root, self.root)
        if self.effects:
            variances[self.places] += self.scales**2 * self.effects.variances
        return variances

    def among(self, places: Integers) -> Floats:
        """Return the matrix of some of the estimates."""
        matrix = self.root[:, places].T @ self.root[:, places]
        if self.effects:
            _, rows, effects = np.intersect1d(places, self.places, return_indices=True)
            size = max(_NUMBERS_PER_BATCH // len(self.places), 1)
            for batch in (slice(first, first + size) for first in range(0, len(rows), size)):
                picked = effects[batch]
                units = (np.arange(len(self.places))[:, None] == picked) * self.scales[picked]
                block = self.effects.times(units)[effects].T * self.scales[effects]
                matrix[np.ix_(rows[batch], rows)] += block
        return matrix

    def times(self, rows: Floats) -> Floats:
        """Return ``rows @ covariance``."""
        product = rows @ self.root.T @ self.root
        if self.effects:
            of_effects = (rows[:, self.places] * self.scales).T
            product[:, self.places] += self.effects.times(of_effects).T * self.scales
        return product

    def scaled(self, factors: Floats) -> Self:
        """Return the covariance once each estimate is multiplied by its factor."""
        scales = self.scales * factors[self.places] if self.effects else ()
        return replace(self, root=self.root * factors, scales=scales)

    def plus(self, rows: Floats | sparse.sparray) -> Self:
        """Add ``rows.T @ rows``."""
        rows = rows.toarray() if isinstance(rows, sparse.sparray) else rows
        return replace(self, root=np.vstack([self.root, rows]))

    def mapped(self, moving: sparse.csc_array) -> Self:
        """Return the covariance of ``moving @ estimates``."""
        # A time effect moves one value, which is itself.
        places = moving[:, self.places].indices if self.effects else ()
        return replace(self, root=self.root @ moving.T, places=places)

    def draw_scores(self, count: int, rng: np.random.Generator) -> Floats:
        """Return rows of normal errors, each in its own standard deviations."""
        with single_threaded_blas():
            errors = rng.standard_normal((count, len(self.root))) @ self.root
            if self.effects:
                errors[:, self.places] += self.effects.draw(count, rng).T * self.scales
        return errors * per_error(self)

    def to_saved(self) -> Any:
        """Return plain data for `from_saved`."""
        effects = self.effects and self.effects._asdict()
        return {"root": self.root, "effects": effects, "places": self.places, "scales": self.scales}


Covariance = WholeCovariance | FactoredCovariance


def from_saved(saved: Any) -> Covariance:
    """Undo either form's `to_saved`."""
    if not isinstance(saved, dict):
        return WholeCovariance(saved)
    effects = saved["effects"] and BandInverse(**saved["effects"])
    return FactoredCovariance(saved["root"], effects, saved["places"], saved["scales"])


CODEC = methodcaller("to_saved"), from_saved


def of_draws(draws: Floats) -> Covariance:
    """Return the covariance of some rows, in whichever form is smaller."""
    root = (draws - draws.mean(axis=0)) / np.sqrt(len(draws) - 1)
    is_wide = root.shape[1] > len(root)
    return FactoredCovariance(root) if is_wide else WholeCovariance(root.T @ root)


def is_known(covariance: Covariance) -> bool:
    """Tell whether there is a covariance, which there is not away from a maximum."""
    return not np.isnan(covariance.variances).any()


def per_error(covariance: Covariance) -> Floats:
    """Return one over each standard error, or 1 where there is none."""
    return 1 / np.sqrt(np.where(covariance.variances > 0, covariance.variances, 1))


def fewer_rows(batches: Iterable[Floats]) -> Floats:
    """Return no more rows than columns, with the ``rows.T @ rows`` of all the batches together.

    They say nothing else of the batches, so that a saved result holds no firm's own numbers.
    """
    rows: list[Floats] = []
    count = 0
    for batch in batches:
        rows.append(batch)
        count += len(batch)
        if count > max(2 * batch.shape[1], _NUMBERS_PER_BATCH // batch.shape[1]):
            rows = [_triangle(rows)]
            count = len(rows[0])
    return _triangle(rows)


def _triangle(rows: list[Floats]) -> Floats:
    return np.asarray(np.linalg.qr(np.vstack(rows), "r"))
