"""The exact densities and M-step of groups of counts, by the count model's own likelihood."""

import numpy as np

from sgdyn._base.types import Floats
from sgdyn._native import hmm_kernels
from sgdyn.counts.fit.incomplete import IncompleteLikelihood, Pooled
from sgdyn.hmm.data.tiles import TiledPanel

# A dependence is on its bound when the least value of Sarmanov's bracket is within this of 0.
BRACKET_ROUNDING = 1e-7
# The log of a probability of 0, kept finite so that a weight of 0 cancels it
_IMPOSSIBLE = -1e9
# Newton steps for a new start, which begins from moments; an iteration of EM takes one.
_FIRST_STEPS = 2


def to_working(model: Pooled, values: Floats) -> Floats:
    """Return the working parameters of some groups' values, as (group, parameter)."""
    return np.array([model.coordinates.to_working(x) for x in values.reshape(-1, model.size)])


def to_valid_values(model: Pooled, working: Floats) -> Floats:
    """Undo `to_working`, in the shape that `working` has, and make the parameters valid."""
    valid = map(model.made_valid, working.reshape(-1, model.size))
    return np.reshape([model.coordinates.to_natural(x) for x in valid], working.shape)


class Solver:
    """Computes a count emission's densities and M-step: here in Python, for any counts."""

    # As in `Emission`. A search begins with independent counts, whose maxima it only corrects.
    default_starts, search_effort, m_step_cost = 16, 0.2, 10_000_000
    is_compiled = False
    separates_counts = False  # whether it takes them as independent, and totals cells and not rows
    largest_correlation = np.inf  # a cap on the copula's, if lower than the model's own

    def compile(
        self, model: Pooled, panel: TiledPanel, k_groups: int, least_weight: float
    ) -> hmm_kernels.Emission:
        """Return the kernel, whose totals are each distinct row's weight."""
        rows, row_of_cell = panel.distinct
        size, m_step = k_groups * model.size, CountMStep(model, rows, least_weight)
        return hmm_kernels.Tabulated(row_of_cell, len(rows), k_groups, size, m_step)


class CountMStep:
    """The densities and the M-step that the kernel `Tabulated` calls, on the distinct rows."""

    def __init__(self, model: Pooled, rows: Floats, least_weight: float) -> None:
        self.model, self.rows = model, rows
        self.likelihood = IncompleteLikelihood.of(self.model, rows)
        self.least_weight = least_weight
        # Each group's last log probabilities, by its values. The M-step has to compute the table
        # that is asked for next, and a fit's last steps only put the groups in another order.
        self._columns: dict[bytes, Floats] = {}

    def straighten(self, values: Floats) -> Floats:
        """Return the working parameters, along which EM is extrapolated."""
        return to_working(self.model, values).ravel()

    def restore(self, straight: Floats) -> Floats:
        """Undo `straighten`, making the parameters valid."""
        return to_valid_values(self.model, straight)

    def _logs(self, x: Floats) -> Floats:
        return np.nan_to_num(self.likelihood.row_loglikes(x), nan=np.nan, neginf=_IMPOSSIBLE)

    def tabulate(self, values: Floats) -> Floats | None:
        """Return each row's log probability in each group, or None if the values are invalid."""
        columns = {}
        for key, group in self._by_key(values):
            column = self._columns[key] if key in self._columns else self._column(group)
            if column is None or np.isnan(column).any():
                return None
            columns[key] = column
        self._columns = columns
        return np.column_stack([columns[key] for key, _ in self._by_key(values)])

    def _by_key(self, values: Floats) -> list[tuple[bytes, Floats]]:
        return [(group.tobytes(), group) for group in values.reshape(-1, self.model.size)]

    def _column(self, group: Floats) -> Floats | None:
        unclipped = self.model.coordinates.to_working(group)
        x = np.clip(unclipped, *self.model.limits)
        valid = np.allclose(x, unclipped, 1e-9, 1e-12) and self.model.slack(x) > -BRACKET_ROUNDING
        return self._logs(x) if valid else None

    def maximize(self, values: Floats, weights: Floats, afresh: bool) -> Floats | None:
        """Raise each group's weighted likelihood, or return None if a group has emptied."""
        if not weights.sum(axis=0).min() >= self.least_weight:
            return None
        groups, columns = [], []
        working = np.clip(to_working(self.model, values), *self.model.limits)
        for x, shares in zip(working, weights.T, strict=True):
            if afresh:
                x = self._from_moments(shares)
            for _ in range(_FIRST_STEPS if afresh else 1):
                x, logs = self._improve(x, shares)
            groups.append(self.model.coordinates.to_natural(x))
            columns.append(logs)
        self._columns = dict(zip(map(np.ndarray.tobytes, groups), columns, strict=True))
        return None if np.isnan(columns).any() else np.concatenate(groups)

    def _from_moments(self, weights: Floats) -> Floats:
        model, params = self.model, np.zeros(self.model.size)
        for places, column in zip(model.places, self.rows.T, strict=True):
            counts, shares = np.nan_to_num(column), weights * ~np.isnan(column) + 1e-12
            means = np.full(len(counts), (shares @ counts + 0.1) / (shares.sum() + 0.1))
            params[places[0]] = np.log(means[0])
            params[places[1:]] = model.family.start_dispersion(counts, means, shares)
        return model.made_valid(model.coordinates.to_working(params))

    def _improve(self, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return parameters that are no worse, and the rows' log probabilities under them."""
        weighted = self.likelihood.weighted(weights)
        point = weighted.evaluate(x)
        for candidate in weighted.candidates(point) if point.is_finite else ():
            logs = self._logs(candidate)
            if weighted.total(logs) >= point.loglike - 1e-14 * abs(point.loglike):
                return candidate, logs
        return x, self._logs(x)
