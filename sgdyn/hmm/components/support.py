"""Which options go together. The refusals, the manual's table and a test all read `SUPPORT`."""

from collections.abc import Iterable
from typing import NamedTuple

from sgdyn._base.checks import require_choice
from sgdyn.counts.families.equation import FAMILIES
from sgdyn.hmm.components.count_emission import Counts
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.normal import COVARIANCES, Normal
from sgdyn.hmm.components.student import Student
from sgdyn.hmm.components.transitions import RULES
from sgdyn.hmm.data.regressors import ROLES

# Each key is a `family`, but for "counts", which stands for every count family.
EMISSIONS: dict[str, type[Emission]] = {"normal": Normal, "t": Student, "counts": Counts}
CONTINUOUS = tuple(name for name in EMISSIONS if name != "counts")


class WorksWith(NamedTuple):
    """The emissions and the dynamics that an option works with."""

    emissions: tuple[str, ...] = tuple(EMISSIONS)
    dynamics: tuple[str, ...] = tuple(RULES)


SUPPORT = {
    "covariance": WorksWith(CONTINUOUS),
    "kernel": WorksWith(("counts",)),
    "time_effects": WorksWith(CONTINUOUS),
    "controls_formula": WorksWith(CONTINUOUS),
    "switching_formula": WorksWith(CONTINUOUS),
    "C(x)": WorksWith(CONTINUOUS),
    "transition_formula": WorksWith(dynamics=("markov",)),
    "exit": WorksWith(),
    "allowed_moves": WorksWith(dynamics=("markov", "static", "by_period")),
    "initial_formula": WorksWith(dynamics=("markov", "static", "by_period")),
    "initial='entrants'": WorksWith(dynamics=("markov", "static", "by_period")),
    "initial='stationary'": WorksWith(dynamics=("markov", "static", "independent")),
    "fit_gibbs": WorksWith(CONTINUOUS),
}
_SPELLINGS = {"C(x)": "C(x) among the variables (or categorical)"} | {
    role.formula_option: f"{role.formula_option} (or {role.array_option})"
    for role in ROLES.values()
}


def emission_of(family: str) -> str:
    """Return which of `EMISSIONS` a family is."""
    require_choice("family", family, [*CONTINUOUS, *FAMILIES])
    return family if family in CONTINUOUS else "counts"


def emission_class(family: str) -> type[Emission]:
    """Return the class of a family's emission."""
    return EMISSIONS[emission_of(family)]


def refuse_unsupported(
    family: str, covariance: str, kernel: str | None, dynamics: str, options: Iterable[str]
) -> None:
    """Refuse a model's options, given the names of the other `options` that it uses."""
    require_choice("covariance", covariance, COVARIANCES)
    used = ["covariance"] * (covariance != "full") + ["kernel"] * (kernel is not None)
    require_support([*used, *options], family, dynamics)


def require_support(options: Iterable[str], family: str, dynamics: str) -> None:
    """Refuse by name an option that does not go with the family or the dynamics."""
    require_choice("dynamics", dynamics, RULES)
    for option in options:
        support, name = SUPPORT[option], _SPELLINGS.get(option, option)
        if emission_of(family) not in support.emissions:
            named = " or ".join(repr(each) for each in support.emissions if each in CONTINUOUS)
            wanted = f"family {named}" if named else "a count family"
            raise ValueError(
                f"{name} does not cover {'' if family in CONTINUOUS else 'counts, such as '}"
                f"family={family!r}. It needs {wanted}."
                + (" Use fit(), and bootstrap() on its result." if option == "fit_gibbs" else "")
            )
        if dynamics not in support.dynamics:
            raise ValueError(
                f"{name} does not go with dynamics={dynamics!r}. It needs "
                f"{' or '.join(map(repr, support.dynamics))}."
            )
