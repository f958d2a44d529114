"""Restoring the clusters' scores to the size that they would have had at the true parameters.

A cluster draws the fit towards itself, so its residuals understate its influence, the more so the
fewer and the less equal the clusters are. With H the information, G one cluster's part of it and s
that cluster's score, leaving the cluster out would move the estimates by about

    (H - G)^-1 s = H^-1 (s + G H^-1 s + (G H^-1)^2 s + ...).

The sum in brackets is the *restored* score, and a sandwich of those is the cluster jackknife. For
most clusters two terms are computed, and the rest are taken to fall at the same rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import level_kernels
from sgdyn.counts.likelihood.blocks import block_diag

# Keeps the jackknife finite where one cluster alone identifies a slope, and changes it little else.
FULL_LEVERAGE = 0.999
_LARGE_SHARE = 0.1  # of the information; few clusters can have more, and theirs is solved exactly
_MANY_CLUSTERS, _MOST_EXCESS = 30, 0.5  # with fewer, t is wide enough; the widening at most doubles
# Of all the clusters' squared scores. Less is the rounding left in one that its own dummy fits.
_NO_SCORE = 1e-16


class RowInformation(NamedTuple):
    """What the rows say about one linear predictor's coefficients."""

    design: Floats  # shape (coefficients, rows)
    curvatures: Floats  # each row's weighted information about the predictor

    def total(self, rows: Integers | slice = slice(None)) -> Floats:
        """Return the information in some rows."""
        design = self.design[:, rows]
        return design * self.curvatures[rows] @ design.T

    def times(self, moves: Floats, codes: Integers) -> Floats:
        """Multiply each cluster's information by its own row of `moves`."""
        changes = level_kernels.level_products(codes, np.ascontiguousarray(moves), self.design)
        changes *= self.curvatures
        return level_kernels.level_sums(codes[None], len(moves), changes, self.design)


@dataclass(frozen=True)
class Jackknife:
    """The coefficients of one predictor, or of several that restrictions tie, side by side."""

    predictors: Sequence[RowInformation]
    inverse: Floats  # of their information, with zeros in the directions that are not estimated

    def sizes(self, codes: Integers) -> Floats:
        """Return each cluster's share of the rows' curvatures, whatever their regressors."""
        totals = np.bincount(codes, sum(each.curvatures for each in self.predictors))
        return totals / totals.sum()

    def restore(self, scores: Floats, codes: Integers, spared: Sequence[int] = ()) -> Floats:
        """Restore scores of shape (clusters, coefficients), given each row's cluster.

        The caller sets a floor to the `spared` clusters' noise, so they are widened only for size.
        """
        moves = scores @ self.inverse
        ends = np.cumsum([len(each.design) for each in self.predictors])
        parts = zip(self.predictors, np.split(moves, ends[:-1], axis=1), strict=True)
        hidden = np.hstack([each.times(part, codes) for each, part in parts])
        first, second = (np.einsum("gk,gk->g", hidden, by) for by in (moves, hidden @ self.inverse))
        has_score = first > _NO_SCORE * first.sum()
        rates = np.divide(second, first, out=np.zeros(len(first)), where=has_score)
        rates = rates.clip(0, FULL_LEVERAGE)
        restored = scores + hidden / (1 - rates[:, None])
        for cluster in np.flatnonzero(rates > _LARGE_SHARE):
            rows = np.flatnonzero(codes == cluster)
            information = block_diag(*(each.total(rows) for each in self.predictors))
            rest = np.eye(len(information)) - FULL_LEVERAGE * information @ self.inverse
            restored[cluster] = np.linalg.solve(rest, scores[cluster])
        if (n_clusters := np.count_nonzero(has_score)) < _MANY_CLUSTERS:
            return restored
        # An error that rests on a few large clusters is itself noisy, which t on many clusters does
        # not allow for. So those with more than an even share count for more, about as t would.
        if spared := list(spared):
            rates[spared] = np.minimum(rates[spared], self.sizes(codes)[spared])
        return restored / (1 - np.clip(rates - 1 / n_clusters, 0, _MOST_EXCESS))[:, None]


def restore_by_size(scores: Floats, codes: Integers, weights: Floats) -> Floats:
    """Restore the scores of parameters that all rows share, such as one dispersion."""
    shares = np.bincount(codes, weights, len(scores)) / weights.sum()
    return scores / (1 - FULL_LEVERAGE * shares)[:, None]
