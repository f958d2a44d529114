"""statsmodels' result of testing hypotheses one by one, with each row named after its own."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults

from sgdyn._base.checks import require_alpha
from sgdyn._base.tables import Table
from sgdyn._base.tables.estimates import estimates_table
from sgdyn._base.types import Floats


class TTest(ContrastResults):
    """A t or z test of each hypothesis, with the attributes of statsmodels' ``ContrastResults``.

    Attributes
    ----------
    c_names : list of str
        The hypotheses, such as "a - b = 0". `effect` is the estimate of their left sides.
    """

    def __init__(self, test: ContrastResults, hypotheses: Sequence[str]) -> None:
        self.__dict__.update(vars(test))
        self._test, self.c_names = test, list(hypotheses)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the limits of `effect`, one row a hypothesis."""
        return self._test.conf_int(alpha)

    def summary(
        self, xname: Sequence[str] | None = None, alpha: float = 0.05, title: str | None = None
    ) -> Table:
        """Return the tests as a table.

        Parameters
        ----------
        xname : list of str, optional
            Labels in place of the hypotheses.
        alpha : float, default 0.05
            The intervals have level 1 - alpha.
        title : str, optional
        """
        require_alpha(alpha)
        columns = [self.effect, self.sd, self.statistic, self.pvalue, *self.conf_int(alpha).T]
        frame = pd.DataFrame(
            np.column_stack([np.ravel(column) for column in columns]),
            self.c_names if xname is None else xname,
            ["estimate", "std_err", "statistic", "pvalue", "lower", "upper"],
        )
        title = "Tests of linear hypotheses" if title is None else title
        ratio = "t" if self.distribution == "t" else "z"
        return estimates_table(
            frame, title, "tests", heading="left side", ratio=ratio, alpha=alpha, folded={}
        )

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.summary().as_html()
