"""JAX's names that are internal, or that differ between the releases that we support."""

from typing import Any

import jax

# A context in which JAX computes in 64 bits, or in 32. It leaves the global configuration alone.
enable_x64 = jax.enable_x64


def is_traced(value: Any) -> bool:
    """Whether `value` stands for numbers that are not known yet, as under `jit`."""
    return isinstance(value, jax.core.Tracer)
