"""What the processor can run. Built without vector flags, so that it imports anywhere."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define SGDYN_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #else
    #define SGDYN_HAS_AVX2 0
    #endif
    """
    bint SGDYN_HAS_AVX2


def supported_levels():
    """Return the vector levels that this machine can run, the fastest last."""
    return ("baseline", "avx2") if SGDYN_HAS_AVX2 else ("baseline",)
