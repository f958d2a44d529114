# Chebyshev series in several variables, with points in the vector lanes.

cdef enum:
    POINTS = 64  # summed together; their partial sums stay in the registers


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


cdef const double* sum_axes(
    int n_axes, const Py_ssize_t* sizes, const double* basis, Py_ssize_t basis_stride,
    const double* coefficients, Output out,
) noexcept nogil:
    """Sum one series over the axes that remain. Return where its coefficients end."""
    cdef double[POINTS] total, inner
    cdef Py_ssize_t k
    cdef int i
    if n_axes > 1:
        for i in range(POINTS):
            out[i] = 0.0
        for k in range(sizes[0]):
            coefficients = sum_axes(
                n_axes - 1, sizes + 1, basis + basis_stride, basis_stride, coefficients, inner
            )
            add_product(POINTS, inner, basis + k * POINTS, out)
        return coefficients
    for i in range(POINTS):
        total[i] = coefficients[0]
    for k in range(1, sizes[0]):
        for i in range(POINTS):
            total[i] += coefficients[k] * basis[k * POINTS + i]
    for i in range(POINTS):
        out[i] = total[i]
    return coefficients + sizes[0]


def chebyshev_sums(
    const double[:, ::1] coefficients, const Py_ssize_t[::1] sizes, const double[:, ::1] points
):
    """Return series at points of the cube from -1 to 1, as (series, points).

    Each row of `coefficients` is a raveled array with `sizes` along its axes.
    """
    cdef Py_ssize_t start = 0, series, n, n_points = points.shape[1]
    cdef int i, axis, n_axes = len(sizes)
    if points.shape[0] != n_axes or coefficients.shape[1] != np.prod(sizes):
        raise ValueError((points.shape[0], coefficients.shape[1]))
    # A vector is loaded twice as fast if it lies within one 64-byte line of the cache.
    cdef Py_ssize_t stride = max(np.max(sizes), 2) * POINTS
    cdef double[::1] room = np.empty(n_axes * stride + 8)
    cdef double* basis = &room[(64 - <size_t>&room[0] % 64) // 8]
    result = np.empty((coefficients.shape[0], n_points))
    cdef double[:, ::1] out = result
    cdef double[POINTS] lanes
    with nogil:
        while start < n_points:
            n = min(n_points - start, POINTS)
            for axis in range(n_axes):
                for i in range(POINTS):
                    lanes[i] = points[axis, start + i] if i < n else 0.0
                fill_polynomials(<int>sizes[axis], lanes, basis + axis * stride)
            for series in range(coefficients.shape[0]):
                sum_axes(n_axes, &sizes[0], basis, stride, &coefficients[series, 0], lanes)
                for i in range(n):
                    out[series, start + i] = lanes[i]
            start += n
    return result
