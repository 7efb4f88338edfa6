"""A checksum of a whole file, which is verified first because HDF5 can hang on damaged bytes.

The checksum is written after the end of the HDF5 data, where netCDF readers do not look.
"""

import hashlib
import os
from typing import BinaryIO

from bise_ppl._runs import hdf5

_MARKER = b"\nbise_ppl sha256 "
_SIZE = len(_MARKER) + hashlib.sha256().digest_size
_CHUNK = 2**20


def trailer(contents: memoryview) -> bytes:
    """What to write after `contents`."""
    return _MARKER + hashlib.sha256(contents).digest()


def verify(file: BinaryIO) -> bool:
    """Check a file's checksum. Returns True if it matches, and False if the file has none.

    A damaged file raises `ValueError`. The file's length shows whether it has a checksum, so damage to the
    marker before the checksum cannot switch the check off.
    """
    header = hdf5.read_header(file)
    if header is None:
        raise ValueError("it does not start as one")
    size = file.seek(0, os.SEEK_END)
    if size == header.size:
        return False
    if size != header.size + _SIZE:
        raise ValueError("it is not as long as its header says")
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, header.size, _CHUNK):
        chunk = bytearray(file.read(min(_CHUNK, header.size - start)))
        if start == 0 and header.writer_flag is not None:
            # A program that opens the file for writing sets this flag, even if it then changes nothing. So
            # the flag is cleared before the bytes are hashed.
            chunk[header.writer_flag] = 0
        digest.update(chunk)
    if file.read() != _MARKER + digest.digest():
        raise ValueError("its checksum does not match")
    return True
