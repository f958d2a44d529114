"""Whether moving from one group to another is likelier than the reverse."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from sgdyn._base.types import Floats
from sgdyn.hmm.analysis.quantities import by_matrix
from sgdyn.hmm.components.group_spec import GroupSpec


def compare_moves(
    spec: GroupSpec,
    values: Floats,
    plausible: Floats,
    weigh: Callable[[Floats], dict[str, Floats]],
    alpha: float,
) -> pd.DataFrame:
    """Tabulate each pair of groups once, as its likelier move over all periods.

    `weigh` turns the (draw, move) differences under the `plausible` values into a column.
    """
    rule, matrices = spec.rule, spec.rule.matrices(values)
    excess = (matrices - matrices.swapaxes(1, 2)).sum(axis=0)
    listed = np.where(excess == 0, ~np.tri(spec.k_groups, dtype=bool), excess > 0)
    if rule.masked and not rule.frozen:
        listed &= rule.moves & rule.moves.T
    origin, target = np.nonzero(listed)
    forward, reverse = matrices[:, origin, target].ravel(), matrices[:, target, origin].ravel()
    draws = rule.matrices(plausible)
    differences = draws[..., origin, target] - draws[..., target, origin]
    differences = differences.reshape(len(draws), len(forward))
    lower, upper = np.quantile(differences, [alpha / 2, 1 - alpha / 2], axis=0)
    columns = {"forward": forward, "reverse": reverse, "difference": forward - reverse}
    columns |= {"lower": lower, "upper": upper} | weigh(differences)
    index = by_matrix(spec, "from", "to")
    return pd.DataFrame(columns, index[np.tile(listed.ravel(), rule.n_matrices)])
