"""A count's dispersion under absorbed effects, and the choice of its family.

Maximum likelihood takes residuals that the effects have shrunk for a small variance, however many
levels there are. Here the dispersion solves a moment equation instead: the sum of a - kappa b from
`Residuals.excess`, with each cell of means weighted by what it says about the dispersion, is 0.

The cells depend on the levels' own counts, which biases the equation when levels have few rows. A
first solution shows how far, and `_refined` takes that out.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq

from sgdyn._base.types import Floats
from sgdyn._native import level_kernels
from sgdyn.counts.absorbed.residuals import Residuals
from sgdyn.counts.absorbed.shrinkage import Cells
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.double_poisson import DoublePoisson
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.fit.separate import FamilyChoice
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

_STRIDE = 3.0  # the factor by which the search for a change of sign leaves the Poisson behind
_FIRST_ALPHA = 0.1  # its first stop, in a family that is the Poisson at 0
_ROUNDS = 2  # of refining the shrunk means; a third moves the dispersion by less than its error


class Moments(NamedTuple):
    """All that the moment equation needs of the rows."""

    logs: Floats  # of each cell's mean
    sums: Floats  # each cell's weighted sums of a and b, shape (2, cells)

    @classmethod
    def of(cls, excess: Floats, cells: Cells) -> Self:
        """Sum the rows' a and b."""
        return cls(cells.logs, cells.sums(excess))


@dataclass(frozen=True)
class Spread:
    """A count's family at one dispersion, which is 0 for the Poisson."""

    equation: Equation
    dispersion: float = 0.0
    is_held: bool = True  # whether it stopped at a limit, or there is none to estimate
    influences: Floats | None = None  # how far one unit of each row's weight moves it

    def law(self, cells: Cells | Moments, derivatives: bool = False) -> Distribution:
        """Return the law at each cell's mean."""
        dispersion = np.array([self.dispersion])
        return self.equation.family_law(cells.logs, dispersion, {}, derivatives, False)

    def variances(self, cells: Cells) -> Floats:
        """Return the variance at each cell's mean."""
        return self.law(cells).variance().value

    def row_variances(self, residuals: Residuals) -> Floats:
        """Return the variance at each row's fitted mean."""
        if not self.equation.family.dispersion_names:
            return residuals.means.fitted
        cells = residuals.cells
        ratios = (self.variances(cells) * np.exp(-cells.logs)).take(cells.of_rows)
        return np.multiply(ratios, residuals.means.fitted, out=ratios)

    def equate(self, moments: Moments) -> tuple[float, float, Floats]:
        """Return the moment equation's value, minus its slope, and each cell's weights of a and b.

        The value is positive if the dispersion should rise.
        """
        means, variance = np.exp(moments.logs), self.law(moments, True).variance()
        kappas, slopes = (variance.value - means) / means**2, variance.gradient[1] / means**2
        importance = np.nan_to_num(slopes * (means / variance.value) ** 2, False, 0, 0, 0)
        weights = np.array([importance, -importance * kappas])
        return np.sum(weights * moments.sums), (importance * slopes) @ moments.sums[1], weights


def fit_spread(residuals: Residuals, equation: Equation) -> Spread:
    """Estimate a family's dispersion."""
    if not equation.family.dispersion_names:
        return Spread(equation)
    return _refined(residuals, _first_solution(residuals, equation))


def _first_solution(residuals: Residuals, equation: Equation) -> Spread:
    excess, _ = residuals.excess(has_one_kappa=equation.family is NegativeBinomial)
    return _solve(Moments.of(excess, residuals.cells), equation, residuals)


def _solve(moments: Moments, equation: Equation, residuals: Residuals) -> Spread:
    """Solve the moment equation, starting from the Poisson and stopping at the family's limits."""

    @cache
    def score(dispersion: float) -> float:
        return Spread(equation, dispersion).equate(moments)[0]

    low, high = equation.dispersion_limits(residuals.largest)
    near = far = equation.family.poisson_dispersion
    side = np.sign(score(near))
    while side * score(far) > 0:
        near, far = far, float(np.clip(far * _STRIDE**side or _FIRST_ALPHA * side, low, high))
        if near == far:
            break
    if near == far:
        return Spread(equation, far)
    spread = Spread(equation, brentq(score, near, far, xtol=1e-14, rtol=1e-10), False)
    return replace(spread, is_held=not spread.equate(moments)[1] > 0)


def _refined(residuals: Residuals, spread: Spread) -> Spread:
    """Solve again, with the cells that a first solution calls for, and add the rows' influences."""
    prior, means, cells = residuals.prior, residuals.means, residuals.cells
    if spread.equation.family is NegativeBinomial:
        # Here kappa is the same at any mean, but the residuals are not independent of the level's
        # total. They nearly are of the effect's efficient estimate, which plays down large rows.
        excess, totals = residuals.excess(True, 1 / (1 + spread.dispersion * cells.means))
        excess[1] += residuals.borrowed_excess()
        cells = Cells(prior.shrink(totals), means.weights)
        spread = _solve(moments := Moments.of(excess, cells), spread.equation, residuals)
    else:
        excess, totals = residuals.excess()
        for _ in range(_ROUNDS):
            noise = prior.noise(cells, spread.variances(cells))
            cells = Cells(prior.shrink(totals, noise), means.weights)
            spread = _solve(moments := Moments.of(excess, cells), spread.equation, residuals)
    _, information, by_cell = spread.equate(moments)
    pulls = np.ascontiguousarray(by_cell.T) * (0 if spread.is_held else 1 / information)
    return replace(spread, influences=level_kernels.level_products(cells.of_rows, pulls, excess))


def choose_spread(residuals: Residuals, equation: Equation) -> tuple[Spread, FamilyChoice]:
    """Take the negative binomial or the double Poisson, whichever fits clearly better.

    With a few rare events a level, neither does. An overdispersed count then gets the negative
    binomial, since to take it only when it leads would report only the alphas that came out large.
    """
    negbin, double = (
        _first_solution(residuals, replace(equation, family=family))
        for family in (NegativeBinomial, DoublePoisson)
    )
    gain = _likelihood_gain(residuals, negbin, double)
    at_floor = double.is_held and double.dispersion < 1
    choice = FamilyChoice(gain, at_floor, False, favoured=negbin.dispersion > 0)
    if choice.is_negbin:
        negbin = _refined(residuals, negbin)
        # Refining can take alpha to a limit, where it has no standard error.
        choice = replace(choice, favoured=not negbin.is_held)
    return negbin if choice.is_negbin else _refined(residuals, double), choice


def _likelihood_gain(residuals: Residuals, first: Spread, second: Spread) -> float:
    """Return one family's lead over another in Cox and Reid's log-likelihood; see `leverage`."""
    cells, means = residuals.cells, residuals.means
    (used_up,) = cells.sums(
        ((residuals.own_share + residuals.other_leverage) * residuals.live)[None]
    )
    live = slice(None) if residuals.live.all() else residuals.live
    given = {"mean": np.log(means.fitted[live])[None]}
    sample = WeightedRows(residuals.counts[live][None], [given], means.weights[live])

    def adjusted_loglike(spread: Spread) -> float:
        likelihood = CountLikelihood(sample, [spread.equation])
        plain = sample.weights @ likelihood.row_loglikes(np.array([1, spread.dispersion]))
        return float(plain + used_up @ np.log(spread.variances(cells)) / 2)

    return adjusted_loglike(first) - adjusted_loglike(second)


def overdispersion_terms(residuals: Residuals) -> Floats:
    """Return each row's score for a variance above the mean by a constant factor."""
    cells = residuals.cells
    (surplus, _), _ = residuals.excess()
    return surplus * (np.exp(-cells.logs) / 2).take(cells.of_rows)
