# Draws of the logit's coefficients given the paths: a Metropolis-Hastings step for each move, from
# the normal that one Newton step suggests (Gamerman 1997).

# Far from the mode Newton's step overshoots and is refused, so some proposals go without it.
cdef double WITH_DRIFT = 0.85

cdef struct Proposal:
    double root[MAX_MOMENTS]  # of its precision
    double pull[MAX_COVARIATES + 1]  # root^-1 times the gradient


cdef class SampledLogit(Logit):
    """The table's rows have Dirichlet priors, and the slopes normal ones."""

    cdef const double[::1] prior_counts, prior_precision
    cdef int8_t[::1] source, target  # of the move into each cell, or -1
    # The cells in order of source. Each source's begin a tile, and are padded with covariates of 0.
    cdef Py_ssize_t first_tile[MAX_GROUPS + 1]
    cdef double* sorted
    cdef double* observed  # each move's sum of covariates
    # For the tiles of the current source
    cdef double* weights
    cdef double* factors  # by which a proposal multiplies its move's weights
    cdef double* shrinkage  # the weights' sum before the proposal, over that after it
    cdef double* partial

    def __init__(self, *arguments, prior_counts, prior_precision):
        super().__init__(*arguments)
        cdef Py_ssize_t n_cells = self.n_cells if self.r else 0
        self.prior_counts, self.prior_precision = prior_counts, prior_precision
        self.source, self.target = np.full((2, n_cells), -1, dtype=np.int8)
        self.sorted = allocate(self.memory, (n_cells + self.n_sources * LANES) * self.r)
        self.observed = allocate(self.memory, self.n_slopes)
        self.weights = allocate(self.memory, n_cells * self.k_groups)
        self.factors = allocate(self.memory, n_cells)
        self.shrinkage = allocate(self.memory, n_cells)
        self.partial = allocate(self.memory, (1 + self.r + self.n_moments) * FOLD)

    cdef void count(
        self, Py_ssize_t cell, Py_ssize_t source, Py_ssize_t target, double weight, double* totals
    ) noexcept nogil:
        totals[self.n_initial + source * self.k_groups + target] += weight
        if weight > 0 and self.r:
            self.source[cell], self.target[cell] = source, target

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t j, k, tile, n = self.k_groups
        cdef double* rows = self.values + self.n_slopes
        cdef const double* counts = totals + self.n_initial
        # A row without slopes has a Dirichlet posterior.
        for j in range(self.n_initial // n if self.r else self.n_rows):
            for k in range(j * n, (j + 1) * n):
                rows[k] = totals[k] + self.prior_counts[k]
            draw_dirichlet(rows + j * n, n, rng)
        if not self.r:
            return
        self.sort(counts)
        for j in range(self.n_sources):
            for tile in range(self.first_tile[j + 1] - self.first_tile[j]):
                self.weigh(self.tile_of(j, tile), j, self.weights + tile * n * LANES)
            for k in range(n):
                if self.has_slopes(j, k):
                    self.draw_move(counts, j, k, rng)
            set_shares(self.table + j * n, n, self.table + j * n)

    cdef inline const double* tile_of(self, Py_ssize_t source, Py_ssize_t tile) noexcept nogil:
        return self.sorted + (self.first_tile[source] + tile) * self.r * LANES

    cdef void sort(self, const double* counts) noexcept nogil:
        cdef Py_ssize_t a, j, k, cell, departures, n = self.k_groups, r = self.r
        cdef Py_ssize_t ends[MAX_GROUPS]
        cdef const double* x
        cdef double* observed
        cdef double* copy
        for j in range(self.n_sources):
            departures = 0
            for k in range(n):
                departures += <Py_ssize_t>counts[j * n + k]
            ends[j] = self.first_tile[j] * LANES
            self.first_tile[j + 1] = self.first_tile[j] + whole_tiles(departures) // LANES
            if departures:
                fill(self.sorted + (self.first_tile[j + 1] - 1) * r * LANES, r * LANES, 0)
        memset(self.observed, 0, self.n_slopes * sizeof(double))
        for cell in range(self.source.shape[0]):
            j, k = self.source[cell], self.target[cell]
            if j >= 0:
                x = self.covariates + place(cell, r)
                copy = self.sorted + place(ends[j], r)
                ends[j] += 1
                copy_lane(x, r, copy)
                if k != self.baselines[j]:
                    observed = self.observed + (j * n + k) * r
                    for a in range(r):
                        observed[a] += x[a * LANES]

    cdef void draw_move(
        self, const double* counts, Py_ssize_t j, Py_ssize_t k, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t a, b, tile, n = self.k_groups, m = 1 + self.r
        cdef Proposal forth, back
        cdef double change[MAX_COVARIATES + 1]
        cdef double drift = random_standard_uniform(rng) < WITH_DRIFT, log_odds = 0, noise
        self.survey(counts, j, k, NULL, &forth)
        for a in range(m):
            noise = random_standard_normal(rng)
            change[a] = drift * forth.pull[a] + noise
            log_odds += noise * noise / 2
        solve_upper(<Single*>NULL, forth.root, change, m)
        log_odds += self.survey(counts, j, k, change, &back)
        for a in range(m):
            noise = drift * back.pull[a]
            for b in range(a, m):
                noise += back.root[packed(b, a)] * change[b]
            log_odds += log(back.root[packed(a, a)] / forth.root[packed(a, a)]) - noise * noise / 2
        if not -random_standard_exponential(rng) < log_odds:
            return
        self.table[j * n + k] *= exp(change[0])
        for a in range(self.r):
            self.slopes(j, k)[a] += change[1 + a]
        for tile in range(self.first_tile[j + 1] - self.first_tile[j]):
            mask(self.weights + (tile * n + k) * LANES, 1, self.factors + tile * LANES)

    cdef double survey(
        self,
        const double* counts,
        Py_ssize_t j,
        Py_ssize_t k,
        const double* change,
        Proposal* proposal,
    ) noexcept nogil:
        """Build the proposal after a change, if any, and return its gain in log-posterior."""
        cdef Py_ssize_t a, b, n = self.k_groups, r = self.r, move = j * n + k
        cdef double sums[1 + MAX_COVARIATES + MAX_MOMENTS]
        cdef const double* moments = sums + 1 + r
        cdef double gain = -self.scan(j, k, change), shift = change[0] if change else 0
        cdef double bond, precision, pressure
        memset(sums, 0, (1 + r + self.n_moments) * sizeof(double))
        flush(self.partial, sums, 1 + r + self.n_moments)

        # The Dirichlet prior counts as moves at covariates of 0, as the padding has done.
        cdef double at_zero = (self.first_tile[j] - self.first_tile[j + 1]) * LANES, rest = 0
        for a in range(j * n, (j + 1) * n):
            at_zero += counts[a] + self.prior_counts[self.n_initial + a]
            rest += self.table[a] if a != move else 0
        cdef double made = counts[move] + self.prior_counts[self.n_initial + move]
        cdef double weight = self.table[move] * exp(shift)
        cdef double chance = weight / (rest + weight)
        gain += made * shift - at_zero * log((rest + weight) / (rest + self.table[move]))
        proposal.pull[0] = made - sums[0] - at_zero * chance
        # The 1 keeps steps short where a move is so rare that the posterior has no curvature.
        proposal.root[0] = moments[0] + at_zero * chance * (1 - chance) + 1
        for a in range(r):
            shift = change[1 + a] if change else 0
            precision = pressure = 0  # the prior's curvature, and its pull towards other slopes
            for b in range(n):
                bond = self.prior_precision[a] * self.bond(j, k, b)
                precision += bond
                pressure += bond * (self.slopes(j, k)[a] + shift - self.slopes(j, b)[a])
            gain += shift * (self.observed[move * r + a] - pressure + precision * shift / 2)
            proposal.pull[1 + a] = self.observed[move * r + a] - sums[1 + a] - pressure
            proposal.root[packed(1 + a, 0)] = moments[1 + a]
            for b in range(a + 1):
                proposal.root[packed(1 + a, 1 + b)] = moments[1 + r + packed(a, b)]
            proposal.root[packed(1 + a, 1 + a)] += precision
        cholesky(<Single*>NULL, proposal.root, 1 + r)
        solve_lower(<Single*>NULL, proposal.root, proposal.pull, 1 + r)
        return gain

    cdef double scan(self, Py_ssize_t j, Py_ssize_t k, const double* change) noexcept nogil:
        """Sum the move's expected (1, x) and their covariance, and the log-normalisers' growth."""
        cdef Py_ssize_t tile, other, lane, n = self.k_groups, r = self.r
        cdef Py_ssize_t n_tiles = self.first_tile[j + 1] - self.first_tile[j]
        cdef Input weights = self.weights
        cdef double* factors = self.factors
        cdef double* partial = self.partial
        cdef const double* x
        cdef double rest[LANES]
        cdef double chance[LANES]
        cdef double factor[LANES]
        cdef double variance[LANES]
        cdef double inverse
        for tile in range(n_tiles if change else 0):
            exp_of_index(self.tile_of(j, tile), change[0], change + 1, r, 1, factors + tile * LANES)
        fill(factor, LANES, 1)
        for tile in range(n_tiles):
            x = self.tile_of(j, tile)
            fill(rest, LANES, 0)
            for other in range(n):
                if other != k:
                    for lane in range(LANES):
                        rest[lane] += weights[other * LANES + lane]
            if change:
                copy_lanes(factors + tile * LANES, 1, factor)
            for lane in range(LANES):
                inverse = 1 / (rest[lane] + weights[k * LANES + lane] * factor[lane])
                chance[lane] = weights[k * LANES + lane] * factor[lane] * inverse
                variance[lane] = chance[lane] * rest[lane] * inverse
                rest[lane] = (rest[lane] + weights[k * LANES + lane]) * inverse
            copy_lanes(rest, 1, self.shrinkage + tile * LANES)
            add_lanes(chance, partial)
            add_products(chance, x, r, partial + FOLD)
            add_moments(x, variance, r, False, partial + (1 + r) * FOLD)
            weights += n * LANES
        return -sum_logs(self.shrinkage, n_tiles) if change else 0


cdef double sum_logs(Input ratios, Py_ssize_t n_tiles) noexcept nogil:
    """Sum the logs of ratios within exp(+-MAX_EXPONENT), so that three can be multiplied first."""
    cdef Py_ssize_t first, tile, lane
    cdef double product[LANES]
    cdef double sums[LANES]
    cdef double total = 0
    fill(sums, LANES, 0)
    for first in range(0, n_tiles, 3):
        fill(product, LANES, 1)
        for tile in range(first, min(first + 3, n_tiles)):
            for lane in range(LANES):
                product[lane] *= ratios[tile * LANES + lane]
        for lane in range(LANES):
            sums[lane] += vlog(product[lane])
    for lane in range(LANES):
        total += sums[lane]
    return total
