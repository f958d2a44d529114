"""Sizes past which a table is refused before it takes memory. docs/limits.md lists every limit."""

MOST_REGRESSORS = 2000
MOST_DESIGN_CELLS = 500_000_000


def refuse_large_design(n_rows: int, n_columns: int, cause: str) -> None:
    """Refuse a design by its shape; `cause` is a sentence on what makes it wide."""
    if n_columns > MOST_REGRESSORS or n_rows * n_columns > MOST_DESIGN_CELLS:
        raise ValueError(
            f"The design would have {n_columns:,} columns on {n_rows:,} rows; the limits are "
            f"{MOST_REGRESSORS:,} columns and {MOST_DESIGN_CELLS:,} cells. {cause}"
        )
