"""The netCDF file itself: written whole or not at all, and read only if it is whole and of a known format."""

import io
import os
import shutil
import sys
import uuid
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._runs import hdf5
from bise_ppl._store import checksum

# The newest format that this release reads.
FORMAT_VERSION = 3
_LIBRARY = "bise_ppl"


def _replace(path: Path, contents: memoryview) -> None:
    """Put a new file in the place of `path` in one step, once all of it is on the disk."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(temporary, "xb") as file:
            file.write(contents)
            file.write(checksum.trailer(contents))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, kind: str, groups: Mapping[str, xr.Dataset], version: int) -> None:
    """Write a file of `groups`, which are keyed by path, and mark it with its `kind` and format `version`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in.")
    tree = xr.DataTree.from_dict(dict(groups))
    tree.attrs |= {"library": _LIBRARY, "format_version": version, "kind": kind}
    # HDF5 does not recover from a failed write. So it writes to a buffer in memory, where a full disk cannot
    # interrupt it.
    contents = io.BytesIO()
    # While a Dask client is open, xarray would ask the cluster to lock the file by name, and a buffer in
    # memory has no name. So Dask's local scheduler is used for the write.
    dask = sys.modules.get("dask")
    with nullcontext() if dask is None else dask.config.set(scheduler=dask.get):
        tree.to_netcdf(contents, engine="h5netcdf")
    _replace(path.resolve(), contents.getbuffer())


def damaged(path: Path, cause: Exception | str) -> BiseError:
    """The error for a file that cannot be read to its end."""
    return BiseError(
        f"{path} is truncated, damaged or not a netCDF file ({cause}). "
        "Restore it from a copy, or save it again."
    )


def read(path: Path) -> tuple[str, dict[str, xr.Dataset]]:
    """The kind of object in a file, and its groups by their paths, in memory."""
    with open(path, "rb") as file:
        try:
            has_checksum = checksum.verify(file)
            file.seek(0)
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                attrs = tree.load().attrs
                groups = {node.path: node.to_dataset(inherit=False) for node in tree.subtree}
        except PermissionError:
            # Windows raises this error for bytes that another program has locked, so it is no sign of damage.
            raise
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            if hdf5.is_held_open(file):
                raise BiseError(f"{path} {hdf5.HELD_OPEN}") from error
            raise damaged(path, error) from error
    if attrs.get("library") != _LIBRARY:
        raise BiseError(
            f"{path} was not written by save(). Read ArviZ's files with Run.from_arviz(model, path)."
        )
    if attrs.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise BiseError(
            f"{path} has format version {attrs.get('format_version')}, which is newer than "
            f"this release reads (up to {FORMAT_VERSION}). Upgrade bise_ppl."
        )
    if attrs["format_version"] > 1 and not has_checksum:
        raise BiseError(
            f"{path} has lost its checksum, as it does when another program has rewritten it or has had it "
            "open for writing, so its contents may have changed. Restore it from a copy, or save it again."
        )
    return str(attrs.get("kind")), groups
