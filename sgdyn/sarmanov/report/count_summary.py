"""The tables and notes of a joint count summary."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.summary import Section, Summary
from sgdyn._base.tables import Facts, Table
from sgdyn._base.tables.columns import exponentiated
from sgdyn._base.tables.estimates import estimates_frame, estimates_table
from sgdyn._base.tables.terms import TermFilter
from sgdyn._base.types import Flags, Floats
from sgdyn._base.wording import counted, list_names
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.fit.choice import NARROWEST_RANGE
from sgdyn.counts.fit.inference import FEW_TOGETHER
from sgdyn.counts.joint.law import COPULA
from sgdyn.counts.likelihood.copula import LARGEST_CORRELATION
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.report.absorbed_report import describe_absorbed
from sgdyn.sarmanov.report.count_findings import Findings

_FIRM_RATIO = 3  # a ratio has a nearly normal error once its denominator has a z above this
_LARGE_MOVE = 2  # standard errors, about the half-width of a 95% interval


def summarize(
    found: Findings,
    title: str | None,
    alpha: float,
    eform: bool = False,
    keep: Any = None,
    drop: Any = None,
) -> Summary:
    """Lay a fit out as its facts, a block for each count, and the dependence."""
    spec = found.spec
    names = [*spec.labels, *spec.dependence_names, *spec.param_names]
    terms = TermFilter.checked(keep, drop, names)
    absorbed = describe_absorbed(found, alpha)
    joint = len(spec.count_names) > 1
    title = title or ("Sarmanov Count Regression" if joint else "Count Regression")
    tables: list[Table] = [Facts(_facts(found, absorbed), title)]
    loose = _loose_dispersions(found)
    for position in range(len(spec.count_names)):
        tables.append(_count_table(found, position, alpha, eform, terms))
        if position in loose:
            tables.append(_scaled_coefficients(found, position, alpha, terms))
    tables += _dependence_tables(found, alpha, terms)
    tables += absorbed.tables
    if len(moved := _moved_coefficients(found)):
        title = "Coefficients that the dependence moves"
        style: dict[str, Any] = {"headers": {"gap": "gap in std err"}, "formats": {"gap": ".1f"}}
        tables.append(Table(moved, title, "moved", corner="", **style))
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
    written = [note for write in notes for note in write(found)]
    written += absorbed.notes
    if eform:
        written.append(_eform_note(found))
    if any(table.folded for table in tables):
        written.append("summary(keep='*') shows every term, and table('coefficients') holds them.")
    return Summary(tables, written)


def _loose_dispersions(found: Findings) -> dict[int, int]:
    """Find the dispersions, by count, that are at a cap or cannot be told from 0.

    The data then measure the coefficients times the dispersion, and not the coefficients.
    """
    spec = found.spec
    scaled = [position for position, equation in enumerate(spec.equations) if equation.scaled]
    places = {position: spec.parameters.first("dispersion", position) for position in scaled}
    ratios = np.where(found.fit.held, 0, found.fit.params / found.uncertainty.errors)
    return {k: place for k, place in places.items() if not ratios[place] > _FIRM_RATIO}


def _scaled_coefficients(found: Findings, position: int, alpha: float, terms: TermFilter) -> Table:
    spec, params = found.spec, found.fit.params
    mean, dispersion = spec.predictors(position)[:2]
    place = dispersion.params.start
    jacobian = np.eye(len(params))[mean.params] * params[place]
    jacobian[:, place] = params[mean.params]

    def products(at: Floats) -> Floats:
        return at[mean.params] * at[place]

    uncertainty = found.carry(products(params), jacobian, products)
    count = spec.count_names[position]
    frame = estimates_frame(uncertainty, pd.Index(mean.names, name="term"), alpha)
    names = zip(mean.names, spec.param_names[mean.params], strict=True)
    return estimates_table(
        frame.loc[[terms.shows(*both) for both in names]],
        f"{count}: coefficients times {dispersion.names[0]}",
        "products",
        heading="product",
        ratio=uncertainty.ratio_name,
        alpha=alpha,
        terms=terms,
        within={"count": count},
    )


def _scaling_notes(found: Findings) -> Iterator[str]:
    for place in _loose_dispersions(found).values():
        name = found.spec.param_names[place]
        if not found.fit.held[place]:
            yield (
                f"{name} is imprecise, and the z of the coefficients inherit that. Judge the "
                f"regressors by the table of their products with it, or by get_margeff()."
            )


def _count_title(found: Findings, position: int) -> str:
    spec = found.spec
    equation, parts = spec.equations[position], [spec.options.family[position]]
    if not (equation.by_mean or equation.family.mu_is_mean):
        parts.append("log mu")
    if equation.inflated:
        parts.append("hurdle" if equation.truncated else "zero-inflated")
    elif equation.truncated:
        parts.append("zero-truncated")
    for what, sources in spec.layout.sources.items():
        if source := sources[position]:
            parts.append(f"with {what}" if source is True else f"{what} {source}")
    return f"{spec.count_names[position]} ({', '.join(parts)})"


def _facts(found: Findings, absorbed: Section) -> dict[str, Any]:
    spec = found.spec
    facts: dict[str, Any] = {"Observations": spec.nobs, "Rows dropped (missing)": spec.n_dropped}
    if len(spec.count_names) > 1:
        facts["Kernel"] = spec.kernel
    if spec.pairs:
        facts["Method"] = "two-step" if found.fit.method == "two_step" else "joint ML"
    facts["Converged"] = "yes" if found.fit.converged else "NO"
    if spec.pairs and found.fit.constrain:
        facts["Bound binds"] = "yes" if found.fit.at_boundary else "no"
    elif spec.pairs:
        facts["Invalid rows"] = found.dependence.invalid_rows
    facts |= found.error_facts
    facts |= absorbed.facts
    if spec.weighted:
        facts["Weights"] = "yes"
    if n_constraints := len(found.fit.params) - found.fit.n_free:
        facts["Constraints"] = n_constraints
    facts["Free parameters" if n_constraints else "Parameters"] = found.fit.n_free
    return facts | found.fit_facts


def coefficient_frame(found: Findings, block: slice, index: pd.Index, alpha: float) -> pd.DataFrame:
    """Return some parameters' estimates. One that is held or fixed has nothing else."""
    known, held = found.uncertainty[block], found.fit.held[block]
    frame = estimates_frame(known, index, alpha)
    if known.shifts.any():
        frame.insert(1, "one_step", found.fit.one_step[block])
    frame.iloc[held | (np.diag(known.covariance) == 0), 1:] = np.nan
    return frame


def roles(spec: CountSpec, position: int) -> np.ndarray:
    """Return the predictor that each of a count's parameters belongs to."""
    return np.array([each.role for each in spec.predictors(position) for _ in each.names])


def count_frame(
    found: Findings, position: int, alpha: float, eform: bool
) -> tuple[pd.DataFrame, Flags]:
    """Return one count's estimates, and flag those that are regressors' coefficients."""
    spec, block = found.spec, found.spec.parameters.counts[position]
    frame = coefficient_frame(found, block, pd.Index(spec.labels[block], name="term"), alpha)
    predictors = spec.predictors(position)
    is_slope = np.array([each.design is not None for each in predictors for _ in each.names], bool)
    if eform:
        is_ratio = roles(spec, position) != "dispersion"
        frame.loc[is_ratio] = exponentiated(frame.loc[is_ratio])
    return frame, is_slope


def _held_marks(found: Findings, block: slice, index: pd.Index) -> dict[tuple[Any, str], str]:
    """Say why a parameter has no standard error: a limit holds it, or a constraint fixes it."""
    is_fixed = np.diag(found.uncertainty.covariance)[block] == 0
    marks = {(row, "std_err"): "fixed" for row in index[is_fixed]}
    return marks | {(row, "std_err"): "held" for row in index[found.fit.held[block]]}


def _count_table(
    found: Findings, position: int, alpha: float, eform: bool, terms: TermFilter
) -> Table:
    spec, block = found.spec, found.spec.parameters.counts[position]
    frame, is_slope = count_frame(found, position, alpha, eform)
    shown = [
        terms.shows(*names) if slope else not terms.drops(*names)
        for slope, *names in zip(is_slope, frame.index, spec.param_names[block], strict=True)
    ]
    return estimates_table(
        frame.loc[shown],
        _count_title(found, position),
        "coefficients",
        heading="exp(coef)" if eform else "coef",
        ratio=found.uncertainty.ratio_name,
        alpha=alpha,
        terms=terms,
        within={"count": spec.count_names[position]},
        marks=_held_marks(found, block, frame.index),
    )


def _eform_note(found: Findings) -> str:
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


def pair_index(spec: CountSpec) -> pd.MultiIndex:
    """Label the pairs of counts."""
    pairs = [(spec.count_names[j], spec.count_names[k]) for j, k in spec.pairs]
    return pd.MultiIndex.from_tuples(pairs, names=["first", "second"])


def _varying_dependence(found: Findings, pair: int, alpha: float, terms: TermFilter) -> Table:
    spec, block = found.spec, found.spec.parameters.of_pair(pair)
    frame = coefficient_frame(found, block, pd.Index(spec.dependence_names, name="term"), alpha)
    first, second = pair_index(spec)[pair]
    scale = "atanh of the latent correlation" if spec.kernel == COPULA else spec.options.dependence
    shown = [terms.shows(*both) for both in zip(frame.index, spec.param_names[block], strict=True)]
    return estimates_table(
        frame.loc[shown],
        f"Dependence of {first}, {second} ({scale})",
        "dependence",
        heading="coef",
        ratio=found.uncertainty.ratio_name,
        alpha=alpha,
        terms=terms,
        within={"first": first, "second": second},
        marks=_held_marks(found, block, frame.index),
    )


def _dependence_tables(found: Findings, alpha: float, terms: TermFilter) -> Iterator[Table]:
    spec, block = found.spec, found.spec.parameters.dependence
    if not spec.pairs:
        return
    pairs = pair_index(spec)
    style: dict[str, Any] = {"ratio": found.uncertainty.ratio_name, "alpha": alpha}
    if spec.varying_dependence:
        yield from (_varying_dependence(found, pair, alpha, terms) for pair in range(len(pairs)))
    else:
        meaning = ", the latent correlation" if spec.kernel == COPULA else ""
        title = f"Dependence ({spec.options.dependence}{meaning})"
        frame = coefficient_frame(found, block, pairs, alpha)
        marks = _held_marks(found, block, pairs)
        yield estimates_table(frame, title, "dependence", heading="coef", marks=marks, **style)
    if found.correlations:
        frame = estimates_frame(found.correlations, pairs, alpha)
        title = "Average correlation"
        yield estimates_table(frame, title, "average_correlation", heading="model", **style)

    columns = {"residual": found.residual_correlations, "model": found.dependence.correlations}
    columns["lowest"], columns["highest"] = found.dependence.bounds.T
    if spec.options.dependence == "omega" and spec.kernel != COPULA and not spec.varying_dependence:
        columns["min omega"], columns["max omega"] = found.dependence.ranges.T
    title = "Correlation and its attainable range" + ", on average" * spec.varying_dependence
    yield Table(pd.DataFrame(columns, pairs), title, "correlation", corner="")


def _moved_coefficients(found: Findings) -> pd.DataFrame:
    """Return the coefficients that are far from their values when their count is alone."""
    spec, joint, alone = found.spec, found.fit.params, found.fit.independent_params
    gaps = np.where(found.fit.held, 0, (joint - alone) / found.uncertainty.errors)
    places = [
        k
        for position in range(len(spec.count_names))
        for block in spec.predictors(position)
        if block.design is not None
        for k in range(block.params.start, block.params.stop)
        if abs(gaps[k]) > _LARGE_MOVE
    ]
    index = pd.Index(spec.param_names, name="parameter")
    return pd.DataFrame({"joint": joint, "alone": alone, "gap": gaps}, index).iloc[places]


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


def _method_notes(found: Findings) -> Iterator[str]:
    spec = found.spec
    if len(_moved_coefficients(found)):
        yield (
            f"The joint fit moves some coefficients by more than {_LARGE_MOVE} standard errors "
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
