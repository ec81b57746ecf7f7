"""Measuring a sample of views, to fit the compact codec and to predict a cache's size and time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch

from gkd_offline.building.batches import make_views
from gkd_offline.building.extraction import Extractor
from gkd_offline.cache.codecs import Axes, Codec, Parts, make_codec
from gkd_offline.cache.manifest import Slot
from gkd_offline.cache.shards import assemble, feature_bytes
from gkd_offline.cache.sizes import fitting_views, predicted_bytes, spread
from gkd_offline.devices.loading import Batch, to_device
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import BuildSettings, CacheSpec
from gkd_offline.units import human_bytes

PIXEL_SAMPLE = 48


@dataclass
class Survey:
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
        return self.extractor.passes.tokens(batch)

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

    @property
    def view_seconds(self) -> float:
        return self._views[1]

    @property
    def teacher_seconds(self) -> float:
        """For a record, with its masked views."""
        return float(np.median([seconds for *_, seconds in self._passes]))

    def unpacked_records(self, codec: Codec) -> list[tuple[Any, Any, Sequence[Parts]]]:
        """Sample records as a writer gets them: the arguments of `assemble`."""
        records: list[Any] = []
        for batch, tokens, _ in self._passes:
            quantised = zip(*map(codec.encode, tokens), strict=True)
            records += zip(batch["encoded"], batch["masks"].cpu().numpy(), quantised, strict=True)
        return records

    def size(self, spec: CacheSpec) -> int:
        codec = self.codec(spec)
        pixels = fmean(len(data) for batch in self._views[0] for data in batch["encoded"])
        if spec.codec == "compact":
            features = fmean(feature_bytes(assemble(codec, *record)) for record in self.unpacked_records(codec))
        else:
            features = codec.quantised_bytes() * (1 + spec.masked_views)
        return predicted_bytes(spec, codec, len(self.extractor.files), pixels + features)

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
