"""What each row adds to a log density at some draws, and sums of that over the rows of folds.

The rows are put in an order in which every fold is one *span* of consecutive positions. The matrix of all
rows at all draws may not fit in memory, so it is evaluated for some rows at a time, called a *tile*.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

# A chunk holds at most `_CHUNK_TERMS` values, which is 64 rows at 4,000 draws, so that it stays in the
# processor's cache through all the passes over it. With few draws `_MOST_ROWS` limits it too, because a chunk
# of folds needs a table whose size is the square of their number.
_CHUNK_TERMS, _MOST_ROWS = 2**18, 1024
# Weighing a chunk of rows needs fewer than this many float64 arrays of the chunk's size.
_WORKING_ARRAYS = 32


@dataclass(frozen=True)
class Spans:
    """For each of some folds, the positions from `start` to before `stop` in an order of the rows."""

    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def between(cls, edges: np.ndarray) -> "Spans":
        """The spans from each of `edges` to the next."""
        return cls(edges[:-1], edges[1:])

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, folds: np.ndarray | slice) -> "Spans":
        return Spans(self.start[folds], self.stop[folds])

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows in each span."""
        return self.stop - self.start

    @property
    def extent(self) -> slice:
        """The positions from the first span's start to the last one's stop."""
        return slice(int(self.start.min()), int(self.stop.max()))

    @property
    def positions(self) -> np.ndarray:
        """The positions of all the spans, end to end."""
        offsets = self.start - (np.cumsum(self.sizes) - self.sizes)
        return np.arange(self.sizes.sum()) + np.repeat(offsets, self.sizes)

    @property
    def covered(self) -> np.ndarray:
        """The positions that lie in any span, in order and each once."""
        first, length = self.extent.start, self.extent.stop - self.extent.start + 1
        depth = np.bincount(self.start - first, minlength=length) - np.bincount(
            self.stop - first, minlength=length
        )
        return first + np.flatnonzero(np.cumsum(depth))

    def count(self, flags: np.ndarray) -> np.ndarray:
        """How many of `flags`, which has one for each position, are true in each span."""
        running = np.r_[0, np.cumsum(flags)]
        return running[self.stop] - running[self.start]


class Terms(NamedTuple):
    """The rows' log likelihoods `(row, draw)`, in three forms.

    Summed over a fold's rows, `fitted` and `joint` each give the log likelihood of those rows together.

    Attributes
    ----------
    fitted
        As the full-data target counts them, with their weights and powers.
    joint
        With a weight and a power of 1.
    alone
        Like `joint`, but as if no other row of the fold were observed. The two differ only where the rows
        share an effect that has been integrated out.
    """

    fitted: np.ndarray
    joint: np.ndarray
    alone: np.ndarray


class Tiles:
    """The columns of a matrix `(draw, row)` for the rows `order[positions]`, loaded a tile at a time.

    `positions` is sorted. `load` takes some rows, and returns the columns of as many of the first ones as fit
    the memory budget. The last two tiles are kept, so that spans that cross from one tile to the next do not
    evaluate them again and again.
    """

    def __init__(
        self, load: Callable[[np.ndarray], np.ndarray], order: np.ndarray, positions: np.ndarray
    ) -> None:
        self._load, self._rows, self._positions = load, order[positions], positions
        self._kept: dict[int, np.ndarray] = {}

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return self._tile(0).shape

    def _tile(self, first: int) -> np.ndarray:
        if first not in self._kept:
            # The older tile is freed before the new one is made, so that at most two are in memory at once.
            self._kept = dict(list(self._kept.items())[-1:])
            self._kept[first] = self._load(self._rows[first:])
        return self._kept[first]

    def read(self, start: int, stop: int) -> np.ndarray:
        """The values at positions `start` to before `stop`, `(row, draw)`. Positions with no column are 0."""
        draws, width = self._shape
        first, last = map(int, np.searchsorted(self._positions, [start, stop]))
        rows = np.zeros((stop - start, draws))
        for edge in range(first - first % width, last, width):
            low, high = max(first, edge), min(last, edge + width)
            # Copying before transposing reads the large tile along its own layout, which is much faster.
            columns = np.ascontiguousarray(self._tile(edge)[:, low - edge : high - edge])
            rows[self._positions[low:high] - start] = columns.T
        return rows


class RowTerms(ABC):
    """The terms of rows in some order, at `count` draws. `read` is meant for about `chunk` rows."""

    def __init__(self, count: int, memory: float) -> None:
        self.count = count
        self.chunk = int(np.clip(min(_CHUNK_TERMS, memory / (8 * _WORKING_ARRAYS)) / count, 1, _MOST_ROWS))
        self._last_totals: dict[str, tuple[int, int, np.ndarray]] = {}

    @abstractmethod
    def read(self, start: int, stop: int) -> Terms:
        """The terms of the positions from `start` to before `stop`. They must not be changed."""

    def chunks(self, start: int, stop: int) -> Iterator[Terms]:
        """The terms of any number of positions, as `read` gives them, a chunk at a time."""
        for first in range(start, stop, self.chunk):
            yield self.read(first, min(first + self.chunk, stop))

    def sums(self, spans: Spans, kind: str) -> np.ndarray:
        """The terms of one `kind`, which is a field of `Terms`, added up over each span: `(span, draw)`."""
        extent = spans.extent
        length = extent.stop - extent.start
        if (spans.sizes == 1).all() and length <= 2 * self.chunk:
            terms = getattr(self.read(extent.start, extent.stop), kind)
            places = spans.start - extent.start
            return terms if np.array_equal(places, np.arange(length)) else terms[places]
        # Spans may overlap. So we cut the rows into pieces at every span's ends, sum each piece once, and
        # then add up the pieces that each span covers.
        edges = np.union1d(spans.start, spans.stop)
        covers = (spans.start[:, None] <= edges[:-1]) & (edges[1:] <= spans.stop[:, None])
        pieces = np.zeros((len(edges) - 1, self.count))
        for piece in np.flatnonzero(covers.any(axis=0)):
            start, stop = int(edges[piece]), int(edges[piece + 1])
            pieces[piece] = (
                self._last_total(start, stop, kind) if stop == extent.stop else self._total(start, stop, kind)
            )
        # The product is sparse so that it skips the zeros. In a dense product, a row of -inf outside a span
        # would make that span's sum NaN, as 0 * -inf.
        return sparse.csr_array(covers.astype(float)) @ pieces

    def _total(self, start: int, stop: int, kind: str) -> np.ndarray:
        total = np.zeros(self.count)
        with np.errstate(invalid="ignore"):
            for terms in self.chunks(start, stop):
                total += getattr(terms, kind).sum(axis=0)
        return total

    def _last_total(self, start: int, stop: int, kind: str) -> np.ndarray:
        """Like `_total`, but it remembers its result, and builds on it if the next call has the same `stop`.

        The folds of a forecast leave out all rows to the end, and come in blocks from the last to the first.
        So each block adds only the rows before the `start` of the previous one.
        """
        kept_start, kept_stop, kept = self._last_totals.get(kind, (0, 0, np.zeros(0)))
        if kept_stop == stop and kept_start >= start:
            total = kept + self._total(start, kept_start, kind)
        else:
            total = self._total(start, stop, kind)
        self._last_totals[kind] = start, stop, total
        return total


class PlainTerms(RowTerms):
    """Terms from the unweighted log likelihoods in `tiles`. `counts` is each row's weight times its power."""

    def __init__(self, tiles: Tiles, counts: np.ndarray, count: int, memory: float) -> None:
        super().__init__(count, memory)
        self._tiles, self._counts = tiles, counts

    def read(self, start: int, stop: int) -> Terms:
        """The terms of some positions."""
        plain, counts = self._tiles.read(start, stop), self._counts[start:stop, None]
        if (counts == 1).all():
            return Terms(plain, plain, plain)
        return Terms(counts * np.where(counts == 0, 0.0, plain), plain, plain)
