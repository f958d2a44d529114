"""A family described by its exact mean, in place of its own mu.

At a fixed dispersion the double Poisson and the COM-Poisson are then linear exponential families.
The coefficients of log E[y] are therefore consistent whatever the true law of the count
(Gourieroux, Monfort and Trognon 1984), as they are for the Poisson and the negative binomial.
"""

import numpy as np
from pandas.util import cache_readonly

from sgdyn._base.types import Floats
from sgdyn._native import count_kernels
from sgdyn.counts.families.family import Family
from sgdyn.counts.families.wrappers import Linked
from sgdyn.counts.numerics.jets import Jet

# A smaller mean is raised to this, so that its powers in the chain rule do not underflow.
_LEAST_LOG_MEAN = -200.0
_LARGEST_LOG_MEAN = np.log(1e13)  # the compiled sums stop here


class ByMean(Linked):
    """A family's law in each row, with jets in the log of the mean and in the dispersion.

    The index that gives each mean is solved for when it is first needed. The mean itself needs
    none, so predictions of it cost no more than a Poisson model's. `dispersion` has shape (1,)
    or (rows,).
    """

    def __init__(
        self, family: type[Family], log_mean: Floats, dispersion: Floats, *, derivatives: bool
    ) -> None:
        self._family, self._dispersion, self.width = family, dispersion, 2 * derivatives
        self._log_mean = np.where(log_mean < _LARGEST_LOG_MEAN, log_mean, np.nan)

    def __len__(self) -> int:
        return len(self._log_mean)

    @cache_readonly
    @np.errstate(all="ignore")
    def base(self) -> Family:
        """The same law, with jets in the family's own index."""
        log_mean = np.maximum(self._log_mean, _LEAST_LOG_MEAN)
        return self._family.at_mean(log_mean, self._dispersion, derivatives=bool(self.width))

    @cache_readonly
    def inner(self) -> list[Jet]:
        """The family's index and dispersion, as jets in this law's predictors."""
        mean = np.ascontiguousarray(self.base.mean().data)
        index = Jet(count_kernels.invert_mean(self.base.index, mean), self.width)
        return [index, Jet.predictor(self.base.dispersion, 1, self.width)]

    def lift(self, jet: Jet) -> Jet:
        return super().lift(jet) if self.width else jet

    def mean(self, rate: float = 0.0) -> Jet:
        return super().mean(rate) if rate else Jet.predictor(self._log_mean, 0, self.width).exp()
