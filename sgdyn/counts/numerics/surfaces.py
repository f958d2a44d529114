"""Costly smooth functions of a few numbers, evaluated at many points through a Chebyshev grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import chebyshev
from scipy.fft import dctn

from sgdyn._base.types import Floats, Integers
from sgdyn._native import count_kernels

# Takes points of shape (dimensions, points), and gives values of shape (values, points).
Function = Callable[[Floats], Floats]

_FIRST_NODES = 8  # along each axis; enough to see how fast the coefficients fall
_SPARE_NODES = 2  # beyond those that this rate of fall calls for
_MOST_GROWTH = 2.5  # of an axis in one round, since a rate from few coefficients may mislead
# A grid has hundreds of nodes, and pays if it serves a few times as many rows.
LEAST_ROWS, ROWS_PER_NODE = 1000, 3
_OUTLYING = 0.005  # the share of rows that `in_most_rows` leaves off each side of its grid
_TRIMMED = 0.1  # of the tolerance: the most for the root sum of squares of the dropped terms


class Tolerance(NamedTuple):
    """The error that each value may have: an amount, plus a share of its largest coefficient."""

    amounts: Floats | float
    shares: Floats | float = 0.0

    def of(self, coefficients: Floats) -> Floats:
        """Return the errors as shape (values, 1), given coefficients as (values, terms)."""
        return (self.amounts + self.shares * np.abs(coefficients).max(axis=1))[:, None]


@dataclass(frozen=True)
class Surface:
    """Chebyshev series on a box."""

    box: Floats  # shape (2, dimensions): the lowest corner, and the highest
    degrees: Integers  # shape (terms, dimensions); best in lexical order
    coefficients: Floats  # shape (values, terms)

    @property
    def sizes(self) -> Integers:
        """The number of degrees along each axis."""
        return self.degrees.max(axis=0) + 1

    def trimmed(self, tolerance: Tolerance) -> Self:
        """Drop each value's smallest terms, which together make a small part of its tolerance."""
        sizes = np.abs(self.coefficients) / tolerance.of(self.coefficients)
        ascending = np.sort(sizes, axis=1)
        least = np.where((ascending**2).cumsum(axis=1) > _TRIMMED**2, ascending, np.inf).min(axis=1)
        return replace(self, coefficients=self.coefficients * (sizes >= least[:, None]))

    def __call__(self, points: Floats, values: Integers | slice = slice(None)) -> Floats:
        """Return the values, or some of them, at points in the box."""
        low, high = self.box[..., None]
        scaled = np.ascontiguousarray((2 * points - (high + low)) / (high - low))
        coefficients = np.ascontiguousarray(self.coefficients[values])
        return count_kernels.chebyshev_sums(coefficients, self.degrees, scaled)


def on_full_grid(
    function: Function,
    box: Floats,
    tolerance: Tolerance,
    most_nodes: float,
    like: Surface | None = None,
) -> Surface | None:
    """Refine a grid until the last coefficients along each axis are within the tolerance.

    The first grid is `like` a similar function's, if that is known. Return None if the grid would
    take too many nodes, or if a value is not finite.
    """
    sizes = like.sizes if like else np.full(box.shape[1], _FIRST_NODES)
    while prod(sizes.tolist()) <= most_nodes:
        coefficients = _through_grid(function, box, sizes)
        if not np.isfinite(coefficients).all():
            break
        excess = (np.abs(coefficients) / tolerance.of(coefficients)).max(axis=0).reshape(sizes)
        wanted = np.array([_nodes_needed(excess, axis) for axis in range(len(sizes))])
        if (wanted <= sizes).all():
            return Surface(box, np.argwhere(np.ones(sizes)).copy(), coefficients)
        if np.prod(np.minimum(wanted, _MOST_GROWTH**2 * sizes)) > _MOST_GROWTH * most_nodes:
            break
        sizes = np.clip(wanted, sizes, _MOST_GROWTH * sizes).astype(int)
    return None


def _through_grid(function: Function, box: Floats, sizes: Integers) -> Floats:
    """Return the coefficients that interpolate at so many nodes along each axis."""
    axes = [
        (high + low) / 2 - (high - low) / 2 * chebyshev.chebpts1(size)
        for low, high, size in zip(*box, sizes, strict=True)
    ]
    grid = np.array(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)
    values = function(grid).reshape(-1, *sizes)
    coefficients = dctn(values, axes=range(1, values.ndim)) / prod(sizes)
    for axis in range(1, values.ndim):
        coefficients.swapaxes(0, axis)[0] /= 2
    return coefficients.reshape(len(values), -1)


def in_most_rows(
    on_grid: Function,
    exact: Callable[[Integers], Floats],
    points: Floats,
    tolerance: Floats | float,
) -> Floats:
    """Return `exact` of all rows, which lie along the last axis, by interpolation if that pays.

    `on_grid` is the same function of the rows' `points`.
    """
    rows, surface = np.arange(points.shape[1]), None
    if len(rows) >= LEAST_ROWS and np.isfinite(points).all():
        # A few outlying rows would stretch the grid, and cost less by themselves.
        box = np.quantile(points, [_OUTLYING, 1 - _OUTLYING], axis=1)
        if np.ptp(box, axis=0).all():
            surface = on_full_grid(on_grid, box, Tolerance(tolerance), len(rows) / ROWS_PER_NODE)
    if surface is None:
        return exact(rows)
    is_outside = ((box[0] > points.T) | (box[1] < points.T)).any(axis=1)
    outside = np.flatnonzero(is_outside | (rows == 0))  # one row at least, to show the shape
    known = exact(outside)
    values = surface(points).reshape(*known.shape[:-1], -1)
    values[..., outside] = known
    return values


def _nodes_needed(excess: Floats, axis: int) -> float:
    """Extrapolate the fall of the coefficients along an axis, until they are below 1."""
    sizes = np.moveaxis(excess, axis, 0).reshape(excess.shape[axis], -1).max(axis=1)
    # A symmetric function lacks every other coefficient, so they are taken in pairs.
    half = len(sizes) // 2
    last, middle = sizes[-2:].max(), sizes[half - 2 : half].max()
    if last <= 1:
        return len(sizes)
    fall = max(np.log(max(middle / last, 1)) / (len(sizes) - half), 1e-3)
    return len(sizes) + np.ceil(np.log(last) / fall) + _SPARE_NODES
