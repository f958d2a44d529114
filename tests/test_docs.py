import re
from pathlib import Path
from pkgutil import resolve_name

import matplotlib.pyplot as plt
import pytest

from sgdyn._base.saving import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scope = {}
    pattern = r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?"
    for code, shown in re.findall(pattern, page.read_text("utf-8"), re.DOTALL):
        exec(code, scope)
        printed = " ".join(capsys.readouterr().out.split())
        for line in shown.splitlines():
            assert line.strip() == "..." or " ".join(line.split()) in printed
        plt.close("all")
    assert "sgdyn" in scope


def test_the_reference_names_real_classes_and_every_kind_of_result():
    names = re.findall(r"autoclass:: ([\w.]+)", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(map(resolve_name, names)) >= set(KINDS.values())
