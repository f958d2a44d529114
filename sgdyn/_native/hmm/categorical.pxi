# Categorical variables, independent of each other within a group.
#
# A row has a 0 or a 1 for each *level* of each variable, and only zeros for a missing variable. A
# group's values are its probabilities of the levels. Its totals are the sum of its weights, and
# then the expected count of each level.

# EM only scales a probability, so it neither reaches 0 nor leaves it in good time. One with fewer
# expected rows than DROP_BELOW is set to 0 if EM shrinks it, and given LIFT_TO rows if EM enlarges
# it by a factor above LIFT_FROM. Its optimum then has at least that many, so this cannot cycle.
cdef double DROP_BELOW = 1e-4, LIFT_TO = 1e-3, LIFT_FROM = 1.001
# A level that a group never shows counts as this likely, as a move that it never makes does.
cdef double MIN_PROBABILITY = LEAST_PROBABILITY


cdef class Categorical(Emission):
    cdef const double[:, :, ::1] rows
    cdef const Py_ssize_t[::1] first_levels  # of each variable, and then the number of levels
    cdef Py_ssize_t n_levels
    cdef double least_weight, prior_count
    cdef double* logs

    def __init__(self, rows, first_levels, k_groups, least_weight, prior_count):
        self.rows, self.first_levels, self.k_groups = rows, first_levels, k_groups
        self.least_weight, self.prior_count = least_weight, prior_count
        self.n_levels, self.incremental = rows.shape[1], True
        self.size, self.totals_size = k_groups * self.n_levels, k_groups * (1 + self.n_levels)
        self.scratch_size = self.totals_size * FOLD
        self.values = allocate(self.memory, self.size)
        self.logs = allocate(self.memory, self.size)

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(self.size):
            if not self.values[i] >= 0:
                return False
        for i in range(self.size):
            self.logs[i] = vlog(max(self.values[i], MIN_PROBABILITY))
        return True

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        cdef Py_ssize_t k, lane
        cdef double total[LANES]
        for k in range(self.k_groups):
            fill(total, LANES, 0)
            combine(&self.rows[tile, 0, 0], self.logs + k * self.n_levels, self.n_levels, total)
            for lane in range(LANES):
                out[k * LANES + lane] = total[lane]

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.k_groups):
            add_lanes(weights, scratch)
            add_products(weights, &self.rows[tile, 0, 0], self.n_levels, scratch + FOLD)
            weights += LANES
            scratch += (1 + self.n_levels) * FOLD

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        flush(scratch, totals, self.totals_size)

    cdef void reassign(
        self, Py_ssize_t cell, Py_ssize_t old, Py_ssize_t new, double* scratch
    ) noexcept nogil:
        cdef Py_ssize_t level, n = self.n_levels
        cdef const double* row = &self.rows[0, 0, 0] + place(cell, n)
        cdef double* source = scratch + old * (1 + n) * FOLD
        cdef double* target = scratch + new * (1 + n) * FOLD
        source[0] -= 1
        target[0] += 1
        for level in range(n):
            source[(1 + level) * FOLD] -= row[level * LANES]
            target[(1 + level) * FOLD] += row[level * LANES]

    cdef bint maximize(self, const double* totals) except -1 nogil:
        return self.take_shares(totals, False)

    cdef bint regroup(self, const double* totals) except -1 nogil:
        return self.take_shares(totals, True)

    cdef bint take_shares(self, const double* totals, bint afresh) noexcept nogil:
        cdef Py_ssize_t j, k, first, n
        cdef double* shares
        for k in range(self.k_groups):
            if not totals[0] >= self.least_weight:
                return False
            for j in range(self.first_levels.shape[0] - 1):
                first, n = self.first_levels[j], self.first_levels[j + 1] - self.first_levels[j]
                shares = self.values + k * self.n_levels + first
                if afresh:
                    set_shares(totals + 1 + first, n, shares)
                else:
                    step_shares(totals + 1 + first, n, shares)
            totals += 1 + self.n_levels
        return True

    cdef int straighten(self, double* values) except -1 nogil:
        """Take roots, which an extrapolation past 0 turns back into small probabilities."""
        cdef Py_ssize_t i
        for i in range(self.size):
            values[i] = sqrt(values[i])
        return 0

    cdef int restore(self, double* values) except -1 nogil:
        cdef Py_ssize_t i, j, k
        cdef double* shares
        for i in range(self.size):
            values[i] *= values[i]
        for k in range(self.k_groups):
            for j in range(self.first_levels.shape[0] - 1):
                shares = values + k * self.n_levels + self.first_levels[j]
                set_shares(shares, self.first_levels[j + 1] - self.first_levels[j], shares)
        return 0

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t j, k, level, n = self.n_levels
        cdef double* shares
        for k in range(self.k_groups):
            for level in range(n):
                self.values[k * n + level] = totals[k * (1 + n) + 1 + level] + self.prior_count
            for j in range(self.first_levels.shape[0] - 1):
                shares = self.values + k * n + self.first_levels[j]
                draw_dirichlet(shares, self.first_levels[j + 1] - self.first_levels[j], rng)


cdef void step_shares(const double* counts, Py_ssize_t n, double* shares) noexcept nogil:
    """Take EM's step for one variable in one group, unless the group never shows the variable."""
    cdef Py_ssize_t level
    cdef double total = 0, predicted, count
    for level in range(n):
        total += counts[level]
    if not total > 0:
        return
    for level in range(n):
        count, predicted = counts[level], total * max(shares[level], MIN_PROBABILITY)
        if count < DROP_BELOW and total > 1:
            if count > LIFT_FROM * predicted:
                count = LIFT_TO
            elif count < predicted or shares[level] == 0:
                count = 0
        shares[level] = count
    set_shares(shares, n, shares)
