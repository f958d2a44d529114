"""Small matrices, by calls that cost less than the checks around scipy's own."""

import math

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from sgdyn._base.types import Floats


def block_diag(*blocks: Floats) -> Floats:
    """Set matrices along a diagonal."""
    whole = np.zeros((sum(len(each) for each in blocks), sum(each.shape[1] for each in blocks)))
    row = column = 0
    for block in blocks:
        whole[row : row + len(block), column : column + block.shape[1]] = block
        row, column = row + len(block), column + block.shape[1]
    return whole


def is_definite(matrix: Floats, least: float) -> bool:
    """Tell whether all of a symmetric matrix's eigenvalues are above `least`."""
    factor, failed = dpotrf(matrix - least * np.eye(len(matrix)))
    return not failed and math.isfinite(factor[-1, -1])


def definite_inverse(matrix: Floats, least_share: float = 0.0) -> Floats | None:
    """Invert a symmetric matrix, or return None if it is not positive definite.

    No pivot may be under `least_share` of the largest element of the diagonal.
    """
    factor, failed = dpotrf(matrix)
    if failed or not factor.diagonal().min() ** 2 > least_share * matrix.diagonal().max():
        return None
    root = dtrtri(factor)[0]
    return root @ root.T
