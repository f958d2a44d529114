"""Formulas, on formulaic, made safe for missing values, repeated labels and new data."""

import ast
import keyword
import re
import unicodedata
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Token
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.context import capture_context

from sgdyn._base import categories
from sgdyn._base.checks import (
    first_text,
    is_numeric,
    match_labels,
    refuse_cells,
    require_unique,
    show,
    tidy,
    to_floats,
)
from sgdyn._base.types import Flags

Context = Mapping[str, Any]
_OPERANDS = Token.Kind.NAME, Token.Kind.PYTHON


def caller_context() -> Context:
    """Return the variables in scope where the calling function was called."""
    return capture_context(2) or {}


def columns_used(formula: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that a formula reads."""
    try:
        names = formula_names(formula)
    except (FormulaicError, SyntaxError) as error:
        raise _failure(formula, error, data) from error
    absent = names.difference(data.columns)
    for column in data.columns if absent else ():
        name = " ".join(unicodedata.normalize("NFKC", str(column)).split())
        if name in absent and column not in names:
            raise ValueError(
                f"The formula reads {name!r}, but the column is named {column!a}. Rename it, as "
                "with data.columns = data.columns.astype(str).str.strip()."
            )
    used = [name for name in data.columns if name in names]
    require_unique(used, "columns")
    return used


def formula_names(formula: str) -> set[Any]:
    """Return every name in a formula, whether of a column, a variable or a function."""
    names: set[Any] = set()
    for token in tokenize(formula):
        if token.kind is Token.Kind.NAME:
            names.add(token.token)
        elif token.kind is Token.Kind.PYTHON:
            # formulaic's own list misses x in `x.abs()`.
            aliases: dict[str, str] = {}
            for node in ast.walk(ast.parse(sanitize_variable_names(token.token, {}, aliases))):
                match node:
                    case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                        names.add(aliases.get(name, name))
    return names


def factor_columns(expression: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that one factor reads, given formulaic's text of it."""
    return [expression] if expression in data.columns else columns_used(f"{{{expression}}}", data)


def complete_rows(formula: str, data: pd.DataFrame) -> Flags:
    """Flag the rows that have every column that a formula reads."""
    complete = np.ones(len(data), bool)
    for name in columns_used(formula, data):
        complete &= tidy(data[name]).notna().to_numpy()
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
    transform_state: dict[str, Any] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    row_by_row: bool = True
    context: Context = field(default_factory=dict, repr=False)

    @classmethod
    def learn(cls, formula: str, data: pd.DataFrame, context: Context) -> tuple[Self, pd.DataFrame]:
        """Evaluate a formula on the estimation sample, keeping its centres, knots and levels."""
        # A user's matrix named C, or a number named I, must not hide the formula's own functions.
        hidden = {name: TRANSFORMS[name] for name in "CIQ" if not callable(context.get(name, len))}
        outside = _outside_columns(formula, data, context)
        terms = cls(formula, context=ChainMap(hidden, outside, context))  # type: ignore[arg-type]
        _refuse_arithmetic(formula, data)
        matrix, spec = terms._materialize(data, learning=True)
        terms.transform_state = spec.transform_state
        terms.categories = {
            factor: state["categories"]
            for factor, (kind, state) in spec.encoder_state.items()
            if kind is Factor.Kind.CATEGORICAL
        }
        # Keep what the formula needs, not the caller's whole scope.
        roots = {variable.split(".")[0] for variable in spec.variables_by_source.get("context", ())}
        terms.context = {name: terms.context[name] for name in roots if name in context}
        for factor in terms.categories:
            for name in factor_columns(factor, data):
                categories.refuse_mistaken_levels(tidy(data[name]), factor)
        if any(factor.eval_method is Factor.EvalMethod.PYTHON for factor in spec.factors):
            terms.row_by_row = terms._repeats(data, matrix)
        return terms, matrix

    def _repeats(self, data: pd.DataFrame, matrix: pd.DataFrame) -> bool:
        """Tell whether a few rows get the same values alone as they did in the whole sample."""
        rows = np.unique([0, len(data) // 2, len(data) - 1])
        try:
            alone = self.evaluate(data.iloc[rows]).to_numpy()
        except (ValueError, TypeError):
            return False
        return np.allclose(alone, matrix.iloc[rows], 1e-9, 1e-12 * abs(alone).max(initial=0))

    def evaluate(self, data: pd.DataFrame) -> pd.DataFrame:
        """Evaluate the formula on new rows, refusing a category that the sample lacked."""
        if not self.row_by_row:
            raise ValueError(
                f"In {self.formula!r} a row's value depends on other rows, as with x.mean(), so it "
                "has no meaning for other data. Use center(x) or scale(x), or make it a column."
            )
        return self._materialize(data)[0]

    def state(self) -> dict[str, Any]:
        """Return the constructor's arguments, less the user's own functions and columns."""
        return {
            "formula": self.formula,
            "transform_state": self.transform_state,
            "categories": self.categories,
            "row_by_row": self.row_by_row,
            "context": {
                name: value
                for name, value in self.context.items()
                if _is_constant(value, sequences=self.row_by_row)
            },
        }

    def _materialize(
        self, data: pd.DataFrame, learning: bool = False
    ) -> tuple[pd.DataFrame, ModelSpec]:
        used = columns_used(self.formula, data)
        try:
            formula = Formula(self.formula)
            if not isinstance(formula, SimpleFormula):
                raise ValueError("It cannot hold a '|' or a second '~'.")
            factors = {factor.expr for term in formula for factor in term.factors}
            declared = filter(categories.is_declared, factors)
            codes = {name for factor in declared for name in factor_columns(factor, data)}
            columns = {name: _plain_column(data[name], name in codes) for name in used}
            spec = ModelSpec(
                formula,
                na_action="ignore",
                transform_state=dict(self.transform_state),
                encoder_state={
                    factor: (Factor.Kind.CATEGORICAL, {"categories": levels})
                    for factor, levels in self.categories.items()
                },
            )
            plain = pd.DataFrame(columns, index=pd.RangeIndex(len(data)))
            with np.errstate(all="ignore"):
                if learning:
                    categories.refuse_too_many_dummies(formula, plain, self.context)
                categories.refuse_new_levels(
                    formula, plain, self.context, self.transform_state, self.categories
                )
                result = spec.get_model_matrix(plain, context=self.context)
        except (FormulaicError, TypeError, ValueError) as error:
            raise _failure(self.formula, error, data) from error
        labelled = pd.DataFrame(result).set_axis(data.index)
        values = to_floats(labelled)
        refuse_cells(np.isnan(values), values, labelled, "the formula is undefined there.")
        return pd.DataFrame(values, data.index, labelled.columns, copy=False), result.model_spec


def _is_constant(value: Any, sequences: bool) -> bool:
    """Tell whether a value is a plain number or text, or perhaps a list or dict of them."""
    if sequences and type(value) in (list, tuple, dict, np.ndarray) and np.iterable(value):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_constant(item, sequences) for item in items)
    return isinstance(value, int | float | str | np.number | np.bool_)


def _refuse_arithmetic(formula: str, data: pd.DataFrame) -> None:
    """Refuse x^2, x**2 and x / z, which a formula would read as x, and as x + x:z."""
    tokens = list(tokenize(formula))
    for left, operator, right in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if operator.kind is not Token.Kind.OPERATOR:
            continue
        is_power = operator.token in ("^", "**") and left.kind in _OPERANDS
        is_ratio = operator.token == "/" and all(
            side.token in data and is_numeric(data[side.token]) for side in (left, right)
        )
        if is_power or is_ratio:
            meant = f"{left.token} {operator.token.replace('^', '**')} {right.token}"
            raise ValueError(
                f"A bare {operator.token!r} is not arithmetic in a formula. Write I({meant})."
            )


def _outside_columns(formula: str, data: pd.DataFrame, context: Context) -> dict[str, Any]:
    """Match the caller's Series and frames to the data's rows, as formulaic goes by position."""
    return {
        name: match_labels(table, data.index, f"variable {name!r}").reset_index(drop=True)
        for name in formula_names(formula).difference(data.columns)
        if isinstance(table := context.get(name), pd.Series | pd.DataFrame)
        and len(table) == len(data)
    }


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
        hints += [
            f"Column {show(name)} is not numeric: it holds {first_text(data[name])}."
            for name in columns_used(formula, data)
            if name in factor and not is_numeric(data[name])
        ]
    if reason.startswith("Length of values"):
        hints.append("Make each variable a column of the data, so that its rows are matched.")
    if isinstance(error.__cause__, NameError) and len(data.columns):
        hints.append(f"The columns begin {', '.join(map(show, data.columns[:8]))}.")
    return ValueError(" ".join([f"Cannot evaluate the formula {formula!r}.", reason, *hints]))
