"""Effective draws a second, beside JAGS on the same model, prior and panel.

    python benchmarks/jags.py [--seed 0] [--draws 1000] [--spread 1]

Needs the `jags` program. Both samplers run two chains at once from the maximum-likelihood fit. The
figure is the least bulk effective sample size among the means and transition probabilities, over
the time of the whole run, start-up and burn-in included.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from arviz_stats.base import array_stats
from panels import simulate
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import sgdyn

CHAINS, BURN = 2, 200
MODEL = """
model {
  for (i in 1:N) {
    s[i, 1] ~ dcat(eta)
    for (t in 1:T) {
      s[i, t + 1] ~ dcat(xi[s[i, t], ])
      y[i, t, 1:p] ~ dmnorm(mu[s[i, t + 1], ], precision[s[i, t + 1], , ])
    }
  }
  eta ~ ddirch(ones)
  for (k in 1:K) {
    xi[k, 1:K] ~ ddirch(ones)
    mu[k, 1:p] ~ dmnorm(zeros, identity / 25)
    precision[k, 1:p, 1:p] ~ dwish(identity, p + 2)
  }
}
"""
SCRIPT = """
model in model.bug
data in data.R
compile
parameters in start{chain}.R
initialize
update {burn}
monitor mu
monitor xi
update {draws}
coda *, stem(out{chain})
"""


def as_r(values):
    def literal(array):
        cells = ", ".join(map(repr, array.ravel("F").tolist()))
        shape = ", ".join(map(str, array.shape))
        return f"structure(c({cells}), .Dim = c({shape}))" if array.ndim else cells

    return "".join(f'"{name}" <- {literal(np.asarray(own))}\n' for name, own in values.items())


def run_jags(panel, fit, draws, folder):
    (n, t, p), k = panel.shape, len(fit.means)
    data = {"N": n, "T": t, "p": p, "K": k, "y": panel, "identity": np.eye(p)}
    (folder / "model.bug").write_text(MODEL)
    (folder / "data.R").write_text(as_r(data | {"ones": np.ones(k), "zeros": np.zeros(p)}))
    groups = fit.membership.to_numpy(int).reshape(n, t) + 1
    start = {"s": np.hstack([groups[:, :1], groups]), "mu": fit.means}
    for chain in range(CHAINS):
        seed = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {chain + 1}\n'
        (folder / f"start{chain}.R").write_text(as_r(start) + seed)
        (folder / f"run{chain}").write_text(SCRIPT.format(chain=chain, burn=BURN, draws=draws))
    runs = [
        subprocess.Popen(["jags", f"run{chain}"], cwd=folder, stdout=subprocess.DEVNULL)
        for chain in range(CHAINS)
    ]
    for run in runs:
        run.wait()
    outputs = [np.loadtxt(folder / f"out{chain}chain1.txt")[:, 1] for chain in range(CHAINS)]
    return relabel(np.reshape(outputs, (CHAINS, -1, draws)).mT, fit.means.to_numpy())


def relabel(draws, means):
    """Give each draw's groups the labels of the nearest `means`."""
    for draw in (each for chain in draws for each in chain):
        own, matrix = (part.reshape(-1, len(means)) for part in np.split(draw, [means.size]))
        order = linear_sum_assignment(cdist(means, own.T, "sqeuclidean"))[1]
        draw[:] = np.r_[own[:, order].ravel(), matrix[np.ix_(order, order)].ravel()]
    return draws


def run_sgdyn(fit, draws):
    prior = sgdyn.GroupPrior(standardize=False)
    found = fit.model.fit_gibbs(draws, BURN, CHAINS, prior=prior, start_params=fit.params).draws
    parts = [found[name].mT.reshape(CHAINS, draws, -1) for name in ("means", "transition")]
    return relabel(np.concatenate(parts, axis=2), fit.means.to_numpy())


def rate(sampler, *arguments):
    start = time.perf_counter()
    draws = sampler(*arguments)
    seconds = time.perf_counter() - start
    least = array_stats.ess(draws, chain_axis=0, draw_axis=1).min()
    return least / seconds, draws


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--spread", type=float, default=1, help="of the groups' means")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    panel = simulate(rng, 63, 12, 8, 3, spread=options.spread).panel
    fit = sgdyn.StrategicGroupHMM(panel, 3).fit()
    ours, mine = rate(run_sgdyn, fit, options.draws)
    with tempfile.TemporaryDirectory() as folder:
        theirs, other = rate(run_jags, panel, fit, options.draws, Path(folder))
    gap = np.abs(mine.mean((0, 1)) - other.mean((0, 1))) / mine.std((0, 1))
    print(f"Effective draws a second: sgdyn {ours:,.0f}, JAGS {theirs:.1f}, {ours / theirs:,.0f}x")
    widest = mine.std((0, 1)).max(), other.std((0, 1)).max()
    print(
        "The widest posterior has a deviation of {:.2f} in sgdyn, {:.2f} in JAGS.".format(*widest)
    )
    print(f"The posterior means differ by at most {gap.max():.2f} standard deviations.")


if __name__ == "__main__":
    main()
