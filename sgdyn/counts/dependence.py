"""What the pairs' parameters imply over all rows: correlations, valid ranges and scores."""

from dataclasses import dataclass

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.bracket import Corners
from sgdyn.counts.likelihood import Likelihood

# A bracket this little below zero is rounding error in a row that sits on its bound.
_ROUNDING = 1e-9


@dataclass
class Dependence:
    """The dependence at one parameter vector, with one entry a pair.

    Attributes
    ----------
    ranges : ndarray, shape (pairs, 2)
        The values that keep every row valid with the other pairs held, or NaN if none does.
    loadings : ndarray
        The average correlation for each unit of the parameter.
    invalid : ndarray of bool, shape (rows,)
        The rows in which some probability is negative.
    """

    ranges: Floats
    loadings: Floats
    invalid: Flags


def measure_dependence(likelihood: Likelihood, x: Floats) -> Dependence:
    """Pass over the rows of a model that has a kernel."""

    def on_chunk(chunk: Likelihood) -> Dependence:
        mixing = chunk.mixing(chunk.margins(x, derivatives=False))
        corners = Corners([kernel.extremes() for kernel in mixing], x[chunk.blocks[-1]])
        loadings = _pair_sums(chunk, [kernel.loading() for kernel in mixing])
        return Dependence(corners.ranges(), loadings, corners.values.min(axis=0) < -_ROUNDING)

    parts = likelihood.map_chunks(on_chunk)
    ranges = _intersect([part.ranges for part in parts])
    ranges[ranges[:, 0] > ranges[:, 1] + _ROUNDING * np.abs(ranges[:, 1])] = np.nan
    loadings = np.sum([part.loadings for part in parts], axis=0) / likelihood.sample.weights.sum()
    return Dependence(ranges, loadings, np.concatenate([part.invalid for part in parts]))


def probe_independence(likelihood: Likelihood, x: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each pair's score, observed information and valid range at independence."""

    def on_chunk(chunk: Likelihood) -> tuple[Floats, Floats, Floats]:
        mixing = chunk.mixing(chunk.margins(x, derivatives=False))
        psi = [kernel.at(y).value for kernel, y in zip(mixing, chunk.sample.counts, strict=True)]
        ends = [kernel.extremes() for kernel in mixing]
        ranges = [Corners([ends[j], ends[k]], np.zeros(1)).ranges()[0] for j, k in chunk.pairs]
        squares = [values**2 for values in psi]
        return _pair_sums(chunk, psi), _pair_sums(chunk, squares), np.array(ranges)

    scores, information, ranges = zip(*likelihood.map_chunks(on_chunk), strict=True)
    return np.sum(scores, axis=0), np.sum(information, axis=0), _intersect(list(ranges))


def information_floor(likelihood: Likelihood, x: Floats) -> Floats:
    """Return a lower bound on each pair's expected information, which is exact at independence.

    With p the product of two psi and B the bracket, the information is E[p^2 / B] under
    independence. By the Cauchy-Schwarz inequality that is at least E[p^2]^2 / E[p^2 B].
    """

    def on_chunk(chunk: Likelihood) -> Floats:
        mixing = chunk.mixing(chunk.margins(x, derivatives=False))
        variances, skews = zip(*(kernel.moments() for kernel in mixing), strict=True)
        floors = np.array(
            [
                variances[j] * variances[k] / (1 + omega * skews[j] * skews[k])
                for (j, k), omega in zip(chunk.pairs, x[chunk.blocks[-1]], strict=True)
            ]
        )
        return np.where(np.isfinite(floors) & (floors > 0), floors, 0) @ chunk.sample.weights

    return np.sum(likelihood.map_chunks(on_chunk), axis=0)


def score_statistic(likelihood: Likelihood, x: Floats) -> float:
    """Return the score statistic for independence, given the independent fit.

    As E psi = 0, the pairs' scores are uncorrelated with each other and with the margins'.
    """
    scores, variances = probe_independence(likelihood, x)[0], information_floor(likelihood, x)
    return float(np.sum(scores[variances > 0] ** 2 / variances[variances > 0]))


def _pair_sums(chunk: Likelihood, values: list[Floats]) -> Floats:
    return np.array([chunk.sample.weights @ (values[j] * values[k]) for j, k in chunk.pairs])


def _intersect(ranges: list[Floats]) -> Floats:
    return np.column_stack([np.max(ranges, axis=0)[:, 0], np.min(ranges, axis=0)[:, 1]])
