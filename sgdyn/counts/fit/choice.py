"""The choice between the Laplace kernel and the copula."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from sgdyn._base.types import Floats
from sgdyn.counts.families.distribution import Distribution
from sgdyn.counts.fit.dependence import intersect, pair_sums, ranges_at_independence
from sgdyn.counts.joint.bracket import count_pairs
from sgdyn.counts.joint.law import COPULA
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood

NARROWEST_RANGE = 0.2  # a kernel confined to a shorter range of correlations can show little
_LEVEL = 0.05  # of the test that a residual correlation lies in its range, shared among the pairs


@dataclass
class Choice:
    """The kernel that suits the data, and the pair that says most about it."""

    kernel: str
    pair: int
    residual: float  # that pair's correlation of Pearson residuals
    low: float  # with `high`, the range of its average correlation under the Laplace kernel
    high: float


def choose_kernel(laplace: CountLikelihood, x: Floats) -> Choice:
    """Keep the Laplace kernel if, at the independent fit, it can carry every pair's dependence."""

    def on_chunk(chunk: CountLikelihood) -> tuple[Floats, Floats, Floats]:
        margins = chunk.margins(x, derivatives=False)
        moments = _residual_moments(chunk, margins)
        mixing = chunk.mixing(margins)
        loadings = pair_sums(chunk, [kernel.loading() for kernel in mixing])
        return ranges_at_independence(mixing), loadings, moments

    ranges, sums, moments = zip(*laplace.map_chunks(on_chunk), strict=True)
    weight = laplace.sample.weights.sum()
    loadings = np.sum(sums, axis=0)[:, None] / weight
    low, high = (np.where(loadings > 0, intersect(ranges), 0) * loadings).T
    residuals = _pair_correlations(np.sum(moments, axis=0))
    margin = ndtri(1 - _LEVEL / 2 / len(residuals)) / np.sqrt(laplace.sample.effective_size)
    excess = np.maximum(residuals - high, low - residuals)
    narrow = not (high - low >= NARROWEST_RANGE).all()
    outside = excess.max() > margin
    pair = int(np.argmin(high - low) if narrow and not outside else np.argmax(excess))
    kernel = COPULA if narrow or outside else "laplace"
    return Choice(kernel, pair, float(residuals[pair]), float(low[pair]), float(high[pair]))


def residual_correlations(likelihood: CountLikelihood, x: Floats) -> Floats:
    """Return each pair's correlation of Pearson residuals."""
    moments = likelihood.map_chunks(
        lambda chunk: _residual_moments(chunk, chunk.margins(x, derivatives=False))
    )
    return _pair_correlations(np.sum(moments, axis=0))


def _residual_moments(chunk: CountLikelihood, margins: Sequence[Distribution]) -> Floats:
    """Return the weighted sums of products of a constant and the Pearson residuals."""
    columns = np.ones((len(margins) + 1, len(chunk.sample)))
    for column, margin, y in zip(columns[1:], margins, chunk.sample.counts, strict=True):
        deviation = np.sqrt(np.maximum(margin.variance().value, 1e-300))
        column[:] = (y - margin.mean().value) / deviation
    return columns * chunk.sample.weights @ columns.T


def _pair_correlations(moments: Floats) -> Floats:
    centred = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]) / moments[0, 0]
    sizes = np.sqrt(np.maximum(np.diag(centred), 1e-150))
    return np.array([centred[j, k] / (sizes[j] * sizes[k]) for j, k in count_pairs(len(sizes))])
