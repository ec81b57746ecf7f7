"""From source images to batches of views. Loader workers do this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
import torch

from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.reader import decode_pixels
from gkd_offline.cache.sources import SourceImage, identify, refuse_changed
from gkd_offline.data.images import UnreadableImage
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.data.views import Source, make_view, read_source, stored_masks
from gkd_offline.devices.loading import Batch
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import CacheSpec


@dataclass(frozen=True)
class Job:
    """Some views of one image."""

    image: int
    views: tuple[int, ...]
    file: ImageFile
    known: SourceImage | None = None


def even_batches(jobs: Sequence[Job], size: int) -> list[list[Job]]:
    """Batches of about `size` views and of whole jobs, so that each image is decoded once and no batch is a stub."""
    counts = [len(job.views) for job in jobs]
    total = sum(counts)
    batches = math.ceil(total / size)
    middles = (end - count / 2 for end, count in zip(accumulate(counts), counts, strict=True))
    placed = zip((int(middle * batches / total) for middle in middles), jobs, strict=True)
    return [[job for _, job in members] for _, members in groupby(placed, lambda pair: pair[0])]


def make_views(spec: CacheSpec, skip_unreadable: bool, jobs: Sequence[Job]) -> Batch:
    """One teacher batch. `pixels` are decoded from `encoded`, so the teacher sees exactly what is stored."""
    batch: Batch = {"slots": [], "encoded": [], "sources": {}, "problems": []}
    masks = []
    for job in jobs:
        source = _read(job, batch["problems"] if skip_unreadable else None)
        batch["sources"][job.image] = identify(job.file, source.digest if source else "")
        if source is None:
            continue
        for view in job.views:
            batch["slots"].append(Slot(job.image, view))
            batch["encoded"].append(bytearray(make_view(source, view, spec)))
            masks.append(stored_masks(source, view, spec.masked_views, spec))
    if masks:
        pixels = np.stack([decode_pixels(data, spec.pixels) for data in batch["encoded"]])
        batch.update(pixels=torch.from_numpy(pixels).permute(0, 3, 1, 2), masks=torch.from_numpy(np.stack(masks)))
    return batch


def _read(job: Job, problems: list[str] | None) -> Source | None:
    """None for an image that is skipped. A new one is skipped only if there is a list to note its problem in."""
    if job.known is not None and not job.known.digest:
        return None
    try:
        source = read_source(job.file)
    except UnreadableImage as error:
        if job.known is not None:
            raise
        if problems is None:
            raise GkdError(f"{error} Fix or remove it, or add --skip-unreadable; the build will resume.") from None
        problems.append(str(error))
        return None
    if job.known is not None and job.known.digest != source.digest:
        refuse_changed([job.file.path])
    return source
