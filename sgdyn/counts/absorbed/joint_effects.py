"""Drawing a level's effects on all the counts together.

A firm that is high on one count is usually high on another. Effects drawn count by count would lose
much of that, and understate how often two rare events occur together. So the effects' normal scores
z are taken to be jointly normal, and each count's total to measure its own score with a normal
error. A count's posterior variance v is then the share of z that its total leaves unknown, and its
posterior mean over sqrt(1 - v) is a standard normal *signal*,

    sqrt(1 - v) z + sqrt(v) error,

whose errors correlate as the counts do within a row. The scores' correlation follows from the
signals', and each level's scores from its signals by regression.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.absorbed.deconvolution import Posteriors

_UNKNOWN_RANGE = 1e-3, 0.98  # of v; at either end a signal or a draw would be 0 over 0
_LEAST_EIGENVALUE = 0.05  # of a correlation matrix, which two counts reach at a correlation of 0.95
_BAND_LEVELS, _MOST_BANDS = 30, 32  # enough levels to rank, in bands that keep unlike ones apart


def joint_chances(
    posteriors: Sequence[Posteriors], within_rows: Floats, levels: Integers, chances: Floats
) -> Floats:
    """Make independent `chances`, shape (counts, rows), pick the effects jointly.

    Each picks a quantile of its count's own posterior. `within_rows` is the counts' correlation
    matrix, and `levels` holds each row's main level.
    """
    errors = _definite(within_rows)
    scores = _score_correlation(*_moments(posteriors, posteriors[0].sample), errors)
    distinct, places = np.unique(levels, return_inverse=True)
    means, unknown = _moments(posteriors, distinct)
    loadings, doubts = np.sqrt(1 - unknown), np.sqrt(unknown)
    # The covariances of the signals, and of the signals with the scores, level by level
    of_signals = _outer(loadings) * scores + _outer(doubts) * errors
    crossed = loadings[:, :, None] * scores
    slopes = np.linalg.solve(of_signals, crossed)
    centres = np.einsum("ljk,lj->lk", slopes, means / loadings)
    roots = np.linalg.cholesky(scores - slopes.transpose(0, 2, 1) @ crossed)
    # From here on, each score is in the standard units of its count's own posterior.
    drawn, roots = ((centres - means) / doubts).T[:, places], roots / doubts[:, :, None]
    for count, normal in enumerate(ndtri(chances)):
        drawn += roots[places, :, count].T * normal
    bands = [_bands(of_count)[places] for of_count in means.T]
    return np.array(list(map(_dealt, chances, drawn, bands)))


def _bands(means: Floats) -> Integers:
    """Sort levels into bands whose posteriors are alike."""
    n_bands = min(len(means) // _BAND_LEVELS + 1, _MOST_BANDS)
    return np.searchsorted(np.quantile(means, np.arange(1, n_bands) / n_bands), means)


def _dealt(chances: Floats, draws: Floats, bands: Integers) -> Floats:
    """Deal out each band's chances again, in the order of the joint draws.

    The normal approximation then decides only which effects go together, and not how each count's
    are spread.
    """
    dealt = np.empty(len(chances))
    # A number below 1 is added to each band's own, so that one sort orders by both.
    dealt[np.argsort(bands + 0.5 * ndtr(draws))] = chances[np.argsort(bands + chances)]
    return dealt


def _moments(posteriors: Sequence[Posteriors], levels: Integers) -> tuple[Floats, Floats]:
    """Return the scores' posterior means and variances, each of shape (levels, counts)."""
    means, unknown = np.stack([each.normal_moments(levels) for each in posteriors], axis=-1)
    return means, unknown.clip(*_UNKNOWN_RANGE)


def _score_correlation(means: Floats, unknown: Floats, errors: Floats) -> Floats:
    """Take the errors' part out of the products of the posterior means."""
    known = 1 - unknown
    noise = np.sqrt(known * unknown)
    return _definite((means.T @ means - errors * (noise.T @ noise)) / (known.T @ known))


def _definite(estimates: Floats) -> Floats:
    """Make a correlation matrix of noisy estimates, by shrinking them as far as is needed."""
    pairs = np.clip(estimates, -1, 1)
    np.fill_diagonal(pairs, 0)
    shortfall = -np.linalg.eigvalsh(pairs)[0] / (1 - _LEAST_EIGENVALUE)
    return np.eye(len(pairs)) + pairs / max(shortfall, 1)


def _outer(rows: Floats) -> Floats:
    return rows[:, :, None] * rows[:, None, :]
