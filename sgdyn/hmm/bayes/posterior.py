"""The posterior: its sampler, its density with the paths summed out, and its labelling."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg
from scipy.optimize import linear_sum_assignment

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.bayes.emission_prior import EmissionPrior
from sgdyn.hmm.bayes.prior import GroupPrior, shift_prior
from sgdyn.hmm.bayes.rule_prior import RulePrior
from sgdyn.hmm.components.likelihood import PanelLikelihood


class Posterior:
    """A likelihood and a prior, which are `symmetric` if they treat all groups alike.

    The values end with eta, the distribution of the group one period before a firm's first row, if
    the rule has one. A *pivot* is one path of groups for all firms, which fixes their labels.
    """

    def __init__(
        self, likelihood: PanelLikelihood, prior: GroupPrior, center: Floats, scale: Floats
    ) -> None:
        self.prior = prior
        self.likelihood = replace(likelihood, rule=likelihood.rule.for_sampling())
        self.emission = likelihood.emission
        self.emission_prior = EmissionPrior(prior, self.emission, center, scale)
        self.shift_prior = shift_prior(prior, self.emission, scale)
        # The priors of the values that lie between the groups' blocks and the rule's
        self._linear = [self.shift_prior] if self.shift_prior else []
        self._cuts = np.cumsum([self.emission_prior.size, *(part.size for part in self._linear)])
        self.rule_prior = RulePrior(prior, self.likelihood.rule)
        self._parts: list[Any] = [self.emission_prior, *self._linear, self.rule_prior]
        self.has_even_prior = self.emission_prior.symmetric and self.rule_prior.symmetric
        self.symmetric = self.has_even_prior and not likelihood.rule.masked
        # A mask is for ascending groups, so the prior is cut down to those, unless it labels them.
        is_cut = likelihood.rule.masked and self.emission_prior.symmetric
        self._ascending = self.emission.means(np.arange(self.emission.size))[:, 0].astype(np.intp)
        self._ascending = self._ascending if is_cut else self._ascending[:0]
        self.size = likelihood.emission.size + self.likelihood.rule.size

    def sampler(
        self, pivot: Integers, rng: np.random.Generator, mapper: Callable[..., Iterable[Any]] = map
    ) -> hmm_kernels.Sampler:
        """Return a new chain, which counts how far each sweep's paths agree with `pivot`."""
        panel = self.likelihood.panel
        shift = self.shift_prior.precision if self.shift_prior else None
        return hmm_kernels.Sampler(
            panel.native,
            self.emission.compile(panel, prior=self.emission_prior.compile(shift)),
            self.likelihood.rule.compile(panel, self.rule_prior.compile()),
            panel.by_cell(pivot.astype(np.int32)),
            [np.random.SFC64(seed) for seed in rng.integers(2**63, size=panel.n_parts)],
            mapper,
            self._ascending,
        )

    def start_at(self, values: Floats) -> Floats:
        """Turn a maximum into a start, with its groups in the order that suits the prior best."""
        k, rule = self.likelihood.k_groups, self.likelihood.rule
        start = rule.off_zero(np.r_[values, np.full(k, 1 / k)][: self.size])
        self.emission_prior.move_inside(start)
        if self.emission_prior.symmetric or rule.masked:
            return start
        as_every_group = [start[self.likelihood.permutation(np.full(k, old))] for old in range(k)]
        fit = self.emission_prior.log_density(
            self.emission_prior.coordinates(np.array(as_every_group))
        )
        return start[self.likelihood.permutation(linear_sum_assignment(fit.T, maximize=True)[1])]

    def coordinates(self, values: Floats) -> Floats:
        """Map rows of values to a space without constraints."""
        return np.hstack([part.coordinates(values) for part in self._parts])

    def values(self, coordinates: Floats) -> Floats:
        """Undo `coordinates`."""
        pieces = zip(self._parts, np.hsplit(coordinates, self._cuts), strict=True)
        return np.hstack([part.values(piece) for part, piece in pieces])

    def relabelled(self, coordinates: Floats, order: Integers) -> Floats:
        """Return rows of coordinates after old group `order[k]` becomes group k."""
        emission, *linear, table = np.hsplit(coordinates, self._cuts)
        emission = self.emission_prior.relabelled(emission, order)
        return np.hstack([emission, *linear, self.rule_prior.relabelled(table, order)])

    def log_density(self, engine: hmm_kernels.Engine, coordinates: Floats) -> Floats:
        """Return the log of likelihood times prior, for rows of coordinates."""
        values = np.ascontiguousarray(self.values(coordinates))
        density = np.array([engine.evaluate() if engine.set(row) else -np.inf for row in values])
        valid = np.isfinite(density) & (np.diff(values[:, self._ascending]) >= 0).all(axis=1)
        if valid.any():
            emission = coordinates[valid, : self.emission_prior.size]
            density[valid] += self.emission_prior.log_density(emission).sum(axis=1)
            density[valid] += self.rule_prior.log_density(values[valid])
            for part in self._linear:
                density[valid] += part.log_density(values[valid])
        return np.where(valid, density, -np.inf)

    def sweep(
        self,
        sampler: hmm_kernels.Sampler,
        draws: Floats,
        thin: int,
        report: Callable[[int], None],
    ) -> None:
        """Fill `draws` with relabelled values, one every `thin` sweeps, and report progress."""
        agreement = np.empty((len(draws), self.likelihood.k_groups**2), dtype=np.int32)
        batch = max(self.likelihood.passes_per_call // thin, 1)
        for first in range(0, len(draws), batch):
            rows = slice(first, first + batch)
            if not sampler.sweep(draws[rows], agreement[rows], thin):
                raise ValueError(
                    "The sampler drew a singular covariance matrix. The prior's cov_scale is too "
                    "small for these data, or its cov_df too close to p - 1."
                )
            report(len(draws[rows]))
        self._relabel(draws, agreement)

    def _relabel(self, draws: Floats, agreement: Integers) -> None:
        """Give each draw the labels under which its paths agree most with the pivot (ECR)."""
        k = self.likelihood.k_groups
        if not self.symmetric:
            return
        tables = agreement.reshape(-1, k, k)
        # Mostly each of the pivot's groups has a clear match, and then no assignment is needed.
        orders = tables.argmax(axis=1)
        for draw in np.flatnonzero((np.sort(orders) != np.arange(k)).any(axis=1)):
            orders[draw] = linear_sum_assignment(tables[draw].T, maximize=True)[1]
        moved = np.flatnonzero((orders != np.arange(k)).any(axis=1))
        if moved.size:
            distinct, which = np.unique(orders[moved], axis=0, return_inverse=True)
            positions = np.array([self.likelihood.permutation(order) for order in distinct])
            draws[moved] = draws[moved[:, None], positions[which.ravel()]]


class Gaussian:
    """A normal distribution fitted to rows of coordinates."""

    def __init__(self, sample: Floats) -> None:
        n, size = sample.shape
        self.mean = sample.mean(axis=0)
        covariance = np.atleast_2d(np.cov(sample, rowvar=False))
        # Shrinking the correlations keeps the fit usable when draws are few.
        shrinkage = size / (size + n)
        covariance = (1 - shrinkage) * covariance + shrinkage * np.diag(np.diag(covariance))
        self.root = np.linalg.cholesky(covariance)
        self._whitener = linalg.solve_triangular(self.root, np.eye(size), lower=True)
        self.log_volume = np.log(np.diag(self.root)).sum() + size / 2 * np.log(2 * np.pi)

    def whiten(self, coordinates: Floats) -> Floats:
        """Map rows of coordinates to standard normal ones."""
        return (coordinates - self.mean) @ self._whitener.T

    def color(self, white: Floats) -> Floats:
        """Undo `whiten`."""
        return self.mean + white @ self.root.T

    def log_density(self, coordinates: Floats) -> Floats:
        """Return the log-density of rows of coordinates."""
        return -np.square(self.whiten(coordinates)).sum(axis=-1) / 2 - self.log_volume
