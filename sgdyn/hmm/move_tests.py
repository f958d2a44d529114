"""Tests of one covariate, or of a break at a known date, over all the moves at once.

Moves are rare, and Wald's statistic then shrinks as an effect grows. So the model is refitted with
and without the covariate, and the likelihood ratio is referred to its distribution under dependent
rows: a weighted sum of chi-squares, whose mean and variance are matched (Rao and Scott 1984).
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import eigvalsh
from scipy.special import chdtrc

from sgdyn._base.checks import show
from sgdyn._base.parallel import Progress
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Table, hypothesis_table
from sgdyn._base.types import Flags, Floats
from sgdyn.hmm.analysis.matching import read_period
from sgdyn.hmm.analysis.transition_effects import named_after
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.logit import with_covariates
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.regressors import RegressorUnits
from sgdyn.hmm.mle import em, sandwich
from sgdyn.hmm.mle.clusters import Shares
from sgdyn.hmm.mle.covariance import is_known
from sgdyn.hmm.mle.curvature import invert_information
from sgdyn.hmm.mle.ml_record import MAXITER

# The ratio is read to three decimals, which needs fewer digits than the estimates do.
_TOLERANCE = 1e-6
# A slope that keeps this share of the penalty's own variance belongs to a move that no firm made.
_ALL_PENALTY = 0.95
_DIGITS = 15  # of a probability, so that one at the kernels' floor shows as 0
_BREAK = "after the break"  # the name of the dummy, among the covariates


@dataclass(frozen=True, repr=False)
class MovesTest(PrintsSummary):
    """The test that a covariate, or a date, changes the chance of no move.

    Attributes
    ----------
    tests : DataFrame
        One row a hypothesis: the likelihood ``ratio``; the ``statistic``, which is the ratio scaled
        for persistent firms; its degrees of freedom ``df``, fewer than the number of ``slopes``
        where some moves are never made; and the ``pvalue``.
    before, after : DataFrame or None
        In a test for a break, the transition matrix on each side, at any covariates' means.
        With ``exit=True`` a last column has the chance of leaving.
    """

    tests: pd.DataFrame
    title: str
    notes: tuple[str, ...] = ()
    before: pd.DataFrame | None = None
    after: pd.DataFrame | None = None

    def _entry(self, column: str) -> Any:
        return float(self.tests[column].iloc[0]) if len(self.tests) == 1 else self.tests[column]

    @property
    def statistic(self) -> Any:
        """The chi-square statistic; a Series if there are several hypotheses."""
        return self._entry("statistic")

    @property
    def df(self) -> Any:
        """Its degrees of freedom."""
        return self._entry("df")

    @property
    def pvalue(self) -> Any:
        """Its p-value."""
        return self._entry("pvalue")

    def summary(self) -> Summary:
        """Return the table "tests", and for a break "before" and "after"."""
        tests = hypothesis_table(self.tests, self.title)
        formats = {**tests.formats, "ratio": ".3f"}
        tables = [replace(tests, headers={**tests.headers, "ratio": "LR"}, formats=formats)]
        for name, matrix in (("before", self.before), ("after", self.after)):
            if matrix is not None:
                title = f"Moves {name} the break"
                tables.append(Table(matrix, title, name, format=".3f", corner="from / to"))
        method = (
            "The statistic is the likelihood ratio, scaled to allow for persistent firms. A move "
            "that no firm made adds no degree of freedom."
        )
        return Summary(tables, [*self.notes, method])


class _Fit(NamedTuple):
    """A maximum of the penalised likelihood under some transition covariates."""

    likelihood: PanelLikelihood
    values: Floats
    height: float

    @property
    def names(self) -> pd.Index:
        """The names of the rule's values."""
        return pd.Index(self.likelihood.rule.names(range(self.likelihood.k_groups)))


def _climb(start: _Fit, names: pd.Index, by_step: Floats, progress: Progress) -> _Fit:
    """Refit with other standardised covariates. New slopes start at 0."""
    old = start.likelihood
    rule = with_covariates(old.rule, list(names), np.ones(len(names)))
    likelihood = replace(old, panel=old.panel.with_covariates(by_step), rule=rule)
    values = np.r_[start.values[: old.emission.size], rule.embed(old.rule, start.values)]
    values = rule.off_zero(values)
    with likelihood.threaded(guarded=True) as engine:
        run = em.Climber(likelihood, engine, progress.silent()).polish(values, MAXITER, _TOLERANCE)
    if not np.isfinite(run.loglike):
        raise ValueError("A group collapses in one of the two models, so they cannot be compared.")
    progress.advance()
    return _Fit(likelihood, run.values, run.loglike)


def _covariances(fit: _Fit, progress: Progress) -> Floats:
    """Return the covariance of the rule's values if rows are independent, and if only firms are."""
    likelihood, values, _ = fit
    with likelihood.at(values) as engine:
        trials = likelihood.rule.counts(engine.expect()[1]).sum(axis=1)
    curvature = invert_information(likelihood, values, trials)
    if not is_known(curvature.inverse):
        raise ValueError("The estimates are not at a maximum, so they have no tests.")
    shares = Shares(likelihood, values, likelihood.membership(values).smoothed)
    clustered = sandwich.clustered(likelihood, values, curvature, shares)
    progress.advance()
    of_rule, both = np.arange(likelihood.emission.size, len(values)), (curvature.inverse, clustered)
    return np.array([each.mapped(curvature.moving).among(of_rule) for each in both])


def _test(full: _Fit, covariances: Floats, restricted: _Fit) -> dict[str, float]:
    """Test the slopes that only the `full` fit has."""
    by_penalty = np.diag(covariances[0]) * full.likelihood.rule.ridge
    slopes = ~full.names.isin(restricted.names) & (by_penalty > 0)
    tested = np.flatnonzero(slopes & (by_penalty < _ALL_PENALTY))
    ratio = max(2 * (full.height - restricted.height), 0.0)
    statistic, df, pvalue = 0.0, 0.0, 1.0
    if len(tested):
        plain, clustered = covariances[:, tested[:, None], tested]
        weights = eigvalsh(clustered, plain)
        # Chance makes some weights small, and the ratio is never scaled up for that.
        scale = max(weights @ weights / weights.sum(), 1)
        statistic, df = ratio / scale, max(weights.sum() / scale, 1)
        pvalue = float(chdtrc(df, statistic))
    test = {"statistic": statistic, "df": df, "pvalue": pvalue}
    return test | {"ratio": ratio, "slopes": int(slopes.sum())}


def _hypotheses(spec: GroupSpec, wanted: Any) -> dict[Hashable, Flags]:
    """Flag for each covariate to be tested the columns that it enters."""
    names = spec.sample.covariates.names

    def entered(name: Hashable) -> Flags:
        # A formula respaces its terms.
        same = names.astype(str).str.replace(" ", "") == str(name).replace(" ", "")
        return named_after(names, pd.Index([name])) | same

    if wanted is None:
        terms = spec.formulas.get("covariates")
        read = terms.columns_read(list(names)) if terms else []
        # A column that enters one term alone, as each of a ratio's does, goes by that term's name.
        shared = {name: entered(name) for name in read if entered(name).sum() > 1}
        covered = np.any([np.zeros(len(names), dtype=bool), *shared.values()], axis=0)
        found = shared | {name: names == name for name in names[~covered]}
        return dict(sorted(found.items(), key=lambda item: item[1].argmax()))
    wanted = list(wanted) if isinstance(wanted, list | tuple | pd.Index) else [wanted]
    for name in wanted or [wanted]:
        if not wanted or not entered(name).any():
            raise ValueError(f"{show(name)} is not among the transition covariates, {list(names)}.")
    return {name: entered(name) for name in wanted}


def test_covariates(
    spec: GroupSpec,
    likelihood: PanelLikelihood,
    values: Floats,
    wanted: Any,
    grouping: Flags,
    disp: bool | None,
) -> MovesTest:
    """Test each covariate in turn; `grouping` flags those that are grouping variables too."""
    hypotheses, names = _hypotheses(spec, wanted), spec.sample.covariates.names
    by_step, rows = likelihood.panel.covariates, []
    with Progress(2 + len(hypotheses), "Refits and errors", disp) as progress:
        full = _climb(_Fit(likelihood, values, np.nan), names, by_step, progress)
        covariances = _covariances(full, progress)
        for dropped in hypotheses.values():
            restricted = _climb(full, names[~dropped], by_step[:, ~dropped], progress)
            rows.append(_test(full, covariances, restricted))
    notes = [
        f"{name} is a grouping variable too, so it predicts moves because firms near a boundary "
        "cross it."
        for name, dropped in hypotheses.items()
        if grouping[dropped].any()
    ]
    table = pd.DataFrame(rows, pd.Index(list(hypotheses), name="covariate"))
    return MovesTest(table, "No effect on any move" + " or on exit" * spec.moves.exit, tuple(notes))


def _moves_at(fit: _Fit, covariates: Floats, groups: pd.Index) -> pd.DataFrame:
    """Return the transition matrix at some covariates, and beside it any chance of exit."""
    rule, values = fit.likelihood.rule, fit.values
    matrix = rule.matrices_at(values, np.ones(1, dtype=int), covariates[None])[0]
    table = pd.DataFrame(matrix, groups.rename("from"), groups.rename("to"))
    if rule.exit:
        odds = rule.exits(values) * np.exp(rule.exit_slopes(values) @ covariates)
        table.insert(len(groups), "exit", odds[:, 1] / odds.sum(axis=1), allow_duplicates=True)
    return table.round(_DIGITS)


def test_break(
    spec: GroupSpec,
    panel: Panel,
    likelihood: PanelLikelihood,
    values: Floats,
    time: Hashable,
    disp: bool | None,
) -> MovesTest:
    """Test a dummy that marks the moves into a period and into all later ones."""
    if spec.k_groups < 2 or spec.dynamics != "markov":
        raise ValueError("test_break needs at least two groups, and dynamics='markov'.")
    if spec.moves.initial == "stationary":
        raise ValueError(
            "test_break does not go with initial='stationary', which needs one matrix."
        )
    first, tiled = read_period(panel, time, "time", 2), likelihood.panel
    names, label = spec.sample.covariates.names, spec.sample.period_labels(np.array([first]))[0]
    # A step's covariates govern the move out of it.
    dummy = 1.0 * (tiled.period_of_step >= first - 1)
    leaving = np.delete(np.column_stack([tiled.covariates, dummy]), tiled.last_steps, axis=0)
    try:
        units = RegressorUnits.of(
            names.append(pd.Index([_BREAK])), leaving, "covariates", len(names) + 1
        )
    except ValueError:
        raise ValueError(
            f"A break at {label} cannot be tested: no firm can be seen moving on one side of it, "
            "or the transition covariates already mark it."
        ) from None
    center, scale = units.center[-1], units.scale[-1]
    by_step = np.column_stack([tiled.covariates, (dummy - center) / scale])
    with Progress(4, "Refits and errors", disp) as progress:
        restricted = _climb(_Fit(likelihood, values, np.nan), names, tiled.covariates, progress)
        full = _climb(restricted, units.names, by_step, progress)
        # The dummy may have led to other groups, which suit the model without it as well.
        back = _climb(full, names, tiled.covariates, progress)
        covariances = _covariances(full, progress)
    restricted = max(restricted, back, key=lambda fit: fit.height)
    sides = np.zeros((2, len(units)))
    sides[:, -1] = (np.arange(2) - center) / scale
    before, after = (_moves_at(full, side, spec.groups) for side in sides)
    table = pd.DataFrame([_test(full, covariances, restricted)], pd.Index([label], name="break"))
    note = f"The moves after the break are those into {label} and later."
    note += " Exit is tested too; the moves are those of firms that remain." * spec.moves.exit
    return MovesTest(table, "The same moves before and after", (note,), before, after)
