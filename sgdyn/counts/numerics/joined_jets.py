"""Jets in the predictors of several counts, from jets that each know one count's alone.

The predictors follow each other count by count. Working block by block skips the zeros that
`Jet.widen` would bring.
"""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.counts.numerics.jets import Jet


def independent_product(logs: Sequence[Jet], log_unit: Floats | float) -> Jet:
    """Return a product over a unit, given the log of each factor in its own predictors."""
    blocks = _blocks([jet.width for jet in logs])
    total = Jet.constant(np.sum([jet.value for jet in logs], axis=0) - log_unit, blocks[-1].stop)
    for jet, block in zip(logs, blocks, strict=True):
        total.gradient[block], total.hessian[block, block] = jet.gradient, jet.hessian
    return total.exp()


def chain_apart(outer: Jet, groups: Sequence[Sequence[Jet]]) -> Jet:
    """Return `Jet.chain`, where each group of the inner jets has predictors of its own."""
    olds, news = _blocks([*map(len, groups)]), _blocks([group[0].width for group in groups])
    slopes = [np.array([jet.gradient for jet in group]) for group in groups]
    result = Jet.constant(outer.value, news[-1].stop)
    for group, old, new in zip(groups, olds, news, strict=True):
        part = Jet.constant(outer.value, len(group))
        part.gradient[:], part.hessian[:] = outer.gradient[old], outer.hessian[old, old]
        chained = part.chain(group)
        result.gradient[new], result.hessian[new, new] = chained.gradient, chained.hessian
    for j, k in combinations(range(len(groups)), 2):
        half = np.einsum("awn,abn->wbn", slopes[j], outer.hessian[olds[j], olds[k]])
        across = np.einsum("wbn,bvn->wvn", half, slopes[k])
        result.hessian[news[j], news[k]] = across
        result.hessian[news[k], news[j]] = across.swapaxes(0, 1)
    return result


def _blocks(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
