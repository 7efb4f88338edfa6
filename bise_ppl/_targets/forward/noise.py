"""Random keys for the forward run of a model. Each comes from the key of the draw, so targets share it."""

import itertools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import execute, private, terms
from bise_ppl._model.messages import Message
from bise_ppl._model.program import Program
from bise_ppl._model.tracer import KEY_TYPE, site_key
from bise_ppl._types import Array, Arrays

# A model's calls of `prng_key()` are told apart by their order. Those after this many count as one.
_MOST_CALLS = 64


def for_site(draw_key: Array, site: Message) -> Array:
    """The key of a sample site, which differs from step to step of a `scan`."""
    key, step = site_key(draw_key, f"predicted {site['name']}"), private.scan_step(site)
    return key if step is None else jax.random.fold_in(key, step)


def _is_outside_scan(message: Message) -> bool:
    """Whether this is a call of `prng_key()` outside `scan`. Inside, the message has the step's key."""
    return message["type"] == "prng_key" and message["kwargs"]["rng_key"] is None


def fitted_calls(fitted: Program) -> set[int]:
    """The numbers of the calls of `prng_key()` that the density depends on, as with random features.

    The posterior holds only for the keys that the sampler gave there, so a prediction must keep them.
    """
    if not fitted.has_noise:
        return set()

    def outputs(inputs: Arrays) -> Outputs:
        calls = itertools.count()

        def keys(message: Message) -> jax.Array:
            if not _is_outside_scan(message):
                return execute.sampler_key(message)
            return site_key(inputs[str(min(next(calls), _MOST_CALLS))], "")

        trace = execute.execute(fitted.spec, execute.any_value, keys)
        samples = [site for site in trace.values() if site["type"] == "sample"]
        return {("density", ""): sum(jnp.sum(terms.log_prob(site)) for site in samples)}

    graph = Graph(outputs, {str(call): KEY_TYPE for call in range(_MOST_CALLS + 1)}, fitted.graph.x64)
    return set(map(int, graph.reads(("density", ""))))


def for_model(draw_key: Array, kept: Collection[int]) -> execute.Keys:
    """Fresh keys for one run of a model, except at the calls of `prng_key()` that are `kept`."""
    requests, calls = itertools.count(), itertools.count()

    def keys(message: Message) -> jax.Array:
        key = site_key(draw_key, f"request {next(requests)}")
        if _is_outside_scan(message):
            return execute.sampler_key(message) if min(next(calls), _MOST_CALLS) in kept else key
        step_key = message["kwargs"]["rng_key"]
        return key if step_key is None else jax.random.fold_in(key, jax.random.bits(step_key, dtype="uint32"))

    return keys
