"""Each group's share of the firms observed in each period, and its limits."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from sgdyn._base.types import Floats
from sgdyn.hmm.analysis.draws import equal_tails
from sgdyn.hmm.analysis.mobility import score_limit
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.components.likelihood import PanelLikelihood


class PeriodShares:
    """Averages the groups' probabilities over the rows of each period that has some."""

    def __init__(self, spec: GroupSpec, likelihood: PanelLikelihood) -> None:
        panel, self._likelihood, self._groups = likelihood.panel, likelihood, spec.groups
        steps = np.flatnonzero(panel.observed)
        periods, which, self._sizes = np.unique(
            panel.period_of_step[steps], return_inverse=True, return_counts=True
        )
        self._periods, shape = spec.sample.period_labels(periods), (len(periods), panel.n_steps)
        self._averaging = sparse.csc_array((1 / self._sizes[which], (which, steps)), shape)

    def _of(self, smoothed: Floats) -> Floats:
        return np.minimum(self._averaging @ smoothed, 1)

    def table(self, smoothed: Floats) -> pd.DataFrame:
        """Return the shares, with a column for each group."""
        return pd.DataFrame(self._of(smoothed), self._periods, self._groups)

    def limits(self, smoothed: Floats, plausible: Floats, alpha: float) -> pd.DataFrame:
        """Return each (period, group)'s share with its limits.

        Wilson's margins for so many firms are combined, by Zou and Donner's MOVER, with how far the
        `plausible` values move the share by placing the same firms differently.
        """
        estimate, z = self._of(smoothed), ndtri([alpha / 2, 1 - alpha / 2])[:, None, None]
        margins = abs(score_limit(estimate, np.zeros(1), 1.0 * self._sizes[:, None], z) - estimate)
        if len(plausible):
            others = self._likelihood.at_each(plausible, lambda _, each: self._of(each.smoothed))
            margins = np.hypot(margins, equal_tails(others, len(plausible), alpha) - estimate)
        ends = {
            "estimate": estimate,
            "lower": estimate - margins[0],
            "upper": estimate + margins[1],
        }
        columns = {name: column.clip(0, 1).ravel() for name, column in ends.items()}
        return pd.DataFrame(columns, pd.MultiIndex.from_product([self._periods, self._groups]))
