"""Sizes past which a table is refused before it takes memory. docs/limits.md lists every limit."""

import numpy as np
import pandas as pd

from sgdyn._base.checks import refuse_cells
from sgdyn._base.types import Floats

LARGEST_COUNT = 10**9
MOST_COUNTS = 10
MOST_REGRESSORS = 2000
MOST_DESIGN_CELLS = 500_000_000


def refuse_large_design(n_rows: int, n_columns: int, cause: str) -> None:
    """Refuse a design by its shape; `cause` is a sentence on what makes it wide."""
    if n_columns > MOST_REGRESSORS or n_rows * n_columns > MOST_DESIGN_CELLS:
        raise ValueError(
            f"The design would have {n_columns:,} columns on {n_rows:,} rows; the limits are "
            f"{MOST_REGRESSORS:,} columns and {MOST_DESIGN_CELLS:,} cells. {cause}"
        )


def require_counts(counts: Floats, labels: pd.DataFrame) -> None:
    """Refuse values that are not counts."""
    refuse_cells(
        counts < 0, counts, labels, "a count cannot be negative. Use NaN if it is missing."
    )
    refuse_cells(counts > np.floor(counts), counts, labels, "a count must be a whole number.")
    limit = f"the largest count allowed is {LARGEST_COUNT:,}."
    refuse_cells(counts > LARGEST_COUNT, counts, labels, limit)
