"""The part of statsmodels' results contract that both models meet in the same way."""

import copy
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from statsmodels.base.model import GenericLikelihoodModelResults, LikelihoodModelResults
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base import saving
from sgdyn._base.checks import require_alpha
from sgdyn._base.formula_engine import linear_constraints
from sgdyn._base.linear_text import read_linear, spell_linear, unknown_name
from sgdyn._base.model import unsupported
from sgdyn._base.summary import Summary
from sgdyn._base.t_test import TTest
from sgdyn._base.tables.columns import FitColumns, PlugIn
from sgdyn._base.types import Floats
from sgdyn._base.wald_test import WaldTest


class Results(GenericLikelihoodModelResults):
    """Estimates as labelled pandas objects, with Wald tests and lasting storage.

    A subclass provides `_covariance`, `summary`, `_state` and `_from_state`, and names its stored
    kind in the class statement: ``class Mine(Results, kind="mine")``.
    """

    _kind: ClassVar[str]
    # The class of the model, which sets this itself, so that no result need import its model.
    model_class: ClassVar[Any]
    # Cached attributes that need the data, and that `summary` needs once the data are gone. They
    # are saved under their names without the underscore, if they have been computed.
    _KEPT_WITHOUT_DATA: ClassVar[tuple[str, ...]] = ()
    # Those of them that are named tuples, and their classes. They are saved as dictionaries.
    _RECORDS: ClassVar[dict[str, Any]] = {}
    cov_type = "nonrobust"
    scale = 1.0

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls._kind = kind
            saving.KINDS[kind] = cls

    def __init__(self, model: Any, params: Floats) -> None:
        self.model = model
        self.params = pd.Series(params, model.param_names)
        self.nobs = model.nobs
        self.df_model = model.df_model
        self.df_resid = model.df_resid
        self._use_t = False
        self._cache: dict[str, Any] = {}

    @cached_property
    def _covariance(self) -> Floats:
        raise NotImplementedError

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """The covariance matrix of the estimates."""
        return pd.DataFrame(self._covariance, self.params.index, self.params.index)

    @property
    def df_modelwc(self) -> int:
        """The number of free parameters."""
        return len(self.params)

    @property
    def bse(self) -> pd.Series:
        """Standard errors."""
        return pd.Series(np.sqrt(np.diag(self._covariance)), self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        """Estimates over their standard errors."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of `tvalues`, from the normal distribution."""
        return 2 * ndtr(-self.tvalues.abs())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return intervals for the parameters.

        Parameters
        ----------
        alpha : float, default 0.05
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
            The lower limit in column 0 and the upper in column 1, as in statsmodels.
        """
        require_alpha(alpha)
        return pd.DataFrame(np.column_stack(self._limits(alpha)), self.params.index)

    def _limits(self, alpha: float) -> tuple[Floats, Floats]:
        margin = ndtri(1 - alpha / 2) * self.bse.to_numpy()
        return self.params.to_numpy() - margin, self.params.to_numpy() + margin

    def cov_params(self, *args: Any, **kwargs: Any) -> Any:
        """Return the covariance matrix of the estimates; arguments are as in statsmodels."""
        if not (args or kwargs):
            return self.normalized_cov_params
        return self._on_arrays().cov_params(*args, **kwargs)

    def t_test(self, r_matrix: Any, *args: Any, **kwargs: Any) -> ContrastResults:
        """Test linear hypotheses one by one, as in statsmodels, under any printed name."""
        test = self._on_arrays().t_test(self._restrictions(r_matrix), *args, **kwargs)
        return self._labelled(test, r_matrix)

    def _labelled(self, test: ContrastResults, hypotheses: Any) -> TTest:
        """Name each row of a t test after its hypothesis."""
        names, given = list(self.params.index), self._restrictions(hypotheses)
        if isinstance(given, tuple):  # R and q, where q may be a column or one number for all
            given = given[0], np.resize(given[1], np.size(test.effect))
        rows = zip(*linear_constraints(given, names), strict=True)
        return TTest(test, [spell_linear(row, value, names) for row, value in rows])

    def wald_test(self, r_matrix: Any, *args: Any, **kwargs: Any) -> ContrastResults:
        """Test linear hypotheses jointly, as in statsmodels, under any printed name."""
        if len(args) < 5:  # statsmodels 0.14 warns unless its sixth argument is given
            kwargs.setdefault("scalar", True)
        test = self._on_arrays().wald_test(self._restrictions(r_matrix), *args, **kwargs)
        return WaldTest.of(test, r_matrix)

    def _on_arrays(self) -> LikelihoodModelResults:
        plain = LikelihoodModelResults(self.model, self.params.to_numpy(), self._covariance)
        plain.df_resid = self.df_resid
        return plain

    def _restrictions(self, hypotheses: Any) -> Any:
        """Read hypotheses that are given as text."""
        if isinstance(hypotheses, list) and all(isinstance(item, str) for item in hypotheses):
            hypotheses = ", ".join(hypotheses)
        if not isinstance(hypotheses, str):
            return hypotheses
        try:
            return read_linear(hypotheses, list(self.params.index))
        except SyntaxError as error:
            names = list(self.params.index)
            hint = unknown_name(hypotheses, names) or f"One of them is {names[-1]!r}."
            raise ValueError(
                f"Cannot read the hypothesis {hypotheses!r}. It must be linear in the names of "
                f"`params`. {hint}"
            ) from error

    def summary2(self, *args: Any, **kwargs: Any) -> Summary:
        """Return the same tables as `summary`."""
        return self.summary(*args, **kwargs)

    def table(self, name: str, alpha: float = 0.05) -> pd.DataFrame:
        """Return one of the summary's tables as labelled numbers.

        Nothing is rounded or folded away. Its ``to_csv`` and ``to_excel`` keep names as text.

        Parameters
        ----------
        name : str
            One of ``summary().table_names``.
        alpha : float, default 0.05
            The intervals have level 1 - alpha.

        Returns
        -------
        DataFrame
        """
        return self.summary(alpha=alpha).table(name)

    def paper_columns(self, which: str | None, alpha: float, /, **options: Any) -> FitColumns:
        """Return the numbers that `sgdyn.table` sets side by side.

        :meta private:
        """
        raise NotImplementedError

    def to_list(self) -> list[PlugIn]:
        """Return a model for each column of a table, which is how ``maketables.ETable`` asks.

        Each meets maketables' plug-in protocol. A count model has one for each count.
        """
        fit = self.paper_columns("coefficients", 0.05)
        return [PlugIn(fit, column) for column in fit.columns]

    def _estimates(self, alpha: float) -> pd.DataFrame:
        """Return the parameters, each with its error, test of zero and interval."""
        lower, upper = self._limits(alpha)
        columns = {"estimate": self.params, "std_err": self.bse, "statistic": self.tvalues}
        return pd.DataFrame(columns | {"pvalue": self.pvalues, "lower": lower, "upper": upper})

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    bootstrap = get_nlfun = initialize = unsupported
    t_test_pairwise = wald_test_terms = unsupported

    def save(self, fname: saving.File, remove_data: bool = False) -> None:
        """Save the result, for `sgdyn.load`.

        Parameters
        ----------
        fname : str, path or binary file
        remove_data : bool, default False
            Store no row of the data. The result in memory keeps its own.
        """
        result = self
        if remove_data:
            result = copy.copy(self)
            result.remove_data()
        saving.save(result, fname)

    @classmethod
    def load(cls, fname: saving.File) -> Self:
        """Load a saved result; see `sgdyn.load`."""
        return saving.load(fname)

    def remove_data(self) -> None:
        """Drop every row of the data. The estimates and ``summary()`` remain."""
        if self.model.endog is None:
            return
        self._drop_data()
        # Other results may share the model.
        self.model = self.model.without_data()
        self._cache = {}

    def _drop_data(self) -> None:
        """Compute what `summary` needs from the data, then forget this object's own rows."""
        for name in self._KEPT_WITHOUT_DATA:
            getattr(self, name)

    def _computed(self) -> dict[str, Any]:
        """Return those of `_KEPT_WITHOUT_DATA` that are known so far."""
        return {name: vars(self)[name] for name in self._KEPT_WITHOUT_DATA if name in vars(self)}

    def _state(self) -> saving.State:
        """Return all that `restore` needs, as arrays, strings, numbers and pandas objects."""
        computed = {
            name.lstrip("_"): value._asdict() if name in self._RECORDS and value else value
            for name, value in self._computed().items()
        }
        return {"model": self.model.to_saved(), "computed": computed}

    @classmethod
    def restore(cls, version: int, state: saving.State) -> Self:
        """Rebuild a result from its saved state, in any format so far.

        :meta private:
        """
        state = cls._from_format_1(state) if version == 1 else state
        result = cls._from_state(state)
        for name in cls._KEPT_WITHOUT_DATA:
            if (key := name.lstrip("_")) in state["computed"]:
                value, record = state["computed"][key], cls._RECORDS.get(name)
                setattr(result, name, record(**value) if record and value else value)
        return result

    @classmethod
    def _from_state(cls, state: saving.State) -> Self:
        """Undo `_state`, but for the cached values. `model_class.from_saved` gives the model."""
        raise NotImplementedError

    @classmethod
    def _from_format_1(cls, state: saving.State) -> saving.State:
        """Return a state of format 1 in today's format, with the numbers and meaning it had."""
        return state

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.rebuild, (saving.FORMAT_VERSION, self._kind, saving.encode(self._state()))
