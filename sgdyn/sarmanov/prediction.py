"""Predictions of a fitted joint count model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sgdyn._base.checks import require_choice, show
from sgdyn._base.formulas import caller_context
from sgdyn._base.results import Results
from sgdyn._base.types import Floats
from sgdyn.sarmanov.rows import Rows, label_rows
from sgdyn.sarmanov.structure import Structure

if TYPE_CHECKING:
    from sgdyn.sarmanov.model import SarmanovCount


@np.errstate(all="ignore")
def predict_rows(model: Structure, params: Any, rows: Rows, which: str) -> Any:
    """Return each count's mean, linear predictor or variance, under the rows' index."""
    require_choice("which", which, ("mean", "linear", "var"))
    params = model._check_params(params)

    def column(position: int) -> Floats:
        if which != "linear":
            margin = model._distribution(params, rows, position)
            return (margin.mean() if which == "mean" else margin.variance()).value
        block, given = model._predictor_blocks(position)[0], rows.regressors(position, {})
        shift = given.get("offset", 0.0) + np.log(given.get("exposure", 1.0))
        return rows.design(block.design) @ params[block.params] + shift

    predictions = np.column_stack([column(k) for k in range(len(model.count_names))])
    if not np.isfinite(predictions).all():
        row, position = np.argwhere(~np.isfinite(predictions))[0]
        raise ValueError(
            f"The mean of {show(model.count_names[position])} is too large to compute in row "
            f"{show(rows.labels[row])}. Check that row's regressors and their units."
        )
    return label_rows(predictions, rows.index, rows.used, model.count_names)


class Predictions(Results):
    """What a fitted joint count model says of its own rows and of new ones."""

    model: "SarmanovCount"

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        which: str = "mean",
        exposure: Any = None,
        offset: Any = None,
    ) -> Any:
        """Predict each count.

        Parameters
        ----------
        exog : DataFrame, array_like or list of them, optional
            New rows, in the form that the model was given. By default the model's own.
        transform : bool, default True
            For a model from formulas, False means that `exog` holds the designs themselves.
        which : {"mean", "linear", "var"}, default "mean"
            The exact mean; the linear predictor, with any offset and the log of any exposure; or
            the exact variance.
        exposure, offset : array_like, float or str, or a list with one a count, optional
            New rows need those that the fit had, unless they hold the columns that it named.

        Returns
        -------
        DataFrame, or Series for one count
            Under the input's index, with NaN in rows that have a missing value.
        """
        rows = self.model._new_rows(exog, transform, exposure, offset, caller_context())
        return predict_rows(self.model, self.params, rows, which)

    @property
    def fittedvalues(self) -> Any:
        """The exact means, under the input's index."""
        return self.predict()

    @property
    def resid(self) -> Any:
        """The counts less their exact means."""
        means, rows = self.predict().to_numpy(), self.model._rows
        residuals = rows.counts - means[rows.used].reshape(rows.counts.shape)
        return label_rows(residuals, rows.index, rows.used, self.model.count_names)

    @property
    def resid_pearson(self) -> Any:
        """The residuals over their exact standard deviations."""
        return self.resid / np.sqrt(np.maximum(self.predict(which="var").to_numpy(), 1e-300))
