"""Names such as `"rate[1]"`, for one element of an array."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import RequestError
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._types import Array

T = TypeVar("T")


def whole(name: str) -> str:
    """The array's name, without the element's brackets."""
    return re.sub(r"\[[^[]*\]$", "", name)


def of(array: str, by_name: Mapping[str, T]) -> dict[str, T]:
    """The entries of `by_name` that are for elements of `array`."""
    return {name: value for name, value in by_name.items() if name != array and whole(name) == array}


def position(name: str, array: Array) -> tuple[int, ...]:
    """Where in `array` the element `name` is. JAX would ignore a position out of bounds."""
    words, shape = name[len(whole(name)) + 1 : -1].split(","), np.shape(array)
    index = tuple(int(word) for word in words if word.strip().isdecimal())
    if not len(index) == len(words) == len(shape) or any(np.greater_equal(index, shape)):
        raise RequestError(
            f"There is no element {name!r}: {whole(name)!r} has the shape {shape}. Positions count from 0."
        )
    return index


def replaced(name: str, array: Any, value: Any) -> object:
    """A copy of `array` with the element `name` set to `value`. A list or a tuple keeps its type."""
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


def broadcasts(shape: tuple[int, ...], into: tuple[int, ...]) -> bool:
    """Whether an array of `shape` broadcasts to the shape `into`."""
    pairs = zip(shape[::-1], into[::-1], strict=False)
    return len(shape) <= len(into) and all(size in (1, full) for size, full in pairs)
