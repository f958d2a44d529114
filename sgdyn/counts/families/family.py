"""What the count families share. A class is a family, and an instance is its law in some rows."""

from typing import ClassVar, Self

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import count_kernels
from sgdyn.counts.families.distribution import Distribution, Placement
from sgdyn.counts.numerics.jets import Jet

NOT_OVERDISPERSED = (
    "The count is not overdispersed, so this is the Poisson fit; family='double_poisson' "
    "allows underdispersion."
)
TWO_VALUES = "The count takes at most two adjacent values at given regressors."
TOO_DISPERSED = "The count is more dispersed than this family can be; family='negbin' suits it."


class Family(Distribution):
    """A count distribution in each row, with derivatives in the index and the dispersion.

    The index is log(mu), times the dispersion in a family with `scaled_index`. The dispersion is
    one number, or one a row.
    """

    name: ClassVar[str]
    dispersion_names: ClassVar[tuple[str, ...]] = ()  # none, or one
    poisson_dispersion: ClassVar[float] = 1.0  # the dispersion at which this is the Poisson
    scaled_index: ClassVar[bool] = False
    mu_is_mean: ClassVar[bool] = False  # if not, `at_mean` must solve for the index
    # Whether, with mu as the parameter, an exposure multiplies it. If not, it multiplies the mean.
    exposure_scales_mu: ClassVar[bool] = True
    # Whether the law nears the geometric with ratio exp(index) d^d as the dispersion d goes to 0.
    # The likelihood's ridge towards that limit is then curved.
    bends_to_geometric: ClassVar[bool] = False
    # Whether, without its zeros, the law nears the logarithmic as d grows with mu d held.
    logarithmic_at_cap: ClassVar[bool] = False
    # For the summary: what it means when the dispersion stops at its lower or upper limit, and
    # what a truncated count does as mu goes to 0.
    limit_advice: ClassVar[tuple[str, str]] = ("", "")
    truncated_at_zero_mu: ClassVar[str] = "is never above 1"
    _form: ClassVar[int]  # which compiled weights `split` sums

    def __init__(
        self, index: Floats, dispersion: Floats | float = 0.0, *, derivatives: bool
    ) -> None:
        self.index = index
        self.dispersion = np.full(len(index), dispersion)
        self.width = 1 + len(self.dispersion_names) if derivatives else 0

    def __len__(self) -> int:
        return len(self.index)

    @staticmethod
    def dispersion_limits(largest_count: float) -> tuple[float, float]:
        """Return the range within which the dispersion is estimated."""
        return 0.0, 1e4 * largest_count

    @staticmethod
    def start_dispersion(counts: Floats, means: Floats, weights: Floats) -> float:
        """Estimate the dispersion roughly from a Poisson fit, as the mean over the variance."""
        squares = weights @ (counts - means) ** 2 + 0.1 * weights @ np.minimum(means, 1)
        return float(weights @ means / squares)

    @staticmethod
    def poisson_part(mean: float) -> float:
        """Return the Poisson variance in units of a dispersion that adds to it; NaN for others."""
        return np.nan

    @classmethod
    def at_mean(cls, log_mean: Floats, dispersion: Floats, *, derivatives: bool) -> Self:
        """Return the law whose exact means are given. Its jets are still in the index."""
        return cls(log_mean, dispersion, derivatives=derivatives)

    def take(self, rows: slice | Integers, derivatives: bool = False) -> Self:
        derivatives = derivatives and bool(self.width)
        return type(self)(self.index[rows], self.dispersion[rows], derivatives=derivatives)

    def coordinates(self) -> Placement:
        if not np.ptp(self.dispersion):
            shared = self.dispersion[0]
            return self.index[None], lambda at: type(self)(at[0], shared, derivatives=False)
        # One row's index with another's dispersion could give a mean far beyond any row's.
        logs = np.log([self.mean().value, self.dispersion])
        return logs, lambda at: self.at_mean(at[0], np.exp(at[1]), derivatives=False)

    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        mass = self.logpmf(counts)
        ratio, upper = count_kernels.tail_ratios(
            counts, self.index, self.dispersion, self._form, mass.value, bool(self.width)
        )
        return mass, mass + self._jet(ratio), upper

    def _jet(self, data: Floats) -> Jet:
        """Keep what this law needs of a compiled jet in (index, dispersion)."""
        rows = [0, 1, 3] if self.width == 1 else slice(7 if self.width else 1)
        return Jet(data[rows], self.width)

    def _dispersion_jet(self) -> Jet:
        return Jet.predictor(self.dispersion, 1, self.width)
