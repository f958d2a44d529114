"""Joint regression for counts, with Sarmanov dependence."""

from sgdyn.sarmanov.model import SarmanovCount
from sgdyn.sarmanov.results import SarmanovResults

__all__ = ["SarmanovCount", "SarmanovResults"]
