"""Names such as `"rate[1]"`, for one element of an array."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import UnknownName
from bise_ppl._jaxpr.versions import is_traced


def whole(name: str) -> str:
    """The array's name, without the element's brackets."""
    return re.sub(r"\[[^[]*\]$", "", name)


def position(name: str, array: Any) -> tuple[int, ...]:
    """Where in `array` the element `name` is. JAX would ignore a position out of bounds."""
    words, shape = name[len(whole(name)) + 1 : -1].split(","), np.shape(array)
    index = tuple(int(word) for word in words if word.strip().isdecimal())
    if not len(index) == len(words) == len(shape) or any(np.greater_equal(index, shape)):
        raise UnknownName(
            f"There is no element {name!r}: {whole(name)!r} has the shape {shape}. Positions count from 0."
        )
    return index


def replaced(name: str, array: Any, value: Any) -> Any:
    """A copy of `array`, and of its kind, with `value` for the element `name`."""
    index = position(name, array)
    if isinstance(array, list | tuple):
        items = np.array(array, object)
        items[index] = value
        return getattr(array, "_make", type(array))(items.tolist())
    chosen = np.zeros(np.shape(array), bool)
    chosen[index] = True
    if isinstance(array, jax.Array):
        return jnp.where(chosen, value, array)
    return (jnp if is_traced(value) else np).where(chosen, value, np.asarray(array))
