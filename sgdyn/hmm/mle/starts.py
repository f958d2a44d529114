"""Starting points for EM: fresh ones, and variations on the maxima found so far.

Most are a new group for each row, to which the emission is then fitted. A firm's rows resemble
each other, so they change group together, in *units*: whole firms, or stretches of a long series.
The odds and ranges of the draws below only mix the kinds of start; none enters the likelihood.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.likelihood import PanelLikelihood

# Every start has this chance of staying, so that it inherits no move that EM has closed for good.
_STAYING = 0.9
# Enough for the t's weights to take the outliers out of the pooled regression
_POOLED_ITERATIONS, _POOLED_TOLERANCE = 30, 0.1
# Groups of two maxima compete for *spells* of this many rows: long enough to even out a row's
# noise, and short enough to let a firm move.
_SPELL = 4
# The spread of the log of the random factor on a group's worth, so that close calls go both ways
_DOUBT = 0.6
# Among few firms, time effects are fitted to the old groups and would pull a firm straight back.
_MOST_STEPS_WITH_EFFECTS = 8


class Start(NamedTuple):
    """Values, and optionally each row's group (-1 for none) to refit the emission to."""

    values: Floats
    groups: Integers | None = None
    steps: int = 1  # of that fit; only those after the first move any time and control effects


class Parent(NamedTuple):
    """A local maximum, each row's likeliest group there, and (group, spell) log-densities."""

    values: Floats
    groups: Integers
    fits: np.ndarray


def match_parents(one: Parent, other: Parent) -> tuple[Integers, float]:
    """Return the other's group that matches each of one's, and the share of rows that differ.

    That share is averaged over the groups, so that a small group counts as much as a large one.
    """
    overlaps, _ = hmm_kernels.overlaps(one.groups, other.groups, len(one.fits))
    groups, partners = linear_sum_assignment(overlaps, maximize=True)
    return partners, 1 - overlaps[groups, partners].sum() / len(overlaps)


def differ(one: Parent, other: Parent, share: float) -> bool:
    """Tell whether at least some share of the rows differ, by `match_parents`."""
    most_alike = hmm_kernels.overlaps(one.groups, other.groups, len(one.fits))[1]
    return 1 - most_alike >= share or match_parents(one, other)[1] >= share


class Starts:
    """Draws starting points for one likelihood. No kind of start is best on every panel."""

    def __init__(self, likelihood: PanelLikelihood) -> None:
        self.likelihood, self.k_groups = likelihood, likelihood.k_groups
        panel, emission, k = likelihood.panel, likelihood.emission, likelihood.k_groups
        steps = np.flatnonzero(panel.observed)
        self.steps, self.cells = steps.astype(np.int32), panel.cell_of_step[steps]
        stretch = max(panel.n_steps // (10 * k), 1)
        self.firms = firms = panel.firm_of_step[steps]
        pieces = firms * 10 * (k + 1) + (steps - panel.first_steps[firms]) // stretch
        self.units = np.cumsum(np.diff(pieces, prepend=pieces[0]) != 0)
        self.n_units = self.units[-1] + 1
        opens_spell = (np.arange(len(steps)) - firms.searchsorted(firms)) % _SPELL == 0
        self.spells = opens_spell.cumsum() - 1
        self.n_spells, self.spell_of_cell = (
            self.spells[-1] + 1,
            np.full(panel.n_cells, -1, np.int32),
        )
        self.spell_of_cell[self.cells] = self.spells

        matrix = _STAYING * np.eye(k) + (1 - _STAYING) / k
        self.sticky = likelihood.rule.join(np.full(k, 1 / k), matrix)
        origin, self.spreads = np.zeros((k, panel.n_variables)), np.ones(panel.n_variables)
        self.neutral = np.r_[emission.around(origin, self.spreads), self.sticky]
        if emission.shift:
            self._take_out_shift(origin)

    @cached_property
    def rows(self) -> Floats:
        """The observed rows, in columns along which groups may be split."""
        rows = self.likelihood.shifted_rows(self.neutral, self.steps)
        rows /= self.spreads
        # Single precision is enough to order rows, and halves the memory of a large panel's.
        return self.likelihood.emission.features(rows).clip(-1e15, 1e15).astype(np.float32)

    def _take_out_shift(self, origin: Floats) -> None:
        """Start from the pooled regression, in units of what it leaves, however large the shocks.

        Groups that are all alike stay so under EM, and so fit that regression.
        """
        engine, emission = self.likelihood.engine(guarded=True), self.likelihood.emission
        engine.set(self.neutral)
        engine.em(_POOLED_ITERATIONS, _POOLED_TOLERANCE)
        if engine.loglike > -np.inf:
            pooled = engine.get()
            self.spreads = emission.marginals(pooled)[1][0]
            self.neutral[: emission.size] = emission.around(origin, self.spreads)
            emission.effects(self.neutral)[:] = emission.effects(pooled)

    def in_order(self, values: Floats) -> Floats:
        """Renumber groups that are not in the order that the mask is for, with fresh moves."""
        likelihood = self.likelihood
        if not likelihood.is_misordered(values):
            return values
        renumbered = values[likelihood.permutation(likelihood.ascending(values))]
        return np.r_[renumbered[: likelihood.emission.size], self.sticky]

    def fresh(self, rng: np.random.Generator) -> Start:
        """Draw a start that owes nothing to earlier ones."""
        k, n_rows = self.k_groups, len(self.rows)
        match rng.integers(4):
            case 0:
                return self.scattered(rng)
            case 1:
                seeds = np.full(self.n_units, -1, dtype=np.int8)
                wanted = 2 * self.likelihood.emission.least_rows * self.n_units / n_rows
                chosen = rng.permutation(self.n_units)[: k * max(int(np.ceil(wanted)), 2)]
                seeds[chosen] = np.arange(len(chosen)) % k
                groups = seeds[self.units]
            case 2:
                groups = (rng.permutation(self.n_units) % k).astype(np.int8)[self.units]
            case _:
                groups = np.zeros(n_rows, dtype=np.int8)
                for new in range(1, k):
                    self._split(groups, groups[rng.integers(n_rows)], new, rng)
        return Start(self.neutral, groups)

    def scattered(self, rng: np.random.Generator) -> Start:
        """Centre each group on a row, preferring rows far from those already picked."""
        distances: Floats = np.ones(len(self.rows))
        picked = np.empty(self.k_groups, dtype=np.intp)
        for k in range(self.k_groups):
            cumulative = distances.cumsum(dtype=float)
            picked[k] = cumulative.searchsorted(rng.random() * cumulative[-1])
            new = self._distances_from(picked[k])
            distances = np.minimum(distances, new) if k else new
        emission, values = self.likelihood.emission, self.neutral.copy()
        centres = np.nan_to_num(self.likelihood.shifted_rows(self.neutral, self.steps[picked]))
        centred = emission.around(centres, self.spreads)
        emission.by_group(values)[:] = emission.by_group(centred)
        return Start(values)

    def shake(self, parent: Parent, rng: np.random.Generator) -> Start:
        """Draw a start near a maximum, for the neighbouring ones that regroup only a few firms."""
        groups, luck = parent.groups.copy(), rng.random(self.n_units)[self.units]
        if rng.random() < 0.75:  # Refit to some of the firms.
            groups[luck > rng.uniform(0.1, 0.7)] = -1
        else:  # Put some firms in groups at random.
            chosen = luck < rng.uniform(0.03, 0.4)
            groups[chosen] = rng.integers(self.k_groups, size=self.n_units)[self.units[chosen]]
        return self._regrouped(parent, groups)

    def nudge(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Start:
        """Draw a start that changes one firm or one row, which matters where there are few."""
        emission = self.likelihood.emission
        if emission.least_rows < 1 and rng.random() < 0.5:
            return self._lone_row(parent, rng)
        if not emission.shift:
            return self._regrouped(parent, self._move_stretch(parent, rng))
        match rng.integers(3):
            case 0:
                start = self._regrouped(parent, self._move_stretch(parent, rng))
            case 1:
                start = self._regrouped(parent, self._take_over(parent, rng))
            case _:  # As in any search, but for the steps that let the effects follow
                start = self.vary(parent, other, rng)
        return start._replace(steps=int(rng.integers(2, _MOST_STEPS_WITH_EFFECTS + 1)))

    def _stretch(self, rng: np.random.Generator) -> slice:
        """Draw some early, late or middle rows of one firm."""
        row = int(rng.integers(len(self.firms)))
        first, end = self.firms.searchsorted([self.firms[row], self.firms[row] + 1])
        other = (first, end - 1, rng.integers(first, end))[rng.integers(3)]
        return slice(min(row, other), max(row, other) + 1)

    def _move_stretch(self, parent: Parent, rng: np.random.Generator) -> Integers:
        """Of a few stretches, move the one that loses least in another group."""
        groups, offers = parent.groups.copy(), []
        for rows in [self._stretch(rng) for _ in range(rng.integers(1, 6))]:
            fits, own = parent.fits[:, self.spells[rows]].mean(axis=1), rng.choice(groups[rows])
            losses = fits[own] - fits
            losses[own] = np.inf
            offers.append((losses.min(), losses.argmin(), rows))
        _, target, rows = min(offers, key=lambda offer: offer[0])
        groups[rows] = target
        return groups

    def _take_over(self, parent: Parent, rng: np.random.Generator) -> Integers:
        """Give a stretch the place of a group's rows in its periods.

        Time effects follow a tight group's rows, so no other firm can join it while they are there.
        """
        groups, rows, target = parent.groups.copy(), self._stretch(rng), rng.integers(self.k_groups)
        periods = self.likelihood.panel.period_of_step[self.steps]
        during = (periods >= periods[rows][0]) & (periods <= periods[rows][-1])
        groups[during & (groups == target)] = -1
        groups[rows] = target
        return groups

    def _lone_row(self, parent: Parent, rng: np.random.Generator) -> Start:
        """Dissolve a group, and give it to one of the rows that lie furthest from their own."""
        k, freed = self.k_groups, rng.integers(self.k_groups)
        kept = np.delete(np.arange(k), freed)
        heirs = kept[self._winners(parent.fits, kept)]
        groups = np.where(parent.groups == freed, heirs, parent.groups).astype(np.int8)
        members = np.eye(k)[groups]
        centres = members.T @ self.rows / np.maximum(members.sum(axis=0), 1)[:, None]
        furthest = np.argsort(-np.square(self.rows - centres[groups]).sum(axis=1))
        groups[furthest[min(rng.geometric(0.3), len(groups)) - 1]] = freed
        # The usual chance of staying would at once draw the row's neighbours in.
        moves = np.bincount(groups[:-1].astype(int) * k + groups[1:], minlength=k * k) + 0.01
        matrix = moves.reshape(k, k) / moves.reshape(k, k).sum(axis=1, keepdims=True)
        table = self.likelihood.rule.join(np.full(k, 1 / k), matrix)
        return Start(np.r_[parent.values[: self.likelihood.emission.size], table], groups)

    def vary(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Start:
        """Draw a start that changes whole groups of one maximum, and may take some of another's."""
        change = self._replace_group if rng.random() < 0.5 else self._cross
        return self._regrouped(parent, change(parent, other, rng))

    def without_weakest(self, parent: Parent, rng: np.random.Generator) -> Start:
        """Start from a maximum with as many groups or more, less those that are least needed."""
        kept = _worthiest(parent.fits, self.k_groups, rng)
        same = len(parent.fits) == self.k_groups
        return Start(self.neutral, parent.groups if same else self._winners(parent.fits, kept))

    def _winners(self, fits: np.ndarray, kept: Integers) -> Integers:
        """Give each spell's rows to that one of the `kept` groups which fits them best."""
        return hmm_kernels.best_fitting(fits, kept)[0][self.spells]

    def with_split(self, parent: Parent, group: int, rng: np.random.Generator) -> Start:
        """Start from a maximum with one group fewer, by splitting one of its groups."""
        self._split(groups := parent.groups.copy(), group, self.k_groups - 1, rng)
        return Start(self.neutral, groups)

    def _regrouped(self, parent: Parent, groups: Integers) -> Start:
        values = parent.values.copy()
        values[self.likelihood.emission.size :] = self.sticky
        return Start(values, groups)

    def _replace_group(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Integers:
        """Give one group up, at random or the least needed, and form a new one elsewhere."""
        k, freed = self.k_groups, int(rng.integers(self.k_groups))
        if rng.random() < 0.5:
            (freed,) = set(range(k)) - set(_worthiest(parent.fits, k - 1, rng))
        partner, members = int(freed + rng.integers(1, k)) % k, parent.groups == freed
        groups = np.where(members, -1, parent.groups)
        match rng.integers(7):
            case 0:  # Merge it with another, and split them anew.
                groups[members] = partner
                self._split(groups, partner, freed, rng)
            case 1 | 2:
                self._split(groups, partner, freed, rng)
            case 3:  # Grow it from a few firms.
                for row in rng.integers(len(groups), size=rng.integers(1, 4)):
                    groups[self.units == self.units[row]] = freed
            case 4:  # Grow it from the rows around one.
                count = int(len(groups) / k * rng.uniform(0.1, 0.8))
                distances = self._distances_from(rng.integers(len(groups)))
                groups[np.argpartition(distances, count)[:count]] = freed
            case _:
                groups[other.groups == rng.integers(k)] = freed
        return groups

    def resplit(self, parent: Parent, rng: np.random.Generator) -> Start:
        """Draw a start that dissolves one group and splits another."""
        freed, partner = rng.permutation(self.k_groups)[:2]
        groups = np.where(parent.groups == freed, -1, parent.groups)
        self._split(groups, partner, freed, rng)
        return self._regrouped(parent, groups)

    def pool(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Start:
        """Draw a start from the most needed groups of two maxima. The other may have fewer."""
        fits = np.concatenate([parent.fits, other.fits])
        return self._regrouped(parent, self._winners(fits, _worthiest(fits, self.k_groups, rng)))

    def _cross(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Integers:
        """Choose among the groups of two maxima, and give each spell to the one that fits best."""
        k, fits = self.k_groups, np.concatenate([parent.fits, other.fits])
        match rng.integers(3):
            case 0:  # One of each matching pair
                swapped = rng.permutation(k) < rng.integers(1, k)
                kept = np.where(swapped, k + match_parents(parent, other)[0], np.arange(k))
            case 1:  # One of the other's, in place of whichever it leaves least needed
                fits[k] = other.fits[rng.integers(k)]
                kept = _worthiest(fits[: k + 1], k, rng, keep_last=True)
            case _:
                kept = _worthiest(fits, k, rng)
        return self._winners(fits, kept)

    def _distances_from(self, row: int | np.integer) -> Floats:
        gaps = self.rows - self.rows[row]
        return np.sqrt(np.einsum("ij,ij->i", gaps, gaps))

    def _split(self, groups: Integers, old: int, new: int, rng: np.random.Generator) -> None:
        """Move one end of a group, along a variable or a random direction, to a new group."""
        members = np.flatnonzero(groups == old)
        n_variables = self.rows.shape[1]
        if rng.random() < 0.6:
            positions = self.rows[members, rng.integers(n_variables)]
        else:
            positions = self.rows[members] @ rng.standard_normal(n_variables)
        if cut := int(len(members) * rng.uniform(0.1, 0.9)):
            # Tied rows stay together, unless that would leave none to move.
            order = np.argpartition(positions, cut)
            beyond = np.flatnonzero(positions > positions[order[cut]])
            groups[members[beyond if len(beyond) else order[cut:]]] = new


def _worthiest(
    fits: np.ndarray, count: int, rng: np.random.Generator, keep_last: bool = False
) -> Integers:
    """Drop groups one by one, each time that whose spells lose least in their next best group."""
    kept = np.arange(len(fits))
    while len(kept) > count:
        worth = hmm_kernels.best_fitting(fits, kept)[1] * rng.lognormal(0, _DOUBT, len(kept))
        kept = kept[kept != kept[worth[: len(kept) - keep_last].argmin()]]
    return kept
