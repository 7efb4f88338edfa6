"""Inline settings, such as "tau.scale": parameters of a site's distribution written as constants."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist

from bise_ppl._errors import BiseError, RequestError, unknown_name
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import families, messages, settings, supports
from bise_ppl._model.families import Parameter
from bise_ppl._model.messages import Trace
from bise_ppl._model.settings import Settings
from bise_ppl._types import Array

# The role of the graph's outputs that hold parameters as the model writes them.
WRITTEN = "written"


def parameters(site: str, fn: dist.Distribution) -> dict[str, Parameter]:
    """A site's parameters, by the names of their inline settings.

    `obs_mask` splits a site into an observed and an unobserved half. Both get the original site's names.
    """
    if supports.is_masked(fn):
        site = site.removesuffix("_unobserved").removesuffix("_observed")
    return {f"{site}.{name}": parameter for name, parameter in families.parameters(fn).items()}


def _as_numbers(name: str, given: object, old: Array | float) -> Array:
    value = given if is_traced(given) else np.asarray(settings.unlabelled(given))
    assert isinstance(value, Array)
    if value.dtype.kind not in "fiu":
        raise BiseError(f"{name!r} must be a number or an array of numbers, not {settings.show(given)}")
    # A `total_count` must stay an integer. Any other parameter is made a float, even if the model wrote it as
    # an integer, as in `Normal(0, 5)`.
    is_count = name.endswith("total_count") and jnp.issubdtype(jnp.result_type(old), jnp.integer)
    return value if is_count else value * 1.0


def applied(site: str, fn: dist.Distribution, values: Settings) -> dist.Distribution:
    """A site's distribution, changed by the inline settings in `values` that name this site."""
    own = {name: each for name, each in parameters(site, fn).items() if name in values}
    if not own:
        return fn
    numbers = {each.path: _as_numbers(name, values[name], each.value) for name, each in own.items()}
    shown = ", ".join(f"{name!r} = {settings.show(value)}" for name, value in values.items() if name in own)
    misfit = f"{shown} does not suit the site {site!r}, of shape {fn.shape()}"
    try:
        changed = families.rebuilt(fn, numbers)
    except (TypeError, ValueError) as error:
        raise BiseError(f"{misfit}: {error}") from error
    if changed.shape() != fn.shape():
        raise BiseError(misfit)
    return changed


class Seen(NamedTuple):
    """A `parameter` of the distribution `fn` of a `site`."""

    site: str
    fn: dist.Distribution
    parameter: Parameter


@dataclass
class Watcher:
    """Records the parameters of each site as the model writes them, during one pass of the model.

    `wanted` names the inline settings to output and check. With None, all are output and none is checked.
    """

    wanted: Collection[str] | None = None
    # This holds every parameter that the pass has met so far, under the name of its setting.
    seen: dict[str, Seen] = field(default_factory=dict)

    def __call__(self, site: str, fn: dist.Distribution) -> None:
        for name, parameter in parameters(site, fn).items():
            self.seen[name] = Seen(site, fn, parameter)
            if is_traced(parameter.value) and (self.wanted is None or name in self.wanted):
                # A traced value can leave a `scan` only as a site, so the parameter is recorded as a
                # deterministic site. The record's name includes the site's, because the two halves of an
                # `obs_mask` share their settings' names and each needs its own record.
                numpyro.deterministic(messages.mark(WRITTEN, f"{site}\n{name}"), parameter.value)

    def outputs(self, trace: Trace) -> Outputs:
        """The wanted parameters that the model computes. The others are plain numbers in `seen`."""
        marked = messages.marked(trace, WRITTEN)
        return {(WRITTEN, name.rpartition("\n")[2]): site["value"] for name, site in marked.items()}

    def check(self, graph: Graph, latent_inputs: Collection[str], others: Collection[str]) -> None:
        """Refuse a wanted name that is not a parameter, or that depends on a latent value.

        `others` are the model's arguments, which the error may suggest.
        """
        for name in self.wanted or ():
            if name not in self.seen:
                raise unknown_name("setting", name, [*others, *self.seen])
            if (WRITTEN, name) in graph.ids and not graph.depends_on((WRITTEN, name)).isdisjoint(
                latent_inputs
            ):
                raise not_constant(name, self.seen[name].site)


def not_constant(name: str, site: str) -> RequestError:
    """The error for a parameter that depends on a latent value."""
    return RequestError(
        f"{name!r} depends on a latent value, so it is no setting. Change the prior of the site that it "
        f"depends on, or replace the whole distribution with priors={{{site!r}: ...}} or model=."
    )
