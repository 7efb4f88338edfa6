"""Traces a function without affecting the user's later work with JAX.

JAX caches its conversion of a NumPy array for as long as some trace holds the result. The user's later calls
would get that cached array, with its old contents, and in float64 even where they ask for float32, which
crashes. So our traces hold copies.
"""

import gc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import dtypes, util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from bise_ppl._jaxpr.equations import Body, map_equations
from bise_ppl._jaxpr.versions import enable_x64


def _is_jax_own(closed: ClosedJaxpr) -> bool:
    return str(Path(jax.__file__).parent) in closed.jaxpr.debug_info.func_src_info


def _detached(closed: Body, originals: list[weakref.ref[np.ndarray]]) -> Any:
    """A traced function with its own copies of the NumPy arrays that JAX converted.

    Weak references to the originals of the 64-bit arrays are appended to `originals`.
    """

    def copy(value: object) -> object:
        if not isinstance(value, np.ndarray) or type(value) is np.ndarray:
            return value
        original: Any = value.base
        # JAX may have converted an array that it had already converted, so the chain of bases is followed
        # back to the user's array.
        while type(original) is type(value):
            original = original.base
        if value.itemsize == 8 and isinstance(original, np.ndarray):
            originals.append(weakref.ref(original))
        return value.copy()

    def step(equation: JaxprEqn) -> JaxprEqn:
        invars = [
            Literal(copy(var.val), var.aval)
            if isinstance(var, Literal) and isinstance(var.val, np.ndarray)
            else var
            for var in equation.invars
        ]
        is_same = all(new is old for new, old in zip(invars, equation.invars, strict=True))
        return equation if is_same else equation.replace(invars=invars)

    closed = map_equations(closed, step, lambda body: _detached(body, originals))
    if isinstance(closed, ClosedJaxpr) and closed.consts and not _is_jax_own(closed):
        return closed.replace(jaxpr=closed.jaxpr, consts=list(map(copy, closed.consts)))
    return closed


def _stuck_in_64_bits(original: weakref.ref[np.ndarray]) -> bool:
    array = original()
    return array is not None and dtypes.canonicalize_value(array).itemsize == 8


def trace(
    function: Callable[..., object], arguments: tuple[object, ...], x64: bool
) -> tuple[ClosedJaxpr, Any]:
    """`function` traced afresh in 32 or 64 bits, and the shapes of its results."""
    originals: list[weakref.ref[np.ndarray]] = []
    with (
        enable_x64(x64),
        # Without the highest precision, an accelerator would multiply float32 matrices in fewer bits.
        jax.default_matmul_precision("highest"),
        # Weights, masks and bounds must broadcast against a site's values, even if the user has told JAX to
        # refuse implicit promotion in their own code.
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # JAX caches a function's trace for as long as the function lives. A new lambda forces a fresh trace,
        # and lets JAX drop that trace afterwards.
        closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        closed = _detached(closed, originals)
    # If JAX still hands out an array in 64 bits, some trace still holds it. Garbage is collected first, and
    # then JAX's caches are cleared, since they hold the traces of the user's own jitted functions. Clearing
    # them does not discard compiled code.
    with enable_x64(False), np.errstate(over="ignore"):
        for release in (gc.collect, util.clear_all_caches, gc.collect):
            if any(map(_stuck_in_64_bits, originals)):
                release()
    return closed, shapes
