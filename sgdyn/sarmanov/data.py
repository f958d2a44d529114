"""Users' counts and regressors, from arrays, frames or formulas, checked and labelled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import refuse_cells, require_full_rank, show, to_floats
from sgdyn._base.formulas import Context, Terms, columns_used, complete_rows
from sgdyn._base.saving import State
from sgdyn._base.types import Flags, Floats

LARGEST_COUNT = 10**9
MOST_COUNTS = 10
MOST_REGRESSORS = 2000


@dataclass(frozen=True)
class Rows:
    """The complete rows of the input.

    Attributes
    ----------
    counts : ndarray, shape (rows used, counts)
    designs : list of ndarray, each of shape (rows used, regressors)
    index : Index
        The labels of all input rows.
    used : ndarray of bool
        Which of those are complete.
    """

    counts: Floats
    designs: list[Floats]
    index: pd.Index
    used: Flags


@dataclass(frozen=True)
class Layout:
    """The names of the counts and regressors, and how to build the designs again for new rows.

    Attributes
    ----------
    count_names : list of str
    regressor_names : list of list of str
        One list a design.
    design_of : list of int
        The design that each count uses.
    terms : list of Terms
        One a design, for a model from formulas.
    labelled : list of bool
        Whether each design came with column names.
    """

    count_names: list[str]
    regressor_names: list[list[str]]
    design_of: list[int]
    terms: list[Terms] = field(default_factory=list)
    labelled: list[bool] = field(default_factory=list)

    def regressors(self, position: int) -> list[str]:
        """Return the names of one count's regressors."""
        return self.regressor_names[self.design_of[position]]

    def state(self) -> State:
        """Return plain data for `from_state`."""
        return vars(self) | {"terms": [terms.state() for terms in self.terms]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        return replace(cls(**state), terms=[Terms(**terms) for terms in state["terms"]])

    def new_designs(
        self, exog: Any, transform: bool, context: Context
    ) -> tuple[list[Floats], pd.Index, Flags]:
        """Return each count's design for the complete new rows, the index, and those rows."""
        if self.terms and transform:
            data = _require_frame(exog)
            used = np.all([complete_rows(terms.formula, data) for terms in self.terms], axis=0)
            designs = [
                replace(terms, context={**context, **terms.context}).evaluate(data[used]).to_numpy()
                if used.any()
                else np.empty((0, len(names)))
                for terms, names in zip(self.terms, self.regressor_names, strict=True)
            ]
            return [designs[design] for design in self.design_of], data.index, used
        inputs = _per_count(exog, len(self.count_names))
        inputs *= len(self.count_names) // len(inputs)
        frames = [self._match_columns(table, position) for position, table in enumerate(inputs)]
        index = _common_index(inputs, frames)
        designs, used = _drop_incomplete([frame.set_axis(index) for frame in frames])
        return designs, index, used

    def _match_columns(self, table: Any, position: int) -> pd.DataFrame:
        names = self.regressors(position)
        if isinstance(table, pd.DataFrame) and self.labelled[self.design_of[position]]:
            table = table.rename(columns=str)
            for name in names:
                if name not in table:
                    raise ValueError(f"The new data lack the regressor {show(name)}.")
            return table[names]
        if np.ndim(table) == 1 and len(names) > 1:
            table = np.asarray(table)[None]
        frame = _as_frame(table, "x")
        if frame.shape[1] != len(names):
            raise ValueError(
                f"{show(self.count_names[position])} has {len(names)} regressors "
                f"({', '.join(names)}), but the new data have {frame.shape[1]} columns."
            )
        return frame


def from_arrays(endog: Any, exog: Any) -> tuple[Layout, Rows]:
    """Read counts, and one design for all of them or one each."""
    counts = _as_frame(endog, "y")
    _require_few_counts(counts.shape[1])
    inputs = _per_count(np.ones(len(counts)) if exog is None else exog, counts.shape[1])
    distinct = list({id(table): table for table in inputs}.values())
    design_of = [[id(table) for table in distinct].index(id(table)) for table in inputs]
    frames = [counts, *(_as_frame(table, "x") for table in distinct)]
    index = _common_index([endog, *distinct], frames)
    (values, *designs), used = _drop_incomplete([frame.set_axis(index) for frame in frames])

    names = [list(map(str, frame.columns)) for frame in frames]
    labelled = [_has_names(table) for table in distinct]
    for position, design in enumerate(designs):
        if not labelled[position] and len(design):
            names[position + 1] = _default_names(design)
    design_of *= counts.shape[1] // len(design_of)
    layout = Layout(names[0], names[1:], design_of, labelled=labelled)
    return layout, Rows(values, designs, index, used)


def from_formulas(
    formulas: str | Sequence[str], data: Any, context: Context
) -> tuple[Layout, Rows]:
    """Evaluate formulas such as "y ~ x" on the rows that are complete for all of them."""
    data = _require_frame(data)
    formulas = [formulas] if isinstance(formulas, str) else list(formulas)
    _require_few_counts(len(formulas))
    sides = [_split(formula) for formula in formulas]
    used = np.all([complete_rows(formula, data) for formula in formulas], axis=0)
    _require_rows(used)
    complete = data if used.all() else data[used]

    right_sides = list(dict.fromkeys(right for _, right in sides))
    terms, designs = zip(
        *(Terms.learn(side, complete, context) for side in right_sides), strict=True
    )
    outcomes, design_of = [], []
    for left, right in sides:
        # Counts are numbers whatever their dtype, and never categories.
        columns = complete[columns_used(left, data)]
        numbers = pd.DataFrame(to_floats(columns), columns.index, columns.columns)
        outcomes.append(Terms.learn(f"0 + {left}", numbers, context)[1])
        design_of += [right_sides.index(right)] * outcomes[-1].shape[1]
    _require_few_counts(len(design_of))
    layout = Layout(
        [str(name) for outcome in outcomes for name in outcome.columns],
        [list(map(str, design.columns)) for design in designs],
        design_of,
        list(terms),
        [True] * len(terms),
    )
    counts = np.hstack([outcome.to_numpy() for outcome in outcomes])
    return layout, Rows(counts, [design.to_numpy() for design in designs], data.index, used)


def check_rows(layout: Layout, rows: Rows) -> None:
    """Refuse values that are not counts, and designs that cannot identify their coefficients."""
    _require_rows(rows.used)
    counts = rows.counts
    index = rows.index if rows.used.all() else rows.index[rows.used]
    labels = pd.DataFrame(counts, index, layout.count_names, copy=False)
    refuse_cells(
        counts < 0, counts, labels, "a count cannot be negative. Use NaN if it is missing."
    )
    refuse_cells(counts != np.rint(counts), counts, labels, "a count must be a whole number.")
    limit = f"the largest count allowed is {LARGEST_COUNT:,}."
    refuse_cells(counts > LARGEST_COUNT, counts, labels, limit)
    for name, column in zip(layout.count_names, counts.T, strict=True):
        if (column == column[0]).all():
            raise ValueError(
                f"Column {show(name)} is {column[0]:.0f} in every row used, so there is nothing to "
                "explain. Leave it out."
            )
    for design, names in zip(rows.designs, layout.regressor_names, strict=True):
        most = min(len(design) - 1, MOST_REGRESSORS)
        if not 0 < len(names) <= most:
            raise ValueError(
                f"With {len(design):,} complete rows a count takes from 1 to {most:,} regressors, "
                f"the intercept included; got {len(names):,}."
            )
        require_full_rank(design, names, center=False)


def label_rows(values: Floats, index: pd.Index, used: Flags, names: list[str]) -> Any:
    """Give per-row values the input's index, with NaN in dropped rows. One count gives a Series."""
    filled = np.full((len(index), len(names)), np.nan)
    filled[used] = values
    frame = pd.DataFrame(filled, index, names, copy=False)
    return frame if len(names) > 1 else frame[names[0]]


def _split(formula: Any) -> tuple[str, str]:
    left, _, right = formula.partition("~") if isinstance(formula, str) else ("", "", "")
    if not (left.strip() and right.strip()):
        raise ValueError(f"A formula must read like 'count ~ x1 + x2'; got {formula!r}.")
    return left.strip(), right.strip()


def _require_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.Series):
        data = data.to_frame().T.infer_objects()
    elif isinstance(data, dict):
        data = pd.DataFrame([data] if all(map(np.isscalar, data.values())) else data)
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"Formulas need a pandas DataFrame; got {type(data).__name__}.")
    return data


def _require_few_counts(n_counts: int) -> None:
    if not 1 <= n_counts <= MOST_COUNTS:
        raise ValueError(
            f"A model takes from 1 to {MOST_COUNTS} counts, each a column; got {n_counts:,}."
        )


def _require_rows(used: Flags) -> None:
    if not used.any():
        raise ValueError("No row has all of the counts and regressors. Look for an empty column.")


def _has_names(table: Any) -> bool:
    if isinstance(table, pd.DataFrame):
        return not isinstance(table.columns, pd.RangeIndex)
    return isinstance(table, pd.Series) and table.name is not None


def _as_frame(table: Any, prefix: str) -> pd.DataFrame:
    if np.ndim(table) not in (1, 2):
        raise ValueError(
            f"Expected a table with one row an observation; got shape {np.shape(table)}."
        )
    frame = pd.DataFrame(table, copy=False)
    if _has_names(table):
        return frame
    width = frame.shape[1]
    return frame.set_axis(
        [f"{prefix}{k + 1}" for k in range(width)] if width > 1 else [prefix], axis=1
    )


def _default_names(design: Floats) -> list[str]:
    """Name unlabelled regressors as statsmodels does."""
    ones = [k for k in np.flatnonzero(design[0] == 1) if (design[:, k] == 1).all()][:1]
    names = [f"x{k + 1}" for k in range(design.shape[1] - len(ones))]
    for position in ones:
        names.insert(position, "const")
    return names


def _per_count(exog: Any, n_counts: int) -> list[Any]:
    """Return a list of one design, or of one a count."""
    if not isinstance(exog, list | tuple) or not all(getattr(item, "ndim", 0) for item in exog):
        return [exog]
    if len(exog) != n_counts:
        raise ValueError(
            f"A list of designs needs one for each of {n_counts} counts; got {len(exog)}."
        )
    return list(exog)


def _common_index(inputs: Sequence[Any], frames: Sequence[pd.DataFrame]) -> pd.Index:
    lengths = [len(frame) for frame in frames]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The counts and designs must have the same rows, but their lengths are {lengths}."
        )
    indexes = [table.index for table in inputs if isinstance(table, pd.Series | pd.DataFrame)]
    for index in indexes[1:]:
        if not index.equals(indexes[0]):
            row = int(np.argmax(index.to_numpy(object) != indexes[0].to_numpy(object)))
            raise ValueError(
                f"The counts and designs have different indexes: position {row:,} is labelled "
                f"{show(indexes[0][row])} in one and {show(index[row])} in another. Take them "
                "from one frame, or align them with .loc."
            )
    return indexes[0] if indexes else frames[0].index


def _drop_incomplete(frames: Sequence[pd.DataFrame]) -> tuple[list[Floats], Flags]:
    arrays = [to_floats(frame) for frame in frames]
    used = np.ones(len(arrays[0]), bool)
    for array in arrays:
        if (missing := np.isnan(array)).any():
            used &= ~missing.any(axis=1)
    return arrays if used.all() else [array[used] for array in arrays], used
