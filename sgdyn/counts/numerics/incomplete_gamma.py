"""The incomplete gamma functions in logarithms, and the gamma-count law that is built on them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sgdyn._base.types import Floats
from sgdyn._native import tail_kernels
from sgdyn.counts.numerics.interpolation import interpolate
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.surfaces import LEAST_ROWS, in_most_rows

_INTERPOLATION_TOLERANCE = 1e-13  # relative, and a little above the sums' own rounding
_LEAST_RUN = 16  # shorter runs of one shape are not worth a call each
_TINY = 1e-300  # stands for 0 in a logarithm


def log_gamma_tail(s: ArrayLike, x: ArrayLike, upper: ArrayLike, derivatives: bool) -> Jet:
    """Return log P(s, x), or log Q(s, x) where `upper` is set.

    The jet is in (s, x). It is NaN unless s >= 0 and x > 0. P(0, x) is 1, and log Q(0, x) is -inf
    with derivatives of 0. Here and below, the arguments broadcast to shape (rows,).

    The smaller tail comes from its power series where that is short, and otherwise from a
    24-point Gauss rule in log(t), so the cost does not grow with the arguments. The other tail is
    its complement.
    """
    s, x, upper = _as_rows(s, x, upper)
    data = tail_kernels.gamma_tail_jets(s, x, (upper != 0).view(np.uint8), derivatives)
    return Jet(data, 2 if derivatives else 0)


def gamma_count_logpmf(
    counts: ArrayLike, log_mu: ArrayLike, shape: ArrayLike, derivatives: bool
) -> Jet:
    """Return the log of P(a y, a mu) - P(a y + a, a mu), where a is the shape.

    The jet is in (log_mu, shape). It is NaN for a negative count, or unless 0 < a mu < inf.

    The difference is taken between the smaller tails. Where they agree to two digits it is the
    integral of the slope between them instead; the derivatives still lose those digits.
    """
    counts, log_mu, shape = _as_rows(counts, log_mu, shape)
    data = tail_kernels.gamma_count_jets(counts, log_mu, shape, derivatives)
    return Jet(data, 2 if derivatives else 0)


def gamma_count_cumulants(
    log_mu: ArrayLike, shape: ArrayLike, rate: float, derivatives: bool
) -> tuple[Jet, ...]:
    """Return log E exp(-rate y), and the mean and variance once exp(-rate y) weights the mass.

    The jets are in (log_mu, shape). They are NaN unless abs(log_mu) < 680 and 1e-8 <= shape <= 1e8.
    The rate must be 0 or of order 1: the limits for a large mean cancel at a small positive one.
    Runs of rows with one shape share Chebyshev series in log_mu, and so cost far less.

    Large means have the closed forms of renewal theory, used once they are exact in double
    precision. For shapes up to about 1, one integral gives what they lack at moderate means.
    Otherwise the mass is summed outwards from its centre until a geometric bound on the rest is
    negligible. A small shape spreads it smoothly over thousands of counts, which Gauss rules for
    sums take in long runs.
    """
    if not rate >= 0:
        raise ValueError(f"rate must not be negative, and is {rate}.")
    log_mu, shape = _as_rows(log_mu, shape)
    starts = np.flatnonzero(np.diff(shape, prepend=np.nan))
    if 0 < _LEAST_RUN * len(starts) <= max(len(shape), _LEAST_RUN) and np.isfinite(log_mu).all():
        runs = zip(np.split(log_mu, starts[1:]), shape[starts], strict=True)
        data = np.concatenate([_shared_cumulants(*run, rate, derivatives) for run in runs], axis=2)
    else:
        data = _varied_cumulants(log_mu, shape, rate, derivatives)
    return tuple(Jet(part, 2 if derivatives else 0) for part in data)


def across_shapes(
    function: Callable[[Floats, Floats], Floats],
    points: Floats,
    shape: Floats,
    tolerance: Floats | float,
) -> Floats:
    """Apply a costly function to many rows with their own shapes, if possible by interpolation.

    The rows are along the last axis.
    """
    return in_most_rows(
        lambda at: function(at[0], np.exp(at[1])),
        lambda rows: function(points[rows], shape[rows]),
        np.array([points, np.log(shape)]),
        tolerance,
    )


def _varied_cumulants(log_mu: Floats, shape: Floats, rate: float, derivatives: bool) -> Floats:
    """Interpolate the logs of the sizes of the cumulants, and their jets over those sizes."""

    def relative(index: Floats, shapes: Floats) -> Floats:
        data = tail_kernels.gamma_count_cumulant_jets(index / shapes, shapes, rate, derivatives)
        sizes = np.maximum(np.abs(data[:, :1]), _TINY)
        return np.concatenate([np.log(sizes), data[:, 1:] / sizes], axis=1)

    if len(shape) < LEAST_ROWS:
        return tail_kernels.gamma_count_cumulant_jets(log_mu, shape, rate, derivatives)
    # As in `_tolerances`, the derivatives follow the values.
    tolerance = np.tile([_INTERPOLATION_TOLERANCE, *[np.inf] * (6 * derivatives)], 3)
    data = across_shapes(relative, log_mu * shape, shape, tolerance)
    data[:, 0] = np.exp(data[:, 0])
    data[:, 1:] *= data[:, :1]
    data[0, 0] *= -bool(rate)
    return data


def _as_rows(*columns: ArrayLike) -> tuple[Floats, ...]:
    return np.broadcast_arrays(*(np.atleast_1d(np.asarray(c, dtype=float)) for c in columns))


def _shared_cumulants(log_mu: Floats, shape: float, rate: float, derivatives: bool) -> Floats:
    def evaluate(points: Floats) -> Floats:
        shapes = np.full(len(points), shape)
        return tail_kernels.gamma_count_cumulant_jets(points, shapes, rate, derivatives)

    return interpolate(evaluate, log_mu, _tolerances)


def _tolerances(samples: Floats) -> Floats:
    """Let the three values keep their relative accuracy throughout. Their derivatives follow."""
    sizes = abs(samples).min(axis=2, keepdims=True)
    # The rounding of a large log mass is noise in the moments, which no halving removes.
    sizes[1:] *= 1 + 0.01 * sizes[0]
    sizes[:, 1:] = np.inf
    return _INTERPOLATION_TOLERANCE * sizes
