"""`save` and `load`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Pool, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._store import container, results, runs
from bise_ppl._store.arrays import Arrays, Unstorable
from bise_ppl._store.values import decode, encode

_ARRAYS = "/bise_arrays"


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BiseError(f"The path must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


def _to_groups(obj: Any, arrays: Arrays) -> tuple[str, dict[str, xr.Dataset]]:
    if isinstance(obj, xr.DataTree):
        return "tree", {path: results.to_group(group, arrays) for path, group in obj.copy().to_dict().items()}
    if isinstance(obj, xr.Dataset):
        return "dataset", {"/": results.to_group(obj, arrays)}
    contents: dict[str, Any]
    if isinstance(obj, Run | MCMC):
        kind, contents = "run", {"runs": [runs.describe(obj if isinstance(obj, Run) else Run.from_mcmc(obj))]}
    elif isinstance(obj, Pool | list | tuple):
        pool = as_pool(obj)
        kind, contents = "pool", {"runs": [runs.describe(run) for run in pool], "memory": pool.memory}
    else:
        raise BiseError(f"save takes a run, a pool or a result, then a path. It got a {type(obj).__name__}.")
    return kind, {"/": xr.Dataset(attrs={"contents": json.dumps(encode(contents, arrays))})}


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a run, a pool or a result to a netCDF file.

    A crash or a full disk leaves any earlier file at `path` whole. The file holds no code, so `load` needs
    the model again, and any setting that is not data, such as a function.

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
    container.write(_path(path), kind, groups)


def _from_groups(kind: str, groups: dict[str, xr.Dataset]) -> Any:
    arrays = Arrays(groups.pop(_ARRAYS, None))
    if kind == "tree":
        return xr.DataTree.from_dict(
            {path: results.from_group(group, arrays) for path, group in groups.items()}
        )
    if kind == "dataset":
        return results.from_group(groups["/"], arrays)
    return decode(json.loads(groups["/"].attrs["contents"]), arrays)


def _per_run(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise BiseError(f"{name} has {len(given)} items, but the file holds {count} runs.")
    return given


def _check_only_absent(given: Sequence[Any], stored: list[dict[str, Any]]) -> None:
    absent = {name for run in stored for name in run["absent"]}
    names = [name for each in given for name in each or ()]
    if extra := [name for name in names if not any(f"{other}.".startswith(f"{name}.") for other in absent)]:
        raise BiseError(
            f"load takes back only the settings that the file lacks "
            f"({', '.join(sorted(absent)) or 'none'}), not {extra[0]!r}. Change a setting with reweight."
        )


def load(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    settings: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    guide: Any = None,
) -> Any:
    """Read what `save` wrote. Nothing in the file is run.

    Parameters
    ----------
    path
        The file.
    model
        The model of a run or a pool, which must give the log densities that it gave. A result needs none.
    settings
        The settings that no file can hold, such as functions: one mapping, or a list with one for each run.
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
    path = _path(path)
    kind, groups = container.read(path)
    try:
        contents = _from_groups(kind, groups)
    except (LookupError, TypeError, ValueError) as error:
        raise container.damaged(path, error) from error
    if kind in ("tree", "dataset"):
        return contents
    stored = contents["runs"]
    if model is None:
        raise BiseError(
            f"{path} holds a {kind}, which needs its model: load(path, model={stored[0]['model']})."
        )
    given = _per_run("settings", settings, len(stored))
    _check_only_absent(given, stored)
    restored = [
        runs.restore(run, model, own or {}, own_guide, len(stored) > 1)
        for run, own, own_guide in zip(stored, given, _per_run("guide", guide, len(stored)), strict=True)
    ]
    return restored[0] if kind == "run" else Pool(restored, memory=contents["memory"])
