"""JAX's names that are internal, or that differ between the releases that we support."""

from typing import Any

import jax
import jax.experimental
from jax.extend.core import JaxprEqn

# A context in which JAX computes in 64 bits, or in 32. It leaves the global configuration alone.
enable_x64 = (jax if jax.__version_info__ >= (0, 8) else jax.experimental).enable_x64
# A context in which JAX gives numbers, even while it is tracing some other function.
outside_traces = jax.core.eval_context


def is_traced(value: object) -> bool:
    """Whether `value` stands for numbers that are not known yet, as under `jit`."""
    return isinstance(value, jax.core.Tracer)


def plain_parameter(value: Any) -> object:
    """An equation's parameter, with the containers that JAX 0.12 has for them turned into tuples."""
    kind = type(value)
    if kind.__module__ == "jax._src.flattree" or kind.__qualname__ == "Either":
        return kind.__name__, [(key, held) for key, held in vars(value).items() if not key.startswith("_")]
    if kind.__module__ == "jax._src.numpy.hijax":
        return kind.__name__, sorted(value.params.items())
    return value


def scan_arguments(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s inputs are constants, and how many after those are its carry."""
    if "ft_in" in equation.params:  # From JAX 0.12 on.
        constants, carry, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carry)
    return equation.params["num_consts"], equation.params["num_carry"]
