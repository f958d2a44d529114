"""Derivatives of a prediction in each row's linear predictors, by central differences.

A row depends on the parameters only through its own predictors. So one nudge of a predictor serves
all rows and all of its coefficients, and the work does not grow with the number of regressors.
"""

from collections.abc import Collection, Iterator

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Floats
from sgdyn.counts.joint.law import COPULA
from sgdyn.counts.numerics.jets import Jet
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.predict.laws import NO_NUDGES, Nudges, all_predictors, count_law
from sgdyn.sarmanov.predict.predictor import Predictor, StepsInRows

# Steps, as shares of the distance over which a prediction bends. The first leaves seven digits of a
# slope, and four of a curvature. The second stands above the errors of lattices and grouped tables.
_FINE_STEP, _COARSE_STEP = 3e-4, 2e-2
_GROUPED_VARIANCE = 1e4  # a count with about this variance, or more, has a grouped table


def row_slopes(
    predictor: Predictor, params: Floats, errors: Floats
) -> Iterator[tuple[int, Floats]]:
    """Yield each predictor that matters, with the predictions' slopes in it, as (rows, columns).

    `errors` are the parameters' standard errors.
    """
    steps = _steps(predictor, params, errors)(predictor.rows, NO_NUDGES)
    with Progress(len(steps), "Derivatives", None) as progress:
        for place, step in steps.items():
            above, below = (predictor(params, {place: sign * step}) for sign in (1, -1))
            progress.advance()
            yield place, (above - below) / (2 * step[:, None])


def row_jet(predictor: Predictor, params: Floats, errors: Floats, bent: Collection[int]) -> Jet:
    """Return a prediction of one number a row as a jet in its `places`, as `Predictor.jet` does."""
    if predictor.has_jets:
        return predictor.jet(params, bent)
    return predictor.jet_by_differences(params, _steps(predictor, params, errors), bent)


def _steps(predictor: Predictor, params: Floats, errors: Floats) -> StepsInRows:
    """Choose a step in each predictor that can move the prediction, for all rows or for each."""
    spec, rows, every = predictor.spec, predictor.rows, all_predictors(predictor.spec)
    share = _COARSE_STEP if predictor.is_rough else _FINE_STEP
    steps: dict[int, Floats] = {}
    for place in predictor.places:
        named, role = every[place], spec.parameters.blocks[place].role
        lone, values = named.design is None, params[named.params]
        if lone and not errors[named.params].any():
            continue
        reach: Floats = np.ones(1)
        if role == "dispersion" and lone:
            reach = values
        elif role == "dependence" and spec.kernel != COPULA:
            sizes = np.abs(values) + errors[named.params]
            reach = np.abs(rows.design(named.design)).max(axis=0)[None] @ sizes
        elif role == "dependence" and lone:
            reach = 1 - np.abs(values)
        if reach.all():
            steps[place] = share * reach

    def in_rows(some: Rows, nudges: Nudges) -> Nudges:
        return steps | {
            place: share * _mean_reach(predictor, params, some, owner, nudges)
            for place, (role, owner, _) in enumerate(spec.parameters.blocks)
            if role == "mean" and place in steps
        }

    return in_rows


def _mean_reach(
    predictor: Predictor, params: Floats, rows: Rows, count: int, nudges: Nudges
) -> Floats:
    """Return the distance in a count's log mean over which predictions bend, in each row."""
    spec = predictor.spec
    law = count_law(spec, params, rows, count, nudges=nudges)
    variance = np.abs(law.variance().value)
    # A large count's probabilities move when its mean moves by a standard deviation.
    spread = np.sqrt(variance) / (law.mean().value + 1e-300)
    if predictor.which == "correlation":
        # Its correlations do not, and a short step would magnify the errors of grouped tables.
        spread = spread + variance / _GROUPED_VARIANCE
    # The lesser of that and 1, without a kink that would spoil a grid of differences
    reach: Floats = np.where(spread > 0, ((spread + _FINE_STEP) ** -4 + 1) ** -0.25, 1)
    if spec.equations[count].scaled:
        reach /= min(params[spec.parameters.first("dispersion", count)], 1)
    return reach
