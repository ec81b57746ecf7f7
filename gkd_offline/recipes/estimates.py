"""The disk and time of steps that have not run, from a few timed passes of models of the right shape."""

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from gkd_offline.data.checks import open_for_scoring
from gkd_offline.data.images import read_size
from gkd_offline.data.unlabelled import find_pictures
from gkd_offline.data.windows import as_windows
from gkd_offline.devices.loading import to_device
from gkd_offline.devices.runtime import autocast, default_device, inference_batch
from gkd_offline.encoders.encoder import Encoder
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.evaluation.windows import window_starts
from gkd_offline.heads.segmenter import Segmenter, load_segmenter
from gkd_offline.methods.distillation import setup as distillation
from gkd_offline.methods.distillation.lessons import Lessons
from gkd_offline.methods.segmentation import setup as segmentation
from gkd_offline.methods.segmentation.continuing import inherit, with_model
from gkd_offline.methods.segmentation.selection import select_data
from gkd_offline.methods.views import LiveViews, live_targets
from gkd_offline.recipes.graph import Step
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import FRESH
from gkd_offline.stages.info import cache_info
from gkd_offline.stages.plan import plan_cache
from gkd_offline.training.sampler import first_draws

EXPORT_SECONDS = 30


class _Estimator:
    def __init__(self) -> None:
        self.device = default_device()
        # What later steps need to know of the outputs that do not exist yet, by their folders.
        self.caches: dict[str, dict[str, Any]] = {}
        self.encoders: dict[str, Encoder] = {}
        self.models: dict[str, Segmenter] = {}

    def _encoder(self, source: Any, settings: Any) -> Encoder:
        """One of the shape that `source` has or will have."""
        known = self.encoders.get(source) if isinstance(source, str) else None
        encoder = copy.deepcopy(known).requires_grad_() if known else load_encoder(source, False, settings.code)
        return encoder.keep_blocks(settings.blocks)

    def _teacher(self, name: str) -> str:
        return self.encoders[name].architecture if name in self.encoders else name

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
        plan = plan_cache.run(settings.model_copy(update={"teacher": self._teacher(settings.teacher)}))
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
            spec = ViewSpec(size=settings.size, patch=settings.patch)
            images = len(as_windows(find_pictures(settings.images), settings.size, settings.window))
            teacher = Teacher(self._teacher(settings.teacher), spec, self.device, settings.precision)
            width, samples = teacher.width, images * (settings.views or 1)
            targets = partial(live_targets, teacher, settings.mask_target == "masked")
        earlier = None if settings.init in FRESH else settings.init
        student = self._encoder(earlier or settings.student or distillation.DEFAULT_STUDENT, settings)
        self.encoders[str(settings.out)], nothing = student, LiveViews([], spec, 1)
        lessons = Lessons(spec, width, images, nothing, nothing, targets, {})
        model = distillation.make_method(settings, student, lessons).to(self.device)
        count = self._sample_size(spec.patches)
        batch = {
            "pixels": torch.rand(count, 3, spec.size, spec.size) * 255,
            "mask": torch.rand(count // 2 * model.loss.masks, spec.patches) < 0.5,
            "tokens": torch.randn(count, 1 + spec.patches, width),
        }
        schedule, batch = distillation.choose_schedule(settings, images, samples), to_device(batch, self.device)
        each = self._seconds(lambda: model(batch)["loss"], settings.precision) / count
        return each * schedule.steps * schedule.batch_size, _weight_bytes(model.student)

    def segment(self, settings: Any) -> tuple[float, int]:
        if (earlier := self.models.get(settings.init)) is not None:
            settings = with_model(settings, earlier.card, settings.init).taking(
                encoder=settings.init, init="pretrained"
            )
        settings = segmentation.with_defaults(inherit(settings) if settings.continues else settings)
        model = segmentation.make_method(
            settings, self._encoder(settings.encoder, settings), select_data(settings).train, []
        )
        if settings.teacher and not settings.cache:
            live = settings.model_copy(update={"teacher": self._teacher(settings.teacher)})
            segmentation.add_teaching(live, model, None, self.device)
        segmenter = model.to(self.device).segmenter
        self.models[str(settings.out)], self.encoders[str(settings.out)] = segmenter, segmenter.encoder
        count = min(4, model.samples, self._sample_size((segmenter.card.padded // segmenter.card.patch) ** 2))
        batch = to_device(model.make_batch(first_draws(count)), self.device)
        batch["tally"] = model.tally(batch)
        schedule = segmentation.choose_schedule(settings, model.samples, 1)
        each = self._seconds(lambda: model(batch)["loss"], settings.precision) / count
        each *= 1 + settings.records * bool(settings.cache)  # A record costs about what a labelled crop does.
        return each * schedule.steps * schedule.batch_size, _weight_bytes(model.segmenter) + _weight_bytes(
            model.segmenter.head
        )

    def _segmenter(self, settings: Any) -> Segmenter:
        known = self.models.get(str(settings.model))
        return (
            known.requires_grad_(False).eval() if known else load_segmenter(settings.model, self.device, settings.code)
        )

    def eval(self, settings: Any) -> tuple[float, int]:
        predictor = Predictor(self._segmenter(settings), settings)
        card, windows = predictor.card, 0.0
        for data in open_for_scoring(settings, predictor.class_list, card.ignore_label):
            for pair, scale in product(data.pairs[:1], settings.scale):
                seen = predictor.protocol(data.ref).seen_size(read_size(pair.image)[0], scale)
                windows += _windows(predictor, seen) * (1 + settings.flip) * len(data.pairs)
        pixels = torch.rand(
            self._sample_size((card.padded // card.patch) ** 2), 3, card.crop, card.crop, device=self.device
        )
        return windows * self._seconds(lambda: predictor.model(pixels), settings.precision) / len(pixels), 0

    def export(self, settings: Any) -> tuple[float, int]:
        return EXPORT_SECONDS, _weight_bytes(self._segmenter(settings))


def _windows(predictor: Predictor, seen: tuple[int, int]) -> float:
    crop = predictor.card.crop
    if predictor.sees_whole(seen):
        return math.prod(seen) / crop**2
    return math.prod(len(window_starts(side, crop, predictor.stride)) for side in seen)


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
