"""The estimates of a joint count fit, picked out for its tables and notes."""

import numpy as np
import pandas as pd

from sgdyn._base.tables.columns import exponentiated
from sgdyn._base.tables.estimates import estimates_frame
from sgdyn._base.types import Flags
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.report.count_findings import Findings

_FIRM_RATIO = 3  # a ratio has a nearly normal error once its denominator has a z above this
LARGE_MOVE = 2  # standard errors, about the half-width of a 95% interval


def coefficient_frame(found: Findings, block: slice, index: pd.Index, alpha: float) -> pd.DataFrame:
    """Return some parameters' estimates. One that is held or fixed has nothing else."""
    known, held = found.uncertainty[block], found.fit.held[block]
    frame = estimates_frame(known, index, alpha)
    if known.shifts.any():
        frame.insert(1, "one_step", found.fit.one_step[block])
    frame.iloc[held | (np.diag(known.covariance) == 0), 1:] = np.nan
    return frame


def roles(spec: CountSpec, position: int) -> np.ndarray:
    """Return the predictor that each of a count's parameters belongs to."""
    return np.array([each.role for each in spec.predictors(position) for _ in each.names])


def count_frame(
    found: Findings, position: int, alpha: float, eform: bool
) -> tuple[pd.DataFrame, Flags]:
    """Return one count's estimates, and flag those that are regressors' coefficients."""
    spec, block = found.spec, found.spec.parameters.counts[position]
    frame = coefficient_frame(found, block, pd.Index(spec.labels[block], name="term"), alpha)
    predictors = spec.predictors(position)
    is_slope = np.array([each.design is not None for each in predictors for _ in each.names], bool)
    if eform:
        is_ratio = roles(spec, position) != "dispersion"
        frame.loc[is_ratio] = exponentiated(frame.loc[is_ratio])
    return frame, is_slope


def loose_dispersions(found: Findings) -> dict[int, int]:
    """Find the dispersions, by count, that are at a cap or cannot be told from 0.

    The data then measure the coefficients times the dispersion, and not the coefficients.
    """
    spec = found.spec
    scaled = [position for position, equation in enumerate(spec.equations) if equation.scaled]
    places = {position: spec.parameters.first("dispersion", position) for position in scaled}
    ratios = np.where(found.fit.held, 0, found.fit.params / found.uncertainty.errors)
    return {k: place for k, place in places.items() if not ratios[place] > _FIRM_RATIO}


def moved_coefficients(found: Findings) -> pd.DataFrame:
    """Return the coefficients that are far from their values when their count is alone."""
    spec, joint, alone = found.spec, found.fit.params, found.fit.independent_params
    gaps = np.where(found.fit.held, 0, (joint - alone) / found.uncertainty.errors)
    places = [
        k
        for position in range(len(spec.count_names))
        for block in spec.predictors(position)
        if block.design is not None
        for k in range(block.params.start, block.params.stop)
        if abs(gaps[k]) > LARGE_MOVE
    ]
    index = pd.Index(spec.param_names, name="parameter")
    return pd.DataFrame({"joint": joint, "alone": alone, "gap": gaps}, index).iloc[places]
