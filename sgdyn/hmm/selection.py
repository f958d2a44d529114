"""Choosing the number of groups, and among rival dynamics, covariances and families."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import call
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_integer
from sgdyn._base.parallel import Progress, run_tasks
from sgdyn._base.randomness import as_generator
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Sentences, Table
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn._base.wording import counted
from sgdyn._native import hmm_kernels
from sgdyn.hmm.analysis.residuals import first_autocorrelation
from sgdyn.hmm.bayes.prior import GroupPrior
from sgdyn.hmm.components.support import require_support
from sgdyn.hmm.existence.distinct import find_distinct
from sgdyn.hmm.existence.verdict import GroupTest
from sgdyn.hmm.ml_results import MLResults
from sgdyn.hmm.mle.folds import held_out
from sgdyn.hmm.mle.ml_record import CollapseError, MLRecord, find_maxima
from sgdyn.hmm.model import StrategicGroupHMM
from sgdyn.hmm.report.criteria import CRITERIA, plot_criteria, spell
from sgdyn.hmm.report.group_summary import NOTABLE_AUTOCORRELATION

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class GroupSelection(PrintsSummary):
    """Rival group models side by side.

    Attributes
    ----------
    table : DataFrame
        One row a model: whether it is the best by BIC of those with the ``recommended`` number of
        groups; ``llf``, ``n_params``, ``aic``, ``bic`` and ``icl``; ``typology``, BIC on the
        effective number of rows, which are fewer if firms persist; ``heldout``, the log-likelihood
        of firms left out of the fit, with ``heldout_se``, the standard error of its distance from
        the best; ``log_marginal`` and its Monte Carlo error ``log_marginal_se``, if asked for; the
        ``smallest_group``'s rows; and the largest residual ``autocorrelation``.
        A model that the data do not support has only missing values.
    results : dict
        The fits, under the table's labels.
    notes : list of str
    test : GroupTest
        The test for distinct groups, from a fit with those groups if there is one.
    """

    table: pd.DataFrame
    results: dict[Any, MLResults]
    notes: list[str]
    test: GroupTest

    @property
    def recommended(self) -> int:
        """The number of distinct groups, which is 1 for one population.

        It rests on the rows alone, and need not be among the numbers that were fitted. It is also 1
        if the rows are too few to tell; the test's p-value is then NaN. Categorical variables alone
        have no such test, and get the number that BIC prefers.
        """
        return _recommend(self.test, self.results)

    @property
    def typology(self) -> int | None:
        """The number of groups, two or more, that describes the firms best.

        It is `recommended` if there are distinct groups, and None if there is no such fit.
        """
        if self.recommended > 1:
            return self.recommended
        scores = self.table.typology.dropna().groupby("k_groups").min().loc[2:]
        return int(scores.idxmin()) if len(scores) else None

    @property
    def _advice(self) -> list[str]:
        """Say what to use, a sentence to a line."""
        evidence, sizes = self.test.evidence, self.table.llf.dropna().index.unique("k_groups")
        if _lacks_numbers(self.results):
            groups = counted(self.recommended, "group")
            return [f"Recommended: {groups}, by BIC.", "Categories alone have no test for groups."]
        if self.recommended > 1:
            lines = [f"Recommended: {self.recommended} groups, which are distinct ({evidence})."]
            if self.recommended not in sizes:
                lines.append("That number is not among the fits below.")
            elif not self.test.distinct:
                lines.append("The fit below finds other groups: try time effects or family='t'.")
            return lines
        lines = [f"Recommended: 1 group. No distinct groups were found ({evidence})."]
        subject = "this one population"
        if untested := self.test.untested:
            lines = [f"The numeric means show no distinct groups ({evidence})."]
            lines, subject = [*lines, f"That leaves {untested} untested."], "the firms"
        if np.isnan(self.test.pvalue):
            lines, subject = [f"Whether groups are distinct is unknown ({evidence})."], "the firms"
        if self.typology:
            edge = ", the most that were fitted" * bool(self.typology == sizes.max())
            lines.append(f"The best typology of {subject} has {self.typology} groups{edge}.")
        return lines

    @property
    def best(self) -> dict[str, Any]:
        """The label of the model that each criterion prefers."""
        table = self.table.dropna(axis=1, how="all")
        return {
            name: (table[name] * sign).idxmax()
            for name, (_, sign) in CRITERIA.items()
            if name in table
        }

    def summary(self, title: str = "Choice of a group model") -> Summary:
        """Return the recommendation, and the table with each criterion's choice starred."""
        best, table = self.best, self.table
        criteria = Table(
            table[["n_params", "llf", *best]],
            name="criteria",
            headers={"n_params": "par.", "llf": "log-lik."} | {x: CRITERIA[x][0] for x in best},
            formats=dict.fromkeys(["llf", *best], ".1f"),
            labels=[spell(label) + " <" * chosen for label, chosen in table.recommended.items()],
            corner="groups",
            marks={(label, name): "*" for name, label in best.items()},
        )
        index = self.table.index
        key = "< recommended. " * bool(self.table.recommended.any())
        notes = [f"{key}* the best by that criterion.", *self.notes]
        sizes = index.get_level_values("k_groups")
        at_edge = [
            CRITERIA[name][0] for name in best if sizes[index.get_loc(best[name])] == sizes.max()
        ]
        if at_edge and sizes.nunique() > 1:
            notes.append(f"By {', '.join(at_edge)} the best number of groups is the largest tried.")
        if self.recommended == 1 and self.typology:
            notes.append(
                "The typology is the best of two or more groups by BIC, once every "
                f"{self.test.design_effect:.1f} rows of a firm count as one."
            )
        if (least := self.table.autocorrelation.min()) > NOTABLE_AUTOCORRELATION:
            notes.append(
                f"Residual autocorrelation is at least {least:.2f} in every model. Extra groups "
                "then stand in for lasting differences between firms, so the criteria overstate "
                "the number of groups."
                + " The recommendation allows for that."
                * (not _lacks_numbers(self.results))
            )
        return Summary([Sentences(self._advice, title), criteria, *self._errors()], notes)

    def _errors(self) -> list[Table]:
        labels = {
            "heldout_se": "held-out, from the best",
            "log_marginal_se": "log marg., Monte Carlo",
        }
        errors = self.table.filter(list(labels)).dropna(how="all")
        table = Table(
            errors,
            "Standard errors",
            "errors",
            headers=labels,
            formats=dict.fromkeys(labels, ".2f"),
            labels=list(map(spell, errors.index)),
            corner="groups",
        )
        return [table] if errors.size else []

    def plot(self, fig: Figure | None = None) -> Figure:
        """Plot each criterion against the number of groups, with its choice circled.

        The title gives the recommended number, which a line marks in each panel.

        Parameters
        ----------
        fig : Figure, optional

        Returns
        -------
        Figure
        """
        advice = "\n".join(self._advice)
        return plot_criteria(self.table, self.best, self.recommended, advice, fig)


def _lacks_numbers(results: dict[Any, MLResults]) -> bool:
    return not next(iter(results.values())).model.spec.emission.n_numeric


def _recommend(test: GroupTest, results: dict[Any, MLResults]) -> int:
    if _lacks_numbers(results):
        return min(results.values(), key=lambda result: result.bic).model.k_groups
    return test.n_distinct


def select_groups(
    model: StrategicGroupHMM,
    k_groups: int | Iterable[int] = range(1, 7),
    *,
    dynamics: str | Iterable[str] | None = None,
    covariance: str | Iterable[str] | None = None,
    family: str | Iterable[str] | None = None,
    folds: int = 5,
    marginal_likelihood: bool = False,
    prior: GroupPrior | None = None,
    rng: Seed = 0,
    n_jobs: int = -1,
    disp: bool | None = None,
) -> GroupSelection:
    """Recommend a number of groups, and fit several numbers and rival structures.

    Parameters
    ----------
    model : StrategicGroupHMM
        Gives the data, and the options that are not varied.
    k_groups : int or iterable of int, default 1 to 6
    dynamics, covariance, family : str or list of str, optional
        Rivals to cross with `k_groups`. A list adds a level to the table's index. The families
        must be all of counts, or all continuous.
    folds : int, default 5
        Firms are split into this many parts, and each is scored under a search on the others, which
        begins at the whole panel's best maxima. 0 skips that.
    marginal_likelihood : bool, default False
        Also run the Gibbs sampler and bridge sampling for each model.
    prior : GroupPrior, optional
        The prior for that.
    rng : int, Generator or RandomState, default 0
        Each fit is the one that ``fit`` gives with it. The recommendation does not depend on it.
    n_jobs : int, default -1
    disp : bool, optional
        Whether to show progress.

    Returns
    -------
    GroupSelection
        With ``recommended``, ``typology``, ``table``, ``results``, ``best``, ``summary()`` and
        ``plot()``.
    """
    if not isinstance(model, StrategicGroupHMM):
        raise TypeError("select_groups takes a StrategicGroupHMM; for a result, pass its .model.")
    given = {"k_groups": k_groups, "dynamics": dynamics, "covariance": covariance, "family": family}
    rivals, varied = _rival_models(model, given)
    for rival in rivals.values() if marginal_likelihood else ():
        require_support(["fit_gibbs"], rival.family, rival.dynamics)
    generator = as_generator(rng)
    untouched = copy.deepcopy(generator)
    n_firms = model.observed.likelihood.panel.n_firms
    folds = min(require_integer("folds", folds, 0), n_firms)
    folds *= folds > 1
    fold_of_firm = generator.permutation(n_firms) % max(folds, 1)

    rows: dict[Any, dict[str, float]] = {}
    fits, notes = {}, []
    with Progress(len(rivals) * (1 + folds), "Fits", disp) as progress:
        for (label, rival), seed in zip(rivals.items(), generator.spawn(len(rivals)), strict=True):
            try:
                fit_rng = copy.deepcopy(untouched)
                record, maxima = find_maxima(rival.spec, rival.observed, fit_rng, n_jobs, False)
            except CollapseError as error:
                rows[label] = {"n_params": rival.nparams}
                notes.append(f"{spell(label)}: {error}")
                progress.advance(1 + folds)
                continue
            result = MLResults(rival, record)
            fits[label], rows[label] = (
                _Rival(result, maxima, seed.spawn(folds)),
                _row(result, record),
            )
            if not result.converged:
                notes.append(f"{spell(label)}: the fit has not converged.")
            if marginal_likelihood:
                draws = rival.fit_gibbs(prior=prior, rng=seed, n_jobs=n_jobs, disp=False)
                evidence = draws.log_marginal_likelihood(rng=seed, n_jobs=n_jobs, disp=False)
                rows[label] |= {"log_marginal": evidence.value, "log_marginal_se": evidence.std_err}
                if not draws.converged:
                    notes.append(f"{spell(label)}: the chains behind log marg. have not mixed.")
            progress.advance()
        if not fits:
            raise CollapseError(" ".join(notes))
        scores = _cross_validate(fits, fold_of_firm, n_jobs, progress) if folds else {}

    results = {label: fit.result for label, fit in fits.items()}
    test = _test_groups(list(results.values()))
    table = pd.DataFrame(rows.values(), pd.Index(list(rows)).set_names(varied))
    return GroupSelection(_with_verdicts(table, scores, results, test), results, notes, test)


def _rival_models(
    model: StrategicGroupHMM, given: dict[str, Any]
) -> tuple[dict[Any, StrategicGroupHMM], list[str]]:
    """Return a labelled model for each mix of some options, and the options that labels hold."""
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(sizes := options["k_groups"], Iterable):
        most = hmm_kernels.MOST_GROUPS
        options["k_groups"] = [require_integer("k_groups", k, 1, most) for k in sizes]
    varied = [
        name for name, value in options.items() if name == "k_groups" or not np.isscalar(value)
    ]
    choices = [
        [value] if np.isscalar(value) else dict.fromkeys(value) for value in options.values()
    ]
    rivals = {}
    for choice in product(*choices):
        rival = model.with_options(**dict(zip(options, choice, strict=True)))
        label = tuple(getattr(rival, name) for name in varied)
        rivals[label if len(label) > 1 else label[0]] = rival
    if not rivals:
        raise ValueError("There is no model to fit: k_groups, or a list of rivals, is empty.")
    if len({rival.has_density for rival in rivals.values()}) > 1:
        raise ValueError(
            "family mixes a density with the probabilities of counts, whose likelihoods cannot be "
            "compared. Give 'normal' and 't', or count families."
        )
    return rivals, varied


class _Rival(NamedTuple):
    """A rival's fit, the maxima from which its folds are searched, and each fold's generator."""

    result: MLResults
    maxima: list[Floats]
    generators: list[np.random.Generator]


def _cross_validate(
    fits: dict[Any, _Rival], fold_of_firm: Integers, n_jobs: int, progress: Progress
) -> dict[Any, Floats]:
    """Return each model's log-likelihood of each firm, under a fit without the firm's fold.

    The folds of all models are one queue, the longest first, so that no thread waits for another.
    The test for distinct groups needs one thread only, and is worked out beside them.
    """
    labels = sorted(fits, key=lambda label: -fits[label].result.model.nparams)
    models = [fits[label].result.model for label in labels]
    panel, spec = models[0].observed.likelihood.panel, models[0].spec
    tasks: list[Callable[[], Any]] = []
    tasks.append(partial(find_distinct, panel, spec.emission, spec.time_effects))
    for label, model in zip(labels, models, strict=True):
        score = partial(held_out, model.observed.likelihood, fits[label].maxima, progress)
        tasks += [
            partial(score, np.flatnonzero(fold_of_firm == number), generator)
            for number, generator in enumerate(fits[label].generators)
        ]
    by_fold = iter(run_tasks(call, tasks, n_jobs)[1:])
    scores = {}
    for label, model in zip(labels, models, strict=True):
        scores[label] = model.spec.log_jacobian(model.observed.panel)
        for number in range(len(fits[label].generators)):
            scores[label][fold_of_firm == number] += next(by_fold)
    return scores


def _with_verdicts(
    table: pd.DataFrame, scores: dict[Any, Floats], results: dict[Any, MLResults], test: GroupTest
) -> pd.DataFrame:
    """Add the columns that rest on all the fits together."""
    nobs = next(iter(results.values())).nobs
    penalty = table.n_params * np.log(max(nobs / test.design_effect, 2))
    table = table[sorted(table, key=lambda name: name != "llf")]
    table.insert(
        list(table).index("icl") + 1, "typology", penalty - 2 * table.llf / test.design_effect
    )
    if scores:
        leader = max(scores.values(), key=lambda firms: np.nan_to_num(firms.sum(), nan=-np.inf))
        by_firm = np.array([scores.get(label, np.nan * leader) for label in table.index])
        table["heldout"] = by_firm.sum(axis=1)
        table["heldout_se"] = np.sqrt(len(leader)) * np.std(by_firm - leader, axis=1, ddof=1)
    bic = table.bic.where(table.index.get_level_values("k_groups") == _recommend(test, results))
    decided = _lacks_numbers(results) or not np.isnan(test.pvalue)
    table.insert(0, "recommended", (bic.rank(method="first") == 1) & decided)
    return table


def _test_groups(results: list[MLResults]) -> GroupTest:
    """Return the test of the best fit by BIC, among those with the distinct number if any has."""
    ranked = sorted(results, key=lambda result: result.bic)
    test = ranked[0].test_groups()
    matching = (result for result in ranked if result.model.k_groups == test.n_distinct > 1)
    return next(matching, ranked[0]).test_groups()


def _row(result: MLResults, record: MLRecord) -> dict[str, float]:
    likelihood = replace(result.model.observed.likelihood, n_jobs=record.n_jobs)
    correlations, _ = first_autocorrelation(likelihood, record.values)
    return {
        "llf": result.llf,
        "n_params": len(result.params),
        "aic": result.aic,
        "bic": result.bic,
        "icl": result.icl,
        "smallest_group": result.sizes.min(),
        "autocorrelation": np.fmax.reduce(correlations),
    }
