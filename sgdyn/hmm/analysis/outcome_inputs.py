"""Reading outcomes, controls and effects, and pairing them with the steps of a fit."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.categories import is_declared
from sgdyn._base.checks import (
    align,
    first_text,
    is_numeric,
    match_labels,
    require_frame,
    require_unique,
    show,
    tidy,
    to_floats,
)
from sgdyn._base.formulas import Context
from sgdyn._base.types import Floats, Integers
from sgdyn._base.wording import first_columns
from sgdyn.hmm.analysis.matching import find_rows, period_of_step
from sgdyn.hmm.analysis.membership_regression import OutcomeRows
from sgdyn.hmm.data.lags import with_lags
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.regressors import learn_formula, read_regressors
from sgdyn.hmm.data.variables import Variables

# These name the two effects of any panel, unless its table has a column of that name.
_OF_FIRMS, _OF_PERIODS = ("firm", "entity"), ("year", "period", "time")
_FEW_LEVELS = 60  # Text with more distinct values is likelier to be numbers that were not read.


@dataclass(frozen=True)
class Columns:
    """What a user can name after a fit: the columns of a `table` with the `panel`'s rows."""

    panel: Panel
    table: pd.DataFrame | None
    context: Context

    @classmethod
    def of(cls, panel: Panel, kept: pd.DataFrame | None, data: Any, context: Context) -> Self:
        """Take the table that the model `kept`, or else match `data` by firm and time, or index."""
        if data is None:
            return cls(panel, kept, context)
        data = require_frame(data)
        if {panel.entity.name, panel.time.name} <= {*data.columns, *data.index.names}:
            return cls(panel, _by_keys(panel, data), context)
        return cls(panel, match_labels(data, panel.index, "table in data="), context)

    def _table(self, wanted: str) -> pd.DataFrame:
        if self.table is None:
            raise ValueError(
                f"This result has no table to find {show(wanted)} in: only from_formula keeps one, "
                "and it is not saved. Give the values themselves, or the table as data= where the "
                "call takes that."
            )
        return self.table

    def _matched(self, given: Any) -> Any:
        """Put a Series or a frame that is indexed by firm and time on the panel's rows."""
        panel, is_series = self.panel, isinstance(given, pd.Series)
        if not (is_series or isinstance(given, pd.DataFrame)) or given.index.equals(panel.index):
            return given
        if not {panel.entity.name, panel.time.name} <= set(given.index.names):
            return given
        table = _by_keys(panel, pd.DataFrame(given))
        return table.iloc[:, 0].rename(given.name) if is_series else table

    def _with_lags(self, formula: str) -> pd.DataFrame:
        keys = self.panel.entity, self.panel.time
        return with_lags([formula], self._table(formula), *keys, self.context, self.panel.grid)

    def _evaluate(self, text: str) -> pd.DataFrame:
        """Return the column of a name, or those of some expressions joined by "+"."""
        table = self._table(text)
        if text in table.columns:
            return table[[text]]
        if text.isidentifier() and text not in self.context:
            raise ValueError(
                f"{show(text)} is no column of the data, whose columns begin "
                f"{first_columns(table)}."
            )
        if re.search(r"(?<![\w.])lead\(", text) and "lead" not in self.context:
            raise ValueError(f"In place of lead(...) in {text!r}, give the option lead=1.")
        return Variables.learn(text, self._with_lags(text), self.context)[1]

    def column(self, given: Any, role: str) -> pd.Series:
        """Return one column of any type, from its name, an expression or its values."""
        index = self.panel.index
        if isinstance(given, str):
            if (frame := self._evaluate(given)).shape[1] > 1:
                raise ValueError(f"Give one column for the {role}; got {given!r}.")
            given = frame.iloc[:, 0]
        elif isinstance(given, np.ndarray) and given.shape == getattr(index, "levshape", None):
            given = given.ravel()  # An (N, T) array goes with variables of shape (N, T, p).
        return align(self._matched(given), index, role)

    def outcomes(self, given: Any) -> tuple[pd.DataFrame, bool]:
        """Return the outcomes, and whether they were given as several."""
        if isinstance(given, str):
            if given not in self._table(given) and re.search(r"[\w)]\s*~", given):
                raise ValueError(f"Give the outcome alone, and the rest of {given!r} as controls=.")
            columns = (_by_level(column) for _, column in self._evaluate(given).items())
            frame = _side_by_side(list(columns), self.panel.index)
            return frame, frame.shape[1] > 1
        if isinstance(given, pd.DataFrame):
            frame = match_labels(self._matched(given), self.panel.index, "outcomes")
        elif isinstance(given, Mapping):
            parts = [
                self.outcomes(each)[0].set_axis([name], axis=1) for name, each in given.items()
            ]
            frame = _side_by_side(parts, self.panel.index)
        elif _is_list_of_columns(given):
            frame = _side_by_side([self.outcomes(each)[0] for each in given], self.panel.index)
        else:
            return self.column(given, "outcome").to_frame(), False
        if not frame.shape[1]:
            raise ValueError("There is no outcome to test.")
        require_unique(list(frame.columns), "outcomes")
        return frame, True

    def controls(self, given: Any) -> pd.DataFrame:
        """Return the controls as numbers, with dummies for categories and NaN where one lacks."""
        index = self.panel.index
        if given is None or (isinstance(given, list | tuple) and not given):
            return pd.DataFrame(index=index)
        if isinstance(given, str | list | tuple) and all(isinstance(each, str) for each in given):
            names = [given] if isinstance(given, str) else given
            table = self._table(names[0])
            formula = " + ".join(f"`{name}`" if name in table else name for name in names)
            return learn_formula(formula, "controls", self._with_lags(formula), self.context)[1]
        if _is_list_of_columns(given):
            given = _side_by_side([self.controls(each) for each in given], index)
        frame = read_regressors(self._matched(given), index, True, "controls", "z")
        assert frame is not None
        return frame

    def effects(self, given: Any) -> dict[Hashable, Integers]:
        """Return each factor's levels as numbers, with -1 where it is missing."""
        if isinstance(given, str):
            is_column = self.table is not None and given in self.table
            given = [given] if is_column else [name.strip() for name in re.split("[+,]", given)]
        elif isinstance(given, pd.Series | np.ndarray):
            given = [given]
        elif isinstance(given, pd.DataFrame):
            given = [column for _, column in given.items()]
        elif not isinstance(given, list | tuple | pd.Index | None):
            raise TypeError(f"effects takes names, such as ['firm', 'year']; got {given!r}.")
        factors = [self._factor(each) for each in (() if given is None else given)]
        # A name counts once, but two unnamed arrays are two effects.
        named: dict[Hashable, Integers] = {}
        for name, codes in factors:
            taken = name in named and not np.array_equal(named[name], codes)
            named[f"{name} {len(named) + 1}" if taken else name] = codes
        return named

    def _factor(self, name: Any) -> tuple[Hashable, Integers]:
        panel, columns = self.panel, () if self.table is None else self.table.columns
        if np.ndim(name):
            column = self.column(name, "effect")
            return column.name, pd.factorize(column)[0]
        if (
            name not in columns
            and isinstance(name, str)
            and len(parts := re.split("[:^]", name)) > 1
        ):
            names, codes = zip(*(self._factor(part.strip()) for part in parts), strict=True)
            cells = np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].ravel()
            return ":".join(map(str, names)), np.where(np.min(codes, axis=0) < 0, -1, cells)
        if name not in columns and (declared := re.fullmatch(r"C\((\w+)\)", str(name))):
            name = declared[1]
        if name == panel.entity.name or (name in _OF_FIRMS and name not in columns):
            return panel.entity.name, panel.entities.get_indexer(panel.entity)
        if name == panel.time.name or (name in _OF_PERIODS and name not in columns):
            # Fiscal years that end on different days are one period.
            return panel.time.name, panel.by_row(period_of_step(panel), -1)
        if name not in self._table(str(name)):
            raise ValueError(
                f"effects has {show(name)}, which is no column of the data. The firms are "
                f"{show(panel.entity.name)}, and the periods {show(panel.time.name)}."
            )
        return name, pd.factorize(tidy(self._table(str(name))[name]))[0]


def _by_keys(panel: Panel, table: pd.DataFrame) -> pd.DataFrame:
    """Put a table on a panel's rows by firm and time, with NaN where it has none."""
    names = panel.entity.name, panel.time.name
    keys = (table[key] if key in table else table.index.get_level_values(key) for key in names)
    if ((rows := find_rows(panel, *map(pd.Series, keys))) < 0).all():
        raise ValueError(f"The table has no {names[0]} and {names[1]} of the fit.")
    return table.reset_index(drop=True).reindex(rows).set_axis(panel.index)


def _by_level(column: pd.Series) -> pd.DataFrame:
    """Turn an outcome that was declared as C(x) into a 0 or 1 for each level."""
    if not (isinstance(column.dtype, pd.CategoricalDtype) and is_declared(str(column.name))):
        if not is_numeric(column) and column.nunique() <= _FEW_LEVELS:
            raise ValueError(
                f"Column {show(column.name)} must be numeric, but holds {first_text(column)}. "
                f"Write C({column.name}) to compare the share of each of its levels."
            )
        return column.to_frame()
    dummies = pd.get_dummies(column, dtype=float)
    dummies.loc[column.isna().to_numpy()] = np.nan
    return dummies.rename(columns=lambda level: f"{column.name}[{level}]")


def _is_list_of_columns(given: Any) -> bool:
    is_list = isinstance(given, list | tuple) or (
        isinstance(given, pd.Index) and given.dtype.kind == "O"
    )
    return is_list and all(isinstance(each, str | pd.Series) for each in given)


def _side_by_side(parts: list[pd.DataFrame], index: pd.Index) -> pd.DataFrame:
    plain = [part.reset_index(drop=True) for part in parts]
    return pd.concat(plain, axis=1).set_axis(index) if parts else pd.DataFrame(index=index)


def pair_rows(
    panel: Panel,
    clusters: Integers,
    outcome: pd.Series,
    controls: Floats,
    factors: list[Integers],
    lead: int,
) -> OutcomeRows:
    """Pair each observed step with its controls, and with its firm's outcome `lead` periods on."""
    rows, values = panel.observed_rows, to_floats(outcome.to_frame())[:, 0]
    if lead:
        known = np.flatnonzero(~np.isnan(values))
        later = find_rows(panel, panel.entity.iloc[known], panel.time.iloc[known], lead)
        values = np.append(values[known], np.nan)[later]
    levels = np.array(factors, dtype=np.intp).reshape(len(factors), len(values)).T
    rows = rows[~np.isnan(values[rows])]
    name, ahead = show(outcome.name), f" with lead={lead}" * bool(lead)
    if not len(rows):
        raise ValueError(f"Column {name} is missing in every row of the fit{ahead}.")
    rows = rows[~np.isnan(controls.sum(axis=1))[rows] & (levels.min(axis=1, initial=0) >= 0)[rows]]
    if not len(rows):
        raise ValueError(f"No row has {name}{ahead} and all the controls and effects.")
    if np.ptp(values[rows]) == 0:
        raise ValueError(
            f"Column {name} does not vary in the rows of the fit: it is always "
            f"{values[rows[0]]:.10g}, so the groups cannot differ in it."
        )
    steps = panel.step_of_row[rows]
    return OutcomeRows(steps, values[rows], clusters[steps], controls[rows], levels[rows])
