"""Working through draws that are too many, or too large, to treat all at once."""

from collections.abc import Iterable

import numpy as np

from sgdyn._base.types import Floats

_NUMBERS_PER_BATCH = 2**16  # 0.5 MB, so that a formula's temporary arrays stay in the cache


def split_rows(rows: Floats) -> list[Floats]:
    """Split an array into views of a few rows each."""
    return np.array_split(rows, min(rows.size // _NUMBERS_PER_BATCH + 1, len(rows)))


def equal_tails(draws: Iterable[Floats], count: int, alpha: float) -> Floats:
    """Return ``np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0)`` of `count` draws.

    Only the draws in each entry's two tails are kept, which for a 95% interval is a twentieth.
    """
    rank, beyond = divmod(alpha / 2 * (count - 1), 1)
    depth = min(int(rank) + 2, count)
    least: list[Floats] = []  # in order: each entry's least draws, and its largest ones negated
    for draw in draws:
        entering = np.array([draw, -draw])
        if len(least) < depth:
            least.append(np.full_like(entering, np.inf))
        # Once the tails have filled, most entries of a draw lie between them.
        places = np.flatnonzero(entering < least[-1])
        sinking = entering.take(places)
        for kept in least:
            present = kept.take(places)
            kept.put(places, np.minimum(present, sinking))
            sinking = np.maximum(present, sinking)
    lower, upper = least[int(rank)] * (1 - beyond) + least[-1] * beyond
    return np.array([lower, -upper])
