"""Why a count has no finite estimate, in the user's own names."""

from typing import TYPE_CHECKING

import numpy as np

from sgdyn._base.checks import show
from sgdyn.counts.margins import NoOptimum, Separation

if TYPE_CHECKING:
    from sgdyn.sarmanov.model import SarmanovCount

_MOST_NAMES = 8
# By role: what has happened in some rows, and what to do about it.
_SEPARATIONS = {
    "mean": (
        "{} is predicted perfectly",
        "Drop those rows, merge the category with another, or leave the regressor out of this "
        "count's formula.",
    ),
    "dispersion": (
        "the dispersion of {} goes to zero or infinity",
        "Simplify this count's dispersion formula, or use family='negbin' if it is overdispersed.",
    ),
    "inflation": (
        "the chance of an extra zero in {} goes to 0 or 1",
        "Simplify this count's inflation formula.",
    ),
}


def explain(model: "SarmanovCount", failure: NoOptimum) -> str:
    """Name the count, and where it is known the regressors and a row."""
    position, role = failure.position, failure.role
    count = show(model.count_names[position])
    event, advice = _SEPARATIONS[role]
    if not isinstance(failure, Separation):
        if role == "dispersion":
            return (
                f"No finite estimate exists: {event.format(count)}, in some rows or in all. "
                f"{advice} Without a formula the dispersion stops at a cap."
            )
        return f"The likelihood of {count} cannot be computed. Check its offset and its units."
    sizes = np.abs(model._rows.designs[model._layout.design_of[position][role]]).max(axis=0)
    involved = np.abs(model._bases[position][role] @ failure.directions).max(axis=1) * sizes
    names = np.array(model._layout.regressors(position, role))[involved > 1e-3 * involved.max()]
    listed = ", ".join(map(show, names[:_MOST_NAMES])) + " and others" * (len(names) > _MOST_NAMES)
    labels = model._rows.labels[failure.rows[model._positions]]
    return (
        f"Separation: {event.format(count)} in {len(labels):,} rows (the first is "
        f"{show(labels[0])}), so the coefficients of {listed} have no finite estimate. {advice}"
    )
