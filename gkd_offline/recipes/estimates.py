"""The disk and time of steps that have not run, from a few timed passes of models of the right shape."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.images import read_size
from gkd_offline.data.unlabelled import find_images
from gkd_offline.devices.loading import to_device
from gkd_offline.devices.runtime import autocast, default_device, inference_batch
from gkd_offline.encoders.encoder import load_encoder
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.evaluation.windows import window_starts
from gkd_offline.heads.segmenter import ModelCard, Segmenter, load_segmenter
from gkd_offline.methods.segmentation import CropMaker
from gkd_offline.methods.selection import select_data
from gkd_offline.methods.targets import live_targets
from gkd_offline.recipes.graph import Step
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.stages.distill import DEFAULT_STUDENT, distill_plan, make_distiller
from gkd_offline.stages.info import cache_info
from gkd_offline.stages.plan import plan_cache
from gkd_offline.stages.segment import make_supervised, segment_plan
from gkd_offline.training.sampler import Draw

EXPORT_SECONDS = 30


class _Estimator:
    def __init__(self) -> None:
        self.device = default_device()
        # What later steps need to know of the outputs that do not exist yet, by their folders.
        self.caches: dict[str, dict[str, Any]] = {}
        self.encoders: dict[str, tuple[str, int]] = {}
        self.cards: dict[str, ModelCard] = {}

    def _stand_in(self, name: str) -> tuple[str, int | None]:
        """A model of the shape that `name` will have, and its patch if that differs."""
        return self.encoders.get(name, (name, None))

    def _seconds(self, work: Callable[[], Any], precision: Any) -> float:
        for _ in range(2):  # The first pass at a shape is slower.
            started = time.perf_counter()
            with autocast(self.device, precision):
                output = work()
            if output.requires_grad:
                output.backward()
            output.sum().item()
        return time.perf_counter() - started

    def _sample_size(self, tokens: int) -> int:
        return max(2, inference_batch(self.device, 8 * tokens))

    def build(self, settings: Any) -> tuple[float, int]:
        plan = plan_cache.run(settings.model_copy(update={"teacher": self._stand_in(settings.teacher)[0]}))
        self.caches[str(settings.out)] = {**plan, "size": settings.size, "patch": settings.patch}
        return plan["build_seconds"], plan["bytes"]

    def distill(self, settings: Any) -> tuple[float, int]:
        targets: Callable[[Any], torch.Tensor]
        if settings.cache:
            caches = [self.caches.get(cache) or cache_info(cache) for cache in settings.cache]
            spec, width = ViewSpec(size=caches[0]["size"], patch=caches[0]["patch"]), caches[0]["width"]
            images = sum(cache["images"] for cache in caches)
            samples = sum(cache["images"] * (settings.views or cache["views"]) for cache in caches)
            targets = lambda batch: batch["tokens"]  # noqa: E731
        else:
            spec, images = (ViewSpec(size=settings.size, patch=settings.patch), len(find_images(settings.images)))
            teacher = Teacher(self._stand_in(settings.teacher)[0], spec, self.device, settings.precision)
            width, samples = teacher.width, images * (settings.views or 1)
            targets = partial(live_targets, teacher, settings.mask_target == "masked")
        earlier = None if settings.init in ("pretrained", "random") else settings.init
        name = self._stand_in(settings.student or earlier or DEFAULT_STUDENT)[0]
        self.encoders[str(settings.out)] = name, spec.patch
        model = make_distiller(settings, load_encoder(name, False), spec, width, targets).to(self.device)
        count = self._sample_size(spec.patches)
        batch = {
            "pixels": torch.rand(count, 3, spec.size, spec.size) * 255,
            "mask": torch.rand(count // 2 * (settings.mask_weight > 0), spec.patches) < 0.5,
            "tokens": torch.randn(count, 1 + spec.patches, width),
        }
        plan, batch = distill_plan(settings, images, samples), to_device(batch, self.device)
        each = self._seconds(lambda: model(batch)["loss"], settings.precision) / count
        return each * plan.steps * plan.batch_size, _weight_bytes(model.student)

    def segment(self, settings: Any) -> tuple[float, int]:
        name, patch = self._stand_in(settings.encoder)
        train, _ = select_data(settings)
        teacher = settings.teacher and self._stand_in(settings.teacher)[0]
        patched = settings.model_copy(update={"patch": settings.patch or patch, "teacher": teacher})
        model = make_supervised(patched, load_encoder(name, False), train[0], self.device).to(self.device)
        card, count = model.segmenter.card, min(4, self._sample_size(model.segmenter.encoder.grid**2))
        self.cards[str(settings.out)], self.encoders[str(settings.out)] = card, (name, card.patch)
        maker = CropMaker([(train[0].pairs[0], train[0].labels)], card.padded, card.image_size, 0)
        batch = to_device(maker([Draw(0, position) for position in range(count)]), self.device)
        plan = segment_plan(settings, sum(len(data.pairs) for data in train))
        each = self._seconds(lambda: model(batch)["loss"], settings.precision) / count
        return each * plan.steps * plan.batch_size, _weight_bytes(model.segmenter) + _weight_bytes(model.segmenter.head)

    def _segmenter(self, settings: Any) -> Segmenter:
        if str(settings.model) not in self.cards:
            return load_segmenter(settings.model, self.device)
        card, (name, _) = self.cards[str(settings.model)], self.encoders[str(settings.model)]
        return Segmenter(load_encoder(name, False), card).requires_grad_(False).to(self.device)

    def eval(self, settings: Any) -> tuple[float, int]:
        predictor = Predictor(self._segmenter(settings), settings)
        card, windows = predictor.card, 0
        for text in settings.data:
            for data in open_datasets(text, "val", settings.classes, settings.ignore_label, predictor.class_list):
                for pair in data.pairs[:1]:
                    sizes = (
                        predictor.protocol(data.ref).seen_size(read_size(pair.image)[0], s) for s in settings.scale
                    )
                    counts = (
                        math.prod(len(window_starts(n, card.crop, predictor.stride)) for n in size) for size in sizes
                    )
                    windows += sum(counts) * (1 + settings.flip) * len(data.pairs)
        pixels = torch.rand(
            self._sample_size(predictor.model.encoder.grid**2), 3, card.crop, card.crop, device=self.device
        )
        return windows * self._seconds(lambda: predictor.model(pixels), settings.precision) / len(pixels), 0

    def export(self, settings: Any) -> tuple[float, int]:
        return EXPORT_SECONDS, _weight_bytes(self._segmenter(settings))


def _weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def estimate_all(steps: list[Step]) -> dict[str, dict[str, Any]]:
    """The seconds and bytes of each step, by its key."""
    estimator, costs = _Estimator(), {}
    for step in steps:
        if step.key not in costs:
            seconds, size = getattr(estimator, step.kind)(step.settings)
            costs[step.key] = {"seconds": round(seconds, 1), "bytes": size}
    return costs
