# Scores, and the recursion behind the observed information (Louis's formula for a hidden chain).

# A step with less doubt than this about a group adds less than rounding to that group's rows.
cdef double NEGLIGIBLE_DOUBT = 1e-16

cdef enum:
    SHORTEST_QUEUE = 32  # steps; with fewer, setting up a matrix product takes as long as making it
    LONGEST_QUEUE = 128  # more gain no speed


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
    const Py_ssize_t[::1] runs,
    Py_ssize_t size,
):
    """Return the expected score in all `size` values of each run of steps.

    `runs` numbers each step's run, from 0 up. `ScoreCovariance.add` explains the other arrays.
    """
    cdef Py_ssize_t t, j, k, n = smoothed.shape[1], width = scores.shape[2]
    cdef double[:, ::1] expected = np.empty((runs[runs.shape[0] - 1] + 1, size))
    cdef double* total
    with nogil:
        for t in range(smoothed.shape[0]):
            total = &expected[runs[t], 0]
            if t == 0 or runs[t] != runs[t - 1]:
                fill(total, size, 0)
            for k in range(n):
                add_scaled(total + k * width, smoothed[t, k], &scores[k, t, 0], width)
                if extra is not None:
                    add_scaled(total + n * width, smoothed[t, k], &extra[k, t, 0], extra.shape[2])
                for j in range(n):
                    total[columns[t, j] + k] += slopes[t, j, k] * smoothed[t, k]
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


cdef inline void add_outer(
    Output rows, Input weights, Input row, Py_ssize_t n, Py_ssize_t stride
) noexcept nogil:
    """Add a row, times each of n weights, to each of n rows."""
    cdef Py_ssize_t tile, k, lane
    cdef double piece[LANES]
    for tile in range(stride // LANES):
        copy_lanes(row + tile * LANES, 1, piece)
        for k in range(n):
            for lane in range(LANES):
                rows[k * stride + tile * LANES + lane] += weights[k] * piece[lane]


cdef class ScoreCovariance:
    """Sums, over consecutive steps, `half` of what uncertain paths add to the Hessian.

    Of the `size` values, the first are each of `n` groups' `width`, and the rest are *shared*.

    The *memory* of group k is the expected complete-data score of the firm's steps so far if the
    last is in group k, less its overall expectation. A step adds to group k's rows its scores
    times their *partner*: that memory, weighted by the chance of the group. Scores that depend on
    the step's own group alone enter the partner by half, as the transpose supplies the other half.
    `halved` is 1 for the shared values with such scores, and otherwise 0.
    """

    cdef readonly object half
    cdef Py_ssize_t n, width, size, stride, capacity
    cdef const double[::1] halved
    cdef list owner
    # Rows of whole tiles
    cdef double* sums  # those of `half`
    cdef double* before  # the memory before a step, and after it
    cdef double* after
    cdef double* mean  # the step's expected score
    cdef double* centred
    # Each group's steps wait for one matrix product, while few enough to stay in the cache. Those
    # that are in doubt fill the queue from the front, and the sure ones from the back.
    cdef double* queued_scores
    cdef double* queued_partners
    cdef Py_ssize_t n_doubtful[MAX_GROUPS]
    cdef Py_ssize_t n_sure[MAX_GROUPS]

    def __init__(self, Py_ssize_t n, Py_ssize_t width, const double[::1] halved):
        self.n, self.width, self.halved, self.owner = n, width, halved, []
        self.size = n * width + halved.shape[0]
        self.stride = whole_tiles(self.size)
        # Each product also passes over the group's rows, so many of those call for a long queue.
        self.capacity = min(max(width, SHORTEST_QUEUE), LONGEST_QUEUE)
        self.sums = allocate(self.owner, self.size * self.stride)
        self.half = np.asarray(self.owner[0]).reshape(self.size, self.stride)[:, :self.size]
        self.before = allocate(self.owner, n * self.stride)
        self.after = allocate(self.owner, n * self.stride)
        self.mean = allocate(self.owner, self.stride)
        self.centred = allocate(self.owner, self.stride)
        self.queued_scores = allocate(self.owner, n * self.capacity * width)
        self.queued_partners = allocate(self.owner, n * self.capacity * self.stride)

    def add(
        self,
        const double[:, :, ::1] backward,
        const double[:, :, ::1] slopes,
        const double[:, ::1] smoothed,
        const Py_ssize_t[:, ::1] columns,
        const double[:, :, ::1] scores,
        const double[:, :, ::1] extra,
        const double[:, ::1] expected,
        double[:, :, ::1] partners,
        double[:, :, ::1] history,
    ):
        """Add the next steps to the groups' rows and to the moves'.

        At step t, for the move from j to k: `backward[t, j, k]` is the chance of j given k (0 at a
        firm's first step), and `slopes[t, j, k]` is that chance over the move's probability, which
        is the parameter in column `columns[t, j] + k`. Group k's own values have the scores
        `scores[k, t]`. The shared ones have the further scores `extra[k, t]`, given group k, and
        `expected[t]` is the step's whole expected score.

        For the rows of those, the caller can ask for `partners[k, t]`, and for `history[k, t]`,
        the memory before each step.
        """
        cdef Py_ssize_t t, j, k, n = self.n, width = self.width
        cdef size_t n_bytes = self.size * sizeof(double)
        cdef const double* of_shared = NULL
        cdef double* own
        cdef double* partner
        with nogil:
            for t in range(smoothed.shape[0]):
                memcpy(self.mean, &expected[t, 0], n_bytes)
                for j in range(n):
                    if history is not None:
                        memcpy(&history[j, t, 0], self.before + j * self.stride, n_bytes)
                    self.add_moves(
                        j, columns[t, j], &backward[t, j, 0], &slopes[t, j, 0], &smoothed[t, 0]
                    )
                for k in range(n):
                    own = self.after + k * self.stride
                    carry_over(own, self.before, &backward[t, 0, k], self.mean, n, self.stride)
                    add_scaled(own + k * width, 1, &scores[k, t, 0], width)
                    if extra is not None:
                        add_scaled(own + n * width, 1, &extra[k, t, 0], extra.shape[2])
                    for j in range(n):
                        own[columns[t, j] + k] += slopes[t, j, k]
                for k in range(n):
                    if extra is not None:
                        of_shared = &extra[k, t, 0]
                    partner = self.enqueue(k, &smoothed[t, 0], &scores[k, t, 0], of_shared)
                    if partners is not None:
                        memcpy(&partners[k, t, 0], partner, n_bytes)
                self.before, self.after = self.after, self.before
            for k in range(n):
                self.empty_queue(k)

    cdef inline void add_moves(
        self, Py_ssize_t j, Py_ssize_t first_row, Input backward, Input slopes, Input smoothed
    ) noexcept nogil:
        """Add a step to the rows of the moves out of group j."""
        cdef Py_ssize_t k, stride = self.stride
        cdef double weights[MAX_GROUPS]
        cdef bint continues = False, counts = False
        for k in range(self.n):
            weights[k] = slopes[k] * smoothed[k]
            continues |= backward[k] > 0
            counts |= weights[k] != 0
        if counts:
            set_sum(self.centred, continues, self.before + j * stride, -0.5, self.mean, stride)
            add_outer(self.sums + first_row * stride, weights, self.centred, self.n, stride)

    cdef inline double* enqueue(
        self, Py_ssize_t k, Input smoothed, Input scores, const double* extra
    ) noexcept nogil:
        """Queue a step's scores in group k with their partner, and return that."""
        cdef Py_ssize_t i, place, width = self.width, stride = self.stride
        cdef double weight = smoothed[k], elsewhere = 0
        if self.n_doubtful[k] + self.n_sure[k] == self.capacity:
            self.empty_queue(k)
        for i in range(self.n):
            elsewhere += smoothed[i] * (i != k)
        if min(weight, elsewhere) > NEGLIGIBLE_DOUBT:
            place = k * self.capacity + self.n_doubtful[k]
            self.n_doubtful[k] += 1
        else:
            self.n_sure[k] += 1
            place = (k + 1) * self.capacity - self.n_sure[k]
        memcpy(self.queued_scores + place * width, scores, width * sizeof(double))
        cdef double* partner = self.queued_partners + place * stride
        set_sum(partner, weight, self.after + k * stride, weight / 2, self.mean, stride)
        add_scaled(partner + k * width, -weight / 2, scores, width)
        for i in range(self.halved.shape[0] if extra else 0):
            partner[self.n * width + i] -= weight / 2 * self.halved[i] * extra[i]
        return partner

    cdef void empty_queue(self, Py_ssize_t k) noexcept nogil:
        self.add_queued(k, 0, self.n_doubtful[k], 0)
        # A group's score that is certain covaries with no other group's.
        self.add_queued(k, self.capacity - self.n_sure[k], self.n_sure[k], self.n * self.width)
        self.n_doubtful[k] = self.n_sure[k] = 0

    cdef void add_queued(
        self, Py_ssize_t k, Py_ssize_t first, int count, Py_ssize_t column
    ) noexcept nogil:
        """Add `count` queued steps from the `first` on to group k's rows, from a column on."""
        cdef int width = self.width, stride = self.stride, n_columns = self.size - column
        cdef double one = 1
        first += k * self.capacity
        if count:
            dgemm(
                "N", "T", &n_columns, &width, &count,
                &one, self.queued_partners + first * stride + column, &stride,
                self.queued_scores + first * width, &width,
                &one, self.sums + k * self.width * stride + column, &stride,
            )
