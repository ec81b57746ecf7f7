"""From `gkd-segment train`'s settings to what `fit` takes."""

import copy
import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gkd_offline import own_code
from gkd_offline.cache.storage import without_secrets
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.fingerprints import source_mark
from gkd_offline.data.tiles import training_samples
from gkd_offline.devices.runtime import seeded
from gkd_offline.digests import digest_of
from gkd_offline.encoders.encoder import REVISION, Encoder
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.sensitivity import bearable_rate
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.heads.card import CARD, ModelCard, model_fingerprint, read_card
from gkd_offline.heads.segmenter import Segmenter, encoder_folder
from gkd_offline.losses import make_loss
from gkd_offline.methods.caches import Portion, open_portions
from gkd_offline.methods.segmentation.continuing import carry_over, inherit
from gkd_offline.methods.segmentation.crops import CropMaker
from gkd_offline.methods.segmentation.method import Segmentation, Start
from gkd_offline.methods.segmentation.selection import select_data
from gkd_offline.methods.segmentation.teaching import CacheTeaching, LiveTeaching
from gkd_offline.settings.base import Precision
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.record import Record, as_begun, earlier_attempt, origin
from gkd_offline.training.run import RunInfo
from gkd_offline.training.sampler import first_draws
from gkd_offline.training.schedule import Schedule, make_schedule

log = logging.getLogger(__name__)
PAPER_STEPS = 40_000
ENCODER_SHARE = 0.1
"""Of the rate, before a head's own gain."""
BEARABLE_SHARE = 1 / 3
"""Of the rate that an encoder bears in distillation. Batches are smaller here, and labels pull harder."""


def set_up(wanted: SegmentSettings, device: torch.device) -> tuple[Segmentation, Schedule, RunInfo]:
    attempt = earlier_attempt(wanted.out)
    settings = as_begun(wanted, attempt)
    settings = with_defaults(inherit(settings) if settings.continues else settings)
    data = select_data(settings, attempt)
    with seeded(settings.seed):
        encoder = _load_encoder(settings, attempt)
        inputs: dict[str, Any] = {
            **data.inputs,
            "encoder": encoder.fingerprint(),
            "classes": digest_of(data.train[0].classes.names),
        }
        method = make_method(settings, encoder, data.train, data.val)
        if settings.continues:
            inputs["init"] = _continue(settings, method.segmenter)
        inputs.update(own_code.identify_own(settings.encoder, settings.head, *settings.code))
        inputs.update(add_teaching(settings, method, attempt, device))
    schedule = choose_schedule(settings, method.samples, method.segmenter.head.lr_gain)
    method.validate_every = settings.val_every or max(200, schedule.steps // 10)
    if settings.unfreeze:
        method.encoder_lr_scale = settings.encoder_lr_scale or _encoder_lr_scale(settings, method, schedule, device)
    resolved = {
        **settings.model_dump(mode="json"),
        **method.segmenter.card.model_dump(include={"patch", "image_size"}),
        "head": own_code.identify(settings.head),
        "distill_loss": own_code.identify(settings.distill_loss),
        "cache": [without_secrets(cache) for cache in settings.cache],
        "val_every": method.validate_every,
        "encoder_lr_scale": method.encoder_lr_scale if settings.unfreeze else None,
    }
    facts = {
        "started_from": origin(settings.encoder),
        "sources": [source_mark(source) for source in data.train],
        "read": data.account.summary(),
        "encoder_revision": encoder.revision,
    }
    if not (attempt and attempt["result"]):
        log.info("Training on %d images, validating on %d.", method.samples, sum(len(val.pairs) for val in data.val))
    return method, schedule, RunInfo("segment", resolved, inputs, wanted.chosen, data.roster, facts)


def with_defaults(settings: SegmentSettings) -> SegmentSettings:
    """The defaults that follow from other settings."""
    settings = settings.filled(unfreeze=bool(settings.cache))
    return settings.filled(corrupt=0.5 if settings.unfreeze else 0)


def choose_schedule(settings: SegmentSettings, images: int, lr_gain: float) -> Schedule:
    batch = settings.batch_size or 4
    steps = min(PAPER_STEPS, max(500, math.ceil(40 * images / batch))) if settings.steps is None else settings.steps
    # The paper's rate at the paper's length. Shorter runs need a higher one to converge.
    lr = min(1e-3, 1e-4 * math.sqrt(PAPER_STEPS / max(1, steps) * batch / 4))
    tunes = settings.continues or (bool(settings.unfreeze) and settings.init != "random")
    return make_schedule(settings, steps, batch, lr * lr_gain, "polynomial", tunes)


def _encoder_lr_scale(
    settings: SegmentSettings, method: Segmentation, schedule: Schedule, device: torch.device
) -> float:
    """A head's higher rate never reaches the encoder, nor does more than the encoder bears."""
    scale = ENCODER_SHARE / method.segmenter.head.lr_gain
    if settings.init == "random":
        return ENCODER_SHARE
    pixels = method.crops(first_draws(min(2, method.samples)))["pixels"].to(device)
    bearable = bearable_rate(method.segmenter.encoder.to(device), pixels) * BEARABLE_SHARE
    return float(f"{min(scale, bearable / schedule.lr):.2g}")


def _load_encoder(settings: SegmentSettings, attempt: Record | None) -> Encoder:
    source = settings.encoder
    assert source is not None
    revision = read_card(Path(settings.init)).encoder_revision if settings.continues else REVISION
    if not settings.continues and isinstance(source, str) and Path(source, CARD).is_file():
        log.warning("Only the encoder of %s is used, under a new head. --init %s keeps its head too.", source, source)
        source = str(encoder_folder(Path(source)))
    revision = (attempt or {}).get("encoder_revision", revision)
    encoder = load_encoder(source, settings.init != "random", settings.code, revision)
    encoder.revision = revision
    if settings.continues and settings.blocks not in (None, len(getattr(encoder.model, "blocks", ()))):
        raise GkdError("--blocks would cut the encoder under a trained head. For a new head, use --encoder RUN.")
    return encoder.keep_blocks(settings.blocks)


def make_method(settings: SegmentSettings, encoder: Encoder, train: list[Dataset], val: list[Dataset]) -> Segmentation:
    first = train[0]
    card = ModelCard(
        head=own_code.name_of(settings.head),
        head_options=settings.changed("upsample_masks", "ignored_as_negative"),
        crop=settings.crop,
        patch=settings.patch or encoder.patch,
        resize=settings.resize,
        encoder_revision=encoder.revision,
        image_size=settings.image_size or (first.ref.layout.train_side if first.ref.layout else None),
        whole_images=settings.inference == "whole",
        classes=first.classes.names,
        colours=first.classes.colours,
        ignore_label=first.ignore_label,
    )
    frozen = None if settings.unfreeze else copy.deepcopy(encoder)
    if settings.unfreeze and encoder.revision == 1 and not settings.continues:
        encoder.resize(card.padded, card.patch, card.resize)  # Its checkpoint has positions for the crop alone.
    segmenter = Segmenter(encoder, card, settings.head)
    if settings.inference == "auto":
        segmenter.card = card.model_copy(update={"whole_images": segmenter.head.light})
    if frozen is not None:
        encoder.freeze()
    samples = training_samples(train, card.crop, card.image_size)
    crops = CropMaker(samples, card.padded, card.image_size, settings.seed, settings.corrupt or 0)
    probes = frozen is None and segmenter.head.light and settings.init == "pretrained"
    return Segmentation(segmenter, crops, val, Start(frozen, probes, settings.continues), settings)


def _continue(settings: SegmentSettings, segmenter: Segmenter) -> str:
    """Returns a hash of the model that is continued."""
    card, folder = segmenter.card, Path(settings.init)
    earlier, ignored = read_card(folder), settings.ignore_label
    if (
        "ignore_label" not in settings.chosen
        and earlier.classes != card.classes
        and ignored in range(len(card.classes))
    ):
        raise GkdError(f"{folder} ignores the label {ignored}, which is now a class. Give --ignore-label, such as 255.")
    if settings.inference == "auto":
        segmenter.card = card.model_copy(update={"whole_images": earlier.whole_images})
    smaller = Segmenter(segmenter.encoder, card.model_copy(update={"classes": card.classes[1:]}), settings.head)
    carry_over(folder, segmenter, smaller)
    return model_fingerprint(folder)


def add_teaching(
    settings: SegmentSettings, method: Segmentation, attempt: Record | None, device: torch.device
) -> dict[str, Any]:
    """Give the method its cache or its live teacher. Returns the hashes of those."""
    card, width = method.segmenter.card, method.segmenter.encoder.width
    loss_for = partial(make_loss, settings.distill_loss, width, options={}, unused=("mask_weight",))
    if settings.cache:
        portions = open_portions(settings.cache, None, attempt)
        loss = None
        if settings.unfreeze and settings.distill_weight:  # No head reads CLS, and its term is the noisiest.
            loss = loss_for(portions[0].cache.teacher.width, unused=("mask_weight", "cls_weight"))
        load = partial(_teacher_of, portions[0], settings.teacher, device, settings.precision)
        method.cache = CacheTeaching(portions, len(card.classes), loss, load, settings)
        return {"cache": [str(portion) for portion in portions], "teacher": None}
    if not settings.teacher:
        return {"teacher": None}
    spec, known = ViewSpec(size=card.padded, patch=card.patch, resize=card.resize), attempt and attempt["inputs"]
    teacher = Teacher(settings.teacher, spec, device, settings.precision, known.get("teacher") if known else None)
    method.distillation = LiveTeaching(teacher, loss_for(teacher.width), settings.distill_weight)
    return {"teacher": teacher.fingerprint}


def _teacher_of(portion: Portion, name: str | None, device: torch.device, precision: Precision) -> Teacher:
    made_by = portion.cache.teacher
    cure = "Give its weights as --teacher, or do without soft labels: --soft-weight 0."
    try:
        teacher = Teacher(name or made_by.name, portion.cache.spec, device, precision, made_by.fingerprint)
    except GkdError as error:
        raise GkdError(f"Soft labels need the cache's teacher once, on the labelled images. {error} {cure}") from None
    if teacher.fingerprint != made_by.fingerprint:
        raise GkdError(f"{teacher.name} is not the teacher that made {portion.cache.storage.label}. {cure}")
    return teacher
