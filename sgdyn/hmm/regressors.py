"""Controls and transition covariates: reading them, checking them, and their units."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import match_labels, require_full_rank, require_unique, show, to_floats
from sgdyn._base.formulas import Context, Terms, complete_rows
from sgdyn._base.types import Flags, Floats, Integers


@dataclass(frozen=True)
class Regressors:
    """Names and units of some regressors, of which there may be none.

    Attributes
    ----------
    span : ndarray, shape (2, regressors)
        The first and the last percentile.
    """

    names: pd.Index = field(default_factory=lambda: pd.Index([]))
    center: Floats = field(default_factory=lambda: np.empty(0))
    scale: Floats = field(default_factory=lambda: np.empty(0))
    span: Floats = field(default_factory=lambda: np.empty((2, 0)))

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, names: pd.Index, rows: Floats, what: str, most: int) -> Self:
        """Describe the complete rows that enter the likelihood; `what` is their plural noun."""
        if not len(names):
            return cls()
        if len(names) > most:
            raise ValueError(f"There are {len(names):,} {what}; the limit is {most}.")
        if not len(rows):
            raise ValueError(f"No row that the {what} could act on has all of them.")
        try:
            require_full_rank(rows, list(names), center=True)
        except ValueError as error:
            raise ValueError(f"Among the {what}: {error}") from None
        span = np.quantile(rows, [0.01, 0.99], axis=0)
        span = np.where(span[0] < span[1], span, [rows.min(axis=0), rows.max(axis=0)])
        return cls(names, rows.mean(axis=0), rows.std(axis=0), span)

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
        frame = frame.drop(columns=["const", "Intercept"], errors="ignore")
    else:
        array = (
            np.ma.filled(given.astype(float), np.nan) if np.ma.isMA(given) else np.asarray(given)
        )
        # An (N, T) or (N, T, q) array goes with variables of shape (N, T, p).
        if not labelled and array.shape[:2] == getattr(index, "levshape", None):
            array = array.reshape(len(index), -1)
        if array.ndim not in (1, 2):
            raise ValueError(f"{option} has shape {array.shape}, which does not fit endog's.")
        frame = pd.DataFrame(array)
        frame = frame.loc[:, (frame != 1).any()]
        frame.columns = [f"{prefix}{j + 1}" for j in range(frame.shape[1])]
    if len(frame) != len(index):
        raise ValueError(f"{option} has {len(frame):,} rows, but endog has {len(index):,}.")
    if not frame.shape[1]:
        raise ValueError(f"{option} has no column but a constant.")
    require_unique(list(frame.columns), f"columns of {option}")
    return pd.DataFrame(to_floats(frame.set_axis(index)), index, frame.columns)


def learn_formula(
    formula: str, option: str, data: pd.DataFrame, context: Context
) -> tuple[Terms, pd.DataFrame]:
    """Evaluate a formula, with NaN in the rows that lack one of its columns."""
    if not isinstance(formula, str):
        raise TypeError(f"{option} must be a string such as 'a + b'; got {formula!r}.")
    formula = formula.strip().removeprefix("~")
    if not (rows := complete_rows(formula, data)).any():
        raise ValueError(f"No row has all the columns of {option}={formula!r}.")
    terms, matrix = Terms.learn(formula, data.loc[rows], context)
    if matrix.columns.tolist() in ([], ["Intercept"]):
        raise ValueError(f"{option}={formula!r} has no variable. Leave it out.")
    return terms, _spread(matrix, rows, data.index)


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
                "variables, the controls and the transition covariates, under the fit's names."
            )
        return pd.DataFrame(to_floats(data[names]), data.index, names)
    if not (rows := complete_rows(terms.formula, data)).any():
        return pd.DataFrame(np.nan, data.index, names)
    terms = replace(terms, context={**context, **terms.context})
    return _spread(terms.evaluate(data.loc[rows]), rows, data.index)[names]


def _spread(matrix: pd.DataFrame, rows: Flags, index: pd.Index) -> pd.DataFrame:
    matrix = matrix.drop(columns="Intercept", errors="ignore")
    spread = np.full((len(rows), matrix.shape[1]), np.nan)
    spread[rows] = matrix
    return pd.DataFrame(spread, index, matrix.columns)


def refuse_explained(table: pd.DataFrame, periods: Integers | None) -> None:
    """Refuse a control, or a variable after them, that the periods and earlier columns explain."""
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
