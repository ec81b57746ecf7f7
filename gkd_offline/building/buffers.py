"""Handing a shard's records to a writer at the cost of one copy."""

import math
import mmap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.building.passes import Pass
from gkd_offline.cache.codecs import Codec, Parts
from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.shards import assemble
from gkd_offline.cache.sources import SourceImage
from gkd_offline.devices.loading import Batch
from gkd_offline.settings.cache import CacheSpec


@dataclass
class Contents:
    """A shard, but for the tokens and masks that are in its buffer."""

    number: int
    slots: list[Slot] = field(default_factory=list)
    encoded: list[Tensor] = field(default_factory=list)
    """Tensors, because those reach a worker without a copy under the interpreter lock."""
    sources: dict[int, SourceImage] = field(default_factory=dict)


class ShardBuffer:
    """Room for one shard's quantised tokens and masks, which writers that are forked later see too."""

    def __init__(self, codec: Codec, spec: CacheSpec, rows: int) -> None:
        self._codec = codec
        self._masks = _shared((rows, spec.masked_views, spec.patches), "?")
        self._tokens = [
            {part.name: _shared((rows, *(part.shape or ())), part.dtype) for part in codec.quantised_fields()}
            for _ in range(1 + spec.masked_views)
        ]

    def add(self, contents: Contents, batch: Batch, passes: list[Pass]) -> None:
        start = len(contents.slots)
        for done in passes:
            rows = slice(start, start := start + len(done.masks))
            self._masks[rows] = done.masks.numpy()
            for room, quantised in zip(self._tokens, done.tokens, strict=True):
                for name, part in quantised.items():
                    room[name][rows] = part.numpy()
        contents.slots += batch["slots"]
        contents.encoded += [torch.frombuffer(data, dtype=torch.uint8) for data in batch["encoded"]]
        contents.sources.update(batch["sources"])

    def records(self, contents: Contents) -> dict[Slot, Parts]:
        """Each record, packed."""
        records = {}
        for row, (slot, encoded) in enumerate(zip(contents.slots, contents.encoded, strict=True)):
            tokens = [{name: part[row] for name, part in room.items()} for room in self._tokens]
            records[slot] = assemble(self._codec, encoded.numpy(), self._masks[row], tokens)
        return records


def _shared(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """An anonymous mapping takes memory only as it is written, and none of a container's small /dev/shm."""
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize)), dtype, count).reshape(shape)
