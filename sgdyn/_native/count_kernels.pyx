"""Mass functions, tails, normalising sums and Laplace transforms of the count families."""

import numpy as np

from libc.math cimport INFINITY, NAN, erfc, expm1, fabs, floor, log, log1p, sqrt

from sgdyn._native.vecmath cimport Input, Output, vexp, vlog

cdef enum:
    TABULATED = 128  # most counts are smaller, so what depends on them alone is kept in a table
    SHORT_SUM = 24  # up to this count the lower tail is tried first, as it has few terms
    UNSERVED = 2  # in place of a tail's side, 0 or 1, until the tail has been computed

cdef double LEAST_COMPLEMENT = 1e-3  # a smaller upper tail is not taken as one minus the lower

include "counts/special.pxi"
include "counts/terms.pxi"
include "counts/negbin.pxi"
include "counts/series_terms.pxi"
include "counts/series_sums.pxi"
include "counts/series_means.pxi"
include "counts/series_rows.pxi"
include "counts/negbin_tails.pxi"
include "counts/tails.pxi"
include "counts/elementary.pxi"
include "counts/bracket.pxi"
include "counts/chain.pxi"
include "counts/inflation.pxi"
include "counts/chebyshev.pxi"
