"""Firms' histories side by side, so that one array operation takes a step of all of them."""

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.hmm.existence.rows import RIDGE, HistoryRows

# A longer history is cut into stretches, each of which first reads the end of the one before.
_STRETCH, _OVERLAP = 48, 8
# A longer gap is shortened to this many steps, which spares the work of a nearly empty panel.
_LONGEST_STEP = 4


class Histories:
    """Rows on a grid of steps by stretches. A stretch is a firm, or part of a long history.

    Attributes
    ----------
    values, seen, remembered : (step, variable, stretch) ndarray
        The rows, and which cells are seen. Cells before a variable's first take its value, and
        are remembered but not seen.
    n_seen, present : (step, stretch) ndarray
        The number of cells seen, and whether any is.
    counted : (step, stretch) ndarray
        Whether a row is there and enters the likelihood. One in an overlap does so only once.
    patterns, pattern : ndarray
        The distinct sets of seen variables, and which of them each row has.
    shock, origin : (step, stretch) ndarray
        As in `HistoryRows`.
    kind : (step, stretch) ndarray
        Rows of one kind are equally hard to predict, by how much of their past is known.
    firm, volatility : (stretch,) ndarray
        Its firm, and the variance of that firm's changes relative to a typical firm's.
    """

    def __init__(self, rows: HistoryRows) -> None:
        steps = np.zeros(len(rows.firm), dtype=int)
        steps[rows.later] = np.minimum(np.diff(rows.period)[rows.later - 1], _LONGEST_STEP)
        steps = np.cumsum(steps)
        steps -= steps[np.searchsorted(rows.firm, rows.firm)]
        piece = np.maximum(steps - _OVERLAP, 0) // _STRETCH
        repeated = np.flatnonzero((piece + 1) * _STRETCH <= steps)
        source = np.r_[np.arange(len(steps)), repeated]
        piece = np.r_[piece, piece[repeated] + 1]
        keys = rows.firm[source] * (piece.max() + 1) + piece
        _, examples, stretch = np.unique(keys, return_index=True, return_inverse=True)
        step = steps[source] - piece * _STRETCH

        def on_grid(by_row: np.ndarray) -> np.ndarray:
            grid = np.zeros((step.max() + 1, *by_row.shape[1:], len(examples)), by_row.dtype)
            grid[step, ..., stretch] = by_row
            return grid

        self.values = on_grid(np.nan_to_num(rows.values[source]))
        self.seen = on_grid(~np.isnan(rows.values[source]))
        self.n_seen = self.seen.sum(axis=1)
        # With no past, a late first value would look like a jump that groups help to predict.
        first = self.seen.argmax(axis=0, keepdims=True)
        early = np.arange(len(self.seen))[:, None, None] < first
        self.values = np.where(early, np.take_along_axis(self.values, first, 0), self.values)
        self.remembered = self.seen | early
        self.present = self.n_seen > 0
        self.counted = on_grid(np.arange(len(source)) < len(steps))
        self.shock = on_grid(rows.shock[source])
        self.origin = on_grid(rows.origin[source])
        self.firm = rows.firm[source[examples]]
        self.volatility = _volatility(rows)[self.firm]

        bits = 2 ** np.arange(rows.values.shape[1])
        codes, self.pattern = np.unique(bits @ self.seen, return_inverse=True)
        self.patterns = (codes[:, None] & bits) > 0
        # Kinds: a first row; 1, 2 to 3, 4 to 7, or more steps into the past; and a row that
        # follows missing cells, or a gap.
        unknown = (self.seen[1:] & ~self.remembered[:-1]).sum(axis=1) / self.n_seen[1:].clip(1)
        self.kind = np.zeros_like(self.n_seen)
        self.kind[1:] = np.log2(np.arange(1, len(self.kind))).clip(0, 3).astype(int)[:, None] + 1
        self.kind[1:][unknown > 0] = 5 + (unknown[unknown > 0] > 0.5)

    def mean_by_shock(self, sums: Floats, weights: Floats) -> Floats:
        """Return each shock's weighted mean, less that of all rows, from rows times weights."""
        shock = self.shock.ravel()
        totals = np.transpose([np.bincount(shock, each.ravel()) for each in sums.swapaxes(0, 1)])
        sizes = np.bincount(shock, weights.ravel())[:, None] + RIDGE
        return totals / sizes - totals.sum(axis=0) / sizes.sum()

    def shared_part(self, means: Floats) -> Floats:
        """Return what a period's rows share of their deviations from (step, ...) means."""
        shared = self.mean_by_shock((self.values - means) * self.seen, self.present)
        return shared[self.shock].swapaxes(1, 2)


def _volatility(rows: HistoryRows) -> Floats:
    """Estimate each firm's own scale, shrunk towards 1 as far as chance explains its spread."""
    n_firms, firm = rows.firm.max() + 1, rows.firm[rows.later]
    known = np.count_nonzero(rows.changes, axis=1)
    if (known > 0).sum() < n_firms + 2:
        return np.ones(n_firms)
    squares = np.square(rows.changes @ rows.change_root).sum(axis=1)
    # The constant keeps a change of nearly 0 from counting as an extreme one.
    logs = np.log(squares[known > 0] / known[known > 0] + 0.1)
    logs, firm = logs - logs.mean(), firm[known > 0]
    sizes = np.bincount(firm, minlength=n_firms)
    means = np.bincount(firm, logs, n_firms) / np.maximum(sizes, 1)
    within = np.square(logs - means[firm]).sum() / (len(logs) - np.count_nonzero(sizes))
    between = max(logs.var() - within, 0)
    return np.exp(means * sizes * between / (sizes * between + within + 1e-12))
