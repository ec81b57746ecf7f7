"""GKD's query-based soft distillation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.attention import attend
from gkd_offline.settings.training import LossName


@dataclass(frozen=True)
class Weights:
    cls: float = 1
    feat: float = 1
    mask: float = 1


class Projection(nn.Module):
    def __init__(self, student: int, teacher: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(student), nn.Linear(student, teacher)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(self.norm(tokens))


class Head(nn.Module):
    """softmax(query(s) @ t.T) @ value(s), unscaled. Without a query it is the value projection alone."""

    def __init__(self, student: int, teacher: int, soft: bool) -> None:
        super().__init__()
        self.value = Projection(student, teacher)
        self.query = Projection(student, teacher) if soft else None

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        if self.query is None:
            return self.value(student)
        # The weights sum to one, so mixing before the linear layer is the same, at the student's width.
        return self.value.linear(attend(self.query(student), teacher, self.value.norm(student)))


class DistillationLoss(nn.Module):
    """The cls, feat and mask terms. `mse` drops the queries, which leaves plain regression."""

    def __init__(self, student: int, teacher: int, kind: LossName, weights: Weights) -> None:
        super().__init__()
        self.weights = weights
        self.cls = Head(student, teacher, soft=False)  # Attention over a single key is the identity.
        self.feat = Head(student, teacher, soft=kind == "qsd")
        self.mask = Head(student, teacher, soft=kind == "qsd") if weights.mask else None

    def forward(
        self, full: Tensor, masked: Tensor | None, teacher: Tensor, mask_teacher: Tensor | None = None
    ) -> dict[str, Tensor]:
        """All tokens are (B, 1 + N, C) with CLS first. `mask_teacher` defaults to `teacher`."""
        patches = teacher.shape[1] - 1
        cls = F.mse_loss(self.cls(full[:, 0], teacher[:, 0]).float(), teacher[:, 0])
        feat = _regress(self.feat, full, teacher)
        # The feat term covers the CLS prediction as well, as one token among 1 + N.
        terms = {"cls": cls, "feat": (cls + patches * feat) / (1 + patches)}
        if self.mask is not None and masked is not None:
            terms["mask"] = _regress(self.mask, masked, teacher if mask_teacher is None else mask_teacher)
        total = torch.stack([getattr(self.weights, name) * term for name, term in terms.items()]).sum()
        return {"loss": total, **terms}


def _regress(head: Head, student: Tensor, teacher: Tensor) -> Tensor:
    return F.mse_loss(head(student[:, 1:], teacher[:, 1:]).float(), teacher[:, 1:])
