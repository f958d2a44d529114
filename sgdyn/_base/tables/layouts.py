"""Lay a table's cells out as text, LaTeX or HTML. Names from the data stay text in each."""

import html
import re
import textwrap
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

WIDTH = 78  # as statsmodels' summaries, which fit a terminal of 80 columns
# In a terminal, labels are wrapped as narrow as the first if that spares a second table, and
# otherwise at the second.
_NARROWEST_LABEL, _WIDEST_LABEL = 12, 24
# On a page, a heading breaks after about this many characters unless its cells are wider.
_PAGE_HEADING = 14
# LaTeX's default line holds about this many characters, and a gap between columns takes two.
PAGE_WIDTH, _PAGE_GAP = 72, 2
# How many times that many each size of type holds, with narrow gaps
_SIZES = {"": 1, r"\small": 1.1, r"\footnotesize": 1.25}

_LETTERS = "alpha beta gamma delta epsilon eta theta kappa mu nu pi rho sigma tau phi chi psi omega"
GREEK = {name: unicodedata.lookup(f"GREEK SMALL LETTER {name}") for name in _LETTERS.split()}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row these would be read as arguments of the line break before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\n": " ",
        "`": r"\textasciigrave{}",
        "\N{MINUS SIGN}": "$-$",
    }
    # pdfLaTeX knows Greek letters only as mathematics.
    | {letter: f"$\\{name}$" for name, letter in GREEK.items()}
)
_INTERVAL = re.compile(r"(?m)^(\[\S+,) (\S+\])$")
_MINUS = re.compile(r"(?<![\w.])-(?=\d|inf)")


# In a row, this stands for a cell that the one on its left spreads over.
SPANNED = "\N{NULL}"


class Grid(NamedTuple):
    """A table's cells as text. A cell may have several lines, as an estimate and its limits."""

    title: str
    header: Sequence[str]  # one entry a column, that of the labels included; or none at all
    rows: Sequence[Sequence[str]]  # each begins with its label
    aligns: str  # "l", "c" or "r" for each column
    above: Sequence[str] = ()  # headings over several columns, above `header`
    rules: Collection[int] = ()  # the rows that begin a new part

    def columns(self, chosen: Sequence[int]) -> "Grid":
        """Keep the labels and some adjacent columns."""

        def cut(row: Sequence[str]) -> list[str]:
            if not row:
                return []
            first = next(cell for cell in row[chosen[0] :: -1] if cell != SPANNED)
            return [row[0], first, *(row[j] for j in chosen[1:])]

        header, above, aligns, *rows = map(cut, [self.header, self.above, self.aligns, *self.rows])
        return self._replace(header=header, rows=rows, aligns="".join(aligns), above=above)

    def widths(self) -> list[int]:
        """Return the least width of each column."""
        widths = [0] * len(self.aligns)
        cells = [cell for row in [self.above, self.header, *self.rows] for cell in spans(row)]
        for start, count, text in sorted(cells, key=lambda cell: cell[1]):
            lacking = max(map(len, text.split("\n"))) - sum(widths[start : start + count])
            for j in range(count):
                widths[start + j] += max(lacking - (count - 1) + j, 0) // count
        return widths


def spans(row: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each cell's first column, its number of columns and its text."""
    starts = [j for j, cell in enumerate(row) if cell != SPANNED]
    return [(start, stop - start, row[start]) for start, stop in pairwise([*starts, len(row)])]


def escape_latex(text: str) -> str:
    """Make text print as itself in LaTeX."""
    return text.translate(_LATEX_ESCAPES)


def _wrapped(text: str, width: int, indent: str = "", cut: bool = True) -> str:
    if len(text) <= width:
        return text
    wrap = textwrap.TextWrapper(
        width, subsequent_indent=indent, break_long_words=cut, break_on_hyphens=False
    ).fill
    return "\n".join(map(wrap, text.split("\n")))


def _lines(row: Sequence[str]) -> list[tuple[str, ...]]:
    """Split a row whose cells have several lines into rows of one line."""
    height = max(cell.count("\n") for cell in row) + 1
    cells = ([SPANNED] * height if cell == SPANNED else cell.split("\n") for cell in row)
    return list(zip_longest(*cells, fillvalue=""))


def _heading_lines(header: Sequence[str]) -> list[tuple[str, ...]]:
    """Split headings likewise, but so that all of them end on the last line."""
    return _lines(["\n".join(cell.split("\n")[::-1]) for cell in header])[::-1] if header else []


def as_text(grid: Grid) -> str:
    """Fit a terminal: wrap the headings, then the labels, and at last split the columns."""
    label_width, *widths = grid.widths()
    least = min(label_width, _NARROWEST_LABEL)
    if grid.header and min(label_width, _WIDEST_LABEL) + sum(widths) + len(widths) > WIDTH:
        share = (WIDTH - least) // len(widths) - 1
        body = grid._replace(header=[], above=[]).widths()[1:]
        pairs = zip(grid.header[1:], body, strict=True)
        header = [_wrapped(text, max(size, share, _NARROWEST_LABEL)) for text, size in pairs]
        grid = grid._replace(header=[grid.header[0], *header])
        widths = grid.widths()[1:]
    if least + sum(widths) + len(widths) <= WIDTH:
        return _boxed(grid)
    per_table = max((WIDTH - min(label_width, _WIDEST_LABEL)) // (max(widths) + 1), 1)
    parts = np.array_split(np.arange(len(widths)) + 1, -(-len(widths) // per_table))
    first, *rest = (grid.columns(part.tolist()) for part in parts)
    return "\n".join([_boxed(first), *(_boxed(part._replace(title="")) for part in rest)])


def _boxed(grid: Grid) -> str:
    others = grid.widths()[1:]
    room = max(WIDTH - sum(others) - len(others), _NARROWEST_LABEL)
    header, *rows = (
        [_wrapped(row[0], room, " " * bool(others)), *row[1:]] if row else []
        for row in [grid.header, *grid.rows]
    )
    widths = grid._replace(header=header, rows=rows).widths()
    gap = 2 if sum(widths) + 2 * len(others) <= WIDTH else 1
    # Spare width goes to the right-aligned columns, so that all tables are equally wide.
    spare = max(WIDTH - sum(widths) - gap * len(others), 0)
    stretched = [j for j, align in enumerate(grid.aligns) if align != "l"]
    for j in stretched:
        widths[j] += spare // len(stretched)
    widths[0] += spare % len(stretched) if stretched else spare

    def padded(line: Sequence[str]) -> str:
        parts = []
        for start, count, text in spans(line):
            size = sum(widths[start : start + count]) + gap * (count - 1)
            side = "^" if count > 1 else "<^>"["lcr".index(grid.aligns[start])]
            parts.append(f"{text:{side}{size}}")
        return (" " * gap).join(parts)

    lines = [line.center(WIDTH) for line in textwrap.wrap(grid.title, WIDTH)] + ["=" * WIDTH]
    if header:
        lines += [*map(padded, _heading_lines(grid.above) + _heading_lines(header)), "-" * WIDTH]
    for place, row in enumerate(rows):
        lines += ["-" * WIDTH] * (place in grid.rules) + list(map(padded, _lines(row)))
    return "\n".join(line.rstrip() for line in [*lines, "=" * WIDTH])


def for_a_page(grid: Grid) -> Grid:
    """Break long headings, then long labels, and at last intervals, to make a table fit a page."""
    wrapped = _wrap_texts(grid)
    return wrapped if fits_page(wrapped) else _wrap_texts(stack_intervals(grid))


def stack_intervals(grid: Grid) -> Grid:
    """Put each interval's upper limit beneath its lower one, which halves a column's width."""
    rows = [[row[0], *(_INTERVAL.sub(r"\1\n\2", cell) for cell in row[1:])] for row in grid.rows]
    return grid._replace(rows=rows)


def _wrap_texts(grid: Grid) -> Grid:
    body = grid._replace(header=[], above=[]).widths()
    pairs = zip(grid.header, body, strict=False)
    grid = grid._replace(header=[_wrapped(x, max(n, _PAGE_HEADING), cut=False) for x, n in pairs])
    others = page_width(grid) - grid.widths()[0]
    is_crowded = others + _WIDEST_LABEL > PAGE_WIDTH * max(_SIZES.values())
    room = max(PAGE_WIDTH - others, _PAGE_HEADING if is_crowded else _WIDEST_LABEL)
    return grid._replace(rows=[[_wrapped(r[0], room, " ", cut=False), *r[1:]] for r in grid.rows])


def page_width(grid: Grid) -> int:
    """Return about how many characters wide a table is in print."""
    return sum(grid.widths()) + _PAGE_GAP * len(grid.aligns)


def latex_size(grid: Grid) -> str:
    """Return the command for a type in which a table fits the page, or comes nearer to that."""
    excess = page_width(grid) / PAGE_WIDTH
    return next((size for size, most in _SIZES.items() if excess <= most), r"\scriptsize")


def fits_page(grid: Grid) -> bool:
    """Tell whether a table surely fits the page in the type of `latex_size`."""
    return page_width(grid) <= PAGE_WIDTH * max(_SIZES.values())


def latex_cell(text: str) -> str:
    """Escape a cell of numbers, whose hyphens are minus signs."""
    return _MINUS.sub("$-$", escape_latex(text))


def as_latex(grid: Grid, center: bool = True) -> str:
    """Return one tabular for the booktabs package; if centred, with its title above."""

    def line(cells: Sequence[str]) -> str:
        parts = [r"\quad" * cells[0].startswith(" ") + escape_latex(cells[0])]
        for _, count, text in spans(cells)[1:]:
            cell = latex_cell(text)
            parts.append(rf"\multicolumn{{{count}}}{{c}}{{{cell}}}" if count > 1 else cell)
        return " & ".join(parts) + r" \\"

    aligns = r"p{0.9\linewidth}"  # a single column holds sentences
    if len(grid.aligns) > 1:
        aligns, grid = grid.aligns, for_a_page(grid)
    header, rows = grid.header, grid.rows
    lines = [rf"\begin{{tabular}}{{{aligns}}}", r"\toprule"]
    lines += map(line, _heading_lines(grid.above))
    lines += [rf"\cmidrule(lr){{{j + 1}-{j + count}}}" for j, count, _ in spans(grid.above)[1:]]
    if header:
        lines += [*map(line, _heading_lines(header)), r"\midrule"]
    for place, row in enumerate(rows):
        lines += [r"\midrule"] * (place in grid.rules) + list(map(line, _lines(row)))
    lines += [r"\bottomrule", r"\end{tabular}"]
    if not center:
        return "\n".join(lines)
    title = [rf"\textbf{{{escape_latex(grid.title)}}}\\[2pt]"] if grid.title else []
    size = latex_size(grid) if len(grid.aligns) > 1 else ""
    size += r"\setlength{\tabcolsep}{3pt}" * bool(size)  # half the usual gaps
    # The minipage keeps a title on the page of its table.
    opening = rf"\begin{{center}}\begin{{minipage}}{{\linewidth}}\centering{size}"
    return "\n".join([opening, *title, *lines, r"\end{minipage}\end{center}"])


def as_html(grid: Grid) -> str:
    """Return one HTML table, whose width is left to the browser."""

    def line(cells: Sequence[str], tag: str) -> str:
        parts = []
        for j, count, cell in spans(cells):
            name = "th" if j == 0 and len(cells) > 1 else tag
            side = {"l": "left", "r": "right"}.get(grid.aligns[j] * count, "center")
            style = f"text-align:{side};vertical-align:{'bottom' if tag == 'th' else 'top'}"
            if name != tag and cell.startswith(" "):
                style += ";padding-left:2em;font-weight:normal"
            text = html.escape(cell.strip()).replace("\n", "<br>")
            # A notebook would take the text between two dollar signs for mathematics.
            text = text.replace("$", "<span>$</span>")
            spread = f' colspan="{count}"' * (count > 1)
            parts.append(f'<{name}{spread} style="{style}">{text}</{name}>')
        return f"<tr>{''.join(parts)}</tr>"

    lines = ['<table class="simpletable">']
    if grid.title:
        lines.append(f"<caption>{html.escape(grid.title)}</caption>")
    if grid.header:
        headings = (line(row, "th") for row in (grid.above, grid.header) if row)
        lines.append(f"<thead>{''.join(headings)}</thead>")
    return "\n".join([*lines, *(line(row, "td") for row in grid.rows), "</table>"])
