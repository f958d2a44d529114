"""How a group's rows are distributed."""

from collections.abc import Hashable, Sequence

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.layout import TiledPanel

COVARIANCES = ("full", "diagonal", "tied")

# A group has collapsed when a standardised variable varies less than this, given the others.
LEAST_VARIANCE = 1e-13


class Normal:
    """Normal rows. A group's values are its mean and its covariance's lower triangle, by rows.

    Methods that read values take the whole model's, with any leading dimensions.
    """

    def __init__(self, k_groups: int, n_variables: int, covariance: str) -> None:
        self.k_groups, self.n_variables, self.covariance = k_groups, n_variables, covariance
        self.lower = np.tril_indices(n_variables)
        self.group_size = n_variables + len(self.lower[0])
        self.size = k_groups * self.group_size
        self._packed = np.zeros((n_variables, n_variables), dtype=np.intp)
        self._packed[self.lower] = self._packed[self.lower[::-1]] = np.arange(len(self.lower[0]))
        # A packed entry off the diagonal stands for two entries of the matrix.
        self._multiplicity = np.where(self.lower[0] == self.lower[1], 1.0, 2.0)
        self.least_rows = {"full": n_variables + 1, "diagonal": 2, "tied": 0.5}[covariance]

        sources = np.arange(self.size).reshape(k_groups, -1)
        if covariance == "diagonal":
            sources[:, n_variables:][:, self.lower[0] != self.lower[1]] = -1
        if covariance == "tied":
            sources[:, n_variables:] = sources[0, n_variables:]
        # The value that each value repeats: itself if it is free, -1 if it is fixed at 0.
        self.sources = sources.ravel()
        self._positive = self.variances(np.arange(self.size)).ravel()

    def compile(
        self, panel: TiledPanel, guarded: bool = False, prior: tuple[Floats, ...] | None = None
    ) -> hmm_kernels.Normal:
        """Return the compiled counterpart. If `guarded`, it refuses a collapsed group."""
        diagonal, tied = self.covariance == "diagonal", self.covariance == "tied"
        rows, variance = (self.least_rows, LEAST_VARIANCE) if guarded else (0, 0)
        return hmm_kernels.Normal(
            panel.tiles, panel.has_holes, self.k_groups, diagonal, tied, rows, variance, prior
        )

    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        """Name every value."""
        names = []
        for group in groups:
            owner = "" if self.covariance == "tied" else f"{group}, "
            names += [f"mean[{group}, {variable}]" for variable in variables]
            names += [
                f"var[{owner}{variables[i]}]"
                if i == j
                else f"cov[{owner}{variables[j]}, {variables[i]}]"
                for i, j in np.transpose(self.lower).tolist()
            ]
        return names

    def units(self, center: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """Return the shift and the factor that take each value to the data's units."""
        shift = np.r_[center, np.zeros(len(self.lower[0]))]
        factor = np.r_[scale, self.pack(np.outer(scale, scale))]
        return np.tile(shift, self.k_groups), np.tile(factor, self.k_groups)

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """View the values with one row a group."""
        return values[..., : self.size].reshape(*values.shape[:-1], self.k_groups, -1)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return the means, as (..., group, variable)."""
        return self.by_group(values)[..., : self.n_variables]

    def covariances(self, values: Floats) -> Floats:
        """Return the covariance matrices, as (..., group, variable, variable)."""
        return self.by_group(values)[..., self.n_variables + self._packed]

    def variances(self, values: np.ndarray) -> np.ndarray:
        """Return the variances, as (..., group, variable)."""
        return self.by_group(values)[..., self.n_variables + np.diag(self._packed)]

    def join(self, means: Floats, covariances: Floats) -> Floats:
        """Return the values of some means and covariances, the latter cut to the structure."""
        if self.covariance == "tied":
            covariances = np.broadcast_to(covariances.mean(axis=0), covariances.shape)
        return np.hstack([means, self.restrict(covariances)]).ravel()

    def around(self, centres: Floats) -> Floats:
        """Return starting values with one standardised row as each group's centre."""
        return self.join(centres, np.tile(np.eye(self.n_variables), (self.k_groups, 1, 1)))

    def pack(self, matrices: Floats) -> Floats:
        """Return the lower triangles of some matrices, by rows."""
        return matrices[..., self.lower[0], self.lower[1]]

    def restrict(self, matrices: Floats) -> Floats:
        """Pack some matrices, with zeros where the covariance structure has them."""
        packed = self.pack(matrices)
        return packed * (self._multiplicity == 1) if self.covariance == "diagonal" else packed

    def displace(self, values: Floats, shifts: Floats) -> Floats:
        """Add rows of `shifts` to the values, to first order, keeping covariances definite."""
        covariance = self.covariances(values)
        halfway = covariance + self.covariances(shifts) / 2
        moved = self.pack(halfway @ np.linalg.inv(covariance) @ halfway)
        means = self.means(values) + self.means(shifts)
        return np.concatenate([means, moved], axis=-1).reshape(len(shifts), -1)

    def unbounded(self, values: Floats) -> Floats:
        """Return the values on the scales that intervals are built on: variances in logarithms."""
        result = values.copy()
        result[..., self._positive] = np.log(values[..., self._positive])
        return result

    def unbounded_slopes(self, values: Floats) -> Floats:
        """Return the derivatives of `unbounded`."""
        slopes = np.ones_like(values)
        slopes[self._positive] /= values[self._positive]
        return slopes

    def bounded(self, unbounded: Floats) -> Floats:
        """Undo `unbounded`."""
        values = unbounded.copy()
        values[..., self._positive] = np.exp(unbounded[..., self._positive].clip(-200, 200))
        return values

    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each variable's mean and standard deviation in each group."""
        return self.means(values), np.sqrt(self.variances(values))

    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        """Draw one row for each entry of `groups`."""
        rows = rng.standard_normal((len(groups), self.n_variables))
        for k, root in enumerate(np.linalg.cholesky(self.covariances(values))):
            rows[groups == k] = rows[groups == k] @ root.T + self.means(values)[k]
        return rows

    def sizes(self, totals: Floats) -> Floats:
        """Return each group's expected number of rows from an E-step's totals."""
        return totals.reshape(self.k_groups, -1)[:, 0]

    def gradient(self, values: Floats, totals: Floats) -> Floats:
        """Return the log-likelihood's gradient from an E-step's totals, by Fisher's identity."""
        weight = self.sizes(totals)[:, None]
        moments = totals.reshape(self.k_groups, -1)[:, 1:].ravel()
        mean, covariance = self.means(values), self.covariances(values)
        precision = np.linalg.inv(covariance)
        excess = self.means(moments) - weight * mean
        scatter = self.covariances(moments) - weight[..., None] * covariance
        scatter -= (
            excess[:, :, None] * mean[:, None] + mean[:, :, None] * self.means(moments)[:, None]
        )
        by_covariance = self.pack(precision @ scatter @ precision) * self._multiplicity / 2
        return np.hstack([np.einsum("kij,kj->ki", precision, excess), by_covariance]).ravel()

    def information(self, values: Floats, totals: Floats) -> Floats:
        """Return each value's expected information if membership were known and rows whole."""
        precision = np.linalg.inv(self.covariances(values))
        own = np.diagonal(precision, axis1=1, axis2=2)
        products = self.pack(own[:, :, None] * own[:, None] + precision**2)
        per_row = np.hstack([own, products * self._multiplicity**2 / 4])
        return (self.sizes(totals)[:, None] * per_row).ravel()

    def precisions(self, values: Floats, rows: Floats) -> tuple[Floats, Integers]:
        """Invert the covariance of the observed variables, for each pattern of missing cells.

        Returns (group, pattern, variable, variable) with zeros for the missing variables, and
        each row's pattern.
        """
        observed = ~np.isnan(rows)
        codes = observed @ (np.uint64(1) << np.arange(self.n_variables, dtype=np.uint64))
        _, examples, patterns = np.unique(codes, return_index=True, return_inverse=True)
        kept = observed[examples, :, None] & observed[examples, None, :]
        padded = np.where(kept, self.covariances(values)[:, None], np.eye(self.n_variables))
        return np.linalg.inv(padded) * kept, patterns

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        """Differentiate each group's log-density of each row in that group's values.

        Returns the scores as (group, row, value) and, given (row, group) `weights`, each group's
        weighted sum of Hessians.
        """
        p, (i, j) = self.n_variables, self.lower
        precisions, patterns = self.precisions(values, rows)
        gaps = np.nan_to_num(rows - self.means(values)[:, None])
        shared = precisions.shape[1] == 1
        precision = precisions if shared else precisions[:, patterns]
        pull = gaps @ precisions[:, 0] if shared else np.einsum("knij,knj->kni", precision, gaps)
        outer = pull[..., i] * pull[..., j]
        by_covariance = (outer - self.pack(precision)) * (self._multiplicity / 2)
        scores = np.concatenate([pull, by_covariance], axis=-1)
        if weights is None:
            return scores, None

        # Every second derivative is a precision times a sum over that pattern's rows.
        members = (patterns == np.arange(precisions.shape[1])[:, None]) * weights.T[:, None]
        weight, packed = members.sum(axis=-1, keepdims=True), self.pack(precisions)
        sums = np.concatenate([weight, members @ pull, members @ outer - weight * packed / 2], -1)
        products = packed.swapaxes(1, 2) @ sums
        at, half = self._packed, self._multiplicity / 2

        def pair(a: Integers, b: Integers, c: Integers, d: Integers) -> Floats:
            return products[:, at[a[:, None], b], 1 + p + at[c[:, None], d]]

        hessians = np.empty((self.k_groups, self.group_size, self.group_size))
        hessians[:, :p, :p] = products[:, at, 0]
        hessians[:, :p, p:] = (products[:, at[:, i], 1 + j] + products[:, at[:, j], 1 + i]) * half
        hessians[:, p:, :p] = hessians[:, :p, p:].swapaxes(1, 2)
        fourth = pair(i, i, j, j) + pair(i, j, j, i) + pair(j, i, i, j) + pair(j, j, i, i)
        hessians[:, p:, p:] = fourth * np.outer(half, half)
        return scores, -hessians
