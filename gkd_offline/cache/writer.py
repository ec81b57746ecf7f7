"""Filling a cache with shards, resumably and from any number of processes.

A finished shard leaves a receipt. When every shard has one, `seal` moves them into the manifest in one
atomic write. Until then a cache that is growing stays whole and readable as it was.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from gkd_offline.cache.codecs import Axes, Codec, Parts
from gkd_offline.cache.containers import CONTAINERS
from gkd_offline.cache.index import checksum_of, find_damage
from gkd_offline.cache.manifest import CODEC_TABLES, RECEIPTS, Manifest, Shard, Slot
from gkd_offline.cache.shards import write_shard
from gkd_offline.cache.sources import SourceImage, encode_sources, refuse_changed
from gkd_offline.cache.spares import write_with_spares
from gkd_offline.cache.storage import Folder
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.files import PARTIAL, remove, write_bytes
from gkd_offline.settings.base import Settings


class Receipt(Settings):
    shard: Shard
    slots: str
    """A hash of the slots, since a build with other images may give this shard's number to other ones."""
    sources: dict[int, SourceImage]


class Writer:
    def __init__(self, folder: Path, manifest: Manifest, codec: Codec) -> None:
        self.folder, self.manifest, self.codec = folder, manifest, codec
        CONTAINERS[manifest.spec.format].load_library()

    def _receipt_path(self, number: int) -> Path:
        return self.folder / RECEIPTS / f"{number:06d}.json"

    def receipt(self, number: int) -> Receipt | None:
        """A shard's receipt, if that shard is finished, holds these slots and still has its files."""
        try:
            receipt = Receipt.model_validate(json.loads(self._receipt_path(number).read_bytes()))
            whole = all((self.folder / name).stat().st_size == size for name, (size, _) in receipt.shard.files.items())
        except (FileNotFoundError, ValueError):
            return None
        return receipt if whole and receipt.slots == digest_of([self.manifest.slots(number)]) else None

    def write(self, number: int, records: dict[Slot, Parts], sources: dict[int, SourceImage]) -> None:
        (self.folder / RECEIPTS).mkdir(exist_ok=True)  # It marks the shard as part of an unfinished build.
        remove(self._receipt_path(number))
        shard = write_shard(self.folder, self.manifest, self.codec, number, records)
        receipt = Receipt(shard=shard, slots=digest_of([self.manifest.slots(number)]), sources=sources)
        write_bytes(self._receipt_path(number), json.dumps(receipt.model_dump()).encode())

    def seal(self, numbers: Iterable[int], known: Sequence[SourceImage]) -> Manifest:
        """Record the given shards. `known` are the images that the cache had before."""
        shards, sources = dict(enumerate(self.manifest.shards)), dict(enumerate(known))
        for number in numbers:
            if (receipt := self.receipt(number)) is None:
                raise GkdError(f"Shard {number} of {self.folder} was not finished. Repeat the command.")
            shards[number] = receipt.shard
            for image, source in receipt.sources.items():
                if sources.setdefault(image, source).digest != source.digest:
                    remove(self._receipt_path(number))
                    refuse_changed([source.path])
        ordered = [sources[image] for image in range(self.manifest.images)]
        skipped = [image for image, source in enumerate(ordered) if not source.digest]
        if len(skipped) == len(ordered):
            raise GkdError("None of the images could be read.")
        sealed = Manifest.parse(
            {
                **dict(self.manifest),
                "complete": True,
                "skipped": skipped,
                "files": {name: value for name, value in self.manifest.files.items() if not name.endswith(".jsonl")},
                "content": digest_of(source.digest for source in ordered),
                "shards": [shards[number] for number in range(self.manifest.shard_count)],
            }
        )
        sealed = replace_files(self.folder, sealed, {sealed.images_file: encode_sources(ordered)})
        tidy(self.folder, sealed)
        return sealed


def replace_files(folder: Path, manifest: Manifest, contents: dict[str, bytes]) -> Manifest:
    """Write some of the small files, and then a manifest that has their checksums."""
    checksums = {name: checksum_of([data]) for name, data in contents.items()}
    for name, data in contents.items():
        if find_damage(Folder(folder), {name: checksums[name]}):
            write_bytes(folder / name, data)
    manifest = manifest.model_copy(update={"files": {**manifest.files, **checksums}})
    write_with_spares(folder, manifest)
    return manifest


def tidy(folder: Path, manifest: Manifest) -> None:
    """Remove the receipts, and what killed builds or abandoned growth left behind."""
    remove(folder / RECEIPTS)
    stale = [path for path in folder.glob("images*.jsonl") if path.name not in manifest.files]
    stale += [
        path for path in folder.glob("shards/[0-9]*") if path.stem.isdigit() and int(path.stem) >= len(manifest.shards)
    ]
    for path in [*stale, *folder.glob(f"shards/.*{PARTIAL}")]:
        remove(path)


def begin(folder: Path, manifest: Manifest, axes: Axes | None) -> Manifest:
    """Mark a folder as an unfinished cache, and store its codec's tables. Both may be repeated."""
    manifest.write(folder)
    tables = {} if axes is None or CODEC_TABLES in manifest.files else {CODEC_TABLES: axes.to_bytes()}
    return replace_files(folder, manifest, tables)
