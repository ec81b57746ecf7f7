"""How large a cache and its shards will be, and whether they fit."""

import math
import shutil
from pathlib import Path

import numpy as np

from gkd_offline.cache.codecs import Codec
from gkd_offline.cache.fields import record_fields
from gkd_offline.cache.index import row_size
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import CacheSpec
from gkd_offline.units import human_bytes

SHARD_BYTES = 128 << 20
# Bytes that a container adds to each field of a record, and to each field of a shard.
_OVERHEAD = {"zarr": (16, 2000), "hdf5": (8, 1200), "webdataset": (850, 2000)}
# For an image's line in the list, and for a value of the codec's tables. Both have a compressed spare.
_BYTES_PER_IMAGE, _TABLE_BYTES = 170, 7.7


def spread(total: int, count: int, seed: int) -> list[int]:
    """Up to `count` of the numbers below `total`, in order."""
    return sorted(np.random.default_rng(seed).choice(total, min(total, count), replace=False).tolist())


def fitting_views(patches: int) -> int:
    """Views to fit the compact codec's axes on: about 30,000 tokens, from at least 32 views."""
    return min(256, max(32, 30_000 // patches))


def with_shard_size(spec: CacheSpec, width: int) -> CacheSpec:
    values = (1 + spec.masked_views) * (1 + spec.patches) * width
    records = 2 ** int(math.log2(min(1024, max(1, SHARD_BYTES // values))))
    return spec.model_copy(update={"shard_records": spec.shard_records or records})


def quantised_shard_bytes(spec: CacheSpec, codec: Codec) -> int:
    """The memory that a shard's tokens take before they are packed."""
    records = with_shard_size(spec, codec.shape[1]).shard_records or 1
    return records * (1 + spec.masked_views) * codec.quantised_bytes()


def free_space(folder: Path) -> int:
    return shutil.disk_usage(
        next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    ).free


def refuse_if_too_large(folder: Path, needed: float) -> None:
    if needed > (free := free_space(folder)):
        raise GkdError(
            f"{folder} needs about {human_bytes(needed)} more, and {human_bytes(free)} is free. "
            "Use --codec compact, fewer --views, a --disk-budget, or another disk."
        )


def predicted_bytes(spec: CacheSpec, codec: Codec, images: int, payload: float) -> int:
    """The size on disk of a cache whose records hold `payload` bytes of pixels and tokens."""
    fields, records = len(record_fields(spec, codec.fields())), images * spec.views
    shards = math.ceil(records / (with_shard_size(spec, codec.shape[1]).shard_records or 1))
    each_record, each_shard = _OVERHEAD[spec.format]
    record = payload + spec.masked_views * spec.patches + fields * each_record + row_size(fields)
    tables = _TABLE_BYTES * codec.shape[1] ** 2 if spec.codec == "compact" else 0
    return round(records * record + shards * fields * each_shard + images * _BYTES_PER_IMAGE + tables)
