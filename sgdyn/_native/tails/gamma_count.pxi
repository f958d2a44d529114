# The gamma-count mass function and its cumulants, as jets in log(mu) and the shape a.

cdef enum:
    KEPT_PEAKS = 64  # most counts are smaller, so their `shape_peak` is kept between rows

cdef double SMALLEST_SHAPE = 1e-8  # the longest run of counts bounds the cost down to here
# Shares of a tail that one count holds. Below the first, two tails would cancel in their
# difference. Below the second, their slopes give it to rounding error with no point between them.
cdef double THIN_SHARE = 0.01, THINNEST_SHARE = 3e-4

cdef struct GammaCount:
    double shape
    double x  # a mu
    # The last mass's two tails, since the next count needs one of them.
    double count
    bint upper
    Jet[2] tails  # as `log_tail` gives them
    # Rows with one shape meet the same few s again and again.
    double[KEPT_PEAKS] peak_shapes
    Curve[KEPT_PEAKS] peaks

# Sums over the counts other than `center`, of (count - center)^k times the mass over its mass.
cdef struct CountSums:
    double rate
    double center
    Jet log_central_mass
    Jet[3] powers


cdef inline void forget_peaks(GammaCount* law) noexcept nogil:
    cdef int slot
    for slot in range(KEPT_PEAKS):
        law.peak_shapes[slot] = NAN


cdef inline void start_law(GammaCount* law, double log_mu, double shape) noexcept nogil:
    law.shape, law.x, law.count, law.upper = shape, shape * exp(log_mu), NAN, False


cdef inline Jet log_arrival_tail(GammaCount* law, double n, bint upper) noexcept nogil:
    """The log chance that arrival n comes in time, or with `upper` not, as a jet of `log_tail`."""
    cdef double s = law.shape * n
    cdef int slot = <int>n if 0.0 <= n < KEPT_PEAKS else 0
    if law.peak_shapes[slot] != s:
        law.peak_shapes[slot], law.peaks[slot] = s, shape_peak(s)
    return log_tail(s, law.x, upper, law.peaks[slot])


cdef inline Jet in_parameters(GammaCount* law, double n, Jet tail) noexcept nogil:
    """Carry the tail of arrival n over to log(mu) and the shape."""
    cdef double s = law.shape * n, inverse = 1.0 / law.shape
    cdef double by_log_shape = n * tail.by_log_shape + inverse * tail.by_log_log
    return Jet(
        # The rounding of a large s would show in the difference between neighbours.
        tail.value + tail.by_shape * fma(law.shape, n, -s),
        tail.by_log,
        n * tail.by_shape + inverse * tail.by_log,
        tail.by_log_log,
        by_log_shape,
        n * (n * tail.by_shape_shape + inverse * tail.by_log_shape)
        + inverse * (by_log_shape - inverse * tail.by_log),
    )


cdef inline double integrate_slope(GammaCount* law, bint from_ends) noexcept nogil:
    """The difference of the two log `tails`, by the trapezoid or Simpson's rule.

    The slope's own slopes at the ends raise each rule's order by two.
    """
    cdef double a = law.shape, middle = a * (law.count + 0.5)
    cdef double ends = law.tails[0].by_shape + law.tails[1].by_shape
    cdef double bend = a * (law.tails[0].by_shape_shape - law.tails[1].by_shape_shape)
    if from_ends:
        return a * (ends / 2.0 + bend / 12.0)
    cdef double slope = log_tail(middle, law.x, law.upper, shape_peak(middle)).by_shape
    return a * (14.0 * ends + 32.0 * slope + bend) / 60.0


cdef Jet log_mass(GammaCount* law, double count) noexcept nogil:
    """The log mass, which is smooth between the counts too."""
    if count < 0.0:
        return undefined()
    if count == 0.0:
        return in_parameters(law, 1.0, log_arrival_tail(law, 1.0, True))
    cdef bint upper = upper_is_smaller(law.shape * (count + 0.5), law.x)
    cdef Jet this, following
    if upper == law.upper and count == law.count + 1.0:
        this = law.tails[1]
    else:
        this = log_arrival_tail(law, count, upper)
    if upper == law.upper and count == law.count - 1.0:
        following = law.tails[0]
    else:
        following = log_arrival_tail(law, count + 1.0, upper)
    law.count, law.upper, law.tails[0], law.tails[1] = count, upper, this, following

    cdef Jet first = in_parameters(law, count, this)
    cdef Jet second = in_parameters(law, count + 1.0, following)
    cdef Jet larger = second if upper else first
    cdef Jet log_ratio = add(first if upper else second, -1.0, larger)
    if log_ratio.value > -THIN_SHARE:
        log_ratio.value = -fabs(integrate_slope(law, log_ratio.value > -THINNEST_SHARE))
    cdef double share = -expm1(log_ratio.value)
    cdef double odds = (1.0 - share) / share
    cdef double log_share = log(share) if share < 0.5 else log1p(-exp(log_ratio.value))
    return add(larger, 1.0, compose(log_ratio, log_share, -odds, 1.0 / share))


cdef inline double add_count(
    CountSums* sums, GammaCount* law, double count, double weight
) noexcept nogil:
    """Add a term, and return it without its weight."""
    cdef double distance = count - sums.center
    cdef Jet term = add(log_mass(law, count), -1.0, sums.log_central_mass)
    cdef int k
    term.value -= sums.rate * distance
    term = exponential(term)
    for k in range(3):
        sums.powers[k] = add(sums.powers[k], weight, term)
        weight *= distance
    return term.value


cdef void add_side(CountSums* sums, GammaCount* law, double direction) noexcept nogil:
    """Walk away from the centre, taking long smooth runs of counts by a Gauss rule."""
    cdef double count = sums.center, last = 1.0, term, s, smooth, length, distance, fall
    cdef int k, run
    while count + direction >= 0.0:
        # The log mass bends by about a^2 / s a count.
        s = law.shape * count + 0.5
        smooth = 4.0 * sqrt(s) / law.shape
        if smooth >= SHORTEST_RUN:
            smooth = min(smooth, 20.0 / fabs(law.shape * log(law.x / s) - sums.rate))
        if direction < 0.0:
            smooth = min(smooth, count)
        length = 1.0
        if smooth >= SHORTEST_RUN:
            run = min(<int>log2(smooth / SHORTEST_RUN), N_RUNS - 1)
            length = SHORTEST_RUN << run
            for k in range(MOST_NODES):
                term = add_count(
                    sums, law, count + direction * (0.5 + length * RUN_NODES[run][k]),
                    length * RUN_WEIGHTS[run][k],
                )
        else:
            term = add_count(sums, law, count + direction, 1.0)
        count += direction * length

        # The terms fall ever faster, so a geometric series bounds those that remain.
        fall = (1.0 - term / last) / length
        if not term > 0.0:
            break
        if fall > 0.0:
            distance = fabs(count - sums.center) + 1.0 / fall
            if term * distance * distance < 1e-17 * fall * sums.powers[2].value:
                break
        last = term


cdef void sum_cumulants(GammaCount* law, double rate, double center, Jet* out) noexcept nogil:
    cdef CountSums sums
    sums.rate, sums.center, sums.log_central_mass = rate, center, log_mass(law, center)
    sums.powers[0] = sums.powers[1] = sums.powers[2] = constant(0.0)
    add_side(&sums, law, 1.0)
    add_side(&sums, law, -1.0)
    cdef Jet log_total = log_one_plus(sums.powers[0])
    cdef Jet inverse = exponential(add(constant(0.0), -1.0, log_total))
    cdef Jet offset = multiply(sums.powers[1], inverse)
    out[0] = add(sums.log_central_mass, 1.0, log_total) if rate else constant(0.0)
    out[0].value -= rate * center
    out[1] = add(constant(center), 1.0, offset)
    out[2] = add(multiply(sums.powers[2], inverse), -1.0, multiply(offset, offset))


def gamma_count_jets(
    const double[:] counts, const double[:] log_mu, const double[:] shape, bint derivatives
):
    """Return the rows of a jet of the log mass, in log(mu) and the shape."""
    cdef Py_ssize_t i, n = counts.shape[0]
    result = np.empty((7 if derivatives else 1, n))
    cdef double[:, ::1] out = result
    cdef GammaCount law
    forget_peaks(&law)
    with nogil:
        for i in range(n):
            start_law(&law, log_mu[i], shape[i])
            store(log_mass(&law, counts[i]), &out[0, i], n, derivatives)
    return result


def gamma_count_cumulant_jets(
    const double[:] log_mu, const double[:] shape, double rate, bint derivatives
):
    """Return the rows of three jets: log E exp(-rate y), and the weighted mean and variance."""
    cdef Py_ssize_t i, n = log_mu.shape[0]
    result = np.empty((3, 7 if derivatives else 1, n))
    cdef double[:, :, ::1] out = result
    cdef GammaCount law
    cdef Jet[3] cumulants
    cdef double a, center, damping
    cdef int k
    forget_peaks(&law)
    with nogil:
        for i in range(n):
            a = shape[i]
            center = exp(log_mu[i] - rate / a)
            # Regular arrivals make the moments ripple, which dies out slowly.
            damping = 2.0 * sin(PI / a) ** 2 if a > 4.0 else 1.0
            if not (SMALLEST_SHAPE <= a <= 1.0 / SMALLEST_SHAPE and fabs(log_mu[i]) < 680.0):
                cumulants[0] = cumulants[1] = cumulants[2] = undefined()
            elif a * center * damping > RENEWAL_DEPTH:
                renewal_cumulants(log_mu[i], a, rate, cumulants)
            elif cut_serves(log_mu[i], a, rate):
                renewal_cumulants(log_mu[i], a, rate, cumulants)
                add_cut(log_mu[i], a, rate, cumulants)
            else:
                start_law(&law, log_mu[i], a)
                sum_cumulants(&law, rate, floor(center), cumulants)
            for k in range(3):
                store(cumulants[k], &out[k, 0, i], n, derivatives)
    return result
