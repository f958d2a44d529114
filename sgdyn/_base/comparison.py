"""Rival fits to the same data, in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_choice, show
from sgdyn._base.results import Results


def compare(results: Mapping[Any, Results], by: str = "bic") -> pd.DataFrame:
    """Rank maximum-likelihood fits of either model to one sample.

    Parameters
    ----------
    results : dict
        The fits, by label.
    by : {"bic", "aic"}, default "bic"
        The criterion to rank by.

    Returns
    -------
    DataFrame
        One row a fit, the best first: ``llf``, ``n_params``, ``aic``, ``bic``, each criterion's
        distance from its best (``delta_aic``, ``delta_bic``), and ``converged``.

    Raises
    ------
    ValueError
        If the fits do not explain the same values, so that their likelihoods cannot be compared.
    """
    require_choice("by", by, ("bic", "aic"))
    if not isinstance(results, Mapping) or not results:
        raise TypeError("Give the fits in a dict, such as {'dynamic': one, 'static': other}.")
    for label, result in results.items():
        if not isinstance(result, Results):
            raise TypeError(f"{show(label)} is a {type(result).__name__}, not a result of sgdyn.")
        if result.cov_type == "posterior":
            raise ValueError(
                f"{show(label)} is a Gibbs result. Compare those by log_marginal_likelihood()."
            )
        result.model._require_data()
    (first_label, first), *others = results.items()
    for label, result in others:
        if difference := _difference(first.model, result.model):
            raise ValueError(
                f"{show(first_label)} and {show(label)} were fitted to different samples "
                f"({difference}), so their likelihoods cannot be compared."
            )

    rows = [(fit.llf, len(fit.params), fit.aic, fit.bic) for fit in results.values()]
    table = pd.DataFrame(rows, list(results), ["llf", "n_params", "aic", "bic"])
    table["delta_aic"], table["delta_bic"] = (
        table.aic - table.aic.min(),
        table.bic - table.bic.min(),
    )
    table["converged"] = [fit.converged for fit in results.values()]
    return table.sort_values(by, kind="stable")


def _difference(one: Any, other: Any) -> str:
    """Say how two models' outcomes differ, apart from the order of rows and columns."""
    if type(one) is not type(other):
        return "one is a panel of groups and the other counts"
    if one.nobs != other.nobs:
        return f"{one.nobs:,} and {other.nobs:,} rows"
    outcomes = [
        sorted((np.sort(column[~np.isnan(column)]) + 0.0).tobytes() for column in model.endog.T)
        for model in (one, other)
    ]
    return "" if outcomes[0] == outcomes[1] else "the outcomes' values differ"
