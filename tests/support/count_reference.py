"""The printed formulas, summed term by term: slow, and sharing nothing with the package."""

from functools import lru_cache

import numpy as np
from scipy import stats
from scipy.optimize.elementwise import find_root
from scipy.special import expit, gammainc, gammaincc, gammaln, ndtri, softmax, xlogy

FAMILIES = [
    "double_poisson",
    "double_poisson_stirling",
    "poisson",
    "negbin",
    "com_poisson",
    "gamma_count",
    "negbin1",
]
MU_IS_MEAN = ("poisson", "negbin", "negbin1")
SUPPORT = np.arange(150.0)


def kernels(family):
    return ["laplace", "rank", "gaussian_copula", "independent"] + ["waiting_time"] * (
        family == "gamma_count"
    )


def zero_options(zeros, design):
    return {
        "zero_truncated": zeros in ("truncated", "hurdle"),
        "exog_infl": design if zeros in ("inflated", "hurdle") else None,
    }


def random_params(rng, model):
    params = rng.normal(0, 0.2, model.nparams)
    for position, name in enumerate(model.param_names):
        if name.endswith(("theta", "nu", "shape")):
            params[position] = rng.uniform(0.7, 1.5)
        elif name.endswith("alpha"):
            params[position] = rng.uniform(0.2, 0.6)
        elif name.startswith("rho"):
            params[position] /= 10
    return params


def mass(family, mu, dispersion=None):
    """Return the probabilities of SUPPORT, with one row for each mu."""
    y, mu, theta = SUPPORT, np.asarray(mu)[:, None], np.reshape(dispersion, (-1, 1))
    if family == "gamma_count":
        shapes, time = theta * np.arange(len(y) + 1.0), theta * mu
        return np.where(y > mu, -np.diff(gammainc(shapes, time)), np.diff(gammaincc(shapes, time)))
    if family == "poisson":
        return stats.poisson.pmf(y, mu)
    if family == "negbin":
        return stats.nbinom.pmf(y, 1 / theta, 1 / (1 + theta * mu))
    if family == "negbin1":
        return stats.nbinom.pmf(y, mu / theta, 1 / (1 + theta))
    if family == "double_poisson":
        logs = -y + (1 - theta) * xlogy(y, y) - gammaln(y + 1) + theta * y * (1 + np.log(mu))
    elif family == "com_poisson":
        logs = theta * (y * np.log(mu) - gammaln(y + 1))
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


def exposed_mass(family, mu, dispersion, exposure):
    """Multiply each row's mean by its exposure, which for the gamma count is time."""
    if family in (*MU_IS_MEAN, "gamma_count"):
        return mass(family, mu * exposure, dispersion)
    target = exposure * (mass(family, mu, dispersion) @ SUPPORT)
    return mass(family, mu_of_mean(family, target, dispersion), dispersion)


def mu_of_mean(family, mean, dispersion):
    """Return the mu at which each row's table has the given mean."""

    def miss(logs, mean, dispersion):
        return np.log(mass(family, np.exp(logs), dispersion) @ SUPPORT / mean)

    given = tuple(np.broadcast_arrays(mean, dispersion))
    # Below this, a mu to the power of the dispersion is far less than the mean.
    lowest = (np.minimum(np.log(mean), 0) - 3) / np.minimum(given[1], 1) - 1
    return np.exp(find_root(miss, (np.maximum(lowest, -600), np.log(mean + 3)), args=given).x)


def table_of_mean(family, mean, dispersion):
    """Return each row's mu and probabilities, given its mean."""
    rows = np.column_stack(np.broadcast_arrays(mean, dispersion))
    return tuple(part.copy() for part in _table_of_mean(family, rows.tobytes()))


@lru_cache(maxsize=16)  # differences move one count's parameters, and ask again for the others'
def _table_of_mean(family, rows):
    distinct, of_row = np.unique(np.frombuffer(rows).reshape(-1, 2), axis=0, return_inverse=True)
    mean, dispersion = distinct.T
    mu = mean if family in MU_IS_MEAN else mu_of_mean(family, mean, dispersion)
    return mu[of_row.ravel()], mass(family, mu, dispersion)[of_row.ravel()]


def unpack(model, params, with_arrivals=False):
    """Return each count's table of probabilities, and the pairs' parameters."""
    params, rows, tables, arrivals = list(params), model.observed.rows, [], []
    for k, family in enumerate(model.family):
        values = {}
        for block in model.spec.predictors(k):
            values[block.role] = rows.design(block.design) @ [params.pop(0) for _ in block.names]
            if block.role == "dispersion" and block.design is not None:
                values["dispersion"] = np.exp(values["dispersion"])
        mu = np.exp(values["mean"] + (0 if rows.offsets[k] is None else rows.offsets[k]))
        dispersion = values.get("dispersion", np.ones_like(mu))
        if model.parameterization == "mean":
            mu = mu * (1 if rows.exposures[k] is None else rows.exposures[k])
            mu, table = table_of_mean(family, mu, dispersion)
        elif rows.exposures[k] is None:
            table = mass(family, mu, dispersion)
        else:
            table = exposed_mass(family, mu, dispersion, rows.exposures[k])
            mu = mu * rows.exposures[k]
        if model.zero_truncated[k]:
            table = table * (SUPPORT > 0) / table[:, 1:].sum(axis=1, keepdims=True)
        if "inflation" in values:
            extra = expit(values["inflation"])[:, None]
            table = (1 - extra) * table + extra * (SUPPORT == 0)
        tables.append(table)
        arrivals.append((mu, dispersion))
    return (tables, params, arrivals) if with_arrivals else (tables, params)


def waiting_time(mu, shape):
    """Return the waiting-time psi on SUPPORT, as printed."""
    s, b = shape[:, None] * np.arange(len(SUPPORT) + 1.0), (shape * mu)[:, None]
    h = (b / (b + 1)) ** s * (gammainc(s, b + 1) - gammainc(s, b))
    return -np.diff(h) / np.maximum(mass("gamma_count", mu, shape), 1e-290)


def psi_tables(model, params):
    tables, _, arrivals = unpack(model, params, with_arrivals=True)
    if model.kernel == "rank":
        return [1 - 2 * table.cumsum(axis=1) + table for table in tables]
    if model.kernel == "waiting_time":
        raw = [waiting_time(*arrival) for arrival in arrivals]
        parts = zip(raw, tables, strict=True)
        return [psi - (psi * table).sum(axis=1, keepdims=True) for psi, table in parts]
    return [mixing(table, model.dependence) for table in tables]


def pair_loglikeobs(model, params, j=0, k=1, pair=0):
    """Return the copula's log probabilities of one pair, by Gauss-Legendre over the first count."""
    tables, omega = unpack(model, params)
    ends = []
    for position in (j, k):
        cdf = np.pad(np.minimum(tables[position].cumsum(axis=1), 1), [(0, 0), (1, 0)])
        y = model.endog[:, position].astype(int)
        ends.append(np.maximum(ndtri([cdf[range(len(y)), y + side] for side in (0, 1)]), -9))
    (low, high), rho = ends[0], omega[pair]
    nodes, weights = np.polynomial.legendre.leggauss(80)
    z = low + (high - low) * (nodes[:, None] + 1) / 2
    given = np.diff(stats.norm.cdf((ends[1][:, None] - rho * z) / np.sqrt(1 - rho**2)), axis=0)[0]
    return np.log(weights @ (stats.norm.pdf(z) * given) * (high - low) / 2)


def bracket(psi, omega):
    pairs = [(j, k) for j in range(len(psi)) for k in range(j + 1, len(psi))]
    return 1 + sum(value * psi[j] * psi[k] for value, (j, k) in zip(omega, pairs, strict=False))


def loglikeobs(model, params):
    if model.kernel == "gaussian_copula":
        return pair_loglikeobs(model, params)
    tables, omega = unpack(model, params)
    cells = [(np.arange(len(model.endog)), y.astype(int)) for y in model.endog.T]
    psi = [table[cell] for table, cell in zip(psi_tables(model, params), cells, strict=True)]
    margins = [table[cell] for table, cell in zip(tables, cells, strict=True)]
    return np.log(margins).sum(axis=0) + np.log(bracket(psi, omega))


def corners(model, params):
    """Return the bracket with each psi at its least or greatest, in every row."""
    omega, ends = unpack(model, params)[1], []
    for psi, lowest in zip(psi_tables(model, params), model.zero_truncated, strict=True):
        ends.append([psi[:, int(lowest) :].max(axis=1), psi[:, int(lowest) :].min(axis=1)])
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
