# Double Poisson weights, exp(base(y) - theta * deviance(y, mu)), where base(y) is log_peak(y)
# for Efron's form and log_peak(theta y) for the Stirling form. The index is theta log(mu), which
# stays finite as theta goes to 0. Derivatives in theta hold it fixed and omit what is free of y.

cdef struct Term:
    double count
    double log_count
    double base
    double slope  # of the log weight, in theta
    double curvature

cdef struct Series:
    double theta
    bint stirling
    Term[TABULATED] table


cdef Term compute_term(const Series* series, double y) noexcept nogil:
    cdef double log_count = vlog(y) if y > 0.0 else 0.0
    cdef Curve peak = log_peak(series.theta * y if series.stirling else y)
    cdef double stretch = y if series.stirling else 0.0
    return Term(
        y, log_count, peak.value,
        y - y * log_count + stretch * peak.slope, stretch * stretch * peak.curvature,
    )


cdef void start_series(Series* series, double theta, bint stirling) noexcept nogil:
    series.theta, series.stirling = theta, stirling
    cdef int y
    for y in range(TABULATED):
        series.table[y] = compute_term(series, y)


cdef inline Term whole_term(const Series* series, double y) noexcept nogil:
    return series.table[<int>y] if 0.0 <= y < TABULATED else compute_term(series, y)


cdef inline double deviance(
    double y, double log_y, double index, double mu, double theta
) noexcept nogil:
    """theta (y log(y / mu) - y + mu), right even where mu has underflowed."""
    cdef double s = (y - mu) / (y + mu)
    cdef double near = theta * s * ((y - mu) + 2.0 * y * s * s * atanh_series(s))
    cdef double far = y * (theta * log_y - index) - theta * (y - mu)
    return near if atanh_series_holds(s) else far


cdef void subtract_deviances(
    Py_ssize_t n, Input counts, Input log_counts, Input index, double theta, Output log_weights
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        log_weights[i] -= deviance(
            counts[i], log_counts[i], index[i], vexp(index[i] / theta), theta
        )


def series_log_weights(
    const double[::1] counts, const double[::1] index, double theta, bint stirling
):
    """Return three rows: each count's log weight, and its two derivatives in theta."""
    cdef Py_ssize_t i, n = index.shape[0]
    cdef Series series
    cdef Term term
    result = np.empty((4, n))
    cdef double[:, ::1] out = result
    with nogil:
        start_series(&series, theta, stirling)
        for i in range(n):
            term = whole_term(&series, counts[i])
            out[0, i], out[1, i], out[2, i] = term.base, term.slope, term.curvature
            out[3, i] = term.log_count
        subtract_deviances(n, &counts[0], &out[3, 0], &index[0], theta, &out[0, 0])
    return result[:3]
