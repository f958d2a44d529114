"""A joint count fit as columns of a paper's table, one for each count."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_choice
from sgdyn._base.summary import Summary
from sgdyn._base.tables.columns import (
    Column,
    FitColumns,
    describe_effects,
    errors_sentence,
    without_test,
)
from sgdyn._base.tables.estimates import estimates_frame
from sgdyn._base.wording import counted
from sgdyn.counts.joint.law import COPULA
from sgdyn.sarmanov.report.count_findings import Findings
from sgdyn.sarmanov.report.count_frames import coefficient_frame, count_frame, roles

_FAMILIES = {
    "poisson": "Poisson",
    "negbin": "NB2",
    "negbin1": "NB1",
    "double_poisson": "Double Poisson",
    "double_poisson_stirling": "Double Poisson",
    "gamma_count": "Gamma count",
    "com_poisson": "COM-Poisson",
}
_KERNELS = {"gaussian_copula": "Gaussian copula", "independent": "None"}


def count_columns(
    found: Findings,
    which: str | None,
    alpha: float,
    options: dict[str, Any],
    effects: Callable[..., Summary],
) -> FitColumns:
    """Gather a fit's coefficients or marginal effects; `effects` takes `get_margeff`'s options."""
    which = "coefficients" if which is None else which
    require_choice("content", which, ("coefficients", "margeff"))
    eform = which == "coefficients" and options.pop("eform", False)
    if options and which != "margeff":
        raise TypeError(f"{next(iter(options))!r} is no option of a table of {which!r}.")
    spec = found.spec
    content = "Exponentiated coefficients" if eform else "Coefficients"
    of_counts, absorbed = [], spec.layout.absorbed.names if spec.layout.absorbed else []
    for position, name in enumerate(spec.count_names):
        frame, is_slope = count_frame(found, position, alpha, eform)
        block, role = spec.parameters.counts[position], roles(spec, position)
        # A coefficient that is held at a limit has a value that means nothing.
        frame.loc[is_slope & found.fit.held[block]] = float("nan")
        # Whether a dispersion is 1 is no test of a regressor.
        is_level = (role == "dispersion") & frame.index.str.endswith(("Intercept", "const"))
        frame.loc[is_level, "pvalue"] = float("nan")
        facts: dict[str, Any] = {"Distribution": _distribution(found, position)}
        if found.count_loglikes is not None and len(spec.count_names) > 1:
            facts["Log-likelihood"] = float(found.count_loglikes[position])
        if spec.layout.absorbed:
            of_count = spec.layout.absorbed.counts[position]
            facts["Observations left out"] = int(of_count.n_empty_rows + of_count.n_separated)
        # Beside absorbed effects the constant only centres them.
        slopes = frame[is_slope].drop(index=["Intercept"] if absorbed else [], errors="ignore")
        of_counts.append(Column(name, slopes, without_test(frame[~is_slope]), facts, absorbed))
    remarks = list(_remarks(found))
    if eform and (spec.pairs or any(each.family.dispersion_names for each in spec.equations)):
        remarks.insert(0, "No dispersion or dependence is exponentiated.")
    if which == "margeff":
        subject, of_counts = _with_effects(of_counts, effects(**options))
        content, on_effects = describe_effects(options, subject)
        remarks = on_effects + remarks
    kind = str(found.error_facts["Covariance type"])
    return FitColumns(
        of_counts,
        content,
        _errors(found, kind),
        _dependence(found, alpha),
        _facts(found),
        remarks,
        meanings=_meanings(found),
        error_type=kind,
        pairs=_pair_names(found),
    )


def _with_effects(columns: list[Column], effects: Summary) -> tuple[str, list[Column]]:
    """Put marginal effects in place of the coefficients, and say what they are effects on."""
    tables = effects.named("effects")
    known = {column.name: column for column in columns}
    by_name = {str(table.within["count"]): table.frame for table in tables}
    subjects = [table.title.removeprefix("Effects on ").rpartition(", ")[0] for table in tables]
    # A count's mean goes without saying.
    subject = "" if subjects in (list(by_name), ["the mean"]) else " and ".join(subjects)
    if not by_name.keys() <= known.keys():  # they are effects on an event
        return subject, [Column(name, frame) for name, frame in by_name.items()]
    return subject, [
        replace(column, terms=by_name.get(name, column.terms[:0])) for name, column in known.items()
    ]


def _distribution(found: Findings, position: int) -> str:
    equation, name = found.spec.equations[position], found.spec.options.family[position]
    family = _FAMILIES.get(name, name)
    if equation.inflated:
        return f"{'Hurdle' if equation.truncated else 'Zero-inflated'} {family}"
    return f"Truncated {family}" if equation.truncated else family


def _dependence(found: Findings, alpha: float) -> pd.DataFrame:
    """Return the dependence's parameters, and the average correlations unless those are them."""
    spec = found.spec
    if not spec.pairs:
        return pd.DataFrame()
    of_pairs = _pair_names(found)
    name = "atanh " * (spec.varying_dependence and spec.kernel == COPULA) + spec.options.dependence
    endings: list[tuple[str, ...]] = [(term,) for term in spec.dependence_names] or [()]
    keys = [(name, pair, *ending) for pair in of_pairs for ending in endings]
    frame = coefficient_frame(found, spec.parameters.dependence, pd.RangeIndex(len(keys)), alpha)
    if name != "rho" or spec.varying_dependence:
        averages = pd.DataFrame({"estimate": found.dependence.correlations})
        if found.correlations:
            averages = estimates_frame(found.correlations, averages.index, alpha)
        frame = pd.concat([frame, averages])
        keys += [("rho", pair) for pair in of_pairs]
    return frame.set_axis(pd.Index(keys, tupleize_cols=False))


def _pair_names(found: Findings) -> list[str]:
    names = found.spec.count_names
    return [f"{names[j]}, {names[k]}" for j, k in found.spec.pairs]


def _facts(found: Findings) -> dict[str, Any]:
    spec = found.spec
    facts: dict[str, Any] = {}
    is_joint = len(spec.count_names) > 1
    if is_joint:
        name = spec.kernel.replace("_", " ").replace("laplace", "Laplace")
        facts["Dependence"] = _KERNELS.get(spec.kernel, f"Sarmanov, {name}")
    known = found.fit_facts | found.error_facts | {"Observations": spec.nobs}
    facts["Joint log-likelihood" if is_joint else "Log-likelihood"] = known["Log-likelihood"]
    wanted = ("AIC", "BIC", "Observations", "Clusters")
    return facts | {label: known[label] for label in wanted if label in known}


def _errors(found: Findings, kind: str) -> str:
    if found.uncertainty.deviations is not None:
        n_draws = len(found.uncertainty.deviations)
        method = kind if kind == "subsampling" else f"the {kind}"
        units = " of clusters" * bool(found.fit.errors.n_clusters)
        return f"Standard errors come from {method}, with {n_draws:,} resamples{units}."
    return errors_sentence(kind)


def _meanings(found: Findings) -> dict[str, str]:
    spec, meanings = found.spec, {}
    if spec.pairs and spec.options.dependence == "omega":
        role = (
            "the copula's latent correlation" if spec.kernel == COPULA else "Sarmanov's parameter"
        )
        meanings["omega"] = f"Omega is {role}."
    if spec.pairs:
        meanings["rho"] = "Rho is the counts' average correlation, given the regressors."
    return meanings


def _remarks(found: Findings) -> Iterator[str]:
    fit, spec = found.fit, found.spec
    if spec.layout.absorbed:
        yield "Observations are left out for a count where the effects predict its 0 exactly."
    if spec.weighted:
        yield "Observations are weighted."
    if n_constraints := len(fit.params) - fit.n_free:
        yield f"The parameters meet {counted(n_constraints, 'linear constraint')}."
    if not fit.converged:
        yield "The fit did not converge."
    if fit.at_boundary:
        yield "The dependence is on its bound."
    if not fit.constrain and found.dependence.invalid_rows:
        yield f"Some probabilities are negative in {found.dependence.invalid_rows:,} rows."
    is_blank = np.zeros(len(fit.params), bool)
    for position, name in enumerate(spec.count_names):
        for role, params, _, design in spec.predictors(position):
            is_blank[params] = fit.held[params] & (design is not None)
            if role == "inflation" and is_blank[params].all() and not fit.drift[params].any():
                yield f"The count {name} has no extra zeros."
    if is_blank.any():
        yield "A coefficient with no finite estimate is left blank."
    if (fit.held & ~is_blank).any():
        yield "A parameter without a standard error is held fixed."
