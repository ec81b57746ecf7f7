"""`gkd-segment train`: train a head on a frozen encoder."""

import copy
import logging
import math
from typing import Any

import numpy as np
import torch

from gkd_offline.data.datasets import Dataset, datasets_fingerprint
from gkd_offline.devices.runtime import local_device, seeded
from gkd_offline.digests import digest_of
from gkd_offline.encoders.encoder import Encoder, load_encoder
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.evaluation.scoring import score
from gkd_offline.files import remove
from gkd_offline.heads.segmenter import ENCODER, ModelCard, Segmenter
from gkd_offline.losses.qsd import DistillationLoss, Weights
from gkd_offline.methods.segmentation import CropMaker, LiveDistillation, Supervised
from gkd_offline.methods.selection import select_data
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.tools import InferenceSettings
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.checkpoint import load_state, read_notes, save_state
from gkd_offline.training.loop import Task, Trainer, training_accelerator
from gkd_offline.training.optimiser import Plan, make_plan
from gkd_offline.training.run import Run

log = logging.getLogger(__name__)
BEST, LAST = "best.safetensors", "last"
PAPER_STEPS = 40_000


@command(SegmentSettings)
def train_segmenter(settings: SegmentSettings) -> dict[str, Any]:
    """Train a segmentation head on a frozen encoder. Repeat it to resume."""
    accelerator = training_accelerator(settings, settings.out)
    train, val = select_data(settings)
    samples = [(pair, data.labels) for data in train for pair in data.pairs]
    plan = segment_plan(settings, len(samples))
    with seeded(settings.seed):
        encoder = load_encoder(settings.encoder, settings.init == "pretrained")
        inputs: dict[str, Any] = {
            "encoder": encoder.fingerprint(),
            "data": datasets_fingerprint(train),
            "val": datasets_fingerprint(val),
        }
        # A frozen encoder is stored as it came. Its positions are resized again whenever it is loaded.
        original = None if settings.unfreeze else copy.deepcopy(encoder)
        model = make_supervised(settings, encoder, train[0], local_device(accelerator))
    segmenter = model.segmenter
    inputs.update(
        classes=digest_of(train[0].classes.names), teacher=model.distillation and model.distillation.teacher.fingerprint
    )
    resolved = {
        **settings.model_dump(mode="json"),
        "patch": segmenter.card.patch,
        "image_size": segmenter.card.image_size,
    }
    run = Run.describe(settings.out, "segment", resolved, plan, inputs, sources=[data.domain for data in train])
    best = settings.out / BEST

    def validate(step: int) -> dict[str, float]:
        if not val:
            return {}
        options = InferenceSettings(model=settings.out, precision=settings.precision, image_size=settings.image_size)
        miou = float(np.mean([score(Predictor(segmenter, options), data, show=False)["miou"] for data in val]))
        if not best.exists() or miou > read_notes(best)["val_miou"]:
            save_state(best, segmenter, {"val_miou": miou, "step": step})
        return {"val_miou": miou}

    def begin() -> dict[str, float]:
        remove(best)  # Left by an attempt that never reached a checkpoint.
        return {}

    with run.open(accelerator):
        if run.result is None:
            log.info("Training on %d images, validating on %d.", len(samples), sum(len(data.pairs) for data in val))
            maker = CropMaker(samples, segmenter.card.padded, segmenter.card.image_size, settings.seed)
            every = settings.val_every or max(200, plan.steps // 10)
            scales = {"segmenter.encoder.": settings.encoder_lr_scale}
            task = Task(model, encoder, maker, len(samples), settings.seed, validate, every, begin, scales)
            trainer = Trainer(task, plan, settings, run, accelerator)
            trainer.fit()
            if accelerator.is_main_process:
                chosen = _save_models(run, segmenter.cpu(), original)
                run.finish({"steps": plan.steps, "seconds": round(trainer.seconds, 1), **chosen})
                remove(best)
    return run.result or {}


def _save_models(run: Run, segmenter: Segmenter, frozen: Encoder | None) -> dict[str, Any]:
    """The last model goes to RUN/last, and the best to RUN itself."""
    if frozen is None:
        segmenter.encoder.save(run.folder / LAST / ENCODER)
    segmenter.save_head(run.folder / LAST)
    notes = load_state(run.folder / BEST, segmenter) if (run.folder / BEST).exists() else None
    (frozen or segmenter.encoder).save(run.folder / ENCODER)
    segmenter.save_head(run.folder)
    return {"val_miou": notes["val_miou"], "best_step": notes["step"]} if notes else {}


def segment_plan(settings: SegmentSettings, images: int) -> Plan:
    batch = settings.batch_size or 4
    steps = min(PAPER_STEPS, max(500, math.ceil(40 * images / batch))) if settings.steps is None else settings.steps
    # The paper's rate at the paper's length. Shorter runs need a higher one to converge.
    lr = min(1e-3, 1e-4 * math.sqrt(PAPER_STEPS / max(1, steps) * batch / 4))
    return make_plan(settings, steps, batch, lr * (10 if settings.head == "linear" else 1), "polynomial")


def make_supervised(settings: SegmentSettings, encoder: Encoder, data: Dataset, device: torch.device) -> Supervised:
    card = ModelCard(
        **settings.model_dump(include={"head", "crop", "resize", "upsample_masks"}),
        ignore_label=data.ignore_label,
        patch=settings.patch or encoder.patch,
        image_size=settings.image_size or (data.ref.layout.train_side if data.ref.layout else None),
        classes=data.classes.names,
        colours=data.classes.colours,
    )
    segmenter = Segmenter(encoder, card)
    if not settings.unfreeze:
        encoder.freeze()
    distillation = None
    if settings.teacher:
        spec = ViewSpec(size=card.padded, patch=card.patch, resize=card.resize)
        teacher = Teacher(settings.teacher, spec, device, settings.precision)
        loss = DistillationLoss(encoder.width, teacher.width, settings.distill_loss, Weights(mask=0))
        distillation = LiveDistillation(teacher, loss, settings.distill_weight)
    return Supervised(segmenter, settings.ignored_as_negative, distillation)
