"""A manifest from the shards alone: their indexes tell which views lie where."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gkd_offline.cache.containers import CONTAINERS
from gkd_offline.cache.fields import Field
from gkd_offline.cache.index import Extent, has_crc, is_sound_row, row_size, unpack_row
from gkd_offline.cache.manifest import Block, Manifest, Shard, Slot, TeacherInfo, shard_name
from gkd_offline.cache.shards import is_feature, shard_checksums
from gkd_offline.errors import GkdError
from gkd_offline.progress import progress
from gkd_offline.settings.cache import CacheSpec


def take_inventory(folder: Path, spec: CacheSpec, teacher: TeacherInfo, fields: list[Field]) -> Manifest:
    """A manifest without `content` and `files`. Its format, views and shard size are those found, not `spec`'s.

    A shard whose data fails its index's checksums is given checksums that no file has, so it is then repaired.
    """
    names = (name for name, container in CONTAINERS.items() if any(folder.glob(f"shards/*{container.extension}")))
    spec = spec.model_copy(update={"format": next(names, spec.format)})
    count = len(list(folder.glob("shards/[0-9]*.idx")))
    shards, slots, skipped = [], [], set()
    with progress("inventory", count, "shard") as bar:
        for number in range(count):
            rows = _rows(folder, number, len(fields))
            skipped |= {slot.image for slot, extents in rows if not extents[0].size}
            slots.append(np.array([slot for slot, _ in rows]))
            shards.append(_shard(folder, number, spec, fields, [extents for _, extents in rows if extents[0].size]))
            bar.update()
    images, views = np.concatenate(slots).max(0) + 1
    spec = spec.model_copy(update={"views": int(views), "shard_records": max(map(len, slots))})
    values = {"spec": spec, "teacher": teacher, "images": int(images), "skipped": sorted(skipped), "shards": shards}
    try:
        manifest = Manifest.parse({**values, "complete": True, "blocks": find_blocks(slots)})
    except GkdError:
        manifest = None
    if manifest is None or not all(np.array_equal(manifest.slots(n), own) for n, own in enumerate(slots)):
        raise GkdError(f"The shards of {folder} are not those of a finished cache, so no manifest fits them.")
    return manifest


def _rows(folder: Path, number: int, fields: int) -> list[tuple[Slot, list[Extent]]]:
    path, size = folder / f"{shard_name(number)}.idx", row_size(fields)
    data = path.read_bytes() if path.exists() else b""
    rows = [data[start : start + size] for start in range(0, len(data), size)]
    if not rows or not all(map(is_sound_row, rows)):
        raise GkdError(f"{path} is damaged too, or --spec does not have the cache's codec and masked-views.")
    return list(map(unpack_row, rows))


def _shard(folder: Path, number: int, spec: CacheSpec, fields: list[Field], records: list[list[Extent]]) -> Shard:
    name, container = shard_name(number), CONTAINERS[spec.format]
    spans = [(field, extent) for extents in records for field, extent in zip(fields, extents, strict=True)]
    whole = all(_is_whole(folder / (name + container.data_file(field)), extent) for field, extent in spans)
    return Shard(
        records=len(records),
        feature_bytes=sum(extent.size for field, extent in spans if is_feature(field.name)),
        files=shard_checksums(folder, number, container if records else None) if whole else {f"{name}.idx": (0, 0)},
    )


def _is_whole(path: Path, extent: Extent) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(extent.start)
        return has_crc(extent.crc, file.read(extent.stop - extent.start))


def find_blocks(slots: list[NDArray[np.int64]]) -> list[Block]:
    """A block ends with a short shard, or where the next shard does not carry on its pattern."""
    blocks, full, first = [], max(map(len, slots)), 0
    while first < len(slots):
        last = next((n for n in range(first, len(slots)) if len(slots[n]) < full), len(slots) - 1)
        rows = np.concatenate(slots[first : last + 1])
        views = _leading(rows[:, 0] == rows[0, 0])
        pattern = rows[0] + np.stack(np.divmod(np.arange(len(rows)), views), 1)
        images = max(1, _leading((rows == pattern).all(1)) // views)
        blocks.append(Block(first_image=int(rows[0, 0]), images=images, first_view=int(rows[0, 1]), views=views))
        first += math.ceil(images * views / full)
    return blocks


def _leading(flags: NDArray[np.bool_]) -> int:
    """How many are true before the first that is not."""
    return int(flags.cumprod().sum())
