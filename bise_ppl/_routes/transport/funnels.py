"""Chains in a centred hierarchy, moved to coordinates in which it has no funnel.

Chains seldom enter a funnel's narrow neck, and may never diverge, so they can miss mass and show no sign of
it. We therefore decide from the model, and not from the chains' diagnostics, whether a neck may hold mass.
`recentre` decides from the priors of scalar hierarchies, and handles any number of scales and targets at
once. `widen` handles any other funnel, one scale at a time, after `necks` has found it in the log density.
"""

from dataclasses import replace

import numpy as np
from scipy.interpolate import make_interp_spline

from bise_ppl import _thresholds as thresholds
from bise_ppl._model import recentred
from bise_ppl._model.potential import Potential
from bise_ppl._model.recentred import PSEUDO_DATA, Priors, Recentred, Taper, Widened
from bise_ppl._model.space import Space
from bise_ppl._routes.transport import search, warmup
from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl._routes.transport.necks import Funnel
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl.core import fisher, hmc

# A latent value is an outlier under a heavy-tailed prior if its data put it this many sds from the prior's
# location. The new coordinates assume that a narrower prior pulls a value in, which is false for an outlier,
# so an outlier keeps its original coordinate. The number is a judgement.
_OUTLIER = 4.0
# The table that `_taper` makes always has this length, so that the targets of a block compile only once.
_TABLE_ROWS = 64


def _pseudo_data(points: np.ndarray, gradients: np.ndarray, priors: Priors) -> np.ndarray:
    """Approximate each coordinate's likelihood by one normal observation `y` with precision `h`.

    The result is `(target, coordinate, 3)`. It holds `(1, h, h y)` for a coordinate that lies in a funnel and
    is to be recentred, and `(0, 1, 0)` for any other.
    """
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
    """Whether `recentre` would change each target, given its `points` `(target, point, coordinate)`."""
    if not recentred.hierarchical_sites(posteriors.space.program):
        return np.zeros(len(points), bool)
    priors = recentred.priors_at(posteriors.space, points, posteriors.memory)
    return _pseudo_data(points, posteriors.potential.at(points)[1], priors)[..., 0].any(axis=1)


def _scales(points: np.ndarray, priors: Priors, groups: list[np.ndarray]) -> np.ndarray:
    """Find the coordinate that acts as the scale of each group of coordinates, `(target, group)`.

    It is the one most correlated with the log precision of the group's prior.
    """
    centred = points - points.mean(axis=1, keepdims=True)
    log_precision = np.stack([np.log(priors.precision[..., group]).mean(axis=-1) for group in groups], axis=1)
    slopes = np.abs(log_precision @ centred) / fisher.spread_of(centred)[:, None]
    return np.nan_to_num(slopes).argmax(axis=-1)


def _restarted(
    posteriors: Posteriors, chains: Chains, potential: Potential, points: np.ndarray, scales: np.ndarray
) -> Chains | None:
    """Restart `chains` under another potential, at the last of `points` that have a positive density.

    Returns None if some target has no such point.
    """
    state = hmc.state_at(potential, points)
    usable = state.log_density > -np.inf
    if not usable.any(axis=1).all():
        return None
    count = points.shape[1]
    latest = state.of_chains(count - 1 - search.repeated(usable[:, ::-1], count))
    moved = warmup.at_first_of(latest, latest, chains.rows, potential, posteriors)
    return replace(moved, gradients=chains.gradients + count, scales=scales)


def recentre(posteriors: Posteriors, chains: Chains, history: History) -> tuple[Space, Chains | None]:
    """The space in which the model's scalar hierarchies have no funnel, and the chains restarted in it.

    If no target has such a funnel, the space is the old one and there are no new chains.
    """
    space = posteriors.space
    if not recentred.hierarchical_sites(space.program):
        return space, None
    points, gradients = (cloud.astype(float) for cloud in history.cloud())
    priors = recentred.priors_at(space, points, posteriors.memory)
    pseudo_data = _pseudo_data(points, gradients, priors)
    is_changed = pseudo_data[..., 0].any(axis=0)
    changed = {name: own[is_changed[own]] for name, own in space.coordinates.items() if is_changed[own].any()}
    if not changed:
        return space, None
    new_space = Recentred(space, list(changed))
    potential = chains.potential.over(new_space, {PSEUDO_DATA: pseudo_data})
    scales = _scales(points, priors, [changed[name] for name in sorted(changed)])
    new_points = recentred.recentre(points, priors, pseudo_data[:, None])
    moved = _restarted(posteriors, chains, potential, new_points, scales)
    return space if moved is None else new_space, moved


def _taper(funnel: Funnel) -> Taper:
    """Tabulate the mean and widths of one target's funnel along its scale, from the wide end to the neck."""
    mouth, neck = ([section for _, section, *_ in funnel.descend(sign)] for sign in (-1, 1))
    sections = [each for each in [*mouth[::-1], funnel.centre, *neck] if each.log_mass[0] > -np.inf]
    means, roots, _ = (np.concatenate(field) for field in zip(*sections, strict=True))
    # A section is the normal that `necks` fits at one value of the scale. We choose axes along which the
    # central section and the narrowest are both uncorrelated. If the true sections are normal, the other
    # sections are uncorrelated along these axes too.
    centre = funnel.centre.root[0]
    axes = np.linalg.svd(roots[-1] @ np.linalg.inv(centre)).Vh @ centre
    log_widths = -np.log(np.linalg.norm(axes @ np.linalg.inv(roots), axis=-1))
    first, last = means[[0, -1], funnel.scale].tolist()
    positions = (means[:, funnel.scale] - first) / (last - first)
    rows = np.stack([means[:, funnel.fitted], log_widths])
    tables = make_interp_spline(positions, rows, k=1, axis=1)(np.linspace(0, 1, _TABLE_ROWS))
    return Taper(
        funnel.scale, funnel.fitted, first, last, funnel.centre.mean[0, funnel.fitted], axes, *tables
    )


def widen(
    posteriors: Posteriors, space: Space, chains: Chains, history: History, funnel: Funnel
) -> tuple[Space, Chains | None]:
    """The space in which one target's `funnel` has no neck, and the chains restarted there.

    The chains are None if none of their points has a positive density in the new space.
    """
    new_space = Widened(space, _taper(funnel))
    # In the bulk of the posterior the new coordinates are close to the old, so the old points serve as
    # starts.
    scales = np.c_[chains.scales, [funnel.scale]]
    potential = chains.potential.over(new_space, {})
    return new_space, _restarted(posteriors, chains, potential, history.cloud()[0], scales)
