# A probability after extra zeros are mixed in: (1 - chance) times what it was, plus the chance of
# an extra zero if the event holds the count 0. The log odds of that chance are one more predictor.

cdef struct Mixture:
    double[BLOCK] chance  # of an extra zero
    double[BLOCK] rest  # 1 - chance
    double[BLOCK] base_share  # of the mixed probability
    double[BLOCK] extra_share


cdef void mix_values(
    int n, Input log_mass, Input log_odds, Input holds_zero, Mixture* mixture, Output out
) noexcept nogil:
    cdef LogSum logistic, mixed
    cdef double odds, scaled
    cdef int i
    for i in range(n):
        odds = 1e300 if log_odds[i] > 1e300 else log_odds[i]
        logistic = add_logs(odds, 0.0)
        scaled = log_mass[i] - max(odds, 0.0) - logistic.excess
        mixed = add_logs(scaled, min(odds, 0.0) - logistic.excess)
        mixture.chance[i], mixture.rest[i] = logistic.first_share, logistic.second_share
        mixture.base_share[i] = mixed.first_share if holds_zero[i] > 0.0 else 1.0
        mixture.extra_share[i] = mixed.second_share if holds_zero[i] > 0.0 else 0.0
        out[i] = mixed.larger + mixed.excess if holds_zero[i] > 0.0 else scaled


cdef void mix_derivatives(
    int n, int width, Py_ssize_t stride, Input base, const Mixture* mixture, Output out
) noexcept nogil:
    """Each pointer is at a jet's first derivative, and its rows are `stride` apart."""
    cdef const double* share = mixture.base_share
    cdef double[BLOCK] both, slope
    cdef int i, j, k, wider = width + 1
    for i in range(n):
        both[i] = share[i] * mixture.extra_share[i]
        out[width * stride + i] = (
            mixture.extra_share[i] * mixture.rest[i] - share[i] * mixture.chance[i]
        )
    for i in range(n):
        out[(wider * wider + width) * stride + i] = both[i] - mixture.chance[i] * mixture.rest[i]
    for j in range(width):
        set_product(n, share, base + j * stride, out + j * stride)
        set_product(n, both, base + j * stride, slope)
        for k in range(width):
            set_product(
                n, share, base + (width * (1 + j) + k) * stride,
                out + (wider * (1 + j) + k) * stride,
            )
            add_product(n, slope, base + k * stride, out + (wider * (1 + j) + k) * stride)
        for i in range(n):
            out[(wider * (1 + j) + width) * stride + i] = -slope[i]
        for i in range(n):
            out[(wider * wider + j) * stride + i] = -slope[i]


def inflate_jets(
    const double[:, ::1] log_mass, const double[::1] log_odds, const unsigned char[::1] holds_zero
):
    """Return the jet of a log probability after inflation, given its jet before."""
    cdef Py_ssize_t start = 0, n_rows = log_mass.shape[1]
    if not len(log_odds) == len(holds_zero) == n_rows:
        raise ValueError((len(log_odds), len(holds_zero)))
    cdef int i, n, width = <int>sqrt(log_mass.shape[0] - 1), wider = width + (width > 0)
    result = np.empty((1 + wider + wider * wider, n_rows))
    cdef double[:, ::1] out = result
    cdef double[BLOCK] holds
    cdef Mixture mixture
    with nogil:
        while start < n_rows:
            n = <int>min(n_rows - start, BLOCK)
            for i in range(n):
                holds[i] = holds_zero[start + i]
            mix_values(n, &log_mass[0, start], &log_odds[start], holds, &mixture, &out[0, start])
            if width:
                mix_derivatives(n, width, n_rows, &log_mass[1, start], &mixture, &out[1, start])
            start += n
    return result
