"""What a joint count summary is made from."""

from dataclasses import dataclass
from typing import Any

from sgdyn._base.types import Floats
from sgdyn._base.uncertainty import Uncertainty
from sgdyn.counts.fit.dependence import Dependence
from sgdyn.sarmanov.data.count_spec import CountSpec
from sgdyn.sarmanov.inference.fit_record import DeltaMethod, FitRecord


@dataclass(frozen=True)
class Findings:
    """All that a summary shows."""

    spec: CountSpec
    fit: FitRecord
    uncertainty: Uncertainty  # of the parameters
    carry: DeltaMethod  # gives that of a function of them
    correlations: Uncertainty | None  # of the pairs' average correlations, after a bootstrap
    dependence: Dependence
    residual_correlations: Floats  # shape (pairs,)
    error_facts: dict[str, Any]  # the first table's lines on the standard errors
    fit_facts: dict[str, Any]  # and on the likelihood and its test
    error_notes: list[str]
    count_loglikes: Floats | None = None  # each count's own log-likelihood
