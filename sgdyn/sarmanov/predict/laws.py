"""The distribution that a specification and its parameters give to any rows."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import MappingProxyType

import numpy as np
from scipy.special import ndtri_exp

from sgdyn._base.checks import show
from sgdyn._base.randomness import as_generator
from sgdyn._base.types import Floats, Seed
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.families.parts import PARTS
from sgdyn.counts.joint.law import JointLaw, joint_law
from sgdyn.counts.numerics.batches import in_batches
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.memory import Memory, fingerprint
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec, NamedPredictor

_BATCH_ROWS = 2**15  # so that the jets of a batch stay in the cache
_NEAR_FLOOR = 1e-4  # a dispersion under this is at its lower cap, or as good as there

# Amounts to add to some of `all_predictors`, by position: one for all rows, or one a row
Nudges = Mapping[int, Floats]
NO_NUDGES: Nudges = MappingProxyType({})
# What one count's distribution gives by itself, with exact derivatives
OF_ONE_COUNT = {"mean": lambda law: law.mean(), "var": lambda law: law.variance(), **PARTS}


def all_predictors(spec: CountSpec) -> list[NamedPredictor]:
    """Return the counts' predictors and then the pairs', as in `ParameterMap.blocks`."""
    of_counts = [named for k in range(len(spec.count_names)) for named in spec.predictors(k)]
    of_pairs = spec.parameters.blocks[len(of_counts) :]
    names, design = spec.dependence_names, spec.layout.dependence_design
    return of_counts + [NamedPredictor(role, params, names, design) for role, _, params in of_pairs]


@np.errstate(all="ignore")
def count_law(
    spec: CountSpec,
    params: Floats,
    rows: Rows,
    position: int,
    derivatives: bool = False,
    nudges: Nudges = NO_NUDGES,
) -> Distribution:
    """Return one count's distribution in each row."""
    inputs = _count_inputs(spec, params, rows, position, nudges)
    return spec.equations[position].distribution(*inputs, derivatives=derivatives, natural=True)


def _count_inputs(
    spec: CountSpec, params: Floats, rows: Rows, position: int, nudges: Nudges
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Return one count's coefficients and regressors, with the nudges in them."""
    places = spec.layout.design_of[position]
    designs = {role: rows.designs[place].T for role, place in places.items()}
    coefficients = spec.parameters.coefficients(params, position)
    for place, nudge in nudges.items():
        role, owner, _ = spec.parameters.blocks[place]
        if owner == position and role in designs:
            designs[role] = (coefficients[role] @ designs[role] + nudge)[None]
            coefficients[role] = np.ones(1)
        elif owner == position and role in coefficients:
            coefficients[role] = coefficients[role] + nudge
    return coefficients, rows.regressors(position, designs)


def law_of_rows(
    spec: CountSpec,
    params: Floats,
    rows: Rows,
    nudges: Nudges = NO_NUDGES,
    shrinkage: Floats | None = None,
    derivatives: bool = False,
    memory: Memory | None = None,
) -> JointLaw:
    """Return the joint law, with the dependence shrunk where a row needs it, or as told.

    Laws that share a `memory` do not repeat costly work on a count in which they agree.
    """
    spec.require_valid(params)
    margins = [
        count_law(spec, params, rows, k, derivatives, nudges) for k in range(len(spec.count_names))
    ]
    place = spec.layout.dependence_design
    linear = spec.parameters.pair_values(params, None if place is None else rows.designs[place].T)
    steps = [nudges.get(k, np.zeros(1)) for k in spec.parameters.pair_predictors]
    moved = [value + step for value, step in zip(linear, steps, strict=True)]
    omega = spec.omega_at(np.reshape(moved, linear.shape))
    standardized = spec.options.dependence == "rho"

    def recall(memory: Memory, k: int, *key: Hashable, compute: Callable[[], Floats]) -> Floats:
        x, given = _count_inputs(spec, params, rows, k, nudges)
        predictors = [x[role] @ given.pop(role) if role in given else x[role] for role in x]
        law_key = k, tuple(given), fingerprint(*predictors, *given.values())
        return memory(law_key, *key, compute=compute)

    recalls = [partial(recall, memory, k) for k in range(len(margins))] if memory else []
    return joint_law(margins, omega, spec.kernel, standardized, spec.n_jobs, shrinkage, recalls)


@np.errstate(all="ignore")
def count_jet(spec: CountSpec, params: Floats, rows: Rows, position: int, which: str) -> Jet:
    """Return one count's mean, or another of `OF_ONE_COUNT`, with derivatives in its predictors."""

    def on_rows(part: slice) -> Floats:
        some = rows if len(rows) <= _BATCH_ROWS else rows.take(part)
        return OF_ONE_COUNT[which](count_law(spec, params, some, position, True)).data

    jets = in_batches(on_rows, len(rows), _BATCH_ROWS, spec.n_jobs)
    return Jet(jets, len(spec.equations[position].roles))


def is_unbounded(spec: CountSpec, params: Floats, position: int) -> bool:
    """Tell whether a count's dispersion is so near 0 that some values of mu have no finite mean."""
    scaled = spec.equations[position].scaled
    return scaled and params[spec.parameters.first("dispersion", position)] < _NEAR_FLOOR


def require_finite_means(
    spec: CountSpec, params: Floats, rows: Rows, position: int, means: Floats
) -> None:
    """Name the first row whose mean has overflowed, and the likely cause."""
    if np.isfinite(means).all():
        return
    cause = "Check that row's regressors and their units."
    if is_unbounded(spec, params, position):
        cause = (
            "The count is more dispersed than this family can be, and at the dispersion's cap "
            "such regressors give no finite mean. Use parameterization='mean'."
        )
    raise ValueError(
        f"The mean of {show(spec.count_names[position])} is too large to compute in row "
        f"{show(rows.labels[np.argmin(np.isfinite(means))])}. {cause}"
    )


def quantile_scores(law: JointLaw, counts: Floats, rng: Seed) -> Floats:
    """Return the normal score of a random point in each count's step of its distribution."""
    shares = as_generator(rng).random(counts.shape)
    scores = np.empty(counts.shape)
    for k, (margin, y) in enumerate(zip(law.margins, counts.T, strict=True)):
        below, mass, above = margin.log_sides(y)
        # Each tail is accurate only while it is the smaller one.
        below = np.logaddexp(below, mass + np.log(shares[:, k]))
        above = np.logaddexp(above, mass + np.log1p(-shares[:, k]))
        scores[:, k] = np.where(below < above, 1, -1) * ndtri_exp(np.minimum(below, above))
    return scores
