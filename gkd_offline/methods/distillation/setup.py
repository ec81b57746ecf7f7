"""From `gkd-distill`'s settings to what `fit` takes."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gkd_offline import own_code
from gkd_offline.cache.storage import without_secrets
from gkd_offline.devices.runtime import seeded
from gkd_offline.encoders.encoder import REVISION, Encoder
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.names import canonical_name, is_local
from gkd_offline.encoders.sensitivity import bearable_rate
from gkd_offline.errors import GkdError
from gkd_offline.losses import make_loss
from gkd_offline.methods.distillation.lessons import Lessons, open_lessons
from gkd_offline.methods.distillation.method import Distillation
from gkd_offline.methods.views import BatchMaker
from gkd_offline.settings.base import flag
from gkd_offline.settings.training import FRESH, DistillSettings
from gkd_offline.training.record import as_begun, earlier_attempt, origin
from gkd_offline.training.run import RunInfo
from gkd_offline.training.sampler import first_draws
from gkd_offline.training.schedule import Schedule, make_schedule

DEFAULT_STUDENT = "deit_tiny_patch16_224"
DEFAULT_IMAGE_PASSES = 80
DEFAULT_CORRUPTION = 0.5
SHORT_RUN_RATE = 3e-4


def set_up(wanted: DistillSettings, device: torch.device) -> tuple[Distillation, Schedule, RunInfo]:
    attempt = earlier_attempt(wanted.folder)
    settings = as_begun(wanted, attempt).filled(corrupt=DEFAULT_CORRUPTION)
    lessons, revision = open_lessons(settings, attempt, device), (attempt or {}).get("encoder_revision", REVISION)
    with seeded(settings.seed):
        student = load_student(settings, revision)
        inputs: dict[str, Any] = {**lessons.inputs, "student": student.fingerprint(), "init": None}
        method = make_method(settings, student, lessons)
    bearable = math.inf
    if settings.lr is None and settings.init != "random":
        pixels = BatchMaker(lessons.train, lessons.spec)(first_draws(min(2, len(lessons.train))))["pixels"]
        bearable = bearable_rate(student.to(device), pixels.to(device))
    resolved = {
        **settings.model_dump(mode="json"),
        **lessons.spec.model_dump(),
        "cache": [without_secrets(cache) for cache in settings.cache],
        "student": settings.student if isinstance(settings.student, str) else student.architecture,
        "loss": own_code.identify(settings.loss),
        "held_out": settings.held_out or len(lessons.held_out),
    }
    inputs.update(own_code.identify_own(settings.student, *settings.code))
    start = settings.student if settings.init in FRESH else settings.init
    facts = {"started_from": origin(start), "encoder_revision": revision}
    info = RunInfo("distill", resolved, inputs, wanted.chosen, lessons.roster, facts)
    return method, choose_schedule(settings, lessons.images, len(lessons.train), bearable), info


def choose_schedule(settings: DistillSettings, images: int, samples: int, bearable: float = math.inf) -> Schedule:
    """Fill in the length, batch and rate. `samples` make an epoch, and the student bears that rate in a short run."""
    batch = settings.batch_size or 2 ** round(math.log2(min(128, max(16, images / 64))))
    seen = settings.epochs * samples if settings.epochs else DEFAULT_IMAGE_PASSES * images
    steps = math.ceil(seen / batch) if settings.steps is None else settings.steps
    # For DeiT this meets the best rate of short runs (600 steps of 16) and the paper's (1.25e-4 for 58,000 of 128).
    lr = min(1e-3, min(SHORT_RUN_RATE, bearable) * math.sqrt(batch / 16) * (600 / max(600, steps)) ** 0.42)
    return replace(
        make_schedule(settings, steps, batch, lr, "cosine", settings.init != "random"), optimiser=settings.optimiser
    )


def load_student(settings: DistillSettings, revision: int) -> Encoder:
    wanted, init, code = settings.student, settings.init, [*settings.code, settings.student or ""]
    if init in FRESH:
        student = load_encoder(DEFAULT_STUDENT if wanted is None else wanted, init == "pretrained", code, revision)
        return student.keep_blocks(settings.blocks)
    if not Path(init).exists():
        raise GkdError(f"--init {init} is not pretrained, random, a run or a file.")
    name = None
    if wanted is not None and own_code.is_own(wanted):
        name = own_code.name_of(wanted)
    elif isinstance(wanted, str) and not is_local(wanted):
        if Path(init).is_file():
            return load_encoder(f"{wanted}={init}", revision=revision).keep_blocks(settings.blocks)
        name = canonical_name(wanted).partition(".")[0]
    student = load_encoder(os.path.abspath(init), True, code, revision)
    if name not in (None, student.architecture):
        raise GkdError(f"--init {init} holds a {student.architecture}, not the --student {name}.")
    return student.keep_blocks(settings.blocks)


def make_method(settings: DistillSettings, student: Encoder, lessons: Lessons) -> Distillation:
    student.resize(lessons.spec.size, lessons.spec.patch, lessons.spec.resize)
    weights = settings.changed("cls_weight", "feat_weight", "mask_weight")
    loss = make_loss(settings.loss, student.width, lessons.width, weights)
    if not loss.masks and not weights and (unused := settings.changed("mask_target", "mask_ratio")):
        raise GkdError(f"{flag(min(unused))} does not apply to the loss {own_code.name_of(settings.loss)}.")
    return Distillation(student, loss, lessons, settings)
