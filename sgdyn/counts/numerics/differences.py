"""Jets by central differences, for functions that have no exact derivatives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations

from sgdyn._base.parallel import Progress
from sgdyn._base.types import Floats
from sgdyn.counts.numerics.jets import Jet

Steps = Mapping[int, Floats]  # by predictor: one amount for all rows, or one a row


def jet_by_differences(
    nudged: Callable[[Steps], Floats],
    steps: Steps,
    predictors: Sequence[int],
    bent: Collection[int],
) -> Jet:
    """Return a function's jet in some predictors, given its value in each row after any steps.

    Derivatives are 0 in a predictor without a step, and across two of which neither is in `bent`.
    """
    here = nudged({})
    jet, bends = Jet.constant(here, len(predictors)), {}
    at = {predictor: position for position, predictor in enumerate(predictors)}

    def slope_and_bend(*moved: int) -> tuple[Floats, Floats]:
        above, below = (nudged({k: sign * steps[k] for k in moved}) for sign in (1, -1))
        return (above - below) / 2, above + below - 2 * here

    pairs = [(j, k) for j, k in combinations(steps, 2) if j in bent or k in bent]
    with Progress(len(steps) + len(pairs), "Derivatives", None) as progress:
        for k, step in steps.items():
            slope, bends[k] = slope_and_bend(k)
            jet.gradient[at[k]], jet.hessian[at[k], at[k]] = slope / step, bends[k] / step**2
            progress.advance()
        for j, k in pairs:
            across = (slope_and_bend(j, k)[1] - bends[j] - bends[k]) / (2 * steps[j] * steps[k])
            jet.hessian[at[j], at[k]] = jet.hessian[at[k], at[j]] = across
            progress.advance()
    return jet
