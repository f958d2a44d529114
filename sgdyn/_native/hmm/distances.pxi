# Squared Mahalanobis distances, which are the largest single cost of a pass.
#
# With a *whitener* W, the inverse of the covariance's Cholesky factor, and the *centre* W mean, a
# row's distance is |W row - centre|^2.

cdef enum:
    STRIP = 2 * VECTOR  # Four rows of this many lanes keep the multipliers busy, and fit registers.


cdef inline void mahalanobis(
    Input rows,
    Input whitener,
    Input centre,
    Py_ssize_t p,
    bint diagonal,
    double factor,
    Output out,
) noexcept nogil:
    """Add factor |whitener row - centre|^2 to a strip of a tile's lanes.

    After the first few, four rows of the whitener go at once, and share their loads.
    """
    cdef Py_ssize_t i, j, lane, block
    cdef double z0[STRIP]
    cdef double z1[STRIP]
    cdef double z2[STRIP]
    cdef double z3[STRIP]
    cdef double total[STRIP]
    cdef const double* w0 = whitener
    cdef const double* w1
    cdef const double* w2
    cdef const double* w3
    cdef double x0, x1, x2, x3
    fill(total, STRIP, 0)
    for i in range(p & 3):
        fill(z0, STRIP, -centre[i])
        for j in range(i + 1):
            for lane in range(STRIP):
                z0[lane] += w0[j] * rows[j * LANES + lane]
        for lane in range(STRIP):
            total[lane] += z0[lane] * z0[lane]
        w0 += i + 1
    for block in range(p >> 2):
        i = (p & 3) + 4 * block
        w1 = w0 + i + 1
        w2 = w1 + i + 2
        w3 = w2 + i + 3
        for lane in range(STRIP):
            x0, x1 = rows[i * LANES + lane], rows[(i + 1) * LANES + lane]
            x2, x3 = rows[(i + 2) * LANES + lane], rows[(i + 3) * LANES + lane]
            z0[lane] = w0[i] * x0 - centre[i]
            z1[lane] = w1[i] * x0 - centre[i + 1] + w1[i + 1] * x1
            z2[lane] = w2[i] * x0 - centre[i + 2] + w2[i + 1] * x1 + w2[i + 2] * x2
            z3[lane] = w3[i] * x0 - centre[i + 3] + w3[i + 1] * x1 + w3[i + 2] * x2 + w3[i + 3] * x3
        for j in range(0 if diagonal else i):
            for lane in range(STRIP):
                z0[lane] += w0[j] * rows[j * LANES + lane]
                z1[lane] += w1[j] * rows[j * LANES + lane]
                z2[lane] += w2[j] * rows[j * LANES + lane]
                z3[lane] += w3[j] * rows[j * LANES + lane]
        for lane in range(STRIP):
            total[lane] += z0[lane] * z0[lane]
            total[lane] += z1[lane] * z1[lane]
            total[lane] += z2[lane] * z2[lane]
            total[lane] += z3[lane] * z3[lane]
        w0 = w3 + i + 4
    for lane in range(STRIP):
        out[lane] += factor * total[lane]
