"""What a group model's summary is made from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from sgdyn._base.types import Floats
from sgdyn.hmm.analysis.turnover import Turnover


class GroupFindings(NamedTuple):
    """What a summary needs from a fit. The functions are the result's methods, at one level."""

    values: Floats
    sizes: Floats
    facts: dict[str, Any]
    notes: list[str]
    verdict: str | None
    turnover: Turnover | None
    averages_moves: bool  # whether stays follow from the average of the firms' matrices
    grouping_covariates: pd.Index
    artefacts: dict[str, Floats]
    autocorrelation: Floats | None  # None if the intervals allow for it
    interval: Callable[[str], pd.DataFrame]
    conf_int: Callable[[], pd.DataFrame]
    stays: Callable[[], pd.DataFrame]
    odds_ratios: Callable[[], pd.DataFrame]
    initial_odds_ratios: Callable[[], pd.DataFrame]
