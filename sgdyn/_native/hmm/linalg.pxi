# Small triangular matrices, packed by rows: one matrix, or a *batch* of them side by side.
# LAPACK has no such batches, and at these sizes a call to it costs more than the arithmetic.

cdef struct Vector:
    double lanes[VECTOR]

# A function that takes a `Batch*` is compiled once for each, with its loops of known length.
ctypedef fused Batch:
    Wide
    Vector
    Single


cdef inline Py_ssize_t batch_size(Batch* kind) noexcept nogil:
    return sizeof(kind[0]) // sizeof(double)


cdef inline Py_ssize_t packed(Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return (row * (row + 1) >> 1) + column


cdef inline Py_ssize_t n_batches(Py_ssize_t count) noexcept nogil:
    return (count + VECTOR - 1) // VECTOR


cdef void gather(
    Input items, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t size, Output batch
) noexcept nogil:
    """Put items that lie `stride` apart side by side. Any further lanes are left as they are."""
    cdef Py_ssize_t i, lane
    for lane in range(count):
        for i in range(size):
            batch[i * VECTOR + lane] = items[lane * stride + i]


cdef void scatter(
    Input batch, Py_ssize_t count, Py_ssize_t size, Output items, Py_ssize_t stride
) noexcept nogil:
    """Undo `gather`."""
    cdef Py_ssize_t i, lane
    for lane in range(count):
        for i in range(size):
            items[lane * stride + i] = batch[i * VECTOR + lane]


cdef inline void copy_vector(Input source, Output target) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(VECTOR):
        target[lane] = source[lane]


cdef inline void add_vector_product(Input x, Input y, Output total) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(VECTOR):
        total[lane] += x[lane] * y[lane]


cdef inline void vector_dot(Input x, Input y, Py_ssize_t n, Output out) noexcept nogil:
    """Write the inner products of a batch of pairs."""
    cdef Py_ssize_t i
    cdef double total[VECTOR]
    fill(total, VECTOR, 0)
    for i in range(n):
        add_vector_product(x + i * VECTOR, y + i * VECTOR, total)
    copy_vector(total, out)


cdef inline void solve_lower(
    Batch* kind, const double* root, double* x, Py_ssize_t n
) noexcept nogil:
    """Replace x by root^-1 x."""
    cdef Py_ssize_t i, j, lane, width = batch_size(kind)
    cdef double rest[LANES]
    for i in range(n):
        for lane in range(width):
            rest[lane] = x[i * width + lane]
        for j in range(i):
            for lane in range(width):
                rest[lane] -= root[j * width + lane] * x[j * width + lane]
        for lane in range(width):
            rest[lane] /= root[i * width + lane]
        for lane in range(width):
            x[i * width + lane] = rest[lane]
        root += (i + 1) * width


cdef inline void solve_upper(
    Batch* kind, const double* root, double* x, Py_ssize_t n
) noexcept nogil:
    """Replace x by root'^-1 x."""
    cdef Py_ssize_t i, j, lane, width = batch_size(kind)
    cdef double rest[LANES]
    for i in range(n - 1, -1, -1):
        for lane in range(width):
            rest[lane] = x[i * width + lane]
        for j in range(i + 1, n):
            for lane in range(width):
                rest[lane] -= root[packed(j, i) * width + lane] * x[j * width + lane]
        for lane in range(width):
            rest[lane] /= root[packed(i, i) * width + lane]
        for lane in range(width):
            x[i * width + lane] = rest[lane]


cdef inline void cholesky(Batch* kind, double* matrix, Py_ssize_t n) noexcept nogil:
    """Replace a symmetric matrix by its lower root, which has NaN if it is not definite.

    This and `divide_lower` go by columns, whose divisions need not wait for each other.
    """
    cdef Py_ssize_t i, j, m, lane, width = batch_size(kind)
    cdef double rest[LANES]
    cdef double diagonal[LANES]
    cdef double* row
    cdef const double* top
    for j in range(n):
        top = matrix + packed(j, 0) * width
        for i in range(j, n):
            row = matrix + packed(i, 0) * width
            for lane in range(width):
                rest[lane] = row[j * width + lane]
            for m in range(j):
                for lane in range(width):
                    rest[lane] -= top[m * width + lane] * row[m * width + lane]
            if i == j:
                for lane in range(width):
                    rest[lane] = diagonal[lane] = sqrt(rest[lane])
            else:
                for lane in range(width):
                    rest[lane] /= diagonal[lane]
            for lane in range(width):
                row[j * width + lane] = rest[lane]


cdef inline void divide_lower(
    Batch* kind, Output lower, Input root, Py_ssize_t n
) noexcept nogil:
    """Replace a lower triangle by itself times root^-1."""
    cdef Py_ssize_t i, j, m, lane, width = batch_size(kind)
    cdef double rest[LANES]
    cdef double* row
    for j in range(n - 1, -1, -1):
        for i in range(j, n):
            row = lower + packed(i, 0) * width
            for lane in range(width):
                rest[lane] = row[j * width + lane]
            for m in range(i, j, -1):
                for lane in range(width):
                    rest[lane] -= root[packed(m, j) * width + lane] * row[m * width + lane]
            for lane in range(width):
                row[j * width + lane] = rest[lane] / root[packed(j, j) * width + lane]


cdef inline void invert_lower(
    Batch* kind, const double* root, double* inverse, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i, width = batch_size(kind)
    fill(inverse, packed(n, 0) * width, 0)
    for i in range(n):
        fill(inverse + packed(i, i) * width, width, 1)
    divide_lower(kind, inverse, root, n)


cdef inline void gram(
    Batch* kind, const double* lower, double* out, Py_ssize_t n
) noexcept nogil:
    """out = lower' lower."""
    cdef Py_ssize_t i, j, m, lane, width = batch_size(kind)
    cdef double total[LANES]
    cdef const double* row
    for i in range(n):
        for j in range(i + 1):
            for lane in range(width):
                total[lane] = 0
            for m in range(i, n):
                row = lower + packed(m, 0) * width
                for lane in range(width):
                    total[lane] += row[i * width + lane] * row[j * width + lane]
            for lane in range(width):
                out[packed(i, j) * width + lane] = total[lane]
