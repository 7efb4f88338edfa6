"""Any damage to a file is found before HDF5, which can hang on it, reads a byte."""

import faulthandler
import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import bise_ppl as bise

RESULT = xr.DataTree.from_dict({"summary": xr.Dataset({"x": ("k", [0.5, 2.0])}, {"k": ["a", "b"]})})


@pytest.fixture(autouse=True)
def _time_limit():
    """A hang inside HDF5 never returns to Python, so only ending the process can stop it."""
    faulthandler.dump_traceback_later(120, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def path(tmp_path):
    bise.save(RESULT, tmp_path / "result.nc")
    return tmp_path / "result.nc"


def assert_refused(path):
    with pytest.raises(bise.BiseError, match=r"truncated, damaged|lost its checksum"):
        bise.load(path)


def test_a_flipped_bit_in_any_byte_is_found(path):
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(file.read()):
            file.seek(at)
            file.write(bytes([byte ^ 1 << at % 8]))
            assert_refused(path)
            file.seek(at)
            file.write(bytes([byte]))
    xr.testing.assert_identical(bise.load(path), RESULT)


def test_a_lost_checksum_does_not_let_other_damage_through(path, monkeypatch):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    monkeypatch.setattr(xr, "open_datatree", lambda *_, **__: pytest.fail("HDF5 was given the file"))
    for kept in rng.integers(len(whole) - 49, size=20):
        path.write_bytes(whole[:kept] + rng.bytes(len(whole) - kept))
        assert_refused(path)


def test_a_file_that_is_cut_short_or_added_to_is_refused(path):
    whole = path.read_bytes()
    for size in [*range(60), len(whole) // 2, *range(len(whole) - 60, len(whole))]:
        path.write_bytes(whole[:size])
        assert_refused(path)
    path.write_bytes(whole + b"\n")
    assert_refused(path)


def test_xarray_opens_a_result_and_a_copy_by_xarray_is_known_for_one(path):
    copy = shutil.copy(path, path.with_name("copy.nc"))
    with xr.open_datatree(copy) as tree:
        assert tree["summary"]["x"].sel(k="b") == 2.0
        tree.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(bise.BiseError, match="another program has rewritten it"):
        bise.load(path)


def test_a_file_that_is_open_elsewhere_loads_until_it_is_changed(path):
    with h5py.File(path, "r+") as file:
        xr.testing.assert_identical(bise.load(path), RESULT)
        file["summary/x"][0] = 7.0
        file.flush()
        with pytest.raises(bise.BiseError, match="another program") as refusal:
            bise.load(path)
    assert "damaged" not in str(refusal.value)
