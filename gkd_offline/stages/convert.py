"""`gkd-cache convert`: another container or codec, without the teacher."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gkd_offline.cache.codecs import Axes, Codec, Parts, make_codec
from gkd_offline.cache.manifest import CODEC_TABLES, MANIFEST, Manifest, Slot, read_manifest, stored_manifest
from gkd_offline.cache.pool import WriterPool, fitting_writers
from gkd_offline.cache.reader import Cache, read_axes
from gkd_offline.cache.shards import assemble, feature_bytes
from gkd_offline.cache.sizes import fitting_views, predicted_bytes, quantised_shard_bytes, refuse_if_too_large, spread
from gkd_offline.cache.storage import Folder, open_storage
from gkd_offline.cache.writer import Writer, begin
from gkd_offline.devices.host import usable_cores
from gkd_offline.devices.loading import MAX_WORKERS
from gkd_offline.errors import GkdError, refuse_conflicts
from gkd_offline.files import claim
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import CacheSpec, ConvertSettings
from gkd_offline.stages.info import describe


@command(ConvertSettings, "cache")
def convert_cache(settings: ConvertSettings) -> dict[str, Any]:
    """Copy a cache into another container or codec. Repeat it to resume."""
    storage, target = open_storage(settings.cache), Folder(settings.out)
    source = read_manifest(storage)
    cache = Cache(storage, source)
    changes = settings.model_dump(include={"format", "codec", "error_budget"}, exclude_none=True)
    spec = CacheSpec.parse({**source.spec.model_dump(), **changes})
    if settings.error_budget is not None and spec.codec != "compact":
        raise GkdError("--error-budget applies to --codec compact only.")
    if not storage.remote and settings.out.resolve().is_relative_to(Path(storage.label).resolve()):
        raise GkdError("--out must lie outside the cache that is converted.")
    recode = (spec.codec, spec.error_budget) != (source.spec.codec, source.spec.error_budget)
    error = source.earlier_error + recode * cache.codec.error
    manifest = source.model_copy(
        update={"spec": spec, "earlier_error": error, "complete": False, "files": {}, "shards": ()}
    )
    with claim(settings.out, MANIFEST):
        if stored := stored_manifest(settings.out):
            refuse_conflicts(settings.out, _identity(stored), _identity(manifest))
            manifest = stored
        new_records = 0 if manifest.complete else len(cache)
        if not manifest.complete:
            if CODEC_TABLES in manifest.files:
                axes = read_axes(target, manifest)
            else:
                axes = (read_axes(storage, source) or _fit(cache)) if spec.codec == "compact" else None
            manifest = _copy(cache, settings.out, manifest, axes, recode)
    return {**describe(target, manifest), "new_records": new_records}


def _identity(manifest: Manifest) -> dict[str, Any]:
    others = {"teacher": manifest.teacher.fingerprint, "images": manifest.content, "error": manifest.earlier_error}
    return {**manifest.spec.model_dump(), **others}


def _fit(cache: Cache) -> Axes:
    slots = map(cache.slot, spread(len(cache), fitting_views(cache.spec.patches), 0))
    return Axes.fit(torch.stack([cache.restore(cache.read(slot).tokens) for slot in slots]))


def _record(cache: Cache, codec: Codec | None, slot: Slot) -> Parts:
    if codec is None:
        return cache.read_fields(slot)
    stored = cache.read(slot, range(cache.spec.masked_views))
    tokens = torch.stack([cache.restore(parts) for parts in (stored.tokens, *stored.masked_tokens)])
    return assemble(codec, stored.encoded, stored.masks, codec.encode(tokens))


def _copy(cache: Cache, folder: Path, manifest: Manifest, axes: Axes | None, recode: bool) -> Manifest:
    codec = make_codec(manifest.spec, manifest.teacher.width, axes)
    record = partial(_record, cache, codec if recode else None)
    writer, skipped = Writer(folder, manifest, codec), set(manifest.skipped)
    missing = [number for number in range(manifest.shard_count) if writer.receipt(number) is None]
    sample = [record(cache.slot(index)) for index in spread(len(cache), 16, 1)]
    payload = float(np.mean([feature_bytes(parts) + parts["pixels"].nbytes for parts in sample]))
    refuse_if_too_large(
        folder, predicted_bytes(manifest.spec, codec, cache.images, payload) * len(missing) / manifest.shard_count
    )
    writer.manifest = begin(folder, manifest, axes)

    def write(_lane: int, number: int) -> None:
        writer.write(number, {slot: record(slot) for slot in manifest.slots(number) if slot.image not in skipped}, {})

    lanes = fitting_writers(min(usable_cores(), MAX_WORKERS, len(missing)), quantised_shard_bytes(manifest.spec, codec))
    with progress("convert", len(missing), "shard") as bar, WriterPool(write, lanes) as pool:
        for number in missing:
            pool.submit(pool.free_lane(), number)
            bar.update()
    return writer.seal(range(manifest.shard_count), cache.sources())
