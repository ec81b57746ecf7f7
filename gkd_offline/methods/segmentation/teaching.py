"""What a teacher adds to the labels: a live one on the labelled crops, or a cache with pictures of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.data.corruption import student_input
from gkd_offline.devices.loading import Batch, to_device
from gkd_offline.encoders.encoder import Features, Grid, as_map, as_tokens, resize_map
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.heads.fast import FastHead
from gkd_offline.heads.head import Head
from gkd_offline.heads.segmenter import Segmenter
from gkd_offline.losses.loss import Loss, Tokens
from gkd_offline.methods.caches import Portion
from gkd_offline.methods.segmentation.crops import CropMaker
from gkd_offline.methods.segmentation.labeller import fit_labeller
from gkd_offline.methods.segmentation.probing import BATCH, MOST_CROPS, Term, encoded_crops
from gkd_offline.methods.views import BatchMaker, CachedViews, cached_targets
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.sampler import Draw, Sampler

WARM_START_RECORDS, LABELLER_RECORDS, LABELLER_TOKENS = 128, 1024, 80_000


class LiveTeaching(nn.Module):
    """The extra loss of single-stage training, on the very crops that the head learns from."""

    def __init__(self, teacher: Teacher, loss: Loss, weight: float) -> None:
        super().__init__()
        self.teacher, self.loss, self.weight = teacher, loss, weight

    def forward(self, clean: Tensor, features: Features) -> dict[str, Tensor]:
        return {"distill": self.weight * self.loss(Tokens(features.tokens, self.teacher(clean)))["loss"]}


@dataclass
class TeacherShape:
    width: int
    map_widths: list[int]
    patch: int


class CacheTeaching(nn.Module):
    """Each record teaches through the teacher's tokens, and through the classes that a head of the teacher's sees.

    That head is fitted before the first step. The teacher runs only for that, on the labelled images.
    """

    def __init__(
        self,
        portions: Sequence[Portion],
        classes: int,
        loss: Loss | None,
        load_teacher: Callable[[], Teacher],
        settings: SegmentSettings,
    ) -> None:
        super().__init__()
        caches, images = [portion.cache for portion in portions], [np.arange(portion.images) for portion in portions]
        self.spec, self.loss, self.load_teacher, self.settings = caches[0].spec, loss, load_teacher, settings
        # It gets no gradient after its fit. It is not frozen, so that checkpoints hold it.
        self.head = FastHead(TeacherShape(caches[0].teacher.width, [], self.spec.patch), classes)
        views = CachedViews(caches, images, [portion.views for portion in portions])
        seeded_spec = self.spec.model_copy(update={"seed": settings.seed + 2})
        self.maker = BatchMaker(views, seeded_spec, corrupt=settings.corrupt or 0)
        self.sampler, self.targets = Sampler(len(views), 1, settings.seed + 2), partial(cached_targets, caches)

    def make_batch(self, draws: list[Draw]) -> Batch:
        each = self.settings.records
        return self.maker([self.sampler.draw(draw.position * each + n) for draw in draws for n in range(each)])

    @staticmethod
    def student_pixels(records: Batch, side: int) -> Tensor:
        """A view at the student's own size, which may be less than the teacher saw."""
        return student_input(F.interpolate(records["pixels"].float(), side, mode="bilinear", antialias=True), records)

    def begin(self, student: Segmenter, crops: CropMaker) -> None:
        device = student.encoder.mean.device
        if self.settings.soft_weight:
            teacher, zoomed = self.load_teacher(), replace(crops, zoom=self.spec.size / crops.crop)
            labelled = encoded_crops(lambda pixels: self._features(teacher(pixels), pixels), zoomed, device)
            fit_labeller(self.head, labelled, self._some_tokens(device))
        if self.loss is not None:
            sample = self._first_records(WARM_START_RECORDS, device)
            self.loss.warm_start(self._first_tokens(student, records) for records in sample)

    @torch.no_grad()
    def soft_terms(self, student: Segmenter) -> list[Term]:
        """The soft labels' loss on some records, for fitting the student's head while its encoder stands still."""
        terms: list[Term] = []
        for records in self._first_records(MOST_CROPS if self.settings.soft_weight else 0, student.encoder.mean.device):
            features = student.encode(self.student_pixels(records, student.card.padded)).in_fp32()
            terms.append(partial(self._soft, student.head, features, self._labels(self.targets(records), records)))
        return terms

    def _first_records(self, most: int, device: torch.device) -> Iterator[Batch]:
        for start in range(0, min(len(self.maker.views), most), BATCH):
            yield to_device(self.maker([self.sampler.draw(start + n) for n in range(BATCH)]), device)

    def _some_tokens(self, device: torch.device) -> Tensor:
        """(N, C) patch tokens from all over the caches."""
        generator, found = torch.Generator().manual_seed(0), []
        each = LABELLER_TOKENS * BATCH // min(len(self.maker.views), LABELLER_RECORDS)
        for records in self._first_records(LABELLER_RECORDS, device):
            tokens = self.targets(records)[:, 1:].flatten(0, 1)
            found.append(tokens[torch.randperm(len(tokens), generator=generator)[:each].to(device)])
        return torch.cat(found)

    @torch.no_grad()
    def _first_tokens(self, student: Segmenter, records: Batch) -> Tokens:
        features = student.encoder(self.student_pixels(records, student.card.padded))
        return Tokens(features.tokens, self._on_grid(self.targets(records), features.grid))

    def _features(self, tokens: Tensor, pixels: Tensor) -> Features:
        return Features(tokens, [], (self.spec.size // self.spec.patch,) * 2, pixels)

    def _on_grid(self, tokens: Tensor, grid: Grid) -> Tensor:
        """The teacher's tokens, averaged over each of the student's patches."""
        patches = as_map(tokens[:, 1:], (self.spec.size // self.spec.patch,) * 2)
        return torch.cat([tokens[:, :1], as_tokens(F.adaptive_avg_pool2d(patches, grid))], 1)

    def forward(self, records: Batch, features: Features, student: Segmenter) -> dict[str, Tensor]:
        """`features` are the student's, of the records."""
        tokens, terms = self.targets(records), {}
        if self.loss is not None:
            pair = Tokens(features.tokens, self._on_grid(tokens, features.grid))
            terms["distill"] = self.settings.distill_weight * self.loss(pair)["loss"]
        if self.settings.soft_weight:
            terms["soft"] = self._soft(student.head, features, self._labels(tokens, records))
        return terms

    @torch.no_grad()
    def _labels(self, tokens: Tensor, records: Batch) -> Tensor:
        """(B, K, h, w) probabilities, at a quarter of the records' resolution."""
        return F.avg_pool2d(self.head.probabilities(self.head(self._features(tokens, records["pixels"]))), 2)

    def _soft(self, head: Head, features: Features, wanted: Tensor) -> Tensor:
        scores = head.scores(head(features))
        size = [max(side, theirs) for side, theirs in zip(scores.shape[2:], wanted.shape[2:], strict=True)]
        found = head.probabilities(resize_map(scores, size))
        return self.settings.soft_weight * soft_loss(found, resize_map(wanted, size))


def soft_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """The divergence of (B, K, h, w) probabilities. In each image, the pixels of rare classes weigh more."""
    divergence = (wanted.xlogy(wanted) - wanted * found.clamp(min=1e-12).log()).sum(1)
    weights = (wanted * (wanted.mean((2, 3), keepdim=True) + 0.01).rsqrt()).sum(1)
    return ((weights * divergence).sum((1, 2)) / weights.sum((1, 2))).mean()
