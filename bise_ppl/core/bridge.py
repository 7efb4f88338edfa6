"""A density's normalising constant from its draws, by bridge sampling (Meng and Wong, 1996).

This solves the equations of `normalizers` for two densities, one of which is a proposal with a known
constant. The proposal is fitted to one half of the draws, and the other half is scored: it enters the
estimate. The halves do not then swap roles: the two estimates would share most of their error, and their mean
would look better than it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bise_ppl.core.batches import FEWEST_BATCHES, Batches, Layout
from bise_ppl.core.normalizers import bennett
from bise_ppl.core.proposal import Frequencies, WarpedNormal

# Points are drawn from the proposal in rounds, each as large as the scored half of the posterior draws, until
# the estimate rests on `AMPLE_OVERLAP` effective draws. Further rounds help less and less, because the number
# of posterior draws stays fixed.
FEWEST_ROUNDS, MOST_ROUNDS = 2, 16
# With this many effective draws, the log constant has an error of about 0.1 nats, which is small beside any
# decisive Bayes factor.
AMPLE_OVERLAP = 200.0
# The proposal is fitted to at least this many draws, because its fit holds out a quarter of them and must
# estimate a spread from the rest.
_FEWEST_FITTED = 8

# A function that takes the points' continuous coordinates `(point, coordinate)` and their discrete
# coordinates, and returns the unnormalised log density.
LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Bridge(NamedTuple):
    """A log constant, its standard error, and the effective number of draws behind them (`overlap`)."""

    value: float
    mcse: float
    overlap: float


def solve(at_draws: np.ndarray, at_proposals: np.ndarray, layout: Layout, r_eff: float) -> Bridge:
    """The optimal bridge estimate, from `log(density / proposal)` at posterior draws and proposal points.

    `layout` and `r_eff` describe the posterior draws.
    """
    # The posterior draws are autocorrelated, so each is weighted by `r_eff`, the effective size per draw.
    root = bennett(at_proposals, at_draws, second_weights=r_eff)
    if np.isnan(root):
        return Bridge(np.nan, np.nan, 0.0)
    log_z = root + np.log(len(at_draws) * r_eff / len(at_proposals))
    # These are the probabilities that a posterior draw came from the proposal, and that a proposal point came
    # from the posterior. The estimate is a ratio of the means of these two sets of probabilities.
    draws, proposals = expit(root - at_draws), expit(at_proposals - root)
    if not draws.any() or not proposals.any():
        return Bridge(log_z, np.inf, 0.0)
    draws, proposals = draws / draws.sum(), proposals / proposals.sum()
    # The two means are independent, so their squared relative errors add up (Frühwirth-Schnatter, 2004).
    batches = Batches([layout])
    from_draws = batches.error(np.bincount(batches.of_draw, draws))
    from_proposals = np.sqrt(len(proposals) * proposals.var())
    overlap = min(r_eff / (draws @ draws), 1 / (proposals @ proposals))
    return Bridge(log_z, float(np.hypot(from_draws, from_proposals)), float(overlap))


def _halves(layout: Layout) -> tuple[np.ndarray, Layout]:
    """Which draws the proposal is fitted to, and the layout of the rest."""
    chain, step = np.divmod(np.arange(layout.chains * layout.length), layout.length)
    # The two halves of a short chain are correlated. So where there are many independent chains, the proposal
    # is fitted to half of the chains, and not to the first half of each chain.
    if layout.chains >= FEWEST_BATCHES * 2 and not layout.coupled:
        return chain < layout.chains // 2, layout._replace(chains=layout.chains - layout.chains // 2)
    return step < layout.length // 2, layout._replace(length=layout.length - layout.length // 2)


def log_constant(
    log_density: LogDensity,
    continuous: np.ndarray,
    discrete: np.ndarray,
    usable: np.ndarray,
    layout: Layout,
    r_eff: float,
    rng: np.random.Generator,
) -> Bridge:
    """The log constant of a density, from its draws `(draw, coordinate)`, chain after chain.

    The bridge may be confined to a region. Draws outside it are not `usable`, and `log_density` is `-inf`
    there. The constant is still that of the whole density, since those draws count in the denominator.
    """
    if layout.position is not None:
        # Resampling may have scattered copies of a draw through the run. They are put side by side, so that
        # the same draw is not used both to fit the proposal and to score it.
        order, layout = np.argsort(layout.position), layout._replace(position=None)
        continuous, discrete, usable = continuous[order], discrete[order], usable[order]
    early, scored = _halves(layout)
    fitted, late = early & usable, ~early
    if fitted.sum() < _FEWEST_FITTED:
        return Bridge(np.nan, np.nan, 0.0)
    # Coordinates that are constant across draws, such as the placeholders of `obs_mask`, are left out of the
    # integral.
    moving = np.ptp(continuous[fitted], axis=0) > 0
    normal = WarpedNormal.fit(continuous[fitted][:, moving])
    frequencies = Frequencies(discrete[fitted])
    count = int(late.sum())

    def log_ratio(points: np.ndarray, values: np.ndarray) -> np.ndarray:
        whole = continuous[late]
        whole[:, moving] = points
        level = log_density(whole, values)
        log_proposal = normal.log_density(points) + frequencies.log_density(values)
        return np.subtract(level, log_proposal, out=np.full(count, -np.inf), where=level > -np.inf)

    at_draws = np.where(usable[late], log_ratio(continuous[late][:, moving], discrete[late]), np.inf)
    at_proposals = np.zeros(0)
    for rounds in range(1, MOST_ROUNDS + 1):
        more = log_ratio(normal.sample(count, rng), frequencies.sample(count, rng))
        at_proposals = np.concatenate([at_proposals, more])
        bridge = solve(at_draws, at_proposals, scored, r_eff)
        if rounds >= FEWEST_ROUNDS and bridge.overlap >= AMPLE_OVERLAP:
            break
    return bridge
