"""Passes over rows that belong to the levels of absorbed factors.

The rows are sorted by one factor, the main one, and `starts` says where each of its levels begins.
`codes` holds the level of each row in each of some other factors, numbered through all of them.
No pass takes memory that grows with the product of the rows and the levels.
"""

import numpy as np

from libc.math cimport log

from sgdyn._native.vecmath cimport Input, Output, vexp, vlog

cdef enum:
    WIDTH = 8  # vectors that `curvature_times` multiplies side by side, one in each lane
    BLOCK = 256  # logarithms that are taken together

LANES = WIDTH


def sort_by_level(const Py_ssize_t[::1] codes, Py_ssize_t size):
    """Return the order that sorts rows by their level, keeping ties in place, and `starts`."""
    starts = np.append(0, np.bincount(codes, minlength=size).cumsum()).astype(np.intp)
    result = np.empty(codes.shape[0], np.intp)
    cdef Py_ssize_t[::1] order = result, free = starts.copy()
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            order[free[codes[i]]] = i
            free[codes[i]] += 1
    return result, starts


cdef inline Py_ssize_t root_of(Py_ssize_t* parents, Py_ssize_t level) noexcept nogil:
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


def connect(const Py_ssize_t[:, ::1] codes, Py_ssize_t size):
    """Return for each level the first level to which some chain of rows links it."""
    result = np.arange(size, dtype=np.intp)
    cdef Py_ssize_t[::1] parents = result
    cdef Py_ssize_t i, factor, one, other
    with nogil:
        for factor in range(1, codes.shape[0]):
            for i in range(codes.shape[1]):
                one = root_of(&parents[0], codes[0, i])
                other = root_of(&parents[0], codes[factor, i])
                parents[max(one, other)] = min(one, other)
        for i in range(size):
            parents[i] = root_of(&parents[0], i)
    return result


cdef inline double dot(Py_ssize_t n, Input left, Input right) noexcept nogil:
    """A sum in four parts, which the processor overlaps."""
    cdef double a = 0, b = 0, c = 0, d = 0
    cdef Py_ssize_t i, whole = n - n % 4
    for i in range(0, whole, 4):
        a, b = a + left[i] * right[i], b + left[i + 1] * right[i + 1]
        c, d = c + left[i + 2] * right[i + 2], d + left[i + 3] * right[i + 3]
    for i in range(whole, n):
        a += left[i] * right[i]
    return (a + c) + (b + d)


def main_sums(const Py_ssize_t[::1] starts, const double[::1] weights, const double[::1] values):
    """Return the weighted sum of the values in each main level."""
    result = np.empty(starts.shape[0] - 1)
    cdef double[::1] sums = result
    cdef Py_ssize_t level, first
    with nogil:
        for level in range(sums.shape[0]):
            first = starts[level]
            sums[level] = dot(starts[level + 1] - first, &weights[first], &values[first])
    return result


cdef void exponentiate(Py_ssize_t n, Output values) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        values[i] = vexp(values[i])


def share_out(
    const Py_ssize_t[::1] starts, const double[::1] index, const double[::1] weights,
    double[::1] shares,
):
    """Make `shares` proportional to exp(index), with a weighted sum of 1 in each main level.

    Returns the logarithm of each level's divisor. A level without weight gets shares of 0.
    """
    cdef Py_ssize_t level, i, n_levels = starts.shape[0] - 1
    result = np.empty(n_levels)
    cdef double[::1] logs = result
    cdef double top, total, factor
    with nogil:
        for level in range(n_levels):
            top = index[starts[level]]
            for i in range(starts[level], starts[level + 1]):
                top = index[i] if index[i] > top else top
            for i in range(starts[level], starts[level + 1]):
                shares[i] = index[i] - top
            logs[level] = top
        exponentiate(shares.shape[0], &shares[0])
        for level in range(n_levels):
            i = starts[level]
            total = dot(starts[level + 1] - i, &weights[i], &shares[i])
            factor = 1 / total if total > 0 else 0.0
            logs[level] += log(total) if total > 0 else 0.0
            for i in range(starts[level], starts[level + 1]):
                shares[i] *= factor
    return result


def center(const Py_ssize_t[::1] starts, const double[::1] portions, double[:, ::1] columns):
    """Subtract each main level's mean in place, and return the means, shape (columns, levels).

    `portions` are the rows' weights in those means, and add up to 1 in each level.
    """
    cdef Py_ssize_t level, i, j, first, n_levels = starts.shape[0] - 1
    result = np.empty((columns.shape[0], n_levels))
    cdef double[:, ::1] means = result
    cdef double mean
    cdef double* column
    with nogil:
        for level in range(n_levels):
            first = starts[level]
            for j in range(columns.shape[0]):
                column = &columns[j, first]
                mean = means[j, level] = dot(starts[level + 1] - first, &portions[first], column)
                for i in range(starts[level + 1] - first):
                    column[i] -= mean
    return result


def add_effects(const Py_ssize_t[:, ::1] codes, const double[::1] effects, double[::1] out):
    """Add to each row the effects of its levels."""
    cdef Py_ssize_t factor, i
    with nogil:
        for factor in range(codes.shape[0]):
            for i in range(codes.shape[1]):
                out[i] += effects[codes[factor, i]]


def level_sums(
    const Py_ssize_t[:, ::1] codes, Py_ssize_t size, const double[::1] weights,
    const double[:, ::1] columns,
):
    """Return the weighted sums of the columns in each level, shape (levels, columns)."""
    result = np.zeros((size, columns.shape[0]))
    cdef double[:, ::1] sums = result
    cdef Py_ssize_t factor, i, j, level
    cdef double weight
    with nogil:
        for factor in range(codes.shape[0]):
            for i in range(codes.shape[1]):
                level, weight = codes[factor, i], weights[i]
                for j in range(columns.shape[0]):
                    sums[level, j] += weight * columns[j, i]
    return result


def level_products(
    const Py_ssize_t[::1] codes, const double[:, ::1] vectors, const double[:, ::1] columns
):
    """Return each row of the columns times the vector of its level."""
    result = np.empty(codes.shape[0])
    cdef double[::1] products = result
    cdef Py_ssize_t i, j
    cdef double total
    with nogil:
        for i in range(codes.shape[0]):
            total = 0
            for j in range(columns.shape[0]):
                total += vectors[codes[i], j] * columns[j, i]
            products[i] = total
    return result


cdef inline void add_scaled(Output target, double factor, Input source) noexcept nogil:
    cdef int lane
    for lane in range(WIDTH):
        target[lane] += factor * source[lane]


def curvature_times(
    const Py_ssize_t[::1] starts, const Py_ssize_t[:, ::1] codes, const double[::1] portions,
    const double[::1] totals, const double[:, ::1] vectors,
):
    """Multiply by the information about the other factors' effects, without forming it.

    That is D'W (D v less its mean in each main level), with D their dummies and W the rows'
    `portions` of the main levels' `totals`. `vectors` has shape (levels, a multiple of LANES).
    """
    result = np.zeros((vectors.shape[0], vectors.shape[1]))
    cdef double[:, ::1] out = result
    cdef double[WIDTH] mean
    cdef double[WIDTH] gap
    cdef Py_ssize_t block, first, level, i, factor
    cdef int lane
    with nogil:
        for block in range(vectors.shape[1] // WIDTH):
            first = block * WIDTH
            for level in range(totals.shape[0]):
                for lane in range(WIDTH):
                    mean[lane] = 0
                for factor in range(codes.shape[0]):
                    for i in range(starts[level], starts[level + 1]):
                        add_scaled(mean, -portions[i], &vectors[codes[factor, i], first])
                for i in range(starts[level], starts[level + 1]):
                    for lane in range(WIDTH):
                        gap[lane] = mean[lane]
                    for factor in range(codes.shape[0]):
                        add_scaled(gap, 1.0, &vectors[codes[factor, i], first])
                    for factor in range(codes.shape[0]):
                        add_scaled(&out[codes[factor, i], first], totals[level] * portions[i], gap)
    return result


def excess(
    const Py_ssize_t[::1] starts, const double[::1] counts, const double[::1] shares,
    const double[::1] weights, const double[::1] units, const double[::1] precisions,
    const double[::1] other, bint has_one_kappa,
):
    """Return `Residuals.excess`, and each main level's total as the precisions estimate it.

    `other` is each row's leverage through all but its main level. `units` and `precisions` may be
    None for ones.
    """
    results = np.empty((2, counts.shape[0])), np.empty(starts.shape[0] - 1)
    cdef double[:, ::1] out = results[0]
    cdef double[::1] totals = results[1]
    cdef bint has_units = units is not None, has_precisions = precisions is not None
    cdef Py_ssize_t level, i
    cdef double size, events, first, second, scale, precision, weight, unit
    cdef double fitted, own, rest, linear, quadratic, kept, gap
    with nogil:
        for level in range(totals.shape[0]):
            size = events = first = second = 0
            for i in range(starts[level], starts[level + 1]):
                precision = precisions[i] if has_precisions else 1.0
                weight = weights[i] * precision
                unit = units[i] * precision if has_units else precision
                size += weight * shares[i]
                events += weight * counts[i]
                first += weight * unit * shares[i]
                second += weight * unit * shares[i] * shares[i]
            scale = 1 / size if size > 0 else 0.0
            totals[level] = events * scale
            first, second = first * scale * scale, second * scale * scale
            for i in range(starts[level], starts[level + 1]):
                precision = precisions[i] if has_precisions else 1.0
                unit = units[i] * precision if has_units else precision
                fitted, own = shares[i] * totals[level], unit * shares[i] * scale
                # A fitted mean has the variance mu linear + kappa mu^2 quadratic.
                linear, gap = shares[i] * first, counts[i] - fitted
                gap = gap * gap - fitted * (1 - 2 * own + linear)
                out[0, i] = gap + fitted * other[i]
                # In b the other leverage multiplies squared means that share its noise. Scaling it
                # so is a rule from simulation, which offsets most of what that adds to kappa.
                rest = other[i] * (1 - own)
                linear, gap = linear + rest, gap + fitted * rest
                quadratic = second + rest if has_one_kappa else linear
                kept = 1 - 2 * (own + rest) + quadratic
                out[1, i] = fitted * (fitted - linear) * kept - quadratic * gap
    return results


def products(
    const Py_ssize_t[::1] starts, tuple first, tuple second, const double[::1] sizes,
    const double[::1] squared_weights,
):
    """Return the products of two counts' residuals over `sizes`, and what they keep of the errors'.

    Each count is given by its rows' counts, fitted means and shares, and by their leverages through
    their own main level and through all else.
    """
    cdef const double[::1] y1, fitted1, shares1, own1, other1, y2, fitted2, shares2, own2, other2
    y1, fitted1, shares1, own1, other1 = first
    y2, fitted2, shares2, own2, other2 = second
    results = np.empty(sizes.shape[0]), np.empty(sizes.shape[0])
    cdef double[::1] product = results[0], kept = results[1]
    cdef Py_ssize_t level, i
    cdef double total, inverse
    with nogil:
        for level in range(starts.shape[0] - 1):
            i = starts[level]
            total = dot(starts[level + 1] - i, &squared_weights[i], &sizes[i])
            for i in range(starts[level], starts[level + 1]):
                inverse = 1 / sizes[i]
                product[i] = (y1[i] - fitted1[i]) * (y2[i] - fitted2[i]) * inverse
                kept[i] = 1 - own1[i] - own2[i] - (other1[i] + other2[i]) / 2
                kept[i] += shares1[i] * shares2[i] * total * inverse
    return results


cdef void clipped_logs(int n, Input values, double low, double high, Output out) noexcept nogil:
    cdef double value
    cdef int i
    for i in range(n):
        value = vlog(values[i] if values[i] > 1e-300 else 1e-300)
        out[i] = low if value < low else high if value > high else value


def log_cells(
    const double[::1] values, const double[::1] weights, double low, double high, double width
):
    """Sort values into cells by their logarithms, which are clipped to a range.

    Returns each value's cell, and each cell's weight and weighted sum of logarithms.
    """
    size = int((high - low) / width) + 2
    results = np.empty(values.shape[0], np.intp), np.zeros(size), np.zeros(size)
    cdef Py_ssize_t[::1] cells = results[0]
    cdef double[::1] sizes = results[1], sums = results[2]
    cdef double[BLOCK] logs
    cdef Py_ssize_t first = 0, cell
    cdef int i, n
    with nogil:
        while first < values.shape[0]:
            n = <int>min(values.shape[0] - first, BLOCK)
            clipped_logs(n, &values[first], low, high, logs)
            for i in range(n):
                cell = cells[first + i] = <Py_ssize_t>((logs[i] - low) * (1 / width))
                sizes[cell] += weights[first + i]
                sums[cell] += weights[first + i] * logs[i]
            first += n
    return results
