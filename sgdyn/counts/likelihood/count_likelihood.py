"""The joint log-likelihood and its validity constraints, with analytic derivatives.

Each row's derivatives are first taken in its few linear predictors (see `ParameterMap`), and only
then multiplied out by the regressors. Where a method says so, the parameters `x` may be a matrix
with a column for each row, which serves many fits in one pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar

import numpy as np

from sgdyn._base.parallel import n_workers, single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn._native import gram_kernels
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.joint.bracket import Corners, bracket_terms, corner_sides, count_pairs
from sgdyn.counts.joint.mixing import Kernel
from sgdyn.counts.likelihood.leverage import dispersion_term, pair_term
from sgdyn.counts.likelihood.parameter_map import ParameterMap
from sgdyn.counts.likelihood.restrictions import restrictions_within
from sgdyn.counts.likelihood.weighted_rows import WeightedRows
from sgdyn.counts.numerics.jets import Jet

Outcome = TypeVar("Outcome")
# Each row's log mass, and its gradient and weighted Hessian in the linear predictors
RowTerms = tuple[Floats, Floats, Floats]

# Chunks depend on the model alone, so that no sum depends on the number of threads.
_MOST_CHUNK_ROWS, _CHUNK_CELLS = 32768, 2**20  # the cells keep a chunk's arrays near 8 MB
# With fewer rows each, threads spend more time waiting for each other than they save.
_LEAST_CHUNK_ROWS = 8192
_WATCHED_ROWS = 48  # rows whose constraints Newton's method hears of at a time; few ever bind


@dataclass
class Point:
    """The log-likelihood at one parameter vector."""

    x: Floats
    loglike: float
    gradient: Floats
    hessian: Floats
    # The constraints that are nearest to failing, as row * corners + corner.
    tightest: Integers = field(default_factory=lambda: np.empty(0, np.intp))
    # Their values, in increasing order; a negative one means a negative probability.
    slack: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def violation(self) -> float:
        """How far the bracket falls below zero."""
        return -float(self.slack.min(initial=0.0)) if len(self.slack) else 0.0

    @property
    def is_finite(self) -> bool:
        """Whether the likelihood and all its derivatives exist here."""
        return math.isfinite(self.loglike + self.hessian.sum() + self.violation)


@dataclass(frozen=True)
class CountLikelihood:
    """A joint count model on a weighted sample."""

    sample: WeightedRows
    equations: Sequence[Equation]
    kernel: type[Kernel] | None = None  # None for independent counts
    standardized: bool = False  # whether the pairs' parameters are correlations
    n_jobs: int = 1
    # Give the two-step method's stacked equations in place of the gradient: each count's own
    # scores, and then the pairs' scores in the joint model. The "Hessian" is their Jacobian, and
    # the "log-likelihood" that of the counts alone.
    two_step: bool = False
    restrictions: Floats | None = None  # combinations of the parameters that no fit may change

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of counts that have a parameter."""
        return count_pairs(len(self.equations)) if self.kernel else []

    @cached_property
    def parameters(self) -> ParameterMap:
        """Where each count's parameters lie, and the pairs'."""
        parts = zip(self.equations, self.sample.regressors, strict=True)
        widths = tuple(tuple(equation.widths(given).items()) for equation, given in parts)
        return _shared_map(widths, len(self.pairs), self.pair_width)

    @property
    def varies(self) -> bool:
        """Whether the dependence has regressors."""
        return self.sample.dependence is not None

    @property
    def pair_width(self) -> int:
        """The number of each pair's coefficients."""
        return 1 if self.sample.dependence is None else len(self.sample.dependence)

    def omega(self, x: Floats) -> Floats:
        """Return each pair's dependence, by row if that varies or `x` has a column a row."""
        return self.parameters.pair_values(x, self.sample.dependence)

    def valid_omega(self, x: Floats) -> Floats:
        """Return `omega` as the joint law of all the counts takes it."""
        return self.omega(x)

    @cached_property
    def most_chunk_rows(self) -> int:
        """How many rows can be evaluated together without leaving the cache."""
        corners = 2 ** len(self.equations) if self.kernel else 0
        cells = len(self.predictors) ** 2 + corners + self.parameters.size
        return min(_MOST_CHUNK_ROWS, max(_CHUNK_CELLS // cells, 512))

    @property
    def is_pairwise(self) -> bool:
        """Whether this is the pairs' likelihood, standing in for the full one."""
        return self.pair_share < 1

    @property
    def is_stacked(self) -> bool:
        """Whether there are two steps, and something for the second to estimate."""
        return self.two_step and bool(self.pairs)

    @property
    def pair_share(self) -> float:
        """The weight of each pair's terms."""
        return 1.0

    @property
    def equation(self) -> Equation:
        """The equation of a model of one count."""
        (only,) = self.equations
        return only

    def modified(self, **changes: Any) -> Self:
        """Return the model with some fields of every equation changed."""
        return replace(self, equations=[replace(each, **changes) for each in self.equations])

    def margin(self, position: int) -> "CountLikelihood":
        """Return the model of one count alone."""
        sample = replace(self.sample.select([position]), dependence=None)
        return CountLikelihood(sample, [self.equations[position]], n_jobs=self.n_jobs)

    def independent(self) -> "CountLikelihood":
        """Return the model without its dependence, under the restrictions on the counts."""
        tied = restrictions_within(self.restrictions, self.parameters.margins)
        sample = replace(self.sample, dependence=None)
        return CountLikelihood(sample, self.equations, n_jobs=self.n_jobs, restrictions=tied)

    def map_chunks(self, function: Callable[[Self], Outcome], short: bool = False) -> list[Outcome]:
        """Apply a function to the model on each chunk of rows, in threads and in order.

        `short` chunks leave more memory for outcomes that are as long as the rows.
        """
        size = min(self._chunk_rows, _LEAST_CHUNK_ROWS) if short else self._chunk_rows

        def run(start: int) -> Outcome:
            rows = self.sample.take(slice(start, start + size))
            with np.errstate(all="ignore"):
                return function(replace(self, sample=rows, n_jobs=jobs_each))

        starts = range(0, len(self.sample), size)
        if len(starts) == 1:
            with single_threaded_blas(), np.errstate(all="ignore"):
                return [function(self)]
        jobs_each = max(n_workers(self.n_jobs) // len(starts), 1)
        with single_threaded_blas(), thread_map(self.n_jobs, len(starts)) as mapper:
            return list(mapper(run, starts))

    def on_rows(self, rows: slice | Integers) -> Self:
        """Return the same model on some of the rows."""
        return replace(self, sample=self.sample.take(rows))

    def margins(self, x: Floats, *, derivatives: bool) -> list[Distribution]:
        """Return each count's distribution in every row. `x` may have a column a row."""
        coefficients, regressors = self.parameters.coefficients, self.sample.regressors
        return [
            equation.distribution(coefficients(x, k), regressors[k], derivatives=derivatives)
            for k, equation in enumerate(self.equations)
        ]

    def mixing(self, margins: Sequence[Distribution]) -> list[Kernel]:
        """Return each count's psi, or nothing without a Sarmanov kernel."""
        kernel = self.kernel
        return [kernel(law, self.standardized, self.n_jobs) for law in margins] if kernel else []

    def mixing_at(self, x: Floats) -> list[Kernel]:
        """Return `mixing` at some parameters, without derivatives."""
        return self.mixing(self.margins(x, derivatives=False))

    def corners(self, x: Floats) -> Corners:
        """Return the bracket where it can be lowest in each row. `x` may have a column a row."""
        return Corners([psi.extremes() for psi in self.mixing_at(x)], self.omega(x))

    def evaluate(self, x: Floats) -> Point:
        """Return the weighted log-likelihood, its derivatives and the tightest constraints."""
        parts = self.map_chunks(lambda chunk: chunk.evaluate_chunk(x))
        if len(parts) == 1 and not self.kernel:
            return parts[0]
        stride = self._chunk_rows * 2 ** len(self.equations)
        tightest = np.concatenate([part.tightest + k * stride for k, part in enumerate(parts)])
        # Rows with the same regressors repeat a constraint.
        slack, first = np.unique(np.concatenate([part.slack for part in parts]), return_index=True)
        kept = slice(None if np.isnan(slack).any() else 4 * (_WATCHED_ROWS + len(self.pairs)))
        with np.errstate(all="ignore"):
            return Point(
                x,
                sum(part.loglike for part in parts),
                np.sum([part.gradient for part in parts], axis=0),
                np.sum([part.hessian for part in parts], axis=0),
                tightest[first[kept]],
                slack[kept],
            )

    def row_loglikes(self, x: Floats) -> Floats:
        """Return each row's log-likelihood, unweighted and without any adjustment."""
        return np.concatenate(self.map_chunks(lambda chunk: chunk.chunk_loglikes(x)))

    def chunk_loglikes(self, x: Floats) -> Floats:
        """Return `row_loglikes` for one chunk."""
        margins = self.margins(x, derivatives=False)
        return self._joint_terms(x, margins, self.mixing(margins), order=0)[0]

    def full_row_loglikes(self, x: Floats) -> Floats:
        """Return each row's log probability, even where the pairs' likelihood is maximised."""
        return self.row_loglikes(x)

    def row_scores(self, x: Floats) -> Floats:
        """Return each row's gradient, unweighted, shape (parameters, rows)."""
        return np.hstack(self.map_chunks(lambda chunk: chunk.expand(chunk.weighted_terms(x, 1)[1])))

    def weighted_terms(self, x: Floats, order: int = 2) -> RowTerms:
        """Return the terms of one chunk of rows. `x` may have a column a row."""
        margins = self.margins(x, derivatives=True)
        return self._row_terms(x, margins, self.mixing(margins), order)

    def row_terms(self, x: Floats, most_cells: int) -> RowTerms | None:
        """Return the terms of all the rows at a weight of 1, unless they are too many to keep."""
        if len(self.sample) * len(self.predictors) ** 2 > most_cells:
            return None
        plain = replace(self, sample=replace(self.sample, weights=np.ones(len(self.sample))))
        parts = zip(*plain.map_chunks(lambda chunk: chunk.weighted_terms(x)), strict=True)
        value, gradient, hessian = (np.concatenate(part, axis=-1) for part in parts)
        return value, gradient, hessian

    def sum_runs(self, terms: RowTerms, ends: Integers) -> tuple[Floats, Floats, Floats]:
        """Return the log-likelihood, gradient and Hessian of the rows up to each of `ends`."""
        (loglikes, gradient, hessian), weights = terms, self.sample.weights
        totals = np.add.reduceat(weights * loglikes, [0, *ends.tolist()[:-1]])
        scores, curvatures = self.assemble(gradient * weights, hessian, ends)
        if self.two_step:
            curvatures[:, self.parameters.margins, self.parameters.dependence] = 0
        return totals, scores, curvatures

    def constraints(
        self, x: Floats, chosen: Integers, multipliers: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the values and Jacobian of some constraints, and their weighted Hessian."""
        if not len(chosen):
            return np.empty(0), np.empty((0, len(x))), np.zeros((len(x), len(x)))
        found = self.constraints_of_each(x[None], chosen[None], multipliers[None])
        return found[0][0], found[1][0], found[2][0]

    def constraints_of_each(
        self, points: Floats, chosen: Integers, multipliers: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return `constraints` at several points, which lie along the first axis of all arrays."""
        size, each = chosen.shape
        x = spread_points(points, each)
        rows, corners = np.divmod(chosen.ravel(), 2 ** len(self.equations))
        part = self.on_rows(rows)
        sides = corner_sides(len(self.equations))[corners].T
        mixing = part.mixing(part.margins(x, derivatives=True))
        psi = [kernel.at_extreme(side) for kernel, side in zip(mixing, sides, strict=True)]
        value, gradient, hessian = bracket_terms(
            psi, part.omega(x), multipliers.ravel(), 2, logarithm=False
        )
        return (
            value.reshape(size, each),
            part.expand(gradient).T.reshape(size, each, -1),
            part.assemble(gradient, hessian, each * np.arange(1, size + 1))[1],
        )

    @cached_property
    def predictors(self) -> list[Floats | None]:
        """Each linear predictor's design, or None where it is one parameter for all rows."""
        equations, regressors = self.equations, self.sample.regressors
        return [
            self.sample.dependence
            if role == "dependence"
            else equations[k].design(role, regressors[k])
            for role, k, _ in self.parameters.blocks
        ]

    @cached_property
    def _chunk_rows(self) -> int:
        n_chunks = -(-len(self.sample) // self.most_chunk_rows)
        if len(self.sample) >= (n_chunks + 1) * _LEAST_CHUNK_ROWS:
            n_chunks += n_chunks % 2  # cores come in pairs
        return -(-len(self.sample) // n_chunks)

    def evaluate_chunk(self, x: Floats) -> Point:
        """Return `evaluate` for rows that are few enough to take together."""
        margins = self.margins(x, derivatives=True)
        mixing = self.mixing(margins)
        terms = self._row_terms(x, margins, mixing, order=2)
        loglike, gradient, hessian = self.sum_runs(terms, np.array([len(self.sample)]))
        point = Point(x, float(loglike[0]), gradient[0], hessian[0])
        if mixing:
            extremes = [kernel.extremes() for kernel in mixing]
            corners = Corners(extremes, self.omega(x))
            point.tightest, point.slack = corners.tightest(_WATCHED_ROWS)
        return point

    def _row_terms(
        self, x: Floats, margins: Sequence[Distribution], mixing: Sequence[Kernel], order: int
    ) -> RowTerms:
        """Return each row's log mass and derivatives in the predictors, up to `order`.

        The Hessians are weighted, and only their upper triangles are complete. Counts that have
        leverages get the adjustments for them.
        """
        terms = self._joint_terms(x, margins, mixing, order)
        regressors, parameters = self.sample.regressors, self.parameters
        for k, equation in enumerate(self.equations):
            if "first_fit" in regressors[k] and equation.family.dispersion_names:
                coefficients = parameters.coefficients(x, k)
                term = dispersion_term(equation, coefficients, regressors[k], order > 0)
                self._add(terms, term, parameters.predictor("dispersion", k), order)
        for pair, (j, k) in enumerate(self.pairs):
            if "loading" in regressors[j] and "loading" in regressors[k]:
                omega = self._omega_jet(self.omega(x)[pair], order > 0)
                term = pair_term(regressors[j], regressors[k], omega, bool(self.kernel))
                self._add(terms, term * self.pair_share, parameters.pair_predictors[pair], order)
        return terms

    def _omega_jet(self, omega: Floats, derivatives: bool) -> Jet:
        """Return one pair's dependence as a jet in its predictor."""
        return Jet.predictor(np.broadcast_to(omega, len(self.sample)), 0, int(derivatives))

    def _joint_terms(
        self, x: Floats, margins: Sequence[Distribution], mixing: Sequence[Kernel], order: int
    ) -> RowTerms:
        """Return `_row_terms` without the adjustments."""
        counts, weights = self.sample.counts, self.sample.weights
        if len(margins) == 1 and order > 1:
            mass = margins[0].logpmf(counts[0])  # a count alone has nothing to add up
            return mass.value.copy(), mass.gradient.copy(), mass.hessian * weights
        if mixing:
            psi = [kernel.at(y) for kernel, y in zip(mixing, counts, strict=True)]
            terms = bracket_terms(psi, self.omega(x), weights, order, logarithm=True)
        else:
            terms = self._zero_terms(order)
        masses = [margin.logpmf(y) for margin, y in zip(margins, counts, strict=True)]
        return self._with_margins(terms, masses, order)

    def _with_margins(self, terms: RowTerms, log_masses: Sequence[Jet], order: int) -> RowTerms:
        """Add each count's own log mass to the terms of the dependence."""
        if self.is_stacked:
            (value, gradient, hessian), margins = terms, slice(self.parameters.pair_predictors[0])
            # A product, so that a pair of counts without a probability still shows, as NaN.
            value *= 0
            gradient[margins], hessian[margins, margins] = 0, 0
        for log_mass, predictors in zip(log_masses, self.parameters.count_predictors, strict=True):
            self._add(terms, log_mass, predictors.start, order)
        return terms

    def _add(self, terms: RowTerms, jet: Jet, first: int, order: int) -> None:
        """Add a jet whose predictors begin at `first`."""
        (value, gradient, hessian), block = terms, slice(first, first + jet.width)
        value += jet.value
        gradient[block] += jet.gradient
        if order > 1:
            hessian[block, block] += jet.hessian * self.sample.weights

    def _zero_terms(self, order: int) -> tuple[Floats, Floats, Floats]:
        width, n_rows = len(self.predictors), len(self.sample)
        gradient = np.zeros((width if order > 0 else 0, n_rows))
        return np.zeros(n_rows), gradient, np.zeros((width if order > 1 else 0, *gradient.shape))

    def expand(self, gradient: Floats) -> Floats:
        """Turn per-row derivatives in the predictors into derivatives in the parameters."""
        parts = zip(gradient, self.predictors, strict=True)
        return np.vstack([row if design is None else design * row for row, design in parts])

    def assemble(self, gradient: Floats, hessian: Floats, ends: Integers) -> tuple[Floats, Floats]:
        """Sum per-row derivatives in the predictors into a gradient and Hessian for each run."""
        return gram_kernels.assemble(self.predictors, gradient, hessian, ends)


@lru_cache(maxsize=64)
def _shared_map(
    widths: tuple[tuple[tuple[str, int], ...], ...], n_pairs: int, pair_width: int
) -> ParameterMap:
    """Every chunk of every pass has its own likelihood, but they can all use one map."""
    return ParameterMap(list(map(dict, widths)), n_pairs, pair_width)


def spread_points(points: Floats, rows_each: int | Integers) -> Floats:
    """Return parameters for rows that belong to one point after another."""
    return points[0] if len(points) == 1 else np.repeat(points.T, rows_each, axis=1)
