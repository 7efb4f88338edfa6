"""Draws with named dims, as ArviZ holds them, put into the model's order of axes."""

import itertools
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from pandas.errors import InvalidIndexError

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.sites import Site
from bise_ppl._result.labels import legal
from bise_ppl._runs import hdf5
from bise_ppl._runs.adapters import intake, statistics
from bise_ppl._runs.adapters.recording import Recording

_SAMPLE = ("chain", "draw")
READ_CMDSTAN = (
    "For CmdStan's CSV files, give Run.from_draws the frame of CmdStanPy's draws_pd(), or "
    "pandas.concat({path: pandas.read_csv(path, comment='#') for path in paths}, names=['chain', 'draw'])."
)


def _open(path: Path) -> xr.DataTree:
    if ".csv" in map(str.lower, path.suffixes):
        raise BiseError(
            f"{path} is a CSV file, and from_arviz reads netCDF. {READ_CMDSTAN} "
            "For any other, give pandas.read_csv(path) to Run.from_draws."
        )
    if path.is_dir():
        raise BiseError(
            f"{path} is a folder, and from_arviz reads netCDF. If it is a Zarr store, pass "
            f"xarray.open_datatree(path, engine='zarr'), which needs the zarr package. {READ_CMDSTAN}"
        )
    with open(path, "rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                for name, group in tree.children.items():
                    if name in ("posterior", "sample_stats") or statistics.is_weight(name):
                        group.load()
                return tree if tree.children else tree.load()
        except (OSError, ValueError, KeyError) as error:
            if hdf5.is_held_open(file):
                raise BiseError(f"{path} {hdf5.HELD_OPEN}") from error
            raise BiseError(
                f"{path} is truncated or not a netCDF-4 file ({error}). Write it again. {READ_CMDSTAN}"
            ) from error


def _groups(data: object) -> Mapping[str, xr.Dataset]:
    """The groups of `data`, with a posterior among them."""
    if isinstance(data, str | os.PathLike):
        data = _open(Path(data).expanduser())
    if isinstance(data, xr.DataTree):
        data = {name: group.to_dataset() for name, group in data.children.items()} or data.to_dataset()
    if isinstance(data, xr.Dataset):
        return {"posterior": data}
    if not isinstance(data, Mapping):
        raise BiseError(
            f"Expected a DataTree, an InferenceData or a netCDF path, not a {type(data).__name__}. "
            f"Give arrays or a data frame to Run.from_draws. {READ_CMDSTAN}"
        )
    if "posterior" not in data or not isinstance(data["posterior"], xr.Dataset):
        raise BiseError(
            f"The data have no posterior group, only {', '.join(map(repr, data)) or 'nothing'}. "
            "Give plain arrays to Run.from_draws, and open a file that save() wrote with load()."
        )
    return data


def _statistics(
    groups: Mapping[str, xr.Dataset], posterior: xr.Dataset, sites: set[Hashable]
) -> dict[str, np.ndarray]:
    """The sampler's statistics, such as divergences and weights, by name. Each is `(chain, draw)`."""
    columns = {}
    for title in groups:
        if title not in ("posterior", "sample_stats") and not statistics.is_weight(title):
            continue
        group = posterior.drop_vars(sites) if title == "posterior" else groups[title]
        for name in group.variables:
            label = title if statistics.is_weight(title) else str(name)
            column = group[name]
            if statistics.is_divergence(label) and column.ndim > 2:
                # PyMC adds a dim where several of its step methods can diverge. A draw counts as divergent if
                # any of them diverged.
                column = column.any([dim for dim in column.dims if dim not in _SAMPLE])
            if not statistics.is_statistic(label) or set(column.dims) != set(_SAMPLE):
                continue
            try:
                # Draws are matched by label, since the posterior may have been thinned or sorted while this
                # group was not.
                shared = [dim for dim in _SAMPLE if dim in posterior.indexes and dim in group.indexes]
                moved = [dim for dim in shared if not group.indexes[dim].equals(posterior.indexes[dim])]
                column = column.sel({dim: posterior[dim] for dim in moved}).transpose(*_SAMPLE)
                columns[label] = np.broadcast_to(column.values, [posterior.sizes[dim] for dim in _SAMPLE])
            except (KeyError, ValueError, InvalidIndexError) as error:
                raise BiseError(
                    f"{name!r} in {title} does not have the posterior's chains and draws. "
                    "Select the same ones in both groups."
                ) from error
    return columns


def _axis_number(dim: str) -> int | None:
    """The number that ends a dim name which ArviZ made up, such as `theta_dim_0`. None for other names."""
    match = re.fullmatch(r".*_dim_(\d+)", dim)
    return int(match[1]) if match else None


def _fits_plates(order: Sequence[str], site: Site) -> bool:
    """Whether each dim that is named after a plate lies on that plate's axis."""
    plates = [plate and legal(plate) for plate in site.plates]
    return all(legal(dim) not in plates or plates[axis] == legal(dim) for axis, dim in enumerate(order))


def _numbered(order: Sequence[str]) -> dict[int, int]:
    """For each axis with a made-up name such as `theta_dim_0`, the number in that name."""
    numbers = enumerate(map(_axis_number, order))
    return {axis: number for axis, number in numbers if number is not None}


def _fits_numbers(order: Sequence[str], old_arviz: bool) -> bool:
    """Whether ArviZ could have made up names such as `theta_dim_0` for dims in this `order`.

    In ArviZ 0.x the number is the dim's axis, counted with or without the chain and the draw. ArviZ 1.x may
    instead number only the unnamed dims, from 0.
    """
    numbered = _numbered(order)
    numbers = list(numbered.values())
    if max(numbers, default=0) >= len(order):
        return numbers == sorted(numbers)
    return numbers == list(numbered) or (not old_arviz and numbers == list(range(len(numbers))))


def _candidates(own: list[str], site: Site, array: xr.DataArray, old_arviz: bool) -> list[Sequence[str]]:
    """The orders of the dims `own` that their lengths and names allow."""
    orders = [
        order
        for order in itertools.permutations(own)
        if tuple(array.sizes[dim] for dim in order) == site.shape
        and _fits_plates(order, site)
        and _fits_numbers(order, old_arviz)
    ]
    # A made-up name such as `theta_dim_0` may count the unnamed dims, so its number need not be its axis. If
    # the array still starts with (chain, draw), it is taken not to have been transposed, and the orders that
    # leave those names in place are preferred.
    in_place = [order for order in orders if _numbered(order) == _numbered(own)]
    return [*(in_place if in_place and array.dims[:2] == _SAMPLE else orders)]


def _order(
    name: str, site: Site, array: xr.DataArray, given: Sequence[str] | None, old_arviz: bool
) -> list[str]:
    """The array's own dims in the order of the site's axes."""
    own = [str(dim) for dim in array.dims if dim not in _SAMPLE]
    if array.ndim - len(own) != 2:
        raise BiseError(
            f"The draws of {name!r} have the dims {array.dims}. They need 'chain' and 'draw', unstacked."
        )
    if given is not None:
        given = [str(dim) for dim in np.ravel(given) if dim not in _SAMPLE]
        if sorted(given) != sorted(own):
            raise BiseError(f"dims gives {given} for {name!r}, but its draws have the dims {own}.")
    orders = _candidates(own, site, array, old_arviz) if given is None else [given]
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
    """Each site's variable in `posterior`.

    It is looked up by the name that `names` gives, or else by the site's name, in which "." may replace "/".
    """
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
    spec: Spec, data: object, names: Mapping[str, str], dims: Mapping[str, Sequence[str]]
) -> Recording:
    """The posterior in `data`, with its labels and divergences."""
    groups = _groups(data)
    posterior = groups["posterior"]
    old_arviz = str(posterior.attrs.get("arviz_version")).startswith("0.")
    if "draw" in posterior.indexes and posterior["draw"].dims == ("draw",):
        posterior = posterior.sortby("draw")
    traced = intake.trace_sites(spec, {str(name): array for name, array in posterior.data_vars.items()})
    variables, draws, labels = _variables(traced, posterior, names), {}, {}
    unknown = dims.keys() - variables.keys()
    if unknown:
        raise unknown_name("site", unknown.pop(), variables)
    for name, array in variables.items():
        site = traced.sites[name]
        try:
            order = _order(name, site, array, dims.get(name), old_arviz)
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
    sites = {array.name for array in variables.values()}
    columns = _statistics(groups, posterior, sites) if draws else {}
    named = {dim for order in labels.values() for dim in order if dim in posterior.coords}
    return Recording(
        spec,
        draws,
        "ArviZ",
        diverging=statistics.read(columns, traced),
        dims=labels,
        coords={dim: np.array(posterior[dim]) for dim in sorted(named)},
    )
