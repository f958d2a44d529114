"""The probability of an event under a joint law, with no tail left out.

A comparison of one count with a number cuts that count into ranges, the last of them endless, and a
box of such ranges has an exact probability. A comparison of several counts becomes one of those
once all but one are known, so the others are summed over their values.

So an event becomes a weighted list of boxes. Its derivatives are the same sum of the boxes' own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.counts.families.distribution import LOG_NEGLIGIBLE
from sgdyn.counts.families.parts import main_deviation
from sgdyn.counts.joint.events import UNDECIDED, AtLeast, Event, counts_in
from sgdyn.counts.joint.law import CopulaLaw, JointLaw
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.jets import Jet, quotient
from sgdyn.counts.numerics.sums import expected_terms, range_weights

MOST_BOXES = 200_000_000  # a few minutes' work
MOST_INTEGRALS = 2_000_000  # the same, under a copula of three or more counts
_MOST_BOXES_AT_ONCE = 4_000_000  # bounds the memory of one batch of rows
_BOXES_PER_BATCH = 2**15  # these stay in the cache, and move the progress bar
_JETS_PER_BATCH = 2**12  # the same for their jets, which have up to 57 numbers each
# Of an event's chance. Smaller boxes are left out of its derivatives, which then jump from row to
# row by too little to keep a grid from settling.
_LEAST_SHARE = 1e-15
_TERMS_PER_SUM = 300  # about the most that `range_weights` takes of a smooth function
_PANEL_DEVIATIONS = 8.0  # no bump is narrower than a standard deviation; see `range_weights`
# A sum leaves out 1e-14, which would cost a chance below this its eighth digit. It is then summed
# again, further out.
_RARE = 1e-6
_LEAST_CHANCE = 1e-100  # the sums go no further out than this needs

Known = Mapping[int, Floats]  # counts by position, each with one value a row


class _Boxes(NamedTuple):
    """Boxes whose chances, times their weights, add up to an event's at each of some points."""

    points: Integers
    low: Floats  # shape (counts, boxes), as is `high`
    high: Floats
    weights: Floats
    chances: Floats

    @staticmethod
    def joined(parts: Sequence["_Boxes"]) -> "_Boxes":
        """Put lists of boxes end to end."""
        if len(parts) == 1:
            return parts[0]
        points, *others = (np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))
        return _Boxes(points, *others)

    def take(self, chosen: Flags) -> Self:
        """Return the flagged boxes."""
        others = (field.compress(chosen, axis=-1) for field in self[1:])
        return type(self)(self.points[chosen], *others)

    def of(self, points: Integers) -> Self:
        """Return the same boxes, with point k renamed `points[k]`."""
        return self._replace(points=points[self.points])

    def totals(self, n_points: int, factors: Floats | float = 1.0) -> Floats:
        """Return each point's weighted sum of chances, times any factor of each box."""
        terms = self.weights * self.chances * factors
        return np.bincount(self.points, terms, n_points).astype(float)


@dataclass(frozen=True)
class _Summation:
    """One event's sums in a batch of rows. A point is a row with values of some of the counts."""

    law: JointLaw
    event: Event
    log_unit: Floats  # chances are in multiples of each row's, so that they cannot underflow
    log_left_out: Floats  # the mass that a sum may omit in each row
    most_boxes: float  # this batch's share of the limit

    def boxes(self, rows: Integers, known: Known) -> _Boxes:
        """Return the boxes in which the event holds together with the known counts."""
        low, high = self._box(len(rows), known)
        truth, position = self.event.truth(low, high), self._to_sum_over(known)
        summed = (truth == UNDECIDED) & (position is not None)
        ready = np.flatnonzero((truth > 0) & ~summed)
        found = self._cut_up(rows[ready], low.take(ready, 1), high.take(ready, 1), known).of(ready)
        if position is None or not summed.any():
            return found
        some = {k: values[summed] for k, values in known.items()}
        rest = self.summed(rows[summed], some, position).of(np.flatnonzero(summed))
        return _Boxes.joined([found, rest]) if len(ready) else rest

    def summed(self, rows: Integers, known: Known, position: int, degree: int = 0) -> _Boxes:
        """Return `boxes` with one more count at each of its values, or at some that stand for all.

        They also serve for sums of that count's powers, up to `degree`.
        """
        # The range is cut where a comparison of this count alone turns, and each piece is smooth.
        alone = np.count_nonzero(self._weights(known), axis=1) == 1
        turning = list(compress(self.event.comparisons, alone))
        box = self._box(len(rows), known)
        points, low, high = _cut(turning, position, np.arange(len(rows)), *box)
        span = self.law.margins[position].distribution.span(self.log_left_out)
        first = np.maximum(low[position], span[0][rows[points]])
        last = np.minimum(high[position], span[1][rows[points]])
        kept = (self.event.truth(low, high) > 0) & (first <= last)
        points, first, last, ends = points[kept], first[kept], last[kept], high[position, kept]
        panel = self._panel(known, position)[rows[points]]
        self._refuse_size(expected_terms(first, last, panel))

        if not len(points):
            return self._cut_up(points, low[:, :0], high[:, :0], known)
        asked: list[tuple[Integers, Flags, _Boxes]] = []

        def terms(pieces: Integers, values: Floats) -> Floats:
            at, inside = points[pieces], values <= ends[pieces]
            more = {k: given[at] for k, given in known.items()} | {position: values}
            asked.append((at, inside, found := self.boxes(rows[at], more)))
            return np.vander(values, degree + 1).T * (inside * found.totals(len(at)))

        weights, parts = range_weights(terms, first, last, panel), []
        for at, inside, found in asked:
            of_points, weights = weights[: len(at)] * inside, weights[len(at) :]
            parts.append(found._replace(weights=found.weights * of_points[found.points]).of(at))
        return _Boxes.joined(parts)

    def _box(self, size: int, known: Known) -> Floats:
        ends = np.zeros((2, len(self.law.margins), size))
        ends[1] = np.inf
        for position, values in known.items():
            ends[:, position] = values
        return ends

    def _weights(self, known: Known) -> Floats:
        """Return the comparisons' weights on the unknown counts, shape (comparisons, counts)."""
        weights = np.array([part.weights for part in self.event.comparisons], float)
        weights[:, list(known)] = 0
        return weights

    def _to_sum_over(self, known: Known) -> int | None:
        """Return the narrowest count that is compared with another unknown one, if any is."""
        reads = self._weights(known) != 0
        linked = np.flatnonzero(reads[reads.sum(axis=1) > 1].any(axis=0)).tolist()
        return min(linked, key=lambda k: self.law.margins[k].variance().mean(), default=None)

    def _panel(self, known: Known, position: int) -> Floats:
        """Return the longest panel for `range_weights`, or 0 where the terms may not be smooth."""
        weights, margins = self._weights(known), self.law.margins
        # Comparisons of this count alone do not turn within a piece.
        weights = weights[np.delete(weights, position, axis=1).any(axis=1)]
        reading = weights[weights[:, position] != 0]
        deviation = main_deviation(margins[position].distribution)
        # Several comparisons can leave a window of a few values, unless all read one sum.
        if len(reading) and np.linalg.matrix_rank(weights) > 1:
            return np.zeros(len(deviation))
        for line in reading[:1]:
            for other in set(np.flatnonzero(line).tolist()) - {position}:
                # The cut in the other count must move by the same number of values at each step.
                steps = abs(line[position] / line[other])
                reach = main_deviation(margins[other].distribution) / steps
                deviation = np.minimum(deviation, reach * (steps % 1 == 0))
        if isinstance(self.law, CopulaLaw):
            deviation = deviation * np.sqrt(1 - np.max(self.law.omega**2, axis=0))
        return _PANEL_DEVIATIONS * deviation

    def _cut_up(self, rows: Integers, low: Floats, high: Floats, known: Known) -> _Boxes:
        """Cut the unknown counts in turn, and keep the boxes in which the event holds."""
        involved = sorted({*counts_in(self.event), *known})
        points: Integers = np.arange(len(rows))
        found = []
        for position in [*(k for k in involved if k not in known), None]:
            truth = self.event.truth(low, high)
            found.append([np.compress(truth == 1, part, axis=-1) for part in (points, low, high)])
            if position is None or not (left := truth == UNDECIDED).any():
                break
            undecided = points[left], low.compress(left, axis=1), high.compress(left, axis=1)
            points, low, high = _cut(self.event.comparisons, position, *undecided)
            self._refuse_size(len(points) / (len(self.event.comparisons) + 1))
        points, low, high = (np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True))
        law, owners = self.law.select(involved), rows[points]

        def on_batch(part: slice) -> Floats:
            ends = low[involved, part], high[involved, part]
            return law.boxes(owners[part], *ends, self.log_unit[owners[part]]).value

        chances = in_batches(on_batch, len(points), _BOXES_PER_BATCH, 1) if len(points) else low[0]
        return _Boxes(points, low, high, np.ones(len(points)), chances)

    def _refuse_size(self, boxes: float) -> None:
        if boxes > self.most_boxes:
            raise ValueError(
                f"This event takes more than {MOST_BOXES:,} probabilities ({MOST_INTEGRALS:,} "
                f"under a copula of three or more counts), or {_MOST_BOXES_AT_ONCE:,} in one row. "
                "Give fewer rows, or compare fewer counts with each other."
            )


def _cut(
    comparisons: Sequence[AtLeast], position: int, points: Integers, low: Floats, high: Floats
) -> tuple[Integers, Floats, Floats]:
    """Split boxes wherever a comparison turns in one count, whose range is still whole."""
    cuts = [part.cut(position, low) for part in comparisons if part.weights[position]]
    starts = np.sort(np.maximum([low[position], *cuts], 0), axis=0)
    ends = np.vstack([starts[1:] - 1, high[position]])
    boxes, pieces = np.nonzero((starts <= ends).T)
    low, high = low.take(boxes, axis=1), high.take(boxes, axis=1)
    low[position], high[position] = starts[pieces, boxes], ends[pieces, boxes]
    return points[boxes], low, high


def event_chances(law: JointLaw, event: Event, known: Known, progress: Progress) -> Floats:
    """Return each row's chance of an event, given the known counts, which must be possible."""

    def add_up(rows: Integers, boxes: _Boxes) -> Floats:
        return boxes.totals(len(rows))

    return np.clip(_by_batches(law, event, known, None, add_up, progress), 0, 1)


def event_jet(law: JointLaw, event: Event, counts: Sequence[int], progress: Progress) -> Jet:
    """Return each row's chance of an event, in the predictors of `law.select(counts)`.

    The margins must have derivatives, and `counts` must include those of the event.
    """
    return _power_sums(law, event, counts, None, progress)[0]


def moments_given(
    law: JointLaw, event: Event, position: int, progress: Progress
) -> tuple[Jet, Jet]:
    """Return one count's mean and variance given an event; NaN if that is impossible.

    Any derivatives are in the predictors of that count and the event's, as for `event_jet`.
    """
    counts = sorted({position, *counts_in(event)})
    chance, first, second = _power_sums(law, event, counts, position, progress)
    mean = quotient(first, chance)
    variance = quotient(second, chance) - mean * mean
    return mean, variance.where(~(variance.value < 0), 0.0)


def _power_sums(
    law: JointLaw, event: Event, counts: Sequence[int], position: int | None, progress: Progress
) -> list[Jet]:
    """Return an event's chance, and its sums of one count's first two powers if one is named."""
    n_sums, width = 1 if position is None else 3, law.select(counts).width

    def powers(boxes: _Boxes) -> Floats:
        return np.vander(boxes.low[position or 0], n_sums, increasing=True).T

    def add_up(rows: Integers, boxes: _Boxes) -> Floats:
        totals = np.array([boxes.totals(len(rows), factors) for factors in powers(boxes)])
        if not width:
            return totals[:, None]
        boxes, some = boxes.take(_matters(boxes, totals[0])), law.select(counts).take(rows)
        sums = _sum_jets(some, boxes, counts, boxes.weights * powers(boxes))
        sums[:, 0] = totals
        return sums

    return [Jet(data, width) for data in _by_batches(law, event, {}, position, add_up, progress)]


def _matters(boxes: _Boxes, totals: Floats) -> Flags:
    """Flag the boxes whose derivatives are worth their cost."""
    is_large = np.abs(boxes.weights * boxes.chances) > _LEAST_SHARE * totals[boxes.points]
    # Sarmanov's bound can take all the chance from a count's lowest value, but not its slopes.
    return is_large | ((boxes.high <= 1).any(axis=0) & (boxes.weights != 0))


def _sum_jets(law: JointLaw, boxes: _Boxes, counts: Sequence[int], weights: Floats) -> Floats:
    """Sum the boxes' jets by row under each line of `weights`, as (lines, jet, rows)."""
    sums = np.zeros((len(law), len(weights), 1 + law.width + law.width**2))
    for start in range(0, len(boxes.points), _JETS_PER_BATCH):
        part = slice(start, start + _JETS_PER_BATCH)
        rows, low, high = boxes.points[part], boxes.low[counts, part], boxes.high[counts, part]
        jets = law.boxes(rows, low, high, np.zeros(len(rows))).data
        runs = np.flatnonzero(np.diff(rows, prepend=-1))
        by_run = np.add.reduceat(weights[:, None, part] * jets, runs, axis=2)
        np.add.at(sums, rows[runs], np.moveaxis(by_run, 2, 0))
    return np.moveaxis(sums, 0, 2)


@np.errstate(all="ignore")
def _by_batches(
    law: JointLaw,
    event: Event,
    known: Known,
    summed: int | None,
    add_up: Callable[[Integers, _Boxes], Floats],
    progress: Progress,
) -> Floats:
    """Hand `add_up` each batch of rows with its boxes, in which the count `summed` is one value."""
    law = law.without_derivatives()
    linked = {k for part in event.comparisons if len(counts_in(part)) > 1 for k in counts_in(part)}
    free = [k for k in (linked | {summed}) - {*known} if k is not None]
    variances = {k: law.margins[k].variance() for k in free}
    rivals = [variances[k] for k in free if k != summed]
    narrowest = np.argmin(rivals, axis=0) if rivals else np.zeros(len(law), np.intp)
    lengths = {
        k: min(_PANEL_DEVIATIONS * np.sqrt(variance.mean()) + 10, _TERMS_PER_SUM)
        for k, variance in variances.items()
    }
    boxes = np.prod(sorted(lengths.values())[: len(lengths) - bool(linked - {summed, *known})])
    n_counts = len({*counts_in(event), *known, summed} - {None})
    limit, batch = MOST_BOXES, _BOXES_PER_BATCH
    if law.integrates(n_counts):
        limit, batch = MOST_INTEGRALS, _BOXES_PER_BATCH // 8

    def attempt(rows: Integers, least_chances: Floats) -> _Boxes:
        # A sum runs over the narrowest count, which need not be the same in all rows.
        groups = (np.flatnonzero(narrowest[rows] == k) for k in np.unique(narrowest[rows]))
        return _Boxes.joined([in_group(rows[at], least_chances[at]).of(at) for at in groups])

    def in_group(rows: Integers, least_chance: Floats) -> _Boxes:
        some, given = replace(law.take(rows), n_jobs=1), {k: y[rows] for k, y in known.items()}
        log_unit: Floats = np.zeros(len(rows))
        if given:
            log_unit = some.select(list(given)).logpmf(list(given.values()))
        log_left_out = LOG_NEGLIGIBLE + log_unit + np.log(least_chance)
        share = min(limit * n_batch / len(law), _MOST_BOXES_AT_ONCE)
        summation = _Summation(some, event, log_unit, log_left_out, share)
        points = np.arange(len(rows))
        if summed is None:
            return summation.boxes(points, given)
        return summation.summed(points, given, summed, degree=2)

    def on_batch(part: slice) -> Floats:
        rows = np.arange(*part.indices(len(law)))
        boxes = attempt(rows, np.ones(len(rows)))
        chances = boxes.totals(len(rows))
        if lengths and len(rare := np.flatnonzero(chances < _RARE)):
            further = attempt(rows[rare], np.maximum(chances[rare], _LEAST_CHANCE)).of(rare)
            boxes = _Boxes.joined([boxes.take(~(chances < _RARE)[boxes.points]), further])
        progress.advance(len(rows))
        return add_up(rows, boxes)

    n_batch = int(np.clip(batch / boxes, 1, len(law)))
    return in_batches(on_batch, len(law), n_batch, law.n_jobs)
