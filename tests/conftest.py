import gc
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

# `python -m pytest` puts the checkout on the path, where the kernels are seldom compiled.
ROOT = Path(__file__).resolve().parents[1]
if not any((ROOT / "sgdyn" / "_native" / f"cpu{end}").exists() for end in EXTENSION_SUFFIXES):
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
matplotlib.use("Agg")


def pytest_collection_finish():
    """Spare the garbage collector the modules and the tests, which last the whole run."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _one_blas_thread():
    """The references make many tiny BLAS calls, which threads only slow down."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def real_data():
    """Read a data set that is not shipped, by name, from the folder in SGDYN_DATA."""
    folder = os.environ.get("SGDYN_DATA")
    if not folder:
        pytest.skip("set SGDYN_DATA to the folder of reference data sets")
    return lambda name: pd.read_csv(Path(folder) / f"{name}.csv")
