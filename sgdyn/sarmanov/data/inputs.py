"""Users' tables, vectors and per-count options, brought to one form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import align, refuse_cells, show, to_floats
from sgdyn._base.formulas import Context, Terms, columns_used
from sgdyn._base.limits import MOST_COUNTS, Width
from sgdyn._base.plain_sums import summed_names
from sgdyn._base.types import Flags, Floats


def has_names(table: Any) -> bool:
    """Tell whether a table names its columns."""
    if isinstance(table, pd.DataFrame):
        return not isinstance(table.columns, pd.RangeIndex)
    return isinstance(table, pd.Series) and table.name is not None


def as_frame(table: Any, prefix: str) -> pd.DataFrame:
    """Return a table as a frame, numbering the columns after `prefix` if it has no names."""
    if np.ndim(table) not in (1, 2):
        raise ValueError(
            f"Expected a table with one row an observation; got shape {np.shape(table)}."
        )
    frame = pd.DataFrame(table, copy=False)
    if has_names(table):
        return frame
    width = frame.shape[1]
    names = [f"{prefix}{k + 1}" for k in range(width)] if width > 1 else [prefix]
    frame = frame.copy(deep=False)  # `set_axis` would copy the values under pandas 2
    frame.columns = names
    return frame


def common_index(inputs: Sequence[Any], frames: Sequence[pd.DataFrame]) -> pd.Index:
    """Return the index of tables that must have the same rows; `frames` are their conversions."""
    lengths = [len(frame) for frame in frames]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The counts and designs must have the same rows, but their lengths are {lengths}."
        )
    indexes = [table.index for table in inputs if isinstance(table, pd.Series | pd.DataFrame)]
    for index in indexes[1:]:
        if not index.equals(first := indexes[0]):
            row = int(np.argmax(index.to_numpy(object) != first.to_numpy(object)))
            raise ValueError(
                f"The inputs have different indexes: position {row:,} is labelled "
                f"{show(first[row])} in one and {show(index[row])} in another. Take them from one "
                "frame, or align them with .loc."
            )
    return indexes[0] if indexes else frames[0].index


def per_count(value: Any, n_counts: int, what: str) -> list[Any]:
    """Return an option's value for each count, given one for all or a list."""
    if not isinstance(value, list | tuple):
        return [value] * n_counts
    if len(value) != n_counts:
        raise ValueError(
            f"Give one {what}, or one for each of {n_counts} counts; got {len(value)}."
        )
    return list(value)


def designs_per_count(exog: Any, n_counts: int) -> list[Any]:
    """Return each count's design. A list of lists is one design, and a list of arrays several."""
    if isinstance(exog, list | tuple) and not all(
        item is None or getattr(item, "ndim", 0) for item in exog
    ):
        return [exog] * n_counts
    return per_count(exog, n_counts, "design")


def vectors_per_count(value: Any, n_counts: int, what: str) -> list[Any]:
    """Return each count's offset or exposure: None, a number, a column's name or a vector."""
    if isinstance(value, list | tuple):
        if all(
            item is not None and not isinstance(item, str) and not np.ndim(item) for item in value
        ):
            return [np.asarray(value)] * n_counts
    elif np.ndim(value) == 2:
        columns = [column for _, column in value.items()] if hasattr(value, "items") else [*value.T]
        value = columns if len(columns) > 1 else columns[0]
    return per_count(value, n_counts, what)


def read_vector(value: Any, what: str, index: pd.Index, data: Any, labelled: bool) -> Floats:
    """Return one number a row, with NaN where it is missing.

    A string names a column of `data`. With `labelled`, a Series is matched to `index`.
    """
    if isinstance(value, str):
        if not isinstance(data, pd.DataFrame) or value not in data:
            raise ValueError(f"The data lack the column {show(value)}, which is the {what}.")
        value = data[value]
    elif not np.ndim(value):
        value = np.full(len(index), value)
    elif np.shape(value)[1:] == (1,):
        value = value.iloc[:, 0] if isinstance(value, pd.DataFrame) else np.ravel(value)
    role = f"{what} vector" if what.endswith("weights") else what
    frame = align(value, index, role, labelled).to_frame()
    values = to_floats(frame)
    if what == "exposure":
        refuse_cells(values <= 0, values, frame, "an exposure must be positive. Drop such rows.")
    elif what == "freq_weights":
        problem = "a frequency weight counts rows, so it must be a whole number, 0 or more."
        problem += " Give sampling or decay weights as weights=."
        refuse_cells((values < 0) | (values % 1 > 0), values, frame, problem)
    elif what == "weights":
        refuse_cells(values < 0, values, frame, "a weight cannot be negative.")
    return np.ascontiguousarray(values[:, 0])


def read_vectors(
    values: Sequence[Any], what: str, index: pd.Index, data: Any, labelled: bool
) -> list[Floats | None]:
    """Read each count's vector, once for the counts that share it."""
    distinct = {id(value): value for value in values if value is not None}
    read = {key: read_vector(value, what, index, data, labelled) for key, value in distinct.items()}
    return [read.get(id(value)) for value in values]


def present(arrays: Sequence[Floats | None], n_rows: int) -> Flags:
    """Flag the rows in which no array has a missing value."""
    used = np.ones(n_rows, bool)
    for array in arrays:
        if array is not None and (missing := np.isnan(array)).any():
            used &= ~missing.reshape(n_rows, -1).any(axis=1)
    return used


def keep(arrays: Sequence[Any], used: Flags) -> list[Any]:
    """Copy the flagged rows of each array that is not None, so that later edits do not reach them.

    Counts that share an array go on sharing it.
    """
    distinct = {id(array): array for array in arrays if array is not None}
    kept = {key: array.copy("K") if used.all() else array[used] for key, array in distinct.items()}
    return [kept.get(id(array)) for array in arrays]


def learn_counts(left: str, data: pd.DataFrame, context: Context) -> tuple[Terms, pd.DataFrame]:
    """Evaluate the left side of a formula on the estimation sample."""
    limit = Width(MOST_COUNTS, "counts")
    return Terms.learn(f"0 + {left}", _as_numbers(left, data), context, limit)


def read_counts(left: Terms, data: pd.DataFrame, context: Context) -> pd.DataFrame:
    """Evaluate a left side on new rows. `context` has the functions that saving dropped."""
    return left.borrowing(context).evaluate(_as_numbers(left.formula, data))


def _as_numbers(left: str, data: pd.DataFrame) -> pd.DataFrame:
    """Return data in which the columns of a left side are numbers, whatever their dtype."""
    names = columns_used(left, data)
    dtypes = [data[name].dtype for name in names]
    if summed_names(left) and all(isinstance(d, np.dtype) and d.kind in "iuf" for d in dtypes):
        return data
    columns = data[names]
    return pd.DataFrame(to_floats(columns), columns.index, columns.columns)
