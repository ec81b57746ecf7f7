"""`gkd-cache verify`: find damage, compare with the live teacher, and repair."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gkd_offline.cache.codecs import relative_error
from gkd_offline.cache.index import stored_crc
from gkd_offline.cache.integrity import wrong_size
from gkd_offline.cache.manifest import MANIFEST, Checksum, Manifest, read_manifest, shard_name
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sources import match_sources
from gkd_offline.cache.storage import Storage, open_storage
from gkd_offline.cache.writer import Writer
from gkd_offline.data.datasets import ImageFile, find_images
from gkd_offline.errors import GkdError
from gkd_offline.files import claim
from gkd_offline.runtime import default_device, progress
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import VerifySettings

PRECISION_ALLOWANCE = 0.01
"""Relative squared error allowed for the teacher's arithmetic, on top of the codec's."""


@command(VerifySettings, "cache")
def verify_cache(settings: VerifySettings) -> dict[str, Any]:
    """Check that a cache is complete and that every file has its checksum. `ok` tells the result."""
    storage = open_storage(settings.cache)
    manifest = read_manifest(storage)
    cache = Cache(storage, manifest)
    cache.sources()
    damaged = _damaged_shards(storage, manifest)
    result: dict[str, Any] = {"shards": len(manifest.shards), "repaired": []}
    if damaged and settings.repair:
        if storage.remote:
            raise GkdError("--repair needs the cache in a local folder.")
        manifest = _repair(settings, cache, manifest, list(damaged))
        cache, result["repaired"], damaged = Cache(storage, manifest), list(map(shard_name, damaged)), {}
    problems = list(damaged.values())
    if settings.live and not problems:
        result["live_error"] = error = _live_error(settings, cache, manifest)
        allowed = 1.05 * (cache.codec.error + manifest.earlier_error) + PRECISION_ALLOWANCE
        if not error <= allowed:
            problems.append(f"a record differs from the live teacher by {error:.2%}, and {allowed:.2%} is allowed")
    return {"ok": not problems, "problems": problems, **result}


def _damage(storage: Storage, files: Mapping[str, Checksum]) -> str | None:
    failing = (name for name, (size, crc) in files.items() if stored_crc(storage, name, size) != crc)
    return wrong_size(storage, files) or next((f"{name} fails its checksum" for name in failing), None)


def _damaged_shards(storage: Storage, manifest: Manifest) -> dict[int, str]:
    damaged = {}
    with progress("verify", len(manifest.shards), "shard") as bar:
        for number, shard in enumerate(manifest.shards):
            if problem := _damage(storage, shard.files):
                damaged[number] = problem
            bar.update()
    return damaged


def _teacher(settings: VerifySettings, manifest: Manifest) -> Any:
    from gkd_offline.stages.build import load_teacher  # A plain check does without timm's start-up time.

    name = settings.teacher or manifest.teacher.name
    return load_teacher(name, manifest.spec, default_device(), settings.precision, manifest)


def _repair(settings: VerifySettings, cache: Cache, manifest: Manifest, numbers: list[int]) -> Manifest:
    from gkd_offline.stages.extraction import Extractor

    folder, known = Path(cache.storage.label), cache.sources()
    files = [ImageFile(source.path, source.name) for source in known]
    if settings.images:
        files = match_sources(known, find_images(settings.images))
    with claim(folder, MANIFEST):
        if read_manifest(cache.storage) != manifest:
            raise GkdError(f"Another command has just changed {folder}. Repeat this one.")
        writer = Writer(folder, manifest, cache.codec)
        Extractor(_teacher(settings, manifest), manifest.spec, files, known, workers=settings.workers).fill(
            writer, numbers
        )
        return writer.seal(numbers, known)


def _live_error(settings: VerifySettings, cache: Cache, manifest: Manifest) -> float:
    """The worst relative squared error among records from across the cache."""
    teacher, errors = _teacher(settings, manifest), []
    count = min(settings.live, len(cache))
    for step in range(count):
        record = cache[step * len(cache) // count]
        pixels = record.pixels[None].to(teacher.device)
        variants = [
            (None, record.patches),
            *zip(record.get("masks", ()), record.get("masked_patches", ()), strict=True),
        ]
        for mask, patches in variants:
            live = teacher(pixels, None if mask is None else mask[None].to(teacher.device))
            errors.append(relative_error(patches, live[0, 1:].cpu()))
    return max(errors)
