"""The fitted distribution of one count in each row, as plain arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri, ndtri_exp

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.memory import Recall, afresh

_BATCH_ROWS = 2**14  # bounds the memory of each thread
_LARGEST_WHOLE = 2.0**53  # beyond this a double cannot tell a count from the next
_TAIL_ROUNDING = 1e-10  # the relative error of a summed tail
# One quantile is found at this many indices. Few of many rows then need a search of their own.
_GRID = 1024
_NEWTON_ROUNDS = 6  # after these the search halves its bracket, which cannot fail


class Sides(NamedTuple):
    """The log probabilities that a count lies below a range, in it, and above it."""

    below: Jet
    inside: Jet
    above: Jet


class MarginLaw:
    """One count's distribution in each row. Arguments broadcast against the rows, the last axis."""

    def __init__(self, distribution: Distribution, n_jobs: int, recall: Recall = afresh) -> None:
        self.distribution, self.n_jobs = distribution, n_jobs
        self.recall = recall  # of what was computed for this same law in these same rows

    def __len__(self) -> int:
        return len(self.distribution)

    def take(self, rows: slice | Integers) -> Self:
        """Return the law of some rows, with any derivatives."""
        return type(self)(self.distribution.take(rows, derivatives=True), self.n_jobs)

    def mean(self) -> Floats:
        """Return the exact mean."""
        return self._by_rows(lambda law: law.mean().value)

    def variance(self) -> Floats:
        """Return the exact variance."""
        return np.maximum(self._by_rows(lambda law: law.variance().value), 0)

    def logpmf(self, counts: Any) -> Floats:
        """Return the log mass, which is minus infinity off the support."""
        return self._by_values(_log_mass, counts)

    def log_cdf(self, counts: Any) -> Floats:
        """Return log P(Y <= y)."""
        return self._by_values(lambda law, y: _log_tails(law, y)[0], counts)

    def log_sf(self, counts: Any) -> Floats:
        """Return log P(Y > y)."""
        return self._by_values(lambda law, y: _log_tails(law, y)[1], counts)

    def log_sides(self, counts: Floats) -> Floats:
        """Return log P(Y < y), log P(Y = y) and log P(Y > y), for one possible count a row."""
        return self._by_values(_log_side_values, counts)

    @np.errstate(all="ignore")
    def log_range(self, low: Floats, high: Floats) -> Sides:
        """Return the sides of one range a row. Its ends belong to it; `high` may be infinite."""
        law = self.distribution
        low = np.maximum(low, law.lowest)
        has_top, has_bottom, is_wide = high < np.inf, low > law.lowest, low < high
        # One split serves a single count, and a range that runs to either end of the support.
        below, inside, above = _log_sides(law, np.where(has_top, np.maximum(high, low), low))
        if is_wide.any():
            inside = _where(is_wide, inside.logaddexp(_where(has_top, below, above)), inside)
        below, above = _where(has_bottom, below, -np.inf), _where(has_top, above, -np.inf)
        if len(both := np.flatnonzero(is_wide & has_top & has_bottom)):
            under, first, rest = _log_sides(law.take(both, derivatives=True), low[both])
            from_low, to_high = first.logaddexp(rest), inside.take(both)
            # The difference of the two smaller tails loses the fewest digits.
            is_upper = from_low.value < to_high.value
            whole, part = from_low.where(is_upper, to_high), above.take(both).where(is_upper, under)
            between = whole + (part - whole).complement()
            inside.data[:, both] = between.where(between.value > first.value, first).data
            below.data[:, both] = under.data
        inside = _where(has_top | has_bottom, inside, 0.0)
        return Sides(below, _where(low <= high, inside, -np.inf), above)

    def ppf(self, chances: Any, from_above: bool = False) -> Floats:
        """Return the least count at which the distribution function reaches each chance.

        `from_above` gives the chances of exceeding the count, which keeps tiny ones exact.
        """
        shared = len(self) > _BATCH_ROWS and not np.ndim(chances)
        points, law_at = self.distribution.coordinates() if shared else (np.empty(0), None)
        if law_at is None or len(points) > 1 or not 0 < np.ptp(points) < np.inf:
            return self._by_values(lambda law, given: _quantiles(law, given, from_above), chances)
        # A quantile rises with the index, so most rows lie between two that share theirs.
        index, low, high = points[0], points.min(), points.max()
        grid = type(self)(law_at(np.linspace([low], [high], _GRID + 1).T), self.n_jobs)
        known = grid.ppf(chances, from_above)
        cells = np.minimum((index - low) * (_GRID / (high - low)), _GRID - 1).astype(np.intp)
        quantiles, open_ = known[cells], np.flatnonzero(known[cells] != known[cells + 1])
        if len(open_):
            quantiles[open_] = self.take(open_).ppf(np.full(len(open_), chances), from_above)
        return quantiles

    @np.errstate(all="ignore")
    def _by_rows(self, function: Callable[[Distribution], Floats]) -> Floats:
        if len(self) <= _BATCH_ROWS:
            return function(self.distribution)
        return in_batches(
            lambda rows: function(self.distribution.take(rows)), len(self), _BATCH_ROWS, self.n_jobs
        )

    @np.errstate(all="ignore")
    def _by_values(self, function: Callable[[Distribution, Floats], Floats], values: Any) -> Floats:
        values, rows = np.broadcast_arrays(np.asarray(values, float), np.arange(len(self)))
        flat, owners = values.flatten(), rows.ravel()

        def on_batch(part: slice) -> Floats:
            whole = rows.shape == (len(self),) and len(self) <= _BATCH_ROWS
            law = self.distribution if whole else self.distribution.take(owners[part])
            return function(law, flat[part])

        found = in_batches(on_batch, len(flat), _BATCH_ROWS, self.n_jobs)
        return found.reshape(*found.shape[:-1], *values.shape)


def _log_mass(law: Distribution, counts: Floats) -> Floats:
    possible = (counts >= 0) & (counts == np.floor(counts)) & np.isfinite(counts)
    logs = law.logpmf(np.where(possible, counts, 0)).value
    return np.select([possible, np.isnan(counts)], [logs, np.nan], -np.inf)


def _where(keep: Flags, jet: Jet, other: Jet | float) -> Jet:
    """Return `Jet.where`, without a copy if all ranges are of one kind, as they usually are."""
    if keep.all():
        return jet
    return other if isinstance(other, Jet) and not keep.any() else jet.where(keep, other)


def _log_sides(law: Distribution, counts: Floats) -> Sides:
    mass, beyond, upper = law.split(counts)
    rest = beyond.logaddexp(mass).complement()
    return Sides(rest.where(upper, beyond), mass, beyond.where(upper, rest))


def _log_side_values(law: Distribution, counts: Floats) -> Floats:
    return np.array([side.value for side in _log_sides(law, counts)])


def _log_tails(law: Distribution, counts: Floats) -> tuple[Floats, Floats]:
    """Return log P(Y <= y) and log P(Y > y)."""
    inside = (counts >= law.lowest) & np.isfinite(counts)
    mass, beyond, upper = law.split(np.where(inside, np.floor(counts), law.lowest))
    tail = beyond.where(upper, beyond.logaddexp(mass))
    tail.value[:] = np.minimum(tail.value, 0)
    other = tail.complement().value
    cases = [inside & upper, inside, counts < law.lowest, counts == np.inf]
    return (
        np.select(cases, [other, tail.value, -np.inf, 0.0], np.nan),
        np.select(cases, [tail.value, other, 0.0, -np.inf], np.nan),
    )


def _quantiles(law: Distribution, given: Floats, from_above: bool) -> Floats:
    """Find each row's least count y with F(y) >= u.

    Phi^-1(F(y)) is nearly linear in y, so Newton's method on it takes few steps. Each trial narrows
    a bracket, which is halved if that is slow.
    """
    u, rest = (1 - given, given) if from_above else (given, 1 - given)
    scores = -ndtri(given) if from_above else ndtri(given)
    variance, mean = np.maximum(law.variance().value, 0), law.mean().value
    # These allowances keep ppf(cdf(y)) at y despite rounding.
    lower, least_below = u < 0.5, np.log(u) * (1 + _TAIL_ROUNDING)
    most_above = np.log(rest * (1 + _TAIL_ROUNDING) + (0 if from_above else 1e-16))

    def falls_short(rows: Integers, below: Floats, above: Floats) -> Flags:
        return np.where(lower[rows], below < least_below[rows], above > most_above[rows])

    # The answer lies in (low, high]. The first trial allows for a negative binomial's skew.
    low, high = np.full(len(u), law.lowest - 1.0), np.full(len(u), np.inf)
    skew = np.clip(2 * variance / (mean + 1e-300) - 1, 0, 3 * np.sqrt(variance)) / 6
    trial = np.maximum(np.rint(mean + np.sqrt(variance) * scores + skew * (scores**2 - 1)), low + 1)
    step = np.ceil(np.sqrt(variance)) + 1
    high[u == 0], high[~((u >= 0) & (u <= 1) & np.isfinite(mean))] = law.lowest, np.nan
    rows, rounds = np.flatnonzero((u > 0) & (rest > 0) & np.isfinite(mean)), 0
    while len(rows):
        y, rounds = trial[rows], rounds + 1
        below, mass, above = _log_side_values(law.take(rows), y)
        short = falls_short(rows, np.logaddexp(below, mass), above)
        over = ~short & ~falls_short(rows, below, np.logaddexp(above, mass)) & (y > law.lowest)
        low[rows] = np.select([short, over], [y, low[rows]], y - 1)
        high[rows] = np.where(short, high[rows], y - over)
        left = high[rows] - low[rows] > 1
        rows, y, below, mass, above = (array[left] for array in (rows, y, below, mass, above))
        target = np.floor((low[rows] + high[rows] + 1) / 2)
        if rounds <= _NEWTON_ROUNDS:
            score = ndtri_exp(np.logaddexp(np.minimum(below, above), mass - np.log(2)))
            score = np.where(below < above, score, -score)
            slope = np.exp(-0.5 * score**2 - mass) / np.sqrt(2 * np.pi)
            newton = np.clip(np.rint(y + (scores[rows] - score) * slope), low[rows] + 1, high[rows])
            target = np.where(np.isfinite(newton), newton, target)
        trial[rows] = np.clip(target, y - step[rows], y + step[rows])
        step[rows] *= 2
        rows = rows[trial[rows] < _LARGEST_WHOLE]
    return high
