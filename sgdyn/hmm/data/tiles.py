"""Standardised rows in the tiles that the kernels read; `_native/hmm/layout.pxi` has the terms."""

from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.data.holes import Holes, index_holes

TILE = hmm_kernels.TILE
# How many wide tiles take as long as one narrow tile.
_NARROW_COST = 3
# A thread's share of a pass, large enough to repay handing it over
_TILES_PER_PART = 2048
# Reports arrive late, so this many of a panel's last periods may still be incomplete.
_MOST_PARTIAL_PERIODS = 2


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """Concatenate ``arange(start, start + length)`` for each start and length."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def evenly_spaced(rows: np.ndarray, most: int) -> np.ndarray:
    """Return every n-th row, for the least n that leaves no more than `most`."""
    return rows[:: -(-len(rows) // most)]


def distinct_rows(counts: Floats) -> tuple[Floats, Integers]:
    """Return the distinct rows of counts with missing cells, and which of them each row is."""
    which = np.zeros(len(counts), dtype=np.intp)
    for column in counts.T:
        levels, codes = np.unique(column, return_inverse=True)
        _, examples, which = np.unique(which * len(levels) + codes, True, True)
    return counts[examples], which


def last_full_period(first_periods: Integers, last_periods: Integers) -> int:
    """Return the last period, or one just before it after which most of its firms have no row.

    Those firms have far more likely not reported yet than all left at once.
    """
    last = int(last_periods.max())
    for period in range(last - _MOST_PARTIAL_PERIODS, last):
        ends = last_periods[(first_periods <= period) & (last_periods >= period)]
        if np.count_nonzero(ends == period) > len(ends) / 2:
            return period
    return last


class Feedback(NamedTuple):
    """A control that is an earlier value of a variable: ``offset + factor * variable``."""

    control: int
    variable: int
    periods: int
    offset: float
    factor: float


class TiledPanel:
    """Firms' chains, laid out for the kernels.

    Parameters
    ----------
    rows : ndarray
        The observed rows, with NaN in missing cells.
    steps : ndarray
        The step of each.
    lengths, first_periods : ndarray
        Each firm's number of steps, and the period of its first.
    controls, covariates : ndarray, optional
        One row a step. A row with NaN takes the firm's last complete one, or else the mean, 0.
        The controls end with any switching regressors.
    starters : ndarray, optional
        The covariates of the first group, one row a firm. NaN becomes the mean, 0.
    horizons : ndarray, optional
        For each firm, an exit can be seen after each period before this one. By default it is the
        panel's last full period.
    entrants : ndarray, optional
        Whether each firm arrived after the panel began. By default its first period decides.
    feedback : tuple of Feedback
        The controls that must follow the rows when those are simulated or forecast.
    """

    def __init__(
        self,
        rows: Floats,
        steps: Integers,
        lengths: Integers,
        first_periods: Integers,
        controls: Floats | None = None,
        covariates: Floats | None = None,
        starters: Floats | None = None,
        horizons: Integers | None = None,
        feedback: tuple[Feedback, ...] = (),
        entrants: Flags | None = None,
    ) -> None:
        self.lengths, self.first_periods, self.feedback = lengths, first_periods, feedback
        self.n_rows, self.n_variables = rows.shape
        self.n_firms, self.n_steps = len(lengths), int(lengths.sum())
        self.first_steps = np.cumsum(lengths) - lengths
        self.last_steps = self.first_steps + lengths - 1
        self.controls, self.covariates = self._carried(controls), self._carried(covariates)
        self.starters = np.empty((self.n_firms, 0)) if starters is None else np.nan_to_num(starters)
        if horizons is None:
            last = last_full_period(first_periods, first_periods + lengths - 1)
            horizons = np.full(self.n_firms, last)
        self.horizons = horizons
        self.entrants = first_periods > 0 if entrants is None else entrants

        blocks, first_cells, widths = _arrange(lengths)
        self._block_lengths = blocks[:, 1]
        n_tiles, self.longest_block = int(blocks[:, 1].sum()), int(blocks[:, 1].max())
        self.n_cells = n_tiles * TILE
        self.cell_of_step = (
            np.repeat(first_cells - self.first_steps * widths, lengths)
            + np.arange(self.n_steps) * np.repeat(widths, lengths)
        ).astype(np.int32)
        self.observed: Flags = np.zeros(self.n_steps, dtype=bool)
        self.observed[steps] = True

        self.tiles = self._in_tiles(rows, steps)
        # The most missing cells in a row of each tile
        self.n_holes = np.isnan(self.tiles).sum(axis=1, dtype=np.uint16).max(axis=1)
        self._first_columns: dict[int, Self] = {}
        self._level_tiles: dict[int, Floats] = {}

        # Parts depend on the data alone, so that the number of threads changes no sum.
        n_parts = int(np.clip(n_tiles // _TILES_PER_PART, 1, hmm_kernels.MOST_PARTS))
        part_starts = np.unique(np.searchsorted(blocks[:, 0], np.linspace(0, n_tiles, n_parts + 1)))
        self.n_parts = len(part_starts) - 1
        step_of_cell = self.by_cell(np.arange(self.n_steps, dtype=np.int32), fill=-1)
        live, seen = (step_of_cell >= 0).astype(float), self.by_cell(self.observed.astype(float))
        self.native = hmm_kernels.TileLayout(blocks, part_starts, step_of_cell, live, seen)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._arguments(self.rows(slice(None)))), ()

    def _arguments(self, by_step: Floats) -> dict[str, Any]:
        """Return the constructor's arguments for the same chains, given rows for all steps."""
        steps = np.flatnonzero(self.observed)
        return {
            "rows": by_step[steps],
            "steps": steps,
            "lengths": self.lengths,
            "first_periods": self.first_periods,
            "controls": self.controls,
            "covariates": self.covariates,
            "starters": self.starters,
            "horizons": self.horizons,
            "feedback": self.feedback,
            "entrants": self.entrants,
        }

    def _with(self, by_step: Floats, **changes: Any) -> Self:
        return type(self)(**self._arguments(by_step) | changes)

    def first_columns(self, count: int) -> Self:
        """Return the same chains with the first `count` variables, such as the numeric ones."""
        if count == self.n_variables:
            return self
        if count not in self._first_columns:
            feedback = tuple(each for each in self.feedback if each.variable < count)
            rows = self.rows(slice(None))[:, :count]
            self._first_columns[count] = self._with(rows, feedback=feedback)
        return self._first_columns[count]

    def level_tiles(self, count: int) -> Floats:
        """Return the tiles of the last `count` columns, with 0 in missing cells."""
        if count not in self._level_tiles:
            dummies = np.nan_to_num(self.rows(slice(None))[:, -count:])
            self._level_tiles[count] = self._in_tiles(dummies, slice(None))
        return self._level_tiles[count]

    def _carried(self, by_step: Floats | None) -> Floats:
        if by_step is None or not by_step.size:
            return np.empty((self.n_steps, 0))
        known = np.isnan(by_step).sum(axis=1) == 0
        latest = np.maximum.accumulate(np.arange(self.n_steps) * (known | self.is_first))
        return np.where(known[latest, None], by_step[latest], 0.0)

    def _in_tiles(self, rows: Floats, steps: Integers | slice) -> Floats:
        tile, lane = np.divmod(self.cell_of_step[steps], TILE)
        tiles = hmm_kernels.aligned_zeros(self.n_cells * rows.shape[1])
        tiles = tiles.reshape(self.n_cells // TILE, rows.shape[1], TILE)
        tiles[tile, :, lane] = rows
        return tiles

    @cached_property
    def holes(self) -> Holes | None:
        """The index of the missing cells, if there are any."""
        return index_holes(self.tiles, self._block_lengths) if self.n_holes.any() else None

    @cached_property
    def control_tiles(self) -> Floats:
        """The controls, laid out as the rows are."""
        return self._in_tiles(self.controls, slice(None))

    @cached_property
    def covariate_tiles(self) -> tuple[Floats, Floats]:
        """The covariates of the step before each cell's, and each one's largest size."""
        arriving = np.flatnonzero(~self.is_first)
        before = self.covariates[arriving - 1]
        return self._in_tiles(before, arriving), abs(before).max(axis=0, initial=0)

    @cached_property
    def cells_by_period(self) -> Integers:
        """How many rows show each variable in each period."""
        shown = ~np.isnan(self.rows(slice(None)))
        return np.array([np.bincount(self.period_of_step, seen) for seen in shown.T], dtype=int).T

    @cached_property
    def distinct(self) -> tuple[Floats, Integers]:
        """The distinct observed rows, and which of them each cell holds."""
        rows, which = distinct_rows(self.rows(np.flatnonzero(self.observed)))
        by_step = np.zeros(self.n_steps, dtype=np.int32)
        by_step[self.observed] = which
        return rows, self.by_cell(by_step)

    @cached_property
    def firm_of_step(self) -> Integers:
        """The firm of each step."""
        return np.repeat(np.arange(self.n_firms, dtype=np.int32), self.lengths)

    @cached_property
    def period_of_step(self) -> Integers:
        """The period of each step."""
        return ranges(self.first_periods, self.lengths).astype(np.int32)

    @cached_property
    def is_first(self) -> Flags:
        """Whether each step is its firm's first."""
        flags = np.zeros(self.n_steps, dtype=bool)
        flags[self.first_steps] = True
        return flags

    def by_cell(self, by_step: np.ndarray, fill: int = 0) -> np.ndarray:
        """Spread one entry a step over the cells."""
        cells = np.full(self.n_cells, fill, dtype=by_step.dtype)
        cells[self.cell_of_step] = by_step
        return cells

    def rows(self, steps: Integers | slice) -> Floats:
        """Return the rows of some steps; those of gaps are all NaN."""
        tile, lane = np.divmod(self.cell_of_step[steps], TILE)
        rows = self.tiles[tile, :, lane]
        rows[~self.observed[steps]] = np.nan
        return rows

    def controls_after(self, by_step: Floats, steps: Integers) -> Floats:
        """Return some steps' controls, with the lags of variables taken from the given rows."""
        controls, ages = self.controls[steps], steps - self.first_steps[self.firm_of_step[steps]]
        for control, variable, periods, offset, factor in self.feedback:
            earlier = by_step[np.maximum(steps - periods, 0), variable]
            known = (ages >= periods) & ~np.isnan(earlier)
            controls[known, control] = offset + factor * earlier[known]
        return controls

    def with_rows(self, by_step: Floats) -> Self:
        """Return the same chains with other rows, given for all steps, and with their lags."""
        controls = self.controls
        if self.feedback:
            controls = self.controls_after(by_step, np.arange(self.n_steps))
        return self._with(by_step, controls=controls)

    def with_covariates(self, by_step: Floats) -> Self:
        """Return the same rows and chains with other transition covariates."""
        return self._with(self.rows(slice(None)), covariates=by_step)

    def with_lengths(self, lengths: Integers) -> Self:
        """Return the same firms, with chains cut short or lengthened by repeating the last step."""
        steps = np.minimum(ranges(self.first_steps, lengths), np.repeat(self.last_steps, lengths))
        return self._of_steps(steps, lengths, self.horizons)

    def stretches(self, starts: Integers, lengths: Integers) -> Self:
        """Return a panel whose firms are stretches of this one's chains."""
        firms, ends = self.firm_of_step[starts], starts + lengths - 1
        horizons = self.horizons[firms]
        # A stretch that stops short of its firm's end is no exit.
        cut = np.minimum(horizons, self.period_of_step[ends])
        horizons = np.where(ends == self.last_steps[firms], horizons, cut)
        return self._of_steps(ranges(starts, lengths), lengths, horizons)

    def _of_steps(self, steps: Integers, lengths: Integers, horizons: Integers) -> Self:
        kept, starts = np.flatnonzero(self.observed[steps]), steps[np.cumsum(lengths) - lengths]
        firms = self.firm_of_step[starts]
        return type(self)(
            rows=self.rows(steps[kept]),
            steps=kept,
            lengths=lengths,
            first_periods=self.period_of_step[starts],
            controls=self.controls[steps],
            covariates=self.covariates[steps],
            starters=self.starters[firms],
            horizons=horizons,
            feedback=self.feedback,
            entrants=self.entrants[firms],
        )

    def select(self, firms: Integers) -> Self:
        """Return a panel of some firms, which may repeat."""
        return self.stretches(self.first_steps[firms], self.lengths[firms])


def _arrange(lengths: Integers) -> tuple[Integers, Integers, Integers]:
    """Put firms of similar length side by side, unless padding would cost more than it gains.

    Returns the blocks, and each firm's first cell and distance between cells.
    """
    order = np.argsort(-lengths, kind="stable")
    descending = lengths[order].tolist()
    narrow_tiles = [0, *np.cumsum(-(-lengths[order] // TILE)).tolist()]
    blocks, members = [], []
    position = tile = 0
    while position < len(order):
        steps, end = descending[position], min(position + TILE, len(order))
        if steps > _NARROW_COST * (narrow_tiles[end] - narrow_tiles[position]):
            end, width = position + 1, 1
        else:
            width = TILE
        blocks.append((tile, -(-steps * width // TILE), steps, width))
        members.append(end - position)
        position, tile = end, tile + blocks[-1][1]

    table = np.array(blocks, dtype=np.intp)
    first_cells, widths = np.empty((2, len(order)), dtype=np.intp)
    lanes = np.arange(len(order)) - np.repeat(np.cumsum(members) - members, members)
    first_cells[order] = np.repeat(table[:, 0] * TILE, members) + lanes
    widths[order] = np.repeat(table[:, 3], members)
    return table, first_cells, widths
