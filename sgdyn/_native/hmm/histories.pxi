# The filter of the test for distinct groups. hmm/existence/persistent.py explains its model.
#
# Arrays have the *stretches* (firms, or parts of long ones) on their last axis. LANES of them at a
# time are copied into tiles, and taken through all their steps.

cdef double LEAST_DENSITY = 1e-300  # keeps a density that underflows from dividing by 0


cdef class HistoryFilter:
    """One E-step, given the rows' arrays and the model's, each in the order of the lines below."""

    cdef const double[:, :, ::1] values, shocks  # (step, variable, stretch)
    cdef const unsigned char[:, :, ::1] remembered
    cdef const Py_ssize_t[:, ::1] pattern  # (step, stretch): which of `inverses` the row has
    cdef const double[:, ::1] spread, power  # (step, stretch): the t's factor and its exponent
    cdef const double[::1] dfs  # (step,)

    cdef const double[:, :, ::1] inverses  # (pattern, variable, variable)
    cdef const double[:, ::1] means, slopes, transition
    cdef const double[::1] initial, decays
    cdef const double[:, ::1] divisors  # (step, summary), which turn the sums into the memory

    cdef double[:, :, :, ::1] pairs, squares, memory, predicted
    cdef double[:, ::1] evidence
    cdef double[:, ::1] last_filtered  # (group, stretch)

    cdef Py_ssize_t n, k, p, width  # stretches, groups, variables, and summaries times variables
    cdef Py_ssize_t first, count  # of the stretches in the tiles
    cdef Py_ssize_t lane_pattern[LANES]
    cdef list tiles
    cdef double* sums  # [group][summary][variable], of past deviations
    cdef double* spare  # as large as `sums` or as `errors`
    cdef double* errors  # each group's predicted deviation, and then each group's actual one
    cdef double* precision  # [variable][variable]
    cdef double* back  # [from][to]: squared distances, and then the chance of "from" given "to"
    cdef double* filtered

    def __init__(self, of_rows, of_model):
        of_rows = list(map(np.ascontiguousarray, of_rows))
        of_model = list(map(np.ascontiguousarray, of_model))
        self.values, self.shocks, self.remembered, self.pattern = of_rows[:4]
        self.spread, self.power, self.dfs = of_rows[4:]
        self.inverses, self.means, self.slopes, self.transition = of_model[:4]
        self.initial, self.decays, self.divisors = of_model[4:]
        self.n, self.k, self.p = self.values.shape[2], self.means.shape[0], self.means.shape[1]
        self.width, self.tiles = self.slopes.shape[1], []
        self.sums = allocate(self.tiles, self.k * self.width * LANES)
        self.spare = allocate(self.tiles, self.k * (self.width + 2 * self.p) * LANES)
        self.errors = allocate(self.tiles, 2 * self.k * self.p * LANES)
        self.precision = allocate(self.tiles, self.p * self.p * LANES)
        self.back = allocate(self.tiles, self.k * self.k * LANES)
        self.filtered = allocate(self.tiles, self.k * LANES)

    def expect(self, evidence, pairs, squares, memory, predicted):
        """Fill the arrays of an `Expectation`, and each row's density but for its constant."""
        self.evidence, self.pairs, self.squares = evidence, pairs, squares
        self.memory, self.predicted = memory, predicted
        self.last_filtered = np.empty((self.k, self.n))
        cdef Py_ssize_t block, lane, step
        with nogil:
            for block in range((self.n + LANES - 1) // LANES):
                self.first, self.count = block * LANES, min(LANES, self.n - block * LANES)
                for lane in range(LANES):
                    self.lane_pattern[lane] = -1
                fill(self.sums, self.k * self.width * LANES, 0)
                fill(self.filtered, self.k * LANES, 1.0 / self.k)
                for step in range(self.values.shape[0]):
                    self.predict(step)
                    self.measure(step)
                    self.update(step)
                    self.remember(step)
                self.put(self.filtered, self.k, &self.last_filtered[0, 0])
            self.smooth()

    cdef inline void take(self, const double* rows, Py_ssize_t n_rows, Output tile) noexcept nogil:
        """Copy the present stretches of some rows into a tile. Spare lanes repeat the last."""
        cdef Py_ssize_t i, lane
        for i in range(n_rows):
            if self.count == LANES:
                copy_lanes(rows + i * self.n + self.first, 1, tile + i * LANES)
                continue
            for lane in range(LANES):
                tile[i * LANES + lane] = rows[i * self.n + self.first + min(lane, self.count - 1)]

    cdef inline void put(self, Input tile, Py_ssize_t n_rows, double* rows) noexcept nogil:
        """Undo `take`."""
        cdef Py_ssize_t i
        rows += self.first
        for i in range(n_rows):
            if self.count == LANES:
                copy_lanes(tile + i * LANES, 1, rows + i * self.n)
            else:
                memcpy(rows + i * self.n, tile + i * LANES, self.count * sizeof(double))

    cdef void predict(self, Py_ssize_t step) noexcept nogil:
        """Fill `errors`, from the memory and from the rows."""
        cdef Py_ssize_t group, i, lane, p = self.p, width = self.width
        cdef Output memory = self.spare
        cdef Input sums = self.sums
        cdef double* predicted
        cdef double* actual
        cdef double factor
        for i in range(self.k * width):
            factor = 1 / self.divisors[step, i % width // p]
            for lane in range(LANES):
                memory[i * LANES + lane] = sums[i * LANES + lane] * factor
        for group in range(self.k):
            predicted = self.errors + group * p * LANES
            actual = predicted + self.k * p * LANES
            self.take(&self.shocks[step, 0, 0], p, predicted)
            self.take(&self.values[step, 0, 0], p, actual)
            for i in range(p):
                factor = self.means[group, i]
                for lane in range(LANES):
                    actual[i * LANES + lane] -= factor
            for i in range(p if width else 0):
                combine(
                    memory + group * width * LANES, &self.slopes[i, 0], width, predicted + i * LANES
                )
        if width:
            self.put(memory, self.k * width, &self.memory[step, 0, 0, 0])
        self.put(self.errors, self.k * p, &self.predicted[step, 0, 0, 0])

    cdef void measure(self, Py_ssize_t step) noexcept nogil:
        """Fill `back` with the squared distance of each actual deviation from each prediction."""
        cdef Py_ssize_t i, j, lane, pattern, k = self.k, p = self.p, size = self.p * LANES
        cdef double lengths[2 * MAX_GROUPS][LANES]
        cdef double spread[LANES]
        cdef double square
        cdef const double* errors = self.errors
        cdef double* weighted = self.spare  # the errors times the precision matrix
        cdef double* out = self.back
        for lane in range(self.count):
            pattern = self.pattern[step, self.first + lane]
            for i in range(p * p if pattern != self.lane_pattern[lane] else 0):
                self.precision[i * LANES + lane] = (&self.inverses[pattern, 0, 0])[i]
            self.lane_pattern[lane] = pattern
        for j in range(2 * k):
            for i in range(p):
                dot_rows(
                    self.precision + i * size, errors + j * size, p, weighted + j * size + i * LANES
                )
            dot_rows(errors + j * size, weighted + j * size, p, lengths[j])
        self.take(&self.spread[step, 0], 1, spread)
        for lane in range(LANES):
            spread[lane] = 1 / spread[lane]
        for j in range(k):
            for i in range(k, 2 * k):
                dot_rows(errors + j * size, weighted + i * size, p, out)
                for lane in range(LANES):
                    square = lengths[j][lane] + lengths[i][lane] - 2 * out[lane]
                    out[lane] = max(square, 0) * spread[lane]
                out += LANES
        self.put(self.back, k * k, &self.squares[step, 0, 0, 0])

    cdef void update(self, Py_ssize_t step) noexcept nogil:
        """Take the filter past a row."""
        cdef Py_ssize_t i, j, lane, k = self.k
        cdef double arrived[MAX_GROUPS][LANES]
        cdef double total[LANES]
        cdef double power[LANES]
        cdef double chance, density, inverse_df = 1 / self.dfs[step]
        cdef double* joint
        cdef Output filtered = self.filtered
        self.take(&self.power[step, 0], 1, power)
        fill(total, LANES, 0)
        for i in range(k):
            fill(arrived[i], LANES, 0)
            for j in range(k):
                joint = self.back + (j * k + i) * LANES
                chance = self.transition[j, i] if step else self.initial[i]
                for lane in range(LANES):
                    density = -power[lane] * vlog(1 + joint[lane] * inverse_df)
                    density = exp_in_range(max(density, -708)) + LEAST_DENSITY
                    joint[lane] = filtered[j * LANES + lane] * chance * density
                    arrived[i][lane] += joint[lane]
                    total[lane] += joint[lane]
        for i in range(k):
            for lane in range(LANES):
                filtered[i * LANES + lane] = arrived[i][lane] / total[lane]
            for j in range(k):
                joint = self.back + (j * k + i) * LANES
                for lane in range(LANES):
                    joint[lane] /= arrived[i][lane]
        self.put(total, 1, &self.evidence[step, 0])
        self.put(self.back, k * k, &self.pairs[step, 0, 0, 0])

    cdef void remember(self, Py_ssize_t step) noexcept nogil:
        """Give each group the average sums of the paths into it, and add the row's deviation."""
        cdef Py_ssize_t group, i, lane, s, k = self.k, p = self.p, width = self.width
        cdef double expected[LANES]
        cdef double known[LANES]
        cdef double* actual
        cdef double* sums
        cdef double decay
        fill(known, LANES, 1)
        for i in range(p if width else 0):
            for lane in range(self.count):
                known[lane] = self.remembered[step, i, self.first + lane]
            for group in range(k):
                actual = self.errors + ((k + group) * p + i) * LANES
                # A missing cell is remembered as it was predicted.
                self.average(group, self.errors + i * LANES, p, expected)
                for lane in range(LANES):
                    expected[lane] = pick(known[lane] > 0, actual[lane], expected[lane])
                for s in range(width // p):
                    sums, decay = self.spare + (group * width + s * p + i) * LANES, self.decays[s]
                    self.average(group, self.sums + (s * p + i) * LANES, width, sums)
                    for lane in range(LANES):
                        sums[lane] = decay * sums[lane] + expected[lane]
        copy_lanes(self.spare, k * width, self.sums)

    cdef inline void average(
        self, Py_ssize_t to, const double* by_group, Py_ssize_t stride, double* out
    ) noexcept nogil:
        """Average the groups' rows, `stride` rows apart, over the paths into a group."""
        dot_strided(self.back + to * LANES, self.k, by_group, stride, self.k, out)

    cdef void smooth(self) noexcept nogil:
        """Turn each step's chances of "from" given "to" into those of the pair, given all rows."""
        cdef Py_ssize_t i, j, step, stretch
        cdef double* pairs
        cdef double* chances
        for step in reversed(range(self.values.shape[0])):
            for j in range(self.k):
                for i in range(self.k):
                    pairs, chances = &self.pairs[step, j, i, 0], &self.last_filtered[i, 0]
                    for stretch in range(self.n):
                        pairs[stretch] *= chances[stretch]
            fill(&self.last_filtered[0, 0], self.k * self.n, 0)
            for j in range(self.k):
                for i in range(self.k):
                    add_scaled(&self.last_filtered[j, 0], 1, &self.pairs[step, j, i, 0], self.n)


cdef inline void dot_rows(Input x, Input y, Py_ssize_t n, Output out) noexcept nogil:
    dot_strided(x, 1, y, 1, n, out)


cdef inline void dot_strided(
    Input x, Py_ssize_t x_stride, Input y, Py_ssize_t y_stride, Py_ssize_t n, Output out
) noexcept nogil:
    """Write each lane's sum of n products, of rows that are so many rows apart."""
    cdef Py_ssize_t i, lane
    cdef double total[LANES]
    for lane in range(LANES):
        total[lane] = 0
    for i in range(n):
        for lane in range(LANES):
            total[lane] += x[i * x_stride * LANES + lane] * y[i * y_stride * LANES + lane]
    for lane in range(LANES):
        out[lane] = total[lane]
