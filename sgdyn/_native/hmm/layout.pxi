# How a panel lies in memory.
#
# A *step* is one period of one firm, observed or not, and sits in a *cell*. LANES cells make a
# *tile*, which stores each quantity as [variable or group][lane]. A *block* is a run of tiles that
# holds whole firms: a wide block has one firm in each lane and one period in each tile; a narrow
# block has a single firm, whose periods run along the lanes. Densities are vectorised in both.

cdef extern from *:
    """
    #ifdef __AVX512F__
    #define SGDYN_VECTOR 8
    #else
    #define SGDYN_VECTOR 4
    #endif
    #ifdef __GNUC__
    #define sgdyn_prefetch(address) __builtin_prefetch(address)
    #else
    #define sgdyn_prefetch(address) ((void)(address))
    #endif
    """
    enum:
        VECTOR "SGDYN_VECTOR"  # the doubles in a register, or in two of the narrowest
        FOLD "SGDYN_VECTOR"  # sums over a tile stop at this many partial sums, which fill one
    # Ask for memory to be brought into the cache, without waiting for it.
    void prefetch "sgdyn_prefetch"(const void* address) noexcept nogil

cdef enum:
    LANES = 16  # four AVX2 registers, or two of AVX-512
    MAX_PARTS = 16  # a *part* is the blocks that one thread takes
    MAX_GROUPS = 32  # sizes the arrays on the stack
    MAX_VARIABLES = 64  # a row's pattern of missing cells must fit one 64-bit integer
    ALIGNMENT = 64  # a cache line, in bytes

TILE = LANES
MOST_PARTS = MAX_PARTS
MOST_GROUPS = MAX_GROUPS
MOST_VARIABLES = MAX_VARIABLES

# A function that takes a `Width*` is compiled once for each, with its lane loops of known length.
cdef struct Wide:
    double lanes[LANES]

cdef struct Single:
    double lanes[1]

ctypedef fused Width:
    Wide
    Single

cdef struct Block:
    Py_ssize_t first_tile
    Py_ssize_t n_tiles
    Py_ssize_t n_steps
    Py_ssize_t width


cdef inline Py_ssize_t lanes_of(Width* kind) noexcept nogil:
    return sizeof(kind[0]) // sizeof(double)


cdef inline Py_ssize_t place(size_t cell, Py_ssize_t rows) noexcept nogil:
    """Where a cell's first entry is, in tiles of `rows` entries a cell."""
    return cell // LANES * rows * LANES + cell % LANES


cdef inline double pick(bint condition, double if_true, double if_false) noexcept nogil:
    """Choose between two values that are both already loaded, which compilers vectorise."""
    return if_true if condition else if_false


cdef inline void copy_one(const double* source, double* target) noexcept nogil:
    """Copy a number through an integer register, which has twice as many ports to memory."""
    memcpy(target, source, sizeof(double))


cdef inline void mask(double* tile, Py_ssize_t n, const double* keep) noexcept nogil:
    cdef Py_ssize_t k, lane
    cdef double factor[LANES]
    for lane in range(LANES):
        factor[lane] = keep[lane]
    for k in range(n):
        for lane in range(LANES):
            tile[k * LANES + lane] *= factor[lane]


cdef inline void fill(double* values, Py_ssize_t size, double value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        values[i] = value


def aligned_zeros(Py_ssize_t size):
    """Return zeros on cache lines of their own."""
    cdef double[::1] spare = np.zeros(size + 2 * ALIGNMENT // sizeof(double))
    cdef Py_ssize_t start = (ALIGNMENT - <size_t>&spare[0] % ALIGNMENT) // sizeof(double)
    return spare.base[start:start + size]


cdef double* allocate(list owner, Py_ssize_t size) except NULL:
    """Return zeros that last as long as `owner`."""
    cdef double[::1] zeros = aligned_zeros(max(size, 1))
    owner.append(zeros)
    return &zeros[0]


cdef class TileLayout:
    """The blocks of a panel, in parts that threads can take, and what each cell holds."""

    cdef const Py_ssize_t[:, ::1] blocks
    cdef const Py_ssize_t[::1] part_starts
    cdef const int32_t[::1] step  # -1 in padding
    cdef const double[::1] live  # 0 in padding
    cdef const double[::1] seen  # 0 in padding and in gaps
    cdef const unsigned char[::1] full  # whether all of a tile's cells are seen

    def __init__(self, blocks, part_starts, step, live, seen):
        self.blocks, self.part_starts = blocks, part_starts
        self.step, self.live, self.seen = step, live, seen
        self.full = seen.reshape(-1, LANES).all(axis=1).view(np.uint8)

    cdef inline const Block* block(self, Py_ssize_t index) noexcept nogil:
        return <const Block*>&self.blocks[index, 0]

    cdef inline void keep_seen(self, Py_ssize_t tile, double* values, Py_ssize_t n) noexcept nogil:
        """Zero a tile's n values in the cells that have no row."""
        if not self.full[tile]:
            mask(values, n, &self.seen[tile * LANES])
