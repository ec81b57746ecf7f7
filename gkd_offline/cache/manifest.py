"""The manifest: what a cache holds, and the checksum of every file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from gkd_offline.cache.storage import Folder, Missing, Storage
from gkd_offline.errors import GkdError
from gkd_offline.files import parse_versioned, write_bytes
from gkd_offline.settings.base import Settings
from gkd_offline.settings.cache import CacheSpec

FORMAT_VERSION = 1
MANIFEST, IMAGES, CODEC_TABLES = "manifest.json", "images.jsonl", "codec.safetensors"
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
    """Relative squared error from the codecs of the caches that this one was converted from."""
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
        first, block = [entry for entry in self._numbered_blocks() if entry[0] <= shard][-1]
        start = (shard - first) * self.shard_records
        positions = range(start, min(start + self.shard_records, block.images * block.views))
        return [Slot(block.first_image + p // block.views, block.first_view + p % block.views) for p in positions]

    def grown(self, images: int, views: int) -> Self:
        """The plan for a cache of this size. A complete cache keeps its shards and gains blocks."""
        old_images, old_views = (self.images, self.spec.views) if self.complete else (0, views)
        wanted = ((0, old_images, old_views, views - old_views), (old_images, images - old_images, 0, views))
        new = [Block(first_image=a, images=b, first_view=c, views=d) for a, b, c, d in wanted if b and d]
        blocks = (*(self.blocks if self.complete else ()), *new)
        spec = self.spec.model_copy(update={"views": views})
        return self.model_copy(update={"complete": False, "images": images, "spec": spec, "blocks": blocks})

    def write(self, folder: Path) -> None:
        write_bytes(folder / MANIFEST, self.model_dump_json().encode())


def shard_name(number: int) -> str:
    return f"shards/{number:06d}"


def read_manifest(storage: Storage) -> Manifest:
    name = f"{storage.label}/{MANIFEST}"
    try:
        document = parse_versioned(storage.read_all(MANIFEST), name, FORMAT_VERSION)
    except Missing:
        raise GkdError(f"{storage.label} is not a cache: it has no {MANIFEST}. Run `gkd-cache build`.") from None
    try:
        return Manifest.parse(document)
    except GkdError as error:
        raise GkdError(f"{name} is refused: {error}") from None


def stored_manifest(folder: Path) -> Manifest | None:
    return read_manifest(Folder(folder)) if (folder / MANIFEST).exists() else None


def refuse_if_changed(folder: Path, expected: Manifest | None) -> None:
    """A manifest that was read before the folder was locked must still be the folder's."""
    if stored_manifest(folder) != expected:
        raise GkdError(f"Another command has just changed {folder}. Repeat this one.")


def refuse_incomplete(storage: Storage, manifest: Manifest) -> None:
    if not manifest.complete:
        raise GkdError(f"{storage.label} is not complete. Repeat the command that began it, to finish it.")
