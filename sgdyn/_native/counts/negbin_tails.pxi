# The negative binomial's tails, from the continued fraction of the incomplete beta function, with
# rows in the vector lanes. It takes a few dozen steps at any mean, unless the law is nearly Poisson
# and its mean is many thousands. Rows that it cannot serve are left to tails.pxi.
#
# With r = 1 / alpha and s = 1 / (1 + alpha mu), P(Y < y) is I(s; r, y) and P(Y > y) is
# I(1 - s; y + 1, r). In the form of DiDonato and Morris (1992), I(x; a, b) is a multiple of the
# mass at y over C = D[0] + N[1] / (D[1] + N[2] / (D[2] + ...)), where, with gap = a - (a + b) x,
#
#     N[n] = n (a + n - 1) (a + b + n - 1) x (b - n) x / (a + 2n - 1)^2
#     D[n] = n + n (b - n) x / (a + 2n - 1) + (a + n) (gap + 1 + n (2 - x)) / (a + 2n + 1).
#
# Each factor is kept as a line in n whose coefficients stay finite at alpha = 0. Curves carry the
# derivatives in alpha; those in log(mu) have closed forms.
#
# Below a small count it is quicker to add up the tail's few terms, and to take C from their sum.

cdef enum:
    FRACTIONS = 16  # rows that advance together
    STEPS_PER_CHECK = 4  # of convergence, which costs about as much as a step
    MOST_STEPS = 160  # a slower fraction costs more than the quadrature

cdef enum:  # the methods, in the order in which they are tried
    SUM_BELOW
    FRACTION_BELOW
    FRACTION_ABOVE
    N_METHODS

cdef double FRACTION_TOLERANCE = 1e-13  # on the change over STEPS_PER_CHECK; far less then remains

ctypedef double[3][FRACTIONS] Curves  # the value, slope and curvature in each lane

cdef struct Fractions:
    int size
    Py_ssize_t[FRACTIONS] rows
    double[FRACTIONS] count
    double[FRACTIONS] alpha
    double[FRACTIONS] mu
    Curves shrink  # s
    Curves[2] tops  # the last two numerators of the convergents, as in Wallis's recurrence
    Curves[2] bottoms
    Curves value  # C
    double[FRACTIONS] change  # since the last check, relative to the size of C


cdef inline Curve lane(const Curves curves, int i) noexcept nogil:
    return Curve(curves[0][i], curves[1][i], curves[2][i])


cdef inline void set_lane(Curves curves, int i, Curve curve, bint derivatives) noexcept nogil:
    curves[0][i] = curve.value
    if derivatives:
        curves[1][i], curves[2][i] = curve.slope, curve.curvature


cdef inline Curve times_line(Curve a, double alpha, double k) noexcept nogil:
    """Multiply by 1 + k alpha."""
    cdef double line = 1.0 + k * alpha
    return Curve(
        a.value * line, a.slope * line + k * a.value, a.curvature * line + 2.0 * k * a.slope
    )


cdef inline Curve over_line(double alpha, double k) noexcept nogil:
    """1 / (1 + k alpha)."""
    cdef double inverse = 1.0 / (1.0 + k * alpha), rate = k * inverse
    return Curve(inverse, -rate * inverse, 2.0 * rate * rate * inverse)


cdef inline Curve reciprocal(Curve a) noexcept nogil:
    cdef double inverse = 1.0 / a.value, rate = a.slope * inverse
    return Curve(inverse, -rate * inverse, (2.0 * rate * rate - a.curvature * inverse) * inverse)


cdef inline void step_fractions(
    Fractions* block, double n, bint upper, bint derivatives
) noexcept nogil:
    """Take in N[n] and D[n]."""
    cdef Curve s, over, part, top, bottom, last
    cdef double y, alpha, mu, inverse
    cdef int i
    for i in range(FRACTIONS):
        y, alpha, mu, s = block.count[i], block.alpha[i], block.mu[i], lane(block.shrink, i)
        if upper:
            inverse = 1.0 / (y + 2.0 * n)
            part = scaled(times_line(s, alpha, -n), n * mu * inverse)
            top = scaled(product(part, times_line(s, alpha, y + n)), mu * (y + n) * inverse)
            bottom = shifted(scaled(s, y + 1.0 - mu + n), 1.0 + n)
            bottom = plus(part, (y + 1.0 + n) / (y + 2.0 + 2.0 * n), bottom)
        else:
            over = product(s, over_line(alpha, 2.0 * n - 1.0))
            part = scaled(over, n * (y - n))
            top = times_line(times_line(product(part, over), alpha, n - 1.0), alpha, y + n - 1.0)
            bottom = shifted(scaled(s, mu - y - n), 1.0 + 2.0 * n)
            bottom = product(bottom, times_line(over_line(alpha, 2.0 * n + 1.0), alpha, n))
            bottom = plus(bottom, 1.0, product(part, Curve(alpha, 1.0, 0.0)))
        bottom = shifted(bottom, n)
        last = lane(block.tops[1], i)
        part = plus(product(bottom, last), 1.0, product(top, lane(block.tops[0], i)))
        set_lane(block.tops[0], i, last, derivatives)
        set_lane(block.tops[1], i, part, derivatives)
        last = lane(block.bottoms[1], i)
        part = plus(product(bottom, last), 1.0, product(top, lane(block.bottoms[0], i)))
        set_lane(block.bottoms[0], i, last, derivatives)
        set_lane(block.bottoms[1], i, part, derivatives)


cdef void start_fractions(Fractions* block, bint upper) noexcept nogil:
    cdef Curve s, first
    cdef double y
    cdef int i
    for i in range(FRACTIONS):
        y, s = block.count[i], lane(block.shrink, i)
        if upper:
            first = scaled(shifted(scaled(s, y + 1.0 - block.mu[i]), 1.0), (y + 1.0) / (y + 2.0))
        else:
            first = product(
                shifted(scaled(s, block.mu[i] - y), 1.0), over_line(block.alpha[i], 1.0)
            )
        set_lane(block.tops[0], i, Curve(1.0, 0.0, 0.0), True)
        set_lane(block.tops[1], i, first, True)
        set_lane(block.bottoms[0], i, Curve(0.0, 0.0, 0.0), True)
        set_lane(block.bottoms[1], i, Curve(1.0, 0.0, 0.0), True)
        set_lane(block.value, i, first, True)


cdef inline bint check_fractions(Fractions* block, bint derivatives) noexcept nogil:
    """Divide through by the last denominator, which leaves C, and tell if all have converged."""
    cdef Curve inverse, value, change
    cdef double unit
    cdef int i, settled = 0
    for i in range(FRACTIONS):
        inverse = reciprocal(lane(block.bottoms[1], i))
        value = product(lane(block.tops[1], i), inverse)
        change = plus(value, -1.0, lane(block.value, i))
        block.change[i] = fabs(change.value / value.value)
        if derivatives:
            # The value's fraction ends early if r is whole, but that of its derivatives does not.
            unit = block.alpha[i] + 1.0 / (1.0 + block.mu[i] + block.count[i])
            block.change[i] += 0.01 * unit * fabs(change.slope / value.value)
        set_lane(block.value, i, value, derivatives)
        set_lane(block.tops[1], i, value, derivatives)
        set_lane(block.tops[0], i, product(lane(block.tops[0], i), inverse), derivatives)
        set_lane(block.bottoms[0], i, product(lane(block.bottoms[0], i), inverse), derivatives)
        set_lane(block.bottoms[1], i, Curve(1.0, 0.0, 0.0), derivatives)
    for i in range(FRACTIONS):
        settled += block.change[i] < FRACTION_TOLERANCE
    return settled == FRACTIONS


cdef void converge_fractions(Fractions* block, bint upper, bint derivatives) noexcept nogil:
    cdef int n
    start_fractions(block, upper)
    # With constant flags the compiler writes each case its own loop.
    for n in range(1, MOST_STEPS + 1):
        if upper and derivatives:
            step_fractions(block, n, True, True)
        elif upper:
            step_fractions(block, n, True, False)
        elif derivatives:
            step_fractions(block, n, False, True)
        else:
            step_fractions(block, n, False, False)
        if n % STEPS_PER_CHECK == 0 and (
            check_fractions(block, True) if derivatives else check_fractions(block, False)
        ):
            return


cdef void sum_below(Fractions* block) noexcept nogil:
    """Find C from R(k) = P(Y < k) / P(Y = k), as R(k + 1) = (R(k) + 1) P(Y = k) / P(Y = k + 1)."""
    cdef double[FRACTIONS] odds
    cdef double most = 0.0, alpha
    cdef Curve last, ratio
    cdef int i, k
    for i in range(FRACTIONS):
        odds[i], block.change[i] = block.alpha[i] + 1.0 / block.mu[i], 0.0
        set_lane(block.value, i, Curve(0.0, 0.0, 0.0), True)
    for i in range(FRACTIONS):
        most = max(most, block.count[i])
    for k in range(<int>most):
        for i in range(FRACTIONS):
            last, alpha = lane(block.value, i), block.alpha[i]
            ratio = product(Curve(odds[i], 1.0, 0.0), scaled(over_line(alpha, k), k + 1.0))
            ratio = product(shifted(last, 1.0), ratio)
            block.value[0][i] = ratio.value if k < block.count[i] else last.value
            block.value[1][i] = ratio.slope if k < block.count[i] else last.slope
            block.value[2][i] = ratio.curvature if k < block.count[i] else last.curvature
    for i in range(FRACTIONS):
        set_lane(block.value, i, scaled(reciprocal(lane(block.value, i)), block.count[i]), True)


cdef void serve_fractions(
    Fractions* block, int method, const double[:] log_mass, double[:, ::1] out,
    unsigned char[::1] sides,
) noexcept nogil:
    """Write the jets of `tail_ratios` for the rows that converge, and empty the block."""
    cdef bint upper = method == FRACTION_ABOVE
    cdef double[7][FRACTIONS] jets
    cdef double[FRACTIONS] covered  # the mass at the count and in this tail
    cdef double y, alpha, mu, s, sign = 1.0 if upper else -1.0, inverse, rate, line, by_index
    cdef Curve value
    cdef int i, k
    for i in range(block.size, FRACTIONS):  # spare lanes repeat the first
        block.count[i], block.alpha[i], block.mu[i] = block.count[0], block.alpha[0], block.mu[0]
    for i in range(FRACTIONS):
        set_lane(block.shrink, i, over_line(block.alpha[i], block.mu[i]), True)
    if method == SUM_BELOW:
        sum_below(block)
    else:
        converge_fractions(block, upper, out.shape[0] > 1)
    for i in range(FRACTIONS):
        covered[i] = log_mass[block.rows[min(i, block.size - 1)]]
    for i in range(FRACTIONS):
        y, alpha, mu, s = block.count[i], block.alpha[i], block.mu[i], block.shrink[0][i]
        value = lane(block.value, i)
        inverse, line = 1.0 / value.value, 1.0 / (1.0 + alpha * y)
        # The tail over the mass is y / C below, and (1 + alpha y) mu s / C above.
        rate = inverse * ((1.0 + alpha * y) * mu * s if upper else y)
        jets[0][i], covered[i] = vlog(rate), vexp(covered[i]) * (1.0 + rate)
        rate, line = value.slope * inverse, y * line
        jets[2][i] = (line - mu * s if upper else 0.0) - rate
        jets[6][i] = rate * rate - value.curvature * inverse
        jets[6][i] += (mu * s - line) * (mu * s + line) if upper else 0.0
        # The tail's logarithm has the slope -C or C in log(mu).
        jets[1][i] = by_index = sign * value.value - (y - mu) * s
        jets[3][i] = sign * value.value * ((s if upper else 0.0) - by_index)
        jets[3][i] += mu * s * s * (1.0 + alpha * y)
        jets[4][i] = jets[5][i] = sign * value.slope + (y - mu) * mu * s * s
    for i in range(block.size):
        if block.change[i] < FRACTION_TOLERANCE and (upper or covered[i] < 1.0 - LEAST_COMPLEMENT):
            sides[block.rows[i]] = upper
            for k in range(out.shape[0]):
                out[k, block.rows[i]] = jets[k][i]
    block.size = 0


cdef inline bint suits(int method, double y, double mu, double alpha) noexcept nogil:
    if not 1e-43 < mu < 1e43:  # no product overflows
        return False
    if method == SUM_BELOW:
        # At a smaller mean the upper tail is the one to take, and this sum could overflow.
        return 0.0 < y <= SHORT_SUM and is_tabulated(y) and mu > LEAST_COMPLEMENT
    # A fraction's terms cancel on the wrong side of the mean.
    return y + 1.0 >= mu if method == FRACTION_ABOVE else 0.0 < y <= mu + 1.0 + alpha * mu


cdef void negbin_tail_ratios(
    const double[::1] counts, const double[::1] means, const double[::1] alpha,
    const double[:] log_mass, double[:, ::1] out, unsigned char[::1] sides,
) noexcept nogil:
    """Serve the rows that are still UNSERVED and that one of the methods suits."""
    cdef Fractions block
    cdef Py_ssize_t row
    cdef int method
    for method in range(N_METHODS):
        block.size = 0
        for row in range(counts.shape[0]):
            if sides[row] != UNSERVED or not suits(method, counts[row], means[row], alpha[row]):
                continue
            block.rows[block.size], block.count[block.size] = row, counts[row]
            block.alpha[block.size], block.mu[block.size] = alpha[row], means[row]
            block.size += 1
            if block.size == FRACTIONS:
                serve_fractions(&block, method, log_mass, out, sides)
        if block.size:
            serve_fractions(&block, method, log_mass, out, sides)
