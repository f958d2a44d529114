"""The criteria by which rival group models are compared: their labels, and their plot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from sgdyn._base.plots import figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each criterion's label, and the sign that makes it better when larger
CRITERIA = {
    "aic": ("AIC", -1),
    "bic": ("BIC", -1),
    "icl": ("ICL", -1),
    "heldout": ("held-out", 1),
    "log_marginal": ("log marg.", 1),
}


def spell(label: Any) -> str:
    """Return a model's label as text."""
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def plot_criteria(
    table: pd.DataFrame, best: dict[str, Any], recommended: int, title: str, fig: Figure | None
) -> Figure:
    """Plot each criterion against the number of groups, with its `best` model circled."""
    fig = figure(fig, (max(2.3 * len(best), 6), 3.5))
    fig.suptitle(title, fontsize=10)
    rivals = [name for name in table.index.names if name != "k_groups"]
    keys = rivals[0] if len(rivals) == 1 else rivals
    lines = list(table.groupby(keys, sort=False)) if rivals else [("", table)]
    for name, ax in zip(best, fig.subplots(1, len(best), squeeze=False)[0], strict=True):
        for _, line in lines:
            ax.plot(line.index.get_level_values("k_groups"), line[name], marker="o", ms=4)
        chosen = best[name][0] if rivals else best[name]
        ax.plot(chosen, table.loc[best[name], name], "o", ms=11, mfc="none", color="black")
        ax.axvline(recommended, color="0.4", linestyle="--", linewidth=1, zorder=0)
        label, sign = CRITERIA[name]
        ax.set_title(f"{label} ({'higher' if sign > 0 else 'lower'} is better)", fontsize=9)
        ax.set(xlabel="groups", xticks=[*{*table.index.unique("k_groups"), recommended}])
        ax.tick_params(labelsize=8)
        ax.spines[["top", "right"]].set_visible(False)
    if rivals:
        labels = [spell(label) for label, _ in lines]
        handles = ax.lines[: len(lines)]
        fig.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    return fig
