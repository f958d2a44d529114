# Normal observations.
#
# A group's values are its mean and its packed covariance matrix. Its totals are the sum of its
# weights, of its weighted rows, and of their packed cross-products.

from libc.math cimport log, sqrt
from libc.string cimport memcpy, memset
from numpy.random cimport bitgen_t
from numpy.random.c_distributions cimport random_chisquare, random_standard_normal

from sgdyn._native.vecmath cimport Input, Output


cdef inline void add_product(Input x, Input y, Output partial) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(FOLD):
        partial[lane] = (
            partial[lane]
            + x[lane] * y[lane]
            + x[lane + FOLD] * y[lane + FOLD]
            + x[lane + 2 * FOLD] * y[lane + 2 * FOLD]
            + x[lane + 3 * FOLD] * y[lane + 3 * FOLD]
        )


cdef void add_moments(
    Input rows, Input weight, Py_ssize_t p, bint diagonal, Output partial
) noexcept nogil:
    cdef Py_ssize_t i, j, lane
    cdef double weighted[LANES]
    cdef double* products = partial + (1 + p) * FOLD
    for lane in range(FOLD):
        partial[lane] += fold(weight, lane)
    for i in range(p):
        add_product(weight, rows + i * LANES, partial + (1 + i) * FOLD)
        for lane in range(LANES):
            weighted[lane] = weight[lane] * rows[i * LANES + lane]
        for j in range(i if diagonal else 0, i + 1):
            add_product(weighted, rows + j * LANES, products + j * FOLD)
        products += (i + 1) * FOLD


cdef void mahalanobis(
    Input rows, Input whitener, Input centre, Py_ssize_t p, bint diagonal, Output out
) noexcept nogil:
    """Write |whitener row - centre|^2 for each lane.

    Two rows of the whitener go at once: they share loads, and keep the multipliers busy.
    """
    cdef Py_ssize_t i = p % 2, j, lane
    cdef double upper[LANES]
    cdef double lower[LANES]
    cdef double total[LANES]
    cdef const double* first
    cdef const double* second
    cdef double slope = whitener[0] * i, offset = centre[0] * i
    for lane in range(LANES):
        upper[lane] = slope * rows[lane] - offset
        total[lane] = upper[lane] * upper[lane]
    while i < p:
        first = whitener + packed(i, 0)
        second = first + i + 1
        for lane in range(LANES):
            upper[lane] = -centre[i]
            lower[lane] = second[i + 1] * rows[(i + 1) * LANES + lane] - centre[i + 1]
        for j in range(i if diagonal else 0, i + 1):
            for lane in range(LANES):
                upper[lane] += first[j] * rows[j * LANES + lane]
                lower[lane] += second[j] * rows[j * LANES + lane]
        for lane in range(LANES):
            total[lane] += upper[lane] * upper[lane] + lower[lane] * lower[lane]
        i += 2
    for lane in range(LANES):
        out[lane] = total[lane]


cdef class Normal(Emission):
    cdef const double[:, :, ::1] rows  # NaN in a missing cell, 0 where there is no row
    cdef const unsigned char[::1] has_holes
    cdef Py_ssize_t p, n_products, group_size
    cdef bint diagonal, tied
    cdef double least_weight, least_variance

    # Derived from the values, for each group
    cdef double* whitener
    cdef double* centre
    cdef double* precision  # whole, not packed
    cdef double* log_constant
    cdef double* work

    cdef const double[:, ::1] prior_pull  # the prior's precision times its mean
    cdef const double[:, ::1] prior_precision
    cdef const double[::1] prior_df
    cdef const double[:, ::1] prior_scale

    def __init__(
        self, rows, has_holes, k_groups, diagonal, tied, least_weight, least_variance, prior
    ):
        self.rows, self.has_holes = rows, has_holes
        self.k_groups, self.p = k_groups, rows.shape[1]
        self.diagonal, self.tied = diagonal, tied
        self.least_weight, self.least_variance = least_weight, least_variance
        if prior is not None:
            self.prior_pull, self.prior_precision, self.prior_df, self.prior_scale = prior
        self.incremental = not has_holes.any()

        self.n_products = packed(self.p, 0)
        self.group_size = self.p + self.n_products
        self.size = self.k_groups * self.group_size
        self.totals_size = self.size + self.k_groups
        self.scratch_size = self.totals_size * FOLD + (self.p + 2 * self.n_products) * LANES
        self.memory = []
        self.values = allocate(self.memory, self.size)
        self.whitener = allocate(self.memory, self.k_groups * self.n_products)
        self.precision = allocate(self.memory, self.k_groups * self.p * self.p)
        self.centre = allocate(self.memory, self.k_groups * self.p)
        self.log_constant = allocate(self.memory, self.k_groups)
        self.work = allocate(self.memory, 2 * self.n_products)

    cdef inline double* mean(self, Py_ssize_t k) noexcept nogil:
        return self.values + k * self.group_size

    cdef inline double* covariance(self, Py_ssize_t k) noexcept nogil:
        return self.mean(k) + self.p

    cdef bint prepare(self) noexcept nogil:
        cdef Py_ssize_t i, j, k, p = self.p
        cdef double* root = self.work
        cdef double* precision = self.work + self.n_products
        cdef double* whitener
        for k in range(self.k_groups):
            memcpy(root, self.covariance(k), self.n_products * sizeof(double))
            cholesky(<Single*>NULL, root, p)
            whitener = self.whitener + k * self.n_products
            invert_lower(<Single*>NULL, root, whitener, p)
            gram(<Single*>NULL, whitener, precision, p)
            self.log_constant[k] = -p * HALF_LOG_2PI
            for i in range(p):
                if not root[packed(i, i)] > sqrt(self.least_variance):
                    return False
                self.log_constant[k] -= log(root[packed(i, i)])
                self.centre[k * p + i] = 0
                for j in range(i + 1):
                    self.centre[k * p + i] += whitener[packed(i, j)] * self.mean(k)[j]
                    self.precision[(k * p + i) * p + j] = precision[packed(i, j)]
                    self.precision[(k * p + j) * p + i] = precision[packed(i, j)]
        return True

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        cdef Py_ssize_t k, lane, p = self.p
        cdef const double* rows = &self.rows[tile, 0, 0]
        cdef double* filled = scratch + self.totals_size * FOLD
        cdef double* root = filled + p * LANES
        cdef double constant
        cdef bint incomplete = self.has_holes[tile]
        cdef Holes holes
        if incomplete:
            find_holes(rows, p, &holes)
        for k in range(self.k_groups):
            if incomplete:
                self.fill(&holes, rows, k, filled, NULL)
            mahalanobis(
                <const double*>filled if incomplete else rows,
                self.whitener + k * self.n_products,
                self.centre + k * p,
                p,
                self.diagonal,
                out,
            )
            constant = self.log_constant[k]
            for lane in range(LANES):
                out[lane] = constant - 0.5 * out[lane]
            if incomplete:
                integrate_holes(&holes, root, out)
            out += LANES

    cdef inline void fill(
        self, const Holes* holes, const double* rows, Py_ssize_t k, double* filled, bitgen_t* rng
    ) noexcept nogil:
        cdef const double* precision = self.precision + k * self.p * self.p
        fill_holes(
            holes, rows, self.p, self.mean(k), precision, filled, filled + self.p * LANES, rng
        )

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t k, p = self.p, stride = 1 + self.group_size
        cdef const double* rows = &self.rows[tile, 0, 0]
        cdef double* filled = scratch + self.totals_size * FOLD
        cdef double* root = filled + p * LANES
        cdef bint incomplete = self.has_holes[tile]
        cdef Holes holes
        if incomplete:
            find_holes(rows, p, &holes)
        for k in range(self.k_groups):
            if incomplete:
                self.fill(&holes, rows, k, filled, rng)
            if incomplete and not rng:
                add_hole_covariances(
                    &holes, root, root + self.n_products * LANES, weights, totals + 1 + p
                )
            add_moments(
                <const double*>filled if incomplete else rows, weights, p, self.diagonal, scratch
            )
            weights += LANES
            totals += stride
            scratch += stride * FOLD

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        flush(scratch, totals, self.totals_size)

    cdef void reassign(
        self, Py_ssize_t cell, Py_ssize_t old, Py_ssize_t new, double* totals
    ) noexcept nogil:
        cdef Py_ssize_t i, j, p = self.p
        cdef const double* entries = &self.rows[0, 0, 0] + place(cell, p)
        cdef double row[MAX_VARIABLES]
        cdef Output source = totals + old * (1 + self.group_size)
        cdef Output target = totals + new * (1 + self.group_size)
        source[0] -= 1
        target[0] += 1
        for i in range(p):
            row[i] = entries[i * LANES]
            source[1 + i] -= row[i]
            target[1 + i] += row[i]
        source += 1 + p
        target += 1 + p
        for i in range(p):
            for j in range(i + 1):
                source[j] -= row[i] * row[j]
                target[j] += row[i] * row[j]
            source += i + 1
            target += i + 1

    cdef double pool_scatter(self, const double* totals, Py_ssize_t k, double* out) noexcept nogil:
        """Add the scatter of the groups that share k's covariance, and return their weight."""
        cdef Py_ssize_t group, i, j, p = self.p
        cdef const double* sums
        cdef const double* mean
        cdef double weight, pooled = 0
        for group in range(0 if self.tied else k, self.k_groups if self.tied else k + 1):
            weight, mean = totals[group * (1 + self.group_size)], self.mean(group)
            sums = totals + group * (1 + self.group_size) + 1
            if weight == 0:
                continue  # the sums of a group that has emptied hold only rounding errors
            pooled += weight
            for i in range(p):
                for j in range(i if self.diagonal else 0, i + 1):
                    out[packed(i, j)] += (sums[p + packed(i, j)] - mean[i] * sums[j]) - mean[j] * (
                        sums[i] - weight * mean[i]
                    )
        return pooled

    cdef bint maximize(self, const double* totals) noexcept nogil:
        cdef Py_ssize_t i, k
        cdef const double* sums
        cdef double weight
        for k in range(self.k_groups):
            sums = totals + k * (1 + self.group_size)
            if not sums[0] >= self.least_weight:
                return False
            for i in range(self.p):
                self.mean(k)[i] = sums[1 + i] / sums[0]
        for k in range(self.k_groups):
            memset(self.covariance(k), 0, self.n_products * sizeof(double))
            weight = self.pool_scatter(totals, k, self.covariance(k))
            for i in range(self.n_products):
                self.covariance(k)[i] /= weight
        return True

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.k_groups):
            self.draw_mean(totals + k * (1 + self.group_size), k, rng)
        for k in range(self.k_groups):
            if self.tied and k > 0:
                memcpy(self.covariance(k), self.covariance(0), self.n_products * sizeof(double))
            else:
                self.draw_covariance(totals, k, rng)

    cdef void draw_mean(self, const double* totals, Py_ssize_t k, bitgen_t* rng) noexcept nogil:
        cdef Py_ssize_t i, j, p = self.p
        cdef const double* precision = self.precision + k * self.p * self.p
        cdef double* root = self.work
        cdef double* mean = self.mean(k)
        memcpy(root, &self.prior_precision[k, 0], self.n_products * sizeof(double))
        for i in range(p):
            for j in range(i + 1):
                root[packed(i, j)] += totals[0] * precision[i * p + j]
        cholesky(<Single*>NULL, root, p)
        for i in range(p):
            mean[i] = self.prior_pull[k, i]
            for j in range(p):
                mean[i] += precision[i * p + j] * totals[1 + j]
        solve_lower(<Single*>NULL, root, mean, p)
        for i in range(p):
            mean[i] += random_standard_normal(rng)
        solve_upper(<Single*>NULL, root, mean, p)

    cdef void draw_covariance(
        self, const double* totals, Py_ssize_t k, bitgen_t* rng
    ) noexcept nogil:
        """Draw (C B^-1)(C B^-1)', where C C' is the scale and B' B is standard Wishart."""
        cdef Py_ssize_t i, j, m, p = self.p
        cdef double* root = self.work
        cdef double* bartlett = self.work + self.n_products
        cdef double* covariance = self.covariance(k)
        memcpy(root, &self.prior_scale[k, 0], self.n_products * sizeof(double))
        cdef double df = self.prior_df[k] + self.pool_scatter(totals, k, root) - p + 1
        cholesky(<Single*>NULL, root, p)
        for i in range(p):
            for j in range(i):
                bartlett[packed(i, j)] = 0 if self.diagonal else random_standard_normal(rng)
            bartlett[packed(i, i)] = sqrt(random_chisquare(rng, df if self.diagonal else df + i))
            solve_upper(<Single*>NULL, bartlett, root + packed(i, 0), i + 1)
            for j in range(i + 1):
                covariance[packed(i, j)] = 0
                for m in range(j + 1):
                    covariance[packed(i, j)] += root[packed(i, m)] * root[packed(j, m)]
