"""The tables and notes of a joint count summary."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from sgdyn._base.summary import WIDTH, Summary, Table, facts_table, number

if TYPE_CHECKING:
    from sgdyn.sarmanov.results import SarmanovResults


def summarize(result: "SarmanovResults", title: str | None, alpha: float) -> Summary:
    """Lay a fit out as its facts, a block for each count, and the dependence."""
    model = result.model
    joint = len(model.count_names) > 1
    title = title or ("Sarmanov Count Regression" if joint else "Count Regression")
    tables = [facts_table(title, _facts(result))]
    blocks = zip(model.count_names, model.family, model._labels, model._blocks, strict=False)
    for count, family, labels, block in blocks:
        tables.append(_coefficients(result, block, labels, f"{count} ({family})", alpha))
    if model._pairs:
        pairs = [f"{model.count_names[j]}, {model.count_names[k]}" for j, k in model._pairs]
        title = f"Dependence ({model.dependence})"
        tables.append(_coefficients(result, model._blocks[-1], pairs, title, alpha))
        tables.append(_ranges(result, pairs))
    return Summary(tables, [*_dependence_notes(result), *_held_notes(result), *_fit_notes(result)])


def _facts(result: "SarmanovResults") -> dict[str, str]:
    model = result.model
    facts = {"Observations": f"{result.nobs:,}", "Rows dropped (missing)": f"{model.n_dropped:,}"}
    if len(model.count_names) > 1:
        facts["Kernel"] = model.kernel
    facts["Converged"] = "yes" if result.converged else "NO"
    if model._pairs and result._fit.constrain:
        facts["Bound binds"] = "yes" if result.at_boundary else "no"
    elif model._pairs:
        facts["Invalid rows"] = f"{result.invalid_rows:,}"
    facts["Parameters"] = f"{len(result.params):,}"
    fit = {
        "Log-likelihood": result.llf,
        "LL-Null": result.llnull,
        "AIC": result.aic,
        "BIC": result.bic,
    }
    facts |= {label: f"{value:.3f}" for label, value in fit.items()}
    if model._pairs:
        test = result.test_independence()
        facts[f"Independence LR ({test.df} df)"] = f"{test.statistic:.3f}"
        facts["Independence p-value"] = f"{test.pvalue:.3g}"
    return facts


def _coefficients(
    result: "SarmanovResults", block: slice, labels: list[str], title: str, alpha: float
) -> Table:
    names = result.params.index[block]
    header = ["", "coef", "std err", "z", "P>|z|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
    rows = result._coefficient_rows(dict(zip(names, labels, strict=True)), alpha)
    for name, row in zip(names, rows, strict=True):
        if name in result.held:
            row[2:] = ["held", "", "", "", ""]
    if result.at_boundary:
        header.insert(2, "one-step")
        for name, row in zip(names, rows, strict=True):
            row.insert(2, "" if name in result.held else number(result.params_one_step[name]))
    return _fitted_table(rows, header, title)


def _ranges(result: "SarmanovResults", pairs: list[str]) -> Table:
    model = result.model
    correlation = result.correlation.to_numpy()
    columns = {
        "residual": result._residual_correlation,
        "model": [correlation[pair] for pair in model._pairs],
        "lowest": result.correlation_bounds["lower"],
        "highest": result.correlation_bounds["upper"],
    }
    if model.dependence == "omega":
        columns["min omega"], columns["max omega"] = result._dependence["ranges"].T
    rows = [[pair, *map(number, row)] for pair, *row in zip(pairs, *columns.values(), strict=True)]
    return _fitted_table(rows, ["", *columns], "Correlation and its attainable range")


def _fitted_table(rows: list[list[str]], header: list[str], title: str) -> Table:
    """Build a table, carrying a label that would make it too wide over to further lines."""
    columns = list(zip(header, *rows, strict=True))[1:]
    room = max(WIDTH - sum(max(map(len, column)) + 1 for column in columns), 8)
    lines = []
    for label, *cells in rows:
        first, *rest = textwrap.wrap(label, room, subsequent_indent=" ") or [""]
        lines += [[first, *cells], *([part, *[""] * len(cells)] for part in rest)]
    return Table(lines, header, textwrap.shorten(title, WIDTH, placeholder="..."))


def _dependence_notes(result: "SarmanovResults") -> Iterator[str]:
    if result.at_boundary:
        yield (
            "The dependence is on its bound: any more would make some probability negative. The "
            "usual intervals fail there, so z, p and the intervals are centred on the one-step "
            "estimate, which ignores the bound, and they are not cut at it. If that lies far "
            "beyond the bound, the data are more dependent than this kernel can express."
        )
    if not result._fit.constrain and result.invalid_rows:
        yield (
            f"This is not a distribution in {result.invalid_rows:,} rows, where some combination "
            "of counts has a negative probability. Fit with constrain=True for a valid model."
        )
        if np.isnan(result._dependence["ranges"]).any():
            yield "A range is blank where no value of that pair alone would make every row valid."


def _held_notes(result: "SarmanovResults") -> Iterator[str]:
    model = result.model
    for family, block in zip(model._families, model._blocks, strict=False):
        name = model.param_names[block.stop - 1]
        if name not in result.held:
            continue
        value = result.params[name]
        advice = family.limit_advice[int(value > 1)]
        if family.scaled_index:
            yield (
                f"{name} has no finite optimum and is held at its cap of {value:g}. {advice} The "
                "fitted means and probabilities are right, but the coefficients have meaning only "
                f"when multiplied by {name}."
            )
        else:
            yield f"{name} is held at its limit of {value:g}. {advice}"
    if unmoved := [name for name in model.param_names[model._blocks[-1]] if name in result.held]:
        yield (
            f"Held at 0: {', '.join(unmoved)}. With means this large the Laplace kernel can "
            "express no correlation, so this fit is no evidence of independence: see the residual "
            "correlation."
        )


def _fit_notes(result: "SarmanovResults") -> Iterator[str]:
    if not result.converged:
        yield (
            "The fit did not converge, so do not rely on these numbers. Its KKT residual is "
            f"{result.mle_retvals['kkt_residual']:.2g}."
        )
    if np.isnan(result._covariance).any():
        yield "The information matrix is singular, so there are no standard errors."
