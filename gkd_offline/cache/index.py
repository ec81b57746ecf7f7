"""A shard's index: a fixed-size row for each slot, read on demand, so opening a cache loads none of it."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import imagecodecs

from gkd_offline.cache.manifest import Checksum, Slot
from gkd_offline.cache.storage import Storage

_SLOT, _EXTENT, _CRC = struct.Struct("<II"), struct.Struct("<QQQQI"), struct.Struct("<I")
_PIECE = 8 << 20


class Extent(NamedTuple):
    """A field's bytes, inside a checksummed span. Spans tile their file, so no byte goes unchecked."""

    start: int = 0
    stop: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0


def crc32(data: Any, running: int = 0) -> int:
    """zlib's CRC-32, from a faster implementation."""
    return imagecodecs.deflate_crc32(data, running) if len(data) else running


def row_size(fields: int) -> int:
    return _SLOT.size + fields * _EXTENT.size + _CRC.size


def pack_row(slot: Slot, extents: Sequence[Extent]) -> bytes:
    body = _SLOT.pack(*slot) + b"".join(_EXTENT.pack(*extent) for extent in extents)
    return body + _CRC.pack(crc32(body))


def unpack_row(row: bytes | bytearray) -> tuple[Slot, list[Extent]]:
    body = row[: -_CRC.size]
    if row[-_CRC.size :] != _CRC.pack(crc32(body)):
        raise OSError("its index fails its checksum")
    return Slot(*_SLOT.unpack_from(body)), [Extent(*values) for values in _EXTENT.iter_unpack(body[_SLOT.size :])]


def stored_crc(storage: Storage, name: str, size: int) -> int:
    """The CRC-32 of a whole file that must be `size` long."""
    running = 0
    for start in range(0, size, _PIECE):
        running = crc32(storage.read(name, start, min(size, start + _PIECE), size), running)
    return running


def checksum_of(data: bytes) -> Checksum:
    return len(data), crc32(data)
