"""Tariff plans of US cellular duopolists."""

from pathlib import Path

import pandas as pd


def tariffs() -> pd.DataFrame:
    """Load the numbers of tariff plans offered in 592 US cellular duopoly markets.

    Returns
    -------
    DataFrame
        One row a market. ``incumbent`` and ``entrant`` count each carrier's plans, and
        ``year92`` is 1 for 1992 and 0 for 1984-88.

    Notes
    -----
    The rows expand the cross-tabulations in Tables 1 and 2 of Miravete (2009),
    "Multivariate Sarmanov Count Data Models". The blank cells of the 1992 table were placed
    from Table 1's margins, which give 71 pairs where Table 2 prints 72. That table's rows are
    taken as the incumbent, against its caption, because only that matches Table 3. The study's
    other covariates are not public.
    """
    return pd.read_csv(Path(__file__).with_name("tariffs.csv"))
