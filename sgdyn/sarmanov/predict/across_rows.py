"""A costly prediction in many rows, interpolated between a few made-up ones.

Rows differ only in their linear predictors, of which two or three usually vary. An event's chance
is a smooth function of those, so a grid of some hundred rows gives it to ten digits in any number.
If more vary, a sparse grid of some thousand does.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.types import Floats
from sgdyn.counts.families.equation import log_shift
from sgdyn.counts.numerics.batches import distinct_points, in_batches
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.sparse_grids import on_sparse_grid
from sgdyn.counts.numerics.surfaces import ROWS_PER_NODE, Surface, Tolerance, on_full_grid
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.predict.laws import Nudges, all_predictors

_TOLERANCE = 1e-10  # about that of the sums and rectangles themselves
# Slopes are printed as effects, and curvatures enter only those effects' standard errors.
_SLOPE_SHARE, _BEND_SHARE = 1e-8, 1e-5
_MOST_NODES = 50_000  # a larger grid takes longer to evaluate in a row than the row itself
_MOST_FULL_AXES = 3  # with more, a full grid has tens of thousands of nodes
# Rows left off each side of a sparse grid. They would stretch it, and cost less by themselves.
_OUTLYING_ROWS, _OUTLYING_SHARE = 500, 0.005
_MARGIN = 0.03  # of a box's width, which leaves room for nudges
_BATCH_ROWS = 2**14  # one thread's task


class AcrossRows:
    """Remembers the grids of one prediction, so that other rows and nudges can use them."""

    _tolerance = Tolerance(_TOLERANCE)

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
        # The means take the most terms, and a surface sums its last axes the quickest.
        varying.sort(key=lambda k: self._spec.parameters.blocks[k].role == "mean")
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
        surface = self._covering(key, lambda grid: self._smoothed(at_points(grid)), _span(at))
        if surface is None:
            return exact(rows, nudges) if isinstance(copies, slice) else at_points(at)[:, copies]
        values = in_batches(
            lambda part: self._read(surface, at[:, part]), at.shape[1], _BATCH_ROWS, n_jobs
        )
        low, high = surface.box[..., None]
        if len(outside := np.flatnonzero(((at < low) | (at > high)).any(axis=0))):
            values[:, outside] = at_points(at[:, outside])
        return values[:, copies]

    def _smoothed(self, values: Floats) -> Floats:
        """Return what is interpolated in place of the values."""
        return np.log(values) if self._in_logs else values

    def _read(self, surface: Surface, points: Floats) -> Floats:
        """Return the values at some points, from a surface of `_smoothed` ones."""
        return np.exp(surface(points)) if self._in_logs else surface(points)

    def _covering(
        self, key: tuple[float | None, ...], on_grid: Callable[[Floats], Floats], box: Floats
    ) -> Surface | None:
        known = self._surfaces.get(key)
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
        interpolate = on_full_grid if box.shape[1] <= _MOST_FULL_AXES else on_sparse_grid
        try:
            with single_threaded_blas():
                surface = interpolate(on_grid, box + margin, self._tolerance, most, like)
        except ValueError:  # a made-up row may be refused where no real one is
            surface = None
        if surface is None:
            self._failed_at = self._asked
            return None
        self._surfaces[key] = surface.trimmed(self._tolerance)
        return self._surfaces[key]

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
    """The same for a prediction's jet in `places`, whose derivatives need fewer digits.

    Exact jets must be of a positive prediction. Those from differences come with their `steps`, one
    a place. Only the Hessian's rows and columns in `bent` are filled in.
    """

    def __init__(self, spec: CountSpec, places: Sequence[int], steps: Floats | None = None) -> None:
        super().__init__(spec, places, in_logs=steps is None)
        self.bent: Collection[int] = ()
        self._width = width = len(places)
        # The Hessian is symmetric, so only its lower half is interpolated.
        self._pairs = first, second = np.tril_indices(width)
        self._entries = np.r_[: 1 + width, 1 + width + width * first + second]
        if steps is None:
            shares = np.repeat([0, _SLOPE_SHARE, _BEND_SHARE], [1, width, len(first)])
            self._tolerance = Tolerance(_TOLERANCE, shares)
        else:
            # A difference has the error of its values, over its step.
            self._tolerance = Tolerance(_TOLERANCE / np.r_[1, steps, steps[first] * steps[second]])

    def _smoothed(self, values: Floats) -> Floats:
        return (Jet(values, self._width).log().data if self._in_logs else values)[self._entries]

    def _read(self, surface: Surface, points: Floats) -> Floats:
        width, wanted = self._width, np.isin(self._pairs, [*self.bent]).any(axis=0)
        first, second = (places[wanted] for places in self._pairs)
        found = surface(points, np.r_[: 1 + width, 1 + width + np.flatnonzero(wanted)])
        value, slopes, bends = np.split(found, [1, 1 + width])
        if self._in_logs:
            bends += slopes[first] * slopes[second]
            found[1:] *= np.exp(value, out=value)
        jet = Jet.constant(value[0], width)
        jet.gradient[:] = slopes
        jet.hessian[first, second] = jet.hessian[second, first] = bends
        return jet.data


def _span(points: Floats) -> Floats:
    """Return the box that a grid should cover, shape (2, dimensions)."""
    whole = np.array([points.min(axis=1), points.max(axis=1)])
    if len(points) <= _MOST_FULL_AXES:
        return whole
    share = min(_OUTLYING_ROWS / points.shape[1], _OUTLYING_SHARE)
    most = np.quantile(points, [share, 1 - share], axis=1)
    return np.where(most[0] < most[1], most, whole)
