"""How many clusters a joint hypothesis rests on.

An event study's coefficients rest on the treated clusters, however many others there are. That
shows in how unequally the clusters move the estimates when each is left out.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.fit.lone_clusters import ClusterMoves

_LEADING_SHARE = (
    0.002  # of a variance; clusters with less would be too many to cost a test anything
)
# More saturated clusters than this, with this share of the variance, are no mere outliers. Fewer
# treated ones have a floor to their noise.
_MOST_OUTLIERS, _MOST_OF_IT = 3, 2 / 3
_NO_SPREAD = 1e-8  # a restriction with less of its own error only repeats the others


class Way(TypedDict):
    """One way of clustering, as moves of the user's parameters, one a row."""

    leading: Floats  # by each of the most influential clusters
    whole: Floats  # whose squares sum to this way's covariance
    model: Floats  # whose squares sum to the model's own


def describe_way(moves: ClusterMoves, jacobian: Floats) -> Way:
    """Keep little of a jackknife's moves, which `jacobian` makes the user's."""
    seen = moves.seen @ jacobian.T
    whole = np.asarray(np.linalg.qr(np.vstack([seen, moves.unseen @ jacobian.T]), mode="r"))
    is_leading = (seen**2 > _LEADING_SHARE * np.sum(whole**2, axis=0)).any(axis=1)
    return Way(leading=seen[is_leading], whole=whole, model=moves.model @ jacobian.T)


def independent_restrictions(moves: Floats, matrix: Floats) -> Floats:
    """Restate a hypothesis as columns that are uncorrelated, and of unit variance, over `moves`."""
    along = moves @ matrix.T
    sizes = np.linalg.norm(along, axis=0)
    sizes[sizes == 0] = np.inf
    _, spreads, axes = np.linalg.svd(along / sizes, full_matrices=False)
    kept = spreads > _NO_SPREAD
    return matrix.T / sizes @ axes[kept].T / spreads[kept]


def effective_clusters(ways: Sequence[Way], matrix: Floats) -> float:
    """Return the number of like clusters that would say as much, in the way that has fewer."""
    return min(_in_one_way(way, matrix) for way in ways)


def _in_one_way(way: Way, matrix: Floats) -> float:
    # A cluster's part in the hypothesis' own covariance is at most 1, so outliers do little harm.
    basis = independent_restrictions(way["whole"], matrix)
    parts, count = np.sum((way["leading"] @ basis) ** 2, axis=1), basis.shape[1]
    if not parts.any():
        return np.inf
    # With q restrictions and n like clusters, the squared parts sum to about q (q + 2) / (n + 2).
    n_clusters = float(count * (count + 2) / (parts @ parts) - 2)
    # That fails with fewer clusters than restrictions. Each then has a direction nearly to itself,
    # and in the model's units they hold most of the variance.
    is_saturated = parts > 0.5
    if (n_saturated := np.count_nonzero(is_saturated)) > _MOST_OUTLIERS:
        units = independent_restrictions(way["model"], matrix)
        theirs = np.sum((way["leading"][is_saturated] @ units) ** 2)
        if theirs > _MOST_OF_IT * (total := np.sum((way["whole"] @ units) ** 2)):
            return min(n_clusters, float(n_saturated * total / theirs))
    return n_clusters
