"""The record of a fit with absorbed effects, in the parameters that users read."""

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.absorbed.errors import (
    cluster_influences,
    cluster_sums,
    model_variance,
    shared_fit,
)
from sgdyn.counts.absorbed.panel import PanelDependence, PanelFit
from sgdyn.counts.absorbed.spread import overdispersion_terms
from sgdyn.counts.fit.clusters import combine_ways, small_sample_factor
from sgdyn.counts.fit.dependence import Dependence, measure_dependence
from sgdyn.counts.fit.lone_clusters import ClusterMoves
from sgdyn.counts.joint.law import COPULA
from sgdyn.sarmanov.data.absorbing import intercept_terms
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.covariance import Covariance
from sgdyn.sarmanov.inference.fit_record import FitRecord, principal_directions
from sgdyn.sarmanov.inference.infinite_limits import Limit, blend

# A level with one event says nothing of the variance, and its score is only rounding error.
_ROUNDING = 1e-12
_NEGLIGIBLE_EFFECTS = (
    0.01  # for each row; fewer, such as a panel's years, move an error by under 1%
)


class AbsorbedEstimate:
    """A `PanelFit` with its dependence, and the map from its estimates to the parameters.

    The *estimates* are each count's slopes and any dispersion, and then the correlations.
    """

    def __init__(self, spec: CountSpec, fit: PanelFit) -> None:
        self.fit, self._kernel = fit, spec.kernel
        self.dependence: PanelDependence = fit.dependence(spec.kernel)
        self.intercepts = [block.start for block in spec.parameters.counts]
        self.pairs = spec.parameters.dependence
        self._params, self.jacobian = np.zeros(spec.parameters.size), np.eye(spec.parameters.size)
        for first, residuals in zip(self.intercepts, fit.residuals, strict=True):
            self._params[first], responses = intercept_terms(residuals)
            self.jacobian[first, first + 1 : first + 1 + len(responses)] = -responses
        self.jacobian = np.delete(self.jacobian, self.intercepts, axis=1)
        self.estimates = self.estimates_of(fit)

    def estimates_of(self, fit: PanelFit) -> Floats:
        """Return the estimates of this fit, or of a refit."""
        parts = [
            np.append(
                means.slopes, [spread.dispersion] * len(spread.equation.family.dispersion_names)
            )
            for means, spread in zip(fit.means, fit.spreads, strict=True)
        ]
        return np.concatenate([*parts, fit.correlations.values if self.dependence.curves else []])

    def params(self, estimates: Floats) -> tuple[Floats, Floats]:
        """Return the parameters within the kernel's valid range, and regardless of it."""
        valid = self.jacobian @ estimates
        at_fit = self._params + self.jacobian @ (estimates - self.estimates)
        valid[self.intercepts] = at_fit[self.intercepts]
        free = valid.copy()
        valid[self.pairs], free[self.pairs] = self.dependence.omegas(valid[self.pairs])
        return valid, free

    def measure(self, params: Floats) -> Dependence:
        """Measure the dependence. A Sarmanov kernel must be valid at the fitted means."""
        omega = params[self.pairs]
        found = measure_dependence(
            *self.fit.likelihood(self._kernel, omega, self._kernel == COPULA)
        )
        bounds = found.bounds
        if self._kernel != COPULA:
            slopes = self.dependence.slopes(omega)[:, None]
            bounds = np.where(slopes != 0, found.ranges, 0) * slopes
        return found._replace(correlations=self.dependence.correlations(omega), bounds=bounds)


def record_absorbed(
    spec: CountSpec, found: AbsorbedEstimate, constrain: bool, errors: Covariance, n_jobs: int
) -> FitRecord:
    """Take the standard errors, and hold what has none."""
    assert spec.layout.absorbed
    fit, effects = found.fit, spec.layout.absorbed.counts
    params, free = found.params(found.estimates)
    params = params if constrain else free
    held, drift, limits = np.zeros(len(params), bool), np.zeros(len(params)), []
    for position, (means, spread) in enumerate(zip(fit.means, fit.spreads, strict=True)):
        first, block = found.intercepts[position], spec.parameters.counts[position]
        slopes = slice(first + 1, first + 1 + len(means.slopes))
        held[slopes.stop : block.stop] = spread.is_held
        if len(means.flat):
            drift[slopes] = blend(means.flat.T)
            drift[first] = -intercept_terms(fit.residuals[position])[1] @ drift[slopes]
            held[slopes] = drift[slopes] != 0
            places = (slopes.start + np.flatnonzero(held[slopes])).tolist()
            limits.append(Limit(position, "mean", effects[position].n_separated, 0, places))
    slopes_of_pairs = found.dependence.slopes(params[found.pairs])
    held[found.pairs] = slopes_of_pairs == 0
    jacobian = found.jacobian.copy()
    jacobian[found.pairs] /= np.where(slopes_of_pairs, slopes_of_pairs, np.inf)[:, None]
    covariance, moves = _covariance(found, errors)
    directions = principal_directions(covariance) @ jacobian.T
    common = np.eye(len(params))[found.intercepts] * [
        [each.common_variance**0.5] for each in effects
    ]
    directions = np.vstack([directions, common])
    independent = params.copy()
    independent[found.pairs] = 0
    record = FitRecord(
        params=params,
        one_step=free,
        covariance=directions.T @ directions,
        directions=directions,
        errors=errors,
        held=held,
        objective=np.nan,
        independent_llf=np.nan,
        independent_params=independent,
        sparse=(),
        adjusted=(),
        limits=limits,
        drift=drift,
        method="two_step",
        pairwise=False,
        constrain=bool(constrain),
        at_boundary=bool((params != free).any()),
        converged=all(means.converged for means in fit.means),
        iterations=max(means.iterations for means in fit.means),
        kkt_residual=sum(means.decrement for means in fit.means),
        n_jobs=n_jobs,
    )
    return record.with_moves(moves, jacobian)


def _ways(fit: PanelFit, errors: Covariance) -> list[Integers | None]:
    """Return the sorted rows' clusters in each way, or None if the rows are independent."""
    return [*map(fit.rows.levels.sort, errors.ways())] or [None]


def _covariance(found: AbsorbedEstimate, errors: Covariance) -> tuple[Floats, list[ClusterMoves]]:
    """Return the covariance of the estimates, and the moves in each way of a jackknife."""
    fit, with_pairs = found.fit, bool(found.dependence.curves)
    ways = _ways(fit, errors)
    parts = [cluster_influences(fit, with_pairs, way, errors.by_leverage) for way in ways[:2]]
    parts += [cluster_influences(fit, with_pairs, cells, False) for cells in ways[2:]]
    sums = [np.vstack([seen, unseen]) if len(unseen) else seen for seen, unseen, *_ in parts]
    covariance = combine_ways(sums, errors.by_leverage)
    roots = np.ones(len(covariance))
    for position, (first, spread) in enumerate(zip(found.intercepts, fit.spreads, strict=True)):
        slopes = slice(first - position, first - position + len(fit.means[position].slopes))
        if errors.trusts_model:
            variance = model_variance(fit.residuals[position], spread)
            covariance[slopes], covariance[:, slopes] = 0, 0
            covariance[slopes, slopes] = variance
        elif errors.by_leverage:
            roots[slopes] = np.sqrt(_crossing_factor(fit, position, ways[:2]))
        elif errors.cov_type != "HC0":
            roots[slopes] = np.sqrt(small_sample_factor(*_sample_sizes(fit, position, ways[:2])))
    covariance *= np.outer(roots, roots)
    restored = parts[:2] if errors.n_clusters and errors.by_leverage else []
    return covariance, [way._replace(lone=way.lone * roots) for way in restored]


def _crossing_factor(fit: PanelFit, position: int, ways: list[Integers | None]) -> float:
    """Allow for the other factors' effects that cut across the clusters.

    They shrink every cluster's residuals, which a jackknife of the slopes alone does not see.
    """
    residuals, levels = fit.residuals[position], fit.rows.levels
    n_rows = residuals.n_observations
    if levels.n_others < _NEGLIGIBLE_EFFECTS * n_rows:
        return 1.0
    nested = {factor for way in ways if way is not None for factor in levels.nested_in(way)}
    kinds = sorted(nested | {levels.main}), list(range(len(levels.sizes)))
    without_them, with_them = (n_rows - residuals.n_effects(factors) for factors in kinds)
    return without_them / with_them


def _sample_sizes(
    fit: PanelFit, position: int, ways: list[Integers | None]
) -> tuple[int, int, int]:
    """Count the rows, parameters and clusters as fixest does: effects within clusters are free."""
    residuals, clustered = fit.residuals[position], [way for way in ways if way is not None]
    nested = sorted({factor for way in clustered for factor in fit.rows.levels.nested_in(way)})
    n_parameters = residuals.n_parameters - max(residuals.n_effects(nested) - 1, 0)
    sizes = [max(int(np.count_nonzero(np.bincount(way, residuals.live))), 2) for way in clustered]
    return residuals.n_observations, n_parameters, min(sizes, default=0)


def absorbed_overdispersion(
    fit: PanelFit, positions: list[int], errors: Covariance
) -> tuple[Floats, Floats]:
    """Return each count's score for overdispersion, and their covariance."""
    parts = [fit.residuals[position] for position in positions]
    terms = np.array([overdispersion_terms(each) * (each.means.weights > 0) for each in parts])
    weights, by_way = fit.rows.weights, []
    for way in _ways(fit, errors):
        sums = cluster_sums(fit, terms, weights * (shared_fit(parts) if way is None else 1), way)
        by_way.append(np.where(np.abs(sums) > _ROUNDING, sums, 0))
    return terms @ weights, combine_ways(by_way)
