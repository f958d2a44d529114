"""The fitted distribution of the counts in each row, as plain arrays, and the kernels by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri_exp

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.margin_law import MarginLaw, Sides
from sgdyn.counts.joint.bracket import Corners, bracket_terms, count_pairs, pair_matrix
from sgdyn.counts.joint.copula_moments import conditional_powers, correlations
from sgdyn.counts.joint.latent_cells import cell_ends, copula_logpmf, latent_cell, latent_range
from sgdyn.counts.joint.mixing import Kernel, Laplace, Rank
from sgdyn.counts.joint.waiting_time import WaitingTime
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.joined_jets import chain_apart, independent_product
from sgdyn.counts.numerics.memory import Recall, afresh
from sgdyn.counts.numerics.rectangles import rectangle

COPULA = "gaussian_copula"
# The copula and independent counts have no mixing function.
KERNELS: dict[str, type[Kernel] | None] = {
    "laplace": Laplace,
    "rank": Rank,
    "waiting_time": WaitingTime,
    COPULA: None,
    "independent": None,
}
_BATCH_ROWS = 2**14  # bounds the memory of each thread
_MOST_PROPOSALS = 2**16  # in one round of rejection sampling, beyond one a row


@dataclass(frozen=True)
class JointLaw:
    """Independent counts in each row; subclasses join them."""

    margins: Sequence[MarginLaw]
    omega: Floats  # shape (pairs,), or (pairs, rows) if the dependence varies
    n_jobs: int

    def __len__(self) -> int:
        return len(self.margins[0])

    @property
    def width(self) -> int:
        """The number of the margins' predictors and of the pairs, or 0 without derivatives."""
        of_margins = sum(margin.distribution.width for margin in self.margins)
        return of_margins + len(self.omega) if of_margins else 0

    def integrates(self, n_counts: int) -> bool:
        """Tell whether a probability of that many counts takes a slow and rough lattice rule."""
        return False

    def without_derivatives(self) -> Self:
        """Return the same law, for values alone."""
        if not self.width:
            return self
        return replace(
            self, margins=[MarginLaw(law, self.n_jobs) for law in self._distributions(slice(None))]
        )

    def select(self, positions: Sequence[int]) -> "JointLaw":
        """Return the law of some of the counts, in the given order."""
        margins = [self.margins[position] for position in positions]
        if len(margins) == 1 or not len(self.omega):
            return JointLaw(margins, np.empty(0), self.n_jobs)
        matrix = pair_matrix(self.omega, len(self.margins))[np.ix_(positions, positions)]
        return replace(self, margins=margins, omega=matrix[np.triu_indices(len(margins), 1)])

    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows, which may repeat."""
        margins = [margin.take(rows) for margin in self.margins]
        return replace(self, margins=margins, omega=self._omega_in(rows))

    @np.errstate(all="ignore")
    def logpmf(self, counts: Any) -> Floats:
        """Return the log probability of counts of shape (counts, rows)."""
        counts = np.broadcast_to(np.asarray(counts, float), (len(self.margins), len(self)))
        # The lattice rule shares out its own rows, and shows their progress.
        if len(self) > _BATCH_ROWS and not self.integrates(len(self.margins)):
            return in_batches(
                lambda rows: replace(self.take(rows), n_jobs=1).logpmf(counts[:, rows]),
                len(self),
                _BATCH_ROWS,
                self.n_jobs,
            )
        masses = [margin.logpmf(y) for margin, y in zip(self.margins, counts, strict=True)]
        apart = np.sum(masses, axis=0)
        possible = np.flatnonzero(np.isfinite(apart))
        if len(possible):
            apart[possible] = self._join(possible, counts.take(possible, axis=1), apart[possible])
        return apart

    @np.errstate(all="ignore")
    def boxes(self, rows: Integers, low: Floats, high: Floats, log_unit: Floats) -> Jet:
        """Return the probability that all counts lie in their ranges, in multiples of a unit.

        The ends have shape (counts, boxes) and belong to the ranges. Rows may repeat. If the
        margins have derivatives, the jet is in their predictors and then in `omega`.
        """
        sides = []
        for margin, *ends in zip(self.margins, low, high, strict=True):
            # A range often stays the same while another count runs through its values.
            keys = np.array([rows, *ends])
            fresh = np.r_[True, (keys[:, 1:] != keys[:, :-1]).any(axis=0)]
            found = margin.take(rows[fresh]).log_range(*keys[1:, fresh])
            copies = slice(None) if fresh.all() else fresh.cumsum() - 1
            sides.append(Sides(*(jet.take(copies) for jet in found)))
        chances = self._join_boxes(rows, low, high, sides, log_unit)
        chances.data[:, np.isneginf([side.inside.value for side in sides]).any(axis=0)] = 0
        return chances

    @np.errstate(all="ignore")
    def covariance(self) -> Floats:
        """Return the covariance matrices, shape (counts, counts, rows)."""
        variances = np.array([margin.variance() for margin in self.margins])
        matrix = pair_matrix(self.correlations(), len(variances))
        matrix *= np.sqrt(variances[:, None] * variances)
        return matrix

    def correlations(self) -> Floats:
        """Return the correlation of each pair that has a parameter, shape (pairs, rows)."""
        return np.empty((0, len(self)))

    @np.errstate(all="ignore")
    def last_moments(self, known: Floats) -> tuple[Floats, Floats]:
        """Return the last count's mean and variance, given the others in shape (counts, rows).

        A row is NaN where only a sum over the count's values would give them.
        """
        first, second = self._last_powers(known)
        mean, variance = self.margins[-1].mean(), self.margins[-1].variance()
        return mean + first * np.sqrt(variance), np.maximum(second - first**2, 0) * variance

    @np.errstate(all="ignore")
    def cross_table(self, starts: Sequence[Floats], weights: Floats) -> Floats:
        """Return two counts' expected frequencies in bins, of which the outer ones are open."""
        parts = zip(self.margins, starts, strict=True)
        log_above = [margin.log_sf(edges[1:, None] - 1) for margin, edges in parts]
        return self._cross(log_above, starts, weights)

    def sample(self, rng: np.random.Generator) -> Floats:
        """Draw the counts once in each row, shape (counts, rows)."""
        return np.array([margin.ppf(rng.random(len(self))) for margin in self.margins])

    def _omega_in(self, rows: slice | Integers) -> Floats:
        return self.omega if self.omega.ndim == 1 else self.omega[:, rows]

    @property
    def _columns(self) -> Floats:
        """`omega` with one column for all rows, or one a row."""
        return self.omega[:, None] if self.omega.ndim == 1 else self.omega

    def _distributions(self, rows: slice | Integers | None = None) -> list[Distribution]:
        """Return each count's distribution, in some increasing rows or in all."""
        laws = [margin.distribution for margin in self.margins]
        if rows is None or (not isinstance(rows, slice) and len(rows) == len(self)):
            return laws
        return [law.take(rows) for law in laws]

    def _join(self, rows: Integers, counts: Floats, apart: Floats) -> Floats:
        """Return some rows' log probabilities, given those of independent counts, `apart`."""
        return apart

    def _join_boxes(
        self, rows: Integers, low: Floats, high: Floats, sides: Sequence[Sides], log_unit: Floats
    ) -> Jet:
        """Return `boxes`, given each count's sides."""
        return independent_product([side.inside for side in sides], log_unit)

    def _last_powers(self, known: Floats) -> Floats:
        """Return the first two conditional moments of the last count's standard score."""
        return np.repeat([[0.0], [1.0]], len(self), axis=1)

    def _cross(self, log_above: list[Floats], starts: Sequence[Floats], weights: Floats) -> Floats:
        first, second = (-np.diff(np.exp(logs), axis=0, prepend=1, append=0) for logs in log_above)
        return first * weights @ second.T


@dataclass(frozen=True)
class CopulaLaw(JointLaw):
    """Counts joined by a Gaussian copula, whose latent correlations are `omega`."""

    def integrates(self, n_counts: int) -> bool:
        return n_counts > 2

    def sample(self, rng: np.random.Generator) -> Floats:
        roots = np.linalg.cholesky(pair_matrix(self._columns, len(self.margins)).T)
        scores = rng.standard_normal((len(self.margins), len(self)))
        chances = ndtr(np.einsum("njk,kn->jn", roots, scores))
        return np.array([margin.ppf(u) for margin, u in zip(self.margins, chances, strict=True)])

    def _join(self, rows: Integers, counts: Floats, apart: Floats) -> Floats:
        ends = cell_ends(self._distributions(rows), counts)
        return copula_logpmf(ends, self._omega_in(rows), self.n_jobs)

    def _join_boxes(
        self, rows: Integers, low: Floats, high: Floats, sides: Sequence[Sides], log_unit: Floats
    ) -> Jet:
        cells, omega = [latent_range(*side) for side in sides], self._omega_in(rows)
        ends = np.array([[cell.low.value, cell.high.value] for cell in cells]).swapaxes(0, 1)
        excesses = [cell.excess or Jet.constant(0 * log_unit, cell.low.width) for cell in cells]
        if not cells[0].low.width:
            values = np.array([*ends, [excess.value for excess in excesses]])
            return Jet(copula_logpmf(values, omega, self.n_jobs)[None] - log_unit, 0).exp()
        box = (rectangle(ends[0], ends[1], omega[0], True) - log_unit).exp()
        rho = Jet.predictor(np.broadcast_to(omega[0], len(rows)), 0, 1)
        chances = chain_apart(box, [*(cell[:2] for cell in cells), [rho]])
        if any(cell.excess for cell in cells):
            return chances * independent_product(excesses, 0.0).widen(chances.width)
        return chances

    @np.errstate(all="ignore")
    def correlations(self) -> Floats:
        recalls = [margin.recall for margin in self.margins]
        return correlations(self._distributions(), self.omega, self.n_jobs, recalls)

    def _last_powers(self, known: Floats) -> Floats:
        if len(known) > 1:
            return np.full((2, len(self)), np.nan)
        given, last = self._distributions()

        def interval(rows: slice) -> Floats:
            return latent_cell(given.take(rows), known[0, rows]).values()[:2]

        low, high = in_batches(interval, len(self), _BATCH_ROWS, self.n_jobs)
        rho = np.broadcast_to(self.omega[0], len(self))
        return conditional_powers(last, rho, low, high, self.n_jobs)

    def _cross(self, log_above: list[Floats], starts: Sequence[Floats], weights: Floats) -> Floats:
        far = np.full((1, len(self)), np.inf)
        first, second = (np.vstack([-far, -ndtri_exp(logs), far]) for logs in log_above)
        corners = np.array(np.broadcast_arrays(first[:, None], second))
        low, high = corners[:, :-1, :-1], corners[:, 1:, 1:]
        rho = np.broadcast_to(self.omega[0], low.shape[1:]).ravel()
        cells = rectangle(low.reshape(2, -1), high.reshape(2, -1), rho, False)
        return np.exp(cells.value).reshape(low.shape[1:]) @ weights


@dataclass(frozen=True)
class SarmanovLaw(JointLaw):
    """Counts joined by Sarmanov's bracket."""

    kernel: type[Kernel]
    standardized: bool  # see `Kernel`
    shrinkage: Floats  # the share of `omega` that applies in each row

    @np.errstate(all="ignore")
    def made_valid(self) -> Self:
        """Shrink the dependence in each row until no probability is negative."""

        def lowest_corner(rows: slice) -> Floats:
            ends = [kernel.extremes() for kernel in self._mixing(rows)]
            return Corners(ends, self._omega_in(rows)).values.min(axis=0)

        batch_rows = _BATCH_ROWS >> len(self.margins) // 2  # fewer rows for more corners
        lowest = in_batches(lowest_corner, len(self), batch_rows, self.n_jobs)
        return replace(self, shrinkage=1 / (1 - np.minimum(lowest, 0)))

    def take(self, rows: slice | Integers) -> Self:
        return replace(super().take(rows), shrinkage=self.shrinkage[rows])

    @np.errstate(all="ignore")
    def sample(self, rng: np.random.Generator) -> Floats:
        """Draw the counts once in each row, each given the earlier ones."""
        matrix = pair_matrix(self._columns, len(self.margins))
        counts, psi = np.empty((2, len(matrix), len(self)))
        bracket = np.ones(len(self))
        for k, kernel in enumerate(self._mixing()):
            slope = self.shrinkage * (matrix[k, :k] * psi[:k]).sum(axis=0)
            counts[k] = self._draw_tilted(kernel, slope / bracket, rng)
            psi[k] = kernel.at(counts[k]).value
            bracket += slope * psi[k]
        return counts

    def _draw_tilted(self, kernel: Kernel, tilt: Floats, rng: np.random.Generator) -> Floats:
        """Draw from the margin's mass times 1 + tilt psi, by rejection."""
        ceiling = 1 + (tilt * kernel.extremes()).max(axis=0)
        counts, waiting = np.full(len(tilt), np.nan), np.flatnonzero(np.isfinite(ceiling))
        while len(waiting):
            tries = np.minimum(np.rint(ceiling[waiting]), 1 + _MOST_PROPOSALS // len(waiting))
            rows = np.repeat(waiting, tries.astype(int))
            margin = kernel.margin.take(rows)
            proposed = MarginLaw(margin, self.n_jobs).ppf(rng.random(len(rows)))
            height = 1 + tilt[rows] * self.kernel(margin, self.standardized).at(proposed).value
            refused = rng.random(len(rows)) * ceiling[rows] > height
            done, first = np.unique(rows[~refused], return_index=True)
            counts[done] = proposed[~refused][first]
            waiting = np.setdiff1d(waiting, done, assume_unique=True)
        return counts

    def _mixing(self, rows: slice | Integers | None = None) -> list[Kernel]:
        laws = self._distributions(rows)
        return [self.kernel(law, self.standardized, self.n_jobs) for law in laws]

    def _join(self, rows: Integers, counts: Floats, apart: Floats) -> Floats:
        psi = [kernel.at(y) for kernel, y in zip(self._mixing(rows), counts, strict=True)]
        excess = self.shrinkage[rows] * _pair_sum(psi, self._omega_in(rows))
        return apart + np.log1p(np.maximum(excess, -1))

    def _join_boxes(
        self, rows: Integers, low: Floats, high: Floats, sides: Sequence[Sides], log_unit: Floats
    ) -> Jet:
        parts = zip(self._mixing(), low, high, sides, strict=True)
        psi = [kernel.within(rows, first, last, side) for kernel, first, last, side in parts]
        shrinkage, order = self.shrinkage[rows], 2 * bool(psi[0].width)
        value, gradient, hessian = bracket_terms(
            psi, self._omega_in(rows), shrinkage, order, logarithm=False
        )
        bracket = Jet.constant(1 + shrinkage * (value - 1), len(gradient))
        upper = np.triu_indices(len(gradient))
        bracket.gradient[:] = shrinkage * gradient
        bracket.hessian[upper] = bracket.hessian[upper[::-1]] = hessian[upper]
        return bracket * super()._join_boxes(rows, low, high, sides, log_unit).widen(bracket.width)

    @np.errstate(all="ignore")
    def correlations(self) -> Floats:
        def loading(margin: MarginLaw) -> Floats:
            return self.kernel(margin.distribution, self.standardized, self.n_jobs).loading()

        loadings = [each.recall("loading", compute=partial(loading, each)) for each in self.margins]
        products = [loadings[j] * loadings[k] for j, k in count_pairs(len(loadings))]
        return self._columns * self.shrinkage * np.array(products)

    def _last_powers(self, known: Floats) -> Floats:
        *given, last = self._mixing()
        psi = [kernel.at(y) for kernel, y in zip(given, known, strict=True)]
        matrix = pair_matrix(self._columns, len(self.margins))
        # Given the others, the last count's mass is its margin's times 1 + tilt psi.
        among_given = _pair_sum(psi, matrix[np.triu_indices(len(psi), 1)])
        with_last = (matrix[-1, :-1] * [jet.value for jet in psi]).sum(axis=0)
        tilt = self.shrinkage * with_last / (1 + self.shrinkage * among_given)
        return np.array([tilt * last.loading(), 1 + tilt * last.square_loading()])

    def _cross(self, log_above: list[Floats], starts: Sequence[Floats], weights: Floats) -> Floats:
        sums = []
        for kernel, edges in zip(self._mixing(), starts, strict=True):
            counts, mass = kernel.margin.table()
            terms = mass * np.where(mass > 0, kernel.on_table(kernel.margin, counts, mass), 0)
            bins = np.searchsorted(edges[1:], counts, "right") * len(self)
            bins += np.arange(len(self))[:, None]
            total = np.bincount(bins.ravel(), terms.ravel(), len(edges) * len(self))
            sums.append(total.reshape(len(edges), -1))
        joint = sums[0] * (weights * self.omega[0] * self.shrinkage) @ sums[1].T
        return np.maximum(super()._cross(log_above, starts, weights) + joint, 0)


def _pair_sum(psi: Sequence[Jet], omega: Floats) -> Floats:
    """Return the bracket less 1."""
    return bracket_terms(psi, omega, np.ones(len(psi[0].value)), 0, logarithm=False)[0] - 1


def joint_law(
    margins: Sequence[Distribution],
    omega: Floats,
    kernel: str,
    standardized: bool = False,
    n_jobs: int = 1,
    shrinkage: Floats | None = None,
    recalls: Sequence[Recall] = (),
) -> JointLaw:
    """Return the law under a named kernel, valid in every row unless `shrinkage` is given.

    `omega` may have a column a row.
    """
    parts = zip(margins, recalls or [afresh] * len(margins), strict=True)
    laws = [MarginLaw(margin, n_jobs, recall) for margin, recall in parts]
    if mixing := KERNELS[kernel]:
        shares = np.broadcast_to(1.0 if shrinkage is None else shrinkage, len(laws[0]))
        law = SarmanovLaw(laws, omega, n_jobs, mixing, standardized, shares)
        return law.made_valid() if shrinkage is None else law
    return (CopulaLaw if kernel == COPULA else JointLaw)(laws, omega, n_jobs)
