"""`gkd-cache verify`. Checking checksums, and restoring files from their spares, load neither torch nor the teacher."""

import os
from pathlib import Path
from typing import Any

from gkd_offline.cache.index import find_damage
from gkd_offline.cache.manifest import (
    MANIFEST,
    LostManifest,
    Manifest,
    has_shards,
    read_manifest,
    refuse_if_changed,
    refuse_incomplete,
    shard_name,
)
from gkd_offline.cache.spares import contradicts_its_spare, restore_from_spares, write_spares
from gkd_offline.cache.storage import Folder, Storage, open_storage, repair_advice
from gkd_offline.errors import GkdError
from gkd_offline.files import claim
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import VerifySettings


@command(VerifySettings, "cache")
def verify_cache(settings: VerifySettings) -> dict[str, Any]:
    """Check that a cache is complete and that every file has its checksum. `ok` tells the result."""
    storage = open_storage(settings.cache)
    folder = Path(storage.label)
    may_write = settings.repair and not storage.remote and has_shards(folder) and os.access(folder, os.W_OK)
    repaired = _repair_small_files(settings, folder) if may_write else []
    manifest = read_manifest(storage)
    refuse_incomplete(storage, manifest)
    _refuse_damaged_small_files(storage, manifest)
    damaged = _damaged_shards(storage, manifest)
    if damaged and settings.repair:
        from gkd_offline.building.repair import repair_shards

        if storage.remote:
            raise GkdError("--repair needs the cache in a local folder.")
        with claim(folder, MANIFEST):
            refuse_if_changed(folder, manifest)
            manifest = repair_shards(settings, folder, manifest, list(damaged))
        repaired, damaged = [*repaired, *map(shard_name, damaged)], {}
    problems = list(damaged.values())
    result: dict[str, Any] = {"shards": len(manifest.shards), "repaired": repaired}
    if settings.live and not problems:
        from gkd_offline.building.repair import check_live

        error, allowed = check_live(settings, storage, manifest)
        result["live_error"] = error
        if not error <= allowed:
            problems.append(f"a record differs from the live teacher by {error:.2%}, and {allowed:.2%} is allowed")
    return {"ok": not problems, "problems": problems, **result}


def _refuse_damaged_small_files(storage: Storage, manifest: Manifest) -> None:
    """Shards cannot be judged, or made again, without them."""
    problem = find_damage(storage, manifest.files)
    if not storage.remote and contradicts_its_spare(Path(storage.label), manifest):
        problem = f"{MANIFEST} differs from its spare"
    if problem:
        raise GkdError(f"{storage.label}: {problem}. {repair_advice(storage)}")


def _damaged_shards(storage: Storage, manifest: Manifest) -> dict[int, str]:
    damaged = {}
    with progress("verify", len(manifest.shards), "shard") as bar:
        for number, shard in enumerate(manifest.shards):
            if problem := find_damage(storage, shard.files):
                damaged[number] = problem
            bar.update()
    return damaged


def _repair_small_files(settings: VerifySettings, folder: Path) -> list[str]:
    """Restore them from their spares, or else make them again. Afterwards each has a spare."""
    storage = Folder(folder)
    with claim(folder, "shards"):
        repaired = restore_from_spares(folder)
        try:
            manifest = read_manifest(storage)
        except LostManifest:
            from gkd_offline.building.reconstruction import reconstruct_manifest

            manifest, repaired = reconstruct_manifest(settings, folder), [MANIFEST]
        if lost := [name for name, checksum in manifest.files.items() if find_damage(storage, {name: checksum})]:
            from gkd_offline.building.repair import repair_files

            refuse_incomplete(storage, manifest)
            manifest = repair_files(settings, folder, manifest, lost)
        write_spares(folder, manifest)
    return repaired + lost
