"""What each row adds to a target's log density at a sample's draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._targets.partition import Rows

# This many rows of a few thousand draws stay in the processor's cache through all the passes over them.
_MOST_ROWS = 64
_NONE = np.zeros((0, 0))


class Terms(NamedTuple):
    """Arrays `(row, draw)`. Over a whole part's rows, the first two add up to what the part contributes.

    Attributes
    ----------
    fitted
        As the whole counts the rows, with their weights and powers.
    joint
        As plain data.
    alone
        As plain data, where the row is the only one of its part that counts.
    """

    fitted: np.ndarray
    joint: np.ndarray
    alone: np.ndarray


class Windows:
    """Columns `order` of a matrix `(draw, row)`, of which `load` gives as many as fit the memory budget."""

    def __init__(
        self, load: Callable[[np.ndarray], np.ndarray], order: np.ndarray, first: np.ndarray = _NONE
    ) -> None:
        self._load, self._order, self._start, self._window = load, order, 0, first

    def __getitem__(self, span: slice) -> np.ndarray:
        if not self._start <= span.start <= span.stop <= self._start + self._window.shape[1]:
            # The old window is freed before the new one is made.
            self._window = _NONE
            self._start, self._window = span.start, self._load(self._order[span.start :])
        return np.ascontiguousarray(self._window[:, span.start - self._start : span.stop - self._start]).T


@dataclass(frozen=True)
class Stream:
    """Rows in some order. `read(start, stop)` gives the terms of up to `chunk` of them."""

    read: Callable[[int, int], Terms]
    chunk: int

    def chunks(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, Terms]]:
        """The places from `start` to before `stop`, a chunk at a time, with their terms."""
        for first in range(start, stop, self.chunk):
            last = min(first + self.chunk, stop)
            yield np.arange(first, last), self.read(first, last)

    def sums(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `fitted` and the `joint` terms, added up between each two `edges`."""
        if edges[-1] - edges[0] == len(edges) - 1 <= self.chunk:
            return self.read(edges[0], edges[-1])[:2]
        totals = None
        for places, terms in self.chunks(edges[0], edges[-1]):
            parts, starts = np.unique(np.searchsorted(edges, places, "right") - 1, return_index=True)
            totals = np.zeros((2, len(edges) - 1, terms.joint.shape[1])) if totals is None else totals
            for total, values in zip(totals, terms[:2], strict=True):
                total[parts] += [part.sum(axis=0) for part in np.split(values, starts[1:])]
        assert totals is not None
        return totals[0], totals[1]


@dataclass(frozen=True)
class Likelihood:
    """The rows of `program`, which has no row weights on them, at `draws`."""

    program: Program
    rows: Rows
    draws: Draws
    memory: float

    @property
    def count(self) -> int:
        """The number of draws."""
        return len(next(iter(self.draws.values())))

    @property
    def chunk(self) -> int:
        """How many rows or folds to weigh at once. That takes under 32 arrays of their size."""
        return int(np.clip(self.memory / (32 * 8 * self.count), 1, _MOST_ROWS))

    def _load(self, rows: np.ndarray) -> np.ndarray:
        return next(self.rows.log_likelihoods(self.program, self.draws, self.memory, rows))[1]

    def in_order(self, order: np.ndarray) -> Stream:
        """The terms of the rows `order`."""
        windows, powers = Windows(self._load, order), self.rows.counts[order, None]

        @lru_cache(maxsize=1)
        def read(start: int, stop: int) -> Terms:
            span = slice(start, stop)
            plain = np.ascontiguousarray(windows[span], float)
            if (powers[span] == 1).all():
                return Terms(plain, plain, plain)
            return Terms(powers[span] * np.where(powers[span] == 0, 0.0, plain), plain, plain)

        return Stream(read, self.chunk)
