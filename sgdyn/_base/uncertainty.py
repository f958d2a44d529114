"""Standard errors, intervals and p-values, from a covariance or from a bootstrap's draws.

An estimate that is held to a bound errs inwards, and one unconstrained Newton step from it can
overshoot. So an interval covers the intervals around both, and a p-value is the largest between the
two. Where no bound binds, the two are the same.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import chdtri, ndtri, stdtr, stdtrit

from sgdyn._base.types import Flags, Floats

INTERVALS = ("symmetric", "equal_tailed", "percentile")


@dataclass(frozen=True)
class Uncertainty:
    """Some estimates, and what is known of their errors."""

    estimates: Floats  # shape (quantities,)
    shifts: Floats  # how far the unconstrained step moves them; 0 where no bound binds
    covariance: Floats
    # Draws of the estimate less the truth, shape (resamples, quantities); None for a normal error.
    deviations: Floats | None = None
    # "symmetric" is the estimate plus and minus a quantile of the deviations' sizes; "equal_tailed"
    # the estimate less their upper and lower quantiles; "percentile" the estimate plus those.
    interval: str = "symmetric"
    most: float = np.inf  # the largest size that the quantities can have, as 1 for correlations
    df: float = np.inf  # of Student's t, if the covariance rests on few clusters
    ranges: Floats | None = None  # shape (2, quantities); intervals stop at these ends
    # Shape (2, quantities), and NaN except for a quantity that is part of a variance: the whole
    # variance, and the factor by which it is estimated too low. The error of a variance is in
    # proportion to it, so the upper limit is set on the scale of its logarithm.
    wholes: Floats | None = None

    @classmethod
    def from_deviations(
        cls, estimates: Floats, shifts: Floats, deviations: Floats, interval: str
    ) -> Self:
        """Take the covariance from the deviations too."""
        centred = deviations - deviations.mean(axis=0)
        covariance = centred.T @ centred / (len(centred) - 1)
        return cls(estimates, shifts, covariance, deviations, interval)

    def __getitem__(self, part: Any) -> Self:
        return replace(
            self,
            estimates=self.estimates[part],
            shifts=self.shifts[part],
            covariance=self.covariance[part][:, part],
            ranges=None if self.ranges is None else self.ranges[:, part],
            wholes=None if self.wholes is None else self.wholes[:, part],
            deviations=None if self.deviations is None else self.deviations[:, part],
        )

    def without(self, unknown: Flags) -> Self:
        """Put NaN in place of the flagged quantities."""
        estimates = np.where(unknown, np.nan, self.estimates)
        covariance = np.where(np.outer(~unknown, ~unknown), self.covariance, np.nan)
        return replace(self, estimates=estimates, covariance=covariance)

    @property
    def errors(self) -> Floats:
        """Standard errors; NaN for what does not vary, such as a held parameter."""
        variances = np.diag(self.covariance)
        return np.sqrt(np.where(variances > 0, variances, np.nan))

    @property
    def _ends(self) -> Floats:
        return np.sort([self.estimates, self.estimates + self.shifts], axis=0)

    def _widened(self, deviations: Floats) -> Floats:
        """Give resamples of few clusters the tails of Student's t, as their spread is uncertain."""
        if np.isinf(self.df):
            return deviations
        # The resamples are in random order, so the quantiles need no shuffling. Resampling G
        # clusters also shrinks a variance by (G - 1) / G.
        squares = chdtri(self.df, (np.arange(len(deviations)) + 0.5) / len(deviations))
        return deviations * np.sqrt((self.df + 1) / squares)[:, None]

    @property
    def ratios(self) -> Floats:
        """The point nearest to zero between the two estimates, over its standard error."""
        return np.clip(0, *self._ends) / self.errors

    @property
    def ratio_name(self) -> str:
        """What a table calls `ratios`."""
        return "z" if self.deviations is None and np.isinf(self.df) else "t"

    @property
    def pvalues(self) -> Floats:
        """Two-sided p-values of zero, which agree with `limits`."""
        if self.deviations is None:
            return 2 * stdtr(self.df, -np.abs(self.ratios))
        nearest, draws = np.clip(0, *self._ends), self._widened(self.deviations)
        if self.interval == "symmetric":
            sides, beyond = 1, (np.abs(draws) >= np.abs(nearest)).sum(axis=0)
        else:
            gap = draws + nearest if self.interval == "percentile" else draws - nearest
            sides, beyond = 2, np.minimum((gap >= 0).sum(axis=0), (gap <= 0).sum(axis=0))
        # The sample counts as one more draw, so that no p-value is 0.
        pvalues = np.minimum(sides * (beyond + 1) / (len(draws) + 1), 1)
        return np.where(np.isnan(self.errors + nearest + draws.sum(axis=0)), np.nan, pvalues)

    def limits(self, alpha: float) -> tuple[Floats, Floats]:
        """Return the lower and the upper limits."""
        low, high = np.where(np.isnan(self.errors), np.nan, self._ends)
        if self.deviations is None:
            above = stdtrit(self.df, 1 - alpha / 2) * self.errors
            below = -above
            if self.wholes is not None:
                whole, factor = self.wholes
                with np.errstate(over="ignore"):
                    above = np.fmax(above, whole * (factor * np.exp(above / whole) - 1))
        else:
            below, above = _margins(self._widened(self.deviations), alpha, self.interval)
        least, most = (-self.most, self.most) if self.ranges is None else self.ranges
        return np.maximum(low + below, least), np.minimum(high + above, most)


def _margins(deviations: Floats, alpha: float, interval: str) -> tuple[Floats, Floats]:
    """Return what to add to an estimate for its lower limit, and for its upper."""
    # The usual level passes, so that a trial run of a few resamples still prints.
    if alpha * (len(deviations) + 1) < 1 and alpha < 0.05:
        raise ValueError(
            f"{len(deviations):,} resamples cannot give limits at alpha={alpha:g}, which takes at "
            f"least {np.ceil(1 / alpha) - 1:,.0f}. Raise nrep."
        )
    # "weibull" takes the (n + 1) p-th of n draws, which is exact for a pivot.
    if interval == "symmetric":
        margin = np.quantile(np.abs(deviations), 1 - alpha, axis=0, method="weibull")
        return -margin, margin
    low, high = np.quantile(deviations, [alpha / 2, 1 - alpha / 2], axis=0, method="weibull")
    return (low, high) if interval == "percentile" else (-high, -low)


def with_normal_columns(deviations: Floats, errors: Floats) -> Floats:
    """Replace each column whose entry in `errors` is not NaN by normal scores with that spread.

    That is for what resampling cannot vary, such as the effect of a cell that is empty.
    """
    deviations = deviations.copy()
    scores = ndtri((np.arange(len(deviations)) + 0.5) / len(deviations))
    for place in np.flatnonzero(~np.isnan(errors)):
        # Each column has an order of its own, so that the columns are not correlated.
        shuffled = np.random.default_rng(place).permutation(scores / scores.std(ddof=1))
        deviations[:, place] = errors[place] * shuffled
    return deviations
