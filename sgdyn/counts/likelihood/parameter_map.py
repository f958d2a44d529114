"""Where each parameter of a joint count model lies in the parameter vector.

The vector holds the first count's predictors (its mean, any dispersion, any inflation), then the
other counts', and last the dependence, which has one predictor for each pair of counts. Each row's
derivatives are taken in these predictors, in the same order.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats


class Block(NamedTuple):
    """One linear predictor."""

    role: str  # "mean", "dispersion", "inflation" or "dependence"
    owner: int  # the position of its count, or for the dependence that of its pair
    params: slice  # where its coefficients lie


class ParameterMap:
    """The places of the predictors and of their coefficients.

    `widths` holds each count's number of coefficients by role, and `pair_width` is each pair's.
    """

    def __init__(
        self, widths: Sequence[Mapping[str, int]], n_pairs: int, pair_width: int = 1
    ) -> None:
        self.pair_width = pair_width
        self.blocks: list[Block] = []
        self.size = 0
        spans = [self._append(position, by_role) for position, by_role in enumerate(widths)]
        # Each count's part of the parameters, and of `blocks`
        self.counts = [params for params, _ in spans]
        self.count_predictors = [predictors for _, predictors in spans]
        self.margins = slice(0, self.size)  # all the counts' parameters
        self.pair_predictors = range(len(self.blocks), len(self.blocks) + n_pairs)  # in `blocks`
        for pair in range(n_pairs):
            self._append(pair, {"dependence": pair_width})
        self.dependence = slice(self.margins.stop, self.size)  # all the pairs' parameters
        self._places = {block[:2]: place for place, block in enumerate(self.blocks)}

    def _append(self, owner: int, widths: Mapping[str, int]) -> tuple[slice, slice]:
        first_param, first_block = self.size, len(self.blocks)
        for role, width in widths.items():
            self.blocks.append(Block(role, owner, slice(self.size, self.size + width)))
            self.size += width
        return slice(first_param, self.size), slice(first_block, len(self.blocks))

    def of_count(self, position: int) -> dict[str, slice]:
        """Return where one count's coefficients lie, by role."""
        return {block.role: block.params for block in self.blocks[self.count_predictors[position]]}

    def of_pair(self, pair: int) -> slice:
        """Return where one pair's coefficients lie."""
        return self.blocks[self.pair_predictors[pair]].params

    def pair_values(self, x: Floats, design: Floats | None) -> Floats:
        """Return the pairs' predictors: their parameters, or with a `design` shape (pairs, rows).

        The design has shape (regressors, rows), and `x` may have a column a row.
        """
        if design is None:
            return x[self.dependence]
        by_pair = x[self.dependence].reshape(-1, len(design), *x.shape[1:])
        return by_pair @ design if x.ndim == 1 else np.einsum("pkn,kn->pn", by_pair, design)

    def coefficients(self, x: Floats, position: int) -> dict[str, Floats]:
        """Return one count's coefficients by role, as `Equation.distribution` takes them."""
        return {role: x[params] for role, _, params in self.blocks[self.count_predictors[position]]}

    def predictor(self, role: str, owner: int = 0) -> int:
        """Return a predictor's place in `blocks`."""
        return self._places[role, owner]

    def first(self, role: str, owner: int = 0) -> int:
        """Return the place of a predictor's first parameter, which may be its only one."""
        return self.blocks[self.predictor(role, owner)].params.start
