"""Count distributions in the manner of scipy.stats, on the kernels that the regressions use."""

from typing import Any

import numpy as np
from scipy.stats import rv_discrete

from sgdyn._base.types import Floats
from sgdyn.counts.families.equation import FAMILIES
from sgdyn.counts.families.margin_law import MarginLaw

__all__ = ["double_poisson", "gamma_count"]


class _Family(rv_discrete):
    """A family of mu and a dispersion, under the name that it has in `FAMILIES`."""

    def _law(self, mu: Floats, dispersion: Floats) -> MarginLaw:
        family = FAMILIES[self.name]
        mu, dispersion = (
            np.ravel(each).astype(float) for each in np.broadcast_arrays(mu, dispersion)
        )
        index = np.log(mu) * (dispersion if family.scaled_index else 1)
        return MarginLaw(family(index, dispersion, derivatives=False), n_jobs=-1)

    def _apply(self, method: str, *arguments: Floats, **options: bool) -> Floats:
        values, *parameters = np.broadcast_arrays(*arguments)
        return getattr(self._law(*parameters), method)(values.ravel(), **options).reshape(
            values.shape
        )

    def _argcheck(self, mu: Floats, dispersion: Floats) -> Any:
        return (mu > 0) & (dispersion > 0) & np.isfinite(mu * dispersion)

    def _logpmf(self, k: Floats, *parameters: Floats) -> Floats:
        return self._apply("logpmf", k, *parameters)

    def _pmf(self, k: Floats, *parameters: Floats) -> Floats:
        return np.exp(self._logpmf(k, *parameters))

    def _logcdf(self, k: Floats, *parameters: Floats) -> Floats:
        return self._apply("log_cdf", k, *parameters)

    def _cdf(self, k: Floats, *parameters: Floats) -> Floats:
        return np.exp(self._logcdf(k, *parameters))

    def _logsf(self, k: Floats, *parameters: Floats) -> Floats:
        return self._apply("log_sf", k, *parameters)

    def _sf(self, k: Floats, *parameters: Floats) -> Floats:
        return np.exp(self._logsf(k, *parameters))

    def _ppf(self, q: Floats, *parameters: Floats) -> Floats:
        return self._apply("ppf", q, *parameters)

    def _isf(self, q: Floats, *parameters: Floats) -> Floats:
        return self._apply("ppf", q, *parameters, from_above=True)

    def _stats(self, mu: Floats, dispersion: Floats, moments: str = "mv") -> tuple[Any, ...]:
        law, shape = self._law(mu, dispersion), np.broadcast(mu, dispersion).shape
        mean, variance = law.mean(), law.variance()
        if not set(moments) & set("sk"):
            return mean.reshape(shape), variance.reshape(shape), None, None
        counts, mass = law.distribution.table()
        scores = (counts - mean[:, None]) / np.sqrt(variance[:, None])
        skew, kurtosis = (mass * scores**3).sum(axis=1), (mass * scores**4).sum(axis=1) - 3
        return tuple(moment.reshape(shape) for moment in (mean, variance, skew, kurtosis))


double_poisson = _Family(name="double_poisson", shapes="mu, theta")
double_poisson.__doc__ = """Efron's double Poisson distribution, with its exact normaliser.

The mass at y is proportional to ``exp(-y) y**y / y! * (e mu / y)**(theta y)``. It has the methods
of `scipy.stats.rv_discrete`, such as ``pmf``, ``cdf``, ``ppf``, ``rvs`` and ``stats``.

Parameters
----------
mu : array_like
    Near the mean, unless it is small.
theta : array_like
    The variance is near mu / theta, so above 1 is underdispersed.

Examples
--------
>>> from sgdyn.distributions import double_poisson
>>> double_poisson(0.3, 0.5).mean().round(3)
np.float64(0.467)
"""

gamma_count = _Family(name="gamma_count", shapes="mu, shape")
gamma_count.__doc__ = """Winkelmann's gamma-count distribution.

It counts the events in one unit of time when the waits between them are gamma with mean 1 / mu. It
has the methods of `scipy.stats.rv_discrete`.

Parameters
----------
mu : array_like
    The long-run rate of events.
shape : array_like
    The waits' shape. 1 is the Poisson, and above 1 is underdispersed.
"""
