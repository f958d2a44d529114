# Choices that depend on covariates: P(j to k) is proportional to table[j, k] exp(x' slopes[j, k]).
#
# A firm at a *source* j chooses a *target* k: its next group, its first, or whether to exit. Each
# source has a *baseline* target whose slopes are 0, which for moves is staying.
#
# The values are the slopes, then for moves the initial distribution, then the table. The totals are
# the counts behind those two, then for each move the sum of x over the moves made, and the packed
# moments of (1, x) over the moves expected.

cdef enum:
    MAX_COVARIATES = 40  # sizes the arrays on the stack
    MAX_MOMENTS = (MAX_COVARIATES + 1) * (MAX_COVARIATES + 2) >> 1

MOST_COVARIATES = MAX_COVARIATES
cdef double MAX_EXPONENT = 200  # so that sums and ratios of the weights stay finite
LARGEST_EXPONENT = MAX_EXPONENT


cdef inline void exp_of_index(
    Input x, double intercept, Input slopes, Py_ssize_t r, double scale, Output out
) noexcept nogil:
    """Write scale exp(intercept + x' slopes) for a tile of one or more covariates."""
    cdef Py_ssize_t lane
    cdef double most = MAX_EXPONENT
    cdef double index[LANES]
    fill(index, LANES, intercept)
    combine(x, slopes, max(r, 1), index)  # Knowing that the loop runs, gcc keeps it in registers.
    for lane in range(LANES):
        out[lane] = scale * exp_in_range(max(min(index[lane], most), -most))


cdef class Logit(Transitions):
    """EM maximises the log-likelihood less `ridge` times half the squared slopes.

    If `pairwise`, the penalty is on the differences between all targets' slopes, so that it does
    not depend on which is the baseline.
    """

    cdef const double* covariates  # in tiles
    cdef const double[::1] reach  # each covariate's largest size
    cdef const Py_ssize_t[::1] baselines
    cdef Py_ssize_t r, n_sources, n_initial, n_moves, n_slopes, n_moments, n_cells
    cdef double ridge
    cdef bint pairwise
    cdef double* table
    cdef double* system
    cdef double* step
    cdef Cache cache

    def __init__(self, floors, baselines, covariates, reach, ridge, longest_block, pairwise):
        cdef Py_ssize_t n = floors.shape[1]
        cdef const double[::1] flat = covariates.ravel() if covariates.size else np.zeros(1)
        self.set_floors(floors)
        self.memory.append(flat)
        self.covariates, self.reach, self.ridge, self.pairwise = &flat[0], reach, ridge, pairwise
        self.n_cells, self.r = len(covariates) * LANES, covariates.shape[1]
        self.baselines, self.n_sources = baselines, len(baselines)
        self.n_moves = self.n_sources * n
        self.n_initial = floors.size - self.n_moves
        self.n_slopes, self.n_moments = self.n_moves * self.r, packed(1 + self.r, 0)
        self.size = self.n_slopes + floors.size
        self.totals_size = self.size + self.n_moves * self.n_moments
        self.cache = make_cache(
            whole_tiles(self.totals_size * FOLD) + self.n_moments * LANES,
            self.n_moves * LANES,
            longest_block if self.r else 1,
        )
        self.scratch_size = self.cache.end
        self.values = allocate(self.memory, self.size)
        self.table = self.values + self.n_slopes + self.n_initial
        self.initial = allocate(self.memory, n * LANES)
        self.system = allocate(self.memory, packed(n * (1 + self.r), 0))
        self.step = allocate(self.memory, n * (1 + self.r))

    cdef inline double* slopes(self, Py_ssize_t source, Py_ssize_t target) noexcept nogil:
        return self.values + (source * self.k_groups + target) * self.r

    cdef inline const double* tile(self, Py_ssize_t tile) noexcept nogil:
        return self.covariates + tile * self.r * LANES

    cdef inline bint is_allowed(self, Py_ssize_t source, Py_ssize_t target) noexcept nogil:
        return self.floors[self.n_initial + source * self.k_groups + target] > 0

    cdef inline double bond(self, Py_ssize_t j, Py_ssize_t k, Py_ssize_t other) noexcept nogil:
        """Return the penalty's weight on the difference between two targets' slopes."""
        if k == other or not (self.is_allowed(j, k) and self.is_allowed(j, other)):
            return 0
        if self.pairwise:
            # Each difference then has the spread that one against a baseline would have.
            return 2.0 / self.k_groups
        return k == self.baselines[j] or other == self.baselines[j]

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t i
        if not self.floor_table(self.values + self.n_slopes):
            return False
        for i in range(self.n_initial):
            fill(self.initial + i * LANES, LANES, self.values[self.n_slopes + i])
        return self.penalty() >= 0

    cdef double penalty(self) noexcept nogil:
        cdef Py_ssize_t a, j, k, other
        cdef double squares = 0, gap, bond
        for j in range(self.n_sources if self.r else 0):
            for k in range(self.k_groups):
                for other in range(k):
                    bond = self.bond(j, k, other)
                    for a in range(self.r if bond else 0):
                        gap = self.slopes(j, k)[a] - self.slopes(j, other)[a]
                        squares += bond * gap * gap
        return self.ridge * squares / 2

    cdef inline bint has_slopes(self, Py_ssize_t source, Py_ssize_t target) noexcept nogil:
        return self.r and target != self.baselines[source] and self.is_allowed(source, target)

    cdef inline void weigh(self, Input x, Py_ssize_t source, Output weights) noexcept nogil:
        """Write a tile's probabilities of the moves from one source, up to a factor."""
        cdef Py_ssize_t k, n = self.k_groups
        cdef double scale
        for k in range(n):
            scale = self.table[source * n + k]
            if self.has_slopes(source, k):
                exp_of_index(x, 0, self.slopes(source, k), self.r, scale, weights + k * LANES)
            else:
                fill(weights + k * LANES, LANES, scale)

    cdef const double* matrices(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        cdef Py_ssize_t j, n = self.k_groups
        cdef double* matrices
        # Without covariates all tiles are alike.
        if not claim(&self.cache, scratch, tile if self.r else 0, &matrices):
            return matrices
        for j in range(self.n_sources):
            self.weigh(self.tile(tile), j, matrices + j * n * LANES)
        for j in range(self.n_sources):
            normalize_rows(matrices + j * n * LANES, n, &self.floors[self.n_initial + j * n])
        return matrices

    cdef void accumulate(
        self, Py_ssize_t tile, const double* moves, double* totals, double* scratch
    ) noexcept nogil:
        cdef Py_ssize_t a, b, j, move, n = self.k_groups, r = self.r
        cdef const double* x = self.tile(tile)
        cdef const double* matrices = self.matrices(tile, scratch)
        cdef double* counts = scratch + self.n_initial * FOLD
        cdef double* products = scratch + whole_tiles(self.totals_size * FOLD)
        cdef double departures[LANES]
        cdef double expected[LANES]
        fill(products, LANES, 1)
        for a in range(r):
            multiply_lanes(x + a * LANES, products, products + packed(1 + a, 0) * LANES)
            for b in range(a + 1):
                multiply_lanes(
                    x + a * LANES, x + b * LANES, products + packed(1 + a, 1 + b) * LANES
                )
        for j in range(self.n_sources):
            sum_rows(moves + j * n * LANES, n, departures)
            for move in range(j * n, (j + 1) * n):
                add_lanes(moves + move * LANES, counts + move * FOLD)
                add_products(moves + move * LANES, x, r, counts + (self.n_moves + move * r) * FOLD)
                multiply_lanes(departures, matrices + move * LANES, expected)
                add_products(
                    expected,
                    products,
                    self.n_moments,
                    scratch + (self.size + move * self.n_moments) * FOLD,
                )

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        flush(scratch, totals, self.totals_size)
        forget(&self.cache, scratch)

    cdef bint maximize(self, const double* totals) except -1 nogil:
        cdef Py_ssize_t j, n = self.k_groups
        set_shares(totals, self.n_initial, self.values + self.n_slopes)
        for j in range(self.n_sources):
            if self.r:
                self.improve(totals, j)
            else:
                set_shares(totals + self.n_initial + j * n, n, self.table + j * n)
        return True

    cdef void improve(self, const double* totals, Py_ssize_t j) noexcept nogil:
        """Raise the expected log-likelihood of the moves from source j.

        One Poisson regression for each move, staying included, gives a lower bound that is exact at
        the current values. Each gets its best intercept, then a Newton step short enough to gain.
        """
        cdef Py_ssize_t a, b, k, other, here, move, n = self.k_groups, r = self.r, m = 1 + self.r
        cdef Py_ssize_t baseline = self.baselines[j]
        cdef const double* counts = totals + self.n_initial
        cdef const double* moments
        cdef double* system = self.system
        cdef double* step = self.step
        cdef double odds[MAX_GROUPS]
        cdef double ratio, bond, change, largest = 0
        memset(system, 0, packed(n * m, 0) * sizeof(double))
        memset(step, 0, n * m * sizeof(double))
        for k in range(n):
            move = j * n + k
            moments = totals + self.size + move * self.n_moments
            ratio = counts[move] / moments[0] if moments[0] > 0 else 1
            odds[k] = self.table[move] * ratio
            for a in range(m):
                system[packed(k * m + a, k * m + a)] += 1e-9  # for a move that no firm makes
                for b in range(a + 1):
                    system[packed(k * m + a, k * m + b)] += ratio * moments[packed(a, b)]
            for a in range(r):
                step[k * m + 1 + a] = (
                    counts[self.n_moves + move * r + a] - ratio * moments[packed(1 + a, 0)]
                )
            for other in range(n):
                bond = self.ridge * self.bond(j, k, other)
                for a in range(r if bond else 0):
                    here = k * m + 1 + a
                    step[here] -= bond * (self.slopes(j, k)[a] - self.slopes(j, other)[a])
                    system[packed(here, here)] += bond
                    if other < k:
                        system[packed(here, other * m + 1 + a)] -= bond
        cholesky(<Single*>NULL, system, n * m)
        solve_lower(<Single*>NULL, system, step, n * m)
        solve_upper(<Single*>NULL, system, step, n * m)
        for k in range(n):
            change = abs(step[k * m])
            for a in range(r):
                change += abs(step[k * m + 1 + a]) * self.reach[a]
            largest = max(largest, change)
        # A full step gains if no exponent moves by 1.7, for there exp(x) <= 1 + x + x^2.
        cdef double length = 1 if largest < 1.7 else log1p(largest) / largest
        for k in range(n):
            odds[k] *= exp(length * step[k * m])
            for a in range(r if self.is_allowed(j, k) else 0):
                self.slopes(j, k)[a] += length * (step[k * m + 1 + a] - step[baseline * m + 1 + a])
        set_shares(odds, n, self.table + j * n)


cdef inline void sum_rows(const double* tile, Py_ssize_t n, Output total) noexcept nogil:
    cdef Py_ssize_t k, lane
    fill(total, LANES, 0)
    for k in range(n):
        for lane in range(LANES):
            total[lane] += tile[k * LANES + lane]


cdef inline void normalize_rows(Output tile, Py_ssize_t n, Input floors) noexcept nogil:
    """Scale a tile's n weights to sum to 1 in each lane, and hold each to its floor."""
    cdef Py_ssize_t k, lane
    cdef double total[LANES]
    sum_rows(tile, n, total)
    for lane in range(LANES):
        total[lane] = 1 / total[lane]
    for k in range(n):
        for lane in range(LANES):
            tile[k * LANES + lane] = max(tile[k * LANES + lane] * total[lane], floors[k])
