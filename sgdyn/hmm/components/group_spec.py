"""A group model's specification: all that defines it, apart from its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_integer, require_unique
from sgdyn._base.formulas import Terms
from sgdyn._base.saving import State
from sgdyn._base.types import Floats
from sgdyn._native import hmm_kernels
from sgdyn.hmm.components import support
from sgdyn.hmm.components.categorical import Categorical
from sgdyn.hmm.components.emission import Emission
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.components.mixed import Mixed
from sgdyn.hmm.components.move_options import MoveOptions, build_rule
from sgdyn.hmm.components.normal import Normal
from sgdyn.hmm.components.parameters import Parameters
from sgdyn.hmm.components.switching_slopes import Switching
from sgdyn.hmm.data.lags import Lags
from sgdyn.hmm.data.panel import Panel
from sgdyn.hmm.data.regressors import ROLES
from sgdyn.hmm.data.sample import PanelSample
from sgdyn.hmm.data.tiles import TiledPanel
from sgdyn.hmm.data.variables import Variables


class GroupData(NamedTuple):
    """A model's rows: as the user gave them, and standardised inside its likelihood."""

    panel: Panel
    likelihood: PanelLikelihood


@dataclass(eq=False)
class GroupSpec:
    """A model's options, checked against its sample, and the parts that they select.

    It holds no row, so it outlasts `remove_data`. The parts are the `emission`, the transition
    `rule`, and `parameters`, the map from the values of both to the parameters that users read.
    """

    sample: PanelSample
    k_groups: int
    covariance: str
    dynamics: str
    family: str
    kernel: str | None
    group_names: Sequence[Hashable] | None = None
    terms: Variables | None = None  # how new data give the variables
    formulas: dict[str, Terms] = field(default_factory=dict)  # of the regressors, by role
    lags: Lags = field(default_factory=Lags)
    moves: MoveOptions = field(default_factory=MoveOptions)

    def __post_init__(self) -> None:
        self.k_groups = require_integer("k_groups", self.k_groups, 1, hmm_kernels.MOST_GROUPS)
        sample, family, dynamics = self.sample, self.family, self.dynamics
        self.time_effects = sample.cells is not None
        support.refuse_unsupported(family, self.covariance, self.kernel, dynamics, self._options)
        self.emission = self._build_emission()
        self.kernel = self.emission.kernel
        if self.k_groups > 1 or dynamics == "by_period":
            sample.require_moves(dynamics)
        names = range(self.k_groups) if self.group_names is None else self.group_names
        require_unique([str(name) for name in names], "groups")
        self.groups = pd.Index(names, name="group")
        self.rule = build_rule(sample, self.k_groups, dynamics, self.moves)
        self.parameters = Parameters(self.emission, self.rule, sample.center, sample.scale)

    def _build_emission(self) -> Emission:
        sample, widths = self.sample, [len(found) for found in self.sample.levels.values()]
        if sample.numeric.empty:
            for name, default in (("family", "normal"), ("covariance", "full")):
                if getattr(self, name) != default:
                    raise ValueError(
                        f"{name} does not cover categorical variables, and there is no numeric one."
                    )
            return Categorical(self.k_groups, widths)
        kind = support.emission_class(self.family)
        emission = kind.for_sample(sample, self.k_groups, self.family, self.covariance, self.kernel)
        if sample.switching:
            emission = Switching(cast(Normal, emission), sample.switching)  # as `SUPPORT` ensures
        return Mixed(emission, widths) if widths else emission

    @property
    def _options(self) -> list[str]:
        """The rows of the table of supported options that the sample and the moves call on."""
        sample = self.sample
        # One group has no moves for an option to shape.
        roles = ROLES if self.k_groups > 1 else ("controls", "switching")
        used = [ROLES[role].formula_option for role in roles if getattr(sample, role)]
        used += ["time_effects"] * self.time_effects + ["C(x)"] * bool(sample.levels)
        return used + self.moves.used * (self.k_groups > 1)

    @property
    def value_names(self) -> list[str]:
        """The name of every value. Those at `parameters.free` are the parameters'."""
        groups = list(self.groups)
        return self.emission.names(groups, list(self.sample.variables)) + self.rule.names(groups)

    def likelihood(self, tiled: TiledPanel, n_jobs: int = -1) -> PanelLikelihood:
        """Return this model's likelihood of some standardised rows."""
        return PanelLikelihood(tiled, self.emission, self.rule, n_jobs)

    def observe(self, panel: Panel) -> GroupData:
        """Put a panel in the sample's standard units."""
        return GroupData(panel, self.likelihood(self.sample.tile(panel)))

    def log_jacobian(self, panel: Panel) -> Floats:
        """Return what takes each firm's log-likelihood from standard units to the data's."""
        return np.dot(panel.cell_counts, -np.log(self.sample.scale))

    def state(self) -> State:
        """Return plain data for `from_state`."""
        names = "k_groups", "covariance", "dynamics", "family", "kernel"
        return {
            "options": {name: getattr(self, name) for name in names} | {"group_names": self.groups},
            "sample": self.sample.state(),
            "terms": self.terms and self.terms.state(),
            "formulas": {role: terms.state() for role, terms in self.formulas.items()},
            "lags": self.lags.state(),
            "moves": self.moves._asdict(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        return cls(
            PanelSample.from_state(state["sample"]),
            **state["options"],
            terms=state["terms"] and Variables([Terms(**term) for term in state["terms"]]),
            formulas={role: Terms(**terms) for role, terms in state["formulas"].items()},
            lags=Lags.from_state(state.get("lags", {})),
            moves=MoveOptions(**state.get("moves", {})),
        )
