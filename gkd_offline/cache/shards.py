"""Writing one shard, whole or not at all."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gkd_offline.cache.codecs import Codec, Parts
from gkd_offline.cache.containers import CONTAINERS, Container
from gkd_offline.cache.fields import record_fields, variant_prefix
from gkd_offline.cache.index import Extent, checksum_of, crc32, pack_row
from gkd_offline.cache.manifest import Checksum, Manifest, Shard, Slot, shard_name
from gkd_offline.cache.storage import pieces_of
from gkd_offline.files import atomic, write_bytes


def assemble(codec: Codec, pixels: Any, masks: Sequence[NDArray[Any]], tokens: Sequence[Parts]) -> Parts:
    """A record's fields, from its pixels, its M masks, and the quantised tokens of the full view and each mask."""
    record = {"pixels": np.frombuffer(pixels, np.uint8)}
    for view, parts in zip([None, *range(len(masks))], tokens, strict=True):
        prefix = variant_prefix(view)
        if view is not None:
            record[f"{prefix}mask"] = masks[view].astype(np.uint8)
        record.update({prefix + name: value for name, value in codec.pack(parts).items()})
    return record


def is_feature(field: str) -> bool:
    return field.endswith(("tokens", "scales"))


def feature_bytes(record: Parts) -> int:
    return sum(value.nbytes for name, value in record.items() if is_feature(name))


def write_shard(folder: Path, manifest: Manifest, codec: Codec, number: int, records: dict[Slot, Parts]) -> Shard:
    """Write the container and then its index. Slots without a record belong to skipped images."""
    name, container = shard_name(number), CONTAINERS[manifest.spec.format]
    fields = record_fields(manifest.spec, codec.fields())
    extents: dict[tuple[Slot, str], Extent] = {}
    if records:
        path = folder / (name + container.extension)
        with atomic(path) as temporary:
            offsets = container.write(temporary, fields, list(records), list(records.values()))
        runs: dict[str, list[tuple[int, Slot, str]]] = defaultdict(list)
        for field in fields:
            runs[container.data_file(field)] += zip(
                offsets[field.name], records, [field.name] * len(records), strict=True
            )
        for file, entries in runs.items():
            extents.update(_measure(folder / (name + file), sorted(entries), records))
    rows = (pack_row(slot, [extents.get((slot, f.name), Extent()) for f in fields]) for slot in manifest.slots(number))
    write_bytes(folder / f"{name}.idx", b"".join(rows))
    files = shard_checksums(folder, number, container if records else None)
    return Shard(records=len(records), feature_bytes=sum(map(feature_bytes, records.values())), files=files)


def shard_checksums(folder: Path, number: int, container: Container | None) -> dict[str, Checksum]:
    """Of a shard's index, and of its container's files if it has records."""
    name = shard_name(number)
    paths = [folder / f"{name}.idx"]
    if container is not None:
        path = folder / (name + container.extension)
        paths += sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    return {path.relative_to(folder).as_posix(): checksum_of(pieces_of(path)) for path in paths}


def _measure(
    path: Path, entries: list[tuple[int, Slot, str]], records: dict[Slot, Parts]
) -> dict[tuple[Slot, str], Extent]:
    """Read a file back: confirm that each value lies where the container said, and checksum its span."""
    extents, start = {}, 0
    with path.open("rb") as file:
        for entry in entries:
            offset, slot, field = entry
            value = records[slot][field].tobytes()
            span = file.read(-1 if entry is entries[-1] else offset + len(value) - start)
            if not span.startswith(value, offset - start):
                raise RuntimeError(f"{path} does not hold {field} where its library should have put it")
            extents[slot, field] = Extent(start, start + len(span), offset, len(value), crc32(span))
            start += len(span)
    return extents
