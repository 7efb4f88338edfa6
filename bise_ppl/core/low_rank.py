"""Weights as a product of two thin matrices.

The weights of neighbouring targets are nearly linearly dependent, so sums over draws are needed for only a
few basis weights. Without this, 1,000 targets by 1,000 latent values take half as long again.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# An eigenvalue of the Gram matrix under this fraction of the largest is only rounding error, so its direction
# is dropped.
_NEGLIGIBLE = 1e-15


@dataclass(frozen=True)
class Factored:
    """A matrix `(draw, target)` as `basis @ mixing`, or as `basis` alone where that would save nothing."""

    basis: np.ndarray
    mixing: np.ndarray | None = None

    @classmethod
    def of(cls, matrix: np.ndarray, dtype: type) -> "Factored":
        """`matrix` to about 1e-7 of its largest column's length, in the precision `dtype`."""
        lengths, directions = np.linalg.eigh(matrix.T @ matrix)
        kept = directions[:, lengths > _NEGLIGIBLE * lengths[-1]]
        if not 0 < kept.shape[1] <= matrix.shape[1] / 4:
            return cls(np.ascontiguousarray(matrix, dtype))
        return cls((matrix @ kept).astype(dtype), kept.T.astype(dtype))

    def through(self, linear: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `linear` to the whole matrix, by applying it to `basis` and mixing the results.

        `linear` must apply one linear map to each column, and keep the columns on its last axis.
        """
        image = linear(self.basis)
        if self.mixing is None:
            return image
        return (image.reshape(-1, image.shape[-1]) @ self.mixing).reshape(*image.shape[:-1], -1)
