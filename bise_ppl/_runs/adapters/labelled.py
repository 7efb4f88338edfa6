"""Draws with named dims, as ArviZ holds them, put into the model's order of axes."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.sites import Site
from bise_ppl._result.labels import legal
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.adapters.recording import Recording

_SAMPLE = ("chain", "draw")


def _open(path: Path) -> xr.DataTree:
    with open(path, "rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                for group in (tree[name] for name in ("posterior", "sample_stats") if name in tree.children):
                    group.load()
                return tree if tree.children else tree.load()
        except (OSError, ValueError, KeyError) as error:
            raise BiseError(
                f"{path} is truncated or not a netCDF-4 file ({error}). Write it again."
            ) from error


def _groups(data: Any) -> tuple[xr.Dataset, xr.Dataset]:
    """The posterior and the sampler's statistics."""
    if isinstance(data, str | os.PathLike):
        data = _open(Path(data).expanduser())
    if isinstance(data, xr.DataTree):
        data = {name: group.to_dataset() for name, group in data.children.items()} or data.to_dataset()
    if isinstance(data, xr.Dataset):
        return data, xr.Dataset()
    if not isinstance(data, Mapping):
        raise BiseError(
            f"Expected a DataTree, an InferenceData or a netCDF path, not a {type(data).__name__}."
        )
    if "posterior" not in data or not isinstance(data["posterior"], xr.Dataset):
        raise BiseError(
            f"The data have no posterior group, only {', '.join(map(repr, data)) or 'nothing'}. "
            "Give plain arrays to Run.from_draws, and open a file that save() wrote with load()."
        )
    return data["posterior"], data.get("sample_stats", xr.Dataset())


def _axis_number(dim: str) -> int | None:
    """The axis in a name that ArviZ made up, such as `theta_dim_0`."""
    match = re.fullmatch(r".*_dim_(\d+)", dim)
    return int(match[1]) if match else None


def _fits(order: Sequence[str], site: Site) -> bool:
    """Whether no dim's name says that it belongs elsewhere."""
    plates = [plate and legal(plate) for plate in site.plates]
    numbers = {axis: number for axis, dim in enumerate(order) if (number := _axis_number(dim)) is not None}
    if any(legal(dim) in plates and plates[axis] != legal(dim) for axis, dim in enumerate(order)):
        return False
    if max(numbers.values(), default=0) < len(order):
        return all(axis == number for axis, number in numbers.items())
    return list(numbers.values()) == sorted(numbers.values())


def _order(name: str, site: Site, array: xr.DataArray, given: Any) -> list[str]:
    """The array's own dims in the order of the site's axes."""
    own = [str(dim) for dim in array.dims if dim not in _SAMPLE]
    if array.ndim - len(own) != 2:
        raise BiseError(
            f"The draws of {name!r} have the dims {array.dims}. They need 'chain' and 'draw', unstacked."
        )
    if given is not None:
        given = [given] if isinstance(given, str) else [dim for dim in given if dim not in _SAMPLE]
        if sorted(given) != sorted(own):
            raise BiseError(f"dims gives {given} for {name!r}, but its draws have the dims {own}.")
    orders = (
        [order for order in itertools.permutations(own) if _fits(order, site)] if given is None else [given]
    )
    orders = [order for order in orders if tuple(array.sizes[dim] for dim in order) == site.shape]
    way_out = f"List its dims in the model's order, with Run.from_arviz(..., dims={{{name!r}: [...]}})."
    if not orders:
        raise BiseError(
            f"The draws of {name!r} have the dims {own}, of lengths {[array.sizes[dim] for dim in own]}, "
            f"which do not match the site's shape, {site.shape}. Check the settings, and the dims' names."
        )
    first, *others = (array.transpose(*_SAMPLE, *order).values for order in orders)
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise BiseError(
            f"The order of the dims {own} of {name!r} is ambiguous: they are equally long, and no "
            f"plates have their names. {way_out}"
        )
    return list(orders[0])


def _variables(traced: Program, posterior: xr.Dataset, names: Mapping[str, str]) -> dict[str, xr.DataArray]:
    """Each site's draws, under its own name, the name that a tree allows, or the one in `names`."""
    known, stored = traced.named("latent", "deterministic"), [str(name) for name in posterior.data_vars]
    for site, variable in names.items():
        if site not in known and site in stored:
            raise BiseError(
                f"names maps a site to its name in the data, so write {{{variable!r}: {site!r}}}."
            )
        if site not in known:
            raise unknown_name("site", site, known)
        if variable not in stored:
            raise unknown_name("variable", variable, stored)
    chosen = {site: names.get(site, site if site in stored else legal(site)) for site in known}
    for site in traced.named("latent"):
        if chosen[site] not in stored and not traced.sites[site].enumerable:
            raise BiseError(
                f"There are no draws of the latent site {site!r}, only of {', '.join(map(repr, stored))}. "
                f"If it has another name there, say so with Run.from_arviz(..., names={{{site!r}: ...}})."
                + intake.missing_data(traced)
            )
    return {site: posterior[variable] for site, variable in chosen.items() if variable in stored}


def record(
    spec: Spec, data: Any, names: Mapping[str, str], dims: Mapping[str, Any], check: bool
) -> Recording:
    """The posterior in `data`, with its labels and divergences."""
    posterior, stats = _groups(data)
    if "draw" in posterior.indexes and posterior["draw"].dims == ("draw",):
        posterior = posterior.sortby("draw")
    traced = intake.trace_sites(spec, {str(name): array for name, array in posterior.data_vars.items()})
    variables, draws, labels = _variables(traced, posterior, names), {}, {}
    if unknown := dims.keys() - variables.keys():
        raise unknown_name("site", unknown.pop(), variables)
    for name, array in variables.items():
        site = traced.sites[name]
        try:
            order = _order(name, site, array, dims.get(name))
        except BiseError:
            # A deterministic site is recomputed, so skipping it loses only its labels.
            if site.kind == "latent" or name in dims:
                raise
            continue
        if site.kind == "latent":
            draws[name] = array.transpose(*_SAMPLE, *order).values
        if any(_axis_number(dim) is None for dim in order):
            labels[name] = [
                dim if _axis_number(dim) is None else site.plates[axis] or f"{name}_dim_{axis}"
                for axis, dim in enumerate(order)
            ]
    named = {dim for order in labels.values() for dim in order if dim in posterior.coords}
    return Recording(
        spec,
        draws,
        "ArviZ",
        diverging=np.array(stats["diverging"], bool) if "diverging" in stats else None,
        check=check,
        dims=labels,
        coords={dim: np.array(posterior[dim]) for dim in sorted(named)},
    )
