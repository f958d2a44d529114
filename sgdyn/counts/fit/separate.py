"""Each count fitted alone: the first step of every fit, and the choice of its family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families.double_poisson import DoublePoisson
from sgdyn.counts.families.negbin import NegativeBinomial
from sgdyn.counts.fit.extra_zeros import fit_with_zeros
from sgdyn.counts.fit.margins import NoOptimum, Pilot, dispersion_limits, fit_margin, fit_pilots
from sgdyn.counts.fit.separation import MarginFit, hold_infinite_parts
from sgdyn.counts.fit.sqp import Newton, Solution, side_by_side
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.leverage import has_many_regressors, inverse_information, leverages

# The two families have equally many parameters, so this is a lead of 4 in AIC: the usual mark
# beyond which the rival has "considerably less support" (Burnham and Anderson 2004).
CLEAR_GAIN = 2.0
_NEARLY_WHOLE = 0.01  # a mean this near a whole number is pressed against it
_OVERWHELMING = 6.0  # standard errors, which chance passes once in a billion
_SLIGHT_ALPHA = 1e-6  # less is a dispersion on its way to 0


@dataclass(frozen=True)
class FamilyChoice:
    """Why a count is negative binomial or double Poisson."""

    gain: float  # the former's log-likelihood less the latter's; infinite if one has no estimate
    at_floor: bool  # whether the count is more dispersed than a double Poisson can be
    too_sharp: bool  # whether that has so little variance that its coefficients are distorted
    # Whether the count is overdispersed, and truncated or inflated. Its coefficients then rest on
    # the zeros that the family implies, which the data hardly show. The negative binomial is the
    # usual law of such counts, so the double Poisson is the one that needs a clear lead.
    favoured: bool = False
    estimated: bool = False  # whether `gain` is scaled up from a share of the rows

    @property
    def is_negbin(self) -> bool:
        """Whether the negative binomial is chosen."""
        needed = -CLEAR_GAIN if self.favoured else 0 if self.at_floor else CLEAR_GAIN
        return self.too_sharp or self.gain > needed


@dataclass
class Separate:
    """The counts' own fits, side by side."""

    fits: list[MarginFit]
    choices: list[FamilyChoice | None]  # None for a count whose family was named

    @property
    def limits(self) -> Floats:
        """Shape (2, parameters), and equal for a parameter that is held."""
        return np.hstack([fit.limits for fit in self.fits])

    @cached_property
    def solution(self) -> Solution:
        """The fit of independent counts."""
        return side_by_side([fit.solution for fit in self.fits])

    def joined(self, likelihood: CountLikelihood) -> CountLikelihood:
        """Return a joint model on these fits' families, designs and leverages."""
        margins = [fit.likelihood for fit in self.fits]
        regressors = [margin.sample.regressors[0] for margin in margins]
        sample = replace(likelihood.sample, regressors=regressors)
        return replace(likelihood, sample=sample, equations=[each.equation for each in margins])


def fit_separately(
    likelihood: CountLikelihood,
    maxiter: int,
    start: Floats | None = None,
    automatic: Sequence[int] = (),
) -> Separate:
    """Fit each count alone, choosing the family of the `automatic` ones, or raise `NoOptimum`."""
    separate = Separate([], [])
    for position, block in enumerate(likelihood.parameters.counts):
        margin, choice = likelihood.margin(position), None
        try:
            if position in automatic:
                fit, choice = _choose_family(margin, maxiter)
            else:
                fit = fit_alone(margin, maxiter, None if start is None else start[block])
        except NoOptimum as failure:
            failure.position = position
            raise
        separate.fits.append(fit)
        separate.choices.append(choice)
    return separate


def fit_alone(margin: CountLikelihood, maxiter: int, start: Floats | None = None) -> MarginFit:
    """Fit one count, holding what has no finite optimum and allowing for many regressors."""
    equation, sample = margin.equation, margin.sample
    maximize = fit_with_zeros if equation.inflated else fit_margin
    fit = hold_infinite_parts(margin, *maximize(margin, maxiter, start), maxiter)
    n_regressors = len(sample.regressors[0]["mean"])
    if not (equation.by_mean and has_many_regressors(n_regressors, sample.effective_size)):
        return fit
    adjusted = with_leverage(fit)
    if not equation.family.dispersion_names:
        return replace(fit, likelihood=adjusted)
    solution = Newton(adjusted, fit.limits).maximize(adjusted.evaluate(fit.solution.x), maxiter)
    # A truncated count's likelihood is flat as alpha grows, and the adjustment alone may then
    # drive alpha to its cap.
    is_capped = equation.truncated and (solution.x == fit.limits[1])[fit.free].any()
    if is_capped or not solution.converged:
        return fit
    solution.iterations += fit.solution.iterations
    return replace(fit, likelihood=adjusted, solution=solution)


def with_leverage(fit: MarginFit, pooled: Floats | None = None) -> CountLikelihood:
    """Return a count's likelihood with the rows' leverages, which adjust it; see `leverage`.

    `pooled` is the inverse information of the mean's coefficients, if other counts add to it.
    """
    margin, x = fit.likelihood, fit.solution.x
    (regressors,) = margin.sample.regressors
    mean = margin.parameters.of_count(0)["mean"]
    hessian = fit.solution.point.hessian[mean, mean]
    inverse = inverse_information(hessian, fit.free[mean]) if pooled is None else pooled

    def on_chunk(chunk: CountLikelihood) -> Floats:
        (law,), (counts,) = chunk.margins(x, derivatives=True), chunk.sample.counts
        curvatures = -law.logpmf(counts).hessian[0, 0]  # in the mean's predictor
        curvatures *= chunk.sample.unit_weights
        return leverages(chunk.sample.regressors[0]["mean"], curvatures, inverse)

    added = {
        "leverage": np.concatenate(margin.map_chunks(on_chunk)),
        "first_fit": x[mean] @ regressors["mean"],
    }
    return replace(margin, sample=replace(margin.sample, regressors=[{**regressors, **added}]))


def _choose_family(margin: CountLikelihood, maxiter: int) -> tuple[MarginFit, FamilyChoice]:
    equation = margin.equation
    fits: dict[type, MarginFit] = {}
    start: Floats | None = None
    for family in (NegativeBinomial, DoublePoisson):
        candidate = margin.modified(family=family)
        try:
            fits[family] = fit = fit_alone(candidate, maxiter, start)
        except NoOptimum:
            if family is DoublePoisson and not fits:
                raise
            continue
        if equation.by_mean and equation.roles == ["mean", "dispersion"] and not equation.varying:
            # Both explain the same mean, so one's coefficients are a close start for the other's.
            start = (fit.rotation @ fit.solution.x)[candidate.parameters.of_count(0)["mean"]]
            is_unadjusted = "leverage" not in fit.likelihood.sample.regressors[0]
            if family is NegativeBinomial and fit.solution.converged and is_unadjusted:
                coefficients = start
                for pilot in fit_pilots(margin.modified(family=DoublePoisson), coefficients):
                    if gain := _overwhelming_gain(fit, pilot):
                        return fit, FamilyChoice(gain, False, False, estimated=True)
                    start = pilot.completing(coefficients)
    if any(fit.solution.converged for fit in fits.values()):
        fits = {family: fit for family, fit in fits.items() if fit.solution.converged}
    negbin, double = (
        fits[family].solution.point.loglike if family in fits else -np.inf
        for family in (NegativeBinomial, DoublePoisson)
    )
    at_limits = _at_limits(fits[DoublePoisson]) if len(fits) == 2 else (False, False)
    # Unequal weights make a lead noisier, as if there were fewer rows.
    share = margin.sample.effective_size / margin.sample.weights.sum()
    is_modified = len(fits) == 2 and (equation.truncated or equation.inflated)
    favoured = is_modified and _is_overdispersed(fits[NegativeBinomial])
    choice = FamilyChoice(float((negbin - double) * share), *at_limits, favoured)
    return fits[NegativeBinomial if choice.is_negbin else DoublePoisson], choice


def _overwhelming_gain(negbin: MarginFit, double: Pilot) -> float:
    """Estimate the negative binomial's lead from the pilot's rows; 0 unless it is beyond doubt.

    Outliers among the other rows could only add to the lead, since its tail is the longer one.
    """
    rows, rival = double.likelihood.sample, double.likelihood.modified(family=NegativeBinomial)
    leads = rival.row_loglikes(negbin.rotation @ negbin.solution.x)
    leads = rows.weights * (leads - double.likelihood.row_loglikes(double.x))
    if not leads.mean() > _OVERWHELMING * leads.std() / np.sqrt(len(rows)):
        return 0.0
    return float(leads.sum() / rows.weights.sum() * negbin.likelihood.sample.effective_size)


def _is_overdispersed(fit: MarginFit) -> bool:
    """Tell whether a negative binomial's typical alpha is clear of 0, and short of its cap."""
    margin, equation = fit.likelihood, fit.likelihood.equation
    x = margin.parameters.coefficients(fit.solution.x, 0)
    typical = np.median(equation.dispersion_predictor(x, margin.sample.regressors[0]))
    alpha = np.exp(typical) if equation.varying else typical
    return bool(_SLIGHT_ALPHA < alpha < dispersion_limits(margin)[1])


def _at_limits(fit: MarginFit) -> tuple[bool, bool]:
    """Tell whether a double Poisson's theta is at its floor, and whether its ceiling distorts it.

    At the ceiling a count takes the two whole numbers beside its mean. That is harmless for a rare
    event. But a row whose mean reaches a whole number pins the coefficients, and extra zeros or a
    truncation then leave the mean without a meaning.
    """
    equation = fit.likelihood.equation
    if equation.varying:
        return False, False
    low, high = dispersion_limits(fit.likelihood)
    theta = fit.solution.x[fit.likelihood.parameters.first("dispersion")]
    if theta < high:
        return bool(theta <= low), False
    means = fit.likelihood.margins(fit.solution.x, derivatives=False)[0].mean().value
    gaps = np.abs(means - np.maximum(np.rint(means), 1))
    pinned = equation.by_mean and (gaps < _NEARLY_WHOLE).any()
    return False, bool(pinned or equation.truncated or equation.inflated)
