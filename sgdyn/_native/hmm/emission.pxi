# What the engine asks of a model for the observations.


cdef class Component:
    """An emission or a transition rule: its *values*, and their update from its *totals*.

    Totals are sufficient statistics, summed over the panel. *Scratch* is one thread's work space.
    """

    cdef Py_ssize_t k_groups
    cdef Py_ssize_t size, totals_size, scratch_size
    cdef double* values
    cdef list memory

    def __cinit__(self):
        self.memory = []

    cdef bint prepare(self) except -1 nogil:
        """Derive what a pass needs from `values`, or return False if they are invalid."""
        return False

    cdef void finish(self, double* totals, double* scratch) noexcept nogil:
        """Add to `totals` what a part's pass has left in `scratch`."""

    cdef bint maximize(self, const double* totals) except -1 nogil:
        """Take the M-step, or return False if a group has collapsed."""
        return False

    cdef void draw(self, const double* totals, bitgen_t* rng) noexcept nogil:
        """Draw the parameters given the paths."""


cdef class Emission(Component):
    # Whether `reassign` can keep the totals current from one sweep to the next.
    cdef bint incremental
    cdef bint redraws  # whether it leaves some rows to `redraw` in every sweep

    cdef void log_density(self, Py_ssize_t tile, double* out, double* scratch) noexcept nogil:
        """Write each group's log-density in each lane. Cells with no row may get anything."""

    cdef void accumulate(
        self, Py_ssize_t tile, const double* weights, double* totals, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        """Add a tile to the totals. What is unobserved is drawn if `rng` is set, else averaged."""

    cdef bint regroup(self, const double* totals) except -1 nogil:
        """Fit the groups' own values to a start's rows, or return False if one has collapsed."""
        return False

    cdef int straighten(self, double* values) except -1 nogil:
        """Put values on scales along which EM moves in nearly straight lines."""
        return 0

    cdef int restore(self, double* values) except -1 nogil:
        """Undo `straighten`, bringing a value that is past a limit back to it."""
        return 0

    cdef void reassign(
        self, Py_ssize_t cell, Py_ssize_t old, Py_ssize_t new, double* scratch
    ) noexcept nogil:
        """Move one row between two groups' totals, by the time that the pass finishes."""

    cdef void redraw(
        self, Py_ssize_t tile, const int32_t* groups, double* scratch, bitgen_t* rng
    ) noexcept nogil:
        """Draw a tile's missing cells, and add their rows to totals that last for one sweep."""
