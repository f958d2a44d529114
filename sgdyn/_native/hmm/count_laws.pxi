# One count's distribution, summed over all its values, for the search among dependent counts.
#
# Its parameters are the *index* and the dispersion, as in `sgdyn.counts`. Each *slot* is a value
# that the count takes in the panel, and after those come the two ends of its mixing function. A
# slot holds the log probability, and then the *terms* psi whose products carry the dependence: one
# for Sarmanov's kernels, and for the Gaussian copula those of Mehler's series.

cdef enum CountFamily:
    POISSON
    NEGBIN
    NEGBIN1
    DOUBLE_POISSON  # From here on the index is log(mu) times the dispersion.
    COM_POISSON
    DOUBLE_POISSON_STIRLING  # From here on the dispersion must be positive.
    GAMMA_COUNT

cdef enum CountKernel:
    INDEPENDENT
    LAPLACE
    RANK
    WAITING_TIME
    GAUSSIAN_COPULA

COUNT_FAMILIES = (
    "poisson", "negbin", "negbin1", "double_poisson", "com_poisson", "double_poisson_stirling",
    "gamma_count",
)
COUNT_KERNELS = "independent", "laplace", "rank", "waiting_time", "gaussian_copula"

# A sum ends at a falling weight this far below the largest in logs, where it is lost in rounding.
cdef double LOG_NEGLIGIBLE = -37
cdef double TINY = 1e-300
# An arrival is *likely* if due this many standard deviations early. Any other misses often enough
# for the quick series of its chance of coming to leave ten digits of the chance that it does not.
cdef double LIKELY_SIGMAS = 2.5

# The gamma count's arrivals n to n + LANES. An arrival's chance of coming in time is exp(log_scale)
# times `chance`, plus 1 if it is likely; so both tails keep their digits. `waiting` is the
# waiting-time kernel's H (see counts/joint/waiting_time.py), on the same scale.
cdef struct Arrivals:
    double log_scale[LANES + 1]
    double chance[LANES + 1]
    double waiting[LANES + 1]
    double likely[LANES + 1]


cdef class CountLaws:
    """`tables` has rows of log(y!), y log(y) and exp(-y), as far as a sum may go."""

    cdef CountFamily family
    cdef CountKernel kernel
    cdef const double[:, ::1] tables
    cdef const Py_ssize_t[::1] counts, first_slots
    cdef list memory
    cdef double mean, variance  # of the last law
    cdef double* logs
    cdef double* mass
    cdef double* below  # the chance of a smaller count
    cdef double* above  # that of this count or a larger one
    cdef double* waiting_psi
    cdef Arrivals arrivals
    cdef double* roots  # of 0, 1, 2 and so on, each followed by its reciprocal

    def __init__(self, family, kernel, tables, counts, first_slots, most_terms):
        self.family, self.kernel = COUNT_FAMILIES.index(family), COUNT_KERNELS.index(kernel)
        self.tables, self.counts, self.first_slots, self.memory = tables, counts, first_slots, []
        self.logs = allocate(self.memory, tables.shape[1])
        self.mass = allocate(self.memory, tables.shape[1])
        self.waiting_psi = allocate(self.memory, tables.shape[1])
        self.below = allocate(self.memory, tables.shape[1] + 1)
        self.above = allocate(self.memory, tables.shape[1] + 1)
        self.roots = allocate(self.memory, 2 * most_terms + 2)
        cdef Py_ssize_t t
        for t in range(1, most_terms + 1):
            self.roots[2 * t], self.roots[2 * t + 1] = sqrt(t), 1 / sqrt(t)

    cdef void weigh(self, Py_ssize_t first, double index, double dispersion) noexcept nogil:
        """Write the logs of the unnormalised probabilities of the next LANES counts."""
        cdef Py_ssize_t i
        cdef double* logs = self.logs + first
        cdef Input factorials = &self.tables[0, first]
        cdef Input entropies = &self.tables[1, first]
        cdef double y, alpha, slope = index
        cdef double counts[LANES]
        for i in range(LANES):
            counts[i] = first + i
        if self.family == NEGBIN or self.family == NEGBIN1:
            alpha = dispersion * (exp(-index) if self.family == NEGBIN1 else 1)
            slope -= log1p(alpha * exp(index))
            for i in range(LANES):
                y = max(counts[i], 1)
                logs[i] = slope + vlog(max((1 + alpha * (y - 1)) / y, TINY))
            logs[0] = logs[0] + self.logs[first - 1] if first else 0
            for i in range(1, LANES):
                logs[i] += logs[i - 1]
        elif self.family == DOUBLE_POISSON:
            for i in range(LANES):
                logs[i] = index * counts[i] - factorials[i]
                logs[i] += (dispersion - 1) * (counts[i] - entropies[i])
        elif self.family == DOUBLE_POISSON_STIRLING:
            slope += dispersion * log(dispersion)
            for i in range(LANES):
                logs[i] = slope * counts[i] - gammaln(dispersion * counts[i] + 1)
        elif self.family == GAMMA_COUNT:
            self.weigh_arrivals(first, dispersion, log(dispersion) + index / dispersion)
        else:
            alpha = dispersion if self.family == COM_POISSON else 1
            for i in range(LANES):
                logs[i] = index * counts[i] - alpha * factorials[i]

    cdef void weigh_arrivals(self, Py_ssize_t first, double shape, double log_time) noexcept nogil:
        """Write the gamma count's next LANES log probabilities, and any waiting-time psi."""
        cdef Py_ssize_t i
        cdef Arrivals* arrivals = &self.arrivals
        cdef Output logs = self.logs + first
        cdef Output psi = self.waiting_psi + first
        cdef double ratio, mass
        advance_arrivals(arrivals, first, shape, log_time, self.kernel == WAITING_TIME)
        for i in range(LANES):
            ratio = exp_in_range(max(arrivals.log_scale[i + 1] - arrivals.log_scale[i], -700))
            mass = arrivals.chance[i] - ratio * arrivals.chance[i + 1]
            mass = max(mass + (arrivals.likely[i] - arrivals.likely[i + 1]), TINY)
            logs[i] = arrivals.log_scale[i] + vlog(mass)
            psi[i] = (arrivals.waiting[i] - ratio * arrivals.waiting[i + 1]) / mass

    cdef inline bint is_spent(self, Py_ssize_t n, double largest) noexcept nogil:
        """Tell whether n counts reach past the law's tail, and past any peak of its psi."""
        cdef bint falls = self.logs[n - 1] <= self.logs[n - 2]
        falls &= self.waiting_psi[n - 1] <= self.waiting_psi[n - 2]
        return falls and self.logs[n - 1] < largest + LOG_NEGLIGIBLE

    cdef Py_ssize_t normalize(
        self, Py_ssize_t last, double index, double dispersion
    ) noexcept nogil:
        """Fill `logs` and `mass` past the count `last`. Return their length, or 0 if too long."""
        cdef Py_ssize_t y, n = 0
        cdef double largest = -INFINITY, total = 0, first = 0, second = 0
        cdef double* logs = self.logs
        cdef double* mass = self.mass
        while n <= last + 1 or not self.is_spent(n, largest):
            if n + LANES > self.tables.shape[1]:
                return 0
            self.weigh(n, index, dispersion)
            for y in range(n, n + LANES):
                largest = max(largest, self.logs[y])
            n += LANES
        for y in range(n):
            mass[y] = exp_in_range(max(logs[y] - largest, -600))
        for y in range(n):
            total += mass[y]
            first += mass[y] * y
            second += mass[y] * y * y
        self.mean = first / total
        self.variance = second / total - self.mean * self.mean
        largest, total = largest + log(total), 1 / total
        for y in range(n):
            logs[y] -= largest
            mass[y] *= total
        return n

    cdef bint tabulate(
        self, Py_ssize_t j, double index, double dispersion, Py_ssize_t n_terms, double* slots
    ) noexcept nogil:
        """Fill count j's slots, or return False if its law reaches too far to be summed."""
        cdef Py_ssize_t slot, y, ends = self.first_slots[j + 1] - 2, width = 1 + n_terms
        cdef Py_ssize_t last = self.counts[ends - 1] if ends > self.first_slots[j] else 0
        cdef Py_ssize_t n = self.normalize(last, index, dispersion)
        cdef double transform = 0, peak = 0
        if not n:
            return False
        if self.kernel == LAPLACE:
            for y in range(n):
                transform += self.mass[y] * self.tables[2, y]
        elif self.kernel == WAITING_TIME:
            for y in range(n):
                peak = max(peak, self.waiting_psi[y])
        elif self.kernel != INDEPENDENT:
            self.above[n] = 0
            for y in range(n):
                self.below[y + 1] = self.below[y] + self.mass[y]
                self.above[n - 1 - y] = self.above[n - y] + self.mass[n - 1 - y]
        for slot in range(self.first_slots[j], ends):
            y = self.counts[slot]
            slots[slot * width] = self.logs[y]
            if self.kernel == LAPLACE:
                slots[slot * width + 1] = self.tables[2, y] - transform
            elif self.kernel == RANK:
                slots[slot * width + 1] = self.above[y + 1] - self.below[y]
            elif self.kernel == WAITING_TIME:
                slots[slot * width + 1] = self.waiting_psi[y]
        slot = self.first_slots[j]
        while self.kernel == GAUSSIAN_COPULA and slot < ends:
            self.hermite_means(slot, min(LANES, ends - slot), n_terms, slots + slot * width + 1)
            slot += LANES
        fill(slots + ends * width, 2 * width, 0)
        if self.kernel == LAPLACE:
            slots[ends * width + 1], slots[(ends + 1) * width + 1] = 1 - transform, -transform
        elif self.kernel == RANK:
            slots[ends * width + 1], slots[(ends + 1) * width + 1] = self.above[1], -1
        elif self.kernel == WAITING_TIME:
            slots[ends * width + 1], slots[(ends + 1) * width + 1] = self.waiting_psi[0], peak
        return True

    cdef void hermite_means(
        self, Py_ssize_t first, Py_ssize_t n_slots, Py_ssize_t n_terms, Output out
    ) noexcept nogil:
        """Average each orthonormal Hermite polynomial over the normal scores that give a count.

        Up to LANES slots go side by side, with their lower scores and then their upper ones.
        """
        cdef Py_ssize_t i, t, y, previous = -2
        cdef const double* roots = self.roots
        cdef double scores[2 * LANES]
        # The normal density times the present polynomial, and times the one before
        cdef double present[2 * LANES]
        cdef double before[2 * LANES]
        cdef double inverse[LANES]
        cdef double means[LANES]
        cdef double following
        fill(scores, 2 * LANES, 0)
        fill(inverse, LANES, 0)
        for i in range(n_slots):
            y = self.counts[first + i]
            scores[i] = scores[LANES + i - 1] if y == previous + 1 else self.score(y)
            scores[LANES + i], inverse[i], previous = self.score(y + 1), 1 / self.mass[y], y
        for i in range(2 * LANES):
            present[i], before[i] = exp_in_range(-scores[i] * scores[i] / 2 - HALF_LOG_2PI), 0
        present[0] *= self.counts[first] > 0
        for t in range(n_terms):
            for i in range(LANES):
                means[i] = (present[i] - present[LANES + i]) * inverse[i] * roots[3]
            for i in range(2 * LANES):
                following = (scores[i] * present[i] - roots[0] * before[i]) * roots[3]
                before[i], present[i] = present[i], following
            for i in range(n_slots):
                out[i * (1 + n_terms) + t] = means[i]
            roots += 2

    cdef inline double score(self, Py_ssize_t y) noexcept nogil:
        """Return the normal score between a count and the one before, from the nearer tail."""
        if self.below[y] < self.above[y]:
            return ndtri(max(self.below[y], TINY))
        return -ndtri(max(self.above[y], TINY))


cdef void advance_arrivals(
    Arrivals* arrivals, Py_ssize_t first, double shape, double log_time, bint with_waiting
) noexcept nogil:
    """Move on to the arrivals from `first`, given those before. Arrival 0 is sure."""
    cdef Py_ssize_t i, n_likely = 0
    cdef double time = exp(log_time), log_share = log_time - log1p(time)
    # As a product this holds for an infinite time too, whose series would never end.
    cdef double last_likely = sqrt(time) * (sqrt(time) - LIKELY_SIGMAS)
    cdef double orders[LANES]
    cdef double later[LANES]
    cdef double* log_scale = arrivals.log_scale + 1
    cdef double* chance = arrivals.chance + 1
    cdef double* waiting = arrivals.waiting + 1
    arrivals.log_scale[0] = arrivals.log_scale[LANES] if first else 0
    arrivals.chance[0] = arrivals.chance[LANES] if first else 0
    arrivals.waiting[0] = arrivals.waiting[LANES] if first else 0
    arrivals.likely[0] = arrivals.likely[LANES] if first else 1
    for i in range(LANES):
        orders[i] = shape * (first + i + 1)
        arrivals.likely[i + 1] = orders[i] <= last_likely
        n_likely += orders[i] <= last_likely
    sum_gamma_series(orders, n_likely, time, chance)
    for i in range(n_likely):
        log_scale[i], chance[i] = 0, -gammaincc(orders[i], time)
    for i in range(n_likely, LANES):
        log_scale[i] = orders[i] * log_time - time - gammaln(orders[i] + 1)
    if not with_waiting:
        return
    sum_gamma_series(orders, n_likely, time + 1, later)
    for i in range(LANES):
        waiting[i] = exp_in_range(max(orders[i] * log_share, -700))
    for i in range(n_likely):
        waiting[i] *= -chance[i] - gammaincc(orders[i], time + 1)
    for i in range(n_likely, LANES):
        waiting[i] = later[i] * exp(-1.0) - waiting[i] * chance[i]


cdef void sum_gamma_series(Input orders, Py_ssize_t first, double x, Output out) noexcept nogil:
    """Sum x^k / ((s + 1) ... (s + k)) for the ascending orders s from `first` on.

    That is P(s, x) over x^s exp(-x) / s!, which SciPy gives only one at a time and may underflow.
    """
    cdef Py_ssize_t i
    cdef double terms[LANES]
    cdef double k = 0
    for i in range(LANES):
        terms[i] = out[i] = i >= first
    while first < LANES and terms[first] > 1e-17:  # The lowest order's terms fall last.
        k += 1
        for i in range(LANES):
            terms[i] *= x / (orders[i] + k)
            out[i] += terms[i]
