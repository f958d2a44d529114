"""Forecasts of each firm's group and variables, for the periods after its last row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import iadd

import numpy as np
import pandas as pd

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.analysis.carry import Carry, chances_ahead, history
from sgdyn.hmm.analysis.newdata import refuse_too_many_cells
from sgdyn.hmm.analysis.quantities import with_exit
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.components.likelihood import Membership, PanelLikelihood
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.tiles import last_full_period

# Firms are described a batch of about this many steps at a time, which bounds the memory.
_STEPS_PER_BATCH = 50_000


class Forecast:
    """Forecasts of some `firms` for `steps` periods, averaged over the rows of `draws`.

    Arrays are (firm, period ahead, variable), in standard units. Without a `carry` these are the
    model's own forecasts: the groups' means, weighted by the chance of being in each.
    """

    def __init__(
        self,
        likelihood: PanelLikelihood,
        draws: Floats,
        firms: Integers,
        steps: int,
        carry: Carry | None,
    ) -> None:
        self.likelihood, self.draws, self.firms, self.carry = likelihood, draws, firms, carry
        panel = likelihood.panel
        refuse_too_many_cells(len(firms) * steps * likelihood.k_groups * panel.n_variables)
        self.origins = panel.last_steps[firms]
        self.periods = panel.period_of_step[self.origins, None] + np.arange(1, steps + 1)
        total = reduce(iadd, likelihood.at_each(draws, self._chances_at))
        self.chances: Floats = np.ascontiguousarray(total.swapaxes(0, 1))
        self.chances /= len(draws)
        if likelihood.rule.exit:
            # The variables are forecast for a firm that is still there.
            self.surviving = self.chances.sum(axis=-1, keepdims=True).clip(max=1)
            self.chances /= self.surviving

    def _chances_at(self, values: Floats, membership: Membership) -> Floats:
        """Return the (period ahead, firm, group) chances of being in the panel, in that group."""
        likelihood, filtered = self.likelihood, membership.filtered
        ahead = chances_ahead(likelihood, values, filtered, self.origins, self.periods.shape[1])
        if not likelihood.rule.exit:
            return np.stack(list(ahead))
        chances = np.stack([filtered[self.origins], *ahead])
        remaining = likelihood.rule.remaining_at(values, likelihood.panel.covariates[self.origins])
        surviving = np.einsum("tnk,nk->tn", chances[:-1], remaining).cumprod(axis=0)
        # The floor keeps the groups' chances defined, however far ahead.
        return chances[1:] * np.maximum(surviving, 1e-250)[..., None]

    def _shifts(self) -> Floats | float:
        emission, panel = self.likelihood.emission, self.likelihood.panel
        if not emission.shift:
            return 0.0
        # The carry was learnt without knowledge of later periods' effects.
        periods = self.periods[:, :1] - 1 if self.carry else self.periods
        controls = panel.controls[self.origins].repeat(periods.shape[1], axis=0)
        design = emission.shift.design(periods.ravel(), controls)
        shifts = (design @ emission.effects(self.draws.mean(axis=0))).reshape(*periods.shape, -1)
        return np.pad(shifts, ((0, 0), (0, 0), (0, emission.n_variables - emission.n_numeric)))

    def _model_means(self) -> Floats:
        return self.chances @ self.likelihood.emission.means(self.draws).mean(axis=0)

    def _model_limits(self, alpha: float) -> Floats:
        chances = self.chances.reshape(-1, self.likelihood.k_groups)
        quantiles = partial(self.likelihood.emission.quantiles, self.draws, chances)
        with thread_map(self.likelihood.n_jobs, 2) as mapper:
            limits = np.array(list(mapper(quantiles, (alpha / 2, 1 - alpha / 2))))
        return limits.reshape(2, *self.periods.shape, -1)

    def _in_batches(self, work: Callable[[Integers], None]) -> None:
        """Share the positions of the firms among threads."""
        batches = np.cumsum(self.likelihood.panel.lengths[self.firms]) // _STEPS_PER_BATCH
        parts = np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1)
        with single_threaded_blas(), thread_map(self.likelihood.n_jobs, len(parts)) as mapper:
            list(mapper(work, parts))

    def _carried(
        self, carry: Carry, batch: Integers, means: Floats
    ) -> tuple[Floats, Floats, Integers]:
        """Correct some firms' `means`; also return the scale of their errors, and their horizons.

        A variable is carried from the firm's last row that shows it. Where there is none, or
        nothing to carry, the horizon is 0.
        """
        values, panel = self.draws.mean(axis=0), self.likelihood.panel.select(self.firms[batch])
        likelihood = replace(self.likelihood, panel=panel, n_jobs=1)
        filtered = likelihood.membership(values).filtered
        past = history(likelihood, values, filtered)
        shown = np.where(np.isnan(past.deviation), -1, np.arange(panel.n_steps)[:, None])
        latest = np.maximum.reduceat(shown, panel.first_steps)
        past, usable = past.at(latest), (latest >= 0) & (carry.horizons > 0)
        scale = past.scale(filtered[panel.last_steps] @ carry.typical, carry.worths)
        corrected, horizons = means.copy(), np.empty(means.shape, dtype=int)
        for step in range(means.shape[1]):
            horizons[:, step] = ahead = (panel.last_steps[:, None] - latest + step + 1) * usable
            correction = carry.correction(past.signals(means[:, step]), ahead)
            corrected[:, step] += np.where(usable, correction, 0)
        return corrected, scale[:, None], horizons

    def means(self) -> Floats:
        """Return the expected rows."""
        means, carry = self._model_means(), self.carry
        if carry and carry.horizons.any():

            def correct(batch: Integers) -> None:
                means[batch] = self._carried(carry, batch, means[batch])[0]

            self._in_batches(correct)
        return means + self._shifts()

    def limits(self, alpha: float) -> Floats:
        """Return the lower and the upper limits of the prediction intervals."""
        limits, carry = self._model_limits(alpha), self.carry
        if carry and carry.horizons.any():
            self._in_batches(partial(self._carry_limits, carry, self._model_means(), limits, alpha))
        limits += self._shifts()
        return limits

    def _carry_limits(
        self, carry: Carry, means: Floats, limits: Floats, alpha: float, batch: Integers
    ) -> None:
        """Replace some firms' `limits` by those that the errors of past forecasts give."""
        corrected, scale, horizons = self._carried(carry, batch, means[batch])
        errors = scale * [carry.errors(level, horizons) for level in (alpha / 2, 1 - alpha / 2)]
        # Past the measured horizons an interval grows as a random walk's, up to the model's.
        lower, upper = of_model = limits[:, batch]
        room = (upper - lower) / np.maximum(errors[1] - errors[0], 1e-300)
        growth = np.minimum(np.sqrt(horizons / np.maximum(carry.horizons, 1)), room).clip(1)
        limits[:, batch] = np.where(horizons > 0, corrected + growth * errors, of_model)

    def table(self, spec: GroupSpec, entities: pd.Index, which: str, alpha: float) -> pd.DataFrame:
        """Return the forecasts that a user asked for, labelled and in the data's units."""
        sample, firms = spec.sample, entities[self.firms].repeat(self.periods.shape[1])
        index = pd.MultiIndex.from_arrays([firms, sample.period_labels(self.periods.ravel())])
        if which == "membership" and spec.rule.exit:
            chances = np.dstack([self.chances * self.surviving, 1 - self.surviving])
            return pd.DataFrame(chances.reshape(len(index), -1), index, with_exit(spec.groups))
        if which == "membership":
            return pd.DataFrame(self.chances.reshape(len(index), -1), index, spec.groups)
        standard = self.means() if which == "mean" else self.limits(alpha)
        standard *= sample.scale
        standard += sample.center
        rows = spec.emission.onto_support(standard, which != "mean")
        if which == "mean":
            return pd.DataFrame(rows.reshape(len(index), -1), index, sample.variables)
        columns = pd.MultiIndex.from_product([sample.variables, ["lower", "upper"]])
        return pd.DataFrame(
            np.moveaxis(rows, 0, -1).reshape(len(index), -1), index, columns, copy=False
        )


def choose_firms(panel: Panel, include_exited: bool) -> Integers:
    """Return the firms to forecast: all, or those that have not left the panel."""
    ends = panel.first_periods + panel.lengths - 1
    return np.flatnonzero((ends >= last_full_period(panel.first_periods, ends)) | include_exited)
