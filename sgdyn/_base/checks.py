"""Checks on users' tables and options. Each error names the column, row or option at fault."""

from collections.abc import Collection, Hashable, Sequence
from numbers import Integral
from typing import Any, TypeVar
from unicodedata import normalize

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_float_dtype

from sgdyn._base.types import Flags, Floats

Data = TypeVar("Data")

_NUMERIC_KINDS = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}
# Control characters, the soft hyphen, the zero-width space and the byte-order mark.
_INVISIBLE = "[\\x00-\\x1f\xad\u200b\ufeff]"
# Word and Excel put these in place of typed quotes and hyphens.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")


def show(value: Any) -> str:
    """Spell a label or a value for a message, without numpy's type names."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    return repr(str(value)) if isinstance(value, str) else str(value)


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse an option that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return an option as an int, refusing fractions and values outside [low, high]."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        span = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be a whole number {span}; got {show(value)}.")
    return int(value)


def require_flag(name: str, value: Any) -> bool:
    """Return an option as a bool, refusing all but True and False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def require_data(data: Data | None) -> Data:
    """Return a model's rows, refusing a question that needs them once they are gone."""
    if data is None:
        raise ValueError("This needs the data, which remove_data has dropped.")
    return data


def require_alpha(alpha: float) -> None:
    """Refuse a significance level outside (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, as 0.05 for 95%; got {show(alpha)}.")


def require_unique(names: Sequence[Hashable], what: str) -> None:
    """Refuse repeated names; `what` is their plural noun."""
    if len(set(names)) < len(names):
        index = pd.Index(names)
        repeated = index[index.duplicated()][0]
        raise ValueError(f"Two {what} are named {show(repeated)}. Rename one of them.")


def refuse_cells(bad: Flags, values: Floats, labels: pd.DataFrame, problem: str) -> None:
    """Raise for the first flagged cell, naming it by the columns and index of `labels`."""
    if bad.any():
        row, column = np.unravel_index(np.argmax(bad), bad.shape)
        count = np.count_nonzero(bad[:, column])
        more = f" (the first of {count:,} such rows)" if count > 1 else ""
        raise ValueError(
            f"Column {show(labels.columns[column])} is {values[row, column]:.10g} in row "
            f"{show(labels.index[row])}{more}: {problem}"
        )


def require_frame(data: Any) -> pd.DataFrame:
    """Return the data of a formula as a frame."""
    if isinstance(data, pd.Series):
        data = data.to_frame().T.infer_objects()
    elif isinstance(data, dict):
        data = pd.DataFrame([data] if all(map(np.isscalar, data.values())) else data)
    elif hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"Formulas need a pandas DataFrame; got {type(data).__name__}.")
    return data


def snapshot(data: pd.DataFrame, columns: Collection[Hashable]) -> pd.DataFrame:
    """Return a frame that later edits of `data` do not reach, copying as little as is safe.

    From version 3, pandas copies a shared column before either frame changes it. It cannot see an
    edit of an array that the frame was built on, so the given `columns` are copied outright.
    """
    # Replacing a column takes as long as copying this many cells.
    is_whole = int(pd.__version__.partition(".")[0]) < 3 or data.size < 20_000 * len(columns)
    kept = data.copy(deep=is_whole)
    kept.index, kept.columns = data.index.copy(deep=True), data.columns.copy(deep=True)
    for name in () if is_whole else columns:
        kept[name] = data[name].array.copy()
    return kept


def tidy(column: pd.Series) -> pd.Series:
    """Return a column without Arrow's types, and with every missing value visible to `isna`.

    Stata and spreadsheets leave a missing label blank, and a nullable float can hold NaN.
    """
    if isinstance(column.dtype, pd.ArrowDtype):
        values = column.array.__arrow_array__().to_pandas(integer_object_nulls=True)
        if isinstance(values.dtype, pd.CategoricalDtype) and not values.cat.ordered:
            values = values.astype(object)  # a dictionary is only a way of storing them
        column = values.set_axis(column.index).rename(column.name)
    if is_float_dtype(column.dtype) and not isinstance(column.dtype, np.dtype):
        return column.astype(np.float64)
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.PeriodDtype):
        return column
    blanks = [text for text in column.unique() if isinstance(text, str) and not text.strip()]
    return column.mask(column.isin(blanks)) if blanks else column


def match_labels(table: Any, index: pd.Index, role: str) -> Any:
    """Return the rows of a Series or a frame in the order of an index."""
    if table.index.equals(index):
        return table
    if table.index.has_duplicates or index.has_duplicates:
        problem = "labels repeat, so the rows cannot be matched"
    elif (absent := ~index.isin(table.index)).any():
        problem = f"it lacks row {show(index[absent.argmax()])}"
    else:
        return table.reindex(index)
    raise ValueError(
        f"The {role} and the data have different indexes, and {problem}. Take both from one "
        "frame, or pass an array in the order of the data's rows."
    )


def align(
    column: Any, index: pd.Index, role: str, labelled: bool = True, used: Flags | None = None
) -> pd.Series:
    """Return one value for each row of an index, or for each that is `used`.

    A Series is matched by its labels, if the rows are `labelled` by the user. Anything else is
    matched by position, among all the rows or among those used.
    """
    if isinstance(column, str):
        raise TypeError(f"Give the {role} itself, such as data[{column!r}], and not its name.")
    wanted = index if used is None else index[used]
    if labelled and isinstance(column, pd.Series) and not column.index.equals(index):
        column = match_labels(column, wanted, role)
    if np.ndim(column) != 1 or len(column) not in (len(index), len(wanted)):
        raise ValueError(
            f"The {role} needs one value for each of {len(index):,} rows; got shape "
            f"{np.shape(column)}."
        )
    name = getattr(column, "name", None)
    series = pd.Series(column, name=role if name is None else name)
    return tidy((series if len(series) == len(wanted) else series[used]).set_axis(wanted))


def plain_spelling(labels: pd.Index) -> pd.Index:
    """Spell labels alike if they differ in case, spaces, quotes, leading zeros or a full stop."""
    text = labels.astype(str).str.normalize("NFKC").str.casefold().str.translate(_TYPOGRAPHY)
    text = text.str.split().str.join(" ").str.replace(_INVISIBLE, "", regex=True).str.rstrip(". ")
    return text.str.replace(r"^0*(\d+)(?:\.0)?$", r"\1", regex=True)


def refuse_respellings(labels: pd.Index, name: Hashable, remedy: str) -> None:
    """Refuse distinct labels of a column that have the same `plain_spelling`."""
    if labels.dtype.kind == "O" and (plain := plain_spelling(labels)).has_duplicates:
        one, other, *_ = labels[plain == plain[plain.duplicated()][0]]
        both = f"{show(one)} and {show(other)}"
        if normalize("NFC", both).translate(_TYPOGRAPHY) != both:  # or the two would look the same
            both = f"{one!a} and {other!a}"
        raise ValueError(
            f"Column {show(name)} holds both {both}. Spell them in one way, as with "
            f".str.normalize('NFKC').str.strip().str.lower(), or {remedy} if they differ."
        )


def _unreadable(column: pd.Series) -> pd.Series:
    """Flag, among a column's values that are not missing, those that spell no number."""
    return pd.to_numeric(tidy(column).dropna().astype(object), errors="coerce").isna()


def first_text(column: pd.Series) -> str:
    """Describe what keeps a column from being numeric."""
    present, unreadable = tidy(column).dropna().astype(object), _unreadable(column).to_numpy()
    if not unreadable.any() and any(isinstance(value, str) for value in present):
        return "digits that are stored as text"
    position = int(unreadable.argmax())
    return f"{show(present.iloc[position])} in row {show(present.index[position])}"


def how_to_read(column: pd.Series) -> str:
    """Say how to turn this column of text into numbers."""
    unreadable = _unreadable(column).to_numpy()
    skip = "pandas.read_csv and read_excel skip it with `skiprows=[1]`."
    if not unreadable.any():
        # The row at fault is gone already if it lacked another column's value.
        cause = "A row of units below a file's header has this effect"
        return f"{cause}: {skip} Or else convert the column with pandas.to_numeric."
    if unreadable[0] and len(unreadable) > 2 and not unreadable[2:].any():
        return f"If that is a row of units or a second header, {skip} If not, see `na_values`."
    return (
        "To convert it, pandas.read_csv takes `thousands`, `decimal` and `na_values`, and "
        "read_stata takes `convert_categoricals=False`."
    )


def emptiest(columns: pd.DataFrame) -> str:
    """Name the column with the fewest values, for an error that no row has them all."""
    filled = [tidy(column).count() for _, column in columns.items()]
    name = columns.columns[int(np.argmin(filled))]
    return f"Column {show(name)} has a value in {min(filled):,} rows."


def is_numeric(column: pd.Series) -> bool:
    """Tell whether a column holds numbers or booleans, under any dtype."""
    values = tidy(column).dropna()
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.cat.remove_unused_categories().cat.categories
    return not len(values) or infer_dtype(values) in _NUMERIC_KINDS


def to_floats(frame: pd.DataFrame, copy: bool = False) -> Floats:
    """Return a frame's values with NaN for missing cells, refusing text and infinities.

    Without `copy` the result may be a read-only view of the frame.
    """
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        values = frame.to_numpy(np.float64, copy=copy)
    else:
        values = np.empty(frame.shape)
        for position, (name, column) in enumerate(frame.items()):
            if not is_numeric(column):
                raise ValueError(
                    f"Column {show(name)} must be numeric, but holds {first_text(column)}. "
                    f"{how_to_read(column)}"
                )
            numbers = column if column.dtype.kind in "iuf" else tidy(column).astype(object)
            values[:, position] = numbers.to_numpy(np.float64, na_value=np.nan)
    refuse_cells(np.isinf(values), values, frame, "values must be finite.")
    return values
