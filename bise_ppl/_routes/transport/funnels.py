"""Chains in a centred hierarchy, moved to coordinates in which it has no funnel.

Chains seldom enter a funnel's neck, and need not diverge at its mouth, so they can miss mass and show no sign
of it. Whether a neck may hold mass is therefore read from the model, and not from how the chains fare.
"""

from dataclasses import replace

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model import recentred
from bise_ppl._model.recentred import PSEUDO_DATA, Priors, Recentred
from bise_ppl._routes.transport import search, starting, warmup
from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl.core import fisher, hmc

# A latent value is an outlier under a heavy-tailed prior if its data put it this many sds from the prior's
# location. The new coordinates assume that a narrower prior pulls a value in, which is false for an outlier,
# so an outlier keeps its original coordinate. The number is a judgement.
_OUTLIER = 4.0


def _pseudo_data(points: np.ndarray, gradients: np.ndarray, priors: Priors) -> np.ndarray:
    """`PSEUDO_DATA` for each target, with a coordinate marked as changed if it lies in a funnel."""
    rest = gradients - priors.gradient
    spread, pull = map(fisher.spread_of, fisher.tamed(points, rest))
    # Without its prior, a value's gradient is about `h (y - value)`, as if the data were one normal
    # observation `y` with precision `h`. So `h` is the spread of that gradient over the spread of the value.
    data_precision = pull / spread
    data_sum = data_precision * points.mean(axis=1) + rest.mean(axis=1)

    prior_share = np.mean(priors.precision / (priors.precision + data_precision[:, None]), axis=1)
    scale_varies = np.log(priors.precision).std(axis=1) / 2 > thresholds.FUNNEL_SCALE_SD
    distance = data_sum / data_precision - priors.location.mean(axis=1)
    variance = np.mean(1 / priors.precision, axis=1) + 1 / data_precision + priors.location.var(axis=1)
    changed = scale_varies & (prior_share > thresholds.FUNNEL_PRIOR_SHARE) & np.isfinite(data_sum)
    changed &= ~(distance**2 > _OUTLIER**2 * variance)
    return np.where(
        changed[..., None], np.stack([changed, data_precision, data_sum], axis=-1), [0.0, 1.0, 0.0]
    )


def are_funnels(posteriors: Posteriors, points: np.ndarray) -> np.ndarray:
    """Whether each target has a funnel, given equally weighted `points` `(target, point, coordinate)`."""
    if not recentred.hierarchical_sites(posteriors.space.program):
        return np.zeros(len(points), bool)
    priors = recentred.priors_at(posteriors.space, points, posteriors.memory)
    return _pseudo_data(points, posteriors.potential.at(points)[1], priors)[..., 0].any(axis=1)


def _scales(points: np.ndarray, priors: Priors, groups: list[np.ndarray]) -> np.ndarray:
    """For each target and each group of coordinates, the coordinate that its prior's scale follows most."""
    centred = points - points.mean(axis=1, keepdims=True)
    log_precision = np.stack([np.log(priors.precision[..., group]).mean(axis=-1) for group in groups], axis=1)
    slopes = np.abs(log_precision @ centred) / fisher.spread_of(centred)[:, None]
    return np.nan_to_num(slopes).argmax(axis=-1)


def straightened(posteriors: Posteriors, chains: Chains, history: History) -> tuple[Recentred, Chains] | None:
    """The chains in new coordinates, where they must settle again. None if no target has a funnel."""
    space = posteriors.space
    if not recentred.hierarchical_sites(space.program):
        return None
    points, gradients = (cloud.astype(float) for cloud in history.cloud())
    priors = recentred.priors_at(space, points, posteriors.memory)
    pseudo_data = _pseudo_data(points, gradients, priors)
    changed = np.flatnonzero(pseudo_data[..., 0].any(axis=0))
    if not len(changed):
        return None
    sites = np.array([starting.site_at(space, int(coordinate)) for coordinate in changed])
    new_space = Recentred(space, sites.tolist())
    potential = chains.potential.over(new_space, {PSEUDO_DATA: pseudo_data})
    state = hmc.state_at(potential, recentred.recentre(points, priors, pseudo_data[:, None]))
    usable = state.log_density > -np.inf
    if not usable.any(axis=1).all():
        return None
    # The points are put in reverse order, latest first, so that the chains continue from where they are now.
    latest = state.of_chains(usable.shape[1] - 1 - search.repeated(usable[:, ::-1], usable.shape[1]))
    moved = warmup.at_first_of(latest, latest, chains.rows, potential, posteriors)
    scales = _scales(points, priors, [changed[sites == site] for site in np.unique(sites)])
    return new_space, replace(moved, gradients=chains.gradients + usable.shape[1], scales=scales)
