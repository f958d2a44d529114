"""What absorbed effects add to the error of a prediction.

An effect is estimated from its level's few rows, so it has an error of its own, often the largest
part. It also moves against the slopes, which cancels most of their error.
"""

from collections.abc import Iterator

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import level_kernels
from sgdyn.sarmanov.data.absorbed import CountEffects
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec, NamedPredictor


def net_design(spec: CountSpec, rows: Rows, block: NamedPredictor) -> Floats:
    """Return a predictor's derivatives in its coefficients, once any effects have followed them."""
    design = rows.design(block.design)
    for effects, codes in _effects_in(spec, rows, block):
        design = design.copy()
        for responses, of_rows in zip(effects.responses, codes, strict=True):
            design[:, 1:] -= responses[of_rows]
    return design


def effect_variance(
    spec: CountSpec, rows: Rows, block: NamedPredictor, slopes: Floats, shares: Floats | None
) -> Floats | float:
    """Return what the effects in a predictor add to the variance of predictions.

    `slopes`, of shape (rows, columns), are the predictions' derivatives in it. With `shares` the
    rows are averaged. The part that all levels have in common is left to the intercept.
    """
    total: Floats | float = 0.0
    for effects, codes in _effects_in(spec, rows, block):
        common = effects.common_variance
        for values, variances, of_rows in zip(
            effects.values, effects.variances, codes, strict=True
        ):
            if shares is None:
                # A level without events has no finite effect, and so no standard error.
                of_level = np.where(np.isfinite(values), np.maximum(variances - common, 0), np.nan)
                total = total + slopes**2 * of_level[of_rows, None]
                continue
            columns = np.ascontiguousarray(slopes.T)
            sums = level_kernels.level_sums(np.array([of_rows]), len(variances), shares, columns)
            total = total + np.maximum(variances @ sums**2 - common * sums.sum(axis=0) ** 2, 0)
    return total


def _effects_in(
    spec: CountSpec, rows: Rows, block: NamedPredictor
) -> Iterator[tuple[CountEffects, Integers]]:
    """Yield the effects that enter a predictor, if any do, with the rows' levels."""
    if spec.layout.absorbed and rows.levels is not None:
        for effects, part in zip(spec.layout.absorbed.counts, spec.parameters.counts, strict=True):
            if part.start == block.params.start:
                yield effects, rows.levels.T
