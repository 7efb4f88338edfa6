"""Warm-up that was left in. R-hat uses ranks, so it misses a few wild draws at the start of each chain."""

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._model.space import Space
from bise_ppl.core.batches import Layout

# The first draws of at most `MOST_STARTS` chains are compared with `LATER_DRAWS` later draws, which bounds
# the cost of the check.
MOST_STARTS, LATER_DRAWS = 16, 256


def is_left_in(space: Space, draws: Draws, layout: Layout) -> bool:
    """Whether warm-up draws seem to have been left in.

    The sign is a chain that starts outside the range of the chains' second halves, at a far lower density.
    """
    rows, half = np.arange(layout.chains * layout.length).reshape(layout[:2]), layout.length // 2
    outside = np.zeros(layout.chains, bool)
    for name in space.free:
        values = draws[name].reshape(*rows.shape, -1)
        first, later = values[:, 0], values[:, half:]
        outside |= ((first < later.min(axis=(0, 1))) | (first > later.max(axis=(0, 1)))).any(axis=1)
    starts = rows[outside, 0][:MOST_STARTS]
    if not len(starts) or rows[:, half:].size < 50:
        return False
    later = rows[:, half:].ravel()
    chosen = np.r_[starts, later[np.linspace(0, len(later) - 1, LATER_DRAWS).astype(int)]]
    some = {name: value[chosen] for name, value in draws.items()}
    log_p = density.log_density(space.program.density(), {}, some, DEFAULT_MEMORY)
    at_start, typical = log_p[: len(starts)], log_p[len(starts) :]
    typical = typical[np.isfinite(typical)]
    return bool(
        len(typical) and at_start.min() < typical.min() - thresholds.WARM_UP_MARGIN - 2 * typical.std()
    )
