"""Wald tests of whole terms, and of all the slopes together."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space, orth
from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from sgdyn._base.checks import show
from sgdyn._base.formula_engine import parse
from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import hypothesis_table
from sgdyn._base.types import Floats
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.fit_record import FitRecord
from sgdyn.sarmanov.predict.laws import all_predictors

ZeroTest = Callable[[Floats], ContrastResults]  # tests that a matrix times the parameters is 0
_ROUNDING = 1e-9  # a hypothesis of unit length with no more than this left is already imposed
_NO_VARIANCE = 1e-6  # a relative standard error below this is the fit's tolerance, and no error


class TermTests(PrintsSummary, WaldTestResults):
    """A Wald test for each term, as in statsmodels.

    Attributes
    ----------
    table : DataFrame
        Each term's ``statistic``, ``pvalue`` and ``df_constraint``, and for an F test ``df_denom``.
    """

    __str__ = PrintsSummary.__repr__

    def summary(self) -> Summary:
        """Return the tests as a table."""
        df = "df_num" if self.distribution == "F" else "df"
        frame = self.table.rename(columns={"df_constraint": df})
        notes = [
            "A blank term is held, is fixed by the constraints, or is beyond what the clusters or "
            "resamples can test, as the clusters' own dummies are."
        ]
        table = hypothesis_table(frame, "Wald tests that a term is 0", self.distribution)
        return Summary([table], notes * int(frame["statistic"].isna().any()))


def term_tests(
    spec: CountSpec,
    record: FitRecord,
    wald_test: ZeroTest,
    skip_single: bool,
    extra: Sequence[tuple[str, Floats]],
    combine_terms: str | Sequence[str],
) -> TermTests:
    """Compute `SarmanovResults.wald_test_terms`."""
    picks, terms = np.eye(len(record.params)), list(_terms(spec))
    hypotheses: dict[str, Floats] = {
        name: picks[places] for name, _, places in terms if len(places) > skip_single
    }
    for wanted in [combine_terms] if isinstance(combine_terms, str) else combine_terms:
        # statsmodels matches any part of a name, which would count "age" in "wage".
        word = re.compile(rf"(?<!\w){re.escape(wanted)}(?!\w)")
        if not (found := [k for _, term, places in terms if word.search(term) for k in places]):
            raise ValueError(f"combine_terms names {show(wanted)}, which is in no term.")
        hypotheses[f"{wanted} (all)" if wanted in hypotheses else wanted] = picks[found]
    hypotheses |= dict(extra)
    table = pd.DataFrame(
        [_test(record, wald_test, matrix) for matrix in hypotheses.values()],
        list(hypotheses),
        ["statistic", "pvalue", "df_constraint", "df_denom"],
    )
    if np.isinf(record.errors.df):
        return TermTests(None, "chi2", None, table.drop(columns="df_denom"))
    return TermTests(None, "F", None, table)


def slopes_pvalue(
    spec: CountSpec, record: FitRecord, wald_test: ZeroTest, rows: Callable[[], Rows]
) -> float:
    """Test that every predictor is the same in all rows."""
    picks, parts = np.eye(len(record.params)), []
    for block in all_predictors(spec):
        if block.design is None:
            continue
        constant = np.isin(block.names, ["Intercept", "const"]).astype(float)
        if not constant.any():
            # Some dummies may add up to a constant.
            design = rows().designs[block.design]
            constant = np.linalg.lstsq(design, np.ones(len(design)))[0]
            constant *= np.allclose(design @ constant, 1)
        parts.append(null_space(constant[None]).T @ picks[block.params])
    return _test(record, wald_test, np.vstack(parts))[1]


def _terms(spec: CountSpec) -> Iterator[tuple[str, str, list[int]]]:
    """Yield each term's name, the same without its count, and the places of its coefficients."""
    for block in all_predictors(spec):
        if block.design is None:
            continue
        patterns = {}
        for term in parse(spec.layout.terms[block.design].formula) if spec.layout.terms else ():
            # A column is named as its term is, with a level in brackets after some factors.
            pattern = ":".join(rf"{re.escape(factor.name)}(\[.*\])?" for factor in term)
            patterns[":".join(factor.name for factor in term)] = re.compile(pattern)
        # "g[T.b]:h[T.c]" also fits the pattern of g alone, so the longer terms go first.
        longest_first = sorted(patterns, key=len, reverse=True)
        places: dict[str, list[int]] = {}
        for place, column in enumerate(block.names, block.params.start):
            term_name = next((t for t in longest_first if patterns[t].fullmatch(column)), column)
            places.setdefault(term_name, []).append(place)
        prefix = spec.param_names[block.params.start].removesuffix(block.names[0])
        yield from ((prefix + name, name, found) for name, found in places.items())


def _test(
    record: FitRecord, wald_test: ZeroTest, matrix: Floats
) -> tuple[float, float, int, float]:
    """Test as much of a hypothesis as the held parameters and the constraints leave open."""
    matrix = matrix[~matrix[:, record.held].any(axis=1)]
    if len(matrix):
        matrix = matrix if np.linalg.matrix_rank(matrix) == len(matrix) else orth(matrix.T).T
    if record.constraints and len(matrix):
        left = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
        axes, sizes, _ = np.linalg.svd(left @ null_space(record.constraints[0]), False)
        matrix = axes[:, sizes > _ROUNDING].T @ left
    if not len(matrix) or np.isnan(record.directions).any():
        return np.nan, np.nan, len(matrix), record.errors.df
    if record.errors.n_clusters and len(matrix) > (df := record.hypothesis_df(matrix)[1]):
        return np.nan, np.nan, len(matrix), df
    rests_on_few = record.errors.n_clusters or record.errors.cov_type == "bootstrap"
    if rests_on_few and _lacks_variance(record, matrix):
        return np.nan, np.nan, len(matrix), record.errors.df
    test: Any = wald_test(matrix)
    return float(test.statistic), float(test.pvalue), len(matrix), test.df_denom


def _lacks_variance(record: FitRecord, matrix: Floats) -> bool:
    """Tell whether too few clusters or resamples leave part of a hypothesis no variance."""
    moves = matrix @ record.directions.T
    errors = np.linalg.norm(moves, axis=1)
    if (errors <= _NO_VARIANCE * np.abs(matrix @ record.params)).any():
        return True
    return bool(np.linalg.matrix_rank(moves / errors[:, None], _NO_VARIANCE) < len(matrix))
