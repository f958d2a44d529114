"""The inverse of the observed information, and the covariance of all values that follows."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sgdyn._base.parallel import blas_for_matrix
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.parameters import directions
from sgdyn.hmm.components.shift import indicators
from sgdyn.hmm.components.transitions import Markov
from sgdyn.hmm.mle import information, time_profile
from sgdyn.hmm.mle.covariance import Covariance, WholeCovariance, is_known

# A row of a transition matrix with fewer expected departures than this is not estimated.
_LEAST_DEPARTURES = 1e-6
# Tried in turn on an information with a unit diagonal: none, for a flat direction, and for one that
# curves up by as much as stopping short of the maximum explains
_RIDGES = 0, 1e-9, 1e-5


class Curvature(NamedTuple):
    """The free values' positions, how all values move with them, and their inverse information.

    Every time effect counts as free and comes last, though one of each variable's follows from the
    rest. Were it derived from the others once each is adjusted for clustering, it would collect all
    of their adjustments, and its error would grow with the number of periods.
    """

    free: Integers
    moving: sparse.csc_array
    inverse: Covariance


class Information:
    """The observed information at some values, with that of the penalty on the slopes."""

    def __init__(self, likelihood: PanelLikelihood, values: Floats) -> None:
        self._times, self._profile = time_profile.time_places(likelihood.emission), None
        if time_profile.has_many_effects(likelihood):
            # The whole matrix can still be inverted where a period's own likelihood is flat.
            with suppress(linalg.LinAlgError):
                self._profile = time_profile.TimeProfile(likelihood, values)
        if not self._profile:
            self._matrix = information.penalized_information(likelihood, values)

    def curvature(
        self,
        free: Integers,
        moving: sparse.csc_array,
        invert: Callable[[Floats, Integers], Floats],
    ) -> Curvature:
        """Invert it along some `directions`. `invert` takes a matrix, and its values' positions."""
        times, others = self._times, np.flatnonzero(~np.isin(free, self._times))
        inverse: Covariance
        if self._profile:
            inverse = self._profile.inverse(moving[:, others], lambda of: invert(of, free[others]))
        else:
            with blas_for_matrix(len(free)):
                inverse = WholeCovariance(invert(moving.T @ (moving.T @ self._matrix).T, free))
            if len(times):
                listed = sparse.vstack([indicators(others, len(free)), moving[times]])
                inverse = inverse.mapped(sparse.csc_array(listed))
        moving = sparse.hstack([moving[:, others], indicators(times, moving.shape[0]).T])
        return Curvature(np.r_[free[others], times], sparse.csc_array(moving), inverse)


def can_invert(likelihood: PanelLikelihood) -> bool:
    """Tell whether a model has few enough values for standard errors."""
    size = likelihood.emission.size + likelihood.rule.size
    return size - len(time_profile.many_effects(likelihood)) <= information.MOST_PARAMETERS


def invert_information(likelihood: PanelLikelihood, values: Floats, trials: Floats) -> Curvature:
    """Invert the information at a maximum; the inverse is NaN if the values are not at one.

    `trials` is the expected number of draws from each row of the rule's table. A probability of
    exactly 0 has no curvature to measure. It is held fixed for the other values' sake.
    """
    emission, rule = likelihood.emission, likelihood.rule
    baselines, held = _held(rule, values, trials)
    observed = Information(likelihood, values)
    for flags in emission.held(values):
        held[: emission.size] = flags
        along = directions(emission, rule, baselines, held)
        curvature = observed.curvature(*along, lambda matrix, _: invert_matrix(matrix))
        if is_known(curvature.inverse):
            break
    return curvature


def of_all_values(
    likelihood: PanelLikelihood,
    values: Floats,
    trials: Floats,
    moving: sparse.csc_array,
    free: Covariance,
) -> Covariance:
    """Return the covariance of all values, held ones included, from that of the `free` ones."""
    emission, rule = likelihood.emission, likelihood.rule
    at_limit = np.r_[emission.held_errors(values, likelihood.panel), np.zeros(rule.size)]
    unseen = unseen_errors(emission, rule, values, trials)
    return free.mapped(moving).plus(sparse.vstack([unseen, sparse.csr_array(at_limit[None])]))


def _held(rule: Markov, values: Floats, trials: Floats) -> tuple[Integers, Flags]:
    """Return each row's largest probability, and the values that have no curvature to measure."""
    table = rule.table(values)
    held = np.zeros(len(values), dtype=bool)
    never = (table <= rule.floors) | (trials < _LEAST_DEPARTURES)[:, None]
    rule.table(held)[:] = never
    return table.argmax(axis=1), held


def unseen_errors(
    emission: Emission, rule: Markov, values: Floats, trials: Floats
) -> sparse.csr_array:
    """Return for each probability at 0 how the values move with one standard error of it.

    That error is the spread of Jeffreys' posterior after no success.
    """
    baselines, held = _held(rule, values, trials)
    free, _ = directions(emission, rule, baselines, held)
    everything, all_directions = directions(emission, rule, baselines)
    is_held = ~np.isin(everything, free)
    n = trials[(everything[is_held] - emission.size - rule.n_coefficients) // rule.width]
    errors = np.sqrt(0.5 * (n + 0.5) / (n + 1) ** 2 / (n + 2))
    return sparse.csr_array(all_directions[:, is_held].multiply(errors).T)


def invert_matrix(matrix: Floats) -> Floats:
    """Invert an information matrix. Where it is flat the variance is huge, not undefined."""
    scale = 1 / np.sqrt(np.maximum(abs(np.diag(matrix)), 1e-6))
    for ridge in _RIDGES if np.isfinite(matrix).all() else ():
        scaled = WholeCovariance(matrix).scaled(scale).matrix
        scaled[np.diag_indices(len(scale))] += ridge
        with suppress(linalg.LinAlgError):
            # LAPACK works in place on the transpose, and fills one triangle of the inverse.
            root = linalg.cholesky(scaled.T, overwrite_a=True, check_finite=False)
            half = linalg.lapack.dpotri(root, overwrite_c=True)[0]
            half[np.diag_indices(len(scale))] /= 2
            return WholeCovariance(half + half.T).scaled(scale).matrix
    return np.full_like(matrix, np.nan)
