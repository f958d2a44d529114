"""The notes under a joint count summary: what was chosen, what is held, and what to beware of."""

from collections.abc import Iterator

import numpy as np

from sgdyn._base.wording import counted, list_names
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.fit.choice import NARROWEST_RANGE
from sgdyn.counts.fit.inference import FEW_TOGETHER
from sgdyn.counts.joint.law import COPULA
from sgdyn.counts.likelihood.copula import LARGEST_CORRELATION
from sgdyn.sarmanov.report.count_findings import Findings
from sgdyn.sarmanov.report.count_frames import (
    LARGE_MOVE,
    loose_dispersions,
    moved_coefficients,
)


def describe_fit(found: Findings) -> list[str]:
    """Return the notes that apply to a fit, in the order that they are printed."""
    notes = (
        _family_notes,
        _kernel_notes,
        _method_notes,
        _dependence_notes,
        _lone_notes,
        _limit_notes,
        _held_notes,
        _scaling_notes,
        _fit_notes,
    )
    return [note for write in notes for note in write(found)]


def _family_notes(found: Findings) -> Iterator[str]:
    reasons = []
    for name, choice in zip(found.spec.count_names, found.spec.family_choices, strict=False):
        if choice is None:
            continue
        family, rival, lead = "negative binomial", "double Poisson", choice.gain
        if not choice.is_negbin:
            family, rival, lead = rival, family, -lead
        if not np.isfinite(lead):
            reason = f"the {rival} has no estimate"
        elif choice.too_sharp:
            reason = f"the {rival}'s theta runs to its cap, which would distort the coefficients"
        elif lead >= 0.05:
            # A lead that was estimated from some of the rows is good to two digits at most.
            size = f"about {float(f'{lead:.2g}'):,.12g}" if choice.estimated else f"{lead:,.1f}"
            reason = f"its log-likelihood is {size} above the {rival}'s"
        else:
            reason = f"the {rival} is not clearly better, with a lead of {abs(lead):.1f}"
        if choice.is_negbin and choice.at_floor:
            reason += ", which cannot be so dispersed"
        reasons.append(f"{name} is {family}: {reason}.")
    if reasons:
        yield " ".join(reasons)


def _kernel_notes(found: Findings) -> Iterator[str]:
    spec = found.spec
    if choice := spec.kernel_choice:
        first, second = (spec.count_names[k] for k in spec.pairs[choice.pair])
        low, high, residual = (
            f"{round(x, 3) + 0:.3f}" for x in (choice.low, choice.high, choice.residual)
        )
        facts = (
            f"for {first} and {second} it allows correlations from {low} to {high}, and the "
            f"residuals of the independent fit correlate at {residual}"
        )
        if choice.kernel != COPULA:
            yield f"The Laplace kernel was chosen because it can carry the dependence: {facts}."
        else:
            narrow = not choice.high - choice.low >= NARROWEST_RANGE
            reason = "has too narrow a range" if narrow else "cannot reach the data's dependence"
            yield f"The copula was chosen because the Laplace kernel {reason}: {facts}."
    elif spec.varying_dependence and not spec.kernel_named and spec.kernel == COPULA:
        yield "The copula was chosen because its correlation has the full range in every row."
    elif spec.pairs and not spec.kernel_named and spec.kernel != COPULA:
        yield "The kernel is Laplace's, the one that can hold rho the same in every row."
    if found.fit.pairwise:
        yield (
            "The dependence is estimated by the pairwise likelihood. The log-likelihood is the "
            "full one at the estimates."
        )
    yield from found.error_notes


def _method_notes(found: Findings) -> Iterator[str]:
    spec = found.spec
    if len(moved_coefficients(found)):
        yield (
            f"The joint fit moves some coefficients by more than {LARGE_MOVE} standard errors "
            "from those of each count alone, a sign that the margins or the kernel are wrong. "
            "method='two_step' keeps each count's own coefficients."
        )
    adjusted = [
        spec.count_names[k]
        for k in found.fit.adjusted
        if spec.equations[k].family.dispersion_names or len(found.fit.adjusted) > 1
    ]
    if adjusted:
        yield (
            f"The many coefficients of {', '.join(adjusted)} use up much of the residuals, and any "
            "dispersion and dependence allow for that, by Cox and Reid's adjustment."
        )


def _dependence_notes(found: Findings) -> Iterator[str]:
    if found.fit.at_boundary and found.spec.kernel == COPULA:
        yield (
            "The matrix of latent correlations is on its bound, where it is nearly singular: one "
            "count is close to a function of the others. The correlations' intervals ignore that."
        )
    elif found.fit.at_boundary and found.uncertainty.shifts.any():
        yield (
            "The dependence is on its bound: any more would make some probability negative. The "
            "one-step estimate ignores the bound. Each interval covers the usual ones around both "
            "estimates, uncut, and p is the larger of their two. If the one-step estimate lies far "
            "beyond the bound, the data are more dependent than this kernel can express; "
            "kernel='gaussian_copula' has the full range."
        )
    if sparse := ", ".join(found.fit.sparse_names(found.spec)):
        yield (
            f"The counts behind {sparse} are positive together in fewer than {FEW_TOGETHER} rows. "
            + "The one-step estimate and the standard error allow for two such rows more. "
            * (found.spec.kernel != COPULA)
            + "Tests of independence are only rough."
        )
    if not found.fit.constrain and found.dependence.invalid_rows:
        n_rows = found.dependence.invalid_rows
        yield (
            f"This is not a distribution in {n_rows:,} rows, where some combination "
            "of counts has a negative probability. Fit with constrain=True for a valid model."
        )
        if np.isnan(found.dependence.ranges).any() and not found.spec.varying_dependence:
            yield "A range is blank where no value of that pair alone would make every row valid."
    if found.spec.varying_dependence:
        yield "get_margeff(which='correlation') gives the regressors' effects on the correlation."
    if n_rows := found.dependence.shrunk_rows:
        yield (
            f"In {n_rows:,} rows the pairs' correlations form no correlation matrix together. "
            "Predictions and the log-likelihood shrink them there until they do."
        )


def _lone_notes(found: Findings) -> Iterator[str]:
    if names := found.fit.lone_names(found.spec):
        yield (
            f"Identified by one or a few clusters: {list_names(names)}. So few cannot show their "
            "own error, so they are taken to be as noisy as the others, and at least as noisy as "
            "the model says."
        )


def _limit_notes(found: Findings) -> Iterator[str]:
    spec = found.spec
    for limit in found.fit.limits:
        words = _limit_words(spec.equations[limit.position], limit.role)
        facts = " and ".join(
            f"{fact} in {counted(n_rows, 'row')}"
            for fact, n_rows in zip(words, (limit.n_low, limit.n_high), strict=True)
            if n_rows
        )
        names = [spec.labels[place] for place in limit.places]
        note = (
            f"{spec.count_names[limit.position]} {facts}, which the regressors single out. That "
            f"part is held at its limit, so there is no finite estimate of {list_names(names)}. "
            "The other coefficients and the predictions do not depend on the values shown."
        )
        if len(names) > 2 and names[0].endswith("Intercept"):
            note += " If this is the baseline category, choose another to compare the rest."
        yield note


def _limit_words(equation: Equation, role: str) -> tuple[str, str]:
    """Say what a count does where a predictor is at minus infinity, and at plus infinity."""
    widest = "is as dispersed as its family can be"
    if role == "mean":
        lowest = equation.family.truncated_at_zero_mu if equation.truncated else "is always 0"
        return lowest, "is always at its largest"
    if role == "inflation":
        return "is never 0" if equation.truncated else "has no extra zeros", "is always 0"
    if equation.family.poisson_dispersion:
        return widest, "takes at most two adjacent values"
    return "is not overdispersed", widest


def _held_notes(found: Findings) -> Iterator[str]:
    spec = found.spec
    for position, equation in enumerate(spec.equations):
        for block in spec.predictors(position)[1:]:
            name = spec.param_names[block.params.start]
            if not found.fit.held[block.params.start] or found.fit.drift[block.params].any():
                continue
            value = found.fit.params[block.params.start]
            advice = equation.family.limit_advice[int(value > 1)]
            if spec.family_choices and spec.family_choices[position] and ";" in advice:
                advice = advice.partition(";")[0] + "."  # "auto" has tried the family suggested
            if block.role == "inflation":
                yield (
                    f"{spec.count_names[position]} has no more zeros than its family gives. Its "
                    "inflation has no finite optimum and is held where it has no effect, so this "
                    "is the fit without it."
                )
            elif equation.scaled:
                yield (
                    f"{name} has no finite optimum and is held at its cap of {value:g}. {advice} "
                    "The fitted means and probabilities are right, but the size of the "
                    "coefficients depends on that cap: report their products with it."
                )
            else:
                yield f"{name} is held at its limit of {value:g}. {advice}"
    pairs = spec.parameters.dependence
    unmoved = ", ".join(np.array(spec.param_names[pairs])[found.fit.held[pairs]])
    if unmoved and spec.kernel == COPULA:
        yield (
            f"No finite optimum: {unmoved}. The likelihood is as high at the cap of "
            f"+-{LARGEST_CORRELATION}, as when two counts never occur together or are equal, so it "
            "is held where it no longer matters. The fitted probabilities and the correlation of "
            "the counts are right."
        )
    elif unmoved:
        yield (
            f"Held at 0: {unmoved}. With means this large the kernel can express no correlation, "
            "so this fit is no evidence of independence: see the residual correlation, and use "
            "kernel='gaussian_copula'."
        )


def _scaling_notes(found: Findings) -> Iterator[str]:
    for place in loose_dispersions(found).values():
        name = found.spec.param_names[place]
        if not found.fit.held[place]:
            yield (
                f"{name} is imprecise, and the z of the coefficients inherit that. Judge the "
                f"regressors by the table of their products with it, or by get_margeff()."
            )


def _fit_notes(found: Findings) -> Iterator[str]:
    if found.spec.weighted:
        yield "The weights are scaled to a mean of 1, in the log-likelihood, AIC and BIC too."
    if not found.fit.converged:
        yield (
            "The fit did not converge, so do not rely on these numbers. Its KKT residual is "
            f"{found.fit.kkt_residual:.2g}."
        )
    if np.isnan(found.uncertainty.covariance).any():
        yield "The information matrix is singular, so there are no standard errors."


def eform_note(found: Findings) -> str:
    """Say what an exponentiated coefficient multiplies, and which are left as they are."""
    equations = found.spec.equations
    of_means = all(each.by_mean or each.family.mu_is_mean for each in equations)
    scaled = "mean" if of_means else "family's mu"
    if any(each.inflated or each.truncated for each in equations):
        scaled += " before any inflation or truncation"
    note = f"exp(coef) multiplies the {scaled}"
    if any(each.inflated for each in equations):
        note += "; under inflate_, the odds of an extra zero"
    note += ". Its test is that it equals 1."
    names = [
        f"log_{name}_..." if each.varying else name
        for each in equations
        for name in each.family.dispersion_names
    ]
    return note + f" Not exponentiated: {', '.join(dict.fromkeys(names))}." * bool(names)
