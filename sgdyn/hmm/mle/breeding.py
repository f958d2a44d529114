"""The search on one panel, by a genetic algorithm whose every offspring is improved by EM.

Each round draws starts, most of them variations on the *parents*, the best maxima so far. It ends
when the best has stood for `_patience` runs. A *scout* is such a search of a cheaper problem.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.mle.crew import ROUND, Attempt, Batch, Crew, Helpers, Outcome
from sgdyn.hmm.mle.population import Member, Mode, Population, find_twin, is_thin
from sgdyn.hmm.mle.starts import Start, Starts

# Fresh starts keep bringing in groups that no parent has. The rest are three kinds of variation,
# which left the lesser maxima of real panels about equally often; one of the three is a shake.
_FRESH_SHARE, _SHAKE_SHARE = 0.1, 1 / 3
# A shake is followed to its end if it may get this near its parent: the sampler needs such rivals.
_NEAR_MISS = 2.0
# On real panels, the wait for a better maximum grew with the number found within 30 points of the
# best: it was seldom over 12 runs for each of those, or over 1,200 in all.
_NEAR, _RUNS_PER_NEAR, _LEAST_PATIENCE, _MOST_PATIENCE = 30, 12, 16, 1200
# Runs collapse where values tie, and the best maxima then lie close to those degenerate points.
# Only resplits reached those on real panels, so collapses add patience and turn runs into resplits.
_RUNS_PER_COLLAPSE, _RESPLITS_PER_COLLAPSE, _MOST_RESPLITS = 2, 2.5, 0.6
# Where most runs collapse, a group that survives is rare, and the model with one group fewer has
# some that no start finds here. This share of the runs then draws on its maxima.
_SMALLER_SHARE = 0.3
# A run of more iterations counts as several. It crawls where a spare group has only noise to fit.
_USUAL_ITERATIONS = 35
_COLLAPSE_WEIGHT = (
    0.4  # A run that collapses counts as less, for it ends in that share of the time.
)
# At most so many of a cheaper problem's parents, if within this of its best, are taken over.
_RIVALS, _RIVAL_GAP = 8, 50
# In panels this small one firm or row can make another maximum, and a run costs next to nothing.
# On real ones a nudge found a better maximum about once in 100, or in 400 under time effects. Where
# one row can be a group, it takes the right row and the right parent, and so more tries.
_FEW_FIRMS, _FEW_ROWS = 20, 1000
_NUDGES, _NUDGES_WITH_LONE_ROWS, _NUDGES_WITH_EFFECTS = 250, 750, 1800


class Breeder:
    """Runs EM from rounds of starts, and keeps their maxima."""

    def __init__(
        self, likelihood: PanelLikelihood, rng: np.random.Generator, helpers: Helpers
    ) -> None:
        self.likelihood, self.rng = likelihood, rng
        self.starts, self.population, self.runs = Starts(likelihood), Population(), 0
        self.collapses = self.survivors = self._scouted = 0
        self.with_fewer_groups = Population()  # that model's maxima, where runs mostly collapse
        self._crew = Crew(self.starts, helpers)
        self._retries: list[Attempt] = []
        self._idle = 0.0  # the runs since the best maximum was found

    @property
    def endings(self) -> int:
        """The maxima and the collapses met here, or else by a scout: few on an easy surface."""
        return max(len(self.population.modes) + self.collapses, self._scouted)

    def climb(self, starts: Sequence[Start], goal: float = -np.inf) -> None:
        """Add the maxima that some starts lead to, giving up on those that cannot reach a goal."""
        self._make(Attempt(start, goal) for start in starts)

    def climb_fresh(self, n_runs: int) -> None:
        """Add the maxima of some fresh starts."""
        fresh, population = self.starts.fresh, self.population
        self._make(Attempt(fresh(self.rng), population.entry_loglike) for _ in range(n_runs))

    def adopt(self, scout: "Breeder", start_at: Callable[[Member], Start], most: int) -> None:
        """Climb from the best parents that the search of a cheaper problem has found."""
        rivals = scout.population.members[: min(most, _RIVALS)]
        self.runs, self._scouted = self.runs + scout.runs, max(self._scouted, scout.endings)
        self._make(
            [
                Attempt(start_at(rival), runs=rival.mode.found)
                for rival in rivals
                if rival.mode.loglike > rivals[0].mode.loglike - _RIVAL_GAP
            ]
        )

    def evolve(self, effort: float) -> None:
        """Vary the parents until the best has stood for long enough, times an `effort`."""

        def draw(under_way: int) -> list[Attempt]:
            wanted = np.ceil(effort * self._patience() - self._idle - under_way)
            return [self._draw() for _ in range(min(int(wanted), ROUND))]

        self._idle = 0
        self._rounds(draw)

    def nudge(self, effort: float) -> None:
        """Try small changes to the parents of a very small panel, and vary any new best."""
        panel, population = self.likelihood.panel, self.population
        if panel.n_firms > _FEW_FIRMS or panel.n_rows > _FEW_ROWS:
            return

        def draw() -> Attempt:
            member, mate = population.choose(self.rng)
            start = self.starts.nudge(member.parent, mate.parent, self.rng)
            # The goal is low, since the best of these runs first creep along below their parent.
            return Attempt(start, population.entry_loglike)

        best, emission = None, self.likelihood.emission
        count = _NUDGES_WITH_LONE_ROWS if emission.least_rows < 1 else _NUDGES
        count = _NUDGES_WITH_EFFECTS if emission.shift else count
        while best != (best := population.modes[0]):
            self._make(draw() for _ in range(int(effort * count)))
            if population.modes[0] is not best:
                self.evolve(effort)

    def _patience(self) -> int:
        """Return how many runs may pass without a new best, more the more maxima were met."""
        modes, near = self.population.modes, self.population.n_within(_NEAR)
        earned = len(modes) + _RUNS_PER_NEAR * near + _RUNS_PER_COLLAPSE * self.collapses
        return min(_LEAST_PATIENCE + earned, _MOST_PATIENCE)

    def _draw(self) -> Attempt:
        population, rng = self.population, self.rng
        if self.with_fewer_groups.members and rng.random() < _SMALLER_SHARE:
            return Attempt(self._draw_from_smaller(), population.entry_loglike)
        if not population.members or rng.random() < _FRESH_SHARE:
            return Attempt(self.starts.fresh(rng), population.entry_loglike)
        member, mate = population.choose(rng)
        if rng.random() < min(_RESPLITS_PER_COLLAPSE * self.collapses / self.runs, _MOST_RESPLITS):
            return Attempt(self.starts.resplit(member.parent, rng), population.entry_loglike)
        if rng.random() < _SHAKE_SHARE:
            return Attempt(self.starts.shake(member.parent, rng), member.mode.to_beat - _NEAR_MISS)
        return Attempt(self.starts.vary(member.parent, mate.parent, rng), population.entry_loglike)

    def _draw_from_smaller(self) -> Start:
        """Split a group of a maximum with one group fewer, or pool its groups with a parent's."""
        smaller, rng = self.with_fewer_groups.choose(self.rng)[0].parent, self.rng
        if self.population.members and rng.random() < 0.5:
            return self.starts.pool(self.population.choose(rng)[0].parent, smaller, rng)
        return self.starts.with_split(smaller, int(rng.integers(len(smaller.fits))), rng)

    def _make(self, attempts: Iterable[Attempt]) -> None:
        """Make some runs, each drawn only when its round begins."""
        remaining = iter(attempts)
        self._rounds(lambda _: list(islice(remaining, ROUND)))

    def _rounds(self, draw: Callable[[int], list[Attempt]]) -> None:
        """Run rounds until `draw`, given the number of runs under way, has none for the next."""

        def submit(under_way: int) -> Batch | None:
            retries, self._retries = self._retries, []
            return self._crew.submit(retries + draw(under_way), self.population.familiar)

        current = submit(0)
        while current:
            following, best = submit(len(current.attempts)), self.population.modes[:1]
            outcomes = self._crew.finish(current, following)
            for outcome in outcomes:
                self._take_in(outcome)
            iterations = sum(outcome.iterations for outcome in outcomes)
            collapses = sum(outcome.loglike == -np.inf for outcome in outcomes)
            runs = len(outcomes) - (1 - _COLLAPSE_WEIGHT) * collapses
            self._idle += max(runs, iterations / _USUAL_ITERATIONS)
            if self.population.modes[:1] != best:
                self._idle = 0
            current = following or submit(0)

    def _take_in(self, outcome: Outcome) -> None:
        likelihood, attempt, loglike = self.likelihood, outcome.attempt, float(outcome.loglike)
        self.runs += not attempt.is_retry
        self.collapses += loglike == -np.inf
        self.survivors += loglike > -np.inf and not attempt.is_retry
        if not loglike > attempt.goal and not outcome.stopped_short:
            return
        sizes = likelihood.emission.sizes(outcome.totals)
        if twin := find_twin(self.population.modes, loglike, sizes):
            twin.found += attempt.runs
        elif outcome.stopped_short:
            self._retries.append(attempt._replace(start=Start(outcome.values), is_retry=True))
        elif attempt.may_reorder and likelihood.is_misordered(outcome.values):
            # Two groups have passed each other on the way, and get one more try in that order.
            self._retries.append(Attempt(Start(outcome.values), *attempt[1:3], True, False))
        else:
            parent = outcome.parent
            thin = is_thin(likelihood, parent.values, outcome.totals, parent.groups)
            mode = Mode(parent.values, loglike, sizes.copy(), thin, attempt.runs)
            self.population.add(Member(mode, parent))
