"""The bootstrap's resamples: new panels, their fits, and their groups matched to the sample's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import ndtri, stdtrit

from sgdyn._base.checks import require_choice, require_integer
from sgdyn._base.parallel import Progress
from sgdyn._base.resampling import Resamples, resample
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.paths import draw_lives, draw_paths
from sgdyn.hmm.components.simulation import draw_rows
from sgdyn.hmm.mle import em, search
from sgdyn.hmm.mle.absent_controls import hold_absent_slopes
from sgdyn.hmm.mle.clusters import FEWEST_FIRMS
from sgdyn.hmm.mle.covariance import Covariance
from sgdyn.hmm.mle.curvature import can_invert

METHODS = ("firms", "parametric")
# EM's limits in a refit, whose estimate needs fewer digits than the sample's
_MOST_ITERATIONS, _TOLERANCE = 5000, 1e-6
# A task holds as many refits, of roughly this many passes, as take about a tenth of a second.
_PASSES_PER_FIT, _LARGEST_BATCH = 100, 25
# Resamples hardly vary a value if their spread is under this share of the information's error.
_LEAST_SPREAD = 0.7
_ADVICE = "A group or a category may rest on very few firms: try fewer of either."
# The most memory that the draws of the bootstrap, or of the Gibbs sampler, may take
MOST_DRAW_BYTES = 4 * 2**30


class ResamplingRecord(NamedTuple):
    """All that the bootstrap leaves behind."""

    method: str
    interval: str
    values: Floats  # (resample, value)
    failures: dict[str, int]  # the number of resamples without an estimate, by reason
    widening: Floats  # for each value, from the function of this name
    kept_errors: Floats  # likewise


@dataclass(frozen=True)
class GroupResampler:
    """Draws panels like the sample, and refits each from `values` and from `starts` others."""

    likelihood: PanelLikelihood
    values: Floats
    method: str
    starts: int

    def run(self, nrep: int, rng: Seed, n_jobs: int, disp: bool | None) -> Resamples:
        """Check the options, and refit `nrep` panels."""
        require_choice("method", self.method, METHODS)
        require_integer("nrep", nrep, 2, MOST_DRAW_BYTES // self.values.nbytes)
        n_firms = self.likelihood.panel.n_firms
        if self.method == "firms" and n_firms < FEWEST_FIRMS:
            raise ValueError(
                f"Resampling firms takes at least {FEWEST_FIRMS} of them; the panel has "
                f"{n_firms}. The fit's own intervals rest on blocks of periods. "
                "For independent rows, use method='parametric'."
            )
        starts = require_integer("starts", self.starts, 0, search.MOST_STARTS)
        fits = self.likelihood.passes_per_call * 4 // (_PASSES_PER_FIT * (1 + starts))
        batch_size = int(np.clip(fits, 1, _LARGEST_BATCH))
        return resample(self, nrep, batch_size, rng, n_jobs, disp).checked(_ADVICE)

    def __call__(
        self, count: int, rng: np.random.Generator, progress: Progress
    ) -> list[Floats | str]:
        """Return the values of some resamples, or why they have none."""
        return [self._refit(self._draw(rng), rng, progress) for _ in range(count)]

    def _draw(self, rng: np.random.Generator) -> PanelLikelihood:
        likelihood, panel = self.likelihood, self.likelihood.panel
        if self.method == "firms":
            return likelihood.on(panel.select(rng.integers(panel.n_firms, size=panel.n_firms)))
        return simulate_panel(likelihood, self.values, rng)[0]

    def _refit(
        self, likelihood: PanelLikelihood, rng: np.random.Generator, progress: Progress
    ) -> Floats | str:
        start = likelihood.rule.off_zero(self.values)
        starts = [start]
        if self.starts:
            modes = search.search(likelihood, self.starts, rng, 1, progress).modes
            starts += [mode.values for mode in modes[:1] if not mode.thin]
        best = _climb(likelihood, starts, progress)
        if best.loglike == -np.inf:
            return "a group collapsed"
        if best.iterations >= _MOST_ITERATIONS:
            return "EM did not converge"
        values = best.values[likelihood.permutation(match_groups(likelihood, start, best.values))]
        return hold_absent_slopes(likelihood, values, self.values)


def _climb(likelihood: PanelLikelihood, starts: list[Floats], progress: Progress) -> em.Run:
    """Return the best run from some starts, which a stand-in with the same maxima may begin."""
    faster, is_exact = likelihood.emission.stand_in() or (likelihood.emission, False)
    for model in [replace(likelihood, emission=faster)] * is_exact + [likelihood]:
        climber = em.Climber(model, model.engine(guarded=True), progress)
        runs = [climber.accelerate(values, _MOST_ITERATIONS, _TOLERANCE) for values in starts]
        pairs = zip(runs, starts, strict=True)
        starts = [
            likelihood.emission.made_valid(run.values) if run.loglike > -np.inf else start
            for run, start in pairs
        ]
    return max(runs, key=lambda run: run.loglike)


def simulate_chains(
    likelihood: PanelLikelihood, values: Floats, rng: np.random.Generator
) -> tuple[Floats, Integers]:
    """Draw each step's row and group, with the panel's gaps and missing cells."""
    groups = draw_paths(likelihood.rule, values, likelihood.panel, rng)
    return draw_rows(likelihood.emission, values, likelihood.panel, groups, rng), groups


def simulate_panel(
    likelihood: PanelLikelihood, values: Floats, rng: np.random.Generator
) -> tuple[PanelLikelihood, Integers]:
    """Return the model on new chains, with any exits drawn too, and their groups."""
    panel, groups = draw_lives(likelihood.rule, values, likelihood.panel, rng)
    rows = draw_rows(likelihood.emission, values, panel, groups, rng)
    return likelihood.on(panel.with_rows(rows)), groups


def match_groups(likelihood: PanelLikelihood, reference: Floats, values: Floats) -> Integers:
    """Return the group under `values` that shares most rows with each of the reference's."""
    ours, theirs = replace(likelihood, n_jobs=1).at_each(
        np.array([reference, values]), lambda _, each: each.smoothed[likelihood.panel.observed]
    )
    order = linear_sum_assignment(ours.T @ theirs, maximize=True)[1]
    return order if likelihood.rule.keeps_mask(order) else np.arange(len(order))


def widening(likelihood: PanelLikelihood, smoothed: Floats) -> Floats:
    """Return for each value the factor that makes up for resampling few firms.

    A mean of n firms has a bootstrap variance that is too small by (n - 1) / n, and needs Student's
    quantile in place of the normal's. Here n is Kish's effective number of firms, in the value's
    group or in all, and the quantile is that of a 95% interval.
    """
    panel, emission = likelihood.panel, likelihood.emission
    rows = np.add.reduceat(smoothed * panel.observed[:, None], panel.first_steps)
    rows = np.column_stack([rows, rows.sum(axis=1)]) + 1e-12
    firms = np.maximum(rows.sum(axis=0) ** 2 / (rows**2).sum(axis=0), 3)
    by_group = np.sqrt(firms / (firms - 1)) * stdtrit(firms - 1, 0.975) / ndtri(0.975)
    factors = np.full(emission.size + likelihood.rule.size, by_group[-1])
    emission.by_group(factors)[:] = np.where(
        emission.is_unshared, by_group[:-1, None], by_group[-1]
    )
    return factors


def kept_errors(
    likelihood: PanelLikelihood,
    values: Floats,
    covariance: Callable[[], Covariance],
    resamples: Floats,
    factors: Floats,
) -> Floats:
    """Return the information's errors of the values that resamples hardly vary, or NaN.

    Those are slopes and effects that rest on few firms, and degrees of freedom that resamples
    press against a limit.
    """
    emission, rule, kept = likelihood.emission, likelihood.rule, np.full(len(values), np.nan)
    limited = np.any(
        [emission.held_errors(draw, likelihood.panel) for draw in (values, *resamples)], 0
    )
    places = np.r_[
        np.flatnonzero(limited),
        emission.groups_size : emission.size,
        emission.size + rule.free_coefficients,
    ]
    if len(places) and can_invert(likelihood):
        errors = np.sqrt(covariance().variances)[places]
        # Spreads are compared on the scale that intervals are built on.
        spreads = emission.unbounded(resamples).std(axis=0) * factors
        spreads /= emission.unbounded_slopes(values)
        kept[places] = np.where(spreads[places] < _LEAST_SPREAD * errors, errors, np.nan)
    return kept
