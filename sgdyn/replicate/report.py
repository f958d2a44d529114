"""Where a study's text, tables and plots go."""

import sys
import textwrap
import time
from pathlib import Path

from matplotlib import pyplot
from matplotlib.figure import Figure

from sgdyn._base.summary import WIDTH, Summary


class Report:
    """Prints results to standard output and progress to standard error, and writes files."""

    def __init__(self, folder: Path, n_studies: int) -> None:
        self._folder, self._n_studies = folder, n_studies
        self._study = self._n_tables = self._n_plots = 0
        self._start = time.perf_counter()

    def begin(self, title: str, introduction: str) -> None:
        """Open the next study."""
        self._study += 1
        print(f"{'#' * WIDTH}\n# {self._study}. {title}\n{'#' * WIDTH}\n")
        self.say(introduction)

    def say(self, paragraph: str) -> None:
        """Print a paragraph."""
        print(textwrap.fill(paragraph, WIDTH), end="\n\n", flush=True)

    def working(self, task: str) -> None:
        """Tell the user what they are waiting for."""
        seconds = time.perf_counter() - self._start
        print(f"[{self._study}/{self._n_studies}, {seconds:.1f} s] {task}...\n", file=sys.stderr)

    def table(self, name: str, summary: Summary, show: bool = True) -> None:
        """Write tables as LaTeX, and print them."""
        if show:
            print(summary, end="\n\n", flush=True)
        (self._folder / f"{name}.tex").write_text(summary.as_latex(), encoding="utf-8")
        self._n_tables += 1

    def plot(self, name: str, figure: Figure) -> None:
        """Write a plot."""
        figure.savefig(self._folder / f"{name}.png", dpi=200)
        pyplot.close(figure)
        self._n_plots += 1

    def close(self) -> None:
        """Say where the files are."""
        print(
            f"Wrote {self._n_tables} LaTeX files (for the booktabs package) and {self._n_plots} "
            f"plots to\n{self._folder.resolve()}"
        )
