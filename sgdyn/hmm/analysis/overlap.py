"""How far two groupings of the same rows agree, and which of their groups correspond."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from sgdyn._base.types import Floats, Integers


def cross_counts(ours: Integers, theirs: Integers, shape: tuple[int, int]) -> Integers:
    """Count the rows in each pair of one of our groups and one of theirs."""
    return np.bincount(ours * shape[1] + theirs, minlength=shape[0] * shape[1]).reshape(shape)


def adjusted_rand(counts: Integers) -> float:
    """Return Hubert and Arabie's (1985) index: 1 for the same partition, and 0 by chance."""

    def pairs(sizes: np.ndarray) -> float:
        return float((sizes * (sizes - 1.0)).sum() / 2)

    together, ours, theirs = pairs(counts), pairs(counts.sum(axis=1)), pairs(counts.sum(axis=0))
    by_chance = ours * theirs / max(pairs(counts.sum()), 1)
    most = (ours + theirs) / 2
    return 1.0 if together == ours == theirs else (together - by_chance) / (most - by_chance)


def partners(likeness: Floats | Integers) -> Integers:
    """Return for each of our groups one of theirs, so that the pairs are most alike, or -1."""
    ours, theirs = linear_sum_assignment(likeness, maximize=True)
    matched = np.full(len(likeness), -1)
    matched[ours] = theirs
    return matched
