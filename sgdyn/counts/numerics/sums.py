"""Sums of a costly function over long ranges of whole numbers, from few of its values.

A range is cut into panels. On each, a polynomial through a few terms is summed exactly, and the
panel is halved until that polynomial fits. Short panels are summed term by term.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, legendre
from scipy.special import bernoulli, factorial

from sgdyn._base.types import Floats, Integers

# Gives terms of shape (values, points), from each point's row and its whole number.
Summands = Callable[[Integers, Floats], Floats]

_NODES = 24  # terms on a panel; they fit a bell across six standard deviations
_SHORTEST_PANEL = 128  # in a shorter one the rounded nodes would crowd together at the ends
_TOLERANCE = 1e-10  # of a polynomial's last coefficients, as a share of the whole sum


def range_weights(terms: Summands, low: Floats, high: Floats, panel: Floats) -> Floats:
    """Choose terms whose weighted sum in each row is that of all from `low` to at least `high`.

    The result has a weight for every point that `terms` was asked for, in that order; it is 0 in a
    panel that had to be halved. `panel` is the longest to try in each row, and 0 takes every term.
    Lone jumps are found, but a bump narrower than a tenth of `panel` could be missed.
    """
    length = 2.0 ** np.floor(np.log2(np.maximum(np.minimum(panel, high - low + 1), 1)))
    whole = length < _SHORTEST_PANEL
    length = np.where(whole, high - low + 1, length)
    rows, places = repeated(np.ceil((high - low + 1) / length).astype(np.intp))
    starts, lengths = low[rows] + places * length[rows], length[rows]
    short, total = whole[rows], np.zeros((1, len(low)))
    weights: list[Floats] = []
    while len(rows):
        short |= lengths < _SHORTEST_PANEL
        if short.any():
            panels, places = repeated(np.where(short, lengths, 0).astype(np.intp))
            values = terms(rows[panels], starts[panels] + places)
            weights.append(np.ones(len(panels)))
            total = total + _by_row(rows[panels], values, len(low))
            rows, starts, lengths = rows[~short], starts[~short], lengths[~short]
        if not len(rows):
            break
        of_nodes, sums, errors = _on_panels(terms, rows, starts, lengths)
        sizes = np.abs(total) + _by_row(rows, np.abs(sums), len(low))
        rough = (errors > _TOLERANCE * sizes[:, rows]).any(axis=0)
        weights.append((of_nodes.T * ~rough).T.ravel())
        total = total + _by_row(rows[~rough], sums[:, ~rough], len(low))
        rows, lengths = rows[rough].repeat(2), lengths[rough].repeat(2) / 2
        starts = starts[rough].repeat(2) + lengths * (np.arange(len(rows)) % 2)
        short = np.zeros(len(rows), bool)
    return np.concatenate(weights)


def expected_terms(low: Floats, high: Floats, panel: Floats) -> float:
    """Return about how many terms `range_weights` takes at once."""
    lengths = high - low + 1
    shares = np.where(panel < _SHORTEST_PANEL, 1, 2 * _NODES / np.maximum(panel, 1))
    return float(lengths @ shares)


def _on_panels(
    terms: Summands, rows: Integers, starts: Floats, lengths: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the nodes' weights, and as (values, panels) the sums and bounds on their errors."""
    distinct, kinds = np.unique(lengths, return_inverse=True)
    nodes, weights = (np.array(part)[kinds] for part in zip(*map(_rule, distinct), strict=True))
    values = terms(rows.repeat(_NODES), (starts[:, None] + nodes).ravel())
    found = np.einsum("pkn,vpn->kvp", weights, values.reshape(len(values), -1, _NODES))
    return weights[:, 0], found[0], np.abs(found[1:]).sum(axis=0)


@cache
def _rule(length: float) -> tuple[Floats, Floats]:
    """Return a panel's nodes, and weights for the sum and for the last two coefficients."""
    half = (length - 1) / 2
    nodes = np.rint(half * (1 + chebyshev.chebpts2(_NODES)))
    to_coefficients = np.linalg.inv(legendre.legvander(nodes / half - 1, _NODES - 1))
    # Euler and Maclaurin's formula is exact for the sum of a polynomial.
    polynomials, numbers = np.eye(_NODES), bernoulli(_NODES)
    sums = 2 * half * polynomials[0] + legendre.legval([-1, 1], polynomials).mean(axis=1)
    for order in range(2, _NODES + 1, 2):
        slopes = legendre.legval([-1, 1], legendre.legder(polynomials, order - 1, 1 / half))
        sums += numbers[order] / factorial(order) * (slopes[:, 1] - slopes[:, 0])
    return nodes, np.vstack([sums @ to_coefficients, length * to_coefficients[-2:]])


def repeated(times: Integers) -> tuple[Integers, Integers]:
    """Return each position that many times, and which of its copies each is."""
    rows = np.repeat(np.arange(len(times)), times)
    return rows, np.arange(len(rows)) - (times.cumsum() - times)[rows]


def _by_row(rows: Integers, values: Floats, n_rows: int) -> Floats:
    return np.array([np.bincount(rows, line, n_rows) for line in values])
