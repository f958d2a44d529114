"""The negative binomial in its usual form, NB2."""

from typing import ClassVar

import numpy as np
from pandas.util import cache_readonly

from sgdyn._base.types import Floats
from sgdyn._native import count_kernels
from sgdyn.counts.families.family import NOT_OVERDISPERSED, Family
from sgdyn.counts.numerics.jets import Jet


class NegativeBinomial(Family):
    """NB2, with variance mu + alpha mu^2."""

    name = "negbin"
    dispersion_names: ClassVar[tuple[str, ...]] = ("alpha",)
    limit_advice = (
        NOT_OVERDISPERSED,
        "The count is as dispersed as this family can be. Truncated, it is then logarithmic, and "
        "its intercept depends on that limit; its slopes and predictions do not.",
    )
    poisson_dispersion = 0.0
    mu_is_mean = logarithmic_at_cap = True
    _form = count_kernels.NEGBIN

    @staticmethod
    def start_dispersion(counts: Floats, means: Floats, weights: Floats) -> float:
        """Match the excess of Pearson's statistic over its Poisson expectation."""
        excess = weights @ (((counts - means) ** 2 - counts) / means)
        return max(float(excess / (weights @ means)), 0)

    @staticmethod
    def poisson_part(mean: float) -> float:
        return 1 / mean

    def logpmf(self, counts: Floats) -> Jet:
        return self._jet(count_kernels.negbin_logpmf(counts, self.index, self.dispersion))

    def log_laplace(self, rate: float) -> Jet:
        return self._jet(count_kernels.negbin_log_laplace(self.index, self.dispersion, rate))

    @cache_readonly
    def _mu(self) -> Jet:
        return Jet.predictor(self.index, 0, self.width).exp()

    @cache_readonly
    def _excess(self) -> Jet:
        """The variance over the mean, less 1."""
        return self._dispersion_jet() * self._mu

    def mean(self, rate: float = 0.0) -> Jet:
        if not rate:
            return self._mu * 1.0  # a copy, which the caller may change
        return self._mu * np.exp(-rate) * (self._excess * -np.expm1(-rate) + 1.0) ** -1

    def variance(self) -> Jet:
        return self._mu * (self._excess + 1.0)
