"""The prior on all of the groups' own values: the normal's, any slopes, and any probabilities.

Each part gives its density in *coordinates* that have no constraints, as in `prior`.
"""

from collections.abc import Iterator
from functools import singledispatch
from typing import Any

import numpy as np
from scipy.special import gammaln

from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.bayes.prior import GroupPrior, NormalPrior, checked_array
from sgdyn.hmm.components.categorical import Categorical
from sgdyn.hmm.components.emission import CompiledPrior, Emission
from sgdyn.hmm.components.extended import Extended
from sgdyn.hmm.components.mixed import Mixed
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.switching_slopes import Switching

# A start has this share of each variable's probability spread evenly, for no draw can be at 0.
_SPREAD_SHARE = 0.001


class _EvenPrior:
    """A part that treats all groups alike, and has one block of coordinates for each."""

    symmetric = True

    def relabelled(self, coordinates: Floats, order: Integers) -> Floats:
        by_group = coordinates.reshape(len(coordinates), len(order), -1)
        return by_group[:, order].reshape(coordinates.shape)


class _SlopePrior(_EvenPrior):
    """Independent normal priors around 0 on the groups' slopes, which are their own coordinates."""

    def __init__(
        self, emission: Switching, prior: GroupPrior, center: Floats, scale: Floats
    ) -> None:
        spread = checked_array(prior, "shift_sd", (emission.n_variables,), 0)
        units = np.outer(1 / emission.regressors.scale, scale)
        self.precision = ((np.ones_like(units) if prior.standardize else units) / spread) ** 2
        self.k_groups, self.size = emission.k_groups, emission.extra_places.size

    def compiled(self) -> dict[str, Any]:
        return {"slope_precision": self.precision}

    def coordinates(self, values: Floats) -> Floats:
        return values

    values = coordinates

    def move_inside(self, values: Floats) -> None:
        """Do nothing: any slope is inside."""

    def log_density(self, coordinates: Floats) -> Floats:
        squares = coordinates.reshape(len(coordinates), self.k_groups, -1) ** 2
        return (np.log(self.precision / (2 * np.pi)).sum() - squares @ self.precision.ravel()) / 2


class _LevelPrior(_EvenPrior):
    """Dirichlet priors, whose coordinates are the log-odds against each variable's first level."""

    def __init__(self, levels: Categorical, prior: GroupPrior) -> None:
        self.count, self.levels = float(checked_array(prior, "level_counts", (), 0)), levels
        self._is_free = levels.sources >= 0
        self.size, widths = int(self._is_free.sum()), np.array(levels.widths)
        self._constant = (gammaln(widths * self.count) - widths * gammaln(self.count)).sum()

    def compiled(self) -> dict[str, Any]:
        return {"level_count": self.count}

    def coordinates(self, values: Floats) -> Floats:
        levels = self.levels
        logs = levels.by_group(np.log(np.maximum(values, 1e-300)))
        odds = logs - logs[..., levels.first_levels[:-1]].repeat(levels.widths, axis=-1)
        return odds.reshape(len(values), -1)[:, self._is_free]

    def _logs(self, coordinates: Floats) -> Floats:
        levels, odds = self.levels, np.zeros((len(coordinates), self.levels.size))
        odds[:, self._is_free] = coordinates
        totals = np.logaddexp.reduceat(levels.by_group(odds), levels.first_levels[:-1], axis=-1)
        return levels.by_group(odds) - totals.repeat(levels.widths, axis=-1)

    def values(self, coordinates: Floats) -> Floats:
        return np.exp(self._logs(coordinates)).reshape(len(coordinates), -1)

    def move_inside(self, values: Floats) -> None:
        even = 1 / np.repeat(self.levels.widths, self.levels.widths)
        self.levels.by_group(values)[:] += _SPREAD_SHARE * (even - self.levels.by_group(values))

    def log_density(self, coordinates: Floats) -> Floats:
        return self._constant + self.count * self._logs(coordinates).sum(axis=-1)


@singledispatch
def _prior_of(layer: Emission, prior: GroupPrior, center: Floats, scale: Floats) -> Any:
    """Return the prior on what one layer of an emission adds. `SUPPORT` admits no other layers."""
    raise NotImplementedError(type(layer).__name__)


_prior_of.register(Normal, NormalPrior)
_prior_of.register(Switching, _SlopePrior)
_prior_of.register(Categorical, lambda layer, prior, *units: _LevelPrior(layer, prior))
_prior_of.register(Mixed, lambda layer, prior, *units: _LevelPrior(layer.levels, prior))


def _layers(emission: Emission) -> Iterator[tuple[Emission, Integers]]:
    """Yield an emission and each one inside it, with the places of the groups' values it adds."""
    places = np.arange(emission.size)
    while isinstance(emission, Extended):
        yield emission, places[emission.extra_places.ravel()]
        places = places[emission.base_places]
        emission = emission.base
    yield emission, places[: emission.groups_size]


class EmissionPrior:
    """The prior on the groups' blocks of an emission, in standardised units.

    `normal` is the part for the means and covariances, at `normal_places`; None if no variable is
    numeric. Only that part can tell groups apart.
    """

    def __init__(
        self, prior: GroupPrior, emission: Emission, center: Floats, scale: Floats
    ) -> None:
        center, scale = center[: emission.n_numeric], scale[: emission.n_numeric]
        self.emission = emission
        self._parts: list[tuple[Any, Integers]] = [
            (_prior_of(layer, prior, center, scale), places) for layer, places in _layers(emission)
        ]
        innermost, self.normal_places = self._parts[-1]
        self.normal: NormalPrior | None = innermost if emission.n_numeric else None
        *self._cuts, self.size = np.cumsum([part.size for part, _ in self._parts]).tolist()
        self.symmetric = all(part.symmetric for part, _ in self._parts)

    def compile(self, shift_precision: Floats | None) -> CompiledPrior:
        """Return the arrays that the compiled emission takes."""
        fields = {name: own for part, _ in self._parts for name, own in part.compiled().items()}
        return CompiledPrior(shift_precision=shift_precision, **fields)

    def move_inside(self, values: Floats) -> None:
        """Move a maximum off the edge of the parameter space, where no chain can start."""
        for part, places in self._parts:
            part.move_inside(own := values[places])
            values[places] = own

    def coordinates(self, values: Floats) -> Floats:
        """Return the coordinates of rows of values."""
        return np.hstack([part.coordinates(values[:, places]) for part, places in self._parts])

    def _pieces(self, coordinates: Floats) -> Iterator[tuple[Any, Integers, Floats]]:
        for (part, places), piece in zip(
            self._parts, np.hsplit(coordinates, self._cuts), strict=True
        ):
            yield part, places, piece

    def values(self, coordinates: Floats) -> Floats:
        """Undo `coordinates`."""
        values = np.empty((len(coordinates), self.emission.groups_size))
        for part, places, piece in self._pieces(coordinates):
            values[:, places] = part.values(piece)
        return values

    def relabelled(self, coordinates: Floats, order: Integers) -> Floats:
        """Return the coordinates after old group `order[k]` becomes group k."""
        pieces = self._pieces(coordinates)
        return np.hstack([part.relabelled(piece, order) for part, _, piece in pieces])

    def log_density(self, coordinates: Floats) -> Floats:
        """Return each group's log prior density, for rows of coordinates."""
        return np.sum([part.log_density(piece) for part, _, piece in self._pieces(coordinates)], 0)
