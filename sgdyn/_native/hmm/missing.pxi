# The normal distribution of a tile's missing cells, given the rest of each row.
#
# With precision matrix P and missing variables M, their covariance is P[M, M]^-1. Each lane lists
# its own M, padded to the tile's longest list with unit normals that belong to no variable, so
# all lanes factor their small matrices together, whatever their patterns.

from libc.math cimport isnan
from numpy.random cimport bitgen_t
from numpy.random.c_distributions cimport random_standard_normal

from sgdyn._native.vecmath cimport vlog

cdef enum:
    MAX_VARIABLES = 64

MOST_VARIABLES = MAX_VARIABLES
cdef double HALF_LOG_2PI = 0.9189385332046727

cdef struct Holes:
    Py_ssize_t most
    Py_ssize_t count[LANES]
    unsigned char variable[LANES][MAX_VARIABLES]


cdef void find_holes(const double* rows, Py_ssize_t p, Holes* holes) noexcept nogil:
    cdef Py_ssize_t j, lane, count
    holes.most = 0
    for lane in range(LANES):
        count = 0
        for j in range(p):
            holes.variable[lane][count] = j
            count += isnan(rows[j * LANES + lane]) != 0
        holes.count[lane] = count
        holes.most = max(holes.most, count)


cdef void fill_holes(
    const Holes* holes,
    const double* rows,
    Py_ssize_t p,
    const double* mean,
    const double* precision,
    double* filled,
    double* root,
    bitgen_t* rng,
) noexcept nogil:
    """Copy the rows with each hole at its conditional mean, or at a draw if `rng` is set.

    `root` receives the Cholesky factors of the holes' precision matrices.
    """
    cdef Py_ssize_t a, b, i, j, lane
    cdef double pull[MAX_VARIABLES * LANES]
    cdef double shift[MAX_VARIABLES * LANES]
    cdef double total[LANES]
    cdef double entry
    cdef const unsigned char* variable

    for j in range(p):
        for lane in range(LANES):
            entry = rows[j * LANES + lane]
            shift[j * LANES + lane] = mean[j] - entry if entry == entry else 0
    for i in range(p):
        for lane in range(LANES):
            total[lane] = 0
        for j in range(p):
            entry = precision[symmetric(i, j)]
            for lane in range(LANES):
                total[lane] += entry * shift[j * LANES + lane]
        for lane in range(LANES):
            pull[i * LANES + lane] = total[lane]

    for a in range(holes.most):
        for b in range(a + 1):
            for lane in range(LANES):
                root[packed(a, b) * LANES + lane] = a == b
        for lane in range(LANES):
            shift[a * LANES + lane] = 0
    for lane in range(LANES):
        variable = holes.variable[lane]
        for a in range(holes.count[lane]):
            shift[a * LANES + lane] = pull[variable[a] * LANES + lane]
            for b in range(a + 1):
                root[packed(a, b) * LANES + lane] = precision[packed(variable[a], variable[b])]

    cholesky(<Wide*>NULL, root, holes.most)
    solve_lower(<Wide*>NULL, root, shift, holes.most)
    if rng:
        for lane in range(LANES):
            for a in range(holes.count[lane]):
                shift[a * LANES + lane] += random_standard_normal(rng)
    solve_upper(<Wide*>NULL, root, shift, holes.most)

    for i in range(p * LANES):
        filled[i] = rows[i]
    for lane in range(LANES):
        for a in range(holes.count[lane]):
            j = holes.variable[lane][a]
            filled[j * LANES + lane] = mean[j] + shift[a * LANES + lane]


cdef void integrate_holes(const Holes* holes, const double* root, double* density) noexcept nogil:
    """Turn the log-density of the filled rows into that of their observed cells."""
    cdef Py_ssize_t a, lane
    cdef double product[LANES]
    for lane in range(LANES):
        density[lane] += HALF_LOG_2PI * holes.count[lane]
        product[lane] = 1
    for a in range(holes.most):
        for lane in range(LANES):
            product[lane] *= root[packed(a, a) * LANES + lane]
        # Eight factors cannot overflow.
        if a % 8 == 7 or a == holes.most - 1:
            for lane in range(LANES):
                density[lane] -= vlog(product[lane])
                product[lane] = 1


cdef void add_hole_covariances(
    const Holes* holes, double* root, double* spare, const double* weight, double* products
) noexcept nogil:
    """Add what filling holes by their means leaves out of the expected cross-products."""
    cdef Py_ssize_t a, b, lane
    cdef const unsigned char* variable
    invert_lower(<Wide*>NULL, root, spare, holes.most)
    gram(<Wide*>NULL, spare, root, holes.most)
    for lane in range(LANES):
        variable = holes.variable[lane]
        for a in range(holes.count[lane]):
            for b in range(a + 1):
                products[packed(variable[a], variable[b])] += (
                    weight[lane] * root[packed(a, b) * LANES + lane]
                )
