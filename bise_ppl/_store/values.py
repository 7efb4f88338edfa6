"""Python values as JSON and arrays, and back.

Anything but None, a bool, a number or a string becomes `{kind: contents}`. Reading builds only the types that
this file lists, and NumPyro's distributions, transforms and constraints: a file cannot name any other code.
"""

import datetime
import decimal
import importlib
import io
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64, is_traced
from bise_ppl._store import distributions, private
from bise_ppl._store.arrays import Arrays, Unstorable

# A value's kind, and then the simpler values from which it is built.
Parts = tuple[str, *tuple[object, ...]]
Column: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray

# A description of a run or of its parts, as a file holds it. Its fields differ between releases.
Stored = dict[str, Any]

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_PARQUET_READERS = {"polars": ("polars", "read_parquet"), "pyarrow": ("pyarrow.parquet", "read_table")}


def _jax_array(array: np.ndarray) -> jax.Array:
    with enable_x64(True):
        return jax.device_put(array)


def _objects(shape: tuple[int, ...], items: list[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _column(column: pd.Series | pd.Index) -> Column:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _frame(index: pd.Index, names: pd.Index, columns: list[Column]) -> pd.DataFrame:
    series = {at: pd.Series(column, index, column.dtype) for at, column in enumerate(columns)}
    return pd.DataFrame(series, index).set_axis(names, axis=1)


def _pandas_parts(value: object) -> Parts | None:
    if isinstance(value, pd.DataFrame):
        return "frame", value.index, value.columns, [_column(column) for _, column in value.items()]
    if isinstance(value, pd.Series):
        return "series", _column(value), value.index, value.name
    if isinstance(value, pd.MultiIndex):
        return "levels", [value.get_level_values(level) for level in range(value.nlevels)]
    if isinstance(value, pd.Index):
        return "index", _column(value), value.name
    if isinstance(value, pd.Categorical):
        return "categorical", value.codes, value.categories, value.ordered
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "column", value.to_numpy(object, na_value=None).tolist(), str(value.dtype)
    return None


def _label_parts(value: object) -> Parts | None:
    """The `Parts` of a scalar that pandas may use as a label, such as a date. None for other values."""
    if value is pd.NA or value is pd.NaT:
        return "missing", str(value)
    if isinstance(value, pd.Timestamp):
        return "time", value.isoformat()
    if isinstance(value, pd.Timedelta):
        return "duration", value.to_timedelta64()
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    # A datetime is also an instance of date, so datetime is tested first.
    for kind, name in ((datetime.datetime, "datetime"), (datetime.date, "date"), (datetime.time, "clock")):
        if isinstance(value, kind):
            return name, value.isoformat()
    if isinstance(value, datetime.timedelta):
        return "timedelta", value.days, value.seconds, value.microseconds
    if isinstance(value, decimal.Decimal):
        return "decimal", str(value)
    if isinstance(value, bytes):
        return "bytes", value.hex()
    return None


def _xarray_parts(value: object) -> Parts | None:
    if isinstance(value, xr.Variable):
        return "variable", value.dims, value.values
    if isinstance(value, xr.DataArray):
        return "data_array", value.variable, dict(value.coords.variables), value.name
    if isinstance(value, xr.Dataset):
        return "dataset", dict(value.data_vars.variables), dict(value.coords.variables)
    return None


def _table(library: str, parquet: np.ndarray, is_column: bool) -> Any:
    module, reader = _PARQUET_READERS[library]
    try:
        frame = nw.from_native(getattr(importlib.import_module(module), reader)(io.BytesIO(parquet.data)))
    except ImportError as error:
        raise BiseError(f"The file holds a table of {library}. Install that, and load it again.") from error
    return (frame[frame.columns[0]] if is_column else frame).to_native()


def _table_parts(value: Any) -> Parts | None:
    """The `Parts` of a Polars or Arrow table or column, stored as Parquet.

    It is None for any other value, and if Parquet would change the columns' types.
    """
    table = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.Series) or table.implementation.value not in _PARQUET_READERS:
        return None
    frame = table.to_frame() if isinstance(table, nw.Series) else table
    if nw.Object in frame.schema.dtypes():
        return None
    stream = io.BytesIO()
    frame.write_parquet(stream)
    library, parquet = table.implementation.value, np.frombuffer(stream.getvalue(), np.uint8)
    if nw.from_native(_table(library, parquet, False)).schema != frame.schema:
        return None
    return "table", library, parquet, isinstance(table, nw.Series)


def _parts(value: Any) -> Parts:
    """A value's kind, and the simpler values from which `_BUILDERS` makes it."""
    if isinstance(value, jax.Array) and not is_traced(value):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", np.asarray(jax.random.key_data(value)), str(jax.random.key_impl(value))
        return "jax", np.asarray(value)
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if type(value) is np.ndarray:
        return "objects", value.shape, value.ravel().tolist()
    if type(value) in (range, slice):
        return type(value).__name__, value.start, value.stop, value.step
    if private.is_inverse(value):
        return "inverse", value.inv
    if isinstance(value, distributions.BASES):
        return "constructor", *distributions.describe(value)
    parts = _label_parts(value) or _pandas_parts(value) or _xarray_parts(value) or _table_parts(value)
    if parts is None:
        raise Unstorable(f"a {type(value).__name__}")
    return parts


_SINCE_FORMAT_3: dict[str, Callable[..., object]] = {
    "missing": {str(pd.NA): pd.NA, str(pd.NaT): pd.NaT}.__getitem__,
    "duration": pd.Timedelta,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": pd.Interval,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "clock": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "bytes": bytes.fromhex,
}

_BUILDERS: dict[str, Callable[..., object]] = {
    "key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "jax": _jax_array,
    "scalar": lambda array: array[()],
    "objects": _objects,
    "range": range,
    "slice": slice,
    "constructor": distributions.build,
    "inverse": lambda transform: transform.inv,
    "numpyro": distributions.from_attributes,
    "table": _table,
    "frame": _frame,
    "series": lambda column, index, name: pd.Series(column, index, column.dtype, name),
    "levels": pd.MultiIndex.from_arrays,
    "index": lambda column, name: pd.Index(column, column.dtype, name=name, tupleize_cols=False),
    "categorical": pd.Categorical.from_codes,
    "column": pd.array,
    "time": pd.Timestamp,
    "variable": xr.Variable,
    "data_array": lambda variable, coords, name: xr.DataArray(variable, coords, name=name),
    "dataset": xr.Dataset,
    **_SINCE_FORMAT_3,
}


def encode(value: Any, arrays: Arrays) -> object:
    """`value` in a form that JSON can hold, with its larger arrays put in `arrays`.

    It raises `Unstorable` if no file can hold the value.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _CONTAINERS.values():
        return {type(value).__name__: [encode(item, arrays) for item in value]}
    if type(value) in (dict, OrderedDict):
        return {"dict": [[encode(key, arrays), encode(item, arrays)] for key, item in value.items()]}
    if type(value) in (np.ndarray, np.memmap) and value.dtype != object:
        return {"array": arrays.put(np.asarray(value))}
    kind, *parts = _parts(value)
    if kind in _SINCE_FORMAT_3:
        arrays.version = 3
    return {kind: [encode(part, arrays) for part in parts]}


def decode(encoded: Any, arrays: Arrays) -> Any:
    """Rebuild the value that `encode` turned into `encoded`."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    if kind == "array":
        return arrays.get(contents)
    if kind == "dict":
        return {decode(key, arrays): decode(item, arrays) for key, item in contents}
    parts = [decode(part, arrays) for part in contents]
    return _CONTAINERS[kind](parts) if kind in _CONTAINERS else _BUILDERS[kind](*parts)


def is_storable(value: object) -> bool:
    """Whether a file can hold `value`."""
    try:
        encode(value, Arrays())
    except Unstorable:
        return False
    return True
