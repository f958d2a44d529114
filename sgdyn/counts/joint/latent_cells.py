"""The Gaussian copula: each count is the interval in which a latent standard normal falls.

The count y has the interval from Phi^-1(F(y - 1)) to Phi^-1(F(y)). The latent normals are
correlated, so the probability of several counts is that of a rectangle or box.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Flags, Floats
from sgdyn._native import tail_kernels
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.joint.bracket import pair_matrix
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.rectangles import box_log_probabilities, rectangle

# Over a latent interval this narrow the density is constant to ten digits, and its width is still
# known to eleven.
_LEAST_WIDTH = 1e-5
_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


class LatentCell(NamedTuple):
    """The interval of a standard normal that gives one count in each row."""

    low: Jet
    high: Jet
    log_mass: Jet  # the count's
    excess: Jet | None  # `log_mass` less that of the interval, if some interval has been widened

    def values(self) -> Floats:
        """Return the two ends and the interval's own log mass, shape (3, rows)."""
        excess = self.excess.value if self.excess else 0
        return np.array([self.low.value, self.high.value, self.log_mass.value - excess])


def latent_cell(margin: Distribution, counts: Floats) -> LatentCell:
    """Place each count on the normal scale."""
    mass, beyond, upper = margin.split(counts)
    return _widened(*_ends(mass, beyond, upper, counts <= margin.lowest), mass)


def latent_range(below: Jet, inside: Jet, above: Jet) -> LatentCell:
    """Place ranges of counts on the normal scale, given their log masses and those on each side."""
    # The ends follow from one tail, which must be the smaller unless the range holds most mass.
    upper = (above.value < below.value) != (inside.value > np.log(0.5))
    low, high = _ends(inside, above.where(upper, below), upper, np.isneginf(below.value))
    return _widened(low, high.where(above.value != -np.inf, np.inf), inside)


def _ends(mass: Jet, beyond: Jet, upper: Flags, is_lowest: Flags) -> tuple[Jet, Jet]:
    cell, tail = np.ascontiguousarray(mass.data), np.ascontiguousarray(beyond.data)
    sides, firsts = upper.view(np.uint8), is_lowest.view(np.uint8)
    low, high = tail_kernels.latent_end_jets(cell, tail, sides, firsts)
    return Jet(low, mass.width), Jet(high, mass.width)


def _widened(low: Jet, high: Jet, mass: Jet) -> LatentCell:
    narrow = high.value - low.value < _LEAST_WIDTH
    if not narrow.any():
        return LatentCell(low, high, mass, None)
    # An unlikely count just above a pile of extra zeros has an interval that rounding closes. The
    # other counts' law is the same all over a slightly wider one, which stands in for it.
    middle = (low.where(narrow, 0.0) + high.where(narrow, 0.0)) * 0.5
    excess = mass + middle * middle * 0.5 + (_LOG_ROOT_TWO_PI - np.log(_LEAST_WIDTH))
    return LatentCell(
        (middle - _LEAST_WIDTH / 2).where(narrow, low),
        (middle + _LEAST_WIDTH / 2).where(narrow, high),
        mass,
        excess.where(narrow, 0.0),
    )


def latent_means(low: Floats, high: Floats, log_mass: Floats) -> Floats:
    """Return the mean of a standard normal within each interval."""
    at_low, at_high = np.exp(-0.5 * np.array([low, high]) ** 2 - log_mass - _LOG_ROOT_TWO_PI)
    return at_low - at_high


def cell_ends(margins: Sequence[Distribution], counts: Floats) -> Floats:
    """Return the counts' lower ends, upper ends and `excess`, shape (3, counts, rows)."""
    values = np.zeros((3, *counts.shape))
    for k, (low, high, _, excess) in enumerate(map(latent_cell, margins, counts)):
        values[0, k], values[1, k] = low.value, high.value
        values[2, k] = excess.value if excess else 0
    return values


def copula_logpmf(cells: Floats, omega: Floats, n_jobs: int) -> Floats:
    """Return the log probability of all the counts together, given their `cell_ends`.

    `omega` may have a column a row.
    """
    low, high, excess = np.ascontiguousarray(cells)
    if len(low) == 2:
        return rectangle(low, high, omega[0], False).value + excess.sum(axis=0)
    with Progress(low.shape[1], "full likelihood", None) as progress:
        boxes = box_log_probabilities(low, high, pair_matrix(omega, len(low)), n_jobs, progress)
    return boxes + excess.sum(axis=0)


def valid_ranges(omega: Floats, n_counts: int) -> Floats:
    """Return how far each correlation can go with the others held, shape (pairs, 2)."""
    precision = np.linalg.inv(pair_matrix(omega, n_counts))
    j, k = np.triu_indices(n_counts, 1)
    size = np.sqrt(precision[j, j] * precision[k, k])
    return omega[:, None] - 1 / (precision[j, k][:, None] + np.outer(size, [1, -1]))
