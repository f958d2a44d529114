"""How a pair's correlation changes with the regressors. `SarmanovResults` documents the plot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import is_numeric, require_choice
from sgdyn._base.formulas import columns_used
from sgdyn._base.plots import figure, literal
from sgdyn._base.types import Floats
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.predict.changes import RegressorChanges
from sgdyn.sarmanov.predict.predictor import Predictor
from sgdyn.sarmanov.report.count_plots import BLUE, pair_positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 15  # enough for a smooth line
_CURVE_RANGE = 0.01, 0.99  # quantiles, so that no outlier stretches the axis
_MOST_POINTS = 8  # a number with more distinct values is drawn as a curve
_MOST_LEVELS, _MOST_PANELS = 40, 9  # more could not be read
_MOST_ROWS = 1000  # an average over this many rows is as exact as a plot can show
_LETTERS_UPRIGHT = 30  # a panel has room for labels of this many letters in all


def plot_correlation(
    spec: CountSpec,
    data: CountData,
    averages: Callable[[Predictor, Floats], Floats],
    by: str | Sequence[str] | None,
    pair: Sequence[str] | None,
    ax: Axes | None,
    fig: Figure | None,
) -> Figure:
    """Plot the average correlation by some regressors.

    `averages` takes the rows' shares in each average, and gives those with their two limits.
    """
    if not spec.pairs:
        raise ValueError("This model has no dependence to plot.")
    positions, (rows, frame) = sorted(pair_positions(spec, pair)), _some_rows(spec, data)
    sample, usual = _regressors(spec, data)
    names = usual if by is None else [by] if isinstance(by, str) else list(by)
    for name in names:
        require_choice("by", name, list(sample))
    if not 0 < len(names) <= (_MOST_PANELS if ax is None else 1):
        raise ValueError(
            f"The plot takes from 1 to {_MOST_PANELS} regressors, or one with `ax`; got "
            f"{len(names)}. Name them in `by`."
        )
    found, predictor = [], Predictor(spec, rows, "correlation", only=positions)
    for name in names:
        places, is_curve = _places(sample[name], data.rows.weights)
        # One copy of the rows for each place, so that all share their tables and grids.
        at_each = [RegressorChanges(spec.layout, rows, frame, {name: x}).rows for x in places]
        designs = list(map(np.vstack, zip(*(some.designs for some in at_each), strict=True)))
        copies = replace(rows.take(np.tile(np.arange(len(rows)), len(places))), designs=designs)
        shares = np.kron(np.eye(len(places)), rows.weights / rows.weights.sum())
        found.append((places, is_curve, averages(predictor.on_rows(copies), shares)))

    columns = min(len(names), 3)
    lines = -(-len(names) // columns)
    fig = figure(ax.figure.figure if ax else fig, (max(3.2 * columns, 4.5), 3.2 * lines))
    panels: list[Axes] = [ax] if ax else []
    while len(panels) < len(names):
        shared = panels[0] if panels else None
        panels.append(fig.add_subplot(lines, columns, len(panels) + 1, sharey=shared))
    for panel, name, drawn in zip(panels, names, found, strict=True):
        _draw(panel, *drawn)
        panel.set_xlabel(literal(name))
    first, second = (literal(spec.count_names[position]) for position in positions)
    for panel in panels[::columns]:
        panel.set_ylabel(f"correlation of {first} and {second}")
    return fig


def _some_rows(spec: CountSpec, data: CountData) -> tuple[Rows, pd.DataFrame | None]:
    """Return rows that stand for all, with their variables."""
    rows, frame, chosen = data.rows, data.variables(spec), np.arange(len(data.rows))
    if len(rows) > _MOST_ROWS:
        # The seed is fixed, so that the plot is the same each time.
        chosen = np.sort(np.random.default_rng(0).choice(chosen, _MOST_ROWS, replace=False))
    return rows.take(chosen), None if frame is None else frame.loc[rows.used].iloc[chosen]


def _regressors(spec: CountSpec, data: CountData) -> tuple[dict[str, pd.Series], list[str]]:
    """Return the regressors that vary, and the names of those to plot by default."""
    layout, frame = spec.layout, data.variables(spec)
    place = layout.dependence_design
    if frame is None:
        parts = zip(layout.regressor_names, data.rows.designs, strict=True)
        sample = {
            name: pd.Series(x) for names, xs in parts for name, x in zip(names, xs.T, strict=True)
        }
        explaining = spec.dependence_names
    else:
        sample = dict(frame.loc[data.rows.used].items())
        explaining = [] if place is None else columns_used(layout.terms[place].formula, frame)
    sample = {name: values for name, values in sample.items() if (values != values.iloc[0]).any()}
    return sample, [name for name in explaining if name in sample] or list(sample)


def _places(values: pd.Series, weights: Floats) -> tuple[list[Any], bool]:
    """Return the values at which to set a regressor, and whether a curve joins them."""
    levels = values.astype("category").cat.remove_unused_categories().cat.categories
    is_label = isinstance(values.dtype, pd.CategoricalDtype) or not is_numeric(values)
    if is_label and len(levels) > _MOST_LEVELS:
        raise ValueError(f"The plot takes at most {_MOST_LEVELS} categories; got {len(levels):,}.")
    if is_label or len(levels) <= _MOST_POINTS:
        return levels.tolist(), False
    numbers = values.to_numpy(float)
    ends = np.quantile(numbers, _CURVE_RANGE, method="inverted_cdf", weights=weights)
    low, high = ends if np.ptp(ends) else levels[[0, -1]]
    wanted = np.linspace(low, high, _CURVE_POINTS)
    if not (numbers % 1).any():
        # Whole numbers may be categories in the formula, which knows only those that occur.
        wanted = np.unique(levels[np.minimum(levels.searchsorted(wanted), len(levels) - 1)])
    return wanted.tolist(), True


def _draw(ax: Axes, places: list[Any], is_curve: bool, values: Floats) -> None:
    estimate, low, high = values
    ax.axhline(0, color="0.5", lw=0.8, ls="--")
    ax.spines[["top", "right"]].set_visible(False)
    if is_curve:
        ax.fill_between(places, low, high, color=BLUE, alpha=0.2, lw=0)
        ax.plot(places, estimate, color=BLUE)
        return
    labels = [literal(f"{place:g}" if isinstance(place, float) else place) for place in places]
    ax.vlines(range(len(places)), low, high, color=BLUE)
    ax.plot(estimate, "o", color=BLUE)
    crowded = len(labels) * (max(map(len, labels)) + 1) > _LETTERS_UPRIGHT
    ax.set_xticks(range(len(places)), labels, rotation=90 * crowded)
    ax.set_xlim(-0.5, len(places) - 0.5)
