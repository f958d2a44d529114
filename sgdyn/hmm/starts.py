"""Starting points for EM: fresh ones, and variations on the maxima found so far."""

from typing import NamedTuple

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.likelihood import Likelihood

_STAYING = 0.9
_POOLED_ITERATIONS = 4


class Start(NamedTuple):
    """Values, and optionally each row's group (-1 for none) to refit the emission to."""

    values: Floats
    groups: Integers | None = None


class Parent(NamedTuple):
    """A local maximum, with each row's likeliest group there."""

    values: Floats
    groups: Integers


class Starts:
    """Draws starting points for one likelihood. No kind of start is best on every panel."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.k_groups = likelihood, likelihood.k_groups
        panel, k = likelihood.panel, likelihood.k_groups
        steps = np.flatnonzero(panel.observed)
        self.cells = panel.cell_of_step[steps]
        # Rows of a firm resemble each other, so they move together; a long series is cut up.
        stretch = max(panel.n_steps // (10 * k), 1)
        firms = panel.firm_of_step[steps]
        _, self.units = np.unique(
            firms * 10 * (k + 1) + (steps - panel.first_steps[firms]) // stretch,
            return_inverse=True,
        )
        self.n_units = self.units[-1] + 1
        matrix = _STAYING * np.eye(k) + (1 - _STAYING) / k
        self.sticky = likelihood.rule.join(np.full(k, 1 / k), matrix)
        emission = likelihood.emission
        self.neutral = np.r_[emission.around(np.zeros((k, panel.n_variables))), self.sticky]
        if emission.shift:
            # Groups that are all alike stay so, and give the shift of the pooled regression.
            engine = likelihood.engine()
            if engine.set(self.neutral) and engine.em(_POOLED_ITERATIONS, 0) == _POOLED_ITERATIONS:
                emission.effects(self.neutral)[:] = emission.effects(engine.get())
        rows = likelihood.shifted_rows(self.neutral, steps)
        self.rows = emission.features(rows)
        self.centres = np.nan_to_num(rows) if emission.interpreted else self.rows

    def place(self, engine: hmm_kernels.Engine, start: Start) -> bool:
        """Set an engine to a start, or return False if a group of it has collapsed."""
        valid = engine.set(start.values)
        if not valid or start.groups is None:
            return valid
        groups = np.full(self.likelihood.panel.n_cells, -1, dtype=np.int32)
        groups[self.cells] = start.groups
        # Half a row of the whole panel in each group keeps its covariance regular.
        return engine.fit_groups(groups, 0.5 / len(self.rows))

    def fresh(self, rng: np.random.Generator) -> Start:
        """Draw a start that owes nothing to earlier ones."""
        k, n_rows = self.k_groups, len(self.rows)
        match rng.integers(4):
            case 0:
                return self.scattered(rng)
            case 1:
                seeds = np.full(self.n_units, -1)
                wanted = 2 * self.likelihood.emission.least_rows * self.n_units / n_rows
                chosen = rng.permutation(self.n_units)[: k * max(int(np.ceil(wanted)), 2)]
                seeds[chosen] = np.arange(len(chosen)) % k
                groups = seeds[self.units]
            case 2:
                groups = rng.permutation(self.n_units)[self.units] % k
            case _:
                groups = np.zeros(n_rows, dtype=np.intp)
                for new in range(1, k):
                    self._split(groups, groups[rng.integers(n_rows)], new, rng)
        return Start(self.neutral, groups)

    def vary(self, parent: Parent, other: Parent, rng: np.random.Generator) -> Start:
        """Draw a start that keeps much of one maximum, and may borrow a group from another."""
        k, groups = self.k_groups, parent.groups.copy()
        emission = self.likelihood.emission
        values = np.r_[parent.values[: emission.size], self.sticky]
        freed, partner = rng.permutation(k)[:2]
        match rng.integers(5):
            case 0:  # Refit to some of the firms, which reaches the maxima next door.
                groups[(rng.random(self.n_units) > rng.uniform(0.1, 0.6))[self.units]] = -1
            case 1:  # Merge two groups, and split them anew.
                groups[groups == freed] = partner
                self._split(groups, partner, freed, rng)
            case 2:  # Dissolve one group, and split another.
                groups[groups == freed] = -1
                self._split(groups, partner, freed, rng)
            case 3:  # Dissolve one group, and grow a new one from a few firms.
                groups[groups == freed] = -1
                groups[np.isin(self.units, rng.choice(self.units, rng.integers(1, 4)))] = freed
            case _:
                groups[groups == freed] = -1
                groups[other.groups == rng.integers(k)] = freed
        return Start(values, groups)

    def scattered(self, rng: np.random.Generator) -> Start:
        """Centre each group on a row, preferring rows far from those already picked."""
        distances = np.ones(len(self.rows))
        picked = np.empty(self.k_groups, dtype=np.intp)
        for k in range(self.k_groups):
            cumulative = distances.cumsum()
            picked[k] = cumulative.searchsorted(rng.random() * cumulative[-1])
            new = np.linalg.norm(self.rows - self.rows[picked[k]], axis=1)
            distances = np.minimum(distances, new) if k else new
        emission, values = self.likelihood.emission, self.neutral.copy()
        emission.by_group(values)[:] = emission.by_group(emission.around(self.centres[picked]))
        return Start(values)

    def _split(self, groups: Integers, old: int, new: int, rng: np.random.Generator) -> None:
        """Move one end of a group, along a variable or a random direction, to a new group."""
        members = np.flatnonzero(groups == old)
        n_variables = self.rows.shape[1]
        if rng.random() < 0.6:
            positions = self.rows[members, rng.integers(n_variables)]
        else:
            positions = self.rows[members] @ rng.standard_normal(n_variables)
        cut = int(len(members) * rng.uniform(0.1, 0.9))
        if cut:
            groups[members[np.argpartition(positions, cut)[cut:]]] = new
