"""The header of a netCDF-4 file, which is HDF5's superblock (HDF5 File Format Specification, II.A)."""

from typing import BinaryIO, NamedTuple

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# For each version of the superblock, these are the byte offsets of its "file consistency flags" and its "end
# of file address".
_OFFSETS = {0: (20, 40), 1: (20, 44)}
_LATER_OFFSETS = (11, 28)
# The values of the flags while a file is open for writing: without readers, or with readers allowed.
_WRITING = (0b001, 0b101)

HELD_OPEN = "is open for writing in another program, or was when that program stopped. Close it there first."


class Header(NamedTuple):
    """The file `size` that the header states, and the byte offset `writer_flag` of its flags.

    `writer_flag` is None unless the flags say that the file is open for writing.
    """

    size: int
    writer_flag: int | None


def read_header(file: BinaryIO) -> Header | None:
    """A file's header, or None if it does not start as an HDF5 file."""
    file.seek(0)
    start = file.read(52).ljust(52)
    file.seek(0)
    if not start.startswith(_SIGNATURE):
        return None
    flags, end = _OFFSETS.get(start[len(_SIGNATURE)], _LATER_OFFSETS)
    return Header(int.from_bytes(start[end : end + 8], "little"), flags if start[flags] in _WRITING else None)


def is_held_open(file: BinaryIO) -> bool:
    """Whether a program has an HDF5 file open for writing."""
    header = read_header(file)
    return header is not None and header.writer_flag is not None
