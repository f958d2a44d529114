"""Time the group model beside JAX, dynamax and hmmlearn, in one process.

    pip install '.[bench]'
    SGDYN_DATA=folder python benchmarks/groups.py [--seed 0] [--repeats 3]

A sweep or an iteration costs the extra time of a longer public call over its extra work, so
bookkeeping counts and start-up does not. Peers are compiled first. Each time is the best of the
repeats. The searches need fca_associations.csv in SGDYN_DATA. The JAX baseline is the file that
--baseline names, if given, and otherwise `jax_gibbs.py` beside this one.
"""

import argparse
import logging
import os
import runpy
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from dynamax.hidden_markov_model import GaussianHMM as DynamaxHMM
from hmmlearn.hmm import GaussianHMM
from panels import simulate

import sgdyn
from sgdyn._native import LEVEL

jax.config.update("jax_enable_x64", True)
logging.getLogger("hmmlearn").setLevel(logging.ERROR)

# Firms, periods, variables and groups; then sgdyn's and the peers' sweeps or iterations
SIZES = {"SMALL": ((63, 12, 8, 3), 10_000, 2000), "LARGE": ((10_000, 40, 8, 5), 100, 6)}
# Shapes that the kernels were not tuned to, for the sampler alone
UNTUNED = {"71 x 11": ((71, 11, 8, 3), 10_000, 2000), "8,000 x 30": ((8000, 30, 8, 5), 160, 10)}
FCA5 = [
    "equity_assets",
    "loans_assets",
    "realestate_share",
    "agribusiness_share",
    "nonaccrual_loans",
]


def seconds(call, repeats):
    best = np.inf
    for _ in range(repeats):
        # A library's threads spin for a while after their last job, which would slow the next.
        time.sleep(0.2)
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best


def each_step(prepare, steps, repeats):
    """Return the seconds of one more step; `prepare(n)` returns a call that takes n of them."""
    few = max(steps // 10, 1)
    short, long = prepare(few), prepare(few + steps)
    return (seconds(long, repeats) - seconds(short, repeats)) / steps


def warm(call):
    call()
    return call


def time_gibbs(data, ours, theirs, baseline, repeats):
    model = sgdyn.StrategicGroupHMM(data.panel, len(data.means))
    start = model.fit().params
    four_chains = each_step(
        lambda n: partial(model.fit_gibbs, n, burn=0, start_params=start, disp=False), ours, repeats
    )
    peer = partial(baseline, data.panel, data.means, data.transition)
    return four_chains / 4, {"JAX": each_step(lambda n: warm(peer(n)), theirs, repeats)}


def dynamax_em(data, iterations):
    (k, p), panel = data.means.shape, jax.numpy.asarray(data.panel)
    hmm = DynamaxHMM(k, p)
    params, properties = hmm.initialize(
        emission_means=jax.numpy.asarray(data.means),
        emission_covariances=jax.numpy.tile(jax.numpy.eye(p), (k, 1, 1)),
        transition_matrix=jax.numpy.asarray(data.transition),
    )

    def iterate(params, _):
        statistics, _ = jax.vmap(partial(hmm.e_step, params))(panel)
        return hmm.m_step(params, properties, statistics, (None, None, None))[0], None

    run = jax.jit(lambda params: jax.lax.scan(iterate, params, length=iterations)[0])
    return warm(lambda: jax.block_until_ready(run(params)))


def hmmlearn_em(data, iterations):
    (k, p), (n_firms, n_periods, _) = data.means.shape, data.panel.shape

    def run():
        hmm = GaussianHMM(
            k, "full", n_iter=iterations, tol=-np.inf, init_params="", implementation="scaling"
        )
        hmm.startprob_, hmm.transmat_ = np.full(k, 1 / k), data.transition
        hmm.means_, hmm.covars_ = data.means, np.tile(np.eye(p), (k, 1, 1))
        hmm.fit(data.panel.reshape(-1, p), [n_periods] * n_firms)

    return run


def time_em(data, ours, theirs, repeats):
    model = sgdyn.StrategicGroupHMM(data.panel, len(data.means))
    start = model.fit().params
    own = each_step(lambda n: partial(model.fit, start, "em", n, 0, disp=False), ours, repeats)
    return own, {
        "dynamax": each_step(partial(dynamax_em, data), theirs, repeats),
        "hmmlearn": each_step(partial(hmmlearn_em, data), max(theirs // 100, 1), 1),
    }


def time_searches(folder, repeats):
    frame = pd.read_csv(Path(folder) / "fca_associations.csv").set_index(["id", "year"])[FCA5]
    rows = ((frame - frame.mean()) / frame.std()).sort_index()
    lengths = rows.groupby(level="id").size().to_numpy()

    def one_start(seed):
        hmm = GaussianHMM(3, "full", n_iter=300, implementation="scaling", random_state=seed)
        return seconds(partial(hmm.fit, rows.to_numpy(), lengths), 1)

    def fit(seed):
        return sgdyn.StrategicGroupHMM(frame, 3).fit(rng=seed, disp=False).bse

    def select():
        return sgdyn.select_groups(sgdyn.StrategicGroupHMM(frame, 3), disp=False)

    start = np.median([one_start(seed) for seed in range(7)])
    own = np.median([seconds(partial(fit, seed), repeats) for seed in range(7)])
    yield "fit and bse, FCA5, K = 3", (own, {"one hmmlearn start": start})
    yield "select_groups, FCA5", (seconds(select, repeats), {"four starts": 4 * start})
    for k in (3, 5):
        search = partial(sgdyn.StrategicGroupHMM(frame, k).fit, disp=False)
        one, two = (seconds(partial(search, n_jobs=n_jobs), repeats) for n_jobs in (1, 2))
        yield f"Two threads, FCA5, K = {k}", (two, {"one thread": one})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", default=Path(__file__).with_name("jax_gibbs.py"))
    options = parser.parse_args()
    baseline = runpy.run_path(str(options.baseline))["compile_chain"]
    print(f"{os.cpu_count()} cores, {LEVEL} kernels, JAX {jax.__version__}")

    def report(work, timing, unit, factor):
        own, peers = timing
        for peer, theirs in peers.items():
            times = f"sgdyn {own * factor:8.3g} {unit}   {peer} {theirs * factor:,.4g} {unit}"
            print(f"{work:<28}{times:<58}{theirs / own:7.2f}x", flush=True)

    for size, (shape, ours, theirs) in (SIZES | UNTUNED).items():
        data = simulate(np.random.default_rng(options.seed), *shape)
        per_cell = 1e9 / (shape[0] * shape[1])
        gibbs = time_gibbs(data, ours, theirs, baseline, options.repeats)
        report(f"Gibbs sweep, {size}", gibbs, "ns", per_cell)
        if size in SIZES:
            em = time_em(data, ours, theirs, options.repeats)
            report(f"EM iteration, {size}", em, "ns", per_cell)
    if folder := os.environ.get("SGDYN_DATA"):
        for work, timing in time_searches(folder, options.repeats):
            report(work, timing, "s", 1)
    print("ns are per firm and period. group_options.py has the options and missing cells.")


if __name__ == "__main__":
    main()
