"""The constraints of `fit_constrained`, read into R and q, where R params = q.

Beside a parameter's name, the text of a constraint may hold a *term's*: that name without the
levels in brackets. The constraint then holds level by level.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr

from sgdyn._base.checks import show
from sgdyn._base.linear_text import read_linear, unknown_name
from sgdyn._base.types import Floats
from sgdyn._base.wording import list_names
from sgdyn.counts.families.equation import FAMILIES
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.data.support import TIED_MU, TIED_STEPS, require_support

_LEVEL = re.compile(r"\[.*?\](?=:|$)")  # as in C(team)[T.Hull]:x
_DISPERSIONS = {f"_{name}'" for each in FAMILIES.values() for name in each.dispersion_names}
_REPEATED = 1e-10  # a constraint of unit length this near the span of the others repeats them


class _Term(NamedTuple):
    """The coefficients of one term in one predictor."""

    label: str  # as in its formula
    of_mean: bool
    places: dict[tuple[str, ...], int]  # in the parameters, by level
    baselines: tuple[str, ...]  # the levels of its categories that have no coefficient


def read_constraints(spec: CountSpec, constraints: Any, shared: Any) -> tuple[Floats, Floats]:
    """Return R and q without repeated rows, and refuse constraints that contradict each other."""
    terms, size = _terms(spec), spec.parameters.size
    rows = [np.empty((0, size + 1)), *_shared_rows(terms, shared, size)]
    if isinstance(constraints, Mapping):
        constraints = [f"{name} = {float(value)!r}" for name, value in constraints.items()]
    if isinstance(constraints, str):
        constraints = [constraints]
    if isinstance(constraints, list | tuple) and all(isinstance(c, str) for c in constraints):
        rows += [row for text in constraints for row in _parse(text, spec.param_names, terms)]
    elif constraints is not None:
        rows.append(_from_arrays(constraints, size))
    return _independent(np.vstack(rows), spec.param_names)


def require_constrainable(spec: CountSpec, matrix: Floats, method: str) -> None:
    """Refuse constraints that the method or a family's parameters cannot serve."""
    parameters, involved = spec.parameters, matrix != 0
    if (
        involved[:, parameters.margins].any(axis=1) & involved[:, parameters.dependence].any(axis=1)
    ).any():
        require_support(TIED_STEPS, method=method)
    for position, equation in enumerate(spec.equations):
        if equation.scaled and involved[:, parameters.of_count(position)["mean"]].any():
            require_support(TIED_MU, families=[equation.family.name])


def _terms(spec: CountSpec) -> dict[str, _Term]:
    """Group the parameters by term, under the term's full name."""
    layout, terms = spec.layout, {}
    for role, owner, params in spec.parameters.blocks:
        is_pair = role == "dependence"
        design = layout.dependence_design if is_pair else layout.design_of[owner].get(role)
        if design is None:
            continue
        categories = layout.terms[design].categories if layout.terms else {}
        for place, column in enumerate(layout.regressor_names[design], params.start):
            label, levels = _split_levels(column)
            name = spec.param_names[place].removesuffix(column) + label
            if name not in terms:
                columns = "".join(f":{other}:" for other in layout.regressor_names[design])
                baselines = tuple(
                    str(level)
                    for factor in label.split(":")
                    for level in categories.get(factor, ())
                    if not any(f":{factor}[{mark}{level}]:" in columns for mark in ("", "T."))
                )
                terms[name] = _Term(label, role == "mean", {}, baselines)
            terms[name].places[levels] = place
    return terms


def _split_levels(column: str) -> tuple[str, tuple[str, ...]]:
    """Return a column's term, and its levels. A bracket among a call's arguments is no level."""
    label, levels = "", []
    while column:
        is_outside = label.count("(") == label.count(")")
        if level := is_outside and _LEVEL.match(column):
            levels.append(level[0])
            column = column[level.end() :]
        else:
            label, column = label + column[0], column[1:]
    return label, tuple(levels)


def _shared_rows(terms: dict[str, _Term], shared: Any, size: int) -> Iterator[Floats]:
    """Give each of the `shared` terms the same coefficients in all the means that have it."""
    for label in [shared] if isinstance(shared, str) else shared or ():
        names = [
            name
            for name, term in terms.items()
            if term.of_mean and "".join(term.label.split()) == "".join(str(label).split())
        ]
        if len(names) < 2:
            known = dict.fromkeys(show(term.label) for term in terms.values() if term.of_mean)
            raise ValueError(
                f"shared={label!r} must be a term in the formulas of two or more counts, and is in "
                f"{len(names)}. The terms are {', '.join(known)}."
            )
        for one, other in pairwise(names):
            yield _by_level(np.zeros(size + 1), {one: 1, other: -1}, terms)


def _parse(text: str, names: Sequence[str], terms: dict[str, _Term]) -> Iterator[Floats]:
    """Yield the rows of R, each followed by its q."""
    wide = [name for name in terms if name not in names]
    try:
        matrix, values = read_linear(text, [*names, *wide])
    except SyntaxError as error:
        example = f", or of whole terms, such as {wide[0]!r}" if wide else ""
        cause = unknown_name(text, [*names, *wide]) or (
            f"It must be linear in the names of `params`, such as {names[0]!r}{example}."
        )
        if any(word in cause for word in _DISPERSIONS):
            cause += " A dispersion's name follows its family, which family= chooses."
        raise ValueError(f"Cannot read the constraint {text!r}. {cause}") from error
    for row, value in zip(matrix, values, strict=True):
        weights = {name: w for name, w in zip(wide, row[len(names) :], strict=True) if w}
        yield _by_level(np.append(row[: len(names)], value), weights, terms)


def _by_level(row: Floats, weights: dict[str, float], terms: dict[str, _Term]) -> Floats:
    """Repeat a constraint for each level that its terms, which have these `weights`, all have."""
    if not weights:
        return row[None]
    first, *others = weights
    levels = [key for key in terms[first].places if all(key in terms[n].places for n in others)]
    for name in others:
        if terms[name].baselines != terms[first].baselines:
            ours, theirs = (", ".join(terms[n].baselines) or "none" for n in (first, name))
            raise ValueError(
                f"{show(first)} and {show(name)} have different baselines ({ours} and {theirs}), "
                "so their coefficients do not match. Give both the same one, as with "
                "C(x, Treatment('level'))."
            )
    if not levels:
        raise ValueError(f"The terms {', '.join(map(show, weights))} have no level in common.")
    rows = np.tile(row, (len(levels), 1))
    for name, weight in weights.items():
        rows[np.arange(len(levels)), [terms[name].places[key] for key in levels]] += weight
    return rows


def _from_arrays(constraints: Any, size: int) -> Floats:
    matrix, values = constraints if isinstance(constraints, tuple) else (constraints, 0.0)
    matrix, values = np.atleast_2d(np.asarray(matrix, float)), np.ravel(values).astype(float)
    if matrix.shape[1:] != (size,) or len(values) not in (1, len(matrix)):
        raise ValueError(
            f"Constraints (R, q) need a column of R for each of {size} parameters, and a q for "
            f"each row; got shapes {matrix.shape} and {values.shape}."
        )
    return np.column_stack([matrix, np.broadcast_to(values, len(matrix))])


def _independent(rows: Floats, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Split off q, and drop the constraints that follow from the others."""
    if not np.isfinite(rows).all():
        raise ValueError("The constraints must hold finite numbers.")
    lengths = np.linalg.norm(rows[:, :-1], axis=1)
    matrix, values = np.hsplit(rows / np.where(lengths > 0, lengths, 1)[:, None], [-1])
    if not (matrix.any() or values.any()):
        raise ValueError("fit_constrained needs a constraint, such as 'a_x = b_x' or shared='x'.")
    misses = np.abs(matrix @ np.linalg.lstsq(matrix, values, _REPEATED)[0] - values)[:, 0]
    if (missed := misses > _REPEATED * np.abs(values).max()).any():
        involved = [show(names[int(place)]) for place in np.flatnonzero(matrix[missed].any(axis=0))]
        about = f" on {list_names(involved)}"
        raise ValueError(f"The constraints{about * bool(involved)} contradict each other.")
    root, order = qr(matrix.T, mode="r", pivoting=True)
    kept = np.sort(order[: (np.abs(np.diag(root)) > _REPEATED).sum()])
    return rows[kept, :-1], rows[kept, -1]
