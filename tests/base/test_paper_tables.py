"""`sgdyn.table`, read back from the files that it writes."""

import pickle
import re
import shutil
import subprocess
import sys

import docx
import lxml.html
import maketables
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import sgdyn

HOSTILE = "<b>coût</b> & R_D #1 100% $x^2$ {~} \\\\end [é]* β"
MARKETS = sgdyn.datasets.tariffs().assign(
    pop=np.random.default_rng(0).lognormal(size=592), state=np.arange(592) % 12
)


def counts(right="year92 + np.log(pop)", kernel="laplace", **options):
    formula = f"incumbent + entrant ~ {right}"
    return sgdyn.SarmanovCount.from_formula(formula, MARKETS, kernel=kernel, **options).fit()


@pytest.fixture(scope="module")
def fits():
    independent = counts("year92 + C(state)", "independent")
    return {"Independent": independent, "Sarmanov": counts(dependence="rho").bootstrap(20)}


@pytest.fixture(scope="module")
def groups():
    banks = sgdyn.datasets.simulated_banks().set_index(["bank", "year"])
    data = banks[["debt_equity", "current_ratio"]].rename(columns={"debt_equity": HOSTILE})
    return sgdyn.StrategicGroupHMM(data, 2).fit(starts=4).rename_groups([HOSTILE, "[small]"])


def rows_of(table):
    return {label: cells for label, *cells in table.summary().tables[0].data}


def test_the_sources_layout(fits):
    rows, fit = rows_of(sgdyn.table(fits, "margeff", at="mean", beneath="t")), fits["Sarmanov"]
    effects, key = fit.get_margeff(at="mean"), ("entrant", "year92")
    assert rows["year92"][3] == f"{effects.margeff[key]:.3f}\n({effects.tvalues[key]:.2f})"
    assert rows["theta"][2].startswith(f"{fit.params['incumbent_theta']:.3f}")
    assert rows["rho"][:2] == ["", ""]
    assert rows["rho"][2].startswith(f"{fit.correlation.iloc[0, 1]:.3f}")
    own = np.array(rows["Log-likelihood"], float)
    assert own[:2].sum() == pytest.approx(fits["Independent"].llf, abs=0.011)
    assert rows["state effects"] == ["Yes", "Yes", "No", "No"]
    assert rows["log(pop)"][:2] == ["", ""]


def test_options(fits):
    table = sgdyn.table(
        fits,
        keep=["np.log(pop)", "year92"],
        drop="theta",
        labels={"pop": "People", "Observations": "Markets"},
        digits=1,
        stars=[0.2],
        facts=["Observations"],
        add_rows={"Sample": ["all", "some"]},
        notes="Mine.",
    )
    rows = rows_of(table)
    assert list(rows) == ["", "log(People)", "year92", "rho", "state effects", "Markets", "Sample"]
    assert rows["year92"][0] == "0.2*\n(0.0)"
    assert table.notes.endswith("Sarmanov: the dependence is on its bound. * p < 0.2. Mine.")
    ratios = sgdyn.table(fits, eform=True).frame.estimate["Sarmanov", "entrant", "year92"]
    assert ratios == pytest.approx(np.exp(fits["Sarmanov"].params["entrant_year92"]))


@pytest.mark.parametrize("unit", [1e-9, 1e-4, 1, 1e4, 1e9])
def test_no_units_round_a_coefficient_to_nothing(unit):
    fit = counts(f"I(year92 * {unit})", "independent", family="poisson")
    estimate, error = list(rows_of(sgdyn.table(fit)).values())[1][0].replace(",", "").split()
    assert float(estimate) == pytest.approx(fit.params.iloc[1], rel=0.05)
    assert float(error.strip("()")) == pytest.approx(fit.bse.iloc[1], rel=0.2)


def test_word_html_and_latex_hold_the_same_cells(fits, tmp_path):
    table = sgdyn.table(fits, caption="Plans", label="tab:plans")
    for suffix in ("docx", "html", "tex", "csv"):
        table.save(tmp_path / f"t.{suffix}")
    rho = rows_of(table)["rho"][2]
    (in_word,) = docx.Document(tmp_path / "t.docx").tables
    cells = {row.cells[0].text: row.cells for row in in_word.rows}["\N{GREEK SMALL LETTER RHO}"]
    assert (cells[3].text, cells[3].grid_span) == (rho, 2)
    spread = lxml.html.parse(tmp_path / "t.html").xpath("//td[@colspan=2]")
    assert rho.replace("\n", "") in [cell.text_content() for cell in spread]
    latex = (tmp_path / "t.tex").read_text("utf-8")
    assert re.search(r"\$\\rho\$ & \\multicolumn\{2\}.*" + rho.split()[0], latex)
    assert r"\label{tab:plans}" in latex
    assert not re.search(r"np\.|C\(|kernel|='|SPANNED", latex)
    saved = pd.read_csv(tmp_path / "t.csv", index_col=[0, 1, 2])
    assert_allclose(saved.std_err["Sarmanov", "all", "rho"], fits["Sarmanov"].bse.iloc[-1])


def test_names_stay_text(groups, tmp_path):
    table = sgdyn.table({HOSTILE: groups}, caption=HOSTILE, notes=HOSTILE)
    page = lxml.html.fromstring(table.as_html())
    assert not page.xpath("//b")
    assert page.text_content().count(HOSTILE) == 5
    table.save(tmp_path / "t.docx")
    assert docx.Document(tmp_path / "t.docx").tables[0].cell(1, 1).text == HOSTILE
    mixed = sgdyn.table(groups, labels={"current_ratio": r"$\frac{a}{b}$"})
    assert r"$\frac{a}{b}$" in mixed.as_latex(escape=False)
    assert r"\frac{a}" not in mixed.as_latex()
    assert "R_D" not in mixed.as_latex(escape=False)


def test_groups_have_a_column_each(groups):
    rows, limits = rows_of(sgdyn.table(groups, "transition")), groups.interval("transition")
    assert rows["[small]"][0] == "{:.3f}\n[{:.3f}, {:.3f}]".format(*limits.iloc[2])
    with pytest.raises(ValueError, match="no p-values, and so no stars"):
        sgdyn.table(groups, stars=True)
    spread = rows_of(sgdyn.table(groups, beneath="std_dev"))["current_ratio"][1]
    assert spread.endswith(f"({groups.covariances[1, 1, 1] ** 0.5:.3f})")


def test_results_sit_beside_other_packages():
    theirs = smf.poisson("entrant ~ year92", MARKETS).fit(disp=0, cov_type="HC0")
    ours = counts("year92", "independent", family="poisson")
    cells = maketables.ETable([theirs, ours]).df
    assert cells.columns.get_level_values(0).tolist() == ["entrant", "incumbent", "entrant"]
    assert cells.iloc[:4, 0].tolist() == cells.iloc[:4, 2].tolist()
    rows = rows_of(sgdyn.table([theirs, ours]))
    for label in ("year92", "Constant", "Log-likelihood"):
        assert rows[label][0] == rows[label][2]


def test_a_result_without_data_gives_the_same_table(fits, groups):
    for fit in (fits["Sarmanov"], groups):
        bare = pickle.loads(pickle.dumps(fit))
        bare.remove_data()
        assert str(sgdyn.table(bare)) == str(sgdyn.table(fit))


def test_only_the_files_need_maketables(fits, monkeypatch):
    monkeypatch.setitem(sys.modules, "maketables", None)
    table = sgdyn.table(fits)
    assert r"\multicolumn{2}{c}{Sarmanov}" in table.summary().as_latex()
    with pytest.raises(ImportError, match="pip install maketables"):
        table.as_latex()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"content": "profiles"}, ValueError, "one of 'coefficients', 'margeff'"),
        ({"digit": 2}, TypeError, "'digit' is no option"),
        ({"beneath": "std_dev"}, ValueError, "have no 'std_dev'"),
        ({"keep": "year"}, ValueError, "matches no term"),
        ({"facts": ["R2"]}, ValueError, "'Observations'"),
        ({"add_rows": {"a": [1, 2, 3]}}, ValueError, "each of the 2 fits, or of the 4 columns"),
        ({"label": "}"}, ValueError, "LaTeX's key"),
        ({"stars": [5]}, ValueError, "levels such as"),
    ],
)
def test_bad_options_are_refused(fits, options, error, message):
    with pytest.raises(error, match=message):
        sgdyn.table(fits, **options)


def test_a_crowded_page_breaks_each_interval_in_two(fits):
    fit = fits["Sarmanov"]
    lower, upper = fit.conf_int().iloc[0]
    few, many = (sgdyn.table([fit] * n, beneath="interval", digits=3) for n in (1, 3))
    assert f"{lower:.3f}, {upper:.3f}" in few.as_latex()
    assert f"[{lower:.3f}, {upper:.3f}]" in many.as_html()
    for escape in (True, False):
        assert rf"{lower:.3f},\\{upper:.3f}" in many.as_latex(escape)


def test_a_model_is_no_result(fits):
    with pytest.raises(TypeError, match=r"as fit\(\) returns them; got SarmanovCount"):
        sgdyn.table({"a": fits["Sarmanov"].model})


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_fits_the_page(fits, groups, tmp_path):
    tables = [sgdyn.table(fits, stars=True, caption=HOSTILE), sgdyn.table(groups, "transition")]
    tables.append(sgdyn.table([counts()] * 3, beneath="interval"))
    body = "\n\\noindent".join(table.as_latex() for table in tables)
    head = r"\documentclass{article}\usepackage{booktabs,makecell,threeparttable}\begin{document}"
    (tmp_path / "t.tex").write_text(head + body + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout[-2000:]
    assert b"Overfull" not in run.stdout


def test_absorbed_effects_and_a_varying_dependence():
    rows = rows_of(sgdyn.table([counts("year92 | state", "auto"), counts("year92 + C(state)")]))
    assert rows["state effects"] == ["Yes"] * 4
    assert rows["Constant"][:2] == ["", ""]
    assert rows_of(sgdyn.table(counts("year92 | state", "auto"), "margeff"))["year92"][0]
    varying = counts("year92", "auto", dependence_formula="year92")
    slope = rows_of(sgdyn.table(varying))["atanh omega: year92"][0]
    assert slope.startswith(f"{varying.params.iloc[-1]:.3f}")
    assert "omega" not in str(sgdyn.table(varying, drop="omega")).lower()
    events = sgdyn.table(varying, "margeff", which="event", event="entrant > incumbent")
    assert events.notes.startswith("Marginal effects on the chance of entrant > incumbent,")


def test_odds_ratios_have_a_column_for_each_destination():
    keys = {"entity": "bank", "time": "year", "transition_formula": "roa"}
    banks = sgdyn.datasets.simulated_banks()
    fit = sgdyn.StrategicGroupHMM.from_formula("debt_equity", banks, 2, **keys).fit(starts=2)
    rows = rows_of(sgdyn.table(fit, "odds_ratios", labels={"roa": "ROA"}))
    assert rows["From group 0: ROA"][0] == ""
    assert rows["From group 0: ROA"][1].startswith(f"{fit.odds_ratios().odds_ratio.iloc[0]:.3f}")


def test_other_packages_ratios_and_effects():
    theirs = smf.poisson("entrant ~ C(state % 2) + year92", MARKETS).fit(disp=0, cov_type="HC0")
    ours = counts("year92 + C(state % 2)", "independent", family="poisson")
    for options in ({"eform": True}, {"content": "margeff"}, {"alpha": 0.2, "beneath": "interval"}):
        rows = rows_of(sgdyn.table([theirs, ours], **options))
        assert list(rows)[1] == "year92"
        assert rows["year92"][0].split()[0] == rows["year92"][2].split()[0]
    lower = float(rows["year92"][0].split()[1].strip("[,"))
    assert lower == pytest.approx(theirs.conf_int(0.2).loc["year92", 0], abs=5e-4)


def test_the_note_says_what_effects_are(fits):
    note = sgdyn.table(fits["Sarmanov"], "margeff", atexog={"pop": 2}, dummy=True).notes
    assert note.startswith("Marginal effects averaged over the observations, holding pop at 2,")
    assert "change from 0 to 1" in note


def test_other_predictors_keep_their_meaning():
    others = {"inflation_formula": "year92", "dispersion_formula": "year92"}
    fit = counts("year92 + np.log(pop)", "independent", family="double_poisson", **others)
    rows = rows_of(sgdyn.table(fit, eform=True, stars=True))
    level = fit.params["entrant_log_theta_Intercept"]
    assert rows["log theta: Constant"][1].startswith(f"{level:.3f}\n")
    assert rows["Extra zeros: Constant"] == ["", ""]  # no firm has no plan
    assert not re.search("year92|pop", str(sgdyn.table(fit, drop=["year92", "pop"])))


def test_groups_can_show_standard_errors(groups):
    errors = sgdyn.table(groups, "transition", beneath="std_err").frame.std_err
    # Of two groups, staying is as uncertain as moving.
    assert_allclose(errors.xs("[small]", level="term"), groups.bse.iloc[-1], rtol=1e-6)
    means = sgdyn.table(groups, beneath="std_err").frame.std_err
    assert_allclose(means, groups.bse[groups.bse.index.str.startswith("mean")], rtol=1e-6)
