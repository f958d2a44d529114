# Rows that each belong to a single group, as sampled rows do, sorted by that group.
#
# Weighing a tile once for every group would mostly add zeros. Instead each row joins its group's
# *queue*, which is summed a tile at a time. Such a tile holds the weights, the rows and any
# controls. A queue is a ring of two, so that a whole tile of the panel can join before any leaves.

cdef struct Queues:
    Py_ssize_t width  # the entries in a lane
    # Places in a part's scratch
    Py_ssize_t sums  # the partial sums that the groups' rows are bound for
    Py_ssize_t counts
    Py_ssize_t tiles
    Py_ssize_t end

cdef struct QueueCount:
    uint64_t joined
    uint64_t left


cdef Queues make_queues(
    Py_ssize_t sums, Py_ssize_t start, Py_ssize_t k_groups, Py_ssize_t width
) noexcept:
    cdef Py_ssize_t tiles = whole_tiles(start + 2 * k_groups)
    return Queues(width, sums, start, tiles, tiles + 2 * k_groups * width * LANES)


cdef inline QueueCount* count_of(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    return <QueueCount*>(scratch + queues.counts) + k


cdef inline double* in_queue(
    Queues queues, double* scratch, Py_ssize_t k, size_t position
) noexcept nogil:
    return scratch + queues.tiles + place(2 * k * LANES + position % (2 * LANES), queues.width)


cdef inline double* join(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Take the next lane of a group's queue.

    A tile's rows should all join before any is written, or each would wait for the one before.
    """
    cdef QueueCount* count = count_of(queues, scratch, k)
    count.joined += 1
    return in_queue(queues, scratch, k, count.joined - 1)


cdef inline const double* leave(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Take a tile out of a group's queue, or return NULL if fewer rows are waiting."""
    cdef QueueCount* count = count_of(queues, scratch, k)
    if count.joined - count.left < LANES:
        return NULL
    count.left += LANES
    return in_queue(queues, scratch, k, count.left - LANES)


cdef inline void make_whole(Queues queues, double* scratch, Py_ssize_t k) noexcept nogil:
    """Fill a group's last tile with rows of no weight."""
    while count_of(queues, scratch, k).joined % LANES:
        join(queues, scratch, k)[0] = 0


cdef inline void copy_lane(Input source, Py_ssize_t n, Output target) noexcept nogil:
    """Copy n entries from a lane of one tile to a lane of another."""
    cdef Py_ssize_t block, j
    for j in range(n & 3):
        copy_one(source + j * LANES, target + j * LANES)
    source += (n & 3) * LANES
    target += (n & 3) * LANES
    for block in range(n >> 2):  # Four at a time, since the loop costs as much as the copy.
        for j in range(4):
            copy_one(source + (4 * block + j) * LANES, target + (4 * block + j) * LANES)


cdef inline void write_row(double weight, Input row, Py_ssize_t p, Output lane) noexcept nogil:
    """Fill a lane of a queue, but for its controls, from a lane of a tile of rows."""
    lane[0] = weight
    copy_lane(row, p, lane + LANES)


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
