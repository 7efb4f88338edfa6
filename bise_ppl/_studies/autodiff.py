"""Derivatives by the settings, from JAX, of the log density and the quantities at every draw."""

from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.program import setting_input, term_keys
from bise_ppl._runs.pooled import SAMPLED, take
from bise_ppl._studies.focus import Focus
from bise_ppl._studies.numeric_settings import DENSITY, NumericSetting, Slopes
from bise_ppl._targets.block import Block
from bise_ppl._types import Array, Arrays
from bise_ppl.core.summaries import resample


class Traced:
    """A target traced with the settings `numerics` as inputs, so that JAX can differentiate by them.

    The constructor passes on any error that the model or JAX raises.
    """

    def __init__(self, focus: Focus, numerics: Sequence[NumericSetting]) -> None:
        self.focus = focus
        examples = {numeric.name: numeric.value.reshape(numeric.shape) for numeric in numerics}
        self.inputs = {setting_input(name): value[None] for name, value in examples.items()}
        with enable_x64(focus.program.graph.x64):
            self.program = focus.sample.problem.trace(focus.change, examples)
        self.quantities = focus.quantities_of(Block(np.zeros(1, int), self.program, self.inputs))
        self._gradient = self._gradient_of(term_keys(self.program.graph))
        self._jacobians = {name: self._jacobian_of(name) for name in self.inputs}

    @classmethod
    def of(cls, focus: Focus, numerics: Sequence[NumericSetting]) -> "Traced | None":
        """The traced target, or None if it cannot be traced or differentiated."""
        try:
            return cls(focus, numerics)
        except Exception:
            return None

    def _gradient_of(self, keys: list[Key]) -> Graph:
        graph = self.program.graph
        keys = [key for key in keys if not graph.reads(key).isdisjoint(self.inputs)]
        powers = {key: self.focus.power_of(key[1]) if key[0] == "term" else 1.0 for key in keys}

        def total(settings: Arrays, draw: Arrays) -> Array | float:
            terms = graph.call({**draw, **settings}, keys)
            return sum((powers[key] * jnp.sum(term) for key, term in terms.items()), 0.0)

        def outputs(inputs: Arrays) -> Outputs:
            results = jax.grad(total)({name: inputs[name] for name in self.inputs}, inputs)
            return {("score", name): jnp.ravel(value) for name, value in results.items()}

        return Graph(outputs, graph.inputs, graph.x64)

    def _jacobian_of(self, name: str) -> Graph:
        graph, dtype = self.quantities.graph, self.inputs[name].dtype
        keys = [("value", each) for each in self.focus.values if name in graph.reads(("value", each))]

        def values(draw: Arrays, setting: Array) -> Outputs:
            results = graph.call({**draw, name: setting.reshape(draw[name].shape)}, keys)
            return {key: jnp.ravel(value).astype(dtype) for key, value in results.items()}

        def outputs(inputs: Arrays) -> Outputs:
            results = jax.jacfwd(partial(values, inputs))(jnp.ravel(inputs[name])) if keys else {}
            return {key: value.T for key, value in results.items()}

        return Graph(outputs, graph.inputs, graph.x64)

    def _at_draws(self, graph: Graph) -> Outputs:
        focus = self.focus
        results = evaluate(graph, graph.shapes, focus.draws, focus.memory, self.inputs)
        return {key: value.reshape(focus.count, *graph.shapes[key].shape) for key, value in results.items()}

    @cached_property
    def _scores(self) -> Outputs:
        return self._at_draws(self._gradient)

    def size(self, numeric: NumericSetting) -> int:
        """How many numbers `slopes` gives for this setting at each draw."""
        return numeric.value.size + sum(
            each.size for each in self._jacobians[setting_input(numeric.name)].shapes.values()
        )

    def slopes(self, numeric: NumericSetting) -> Slopes:
        """The slopes in one setting of the log density, and of each quantity that depends on the setting.

        Each array is `(draw, element of the setting, element of the output)`.
        """
        name = setting_input(numeric.name)
        direct = {key[1]: value for key, value in self._at_draws(self._jacobians[name]).items()}
        return {DENSITY: self._scores["score", name][..., None], **direct}

    @cached_property
    def _prior_gradient(self) -> Graph:
        terms = self.program.graph.keys("term")
        return self._gradient_of([key for key in terms if key[1] in self.program.latents])

    def widths(self, numeric: NumericSetting) -> np.ndarray:
        """The sd of the prior that each element of the setting is the location of, or NaN if there is none.

        The sd is one over the square root of minus the second derivative of the log prior in that element.
        """
        name, graph = setting_input(numeric.name), self._prior_gradient
        widths = np.full(numeric.value.size, np.nan)
        if name not in graph.reads(("score", name)):
            return widths
        few = take(
            self.focus.draws, resample(self.focus.weights.values[0], SAMPLED, np.random.default_rng(0))
        )

        def score(element: int, offset: float) -> np.ndarray:
            value = numeric.value.copy()
            value[element] += offset
            inputs = self.inputs | {name: value.reshape(1, *numeric.shape)}
            results = evaluate(graph, graph.shapes, few, self.focus.memory, inputs)
            return results["score", name][0, :, element].astype(float)

        with np.errstate(all="ignore"):
            for element, value in enumerate(numeric.value):
                middle = score(element, 0.0)
                step = abs(value) / 2 or 0.01 / max(1.0, np.abs(middle).mean())
                curvatures = np.r_[middle - score(element, step), score(element, -step) - middle] / step
                typical = np.median(curvatures)
                # An element counts as a location if the curvature is the same at every draw and value, as it
                # is only for the mean of a normal. For an element at 0, any positive curvature is accepted,
                # because its own size cannot serve as the unit of a change.
                if typical > 0 and (value == 0 or np.allclose(curvatures, typical, rtol=0.02, atol=0)):
                    widths[element] = typical**-0.5
        return widths
