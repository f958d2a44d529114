"""Formulas, on formulaic, made safe for missing values, repeated labels and new data."""

import copy
import datetime
import keyword
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base import categories
from sgdyn._base.checks import (
    first_text,
    how_to_read,
    is_numeric,
    match_labels,
    refuse_cells,
    require_unique,
    show,
    tidy,
    to_floats,
)
from sgdyn._base.factors import Factors, as_columns
from sgdyn._base.formula_engine import (
    TRANSFORMS,
    Context,
    Factor,
    FormulaError,
    build_design,
    called_names,
    capture_context,
    parse,
    tokenize,
    value_names,
)
from sgdyn._base.limits import REGRESSORS, Width
from sgdyn._base.plain_sums import plain_design, summed_names
from sgdyn._base.types import Flags
from sgdyn._base.wording import first_columns

# What a formula may take from the user's script and have saved with a result.
_CONSTANT_TYPES = {bool, int, float, str, type(None), pd.Timestamp, pd.Timedelta, pd.Period}
_CONSTANT_TYPES |= {datetime.date, datetime.datetime, datetime.timedelta}


def caller_context() -> Context:
    """Return the variables in scope where the calling function was called."""
    return capture_context(2) or {}


def columns_used(formula: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that a formula reads."""
    labels = data.columns.tolist()  # pandas' own labels are slow to step through
    try:
        names = value_names(formula, data.columns)
    except (FormulaError, SyntaxError) as error:
        raise _failure(formula, error, data) from error
    absent = names.difference(labels)
    for column in labels if absent else ():
        name = " ".join(unicodedata.normalize("NFKC", str(column)).split())
        if name in absent and column not in names:
            raise ValueError(
                f"The formula reads {name!r}, but the column is named {column!a}. Rename it, as "
                "with data.columns = data.columns.astype(str).str.strip()."
            )
    used = [name for name in labels if name in names]
    require_unique(used, "columns")
    return used


def factor_columns(expression: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that one factor reads, given formulaic's text of it."""
    return [expression] if expression in data.columns else columns_used(f"{{{expression}}}", data)


def complete_rows(formula: str, data: pd.DataFrame) -> Flags:
    """Flag the rows that have every column that a formula reads."""
    complete = np.ones(len(data), bool)
    for name in columns_used(formula, data):
        complete &= pd.notna(tidy(data[name]).values)
    return complete


def spread_design(design: pd.DataFrame, rows: Flags, index: pd.Index | None = None) -> pd.DataFrame:
    """Drop a design's intercept, and put NaN in the rows that were not complete."""
    design = design.drop(columns="Intercept", errors="ignore")
    spread = np.full((len(rows), design.shape[1]), np.nan)
    spread[rows] = design
    return pd.DataFrame(spread, index, design.columns)


@dataclass
class Terms:
    """One side of a formula, with what it learned from the sample it was first evaluated on.

    Both `learn` and `evaluate` take complete rows (see `complete_rows`) and return finite floats
    under the rows' own index.
    """

    formula: str
    # Centres, scales and knots, under the text of the call that learned them.
    transform_state: dict[str, Any] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)  # each factor's levels
    row_by_row: bool = True  # whether a row's values depend on that row alone, as new rows need
    # The caller's variables and functions that the formula reads, as they were at the fit.
    context: Context = field(default_factory=dict, repr=False)
    # The names that were columns of the data, and those that came from the caller. They keep that
    # meaning, whatever else has the same name later. Both are None in a file of format 1.
    columns: list[str] | None = None
    borrowed: list[str] | None = None

    @classmethod
    def learn(
        cls, formula: str, data: pd.DataFrame, context: Context, limit: Width = REGRESSORS
    ) -> tuple[Self, pd.DataFrame]:
        """Evaluate a formula on the estimation sample, keeping its centres, knots and levels.

        A design wider than `limit`, besides the intercept, is refused before it is built.
        """
        columns = columns_used(formula, data)
        _refuse_arithmetic(formula, data)
        variables = _callers_variables(formula, data, context)
        terms = cls(formula, context=variables, columns=columns, borrowed=sorted(variables))
        matrix = terms._design(data, limit, learning=True)
        for factor in terms.categories:
            for name in factor_columns(factor, data):
                categories.refuse_mistaken_levels(tidy(data[name]), factor)
        # A transform may have kept an array of the caller's.
        terms.transform_state = copy.deepcopy(terms.transform_state)
        terms.context = {
            # Columns from outside the data are of no use for other rows, and are not kept.
            name: _frozen(value) if terms.row_by_row or _is_constant(value, False) else None
            for name, value in variables.items()
        }
        return terms, matrix

    def borrowing(self, context: Context) -> Self:
        """Return the terms with the caller's functions in place of those that saving dropped."""
        return replace(self, context={**context, **self.context})

    def evaluate(self, data: pd.DataFrame) -> pd.DataFrame:
        """Evaluate the formula on new rows, refusing a category that the sample lacked."""
        if not self.row_by_row:
            raise ValueError(
                f"In {self.formula!r} a row's value depends on other rows, as with x.mean(), so it "
                "has no meaning for other data. Use center(x) or scale(x), or make it a column."
            )
        return self._design(data)

    def columns_read(self, known_columns: list[str]) -> list[str]:
        """List the columns of the data that the formula read at the fit."""
        if self.columns is not None:
            return self.columns
        # Format 1 does not say, so take each name that means nothing else.
        others = {*self.context, *TRANSFORMS}.difference(known_columns)
        return sorted(value_names(self.formula) - others)

    def state(self) -> dict[str, Any]:
        """Return the constructor's arguments, less the user's own functions and columns."""
        constants = {name: value for name, value in self.context.items() if _is_constant(value)}
        return vars(self) | {"context": constants}

    def _design(
        self, data: pd.DataFrame, limit: Width = REGRESSORS, learning: bool = False
    ) -> pd.DataFrame:
        used = columns_used(self.formula, data)
        # A column that was categorical at the fit stays so, whatever its dtype in new data.
        numeric = {*used}.intersection(self.columns or ()).difference(self.categories)
        if (summed := plain_design(self.formula, data, numeric, limit)) is not None:
            return summed
        try:
            formula = parse(self.formula)
            varying = list(
                dict.fromkeys(part for term in formula for part in term if part.kind != "literal")
            )
            declared = (factor.name for factor in varying if categories.is_declared(factor.name))
            codes = {name for factor in declared for name in factor_columns(factor, data)}
            columns = {
                name: _plain_column(data[name], name in codes)
                for name in used
                if self.columns is None or name in self.columns
            }
            plain = pd.DataFrame(columns, index=pd.RangeIndex(len(data)), copy=False)
            factors = Factors(plain, self._variables(used), self.transform_state, learning, limit)
            factors.stated_levels = {name: len(each) for name, each in self.categories.items()}
            with np.errstate(all="ignore"):
                for factor in varying:
                    factors.evaluate(factor)
                categories.refuse_new_levels(factors.values, self.categories)
                factors.refuse_large_design(formula)
                design, levels = build_design(formula, factors.values, self.categories, plain.index)
                if learning:
                    self.categories = levels
                    self.row_by_row = all(_is_row_by_row(factor, factors) for factor in varying)
        except (FormulaError, TypeError, ValueError) as error:
            raise _failure(self.formula, error, data) from error
        labelled = design.set_axis(data.index)
        values = to_floats(labelled)
        refuse_cells(np.isnan(values), values, labelled, "the formula is undefined there.")
        return pd.DataFrame(values, data.index, labelled.columns, copy=False)

    def _variables(self, columns: list[str]) -> Context:
        """Return the variables that the formula may read, given the columns that are at hand."""
        if self.columns is None or self.borrowed is None:
            return self.context
        names = value_names(self.formula, self.columns) | called_names(self.formula)
        for name in self.columns:
            if name in names and name not in columns:
                raise ValueError(f"The new data lack column {show(name)}.")
        for name in self.borrowed:
            if name in names and name not in self.context:
                raise ValueError(
                    f"The fit took {show(name)} from its script, and a file cannot hold that. "
                    "Define or import it again."
                )
        return {name: self.context[name] for name in self.borrowed if name in names}


def _is_row_by_row(factor: Factor, whole: Factors) -> bool:
    """Tell whether some rows give a factor the same values alone as in the whole sample."""
    n_rows, data = len(whole.data), whole.data
    if factor.kind == "lookup":
        return factor.name in data
    samples = [np.unique([0, n_rows // 2, n_rows - 1])]
    # Clipping at a quantile, or a comparison with the median, may show only in the extreme rows.
    for name in factor_columns(factor.name, data):
        if data[name].dtype.kind in "ifmM":
            samples += [np.full(2, data[name].argmin()), np.full(2, data[name].argmax())]
    expected = as_columns(whole.values[factor.name])
    for rows in samples:
        few = Factors(data.iloc[rows].reset_index(drop=True), whole.variables, whole.state)
        try:
            pairs = zip(as_columns(few.evaluate(factor)), expected, strict=True)
            if not all(_agree(alone, together, rows) for alone, together in pairs):
                return False
        except (FormulaError, ValueError):
            return False
    return True


def _agree(alone: np.ndarray, together: np.ndarray, rows: np.ndarray) -> bool:
    """Compare a column computed on some `rows` with the whole sample's, up to rounding."""
    if len(together) == 1:
        return np.array_equal(alone, together)
    if alone.shape != rows.shape:
        return False
    if alone.dtype.kind == together.dtype.kind == "f":
        return np.allclose(alone, together[rows], 1e-9, 1e-12 * abs(together).max())
    return np.array_equal(alone, together[rows])


def _frozen(value: Any) -> Any:
    """Copy a variable, so that later edits do not reach it. Modules and open files stay shared."""
    with suppress(TypeError, copy.Error):
        return value if callable(value) else copy.deepcopy(value)
    return value


def _is_constant(value: Any, collections: bool = True) -> bool:
    """Tell whether a value is a plain number, text or date, or perhaps a collection of them."""
    if collections and type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_constant, [*value, *value.values()] if type(value) is dict else value))
    if collections and type(value) is np.ndarray:
        return value.dtype.kind in "biufmMU" or _is_constant(value.ravel().tolist())
    return type(value) in _CONSTANT_TYPES or isinstance(value, np.number | np.bool_ | np.str_)


def _refuse_arithmetic(formula: str, data: pd.DataFrame) -> None:
    """Refuse x^2, x**2 and x / z, which a formula would read as x, and as x + x:z."""
    tokens = [] if summed_names(formula) else tokenize(formula)
    for left, operator, right in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if operator.kind != "operator":
            continue
        is_power = operator.text in ("^", "**") and left.kind in ("name", "python")
        is_ratio = operator.text == "/" and all(
            side.text in data and is_numeric(data[side.text]) for side in (left, right)
        )
        if is_power or is_ratio:
            meant = f"{left.text} {operator.text.replace('^', '**')} {right.text}"
            raise ValueError(
                f"A bare {operator.text!r} is not arithmetic in a formula. Write I({meant})."
            )


def _callers_variables(formula: str, data: pd.DataFrame, context: Context) -> dict[str, Any]:
    """Return what a formula reads of the caller's scope, with Series matched to the data's rows."""
    variables, values = {}, value_names(formula, data.columns)
    for name in filter(context.__contains__, values | called_names(formula)):
        value = context[name]
        # A column hides a variable of the same name, but not a function that is called.
        is_read = name in values and name not in data.columns
        is_read |= name in called_names(formula) and callable(value)
        if not is_read or (name in TRANSFORMS and value is TRANSFORMS[name]):
            continue
        if isinstance(value, pd.Series | pd.DataFrame) and len(value) == len(data):
            # formulaic goes by position.
            value = match_labels(value, data.index, f"variable {name!r}").reset_index(drop=True)
        variables[name] = value
    return variables


def _plain_column(column: pd.Series, is_code: bool) -> pd.Series:
    """Give a column a dtype and an index that formulaic treats the same for any source."""
    column = tidy(column).reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if column.dtype.kind in "mM":
        return column
    if not is_numeric(column):
        return column.astype(object)
    if not isinstance(column.dtype, np.dtype) or column.dtype.kind == "O":
        column = pd.to_numeric(column.astype(object))
    if column.dtype.kind == "b":
        return column
    if is_code:
        # One missing value makes pandas read 2005 as 2005.0, which must name the same level.
        whole = ((column % 1 == 0) & (column.abs() < 2**63)).all()
    else:
        # Integers overflow silently inside I(x ** 2), but flags need them for & and |.
        whole = column.dtype.kind != "f" and column.between(0, 1).all()
    return column.astype(np.int64 if whole else np.float64)


def _failure(formula: str, error: Exception, data: pd.DataFrame) -> ValueError:
    """Restate formulaic's error, with its likely cause among the columns."""
    reason = "Its syntax is wrong" if isinstance(error, SyntaxError) else str(error)
    reason = reason.partition("\n\n")[0]
    reason += "" if reason.endswith((".", "]")) else "."
    if reason.startswith("The `.` operator"):
        reason = "Name the regressors in place of the '.'."
    hints = [
        f"Write `{name}` in backticks."
        for name in map(str, data.columns)
        if not name.isidentifier() and name in re.sub("`.*?`", "", formula)
    ]
    if isinstance(error, SyntaxError):
        reserved = (name for name in keyword.kwlist if name in data.columns and name in formula)
        hints += [f"Write Q({name!r}), as Python reserves that word." for name in reserved]
    if isinstance(error.__cause__ or error, TypeError):
        factor = reason.partition(". [")[0] if error.__cause__ else formula
        texts = [
            f"Column {show(name)} is not numeric: it holds {first_text(data[name])}. "
            f"{how_to_read(data[name])}"
            for name in columns_used(formula, data)
            if name in factor and not is_numeric(data[name])
        ]
        if texts and "ufunc" in reason:  # numpy's way of saying the same
            reason = " ".join(texts)
        else:
            hints += texts
    if reason.startswith("Length of values"):
        hints.append("Make each variable a column of the data, so that its rows are matched.")
    if isinstance(error.__cause__, NameError) and len(data.columns):
        hints.append(f"The columns begin {first_columns(data)}.")
    return ValueError(" ".join([f"Cannot evaluate the formula {formula!r}.", reason, *hints]))
