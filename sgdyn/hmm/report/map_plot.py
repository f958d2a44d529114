"""The strategic map: firms on two variables, or on the axes that best separate their groups."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats

from sgdyn._base.checks import show, to_floats
from sgdyn._base.plots import axes, literal
from sgdyn._base.types import Floats
from sgdyn.hmm.analysis.roster import Members, firm_names
from sgdyn.hmm.report import plot_style as style
from sgdyn.hmm.report.plot_style import Labels
from sgdyn.hmm.report.tags import Tag, place_tags

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# An ellipse holds this share of its group's rows. One of 95% would hide its neighbours.
_INSIDE = 0.8
# Up to so many firms are all named. Otherwise about `_NAMED` are, shared among the groups.
_ALL_NAMED, _NAMED = 15, 8
# An axis is described by this many of the variables that follow it most closely.
_DESCRIBING = 3
# Points this many interquartile ranges beyond the quartiles would squeeze the others into a corner.
_FAR = 6
# Above so many points, a vector file stores them as an image.
_MOST_VECTOR_POINTS = 5000
# With more paths than this, the periods at their ends would crowd out the firms' names.
_MOST_DATED_PATHS = 5


class Plane(NamedTuple):
    """Two axes, on which a standardised row lies at ``origin + row @ weights``."""

    weights: Floats  # (variable, axis)
    origin: Floats
    titles: list[str]


def _moments(members: Members) -> tuple[Floats, Floats]:
    """Return the groups' means and covariances of the numeric variables, which the map is of."""
    emission, values = members.spec.emission, members.values
    return emission.means(values)[:, : emission.n_numeric], emission.covariances(values)


def _pooled(members: Members) -> tuple[Floats, Floats, Floats]:
    """Return the mean of all rows, and their covariances within and between the groups."""
    (means, covariances), shares = _moments(members), members.chances.mean(axis=0)
    within = np.tensordot(shares, covariances, 1)
    gaps = means - shares @ means
    return shares @ means, within + 1e-10 * np.diag(np.diag(within)), gaps.T * shares @ gaps


def _discriminant_plane(members: Members, labels: Labels) -> Plane:
    """Return Fisher's first two axes, in standard deviations within a group.

    Two groups differ along one axis only. The other is then the main direction of what is left.
    """
    center, within, between = _pooled(members)
    ratios, directions = (part[..., ::-1] for part in linalg.eigh(between, within))
    n_separating = min(members.spec.k_groups - 1, 2)
    total = within + between
    loadings = total @ directions / np.sqrt(np.diag(total))[:, None]
    rest = loadings[:, n_separating:]
    directions[:, n_separating:] = directions[:, n_separating:] @ linalg.svd(rest)[2].T
    weights, titles = directions[:, :2], []
    for axis, direction in enumerate(weights.T):
        spreads = np.sqrt(np.diag(total) * (direction @ total @ direction))
        correlations = total @ direction / spreads
        closest = np.argsort(-abs(correlations))[:_DESCRIBING]
        sign = np.sign(correlations[closest[0]])
        direction *= sign
        terms = [
            f"{style.label(members.spec.sample.variables[j], labels)} {sign * correlations[j]:+.2f}"
            for j in closest
        ]
        title = "main direction within the groups" if axis == n_separating else "next direction"
        if axis < n_separating:
            share = ratios[axis] / max(ratios.sum(), 1e-300)
            title = f"discriminant {axis + 1} ({share:.0%} of the separation)"
        while len(terms) > 1 and len(", ".join(terms)) > 60:  # what fits along an axis
            terms.pop()
        titles.append(f"{title}{_adjusted(members)}\ncorrelations: {', '.join(terms)}")
    return Plane(weights, -center @ weights, titles)


def _adjusted(members: Members) -> str:
    """Return the word that ends an axis's title if the rows are net of effects or regressors."""
    emission = members.spec.emission
    return ", adjusted" * bool(emission.shift or emission.n_switching)


def _plane(members: Members, x: Hashable, y: Hashable, labels: Labels) -> Plane:
    """Return the axes that a user asked for."""
    sample = members.spec.sample
    variables = sample.numeric.tolist()
    if len(variables) < 2:
        raise NotImplementedError(
            "A model of fewer than two numeric variables does not support plot_map. Use "
            "plot_profiles and plot_membership."
        )
    if x is None and y is None:
        if len(variables) > 2:
            return _discriminant_plane(members, labels)
        x, y = variables
    if x is None or y is None or x == y:
        raise ValueError("Give two different variables as x and y, or neither.")
    places = [style.find(name, variables, "numeric variables") for name in (x, y)]
    titles = [style.label(variables[place], labels) + _adjusted(members) for place in places]
    return Plane(np.diag(sample.scale)[: len(variables), places], sample.center[places], titles)


def _completed(members: Members) -> Floats:
    """Return the rows, with each missing cell at what its group and the row's other cells imply."""
    means, covariances = _moments(members)
    rows = members.rows[:, : means.shape[1]].copy()
    holed = np.flatnonzero(np.isnan(rows).any(axis=1))
    kinds = pd.DataFrame(np.c_[members.group[holed], np.isnan(rows[holed])])
    for (group, *flags), places in kinds.groupby(list(kinds)).indices.items():
        missing, which, covariance = np.array(flags, bool), holed[places], covariances[group]
        seen = covariance[~missing]
        slopes = np.linalg.lstsq(seen[:, ~missing], seen[:, missing])[0]
        known = (rows[which] - means[group])[:, ~missing]
        rows[np.ix_(which, missing)] = means[group, missing] + known @ slopes
    return rows


def _outline(center: Floats, covariance: Floats, tail_df: float) -> Floats:
    """Return the (axis, point) ellipse that holds `_INSIDE` of a normal or t distribution."""
    square = stats.chi2.ppf(_INSIDE, 2)
    if np.isfinite(tail_df):
        square = 2 * stats.f.ppf(_INSIDE, 2, tail_df)
    spreads = np.sqrt(np.diag(covariance)).clip(1e-300)
    lag = np.arccos(np.clip(covariance[0, 1] / spreads[0] / spreads[1], -1, 1))
    angles = np.linspace(0, 2 * np.pi, 121)
    return center[:, None] + np.sqrt(square) * spreads[:, None] * np.cos([angles, angles + lag])


def _find_firms(members: Members, chosen: Any, names: pd.Series, option: str) -> list[int]:
    """Return the positions of some firms, given by their identifiers or their names."""
    entities, found = members.data.panel.entities, []
    for firm in chosen if pd.api.types.is_list_like(chosen) else [chosen]:
        matches = np.flatnonzero(entities.astype(str) == str(firm))
        matches = matches if len(matches) else np.flatnonzero((entities == firm) | (names == firm))
        if not len(matches):
            raise ValueError(
                f"{option} has {show(firm)}, which is not a firm of the fit, such as "
                f"{show(entities[0])}."
            )
        found += matches.tolist()
    return found


def _read_sizes(members: Members, size: pd.Series) -> Floats:
    sizes = to_floats(members.by_row(size).to_frame())[:, 0]
    if (sizes < 0).any() or not (sizes > 0).any():
        raise ValueError(
            f"size sets the points' areas, so column {show(size.name)} must be positive. "
            "Use a measure such as assets or sales."
        )
    return sizes


def plot_map(
    members: Members,
    x: Hashable,
    y: Hashable,
    time: Any,
    size: pd.Series | None,
    names: pd.Series | None,
    firms: Any,
    paths: Any,
    labels: Labels,
    ax: Axes | None,
    fig: Figure | None,
) -> Figure:
    """Draw the map; the results' method of the same name describes the options."""
    from matplotlib.lines import Line2D

    spec, plane, standing = members.spec, _plane(members, x, y, labels), members.standing(time)
    places = plane.origin + _completed(members) @ plane.weights
    sizes = np.ones(len(places)) if size is None else _read_sizes(members, size)
    rows = pd.DataFrame(np.c_[places, sizes][standing], columns=["x", "y", "size"])
    points = members.typicality(standing).join(rows.groupby(members.firm[standing]).mean())
    texts = firm_names(members.data.panel, names, standing if time is not None else None)
    if firms is not None:
        named = _find_firms(members, firms, texts, "firms")
    elif len(points) <= _ALL_NAMED:
        named = list(points.index)
    else:
        ranked = points.sort_values("size", ascending=False, kind="stable")
        each = 1 if paths is True else max(_NAMED // spec.k_groups, 1)
        named = list(ranked.groupby("group").head(each).index)
    followed = named if paths is True else []
    if paths is not None and not isinstance(paths, bool):
        followed = _find_firms(members, paths, texts, "paths")
        named = followed if firms is None and len(points) > _ALL_NAMED else named + followed

    fig, ax = axes(ax, fig, (7, 5.8))
    colors, emission = style.colors(spec.k_groups), spec.emission
    means, covariances = _moments(members)
    centers = plane.origin + means @ plane.weights
    covariances = plane.weights.T @ covariances @ plane.weights
    for center, covariance, color in zip(centers, covariances, colors, strict=True):
        outline = _outline(center, covariance, float(emission.df(members.values)))
        ax.fill(*outline, facecolor=(*color[:3], 0.07), edgecolor=color, lw=1.1, zorder=1)
    trails = {firm: np.flatnonzero(members.firm == firm) for firm in followed}
    for trail in trails.values():
        _draw_path(ax, places[trail], colors[members.group[trail]])
    kept = [centers, points.loc[points.index.isin(named), ["x", "y"]].to_numpy()]
    n_beyond = _limit_view(ax, points, kept + [places[trail] for trail in trails.values()])

    usual = float(np.clip(7000 / len(points), 3, 45))  # square points, less in a crowd
    areas = usual + 0 * points.x
    if size is not None:
        # The largest is as large as leaves the page uncrowded, and the least stays visible.
        relative = (points["size"] / points["size"].max()).fillna(0)
        areas = (relative * min(900, 9000 / max(relative.sum(), 1))).clip(min(usual, 5))
    drawn = points.assign(area=areas).sort_values("area", ascending=False, kind="stable")
    # Points that all look alike are drawn many times as fast, so the named ones go apart.
    for (is_named, group), alike in drawn.groupby([drawn.index.isin(named), "group"], sort=False):
        ax.scatter(
            *(alike.x, alike.y, usual if size is None else alike.area),
            color=colors[group],
            marker="o" if size is not None else style.marker(group),
            alpha=0.7,
            edgecolors="black" if is_named else "white",
            linewidths=0.8 if is_named else 0.4 * (usual > 3),
            rasterized=len(points) > _MOST_VECTOR_POINTS,
            zorder=3,
        )

    counts = np.bincount(points.group, minlength=spec.k_groups)
    handles = [
        Line2D([], [], color=color, ls="", marker="o" if size is not None else style.marker(group))
        for group, color in enumerate(colors)
    ]
    entries = [f"{name} ({n:,})" for name, n in zip(style.group_names(spec), counts, strict=True)]
    style.legend_above(ax, handles, entries)
    notes = [
        "Firms at their means in their usual group"
        if time is None
        else f"Firms in {literal(spec.sample.period_labels(members.period[standing][:1])[0])}",
        f"ellipses hold {_INSIDE:.0%} of a group's rows",
        *([] if size is None else [f"area shows {style.label(size.name, labels)}"]),
        *([f"{n_beyond:,} far out not shown"] if n_beyond else []),
    ]
    ax.set_xlabel(plane.titles[0])
    ax.set_ylabel(plane.titles[1])
    below: dict[str, Any] = {
        "xycoords": ax.xaxis.label,
        "textcoords": "offset points",
        "ha": "center",
        "va": "top",
    }
    note = textwrap.fill("; ".join(notes) + ".", 100)
    ax.annotate(note, (0.5, 0), (0, -5), fontsize=8, color="0.35", **below)

    tags = []
    for firm in dict.fromkeys(named):
        if firm in points.index:
            place = points.loc[firm, ["x", "y"]].to_numpy(float)
            tags.append(Tag(literal(texts[firm]), place, np.sqrt(areas[firm]) / 2, 8))
        elif firm in trails:
            tags.append(Tag(literal(texts[firm]), places[trails[firm][-1]], 2, 8))
        else:
            raise ValueError(f"Firm {show(texts[firm])} has no row at time={show(time)}.")
    for trail in trails.values() if len(trails) <= _MOST_DATED_PATHS else ():
        ends = np.unique(trail[[0, -1]])
        for end, period in zip(ends, spec.sample.period_labels(members.period[ends]), strict=True):
            tags.append(Tag(literal(period), places[end], 2, 6.5))
    place_tags(ax, tags, points[["x", "y"]].to_numpy())
    return fig


def _draw_path(ax: Axes, places: Floats, colors: Floats) -> None:
    """Join a firm's rows, each in its group's colour, with an arrow into the last."""
    from matplotlib.collections import LineCollection

    dark = colors[:, :3] * 0.7  # stands out against the group's own points
    legs = np.stack([places[:-1], places[1:]], axis=1)
    ax.add_collection(LineCollection(list(legs), colors=dark[1:], linewidths=1, zorder=4))
    ax.scatter(places[:, 0], places[:, 1], s=6, c=dark, linewidths=0, zorder=5)
    if len(places) > 1:
        arrow = {"arrowstyle": "-|>", "color": dark[-1], "lw": 1, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", places[-1], places[-2], arrowprops=arrow, zorder=6)


def _limit_view(ax: Axes, points: pd.DataFrame, kept: list[Floats]) -> int:
    """Fit the view to all but the firms far outside their groups, and count those."""
    places = points[["x", "y"]]
    low, high = (places.groupby(points.group).transform("quantile", q) for q in (0.25, 0.75))
    reach = _FAR * np.maximum(high - low, stats.iqr(places, axis=0))
    near = places[((places >= low - reach) & (places <= high + reach)).all(axis=1)]
    shown = np.vstack([near, *kept, ax.dataLim.get_points()])
    margin = 0.06 * np.ptp(shown, axis=0)
    lower, upper = shown.min(axis=0) - margin, shown.max(axis=0) + margin
    ax.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    return int(((places < lower) | (places > upper)).any(axis=1).sum())
