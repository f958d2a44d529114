"""The likelihood of the dependence alone, with each count's margin held at its own fit.

All that a row's margins contribute is then computed once: psi and its extremes for a Sarmanov
kernel, and the ends of the latent interval for the copula. They take the place of the regressors.
The parameters are the pairs', and the log-likelihood is the gain over independent counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.equation import Regressors
from sgdyn.counts.joint.bracket import bracket_terms
from sgdyn.counts.joint.latent_cells import LatentCell, latent_cell
from sgdyn.counts.joint.mixing import Kernel
from sgdyn.counts.likelihood.copula import CopulaLikelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, RowTerms
from sgdyn.counts.likelihood.parameter_map import ParameterMap
from sgdyn.counts.likelihood.restrictions import restrictions_within
from sgdyn.counts.numerics.jets import Jet


class _KnownPsi(Kernel):
    """One count's psi, as computed before: at the observed counts, and at its two extremes."""

    def __init__(self, known: Floats) -> None:
        self._known = known

    def at(self, counts: Floats) -> Jet:
        return Jet(self._known[:1], 0)

    def at_extreme(self, side: Floats) -> Jet:
        return Jet(np.where(side, self._known[2:], self._known[1:2]), 0)

    def extremes(self) -> Floats:
        return self._known[1:]


@dataclass(frozen=True)
class SecondStep(CountLikelihood):
    """For a Sarmanov kernel. Each count's "known" is psi and its extremes, shape (3, rows)."""

    @cached_property
    def parameters(self) -> ParameterMap:
        """No parameter for each count, and then the pairs'."""
        return ParameterMap([{}] * len(self.equations), len(self.pairs), self.pair_width)

    def margins(self, x: Floats, *, derivatives: bool) -> list[Distribution]:
        """Return nothing: the margins are no longer needed."""
        return []

    def mixing(self, margins: Sequence[Distribution]) -> list[Kernel]:
        known = [given["known"] for given in self.sample.regressors]
        return list(map(_KnownPsi, known)) if self.kernel else []

    def _joint_terms(
        self, x: Floats, margins: Sequence[Distribution], mixing: Sequence[Kernel], order: int
    ) -> RowTerms:
        psi = [kernel.at(y) for kernel, y in zip(mixing, self.sample.counts, strict=True)]
        return bracket_terms(psi, self.omega(x), self.sample.weights, order, logarithm=True)


@dataclass(frozen=True)
class CopulaSecondStep(SecondStep, CopulaLikelihood):
    """For the copula. Each count's "known" is its latent interval and log mass, shape (3, rows)."""

    def _joint_terms(
        self, x: Floats, margins: Sequence[Distribution], mixing: Sequence[Kernel], order: int
    ) -> RowTerms:
        value, gradient, hessian = self._zero_terms(order)
        known = [given["known"][:3] for given in self.sample.regressors]
        for place, ((j, k), rho) in enumerate(zip(self.pairs, self.omega(x), strict=True)):
            low, high, log_mass = np.stack([known[j], known[k]], axis=1)
            box = self._rectangle(low, high, rho, order > 0, fixed=True)
            value += self.pair_share * (box.value - log_mass[0] - log_mass[1])
            if order > 0:
                gradient[place] = self.pair_share * box.gradient[0]
            if order > 1:
                hessian[place, place] = self.pair_share * box.hessian[0, 0] * self.sample.weights
        return value, gradient, hessian


@dataclass(frozen=True)
class AtKnownCells(CopulaLikelihood):
    """Two steps' stacked equations at the margins that were frozen, and at no others.

    Each count's "known" is followed by the slopes of its interval's ends, which spares the standard
    errors a second pass over the tails.
    """

    def _cells(self, margins: Sequence[Distribution]) -> list[LatentCell]:
        cells = []
        parts = zip(margins, self.sample.counts, self.sample.regressors, strict=True)
        for margin, counts, given in parts:
            known = given["known"]
            # These jets have no second derivatives, which two steps do not read.
            ends = zip(known[:2], np.split(known[3:], 2), strict=True)
            low, high = (Jet(np.vstack([end, slopes]), len(slopes)) for end, slopes in ends)
            cells.append(LatentCell(low, high, margin.logpmf(counts), None))
        return cells


def at_known_cells(likelihood: CountLikelihood, frozen: SecondStep) -> AtKnownCells:
    """Return a two-step copula's likelihood, given its margins frozen `with_slopes`."""
    parts = zip(likelihood.sample.regressors, frozen.sample.regressors, strict=True)
    sample = replace(likelihood.sample, regressors=[{**given, **known} for given, known in parts])
    settings = {field.name: getattr(likelihood, field.name) for field in fields(likelihood)}
    return replace(AtKnownCells(**settings), sample=sample)


def freeze_margins(likelihood: CountLikelihood, x: Floats, with_slopes: bool = False) -> SecondStep:
    """Return the likelihood of the pairs' parameters, with the margins' fixed at those in `x`.

    A copula that is frozen `with_slopes` also keeps what `AtKnownCells` needs.
    """

    def fill(chunk: CountLikelihood) -> None:
        margins = chunk.margins(x, derivatives=with_slopes)
        mixing = chunk.mixing(margins)
        for k, (counts, given) in enumerate(
            zip(chunk.sample.counts, chunk.sample.regressors, strict=True)
        ):
            if mixing:
                given["known"][:] = mixing[k].at(counts).value, *mixing[k].extremes()
            else:
                cell = latent_cell(margins[k], counts)
                np.concatenate(
                    [cell.values(), cell.low.gradient, cell.high.gradient], out=given["known"]
                )

    # The chunks are views of these arrays, so each fills in its own part.
    sample = likelihood.sample
    with_room = [
        {**given, "known": np.empty((3 + 2 * len(equation.roles) * with_slopes, len(sample)))}
        for equation, given in zip(likelihood.equations, sample.regressors, strict=True)
    ]
    replace(likelihood, sample=replace(sample, regressors=with_room)).map_chunks(fill)
    regressors: list[Regressors] = [
        {name: given[name] for name in ("known", "leverage", "loading") if name in given}
        for given in with_room
    ]
    kind = SecondStep if likelihood.kernel else CopulaSecondStep
    sample = replace(sample, regressors=regressors)
    tied = restrictions_within(likelihood.restrictions, likelihood.parameters.dependence)
    return kind(
        sample, likelihood.equations, likelihood.kernel, n_jobs=likelihood.n_jobs, restrictions=tied
    )
