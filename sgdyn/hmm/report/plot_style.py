"""The colours, labels and legends that the plots of a group model share."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import show
from sgdyn._base.plots import literal
from sgdyn._base.types import Floats
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.data.tiles import evenly_spaced
from sgdyn.hmm.report.group_tables import group_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What a plot is to call some columns. One mapping serves all plots, so any may go unused.
Labels = Mapping[Any, str] | None

# Okabe and Ito's colours, which readers with colour blindness can tell apart
_COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
_MARKERS = "osD^vP*X"
MOST_PIXELS = 1500  # that a figure of one page has along an axis


def colors(count: int) -> Floats:
    """Return one colour a group."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgba_array

    if count <= len(_COLORS):
        return to_rgba_array(_COLORS[:count])
    return colormaps["turbo"](np.linspace(0.03, 0.97, count))


def marker(group: int) -> str:
    """Return a group's symbol, which tells it apart in black and white."""
    return _MARKERS[group % len(_MARKERS)]


def group_names(spec: GroupSpec) -> list[str]:
    """Return the groups' labels."""
    return [literal(group_label(group)) for group in spec.groups]


def label(name: Hashable, labels: Labels) -> str:
    """Return the text that stands for a column."""
    if labels is None:
        return literal(name)
    if not isinstance(labels, Mapping | pd.Series):
        raise TypeError(f"labels must be a dict such as {{{name!r}: 'A label'}}; got {labels!r}.")
    by_unspaced = {_unspaced(key): text for key, text in labels.items()}
    if name in labels or _unspaced(name) in by_unspaced:
        return literal(labels.get(name, by_unspaced.get(_unspaced(name))))
    if (logged := re.fullmatch(r"(?:np\.)?log\((\w+)\)", str(name))) and logged[1] in by_unspaced:
        return literal(f"log {by_unspaced[logged[1]]}")
    # A category's levels, such as "C(region)[T.north]", follow the label of its column.
    if level := re.fullmatch(r"(C\((.+?)(?:,.*)?\)|\w+)\[(?:T\.)?(.*)\]", str(name)):
        for column in filter(None, level.groups()[:2]):
            if _unspaced(column) in by_unspaced:
                return literal(f"{by_unspaced[_unspaced(column)]}: {level[3]}")
    return literal(name)


def parameter_label(name: str, labels: Labels) -> str:
    """Return a name such as "mean[0, size]", with the labels of the columns in its brackets."""
    kind, bracket, inside = name.partition("[")
    if not bracket or labels is None or name in labels:
        return label(name, labels)
    # A comma inside a term's own parentheses separates nothing.
    parts = re.split(r", (?![^(]*\))", inside[:-1])
    return f"{literal(kind)}[{', '.join(label(part, labels) for part in parts)}]"


def find(name: Hashable, names: list[Any], what: str) -> int:
    """Return the position of a column that a user named; `what` is the plural of their kind."""
    if name in names:
        return names.index(name)
    if _unspaced(name) not in (unspaced := list(map(_unspaced, names))):
        raise ValueError(f"{show(name)} is not among the {what}, {names}.")
    return unspaced.index(_unspaced(name))


def _unspaced(name: Hashable) -> str:
    """Let "I(a/b)" match "I(a / b)", since a formula respaces its terms."""
    return "".join(str(name).split())


def band(ax: Axes, x: Any, lower: Floats, upper: Floats, color: Floats, top: float) -> None:
    """Draw a band on an axis that ends at `top`, with edges that show where bands overlap."""
    # The wider a band, the paler, so that a vague one does not cloud the others.
    width = np.nanmean(np.minimum(upper, top) - lower) / top
    shade, edge = (*color[:3], 0.03 / (0.12 + width)), (*color[:3], 0.8)
    ax.fill_between(x, lower, upper, facecolor=shade, edgecolor=edge, lw=0.6, ls=(0, (4, 2)))


def legend_above(ax: Axes, handles: Sequence[Any], texts: Sequence[str]) -> None:
    """Put a legend above the axes, where it covers no data."""
    columns = int(np.clip(74 // (max(map(len, texts)) + 5), 1, len(texts)))
    ax.legend(
        handles,
        texts,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=columns,
        frameon=False,
        columnspacing=1.2,
        handlelength=1.4,
        handletextpad=0.4,
    )


def label_periods(ax: Axes, spec: GroupSpec, labels: Labels) -> None:
    """Label an x-axis that counts periods from 0."""
    sample = spec.sample
    most = 60 // (len(str(sample.period_labels(np.array([0]))[0])) + 2)
    ticks = evenly_spaced(np.arange(sample.n_periods), most)
    ax.set_xticks(ticks, [literal(period) for period in sample.period_labels(ticks)])
    ax.set_xlabel(label(sample.time_name, labels))
