# The Gibbs sweep.
#
# The totals always describe the stored paths. Few cells change group from one sweep to the next,
# so each change moves its own counts, and the emission's sums are rebuilt only now and then.

cdef enum:
    SWEEPS_BETWEEN_REBUILDS = 128  # before rounding errors add up
    CELLS_PER_CHANGE = 2  # A change adds two rows, so with more of them rebuilding is faster.
    # What the pivot holds in a cell without a row
    GAP = -1
    PADDING = -2


cdef class Sampler(Engine):
    """One chain. `pivot` has each cell's group in the labelling that all chains share.

    Once the values at the places `ascending` do ascend, they go on doing so. A normal emission
    sees to that itself. Any other is drawn in one block, which is refused if it breaks the order.
    """

    cdef int32_t[::1] states
    cdef const int32_t[::1] pivot
    cdef const Py_ssize_t[::1] ascending
    cdef Normal normal  # the emission's part that holds those values, if it is a normal one
    cdef double* before  # the emission's values
    cdef Py_ssize_t sweeps
    cdef bint rebuilding

    def __init__(self, layout, emission, rule, pivot, bit_generators, mapper=map, ascending=()):
        super().__init__(layout, emission, rule, mapper)
        cdef Py_ssize_t part
        cdef Workspace* work
        unseen = np.where(self.layout.live, np.int32(GAP), np.int32(PADDING))
        self.pivot = np.where(self.layout.seen, pivot, unseen)
        self.ascending = np.array(ascending, dtype=np.intp)
        first = (<Joint>emission).first if isinstance(emission, Joint) else emission
        self.normal = first if isinstance(first, Normal) else None
        self.before = allocate(self.memory, self.emission.size)
        self.states = np.zeros(len(pivot), dtype=np.int32)
        self.memory.append(bit_generators)
        for part in range(self.n_parts):
            work = &self.workspaces[part]
            work.rng = <bitgen_t*>PyCapsule_GetPointer(bit_generators[part].capsule, "BitGenerator")
            work.stream = open_stream(allocate(self.memory, STREAM_SIZE), work.rng)
            work.drawn = <int32_t*>allocate(self.memory, self.longest_block(part) * LANES // 2)
            work.changed = <int32_t*>allocate(self.memory, self.longest_block(part) * LANES // 2)
            self.count_first_paths(part)

    def sweep(self, double[:, ::1] draws, int32_t[:, ::1] agreement, Py_ssize_t thin):
        """Fill each row with the values after `thin` more sweeps, or return False on breakdown.

        A row of `agreement` counts the observed cells by [sampled group][pivot's group].
        """
        cdef Py_ssize_t draw, i, n_pairs = self.k_groups * self.k_groups
        cdef bint valid = True
        with nogil:
            for draw in range(draws.shape[0]):
                for i in range(thin):
                    valid = valid and self.sweep_once()
                self.store(&draws[draw, 0])
                for i in range(n_pairs):
                    agreement[draw, i] = <int32_t>self.sums[self.totals_size - n_pairs + i]
        return valid

    def paths(self):
        """Return each cell's group in the last sweep."""
        return np.array(self.states)

    cdef bint sweep_once(self) except -1 nogil:
        cdef Py_ssize_t part, changes = 0
        for part in range(self.n_parts):
            changes += self.workspaces[part].n_changes
            self.workspaces[part].n_changes = 0
        self.rebuilding = (
            not self.emission.incremental
            or self.sweeps % SWEEPS_BETWEEN_REBUILDS == 0
            or changes * CELLS_PER_CHANGE > self.states.shape[0]
        )
        if self.rebuilding:
            for part in range(self.n_parts):
                memset(self.workspaces[part].totals, 0, self.emission.totals_size * sizeof(double))
        self.run(SAMPLE)
        cdef bint was_ordered = self.is_ordered()
        if self.normal is not None:
            self.normal.keeps_order = was_ordered
        if was_ordered:
            memcpy(self.before, self.emission.values, self.emission.size * sizeof(double))
        self.emission.draw(self.sums, self.workspaces[0].rng)
        if was_ordered and not self.is_ordered():
            memcpy(self.emission.values, self.before, self.emission.size * sizeof(double))
        self.rule.draw(self.sums + self.emission.totals_size, self.workspaces[0].rng)
        self.sweeps += 1
        return self.prepare()

    cdef bint is_ordered(self) noexcept nogil:
        cdef Py_ssize_t k
        cdef const double* values = self.emission.values
        for k in range(1, self.ascending.shape[0]):
            if values[self.ascending[k]] < values[self.ascending[k - 1]]:
                return False
        return self.ascending.shape[0] > 0

    cdef void go_back(self, const Block* block, Workspace* work) noexcept nogil:
        if self.task != SAMPLE:
            Engine.go_back(self, block, work)
            return
        if block.width == LANES:
            sample_backward(<Wide*>NULL, self, block, work)
        else:
            sample_backward(<Single*>NULL, self, block, work)
        self.record(block, work)

    cdef void count_first_paths(self, Py_ssize_t part) noexcept:
        """Count the paths that a chain starts with, which stay in group 0."""
        cdef Py_ssize_t index, cell, first
        cdef const Block* block
        for index in range(self.layout.part_starts[part], self.layout.part_starts[part + 1]):
            block = self.layout.block(index)
            first = block.first_tile * LANES
            for cell in range(first, first + block.n_tiles * LANES):
                if self.pivot[cell] != PADDING:
                    self.count_arrival(block, cell, 1, self.workspaces[part].totals)

    cdef inline void count_arrival(
        self, const Block* block, Py_ssize_t cell, double weight, double* totals
    ) noexcept nogil:
        """Count a cell's stored group: as a first group or a move, and against the pivot."""
        cdef Py_ssize_t state = self.states[cell], n = self.k_groups
        cdef double* rule_totals = totals + self.emission.totals_size
        cdef double* agreement = rule_totals + self.rule.totals_size
        if cell - block.width < block.first_tile * LANES:
            rule_totals[state] += weight
        else:
            self.rule.count(cell, self.states[cell - block.width], state, weight, rule_totals)
        if self.rule.has_ends:
            self.rule.count_ends(cell, state, weight, rule_totals)
        if self.pivot[cell] != GAP:
            agreement[state * n + self.pivot[cell]] += weight

    cdef inline void change(
        self, const Block* block, Py_ssize_t cell, int32_t state, Workspace* work
    ) noexcept nogil:
        cdef Py_ssize_t old = self.states[cell], after = cell + block.width
        cdef double* rule_totals = work.totals + self.emission.totals_size
        self.count_arrival(block, cell, -1, work.totals)
        self.states[cell] = state
        self.count_arrival(block, cell, 1, work.totals)
        if after < (block.first_tile + block.n_tiles) * LANES and self.pivot[after] != PADDING:
            self.rule.count(after, old, self.states[after], -1, rule_totals)
            self.rule.count(after, state, self.states[after], 1, rule_totals)
        if self.pivot[cell] != GAP and not self.rebuilding:
            self.emission.reassign(cell, old, state, work.emission_scratch)

    cdef void record(self, const Block* block, Workspace* work) noexcept nogil:
        """Store a block's new paths, and bring the totals up to date."""
        cdef Py_ssize_t i, tile, n_changes, first = block.first_tile * LANES
        cdef const int32_t* states = &self.states[first]
        cdef const int32_t* pivot = &self.pivot[first]
        cdef const int32_t* drawn = work.drawn
        cdef const int32_t* groups
        cdef int32_t* changed = work.changed
        for i in range(block.n_tiles * LANES):
            changed[i] = (drawn[i] != states[i]) & (pivot[i] != PADDING)
        n_changes = list_flagged(changed, block.n_tiles * LANES)
        for i in range(n_changes):
            self.change(block, first + changed[i], drawn[changed[i]], work)
        work.n_changes += n_changes
        # The last tiles are the likeliest to be in the emission's cache.
        for tile in range(block.first_tile + block.n_tiles - 1, block.first_tile - 1, -1):
            groups = drawn + (tile - block.first_tile) * LANES
            if self.rebuilding:
                self.add_groups(tile, groups, 0, work.totals, work, work.rng)
            if self.emission.redraws:
                self.emission.redraw(tile, groups, work.emission_scratch, work.rng)


cdef inline Py_ssize_t list_flagged(int32_t* flags, Py_ssize_t size) noexcept nogil:
    """Overwrite flags by the places of those that are set, with no branch to mispredict."""
    cdef Py_ssize_t i, flag, count = 0
    for i in range(size):
        flag = flags[i]
        flags[count] = i
        count += flag
    return count


cdef void sample_backward(
    Width* kind, Sampler sampler, const Block* block, Workspace* work
) noexcept nogil:
    """Draw a block's paths into its workspace."""
    cdef Py_ssize_t tile, cell, lane, n = sampler.k_groups, width = lanes_of(kind)
    cdef const double* matrices
    cdef double uniform[LANES]
    fill(work.future, n * LANES, 1)
    for tile in range(block.n_tiles - 1, -1, -1):
        prefetch(&sampler.states[(block.first_tile + tile) * LANES])
        prefetch(&sampler.pivot[(block.first_tile + tile) * LANES])
        matrices = matrices_back(sampler, block, tile, work)
        draw_uniforms(work.stream, uniform)
        cell = tile_end(block, tile) - width
        while cell >= tile * LANES:
            lane = cell - tile * LANES
            sample_step(
                kind,
                n,
                matrices + lane if cell else NULL,
                work.filtered + place(cell, n),
                uniform + lane,
                work.future,
                work.drawn + cell,
            )
            cell -= width
