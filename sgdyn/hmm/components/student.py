"""The Student emission, for rows with heavy tails."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy.special import digamma, polygamma, stdtr, stdtrit

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.normal import Deviations, Normal, observed_cells
from sgdyn.hmm.data.tiles import TiledPanel

LEAST_DF, MOST_DF = hmm_kernels.DF_LIMITS
# Tails heavy enough that outliers do not steer the first steps of EM
_STARTING_DF = 6.0
_NEARLY_NORMAL_DF = 1000  # as in the kernel


class Student(Normal):
    """Multivariate t rows. Each group's values end with the degrees of freedom, which all share.

    What `Normal` calls a covariance is here the scale matrix.
    """

    n_shapes = 1
    scaling = "winsorized"
    resists_outliers, outlier_note = True, "Correct those rows, or use fewer groups."
    spread_name = matrix_name = "scales"
    _LABELS: ClassVar[tuple[str, str]] = ("scale", "scale")

    @property
    def df_places(self) -> slice:
        """Where the copies of the degrees of freedom are."""
        return slice(self.group_size - 1, self.groups_size, self.group_size)

    def df(self, values: np.ndarray) -> Any:
        """Return the degrees of freedom."""
        return values[..., self.group_size - 1]

    def _kernel(self, *arguments: Any, df_prior: Any) -> hmm_kernels.Normal:
        return hmm_kernels.Student(*arguments, df_prior=df_prior)

    def restrictions(self) -> list[Emission]:
        """Add the normal, which is the limit of many degrees of freedom."""
        normal = Normal(self.k_groups, self.n_variables, self.covariance, self.shift)
        return [*super().restrictions(), normal]

    def embed(self, nested: Normal, values: Floats) -> Floats:
        """Give the normal's values the most degrees of freedom."""
        embedded = super().embed(nested, values)
        return embedded if nested.n_shapes else self._with_df(embedded, MOST_DF)

    def facts(self) -> dict[str, str]:
        return {"Family": "t"} | super().facts()

    def _group_names(self, group: Hashable, variables: Sequence[Hashable]) -> list[str]:
        return [*super()._group_names(group, variables), "tail_df"]

    def around(self, centres: Floats, spreads: Floats) -> Floats:
        return self._with_df(super().around(centres, spreads), _STARTING_DF)

    def _with_df(self, values: Floats, df: Any) -> Floats:
        values = values.copy()
        values[..., self.df_places] = np.asarray(df)[..., None]
        return values

    def _invert_df(self, values: Floats) -> Floats:
        """Replace the degrees of freedom by -1 / df, which rises to 0 at the normal."""
        return self._with_df(values, -1 / self.df(values))

    def _restore_df(self, straight: Floats) -> Floats:
        """Undo `_invert_df`, within the limits."""
        return self._with_df(straight, -1 / self.df(straight).clip(-1 / LEAST_DF, -1 / MOST_DF))

    def unbounded(self, values: Floats) -> Floats:
        return self._invert_df(super().unbounded(values))

    def unbounded_slopes(self, values: Floats) -> Floats:
        return self._with_df(super().unbounded_slopes(values), self.df(values) ** -2)

    def bounded(self, unbounded: Floats) -> Floats:
        return self._restore_df(super().bounded(unbounded))

    def displace(self, values: Floats, shifts: Floats) -> Floats:
        """Add rows of `shifts` to the values, to first order, keeping them valid."""
        df = self.df(values)
        straight = self._with_df(super().displace(values, shifts), self.df(shifts) / df**2 - 1 / df)
        return self._restore_df(straight)

    def _df_at_limit(self, values: Floats) -> Flags:
        flags = np.zeros(self.size, dtype=bool)
        flags[self.df_places] = np.isclose(self.df(values), [LEAST_DF, MOST_DF]).any()
        return flags

    def held(self, values: Floats) -> list[Flags]:
        """Also hold degrees of freedom that are at a limit."""
        return [super().held(values)[0] | self._df_at_limit(values)]

    def held_errors(self, values: Floats, panel: TiledPanel) -> Floats:
        """Take the information on 1 / df from a normal sample with known groups."""
        observed = panel.cells_by_period.sum() / panel.n_rows
        error = self.df(values) ** 2 / np.sqrt(panel.n_rows * observed * (observed + 2) / 2)
        return self._df_at_limit(values) * error

    def cdf(self, values: Floats, scores: Floats) -> Floats:
        return stdtr(self.df(values), scores)

    def _ppf(self, values: Floats, level: float) -> float:
        return float(stdtrit(self.df(values), level))

    def _noise(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        weights = rng.chisquare(self.df(values), (len(groups), 1)) / self.df(values)
        return super()._noise(values, groups, rng) / np.sqrt(weights)

    def sizes(self, totals: Floats) -> Floats:
        return totals[-self.k_groups - 2 : -2]

    def _first_order(self, values: Floats, totals: Floats) -> Floats:
        derivatives, df = super()._first_order(values, totals), self.df(values)
        slope, bend = totals[-2:]
        # Near the normal the sums are too small to show their curvature, and this takes over.
        near_normal = self.sizes(totals).sum() * self.n_variables**2 / (2 * df**4)
        information = near_normal if df > _NEARLY_NORMAL_DF else abs(bend) + abs(slope) / df
        derivatives[:, self.group_size - 1] = slope, information
        return derivatives

    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        """Ignore a gradient that pushes the degrees of freedom past a limit that they are at."""
        df, totals = self.df(values), totals.copy()
        totals[-2] *= not np.isclose(df, MOST_DF if totals[-2] > 0 else LEAST_DF)
        return super().largest_gradient(values, totals, panel)

    def _weigh(self, values: Floats, rows: Floats) -> tuple[Deviations, Floats, Floats, Floats]:
        """Return the deviations, observed cells d, squared distance q, and (df + d) / (df + q)."""
        terms, df = self._deviations(values, rows), self.df(values)
        observed = observed_cells(rows).sum(axis=1).astype(float)
        distance = np.einsum("kni,kni->kn", terms.gaps, terms.pull)
        return terms, observed, distance, (df + observed) / (df + distance)

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        df = self.df(values)
        terms, observed, distance, expected = self._weigh(values, rows)
        by_distance = terms.scores
        by_df = digamma((df + observed) / 2) - digamma(df / 2) - observed / df
        by_df = (by_df + expected * distance / df - np.log1p(distance / df)) / 2
        normal = self._add_logdet_scores(by_distance * expected[..., None], terms)
        scores = np.concatenate([normal, by_df[..., None]], axis=-1)
        if weights is None:
            return scores, None

        weights, share = weights.T, 1 / (df + distance)
        hessians = np.empty((self.k_groups, self.group_size, self.group_size))
        hessians[:, :-1, :-1] = self._hessians(terms, weights, weights * expected)
        rank_one = by_distance * (2 * weights * expected * share)[..., None]
        hessians[:, :-1, :-1] += rank_one.swapaxes(1, 2) @ by_distance
        cross = np.einsum("kn,kni->ki", weights * (1 - expected) * share, by_distance)
        hessians[:, -1, :-1] = hessians[:, :-1, -1] = cross
        bend = (polygamma(1, (df + observed) / 2) - polygamma(1, df / 2)) / 2 + observed / df**2
        bend = bend + distance / df * (share * (2 - expected) - expected / df)
        hessians[:, -1, -1] = (weights * bend).sum(axis=1) / 2
        return scores, hessians

    def mean_curvature(self, values: Floats, rows: Floats) -> Floats:
        terms, _, distance, expected = self._weigh(values, rows)
        share = (1 / (self.df(values) + distance))[..., None]
        expected = expected[..., None]
        # The derivatives of the row's expected weight
        slopes = np.concatenate([2 * expected * terms.scores, 1 - expected], -1)
        slopes *= share
        curvature = terms.pull[..., None] * slopes[:, :, None]
        curvature[..., :-1] += expected[..., None] * self._mean_rows(terms)
        return curvature
