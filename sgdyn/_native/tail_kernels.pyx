"""Normal and gamma probabilities that keep their relative accuracy far in the tails."""

import numpy as np

from libc.math cimport INFINITY, NAN, exp, expm1, fabs, floor, fma, log, log1p, log2, sin, sqrt

from sgdyn._native.vecmath cimport Input, Output, vexp, vlog

include "counts/special.pxi"
include "tails/gauss_rules.pxi"
include "tails/normal.pxi"
include "tails/rectangle_series.pxi"
include "tails/rectangle_quadrature.pxi"
include "tails/rectangle_rows.pxi"
include "tails/latent_ends.pxi"
include "tails/boxes.pxi"
include "tails/jets.pxi"
include "tails/gamma_tails.pxi"
include "tails/renewal.pxi"
include "tails/gamma_count.pxi"
include "tails/waiting_time.pxi"
