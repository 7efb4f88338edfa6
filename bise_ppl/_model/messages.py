"""Helpers that read a site's NumPyro message, and the keys and sites that this package adds to a trace."""

import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model import elements, private
from bise_ppl._model.private import Message
from bise_ppl._types import Array, Shape

Trace = dict[str, Message]

# The name of every site that this package adds contains this character. It need not come first, because a
# `scope` may put its prefix in front.
MARK = "\0"
# We add these two keys to a sample site's message. `FLOW` holds its `private.flow_kind`, or "" outside
# control flow. `STEPS` holds the length of the `scan` that the site is in.
FLOW, STEPS = "\0flow", "\0steps"
# We add this key to a site that a `Delta` prior fixes. It holds a mask and a value for each element that is
# fixed individually.
FIXED = "\0fixed"
# We add this key to an observed site whose `scan` runs on past the data, and so draws the later steps.
FORECAST = "\0forecast"


def shape_of(site: Message) -> Shape:
    """The shape that a sample site's value must have."""
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def is_stacked(site: Message) -> bool:
    """Whether a traced site came out of `scan`, with a first axis for the steps."""
    return site.get(FLOW, "").endswith("scan")


def is_backward(site: Message) -> bool:
    """Whether a site is in a `scan` with `reverse=True`."""
    return site.get(FLOW) == "reverse scan"


def this_step(site: Message, stacked: Array) -> Array:
    """The current step's entry of `stacked`, whose first axis is the steps. Outside `scan`, all of it."""
    step = private.scan_step(site)
    if step is None:
        return stacked
    return jnp.asarray(stacked)[len(stacked) - 1 - step if is_backward(site) else step]


def any_value(site: Message) -> Array:
    """A value in the site's support, for when only shapes matter."""
    support, shape = site["fn"].support, shape_of(site)
    dtype = int if support.is_discrete else float
    # `feasible_like` can return the dtype of the support's bounds. Those are often written as integers, even
    # for a continuous site, so the result is cast.
    return jnp.asarray(support.feasible_like(jnp.zeros(shape, dtype)), dtype)


def missing_data(site: Message) -> Array | None:
    """For the latent half of an `obs_mask` site, which events are missing data. None for any other site."""
    return private.array_mask(site["fn"]) if site["name"].endswith("_unobserved") else None


def without_placeholders(site: Message, value: Array) -> Array:
    """`value`, with the placeholders of an `obs_mask` site replaced by values inside its current support.

    The placeholders are its latent values at the observed positions, which the model does not use.
    """
    if missing_data(site) is None:
        return value
    return jnp.where(private.elements_on(site["fn"]), value, any_value(site))


def marked(trace: Trace, role: str) -> Trace:
    """The sites that were added with the name `mark(role, name)`, by that `name`."""
    parts = ((name.split(MARK), site) for name, site in trace.items())
    return {name[2]: site for name, site in parts if len(name) == 3 and name[1] == role}


def mark(role: str, name: str) -> str:
    """The name for an extra site that records the `role` of the site `name`.

    As a site, the record passes through the model's handlers and out of `scan`.
    """
    return MARK.join(["", role, name])


def element_mask(site: Message, name: str, shape: Shape) -> np.ndarray:
    """A mask of `shape` that is true only at the site's element `name`, such as "b[1]"."""
    if is_backward(site):
        raise BiseError(f"{name!r} is in a reverse scan, whose order is ambiguous. Use a setting, or model=")
    chosen = np.zeros(shape, bool)
    chosen[elements.position(name, chosen)] = True
    return chosen


def shown_value(site: Message) -> Array:
    """A site's value as the model sees it, with each element that a `Delta` fixes at its fixed value."""
    value = site["value"]
    for chosen, fixed in site.get(FIXED, ()):
        value = jnp.where(chosen, fixed, value)
    return value
