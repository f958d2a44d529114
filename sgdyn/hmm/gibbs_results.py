"""Results of the Gibbs sampler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd

from sgdyn._base.parallel import Progress
from sgdyn._base.randomness import as_generator
from sgdyn._base.saving import State
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn.hmm.analysis import mixing, quantities
from sgdyn.hmm.bayes.gibbs import DEFAULT_DRAWS, GibbsRecord
from sgdyn.hmm.bayes.marginal_likelihood import MarginalLikelihood, bridge
from sgdyn.hmm.bayes.posterior import Posterior
from sgdyn.hmm.bayes.prior import GroupPrior
from sgdyn.hmm.bayes.widening import widen_limits, widen_rule
from sgdyn.hmm.data.tiles import evenly_spaced
from sgdyn.hmm.homogeneity import HomogeneityTest
from sgdyn.hmm.mle import covariance, sandwich
from sgdyn.hmm.mle.clusters import stretch
from sgdyn.hmm.mle.covariance import Covariance
from sgdyn.hmm.report import group_plots
from sgdyn.hmm.report.prior_notes import prior_notes
from sgdyn.hmm.results import KEPT_BY_ALL, GroupResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The usual limits for rank-normalised R-hat and the effective sample size of four chains
MOST_R_HAT, LEAST_EFFECTIVE_DRAWS = 1.01, 400


class GibbsResults(GroupResults, kind="groups-gibbs"):
    """Results of `StrategicGroupHMM.fit_gibbs`.

    Estimates are posterior means. `bse` and the intervals are the posterior's standard deviations
    and equal-tailed limits, widened by default to allow for persistent firms; `draws` are never
    widened. Membership probabilities are averaged over up to 1,000 evenly spaced draws.

    Attributes
    ----------
    params, bse : Series
        In the data's units.
    llf : float
        The log-likelihood at the posterior mean.
    cov_type : {"cluster", "nonrobust"}
        Whether the intervals are widened.
    prior : GroupPrior
    burn, thin : int
        The sweeps discarded from each chain, and run for each kept draw.
    """

    _KEPT_WITHOUT_DATA = (*KEPT_BY_ALL, "_n_averaged", "_widening")
    _CODECS: ClassVar = {"_widening": (sandwich.Widening.to_saved, sandwich.Widening.from_saved)}
    is_bayesian = True

    def __init__(self, model: Any, record: GibbsRecord) -> None:
        self._record, self._draws = record, record.draws
        self.thin, self.burn, self.prior = record.thin, record.burn, record.prior
        # The (draw, value) of all chains together, without eta, which the likelihood lacks
        size = model.spec.emission.size + model.spec.rule.size
        self._pooled = record.draws.reshape(-1, record.draws.shape[-1])[:, :size]
        super().__init__(model, self._pooled.mean(axis=0), record.cov_type, record.n_jobs)

    @property
    def modes(self) -> pd.DataFrame:
        """The modes that the chains visited: their ``share`` of the draws, and groups' rows."""
        return self._mode_table({"share": self._record.modes["share"]}, self._record.modes["sizes"])

    def test_homogeneity(self, *args: Any, **kwargs: Any) -> HomogeneityTest:
        """Test one transition matrix against one a period, at the nearest maximum likelihood.

        The arguments and the result are those of `MLResults.test_homogeneity`.
        """
        nearest = self.model.fit(self.params, cov_type=self.cov_type, n_jobs=self._n_jobs)
        return nearest.test_homogeneity(*args, **kwargs)

    def bootstrap(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: the bootstrap belongs to the maximum-likelihood fit."""
        raise NotImplementedError(
            "A Gibbs result does not support bootstrap: its intervals come from the posterior. To "
            "resample the nearest maximum, call result.model.fit(result.params).bootstrap()."
        )

    @cached_property
    def draws(self) -> dict[str, Floats]:
        """Relabelled draws, each of shape (chain, draw, ...), in the data's units.

        The keys are ``means``, ``covariances``, ``transition``, ``initial`` and, where the
        model has them, ``eta``, ``slopes``, ``exit``, ``exit_slopes``, ``initial_slopes`` (against
        the first group), ``time_effects``, ``control_effects``, ``switching_effects`` and
        ``tail_df``. The t family has ``scales`` in place of ``covariances``.
        """
        model = self.model
        natural = self._parameters.natural(self._pooled).reshape(*self._draws.shape[:2], -1)
        emission, matrices = self._emission, self._rule.matrices(natural)
        draws = {
            "means": self._emission.means(natural).copy(),
            emission.matrix_name: emission.covariances(natural),
            "transition": (matrices if model.dynamics == "by_period" else matrices[:, :, 0]).copy(),
            "initial": self._rule.initial(natural).copy(),
        }
        if self._rule.for_sampling().origin:
            draws["eta"] = self._draws[..., -model.k_groups :].copy()
        if np.isfinite(self.tail_df):
            draws["tail_df"] = emission.df(natural).copy()
        time_effects, control_effects = quantities.effects(self._spec, natural)
        further = {"time_effects": time_effects, "control_effects": control_effects}
        further["switching_effects"] = emission.slopes(natural)
        further["slopes"] = self._rule.slopes(natural)
        further["initial_slopes"] = self._rule.first_slopes(natural)[:, :, 0]
        if self._rule.exit:
            further["exit"] = self._rule.exits(natural)[..., 1]
            further["exit_slopes"] = self._rule.exit_slopes(natural)[..., 1, :]
        return draws | {name: part.copy() for name, part in further.items() if part.size}

    @property
    def eta(self) -> pd.Series:
        """The distribution of a firm's group one period before its first row."""
        if not self._rule.for_sampling().origin:
            raise AttributeError(
                "Only dynamics='markov' has a period before the first, and only without "
                "covariates, exit, allowed_moves or another `initial`."
            )
        eta = self._draws[..., -self.model.k_groups :].mean(axis=(0, 1))
        return pd.Series(eta, self.model.groups, name="eta")

    @cached_property
    def _widening(self) -> sandwich.Widening | None:
        if not self._support:
            return None
        return sandwich.posterior_widening(self._likelihood, self._pooled, self._cluster_shares)

    def _factors(self, alpha: float = 0.05) -> Floats:
        """Return how many times as wide as the posterior's each value's interval is."""
        if not self._widening:
            return np.ones(len(self._values))
        return np.maximum(self._widening.factors * stretch(self._value_df, alpha), 1)

    @cached_property
    def _value_covariance(self) -> Covariance:
        if not self._widening:
            return covariance.of_draws(self._pooled)
        # Tests take Student's quantile themselves, so the errors leave it out.
        factors = self._factors() / stretch(self._value_df)
        return self._widening.correlations.scaled(self._pooled.std(axis=0, ddof=1) * factors)

    def _value_limits(self, alpha: float) -> Floats:
        if (key := f"limits {alpha}") not in self._cache:
            limits = np.quantile(self._pooled, [alpha / 2, 1 - alpha / 2], axis=0)
            if self._widening:
                parts = self._emission, self._rule
                limits = widen_limits(*parts, limits, self._values, self._factors(alpha))
                added = self._pooled.var(axis=0) * (self._widening.factors**2 - 1)
                limits[1] *= sandwich.skew_factors(parts[0], self._values, added, alpha)
            self._cache[key] = self._parameters.natural(limits)
        return self._cache[key]

    @cached_property
    def _plausible_tables(self) -> Floats:
        tables = self._pooled[:, self._emission.size :]
        if not self._widening:
            return tables
        return widen_rule(self._rule, tables, self._values, self._factors())

    def _plausible(self, count: int) -> Floats:
        draws = evenly_spaced(self._pooled, count)
        if not self._widening:
            return draws
        shifts = (draws - self._values) * self._factors()
        rules = widen_rule(self._rule, draws, self._values, self._factors())
        return np.hstack([self._emission.displace(self._values, shifts), rules])

    @cached_property
    def _n_averaged(self) -> int:
        return self._affordable(1000)

    @property
    def _averaged(self) -> Floats:
        return evenly_spaced(self._pooled, self._n_averaged)

    def _values_to_simulate(self, rng: np.random.Generator) -> Floats:
        return self._pooled[rng.integers(len(self._pooled))]

    def _weigh_differences(self, differences: Floats) -> dict[str, Floats]:
        return {"probability": (differences > 0).mean(axis=0)}

    def diagnostics(self, covariances: bool = True, *, disp: bool | None = None) -> pd.DataFrame:
        """Check the chains by rank-normalised split R-hat and effective sample sizes.

        Parameters
        ----------
        covariances : bool, default True
            Whether to include the covariances beside the means and the probabilities.
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        DataFrame
            Columns ``r_hat``, ``ess_bulk`` and ``ess_tail``, with one row a quantity.
        """
        positions = mixing.estimated(self._spec, covariances)
        table = mixing.diagnose(self._draws, positions, mixing.STATISTICS, self._n_jobs, disp)
        return table.set_axis(pd.Index(self._spec.value_names)[table.index])

    @cached_property
    def _mixing(self) -> pd.DataFrame:
        judged = mixing.judged(self._spec)
        return mixing.diagnose(self._draws, judged, ("r_hat", "ess_bulk"), self._n_jobs, False)

    @property
    def converged(self) -> bool:
        """Whether all but the covariances have R-hat at most 1.01 and 400 effective draws.

        Of more than 500 time effects, about 50 are judged. `diagnostics` has them all.
        """
        r_hat, effective = self._mixing.r_hat.max(), self._mixing.ess_bulk.min()
        return bool(r_hat <= MOST_R_HAT and effective >= LEAST_EFFECTIVE_DRAWS)

    def log_marginal_likelihood(
        self, *, rng: Seed = 0, n_jobs: int = -1, disp: bool | None = None
    ) -> MarginalLikelihood:
        """Estimate the log marginal likelihood by bridge sampling, in the data's units.

        Parameters
        ----------
        rng : int, Generator or RandomState, default 0
        n_jobs : int, default -1
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        MarginalLikelihood
            The pair of ``value`` and its Monte Carlo ``std_err``.
        """
        posterior, generator = self._posterior, as_generator(rng)
        with Progress(len(self._pooled), "Bridge sampling", disp) as progress:
            estimate = bridge(posterior, self._draws, generator, n_jobs, progress)
        to_units = float(self._spec.log_jacobian(self._panel).sum())
        return MarginalLikelihood(estimate.value + to_units, estimate.std_err)

    def plot_trace(
        self,
        names: Sequence[str] | None = None,
        fig: Figure | None = None,
        *,
        labels: Mapping[Any, str] | None = None,
    ) -> Figure:
        """Plot the chains' draws, each beside their distribution.

        Parameters
        ----------
        names : list of str, optional
            Rows of `diagnostics`. By default, the six means and probabilities that mix most slowly.
        fig : Figure, optional
        labels : dict, optional
            What to call the variables.

        Returns
        -------
        Figure
        """
        known = self._spec.value_names
        if names is None:
            names = [known[position] for position in self._mixing.ess_bulk.nsmallest(6).index]
        names = [names] if isinstance(names, str) else names
        if unknown := set(names) - set(known):
            raise ValueError(
                f"{unknown.pop()!r} is not a row of diagnostics(), such as {known[0]!r}."
            )
        positions = np.array([known.index(name) for name in names])
        draws = self._parameters.natural(self._pooled, positions)
        return group_plots.plot_trace(
            names, draws.T.reshape(-1, *self._draws.shape[:2]), fig, labels
        )

    def to_arviz(self) -> Any:
        """Return the draws for ArviZ, which must be installed.

        Returns
        -------
        xarray.DataTree or arviz.InferenceData
            Whichever the installed ArviZ works with; its ``posterior`` holds `draws`.
        """
        import arviz

        groups, variables = list(self.model.groups), list(self._sample.variables)
        coords = dict.fromkeys(["group", "from", "to"], groups)
        coords |= dict.fromkeys(["variable", "other_variable"], variables)
        dims = {
            "means": ["group", "variable"],
            "covariances": ["group", "variable", "other_variable"],
            "transition": ["from", "to"],
            "initial": ["group"],
            "eta": ["group"],
            "scales": ["group", "variable", "other_variable"],
            "slopes": ["from", "to", "covariate"],
            "exit": ["group"],
            "exit_slopes": ["group", "covariate"],
            "initial_slopes": ["group", "initial_covariate"],
            "switching_effects": ["group", "regressor", "variable"],
            "time_effects": ["period_of_effect", "variable"],
            "control_effects": ["control", "variable"],
        }
        sample = self._sample
        coords["covariate"] = list(sample.covariates.names)
        coords["initial_covariate"] = list(first.names if (first := self._rule.ends.first) else ())
        coords["regressor"] = list(sample.switching.names)
        coords["control"] = list(sample.controls.names)
        coords["period_of_effect"] = list(sample.period_labels().astype(str))
        if self.model.dynamics == "by_period":
            coords["period"] = list(self._sample.period_labels()[1:].astype(str))
            dims["transition"].insert(0, "period")
        posterior = arviz.dict_to_dataset(self.draws, coords=coords, dims=dims)
        # ArviZ 1 needs Python 3.12, so both of its containers are in use.
        if hasattr(arviz, "convert_to_datatree"):
            return arviz.convert_to_datatree(posterior)
        return arviz.convert_to_inference_data(posterior)

    @property
    def _posterior(self) -> Posterior:
        return Posterior(self._likelihood, self.prior, self._sample.center, self._sample.scale)

    def _can_reorder(self, order: Integers) -> bool:
        return super()._can_reorder(order) and self._posterior.has_even_prior

    def _reordered(self, model: Any, order: Integers) -> Self:
        modes = self._record.modes | {"sizes": self._record.modes["sizes"][:, order]}
        draws = self._draws[..., self._posterior.likelihood.permutation(order)]
        return type(self)(model, self._record._replace(draws=draws, modes=modes))

    def _describe_fit(self) -> tuple[dict[str, Any], list[str]]:
        chains, draws, _ = self._draws.shape
        facts: dict[str, Any] = {
            "Method": "Gibbs sampling",
            "Chains x draws": f"{chains} x {draws:,}",
            "Burn-in, thinning": f"{self.burn:,}, {self.thin}",
            "Largest R-hat": float(self._mixing.r_hat.max()),
            "Smallest bulk ESS": round(np.nan_to_num(self._mixing.ess_bulk.min())),
            "Log-lik. at mean": self.llf,
            "Prior's units": "standardised" if self.prior.standardize else "the data's",
            "Intervals": "widened" if self._support else "the posterior's",
        }
        notes = []
        if not self.converged:
            notes.append(
                f"THE CHAINS HAVE NOT MIXED: R-hat should be at most {MOST_R_HAT} and the "
                f"effective sample size at least {LEAST_EFFECTIVE_DRAWS}. Before reporting these "
                f"estimates, try draws={max(draws, DEFAULT_DRAWS)}, thin={4 * self.thin}, or fewer "
                "groups."
            )
        if (n_modes := np.count_nonzero(self._record.modes["share"] >= 0.01)) > 1:
            notes.append(
                f"The estimates average over {n_modes} modes of the posterior; see `modes`."
            )
        if self._support:
            factors = self._factors()[self._parameters.free]
            notes.append(
                f"Intervals allow for persistence: the posterior's are widened {factors.min():.2f} "
                f"to {factors.max():.2f} times (median {np.median(factors):.2f}, at the 95% "
                f"level), to match errors clustered by {self._support.description}. `draws` are "
                "not widened, and cov_type='nonrobust' gives their intervals."
            )
        return facts, [*notes, *prior_notes(self._spec, self.prior, self._values, self._sizes)]

    def _state(self) -> State:
        return super()._state() | {"fit": self._record._asdict() | {"prior": vars(self.prior)}}

    @classmethod
    def _from_format_1(cls, state: State) -> State:
        """Keep the intervals unwidened, as format 1 had no others."""
        state["fit"] |= {"cov_type": "nonrobust", "prior": state["prior"]}
        return super()._from_format_1(state)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        fit = state["fit"] | {"prior": GroupPrior(**state["fit"]["prior"])}
        return cls(cls.model_class.from_saved(state["model"]), GibbsRecord(**fit))
