"""Linear hypotheses and constraints, such as "a - 2 * b = -1, c = d = 0", read into matrices.

The text is parsed as arithmetic and never run. formulaic's reader takes neither "= -1" nor "1e-3".
"""

import ast
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise

import numpy as np

from sgdyn._base.types import Floats

# A name with any arguments, levels and interactions, as in a_C(team)[T.Man United]:x
_NAME = re.compile(r"(?<![\w.])[^\W\d](?:[\w.:]|\([^()]*\)|\[[^\]]*\])*")
_MOST_SPELT = 6  # terms of an equation that labels a table's row, on about three lines


def read_linear(text: str, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Return R and q of the equations R @ values = q, or raise `SyntaxError`.

    The names may be any text. An expression without "=" is set to 0.
    """
    aliases = {name: f" _{position}_ " for position, name in enumerate(names)}
    # A pattern of all the names would be slow to compile where they are thousands.
    used = sorted((name for name in aliases if name in text), key=len, reverse=True)
    pattern = rf"(?<!\w)({'|'.join(map(re.escape, used))})(?!\w)"
    plain = re.sub(pattern, lambda hit: aliases[hit[1]], text) if used else text
    places = {alias.strip(): position for position, alias in enumerate(aliases.values())}
    rows: list[Floats] = []
    for equation in plain.split(","):
        sides = re.split("==?", equation)
        try:
            trees = [ast.parse(f"({side})", mode="eval").body for side in sides]
            forms = [linear_form(tree, places) for tree in trees]
        except (RecursionError, OverflowError, ValueError) as error:
            raise SyntaxError(text) from error
        rows += [left - right for left, right in pairwise(forms)] or forms
    return np.array(rows)[:, :-1], 0 - np.array(rows)[:, -1]


def spell_linear(row: Floats, value: float, names: Sequence[str]) -> str:
    """Write one row of R @ values = q as an equation, such as "a - 2 * b = -1"."""
    places = np.flatnonzero(row)
    terms = [
        f"{'-' if row[place] < 0 else '+'} "
        + f"{abs(row[place]):g} * " * bool(abs(row[place]) != 1)
        + names[place]
        for place in places[:_MOST_SPELT]
    ]
    terms += [f"+ {len(places) - _MOST_SPELT:,} more"] * (len(places) > _MOST_SPELT)
    left = re.sub("^- ", "-", " ".join(terms).removeprefix("+ "))
    return f"{left or 0} = {value + 0.0:g}"


def unknown_name(text: str, names: Sequence[str]) -> str:
    """Return a sentence on the first name in the text that is none of `names`; "" if all are."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    rest = re.sub(rf"(?<![\w.])({longest_first})(?![\w\[:])", " ", text)
    if not (found := _NAME.search(rest)):
        return ""
    closest = " or ".join(map(repr, get_close_matches(found[0], names, 2, 0.5)))
    return f"There is no {found[0]!r}" + (f"; the closest is {closest}." if closest else ".")


def linear_form(node: ast.expr, places: Mapping[str, int], kind: type = float) -> np.ndarray:
    """Return an expression's coefficient on each name, and then its constant.

    They are numbers of some `kind`, such as exact fractions. Raises `SyntaxError` unless the
    expression is linear in the names.
    """
    form = np.full(len(places) + 1, kind(0))
    match node:
        case ast.Name(name) if name in places:
            form[places[name]] = kind(1)
            return form
        case ast.Constant(int(number) | float(number)):
            form[-1] = kind(str(number))
            return form
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
            return linear_form(operand, places, kind) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(first, operator, second):
            left, right = linear_form(first, places, kind), linear_form(second, places, kind)
            match operator:
                case ast.Add():
                    return left + right
                case ast.Sub():
                    return left - right
                case ast.Mult() if not left[:-1].any():
                    return left[-1] * right
                case ast.Mult() if not right[:-1].any():
                    return left * right[-1]
                case ast.Div() if right[-1] and not right[:-1].any():
                    return left / right[-1]
    raise SyntaxError(ast.unparse(node))
