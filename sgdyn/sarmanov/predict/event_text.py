"""Reading an event such as "home > away and home + away <= 3". The text is parsed, never run."""

import ast
import re
from fractions import Fraction
from itertools import pairwise
from math import ceil, gcd, lcm
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgdyn._base.checks import show
from sgdyn._base.linear_text import linear_form
from sgdyn.counts.joint.events import AtLeast, Event, Joined

_MOST_LETTERS = 2000  # room for any event that a person writes, and none for a runaway parser
_LARGEST_WEIGHT = 10**6  # times a count of 1e9, it is still a whole number in floating point
_LARGEST_BOUND = 2**52  # beyond any sum of counts, and still a whole number in floating point
# How pandas, R, Stata and word processors spell the operators. "&" binds as loosely as "and".
_SPELLINGS = {
    r"\N{GREATER-THAN OR EQUAL TO}": ">=",
    r"\N{LESS-THAN OR EQUAL TO}": "<=",
    r"\N{NOT EQUAL TO}|<>|~=": "!=",
    r"\N{MINUS SIGN}|\N{EN DASH}": "-",
    r"(?<![<>!=])=(?![<>=])": "==",
    r"&&?|\bAND\b": " and ",
    r"\|\|?|\bOR\b": " or ",
    r"~|!(?!=)|\bNOT\b": " not ",
    r"\s+": " ",
}
# Each count's weight and then the constant, as fractions, so that 0.1 is exactly a tenth
Sum = NDArray[np.object_]


class _Unreadable(Exception):
    """What is wrong with an event, as a sentence."""


def parse_event(text: Any, names: list[str]) -> Event:
    """Read comparisons of sums of counts and numbers, joined by "and", "or" and "not"."""
    example = f"{names[0]} > {names[1] if len(names) > 1 else 0}"
    if not isinstance(text, str):
        raise TypeError(f"An event is text, such as {example!r}; got {type(text).__name__}.")
    if len(text) > _MOST_LETTERS:
        raise ValueError(f"An event has at most {_MOST_LETTERS:,} letters; got {len(text):,}.")
    try:
        return _event(ast.parse(_plain(text, names), mode="eval").body, names)
    except (_Unreadable, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = f" {error}" if isinstance(error, _Unreadable) else ""
        raise ValueError(
            f"Cannot read the event {text!r}.{cause} Compare sums of counts and numbers, as in "
            f"{example!r}, and join comparisons by 'and', 'or' and 'not'."
        ) from None


def _plain(text: str, names: list[str]) -> str:
    """Respell an event in Python's syntax, with _0, _1 and so on for the counts."""
    spellings = {f"`{name}`": k for k, name in enumerate(names)}
    # A count whose name is a number needs the backticks.
    spellings |= {name: k for k, name in enumerate(names) if not re.fullmatch(r"[\d.]*", name)}
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pieces = re.split(rf"(?<![\w.])({longest_first})(?![\w.])", text)
    for place, piece in enumerate(pieces):
        if place % 2:
            pieces[place] = f" _{spellings[piece]} "
            continue
        for spelling, operator in _SPELLINGS.items():
            piece = re.sub(spelling, operator, piece)
        for word in re.findall(r"`[^`]*`|(?<![\w.])[^\W\d][\w.]*", piece):
            if word not in ("and", "or", "not"):
                raise _Unreadable(f"{show(word)} is none of the counts ({', '.join(names)}).")
        if "#" in piece:  # Python would take the rest for a comment
            raise _Unreadable("'#' has no meaning there.")
        pieces[place] = piece
    return "".join(pieces).strip()


def _event(node: ast.expr, names: list[str]) -> Event:
    match node:
        case ast.BoolOp(operator, parts):
            return Joined(tuple(_event(part, names) for part in parts), type(operator) is ast.And)
        case ast.UnaryOp(ast.Not(), part):
            return ~_event(part, names)
        case ast.Compare(first, operators, others):
            sides = pairwise(_sum(side, len(names)) for side in (first, *others))
            chain = zip(operators, sides, strict=True)
            return Joined(tuple(_comparison(op, a - b) for op, (a, b) in chain), every=True)
    raise _Unreadable("A part of it compares nothing.")


def _comparison(operator: ast.cmpop, difference: Sum) -> Event:
    if not difference[:-1].any():
        raise _Unreadable("A comparison in it depends on no count.")
    above, below = _not_negative(difference), _not_negative(-difference)
    equal = Joined((above, below), every=True)
    events: dict[type, Event] = {ast.GtE: above, ast.LtE: below, ast.Eq: equal}
    events |= {ast.Lt: ~above, ast.Gt: ~below, ast.NotEq: ~equal}
    return events[type(operator)]


def _not_negative(total: Sum) -> AtLeast:
    whole = total * lcm(*(weight.denominator for weight in total[:-1]))
    *weights, constant = whole / gcd(*map(int, whole[:-1]))
    if max(map(abs, weights)) > _LARGEST_WEIGHT:
        raise _Unreadable("Its multiples of the counts have more than six digits.")
    bound = max(min(ceil(-constant), _LARGEST_BOUND), -_LARGEST_BOUND)
    return AtLeast(tuple(map(int, weights)), bound)


def _sum(node: ast.expr, n_counts: int) -> Sum:
    try:
        return linear_form(node, {f"_{k}": k for k in range(n_counts)}, Fraction)
    except SyntaxError:
        raise _Unreadable(
            "Counts can only be added, subtracted, and multiplied or divided by numbers."
        ) from None
