"""Whether other firms would have given the same groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_integer, show
from sgdyn._base.parallel import thread_map
from sgdyn._base.resampling import resample
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import Facts, Table
from sgdyn._base.types import Floats, Integers, Seed
from sgdyn.hmm.analysis.overlap import adjusted_rand, cross_counts, partners
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle import search
from sgdyn.hmm.mle.clusters import FEWEST_FIRMS
from sgdyn.hmm.mle.resample import GroupResampler
from sgdyn.hmm.report.stability_plot import DISSOLVED, STABLE, plot_stability

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_REFITS = 100_000  # more can only be a typing error
_LISTED_FIRMS = 5  # the least stable, in the summary
# Refits often either repeat a group or lose it, which a mean index hides.
_MOST_DISSOLVED = 0.1
_LIKE_A_NEW_SAMPLE = 0.5  # Half-samples vary about as much as bootstrap samples do.


@dataclass(frozen=True, repr=False)
class Stability(PrintsSummary):
    """How far refits to resampled firms put the sample's rows in the fit's groups.

    Attributes
    ----------
    adjusted_rand : Series
        Each refit's adjusted Rand index with the fit: 1 for the same partition, and 0 by chance.
    jaccard : DataFrame
        For each refit and group, the rows that are in both the group and its counterpart, over
        those that are in either.
    groups : DataFrame
        For each group: its ``rows``; their ``certainty``, the fit's own mean probability that they
        belong to it; their ``agreement``, how often the refits leave them in it; its mean
        ``jaccard``; and the share of the refits in which it is ``dissolved``, with a Jaccard
        index of a half or less.
    firms : DataFrame
        For each firm: its usual ``group``, its ``rows``, and their ``certainty`` and ``agreement``.
    drop : float or None
        The share of the firms that each refit left out; None if they were drawn with replacement.
    failures : dict
        The number of resamples without a fit, by reason.
    """

    adjusted_rand: pd.Series
    jaccard: pd.DataFrame
    groups: pd.DataFrame
    firms: pd.DataFrame
    drop: float | None
    failures: dict[str, int]

    def summary(self) -> Summary:
        """Return the tables "facts", "groups" and "firms", of which it prints the least stable."""
        low, high = self.adjusted_rand.quantile([0.05, 0.95])
        facts = {
            "Refits": len(self.adjusted_rand),
            "Failed refits": sum(self.failures.values()),
            "Firms": "drawn anew" if self.drop is None else f"{100 * self.drop:.3g}% left out",
            "Median adjusted Rand": self.adjusted_rand.median(),
            "  5th percentile": low,
            "  95th percentile": high,
        }
        formats = dict.fromkeys(["certainty", "agreement", "jaccard", "dissolved"], ".3f")
        firms = self.firms.sort_values("agreement", kind="stable")
        tables = [
            Facts(facts, "Stability of the groups"),
            Table(self.groups, "By group", "groups", formats=formats),
            Table(
                firms, "The least stable firms", "firms", formats=formats, most_rows=_LISTED_FIRMS
            ),
        ]
        meaning = (
            "Certainty is the fit's own probability of a row's group, which takes the groups as "
            "given. Agreement is how often a refit leaves the row in that group. Stable groups "
            "need not be distinct: see test_groups()."
        )
        return Summary(tables, [self._verdict, meaning])

    @property
    def _verdict(self) -> str:
        groups = self.groups
        weak = groups.index[(groups.jaccard < STABLE) | (groups.dissolved > _MOST_DISSOLVED)]
        rule = (
            f"A stable group has a mean Jaccard index of {STABLE} or more, and dissolves in at "
            f"most {_MOST_DISSOLVED:.0%} of the refits."
        )
        if len(weak):
            return f"Not stable: group{'s' * (len(weak) > 1)} {', '.join(map(str, weak))}. {rule}"
        if self.drop is not None and self.drop < _LIKE_A_NEW_SAMPLE:
            return f"Every group survives this loss, but a new sample would differ more. {rule}"
        return f"Every group is stable. {rule}"

    def plot(self, fig: Figure | None = None) -> Figure:
        """Plot each refit's agreement with the fit, and each firm's beside its certainty.

        Parameters
        ----------
        fig : Figure, optional

        Returns
        -------
        Figure
        """
        return plot_stability(self.adjusted_rand, self.jaccard, self.firms, fig)


@dataclass(frozen=True)
class _Subsampler(GroupResampler):
    """Draws `n_kept` of the firms, without replacement."""

    n_kept: int

    def _draw(self, rng: np.random.Generator) -> PanelLikelihood:
        panel = self.likelihood.panel
        return self.likelihood.on(panel.select(rng.permutation(panel.n_firms)[: self.n_kept]))


def _resampler(
    likelihood: PanelLikelihood, values: Floats, drop: float | None, starts: int | None
) -> GroupResampler:
    n_firms = likelihood.panel.n_firms
    if likelihood.k_groups < 2:
        raise ValueError("One group is always stable: stability takes at least two.")
    if n_firms < FEWEST_FIRMS:
        raise ValueError(
            f"Resampling firms takes at least {FEWEST_FIRMS} of them; the panel has {n_firms}."
        )
    starts = likelihood.emission.default_starts if starts is None else starts
    starts = require_integer("starts", starts, 0, search.MOST_STARTS)
    if drop is None:
        return GroupResampler(likelihood, values, "firms", starts)
    if not (isinstance(drop, Real) and 0 < drop < 1):
        raise ValueError(f"drop must lie between 0 and 1, as 0.1 for a tenth; got {show(drop)}.")
    n_kept = int(np.clip(round((1 - drop) * n_firms), 2, n_firms - 1))
    return _Subsampler(likelihood, values, "firms", starts, n_kept)


def _classify(likelihood: PanelLikelihood, values: Floats) -> Integers:
    """Return the likeliest group of each observed row, under a fit to other firms."""
    # A firm that was left out may make a move that the others never made.
    smoothed = likelihood.membership(likelihood.rule.off_zero(values)).smoothed
    return smoothed[likelihood.panel.observed].argmax(axis=1).astype(np.int16)


def measure_stability(
    likelihood: PanelLikelihood,
    values: Floats,
    smoothed: Floats,
    labels: tuple[pd.Index, pd.Index],
    nrep: int,
    drop: float | None,
    starts: int | None,
    rng: Seed,
    disp: bool | None,
) -> Stability:
    """Refit resamples, and let each classify all of the sample; `labels` are groups and firms."""
    nrep, resampler = (
        require_integer("nrep", nrep, 2, _MOST_REFITS),
        _resampler(likelihood, values, drop, starts),
    )
    refits = resample(resampler, nrep, 1, rng, likelihood.n_jobs, disp)
    refits.checked("A group may rest on very few firms: try fewer groups.", depth=4)

    panel, k, (groups, firms) = likelihood.panel, likelihood.k_groups, labels
    fitted, certainty = smoothed[panel.observed].argmax(1), smoothed[panel.observed].max(1)
    rand, jaccard, agreement = [], [], np.zeros(len(fitted))
    with thread_map(likelihood.n_jobs, nrep) as mapper:
        for found in mapper(partial(_classify, replace(likelihood, n_jobs=1)), refits.values):
            counts = cross_counts(fitted, found, (k, k))
            paired = partners(counts)
            both = counts[np.arange(k), paired]
            rand.append(adjusted_rand(counts))
            jaccard.append(both / (counts.sum(axis=1) + counts.sum(axis=0)[paired] - both).clip(1))
            agreement += paired[fitted] == found

    def describe(owners: Integers, index: pd.Index) -> pd.DataFrame:
        rows = np.bincount(owners, minlength=len(index))
        sums = {"certainty": certainty, "agreement": agreement / len(rand)}
        table = pd.DataFrame(
            {name: np.bincount(owners, by, len(index)) for name, by in sums.items()}, index
        )
        return table.div(rows, axis=0).assign(rows=rows)[["rows", *sums]]

    index, firm_of_row = pd.RangeIndex(len(rand), name="refit"), panel.firm_of_step[panel.observed]
    indices, by_firm = pd.DataFrame(jaccard, index, groups), describe(firm_of_row, firms)
    usual = cross_counts(firm_of_row, fitted, (len(firms), k)).argmax(axis=1)
    by_firm.insert(0, "group", groups[usual])
    by_group = describe(fitted, groups)
    by_group = by_group.assign(jaccard=indices.mean(), dissolved=(indices <= DISSOLVED).mean())
    rands = pd.Series(rand, index, name="adjusted_rand")
    return Stability(rands, indices, by_group, by_firm, drop, refits.failures)
