"""Estimating the dependence, from the counts' own fits.

The two-step method keeps those fits and maximises over the pairs' parameters alone. It is Joe's
(2005) method of inference functions for margins: a wrong dependence cannot move a coefficient.
Maximum likelihood starts from the same fits, and then moves everything together.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.fit.dependence import Probe, latent_products, probe_independence, with_loadings
from sgdyn.counts.fit.margins import constant, is_plausible
from sgdyn.counts.fit.separate import Separate
from sgdyn.counts.fit.sqp import Newton, Solution, side_by_side
from sgdyn.counts.fit.tied import Infeasible, fit_tied, nearest_allowed, require_met
from sgdyn.counts.joint.bracket import pair_matrix
from sgdyn.counts.likelihood.blocks import block_diag
from sgdyn.counts.likelihood.copula import LARGEST_CORRELATION, CopulaLikelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.restrictions import open_directions, restrictions_within, with_rows
from sgdyn.counts.likelihood.second_step import SecondStep, at_known_cells, freeze_margins

# A pair is held at zero if its bound is nearer than this, in standard errors or as a correlation,
_LEAST_REACH = 1e-8
# or if its information has left the range in which it can be computed.
_INFORMATION_RANGE = (1e-200, 1e100)
REFIT_ITERATIONS = 200  # for fits that users do not call themselves; only a failing one reaches it
_START_SHARE = 0.95  # of the way to a bound, so that a start is strictly valid
_FLAT = 1e-5  # a loss of log-likelihood that does not tell a correlation from its cap
# A standard error of a correlation's Fisher transform. The caps are 5 from zero, so one that is
# this large means that the likelihood has gone flat.
_ENDLESS_ERROR = 100.0


@dataclass
class Estimate:
    """A fit, in the working parameters of its own `likelihood`."""

    likelihood: CountLikelihood  # on the designs of the counts' own fits; see `Separate.joined`
    solution: Solution  # after two steps its Hessian lacks the block between pairs and margins
    separate: Separate  # the counts' own fits
    limits: Floats  # shape (2, parameters); equal if stopped at a limit, or unmoved by the data
    widths: Floats  # of each pair's valid range at independence; infinite if none is imposed
    # Shape (any, parameters); moves of a copula's coefficients towards infinity, which change no
    # probability. They are among the likelihood's restrictions.
    unbounded: Floats | None = None
    # A stand-in for `likelihood` at the estimate alone, which holds work that is already done.
    shortcut: CountLikelihood | None = None

    @cached_property
    def independent(self) -> Solution:
        """The fit without dependence."""
        return self.separate.solution

    @property
    def without_dependence(self) -> Floats:
        """The parameters of the `independent` fit, with zeros for the pairs."""
        margins = self.independent.x
        return np.concatenate([margins, np.zeros(len(self.solution.x) - len(margins))])

    @cached_property
    def rotation(self) -> Floats:
        """Takes these parameters to those of the designs as they were given."""
        rotations = [fit.rotation for fit in self.separate.fits]
        return block_diag(*rotations, np.eye(len(self.solution.x) - len(self.independent.x)))

    @property
    def held(self) -> Flags:
        """Which parameters are not estimated."""
        return self.limits[0] == self.limits[1]


def estimate(
    likelihood: CountLikelihood,
    separate: Separate,
    constrain: bool,
    maxiter: int,
    start: Floats | None = None,
    levels: Floats | None = None,
) -> Estimate:
    """Add the dependence to the counts' own fits, by the likelihood's method.

    `levels` are the values that any restrictions of the likelihood must have.
    """
    independent, limits = separate.solution, separate.limits
    likelihood = with_loadings(separate.joined(likelihood), independent.x)
    solution, widths = independent, np.full(len(likelihood.pairs), np.inf)
    shortcut, unbounded = None, None
    if likelihood.pairs:
        with_slopes = likelihood.two_step and not likelihood.kernel
        frozen = freeze_margins(likelihood, independent.x, with_slopes)
        shortcut = at_known_cells(likelihood, frozen) if with_slopes else None
        if likelihood.kernel:
            probe = probe_independence(frozen)
            omega, pair_limits = _start_pairs(probe, likelihood.standardized, constrain)
            widths = np.where(constrain, probe.ranges[:, 1] - probe.ranges[:, 0], np.inf)
        else:
            omega, pair_limits = _start_copula(frozen)
        omega, width = _as_coefficients(likelihood, omega), likelihood.pair_width
        limits, widths = (
            np.hstack([limits, pair_limits.repeat(width, axis=1)]),
            widths.repeat(width),
        )
        starts = [np.append(independent.x, omega * share) for share in (1.0, 0.0)]
        if start is not None and not likelihood.two_step and (limits[0] < limits[1]).all():
            start = np.clip(start, *limits)
            starts = [start] if is_plausible(likelihood.evaluate(start), likelihood) else starts
        if levels is not None and (tied := likelihood.restrictions) is not None:
            starts = [nearest_allowed(x, np.eye(len(x)), tied, levels, limits) for x in starts]
        if likelihood.two_step:
            pairs = likelihood.parameters.dependence
            starts = [x[pairs] for x in starts]
            second = _maximize(frozen, limits[:, pairs], constrain, maxiter, starts)
            solution = side_by_side([independent, second])
            solution.point.gradient[likelihood.parameters.margins] = 0
        else:
            solution = _maximize(likelihood, limits, constrain, maxiter, starts)
        solution.converged &= independent.converged
    limits = np.where((solution.x == limits).any(axis=0), solution.x, limits)
    if likelihood.varies and isinstance(likelihood, CopulaLikelihood):
        unbounded = _unbounded_moves(likelihood, solution)
        likelihood = replace(likelihood, restrictions=with_rows(likelihood.restrictions, unbounded))
    return Estimate(likelihood, solution, separate, limits, widths, unbounded, shortcut)


def estimate_restricted(
    likelihood: CountLikelihood,
    separate: Separate,
    levels: Floats,
    constrain: bool,
    maxiter: int,
    start: Floats | None = None,
) -> Estimate:
    """Return `estimate` with the likelihood's restrictions at `levels`, or raise `Infeasible`."""
    separate, held = fit_tied(likelihood, separate, levels, maxiter)
    x = separate.solution.x
    assert likelihood.restrictions is not None
    matrix = np.vstack([likelihood.restrictions, held])
    matrix[:, : len(x)] = matrix[:, : len(x)] @ block_diag(*(fit.rotation for fit in separate.fits))
    levels = np.append(levels, held[:, : len(x)] @ x)
    fit = estimate(
        replace(likelihood, restrictions=matrix), separate, constrain, maxiter, start, levels
    )
    # A dependence that was fixed beyond its bound has been shrunk to it.
    require_met(fit.solution.x, matrix, levels)
    return fit


def _as_coefficients(likelihood: CountLikelihood, omega: Floats) -> Floats:
    """Return coefficients that give each pair one omega in all rows, or 0 if none can."""
    design = likelihood.sample.dependence
    if design is None:
        return omega
    ones = constant(design, 1.0)
    predictors = omega if likelihood.kernel else np.arctanh(omega)
    return np.outer(predictors, ones).ravel() * np.allclose(ones @ design, 1)


def _unbounded_moves(likelihood: CountLikelihood, solution: Solution) -> Floats:
    """Find where a copula's coefficients run off, as in a category with no joint event."""
    design, parameters = likelihood.sample.dependence, likelihood.parameters
    pairs, tied = parameters.dependence, likelihood.restrictions
    basis = open_directions(np.arange(parameters.size) >= pairs.start, tied)
    information, axes = np.linalg.eigh(-basis.T @ np.nan_to_num(solution.point.hessian) @ basis)
    moves = (basis @ axes).T
    reach = np.array([np.abs(parameters.pair_values(move, design)).max() for move in moves])
    return moves[np.abs(information) * _ENDLESS_ERROR**2 < reach**2]


def _maximize(
    likelihood: CountLikelihood,
    limits: Floats,
    constrain: bool,
    maxiter: int,
    starts: Iterable[Floats],
) -> Solution:
    """Maximise from the first start that has a likelihood. `limits` gains the pairs then held."""
    point = next((point for point in map(likelihood.evaluate, starts) if point.is_finite), None)
    if point is None and likelihood.restrictions is not None:
        raise Infeasible
    if point is None:
        raise ValueError(
            "A count has no variance left in some rows, so its correlation is undefined there. "
            "Use dependence='omega', or fewer regressors."
        )
    solution = Newton(likelihood, limits, constrain).maximize(point, maxiter)
    if isinstance(likelihood, CopulaLikelihood) and not likelihood.varies:
        return _hold_unbounded_pairs(likelihood, solution, limits)
    return solution


@np.errstate(all="ignore")
def _start_pairs(probe: Probe, standardized: bool, constrain: bool) -> tuple[Floats, Floats]:
    """Return a valid first step from independence for the pairs' parameters, and their limits."""
    scores, information, ranges = probe
    bounds = np.where(scores > 0, ranges[:, 1], ranges[:, 0])
    movable = (_INFORMATION_RANGE[0] < information) & (information < _INFORMATION_RANGE[1])
    if constrain:
        movable &= np.abs(bounds) * (1 if standardized else np.sqrt(information)) > _LEAST_REACH
    shares = np.where(movable, np.minimum(scores / information / bounds, 1), 0)
    # The valid set is convex, so shares of the pairs' own ranges may add up to one.
    omega = np.where(shares > 0, bounds * shares / max(shares.sum() / _START_SHARE, 1), 0)
    return omega, np.where(movable, [[-np.inf], [np.inf]], 0.0)


def _start_copula(frozen: SecondStep) -> tuple[Floats, Floats]:
    """Return the correlations of the expected normal scores, allowing for their coarseness."""
    products = latent_products(frozen) / frozen.sample.weights.sum()
    pairs = np.triu_indices(len(products), 1)
    sizes = np.sqrt(np.outer(np.diag(products), np.diag(products)))[pairs] + 1e-300
    omega = products[pairs] / sizes / np.clip(sizes, 0.3, 1)
    lowest = np.linalg.eigvalsh(pair_matrix(omega, len(products)))[0]
    omega /= max((1 - lowest) / _START_SHARE, 1)
    return omega, np.repeat([[-np.inf], [np.inf]], len(omega), axis=1)


def _hold_unbounded_pairs(
    likelihood: CountLikelihood, solution: Solution, limits: Floats
) -> Solution:
    """Hold each correlation that is as likely at its cap, as when two counts never occur together.

    Two counts move to the cap. More stay put, since their matrix must remain positive definite.
    """
    for number, (j, k) in enumerate(likelihood.pairs):
        position = likelihood.parameters.first("dependence", number)
        omega, blocks = solution.x[position], likelihood.parameters.counts
        if restrictions_within(likelihood.restrictions, slice(position, position + 1)) is not None:
            continue
        is_inside = abs(omega) < LARGEST_CORRELATION - 1e-7
        if is_inside and -solution.point.hessian[position, position] > 1:  # its error is below 1
            continue
        equations = [likelihood.equations[j], likelihood.equations[k]]
        pair = replace(likelihood, sample=likelihood.sample.select([j, k]), equations=equations)
        here = np.concatenate([solution.x[blocks[j]], solution.x[blocks[k]], [omega]])
        capped = np.append(here[:-1], np.copysign(LARGEST_CORRELATION, omega))
        loss = pair.sample.weights @ (pair.row_loglikes(here) - pair.row_loglikes(capped))
        if loss < _FLAT:
            if not likelihood.is_pairwise:
                solution = replace(solution, x=capped, binding=False)
            limits[:, position] = solution.x[position]
    return solution
