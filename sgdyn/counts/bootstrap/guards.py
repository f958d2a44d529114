"""The full sample's constraints, as they bear on many refits near its estimate.

A resample that lost the extreme rows would have a wider valid range, so every refit keeps all the
full sample's rows valid.
"""

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.joint.bracket import Corners
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, spread_points

_CANDIDATES = 1024  # for each sign of the dependence; a refit near the estimate meets few others
_WATCHED = 4  # at a refit's point and again ahead of it, plus two for each pair; few ever bind
_ASIDE = 1e-8  # a relative move of the parameters, far above rounding and below any error


class Guards:
    """Chooses the few constraints that matter to each refit, and checks the rest at its end.

    `x` is the full sample's estimate. `rows` holds one row for each pattern of regressors, and
    `size` is the number of constraints that each refit watches.
    """

    def __init__(self, likelihood: CountLikelihood, x: Floats, constrain: bool) -> None:
        self.rows = np.unique(likelihood.sample.patterns()[1], return_index=True)[1]
        self._likelihood, self._x = likelihood, x
        self._candidates: Integers = np.empty(0, np.intp)
        if constrain and likelihood.kernel:
            self._candidates = self._tightest_corners()
        elif likelihood.is_pairwise and not likelihood.varies:
            self._candidates = np.arange(len(likelihood.equations) - 1)
        self._values, self._jacobian, _ = likelihood.constraints(
            x, self._candidates, np.zeros(len(self._candidates))
        )
        self.size = min(len(self._candidates), 2 * (_WATCHED + 2 * len(likelihood.pairs)))

    def _tightest_corners(self) -> Integers:
        """Return the constraints that are nearest to failing, under either sign of dependence."""
        # Constraints of equal value are taken for one. At the estimate all that bind are 0, so they
        # are compared just beside it.
        likelihood, uneven = self._likelihood, np.sqrt(1 + np.arange(len(self._x)))
        x = self._x + _ASIDE * uneven * (1 + np.abs(self._x))
        n_corners, found = 2 ** len(likelihood.equations), []
        for rows in np.array_split(self.rows, -(-len(self.rows) // likelihood.most_chunk_rows)):
            chunk = likelihood.on_rows(rows)
            ends = [kernel.extremes() for kernel in chunk.mixing_at(x)]
            for sign in (1, -1):
                corners = Corners(ends, sign * chunk.omega(x)).values.T.ravel()
                lowest = np.argsort(corners)[:_CANDIDATES]
                labels = rows[lowest // n_corners] * n_corners + lowest % n_corners
                found.append(np.array([np.full(len(lowest), sign), corners[lowest], labels]))
        signs, values, labels = np.hstack(found)
        kept = [
            labels[signs == sign][np.unique(values[signs == sign], return_index=True)[1]]
            for sign in (1, -1)
        ]
        return np.unique(np.hstack([lowest[:_CANDIDATES] for lowest in kept])).astype(np.intp)

    def watch(self, points: Floats, ahead: Floats, kept: Integers | None = None) -> Integers:
        """Return, for each point, the constraints that look tightest there and where it heads.

        They include any that are `kept`, which has a line a point and -1 in unused places.
        """
        if self.size == len(self._candidates):
            return np.broadcast_to(self._candidates, (len(points), self.size))
        each, half = np.arange(len(points))[:, None], self.size // 2
        values = self._values + (points - self._x) @ self._jacobian.T
        if kept is not None:
            owners, places = np.nonzero(kept >= 0)
            values[owners, np.searchsorted(self._candidates, kept[owners, places])] = -np.inf
        here = np.argpartition(values, half, axis=1)[:, :half]
        values += (ahead - points) @ self._jacobian.T
        values[each, here] = np.inf
        return self._candidates[np.hstack([here, np.argpartition(values, half, axis=1)[:, :half]])]

    def linearize(
        self, points: Floats, watched: Integers, multipliers: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the watched constraints' values and Jacobians, and their weighted Hessians."""
        if self.size:
            return self._likelihood.constraints_of_each(points, watched, multipliers)
        return multipliers, np.empty((*multipliers.shape, points.shape[1])), np.zeros(1)

    def violations(self, points: Floats) -> Floats:
        """Return how far each point's worst constraint, among them all, falls below zero."""
        likelihood = self._likelihood
        if not (self.size and likelihood.kernel):
            watched = self.watch(points, points)
            values = self.linearize(points, watched, np.zeros(watched.shape))[0]
            return -values.min(axis=1, initial=0)
        most, lowest = likelihood.most_chunk_rows, np.zeros(len(points))
        for rows in np.array_split(self.rows, -(-len(self.rows) // most)):
            for start in range(0, len(points), most // len(rows)):
                part = slice(start, start + most // len(rows))
                x = spread_points(points[part], len(rows))
                chunk = likelihood.on_rows(np.tile(rows, len(points[part])))
                values = chunk.corners(x).values.min(axis=0)
                lowest[part] = np.minimum(lowest[part], values.reshape(-1, len(rows)).min(axis=1))
        return -lowest
