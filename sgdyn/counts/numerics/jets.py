"""Jets: each row's value together with its first two derivatives in a count's linear predictors.

Arithmetic on jets applies the chain rule, so a formula written once gives its score and Hessian.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgdyn._base.types import Flags, Floats, Integers
from sgdyn._native import count_kernels


@dataclass(slots=True)
class Jet:
    """A value, gradient and Hessian for each row, with the arithmetic of the chain rule."""

    data: Floats  # shape (1 + width + width**2, rows)
    width: int  # the number of predictors, or 0 for values alone

    @classmethod
    def constant(cls, values: Floats, width: int) -> "Jet":
        """Return values that depend on no predictor."""
        return cls.predictor(values, width, width)

    @classmethod
    def predictor(cls, values: Floats, position: int, width: int) -> "Jet":
        """Return one of the predictors themselves, or a constant if it lies beyond `width`."""
        data = np.zeros((1 + width + width**2, len(values)))
        data[0] = values
        if position < width:
            data[1 + position] = 1
        return cls(data, width)

    @property
    def value(self) -> Floats:
        """Shape (rows,)."""
        return self.data[0]

    @property
    def gradient(self) -> Floats:
        """Shape (width, rows)."""
        return self.data[1 : 1 + self.width]

    @property
    def hessian(self) -> Floats:
        """Shape (width, width, rows)."""
        return self.data[1 + self.width :].reshape(self.width, self.width, self.data.shape[1])

    def take(self, rows: slice | Integers) -> "Jet":
        """Return some of the rows, which may repeat."""
        data = self.data[:, rows] if isinstance(rows, slice) else self.data.take(rows, axis=1)
        return Jet(data, self.width)

    def __neg__(self) -> "Jet":
        return Jet(-self.data, self.width)

    def __add__(self, other: "Jet | Floats | float") -> "Jet":
        if isinstance(other, Jet):
            return Jet(self.data + other.data, self.width)
        data = self.data.copy()
        data[0] += other
        return Jet(data, self.width)

    def __sub__(self, other: "Jet | Floats | float") -> "Jet":
        return Jet(self.data - other.data, self.width) if isinstance(other, Jet) else self + -other

    def __mul__(self, other: "Jet | Floats | float") -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.data * other, self.width)
        product = Jet(self.data * other.value, self.width)
        if self.width:
            product.data[1:] += other.data[1:] * self.value
            cross = self.gradient[:, None] * other.gradient
            product.hessian[:] += cross + cross.transpose(1, 0, 2)
        return product

    def __pow__(self, exponent: float) -> "Jet":
        power = self.value**exponent
        if not self.width:
            return Jet(power[None], 0)
        return self.compose(power, exponent * power / self.value, (exponent - 1) / self.value)

    def exp(self, ceiling: float = np.inf) -> "Jet":
        """Return the exponential, of `ceiling` where the value is above that."""
        power = count_kernels.exponential(np.minimum(self.value, ceiling))
        return self.compose(power, power, 1.0)

    def complement(self) -> "Jet":
        """Return log(1 - p), given log(p). Rounding that puts p at or above 1 gives log(0)."""
        log_p = np.minimum(self.value, 0)
        rest = -np.expm1(log_p)
        with np.errstate(divide="ignore"):
            value = np.where(log_p < -1, np.log1p(-np.exp(log_p)), np.log(rest))
        inverse = np.divide(1, rest, out=np.zeros_like(rest), where=rest > 1e-150)
        return self.compose(value, -np.exp(log_p) * inverse, inverse)

    def log(self) -> "Jet":
        """Return the logarithm."""
        return self.compose(np.log(self.value), 1 / self.value, -1 / self.value)

    def logaddexp(self, other: "Jet") -> "Jet":
        """Return the log of the sum of two exponentials, either of which may be zero."""
        value = np.logaddexp(self.value, other.value)
        if not self.width:
            return Jet(value[None], 0)
        finite = np.maximum(value, -1e300)
        share, others = np.exp(self.value - finite), np.exp(other.value - finite)
        result = Jet(np.empty_like(self.data), self.width)
        result.data[0], result.data[1:] = value, self.data[1:] * share + other.data[1:] * others
        gap = self.gradient - other.gradient
        result.hessian[:] += gap[:, None] * (gap * (share * others))
        return result

    def where(self, keep: Flags, other: "Jet | float") -> "Jet":
        """Return this jet in the flagged rows, and another jet or a constant elsewhere."""
        if isinstance(other, Jet):
            return Jet(np.where(keep, self.data, other.data), self.width)
        data = np.where(keep, self.data, 0.0)
        data[0, ~keep] = other
        return Jet(data, self.width)

    def chain(self, inner: Sequence["Jet"]) -> "Jet":
        """Change predictors: `inner` gives each of the present ones in terms of the new."""
        parts = [np.ascontiguousarray(jet.data) for jet in (self, *inner)]
        return Jet(count_kernels.chain_jets(parts[0], parts[1:]), inner[0].width)

    def widen(self, width: int) -> "Jet":
        """Append predictors on which the values do not depend."""
        result = Jet.constant(self.value, width)
        result.gradient[: self.width] = self.gradient
        result.hessian[: self.width, : self.width] = self.hessian
        return result

    def compose(self, value: Floats, slope: Floats, bend: Floats | float) -> "Jet":
        """Apply f, given f, f' and bend = f'' / f', which stays finite where f'' would overflow."""
        if not self.width:
            return Jet(value[None], 0)
        result = Jet(np.empty_like(self.data), self.width)
        result.data[0] = value
        np.multiply(self.data[1:], slope, out=result.data[1:])
        result.hessian[:] += result.gradient[:, None] * (self.gradient * bend)
        return result


def quotient(numerator: Jet, denominator: Jet) -> Jet:
    """Divide two jets, which may both be so small that the denominator's square underflows."""
    size = denominator.value
    return (
        Jet(numerator.data / size, numerator.width)
        * Jet(denominator.data / size, numerator.width) ** -1
    )
