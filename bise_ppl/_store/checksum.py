"""A checksum of a whole file, since HDF5 can hang on damaged bytes.

It follows the end of the HDF5 data, where netCDF readers do not look.
"""

import hashlib
import os
from typing import BinaryIO

_MARKER = b"\nbise_ppl sha256 "
_SIZE = len(_MARKER) + hashlib.sha256().digest_size
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK = 2**20


def trailer(contents: memoryview) -> bytes:
    """What to write after `contents`."""
    return _MARKER + hashlib.sha256(contents).digest()


def _stated_size(file: BinaryIO) -> int:
    """The size that an HDF5 file gives itself: the "end of file address" in its superblock."""
    file.seek(0)
    header = file.read(48).ljust(48)
    if not header.startswith(_SIGNATURE):
        raise ValueError("it does not start as one")
    start = {0: 40, 1: 44}.get(header[len(_SIGNATURE)], 28)
    file.seek(start)
    return int.from_bytes(file.read(8), "little")


def verify(file: BinaryIO) -> bool:
    """Whether a file has a checksum. It raises `ValueError` if that is wrong, or is itself damaged.

    The file's length says whether it has one, so damage to the marker cannot switch the check off.
    """
    stated, size = _stated_size(file), file.seek(0, os.SEEK_END)
    if size == stated:
        return False
    if size != stated + _SIZE:
        raise ValueError("it is not as long as its header says")
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, stated, _CHUNK):
        digest.update(file.read(min(_CHUNK, stated - start)))
    if file.read() != _MARKER + digest.digest():
        raise ValueError("its checksum does not match")
    return True
