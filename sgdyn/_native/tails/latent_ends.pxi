# The ends of the latent normal interval that gives a count, as jets in the count's predictors.
#
# One tail of the count, "beyond" it, gives the interval's far end. That tail and the count's own
# mass, together "through" it, give the near end.

cdef struct Quantiles:  # of log probabilities, and their derivatives in those
    double[ROWS] score
    double[ROWS] slope
    double[ROWS] bend  # the curvature over the slope

cdef struct Ends:
    int n
    Quantiles far
    Quantiles near
    double[ROWS] beyond_share  # of the probability through the count
    double[ROWS] mass_share
    double[ROWS] side  # 1 if the tail lies below the count, and -1 if above
    double[ROWS] is_lowest


cdef void find_quantiles(int n, Input log_chances, Quantiles* found) noexcept nogil:
    cdef double[ROWS] logs, depths
    cdef double z
    cdef int i
    for i in range(n):
        # Rounding can put a probability at 1, where the quantile has no derivatives.
        logs[i] = -1e-17 if log_chances[i] > -1e-17 else log_chances[i]
    fill_quantiles(n, logs, depths, found.score)
    for i in range(n):
        z = 0.0 if found.score[i] == -INFINITY else found.score[i]
        found.slope[i] = ROOT_TWO_PI * vexp(logs[i] + 0.5 * z * z)
        found.bend[i] = 1.0 + z * found.slope[i]


cdef void place_ends(Ends* ends, Input mass, Input beyond) noexcept nogil:
    cdef double[ROWS] through
    cdef LogSum total
    cdef int i
    for i in range(ends.n):
        total = add_logs(beyond[i], mass[i])
        through[i] = total.larger + total.excess
        ends.beyond_share[i], ends.mass_share[i] = total.first_share, total.second_share
    find_quantiles(ends.n, beyond, &ends.far)
    find_quantiles(ends.n, through, &ends.near)


cdef inline void write_ends(
    const Ends* ends, Input far, Input near, double at_lowest, Output low, Output high
) noexcept nogil:
    """Turn one row of the far and near ends' jets into that of the lower and upper ends'."""
    cdef double lower
    cdef int i
    for i in range(ends.n):
        lower = far[i] if ends.side[i] > 0.0 else -near[i]
        low[i] = at_lowest if ends.is_lowest[i] > 0.0 else lower
        high[i] = near[i] if ends.side[i] > 0.0 else -far[i]


cdef void differentiate_ends(
    const Ends* ends, int width, Py_ssize_t stride, Input mass, Input beyond,
    double* low, double* high,
) noexcept nogil:
    """Apply the chain rule. Each pointer is at a jet's value, and its rows are `stride` apart."""
    cdef double[ROWS] far, near
    cdef double a, b, through_j, through_k, gaps
    cdef Py_ssize_t j, k, jk
    cdef int i, first, second
    for first in range(width):
        j = (1 + first) * stride
        for i in range(ends.n):
            through_j = ends.beyond_share[i] * beyond[j + i] + ends.mass_share[i] * mass[j + i]
            far[i], near[i] = ends.far.slope[i] * beyond[j + i], ends.near.slope[i] * through_j
        write_ends(ends, far, near, 0.0, low + j, high + j)
        for second in range(width):
            k, jk = (1 + second) * stride, (1 + width * (1 + first) + second) * stride
            for i in range(ends.n):
                a, b = ends.beyond_share[i], ends.mass_share[i]
                through_j = a * beyond[j + i] + b * mass[j + i]
                through_k = a * beyond[k + i] + b * mass[k + i]
                gaps = (beyond[j + i] - mass[j + i]) * (a * b * (beyond[k + i] - mass[k + i]))
                far[i] = ends.far.slope[i] * beyond[jk + i] + (
                    ends.far.slope[i] * beyond[j + i] * (beyond[k + i] * ends.far.bend[i])
                )
                near[i] = ends.near.slope[i] * (a * beyond[jk + i] + b * mass[jk + i] + gaps) + (
                    ends.near.slope[i] * through_j * (through_k * ends.near.bend[i])
                )
            write_ends(ends, far, near, 0.0, low + jk, high + jk)


def latent_end_jets(
    const double[:, ::1] mass, const double[:, ::1] beyond, const unsigned char[::1] upper,
    const unsigned char[::1] lowest,
):
    """Return the jets of the lower and the upper end, given those of `Distribution.split`."""
    cdef Py_ssize_t start = 0, n = mass.shape[1]
    if beyond.shape[0] != mass.shape[0] or not beyond.shape[1] == len(upper) == len(lowest) == n:
        raise ValueError((beyond.shape[0], beyond.shape[1]))
    result = np.empty((2, mass.shape[0], n))
    cdef double[:, :, ::1] out = result
    cdef Ends ends
    cdef int i, width = <int>sqrt(mass.shape[0] - 1)
    with nogil:
        while start < n:
            ends.n = <int>min(n - start, ROWS)
            for i in range(ends.n):
                ends.side[i], ends.is_lowest[i] = 1.0 - 2.0 * upper[start + i], lowest[start + i]
            place_ends(&ends, &mass[0, start], &beyond[0, start])
            write_ends(
                &ends, ends.far.score, ends.near.score, -INFINITY,
                &out[0, 0, start], &out[1, 0, start],
            )
            differentiate_ends(
                &ends, width, n, &mass[0, start], &beyond[0, start],
                &out[0, 0, start], &out[1, 0, start],
            )
            start += ends.n
    return result
