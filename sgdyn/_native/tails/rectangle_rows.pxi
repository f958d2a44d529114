# Log probabilities of rectangles, and their derivatives, which need only edges and corners.

cdef void differentiate_rectangles(
    const Rectangles* block, double* gradient, Py_ssize_t stride, int width
) noexcept nogil:
    """Write the gradient and then the Hessian: in rho alone if `width` is 1, else in all five."""
    cdef double rho, precision, over_sd
    cdef double[ROWS] precisions, over_sds  # of one score, given the other
    # The derivatives of the probability, over the probability; `second` has its upper triangle.
    cdef double[5][ROWS] first
    cdef double[5][5][ROWS] second
    cdef double[4][4][ROWS] corner  # the density where two edges meet, over the probability
    cdef double[ROWS] inverse, height
    cdef double x, y, x0, y0, dx, dy, sign, signed_density, lower, upper, at_lower, at_upper
    cdef double* out
    cdef int i, j, k, n = block.n
    for i in range(n):
        rho, inverse[i] = block.rho[i], 1.0 / block.mass[i]
        precisions[i] = 1.0 / ((1.0 - rho) * (1.0 + rho))
        over_sds[i] = sqrt(precisions[i])
        height[i] = exponent(block.anchor[0][i], block.anchor[1][i], rho)
        first[4][i] = second[4][4][i] = second[0][1][i] = second[2][3][i] = 0.0

    for j in range(2):
        for k in range(2, 4):
            sign = 1.0 if j == k - 2 else -1.0
            for i in range(n):
                rho, precision = block.rho[i], precisions[i]
                x, y = block.ends[j][i], block.ends[k][i]
                x0, y0 = block.anchor[0][i], block.anchor[1][i]
                dx, dy = x - x0, y - y0
                corner[j][k][i] = corner[k][j][i] = inverse[i] * vexp(
                    -exponent(dx, dy, rho)
                    - precision * (dx * (x0 - rho * y0) + dy * (y0 - rho * x0))
                )
                second[j][k][i] = signed_density = sign * over_sds[i] * corner[j][k][i]
                first[4][i] += signed_density
                second[4][4][i] += signed_density * precision * (
                    rho + x * y - 2.0 * rho * exponent(x, y, rho)
                )

    cdef int skipped = 5 - width
    for j in range(skipped, 4):
        k = 2 if j < 2 else 0
        sign = 1.0 if j % 2 else -1.0
        for i in range(n):
            rho, precision, over_sd = block.rho[i], precisions[i], over_sds[i]
            x = block.ends[j][i]
            lower = (block.ends[k][i] - rho * x) * over_sd
            upper = (block.ends[k + 1][i] - rho * x) * over_sd
            at_lower, at_upper = corner[j][k][i], corner[j][k + 1][i]
            y = ROOT_TWO_PI * inverse[i] * vexp(min(height[i] - 0.5 * x * x, 1.0))
            first[j][i] = y = sign * mass_between(
                lower, upper,
                at_lower * mills_ratio(fabs(lower)), at_upper * mills_ratio(fabs(upper)), y,
            )
            at_lower, at_upper = sign * over_sd * at_lower, sign * over_sd * at_upper
            second[j][j][i] = -x * y - rho * (at_upper - at_lower)
            second[j][4][i] = precision * (
                at_lower * (x - rho * block.ends[k][i])
                - at_upper * (x - rho * block.ends[k + 1][i])
            )

    cdef const double* source
    for j in range(skipped, 5):
        out = gradient + (j - skipped) * stride
        for i in range(n):
            out[i] = first[j][i]
        for k in range(skipped, 5):
            out = gradient + (width * (1 + j - skipped) + k - skipped) * stride
            source = second[min(j, k)][max(j, k)]
            for i in range(n):
                out[i] = source[i] - first[j][i] * first[k][i]


cdef void serve_rectangles(
    Rectangles* block, double* out, Py_ssize_t stride, int width
) noexcept nogil:
    """Write a block's jets: by the series where it is accurate, and by quadrature elsewhere."""
    cdef double mass
    cdef double[ROWS] values
    cdef int i
    sum_hermite_series(block)
    for i in range(block.n):
        block.anchor[0][i] = block.anchor[1][i] = 0.0
        if not (block.ends[0][i] < block.ends[1][i] and block.ends[2][i] < block.ends[3][i]):
            mass = block.ends[0][i] + block.ends[1][i] + block.ends[2][i] + block.ends[3][i]
            block.mass[i] = 0.0 if mass == mass else NAN
        elif not block.mass[i] > 0.0:
            integrate_rectangle(block, i)
    for i in range(block.n):
        mass = block.mass[i] * (0.5 / PI)
        values[i] = vlog(mass) - exponent(block.anchor[0][i], block.anchor[1][i], block.rho[i])
        values[i] = values[i] if mass > 0.0 else mass - INFINITY
    for i in range(block.n):
        out[i] = values[i]
    if width:
        differentiate_rectangles(block, out + stride, stride, width)


def rectangle_jets(
    const double[:, :] lower, const double[:, :] upper, const double[:] rho, int width
):
    """Return a jet of the log probabilities in nothing, rho, or the four ends and rho."""
    if width not in (0, 1, 5):
        raise ValueError(width)
    cdef Py_ssize_t start = 0, n = lower.shape[1]
    result = np.empty((1 + width + width * width, n))
    cdef double[:, ::1] out = result
    cdef Rectangles block
    cdef int i, k
    with nogil:
        while start < n:
            block.n = <int>min(n - start, ROWS)
            for i in range(block.n):
                block.rho[i] = rho[start + i]
            for k in range(2):
                for i in range(block.n):
                    block.ends[2 * k][i] = clamp(lower[k, start + i], -FAR, FAR)
                    block.ends[2 * k + 1][i] = clamp(upper[k, start + i], -FAR, FAR)
            serve_rectangles(&block, &out[0, start], n, width)
            start += block.n
    return result
