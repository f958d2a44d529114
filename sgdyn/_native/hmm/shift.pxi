# A shift of all groups' means: an effect for each period, and slopes on controls.
#
# Its values are one row of p for each *regressor*: the periods, then the controls. For each group
# and regressor x its totals are the weighted sums of x, of x times the shifted row, and of x times
# the controls. Those after the first `n_common` have totals but no values: see switching.pxi.

cdef enum:
    MAX_CONTROLS = 200  # sizes an array on the stack

MOST_CONTROLS = MAX_CONTROLS


cdef void subtract_fitted(
    Input rows, Py_ssize_t p, Input regressors, Py_ssize_t n, Input slopes, Output out
) noexcept nogil:
    """Write a tile's rows less n regressors times their slopes, which are [regressor][variable]."""
    cdef Py_ssize_t a, j, lane
    cdef double rest[LANES]
    for j in range(p):
        for lane in range(LANES):
            rest[lane] = rows[j * LANES + lane]
        for a in range(n):
            for lane in range(LANES):
                rest[lane] -= slopes[a * p + j] * regressors[a * LANES + lane]
        for lane in range(LANES):
            out[j * LANES + lane] = rest[lane]


cdef class Shift:
    """`shares` weights each variable's period effects, which average 0; `movable` frees them."""

    cdef const double[:, :, ::1] controls
    cdef const int32_t[::1] period
    cdef const int32_t[::1] common_period  # of a tile's cells, or -1
    cdef const double[:, :, ::1] shares, movable  # in tiles, with periods along the lanes
    cdef const double[:, ::1] prior_precision
    cdef Py_ssize_t k_groups, p, n_periods, q, n_common, width, size, totals_size
    cdef list memory
    cdef double* values
    cdef double* roots
    cdef double* steps
    cdef double* work

    def __init__(
        self, k_groups, controls, n_common, period, common_period, shares, movable, prior_precision
    ):
        self.k_groups, self.controls, self.n_common = k_groups, controls, n_common
        self.period, self.common_period = period, common_period
        self.shares, self.movable, self.prior_precision = shares, movable, prior_precision
        self.p, self.q = prior_precision.shape[1], controls.shape[1]
        self.n_periods = len(prior_precision) - self.q
        self.width, self.size = 1 + self.p + self.q, (self.n_periods + n_common) * self.p
        self.totals_size = k_groups * len(prior_precision) * self.width
        self.memory = []
        cdef Py_ssize_t n_products = packed(self.p, 0), n_lanes = len(shares) * LANES
        self.roots = allocate(self.memory, max(n_products * n_lanes, packed(self.p * self.q, 0)))
        self.steps = allocate(self.memory, self.p * max(n_lanes, self.q))
        self.work = allocate(self.memory, (2 * LANES + 1) * (n_products + self.p))

    cdef inline Py_ssize_t row(self, Py_ssize_t k, Py_ssize_t regressor) noexcept nogil:
        return (k * (self.n_periods + self.q) + regressor) * self.width

    cdef void subtract(self, Py_ssize_t tile, Input rows, Output out) noexcept nogil:
        cdef Py_ssize_t j, lane, p = self.p, common = self.common_period[tile]
        cdef const int32_t* period = &self.period[tile * LANES]
        cdef const double* controls = &self.controls[tile, 0, 0] if self.q else NULL
        cdef Input values = self.values
        cdef double effect
        subtract_fitted(rows, p, controls, self.n_common, values + self.n_periods * p, out)
        if self.n_periods and common >= 0:
            for j in range(p):
                effect = values[common * p + j]
                for lane in range(LANES):
                    out[j * LANES + lane] -= effect
        elif self.n_periods:
            for lane in range(LANES):
                for j in range(p):
                    out[j * LANES + lane] -= values[period[lane] * p + j]

    cdef void add_controls(
        self, Py_ssize_t k, Input weight, Input rows, Input controls, Output partial
    ) noexcept nogil:
        """Add a tile of rows to a group's partial sums for the controls."""
        cdef Py_ssize_t a
        cdef double weighted[LANES]
        for a in range(self.q):
            multiply_lanes(weight, controls + a * LANES, weighted)
            self.add(weighted, rows, controls, partial + self.row(k, self.n_periods + a) * FOLD)

    cdef void add_period(
        self, Py_ssize_t tile, Py_ssize_t k, Input weight, Input rows, Output partial
    ) noexcept nogil:
        """Add one of the panel's tiles to a group's partial sums for its cells' periods."""
        cdef Py_ssize_t a, lane, common = self.common_period[tile]
        cdef const double* controls = &self.controls[tile, 0, 0] if self.q else NULL
        cdef double* sums
        if common >= 0:
            self.add(weight, rows, controls, partial + self.row(k, common) * FOLD)
        else:
            for lane in range(LANES):
                if weight[lane] == 0:
                    continue
                sums = partial + self.row(k, self.period[tile * LANES + lane]) * FOLD + lane % FOLD
                sums[0] += weight[lane]
                for a in range(self.p):
                    sums[(1 + a) * FOLD] += weight[lane] * rows[a * LANES + lane]
                for a in range(self.q):
                    sums[(1 + self.p + a) * FOLD] += weight[lane] * controls[a * LANES + lane]

    cdef inline void add(self, Input weight, Input rows, Input given, Output sums) noexcept nogil:
        add_lanes(weight, sums)
        add_products(weight, rows, self.p, sums + FOLD)
        add_products(weight, given, self.q, sums + (1 + self.p) * FOLD)

    cdef void update(self, Normal normal, double* totals, bitgen_t* rng) noexcept nogil:
        """Maximise, or draw if `rng` is set, given the groups' means and covariances.

        The emission's `totals` are changed into those of the rows less the new shift.
        """
        if self.n_periods:
            self.update_periods(normal, totals, rng)
        if self.n_common:
            self.update_controls(normal, totals, rng)

    cdef void gradient(
        self, Normal normal, const double* totals, Py_ssize_t regressor, double* out
    ) noexcept nogil:
        """Write the gradient in a regressor's values."""
        cdef Py_ssize_t i, j, k, p = self.p
        cdef const double* sums
        cdef double excess
        for i in range(p):
            out[i] = -self.prior_precision[regressor, i] * self.values[regressor * p + i]
        for k in range(self.k_groups):
            sums = totals + normal.shift_start + self.row(k, regressor)
            for j in range(p):
                excess = sums[1 + j] - sums[0] * normal.mean(k)[j]
                for i in range(p):
                    out[i] += normal.precision[(k * p + j) * p + i] * excess

    cdef void move(
        self, Normal normal, double* totals, Py_ssize_t regressor, const double* step
    ) noexcept nogil:
        """Add to a regressor's values, and correct the totals that later updates read."""
        cdef Py_ssize_t i, k
        for i in range(self.p):
            self.values[regressor * self.p + i] += step[i]
        for k in range(self.k_groups):
            self.move_group(normal, totals, k, regressor, step)

    cdef inline void move_group(
        self, Normal normal, double* totals, Py_ssize_t k, Py_ssize_t regressor, const double* step
    ) noexcept nogil:
        """Take a regressor times a step off one group's rows, in its totals."""
        cdef Py_ssize_t a, i, j, p = self.p, control = regressor - self.n_periods
        cdef double* sums = totals + normal.shift_start + self.row(k, regressor)
        cdef double* moments = totals + k * normal.stride + 1
        cdef double halfway[MAX_VARIABLES]
        cdef double squares = sums[0] if control < 0 else sums[1 + p + control]
        for i in range(p):
            halfway[i] = sums[1 + i] - 0.5 * squares * step[i]
            moments[i] -= sums[0] * step[i]
            for j in range(i + 1):
                moments[p + packed(i, j)] -= step[i] * halfway[j] + halfway[i] * step[j]
        for a in range(self.q):
            moments = totals + normal.shift_start + self.row(k, self.n_periods + a) + 1
            for i in range(p):
                moments[i] -= sums[1 + p + a] * step[i]

    cdef void update_periods(self, Normal normal, double* totals, bitgen_t* rng) noexcept nogil:
        """Step each period on its own, then condition all steps on the effects' averaging 0."""
        cdef Py_ssize_t tile, i, lane, period, p = self.p, n_products = packed(p, 0)
        cdef double* spare = self.work
        cdef double* spread = self.work + 2 * LANES * (n_products + p)
        cdef double* miss = spread + n_products
        cdef double step[MAX_VARIABLES]
        memset(spread, 0, (n_products + p) * sizeof(double))
        for tile in range(self.shares.shape[0]):
            self.step_periods(normal, totals, tile, rng)
            self.add_average(tile, spread, miss)
        cholesky(<Single*>NULL, spread, p)
        solve_lower(<Single*>NULL, spread, miss, p)
        solve_upper(<Single*>NULL, spread, miss, p)
        for tile in range(self.shares.shape[0]):
            for i in range(p):
                for lane in range(LANES):
                    spare[i * LANES + lane] = (
                        self.shares[tile, i, lane] * self.movable[tile, i, lane] * miss[i]
                    )
            solve_lower(<Wide*>NULL, self.roots + tile * n_products * LANES, spare, p)
            solve_upper(<Wide*>NULL, self.roots + tile * n_products * LANES, spare, p)
            for period in range(tile * LANES, min((tile + 1) * LANES, self.n_periods)):
                for i in range(p):
                    step[i] = self.steps[place(period, p) + i * LANES]
                    step[i] -= spare[i * LANES + period % LANES]
                self.move(normal, totals, period, step)

    cdef void step_periods(
        self, Normal normal, const double* totals, Py_ssize_t tile, bitgen_t* rng
    ) noexcept nogil:
        """Find the free steps of a tile of periods, and the roots of their precision matrices."""
        cdef Py_ssize_t i, j, k, lane, period, p = self.p
        cdef double* root = self.roots + tile * packed(p, 0) * LANES
        cdef double* steps = self.steps + tile * p * LANES
        cdef const double* movable = &self.movable[tile, 0, 0]
        cdef double* weights = self.work
        cdef double gradient[MAX_VARIABLES]
        cdef double* entry
        fill(root, packed(p, 0) * LANES, 0)
        fill(steps, p * LANES, 0)
        for k in range(self.k_groups):
            for lane in range(LANES):
                period = min(tile * LANES + lane, self.n_periods - 1)
                weights[lane] = totals[normal.shift_start + self.row(k, period)]
            for i in range(p):
                for j in range(i + 1):
                    entry = root + packed(i, j) * LANES
                    combine(weights, normal.precision + (k * p + i) * p + j, 1, entry)
        for lane in range(min(LANES, self.n_periods - tile * LANES)):
            self.gradient(normal, totals, tile * LANES + lane, gradient)
            for i in range(p):
                steps[i * LANES + lane] = gradient[i] * movable[i * LANES + lane]
                root[packed(i, i) * LANES + lane] += self.prior_precision[tile * LANES + lane, i]
        for i in range(p):
            for j in range(i + 1):
                entry = root + packed(i, j) * LANES
                for lane in range(LANES):
                    entry[lane] *= movable[i * LANES + lane] * movable[j * LANES + lane]
            for lane in range(LANES):
                entry[lane] += 1 - movable[i * LANES + lane]
        cholesky(<Wide*>NULL, root, p)
        solve_lower(<Wide*>NULL, root, steps, p)
        for i in range(p * LANES if rng else 0):
            if movable[i]:
                steps[i] += random_standard_normal(rng)
        solve_upper(<Wide*>NULL, root, steps, p)

    cdef void add_average(self, Py_ssize_t tile, double* spread, double* miss) noexcept nogil:
        """Add a tile of periods to the average effect after their steps, and to its covariance."""
        cdef Py_ssize_t i, j, lane, p = self.p, n_products = packed(p, 0)
        cdef double* inverse = self.work
        cdef double* covariance = self.work + n_products * LANES
        cdef double share[MAX_VARIABLES]
        invert_lower(<Wide*>NULL, self.roots + tile * n_products * LANES, inverse, p)
        gram(<Wide*>NULL, inverse, covariance, p)
        for lane in range(min(LANES, self.n_periods - tile * LANES)):
            for i in range(p):
                miss[i] += self.shares[tile, i, lane] * (
                    self.values[(tile * LANES + lane) * p + i]
                    + self.steps[(tile * p + i) * LANES + lane]
                )
                share[i] = self.shares[tile, i, lane] * self.movable[tile, i, lane]
                for j in range(i + 1):
                    spread[packed(i, j)] += (
                        share[i] * share[j] * covariance[packed(i, j) * LANES + lane]
                    )

    cdef void update_controls(self, Normal normal, double* totals, bitgen_t* rng) noexcept nogil:
        """Take all controls' step at once, by generalised least squares."""
        cdef Py_ssize_t a, b, i, j, k, p = self.p, size = self.p * self.n_common
        cdef const double* products
        cdef double* row
        fill(self.roots, packed(size, 0), 0)
        for a in range(self.n_common):
            self.gradient(normal, totals, self.n_periods + a, self.steps + a * p)
            for i in range(p):
                row = self.roots + packed(a * p + i, 0)
                row[a * p + i] = self.prior_precision[self.n_periods + a, i]
                for k in range(self.k_groups):
                    products = totals + normal.shift_start + self.row(k, self.n_periods + a) + 1 + p
                    for b in range(a + 1):
                        for j in range(p if b < a else i + 1):
                            row[b * p + j] += products[b] * normal.precision[(k * p + i) * p + j]
                # Controls that a resample makes collinear then leave the matrix regular.
                row[a * p + i] *= 1 + 1e-10
        cholesky(<Single*>NULL, self.roots, size)
        solve_lower(<Single*>NULL, self.roots, self.steps, size)
        for i in range(size if rng else 0):
            self.steps[i] += random_standard_normal(rng)
        solve_upper(<Single*>NULL, self.roots, self.steps, size)
        for a in range(self.n_common):
            self.move(normal, totals, self.n_periods + a, self.steps + a * p)
