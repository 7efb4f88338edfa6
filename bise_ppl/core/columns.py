"""The values of quantities at draws, sorted once. Targets may share the draws, or each have their own."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from bise_ppl.core import moments, quantiles
from bise_ppl.core.moments import Moments
from bise_ppl.core.psis import pareto_k
from bise_ppl.core.weights import Weights

# A quantity with at most this many distinct values is taken to be bounded, like the indicator of an event.
# The number is a judgement: a tail cannot be fitted to so few values, and a count with a long tail shows more
# distinct values.
FEW_VALUES = 8
# A low-rank factoring of the weights costs about as much as finding the quantiles of this many quantities, so
# it is skipped where there are fewer quantities.
_WORTH_FACTORING = 8


class AbstractColumns(ABC):
    """Some quantities, with the work that does not depend on the weights done once.

    The attributes are `(quantity,)` where the targets share their draws, and else `(target, quantity)`. A
    value that is not finite is held as 0, and `undefined_under` says which summaries it makes undefined.

    Attributes
    ----------
    low, centre, high
        The least value, the unweighted median and the greatest value.
    rarest
        For a quantity that takes only a few values, the number of draws at its least value or at its
        greatest, whichever is fewer. For other quantities it is 0.
    """

    low: np.ndarray
    centre: np.ndarray
    high: np.ndarray
    rarest: np.ndarray

    @property
    def size(self) -> int:
        """The number of quantities."""
        return self.centre.shape[-1]

    @property
    def few_valued(self) -> np.ndarray:
        """Which quantities take only a few values."""
        return self.rarest > 0

    @property
    @abstractmethod
    def own_k(self) -> np.ndarray:
        """The Pareto k of each quantity's distance from its median, ignoring the weights."""

    @abstractmethod
    def at(self, draws: np.ndarray) -> np.ndarray:
        """The values `(target, draw, quantity)` at some `draws` `(target, draw)`."""

    @abstractmethod
    def column(self, number: int, targets: np.ndarray) -> np.ndarray:
        """One quantity's values, in a shape that broadcasts to `(target, draw)`."""

    @abstractmethod
    def moments(self, weights: Weights, keep_terms: bool) -> Moments:
        """The moments of the values minus `centre`. Unless `keep_terms`, the means may lack error terms."""

    @abstractmethod
    def quantiles(
        self, weights: Weights, levels: tuple[float, ...], stretch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weighted quantiles at `levels` and their standard errors, as from `quantiles.quantiles`."""

    @abstractmethod
    def undefined_under(self, weights: Weights) -> np.ndarray | None:
        """A mask `(target, quantity)`: whether a non-finite value has any weight. None if all are finite."""


def _zeroed(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """`values` with 0 for any that are not finite, and a mask of those places, or None if there are none."""
    finite = np.isfinite(values)
    return (values, None) if finite.all() else (np.where(finite, values, 0), ~finite)


class Columns(AbstractColumns):
    """`values` `(draw, quantity)` at draws that the targets share."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._undefined = _zeroed(values)
        self.ranked = quantiles.Ranked(self.values)
        count, size = values.shape
        ends = self.ranked.order[:, [0, count // 2, -1]].T
        self.low, self.centre, self.high = self.values[ends, np.arange(size)].astype(float)
        self.rarest = np.zeros(size)
        may_be_few = np.count_nonzero(np.diff(self.ranked.edges), axis=1) < FEW_VALUES
        for column in np.flatnonzero(may_be_few):
            counts = np.unique(self.values[:, column], return_counts=True)[1]
            if len(counts) <= FEW_VALUES:
                self.rarest[column] = min(counts[0], counts[-1])

    def powers(self) -> np.ndarray:
        """The first four powers of the centred values, side by side."""
        powers = np.empty((len(self.values), 4, self.size))
        np.subtract(self.values, self.centre, out=powers[:, 0])
        for degree in range(1, 4):
            np.multiply(powers[:, degree - 1], powers[:, 0], out=powers[:, degree])
        return powers.reshape(len(powers), -1)

    @cached_property
    def own_k(self) -> np.ndarray:
        return pareto_k(np.abs(self.values - self.centre).T)

    def at(self, draws: np.ndarray) -> np.ndarray:
        return self.values[draws]

    def column(self, number: int, targets: np.ndarray) -> np.ndarray:
        return self.values[:, number]

    def moments(self, weights: Weights, keep_terms: bool) -> Moments:
        powers, factored = self.powers(), None
        if self.size >= _WORTH_FACTORING and not keep_terms and weights.total is None:
            factored = moments.factored_moments(weights, powers)
        return factored or moments.moments(weights, powers)

    def quantiles(
        self, weights: Weights, levels: tuple[float, ...], stretch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        factored = weights.factored if self.size >= _WORTH_FACTORING else weights.unfactored
        return quantiles.quantiles(
            self.ranked, weights.by_draw, factored, levels, stretch, weights.error_model
        )

    def undefined_under(self, weights: Weights) -> np.ndarray | None:
        return None if self._undefined is None else weights.values @ self._undefined > 0


class OwnColumns(AbstractColumns):
    """`values` `(target, quantity, draw)`, where each target has draws of its own."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._undefined = _zeroed(np.ascontiguousarray(values))
        self._sorted = np.sort(self.values, axis=2)
        ends = self._sorted[..., [0, values.shape[2] // 2, -1]]
        self.low, self.centre, self.high = np.moveaxis(ends, 2, 0).astype(float)
        few = np.count_nonzero(self._sorted[..., 1:] != self._sorted[..., :-1], axis=2) < FEW_VALUES
        ordered = self._sorted[few]
        self.rarest = np.zeros(few.shape)
        self.rarest[few] = np.minimum(
            np.count_nonzero(ordered == ordered[:, :1], axis=1),
            np.count_nonzero(ordered == ordered[:, -1:], axis=1),
        )

    @cached_property
    def own_k(self) -> np.ndarray:
        shapes, many = np.full(self.centre.shape, -np.inf), ~self.few_valued
        if many.any():
            shapes[many] = pareto_k(
                np.abs(self.values[many] - self.centre[many, None].astype(self.values.dtype))
            )
        return shapes

    def at(self, draws: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.values, draws[:, None], axis=2).swapaxes(1, 2)

    def column(self, number: int, targets: np.ndarray) -> np.ndarray:
        return self.values[targets, number]

    def moments(self, weights: Weights, keep_terms: bool) -> Moments:
        return moments.own_moments(weights, self.values - self.centre[..., None])

    def quantiles(
        self, weights: Weights, levels: tuple[float, ...], stretch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if (weights.values == weights.values[:, :1]).all():
            # Draws from chains have equal weights, which need not be reordered to match the sorted values.
            # That saves an argsort, which takes far longer than the sort itself.
            in_order = weights.values[:, None]
        else:
            orders = np.argsort(self.values, axis=2)
            in_order = np.stack([own[order] for own, order in zip(weights.values, orders, strict=True)])
        return quantiles.sorted_quantiles(self._sorted, in_order, levels, stretch)

    def undefined_under(self, weights: Weights) -> np.ndarray | None:
        if self._undefined is None:
            return None
        return (self._undefined & (weights.values[:, None] > 0)).any(axis=2)
