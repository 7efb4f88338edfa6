"""Arrays of any dtype as netCDF variables, each with a JSON entry from which it can be restored exactly."""

from collections.abc import Hashable
from typing import NotRequired, TypedDict

import numpy as np
import xarray as xr

from bise_ppl._jaxpr import fingerprint

# HDF5 is slow with many variables, so an array with fewer elements than this is written into its JSON entry
# instead.
_INLINE_SIZE = 64


class Entry(TypedDict):
    """An array in a file's JSON: its `values` themselves, or the name of the `variable` that holds them."""

    dtype: str
    shape: list[int]
    values: NotRequired[list[float]]
    variable: NotRequired[str]


class Unstorable(Exception):
    """A value that a file cannot hold."""


def _is_native(dtype: np.dtype) -> bool:
    return dtype.isnative and (dtype.kind in "iu" or dtype in (np.float32, np.float64))


class Arrays:
    """The arrays of one file. Equal arrays, such as the data that a pool's runs share, are held once.

    `version` is the oldest format that can hold all that has been encoded, so that as many releases as
    possible can read the file.
    """

    def __init__(self, stored: xr.Dataset | None = None) -> None:
        self.variables: dict[Hashable, xr.Variable] = {} if stored is None else dict(stored.variables)
        self._names: dict[str, str] = {}
        self.version = 2

    def put(self, array: np.ndarray) -> Entry:
        """Store an array, which must not hold Python objects, and return its entry for the file's JSON."""
        if array.dtype.names or not array.dtype.itemsize:
            raise Unstorable(f"an array of {array.dtype}")
        # NumPy knows JAX's own types, such as bfloat16, only by name.
        dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
        entry: Entry = {"dtype": dtype, "shape": list(array.shape)}
        if not _is_native(array.dtype):
            array = np.frombuffer(array.tobytes(), np.uint8)
        if array.size < _INLINE_SIZE:
            return {**entry, "values": array.ravel().tolist()}
        name = self._names.setdefault(fingerprint.of_array(array), f"array_{len(self._names)}")
        self.variables[name] = xr.Variable([f"{name}_dim_{axis}" for axis in range(array.ndim)], array)
        return {**entry, "variable": name}

    def get(self, entry: Entry) -> np.ndarray:
        """The array that `put` described."""
        dtype = np.dtype(entry["dtype"])
        values = entry["values"] if "values" in entry else self.variables[entry["variable"]].values
        if _is_native(dtype):
            return np.asarray(values, dtype).reshape(entry["shape"])
        return np.frombuffer(bytearray(np.asarray(values, np.uint8)), dtype).reshape(entry["shape"])
