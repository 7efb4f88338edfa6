"""A model's arguments by name, however they were passed."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._jaxpr.versions import enable_x64, is_traced
from bise_ppl._model import elements

Model = Callable[..., Any]
Settings = dict[str, Any]

# A model raises these if a setting is in a form that it cannot use, such as a dict that lacks a key, or a
# pandas column that reaches JAX. The model is then tried again with the `plain_form` of its settings.
WRONG_FORM = (LookupError, TypeError, AttributeError)

_ARRAYS = (np.ndarray, jax.Array)
_LABELLED = (pd.Series, pd.DataFrame, pd.Index, xr.DataArray)


def _names_its_arguments(function: object) -> bool:
    """Whether a decorator has arguments of its own, which need not be those of the model inside it."""
    if not inspect.isfunction(function):
        return False
    kinds = {p.kind for p in inspect.signature(function, follow_wrapped=False).parameters.values()}
    return Parameter.VAR_KEYWORD not in kinds and Parameter.VAR_POSITIONAL not in kinds


def _undecorated(model: Model) -> Model:
    """The model inside any handlers and decorators that only pass their arguments on."""
    if isinstance(model, functools.partial):
        return functools.partial(_undecorated(model.func), *model.args, **model.keywords)
    if inspect.ismethod(model) or _names_its_arguments(model):
        return model
    # A NumPyro handler that is used as a decorator does not take on the model's signature, so we read the
    # model from its `fn`.
    inner = model.fn if isinstance(model, Messenger) else getattr(model, "__wrapped__", None)
    return model if inner is None else _undecorated(inner)


def _parameters(model: Model) -> dict[str, Parameter]:
    if not callable(model):
        raise BiseError(f"The model must be a NumPyro model function, not a {type(model).__name__}.")
    model = _undecorated(model)
    follow = not _names_its_arguments(getattr(model, "func", model))
    return dict(inspect.signature(model, follow_wrapped=follow).parameters)


def takes_any_name(model: Model) -> bool:
    """Whether the model has `**kwargs`."""
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in _parameters(model).values())


def defaults_of(model: Model) -> Settings:
    """The settings that the model's signature gives defaults."""
    return {name: p.default for name, p in _parameters(model).items() if p.default is not p.empty}


def names_of(model: Model) -> list[str]:
    """The settings that the model's signature names."""
    return [
        name for name, parameter in _parameters(model).items() if parameter.kind is not Parameter.VAR_KEYWORD
    ]


def _has_parameter(family: type[Distribution], name: str) -> bool:
    """Whether a family of distributions, or any that derives from it, has a parameter of this name."""
    own = vars(family).get("arg_constraints")
    return (isinstance(own, dict) and name in own) or any(
        _has_parameter(each, name) for each in family.__subclasses__()
    )


def _ends_in_parameter(name: str) -> bool:
    """Whether a name ends in a distribution's parameter, as "tau.scale" does.

    Another dotted name, such as "Sepal.Length", may be a key of the model's `**kwargs`.
    """
    site, _, parameter = name.rpartition(".")
    return bool(site) and _has_parameter(Distribution, parameter)


def inline(settings: Mapping[str, object]) -> Settings:
    """The settings such as "tau.scale", which are parameters of a site's distribution and not arguments."""
    return {name: value for name, value in settings.items() if _ends_in_parameter(name)}


def arguments(settings: Mapping[str, object]) -> Settings:
    """The settings that the model takes as arguments."""
    return {name: value for name, value in settings.items() if not _ends_in_parameter(name)}


def is_inline(settings: Settings, name: str) -> bool:
    """Whether a name is like "tau.scale", and does not lead into an argument such as a dict."""
    return _ends_in_parameter(elements.whole(name)) and fields(settings.get(name.partition(".")[0])) is None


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


def bind(model: Model, args: Sequence[object], kwargs: Mapping[str, Any]) -> Settings:
    """The settings of the call `model(*args, **kwargs)`, copied, with defaults filled in."""
    parameters = _parameters(model)
    if isinstance(kwargs.get("args"), tuple) and "args" not in parameters and not args:
        # A stored run of a model that is wrapped in a handler may hold all its positional arguments as one
        # tuple called "args", which is unpacked here.
        args, kwargs = kwargs["args"], {name: value for name, value in kwargs.items() if name != "args"}
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given: Settings = {parameter.name: value for parameter, value in zip(positional, args, strict=False)}
    given |= kwargs
    settings: Settings = {}
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            settings[name] = tuple(given.get(name, args[len(positional) :]))
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            settings[name] = given.get(name, parameter.default)
    unknown = sorted(given.keys() - settings.keys() - inline(given).keys())
    if unknown and not takes_any_name(model):
        raise unknown_name("setting", unknown[0], settings)
    for name, value in settings.items():
        if value is Parameter.empty:
            raise BiseError(f"The model needs the setting {name!r}, which was not given.")
    return snapshot(settings | {name: value for name, value in given.items() if name not in settings})


def call(model: Model, settings: Settings, parameters_of: Model) -> Any:
    """Call `model` with a copy of `settings`, since a model may edit its arguments.

    The settings are matched to the signature of `parameters_of`.
    """
    kwargs = snapshot(arguments(settings))
    parameters = _parameters(parameters_of).values()
    extra = next((kwargs.pop(p.name) for p in parameters if p.kind is p.VAR_POSITIONAL), ())
    positional = (
        (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        if extra
        else (Parameter.POSITIONAL_ONLY,)
    )
    return model(*[kwargs.pop(p.name) for p in parameters if p.kind in positional], *extra, **kwargs)


def unlabelled(value: Any, *, frames: bool = True) -> Any:
    """`value` with tables, columns and xarray objects, at any depth, as plain arrays."""
    if type(value) is dict:
        return {key: unlabelled(item, frames=frames) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(unlabelled(item, frames=frames) for item in value)
    table = as_pandas(value)
    if isinstance(table, _LABELLED) and (frames or not isinstance(table, pd.DataFrame)):
        return table.to_numpy()
    return value


def widened(values: Settings, x64: bool) -> Settings:
    """The settings, with JAX's float32 arrays converted to float64 if `x64`.

    The carry of a `scan` must keep its type, so float32 data can fail beside float64 draws.
    """
    with enable_x64(True):
        for name, value in leaves(values):
            if x64 and isinstance(value, jax.Array) and value.dtype == np.float32 and not is_traced(value):
                values = assign(values, name, jax.device_put(np.asarray(value, float)))
    return values


def plain_form(values: Settings, x64: bool) -> Settings:
    """The settings in the form that is tried after a `WRONG_FORM` error.

    Labelled columns become plain arrays, and JAX's float32 arrays become float64 if `x64`.
    """
    return widened(unlabelled(values, frames=False), x64)


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _survives_float32(array: np.ndarray) -> bool:
    """Whether rounding to float32 is slight beside the array's range. For dates and timestamps it is not."""
    values = array[np.isfinite(array)].astype(float)
    with np.errstate(over="ignore"):
        rounding = np.abs(values.astype(np.float32) - values).max(initial=0)
    return not values.size or rounding <= 1e-3 * (np.ptp(values) or 1)


def as_pandas(value: Any) -> Any:
    """Convert a table or a column of Polars, Arrow or the like to pandas. Anything else stays as it is."""
    if isinstance(value, _LABELLED):
        return value
    table = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(table, nw.DataFrame):
        return pd.DataFrame({name: table[name].to_numpy() for name in table.columns})
    return pd.Series(table.to_numpy()) if isinstance(table, nw.Series) else value


def same(first: Any, second: Any) -> bool:
    """Whether two settings are equal, be they numbers, arrays, containers or distributions."""
    if first is second:
        return True
    first, second = (
        jax.random.key_data(each) if _is_key(each) else as_pandas(each) for each in (first, second)
    )
    if isinstance(first, pd.DataFrame | xr.Dataset):
        return bool(first.equals(second))
    if isinstance(first, _ARRAYS + _LABELLED) or isinstance(second, _ARRAYS + _LABELLED):
        one, other = np.asarray(first), np.asarray(second)
        if one.shape == other.shape and {one.dtype.kind, other.dtype.kind} <= set("fiub"):
            # The same data may be held in float64 by NumPy and in float32 by JAX. So we compare in float32,
            # unless that rounding would lose too much.
            is_mixed = one.dtype != other.dtype and np.float32 in (one.dtype, other.dtype)
            if is_mixed and _survives_float32(one) and _survives_float32(other):
                one, other = one.astype(np.float32), other.astype(np.float32)
            return np.array_equal(one, other, equal_nan=True)
        return np.array_equal(one, other)
    (ones, structure), (others, other_structure) = jax.tree.flatten(first), jax.tree.flatten(second)
    if not (jax.tree_util.treedef_is_leaf(structure) and jax.tree_util.treedef_is_leaf(other_structure)):
        return operator.eq(structure, other_structure) and all(map(same, ones, others))
    if type(first) is type(second) and hasattr(first, "__dict__") and not callable(first):
        return same(vars(first), vars(second))
    return bool(first == second) or (first != first and second != second)


def show(value: Any) -> str:
    """A setting in a few characters."""
    value = as_pandas(value)
    if _is_key(value):
        return f"key{jax.random.key_data(value).tolist()}"
    if isinstance(value, _ARRAYS + _LABELLED) and (np.ndim(value) or is_traced(value)):
        return f"array{np.shape(value)}"
    value = value.item() if isinstance(value, (*_ARRAYS, np.generic)) else value
    if isinstance(value, float):
        # A large number keeps all its digits, because four significant digits would not tell apart dates
        # within one decade.
        return repr(round(value, 3) if 1e4 <= abs(value) < 1e15 else float(f"{value:.4g}"))
    if isinstance(value, Distribution):
        return f"{type(value).__name__}({', '.join(map(show, value.get_args().values()))})"
    text = getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def fields(value: object) -> Settings | None:
    """The settings inside a dict, a dataclass, a named tuple or a namespace. None for anything else."""
    if isinstance(value, dict):
        return dict(value) if all(isinstance(key, str) for key in value) else None
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


def _with_field(holder: Any, name: str, value: object) -> object:
    if isinstance(holder, tuple):
        return holder._replace(**{name: value})  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        return dataclasses.replace(holder, **{name: value})
    holder = copy.copy(holder)
    (holder if isinstance(holder, dict) else vars(holder))[name] = value
    return holder


def leaves(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting, with those inside others under dotted names such as `"hyper.scale"`."""
    for name, value in settings.items():
        inner = fields(value)
        if inner:
            yield from leaves(inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def look_up(settings: Settings, name: str) -> Any:
    """The setting or the element called `name`, or None."""
    flat = dict(leaves(settings))
    array = flat.get(elements.whole(name), ())
    if name in flat or np.size(array) == 0:
        return flat.get(name)
    return np.asarray(array)[elements.position(name, array)]


def assign(settings: Settings, name: str, value: object, prefix: str = "") -> Settings:
    """A copy of `settings` with one of them, or one element, replaced. A dict may gain a key."""
    whole = elements.whole(name)
    flat = dict(leaves(settings)) if whole != name else {}
    if whole in flat and name not in flat:
        return assign(settings, whole, elements.replaced(prefix + name, flat[whole], value), prefix)
    outer, _, inner = name.partition(".")
    held = fields(settings.get(outer)) if inner and name not in settings else None
    if held is not None:
        holder, prefix = settings[outer], f"{prefix}{outer}."
        key = inner if inner in held or inner.partition(".")[0] not in held else inner.partition(".")[0]
        changed = assign(held, inner, value, prefix)
        if changed.keys() != held.keys() and ("." in inner or not isinstance(holder, dict)):
            raise unknown_name("setting", prefix + inner, dict(leaves(held, prefix)))
        return settings | {outer: _with_field(holder, key, changed[key])}
    if isinstance(settings.get(name), _ARRAYS) and isinstance(as_pandas(value), (list, tuple, *_LABELLED)):
        value = np.asarray(as_pandas(value))
    return settings | {name: value}


def fill(given: object, old: object) -> object:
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
