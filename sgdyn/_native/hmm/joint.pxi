# Emissions that are independent within a group, so that their log-densities add up.
#
# Each *member* keeps its own values, and `places` says where those are among the joint ones. Their
# totals, and their scratch, follow each other. A lone member only has its values put in order.


cdef class Joint(Emission):
    cdef Emission first, second  # The second may be None, and never redraws.
    cdef const Py_ssize_t[::1] places  # of the first member's values, and then of the second's
    cdef Py_ssize_t second_scratch
    cdef double* ordered

    def __init__(self, places, Emission first, Emission second=None):
        self.places, self.first, self.second = places, first, second
        self.k_groups, self.size = first.k_groups, len(places)
        self.totals_size, self.incremental = first.totals_size, first.incremental
        self.redraws = first.redraws
        self.scratch_size = self.second_scratch = whole_tiles(first.scratch_size)
        if second is not None:
            self.totals_size += second.totals_size
            self.scratch_size += second.scratch_size
            self.incremental &= second.incremental
        self.values = allocate(self.memory, self.size)
        self.ordered = allocate(self.memory, self.size)

    cdef bint prepare(self) except -1 nogil:
        cdef Py_ssize_t i, n = self.first.size
        for i in range(n):
            self.first.values[i] = self.values[self.places[i]]
        for i in range(n, self.size):
            self.second.values[i - n] = self.values[self.places[i]]
        return self.first.prepare() and (self.second is None or self.second.prepare())

    cdef bint collect(self) noexcept nogil:
        """Take the members' new values."""
        cdef Py_ssize_t i, n = self.first.size
        for i in range(n):
            self.values[self.places[i]] = self.first.values[i]
        for i in range(n, self.size):
            self.values[self.places[i]] = self.second.values[i - n]
        return True

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        cdef Py_ssize_t i
        cdef double more[MAX_GROUPS * LANES]
        self.first.log_density(tile, out, scratch)
        if self.second is not None:
            self.second.log_density(tile, more, scratch + self.second_scratch)
            for i in range(self.k_groups * LANES):
                out[i] += more[i]

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        self.first.accumulate(tile, weights, totals, scratch, rng)
        if self.second is not None:
            self.second.accumulate(
                tile, weights, totals + self.first.totals_size, scratch + self.second_scratch, rng
            )

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        self.first.finish(totals, scratch)
        if self.second is not None:
            self.second.finish(totals + self.first.totals_size, scratch + self.second_scratch)

    cdef void reassign(
        self, Py_ssize_t cell, Py_ssize_t old, Py_ssize_t new, double* scratch
    ) noexcept nogil:
        self.first.reassign(cell, old, new, scratch)
        if self.second is not None:
            self.second.reassign(cell, old, new, scratch + self.second_scratch)

    cdef void redraw(
        self, Py_ssize_t tile, const int32_t* groups, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        self.first.redraw(tile, groups, scratch, rng)

    cdef bint maximize(self, const double* totals) except -1 nogil:
        return (
            self.first.maximize(totals)
            and (self.second is None or self.second.maximize(totals + self.first.totals_size))
            and self.collect()
        )

    cdef bint regroup(self, const double* totals) except -1 nogil:
        return (
            self.first.regroup(totals)
            and (self.second is None or self.second.regroup(totals + self.first.totals_size))
            and self.collect()
        )

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        self.first.draw(totals, rng)
        if self.second is not None:
            self.second.draw(totals + self.first.totals_size, rng)
        self.collect()

    cdef int straighten(self, double* values) except -1 nogil:
        """Leave the values in the members' order, which `restore` undoes."""
        cdef Py_ssize_t i
        for i in range(self.size):
            self.ordered[i] = values[self.places[i]]
        memcpy(values, self.ordered, self.size * sizeof(double))
        self.first.straighten(values)
        return 0 if self.second is None else self.second.straighten(values + self.first.size)

    cdef int restore(self, double* values) except -1 nogil:
        cdef Py_ssize_t i
        memcpy(self.ordered, values, self.size * sizeof(double))
        self.first.restore(self.ordered)
        if self.second is not None:
            self.second.restore(self.ordered + self.first.size)
        for i in range(self.size):
            values[self.places[i]] = self.ordered[i]
        return 0
