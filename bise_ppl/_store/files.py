"""`save` and `load`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Pool, Runs
from bise_ppl._runs.run import Run
from bise_ppl._store import container, proposals, results, runs
from bise_ppl._store.arrays import Arrays, Unstorable
from bise_ppl._store.upgrade import upgraded
from bise_ppl._store.values import Stored, decode, encode

_ARRAYS = "/bise_arrays"

T = TypeVar("T")
# The settings or priors that a file cannot hold, which the user passes to `load` again: one mapping for all
# the runs, or a mapping for each run.
GivenBack = Mapping[str, object] | Sequence[Mapping[str, object]] | None
Guides = Model | Sequence[Model | None] | None


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BiseError(f"The path must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


def _to_groups(obj: object, arrays: Arrays) -> tuple[str, dict[str, xr.Dataset]]:
    if isinstance(obj, xr.DataTree):
        return "tree", {path: results.to_group(group, arrays) for path, group in obj.copy().to_dict().items()}
    if isinstance(obj, xr.Dataset):
        return "dataset", {"/": results.to_group(obj, arrays)}
    contents: Stored
    if isinstance(obj, Run | MCMC):
        kind, contents = "run", {"runs": [runs.describe(obj if isinstance(obj, Run) else Run.from_mcmc(obj))]}
    elif isinstance(obj, Pool | list | tuple):
        pool = obj if isinstance(obj, Pool) else Pool(obj)
        kind, contents = "pool", {"runs": [runs.describe(run) for run in pool], "memory": pool.memory}
    else:
        raise BiseError(f"save takes a run, a pool or a result, then a path. It got a {type(obj).__name__}.")
    arrays.version = max(run["version"] for run in contents["runs"])
    return kind, {"/": xr.Dataset(attrs={"contents": json.dumps(encode(contents, arrays))})}


def save(obj: Runs | xr.DataTree | xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write a run, a pool or a result to a netCDF file.

    A crash or a full disk leaves any earlier file at `path` whole. The file holds no code, so `load` needs
    the model again, and any setting or prior that is not data, such as a function.

    Parameters
    ----------
    obj
        A `Run` or an `MCMC`; a `Pool` or a list of runs; or a result, as a `DataTree` or a `Dataset`.
    path
        The file to write or replace.

    Examples
    --------
    >>> bise.save(bise.reweight(mcmc, {"tau_scale": 2.0}), "result.nc")
    >>> bool(bise.load("result.nc")["diagnostics"]["reliable"])
    True
    """
    arrays = Arrays()
    try:
        kind, groups = _to_groups(obj, arrays)
    except Unstorable as error:
        raise BiseError(
            f"No file can hold {error}. Use plain values for params, labels and attrs."
        ) from error
    if arrays.variables:
        groups[_ARRAYS] = xr.Dataset(arrays.variables)
    container.write(_path(path), kind, groups, arrays.version)


def _from_groups(kind: str, groups: dict[str, xr.Dataset]) -> xr.DataTree | xr.Dataset | Stored:
    arrays = Arrays(groups.pop(_ARRAYS, None))
    if kind == "tree":
        return xr.DataTree.from_dict(
            {path: upgraded(results.from_group(group, arrays)) for path, group in groups.items()}
        )
    if kind == "dataset":
        return results.from_group(groups["/"], arrays)
    return decode(json.loads(groups["/"].attrs["contents"]), arrays)


def read(path: Path) -> tuple[str, Any]:
    """The kind of object in a file, and its contents: a result, or the descriptions of some runs."""
    kind, groups = container.read(path)
    try:
        return kind, _from_groups(kind, groups)
    except BiseError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise container.damaged(path, error) from error


def _per_run(name: str, given: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(given, list | tuple):
        return [cast(T, given)] * count
    if len(given) != count:
        raise BiseError(f"{name} has {len(given)} items, but the file holds {count} runs.")
    return given


def _given_back(kind: str, given: GivenBack, absent: set[str], count: int) -> list[Mapping[str, object]]:
    """The `settings` or `priors` that the user passed to `load`, as one mapping for each of `count` runs.

    `kind` says which of the two they are. They may name only what is `absent` from the file.
    """
    mappings = [{} if each is None else each for each in _per_run(kind, given, count)]
    if not all(isinstance(each, Mapping) for each in mappings):
        raise BiseError(f"{kind} must map names to values, or be a list with such a mapping for each run.")
    names = [name for each in mappings for name in each]
    # The user may also name a setting that contains an absent setting, as "options" contains "options.check".
    extra = [name for name in names if not any(f"{other}.".startswith(f"{name}.") for other in absent)]
    if extra:
        raise BiseError(
            f"load takes back only the {kind} that the file lacks "
            f"({', '.join(sorted(absent)) or 'none'}), not {extra[0]!r}. Change the {kind} with reweight."
        )
    return mappings


def _restore(
    stored: list[Stored],
    model: Model | Sequence[Model],
    settings: GivenBack,
    priors: GivenBack,
    guide: Guides,
) -> list[Run]:
    count = len(stored)
    absent_settings = {name for run in stored for name in run["absent"]}
    absent_priors = {name for run in stored for name, fn in run.get("priors", {}).items() if fn is None}
    given = zip(
        stored,
        _per_run("model", model, count),
        _given_back("settings", settings, absent_settings, count),
        _given_back("priors", priors, absent_priors, count),
        strict=True,
    )
    restored = [runs.restore(*each) for each in given]
    return [
        run if saved["proposal"] is None else proposals.restore(saved["proposal"], run, own_guide, count > 1)
        for saved, run, own_guide in zip(stored, restored, _per_run("guide", guide, count), strict=True)
    ]


def load(
    path: str | os.PathLike[str],
    model: Model | Sequence[Model] | None = None,
    *,
    settings: Mapping[str, object] | Sequence[Mapping[str, object]] | None = None,
    priors: Mapping[str, object] | Sequence[Mapping[str, object]] | None = None,
    guide: Model | Sequence[Model | None] | None = None,
) -> Any:
    """Read what `save` wrote. Nothing in the file is run.

    Parameters
    ----------
    path
        The file.
    model
        The model of a run or a pool, which must give the log densities that it gave. A result needs none.
        Where the runs of a pool have different models, a list with one for each.
    settings
        The settings that no file can hold, such as functions: one mapping, or a list with one for each run.
    priors
        Likewise the priors that no file can hold, of a run that was made with `priors=`.
    guide
        The guide of an SVI run, or a list with an item for each run, where no file can hold it: a flow, or a
        hand-written guide whose sites depend on each other. A run on its own loads without it, but is
        then not probed.

    Returns
    -------
    Run, Pool, xarray.DataTree or xarray.Dataset
        What was saved.

    Examples
    --------
    >>> bise.save(bise.Pool([narrow, mcmc]), "pool.nc")
    >>> [run.settings["tau_scale"] for run in bise.load("pool.nc", eight_schools)]
    [0.5, 5.0]
    """
    kind, contents = read(_path(path))
    if kind in ("tree", "dataset"):
        return contents
    stored = contents["runs"]
    if model is None:
        raise BiseError(
            f"{path} holds a {kind}, which needs its model: load(path, model={stored[0]['model']})."
        )
    restored = _restore(stored, model, settings, priors, guide)
    return restored[0] if kind == "run" else Pool(restored, memory=contents["memory"])
