"""Equal fingerprints mean equal values."""

from functools import reduce
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jax import lax
from jax.extend.core import Primitive

from bise_ppl._jaxpr import fingerprint
from bise_ppl._jaxpr.graph import Graph

X, OUT = np.float32([0.3, -0.9, 0.5]), ("out", "")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)

# Each step has two variants, which differ in one literal, constant, parameter or inner function.
STEPS = [
    lambda x, other: x + (1e-7 if other else 0.0),
    lambda x, other: 1 / (x * (-0.0 if other else 0.0)),
    lambda x, other: x * np.float32([1, 2, 3 + other]),
    lambda x, other: x ** (2 + other),
    lambda x, other: x - 1 if other else 1 - x,
    lambda x, other: x[np.array([2, other, 0])],
    lambda x, other: x.at[np.array([0, 1, 5])].get(mode="clip" if other else "fill"),
    lambda x, other: lax.cumsum(x, reverse=other),
    lambda x, other: x.astype("float16" if other else "bfloat16").astype("float32"),
    lambda x, other: jax.jit(lambda x: (x + 1, x + 2))(x)[other],
    lambda x, other: jax.jit(lambda x: x * np.float32([1, 2, 3 + other]))(x),
    lambda x, other: lax.cond(x[0] > 0, *[jnp.sin, jnp.cos][:: -1 if other else 1], x),
    lambda x, other: lax.scan(lambda carry, step: (carry + step, carry), x[0], x, reverse=other)[1],
    lambda x, other: x + lax.reduce(x, np.float32(1), lambda a, b: a * b if other else jnp.fmax(a, b), (0,)),
    lambda x, other: x + jax.random.normal(jax.random.key(0, impl="rbg" if other else "threefry2x32")),
]


def graph_of(function):
    return Graph(lambda inputs: {OUT: function(inputs["x"])}, {"x": X}, False)


def program(steps, variants):
    return lambda x: reduce(lambda x, pair: STEPS[pair[0]](x, pair[1]), zip(steps, variants, strict=False), x)


def test_the_two_variants_of_each_step_differ():
    for step in range(len(STEPS)):
        one, again, other = (graph_of(program([step], [variant])).ids for variant in (False, False, True))
        assert one == again != other, step


@SEEDED
@given(
    st.lists(st.integers(0, len(STEPS) - 1), min_size=1, max_size=3),
    st.lists(st.tuples(*[st.booleans()] * 3), min_size=2, max_size=4),
)
def test_equal_ids_mean_equal_values_and_equal_structures_share_code(steps, variants):
    functions = [program(steps, each) for each in variants]
    for (one, first), (other, second) in combinations([(each, graph_of(each)) for each in functions], 2):
        ours, theirs = first.slice((OUT,)), second.slice((OUT,))
        if first.ids == second.ids:
            assert np.array_equal(one(jnp.asarray(X)), other(jnp.asarray(X)), equal_nan=True)
        if ours.structure == theirs.structure:
            borrowed = ours.function(theirs.constants, {"x": X})[0]
            assert np.array_equal(borrowed, other(jnp.asarray(X)), equal_nan=True)


@SEEDED
@given(arrays.arrays(st.sampled_from(["f4", "i4", "u1"]), arrays.array_shapes(max_side=3)), st.data())
def test_an_array_is_named_by_its_type_shape_and_contents(array, data):
    changed = array.copy()
    changed.reshape(-1).view("u1")[data.draw(st.integers(0, array.nbytes - 1))] ^= 1
    assert fingerprint.of_array(np.asfortranarray(array)) == fingerprint.of_array(array)
    for other in (changed, array[None], array.view("u4" if array.itemsize == 4 else "i1")):
        assert fingerprint.of_array(other) != fingerprint.of_array(array)


def test_a_parameter_of_unknown_type_equals_nothing():
    class Opaque:
        def __repr__(self):
            return "always the same"

    primitive = Primitive("opaque")
    primitive.def_abstract_eval(lambda x, **_: x)
    first, second = (graph_of(lambda x: primitive.bind(x, held=Opaque())) for _ in range(2))
    assert first.ids != second.ids
    assert first.slice((OUT,)).structure != second.slice((OUT,)).structure
