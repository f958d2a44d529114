"""One joint distribution, without regressors, for weighted rows in which counts may be missing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.families.equation import FAMILIES, Equation
from sgdyn.counts.fit.sqp import Newton, Solution
from sgdyn.counts.joint.law import COPULA, JointLaw, joint_law
from sgdyn.counts.likelihood.coordinates import Coordinates
from sgdyn.counts.likelihood.copula import LARGEST_CORRELATION, joint_likelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, Point
from sgdyn.counts.likelihood.weighted_rows import WeightedRows

# A count that is never seen would send its index to minus infinity.
_LEAST_INDEX = -40.0
# A lighter row is left out, as the bound may have made its probability 0.
_LEAST_WEIGHT = 1e-10
_MOST_ITERATIONS = 30  # an M-step need only improve on its start, so it need not converge
# A pair stays at 0 while its whole valid range is shorter than this many standard errors, as
# Laplace's is for large counts.
_LEAST_REACH = 1e-3


class Pooled:
    """One joint law for all rows, in each count's log(mu) and dispersion, and the pairs' omegas.

    Methods take the likelihood's working parameters `x`; see `Coordinates`.
    """

    def __init__(self, family: str, kernel: str, largest_counts: Floats) -> None:
        self.family, self.kernel, self.n_counts = FAMILIES[family], kernel, len(largest_counts)
        self.equation = Equation(self.family)
        self.blank = self.on(np.zeros((1, self.n_counts)))
        self.coordinates = Coordinates(self.blank, [{"mean": np.eye(1)}] * self.n_counts)
        margins, self.pairs = self.blank.parameters.counts, self.blank.parameters.dependence
        self.size = self.blank.parameters.size
        # Each count's parameters, as (count, role)
        self.places = np.array([np.arange(self.size)[block] for block in margins])

        self.limits = np.repeat([[-np.inf], [np.inf]], self.size, axis=1)
        self.limits[0, self.places[:, 0]] = _LEAST_INDEX
        for places, largest in zip(self.places[:, 1:], largest_counts, strict=True):
            self.limits[:, places] = np.c_[list(self.family.dispersion_limits(max(largest, 1)))]
        if kernel == COPULA:
            self.limits[:, self.pairs] = [[-LARGEST_CORRELATION], [LARGEST_CORRELATION]]

    def on(self, counts: Floats) -> CountLikelihood:
        """Return the likelihood of complete (row, count) `counts`, which may be some of them."""
        n_rows, width = counts.shape
        regressors = [{"mean": np.ones((1, n_rows))}] * width
        sample = WeightedRows(np.ascontiguousarray(counts.T), regressors, np.ones(n_rows))
        kernel = self.kernel if width > 1 else "independent"
        return joint_likelihood(sample, [self.equation] * width, kernel)

    def law(self, x: Floats) -> JointLaw:
        """Return the distribution, as that of one row."""
        return joint_law(self.blank.margins(x, derivatives=False), x[self.pairs], self.kernel)

    @np.errstate(all="ignore")
    def limits_at(self, point: Point) -> Floats:
        """Return `limits`, which also hold at 0 the pairs that could change nothing."""
        limits, at_zero = self.limits.copy(), point.x[self.pairs] == 0
        if self.blank.kernel and at_zero.any():
            widths = np.diff(self.blank.corners(point.x).ranges())[:, 0]
            reach = widths * np.sqrt(-np.diag(point.hessian)[self.pairs])
            limits[:, self.pairs][:, at_zero & ~((reach > _LEAST_REACH) & (reach < np.inf))] = 0
        return limits

    @np.errstate(all="ignore")
    def slack(self, x: Floats) -> float:
        """Return the least value of Sarmanov's bracket, which is negative where `x` is invalid."""
        return float(self.blank.corners(x).values.min()) if self.blank.kernel else 1.0

    def made_valid(self, x: Floats) -> Floats:
        """Bring parameters within their limits, and shrink the dependence to its bound."""
        x = np.clip(x, *self.limits)
        x[self.pairs] /= 1 - min(self.slack(x), 0)
        return x


class _Part(NamedTuple):
    """The rows that show the same counts, and where those counts' parameters are."""

    rows: Integers
    places: Integers
    likelihood: CountLikelihood


@dataclass(frozen=True)
class IncompleteLikelihood:
    """The likelihood of each row's observed counts, whose margin has the same form as the whole.

    The first part has all counts, and so the constraints, which are the same in every row. This
    has what `Newton` asks of a `CountLikelihood`.
    """

    model: Pooled
    parts: list[_Part]
    n_rows: int

    @classmethod
    def of(cls, model: Pooled, rows: Floats) -> Self:
        """Sort (row, count) `rows`, with NaN in missing cells, by their pattern."""
        observed = ~np.isnan(rows)
        patterns, which = np.unique(~observed, axis=0, return_inverse=True)
        parts = []
        for number, shown in enumerate(~patterns):
            if shown.any():
                pairs = np.flatnonzero([shown[j] and shown[k] for j, k in model.blank.pairs])
                places = np.r_[model.places[shown].ravel(), model.pairs.start + pairs]
                members = np.flatnonzero(which.ravel() == number)
                parts.append(_Part(members, places, model.on(rows[members][:, shown])))
        return cls(model, parts, len(rows))

    def weighted(self, weights: Floats) -> Self:
        """Return the likelihood of the same rows under weights."""
        parts = []
        for rows, places, likelihood in self.parts:
            if (kept := np.flatnonzero(weights[rows] > _LEAST_WEIGHT)).size:
                sample = likelihood.sample.take(kept, weights[rows[kept]])
                parts.append(_Part(rows[kept], places, replace(likelihood, sample=sample)))
        return replace(self, parts=parts)

    @cached_property
    def _whole(self) -> CountLikelihood:
        """A likelihood of all counts, for the constraints."""
        complete = self.parts and len(self.parts[0].places) == self.model.size
        return self.parts[0].likelihood if complete else self.model.blank

    def __getattr__(self, name: str) -> Any:
        """Lend `Newton` the parts of a `CountLikelihood` that missing counts do not change."""
        if name in ("sample", "parameters", "pairs", "constraints", "restrictions"):
            return getattr(self._whole, name)
        raise AttributeError(name)

    def evaluate(self, x: Floats) -> Point:
        """Return the weighted log-likelihood, its derivatives and the tightest constraints."""
        points = [part.likelihood.evaluate(x[part.places]) for part in self.parts]
        whole = self._whole.evaluate(x) if self._whole is self.model.blank else points[0]
        gradient, hessian = np.zeros(len(x)), np.zeros((len(x), len(x)))
        for part, point in zip(self.parts, points, strict=True):
            gradient[part.places] += point.gradient
            hessian[np.ix_(part.places, part.places)] += point.hessian
        loglike = sum(point.loglike for point in points)
        return Point(x, loglike, gradient, hessian, whole.tightest, whole.slack)

    def row_loglikes(self, x: Floats) -> Floats:
        """Return each row's log probability, which is 0 for a row that is left out."""
        logs = np.zeros(self.n_rows)
        for rows, places, likelihood in self.parts:
            logs[rows] = likelihood.row_loglikes(x[places])
        return logs

    def total(self, by_row: Floats) -> float:
        """Return the weighted sum of one number a row."""
        return sum(float(part.likelihood.sample.weights @ by_row[part.rows]) for part in self.parts)

    def row_scores(self, x: Floats) -> Floats:
        """Return each row's gradient, as (row, parameter); 0 where it has no probability."""
        scores = np.zeros((self.n_rows, len(x)))
        for rows, places, likelihood in self.parts:
            scores[np.ix_(rows, places)] = likelihood.row_scores(x[places]).T
        return np.where(np.isfinite(scores).all(axis=1, keepdims=True), scores, 0)

    def climb(self, point: Point, maxiter: int) -> Solution:
        """Take constrained Newton steps."""
        stand_in: Any = self
        return Newton(stand_in, self.model.limits_at(point)).maximize(point, maxiter)

    def candidates(self, point: Point) -> Iterator[Floats]:
        """Yield valid parameters that may improve on a point, the cheapest first."""
        lower, upper = self.model.limits_at(point)
        free, x = lower < upper, point.x.copy()
        with suppress(LinAlgError):
            x[free] += cho_solve(cho_factor(-point.hessian[free][:, free]), point.gradient[free])
            near = (abs(x - point.x) < 1 + abs(point.x)).all()
            if near and ((lower < x) & (x < upper))[free].all() and self.model.slack(x) > 0:
                yield x
        for maxiter in (1, _MOST_ITERATIONS):
            yield self.model.made_valid(self.climb(point, maxiter).x)
