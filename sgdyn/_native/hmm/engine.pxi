# Forward-backward passes over a panel, and EM (Baum and Welch). An iteration sums the expected
# totals under the current values, and lets the emission and the rule each maximise given theirs.

cdef enum Task:
    EVALUATE
    EXPECT
    REPORT
    DECODE
    SAMPLE

# What one thread needs for one part of the panel.
cdef struct Workspace:
    double* gain  # the current block's scaled densities; steps.pxi explains these arrays
    double* filtered
    double* log_evidence
    double* log_filtered  # only for a rule with a mask; see logs.pxi
    double* future  # from here on, for the current tile only
    double* weights
    double* sources
    double* ahead
    double* moves
    double* derived  # the matrices in logarithms, or reversed
    double* emission_scratch
    double* rule_scratch
    double* totals  # the emission's, the rule's, then the sampler's
    double loglike
    bint in_logs  # whether the current block was filtered in logarithms
    # The sampler's
    int32_t* drawn  # the current block's new groups
    int32_t* changed  # which of its cells those differ in
    Py_ssize_t n_changes  # in all blocks of the last sweep
    bitgen_t* rng
    Stream* stream

# Where DECODE also sums each group's log-densities by spell, unless `fits` is NULL
cdef struct Tally:
    double* fits
    const int32_t* spell_of_cell  # -1 where there is no row
    Py_ssize_t n_spells

# Where accelerated EM has got to; see climb.pxi.
cdef struct Climb:
    double* points[4]  # before the two leaps, between them, after them, and the extrapolation
    Py_ssize_t size
    Py_ssize_t iterations
    double reach  # the longest extrapolation allowed, which grows while it succeeds
    const double* known  # the log-likelihoods of the maxima that a search has met
    Py_ssize_t n_known
    bint met_known


cdef class Engine:
    """A model's parameters and working memory on one panel. One thread uses it at a time.

    Parts are summed in order, so `mapper`, which may run them in threads, changes no result.
    """

    cdef TileLayout layout
    cdef Emission emission
    cdef Transitions rule
    cdef Py_ssize_t k_groups, n_parts, totals_size
    cdef Workspace workspaces[MAX_PARTS]
    cdef double* sums
    cdef Climb climb_state
    cdef list memory
    cdef Task task
    cdef bint threaded
    cdef object mapper
    cdef readonly double loglike

    # Where REPORT and DECODE write, one row a step
    cdef double[:, ::1] filtered_out, smoothed_out
    cdef double[::1] loglike_out
    cdef int32_t[::1] path_out
    cdef Tally tally

    def __init__(self, TileLayout layout, Emission emission, Transitions rule, mapper=map):
        cdef Py_ssize_t part, tiles, n = emission.k_groups
        cdef Workspace* work
        self.layout, self.emission, self.rule, self.k_groups = layout, emission, rule, n
        self.mapper, self.threaded = mapper, mapper is not map
        self.n_parts = len(layout.part_starts) - 1
        self.totals_size = emission.totals_size + rule.totals_size + n * n
        self.memory = []
        self.sums = allocate(self.memory, self.totals_size)
        self.climb_state.size = emission.size + rule.size
        for part in range(4):
            self.climb_state.points[part] = allocate(self.memory, self.climb_state.size)
        for part in range(self.n_parts):
            tiles = self.longest_block(part)
            work = &self.workspaces[part]
            work.gain = allocate(self.memory, tiles * n * LANES)
            work.filtered = allocate(self.memory, tiles * n * LANES)
            work.log_evidence = allocate(self.memory, tiles * LANES)
            work.log_filtered = allocate(self.memory, tiles * n * LANES * rule.masked)
            work.derived = allocate(self.memory, n * n * LANES)
            work.future = allocate(self.memory, n * LANES)
            work.weights = allocate(self.memory, n * LANES)
            work.sources = allocate(self.memory, n * LANES)
            work.ahead = allocate(self.memory, n * LANES)
            work.moves = allocate(self.memory, n * n * LANES)
            work.emission_scratch = allocate(self.memory, emission.scratch_size)
            work.rule_scratch = allocate(self.memory, rule.scratch_size)
            work.totals = allocate(self.memory, self.totals_size)

    cdef Py_ssize_t longest_block(self, Py_ssize_t part) noexcept:
        cdef Py_ssize_t index, tiles = 0
        for index in range(self.layout.part_starts[part], self.layout.part_starts[part + 1]):
            tiles = max(tiles, self.layout.block(index).n_tiles)
        return tiles

    def set(self, const double[::1] values):
        """Take the emission's and the rule's values, and return whether they are valid."""
        if len(values) != self.emission.size + self.rule.size:
            raise ValueError("wrong number of values")
        self.climb_state.reach = FIRST_REACH
        return self.load(&values[0])

    def get(self):
        """Return the current values."""
        cdef double[::1] values = np.empty(self.emission.size + self.rule.size)
        self.store(&values[0])
        return values.base

    def evaluate(self):
        """Return the log-likelihood."""
        with nogil:
            self.run(EVALUATE)
        return self.loglike

    def expect(self):
        """Take an E-step, and return the emission's totals and the rule's."""
        with nogil:
            self.run(EXPECT)
        totals = np.array(<double[:self.totals_size]>self.sums)
        middle = self.emission.totals_size
        return totals[:middle], totals[middle:middle + self.rule.totals_size]

    def em(self, Py_ssize_t iterations, double tol):
        """Iterate until one gains less than a positive `tol`, and return how many were done.

        `loglike` is then that of the last E-step, less the rule's penalty, or minus infinity if a
        group has collapsed.
        """
        with nogil:
            iterations = self.iterate(iterations, tol)
        return iterations

    def climb(self, Py_ssize_t iterations, double tol):
        """Run accelerated EM, and return the iterations done and whether it came to an end.

        It ends when an iteration gains less than `tol`. Otherwise another call carries on.
        """
        cdef bint ended
        self.climb_state.iterations = 0
        with nogil:
            ended = ascend(self, &self.climb_state, iterations, tol, -INFINITY, 0)
        return self.climb_state.iterations, ended

    def smooth(self, filtered, smoothed, loglike):
        """Add each step's probabilities and log-likelihood to the given arrays."""
        self.filtered_out, self.smoothed_out, self.loglike_out = filtered, smoothed, loglike
        with nogil:
            self.run(REPORT)
        # They are as long as the panel, and must not outlive the caller's use of them.
        self.filtered_out = self.smoothed_out = None
        self.loglike_out = None

    def viterbi(self, path):
        """Write each step's group on the most probable path."""
        self.path_out = path
        with nogil:
            self.run(DECODE)

    cdef bint fit_groups(self, const int32_t* groups, double blur, bint whole) except -1 nogil:
        """Fit the emission to each cell's given group, or return False if a group collapses.

        Every row also counts in every group with weight `blur`, as does a row of group -1. What
        the groups share, such as time effects, stays as it is unless the step is `whole`.
        """
        cdef Workspace* work = &self.workspaces[0]
        cdef Py_ssize_t tile
        memset(self.sums, 0, self.totals_size * sizeof(double))
        for tile in range(self.layout.seen.shape[0] // LANES):
            self.add_groups(tile, groups + tile * LANES, blur, self.sums, work, NULL)
        self.emission.finish(self.sums, work.emission_scratch)
        if whole:
            return self.emission.maximize(self.sums) and self.prepare()
        return self.emission.regroup(self.sums) and self.prepare()

    cdef bint prepare(self) except -1 nogil:
        return self.emission.prepare() and self.rule.prepare()

    cdef bint load(self, const double* values) except -1 nogil:
        memcpy(self.emission.values, values, self.emission.size * sizeof(double))
        memcpy(self.rule.values, values + self.emission.size, self.rule.size * sizeof(double))
        self.loglike = -INFINITY
        return self.prepare()

    cdef void store(self, double* values) noexcept nogil:
        memcpy(values, self.emission.values, self.emission.size * sizeof(double))
        memcpy(values + self.emission.size, self.rule.values, self.rule.size * sizeof(double))

    cdef Py_ssize_t iterate(self, Py_ssize_t iterations, double tol) except -1 nogil:
        cdef Py_ssize_t done
        cdef double previous
        for done in range(iterations):
            previous = self.loglike
            self.run(EXPECT)
            if tol > 0 and self.loglike - previous < tol:
                return done
            if not (
                self.emission.maximize(self.sums)
                and self.rule.maximize(self.sums + self.emission.totals_size)
                and self.prepare()
            ):
                self.loglike = -INFINITY
                return done
        return iterations

    cdef int run(self, Task task) except -1 nogil:
        cdef Py_ssize_t part, i
        self.task = task
        if self.threaded:
            with gil:
                list(self.mapper(self._visit_part, range(self.n_parts)))
        else:
            for part in range(self.n_parts):
                self.visit_part(part)
        self.loglike = -self.rule.penalty() if task == EXPECT else 0
        memset(self.sums, 0, self.totals_size * sizeof(double))
        for part in range(self.n_parts):
            self.loglike += self.workspaces[part].loglike
            for i in range(self.totals_size):
                self.sums[i] += self.workspaces[part].totals[i]
        return 0

    def _visit_part(self, Py_ssize_t part):
        with nogil:
            self.visit_part(part)

    cdef void visit_part(self, Py_ssize_t part) noexcept nogil:
        cdef Workspace* work = &self.workspaces[part]
        cdef const Block* block
        cdef Py_ssize_t index
        work.loglike = 0
        if self.task == EXPECT:
            memset(work.totals, 0, self.totals_size * sizeof(double))
        for index in range(self.layout.part_starts[part], self.layout.part_starts[part + 1]):
            block = self.layout.block(index)
            self.weigh_block(block, work)
            if self.task == DECODE:
                if block.width == LANES:
                    decode(<Wide*>NULL, self, block, work)
                else:
                    decode(<Single*>NULL, self, block, work)
                continue
            self.scale_densities(block, work)
            if block.width == LANES:
                forward(<Wide*>NULL, self, block, work)
            else:
                forward(<Single*>NULL, self, block, work)
            if self.task != EVALUATE:
                self.go_back(block, work)
        self.emission.finish(work.totals, work.emission_scratch)
        self.rule.finish(work.totals + self.emission.totals_size, work.rule_scratch)

    cdef void weigh_block(self, const Block* block, Workspace* work) noexcept nogil:
        """Fill `gain` with the block's log-densities, which are 0 where there is no row."""
        cdef Py_ssize_t tile, n = self.k_groups
        cdef double* densities
        for tile in range(block.n_tiles):
            densities = work.gain + tile * n * LANES
            self.emission.log_density(block.first_tile + tile, densities, work.emission_scratch)
            self.layout.keep_seen(block.first_tile + tile, densities, n)
            if self.tally.fits:
                self.add_to_tally(block.first_tile + tile, densities)
            if self.rule.has_ends:
                self.rule.weigh_ends(block.first_tile + tile, densities, work.rule_scratch)

    cdef void add_to_tally(self, Py_ssize_t tile, const double* densities) noexcept nogil:
        cdef Py_ssize_t k, lane, spell
        for lane in range(LANES):
            spell = self.tally.spell_of_cell[tile * LANES + lane]
            for k in range(self.k_groups if spell >= 0 else 0):
                self.tally.fits[k * self.tally.n_spells + spell] += densities[k * LANES + lane]

    cdef void scale_densities(self, const Block* block, Workspace* work) noexcept nogil:
        """Turn the log-densities into densities, of which the largest in each cell is 1."""
        cdef Py_ssize_t tile, cell, k, n = self.k_groups
        cdef double* densities
        if self.rule.frozen:
            for cell in range(block.width, block.n_steps * block.width):
                for k in range(n):
                    densities = work.gain + k * LANES
                    densities[place(cell, n)] += densities[place(cell - block.width, n)]
        for tile in range(block.n_tiles):
            exponentiate(work.gain + tile * n * LANES, n, work.log_evidence + tile * LANES)
        if self.rule.frozen:
            self.front_load(block, work)

    cdef void front_load(self, const Block* block, Workspace* work) noexcept nogil:
        """Turn running products of densities into the whole product at the first step, then 1.

        With no way back into a group, a filter that went step by step could lose it to underflow.
        """
        cdef Py_ssize_t cell, k, step, n = self.k_groups, n_cells = block.n_steps * block.width
        cdef Py_ssize_t last = n_cells - block.width
        cdef double* gain
        cdef double total
        cdef bint first
        for cell in range(n_cells):
            gain, first = work.gain + place(cell, n), cell < block.width
            step = self.layout.step[block.first_tile * LANES + cell]
            if self.task == REPORT and step >= 0:
                total = 0
                for k in range(n):
                    total += self.rule.initial[k * LANES] * gain[k * LANES]
                for k in range(n):
                    self.filtered_out[step, k] += (
                        self.rule.initial[k * LANES] * gain[k * LANES] / total
                    )
            for k in range(n):
                gain[k * LANES] = work.gain[place(last + cell, n) + k * LANES] if first else 1
            work.log_evidence[cell] = work.log_evidence[last + cell] if first else 0

    cdef void go_back(self, const Block* block, Workspace* work) noexcept nogil:
        if block.width == LANES:
            backward(<Wide*>NULL, self, block, work)
        else:
            backward(<Single*>NULL, self, block, work)

    cdef void add_expected(
        self, const Block* block, Py_ssize_t tile, const double* matrices, Workspace* work
    ) noexcept nogil:
        cdef Py_ssize_t k, lane, n = self.k_groups, index = block.first_tile + tile
        cdef double* rule_totals = work.totals + self.emission.totals_size
        if tile == 0:
            for k in range(n):
                for lane in range(block.width):
                    rule_totals[k] += (
                        work.weights[k * LANES + lane] * self.layout.live[index * LANES + lane]
                    )
        if self.rule.shared and not work.in_logs:
            # The matrix is multiplied in once, when the rule finishes.
            for k in range(n):
                add_products(
                    work.sources + k * LANES, work.ahead, n, work.rule_scratch + k * n * FOLD
                )
        else:
            expect_moves(n, work.sources, matrices, work.ahead, work.moves)
            self.rule.accumulate(index, work.moves, rule_totals, work.rule_scratch)
        if self.rule.has_ends:
            self.rule.accumulate_ends(index, work.weights, rule_totals, work.rule_scratch)
        self.layout.keep_seen(index, work.weights, n)
        self.emission.accumulate(index, work.weights, work.totals, work.emission_scratch, NULL)

    cdef void add_groups(
        self,
        Py_ssize_t tile,
        const int32_t* groups,
        double blur,
        double* totals,
        Workspace* work,
        bitgen_t* rng,
    ) noexcept nogil:
        cdef Py_ssize_t k, lane
        cdef double* weights = work.weights
        cdef double given[LANES]
        cdef double group
        for lane in range(LANES):
            given[lane] = groups[lane]
        for k in range(self.k_groups):
            group = k
            for lane in range(LANES):
                weights[k * LANES + lane] = pick(given[lane] == group, 1 + blur, blur)
        self.layout.keep_seen(tile, weights, self.k_groups)
        self.emission.accumulate(tile, weights, totals, work.emission_scratch, rng)

    cdef void report(self, const Block* block, Py_ssize_t tile, Workspace* work) noexcept nogil:
        cdef Py_ssize_t k, lane, step, n = self.k_groups
        for lane in range(LANES):
            step = self.layout.step[(block.first_tile + tile) * LANES + lane]
            if step >= 0:
                self.loglike_out[step] += work.log_evidence[tile * LANES + lane]
                for k in range(n):
                    self.smoothed_out[step, k] += work.weights[k * LANES + lane]
                    if not (self.rule.frozen or work.in_logs):
                        self.filtered_out[step, k] += work.filtered[(tile * n + k) * LANES + lane]
