# Chebyshev series in several variables, with points in the vector lanes.

cdef enum:
    POINTS = 64  # summed together; their partial sums stay in the registers

# The terms of several series, end to end
cdef struct TermList:
    int n_axes
    double* coefficients
    int* degrees  # of each term, along each axis
    int* shared  # how many leading degrees the next term shares; -1 at the end of a series
    const double* basis  # each axis's polynomials at the points
    Py_ssize_t basis_stride


cdef void list_terms(
    TermList* terms, const double[:, ::1] coefficients, const Py_ssize_t[:, ::1] degrees
) noexcept nogil:
    """List each series' first term, and its others that are not 0."""
    cdef Py_ssize_t series, term, previous = 0, n = 0
    cdef int axis
    for series in range(coefficients.shape[0]):
        for term in range(coefficients.shape[1]):
            if term:
                if coefficients[series, term] == 0.0:
                    continue
                axis = 0
                while axis < terms.n_axes and degrees[term, axis] == degrees[previous, axis]:
                    axis += 1
                terms.shared[n - 1] = axis
            terms.coefficients[n], terms.shared[n] = coefficients[series, term], -1
            for axis in range(terms.n_axes):
                terms.degrees[n * terms.n_axes + axis] = <int>degrees[term, axis]
            previous, n = term, n + 1


cdef inline void fill_polynomials(int size, Input x, Output basis) noexcept nogil:
    """Write the first `size` polynomials at the points, one after the other."""
    cdef int i, k
    for i in range(POINTS):
        basis[i], basis[POINTS + i] = 1.0, x[i]
    for k in range(2, size):
        for i in range(POINTS):
            basis[k * POINTS + i] = (
                2.0 * x[i] * basis[(k - 1) * POINTS + i] - basis[(k - 2) * POINTS + i]
            )


cdef inline const double* polynomial(
    const TermList* terms, Py_ssize_t term, int axis
) noexcept nogil:
    return (
        terms.basis + axis * terms.basis_stride
        + terms.degrees[term * terms.n_axes + axis] * POINTS
    )


cdef inline Py_ssize_t sum_last_axis(
    const TermList* terms, Py_ssize_t term, Output out
) noexcept nogil:
    """`sum_axes` for the last axis, which is too short to be worth a call."""
    cdef int i, axis = terms.n_axes - 1
    cdef const double* values
    cdef double[POINTS] total
    for i in range(POINTS):
        total[i] = 0.0
    while True:
        values = polynomial(terms, term, axis)
        for i in range(POINTS):
            total[i] += terms.coefficients[term] * values[i]
        term += 1
        if terms.shared[term - 1] < axis:
            break
    for i in range(POINTS):
        out[i] = total[i]
    return term


cdef Py_ssize_t sum_axes(
    const TermList* terms, int axis, Py_ssize_t term, Output out
) noexcept nogil:
    """Sum the terms that share this one's degrees before `axis`. Return the first that does not."""
    cdef const double* values
    cdef double[POINTS] total, inner, last
    cdef int i
    if axis == terms.n_axes - 1:
        return sum_last_axis(terms, term, out)
    for i in range(POINTS):
        total[i] = 0.0
    while True:
        values = polynomial(terms, term, axis)
        if axis == terms.n_axes - 2:
            term = sum_last_axis(terms, term, last)
            add_product(POINTS, last, values, total)
        else:
            term = sum_axes(terms, axis + 1, term, inner)
            add_product(POINTS, inner, values, total)
        if terms.shared[term - 1] < axis:
            break
    for i in range(POINTS):
        out[i] = total[i]
    return term


def chebyshev_sums(
    const double[:, ::1] coefficients, const Py_ssize_t[:, ::1] degrees,
    const double[:, ::1] points,
):
    """Return series at points of the cube from -1 to 1, as (series, points).

    `coefficients` has shape (series, terms), and `degrees` (terms, axes). Terms of 0 are skipped,
    and the rest cost least in lexical order.
    """
    cdef Py_ssize_t start = 0, series, term, n, n_points = points.shape[1]
    cdef int i, axis, n_axes = degrees.shape[1]
    if points.shape[0] != n_axes or coefficients.shape[1] != degrees.shape[0]:
        raise ValueError((points.shape[0], coefficients.shape[1]))
    cdef Py_ssize_t[::1] sizes = np.max(degrees, axis=0) + 1
    # A vector is loaded twice as fast if it lies within one 64-byte line of the cache.
    cdef Py_ssize_t stride = max(np.max(sizes), 2) * POINTS
    cdef double[::1] room = np.empty(n_axes * stride + 8)
    cdef double* basis = &room[(64 - <size_t>&room[0] % 64) // 8]
    n = np.count_nonzero(coefficients) + coefficients.shape[0]
    cdef double[::1] kept = np.empty(n)
    cdef int[::1] kept_degrees = np.empty(n * n_axes, np.intc), shared = np.empty(n, np.intc)
    cdef TermList terms = TermList(n_axes, &kept[0], &kept_degrees[0], &shared[0], basis, stride)
    result = np.empty((coefficients.shape[0], n_points))
    cdef double[:, ::1] out = result
    cdef double[POINTS] lanes
    with nogil:
        list_terms(&terms, coefficients, degrees)
        while start < n_points:
            n = min(n_points - start, POINTS)
            for axis in range(n_axes):
                for i in range(POINTS):
                    lanes[i] = points[axis, start + i] if i < n else 0.0
                fill_polynomials(<int>sizes[axis], lanes, basis + axis * stride)
            term = 0
            for series in range(coefficients.shape[0]):
                term = sum_axes(&terms, 0, term, lanes)
                for i in range(n):
                    out[series, start + i] = lanes[i]
            start += n
    return result
