"""Compiled kernels, at the best vector level that the processor supports."""

import os
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

try:
    from sgdyn._native.cpu import supported_levels
except ModuleNotFoundError as error:
    raise ImportError(
        "sgdyn was imported from its source folder, which holds no compiled kernels. "
        "Run `pip install .` there, then start Python from another folder."
    ) from error

LEVEL = os.environ.get("SGDYN_SIMD") or supported_levels()[-1]
if LEVEL not in supported_levels():
    raise ImportError(f"SGDYN_SIMD is {LEVEL!r}; this machine runs {supported_levels()}.")


def _load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}_{LEVEL}")


if TYPE_CHECKING:
    from sgdyn._native import count_kernels as count_kernels
    from sgdyn._native import gram_kernels as gram_kernels
    from sgdyn._native import hmm_kernels as hmm_kernels
    from sgdyn._native import tail_kernels as tail_kernels
else:
    count_kernels = _load("count_kernels")
    gram_kernels = _load("gram_kernels")
    hmm_kernels = _load("hmm_kernels")
    tail_kernels = _load("tail_kernels")
