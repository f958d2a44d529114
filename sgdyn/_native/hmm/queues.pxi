# Sums of rows that each belong to a single group, as sampled rows do.
#
# Weighing a tile once for every group would mostly add zeros. Instead each row joins its group's
# *queue*, which is summed a tile at a time. Such a tile holds the weights, and then the rows. A
# queue is a ring of two, so that all of a panel's tile can join before any is summed.

cdef struct Queues:
    Py_ssize_t k_groups
    Py_ssize_t p
    bint diagonal
    # Places in a part's scratch
    Py_ssize_t sums  # each group's partial sums, as `add_moments` leaves them
    Py_ssize_t counts
    Py_ssize_t tiles
    Py_ssize_t end

cdef struct QueueCount:
    uint64_t joined
    uint64_t summed


cdef Queues make_queues(
    Py_ssize_t sums, Py_ssize_t start, Py_ssize_t k_groups, Py_ssize_t p, bint diagonal
) noexcept:
    cdef Py_ssize_t tiles = whole_tiles(start + 2 * k_groups)
    return Queues(k_groups, p, diagonal, sums, start, tiles, tiles + 2 * k_groups * (1 + p) * LANES)


cdef inline QueueCount* count_of(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    return <QueueCount*>(scratch + queues.counts) + k


cdef inline double* in_queue(
    Queues queues, double* scratch, Py_ssize_t k, size_t position
) noexcept nogil:
    return scratch + queues.tiles + place(2 * k * LANES + position % (2 * LANES), 1 + queues.p)


cdef inline double* join(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Return the next free lane in a group's queue, for `copy_row` to fill.

    A tile's rows should all join before any is copied, or each would wait for the one before.
    """
    cdef QueueCount* count = count_of(queues, scratch, k)
    count.joined += 1
    return in_queue(queues, scratch, k, count.joined - 1)


cdef inline void copy_row(Input row, Py_ssize_t p, double weight, Output lane) noexcept nogil:
    """Copy a weight, and then one lane of a tile of rows."""
    cdef Py_ssize_t block, j
    lane[0] = weight
    for j in range(p & 3):
        copy_one(row + j * LANES, lane + (1 + j) * LANES)
    row += (p & 3) * LANES
    lane += (1 + (p & 3)) * LANES
    for block in range(p >> 2):  # Four at a time, since the loop costs as much as the copy.
        for j in range(4):
            copy_one(row + (4 * block + j) * LANES, lane + (4 * block + j) * LANES)


cdef inline void sum_if_full(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Add a tile of a group's waiting rows to its partial sums, if it has so many."""
    cdef Py_ssize_t p = queues.p
    cdef QueueCount* count = count_of(queues, scratch, k)
    cdef const double* tile
    cdef double* sums
    if count.joined - count.summed >= LANES:
        tile = in_queue(queues, scratch, k, count.summed)
        sums = scratch + queues.sums + k * (1 + p + packed(p, 0)) * FOLD
        add_moments(tile + LANES, tile, p, queues.diagonal, sums)
        count.summed += LANES


cdef inline void enqueue(
    Queues queues, double* scratch, Py_ssize_t k, Input row, double weight
) noexcept nogil:
    """Add a single row to a group's sums."""
    copy_row(row, queues.p, weight, join(queues, scratch, k))
    sum_if_full(queues, scratch, k)


cdef void enqueue_tile(
    Queues queues, double* scratch, const int32_t* groups, Input rows, Input weight
) noexcept nogil:
    """Add each of a tile's rows that has weight to its group's sums."""
    cdef Py_ssize_t k, lane
    cdef double* targets[LANES]
    for lane in range(LANES):
        targets[lane] = join(queues, scratch, groups[lane]) if weight[lane] > 0 else NULL
    for lane in range(LANES):
        if targets[lane]:
            copy_row(rows + lane, queues.p, weight[lane], targets[lane])
    for k in range(queues.k_groups):
        sum_if_full(queues, scratch, k)


cdef void empty_queues(Queues queues, double* scratch) noexcept nogil:
    """Sum all waiting rows, after making up whole tiles with rows of no weight."""
    cdef Py_ssize_t k
    for k in range(queues.k_groups):
        while count_of(queues, scratch, k).joined % LANES:
            join(queues, scratch, k)[0] = 0
        sum_if_full(queues, scratch, k)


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
