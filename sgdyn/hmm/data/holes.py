"""An index of a panel's missing cells; `_native/hmm/missing.pxi` has the terms."""

from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats, Integers

# A segment's table has about this many entries for each group, so that it stays in the cache.
_ENTRIES_PER_SEGMENT = 16_384


class Holes(NamedTuple):
    """The incomplete rows tile by tile, their holes, and the patterns segment by segment."""

    tiles: Integers  # (tile and one more, 3): its first row, its first hole, and its segment
    rows: Integers  # (row, 3): its lane, its number of holes, and its pattern's place in the table
    cells: Integers  # each hole's place in its tile
    complete: Integers  # (tile, lane): 1 if the row has no hole, else 0
    first_patterns: Integers  # of each segment, and one more
    first_variables: Integers  # of each pattern, and one more
    variables: Integers  # those that each pattern lacks
    table_size: int  # the most entries in a segment's table


def index_holes(tiles: Floats, block_lengths: Integers) -> Holes:
    """Index the NaN of a (tile, variable, lane) array of up to 64 variables, which has some."""
    missing, (n_tiles, p, n_lanes) = np.isnan(tiles), tiles.shape
    by_cell = missing.sum(axis=1, dtype=np.uint8)
    tile, lane = np.nonzero(by_cell)
    # Rows with equally many holes follow each other, so that their loops' lengths are predictable.
    order = np.argsort(tile * (p + 1) + by_cell[tile, lane], kind="stable")
    tile, lane = tile[order], lane[order]
    counts, flags = by_cell[tile, lane].astype(np.intp), missing[tile, :, lane]
    entries = 2 + counts * (counts + 1) // 2  # a constant, a weight and a triangular matrix
    codes = np.pad(np.packbits(flags, axis=1), ((0, 0), (0, 8 - (p + 7) // 8))).view(np.uint64)
    _, examples, patterns = np.unique(codes.ravel(), return_index=True, return_inverse=True)

    segment = np.zeros(n_tiles + 1, dtype=np.intp)
    if entries[examples].sum() > _ENTRIES_PER_SEGMENT:
        segment[:] = _cut_into_segments(np.bincount(tile, entries, n_tiles), block_lengths)
    keys = (segment[tile] * (p + 1) + counts) * len(examples) + patterns
    _, examples, patterns = np.unique(keys, return_index=True, return_inverse=True)
    first_patterns = np.searchsorted(segment[tile[examples]], np.arange(segment[-1] + 2))
    places = np.r_[0, entries[examples].cumsum()]

    first_rows = np.searchsorted(tile, np.arange(n_tiles + 1))
    in_table = places[patterns] - places[first_patterns[segment[tile]]]
    row, variable = np.nonzero(flags)
    return Holes(
        np.column_stack([first_rows, np.r_[0, counts.cumsum()][first_rows], segment]),
        np.column_stack([lane, counts, in_table]).astype(np.int32),
        (variable * n_lanes + lane[row]).astype(np.int16),
        (by_cell == 0).view(np.uint8),
        first_patterns,
        np.r_[0, counts[examples].cumsum()],
        np.nonzero(flags[examples])[1].astype(np.uint8),
        int(np.diff(places[first_patterns]).max()),
    )


def _cut_into_segments(entries: np.ndarray, block_lengths: Integers) -> Integers:
    """Return the segment of each tile and of one more, given each tile's entries.

    A block goes forward and then back, and would work out a table anew at each cut that it crossed.
    So only a block that is too large for one segment is cut.
    """
    before = np.r_[0, entries.cumsum()].astype(np.intp)
    ends = block_lengths.cumsum()
    at_start = before[ends - block_lengths]
    fits = before[ends] - at_start <= _ENTRIES_PER_SEGMENT
    whole = np.flatnonzero(fits.repeat(block_lengths))
    before[whole] = at_start.repeat(block_lengths)[whole]
    return before // _ENTRIES_PER_SEGMENT
