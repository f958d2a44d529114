# Sums of rows that each belong to a single group, as sampled rows do.
#
# Weighing a tile once for every group would mostly add zeros. Instead each row joins its group's
# *queue*, which is summed whenever it fills a tile. A queue holds the weights, and then the rows.

cdef struct Queues:
    Py_ssize_t k_groups
    Py_ssize_t p
    bint diagonal
    # Places in a part's scratch, which begins with each group's partial sums for `add_moments`
    Py_ssize_t lengths
    Py_ssize_t tiles
    Py_ssize_t end


cdef Queues make_queues(
    Py_ssize_t start, Py_ssize_t k_groups, Py_ssize_t p, bint diagonal
) noexcept:
    cdef Py_ssize_t tiles = whole_tiles(start + k_groups)
    return Queues(k_groups, p, diagonal, start, tiles, tiles + k_groups * (1 + p) * LANES)


cdef inline void enqueue(
    const Queues* queues, double* scratch, Py_ssize_t k, Input row, double weight
) noexcept nogil:
    """Add a row, which is one lane of a tile, to a group's sums."""
    cdef Py_ssize_t j, p = queues.p
    cdef int64_t* length = <int64_t*>(scratch + queues.lengths) + k
    cdef Output lane = scratch + queues.tiles + k * (1 + p) * LANES + length[0]
    lane[0] = weight
    for j in range(p):
        lane[(1 + j) * LANES] = row[j * LANES]
    length[0] += 1
    if length[0] == LANES:
        sum_queue(queues, scratch, k)


cdef void sum_queue(const Queues* queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Add a group's waiting rows to its partial sums."""
    cdef Py_ssize_t p = queues.p, stride = 1 + p + packed(p, 0)
    cdef int64_t* length = <int64_t*>(scratch + queues.lengths) + k
    cdef double* weights = scratch + queues.tiles + k * (1 + p) * LANES
    if length[0]:
        fill(weights + length[0], LANES - length[0], 0)
        add_moments(weights + LANES, weights, p, queues.diagonal, scratch + k * stride * FOLD)
        length[0] = 0


cdef inline void find_weighted(
    Input weights, Py_ssize_t n, int32_t* groups, Output weight
) noexcept nogil:
    """Find the one group of n in which each lane has weight, and that weight. Both may be 0."""
    cdef Py_ssize_t k, lane
    cdef double found[LANES]
    cdef double group
    fill(found, LANES, 0)
    fill(weight, LANES, 0)
    for k in range(n):
        group = k
        for lane in range(LANES):
            found[lane] = pick(weights[k * LANES + lane] > 0, group, found[lane])
            weight[lane] += weights[k * LANES + lane]
    for lane in range(LANES):
        groups[lane] = <int32_t>found[lane]


cdef inline void copy_weighted(Input rows, Input weight, Py_ssize_t p, Output out) noexcept nogil:
    """Copy the lanes of a tile's rows that have weight."""
    cdef Py_ssize_t j, lane
    for j in range(p):
        for lane in range(LANES):
            out[j * LANES + lane] = pick(
                weight[lane] > 0, rows[j * LANES + lane], out[j * LANES + lane]
            )
