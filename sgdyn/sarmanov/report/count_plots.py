"""Plots of a joint count model. `SarmanovResults` documents each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import chdtri, ndtri, stdtrit

from sgdyn._base.checks import require_choice
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.plots import axes, figure, literal
from sgdyn._base.randomness import as_generator
from sgdyn._base.types import Floats, Seed
from sgdyn.counts.fit.comparisons import profile
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.joint.law import COPULA, JointLaw
from sgdyn.counts.numerics.batches import spread_rows
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.absorbed_record import AbsorbedEstimate
from sgdyn.sarmanov.inference.fit_record import FitRecord
from sgdyn.sarmanov.predict.laws import law_of_rows, quantile_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, _RED = "#0072B2", "#D55E00"  # a pair that colour-blind readers can tell apart
# Expected frequencies in a larger sample come from this many rows: for two counts, 45 strips of 45.
_MOST_ROWS = {1: 1000, 2: 2025}
# Among the counts above 0: where bins begin, what must fit in single bins, and where bins end
_BIN_QUANTILES = 0.001, 0.97, 0.995
# A rootogram's panel has room for this many labels on their side, or letters upright.
_MOST_RANGES, _PANEL_LETTERS = 18, 36
# A cross-table has about this many cells a side, each as wide as this many letters.
_MOST_CELLS, _CELL_LETTERS = 11, 5
_SIMULATED_ROWS = 200_000  # more residuals than this look no different, so a sample is drawn
# Up to this many rows times pairs, refitting at every value of a profile takes under a second.
_EXACT_PROFILE_ROWS = 2000
_WAITING_TIME_COST = 10  # a row under that kernel costs about as much as this many others


def _thinned(law: JointLaw, weights: Floats) -> tuple[JointLaw, Floats]:
    """Return the law of rows that stand for the sample, and how many rows each stands for."""
    size = _MOST_ROWS[len(law.margins)]
    if len(law) <= size:
        return law, weights
    chosen = spread_rows(np.array([margin.mean() for margin in law.margins]), weights, size)
    return law.take(chosen), np.full(size, weights.sum() / size)


def _bin_starts(counts: Floats, weights: Floats, most: int, most_ranges: int) -> Floats:
    """Return the first count of each bin. The first starts at 0, and the last has no end.

    Counts get a bin each if nearly all fit in `most`. Otherwise there are about `most_ranges`,
    and a 0 that occurs keeps its own.
    """
    seen = counts > 0
    low, bulk, high = np.quantile(
        counts[seen], _BIN_QUANTILES, method="inverted_cdf", weights=weights[seen]
    )
    if bulk < most:
        return np.arange(min(counts.max() + 1, most))
    if low < high / 4:
        # Skewed counts crowd near 0, and a count's spread grows with its square root.
        places = np.arange(most_ranges)
        starts = np.maximum(places, np.round(high * (places / places[-1]) ** 2))
    else:
        starts = np.arange(low, high + 1, np.ceil((high - low + 1) / (most_ranges - 2)))
    return np.union1d([0] if seen.all() else [0, 1], starts)


def _bin_of(counts: Floats, starts: Floats) -> Any:
    return np.searchsorted(starts, counts, "right") - 1


def _bin_labels(starts: Floats) -> list[str]:
    """Name each bin by all the counts that it holds."""
    closed = [
        f"{start:.0f}" if start == end else f"{start:.0f}\N{EN DASH}{end:.0f}"
        for start, end in zip(starts, starts[1:] - 1, strict=False)
    ]
    return [*closed, f"{starts[-1]:.0f}+"]


def _label_counts(ax: Axes, starts: Floats, room: int) -> None:
    """Label the x axis with every range, or with as many single counts as `room` letters allow."""
    labels, places = np.array(_bin_labels(starts)), np.arange(len(starts))
    every = -(-len(labels) * (max(map(len, labels)) + 1) // room)
    if every > 1 and (np.diff(starts) > 1).any():
        ax.set_xticks(places, labels, rotation=90, fontsize=8)
    else:
        shown = np.r_[places[: len(places) - every : every], places[-1]]
        ax.set_xticks(shown, labels[shown])


def _expected(law: JointLaw, weights: Floats, starts: Floats) -> Floats:
    beyond = np.exp(law.margins[0].log_sf(starts[1:, None] - 1)) @ weights
    return -np.diff(np.r_[weights.sum(), beyond, 0])


def _panels(spec: CountSpec, fig: Figure | None) -> tuple[Figure, list[Axes]]:
    """Return one set of axes for each count."""
    n = len(spec.count_names)
    columns = n if n < 4 else 2 if n == 4 else 3
    lines = -(-n // columns)
    fig = figure(fig, (max(3.4 * columns, 4.5), 3 * lines))
    panels = [fig.add_subplot(lines, columns, k + 1) for k in range(n)]
    for ax, name in zip(panels, spec.count_names, strict=True):
        ax.set_title(literal(name), fontsize=10)
        ax.spines[["top", "right"]].set_visible(False)
    return fig, panels


def pair_positions(spec: CountSpec, pair: Sequence[str] | None) -> tuple[int, int]:
    """Return the positions of two counts, by default the first two."""
    names = spec.count_names
    if len(names) < 2 or (pair is not None and (len(pair) != 2 or pair[0] == pair[1])):
        raise ValueError("This plot needs a pair of different counts.")
    for name in pair or ():
        require_choice("a count of the pair", name, names)
    return (names.index(pair[0]), names.index(pair[1])) if pair else (0, 1)


def plot_rootogram(spec: CountSpec, params: Floats, rows: Rows, fig: Figure | None) -> Figure:
    """Hang each count's observed frequencies from the fitted ones."""
    law = law_of_rows(spec, params, rows)
    fig, panels = _panels(spec, fig)
    for k, (ax, counts) in enumerate(zip(panels, rows.counts.T, strict=True)):
        ax.use_sticky_edges = False
        most = int(np.clip(np.sqrt(spec.nobs), 12, 30))
        starts = _bin_starts(counts, rows.weights, most, min(most, _MOST_RANGES))
        observed = np.sqrt(np.bincount(_bin_of(counts, starts), rows.weights, len(starts)))
        expected = np.sqrt(_expected(*_thinned(law.select([k]), rows.weights), starts).clip(0))
        places = np.arange(len(starts))
        ax.bar(places, observed, bottom=expected - observed, color="0.82", label="observed")
        ax.plot(places, expected, color=BLUE, marker="o", ms=3.5, label="fitted")
        ax.axhline(0, color="black", lw=0.8)
        _label_counts(ax, starts, _PANEL_LETTERS)
        ax.set(xlabel="count", ylabel="square root of frequency")
    panels[0].legend(frameon=False, fontsize=8)
    return fig


def plot_joint(
    spec: CountSpec,
    params: Floats,
    rows: Rows,
    pair: Sequence[str] | None,
    ax: Axes | None,
    fig: Figure | None,
) -> Figure:
    """Plot two counts' observed and fitted cross-table."""
    positions = pair_positions(spec, pair)
    law, weights = _thinned(law_of_rows(spec, params, rows).select(positions), rows.weights)
    counts = rows.counts.T[list(positions)]
    starts = [_bin_starts(values, rows.weights, _MOST_CELLS, _MOST_CELLS) for values in counts]
    expected = law.cross_table(starts, weights)
    observed = np.zeros_like(expected)
    np.add.at(observed, tuple(map(_bin_of, counts, starts)), rows.weights)
    # These square-root deviates are near standard normal even in nearly empty cells.
    misfit = np.sqrt(observed) + np.sqrt(observed + 1) - np.sqrt(4 * expected + 1)
    if rows.sampling is not None:  # unequal weights add noise, by Kish's design effect
        misfit /= np.sqrt(np.average(rows.sampling, weights=rows.weights))

    fig, ax = axes(ax, fig, (2.6 + 0.45 * len(starts[1]), 1.4 + 0.4 * len(starts[0])))
    image = ax.imshow(misfit, cmap="RdBu_r", vmin=-5, vmax=5, origin="lower", aspect="auto")
    for (i, j), seen in np.ndenumerate(observed):
        if seen or expected[i, j] >= 0.5:
            text = f"{seen:.0f}\n({expected[i, j]:.0f})"
            color = "white" if abs(misfit[i, j]) > 3 else "black"
            ax.text(j, i, text, ha="center", va="center", fontsize=7, color=color)
    ax.set_yticks(range(len(starts[0])), _bin_labels(starts[0]))
    _label_counts(ax, starts[1], _CELL_LETTERS * len(starts[1]))
    first, second = (literal(spec.count_names[position]) for position in positions)
    ax.set(ylabel=first, xlabel=second)
    ax.set_title("observed (fitted)", fontsize=10)
    fig.colorbar(image, ax=ax, label="excess, in standard deviations", extend="both")
    return fig


def plot_residuals(
    spec: CountSpec, params: Floats, rows: Rows, fig: Figure | None, rng: Seed
) -> Figure:
    """Plot each count's quantile residuals against the normal's quantiles."""
    generator = as_generator(rng)
    repeats = rows.frequencies
    if repeats.sum() > _SIMULATED_ROWS:
        repeats = generator.multinomial(_SIMULATED_ROWS, repeats / repeats.sum()).astype(float)
    rows = rows.take(np.repeat(np.arange(len(rows)), repeats.astype(int)))
    scores = quantile_scores(law_of_rows(spec, params, rows), rows.counts, generator)
    weights = np.ones(len(rows)) if rows.sampling is None else rows.sampling
    fig, panels = _panels(spec, fig)
    for ax, residuals in zip(panels, scores.T, strict=True):
        order = np.argsort(residuals)
        normal = ndtri((weights[order].cumsum() - weights[order] / 2) / weights.sum())
        # Neighbours in the middle would only be drawn on top of each other.
        shown = np.unique(normal.round(2), return_index=True)[1]
        ax.axline((0, 0), slope=1, color="0.5", lw=0.8, ls="--")
        ax.plot(normal[shown], residuals[order[shown]], ".", color=BLUE, ms=3)
        ax.set(xlabel="normal quantile", ylabel="residual quantile")
    return fig


def _profile(spec: CountSpec, fit: FitRecord, found: Estimate, pair: int, values: Floats) -> Floats:
    """Return the profile likelihood at increasing values of one pair's parameter."""
    likelihood, x = found.likelihood, found.solution.x
    place = likelihood.parameters.dependence.start + pair
    work = len(likelihood.sample) * len(likelihood.pairs)
    work *= _WAITING_TIME_COST if spec.kernel == "waiting_time" else 1
    with single_threaded_blas():
        if work <= _EXACT_PROFILE_ROWS:
            return profile(found, pair, values, fit.constrain, rough=False)
        between: Floats = x[[place]] / 2
        if likelihood.two_step or work <= 4 * _EXACT_PROFILE_ROWS:
            between = values[2:-1:2] if likelihood.two_step else values[3:-2:4]
        nodes = np.unique([values[0], *between, x[place], values[-1]])
        heights, apart = np.full(len(nodes), fit.objective), nodes != x[place]
        if len(likelihood.pairs) == 1:
            heights[nodes == 0], apart = fit.independent_llf, apart & (nodes != 0)
        heights[apart] = profile(found, pair, nodes[apart], fit.constrain, rough=True)
    known = np.isfinite(heights)
    nodes, losses = nodes[known], np.maximum(fit.objective - heights[known], 0)
    if fit.at_boundary:
        # The margins bend past the bound, so the curve has a piece on either side of it.
        inside = nodes * x[place] <= x[place] ** 2
        curve = CubicSpline(nodes[inside], losses[inside], extrapolate=False)(values)
        return fit.objective - np.where(np.isnan(curve), np.interp(values, nodes, losses), curve)
    # The signed root of the loss is nearly straight.
    roots = np.sign(nodes - x[place]) * np.sqrt(losses)
    return fit.objective - CubicSpline(nodes, roots, extrapolate=False)(values) ** 2


def plot_dependence(
    spec: CountSpec,
    fit: FitRecord,
    found: Estimate | AbsorbedEstimate,
    errors: Floats,
    ranges: Floats,
    pair: Sequence[str] | None,
    ax: Axes | None,
    fig: Figure | None,
) -> Figure:
    """Plot one pair's profile likelihood, given the standard errors and the pairs' ranges."""
    if not spec.pairs:
        raise ValueError("This model has no dependence to plot.")
    first, second = sorted(pair_positions(spec, pair))
    which = spec.pairs.index((first, second))
    place = spec.parameters.dependence.start + which
    name = spec.param_names[place]
    if fit.held[place]:
        raise ValueError(f"{name} is held fixed, so it has no profile; see summary().")
    estimate, bounds = fit.params[place], ranges[which]
    if isinstance(found, AbsorbedEstimate):
        return _plot_matching(spec, fit, found, which, errors[place], bounds, ax, fig)
    nearby = estimate + errors[place] * np.linspace(-3, 3, 13)
    values = np.r_[nearby, np.linspace(0, estimate, 8)]
    if fit.constrain:
        # Past a bound that binds, the margins bend to keep the model valid.
        bends = fit.at_boundary and spec.kernel != COPULA and fit.method == "ml"
        beyond = estimate * np.array([1.05, 1.1] if bends else [])
        values = np.r_[values.clip(*0.999 * bounds), beyond, estimate]
    values = np.unique(values)
    # A pairwise fit's objective is the sum over the pairs, divided by this.
    factor = len(spec.count_names) - 1 if fit.pairwise else 1
    heights = factor * _profile(spec, fit, found, which, values)

    fig, ax = axes(ax, fig, (5.5, 3.8))
    known = np.isfinite(heights)
    ax.plot(values[known], heights[known], color=BLUE, label="profile")
    ax.plot(estimate, factor * fit.objective, "o", color=BLUE, label="estimate")
    if fit.errors.trusts_model and fit.method == "ml" and not (fit.pairwise or fit.at_boundary):
        cut = fit.objective - chdtri(1, 0.05) / 2
        ax.axhline(cut, color="0.5", lw=0.8, ls=":", label="95% cut")
    for position, bound in enumerate(bounds[abs(bounds - values.mean()) < 2 * np.ptp(values)]):
        ax.axvline(bound, color=_RED, lw=1, ls="--", label=None if position else "bound")
    ax.set_xlabel(literal(name))
    ax.set_ylabel("sum of the pairs' log-likelihoods" if fit.pairwise else "log-likelihood")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(frameon=False, fontsize=8)
    return fig


def _plot_matching(
    spec: CountSpec,
    record: FitRecord,
    found: AbsorbedEstimate,
    which: int,
    error: float,
    bounds: Floats,
    ax: Axes | None,
    fig: Figure | None,
) -> Figure:
    """Plot the model's correlation against one pair's parameter, with the residuals' own."""
    place, curve = spec.parameters.dependence.start + which, found.dependence.curves[which]
    rho, estimate = found.fit.correlations.values[which], record.params[place]
    reach = stdtrit(record.errors.df, 0.975) * error
    ends = np.array([0, record.one_step[place] - 2 * reach, record.one_step[place] + 2 * reach])
    values = np.linspace(min(ends.min(), estimate), max(ends.max(), estimate), 100)
    if curve.degree() > 1:
        values = values.clip(*curve.domain)
    fig, ax = axes(ax, fig, (5.5, 3.8))
    half = reach * abs(curve.deriv()(estimate))
    ax.axhspan(rho - half, rho + half, color="0.9", label="residuals, with 95% interval")
    ax.axhline(rho, color="0.5", lw=0.8)
    ax.plot(values, curve(values), color=BLUE, label="model")
    ax.plot(estimate, curve(estimate), "o", color=BLUE, label="estimate")
    for position, bound in enumerate(bounds[(bounds >= values[0]) & (bounds <= values[-1])]):
        ax.axvline(bound, color=_RED, lw=1, ls="--", label=None if position else "bound")
    ax.set(xlabel=literal(spec.param_names[place]), ylabel="average correlation")
    ax.legend(frameon=False, fontsize=8)
    return fig
