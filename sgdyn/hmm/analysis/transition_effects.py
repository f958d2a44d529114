"""What transition covariates do to the moves: odds ratios and average effects."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_choice
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.analysis.derived import Derived
from sgdyn.hmm.analysis.quantities import limits_around, with_exit
from sgdyn.hmm.components.choice import LogitChoice
from sgdyn.hmm.components.ends import fates
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.data.sample import PanelSample
from sgdyn.hmm.data.tiles import TiledPanel, evenly_spaced

# To stay quick, intervals take this many draws, each averaged over at most this many steps.
MOST_DRAWS, _STEPS = 1000, 1000
_STEPS_PER_CHUNK = 8192  # bounds the memory that the steps' matrices take
# A covariate is a grouping variable in all but name if those explain this much of its variance.
_EXPLAINED = 0.98
_ROWS_COMPARED = 5000  # Correlations that near 1 need no more.


def require_covariates(spec: GroupSpec, method: str) -> None:
    """Refuse a method of a model whose moves depend on no covariate."""
    rule = spec.rule
    if not (rule.n_slopes or (rule.exit and rule.exit.slopes.size)):
        raise NotImplementedError(
            f"This model does not support {method}, which needs a transition_formula (or "
            "exog_transition) and at least two groups."
        )


def _by_move(spec: GroupSpec, covariates: pd.Index) -> pd.MultiIndex:
    levels = [spec.groups, with_exit(spec.groups) if spec.rule.exit else spec.groups, covariates]
    return pd.MultiIndex.from_product(levels, names=["from", "to", "covariate"])


def named_after(covariates: pd.Index, variables: pd.Index) -> Flags:
    """Flag the covariates whose names hold a variable's, as ``x`` and ``I(x ** 2)`` hold ``x``."""
    pattern = "|".join(rf"(?<![\w.]){re.escape(str(name))}(?!\w)" for name in variables)
    return np.array([bool(re.search(pattern, str(name))) for name in covariates], dtype=bool)


def determined_by(covariates: Floats, variables: Floats) -> Flags:
    """Flag the covariates that rank rows as one variable does, or are a sum of the variables."""
    parts = [evenly_spaced(part, _ROWS_COMPARED) for part in (covariates, variables)]
    rows = pd.DataFrame(np.hstack(parts))
    count = covariates.shape[1]
    # With few rows anything can be fitted.
    fewest = 5 * (variables.shape[1] + 2)
    ranked = rows.corr("spearman", min_periods=fewest).to_numpy()[:count, count:]
    flags = (ranked**2 > _EXPLAINED).any(axis=1)
    if len(complete := rows.dropna()) >= fewest:
        scores = ((complete - complete.mean()) / complete.std()).fillna(0).to_numpy()
        fitted = scores[:, count:] @ np.linalg.lstsq(scores[:, count:], scores[:, :count])[0]
        flags |= fitted.var(axis=0, ddof=1) > _EXPLAINED
    return flags


def among_variables(sample: PanelSample, covariates: Floats | None, variables: Floats) -> Flags:
    """Flag the transition covariates that are grouping variables, or are made from them."""
    flags = named_after(sample.covariates.names, sample.variables)
    return flags if covariates is None else flags | determined_by(covariates, variables)


def marked(table: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Add the column ``grouping_variable``, if some covariate of the table is among `names`."""
    marks = table.index.get_level_values("covariate").isin(names)
    return table.assign(grouping_variable=marks) if marks.any() else table


class Slopes(NamedTuple):
    """Some free slopes: their positions among the rule's values, labels, and usual rises."""

    positions: Integers
    index: pd.MultiIndex
    rises: Floats

    def pick(self, spec: GroupSpec, by_parameter: pd.Series) -> Floats:
        """Return these slopes' entries of a Series such as `bse`."""
        places = np.searchsorted(spec.parameters.free, spec.emission.size + self.positions)
        return by_parameter.to_numpy()[places]


def move_slopes(spec: GroupSpec) -> Slopes:
    """Describe the slopes of the moves and of exit."""
    require_covariates(spec, "odds_ratios")
    rule, covariates, k = spec.rule, spec.sample.covariates, spec.k_groups
    positions = np.full((k, k + bool(rule.exit), len(covariates)), -1)
    if rule.n_slopes:
        positions[:, :k] = rule.slopes(np.arange(rule.size))
    if rule.exit:
        positions[:, k] = rule.exit_slopes(np.arange(rule.size))[:, 1]
    free = np.flatnonzero(np.isin(positions, rule.free_coefficients))
    rises = covariates.usual_steps[free % len(covariates)]
    return Slopes(positions.ravel()[free], _by_move(spec, covariates.names)[free], rises)


def first_slopes(spec: GroupSpec) -> Slopes:
    """Describe the slopes of each first group against the first of the groups."""
    rule = spec.rule
    if not rule.first:
        raise NotImplementedError(
            "This model does not support initial_odds_ratios, which needs an initial_formula (or "
            "exog_initial) or initial='entrants', and at least two groups."
        )
    names = rule.first.covariates.names
    rises = np.r_[spec.sample.starters.usual_steps, 1.0][: len(names)]  # Being an entrant is last.
    index = pd.MultiIndex.from_product([spec.groups[1:], names], names=["group", "covariate"])
    return Slopes(rule.size + rule.first.free, index, np.tile(rises, spec.k_groups - 1))


def tabulate_odds(
    spec: GroupSpec, which: Slopes, estimates: Floats, errors: pd.Series, per: str
) -> pd.DataFrame:
    """Tabulate some slopes, given rows of all the values and their limits, and all `bse`."""
    require_choice("per", per, ("unit", "sd"))
    slopes = estimates[:, spec.emission.size + which.positions]
    rise = which.rises if per == "sd" else 1.0
    with np.errstate(over="ignore"):
        ratio, lower, upper = np.exp(slopes * rise)
    table = {"odds_ratio": ratio, "lower": lower, "upper": upper}
    table |= {"rise": rise, "slope": slopes[0], "std_err": which.pick(spec, errors)}
    return pd.DataFrame(table, which.index)


def _logit_derivatives(matrices: Floats, slopes: Floats) -> Floats:
    """Differentiate (step, from, to) probabilities in a covariate, given its (from, to) slopes."""
    return matrices * (slopes - np.einsum("njk,jk->nj", matrices, slopes)[..., None])


def average_effects(
    spec: GroupSpec,
    panel: TiledPanel,
    smoothed: Floats,
    estimates: Floats,
    tables: Floats,
    alpha: float,
) -> pd.DataFrame:
    """Average the probabilities' derivatives, with limits from plausible `tables` of the rule."""
    rule, covariates = spec.rule, spec.sample.covariates
    derived = Derived(covariates, spec.formulas.get("covariates"), "average_effects")

    def averager(logit: LogitChoice, steps: Integers) -> Callable[[Floats], Floats]:
        rows, at_risk = panel.covariates[steps], smoothed[steps]
        at_risk = at_risk / np.maximum(at_risk.sum(axis=0), 1e-300)
        moves = [derived.directions(rows, place) for place in derived.plain]

        def average(values: Floats) -> Floats:
            total, slopes = np.zeros((*logit.table.shape, len(moves))), values[logit.slopes]
            for start in range(0, len(rows), _STEPS_PER_CHUNK):
                part = slice(start, start + _STEPS_PER_CHUNK)
                matrices = logit.chances(values, rows[part])
                for place, directions in enumerate(moves):
                    for column, move in directions.items():
                        derivatives = _logit_derivatives(matrices, slopes[..., column])
                        weights = at_risk[part] * move[part, None]
                        total[..., place] += np.einsum("nj,njk->jk", weights, derivatives)
            return total

        return average

    def effects(logit: LogitChoice, steps: Integers) -> Floats:
        """Return the estimate, and after it the plausible ones."""
        average = averager(logit, np.random.default_rng(0).permutation(steps)[:_STEPS])
        estimate = averager(logit, steps)(estimates)
        plausible = np.array([average(values) for values in evenly_spaced(tables, MOST_DRAWS)])
        # The draws, which saw only some steps, are centred on the estimate from all of them.
        return np.vstack([estimate[None], plausible + estimate - average(estimates)])

    parts, listed = [], rule.moves & bool(rule.moving)
    if rule.moving:
        parts.append(effects(rule.moving, np.flatnonzero(~panel.is_first) - 1))
    if rule.exit:
        parts.append(effects(rule.exit, np.flatnonzero(np.any(fates(panel), axis=0)))[:, :, 1:])
        listed = np.column_stack([listed, np.ones(len(listed), dtype=bool)])
    rows = np.concatenate(parts, axis=2)
    rows = rows[:, listed[:, -rows.shape[2] :]].reshape(len(rows), -1)
    lower, upper = limits_around(rows[0], rows[1:], alpha)
    table = {"estimate": rows[0], "std_err": rows[1:].std(axis=0), "lower": lower, "upper": upper}
    index = _by_move(spec, covariates.names[derived.plain])
    return pd.DataFrame(table, index[listed.repeat(len(derived.plain))])
