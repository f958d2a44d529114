"""The options that shape a firm's chain, and the transition rule that they select."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from sgdyn._base.checks import require_choice, require_flag
from sgdyn._base.types import Flags
from sgdyn.hmm.components.choice import SLOPE_SD, Covariates
from sgdyn.hmm.components.ends import ENTRANT, Ends
from sgdyn.hmm.components.logit import Logit
from sgdyn.hmm.components.stationary import Stationary
from sgdyn.hmm.components.transitions import RULES, Markov
from sgdyn.hmm.data.sample import PanelSample

# Masks that suit any number of groups, as tests of how many groups a move goes up by
_NAMED_MASKS = {
    "adjacent": lambda rise: abs(rise) <= 1,
    "upward": lambda rise: rise >= 0,
    "downward": lambda rise: rise <= 0,
}
_STARTS = ("free", "entrants", "stationary")


class MoveOptions(NamedTuple):
    """The arguments of `StrategicGroupHMM` with these names, as plain data."""

    exit: bool = False
    allowed_moves: Flags | str | None = None
    initial: str = "free"
    penalize_slopes: bool = True

    @classmethod
    def checked(cls, exit: Any, allowed_moves: Any, initial: Any, penalize_slopes: Any) -> Self:
        """Refuse what is wrong whatever the data and the number of groups."""
        require_flag("exit", exit)
        require_flag("penalize_slopes", penalize_slopes)
        require_choice("initial", initial, _STARTS)
        if isinstance(allowed_moves, str):
            require_choice("allowed_moves", allowed_moves, _NAMED_MASKS)
        elif allowed_moves is not None:
            allowed_moves = _read_mask(allowed_moves)
        return cls(bool(exit), allowed_moves, initial, bool(penalize_slopes))

    @property
    def used(self) -> list[str]:
        """The rows of the table of supported options that these options call on."""
        flags = {"exit": self.exit, "allowed_moves": self.allowed_moves is not None}
        flags[f"initial={self.initial!r}"] = self.initial != "free"
        return [name for name, flag in flags.items() if flag]

    def mask(self, k_groups: int) -> Flags:
        """Return the (from, to) moves that may happen among some groups."""
        given, groups = self.allowed_moves, np.arange(k_groups)
        if given is None or k_groups == 1:
            return np.ones((k_groups, k_groups), dtype=bool)
        if isinstance(given, str):
            return _NAMED_MASKS[given](groups - groups[:, None])
        if len(given) != k_groups:
            raise ValueError(
                f"allowed_moves is for {len(given)} groups, and cannot serve {k_groups}. These "
                f"suit any number: {', '.join(map(repr, _NAMED_MASKS))}."
            )
        return given


def _read_mask(given: Any) -> Flags:
    if isinstance(given, pd.DataFrame) and set(given.index) == set(given.columns):
        numbered = set(given.index) == set(range(len(given)))
        order = list(range(len(given))) if numbered else given.index
        given = given.loc[order, order]
    cells = np.array(given, dtype=object)
    if cells.ndim != 2 or len(cells) != cells.shape[1] or not cells.size:
        raise ValueError(
            "allowed_moves must be a square table, with a row for each group that firms leave and "
            f"a column for each that they join; got shape {cells.shape}."
        )
    if pd.isna(cells).any() or not ((cells == 0) | (cells == 1)).all():
        raise ValueError("allowed_moves must hold only True and False, or 1 and 0.")
    mask = cells.astype(bool)
    for group in np.flatnonzero(~mask.any(axis=1)):
        raise ValueError(
            f"allowed_moves strands group {group}: its firms can neither stay nor move."
        )
    for group in np.flatnonzero(~mask.diagonal()):
        raise ValueError(
            f"allowed_moves forbids staying in group {group}. Its diagonal must be all True."
        )
    if len(mask) > 1:
        for group in np.flatnonzero((mask | mask.T).sum(axis=1) == 1):
            raise ValueError(
                f"allowed_moves strands group {group}: no firm can join it or leave it. For firms "
                "that never move, use dynamics='static'."
            )
    return mask


def build_rule(sample: PanelSample, k_groups: int, dynamics: str, options: MoveOptions) -> Markov:
    """Return the rule that a model's options name, refusing those that its sample cannot serve."""
    k, periods, mask = k_groups, sample.period_labels(), options.mask(k_groups)
    covariates = Covariates(list(sample.covariates.names), sample.covariates.scale)
    if options.exit and not sample.n_exits:
        raise ValueError(
            "exit=True needs firms that leave, but every firm lasts to the last full period."
        )
    ends, ridge = Ends(exit=covariates if options.exit else None), SLOPE_SD**-2
    ridge *= options.penalize_slopes
    if k == 1:
        return RULES[dynamics](k, periods, mask, ends, ridge)
    if options.initial == "stationary":
        _refuse_unsteady(sample, options, mask)
        # Under the other dynamics every initial distribution is stationary already.
        return (Stationary if dynamics == "markov" else RULES[dynamics])(k, periods, mask)
    ends = _with_first(ends, sample, options.initial == "entrants")
    if covariates.names:
        return Logit(k, periods, *covariates, mask, ends, ridge)
    return RULES[dynamics](k, periods, mask, ends, ridge)


def _with_first(ends: Ends, sample: PanelSample, entrants: bool) -> Ends:
    names, scale, share = list(sample.starters.names), sample.starters.scale, None
    if entrants:
        if not 0 < (share := sample.n_entrants / sample.n_firms) < 1:
            raise ValueError(
                "initial='entrants' needs firms that begin in the panel's first period and firms "
                f"that begin later, but {'none' if share else 'all'} begin in it."
            )
        if ENTRANT in names:
            raise ValueError(
                f"initial='entrants' adds a covariate named {ENTRANT!r}, which the first group has "
                "already. Use one of the two."
            )
        names, scale = [*names, ENTRANT], np.r_[scale, np.sqrt(share * (1 - share))]
    return ends._replace(first=Covariates(names, scale) if names else None, entrant_share=share)


def _refuse_unsteady(sample: PanelSample, options: MoveOptions, mask: Flags) -> None:
    """Refuse the options under which no single distribution is the long-run one."""
    clashes = {
        "exit=True": options.exit,
        "transition_formula (or exog_transition)": sample.covariates,
        "initial_formula (or exog_initial)": sample.starters,
    }
    for name in filter(clashes.get, clashes):
        raise ValueError(f"initial='stationary' does not go with {name}.")
    n_parts, parts = connected_components(mask, connection="strong")
    if n_parts > 1:
        left = next(
            k for k, part in enumerate(parts) if not mask[parts != part][:, parts == part].any()
        )
        raise ValueError(
            f"With initial='stationary', allowed_moves strands group {left}: firms must be able to "
            "reach every group from every other."
        )
