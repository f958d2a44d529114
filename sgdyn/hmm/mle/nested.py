"""The special cases of a model. Its maximum must be at least as high as each of theirs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle.starts import Parent, Start, Starts


def nested_models(likelihood: PanelLikelihood) -> Iterator[PanelLikelihood]:
    """Yield the models that have one restriction more. One group is too few to be a rival."""
    emission, rule, k = likelihood.emission, likelihood.rule, likelihood.k_groups
    for simpler in emission.restrictions():
        yield replace(likelihood, emission=simpler)
    for restricted in rule.restrictions():
        yield replace(likelihood, rule=restricted)
    if k > 2:
        yield one_group_fewer(likelihood)


def one_group_fewer(likelihood: PanelLikelihood) -> PanelLikelihood:
    """Return the same model with one group fewer."""
    k = likelihood.k_groups - 1
    emission, rule = likelihood.emission.with_groups(k), likelihood.rule.with_groups(k)
    return replace(likelihood, emission=emission, rule=rule)


def starts_from(
    nested: PanelLikelihood, best: Parent, starts: Starts, rng: np.random.Generator
) -> list[Start]:
    """Return starts for the larger model at a nested one's maximum, from which EM only climbs."""
    emission, rule = starts.likelihood.emission, starts.likelihood.rule
    if nested.k_groups < starts.k_groups:
        return [starts.with_split(best, group, rng) for group in range(nested.k_groups)]
    embedded = emission.embed(nested.emission, best.values)
    moves = best.values[nested.emission.size :]
    if nested.rule is not rule:
        moves = rule.embed(nested.rule, moves)
    # EM cannot open a move that the nested model rules out, so the second start has them all.
    return [Start(np.r_[embedded, moves]), Start(np.r_[embedded, starts.sticky])]
