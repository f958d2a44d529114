"""exp and log without branches or calls, so that loops over them vectorise."""

from libc.stdint cimport uint64_t

cdef extern from *:
    # Pointers that alias no other argument. gcc, clang and MSVC all accept this spelling.
    ctypedef double* Output "double *__restrict"
    ctypedef const double* Input "const double *__restrict"

cdef union Bits:
    double real
    uint64_t integer


cdef inline double vexp(double x) noexcept nogil:
    """exp(x) to 2 ulp; 0 below -708, and no larger than exp(709)."""
    cdef double value = exp_in_range(709.0 if x > 709.0 else x)
    return 0.0 if x < -708.0 else value


cdef inline double exp_in_range(double x) noexcept nogil:
    """exp(x) for x in [-708, 709], and anything outside."""
    cdef double rounder = 6755399441055744.0  # adding 1.5 * 2^52 rounds to an integer
    cdef Bits power
    power.real = x * 1.4426950408889634 + rounder
    cdef double n = power.real - rounder
    cdef double r = (x - n * 0.6931471803691238) - n * 1.9082149292705877e-10

    # Taylor's series to r^13, in groups that the processor can overlap.
    cdef double r2 = r * r, r4 = r2 * r2
    cdef double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120))
    cdef double mid = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880))
    cdef double high = (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (
        1.0 / 479001600 + r * (1.0 / 6227020800.0)
    )
    cdef double series = 1.0 + (r + r2 * (low + r4 * (mid + r4 * high)))

    power.integer = (power.integer + 1023) << 52
    return series * power.real


cdef inline double vlog(double x) noexcept nogil:
    """log(x) to 2 ulp, for a positive, finite, normal x."""
    cdef Bits mantissa, exponent
    mantissa.real = x
    # The offset puts the mantissa in [sqrt(1/2), sqrt(2)).
    cdef uint64_t shifted = mantissa.integer + 0x00095F619980C433ULL
    exponent.integer = (shifted >> 52) | 0x4330000000000000ULL
    mantissa.integer = (shifted & 0x000FFFFFFFFFFFFFULL) + 0x3FE6A09E667F3BCDULL
    cdef double n = exponent.real - (4503599627370496.0 + 1023.0)

    # log(m) = 2 atanh(s)
    cdef double f = mantissa.real - 1.0
    cdef double s = f / (2.0 + f)
    cdef double z = s * s, z2 = z * z, z4 = z2 * z2
    cdef double low = (2.0 / 3 + z * (2.0 / 5)) + z2 * (2.0 / 7 + z * (2.0 / 9))
    cdef double mid = (2.0 / 11 + z * (2.0 / 13)) + z2 * (2.0 / 15 + z * (2.0 / 17))
    cdef double tail = z * (low + z4 * (mid + z4 * (2.0 / 19 + z * (2.0 / 21))))
    return n * 0.6931471803691238 + ((f - s * (f - tail)) + n * 1.9082149292705877e-10)
