# exp and log of whole arrays.


cdef void exp_each(Py_ssize_t n, Input x, Output out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = INFINITY if x[i] > 709.0 else vexp(x[i])


def exponential(const double[::1] x):
    """Return exp(x), which numpy computes one at a time without AVX-512."""
    result = np.empty(x.shape[0])
    cdef double[::1] out = result
    if x.shape[0]:
        with nogil:
            exp_each(x.shape[0], &x[0], &out[0])
    return result


cdef void log_each(Py_ssize_t n, Input x, Output out) noexcept nogil:
    """Logarithms of numbers that are not huge; minus infinity at 0 and below."""
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = vlog(x[i]) if 1e-300 < x[i] < INFINITY else x[i] - INFINITY
