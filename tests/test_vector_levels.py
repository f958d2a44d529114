"""The choice of a vector level, and the agreement of the levels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sgdyn import _native
from sgdyn._native.cpu import supported_levels

# Typical values of cpuid's leaf 1 (ECX), its leaf 7 (EBX), and XCR0
SANDY_BRIDGE = 0x1FBAE3FF, 0, 0x07
HASWELL = 0x7FFAFBFF, 0x000027AB, 0x07
KNIGHTS_LANDING = 0x7FF8F3BF, 0x1C0D23AB, 0xE7  # AVX-512 without DQ, BW and VL
SKYLAKE_SERVER = 0x7FFEFBFF, 0xD39FFFFB, 0xFF

FITS = """
import sys, sgdyn
banks, markets = sgdyn.datasets.simulated_banks(), sgdyn.datasets.tariffs()
groups = sgdyn.StrategicGroupHMM(banks.set_index(["bank", "year"])[["roa", "debt_equity"]], 2)
counts = sgdyn.SarmanovCount.from_formula("incumbent + entrant ~ year92", markets)
heights = groups.fit().llf, counts.fit().llf
"""


def run_python(code, level, folder):
    environment = os.environ | {"SGDYN_SIMD": level}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("features", "best"),
    [
        ((0, 0, 0), "baseline"),
        (SANDY_BRIDGE, "baseline"),
        (HASWELL, "avx2"),
        (KNIGHTS_LANDING, "avx2"),
        (SKYLAKE_SERVER, "avx512"),
        ((*SKYLAKE_SERVER[:2], 0x07), "avx2"),
        ((*SKYLAKE_SERVER[:2], 0x03), "baseline"),
    ],
)
def test_a_level_needs_both_the_processor_and_the_operating_system(features, best):
    assert supported_levels(features)[-1] == best


def test_the_levels_are_those_that_linux_reports():
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        pytest.skip("needs Linux")
    flags = set(cpuinfo.read_text().split())
    needs = {
        "baseline": set(),
        "avx2": {"avx2", "fma", "bmi1", "bmi2"},
        "avx512": {"avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl"},
    }
    assert supported_levels() == tuple(level for level in needs if needs[level] <= flags)


def test_the_fastest_level_is_chosen_unless_one_is_forced():
    level = os.environ.get("SGDYN_SIMD") or supported_levels()[-1]
    assert _native.hmm_kernels.__name__.endswith(level)
    assert _native.count_kernels.__name__.endswith(level)
    assert _native.level_kernels.__name__.endswith(level.replace("avx512", "avx2"))


@pytest.mark.parametrize("level", [each for each in supported_levels() if each != _native.LEVEL])
def test_every_other_level_gives_the_same_fits(level, tmp_path):
    report = "print(*heights, sgdyn._native.hmm_kernels.__name__, 'matplotlib' in sys.modules)"
    *heights, kernels, plotting = run_python(FITS + report, level, tmp_path).stdout.split()
    exec(FITS, scope := {})
    assert kernels.endswith(level)
    assert list(map(float, heights)) == pytest.approx(scope["heights"], abs=1e-6)
    assert plotting == "False"


def test_an_unknown_level_is_refused(tmp_path):
    assert "SGDYN_SIMD is 'avx3'" in run_python("import sgdyn", "avx3", tmp_path).stderr
