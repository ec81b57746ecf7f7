"""Random access to the records of any cache, in any container, with every read checked."""

import operator
import os
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gkd_offline.cache.codecs import Axes, Parts, make_codec
from gkd_offline.cache.containers import CONTAINERS
from gkd_offline.cache.fields import record_fields, variant_prefix
from gkd_offline.cache.index import checksum_of, has_crc, is_sound_row, row_size, unpack_row
from gkd_offline.cache.manifest import CODEC_TABLES, Manifest, Slot, read_manifest, refuse_incomplete, shard_name
from gkd_offline.cache.sources import SourceImage, decode_sources
from gkd_offline.cache.storage import Damaged, Storage, open_storage, repair_advice
from gkd_offline.data.images import Pixels
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError


class Record(dict[str, Any]):
    """A dict whose entries are attributes too: `pixels`, `cls`, `patches`, `image` and `view`.

    With masked views it also has `masks` (M, N), `masked_cls` (M, C) and `masked_patches` (M, N, C).
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Stored(NamedTuple):
    """A record with its tokens still quantised."""

    encoded: NDArray[np.uint8]
    pixels: Pixels
    tokens: Parts
    masks: list[NDArray[np.bool_]]
    masked_tokens: list[Parts]


def decode_pixels(data: Any, kind: str) -> Pixels:
    return imagecodecs.jpeg8_decode(data) if kind == "jpeg" else imagecodecs.png_decode(data)


def read_checked(storage: Storage, manifest: Manifest, name: str) -> bytes:
    """One of the small files beside the manifest."""
    try:
        return storage.read_all(name, lambda data: checksum_of([bytes(data)]) == manifest.files.get(name))
    except Damaged as damage:
        raise GkdError(f"{storage.label}: {damage}. {repair_advice(storage)}") from None


def read_axes(storage: Storage, manifest: Manifest) -> Axes | None:
    compact = manifest.spec.codec == "compact"
    return Axes.from_bytes(read_checked(storage, manifest, CODEC_TABLES)) if compact else None


class Cache(Dataset[Record]):
    """Record `image * views + view`, whatever order the cache grew in. Skipped images are not counted."""

    def __init__(self, storage: Storage, manifest: Manifest, axes: Axes | None = None) -> None:
        """`axes` stand in for the stored tables, when those are being recovered."""
        refuse_incomplete(storage, manifest)
        self.storage, self.spec, self.teacher = storage, manifest.spec, manifest.teacher
        self.codec = make_codec(manifest.spec, manifest.teacher.width, axes or read_axes(storage, manifest))
        self.images = manifest.images - len(manifest.skipped)
        # The shard list is kept as one array, which forked workers share and never copy.
        self._manifest = manifest.model_copy(update={"shards": ()})
        self._fields = {field.name: field for field in record_fields(self.spec, self.codec.fields())}
        self._columns = {name: column for column, name in enumerate(self._fields)}
        self._files = [*map(CONTAINERS[self.spec.format].data_file, self._fields.values()), ".idx"]
        sizes = (
            shard.files.get(shard_name(number) + file, (0, 0))[0]
            for number, shard in enumerate(manifest.shards)
            for file in self._files
        )
        self._sizes = np.fromiter(sizes, np.int64).reshape(-1, len(self._files))
        self._kept_before_skip = np.array(manifest.skipped, np.int64) - np.arange(len(manifest.skipped))

    def __len__(self) -> int:
        return self.images * self.spec.views

    def __getitem__(self, index: int) -> Record:
        slot = self.slot(index)
        stored = self.read(slot, range(self.spec.masked_views))
        tokens = self.restore(stored.tokens)
        pixels = torch.from_numpy(stored.pixels).permute(2, 0, 1)
        record = Record(pixels=pixels, cls=tokens[0], patches=tokens[1:], image=slot.image, view=slot.view)
        if stored.masks:
            masked = torch.stack([self.restore(parts) for parts in stored.masked_tokens])
            masks = torch.from_numpy(np.stack(stored.masks))
            record.update(masks=masks, masked_cls=masked[:, 0], masked_patches=masked[:, 1:])
        return record

    def restore(self, parts: Parts) -> torch.Tensor:
        return self.codec.restore({name: torch.from_numpy(value[None]) for name, value in parts.items()})[0]

    def slot(self, index: int) -> Slot:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"record {index} of {len(self)}")
        image, view = divmod(index % len(self), self.spec.views)
        return Slot(image + int(self._kept_before_skip.searchsorted(image, "right")), view)

    def read(self, slot: Slot, masked_views: Iterable[int] = ()) -> Stored:
        """A record's pixels and tokens, with the chosen masked views. Others are not read."""
        prefixes = [variant_prefix(view) for view in (None, *masked_views)]
        parts = [field.name for field in self.codec.fields()]
        masks = [f"{prefix}mask" for prefix in prefixes[1:]]
        raw = self.read_fields(slot, ["pixels", *masks, *(prefix + part for prefix in prefixes for part in parts)])
        tokens = [self.codec.unpack({part: raw[prefix + part] for part in parts}) for prefix in prefixes]
        pixels = decode_pixels(raw["pixels"], self.spec.pixels)
        return Stored(raw["pixels"], pixels, tokens[0], [raw[name].astype(bool) for name in masks], tokens[1:])

    def read_fields(self, slot: Slot, names: Iterable[str] | None = None) -> Parts:
        """Fields as they are stored, all of them by default."""
        number, row = self._manifest.locate(slot)
        shard, sizes, length = shard_name(number), self._sizes[number].tolist(), row_size(len(self._fields))
        values = {}
        try:
            index_row = self.storage.read(f"{shard}.idx", row * length, (row + 1) * length, sizes[-1], is_sound_row)
            found, extents = unpack_row(index_row)
            if found != slot:
                raise Damaged("its index belongs to another shard")
            for name in names or self._fields:
                field, column = self._fields[name], self._columns[name]
                start, stop, offset, size, crc = extents[column]
                if not start <= offset < offset + size <= stop <= sizes[column]:
                    raise Damaged("its index points outside its files")
                span = self.storage.read(shard + self._files[column], start, stop, sizes[column], partial(has_crc, crc))
                value = np.frombuffer(span, np.uint8, size, offset - start).view(field.dtype)
                values[name] = np.require(value.reshape(field.shape or -1), requirements="A")
        except (OSError, ValueError) as error:
            where = self.storage.label
            raise GkdError(f"{shard} of {where} is damaged: {error}. {repair_advice(self.storage)}") from None
        return values

    def sources(self) -> list[SourceImage]:
        return decode_sources(read_checked(self.storage, self._manifest, self._manifest.images_file))

    def fingerprint(self) -> str:
        """The same for a copy of this cache, for another container, and after more views are added."""
        return self._fingerprint(self._manifest.content)

    def fingerprints(self) -> dict[str, int]:
        """Every fingerprint that the cache has had as images were added, with its `images` at that time."""
        counts = {block.first_image for block in self._manifest.blocks} - {0}
        digests = [source.digest for source in self.sources()] if counts else []
        earlier = {self._fingerprint(digest_of(digests[:n])): sum(map(bool, digests[:n])) for n in sorted(counts)}
        return {**earlier, self.fingerprint(): self.images}

    def _fingerprint(self, content: str) -> str:
        spec = self.spec.model_dump(exclude={"views", "format", "shard_records"})
        return digest_of([spec, self.teacher.fingerprint, content, self._manifest.earlier_error])


def open_cache(path: str | os.PathLike[str]) -> Cache:
    """Open a cache's folder or URL as a map-style dataset.

    Its records have `pixels` (uint8, 3 x H x W), `cls` (C) and `patches` (N x C) as tensors.
    """
    storage = open_storage(path)
    return Cache(storage, read_manifest(storage))
