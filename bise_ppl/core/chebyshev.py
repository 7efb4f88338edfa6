"""Polynomial interpolation at Chebyshev nodes, which converges fast for a smooth function."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev


@dataclass(frozen=True)
class Nodes:
    """The `values` at which to evaluate a function of one number.

    If `interpolates` is true, the function can be interpolated between them. Otherwise it is known only
    there.
    """

    values: np.ndarray
    interpolates: bool

    @classmethod
    def spanning(cls, wanted: np.ndarray, count: int) -> "Nodes":
        """`count` nodes that span the sorted numbers `wanted`.

        The nodes are `wanted` itself if it has at most `count` numbers, or if they are not floats.
        """
        if len(wanted) <= count or wanted.dtype.kind != "f":
            return cls(wanted, False)
        ends = cls(wanted[[0, -1]], True)._scaled(wanted[[0, -1]])
        points = ends.mean() + np.ptp(ends) / 2 * chebyshev.chebpts2(count)
        inner = np.exp(points) if wanted[0] > 0 else points
        return cls(np.r_[wanted[0], inner[1:-1], wanted[-1]], True)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        """`values` on the scale of the interpolation, which is logarithmic if the nodes are positive.

        A positive setting is most often a scale, and densities are smoother in its logarithm.
        """
        return np.log(values) if self.values[0] > 0 else values

    def _polynomials(self, values: np.ndarray) -> np.ndarray:
        low, high = self._scaled(self.values[[0, -1]])
        return chebyshev.chebvander(
            (2 * self._scaled(values) - low - high) / (high - low), len(self.values) - 1
        )

    def weights(self, values: np.ndarray) -> np.ndarray:
        """The weights `(value, node)` that give the function at `values` from the function at the nodes."""
        if not self.interpolates:
            return (values[:, None] == self.values).astype(float)
        return self._polynomials(values) @ np.linalg.inv(self._polynomials(self.values))

    def last_terms(self, at_nodes: np.ndarray, axis: int) -> np.ndarray:
        """The two highest Chebyshev coefficients of a function, which are about the size of its error.

        `at_nodes` holds the function's values, with the nodes along `axis`.
        """
        rows = np.linalg.inv(self._polynomials(self.values))[-2:]
        return np.tensordot(rows, at_nodes, (1, axis))
