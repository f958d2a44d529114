"""Numeric and categorical variables together, independent of each other within a group."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
from scipy import sparse

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.categorical import Categorical
from sgdyn.hmm.components.emission import CompiledPrior, Emission
from sgdyn.hmm.components.extended import Extended, placed_sources
from sgdyn.hmm.data.tiles import TiledPanel


class Mixed(Extended):
    """The `base` has the numeric variables. A group's values end with those of the `levels`."""

    def __init__(self, base: Emission, widths: Sequence[int]) -> None:
        self.levels = Categorical(base.k_groups, widths)
        super().__init__(base, base.n_variables + sum(widths), sum(widths))
        self._places = self.extra_places.ravel()
        self.sources[self._places] = placed_sources(self.levels.sources, self._places)
        self._columns = slice(self.n_numeric, self.n_variables)  # the levels', in a row
        self._n_totals = self.k_groups + self.levels.size  # the levels', which come last

    def with_base(self, base: Emission) -> Self:
        return type(self)(base, self.levels.widths)

    def base_totals(self, totals: Floats) -> Floats:
        return totals[: -self._n_totals]

    def _of_levels(self, values: np.ndarray) -> np.ndarray:
        return values[..., self._places]

    def _without_levels(self, rows: np.ndarray) -> np.ndarray:
        return np.delete(rows, self._columns, axis=-1)

    def compile(
        self, panel: TiledPanel, guarded: bool = False, prior: CompiledPrior | None = None
    ) -> hmm_kernels.Emission:
        base = self.base.compile(panel.first_columns(self.n_numeric), guarded, prior)
        levels = self.levels.compile(panel, guarded, prior)
        return hmm_kernels.Joint(np.r_[self.base_places, self._places], base, levels)

    @property
    def probability_places(self) -> Integers:
        return self.extra_places

    @property
    def origin(self) -> Floats:
        return self.joined(self.base.origin, self.levels.origin)

    def constraints(self, held: Flags | None = None) -> tuple[Integers, sparse.csc_array]:
        sources, of_base = super().constraints(held)
        by_level, balance = self.levels.constraints(None if held is None else self._of_levels(held))
        sources, balance = sources.copy(), self._spread(balance, self._places)
        sources[self._places] = placed_sources(by_level, self._places)
        return sources, balance if of_base is None else balance + of_base

    @property
    def is_unshared(self) -> Flags:
        return np.hstack([self.base.is_unshared, self.levels.is_unshared])

    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        of_base = np.array(self.base.names(groups, variables[: self.n_numeric]), object)
        return self.joined(of_base, self.levels.names(groups, variables[self._columns])).tolist()

    def units(self, center: Floats, scale: Floats) -> tuple[Floats, Floats]:
        origins, factors = self.base.units(center[: self.n_numeric], scale[: self.n_numeric])
        return self.joined(origins, 0), self.joined(factors, 1)

    def means(self, values: np.ndarray) -> np.ndarray:
        return _side_by_side(self.base.means(self.inner(values)), self.extra(values))

    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        spreads = self.base.marginals(self.inner(values))[1]
        by_level = self.levels.marginals(self._of_levels(values))[1]
        return self.means(values), _side_by_side(spreads, by_level)

    def pooled_units(self, values: Floats, shares: Floats) -> tuple[Floats, Floats]:
        of_base = self.base.pooled_units(self.inner(values), shares)
        center, scale = np.hstack(
            [of_base, self.levels.pooled_units(self._of_levels(values), shares)]
        )
        return center, scale

    def tails(self, values: Floats, rows: Floats, side: Integers, seed: int) -> Floats:
        numeric = self._without_levels(rows), self._without_levels(side)
        by_level = rows[:, self._columns], side[:, self._columns]
        return _side_by_side(
            self.base.tails(self.inner(values), *numeric, seed),
            self.levels.tails(self._of_levels(values), *by_level, seed),
        )

    def distances(self, values: Floats, rows: Floats) -> Floats:
        return _side_by_side(
            self.base.distances(self.inner(values), self._without_levels(rows)),
            self.levels.distances(self._of_levels(values), rows[:, self._columns]),
        )

    def quantiles(self, draws: Floats, weights: Floats, level: float) -> Floats:
        return _side_by_side(
            self.base.quantiles(self.inner(draws), weights, level),
            self.levels.quantiles(self._of_levels(draws), weights, level),
        )

    def onto_support(self, rows: Floats, attainable: bool) -> Floats:
        by_level = self.levels.onto_support(rows[..., self._columns], attainable)
        return _side_by_side(rows[..., : self.n_numeric], by_level)

    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        return _side_by_side(
            self.base.simulate(self.inner(values), groups, rng),
            self.levels.simulate(self._of_levels(values), groups, rng),
        )

    def around(self, centres: Floats, spreads: Floats) -> Floats:
        return self.joined(
            self.base.around(self._without_levels(centres), self._without_levels(spreads)),
            self.levels.around(centres[:, self._columns], spreads[self._columns]),
        )

    def features(self, rows: Floats) -> Floats:
        numeric = self.base.features(self._without_levels(rows))
        return _side_by_side(numeric, self.levels.features(rows[:, self._columns]))

    def gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> Floats:
        return self.joined(
            self.base.gradient(self.inner(values), self.base_totals(totals), panel),
            self.levels.gradient(self._of_levels(values), totals[-self._n_totals :], panel),
        )

    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        return max(
            self.base.largest_gradient(self.inner(values), self.base_totals(totals), panel),
            self.levels.largest_gradient(self._of_levels(values), totals[-self._n_totals :], panel),
        )

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        numeric, first = self._without_levels(rows), self.base.group_size
        scores, of_base = self.base.derivatives(self.inner(values), numeric, weights)
        by_level, of_levels = self.levels.derivatives(
            self._of_levels(values), rows[:, self._columns], weights
        )
        if of_base is None or of_levels is None:
            return _side_by_side(scores, by_level), None
        hessians = np.zeros((self.k_groups, self.group_size, self.group_size))
        hessians[:, :first, :first], hessians[:, first:, first:] = of_base, of_levels
        return _side_by_side(scores, by_level), hessians

    def mean_curvature(self, values: Floats, rows: Floats) -> Floats:
        curvature = self.base.mean_curvature(self.inner(values), self._without_levels(rows))
        return _side_by_side(curvature, np.zeros((*curvature.shape[:-1], self.levels.group_size)))

    def held(self, values: Floats) -> list[Flags]:
        (by_level,) = self.levels.held(self._of_levels(values))
        return [self.joined(flags, by_level) for flags in self.base.held(self.inner(values))]

    def unbounded(self, values: Floats) -> Floats:
        result = super().unbounded(values)
        result[..., self._places] = self.levels.unbounded(self._of_levels(values))
        return result

    def unbounded_slopes(self, values: Floats) -> Floats:
        slopes = super().unbounded_slopes(values)
        slopes[self._places] = self.levels.unbounded_slopes(self._of_levels(values))
        return slopes

    def bounded(self, unbounded: Floats) -> Floats:
        values = super().bounded(unbounded)
        values[..., self._places] = self.levels.bounded(self._of_levels(unbounded))
        return values

    def displace(self, values: Floats, shifts: Floats) -> Floats:
        moved = super().displace(values, shifts)
        moved[:, self._places] = self.levels.displace(
            self._of_levels(values), self._of_levels(shifts)
        )
        return moved

    def notes(self, values: Floats, groups: list[str], variables: Sequence[Hashable]) -> list[str]:
        by_level = self.levels.notes(self._of_levels(values), groups, variables[self._columns])
        return super().notes(values, groups, variables) + by_level


def _side_by_side(numeric: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.concatenate([numeric, levels], axis=-1)
