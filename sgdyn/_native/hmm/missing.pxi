# The normal distribution of a tile's missing cells (*holes*), given the rest of each row.
#
# With precision matrix P and missing variables M, their covariance is P[M, M]^-1 = U'U, and their
# mean is that times the *pull* (P (mean - row))[M] on the row with zeros in its holes. Rows differ
# in their holes, so here the vectors run over groups and not over lanes, a *batch* at a time.
#
# U depends only on the row's *pattern* M. A *table* holds for each pattern the log of the
# density's constant, its rows' weight, and U. Where patterns are too many for one table, each
# *segment* of tiles has its own. A part's scratch holds the table of the segment that it is in.

cdef enum:
    # The places in a pattern's entries
    LOG_CONSTANT = 0
    WEIGHT = VECTOR
    ROOT = 2 * VECTOR

cdef double HALF_LOG_2PI = 0.9189385332046727

cdef struct TileHoles:
    Py_ssize_t first_row
    Py_ssize_t first_hole
    Py_ssize_t segment

cdef struct RowHoles:
    int32_t lane
    int32_t count
    int32_t entry

# What a part's scratch begins with
cdef struct TableState:
    int64_t is_open
    int64_t segment
    int64_t has_weights  # whether rows were weighed since the table was opened
    int64_t has_sums  # whether such a table was closed since the pass began


cdef class Missing:
    """A tile's *fills* are its holes' means, as [batch][hole][group]."""

    cdef const TileHoles* tiles
    cdef const RowHoles* rows
    cdef const int16_t[::1] cells
    cdef const unsigned char[::1] complete  # whether each cell's row has no hole
    cdef const Py_ssize_t[::1] first_patterns, first_variables
    cdef const unsigned char[::1] variables
    cdef Py_ssize_t k_groups, n_batches, p, width, most, fills_size
    # A part's scratch: a `TableState`, the holes' sums, the table, work space
    cdef Py_ssize_t products_size, table_size, first_table, scratch_size
    cdef list memory
    # [batch][variable][term][group]: a pull's factors for the row, for 1, and for any regressors
    cdef double* factors
    cdef const double* log_constant  # of each group's density of a complete row

    def __init__(self, holes, k_groups, p, n_switching):
        cdef const Py_ssize_t[:, ::1] tiles = holes.tiles
        cdef const int32_t[:, ::1] rows = holes.rows
        self.tiles, self.rows = <const TileHoles*>&tiles[0, 0], <const RowHoles*>&rows[0, 0]
        self.memory, self.cells, self.variables = [holes], holes.cells, holes.variables
        self.complete = holes.complete.ravel()
        self.first_patterns, self.first_variables = holes.first_patterns, holes.first_variables
        self.k_groups, self.n_batches, self.p = k_groups, n_batches(k_groups), p
        self.width, self.most = p + 1 + n_switching, holes.rows[:, 1].max()
        most_in_tile = np.diff(holes.tiles[:, 1]).max()
        self.fills_size = whole_tiles((most_in_tile * self.n_batches + 3) * VECTOR)  # `find_pulls`
        self.products_size, self.table_size = (packed(p, 0) + p) * VECTOR, holes.table_size * VECTOR
        self.first_table = LANES + self.n_batches * self.products_size
        self.scratch_size = whole_tiles(
            self.first_table + self.n_batches * self.table_size + packed(self.most, 0) * VECTOR
        )
        self.factors = allocate(self.memory, self.n_batches * p * self.width * VECTOR)

    cdef inline Py_ssize_t n_holes(self, Py_ssize_t tile) noexcept nogil:
        return self.tiles[tile + 1].first_hole - self.tiles[tile].first_hole

    cdef inline Py_ssize_t n_rows(self, Py_ssize_t tile) noexcept nogil:
        return self.tiles[tile + 1].first_row - self.tiles[tile].first_row

    cdef inline const RowHoles* rows_of(self, Py_ssize_t tile) noexcept nogil:
        return self.rows + self.tiles[tile].first_row

    cdef inline Py_ssize_t groups_in(self, Py_ssize_t batch) noexcept nogil:
        return min(VECTOR, self.k_groups - batch * VECTOR)

    cdef void prepare(self, Normal normal) noexcept nogil:
        """Take the groups' values."""
        cdef Py_ssize_t a, i, batch, first, count, p = self.p, n_switching = self.width - p - 1
        cdef const double* precision
        cdef const double* slopes
        cdef double* factors
        cdef double* terms = normal.work
        self.log_constant = normal.log_constant
        for batch in range(self.n_batches):
            first, precision = batch * VECTOR, normal.precision_of(batch)
            count = self.groups_in(batch)
            factors = self.factors + batch * p * self.width * VECTOR
            for i in range(p):
                for a in range(p * VECTOR):
                    factors[i * self.width * VECTOR + a] = -precision[i * p * VECTOR + a]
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
        cdef const TableState* state = <TableState*>scratch
        if not (state.is_open and state.segment == self.tiles[tile].segment):
            self.close_table(scratch)
            self.open_table(self.tiles[tile].segment, scratch)
        return scratch + self.first_table

    cdef void open_table(self, Py_ssize_t segment, double* scratch) noexcept nogil:
        cdef Py_ssize_t m, batch, pattern, width = self.width
        cdef double* root = scratch + self.first_table + self.n_batches * self.table_size
        cdef double* entries
        cdef const double* constants
        cdef const double* factors
        cdef const unsigned char* variables
        cdef TableState* state = <TableState*>scratch
        state.is_open, state.segment = True, segment
        for batch in range(self.n_batches):
            entries = scratch + self.first_table + batch * self.table_size
            factors = self.factors + batch * self.p * width * VECTOR
            constants = self.log_constant + batch * VECTOR
            for pattern in range(self.first_patterns[segment], self.first_patterns[segment + 1]):
                variables = &self.variables[self.first_variables[pattern]]
                m = self.first_variables[pattern + 1] - self.first_variables[pattern]
                # Here and below, the commonest numbers of holes get code without loops.
                if m == 2:
                    tabulate_pattern(constants, factors, width, variables, 2, root, entries)
                elif m == 3:
                    tabulate_pattern(constants, factors, width, variables, 3, root, entries)
                else:
                    tabulate_pattern(constants, factors, width, variables, m, root, entries)
                entries += ROOT + packed(m, 0) * VECTOR

    cdef void close_table(self, double* scratch) noexcept nogil:
        """Add up what filling holes by their means leaves out of the expected cross-products.

        The weights of each variable's holes follow those sums.
        """
        cdef TableState* state = <TableState*>scratch
        cdef Py_ssize_t a, b, g, m, batch, pattern, segment = state.segment
        cdef double* covariance = scratch + self.first_table + self.n_batches * self.table_size
        cdef const double* entries
        cdef const unsigned char* variables
        cdef double* products
        state.is_open = False
        if not state.has_weights:
            return
        state.has_weights, state.has_sums = False, True
        for batch in range(self.n_batches):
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

    cdef void finish(
        self, double* products, Py_ssize_t stride, double* weights, double* scratch
    ) noexcept nogil:
        """Add to the groups' cross-products, `stride` apart, and to their holes' weights."""
        cdef Py_ssize_t i, k
        cdef const double* sums
        cdef TableState* state = <TableState*>scratch
        self.close_table(scratch)
        if not state.has_sums:
            return
        state.has_sums = False
        for k in range(self.k_groups):
            sums = scratch + LANES + in_batches(k, self.products_size)
            for i in range(packed(self.p, 0)):
                products[k * stride + i] += sums[i * VECTOR]
            for i in range(self.p):
                weights[k * self.p + i] += sums[packed(self.p, i) * VECTOR]
        fill(scratch + LANES, self.n_batches * self.products_size, 0)

    cdef void find_fills(
        self,
        Py_ssize_t tile,
        Input rows,
        Input regressors,
        Output fills,
        Output constants,
        double* scratch,
    ) noexcept nogil:
        """Write the holes' means, given the rows with zeros in their holes.

        The incomplete rows' lanes of `constants` get those of their observed cells' log-densities.
        """
        cdef Py_ssize_t batch, count, g, m, r, p = self.p, width = self.width
        cdef Py_ssize_t n = self.n_holes(tile), n_rows = self.n_rows(tile)
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        cdef const RowHoles* incomplete = self.rows_of(tile)
        cdef const double* table = self.table(tile, scratch)
        cdef const double* factors = self.factors
        cdef const double* entries
        cdef double* lane
        for batch in range(self.n_batches):
            find_pulls(rows, p, factors, width, cells, n, fills)
            if regressors:
                add_pulls(regressors, p, factors, width, cells, n, fills)
            count = self.groups_in(batch)
            for r in range(n_rows):
                m, entries = incomplete[r].count, table + <size_t>incomplete[r].entry * VECTOR
                lane = constants + incomplete[r].lane
                for g in range(count):
                    copy_one(entries + LOG_CONSTANT + g, lane + g * LANES)
                if m == 1:
                    multiply_by_gram(entries + ROOT, fills, 1)
                elif m == 2:
                    multiply_by_gram(entries + ROOT, fills, 2)
                else:
                    multiply_by_gram(entries + ROOT, fills, m)
                fills += m * VECTOR
            table += self.table_size
            factors += p * width * VECTOR
            constants += VECTOR * LANES

    cdef void put(self, Py_ssize_t tile, Input fills, Output copies) noexcept nogil:
        """Put each group's fills in the holes of its own copy of the rows."""
        cdef Py_ssize_t batch, count, g, h, n = self.n_holes(tile), apart = self.p * LANES
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        cdef double* hole
        for batch in range(self.n_batches):
            count = self.groups_in(batch)
            for h in range(n):
                hole = copies + cells[h]
                for g in range(count):
                    copy_one(fills + g, hole + g * apart)
                fills += VECTOR
            copies += VECTOR * apart

    cdef inline void count(self, Py_ssize_t tile, Output counts) noexcept nogil:
        """Write the incomplete rows' numbers of holes in their lanes."""
        cdef Py_ssize_t r
        cdef const RowHoles* incomplete = self.rows_of(tile)
        for r in range(self.n_rows(tile)):
            counts[incomplete[r].lane] = incomplete[r].count

    cdef void weigh(self, Py_ssize_t tile, Input weights, double* scratch) noexcept nogil:
        """Add the groups' weights of the incomplete rows to their patterns'."""
        cdef Py_ssize_t k, r
        cdef const RowHoles* incomplete = self.rows_of(tile)
        cdef double* table = self.table(tile, scratch) + WEIGHT
        cdef double* sums
        for r in range(self.n_rows(tile)):
            sums = table + <size_t>incomplete[r].entry * VECTOR
            for k in range(self.k_groups):
                sums[in_batches(k, self.table_size)] += weights[k * LANES + incomplete[r].lane]
        (<TableState*>scratch).has_weights = True

    cdef void draw(
        self,
        Py_ssize_t tile,
        const int32_t* groups,
        Input weight,
        Input fills,
        double** targets,
        double* scratch,
        Stream* stream,
    ) noexcept nogil:
        """Draw the holes in each row's group. Any weight of the row divides their covariance.

        `targets` has for each incomplete row the lane of a tile where its draws go.
        """
        cdef Py_ssize_t a, k, m, r, n = self.n_holes(tile), table_size = self.table_size
        cdef const RowHoles* incomplete = self.rows_of(tile)
        cdef const int16_t* cells = &self.cells[self.tiles[tile].first_hole]
        cdef const double* table = self.table(tile, scratch) + ROOT
        cdef double* noise = draw_normals(stream, n)
        cdef const double* root
        cdef const double* means
        cdef double spread[LANES]
        if weight:
            for a in range(LANES):
                spread[a] = 1 / sqrt(weight[a])
            for a in range(n):
                noise[a] *= spread[<size_t>cells[a] % LANES]
        for r in range(self.n_rows(tile)):
            k, m = groups[incomplete[r].lane], incomplete[r].count
            root = table + in_batches(k, table_size) + <size_t>incomplete[r].entry * VECTOR
            means = fills + in_batches(k, n * VECTOR)
            if m == 1:
                place_draws(means, root, noise, 1, cells, targets[r])
            elif m == 2:
                place_draws(means, root, noise, 2, cells, targets[r])
            else:
                place_draws(means, root, noise, m, cells, targets[r])
            cells += m
            noise += m
            fills += m * VECTOR


cdef inline Py_ssize_t in_batches(size_t k, Py_ssize_t size) noexcept nogil:
    """Where a group's first entry is, among batches of `size` doubles."""
    return k // VECTOR * size + k % VECTOR


cdef inline void tabulate_pattern(
    Input constants,
    Input factors,
    Py_ssize_t width,
    const unsigned char* variables,
    Py_ssize_t m,
    Output root,
    Output entries,
) noexcept nogil:
    """Write a batch's entries for a pattern of m holes. `root` is work space."""
    cdef Py_ssize_t a, b, g
    cdef const double* row
    cdef double product[VECTOR]
    for a in range(m):
        row = factors + variables[a] * width * VECTOR
        for b in range(a + 1):
            for g in range(VECTOR):
                root[packed(a, b) * VECTOR + g] = -row[variables[b] * VECTOR + g]
    cholesky(<Vector*>NULL, root, m)
    invert_lower(<Vector*>NULL, root, entries + ROOT, m)
    for g in range(VECTOR):
        entries[LOG_CONSTANT + g] = constants[g] + m * HALF_LOG_2PI
    fill(entries + WEIGHT, VECTOR, 0)
    fill(product, VECTOR, 1)
    for a in range(m):
        for g in range(VECTOR):
            product[g] *= root[packed(a, a) * VECTOR + g]
        if a % 8 == 7 or a == m - 1:  # Eight factors cannot overflow.
            take_logs_off(product, entries + LOG_CONSTANT)


cdef inline void place_draws(
    Input means, Input root, Input noise, Py_ssize_t m, const int16_t* cells, Output row
) noexcept nogil:
    """Put means + root' noise in a row's m holes, given one lane of a batch of means and roots."""
    cdef Py_ssize_t a, b
    cdef double total
    for b in range(m):
        total = means[b * VECTOR]
        for a in range(b, m):
            total += root[packed(a, b) * VECTOR] * noise[a]
        row[<size_t>cells[b] // LANES * LANES] = total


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


cdef struct Pull:
    const double* lane  # of the hole's row
    const double* terms  # the factors of the hole's variable


cdef inline Pull begin_pull(
    Input rows, Py_ssize_t p, Input factors, Py_ssize_t width, size_t cell, Output total
) noexcept nogil:
    cdef Pull pull = Pull(rows + cell % LANES, factors + cell // LANES * width * VECTOR)
    copy_vector(pull.terms + p * VECTOR, total)
    return pull


cdef void find_pulls(
    Input rows,
    Py_ssize_t p,
    Input factors,
    Py_ssize_t width,
    const int16_t* cells,
    Py_ssize_t n,
    Output pulls,
) noexcept nogil:
    """Write a batch's pulls on n holes.

    Four go at once, to keep the multipliers busy, so up to three spare ones follow the last.
    """
    cdef Py_ssize_t g, h, j
    cdef Pull a, b, c, d
    cdef double total[4][VECTOR]
    for h in range(0, n, 4):
        a = begin_pull(rows, p, factors, width, cells[h], total[0])
        b = begin_pull(rows, p, factors, width, cells[min(h + 1, n - 1)], total[1])
        c = begin_pull(rows, p, factors, width, cells[min(h + 2, n - 1)], total[2])
        d = begin_pull(rows, p, factors, width, cells[min(h + 3, n - 1)], total[3])
        for j in range(max(p, 1)):  # Knowing that the loop runs, gcc keeps the sums in registers.
            for g in range(VECTOR):
                total[0][g] += a.lane[j * LANES] * a.terms[j * VECTOR + g]
                total[1][g] += b.lane[j * LANES] * b.terms[j * VECTOR + g]
                total[2][g] += c.lane[j * LANES] * c.terms[j * VECTOR + g]
                total[3][g] += d.lane[j * LANES] * d.terms[j * VECTOR + g]
        for j in range(4):
            copy_vector(total[j], pulls + (h + j) * VECTOR)


cdef void add_pulls(
    Input regressors,
    Py_ssize_t p,
    Input factors,
    Py_ssize_t width,
    const int16_t* cells,
    Py_ssize_t n,
    Output pulls,
) noexcept nogil:
    """Add the switching regressors' part to a batch's pulls on n holes."""
    cdef Py_ssize_t a, g, h
    cdef size_t cell
    cdef const double* terms
    for h in range(n):
        cell = cells[h]
        terms = factors + (cell // LANES * width + p + 1) * VECTOR
        for a in range(width - p - 1):
            for g in range(VECTOR):
                pulls[g] += regressors[a * LANES + cell % LANES] * terms[a * VECTOR + g]
        pulls += VECTOR


cdef inline void multiply_by_gram(Input lower, double* x, Py_ssize_t n) noexcept nogil:
    """Replace n vectors x by lower' lower x."""
    cdef Py_ssize_t a, b
    cdef double total[VECTOR]
    for a in range(n - 1, -1, -1):
        vector_dot(lower + packed(a, 0) * VECTOR, x, a + 1, total)
        copy_vector(total, x + a * VECTOR)
    for b in range(n):
        fill(total, VECTOR, 0)
        for a in range(b, n):
            add_vector_product(lower + packed(a, b) * VECTOR, x + a * VECTOR, total)
        copy_vector(total, x + b * VECTOR)
