"""A model's arguments by name, however they were passed."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError, unknown_name

Model = Callable[..., Any]
Settings = dict[str, Any]

_ARRAYS = (np.ndarray, jax.Array)
_LABELLED = (pd.Series, pd.DataFrame, pd.Index, xr.DataArray)


def _parameters(model: Model) -> dict[str, Parameter]:
    if not callable(model):
        raise BiseError(f"The model must be a NumPyro model function, not a {type(model).__name__}.")
    return dict(inspect.signature(model).parameters)


def takes_any_name(model: Model) -> bool:
    """Whether the model has `**kwargs`."""
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in _parameters(model).values())


def names_of(model: Model) -> list[str]:
    """The settings that the model's signature names."""
    return [
        name for name, parameter in _parameters(model).items() if parameter.kind is not Parameter.VAR_KEYWORD
    ]


def snapshot(value: Any) -> Any:
    """A copy that the user's later changes cannot reach. Immutable and opaque objects are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, jax.Array) or callable(value) or type(value) is object:
        return value
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def bind(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Settings:
    """The settings of the call `model(*args, **kwargs)`, copied, with defaults filled in."""
    parameters = _parameters(model)
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = {parameter.name: value for parameter, value in zip(positional, args, strict=False)} | dict(kwargs)
    settings = {}
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            settings[name] = tuple(given.get(name, args[len(positional) :]))
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            settings[name] = given.get(name, parameter.default)
    for name in given.keys() - settings.keys():
        if not takes_any_name(model):
            raise unknown_name("setting", name, settings)
    for name, value in settings.items():
        if value is Parameter.empty:
            raise BiseError(f"The model needs the setting {name!r}, which was not given.")
    return snapshot(settings | {name: value for name, value in given.items() if name not in settings})


def call(model: Model, settings: Settings, parameters_of: Model) -> Any:
    """Call `model` with `settings`, which name the parameters of `parameters_of`."""
    # A model may change its arguments, as with `options.pop(...)`.
    kwargs = {
        name: copy.copy(value) if type(value) in (dict, list) else value for name, value in settings.items()
    }
    parameters = _parameters(parameters_of).values()
    extra = next((kwargs.pop(p.name) for p in parameters if p.kind is p.VAR_POSITIONAL), ())
    positional = (
        (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        if extra
        else (Parameter.POSITIONAL_ONLY,)
    )
    return model(*[kwargs.pop(p.name) for p in parameters if p.kind in positional], *extra, **kwargs)


def unlabelled(value: Any, *, frames: bool = True) -> Any:
    """`value` with pandas and xarray objects, at any depth, as plain arrays."""
    if type(value) is dict:
        return {key: unlabelled(item, frames=frames) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(unlabelled(item, frames=frames) for item in value)
    if isinstance(value, _LABELLED) and (frames or not isinstance(value, pd.DataFrame)):
        return value.to_numpy()
    return value


def same(first: Any, second: Any) -> bool:
    """Whether two settings are equal, be they numbers, arrays, containers or distributions."""
    if first is second:
        return True
    if isinstance(first, pd.DataFrame | xr.Dataset):
        return bool(first.equals(second))
    if isinstance(first, _ARRAYS + _LABELLED) or isinstance(second, _ARRAYS + _LABELLED):
        one, other = np.asarray(first), np.asarray(second)
        if {one.dtype.kind, other.dtype.kind} <= set("fiub"):
            # The same data, held once by NumPy and once by JAX, differ in precision alone.
            single = np.float32 in (one.dtype, other.dtype)
            return np.array_equal(
                *(a.astype(np.float32) if single else a for a in (one, other)), equal_nan=True
            )
        return np.array_equal(one, other)
    (ones, structure), (others, other_structure) = jax.tree.flatten(first), jax.tree.flatten(second)
    if not (jax.tree_util.treedef_is_leaf(structure) and jax.tree_util.treedef_is_leaf(other_structure)):
        return bool(structure == other_structure) and all(map(same, ones, others))
    if type(first) is type(second) and hasattr(first, "__dict__") and not callable(first):
        return same(vars(first), vars(second))
    return bool(first == second) or (first != first and second != second)


def show(value: Any) -> str:
    """A setting in a few characters."""
    if isinstance(value, _ARRAYS + _LABELLED) and np.ndim(value):
        return f"array{np.shape(value)}"
    value = value.item() if isinstance(value, (*_ARRAYS, np.generic)) else value
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))
    if hasattr(value, "log_prob") and hasattr(value, "get_args"):
        return f"{type(value).__name__}({', '.join(map(show, value.get_args().values()))})"
    text = getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting, with those in nested dicts under dotted names such as `"hyper.scale"`."""
    for name, value in settings.items():
        if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def assign(settings: Settings, name: str, value: Any) -> Settings:
    """A copy of `settings` with one of them, named plainly or with dots, replaced or added."""
    outer, _, inner = name.partition(".")
    if name not in settings and inner and isinstance(settings.get(outer), dict):
        return settings | {outer: assign(settings[outer], inner, value)}
    if isinstance(settings.get(name), _ARRAYS) and isinstance(value, (list, tuple, *_LABELLED)):
        value = np.asarray(value)
    return settings | {name: value}


def fill(given: Any, old: Any) -> Any:
    """`given`, with the keys that its dicts leave out taken from `old`."""
    if isinstance(given, dict) and isinstance(old, dict):
        return old | {key: fill(value, old.get(key)) for key, value in given.items()}
    return given


def differing(runs: Sequence[Settings]) -> dict[str, list[Any]]:
    """The settings, by dotted name, on which the runs do not agree, with each run's value."""
    flat = [dict(leaves(settings)) for settings in runs]
    names = dict.fromkeys(name for settings in flat for name in settings)
    values = {name: [settings.get(name) for settings in flat] for name in names}
    return {name: row for name, row in values.items() if not all(same(row[0], value) for value in row[1:])}
