"""Files that releases saved. tests/stored/make.py adds a folder for a new format; rewrite none."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import sgdyn
from sgdyn._base.factors import Factors
from sgdyn._base.saving import FORMAT_VERSION, KINDS

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*.pkl")), ids=lambda file: file.stem)
def test_a_stored_result_opens_whole_and_evaluates_no_formula(file, monkeypatch):
    expected, evaluated = json.loads(file.with_suffix(".json").read_text()), []
    with monkeypatch.context() as patch:
        patch.setattr(Factors, "evaluate", lambda self, factor: evaluated.append(factor))
        result = sgdyn.load(file)
        summary = str(result.summary())
    assert not evaluated
    assert result.params.index.tolist() == expected["names"]
    assert_allclose(result.params, expected["params"], rtol=1e-12)
    assert_allclose(result.bse, expected["bse"], rtol=1e-7)
    assert f"{expected['llf']:.3f}" in summary
    assert_allclose(result.predict(expected["new"]), expected["predicted"], rtol=1e-7, atol=1e-12)


def test_every_kind_is_stored_in_the_current_format():
    files = (STORED / f"format-{FORMAT_VERSION}").glob("*.pkl")
    assert {type(sgdyn.load(file)) for file in files} == set(KINDS.values())
