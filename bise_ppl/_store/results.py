"""Results as groups that any netCDF reader opens. What netCDF cannot hold goes into a JSON attribute."""

import json
from collections.abc import Hashable, Mapping
from string import whitespace
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._store.arrays import Arrays
from bise_ppl._store.values import decode, encode

_EXACT = "bise_exact"


def _escaped(name: Hashable, also: str = "") -> str:
    """`name` with "/", "%" and each character of `also` percent-encoded, so that netCDF accepts it."""
    return "".join(quote(letter, safe="") if letter in f"/%{also}" else letter for letter in str(name))


def _attrs(attrs: Mapping[Hashable, object], arrays: Arrays, **extra: object) -> dict[str, str]:
    exact = {"attrs": dict(attrs), **extra}
    return {_EXACT: json.dumps(encode(exact, arrays))} if attrs or extra else {}


def _exact(attrs: Mapping[Hashable, str], arrays: Arrays) -> dict[str, Any]:
    return decode(json.loads(attrs[_EXACT]), arrays) if _EXACT in attrs else {"attrs": {}}


def _plain_variable(variable: xr.Variable, arrays: Arrays) -> xr.Variable:
    """A variable converted to a type that netCDF has.

    Values of other types are written as text, and their exact form is kept in an attribute.
    """
    extra: dict[str, object] = {}
    if variable.ndim == 1 and not isinstance(variable.dtype, np.dtype):
        # The variable has one of pandas' own types, such as periods, categories or times in a zone, which
        # netCDF lacks.
        index = pd.Index(variable.to_index_variable().to_index(), name=None)
        values, extra = np.array([str(label) for label in index], str), {"values": index}
    elif variable.dtype.kind in "OU" and all(isinstance(item, str) for item in variable.values.flat):
        values, extra = variable.values.astype(str), {"dtype": variable.dtype.str}
    elif variable.dtype.kind == "M":
        values, extra = variable.values, {"dtype": variable.dtype.str}
    elif variable.dtype.kind in "fiub" and variable.dtype != np.float16:
        values = variable.values
    else:
        values, extra = np.vectorize(str, otypes=[str])(variable.values), {"values": variable.values}
    return xr.Variable(list(map(_escaped, variable.dims)), values, _attrs(variable.attrs, arrays, **extra))


def _exact_variable(variable: xr.Variable, arrays: Arrays) -> xr.Variable:
    exact = _exact(variable.attrs, arrays)
    values = exact["values"] if "values" in exact else np.asarray(variable.values, exact.get("dtype"))
    return xr.Variable([unquote(str(dim)) for dim in variable.dims], values, exact["attrs"])


def to_group(dataset: xr.Dataset, arrays: Arrays) -> xr.Dataset:
    """One group of a result, as netCDF can hold it."""
    variables = {_escaped(name): _plain_variable(each.variable, arrays) for name, each in dataset.items()}
    # netCDF lists the coordinates that are not dims in one string, separated by spaces. So whitespace in
    # their names must be escaped.
    coords = {
        _escaped(name, "" if name in dataset.dims else whitespace): _plain_variable(each.variable, arrays)
        for name, each in dataset.coords.items()
    }
    return xr.Dataset(variables, coords, _attrs(dataset.attrs, arrays))


def from_group(group: xr.Dataset, arrays: Arrays) -> xr.Dataset:
    """The dataset that `to_group` was given."""
    variables, coords = (
        {unquote(str(name)): _exact_variable(part[name].variable, arrays) for name in part}
        for part in (group.data_vars, group.coords)
    )
    return xr.Dataset(variables, coords, _exact(group.attrs, arrays)["attrs"])
