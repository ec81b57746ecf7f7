"""GKD's query-based soft distillation, and the plain regression that is left without its queries."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.attention import attend
from gkd_offline.losses.loss import Loss, Tokens
from gkd_offline.losses.ridge import Ridge

# The query starts as the value's fit, scaled so that a perfect prediction gives its own token this
# logit. Attention then begins near the diagonal, whatever the norm of the teacher's tokens.
DIAGONAL_LOGIT = 40.0


class Projection(nn.Module):
    def __init__(self, student: int, teacher: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(student), nn.Linear(student, teacher)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(self.norm(tokens))


class Term(nn.Module):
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

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return F.mse_loss(self(student, teacher).float(), teacher)

    @torch.no_grad()
    def start_from(self, ridge: Ridge) -> None:
        weight, bias = ridge.solve()
        for projection, factor in ((self.value, 1.0), (self.query, DIAGONAL_LOGIT / ridge.mean_square_norm)):
            if projection is not None:
                projection.linear.weight.copy_(factor * weight)
                projection.linear.bias.copy_(factor * bias)


class QueryLoss(Loss):
    """The cls, feat and mask terms."""

    soft = True
    thread_safe = True

    def __init__(
        self, student: int, teacher: int, cls_weight: float = 1, feat_weight: float = 1, mask_weight: float = 1
    ) -> None:
        super().__init__()
        self.weights, self.masks = {"cls": cls_weight, "feat": feat_weight, "mask": mask_weight}, mask_weight > 0
        self.cls = Term(student, teacher, soft=False)  # Attention over a single key is the identity.
        self.feat = Term(student, teacher, self.soft)
        self.mask = Term(student, teacher, self.soft) if self.masks else None

    def _pairs(self, tokens: Tokens) -> dict[str, tuple[Tensor, Tensor]]:
        """Each term's input and target."""
        student, teacher, masked_student, masked_teacher = tokens
        pairs = {"cls": (student[:, 0], teacher[:, 0]), "feat": (student[:, 1:], teacher[:, 1:])}
        if self.masks and masked_student is not None and masked_teacher is not None:
            pairs["mask"] = masked_student[:, 1:], masked_teacher[:, 1:]
        return pairs

    def forward(self, tokens: Tokens) -> dict[str, Tensor]:
        terms = {name: getattr(self, name).error(*pair) for name, pair in self._pairs(tokens).items()}
        count = tokens.teacher.shape[1]
        # The feat term covers the CLS prediction as well, as one token among 1 + N.
        terms["feat"] = (terms["cls"] + (count - 1) * terms["feat"]) / count
        return {"loss": torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(), **terms}

    def warm_start(self, sample: Iterable[Tokens]) -> None:
        """In closed form."""
        fits: dict[str, Ridge] = {}
        for tokens in sample:
            for name, pair in self._pairs(tokens).items():
                fits.setdefault(name, Ridge()).add(*pair)
        for name, ridge in fits.items():
            getattr(self, name).start_from(ridge)

    def predict(self, tokens: Tokens) -> Tensor:
        return self.feat(*self._pairs(tokens)["feat"])


class MseLoss(QueryLoss):
    soft = False
