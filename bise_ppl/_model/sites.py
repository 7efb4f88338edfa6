"""What a trace says about each site: its kind and shape, its log density, and its support."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._model import execute, private, supports
from bise_ppl._model.execute import Message, Trace
from bise_ppl._model.graph import Outputs

# The log probability under which a discrete value is impossible. NumPyro clamps a probability of 0.
_NEVER = -80.0


@dataclass(frozen=True)
class Site:
    """A site of kind "latent", "observed", "factor", "deterministic", "enumerated" or "param".

    `plates` names each axis that a plate covers, and `support` is the kind of a latent site's support.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: Any = None
    plates: tuple[str | None, ...] = ()
    support: str = ""
    discrete: bool = False
    enumerable: bool = False


def _is_numeric(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float) and (
        jnp.issubdtype(jnp.result_type(value), jnp.floating)
        or jnp.issubdtype(jnp.result_type(value), jnp.integer)
        or jnp.result_type(value) == bool
    )


def _plates(site: Message, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    frames = [frame for frame in site.get("cond_indep_stack", ()) if frame.dim is not None]
    # A deterministic site does not say how long its event is: take the shortest at which its plates fit.
    for event in [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape)):
        axes = {len(shape) - event + frame.dim: frame for frame in frames}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            return tuple(axes[axis].name if axis in axes else None for axis in range(len(shape)))
    return (None,) * len(shape)


def describe(trace: Trace) -> dict[str, Site]:
    """The model's own sites, in order."""
    sites = {}
    for name, site in trace.items():
        value = site["value"]
        if site["type"] == "param":
            sites[name] = Site("param")
        elif site["type"] == "sample" and execute.MARK not in name:
            fn, shape = site["fn"], jnp.shape(value)
            kind = "factor" if isinstance(supports.base(fn), dist.Unit) else "observed"
            if site["is_observed"]:
                sites[name] = Site(kind, shape, None, _plates(site, shape))
            else:
                support = (
                    supports.describe(fn.support).kind,
                    fn.support.is_discrete,
                    bool(fn.has_enumerate_support),
                )
                sites[name] = Site("latent", shape, jnp.result_type(value), _plates(site, shape), *support)
        elif site["type"] == "deterministic" and _is_numeric(value) and execute.MARK not in name:
            sites[name] = Site(
                "deterministic", jnp.shape(value), jnp.result_type(value), _plates(site, jnp.shape(value))
            )
    return sites


def log_prob(site: Message, *, plain: bool = False) -> Any:
    """A site's log density for each event: `-inf` outside its support, and NaN at invalid parameters.

    With `plain`, it is the density from which the site is drawn, which no `scale` or `mask` touches.
    """
    fn, value = supports.base(site["fn"]) if plain else site["fn"], site["value"]
    density = fn.log_prob(value)
    masked = supports.is_masked(fn)
    if not isinstance(supports.base(fn), dist.Unit) and not (masked and site["is_observed"]):
        if (outside := supports.is_outside(fn, value, private.left_control_flow(site))) is not False:
            density = jnp.where(outside, -jnp.inf, density)
        if not masked and (invalid := supports.is_invalid(site["name"], fn)) is not False:
            density = jnp.where(invalid, jnp.nan, density)
    return density if plain or site["scale"] is None else site["scale"] * density


def _support(name: str, site: Message) -> Outputs:
    fn, value = site["fn"], site["value"]
    _, lower, upper = supports.support_of(fn, value, private.left_control_flow(site))
    outputs = {
        ("lower", name): -np.inf if lower is None else lower,
        ("upper", name): np.inf if upper is None else upper,
    }
    inner = supports.base(fn)
    if isinstance(
        inner, dist.CategoricalProbs | dist.BernoulliProbs | dist.CategoricalLogits | dist.BernoulliLogits
    ):
        outputs["possible", name] = inner.log_prob(inner.enumerate_support()) > _NEVER
    return outputs


def outputs(trace: Trace, sites: dict[str, Site], *, plain: bool = False) -> Outputs:
    """A trace as arrays, by role. With `plain`, the density is that of drawing the latent sites in turn.

    - `term`: a sample site's log density. `extra`: a part of the density that no power applies to.
    - `value`: a latent or deterministic site. `observed`: an observed one.
    - `lower`, `upper`, `possible`: a latent site's support.
    - `used`: which values of an `obs_mask` site stand for missing data. The rest are placeholders.
    """
    found: Outputs = {}
    for name, site in sites.items():
        if site.kind in ("latent", "deterministic", "observed"):
            found["observed" if site.kind == "observed" else "value", name] = trace[name]["value"]
        if site.kind == "latent" or (site.kind in ("observed", "factor") and not plain):
            found["term", name] = log_prob(trace[name], plain=plain)
        if site.kind == "latent":
            found |= _support(name, trace[name])
            if name.endswith("_unobserved") and (mask := private.array_mask(trace[name]["fn"])) is not None:
                found["used", name] = mask
    for name, factor in execute.marked(trace, "jacobian").items():
        if not plain and (factor["scale"] is not None or supports.is_masked(factor["fn"])):
            # The sampler's density has the handled Jacobian. Back in the site's own coordinates, one leaves.
            found["extra", f"{name} (Jacobian)"] = log_prob(factor) - supports.base(factor["fn"]).log_factor
    return {key: value if _is_numeric(value) else np.asarray(value) for key, value in found.items()}
