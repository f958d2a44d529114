"""The prior of the Gibbs sampler: what users give, and its parts in standard units.

Each part maps its values to *coordinates* that have no constraints, and gives its density in those,
for the jumps between modes and for bridge sampling.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import gammaln, multigammaln

from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.choice import SLOPE_SD
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.student import LEAST_DF


@dataclass(frozen=True, eq=False)
class GroupPrior:
    """Prior for `StrategicGroupHMM.fit_gibbs`, with K groups and p variables.

    A prior that differs by group fixes the groups' labels. Otherwise they are numbered by
    ascending mean of the first variable. Pandas objects are matched to the variables by name.

    Parameters
    ----------
    mean : float or array of shape (p,) or (K, p), default 0
        Centre of the normal prior on each group's mean.
    mean_cov : float or array of shape (p,), (p, p) or (K, p, p), default 25
        Its covariance. A number or a vector is the diagonal.
    cov_df : float or array of shape (K,), optional
        Degrees of freedom of the inverse Wishart prior on each group's covariance, above p - 1.
        The default, p + 2, makes `cov_scale` the prior mean.
    cov_scale : float or array of shape (p,), (p, p) or (K, p, p), default 1
        Its scale matrix. A number or a vector is the diagonal.
    transition_counts : float or array of shape (K, K), default 1
        Dirichlet prior on each row of a transition matrix.
    initial_counts : float or array of shape (K,), default 1
        Dirichlet prior on the distribution that a firm's chain starts from.
    standardize : bool, default True
        Whether these numbers apply to variables with mean 0 and variance 1, so that units do not
        matter, or to the data's own units. Results are in the data's units either way.
    slope_sd : float or array with one entry a transition covariate, default 2.5
        Standard deviation of the normal prior, around 0, on each slope of the log-odds of a move
        or of exit.
    shift_sd : float or array of shape (p,), default 5
        The same for each time effect, and each slope on a control or a switching regressor.
    tail_shape, tail_rate : float, default 2 and 0.1
        Gamma prior on the t family's degrees of freedom less 1.
    level_counts : float, default 1
        Dirichlet prior on a group's probabilities of each categorical variable's levels.
    exit_counts : float or array of shape (2,) or (K, 2), default 1
        Beta prior on a group's chances of remaining and of exit, in that order.
    initial_slope_sd : float, default 2.5
        Like `slope_sd`, for the log-odds of any first group against any other.
    """

    mean: ArrayLike = 0.0
    mean_cov: ArrayLike = 25.0
    cov_df: ArrayLike | None = None
    cov_scale: ArrayLike = 1.0
    transition_counts: ArrayLike = 1.0
    initial_counts: ArrayLike = 1.0
    standardize: bool = True
    slope_sd: ArrayLike = SLOPE_SD
    shift_sd: ArrayLike = 5.0
    tail_shape: ArrayLike = 2.0
    tail_rate: ArrayLike = 0.1
    level_counts: ArrayLike = 1.0
    exit_counts: ArrayLike = 1.0
    initial_slope_sd: ArrayLike = SLOPE_SD


def in_order(prior: GroupPrior, variables: pd.Index, covariates: pd.Index) -> GroupPrior:
    """Return a prior of plain arrays, with pandas objects matched to the variables by name."""
    arrays: dict[str, Any] = {}
    for name, value in vars(prior).items():
        labelled = isinstance(value, pd.Series | pd.DataFrame)
        if labelled and name in ("mean", "mean_cov", "cov_scale", "shift_sd", "slope_sd"):
            labels = covariates if name == "slope_sd" else variables
            for axis in [value.ndim - 1] if name == "mean" else range(value.ndim):
                if set(value.axes[axis]) != set(labels):
                    raise ValueError(f"The prior's {name} must be labelled by {labels.tolist()}.")
                value = value.reindex(labels, axis=axis)
        arrays[name] = value if value is None or name == "standardize" else np.array(value, float)
    return GroupPrior(**arrays)


def checked_array(
    prior: GroupPrior, name: str, shape: tuple[int, ...], above: float = -np.inf
) -> Floats:
    """Return one of the prior's fields in a given shape, refusing values out of range."""
    given = np.asarray(getattr(prior, name), dtype=float)
    if not (np.isfinite(given) & (given > above)).all():
        limit = f" and above {above:g}" if np.isfinite(above) else ""
        raise ValueError(f"The prior's {name} must be finite{limit}.")
    try:
        return np.broadcast_to(given, shape)
    except ValueError:
        raise ValueError(
            f"The prior's {name} has shape {given.shape}, which does not fit {shape}."
        ) from None


def _matrices(prior: GroupPrior, name: str, k: int, p: int) -> Floats:
    if np.ndim(getattr(prior, name)) < 2:
        return checked_array(prior, name, (k, p), above=0)[:, :, None] * np.eye(p)
    matrices = checked_array(prior, name, (k, p, p))
    spread = np.sqrt(abs(np.diagonal(matrices, axis1=1, axis2=2))) + np.finfo(float).tiny ** 0.25
    unit_free = matrices / spread[:, :, None] / spread[:, None]
    symmetric = np.allclose(unit_free, unit_free.swapaxes(1, 2))
    if not symmetric or np.linalg.eigvalsh(unit_free).min() <= 0:
        raise ValueError(f"The prior's {name} must be symmetric and positive definite.")
    return matrices


class NormalPrior:
    """The prior on a normal emission, in standardised units.

    Its coordinates are the means, the covariances' Cholesky factors with their diagonals in logs,
    and any log(df - 1). A diagonal covariance takes the inverse Wishart's marginal variances.
    """

    def __init__(self, emission: Normal, prior: GroupPrior, center: Floats, scale: Floats) -> None:
        k, p = emission.k_groups, emission.n_variables
        if prior.standardize:
            center, scale = np.zeros(p), np.ones(p)
        self.emission = emission
        self.mean = (checked_array(prior, "mean", (k, p)) - center) / scale
        self.precision = np.linalg.inv(_matrices(prior, "mean_cov", k, p) / np.outer(scale, scale))
        self.scale = _matrices(prior, "cov_scale", k, p) / np.outer(scale, scale)
        if prior.standardize:
            # A common trend must not widen the prior on the spread within groups.
            self.scale *= np.sqrt(np.outer(emission.unexplained, emission.unexplained))
        self.df = np.full(k, p + 2.0)
        if prior.cov_df is not None:
            self.df = checked_array(prior, "cov_df", (k,), above=p - 1).copy()

        shared_covariance = alike(self.df) and alike(self.scale)
        if emission.covariance == "tied" and not shared_covariance:
            raise ValueError("With covariance='tied', cov_df and cov_scale cannot differ by group.")
        self.symmetric = shared_covariance and alike(self.mean) and alike(self.precision)
        self._sources = emission.sources[: emission.groups_size]
        self._free = np.flatnonzero(self._sources == np.arange(emission.groups_size))
        shape, rate = (
            float(checked_array(prior, name, (), 0)) for name in ("tail_shape", "tail_rate")
        )
        self.tail = shape, rate
        self.size = len(self._free)

        if emission.covariance == "diagonal":
            self.scale = self.scale * np.eye(p)
            df = self.df - p + 1
            log_gamma, self._powers = p * gammaln(df / 2), np.repeat(df[:, None], p, axis=1)
        else:
            df = self.df
            log_gamma, self._powers = multigammaln(df / 2, p), df[:, None] + np.arange(p)
        log_scale = np.linalg.slogdet(self.scale / 2)[1]
        self._covariance_constant = df / 2 * log_scale - log_gamma + p * np.log(2)
        self._mean_constant = np.linalg.slogdet(self.precision / (2 * np.pi))[1] / 2

    def compiled(self) -> dict[str, Any]:
        """Return this part's fields of a `CompiledPrior`."""
        pull = np.einsum("kij,kj->ki", self.precision, self.mean)
        parts = pull, self.emission.pack(self.precision), self.df, self.emission.pack(self.scale)
        return {"normal": tuple(map(np.ascontiguousarray, parts)), "df": self.tail}

    def _tail_dfs(self, values: Floats) -> Floats:
        """View the degrees of freedom, if there are any."""
        return self.emission.by_group(values)[..., self.emission.n_moments :]

    def move_inside(self, values: Floats) -> None:
        """Move a maximum off the edge of the parameter space, where no chain can start."""
        values[self.emission.variances(np.arange(len(values)))] += 1e-7
        self._tail_dfs(values)[:] = self._tail_dfs(values).clip(LEAST_DF + 0.1, 100)

    def coordinates(self, values: Floats) -> Floats:
        """Return the coordinates of rows of values."""
        roots = np.linalg.cholesky(self.emission.covariances(values))
        np.log(_diagonals(roots), out=_diagonals(roots))
        dfs = np.log(self._tail_dfs(values) - LEAST_DF)
        parts = np.concatenate([self.emission.means(values), self.emission.pack(roots), dfs], -1)
        return parts.reshape(len(values), -1)[:, self._free]

    def _as_values(self, coordinates: Floats) -> Floats:
        """Put each coordinate in the place of its value, and 0 where a value is no parameter."""
        spread = np.zeros((len(coordinates), len(self._sources) + 1))
        spread[:, self._free] = coordinates
        return spread[:, self._sources]

    def _means_and_roots(self, coordinates: Floats) -> tuple[Floats, Floats]:
        spread = self._as_values(coordinates)
        roots = np.tril(self.emission.covariances(spread))
        np.exp(_diagonals(roots).clip(-100, 100), out=_diagonals(roots))
        return self.emission.means(spread), roots

    def values(self, coordinates: Floats) -> Floats:
        """Undo `coordinates`."""
        means, roots = self._means_and_roots(coordinates)
        covariances = self.emission.pack(roots @ roots.swapaxes(-1, -2))
        dfs = LEAST_DF + np.exp(self._tail_dfs(self._as_values(coordinates)).clip(-30, 30))
        return np.concatenate([means, covariances, dfs], axis=-1).reshape(len(coordinates), -1)

    def relabelled(self, coordinates: Floats, order: Integers) -> Floats:
        """Return the coordinates after old group `order[k]` becomes group k."""
        by_group = self.emission.by_group(self._as_values(coordinates))
        return by_group[:, order].reshape(len(coordinates), -1)[:, self._free]

    def log_density(self, coordinates: Floats) -> Floats:
        """Return each group's log prior density, for rows of coordinates."""
        means, roots = self._means_and_roots(coordinates)
        gaps = means - self.mean
        by_mean = self._mean_constant - np.einsum("nki,kij,nkj->nk", gaps, self.precision, gaps) / 2
        whiteners = np.linalg.inv(roots)
        by_covariance = (
            self._covariance_constant
            - (self._powers * np.log(_diagonals(roots))).sum(axis=-1)
            - (whiteners @ self.scale * whiteners).sum(axis=(-1, -2)) / 2
        )
        sharing = self.emission.k_groups if self.emission.covariance == "tied" else 1
        logs, (shape, rate) = self._tail_dfs(self._as_values(coordinates)), self.tail
        by_df = shape * (logs + np.log(rate)) - rate * np.exp(logs.clip(-30, 30)) - gammaln(shape)
        return by_mean + by_covariance / sharing + by_df.sum(axis=-1) / self.emission.k_groups


class ShiftPrior:
    """Independent normal priors around 0, on the time effects and the controls' slopes.

    The values are at `places` among the model's. Those at `free` among them are the coordinates,
    and `balance` says how the others follow, as when the time effects must average 0.
    """

    def __init__(
        self, places: slice, precision: Floats, free: Integers, balance: sparse.csc_array | None
    ) -> None:
        self.places, self.precision, self._free, self.size = places, precision, free, len(free)
        following = sparse.csc_array((len(precision),) * 2) if balance is None else balance
        self._basis = (sparse.eye_array(len(precision), format="csc") + following)[:, free]
        # Each free value has at most one follower, so the determinant is a product over those.
        by_followers = precision * (following.power(2) @ (1 / precision))
        self._constant = (
            np.log(precision[free] / (2 * np.pi)).sum() + np.log1p(by_followers).sum()
        ) / 2

    def coordinates(self, values: Floats) -> Floats:
        """Return the coordinates of rows of the model's values."""
        return values[:, self.places][:, self._free]

    def values(self, coordinates: Floats) -> Floats:
        """Undo `coordinates`."""
        return (self._basis @ coordinates.T).T

    def log_density(self, values: Floats) -> Floats:
        """Return the log prior density in the coordinates, for rows of the model's values."""
        return self._constant - values[:, self.places] ** 2 @ self.precision / 2


def shift_prior(prior: GroupPrior, emission: Emission, scale: Floats) -> ShiftPrior | None:
    """Return the prior on the shift, if there is one, given the variables' scale."""
    if not (shift := emission.shift):
        return None
    spread = np.tile(checked_array(prior, "shift_sd", (emission.n_numeric,), 0), len(shift.scale))
    precision = (
        (1 if prior.standardize else shift.factors(scale[: emission.n_numeric])) / spread
    ) ** 2
    places = slice(emission.groups_size, emission.size)
    return ShiftPrior(places, precision, np.flatnonzero(shift.is_free), shift.balance)


def alike(by_group: Floats) -> bool:
    """Tell whether all groups have the same."""
    return bool((by_group == by_group[:1]).all())


def _diagonals(matrices: Floats) -> Any:
    """View the diagonals, for writing."""
    return np.einsum("...ii->...i", matrices)
