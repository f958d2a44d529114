"""Formulas, on formulaic, made safe for missing values, repeated labels and new data."""

import ast
import warnings
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Token
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.context import capture_context

from sgdyn._base.checks import (
    first_text,
    is_numeric,
    refuse_cells,
    refuse_respellings,
    show,
    to_floats,
)
from sgdyn._base.types import Flags

Context = Mapping[str, Any]

# Digits with the signs, separators and units that keep pandas from reading a number.
_NUMBER_AS_TEXT = r"\s*[-+(\u2212]?[$€£]?\s*[\d.,' \xa0]*\d(?:[eE][-+]?\d+)?\s*[%)$€£]?\s*"


def caller_context() -> Context:
    """Return the variables in scope where the calling function was called."""
    return capture_context(2) or {}


def columns_used(formula: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that a formula reads."""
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
    return [name for name in data.columns if name in names]


def factor_columns(expression: str, data: pd.DataFrame) -> list[str]:
    """List the columns of `data` that one factor reads, given formulaic's text of it."""
    return [expression] if expression in data.columns else columns_used(f"{{{expression}}}", data)


def complete_rows(formula: str, data: pd.DataFrame) -> Flags:
    """Flag the rows that have every column that a formula reads."""
    return data[columns_used(formula, data)].notna().all(axis=1).to_numpy()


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
        terms = cls(formula, context=ChainMap(hidden, context))  # type: ignore[arg-type]
        matrix, spec = terms._materialize(data)
        terms.transform_state = spec.transform_state
        terms.categories = {
            factor: state["categories"]
            for factor, (kind, state) in spec.encoder_state.items()
            if kind is Factor.Kind.CATEGORICAL
        }
        # Keep what the formula needs, not the caller's whole scope.
        roots = {variable.split(".")[0] for variable in spec.variables_by_source.get("context", ())}
        terms.context = {name: terms.context[name] for name in roots if name in context}
        for factor in terms.categories.keys() & set(data.columns):
            _refuse_numbers_as_text(data[factor])
        for name in {name for factor in terms.categories for name in factor_columns(factor, data)}:
            if not isinstance(data[name].dtype, pd.CategoricalDtype):
                refuse_respellings(pd.Index(data[name].unique()), name, "use .astype('category')")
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
        with warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                return self._materialize(data)[0]
            except DataMismatchWarning as warning:
                unseen = str(warning).partition(": ")[2].rpartition(". They")[0]
                raise ValueError(
                    f"The new data hold categories that {self.formula!r} was not fitted on: "
                    f"{unseen}."
                ) from None

    def state(self) -> dict[str, Any]:
        """Return the constructor's arguments, less the user's own functions and variables."""
        return {
            "formula": self.formula,
            "transform_state": self.transform_state,
            "categories": self.categories,
            "row_by_row": self.row_by_row,
        }

    def _materialize(self, data: pd.DataFrame) -> tuple[pd.DataFrame, ModelSpec]:
        columns = {name: _plain_column(data[name]) for name in columns_used(self.formula, data)}
        try:
            spec = ModelSpec(
                Formula(self.formula),
                na_action="ignore",
                transform_state=dict(self.transform_state),
                encoder_state={
                    factor: (Factor.Kind.CATEGORICAL, {"categories": levels})
                    for factor, levels in self.categories.items()
                },
            )
            with np.errstate(all="ignore"):
                result = spec.get_model_matrix(
                    pd.DataFrame(columns, index=pd.RangeIndex(len(data))), context=self.context
                )
        except FormulaicError as error:
            blamed = columns if isinstance(error.__cause__, TypeError) else ()
            hints = [
                f" Column {show(name)} is not numeric: it holds {first_text(data[name])}."
                for name in blamed
                if name in str(error).partition(". [")[0] and not is_numeric(data[name])
            ]
            message = f"Cannot evaluate the formula {self.formula!r}. {error}{''.join(hints)}"
            raise ValueError(message) from error
        labelled = pd.DataFrame(result).set_axis(data.index)
        values = to_floats(labelled)
        refuse_cells(np.isnan(values), values, labelled, "the formula is undefined there.")
        return pd.DataFrame(values, data.index, labelled.columns, copy=False), result.model_spec


def _plain_column(column: pd.Series) -> pd.Series:
    """Give a column a dtype and an index that formulaic treats the same for any source."""
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if column.dtype.kind in "mM":
        return column
    if not is_numeric(column):
        return column.astype(object)
    if not isinstance(column.dtype, np.dtype) or column.dtype.kind == "O":
        column = pd.to_numeric(column.astype(object))
    # Narrow types would overflow or round inside I(x ** 2).
    wide = {"i": np.int64, "u": np.int64, "f": np.float64}.get(column.dtype.kind, column.dtype)
    return column.astype(wide)


def _refuse_numbers_as_text(column: pd.Series) -> None:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    shares = column.astype(str).value_counts(normalize=True)
    if shares[shares.index.str.fullmatch(_NUMBER_AS_TEXT)].sum() >= 0.5:
        raise ValueError(
            f"Column {show(column.name)} holds numbers as text, such as {first_text(column)}. "
            "Convert it (pandas.read_csv takes `thousands`, `decimal` and `na_values`), or write "
            f"C({column.name}) if its values are categories."
        )
