"""Joint tests: statsmodels' result as a table, and their distribution under few clusters."""

from typing import Any, Self

import numpy as np
from scipy.special import fdtri, fdtridfd
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.summary import PrintsSummary, Summary
from sgdyn._base.tables import hypothesis_table

# The F distribution that stands for Hotelling's has the same critical value at this level.
_MATCHED_LEVEL = 0.95


def hotelling_df(restrictions: int, df: float) -> float:
    """Return the denominator of the F distribution for Wald's statistic over its restrictions.

    With a covariance that has `df` degrees of freedom the statistic is about Hotelling's, whose
    tail is far heavier than the chi-square's once the restrictions are not few beside `df`.
    """
    spare = df - restrictions + 1
    critical = fdtri(restrictions, spare, _MATCHED_LEVEL) * df / spare
    return float(df if restrictions == 1 else fdtridfd(restrictions, _MATCHED_LEVEL, critical))


class WaldTest(PrintsSummary, ContrastResults):
    """A chi-square or F test, with the attributes of statsmodels' ``ContrastResults``."""

    hypothesis: str

    @classmethod
    def of(cls, test: ContrastResults, hypotheses: Any) -> Self:
        """Copy a test, and name it after its hypotheses if they were given as text.

        :meta private:
        """
        printed = object.__new__(cls)
        printed.__dict__.update(vars(test))
        texts = hypotheses if isinstance(hypotheses, list) else [hypotheses]
        is_text = all(isinstance(text, str) for text in texts)
        printed.hypothesis = ", ".join(texts) if is_text else "all restrictions"
        return printed

    def __str__(self) -> str:
        return repr(self)

    def summary(self) -> Summary:
        """Return the test as a table."""
        row = {"statistic": np.squeeze(self.statistic)[()], "pvalue": np.squeeze(self.pvalue)[()]}
        # statsmodels keeps a chi-square's degrees of freedom in `df_denom`.
        is_f = self.distribution == "F"
        row |= {"df_num": self.df_num, "df_denom": self.df_denom} if is_f else {"df": self.df_denom}
        return Summary([hypothesis_table({self.hypothesis: row}, "Wald test", self.distribution)])
