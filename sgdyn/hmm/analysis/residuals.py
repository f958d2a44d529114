"""One-step-ahead quantile residuals, and checks on them."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtri

from sgdyn._base.parallel import single_threaded_blas, thread_map
from sgdyn._base.types import Floats, Integers
from sgdyn.hmm.components.likelihood import PanelLikelihood
from sgdyn.hmm.data.tiles import TiledPanel
from sgdyn.hmm.mle.clusters import find_clusters


def quantile_residuals(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return each step's normal scores under its forecast from the firm's earlier rows.

    If the model is right, a variable's residuals are independent standard normals.
    """
    filtered = likelihood.membership(values).filtered
    panel, emission = likelihood.panel, likelihood.emission
    residuals = np.empty((panel.n_steps, panel.n_variables))

    def fill(steps: Integers) -> None:
        forecast = likelihood.arrivals(values, filtered, steps).forecast
        rows = emission.inputs(values, panel, steps)
        expected = emission.expected(values, forecast, panel.controls[steps])
        # Working in the nearer tail keeps large positive residuals from rounding to infinity.
        side = np.where(rows[:, : panel.n_variables] > expected, -1, 1)
        tails = emission.tails(values, rows, side, seed=int(steps[0]))
        tail = np.einsum("nk,nkp->np", forecast, tails)
        residuals[steps] = side * ndtri(tail.clip(1e-300, 1 - 1e-16))

    chunks = likelihood.chunks()
    with single_threaded_blas(), thread_map(likelihood.n_jobs, len(chunks)) as mapper:
        list(mapper(fill, chunks))
    return residuals


def autocorrelation(panel: TiledPanel, residuals: Floats, lag: int) -> tuple[Floats, Integers]:
    """Return each variable's correlation with itself `lag` periods before, and its pairs."""
    same_firm = panel.firm_of_step[lag:] == panel.firm_of_step[:-lag]
    correlations, counts = np.full(residuals.shape[1], np.nan), []
    for j, column in enumerate(residuals.T):
        paired = same_firm & ~np.isnan(column[lag:] + column[:-lag])
        counts.append(np.count_nonzero(paired))
        if counts[-1] > 2:
            correlations[j] = np.corrcoef(column[lag:][paired], column[:-lag][paired])[0, 1]
    return correlations, np.array(counts)


def first_autocorrelation(likelihood: PanelLikelihood, values: Floats) -> Floats:
    """Return rows of each variable's residual autocorrelation, and of the pairs behind it."""
    # So many steps give a correlation to about 0.005, which is enough for a note.
    likelihood = likelihood.sample(50_000, np.random.default_rng(0))
    return np.array(autocorrelation(likelihood.panel, quantile_residuals(likelihood, values), 1))


def _normality_pvalues(
    panel: TiledPanel, frame: pd.DataFrame, moments: pd.DataFrame, clustered: bool
) -> Floats:
    """Return Jarque and Bera's p-values, with each moment's variance widened by clustering."""
    parts = np.array([moments["skew"] ** 2 / 6, moments["excess_kurtosis"] ** 2 / 24])
    parts *= frame.count().to_numpy()
    if clustered:
        scores = (frame - moments["mean"]) / moments["std"]
        squares, starts = scores * scores, find_clusters(panel).starts
        # A row's part in the skewness and in the kurtosis, net of the fitted mean and variance
        by_row = scores * (squares - 3), squares * (squares - 6)
        for part, terms in zip(parts, by_row, strict=True):
            centred = (terms - terms.mean()).fillna(0).to_numpy()
            sums = np.add.reduceat(centred, starts)
            part /= np.maximum((sums**2).sum(axis=0) / (centred**2 + 1e-300).sum(axis=0), 1)
    return chdtrc(2, parts.sum(axis=0))


def diagnose(
    panel: TiledPanel, residuals: Floats, variables: pd.Index, clustered: bool
) -> pd.DataFrame:
    """Return each variable's moments, Jarque and Bera's test, and its first autocorrelation."""
    frame = pd.DataFrame(residuals, columns=variables, copy=False)
    correlation, pairs = autocorrelation(panel, residuals, 1)
    moments = pd.DataFrame(
        {
            "mean": frame.mean(),
            "std": frame.std(),
            "skew": frame.skew(),
            "excess_kurtosis": frame.kurt(),
        }
    )
    return moments.assign(
        normality_pvalue=_normality_pvalues(panel, frame, moments, clustered),
        autocorrelation=correlation,
        autocorrelation_pvalue=chdtrc(1, pairs * correlation**2),
    )
