"""What a trace says about each site: its kind and shape, its log density, and its support."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import messages, parameters, private, supports, terms
from bise_ppl._model.messages import Message, Trace
from bise_ppl._model.patched import Patched
from bise_ppl._model.terms import log_prob

_REAL = (jnp.floating, jnp.integer, jnp.bool_)
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
_FINITE = (dist.CategoricalProbs, dist.CategoricalLogits, dist.BernoulliProbs, dist.BernoulliLogits)


@dataclass(frozen=True)
class Site:
    """A site of kind "latent", "observed", "factor", "deterministic", "enumerated" or "param".

    `plates` names each axis that a plate covers, and `support` is the kind of a latent site's support.
    A `backward` site is in a reverse `scan`. The samplers hold its steps last first, and where they hand
    them over like that its draws are `flipped`. A `Delta` has `fixed` all or some of a site's values. A site
    that a reparameteriser adds `stands_for` the one that it made deterministic. A mask or a scale may turn
    off some rows of a `masked` observed site.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: Any = None
    plates: tuple[str | None, ...] = ()
    support: str = ""
    discrete: bool = False
    enumerable: bool = False
    backward: bool = False
    flipped: bool = False
    fixed: bool = False
    stands_for: str = ""
    masked: bool = False

    def reorder(self, value: Any) -> Any:
        """A draw in the order of the model's trace, or the other way round."""
        return value[::-1] if self.flipped else value


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    return is_array and any(jnp.issubdtype(jnp.result_type(value), kind) for kind in _REAL)


def _plates(site: Message, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    frames = [frame for frame in site.get("cond_indep_stack", ()) if frame.dim is not None]
    # A deterministic site does not say how long its event is: take the shortest at which its plates fit.
    events = range(len(shape))
    for event in [site["fn"].event_dim, *events] if site["type"] == "sample" else events:
        axes = {len(shape) - event + frame.dim: frame for frame in frames}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            return tuple(axes[axis].name if axis in axes else None for axis in range(len(shape)))
    return (None,) * len(shape)


def _describe_sample(site: Message, replays: bool) -> Site:
    fn, value = site["fn"], site["value"]
    shape = jnp.shape(value)
    if site["is_observed"]:
        kind = "factor" if isinstance(supports.base(fn), dist.Unit) else "observed"
        masked = supports.is_masked(fn) or site["scale"] is not None
        return Site(kind, shape, None, _plates(site, shape), masked=masked)
    return Site(
        "latent",
        shape,
        jnp.result_type(value),
        _plates(site, shape),
        support=supports.describe(fn.support).kind,
        discrete=fn.support.is_discrete,
        enumerable=bool(fn.has_enumerate_support),
        backward=messages.is_backward(site),
        flipped=messages.is_backward(site) and not replays,
        fixed=messages.FIXED in site,
    )


def describe(trace: Trace, stand_ins: Mapping[str, str] | None = None) -> dict[str, Site]:
    """The model's own sites, in order. `stand_ins` gives what some of them stand for."""
    trace = {name: site for name, site in trace.items() if messages.MARK not in name}
    sites, replays = {}, private.replays(trace)
    for name, site in trace.items():
        value = site["value"]
        if site["type"] == "param":
            sites[name] = Site("param")
        elif site["type"] == "sample":
            sites[name] = replace(_describe_sample(site, replays), stands_for=(stand_ins or {}).get(name, ""))
        elif site["type"] == "deterministic" and _is_numeric(value):
            shape = jnp.shape(value)
            sites[name] = Site(
                "deterministic",
                shape,
                jnp.result_type(value),
                _plates(site, shape),
                fixed=messages.FIXED in site,
            )
    return sites


def _chances(fn: Any) -> Any:
    """The probability of each value, along a last axis. `log_prob` would clamp a probability of 0."""
    if isinstance(fn, dist.BernoulliLogits):
        return jax.nn.sigmoid(jnp.stack([-fn.logits, fn.logits], axis=-1).astype(float))
    if isinstance(fn, dist.BernoulliProbs):
        return jnp.stack([1 - fn.probs, fn.probs], axis=-1)
    return fn.probs


def _support(name: str, site: Message) -> Outputs:
    fn = site["fn"]
    kind, lower, upper = supports.support_of(fn, site["value"], messages.is_stacked(site))
    outputs = {
        ("lower", name): -np.inf if lower is None else lower,
        ("upper", name): np.inf if upper is None else upper,
    }
    if isinstance(supports.base(fn), _FINITE):
        outputs["possible", name] = _chances(supports.base(fn))
    if kind not in ("interval", "integer") and (leaves := jax.tree.leaves(fn.support)):
        outputs["form", name] = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
    return outputs


def _peaks(name: str, site: Site, traced: Message) -> Outputs:
    """The means of a mixture's components along a last axis, the narrowest first."""
    fn, stacked = supports.base(traced["fn"]), messages.is_stacked(traced)

    def means(fn: Any) -> Any:
        mean, variance = jnp.broadcast_arrays(fn.component_mean, fn.component_variance)
        mean = jnp.take_along_axis(mean, jnp.argsort(variance, axis=-1), axis=-1)
        return jnp.broadcast_to(mean, (*site.shape[stacked:], fn.mixture_size))

    while isinstance(fn, Patched):
        fn = fn.patch if isinstance(fn.patch, _MIXTURES) else fn.rest
    if isinstance(fn, _MIXTURES) and not fn.event_dim:
        # A model needs only `log_prob` of its priors, so moments that are missing or fail must not stop it.
        with suppress(Exception):
            return {("peaks", name): site.reorder((jax.vmap(means) if stacked else means)(fn))}
    return {}


def _room(name: str, site: Message, weights: Any) -> Outputs:
    """How near the data come to each computed bound. One that depends on latent sites bounds those."""
    value, arrays = site["value"], {}
    _, lower, upper = supports.support_of(site["fn"], value, messages.is_stacked(site))
    for role, sign, bound in (("room below", 1.0, lower), ("room above", -1.0, upper)):
        if is_traced(bound):
            room = jnp.where(
                terms.in_force(site, weights), sign * (jnp.asarray(value, float) - bound), jnp.inf
            )
            arrays[role, name] = jnp.min(room, initial=jnp.inf)
    return arrays


def _of_site(name: str, site: Site, traced: Message, weights: Any, plain: bool) -> Outputs:
    arrays: Outputs = {}
    if site.kind in ("latent", "deterministic"):
        arrays["value", name] = site.reorder(messages.shown_value(traced))
    if site.kind == "latent" and plain:
        arrays["term", name] = log_prob(traced, plain=True)
    if site.kind in ("latent", "observed", "factor") and not plain:
        arrays["elements", name], arrays["term", name] = terms.elements_and_rows(traced, weights)
        if counts := parameters.fractional_counts(traced["fn"]):
            arrays["counts", name] = sum(map(jnp.sum, counts))
    if site.kind == "latent" and site.fixed:
        chosen = np.any([mask for mask, _ in traced[messages.FIXED]], axis=0)
        alone = traced | {"fn": supports.by_element(traced["fn"])}
        arrays["extra", f"{name} (placeholders)"] = jnp.where(chosen, log_prob(alone, plain=True), 0.0)
    if site.kind == "observed":
        arrays["observed", name] = traced["value"]
        arrays |= {} if plain else _room(name, traced, weights)
    if site.kind == "latent":
        arrays |= _support(name, traced) | _peaks(name, site, traced)
    if site.kind in ("latent", "enumerated") and traced["type"] == "sample":
        missing = messages.missing_data(traced)
        arrays |= {} if missing is None else {("used", name): missing}
    return arrays


def outputs(
    trace: Trace, sites: dict[str, Site], weights: Mapping[str, Any] | None = None, *, plain: bool = False
) -> Outputs:
    """A trace as arrays, by role. With `plain`, the density is that of drawing the latent sites in turn.

    - `term`: a sample site's log density by row, and `elements` by element, with its `weights`.
    - `extra`: a part of the density that no power applies to.
    - `value`: a latent or deterministic site. `observed`: an observed one.
    - `lower`, `upper`: a latent site's bounds. `possible`: the chance of each of its values, if they are
      few. `form`: the parameters of a support that bounds do not describe.
    - `room below`, `room above`: the least distance from an observed site's data to a computed bound.
    - `counts`: reads the parameters that must be whole numbers, and are computed as floats.
    - `peaks`: where a latent site's prior may have a spike.
    - `used`: which values of an `obs_mask` site stand for missing data. The rest are placeholders.
    """
    arrays: Outputs = {}
    for name in (name for name in sites if name in trace):
        arrays |= _of_site(name, sites[name], trace[name], (weights or {}).get(name), plain)
    for name, factor in messages.marked(trace, "jacobian").items():
        if not plain and (factor["scale"] is not None or supports.is_masked(factor["fn"])):
            # The sampler's density has the handled Jacobian. Back in the site's own coordinates, one leaves.
            arrays["extra", f"{name} (Jacobian)"] = log_prob(factor) - supports.base(factor["fn"]).log_factor
    return {key: value if _is_numeric(value) else np.asarray(value) for key, value in arrays.items()}
