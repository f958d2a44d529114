"""Scoring firms under a fit to other firms."""

import numpy as np

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle import search


def held_out(
    likelihood: PanelLikelihood,
    rivals: list[Floats],
    progress: Progress,
    firms: Integers,
    rng: np.random.Generator,
) -> Floats:
    """Return the log-likelihoods of some `firms` under a fit without them; NaN if that collapses.

    The search begins at the `rivals`, the whole panel's best maxima. The other firms alone then
    move those maxima, and choose among them and their variations.
    """
    panel, rule = likelihood.panel, likelihood.rule
    others = panel.select(np.delete(np.arange(panel.n_firms), firms))
    training = PanelLikelihood(others, likelihood.emission, rule, n_jobs=1)
    modes = search.search_near(training, rivals, rng, progress.silent()).modes
    progress.advance()
    if not modes:
        return np.full(len(firms), np.nan)
    with training.at(modes[0].values) as engine:
        trials = rule.counts(engine.expect()[1]).sum(axis=1, keepdims=True)
    # Half a move more of each kind keeps one that the other firms never made from being impossible.
    values = rule.smoothed(modes[0].values, 2 * trials / rule.allowed.sum(axis=1, keepdims=True))
    testing = training.on(panel.select(firms))
    return np.add.reduceat(testing.membership(values).loglike, testing.panel.first_steps)
