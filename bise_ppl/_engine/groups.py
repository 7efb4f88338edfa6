"""The groups of a result that ArviZ reads, such as `posterior`, which is an equally weighted resample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from bise_ppl._engine import quantities, shared_draws
from bise_ppl._engine.quantities import Quantities
from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import execute, pointwise, supports, terms
from bise_ppl._model.density import Draws
from bise_ppl._model.messages import Message
from bise_ppl._model.program import Program
from bise_ppl._model.tracer import KEY_TYPE, site_key
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import as_names
from bise_ppl._types import Array, Arrays
from bise_ppl.core import summaries

AT_EACH_DRAW = ("posterior_predictive", "log_likelihood", "log_prior")
OF_THE_MODEL = (*AT_EACH_DRAW, "observed_data")
GROUPS = ("posterior", "predictions", "weights", *OF_THE_MODEL)
FRESH_DRAWS = "the target has draws of its own, so none of the runs' draws has any weight"
_NOISE = "\0noise"


def check(groups: str | Sequence[str]) -> tuple[str, ...]:
    """The groups asked for, with "posterior" added if any of them needs the resample."""
    names = as_names(groups, "groups")
    for name in names:
        if name not in GROUPS:
            raise unknown_name("group", name, GROUPS)
    if any(name in (*AT_EACH_DRAW, "predictions") for name in names):
        names.append("posterior")
    return tuple(name for name in GROUPS if name in names)


def _replica(site: Message, noise: Array) -> Array:
    """A new draw of an observed site, in the shape of its data."""
    fn, shape = site["fn"], jnp.shape(site["value"])
    batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
    try:
        return fn.expand(batch).sample(site_key(noise, site["name"]))
    except NotImplementedError as error:
        name = type(supports.base(fn)).__name__
        raise BiseError(
            f"There is no posterior_predictive for {site['name']!r}, as {name} cannot be sampled."
        ) from error


def _data(site: Message, is_datum: Array | None) -> Array:
    """An observed site's values, with NaN where they are missing."""
    value = jnp.asarray(site["value"])
    if is_datum is None:
        return value
    joint_axes = range(-supports.by_element(site["fn"]).event_dim, 0)
    return jnp.where(jnp.expand_dims(is_datum, tuple(joint_axes)), value, jnp.nan)


def model_graph(program: Program, groups: Sequence[str]) -> Graph:
    """A graph that computes the variables of `groups` from one draw, under the keys `(group, site)`."""
    summed_out = program.named("enumerated")
    if summed_out:
        raise BiseError(f"{groups[0]} needs a value for every site, and {summed_out[0]!r} is summed out.")
    latent, parts = program.named("latent"), program.parts
    # An observed site that serves as a prior holds no data, so it belongs in `log_prior` and not in the
    # groups for data.
    observed = [name for name in program.named("observed") if name in parts.likelihood]
    added_priors = [name for name in program.named("observed", "factor") if name not in parts.likelihood]
    names = {
        "posterior_predictive": observed,
        "log_likelihood": observed or [name for name in parts.likelihood if name not in parts.hosts],
        "log_prior": [*latent, *added_priors],
        "observed_data": observed,
    }

    def outputs(inputs: Arrays) -> Outputs:
        latents = program.graph.call(inputs, [("value", name) for name in latent])
        values = {name: program.sites[name].reorder(latents["value", name]) for name in latent}
        trace = execute.execute(program.spec, lambda site: execute.this_step(site, values[site["name"]]))

        def is_datum(name: str) -> Array | None:
            """Which elements of a site are data and not imputed. None if the site has no such mask."""
            key = ("multiplier", name)
            has_imputed = name in parts.imputed and key in program.graph.ids
            return program.graph.call(inputs, [key])[key] > 0 if has_imputed else None

        def variable(group: str, name: str) -> Array:
            if group == "posterior_predictive":
                return _replica(trace[name], inputs[_NOISE])
            if group == "observed_data":
                return _data(trace[name], is_datum(name))
            rows = terms.elements_and_rows(trace[name], is_datum(name))[1]
            return pointwise.add_to_rows(
                rows, [terms.log_prob(trace[each]) for each in parts.row_terms(name)]
            )

        return {(group, name): variable(group, name) for group in groups for name in names[group]}

    return Graph(outputs, {**program.graph.inputs, _NOISE: KEY_TYPE}, program.graph.x64)


def _of_the_model(
    program: Program, groups: Sequence[str], draws: Draws, memory: float, rng: np.random.Generator
) -> Mapping[str, dict[str, np.ndarray]]:
    """The variables of `groups` at resampled `draws`, by group and then site, each as `(draw, ...)`.

    "observed_data" does not vary, so it is evaluated at only one draw.
    """
    graph = model_graph(program, groups)
    draws = {**draws, _NOISE: rng.integers(2**32, size=(len(next(iter(draws.values()))), 2), dtype=np.uint32)}
    arrays = evaluate(graph, graph.keys(*AT_EACH_DRAW), draws, memory)
    arrays |= evaluate(
        graph, graph.keys("observed_data"), {name: value[:1] for name, value in draws.items()}, memory
    )
    return {
        group: {name: arrays[group, name] for name in program.sites if (group, name) in arrays}
        for group in groups
    }


def resample_shape(pooled: PooledDraws) -> tuple[int, int]:
    """The chains and draws of a resample: those of the longest run."""
    return max(pooled.runs, key=lambda run: run.size).shape


def _quantities_by_group(sample: WeightedSample, wanted: Quantities) -> dict[str, Quantities]:
    """Which quantities go in the group `posterior`, and with `predict=` which go in `predictions`.

    `posterior` then holds sites of the model as it was fitted, and not as it is run for predictions.
    """
    if not sample.problem.predict:
        return {"posterior": wanted}
    fitted = sample.block.program
    forward = sample.problem.forward(fitted)
    if wanted.graph is not forward.program.graph:
        # The quantities are what the user's function returns.
        return {"posterior": quantities.of_sites(fitted, None), "predictions": wanted}
    in_fitted = [name for name in wanted.names if name in fitted.quantities]
    return {
        "posterior": quantities.of_sites(fitted, in_fitted or fitted.named("latent")),
        "predictions": replace(wanted, names=[name for name in wanted.names if name in forward.predicted]),
    }


def _log_weights(sample: WeightedSample) -> np.ndarray:
    """The log weights `(1, draw)` of the pool's draws."""
    problem = sample.problem
    log_weight = np.full((1, max(problem.pooled.num_draws, problem.origin.num_draws)), -np.inf)
    # The weights stay 0 if the target's sample does not use the user's runs: it has fresh draws of its own,
    # or comes from a pool with other latent sites.
    if problem.holds_origin and not sample.own_draws:
        with np.errstate(divide="ignore"):
            log_weight[0, sample.rows] = np.log(sample.weights.values[0])
    return log_weight


def of_sample(
    sample: WeightedSample, wanted: Quantities, groups: Sequence[str]
) -> dict[str, dict[str, np.ndarray]]:
    """The `groups` for the sample of one target, by group and site, with a first axis for the target."""
    if not groups:
        return {}
    problem, weights, memory = sample.problem, sample.weights.values[0], sample.problem.pooled.memory
    shape, rng = resample_shape(problem.origin), np.random.default_rng([problem.seed, 1])
    chosen = summaries.resample(weights, math.prod(shape), rng)
    resample = take(sample.draws, chosen)
    flat: dict[str, Mapping[str, np.ndarray]] = {}
    if "posterior" in groups:
        for group, held in _quantities_by_group(sample, wanted).items():
            flat[group] = held.at(held.names, resample, memory, sample.block.inputs)
    more = [group for group in groups if group in OF_THE_MODEL]
    if more:
        concrete = problem.one(int(sample.index[0]))
        assert isinstance(concrete, Block)
        flat |= _of_the_model(concrete.program, more, resample, memory, rng)
    arrays = {}
    for group, by_site in flat.items():
        front = (1,) if group == "observed_data" else (1, *shape)
        arrays[group] = {name: value.reshape((*front, *value.shape[1:])) for name, value in by_site.items()}
    if "posterior" in groups:
        arrays[shared_draws.GROUP] = shared_draws.of_sample(sample, chosen, shape)
    if "weights" in groups:
        arrays["weights"] = {"log_weight": _log_weights(sample)}
    return arrays
