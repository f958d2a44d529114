# How firms move between groups.

# No allowed move is less likely than this, so that the scaled filter cannot underflow.
LEAST_PROBABILITY = 1e-100


cdef class Transitions(Component):
    """The totals begin with the counts of the firms' first groups.

    Here `k_groups` is the length of a row of the table.
    """

    cdef Py_ssize_t n_rows  # of the table of probabilities that ends the values
    cdef const double[::1] floors  # the least that each entry may be: 0 for a move ruled out
    cdef double* initial  # the distribution of a firm's first group, repeated in each lane
    # Whether firms never move. The engine then sums a firm's densities before it filters.
    cdef bint frozen
    # Whether all cells have one matrix. The engine then sums the expected moves, but for that
    # factor, at the start of the rule's scratch.
    cdef bint shared
    cdef bint masked  # Some moves are ruled out, but not all; see logs.pxi.
    cdef bint has_ends  # The three methods below that name the ends are in use; see ends.pxi.

    cdef void set_floors(self, floors):
        self.floors = floors.ravel()
        self.n_rows, self.k_groups = floors.shape
        self.masked = not (self.frozen or floors.all())

    cdef bint floor_table(self, double* table) noexcept nogil:
        """Hold the table to `floors`, or return False if an entry is negative or NaN."""
        cdef Py_ssize_t i
        for i in range(self.n_rows * self.k_groups):
            if not table[i] >= 0:
                return False
            table[i] = max(table[i], self.floors[i]) if self.floors[i] else 0
        return True

    cdef const double* matrices(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        """Return the probability of each move into the tile's cells, as [from][to][lane]."""
        return NULL

    cdef double penalty(self) noexcept nogil:
        """Return what EM takes off the log-likelihood."""
        return 0

    cdef void accumulate(
        self, Py_ssize_t tile, const double* moves, double* totals, double* scratch
    ) noexcept nogil:
        """Add the tile's expected moves, laid out as its matrices, to the totals."""

    cdef void count(
        self, Py_ssize_t cell, Py_ssize_t source, Py_ssize_t target, double weight, double* totals
    ) noexcept nogil:
        """Add one sampled move into a cell to the totals."""

    cdef void weigh_ends(self, Py_ssize_t tile, double* densities, double* scratch) noexcept nogil:
        """Add the log-probabilities of entry and exit to each group's log-densities."""

    cdef void accumulate_ends(
        self, Py_ssize_t tile, const double* smoothed, double* totals, double* scratch
    ) noexcept nogil:
        """Add the tile's expected entries and exits to the totals."""

    cdef void count_ends(
        self, Py_ssize_t cell, Py_ssize_t group, double weight, double* totals
    ) noexcept nogil:
        """Add a cell's entry or exit, in one sampled group, to the totals."""


cdef void set_shares(const double* counts, Py_ssize_t n, double* shares) noexcept nogil:
    """Write each count's share, unless all are 0."""
    cdef Py_ssize_t k
    cdef double total = 0
    for k in range(n):
        total += counts[k]
    if total > 0:
        for k in range(n):
            shares[k] = counts[k] / total


cdef void draw_dirichlet(double* counts, Py_ssize_t n, bitgen_t* rng) noexcept nogil:
    """Replace counts by a draw, which is 0 for a count of 0."""
    cdef Py_ssize_t k
    cdef double largest = 0
    for k in range(n):
        largest = max(largest, counts[k])
    if largest >= 1:
        for k in range(n):
            counts[k] = random_standard_gamma(rng, counts[k])
    else:
        draw_small_gammas(counts, n, rng)
    set_shares(counts, n, counts)


cdef void draw_small_gammas(double* shapes, Py_ssize_t n, bitgen_t* rng) noexcept nogil:
    """Replace shapes by gamma numbers over the largest, in logarithms lest all underflow."""
    cdef Py_ssize_t k
    cdef double largest = -INFINITY
    for k in range(n):
        shapes[k] = (
            log(random_standard_gamma(rng, shapes[k] + 1))
            - random_standard_exponential(rng) / shapes[k]
        )
        largest = max(largest, shapes[k])
    for k in range(n):
        shapes[k] = exp(shapes[k] - largest)


cdef class Tables(Transitions):
    """A table of probability vectors: the initial one, then the rows of one or more matrices.

    Row r repeats row `sources[r]`, or is fixed where that is -1. With `origin`, a last row is the
    distribution one period before a firm's first, from which the initial one follows.
    """

    cdef const Py_ssize_t[::1] sources
    cdef const int32_t[::1] matrix_of_cell
    cdef const double[::1] prior_counts
    cdef bint origin
    cdef double* shared_tile
    cdef double* pooled

    def __init__(self, floors, sources, matrix_of_cell, frozen, origin, prior_counts):
        self.sources = sources
        self.matrix_of_cell, self.shared = matrix_of_cell, matrix_of_cell is None
        self.frozen, self.origin, self.prior_counts = frozen, origin, prior_counts
        self.set_floors(floors)
        self.size = self.totals_size = self.n_rows * self.k_groups
        self.scratch_size = self.k_groups * self.k_groups * LANES
        self.values = allocate(self.memory, self.size)
        self.pooled = allocate(self.memory, self.size)
        self.initial = allocate(self.memory, self.k_groups * LANES)
        self.shared_tile = allocate(self.memory, self.scratch_size)

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t i, n = self.k_groups
        cdef double* values = self.values
        if not self.floor_table(values):
            return False
        self.derive_initial()
        for i in range(n):
            fill(self.initial + i * LANES, LANES, values[i])
        for i in range(n * n):
            fill(self.shared_tile + i * LANES, LANES, values[n + i])
        return True

    cdef void derive_initial(self) noexcept nogil:
        cdef Py_ssize_t i, j, n = self.k_groups
        cdef double* values = self.values
        for i in range(n if self.origin else 0):
            values[i] = 0
            for j in range(n):
                values[i] += values[self.size - n + j] * values[n + j * n + i]

    cdef inline Py_ssize_t matrix_start(self, Py_ssize_t cell) noexcept nogil:
        cdef Py_ssize_t n = self.k_groups
        return n if self.shared else n + self.matrix_of_cell[cell] * n * n

    cdef inline bint has_one_matrix(self, Py_ssize_t tile) noexcept nogil:
        """Tell whether a tile's cells are all of one period, as most are where firms are many."""
        if self.shared:
            return True
        cdef const int32_t* matrix = &self.matrix_of_cell[tile * LANES]
        cdef int32_t differences = 0
        cdef Py_ssize_t lane
        for lane in range(LANES):
            differences |= matrix[lane] ^ matrix[0]
        return differences == 0

    cdef const double* matrices(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        if self.shared:
            return self.shared_tile
        cdef Py_ssize_t i, lane
        cdef const double* matrix = self.values + self.matrix_start(tile * LANES)
        if self.has_one_matrix(tile):
            for i in range(self.k_groups * self.k_groups):
                fill(scratch + i * LANES, LANES, matrix[i])
            return scratch
        for lane in range(LANES):
            matrix = self.values + self.matrix_start(tile * LANES + lane)
            for i in range(self.k_groups * self.k_groups):
                scratch[i * LANES + lane] = matrix[i]
        return scratch

    cdef void accumulate(
        self, Py_ssize_t tile, const double* moves, double* totals, double* scratch
    ) noexcept nogil:
        cdef Py_ssize_t i, lane, n_moves = self.k_groups * self.k_groups
        cdef double* counts = totals + self.matrix_start(tile * LANES)
        cdef double partial[FOLD]
        if self.has_one_matrix(tile):
            fill(partial, FOLD, 0)
            for i in range(n_moves):
                add_lanes(moves + i * LANES, partial)
                flush(partial, counts + i, 1)
            return
        for lane in range(LANES):
            counts = totals + self.matrix_start(tile * LANES + lane)
            for i in range(n_moves):
                counts[i] += moves[i * LANES + lane]

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        cdef Py_ssize_t i, n = self.k_groups
        if self.shared:
            for i in range(n * n * FOLD):
                scratch[i] *= self.values[n + i // FOLD]
            flush(scratch, totals + n, n * n)

    cdef void count(
        self, Py_ssize_t cell, Py_ssize_t source, Py_ssize_t target, double weight, double* totals
    ) noexcept nogil:
        totals[self.matrix_start(cell) + source * self.k_groups + target] += weight

    cdef void pool(self, const double* totals) noexcept nogil:
        """Gather each row's counts at its source."""
        cdef Py_ssize_t row, k, n = self.k_groups
        memset(self.pooled, 0, self.size * sizeof(double))
        for row in range(self.n_rows):
            if self.sources[row] >= 0:
                for k in range(n):
                    self.pooled[self.sources[row] * n + k] += totals[row * n + k]

    cdef bint maximize(self, const double* totals) except -1 nogil:
        self.pool(totals)
        self.normalize()
        return True

    cdef void normalize(self) noexcept nogil:
        """Set each row to its source's shares. A row with no counts keeps its values."""
        cdef Py_ssize_t row, n = self.k_groups
        for row in range(self.n_rows):
            if self.sources[row] >= 0:
                set_shares(self.pooled + self.sources[row] * n, n, self.values + row * n)

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t row, k, n = self.k_groups
        self.pool(totals)
        if self.origin:
            self.draw_origins(totals, rng)
        for row in range(self.n_rows):
            if self.sources[row] == row:
                for k in range(row * n, (row + 1) * n):
                    self.pooled[k] += self.prior_counts[k]
                draw_dirichlet(self.pooled + row * n, n, rng)
        self.normalize()

    cdef void draw_origins(self, const double* first_counts, bitgen_t* rng) noexcept nogil:
        """Draw the groups one period before the first, jointly for firms that start alike."""
        cdef Py_ssize_t j, k, n = self.k_groups, last = self.size - n
        cdef double weights[MAX_GROUPS]
        cdef int64_t firms[MAX_GROUPS]
        cdef binomial_t cache
        cache.has_binomial = 0
        for k in range(n):
            for j in range(n):
                weights[j] = self.values[last + j] * self.values[n + j * n + k] / self.values[k]
                firms[j] = 0
            random_multinomial(rng, <int64_t>first_counts[k], firms, weights, n, &cache)
            for j in range(n):
                self.pooled[last + j] += firms[j]
                self.pooled[n + j * n + k] += firms[j]


def simulate_paths(
    const double[:, ::1] cumulative, const Py_ssize_t[::1] rows, const double[::1] uniform
):
    """Draw each step's group from a table of cumulative probabilities.

    A step uses row `rows[step]` plus its previous group, or row 0 alone at a firm's start.
    """
    cdef Py_ssize_t[::1] groups = np.zeros(len(rows), dtype=np.intp)
    cdef Py_ssize_t step, k, row
    for step in range(len(rows)):
        row = rows[step] + groups[step - 1] if rows[step] else 0
        for k in range(cumulative.shape[1] - 1):
            groups[step] += cumulative[row, k] <= uniform[step]
    return groups.base
