"""Wald tests on a clustered covariance, referred to Student's and Hotelling's distributions."""

from typing import Any

import numpy as np
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.types import Floats
from sgdyn._base.wald_test import hotelling_df
from sgdyn.hmm.mle.covariance import Covariance


class Restrictions(LikelihoodModelResults):
    """statsmodels' tests of a group model, from the covariance of the restrictions alone."""

    # statsmodels refuses to test unless this name, or a whole matrix, is there.
    cov_params_default = None

    def __init__(self, model: Any, params: Floats, of_values: Covariance) -> None:
        super().__init__(model, params)
        self.df_resid, self._of_values = model.df_resid, of_values
        self._free, self._units = model.spec.parameters.free, model.spec.parameters.units

    def _on_values(self, matrix: Floats) -> Floats:
        rows = np.zeros((len(matrix), len(self._of_values.variances)))
        rows[:, self._free] = matrix * self._units
        return rows

    def whole_covariance(self) -> Floats:
        """Return the parameters' covariance matrix."""
        matrix = self._of_values.among(self._free)
        matrix *= self._units
        matrix *= self._units[:, None]
        return matrix

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: Any = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Any:
        """Return what statsmodels does, with no whole matrix if only `r_matrix` is given."""
        if np.ndim(r_matrix) == 2 and all(each is None for each in (column, scale, cov_p, other)):
            rows = self._on_values(np.asarray(r_matrix))
            return self._of_values.times(rows) @ rows.T
        plain = LikelihoodModelResults(self.model, self.params, self.whole_covariance())
        return plain.cov_params(r_matrix, column, scale, cov_p, other)

    def variance_shares(self, matrix: Floats) -> Floats:
        """Return each value's share in the variance of each restriction, were they independent."""
        parts = self._on_values(matrix) ** 2 * np.nan_to_num(self._of_values.variances)
        return parts / np.maximum(parts.sum(axis=1, keepdims=True), 1e-300)


def joint_test(gaps: Floats, covariance: Floats, restrictions: int, df: float) -> ContrastResults:
    """Test that some estimated gaps are all 0, by Wald's statistic over its restrictions.

    The covariance has `df` degrees of freedom.
    """
    if df < restrictions - 1e-9:
        raise ValueError(
            f"A joint test of {restrictions} restrictions needs more firms than that, and these "
            f"estimates rest on about {df + 1:.0f}. Test fewer at once."
        )
    if np.isnan(covariance).any():
        raise ValueError("The estimates are not at a maximum, so they have no tests.")
    # In standard errors, so that no variable's units decide the rank
    errors = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    inverse = np.linalg.pinv(covariance / np.outer(errors, errors), 1e-12, hermitian=True)
    statistic = float(gaps / errors @ inverse @ (gaps / errors) / restrictions)
    denominator = hotelling_df(restrictions, df)
    return ContrastResults(F=statistic, df_num=int(restrictions), df_denom=denominator)


def as_wald(test: ContrastResults) -> ContrastResults:
    """Return an F test with the same p-value, but with Wald's statistic itself."""
    wald = ContrastResults()
    wald.distribution, wald.statistic = "Hotelling", test.fvalue * test.df_num
    # statsmodels keeps the restrictions of a Wald test under this name.
    wald.pvalue, wald.df_denom = test.pvalue, test.df_num
    return wald
