# Rows that take few distinct values, whose log-densities are looked up in a table.


cdef class Lookup(Emission):
    """A row's log-density is the sum of the table's entries for its *levels*.

    The table and the totals, which are each level's weight, are laid out as [level][group].
    """

    cdef const int32_t[:, ::1] level_of_cell  # (cell, level of that cell's row)
    cdef double* table

    def __init__(self, level_of_cell, n_levels, k_groups, size):
        self.level_of_cell, self.k_groups = level_of_cell, k_groups
        self.size, self.totals_size = size, n_levels * k_groups
        self.values = allocate(self.memory, size)
        self.table = allocate(self.memory, self.totals_size)

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        cdef Py_ssize_t j, k, lane
        cdef Py_ssize_t places[LANES]
        cdef Input table = self.table
        cdef Output logs = out
        fill(logs, self.k_groups * LANES, 0)
        for j in range(self.level_of_cell.shape[1]):
            self.locate(tile, j, places)
            for k in range(self.k_groups):
                for lane in range(LANES):
                    logs[k * LANES + lane] += table[places[lane] + k]

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        cdef Py_ssize_t j, k, lane
        cdef Py_ssize_t places[LANES]
        for j in range(self.level_of_cell.shape[1]):
            self.locate(tile, j, places)
            for k in range(self.k_groups):
                for lane in range(LANES):
                    totals[places[lane] + k] += weights[k * LANES + lane]

    cdef inline void locate(self, Py_ssize_t tile, Py_ssize_t j, Py_ssize_t* places) noexcept nogil:
        """Write where each lane's level j begins, in the table and in the totals."""
        cdef Py_ssize_t lane
        for lane in range(LANES):
            places[lane] = self.level_of_cell[tile * LANES + lane, j] * self.k_groups

    cdef bint maximize(self, const double* totals) except -1 nogil:
        return self.update(totals, False)

    cdef bint regroup(self, const double* totals) except -1 nogil:
        return self.update(totals, True)

    cdef bint update(self, const double* totals, bint afresh) except -1 nogil:
        """Take an M-step, from the current values unless `afresh`."""
        return False


cdef class Tabulated(Lookup):
    """Each distinct row is one level, and Python's `m_step` fills the table and takes the M-step.

    Its `tabulate` and `maximize` return None for a failure.
    """

    cdef object m_step

    def __init__(self, row_of_cell, n_distinct, k_groups, size, m_step):
        super().__init__(row_of_cell[:, None], n_distinct, k_groups, size)
        self.m_step = m_step

    cdef bint prepare(self) except -1 with gil:
        table = self.m_step.tabulate(np.array(<double[:self.size]>self.values))
        if table is not None:
            np.asarray(<double[:self.totals_size]>self.table)[:] = table.ravel()
        return table is not None

    cdef int straighten(self, double* values) except -1 with gil:
        view = np.asarray(<double[:self.size]>values)
        view[:] = self.m_step.straighten(view)

    cdef int restore(self, double* values) except -1 with gil:
        view = np.asarray(<double[:self.size]>values)
        view[:] = self.m_step.restore(view)

    cdef bint update(self, const double* totals, bint afresh) except -1 with gil:
        values = np.asarray(<double[:self.size]>self.values)
        weights = np.array(<double[:self.totals_size]><double*>totals).reshape(-1, self.k_groups)
        updated = self.m_step.maximize(values.copy(), weights, afresh)
        if updated is not None:
            values[:] = updated
        return updated is not None
