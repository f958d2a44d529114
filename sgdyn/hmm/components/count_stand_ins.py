"""Compiled M-steps for groups of counts, which stand in for the exact one of `count_m_step`."""

import numpy as np
from scipy.special import gammaln, xlogy

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.counts.fit.incomplete import Pooled
from sgdyn.counts.joint.bracket import corner_sides
from sgdyn.counts.joint.law import COPULA
from sgdyn.hmm.components.count_m_step import Solver
from sgdyn.hmm.components.emission import DEFAULT_STARTS
from sgdyn.hmm.data.tiles import TiledPanel

_LARGEST_SUMMED = 1000  # Beyond this count a sum from 0 is no faster than Python's M-step.
# Sums may run to 20 times the largest count and 512 more, past the tail of any law that fits.
_REACH, _LEAST_REACH = 20, 512
# A barrier keeps a maximum about its weight below one on Sarmanov's bound. A search follows the
# first with ease, and each of the others is near enough to the last to be reached in a few steps.
_CORNER_WEIGHTS = 1e-3, 1e-5, 1e-7, 1e-10


class SeparateMargins(Solver):
    """Independent Poisson or negative binomial counts of any size, as quick as normal variables."""

    default_starts, search_effort, m_step_cost = DEFAULT_STARTS, 1.0, 0
    is_compiled = separates_counts = True

    def compile(
        self, model: Pooled, panel: TiledPanel, k_groups: int, least_weight: float
    ) -> hmm_kernels.Emission:
        """Return the kernel, whose totals count each cell of a row."""
        rows, row_of_cell = panel.distinct
        levels, firsts, places = _levels(rows)
        dispersed = bool(model.family.dispersion_names)
        return hmm_kernels.Margins(
            places[row_of_cell], levels, firsts, k_groups, dispersed, least_weight
        )


class SummedLaws(Solver):
    """Any family and kernel, with each count's law summed from 0."""

    m_step_cost, is_compiled = 100_000, True
    largest_correlation = hmm_kernels.LARGEST_SERIES_CORRELATION

    def __init__(self, corner_weight: float = _CORNER_WEIGHTS[0]) -> None:
        self.corner_weight = corner_weight

    @staticmethod
    def serves(model: Pooled, largest_count: float) -> bool:
        """Tell whether a model is compiled, and its counts are small enough to gain by that."""
        family, kernel = model.family.name, model.kernel
        compiled = family in hmm_kernels.COUNT_FAMILIES and kernel in hmm_kernels.COUNT_KERNELS
        return compiled and largest_count <= _LARGEST_SUMMED

    @classmethod
    def ever_closer(cls, model: Pooled) -> list["SummedLaws"]:
        """Return the stand-ins whose maxima lead to the exact one. Only a bound needs several."""
        return [cls(weight) for weight in _CORNER_WEIGHTS] if model.blank.kernel else [cls()]

    def compile(
        self, model: Pooled, panel: TiledPanel, k_groups: int, least_weight: float
    ) -> hmm_kernels.Emission:
        """Return the kernel, whose totals are each distinct row's weight."""
        (rows, row_of_cell), p, n_pairs = panel.distinct, model.n_counts, len(model.blank.pairs)
        counts, firsts, slots = _levels(rows, spare=2)
        if model.blank.kernel:
            slots = np.vstack([slots, firsts[1:] - 2 + corner_sides(p)]).astype(np.int32)
        y = np.arange(_REACH * counts.max() + _LEAST_REACH)
        # exp(-600) is as good as 0, and keeps clear of the slow numbers next to underflow.
        tables = np.array([gammaln(y + 1), xlogy(y, y), np.exp(-y.clip(max=600))])
        laws = model.family.name, model.kernel, tables, counts.astype(np.intp), firsts

        # The kernel gives every count a dispersion, which for the Poisson is held at 0.
        margins = 2 * np.arange(p)[:, None] + np.arange(model.places.shape[1])
        places = np.r_[margins.ravel(), 2 * p : 2 * p + n_pairs]
        limits = np.zeros((2, 2 * p + n_pairs))
        limits[:, places] = model.limits
        if model.kernel == COPULA:
            limits[:, -1] = -self.largest_correlation, self.largest_correlation
        options = limits, places, k_groups, least_weight, self.corner_weight
        return hmm_kernels.DependentCounts(row_of_cell, slots, len(rows), laws, *options)


def _levels(rows: Floats, spare: int = 0) -> tuple[Floats, Integers, Integers]:
    """Return the values of all counts in turn, where each count's begin, and each cell's place.

    Each count's are followed by `spare` zeros. A missing cell's place is after them all.
    """
    levels = [np.unique(column[~np.isnan(column)]) for column in rows.T]
    firsts = np.cumsum([0, *(len(each) + spare for each in levels)])
    places = np.column_stack(list(map(np.searchsorted, levels, rows.T))) + firsts[:-1]
    places[np.isnan(rows)] = firsts[-1]
    padded = [np.pad(each, (0, spare)) for each in levels]
    return np.concatenate(padded), firsts, places.astype(np.int32)
