"""Costly functions of one number, evaluated at many through Chebyshev series."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from sgdyn._base.types import Floats
from sgdyn.counts.numerics.surfaces import Surface

_DEGREES = 24  # terms in a series; a range that needs more is halved
_ORDERS = np.arange(_DEGREES)[:, None]
_NODES = chebyshev.chebpts1(_DEGREES)
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, _DEGREES - 1)).T


def interpolate(
    function: Callable[[Floats], Floats],
    points: Floats,
    tolerance: Callable[[Floats], Floats | float],
) -> Floats:
    """Return a smooth function's values, with the finite `points` along the last axis.

    Their range is halved until a series' last three terms are negligible, or so few points are left
    that calling the function is as cheap. `tolerance` turns the values at a range's nodes into the
    error that each may have there. The double Poisson's sums do the same in `series_rows.pxi`,
    without sorting the points or holding the GIL.
    """
    distinct, positions = np.unique(points, return_inverse=True)
    ranges, parts = [distinct], []
    while ranges:
        part = ranges.pop()
        if len(part) <= 3 * _DEGREES or part[-1] - part[0] < 1e-9:
            parts.append(function(part))
            continue
        center, radius = (part[-1] + part[0]) / 2, (part[-1] - part[0]) / 2
        samples = function(center + radius * _NODES)
        level = samples[..., _DEGREES // 2, None]
        coefficients = (samples - level) @ _TO_COEFFICIENTS
        coefficients[..., :1] += level
        if not (abs(coefficients[..., -3:]) <= tolerance(samples)).all():
            ranges += np.split(part, [max(int(np.searchsorted(part, center)), 1)])[::-1]
            continue
        series = Surface(part[[0, -1], None], _ORDERS, coefficients.reshape(-1, _DEGREES))
        parts.append(series(part[None]).reshape(*coefficients.shape[:-1], -1))
    return np.concatenate(parts, axis=-1).take(positions, axis=-1)
