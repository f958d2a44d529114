"""The reader of linear hypotheses."""

import numpy as np
import pytest

from sgdyn._base.linear_text import read_linear, spell_linear

NAMES = ["a", "C(g)[T.x, y]", "a:b"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a = -1", [[1, 0, 0, -1]]),
        ("a:b", [[0, 0, 1, 0]]),
        ("-a/4 - -2*C(g)[T.x, y] == 1e-3, a:b*-2 = 1", [[-0.25, 2, 0, 0.001], [0, 0, -2, 1]]),
        ("a = a:b = 2 * (1 + a)", [[1, 0, -1, 0], [-2, 0, 1, 2]]),
    ],
)
def test_equations_are_read(text, rows):
    matrix, values = read_linear(text, NAMES)
    assert [[*row, value] for row, value in zip(matrix, values, strict=True)] == rows


@pytest.mark.parametrize("text", ["", "a =", "b", "a * a", "1 / a", "a / 0", "a > 0", "print(a)"])
def test_anything_else_is_refused(text):
    with pytest.raises(SyntaxError):
        read_linear(text, NAMES)


@pytest.mark.parametrize("text", ["a = -1", "-a + 2.5 * C(g)[T.x, y] - a:b = 0", "0 = 3"])
def test_an_equation_is_spelt_as_it_is_read(text):
    (row,), (value,) = read_linear(text, NAMES)
    assert spell_linear(row, value, NAMES) == text


def test_a_long_equation_is_cut_short():
    assert spell_linear(np.ones(9), 0, list("abcdefghi")) == "a + b + c + d + e + f + 3 more = 0"
