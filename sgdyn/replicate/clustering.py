"""The practice that the hidden Markov model replaces: clustering each period on its own."""

import numpy as np
from scipy.cluster.vq import kmeans, vq

from sgdyn._base.randomness import as_generator
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn.hmm.analysis.overlap import cross_counts, partners


def cluster_each_period(panel: Floats, k_groups: int, rng: Seed) -> Integers:
    """Run k-means on each period of an (N, T, p) panel, and return (N, T) groups.

    Each period's clusters take the labels that keep most firms where they were, so the switches
    that remain are not an artefact of labelling.
    """
    generator = as_generator(rng)
    standard = (panel - panel.mean(axis=(0, 1))) / panel.std(axis=(0, 1))
    groups = np.empty(panel.shape[:2], dtype=np.intp)
    for period, rows in enumerate(standard.swapaxes(0, 1)):
        clusters = vq(rows, kmeans(rows, k_groups, seed=generator)[0])[0]
        groups[:, period] = match(clusters, groups[:, period - 1], k_groups) if period else clusters
    return groups


def match(groups: Integers, reference: Integers, k_groups: int) -> Integers:
    """Relabel groups to agree with a reference as often as possible."""
    counts = cross_counts(groups.ravel(), reference.ravel(), (k_groups, k_groups))
    return partners(counts)[groups]


def count_switches(groups: Integers, truth: Integers) -> tuple[int, int]:
    """Count the switches in (N, T) groups, and those of them at which the firm did not move."""
    reported = np.diff(groups) != 0
    return int(reported.sum()), int((reported & (np.diff(truth) == 0)).sum())
