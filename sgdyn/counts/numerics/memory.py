"""Costly arrays that are kept for a while, because the same ones are about to be needed again."""

from collections.abc import Callable, Hashable
from hashlib import sha256
from typing import Protocol

import numpy as np

from sgdyn._base.types import Flags, Floats

_MOST_BYTES = 2**24  # small beside what the arrays' own computation takes


class Recall(Protocol):
    """Returns what `compute` does, or did before under the same key."""

    def __call__(self, *key: Hashable, compute: Callable[[], Floats]) -> Floats:
        """Return the array, which must not be changed."""


def afresh(*key: Hashable, compute: Callable[[], Floats]) -> Floats:
    """Compute the array every time: a `Recall` that keeps nothing."""
    return compute()


class Memory:
    """A `Recall` of bounded size. Threads may share it."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Floats] = {}

    def __call__(self, *key: Hashable, compute: Callable[[], Floats]) -> Floats:
        """Return the array that is kept under a key, or compute it and keep it."""
        if (found := self._kept.pop(key, None)) is None:
            found = compute()
        self._kept[key] = found
        # The arrays stand in the order of their last use, so the stalest go first.
        room = _MOST_BYTES
        for each, values in reversed(self._kept.copy().items()):
            if (room := room - values.nbytes) < 0:
                self._kept.pop(each, None)
        return found


def fingerprint(*arrays: Floats | Flags) -> Hashable:
    """Return a short key that only equal arrays share."""
    return tuple(sha256(np.ascontiguousarray(values).data).digest() for values in arrays)
