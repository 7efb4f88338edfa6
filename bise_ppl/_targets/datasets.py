"""Many data sets for one model, as `Predictive` simulates them: settings that vary together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import settings, written
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Settings
from bise_ppl._targets.change import as_dict, as_python
from bise_ppl._types import Shape

REPLICATE = "replicate"


@dataclass(frozen=True)
class Datasets:
    """Many data sets. `stacks` has an array for each setting, whose leading axes run over the data sets.

    `labels` names and labels those axes. A stack has length 1 along an axis in which it does not vary. It
    holds numbers, or one table in each cell. `examples` has each setting's value for a single data set, as
    the model takes it.
    """

    labels: Mapping[str, np.ndarray] = field(default_factory=dict)
    stacks: Mapping[str, np.ndarray] = field(default_factory=dict)
    examples: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, given: object, program: Program, fixed: Mapping[str, object]) -> "Datasets":
        """The user's `datasets`, for the model of `program` with the `fixed` settings of the request."""
        if given is None:
            return cls()
        named = _by_setting(dict(settings.leaves(as_dict(given, "datasets", '{"y": stack}'))), program, fixed)
        examples = {name: fixed.get(name, written.look_up(program, name)) for name in named}
        tables = {
            name: _tables(name, stack, examples[name]) for name, stack in named.items() if _is_tables(stack)
        }
        # The shape checks below treat a whole table as a single value, so its example is replaced by a
        # scalar.
        examples |= dict.fromkeys(tables, 0)
        arrays = {name: _labelled(name, named[name], examples[name]) for name in named if name not in tables}
        arrays |= tables
        leading = {name: _leading_dims(name, array, examples[name]) for name, array in arrays.items()}
        shapes = {name: array.shape[len(leading[name]) :] for name, array in arrays.items()}
        _check_shapes(shapes, examples, fixed)
        labels = _shared_labels(arrays, leading)
        stacks = {}
        for name, array in arrays.items():
            whole = array.expand_dims([dim for dim in labels if dim not in leading[name]])
            stacks[name] = whole.transpose(*labels, ...).values
        return cls(labels, stacks, examples)

    @property
    def shape(self) -> Shape:
        """The number of data sets along each dim."""
        return tuple(map(len, self.labels.values()))

    def at(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Each setting's values `(target, ...)` at some `positions`, which are `(target, dim)`."""
        rank = len(self.labels)
        values = {}
        for name, stack in self.stacks.items():
            last = np.subtract(stack.shape[:rank], 1)
            own = np.minimum(positions, last)
            values[name] = stack[tuple(own.T)]
        return values

    def one(self, position: np.ndarray) -> Settings:
        """The settings at one position. Where the model has labelled data, they get the same labels."""
        return {
            name: _like(self.examples[name], values[0]) for name, values in self.at(position[None]).items()
        }

    def first_equal(self) -> np.ndarray:
        """For each data set, in C order, the first one that is equal to it."""
        kinds = []
        for stack in self.stacks.values():
            leading = stack.shape[: len(self.shape)]
            rows = stack.reshape(math.prod(leading), -1)
            codes, _ = pd.factorize(np.array([row.tobytes() for row in rows], object))
            kinds.append(np.broadcast_to(codes.reshape(leading), self.shape).ravel())
        _, first, kind = np.unique(np.stack(kinds, axis=1), axis=0, return_index=True, return_inverse=True)
        return first[kind.ravel()]

    def extremes(self) -> list[tuple[int, ...]]:
        """The positions of the data sets that hold the least and the greatest integers.

        If any data set has an index that is out of range, one of these does.
        """
        places = [
            np.unravel_index(find(stack), stack.shape)[: len(self.shape)]
            for stack in self.stacks.values()
            if stack.dtype.kind in "iu" and stack.size
            for find in (np.argmin, np.argmax)
        ]
        return list(dict.fromkeys(tuple(map(int, place)) for place in places))


def _like(example: object, value: np.ndarray) -> object:
    if isinstance(example, pd.Series) and example.shape == value.shape:
        return pd.Series(value, example.index, name=example.name)
    if isinstance(example, pd.DataFrame) and example.shape == value.shape:
        return pd.DataFrame(value, example.index, example.columns)
    if isinstance(example, xr.DataArray) and example.shape == value.shape:
        return example.copy(data=value)
    return as_python(value)


def _is_tables(stack: object) -> TypeGuard[Sequence[object]]:
    return isinstance(stack, list | tuple) and any(
        isinstance(settings.as_pandas(each), pd.DataFrame) for each in stack[:1]
    )


def _tables(name: str, stack: Sequence[object], example: object) -> xr.DataArray:
    """A list of tables, such as imputations. They stay tables, since their columns may differ in type."""
    cells, columns = np.empty(len(stack), object), list(getattr(settings.as_pandas(example), "columns", ()))
    for position, table in enumerate(stack):
        missing = [each for each in columns if each not in getattr(settings.as_pandas(table), "columns", ())]
        if missing:
            raise BiseError(f"Table {position} of datasets[{name!r}] lacks the column {missing[0]!r}.")
        cells[position] = table
    return xr.DataArray(cells, dims=REPLICATE)


def _by_setting(given: Settings, program: Program, fixed: Mapping[str, object]) -> Settings:
    """The `given` stacks, keyed by the setting that each replaces.

    The output of `Predictive` is keyed by site, so an observed site is renamed to the setting that holds its
    data. Stacks of latent sites are dropped.
    """
    known = {*program.spec.settings, *dict(settings.leaves(program.spec.settings)), *fixed}
    named = {}
    for name, stack in given.items():
        kind = program.sites[name].kind if name in program.sites else None
        if name in known or (kind is None and "." in name):
            named[name] = stack
        elif name in program.observed and _is_simulated(program, name, stack):
            named.setdefault(_observed_setting(program, name), stack)
        elif kind is None:
            raise unknown_name("setting", name, known)
    if not named:
        raise BiseError(
            f"datasets holds no setting and no new data: its keys are {list(given)}. "
            f"The settings are: {', '.join(program.spec.settings) or 'none'}."
        )
    return named


def _is_simulated(program: Program, site: str, stack: object) -> bool:
    """Whether a stack is new data for an observed site. `Predictive` also repeats data that it is given."""
    key = ("observed", site)
    if site not in program.parts.likelihood:
        return False
    if program.graph.depends_on(key):
        return True
    observed, shape = written.computed(program.graph, [key])[site], _shape(stack) or ()
    is_repeated = shape[1:] == observed.shape and np.allclose(
        np.asarray(stack), observed, 1e-6, 0, equal_nan=True
    )
    return not is_repeated


def _observed_setting(program: Program, site: str) -> str:
    """The setting that a site observes, as `y` is in `sample("obs", ..., obs=y)`."""
    key, matches = ("observed", site), []
    if not program.graph.depends_on(key):
        observed = written.computed(program.graph, [key])[site]
        leaves = settings.leaves(program.spec.settings)
        matches = [
            name
            for name, value in leaves
            if _shape(value) == observed.shape and settings.same(observed, value)
        ]
    if len(matches) != 1:
        raise BiseError(
            f"datasets names the site {site!r}, and no single setting holds its data as they are. Name the "
            f"model's argument instead, which is one of: {', '.join(program.spec.settings) or 'none'}."
        )
    return matches[0]


def _shape(value: object) -> Shape | None:
    """The shape of a setting that is made of numbers, and None for any other."""
    try:
        array = np.asarray(settings.unlabelled(value))
    except (TypeError, ValueError):
        return None
    return array.shape if array.dtype.kind in "fiub" else None


def _labelled(name: str, stack: object, example: object) -> xr.DataArray:
    """A stack with names for its dims. A DataArray has its own."""
    shape = _shape(stack)
    if not shape or not math.prod(shape):
        raise BiseError(
            f"datasets[{name!r}] must be an array of numbers with one data set along each step of its first "
            f"axis, all of one shape, not {settings.show(stack)}."
        )
    if isinstance(stack, xr.DataArray):
        return (
            stack.transpose(..., REPLICATE, *_last_dims(stack, example)) if REPLICATE in stack.dims else stack
        )
    dims = [REPLICATE, *(f"\0{name} {axis}" for axis in range(1, len(shape)))]
    return xr.DataArray(np.asarray(settings.unlabelled(stack)), dims=dims)


def _last_dims(stack: xr.DataArray, example: object) -> list[str]:
    """The dims of a single data set. They are the stack's last dims, not counting `replicate`."""
    others = [str(dim) for dim in stack.dims if dim != REPLICATE]
    shape = _shape(example)
    return others if shape is None else others[max(len(others) - len(shape), 0) :]


def _leading_dims(name: str, array: xr.DataArray, example: object) -> list[str]:
    """The dims along which a stack's data sets vary."""
    shape = _shape(example)
    dims = list(map(str, array.dims[: 1 if shape is None else max(array.ndim - len(shape), 0)]))
    if not dims or any(dim.startswith("\0") for dim in dims):
        advice = " For several leading dims, give a DataArray." if dims else ""
        raise BiseError(
            f"datasets[{name!r}] has shape {array.shape}, but {name!r} has shape {shape}, so a stack of it "
            f"needs exactly one more axis, in front.{advice}"
        )
    return dims


def _check_shapes(shapes: Mapping[str, Shape], examples: Settings, fixed: Mapping[str, object]) -> None:
    """Refuse data sets whose shape differs from the runs', unless another setting has each new length too."""
    old = {name: _shape(example) or shapes[name] for name, example in examples.items()}
    resized = {name: set(zip(old[name], shape, strict=True)) for name, shape in shapes.items()}
    lengths = {length for value in fixed.values() for length in _shape(value) or ()}
    lengths |= {int(value) for value in fixed.values() if isinstance(value, int | np.integer)}
    for name, pairs in resized.items():
        others = {pair for other, each in resized.items() if other != name for pair in each}
        for had, has in pairs:
            if had != has and (name in fixed or not (has in lengths or (had, has) in others)):
                raise BiseError(
                    f"Each data set of {name!r} has shape {shapes[name]}, but the model's has {old[name]}. "
                    "Data sets go along the first axis. For data of another size, give one data set in "
                    f"settings={{{name!r}: ...}}, with the other settings that go with it."
                )


def _shared_labels(
    arrays: Mapping[str, xr.DataArray], leading: Mapping[str, list[str]]
) -> dict[str, np.ndarray]:
    """The labels of all the leading dims, on which the stacks must agree."""
    sizes: dict[str, int] = {}
    labels: dict[str, np.ndarray] = {}
    for name in sorted(arrays, key=lambda name: -len(leading[name])):
        for dim in leading[name]:
            size = arrays[name].sizes[dim]
            if sizes.setdefault(dim, size) != size:
                raise BiseError(f"datasets[{name!r}] has {size} along {dim!r}, and another has {sizes[dim]}.")
            if dim in arrays[name].coords:
                own = arrays[name][dim].values
                if not np.array_equal(labels.setdefault(dim, own), own):
                    raise BiseError(
                        f"datasets[{name!r}] has other labels along {dim!r} than the rest. Align them."
                    )
    return {dim: labels.get(dim, np.arange(size)) for dim, size in sizes.items()}
