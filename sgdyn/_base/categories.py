"""Guards on the columns that a formula turns into dummies."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import pandas as pd

from sgdyn._base.checks import first_text, how_to_read, refuse_respellings, show
from sgdyn._base.formula_engine import unwrap
from sgdyn._base.wording import list_names

_CURRENCY = "(?:[$€£¥₹]|usd|eur|gbp|chf)?"
# Digits with the signs, separators and units that keep pandas from reading a number.
_NUMBER = (
    f"[-+(\u2212]?{_CURRENCY} ?[-\u2212]?[0-9.,'\u2019 ]*[0-9](?:e[-+]?[0-9]+)?"
    f" ?(?:[%k]|[mb]n?)? ?{_CURRENCY}[-)]?"
)
# A number between any two texts, as in "12.5 kg".
_WITH_UNIT = r"^(?P<before>\D*?)-?(?P<number>[0-9](?:[0-9.,' ]*[0-9])?)(?P<after>\D*)$"
# A few levels with one unit, such as 2, 4 and 6 cylinders, may well be meant as categories.
_MANY_LEVELS = 10
# What people, Excel and Stata write for a missing number.
_NO_VALUE = r"\W*|#.*|\.[a-z]|n[./]?[adm]\.?|nan|null|none|missing|unknown"


def is_declared(factor: str) -> bool:
    """Tell whether the user asked for a factor to be categorical."""
    return factor.startswith("C(")


def refuse_mistaken_levels(column: pd.Series, factor: str) -> None:
    """Refuse numbers left as text, and one level spelt in two ways, in a column of a factor."""
    if not is_declared(factor):
        refuse_numbers_as_text(column)
    refuse_respellings(pd.Index(column.unique()), column.name, "rename one")


def refuse_numbers_as_text(column: pd.Series) -> None:
    """Refuse a column of text in which half the levels, or half the rows, are numbers."""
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
            f"Column {show(column.name)} holds numbers as text: it has {first_text(column)}. "
            f"{how_to_read(column)} Write C({name}) if its values are categories."
        )


def refuse_new_levels(values: Mapping[str, Any], known: Mapping[str, list[Any]]) -> None:
    """Refuse a level that the sample lacked, which formulaic would code as the baseline."""
    for factor in filter(known.__contains__, values):
        refuse_unfitted(factor, levels(values[factor], is_categorical=True), known[factor])


def refuse_unfitted(name: Hashable, found: Collection[Any], fitted: Collection[Any]) -> None:
    """Refuse the levels of a variable in new data that are not among those of the fit."""
    if new := set(found).difference(fitted):
        raise ValueError(
            f"The new data hold categories that {show(name)} was not fitted on: "
            f"{list_names(sorted(map(show, new)))}."
        )


def levels(values: Any, is_categorical: bool = False) -> Collection[Any]:
    """Return the levels of an evaluated factor; a numeric factor has none.

    Unless the factor `is_categorical` already, unused categories count, as each gets a dummy.
    """
    values, declared = unwrap(values)
    if getattr(values, "ndim", 0) != 1:
        return ()
    if isinstance(values.dtype, pd.CategoricalDtype) and not is_categorical:
        return values.dtype.categories
    return pd.unique(values) if is_categorical or declared or values.dtype.kind in "OU" else ()
