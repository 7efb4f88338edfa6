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
from bise_ppl._types import Array, Shape

_REAL = (jnp.floating, jnp.integer, jnp.bool_)
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
_POWER_TAILS = (dist.Cauchy, dist.HalfCauchy, dist.StudentT, dist.InverseGamma, dist.Pareto)
_FINITE = (dist.CategoricalProbs, dist.CategoricalLogits, dist.BernoulliProbs, dist.BernoulliLogits)
# A site with a density of its own can be recognised as non-centred only if its family is in one of the next
# two lists. A family that has a location must also have it at 0.
_AROUND_A_LOCATION = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.MultivariateNormal,
    dist.MultivariateStudentT,
)
_FROM_ZERO = (
    dist.ZeroSumNormal,
    dist.GaussianRandomWalk,
    dist.HalfNormal,
    dist.HalfCauchy,
    dist.Exponential,
    dist.Gamma,
    dist.InverseGamma,
    dist.LogNormal,
    dist.Weibull,
)


@dataclass(frozen=True)
class Site:
    """A site of kind "latent", "observed", "factor", "deterministic", "enumerated" or "param".

    Attributes
    ----------
    plates
        The name of the plate that covers each axis, or None.
    support
        The kind of the support, as `supports.describe` names it.
    span
        The kind and the bounds of the support, if those are plain numbers.
    stacked, backward
        Whether the site is in a `scan`, whose steps make its first axis, and whether that runs in reverse.
    flipped
        Whether the draws hold the last step of a reverse `scan` first, as the samplers' output may.
    fixed
        Whether a `Delta` fixes all or some of its values.
    stands_for
        For a site that a reparameteriser added, the site that it made deterministic.
    masked, scaled
        `masked` is true if a mask or a `scale` acts on the density, and `scaled` only if a `scale` does.
    flat
        Whether the density is a constant: `ImproperUniform`, or any under `mask(False)`.
    constrained
        Whether the values have bounds or other constraints.
    mixture
        Whether the distribution is one of NumPyro's mixtures.
    power_tail
        Whether a latent site's prior may fall off only as a power, as the Cauchy does.
    scale_family
        Whether a multiple of the values has a distribution of the same family.
    elements
        The shape of the density's independent factors.
    bundled, joint_axes
        `bundled` counts the last axes of `elements` that `to_event` joins into one row. `joint_axes` counts
        the axes of the value that are drawn jointly as one element, such as 1 for a multivariate normal.
    summed_out, members
        Where discrete sites are summed out, one joint term replaces every site that depends on them. For that
        term, `summed_out` are the discrete sites, and `members` the observed sites and factors it replaces.
    """

    kind: str
    shape: Shape = ()
    dtype: np.dtype | None = None
    plates: tuple[str | None, ...] = ()
    support: str = ""
    span: supports.Support | None = None
    discrete: bool = False
    enumerable: bool = False
    stacked: bool = False
    backward: bool = False
    flipped: bool = False
    fixed: bool = False
    stands_for: str = ""
    masked: bool = False
    scaled: bool = False
    flat: bool = False
    constrained: bool = False
    mixture: bool = False
    power_tail: bool = False
    scale_family: bool = False
    elements: Shape = ()
    bundled: int = 0
    joint_axes: int = 0
    summed_out: tuple[str, ...] = ()
    members: tuple[str, ...] = ()

    def reorder(self, value: Array) -> Array:
        """Convert a value between the draws' order of steps and the trace's order, in either direction."""
        return value[::-1] if self.flipped else value


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    return is_array and any(jnp.issubdtype(jnp.result_type(value), kind) for kind in _REAL)


def _plates(site: Message, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    frames = [frame for frame in site.get("cond_indep_stack", ()) if frame.dim is not None]
    # A deterministic site does not say how many of its axes belong to one event. We take the smallest number
    # for which the site's plates fit its shape.
    events = range(len(shape))
    for event in [site["fn"].event_dim, *events] if site["type"] == "sample" else events:
        axes = {len(shape) - event + frame.dim: frame for frame in frames}
        if all(axis >= 0 and shape[axis] == frame.size for axis, frame in axes.items()):
            return tuple(axes[axis].name if axis in axes else None for axis in range(len(shape)))
    return (None,) * len(shape)


def _span(fn: dist.Distribution) -> supports.Support | None:
    support = supports.describe(fn.support)
    return support if all(isinstance(bound, int | float | None) for bound in support[1:]) else None


def _describe_sample(site: Message, replays: bool) -> Site:
    fn, value = site["fn"], site["value"]
    base, shape = supports.base(fn), jnp.shape(value)
    described = Site(
        "factor" if isinstance(base, dist.Unit) else "observed",
        shape,
        plates=_plates(site, shape),
        support=supports.describe(fn.support).kind,
        span=_span(fn),
        stacked=messages.is_stacked(site),
        masked=_is_masked(site),
        scaled=site["scale"] is not None,
        mixture=isinstance(base, _MIXTURES),
        elements=terms.element_shape(site),
        bundled=terms.bundled(site),
        joint_axes=supports.by_element(fn).event_dim,
    )
    if site["is_observed"]:
        return described
    return replace(
        described,
        kind="latent",
        dtype=jnp.result_type(value),
        discrete=fn.support.is_discrete,
        enumerable=bool(fn.has_enumerate_support),
        backward=messages.is_backward(site),
        flipped=messages.is_backward(site) and not replays,
        fixed=messages.FIXED in site,
        flat=isinstance(base, dist.ImproperUniform) or private.is_masked_out(fn),
        constrained=not supports.is_real(fn.support) and not isinstance(base, dist.ZeroSumNormal),
        power_tail=isinstance(base, _POWER_TAILS),
        scale_family=isinstance(base, (*_AROUND_A_LOCATION, *_FROM_ZERO, dist.ImproperUniform)),
    )


def _is_masked(site: Message) -> bool:
    return supports.is_masked(site["fn"]) or site["scale"] is not None


def describe(trace: Trace, stand_ins: Mapping[str, str] | None = None) -> dict[str, Site]:
    """The model's own sites, in order. `stand_ins` maps a reparameteriser's sites to the originals."""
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


def _chances(fn: dist.Distribution) -> Array:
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
    leaves = jax.tree.leaves(fn.support)
    if kind not in ("interval", "integer") and leaves:
        outputs["form", name] = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
    return outputs


def _peaks(name: str, site: Site, traced: Message) -> Outputs:
    """The means of a mixture's components along a last axis, the narrowest first."""
    fn, stacked = supports.base(traced["fn"]), messages.is_stacked(traced)

    def means(fn: dist.Distribution) -> Array:
        mean, variance = jnp.broadcast_arrays(fn.component_mean, fn.component_variance)
        mean = jnp.take_along_axis(mean, jnp.argsort(variance, axis=-1), axis=-1)
        return jnp.broadcast_to(mean, (*site.shape[stacked:], fn.mixture_size))

    while isinstance(fn, Patched):
        fn = fn.patch if isinstance(fn.patch, _MIXTURES) else fn.rest
    if isinstance(fn, _MIXTURES) and not fn.event_dim:
        # A model needs only the `log_prob` of its priors. So if a component's mean or variance is missing or
        # fails, we go without the peaks and raise no error.
        with suppress(Exception):
            return {("peaks", name): site.reorder((jax.vmap(means) if stacked else means)(fn))}
    return {}


def _room(name: str, site: Message, weights: Array | None) -> Outputs:
    """The least distance from a site's data to each computed bound of its support.

    Such a bound lets the data restrict latent sites, as in `Uniform(0, theta)`.
    """
    value, arrays = site["value"], {}
    _, lower, upper = supports.support_of(site["fn"], value, messages.is_stacked(site))
    for role, sign, bound in (("room below", 1.0, lower), ("room above", -1.0, upper)):
        if bound is not None and is_traced(bound):
            room = jnp.where(
                terms.in_force(site, weights), sign * (jnp.asarray(value, float) - bound), jnp.inf
            )
            arrays[role, name] = jnp.min(room, initial=jnp.inf)
    return arrays


def _ingredients(name: str, site: Message) -> Outputs:
    """The outputs of a sample site, other than its density, that `roles.py` needs to decide its role."""
    base, arrays = supports.base(site["fn"]), {}
    if _is_masked(site):
        arrays["multiplier", name] = terms.multiplier(site)
    if isinstance(base, dist.Unit):
        arrays["log factor", name] = base.log_factor
    elif site["is_observed"]:
        arrays["observed", name] = site["value"]
    if isinstance(base, _AROUND_A_LOCATION):
        arrays["location", name] = base.loc
        arrays |= {} if site["is_observed"] or base.event_dim else {("scale", name): base.scale}
    return arrays


def imputed_apart(name: str, site: Message, weights: Array | None, is_imputed: np.ndarray) -> Outputs:
    """An observed site's density, split into a term for the data and a term for the imputed elements.

    Powers and row weights do not apply to the imputed elements' term.
    """
    kept = jnp.asarray(~is_imputed, float)
    by_element, by_row = terms.elements_and_rows(site, kept if weights is None else kept * weights)
    return {
        ("elements", name): by_element,
        ("term", name): by_row,
        ("multiplier", name): kept * terms.multiplier(site),
        ("extra", f"{name} (imputed)"): terms.elements_and_rows(site, 1 - kept)[1],
    }


def _of_site(name: str, site: Site, traced: Message, weights: Array | None, plain: bool) -> Outputs:
    arrays: Outputs = {}
    if site.kind in ("latent", "deterministic"):
        arrays["value", name] = site.reorder(messages.shown_value(traced))
    if site.kind == "latent" and plain:
        arrays["term", name] = log_prob(traced, plain=True)
    if site.kind in ("latent", "observed", "factor") and not plain:
        arrays["elements", name], arrays["term", name] = terms.elements_and_rows(traced, weights)
        counts = parameters.fractional_counts(traced["fn"])
        if counts:
            arrays["counts", name] = sum(map(jnp.sum, counts))
    if site.kind == "latent" and site.fixed:
        chosen = np.any([mask for mask, _ in traced[messages.FIXED]], axis=0)
        alone = traced | {"fn": supports.by_element(traced["fn"])}
        arrays["extra", f"{name} (placeholders)"] = jnp.where(chosen, log_prob(alone, plain=True), 0.0)
    if site.kind == "observed" and not plain:
        arrays |= _room(name, traced, weights)
    if traced["type"] == "sample":
        arrays |= _ingredients(name, traced)
    if site.kind == "latent":
        arrays |= _support(name, traced) | _peaks(name, site, traced)
    if site.kind in ("latent", "enumerated") and traced["type"] == "sample":
        missing = messages.missing_data(traced)
        arrays |= {} if missing is None else {("used", name): missing}
    return arrays


def outputs(
    trace: Trace,
    sites: dict[str, Site],
    weights: Mapping[str, Array | None] | None = None,
    *,
    plain: bool = False,
) -> Outputs:
    """A trace as the outputs of a graph, keyed by role and site.

    With `plain`, the density is that of drawing the latent sites from their priors in turn. The roles are:

    - `term`: a sample site's log density by row, and `elements` by element, with its `weights`.
    - `extra`: a part of the density that no power applies to.
    - `value`: a latent or deterministic site. `observed`: an observed one.
    - `multiplier`: a site's mask times its `scale`. `log factor`: a factor's own value, without those.
    - `location`, `scale`: those parameters of a site's distribution.
    - `lower`, `upper`: a latent site's bounds. `possible`: the chance of each of its values, if they are
      few. `form`: the parameters of a support that bounds do not describe.
    - `room below`, `room above`: the least distance from an observed site's data to a computed bound.
    - `counts`: the sum of the parameters that must be whole numbers but are computed as floats. It serves
      only to show which inputs they depend on.
    - `peaks`: the means of the components of a mixture prior, where it may have a spike.
    - `used`: which values of an `obs_mask` site stand for missing data. The rest are placeholders.
    """
    arrays: Outputs = {}
    for name in (name for name in sites if name in trace):
        arrays |= _of_site(name, sites[name], trace[name], (weights or {}).get(name), plain)
    for name, factor in messages.marked(trace, "jacobian").items():
        if not plain and (factor["scale"] is not None or supports.is_masked(factor["fn"])):
            # The samplers scale or mask the Jacobian together with the site. Changing back to the site's own
            # coordinates takes away only the plain Jacobian, so the difference stays in the density.
            arrays["extra", f"{name} (Jacobian)"] = log_prob(factor) - supports.base(factor["fn"]).log_factor
    return {key: value if _is_numeric(value) else np.asarray(value) for key, value in arrays.items()}
