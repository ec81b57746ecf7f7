"""Measuring a sample of views, to fit the compact codec and to predict a cache's size and time."""

import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from gkd_offline.cache.codecs import Axes, Codec, make_codec
from gkd_offline.cache.fields import record_fields
from gkd_offline.cache.index import row_size
from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.shards import feature_bytes
from gkd_offline.errors import GkdError
from gkd_offline.files import human_bytes
from gkd_offline.loading import default_workers, to_device
from gkd_offline.settings.cache import BuildSettings, CacheSpec
from gkd_offline.stages.extraction import Batch, Encoded, Extractor, make_views, run_teacher

SHARD_BYTES = 128 << 20
PIXEL_SAMPLE = 48
# Bytes that a container adds to each field of a record, and to each field of a shard.
_OVERHEAD = {"zarr": (16, 2000), "hdf5": (8, 1200), "webdataset": (850, 2000)}
_BYTES_PER_IMAGE = 130


def spread(total: int, count: int, seed: int) -> list[int]:
    """Up to `count` of the numbers below `total`, in order."""
    return sorted(np.random.default_rng(seed).choice(total, min(total, count), replace=False).tolist())


def fitting_views(patches: int) -> int:
    """Views to fit the compact codec's axes on: about 30,000 tokens, from at least 32 views."""
    return min(256, max(32, 30_000 // patches))


def with_shard_size(spec: CacheSpec, width: int) -> CacheSpec:
    values = (1 + spec.masked_views) * (1 + spec.patches) * width
    records = 2 ** int(math.log2(min(1024, max(1, SHARD_BYTES // values))))
    return spec.model_copy(update={"shard_records": spec.shard_records or records})


def free_space(folder: Path) -> int:
    return shutil.disk_usage(
        next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    ).free


def refuse_if_too_large(folder: Path, needed: float) -> None:
    if needed > (free := free_space(folder)):
        raise GkdError(
            f"{folder} needs about {human_bytes(needed)} more, and {human_bytes(free)} is free. "
            "Use --codec compact, fewer --views, a --disk-budget, or another disk."
        )


def predicted_bytes(spec: CacheSpec, codec: Codec, images: int, payload: float) -> int:
    """The size on disk of a cache whose records hold `payload` bytes of pixels and tokens."""
    fields, records = len(record_fields(spec, codec.fields())), images * spec.views
    shards = math.ceil(records / (with_shard_size(spec, codec.shape[1]).shard_records or 1))
    each_record, each_shard = _OVERHEAD[spec.format]
    record = payload + spec.masked_views * spec.patches + fields * each_record + row_size(fields)
    tables = 4 * codec.shape[1] ** 2 if spec.codec == "compact" else 0
    return round(records * record + shards * fields * each_shard + images * _BYTES_PER_IMAGE + tables)


@dataclass
class Sampler:
    """Each measurement is made on first use. Plain codecs need no teacher pass to be sized."""

    extractor: Extractor
    stored_axes: Axes | None = None

    def _batches(self, count: int, seed: int, spec: CacheSpec) -> Iterator[Batch]:
        slots = (
            Slot(*divmod(index, spec.views)) for index in spread(len(self.extractor.files) * spec.views, count, seed)
        )
        batches = (make_views(spec, True, jobs) for jobs in self.extractor.group(slots))
        problems, made = [], False
        for batch in batches:
            problems += batch["problems"]
            if batch["slots"]:
                made = True
                yield to_device(batch, self.extractor.teacher.device)
        if not made:
            raise GkdError(f"None of the sampled images can be read. {' '.join(problems[:1])}")

    def _tokens(self, batch: Batch) -> list[torch.Tensor]:
        return run_teacher(self.extractor.teacher, batch, self.extractor.teacher_batch)

    @cached_property
    def axes(self) -> Axes:
        if self.stored_axes is not None:
            return self.stored_axes
        spec = self.extractor.spec.model_copy(update={"masked_views": 0})
        return Axes.fit(
            torch.cat([self._tokens(batch)[0] for batch in self._batches(fitting_views(spec.patches), 0, spec)])
        )

    def codec(self, spec: CacheSpec) -> Codec:
        return make_codec(spec, self.extractor.teacher.width, self.axes if spec.codec == "compact" else None)

    @cached_property
    def _views(self) -> tuple[list[Batch], float]:
        """Sample batches, and the seconds that it took to make a view."""
        started = time.perf_counter()
        batches = list(self._batches(PIXEL_SAMPLE, 1, self.extractor.spec))
        return batches, (time.perf_counter() - started) / sum(len(batch["slots"]) for batch in batches)

    @cached_property
    def _passes(self) -> list[tuple[Batch, list[torch.Tensor], float]]:
        """Teacher passes over batches from across the sample, each with its seconds for a view."""
        batches, passes = self._views[0], []
        for batch in batches[:: max(1, len(batches) // 4)]:
            if len(batches) < 3:
                self._tokens(batch)  # The first pass at a shape is slower.
            started = time.perf_counter()
            tokens = self._tokens(batch)
            passes.append((batch, tokens, (time.perf_counter() - started) / len(batch["slots"])))
        return passes

    def size(self, spec: CacheSpec) -> int:
        codec = self.codec(spec)
        pixels = np.mean([len(data) for batch in self._views[0] for data in batch["encoded"]])
        if spec.codec == "compact":
            records = (r for batch, tokens, _ in self._passes for r in Encoded(codec, batch, tokens).records().values())
            features = np.mean([feature_bytes(record) for record in records])
        else:
            one = sum(np.dtype(field.dtype).itemsize * math.prod(field.shape or ()) for field in codec.fields())
            features = np.float64(one * (1 + spec.masked_views))
        return predicted_bytes(spec, codec, len(self.extractor.files), float(pixels + features))

    def seconds(self) -> tuple[float, float]:
        """The seconds that a record takes to build, and that a view takes a live teacher."""
        teacher = float(np.median([seconds for *_, seconds in self._passes]))
        live, device = teacher / (1 + self.extractor.spec.masked_views), self.extractor.teacher.device
        if device.type == "cpu":  # One core makes views while the teacher's other threads wait for it.
            return teacher + self._views[1], live + self._views[1]
        views = self._views[1] / (self.extractor.workers or default_workers(device, least=1))
        return max(teacher, views), max(live, views)

    def within_budget(self, settings: BuildSettings) -> CacheSpec:
        """The spec that fits --disk-budget. Views matter more than bits, so the codec gives way first."""
        spec, budget, chosen = self.extractor.spec, settings.disk_budget, settings.model_fields_set
        if budget is None:
            return spec
        options = [spec, spec if "codec" in chosen else spec.model_copy(update={"codec": "compact"})]
        if "views" not in chosen:
            options += [options[-1].model_copy(update={"views": views}) for views in range(spec.views - 1, 0, -1)]
        for option in options:
            if (size := self.size(option)) * 1.03 <= budget:
                return option
        raise GkdError(
            f"--disk-budget {human_bytes(budget)} is too small: {option.views} view(s) in {option.codec} take "
            f"{human_bytes(size)}. Lower --size or --limit, or raise --error-budget."
        )
