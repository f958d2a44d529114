# Normal observations.
#
# A group's values are its mean and its packed covariance matrix. Its totals are the sum of its
# weights, of its weighted rows, and of their packed cross-products. A shift's values and totals
# follow those of all groups, and any switching slopes come last among the values. With missing
# cells, the totals go on with the weight of each group's holes in each variable. A sampler
# that *redraws* ends them with the groups' totals of the incomplete rows, which it sums anew in
# every sweep, and has only the complete rows in the first ones.

# A tile's *view* is what a block's two passes both need. It holds each lane's number of holes
# (missing cells), then each of these as [group][lane], and then the holes' means. Only Student's t
# uses the numbers of holes and the last two quantities.
cdef enum Quantity:
    LOG_DENSITY
    DISTANCE  # the squared Mahalanobis distance
    LOG_RATIO  # log(1 + distance / df)

# A group that hardly ever shows a variable could fit its few cells exactly, and its likelihood
# would have no maximum. It takes the whole panel's mean and variance instead, which are 0 and 1,
# unless it has this many cells more than its covariance needs rows. The mean marks that by being
# only nearly 0.
cdef double SPARE_CELLS = 2, NEARLY_ZERO = 2.0 ** -200
POOLED_MEAN = NEARLY_ZERO

cdef enum:
    TILES_AHEAD = 2  # Rows that are asked for this early arrive from memory in time.
    TRIES_FOR_ORDER = 100  # Any number of tries at a mean in order is a valid step.


cdef class Normal(Emission):
    cdef const double[:, :, ::1] rows  # NaN in a missing cell, 0 where there is no row
    cdef Missing missing  # None if no cell is
    cdef Py_ssize_t p, q  # the numbers of variables and of controls
    cdef Py_ssize_t n_products, most_holes
    cdef Py_ssize_t group_size, stride  # of a group's values, and of its totals
    cdef Py_ssize_t n_shapes, n_sums  # a subclass's values in each group, and its last totals
    cdef Shift shift
    cdef Switching switching
    cdef Py_ssize_t shift_start, holes_start, redrawn_start  # in the totals
    # The scratch begins with the partial sums of the totals, and goes on with these.
    cdef Queues queues, redrawn_queues
    cdef Py_ssize_t shifted_start  # a tile's rows less the shift
    cdef Py_ssize_t own_start  # those less one group's switching slopes
    cdef Py_ssize_t copies_start  # a copy of the shifted rows for each group, to put fills in
    cdef Py_ssize_t stream_start, missing_start
    cdef Cache cache  # of views
    cdef Py_ssize_t fills_start  # in a view
    cdef bint diagonal, tied
    cdef bint keeps_order  # The draws of the first variable's means must go on ascending.
    cdef double least_weight, least_variance

    # Derived from the values, for each group
    cdef double* whitener  # See distances.pxi.
    cdef double* centre
    cdef double* precision  # whole, not packed; kept only for a shift
    cdef double* log_constant
    # Groups are also worked on in *batches*, one in each lane of a vector.
    cdef double* batch_precision  # [batch][variable][variable][group]
    cdef double* work
    cdef double* stream  # for the draws of the values
    cdef double* adjusted_totals

    cdef const double[:, ::1] prior_pull  # the prior's precision times its mean
    cdef const double[:, ::1] prior_precision
    cdef const double[::1] prior_df
    cdef const double[:, ::1] prior_scale

    def __init__(
        self,
        rows,
        holes,
        longest_block,
        k_groups,
        diagonal,
        tied,
        least_weight,
        least_variance,
        Shift shift,
        prior,
    ):
        self.rows, self.k_groups, self.p, self.shift = rows, k_groups, rows.shape[1], shift
        self.q = shift.q if shift else 0
        self.switching = Switching(shift) if shift and shift.n_common < shift.q else None
        if holes is not None:
            n_switching = self.switching.n if self.switching else 0
            self.missing = Missing(holes, k_groups, self.p, n_switching)
            self.most_holes = self.missing.most
        self.diagonal, self.tied = diagonal, tied
        self.least_weight, self.least_variance = least_weight, least_variance
        if prior is not None:
            self.prior_pull, self.prior_precision, self.prior_df, self.prior_scale = prior
        self.incremental = shift is None and not self.n_shapes
        self.redraws = self.incremental and holes is not None and prior is not None

        self.n_products = packed(self.p, 0)
        self.group_size = self.p + self.n_products + self.n_shapes
        self.stride = 1 + self.p + self.n_products
        self.shift_start = self.k_groups * self.stride
        self.size = self.k_groups * self.group_size + (shift.size if shift else 0)
        self.size += self.switching.size if self.switching else 0
        self.holes_start = self.shift_start + (shift.totals_size if shift else 0)
        self.redrawn_start = self.holes_start + (k_groups * self.p if holes else 0)
        self.totals_size = self.redrawn_start + self.redraws * self.shift_start + self.n_sums
        self.lay_out_scratch(longest_block)
        self.values = allocate(self.memory, self.size)
        if shift:
            shift.values = self.mean(self.k_groups)
        if self.switching:
            self.switching.values = shift.values + shift.size
        self.adjusted_totals = allocate(self.memory, self.totals_size)
        self.whitener = allocate(self.memory, self.k_groups * self.n_products)
        self.precision = allocate(self.memory, self.k_groups * self.p * self.p)
        self.centre = allocate(self.memory, self.k_groups * self.p)
        self.log_constant = allocate(self.memory, n_batches(k_groups) * VECTOR)
        self.batch_precision = allocate(self.memory, n_batches(k_groups) * self.p * self.p * VECTOR)
        self.work = allocate(self.memory, (2 * self.n_products + 3 * self.p + 1) * VECTOR)
        self.stream = allocate(self.memory, STREAM_SIZE)

    cdef void lay_out_scratch(self, Py_ssize_t longest_block) noexcept:
        cdef Py_ssize_t n = self.k_groups, tile = self.p * LANES, width = 1 + self.p + self.q
        cdef Py_ssize_t n_quantities = LOG_RATIO + 1 if self.n_shapes else 1
        self.queues = make_queues(0, self.totals_size * FOLD, n, width)
        self.redrawn_queues = make_queues(self.redrawn_start * FOLD, self.queues.end, n, width)
        self.shifted_start = self.redrawn_queues.end
        self.own_start = self.shifted_start + tile
        self.copies_start = self.own_start + tile
        self.stream_start = self.copies_start + n * tile
        self.missing_start = self.stream_start + STREAM_SIZE
        self.fills_start = LANES + n_quantities * n * LANES
        self.cache = make_cache(
            self.missing_start + (self.missing.scratch_size if self.missing is not None else 0),
            self.fills_start + (self.missing.fills_size if self.missing is not None else 0),
            longest_block if self.missing is not None or self.n_shapes else 1,
        )
        self.scratch_size = self.cache.end

    cdef inline double* mean(self, Py_ssize_t k) noexcept nogil:
        return self.values + k * self.group_size

    cdef inline double* covariance(self, Py_ssize_t k) noexcept nogil:
        return self.mean(k) + self.p

    cdef inline const double* precision_of(self, Py_ssize_t batch) noexcept nogil:
        return self.batch_precision + batch * self.p * self.p * VECTOR

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t batch
        for batch in range(n_batches(self.k_groups)):
            if not self.prepare_batch(batch):
                return False
        if self.missing is not None:
            self.missing.prepare(self)
        return True

    cdef bint prepare_batch(self, Py_ssize_t batch) noexcept nogil:
        cdef Py_ssize_t g, i, j, p = self.p, n_products = self.n_products
        cdef Py_ssize_t first = batch * VECTOR, count = min(VECTOR, self.k_groups - first)
        cdef double* mean = self.work
        cdef double* root = mean + p * VECTOR
        cdef double* whitener = root + n_products * VECTOR
        cdef double* centre = whitener + n_products * VECTOR
        cdef double* precision = <double*>self.precision_of(batch)
        cdef double constant[VECTOR]
        cdef double least = sqrt(self.least_variance)
        gather(self.mean(first), self.group_size, count, p + n_products, mean)
        cholesky(<Vector*>NULL, root, p)
        fill(constant, VECTOR, -p * HALF_LOG_2PI)
        for i in range(p):
            for g in range(count):
                if not least < root[packed(i, i) * VECTOR + g] < INFINITY:
                    return False
            for g in range(VECTOR):
                constant[g] -= vlog(root[packed(i, i) * VECTOR + g])
        invert_lower(<Vector*>NULL, root, whitener, p)
        gram(<Vector*>NULL, whitener, root, p)
        for i in range(p):
            vector_dot(whitener + packed(i, 0) * VECTOR, mean, i + 1, centre + i * VECTOR)
            for j in range(i + 1):
                copy_vector(root + packed(i, j) * VECTOR, precision + (i * p + j) * VECTOR)
                copy_vector(root + packed(i, j) * VECTOR, precision + (j * p + i) * VECTOR)
        copy_vector(constant, self.log_constant + first)
        scatter(centre, count, p, self.centre + first * p, p)
        scatter(whitener, count, n_products, self.whitener + first * n_products, n_products)
        if self.shift is not None:
            scatter(precision, count, p * p, self.precision + first * p * p, p * p)
        return True

    cdef inline bint has_holes(self, Py_ssize_t tile) noexcept nogil:
        return self.missing is not None and self.missing.n_holes(tile) > 0

    cdef inline const double* shifted(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        """Return a tile's rows less the shift."""
        if self.shift is None or not self.shift.size:
            return &self.rows[tile, 0, 0]
        self.shift.subtract(tile, &self.rows[tile, 0, 0], scratch + self.shifted_start)
        return scratch + self.shifted_start

    cdef inline double* to_fill(
        self, Py_ssize_t tile, Py_ssize_t n_copies, double* scratch
    ) noexcept nogil:
        """Return copies of a tile's shifted rows, with zeros in their holes."""
        cdef double* copies = scratch + self.copies_start
        copy_without_nan(self.shifted(tile, scratch), self.p, n_copies, copies)
        return copies

    cdef inline const double* controls(self, Py_ssize_t tile) noexcept nogil:
        return &self.shift.controls[tile, 0, 0] if self.q else NULL

    cdef inline const double* in_group(
        self, Py_ssize_t k, const double* shifted, const double* controls, double* scratch
    ) noexcept nogil:
        """Return a tile of shifted rows less what a group's own slopes add."""
        if self.switching is None:
            return shifted
        self.switching.subtract(k, shifted, controls, scratch + self.own_start)
        return scratch + self.own_start

    cdef void measure(
        self,
        Py_ssize_t tile,
        const double* shifted,
        Py_ssize_t apart,
        double factor,
        double* out,
        double* scratch,
    ) noexcept nogil:
        """Add `factor` times the rows' squared distances from each group to its lanes of `out`.

        The groups' shifted rows lie `apart`, which is 0 if they are the same.
        """
        cdef Py_ssize_t k, strip, p = self.p
        cdef const double* rows
        cdef const double* whitener = self.whitener
        cdef const double* centre = self.centre
        cdef const double* controls = self.controls(tile)
        for k in range(self.k_groups):
            rows = self.in_group(k, shifted + k * apart, controls, scratch)
            for strip in range(LANES // STRIP):
                mahalanobis(rows + strip * STRIP, whitener, centre, p, self.diagonal, factor, out)
                out += STRIP
            whitener += self.n_products
            centre += p

    cdef inline void put_constants(self, Output out) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.k_groups):
            fill(out + k * LANES, LANES, self.log_constant[k])

    cdef inline void look_ahead(self, Py_ssize_t tile) noexcept nogil:
        cdef Py_ssize_t j
        cdef const double* rows = &self.rows[min(tile + TILES_AHEAD, self.rows.shape[0] - 1), 0, 0]
        for j in range(self.p):
            prefetch(rows + j * LANES)
            prefetch(rows + j * LANES + LANES // 2)

    cdef inline double* view(self, Py_ssize_t tile, double* scratch) noexcept nogil:
        cdef double* view
        if claim(&self.cache, scratch, tile, &view):
            self.describe(tile, view, scratch)
        return view

    cdef inline double* in_view(self, double* view, Quantity quantity) noexcept nogil:
        return view + LANES + quantity * self.k_groups * LANES

    cdef void describe(self, Py_ssize_t tile, double* view, double* scratch) noexcept nogil:
        """Fill a tile's view."""
        self.measure_observed(tile, view, -0.5, self.in_view(view, LOG_DENSITY), scratch)

    cdef inline void measure_observed(
        self, Py_ssize_t tile, double* view, double factor, double* out, double* scratch
    ) noexcept nogil:
        """Do as `measure` for the rows' observed cells.

        The view first gets the holes' means, and the constants of the log-densities.
        """
        cdef double* constants = self.in_view(view, LOG_DENSITY)
        cdef double* table = scratch + self.missing_start
        cdef double* copies
        cdef const double* regressors = NULL
        self.look_ahead(tile)
        self.put_constants(constants)
        if not self.has_holes(tile):
            self.measure(tile, self.shifted(tile, scratch), 0, factor, out, scratch)
            return
        copies = self.to_fill(tile, self.k_groups, scratch)
        if self.switching is not None:
            regressors = self.switching.regressors(self.controls(tile))
        self.missing.find_fills(tile, copies, regressors, view + self.fills_start, constants, table)
        self.missing.put(tile, view + self.fills_start, copies)
        self.measure(tile, copies, self.p * LANES, factor, out, scratch)

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        if self.has_holes(tile):
            copy_lanes(self.in_view(self.view(tile, scratch), LOG_DENSITY), self.k_groups, out)
        else:
            self.look_ahead(tile)
            self.put_constants(out)
            self.measure(tile, self.shifted(tile, scratch), 0, -0.5, out, scratch)

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        if rng:
            self.add_sampled(tile, weights, scratch, rng)
        else:
            self.add_expected(tile, weights, weights, scratch)

    cdef void add_expected(
        self, Py_ssize_t tile, const double* weights, const double* scaled, double* scratch
    ) noexcept nogil:
        """`scaled` is the weights times the factor by which each row's precision is multiplied."""
        cdef Py_ssize_t k, apart = 0
        cdef const double* shifted
        cdef const double* rows
        cdef const double* fills
        cdef const double* controls = self.controls(tile)
        if self.has_holes(tile):
            fills = self.view(tile, scratch) + self.fills_start
            shifted, apart = self.to_fill(tile, self.k_groups, scratch), self.p * LANES
            self.missing.put(tile, fills, <double*>shifted)
            self.missing.weigh(tile, weights, scratch + self.missing_start)
        else:
            shifted = self.shifted(tile, scratch)
        for k in range(self.k_groups):
            rows = self.in_group(k, shifted + k * apart, controls, scratch)
            self.add_to_group(k, scaled, rows, controls, scratch)
            if self.has_periods():
                self.shift.add_period(tile, k, scaled, rows, scratch + self.shift_start * FOLD)
            scaled += LANES

    cdef inline bint has_periods(self) noexcept nogil:
        return self.shift is not None and self.shift.n_periods > 0

    cdef inline void add_to_group(
        self, Py_ssize_t k, Input weight, Input rows, Input controls, double* sums
    ) noexcept nogil:
        """Add to all of a group's partial sums but those by period."""
        add_moments(rows, weight, self.p, self.diagonal, sums + k * self.stride * FOLD)
        if self.q:
            self.shift.add_controls(k, weight, rows, controls, sums + self.shift_start * FOLD)

    cdef void add_sampled(
        self, Py_ssize_t tile, const double* scaled, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        """Add rows that have weight in one group at most, with draws in their holes."""
        cdef Py_ssize_t k, lane, p = self.p, q = self.q
        cdef Queues queues = self.queues
        cdef const double* shifted
        cdef const double* rows
        cdef const double* controls = self.controls(tile)
        cdef int32_t groups[LANES]
        cdef double weight[LANES]
        cdef double* targets[LANES]
        find_weighted(scaled, self.k_groups, groups, weight)
        if self.redraws:
            shifted = &self.rows[tile, 0, 0]
            for lane in range(LANES):
                weight[lane] *= self.missing.complete[tile * LANES + lane]
        elif self.has_holes(tile):
            shifted = self.with_draws(tile, groups, weight, scratch, rng)
        else:
            shifted = self.shifted(tile, scratch)
        for lane in range(LANES):
            targets[lane] = join(queues, scratch, groups[lane]) if weight[lane] > 0 else NULL
        for lane in range(LANES):
            if targets[lane]:
                write_row(weight[lane], shifted + lane, p, targets[lane])
                if q:
                    copy_lane(controls + lane, q, targets[lane] + (1 + p) * LANES)
        for k in range(self.k_groups):
            if self.has_periods():
                rows = self.in_group(k, shifted, controls, scratch)
                self.shift.add_period(tile, k, scaled, rows, scratch + self.shift_start * FOLD)
            self.sum_queue(queues, k, scratch)
            scaled += LANES

    cdef inline void sum_queue(self, Queues queues, Py_ssize_t k, double* scratch) noexcept nogil:
        """Add a tile of a group's waiting rows to its partial sums, if it has so many."""
        cdef const double* weight = leave(queues, scratch, k)
        cdef const double* rows
        cdef const double* controls
        if weight:
            controls = weight + (1 + self.p) * LANES
            rows = self.in_group(k, weight + LANES, controls, scratch)
            self.add_to_group(k, weight, rows, controls, scratch + queues.sums)

    cdef void empty(self, Queues queues, double* scratch) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.k_groups):
            make_whole(queues, scratch, k)
            self.sum_queue(queues, k, scratch)

    cdef void redraw(
        self, Py_ssize_t tile, const int32_t* groups, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        if not self.has_holes(tile):
            return
        cdef Py_ssize_t k, r, p = self.p, n = self.missing.n_rows(tile)
        cdef Queues queues = self.redrawn_queues
        cdef const RowHoles* incomplete = self.missing.rows_of(tile)
        cdef const double* rows = &self.rows[tile, 0, 0]
        cdef double* targets[LANES]
        for r in range(n):
            targets[r] = join(queues, scratch, groups[incomplete[r].lane]) + LANES
        for r in range(n):
            write_row(1, rows + incomplete[r].lane, p, targets[r] - LANES)
        self.draw_holes(tile, groups, NULL, targets, scratch, rng)
        for k in range(self.k_groups):
            self.sum_queue(queues, k, scratch)

    cdef inline const double* with_draws(
        self, Py_ssize_t tile, const int32_t* groups, Input weight, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        """Return a tile's shifted rows with draws in their holes."""
        cdef Py_ssize_t r
        cdef double* targets[LANES]
        self.view(tile, scratch)  # Filling a view overwrites the copy that is made next.
        cdef double* rows = self.to_fill(tile, 1, scratch)
        for r in range(self.missing.n_rows(tile)):
            targets[r] = rows + self.missing.rows_of(tile)[r].lane
        self.draw_holes(tile, groups, weight, targets, scratch, rng)
        return rows

    cdef inline void draw_holes(
        self,
        Py_ssize_t tile,
        const int32_t* groups,
        const double* weight,
        double** targets,
        double* scratch,
        bitgen_t* rng,
    ) noexcept nogil:
        cdef const double* fills = self.view(tile, scratch) + self.fills_start
        cdef Stream* stream = open_stream(scratch + self.stream_start, rng)
        scratch += self.missing_start
        self.missing.draw(tile, groups, weight, fills, targets, scratch, stream)

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        self.empty(self.queues, scratch)
        if self.redraws:
            self.empty(self.redrawn_queues, scratch)
            fill(totals + self.redrawn_start, self.shift_start, 0)
        flush(scratch, totals, self.totals_size)
        forget(&self.cache, scratch)
        if self.missing is not None:
            self.missing.finish(
                totals + 1 + self.p,
                self.stride,
                totals + self.holes_start,
                scratch + self.missing_start,
            )

    cdef void reassign(
        self, Py_ssize_t cell, Py_ssize_t old, Py_ssize_t new, double* scratch
    ) noexcept nogil:
        cdef const double* row = &self.rows[0, 0, 0] + place(cell, self.p)
        if self.redraws and not self.missing.complete[cell]:
            return
        write_row(-1, row, self.p, join(self.queues, scratch, old))
        write_row(1, row, self.p, join(self.queues, scratch, new))
        self.sum_queue(self.queues, old, scratch)
        self.sum_queue(self.queues, new, scratch)

    cdef double n_rows(self, const double* totals, Py_ssize_t k) noexcept nogil:
        return totals[k * self.stride]

    cdef double pool_scatter(
        self, const double* totals, Py_ssize_t k, bint weighted, double* out
    ) noexcept nogil:
        """Add the scatter of the groups that share k's covariance; return their weight or rows."""
        cdef Py_ssize_t group, i, j, p = self.p
        cdef const double* sums
        cdef const double* mean
        cdef double weight, pooled = 0
        for group in range(0 if self.tied else k, self.k_groups if self.tied else k + 1):
            weight, mean = totals[group * self.stride], self.mean(group)
            sums = totals + group * self.stride + 1
            if weight == 0:
                continue  # the sums of a group that has emptied hold only rounding errors
            pooled += weight if weighted else self.n_rows(totals, group)
            for i in range(p):
                for j in range(i if self.diagonal else 0, i + 1):
                    out[packed(i, j)] += (sums[p + packed(i, j)] - mean[i] * sums[j]) - mean[j] * (
                        sums[i] - weight * mean[i]
                    )
        return pooled

    cdef const double* after_shift(
        self, const double* totals, bint common, bitgen_t* rng
    ) noexcept nogil:
        """Update the groups' slopes, and the shift if `common`; return the totals after that."""
        if self.shift is None:
            return totals
        memcpy(self.adjusted_totals, totals, self.totals_size * sizeof(double))
        if common:
            self.shift.update(self, self.adjusted_totals, rng)
        if self.switching is not None:
            self.switching.update(self, self.adjusted_totals, rng)
        return self.adjusted_totals

    cdef bint maximize(self, const double* totals) except -1 nogil:
        return self.take_moments(self.after_shift(totals, True, NULL))

    cdef bint regroup(self, const double* totals) except -1 nogil:
        return self.take_moments(self.after_shift(totals, False, NULL))

    cdef bint take_moments(self, const double* totals) noexcept nogil:
        """Dividing by the t's weights is faster (Kent, Tyler and Vardi 1994)."""
        cdef Py_ssize_t i, k
        cdef const double* sums
        cdef double weight
        cdef bint scarce
        for k in range(self.k_groups):
            sums = totals + k * self.stride
            if not self.n_rows(totals, k) >= self.least_weight:
                return False
            for i in range(self.p):
                self.mean(k)[i] = sums[1 + i] / sums[0]
        for k in range(self.k_groups):
            scarce = False
            for i in range(self.p):
                scarce |= self.is_scarce(totals, k, i)
            memset(self.covariance(k), 0, self.n_products * sizeof(double))
            # The t's shortcut holds only if the whole matrix is free.
            weight = self.pool_scatter(totals, k, self.tied or not scarce, self.covariance(k))
            for i in range(self.n_products):
                self.covariance(k)[i] /= weight
        for k in range(self.k_groups):
            for i in range(self.p):
                if self.is_scarce(totals, k, i):
                    self.pool_variable(k, i)
        return True

    cdef inline bint is_scarce(
        self, const double* totals, Py_ssize_t k, Py_ssize_t j
    ) noexcept nogil:
        """Tell whether a group hardly shows a variable. One of few rows is left to the guards."""
        if self.missing is None or self.least_weight == 0:
            return False
        cdef double rows = self.n_rows(totals, k)
        cdef double cells = rows - totals[self.holes_start + k * self.p + j]
        return cells < min(self.least_weight + SPARE_CELLS, rows / 2)

    cdef void pool_variable(self, Py_ssize_t k, Py_ssize_t j) noexcept nogil:
        """Give a group the whole panel's distribution of a variable."""
        cdef Py_ssize_t a, i
        self.mean(k)[j] = NEARLY_ZERO
        for i in range(0 if self.tied else self.p):
            self.covariance(k)[packed(max(i, j), min(i, j))] = i == j
        for a in range(self.switching.n if self.switching is not None else 0):
            self.switching.values[(k * self.switching.n + a) * self.p + j] = 0

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t batch, k, n_free = 1 if self.tied else self.k_groups
        if self.redraws:
            for k in range(self.shift_start):
                self.adjusted_totals[k] = totals[k] + totals[self.redrawn_start + k]
            totals = self.adjusted_totals
        totals = self.after_shift(totals, True, rng)
        for batch in range(n_batches(self.k_groups)):
            self.draw_means(totals, batch, open_stream(self.stream, rng))
        for batch in range(n_batches(n_free)):
            k = batch * VECTOR
            self.draw_covariances(totals, k, min(VECTOR, n_free - k), rng)
        for k in range(n_free, self.k_groups):
            memcpy(self.covariance(k), self.covariance(0), self.n_products * sizeof(double))

    cdef inline bint is_in_order(self, Py_ssize_t k, double mean) noexcept nogil:
        """Tell whether a group may take this mean of the first variable."""
        cdef double low = self.mean(k - 1)[0] if k else -INFINITY
        cdef double high = self.mean(k + 1)[0] if k + 1 < self.k_groups else INFINITY
        return not self.keeps_order or low <= mean <= high

    cdef void draw_means(
        self, const double* totals, Py_ssize_t batch, Stream* stream
    ) noexcept nogil:
        """Draw a batch's means. One that must lie between its neighbours' may stay as it is."""
        cdef Py_ssize_t attempt, g, i, j, p = self.p, n_products = self.n_products
        cdef Py_ssize_t first = batch * VECTOR, count = min(VECTOR, self.k_groups - first)
        cdef const double* precision = self.precision_of(batch)
        cdef double* root = self.work  # of the posterior's precision
        cdef double* pull = root + n_products * VECTOR
        cdef double* drawn = pull + p * VECTOR
        cdef double* sums = drawn + p * VECTOR
        gather(&self.prior_precision[first, 0], n_products, count, n_products, root)
        gather(&self.prior_pull[first, 0], p, count, p, pull)
        gather(totals + first * self.stride, self.stride, count, 1 + p, sums)
        for i in range(p):
            for j in range(i + 1):
                add_vector_product(sums, precision + j * VECTOR, root + packed(i, j) * VECTOR)
            for j in range(p):
                add_vector_product(
                    sums + (1 + j) * VECTOR, precision + j * VECTOR, pull + i * VECTOR
                )
            precision += p * VECTOR
        cholesky(<Vector*>NULL, root, p)
        solve_lower(<Vector*>NULL, root, pull, p)
        draw_normal_batch(root, pull, p, count, stream, drawn)
        for g in range(count):
            for attempt in range(TRIES_FOR_ORDER):
                if attempt:
                    draw_normal_batch(root, pull, p, count, stream, drawn)
                if self.is_in_order(first + g, drawn[g]):
                    scatter(drawn + g, 1, p, self.mean(first + g), 0)
                    break

    cdef void draw_covariances(
        self, const double* totals, Py_ssize_t first, Py_ssize_t count, bitgen_t* rng
    ) noexcept nogil:
        """Draw (C B^-1)(C B^-1)', where C C' is the scale and B' B is standard Wishart."""
        cdef Py_ssize_t g, i, j, k, p = self.p
        cdef double* root = self.work
        cdef double* bartlett = root + self.n_products * VECTOR
        cdef double* drawn = bartlett  # which is no longer needed by then
        cdef Stream* stream = open_stream(self.stream, rng)
        cdef const double* noise
        cdef double df
        for g in range(count):
            k = first + g
            memcpy(self.covariance(k), &self.prior_scale[k, 0], self.n_products * sizeof(double))
            df = self.prior_df[k] + self.pool_scatter(totals, k, False, self.covariance(k)) - p + 1
            for i in range(p):
                noise = draw_normals(stream, i)
                for j in range(i):
                    bartlett[packed(i, j) * VECTOR + g] = 0 if self.diagonal else noise[j]
                bartlett[packed(i, i) * VECTOR + g] = sqrt(
                    random_chisquare(rng, df if self.diagonal else df + i)
                )
        gather(self.covariance(first), self.group_size, count, self.n_products, root)
        cholesky(<Vector*>NULL, root, p)
        divide_lower(<Vector*>NULL, root, bartlett, p)
        for i in range(p):
            for j in range(i + 1):
                vector_dot(
                    root + packed(i, 0) * VECTOR,
                    root + packed(j, 0) * VECTOR,
                    j + 1,
                    drawn + packed(i, j) * VECTOR,
                )
        scatter(drawn, count, self.n_products, self.covariance(first), self.group_size)


cdef void draw_normal_batch(
    Input root, Input pull, Py_ssize_t p, Py_ssize_t count, Stream* stream, Output out
) noexcept nogil:
    """Draw root'^-1 (pull + noise) in the first `count` lanes of a batch."""
    cdef Py_ssize_t g, i
    cdef const double* noise = draw_normals(stream, p * count)
    for g in range(count):
        for i in range(p):
            out[i * VECTOR + g] = pull[i * VECTOR + g] + noise[g * p + i]
    solve_upper(<Vector*>NULL, root, out, p)
