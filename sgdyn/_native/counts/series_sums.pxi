# The sum of the weights over all counts, and its derivatives, at one value of the index.

cdef enum:
    N_CUMULANTS = 13
    LONGEST_WALK = 128  # a longer tail is integrated instead
    MOST_NODES = 1024
    # The sum hands over to the integral by a normal distribution function, which is
    # 0 or 1 to 17 digits outside these counts.
    HANDOVER_START = 3
    HANDOVER_END = 37

# The deviance is convex, so the terms beyond this rise in it are bounded by a geometric series.
# They are under 1e-16 of the sum, and of its first four moments.
cdef double NEGLIGIBLE = 52.0
cdef double LARGEST_MU = 1e13

cdef struct Nodes:
    double index
    double mu
    int size
    Term[MOST_NODES] terms
    double[MOST_NODES] weights  # logarithms, until `summarize` has run


cdef inline double add_node(
    Nodes* nodes, Series* series, Term term, double log_width
) noexcept nogil:
    """Append a term, and return its deviance."""
    cdef double drop = deviance(term.count, term.log_count, nodes.index, nodes.mu, series.theta)
    nodes.terms[nodes.size] = term
    nodes.weights[nodes.size] = term.base - drop + log_width
    nodes.size += 1
    return drop


cdef inline double deviance_at(const Nodes* nodes, Series* series, double y) noexcept nogil:
    return deviance(y, log(y), nodes.index, nodes.mu, series.theta)


cdef void walk_counts(Nodes* nodes, Series* series) noexcept nogil:
    """Take whole counts outwards from mu."""
    cdef double start = floor(nodes.mu)
    # Measuring from the lesser of mu's neighbours keeps a tiny variance accurate too.
    cdef double limit = NEGLIGIBLE + max(
        add_node(nodes, series, term_at(series, start), 0.0),
        add_node(nodes, series, term_at(series, start + 1.0), 0.0),
    )
    cdef int k
    for k in range(2, 2 * LONGEST_WALK):
        if add_node(nodes, series, term_at(series, start + k), 0.0) > limit:
            break
    for k in range(1, 2 * LONGEST_WALK):
        if k > start or add_node(nodes, series, term_at(series, start - k), 0.0) > limit:
            break


cdef inline double log_share(double y, double side) noexcept nogil:
    """The log share of the term at y that the integral (side 1) or the sum (side -1) takes."""
    if y > HANDOVER_END:
        return 0.0
    return log(0.5 * erfc(side * (0.5 * (HANDOVER_START + HANDOVER_END) - y) / sqrt(8.0)))


cdef void walk_grid(Nodes* nodes, Series* series) noexcept nogil:
    """Take small counts one by one, and the rest by the trapezoidal rule in log(y).

    The weights vary slowly from one count to the next, so by Poisson's summation formula their
    sum equals their integral to rounding error, and so does this rule.
    """
    cdef double step = 1.0 / sqrt(625.0 + 2.5 * series.theta * nodes.mu)
    cdef double anchor = max(nodes.mu, <double>HANDOVER_START), log_step = log(step), y, drop
    cdef Term term
    cdef int k, direction
    if nodes.mu < HANDOVER_END or deviance_at(nodes, series, HANDOVER_END) < NEGLIGIBLE:
        for k in range(HANDOVER_END + 1):
            add_node(nodes, series, term_at(series, k), log_share(k, -1.0))
    for direction in range(-1, 2, 2):
        k, drop = min(direction, 0), 0.0
        while drop < NEGLIGIBLE and nodes.size < MOST_NODES:
            y = anchor * vexp(k * step)
            if y < HANDOVER_START:
                break
            term = compute_term(series, y)
            drop = add_node(nodes, series, term, log_step + term.log_count + log_share(y, 1.0))
            k += direction


cdef void summarize(Nodes* nodes, double* out) noexcept nogil:
    """Write the log of the sum and its derivatives, which are joint cumulants."""
    cdef int j, top = 0
    for j in range(nodes.size):
        if nodes.weights[j] > nodes.weights[top]:
            top = j
    cdef double largest = nodes.weights[top]
    for j in range(nodes.size):
        nodes.weights[j] = vexp(nodes.weights[j] - largest)

    # y is the count, s the slope and c the curvature, each taken about its mean.
    cdef Term mode = nodes.terms[top]
    cdef double total = 0, mean_y = 0, mean_s = 0, mean_c = 0, w, y, s, c
    for j in range(nodes.size):
        w = nodes.weights[j]
        total += w
        mean_y += w * (nodes.terms[j].count - mode.count)
        mean_s += w * (nodes.terms[j].slope - mode.slope)
        mean_c += w * nodes.terms[j].curvature
    mean_y, mean_s, mean_c = mean_y / total, mean_s / total, mean_c / total

    cdef double yy = 0, ys = 0, ss = 0, yyy = 0, yys = 0, yss = 0, yyyy = 0, yyys = 0, yyss = 0
    for j in range(nodes.size):
        w = nodes.weights[j] / total
        y = (nodes.terms[j].count - mode.count) - mean_y
        s = (nodes.terms[j].slope - mode.slope) - mean_s
        c = nodes.terms[j].curvature - mean_c
        yy += w * y * y
        ys += w * y * s
        ss += w * s * s
        yyy += w * y * y * y
        yys += w * y * y * s
        yss += w * y * (s * s + c)
        yyyy += w * y * y * y * y
        yyys += w * y * y * y * s
        yyss += w * y * y * (s * s + c)

    out[0], out[1], out[2] = largest + log(total), mode.count + mean_y, mode.slope + mean_s
    out[3], out[4], out[5], out[6] = yy, ys, ys, ss + mean_c
    out[7], out[8], out[9] = yyy, yys, yss
    out[10], out[11] = yyyy - 3.0 * yy * yy, yyys - 3.0 * yy * ys
    out[12] = yyss - yy * ss - 2.0 * ys * ys


cdef void sum_series(Series* series, double index, double* out) noexcept nogil:
    """Write the cumulants at one index, or NaN where the distribution is out of range."""
    cdef Nodes nodes
    cdef int k
    nodes.index, nodes.mu, nodes.size = index, vexp(index / series.theta), 0
    if nodes.mu < LARGEST_MU and index > -1e100:
        if deviance_at(&nodes, series, nodes.mu + LONGEST_WALK) > NEGLIGIBLE:
            walk_counts(&nodes, series)
        else:
            walk_grid(&nodes, series)
    if 0 < nodes.size < MOST_NODES:
        summarize(&nodes, out)
    else:
        for k in range(N_CUMULANTS):
            out[k] = NAN
