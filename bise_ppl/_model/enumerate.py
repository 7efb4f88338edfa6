"""The joint density of the sites that enumerated discrete sites reach, with those summed out."""

import importlib.util
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model import elements, execute, messages, parameters, private, supports, terms, weights
from bise_ppl._model.execute import Chooser, Message, Spec, Trace
from bise_ppl._model.sites import Site

_DENSITIES = ("term", "elements", "counted")


def _row_mask(name: str, site: Message, spec: Spec) -> Any:
    """The rows that `row_weights` keep, or None. No other weight can be moved inside a sum."""
    if messages.FIXED in site or elements.of(name, spec.powers):
        raise BiseError(f"discrete sites are summed out of {name!r}, so one element of it cannot be changed")
    if name not in spec.row_weights:
        return None
    rows = weights.of_rows(name, site, spec.row_weights[name])
    shape = rows.shape[: max(rows.ndim - terms.bundled(site), 0)]
    if private.left_control_flow(site) or not np.isin(rows, (0, 1)).all() or rows.size != np.prod(shape):
        raise BiseError(
            f"discrete sites are summed out of {name!r}, so its row_weights can only keep or drop whole "
            "rows, with 1 or 0, and not inside scan. Repeat rows in the data instead"
        )
    return jnp.asarray(rows.reshape(shape) > 0)


@dataclass(frozen=True)
class Joint:
    """One term, `name`, that stands for those of the sites `joined` once `hidden` are summed out."""

    name: str
    hidden: Collection[str]
    joined: Collection[str]

    @classmethod
    def of(cls, hidden: list[str], joined: Collection[str], sites: Mapping[str, Site]) -> "Joint":
        """The joint term, named after its observed sites."""
        if importlib.util.find_spec("funsor") is None:
            raise BiseError(
                "the model's discrete sites have no draws, and summing them out needs `pip install funsor`"
            )
        observed = [
            name for name, site in sites.items() if name in joined and site.kind in ("observed", "factor")
        ]
        return cls("+".join(observed or hidden), hidden, joined)

    def put_in(self, outputs: Outputs, spec: Spec, trace: Trace, choose: Chooser) -> Outputs:
        """`outputs` with this term in the place of those that it stands for."""
        # The sites of a `scan` are summed step by step, so none of them can be left out.
        apart = {
            name
            for name, site in trace.items()
            if name not in self.joined and not private.left_control_flow(site)
        }
        frames = [frame for site in trace.values() for frame in site.get("cond_indep_stack", ())]
        nesting = -min((frame.dim for frame in frames if frame.dim is not None), default=0)
        masks = {
            name: _row_mask(name, site, spec)
            for name, site in trace.items()
            if site["type"] == "sample" and name not in apart
        }
        kept = {key: value for key, value in outputs.items() if key[0] not in _DENSITIES or key[1] in apart}
        # The terms stay under another role, to show what the model does with its settings and indices.
        kept |= {("joined", name): outputs["term", name] for name in masks if ("term", name) in outputs}
        return kept | {("term", self.name): self._log_density(spec, choose, apart, masks, nesting)}

    def _log_density(
        self, spec: Spec, choose: Chooser, apart: Collection[str], masks: Mapping[str, Any], nesting: int
    ) -> Any:
        """The log density of every site not in `apart`, found as the samplers find it."""
        from numpyro.contrib.funsor import config_enumerate, enum, log_density

        def continuous(site: Message) -> Any:
            return None if site["name"] in self.hidden else choose(site)

        def silence(site: Message) -> None:
            if site["type"] == "sample" and site["name"] in apart:
                site["fn"], site["scale"] = site["fn"].mask(False), None
            elif site["type"] == "sample" and masks.get(site["name"]) is not None:
                site["fn"] = site["fn"].mask(masks[site["name"]])

        model = handlers.substitute(execute.handled(spec, continuous), substitute_fn=silence)
        model = enum(config_enumerate(model), -nesting - 1)
        total, trace = execute.run(lambda *args, **kwargs: log_density(model, args, kwargs, {}), spec)
        for name in masks.keys() & trace.keys():
            fn = trace[name]["fn"]
            invalid = parameters.check(name, supports.base(fn), (), masked=supports.is_masked(fn))
            total = total if invalid is False else jnp.where(invalid, jnp.nan, total)
        return total
