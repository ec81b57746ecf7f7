"""From source images to shards: workers make views, the teacher runs, and writers pack and store, all at once."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, islice

from gkd_offline.building.batches import Job, even_batches, make_views
from gkd_offline.building.buffers import Contents, ShardBuffer
from gkd_offline.building.passes import Passes
from gkd_offline.cache.codecs import Codec
from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.pool import WriterPool, fitting_writers
from gkd_offline.cache.sizes import quantised_shard_bytes
from gkd_offline.cache.sources import SourceImage
from gkd_offline.cache.writer import Writer
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.devices.loading import default_workers, load
from gkd_offline.devices.runtime import inference_batch
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.progress import progress
from gkd_offline.settings.cache import CacheSpec

log = logging.getLogger(__name__)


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
        # Without CLS, the usual sizes give a power of two, which divides a shard.
        return self.batch_size or inference_batch(self.teacher.device, self.spec.patches)

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.teacher, self.teacher_batch)

    @cached_property
    def loaders(self) -> int:
        return default_workers(self.teacher.device, least=1) if self.workers is None else self.workers

    def writers(self, spec: CacheSpec, codec: Codec) -> int:
        """Shards that may be written at once. A record costs a writer less than its view costs a loader."""
        return fitting_writers(self.loaders, quantised_shard_bytes(spec, codec))

    def group(self, slots: Iterable[Slot]) -> list[list[Job]]:
        jobs = []
        for image, own in groupby(slots, lambda slot: slot.image):
            known = self.known[image] if image < len(self.known) else None
            jobs.append(Job(image, tuple(slot.view for slot in own), self.files[image], known))
        return even_batches(jobs, self.teacher_batch)

    def fill(self, writer: Writer, numbers: Sequence[int], show: bool = True) -> None:
        """Make and write the given shards. Batches never span shards, so a resumed build repeats them."""
        manifest, codec = writer.manifest, writer.codec
        lanes = min(len(numbers), self.writers(manifest.spec, codec) + 1)  # One is being filled.
        rows = min(manifest.shard_records, manifest.images * manifest.spec.views)
        buffers = [ShardBuffer(codec, manifest.spec, rows) for _ in range(lanes)]

        def write(lane: int, contents: Contents) -> None:
            writer.write(contents.number, buffers[lane].records(contents), contents.sources)

        keys = (jobs for number in numbers for jobs in self.group(manifest.slots(number)))
        batches = load(partial(make_views, self.spec, self.skip_unreadable), keys, self.loaders, self.teacher.device)
        results = self.passes.quantised(codec, batches)
        bar = progress("cache", sum(map(manifest.slot_count, numbers)), "view", show=show)
        with bar, WriterPool(write, lanes, processes=self.loaders > 0) as pool, closing(batches):
            for number in numbers:
                lane, contents = pool.free_lane(), Contents(number)
                groups = self.group(manifest.slots(number))
                for jobs, (batch, passes) in zip(groups, islice(results, len(groups)), strict=True):
                    buffers[lane].add(contents, batch, passes)
                    for problem in batch["problems"]:
                        log.warning("Skipped: %s", problem)
                    bar.update(sum(len(job.views) for job in jobs))
                pool.submit(lane, contents)
