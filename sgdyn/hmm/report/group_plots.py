"""Plots of a group model. The results' methods of the same names say what each one shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from sgdyn._base.plots import axes, figure, literal
from sgdyn._base.types import Floats
from sgdyn.hmm.analysis import residuals
from sgdyn.hmm.analysis.roster import Members, firm_names
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.data.tiles import TiledPanel, evenly_spaced, ranges
from sgdyn.hmm.report import plot_style as style
from sgdyn.hmm.report.plot_style import MOST_PIXELS, Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NAMED_FIRMS = 70  # that a figure of one page has room for
# The interval of a group of two firms would flatten the profiles, so the axis ends at this multiple
# of the farthest mean.
_HEADROOM = 2.5


def plot_profiles(
    spec: GroupSpec,
    values: Floats,
    sizes: Floats,
    means: pd.DataFrame,
    ax: Axes | None,
    fig: Figure | None,
    labels: Labels,
) -> Figure:
    """Draw the `means` and their limits, a row for each variable."""
    sample, k = spec.sample, spec.k_groups
    p = len(sample.variables)
    fig, ax = axes(ax, fig, (6.4, 1.4 + p * max(0.4, 0.1 * k)))
    limits = means.to_numpy().reshape(k, p, 3)
    center, scale = spec.emission.pooled_units(values, sizes / sizes.sum())
    center, scale = sample.center + sample.scale * center, sample.scale * scale
    standard = (limits - center[:, None]) / scale[:, None]
    handles = []
    for group, color in enumerate(style.colors(k)):
        heights = np.arange(p) + (group - (k - 1) / 2) * 0.7 / k
        ax.hlines(heights, standard[group, :, 1], standard[group, :, 2], color=color)
        handles += ax.plot(standard[group, :, 0], heights, style.marker(group), color=color, ms=5)
    for row in range(0, p, 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    ax.axvline(0, color="0.6", lw=0.8, zorder=1)
    ax.set_yticks(range(p), [style.label(name, labels) for name in sample.variables])
    ax.set_ylim(p - 0.5, -0.5)
    reach = _HEADROOM * max(abs(standard[..., 0]).max(), 1)
    ax.set_xlim(*np.clip(ax.get_xlim(), -reach, reach))
    trimmed = "winsorised " * (spec.emission.scaling == "winsorized")
    origin = "winsorised mean" if trimmed else "panel's mean"
    ax.set_xlabel(f"group mean, in {trimmed}standard deviations from the {origin}")
    style.legend_above(ax, handles, style.group_names(spec))
    return fig


def plot_transitions(
    spec: GroupSpec,
    transition: pd.DataFrame,
    ax: Axes | None,
    fig: Figure | None,
    labels: Labels,
    exits: pd.DataFrame | None = None,
) -> Figure:
    """Draw one matrix as a heat map, beside any chances of `exits`, or one a period as lines."""
    k, names = spec.k_groups, style.group_names(spec)
    limits = transition.to_numpy().reshape(-1, k, k, 3)
    if len(limits) > 1 and k > 1:
        fig, ax = axes(ax, fig, (6.4, 4))
        moves = np.argwhere(spec.rule.moves & ~np.eye(k, dtype=bool))
        periods = np.arange(1, len(limits) + 1)
        handles: list[Any] = []
        for (j, target), color in zip(moves, style.colors(len(moves)), strict=True):
            dodged = periods + (len(handles) - (len(moves) - 1) / 2) * 0.5 / len(moves)
            handles += ax.plot(dodged, limits[:, j, target, 0], color=color, marker="o", ms=3)
            ax.vlines(dodged, *limits[:, j, target, 1:].T, color=color, alpha=0.45, lw=0.8)
        style.label_periods(ax, spec, labels)
        ax.set(ylabel="probability of the move", ylim=(0, None))
        style.legend_above(ax, handles, [f"{names[j]} to {names[target]}" for j, target in moves])
        return fig

    cells, allowed, ends = limits[0], spec.rule.moves, names
    if exits is not None:
        cells = np.concatenate([cells, exits.to_numpy()[:, None]], axis=1)
        allowed, ends = np.c_[allowed, np.ones(k, dtype=bool)], [*names, "exit"]
    cell = 1.1 if k <= 6 else 0.5
    fig, ax = axes(ax, fig, (2.2 + cell * len(ends), 1.2 + cell * 0.7 * k))
    ax.imshow(np.sqrt(cells[:, :, 0]), cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for (j, target), estimate in np.ndenumerate(cells[:, :, 0]):
        text = f"{estimate:.2f}"
        if k <= 6:
            text = "{:.3f}\n[{:.3f}, {:.3f}]".format(*cells[j, target])
        if not allowed[j, target]:
            text = "not allowed" if k <= 6 else "-"
        color = "white" if estimate > 0.45 else "black"
        ax.text(target, j, text, ha="center", va="center", color=color, fontsize=8)
    slanted = k > 6 or max(map(len, names)) > 12
    ax.set_xticks(
        range(len(ends)), ends, rotation=30 * slanted, ha="right" if slanted else "center"
    )
    ax.set_yticks(range(k), names)
    where = ", for a firm at the covariates' means" * bool(spec.rule.n_slopes)
    if exits is not None:
        ax.axvline(k - 0.5, color="white", lw=6)
        where += "\n(the moves between groups are of firms that do not exit)"
    ax.set(xlabel=f"to{where}", ylabel="from")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return fig


def plot_membership(
    spec: GroupSpec,
    data: GroupData,
    smoothed: Floats,
    ax: Axes | None,
    fig: Figure | None,
    labels: Labels,
    names: pd.Series | None,
) -> Figure:
    """Draw an image with a line for each firm and a column for each period."""
    from matplotlib.patches import Patch

    tiled, sample = data.likelihood.panel, spec.sample
    k, colors = spec.k_groups, style.colors(spec.k_groups)
    time_in = np.add.reduceat(smoothed, tiled.first_steps) / tiled.lengths[:, None]
    # Among firms that lean alike, those that enter or leave together stand together.
    leaning, spans = (time_in @ np.arange(k)).round(1), (-tiled.lengths, tiled.first_periods)
    firms = np.lexsort([*spans, leaning, time_in.argmax(axis=1)])
    firms = evenly_spaced(firms, MOST_PIXELS)
    steps = ranges(tiled.first_steps[firms], tiled.lengths[firms])
    lines = np.repeat(range(len(firms)), tiled.lengths[firms])
    stride = -(-sample.n_periods // MOST_PIXELS)
    lines, steps = lines[tiled.observed[steps]], steps[tiled.observed[steps]]

    image = np.zeros((len(firms), -(-sample.n_periods // stride), 4), np.uint8)
    pixels = colors[smoothed[steps].argmax(axis=1)]
    pixels[:, 3] = smoothed[steps].max(axis=1).clip(0, 1) ** 1.5
    image[lines, tiled.period_of_step[steps] // stride] = (255 * pixels).round()
    named = tiled.n_firms <= _MOST_NAMED_FIRMS
    fig, ax = axes(ax, fig, (6.4, min(1.4 + 0.22 * len(firms), 8.5) if named else 6))
    extent = (-0.5, sample.n_periods - 0.5, len(firms) - 0.5, -0.5)
    ax.imshow(image, aspect="auto", interpolation="nearest", extent=extent)
    style.label_periods(ax, spec, labels)
    if named:
        texts = [literal(name) for name in firm_names(data.panel, names).iloc[firms]]
        ax.set_yticks(range(len(firms)), texts, fontsize=9 if len(firms) <= 35 else 7)
        ax.tick_params(axis="y", length=0)
        ax.hlines(np.arange(1, len(firms)) - 0.5, *extent[:2], color="white", lw=0.6)
    else:
        ax.set(yticks=[], ylabel=f"{tiled.n_firms:,} firms, by usual group")
    style.legend_above(ax, [Patch(color=color) for color in colors], style.group_names(spec))
    return fig


def plot_share_bands(
    members: Members,
    limits: pd.DataFrame,
    counts: bool,
    ax: Axes | None,
    fig: Figure | None,
    labels: Labels,
) -> Figure:
    """Draw each group's share, or its number of firms, as a line in the band of its `limits`."""
    spec, k = members.spec, members.spec.k_groups
    n_firms = np.bincount(members.period, minlength=spec.sample.n_periods)
    table = np.full((len(n_firms), 3 * k), np.nan)
    table[n_firms > 0] = limits.to_numpy().reshape(-1, 3 * k)
    table *= n_firms[:, None] if counts else 1
    stride = -(-len(table) // MOST_PIXELS)
    thinned = pd.DataFrame(table).groupby(np.arange(len(table)) // stride * stride).mean()
    periods, by_group = thinned.index, thinned.to_numpy().T.reshape(k, 3, -1)
    fig, ax = axes(ax, fig, (6.4, 4))
    handles = []
    for group, color in enumerate(style.colors(k)):
        estimate, lower, upper = by_group[group]
        marker = style.marker(group) if len(periods) <= 60 else ""
        handles += ax.plot(periods, estimate, color=color, marker=marker, ms=4, clip_on=False)
        style.band(ax, periods, lower, upper, color, np.nanmax(by_group))
    style.label_periods(ax, spec, labels)
    ticks = np.asarray(ax.get_xticks(), dtype=int)
    texts = [text.get_text() for text in ax.get_xticklabels()]
    ax.set_xticks(
        ticks, [f"{text}\n({n:,})" for text, n in zip(texts, n_firms[ticks], strict=True)]
    )
    ax.set_xlabel(f"{ax.get_xlabel()} (firms observed)")
    ax.set_ylabel("number of firms" if counts else "share of firms")
    ax.set_ylim(0, 1.05 * np.nanmax(by_group))
    ax.locator_params("y", integer=counts)
    style.legend_above(ax, handles, style.group_names(spec))
    return fig


def plot_residuals(
    variables: pd.Index,
    tiled: TiledPanel,
    scores: Floats,
    fig: Figure | None,
    lags: int,
    labels: Labels,
) -> Figure:
    """Draw the quantiles and the autocorrelations of (step, variable) `scores`."""
    fig = figure(fig, (7.5, 3.6 + 0.2 * (len(variables) // 4)))
    left, right = fig.subplots(1, 2)
    reach = min(ndtri(1 - 0.5 / tiled.n_rows), 3.7)
    normal = np.linspace(-reach, reach, 101)
    quantiles = pd.DataFrame(scores).quantile(list(ndtr(normal)))
    steps = range(1, min(lags, tiled.lengths.max() - 1) + 1)
    correlations = np.reshape(
        [residuals.autocorrelation(tiled, scores, lag)[0] for lag in steps], (-1, len(variables))
    )
    handles = []
    for j, color in enumerate(style.colors(len(variables))):
        left.plot(normal, quantiles[j], color=color, lw=1.2)
        handles += right.plot(steps, correlations[:, j], color=color, marker="o", ms=4)
    left.axline((0, 0), slope=1, color="0.5", lw=0.8, ls="--")
    right.axhline(0, color="0.5", lw=0.8, ls="--")
    left.set(xlabel="normal quantile", ylabel="residual quantile")
    right.set(xlabel="lag", ylabel="autocorrelation", xticks=steps)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    texts = [style.label(name, labels) for name in variables]
    fig.legend(handles, texts, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return fig


def plot_trace(names: Sequence[str], draws: Floats, fig: Figure | None, labels: Labels) -> Figure:
    """Draw (name, chain, draw) `draws`, a row of axes for each name."""
    fig = figure(fig, (7.5, 0.6 + 1.15 * len(names)))
    grid = fig.subplots(
        len(names), 2, squeeze=False, sharex="col", sharey="row", width_ratios=[5, 1]
    )
    _, chains, length = draws.shape
    shown = evenly_spaced(np.arange(length), MOST_PIXELS)
    for name, series, (trace, side) in zip(names, draws, grid, strict=True):
        for chain, color in zip(series, style.colors(chains), strict=True):
            trace.plot(shown, chain[shown], color=color, lw=0.4, alpha=0.7)
            counts, edges = np.histogram(chain, 30, (series.min(), series.max()))
            side.plot(counts / length, (edges[1:] + edges[:-1]) / 2, color=color, lw=0.9)
        trace.set_title(style.parameter_label(name, labels), loc="left", fontsize=9)
        trace.spines[["top", "right"]].set_visible(False)
        trace.set_xlim(0, length)
        side.set_axis_off()
    grid[-1, 0].set_xlabel("draw")
    return fig
