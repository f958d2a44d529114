# Random numbers, a tile at a time. NumPy's come one a call, which costs more than most of their
# uses here.
#
# A *stream* is one SFC64 generator (Doty-Humphrey's, as in NumPy) in each lane. It lies in memory
# that starts as zeros, and takes its seeds from a NumPy generator when it is first used.

cdef enum:
    TILES_PER_REFILL = 8  # enough pairs of normals to keep the processor's divider busy

cdef struct Stream:
    uint64_t a[LANES]
    uint64_t b[LANES]
    uint64_t c[LANES]
    double normals[(MAX_VARIABLES + 2 * TILES_PER_REFILL) * LANES]
    Py_ssize_t n_normals  # that are still unused
    uint64_t counter

cdef Py_ssize_t STREAM_SIZE = whole_tiles(sizeof(Stream) // sizeof(double))


cdef inline Stream* open_stream(double* memory, bitgen_t* rng) noexcept nogil:
    cdef Stream* stream = <Stream*>memory
    if not stream.counter:
        seed_stream(stream, rng)
    return stream


cdef void seed_stream(Stream* stream, bitgen_t* rng) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(LANES):
        stream.a[lane] = rng.next_uint64(rng.state)
        stream.b[lane] = rng.next_uint64(rng.state)
        stream.c[lane] = rng.next_uint64(rng.state)
    stream.counter = 1


cdef inline void draw_uniforms(Stream* stream, Output out) noexcept nogil:
    """Write a uniform number from [0, 1) in each lane."""
    cdef Py_ssize_t lane
    cdef uint64_t word, b, c, counter = stream.counter
    cdef Bits number
    for lane in range(LANES):
        b, c = stream.b[lane], stream.c[lane]
        word = stream.a[lane] + b + counter
        stream.a[lane] = b ^ (b >> 11)
        stream.b[lane] = c + (c << 3)
        stream.c[lane] = ((c << 24) | (c >> 40)) + word
        # The top 52 bits become the digits of a number from 1 to 2.
        number.integer = (word >> 12) | 0x3FF0000000000000ULL
        out[lane] = number.real - 1
    stream.counter = counter + 1


cdef inline double* draw_normals(Stream* stream, Py_ssize_t n) noexcept nogil:
    """Return up to a tile of rows of standard normals, which last until the next call."""
    while stream.n_normals < n:
        refill_normals(stream)
    stream.n_normals -= n
    return stream.normals + stream.n_normals


cdef void refill_normals(Stream* stream) noexcept nogil:
    """Turn the points of a square that fall in its circle into pairs of normals (polar method)."""
    cdef Py_ssize_t i, n = stream.n_normals
    cdef double x[TILES_PER_REFILL * LANES]
    cdef double y[TILES_PER_REFILL * LANES]
    cdef int64_t inside[TILES_PER_REFILL * LANES]
    cdef double u, v, square, factor
    for i in range(TILES_PER_REFILL):
        draw_uniforms(stream, x + i * LANES)
        draw_uniforms(stream, y + i * LANES)
    for i in range(TILES_PER_REFILL * LANES):
        u, v = 2 * x[i] - 1, 2 * y[i] - 1
        square = u * u + v * v
        inside[i] = (square > 0) & (square < 1)
        factor = sqrt(abs(2 * vlog(square) / square))
        x[i], y[i] = u * factor, v * factor
    for i in range(TILES_PER_REFILL * LANES):
        stream.normals[n], stream.normals[n + 1] = x[i], y[i]
        n += 2 * inside[i]
    stream.n_normals = n


cdef void draw_gammas(Stream* stream, Input shapes, Output out, bitgen_t* rng) noexcept nogil:
    """Write a standard gamma number in each lane.

    All lanes get one try of Marsaglia and Tsang's (2000) method. NumPy draws for the few that it
    refuses, and for shapes below 1, where it does not apply.
    """
    cdef Py_ssize_t lane
    cdef Input normal = draw_normals(stream, LANES)
    cdef double uniform[LANES]
    cdef double d, root, cube, bound
    draw_uniforms(stream, uniform)
    for lane in range(LANES):
        d = shapes[lane] - 1.0 / 3
        root = 1 + normal[lane] / sqrt(9 * d)
        cube = root * root * root
        bound = 0.5 * normal[lane] * normal[lane] + d * (1 - cube + vlog(cube))
        out[lane] = pick(
            (shapes[lane] >= 1) & (root > 0) & (vlog(1 - uniform[lane]) < bound), d * cube, -1
        )
    for lane in range(LANES):
        if out[lane] < 0:
            out[lane] = random_standard_gamma(rng, shapes[lane])


def stream_samples(bit_generator, const double[:, ::1] shapes):
    """Return a new stream's uniform, normal and gamma numbers, for each tile of gamma shapes."""
    cdef bitgen_t* rng = <bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
    cdef double[:, :, ::1] samples = np.empty((3, len(shapes), LANES))
    cdef list memory = []
    cdef Stream* stream = open_stream(allocate(memory, STREAM_SIZE), rng)
    cdef Py_ssize_t tile
    for tile in range(shapes.shape[0]):
        draw_uniforms(stream, &samples[0, tile, 0])
    for tile in range(shapes.shape[0]):
        copy_lanes(draw_normals(stream, LANES), 1, &samples[1, tile, 0])
        draw_gammas(stream, &shapes[tile, 0], &samples[2, tile, 0], rng)
    return samples.base
