"""Standard errors of sums over autocorrelated draws, by batch means.

To first order, an estimate's error is a sum with one term for each draw. Added up within batches of
consecutive draws, these are its *error terms*, and their spread gives the standard error. Error terms are
linear in the estimate, so to get those of a difference between two estimates, subtract them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

# Both limits are judgements. With `MOST_BATCHES`, a standard error is itself known to 6%, and each further
# batch costs time for every target. With `FEWEST_BATCHES` it is known to about 20%, and `_add_lane` widens
# the standard error to allow for that.
MOST_BATCHES = 128
FEWEST_BATCHES = 12


class Layout(NamedTuple):
    """A run's shape, its longest autocorrelation `time`, and whether its chains depend on each other.

    If resampling scattered copies of draws through the run, `position` is each draw's place in an order that
    puts the copies side by side. Otherwise it is None.
    """

    chains: int
    length: int
    time: float
    coupled: bool
    position: np.ndarray | None = None


class _Lane(NamedTuple):
    """The batches that runs of one shape share.

    Attributes
    ----------
    span
        Where these batches lie in the list of all batches.
    fraction
        The fraction of a run's draws in each batch.
    follows
        For each batch but the first, whether it is correlated with the batch before it.
    factor
        What turns the sum of squares and products of the batches' sums into the variance of their total.
    """

    span: slice
    fraction: np.ndarray
    follows: np.ndarray
    factor: float


class Batches:
    """The batches of runs whose draws are laid end to end, chain after chain.

    Runs of one shape share a set of batches, called a *lane*. Users often fit such runs with one seed, which
    correlates their draws step by step. Summing those draws in the same batch accounts for the correlation.
    """

    def __init__(self, layouts: Sequence[Layout]) -> None:
        of_draw: dict[int, np.ndarray] = {}
        self._lanes: list[_Lane] = []
        self.count = 0
        for shape in dict.fromkeys(layout[:2] for layout in layouts):
            members = [run for run, layout in enumerate(layouts) if layout[:2] == shape]
            time = float(np.quantile([layouts[run].time for run in members], 0.75, method="higher"))
            coupled = any(layouts[run].coupled for run in members)
            of_draw |= dict.fromkeys(members, self._add_lane(Layout(*shape, time, coupled)))
        self.of_draw = np.concatenate(
            [
                of_draw[run] if layout.position is None else of_draw[run][layout.position]
                for run, layout in enumerate(layouts)
            ]
        )

    def _add_lane(self, layout: Layout) -> np.ndarray:
        """Make the batches for runs of one layout, and return the batch of each of a run's draws."""
        # Chains that depend on each other share their batches, since they are not independent replicates. A
        # batch lasts at least two autocorrelation times, unless that would leave too few batches.
        rows = 1 if layout.coupled else min(layout.chains, MOST_BATCHES)
        cuts = min(MOST_BATCHES // rows, int(layout.length / (2 * layout.time)))
        cuts = min(max(cuts, -(-FEWEST_BATCHES // rows)), layout.length)
        batch = (
            np.arange(layout.chains)[:, None] % rows * cuts + np.arange(layout.length) * cuts // layout.length
        )
        size = rows * cuts
        # Short batches are correlated with their neighbours, so the variance also counts the products of
        # neighbouring batch sums (a flat-top lag window).
        linked = size >= FEWEST_BATCHES and cuts > 1 and layout.length / cuts < 10 * layout.time
        follows = (np.arange(1, size) % cuts > 0) & linked
        window = 3 if linked else 1
        # Centring the batch sums costs `window` degrees of freedom, hence the first factor. The second widens
        # the error as Student's t does: with `size / window` degrees of freedom, its 97.5% point is about 1 +
        # 1.2 * window / size times the normal's.
        factor = size / (size - window) * (1 + 1.2 * window / size) ** 2
        fraction = np.bincount(batch.ravel()) / batch.size
        self._lanes.append(_Lane(slice(self.count, self.count + size), fraction, follows, factor))
        self.count += size
        return batch.ravel() + self.count - size

    def error(self, sums: np.ndarray) -> np.ndarray:
        """The standard error of a total, from its batch sums on the first axis."""
        return self._error(sums, partial(np.einsum, "b...,b...->..."))

    def _error(
        self, sums: np.ndarray, products: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        variances = []
        for lane, fraction, follows, factor in self._lanes:
            centred = sums[lane] - np.multiply.outer(fraction, sums[lane].sum(axis=0))
            own = np.maximum(products(centred, centred), 0)
            if follows.any():
                # The products of neighbouring batch sums may be negative by chance, so they may reduce the
                # variance by at most half.
                own = np.maximum(own + 2 * products(centred[1:][follows], centred[:-1][follows]), own / 2)
            variances.append(factor * own)
        return np.sqrt(np.sum(variances, axis=0))

    def error_of_combinations(self, sums: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        """The standard errors `(set, mix)` of linear combinations of some totals, without forming their sums.

        `sums` `(batch, set, part)` are the totals' batch sums, and `mixing` `(set, part, mix)` the
        coefficients.
        """

        def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            gram = left.transpose(1, 2, 0) @ right.swapaxes(0, 1)
            return np.einsum("spt,spt->st", mixing, gram @ mixing)

        return self._error(sums, products)

    def sum(self, terms: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Batch sums `(batch, row)` of `terms` `(row, draw)`, whose draws are sorted by their `batch`."""
        used, starts = np.unique(batch, return_index=True)
        sums = np.zeros((self.count, len(terms)))
        sums[used] = np.add.reduceat(terms, starts, axis=1).T
        return sums

    def dot(self, weights: np.ndarray, values: np.ndarray, batch: np.ndarray, out: np.ndarray) -> None:
        """Put the batch sums `(batch, row, column)` of `weights @ values` in `out`."""
        edges = np.searchsorted(batch, np.arange(self.count + 1))
        for sums, start, stop in zip(out, edges[:-1], edges[1:], strict=True):
            own_weights, own_values = weights[:, start:stop], values[start:stop]
            np.matmul(own_weights, own_values, out=sums)
