"""Which values of a latent site a prediction keeps from the draw, and how the others are drawn beside them.

A prediction may give a site another size, by adding groups, rows or steps. A value that stands for an old
group must keep its draw, and a value that stands for a new one must not take an old group's.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._errors import BiseError
from bise_ppl._model import private, resize, settings, supports
from bise_ppl._model.messages import Message, this_step
from bise_ppl._model.resize import Resize
from bise_ppl._model.settings import Settings
from bise_ppl._types import Array, Shape

NEW = -1


def match(
    name: str,
    had: Shape,
    has: Shape,
    old: Settings,
    new: Settings,
    *,
    outcomes: Collection[str] = (),
    steps: str = "",
) -> Resize:
    """Where the values of a site of shape `had` belong in the shape `has`.

    `old` and `new` are the settings of the fit and of the prediction, and `outcomes` names those that hold
    observed data. `steps` is the kind of `scan` that the site is in, if any. The first axis is then the
    scan's.
    """
    # A prediction may give dummy outcomes, just for their length. They identify rows only as a last resort.
    covariates = {key: value for key, value in settings.leaves(old) if key not in outcomes}
    if len(had) != len(has):
        raise BiseError(f"the latent site {name!r} would have shape {has}, but its draws have shape {had}")
    sources = []
    for axis, (before, after) in enumerate(zip(had, has, strict=True)):
        if axis == 0 and steps:
            # A reverse scan takes its first steps at the end of the axis.
            sources.append(_by_position(before, after, before - after if steps == "reverse scan" else 0))
        elif before == after:
            sources.append(np.arange(after))
        else:
            old_rows, new_rows = resize.data_rows(covariates, new, before, after)
            if not old_rows and after < before:
                old_rows, new_rows = resize.data_rows(old, new, before, after)
            sources.append(_by_data(name, old_rows, new_rows, before, after))
    return Resize(tuple(sources), had)


def _by_position(had: int, has: int, offset: int = 0) -> np.ndarray:
    source = np.arange(has) + offset
    return np.where((source >= 0) & (source < had), source, NEW)


def _by_data(name: str, old: Sequence[Hashable], new: Sequence[Hashable], had: int, has: int) -> np.ndarray:
    """For each new row of data, the index of the old row that it matches, or `NEW`.

    If there are no data to compare, rows are matched by position.
    """
    if new[:had] == old:
        return _by_position(had, has)
    places = defaultdict(list)
    for place, row in enumerate(old):
        places[row].append(place)
    source = np.array([places[row][0] if len(places.get(row, ())) == 1 else NEW for row in new], int)
    # The matches are trusted if the old rows are all distinct, or if nothing matched. A value that repeats
    # among the old rows, such as a treatment's 0 or 1, identifies no row.
    if len(places) == had or (source == NEW).all():
        return source
    # Some old rows repeat and some do not, so a single match may be an accident. Matches are accepted only if
    # one shift lines up the old rows with the new wherever both exist.
    first = int(np.argmax(source != NEW))
    shifted = _by_position(had, has, source[first] - first)
    pairs = [(old[place], row) for place, row in zip(shifted, new, strict=True) if place != NEW]
    if len(pairs) > 1 and all(one == other for one, other in pairs):
        return shifted
    raise BiseError(
        f"the data do not show which values of {name!r} are for old rows and which for new ones. Give all "
        f"the old rows, followed by the new. If all are new, add {name!r}: None"
    )


def is_extended(plan: Resize) -> bool:
    """Whether a site's last axis holds all of its old values, in order, before any new ones."""
    count = plan.old_shape[-1]
    return np.array_equal(plan.sources[-1][:count], np.arange(count))


def draw(site: Message, key: Array) -> Array:
    """Values of a site from its distribution, given the sites before it."""
    fn, name = site["fn"], site["name"]
    if isinstance(supports.base(fn), dist.ImproperUniform) or private.elements_on(fn) is False:
        raise BiseError(f"{name!r} needs new values, and its flat prior cannot be drawn from")
    try:
        return fn.sample(key, site["kwargs"]["sample_shape"])
    except NotImplementedError as error:
        kind = type(supports.base(fn)).__name__
        raise BiseError(f"{name!r} needs new values, and {kind} cannot be drawn from") from error


def complete(site: Message, plan: Resize, old: Array, fresh: Array) -> Array:
    """`old`, with its new places filled. `fresh` is a draw of the whole site that ignores the old values."""
    fn, is_new = supports.base(site["fn"]), this_step(site, plan.fresh)
    event = range(-fn.event_dim, 0)
    if all(len(plan.sources[axis]) == plan.old_shape[axis] for axis in event):
        return jnp.where(is_new, fresh, old)
    # The distribution draws old and new values jointly, so the new must be conditioned on the old.
    joint = f"{site['name']!r} changes size, and {type(fn).__name__} draws its values jointly"
    count, size = plan.old_shape[-1], len(plan.sources[-1])
    if not isinstance(fn, dist.GaussianRandomWalk | dist.MultivariateNormal):
        raise BiseError(f"{joint}. Only a GaussianRandomWalk or a MultivariateNormal can gain values")
    if not is_extended(plan):
        raise BiseError(f"{joint}. Give all the old rows, followed by the new")
    # Matheron's rule conditions the fresh draw on the old values. Take the gap between the old values and the
    # fresh ones in their places, and move the new values by their regression on that gap.
    gap = jnp.where(is_new, 0.0, old - fresh)[..., :count]
    if isinstance(fn, dist.GaussianRandomWalk):
        move = gap[..., -1:]
    else:
        lower = jnp.broadcast_to(fn.scale_tril, (*fresh.shape, size))[..., :count]
        whitened = jax.scipy.linalg.solve_triangular(lower[..., :count, :], gap[..., None], lower=True)
        move = (lower @ whitened)[..., 0]
    return jnp.where(is_new, fresh + move, old)
