"""A graph's outputs, one by one and at many draws."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph

INPUTS = {"a": jax.ShapeDtypeStruct((), np.float32), "b": jax.ShapeDtypeStruct((2,), np.float32)}
SINE, PRODUCT, COPY, DATA = ("value", "sine"), ("term", "product"), ("value", "copy"), ("value", "data")


def graph_of(data):
    def outputs(inputs):
        a, b = inputs["a"], inputs["b"]
        return {SINE: jnp.sin(a), PRODUCT: a * b * data, COPY: b, DATA: data}

    return Graph(outputs, INPUTS, False)


def test_new_data_change_only_the_outputs_that_read_them():
    first, second = graph_of(np.float32([1, 2])), graph_of(np.float32([1, 3]))
    assert {key for key in first.ids if first.ids[key] != second.ids[key]} == {PRODUCT, DATA}
    assert first.slice((PRODUCT,)).structure == second.slice((PRODUCT,)).structure


def test_what_an_output_reads():
    graph = graph_of(np.float32([1, 2]))
    assert [graph.reads(key) for key in (SINE, PRODUCT, DATA)] == [{"a"}, {"a", "b"}, set()]
    assert (graph.copied_input(COPY), graph.copied_input(SINE)) == ("b", None)
    assert graph.constant(SINE) is None
    assert graph.slice((SINE,)).inputs == ["a"]


def test_a_graph_keeps_its_own_copy_of_the_data():
    data = np.float32([5, 7])
    graph = graph_of(data)
    data[:] = 0
    assert graph.constant(DATA).tolist() == [5, 7]
    assert jax.grad(lambda a: graph.call({"a": a, "b": np.ones(2)}, [PRODUCT])[PRODUCT].sum())(1.0) == 12


def test_batches_of_draws_and_of_targets():
    a, b = np.arange(5.0), np.arange(74.0).reshape(37, 2)
    values = compiled.evaluate(graph_of(np.float32([1, 2])), [PRODUCT], {"b": b}, 2000, {"a": a})
    assert np.array_equal(values[PRODUCT], np.outer(a, b @ [1, 2]))


def test_a_call_compiles_again_only_for_a_changed_global():
    held = {"scale": 2.0}

    def function(x):
        return {"scaled": x * held["scale"]}

    assert compiled.call(function, 1.0, x64=False)["scaled"] == 2
    known = set(compiled._executables)
    assert compiled.call(lambda x: function(x), 2.0, x64=False)["scaled"] == 4
    assert set(compiled._executables) == known
    held["scale"] = 3.0
    assert compiled.call(function, 1.0, x64=False)["scaled"] == 3


def test_threads_share_the_cache_while_it_evicts(monkeypatch):
    monkeypatch.setattr(compiled, "_executables", type(compiled._executables)())
    monkeypatch.setattr(compiled, "_MOST_EXECUTABLES", 2)

    def use(first):
        keys = [(first + step) % 5 for step in range(20_000)]
        return [compiled.cached(key, lambda key=key: key) for key in keys] == keys

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(use, range(4)))
    assert len(compiled._executables) <= 2
