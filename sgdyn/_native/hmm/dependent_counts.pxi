# Dependent counts, with the M-step that the search runs on. Each distinct row is one level.
#
# A row's probability is its counts' own times a *bracket*, 1 + the sum over pairs (j, k) and terms
# t of omega_jk^t psi_jt psi_kt. A group's *point* is each count's index and dispersion, and then
# the omegas. The M-step is one step of Newton's method:
#
# 1. Tabulate each count at seven nearby points, whose differences give every slot's derivatives.
# 2. Sum the rows' gradients and Hessians. Sarmanov's bracket must stay positive at its corners,
#    which therefore count as rows of a tiny weight (a logarithmic barrier).
# 3. Halve the step until it gains, shrinking the omegas wherever it ends past their bound.
#
# The barrier keeps a maximum about `corner_weight` below the true one. A search uses a weight that
# makes the bound easy to follow, and the final climb lowers it until it no longer matters.

cdef enum:
    MAX_COUNTS = 10
    MAX_POINT = 65  # two parameters for each count, and one for each pair
    N_PROBES = 7
    JET = 8  # a value and its five derivatives, padded to fill a vector register
    MAX_TERMS = 512
    MOST_TRIALS = 20
    FIRST_STEPS = 3  # for a new start, which begins from moments

# Mehler's series then needs 450 terms, to leave a remainder of 1e-10.
LARGEST_SERIES_CORRELATION = 0.95
cdef double LOG_SERIES_ERROR = -23
# Probes are this share of a parameter's natural scale apart, for derivatives with six digits.
cdef double PROBE_SHARE = 1e-3
# A lighter row is left out of the M-step, and a bracket counts as no less than this.
cdef double LEAST_ROW_WEIGHT = 1e-10, LEAST_BRACKET = 1e-13
# A pair stays at 0 while its valid range is shorter than this many standard errors, as in Python.
cdef double LEAST_REACH = 1e-3

# The probes' steps in the index and the dispersion, and the derivatives that they give
cdef int[N_PROBES] BY_INDEX = [0, 1, 0, -1, 1, 0, -1]
cdef int[N_PROBES] BY_DISPERSION = [0, 0, 1, 0, 1, -1, -1]
cdef enum:
    VALUE
    D_A
    D_B
    D_AA
    D_AB
    D_BB


cdef class DependentCounts(Lookup):
    """`slots` has each row's slot of each count, and then the corners'. The last slot is empty."""

    cdef CountLaws laws
    cdef const int32_t[:, ::1] slots
    cdef const double[:, ::1] limits  # of a point
    cdef const Py_ssize_t[::1] places  # of a group's values in its point
    cdef Py_ssize_t p, n, n_rows, n_slots, n_terms, plane
    cdef double least_weight, corner_weight
    cdef double* probes  # [probe][slot][log probability and terms]; each probe is a *plane*
    cdef double* jets  # [slot][log probability and terms][derivative]
    cdef double* powers  # [pair][omega^t and its two derivatives][term]
    cdef double* information
    cdef double* root
    cdef double gradient[MAX_POINT]
    cdef double spacing[MAX_POINT]  # of the probes, which is the unit of the derivatives
    cdef double tilt[MAX_COUNTS]  # how the index moves with the dispersion, to keep the mean

    def __init__(
        self,
        row_of_cell,
        slots,
        n_rows,
        laws,
        limits,
        places,
        k_groups,
        least_weight,
        corner_weight,
    ):
        family, kernel, tables, counts, first_slots = laws
        most_terms = MAX_TERMS if kernel == "gaussian_copula" else 1
        self.laws = CountLaws(family, kernel, tables, counts, first_slots, most_terms)
        self.slots, self.n_rows, self.limits, self.places = slots, n_rows, limits, places
        self.p, self.n, self.n_slots = slots.shape[1], limits.shape[1], len(counts) + 1
        self.least_weight, self.corner_weight = least_weight, corner_weight
        super().__init__(row_of_cell[:, None], n_rows, k_groups, k_groups * len(places))
        self.probes = allocate(self.memory, N_PROBES * self.n_slots * (1 + most_terms))
        self.jets = allocate(self.memory, JET * self.n_slots * (1 + most_terms))
        self.powers = allocate(self.memory, 3 * self.n * most_terms)
        self.information = allocate(self.memory, packed(self.n, 0))
        self.root = allocate(self.memory, packed(self.n, 0))

    cdef inline bint is_scaled(self) noexcept nogil:
        return self.laws.family >= DOUBLE_POISSON

    cdef void read(
        self, const double* values, Py_ssize_t k, bint natural, double* x
    ) noexcept nogil:
        """Write a group's point, from values that hold log(mu) if `natural`, and else the index."""
        cdef Py_ssize_t i, size = self.places.shape[0]
        fill(x, self.n, 0)
        for i in range(size):
            x[self.places[i]] = values[k * size + i]
        for i in range(self.p if natural and self.is_scaled() else 0):
            x[2 * i] *= x[2 * i + 1]

    cdef void write(self, double* x, Py_ssize_t k, bint natural, double* values) noexcept nogil:
        """Undo `read`, using the point up."""
        cdef Py_ssize_t i, size = self.places.shape[0]
        for i in range(self.p if natural and self.is_scaled() else 0):
            x[2 * i] /= x[2 * i + 1]
        for i in range(size):
            values[k * size + i] = x[self.places[i]]

    cdef void clip(self, double* x) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            x[i] = min(max(x[i], self.limits[0, i]), self.limits[1, i])

    cdef bint tabulate(self, const double* x) noexcept nogil:
        """Fill the first plane of `probes`, with as many terms as the omegas need."""
        cdef Py_ssize_t j
        cdef double size
        self.n_terms = self.n > 2 * self.p
        if self.laws.kernel == GAUSSIAN_COPULA:
            size = pick(abs(x[2 * self.p]) > 1e-4, abs(x[2 * self.p]), 1e-4)
            self.n_terms = (<Py_ssize_t>(LOG_SERIES_ERROR / log(size)) + JET - 1) // JET * JET
        self.plane = self.n_slots * (1 + self.n_terms)
        fill(self.probes + self.plane - 1 - self.n_terms, 1 + self.n_terms, 0)
        for j in range(self.p):
            if not self.laws.tabulate(j, x[2 * j], x[2 * j + 1], self.n_terms, self.probes):
                return False
            self.space_probes(j, x[2 * j + 1])
        self.raise_omegas(x)
        return True

    cdef void space_probes(self, Py_ssize_t j, double dispersion) noexcept nogil:
        """Size a count's probes by the law that has just been summed."""
        cdef double mean = self.laws.mean, floor = 1 / (1 + mean)
        cdef double information = self.laws.variance if self.is_scaled() else mean  # on the index
        self.tilt[j] = log(mean + 0.5) if self.is_scaled() else 0
        self.spacing[2 * j] = PROBE_SHARE / sqrt(1 + information)
        if self.laws.family >= DOUBLE_POISSON_STIRLING:
            floor = 0
            self.spacing[2 * j] *= min(dispersion, 1) ** 0.5
        elif self.laws.family == NEGBIN1:
            floor = min(mean, 1)
        elif self.is_scaled():
            floor = 0.01
        self.spacing[2 * j + 1] = PROBE_SHARE * (dispersion + floor)

    cdef void raise_omegas(self, const double* x) noexcept nogil:
        cdef Py_ssize_t i, t, n = self.n_terms
        cdef double* powers = self.powers
        cdef double lower, lowest
        for i in range(2 * self.p, self.n):
            lower, lowest = 1, 0
            for t in range(n):
                powers[t], powers[n + t] = lower * x[i], (t + 1) * lower
                powers[2 * n + t] = (t + 1) * t * lowest
                lower, lowest = powers[t], lower
            powers += 3 * n

    cdef inline double bracket(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t j, k, width = 1 + self.n_terms
        cdef const double* powers = self.powers
        cdef const double* one
        cdef const double* other
        cdef double total = 1
        for j in range(self.p if self.n_terms else 0):
            one = self.probes + self.slots[row, j] * width + 1
            for k in range(j + 1, self.p):
                other = self.probes + self.slots[row, k] * width + 1
                total += sum_pair(powers, one, other, self.n_terms)
                powers += 3 * self.n_terms
        return total

    cdef inline double log_mass(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t j
        cdef double total = vlog(min(max(self.bracket(row), LEAST_BRACKET), 1e300))
        for j in range(self.p):
            total += self.probes[self.slots[row, j] * (1 + self.n_terms)]
        return total

    cdef double slack(self) noexcept nogil:
        """Return the lowest bracket at a corner, or 1 if there is none."""
        cdef Py_ssize_t row
        cdef double lowest = 1
        for row in range(self.n_rows, self.slots.shape[0]):
            lowest = min(lowest, self.bracket(row))
        return lowest

    cdef void keep_slack(self, double* x, double least) noexcept nogil:
        """Shrink the omegas of a tabulated point until no corner is below `least`."""
        cdef Py_ssize_t i
        cdef double slack = self.slack()
        if slack < least:
            for i in range(2 * self.p, self.n):
                x[i] *= (1 - least) / (1 - slack)
            self.raise_omegas(x)

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t k, row
        cdef double x[MAX_POINT]
        for k in range(self.k_groups):
            self.read(self.values, k, True, x)
            self.clip(x)
            if not self.tabulate(x):
                return False
            self.keep_slack(x, 0)
            for row in range(self.n_rows):
                self.table[row * self.k_groups + k] = self.log_mass(row)
                if not self.table[row * self.k_groups + k] < INFINITY:
                    return False
        return True

    cdef int straighten(self, double* values) except -1 nogil:
        cdef Py_ssize_t k
        cdef double x[MAX_POINT]
        for k in range(self.k_groups):
            self.read(values, k, True, x)
            self.write(x, k, False, values)
        return 0

    cdef int restore(self, double* values) except -1 nogil:
        cdef Py_ssize_t k
        cdef double x[MAX_POINT]
        for k in range(self.k_groups):
            self.read(values, k, False, x)
            self.clip(x)
            self.write(x, k, True, values)
        return 0

    cdef bint update(self, const double* totals, bint afresh) except -1 nogil:
        cdef Py_ssize_t k, row, _
        cdef double x[MAX_POINT]
        cdef double weight
        for k in range(self.k_groups):
            weight = 0
            for row in range(self.n_rows):
                weight += totals[row * self.k_groups + k]
            if not weight >= self.least_weight:
                return False
            self.read(self.values, k, True, x)
            if afresh:
                self.from_moments(totals + k, x)
            self.clip(x)
            for _ in range(FIRST_STEPS if afresh else 1):
                if not self.improve(totals + k, self.corner_weight / (1 + weight), x):
                    return False
            self.write(x, k, True, self.values)
        return True

    cdef void from_moments(self, const double* weights, double* x) noexcept nogil:
        cdef Py_ssize_t j, row
        cdef double weight, total, first, second, count, ratio
        fill(x, self.n, 0)
        for j in range(self.p):
            total, first, second = 0.1, 0.1, 0.2  # a tenth of a Poisson row with mean 1
            for row in range(self.n_rows):
                if self.slots[row, j] < self.n_slots - 1:
                    weight = weights[row * self.k_groups]
                    count = self.laws.counts[self.slots[row, j]]
                    total, first = total + weight, first + weight * count
                    second += weight * count * count
            first /= total
            ratio = max(second / total / first - first, 0.1)  # of the variance to the mean
            x[2 * j] = log(first)
            if self.is_scaled():
                x[2 * j + 1] = 1 / min(ratio, 5)  # Moments mislead beyond that.
                x[2 * j] *= x[2 * j + 1]
            else:
                x[2 * j + 1] = max(ratio - 1, 0) / (first if self.laws.family == NEGBIN else 1)

    cdef double objective(self, const double* weights) noexcept nogil:
        cdef Py_ssize_t row
        cdef double total = 0
        for row in range(self.n_rows):
            if weights[row * self.k_groups] > LEAST_ROW_WEIGHT:
                total += weights[row * self.k_groups] * self.log_mass(row)
        for row in range(self.n_rows, self.slots.shape[0]):
            total += self.corner_weight * self.log_mass(row)
        return total

    cdef bint improve(self, const double* weights, double least_slack, double* x) noexcept nogil:
        """Take one step that loses nothing, or return False if the point cannot be summed."""
        cdef Py_ssize_t i, j, _
        cdef double step[MAX_POINT]
        cdef double trial[MAX_POINT]
        cdef double length = 1
        if not self.tabulate(x):
            return False
        self.keep_slack(x, least_slack)
        cdef double here = self.objective(weights), slack = self.slack()
        if not (self.differentiate(x) and self.newton_step(weights, x, step)):
            return True
        for j in range(self.p):
            step[2 * j] *= self.spacing[2 * j]
            step[2 * j + 1] *= self.spacing[2 * j + 1]
            length = min(length, 2 / max(abs(step[2 * j]), TINY))  # A mean may change sevenfold.
        cdef double tilt[MAX_COUNTS]
        memcpy(tilt, self.tilt, sizeof(tilt))
        for _ in range(MOST_TRIALS):
            for i in range(self.n):
                trial[i] = x[i] + length * step[i]
            self.clip(trial)
            for j in range(self.p):
                trial[2 * j] += tilt[j] * (trial[2 * j + 1] - x[2 * j + 1])
            self.clip(trial)
            if self.tabulate(trial):
                self.keep_slack(trial, max(least_slack, slack / 20))
                if self.objective(weights) >= here - 1e-14 * abs(here):
                    memcpy(x, trial, self.n * sizeof(double))
                    break
            length /= 2
        return True

    cdef bint differentiate(self, const double* x) noexcept nogil:
        """Fill the other planes of `probes`, given the first, and take their differences."""
        cdef Py_ssize_t i, j, probe, plane = self.plane
        cdef double index, change
        cdef double* probes = self.probes
        cdef double* jet
        cdef const double* at
        for probe in range(1, N_PROBES):
            fill(probes + (probe + 1) * plane - 1 - self.n_terms, 1 + self.n_terms, 0)
            for j in range(self.p):
                change = BY_DISPERSION[probe] * self.spacing[2 * j + 1]
                index = x[2 * j] + BY_INDEX[probe] * self.spacing[2 * j] + self.tilt[j] * change
                if not self.laws.tabulate(
                    j, index, x[2 * j + 1] + change, self.n_terms, probes + probe * plane
                ):
                    return False
        for i in range(plane):
            jet, at = self.jets + i * JET, probes + i
            jet[VALUE] = at[0]
            jet[D_A] = (at[plane] - at[3 * plane]) / 2
            jet[D_B] = (at[2 * plane] - at[5 * plane]) / 2
            jet[D_AA] = at[plane] + at[3 * plane] - 2 * at[0]
            jet[D_BB] = at[2 * plane] + at[5 * plane] - 2 * at[0]
            jet[D_AB] = (at[4 * plane] + at[6 * plane] - 2 * at[0] - jet[D_AA] - jet[D_BB]) / 2
        return True

    cdef void add_row(self, Py_ssize_t row, double weight) noexcept nogil:
        """Add a row's log probability to the gradient and to the information."""
        cdef Py_ssize_t a, b, j, k, pair = 2 * self.p, width = (1 + self.n_terms) * JET
        cdef double bracket = self.bracket(row)
        cdef double share = weight / bracket if bracket > LEAST_BRACKET else 0
        cdef double slopes[MAX_POINT]  # of the bracket
        cdef double* information = self.information
        cdef const double* powers = self.powers
        cdef const double* one
        cdef const double* other
        cdef PairJets sums
        fill(slopes, self.n, 0)
        for j in range(self.p):
            one = self.jets + self.slots[row, j] * width
            add_curvature(information, 2 * j, weight, one)
            for a in range(2):
                self.gradient[2 * j + a] += weight * one[D_A + a]
            for k in range(j + 1, self.p if self.n_terms else 0):
                other = self.jets + self.slots[row, k] * width
                sum_pair_jets(powers, one + JET, other + JET, self.n_terms, &sums)
                add_curvature(information, 2 * j, share, sums.first)
                add_curvature(information, 2 * k, share, sums.second)
                slopes[pair] = sums.first_by_omega[VALUE]
                information[packed(pair, pair)] -= share * sums.by_omega_twice
                for a in range(2):
                    slopes[2 * j + a] += sums.first[D_A + a]
                    slopes[2 * k + a] += sums.second[D_A + a]
                    information[packed(pair, 2 * j + a)] -= share * sums.first_by_omega[D_A + a]
                    information[packed(pair, 2 * k + a)] -= share * sums.second_by_omega[D_A + a]
                    for b in range(2):
                        information[packed(2 * k + a, 2 * j + b)] -= share * sums.across[a][D_A + b]
                pair, powers = pair + 1, powers + 3 * self.n_terms
        for a in range(self.n if share and self.n_terms else 0):
            self.gradient[a] += share * slopes[a]
            add_scaled(information + packed(a, 0), share * slopes[a] / bracket, slopes, a + 1)

    cdef bint newton_step(
        self, const double* weights, const double* x, double* step
    ) noexcept nogil:
        """Solve for the step, damped as far as the information needs to be positive."""
        cdef Py_ssize_t i, j, row, n = self.n
        cdef bint held[MAX_POINT]
        cdef double damping = 0
        fill(self.gradient, n, 0)
        fill(self.information, packed(n, 0), 0)
        for row in range(self.n_rows):
            if weights[row * self.k_groups] > LEAST_ROW_WEIGHT:
                self.add_row(row, weights[row * self.k_groups])
        for i in range(n):
            held[i] = not abs(self.information[packed(i, i)]) > TINY
        self.hold_powerless(x, held)
        for row in range(self.n_rows, self.slots.shape[0]):
            self.add_row(row, self.corner_weight)
        for i in range(n):
            held[i] |= x[i] <= self.limits[0, i] and self.gradient[i] <= 0
            held[i] |= x[i] >= self.limits[1, i] and self.gradient[i] >= 0
        while damping < 1e6:
            for i in range(n):
                for j in range(i + 1):
                    self.root[packed(i, j)] = (
                        i == j if held[i] or held[j] else self.information[packed(i, j)]
                    )
                self.root[packed(i, i)] += damping * abs(self.root[packed(i, i)])
                step[i] = 0 if held[i] else self.gradient[i]
            cholesky(<Single*>NULL, self.root, n)
            if self.root[packed(n, 0) - 1] > 0:
                solve_lower(<Single*>NULL, self.root, step, n)
                solve_upper(<Single*>NULL, self.root, step, n)
                return True
            damping = max(10 * damping, 0.003)
        return False

    cdef void hold_powerless(self, const double* x, bint* held) noexcept nogil:
        """Hold at 0 the pairs that could change nothing, as Laplace's of large counts."""
        cdef Py_ssize_t j, k, pair = 2 * self.p
        cdef const double* one
        cdef const double* other
        cdef double width
        for j in range(self.p if self.slots.shape[0] > self.n_rows else 0):
            one = self.probes + 2 * (self.laws.first_slots[j + 1] - 2) + 1
            for k in range(j + 1, self.p):
                other = self.probes + 2 * (self.laws.first_slots[k + 1] - 2) + 1
                width = 1 / max(one[0] * other[0], one[2] * other[2], TINY)
                width += 1 / max(-one[0] * other[2], -one[2] * other[0], TINY)
                held[pair] |= x[pair] == 0 and not (
                    width * sqrt(abs(self.information[packed(pair, pair)])) > LEAST_REACH
                )
                pair += 1


cdef inline void add_curvature(
    double* information, Py_ssize_t first, double weight, const double* jet
) noexcept nogil:
    """Take a jet's second derivatives from the information on a count's two parameters."""
    information[packed(first, first)] -= weight * jet[D_AA]
    information[packed(first + 1, first)] -= weight * jet[D_AB]
    information[packed(first + 1, first + 1)] -= weight * jet[D_BB]


cdef inline double sum_pair(
    Input powers, Input one, Input other, Py_ssize_t n_terms
) noexcept nogil:
    """Return one pair's part of a bracket. There is one term, or a multiple of JET."""
    cdef Py_ssize_t block, lane, t
    cdef double sums[JET]
    if n_terms == 1:
        return powers[0] * one[0] * other[0]
    for lane in range(JET):
        sums[lane] = 0
    for block in range(n_terms // JET):
        for lane in range(JET):
            t = block * JET + lane
            sums[lane] += powers[t] * one[t] * other[t]
    return (sums[0] + sums[4]) + (sums[2] + sums[6]) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


# The derivatives of one pair's part of a bracket
cdef struct PairJets:
    double first[JET]  # in the first count's parameters
    double second[JET]
    double across[2][JET]  # `first`, differentiated in each of the second count's parameters
    double first_by_omega[JET]
    double second_by_omega[JET]
    double by_omega_twice


cdef inline void sum_pair_jets(
    Input powers, Input one, Input other, Py_ssize_t n_terms, PairJets* out
) noexcept nogil:
    """Sum over the terms, given each one's jet in either count."""
    cdef Py_ssize_t lane, t
    cdef double power, slope, by_omega_twice = 0
    # Arrays of their own stay in registers.
    cdef double first[JET]
    cdef double second[JET]
    cdef double across_a[JET]
    cdef double across_b[JET]
    cdef double first_by_omega[JET]
    cdef double second_by_omega[JET]
    for lane in range(JET):
        first[lane] = second[lane] = across_a[lane] = across_b[lane] = 0
        first_by_omega[lane] = second_by_omega[lane] = 0
    for t in range(n_terms):
        power, slope = powers[t], powers[n_terms + t]
        for lane in range(JET):
            first[lane] += power * one[lane] * other[VALUE]
            across_a[lane] += power * one[lane] * other[D_A]
            across_b[lane] += power * one[lane] * other[D_B]
            first_by_omega[lane] += slope * one[lane] * other[VALUE]
            second[lane] += power * other[lane] * one[VALUE]
            second_by_omega[lane] += slope * other[lane] * one[VALUE]
        by_omega_twice += powers[2 * n_terms + t] * one[VALUE] * other[VALUE]
        one, other = one + JET, other + JET
    for lane in range(JET):
        out.first[lane], out.second[lane] = first[lane], second[lane]
        out.across[0][lane], out.across[1][lane] = across_a[lane], across_b[lane]
        out.first_by_omega[lane] = first_by_omega[lane]
        out.second_by_omega[lane] = second_by_omega[lane]
    out.by_omega_twice = by_omega_twice
