"""Simulated panels for the benchmarks."""

from typing import NamedTuple

import numpy as np


class Simulated(NamedTuple):
    panel: np.ndarray
    groups: np.ndarray
    means: np.ndarray
    transition: np.ndarray


def simulate(rng, n_firms, n_periods, n_variables, k_groups, staying=0.9, spread=1.0):
    """Draw groups with unit covariances, whose means have standard deviation `spread`."""
    means = spread * rng.standard_normal((k_groups, n_variables))
    transition = np.full((k_groups, k_groups), (1 - staying) / (k_groups - 1))
    np.fill_diagonal(transition, staying)
    shape = n_firms, n_periods
    moves = rng.integers(1, k_groups, shape) * (rng.random(shape) > staying)
    groups = (rng.integers(k_groups, size=(n_firms, 1)) + moves.cumsum(axis=1)) % k_groups
    panel = means[groups] + rng.standard_normal((*shape, n_variables))
    return Simulated(panel, groups, means, transition)
