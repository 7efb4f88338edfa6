"""The joint density of the sites that depend on discrete sites, with the discrete sites summed out."""

import importlib.util
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model import elements, execute, messages, parameters, private, supports, terms, weights
from bise_ppl._model.execute import Chooser, Message, Spec, Trace
from bise_ppl._model.sites import Site
from bise_ppl._types import Array, Shape

_DENSITIES = ("term", "elements", "counted")


def _row_mask(name: str, site: Message, spec: Spec, is_whole_row: bool) -> Array | None:
    """A mask of the site's rows whose `row_weights` are above 0, or None if it has no `row_weights`.

    Only weights of 0 and 1 can be applied inside the sum over discrete values. If `is_whole_row`, the weights
    are applied after the sum, and so may have any value.
    """
    if messages.FIXED in site or elements.of(name, spec.powers):
        raise BiseError(f"discrete sites are summed out of {name!r}, so one element of it cannot be changed")
    if name not in spec.row_weights:
        return None
    rows = weights.of_traced_rows(name, site, spec.row_weights[name])
    shape = rows.shape[: max(rows.ndim - terms.bundled(site), 0)]
    is_a_mask = is_whole_row or np.isin(rows, (0, 1)).all()
    if private.left_control_flow(site) or not is_a_mask or rows.size != np.prod(shape):
        raise BiseError(
            f"discrete sites are summed out of {name!r}, so its row_weights can only keep or drop whole "
            "rows, with 1 or 0, and not inside scan. Repeat rows in the data instead"
        )
    return jnp.asarray(rows.reshape(shape) > 0)


def _row_shape(hidden: Sequence[Site], observed: Sequence[Site]) -> Shape:
    """The shape of the rows, if the discrete sites `hidden` can be summed out row by row, and else ().

    The hidden sites must all be in the same plates, and the observed sites in those and maybe more.
    """
    plates = {frozenset(filter(None, site.plates)) for site in hidden}
    if len(plates) > 1 or not observed or any(site.stacked or site.scaled for site in hidden):
        return ()
    (own,) = plates
    if not own or any(site.stacked or not own <= set(site.plates) for site in observed):
        return ()
    rank = max(len(site.elements) - site.bundled for site in observed)
    shape = np.broadcast_shapes(*(site.elements for site in hidden))
    return (1,) * (rank - len(shape)) + shape


@dataclass(frozen=True)
class Joint:
    """One term, `name`, that replaces the terms of the sites `joined` once `hidden` are summed out.

    `hidden` are the discrete sites, and `members` are the observed sites and factors in `joined`. If each row
    has hidden values of its own, the term has a value for each row and `shape` is the rows' shape. Otherwise
    `shape` is ().
    """

    name: str
    hidden: tuple[str, ...]
    joined: Collection[str]
    members: tuple[str, ...]
    shape: Shape

    @classmethod
    def of(cls, hidden: list[str], joined: Collection[str], sites: Mapping[str, Site]) -> "Joint":
        """The joint term, named after its observed sites."""
        if importlib.util.find_spec("funsor") is None:
            raise BiseError(
                "the model's discrete sites have no draws, and summing them out needs `pip install funsor`"
            )
        members = [
            name for name, site in sites.items() if name in joined and site.kind in ("observed", "factor")
        ]
        # The sum is split by row only if it holds nothing but hidden sites and data. Otherwise the prior of a
        # continuous site inside the sum would be mistaken for a part of a row's likelihood.
        has_only_data = set(joined) <= {*hidden, *members}
        shape = _row_shape([sites[name] for name in hidden], [sites[name] for name in members])
        name = "+".join(members or hidden)
        return cls(name, tuple(hidden), joined, tuple(members), shape if has_only_data else ())

    def site(self, sites: Mapping[str, Site]) -> Site:
        """The site that holds this term."""
        own = sites[self.name] if self.name in sites else Site("factor")
        if self.shape and self.name not in sites:
            own = max((sites[name] for name in self.members), key=lambda site: len(site.elements))
        kind = own.kind if self.name in self.hidden else "factor"
        return replace(own, kind=kind, summed_out=self.hidden, members=self.members)

    def _whole_row_weights(self, spec: Spec) -> np.ndarray | None:
        """The rows' weights, or None unless all the member sites give each row the same weight."""
        if not self.shape or any(name not in spec.row_weights for name in self.members):
            return None
        first, *others = (np.asarray(spec.row_weights[name], float) for name in self.members)
        are_equal = all(np.array_equal(first, other) for other in others)
        return first if are_equal and elements.broadcasts(first.shape, self.shape) else None

    def put_in(self, outputs: Outputs, spec: Spec, trace: Trace, choose: Chooser) -> Outputs:
        """`outputs`, with the joint term in place of the terms of the sites that it joins."""
        # The sites `apart` keep their own terms. A site in a `scan` never can, because a `scan` is summed out
        # step by step.
        apart = {
            name
            for name, site in trace.items()
            if name not in self.joined and not private.left_control_flow(site)
        }
        frames = [frame for site in trace.values() for frame in site.get("cond_indep_stack", ())]
        nesting = -min((frame.dim for frame in frames if frame.dim is not None), default=0)
        row_weights = self._whole_row_weights(spec)
        masks = {
            name: _row_mask(name, site, spec, row_weights is not None)
            for name, site in trace.items()
            if site["type"] == "sample" and name not in apart
        }
        kept = {key: value for key, value in outputs.items() if key[0] not in _DENSITIES or key[1] in apart}
        # The replaced terms are kept under the role "joined". They no longer add to the density, but they
        # still show how the model uses its settings and indices.
        kept |= {("joined", name): outputs["term", name] for name in masks if ("term", name) in outputs}
        term = self._log_density(spec, choose, apart, masks, nesting)
        return kept | {("term", self.name): term if row_weights is None else row_weights * term}

    def _log_density(
        self,
        spec: Spec,
        choose: Chooser,
        apart: Collection[str],
        masks: Mapping[str, Array | None],
        nesting: int,
    ) -> Array:
        """The log density of every site not in `apart`, found as the samplers find it."""
        from numpyro.contrib import funsor

        def continuous(site: Message) -> Array | None:
            return None if site["name"] in self.hidden else choose(site)

        def silence(site: Message) -> None:
            if site["type"] == "sample" and site["name"] in apart:
                site["fn"], site["scale"] = site["fn"].mask(False), None
            elif site["type"] == "sample" and masks.get(site["name"]) is not None:
                site["fn"] = site["fn"].mask(masks[site["name"]])

        model = handlers.substitute(execute.handled(spec, continuous), substitute_fn=silence)
        model = funsor.enum(funsor.config_enumerate(model), -nesting - 1)

        def summed(*args: object, **kwargs: object) -> tuple[Array, Trace]:
            if not self.shape:
                return funsor.log_density(model, args, kwargs, {})
            with funsor.plate_to_enum_plate():
                trace = funsor.trace(model).get_trace(*args, **kwargs)
            return self._by_row(trace, nesting), trace

        total, trace = execute.run(summed, spec)
        for name in masks.keys() & trace.keys():
            fn = trace[name]["fn"]
            invalid = parameters.check(name, supports.base(fn), (), masked=supports.is_masked(fn))
            total = total if invalid is False else jnp.where(invalid, jnp.nan, total)
        return total

    def _by_row(self, trace: Trace, nesting: int) -> Array:
        """Each row's log density, with the hidden values summed out.

        The last `nesting` axes belong to the plates. The hidden sites' possible values lie along the axes
        before those.
        """
        shape = (1,) * (nesting - len(self.shape)) + self.shape
        within_rows = tuple(axis for axis in range(-nesting, 0) if shape[axis] == 1)
        by_site = []
        for name in (*self.hidden, *self.members):
            site = trace[name]
            density = site["fn"].log_prob(site["value"])
            density = density if site["scale"] is None else site["scale"] * density
            density = jax.lax.broadcast_to_rank(density, max(density.ndim, nesting))
            by_site.append(density.sum(axis=within_rows, keepdims=True))
        joint = reduce(jnp.add, by_site)
        rows = jax.nn.logsumexp(joint, axis=tuple(range(joint.ndim - nesting)))
        return jnp.broadcast_to(rows, shape).reshape(self.shape)
