"""Which targets of a long sweep a report shows."""

import numpy as np

from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity


def _standardized(targets: ResultTree, quantities: list[Quantity]) -> np.ndarray:
    """Each target's mean minus that of the base, in posterior sds, `(target, quantity)`.

    Without a base, the median over the targets is used. An unreliable or missing value gives zero.
    """
    shape = (targets.size, len(quantities))
    reliable = targets.reliable.reshape(-1, 1)
    if targets.has_base:
        distance = targets.shifts(quantities)["standardized_shift"].reshape(shape)
    else:
        statistics = targets.statistics(quantities)
        mean, sd = (np.ma.masked_invalid(statistics[name].reshape(shape)) for name in ("mean", "sd"))
        mean = np.ma.masked_where(np.broadcast_to(~reliable, shape), mean)
        distance = ((mean - np.ma.median(mean, axis=0)) / np.ma.median(sd, axis=0)).filled(0.0)
    return np.where(reliable & np.isfinite(distance), distance, 0.0)


def _ends(targets: ResultTree) -> list[int]:
    """The targets at the ends of every ordered dim, and at the first label of every other dim."""
    if not any(targets.axes[dim].ordered for dim in targets.varied):
        return []
    places = [[0, -1] if axis.ordered else [0] for axis in targets.axes]
    return targets.order.reshape(targets.shape)[np.ix_(*places)].ravel().tolist()


def _unreliable(targets: ResultTree) -> list[int]:
    """The unreliable targets, in the order in which they deserve to be shown.

    First comes one target for each fault, then the targets next to a reliable target, and then the rest.
    """
    order = targets.order
    failed = ~targets.reliable.ravel()[order]
    faults = np.array([codes.split(",")[0] for codes in targets.texts("faults")])[order]
    bordering = failed & (np.convolve(~failed, [1, 0, 1])[1:-1] > 0)
    ranked = np.r_[np.flatnonzero(bordering), np.flatnonzero(failed & ~bordering)]
    first_of_fault = np.sort(np.unique(faults[ranked], return_index=True)[1])
    return list(dict.fromkeys(order[np.r_[ranked[first_of_fault], ranked]].tolist()))


def _spread(distance: np.ndarray, chosen: list[int], usable: np.ndarray, most: int) -> list[int]:
    """Extend `chosen` up to `most`, each time adding the usable target least like those chosen."""
    chosen, gap = list(chosen), np.where(usable, np.inf, -1.0)
    for target in chosen:
        gap = np.minimum(gap, np.abs(distance - distance[target]).max(axis=1))
    while len(chosen) < most and gap.max() > 0:
        chosen.append(int(gap.argmax()))
        gap = np.minimum(gap, np.abs(distance - distance[chosen[-1]]).max(axis=1))
    return chosen


def that_matter(targets: ResultTree, quantities: list[Quantity], most: int) -> np.ndarray:
    """Choose about `most` targets to show: the grid's ends, the base, large shifts and unreliable ones."""
    if targets.size <= most:
        return targets.order
    distance, reliable = _standardized(targets, quantities), targets.reliable.ravel()
    size = np.where(reliable, np.abs(distance).max(axis=1), -1.0)
    largest = np.argsort(-size, kind="stable")[: reliable.sum()].tolist()
    ends, unreliable = _ends(targets)[: 2 * most // 3], _unreliable(targets)
    chosen = [*ends, *targets.at_base(quantities)[:1].tolist(), *largest[:1], *unreliable[: most // 3]]
    if ends and largest:
        # Along a curve, the next largest shifts are the neighbours of the largest, and would add nothing. So
        # take the peak and the trough of the quantity that moves most, and then the targets that differ most
        # from those already chosen.
        leading = np.where(reliable, distance[:, np.abs(distance).max(axis=0).argmax()], np.nan)
        chosen += [int(np.nanargmax(leading)), int(np.nanargmin(leading))]
        chosen = _spread(distance, list(dict.fromkeys(chosen)), reliable, most)
    else:
        chosen = list(dict.fromkeys([*chosen, *largest, *unreliable]))[:most]
    return targets.order[np.isin(targets.order, chosen)]
