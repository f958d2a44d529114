"""A group model's regressors: reading them, checking them, and their units."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import emptiest, match_labels, require_unique, show, to_floats
from sgdyn._base.collinearity import require_full_rank
from sgdyn._base.formulas import Context, Terms, columns_used, complete_rows, spread_design
from sgdyn._base.limits import REGRESSORS, Width, refuse_large_design
from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels


class Role(NamedTuple):
    """A kind of regressor: its two options, the prefix of an array's columns, and their limit."""

    array_option: str
    formula_option: str
    prefix: str
    limit: Width


# Under these names a panel holds their rows, and a sample their units.
ROLES = {
    "controls": Role("exog", "controls_formula", "z", Width(hmm_kernels.MOST_CONTROLS, "controls")),
    "switching": Role(
        "exog_switching",
        "switching_formula",
        "s",
        Width(hmm_kernels.MOST_CONTROLS, "switching regressors"),
    ),
    "covariates": Role(
        "exog_transition",
        "transition_formula",
        "x",
        Width(hmm_kernels.MOST_COVARIATES, "transition covariates"),
    ),
    "starters": Role(
        "exog_initial",
        "initial_formula",
        "w",
        Width(hmm_kernels.MOST_COVARIATES - 1, "covariates of the first group"),
    ),
}
_LIMITS = {option: role.limit for role in ROLES.values() for option in role[:2]}


@dataclass(frozen=True)
class RegressorUnits:
    """Names and units of some regressors, of which there may be none."""

    names: pd.Index = field(default_factory=lambda: pd.Index([]))
    center: Floats = field(default_factory=lambda: np.empty(0))
    # The standard deviation of what the other regressors leave of each. A penalty or a prior in
    # these units does not shrink x and its square, or other close relatives, towards each other.
    scale: Floats = field(default_factory=lambda: np.empty(0))
    span: Floats = field(default_factory=lambda: np.empty((2, 0)))  # the first and last percentile
    inflation: Floats | float = 1.0  # each one's whole standard deviation, over its `scale`

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, names: pd.Index, rows: Floats, what: str, most: int) -> Self:
        """Describe the complete rows that enter the likelihood; `what` is their plural noun."""
        if len(names) > most:
            raise ValueError(f"There are {len(names):,} {what}; the limit is {most}.")
        if not len(rows):
            raise ValueError(f"No row that the {what} could act on has all of them.")
        try:
            require_full_rank(rows, list(names), center=True)
        except ValueError as error:
            periods = what == "transition covariates" and "[T." in str(error)
            hint = " For a matrix of moves in each period, use dynamics='by_period'." * periods
            raise ValueError(f"Among the {what}: {error}{hint}") from None
        span = np.quantile(rows, [0.01, 0.99], axis=0)
        span = np.where(span[0] < span[1], span, [rows.min(axis=0), rows.max(axis=0)])
        inflation = np.sqrt(np.diag(np.linalg.inv(np.atleast_2d(np.corrcoef(rows.T)))))
        return cls(names, rows.mean(axis=0), rows.std(axis=0) / inflation, span, inflation)

    @property
    def usual_steps(self) -> Floats:
        """One standard deviation of each, or 1 for a dummy."""
        spread = self.scale * self.inflation
        is_dummy = np.isclose(spread**2, self.center * (1 - self.center)) & (self.span[1] == 1)
        return np.where(is_dummy, 1.0, spread)

    def standardize(self, rows: Floats) -> Floats:
        """Return rows in standard units."""
        return (rows - self.center) / self.scale


def read_regressors(
    given: Any, index: pd.Index, labelled: bool, option: str, prefix: str
) -> pd.DataFrame | None:
    """Return an array or a frame as one row for each of the variables', less any constant."""
    if given is None:
        return None
    if isinstance(given, str):
        raise TypeError(f"{option} takes numbers. For a formula, use from_formula.")
    if isinstance(given, pd.Series):
        given = given.to_frame(f"{prefix}1" if given.name is None else given.name)
    if isinstance(given, pd.DataFrame):
        frame = match_labels(given, index, option) if labelled else given
        named = frame.columns.intersection(["const", "Intercept"])
        frame = frame.drop(columns=[name for name in named if frame[name].nunique() <= 1])
    else:
        array = (
            np.ma.filled(given.astype(float), np.nan) if np.ma.isMA(given) else np.asarray(given)
        )
        # An (N, T) or (N, T, q) array goes with variables of shape (N, T, p).
        if not labelled and array.shape[:2] == getattr(index, "levshape", None):
            array = array.reshape(len(index), -1)
        if array.ndim not in (1, 2):
            raise ValueError(f"{option} has shape {array.shape}, which does not fit endog's.")
        frame = pd.DataFrame(array, copy=False)
        if not (varies := (frame != 1).any()).all():  # selecting copies under pandas 2
            frame = frame.loc[:, varies]
        frame.columns = [f"{prefix}{j + 1}" for j in range(frame.shape[1])]
    if len(frame) != len(index):
        raise ValueError(f"{option} has {len(frame):,} rows, but endog has {len(index):,}.")
    if not frame.shape[1]:
        raise ValueError(f"{option} has no column but a constant.")
    require_unique(list(frame.columns), f"columns of {option}")
    refuse_large_design(len(frame), frame.shape[1], limit=_LIMITS.get(option, REGRESSORS))
    values = to_floats(frame.set_axis(index), copy=True)
    return pd.DataFrame(values, index.copy(deep=True), frame.columns.copy(deep=True), copy=False)


def learn_formula(
    formula: str, option: str, data: pd.DataFrame, context: Context
) -> tuple[Terms, pd.DataFrame]:
    """Evaluate a formula, with NaN in the rows that lack one of its columns."""
    if not isinstance(formula, str):
        raise TypeError(f"{option} must be a string such as 'a + b'; got {formula!r}.")
    formula = formula.strip().removeprefix("~")
    if not (rows := complete_rows(formula, data)).any():
        hint = emptiest(data[columns_used(formula, data)])
        raise ValueError(f"No row has all the columns of {option}={formula!r}. {hint}")
    terms, matrix = Terms.learn(formula, data.loc[rows], context, _LIMITS.get(option, REGRESSORS))
    if matrix.columns.tolist() in ([], ["Intercept"]):
        raise ValueError(f"{option}={formula!r} has no variable. Leave it out.")
    return terms, spread_design(matrix, rows, data.index)


def evaluate_regressors(
    names: pd.Index, terms: Terms | None, data: pd.DataFrame, context: Context
) -> pd.DataFrame | None:
    """Find a fit's regressors in new data, through its formula or by name."""
    if not len(names):
        return None
    if terms is None or names.isin(data.columns).all():
        if not (present := names.isin(data.columns)).all():
            raise ValueError(
                f"The new data lack column {show(names[~present][0])}. Give a frame with the "
                "variables and all the regressors, under the fit's names."
            )
        return pd.DataFrame(to_floats(data[names]), data.index, names)
    if not (rows := complete_rows(terms.formula, data)).any():
        return pd.DataFrame(np.nan, data.index, names)
    terms = terms.borrowing(context)
    return spread_design(terms.evaluate(data.loc[rows]), rows, data.index)[names]


def refuse_explained(table: pd.DataFrame, periods: Integers | None) -> None:
    """Refuse a column, of the controls and then the variables, that periods and others explain."""
    if periods is not None:
        within = table - table.groupby(periods).transform("mean")
        for name in table.columns[(within.std() <= 1e-7 * table.std()).to_numpy()]:
            raise ValueError(
                f"Column {show(name)} is the same for all firms in each period, so the time "
                "effects absorb it. Leave it out, or drop time_effects."
            )
        table = within
    complete = table.dropna()
    complete = complete.loc[:, (complete.std() > 1e-7 * table.std()).to_numpy()]
    if len(complete) > 2 * table.shape[1] + (0 if periods is None else len(np.unique(periods))):
        require_full_rank(complete.to_numpy(), list(complete.columns), center=True)


def unexplained_shares(table: pd.DataFrame, n_variables: int, periods: Integers | None) -> Floats:
    """Return the share of each variable's variance that periods and earlier controls leave."""
    means = table.mean() if periods is None else table.groupby(periods).transform("mean")
    within = ((table - means) / table.std()).to_numpy()
    controls, shares = within[:, :-n_variables], []
    for column in within[:, -n_variables:].T:
        seen = ~np.isnan(column)
        design, observed = controls[seen], column[seen]
        shares.append(np.mean((observed - design @ np.linalg.lstsq(design, observed)[0]) ** 2))
    return np.clip(shares, 1e-12, 1)
