"""Absorbed factors as users state them, and what a model remembers of their levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import refuse_respellings, require_unique, show, tidy
from sgdyn._base.formula_engine import FormulaError, parse, tokenize
from sgdyn._base.saving import State
from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._base.wording import first_columns, list_names
from sgdyn.counts.joint.bracket import pair_matrix
from sgdyn.sarmanov.data.count_rows import Rows

MOST_FACTORS = 3  # `Levels.overlaps` counts the free effects of no more than that
FactorColumns = list[str]  # the columns whose combinations are its levels


@dataclass(frozen=True)
class CountEffects:
    """One count's effects. Lists have one array a factor, with one row a level."""

    # They average 0 over the count's events. A level that has none is at minus infinity.
    values: list[Floats]
    variances: list[Floats]  # with the slopes taken as known
    responses: list[Floats]  # how far each falls as each slope rises, beyond what the average does
    common_variance: float  # the part of every level's variance that the intercept has too
    main_totals: Floats  # the fields of `LevelTotals`
    n_effects: int  # the rank of the dummies
    n_empty_levels: int  # where the count is always 0
    n_empty_rows: int  # in those levels, counted by their frequency weights
    n_separated: int  # further rows that the effects and regressors predict to be 0


@dataclass(frozen=True)
class Absorbed:
    """The factors, their levels and, once they are fitted, each count's effects."""

    factors: list[FactorColumns]
    levels: list[pd.Index]
    counts: Sequence[CountEffects] = ()
    main: int = 0  # the factor with the most levels
    # For two factors that rows link only in separate sets: their places, and each level's set
    islands: Sequence[tuple[int, int, Integers, Integers]] = ()
    # If the counts are dependent: each pair's correlation within a row, and each count's main
    # effects as they were shrunk to measure it
    correlations: Floats | None = None
    shrunk: Sequence[Floats] = ()

    @property
    def correlation_matrix(self) -> Floats:
        """The counts' correlations within a row."""
        size = len(self.counts)
        return np.eye(size) if self.correlations is None else pair_matrix(self.correlations, size)

    @property
    def names(self) -> list[str]:
        """The factors' names."""
        return [":".join(factor) for factor in self.factors]

    @classmethod
    def learn(cls, factors: list[FactorColumns], data: pd.DataFrame) -> tuple[Self, Integers]:
        """Number the levels of complete rows. The numbers have shape (factors, rows)."""
        codes, levels = [], []
        for factor in factors:
            parts = [pd.factorize(_column(data, name), sort=True) for name in factor]
            for name, (_, labels) in zip(factor, parts, strict=True):
                refuse_respellings(labels, name, "number them")
            numbers, labels = parts[0][0], parts[0][1].rename(factor[0])
            if len(factor) > 1:
                each, names = zip(*parts, strict=True)
                cells, numbers = np.unique(np.array(each), axis=1, return_inverse=True)
                labels = pd.MultiIndex(names, cells, names=factor)
            codes.append(numbers.ravel())
            levels.append(labels)
        return cls(factors, levels), np.array(codes)

    def read(self, data: pd.DataFrame) -> Integers:
        """Find the levels of complete new rows, refusing those whose effects are unknown."""
        codes = np.empty((len(self.factors), len(data)), np.intp)
        for place, (factor, levels) in enumerate(zip(self.factors, self.levels, strict=True)):
            columns = [_column(data, name) for name in factor]
            given = pd.MultiIndex.from_arrays(columns) if len(factor) > 1 else pd.Index(columns[0])
            codes[place] = levels.get_indexer(given)
            if len(unknown := given[codes[place] < 0].unique()):
                raise ValueError(
                    f"The new data hold levels of {show(self.names[place])} that the fit lacked, "
                    f"so their effects are unknown: {list_names(map(show, unknown), 3)}. "
                    f"Fitted levels look like {show(levels[0])}. Drop those rows."
                )
        for one, other, first_sets, second_sets in self.islands:
            if (apart := first_sets[codes[one]] != second_sets[codes[other]]).any():
                raise ValueError(
                    f"No fitted rows link the {self.names[one]} and the {self.names[other]} of row "
                    f"{show(data.index[apart.argmax()])}, so the sum of their effects is unknown."
                )
        return codes

    def attach(self, rows: Rows, codes: Integers) -> Rows:
        """Give rows their levels, and each count's sum of effects."""
        effects = np.zeros((len(self.counts), len(rows)))
        for total, count in zip(effects, self.counts, strict=True):
            for values, of_rows in zip(count.values, codes, strict=True):
                total += values.take(of_rows)
        return replace(rows, levels=codes.T, effects=effects.T)

    def frames(self, count_names: list[str]) -> dict[str, pd.DataFrame]:
        """Return each factor's effects, with a row for each level and a column for each count."""
        return {
            name: pd.DataFrame(
                np.array([each.values[k] for each in self.counts]).T, levels, count_names
            )
            for k, (name, levels) in enumerate(zip(self.names, self.levels, strict=True))
        }

    def state(self) -> State:
        """Return plain data for `from_state`."""
        return vars(self) | {"counts": list(map(vars, self.counts))}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        return replace(cls(**state), counts=[CountEffects(**each) for each in state["counts"]])


def split_factors(right_sides: Sequence[str]) -> tuple[list[str], list[FactorColumns]]:
    """Take the factors after the | off right sides such as "x | firm + year"."""
    sides, stated = zip(*map(_split_one, right_sides), strict=True)
    if any(sorted(each) != sorted(stated[0]) for each in stated):
        raise ValueError(
            "All counts must absorb the same factors. Write a factor that only some have among "
            "their regressors, as C(year)."
        )
    return list(sides), stated[0]


def complete_levels(factors: list[FactorColumns], data: pd.DataFrame) -> Flags:
    """Flag the rows that have a level in every factor."""
    complete = np.ones(len(data), bool)
    for name in dict.fromkeys(name for factor in factors for name in factor):
        if not (present := _column(data, name).notna().to_numpy()).any():
            raise ValueError(f"Column {show(name)} is empty, so it has no levels to absorb.")
        complete &= present
    return complete


def _split_one(side: str) -> tuple[str, list[FactorColumns]]:
    if "|" not in side:
        return side, []
    try:
        tokens = tokenize(side)
    except FormulaError:
        return side, []  # the formula's own reader says what is wrong with it
    bars = [k for k, token in enumerate(tokens) if token.kind == "operator" and "|" in token.text]
    if not bars:
        return side, []
    # Earlier bars lie inside a call, as in I(a | b), or inside a column's name.
    pieces = side.split("|")
    inner = 1 + sum(token.text.count("|") for token in tokens[: bars[0]])
    regressors, text = "|".join(pieces[:inner]).strip(), "|".join(pieces[inner:]).strip()
    problem = ValueError(
        f"After one | come 1 to {MOST_FACTORS} columns to absorb, as in 'x | firm + year' or "
        f"'x | firm + industry:year'; got {side!r}."
    )
    try:
        # fixest writes a:b as a^b.
        terms = parse(f"0 + {text if '`' in text else text.replace('^', ':')}")
    except (FormulaError, ValueError, SyntaxError):
        raise problem from None
    factors = [[_column_name(part, problem) for part in term] for term in terms]
    if not 1 <= len(factors) <= MOST_FACTORS:
        raise problem
    # The effects include a constant, so the regressors are coded as they are beside an intercept.
    may_lack_intercept = any(token.text == "0" or "-" in token.text for token in tokens[: bars[0]])
    return (regressors or "1") + " + 1" * may_lack_intercept, factors


def _column_name(part: Any, problem: ValueError) -> str:
    if part.kind == "lookup":
        return part.name
    inside = part.name.removeprefix("C(").removesuffix(")")
    if part.name != f"C({inside})" or not (inside.isidentifier() or inside.count("`") == 2):
        raise problem
    return inside.strip("`")


def _column(data: pd.DataFrame, name: str) -> pd.Series:
    """Return a column, or a level of the index, as plain labels."""
    if name in data.columns:
        require_unique([column for column in data.columns if column == name], "columns")
        column = tidy(data[name])
    elif name in data.index.names:
        column = tidy(data.index.get_level_values(name).to_series())
    else:
        raise ValueError(
            f"The data have no column {show(name)} to absorb. "
            f"The columns begin {first_columns(data)}."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    return column
