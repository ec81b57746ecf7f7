"""Spare copies of the small files that a cache's shards are useless without.

They are gzipped, which gives each a checksum of its own: the manifest has none.
"""

import gzip
import zlib
from pathlib import Path

from gkd_offline.cache.index import checksum_of, find_damage
from gkd_offline.cache.manifest import (
    MANIFEST,
    RECEIPTS,
    SPARES,
    LostManifest,
    Manifest,
    parse_manifest,
    read_manifest,
    shard_name,
)
from gkd_offline.cache.storage import Folder
from gkd_offline.files import remove, write_bytes


def _path(folder: Path, name: str) -> Path:
    return folder / SPARES / f"{name}.gz"


def _read(folder: Path, name: str) -> bytes | None:
    try:
        return gzip.decompress(_path(folder, name).read_bytes()) or None
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error):
        return None


def write_with_spares(folder: Path, manifest: Manifest) -> None:
    """Write a manifest whose files are in place. The spares come first, so a kill never leaves them behind it."""
    write_spares(folder, manifest)
    manifest.write(folder)
    wanted = {_path(folder, name) for name in (*manifest.files, MANIFEST)}
    for path in set((folder / SPARES).glob("*.gz")) - wanted:
        remove(path)


def write_spares(folder: Path, manifest: Manifest) -> None:
    contents = {name: (folder / name).read_bytes() for name in manifest.files}
    for name, data in {**contents, MANIFEST: manifest.to_bytes()}.items():
        if _read(folder, name) != data:
            write_bytes(_path(folder, name), gzip.compress(data, compresslevel=1, mtime=0))


def spare_manifest(folder: Path) -> Manifest | None:
    """None too if a version that keeps no spares has grown the cache since."""
    if (data := _read(folder, MANIFEST)) is None:
        return None
    spare = parse_manifest(data, str(_path(folder, MANIFEST)))
    has_later_shards = (folder / f"{shard_name(len(spare.shards))}.idx").exists()
    return None if has_later_shards and not (folder / RECEIPTS).exists() else spare


def contradicts_its_spare(folder: Path, manifest: Manifest) -> bool:
    """Whether a manifest that parses is damaged all the same."""
    spare = spare_manifest(folder)
    comparable = spare is not None and (spare.complete, spare.blocks) == (manifest.complete, manifest.blocks)
    return comparable and spare != manifest


def restore_from_spares(folder: Path) -> list[str]:
    """Put back each missing or damaged file that has a sound spare, and name those."""
    storage, restored = Folder(folder), []
    try:
        manifest: Manifest | None = read_manifest(storage)
    except LostManifest:
        manifest = None
    if manifest is None or contradicts_its_spare(folder, manifest):
        if (manifest := spare_manifest(folder)) is None:
            return []
        manifest.write(folder)
        restored.append(MANIFEST)
    for name, checksum in manifest.files.items():
        if find_damage(storage, {name: checksum}) and checksum_of([data := _read(folder, name) or b""]) == checksum:
            write_bytes(folder / name, data)
            restored.append(name)
    return restored
