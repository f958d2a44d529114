"""The printed formulas, summed term by term: slow, and sharing nothing with the package."""

import numpy as np
from scipy import stats
from scipy.special import gammaln, softmax, xlogy

FAMILIES = ["double_poisson", "double_poisson_stirling", "poisson", "negbin"]
SUPPORT = np.arange(150.0)


def mass(family, mu, dispersion=None):
    """Return the probabilities of SUPPORT, with one row for each mu."""
    y, mu, theta = SUPPORT, np.asarray(mu)[:, None], dispersion
    if family == "poisson":
        return stats.poisson.pmf(y, mu)
    if family == "negbin":
        return stats.nbinom.pmf(y, 1 / dispersion, 1 / (1 + dispersion * mu))
    if family == "double_poisson":
        logs = -y + (1 - theta) * xlogy(y, y) - gammaln(y + 1) + theta * y * (1 + np.log(mu))
    else:
        logs = theta * y * np.log(theta * mu) - gammaln(theta * y + 1)
    return softmax(logs, axis=1)


def moments(table):
    mean = table @ SUPPORT
    return mean, table @ SUPPORT**2 - mean**2


def mixing(table, dependence="omega"):
    """Return the Laplace psi on SUPPORT, divided by Q for a constant correlation."""
    psi = np.exp(-SUPPORT) - (table @ np.exp(-SUPPORT))[:, None]
    if dependence == "omega":
        return psi
    return psi / ((table * psi) @ SUPPORT / np.sqrt(moments(table)[1]))[:, None]


def unpack(model, params):
    """Return each count's table of probabilities, and the pairs' parameters."""
    params, tables = list(params), []
    for family, design in zip(model.family, model.exog, strict=True):
        mu = np.exp(design @ [params.pop(0) for _ in design.T])
        tables.append(mass(family, mu, None if family == "poisson" else params.pop(0)))
    return tables, params


def bracket(psi, omega):
    pairs = [(j, k) for j in range(len(psi)) for k in range(j + 1, len(psi))]
    return 1 + sum(value * psi[j] * psi[k] for value, (j, k) in zip(omega, pairs, strict=False))


def loglikeobs(model, params):
    tables, omega = unpack(model, params)
    cells = [(np.arange(model.nobs), y.astype(int)) for y in model.endog.T]
    psi = [mixing(table, model.dependence)[cell] for table, cell in zip(tables, cells, strict=True)]
    margins = [table[cell] for table, cell in zip(tables, cells, strict=True)]
    return np.log(margins).sum(axis=0) + np.log(bracket(psi, omega))


def corners(model, params):
    """Return the bracket with each count at 0 or very large, in every row."""
    tables, omega = unpack(model, params)
    ends = [mixing(table, model.dependence)[:, [0, -1]].T for table in tables]
    return np.concatenate(
        [
            bracket([end[side] for end, side in zip(ends, sides, strict=True)], omega)
            for sides in np.ndindex(*[2] * len(ends))
        ]
    )


def draw(rng, table):
    return (table.cumsum(axis=1) < rng.random((len(table), 1))).sum(axis=1)


def draw_pair(rng, first, second, omega):
    """Draw the first count from its margin, and the second given the first."""
    y = draw(rng, first)
    tilt = omega * mixing(first)[np.arange(len(y)), y]
    return np.column_stack([y, draw(rng, second * (1 + tilt[:, None] * mixing(second)))])


def shared_shock(rng, rows, n_counts, shock=0.3):
    """Return overdispersed counts with a common Poisson part, and a design."""
    exog = np.column_stack([np.ones(rows), rng.uniform(-1, 1, rows), rng.integers(2, size=rows)])
    means = np.exp(exog @ rng.normal(0, 0.3, (3, n_counts))) * rng.gamma(2, 0.5, (rows, n_counts))
    return rng.poisson(means) + rng.poisson(shock, (rows, 1)), exog


def differences(function, x, step=1e-5):
    """Return central differences, with the parameters along the last axis."""
    steps = step * np.eye(len(x))
    return np.stack([(function(x + h) - function(x - h)) / (2 * step) for h in steps], axis=-1)
