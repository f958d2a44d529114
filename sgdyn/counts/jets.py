"""Per-row values that carry their first two derivatives in a count's linear predictors."""

from dataclasses import dataclass

import numpy as np

from sgdyn._base.types import Floats


@dataclass(slots=True)
class Jet:
    """A value, gradient and Hessian for each row, with the arithmetic of the chain rule.

    Attributes
    ----------
    data : ndarray, shape (1 + width + width**2, rows)
    width : int
        The number of predictors. With 0 only values are computed.
    """

    data: Floats
    width: int

    @classmethod
    def predictor(cls, values: Floats, position: int, width: int) -> "Jet":
        """Return one of the predictors themselves, or a constant if it lies beyond `width`."""
        jet = cls(np.zeros((1 + width + width**2, len(values))), width)
        jet.data[0] = values
        jet.gradient[position : position + 1] = 1
        return jet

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

    def __neg__(self) -> "Jet":
        return Jet(-self.data, self.width)

    def __add__(self, other: "Jet | Floats | float") -> "Jet":
        if isinstance(other, Jet):
            return Jet(self.data + other.data, self.width)
        data = self.data.copy()
        data[0] += other
        return Jet(data, self.width)

    def __sub__(self, other: "Jet") -> "Jet":
        return Jet(self.data - other.data, self.width)

    def __mul__(self, other: "Jet | float") -> "Jet":
        if not isinstance(other, Jet):
            return Jet(self.data * other, self.width)
        product = Jet(self.data * other.value, self.width)
        product.data[1:] += other.data[1:] * self.value
        cross = self.gradient[:, None] * other.gradient
        product.hessian[:] += cross + cross.transpose(1, 0, 2)
        return product

    def __pow__(self, exponent: float) -> "Jet":
        power = self.value**exponent
        return self._compose(power, exponent * power / self.value, (exponent - 1) / self.value)

    def exp(self, ceiling: float = np.inf) -> "Jet":
        """Return the exponential, of `ceiling` where the value is above that."""
        power = np.exp(np.minimum(self.value, ceiling))
        return self._compose(power, power, 1.0)

    def _compose(self, value: Floats, slope: Floats, bend: Floats | float) -> "Jet":
        """Apply a function, given its value, its slope, and its curvature over its slope."""
        result = Jet(self.data * slope, self.width)
        result.data[0] = value
        result.hessian[:] += result.gradient[:, None] * (self.gradient * bend)
        return result
