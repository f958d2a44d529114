# The pieces of saddle-point forms, which avoid the cancellation in the printed mass functions.

cdef extern from *:
    const double PI "3.14159265358979323846"  # standard C has no name for it

cdef struct Curve:
    double value
    double slope
    double curvature

cdef double STIRLING_FROM = 12.0  # seven terms of Stirling's series are exact from here on
cdef double[7] STIRLING_TERMS = [
    1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156
]


cdef inline Curve plus(Curve a, double times, Curve b) noexcept nogil:
    return Curve(
        a.value + times * b.value, a.slope + times * b.slope, a.curvature + times * b.curvature
    )


cdef inline Curve scaled(Curve a, double factor) noexcept nogil:
    return Curve(a.value * factor, a.slope * factor, a.curvature * factor)


cdef inline Curve shifted(Curve a, double amount) noexcept nogil:
    return Curve(a.value + amount, a.slope, a.curvature)


cdef inline Curve product(Curve a, Curve b) noexcept nogil:
    return Curve(
        a.value * b.value,
        a.slope * b.value + a.value * b.slope,
        a.curvature * b.value + 2.0 * a.slope * b.slope + a.value * b.curvature,
    )


cdef inline bint atanh_series_holds(double s) noexcept nogil:
    return s * s < 0.03  # its ten terms then leave out less than 1e-16


cdef inline double atanh_series(double s) noexcept nogil:
    """(atanh(s) - s) / s^3 for a small s."""
    cdef double z = s * s, z2 = z * z, z4 = z2 * z2
    cdef double low = (1.0 / 3 + z * (1.0 / 5)) + z2 * (1.0 / 7 + z * (1.0 / 9))
    cdef double mid = (1.0 / 11 + z * (1.0 / 13)) + z2 * (1.0 / 15 + z * (1.0 / 17))
    return low + z4 * (mid + z4 * (1.0 / 19 + z * (1.0 / 21)))


cdef inline double atanh_excess(double s, double ratio) noexcept nogil:
    """(atanh(s) - s) / s^3, given also ratio = (1 + s) / (1 - s)."""
    cdef double near = atanh_series(s), far = (0.5 * vlog(ratio) - s) / (s * s * s)
    return near if atanh_series_holds(s) else far


cdef inline Curve log1p_ratio(double x, double one_plus_x) noexcept nogil:
    """log(1 + x) / x and its derivatives, with no loss near 0 or -1."""
    cdef double w = 1.0 / (1.0 + one_plus_x), inverse = 1.0 / one_plus_x
    cdef double s = x * w
    cdef double excess = atanh_excess(s, one_plus_x)
    return Curve(
        2.0 * w * (1.0 + s * s * excess),
        -w * (inverse + 2.0 * s * w * excess),
        w * (inverse * inverse + 4.0 * w * w * excess),
    )


cdef struct LogSum:  # of two terms that are given by their logarithms
    double larger  # logarithm
    double excess  # of the sum's logarithm over that
    double first_share
    double second_share


cdef inline LogSum add_logs(double first, double second) noexcept nogil:
    """Either term, or both, may be zero."""
    cdef double larger = max(first, second), finite = max(larger, -1e300)
    cdef double a = vexp(first - finite), b = vexp(second - finite)
    cdef double odds = a * b, share = 1.0 / (1.0 + odds)  # one of the two is 1
    return LogSum(larger, odds * log1p_ratio(odds, 1.0 + odds).value, a * share, b * share)


cdef inline Curve stirling_error(double t) noexcept nogil:
    """The error of Stirling's formula for log(x!), in t = 1 / x, for x >= STIRLING_FROM."""
    cdef double value = 0.0, slope = 0.0, curvature = 0.0, z = t * t
    cdef int k
    for k in range(6, 0, -1):
        value = value * z + STIRLING_TERMS[k]
        slope = slope * z + (2 * k + 1) * STIRLING_TERMS[k]
        curvature = curvature * z + (2 * k + 1) * (2 * k) * STIRLING_TERMS[k]
    return Curve(t * (STIRLING_TERMS[0] + z * value), STIRLING_TERMS[0] + z * slope, t * curvature)


cdef inline Curve large_log_peak(double x, double log_circle) noexcept nogil:
    """`log_peak` from STIRLING_FROM on, given log(2 pi x)."""
    cdef double t = 1.0 / x
    cdef Curve error = stirling_error(t)
    return Curve(
        -error.value - 0.5 * log_circle,
        t * (t * error.slope - 0.5),
        t * t * (0.5 - t * (2.0 * error.slope + t * error.curvature)),
    )


cdef Curve log_peak(double x) noexcept nogil:
    """x log(x) - x - log(x!), the log Poisson mass at its own mean, and its derivatives."""
    if x == 0.0:
        return Curve(0.0, 0.0, 0.0)
    cdef double raised = x, product = 1.0, harmonic = 0.0, squares = 0.0, t
    cdef int steps = 0
    while raised < STIRLING_FROM:
        steps += 1
        raised = x + steps
        t = 1.0 / raised
        product *= raised * (1.0 / (x + STIRLING_FROM))
        harmonic += t
        squares += t * t
    t = 1.0 / raised
    cdef Curve peak = large_log_peak(raised, vlog(2.0 * PI * raised))
    cdef double shrink
    if steps:
        shrink = vlog(x * t)
        peak.value += x * shrink + vlog(product) + steps * (1.0 + vlog((x + STIRLING_FROM) * t))
        peak.slope += shrink + harmonic
        peak.curvature += 1.0 / x - t - squares
    return peak
