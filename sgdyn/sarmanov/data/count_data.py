"""A model's own rows, ready to be fitted, and the choices that "auto" makes from them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sgdyn._base.formulas import columns_used
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.types import Floats, Integers
from sgdyn.counts.absorbed.panel import PanelFit
from sgdyn.counts.fit.choice import choose_kernel
from sgdyn.counts.fit.margins import NoOptimum
from sgdyn.counts.fit.separate import Separate, fit_separately
from sgdyn.counts.likelihood.coordinates import Coordinates
from sgdyn.counts.likelihood.copula import joint_likelihood
from sgdyn.counts.likelihood.count_likelihood import CountLikelihood
from sgdyn.counts.likelihood.weighted_rows import WeightedRows, orthonormalize
from sgdyn.sarmanov.data.absorbing import fit_panel, with_effects
from sgdyn.sarmanov.data.count_rows import Rows
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.data.data_layout import DataLayout

# Newton's method needs a handful of steps, and a few dozen to follow a coefficient to infinity.
MAXITER = 200


class _Working(NamedTuple):
    sample: WeightedRows  # on orthonormal designs, with equal rows merged into weights
    positions: Integers | slice
    bases: Sequence[Floats]  # one a design


def _lay_out(layout: DataLayout, rows: Rows, n_jobs: int) -> _Working:
    designs, bases = zip(*(orthonormalize(each, n_jobs) for each in rows.designs), strict=True)
    regressors = [
        rows.regressors(position, {role: designs[place] for role, place in places.items()})
        for position, places in enumerate(layout.design_of)
    ]
    counts = np.ascontiguousarray(rows.counts.T)
    varying = None if layout.dependence_design is None else designs[layout.dependence_design]
    every_row = WeightedRows(counts, regressors, rows.weights, rows.sampling, varying)
    return _Working(*every_row.collapse(), bases)


@dataclass(frozen=True)
class CountData:
    """All that a model holds of its rows."""

    spec: CountSpec
    rows: Rows  # as the user gave them
    frame: pd.DataFrame | None  # the formulas' table, for clusters by name and a variable's effect
    separate: Separate | None = None  # each count's own fit, if a choice needed it
    # Each list is empty until its one item is first needed, and copies of this object share it. A
    # fit with absorbed effects needs no likelihood, and a loaded result may need neither.
    _panel_fit: list[PanelFit] = field(default_factory=list)
    _laid_out: list[_Working] = field(default_factory=list)

    @property
    def panel(self) -> PanelFit | None:
        """Each count's own fit, if the model has absorbed effects."""
        if self.spec.layout.absorbed and not self._panel_fit:
            with single_threaded_blas():
                self._panel_fit.append(fit_panel(self.spec, self.rows))
        return self._panel_fit[0] if self._panel_fit else None

    @property
    def _working(self) -> _Working:
        if not self._laid_out:
            with single_threaded_blas():
                self._laid_out.append(_lay_out(self.spec.layout, self.rows, self.spec.n_jobs))
        return self._laid_out[0]

    @cached_property
    def likelihood(self) -> CountLikelihood:
        """The likelihood, on orthonormal designs and with equal rows merged into weights."""
        spec, rho = self.spec, self.spec.options.dependence == "rho"
        joint = joint_likelihood(self._working.sample, spec.equations, spec.kernel, rho)
        return replace(joint, n_jobs=spec.n_jobs)

    @property
    def positions(self) -> Integers | slice:
        """The row of `likelihood` that each of `rows` became."""
        return self._working.positions

    @cached_property
    def bases(self) -> list[dict[str, Floats]]:
        """For each count, by role, the matrix that takes working coefficients to the user's."""
        bases, design_of = self._working.bases, self.spec.layout.design_of
        return [{role: bases[place] for role, place in places.items()} for places in design_of]

    @cached_property
    def coordinates(self) -> Coordinates:
        """The same for the whole parameter vector."""
        place = self.spec.layout.dependence_design
        pair_basis = None if place is None else self._working.bases[place]
        return Coordinates(self.likelihood, self.bases, pair_basis)

    def variables(self, spec: CountSpec) -> pd.DataFrame | None:
        """Return the columns of the data that the formulas' right sides read."""
        if self.frame is None:
            return None
        right_sides = " + ".join(terms.formula for terms in spec.layout.terms)
        return self.frame[columns_used(right_sides, self.frame)]


def absorb_effects(
    spec: CountSpec, rows: Rows, frame: pd.DataFrame | None, automatic: list[int]
) -> tuple[CountSpec, CountData]:
    """Fit the absorbed effects, which the likelihood then takes as given, and choose families."""
    panel = fit_panel(spec, rows, automatic)
    spec = with_effects(spec, panel)
    assert spec.layout.absorbed
    assert rows.levels is not None
    rows = spec.layout.absorbed.attach(rows, rows.levels.T)
    return spec, CountData(spec, rows, frame, _panel_fit=[panel])


def settle_choices(
    spec: CountSpec, data: CountData, automatic: list[int]
) -> tuple[CountSpec, CountData]:
    """Choose the family of the `automatic` counts, and any kernel that was not named.

    Both follow from each count's own fit, which is kept for `fit` to start from.
    """
    chooses_kernel = spec.pairs and not spec.kernel_named and spec.options.dependence == "omega"
    chooses_kernel = chooses_kernel and not spec.varying_dependence
    separate = None
    # If nothing can be fitted, `fit` says why.
    with suppress(NoOptimum):
        if automatic or chooses_kernel:
            separate = fit_separately(data.likelihood, MAXITER, None, automatic)
    if separate is None:
        return spec, data
    fitted = separate.joined(data.likelihood)
    choice = choose_kernel(fitted, separate.solution.x) if chooses_kernel else None
    options = replace(
        spec.options,
        family=[equation.family.name for equation in fitted.equations],
        kernel=choice.kernel if choice else spec.kernel,
    )
    spec = replace(spec, options=options, kernel_choice=choice, family_choices=separate.choices)
    return spec, replace(data, spec=spec, separate=separate)
