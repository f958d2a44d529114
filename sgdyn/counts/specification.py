"""One count's model: how its parameters and regressors give a distribution in each row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.bracket import consecutive_slices
from sgdyn.counts.distribution import Distribution
from sgdyn.counts.families import (
    ConwayMaxwellPoisson,
    DoublePoisson,
    Family,
    NegativeBinomial,
    Poisson,
    StirlingDoublePoisson,
)
from sgdyn.counts.gamma_count import GammaCount
from sgdyn.counts.jets import Jet
from sgdyn.counts.modified import Inflated, Linked, Truncated

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        DoublePoisson,
        StirlingDoublePoisson,
        ConwayMaxwellPoisson,
        GammaCount,
        Poisson,
        NegativeBinomial,
    )
}

# Under "mean", "dispersion" and "inflation" a design of shape (regressors, rows), and under
# "offset" and "exposure" one value a row. Only "mean" is always there.
Regressors = Mapping[str, Floats]

_EXPOSURE_TOLERANCE = 1e-9  # on the log mean, before a last Newton step
_EXPOSURE_ITERATIONS = 200


@dataclass(frozen=True)
class Specification:
    """A family and what modifies it.

    Attributes
    ----------
    family : type
    truncated : bool
        Whether the family's zeros are cut off.
    inflated : bool
        Whether zeros are mixed in, by a logit. With `truncated` this makes a hurdle model.
    varying : bool
        Whether the log of the dispersion is a linear predictor, in place of one parameter.
    """

    family: type[Family]
    truncated: bool = False
    inflated: bool = False
    varying: bool = False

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
        return self.family.scaled_index and not self.varying

    def designs(self, regressors: Regressors) -> list[Floats | None]:
        """Return each predictor's design, or None where it is one parameter for all rows."""
        return [
            None if role == "dispersion" and not self.varying else regressors[role]
            for role in self.roles
        ]

    def blocks(self, regressors: Regressors) -> dict[str, slice]:
        """Return where each predictor's parameters lie among this count's."""
        sizes = [1 if design is None else len(design) for design in self.designs(regressors)]
        return dict(zip(self.roles, consecutive_slices(sizes), strict=True))

    def distribution(
        self, x: Floats, regressors: Regressors, *, derivatives: bool, natural: bool = False
    ) -> Distribution:
        """Return the law of each row. With `natural` the coefficients are never scaled.

        `x` may have a column a row.
        """
        blocks = self.blocks(regressors)
        dispersion = x[blocks["dispersion"]] if "dispersion" in blocks else np.zeros(1)
        law = self._family_law(
            _combine(x[blocks["mean"]], regressors["mean"]),
            _combine(dispersion, regressors["dispersion"]) if self.varying else dispersion.ravel(),
            regressors,
            derivatives,
            self.scaled and not natural,
        )
        if self.truncated:
            law = Truncated(law)
        if self.inflated:
            law = Inflated(law, _combine(x[blocks["inflation"]], regressors["inflation"]))
        return law

    def _family_law(
        self, linear: Floats, spread: Floats, given: Regressors, derivatives: bool, scaled: bool
    ) -> Distribution:
        family, offset, exposure = self.family, given.get("offset"), given.get("exposure")
        if exposure is not None and family.exposure_scales_mu:
            offset, exposure = np.log(exposure) + (0 if offset is None else offset), None
        if offset is not None and not scaled:
            linear, offset = linear + offset, None
        direct = scaled == family.scaled_index and not self.varying
        if direct and offset is None and exposure is None:
            return family(linear, spread, derivatives=derivatives)

        width = (1 + len(family.dispersion_names)) * derivatives
        index = Jet.predictor(linear, 0, width)
        dispersion = Jet.predictor(np.broadcast_to(spread, linear.shape), 1, width)
        if self.varying:
            dispersion = dispersion.exp()
        if offset is not None:
            index = index + dispersion * offset
        elif family.scaled_index and not scaled:
            index = index * dispersion
        if exposure is not None:
            index = _expose(family, index, dispersion, np.log(exposure))
        law = family(index.value, dispersion.value, derivatives=derivatives)
        return Linked(law, [index, dispersion]) if derivatives else law


def _combine(coefficients: Floats, design: Floats) -> Floats:
    if coefficients.ndim == 1:
        return coefficients @ design
    return np.einsum("kn,kn->n", coefficients, design)


def _expose(family: type[Family], index: Jet, dispersion: Jet, log_exposure: Floats) -> Jet:
    """Return the index at which the exact mean is the exposure times that at `index`."""

    def log_mean(index: Jet) -> Jet:
        return family(index.value, dispersion.value, derivatives=bool(index.width)).mean().log()

    target = log_mean(index).chain([index, dispersion]) + log_exposure
    values = _solve_index(family, index.value, dispersion.value, target.value)
    solved = Jet.constant(values, index.width)
    if index.width:
        # By the implicit function theorem: one pass settles the slopes, the next the curvatures.
        reached = log_mean(solved)
        for _ in range(2):
            miss = target - reached.chain([solved, dispersion])
            solved.data[1:] += miss.data[1:] / reached.gradient[0]
    return solved


def _solve_index(family: type[Family], start: Floats, dispersion: Floats, target: Floats) -> Floats:
    """Find where the log mean meets `target`, by Newton's method within a bracket."""
    index = start.copy()
    low, high = np.full_like(index, -np.inf), np.full_like(index, np.inf)
    rows = np.flatnonzero(np.isfinite(target))
    index[~np.isfinite(target)] = np.nan
    for _ in range(_EXPOSURE_ITERATIONS):
        if not len(rows):
            return index
        here = index[rows]
        law = family(here, dispersion[rows], derivatives=False)
        # In these families the variance is the mean's slope in the index.
        variance, mean = law.variance().value, law.mean().value
        miss = target[rows] - np.log(mean)
        low[rows] = np.where(miss > 0, here, low[rows])
        high[rows] = np.where(miss > 0, high[rows], here)
        reach = 2 * (1 + dispersion[rows])
        trial = here + np.clip(miss * mean / (variance + 1e-300), -reach, reach)
        done = np.abs(miss) < _EXPOSURE_TOLERANCE
        inside = done | ((low[rows] < trial) & (trial < high[rows]))
        index[rows] = np.where(inside, trial, (low[rows] + high[rows]) / 2)
        rows = rows[~done & np.isfinite(index[rows])]
    index[rows] = np.nan
    return index
