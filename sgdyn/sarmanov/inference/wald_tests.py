"""statsmodels' tests of linear hypotheses, made to hold when the dependence is on its bound.

A test rejects only what every point between the constrained and the one-step estimate rejects.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.types import Floats


class SpanningContrast(ContrastResults):
    """statsmodels' t test, made to span its results at the two estimates."""

    def __init__(self, fitted: ContrastResults, stepped: ContrastResults) -> None:
        self.__dict__.update(vars(fitted))
        self._tests = fitted, stepped
        nearest = np.clip(0, *np.sort([fitted.statistic, stepped.statistic], axis=0))
        self.statistic = self.tvalue = nearest
        self.pvalue = np.squeeze(2 * self.dist.sf(np.abs(nearest), *self.dist_args))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the limits, one row a hypothesis."""
        both = np.array([test.conf_int(alpha) for test in self._tests])
        return np.column_stack([both[..., 0].min(axis=0), both[..., 1].max(axis=0)])


def matrix_of(restrictions: Any) -> Floats:
    """Return R, given it alone or with the q of R params = q."""
    given = restrictions[0] if isinstance(restrictions, tuple) else restrictions
    try:
        matrix = np.atleast_2d(np.asarray_chkfinite(given, float))
    except (TypeError, ValueError):
        raise ValueError(
            "Give hypotheses as text, a list of texts, a matrix R of finite numbers, or (R, q)."
        ) from None
    return matrix


def well_conditioned(
    restrictions: Any, directions: Floats, jointly: bool
) -> tuple[Any, Floats, Floats]:
    """Restate linear hypotheses so that statsmodels loses no digits to units or collinearity.

    The new parameters are the restricted combinations themselves, made uncorrelated if they are
    tested `jointly`. Returns the new hypotheses, their covariance, and the map to them.
    """
    matrix, values = restrictions if isinstance(restrictions, tuple) else (restrictions, 0.0)
    matrix, size = np.atleast_2d(np.asarray(matrix, float)), directions.shape[1]
    if matrix.shape[1] != size or len(matrix) > size or np.isnan(directions).any():
        return restrictions, directions.T @ directions, np.eye(size)
    values, moves = np.broadcast_to(np.ravel(values), len(matrix)), matrix @ directions.T
    if jointly:
        sizes = np.linalg.norm(moves, axis=1) + 1e-300
        axes, spreads, _ = np.linalg.svd(moves / sizes[:, None], len(moves) > len(directions))
        spreads = np.pad(spreads, (0, len(axes) - len(spreads)))
        # A hypothesis that repeats the others keeps no variance, and statsmodels says so.
        turn = axes.T / sizes / np.where(spreads > 1e-12, spreads, 1)[:, None]
        matrix, values, moves = turn @ matrix, turn @ values, turn @ moves
    padding = (0, size - len(matrix))
    picks = np.eye(len(matrix), size)
    return (picks, values), np.pad(moves @ moves.T, padding), np.pad(matrix, [padding, (0, 0)])


def weakest_wald_test(test_at: Callable[[float], ContrastResults]) -> ContrastResults:
    """Return the test with the least statistic, which is quadratic in the share of the step."""
    start, middle, end = (float(np.squeeze(test_at(share).statistic)) for share in (0, 0.5, 1))
    bend, slope = 2 * (start - 2 * middle + end), 4 * middle - 3 * start - end
    return test_at(float(np.clip(-slope / (2 * bend), 0, 1)) if bend > 0 else 0.0)
