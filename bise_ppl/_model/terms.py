"""A site's log density, element by element, with any weights on its rows and powers on its elements.

An element here is one independent factor of the density. A row is one event, which `to_event` may make of
several elements.
"""

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions.util import sum_rightmost

from bise_ppl._jaxpr.equations import trusting
from bise_ppl._model import messages, parameters, private, supports
from bise_ppl._model.messages import Message
from bise_ppl._model.patched import Patched
from bise_ppl._types import Array, Shape

_KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile, dist.Delta)


def bundled(site: Message) -> int:
    """How many of the elements' last axes `to_event` joins into one row."""
    return site["fn"].event_dim - supports.by_element(site["fn"]).event_dim


def element_shape(site: Message) -> Shape:
    """The shape of a traced site's elements."""
    fn, shape = supports.by_element(site["fn"]), jnp.shape(site["value"])
    expanded = [
        layer.shape()[: len(layer.shape()) - fn.event_dim]
        for layer in supports.layers(site["fn"])
        if isinstance(layer, dist.ExpandedDistribution)
    ]
    mask = jnp.shape(private.elements_on(site["fn"], fn.event_dim))
    return np.broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - fn.event_dim, 0)], mask, *expanded)


def _pad(array: Array | bool, axes: int) -> Array | bool:
    """`array` with more axes of length one at its end. A bool stays as it is."""
    return array if isinstance(array, bool) else jnp.reshape(array, jnp.shape(array) + (1,) * axes)


def _counted(site: Message, weights: Array | None) -> Array | bool:
    """The elements that no mask hides and no weight of 0 removes: a bool, or an array."""
    on = private.elements_on(site["fn"], supports.by_element(site["fn"]).event_dim)
    return on if weights is None or on is False else on & (weights > 0)


def in_force(site: Message, weights: Array | None = None) -> Array | bool:
    """Which values must lie in the support. Masked data need not, but masked latent values must."""
    if site["is_observed"] or messages.missing_data(site) is not None:
        return _pad(_counted(site, weights), supports.by_element(site["fn"]).event_dim)
    return True


def _is_smooth(fn: dist.Distribution) -> bool:
    """Whether a density is known to be smooth in its parameters inside its support."""
    return all(
        (type(part).__module__.startswith("numpyro.") or isinstance(part, Patched))
        and not isinstance(part, _KINKED)
        for part in parameters.parts(fn)
    )


def _where_counted(fn: dist.Distribution, value: Array, counted: Array | bool, shape: Shape) -> Array:
    """`fn.log_prob(value)` where it counts and 0 elsewhere, whatever the value there."""
    if counted is False:
        return jnp.zeros(shape)
    if counted is not True and not isinstance(fn, dist.Unit):
        # Values that do not count are replaced by valid ones. Otherwise they could give a NaN, which would
        # reach the gradient even though the density is discarded.
        value = jnp.where(_pad(counted, fn.event_dim), value, supports.stand_in(fn, value, shape))
    with trusting(_is_smooth(fn)):
        density = fn.log_prob(value)
    density = jnp.broadcast_to(density, np.broadcast_shapes(shape, jnp.shape(density)))
    return density if counted is True else jnp.where(counted, density, 0.0)


def _unscaled(site: Message, weights: Array | None) -> Array:
    """The weighted log density of each element, before any `scale`."""
    fn, value = supports.by_element(site["fn"]), jnp.asarray(site["value"])
    shape, counted = element_shape(site), _counted(site, weights)
    density = _where_counted(
        fn, value if site["is_observed"] else supports.onto_support(fn, value), counted, shape
    )
    if weights is not None:
        density = weights * density
    if isinstance(fn, dist.Unit):
        return density

    # These checks give a plain False where nothing can go wrong, and then add no steps to the graph.
    outside = supports.is_outside(fn, value, messages.is_stacked(site), in_force(site, weights))
    if outside is not False:
        density = jnp.where(outside, -jnp.inf, density)
    invalid = counted is not False and parameters.check(site["name"], fn, shape, masked=counted is not True)
    return density if invalid is False else jnp.where(invalid & counted, jnp.nan, density)


def elements_and_rows(site: Message, weights: Array | None = None) -> tuple[Array, Array]:
    """The log density of each element and of each row, times `weights` on the elements and any `scale`.

    It is `-inf` outside the support, and NaN at invalid parameters.
    """
    elements, axes = _unscaled(site, weights), bundled(site)
    rows = sum_rightmost(elements, axes) if axes else elements
    if site["scale"] is None:
        return elements, rows
    return _pad(site["scale"], axes) * elements, site["scale"] * rows


def multiplier(site: Message) -> Array:
    """What the model's masks and `scale` multiply a site's elements by. It broadcasts against them."""
    scale = 1.0 if site["scale"] is None else _pad(site["scale"], bundled(site))
    return jnp.where(_counted(site, None), scale, 0.0)


def log_prob(site: Message, *, plain: bool = False) -> Array:
    """A site's log density for each row.

    With `plain`, it is the density from which the site is drawn, which no `scale` or `mask` touches.
    """
    return elements_and_rows(site | {"fn": supports.base(site["fn"]), "scale": None} if plain else site)[1]


def at_any_value(site: Message) -> Array:
    """A site's log density at a value of zero, used only to see what its distribution depends on."""
    return log_prob(site | {"value": jnp.zeros(jnp.shape(site["value"]), jnp.result_type(site["value"]))})
