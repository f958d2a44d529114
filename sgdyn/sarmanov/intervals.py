"""Predictions with standard errors and intervals, by the delta method."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit, stdtrit

from sgdyn._base.checks import align, require_alpha, to_floats
from sgdyn._base.types import Floats
from sgdyn._base.uncertainty import Uncertainty
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import NamedPredictor
from sgdyn.sarmanov.predict.effect_errors import effect_variance, net_design
from sgdyn.sarmanov.predict.laws import all_predictors, count_jet, law_of_rows
from sgdyn.sarmanov.predict.predictor import SCALES, Predictor, require_rows
from sgdyn.sarmanov.predict.row_slopes import row_slopes

_CELLS_PER_BATCH = 2**17  # so that the rows' moves stay in the cache

# Some predictors, each with the derivatives in it of some predictions, shape (rows, columns)
PredictorSlopes = list[tuple[NamedPredictor, Floats]]


@dataclass(frozen=True, repr=False)
class Prediction:
    """Predictions and their uncertainty.

    Intervals are formed on the log scale for means and variances, on the logit scale for
    probabilities, and on Fisher's for correlations. If a bound binds they span those around the
    one-step estimate too.

    Attributes
    ----------
    predicted, se : Series or DataFrame
    """

    predicted: Any
    se: Any
    _shift: Any
    _scale: str
    _quantiles: Callable[[float], Any] | None
    _df: float

    def _limit(self, level: float) -> Any:
        outwards = self._shift.clip(upper=0) if level < 0.5 else self._shift.clip(lower=0)
        return self._moved(outwards + stdtrit(self._df, level) * self.se)

    def _moved(self, move: Any) -> Any:
        value = self.predicted
        with np.errstate(all="ignore"):
            if self._scale == "log":
                return (value * np.exp(move / value)).where(value > 0, value)
            if self._scale == "logit":
                inside = (value > 0) & (value < 1)
                return expit(logit(value) + move / (value * (1 - value))).where(inside, value)
            if self._scale == "atanh":
                return np.tanh(np.arctanh(value) + move / (1 - value**2))
        return value + move

    def _side_by_side(self, tables: dict[str, Any]) -> pd.DataFrame:
        joined = pd.concat(tables, axis=1)
        if self.predicted.ndim == 1:
            return joined
        order = np.arange(joined.shape[1]).reshape(len(tables), -1).T.ravel()
        return joined.iloc[:, order].reorder_levels([*range(1, joined.columns.nlevels), 0], axis=1)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the ``lower`` and ``upper`` confidence limits of each prediction."""
        require_alpha(alpha)
        limits = {"lower": self._limit(alpha / 2), "upper": self._limit(1 - alpha / 2)}
        return self._side_by_side(limits)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions, their standard errors and their confidence limits.

        For rows' means, ``obs_ci_lower`` and ``obs_ci_upper`` are the fitted quantiles of the count
        itself. If a bound binds, ``one_step`` holds the prediction at the one-step estimate.
        """
        require_alpha(alpha)
        levels = {"lower": alpha / 2, "upper": 1 - alpha / 2}
        tables = {"predicted": self.predicted, "se": self.se}
        if np.nan_to_num(self._shift).any():
            tables["one_step"] = self._moved(self._shift)
        tables |= {f"ci_{side}": self._limit(level) for side, level in levels.items()}
        if self._quantiles is not None:
            tables |= {f"obs_ci_{side}": self._quantiles(level) for side, level in levels.items()}
        return self._side_by_side(tables)

    def _repr_html_(self) -> str:
        return self.summary_frame()._repr_html_()

    def __repr__(self) -> str:
        return repr(self.summary_frame())


def predict_with_errors(
    predictor: Predictor,
    known: Uncertainty,
    directions: Floats,
    shares: Floats | None,
    row_labels: Any = None,
) -> Prediction:
    """Compute `SarmanovResults.get_prediction`, for each row or for some averages of the rows.

    `known` is the parameters' uncertainty, and `directions` a square root of their covariance.
    `shares` are the rows' weights, shape (averages, rows).
    """
    spec, rows, params = predictor.spec, predictor.rows, known.estimates
    require_rows(rows)

    def label(values: Floats) -> Any:
        table = predictor.label(
            values, None if shares is None else pd.Index(["average"] * len(shares))
        )
        return table if row_labels is None else table.set_axis(row_labels)

    predicted, by_column = _with_slopes(predictor, params, known.errors)
    if np.isnan(directions).any():
        raise ValueError("This fit has no standard errors; see its summary.")
    # The one-step estimate's shift goes along as one more direction.
    moves = np.vstack([directions, known.shifts])
    found = []
    for slopes in by_column:
        given = [net_design(spec, rows, block) for block, _ in slopes], slopes, moves
        spread, shift = (
            _row_by_row(*given, spec.n_jobs) if shares is None else _averaged(*given, shares)
        )
        if spec.layout.absorbed:
            each = [None] if shares is None else shares
            added = [sum(effect_variance(spec, rows, *part, w) for part in slopes) for w in each]
            spread = np.sqrt(spread**2 + np.vstack(added))
        found.append((spread, shift))
    predicted = predicted if shares is None else shares @ predicted
    errors, shifts = (
        np.broadcast_to(np.hstack(x), predicted.shape) for x in zip(*found, strict=True)
    )

    def quantiles(level: float) -> Any:
        margins = law_of_rows(spec, params, rows).margins
        return label(np.column_stack([margin.ppf(level) for margin in margins]))

    of_counts = predictor.which == "mean" and predictor.is_by_count and shares is None
    return Prediction(
        label(predicted),
        label(errors.copy()),
        label(shifts.copy()),
        SCALES[predictor.which],
        quantiles if of_counts else None,
        known.df,
    )


def averaging_weights(rows: Rows, agg_weights: Any) -> Floats:
    """Return each row's share in an average, given any weights of the user's."""
    require_rows(rows)
    weights = rows.weights
    if agg_weights is not None:
        given = to_floats(align(agg_weights, rows.index, "agg_weights").to_frame())[rows.used, 0]
        if not (np.isfinite(given).all() and weights @ given):
            raise ValueError("agg_weights need a number in every row used, and a sum other than 0.")
        weights = weights * given
    return weights / weights.sum()


def _with_slopes(
    predictor: Predictor, params: Floats, errors: Floats
) -> tuple[Floats, Iterable[PredictorSlopes]]:
    """Return the predictions as (rows, columns), and the derivatives of each run of columns."""
    if not predictor.has_jets:
        return predictor(params), _slopes(predictor, params, errors)
    every, values, found = all_predictors(predictor.spec), [], []
    for column in predictor.by_column():
        jet = column.jet(params)
        values.append(jet.value)
        found.append(
            [
                (every[k], slopes[:, None])
                for k, slopes in zip(column.places, jet.gradient, strict=True)
            ]
        )
    return np.column_stack(values), found


def _slopes(predictor: Predictor, params: Floats, errors: Floats) -> Iterator[PredictorSlopes]:
    """Yield the derivatives of the predictions' columns: of each count's, or of all at once."""
    spec, rows, which = predictor.spec, predictor.rows, predictor.which
    if not predictor.is_by_count:
        every, found = all_predictors(spec), row_slopes(predictor, params, np.nan_to_num(errors))
        yield [(every[place], slopes) for place, slopes in found]
        return
    for k in range(len(spec.count_names)):
        if which == "linear":
            yield [(spec.predictors(k)[0], np.ones((len(rows), 1)))]
        else:
            gradient = count_jet(spec, params, rows, k, which).gradient
            yield list(zip(spec.predictors(k), gradient[..., None], strict=True))


def _averaged(
    designs: list[Floats], slopes: PredictorSlopes, moves: Floats, shares: Floats
) -> tuple[Floats, Floats]:
    """Return the errors of the columns' averages, and their shifts along the last of `moves`."""
    moved = np.zeros((len(shares), len(moves), slopes[0][1].shape[1]))
    for of_average, weights in zip(moved, shares, strict=True):
        for design, (block, values) in zip(designs, slopes, strict=True):
            of_average += moves[:, block.params] @ (design.T @ (weights[:, None] * values))
    return np.linalg.norm(moved[:, :-1], axis=1), moved[:, -1]


def _row_by_row(
    designs: list[Floats], slopes: PredictorSlopes, moves: Floats, n_jobs: int
) -> tuple[Floats, Floats]:
    """Return each prediction's error, and its shift along the last of `moves`."""
    n_rows, n_columns = slopes[0][1].shape

    def on_rows(part: slice) -> Floats:
        # Shape (rows, predictors, moves), and (rows, predictors, columns)
        moved = np.stack(
            [
                x[part] @ moves[:, block.params].T
                for x, (block, _) in zip(designs, slopes, strict=True)
            ],
            1,
        )
        gradient = np.stack([values[part] for _, values in slopes], axis=1)
        if n_columns == 1:
            along = np.einsum("npm,np->nm", moved[..., :-1], gradient[..., 0])
            errors = np.linalg.norm(along, axis=1, keepdims=True)
        else:
            covariance = moved[..., :-1] @ moved[..., :-1].swapaxes(1, 2)
            errors = np.sqrt(np.abs((gradient * (covariance @ gradient)).sum(axis=1)))
        return np.array([errors.T, np.einsum("np,npc->cn", moved[..., -1], gradient)])

    size = _CELLS_PER_BATCH // (len(slopes) * max(len(moves), n_columns)) + 1
    errors, shifts = in_batches(on_rows, n_rows, size, n_jobs)
    return errors.T, shifts.T
