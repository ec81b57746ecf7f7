"""Filling a cache with shards, resumably and from any number of processes.

A finished shard leaves a receipt. When every shard has one, `seal` moves them into the manifest in one
atomic write. Until then a cache that is growing stays whole and readable as it was.
"""

import errno
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from gkd_offline.cache.codecs import Axes, Codec, Parts
from gkd_offline.cache.index import checksum_of
from gkd_offline.cache.manifest import CODEC_TABLES, Manifest, Shard, Slot
from gkd_offline.cache.shards import write_shard
from gkd_offline.cache.sources import SourceImage, encode_sources, refuse_changed
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.files import PARTIAL, remove, write_bytes
from gkd_offline.settings.base import Settings

RECEIPTS = "receipts"


class Receipt(Settings):
    shard: Shard
    slots: str
    """A hash of the slots, since a changed plan may give this shard's number to other ones."""
    sources: dict[int, SourceImage]


class Writer:
    def __init__(self, folder: Path, plan: Manifest, codec: Codec) -> None:
        self.folder, self.plan, self.codec = folder, plan, codec

    def _receipt_path(self, number: int) -> Path:
        return self.folder / RECEIPTS / f"{number:06d}.json"

    def receipt(self, number: int) -> Receipt | None:
        """A shard's receipt, if that shard is finished, belongs to this plan and still has its files."""
        try:
            receipt = Receipt.model_validate(json.loads(self._receipt_path(number).read_bytes()))
            whole = all((self.folder / name).stat().st_size == size for name, (size, _) in receipt.shard.files.items())
        except (FileNotFoundError, ValueError):
            return None
        return receipt if whole and receipt.slots == digest_of([self.plan.slots(number)]) else None

    def write(self, number: int, records: Callable[[], dict[Slot, Parts]], sources: dict[int, SourceImage]) -> None:
        remove(self._receipt_path(number))
        shard = write_shard(self.folder, self.plan, self.codec, number, records())
        receipt = Receipt(shard=shard, slots=digest_of([self.plan.slots(number)]), sources=sources)
        write_bytes(self._receipt_path(number), json.dumps(receipt.model_dump()).encode())

    def write_all(self, jobs: Iterable[tuple[int, Callable[[], dict[Slot, Parts]], dict[int, SourceImage]]]) -> None:
        """Pack and write each shard on a second thread while the next one is being made."""
        with naming_a_full_disk(self.folder), ThreadPoolExecutor(1) as pool:
            pending: Future[None] | None = None
            for job in jobs:
                if pending is not None:
                    pending.result()
                pending = pool.submit(self.write, *job)
                del job
            if pending is not None:
                pending.result()

    def seal(self, numbers: Iterable[int], known: Sequence[SourceImage]) -> Manifest:
        """Record the given shards. `known` are the images that the cache had before."""
        shards, sources = dict(enumerate(self.plan.shards)), dict(enumerate(known))
        for number in numbers:
            if (receipt := self.receipt(number)) is None:
                raise GkdError(f"Shard {number} of {self.folder} was not finished. Repeat the command.")
            shards[number] = receipt.shard
            for image, source in receipt.sources.items():
                if sources.setdefault(image, source).digest != source.digest:
                    remove(self._receipt_path(number))
                    refuse_changed([source.path])
        ordered = [sources[image] for image in range(self.plan.images)]
        skipped = [image for image, source in enumerate(ordered) if not source.digest]
        if len(skipped) == len(ordered):
            raise GkdError("None of the images could be read.")
        listing = encode_sources(ordered)
        files = {name: value for name, value in self.plan.files.items() if not name.endswith(".jsonl")}
        files[self.plan.images_file] = checksum_of([listing])
        manifest = Manifest.parse(
            {
                **dict(self.plan),
                "complete": True,
                "skipped": skipped,
                "files": files,
                "content": digest_of(source.digest for source in ordered),
                "shards": [shards[number] for number in range(self.plan.shard_count)],
            }
        )
        with naming_a_full_disk(self.folder):
            if self.plan.files.get(manifest.images_file) != files[manifest.images_file]:
                write_bytes(self.folder / manifest.images_file, listing)
            manifest.write(self.folder)
        tidy(self.folder, manifest)
        return manifest


def tidy(folder: Path, manifest: Manifest) -> None:
    """Remove the receipts, and what killed builds or abandoned plans left behind."""
    remove(folder / RECEIPTS)
    stale = [path for path in folder.glob("images*.jsonl") if path.name not in manifest.files]
    stale += [
        path for path in folder.glob("shards/[0-9]*") if path.stem.isdigit() and int(path.stem) >= len(manifest.shards)
    ]
    for path in [*stale, *folder.glob(f"shards/.*{PARTIAL}")]:
        remove(path)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise GkdError(f"The disk of {folder} is full. Free some space and repeat the command to resume.") from None


def begin(folder: Path, plan: Manifest, axes: Axes | None) -> Manifest:
    """Mark a folder as an unfinished cache, and store its codec's tables. Both may be repeated."""
    with naming_a_full_disk(folder):
        plan.write(folder)
        if axes is not None and CODEC_TABLES not in plan.files:
            write_bytes(folder / CODEC_TABLES, tables := axes.to_bytes())
            plan = plan.model_copy(update={"files": {CODEC_TABLES: checksum_of([tables])}})
            plan.write(folder)
    return plan
