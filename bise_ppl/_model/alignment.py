"""Labelled values for a model's rows, such as a pandas Series of weights or folds, put in the rows' order.

A model sees its data by position. The labels of those positions are known from the pandas or xarray objects
among its settings, or from the user's `coords`. A Series is never matched by position where its index says
otherwise.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._model import observations
from bise_ppl._model.program import Program
from bise_ppl._model.settings import leaves


def _axes(value: object) -> list[pd.Index | None]:
    """The labels along each axis of a pandas or xarray object. Any other object has no axes here."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return list(value.axes)
    if isinstance(value, xr.DataArray):
        return [value.indexes.get(dim) for dim in value.dims]
    return []


def _labelled(value: object) -> Iterator[pd.Index]:
    if isinstance(value, list | tuple) and value and _axes(value[0]):
        for item in value:
            yield from _labelled(item)
    elif isinstance(value, xr.Dataset):
        yield from value.indexes.values()
    else:
        yield from (index for index in _axes(value) if index is not None)


def _distinct(indexes: list[pd.Index]) -> list[pd.Index]:
    return [index for at, index in enumerate(indexes) if not any(map(index.equals, indexes[:at]))]


def data_indexes(settings: Mapping[str, object], size: int) -> list[pd.Index]:
    """The distinct indexes, of length `size`, of the labelled data among a model's settings."""
    values = [*settings.values(), *(value for _, value in leaves(settings))]
    return _distinct([index for value in values for index in _labelled(value) if len(index) == size])


def _standardized(values: np.ndarray) -> np.ndarray:
    """`values` less their mean and over their sd. Constant values, or any that are infinite, give NaN."""
    known = values[~np.isnan(values)] if not np.isnan(values).all() else values
    return (values - known.mean()) / known.std()


def _is_reordered(observed: np.ndarray, columns: list[np.ndarray]) -> bool:
    """Whether `observed` holds one of the `columns` in another order, even if it was rescaled or logged."""
    with np.errstate(all="ignore"):
        own = _standardized(observed.astype(float))
        forms = [_standardized(form) for column in columns for form in (column, np.log(column))]
    # The tolerance allows for data that the model rounds to float32.
    is_close = partial(np.allclose, atol=1e-3, equal_nan=True)
    if np.isnan(own).all() or any(is_close(form, own) for form in forms):
        return False
    in_order = np.sort(own)
    return any(is_close(np.sort(form), in_order) for form in forms)


def reorders_data(program: Program) -> bool:
    """Whether a model observes a labelled column in another order than it was given, as after a sort.

    The column's index then does not label the rows.
    """
    values = [value for _, value in leaves(program.spec.settings)]
    columns = [value for value in values if isinstance(value, pd.Series | xr.DataArray) and value.ndim == 1]
    columns += [column for value in values if isinstance(value, pd.DataFrame) for _, column in value.items()]
    numeric = [array.astype(float) for array in map(np.asarray, columns) if array.dtype.kind in "fiub"]
    graph = program.graph
    for key in graph.keys("observed"):
        alike = [column for column in numeric if column.shape == graph.shapes[key].shape]
        is_data = alike and not graph.depends_on(key)
        if is_data and _is_reordered(observations.value_of(graph, key, {}), alike):
            return True
    return False


def _is_in_natural_order(index: pd.Index) -> bool:
    """Whether labels are row numbers or times that rise, as they do in a table that was only filtered."""
    is_ordinal = index.dtype.kind in "iumM" or isinstance(index, pd.PeriodIndex)
    return is_ordinal and index.is_monotonic_increasing


def _order(index: pd.Index, known: list[pd.Index], what: str) -> np.ndarray | slice:
    """The position in `index` of each row's label, or `slice(None)` to keep the given order.

    `known` are the indexes that may label the rows. `what` names the owner of `index` in an error.
    """
    comparable = [other for other in known if other.isin(index).all() and index.isin(other).all()]
    if len(comparable) == 1 and comparable[0].equals(index):
        return slice(None)
    if len(comparable) == 1 and index.is_unique:
        return index.get_indexer(comparable[0])
    # `pd.Series(values)` gets the default index 0, 1, 2, ..., which the user did not mean as labels.
    has_no_labels = index.equals(pd.RangeIndex(len(index)))
    if not comparable and (has_no_labels or (not known and _is_in_natural_order(index))):
        return slice(None)
    if comparable:
        cause = "its labels repeat, or the model's data hold them in several orders"
    elif known:
        cause = f"its labels ({_first(index)}) are not those of the model's data ({_first(known[0])})"
    else:
        cause = f"it has labels ({_first(index)}), and the model's data have none to match them with"
    raise BiseError(
        f"The index of {what} cannot be aligned with the rows: {cause}. If its values are in the order of "
        "the rows, pass its .to_numpy()."
    )


def _first(index: pd.Index) -> str:
    return ", ".join([*map(str, index[:3]), *(["..."] if len(index) > 3 else [])])


def aligned(
    given: object,
    settings: Mapping[str, object],
    what: str,
    coords: Mapping[str, ArrayLike] | None = None,
    *,
    is_reordered: bool = False,
) -> np.ndarray:
    """`given` as an array, with each labelled axis in the order of the data's labels.

    `what` names `given` in an error. An axis of a table or a DataArray is matched only if some labelled data
    have its length, since other axes may count replicates. `is_reordered` is the result of `reorders_data`.
    """
    values, axes = np.asarray(given), _axes(given)
    for axis, index in enumerate(axes):
        if index is None:
            continue
        labels = [pd.Index(each) for each in (coords or {}).values() if np.shape(each) == (len(index),)]
        known = _distinct([*data_indexes(settings, len(index)), *labels])
        if known and is_reordered:
            raise BiseError(
                f"The index of {what} cannot be aligned with the rows, since the model reorders its data. "
                "Sort the data before they go to the model, or pass an array in the model's order."
            )
        if known or len(axes) == 1:
            values = values[(slice(None),) * axis + (_order(index, known, what),)]
    return values
