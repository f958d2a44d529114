"""Derivatives of a prediction in each row's linear predictors, by central differences.

A row depends on the parameters only through its own predictors. So one nudge of a predictor serves
all rows and all of its coefficients, and the work does not grow with the number of regressors.
"""

from collections.abc import Collection, Iterator
from itertools import combinations

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Floats
from sgdyn.counts.joint.law import COPULA
from sgdyn.counts.numerics.jets import Jet
from sgdyn.sarmanov.predict.laws import all_predictors, count_law
from sgdyn.sarmanov.predict.predictor import Predictor

# Steps, as shares of the distance over which a prediction bends. The first leaves seven digits of a
# slope, and four of a curvature. The second stands above the errors of lattices and grouped tables.
_FINE_STEP, _COARSE_STEP = 3e-4, 2e-2


def row_slopes(
    predictor: Predictor, params: Floats, errors: Floats
) -> Iterator[tuple[int, Floats]]:
    """Yield each predictor that matters, with the predictions' slopes in it, as (rows, columns).

    `errors` are the parameters' standard errors.
    """
    steps = _steps(predictor, params, errors)
    with Progress(len(steps), "Derivatives", None) as progress:
        for place, step in steps.items():
            above, below = (predictor(params, {place: sign * step}) for sign in (1, -1))
            progress.advance()
            yield place, (above - below) / (2 * step[:, None])


def row_jet(predictor: Predictor, params: Floats, errors: Floats, bent: Collection[int]) -> Jet:
    """Return a prediction of one number a row as a jet in its `places`, as `Predictor.jet` does."""
    if predictor.has_jets:
        return predictor.jet(params, bent)
    here, places = predictor(params)[:, 0], predictor.places
    jet, bends = Jet.constant(here, len(places)), {}
    steps = {places.index(place): step for place, step in _steps(predictor, params, errors).items()}

    def slope_and_bend(*moved: int) -> tuple[Floats, Floats]:
        above, below = (
            predictor(params, {places[k]: sign * steps[k] for k in moved})[:, 0] for sign in (1, -1)
        )
        return (above - below) / 2, above + below - 2 * here

    pairs = [(j, k) for j, k in combinations(steps, 2) if j in bent or k in bent]
    with Progress(len(steps) + len(pairs), "Derivatives", None) as progress:
        for place, step in steps.items():
            slope, bends[place] = slope_and_bend(place)
            jet.gradient[place], jet.hessian[place, place] = slope / step, bends[place] / step**2
            progress.advance()
        for j, k in pairs:
            across = (slope_and_bend(j, k)[1] - bends[j] - bends[k]) / (2 * steps[j] * steps[k])
            jet.hessian[j, k] = jet.hessian[k, j] = across
            progress.advance()
    return jet


def _steps(predictor: Predictor, params: Floats, errors: Floats) -> dict[int, Floats]:
    """Return a step in each predictor that can move the prediction, for all rows or for each."""
    spec, rows, every = predictor.spec, predictor.rows, all_predictors(predictor.spec)
    share = _COARSE_STEP if predictor.is_rough else _FINE_STEP
    steps: dict[int, Floats] = {}
    for place in predictor.places:
        named, (role, owner, _) = every[place], spec.parameters.blocks[place]
        lone, values = named.design is None, params[named.params]
        if lone and not errors[named.params].any():
            continue
        reach: Floats = np.ones(1)
        if role == "mean":
            law = count_law(spec, params, rows, owner)
            # A large count's probabilities move when its mean moves by a standard deviation.
            spread = np.sqrt(np.abs(law.variance().value)) / (law.mean().value + 1e-300)
            reach = np.where(spread > 0, np.minimum(spread + _FINE_STEP, 1), 1)
            if spec.equations[owner].scaled:
                reach /= min(params[spec.parameters.first("dispersion", owner)], 1)
        elif role == "dispersion" and lone:
            reach = values
        elif role == "dependence" and spec.kernel != COPULA:
            sizes = np.abs(values) + errors[named.params]
            reach = np.abs(rows.design(named.design)).max(axis=0)[None] @ sizes
        elif role == "dependence" and lone:
            reach = 1 - np.abs(values)
        if reach.all():
            steps[place] = share * reach
    return steps
