"""Joint regression for counts, with Sarmanov dependence."""

from sgdyn.sarmanov.bootstrap import SarmanovBootstrap
from sgdyn.sarmanov.model import SarmanovCount
from sgdyn.sarmanov.results import SarmanovResults

__all__ = ["SarmanovBootstrap", "SarmanovCount", "SarmanovResults"]
