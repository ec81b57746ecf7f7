"""`gkd-cache verify`. Checking checksums loads neither torch nor the teacher."""

from typing import Any

from gkd_offline.cache.index import find_damage
from gkd_offline.cache.manifest import read_manifest, refuse_incomplete, shard_name
from gkd_offline.cache.storage import open_storage
from gkd_offline.errors import GkdError
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import VerifySettings


@command(VerifySettings, "cache")
def verify_cache(settings: VerifySettings) -> dict[str, Any]:
    """Check that a cache is complete and that every file has its checksum. `ok` tells the result."""
    storage = open_storage(settings.cache)
    manifest = read_manifest(storage)
    refuse_incomplete(storage, manifest)
    if problem := find_damage(storage, manifest.files):
        raise GkdError(f"{storage.label}: {problem}. It cannot be repaired: restore it from a copy, or build again.")
    damaged = {}
    with progress("verify", len(manifest.shards), "shard") as bar:
        for number, shard in enumerate(manifest.shards):
            if problem := find_damage(storage, shard.files):
                damaged[number] = problem
            bar.update()
    problems = list(damaged.values())
    result: dict[str, Any] = {"shards": len(manifest.shards), "repaired": []}
    if damaged and settings.repair:
        from gkd_offline.building.repair import repair

        manifest, problems = repair(settings, storage, manifest, list(damaged)), []
        result["repaired"] = list(map(shard_name, damaged))
    if settings.live and not problems:
        from gkd_offline.building.repair import live_error

        error, allowed = live_error(settings, storage, manifest)
        result["live_error"] = error
        if not error <= allowed:
            problems.append(f"a record differs from the live teacher by {error:.2%}, and {allowed:.2%} is allowed")
    return {"ok": not problems, "problems": problems, **result}
