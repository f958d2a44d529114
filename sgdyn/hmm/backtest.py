"""Forecasts from earlier periods alone, scored beside repeating each firm's last value."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn._base.checks import require_integer
from sgdyn._base.parallel import Progress
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Table
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.analysis.matching import period_of_step, read_period
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.tiles import evenly_spaced

MOST_STEPS = 10_000  # periods ahead; more is a slip, such as a date
_LEAST_PERIODS = 2  # before the first forecast, so that a move can be seen


@dataclass(frozen=True, repr=False)
class Backtest(PrintsSummary):
    """The errors of forecasts that saw nothing of their own periods.

    Attributes
    ----------
    forecasts : DataFrame
        For each firm, period, horizon and variable that can be checked: the ``actual`` value, the
        ``forecast`` with its ``lower`` and ``upper`` limits, and the firm's ``last`` known value.
    origins : Index
        The last period that each refit saw.
    alpha : float
    """

    forecasts: pd.DataFrame
    origins: pd.Index
    alpha: float

    def _score(self, levels: list[int]) -> pd.DataFrame:
        table = self.forecasts
        inside = table.actual.between(table.lower, table.upper)
        errors = pd.DataFrame(
            {
                "rmse": (table.forecast - table.actual) ** 2,
                "rmse_last": (table["last"] - table.actual) ** 2,
                "coverage": inside.astype(float).where(table.lower.notna()),
            }
        ).groupby(level=levels, observed=True)
        scores = errors.mean()
        scores[["rmse", "rmse_last"]] **= 0.5
        scores.insert(2, "ratio", scores.rmse / scores.rmse_last)
        return scores.assign(rows=errors.size())

    @property
    def scores(self) -> pd.DataFrame:
        """The errors by variable and horizon.

        ``rmse`` is the forecasts' root mean squared error, ``rmse_last`` that of the last value,
        and their ``ratio`` is under 1 where the model is better. ``coverage`` is the share of the
        ``rows`` that the prediction intervals hold.
        """
        return self._score([3, 2])

    @property
    def by_period(self) -> pd.DataFrame:
        """The same by variable, horizon and period, which shows whether one shock decides it."""
        return self._score([3, 2, 1])

    def summary(self) -> Summary:
        """Return the table "scores"."""
        scores, origins = self.scores, self.origins
        one_horizon = scores.index.unique("horizon").tolist() == [1]
        table = Table(
            scores,
            "Forecasts against the last value",
            "scores",
            headers={"rmse": "RMSE", "rmse_last": "last value's"},
            formats={"ratio": ".3f", "coverage": ".3f"},
            labels=list(map(str, scores.index.get_level_values(0))) if one_horizon else None,
            corner="variable" if one_horizon else None,
        )
        refits = f"{len(origins):,} fits, whose rows end in {origins[0]} to {origins[-1]}"
        note = (
            f"The median ratio is {scores.ratio.median():.2f}; under 1 the model beats the last "
            f"value. Coverage is that of {100 * (1 - self.alpha):g}% intervals. The forecasts come "
            f"from {refits if len(origins) > 1 else f'one fit, whose rows end in {origins[0]}'}."
        )
        return Summary([table], [note])


def run_backtest(
    panel: Panel,
    refit: Callable[[Flags], Any],
    start: Hashable,
    steps: int,
    refits: int,
    alpha: float,
    disp: bool | None,
) -> Backtest:
    """Score the forecasts of results that `refit` gives for the flagged rows of a panel."""
    periods = period_of_step(panel)
    first = read_period(panel, start, "start", _LEAST_PERIODS)
    steps = min(require_integer("steps", steps, 1, MOST_STEPS), int(periods.max()) + 1 - first)
    seen = np.unique(periods[panel.observed_steps])
    origins = seen[max(np.searchsorted(seen, first) - 1, 0) : -1]
    origins = evenly_spaced(origins, require_integer("refits", refits, 1))
    labels = panel.grid.labels(origins).rename(panel.time.name)
    period_of_row, parts = panel.by_row(periods, periods.max() + 1), []
    history = _known_values(panel)
    with Progress(len(origins), "Refits", disp) as progress, warnings.catch_warnings():
        # A fit that stops short forecasts all the same, and its errors count.
        warnings.simplefilter("ignore", ConvergenceWarning)
        for origin, label in zip(origins, labels, strict=True):
            try:
                result = refit(period_of_row <= origin)
            except ValueError as error:
                raise ValueError(
                    f"The rows up to {label} cannot be fitted, so try a later start. {error}"
                ) from error
            parts.append(_check(panel, history, result, origin, steps, alpha))
            progress.advance()
    if not len(forecasts := pd.concat(parts)):
        raise ValueError(f"No firm has rows both before and from {start}, so none can be checked.")
    return Backtest(forecasts, labels, alpha)


def _check(
    panel: Panel, history: tuple[Floats, Floats], result: Any, origin: int, steps: int, alpha: float
) -> pd.DataFrame:
    """Return a result's forecasts for the firms with a row at the origin, beside what happened."""
    means = result.forecast(steps, "mean", include_exited=True)
    limits = result.forecast(steps, "interval", alpha=alpha, include_exited=True)
    firms = panel.entities.get_indexer(means.index.get_level_values(0))
    periods = panel.grid.periods(means.index.get_level_values(1).to_series())
    horizons = np.tile(np.arange(1, steps + 1), len(firms) // steps)
    ages = periods - panel.first_periods[firms]
    rows = np.flatnonzero((periods - horizons == origin) & (ages < panel.lengths[firms]))
    targets = ((np.cumsum(panel.lengths) - panel.lengths)[firms] + ages)[rows]
    known, latest = history
    cells = {
        "actual": known[targets],
        "forecast": means.reindex(columns=panel.variables).to_numpy()[rows],
        **{
            end: limits.xs(end, axis=1, level=1).reindex(columns=panel.variables).to_numpy()[rows]
            for end in ("lower", "upper")
        },
        "last": latest[targets - horizons[rows]],
    }
    column = len(result.model.spec.sample.numeric)
    # A level's probability has no interval, and the first of two levels only repeats the second.
    for end in ("lower", "upper"):
        cells[end][:, column:] = np.nan
    for levels in result.model.spec.sample.levels.values():
        if len(levels) == 2:
            cells["actual"][:, column] = np.nan
        column += len(levels)
    row, variable = np.nonzero(~np.isnan(cells["actual"] + cells["forecast"] + cells["last"]))
    keys = [means.index.get_level_values(level)[rows[row]] for level in range(2)]
    keys.append(pd.Index(horizons[rows[row]], name="horizon"))
    named = pd.Categorical.from_codes(variable, panel.variables)
    index = pd.MultiIndex.from_arrays([*keys, pd.CategoricalIndex(named, name="variable")])
    return pd.DataFrame({name: part[row, variable] for name, part in cells.items()}, index)


def _known_values(panel: Panel) -> tuple[Floats, Floats]:
    """Return each step's values, and its firm's latest value of each variable up to then."""
    known = panel.by_step(pd.DataFrame(panel.values, copy=False))
    firms: Integers = np.repeat(np.arange(len(panel.lengths)), panel.lengths)
    return known, pd.DataFrame(known).groupby(firms).ffill().to_numpy()
