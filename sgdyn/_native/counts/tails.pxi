# The mass on one side of a count, over the mass at it. A short tail is summed. A long one is
# integrated, with Gregory's end corrections, at a cost that does not grow with the mean.

cdef enum:
    LONGEST_TAIL = 192  # a longer tail is integrated, to bound the cost
    SMOOTH_FROM = 40  # smaller counts feel the singularity of y log(y), and are never integrated
    STRIDE = 16  # counts that are computed together, in the vector lanes
    END_NODES = 12  # terms of Gregory's correction, which turns an integral into a sum
    PANEL_NODES = 16  # of Gauss-Legendre; enough for LARGEST_DROP, and no fewer than the two above

cdef double LARGEST_DROP = 16.0  # of the log weight across one panel
cdef double[::1] PANEL_POINTS, PANEL_WEIGHTS
PANEL_POINTS, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(PANEL_NODES)


def _end_weights():
    """Expand 1 / log(1 + D) - 1 / D in forward differences D, as weights on the first terms."""
    gregory = [1.0]
    for n in range(1, END_NODES + 1):
        gregory.append(-sum([gregory[k] * (-1.0) ** (n - k) / (n - k + 1) for k in range(n)]))
    return np.polynomial.Polynomial(gregory[1:])(np.polynomial.Polynomial([-1, 1])).coef


cdef double[::1] END_WEIGHTS = _end_weights()

# A log weight; its slopes in the index a and the dispersion t; its curvatures aa, at and tt.
ctypedef double[6][PANEL_NODES] Block

cdef struct Tail:
    Series* series
    double index
    double mu
    double[6] origin  # at the count itself
    double[6] sums  # of the relative weight, and of its derivatives


cdef void fill_block(Tail* tail, int n, const double* counts, Block block) noexcept nogil:
    cdef double[PANEL_NODES] index, theta
    cdef Terms terms
    cdef int i
    for i in range(n):
        index[i], theta[i] = tail.index, tail.series.theta
    fill_terms(tail.series, n, counts, theta, &terms)
    if tail.series.form == NEGBIN_FORM:
        negbin_deviance_terms(
            n, counts, index, theta, block[0], block[1], block[2], block[3], block[4], block[5]
        )
    else:
        for i in range(n):
            block[0][i] = -deviance(counts[i], terms.log_count[i], index[i], tail.mu, theta[i])
            block[1][i] = counts[i]
            block[2][i] = block[3][i] = block[4][i] = block[5][i] = 0.0
    for i in range(n):
        block[0][i] += terms.base[i]
        block[2][i] += terms.slope[i]
        block[5][i] += terms.curvature[i]


cdef double log_weight_at(Tail* tail, double y) noexcept nogil:
    cdef Block block
    fill_block(tail, 1, &y, block)
    return block[0][0] - tail.origin[0]


cdef double add_nodes(Tail* tail, int n, const double* counts, const double* widths) noexcept nogil:
    """Add weighted terms to the sums, and return the last."""
    cdef Block block
    cdef double[PANEL_NODES] weights
    cdef double w = 0.0, a, t
    cdef int i
    fill_block(tail, n, counts, block)
    for i in range(n):
        weights[i] = vexp(block[0][i] - tail.origin[0])
    for i in range(n):
        w = weights[i] * widths[i] if widths else weights[i]
        a, t = block[1][i] - tail.origin[1], block[2][i] - tail.origin[2]
        tail.sums[0] += w
        tail.sums[1] += w * a
        tail.sums[2] += w * t
        tail.sums[3] += w * (a * a + block[3][i] - tail.origin[3])
        tail.sums[4] += w * (a * t + block[4][i] - tail.origin[4])
        tail.sums[5] += w * (t * t + block[5][i] - tail.origin[5])
    return w


cdef void walk_tail(Tail* tail, double first, int n_terms, int direction) noexcept nogil:
    """Add whole counts until they run out or no longer matter."""
    cdef double[STRIDE] counts
    cdef int i
    while n_terms > 0:
        for i in range(STRIDE):
            counts[i] = first + direction * i
        if add_nodes(tail, min(n_terms, STRIDE), counts, NULL) <= 1e-17 * tail.sums[0]:
            return
        first, n_terms = first + direction * STRIDE, n_terms - STRIDE


cdef void correct_end(Tail* tail, double end, int direction) noexcept nogil:
    cdef double[END_NODES] counts
    cdef int i
    for i in range(END_NODES):
        counts[i] = end + direction * i
    add_nodes(tail, END_NODES, counts, &END_WEIGHTS[0])


cdef void integrate_tail(Tail* tail, double start, int direction) noexcept nogil:
    """Add the counts from `start` outwards, by Gauss-Legendre panels in log(y)."""
    cdef double[PANEL_NODES] counts, widths
    cdef double theta = tail.series.theta, level = log_weight_at(tail, start), end, reached, span
    cdef double step = 5.0 * sqrt(
        theta + 1.0 / start if tail.series.form == NEGBIN_FORM else 1.0 / (1.0 + theta * start)
    )
    cdef int i, _attempt
    correct_end(tail, start, direction)
    for _attempt in range(200):
        step = min(step, 1.5)
        end = max(start * vexp(direction * step), <double>SMOOTH_FROM)
        reached = log_weight_at(tail, end)
        if fabs(reached - level) > LARGEST_DROP:
            step *= 0.6
            continue
        span = 0.5 * log1p((end - start) / start)
        for i in range(PANEL_NODES):
            counts[i] = start * vexp(span * (1.0 + PANEL_POINTS[i]))
            widths[i] = counts[i] * fabs(span) * PANEL_WEIGHTS[i]
        add_nodes(tail, PANEL_NODES, counts, widths)
        if end == SMOOTH_FROM:
            correct_end(tail, end, 1)
            walk_tail(tail, end - 1.0, SMOOTH_FROM, -1)
            return
        if not vexp(reached) * fabs(end - start) > 1e-14 * tail.sums[0]:
            return
        if fabs(reached - level) < 0.5 * LARGEST_DROP:
            step *= 1.5
        start, level = end, reached


cdef void sum_tail(Tail* tail, double y, int direction) noexcept nogil:
    cdef int k
    # Above a zero that holds nearly all the mass, terms are negligible only beside that of a 1.
    cdef double first = min(log_weight_at(tail, 1.0), 0.0) if y == 0.0 and direction > 0 else 0.0
    for k in range(6):
        tail.sums[k] = 0.0
    if direction < 0 and y <= LONGEST_TAIL + SMOOTH_FROM:
        walk_tail(tail, y - 1.0, <int>y, -1)
    elif log_weight_at(tail, y + direction * LONGEST_TAIL) <= first - 37.0:  # exp(-37) is 1e-16
        walk_tail(tail, y + direction, <int>min(2.0 * LONGEST_TAIL, y if direction < 0 else 1e9),
                  direction)
    elif y < SMOOTH_FROM:
        walk_tail(tail, y + 1.0, SMOOTH_FROM - 1 - <int>y, 1)
        integrate_tail(tail, SMOOTH_FROM, 1)
    else:
        integrate_tail(tail, y + direction, direction)


cdef bint sum_better_tail(Tail* tail, double y, double log_mass) noexcept nogil:
    """Sum a tail from which the other follows without cancellation. Tell if it is the upper."""
    cdef Block block
    cdef int k
    fill_block(tail, 1, &y, block)
    for k in range(6):
        tail.origin[k] = block[k][0]
    if y <= tail.mu or (y <= SHORT_SUM and log_mass > -12.0):
        sum_tail(tail, y, -1)
        if vexp(log_mass) * (1.0 + tail.sums[0]) < 1.0 - LEAST_COMPLEMENT:
            return False
    sum_tail(tail, y, 1)
    return True


def tail_ratios(
    const double[::1] counts, const double[::1] index, const double[::1] dispersion, int form,
    const double[:] log_mass, bint derivatives,
):
    """Return log(mass strictly beyond each count / mass at it), and whether beyond is above.

    The rows are the value and, with `derivatives`, the gradient and the Hessian in (index,
    dispersion).
    """
    cdef Py_ssize_t i, n = counts.shape[0]
    result, flags = np.zeros((7 if derivatives else 1, n)), np.full(n, UNSERVED, np.uint8)
    cdef double[:, ::1] out = result
    cdef unsigned char[::1] upper = flags
    cdef const double[::1] means = exponential(index) if form == NEGBIN_FORM else index
    cdef Series series
    cdef Tail tail
    cdef double a, t, share
    tail.series = &series
    with nogil:
        for i in range(n):
            if not (log_mass[i] > -INFINITY and counts[i] >= 0.0):
                out[0, i], upper[i] = NAN, False
            elif counts[i] == 0.0 and log_mass[i] < -LEAST_COMPLEMENT:
                out[0, i], upper[i] = -INFINITY, False
        if form == NEGBIN_FORM:
            negbin_tail_ratios(counts, means, dispersion, log_mass, out, upper)
        start_series(&series, form)
        for i in range(n):
            if upper[i] != UNSERVED:
                continue
            series.theta, tail.index = dispersion[i], index[i]
            tail.mu = vexp(index[i] if form == NEGBIN_FORM else index[i] / dispersion[i])
            upper[i] = sum_better_tail(&tail, counts[i], log_mass[i])
            if tail.sums[0] < 1e-300:
                out[0, i] = -INFINITY
                continue
            out[0, i], share = log(tail.sums[0]), 1.0 / tail.sums[0]
            if not derivatives:
                continue
            a, t = tail.sums[1] * share, tail.sums[2] * share
            out[1, i], out[2, i] = a, t
            out[3, i] = tail.sums[3] * share - a * a
            out[4, i] = out[5, i] = tail.sums[4] * share - a * t
            out[6, i] = tail.sums[5] * share - t * t
    return result, flags.view(bool)
