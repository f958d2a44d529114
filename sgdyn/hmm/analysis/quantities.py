"""The quantities that results report with intervals, as labelled functions of the values."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from sgdyn._base.types import Floats
from sgdyn.hmm.analysis import mobility
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.components.transitions import Markov

NAMES = (
    *("means", "initial", "transition", "expected_durations", "stationary", "mobility"),
    *("time_effects", "control_effects", "switching_effects", "tail_df"),
    *("exit", "expected_lifetimes", "founders", "entrants"),
)


def require_exit(spec: GroupSpec, purpose: str) -> Markov:
    """Return the rule, refusing a question about exit if it has none."""
    if not spec.rule.exit:
        raise NotImplementedError(f"This model does not support {purpose}, which needs exit=True.")
    return spec.rule


def with_exit(groups: pd.Index) -> pd.Index:
    """Label the places that a firm can go to: the groups, and out of the panel."""
    if "exit" in groups:
        raise ValueError("With exit=True no group can be named 'exit'. Rename it.")
    return pd.Index([*groups, "exit"], dtype=object, name=groups.name)


def effects(spec: GroupSpec, values: Floats) -> tuple[Floats, Floats]:
    """Return the periods' effects, NaN where a period has no cell, and the controls'."""
    effects, cells = spec.emission.effects(values), spec.sample.cells
    if cells is None:
        return effects[..., :0, :], effects
    return np.where(cells, effects[..., : len(cells), :], np.nan), effects[..., len(cells) :, :]


def effect_labels(spec: GroupSpec) -> tuple[pd.Index, pd.Index]:
    """Label the rows of both kinds of `effects`."""
    sample = spec.sample
    periods = sample.period_labels()[: None if spec.time_effects else 0]
    return periods, sample.controls.names.rename("control")


def effect_tables(spec: GroupSpec, values: Floats) -> list[pd.DataFrame]:
    """Return both kinds of `effects` at one vector of values, with a column a variable."""
    pairs = zip(effects(spec, values), effect_labels(spec), strict=True)
    return [pd.DataFrame(part, labels, spec.sample.numeric) for part, labels in pairs]


def limits_around(estimate: Floats, plausible: Floats, alpha: float) -> Floats:
    """Return the equal-tailed limits of `plausible` rows, stretched to hold the estimate."""
    # Interpolating between infinite lifetimes would give NaN.
    method: Any = "nearest" if np.isinf(plausible).any() else "linear"
    lower, upper = np.quantile(plausible, [alpha / 2, 1 - alpha / 2], axis=0, method=method)
    return np.array([np.minimum(lower, estimate), np.maximum(upper, estimate)])


def by_matrix(spec: GroupSpec, *group_levels: str) -> pd.Index:
    """Index a table by one level of groups for each name, after the period if by period."""
    levels = [spec.groups.rename(name) for name in group_levels]
    if spec.dynamics == "by_period":
        levels.insert(0, spec.sample.period_labels()[1:])
    if len(levels) > 1:
        return pd.MultiIndex.from_product(levels)
    return levels[0] if levels else pd.Index(["mobility"])


def lasting(rule: Markov, values: Floats) -> Floats:
    """Return the (row, matrix, from, to) chances of remaining and making each move."""
    return rule.exits(values)[:, None, :, :1] * rule.matrices(values)


def _with_replacement(rule: Markov, values: Floats) -> Floats:
    """Return the matrices of a population in which a new firm replaces each one that leaves."""
    if not rule.exit:
        return rule.matrices(values)
    alike = rule.ends.entrant_share is None
    new = rule.initial(values) if alike else _first_groups(rule, values, entrants=True)
    return lasting(rule, values) + rule.exits(values)[:, None, :, 1:] * new[:, None, None]


def _first_groups(rule: Markov, values: Floats, entrants: bool) -> Floats:
    """Return the first groups of founders or of entrants, with other covariates at their means."""
    if (share := rule.ends.entrant_share) is None:
        raise NotImplementedError(
            "This model does not support founders and entrants, which need initial='entrants' and "
            "at least two groups."
        )
    exponents = rule.first_slopes(values)[:, 0, :, -1] * (entrants - share)
    return softmax(np.log(rule.initial(values) + 1e-300) + exponents, axis=-1)


def evaluate(spec: GroupSpec, name: str, values: Floats) -> tuple[Floats, pd.Index]:
    """Compute a quantity at rows of values in the data's units, and label its entries."""
    rule, variables = spec.rule, spec.sample.variables.rename("variable")
    numeric = spec.sample.numeric.rename("variable")
    match name:
        case "switching_effects":
            regressors = spec.sample.switching.names.rename("regressor")
            index = pd.MultiIndex.from_product([spec.groups, regressors, numeric])
            result = spec.emission.slopes(values)
        case "exit":
            result, index = require_exit(spec, "exit").exits(values)[..., 1], spec.groups
        case "time_effects" | "control_effects":
            part = int(name == "control_effects")
            index = pd.MultiIndex.from_product([effect_labels(spec)[part], numeric])
            result = effects(spec, values)[part]
        case "tail_df":
            result, index = spec.emission.df(values), pd.Index([name])
        case "means":
            index = pd.MultiIndex.from_product([spec.groups, variables])
            result = spec.emission.means(values)
        case "initial":
            result, index = rule.initial(values), spec.groups
        case "transition":
            result, index = rule.matrices(values), by_matrix(spec, "from", "to")
        case "expected_durations":
            exits = rule.exits(values)[:, None, :, 1] if rule.exit else 0.0
            result = mobility.durations(rule.matrices(values), exits)
            index = by_matrix(spec, "group")
        case "expected_lifetimes":
            result = mobility.lifetimes(lasting(require_exit(spec, name), values)[:, 0])
            index = spec.groups
        case "founders" | "entrants":
            result, index = _first_groups(rule, values, name == "entrants"), spec.groups
        case "stationary":
            result = mobility.stationary(rule.initial(values), _with_replacement(rule, values))
            index = by_matrix(spec, "group")
        case _:
            result, index = mobility.shorrocks(rule.matrices(values)), by_matrix(spec)
    return result.reshape(len(values), len(index)), index


def standard_errors(
    spec: GroupSpec, variances: Floats, mean_variances: Floats, name: str
) -> Floats:
    """Return the errors of a quantity in the data's units, given the variances in standard ones."""
    if name == "means":
        return (np.sqrt(mean_variances) * spec.sample.scale).ravel()
    # The entries of the other quantities are values themselves.
    errors = spec.parameters.natural(np.sqrt(variances))
    return evaluate(spec, name, errors[None])[0][0]
