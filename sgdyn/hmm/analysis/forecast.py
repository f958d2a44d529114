"""Forecasts of each firm's group and variables, for the periods after its last row."""

from functools import partial

import numpy as np
import pandas as pd

from sgdyn._base.parallel import thread_map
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
        self.chances: Floats = np.zeros((len(firms), steps, likelihood.k_groups))
        for chances in likelihood.at_each(draws, self._chances_at):
            self.chances += chances
        self.chances /= len(draws)
        if likelihood.rule.exit:
            # The variables are forecast for a firm that is still there.
            self.surviving = self.chances.sum(axis=-1, keepdims=True).clip(max=1)
            self.chances /= self.surviving

    def _chances_at(self, values: Floats, membership: Membership) -> Floats:
        """Return the chances of being in the panel still, and in each group."""
        likelihood, filtered = self.likelihood, membership.filtered
        ahead = chances_ahead(likelihood, values, filtered, self.origins, self.periods.shape[1])
        chances = np.stack([filtered[self.origins], *ahead], axis=1)
        if not likelihood.rule.exit:
            return chances[:, 1:]
        remaining = likelihood.rule.remaining_at(values, likelihood.panel.covariates[self.origins])
        surviving = np.einsum("ntk,nk->nt", chances[:, :-1], remaining).cumprod(axis=1)
        # The floor keeps the groups' chances defined, however far ahead.
        return chances[:, 1:] * np.maximum(surviving, 1e-250)[..., None]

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

    def _carried(self, carry: Carry, means: Floats) -> tuple[Floats, Floats, Integers]:
        """Return the corrected means, the scale of their errors, and their horizons.

        A variable is carried from the firm's last row that shows it. Where there is none, or
        nothing to carry, the horizon is 0.
        """
        values, means = self.draws.mean(axis=0), means.copy()
        scales, horizons = np.empty_like(means), np.empty(means.shape, dtype=int)
        batches = np.cumsum(self.likelihood.panel.lengths[self.firms]) // _STEPS_PER_BATCH
        for batch in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1):
            panel = self.likelihood.panel.select(self.firms[batch])
            likelihood = self.likelihood.on(panel)
            filtered = likelihood.membership(values).filtered
            past = history(likelihood, values, filtered)
            shown = np.where(np.isnan(past.deviation), -1, np.arange(panel.n_steps)[:, None])
            latest = np.maximum.reduceat(shown, panel.first_steps)
            past, usable = past.at(latest), (latest >= 0) & (carry.horizons > 0)
            scale = past.scale(filtered[panel.last_steps] @ carry.typical, carry.worths)
            for step in range(means.shape[1]):
                ahead = (panel.last_steps[:, None] - latest + step + 1) * usable
                correction = carry.correction(past.signals(means[batch, step]), ahead)
                means[batch, step] += np.where(usable, correction, 0)
                scales[batch, step], horizons[batch, step] = scale, ahead
        return means, scales, horizons

    def means(self) -> Floats:
        """Return the expected rows."""
        means = self._model_means()
        if self.carry and self.carry.horizons.any():
            means = self._carried(self.carry, means)[0]
        return means + self._shifts()

    def limits(self, alpha: float) -> Floats:
        """Return the lower and the upper limits of the prediction intervals."""
        limits, carry = self._model_limits(alpha), self.carry
        if carry and carry.horizons.any():
            means, scales, horizons = self._carried(carry, self._model_means())
            levels = alpha / 2, 1 - alpha / 2
            errors = np.array([scales * carry.errors(level, horizons) for level in levels])
            # Past the measured horizons an interval grows as a random walk's, up to the model's.
            room = (limits[1] - limits[0]) / np.maximum(errors[1] - errors[0], 1e-300)
            growth = np.minimum(np.sqrt(horizons / np.maximum(carry.horizons, 1)), room).clip(1)
            limits = np.where(horizons > 0, means + growth * errors, limits)
        return limits + self._shifts()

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
        rows = spec.emission.onto_support(sample.center + sample.scale * standard, which != "mean")
        if which == "mean":
            return pd.DataFrame(rows.reshape(len(index), -1), index, sample.variables)
        columns = pd.MultiIndex.from_product([sample.variables, ["lower", "upper"]])
        return pd.DataFrame(np.moveaxis(rows, 0, -1).reshape(len(index), -1), index, columns)


def choose_firms(panel: Panel, include_exited: bool) -> Integers:
    """Return the firms to forecast: all, or those that have not left the panel."""
    ends = panel.first_periods + panel.lengths - 1
    return np.flatnonzero((ends >= last_full_period(panel.first_periods, ends)) | include_exited)
