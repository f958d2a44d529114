"""The joint count model, as statsmodels users expect to meet it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from sgdyn._base.checks import require_choice, require_integer, require_unique, show
from sgdyn._base.formulas import Context, caller_context
from sgdyn._base.model import Model
from sgdyn._base.parallel import single_threaded_blas
from sgdyn._base.saving import State
from sgdyn._base.types import Floats
from sgdyn.counts.bracket import consecutive_slices, count_pairs
from sgdyn.counts.coordinates import Coordinates
from sgdyn.counts.estimate import estimate
from sgdyn.counts.families import FAMILIES
from sgdyn.counts.kernels import KERNELS
from sgdyn.counts.likelihood import Likelihood
from sgdyn.counts.margins import Separation
from sgdyn.counts.sample import Sample, orthonormalize
from sgdyn.sarmanov.data import Layout, Rows, check_rows, from_arrays, from_formulas, label_rows
from sgdyn.sarmanov.results import SarmanovResults


class SarmanovCount(Model):
    """Regression for one or more counts, joined by Sarmanov's bracket.

    Parameters
    ----------
    endog : array_like, shape (rows,) or (rows, counts)
        Whole numbers from 0 to 1e9, in at most ten columns.
    exog : array_like or list of array_like, optional
        One design for all counts, or a list with one each. No intercept is added to a design;
        the default is an intercept alone. Rows with a missing value are dropped.
    family : str or list of str, default "double_poisson"
        "double_poisson", "double_poisson_stirling", "poisson" or "negbin": one for all counts,
        or one each.
    kernel : {"laplace", "independent"}, default "laplace"
        The mixing function. One count alone has none.
    dependence : {"omega", "rho"}, default "omega"
        Hold the bracket's coefficient, or the correlation, the same in every row.

    Attributes
    ----------
    family : list of str
    kernel, dependence : str
    count_names : list of str
    endog : ndarray, shape (rows used, counts)
    exog : list of ndarray
        Each count's design.
    n_dropped : int
        The number of rows left out for a missing value.

    Examples
    --------
    >>> import sgdyn
    >>> formulas = ["incumbent ~ year92", "entrant ~ year92"]
    >>> result = sgdyn.SarmanovCount.from_formula(formulas, sgdyn.datasets.tariffs()).fit()
    >>> round(result.llf, 2), result.at_boundary
    (-1968.21, True)
    """

    _data_attr = ("endog", "exog", "_rows", "_likelihood", "_positions")

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        *,
        family: str | Sequence[str] = "double_poisson",
        kernel: str = "laplace",
        dependence: str = "omega",
    ) -> None:
        self._build(*from_arrays(endog, exog), family, kernel, dependence)

    @classmethod
    def from_formula(
        cls,
        formula: str | Sequence[str],
        data: pd.DataFrame,
        *,
        family: str | Sequence[str] = "double_poisson",
        kernel: str = "laplace",
        dependence: str = "omega",
    ) -> Self:
        """Build the model from formulas.

        Parameters
        ----------
        formula : str or list of str
            One a count, as "y ~ x". Counts with the same regressors can share one: "y1 + y2 ~ x".
        data : DataFrame
        family, kernel, dependence
            As for the class.

        Returns
        -------
        SarmanovCount
        """
        model = cls.__new__(cls)
        model._build(*from_formulas(formula, data, caller_context()), family, kernel, dependence)
        return model

    def _build(self, layout: Layout, rows: Rows, family: Any, kernel: str, dependence: str) -> None:
        self._describe(layout, family, kernel, dependence, len(rows.counts), len(rows.index))
        with single_threaded_blas():
            check_rows(layout, rows)
            self._attach(rows)

    def _describe(
        self, layout: Layout, family: Any, kernel: str, dependence: str, nobs: int, n_rows: int
    ) -> None:
        """Set everything that needs no data: the options, and the parameters' names and places."""
        counts = self.count_names = layout.count_names
        require_unique(counts, "counts")
        self.family = list(family) if isinstance(family, list | tuple) else [family] * len(counts)
        if len(self.family) != len(counts):
            raise ValueError(
                f"Give one family, or one for each of {len(counts)} counts; got {family}."
            )
        for name in self.family:
            require_choice("family", name, FAMILIES)
        require_choice("kernel", kernel, KERNELS)
        require_choice("dependence", dependence, ("omega", "rho"))
        self.kernel = kernel if len(counts) > 1 else "independent"
        self.dependence = dependence
        self.n_dropped = n_rows - nobs

        self._layout = layout
        self._families = [FAMILIES[name] for name in self.family]
        self._pairs = count_pairs(len(counts)) if KERNELS[self.kernel] else []
        self._labels = [
            [*layout.regressors(position), *family.dispersion_names]
            for position, family in enumerate(self._families)
        ]
        self._blocks = consecutive_slices([*map(len, self._labels), len(self._pairs)])
        names = [
            f"{count}_{label}" if len(counts) > 1 else label
            for count, labels in zip(counts, self._labels, strict=True)
            for label in labels
        ]
        names += [f"{dependence}_{counts[j]}_{counts[k]}" for j, k in self._pairs]
        super().__init__(names, ", ".join(counts), nobs)
        self.df_model = sum(len(layout.regressors(k)) - 1 for k in range(len(counts)))

    def _attach(self, rows: Rows) -> None:
        design_of = self._layout.design_of
        self._rows = rows
        self.endog, self.exog = rows.counts, [rows.designs[design] for design in design_of]
        designs, bases = zip(*map(orthonormalize, rows.designs), strict=True)
        counts = np.array(rows.counts.T, order="C")
        sample = Sample(counts, [designs[design] for design in design_of], np.ones(self.nobs))
        sample, self._positions = sample.collapse()
        self._likelihood = Likelihood(
            sample, self._families, KERNELS[self.kernel], self.dependence == "rho"
        )
        self._bases = [bases[design] for design in design_of]
        self._coordinates = Coordinates(self._likelihood, self._bases)

    def fit(
        self,
        start_params: Any = None,
        *,
        constrain: bool = True,
        maxiter: int = 200,
        n_jobs: int = -1,
    ) -> SarmanovResults:
        """Maximise the likelihood by Newton's method.

        Parameters
        ----------
        start_params : array_like, optional
            By default each count is first fitted alone.
        constrain : bool, default True
            Keep every probability non-negative in every row. False reproduces published fits that
            do not; the result then counts the `invalid_rows`.
        maxiter : int, default 200
        n_jobs : int, default -1
            Threads for large data, -1 for one a core. The result does not depend on it.

        Returns
        -------
        SarmanovResults

        Raises
        ------
        ValueError
            If some regressors predict a count perfectly, so that no finite estimate exists.
        """
        self._require_data()
        maxiter = require_integer("maxiter", maxiter, 0)
        likelihood = replace(self._likelihood, n_jobs=require_integer("n_jobs", n_jobs, -1024))
        start = None if start_params is None else self._working(start_params)
        with single_threaded_blas():
            try:
                fit = estimate(likelihood, constrain, maxiter, start)
            except Separation as separation:
                raise ValueError(self._explain(separation)) from None
            result = SarmanovResults._from_estimate(self, likelihood, fit, constrain)
        if not result.converged:
            warnings.warn(
                f"The fit stopped after {fit.solution.iterations} iterations with a KKT residual "
                f"of {fit.solution.kkt_residual:.2g}. Raise maxiter, or simplify the model.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return result

    def _explain(self, separation: Separation) -> str:
        position = separation.position
        sizes = np.abs(self.exog[position]).max(axis=0)
        involved = np.abs(self._bases[position] @ separation.directions).max(axis=1) * sizes
        names = np.array(self._layout.regressors(position))[involved > 1e-3 * involved.max()]
        listed = ", ".join(map(show, names[:8])) + (" and others" if len(names) > 8 else "")
        labels = self._rows.index[self._rows.used][separation.rows[self._positions]]
        return (
            f"Separation: {show(self.count_names[position])} is predicted perfectly in "
            f"{len(labels):,} rows (the first is {show(labels[0])}), so the coefficients of "
            f"{listed} have no finite estimate. Drop those rows, merge the category with another, "
            "or leave the regressor out of this count's formula."
        )

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood; minus infinity if an observed probability is not positive."""
        return float(self.loglikeobs(params).sum())

    def loglikeobs(self, params: Any) -> Floats:
        """Return the log-likelihood of each row used."""
        x = self._working(params)
        return self._likelihood.row_loglikes(x)[self._positions]

    def score(self, params: Any) -> Floats:
        """Return the gradient of the log-likelihood."""
        x, jacobian = self._working(params), self._jacobian(params)
        return self._likelihood.evaluate(x).gradient @ jacobian

    def score_obs(self, params: Any) -> Floats:
        """Return the gradient for each row used, shape (rows, parameters)."""
        x, jacobian = self._working(params), self._jacobian(params)
        return (self._likelihood.row_scores(x).T @ jacobian)[self._positions]

    def hessian(self, params: Any) -> Floats:
        """Return the second derivatives of the log-likelihood."""
        x = self._working(params)
        point = self._likelihood.evaluate(x)
        return self._coordinates.natural_hessian(
            self._check_params(params), point.gradient, point.hessian
        )

    def predict(
        self, params: Any, exog: Any = None, transform: bool = True, which: str = "mean"
    ) -> Any:
        """Predict at any parameters; see `SarmanovResults.predict`."""
        return self._predict(params, exog, transform, which, caller_context())

    def _predict(
        self, params: Any, exog: Any, transform: bool, which: str, context: Context
    ) -> Any:
        require_choice("which", which, ("mean", "linear", "var"))
        params = self._check_params(params)
        if exog is None:
            self._require_data()
            designs, index, used = self.exog, self._rows.index, self._rows.used
        else:
            designs, index, used = self._layout.new_designs(exog, transform, context)
        columns = []
        for design, family, block in zip(designs, self._families, self._blocks, strict=False):
            coefficients, dispersion = np.split(params[block], [design.shape[1]])
            values = design @ coefficients
            if which != "linear":
                scale = dispersion[0] if family.scaled_index else 1.0
                margin = family(values * scale, *dispersion, derivatives=False)
                with np.errstate(all="ignore"):
                    values = (margin.mean() if which == "mean" else margin.variance()).value
            columns.append(values)
        predictions = np.column_stack(columns)
        if not np.isfinite(predictions).all():
            row, position = np.argwhere(~np.isfinite(predictions))[0]
            raise ValueError(
                f"The mean of {show(self.count_names[position])} is too large to compute in row "
                f"{show(index[used][row])}. Check that row's regressors and their units."
            )
        return label_rows(predictions, index, used, self.count_names)

    def _check_params(self, params: Any) -> Floats:
        vector = super()._check_params(params)
        for family, block in zip(self._families, self._blocks, strict=False):
            value = vector[block.stop - 1]
            if family.dispersion_names and (value <= 0 if family.scaled_index else value < 0):
                name = self.param_names[block.stop - 1]
                raise ValueError(f"Parameter {show(name)} must be positive; got {value:g}.")
        return vector

    def _working(self, params: Any) -> Floats:
        self._require_data()
        return self._coordinates.to_working(self._check_params(params))

    def _jacobian(self, params: Any) -> Floats:
        return self._coordinates.working_jacobian(self._check_params(params))

    def _state(self) -> State:
        options = (self.family, self.kernel, self.dependence, self.nobs, self.nobs + self.n_dropped)
        rows = None if self.endog is None else vars(self._rows)
        return {"layout": self._layout.state(), "options": options, "rows": rows}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        model = cls.__new__(cls)
        model._describe(Layout.from_state(state["layout"]), *state["options"])
        if state["rows"] is not None:
            with single_threaded_blas():
                model._attach(Rows(**state["rows"]))
        return model
