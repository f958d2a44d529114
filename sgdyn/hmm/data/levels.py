"""Categorical variables, which a panel holds as one column of 0 and 1 for each of their levels.

Those columns follow the numeric variables. A group's mean of one is its probability of that level.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.categories import refuse_unfitted
from sgdyn._base.checks import refuse_respellings, require_unique, show, tidy, to_floats
from sgdyn._base.types import Floats

LevelsByName = dict[Hashable, list[Any]]  # of each categorical variable, in the order of columns

# Of all variables together. Each level is a column of the panel and a parameter of every group.
MOST_LEVELS = 200


def find_levels(frame: pd.DataFrame, categorical: Any) -> LevelsByName:
    """Return the levels that occur in the columns which `categorical` names."""
    names = (
        [] if categorical is None else [categorical] if np.isscalar(categorical) else categorical
    )
    for name in names:
        if name not in frame.columns:
            raise ValueError(f"categorical names {show(name)}, which is not among the variables.")
    require_unique(list(frame.columns), "variables")
    levels = {name: _levels_of(frame[name]) for name in frame.columns if name in list(names)}
    if (count := sum(map(len, levels.values()))) > MOST_LEVELS:
        widest = max(levels, key=lambda name: len(levels[name]))
        raise ValueError(
            f"The categorical variables have {count:,} levels, {len(levels[widest]):,} of them in "
            f"{show(widest)}; the limit is {MOST_LEVELS}. Merge some, or treat numbers as numbers."
        )
    return levels


def _levels_of(column: pd.Series) -> list[Any]:
    found = pd.Categorical(tidy(column).dropna()).remove_unused_categories().categories
    refuse_respellings(found, column.name, "rename one")
    if len(found) < 2:
        problem = f"is {show(found[0])} in every row" if len(found) else "is missing in every row"
        raise ValueError(f"Column {show(column.name)} {problem}. Leave it out.")
    # One missing value makes pandas read the code 2 as 2.0, which must name the same level.
    is_whole = found.dtype.kind == "f" and (abs(found) < 2**53).all() and (found % 1 == 0).all()
    return (found.astype(np.int64) if is_whole else found).tolist()


def level_names(levels: LevelsByName) -> list[str]:
    """Name the levels' columns."""
    return [f"{name}[{level}]" for name, found in levels.items() for level in found]


def expand(frame: pd.DataFrame, levels: LevelsByName) -> pd.DataFrame:
    """Replace each categorical variable by its levels' columns, refusing an unknown level."""
    if not levels:
        return frame
    numeric = frame.drop(columns=list(levels))
    parts = [to_floats(numeric), *(_dummies(frame[name], found) for name, found in levels.items())]
    return pd.DataFrame(np.hstack(parts), frame.index, [*numeric.columns, *level_names(levels)])


def _dummies(column: pd.Series, levels: list[Any]) -> Floats:
    codes, found = pd.factorize(tidy(column))
    # A dictionary takes True, 1 and 1.0 for one level, as a file read in two ways needs.
    places = {level: place for place, level in enumerate(levels)}
    refuse_unfitted(column.name, found.tolist(), levels)
    known = np.eye(len(levels))[[places[level] for level in found.tolist()]]
    return np.vstack([known, np.full(len(levels), np.nan)])[codes]


def collapse(frame: pd.DataFrame, levels: LevelsByName) -> pd.DataFrame:
    """Undo `expand`."""
    columns = {}
    for name, found in levels.items():
        dummies = frame[level_names({name: found})].to_numpy()
        codes = np.where(np.isnan(dummies[:, 0]), -1, dummies.argmax(axis=1))
        columns[name] = pd.Categorical.from_codes(codes, pd.Index(found, tupleize_cols=False))
    collapsed = frame.drop(columns=level_names(levels))
    for name, column in columns.items():
        collapsed[name] = column
    return collapsed
