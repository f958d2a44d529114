# The part of a log mass that is free of the mean, for each form of weight.
#
# A series weight is exp(base(y) - theta * deviance(y, mu)), where base(y) is log_peak(y) for
# Efron's double Poisson, log_peak(theta y) for its Stirling form and theta log_peak(y) for the
# Conway-Maxwell-Poisson. The index is theta log(mu), which stays finite as theta goes to 0.
# Derivatives in theta hold it fixed and omit what is free of y.

cdef enum:
    EFRON_FORM
    STIRLING_FORM
    CONWAY_FORM
    NEGBIN_FORM

EFRON, STIRLING, CONWAY, NEGBIN = EFRON_FORM, STIRLING_FORM, CONWAY_FORM, NEGBIN_FORM

cdef struct Term:
    double count
    double log_count
    double base
    double slope  # of the log weight, in the dispersion
    double curvature

cdef struct Series:
    double theta  # the dispersion, which may change from row to row
    int form
    Term[TABULATED] table
    double[TABULATED] table_theta  # the dispersion for which each entry holds

cdef double[TABULATED] WHOLE_PEAKS, WHOLE_LOGS
WHOLE_PEAKS[:] = [log_peak(whole).value for whole in range(TABULATED)]
WHOLE_LOGS[:] = [vlog(max(whole, 1)) for whole in range(TABULATED)]


cdef Curve negbin_count_term(double y, double alpha) noexcept nogil:
    """The log mass at y when the mean is y too, and its derivatives in alpha."""
    cdef double shrink = 1.0 / (1.0 + alpha * y), size
    cdef double peak = log_peak(y).value, spread = log1p(alpha * y), slope = y * shrink
    cdef Curve alone, joined
    if alpha * STIRLING_FROM <= 1.0:
        alone, joined = stirling_error(alpha), stirling_error(alpha * shrink)
        return Curve(
            peak - 0.5 * spread + joined.value - alone.value,
            -0.5 * slope + joined.slope * shrink * shrink - alone.slope,
            0.5 * slope * slope - alone.curvature
            + shrink * shrink * (joined.curvature * shrink * shrink - 2.0 * slope * joined.slope),
        )
    size = 1.0 / alpha
    alone, joined = log_peak(size), log_peak(size + y)
    return Curve(
        peak - spread + alone.value - joined.value,
        -slope - size * size * (alone.slope - joined.slope),
        slope * slope + size * size * size * (
            2.0 * (alone.slope - joined.slope) + size * (alone.curvature - joined.curvature)
        ),
    )


cdef inline Term peak_term(
    const Series* series, double y, double log_y, double peak
) noexcept nogil:
    """The term of Efron's or Conway's form, which costs nothing once the peak is known."""
    if series.form == CONWAY_FORM:
        return Term(y, log_y, series.theta * peak, y - y * log_y + peak, 0.0)
    return Term(y, log_y, peak, y - y * log_y, 0.0)


cdef Term compute_term(const Series* series, double y) noexcept nogil:
    cdef double log_count = vlog(y) if y > 0.0 else 0.0
    cdef double slope = y - y * log_count
    cdef Curve curve
    if series.form == NEGBIN_FORM:
        curve = negbin_count_term(y, series.theta)
        return Term(y, log_count, curve.value, curve.slope, curve.curvature)
    if series.form == STIRLING_FORM:
        curve = log_peak(series.theta * y)
        return Term(y, log_count, curve.value, slope + y * curve.slope, y * y * curve.curvature)
    return peak_term(series, y, log_count, log_peak(y).value)


cdef inline bint is_tabulated(double y) noexcept nogil:
    return 0.0 <= y < TABULATED and y == <int>y


cdef void start_series(Series* series, int form) noexcept nogil:
    series.form = form
    cdef int y
    for y in range(TABULATED):
        series.table_theta[y] = NAN


cdef inline Term term_at(Series* series, double y) noexcept nogil:
    if not is_tabulated(y):
        return compute_term(series, y)
    if series.form == EFRON_FORM or series.form == CONWAY_FORM:
        return peak_term(series, y, WHOLE_LOGS[<int>y], WHOLE_PEAKS[<int>y])
    if series.table_theta[<int>y] != series.theta:
        series.table[<int>y], series.table_theta[<int>y] = compute_term(series, y), series.theta
    return series.table[<int>y]
