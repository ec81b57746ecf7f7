"""A segmenter with its labels, its validation and its best model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from gkd_offline.data.augment import apply_colour
from gkd_offline.data.corruption import student_input
from gkd_offline.data.datasets import Dataset
from gkd_offline.devices.loading import Batch
from gkd_offline.encoders.encoder import ENCODER, Encoder
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.evaluation.scoring import score
from gkd_offline.files import remove
from gkd_offline.heads.segmenter import Segmenter
from gkd_offline.methods.segmentation.crops import CropMaker, labels_of
from gkd_offline.methods.segmentation.probing import encoded_crops, fit_head
from gkd_offline.methods.segmentation.teaching import CacheTeaching, LiveTeaching
from gkd_offline.progress import is_first_process
from gkd_offline.settings.tools import Inferring
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.checkpoint import load_state, read_notes, save_state
from gkd_offline.training.identity import LAST
from gkd_offline.training.method import Method, Metrics, Treatment
from gkd_offline.training.sampler import Draw, Sampler

BEST = "best.safetensors"
CLEARLY_WORSE, IMAGE_NOISE, AS_ACCURATE = 5, 10, 0.5
"""Points of mIoU."""


@dataclass
class Start:
    """What a run begins with."""

    frozen: Encoder | None
    """A frozen encoder is stored as it came, and adapted again whenever it is loaded."""
    probes: bool
    """Whether the head is fitted first, so that its gradients do not disturb an encoder that trains."""
    is_trained: bool
    """Whether the head comes from another run."""


class Segmentation(Method):
    def __init__(
        self, segmenter: Segmenter, crops: CropMaker, val: Sequence[Dataset], start: Start, settings: SegmentSettings
    ) -> None:
        super().__init__()
        self.segmenter, self.crops, self.val, self.start, self.settings = segmenter, crops, val, start, settings
        self.samples = len(crops.samples)
        self.distillation: LiveTeaching | None = None
        self.cache: CacheTeaching | None = None
        self.encoder_lr_scale = 1.0

    def make_batch(self, draws: list[Draw]) -> Batch:
        return {**self.crops(draws), **({} if self.cache is None else {"records": self.cache.make_batch(draws)})}

    def tally(self, batch: Batch) -> Tensor:
        return self.segmenter.head.tally(labels_of(batch))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        pixels, count, head = student_input(batch["pixels"], batch), len(batch["pixels"]), self.segmenter.head
        if self.cache is not None:
            pixels = torch.cat([pixels, self.cache.student_pixels(batch["records"], self.crops.crop)])
        features, taught = self.segmenter.encode(pixels), {}
        if self.cache is not None:
            taught = self.cache(batch["records"], features.rows(count, None), self.segmenter)
            features = features.rows(0, count)
        if self.distillation is not None:
            taught = self.distillation(apply_colour(batch["pixels"], batch["colour"]), features)
        losses = head.loss(head(features), labels_of(batch), batch["tally"])
        return {**losses, **taught, "loss": sum(taught.values(), losses["loss"])}

    def treatment(self, name: str, parameter: nn.Parameter) -> Treatment:
        decays = parameter.ndim > 1 and not name.endswith(self.segmenter.head.undecayed)
        if name.startswith("segmenter.encoder."):
            return Treatment(decays, self.encoder_lr_scale)
        # A projection that was fitted first needs no more than a fine-tuning rate.
        return Treatment(decays, 1 / self.segmenter.head.lr_gain / 3 if name.startswith("cache.") else 1.0)

    def begin(self, folder: Path) -> Metrics:
        remove(folder / BEST)  # Left by an attempt that never reached a checkpoint.
        encoder, sampler = self.segmenter.encoder, Sampler(self.samples, 8, self.crops.seed + 1)
        encoder.settle(self.crops(sampler.share(step))["pixels"].to(encoder.mean.device) for step in range(4))
        if self.cache is not None:
            self.cache.begin(self.segmenter, self.crops)
        if self.start.probes:
            taught = [] if self.cache is None else self.cache.soft_terms(self.segmenter)
            labelled = encoded_crops(self.segmenter.encode, self.crops, encoder.mean.device)
            fit_head(self.segmenter.head, labelled, extra=taught)
        return self.validate(0, folder) if self.start.probes or self.start.is_trained else {}

    def _scored(self) -> list[dict[str, Any]]:
        size = self.settings.image_size if "image_size" in self.settings.chosen else None
        options = Inferring(precision=self.settings.precision, image_size=size)
        return [score(Predictor(self.segmenter, options), data, show=False) for data in self.val]

    def validate(self, step: int, folder: Path) -> Metrics:
        if not self.val:
            return {}
        miou, best = fmean(domain["miou"] for domain in self._scored()), folder / BEST
        if is_first_process() and (not best.exists() or miou > read_notes(best)["val_miou"]):
            save_state(best, self.segmenter, {"val_miou": miou, "step": step})
        return {"val_miou": miou}

    def setback(self, history: list[Metrics]) -> str | None:
        first, later = _scores(history, at_start=True), _scores(history, at_start=False)
        noise = IMAGE_NOISE / max(1, sum(len(data.pairs) for data in self.val)) ** 0.5
        if not (first and later) or max(later) >= first[0] - CLEARLY_WORSE - noise:
            return None
        return f"its validation mIoU went from {first[0]:.1f} to at most {max(later):.1f}"

    def save(self, folder: Path, history: list[Metrics]) -> dict[str, Any]:
        """The last model goes to RUN/last, and the best to RUN itself."""
        segmenter, frozen = self.segmenter, self.start.frozen
        if frozen is None:
            segmenter.encoder.save(folder / LAST / ENCODER)
        segmenter.save_head(folder / LAST)
        first = _scores(history, at_start=True)
        facts = {"first_val_miou": first[0]} if first else {}
        if (folder / BEST).exists():
            notes = load_state(folder / BEST, segmenter)
            facts.update(val_miou=self._choose_inference(notes["val_miou"]), best_step=notes["step"])
        (frozen or segmenter.encoder).save(folder / ENCODER)
        segmenter.save_card(folder / LAST)
        segmenter.save_head(folder)
        return {**facts, "inference": "whole" if segmenter.card.whole_images else "windows"}

    def _choose_inference(self, miou: float) -> float:
        """Score the other way too, and see images whole if that is as accurate. Returns the chosen way's score."""
        card = self.segmenter.card
        if self.settings.inference != "auto":
            return miou
        self.segmenter.card = card.model_copy(update={"whole_images": not card.whole_images})
        other = self._scored()
        scores = {card.whole_images: miou, not card.whole_images: fmean(domain["miou"] for domain in other)}
        is_tried = card.whole_images or any(domain["protocol"]["inference"] != "windows" for domain in other)
        whole = is_tried and scores[True] >= scores[False] - AS_ACCURATE
        self.segmenter.card = card.model_copy(update={"whole_images": whole})
        return scores[whole]

    def tidy(self, folder: Path) -> None:
        remove(folder / BEST)


def _scores(history: list[Metrics], at_start: bool) -> list[float]:
    return [line["val_miou"] for line in history if "val_miou" in line and (line["step"] == 0) == at_start]
