"""The effects of changes in the regressors on a target, and their derivatives."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from sgdyn._base.parallel import Progress, single_threaded_blas
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.numerics.jets import Jet
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.predict.changes import ColumnsByPlace, Jump, Slope, with_columns
from sgdyn.sarmanov.predict.targets import Target

# Rows at a limit are within about 1e-8 of it. An effect that moves by more, relative to its size
# and absolutely, depends on where the fit stopped.
_UNMOVED, _NEGLIGIBLE_EFFECT = 1e-5, 1e-8

Changes = list[tuple[Target, list[Slope | Jump]]]


class EffectPlace:
    """Where effects are taken: in all the rows, or in one row that stands for them."""

    def __init__(self, spec: CountSpec, rows: Rows, at: str, method: str) -> None:
        self._spec, self._method, self._each = spec, method, at == "all"
        self._reduce = reduce = _reducer(at, rows.weights)
        central = _reducer("mean", rows.weights) if at == "zero" else reduce
        self._rows = rows
        if at not in ("overall", "all"):
            designs = [np.array([*map(reduce, design.T)]).T for design in rows.designs]
            offsets, exposures = (
                [None if values is None else central(values) for values in by_count]
                for by_count in (rows.offsets, rows.exposures)
            )
            first = rows.take(slice(1))
            if rows.effects is not None:
                # Their average as multipliers, which noise does not bias and a 0 does not swamp
                average = logsumexp(rows.effects, 0, rows.weights[:, None] / rows.weights.sum())
                first = replace(first, effects=average[None])
            self._rows = replace(first, designs=designs, offsets=offsets, exposures=exposures)
        self.weights = self._rows.weights / self._rows.weights.sum()

    def _with(self, columns: ColumnsByPlace) -> Rows:
        reduced = {at: self._reduce(values) for at, values in columns.items()}
        return with_columns(self._rows, reduced)

    def effects(
        self, params: Floats, changes: Changes, gradients: bool = False
    ) -> tuple[Floats, Floats]:
        """Return the effects of each target's changes, and their Jacobian if it is asked for."""
        found: list[tuple[Floats, Floats]] = []
        n_changes = sum(len(of_target) for _, of_target in changes)
        progress = Progress(n_changes, "Effects", None if gradients else False)
        with progress, single_threaded_blas():  # the products are too small to share out
            for target, of_target in changes:
                for effect in self._on_target(params, target, of_target, gradients):
                    found.append(effect)
                    progress.advance()
        effects, jacobian = map(np.array, zip(*found, strict=True))
        return effects, jacobian

    def depend_on(self, drift: Floats, params: Floats, changes: Changes) -> Flags:
        """Flag the effects that change as held coefficients move further towards their limits."""
        if not drift.any():
            return np.zeros(sum(len(of_target) for _, of_target in changes), bool)
        here, there = (self.effects(at, changes)[0] for at in (params, params + drift))
        gaps, sizes = (
            np.abs(values).reshape(len(values), -1).max(axis=1) for values in (there - here, here)
        )
        return gaps > _UNMOVED * sizes + _NEGLIGIBLE_EFFECT

    def _on_target(
        self, params: Floats, target: Target, changes: list[Slope | Jump], gradients: bool
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield each change's effect on one target, with its gradient."""
        moves = [list(self._moves(target, change)) for change in changes]
        bent = {move[0] for of_change in moves for move in of_change if gradients}
        if any(isinstance(change, Slope) for change in changes):
            jet = self._jet(params, target, self._rows, bent)
            # A column that moves alike in all rows, as most do, needs only these averages.
            averages = jet.gradient @ self.weights
            bends = {k: self._average(self._rows, target, jet.hessian[k]) for k in bent}
        start: tuple[ColumnsByPlace, Floats, Floats] | None = None
        for change, of_change in zip(changes, moves, strict=True):
            if isinstance(change, Jump):
                # A factor's categories all start from its baseline.
                if start is None or not _are_equal(start[0], change.before):
                    start = change.before, *self._level(params, target, change.before)
                values, gradient = self._level(params, target, change.after)
                yield (
                    self._pool(values - start[1]) / change.size,
                    (gradient - start[2]) / change.size,
                )
                continue
            effect, gradient = np.zeros(len(self.weights) if self._each else ()), 0 * params
            # Each predictor's own speed. Those of a year's powers nearly cancel, and must do so
            # here, before their rounding errors are multiplied by those powers again.
            speeds: dict[int, Floats] = {}
            for predictor, place, move in of_change:
                if len(move) == 1 and not self._each:
                    slope = averages[predictor] * move[0]
                else:
                    slope = self._pool(jet.gradient[predictor] * move)
                effect = effect + params[place] * slope
                if gradients:
                    gradient[place] += slope
                    speeds[predictor] = speeds.get(predictor, 0) + params[place] * move
            for predictor, speed in speeds.items():
                if len(speed) == 1:
                    gradient += bends[predictor] * speed[0]
                else:
                    gradient += self._average(self._rows, target, jet.hessian[predictor] * speed)
            yield effect, gradient

    def _jet(self, params: Floats, target: Target, rows: Rows, bent: Collection[int]) -> Jet:
        jet = target.jet(params, rows, bent)
        if not self._method.startswith("ey"):
            return jet
        if target.is_costly and not (jet.value > 0).all():
            raise ValueError(
                f"method={self._method!r} takes the logarithm of {target.title}, which is not "
                "positive in every row. Use 'dydx' or 'dyex'."
            )
        return jet.log()

    def _level(
        self, params: Floats, target: Target, columns: ColumnsByPlace
    ) -> tuple[Floats, Floats]:
        """Return a target with some columns replaced, and the gradient of its average."""
        rows = self._with(columns)
        jet = self._jet(params, target, rows, ())
        return jet.value, self._average(rows, target, jet.gradient)

    def _average(self, rows: Rows, target: Target, by_predictor: Floats) -> Floats:
        """Turn the rows' derivatives in the predictors into their average's in the parameters."""
        gradient = np.zeros(self._spec.parameters.size)
        for block, slopes in zip(target.predictors, by_predictor, strict=True):
            gradient[block.params] = (slopes * self.weights) @ rows.design(block.design)
        return gradient

    def _pool(self, by_row: Floats) -> Floats:
        return by_row if self._each else self.weights @ by_row

    def _moves(self, target: Target, change: Slope | Jump) -> Iterator[tuple[int, int, Floats]]:
        """Yield each column that slides: its predictor, its coefficient's place, and its speed."""
        if isinstance(change, Jump):
            return
        scale = self._reduce(change.values) if self._method.endswith("ex") else 1.0
        for predictor, block in enumerate(target.predictors):
            for (design, column), derivative in change.derivatives.items():
                if design == block.design:
                    yield predictor, block.params.start + column, self._reduce(derivative) * scale


def _are_equal(first: ColumnsByPlace, second: ColumnsByPlace) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(values, second[at]) for at, values in first.items()
    )


def _reducer(at: str, weights: Floats) -> Callable[[Floats], Floats]:
    """Return what takes a column to the place of the effects. A constant stays as it is."""

    def reduce(column: Floats) -> Floats:
        if at in ("overall", "all"):
            return column
        if np.ptp(column) <= 1e-8 * abs(column[0]):
            return column[:1]
        if at == "median":
            order = np.argsort(column)
            cumulative = np.cumsum(weights[order])
            half = cumulative[-1] / 2
            ends = [np.searchsorted(cumulative, half, side) for side in ("left", "right")]
            return column[order[ends]].mean(keepdims=True)
        return np.array([np.average(column, weights=weights) if at == "mean" else 0.0])

    return reduce
