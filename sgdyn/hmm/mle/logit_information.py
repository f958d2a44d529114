"""The logits' part of the scores and of the Hessian."""

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.choice import LogitChoice
from sgdyn.hmm.components.ends import fates
from sgdyn.hmm.components.likelihood import Arrivals, PanelLikelihood


def _design(logit: LogitChoice, values: Floats, covariates: Floats) -> tuple[Integers, Floats]:
    """Return the (source, target, term) places of the values, and each row's regressors of them."""
    columns = np.dstack([logit.table, logit.slopes])
    regressors = np.empty((len(covariates), *columns.shape))
    regressors[..., 0] = logit.per_probability(1, values)
    regressors[..., 1:] = covariates[:, None, None, : logit.slopes.shape[2]]
    return columns, regressors


class LogitTerms:
    """The derivatives of the log-probabilities of the moves into some steps.

    The values of the move from j to l are its entry in the table and its slopes. In them, the move
    from j to k has the score ``((k == l) - p[j, l]) * (1 / table[j, l], x)``.
    """

    def __init__(
        self, likelihood: PanelLikelihood, values: Floats, steps: Integers, arrivals: Arrivals
    ) -> None:
        logit = likelihood.rule.moving
        assert logit
        self.backward, self.chances = arrivals.backward, arrivals.matrices
        covariates = likelihood.panel.covariates[steps - 1]
        self.columns, self.regressors = _design(logit, values, covariates)

    def add_scores(self, extra: Floats) -> None:
        """Write each step's expected score given its group, as (group, step, value)."""
        for k, scores in enumerate(extra):
            residuals = (np.arange(len(extra)) == k) - self.chances
            residuals *= self.backward[:, :, k, None]
            scores[:, self.columns] = residuals[..., None] * self.regressors

    def add_rows(self, half: Floats, smoothed: Floats, history: Floats, expected: Floats) -> None:
        """Add the moves' rows to half of the Hessian."""
        moves = self.backward * smoothed[:, None]
        residuals = moves - moves.sum(axis=-1, keepdims=True) * self.chances
        for j, columns in enumerate(self.columns):
            regressors, places = self.regressors[:, j], columns.ravel()
            scores = residuals[:, j, :, None] * regressors
            flat = scores.reshape(len(scores), -1)
            half[places] += flat.T @ (history[j, : len(flat)] - expected / 2)
            # The second derivatives of the log-probabilities themselves
            weighted = (self.chances[:, j, :, None] * regressors).reshape(flat.shape)
            half[np.ix_(places, places)] -= flat.T @ weighted
            blocks = scores.transpose(1, 2, 0) @ regressors.swapaxes(0, 1)
            blocks[:, 0, 0] = 0
            half[columns[:, :, None], columns[:, None]] += blocks / 2


class _End:
    """One logit in the steps `at` which it is chosen, with outcomes as (step, group, target)."""

    def __init__(
        self, logit: LogitChoice, values: Floats, at: Integers, covariates: Floats, outcomes: Floats
    ) -> None:
        # Under each group, the source is that group or else the only one.
        self.at, self.sources = at, np.arange(outcomes.shape[1]) % len(logit.table)
        columns, regressors = _design(logit, values, covariates)
        self.columns, self.regressors = columns[self.sources], regressors[:, self.sources]
        self.chances = logit.chances(values, covariates)[:, self.sources]
        self.outcomes = outcomes
        self.scores = (outcomes - self.chances)[..., None] * self.regressors

    def add_rows(self, half: Floats, smoothed: Floats, partners: Floats) -> None:
        for k, columns in enumerate(self.columns):
            places, regressors = columns.ravel(), self.regressors[:, k]
            weights, shape = smoothed[self.at, k, None], (len(self.at), columns.size)
            half[places] += self.scores[:, k].reshape(shape).T @ partners[k, self.at]
            # The second derivatives of the log-probabilities themselves
            weighted = self.chances[:, k, :, None] * regressors
            flat = weighted.reshape(shape)
            half[np.ix_(places, places)] += (weights * flat).T @ flat / 2
            blocks = (weights[..., None] * weighted).transpose(1, 2, 0) @ regressors.swapaxes(0, 1)
            blocks[:, 0, 0] = (weights * self.outcomes[:, k] * regressors[..., 0] ** 2).sum(axis=0)
            half[columns[:, :, None], columns[:, None]] -= blocks / 2


class EndTerms:
    """The derivatives of the log-probabilities of the first groups and the exits in some steps.

    Like the emission's, they depend on the step's own group alone.
    """

    def __init__(self, likelihood: PanelLikelihood, values: Floats, steps: Integers) -> None:
        rule, panel, k = likelihood.rule, likelihood.panel, likelihood.k_groups
        self._ends = []
        if rule.first:
            at = np.flatnonzero(panel.is_first[steps])
            starters = rule.ends.starters(panel)[panel.firm_of_step[steps[at]]]
            chosen = np.broadcast_to(np.eye(k), (len(at), k, k))
            self._ends.append(_End(rule.first, values, at, starters, chosen))
        if rule.exit:
            seen = np.column_stack(fates(panel, steps)) * 1.0
            at = np.flatnonzero(seen.any(axis=1))
            chosen = np.broadcast_to(seen[at, None], (len(at), k, 2))
            self._ends.append(_End(rule.exit, values, at, panel.covariates[steps[at]], chosen))

    def add_scores(self, extra: Floats) -> None:
        """Write each step's score given its group, as (group, step, value)."""
        for end in self._ends:
            for k, columns in enumerate(end.columns):
                extra[k, end.at[:, None, None], columns] = end.scores[:, k]

    def add_rows(self, half: Floats, smoothed: Floats, partners: Floats) -> None:
        """Add their rows to half of the Hessian."""
        for end in self._ends:
            end.add_rows(half, smoothed, partners)
