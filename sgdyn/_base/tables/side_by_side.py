"""Set fits side by side, as a paper shows them."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_alpha, require_choice, require_integer, show
from sgdyn._base.tables.columns import Column, FitColumns
from sgdyn._base.tables.formats import spell
from sgdyn._base.tables.layouts import SPANNED, Grid
from sgdyn._base.tables.other_packages import foreign_columns
from sgdyn._base.tables.paper_table import PaperTable, import_maketables
from sgdyn._base.tables.spreadsheets import Frame
from sgdyn._base.tables.terms import TermFilter, factors_of, papers_order, plain_name, term_of

# What can stand beneath an estimate: the columns that it needs, and how the note names it
_BENEATH = {
    "std_err": (["std_err"], "standard errors in parentheses"),
    "t": (["statistic"], "t-statistics in parentheses"),
    "pvalue": (["pvalue"], "p-values in parentheses"),
    "interval": (["lower", "upper"], "{level} intervals in brackets"),
    "std_dev": (["std_dev"], "standard deviations within groups in parentheses"),
}
_STARS = (0.1, 0.05, 0.01)  # the levels that economics journals mark
_ONLY_IF_ASKED = ("AIC", "BIC")
_SIZES = {
    "Observations": 1,
    "Observations left out": 2,
    "Firms": 2,
    "Clusters": 3,
}  # these come last, in this order
_USUAL_DIGITS, _MOST_DIGITS = 3, 6  # beyond the second, a number takes an exponent
_ROUNDING = 1e-9  # a relative error this small is that of a number which a constraint fixes
Row = list[str]


def table(
    fits: Any,
    content: str | None = None,
    *,
    beneath: str | None = "auto",
    stars: bool | Sequence[float] = False,
    digits: int | None = None,
    labels: Mapping[str, str] | None = None,
    keep: Any = None,
    drop: Any = None,
    facts: Collection[str] | None = None,
    add_rows: Mapping[str, Sequence[Any]] | None = None,
    caption: str | None = None,
    label: str | None = None,
    notes: str | bool = True,
    alpha: float = 0.05,
    **options: Any,
) -> PaperTable:
    """Set fits side by side for a paper, with a column for each count or group.

    Parameters
    ----------
    fits : dict, list or result
        Results by their headings; a list is numbered. Beside sgdyn's may stand any that maketables
        reads, such as statsmodels' and pyfixest's.
    content : str, optional
        For counts, "coefficients" (the default) or "margeff". For groups, "profiles" (the default),
        "transition", another of ``summary().table_names``, or "coefficients".
    beneath : {"auto", "std_err", "t", "pvalue", "interval", "std_dev", None}, default "auto"
        What stands beneath an estimate. "auto" is the standard error, or for groups the interval.
    stars : bool or list of float, default False
        Mark p-values under 0.1, 0.05 and 0.01, or under these levels.
    digits : int, optional
        Decimals. By default three, but more in a row of small numbers and fewer in one of large.
    labels : dict
        Text for the name of a variable, term, category, count, group or row. A variable's label
        also stands inside its logarithm, powers and interactions.
    keep, drop : str or list of str, optional
        The terms to show, in this order, or to leave out: columns, terms or variables by name,
        with "*" for any text. A term of dummies that is left out becomes one line, as does, without
        `keep`, any with more than ten.
    facts : list of str, optional
        The last rows, by their labels. By default all but "AIC" and "BIC".
    add_rows : dict, optional
        More rows by their labels, each with one entry a fit or one a column.
    caption, label : str, optional
        The title, and the key by which LaTeX refers to the table.
    notes : str or bool, default True
        Text to add to the note that explains the numbers. False leaves that out.
    alpha : float, default 0.05
        The intervals have level 1 - alpha.
    **options
        ``eform=True`` for counts' coefficients, or the options of ``get_margeff`` for "margeff".

    Returns
    -------
    PaperTable
        Prints as text, and has ``save``, ``as_latex`` and ``as_html``.
    """
    require_alpha(alpha)
    if beneath is not None:
        require_choice("beneath", beneath, ["auto", *_BENEATH])
    if label is not None and not re.fullmatch(r"[\w:./-]+", label):
        raise ValueError(f"label is LaTeX's key, such as 'tab:plans'; got {label!r}. See labels=.")
    if not isinstance(labels, Mapping | None):
        raise TypeError(f"labels must be a dict of texts by name; got {type(labels).__name__}.")
    texts = {str(name): str(text) for name, text in (labels or {}).items()}
    named = {name: _read(fit, content, alpha, options) for name, fit in _headed(fits).items()}
    if beneath == "std_err":
        named = {name: fit.with_errors() if fit.with_errors else fit for name, fit in named.items()}
    pairs = [fit.pairs for fit in named.values()]
    if all(len(each) <= 1 for each in pairs):
        named = {name: fit.without_pair() for name, fit in named.items()}
    gathered = list(named.values())
    style = _Style(
        _settle_beneath(beneath, gathered),
        _levels(stars, gathered),
        None if digits is None else require_integer("digits", digits, 0, 15),
        texts,
    )
    terms = TermFilter.checked(
        keep, drop, [name for key in _keys(_frames(gathered)) for name in _names(key)]
    )

    slopes, effects = _term_rows(gathered, terms, style)
    last = [*_fact_rows(gathered, facts, style), *_added_rows(gathered, add_rows or {}, style)]
    parts = [slopes, list(_parameter_rows(gathered, terms, style)), effects + last]
    rows = [row for part in parts for row in part]
    if not rows:
        raise ValueError("keep, drop and facts leave no row to show.")
    header = ["", *(style.name(column.name) for fit in gathered for column in fit.columns)]
    above = ["", *(cell for name, fit in named.items() for cell in _spread(name, fit))]
    rules = set(np.cumsum([len(part) for part in parts]).tolist()) - {0, len(rows)}
    aligns = "l".ljust(len(header), "c")
    cells = Grid(caption or "", header, rows, aligns, above if any(named) else (), rules)

    added = notes if isinstance(notes, str) else ""
    note = "" if notes is False else f"{_note(named, terms, style, alpha)} {added}".strip()
    written = [*texts.values(), *named, *(add_rows or ()), caption or "", added]
    return PaperTable(cells, _numbers(named, terms), note, label, written, len(slopes))


def _headed(fits: Any) -> dict[str, Any]:
    if isinstance(fits, list | tuple):
        fits = {f"({place})": fit for place, fit in enumerate(fits, 1)}
    if not isinstance(fits, Mapping):
        return {"": fits}
    if not fits:
        raise ValueError("A table needs at least one fit.")
    return {str(name): fit for name, fit in fits.items()}


def _read(fit: Any, content: str | None, alpha: float, options: dict[str, Any]) -> FitColumns:
    if hasattr(fit, "paper_columns"):
        return fit.paper_columns(content, alpha, **options)
    kind = type(fit).__name__
    if isinstance(fit, str | PathLike | pd.DataFrame) or hasattr(fit, "loglike"):
        raise TypeError(f"A table takes results, as fit() returns them; got {kind}.")
    maketables = import_maketables(f"A column for a {kind}")
    try:
        extractor = maketables.get_extractor(fit)
    except TypeError as error:
        raise TypeError(f"A table takes results that maketables can read; got {kind}.") from error
    return foreign_columns(fit, extractor, content, alpha, options)


def _frames(fits: Iterable[FitColumns]) -> Iterator[pd.DataFrame]:
    for fit in fits:
        for column in fit.columns:
            yield from (column.terms, column.parameters)
        yield fit.joint


def _keys(frames: Iterable[pd.DataFrame]) -> list[Any]:
    return list(dict.fromkeys(key for frame in frames for key in frame.index))


def _settle_beneath(beneath: str | None, fits: list[FitColumns]) -> str | None:
    if beneath == "auto":
        return "interval" if any(fit.beneath == "interval" for fit in fits) else "std_err"
    for fit in fits if beneath else ():
        present = {name for frame in _frames([fit]) for name in frame}
        if beneath not in (
            known := [k for k, (needs, _) in _BENEATH.items() if needs[0] in present]
        ):
            raise ValueError(
                f"These estimates have no {beneath!r}. beneath can be "
                f"{', '.join(map(repr, [*known, None]))}."
            )
    return beneath


def _levels(stars: bool | Sequence[float], fits: list[FitColumns]) -> Sequence[float]:
    if stars is False:
        return ()
    levels = _STARS if stars is True else stars
    if np.ndim(levels) != 1 or not all(0 < level < 1 for level in levels):
        raise ValueError(f"stars must be True or levels such as [0.05, 0.01]; got {show(stars)}.")
    # A key to the stars below estimates that can have none would say that none is significant.
    if not all(any("pvalue" in frame for frame in _frames([fit])) for fit in fits):
        raise ValueError("These estimates have intervals but no p-values, and so no stars.")
    return sorted(levels, reverse=True)


@dataclass(frozen=True)
class _Style:
    """How the user wants names and numbers written."""

    beneath: str | None
    levels: Sequence[float]
    digits: int | None
    labels: Mapping[str, str]

    def name(self, key: Hashable) -> str:
        if isinstance(key, tuple):
            return f"{self.name(key[0])}: {', '.join(map(self.name, key[1:]))}"
        return " ".join(plain_name(str(key), self.labels).split())

    def number_format(self, numbers: Sequence[Mapping[str, float]]) -> str:
        """Choose one format for a row, which shows two digits of its numbers."""
        if self.digits is not None:
            return f",.{self.digits}f"
        sizes = [
            max(abs(each["estimate"]), np.nan_to_num(each.get("std_err", 0))) for each in numbers
        ]
        largest = max((size for size in sizes if np.isfinite(size)), default=0) or 1
        errors = [each["std_err"] for each in numbers if "std_err" in each]
        errors = [error for error in errors if error > _ROUNDING * largest]
        # From 100 on, each further digit before the point spares one after it.
        decimals = min(_USUAL_DIGITS, 4 - int(np.log10(max(largest, 1))))
        # Two digits of the largest number, and one of the smallest error
        needed = -np.floor(np.log10([largest / 10, min(errors, default=np.inf)]))
        decimals = int(max(decimals, *needed, 0))
        return f",.{decimals}f" if decimals <= _MOST_DIGITS else ".2e"

    def cell(self, numbers: Mapping[str, float], form: str) -> str:
        text = spell(numbers["estimate"], form)
        if not text:
            return ""
        text += "*" * sum(numbers.get("pvalue", 1) < level for level in self.levels)
        if self.beneath is None:
            return text
        form = {"t": ".2f", "pvalue": ".3f"}.get(self.beneath, form)
        below = [spell(numbers.get(name, np.nan), form) for name in _BENEATH[self.beneath][0]]
        if not all(below):
            return text
        if self.beneath == "pvalue" and numbers["pvalue"] < 0.001:
            below = ["<0.001"]
        return f"{text}\n[{', '.join(below)}]" if below[1:] else f"{text}\n({below[0]})"

    def rows(self, frames: Sequence[pd.DataFrame], keys: Iterable[Any]) -> Iterator[Row]:
        """Yield a row for each key, with a cell for each frame."""
        records = [
            dict(zip(frame.index, frame.to_dict("records"), strict=True)) for frame in frames
        ]
        for key in keys:
            form = self.number_format([each[key] for each in records if key in each])
            cells = [self.cell(each[key], form) if key in each else "" for each in records]
            yield [self.name(key), *cells]

    def fact(self, value: Any) -> str:
        if not isinstance(value, float):
            return self.labels.get(text := spell(value), text).replace("\n", " ")
        is_large = abs(value) >= 100 and self.digits is None  # as a log-likelihood is
        form = ".2f" if is_large else self.number_format([{"estimate": value}])
        return spell(value, form.lstrip(","))


def _spread(text: str, fit: FitColumns) -> Row:
    """Return a cell over all of a fit's columns."""
    return [text, *[SPANNED] * (len(fit.columns) - 1)]


def _spread_row(row: Row, fits: list[FitColumns]) -> Row:
    pairs = zip(row[1:], fits, strict=True)
    return [row[0], *(cell for text, fit in pairs for cell in _spread(text, fit))]


def _term_rows(
    fits: list[FitColumns], terms: TermFilter, style: _Style
) -> tuple[list[Row], list[Row]]:
    """Return the rows of the terms that are shown, and a line for each set of effects."""
    columns = [column for fit in fits for column in fit.columns]
    keys = _keys(column.terms for column in columns)
    is_regression = all(fit.is_regression for fit in fits)
    folded = terms.folded(list(map(str, keys))) if is_regression else {}
    shown = [key for key in keys if terms.shows(*_names(key)) and term_of(str(key)) not in folded]
    shown.sort(key=lambda key: (terms.rank(*_names(key)) or 0, *papers_order(str(key))))
    rows = list(style.rows([column.terms for column in columns], shown))

    visible = {term_of(str(key)) for key in shown}

    def effects(column: Column) -> list[str]:
        names = map(str, column.terms.index if is_regression else ())
        dummies = (name for name in names if any(level for _, level in factors_of(name)))
        hidden = [term for term in map(term_of, dummies) if term not in visible]
        return [
            f"{style.name(term)} effects" for term in dict.fromkeys([*column.absorbed, *hidden])
        ]

    present = list(map(effects, columns))
    lines = [
        [style.labels.get(name, name), *("Yes" if name in each else "No" for each in present)]
        for name in dict.fromkeys(name for each in present for name in each)
    ]
    return rows, lines


def _parameter_rows(fits: list[FitColumns], terms: TermFilter, style: _Style) -> Iterator[Row]:
    def kept(frames: list[pd.DataFrame]) -> list[Any]:
        return [key for key in _keys(frames) if not terms.drops(*_names(key))]

    parameters = [column.parameters for fit in fits for column in fit.columns]
    yield from style.rows(parameters, kept(parameters))
    joint = [fit.joint for fit in fits]
    keys = sorted(kept(joint), key=lambda key: "rho" in _names(key))
    yield from (_spread_row(row, fits) for row in style.rows(joint, keys))


def _names(key: Hashable) -> list[str]:
    """Return what `keep` and `drop` may call a row: by any part of its label."""
    parts = list(map(str, key if isinstance(key, tuple) else [key]))
    return [*parts, "omega"] if parts[0] == "atanh omega" else parts


def _fact_rows(fits: list[FitColumns], wanted: Collection[str] | None, style: _Style) -> list[Row]:
    of_columns = [name for fit in fits for column in fit.columns for name in column.facts]
    known = list(dict.fromkeys([*of_columns, *(name for fit in fits for name in fit.facts)]))
    if wanted is None:
        known.sort(key=lambda name: (_SIZES.get(name, 0), "likelihood" in name))
        wanted = [name for name in known if name not in _ONLY_IF_ASKED]
    rows = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        require_choice("Each of facts", name, known)
        row = [style.labels.get(name, name)]
        for fit in fits:
            cells = [style.fact(column.facts.get(name)) for column in fit.columns]
            is_shared = len(set(cells)) == 1 and not isinstance(
                fit.columns[0].facts.get(name), float
            )
            row += _spread(cells[0] or style.fact(fit.facts.get(name)), fit) if is_shared else cells
        rows.append(row)
    return rows


def _added_rows(
    fits: list[FitColumns], added: Mapping[str, Sequence[Any]], style: _Style
) -> Iterator[Row]:
    n_columns = sum(len(fit.columns) for fit in fits)
    for name, values in added.items():
        if np.ndim(values) != 1 or len(values) not in (len(fits), n_columns):
            raise ValueError(
                f"add_rows[{show(name)}] needs a list with an entry for each of the {len(fits)} "
                f"fits, or of the {n_columns} columns; got {values!r}."
            )
        row = [str(name), *map(style.fact, values)]
        yield row if len(values) == n_columns else _spread_row(row, fits)


def _note(fits: dict[str, FitColumns], terms: TermFilter, style: _Style, alpha: float) -> str:
    """Say what the numbers are. What is not true of every fit names those that it is true of."""
    beneath = f", with {_BENEATH[style.beneath][1]}" if style.beneath else ""
    beneath = beneath.format(level=f"{100 * (1 - alpha):g}%")
    shows_errors = style.levels or style.beneath not in (None, "std_dev")
    # Each topic has what each fit says on it; a fit that lacks a row has no say in its meaning.
    topics = [{name: [f"{fit.content}{beneath}."] for name, fit in fits.items()}]
    topics += [{name: [fit.errors] for name, fit in fits.items()}] if shows_errors else []
    joint = map(_names, _keys(fit.joint for fit in fits.values()))
    shown = {name for names in joint if not terms.drops(*names) for name in names}
    for row in dict.fromkeys(row for fit in fits.values() for row in fit.meanings):
        if row in shown and row not in style.labels:
            topics.append(
                {n: [fit.meanings[row]] for n, fit in fits.items() if row in fit.meanings}
            )
    topics.append({name: [*fit.remarks] for name, fit in fits.items()})
    parts = []
    for topic in topics:
        for text in filter(None, dict.fromkeys(text for said in topic.values() for text in said)):
            names = [name for name, said in topic.items() if text in said]
            is_common = len(names) == len(topic)
            parts.append(text if is_common else f"{', '.join(names)}: {text[0].lower()}{text[1:]}")
    if style.levels:
        keys = (f"{'*' * count} p < {level:g}" for count, level in enumerate(style.levels, 1))
        parts.append(f"{', '.join(keys)}.")
    return " ".join(parts)


def _numbers(fits: dict[str, FitColumns], terms: TermFilter) -> pd.DataFrame:
    frames = {}
    for name, fit in fits.items():
        for column in fit.columns:
            shown = column.terms.loc[[terms.shows(*_names(key)) for key in column.terms.index]]
            frames[name, column.name] = pd.concat([shown, column.parameters])
        if len(fit.joint):
            frames[name, "all"] = fit.joint
    for frame in frames.values():
        frame.index = [
            ", ".join(map(str, key)) if isinstance(key, tuple) else key for key in frame.index
        ]
    return Frame(pd.concat(frames, names=["fit", "column", "term"]))
