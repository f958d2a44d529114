"""The plot of how far refits agree with a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sgdyn._base.plots import figure, literal
from sgdyn.hmm.report import plot_style as style
from sgdyn.hmm.report.group_tables import group_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The usual readings of a cluster's Jaccard index with its counterpart (Hennig 2007)
STABLE, DISSOLVED = 0.75, 0.5
_SCATTER = 0.25  # of a line's height, over which the refits' points are spread
_MOST_NAMED_FIRMS = 25  # that fit beside an axis


def plot_stability(
    adjusted_rand: pd.Series, jaccard: pd.DataFrame, firms: pd.DataFrame, fig: Figure | None
) -> Figure:
    """Draw the refits on the left and the firms on the right."""
    fig = figure(fig, (9, max(3.8, 1.5 + 0.35 * jaccard.shape[1])))
    by_refit, by_firm = fig.subplots(1, 2)
    _draw_refits(by_refit, adjusted_rand, jaccard)
    _draw_firms(by_firm, firms, jaccard.columns)
    for ax in (by_refit, by_firm):
        ax.spines[["top", "right"]].set_visible(False)
    return fig


def _draw_refits(ax: Axes, adjusted_rand: pd.Series, jaccard: pd.DataFrame) -> None:
    k = jaccard.shape[1]
    lines = [adjusted_rand.to_numpy(), *jaccard.to_numpy().T]
    offsets = np.linspace(-_SCATTER, _SCATTER, len(adjusted_rand))
    for row, (indices, color) in enumerate(zip(lines, ["0.4", *style.colors(k)], strict=True)):
        ax.plot(indices, row + offsets, "o", color=color, ms=3.5, alpha=0.6, mec="none")
        ax.vlines(indices.mean(), row - 0.35, row + 0.35, color="black")
    ax.vlines(STABLE, 0.5, k + 0.5, color="0.5", linestyle="--", linewidth=1, zorder=0)
    ax.annotate(" stable", (STABLE, k + 0.5), fontsize=8, color="0.4", va="bottom")
    names = [f"{literal(group_label(group))}\n(Jaccard)" for group in jaccard.columns]
    ax.set_yticks(range(k + 1), ["all groups\n(adjusted Rand)", *names], fontsize=9)
    ax.set(ylim=(k + 0.6, -0.5), xlim=(min(adjusted_rand.min(), 0) - 0.02, 1.02))
    ax.set_xlabel("agreement with the fit; a bar marks the mean")
    ax.set_title(f"{len(adjusted_rand):,} refits", fontsize=10)


def _draw_firms(ax: Axes, firms: pd.DataFrame, groups: pd.Index) -> None:
    ranked = firms.sort_values("agreement", kind="stable")
    places, codes = np.arange(1, len(ranked) + 1), groups.get_indexer(ranked["group"])
    size, dense = (5 if len(ranked) <= 100 else 3), len(ranked) > style.MOST_PIXELS
    ax.plot(places, ranked.certainty, "_", color="0.6", ms=size + 1, rasterized=dense)
    for code, color in enumerate(style.colors(len(groups))):
        points = places[codes == code], ranked.agreement[codes == code]
        ax.plot(*points, style.marker(code), color=color, ms=size, mec="none", rasterized=dense)
    ax.legend(ax.lines[:1], ["certainty by the fit alone"], loc="lower right", frameon=False)
    if len(ranked) <= _MOST_NAMED_FIRMS:
        ax.set_xticks(places, map(literal, ranked.index), rotation=90, fontsize=8)
    ax.set(
        ylim=(0, 1.02), xlabel="firms, from the least stable", ylabel="rows that keep their group"
    )
    ax.set_title(f"{len(ranked):,} firms, in their usual group's colour", fontsize=10)
