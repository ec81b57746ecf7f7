"""`gkd-cache info`. It loads neither torch nor NumPy."""

from pathlib import Path
from typing import Any

from gkd_offline.cache.manifest import SPARES, Manifest, read_manifest
from gkd_offline.cache.storage import Folder, Storage, open_storage
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import InfoSettings


@command(InfoSettings, "cache")
def cache_info(settings: InfoSettings) -> dict[str, Any]:
    """Describe a cache: its records, its size, its spec and whether it is complete."""
    storage = open_storage(settings.cache)
    return describe(storage, read_manifest(storage))


def describe(storage: Storage, manifest: Manifest) -> dict[str, Any]:
    spec = manifest.spec
    file_lists = [manifest.files, *(shard.files for shard in manifest.shards)]
    whole = not isinstance(storage, Folder) or all(map(storage.has_all, file_lists))
    spares = [] if storage.remote else [path.stat().st_size for path in Path(storage.label, SPARES).glob("*.gz")]
    records = sum(shard.records for shard in manifest.shards)
    feature_bytes = sum(shard.feature_bytes for shard in manifest.shards)
    values = records * (1 + spec.masked_views) * (1 + spec.patches) * manifest.teacher.width
    return {
        "cache": storage.label,
        "format_version": manifest.format_version,
        "complete": manifest.complete and whole,
        "records": records,
        "images": manifest.images - len(manifest.skipped),
        "skipped_images": len(manifest.skipped),
        "shards": len(manifest.shards),
        "bytes": sum(size for files in file_lists for size, _ in files.values()) + sum(spares),
        "feature_bytes": feature_bytes,
        "bits_per_value": round(8 * feature_bytes / values, 3) if values else None,
        "teacher": manifest.teacher.name,
        "teacher_fingerprint": manifest.teacher.fingerprint,
        "width": manifest.teacher.width,
        **spec.model_dump(),
    }
