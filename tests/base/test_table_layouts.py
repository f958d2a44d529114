"""One table of numbers, as text, LaTeX, HTML, CSV and Excel."""

import csv
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

import sgdyn
from sgdyn._base.tables import CrossTable, Table
from sgdyn._base.tables.spreadsheets import Frame
from sgdyn._base.tables.terms import plain_name

RNG = np.random.default_rng(0)
LONG = ["=cmd wholesale banks with much debt", "diversified regional retail lenders", "a, b; c"]
DATA = pd.DataFrame(
    {
        "firm": np.arange(1200) % 15,
        "x": RNG.normal(size=1200),
        "z": RNG.normal(size=1200),
        "a": RNG.negative_binomial(3, 0.5, 1200),
        "b": RNG.negative_binomial(3, 0.5, 1200),
    }
)


@pytest.fixture(scope="module")
def counts():
    formula = "a + b ~ x + x:z + C(firm)"
    return sgdyn.SarmanovCount.from_formula(formula, DATA, family="negbin", kernel="rank").fit()


@pytest.fixture(scope="module")
def groups():
    model = sgdyn.StrategicGroupHMM.from_formula(
        "current_ratio + debt_equity + loans_deposits",
        sgdyn.datasets.simulated_banks(),
        3,
        entity="bank",
        time="year",
        time_effects=True,
    )
    return model.fit(starts=4).rename_groups(LONG)


def test_only_the_terminal_limits_the_width(groups):
    summary = groups.summary()
    assert max(map(len, str(summary).splitlines())) <= 78
    (moves,) = summary.named("transition")
    assert moves.as_latex_tabular().count(r"\begin{tabular}{lrrr}") == 1
    shown = re.findall(r"<td[^>]*>([\d.]+)<br>", moves.as_html())
    assert_allclose(np.array(shown, float).reshape(3, 3), groups.transition, atol=5e-4)


@pytest.mark.parametrize("seed", range(20))
def test_any_table_fits_a_terminal_and_loses_no_number(seed):
    rng = np.random.default_rng(seed)

    def names(count):
        words = (["w" * n for n in rng.integers(1, 30, rng.integers(1, 5))] for _ in range(count))
        return [" ".join([*each, chr(65 + k)]) for k, each in enumerate(words)]

    levels = [names(rng.integers(1, 4)), names(rng.integers(1, 12))]
    index = pd.MultiIndex.from_product(levels, names=["row", "group"])
    frame = pd.DataFrame(rng.normal(size=(len(index), 3)), index, ["estimate", "lower", "upper"])
    tables = CrossTable(frame, across="group", format=".3f"), Table(frame, format=".3f")
    for table in tables:
        assert max(map(len, table.as_text().splitlines())) <= 78
        for text in (table.as_text(), table.as_html(), table.as_latex_tabular().replace("$", "")):
            shown = sorted(map(float, re.findall(r"-?\d\.\d{3}", text)))
            assert_allclose(shown, np.sort(frame, axis=None), atol=5e-4)


def test_tables_hold_the_results_own_numbers(counts, groups):
    table = counts.table("coefficients", alpha=0.1)
    names = [f"{count}_{term}" for count, term in table.index]
    assert len(names) == len(counts.params) - 1
    own = [counts.params, counts.bse, counts.tvalues, counts.pvalues, counts.conf_int(0.1)]
    assert_allclose(table, pd.concat(own, axis=1).loc[names])
    assert counts.table("facts").value["Log-likelihood"] == counts.llf
    assert_allclose(groups.table("profiles").estimate, groups.means.stack())
    assert_allclose(
        groups.table("profiles").std_dev, np.einsum("kjj->kj", groups.covariances).ravel() ** 0.5
    )
    assert_allclose(groups.table("time_effects").estimate, groups.time_effects.stack())
    with pytest.raises(ValueError, match="one of 'facts', 'coefficients'"):
        counts.table("profiles")


def test_csv_keeps_each_number_under_its_heading(counts):
    rows = list(csv.reader(io.StringIO(counts.summary().as_csv())))
    assert ["Observations", "1200"] in rows
    header, row = (next(row for row in rows if row[:1] == [first]) for first in ("term", "x"))
    assert float(row[header.index("estimate")]) == counts.params["a_x"]
    assert float(row[header.index("std_err")]) == counts.bse["a_x"]


def test_a_name_never_becomes_a_formula(groups):
    table = groups.table("transition")
    wide = table["estimate"].unstack("to").round(3)
    for text in (groups.summary().as_csv(), table.lower.to_csv(), wide.to_csv()):
        cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
        assert f"'{LONG[0]}" in cells
        assert LONG[2] in cells
        assert not any(cell.startswith("=") for cell in cells)
    for source in (groups.summary(), table, wide):
        source.to_excel(stream := io.BytesIO())
        cells = [cell for sheet in openpyxl.load_workbook(stream) for row in sheet for cell in row]
        assert {cell.data_type for cell in cells if cell.value == LONG[0]} == {"s"}


def test_a_frame_writes_numbers_and_dates_as_pandas_does():
    index = pd.DatetimeIndex(["2001-03-31", "2001-06-30"], name="time")
    plain = pd.DataFrame({"x": [-1.5, np.nan], "n": [-1, 2], "text": ["a", None]}, index)
    for frame in (plain, plain.set_index("n", append=True), plain[:0]):
        assert Frame(frame).to_csv() == frame.to_csv()


def test_many_dummies_and_time_effects_take_one_line(counts, groups):
    assert "C(firm) (14 terms)" in str(counts.summary())
    assert "[T.3]" not in str(counts.summary())
    assert str(counts.summary(keep="*")).count("[T.") == 28
    assert "Time effects" not in str(groups.summary())
    assert "effects of 12 periods" in " ".join(groups.summary().notes)


def test_a_standard_deviation_is_labelled_and_in_no_brackets(groups):
    rows = groups.summary().named("profiles")[0].data
    assert rows[2][0].strip() == "std. dev."
    assert float(rows[2][1]) == pytest.approx(groups.covariances[0, 0, 0] ** 0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"keep": "x"}, ["x", "x:z", "alpha"]),
        ({"keep": "x", "drop": "z"}, ["x", "alpha"]),
        ({"keep": ["x*", "Intercept"], "drop": "alpha"}, ["Intercept", "x", "x:z"]),
        ({"drop": ["firm", "x:z"]}, ["Intercept", "x", "alpha"]),
        ({"keep": "C(firm)[T.1]"}, ["C(firm)[T.1]", "alpha"]),
        ({"keep": re.compile(r"z$")}, ["x:z", "alpha"]),
    ],
)
def test_keep_and_drop(counts, options, terms):
    assert set(counts.summary(**options).table("coefficients").loc["a"].index) == set(terms)


def test_a_term_that_is_not_there_is_refused(counts):
    with pytest.raises(ValueError, match=r"drop='y' matches no term\. The terms are 'Intercept'"):
        counts.summary(drop="y")


def test_eform_matches_statsmodels():
    theirs = smf.negativebinomial("a ~ x", DATA).fit(disp=0, method="newton")
    ours = sgdyn.SarmanovCount.from_formula("a ~ x", DATA, family="negbin").fit(
        cov_type="nonrobust"
    )
    table = ours.summary(eform=True).table("coefficients").loc["a"]
    assert_allclose(table.loc["x", ["lower", "upper"]], np.exp(theirs.conf_int().loc["x"]), 1e-5)
    assert_allclose(table.std_err["x"], np.exp(theirs.params["x"]) * theirs.bse["x"], 1e-5)
    assert_allclose(table.estimate["alpha"], theirs.params["alpha"], 1e-5)


def test_an_effect_of_exactly_zero_shows_no_nan(counts):
    effects = counts.get_margeff(atexog={"x": 0})
    row = effects.summary().table("effects").loc["a", "z"]
    assert row[["estimate", "std_err", "lower", "upper"]].tolist() == [0, 0, 0, 0]
    assert "nan" not in (str(effects) + effects.summary().as_latex()).lower()


def test_tests_print_as_tables(counts, groups):
    first, second = groups.params.index[:2]
    tests = [counts.wald_test("a_x = 0, b_x = 0"), counts.f_test("a_x = b_x")]
    tests += [groups.wald_test(f"{first} = {second}"), counts.test_independence()]
    for test in tests:
        assert "=" * 78 in str(test)
        assert "<table" in test._repr_html_()
        assert test.summary().table("tests").pvalue.iloc[0] == test.pvalue


def test_t_tests_name_their_hypotheses(groups):
    first, second = groups.params.index[:2]
    labels = [f"{first} - {second} = 0", f"2 * {second} = 1"]
    matrix = np.eye(2, len(groups.params)) * [[1], [2]] - np.eye(2, len(groups.params), 1) * [
        [1],
        [0],
    ]
    for hypotheses in f"{first} = {second}, 2*{second} = 1", (matrix, [0, 1]):
        test = groups.t_test(hypotheses, use_t=False)
        assert list(test.summary_frame().index) == labels
        assert "c0" not in str(test) + test._repr_html_()
        assert_allclose(test.summary().frame[["lower", "upper"]], test.conf_int())


def test_summary_col_has_short_headings(counts, groups):
    headings = summary_col([counts, groups]).tables[0].columns
    assert [text.strip() for text in headings] == ["a, b", "3 variables"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("np.log(pop)", "log(People)"),
        ("np.log1p(`R&D`)", "log(1 + R&D)"),
        ("I(pop ** 2)", "People²"),
        ("I(np.log(pop) / np.log(area))", "log(People) / log(area)"),
        ("C(region, contr.treatment(base='a:b'))[T.x:y]:pop", "region: x:y \xd7 People"),
        ("listed[T.True]", "listed"),
        ("lag(np.log(pop), 2)", "log(People) (t - 2)"),
        ("inflate_Intercept", "Extra zeros: Constant"),
        ("population", "population"),
        ("low cost: retail", "low cost: retail"),
    ],
)
def test_code_becomes_words(name, text):
    assert plain_name(name, {"pop": "People"}) == text
