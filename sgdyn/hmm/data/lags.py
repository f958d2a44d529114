"""``lag(x)``, ``lag(x, 2)`` and ``diff(x)`` in formulas: within a firm, on the grid of periods.

Each call becomes a column of the table, named by its text, before the formula is evaluated. The
formula then reads that column, and a row whose earlier period is absent has a missing value.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import is_numeric, require_integer, show, tidy, to_floats
from sgdyn._base.formula_engine import TRANSFORMS, mask, shift_calls, unmask
from sgdyn._base.formulas import Context, Terms, columns_used, complete_rows, spread_design
from sgdyn.hmm.data.periods import PeriodGrid

_MOST_PERIODS = 1_000_000  # more can only be a typing error


class Lag(NamedTuple):
    """A call of lag or diff."""

    expression: str  # of the first argument
    periods: int
    is_difference: bool

    @classmethod
    def read(cls, call: str, context: Context) -> Self:
        """Parse the text of a call, whose number of periods may be a variable of the script."""
        tree = ast.parse(mask(call), mode="eval").body
        assert isinstance(tree, ast.Call)
        function = ast.unparse(tree.func)
        named = [each.value for each in tree.keywords if each.arg == "periods"]
        match [*tree.args, *named] if tree.args and len(named) == len(tree.keywords) else []:
            case [first]:
                periods: Any = 1
            case [first, ast.Constant(periods)]:
                pass
            case [first, second]:
                periods = context.get(ast.unparse(second), ast.unparse(second))
            case _:
                raise ValueError(f"Cannot read {call}. Write {function}(x) or {function}(x, 2).")
        try:
            periods = require_integer("periods", periods, 1, _MOST_PERIODS)
        except (TypeError, ValueError):
            raise ValueError(
                f"In {call} the number of periods must be a whole number, 1 or more."
            ) from None
        return cls(unmask(ast.unparse(first)), periods, function == "diff")


@dataclass
class Lags:
    """The calls in a model's formulas, each after those inside it, and what they have learned."""

    calls: dict[str, Lag] = field(default_factory=dict)
    terms: dict[str, Terms] = field(default_factory=dict)  # of expressions other than a column

    def __bool__(self) -> bool:
        return bool(self.calls)

    @classmethod
    def find(cls, formulas: Iterable[Any], table: pd.DataFrame, context: Context) -> Self:
        """List the calls, but for those that are columns already or the user's own functions."""
        redefined = {
            name
            for name in ("lag", "diff")
            if callable(context.get(name)) and context[name] not in (TRANSFORMS["lag"], np.diff)
        }
        texts = (call for each in formulas if isinstance(each, str) for call in shift_calls(each))
        wanted = (
            call for call in texts if call.partition("(")[0] not in redefined and call not in table
        )
        return cls({call: Lag.read(call, context) for call in wanted})

    def add_columns(
        self,
        table: pd.DataFrame,
        keys: pd.MultiIndex,
        context: Context,
        earlier: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """Return the table with a column for each call.

        `keys` are the rows' firms and periods. `earlier` holds more rows under such an index, which
        only serve as the past, and yield to the table's own.
        """
        rows = table.reset_index(drop=True)
        if earlier is not None:
            earlier = earlier.loc[~earlier.index.isin(keys), earlier.columns.isin(table.columns)]
            rows = pd.concat([rows[earlier.columns], earlier], ignore_index=True)
            keys = keys.append(earlier.index)
        firms = keys.codes[0].astype(np.int64)
        periods = keys.get_level_values(1).to_numpy(float, na_value=np.nan)
        # Each row gets one number, such that going back some periods never reaches another firm.
        periods = periods - np.nanmin(periods, initial=0)
        places = np.where(firms < 0, np.nan, firms * (np.nanmax(periods, initial=0) + 1) + periods)
        table = table.copy(deep=False)
        for call, lag in self.calls.items():
            if call not in table:
                column = self._evaluate(lag.expression, rows, context)
                wanted = np.where(periods >= lag.periods, places - lag.periods, np.nan)
                rows[call] = _shifted(call, column, places, wanted, lag.is_difference)
                table[call] = rows[call].array[: len(table)]
        return table

    def _evaluate(self, expression: str, rows: pd.DataFrame, context: Context) -> pd.Series:
        """Return an expression in every row, learning any centre or levels on the first call."""
        name, formula = expression.strip("`"), f"0 + {{{expression}}}"
        if name in rows:
            return tidy(rows[columns_used(f"`{name}`", rows)[0]])
        if expression.isidentifier() or expression == f"`{name}`":
            raise ValueError(f"The data lack column {show(name)}, which lag or diff reads.")
        if not (complete := complete_rows(formula, rows)).any():
            return pd.Series(np.nan, rows.index)
        if terms := self.terms.get(expression):
            design = terms.borrowing(context).evaluate(rows[complete])
        else:
            terms, design = Terms.learn(formula, rows[complete], context)
            self.terms[expression] = terms
        values = spread_design(design, complete)
        if terms.categories:
            (levels,) = terms.categories.values()
            codes = np.where(complete, values.to_numpy().argmax(axis=1), -1)
            return pd.Series(pd.Categorical.from_codes(codes, levels))
        if values.shape[1] != 1:
            raise ValueError(
                f"{expression} makes several columns. Put lag or diff inside it, as in "
                "poly(lag(x), 2)."
            )
        return values.iloc[:, 0]

    def state(self) -> dict[str, Any]:
        """Return plain data for `from_state`."""
        return {
            "calls": {call: tuple(lag) for call, lag in self.calls.items()},
            "terms": {expression: terms.state() for expression, terms in self.terms.items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `state`."""
        return cls(
            {call: Lag(*lag) for call, lag in state.get("calls", {}).items()},
            {expression: Terms(**terms) for expression, terms in state.get("terms", {}).items()},
        )


def _shifted(
    call: str, column: pd.Series, places: np.ndarray, wanted: np.ndarray, is_difference: bool
) -> Any:
    """Return the column at the `wanted` places, or its change from there."""
    known = np.flatnonzero(column.notna().to_numpy() & ~np.isnan(places))
    # An empty row may repeat a period. Repeats with data are refused when the panel is built.
    distinct, first = np.unique(places[known], return_index=True)
    sources = np.r_[known[first], -1][pd.Index(distinct).get_indexer(wanted)]
    if not is_difference:
        return column.array.take(sources, allow_fill=True)
    if not is_numeric(column):
        raise ValueError(f"{call} needs numbers. For a change of category, write I(x != lag(x)).")
    values = np.r_[to_floats(column.to_frame())[:, 0], np.nan]
    return values[:-1] - values[sources]


def row_keys(entity: pd.Series, time: pd.Series, grid: PeriodGrid | None = None) -> pd.MultiIndex:
    """Return each row's firm and period, on the given grid or else on the times' own."""
    keyed = entity.notna().to_numpy() & time.notna().to_numpy()
    periods = np.full(len(keyed), np.nan)
    if keyed.any() and grid:
        periods[keyed] = grid.periods(time[keyed])
    elif keyed.any():
        periods[keyed] = PeriodGrid.infer(time[keyed], pd.factorize(entity[keyed])[0])[1]
    return pd.MultiIndex.from_arrays([entity.array, periods])


def with_lags(
    formulas: Iterable[Any],
    table: pd.DataFrame,
    entity: pd.Series,
    time: pd.Series,
    context: Context,
    grid: PeriodGrid | None = None,
) -> pd.DataFrame:
    """Return a table with the columns that some formulas' calls of lag and diff stand for."""
    lags = Lags.find(formulas, table, context)
    return lags.add_columns(table, row_keys(entity, time, grid), context) if lags else table
