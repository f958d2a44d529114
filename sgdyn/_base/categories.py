"""Guards on the columns that a formula turns into dummies."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from sgdyn._base.checks import HOW_TO_READ_NUMBERS, first_text, refuse_respellings, show
from sgdyn._base.limits import refuse_large_design

_CURRENCY = "(?:[$€£¥₹]|usd|eur|gbp|chf)?"
# Digits with the signs, separators and units that keep pandas from reading a number.
_NUMBER = (
    f"[-+(\u2212]?{_CURRENCY} ?[-\u2212]?[0-9.,'\u2019 ]*[0-9](?:e[-+]?[0-9]+)?"
    f" ?(?:[%k]|[mb]n?)? ?{_CURRENCY}[-)]?"
)
_WITH_UNIT = r"^(?P<before>\D*?)-?(?P<number>[0-9](?:[0-9.,' ]*[0-9])?)(?P<after>\D*)$"
_MANY_LEVELS = 10
# What people, Excel and Stata write for a missing number.
_NO_VALUE = r"\W*|#.*|\.[a-z]|n[./]?[adm]\.?|nan|null|none|missing|unknown"


def is_declared(factor: str) -> bool:
    """Tell whether the user asked for a factor to be categorical."""
    return factor.startswith("C(")


def refuse_mistaken_levels(column: pd.Series, factor: str) -> None:
    """Refuse numbers left as text, and one level spelt in two ways, in a column of a factor."""
    if not is_declared(factor):
        _refuse_numbers_as_text(column)
    refuse_respellings(pd.Index(column.unique()), column.name, "rename one")


def _refuse_numbers_as_text(column: pd.Series) -> None:
    counts = column.value_counts()
    counts = counts[counts > 0]
    is_text = [isinstance(level, str) for level in counts.index]
    text = counts.index.astype(str).str.normalize("NFKC").str.strip().str.lower()
    is_code = isinstance(column.dtype, pd.CategoricalDtype) and text.str.isdigit().all()
    if is_code or not any(is_text):
        return
    stated = ~text.str.fullmatch(_NO_VALUE)
    numbers, rows = text[stated].str.fullmatch(_NUMBER), counts.to_numpy()[stated]
    if len(numbers) >= _MANY_LEVELS:
        # Any other unit counts too, if the levels share it. "Region 7" is a name, though.
        parts = text[stated].str.extract(_WITH_UNIT)
        measured = parts.number.str.contains("[.,]", na=False) | (parts.before == "")
        units = (parts.before + "|" + parts.after).where(measured)
        if units.notna().any():
            numbers = numbers | (units == units.mode()[0]).to_numpy()
    if numbers.any() and max(numbers.mean(), rows[numbers].sum() / rows.sum()) >= 0.5:
        name = column.name if str(column.name).isidentifier() else f"`{column.name}`"
        raise ValueError(
            f"Column {show(column.name)} holds numbers as text, such as {first_text(column)}. "
            f"Convert it ({HOW_TO_READ_NUMBERS}), or write C({name}) if its values are categories."
        )


def refuse_too_many_dummies(
    formula: Formula, data: pd.DataFrame, context: Mapping[str, Any]
) -> None:
    """Refuse a formula whose levels would fill the memory, before any dummy is made."""
    factors = dict.fromkeys(factor for term in formula for factor in term.factors)
    levels = {factor.expr: len(_levels(factor, data, context, {})) for factor in factors}
    width = sum(
        math.prod(max(levels[factor.expr] - 1, 1) for factor in term.factors) for term in formula
    )
    widest = max(levels, key=levels.__getitem__, default=None)
    if widest is None or not levels[widest]:
        return
    try:
        refuse_large_design(len(data), width, f"{show(widest)} has {levels[widest]:,} levels.")
    except ValueError:
        if widest in data:
            _refuse_numbers_as_text(data[widest])
        raise


def refuse_new_levels(
    formula: Formula,
    data: pd.DataFrame,
    context: Mapping[str, Any],
    state: dict[str, Any],
    known: dict[str, list[Any]],
) -> None:
    """Refuse a level that the sample lacked, which formulaic would code as the baseline."""
    for factor in {factor for term in formula for factor in term.factors if factor.expr in known}:
        levels = _levels(factor, data, context, state, is_categorical=True)
        if new := list(set(levels).difference(known[factor.expr])):
            raise ValueError(
                f"The new data hold categories that {show(factor.expr)} was not fitted on: "
                f"{', '.join(sorted(map(show, new))[:8])}."
            )


def _levels(
    factor: Factor,
    data: pd.DataFrame,
    context: Mapping[str, Any],
    state: dict[str, Any],
    is_categorical: bool = False,
) -> Collection[Any]:
    """Return the levels of a factor in some data; a numeric factor has none."""
    values = data.get(factor.expr, context.get(factor.expr))
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        # formulaic reports any failure when it evaluates the factor itself.
        with suppress(Exception):
            scope = {**TRANSFORMS, **context, **data}
            values = stateful_eval(factor.expr, scope, None, dict(state), None)
    values = getattr(values, "__wrapped__", values)
    if not isinstance(values, pd.Series | pd.Categorical | np.ndarray) or values.ndim != 1:
        return ()
    is_categorical |= is_declared(factor.expr) or values.dtype.kind in "OU"
    return pd.unique(values) if is_categorical else ()
