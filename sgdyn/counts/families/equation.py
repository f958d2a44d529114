"""One count's model: how its parameters and regressors give a distribution in each row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families.by_mean import ByMean
from sgdyn.counts.families.com_poisson import ConwayMaxwellPoisson
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.double_poisson import DoublePoisson
from sgdyn.counts.families.double_poisson_stirling import StirlingDoublePoisson
from sgdyn.counts.families.family import Family
from sgdyn.counts.families.gamma_count import GammaCount
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.families.negbin1 import NegativeBinomial1
from sgdyn.counts.families.poisson import Poisson
from sgdyn.counts.families.wrappers import Inflated, Linked, Truncated
from sgdyn.counts.numerics.jets import Jet

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        DoublePoisson,
        StirlingDoublePoisson,
        ConwayMaxwellPoisson,
        GammaCount,
        Poisson,
        NegativeBinomial,
        NegativeBinomial1,
    )
}

# Under "mean", "dispersion" and "inflation" a design of shape (regressors, rows), and under
# "offset" and "exposure" one value a row. Only "mean" is always there.
Regressors = Mapping[str, Floats]
# By role, each predictor's coefficients: shape (regressors,), or (regressors, rows) if they vary.
Coefficients = Mapping[str, Floats]

# With the mean given, the dispersion stops at this multiple of the largest count. The law is then
# all but confined to two adjacent counts, and any further its likelihood has kinks at whole means.
_SHARPEST = 10.0
_LARGEST_ALPHA = 1e8  # from a formula; such a count is 0 in all but one row in five million
# A formula's dispersion meets its limit smoothly, for Newton's sake. At a third of the limit it is
# still exact to nine digits.
_STIFFNESS = 16.0


@dataclass(frozen=True)
class Equation:
    """A family and what modifies it."""

    family: type[Family]
    truncated: bool = False  # whether the family's zeros are cut off
    inflated: bool = False  # whether a logit mixes in zeros; with `truncated`, a hurdle model
    varying: bool = False  # whether the log dispersion has regressors, or is one parameter
    by_mean: bool = False  # whether the first predictor is log E[y], or the family's own log(mu)

    @property
    def roles(self) -> list[str]:
        """The predictors, in the order of their parameters."""
        dispersion = ["dispersion"] * len(self.family.dispersion_names)
        return ["mean", *dispersion, *["inflation"] * self.inflated]

    @property
    def has_scalar_dispersion(self) -> bool:
        """Whether one parameter, which follows the mean's coefficients, is the dispersion."""
        return bool(self.family.dispersion_names) and not self.varying

    @property
    def scaled(self) -> bool:
        """Whether the working coefficients are those of log(mu) times the dispersion."""
        return self.family.scaled_index and not (self.varying or self.by_mean)

    def dispersion_limits(self, largest_count: float) -> tuple[float, float]:
        """Return the range within which the dispersion is estimated."""
        low, high = self.family.dispersion_limits(largest_count)
        return low, _SHARPEST * largest_count if self.by_mean and self.family.scaled_index else high

    def design(self, role: str, regressors: Regressors) -> Floats | None:
        """Return a predictor's design, or None if it is one parameter for all rows."""
        return None if role == "dispersion" and not self.varying else regressors[role]

    def widths(self, regressors: Regressors) -> dict[str, int]:
        """Return the number of coefficients in each predictor."""
        designs = {role: self.design(role, regressors) for role in self.roles}
        return {role: 1 if design is None else len(design) for role, design in designs.items()}

    def distribution(
        self, x: Coefficients, regressors: Regressors, *, derivatives: bool, natural: bool = False
    ) -> Distribution:
        """Return the law of each row. `natural` says that `x` is the user's, so never `scaled`."""
        law = self.family_law(
            _combine(x["mean"], regressors["mean"]),
            self.dispersion_predictor(x, regressors),
            regressors,
            derivatives,
            self.scaled and not natural,
        )
        if self.truncated:
            law = Truncated(law)
        if self.inflated:
            law = Inflated(law, _combine(x["inflation"], regressors["inflation"]))
        return law

    def dispersion_predictor(self, x: Coefficients, regressors: Regressors) -> Floats:
        """Return the dispersion itself or, if it is `varying`, its log in each row."""
        if self.varying:
            return _combine(x["dispersion"], regressors["dispersion"])
        return x["dispersion"].ravel() if "dispersion" in x else np.zeros(1)

    def family_law(
        self, linear: Floats, spread: Floats, given: Regressors, derivatives: bool, scaled: bool
    ) -> Distribution:
        """Return the law before truncation or inflation, given the first two predictors.

        `linear` is the mean's, already times the dispersion if `scaled`, and `spread` is the
        dispersion's. The jets are in these two, through whatever leads from them to the index.
        """
        family, offset, exposure = self.family, given.get("offset"), given.get("exposure")
        solved = self.by_mean and not family.mu_is_mean
        if exposure is not None and (solved or family.exposure_scales_mu):
            offset, exposure = log_shift(given), None
        if offset is not None and not scaled:
            linear, offset = linear + offset, None
        build: Callable[..., Distribution] = partial(ByMean, family) if solved else family
        to_scale = family.scaled_index and not (scaled or solved)
        if not (to_scale or self.varying) and offset is None and exposure is None:
            return build(linear, spread, derivatives=derivatives)

        width = (1 + len(family.dispersion_names)) * derivatives
        first = Jet.predictor(linear, 0, width)
        dispersion = Jet.predictor(np.broadcast_to(spread, linear.shape), 1, width)
        if self.varying:
            logs = self._within_limits(dispersion, first) if self.by_mean else dispersion
            dispersion = logs.exp()
        if offset is not None:
            first = first + dispersion * offset
        elif to_scale:
            first = first * dispersion
        if exposure is not None:  # it multiplies the exact mean, so the index is solved for
            mean = family(first.value, dispersion.value, derivatives=derivatives).mean()
            first = mean.log().chain([first, dispersion]) + np.log(exposure)
            build = partial(ByMean, family)
        law = build(first.value, dispersion.value, derivatives=derivatives)
        return Linked(law, [first, dispersion]) if derivatives else law

    def _within_limits(self, log_dispersion: Jet, log_mean: Jet) -> Jet:
        """Stop a formula's dispersion where the law has reached its limit, at each row's mean."""
        none = Jet.constant(np.zeros(len(log_mean.value)), log_mean.width)
        if self.family.mu_is_mean:
            return _smooth_minimum(log_dispersion, none + np.log(_LARGEST_ALPHA))
        log_size = (log_mean * 2.0).logaddexp(none) * 0.5  # of about the larger of 1 and the mean
        capped = _smooth_minimum(log_dispersion, log_size + np.log(_SHARPEST))
        if not self.family.bends_to_geometric:
            return capped
        return -_smooth_minimum(-capped, log_size - np.log(self.family.dispersion_limits(1)[0]))


def log_shift(regressors: Regressors) -> Floats:
    """Return what the offset and the exposure add to the log mean."""
    return regressors.get("offset", 0.0) + np.log(regressors.get("exposure", 1.0))


def _smooth_minimum(first: Jet, second: Jet) -> Jet:
    return (first * -_STIFFNESS).logaddexp(second * -_STIFFNESS) * (-1 / _STIFFNESS)


def _combine(coefficients: Floats, design: Floats) -> Floats:
    if coefficients.ndim == 1:
        return coefficients @ design
    return np.einsum("kn,kn->n", coefficients, design)
