"""`gkd-distill`: train a student to match a teacher's tokens."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from gkd_offline.cache.storage import without_secrets
from gkd_offline.devices.loading import Batch, to_device
from gkd_offline.devices.runtime import autocast, inference_batch, local_device, seeded
from gkd_offline.encoders.encoder import Encoder, load_encoder
from gkd_offline.encoders.weights import canonical_name, is_local
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.pictures import pca_colours
from gkd_offline.files import write_bytes
from gkd_offline.heads.segmenter import ENCODER
from gkd_offline.losses.qsd import DistillationLoss, Weights
from gkd_offline.methods.distillation import Distiller
from gkd_offline.methods.lessons import open_lessons
from gkd_offline.methods.targets import BatchMaker
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.loop import Task, Trainer, training_accelerator
from gkd_offline.training.optimiser import Plan, make_plan
from gkd_offline.training.run import PICTURES, Run
from gkd_offline.training.sampler import Draw, Sampler

DEFAULT_STUDENT = "deit_tiny_patch16_224"
DEFAULT_IMAGE_PASSES = 80
SHOWN = 4


@command(DistillSettings)
def distill(settings: DistillSettings) -> dict[str, Any]:
    """Distil a student from a cache, or from a live teacher. Repeat it to resume."""
    accelerator = training_accelerator(settings, settings.folder)
    device = local_device(accelerator)
    lessons = open_lessons(settings, device)
    plan = distill_plan(settings, lessons.images, len(lessons.train))
    with seeded(settings.seed):
        student = load_student(settings)
        inputs = {**lessons.inputs, "student": student.fingerprint(), "init": None}
        model = make_distiller(settings, student, lessons.spec, lessons.width, lessons.targets)
    caches = [without_secrets(cache) for cache in settings.cache]
    resolved = {**settings.model_dump(mode="json"), **lessons.spec.model_dump(), "cache": caches}
    resolved["student"] = settings.student or student.model.pretrained_cfg["architecture"]
    run = Run.describe(settings.folder, "distill", resolved, plan, inputs)
    maker = BatchMaker(
        lessons.train, lessons.spec, settings.mask_weight > 0, settings.mask_target == "masked", settings.photometric
    )
    plain = replace(maker, views=lessons.held_out, masking=False, photometric=False)

    def batches(make: BatchMaker, draws: list[Draw]) -> Iterator[Batch]:
        size = 2 * inference_batch(device, 3 * make.spec.patches)
        for start in range(0, len(draws), size):
            yield to_device(make(draws[start : start + size]), device)

    def validate(_step: int = 0) -> dict[str, float]:
        if not len(plain.views):
            return {}
        with autocast(device, settings.precision):
            return {"held_out_error": model.feature_error(batches(plain, _in_order(len(plain.views))))}

    def begin() -> dict[str, float]:
        if settings.warm_start:
            count = min(len(lessons.train), max(64, min(256, 2**16 // lessons.spec.patches)))
            with autocast(device, settings.precision):
                model.warm_start(batches(maker, Sampler(len(lessons.train), count, settings.seed + 1).share(0)))
        return validate()

    with run.open(accelerator):
        if run.result is None:
            every, parallel = max(100, plan.steps // 20), not student.learns_statistics
            task = Task(model, student, maker, len(maker.views), settings.seed, validate, every, begin, {}, parallel)
            trainer = Trainer(task, plan, settings, run, accelerator)
            metrics = trainer.fit()
            if accelerator.is_main_process:
                shown = plain if len(plain.views) else replace(plain, views=lessons.train)
                _save_pictures(run, model, to_device(shown(_in_order(min(SHOWN, len(shown.views)))), device))
                student.cpu().save(run.folder / ENCODER)
                run.finish({"steps": plan.steps, "seconds": round(trainer.seconds, 1), **metrics})
    return run.result or {}


def _in_order(count: int) -> list[Draw]:
    return [Draw(sample, 0) for sample in range(count)]


def distill_plan(settings: DistillSettings, images: int, samples: int) -> Plan:
    """Fill in the length, batch and rate. `samples` make an epoch."""
    batch = settings.batch_size or 2 ** round(math.log2(min(128, max(16, images / 64))))
    seen = settings.epochs * samples if settings.epochs else DEFAULT_IMAGE_PASSES * images
    steps = math.ceil(seen / batch) if settings.steps is None else settings.steps
    # Meets the best rate of short trials (3e-4 for 600 steps of 16) and the paper's (1.25e-4 for 58,000 of 128).
    lr = min(1e-3, 3e-4 * math.sqrt(batch / 16) * (600 / max(600, steps)) ** 0.42)
    return replace(make_plan(settings, steps, batch, lr, "cosine"), optimiser=settings.optimiser)


def load_student(settings: DistillSettings) -> Encoder:
    if settings.init in ("pretrained", "random"):
        return load_encoder(settings.student or DEFAULT_STUDENT, settings.init == "pretrained")
    if not Path(settings.init).exists():
        raise GkdError(f"--init {settings.init} is not pretrained, random, a run or a file.")
    named = settings.student is not None and not is_local(settings.student)
    if named and Path(settings.init).is_file():
        return load_encoder(f"{settings.student}={settings.init}")
    student = load_encoder(os.path.abspath(settings.init))
    found = student.model.pretrained_cfg["architecture"]
    if named and found != canonical_name(settings.student or "").partition(".")[0]:
        raise GkdError(f"--init {settings.init} holds a {found}, not the --student {settings.student}.")
    return student


def make_distiller(
    settings: DistillSettings, student: Encoder, spec: ViewSpec, width: int, targets: Callable[[Batch], torch.Tensor]
) -> Distiller:
    weights = Weights(settings.cls_weight, settings.feat_weight, settings.mask_weight)
    student.resize(spec.size, spec.patch, spec.resize)
    return Distiller(student, DistillationLoss(student.width, width, settings.loss, weights), targets)


@torch.no_grad()
def _save_pictures(run: Run, model: Distiller, batch: Batch) -> None:
    """Keep a few views with both models' principal components, so that a report needs neither cache nor teacher."""
    student, _, teacher, _ = model.tokens(batch)
    colours = pca_colours(teacher[:, 1:], student[:, 1:], model.student.grid)
    pictures = {"pixels": batch["pixels"], "teacher": colours[0], "student": colours[1]}
    write_bytes(run.folder / PICTURES, save({name: value.cpu().contiguous() for name, value in pictures.items()}))
