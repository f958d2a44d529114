"""A costly prediction in many rows, interpolated between a few made-up ones.

Rows differ only in their linear predictors, of which two or three usually vary. An event's chance
is a smooth function of those, so a grid of some hundred rows gives it to ten digits in any number.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.families.equation import log_shift
from sgdyn.counts.numerics.batches import distinct_points, in_batches
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.surfaces import ROWS_PER_NODE, Surface
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.predict.laws import Nudges, all_predictors

_TOLERANCE = 1e-10  # about that of the sums and rectangles themselves
# Slopes are printed as effects, and curvatures enter only those effects' standard errors.
_SLOPE_SHARE, _BEND_SHARE = 1e-8, 1e-5
_MOST_NODES = 50_000  # a larger grid takes longer to evaluate in a row than the row itself
_MARGIN = 0.03  # of a box's width, which leaves room for nudges
_BATCH_ROWS = 2**14  # one thread's task


class AcrossRows:
    """Remembers the grids of one prediction, so that other rows and nudges can use them."""

    _shares: Floats | float = 0.0  # of each value's size, which its tolerance grows by

    def __init__(self, spec: CountSpec, places: Sequence[int], in_logs: bool) -> None:
        self._spec, self._places, self._in_logs = spec, places, in_logs
        # By the values of the predictors that do not vary, with None for those that do
        self._surfaces: dict[tuple[float | None, ...], Surface] = {}
        # The rows and parameters of the last call, and their predictors, which each nudge needs
        self._last: tuple[Rows, Floats, dict[int, Floats] | None] | None = None
        self._asked = 0  # distinct rows so far
        self._failed_at = 0  # the same, when a grid last failed

    def __call__(
        self, exact: Callable[[Rows, Nudges], Floats], params: Floats, rows: Rows, nudges: Nudges
    ) -> Floats:
        """Return `exact(rows, nudges)`, shape (values, rows), from a grid if one serves."""
        if not (self._last and self._last[0] is rows and np.array_equal(self._last[1], params)):
            self._last = rows, params.copy(), self._linear(params, rows)
        if (linear := self._last[2]) is None:
            return exact(rows, nudges)
        points = linear | {k: linear[k] + step for k, step in nudges.items() if k in linear}
        varying = [k for k, values in points.items() if np.ptp(values)]
        first, n_jobs = rows.take(slice(1)), self._spec.n_jobs

        def at_points(grid: Floats) -> Floats:
            wanted = {k: values[:1] for k, values in points.items()}
            wanted |= dict(zip(varying, grid, strict=True))
            copies = first.take(np.zeros(grid.shape[1], np.intp))
            return exact(copies, {k: wanted[k] - linear[k][0] for k in wanted})

        if not varying:
            return at_points(np.empty((0, 1))).repeat(len(rows), axis=1)
        at = np.array([points[k] for k in varying])
        key = tuple(None if k in varying else values[0] for k, values in points.items())
        at, copies = distinct_points(at)
        self._asked += at.shape[1]
        if surface := self._covering(key, lambda grid: self._smoothed(at_points(grid)), at):
            return in_batches(
                lambda part: self._read(surface, at[:, part]), at.shape[1], _BATCH_ROWS, n_jobs
            )[:, copies]
        return exact(rows, nudges) if isinstance(copies, slice) else at_points(at)[:, copies]

    def _smoothed(self, values: Floats) -> Floats:
        """Return what is interpolated in place of the values."""
        return np.log(values) if self._in_logs else values

    def _read(self, surface: Surface, points: Floats) -> Floats:
        """Return the values at some points, from a surface of `_smoothed` ones."""
        return np.exp(surface(points)) if self._in_logs else surface(points)

    def _covering(
        self, key: tuple[float | None, ...], on_grid: Callable[[Floats], Floats], points: Floats
    ) -> Surface | None:
        box, known = np.array([points.min(axis=1), points.max(axis=1)]), self._surfaces.get(key)
        margin = _MARGIN * np.outer([-1, 1], box[1] - box[0])
        if known is not None:
            beyond = np.array([box[0] < known.box[0], box[1] > known.box[1]])
            if not beyond.any():
                return known
            # Others are likely to follow these points outwards.
            box, margin = np.where(beyond, box, known.box), 4 * margin * beyond
        # After a failure only twice the work justifies another try.
        if self._asked < 2 * self._failed_at:
            return None
        most = min(self._asked / ROWS_PER_NODE, _MOST_NODES)
        # A nudge of a predictor that all rows share hardly changes the grid that they need.
        like = next((each for each in self._surfaces.values() if each.box.shape == box.shape), None)
        try:
            surface = Surface.within(on_grid, box + margin, _TOLERANCE, most, self._shares, like)
        except ValueError:  # a made-up row may be refused where no real one is
            surface = None
        if surface is None:
            self._failed_at = self._asked
        else:
            self._surfaces[key] = surface
        return surface

    def _linear(self, params: Floats, rows: Rows) -> dict[int, Floats] | None:
        """Return the predictors by position, unless they do not determine the rows' laws."""
        spec, every, linear = self._spec, all_predictors(self._spec), {}
        for place in self._places:
            block, (role, owner, _) = every[place], spec.parameters.blocks[place]
            values = params[block.params]
            if block.design is not None:
                values = rows.designs[block.design] @ values
            if role == "mean":
                given, equation = rows.regressors(owner, {}), spec.equations[owner]
                is_offset = equation.by_mean or equation.family.exposure_scales_mu
                if "exposure" in given and not is_offset:
                    return None
                values = values + log_shift(given)
            if not np.isfinite(values).all():
                return None
            linear[place] = values
        return linear


class JetsAcrossRows(AcrossRows):
    """The same for a positive prediction's jet in `places`, whose derivatives need fewer digits.

    Only the Hessian's rows and columns in `bent` are filled in.
    """

    def __init__(self, spec: CountSpec, places: Sequence[int]) -> None:
        super().__init__(spec, places, in_logs=True)
        self.bent: Collection[int] = ()
        self._width = len(places)
        self._shares = np.repeat([0, _SLOPE_SHARE, _BEND_SHARE], self._width ** np.arange(3))

    def _smoothed(self, values: Floats) -> Floats:
        return Jet(values, self._width).log().data

    def _read(self, surface: Surface, points: Floats) -> Floats:
        def read(values: Integers, share: float) -> Floats:
            return surface.trimmed(values, _TOLERANCE, share)(points)

        width = self._width
        jet = Jet.constant(np.exp(read(np.arange(1), 0.0)[0]), width)
        slopes = read(1 + np.arange(width), _SLOPE_SHARE)
        jet.gradient[:] = slopes * jet.value
        pairs = [(j, k) for j in range(width) for k in range(j + 1) if {j, k} & {*self.bent}]
        if pairs:
            first, second = np.transpose(pairs)
            bends = read(1 + width + width * first + second, _BEND_SHARE)
            bends = (bends + slopes[first] * slopes[second]) * jet.value
            jet.hessian[first, second] = jet.hessian[second, first] = bends
        return jet.data
