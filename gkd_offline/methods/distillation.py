"""A student with its distillation heads."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from gkd_offline.data.augment import apply_colour
from gkd_offline.devices.loading import Batch
from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import Encoder, Masking
from gkd_offline.losses.qsd import DistillationLoss
from gkd_offline.losses.warm_start import RidgeFit


class Distiller(nn.Module):
    def __init__(self, student: Encoder, loss: DistillationLoss, targets: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.student, self.loss, self.targets = student, loss, targets
        self.mask_token = nn.Parameter(torch.zeros_like(student.mask_token))

    def tokens(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The student's tokens for the feat and mask terms, then the teacher's: each (B, 1 + N, C).

        Only the M masked images take a second student pass. The others reuse their first.
        """
        pixels, mask = batch["pixels"], batch["mask"]
        count, masked = len(pixels), len(mask)
        teacher = self.targets(batch)
        if "colour" in batch:
            pixels = apply_colour(pixels, batch["colour"])
        # The masked copies go last and the masked originals first, so both terms' inputs are plain slices.
        masking = Masking(torch.cat([mask.new_zeros(count, mask.shape[1]), mask]), self.mask_token)
        student = self.student(torch.cat([pixels, pixels[:masked]]), masking).tokens
        mask_teacher = teacher[masked:] if len(teacher) > count else teacher.roll(-masked, 0)
        return student[:count], student[masked:], teacher[:count], mask_teacher

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(*self.tokens(batch))

    @torch.no_grad()
    def warm_start(self, batches: Iterable[Batch]) -> None:
        cls, feat = RidgeFit(self.loss.cls), RidgeFit(self.loss.feat)
        mask = RidgeFit(self.loss.mask) if self.loss.mask else None
        for batch in batches:
            full, masked, teacher, mask_teacher = self.tokens(batch)
            with full_precision(full.device):
                cls.add(full[:, 0], teacher[:, 0])
                feat.add(full[:, 1:], teacher[:, 1:])
                if mask:
                    mask.add(masked[:, 1:], mask_teacher[:, 1:])
        for fit in filter(None, (cls, feat, mask)):
            fit.apply()

    @torch.no_grad()
    def feature_error(self, batches: Iterable[Batch]) -> float:
        """The feat head's relative squared error on the patches."""
        error = energy = 0.0
        for batch in batches:
            full, _, teacher, _ = self.tokens(batch)
            error += float((self.loss.feat(full[:, 1:], teacher[:, 1:]) - teacher[:, 1:]).square().sum())
            energy += float(teacher[:, 1:].square().sum())
        return error / energy
