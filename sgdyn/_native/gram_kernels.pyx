"""Sums of per-row derivatives in linear predictors into a gradient and a Hessian.

BLAS spends most of a product of two thin matrices on repacking them. This module is built apart
because its sums may be reordered, which lets them vectorise but would ruin exp and log.
"""

import numpy as np

from libc.stdint cimport uintptr_t

from sgdyn._native.vecmath cimport Input, Output

cdef enum:
    BLOCK = 256  # rows whose regressors stay in the cache together

cdef double[::1] ONES = np.ones(BLOCK)


cdef inline void multiply(int n, Input left, Input right, Output out) noexcept nogil:
    cdef int i
    for i in range(n):
        out[i] = left[i] * right[i]


cdef inline void dot_four(
    int n, Input a, Input w, Input x, Input y, Input z, Output out
) noexcept nogil:
    """The products of one vector with four. A single sum would wait for each of its additions."""
    cdef double aw = 0, ax = 0, ay = 0, az = 0
    cdef int i
    for i in range(n):
        aw, ax, ay, az = aw + a[i] * w[i], ax + a[i] * x[i], ay + a[i] * y[i], az + a[i] * z[i]
    out[0], out[1], out[2], out[3] = aw, ax, ay, az


cdef void add_sums(
    int n, const double* weights, const double** columns, int n_columns, double* out,
    Py_ssize_t stride,
) noexcept nogil:
    """Add each column's weighted sum to its place in `out`."""
    cdef double[4] sums
    cdef int a = 0, j, last = n_columns - 1
    while a < n_columns:
        dot_four(
            n, weights, columns[a], columns[min(a + 1, last)], columns[min(a + 2, last)],
            columns[min(a + 3, last)], sums,
        )
        for j in range(min(4, n_columns - a)):
            out[(a + j) * stride] += sums[j]
        a += 4


cdef inline bint all_zero(int n, Input values) noexcept nogil:
    cdef int i
    for i in range(n):
        if values[i] != 0:
            return False
    return True


cdef void dot_tile(
    int n, Input a, Input b, Input c, Input w, Input x, Input y, Input z, Output out
) noexcept nogil:
    """The products of three vectors with four, whose twelve sums fit in registers."""
    cdef double aw = 0, ax = 0, ay = 0, az = 0, bw = 0, bx = 0, by = 0, bz = 0
    cdef double cw = 0, cx = 0, cy = 0, cz = 0
    cdef int i
    for i in range(n):
        aw, bw, cw = aw + a[i] * w[i], bw + b[i] * w[i], cw + c[i] * w[i]
        ax, bx, cx = ax + a[i] * x[i], bx + b[i] * x[i], cx + c[i] * x[i]
        ay, by, cy = ay + a[i] * y[i], by + b[i] * y[i], cy + c[i] * y[i]
        az, bz, cz = az + a[i] * z[i], bz + b[i] * z[i], cz + c[i] * z[i]
    out[0], out[1], out[2], out[3] = aw, ax, ay, az
    out[4], out[5], out[6], out[7] = bw, bx, by, bz
    out[8], out[9], out[10], out[11] = cw, cx, cy, cz


cdef void add_products(
    int n, const double* weights, const double** left, int n_left,
    const double** right, int n_right, double* out, Py_ssize_t stride,
) noexcept nogil:
    """Add left diag(weights) right' to a block of `out`."""
    cdef double[3][BLOCK] weighted
    cdef double[12] tile
    cdef int a = 0, b, j, k, last = n_right - 1
    cdef bint symmetric = n_left == n_right
    for j in range(min(n_left, n_right)):
        symmetric &= left[j] == right[j]
    while a < n_left:
        for j in range(3):
            multiply(n, left[min(a + j, n_left - 1)], weights, weighted[j])
        b = a if symmetric else 0
        while b < n_right:
            dot_tile(
                n, weighted[0], weighted[1], weighted[2], right[b], right[min(b + 1, last)],
                right[min(b + 2, last)], right[min(b + 3, last)], tile,
            )
            for j in range(min(3, n_left - a)):
                for k in range(min(4, n_right - b)):
                    out[(a + j) * stride + b + k] += tile[4 * j + k]
                    if symmetric and b + k >= a + 3:
                        out[(b + k) * stride + a + j] += tile[4 * j + k]
            b += 4
        a += 3


def assemble(
    list designs, const double[:, ::1] gradient, const double[:, :, ::1] hessian,
    const Py_ssize_t[::1] ends,
):
    """Return a gradient and a Hessian for each run of rows.

    Each design has shape (regressors, rows) and contiguous rows, or is None for a predictor that
    is one parameter. Only the upper triangles of the per-row Hessians are read.
    """
    cdef Py_ssize_t start = 0, run = 0, n_rows = gradient.shape[1], n_runs = ends.shape[0]
    cdef int a, p, q, n, n_left, n_right, n_predictors = len(designs)
    cdef int[::1] first = np.zeros(n_predictors + 1, np.intc)
    for p in range(n_predictors):
        first[p + 1] = first[p] + (1 if designs[p] is None else len(designs[p]))
    cdef int size = first[n_predictors]
    cdef uintptr_t[::1] addresses = np.empty(size, np.uintp)
    cdef const double** columns = <const double**>&addresses[0]
    cdef const double[:, :] view
    for p in range(n_predictors):
        if designs[p] is None:
            columns[first[p]] = &ONES[0]
            continue
        view = designs[p]
        if view.shape[1] != n_rows or (n_rows > 1 and view.strides[1] != sizeof(double)):
            raise ValueError(designs[p].strides)
        for a in range(view.shape[0]):
            columns[first[p] + a] = &view[a, 0]

    if ends[n_runs - 1] != n_rows:
        raise ValueError(ends[n_runs - 1])
    results = np.zeros((n_runs, size)), np.zeros((n_runs, size, size))
    cdef double[:, ::1] total = results[0]
    cdef double[:, :, ::1] curvature = results[1]
    cdef double* out
    cdef const double* weights
    cdef const double** left
    cdef const double** right
    with nogil:
        while start < n_rows:
            while ends[run] <= start:
                run += 1
            n = <int>min(ends[run] - start, BLOCK)
            for p in range(n_predictors):
                left, n_left = columns + first[p], first[p + 1] - first[p]
                add_sums(n, &gradient[p, start], left, n_left, &total[run, first[p]], 1)
                for q in range(p, n_predictors):
                    weights, out = &hessian[p, q, start], &curvature[run, first[p], first[q]]
                    right, n_right = columns + first[q], first[q + 1] - first[q]
                    if all_zero(n, weights):  # as between counts fitted apart
                        continue
                    if right[0] == &ONES[0]:
                        add_sums(n, weights, left, n_left, out, size)
                    elif left[0] == &ONES[0]:
                        add_sums(n, weights, right, n_right, out, 1)
                    else:
                        add_products(n, weights, left, n_left, right, n_right, out, size)
            for a in range(size):
                if columns[a] != &ONES[0]:
                    columns[a] += n
            start += n
        for run in range(n_runs):
            for a in range(size):
                for p in range(a):
                    curvature[run, a, p] = curvature[run, p, a]
    return results
