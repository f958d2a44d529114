"""How much switching the hidden Markov model and yearly k-means report, against the truth.

    python benchmarks/spurious_switching.py [--seed 0] [--panels 50]

Each panel has 63 firms, 12 periods, 6 variables and 3 groups with spherical covariances, which
is what k-means assumes.
"""

import argparse

import numpy as np
import pandas as pd
from panels import simulate

import sgdyn
from sgdyn.replicate.clustering import cluster_each_period

SHAPE = (63, 12, 6, 3)


def switching_rates(rng, staying, distance):
    data = simulate(rng, *SHAPE, staying=staying, spread=0)
    panel = data.panel + distance / np.sqrt(2) * np.eye(3, 6)[data.groups]
    fitted = sgdyn.StrategicGroupHMM(panel, 3).fit(rng=rng).membership.unstack().to_numpy()
    paths = {"truth": data.groups, "sgdyn": fitted, "k-means": cluster_each_period(panel, 3, rng)}
    return {name: 100 * np.mean(np.diff(groups) != 0) for name, groups in paths.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--panels", type=int, default=50)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    rates = pd.DataFrame(
        {"staying": staying, "distance": distance} | switching_rates(rng, staying, distance)
        for staying in (1, 0.9)
        for distance in (2, 3, 4)
        for _ in range(options.panels)
    ).groupby(["staying", "distance"], sort=False)
    print(rates.mean().round(1).to_string())
    print("Percent of firms that change group from one period to the next.")
    print(f"The largest Monte Carlo error is {rates.sem().max(axis=None):.1f}.")


if __name__ == "__main__":
    main()
