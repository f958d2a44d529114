"""Imports point one way, as docs/architecture.md says, and that page names only what exists."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "_native": set(),
    "_base": {"_native"},
    "datasets": set(),
    "counts": {"_native", "_base"},
    "sarmanov": {"_native", "_base", "counts"},
    "hmm": {"_native", "_base", "counts"},
}
# A folder imports only from those before it. The modules at the top of a package come last.
FOLDERS = {
    "counts": ["numerics", "families", "joint", "likelihood", "fit", "absorbed", "bootstrap"],
    "sarmanov": ["data", "inference", "predict", "report"],
    "hmm": ["data", "components", "mle", "bayes", "existence", "analysis", "report"],
}


def imported_by(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names


@pytest.fixture(scope="module")
def imports():
    """The modules of sgdyn that each of them imports, as tuples of names below the package."""
    files = {
        file.relative_to(ROOT / "sgdyn").with_suffix("").parts: file
        for file in (ROOT / "sgdyn").rglob("*.py")
    }

    def module_of(name):
        parts = tuple(name.split(".")[1:])
        candidates = [parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__")]
        return next((module for module in candidates if module in files), ("_native", "compiled"))

    return {
        module: {module_of(name) for name in imported_by(file) if name.startswith("sgdyn.")}
        - {module}
        for module, file in files.items()
    }


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages_import_downwards(imports, package):
    used = {other[0] for module in imports if module[0] == package for other in imports[module]}
    assert used
    assert used <= MAY_IMPORT[package] | {package}


@pytest.mark.parametrize("package", FOLDERS)
def test_folders_import_downwards(imports, package):
    def rank(module):
        return FOLDERS[package].index(module[1]) if len(module) > 2 else len(FOLDERS[package])

    inside = [module for module in imports if module[0] == package]
    assert {module[1] for module in inside if len(module) > 2} == set(FOLDERS[package])
    assert not [
        (module, other)
        for module in inside
        for other in imports[module]
        if other[0] == package and rank(other) > rank(module)
    ]


def test_no_files_import_each_other_in_a_circle(imports):
    assert set(TopologicalSorter(imports).static_order()) >= set(imports)


def test_no_test_module_imports_another():
    names = {name for file in (ROOT / "tests").rglob("*.py") for name in imported_by(file)}
    assert "sgdyn" in names
    assert not [name for name in names if name.startswith(("test_", "tests."))]


def test_the_architecture_names_only_what_exists():
    page = re.sub(r"(?s)```.*?```", "", (ROOT / "docs" / "architecture.md").read_text("utf-8"))
    sources = [
        file
        for folder in ("sgdyn", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".pyi", ".pyx", ".pxi", ".build")
    ]
    words = {word for file in sources for word in re.findall(r"\w+", file.read_text("utf-8"))}
    paths = "\n".join(file.as_posix() for file in sources)
    names = re.findall(r"`([\w./]+)`", page)
    assert not [x for x in names if f"/{x}" not in paths and not words >= set(x.split("."))]
