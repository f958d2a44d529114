"""The formula that lists a panel's variables."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.categories import is_declared
from sgdyn._base.checks import (
    first_text,
    how_to_read,
    is_numeric,
    require_unique,
    show,
    to_floats,
)
from sgdyn._base.formula_engine import FormulaError, tokenize
from sgdyn._base.formulas import Context, Terms, columns_used, spread_design
from sgdyn._base.limits import Width
from sgdyn._base.types import Flags
from sgdyn._native import hmm_kernels
from sgdyn.hmm.data.levels import MOST_LEVELS

_LIMIT = Width(hmm_kernels.MOST_VARIABLES, "variables")
_LEVELS = Width(MOST_LEVELS, "levels")
_FEW_LEVELS = 20  # Text with more distinct values is likelier to be numbers that were not read.


@dataclass
class Variables:
    """One formula a variable, so that a missing cell spoils only the variables that read it."""

    terms: list[Terms]

    @classmethod
    def learn(cls, formula: str, data: pd.DataFrame, context: Context) -> tuple[Self, pd.DataFrame]:
        """Evaluate a sum of variables on the estimation sample."""
        terms, parts = [], []
        for expression in _split(formula):
            declared = is_declared(re.sub(r"^(lag\()+", "", expression))
            text, limit = (f"0 + {expression}", _LEVELS) if declared else (expression, _LIMIT)
            columns, rows = _inputs(text, data)
            if not rows.any():
                raise ValueError(f"Variable {show(expression)} is missing in every row.")
            term, values = Terms.learn(text, columns, context, limit)
            if term.categories and not declared:
                raise ValueError(
                    f"Variable {show(expression)} is categorical; write C({expression}), or make "
                    "it numeric."
                )
            terms.append(term)
            parts.append(_spread(term, values, rows))
        return cls(terms), pd.concat(parts, axis=1).set_axis(data.index)

    def evaluate(self, data: pd.DataFrame, context: Context) -> pd.DataFrame:
        """Evaluate the variables on new rows. `context` has the functions that saving dropped."""
        parts = []
        for term in self.terms:
            columns, rows = _inputs(term.formula, data)
            values = term.borrowing(context).evaluate(columns)
            parts.append(_spread(term, values, rows))
        return pd.concat(parts, axis=1).set_axis(data.index)

    def state(self) -> list[dict[str, Any]]:
        """Return the arguments of each of the terms."""
        return [term.state() for term in self.terms]


def _spread(term: Terms, values: pd.DataFrame, rows: Flags) -> pd.DataFrame:
    """Give a variable all the rows, and turn a categorical one's dummies into one column."""
    if not term.categories:
        return spread_design(values, rows)
    ((name, levels),) = term.categories.items()
    if values.shape[1] != len(levels) or (values.sum(axis=1) != 1).any():
        raise ValueError(f"Variable {show(name)} has a value that is none of its levels.")
    codes = np.full(len(rows), -1)
    codes[rows] = values.to_numpy().argmax(axis=1)
    return pd.DataFrame({name: pd.Categorical.from_codes(codes, levels)})


def _inputs(expression: str, data: pd.DataFrame) -> tuple[pd.DataFrame, Flags]:
    """Return the complete rows of the columns that an expression reads, and which rows they are."""
    columns = data[columns_used(expression, data)]
    if (name := expression.strip("`")) in columns:
        if not is_numeric(columns[name]) and 1 < columns[name].nunique() <= _FEW_LEVELS:
            raise ValueError(
                f"Column {show(name)} must be numeric, but holds {first_text(columns[name])}. "
                f"{how_to_read(columns[name])} Write C({expression}) for categories."
            )
        columns = pd.DataFrame(to_floats(columns), columns.index, columns.columns)
    rows = columns.notna().all(axis=1).to_numpy()
    return columns.loc[rows], rows


def _split(formula: str) -> list[str]:
    """Cut a formula at its plus signs, refusing the operators that mean something else there."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be a string such as 'a + b'; got {formula!r}.")
    formula = formula.strip().removeprefix("~")
    try:
        tokens = tokenize(formula)
    except FormulaError as error:
        raise ValueError(f"Cannot read the formula {formula!r}: {error}") from error
    expressions = []
    for position, token in enumerate(tokens):
        if token.text == "~":
            raise ValueError("The formula is a list of variables, such as 'a + b', with no '~'.")
        if position % 2 and token.text != "+" and token.kind != "operator":
            raise ValueError(
                f"The formula needs a '+' before {token.text!r}. A name with spaces or signs "
                "goes in backticks, as in `net income`."
            )
        is_variable = token.kind in ("name", "python")
        if not (token.text == "+" if position % 2 else is_variable):
            raise ValueError(
                f"A bare {token.text!r} is not arithmetic in a formula. Wrap the expression in "
                "I(...), as in I(cost / assets), or put a name that contains it in backticks."
            )
        if token.kind == "name":
            expressions.append(token.text if token.text.isidentifier() else f"`{token.text}`")
        elif is_variable:
            is_call = len(tokenize(token.text)) == 1
            expressions.append(token.text if is_call else f"{{{token.text}}}")
    if len(tokens) % 2 == 0:
        raise ValueError(f"The formula {formula!r} must end with a variable.")
    require_unique(expressions, "variables")
    return expressions
