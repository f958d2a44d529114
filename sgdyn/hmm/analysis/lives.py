"""A typical firm's life: its stays in the groups, its survival, and the long-run shares.

Where the chances differ by covariates, a group's typical firm has the average of its firms' own.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.types import Floats
from sgdyn.hmm.analysis import mobility, quantities
from sgdyn.hmm.analysis.draws import split_rows
from sgdyn.hmm.analysis.turnover import AverageMoves, Turnover
from sgdyn.hmm.components.group_spec import GroupSpec

# The quantities that are a typical firm's, and those of them that pool any matrices by period
TYPICAL = ("expected_durations", "stationary", "mobility", "expected_lifetimes")
POOLED = ("expected_lifetimes", "survival")
MOST_STEPS = 1000  # of `survival`, each of which multiplies thousands of matrices


class Lives(NamedTuple):
    """A fit's values in the data's units, and what it counted; None where it kept no counts."""

    spec: GroupSpec
    natural: Floats
    moves: AverageMoves | None
    turnover: Turnover | None

    def _average_moves(self, name: str) -> AverageMoves | None:
        by_firm = self.spec.rule.n_slopes and name in TYPICAL
        return self.moves if by_firm or name in POOLED else None

    @property
    def _counted_exits(self) -> Turnover | None:
        """The counts, unless the model has one chance of exit for each group."""
        exit = self.spec.rule.exit
        return None if exit and not exit.slopes.size else self.turnover

    def values(self, name: str, plausible: Floats | None = None) -> Floats:
        """Return the rows of values that a quantity follows from.

        That is one row, or many if given `plausible` rows of the rule's values in standard units.
        """
        rule, moves = self.spec.rule, self._average_moves(name)
        rows = self.natural[None].copy() if plausible is None else plausible * rule.units
        if moves:
            matrices = moves.matrix[None] if plausible is None else moves.plausible(rule.moves)
            rows = np.resize(rows, (len(matrices), rows.shape[1]))
            rule.matrices(rows)[:] = matrices[:, None]
        if rule.exit and name in (*TYPICAL, *POOLED) and (counted := self._counted_exits):
            rates = counted.exit_rates if plausible is None else counted.plausible_rates(len(rows))
            rule.exits(rows)[:] = np.stack([1 - rates, rates], axis=-1)
        return rows

    def estimate(self, name: str) -> pd.Series:
        """Return any of `quantities.NAMES`: a typical firm's, if it is one of those."""
        values = self.values(name) if name in TYPICAL else self.natural[None]
        estimate, index = quantities.evaluate(self.spec, name, values)
        return pd.Series(estimate[0], index, name=name)

    def simulated_limits(self, name: str, plausible: Floats, alpha: float) -> Floats:
        """Return a quantity's limits over `plausible` rows of the rule's values."""
        rows = self.values(name, plausible)
        draws = [quantities.evaluate(self.spec, name, batch)[0] for batch in split_rows(rows)]
        return quantities.limits_around(self.estimate(name).to_numpy(), np.vstack(draws), alpha)

    def average_transition(self) -> pd.DataFrame:
        """Return the chance of each move, averaged over the firms and periods in its origin."""
        rule, groups = self.spec.rule, self.spec.groups
        if not self.moves and (rule.n_slopes or rule.n_matrices > 1):
            raise NotImplementedError(
                "This result does not support average_transition, which sgdyn 0.1.0 did not store. "
                "A refit from the data gives it."
            )
        matrix = self.moves.matrix if self.moves else rule.matrices(self.natural)[0]
        return pd.DataFrame(matrix, groups.rename("from"), groups.rename("to"))

    def _exit_rates(self, limits: Floats, alpha: float) -> Floats:
        """Return rows of each group's chance of exit and its limits, given those of the values."""
        if counted := self._counted_exits:
            return np.vstack([counted.exit_rates, counted.rate_limits(alpha)])
        return self.spec.rule.exits(np.vstack([self.natural, limits]))[..., 1]

    def _staying(self, moves: AverageMoves | None, limits: Floats, alpha: float) -> Floats:
        """Return rows of the (matrix, group) chances of staying and their limits."""
        if moves:
            return np.vstack([np.diag(moves.matrix), moves.staying_limits(alpha)])[:, None]
        return np.einsum("...kk->...k", self.spec.rule.matrices(np.vstack([self.natural, limits])))

    def duration_limits(self, limits: Floats, alpha: float) -> Floats:
        """Return the limits of the expected stays, given those of the values."""
        staying = self._staying(self._average_moves("expected_durations"), limits, alpha)
        rates: Floats = np.zeros((3, 1, 1))
        if self.spec.rule.exit:
            rates = self._exit_rates(limits, alpha)[:, None]
        return mobility.stays(staying, rates)[1:].reshape(2, -1)

    def turnover_table(self, limits: Floats, alpha: float) -> pd.DataFrame:
        """Tabulate each group's entries, exits and stays, given the limits of the values."""
        if self.turnover is None:
            raise ValueError("This result was saved without its data and without its turnover.")
        staying = self._staying(self.moves, limits, alpha)[:, 0]
        rates = self._exit_rates(limits, alpha)
        table = {"entries": self.turnover.entries, "exits": self.turnover.exits}
        with np.errstate(divide="ignore"):
            table |= {"exit_rate": rates[0], "stay_without_exit": 1 / (1 - staying[0])}
        stays = mobility.stays(staying, rates)
        table |= dict(zip(("stay_with_exit", "lower", "upper"), stays, strict=True))
        return pd.DataFrame(table, self.spec.groups)

    def survival(self, steps: int, plausible: Floats, alpha: float) -> pd.DataFrame:
        """Tabulate the chance that a firm of each group is still there 1 to `steps` periods on."""
        rule = quantities.require_exit(self.spec, "survival")
        rows = np.vstack(
            [self.values("survival")[:, -rule.size :], self.values("survival", plausible)]
        )
        lasting, chances, table = quantities.lasting(rule, rows)[:, 0], 1.0, []
        for _ in range(steps):
            chances = (lasting * chances).sum(axis=-1)[:, None]
            limits = quantities.limits_around(chances[0, 0], chances[1:, 0], alpha)
            table.append(np.vstack([chances[0], limits]).clip(0, 1))
        index = pd.MultiIndex.from_product(
            [self.spec.groups, pd.RangeIndex(1, steps + 1, name="steps")]
        )
        columns = ["estimate", "lower", "upper"]
        return pd.DataFrame(np.transpose(table, (2, 0, 1)).reshape(-1, 3), index, columns)
