"""The inverse information of a model with thousands of time effects, without the matrix of those.

The whole information would take a minute and gigabytes. Split it into G for the other values, T for
the time effects, and B between. When the others move, the time effects follow by F = -inverse(T) B.
So the others' covariance is the inverse of G + B'F, and a time effect errs by F times their errors,
plus an independent part whose covariance is inverse(T). That is exact, and quick as T is a band.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.shift import indicators
from sgdyn.hmm.mle import information
from sgdyn.hmm.mle.band import BandInverse
from sgdyn.hmm.mle.covariance import FactoredCovariance, WholeCovariance, is_known, per_error

# Up to so many effects, and effects times steps, the whole matrix takes a fraction of a second.
_MANY_EFFECTS, _MANY_PAIRS = 500, 2_000_000
# B comes from differences of the exact gradient, over this part of a standard error. Curvature and
# rounding then each cost it less than a millionth.
_STEP = 1e-5
_FORGOTTEN = 1e-10  # a score's trace in later periods ends at this part of a typical score
_NUMBERS_PER_CHUNK = 2**19  # 4 MB


def time_places(emission: Emission) -> Integers:
    """Return where the time effects are among the values."""
    return emission.groups_size + np.arange(emission.shift.cells.size if emission.shift else 0)


def many_effects(likelihood: PanelLikelihood) -> Integers:
    """Return the places of the time effects if it pays to treat them apart, and otherwise none."""
    times = time_places(likelihood.emission)
    is_slow = len(times) > min(_MANY_EFFECTS, _MANY_PAIRS / likelihood.panel.n_steps)
    # Each of the other values costs a pass over the panel.
    n_others = likelihood.emission.size + likelihood.rule.size - len(times)
    return times if is_slow and len(times) > n_others / 2 else times[:0]


def has_many_effects(likelihood: PanelLikelihood) -> bool:
    """Tell whether it pays to treat the time effects apart."""
    return bool(len(many_effects(likelihood)))


class TimeProfile:
    """G and the inverse of T at some values. It raises LinAlgError unless T curves down."""

    def __init__(self, likelihood: PanelLikelihood, values: Floats) -> None:
        shift = likelihood.emission.shift
        assert shift is not None
        self._likelihood, self._values = likelihood, values
        self._times = time_places(likelihood.emission)
        self._others = np.delete(np.arange(len(values)), self._times)
        # Each variable's effects, weighted by their shares of its cells, sum to 0.
        weights = shift.shares[:, :, None] * np.eye(shift.n_variables)
        with single_threaded_blas():
            band = _time_information(likelihood, values)
            self._effects = BandInverse.of(band, np.concatenate(weights))
        self._has_cells = 1.0 * (shift.cells.ravel() > 0)
        narrow = _with_effects_removed(likelihood, values)
        self._information = information.penalized_information(narrow, values[self._others])

    def inverse(
        self, moving: sparse.csc_array, invert: Callable[[Floats], Floats]
    ) -> FactoredCovariance:
        """Return the covariance of the other free values, `moving` so, and of the time effects."""
        narrow = moving[self._others]
        of_others = narrow.T @ self._information @ narrow
        steps = _STEP / np.sqrt(np.maximum(np.diag(of_others), 1))
        with single_threaded_blas():
            cross = _cross_information(self._likelihood, self._values, self._times, moving, steps)
            following = -self._effects.times(cross) * self._has_cells[:, None]
            root = _root(WholeCovariance(invert(of_others + cross.T @ following)))
            root = np.hstack([root, root @ following.T])
        places = len(of_others) + np.arange(len(self._times))
        return FactoredCovariance(root, self._effects, places, self._has_cells)


def _root(covariance: WholeCovariance) -> Floats:
    """Return rows whose ``rows.T @ rows`` is a covariance, however near it is to singular."""
    if not is_known(covariance):
        return covariance.matrix
    scales = per_error(covariance)
    sizes, axes = np.linalg.eigh(covariance.scaled(scales).matrix)
    return np.sqrt(sizes.clip(0))[:, None] * axes.T / scales


def cluster_scores(
    likelihood: PanelLikelihood, values: Floats, cluster_of_step: Integers
) -> list[Iterator[tuple[Integers, Floats]]]:
    """Do what `information.cluster_scores` does, with no array of steps by time effects."""
    times, panel = time_places(likelihood.emission), likelihood.panel
    smoothed = likelihood.membership(values).smoothed
    by_step = np.einsum("nk,nka->na", smoothed, _mean_scores(likelihood, values))
    p = by_step.shape[1]
    columns = panel.period_of_step[:, None] * p + np.arange(p)
    places = cluster_of_step.repeat(p), columns.ravel()
    in_times = sparse.csr_array((by_step.ravel(), places), (cluster_of_step[-1] + 1, len(times)))
    narrow = _with_effects_removed(likelihood, values)
    in_others = information.all_scores(narrow, np.delete(values, times), cluster_of_step)

    def of_all(clusters: Integers) -> tuple[Integers, Floats]:
        before, after = np.hsplit(in_others[clusters], times[:1])
        return clusters, np.hstack([before, in_times[clusters].toarray(), after])

    return [map(of_all, likelihood.chunks(0, len(in_others), _NUMBERS_PER_CHUNK // len(times)))]


def _with_effects_removed(likelihood: PanelLikelihood, values: Floats) -> PanelLikelihood:
    """Return the model without time effects, on the rows less those effects."""
    emission, panel = likelihood.emission, copy.copy(likelihood.panel)
    assert emission.shift is not None
    size = emission.size - emission.shift.cells.size
    simpler = next(
        each
        for each in emission.restrictions()
        if each.size == size and not (each.shift and each.shift.n_periods)
    )
    rows = panel.rows(slice(None))
    periods = emission.shift.nearest(panel.period_of_step)
    rows[:, : emission.n_numeric] -= emission.effects(values)[periods]
    panel.feedback = ()  # A lag of a variable stays that of the variable itself.
    return replace(likelihood, emission=simpler, panel=panel.with_rows(rows))


def _cross_information(
    likelihood: PanelLikelihood,
    values: Floats,
    times: Integers,
    moving: sparse.csc_array,
    steps: Floats,
) -> Floats:
    """Return B, as (time effect, free value)."""
    with likelihood.at(values) as engine:

        def gradient(at: Floats) -> Floats | None:
            return likelihood.gradient(at, engine.expect())[times] if engine.set(at) else None

        centre = likelihood.gradient(values, engine.expect())[times]
        cross = np.full((len(times), len(steps)), np.nan)
        for j, size in enumerate(steps):
            for step in (size, -size):  # a value on a limit can move only one way
                if (moved := gradient(values + step * moving[:, [j]].toarray()[:, 0])) is not None:
                    cross[:, j] = (centre - moved) / step
                    break
    return cross


def _mean_scores(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return the (step, group, variable) scores in the means, and so in a step's time effects."""
    emission, panel, p = likelihood.emission, likelihood.panel, likelihood.emission.n_numeric
    scores = np.empty((panel.n_steps, emission.k_groups, p))
    for steps in likelihood.chunks(size=max(_NUMBERS_PER_CHUNK // emission.groups_size, 16)):
        rows = emission.inputs(values, panel, steps)
        scores[steps] = emission.derivatives(values, rows)[0][..., :p].swapaxes(0, 1)
    return scores


def _time_information(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return T as scipy's lower band.

    By Louis's formula, T is the expected curvature less the covariance of the scores, which vary
    with the unknown groups.
    """
    emission, panel = likelihood.emission, likelihood.panel
    assert emission.shift is not None
    (n_periods, p), k, n_steps = emission.shift.cells.shape, emission.k_groups, panel.n_steps
    filtered, smoothed, _ = likelihood.membership(values)
    chunks = likelihood.chunks(size=max(_NUMBERS_PER_CHUNK // (k * p * emission.group_size), 16))
    by_lag: list[Floats] = []  # each is (later period, its variable, the earlier one's variable)

    def add(lag: int, steps: Integers, blocks: Floats) -> None:
        if lag == len(by_lag):
            by_lag.append(np.zeros((n_periods, p, p)))
        sums = indicators(panel.period_of_step[steps], n_periods).T @ blocks.reshape(-1, p * p)
        by_lag[lag] += sums.reshape(-1, p, p)

    scores, backward = _mean_scores(likelihood, values), np.empty((n_steps, k, k))
    for steps in chunks:
        rows = emission.inputs(values, panel, steps)
        backward[steps] = likelihood.arrivals(values, filtered, steps).backward
        curvature = emission.mean_curvature(values, rows)[..., :p]
        add(0, steps, -np.einsum("nk,knab->nab", smoothed[steps], curvature))
    expected = np.einsum("nk,nka->na", smoothed, scores)
    scores -= expected[:, None]

    least, goes_on = _FORGOTTEN * expected.std(), np.r_[~panel.is_first[1:], False]
    for steps in likelihood.chunks(size=_NUMBERS_PER_CHUNK // (p * max(p, k))):
        # What the score of the step `lag` periods earlier is expected to be, given today's group
        earlier, lag = scores[steps], 0
        while len(steps):
            # Its mean is 0 but for rounding, which would never be forgotten.
            chances = smoothed[steps, :, None]
            earlier = earlier - (chances * earlier).sum(axis=1, keepdims=True)
            weighted = chances * earlier
            add(lag, steps, -scores[steps].swapaxes(1, 2) @ weighted)
            alive = goes_on[steps] & (abs(weighted).sum(axis=(1, 2)) > least)
            steps, lag = steps[alive] + 1, lag + 1
            earlier = backward[steps].swapaxes(1, 2) @ earlier[alive]

    band = np.zeros((len(by_lag) * p, n_periods * p), order="F")
    for lag, blocks in enumerate(by_lag):
        period, a, b = np.nonzero(np.tril(blocks) if lag == 0 else blocks)
        band[lag * p + a - b, (period - lag) * p + b] = blocks[period, a, b]
    band[0, emission.shift.cells.ravel() == 0] = 1  # an effect without a cell stays as it is
    return band
