"""What `_jaxpr` assumes of JAX's internals, and that nothing else in the package touches them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import bise_ppl
from bise_ppl._jaxpr import fingerprint
from bise_ppl._jaxpr.equations import largest_array
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._jaxpr.versions import enable_x64, is_traced

X, INDEX, OUT = np.float32([0.3, 0.9, 0.5]), np.array([2, 0]), ("out", "")


def matrix(x):
    return jnp.eye(3) + x[:, None] * x


def with_own_gradient(x):
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, slope: (2 * slope,))
    return double(x)


ORDINARY = {
    "arithmetic": lambda x: jnp.round(x**2 / 3).astype(int) + jnp.einsum("i,i", x, x, precision="highest"),
    "special": lambda x: special.gammainc(x, x) + special.log_ndtr(x) + jax.nn.softplus(x),
    "indexing": lambda x: x.at[INDEX].add(x[INDEX])[jnp.argmax(x)] + jnp.pad(x, 1)[1:3].sum(),
    "ordering": lambda x: jnp.sort(x) + jnp.interp(x, X, x) + lax.top_k(x, 1)[0],
    "windows": lambda x: jnp.cumsum(x) + jnp.convolve(x, x, "same") + jnp.fft.fft(x).real,
    "reduce": lambda x: lax.reduce(x, np.float32(1), lambda a, b: a * b, (0,)),
    "linear algebra": lambda x: jnp.linalg.solve(matrix(x), x) @ jnp.linalg.cholesky(matrix(x)),
    "spectra": lambda x: jnp.linalg.eigvalsh(matrix(x)) + jnp.linalg.svdvals(matrix(x)),
    "scan": lambda x: lax.scan(lambda carry, step: (carry + step, carry * x[0]), np.float32(0), x)[1],
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "while": lambda x: lax.while_loop(lambda carry: carry < 2, lambda carry: carry + x[1], x[0]),
    "rules": lambda x: with_own_gradient(x) + jax.checkpoint(lambda x: jnp.sin(x))(x),
    "random": lambda x: jax.random.gamma(jax.random.wrap_key_data(jnp.zeros(2, "uint32")), x),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_operation_keeps_its_identity_and_its_value(name):
    function = ORDINARY[name]

    def graph():
        # JAX keeps the traces of its own functions, and one that was kept has its fingerprint already.
        fingerprint._known.clear()
        return Graph(lambda inputs: {OUT: function(inputs["x"])}, {"x": X}, False)

    first, second = graph(), graph()
    assert first.ids == second.ids
    assert first.slice((OUT,)).structure == second.slice((OUT,)).structure
    ours, theirs = jax.jit(lambda x: (first.call({"x": x}, [OUT])[OUT], function(x)))(X)
    assert np.array_equal(ours, theirs)


def test_tracers_and_precision():
    assert not is_traced(jnp.ones(1))
    assert jax.jit(is_traced)(1.0)
    with enable_x64(True):
        assert jnp.ones(1).dtype == np.float64
    assert jnp.ones(1).dtype == np.float32


def test_the_largest_array_is_found_inside_a_branch():
    assert largest_array(lambda x: lax.cond(x[0] > 0, lambda: matrix(x).sum(), x.sum), X) == 9


def test_no_other_folder_touches_the_internals():
    internal = re.compile(r"jax\.(_src|core|extend|interpreters)|make_jaxpr|\.jaxpr\b|\.eqns\b")
    package = Path(bise_ppl.__file__).parent
    files = [path for path in package.rglob("*.py") if internal.search(path.read_text())]
    assert {path.relative_to(package).parts[0] for path in files} == {"_jaxpr"}
