"""The Gaussian copula's likelihood: exact for two counts, and pairwise for more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.equation import Equation
from sgdyn.counts.joint.bracket import count_pairs, pair_matrix
from sgdyn.counts.joint.latent_cells import LatentCell, cell_ends, copula_logpmf, latent_cell
from sgdyn.counts.joint.law import COPULA, KERNELS
from sgdyn.counts.joint.mixing import Kernel
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, Point, RowTerms
from sgdyn.counts.likelihood.weighted_rows import WeightedRows
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.rectangles import rectangle

# The matrix of latent correlations keeps its eigenvalues above one minus this.
LARGEST_CORRELATION = 0.9999
# A weight multiplies the lattice rule's error, so a heavy row is averaged over one shift of the
# lattice for each so many units of weight, up to a number that bounds the cost.
_WEIGHT_PER_SHIFT, _MOST_SHIFTS = 8, 256


@dataclass(frozen=True)
class CopulaLikelihood(CountLikelihood):
    """The sum of the pairs' log-likelihoods, over the number of pairs that each count is in.

    That is the full log-likelihood for two counts, and for any number that are independent. The
    constraints are the eigenvalues of the latent correlation matrix, in increasing order.

    A correlation that has regressors is the tanh of its predictor, so each pair's law is valid in
    every row and there are no constraints.
    """

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        return count_pairs(len(self.equations))

    @property
    def pair_share(self) -> float:
        """One over the number of pairs that each count is in."""
        return 1 / (len(self.equations) - 1)

    def omega(self, x: Floats) -> Floats:
        predictors = super().omega(x)
        return correlations_of(predictors) if self.varies else predictors

    def valid_omega(self, x: Floats) -> Floats:
        omega = self.omega(x)
        return made_definite(omega, len(self.equations)) if self.varies else omega

    def _omega_jet(self, omega: Floats, derivatives: bool) -> Jet:
        plain = super()._omega_jet(omega, derivatives)
        return plain.compose(omega, _tanh_slope(omega), -2 * omega) if self.varies else plain

    def _rectangle(
        self, low: Floats, high: Floats, omega: Floats, derivatives: bool, *, fixed: bool = False
    ) -> Jet:
        """Return `rectangle`, with the pair's predictor in place of its correlation."""
        box = rectangle(low, high, omega, derivatives, fixed=fixed)
        if derivatives and self.varies:
            through_tanh(box, omega)
        return box

    def evaluate(self, x: Floats) -> Point:
        if self.varies:
            return super().evaluate(x)
        if not (np.abs(x[self.parameters.dependence]) < 1).all():
            return Point(x, -np.inf, np.full(len(x), np.nan), np.full((len(x), len(x)), np.nan))
        slack = self._spectrum(x)[0][:-1]
        return replace(super().evaluate(x), tightest=np.arange(len(slack)), slack=slack)

    def full_row_loglikes(self, x: Floats) -> Floats:

        def on_chunk(chunk: CountLikelihood) -> Floats:
            return cell_ends(chunk.margins(x, derivatives=False), chunk.sample.counts)

        ends = np.concatenate(self.map_chunks(on_chunk), axis=-1)
        omega = self.valid_omega(x)
        if not self.is_pairwise:
            return copula_logpmf(ends, omega, self.n_jobs)
        copies = np.clip(np.ceil(self.sample.weights / _WEIGHT_PER_SHIFT), 1, _MOST_SHIFTS)
        rows = np.repeat(np.arange(len(copies)), copies.astype(int))
        logs = copula_logpmf(ends[..., rows], omega[:, rows] if self.varies else omega, self.n_jobs)
        return np.bincount(rows, logs) / copies

    def constraints(
        self, x: Floats, chosen: Integers, multipliers: Floats
    ) -> tuple[Floats, Floats, Floats]:
        if self.varies:
            return super().constraints(x, chosen, multipliers)
        slack, vectors = self._spectrum(x)
        j, k = np.transpose(self.pairs)
        # How each pair's parameter couples a chosen eigenvector to every other.
        coupling = vectors[j][:, chosen, None] * vectors[k][:, None]
        coupling += vectors[k][:, chosen, None] * vectors[j][:, None]
        coupling /= LARGEST_CORRELATION
        gaps = slack[chosen, None] - slack
        bend = np.divide(
            2 * multipliers[:, None], gaps, np.zeros_like(gaps), where=abs(gaps) > 1e-8
        )
        pairs = self.parameters.dependence
        jacobian, hessian = np.zeros((len(chosen), len(x))), np.zeros((len(x), len(x)))
        jacobian[:, pairs] = coupling[:, np.arange(len(chosen)), chosen].T
        hessian[pairs, pairs] = np.einsum("pcm,qcm,cm->pq", coupling, coupling, bend)
        return slack[chosen], jacobian, hessian

    def constraints_of_each(
        self, points: Floats, chosen: Integers, multipliers: Floats
    ) -> tuple[Floats, Floats, Floats]:
        parts = zip(*map(self.constraints, points, chosen, multipliers), strict=True)
        values, jacobians, hessians = map(np.array, parts)
        return values, jacobians, hessians

    def _spectrum(self, x: Floats) -> tuple[Floats, Floats]:
        omega = x[self.parameters.dependence] / LARGEST_CORRELATION
        return np.linalg.eigh(pair_matrix(omega, len(self.equations)))

    def _cells(self, margins: Sequence[Distribution]) -> list[LatentCell]:
        return list(map(latent_cell, margins, self.sample.counts))

    def _joint_terms(
        self, x: Floats, margins: Sequence[Distribution], mixing: Sequence[Kernel], order: int
    ) -> RowTerms:
        """Chain each pair's rectangle, a jet in its four ends and omega, to the predictors."""
        share = self.pair_share
        value, gradient, hessian = self._zero_terms(order)
        cells = self._cells(margins)
        ends = [cell[:2] for cell in cells]
        slopes = [np.array([end.gradient for end in both]) for both in ends]
        blocks = self.parameters.count_predictors
        # Each count's derivatives in its own two ends, summed over its pairs.
        sums = [] if self.two_step else [Jet.constant(value, 2) for _ in margins]
        weights = share * self.sample.weights
        places, omega = self.parameters.pair_predictors, self.omega(x)
        for place, (j, k), rho in zip(places, self.pairs, omega, strict=True):
            low, high = (np.array([ends[j][side].value, ends[k][side].value]) for side in (0, 1))
            box = self._rectangle(low, high, rho, order > 0)
            value += share * box.value
            if order == 0:
                continue
            gradient[place] = share * box.gradient[4]
            if order > 1:
                hessian[place, place] = box.hessian[4, 4] * weights
                for count, sides in ((j, slice(0, 2)), (k, slice(2, 4))):
                    across = (slopes[count] * box.hessian[sides, 4:]).sum(axis=0)
                    hessian[blocks[count], place] = across * weights
            if self.two_step:
                continue
            for count, sides in ((j, slice(0, 2)), (k, slice(2, 4))):
                sums[count].gradient[:] += box.gradient[sides]
                sums[count].hessian[:] += box.hessian[sides, sides]
            if order > 1:
                first = np.einsum("awn,abn->wbn", slopes[j], box.hessian[:2, 2:4] * weights)
                hessian[blocks[j], blocks[k]] = np.einsum("wbn,bvn->wvn", first, slopes[k])
        if self.two_step:
            log_masses = [cell.log_mass for cell in cells]
            return self._with_margins((value, gradient, hessian), log_masses, order)
        for total, both, block in zip(sums, ends, blocks, strict=True) if order else ():
            chained = total.chain(both)
            gradient[block] = share * chained.gradient
            if order > 1:
                hessian[block, block] = chained.hessian * weights
        for cell, block in zip(cells, blocks, strict=True):
            if cell.excess:
                self._add((value, gradient, hessian), cell.excess, block.start, order)
        return value, gradient, hessian


def correlations_of(predictors: Floats) -> Floats:
    """Return the latent correlations whose Fisher transforms are `predictors`."""
    return np.clip(np.tanh(predictors), -LARGEST_CORRELATION, LARGEST_CORRELATION)


def through_tanh(jet: Jet, omega: Floats) -> None:
    """Change a jet's last predictor, in place, from a correlation to its Fisher transform."""
    slope = _tanh_slope(omega)
    jet.gradient[-1] *= slope
    jet.hessian[-1] *= slope
    jet.hessian[:, -1] *= slope
    jet.hessian[-1, -1] -= 2 * omega * jet.gradient[-1]


def _tanh_slope(omega: Floats) -> Floats:
    return np.where(np.abs(omega) < LARGEST_CORRELATION, 1 - omega**2, 0)


def made_definite(omega: Floats, n_counts: int) -> Floats:
    """Shrink each row's correlations, shape (pairs, rows), until they form a correlation matrix."""
    if n_counts == 2:
        return omega
    matrices = pair_matrix(omega / LARGEST_CORRELATION, n_counts)
    # By Gershgorin's theorem a matrix whose diagonal outweighs the rest needs no check.
    doubtful = np.abs(matrices).sum(axis=0).max(axis=0) > 2
    lowest = np.zeros(omega.shape[1])
    lowest[doubtful] = np.linalg.eigvalsh(matrices[..., doubtful].T)[:, 0]
    return omega / np.maximum(1 - lowest, 1)


def joint_likelihood(
    sample: WeightedRows, equations: Sequence[Equation], kernel: str, standardized: bool = False
) -> CountLikelihood:
    """Return the likelihood under a named kernel."""
    kind = CopulaLikelihood if kernel == COPULA else CountLikelihood
    return kind(sample, equations, KERNELS[kernel], standardized)
