"""Whether an outcome that the model did not use differs between groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from sgdyn._base.summary import Summary, Table, interval_header, number
from sgdyn._base.types import Floats, Integers


@dataclass(frozen=True, repr=False)
class OutcomeTest:
    """Groups' mean outcomes, and the test that they are equal.

    Attributes
    ----------
    means, differences : DataFrame
        By group and by pair of groups: ``estimate``, ``std_err``, ``lower`` and ``upper``, and
        for a difference its ``pvalue``, not adjusted for the number of pairs.
    statistic, pvalue : float
        The F test that all means are equal.
    df : tuple of (int, float)
        Its degrees of freedom.
    nobs, n_firms : int
        The rows and the firms that have an outcome.
    """

    name: str
    means: pd.DataFrame
    differences: pd.DataFrame
    statistic: float
    pvalue: float
    df: tuple[int, float]
    nobs: int
    n_firms: int
    alpha: float

    def summary(self) -> Summary:
        """Return the tables."""
        header = ["estimate", "std err", *interval_header(self.alpha)]
        means = [[str(group), *map(number, row)] for group, row in self.means.iterrows()]
        differences = [
            [f"{one} - {other}", *map(number, row.iloc[:4]), f"{row.pvalue:.3f}"]
            for (one, other), row in self.differences.iterrows()
        ]
        return Summary(
            [
                Table(means, ["group", *header], f"Mean of {self.name} by group"),
                Table(differences, ["groups", *header, "P>|t|"], "Differences"),
            ],
            [
                f"Equal means: F({self.df[0]}, {self.df[1]:.1f}) = {self.statistic:.2f}, "
                f"p = {self.pvalue:.3g}, from {self.nobs:,} rows of {self.n_firms:,} firms. Errors "
                "are clustered by firm and allow for uncertain membership."
            ],
        )

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def test_outcome(
    outcome: Floats,
    firms: Integers,
    probabilities: Floats,
    plausible_probabilities: Iterable[Floats],
    name: str,
    groups: pd.Index,
    alpha: float,
) -> OutcomeTest:
    """Regress an outcome on the membership probabilities, for rows in order of firm.

    If the outcome depends on the variables only through the group, its expectation is linear in
    those probabilities with the groups' means as coefficients. Averages within assigned or sampled
    groups would shrink the differences instead.
    """
    k = len(groups)
    starts = np.flatnonzero(np.diff(firms, prepend=-1))
    grams = np.stack(
        [np.add.reduceat(probabilities * column[:, None], starts) for column in probabilities.T], 1
    )
    without_firm = grams.sum(axis=0) - grams
    weakest = np.diagonal(without_firm, axis1=1, axis2=2).min(axis=0)
    if weakest.min() < 0.25:
        raise ValueError(
            f"Group {groups[weakest.argmin()]} has outcomes from fewer than two firms, so its mean "
            "has no standard error."
        )

    def regress(design: Floats) -> Floats:
        return np.linalg.lstsq(design.T @ design, design.T @ outcome)[0]

    estimate = regress(probabilities)
    scores = np.add.reduceat(probabilities * (outcome - probabilities @ estimate)[:, None], starts)
    # Leaving out one firm at a time stays accurate when a group has few firms.
    shifts = np.linalg.solve(without_firm, scores[:, :, None])[:, :, 0]
    by_parameters = np.cov([regress(design) for design in plausible_probabilities], rowvar=False)
    covariance = shifts.T @ shifts * (1 - 1 / len(starts)) + by_parameters
    inverse = np.linalg.inv(grams.sum(axis=0))

    def infer(contrasts: Floats, index: pd.Index) -> tuple[pd.DataFrame, Floats]:
        # Satterthwaite's degrees of freedom, from each firm's share of the variance
        shares = np.einsum("cj,njk,ck->nc", contrasts @ inverse, grams, contrasts @ inverse)
        df = np.maximum(shares.sum(axis=0) ** 2 / (shares**2).sum(axis=0) - 1, 1)
        value = contrasts @ estimate
        error = np.sqrt(np.einsum("cj,jk,ck->c", contrasts, covariance, contrasts))
        margin = stats.t.isf(alpha / 2, df) * error
        table = {
            "estimate": value,
            "std_err": error,
            "lower": value - margin,
            "upper": value + margin,
        }
        return pd.DataFrame(table, index), df

    one, other = np.array(list(combinations(range(k), 2))).T
    contrasts = np.eye(k)[one] - np.eye(k)[other]
    pairs = pd.MultiIndex.from_arrays([groups[one], groups[other]], names=["group", "minus"])
    differences, df = infer(contrasts, pairs)
    differences["pvalue"] = 2 * stats.t.sf(abs(differences.estimate / differences.std_err), df)
    basis = contrasts[: k - 1]
    wald = basis @ estimate @ np.linalg.solve(basis @ covariance @ basis.T, basis @ estimate)
    statistic, degrees = float(wald) / (k - 1), (k - 1, float(df.min()))
    pvalue = float(stats.f.sf(statistic, *degrees))
    means, _ = infer(np.eye(k), groups)
    return OutcomeTest(
        name, means, differences, statistic, pvalue, degrees, len(outcome), len(starts), alpha
    )
