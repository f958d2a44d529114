"""The hidden Markov model's EM iterations and Gibbs sweeps: one translation unit, in parts."""

import numpy as np

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, exp, lgamma, log, log1p, sqrt
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset
from numpy.random cimport bitgen_t
from numpy.random.c_distributions cimport (
    binomial_t,
    random_chisquare,
    random_multinomial,
    random_standard_exponential,
    random_standard_gamma,
    random_standard_normal,
    random_standard_uniform,
)
from scipy.linalg.cython_blas cimport dgemm
from scipy.special.cython_special cimport gammaincc, gammaln, ndtri, psi

from sgdyn._native.vecmath cimport Bits, Input, Output, exp_in_range, vlog

include "hmm/layout.pxi"
include "hmm/linalg.pxi"
include "hmm/sums.pxi"
include "hmm/queues.pxi"
include "hmm/streams.pxi"
include "hmm/emission.pxi"
include "hmm/distances.pxi"
include "hmm/missing.pxi"
include "hmm/normal.pxi"
include "hmm/shift.pxi"
include "hmm/switching.pxi"
include "hmm/student.pxi"
include "hmm/tabulated.pxi"
include "hmm/margins.pxi"
include "hmm/count_laws.pxi"
include "hmm/dependent_counts.pxi"
include "hmm/transitions.pxi"
include "hmm/stationary.pxi"
include "hmm/logit.pxi"
include "hmm/logit_draws.pxi"
include "hmm/ends.pxi"
include "hmm/steps.pxi"
include "hmm/engine.pxi"
include "hmm/passes.pxi"
include "hmm/logs.pxi"
include "hmm/climb.pxi"
include "hmm/runs.pxi"
include "hmm/sampler.pxi"
include "hmm/categorical.pxi"
include "hmm/joint.pxi"
include "hmm/information.pxi"
include "hmm/mixtures.pxi"
include "hmm/histories.pxi"
