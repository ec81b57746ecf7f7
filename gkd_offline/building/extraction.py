"""From source images to shards: workers make views, the teacher runs, and a thread writes, all at once."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gkd_offline.cache.codecs import Codec, Parts
from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.reader import decode_pixels
from gkd_offline.cache.shards import assemble
from gkd_offline.cache.sources import SourceImage, identify, refuse_changed
from gkd_offline.cache.writer import Writer
from gkd_offline.data.images import UnreadableImage
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.data.views import make_view, read_source, stored_masks
from gkd_offline.devices.loading import Batch, default_workers, load
from gkd_offline.devices.runtime import inference_batch
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.progress import progress
from gkd_offline.settings.cache import CacheSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Some views of one image."""

    image: int
    views: tuple[int, ...]
    file: ImageFile
    known: SourceImage | None = None


def make_views(spec: CacheSpec, skip_unreadable: bool, jobs: Sequence[Job]) -> Batch:
    """One teacher batch. `pixels` are decoded from `encoded`, so the teacher sees exactly what is stored."""
    batch: Batch = {"slots": [], "encoded": [], "sources": {}, "problems": []}
    masks = []
    for job in jobs:
        source = None
        if job.known is None or job.known.digest:
            try:
                source = read_source(job.file)
            except UnreadableImage as error:
                if job.known is not None:
                    raise
                if not skip_unreadable:
                    raise GkdError(
                        f"{error} Fix or remove it, or add --skip-unreadable; the build will resume."
                    ) from None
                batch["problems"].append(str(error))
        if source is not None:
            if job.known is not None and job.known.digest != source.digest:
                refuse_changed([job.file.path])
            for view in job.views:
                batch["slots"].append(Slot(job.image, view))
                batch["encoded"].append(make_view(source, view, spec))
                masks.append(stored_masks(source, view, spec.masked_views, spec))
        batch["sources"][job.image] = identify(job.file, source.digest if source else "")
    if masks:
        pixels = np.stack([decode_pixels(data, spec.pixels) for data in batch["encoded"]])
        batch.update(pixels=torch.from_numpy(pixels).permute(0, 3, 1, 2), masks=torch.from_numpy(np.stack(masks)))
    return batch


def run_teacher(teacher: Teacher, batch: Batch, size: int) -> list[Tensor]:
    """The tokens of the full views, and then under each mask."""
    pixels = batch["pixels"].split(size)
    variants = [[None] * len(pixels), *(mask.split(size) for mask in batch["masks"].unbind(1))]
    return [torch.cat([teacher(*part) for part in zip(pixels, masks, strict=True)]) for masks in variants]


class Encoded:
    """A batch's records, quantised and on the host. Packing is left to the writer's thread."""

    def __init__(self, codec: Codec, batch: Batch, tokens: list[Tensor]) -> None:
        self.codec, self.slots, self.pixels = codec, batch["slots"], batch["encoded"]
        self.masks = batch["masks"].cpu().numpy().copy()  # A view would hold a worker's shared memory open.
        self.tokens = list(zip(*(codec.encode(variant) for variant in tokens), strict=True))

    def records(self) -> dict[Slot, Parts]:
        rows = zip(self.slots, self.pixels, self.masks, self.tokens, strict=True)
        return {Slot(*slot): assemble(self.codec, pixels, masks, tokens) for slot, pixels, masks, tokens in rows}


def _joined(batches: list[Encoded]) -> dict[Slot, Parts]:
    records = {}
    while batches:
        records.update(batches.pop(0).records())
    return records


@dataclass(frozen=True)
class Extractor:
    teacher: Teacher
    spec: CacheSpec
    files: Sequence[ImageFile]
    known: Sequence[SourceImage] = ()
    """What the cache already knows of the first images."""
    skip_unreadable: bool = False
    batch_size: int | None = None
    workers: int | None = None

    @property
    def teacher_batch(self) -> int:
        return self.batch_size or inference_batch(self.teacher.device, 1 + self.spec.patches)

    def group(self, slots: Iterable[Slot]) -> Iterator[list[Job]]:
        """Batches of whole images, so that each image is decoded once."""
        jobs: list[Job] = []
        for image, own in groupby(slots, lambda slot: slot.image):
            known = self.known[image] if image < len(self.known) else None
            jobs.append(Job(image, tuple(slot.view for slot in own), self.files[image], known))
            if sum(len(job.views) for job in jobs) >= self.teacher_batch:
                yield jobs
                jobs = []
        if jobs:
            yield jobs

    def fill(self, writer: Writer, numbers: Sequence[int], show: bool = True) -> None:
        """Make and write the given shards. Batches never span shards, so a resumed build repeats them."""
        device, slots = self.teacher.device, writer.plan.slots
        keys = (jobs for number in numbers for jobs in self.group(slots(number)))
        workers = default_workers(device, least=1) if self.workers is None else self.workers
        batches = load(partial(make_views, self.spec, self.skip_unreadable), keys, workers, device)
        bar = progress("cache", sum(len(slots(number)) for number in numbers), "view", show=show)

        def shards() -> Iterator[Any]:
            for number in numbers:
                encoded, sources = [], {}
                for jobs in self.group(slots(number)):
                    batch = next(batches)
                    sources.update(batch["sources"])
                    for problem in batch["problems"]:
                        log.warning("Skipped: %s", problem)
                    if batch["slots"]:
                        tokens = run_teacher(self.teacher, batch, self.teacher_batch)
                        encoded.append(Encoded(writer.codec, batch, tokens))
                    bar.update(sum(len(job.views) for job in jobs))
                yield number, partial(_joined, encoded), sources

        with closing(batches), bar:
            writer.write_all(shards())
