"""New values for latent sites, each from its prior given the rest of a draw."""

from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bise_ppl._model import execute, supports
from bise_ppl._model.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.execute import Message
from bise_ppl._model.graph import Graph, Outputs
from bise_ppl._model.program import KEY, Program
from bise_ppl._model.tracer import KEY_TYPE, site_key


class Redrawn(NamedTuple):
    """A site's new `value`, and for each event the prior's log density at the `new` and the `old` one."""

    value: Any
    new: Any
    old: Any


def _redraw_site(site: Message, key: Any) -> Redrawn:
    fn, shape = supports.base(site["fn"]), jnp.shape(site["value"])
    events = shape[: len(shape) - fn.event_dim]
    value = jnp.broadcast_to(fn.expand(events).sample(key), shape)
    return Redrawn(value, *(jnp.broadcast_to(fn.log_prob(each), events) for each in (value, site["value"])))


def redraw(
    program: Program, names: list[str], draws: Draws, memory: float, rng: np.random.Generator
) -> dict[str, Redrawn]:
    """Each of the sites `names` afresh, for every draw. One whose prior cannot be drawn from is left out."""
    sites = program.sites
    kept = [name for name in program.latents if name in sites and name not in program.resized]

    def outputs(inputs: dict[str, Any]) -> Outputs:
        def choose(site: Message) -> Any:
            if (name := site["name"]) not in kept:
                return execute.any_value(site)
            return execute.this_step(site, sites[name].reorder(inputs[name]))

        trace = execute.execute(program.spec, choose)
        found: Outputs = {}
        for name in (name for name in kept if name in names):
            # A sampler needs only `log_prob`, so `sample` may be missing or may not trace.
            with suppress(Exception):
                parts = _redraw_site(trace[name], site_key(inputs[KEY], name))._asdict()
                found |= {(role, name): sites[name].reorder(part) for role, part in parts.items()}
        return found

    graph = Graph(outputs, {**program.latents, KEY: KEY_TYPE}, program.graph.x64)
    keys = rng.integers(2**32, size=(len(next(iter(draws.values()))), 2), dtype=np.uint32)
    found = evaluate(graph, graph.ids, {**draws, KEY: keys}, memory)
    return {
        name: Redrawn(*(found[role, name] for role in Redrawn._fields)) for _, name in graph.keys("value")
    }
