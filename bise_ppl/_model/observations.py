"""What a model's data and factors show when they are evaluated at made-up latent values.

The traced graph says which sites an array depends on. Only evaluating it shows which of its cells depend on
them.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._jaxpr.versions import outside_traces
from bise_ppl._model.sites import Site

# Made-up latent values have about these sizes. The first two lie inside most supports.
_SOME_SIZE, _OTHER_SIZE = 0.3, 0.6
_EXTREME_SIZES = (1e-3, 1e3, -1e3)
# A factor is searched for a peak at latent values of these sizes. Extra values lie just below 1, where the
# peak for a probability may be.
_SCANNED_SIZES = np.unique([*np.geomspace(1e-6, 1e9, 61), *(1 - np.geomspace(1e-4, 0.5, 12))])

Point = Mapping[str, ArrayLike]


def _made_up(graph: Graph, key: Key, size: float) -> dict[str, ArrayLike]:
    """Inputs for an output: unequal values of about `size` where they are continuous, and otherwise 0."""
    rng, inputs = np.random.default_rng(0), {name: graph.inputs[name] for name in sorted(graph.reads(key))}
    return {
        name: size * rng.uniform(0.8, 1.2, each.shape) if jnp.issubdtype(each.dtype, jnp.floating) else 0
        for name, each in inputs.items()
    }


def _at(graph: Graph, key: Key, points: Sequence[Point]) -> np.ndarray:
    """An output at each of `points`, along a first axis. Inputs that a point leaves out are made up."""
    constant = graph.constant(key)
    if constant is not None:
        return np.broadcast_to(constant, (len(points), *constant.shape))
    stacked = {}
    for name, default in _made_up(graph, key, _SOME_SIZE).items():
        shape, dtype = graph.inputs[name].shape, graph.inputs[name].dtype
        stacked[name] = np.array(
            [np.broadcast_to(point.get(name, default), shape) for point in points], dtype
        )
    at_each = jax.vmap(lambda inputs: graph.call(inputs, [key])[key], axis_size=len(points))
    # A program's parts may first be asked for while JAX is tracing some other function.
    with outside_traces():
        return np.asarray(compiled.call(at_each, stacked, x64=graph.x64))


def filled_by(
    graph: Graph, sites: Mapping[str, Site], name: str, latent: str, examples: Point, *, is_merged: bool
) -> np.ndarray:
    """The elements of the observed site `name` that hold values of the site `latent` in place of data.

    `is_merged` says that a `where`, a scatter or the like put the latent values among the data. Arithmetic
    can do that too, as in `y * mask + missing * (1 - mask)`, but it may only transform data, as in `y - b`.
    """
    site, source = sites[name], sites[latent]
    level = 1 if source.discrete else _OTHER_SIZE
    before, after = _at(graph, ("observed", name), [examples, {**examples, latent: level}])
    moved = (before != after) & ~(np.isnan(before) & np.isnan(after))
    if not is_merged and moved.any():
        # The cells that changed count as filled in two cases. Either they hold no data, which shows in their
        # being all equal when the latent values are. Or each can have its own latent value with a flat prior,
        # and so says nothing about the model.
        held = after[moved]
        hold_no_data = np.all(held == held[0]) if held.size > 1 else np.isclose(held[0], level)
        have_own_values = source.flat and held.size <= np.prod(source.shape)
        moved &= not moved.all() and bool(hold_no_data or have_own_values)
    # Values that are drawn jointly make one element, which is no datum if any of its values is imputed.
    return np.broadcast_to(moved.any(axis=tuple(range(-site.joint_axes, 0))), site.elements)


def has_peak(graph: Graph, factor: str, latent: str, examples: Point) -> bool:
    """Whether a factor rises and then falls, as the values of `latent` move from 0 in either direction."""
    points = [{**examples, latent: size} for size in (*_SCANNED_SIZES, *-_SCANNED_SIZES)]
    terms = _at(graph, ("log factor", factor), points).reshape(2, len(_SCANNED_SIZES), -1)
    finite = np.isfinite(terms).all(axis=-1)
    sides = [side[kept].sum(axis=-1, dtype=float) for side, kept in zip(terms, finite, strict=True)]
    peaks_and_ends = [(side.max(), max(side[0], side[-1])) for side in sides if len(side)]
    return any(not np.isclose(peak, end, rtol=1e-5, atol=1e-3) for peak, end in peaks_and_ends)


def is_never_negative(graph: Graph, factor: str, examples: Point) -> bool:
    """Whether a factor is never negative, and sometimes positive, at a few made-up latent values.

    It may then be minus the log of a probability, as the normalising term of a truncated density is.
    """
    key = "log factor", factor
    points = [{**_made_up(graph, key, size), **examples} for size in (_SOME_SIZE, *_EXTREME_SIZES)]
    values = _at(graph, key, points)
    return bool((values > 0).any() and not (values < 0).any())


def value_of(graph: Graph, key: Key, examples: Point) -> np.ndarray:
    """An output that depends on no latent value."""
    return _at(graph, key, [examples])[0]


def multipliers(graph: Graph, name: str, site: Site) -> np.ndarray:
    """The number that multiplies each element's log density: its `scale`, or 0 if masked or imputed."""
    key = "multiplier", name
    # A mask that depends on latent values does not hide an element at every draw, so it is ignored.
    is_known = key in graph.ids and not graph.depends_on(key)
    found = np.broadcast_to(value_of(graph, key, {}) if is_known else 1.0, site.elements)
    key = "log factor", name
    if key in graph.ids and found.size > 1 and graph.depends_on(key):
        # A user may mask rows of a factor by setting their terms to 0. An unmasked row's term can also round
        # to 0, so a row counts as masked only if it stays 0 at very small and very large latent values.
        is_zero = _at(graph, key, [{}])[0] == 0
        for size in _EXTREME_SIZES if is_zero.any() else ():
            is_zero &= ~(np.abs(_at(graph, key, [_made_up(graph, key, size)])[0]) > 0)
        found = np.where(is_zero, 0.0, found)
    return found
