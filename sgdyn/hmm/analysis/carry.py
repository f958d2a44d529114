"""How much of its own recent past a firm carries into the periods ahead.

The model sends every firm back to its group's mean at once, and real firms stay near where they
were. So the model's forecasts are replayed on the sample, and for each variable and horizon their
errors are regressed on what was known of the firm at the time. What that leaves gives the
intervals. Everything here is in standardised units.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn.hmm.analysis.shocks import Shocks, separable, shared_part
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.data.tiles import TiledPanel

_LONGEST_HORIZON = 10  # that is measured; later ones are extrapolated
# The rows that the weights are learnt on; more would change them little.
_ROWS = 20_000
# A horizon needs this many forecasts in the sample that can be checked.
_FEWEST_ERRORS = 10
# The periods behind a firm's usual deviation, and behind the size of its changes
_HABIT_PERIODS, _VOLATILITY_PERIODS = 10, 5
# Standard errors by which deviations must predict errors; independent rows pass once in a hundred.
_LEAST_EVIDENCE = 2.5
# Repeating the last value is this combination of the `History.signals`.
_LAST_VALUE = np.array([1.0, 0, 0, 1, 0])
# Weights are drawn towards it as by this many forecasts, which matters in a small panel only.
_PRIOR_ERRORS = 5
# Candidates for the `worth` in `History.scale`; the one that fits the sample best is chosen
_GROUP_WORTHS = (0.5, 1.0, 2.0, 4.0, 8.0, 32.0)
# Huber's weights: an error beyond this many mean errors counts as one of that size.
_OUTLYING, _REWEIGHTINGS = 1.5, 3
# Industries change, so an error counts half as much as one this part of the sample later.
_HALF_LIFE = 0.25
# With this many spans that do not overlap, ten for each signal, common shocks can be predicted too.
_MANY_SPANS = 40
_GRID = np.linspace(-1, 1, 101)  # of the errors' quantiles, in shares of `Carry.reach`


class History(NamedTuple):
    """What is known of a firm at some steps, each as (step, variable)."""

    expected: Floats  # the mean of the group that the firm is believed to be in
    deviation: Floats  # the shifted row less `expected`
    habit: Floats  # the firm's mean deviation over its last periods, less the present one
    change: Floats  # the row less the one before, or 0 if either is missing
    movement: Floats  # the summed sizes of the firm's last changes
    n_changes: Floats  # the number of those

    def at(self, steps: Integers) -> "History":
        """Pick one step for each (row, variable)."""
        return History(*(np.take_along_axis(part, steps, axis=0) for part in self))

    def signals(self, forecast: Floats) -> Floats:
        """Stack the regressors for the error of the model's `forecast`, along a last axis."""
        parts = self.deviation, self.habit, self.change, self.expected - forecast, 1.0
        return np.stack(np.broadcast_arrays(*parts), axis=-1)

    def scale(self, typical: Floats, worth: Floats | float) -> Floats:
        """Average the firm's last changes in size, with `worth` more of the `typical` size."""
        return (self.movement + worth * typical) / (self.n_changes + worth)


def history(likelihood: PanelLikelihood, values: Floats, filtered: Floats) -> History:
    """Describe every step of a panel."""
    panel = likelihood.panel
    rows = likelihood.shifted_rows(values, np.arange(panel.n_steps))
    expected = likelihood.emission.expected(values, filtered, panel.controls)
    deviation, change = rows - expected, np.diff(rows, axis=0, prepend=np.nan)
    change[panel.first_steps] = np.nan
    total, count = _recent(panel, deviation, _HABIT_PERIODS)
    habit = total / np.maximum(count, 1) - deviation
    movement = _recent(panel, abs(change), _VOLATILITY_PERIODS)
    return History(expected, deviation, habit, np.nan_to_num(change), *movement)


def _recent(panel: TiledPanel, by_step: Floats, periods: int) -> tuple[Floats, Floats]:
    """Return the sum and the number of a firm's known entries in the periods up to each step."""
    known = ~np.isnan(by_step)
    entries, age = np.where(known, by_step, 0), np.arange(panel.n_steps)
    age -= panel.first_steps[panel.firm_of_step]
    total, count = entries.copy(), known.astype(float)
    for lag in range(1, min(periods, panel.n_steps)):
        same_firm = (age[lag:] >= lag)[:, None]
        total[lag:] += entries[:-lag] * same_firm
        count[lag:] += known[:-lag] * same_firm
    return total, count


def chances_ahead(
    likelihood: PanelLikelihood, values: Floats, filtered: Floats, origins: Integers, count: int
) -> Iterator[Floats]:
    """Yield the groups' probabilities 1 to `count` periods after some steps."""
    panel, rule, current = likelihood.panel, likelihood.rule, filtered.take(origins, axis=0)
    # Most rules have one matrix for all firms.
    apart = origins if rule.n_slopes or rule.n_matrices > 1 else origins[:1]
    remaining = rule.remaining_at(values, panel.covariates[origins]) if rule.exit else None
    for horizon in range(1, count + 1):
        if remaining is not None:  # The chances are those of a firm that is still there.
            current = current * remaining
            current /= np.einsum("nk->n", current)[:, None]
        if horizon == 1 or rule.n_matrices > 1:
            periods = panel.period_of_step[apart] + horizon
            matrices = rule.matrices_at(values, periods, panel.covariates[apart])
        if len(matrices) == 1:
            current = current @ matrices[0]
        else:
            current = np.einsum("nj,njk->nk", current, matrices)
        yield current


class Carry(NamedTuple):
    """What the sample says about the errors of the model's forecasts. It outlasts the data."""

    horizons: Integers  # each variable's longest measured one; 0 where the model's forecast stands
    weights: Floats  # (variable, horizon, signal)
    typical: Floats  # (group, variable): the mean size of a change
    worths: Floats  # (variable,): see `History.scale`
    quantiles: Floats  # (variable, horizon, point): of errors over their scale, at `_GRID * reach`
    reach: Floats  # (variable, horizon): the largest normal score that the sample's errors reach

    def _measured(self, horizons: Integers) -> tuple[Integers, Integers]:
        """Index the nearest measured horizon of each (..., variable)."""
        return np.arange(len(self.horizons)), np.minimum(horizons, self.horizons).clip(1) - 1

    def correction(self, signals: Floats, horizons: Integers) -> Floats:
        """Return what to add to the model's forecasts, some periods after the signals."""
        weights = self.weights[self._measured(horizons)]
        # Past the measured horizons a deviation goes on fading as it did over them.
        beyond = (horizons / np.maximum(self.horizons, 1) - 1).clip(0)
        return (weights * signals).sum(axis=-1) * weights[..., 0].clip(0, 1) ** beyond

    def errors(self, level: float, horizons: Integers) -> Floats:
        """Return a quantile of the errors over their scale, at the nearest measured horizons."""
        position = ndtri(level) / self.reach
        table = np.empty_like(position)
        for place, point in np.ndenumerate(position):
            median, value = np.interp([0, point], _GRID, self.quantiles[place])
            # The sample has no errors this rare, so its tail is continued as a normal's.
            table[place] = median + (value - median) * max(abs(point), 1)
        return table[self._measured(horizons)]


class Origins(NamedTuple):
    """The rows that some forecasts of one variable start from."""

    signals: Floats  # (row, signal)
    scale: Floats  # of each row's error

    def precision(self, periods: Integers) -> Floats:
        """Return the rows' weights, which are less for volatile firms and early periods."""
        return _recency(periods) / self.scale**2


def learn(likelihood: PanelLikelihood, values: Floats) -> Carry:
    """Replay the model's forecasts on a panel, and fit their errors."""
    likelihood = likelihood.sample(_ROWS, np.random.default_rng(0))
    panel, emission, p = likelihood.panel, likelihood.emission, likelihood.panel.n_variables
    filtered, steps = likelihood.membership(values).filtered, np.arange(panel.n_steps)
    past, rows = history(likelihood, values, filtered), panel.rows(steps)
    shifts = emission.shifts(values, panel, steps)
    typical = _typical_changes(panel, past, filtered)
    carry = Carry(
        horizons=np.zeros(p, dtype=int),
        weights=np.zeros((p, _LONGEST_HORIZON, len(_LAST_VALUE))),
        typical=typical,
        worths=np.ones(p),
        quantiles=np.zeros((p, _LONGEST_HORIZON, len(_GRID))),
        reach=np.ones((p, _LONGEST_HORIZON)),
    )
    by_period = bool(emission.shift and emission.shift.n_periods)
    persistent, usual = np.zeros(p, dtype=bool), filtered @ typical
    first_shocks: dict[int, Shocks] = {}  # each variable's, one period ahead
    remaining = panel.last_steps[panel.firm_of_step] - steps
    ahead = chances_ahead(likelihood, values, filtered, steps, _LONGEST_HORIZON)
    for horizon, chances in enumerate(ahead, 1):
        forecast = emission.expected(values, chances, panel.controls)
        # The shift is that of the origin, so that the errors hold the shocks since.
        errors = np.roll(rows, -horizon, axis=0) - shifts - forecast
        checked = (remaining >= horizon)[:, None] & ~np.isnan(errors + past.deviation)
        enough = (checked.sum(axis=0) >= _FEWEST_ERRORS) & (carry.horizons == horizon - 1)
        for j in map(int, np.flatnonzero(enough)):
            kept = np.flatnonzero(checked[:, j])
            known, error = History(*(part[kept, j] for part in past)), errors[kept, j]
            signals, periods = known.signals(forecast[kept, j]), panel.period_of_step[kept]
            if horizon == 1:
                persistent[j] = _persists(error, known, periods if by_period else None)
                if not (persistent[j] or emission.shift or emission.n_switching):
                    continue
                left = error - persistent[j] * signals @ _LAST_VALUE
                carry.worths[j] = _best_worth(left, known, usual[kept, j])
            now = _latest(panel, past.deviation[:, j])
            present, worth = History(*(part[now, j] for part in past)), carry.worths[j]
            earlier = Origins(signals, known.scale(usual[kept, j], worth))
            latest = Origins(present.signals(forecast[now, j]), present.scale(usual[now, j], worth))
            weights: Floats = np.zeros(len(_LAST_VALUE))
            left, trust = error, earlier.precision(periods)
            if persistent[j]:
                is_level = j >= emission.n_numeric
                weights, left, trust = _fit(error, earlier, latest, periods, horizon, is_level)
            shocks = Shocks.of(left, trust, periods, horizon, first_shocks.get(j))
            first_shocks.setdefault(j, shocks)
            weights[-1] += shocks.steady * persistent[j]
            place, scales = (j, horizon - 1), (earlier.scale, float(np.median(latest.scale)))
            carry.weights[place] = weights
            table = _future_scores(left, shocks, *scales, periods, persistent[j])
            carry.quantiles[place], carry.reach[place] = table
            carry.horizons[j] = horizon
    return carry


def _typical_changes(panel: TiledPanel, past: History, filtered: Floats) -> Floats:
    """Return the mean size of the change that follows a row of each group."""
    seen = ~np.isnan(past.deviation)
    known: Flags = seen[1:] & seen[:-1] & ~panel.is_first[1:, None]
    sizes = abs(past.change[1:])
    overall = np.maximum(sizes.sum(axis=0) / np.maximum(known.sum(axis=0), 1), 1e-12)
    # One change of the overall size keeps a group that never changes from a scale of 0.
    return (filtered[:-1].T @ sizes + overall) / (filtered[:-1].T @ known + 1)


def _persists(errors: Floats, past: History, periods: Integers | None) -> bool:
    """Tell whether a firm's last deviation, or its usual one, predicts its next error."""
    if periods is not None:
        # Shocks to all firms would drown the evidence.
        errors = errors - (np.bincount(periods, errors) / np.bincount(periods).clip(1))[periods]
    # Ranks, so that no outlier decides
    ranks = rankdata([errors, past.deviation, past.deviation + past.habit], axis=1)
    ranks -= ranks.mean(axis=1, keepdims=True)
    ranks /= np.sqrt((ranks**2).sum(axis=1, keepdims=True) + 1e-300)
    return bool((ranks[1:] @ ranks[0]).max() * np.sqrt(len(errors)) > _LEAST_EVIDENCE)


def _fit(
    errors: Floats,
    earlier: Origins,
    latest: Origins,
    periods: Integers,
    horizon: int,
    is_level: bool,
) -> tuple[Floats, Floats, Floats]:
    """Return the signals' weights but for a drift, the errors that they leave, and those rows'.

    Weights fitted to a few common shocks would explain them by chance, and hide how large they are.
    So in a short panel firms are compared with the others of their period, and what they share is
    left to wander on from where it stands at the `latest` rows.
    """
    if is_level:
        # A change of category is no outlier: its chance is the very thing to forecast.
        earlier, latest = (each._replace(scale=each.scale**0) for each in (earlier, latest))
    scarcity = max(1 - np.ptp(periods) / horizon / _MANY_SPANS, 0) * separable(periods)
    excess, precision = errors - earlier.signals @ _LAST_VALUE, earlier.precision(periods)
    both = np.c_[excess, earlier.signals]
    both[:, :-1] -= scarcity * shared_part(both[:, :-1], precision, periods)
    slopes, trust = _regress(both[:, 1:], both[:, 0], earlier.scale, precision, not is_level)
    shared_now = scarcity * np.average(latest.signals[:, :-1], 0, latest.scale**-2)
    return _LAST_VALUE + np.r_[slopes, -shared_now @ slopes], excess - both[:, 1:-1] @ slopes, trust


def _future_scores(
    errors: Floats, shocks: Shocks, scale: Floats, scale_now: float, periods: Integers, fitted: bool
) -> tuple[Floats, float]:
    """Tabulate the errors to come over their scale: a firm's own, plus a shock to all firms.

    A `fitted` forecast holds the shocks' steady part already.
    """
    drift, together = shocks.steady * fitted, separable(periods)
    scores = (errors - (shocks.by_row if together else drift)) / scale
    # Errors in the sample that the weights were fitted to are a little too small.
    scores *= np.sqrt(1 + 2 * len(_LAST_VALUE) * fitted / len(errors))
    quantiles, reach = _tabulate(scores, _recency(periods))
    if together:
        levels = ndtr(reach * _GRID)
        quantiles = _of_sum(quantiles, (shocks.quantiles(levels) - drift) / scale_now, levels)
    return quantiles, reach


def _latest(panel: TiledPanel, by_step: Floats) -> Integers:
    """Return the steps with a known entry in the last period that has many such."""
    known = np.flatnonzero(~np.isnan(by_step))
    periods = panel.period_of_step[known]
    sizes = np.bincount(periods)
    # A last period that few firms have reported yet would not stand for the others.
    return known[periods == np.flatnonzero(sizes >= np.r_[0, sizes[:-1]].clip(1) / 2)[-1]]


def _recency(periods: Integers) -> Floats:
    return 0.5 ** ((periods.max() - periods) / max(_HALF_LIFE * np.ptp(periods), 2))


def _tabulate(scores: Floats, weights: Floats) -> tuple[Floats, float]:
    """Return weighted quantiles at even normal scores, and the largest score that they reach."""
    order, count = np.argsort(scores), weights.sum() ** 2 / (weights @ weights)
    # A new error falls below the i-th of n with chance i / (n + 1); here n is Kish's.
    levels = (count * _middles(weights[order]) + 0.5) / (count + 1)
    reach = ndtri(count / (count + 1))
    return np.interp(ndtr(reach * _GRID), levels, scores[order]), reach


def _of_sum(one: Floats, other: Floats, levels: Floats) -> Floats:
    """Return the quantiles of the sum of two independent errors, from theirs at the same levels."""
    masses = np.diff(np.r_[0, (levels[1:] + levels[:-1]) / 2, 1])
    order = np.argsort(sums := np.add.outer(one, other).ravel())
    return np.interp(levels, _middles(np.outer(masses, masses).ravel()[order]), sums[order])


def _middles(weights: Floats) -> Floats:
    return (np.cumsum(weights) - weights / 2) / weights.sum()


def _regress(
    signals: Floats, errors: Floats, scale: Floats, precision: Floats, robust: bool
) -> tuple[Floats, Floats]:
    """Return the slopes, without the constant, and the rows' weights: Huber's if `robust`."""
    weights = precision
    for _ in range(_REWEIGHTINGS + 1):
        gram = signals.T @ (signals * weights[:, None])
        gram += np.diag(np.diag(gram) * _PRIOR_ERRORS / len(errors) + 1e-12 * gram.max())
        slopes = np.linalg.solve(gram, signals.T @ (weights * errors))
        if not robust:
            break
        sizes = abs(errors - signals @ slopes) / scale
        weights = precision / np.maximum(sizes / (_OUTLYING * sizes.mean() + 1e-300), 1)
    return slopes[:-1], weights


def _best_worth(errors: Floats, past: History, typical: Floats) -> float:
    """Return the worth whose scales fit the errors best, by Laplace's likelihood."""

    def misfit(worth: float) -> float:
        scale = past.scale(typical, worth)
        return np.log(scale).mean() + np.log(np.mean(abs(errors) / scale) + 1e-300)

    return min(_GROUP_WORTHS, key=misfit)
