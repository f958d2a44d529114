"""How firms enter the groups, move between them and leave."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.choice import SLOPE_SD, Covariates, LogitChoice, Priors, Sums
from sgdyn.hmm.components.ends import NO_ENDS, Ends, fates, in_tiles, opening_tiles
from sgdyn.hmm.data.tiles import TILE, TiledPanel

_FIRST_EXIT_RATE = 0.05  # where EM starts; its first step replaces this by the panel's own rates


class Markov:
    """One transition matrix for all firms and periods, and the base of the other rules.

    Occupies ``values[-size:]``: *coefficients*, and then a *table* of probability vectors.

    The coefficients are the logits' slopes: of the moves, as (from, to, covariate); of exit, as
    (group, remain or leave, covariate); and of the first group, as (rival, group, covariate). The
    last are kept against every rival, so that relabelling the groups only moves values about.

    The table's rows are the distribution of a firm's first group, then those of each matrix, and
    then each group's chances of remaining and of exit. Entries that a row lacks are ruled out. The
    matrices hold for the firms that remain.
    """

    description: ClassVar[str] = "Markov"
    # Whether firms never move, and whether the chain starts one period before the first row
    frozen: ClassVar[bool] = False
    origin: ClassVar[bool] = False
    covariates: Sequence[Hashable] = ()
    scale: Floats = np.empty(0)

    def __init__(
        self,
        k_groups: int,
        periods: Sequence[Hashable],
        moves: Flags | bool = True,
        ends: Ends = NO_ENDS,
        ridge: float = SLOPE_SD**-2,
    ) -> None:
        k = k_groups
        # EM takes `ridge` times half the squared slopes off the log-likelihood.
        self.k_groups, self.periods, self.ends, self.ridge = k, periods, ends, ridge
        self.n_matrices = self._count_matrices()
        # The (from, to) moves that may happen. Staying always may.
        self.moves = np.eye(k, dtype=bool) | (moves & (not self.frozen))
        self.masked = not (self.frozen or self.moves.all())

        move_sources = self._sources()
        self._n_move_rows, n_exits = len(move_sources), k * (ends.exit is not None)
        # The row that each row of the table repeats: itself if it is free, -1 if not estimated
        self.sources = np.r_[move_sources, len(move_sources) + np.arange(n_exits)]
        self.free_rows = np.flatnonzero(self.sources == np.arange(len(self.sources)))
        self.width = max(k, 2) if n_exits else k
        self.allowed = self.stack(np.ones(k, dtype=bool), self.moves, np.ones((k, 2), dtype=bool))
        # The least that each entry counts as, here and in the kernels
        self.floors = hmm_kernels.LEAST_PROBABILITY * self.allowed

        self.n_slopes = k * k * len(self.covariates)
        self._n_exit_slopes = 2 * k * len(ends.exit.names) if ends.exit else 0
        n_first_slopes = k * k * len(ends.first.names) if ends.first else 0
        self.n_coefficients = self.n_slopes + self._n_exit_slopes + n_first_slopes
        self.table_size = len(self.sources) * self.width
        self.size = self.n_coefficients + self.table_size
        self._find_logits()

    def _find_logits(self) -> None:
        """Set the logits of the moves, the first group and exit; each is None if there is none."""
        k, ends, places = self.k_groups, self.ends, np.arange(-self.size, 0)
        self.moving = self.first = self.exit = None
        floors, zeros, none = self.floors.ravel(), np.zeros(k, dtype=np.intp), places[:0]
        if self.n_slopes:
            table, covariates = self.matrices(places)[0], Covariates(self.covariates, self.scale)
            parts = np.arange(k), floors[table], covariates, self.initial(places)
            self.moving = LogitChoice(table, self.slopes(places), *parts)
        if ends.first:
            table, slopes = self.initial(places)[None], self.first_slopes(places)[:1]
            self.first = LogitChoice(
                table, slopes, zeros[:1], floors[table], ends.first, none, True
            )
        if ends.exit:
            table, slopes = self.exits(places), self.exit_slopes(places)
            self.exit = LogitChoice(table, slopes, zeros, floors[table], ends.exit, none)
        self.logits = [logit for logit in (self.moving, self.first, self.exit) if logit]
        # Positions among the rule's values of the free slopes: the moves', and all
        self.free_slopes = self.size + self.moving.free if self.moving else none
        free = np.concatenate([none, *(logit.free for logit in self.logits)])
        self.free_coefficients = self.size + np.sort(free)

    def _count_matrices(self) -> int:
        return 1

    def _sources(self) -> Integers:
        return np.arange(1 + self.n_matrices * self.k_groups)

    def stack(self, initial: np.ndarray, matrix: np.ndarray, exits: np.ndarray) -> np.ndarray:
        """Lay out a table from a first row, one matrix, and each group's (remain, exit)."""
        table = np.zeros((len(self.sources), self.width), dtype=initial.dtype)
        rows = np.vstack([initial, *[matrix] * self.n_matrices, initial])[: self._n_move_rows]
        table[: len(rows), : self.k_groups] = rows
        if self.ends.exit:
            table[len(rows) :, :2] = exits
        return table

    def like(self, kind: type["Markov"]) -> "Markov":
        """Return a rule of another kind, with the same mask and ends and no slopes of moves."""
        return kind(self.k_groups, self.periods, self.moves | self.frozen, self.ends, self.ridge)

    def with_groups(self, k_groups: int) -> Self:
        """Return the same kind of rule for another number of groups, without a mask."""
        return self._rebuilt(k_groups, True, self.ends)

    def _rebuilt(self, k_groups: int, moves: Flags | bool, ends: Ends) -> Self:
        rule = copy.copy(self)
        rule.__dict__.pop("basis", None)
        Markov.__init__(rule, k_groups, self.periods, moves, ends, self.ridge)
        return rule

    def restrictions(self) -> list["Markov"]:
        """Return the rules that this one becomes under one restriction."""
        if not self.first:
            return [self.like(kind) for kind in self._simpler_kinds()]
        simpler = self._rebuilt(self.k_groups, self.moves, Ends(exit=self.ends.exit))
        return [simpler, *(self.like(kind) for kind in self._simpler_kinds()[:1])]

    def _simpler_kinds(self) -> list[type["Markov"]]:
        return [Static] if self.masked else [Static, Independent]

    def for_sampling(self) -> "Markov":
        """Return the rule that the Gibbs sampler uses in this one's place."""
        is_published = type(self) is Markov and not (self.masked or self.logits)
        return self.like(FromOrigin) if is_published else self

    def keeps_mask(self, order: Integers) -> bool:
        """Tell whether the same moves are allowed after old group `order[k]` becomes group k."""
        return not self.masked or np.array_equal(self.moves[order][:, order], self.moves)

    def matrix_into(self, periods: Integers) -> Integers:
        """Return which matrix governs the move into each of some periods."""
        return np.zeros_like(periods)

    def compile(self, panel: TiledPanel, priors: Priors | None = None) -> hmm_kernels.Transitions:
        """Return the compiled counterpart, which with `priors` can be sampled."""
        moves, first, exit = self._compile_moves(panel, priors), None, None
        if not (self.first or self.exit):
            return moves
        if self.first:
            tiles, *openings = opening_tiles(panel, self.ends.starters(panel))
            logit = self.first.compile(tiles, self.ridge, 1, priors)
            first = logit, self.size + self.first.places, *openings
        if self.exit:
            rows = panel.covariates[:, : len(self.exit.covariates.names)]
            tiles = in_tiles(rows, panel.cell_of_step, panel.n_cells // TILE)
            logit = self.exit.compile(tiles, self.ridge, panel.longest_block, priors)
            seen = (panel.by_cell(flags * 1.0) for flags in fates(panel))
            exit = logit, self.size + self.exit.places, *seen
        places = np.r_[: self.n_slopes, self._move_rows(np.arange(self.size)).ravel()]
        return hmm_kernels.WithEnds(self.floors.shape, self.size, (moves, places), first, exit)

    def _compile_moves(self, panel: TiledPanel, priors: Priors | None) -> hmm_kernels.Transitions:
        return hmm_kernels.Tables(*self._table_arguments(panel, priors))

    def _table_arguments(self, panel: TiledPanel, priors: Priors | None) -> tuple:
        by_cell = None
        if self.n_matrices > 1:
            by_cell = panel.by_cell(self.matrix_into(panel.period_of_step))
        counts = self._move_rows(priors.counts).ravel() if priors else None
        floors, sources = self._move_rows(self.floors.ravel()), self.sources[: self._n_move_rows]
        return floors, sources, by_cell, self.frozen, self.origin, counts

    def table(self, values: np.ndarray) -> np.ndarray:
        """View the probabilities, as (..., row, entry)."""
        return values[..., -self.table_size :].reshape(*values.shape[:-1], -1, self.width)

    def _move_rows(self, values: np.ndarray) -> np.ndarray:
        """View the table without its rows for exit."""
        return self.table(values)[..., : self._n_move_rows, : self.k_groups]

    def initial(self, values: np.ndarray) -> np.ndarray:
        """Return the distribution of a firm's first group."""
        return self.table(values)[..., 0, : self.k_groups]

    def matrices(self, values: np.ndarray) -> np.ndarray:
        """Return the transition matrices, as (..., matrix, from, to)."""
        rows = self.table(values)[..., 1 : 1 + self.n_matrices * self.k_groups, : self.k_groups]
        return rows.reshape(*values.shape[:-1], self.n_matrices, self.k_groups, self.k_groups)

    def exits(self, values: np.ndarray) -> np.ndarray:
        """View each group's chances of remaining and of exit, as (..., group, 2)."""
        return self.table(values)[..., self._n_move_rows :, :2]

    def coefficients(self, values: np.ndarray) -> np.ndarray:
        """View all the slopes, as one vector."""
        return values[..., -self.size : -self.table_size]

    def _block(self, values: np.ndarray, start: int, targets: int, count: int) -> np.ndarray:
        block = self.coefficients(values)[..., start : start + self.k_groups * targets * count]
        return block.reshape(*values.shape[:-1], self.k_groups, targets, count)

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """View the moves' slopes, as (..., from, to, covariate)."""
        return self._block(values, 0, self.k_groups, len(self.covariates))

    def exit_slopes(self, values: np.ndarray) -> np.ndarray:
        """View the slopes of remaining, which are 0, and of exit, as (..., group, 2, covariate)."""
        return self._block(values, self.n_slopes, 2, self._n_exit_slopes // (2 * self.k_groups))

    def first_slopes(self, values: np.ndarray) -> np.ndarray:
        """View the first group's slopes against each rival, as (..., rival, group, covariate)."""
        count = len(self.ends.first.names) if self.ends.first else 0
        return self._block(values, self.n_slopes + self._n_exit_slopes, self.k_groups, count)

    def by_coefficient(self, of_moves: Floats | float, of_first: Floats | float) -> Floats:
        """Spread a number for each covariate over the rule's values, with 1 in the table."""
        spread = np.ones(self.size)
        self.first_slopes(spread)[:] = of_first
        for slopes in (self.slopes(spread), self.exit_slopes(spread)):
            slopes[:] = of_moves if slopes.size else 0
        return spread

    @property
    def units(self) -> Floats:
        """What takes each of the rule's values to the data's units."""
        moving, first = self.ends.exit or self, self.ends.first or Covariates()
        return 1 / self.by_coefficient(moving.scale, first.scale)

    @property
    def penalty_weights(self) -> Floats:
        """Each coefficient's weight in the penalty; the first group's appear K times over."""
        return self.coefficients(self.by_coefficient(1, 1 / self.k_groups))

    @cached_property
    def basis(self) -> sparse.csc_array:
        """The (coefficient, free coefficient) derivatives."""
        free, k = self.free_coefficients, self.k_groups
        slopes = self.first_slopes(np.arange(self.size))
        # Against another rival, a slope is the group's less the rival's, both against group 0.
        rivals, groups = np.nonzero(~np.eye(k, dtype=bool) & (np.arange(k) > 0)[:, None])
        followers = slopes[rivals, groups].ravel()
        rows = np.r_[free, followers, followers]
        columns = np.r_[free, slopes[0, groups].ravel(), slopes[0, rivals].ravel()]
        signs = np.r_[np.ones(len(free) + len(followers)), -np.ones(len(followers))]
        return sparse.csc_array((signs, (rows, columns)), (self.n_coefficients,) * 2)[:, free]

    @property
    def is_estimated(self) -> Flags:
        """Flag the table's entries that the data decide, directly or by repeating another row."""
        return self.allowed & ((self.sources >= 0) & (self.allowed.sum(axis=1) > 1))[:, None]

    @property
    def baselines(self) -> Integers:
        """For each row, the entry that is one minus the others: staying, or the first one."""
        baselines = np.zeros(len(self.sources), dtype=np.intp)
        baselines[1 : self._n_move_rows] = np.arange(self._n_move_rows - 1) % self.k_groups
        return baselines

    def probabilities(self, values: Floats) -> Floats:
        """Return the table as the kernels use it, with no allowed entry at 0."""
        return np.maximum(self.table(values), self.floors)

    def per_probability(self, amounts: Floats | float, values: Floats) -> Floats:
        """Divide a table by the probabilities, with 0 for the moves that are ruled out."""
        return amounts / np.where(self.allowed, self.probabilities(values), np.inf)

    def penalty(self, values: Floats) -> float:
        """Return what EM takes off the log-likelihood."""
        if not self.n_coefficients:
            return 0.0
        return self.ridge * float(self.coefficients(values) ** 2 @ self.penalty_weights) / 2

    def first_chances(self, values: Floats, panel: TiledPanel, firms: Integers) -> Floats:
        """Return the (firm, group) distribution of some firms' first groups."""
        if self.first:
            return self.first.chances(values, self.ends.starters(panel)[firms])[:, 0]
        return np.tile(self.probabilities(values)[0, : self.k_groups], (len(firms), 1))

    def matrices_at(self, values: Floats, periods: Integers, covariates: Floats) -> Floats:
        """Return the matrix of the move into each period, from the covariates before it."""
        return self.matrices(self.probabilities(values).ravel())[self.matrix_into(periods)]

    def remaining_at(self, values: Floats, covariates: Floats) -> Floats:
        """Return the (row, group) chance of no exit after periods with some covariates."""
        if not self.exit:
            return np.ones((len(covariates), self.k_groups))
        return self.exit.chances(values, covariates)[..., 0]

    def fate_chances(self, values: Floats, panel: TiledPanel, steps: Integers | slice) -> Floats:
        """Return the (step, group) chance of what is seen after a step: remaining, exit or none."""
        assert self.exit
        chances = self.exit.chances(values, panel.covariates[steps])
        remains, leaves = (flags[:, None] for flags in fates(panel, steps))
        return np.where(leaves, chances[..., 1], np.where(remains, chances[..., 0], 1))

    def _logit_sums(self, totals: Floats) -> Iterator[tuple[LogitChoice, Sums]]:
        start = 0 if self.moving else self._n_move_rows * self.k_groups
        for logit in self.logits:
            yield logit, logit.sums(totals[start : start + logit.totals_size])
            start += logit.totals_size

    def _raw_counts(self, totals: Floats) -> Floats:
        counts = np.zeros(self.table_size)
        filled = self._move_rows(counts)
        filled[:] = totals[: filled.size].reshape(filled.shape)
        for logit, sums in self._logit_sums(totals):
            counts[logit.table] = sums.counts
        return self.table(counts)

    def counts(self, totals: Floats) -> Floats:
        """Return an E-step's counts behind each row of the table, pooled where rows repeat."""
        counts = np.zeros((len(self.sources) + 1, self.width))
        np.add.at(counts, self.sources, self._raw_counts(totals))
        return counts[self.sources] * (self.sources >= 0)[:, None]

    def balance(self, values: Floats, totals: Floats) -> tuple[Floats, Floats]:
        """Return an E-step's counts and those that the values predict; at a maximum they agree."""
        counts = self.counts(totals)
        expected = counts.sum(axis=1, keepdims=True) * self.probabilities(values)
        for logit, sums in self._logit_sums(totals):
            expected.ravel()[logit.table] = sums.expected[..., 0]
        return counts, expected

    def gradient(self, values: Floats, totals: Floats) -> Floats:
        """Return the log-likelihood's gradient from an E-step's totals."""
        gradient = np.zeros(self.size)
        self.table(gradient)[:] = self.per_probability(self._raw_counts(totals), values)
        for logit, (counts, made, expected, _) in self._logit_sums(totals):
            gradient[logit.table] = logit.per_probability(counts - expected[..., 0], values)
            gradient[logit.slopes] = made - expected[..., 1:]
        return self.through_initial(values, gradient)

    def through_initial(self, values: Floats, gradients: Floats) -> Floats:
        """Pass derivatives in the initial distribution on to any values that it follows from."""
        return gradients

    def curvature_of_initial(self, values: Floats, first_counts: Floats) -> Floats | None:
        """Return what that adds to the Hessian in the matrix's entries, if anything."""
        return None

    def slope_gradients(self, values: Floats, totals: Floats) -> Floats:
        """Return the penalised gradient in each free slope, in standard errors."""
        if not self.n_coefficients:
            return np.empty(0)
        squares, ridges = np.zeros(self.size), self.ridge * self.penalty_weights
        for logit, sums in self._logit_sums(totals):
            squares[logit.slopes] = sums.squares
        gradient = self.coefficients(self.gradient(values, totals))
        gradient = (gradient - ridges * self.coefficients(values)) @ self.basis
        # Without a penalty, a move that no firm makes has slopes with no information at all.
        return gradient / np.sqrt((self.coefficients(squares) + ridges) @ abs(self.basis) + 1e-6)

    def join(self, initial: Floats, matrix: Floats) -> Floats:
        """Return the values that come closest to one initial distribution and one matrix."""
        # The chance of a move that is ruled out goes to staying.
        matrix = matrix * self.moves + np.diag((matrix * ~self.moves).sum(axis=1))
        table = self.stack(initial, matrix, np.array([1 - _FIRST_EXIT_RATE, _FIRST_EXIT_RATE]))
        return np.r_[np.zeros(self.n_coefficients), self.complete(table).ravel()]

    def embed(self, other: "Markov", values: Floats) -> Floats:
        """Return this rule's values that come closest to another's. Slopes go by their names."""
        filled = self.join(other.initial(values), other.matrices(values).mean(axis=0))
        if self.exit and other.exit:
            self.exits(filled)[:] = other.exits(values)
        if self.n_coefficients and other.n_coefficients:
            groups = range(self.k_groups)
            known = dict(zip(other.names(groups), other.coefficients(values), strict=False))
            names = self.names(groups)
            free = [known.get(names[place], 0.0) for place in self.free_coefficients]
            self.coefficients(filled)[:] = self.basis @ np.array(free)
        return filled

    def off_zero(self, values: Floats) -> Floats:
        """Return a start near the values with no probability at 0, from which EM cannot rise."""
        return self.smoothed(values, 0.999 / 0.001)

    def smoothed(self, values: Floats, weights: Floats | float) -> Floats:
        """Return the values with each row mixed with even chances, at `weights` to 1."""
        even, mixed = self.allowed / self.allowed.sum(axis=1, keepdims=True), values.copy()
        self.table(mixed)[:] = self.complete((weights * self.table(values) + even) / (weights + 1))
        return mixed

    def complete(self, table: Floats) -> Floats:
        """Fill in the rows of a table that follow from the free ones."""
        return table[..., self.sources, :]

    def names(self, groups: Sequence[Hashable]) -> list[str]:
        """Name every value. Those that pad a row of the table have an empty name."""
        exit, first = (each.names if each else () for each in (self.ends.exit, self.ends.first))
        fates = "remain", "exit"
        names = ["slope[{}, {}, {}]".format(*at) for at in product(groups, groups, self.covariates)]
        names += ["{1}_slope[{0}, {2}]".format(*at) for at in product(groups, fates, exit)]
        names += [
            "initial_slope[{1} vs {0}, {2}]".format(*at) for at in product(groups, groups, first)
        ]
        rows = [[f"initial[{group}]" for group in groups]]
        rows += [
            [f"transition[{prefix}{source}, {target}]" for target in groups]
            for prefix, source in product(self._matrix_prefixes(), groups)
        ]
        rows += [[f"{fate}[{group}]" for fate in fates] for group in groups if self.exit]
        return names + [name for row in rows for name in row + [""] * (self.width - len(row))]

    def _matrix_prefixes(self) -> list[str]:
        return [""]

    def permutation(self, order: Integers) -> Integers:
        """Return the positions of the values after old group `order[k]` becomes group k."""
        positions = np.arange(self.size)
        rows, matrices = self._move_rows(positions), self.matrices(positions)
        rows[:] = rows[:, order]
        matrices[:] = matrices[:, order]
        if self.n_coefficients:
            for slopes in (self.slopes(positions), self.first_slopes(positions)):
                slopes[:] = slopes[order][:, order]
        if self.exit:
            for by_group in (self.exits(positions), self.exit_slopes(positions)):
                by_group[:] = by_group[order]
        return positions


class FromOrigin(Markov):
    """The published sampler's chain, which starts one period before a firm's first row.

    The table's last row is that period's distribution, eta.
    """

    origin = True

    def _sources(self) -> Integers:
        return np.r_[-1, np.arange(1, self.k_groups + 2)]

    def complete(self, table: Floats) -> Floats:
        """Derive the first period's distribution from eta."""
        table = table.copy()
        table[..., :1, :] = table[..., -1:, :] @ table[..., 1:-1, :]
        return table


class Static(Markov):
    """Firms never move."""

    description = "static"
    frozen = True

    def _sources(self) -> Integers:
        return np.r_[0, np.full(self.k_groups, -1)]

    def _simpler_kinds(self) -> list[type[Markov]]:
        return []

    def complete(self, table: Floats) -> Floats:
        """Make the matrix the identity."""
        table = table.copy()
        table[..., 1 : 1 + self.k_groups, :] = np.eye(self.k_groups, self.width)
        return table


class Independent(Markov):
    """A firm's group is drawn anew each period."""

    description = "independent"

    def _sources(self) -> Integers:
        return np.zeros(1 + self.k_groups, dtype=np.intp)

    def _simpler_kinds(self) -> list[type[Markov]]:
        return []


class ByPeriod(Markov):
    """One matrix for the move into each period. Beyond the sample the nearest one applies."""

    description = "by period"

    def _count_matrices(self) -> int:
        return max(len(self.periods) - 1, 1)

    def _simpler_kinds(self) -> list[type[Markov]]:
        return [Markov]

    def matrix_into(self, periods: Integers) -> Integers:
        return np.clip(periods - 1, 0, self.n_matrices - 1)

    def _matrix_prefixes(self) -> list[str]:
        return [f"{period}, " for period in self.periods[-self.n_matrices :]]


RULES = {"markov": Markov, "static": Static, "independent": Independent, "by_period": ByPeriod}
