"""Fitting a specification to its rows, and the record that this leaves."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sgdyn._base.saving import State
from sgdyn._base.types import Flags, Floats
from sgdyn._base.uncertainty import Uncertainty
from sgdyn._base.wald_test import hotelling_df
from sgdyn.counts.fit.estimate import Estimate, estimate, estimate_restricted
from sgdyn.counts.fit.inference import added_events, one_step, sparse_pairs
from sgdyn.counts.fit.lone_clusters import ClusterMoves
from sgdyn.counts.fit.margins import NoOptimum
from sgdyn.counts.fit.separate import fit_separately
from sgdyn.counts.fit.tied import Infeasible
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.sarmanov.data.count_data import MAXITER, CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.covariance import Covariance
from sgdyn.sarmanov.inference.effective_clusters import (
    Way,
    describe_way,
    effective_clusters,
    independent_restrictions,
)
from sgdyn.sarmanov.inference.infinite_limits import (
    Limit,
    capped_intercepts,
    describe_limits,
    explain,
)

# Gives the uncertainty of a function of the parameters, from its value, its Jacobian and itself.
DeltaMethod = Callable[[Floats, Floats, Callable[[Floats], Floats]], Uncertainty]
Constraints = tuple[Floats, Floats]  # R and q, where R params = q
_LONE_SHARE = 0.1  # of a variance; less than this moves the error by 5%, and is not worth a note
_MOST_DUMMIES = 3  # of one term, named one by one; more are dummies for the clusters themselves


@dataclass(frozen=True)
class FitRecord:
    """All that fitting leaves behind, in the parameters that users read."""

    params: Floats
    one_step: Floats  # `params` plus one Newton step that ignores the bound
    covariance: Floats
    # Its square root, shape (any, parameters). With nearly collinear regressors, such as powers of
    # the year, the covariance itself has lost the digits that the error of a prediction needs.
    directions: Floats
    errors: Covariance  # its kind
    held: Flags  # the parameters that have no standard error
    objective: float  # the log-likelihood, unless the fit is `pairwise` or `adjusted`
    independent_llf: float  # the same without the dependence
    independent_params: Floats  # each count's own fit, and zeros for the pairs
    sparse: tuple[int, ...]  # the pairs whose counts hardly occur together
    adjusted: tuple[int, ...]  # the counts whose many regressors are allowed for
    limits: list[Limit]
    drift: Floats  # a move of the parameters along those limits, which changes no probability
    method: str  # "two_step" or "ml"
    pairwise: bool
    constrain: bool
    at_boundary: bool
    converged: bool
    iterations: int
    kkt_residual: float
    n_jobs: int
    constraints: Constraints | None = None
    wholes: Floats | None = None  # for the intervals of alpha; see `Uncertainty`
    # Under a jackknife: the noise due to a few treated clusters, which resampling them cannot show,
    # and what joint tests need to count the clusters that they rest on
    lone_moves: Floats | None = None
    ways: Sequence[Way] = ()

    @property
    def n_free(self) -> int:
        """The number of parameters, less that of any constraints on them."""
        return len(self.params) - (len(self.constraints[0]) if self.constraints else 0)

    def n_tied_slopes(self, spec: CountSpec) -> int:
        """Count the constraints that bear on the means' coefficients alone."""
        if self.constraints is None:
            return 0
        means = [block.params for block in spec.parameters.blocks if block.role == "mean"]
        others = self.constraints[0].copy()
        others[:, np.r_[tuple(means)]] = 0
        return len(others) - int(np.linalg.matrix_rank(others))

    def constrains(self, part: slice) -> bool:
        """Tell whether some of the parameters take part in a constraint."""
        return self.constraints is not None and bool(self.constraints[0][:, part].any())

    def under(self, constraints: Constraints) -> Self:
        """Note the constraints of the fit, and rid the parameters that they fix of rounding."""
        matrix, values = constraints
        inverse = np.linalg.pinv(matrix)
        fixed = np.isclose(np.diag(inverse @ matrix), 1, rtol=1e-12, atol=0)
        # A second pass removes the rounding of the first.
        exact = inverse @ values
        exact += inverse @ (values - matrix @ exact)
        return replace(
            self,
            params=np.where(fixed, exact, self.params),
            one_step=np.where(fixed, exact, self.one_step),
            covariance=self.covariance * np.outer(~fixed, ~fixed),
            directions=self.directions * ~fixed,
            held=self.held & ~fixed,
            constraints=constraints,
        )

    def with_moves(self, moves: Sequence[ClusterMoves], jacobian: Floats) -> Self:
        """Keep what later tests need of a jackknife's moves, which `jacobian` makes the user's."""
        if not moves or not np.isfinite(self.directions).all():
            return self
        lone = np.vstack([way.lone for way in moves]) @ jacobian.T
        return replace(self, lone_moves=lone, ways=[describe_way(way, jacobian) for way in moves])

    def hypothesis_df(self, matrix: Floats) -> tuple[int, float]:
        """Count the restrictions in a hypothesis, and the clusters that they rest on, less one."""
        count = independent_restrictions(np.nan_to_num(self.directions), matrix).shape[1]
        if count < 2 or not self.ways:
            return count, self.errors.df
        return count, min(effective_clusters(self.ways, matrix) - 1, self.errors.df)

    def denominator_df(self, matrix: Floats) -> float:
        """Return the degrees of freedom of an F test of `matrix` times the parameters."""
        count, df = self.hypothesis_df(matrix)
        if count < 2 or not self.ways:
            return df
        if df < count:
            raise ValueError(
                f"A joint test of {count} restrictions needs more clusters than that, and these "
                f"estimates rest on about {df + 1:.0f}. Test fewer at once."
            )
        return hotelling_df(count, df)

    def state(self) -> State:
        """Return plain data for `from_state`."""
        return vars(self) | {"errors": vars(self.errors), "limits": list(map(vars, self.limits))}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        limits = [Limit(**limit) for limit in state["limits"]]
        return replace(cls(**state), errors=Covariance(**state["errors"]), limits=limits)

    def lone_names(self, spec: CountSpec) -> list[str]:
        """Name the coefficients that rest on few clusters, or the term if it has many such."""
        if self.lone_moves is None:
            return []
        unseen, whole = (self.lone_moves**2).sum(axis=0), np.diag(self.covariance)
        places = np.flatnonzero((unseen > _LONE_SHARE * whole) & (whole > 0) & ~self.held)
        by_term = defaultdict(list)
        for name in (spec.param_names[place] for place in places):
            by_term[re.sub(r"\[.*?\]", "", name)].append(name)
        return [
            ", ".join(names) if len(names) <= _MOST_DUMMIES else f"{len(names):,} terms of {term}"
            for term, names in by_term.items()
        ]

    def sparse_names(self, spec: CountSpec) -> list[str]:
        """Name the estimated pairs whose counts hardly occur together."""
        places = spec.parameters.dependence.start + np.array(self.sparse, int)
        return [spec.param_names[place] for place in places if not self.held[place]]


def find_estimate(
    spec: CountSpec,
    data: CountData,
    method: str,
    constrain: bool,
    maxiter: int,
    start_params: Floats | None,
    n_jobs: int,
    constraints: Constraints | None = None,
) -> Estimate:
    """Fit the model in working parameters, from the counts' own fits if those are known."""
    likelihood = replace(data.likelihood, n_jobs=n_jobs, two_step=method == "two_step")
    start = None if start_params is None else data.coordinates.to_working(start_params)
    separate = data.separate
    if separate is None or not separate.solution.converged:
        try:
            separate = fit_separately(likelihood, maxiter, start)
        except NoOptimum as failure:
            raise ValueError(explain(spec, data, failure)) from None
    if constraints is None:
        return estimate(likelihood, separate, constrain, maxiter, start)
    matrix, levels = data.coordinates.restrictions(*constraints)
    restricted = replace(likelihood, restrictions=matrix)
    try:
        return estimate_restricted(restricted, separate, levels, constrain, maxiter, start)
    except Infeasible:
        raise ValueError(
            "The constraints contradict the model: they put a dispersion or a dependence outside "
            "its valid range, or leave the counts no probability. An unconstrained fit's summary "
            "gives the range of the dependence."
        ) from None


def refind_estimate(spec: CountSpec, data: CountData, record: FitRecord) -> Estimate:
    """Fit a recorded model again, since a saved result keeps no working parameters."""
    start = record.params if record.method == "ml" else None
    options = record.method, record.constrain, MAXITER, start, record.n_jobs, record.constraints
    return find_estimate(spec, data, *options)


def record_fit(
    spec: CountSpec, data: CountData, fit: Estimate, constrain: bool, errors: Covariance
) -> FitRecord:
    """Take an estimate's standard errors, and carry both over to the user's parameters."""
    likelihood, solution, coordinates = fit.likelihood, fit.solution, data.coordinates
    x = fit.rotation @ solution.x
    params, jacobian = coordinates.to_natural(x), coordinates.natural_jacobian(x) @ fit.rotation
    scores = errors.scores(data, fit)
    gain, covariance = one_step(fit, scores)
    fit.shortcut = None  # it holds arrays as long as the data, which the result should not keep
    step = gain @ solution.point.gradient if solution.binding else np.zeros(len(params))
    sparse = sparse_pairs(likelihood)
    further, spread = added_events(fit, sparse)
    step, covariance = step + further, covariance + np.diag(spread)
    independent = fit.rotation @ fit.without_dependence
    limits, drift = describe_limits(spec, data, fit)
    # A rotated design's held coefficients are not the user's.
    held = np.where(np.diag(fit.rotation) == 1, fit.held, False) | (drift != 0)
    held[capped_intercepts(spec, data, fit)] = True
    natural = jacobian @ covariance @ jacobian.T
    # Rounding can leave the variance of what restrictions hold a little below 0.
    np.fill_diagonal(natural, np.maximum(np.diag(natural), 0))
    record = FitRecord(
        params=params,
        one_step=params + jacobian @ step,
        covariance=natural,
        directions=principal_directions(covariance) @ jacobian.T,
        errors=errors,
        held=held,
        objective=solution.point.loglike,
        pairwise=likelihood.is_pairwise,
        independent_params=coordinates.to_natural(independent),
        independent_llf=fit.independent.point.loglike,
        constrain=bool(constrain),
        at_boundary=solution.binding,
        converged=bool(solution.converged),
        iterations=solution.iterations,
        kkt_residual=solution.kkt_residual,
        n_jobs=likelihood.n_jobs,
        sparse=sparse,
        method="two_step" if likelihood.two_step else "ml",
        adjusted=tuple(
            k for k, given in enumerate(likelihood.sample.regressors) if "leverage" in given
        ),
        limits=limits,
        drift=drift,
        wholes=_whole_variances(likelihood, params) if errors.by_leverage else None,
    )
    return record.with_moves(scores.moves if scores else (), jacobian)


def _whole_variances(likelihood: CountLikelihood, params: Floats) -> Floats:
    """Return `Uncertainty.wholes`, for each alpha that adds to a count's Poisson variance."""
    sample, wholes = likelihood.sample, np.full((2, len(params)), np.nan)
    size = sample.effective_size
    for k, equation in enumerate(likelihood.equations):
        if equation.has_scalar_dispersion and not equation.truncated:
            place, given = likelihood.parameters.first("dispersion", k), sample.regressors[k]
            mean = sample.counts[k] @ sample.weights / sample.weights.sum()
            used_up = 0 if "leverage" in given else len(given["mean"])  # degrees of freedom
            whole = params[place] + equation.family.poisson_part(mean)
            wholes[:, place] = whole, size / max(size - used_up, 1)
    return wholes


def principal_directions(covariance: Floats) -> Floats:
    """Return uncorrelated moves of one standard error each, as rows, that span a covariance."""
    if np.isnan(covariance).any():
        return np.full((1, len(covariance)), np.nan)
    sizes = np.sqrt(np.diag(covariance))
    scale = np.where(sizes > 0, sizes, 1)
    spreads, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    # Smaller eigenvalues of a correlation matrix are rounding error.
    kept = spreads > 1e-14
    return (axes[:, kept] * np.sqrt(spreads[kept])).T * sizes
