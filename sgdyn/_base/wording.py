"""Lists and numbers in the sentences of errors and notes."""

from collections.abc import Iterable

import pandas as pd

from sgdyn._base.checks import show

_MOST_NAMES = 8  # about two lines of a note


def list_names(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    """Join a few names and count the rest, as in "a, b and 12 more"."""
    names = list(names)
    rest = len(names) - most
    return ", ".join(names[:most]) + f" and {rest:,} more" * (rest > 0)


def first_columns(data: pd.DataFrame) -> str:
    """Name a table's first columns, for a user who has misspelt one."""
    return ", ".join(map(show, data.columns[:_MOST_NAMES]))


def counted(number: float, noun: str) -> str:
    """Return a whole number with its noun, as "1 row" or "1,200 rows"."""
    return f"{number:,.0f} {noun}{'s' * bool(number != 1)}"
