"""The rows' levels in one to three absorbed factors, laid out for the kernels.

The factor with the most levels is the *main* one. The rows are sorted by it, and its effects have
a closed form, so only the *other* factors' effects are solved for.
"""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import level_kernels


class Overlap(NamedTuple):
    """The sets of levels that rows link across some factors. Each set's constant is in them all."""

    factors: tuple[int, ...]
    sets: list[Integers]  # for each of those factors, the set of each level

    @property
    def sign(self) -> int:
        """How the sets count in the rank of all the dummies, by inclusion and exclusion."""
        return 1 if len(self.factors) % 2 else -1


class Levels:
    """Sorts rows whose `codes`, of shape (factors, rows), number each factor's levels from 0."""

    def __init__(self, codes: Integers) -> None:
        self.sizes = codes.max(axis=1) + 1
        self.main = int(self.sizes.argmax())
        order, self.starts = level_kernels.sort_by_level(codes[self.main], self.sizes[self.main])
        self.order = order if (order[1:] < order[:-1]).any() else None
        self.codes, self.lengths = self.sort(codes), np.diff(self.starts)
        others = [factor for factor in range(len(codes)) if factor != self.main]
        # The other factors' levels are numbered through, and `places` finds each factor's.
        ends = np.cumsum([0, *self.sizes[others]])
        self.places = {factor: slice(*ends[k : k + 2]) for k, factor in enumerate(others)}
        self.others, self.n_others = self.codes[others] + ends[:-1, None], int(ends[-1])

    def sort(self, values: np.ndarray, copy: bool = False) -> np.ndarray:
        """Put values, with the rows along their last axis, in the order of the main factor."""
        if self.order is not None:
            return values.take(self.order, -1)
        return values.copy() if copy else np.ascontiguousarray(values)

    def main_sums(self, weights: Floats, values: Floats) -> Floats:
        """Sum weighted values within each main level."""
        return level_kernels.main_sums(self.starts, weights, values)

    def spread(self, by_main_level: np.ndarray) -> np.ndarray:
        """Give each row the value of its main level."""
        return np.repeat(by_main_level, self.lengths)

    def other_sums(self, weights: Floats, columns: Floats) -> Floats:
        """Sum weighted columns within each level of the other factors, as (levels, columns)."""
        return level_kernels.level_sums(self.others, self.n_others, weights, columns)

    def add_others(self, effects: Floats, out: Floats) -> Floats:
        """Add to each row of `out` the effects of its other factors, and return `out`."""
        level_kernels.add_effects(self.others, np.ascontiguousarray(effects), out)
        return out

    def by_factor(self, main: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
        """Return the values of each factor's levels, in the factors' own order."""
        factors = range(len(self.sizes))
        return [main if k == self.main else others[self.places[k]] for k in factors]

    def overlaps(self, live: Flags) -> list[Overlap]:
        """Return the overlap of every two factors, and of all three, among the `live` rows."""
        return self.all_overlaps if live.all() else self._overlaps(self.codes[:, live])

    @cached_property
    def all_overlaps(self) -> list[Overlap]:
        """`overlaps` among all the rows."""
        return self._overlaps(self.codes)

    def _overlaps(self, codes: Integers) -> list[Overlap]:
        found = []
        for size in range(2, len(codes) + 1):
            for factors in combinations(range(len(codes)), size):
                ends = np.cumsum([0, *self.sizes[list(factors)]])
                numbered = np.array([codes[k] + end for k, end in zip(factors, ends, strict=False)])
                sets = level_kernels.connect(numbered, ends[-1])
                found.append(Overlap(factors, np.split(sets, ends[1:-1])))
        return found

    def nested_in(self, clusters: Integers) -> list[int]:
        """Return the factors of which each level lies in one of the sorted rows' clusters."""
        return [k for k, codes in enumerate(self.codes) if is_constant_within(clusters, codes)]


def is_constant_within(values: np.ndarray, codes: Integers) -> bool:
    """Tell whether all the rows of each level have one value, but for rounding."""
    of_level = np.zeros(codes.max() + 1, values.dtype)
    of_level[codes] = values
    return np.allclose(of_level[codes], values, rtol=1e-12, atol=0)


def reciprocal(totals: Floats) -> Floats:
    """Return 1 over each level's total, or 0 for a level that has none."""
    return np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
