# Student's t: a normal row whose covariance is divided by a Gamma(df / 2, df / 2) weight.
#
# Each group's values end with the degrees of freedom, which all share. The normal totals carry the
# rows' weights. They end with each group's rows, and the likelihood's two derivatives in df.

# From the Cauchy to a log-likelihood within 1e-7 a row of the normal's
cdef double MIN_DF = 1, MAX_DF = 1e8
DF_LIMITS = MIN_DF, MAX_DF
# Above this the differences of lgamma and psi have fewer digits than three terms of their series.
cdef double SERIES_DF = 2e4
# Above this the likelihood is nearly a parabola in 1 / df, with the normal's information.
cdef double NEARLY_NORMAL_DF = 1000


cdef inline double t_constant(double df, double d) noexcept nogil:
    """Return the log of the constant of a t density in d variables, over the normal's."""
    if df > SERIES_DF:
        return d * (d - 2) / df * (0.25 - ((d - 1) / 6 - d * (d - 2) / (12 * df)) / (2 * df))
    return lgamma((df + d) / 2) - lgamma(df / 2) - d / 2 * log(df / 2)


cdef inline double t_slope(double df, double d) noexcept nogil:
    if df > SERIES_DF:
        return -d * (d - 2) / (df * df) * (0.25 - ((d - 1) / 6 - d * (d - 2) / (8 * df)) / df)
    return (psi((df + d) / 2) - psi(df / 2) - d / df) / 2


cdef inline double vlog1p(double x) noexcept nogil:
    """log(1 + x) for a positive x, with the digits that the sum rounds away put back."""
    cdef double total = 1 + x
    return vlog(total) + pick(x < 1, x - (total - 1), 0)


cdef class Student(Normal):
    cdef double df
    # The constant and its two derivatives, by the number of missing cells
    cdef double constants[3][MAX_VARIABLES + 1]

    # For the sampler: what the last paths imply in each cell, and a second pass's memory
    cdef double prior_shape, prior_rate
    cdef double* group
    cdef double* distance
    cdef double* n_observed
    cdef double* sampled_totals
    cdef double* sampled_scratch

    def __init__(self, *arguments, df_prior=None):
        self.n_shapes, self.n_sums = 1, arguments[3] + 2
        super().__init__(*arguments)
        cdef Py_ssize_t n_cells = self.rows.shape[0] * LANES
        if df_prior is not None:
            self.prior_shape, self.prior_rate = df_prior
            self.group = allocate(self.memory, n_cells)
            self.distance = allocate(self.memory, n_cells)
            self.n_observed = allocate(self.memory, n_cells)
            self.sampled_totals = allocate(self.memory, self.totals_size)
            self.sampled_scratch = allocate(self.memory, self.scratch_size)

    cdef void set_df(self, double df) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.k_groups):
            self.mean(k)[self.group_size - 1] = df

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t m
        cdef double df = self.values[self.group_size - 1]
        if not df > 0:
            return False
        self.df = df
        for m in range(self.most_holes + 1):
            self.constants[0][m] = t_constant(df, self.p - m)
            self.constants[1][m] = t_slope(df, self.p - m)
            self.constants[2][m] = (
                t_slope(1.001 * df, self.p - m) - t_slope(0.999 * df, self.p - m)
            ) / (0.002 * df)
        return Normal.prepare(self)

    cdef void describe(self, Py_ssize_t tile, double* view, double* scratch) noexcept nogil:
        cdef Py_ssize_t i, k, lane, size = self.k_groups * LANES
        cdef double* density = self.in_view(view, LOG_DENSITY)
        cdef double* distance = self.in_view(view, DISTANCE)
        cdef double* log_ratio = self.in_view(view, LOG_RATIO)
        cdef double inverse = 1 / self.df
        cdef double constant[LANES]
        cdef double power[LANES]
        fill(view, LANES, 0)
        if self.has_holes(tile):
            self.missing.count(tile, view)
        fill(distance, size, 0)
        self.measure_observed(tile, view, 1, distance, scratch)
        self.look_up(0, view, constant)
        for i in range(size):
            log_ratio[i] = vlog1p(distance[i] * inverse)
        for lane in range(LANES):
            power[lane] = (self.df + self.p - view[lane]) / 2
        for k in range(self.k_groups):
            for lane in range(LANES):
                i = k * LANES + lane
                density[i] += constant[lane] - power[lane] * log_ratio[i]

    cdef inline void look_up(self, Py_ssize_t order, Input n_holes, double* out) noexcept nogil:
        cdef Py_ssize_t lane
        fill(out, LANES, self.constants[order][0])
        for lane in range(LANES if self.most_holes else 0):
            out[lane] = self.constants[order][<Py_ssize_t>n_holes[lane]]

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        copy_lanes(self.in_view(self.view(tile, scratch), LOG_DENSITY), self.k_groups, out)

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t k, lane, n = self.k_groups
        cdef double* view = self.view(tile, scratch)
        if rng:
            self.remember(tile, view, weights)
            return
        cdef double* sums = scratch + (self.totals_size - self.n_sums) * FOLD
        cdef const double* distance
        cdef const double* log_ratio
        cdef double scaled[MAX_GROUPS * LANES]
        cdef double first[LANES]
        cdef double second[LANES]
        cdef double slope[LANES]
        cdef double bend[LANES]
        cdef double df = self.df, inverse = 1 / self.df, p = self.p, share, expected, excess
        self.look_up(1, view, first)
        self.look_up(2, view, second)
        for k in range(n):
            distance = self.in_view(view, DISTANCE) + k * LANES
            log_ratio = self.in_view(view, LOG_RATIO) + k * LANES
            for lane in range(LANES):
                share = 1 / (df + distance[lane])
                expected = (df + p - view[lane]) * share
                excess = distance[lane] * inverse
                scaled[k * LANES + lane] = weights[k * LANES + lane] * expected
                slope[lane] = first[lane] + 0.5 * (expected * excess - log_ratio[lane])
                bend[lane] = second[lane] + 0.5 * excess * (
                    share * (2 - expected) - expected * inverse
                )
            add_lanes(weights + k * LANES, sums + k * FOLD)
            add_product(weights + k * LANES, slope, sums + n * FOLD)
            add_product(weights + k * LANES, bend, sums + (n + 1) * FOLD)
        self.add_expected(tile, weights, scaled, scratch)

    cdef double n_rows(self, const double* totals, Py_ssize_t k) noexcept nogil:
        return totals[self.totals_size - self.n_sums + k]

    cdef bint maximize(self, const double* totals) except -1 nogil:
        """Take a short Newton step in log(df) with the weights integrated out.

        With the weights as missing data, a large df would need thousands of iterations.
        """
        cdef double slope = self.df * totals[self.totals_size - 2]
        cdef double bend = self.df * self.df * totals[self.totals_size - 1] + slope
        cdef double df = self.df * exp(slope / max(-bend, 2 * abs(slope), 1e-300))
        cdef double information = 0
        cdef Py_ssize_t k
        if self.df > NEARLY_NORMAL_DF:
            # Steps in the logarithm would never reach the normal, nor leave it.
            for k in range(self.k_groups):
                information += self.n_rows(totals, k) * self.p * (self.p + 6) / 2
            df = 1 / max(1 / self.df - self.df * slope / information, 1 / MAX_DF)
            df = max(df, NEARLY_NORMAL_DF / 2)
        self.set_df(min(max(df, MIN_DF), MAX_DF))
        return Normal.maximize(self, totals)

    cdef int straighten(self, double* values) except -1 nogil:
        cdef Py_ssize_t k
        for k in range(1, self.k_groups + 1):
            values[k * self.group_size - 1] = 1 / values[k * self.group_size - 1]
        return 0

    cdef int restore(self, double* values) except -1 nogil:
        cdef Py_ssize_t k
        cdef double df = min(max(1 / max(values[self.group_size - 1], 1e-300), MIN_DF), MAX_DF)
        for k in range(1, self.k_groups + 1):
            values[k * self.group_size - 1] = df
        return 0

    cdef void remember(self, Py_ssize_t tile, double* view, const double* weights) noexcept nogil:
        """Keep the sampled groups, counted from 1, and the rows' distances from them."""
        cdef Py_ssize_t k, lane
        cdef const double* distances = self.in_view(view, DISTANCE)
        cdef double group[LANES]
        cdef double distance[LANES]
        cdef double n_observed[LANES]
        fill(group, LANES, 0)
        fill(distance, LANES, 0)
        for k in range(self.k_groups):
            for lane in range(LANES):
                group[lane] += weights[k * LANES + lane] * (k + 1.0)
                distance[lane] += weights[k * LANES + lane] * distances[k * LANES + lane]
        for lane in range(LANES):
            n_observed[lane] = self.p - view[lane]
        copy_lanes(group, 1, self.group + tile * LANES)
        copy_lanes(distance, 1, self.distance + tile * LANES)
        copy_lanes(n_observed, 1, self.n_observed + tile * LANES)

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        """Draw df with the weights integrated out, then the weights, then all that is normal."""
        cdef Py_ssize_t tile, k, lane, n = self.k_groups
        cdef double scaled[MAX_GROUPS * LANES]
        cdef double member[LANES]
        cdef double weight[LANES]
        cdef double df = self.draw_df(rng), group
        cdef double* sizes = self.sampled_scratch + (self.totals_size - self.n_sums) * FOLD
        self.set_df(df)
        memset(self.sampled_totals, 0, self.totals_size * sizeof(double))
        for tile in range(self.rows.shape[0]):
            self.look_ahead(tile)
            self.draw_weights(tile, df, weight, rng)
            for k in range(n):
                group = k + 1
                for lane in range(LANES):
                    member[lane] = pick(self.group[tile * LANES + lane] == group, 1, 0)
                add_lanes(member, sizes + k * FOLD)
                multiply_lanes(member, weight, scaled + k * LANES)
            self.add_sampled(tile, scaled, self.sampled_scratch, rng)
        self.finish(self.sampled_totals, self.sampled_scratch)
        Normal.draw(self, self.sampled_totals, rng)

    cdef inline void draw_weights(
        self, Py_ssize_t tile, double df, Output weight, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t lane
        cdef double shapes[LANES]
        for lane in range(LANES):
            shapes[lane] = (df + self.n_observed[tile * LANES + lane]) / 2
        draw_gammas(open_stream(self.stream, rng), shapes, weight, rng)
        for lane in range(LANES):
            weight[lane] *= 2 / (df + self.distance[tile * LANES + lane])

    cdef double draw_df(self, bitgen_t* rng) noexcept nogil:
        """Slice-sample log(df - 1), from an interval of random width (Neal 2003)."""
        cdef Py_ssize_t cell, n_cells = self.rows.shape[0] * LANES
        cdef Py_ssize_t counts[MAX_VARIABLES + 1]
        memset(counts, 0, sizeof(counts))
        for cell in range(n_cells):
            counts[<Py_ssize_t>self.n_observed[cell]] += self.group[cell] > 0
        cdef double here = log(max(self.df - MIN_DF, 1e-300)), trial = here
        cdef double level = self.log_posterior(here, counts) - random_standard_exponential(rng)
        cdef double width = 4 * min(4 / sqrt(n_cells), 1) ** random_standard_uniform(rng)
        cdef double low = here - width * random_standard_uniform(rng)
        cdef double high = low + width
        while high - low > 1e-12:
            trial = low + (high - low) * random_standard_uniform(rng)
            if self.log_posterior(trial, counts) > level:
                break
            if trial < here:
                low = trial
            else:
                high = trial
        return MIN_DF + exp(trial)

    cdef double log_posterior(self, double position, const Py_ssize_t* counts) noexcept nogil:
        cdef Py_ssize_t tile, d, lane
        cdef double df = MIN_DF + exp(position), inverse = 1 / df
        cdef double total = self.prior_shape * position - self.prior_rate * (df - MIN_DF)
        cdef double sums[LANES]
        cdef const double* distance = self.distance
        cdef const double* n_observed = self.n_observed
        fill(sums, LANES, 0)
        for tile in range(self.rows.shape[0]):
            for lane in range(LANES):
                sums[lane] += (df + n_observed[lane]) * vlog(1 + distance[lane] * inverse)
            distance += LANES
            n_observed += LANES
        for lane in range(LANES):
            total -= sums[lane] / 2
        for d in range(self.p - self.most_holes, self.p + 1):
            total += counts[d] * t_constant(df, d)
        return total
