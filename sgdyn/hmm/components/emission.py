"""The distribution of a row given its group: all that the fits and the results ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.shift import Shift
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.sample import PanelSample, Scaling
from sgdyn.hmm.data.tiles import TiledPanel

DEFAULT_STARTS = 64  # the size of a search, which `StrategicGroupHMM.fit` calls `starts`


class CompiledPrior(NamedTuple):
    """The Gibbs sampler's prior, as the kernels take it."""

    normal: tuple[Floats, ...] | None = None  # on the means and the covariances
    shift_precision: Floats | None = None
    df: tuple[float, float] | None = None
    slope_precision: Floats | None = None  # (regressor, variable), for each group's own slopes
    level_count: float = 0.0


class Emission(ABC):
    """Occupies ``values[:size]``: K blocks of `group_size`, then the time and control effects.

    The variables are `n_numeric` numeric ones, and then a column for each level of the categorical
    ones. Covariances, effects and slopes cover the numeric ones only.

    Methods take the whole model's values, most of them with leading dimensions for draws. The
    abstract ones are enough for a fit; the others have defaults that suit most distributions.
    """

    scaling: Scaling = "standard"
    # What tables call the spreads of `marginals` and the matrices of `covariances`
    spread_name: str = "standard deviations"
    matrix_name: str = "covariances"
    # Whether a group's likelihood grows without limit as it shrinks onto a few rows
    can_degenerate: ClassVar[bool] = True
    # Whether its tails are there to take outliers, so that no group should be spent on them
    resists_outliers: bool = False
    outlier_note: str = "Correct those rows, or set them to NaN."
    # For a slow M-step: fewer starts, a share of the search's patience, and its operations a group
    default_starts: int = DEFAULT_STARTS
    search_effort: float = 1.0
    m_step_cost: int = 0
    # What joins the variables if not a covariance matrix, and the pairs that it has a parameter for
    kernel: str | None = None
    pairs: Sequence[tuple[int, int]] = ()
    n_switching = 0  # the regressors on which each group has its own slopes
    sources: Integers  # the value that each repeats: itself if it is free, -1 if no parameter
    least_rows: float  # A group with fewer expected rows has collapsed.

    def __init__(
        self, k_groups: int, n_variables: int, group_size: int, shift: Shift | None = None
    ) -> None:
        self.k_groups, self.n_variables, self.shift = k_groups, n_variables, shift
        self.group_size, self.groups_size = group_size, k_groups * group_size
        self.size = self.groups_size + (shift.size if shift else 0)
        self.n_numeric = n_variables
        # The share of each numeric variable's variance that a pooled regression leaves
        self.unexplained = shift.unexplained if shift else 1.0

    @classmethod
    def for_sample(
        cls, sample: PanelSample, k_groups: int, family: str, covariance: str, kernel: str | None
    ) -> Self:
        """Build the emission of the numeric variables; only the classes of a `family` do."""
        raise NotImplementedError

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """View the groups' blocks, as (..., group, value)."""
        return values[..., : self.groups_size].reshape(*values.shape[:-1], self.k_groups, -1)

    @property
    def is_unshared(self) -> Flags:
        """Flag each (group, value) that no other value repeats."""
        return self.by_group(np.bincount(self.sources + 1)[self.sources + 1] == 1)

    def effects(self, values: np.ndarray) -> np.ndarray:
        """View the shift's values, as (..., regressor, variable)."""
        shape = *values.shape[:-1], len(self.shift.scale) if self.shift else 0, self.n_numeric
        return values[..., self.groups_size : self.size].reshape(shape)

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """Return the groups' own slopes, as (..., group, regressor, variable)."""
        return np.empty((*values.shape[:-1], self.k_groups, 0, self.n_numeric), values.dtype)

    def all_slopes(self, values: Floats, panel: TiledPanel) -> Floats:
        """Return the (group, regressor, variable) slopes on all of a panel's `controls`."""
        slopes = np.zeros((self.k_groups, panel.controls.shape[1], self.n_numeric))
        if self.shift:
            slopes[:, : len(self.shift.controls)] = self.effects(values)[self.shift.n_periods :]
        if self.n_switching:
            slopes[:, -self.n_switching :] = self.slopes(values)
        return slopes

    @property
    def headline(self) -> Integers:
        """The positions of the values by which the sampler's mixing is judged."""
        return np.flatnonzero(self.sources == np.arange(self.size))

    @property
    def probability_places(self) -> Integers:
        """Where the probabilities of the categorical variables' levels are, as (group, level)."""
        return np.empty((self.k_groups, 0), dtype=np.intp)

    @property
    def origin(self) -> Floats:
        """The values when all the free ones are 0."""
        return np.zeros(self.size)

    def constraints(self, held: Flags | None = None) -> tuple[Integers, sparse.csc_array | None]:
        """Return `sources`, and how the values that are no parameters move with the others.

        That (value, value) matrix keeps sums as they are, without moving a value that is `held`.
        """
        if not self.shift:
            return self.sources, None
        fixed = sparse.csc_array((self.groups_size, self.groups_size))
        return self.sources, sparse.csc_array(sparse.block_diag([fixed, self.shift.balance]))

    def shifts(self, values: Floats, panel: TiledPanel, steps: Integers | slice) -> Floats | float:
        """Return what is added to every group's mean in some steps."""
        if not self.shift:
            return 0.0
        periods, controls = panel.period_of_step[steps], panel.controls[steps]
        shifts = self.shift.design(periods, controls) @ self.effects(values)
        n_levels = self.n_variables - self.n_numeric
        return np.pad(shifts, ((0, 0), (0, n_levels))) if n_levels else shifts

    def inputs(self, values: Floats, panel: TiledPanel, steps: Integers) -> Floats:
        """Return some steps' rows less their shift, followed by any switching regressors.

        These are the `rows` that `tails`, `distances` and the derivatives take.
        """
        rows = panel.rows(steps) - self.shifts(values, panel, steps)
        if not self.n_switching:
            return rows
        return np.hstack([rows, panel.controls[steps, -self.n_switching :]])

    def means_at(self, values: Floats, controls: Floats) -> Floats:
        """Return the (row, group, variable) means without the shift; one row if all are alike.

        The `controls` end with the switching regressors.
        """
        if not self.n_switching:
            return self.means(values)[None]
        means = np.repeat(self.means(values)[None], len(controls), axis=0)
        switched = np.tensordot(controls[:, -self.n_switching :], self.slopes(values), (1, 1))
        means[..., : self.n_numeric] += switched
        return means

    def expected(self, values: Floats, chances: Floats, controls: Floats) -> Floats:
        """Return the (row, variable) means without the shift, given each group's chance."""
        if not self.n_switching:
            return chances @ self.means(values)
        return np.einsum("nk,nkp->np", chances, self.means_at(values, controls))

    @abstractmethod
    def compile(
        self, panel: TiledPanel, guarded: bool = False, prior: CompiledPrior | None = None
    ) -> hmm_kernels.Emission:
        """Return the compiled counterpart. If `guarded`, it refuses a collapsed group."""

    @abstractmethod
    def with_groups(self, k_groups: int) -> Self:
        """Return the same emission for another number of groups."""

    def restrictions(self) -> list["Emission"]:
        """Return the emissions that this one becomes under one restriction."""
        return []

    def embed(self, nested: Any, values: Floats) -> Floats:
        """Return this emission's values for the distribution that one of `restrictions` has."""
        raise NotImplementedError

    def stand_in(self) -> tuple["Emission", bool] | None:
        """Return a much faster emission with similar maxima, and whether they are identical."""
        return None

    def falls_short(self, values: Floats) -> bool:
        """Tell whether, as a stand-in, this has stopped at a limit that the real emission lacks."""
        return False

    def finishers(self) -> list["Emission"]:
        """Return faster emissions whose maxima come ever closer to this one's, to climb in turn."""
        return []

    def made_valid(self, values: Floats) -> Floats:
        """Bring values that a stand-in has left just past a bound back to it."""
        return values

    @abstractmethod
    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        """Name every value."""

    def units(self, center: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """Return the origin and the factor that take each value to the data's units."""
        return np.zeros(self.size), np.ones(self.size)

    @abstractmethod
    def means(self, values: np.ndarray) -> np.ndarray:
        """Return the means, as (..., group, variable)."""

    @abstractmethod
    def covariances(self, values: Floats) -> Floats:
        """Return the covariance matrices, or the t's scales, as (group, variable, variable)."""

    @abstractmethod
    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each variable's mean and spread in each group."""

    @abstractmethod
    def tails(self, values: Floats, rows: Floats, side: Integers, seed: int) -> Floats:
        """Return each (row, group, variable)'s chance of a lower (`side` 1) or a higher value."""

    def cdf(self, values: Floats, scores: Floats) -> Floats:
        """Return the chance of a lower value than some standardised ones, for a location family."""
        raise NotImplementedError

    @abstractmethod
    def quantiles(self, draws: Floats, weights: Floats, level: float) -> Floats:
        """Return (mixture, variable) quantiles, given (mixture, group) `weights` and `draws`."""

    @abstractmethod
    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        """Draw one row, without its shift, for each entry of `groups`."""

    @abstractmethod
    def around(self, centres: Floats, spreads: Floats) -> Floats:
        """Return starting values from (group, variable) `centres` and each variable's spread."""

    def features(self, rows: Floats) -> Floats:
        """Return columns of similar scale, without NaN, along which starts may split the rows."""
        return np.nan_to_num(rows)

    def distances(self, values: Floats, rows: Floats) -> Floats:
        """Return how many standard deviations out each (row, group, variable) lies."""
        means, spreads = self.marginals(values)
        return abs(rows[:, None] - means) / spreads

    def point_masses(self, values: Floats, value: float) -> Floats:
        """Return each (group, variable)'s chance of exactly one value, in the data's units."""
        return np.zeros((self.k_groups, self.n_variables))

    @abstractmethod
    def sizes(self, totals: Floats) -> Floats:
        """Return each group's expected number of rows from an E-step's totals."""

    def is_thin(self, values: Floats, totals: Floats) -> bool:
        """Tell whether a group has so few rows that it can fit them by chance."""
        return bool(self.sizes(totals).min() < 2 * self.least_rows)

    @abstractmethod
    def gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> Floats:
        """Return the log-likelihood's gradient from an E-step's totals, by Fisher's identity."""

    @abstractmethod
    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        """Measure how far the first-order conditions are from holding, in standard errors."""

    @abstractmethod
    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        """Differentiate each group's log-density of each row in that group's values.

        Returns the scores as (group, row, value) and, given (row, group) `weights`, each group's
        weighted sum of Hessians.
        """

    def mean_curvature(self, values: Floats, rows: Floats) -> Floats:
        """Return the means' rows of each Hessian, as (group, row, variable, value), for a shift."""
        raise NotImplementedError

    def pooled_cells(self, values: Floats) -> Flags:
        """Flag each (group, numeric variable) with too few cells for a distribution of its own."""
        return self.means(values)[:, : self.n_numeric] == hmm_kernels.POOLED_MEAN

    def held(self, values: Floats) -> list[Flags]:
        """Flag the values that the standard errors hold fixed, in sets to be tried in turn."""
        return [np.zeros(self.size, dtype=bool)]

    def held_errors(self, values: Floats, panel: TiledPanel) -> Floats:
        """Return a standard error for values that are held at a limit, and 0 for the others."""
        return np.zeros(self.size)

    def unbounded(self, values: Floats) -> Floats:
        """Return the values on the scales that intervals are built on."""
        return values.copy()

    def unbounded_slopes(self, values: Floats) -> Floats:
        """Return the derivatives of `unbounded`."""
        return np.ones_like(values)

    def bounded(self, unbounded: Floats) -> Floats:
        """Undo `unbounded`."""
        return unbounded.copy()

    @abstractmethod
    def displace(self, values: Floats, shifts: Floats) -> Floats:
        """Add rows of `shifts` to the emission's values, to first order, keeping them valid."""

    def without_errors(self, values: Floats) -> Flags:
        """Flag the emission's values for which no standard error is to be reported."""
        return np.zeros(self.size, dtype=bool)

    def mean_variances(self, values: Floats, covariance: Floats) -> Floats:
        """Return the (group, variable) variances of the means, given the K blocks' covariance."""
        return self.means(np.pad(np.diag(covariance), (0, self.size - len(covariance))))

    def mean_limits(
        self, values: Floats, limits: Floats, z: Floats, variances: Floats, sizes: Floats
    ) -> Floats:
        """Return the means' intervals, as (2, group, variable).

        `limits` and `z` are the (2, value) limits and critical values of the values, `variances`
        those of the means, and `sizes` the groups' expected rows.
        """
        limits = self.means(limits).copy()
        limits[..., : self.n_numeric][:, self.pooled_cells(values)] = np.nan
        return limits

    def df(self, values: np.ndarray) -> Any:
        """Return the degrees of freedom, which are infinite unless the tails are Student's."""
        return np.full(values.shape[:-1], np.inf)

    def pooled_units(self, values: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return each variable's mean and spread over all groups, in the units of the values."""
        return np.zeros(self.n_variables), np.ones(self.n_variables)

    def onto_support(self, rows: Floats, attainable: bool) -> Floats:
        """Move forecasts into the variables' range, and onto possible values if `attainable`."""
        return rows

    def require_possible(self, panel: Panel) -> None:
        """Refuse new rows that no group could give. By default any number is possible."""
        return

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """Return the lines that describe this emission at the head of a summary."""

    def labels(self, variables: Sequence[Hashable]) -> list[tuple[str, str]]:
        """Return the role and the variables of a group's values, if a summary is to list them."""
        return []

    def notes(self, values: Floats, groups: list[str], variables: Sequence[Hashable]) -> list[str]:
        """Return what a summary has to say about estimates at a limit."""
        return []
