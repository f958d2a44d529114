"""What it means to change one regressor: which columns of the designs move, and how."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import is_numeric, show
from sgdyn._base.formulas import columns_used
from sgdyn._base.moving import column_changes, column_slopes, tied_terms
from sgdyn._base.types import Flags, Floats
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.data_layout import DataLayout

_FIRST_ROWS = 1000  # few enough to cost nothing

# New contents of some columns, by (design, column): one value for all rows, or one a row
ColumnsByPlace = dict[tuple[int, int], Floats]


@dataclass(frozen=True)
class Slope:
    """A continuous regressor: the columns' derivatives in it, and its own values."""

    name: str
    derivatives: ColumnsByPlace
    values: Floats


@dataclass(frozen=True)
class Jump:
    """A discrete change of `size` units, from one content of some columns to another."""

    name: str
    before: ColumnsByPlace
    after: ColumnsByPlace
    size: float = 1.0


def with_columns(rows: Rows, columns: ColumnsByPlace) -> Rows:
    """Return the rows with some columns of their designs replaced."""
    designs = list(rows.designs)
    for design in {design for design, _ in columns}:
        designs[design] = designs[design].copy()
    for (design, column), values in columns.items():
        designs[design][:, column] = values
    return replace(rows, designs=designs)


class RegressorChanges:
    """The regressors of a model's own rows, some of them perhaps set to fixed values.

    A regressor is a column of the designs, as in statsmodels. But a variable that enters several
    terms of a count's formulas, as in ``x + I(x**2) + x:z``, cannot move in one of them alone, so
    there the regressor is the variable.
    """

    def __init__(
        self,
        layout: DataLayout,
        rows: Rows,
        variables: pd.DataFrame | None,
        fixed: Mapping[Any, Any],
    ) -> None:
        self._layout = layout
        # The designs and the variables as sampled, and then with the fixed values in place
        self._sampled_rows = self.rows = rows
        self._frame = pd.DataFrame() if variables is None else variables.loc[self.rows.used]
        self._sampled_frame = self._frame
        everywhere = range(len(self.rows.designs))
        for key, value in fixed.items():
            name = dict(enumerate(self._layout.regressors(0))).get(key, key)
            if np.ndim(value):
                raise ValueError(f"atexog takes one value for {show(name)}; call once for each.")
            if name in self._frame and (columns := self._evaluate(name, everywhere, value)):
                self._frame = self._frame.assign(**{name: value})
            elif not (columns := dict.fromkeys(self._places(name, everywhere), value)):
                raise ValueError(f"atexog names {show(name)}, which is not a regressor.")
            self.rows = with_columns(self.rows, columns)

    def changes(self, designs: list[int], dummy: bool, count: bool) -> Iterator[Slope | Jump]:
        """Yield one change for each regressor of some designs."""
        names = [name for design in designs for name in self._layout.regressor_names[design]]
        formulas = [] if self._frame.empty else [self._layout.terms[design] for design in designs]
        tied = [term for term in tied_terms(formulas, names, self._frame.columns) if term.variables]
        tied_columns = {name for term in tied for name in term.columns}
        for name in dict.fromkeys(names):
            places = self._places(name, designs)
            sample = self._sampled_rows.designs[places[0][0]][:, places[0][1]]
            if name in tied_columns or _is_constant(sample):
                continue
            values = self.rows.designs[places[0][0]][:, places[0][1]]
            if dummy and _is_dummy(sample):
                # A row that takes one category leaves the others.
                levels = [name]
                if factor := re.match(r"[^:]*\[(?=[^:]*$)", name):  # the "g[" of "g[T.b]"
                    same = [other for other in names if other.startswith(factor[0])]
                    levels += [other for other in same if ":" not in other]
                places_off = [at for level in levels for at in self._places(level, designs)]
                off: ColumnsByPlace = dict.fromkeys(places_off, np.zeros(1))
                yield Jump(name, off, off | dict.fromkeys(places, np.ones(1)))
            elif count and _is_count(sample):
                before, after = (dict.fromkeys(places, values + step) for step in (-1, 1))
                yield Jump(name, before, after, 2)
            else:
                yield Slope(name, dict.fromkeys(places, np.ones(1)), values)
        for variable in dict.fromkeys(name for term in tied for name in term.variables):
            yield from self._variable_changes(variable, designs, dummy, count)

    def _places(self, name: str, designs: Any) -> list[tuple[int, int]]:
        names = self._layout.regressor_names
        return [(design, names[design].index(name)) for design in designs if name in names[design]]

    def _evaluate(self, variable: str, designs: Any, values: Any) -> ColumnsByPlace:
        """Return the columns of the designs that read a variable, with it at other values."""
        columns: ColumnsByPlace = {}
        for design in designs:
            terms = self._layout.terms[design]
            if variable in columns_used(terms.formula, self._frame):
                matrix = terms.evaluate(self._frame.assign(**{variable: values})).to_numpy()
                columns |= {(design, place): column for place, column in enumerate(matrix.T)}
        return columns

    def _variable_changes(
        self, variable: str, designs: list[int], dummy: bool, count: bool
    ) -> Iterator[Slope | Jump]:
        """Yield a variable's change through all its terms, or one for each of its categories."""
        columns_at = partial(self._evaluate, variable, designs)
        sample = self._sampled_frame[variable]

        def jump(name: str, low: Any, high: Any, size: float = 1.0) -> Jump:
            present = columns_at(self._frame[variable])
            before, after = columns_at(low), columns_at(high)
            moved = column_changes(present, before) | column_changes(present, after)
            before, after = ({at: end[at] for at in moved} for end in (before, after))
            return Jump(name, before, after, size)

        factors = [name for design in designs for name in self._layout.terms[design].categories]
        itself = re.compile(rf"(C\()?`?{re.escape(variable)}`?(\)|,.*)?")
        if any(map(itself.fullmatch, factors)) or not is_numeric(sample):
            levels = sample.astype("category").cat.remove_unused_categories().cat.categories
            baseline = pd.Categorical([levels[0]]).repeat(len(sample))
            for level in levels[1:]:
                other = pd.Categorical([level]).repeat(len(sample))
                yield jump(f"{variable}[T.{level}]", baseline, other)
            return
        values, sample = self._frame[variable].to_numpy(float), sample.to_numpy(float)
        if dummy and _is_dummy(sample):
            yield jump(variable, 0.0, 1.0)
        elif count and _is_count(sample):
            yield jump(variable, values - 1, values + 1, 2)
        else:
            sampled = self._sampled_rows.designs
            slopes = column_slopes(
                variable, columns_at, values, sample, lambda at: np.ptp(sampled[at[0]][:, at[1]])
            )
            yield Slope(variable, slopes, values)


def _everywhere(values: Floats, holds: Callable[[Floats], Flags]) -> bool:
    """Test all values. The first rows usually settle it, which spares a pass over the design."""
    return bool(holds(values[:_FIRST_ROWS]).all() and holds(values).all())


def _is_constant(values: Floats) -> bool:
    return _everywhere(values, lambda some: some == values[0])


def _is_dummy(values: Floats) -> bool:
    return _everywhere(values, lambda some: (some == 0) | (some == 1))


def _is_count(values: Floats) -> bool:
    return _everywhere(values, lambda some: (some >= 0) & (some % 1 == 0)) and not _is_dummy(values)
