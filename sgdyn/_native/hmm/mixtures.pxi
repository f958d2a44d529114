# Quantiles of mixtures of the groups, from a table of the groups' distribution functions.


def first_reaching(const double[:, :] weights, const double[:, ::1] table, double level):
    """Find each mixture's first row of the table at a level, or else the last.

    Also return the share of the rise from the row before that lies above the level.
    """
    rows, shares = np.empty(weights.shape[0], np.intp), np.empty(weights.shape[0])
    cdef Py_ssize_t[::1] found = rows
    cdef double[::1] excess = shares
    cdef Py_ssize_t block, i, k, n, start, step, last = table.shape[0] - 1
    cdef Py_ssize_t below[LANES]
    cdef double chance, before
    with nogil:
        # Searching for several mixtures in step hides the wait for each comparison.
        for block in range((weights.shape[0] + LANES - 1) // LANES):
            start = block * LANES
            n, step = min(LANES, weights.shape[0] - start), 1
            for i in range(n):
                below[i] = -1
            while 2 * step <= last:
                step *= 2
            while step:
                for i in range(n):
                    chance = 0
                    for k in range(table.shape[1]):
                        chance += weights[start + i, k] * table[min(below[i] + step, last), k]
                    below[i] += step * ((chance < level) & (below[i] + step < last))
                step //= 2
            for i in range(n):
                chance = before = 0
                for k in range(table.shape[1]):
                    chance += weights[start + i, k] * table[below[i] + 1, k]
                    before += weights[start + i, k] * table[max(below[i], 0), k]
                found[start + i] = below[i] + 1
                excess[start + i] = (chance - level) / (chance - before) if chance > before else 0
    return rows, shares
