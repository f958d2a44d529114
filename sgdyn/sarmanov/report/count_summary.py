"""The tables of a joint count summary."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.summary import Section, Summary
from sgdyn._base.tables import Facts, Table
from sgdyn._base.tables.estimates import estimates_frame, estimates_table
from sgdyn._base.tables.terms import TermFilter
from sgdyn._base.types import Floats
from sgdyn.counts.joint.law import COPULA
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.report.absorbed_report import describe_absorbed
from sgdyn.sarmanov.report.count_findings import Findings
from sgdyn.sarmanov.report.count_frames import (
    coefficient_frame,
    count_frame,
    loose_dispersions,
    moved_coefficients,
)
from sgdyn.sarmanov.report.count_notes import describe_fit, eform_note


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
    loose = loose_dispersions(found)
    for position in range(len(spec.count_names)):
        tables.append(_count_table(found, position, alpha, eform, terms))
        if position in loose:
            tables.append(_scaled_coefficients(found, position, alpha, terms))
    tables += _dependence_tables(found, alpha, terms)
    tables += absorbed.tables
    if len(moved := moved_coefficients(found)):
        title = "Coefficients that the dependence moves"
        style: dict[str, Any] = {"headers": {"gap": "gap in std err"}, "formats": {"gap": ".1f"}}
        tables.append(Table(moved, title, "moved", corner="", **style))
    written = [*describe_fit(found), *absorbed.notes]
    if eform:
        written.append(eform_note(found))
    if any(table.folded for table in tables):
        written.append("summary(keep='*') shows every term, and table('coefficients') holds them.")
    return Summary(tables, written)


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


def _pair_index(spec: CountSpec) -> pd.MultiIndex:
    """Label the pairs of counts."""
    pairs = [(spec.count_names[j], spec.count_names[k]) for j, k in spec.pairs]
    return pd.MultiIndex.from_tuples(pairs, names=["first", "second"])


def _varying_dependence(found: Findings, pair: int, alpha: float, terms: TermFilter) -> Table:
    spec, block = found.spec, found.spec.parameters.of_pair(pair)
    frame = coefficient_frame(found, block, pd.Index(spec.dependence_names, name="term"), alpha)
    first, second = _pair_index(spec)[pair]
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
    pairs = _pair_index(spec)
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
