"""The kinds of standard error, and the clusters that the user names."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from sgdyn._base.checks import align, refuse_respellings, require_choice, show
from sgdyn._base.types import Floats, Integers
from sgdyn._base.wording import counted
from sgdyn.counts.fit.clusters import Clusters, small_sample_factor
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.fit.scores import Scores, measure_scores, trusting_the_model
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.data.support import require_support

COV_TYPES = ("robust", "nonrobust", "HC0", "HC1", "cluster")
_FEW_CLUSTERS = 30  # with more, t widens a 95% interval by under 5%
_MOST_LISTED = 5  # a longer list of groups is taken for the rows' labels, though too short


@dataclass(frozen=True)
class Covariance:
    """A kind of standard error."""

    cov_type: str
    n_clusters: int = 0
    codes: Integers | None = None  # the cluster of each row used, until the data are removed
    by_leverage: bool = False  # whether each row's or cluster's score is corrected for leverage
    n_crossed: int = 0  # with `crossed_codes`, the same for a second way of clustering
    crossed_codes: Integers | None = None
    df: float = np.inf  # of Student's t, to which tests and intervals refer
    has_groups: bool = False  # whether the user named the clusters

    @classmethod
    def checked(
        cls, spec: CountSpec, data: CountData, cov_type: str, cov_kwds: Any, depth: int = 3
    ) -> Self:
        """Read the options of `fit`, and warn of too few clusters at stacklevel `depth`."""
        require_choice("cov_type", cov_type, COV_TYPES)
        may_cluster, is_robust = cov_type in ("robust", "cluster"), cov_type == "robust"
        if may_cluster and not cov_kwds and data.rows.levels is not None:
            return replace(cls.clustered(data.rows.levels[:, 0]), by_leverage=is_robust)
        is_clustered = cov_type == "cluster" or (is_robust and bool(cov_kwds))
        if set(cov_kwds or {}) != ({"groups"} if is_clustered else set()):
            raise ValueError(
                "Clustering needs cov_kwds={'groups': ...}, with cov_type='robust' or 'cluster', "
                f"and nothing else takes cov_kwds; got cov_type={cov_type!r} with the keys "
                f"{list(cov_kwds or {})}."
            )
        if spec.weighted:
            require_support("weights", beside=[f"cov_type={cov_type!r}"])
        if not is_clustered:
            return cls(cov_type, by_leverage=is_robust)
        ways = _split_ways(cov_kwds["groups"], len(data.rows))
        errors = cls.clustered(*(_cluster_codes(data, spec.indexed, way) for way in ways))
        if (most := max(errors.n_clusters, errors.n_crossed)) <= (size := spec.parameters.size):
            effect = "" if is_robust else "clustered standard errors are too small and "
            warnings.warn(
                f"With {most} clusters for {size} parameters, {effect}joint tests fail.",
                stacklevel=depth,
            )
        return replace(errors, by_leverage=is_robust, has_groups=True)

    @classmethod
    def clustered(cls, codes: Integers, crossed: Integers | None = None) -> Self:
        """Cluster in one way or two, given each row's clusters as numbers from 0."""
        sizes = [int(way.max()) + 1 for way in (codes, crossed) if way is not None]
        if min(sizes) < 2:
            raise ValueError("Clustered standard errors need at least two clusters; got one.")
        n_crossed = 0 if crossed is None else sizes[1]
        return cls("cluster", sizes[0], codes, False, n_crossed, crossed, min(sizes) - 1)

    def without_rows(self) -> Self:
        """Forget the rows' clusters."""
        return replace(self, codes=None, crossed_codes=None)

    @property
    def trusts_model(self) -> bool:
        """Whether the errors take the fitted law for the true one."""
        return self.cov_type == "nonrobust"

    def facts(self) -> dict[str, Any]:
        """Return a summary's line on the clusters, if there are any."""
        if self.n_crossed:
            return {"Clusters": f"{self.n_clusters:,} and {self.n_crossed:,}"}
        return {"Clusters": self.n_clusters} if self.n_clusters else {}

    def notes(self) -> Iterator[str]:
        """Yield a summary's notes on the kind of clustered errors, and on few clusters."""
        if self.cov_type == "cluster" and self.by_leverage:
            yield (
                "Errors are corrected for each cluster's leverage, as in a jackknife. "
                "cov_type='cluster' gives the uncorrected ones."
            )
        elif self.cov_type == "cluster" and self.n_crossed:
            yield (
                "These are the usual two-way errors, which are too small unless both ways have "
                "many clusters. Leave out cov_type to correct them for each cluster's leverage."
            )
        if self.df + 1 < _FEW_CLUSTERS:
            yield (
                f"The standard errors rest on only {self.df + 1:.0f} clusters, so p-values and "
                f"intervals use Student's t with {counted(int(self.df), 'degree')} of "
                "freedom. They take the clusters as independent: if the same firms or people recur "
                "in several, cluster on those too."
            )

    def ways(self) -> list[Integers]:
        """Return the rows' clusters: none, one way, or two and then the cells where they cross."""
        if self.codes is None or self.crossed_codes is None:
            return [] if self.codes is None else [self.codes]
        cells, _ = pd.factorize(self.codes * self.n_crossed + self.crossed_codes)
        return [self.codes, self.crossed_codes, cells]

    def clusters(self, data: CountData) -> Clusters | None:
        """Return the clusters of the likelihood's rows."""
        if not (ways := self.ways()):
            return None
        merged = np.arange(len(data.likelihood.sample))[data.positions]
        return Clusters([csr_array((data.rows.weights, (codes, merged))) for codes in ways])

    def scores(self, data: CountData, fit: Estimate) -> Scores | None:
        """Return the parts of the sandwich, unless the errors come from the information alone."""
        likelihood = fit.likelihood
        stacked = likelihood.is_stacked
        if self.trusts_model and not (stacked or likelihood.is_pairwise):
            return None
        basis = (
            data.coordinates.natural_jacobian(fit.rotation @ fit.solution.x) @ fit.rotation
            if self.n_clusters
            else None
        )
        scores = measure_scores(fit, self.clusters(data), self.by_leverage, basis)
        if self.trusts_model and stacked:
            scores.variance = trusting_the_model(fit, scores)
        elif self.cov_type == "HC1" or (self.n_clusters and not self.by_leverage):
            roots = np.sqrt(self._factors(likelihood, data.rows.frequencies.sum()))
            scores.variance *= np.outer(roots, roots)
        return scores

    def _factors(self, likelihood: CountLikelihood, n_rows: float) -> Floats:
        """Return each parameter's small-sample factor: statsmodels', for its count alone.

        A pair takes the larger of its two counts'. Two ways count the fewer clusters, as in fixest.
        """
        sizes = [block.stop - block.start for block in likelihood.parameters.counts]
        of_pairs = [max(sizes[j], sizes[k]) for j, k in likelihood.pairs]
        used = [*np.repeat(sizes, sizes), *np.repeat(of_pairs, likelihood.pair_width)]
        clusters = min(self.n_clusters, self.n_crossed or self.n_clusters)
        return np.array([small_sample_factor(n_rows, size, clusters) for size in used])


def _split_ways(groups: Any, n_rows: int) -> list[Any]:
    """Return each way of clustering, given one, a list of them, or a table with a column each."""
    if isinstance(groups, list | tuple) and 0 < len(groups) < n_rows:
        # A longer list holds one label a row.
        is_ways = all(isinstance(way, str) or np.ndim(way) for way in groups)
        ways = list(groups) if is_ways and len(groups) <= _MOST_LISTED else [groups]
    elif isinstance(groups, pd.DataFrame):
        ways = [column for _, column in groups.items()]
    else:
        ways = list(np.transpose(groups)) if np.ndim(groups) == 2 else [groups]
    if not 1 <= len(ways) <= 2:
        raise ValueError(f"Errors can be clustered in one way or two; got {len(ways):,} ways.")
    return ways


def _cluster_codes(data: CountData, indexed: bool, groups: Any) -> Integers:
    """Number the cluster of each row used."""
    codes, labels = pd.factorize(_groups_of_rows(data, indexed, groups))
    if (codes < 0).any():
        row = data.rows.labels[np.argmax(codes < 0)]
        raise ValueError(f"Row {show(row)} has no cluster. Give it one, or drop the row.")
    refuse_respellings(labels, "groups", "number the clusters")
    return codes


def _groups_of_rows(data: CountData, indexed: bool, groups: Any) -> pd.Series:
    """Return the cluster of each row used, by column name, by label or by position."""
    rows = data.rows
    if isinstance(groups, str) and groups in rows.index.names:
        groups = rows.index.get_level_values(groups)
    if isinstance(groups, str):
        if data.frame is None or groups not in data.frame:
            raise ValueError(
                f"The model has no column {show(groups)}. Pass the groups themselves, one a row."
            )
        groups = data.frame[groups]
    return align(groups, rows.index, "cluster variable", indexed, rows.used)
