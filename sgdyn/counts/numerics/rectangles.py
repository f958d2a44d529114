"""Log probabilities of rectangles and boxes under correlated standard normal scores."""

from functools import cache

import numpy as np

from sgdyn._base.parallel import Progress, thread_map
from sgdyn._base.types import Floats
from sgdyn._native import tail_kernels
from sgdyn.counts.numerics.jets import Jet

_LATTICE_POINTS = 1024  # draws for each box, which trade its accuracy against time
_BOXES_PER_CHUNK = 256  # one thread's task, and one step of the progress bar
# Multiples of their square roots fill the unit cube evenly.
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29)


def rectangle(
    lower: Floats, upper: Floats, rho: float | Floats, derivatives: bool, *, fixed: bool = False
) -> Jet:
    """Return the log probability that two standard normal scores lie in each rectangle.

    The ends have shape (2, rows), and may be infinite. The correlation `rho` is one number or one a
    row, strictly between -1 and 1. The jet is in (lower[0], upper[0], lower[1], upper[1], rho),
    with derivatives of 0 in an infinite end, or in rho alone if the ends are `fixed`. An empty
    rectangle has the value -inf, and no meaningful derivatives.

    Mehler's series in Hermite polynomials serves the rows where a bound on its terms shows that
    they do not cancel. The others, and all rows once abs(rho) passes 0.9, are integrated along the
    minor axis of the density, outwards from their densest point, at several times the cost.

    The probability has a relative error below 1e-10, or the rounding of its logarithm if that is
    more. The derivatives come from differences between corners, so a side of width w costs them a
    factor 1 / w of their accuracy.
    """
    lower, upper = _as_ends(lower, upper, 2)
    if not np.all(np.abs(rho) < 1):
        raise ValueError(f"rho must lie strictly between -1 and 1, not {rho}.")
    rhos = np.broadcast_to(np.asarray(rho, float), lower.shape[1])
    width = derivatives * (1 if fixed else 5)
    return Jet(tail_kernels.rectangle_jets(lower, upper, rhos, width), width)


def box_log_probabilities(
    lower: Floats, upper: Floats, correlation: Floats, n_jobs: int, progress: Progress
) -> Floats:
    """Return the log probability that up to ten standard normal scores lie in each box.

    The ends have shape (scores, rows), and may be infinite. `correlation` is one matrix, or has
    shape (scores, scores, rows). An empty box gives -inf. `progress` advances by one a row, and the
    number of threads does not change the result.

    Each score is conditioned on those before it, the least likely first (Genz 1992), and drawn
    with the exponential tilt that keeps the relative error small in the tails (Botev 2017). The
    draws come from a fixed lattice. A row's position sets the lattice's shift, so that errors
    cancel in a sum over similar rows; equal boxes therefore agree only to the rule's accuracy.
    That is too rough for finite differences.
    """
    size = len(correlation)
    lower, upper = _as_ends(lower, upper, size)
    if size > len(_PRIMES):
        raise ValueError(f"A box has at most {len(_PRIMES)} scores, not {size}.")
    matrices = np.asarray(correlation, float).T
    if matrices.shape[-2:] != (size, size) or not (np.linalg.eigvalsh(matrices) > 0).all():
        raise ValueError("The correlation matrix must be positive definite.")
    matrices = np.broadcast_to(matrices, (lower.shape[1], size, size))
    lattice, positions = _lattice(size), np.arange(lower.shape[1], dtype=float)
    result = np.empty(len(positions))

    def integrate(start: int) -> None:
        rows = slice(start, start + _BOXES_PER_CHUNK)
        shifts = (positions[rows, None] + 1) * np.sqrt(_PRIMES[:size]) % 1
        result[rows] = tail_kernels.box_integrals(
            lower[:, rows], upper[:, rows], matrices[rows].copy(), lattice, shifts
        )
        progress.advance(len(shifts))

    starts = range(0, len(result), _BOXES_PER_CHUNK)
    with thread_map(n_jobs, len(starts)) as map_chunks:
        list(map_chunks(integrate, starts))
    result[(lower >= upper).any(axis=0)] = -np.inf
    return result


def _as_ends(lower: Floats, upper: Floats, size: int) -> tuple[Floats, Floats]:
    lower, upper = np.asarray(lower, dtype=float), np.asarray(upper, dtype=float)
    if lower.ndim != 2 or len(lower) != size or lower.shape != upper.shape:
        raise ValueError(
            f"The ends must both have shape ({size}, rows), not {lower.shape} and {upper.shape}."
        )
    return lower, upper


@cache
def _lattice(size: int) -> Floats:
    """Build a rank-one lattice a coordinate at a time, each minimising the worst-case error."""
    candidates = np.outer(np.arange(1, _LATTICE_POINTS // 2, 2), np.arange(_LATTICE_POINTS))
    points = candidates % _LATTICE_POINTS / _LATTICE_POINTS
    bernoulli = points**2 - points + 1 / 6
    product = np.ones(_LATTICE_POINTS)
    chosen = []
    for position in range(size):
        # Rounded, so that a tie breaks the same way on every machine.
        chosen.append(np.argmin((bernoulli * product).sum(axis=1).round(10)))
        product *= 1 + bernoulli[chosen[-1]] / (1 + position)
    return points[chosen]
