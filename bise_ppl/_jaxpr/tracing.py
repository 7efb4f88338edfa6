"""Tracing a function so that nothing of the trace reaches the user's later work with JAX.

While a trace holds a NumPy array that a function closed over, JAX hands the array out again as it first
converted it: with its old contents, and in float64 even where float32 is asked for, which crashes.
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
    """A traced function with its own copies of the arrays that JAX converted, which go in `originals`."""

    def copy(value: object) -> object:
        if not isinstance(value, np.ndarray) or type(value) is np.ndarray:
            return value
        original: Any = value.base
        while type(original) is type(value):  # JAX may have converted one of its own conversions.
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
        # An accelerator would otherwise multiply float32 matrices in fewer bits.
        jax.default_matmul_precision("highest"),
        # Weights, masks and bounds broadcast against a site, however strict the user is with their own code.
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # JAX keeps the trace of a function for as long as the function lives.
        closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        closed = _detached(closed, originals)
    # The caches hold the traces of the user's own jitted functions. Clearing them keeps compiled code.
    with enable_x64(False), np.errstate(over="ignore"):
        for release in (gc.collect, util.clear_all_caches, gc.collect):
            if any(map(_stuck_in_64_bits, originals)):
                release()
    return closed, shapes
