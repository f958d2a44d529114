"""Draws from the posterior, by the Gibbs sampler of Ebbes, Grewal and DeSarbo (2010).

A compiled *sweep* draws all firms' paths given the values, and then the values given the paths.

1. The chains start from the likelihood's maxima whose surroundings hold most of the posterior.
2. Between sweeps they try to jump from one of those modes to another (`mode_jumps`).
3. The burn-in's autocorrelation sets the thinning, unless the user has.
4. Each draw is relabelled to agree with one path, and at the end the groups are put in order.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_integer
from sgdyn._base.parallel import Progress, n_workers, run_tasks, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.bayes.mode_jumps import Jumps, find_basins
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.bayes.prior import GroupPrior
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.data.tiles import evenly_spaced
from sgdyn.hmm.mle import search
from sgdyn.hmm.mle.resample import MOST_DRAW_BYTES
from sgdyn.hmm.mle.starts import Starts

DEFAULT_DRAWS = 2500  # from each of the four chains, so 10,000 in all
# A jump runs in Python, so it waits for this many sweeps, or operations if the panel is small.
_SWEEPS_PER_JUMP, _OPERATIONS_PER_JUMP = 20, 1e7
# The maxima that get a first look may cost this many operations for one sweep of each.
_SCREENING_OPERATIONS = 5e7
# However large the panel a few get that look, and however small, no more than three times the
# pilots that `mode_jumps` then runs.
_FEWEST_SCREENED, _MOST_SCREENED = 4, 48
# A maximum this far below the best in log-likelihood gets none. The gap is wide because the prior
# and a mode's volume can overturn a large lead.
_HOPELESS = 100
_RANDOM_STARTS = 8  # Without any maximum, twice the default chains, so that pilots have a choice.
# No chain starts in a mode whose log-mass is this far below the largest: under 2% of its mass.
_MINOR = 4.0
# Thinning aims at this autocorrelation, within limits on the sweeps a draw and on all operations.
_CORRELATION, _MOST_THINNING, _THINNING_OPERATIONS = 0.1, 16, 5e10
_LEAST_BURN_TO_JUDGE = 100  # A shorter burn-in cannot measure an autocorrelation.
_DRAWS_TALLIED = 250  # of each chain, for the modes' shares, which need only two digits


class Lengths(NamedTuple):
    """The draws to keep from each chain, and the sweeps before and between them."""

    draws: int
    burn: int
    chains: int
    thin: int | None

    @classmethod
    def checked(cls, draws: int | None, burn: int, chains: int, thin: int | None) -> "Lengths":
        """Refuse lengths that make no sense. A length that the user gives is never stretched."""
        if draws is not None and thin is None:
            thin = 1
        return cls(
            require_integer("draws", DEFAULT_DRAWS if draws is None else draws, 8),
            require_integer("burn", burn, 0),
            require_integer("chains", chains, 1),
            None if thin is None else require_integer("thin", thin, 1, 100_000),
        )

    def refuse_too_many_draws(self, posterior: Posterior) -> None:
        """Refuse a run whose draws would not fit in memory."""
        n_draws = self.chains * max(self.draws, self.burn)
        if (size := 8 * n_draws * posterior.size) > MOST_DRAW_BYTES:
            raise ValueError(
                f"{n_draws:,} draws of {posterior.size:,} numbers take {size / 2**30:.1f} GiB, "
                f"above the limit of {MOST_DRAW_BYTES // 2**30}. Keep fewer, with a larger `thin`."
            )


class GibbsRecord(NamedTuple):
    """All that the sampler leaves behind."""

    draws: Floats  # (chain, draw, value), in standard units
    thin: int  # the sweeps from one draw to the next
    modes: dict[str, Floats]  # each visited mode's "share" of the draws, and its groups' "sizes"
    burn: int
    prior: GroupPrior
    cov_type: str
    n_jobs: int = -1


@dataclass(frozen=True)
class _ChainSetup:
    posterior: Posterior
    pivot: Integers
    jumps: Jumps | None
    threads_per_chain: int
    progress: Progress


@dataclass(frozen=True)
class _Room:
    """Where a chain writes its draws. Another process cannot reach it, and gets a new one."""

    draws: Floats

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> "_Room":
        return cls(np.empty(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of_shape, (self.draws.shape,)


def find_starts(
    likelihood: PanelLikelihood, rng: np.random.Generator, progress: Progress
) -> list[Floats]:
    """Return the maxima that may lie near the posterior's modes, the best first."""
    n_starts = likelihood.emission.default_starts
    modes = search.search(likelihood, n_starts, rng, likelihood.n_jobs, progress).modes
    if not modes:
        # Where the likelihood has no proper maximum, the prior still gives a posterior.
        starts = Starts(likelihood)
        return [
            likelihood.in_standard_order(starts.in_order(starts.scattered(rng).values))
            for _ in range(_RANDOM_STARTS)
        ]
    if likelihood.emission.resists_outliers or likelihood.rule.masked:
        # Chains would otherwise jump to a higher maximum that gives a group to the outliers, or
        # that has the groups in another order than the mask is for.
        modes = [mode for mode in modes if mode.thin == modes[0].thin]
    affordable = _SCREENING_OPERATIONS / likelihood.pass_cost
    most = int(np.clip(affordable, _FEWEST_SCREENED, _MOST_SCREENED))
    near = [mode for mode in modes[:most] if mode.loglike > modes[0].loglike - _HOPELESS]
    maxima = [likelihood.in_standard_order(mode.values) for mode in near]
    if likelihood.is_misordered(maxima[0]):  # No maximum has the order that the mask is for.
        maxima = list(map(Starts(likelihood).in_order, maxima))
    return [
        likelihood.in_standard_order(values)
        for values in maxima
        if not likelihood.is_misordered(values)
    ]


def sample(
    posterior: Posterior,
    starts: list[Floats],
    lengths: Lengths,
    cov_type: str,
    rng: np.random.Generator,
    progress: Progress,
) -> GibbsRecord:
    """Run chains from the likeliest of some starts, the best of which comes first."""
    draws, burn, chains, thin = lengths
    likelihood, n_jobs = posterior.likelihood, posterior.likelihood.n_jobs
    starts = [posterior.start_at(values) for values in starts]
    pivot = likelihood.viterbi(starts[0])
    jumps = None
    if len(starts) > 1:
        basins = find_basins(posterior, starts, pivot, rng, progress)
        starts = [basin.start for basin in basins if basin.log_mass > basins[0].log_mass - _MINOR]
        jumps = Jumps(posterior, basins) if len(basins) > 1 else None
        pivot = likelihood.viterbi(posterior.values(basins[0].shape.mean[None])[0])
    threads_per_chain = max(n_workers(n_jobs) // chains, 1)
    plan = _ChainSetup(posterior, pivot, jumps, threads_per_chain, progress)

    def advance(positions: list[Floats], n_draws: int, thin: int) -> Floats:
        # One array for all chains, since on a small panel a copy would add a tenth to the time.
        drawn = np.empty((chains, n_draws, posterior.size))
        tasks = zip(positions, rng.spawn(chains), map(_Room, drawn), strict=True)
        for chain, filled in enumerate(run_tasks(partial(_run_chain, plan, thin), tasks, n_jobs)):
            drawn[chain] = filled  # NumPy copies nothing if the chain ran in a thread.
        return drawn

    positions = [starts[chain % len(starts)] for chain in range(chains)]
    if burn:
        burnt = advance(positions, burn, 1)
        positions = [chain[-1] for chain in burnt]
        if thin is None and burn >= _LEAST_BURN_TO_JUDGE:
            thin = _choose_thinning(posterior, burnt[:, burn // 5 :], chains * draws)
    kept = advance(positions, draws, thin or 1)

    spaced = np.vstack([evenly_spaced(chain, _DRAWS_TALLIED) for chain in kept])
    modes = _tally_modes(likelihood, jumps, spaced)
    order: Integers = np.arange(likelihood.k_groups)
    if posterior.symmetric:
        order = likelihood.standard_order(kept.mean(axis=(0, 1)))
    if (np.diff(order) < 0).any():
        for chain in kept:
            chain[:] = chain[:, likelihood.permutation(order)]
    modes["sizes"] = modes["sizes"][:, order]
    return GibbsRecord(kept, thin or 1, modes, burn, posterior.prior, cov_type, n_jobs)


def _tally_modes(
    likelihood: PanelLikelihood, jumps: Jumps | None, draws: Floats
) -> dict[str, Floats]:
    """Return each visited mode's share of some draws, and its groups' sizes, the largest first."""
    basins = jumps.basins(jumps.posterior.coordinates(draws)) if jumps else np.zeros(len(draws))
    visited = pd.Series(basins).value_counts(normalize=True)
    sizes = []
    for basin in visited.index:
        with likelihood.at(draws[basins == basin].mean(axis=0)) as engine:
            sizes.append(likelihood.emission.sizes(engine.expect()[0]))
    return {"share": visited.to_numpy(), "sizes": np.array(sizes)}


def _run_chain(
    plan: _ChainSetup, thin: int, task: tuple[Floats, np.random.Generator, _Room]
) -> Floats:
    (start, rng, room), posterior = task, plan.posterior
    draws, n_draws = room.draws, len(room.draws)
    sweeps = max(_SWEEPS_PER_JUMP, _OPERATIONS_PER_JUMP / posterior.likelihood.pass_cost)
    stretch = int(np.ceil(sweeps / thin)) if plan.jumps else n_draws
    with thread_map(plan.threads_per_chain, posterior.likelihood.panel.n_parts) as mapper:
        sampler = posterior.sampler(plan.pivot, rng, mapper)
        sampler.set(start)
        for first in range(0, n_draws, stretch):
            if plan.jumps:
                plan.jumps.attempt(sampler, rng)
            posterior.sweep(sampler, draws[first : first + stretch], thin, plan.progress.advance)
    return draws


def _choose_thinning(posterior: Posterior, burnt: Floats, n_draws: int) -> int:
    """Thin until no value but the covariances correlates much with itself four draws back."""
    likelihood = posterior.likelihood
    emission, rule = posterior.emission, likelihood.rule
    parts = (
        burnt[..., emission.headline],
        rule.coefficients(burnt),
        rule.matrices(burnt),
        rule.exits(burnt),
    )
    series = np.concatenate(
        [part.reshape(*burnt.shape[:2], -1) for part in parts if part.size], axis=-1
    )
    series -= series.mean(axis=(0, 1))
    # The second term allows 2.5 standard errors of a measured autocorrelation.
    tolerated = (_CORRELATION + 2.5 / np.sqrt(series[..., 0].size)) * (series**2).mean(axis=(0, 1))
    affordable = _THINNING_OPERATIONS / (likelihood.pass_cost * n_draws)
    most = max(int(min(affordable, _MOST_THINNING, burnt.shape[1] / 8)), 1)
    for thin in range(1, most):
        if ((series[:, 4 * thin :] * series[:, : -4 * thin]).mean(axis=(0, 1)) <= tolerated).all():
            return thin
    return most
