"""Where a student's batches come from. Caches and a live teacher yield the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.cache.codecs import Parts, stack
from gkd_offline.cache.reader import Cache, decode_pixels
from gkd_offline.data.augment import colour_jitter
from gkd_offline.data.corruption import draw_corruption, stack_corruptions
from gkd_offline.data.images import Pixels
from gkd_offline.data.spool import Spool
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.data.views import make_view, random_mask, read_source
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.training.sampler import Draw


class View(NamedTuple):
    pixels: Pixels
    origin: int = 0
    """The cache that it came from."""
    tokens: Parts | None = None
    mask: NDArray[np.bool_] | None = None
    masked_tokens: Parts | None = None


class Views(Protocol):
    """Numbered samples. Each is read in a loader worker."""

    def __len__(self) -> int: ...

    def read(self, draw: Draw, masked_target: bool, rng: np.random.Generator) -> View: ...


class CachedViews:
    """Some views of some images of each cache."""

    def __init__(self, caches: Sequence[Cache], images: Sequence[NDArray[np.int64]], views: Sequence[int]) -> None:
        self.caches, self.images, self.views = caches, images, views
        self.starts = np.cumsum([0, *(len(own) * views for own, views in zip(images, self.views, strict=True))])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, draw: Draw, masked_target: bool, rng: np.random.Generator) -> View:
        origin = int(self.starts.searchsorted(draw.sample, "right")) - 1
        cache = self.caches[origin]
        image, view = divmod(draw.sample - self.starts[origin], self.views[origin])
        slot = cache.slot(self.images[origin][image] * cache.spec.views + view)
        stored = cache.read(slot, [int(rng.integers(cache.spec.masked_views))] if masked_target else [])
        masked = (stored.masks[0], stored.masked_tokens[0]) if masked_target else (None, None)
        return View(stored.pixels, origin, stored.tokens, *masked)


@dataclass(frozen=True)
class LiveViews:
    """The views that a cache would hold. With no limit on `views`, each epoch has fresh ones."""

    files: Sequence[ImageFile]
    spec: ViewSpec
    views: int | None
    spool: Spool | None = None

    def __len__(self) -> int:
        return len(self.files) * (self.views or 1)

    def read(self, draw: Draw, masked_target: bool, rng: np.random.Generator) -> View:
        image, view = divmod(draw.sample, self.views) if self.views else (draw.sample, draw.position // len(self))
        encoded = make_view(read_source(self.files[image], self.spool), view, self.spec)
        return View(decode_pixels(encoded, self.spec.pixels))


@dataclass(frozen=True)
class BatchMaker:
    """Makes a batch: B `pixels`, of which the first M have a `mask`, and the tokens that are stored."""

    views: Views
    spec: ViewSpec
    masking: bool = False
    masked_target: bool = False
    photometric: bool = False
    corrupt: float = 0

    def __call__(self, draws: list[Draw]) -> dict[str, Any]:
        # Every second sample of a run is masked, however its batches are split.
        draws = sorted(draws, key=lambda draw: draw.position % 2)
        samples, masks, colours, corruptions = [], [], [], []
        for draw in draws:
            rng, masked = draw.generator(self.spec.seed), self.masking and draw.position % 2 == 0
            colours.append(colour_jitter(rng))
            samples.append(sample := self.views.read(draw, masked and self.masked_target, rng))
            if masked:
                masks.append(
                    random_mask(rng, self.spec.patches, self.spec.mask_ratio) if sample.mask is None else sample.mask
                )
            if self.corrupt:
                corruptions.append(draw_corruption(rng, self.corrupt))
        targets = [(s.origin, s.tokens) for s in samples] + [(s.origin, s.masked_tokens) for s in samples[: len(masks)]]
        stored = {}
        for origin in {sample.origin for sample in samples if sample.tokens}:
            own = {row: parts for row, (home, parts) in enumerate(targets) if home == origin and parts}
            stored[origin] = {"rows": torch.tensor(list(own)), "quantised": stack(list(own.values()))}
        return {
            "pixels": torch.from_numpy(np.stack([sample.pixels for sample in samples])).permute(0, 3, 1, 2),
            "mask": torch.from_numpy(np.array(masks, bool).reshape(len(masks), self.spec.patches)),
            "stored": stored,
            **({"colour": torch.from_numpy(np.stack(colours))} if self.photometric else {}),
            **({"corruption": stack_corruptions(corruptions)} if corruptions else {}),
        }


def cached_targets(caches: Sequence[Cache], batch: dict[str, Any]) -> Tensor:
    """(B, 1 + N, C) tokens, followed by the M masked ones if those are targets. Decoded on the device."""
    parts = [caches[origin].codec.restore(part["quantised"]) for origin, part in batch["stored"].items()]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts)[torch.cat([part["rows"] for part in batch["stored"].values()]).argsort()]


def live_targets(teacher: Teacher, masked_target: bool, batch: dict[str, Any]) -> Tensor:
    tokens, mask = teacher(batch["pixels"]), batch["mask"]
    if masked_target and len(mask):
        return torch.cat([tokens, teacher(batch["pixels"][: len(mask)], mask)])
    return tokens
