# Scores, and the recursion behind the observed information (Louis's formula for a hidden chain).


cdef inline void add_scaled(Output y, double a, Input x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        y[i] += a * x[i]


cdef inline void set_sum(
    Output out, double a, Input x, double b, Input y, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = a * x[i] + b * y[i]


def distance_scores(const double[:, :, ::1] pull):
    """Differentiate minus half of each (group, row)'s squared Mahalanobis distance.

    `pull` is the precision times the row's gap from the mean. The derivatives are in the mean, and
    then in the covariance's lower triangle, by rows.
    """
    cdef Py_ssize_t k, t, i, j, p = pull.shape[2]
    cdef double[:, :, ::1] scores = np.empty((pull.shape[0], pull.shape[1], p + packed(p, 0)))
    cdef const double* x
    cdef double* out
    with nogil:
        for k in range(pull.shape[0]):
            for t in range(pull.shape[1]):
                x, out = &pull[k, t, 0], &scores[k, t, 0]
                for i in range(p):
                    out[i] = x[i]
                    for j in range(i):
                        out[p + packed(i, j)] = x[i] * x[j]
                    out[p + packed(i, i)] = x[i] * x[i] / 2
    return scores.base


def expected_scores(
    const double[:, :, ::1] slopes,
    const double[:, ::1] smoothed,
    const Py_ssize_t[:, ::1] columns,
    const double[:, :, ::1] scores,
    const double[:, :, ::1] extra,
    Py_ssize_t size,
):
    """Return each step's expected score in all `size` values; see `score_covariance`."""
    cdef Py_ssize_t t, j, k, n = smoothed.shape[1], width = scores.shape[2]
    cdef double[:, ::1] expected = np.empty((smoothed.shape[0], size))
    with nogil:
        for t in range(smoothed.shape[0]):
            fill(&expected[t, 0], size, 0)
            for k in range(n):
                add_scaled(&expected[t, k * width], smoothed[t, k], &scores[k, t, 0], width)
                if extra is not None:
                    add_scaled(
                        &expected[t, n * width], smoothed[t, k], &extra[k, t, 0], extra.shape[2]
                    )
                for j in range(n):
                    expected[t, columns[t, j] + k] += slopes[t, j, k] * smoothed[t, k]
    return expected.base


cdef inline void carry_over(
    Output updated, Input memory, Input chances, Input expected, Py_ssize_t n, Py_ssize_t stride
) noexcept nogil:
    """Average the n rows of `memory` by every n-th of the `chances`, and subtract `expected`."""
    cdef Py_ssize_t tile, j, lane
    cdef double total[LANES]
    for tile in range(stride // LANES):
        for lane in range(LANES):
            total[lane] = -expected[tile * LANES + lane]
        for j in range(n):
            for lane in range(LANES):
                total[lane] += chances[j * n] * memory[j * stride + tile * LANES + lane]
        for lane in range(LANES):
            updated[tile * LANES + lane] = total[lane]


def score_covariance(
    const double[:, :, ::1] backward,
    const double[:, :, ::1] slopes,
    const double[:, ::1] smoothed,
    const Py_ssize_t[:, ::1] columns,
    const double[:, :, ::1] scores,
    const double[:, :, ::1] extra,
    const double[:, ::1] expected,
    double[:, ::1] memory,
    double[:, :, ::1] partners,
    double[:, ::1] half,
    double[:, :, ::1] history,
):
    """Accumulate, over consecutive steps, half of what uncertain paths add to the Hessian.

    `memory[k]` is the expected complete-data score of the firm's steps so far if the last is in
    group k, less its overall expectation. It carries over between calls.

    At step t, for the move from j to k: `backward[t, j, k]` is the chance of j given k (0 at a
    firm's first step), and `slopes[t, j, k]` is that chance over the move's probability, which is
    the parameter in column `columns[t, j] + k`. Group k's emission parameters have the scores
    `scores[k, t]`. The columns after all groups' own have the further scores `extra[k, t]`, given
    group k, and `expected[t]` is the step's whole expected score.

    The moves' rows are added to `half`. Group k's rows are `scores[k].T @ partners[k]`.
    A rule that is not linear in its values asks for `history[k, t]`, the memory before each step.
    """
    cdef Py_ssize_t n = smoothed.shape[1], size = expected.shape[1], width = scores.shape[2]
    cdef Py_ssize_t t, j, k, stride = whole_tiles(size)
    # Rows of whole tiles: the memory before and after a step, its expected score, and a spare one
    cdef list owner = []
    cdef double* before = allocate(owner, n * stride)
    cdef double* after = allocate(owner, n * stride)
    cdef double* mean = allocate(owner, stride)
    cdef double* centred = allocate(owner, stride)
    cdef double* own
    cdef double weight
    cdef bint continues
    with nogil:
        for k in range(n):
            memcpy(before + k * stride, &memory[k, 0], size * sizeof(double))
        for t in range(smoothed.shape[0]):
            memcpy(mean, &expected[t, 0], size * sizeof(double))
            for j in range(n):
                if history is not None:
                    memcpy(&history[j, t, 0], before + j * stride, size * sizeof(double))
                continues = False
                for k in range(n):
                    continues |= backward[t, j, k] > 0
                set_sum(centred, continues, before + j * stride, -0.5, mean, stride)
                for k in range(n):
                    weight = slopes[t, j, k] * smoothed[t, k]
                    if weight:
                        add_scaled(&half[columns[t, j] + k, 0], weight, centred, size)
            for k in range(n):
                own, weight = after + k * stride, smoothed[t, k]
                carry_over(own, before, &backward[t, 0, k], mean, n, stride)
                add_scaled(own + k * width, 1, &scores[k, t, 0], width)
                if extra is not None:
                    add_scaled(own + n * width, 1, &extra[k, t, 0], extra.shape[2])
                for j in range(n):
                    own[columns[t, j] + k] += slopes[t, j, k]
                set_sum(&partners[k, t, 0], weight, own, weight / 2, mean, size)
                add_scaled(&partners[k, t, k * width], -weight / 2, &scores[k, t, 0], width)
            before, after = after, before
        for k in range(n):
            memcpy(&memory[k, 0], before + k * stride, size * sizeof(double))
