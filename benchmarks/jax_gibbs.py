"""The published sampler in JAX, with dynamax's path sampler: the peer for a Gibbs sweep."""

import jax
import numpy as np
from dynamax.hidden_markov_model import hmm_posterior_sample
from jax import numpy as jnp
from jax import random
from jax.scipy.linalg import cho_solve, solve_triangular

jax.config.update("jax_enable_x64", True)


def draw_group(key, moments, whitener):
    """Draw one group's mean and whitening matrix, given the moments of its rows (1, y)."""
    mean_key, normal_key, chi_key = random.split(key, 3)
    count, total, products = moments[0, 0], moments[1:, 0], moments[1:, 1:]
    p, precision = len(total), whitener.T @ whitener
    root = jnp.linalg.cholesky(jnp.eye(p) / 25 + count * precision)
    noise = solve_triangular(root.T, random.normal(mean_key, (p,)))
    mean = cho_solve((root, True), precision @ total) + noise

    centred = jnp.outer(mean, total - count * mean / 2)
    root = jnp.linalg.cholesky(jnp.eye(p) + products - centred - centred.T)
    chi = jnp.sqrt(random.chisquare(chi_key, count + 3 + jnp.arange(p)))
    bartlett = jnp.tril(random.normal(normal_key, (p, p)), -1) + jnp.diag(chi)
    return mean, solve_triangular(root.T, bartlett.T).T


def compile_chain(panel, means, transition, sweeps):
    """Return a call that runs one chain on an (N, T, p) panel, and compiles when first made."""
    (n_firms, _, p), k = panel.shape, len(means)
    augmented = jnp.asarray(np.insert(panel.reshape(-1, p), 0, 1, axis=1))

    def sweep(state, key):
        path_key, group_key, table_key = random.split(key, 3)
        table, means, whiteners = state
        affine = jnp.concatenate([-whiteners @ means[:, :, None], whiteners], axis=2)
        white = (augmented @ affine.reshape(-1, p + 1).T).reshape(n_firms, -1, k, p)
        volumes = jnp.log(jnp.diagonal(whiteners, axis1=1, axis2=2)).sum(axis=1)
        _, paths = jax.vmap(hmm_posterior_sample, (0, None, None, 0))(
            random.split(path_key, n_firms), table[0], table[1:], volumes - (white**2).sum(-1) / 2
        )
        groups = jax.nn.one_hot(paths, k)
        moments = jnp.einsum("nk,ni,nj->kij", groups.reshape(-1, k), augmented, augmented)
        means, whiteners = jax.vmap(draw_group)(random.split(group_key, k), moments, whiteners)
        moves = jnp.einsum("ntj,ntk->jk", groups[:, :-1], groups[:, 1:])
        table = random.dirichlet(table_key, 1 + jnp.vstack([groups[:, 0].sum(axis=0), moves]))
        return (table, means, whiteners), means

    start = np.vstack([np.full(k, 1 / k), transition]), means, np.tile(np.eye(p), (k, 1, 1))
    keys = random.split(random.key(0), sweeps)
    chain = jax.jit(lambda start: jax.lax.scan(sweep, start, keys)[1])
    return lambda: chain(start).block_until_ready()
