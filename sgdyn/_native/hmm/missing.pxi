# The normal distribution of a tile's missing cells (*holes*), given the rest of each row.
#
# With precision matrix P and missing variables M, their covariance is P[M, M]^-1 = U'U, and their
# mean is that times the *pull* (P (mean - row))[M] on the row with zeros in its holes. Rows differ
# in their holes, so here the vectors run over groups and not over lanes, a *batch* at a time.
#
# U depends only on the row's *pattern* M. A *table* holds for each pattern what the holes add to
# the log-density, its rows' weight, and U. Where patterns are too many for one table, each
# *segment* of tiles has its own. A part's scratch holds the table of the segment that it is in.

cdef enum:
    MAX_VARIABLES = 64  # a row's pattern of holes must fit one 64-bit integer
    # The places in a pattern's entries
    LOG_FACTOR = 0
    WEIGHT = VECTOR
    ROOT = 2 * VECTOR

MOST_VARIABLES = MAX_VARIABLES
cdef double HALF_LOG_2PI = 0.9189385332046727

cdef struct TileHoles:
    Py_ssize_t first_row
    Py_ssize_t first_hole
    Py_ssize_t segment

cdef struct RowHoles:
    int32_t lane
    int32_t count
    int32_t entry


cdef class Missing:
    """A tile's *fills* are its holes' means, as [batch][hole][group]."""

    cdef const TileHoles* tiles
    cdef const RowHoles* rows
    cdef const int16_t[::1] cells
    cdef const Py_ssize_t[::1] first_patterns, first_variables
    cdef const unsigned char[::1] variables
    cdef Py_ssize_t k_groups, n_batches, p, width, most, fills_size
    # A part's scratch: the segment's number plus 1, the holes' sums, the table, work space
    cdef Py_ssize_t products_size, table_size, first_table, scratch_size
    cdef list memory
    # [batch][variable][term][group]: a pull's factors for the row, for 1, and for any regressors
    cdef double* factors

    def __init__(self, holes, k_groups, p, n_switching):
        cdef const Py_ssize_t[:, ::1] tiles = holes.tiles
        cdef const int32_t[:, ::1] rows = holes.rows
        self.tiles, self.rows = <const TileHoles*>&tiles[0, 0], <const RowHoles*>&rows[0, 0]
        self.memory, self.cells, self.variables = [holes], holes.cells, holes.variables
        self.first_patterns, self.first_variables = holes.first_patterns, holes.first_variables
        self.k_groups, self.n_batches, self.p = k_groups, n_batches(k_groups), p
        self.width, self.most = p + 1 + n_switching, holes.rows[:, 1].max()
        self.fills_size = whole_tiles(np.diff(holes.tiles[:, 1]).max() * self.n_batches * VECTOR)
        self.products_size, self.table_size = (packed(p, 0) + p) * VECTOR, holes.table_size * VECTOR
        self.first_table = LANES + self.n_batches * self.products_size
        self.scratch_size = whole_tiles(
            self.first_table + self.n_batches * self.table_size + packed(self.most, 0) * VECTOR
        )
        self.factors = allocate(self.memory, self.n_batches * p * self.width * VECTOR)

    cdef inline Py_ssize_t n_holes(self, Py_ssize_t tile) noexcept nogil:
        return self.tiles[tile + 1].first_hole - self.tiles[tile].first_hole

    cdef void prepare(self, Normal normal) noexcept nogil:
        """Take the groups' values."""
        cdef Py_ssize_t a, i, batch, first, count, p = self.p, n_switching = self.width - p - 1
        cdef const double* precision
        cdef const double* slopes
        cdef double* factors
        cdef double* terms = normal.work
        for batch in range(self.n_batches):
            first, precision = batch * VECTOR, normal.precision_of(batch)
            count = min(VECTOR, self.k_groups - first)
            factors = self.factors + batch * p * self.width * VECTOR
            for i in range(p):
                memcpy(
                    factors + i * self.width * VECTOR,
                    precision + i * p * VECTOR,
                    p * VECTOR * sizeof(double),
                )
            for a in range(1 + n_switching):
                if a:
                    slopes = normal.switching.values + (first * n_switching + a - 1) * p
                    gather(slopes, n_switching * p, count, p, terms)
                else:
                    gather(normal.mean(first), normal.group_size, count, p, terms)
                for i in range(p):
                    vector_dot(
                        precision + i * p * VECTOR,
                        terms,
                        p,
                        factors + (i * self.width + p + a) * VECTOR,
                    )

    cdef inline double* table(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        """Return the first batch's table for a tile's segment."""
        if scratch[0] != self.tiles[tile].segment + 1:
            self.close_table(scratch)
            self.open_table(self.tiles[tile].segment, scratch)
        return scratch + self.first_table

    cdef void open_table(self, Py_ssize_t segment, double* scratch) noexcept nogil:
        cdef Py_ssize_t a, b, g, m, batch, pattern
        cdef double* root = scratch + self.first_table + self.n_batches * self.table_size
        cdef double* entries
        cdef const double* factors
        cdef const unsigned char* variables
        cdef double product[VECTOR]
        scratch[0] = segment + 1
        for batch in range(self.n_batches):
            entries = scratch + self.first_table + batch * self.table_size
            for pattern in range(self.first_patterns[segment], self.first_patterns[segment + 1]):
                variables = &self.variables[self.first_variables[pattern]]
                m = self.first_variables[pattern + 1] - self.first_variables[pattern]
                for a in range(m):
                    factors = self.factors + (batch * self.p + variables[a]) * self.width * VECTOR
                    for b in range(a + 1):
                        copy_vector(factors + variables[b] * VECTOR, root + packed(a, b) * VECTOR)
                cholesky(<Vector*>NULL, root, m)
                invert_lower(<Vector*>NULL, root, entries + ROOT, m)
                for g in range(VECTOR):
                    entries[LOG_FACTOR + g], entries[WEIGHT + g] = m * HALF_LOG_2PI, 0
                    product[g] = 1
                for a in range(m):
                    for g in range(VECTOR):
                        product[g] *= root[packed(a, a) * VECTOR + g]
                    if a % 8 == 7 or a == m - 1:  # Eight factors cannot overflow.
                        take_logs_off(product, entries + LOG_FACTOR)
                entries += ROOT + packed(m, 0) * VECTOR

    cdef void close_table(self, double* scratch) noexcept nogil:
        """Add up what filling holes by their means leaves out of the expected cross-products.

        The weights of each variable's holes follow those sums.
        """
        cdef Py_ssize_t a, b, g, m, batch, pattern, segment = <Py_ssize_t>scratch[0] - 1
        cdef double* covariance = scratch + self.first_table + self.n_batches * self.table_size
        cdef const double* entries
        cdef const unsigned char* variables
        cdef double* products
        scratch[0] = 0
        # The second number tells whether any weight was added.
        for batch in range(self.n_batches if scratch[1] else 0):
            entries = scratch + self.first_table + batch * self.table_size
            products = scratch + LANES + batch * self.products_size
            for pattern in range(self.first_patterns[segment], self.first_patterns[segment + 1]):
                variables = &self.variables[self.first_variables[pattern]]
                m = self.first_variables[pattern + 1] - self.first_variables[pattern]
                gram(<Vector*>NULL, entries + ROOT, covariance, m)
                for a in range(m):
                    for g in range(VECTOR):
                        products[packed(self.p, variables[a]) * VECTOR + g] += entries[WEIGHT + g]
                    for b in range(a + 1):
                        add_vector_product(
                            entries + WEIGHT,
                            covariance + packed(a, b) * VECTOR,
                            products + packed(variables[a], variables[b]) * VECTOR,
                        )
                entries += ROOT + packed(m, 0) * VECTOR
        scratch[1] = 0

    cdef void finish(
        self, double* products, Py_ssize_t stride, double* weights, double* scratch
    ) noexcept nogil:
        """Add to the groups' cross-products, `stride` apart, and to their holes' weights."""
        cdef Py_ssize_t i, k
        cdef const double* sums
        self.close_table(scratch)
        for k in range(self.k_groups):
            sums = scratch + LANES + k // VECTOR * self.products_size + k % VECTOR
            for i in range(packed(self.p, 0)):
                products[k * stride + i] += sums[i * VECTOR]
            for i in range(self.p):
                weights[k * self.p + i] += sums[packed(self.p, i) * VECTOR]
        fill(scratch + LANES, self.n_batches * self.products_size, 0)

    cdef void find_fills(
        self, Py_ssize_t tile, Input rows, Input regressors, Output fills, double* scratch
    ) noexcept nogil:
        """Write the holes' means, given the rows with zeros in their holes."""
        cdef Py_ssize_t g, h, j, m, r, batch, lane, p = self.p, n = self.n_holes(tile)
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        cdef const double* table = self.table(tile, scratch)
        cdef const double* factors
        cdef double pull[VECTOR]
        for batch in range(self.n_batches):
            for h in range(n):
                j, lane = <size_t>cells[h] // LANES, <size_t>cells[h] % LANES
                factors = self.factors + (batch * p + j) * self.width * VECTOR
                copy_vector(factors + p * VECTOR, pull)
                add_lane_times(rows + lane, factors, p, -1, pull)
                if regressors:
                    factors += (p + 1) * VECTOR
                    add_lane_times(regressors + lane, factors, self.width - p - 1, 1, pull)
                copy_vector(pull, fills + h * VECTOR)
            for r in range(self.tiles[tile].first_row, self.tiles[tile + 1].first_row):
                m, factors = self.rows[r].count, table + self.rows[r].entry * VECTOR + ROOT
                if m == 1:
                    for g in range(VECTOR):
                        fills[g] *= factors[g] * factors[g]
                else:
                    multiply_by_gram(factors, fills, m)
                fills += m * VECTOR
            table += self.table_size

    cdef inline void put(self, Py_ssize_t tile, Input fills, Output copies) noexcept nogil:
        """Put each group's fills in the holes of its own copy of the rows."""
        cdef Py_ssize_t batch, g, h, count, n = self.n_holes(tile), apart = self.p * LANES
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        for batch in range(self.n_batches):
            count = min(VECTOR, self.k_groups - batch * VECTOR)
            for h in range(n):
                for g in range(count):
                    copies[g * apart + cells[h]] = fills[h * VECTOR + g]
            fills += n * VECTOR
            copies += VECTOR * apart

    cdef inline void integrate(
        self, Py_ssize_t tile, Output counts, Output densities, Py_ssize_t apart, double* scratch
    ) noexcept nogil:
        """Turn the groups' log-densities of filled rows into those of their observed cells.

        Also write the incomplete rows' numbers of holes in their lanes.
        """
        cdef Py_ssize_t batch, g, r, count
        cdef const double* table = self.table(tile, scratch)
        cdef RowHoles row
        for batch in range(self.n_batches):
            count = min(VECTOR, self.k_groups - batch * VECTOR)
            for r in range(self.tiles[tile].first_row, self.tiles[tile + 1].first_row):
                row = self.rows[r]
                counts[row.lane] = row.count
                for g in range(count):
                    densities[g * apart + row.lane] += table[row.entry * VECTOR + LOG_FACTOR + g]
            table += self.table_size
            densities += VECTOR * apart

    cdef inline void weigh(self, Py_ssize_t tile, Input weights, double* scratch) noexcept nogil:
        """Add the groups' weights of the incomplete rows to their patterns'."""
        cdef Py_ssize_t batch, g, r, count
        cdef double* table = self.table(tile, scratch)
        cdef RowHoles row
        for batch in range(self.n_batches):
            count = min(VECTOR, self.k_groups - batch * VECTOR)
            for r in range(self.tiles[tile].first_row, self.tiles[tile + 1].first_row):
                row = self.rows[r]
                for g in range(count):
                    table[row.entry * VECTOR + WEIGHT + g] += weights[g * LANES + row.lane]
            table += self.table_size
            weights += VECTOR * LANES
        scratch[1] = 1

    cdef void draw(
        self,
        Py_ssize_t tile,
        const int32_t* groups,
        Input weight,
        Input fills,
        Output rows,
        double* scratch,
        Stream* stream,
    ) noexcept nogil:
        """Draw the holes in each row's group. The row's weight divides their covariance."""
        cdef Py_ssize_t a, b, m, r, lane, n = self.n_holes(tile)
        cdef size_t k
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        cdef const double* table = self.table(tile, scratch) + ROOT
        cdef const double* root
        cdef const double* means
        cdef double noise
        cdef double spread[LANES]
        for lane in range(LANES):
            spread[lane] = 1 / sqrt(pick(weight[lane] > 0, weight[lane], 1))
        for r in range(self.tiles[tile].first_row, self.tiles[tile + 1].first_row):
            lane, m = self.rows[r].lane, self.rows[r].count
            k = groups[lane]
            root = table + k // VECTOR * self.table_size + self.rows[r].entry * VECTOR + k % VECTOR
            means = fills + k // VECTOR * n * VECTOR + k % VECTOR
            rows[cells[0]] = means[0] + root[0] * (spread[lane] * draw_normal(stream))
            for a in range(1, m):
                noise = spread[lane] * draw_normal(stream)
                root += a * VECTOR
                rows[cells[a]] = means[a * VECTOR] + root[a * VECTOR] * noise
                for b in range(a):
                    rows[cells[b]] += root[b * VECTOR] * noise
            cells += m
            fills += m * VECTOR


cdef inline void copy_without_nan(
    Input rows, Py_ssize_t p, Py_ssize_t n_copies, Output copies
) noexcept nogil:
    """Copy a tile's rows several times, with 0 for NaN."""
    cdef Py_ssize_t j, copy, lane
    cdef double clean[LANES]
    for j in range(p):
        for lane in range(LANES):
            clean[lane] = rows[j * LANES + lane]
            clean[lane] = pick(clean[lane] == clean[lane], clean[lane], 0)
        for copy in range(n_copies):
            copy_lanes(clean, 1, copies + (copy * p + j) * LANES)


cdef inline void take_logs_off(Output product, Output total) noexcept nogil:
    """Subtract the logs of a vector of products, which then start again at 1."""
    cdef Py_ssize_t g
    for g in range(VECTOR):
        total[g] -= vlog(product[g])
        product[g] = 1


cdef inline void add_lane_times(
    Input lane, Input vectors, Py_ssize_t n, double sign, Output total
) noexcept nogil:
    """Add the sum of n vectors, each times the next entry of one lane of a tile."""
    cdef Py_ssize_t g, j
    cdef double sums[VECTOR]
    fill(sums, VECTOR, 0)
    for j in range(n):
        for g in range(VECTOR):
            sums[g] += lane[j * LANES] * vectors[j * VECTOR + g]
    for g in range(VECTOR):
        total[g] += sign * sums[g]


cdef inline void multiply_by_gram(Input lower, double* x, Py_ssize_t n) noexcept nogil:
    """Replace n vectors x by lower' lower x."""
    cdef Py_ssize_t a, b
    cdef double total[VECTOR]
    for a in range(n - 1, -1, -1):
        fill(total, VECTOR, 0)
        for b in range(a + 1):
            add_vector_product(lower + packed(a, b) * VECTOR, x + b * VECTOR, total)
        copy_vector(total, x + a * VECTOR)
    for b in range(n):
        fill(total, VECTOR, 0)
        for a in range(b, n):
            add_vector_product(lower + packed(a, b) * VECTOR, x + a * VECTOR, total)
        copy_vector(total, x + b * VECTOR)
