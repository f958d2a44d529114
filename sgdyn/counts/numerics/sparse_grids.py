"""Surfaces in four or more dimensions, where a full grid would have more nodes than there are rows.

A term of high degree along several axes at once is tiny, so most of a full grid's terms are wasted.
Here each axis has one endless sequence of nodes, and the term of degrees (j, k, ...) goes with the
node that is j-th on the first axis, k-th on the second, and so on. Terms are added next to those
that matter, and no value is ever computed twice.

A full grid averages the function's rounding errors and this magnifies them, so it is the second
choice where both are affordable.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg import lu, solve_triangular

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.numerics.sums import repeated
from sgdyn.counts.numerics.surfaces import Function, Surface, Tolerance

_MOST_DEGREES = 128  # along one axis
_CHECKS = 64  # points off the grid at which the finished surface is held against the function
# A term matters if it corrects this share of the tolerance, since the many left out add up. The
# share is cut as much again each time that the check fails.
_LEAST_SHARE = 0.25
# Terms are added as if they would fall this much faster than they have, so that few are wasted.
_CAUTION = 1.4
_LEAST_FALL = 1.0  # of their logarithm with each degree, lest a plateau seem to need endless terms


def on_sparse_grid(
    function: Function,
    box: Floats,
    tolerance: Tolerance,
    most_nodes: float,
    like: Surface | None = None,
) -> Surface | None:
    """Add terms until the surface is within the tolerance; otherwise as `on_full_grid`."""
    nodes, to_corrections, to_coefficients = _leja_nodes()
    n_axes, middle, radius = box.shape[1], box.mean(axis=0), (box[1] - box[0]) / 2
    degrees = like.degrees if like else _with_next(_with_next(np.zeros((1, n_axes), np.intp)))
    if len(degrees) + _CHECKS > most_nodes:
        return None
    # Multiples of irrational numbers spread evenly over the box.
    spread = np.outer(1 + np.arange(_CHECKS), np.cbrt(np.arange(n_axes) + np.pi)) % 1
    points = middle + radius * np.vstack([2 * spread - 1, nodes[degrees]])
    expected, values = np.split(function(points.T), [_CHECKS], axis=1)
    least = _LEAST_SHARE
    while np.isfinite(values).all() and np.isfinite(expected).all():
        # What each node's value adds to the surface through the nodes before it
        corrections = _along_axes(partial(_times, to_corrections), degrees, values)
        allowed = tolerance.of(corrections)
        excess = (np.abs(corrections) / allowed).max(axis=0)
        while not len(fresh := _missing(degrees, excess / least)):
            order = np.argsort(_keys(degrees))
            coefficients = _along_axes(partial(_times, to_coefficients), degrees, corrections)
            surface = Surface(box, degrees[order], coefficients[:, order])
            if (np.abs(surface(points[:_CHECKS].T) - expected) <= allowed).all():
                return surface
            if (least := least * _LEAST_SHARE) < np.finfo(float).eps:
                return None
        if len(degrees) + len(fresh) > most_nodes or fresh.max() >= _MOST_DEGREES:
            break
        degrees = np.vstack([degrees, fresh])
        values = np.hstack([values, function((middle + radius * nodes[fresh]).T)])
    return None


@cache
def _leja_nodes() -> tuple[Floats, Floats, Floats]:
    """Return nodes from -1 to 1, each as far as can be from those before it, and two matrices.

    One turns values into corrections, and the other those into Chebyshev coefficients. Both are
    triangular, so their leading blocks serve for the first nodes alone.
    """
    # Elimination with pivoting picks such nodes, starting from the first candidate. That one is off
    # the centre, where a symmetric function would seem to need no more terms.
    candidates = np.r_[0.1, chebyshev.chebpts2(8 * _MOST_DEGREES)]
    places, lower, upper = lu(chebyshev.chebvander(candidates, _MOST_DEGREES - 1), p_indices=True)
    identity = np.eye(_MOST_DEGREES)
    return (
        candidates[np.argsort(places)[:_MOST_DEGREES]],
        solve_triangular(lower[:_MOST_DEGREES], identity, lower=True),
        solve_triangular(upper, identity),
    )


def _times(triangle: Floats, lines: Floats) -> Floats:
    return triangle[: len(lines), : len(lines)] @ lines


def _along_axes(change: Callable[[Floats], Floats], degrees: Integers, values: Floats) -> Floats:
    """Change the values on each line of the grid, axis by axis. A line is given as a column."""
    by_term = values.T.copy()
    for axis in range(degrees.shape[1]):
        order = np.argsort(_keys(np.roll(degrees, -1 - axis, axis=1)))
        starts = np.flatnonzero(degrees[order, axis] == 0)
        lengths = np.diff(starts, append=len(order))
        for length in np.unique(lengths):
            lines = order[starts[lengths == length] + np.arange(length)[:, None]]
            changed = change(by_term.take(lines, axis=0).reshape(length, -1))
            by_term[lines] = changed.reshape(*lines.shape, -1)
    return by_term.T


def _missing(degrees: Integers, excess: Floats) -> Integers:
    """Return the terms to add: those likely to have an excess above 1, and the ones after them."""
    # A term may be small by chance, so each counts as the largest of those from it upwards.
    (heights,) = _along_axes(
        lambda lines: np.maximum.accumulate(lines[::-1])[::-1],
        degrees,
        np.log(excess + 1e-300)[None],
    )
    lasts = [np.argmax(along * (along == degrees.sum(axis=1))) for along in degrees.T]
    falls = (heights.max() - heights[lasts]) / degrees.max(axis=0)
    wanted, heights = degrees[heights > 0], heights[heights > 0]
    for axis, fall in enumerate(_CAUTION * np.maximum(falls, _LEAST_FALL)):
        # Few terms are known at first, so no axis more than doubles.
        room = np.minimum(heights // fall, degrees[:, axis].max()).astype(np.intp)
        terms, steps = repeated(room + 1)
        wanted, heights = wanted[terms], heights[terms] - fall * steps
        wanted[:, axis] += steps
        highest = np.argsort(-heights)
        kept = highest[np.unique(_keys(wanted[highest]), return_index=True)[1]]
        wanted, heights = wanted[kept], heights[kept]
    both = np.vstack([degrees, _with_next(wanted)])
    first = np.unique(_keys(both), return_index=True)[1]
    return both[first[first >= len(degrees)]]


def _with_next(degrees: Integers) -> Integers:
    """Return some terms, and those that are one degree higher along one axis."""
    n_axes = degrees.shape[1]
    every = (degrees[:, None] + np.eye(n_axes + 1, n_axes, dtype=np.intp)).reshape(-1, n_axes)
    return every[np.unique(_keys(every), return_index=True)[1]]


def _keys(degrees: Integers) -> Integers:
    """Number the terms in lexical order."""
    return np.ravel_multi_index(tuple(degrees.T), degrees.max(axis=0, initial=0) + 1)
