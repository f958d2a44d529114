"""NB1: the negative binomial whose variance is a constant multiple of its mean."""

from pandas.util import cache_readonly

from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families.family import NOT_OVERDISPERSED, Family
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.families.wrappers import Linked
from sgdyn.counts.numerics.jets import Jet

_LARGEST_LOG_RATIO = 200.0  # of 1 / mu, whose cube must not overflow in NB2's derivatives


class NegativeBinomial1(Family):
    """Variance mu + alpha mu. This is NB2 with alpha / mu for its alpha, and runs on its kernel."""

    name = "negbin1"
    dispersion_names = ("alpha",)
    limit_advice = (NOT_OVERDISPERSED, "The count is as dispersed as this family can be.")
    truncated_at_zero_mu = "follows the logarithmic distribution"
    poisson_dispersion = 0.0
    mu_is_mean = True

    @staticmethod
    def start_dispersion(counts: Floats, means: Floats, weights: Floats) -> float:
        """Return the excess of the residuals' variance over the mean, as a share of the mean."""
        return max(float(weights @ ((counts - means) ** 2 - counts) / (weights @ means)), 0)

    @staticmethod
    def poisson_part(mean: float) -> float:
        return 1.0

    @cache_readonly
    def _as_nb2(self) -> Linked:
        index = Jet.predictor(self.index, 0, self.width)
        alpha = self._dispersion_jet() * (-index).exp(_LARGEST_LOG_RATIO)
        nb2 = NegativeBinomial(self.index, alpha.value, derivatives=bool(self.width))
        return Linked(nb2, [index, alpha])

    def logpmf(self, counts: Floats) -> Jet:
        return self._as_nb2.logpmf(counts)

    def split(self, counts: Floats) -> tuple[Jet, Jet, Flags]:
        return self._as_nb2.split(counts)

    def log_laplace(self, rate: float) -> Jet:
        return self._as_nb2.log_laplace(rate)

    def mean(self, rate: float = 0.0) -> Jet:
        return self._as_nb2.mean(rate) if rate else Jet.predictor(self.index, 0, self.width).exp()

    def variance(self) -> Jet:
        return self.mean() * (self._dispersion_jet() + 1.0)
