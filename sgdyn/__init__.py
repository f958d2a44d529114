"""Strategic group dynamics and joint count models for the study of competition."""

from sgdyn import datasets

__all__ = ["datasets"]
