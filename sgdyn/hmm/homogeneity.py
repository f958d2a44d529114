"""The likelihood-ratio test of one transition matrix against one a period."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from sgdyn._base.parallel import Progress, run_tasks
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import hypothesis_table
from sgdyn._base.types import Floats
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.transitions import ByPeriod, Markov
from sgdyn.hmm.mle import em
from sgdyn.hmm.mle.resample import simulate_panel

# The chi-square approximation needs about this many expected moves of each kind in each period.
_LEAST_EXPECTED_MOVES = 10
# EM's limits. Only the log-likelihood is used, and statistics within `_TIE` count as equal.
_MOST_ITERATIONS, _TOLERANCE, _TIE = 1000, 1e-5, 1e-3


class _Outcome(NamedTuple):
    statistic: float
    pvalue: float
    df: int
    method: str


class HomogeneityTest(PrintsSummary, _Outcome):
    """The test that the transition matrix is the same in every period.

    Attributes
    ----------
    statistic, pvalue : float
        Twice the gain in log-likelihood from one matrix a period, and its p-value.
    df : int
        The number of restrictions.
    method : {"chi2", "bootstrap"}
        Where the p-value comes from.
    """

    def summary(self) -> Summary:
        """Return the test as a table."""
        row = {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue}
        title = "Likelihood ratio test of one transition matrix for all periods"
        note = "Some moves are too rare for the chi-square, so the p-value comes from simulation."
        table = hypothesis_table({"against one a period": row}, title, "LR")
        return Summary([table], [note] if self.method == "bootstrap" else [])


def test_homogeneity(
    likelihood: PanelLikelihood,
    values: Floats,
    nrep: int,
    rng: np.random.Generator,
    progress: Progress,
) -> HomogeneityTest:
    """Test at a fit of either model, by simulation if moves are too rare for the chi-square."""
    rule, k = likelihood.rule, likelihood.k_groups
    pooled = replace(likelihood, rule=rule.like(Markov))
    start = _blurred(likelihood, values, pooled.rule)
    null, alternative = _fit_both(pooled, start, progress)
    if not np.isfinite(alternative.loglike):
        raise ValueError("A group collapses in one of the two models, so they cannot be compared.")
    penalised = likelihood.loglike(values) - rule.penalty(values)
    statistic = 2 * (max(alternative.loglike, penalised) - null.loglike)

    panel = likelihood.panel
    arriving = np.flatnonzero(~panel.is_first & panel.observed)
    smoothed = pooled.membership(null.values).smoothed[arriving - 1]
    at_risk = np.array([np.bincount(panel.period_of_step[arriving], by) for by in smoothed.T]).T
    at_risk = at_risk[at_risk.sum(axis=1) > 0]
    df = (len(at_risk) - 1) * (int(rule.moves.sum()) - k)
    expected = at_risk[:, :, None] * pooled.rule.matrices(null.values)
    if expected[:, rule.moves].min() >= _LEAST_EXPECTED_MOVES:
        return HomogeneityTest(statistic, float(chdtrc(df, statistic)), df, "chi2")

    replicate = partial(_replicate, pooled, null.values, progress)
    simulated = np.array(run_tasks(replicate, rng.spawn(nrep), likelihood.n_jobs))
    # A replication that collapsed counts against rejecting.
    pvalue = (1 + np.count_nonzero(~(simulated < statistic - _TIE))) / (1 + nrep)
    return HomogeneityTest(statistic, float(pvalue), df, "bootstrap")


def _blurred(likelihood: PanelLikelihood, values: Floats, rule: Markov) -> Floats:
    """Return a start under another rule, with no probability at 0."""
    table = rule.smoothed(rule.embed(likelihood.rule, values), 99)
    return np.r_[values[: likelihood.emission.size], table]


def _fit_both(pooled: PanelLikelihood, start: Floats, progress: Progress) -> tuple[em.Run, em.Run]:
    def climb(likelihood: PanelLikelihood, values: Floats) -> em.Run:
        climber = em.Climber(likelihood, likelihood.engine(guarded=True), progress)
        return climber.accelerate(values, _MOST_ITERATIONS, _TOLERANCE)

    null = climb(pooled, start)
    varying = replace(pooled, rule=pooled.rule.like(ByPeriod))
    return null, climb(varying, _blurred(pooled, null.values, varying.rule))


def _replicate(
    pooled: PanelLikelihood, values: Floats, progress: Progress, rng: np.random.Generator
) -> float:
    simulated = simulate_panel(pooled, values, rng)[0]
    null, alternative = _fit_both(simulated, _blurred(pooled, values, pooled.rule), progress)
    progress.advance()
    return 2 * (alternative.loglike - null.loglike) if np.isfinite(alternative.loglike) else np.nan
