"""A simulated panel of firms' patents and trademarks."""

import numpy as np
import pandas as pd

_FIRMS, _YEARS = 400, np.arange(2011, 2019)
_INDUSTRIES = ["chemicals", "electronics", "food", "machinery", "software"]
# Each count's log mean in an average firm, and its elasticity to research
_COUNTS = {"patents": (0.2, 0.4), "trademarks": (0.3, 0.1)}
_SHOCK_VARIANCE = 0.3  # each count's alpha: enough that a Poisson model is clearly wrong


def simulated_patents(seed: int = 0) -> pd.DataFrame:
    """Load a SIMULATED panel of 400 firms over 8 years. No row describes a real firm.

    Parameters
    ----------
    seed : int, default 0
        Another seed gives another panel from the same population.

    Returns
    -------
    DataFrame
        ``firm``, ``year`` and ``industry``; ``research``, the firm's spending on it; and the
        counts ``patents`` and ``trademarks``.

    Notes
    -----
    The true elasticities to research are 0.4 for patents and 0.1 for trademarks. Able firms both
    spend more and file more, so a model without firm effects overstates them. In each year one
    gamma shock of variance 0.3 multiplies both of a firm's means, so each count is negative
    binomial with an alpha of 0.3, and the two are correlated.
    """
    # numpy keeps the streams of RandomState fixed, so the panel is the same in every version.
    rng, shape = np.random.RandomState(seed), (_FIRMS, len(_YEARS))
    ability = rng.normal(size=(_FIRMS, 1))
    spending = 0.8 * ability + rng.normal(0, 0.3, shape).cumsum(axis=1)
    shock = rng.gamma(1 / _SHOCK_VARIANCE, _SHOCK_VARIANCE, shape)
    panel = {
        "firm": np.arange(1, _FIRMS + 1).repeat(len(_YEARS)),
        "year": np.tile(_YEARS, _FIRMS),
        "industry": rng.choice(_INDUSTRIES, _FIRMS).repeat(len(_YEARS)),
        "research": (5 * np.exp(spending)).round(3).ravel(),
    }
    for name, (level, elasticity) in _COUNTS.items():
        effects = 0.7 * ability + rng.normal(0, 0.5, (_FIRMS, 1)) + rng.normal(0, 0.1, len(_YEARS))
        panel[name] = rng.poisson(shock * np.exp(level + elasticity * spending + effects)).ravel()
    return pd.DataFrame(panel)
