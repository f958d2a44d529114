"""What a marginal effect is on: a count's mean or another moment, an event, or a correlation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sgdyn._base.checks import require_choice
from sgdyn._base.types import Floats
from sgdyn.counts.numerics.jets import Jet
from sgdyn.counts.numerics.memory import Memory
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec, NamedPredictor
from sgdyn.sarmanov.predict.laws import all_predictors, count_jet, require_finite_means
from sgdyn.sarmanov.predict.predictor import Predictor
from sgdyn.sarmanov.predict.row_slopes import row_jet

# What the effects are on, with {} for the name of a count, an event or a pair
_TITLES = {
    "mean": "{}",
    "var": "the variance of {}",
    "mean-main": "the mean of the count part of {}",
    "mean-nonzero": "the mean of {} if it is above 0",
    "prob-main": "the chance of the count part of {}",
    "prob-zero": "the chance that {} is 0",
    "event": "the chance of {}",
    "correlation": "the correlation of {}",
}


@dataclass(frozen=True)
class Target:
    """One number in each row."""

    name: str
    title: str
    predictors: list[NamedPredictor]  # in the order of the jet's derivatives
    designs: list[int]  # those whose regressors can move it
    # Takes the parameters, the rows, and the predictors whose curvatures are needed.
    jet: Callable[[Floats, Rows, Collection[int]], Jet]
    is_costly: bool  # whether it needs the joint law


def find_targets(
    spec: CountSpec, rows: Rows, errors: Floats, which: str, event: Any, given: Any
) -> list[Target]:
    """Return the targets that `get_margeff` is asked for, given the parameters' `errors`."""
    require_choice("which", which, _TITLES)
    if not isinstance(given, str | None):
        raise TypeError("For effects, `given` is an event, such as 'a == 1' or 'a > 0'.")
    ask = partial(Predictor, spec, which=which, given=given, event=event, memory=Memory())
    predictor, targets = ask(replace(rows.take(slice(1)), effects=None)), []
    if predictor.is_by_count:
        for position, name in enumerate(spec.count_names):
            designs = list(dict.fromkeys(spec.layout.design_of[position].values()))
            jet, title = partial(_count_jet, spec, position, which), _TITLES[which].format(name)
            targets.append(Target(name, title, spec.predictors(position), designs, jet, False))
        return targets

    subjects: dict[str, list[int]]  # the counts of each target; an event names its own
    if which == "event":
        subjects = {event: []}
    elif which == "correlation":
        names = spec.count_names
        subjects = {f"{names[j]} and {names[k]}": [j, k] for j, k in spec.pairs}
    else:
        subjects = {name: [position] for position, name in enumerate(spec.count_names)}
    every = all_predictors(spec)
    for name, counts in subjects.items():
        of_target = ask(predictor.rows, only=counts)
        predictors = [every[place] for place in of_target.places]
        designs = list(dict.fromkeys(each.design for each in predictors if each.design is not None))
        title = _TITLES[which].format(name) + (f", given {given}" if given else "")
        jet = partial(_joint_jet, of_target, errors)
        targets.append(Target(name, title, predictors, designs, jet, True))
    return targets


def _joint_jet(
    predictor: Predictor, errors: Floats, params: Floats, rows: Rows, bent: Collection[int]
) -> Jet:
    return row_jet(predictor.on_rows(rows), params, errors, bent)


def _count_jet(
    spec: CountSpec, position: int, which: str, params: Floats, rows: Rows, _: Collection[int]
) -> Jet:
    jet = count_jet(spec, params, rows, position, which)
    require_finite_means(spec, params, rows, position, jet.value)
    return jet
