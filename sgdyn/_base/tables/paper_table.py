"""A finished table for a paper, which maketables writes as LaTeX, Word or HTML."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import layouts
from sgdyn._base.tables.kinds import Table
from sgdyn._base.tables.layouts import GREEK, Grid, escape_latex, latex_cell, spans

# What stands in a spanned cell while maketables lays it out, since it cannot merge cells itself
_GAP = "SGDYNSPANNEDCELL"
# Word's line of 432 points holds this many characters of a 1-point Times, whose digits take half.
_WORD_LINE = 864
# maketables fills a line with equal columns, in which wide cells overlap. Here each column has its
# own width and the gaps stretch.
_FULL_LINE = {
    r"\begin{tabular}{@{}": r"\begin{tabular*}{\linewidth}{@{\extracolsep{\fill}}",
    "\\bottomrule\n\\end{tabular}": "\\bottomrule\n\\end{tabular*}",
}
_PARAMETER = re.compile(r"^(log |atanh )?(alpha|theta|nu|rho|omega)(?=$|[:,] )")
_MINUS = re.compile(r"(?<![\w.])-(?=\d)")


def import_maketables(purpose: str) -> Any:
    """Import the optional package, or say how to get it."""
    try:
        import maketables
    except ImportError as error:
        raise ImportError(f"{purpose} needs maketables: pip install maketables") from error
    return maketables


@dataclass(repr=False, eq=False, kw_only=True)
class _LaidOut(Table):
    cells: Grid

    def _grid(self) -> Grid:
        return self.cells


class PaperTable(PrintsSummary):
    """Fits side by side, as `sgdyn.table` returns them.

    It prints in a terminal and in a notebook. LaTeX, Word and HTML need the package maketables.

    Attributes
    ----------
    frame : DataFrame
        The estimates, unrounded, by fit, column and term.
    notes : str
    """

    def __init__(
        self,
        cells: Grid,
        frame: pd.DataFrame,
        notes: str,
        label: str | None,
        written: Sequence[str],
        n_terms: int,
    ) -> None:
        self._cells, self.frame, self.notes, self._label = cells, frame, notes, label
        self._written = written  # the texts that the user wrote for this table
        self._n_terms = n_terms  # the rows above the model's own parameters

    def summary(self) -> Summary:
        """Return the table as a summary, whose plainer LaTeX and HTML need no maketables."""
        table = _LaidOut(self.frame, self._cells.title, "estimates", cells=self._cells)
        return Summary([table], [self.notes] if self.notes else [])

    def to_maketables(self) -> Any:
        """Return a ``maketables.MTable``, for its styles, Typst or ``update_docx``.

        Its text is not escaped, and a cell that belongs to a whole fit is in the first column.
        """
        return self._lay_out(self._cells, str, lambda text, count: text, "")

    def _lay_out(
        self, grid: Grid, spell: Callable[[str], str], cell: Callable[[str, int], str], gap: str
    ) -> Any:
        """Build maketables' table, given how to write a name, and a cell over some columns."""
        body, index = [], []
        for place, row in enumerate(grid.rows):
            name = row[0]
            if place >= self._n_terms or name.startswith("log "):
                name = _PARAMETER.sub(lambda hit: f"{hit[1] or ''}{GREEK[hit[2]]}", name)
            index.append((str(sum(rule <= place for rule in grid.rules)), spell(name)))
            parts = ([cell(text, count), *[gap] * (count - 1)] for _, count, text in spans(row)[1:])
            body.append([text for part in parts for text in part])
        columns = [[spell(name) for name in grid.header[1:]]]
        if grid.above:
            above = spans(grid.above)[1:]
            columns.insert(0, [spell(name) for _, count, name in above for _ in range(count)])
        headings = pd.MultiIndex.from_arrays(columns) if grid.above else columns[0]
        return import_maketables("A table for a paper").MTable(
            pd.DataFrame(body, pd.MultiIndex.from_tuples(index), headings, dtype=object),
            notes=spell(self.notes),
            caption=spell(grid.title) or None,
            tab_label=self._label,
            rgroup_sep="t",
            rgroup_display=False,
        )

    def as_latex(self, escape: bool = True) -> str:
        r"""Return LaTeX, for the packages booktabs, makecell and threeparttable.

        Parameters
        ----------
        escape : bool, default True
            With False, the headings, labels, caption and notes that you wrote are taken as LaTeX,
            such as ``$\beta$``. Names from the data are always escaped.
        """
        verbatim = [] if escape else sorted(filter(None, self._written), key=len, reverse=True)
        written = re.compile(f"({'|'.join(map(re.escape, verbatim)) or '(?!)'})")

        def spell(text: str) -> str:
            lines = []
            for line in text.split("\n"):
                parts = written.split(line)  # the user's texts are at the odd places
                escaped = (part if k % 2 else escape_latex(part) for k, part in enumerate(parts))
                lines.append(r"\quad" * line.startswith(" ") + "".join(escaped))
            return "\n".join(lines)

        def cell(text: str, count: int) -> str:
            lines = [x if x in verbatim else latex_cell(x) for x in text.split("\n")]
            lines[0] = re.sub(r"(?<=\d)(\{\*\})+$", r"$^{\g<0>}$", lines[0])
            if count == 1:
                return "\n".join(lines)
            stacked = r"\tabularnewline ".join(lines)
            stacked = (
                rf"\begin{{tabular}}[t]{{c}}{stacked}\end{{tabular}}" if lines[1:] else stacked
            )
            return rf"\multicolumn{{{count}}}{{c}}{{{stacked}}}"

        # A line may not be broken inside the user's own LaTeX.
        grid = layouts.for_a_page(self._cells) if escape else self._cells
        grid = grid if layouts.fits_page(grid) else layouts.stack_intervals(grid)
        style = {"tab_width": None, "tabcolsep": "3pt", "group_intro": layouts.latex_size(grid)}
        style |= {"first_row_addlinespace": None, "data_addlinespace": "0.25ex"}
        latex = self._lay_out(grid, spell, cell, _GAP).make("tex", tex_style=style)
        # A label of two lines is to begin level with its estimate.
        changes = {f" & {_GAP}": "", r"\makecell[l]": r"\makecell[tl]"}
        for old, new in (changes | (_FULL_LINE if layouts.fits_page(grid) else {})).items():
            latex = latex.replace(old, new)
        return latex + "\n"

    def as_html(self) -> str:
        """Return HTML with its own styles."""
        page = self._lay_out(self._cells, _indented, _typeset, _GAP).make("html")
        gap = rf"\s*<td[^>]*>{_GAP}</td>"

        def merged(hit: re.Match[str]) -> str:
            return f'<td colspan="{1 + hit[2].count(_GAP)}"{hit[1]}'

        return re.sub(rf"<td([^>]*>(?:(?!</td>).)*</td>)((?:{gap})+)", merged, page)

    def _as_word(self) -> Any:
        grid, page = self._cells, layouts.for_a_page(self._cells)
        # maketables merges like headings, even those of two fits, so it is given numbers for them.
        numbered = grid._replace(header=list(map(str, range(len(grid.header)))))
        size = max(min(int(_WORD_LINE / layouts.page_width(page)), 11), 8)
        style = {"font_size_pt": size, "notes_font_size_pt": min(size, 9)}
        document = self._lay_out(numbered, _indented, _typeset, "").make("docx", docx_style=style)
        table = document.tables[0]
        heading, *rows = table.rows[bool(grid.above) :]
        for cell, text in zip(heading.cells[1:], grid.header[1:], strict=True):
            cell.paragraphs[0].runs[0].text = text
        for row, texts in zip(rows, grid.rows, strict=False):
            cells = row.cells
            for start, count, _ in spans(texts):
                whole = cells[start].merge(cells[start + count - 1]) if count > 1 else cells[start]
                for paragraph in whole.paragraphs[1:]:  # the empty ones of the other cells
                    paragraph._element.getparent().remove(paragraph._element)  # noqa: SLF001
        # Word takes the widths from the cells, and LibreOffice from the columns.
        needs = [width + 2 for width in page.widths()]
        unit = sum(column.width for column in table.columns) // sum(needs)
        for column, need in zip(table.columns, needs, strict=True):
            column.width = unit * need
        for row in table.rows:
            for j, cell in list(enumerate(row.cells))[::-1]:
                cell.width = unit * sum(needs[j : j + cell.grid_span])
        return document

    def save(self, path: str | PathLike[str], escape: bool = True) -> None:
        """Write a file, of the kind that its suffix names, in place of any that is there.

        Parameters
        ----------
        path : str or path
            Ends in ".tex", ".docx" or ".html" for the table, or in ".csv" or ".xlsx" for `frame`.
        escape : bool, default True
            As in `as_latex`.
        """
        path = Path(path)
        match path.suffix.lower():
            case ".tex":
                path.write_text(self.as_latex(escape), encoding="utf-8")
            case ".html" | ".htm":
                head = '<!DOCTYPE html>\n<meta charset="utf-8">\n'
                path.write_text(head + self.as_html(), encoding="utf-8")
            case ".docx":
                self._as_word().save(str(path))
            case ".csv":
                self.frame.to_csv(path)
            case ".xlsx":
                self.frame.to_excel(path, merge_cells=False)
            case _:
                raise ValueError(
                    f"The file must end in .tex, .docx, .html, .csv or .xlsx; got {path.name!r}."
                )


def _typeset(text: str, count: int) -> str:
    return _MINUS.sub("\N{MINUS SIGN}", text)


def _indented(text: str) -> str:
    return re.sub("^ +", "\N{EM SPACE}", text)
