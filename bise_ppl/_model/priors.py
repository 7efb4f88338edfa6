"""A new prior for a site or for one of its elements. A `Delta` prior fixes the value."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.infer.reparam import LocScaleReparam, Reparam, TransformReparam

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import messages, private, settings, supports
from bise_ppl._model.messages import FIXED, Message
from bise_ppl._model.patched import Patched


def checked(name: str, prior: object) -> dist.Distribution:
    """The user's prior for `name`, if it is a distribution."""
    if not isinstance(prior, dist.Distribution):
        given = f"the class {prior.__name__}: call it" if isinstance(prior, type) else settings.show(prior)
        raise BiseError(f"the prior for {name!r} must be a NumPyro distribution, not {given}")
    return prior


def replace_whole(site: Message, prior: dist.Distribution) -> None:
    """Give a latent site another prior. A site that is fixed becomes deterministic."""
    fitted = _fitted(site, prior)
    if isinstance(supports.base(prior), dist.Delta):
        value = jnp.broadcast_to(_fixed_value(site, site["name"], prior), messages.shape_of(site))
        site.update({"type": "deterministic", "value": value, FIXED: ()})
    else:
        site["fn"] = _masked_like(site, fitted)


def reparameteriser_for(prior: dist.Distribution, old: Reparam) -> Reparam | None:
    """A reparameteriser that does for a new prior what `old` did for the model's own prior, or None."""
    family = supports.base(prior)
    if isinstance(family, dist.Delta):
        return None
    if isinstance(old, TransformReparam):
        return old if isinstance(family, dist.TransformedDistribution) else None
    if isinstance(old, LocScaleReparam):
        names = family.arg_constraints.keys()
        if not names >= {"loc", "scale"} or not supports.is_real(family.support):
            return None
        return LocScaleReparam(old.centered, sorted(names - {"loc", "scale"}))
    return old


def _fitted(site: Message, prior: dist.Distribution) -> dist.Distribution:
    """`prior`, expanded to the site's shape, and with at least as many event axes as the site has."""
    old, shape = site["fn"], site["fn"].shape()
    try:
        new = prior.expand(shape[: len(shape) - prior.event_dim])
    except ValueError:
        new = prior
    if new.shape() != shape:
        where = " at each step of its scan" if messages.is_stacked(site) else ""
        raise BiseError(
            f"the prior for {site['name']!r} has shape {prior.shape()}, but the site has shape {shape}{where}"
        )
    return new.to_event(max(old.event_dim - new.event_dim, 0))


def _masked_like(site: Message, new: dist.Distribution) -> dist.Distribution:
    """`new` under the site's array mask.

    A `mask(False)` is not carried over, because it is the flat prior that is being replaced.
    """
    mask = private.array_mask(site["fn"])
    if mask is not None and new.event_dim > site["fn"].event_dim:
        name = site["name"]
        raise BiseError(f"the site {name!r} is masked value by value, so its prior cannot be a joint one")
    return new if mask is None else new.mask(mask)


def _fixed_value(site: Message, name: str, delta: dist.Distribution) -> jax.Array:
    value, discrete = supports.base(delta).v, site["fn"].support.is_discrete
    if not is_traced(value) and (np.isnan(value).any() or (discrete and np.any(np.mod(value, 1)))):
        wanted = "a whole number" if discrete else "a number"
        raise BiseError(f"{name!r} must be fixed at {wanted}, not {settings.show(value)}")
    return jnp.asarray(value, int if discrete else float)


def replace_element(site: Message, name: str, prior: dist.Distribution) -> None:
    """Give one element of a latent site another prior.

    With a `Delta` prior, the model is given the fixed value. The element's draws stay in the density as an
    unused placeholder under its old prior, which integrates to one.
    """
    if site["type"] != "sample":
        raise BiseError(f"the site {site['name']!r} is fixed whole, so {name!r} cannot have a prior")
    old, whole, rest = site["fn"], site["name"], supports.by_element(site["fn"])
    if rest.event_dim or messages.missing_data(site) is not None:
        why = f"{type(rest).__name__} draws its values jointly" if rest.event_dim else "it has an obs_mask"
        raise BiseError(
            f"{name!r} cannot have a prior of its own, since {why}. Give one for all of {whole!r}"
        )
    if prior.shape():
        raise BiseError(
            f"the prior for the element {name!r} must be for one number, not of shape {prior.shape()}"
        )
    steps = (site[messages.STEPS],) if messages.is_stacked(site) else ()
    chosen = messages.element_mask(site, name, steps + messages.shape_of(site))
    on, proper = private.elements_on(old), not isinstance(rest, dist.ImproperUniform)
    if isinstance(supports.base(prior), dist.Delta):
        if site[messages.FLOW] or (site["scale"] is not None and not supports.is_real(old.support)):
            where = "inside scan or cond" if site[messages.FLOW] else "with bounds under a scale"
            raise BiseError(f"{name!r} is an element of a site {where}, so it can be fixed only with model=")
        site[FIXED] = (*site.get(FIXED, ()), (chosen, _fixed_value(site, name, prior)))
        if proper:
            return
        prior = dist.TransformedDistribution(
            dist.Normal().expand(rest.batch_shape), dist.biject_to(rest.support)
        )
    elif prior.support.is_discrete != old.support.is_discrete:
        raise BiseError(
            f"the prior for {name!r} and the rest of {whole!r} must be both discrete or both continuous"
        )
    here = messages.this_step(site, chosen)
    new = Patched(rest, prior, here)
    site["fn"] = (new if on is True else new.mask(on | here)).to_event(old.event_dim)
    site["kwargs"] = {**site["kwargs"], "sample_shape": ()}
