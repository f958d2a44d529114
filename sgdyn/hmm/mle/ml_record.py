"""Fitting a specification by maximum likelihood, and the record that this leaves."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.randomness import as_generator
from sgdyn._base.types import Floats, Seed
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.group_spec import GroupData, GroupSpec
from sgdyn.hmm.components.likelihood import require_valid
from sgdyn.hmm.mle import em, search
from sgdyn.hmm.mle.failures import explain_collapse
from sgdyn.hmm.mle.population import describe
from sgdyn.hmm.mle.starts import Starts

# EM stops when an iteration gains less log-likelihood than TOLERANCE, or after MAXITER of them.
MAXITER, TOLERANCE = 10_000, 1e-8


class CollapseError(ValueError):
    """The likelihood has no maximum in which every group keeps some spread."""


class MLRecord(NamedTuple):
    """All that a maximum-likelihood fit leaves behind."""

    values: Floats  # the highest maximum, in standard units
    modes: dict[str, np.ndarray]  # the columns of `MLResults.modes`
    runs: int  # of EM, which found those modes
    trials: Floats  # the expected number of moves behind each row of the rule's table
    converged: bool
    iterations: int
    cov_type: str
    n_jobs: int = -1


def find_maximum(spec: GroupSpec, data: GroupData, *options: Any) -> MLRecord:
    """Return the record of `find_maxima`."""
    return find_maxima(spec, data, *options)[0]


def find_maxima(
    spec: GroupSpec,
    data: GroupData,
    rng: Seed,
    n_jobs: int,
    disp: bool | None,
    start: Floats | None = None,
    method: str = "search",
    maxiter: int = MAXITER,
    tol: float = TOLERANCE,
    starts: int | None = None,
    cov_type: str = "cluster",
) -> tuple[MLRecord, list[Floats]]:
    """Fit with the checked options of `StrategicGroupHMM.fit`, and leave warnings to the caller.

    Beside the record come the search's rival maxima, from which similar panels can be searched.
    """
    likelihood, generator = replace(data.likelihood, n_jobs=n_jobs), as_generator(rng)
    with (
        Progress(None, "EM starts", disp) as progress,
        likelihood.threaded(guarded=True) as engine,
    ):
        runs, rivals = 1, list[Floats]()
        if start is not None:
            require_valid(engine, start)
            modes = [describe(likelihood, engine, start)]
        elif method == "em":
            fresh = Starts(likelihood)
            values = fresh.in_order(fresh.scattered(generator).values)
            modes = [describe(likelihood, engine, values)]
        else:
            starts = starts or spec.emission.default_starts
            modes, runs, rivals = search.search(likelihood, starts, generator, n_jobs, progress)
        climber = em.Climber(likelihood, engine, progress)
        climb = climber.polish if method == "search" else climber.iterate
        modes = search.refine(climber, modes, partial(climb, maxiter=maxiter, tol=tol))
        if not modes:
            raise CollapseError(explain_collapse(spec.sample, data.panel, spec.emission))
        best = modes[0]
        require_valid(engine, best.values)
        totals = engine.expect()
    gradient = 0 if best.converged else em.largest_gradient(likelihood, best.values, totals)
    heights = [mode.loglike + spec.rule.penalty(mode.values) for mode in modes]
    columns = {"llf": np.array(heights) + spec.log_jacobian(data.panel).sum()}
    for name in ("found", "thin"):
        columns[name] = np.array([getattr(mode, name) for mode in modes])
    columns["sizes"] = np.array([m.sizes[likelihood.standard_order(m.values)] for m in modes])
    record = MLRecord(
        values=np.where(abs(best.values) <= hmm_kernels.LEAST_PROBABILITY, 0, best.values),
        modes=columns,
        runs=runs,
        trials=spec.rule.counts(totals[1]).sum(axis=1),
        converged=bool(gradient < em.GRADIENT_TOLERANCE),
        iterations=best.iterations,
        cov_type=cov_type,
        n_jobs=n_jobs,
    )
    return record, rivals
