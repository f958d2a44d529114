"""Groups that each have their own joint distribution of counts."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
from scipy.special import ndtri

from sgdyn._base.checks import require_choice
from sgdyn._base.limits import MOST_COUNTS
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.counts.families.margin_law import MarginLaw
from sgdyn.counts.fit.incomplete import IncompleteLikelihood, Pooled
from sgdyn.counts.joint.law import COPULA, KERNELS
from sgdyn.hmm.components.count_m_step import (
    BRACKET_ROUNDING,
    Solver,
    to_valid_values,
    to_working,
)
from sgdyn.hmm.components.count_stand_ins import SeparateMargins, SummedLaws
from sgdyn.hmm.components.emission import CompiledPrior, Emission
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.sample import PanelSample, require_count_cells
from sgdyn.hmm.data.tiles import TiledPanel, distinct_rows

# A group whose mean is below this never shows the count.
_NEVER = 1e-6
# A count with less than this share of its variance beyond two neighbouring values has only those.
_TWO_VALUED = 1e-4
# A plausible dispersion is within a factor of 20 of the estimate, and a plausible mean under this
# many times the largest count. After 60 halvings a step is below rounding.
_MOST_LOG_STEP, _WILD, _MOST_HALVINGS = 3.0, 10.0, 60


class Counts(Emission):
    """A group's values are the parameters of an intercept-only count model, in the data's units.

    Its optimiser moves *working* parameters, as defined in `sgdyn.counts`, and not these. The
    `solver` computes the densities and the M-step: a model's is exact, and its stand-ins' are fast.
    """

    scaling = "counts"
    outlier_note = "Large counts are usual: try family='negbin', or else another number of groups."
    can_degenerate = False
    kernel: str

    def __init__(
        self,
        k_groups: int,
        family: str,
        kernel: str,
        largest_counts: Floats,
        solver: Solver | None = None,
    ) -> None:
        self.model, self.largest_counts = Pooled(family, kernel, largest_counts), largest_counts
        self.solver = solver = solver or Solver()
        self.default_starts, self.search_effort = solver.default_starts, solver.search_effort
        self.m_step_cost = solver.m_step_cost
        super().__init__(k_groups, len(largest_counts), self.model.size)
        self.sources, self.least_rows = np.arange(self.size), self.group_size / 2
        self.kernel, self.pairs = kernel, self.model.blank.pairs

    @classmethod
    def for_sample(
        cls, sample: PanelSample, k_groups: int, family: str, covariance: str, kernel: str | None
    ) -> Self:
        kernel = _checked_kernel(kernel, family, len(sample.variables))
        return cls(k_groups, family, kernel, np.asarray(sample.largest))

    def compile(
        self, panel: TiledPanel, guarded: bool = False, prior: CompiledPrior | None = None
    ) -> hmm_kernels.Emission:
        least_weight = self.least_rows if guarded else 0
        return self.solver.compile(self.model, panel, self.k_groups, least_weight)

    def _variant(self, family: str, kernel: str, solver: Solver) -> Self:
        return type(self)(self.k_groups, family, kernel, self.largest_counts, solver)

    def with_groups(self, k_groups: int) -> Self:
        family = self.model.family.name
        return type(self)(k_groups, family, self.kernel, self.largest_counts, self.solver)

    def restrictions(self) -> list[Emission]:
        """Return the emissions with independent counts, or with Poisson ones."""
        family, kernel = self.model.family.name, self.model.kernel
        options = [(family, "independent")] * (kernel != "independent")
        options += [("poisson", kernel)] * (family != "poisson" and kernel != "waiting_time")
        return [self._variant(*each, self.solver) for each in options]

    def embed(self, nested: "Counts", values: Floats) -> Floats:
        embedded, theirs = np.zeros((self.k_groups, self.group_size)), nested.by_group(values)
        places, shared = self.model.places, nested.model.places
        embedded[:, places[:, 1:]] = self.model.family.poisson_dispersion
        embedded[:, places[:, : shared.shape[1]]] = theirs[:, shared]
        if nested.model.kernel == self.model.kernel:
            embedded[:, self.model.pairs] = theirs[:, nested.model.pairs]
        return embedded.ravel()

    def stand_in(self) -> tuple[Emission, bool] | None:
        """Return the same counts with a compiled M-step, or else independent ones."""
        if self.solver.separates_counts:
            return None
        named = self.model.family.name, self.kernel
        nearest = "poisson" if named[0] == "poisson" else "negbin", "independent"
        if named != nearest and not self.solver.is_compiled and self._can_be_summed:
            return self._variant(*named, SummedLaws()), True
        return self._variant(*nearest, SeparateMargins()), named == nearest

    @property
    def _can_be_summed(self) -> bool:
        return SummedLaws.serves(self.model, self.largest_counts.max())

    def falls_short(self, values: Floats) -> bool:
        """Tell whether a correlation has reached the cap that only the compiled copula has."""
        strongest = abs(self.by_group(values)[:, -1]).max()
        return bool(self.kernel == COPULA and strongest >= self.solver.largest_correlation)

    def finishers(self) -> list[Emission]:
        if self._can_be_summed:
            solvers = SummedLaws.ever_closer(self.model)
            return [self._variant(self.model.family.name, self.kernel, each) for each in solvers]
        faster, is_exact = self.stand_in() or (self, False)
        return [faster] * is_exact

    def made_valid(self, values: Floats) -> Floats:
        valid = to_valid_values(self.model, self.working(values))
        return np.r_[valid.ravel(), values[self.size :]]

    def names(self, groups: Sequence[Hashable], variables: Sequence[Hashable]) -> list[str]:
        labels = self.labels(variables)
        return [f"{role}[{group}, {counts}]" for group in groups for role, counts in labels]

    def require_possible(self, panel: Panel) -> None:
        require_count_cells(panel)

    def facts(self) -> dict[str, str]:
        return {"Family": self.model.family.name, "Kernel": self.model.kernel}

    def labels(self, variables: Sequence[Hashable]) -> list[tuple[str, str]]:
        """Return what each of a group's values is, and the counts that it belongs to."""
        roles = ["log_mu", *self.model.family.dispersion_names]
        pairs = [("omega", f"{variables[j]}, {variables[k]}") for j, k in self.pairs]
        return [(role, str(variable)) for variable in variables for role in roles] + pairs

    def working(self, values: Floats) -> Floats:
        """Return each group's working parameters, with no rounding past their limits."""
        blocks = self.by_group(values)
        return np.clip(to_working(self.model, blocks), *self.model.limits).reshape(blocks.shape)

    def _margins(self, values: Floats) -> MarginLaw:
        """Return the laws of (..., group, variable), flattened."""
        by_margin = self.working(values)[..., self.model.places].reshape(
            -1, self.model.places.shape[1]
        )
        dispersion = by_margin[:, 1].copy() if by_margin.shape[1] > 1 else 0.0
        laws = self.model.family(by_margin[:, 0].copy(), dispersion, derivatives=False)
        return MarginLaw(laws, n_jobs=1)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return the exact means, as (..., group, variable)."""
        if self.model.family.mu_is_mean:
            return np.exp(self.by_group(values)[..., self.model.places[:, 0]])
        return self._margins(values).mean().reshape(*values.shape[:-1], self.k_groups, -1)

    def mean_variances(self, values: Floats, covariance: Floats) -> Floats:
        """Return the variances of the means by the delta method, given the values' covariance."""
        model, variances = self.model, np.empty((self.k_groups, self.n_variables))
        for k, block in enumerate(self.by_group(np.arange(self.size))):
            jacobian = model.coordinates.working_jacobian(values[block])
            margins = model.blank.margins(self.working(values)[k], derivatives=True)
            for j, margin in enumerate(margins):
                slopes = margin.mean().gradient[:, 0] @ jacobian[model.places[j]]
                variances[k, j] = slopes @ covariance[np.ix_(block, block)] @ slopes
        return variances

    def mean_limits(
        self, values: Floats, limits: Floats, z: Floats, variances: Floats, sizes: Floats
    ) -> Floats:
        """Return score intervals: the m with ``(m - mean)^2 = z^2 m variance / mean``."""
        means, z = self.means(values), self.by_group(z)[..., self.model.places[:, 0]]
        ratio, rows = variances / np.maximum(means, 1e-300), np.maximum(sizes, 1)[:, None]
        # A group that never shows a count says nothing of its variance, which is taken as Poisson.
        ratio = np.where(means * rows < 0.01, 1 / rows, ratio)
        return (means + z**2 * ratio / 2 + z * np.sqrt(ratio * (means + z**2 * ratio / 4))).clip(0)

    def pooled_units(self, values: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return each count's mean and standard deviation in the mixture of the groups."""
        means, deviations = self.marginals(values)
        center = shares @ means
        return center, np.sqrt(shares @ (deviations**2 + (means - center) ** 2))

    def onto_support(self, rows: Floats, attainable: bool) -> Floats:
        """Cut forecasts at 0, and round them if `attainable`. Adding 0 turns -0.0 into 0.0."""
        return (rows.round() if attainable else rows).clip(0) + 0.0

    def covariances(self, values: Floats) -> Floats:
        return np.array([self.model.law(x).covariance()[..., 0] for x in self.working(values)])

    def marginals(self, values: Floats) -> tuple[Floats, Floats]:
        means = self.means(values)
        return means, np.sqrt(self._margins(values).variance()).reshape(means.shape)

    def tails(self, values: Floats, rows: Floats, side: Integers, seed: int) -> Floats:
        """Return P(beyond the count) + U P(the count), for a uniform U that smooths the steps."""
        counts, which = np.unique(np.nan_to_num(rows), return_inverse=True)
        law, shape = self._margins(values), (len(counts), self.k_groups, self.n_variables)
        picked = which.reshape(rows.shape), slice(None), np.arange(self.n_variables)
        below, mass, above = (
            np.exp(logs).reshape(shape)[picked].swapaxes(1, 2)
            for logs in (
                law.log_cdf(counts[:, None] - 1),
                law.logpmf(counts[:, None]),
                law.log_sf(counts[:, None]),
            )
        )
        share = np.where(np.isnan(rows), np.nan, np.random.default_rng(seed).random(rows.shape))
        return np.where(side[:, None] > 0, below, above) + share[:, None] * mass

    def distances(self, values: Floats, rows: Floats) -> Floats:
        """Return the normal scores of the counts' tails, which allow for their skew."""
        side = np.ones(rows.shape, dtype=int)
        lower, upper = (self.tails(values, rows, sign * side, 0) for sign in (1, -1))
        return -ndtri(np.minimum(lower, upper).clip(1e-300, 0.5))

    def point_masses(self, values: Floats, value: float) -> Floats:
        """Return each (group, variable)'s chance of one count."""
        return np.exp(self._margins(values).logpmf(np.array([[value]]))).reshape(self.k_groups, -1)

    def quantiles(self, draws: Floats, weights: Floats, level: float) -> Floats:
        """Return the least counts at which mixtures of the groups reach a level."""
        law, quantiles = self._margins(draws[0]), np.empty((len(weights), self.n_variables))
        ends = law.ppf(level).reshape(self.k_groups, -1)
        for j, group_quantiles in enumerate(ends.T):
            counts = np.arange(group_quantiles.min(), group_quantiles.max() + 1)
            margin = law.take(np.arange(self.k_groups) * self.n_variables + j)
            table = np.exp(margin.log_cdf(counts[:, None]))
            quantiles[:, j] = counts[hmm_kernels.first_reaching(weights, table, level)[0]]
        return quantiles

    def simulate(self, values: Floats, groups: Integers, rng: np.random.Generator) -> Floats:
        rows = np.empty((len(groups), self.n_variables))
        for k, x in enumerate(self.working(values)):
            if count := np.count_nonzero(groups == k):
                rows[groups == k] = self.model.law(x).take(np.zeros(count, np.intp)).sample(rng).T
        return rows

    def around(self, centres: Floats, spreads: Floats) -> Floats:
        """Return independent Poisson counts, with one row as each group's centre."""
        values, places = np.zeros((self.k_groups, self.group_size)), self.model.places
        values[:, places[:, 0]] = np.log(centres + 0.5)
        values[:, places[:, 1:]] = self.model.family.poisson_dispersion
        return values.ravel()

    def features(self, rows: Floats) -> Floats:
        """Return the logs of the counts, and products that tell groups of unlike dependence."""
        logs = np.log1p(rows)
        logs = np.nan_to_num(logs - np.nansum(logs, axis=0) / (~np.isnan(logs)).sum(axis=0).clip(1))
        logs /= logs.std(axis=0) + 1e-12
        return np.column_stack([logs, *(logs[:, j] * logs[:, k] for j, k in self.pairs)])

    def sizes(self, totals: Floats) -> Floats:
        times_counted = self.n_variables if self.solver.separates_counts else 1
        return totals.reshape(-1, self.k_groups).sum(axis=0) / times_counted

    def gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> Floats:
        scores = self.derivatives(values, panel.distinct[0])[0]
        return np.einsum("kni,nk->ki", scores, totals.reshape(-1, self.k_groups)).ravel()

    def largest_gradient(self, values: Floats, totals: Floats, panel: TiledPanel) -> float:
        """Return the root of the largest residual of the conditions for a constrained maximum."""
        likelihood = IncompleteLikelihood.of(self.model, panel.distinct[0])
        weighted = map(likelihood.weighted, totals.reshape(-1, self.k_groups).T)
        groups = zip(weighted, self.working(values), strict=True)
        return float(np.sqrt(max(one.climb(one.evaluate(x), 0).kkt_residual for one, x in groups)))

    def derivatives(
        self, values: Floats, rows: Floats, weights: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        (rows, which), coordinates = distinct_rows(rows), self.model.coordinates
        likelihood, scores, hessians = IncompleteLikelihood.of(self.model, rows), [], []
        for k, (natural, x) in enumerate(
            zip(self.by_group(values), self.working(values), strict=True)
        ):
            kept = likelihood
            if weights is not None:
                # Near the bound a row's score and Hessian are huge, and cancel: both or neither.
                kept = likelihood.weighted(np.bincount(which, weights[:, k]) * 1.0)
                point = kept.evaluate(x)
                hessians.append(coordinates.natural_hessian(natural, point.gradient, point.hessian))
            scores.append((kept.row_scores(x) @ coordinates.working_jacobian(natural))[which])
        return np.array(scores), np.array(hessians) if hessians else None

    def on_bound(self, values: Floats) -> Flags:
        """Flag the groups whose dependence is as strong as the kernel allows."""
        return np.array([self.model.slack(x) < BRACKET_ROUNDING for x in self.working(values)])

    def held(self, values: Floats) -> list[Flags]:
        """Hold what is at a limit or what the data could not move; then also pairs on a bound."""
        model, working = self.model, self.working(values)
        flags = np.isclose(working[:, None], model.limits, 1e-6, 1e-12).any(axis=1)
        means, spreads = self.marginals(values)
        unseen, fractions = means < _NEVER, means % 1
        flags[:, model.places] |= unseen[..., None]
        if model.family.scaled_index:
            # Any large dispersion fits a group that shows only two values, such as 0 and 1.
            excess = spreads**2 - fractions * (1 - fractions)
            flags[:, model.places[:, 1]] |= excess < _TWO_VALUED * spreads**2
        for place, (j, k) in enumerate(model.blank.pairs, model.pairs.start):
            flags[:, place] |= unseen[:, j] | unseen[:, k] | (working[:, place] == 0)
        # The likelihood need not be concave across the bound.
        more = flags.copy()
        more[self.on_bound(values), model.pairs] = True
        return [flags.ravel(), more.ravel()]

    def capped(self, values: Floats) -> Flags:
        """Flag each log(mu) that only reflects the cap at which its dispersion is held."""
        flags, places = np.zeros((self.k_groups, self.group_size), bool), self.model.places
        if self.model.family.scaled_index:
            low = self.model.limits[0, places[:, 1]]
            flags[:, places[:, 0]] = np.isclose(self.working(values)[:, places[:, 1]], low, 1e-6, 0)
        return flags.ravel()

    def without_errors(self, values: Floats) -> Flags:
        """Flag the values that are held, or that only reflect a held one."""
        return self.held(values)[0] | self.capped(values)

    def notes(self, values: Floats, groups: list[str], variables: Sequence[Hashable]) -> list[str]:
        """Explain capped dispersions, parameters without intervals, and dependence on its bound."""
        capped, labels = self.by_group(self.capped(values)), self.labels(variables)
        notes = [
            f"In {groups[group]} the dispersion of {labels[place][1]} has no finite optimum and is "
            "held at its cap, on which log_mu then depends: report the mean, which is right. "
            "family='negbin' suits a very dispersed count."
            for group, place in np.argwhere(capped)
        ]
        if self.held(values)[0].sum() > capped.sum():
            notes.append(
                "A count parameter without an interval is at its limit, or the data cannot move "
                "it: its group never shows the count, or the counts are too large for the Laplace "
                "kernel. Another family or kernel may suit better."
            )
        if bound := [groups[group] for group in np.flatnonzero(self.on_bound(values))]:
            notes.append(
                f"The dependence is on the kernel's bound in {', '.join(bound)}, so its interval "
                "there is a rough guide at best. The Gaussian copula has no such bound."
            )
        return notes

    def bounded(self, unbounded: Floats) -> Floats:
        """Cut intervals to the range that each parameter may take."""
        limits, values = self.model.limits.copy(), unbounded.copy()
        limits[0, self.model.places[:, 0]] = -np.inf
        self.by_group(values)[:] = np.clip(self.by_group(values), *limits)
        return values

    def displace(self, values: Floats, shifts: Floats) -> Floats:
        """Add rows of `shifts` to the values, to first order, keeping them valid."""
        model, working = self.model, self.working(values)
        jacobians = list(map(model.coordinates.working_jacobian, self.by_group(values)))
        steps = np.einsum("kij,nkj->nki", jacobians, self.by_group(shifts))
        if model.family.scaled_index:
            for k, x in enumerate(working):
                self._scale_dispersions(x, steps[:, k])
        # Where the data hardly pin a parameter down, a step may still end far from any count seen.
        for _ in range(_MOST_HALVINGS):
            moved = to_valid_values(model, working + steps).reshape(len(shifts), -1)
            wild = ~(self.means(moved) < _WILD * (self.largest_counts + 1)).all(axis=-1)
            if not wild.any():
                break
            steps[wild] /= 2
        return moved

    def _scale_dispersions(self, x: Floats, steps: Floats) -> None:
        """Let a group's steps scale each dispersion, and not add to it, with the mean unharmed.

        The index is the dispersion times log(mu), so a step that took the dispersion to 0 or below
        would leave an index that stands for another mean altogether.
        """
        margins = self.model.blank.margins(x, derivatives=True)
        for (index, place), margin in zip(self.model.places, margins, strict=True):
            by_index, by_dispersion = margin.mean().gradient[:, 0]
            factors = np.exp(np.clip(steps[:, place] / x[place], -_MOST_LOG_STEP, _MOST_LOG_STEP))
            bent = np.clip(x[place] * factors, *self.model.limits[:, place]) - x[place]
            steps[:, index] -= (bent - steps[:, place]) * by_dispersion / max(by_index, 1e-300)
            steps[:, place] = bent


def _checked_kernel(kernel: str | None, family: str, n_counts: int) -> str:
    """Return the kernel that joins some counts, refusing one that groups cannot use."""
    if kernel == "auto" or (kernel is None and n_counts > 1):
        raise ValueError(
            f"Groups of counts need a named kernel, one of {', '.join(map(repr, KERNELS))}; "
            "'auto' could choose another for each group. Fit several, and use sgdyn.compare."
        )
    require_choice("kernel", "independent" if kernel is None else kernel, KERNELS)
    if n_counts > MOST_COUNTS:
        raise ValueError(f"There are {n_counts} counts; the limit for groups is {MOST_COUNTS}.")
    if kernel == COPULA and n_counts > 2:
        raise ValueError(
            f"kernel={COPULA!r} has an exact likelihood for two counts only; there are {n_counts}. "
            "Use kernel='rank' or 'laplace'."
        )
    if kernel == "waiting_time" and family != "gamma_count":
        raise ValueError(f"kernel='waiting_time' needs family='gamma_count'; got {family!r}.")
    return kernel if kernel and n_counts > 1 else "independent"
