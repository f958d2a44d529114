"""Normal and gamma probabilities that keep their relative accuracy far in the tails."""

import numpy as np

from libc.math cimport INFINITY, M_PI, NAN, fabs, log, log1p, sqrt

from sgdyn._native.vecmath cimport vexp, vlog

include "tails/normal.pxi"
include "tails/rectangle_series.pxi"
include "tails/rectangle_quadrature.pxi"
include "tails/rectangle_rows.pxi"
include "tails/boxes.pxi"
