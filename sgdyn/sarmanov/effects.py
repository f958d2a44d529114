"""Marginal effects on the exact means, on events and on correlations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_alpha, require_choice
from sgdyn._base.summary import Summary
from sgdyn._base.tables.estimates import estimates_frame, estimates_table
from sgdyn._base.types import Floats
from sgdyn._base.uncertainty import Uncertainty
from sgdyn._base.wording import list_names
from sgdyn.sarmanov.data.count_data import CountData
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.fit_record import DeltaMethod, FitRecord
from sgdyn.sarmanov.predict.changes import Jump, RegressorChanges
from sgdyn.sarmanov.predict.effect_place import EffectPlace
from sgdyn.sarmanov.predict.laws import is_unbounded
from sgdyn.sarmanov.predict.targets import Target

_METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
_PLACES = {
    "overall": "averaged over the rows",
    "mean": "at the regressors' means",
    "median": "at the regressors' medians",
    "zero": "with the regressors at 0",
    "all": "in each row",
}


@dataclass(frozen=True, repr=False)
class MarginalEffects:
    """Marginal effects, with standard errors by the delta method or from resamples.

    Attributes
    ----------
    margeff : Series
        By regressor or, for several counts or pairs, by (count, regressor). With ``at="all"``, a
        frame with one row a row.
    margeff_options : dict
    """

    margeff: Any
    margeff_options: dict[str, str]
    _known: Uncertainty | None
    _notes: list[str]
    _titles: dict[str, str]  # what the effects are on, by the first level of their index

    @property
    def _uncertainty(self) -> Uncertainty:
        if self._known is None:
            raise ValueError("Effects at='all' have no standard errors; see `margeff`.")
        return self._known

    @property
    def margeff_cov(self) -> pd.DataFrame | None:
        """The effects' covariance matrix; None with ``at="all"``."""
        index = self.margeff.index
        return self._known and pd.DataFrame(self._known.covariance, index, index, copy=True)

    @property
    def margeff_se(self) -> pd.Series:
        """Standard errors."""
        return pd.Series(self._uncertainty.errors, self.margeff.index)

    @property
    def tvalues(self) -> pd.Series:
        """Effects over standard errors; on a bound, the lesser ratio of the two estimates."""
        return pd.Series(self._uncertainty.ratios, self.margeff.index)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values."""
        return pd.Series(self._uncertainty.pvalues, self.margeff.index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the lower limits in column 0 and the upper in column 1."""
        require_alpha(alpha)
        return pd.DataFrame(np.column_stack(self._uncertainty.limits(alpha)), self.margeff.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the effects, standard errors, their ratios, p-values and limits in one frame.

        If a bound binds, ``one_step`` holds the effects at the one-step estimate.
        """
        require_alpha(alpha)
        known = self._uncertainty
        effect, ratio = _METHODS[self.margeff_options["method"]], known.ratio_name
        names = [effect, "Std. Err.", ratio, f"Pr(>|{ratio}|)", "Conf. Int. Low", "Conf. Int. Hi."]
        frame = estimates_frame(known, self.margeff.index, alpha).set_axis(names, axis=1)
        return frame.assign(one_step=self.margeff + known.shifts) if known.shifts.any() else frame

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return a table for each count, pair or event."""
        require_alpha(alpha)
        known, index, options = self._uncertainty, self.margeff.index, self.margeff_options
        style: dict[str, Any] = {
            "heading": _METHODS[options["method"]],
            "ratio": known.ratio_name,
            "alpha": alpha,
        }
        terms, tables = index.get_level_values(-1).rename("term"), []
        for name, subject in self._titles.items():
            chosen = index.get_level_values(0) == name if index.nlevels > 1 else slice(None)
            if len(frame := estimates_frame(known[chosen], terms[chosen], alpha)):
                title = f"Effects on {subject}, {_PLACES[options['at']]}"
                within = {"count": name}
                tables.append(estimates_table(frame, title, "effects", within=within, **style))
        return Summary(tables, self._notes)

    def _repr_html_(self) -> str:
        return self.summary().as_html() if self._known else self.margeff._repr_html_()

    def __repr__(self) -> str:
        return repr(self.summary() if self._known else self.margeff)


def marginal_effects(
    spec: CountSpec,
    data: CountData,
    record: FitRecord,
    carry: DeltaMethod,
    targets: list[Target],
    at: str,
    method: str,
    atexog: Mapping[Any, Any] | None,
    dummy: bool,
    count: bool,
) -> MarginalEffects:
    """Compute `SarmanovResults.get_margeff`."""
    require_choice("at", at, _PLACES)
    require_choice("method", method, _METHODS)
    if (dummy or count) and method.endswith("ex"):
        raise ValueError(f"method={method!r} has no meaning for discrete changes.")
    if not isinstance(atexog, Mapping | None):
        raise TypeError("atexog must be a dict of values by regressor.")
    params = record.params
    regressors = RegressorChanges(spec.layout, data.rows, data.variables(spec), atexog or {})
    place = EffectPlace(spec, regressors.rows, at, method)
    changes = [(each, list(regressors.changes(each.designs, dummy, count))) for each in targets]
    labels = [(target.name, change.name) for target, of_target in changes for change in of_target]
    if not labels:
        raise ValueError("The model has no regressors, and so no marginal effects.")

    index = pd.MultiIndex.from_tuples(labels, names=["endog", "exog"])
    index = index if len(targets) > 1 else index.droplevel(0)
    options, rows = {"at": at, "method": method}, regressors.rows
    titles = {target.name: target.title for target in targets}
    if at == "all":
        each = np.full((len(rows.index), len(index)), np.nan)
        each[rows.used] = place.effects(params, changes)[0].T
        each[:, place.depend_on(record.drift, params, changes)] = np.nan
        return MarginalEffects(pd.DataFrame(each, rows.index, index), options, None, [], titles)
    effects, jacobian = place.effects(params, changes, gradients=True)

    def effects_at(other: Floats) -> Floats:
        if targets[0].is_costly:  # too much so to repeat in every resample
            return effects + jacobian @ (other - params)
        return place.effects(other, changes)[0]

    uncertainty = carry(effects, jacobian, effects_at)
    discrete = [change.name for _, some in changes for change in some if isinstance(change, Jump)]
    notes = [f"Discrete changes: {', '.join(dict.fromkeys(discrete))}."] if discrete else []
    if (unbounded := place.depend_on(record.drift, params, changes)).any():
        uncertainty = uncertainty.without(unbounded)
        names = list_names([*dict.fromkeys(index.get_level_values(-1)[unbounded])])
        notes.append(
            f"No effect is given for {names}: it would depend on a coefficient that has no finite "
            "estimate. A category's discrete change, with dummy=True, may still have one."
        )
    for position, name in enumerate(spec.count_names):
        if is_unbounded(spec, params, position):
            notes.append(
                f"The dispersion of {name} is at its cap, where the mean grows explosively with "
                "the regressors, so a few rows may make these effects. Use parameterization='mean'."
            )
    if uncertainty.shifts.any():
        notes.append("The bound binds, so p and the intervals allow for the one-step estimate too.")
    if uncertainty.deviations is not None:
        notes.append(f"The errors and intervals rest on {len(uncertainty.deviations):,} resamples.")
    margeff = pd.Series(uncertainty.estimates, index)
    return MarginalEffects(margeff, options, uncertainty, notes, titles)
