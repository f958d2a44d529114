"""The names of a design's columns: which to show, which to fold, and how a paper spells them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sgdyn._base.checks import show
from sgdyn._base.wording import list_names

# A term with more columns than this, such as a year's twelve months, is folded into one line.
MOST_DUMMIES = 10
_MOST_LISTED = 20  # terms in an error, which is enough for nearly every model's
_LEVEL = re.compile(r"(?<=.)\[(?:[TSDH]\.)?(.*)\]$")
_WRAPPED = re.compile(r"""C\((.*?)(?:, .*)?\)|I\((.*)\)|Q\(['"](.*)['"]\)|`([^`]*)`""")
# A name in backticks or in Q(), or a word that is no function, module, keyword or quoted text
_VARIABLE = re.compile(
    r"""`([^`]*)`|Q\(['"](.*?)['"]\)|'[^']*'|"[^"]*"|(?<![\w.])([^\W\d]\w*)(?![\w.(]|=[^=])"""
)
_PREFIX = re.compile(r"(inflate|log_(?:alpha|theta|shape|nu))_(.+)")
_SUPERSCRIPTS = {"2": "\N{SUPERSCRIPT TWO}", "3": "\N{SUPERSCRIPT THREE}"}
_TIMES = " \N{MULTIPLICATION SIGN} "


def factors_of(name: str) -> list[tuple[str, str | None]]:
    """Split a column's name at its interactions, into each factor and its level, if it has one."""
    parts, depth = [""], 0
    for character in name:
        depth += (character in "([") - (character in ")]")
        if character == ":" and not depth:
            parts.append("")
        else:
            parts[-1] += character
    # A formula puts no space after its colons, so this one is part of a name.
    if any(not part or part.startswith(" ") for part in parts):
        parts = [name]
    levels = map(_LEVEL.search, parts)
    return [
        (part[: level.start()], level[1]) if level else (part, None)
        for part, level in zip(parts, levels, strict=True)
    ]


def term_of(name: str) -> str:
    """Return the term that a column belongs to: "C(year)" for "C(year)[T.1992]"."""
    return ":".join(factor for factor, _ in factors_of(name))


def _bare(factor: str) -> str:
    """Strip what only a formula needs: C(), I(), Q() and backticks."""
    while wrapped := _WRAPPED.fullmatch(factor):
        factor = next(group for group in wrapped.groups() if group is not None)
    return factor


def _spellings(name: str) -> set[str]:
    """Return what a column may be called: its name, its term's, or any of its variables'."""
    if prefixed := _PREFIX.fullmatch(name):
        return {name, term_of(name), *_spellings(prefixed[2])}
    factors = [factor for factor, _ in factors_of(name)]
    found = (_VARIABLE.findall(factor) for factor in factors if "(" in factor)
    variables = {"".join(groups) for each in found for groups in each} - {""}
    bare = list(map(_bare, factors))
    return {name, ":".join(factors), ":".join(bare), *factors, *bare, *variables}


def _matches(pattern: Any, spellings: Collection[str]) -> bool:
    if isinstance(pattern, re.Pattern):
        return any(map(pattern.search, spellings))
    if pattern in spellings or "*" not in pattern:
        return pattern in spellings
    wildcard = ".*".join(map(re.escape, pattern.split("*")))
    return any(re.fullmatch(wildcard, spelling) for spelling in spellings)


@dataclass(frozen=True)
class TermFilter:
    """The user's ``keep`` and ``drop``.

    Each entry is the name of a column, of a term or of its variable, in which "*" stands for any
    text; or a compiled regular expression.
    """

    keep: Sequence[Any] | None = None
    drop: Sequence[Any] = ()

    @classmethod
    def checked(cls, keep: Any, drop: Any, names: Collection[str]) -> "TermFilter":
        """Read the options, and refuse an entry that matches none of `names`."""
        if keep is None and drop is None:
            return cls()
        known = set().union(*map(_spellings, names))

        def read(option: str, given: Any) -> list[Any]:
            several = isinstance(given, Collection) and not isinstance(given, str)
            patterns = list(given) if several else [given]
            for pattern in patterns:
                if not isinstance(pattern, str | re.Pattern):
                    raise TypeError(f"{option} takes names of terms; got {show(pattern)}.")
                if not _matches(pattern, known):
                    terms = dict.fromkeys(map(term_of, names))
                    listed = list_names(map(show, terms), _MOST_LISTED)
                    raise ValueError(
                        f"{option}={show(pattern)} matches no term. The terms are {listed}."
                    )
            return patterns

        return cls(
            None if keep is None else read("keep", keep), [] if drop is None else read("drop", drop)
        )

    def rank(self, *names: str) -> int | None:
        """Return the place of the first entry of `keep` that matches any of a column's names."""
        spellings = set().union(*map(_spellings, names))
        return next(
            (k for k, each in enumerate(self.keep or ()) if _matches(each, spellings)), None
        )

    def drops(self, *names: str) -> bool:
        """Tell whether `drop` names a column."""
        return any(_matches(each, _spellings(name)) for each in self.drop for name in names)

    def shows(self, *names: str) -> bool:
        """Tell whether a regressor is kept and not dropped."""
        return (self.keep is None or self.rank(*names) is not None) and not self.drops(*names)

    def folded(self, names: Collection[str]) -> dict[str, list[str]]:
        """Return the columns of each term that has many, unless the user chose what to keep."""
        by_term = defaultdict(list)
        for name in dict.fromkeys(names) if self.keep is None else ():
            by_term[term_of(name)].append(name)
        return {term: columns for term, columns in by_term.items() if len(columns) > MOST_DUMMIES}


def fold_lines(folded: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Label each folded term with its number of columns."""
    return {f"{term} ({len(rows):,} terms)": rows for term, rows in folded.items()}


def papers_order(name: str) -> tuple[str, bool]:
    """Sort the mean's regressors before those of other predictors, and each constant last."""
    prefixed = _PREFIX.fullmatch(name)
    role, regressor = prefixed.groups() if prefixed else ("", name)
    return role, regressor in ("Intercept", "const")


def plain_name(name: str, labels: Mapping[str, str]) -> str:
    """Spell a column's name for a reader, with the user's `labels` for any names in it."""
    if name in labels:
        return labels[name]
    if name in ("Intercept", "const"):
        return "Constant"
    if prefixed := _PREFIX.fullmatch(name):
        role = prefixed[1].replace("inflate", "Extra zeros").replace("_", " ")
        return f"{role}: {plain_name(prefixed[2], labels)}"
    parts = []
    for factor, level in factors_of(name):
        text = labels.get(factor) or _plain_expression(_bare(factor), labels)
        if level is None or level == "True":
            parts.append(text)
        elif re.match(r"(bs|cr|cs|cc|poly)\(", factor):
            parts.append(f"{text} {level}")
        else:
            parts.append(f"{text}: {labels.get(level, level)}")
    return _TIMES.join(parts)


def _plain_expression(code: str, labels: Mapping[str, str]) -> str:
    if code in labels:
        return labels[code]
    if call := re.fullmatch(r"(?:\w+\.)*(\w+)\(([^,]*?)(?:, ([^()]*))?\)", code):
        function, inner, more = call.groups()
        if re.sub(r"\([^()]*\)", "", inner).count(")") == 0:  # and not as in "f(x) + g(y)"
            inner = _plain_expression(_bare(inner), labels)
            wording = {
                "log1p": f"log(1 + {inner})",
                "square": f"{inner}{_SUPERSCRIPTS['2']}",
                "center": f"{inner} (centred)",
                "lag": f"{inner} (t - {(more or '1').rpartition('=')[2].strip()})",
                "diff": f"change in {inner}",
                "poly": f"{inner}, degree",
                **dict.fromkeys(["scale", "standardize"], f"{inner} (standardised)"),
                **dict.fromkeys(["bs", "cr", "cs", "cc"], f"{inner}, spline"),
            }
            if function in wording:
                return wording[function]

    def word(match: re.Match[str]) -> str:
        name = next(group for group in match.groups() if group is not None)
        return labels.get(name, name)

    code = re.sub(r"\b(?:np|numpy|math)\.(?=\w+\()", "", code)
    code = re.sub(r"\bI\(", "(", code)
    code = re.sub(r" ?\*\* ?([23])(?![\d.])", lambda power: _SUPERSCRIPTS[power[1]], code)
    code = re.sub(r" ?\*\* ?", "^", code).replace(" * ", _TIMES).replace(" == ", " = ")
    return re.sub(r"""`([^`]*)`|Q\(['"](.*?)['"]\)|([A-Za-z_][A-Za-z_0-9]*)""", word, code)
