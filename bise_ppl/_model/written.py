"""The inline settings that a model has, such as "tau.scale", with their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._model import elements, execute, inline, messages, settings, supports
from bise_ppl._model.execute import Spec
from bise_ppl._model.inline import WRITTEN
from bise_ppl._model.messages import Message
from bise_ppl._model.program import Program
from bise_ppl._model.tracer import ABSENT
from bise_ppl._types import Arrays


@dataclass(frozen=True)
class InlineSetting:
    """One parameter of the distribution at a `site`.

    `distribution` is the name of the site's whole distribution. `family` is the class that takes the
    `parameter`, which may lie inside that distribution. `value` is None if the parameter depends on a latent
    value, or differs between the steps of a `scan`.
    """

    site: str
    distribution: str
    family: type
    parameter: str
    value: np.ndarray | None

    @property
    def is_joint(self) -> bool:
        """Whether its elements are bound to each other, as those of a simplex or a covariance matrix are."""
        constraint = getattr(self.family, "arg_constraints", {}).get(self.parameter, constraints.real)
        return supports.describe(constraint).kind != "interval"


_by_graph: WeakKeyDictionary[Graph, Mapping[str, InlineSetting]] = WeakKeyDictionary()


def _name_of(fn: Distribution) -> str:
    """What the model calls a distribution. `TruncatedNormal` is a function, which returns a general class."""
    family = supports.base(fn)
    if type(family).__name__.endswith("TruncatedDistribution"):
        return f"Truncated{type(family.base_dist).__name__}"
    return type(family).__name__


def _tidy(value: object, parameter: str) -> np.ndarray:
    """A parameter as it was written. NumPyro adds leading axes of length 1, and broadcasts a `df` in full."""
    array = np.asarray(value)
    while array.shape[:1] == (1,):
        array = array[0]
    return np.asarray(array.flat[0] if parameter == "df" and len(np.unique(array)) == 1 else array)


def computed(graph: Graph, keys: Sequence[Key]) -> dict[str, np.ndarray]:
    """The values, by name, of outputs that depend on no input.

    They may be as large as the data, so they are computed once and not for a batch of draws.
    """
    values = {key: graph.constant(key) for key in keys}
    pending = [key for key in keys if values[key] is None]
    if pending:
        anything = {name: np.zeros(each.shape, each.dtype) for name, each in graph.inputs.items()}
        values |= compiled.call(lambda inputs: graph.call(inputs, pending), anything, x64=graph.x64)
    return {name: np.asarray(value) for (_, name), value in values.items()}


def of_spec(spec: Spec, x64: bool) -> dict[str, InlineSetting]:
    """The parameters of all sites, in the model's order, at the values that `spec` gives them."""
    watcher, in_scan = inline.Watcher(), set[str]()

    def outputs(inputs: Arrays) -> Outputs:
        def choose(site: Message) -> jax.Array:
            # Each latent value is made to read the graph's only input, so that we can tell which parameters
            # depend on latent values and which are constants.
            value = messages.any_value(site)
            return jnp.where(inputs[ABSENT], value, value)

        found = watcher.outputs(execute.execute(spec, choose, see=watcher))
        in_scan.update(
            key[1] for key in found if np.ndim(found[key]) > np.ndim(watcher.seen[key[1]].parameter.value)
        )
        return found

    graph = Graph(outputs, {ABSENT: jax.ShapeDtypeStruct((), bool)}, x64)
    values = computed(graph, [key for key in graph.keys(WRITTEN) if not graph.depends_on(key)])
    for name in in_scan & values.keys():
        steps = values.pop(name)
        if len(steps) and (steps == steps[0]).all():
            values[name] = steps[0]
    found = {}
    for name, (site, fn, parameter) in watcher.seen.items():
        own = values.get(name) if (WRITTEN, name) in graph.ids else parameter.value
        value, short_name = settings.inline(spec.settings).get(name, own), str(parameter.path[-1])
        tidy = None if value is None else _tidy(value, short_name)
        found[name] = InlineSetting(site, _name_of(fn), type(parameter.holder), short_name, tidy)
    return found


def of(program: Program) -> Mapping[str, InlineSetting]:
    """The parameters of a traced model. Finding them takes one more trace, which is made once."""
    if program.graph not in _by_graph:
        _by_graph[program.graph] = of_spec(program.spec, program.graph.x64)
    return _by_graph[program.graph]


def constants(program: Program) -> dict[str, np.ndarray]:
    """The value of each parameter that can be a setting."""
    return {name: each.value for name, each in of(program).items() if each.value is not None}


def look_up(program: Program, name: str) -> object:
    """The value of a setting or of one of its elements, be it an argument or written inline. Else None."""
    value = settings.look_up(program.spec.settings, name)
    if value is None and settings.is_inline(program.spec.settings, name):
        known = constants(program)
        if name in known or np.ndim(known.get(elements.whole(name), 0)):
            return settings.look_up(known, name)
    return value
