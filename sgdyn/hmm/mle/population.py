"""The local maxima that a search has met, and the few of them that it goes on varying."""

from bisect import bisect, insort
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from sgdyn._base.types import Floats, Integers
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle.artefacts import outlier_groups
from sgdyn.hmm.mle.starts import Parent, differ

# Runs that end this close in log-likelihood, with the same group sizes, found the same maximum.
_SAME_LOGLIKE = 0.02
# Runs go to the parents in proportion to their rank to the minus this power, so the best of 20 gets
# two fifths. These three were chosen on the hardest real panels; nearby values did almost as well.
_PARENTS, _FAVOUR = 20, 1.4
# Maxima that group all but this share of the rows alike are one *family*, which has one parent.
_FAMILY = 0.06
_MOST_FAMILIAR = 100  # Runs seldom come back to a maximum further down the list.
_WAITS = [(rank + 1) ** _FAVOUR for rank in range(_PARENTS)]
_rank = attrgetter("rank")


@dataclass(eq=False)
class Mode:
    """A local maximum.

    A *thin* one spends a group on a few rows: hardly more than its covariance matrix needs, which
    it can fit by chance, or outliers that the emission's tails are there to take. Thin maxima rank
    below all others, and so do those whose groups are not in the order that a mask of moves is for.
    """

    values: Floats
    loglike: float
    sizes: Floats
    thin: bool
    found: int = 1
    iterations: int = 0  # of its final climb
    converged: bool = False  # whether that saw the first-order conditions hold

    def __post_init__(self) -> None:
        self.rank = self.thin, -self.loglike  # a key that sorts the best first

    @property
    def to_beat(self) -> float:
        """The log-likelihood that another maximum needs to rank above this one."""
        return -np.inf if self.thin else self.loglike

    def matches(self, loglike: float, sizes: Floats) -> bool:
        """Tell whether a run with some log-likelihood and sizes ended at this maximum."""
        if not abs(self.loglike - loglike) < _SAME_LOGLIKE:
            return False
        pairs = zip(sorted(self.sizes.tolist()), sorted(theirs := sizes.tolist()), strict=True)
        return max(abs(own - other) for own, other in pairs) < 0.5 + 0.002 * sum(theirs)


def is_thin(
    likelihood: PanelLikelihood, values: Floats, totals: Floats, groups: Integers | None
) -> bool:
    """Tell whether a maximum ranks last. Only an emission that resists outliers needs `groups`."""
    if likelihood.emission.is_thin(values, totals) or likelihood.is_misordered(values):
        return True
    if groups is None or not likelihood.emission.resists_outliers:
        return False
    return bool(outlier_groups(likelihood, values, groups).any())


def describe(likelihood: PanelLikelihood, engine: hmm_kernels.Engine, values: Floats) -> Mode:
    """Order the groups, measure the log-likelihood and sizes, and leave the engine there."""
    panel, emission, groups = likelihood.panel, likelihood.emission, None
    values = likelihood.in_standard_order(values)
    engine.set(values)
    totals, loglike = engine.expect()[0], engine.loglike
    if emission.resists_outliers:
        engine.viterbi(path := np.zeros(panel.n_steps, dtype=np.int32))
        groups = path[panel.observed]
    return Mode(
        values, loglike, emission.sizes(totals), is_thin(likelihood, values, totals, groups)
    )


def find_twin(modes: list[Mode], loglike: float, sizes: Floats) -> Mode | None:
    """Return the maximum of a ranked list that a run ended at, if any."""
    for thin in (False, True):
        first = bisect(modes, (thin, -loglike - _SAME_LOGLIKE), key=_rank)
        last = bisect(modes, (thin, -loglike + _SAME_LOGLIKE), lo=first, key=_rank)
        for mode in modes[first:last]:
            if mode.matches(loglike, sizes):
                return mode
    return None


def merge(modes: list[Mode], new: list[Mode]) -> list[Mode]:
    """Add maxima to a ranked list, counting those that it already holds."""
    modes = list(modes)
    for mode in new:
        if twin := find_twin(modes, mode.loglike, mode.sizes):
            twin.found += mode.found
        else:
            insort(modes, mode, key=_rank)
    return modes


@dataclass(eq=False)
class Member:
    """A parent, and how many variations on it have been tried."""

    mode: Mode
    parent: Parent
    tries: int = 0


class Population:
    """All maxima met, and the best of each of the best families as parents, both ranked.

    The best few maxima would soon be variants of one grouping, and a higher one of another kind
    would never get the runs that it takes to reach its top.
    """

    def __init__(self) -> None:
        self.modes: list[Mode] = []
        self.members: list[Member] = []

    @property
    def entry_loglike(self) -> float:
        """The log-likelihood that a new family has to beat."""
        return self.members[-1].mode.to_beat if len(self.members) == _PARENTS else -np.inf

    @property
    def familiar(self) -> Floats:
        """The log-likelihoods of the parents and of other good maxima that runs often end at."""
        often = [mode for mode in self.modes[:_MOST_FAMILIAR] if mode.found > 1]
        return np.array([mode.loglike for mode in (*often, *(one.mode for one in self.members))])

    def n_within(self, gap: float) -> int:
        """Count the maxima that are not thin, and less than `gap` below the best."""
        return (
            bisect(self.modes, (False, gap - self.modes[0].loglike), key=_rank) if self.modes else 0
        )

    def add(self, new: Member) -> None:
        """List a new maximum, and make it a parent if it is the best of a good family."""
        insort(self.modes, new.mode, key=_rank)
        others = []
        for member in self.members:
            if differ(new.parent, member.parent, _FAMILY):
                others.append(member)
            elif member.mode.rank < new.mode.rank:
                return
        self.members = sorted([*others, new], key=lambda member: member.mode.rank)[:_PARENTS]

    def choose(self, rng: np.random.Generator) -> tuple[Member, Member]:
        """Return the parent that is furthest behind its share of the runs, and another as mate.

        A newcomer is furthest behind, so each family is soon taken to its top.
        """
        members = self.members
        turns = [(member.tries + 2) * wait for member, wait in zip(members, _WAITS, strict=False)]
        rank = turns.index(min(turns))
        members[rank].tries += 1
        mates = members[:rank] + members[rank + 1 :] or members
        return members[rank], mates[int(len(mates) * rng.random() ** _FAVOUR)]
