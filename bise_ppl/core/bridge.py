"""A density's normalising constant from its draws, by bridge sampling (Meng and Wong, 1996).

That is the pool's own equations for two members, one of which is a proposal with a known constant. The
proposal is fitted to one half of the draws, and the other half is scored. The halves do not then swap
roles: the two estimates would share most of their error, and their mean would look better than it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bise_ppl.core.batches import FEWEST_BATCHES, Batches, Layout
from bise_ppl.core.normalizers import bennett
from bise_ppl.core.proposal import Frequencies, WarpedNormal

# The proposal draws in rounds of as many points as are scored, until the overlap is ample. More rounds help
# less and less, since the scored draws stay as many.
FEWEST_ROUNDS, MOST_ROUNDS = 2, 16
AMPLE_OVERLAP = 200.0

# From continuous points `(point, coordinate)` and discrete ones to the unnormalised log density.
LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Bridge(NamedTuple):
    """A log constant, its standard error, and the effective number of draws on which those rest."""

    value: float
    mcse: float
    overlap: float


def solve(at_draws: np.ndarray, at_proposals: np.ndarray, layout: Layout, r_eff: float) -> Bridge:
    """The optimal bridge, from `log(density / proposal)` at draws laid out as `layout` and at proposals."""
    # Dependent draws count by their effective number.
    root = bennett(at_proposals, at_draws, second_weights=r_eff)
    if np.isnan(root):
        return Bridge(np.nan, np.nan, 0.0)
    log_z = root + np.log(len(at_draws) * r_eff / len(at_proposals))
    # Each point's chance of having come from the other density.
    draws, proposals = expit(root - at_draws), expit(at_proposals - root)
    if not draws.any() or not proposals.any():
        return Bridge(log_z, np.inf, 0.0)
    draws, proposals = draws / draws.sum(), proposals / proposals.sum()
    # The relative errors of the two means add in squares (Frühwirth-Schnatter, 2004).
    batches = Batches([layout])
    from_draws = batches.error(np.bincount(batches.of_draw, draws))
    from_proposals = np.sqrt(len(proposals) * proposals.var())
    overlap = min(r_eff / (draws @ draws), 1 / (proposals @ proposals))
    return Bridge(log_z, float(np.hypot(from_draws, from_proposals)), float(overlap))


def _halves(layout: Layout) -> tuple[np.ndarray, Layout]:
    """Which draws the proposal is fitted to, and the layout of the rest."""
    chain, step = np.divmod(np.arange(layout.chains * layout.length), layout.length)
    # The two halves of a short chain depend on each other, so many chains are shared out whole.
    if layout.chains >= FEWEST_BATCHES * 2 and not layout.coupled:
        return chain < layout.chains // 2, layout._replace(chains=layout.chains - layout.chains // 2)
    return step < layout.length // 2, layout._replace(length=layout.length - layout.length // 2)


def log_constant(
    log_density: LogDensity,
    continuous: np.ndarray,
    discrete: np.ndarray,
    layout: Layout,
    r_eff: float,
    rng: np.random.Generator,
) -> Bridge:
    """The log constant of `log_density`, from its draws `(draw, coordinate)`, chain after chain."""
    early, scored = _halves(layout)
    # Such coordinates as the placeholders of `obs_mask` never move, and are no part of the integral.
    moving, count = np.ptp(continuous[early], axis=0) > 0, int(np.sum(~early))
    normal, frequencies = WarpedNormal.fit(continuous[early][:, moving]), Frequencies(discrete[early])

    def log_ratio(points: np.ndarray, values: np.ndarray) -> np.ndarray:
        whole = continuous[~early]
        whole[:, moving] = points
        level, log_proposal = log_density(whole, values), normal.log_density(points)
        log_proposal += frequencies.log_density(values)
        return np.subtract(level, log_proposal, out=np.full(count, -np.inf), where=level > -np.inf)

    at_draws, at_proposals = log_ratio(continuous[~early][:, moving], discrete[~early]), np.zeros(0)
    for rounds in range(1, MOST_ROUNDS + 1):
        at_proposals = np.r_[
            at_proposals, log_ratio(normal.sample(count, rng), frequencies.sample(count, rng))
        ]
        bridge = solve(at_draws, at_proposals, scored, r_eff)
        if rounds >= FEWEST_ROUNDS and bridge.overlap >= AMPLE_OVERLAP:
            break
    return bridge
