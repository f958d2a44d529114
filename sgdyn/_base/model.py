"""The part of statsmodels' model contract that both models meet in the same way."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel

from sgdyn._base.checks import require_data, require_unique, show
from sgdyn._base.types import Floats

_HEADING = 18  # characters, about twice a coefficient's


def unsupported(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    """Not available for this model."""
    raise NotImplementedError(f"{type(self).__name__} does not support this statsmodels method.")


class _Names(list[Any]):
    """The names of several outcomes. statsmodels' `summary_col` heads a column with their text."""

    def __str__(self) -> str:
        joined = ", ".join(map(str, self))
        return joined if len(self) == 1 or len(joined) <= _HEADING else f"{len(self)} variables"


class Model(GenericLikelihoodModel):
    """A likelihood model that checks its own data and names its own parameters.

    statsmodels' constructor is bypassed: it assumes one design, and spends an SVD on its rank.
    """

    # Attributes that hold rows of the data, for `remove_data`.
    _data_attr: Sequence[str] = ("endog", "exog")
    # Whether the likelihood is a density, and so cannot be compared with probabilities of counts.
    has_density = False  #: :meta private:

    def __init_subclass__(cls, results: Sequence[Any] = ()) -> None:
        """Tell the classes of this model's `results` how to rebuild a model that was saved."""
        for results_class in results:
            results_class.model_class = cls

    def __init__(self, param_names: Sequence[str], endog_names: Any, nobs: int) -> None:
        require_unique(param_names, "parameters")
        names = list(param_names)
        self.data = SimpleNamespace(xnames=names, param_names=names, cov_names=names)
        self.data.ynames = endog_names if isinstance(endog_names, str) else _Names(endog_names)
        self.nobs = nobs
        self.nparams = len(names)
        self.df_resid = nobs - len(names)
        self.endog: Any = None
        self.exog: Any = None

    @property
    def param_names(self) -> list[str]:
        """Names of the parameters, in the order of ``params``."""
        return self.data.param_names

    def initialize(self) -> None:
        """Do nothing: the constructor has set the degrees of freedom."""

    def nloglike(self, params: Floats) -> float:
        """Return minus the log-likelihood."""
        return -self.loglike(params)

    def nloglikeobs(self, params: Floats) -> Floats:
        """Return minus each observation's log-likelihood."""
        return -self.loglikeobs(params)

    def information(self, params: Floats) -> Floats:
        """Return the observed information, which is minus the Hessian."""
        return -self.hessian(params)

    expandparams = reduceparams = hessian_factor = unsupported

    def without_data(self) -> Self:
        """Return a copy that holds no row of the data.

        :meta private:
        """
        bare = copy.copy(self)
        for name in self._data_attr:
            setattr(bare, name, None)
        return bare

    def _check_params(self, params: Any) -> Floats:
        """Return parameters as a finite vector, matching a Series to the names by label."""
        if isinstance(params, pd.Series) and set(params.index) == set(self.param_names):
            params = params[self.param_names]
        vector = np.array(params, dtype=np.float64)
        if vector.shape != (self.nparams,):
            raise ValueError(f"Expected {self.nparams} parameters; got shape {vector.shape}.")
        if not np.isfinite(vector).all():
            name = self.param_names[int(np.argmin(np.isfinite(vector)))]
            raise ValueError(f"Parameter {show(name)} is not finite.")
        return vector

    def _require_data(self) -> None:
        require_data(self.endog)
