"""Finds indices that are out of bounds, where JAX silently takes the nearest element or drops the update.

Only indices computed from constants are checked. Those inside a `cond` are not, since its condition may keep
them from being used.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.lax import GatherScatterMode

from bise_ppl._jaxpr.equations import CALLS, Body, apply, bodies, is_trusted, shape_of
from bise_ppl._jaxpr.versions import scan_arguments
from bise_ppl._types import Array, Shape

# A check holds the shape of an indexed array, and whether the index is out of bounds.
Check = tuple[Shape, Array]


def _is_unchecked(equation: JaxprEqn) -> bool:
    """Whether a step indexes in a way that would hide an index out of bounds.

    A step does not count if its `mode` asks for clipping, or if it reads such an index as NaN.
    """
    name, mode = equation.primitive.name, equation.params.get("mode")
    if name.startswith("scatter"):
        return mode != GatherScatterMode.CLIP
    return name in ("dynamic_slice", "dynamic_update_slice") or mode == GatherScatterMode.PROMISE_IN_BOUNDS


def has_indexing(body: Body) -> bool:
    """Whether a traced function has a step that `overruns` would look at."""
    steps = (equation for equation in body.eqns if not is_trusted(equation, False))
    return any(_is_unchecked(equation) or any(map(has_indexing, bodies(equation))) for equation in steps)


def _starts_and_limits(
    equation: JaxprEqn, values: Sequence[Array | None]
) -> Iterator[tuple[Array | None, np.ndarray]]:
    """Pairs of a step's index (None if its value is unknown) and the largest index that is in bounds."""
    name, params = equation.primitive.name, equation.params
    shape = np.array(shape_of(equation.invars[0]), int)
    if name == "dynamic_slice":
        yield from zip(values[1:], shape - params["slice_sizes"], strict=True)
    elif name == "dynamic_update_slice":
        yield from zip(values[2:], shape - shape_of(equation.invars[1]), strict=True)
    elif name == "gather":
        yield values[1], (shape - params["slice_sizes"])[list(params["dimension_numbers"].start_index_map)]
    else:
        yield values[1], shape[list(params["dimension_numbers"].scatter_dims_to_operand_dims)] - 1


def _in_scan(equation: JaxprEqn, values: Sequence[Array | None]) -> list[Check]:
    first, count = scan_arguments(equation)
    shapes: list[Shape] = []

    def step(rows: list[Array | None]) -> list[Array]:
        checks = _inside(equation, [*values[:first], *[None] * count, *rows])
        shapes.extend(shape for shape, _ in checks)
        return [past for _, past in checks]

    by_step = jax.vmap(step, axis_size=equation.params["length"])(list(values[first + count :]))
    return [(shape, jnp.any(past)) for shape, past in zip(shapes, by_step, strict=True)]


def _inside(equation: JaxprEqn, arguments: Sequence[Array | None]) -> list[Check]:
    closed = bodies(equation)[0]
    return overruns(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), arguments)


def overruns(body: Body, constants: Sequence[Array], arguments: Sequence[Array | None]) -> list[Check]:
    """A `Check` for each index in `body` whose value is known. Pass None for the unknown `arguments`."""
    known = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))
    checks: list[Check] = []
    for equation in (equation for equation in body.eqns if not is_trusted(equation, False)):
        values = [var.val if isinstance(var, Literal) else known.get(var) for var in equation.invars]
        if _is_unchecked(equation):
            pairs = [
                (jnp.asarray(at), last) for at, last in _starts_and_limits(equation, values) if at is not None
            ]
            checks += [(shape_of(equation.invars[0]), ((at < 0) | (at > last)).any()) for at, last in pairs]
        elif equation.primitive.name in (*CALLS, "scan") and has_indexing(bodies(equation)[0]):
            checks += (
                _in_scan(equation, values) if equation.primitive.name == "scan" else _inside(equation, values)
            )
        given = [value for value in values if value is not None]
        if len(given) == len(values) and not equation.effects:
            known.update(zip(equation.outvars, apply(equation, given), strict=True))
    return checks
