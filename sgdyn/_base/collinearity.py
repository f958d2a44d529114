"""Refuses a design with a constant or collinear column, and names the columns at fault.

A column's *share* is the part of its variation that the earlier columns leave unexplained, 1 - R^2.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.linalg import qr, solve_triangular

from sgdyn._base.checks import show
from sgdyn._base.types import Floats

# A total that is stored with seven digits keeps less than this share beside its parts.
_LEAST_SHARE = 1e-11
# A year's square keeps less than this share beside the year, and correlates with it above 0.999.
_SMALL_SHARE, _RELATIVES_CORRELATION = 1e-5, 0.999
# What is left of a column must be this large beside the terms that cancel in it, or is rounding.
_LEAST_REMAINDER = 1e-12
# A model that only centres its columns loses the third digit of a standard error at this share.
_LEAST_CENTRED_SHARE = 2e-13
# Beyond this a coefficient's variance would overflow or vanish.
_LARGEST_SQUARE = 1e250
_ROWS_PER_CHUNK = 8192  # so that no copy of the whole design is made


@np.errstate(over="ignore", invalid="ignore")
def require_full_rank(values: Floats, names: Sequence[Hashable], *, center: bool) -> None:
    """Refuse a constant or collinear column of a finite matrix.

    With `center` every column must vary. Without it the first constant column is the intercept.
    """
    n_rows, n_columns = values.shape
    # Shifting by a row keeps a large mean, such as a year's, from hiding the variation.
    gram, total = np.zeros((n_columns, n_columns)), np.zeros(n_columns)
    for start in range(0, n_rows, _ROWS_PER_CHUNK):
        shifted = values[start : start + _ROWS_PER_CHUNK] - values[0]
        gram += shifted.T @ shifted
        total += np.ones(len(shifted)) @ shifted
    squares = np.diag(gram)
    in_range = (squares > 1 / _LARGEST_SQUARE) & (squares < _LARGEST_SQUARE)
    for column in np.flatnonzero(~in_range).tolist():
        if spread := np.ptp(values[:, column]):
            raise ValueError(f"Column {show(names[column])} varies by {spread:.3g}. Rescale it.")
    constant = squares <= n_rows * (1e-15 * values[0]) ** 2

    intercept = np.flatnonzero(constant & (values[0] != 0))[: 0 if center else 1]
    for column in sorted({*np.flatnonzero(constant)} - {*intercept}):
        raise ValueError(
            f"Column {show(names[column])} is constant ({values[0, column]:.10g} in every row "
            "used), so it carries no information. Leave it out."
        )
    gram -= np.outer(total, total) / n_rows
    if not (center or intercept.size):
        mean = values[0] + total / n_rows
        gram += n_rows * np.outer(mean, mean)
    varying = np.flatnonzero(~constant).tolist()
    if not _is_clearly_independent(gram[np.ix_(varying, varying)]):
        least = _LEAST_CENTRED_SHARE if center else 0
        _refuse_collinear(values, varying, names, center or bool(intercept.size), least)


def _is_clearly_independent(gram: Floats) -> bool:
    """Tell whether each column keeps a fair share of its variation, given the earlier ones."""
    scale = np.sqrt(np.diag(gram))
    try:
        root = np.linalg.cholesky(gram / np.outer(scale, scale))
    except np.linalg.LinAlgError:
        return False
    # The margin covers the digits that squaring the columns loses.
    return bool((np.diag(root) ** 2 > _SMALL_SHARE).all())


def _refuse_collinear(
    values: Floats, columns: list[int], names: Sequence[Hashable], has_intercept: bool, least: float
) -> None:
    """Name the first of some columns that the earlier ones explain, by a QR decomposition.

    A total stored with seven digits differs from the sum of its parts by about as little as a
    year's cube differs from a quadratic. But in the cube's case the square was nearly a line too,
    so the tolerance is taken relative to what was left of the column's closest relative.
    """
    origin = values[0, columns] * has_intercept
    root = np.zeros((len(columns) + has_intercept,) * 2)
    for start in range(0, len(values), _ROWS_PER_CHUNK):
        rows = values[start : start + _ROWS_PER_CHUNK, columns] - origin
        rows = np.column_stack([np.ones((len(rows), int(has_intercept))), rows])
        root = qr(np.vstack([root, rows]), mode="r")[0][: len(root)]
    root = root[-len(columns) :, -len(columns) :]
    spread = np.linalg.norm(root, axis=0)
    root, sizes = root / spread, 1 + abs(origin) * np.sqrt(len(values)) / spread
    shares = np.diag(root) ** 2
    for place in np.flatnonzero(shares < _SMALL_SHARE).tolist():
        weights = abs(solve_triangular(root[:place, :place], root[:place, place]))
        is_alike = abs(root[:, place] @ root[:, :place]) > _RELATIVES_CORRELATION
        relative = shares[:place][is_alike].min(initial=1)
        tolerance = _LEAST_SHARE * (relative if relative < _SMALL_SHARE else 1)
        rounding = _LEAST_REMAINDER * (sizes[place] + weights @ sizes[:place])
        if shares[place] < max(tolerance, rounding**2, least):
            partners = ", ".join(show(names[columns[j]]) for j in np.flatnonzero(weights > 1e-5))
            is_power = "**" in str(names[columns[place]])
            hint = " For high powers of a variable far from 0, use poly(x, degree)." * is_power
            raise ValueError(
                f"Column {show(names[columns[place]])} is collinear with {partners}. Leave one of "
                f"them out.{hint}"
            )
