"""The inverse of the time effects' own information, without its whole matrix.

That information is a band: a firm's rows far apart say nothing of each other's group. Cut into
blocks at least as long as the band is wide, only neighbouring blocks are linked. Errors with the
inverse as their covariance are then an autoregression, from the last block to the first:

    errors[i] = links[i] @ errors[i + 1] + roots[i] @ (independent standard normals)

Variances, draws and products with the inverse all follow from this, in time that is linear in the
number of effects.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from sgdyn._base.types import Floats

_SHORTEST_BLOCK = 32  # Shorter blocks would spend their time in Python's loop.


class BandInverse(NamedTuple):
    """The covariance of effects whose weighted sum is held at 0, variable by variable."""

    roots: Floats  # (block, effect, effect)
    links: Floats  # (block, effect, effect of the next block)
    weights: Floats  # (effect, variable): those of the sums
    yielding: Floats  # (effect, variable): how much each effect gives up to bring a sum back to 0
    variances: Floats

    @classmethod
    def of(cls, band: Floats, weights: Floats) -> Self:
        """Overwrite scipy's lower `band`, or raise LinAlgError if it is not positive definite."""
        factor = linalg.cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        size, length = factor.shape[1], max(len(factor), _SHORTEST_BLOCK)
        roots, links = np.empty((2, -(-size // length), length, length))
        variances, covariance = np.empty((len(roots), length)), np.zeros((length, length))
        for i in reversed(range(len(roots))):
            # The block's columns of the Cholesky factor: its own rows, and then the next block's
            entries, columns = factor[:, i * length : (i + 1) * length], np.eye(2 * length, length)
            below, column = np.indices(entries.shape, sparse=True)
            columns[column + below, column] = entries
            roots[i] = linalg.lapack.dtrtri(columns[:length], lower=True)[0].T
            links[i] = -roots[i] @ columns[length:].T
            covariance = roots[i] @ roots[i].T + links[i] @ covariance @ links[i].T
            variances[i] = np.diag(covariance)
        unheld = cls(roots, links, weights, np.zeros_like(weights), variances.ravel()[:size])
        with_sums = unheld.times(weights)
        yielding = with_sums @ np.linalg.inv(weights.T @ with_sums)
        held = (unheld.variances - (yielding * with_sums).sum(axis=1)).clip(0)
        return unheld._replace(yielding=yielding, variances=held)

    def times(self, columns: Floats) -> Floats:
        """Multiply (effect, column) numbers by the covariance."""
        blocks = self._in_blocks(columns)
        for i in range(1, len(blocks)):
            blocks[i] += self.links[i - 1].T @ blocks[i - 1]
        return self._autoregression(self.roots.swapaxes(1, 2) @ blocks)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """Return (effect, draw) normal errors with this covariance."""
        return self._autoregression(rng.standard_normal((*self.roots.shape[:2], count)))

    def _in_blocks(self, columns: Floats) -> Floats:
        n_blocks, length, _ = self.roots.shape
        padded = np.pad(columns, ((0, n_blocks * length - len(columns)), (0, 0)))
        return padded.reshape(n_blocks, length, columns.shape[1])

    def _autoregression(self, shocks: Floats) -> Floats:
        blocks = self.roots @ shocks
        for i in reversed(range(len(blocks) - 1)):
            blocks[i] += self.links[i] @ blocks[i + 1]
        errors = np.concatenate(blocks)[: len(self.weights)]
        errors -= self.yielding @ (self.weights.T @ errors)
        return errors
