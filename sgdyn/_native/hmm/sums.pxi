# Weighted sums over a tile's lanes, and a cache for what a block's two passes both need.

cdef enum:
    CACHE_DOUBLES = 262144  # 2 MB for each part of the panel


cdef inline void add_product(Input x, Input y, Output partial) noexcept nogil:
    cdef Py_ssize_t i, lane
    cdef double total
    for lane in range(FOLD):
        total = partial[lane]
        for i in range(LANES // FOLD):
            total += x[i * FOLD + lane] * y[i * FOLD + lane]
        partial[lane] = total


cdef inline void add_products(Input weight, Input rows, Py_ssize_t n, Output sums) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        add_product(weight, rows + i * LANES, sums + i * FOLD)


cdef inline void add_lanes(Input x, Output partial) noexcept nogil:
    cdef Py_ssize_t i, lane
    cdef double total
    for lane in range(FOLD):
        total = partial[lane]
        for i in range(LANES // FOLD):
            total += x[i * FOLD + lane]
        partial[lane] = total


cdef void flush(Output partial, Output totals, Py_ssize_t n) noexcept nogil:
    """Move n sets of partial sums into their totals."""
    cdef Py_ssize_t i, pair
    for i in range(n):
        for pair in range(FOLD // 2):
            totals[i] += partial[i * FOLD + 2 * pair] + partial[i * FOLD + 2 * pair + 1]
    fill(partial, n * FOLD, 0)


cdef inline void multiply_lanes(Input x, Input y, Output out) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(LANES):
        out[lane] = x[lane] * y[lane]


cdef inline void copy_lanes(Input rows, Py_ssize_t n, Output out) noexcept nogil:
    cdef Py_ssize_t i, lane
    for i in range(n):
        for lane in range(LANES):
            out[i * LANES + lane] = rows[i * LANES + lane]


cdef inline void combine(Input rows, Input slopes, Py_ssize_t n, Output out) noexcept nogil:
    """Add a linear combination of a tile's n rows to `out`."""
    cdef Py_ssize_t i, lane
    for i in range(n):
        for lane in range(LANES):
            out[lane] += slopes[i] * rows[i * LANES + lane]


cdef void add_moments(
    Input rows, Input weight, Py_ssize_t p, bint diagonal, Output partial
) noexcept nogil:
    """Add the weights, the weighted rows, and their packed cross-products.

    Two variables go at once, so that they share the loads of the others.
    """
    cdef Py_ssize_t i = p % 2, j
    cdef double first[LANES]
    cdef double second[LANES]
    cdef double* sums = partial + FOLD
    cdef double* products = sums + p * FOLD
    add_lanes(weight, partial)
    if i:
        multiply_lanes(weight, rows, first)
        add_lanes(first, sums)
        add_product(first, rows, products)
    while i < p:
        products = sums + (p + packed(i, 0)) * FOLD
        multiply_lanes(weight, rows + i * LANES, first)
        multiply_lanes(weight, rows + (i + 1) * LANES, second)
        add_lanes(first, sums + i * FOLD)
        add_lanes(second, sums + (i + 1) * FOLD)
        for j in range(i if diagonal else 0, i + 1):
            add_product(first, rows + j * LANES, products + j * FOLD)
            add_product(second, rows + j * LANES, products + (i + 1 + j) * FOLD)
        add_product(second, rows + (i + 1) * LANES, products + (2 * i + 2) * FOLD)
        i += 2


# A cache lies in a part's scratch, from `start` to `end`: a tag for each slot, and then the slots.
cdef struct Cache:
    Py_ssize_t start
    Py_ssize_t first_slot
    Py_ssize_t end
    Py_ssize_t n_slots
    Py_ssize_t slot_size


cdef inline Py_ssize_t whole_tiles(Py_ssize_t size) noexcept nogil:
    return (size + LANES - 1) // LANES * LANES


cdef Cache make_cache(Py_ssize_t start, Py_ssize_t slot_size, Py_ssize_t longest_block) noexcept:
    cdef Py_ssize_t n_slots = max(min(longest_block, CACHE_DOUBLES // slot_size), 1)
    cdef Py_ssize_t first_slot = whole_tiles(start + n_slots)
    return Cache(start, first_slot, first_slot + n_slots * slot_size, n_slots, slot_size)


cdef inline bint claim(
    const Cache* cache, double* scratch, Py_ssize_t tile, double** slot
) noexcept nogil:
    """Point to a tile's slot, and return whether the caller has to fill it."""
    cdef Py_ssize_t index = tile % cache.n_slots
    cdef bint stale = scratch[cache.start + index] != tile + 1
    scratch[cache.start + index] = tile + 1
    slot[0] = scratch + cache.first_slot + index * cache.slot_size
    return stale


cdef inline void forget(const Cache* cache, double* scratch) noexcept nogil:
    fill(scratch + cache.start, cache.n_slots, 0)
