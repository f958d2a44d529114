"""Users' counts and regressors, from arrays, frames or formulas, checked and labelled."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import emptiest, refuse_cells, show, snapshot, to_floats
from sgdyn._base.collinearity import require_full_rank
from sgdyn._base.formula_engine import FormulaError, parse, tokenize
from sgdyn._base.formulas import Context, Terms, columns_used, complete_rows
from sgdyn._base.limits import MOST_COUNTS, MOST_REGRESSORS, refuse_large_design, require_counts
from sgdyn._base.plain_sums import summed_names
from sgdyn._base.types import Flags, Floats
from sgdyn.counts.families.equation import Equation
from sgdyn.sarmanov.data import inputs
from sgdyn.sarmanov.data.absorbed import Absorbed, complete_levels, split_factors
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.data_layout import DataLayout

# The "offset", "exposure", "freq_weights" and "weights", as the user gave them
Vectors = dict[str, Any]
_OFFSET_CALL = re.compile(r"(?:^|\+)\s*(offset|exposure)\s*\(")
_MANY_ROWS = 100_000  # with fewer, a second copy of a column is quicker than sharing the first
# A weight counts as at least this share of the average. A variance adds up squared weights, and a
# category of lighter rows, such as a team long relegated, would be lost in its rounding.
_LEAST_WEIGHT = 1e-7


def _read_vectors(
    vectors: Vectors, n_counts: int, index: pd.Index, data: Any, labelled: bool
) -> tuple[list[Floats | None], dict[str, list[str | bool]]]:
    """Return the counts' offsets, their exposures and both weights in one list, and `sources`."""
    read, sources = [], {}
    for what in ("offset", "exposure"):
        given = inputs.vectors_per_count(vectors[what], n_counts, what)
        read += inputs.read_vectors(given, what, index, data, labelled)
        sources[what] = [value if isinstance(value, str) else value is not None for value in given]
    for what in ("freq_weights", "weights"):
        read += inputs.read_vectors([vectors[what]], what, index, data, labelled)
    return read, sources


def from_arrays(endog: Any, exog: dict[str, Any], vectors: Vectors) -> tuple[DataLayout, Rows, int]:
    """Read counts, and designs by role. Also return how many rows have a missing value."""
    counts = inputs.as_frame(endog, "y")
    n_counts = counts.shape[1]
    _require_few_counts(n_counts)
    tables = {role: inputs.designs_per_count(given, n_counts) for role, given in exog.items()}
    if len({id(table) for table in tables["dependence"]}) > 1:
        raise ValueError("exog_dependence is one design for all pairs of counts; got several.")
    ones = np.ones(len(counts))
    tables["mean"] = [ones if table is None else table for table in tables["mean"]]
    distinct = {
        id(table): table for by_count in tables.values() for table in by_count if table is not None
    }
    design_of = [
        {
            role: list(distinct).index(id(by_count[k]))
            for role, by_count in tables.items()
            if by_count[k] is not None
        }
        for k in range(n_counts)
    ]
    originals = [endog, *distinct.values()]
    frames = [counts, *(inputs.as_frame(table, "x") for table in distinct.values())]
    index = inputs.common_index(originals, frames)
    for frame in frames[1:]:
        refuse_large_design(*frame.shape)
    arrays = [to_floats(frame.set_axis(index)) for frame in frames]
    indexed = any(isinstance(table, pd.Series | pd.DataFrame) for table in originals)
    read, sources = _read_vectors(vectors, n_counts, index, None, indexed)
    complete = inputs.present([*arrays, *read], len(index))
    _require_rows(complete, lambda: [*frames, _vector_columns(read, vectors)])
    used = _with_weight(complete, *read[-2:])
    values, *designs = inputs.keep(arrays, used)

    labelled = [inputs.has_names(table) for table in distinct.values()]
    names = [
        list(map(str, frame.columns)) if named else _default_names(design)
        for frame, named, design in zip(frames[1:], labelled, designs, strict=True)
    ]
    count_names, only_ones = list(map(str, counts.columns)), list(map(_is_ones, designs))
    layout = DataLayout(count_names, names, design_of, sources, labelled, only_ones)
    layout = _with_dependence_apart(layout)
    return layout, _gather(values, designs, read, index, used), int((~complete).sum())


def from_formulas(
    formulas: str | Sequence[str],
    data: pd.DataFrame,
    others: dict[str, Any],
    vectors: Vectors,
    context: Context,
) -> tuple[DataLayout, Rows, int]:
    """Evaluate formulas such as "y ~ x", and `others` by role, on the rows that all can use.

    Also return how many rows have a missing value.
    """
    formulas = [formulas] if isinstance(formulas, str) else list(formulas)
    _require_few_counts(len(formulas))
    lefts, stated = zip(*map(_split, formulas), strict=True)
    rights, factors = split_factors(stated)
    formulas = [f"{left} ~ {right}" for left, right in zip(lefts, rights, strict=True)]
    complete = np.all([complete_rows(formula, data) for formula in formulas], axis=0)
    _require_rows(complete, lambda: [data[columns_used(" + ".join(formulas), data)]])
    widths = [_count_terms(left) for left in lefts]
    n_counts = sum(widths)
    _require_few_counts(n_counts)
    sides = {"mean": [right for right, n in zip(rights, widths, strict=True) for _ in range(n)]}
    for role, given in others.items():
        if role == "dependence" and isinstance(given, list | tuple):
            raise ValueError(f"dependence_formula is one formula for all pairs; got {given!r}.")
        each = inputs.per_count(given, n_counts, f"{role}_formula")
        sides[role] = [_right_side(formula, role) for formula in each]
    distinct = list(dict.fromkeys(side for by_count in sides.values() for side in by_count if side))
    read, sources = _read_vectors(vectors, n_counts, data.index, data, True)
    complete &= inputs.present(read, len(data)) & complete_levels(factors, data)
    for side in set(distinct) - set(rights):
        complete &= complete_rows(side, data)
    sides_read = " + ".join(distinct)
    _require_rows(
        complete, lambda: [data[columns_used(sides_read, data)], _vector_columns(read, vectors)]
    )
    used = _with_weight(complete, *read[-2:])

    kept = data if used.all() else data[used]
    terms, frames = zip(*(Terms.learn(side, kept, context) for side in distinct), strict=True)
    left_sides, outcomes = zip(
        *(inputs.learn_counts(left, kept, context) for left in lefts), strict=True
    )
    for left, outcome, width in zip(lefts, outcomes, widths, strict=True):
        if outcome.shape[1] != width:
            raise ValueError(f"Each term left of the ~ must be one count; got {left!r}.")
    designs = [frame.to_numpy() for frame in frames]
    layout = DataLayout(
        [str(name) for outcome in outcomes for name in outcome.columns],
        [list(map(str, frame.columns)) for frame in frames],
        [
            {role: distinct.index(by_count[k]) for role, by_count in sides.items() if by_count[k]}
            for k in range(n_counts)
        ],
        sources,
        [True] * len(terms),
        list(map(_is_ones, designs)),
        list(terms),
        list(left_sides),
    )
    counts = np.vstack([outcome.to_numpy().T for outcome in outcomes]).T
    rows = _gather(counts, designs, read, data.index, used)
    if factors:
        absorbed, codes = Absorbed.learn(factors, kept)
        layout, rows = replace(layout, absorbed=absorbed), replace(rows, levels=codes.T)
    return _with_dependence_apart(layout), rows, int((~complete).sum())


def keep_frame(data: pd.DataFrame, layout: DataLayout, rows: Rows) -> pd.DataFrame:
    """Keep the data as they are now, for the effects of a variable and for clusters by name."""
    copied = {}  # the columns of which a design already holds a copy
    if len(data) > _MANY_ROWS and rows.used.all():
        for terms, names, design in zip(
            layout.terms, layout.regressor_names, rows.designs, strict=True
        ):
            if summed_names(terms.formula) == names:
                for name in terms.columns or ():
                    if data[name].dtype == design.dtype:
                        copied[name] = design[:, names.index(name)]
    used = {name for terms in layout.terms for name in terms.columns or ()}
    frame = snapshot(data, used.difference(copied))
    for name, values in copied.items():
        frame[name] = pd.Series(values, frame.index, copy=False)
    return frame


def _with_dependence_apart(layout: DataLayout) -> DataLayout:
    """Move the design of the dependence, which is read like a count's own, to its own field."""
    design_of = [
        {role: design for role, design in roles.items() if role != "dependence"}
        for roles in layout.design_of
    ]
    shared = layout.design_of[0].get("dependence")
    return replace(layout, design_of=design_of, dependence_design=shared)


def check_rows(layout: DataLayout, rows: Rows, equations: Sequence[Equation]) -> None:
    """Refuse values that are not counts, and designs that cannot identify their coefficients."""
    counts = rows.counts
    labels = pd.DataFrame(counts, rows.labels, pd.Index(layout.count_names, object), copy=False)
    require_counts(counts, labels)
    if any(positive := [equation.truncated and not equation.inflated for equation in equations]):
        problem = "a zero-truncated count starts at 1. Drop such rows, or leave zero_truncated off."
        refuse_cells((counts == 0) & positive, counts, labels, problem)
    for name, column in zip(layout.count_names, counts.T, strict=True):
        if (column == column[0]).all():
            raise ValueError(
                f"Column {show(name)} is {column[0]:.0f} in every row used, so there is nothing to "
                "explain. Leave it out."
            )
    for design, names in zip(rows.designs, layout.regressor_names, strict=True):
        most = min(len(design), int(rows.frequencies.sum()) - 1, MOST_REGRESSORS)
        if not 0 < len(names) <= most:
            raise ValueError(
                f"With {len(design):,} complete rows a count takes from 1 to {most:,} regressors, "
                f"the intercept included; got {len(names):,}."
            )
        require_full_rank(design, names, center=False)


def _with_weight(complete: Flags, frequencies: Floats | None, sampling: Floats | None) -> Flags:
    used = complete
    for name, weights in (("frequency weights", frequencies), ("weights", sampling)):
        if weights is not None:
            used = used & (weights > 0)
            if not used.any():
                raise ValueError(f"The {name} are 0 in every complete row.")
    return used


def _gather(
    counts: Floats, designs: list[Floats], read: list[Floats | None], index: pd.Index, used: Flags
) -> Rows:
    *vectors, weights, sampling = inputs.keep(read, used)
    weights = np.ones(len(counts)) if weights is None else weights
    if sampling is not None:
        # At a mean of 1 the weights' own scale is gone, and they add up to the number of rows.
        sampling = sampling / sampling.max()
        sampling = sampling.clip(_LEAST_WEIGHT * np.average(sampling, weights=weights))
        sampling /= np.average(sampling, weights=weights)
        weights = weights * sampling
    half = counts.shape[1]
    offsets, exposures = vectors[:half], vectors[half:]
    return Rows(counts, designs, offsets, exposures, weights, index.copy(deep=True), used, sampling)


def _is_ones(design: Floats) -> bool:
    return design.shape[1] == 1 and bool((design == 1).all())


def _right_side(formula: Any, role: str) -> str:
    if formula is None:
        return ""
    side = formula.strip().removeprefix("~").strip() if isinstance(formula, str) else ""
    if not side or "~" in side:
        raise ValueError(f"{role}_formula must read like 'x1 + x2' or '1'; got {formula!r}.")
    return side


def _count_terms(left: str) -> int:
    if names := summed_names(f"0 + {left}"):
        return len(names)
    try:
        for token in tokenize(left):
            if token.kind == "operator" and token.text != "+":
                raise ValueError(
                    f"A bare {token.text!r} is not arithmetic in a formula. Write I({left})."
                )
        return len(parse(f"0 + {left}"))
    except FormulaError as error:
        raise ValueError(f"Cannot read the counts in {left!r}. {error}") from error


def _split(formula: Any) -> tuple[str, str]:
    left, _, right = formula.partition("~") if isinstance(formula, str) else ("", "", "")
    if found := _OFFSET_CALL.search(right):
        raise ValueError(
            f"A formula cannot hold {found[1]}(...). Pass the column as offset=, which is added to "
            "the log of the mean, or as exposure=, which multiplies the mean: R's "
            "offset(log(years)) is exposure='years'."
        )
    if not (left.strip() and right.strip()):
        raise ValueError(f"A formula must read like 'count ~ x1 + x2'; got {formula!r}.")
    return left.strip(), right.strip()


def _require_few_counts(n_counts: int) -> None:
    if not 1 <= n_counts <= MOST_COUNTS:
        raise ValueError(
            f"A model takes from 1 to {MOST_COUNTS} counts, each a column; got {n_counts:,}."
        )


def _require_rows(used: Flags, tables: Callable[[], list[pd.DataFrame]]) -> None:
    """Refuse a sample without a complete row. `tables` gives the columns that a row needs."""
    if not used.any():
        columns = pd.concat([table.reset_index(drop=True) for table in tables()], axis=1)
        cause = emptiest(columns) if columns.size else "Look for an empty column."
        raise ValueError(f"No row has all of the counts and regressors. {cause}")


def _vector_columns(read: list[Floats | None], vectors: Vectors) -> pd.DataFrame:
    """Name what `_read_vectors` read, by its column if it has one and otherwise by its keyword."""
    each = len(read) // 2 - 1
    keywords = [*["offset"] * each, *["exposure"] * each, "freq_weights", "weights"]
    names = [vectors[what] if isinstance(vectors[what], str) else what for what in keywords]
    parts = zip(names, read, strict=True)
    return pd.DataFrame({name: values for name, values in parts if values is not None})


def _default_names(design: Floats) -> list[str]:
    """Name unlabelled regressors as statsmodels does."""
    ones = [k for k in np.flatnonzero(design[0] == 1) if (design[:, k] == 1).all()][:1]
    names = [f"x{k + 1}" for k in range(design.shape[1] - len(ones))]
    for position in ones:
        names.insert(position, "const")
    return names


def refuse_circular_counts(layout: DataLayout, data: pd.DataFrame) -> None:
    """Refuse a count that explains itself, directly or through other counts."""
    counts = layout.count_names
    if layout.dependence_design is not None:
        for name in columns_used(layout.terms[layout.dependence_design].formula, data):
            if name in counts:
                raise ValueError(f"The count {show(name)} cannot be in dependence_formula.")
    explained_by = {
        count: {
            name
            for design in roles.values()
            for name in columns_used(layout.terms[design].formula, data)
            if name in counts
        }
        for count, roles in zip(counts, layout.design_of, strict=True)
    }
    try:
        TopologicalSorter(explained_by).prepare()
    except CycleError as error:
        circle = " ~ ".join(error.args[1])
        raise ValueError(f"A count cannot be among its own regressors ({circle}).") from None
