"""Arrays as labelled datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, unknown_name


def legal(name: str) -> str:
    """A name that `DataTree` and netCDF accept: each "/", as from NumPyro's `scope`, becomes "."."""
    return name.replace("/", ".")


def _free(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


@dataclass(frozen=True)
class Labels:
    """The dims of a result: those of its `grid`, and each site's, from its `plates` or the user's `dims`."""

    grid: Mapping[str, np.ndarray] = field(default_factory=dict)
    plates: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    coords: Mapping[str, Any] = field(default_factory=dict)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse `dims` or `coords` that do not fit sites of these shapes."""
        unknown = sorted(self.dims.keys() - shapes.keys() - set(map(legal, shapes)))
        if unknown:
            raise unknown_name("site", unknown[0], shapes)
        for name, shape in shapes.items():
            for dim, size in zip(self.site_dims(name, len(shape)), shape, strict=True):
                if dim in self.coords and len(self.coords[dim]) != size:
                    raise BiseError(
                        f"coords gives {len(self.coords[dim])} labels for {dim!r}, "
                        f"but {name!r} has {size} along it."
                    )

    def site_dims(self, name: str, rank: int) -> list[str]:
        """A site's dims. As in `arviz.from_numpyro`, `dims` that are too few name the last axes."""
        given = self.dims.get(name, self.dims.get(legal(name), ()))
        given = [given] if isinstance(given, str) else list(given)
        # An array may have fewer axes than its site, as a log density lacks the axes of the event. So we name
        # all of the site's axes, and then keep only the first `own`.
        own, rank = rank, max(rank, len(self.plates.get(name, ())))
        if len(given) > rank:
            raise BiseError(f"dims names {len(given)} dims for {name!r}, which has {rank}.")
        plates = [*self.plates.get(name, ()), *[None] * rank][: rank - len(given)]
        return [legal(dim or f"{name}_dim_{axis}") for axis, dim in enumerate([*plates, *given][:own])]

    def along(self, dim: str, size: int) -> np.ndarray:
        """The labels of a dim of this size. Where there are none that fit, they are its positions."""
        labels = self.coords.get(dim, ())
        return np.asarray(labels) if len(labels) == size else np.arange(size)

    def dataset(
        self, arrays: Mapping[str, np.ndarray], leading: Mapping[str, Any] | None = None
    ) -> xr.Dataset:
        """Label arrays `(target, *leading, ...)`, reshaping their first axis into the dims of the grid.

        A dim whose name is taken, by a variable or by another dim, gains a trailing underscore.
        """
        names: dict[str, str] = {}
        for name in sorted(arrays, key=lambda name: "/" in name):
            names[name] = _free(legal(name), set(names.values()))
        taken = set(names.values())
        coords: dict[str, np.ndarray] = {}
        for dim, labels in [*self.grid.items(), *(leading or {}).items()]:
            coords[_free(legal(dim), taken | coords.keys())] = np.asarray(labels)
        front, grid_shape = list(coords), [len(labels) for labels in self.grid.values()]
        taken |= coords.keys()
        variables = {}
        for name, array in arrays.items():
            array = array.reshape((*grid_shape, *array.shape[1:]))
            dims, shape = list(front), array.shape[len(front) :]
            for dim, size in zip(self.site_dims(name, len(shape)), shape, strict=True):
                other_sizes = {other for other, labels in coords.items() if len(labels) != size}
                dims.append(_free(dim, taken | other_sizes | set(dims)))
                coords.setdefault(dims[-1], self.along(dim, size))
            variables[names[name]] = (dims, array)
        return xr.Dataset(variables, coords)
