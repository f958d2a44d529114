"""One count's slopes and absorbed effects, by Poisson pseudo-maximum likelihood.

This needs only that the mean be right. Unlike any other family's likelihood it gives consistent
slopes however few rows each level has (Hausman, Hall and Griliches 1984; Wooldridge 1999).

Each main level's means add up to its counts, so they are its total times *shares* that do not
involve its effect. Newton's method then works on the slopes and the other factors' effects:

1. Centre the regressors within the main levels, weighting by the shares.
2. Regress them, and the residuals, on the other factors' dummies, by conjugate gradients.
3. Take the step for the slopes from what is left, and that for the effects from the regressions.
4. If the step only lowers the means of some zeros, no finite estimate fits those rows. They are
   *separated*: leave them out, and hold any slope that the rest cannot identify.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from sgdyn._base.types import Flags, Floats
from sgdyn._native import gram_kernels, level_kernels
from sgdyn.counts.absorbed.levels import Levels

_LAST_MOVE = 1e-5  # of a log mean; such a step leaves an error of about its square
# Newton's decrement, for each event, below which a step is short enough to take on trust
_NEAR = 1e-7
# A step has found separated rows if it lowers them by about 1, and moves no other row this much.
_SEPARATING_MOVE, _UNMOVED = -0.5, 1e-7
_PUSH = 10.0  # further steps that take separated rows from a mean of 1e-7 to below 1e-11
# Conjugate gradients stop at this share of a column's squared size: the first for the rank and the
# standard errors, and the second for early steps, which need only point the right way.
_TIGHT, _LOOSE = 1e-14, 1e-4
_MOST_GRADIENT_STEPS = 10_000  # factors that few rows link take hundreds
# A regressor is unidentified if this little of its variation within the main levels is its own,
_LEAST_SHARE = 1e-10
_ROUNDING = 1e-24  # or if that variation is rounding error beside its size.
_INVOLVED = 1e-4  # of a flat direction; a smaller part in it is rounding error
_LONGEST_FIRST_MOVE, _MOST_HALVINGS = 10.0, 40  # a longer move of a log mean is seldom accepted
_SWEEPS = 2  # of proportional fitting, which bring very unequal effects within Newton's reach


@dataclass(kw_only=True)
class Unidentified(Exception):
    """The effects and the earlier regressors leave nothing of some regressors."""

    columns: list[int]
    position: int = 0  # which count it is


@dataclass
class Means:
    """One count's fit. Arrays of rows are in the order of `Levels`."""

    slopes: Floats
    main_effects: Floats  # minus infinity for a level whose count is always 0
    other_effects: Floats  # likewise
    shares: Floats  # each row's mean over its main level's total, even if that is 0
    totals: Floats  # each main level's weighted count
    other_totals: Floats  # and each other level's
    log_divisors: Floats  # of the shares
    weights: Floats  # the rows' own, but 0 where another factor or a regressor separates them
    fitted: Floats  # the means, and 0 in the rows that are left out
    within: Floats  # what the effects leave of the regressors, shape (slopes, rows)
    # How far each level's effect falls as each slope rises, shape (levels, slopes)
    main_responses: Floats
    other_responses: Floats
    inverse: Floats  # of the slopes' information, with zeros for those that are held
    flat: Floats  # moves of the slopes that change no row that is kept, shape (any, slopes)
    converged: bool
    iterations: int
    decrement: float  # about twice the log-likelihood that was left to gain


def fit_means(
    levels: Levels,
    design: Floats,
    counts: Floats,
    weights: Floats,
    offset: Floats | None,
    maxiter: int,
    start: Means | None = None,
) -> Means:
    """Fit sorted rows, or raise `Unidentified`.

    `design` has shape (slopes, rows). It alone is in the user's order, which saves a copy.
    """
    with np.errstate(all="ignore"):
        return _Newton(levels, design, counts, weights, offset, start).run(maxiter)


def information_of_rows(levels: Levels, means: Means, counts: Floats, kept: Flags) -> Floats:
    """Return what the `kept` rows alone say about the slopes, once they have fitted the effects."""
    with np.errstate(all="ignore"):
        # What the effects leave of the regressors serves as well as they do, in the user's order.
        design = np.empty_like(means.within)
        design[:, slice(None) if levels.order is None else levels.order] = means.within
        at_fit = np.log(np.maximum(means.shares, 1e-300))
        return _Newton(levels, design, counts, means.weights * kept, at_fit, None).information()


class _Newton:
    """The state of the search. `index` is each row's log mean, up to a constant in its level."""

    def __init__(
        self,
        levels: Levels,
        design: Floats,
        counts: Floats,
        weights: Floats,
        offset: Floats | None,
        start: Means | None,
    ) -> None:
        self._levels, self._design, self._counts, self._offset = levels, design, counts, offset
        self._events = weights * counts
        self._totals, self._size = levels.main_sums(weights, counts), len(design)
        self._row_totals = levels.spread(self._totals)
        self._other_totals = levels.other_sums(weights, counts[None])[:, 0]
        self._weights = weights
        if (empty := self._other_totals == 0).any():
            self._weights = weights * (levels.add_others(1.0 * empty, 0 * weights) == 0)
        self._within, self._shares = levels.sort(design, copy=True), np.empty(len(counts))
        self._level_means = np.zeros((self._size, len(self._totals)))  # taken out of `_within`
        lanes = level_kernels.LANES
        # The regressions of step 2: a column for each regressor, and then the residuals'
        self._regressions = np.zeros((levels.n_others, -(-(self._size + 1) // lanes) * lanes))
        self._free, self._flat = np.ones(self._size, bool), np.empty((0, self._size))
        self._slopes: Floats = np.zeros(self._size)
        self._effects: Floats = np.zeros(levels.n_others)
        if start:
            self._slopes = start.slopes.copy()
            self._effects = np.nan_to_num(start.other_effects, neginf=0)
        self._index = self._exact_index()
        self._objective = self._evaluate(self._index)
        for places in [] if start else [*levels.places.values()] * _SWEEPS:
            fitted = levels.other_sums(self._weights * self._row_totals, self._shares[None])[:, 0]
            step = np.zeros(levels.n_others)
            step[places] = np.nan_to_num(np.log(self._other_totals / fitted), False, 0, 0, 0)[
                places
            ]
            self._effects += step
            self._objective = self._evaluate(levels.add_others(step, self._index))

    def _exact_index(self) -> Floats:
        index = self._levels.add_others(
            self._effects, self._levels.sort(self._slopes @ self._design)
        )
        return index if self._offset is None else index + self._offset

    def _evaluate(self, index: Floats) -> float:
        """Set the shares, and return the log-likelihood up to a constant."""
        starts = self._levels.starts
        self._log_divisors = level_kernels.share_out(starts, index, self._weights, self._shares)
        return float(self._events @ index - self._totals @ self._log_divisors)

    def information(self) -> Floats:
        self._linearize(_TIGHT, self._totals.sum())
        return self._information

    def run(self, maxiter: int) -> Means:
        n_events, converged = self._totals.sum(), False
        decrement, checks_rank, has_separated = n_events, True, False
        for iteration in range(1, maxiter + 1):  # noqa: B007
            tolerance = (
                _TIGHT if checks_rank else np.clip((decrement / n_events) ** 2, _TIGHT, _LOOSE)
            )
            gradient, other_gradient, variation = self._linearize(tolerance, decrement)
            if checks_rank:
                self._hold_unidentified(variation)
                if not (self._free.all() or has_separated):
                    raise Unidentified(columns=np.flatnonzero(~self._free).tolist())
            regressions, residuals = (
                self._regressions[:, : self._size],
                self._regressions[:, self._size],
            )
            gradient -= other_gradient @ regressions
            step = self._invert() @ gradient
            other_step = residuals - regressions @ step
            decrement, checks_rank = float(gradient @ step + other_gradient @ residuals), False
            move = self._levels.add_others(other_step, step @ self._within)
            if decrement > _NEAR * n_events:
                length = self._search(move)
            else:
                level_kernels.center(self._levels.starts, self._portions, move[None])
                moved = np.where(self._curvatures > 0, move, 0)
                length, converged = 1.0, max(moved.max(), -moved.min()) < _LAST_MOVE
                if not converged and self._leave_out_separated(moved):
                    length, checks_rank, has_separated = _PUSH, True, True
                self._index += length * move
                self._objective = self._evaluate(self._index)
            self._slopes += length * step
            self._effects += length * other_step
            if converged or not length:
                break
        return self._finish(converged, iteration, decrement)

    def _linearize(self, tolerance: float, decrement: float) -> tuple[Floats, Floats, Floats]:
        """Take steps 1 and 2. Return both gradients, and each regressor's centred variation."""
        levels, size = self._levels, self._size
        self._portions = self._weights * self._shares
        self._curvatures = curvatures = self._portions * self._row_totals
        residuals = self._events - curvatures
        self._level_means += level_kernels.center(levels.starts, self._portions, self._within)
        gradient, information = np.zeros(size), np.zeros((size, size))
        if size:
            sums = gram_kernels.assemble(
                [self._within], residuals[None], curvatures[None, None], np.array([len(residuals)])
            )
            gradient, information = sums[0][0], sums[1][0]
        variation, targets = np.diag(information), np.zeros_like(self._regressions)
        if levels.n_others:
            diagonal = levels.other_sums(self._row_totals, self._portions[None])[:, 0]
            targets[:, :size] = levels.other_sums(curvatures, self._within)
            targets[:, size] = self._other_totals - diagonal
            # The residuals' column is the next step, which is smaller than the last one.
            sizes = np.ones(targets.shape[1])
            sizes[:size], sizes[size] = variation, max(decrement, _TIGHT * self._totals.sum())
            left = self._regress(targets, diagonal, tolerance * sizes)
            # In this form the error is of the second order in that of the regressions.
            explained = self._regressions[:, :size].T @ (targets + left)[:, :size]
            information = information - (explained + explained.T) / 2
        self._information = information
        return gradient, targets[:, size], variation

    def _regress(self, targets: Floats, diagonal: Floats, tolerances: Floats) -> Floats:
        """Improve the regressions by preconditioned conjugate gradients; return what is left."""
        levels, solution = self._levels, self._regressions

        def times(vectors: Floats) -> Floats:
            return level_kernels.curvature_times(
                levels.starts, levels.others, self._portions, self._totals, vectors
            )

        solution[:, self._size] = 0
        scaling = np.where(diagonal > 0, 1 / diagonal, 0)[:, None]
        left = targets - times(solution) if solution.any() else targets.copy()
        direction = scaling * left
        norms = np.einsum("lc,lc->c", left, direction)
        for _ in range(_MOST_GRADIENT_STEPS):
            if not (active := norms > tolerances).any():
                break
            product = times(direction)
            bends = np.einsum("lc,lc->c", direction, product)
            lengths = np.where(active & (bends > 0), norms / bends, 0)
            solution += lengths * direction
            left -= lengths * product
            scaled, before = scaling * left, norms
            norms = np.where(lengths > 0, np.einsum("lc,lc->c", left, scaled), 0)
            direction = scaled + np.where(lengths > 0, norms / before, 0) * direction
        return left

    def _hold_unidentified(self, variation: Floats) -> None:
        """Eliminate one regressor after another, and hold those of which nothing is left."""
        squares = np.einsum("kn,kn->k", self._design, self._design) * self._curvatures.mean()
        varies = variation > _ROUNDING * squares
        scale = np.sqrt(np.where(varies, variation, squares) + 1e-300)
        left = self._information * np.outer(varies / scale, varies / scale)
        directions = np.eye(self._size)
        for j in range(self._size):
            self._free[j] = left[j, j] > _LEAST_SHARE
            if self._free[j]:
                ratios = left[j + 1 :, j, None] / left[j, j]
                left[j + 1 :] -= ratios * left[j]
                directions[j + 1 :] -= ratios * directions[j]
        flat = directions[~self._free]
        self._flat = np.where(np.abs(flat) > _INVOLVED, flat, 0) / scale * scale[~self._free, None]

    def _invert(self) -> Floats:
        inverse, kept = np.zeros_like(self._information), np.ix_(self._free, self._free)
        if self._free.any():
            inverse[kept] = cho_solve(cho_factor(self._information[kept]), np.eye(self._free.sum()))
        return inverse

    def _search(self, move: Floats) -> float:
        """Take as much of a step as raises the likelihood, and return that share."""
        length = 1.0
        for attempt in range(_MOST_HALVINGS):
            index = self._index + (length * move if attempt else move)
            if (objective := self._evaluate(index)) >= self._objective:
                self._index, self._objective = index, objective
                return length
            length = min(length / 2, _LONGEST_FIRST_MOVE / np.abs(move).max())
        return 0.0

    def _leave_out_separated(self, moved: Floats) -> bool:
        separated = moved < _SEPARATING_MOVE
        if not separated.any() or max(moved.max(), -moved[self._counts > 0].min()) > _UNMOVED:
            return False
        self._weights = np.where(separated, 0, self._weights)
        return True

    def _finish(self, converged: bool, iterations: int, decrement: float) -> Means:
        levels, responses = self._levels, self._regressions[:, : self._size]
        if levels.n_others:
            for column, response in zip(self._within, responses.T, strict=True):
                levels.add_others(-response, column)
            self._level_means += level_kernels.center(levels.starts, self._portions, self._within)
        self._evaluate(self._exact_index())
        if not self._weights.all():
            self._shares[self._weights == 0] = 0
        return Means(
            slopes=self._slopes,
            main_effects=np.log(self._totals) - self._log_divisors,
            other_effects=np.where(self._other_totals > 0, self._effects, -np.inf),
            shares=self._shares,
            totals=self._totals,
            other_totals=self._other_totals,
            log_divisors=self._log_divisors,
            weights=self._weights,
            fitted=self._shares * self._row_totals,
            within=self._within,
            main_responses=self._level_means.T,
            other_responses=responses,
            inverse=self._invert(),
            flat=self._flat,
            converged=bool(converged),
            iterations=iterations,
            decrement=decrement,
        )
