"""The manifest: what a cache holds, and the checksum of every file."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from gkd_offline.cache.storage import Folder, Missing, Storage, repair_advice
from gkd_offline.errors import GkdError
from gkd_offline.files import parse_versioned, write_bytes
from gkd_offline.settings.base import Settings
from gkd_offline.settings.cache import CacheSpec

FORMAT_VERSION = 1
MANIFEST, IMAGES, CODEC_TABLES = "manifest.json", "images.jsonl", "codec.safetensors"
RECEIPTS, SPARES = "receipts", "spares"
MAX_IMAGES = 10**8
_SHARD_FILE = re.compile(r"shards/(\d{6,})\.(idx|tar|h5|zarr(/\w+)+(\.json)?)")
_ROOT_FILE = re.compile(r"images(-\d+)?\.jsonl|codec\.safetensors")

Count = Annotated[int, Field(ge=0, le=2**48)]
Checksum = tuple[Count, Count]
"""A file's size and CRC-32."""


class TeacherInfo(Settings):
    name: str
    fingerprint: str
    width: int = Field(ge=1, le=16384)


class Block(Settings):
    """The views `first_view...` of the images `first_image...`, image by image. Growth appends blocks."""

    first_image: Count
    images: int = Field(ge=1, le=MAX_IMAGES)
    first_view: Count
    views: int = Field(ge=1, le=9999)


class Shard(Settings):
    records: Count
    feature_bytes: Count
    files: dict[str, Checksum]


class Slot(NamedTuple):
    image: int
    view: int


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    spec: CacheSpec
    teacher: TeacherInfo
    complete: bool = False
    images: int = Field(ge=1, le=MAX_IMAGES)
    skipped: tuple[Count, ...] = ()
    """The unreadable images, which have no records."""
    content: str = ""
    """A hash of all the images' bytes, in order."""
    earlier_error: float = Field(0, ge=0)
    """Relative squared error from the codecs of the caches that this was converted from, and from recovered tables."""
    blocks: tuple[Block, ...] = ()
    files: dict[str, Checksum] = Field(default_factory=dict)
    shards: tuple[Shard, ...] = ()

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.spec.shard_records is None:
            raise ValueError("it does not say how many records a shard holds")
        for name in self.files:
            if not _ROOT_FILE.fullmatch(name):
                raise ValueError(f"it names {name[:80]!r}, which is not a file of the cache")
        for number, shard in enumerate(self.shards):
            for name in shard.files:
                if not (match := _SHARD_FILE.fullmatch(name)) or int(match[1]) != number:
                    raise ValueError(f"it names {name[:80]!r}, which is not a file of shard {number}")
        if self.complete:
            covered = sum(block.images * block.views for block in self.blocks)
            if covered != self.images * self.spec.views or self.shard_count != len(self.shards):
                raise ValueError("its blocks and shards do not add up to its images and views")
            if sum(shard.records for shard in self.shards) != self.records:
                raise ValueError("its shards do not add up to its records")
            if list(self.skipped) != sorted(set(self.skipped)) or max(self.skipped, default=0) >= self.images:
                raise ValueError("its list of skipped images is out of order")
        return self

    @property
    def shard_records(self) -> int:
        assert self.spec.shard_records is not None
        return self.spec.shard_records

    @property
    def records(self) -> int:
        return (self.images - len(self.skipped)) * self.spec.views

    @property
    def images_file(self) -> str:
        """Growth writes a new list beside the old one, so the manifest can switch between them at once."""
        return f"images-{len(self.blocks)}.jsonl" if len(self.blocks) > 1 else IMAGES

    @property
    def shard_count(self) -> int:
        return sum(map(self._shards_in, self.blocks))

    def _shards_in(self, block: Block) -> int:
        return math.ceil(block.images * block.views / self.shard_records)

    def _numbered_blocks(self) -> Iterator[tuple[int, Block]]:
        first = 0
        for block in self.blocks:
            yield first, block
            first += self._shards_in(block)

    def locate(self, slot: Slot) -> tuple[int, int]:
        """The shard that holds a view of an image, and its row there."""
        for first, block in self._numbered_blocks():
            image, view = slot.image - block.first_image, slot.view - block.first_view
            if 0 <= image < block.images and 0 <= view < block.views:
                shard, row = divmod(image * block.views + view, self.shard_records)
                return first + shard, row
        raise GkdError(f"The manifest has no block for view {slot.view} of image {slot.image}.")

    def slots(self, shard: int) -> list[Slot]:
        """The inverse of `locate`: what each row of a shard holds."""
        block, positions = self._positions(shard)
        return [Slot(block.first_image + p // block.views, block.first_view + p % block.views) for p in positions]

    def slot_count(self, shard: int) -> int:
        return len(self._positions(shard)[1])

    def _positions(self, shard: int) -> tuple[Block, range]:
        first, block = [entry for entry in self._numbered_blocks() if entry[0] <= shard][-1]
        start = (shard - first) * self.shard_records
        return block, range(start, min(start + self.shard_records, block.images * block.views))

    def grown(self, images: int, views: int) -> Self:
        """The manifest of an unfinished cache of this size. A complete cache keeps its shards and gains blocks."""
        old_images, old_views = (self.images, self.spec.views) if self.complete else (0, views)
        wanted = ((0, old_images, old_views, views - old_views), (old_images, images - old_images, 0, views))
        new = [Block(first_image=a, images=b, first_view=c, views=d) for a, b, c, d in wanted if b and d]
        blocks = (*(self.blocks if self.complete else ()), *new)
        spec = self.spec.model_copy(update={"views": views})
        return self.model_copy(update={"complete": False, "images": images, "spec": spec, "blocks": blocks})

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    def write(self, folder: Path) -> None:
        write_bytes(folder / MANIFEST, self.to_bytes())


def shard_name(number: int) -> str:
    return f"shards/{number:06d}"


class LostManifest(GkdError):
    """The manifest is missing or damaged. One of a newer version is neither."""


def parse_manifest(data: bytes, name: str) -> Manifest:
    try:
        document = parse_versioned(data, name, sys.maxsize)
    except GkdError as error:
        raise LostManifest(str(error)) from None
    if document["format_version"] > FORMAT_VERSION:
        raise GkdError(f"{name} has format version {document['format_version']}. Upgrade gkd-offline.")
    try:
        return Manifest.parse(document)
    except GkdError as error:
        raise LostManifest(f"{name} is refused: {error}") from None


def read_manifest(storage: Storage) -> Manifest:
    try:
        return parse_manifest(storage.read_all(MANIFEST), f"{storage.label}/{MANIFEST}")
    except Missing:
        if storage.remote or not has_shards(Path(storage.label)):
            raise GkdError(f"{storage.label} is not a cache: it has no {MANIFEST}. Run `gkd-cache build`.") from None
        raise LostManifest(f"{storage.label} has lost its {MANIFEST}. {repair_advice(storage)}") from None
    except LostManifest as error:
        raise LostManifest(f"{error} {repair_advice(storage)}") from None


def has_shards(folder: Path) -> bool:
    return any(folder.glob("shards/[0-9][0-9][0-9][0-9][0-9][0-9].idx"))


def stored_manifest(folder: Path) -> Manifest | None:
    return read_manifest(Folder(folder)) if (folder / MANIFEST).exists() or has_shards(folder) else None


def refuse_if_changed(folder: Path, expected: Manifest | None) -> None:
    """A manifest that was read before the folder was locked must still be the folder's."""
    if stored_manifest(folder) != expected:
        raise GkdError(f"Another command has just changed {folder}. Repeat this one.")


def refuse_incomplete(storage: Storage, manifest: Manifest) -> None:
    if not manifest.complete:
        raise GkdError(f"{storage.label} is not complete. Repeat the command that began it, to finish it.")
