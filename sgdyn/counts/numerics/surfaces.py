"""Costly smooth functions of a few numbers, evaluated at many points through a Chebyshev grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Self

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


@dataclass(frozen=True)
class Surface:
    """Chebyshev series on a box."""

    box: Floats  # shape (2, dimensions): the lowest corner, and the highest
    coefficients: Floats  # shape (values, nodes of the first axis, of the second, ...)

    @classmethod
    def through_grid(cls, function: Function, box: Floats, sizes: Integers) -> Self:
        """Interpolate a function at so many nodes along each axis."""
        axes = [
            (high + low) / 2 - (high - low) / 2 * chebyshev.chebpts1(size)
            for low, high, size in zip(*box, sizes, strict=True)
        ]
        grid = np.array(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)
        values = function(grid).reshape(-1, *sizes)
        coefficients = dctn(values, axes=range(1, values.ndim)) / prod(sizes)
        for axis in range(1, values.ndim):
            coefficients.swapaxes(0, axis)[0] /= 2
        return cls(box, coefficients)

    @classmethod
    def within(
        cls,
        function: Function,
        box: Floats,
        tolerance: Floats | float,
        most_nodes: float,
        shares: Floats | float = 0.0,
        like: Self | None = None,
    ) -> Self | None:
        """Refine a grid until the last coefficients are within a tolerance, one a value.

        A value's tolerance grows by its share of its largest coefficient. The first grid is `like`
        a similar function's, if that is known. Return None if the grid would take too many nodes,
        or if a value is not finite.
        """
        sizes = like.sizes if like else np.full(box.shape[1], _FIRST_NODES)
        while prod(sizes.tolist()) <= most_nodes:
            surface = cls.through_grid(function, box, sizes)
            if not np.isfinite(surface.coefficients).all():
                break
            excess = surface.excess(tolerance, shares)
            wanted = np.array([_nodes_needed(excess, axis + 1) for axis in range(len(sizes))])
            if (wanted <= sizes).all():
                return surface
            if np.prod(np.minimum(wanted, _MOST_GROWTH**2 * sizes)) > _MOST_GROWTH * most_nodes:
                break
            sizes = np.clip(wanted, sizes, _MOST_GROWTH * sizes).astype(int)
        return None

    def excess(self, tolerance: Floats | float, shares: Floats | float) -> Floats:
        """Return the coefficients' sizes in multiples of their tolerances; see `within`."""
        sizes = np.abs(self.coefficients)
        return (sizes.T / (tolerance + shares * sizes.reshape(len(sizes), -1).max(axis=1))).T

    def trimmed(self, values: Integers, tolerance: float, share: float) -> Self:
        """Return the series of some values, without the last terms that none of them needs."""
        some = replace(self, coefficients=self.coefficients[values])
        needed = np.nonzero(some.excess(tolerance, share) > 1)
        kept = [slice(None), *(slice(1 + orders.max(initial=0)) for orders in needed[1:])]
        return replace(some, coefficients=some.coefficients[tuple(kept)])

    @property
    def sizes(self) -> Integers:
        """The number of nodes along each axis."""
        return np.array(self.coefficients.shape[1:])

    def __call__(self, points: Floats) -> Floats:
        """Return the values at points in the box."""
        low, high = self.box[..., None]
        scaled = (2 * points - (high + low)) / (high - low)
        order = np.argsort(self.sizes)  # the sum over the last axis is the quickest
        flat = self.coefficients.transpose(0, *(order + 1)).reshape(len(self.coefficients), -1)
        flat, scaled = np.ascontiguousarray(flat), np.ascontiguousarray(scaled[order])
        return count_kernels.chebyshev_sums(flat, self.sizes[order], scaled)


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
            surface = Surface.within(on_grid, box, tolerance, len(rows) / ROWS_PER_NODE)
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
