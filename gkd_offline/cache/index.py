"""A shard's index: a fixed-size row for each slot, read on demand, so opening a cache loads none of it."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import imagecodecs

from gkd_offline.cache.manifest import Checksum, Slot
from gkd_offline.cache.storage import Damaged, Storage

_SLOT, _EXTENT, _CRC = struct.Struct("<II"), struct.Struct("<QQQQI"), struct.Struct("<I")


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


def has_crc(crc: int, data: bytes | bytearray) -> bool:
    return crc32(data) == crc


def row_size(fields: int) -> int:
    return _SLOT.size + fields * _EXTENT.size + _CRC.size


def pack_row(slot: Slot, extents: Sequence[Extent]) -> bytes:
    body = _SLOT.pack(*slot) + b"".join(_EXTENT.pack(*extent) for extent in extents)
    return body + _CRC.pack(crc32(body))


def is_sound_row(row: bytes | bytearray) -> bool:
    return row[-_CRC.size :] == _CRC.pack(crc32(row[: -_CRC.size]))


def unpack_row(row: bytes | bytearray) -> tuple[Slot, list[Extent]]:
    extents = _EXTENT.iter_unpack(row[_SLOT.size : -_CRC.size])
    return Slot(*_SLOT.unpack_from(row)), [Extent(*values) for values in extents]


def checksum_of(pieces: Iterable[bytes]) -> Checksum:
    size, crc = 0, 0
    for piece in pieces:
        size, crc = size + len(piece), crc32(piece, crc)
    return size, crc


def find_damage(storage: Storage, files: Mapping[str, Checksum]) -> str | None:
    """What is wrong with the first file that does not have its checksum."""

    def matches(wanted: Checksum, pieces: Iterable[bytes]) -> bool:
        return checksum_of(pieces) == wanted

    try:
        for name, checksum in files.items():
            storage.scan(name, checksum[0], partial(matches, checksum))
    except Damaged as damage:
        return str(damage)
    return None
