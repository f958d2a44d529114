# Each group's own slopes on the *switching* regressors, which are the last of a shift's controls.
#
# The slopes, as [group][regressor][variable], follow the shift's values, and share its totals. A
# group's rows may lie far from the regressors' means, as with a lagged variable, and its slopes can
# then only move together with its mean. So both step along directions that are uncorrelated within
# the group: for EM that is least squares, and for Gibbs it gives nearly independent draws.

# Added to the regressors' cross-products, which are singular if one is constant within a group. In
# EM it only damps a step. In Gibbs it only picks the directions, and any would be valid.
cdef double EM_DAMPING = 1e-10, GIBBS_DAMPING = 1e-2


cdef class Switching:
    cdef Shift shift
    cdef Py_ssize_t n, p, first_control, size
    cdef list memory
    cdef double* values
    # One group's work space. The intercept is regressor 0, and the matrices are packed.
    cdef double* products
    cdef double* root
    cdef double* directions
    cdef double* excess  # (regressor, variable): the weighted sums of x times (row - mean)
    cdef double* steps

    def __init__(self, Shift shift):
        self.shift, self.n, self.p = shift, shift.q - shift.n_common, shift.p
        self.first_control, self.size = shift.n_common, shift.k_groups * self.n * self.p
        self.memory = []
        self.products = allocate(self.memory, packed(self.n + 1, 0))
        self.root = allocate(self.memory, packed(self.n + 1, 0))
        self.directions = allocate(self.memory, packed(self.n + 1, 0))
        self.excess = allocate(self.memory, (self.n + 1) * self.p)
        self.steps = allocate(self.memory, self.n * self.p)

    cdef inline const double* regressors(self, const double* controls) noexcept nogil:
        return controls + self.first_control * LANES

    cdef inline void subtract(
        self, Py_ssize_t k, Input rows, Input controls, Output out
    ) noexcept nogil:
        cdef const double* slopes = self.values + k * self.n * self.p
        subtract_fitted(rows, self.p, self.regressors(controls), self.n, slopes, out)

    cdef void update(self, Normal normal, double* totals, bitgen_t* rng) noexcept nogil:
        """Maximise, or draw if `rng` is set, and turn `totals` into the new residuals'."""
        cdef Py_ssize_t a, k, first = self.shift.n_periods + self.first_control
        for k in range(normal.k_groups):
            self.read_totals(normal, totals, k)
            memcpy(self.root, self.products, packed(self.n + 1, 0) * sizeof(double))
            for a in range(self.n + 1):
                self.root[packed(a, a)] += (
                    GIBBS_DAMPING if rng else EM_DAMPING * (1 + self.products[packed(a, a)])
                )
            cholesky(<Single*>NULL, self.root, self.n + 1)
            invert_lower(<Single*>NULL, self.root, self.directions, self.n + 1)
            fill(self.steps, self.n * self.p, 0)
            for a in range(1, self.n + 1):
                self.step_along(normal, k, a, rng)
            for a in range(self.n):
                self.shift.move_group(normal, totals, k, first + a, self.steps + a * self.p)

    cdef void read_totals(self, Normal normal, const double* totals, Py_ssize_t k) noexcept nogil:
        cdef Py_ssize_t a, b, j, p = self.p, first = self.shift.n_periods + self.first_control
        cdef const double* sums = totals + k * normal.stride
        for a in range(self.n + 1):
            if a:
                sums = totals + normal.shift_start + self.shift.row(k, first + a - 1)
            self.products[packed(a, 0)] = sums[0]
            for b in range(a):
                self.products[packed(a, 1 + b)] = sums[1 + p + self.first_control + b]
            for j in range(p):
                self.excess[a * p + j] = sums[1 + j] - sums[0] * normal.mean(k)[j]

    cdef void step_along(
        self, Normal normal, Py_ssize_t k, Py_ssize_t last, bitgen_t* rng
    ) noexcept nogil:
        """Move the mean and the first `last` slopes along that direction, for all variables."""
        cdef Py_ssize_t a, b, j, p = self.p
        cdef const double* direction = self.directions + packed(last, 0)
        cdef double* slopes = self.values + k * self.n * p
        cdef double length[MAX_VARIABLES]
        cdef double image[MAX_CONTROLS + 1]  # the cross-products times the direction
        cdef double curvature = 0
        fill(length, p, 0)
        for a in range(last + 1):
            add_scaled(length, direction[a], self.excess + a * p, p)
        if rng:
            for a in range(self.n + 1):
                image[a] = 0
                for b in range(last + 1):
                    image[a] += self.products[packed(max(a, b), min(a, b))] * direction[b]
                curvature += image[a] * direction[a] if a <= last else 0
            self.draw_length(normal, k, last, curvature, length, rng)
            # Refusing a draw that breaks the order is Metropolis' rule for the truncated normal.
            if not normal.is_in_order(k, normal.mean(k)[0] + direction[0] * length[0]):
                return
            for a in range(self.n + 1):
                add_scaled(self.excess + a * p, -image[a], length, p)
        for j in range(p):
            normal.mean(k)[j] += direction[0] * length[j]
        for a in range(last):
            add_scaled(slopes + a * p, direction[1 + a], length, p)
            add_scaled(self.steps + a * p, direction[1 + a], length, p)

    cdef void draw_length(
        self,
        Normal normal,
        Py_ssize_t k,
        Py_ssize_t last,
        double curvature,
        double* length,
        bitgen_t* rng,
    ) noexcept nogil:
        """Replace the excess along a direction by a draw of the step, under both normal priors."""
        cdef Py_ssize_t a, i, j, p = self.p, first = self.shift.n_periods + self.first_control
        cdef const double* direction = self.directions + packed(last, 0)
        cdef const double* precision = normal.precision + k * p * p
        cdef const double* mean_prior = &normal.prior_precision[k, 0]
        cdef double* root = normal.work
        cdef double pull[MAX_VARIABLES]
        cdef double weight
        for i in range(p):
            pull[i] = direction[0] * normal.prior_pull[k, i]
            for j in range(p):
                weight = direction[0] * mean_prior[packed(max(i, j), min(i, j))]
                pull[i] += precision[i * p + j] * length[j] - weight * normal.mean(k)[j]
                if j <= i:
                    root[packed(i, j)] = curvature * precision[i * p + j] + direction[0] * weight
            for a in range(last):
                weight = direction[1 + a] * self.shift.prior_precision[first + a, i]
                pull[i] -= weight * self.values[(k * self.n + a) * p + i]
                root[packed(i, i)] += direction[1 + a] * weight
        cholesky(<Single*>NULL, root, p)
        solve_lower(<Single*>NULL, root, pull, p)
        for i in range(p):
            length[i] = pull[i] + random_standard_normal(rng)
        solve_upper(<Single*>NULL, root, length, p)
