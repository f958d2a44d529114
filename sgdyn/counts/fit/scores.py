"""The middle of the sandwich: how much the rows' scores vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from sgdyn._base.types import Floats
from sgdyn.counts.fit.clusters import Clusters
from sgdyn.counts.fit.estimate import Estimate
from sgdyn.counts.fit.jackknife import Jackknife, RowInformation, restore_by_size
from sgdyn.counts.fit.lone_clusters import ClusterMoves, RowNoise, restore_with_lone
from sgdyn.counts.likelihood.blocks import block_diag
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood, RowTerms
from sgdyn.counts.likelihood.leverage import inverse_information, leverages, predictor_inverses

# A row with more leverage has a coefficient to itself, and no residual to speak of its variance.
_FULL_LEVERAGE = 0.99
_MOST_EXCESS = 0.85  # this widens an error 6.7 times, as t with one degree of freedom would


@dataclass
class Scores:
    """What one pass over the rows shows at an estimate."""

    variance: Floats  # of the total score
    jacobian: Floats  # of the total score: the Hessian, or that of two steps' stacked equations
    moves: Sequence[ClusterMoves] = ()  # of the coefficients, in each way of a jackknife


def measure_scores(
    fit: Estimate, clusters: Clusters | None, by_leverage: bool, basis: Floats | None = None
) -> Scores:
    """Take the variance of the total score from that of the rows, or of clusters of them.

    With `by_leverage` their scores are first restored to the size that they would have had at the
    true parameters. `basis` takes moves of the working parameters to those of the user's, if they
    differ, so that the user's dummies can be told.
    """
    if clusters is not None:
        basis = np.eye(len(fit.held)) if basis is None else basis
        return _clustered_scores(fit, clusters, by_leverage, basis)
    likelihood, x = fit.shortcut or fit.likelihood, fit.solution.x
    restorer = _Restorer(fit) if by_leverage else None
    stacked = likelihood.is_stacked

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Floats, Floats]:
        terms, ends = chunk.weighted_terms(x), np.array([len(chunk.sample)])
        jacobian = chunk.sum_runs(terms, ends)[2][0] if stacked else np.zeros(0)
        gradient, unseen = restorer.restore(chunk, terms) if restorer else (terms[1], None)
        weighted = gradient * chunk.sample.weights
        products = gradient[:, None] * weighted
        if unseen is not None:
            products[np.diag_indices(len(products))] += unseen
        if chunk.sample.sampling is not None:
            products *= chunk.sample.sampling
        total, variance = chunk.assemble(weighted, products, ends)
        return total[0], variance[0], jacobian

    totals, variances, jacobians = zip(*likelihood.map_chunks(on_chunk), strict=True)
    jacobian = np.sum(jacobians, axis=0) if stacked else fit.solution.point.hessian
    # The scores add up to zero only where no bound binds, so they are centred.
    total, weight = np.sum(totals, axis=0), likelihood.sample.weights.sum()
    return Scores(np.sum(variances, axis=0) - np.outer(total, total) / weight, jacobian)


def _clustered_scores(
    fit: Estimate, clusters: Clusters, by_leverage: bool, basis: Floats
) -> Scores:
    likelihood, x = fit.shortcut or fit.likelihood, fit.solution.x
    stacked, weights = likelihood.is_stacked, likelihood.sample.weights

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Floats, Floats]:
        terms, ends = chunk.weighted_terms(x), np.array([len(chunk.sample)])
        jacobian = chunk.sum_runs(terms, ends)[2][0] if stacked else np.zeros(0)
        slopes = [terms[1], -np.einsum("kkn->kn", terms[2])] if by_leverage else []
        return chunk.expand(terms[1]).T.copy(), np.array(slopes), jacobian

    gradients, derivatives, jacobians = zip(
        *likelihood.map_chunks(on_chunk, short=True), strict=True
    )
    by_row = np.vstack(gradients).T  # each row's scores lie together, as the clusters' sums need
    del gradients  # these and the derivatives are each larger than the data
    by_row -= (by_row @ weights / weights.sum())[:, None]
    jacobian = np.sum(jacobians, axis=0) if stacked else fit.solution.point.hessian
    if not by_leverage:
        return Scores(clusters.variance(by_row), jacobian)
    slopes, curvatures = np.concatenate(derivatives, axis=-1)
    del derivatives
    # A row whose log-likelihood is convex at the estimate counts as one without information.
    by_unit, by_way = np.fmax(curvatures / weights, 0, out=curvatures), []

    def restore(scores: Floats, way: csr_array) -> Floats:
        restored, moves = _restore_clusters(fit, basis, slopes, by_unit, scores, way)
        by_way.append(moves)
        # These scores make just the unseen moves, so the other parameters' errors stay as they are.
        return np.vstack([restored, moves.unseen @ np.nan_to_num(jacobian).T])

    return Scores(clusters.variance(by_row, restore), jacobian, by_way)


def _restore_clusters(
    fit: Estimate, basis: Floats, slopes: Floats, curvatures: Floats, scores: Floats, way: csr_array
) -> tuple[Floats, ClusterMoves]:
    """Return one way's scores as a jackknife restores them, and its moves.

    `slopes` and `curvatures`, of shape (predictors, rows), are those of one unit of weight. A row
    that stands for several may lie in several clusters, so the jackknife's rows are the entries of
    `way`.
    """
    likelihood, entries = fit.likelihood, way.tocoo()
    codes, rows, weights = entries.row.astype(np.intp), entries.col, entries.data
    blocks, designs, tied = (
        likelihood.parameters.blocks,
        likelihood.predictors,
        likelihood.restrictions,
    )

    def noises(group: list[int], predictors: list[RowInformation]) -> list[RowNoise]:
        unit, found = np.broadcast_to(likelihood.sample.unit_weights, way.shape[1])[rows], []
        for place, (design, information) in zip(group, predictors, strict=True):
            slope, block = slopes[place, rows], blocks[place].params
            given = np.linalg.inv(basis[block, block]).T @ design
            squares = slope**2 * weights * unit
            found.append(RowNoise(slope * weights, information * unit, squares, given))
        return found

    restored, seen = restore_by_size(scores, codes, weights), np.zeros_like(scores)
    others, picks = [], np.eye(scores.shape[1])
    places = [place for place, design in enumerate(designs) if design is not None]
    for group in [[place] for place in places] if tied is None else [places]:
        columns = np.r_[tuple(blocks[place].params for place in group)]
        predictors = [
            RowInformation(design.take(rows, axis=1), curvatures[place, rows] * weights)
            for place in group
            if (design := designs[place]) is not None
        ]
        hessian = -block_diag(*(each.total() for each in predictors))
        within = None if tied is None else tied[:, columns]
        jackknife = Jackknife(predictors, inverse_information(hessian, ~fit.held[columns], within))
        restored[:, columns], moves = restore_with_lone(
            jackknife, scores[:, columns], codes, partial(noises, group, predictors)
        )
        seen[:, columns] = moves.seen
        others.append([each @ picks[columns] for each in moves[1:]])
    return restored, ClusterMoves(seen, *map(np.vstack, zip(*others, strict=True)))


def trusting_the_model(fit: Estimate, scores: Scores) -> Floats:
    """Return the variance of the stacked equations if the model is right.

    Each step's scores then have its information as their variance. How they correlate with the
    other steps' is still taken from the rows.
    """
    likelihood, maps, informations = fit.likelihood, [], []
    blocks = [*likelihood.parameters.counts, likelihood.parameters.dependence]
    for block in blocks:
        observed = scores.variance[block, block]
        is_composite = likelihood.is_pairwise and block is likelihood.parameters.dependence
        information = observed if is_composite else -scores.jacobian[block, block]
        free = np.outer(~fit.held[block], ~fit.held[block])
        root = _power(information * free, 0.5)
        maps.append(root @ _power(observed * free, -0.5))
        informations.append(root @ root)
    variance = block_diag(*maps) @ scores.variance @ block_diag(*maps).T
    for block, information in zip(blocks, informations, strict=True):
        variance[block, block] = information
    return variance


def _power(matrix: Floats, exponent: float) -> Floats:
    """Return a power of a symmetric matrix, on the directions in which it is positive."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    kept = values > 1e-14 * values.max(initial=0)
    return vectors[:, kept] * values[kept] ** exponent @ vectors[:, kept].T


class _Restorer:
    """Undoes the shrinking of each row's scores by the fit to that same row.

    A squared score is divided by 1 - h, which makes it unbiased (HC2). It is divided twice more
    for the leverage that it has above the average. An error that rests on a few rows is noisy, and
    this widens it about as Student's t on that many rows would. Dummies for firms, which give all
    rows the same leverage, get no such widening.
    """

    def __init__(self, fit: Estimate) -> None:
        likelihood, hessian = fit.likelihood, fit.solution.point.hessian
        times, self._averages = likelihood.sample.frequencies, []
        blocks = [block.params for block in likelihood.parameters.blocks]
        self._inverses = predictor_inverses(hessian, ~fit.held, blocks, likelihood.restrictions)
        # Rows at an infinite limit have no leverage, and do not count in its average.
        at_limit = {
            (found.role, position): times @ found.rows
            for position, margin in enumerate(fit.separate.fits)
            for found in margin.separations
        }
        for (role, owner, block), inverse in zip(
            likelihood.parameters.blocks, self._inverses, strict=True
        ):
            # The leverages add up to the number of free coefficients, and a share of any tied ones.
            total = -np.vdot(inverse, np.nan_to_num(hessian[block, block]))
            self._averages.append(total / max(times.sum() - at_limit.get((role, owner), 0), 1))

    def restore(self, chunk: CountLikelihood, terms: RowTerms) -> tuple[Floats, Floats]:
        """Return the scores in the predictors, and the weighted variances that they cannot show."""
        _, gradient, hessian = terms
        gradient, unseen, weights = gradient.copy(), np.zeros_like(gradient), chunk.sample.weights
        of_means: dict[int, Floats] = {}  # each count's leverages in its mean
        for place, (role, owner, _) in enumerate(chunk.parameters.blocks):
            if (design := chunk.predictors[place]) is not None:
                curvatures = -hessian[place, place] / weights
                h = leverages(design, curvatures * chunk.sample.unit_weights, self._inverses[place])
                alone = h > _FULL_LEVERAGE
                unseen[place] = np.where(alone, curvatures * weights, 0)
                h[alone] = 0
                excess = np.clip(h - self._averages[place], 0, _MOST_EXCESS)
                gradient[place] /= np.sqrt(1 - h) * (1 - excess)
            if role == "mean":
                of_means[owner] = h
            elif role == "dispersion":
                # Squared residuals share their fit, so their sum varies more than they show.
                gradient[place] /= np.sqrt(1 - of_means[owner])
            elif role == "dependence":
                j, k = chunk.pairs[owner]
                gradient[place] /= np.sqrt(1 - np.minimum(of_means[j], of_means[k]))
        return gradient, unseen
