"""What every plot needs. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def literal(label: Any) -> str:
    """Keep matplotlib from reading a name from the data as mathematics."""
    return str(label).replace("$", r"\$")


def figure(fig: Figure | None, size: tuple[float, float]) -> Figure:
    """Return the user's figure, or a new one of `size` inches."""
    if fig is not None:
        return fig
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")


def axes(ax: Axes | None, fig: Figure | None, size: tuple[float, float]) -> tuple[Figure, Axes]:
    """Return the user's axes, or new ones in `figure(fig, size)`, with their figure."""
    if ax is None:
        ax = figure(fig, size).add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
    root: Any = ax.figure.figure
    return root, ax
