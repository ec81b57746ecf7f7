"""Fitting the distillation heads in closed form, so that random heads never disturb a pretrained student."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.losses.qsd import Head

RIDGE = 1e-3
# The query starts as the value's fit, scaled so that a perfect prediction gives its own token this
# logit. Attention then begins near the diagonal, whatever the norm of the teacher's tokens.
DIAGONAL_LOGIT = 40.0


class RidgeFit:
    """Running sums for a ridge regression from normalised student tokens to teacher tokens."""

    def __init__(self, head: Head) -> None:
        self.head = head
        weight = head.value.linear.weight
        teacher, student = weight.shape
        self.gram = weight.new_zeros(student + 1, student + 1, dtype=torch.float64)
        self.cross = weight.new_zeros(student + 1, teacher, dtype=torch.float64)
        self.energy = weight.new_zeros((), dtype=torch.float64)

    def add(self, student: Tensor, teacher: Tensor) -> None:
        """Add (..., Cs) student tokens and their (..., Ct) targets."""
        inputs = F.layer_norm(student.float().flatten(0, -2), student.shape[-1:])
        inputs, targets = F.pad(inputs, (0, 1), value=1.0), teacher.flatten(0, -2)
        self.gram += inputs.T @ inputs
        self.cross += inputs.T @ targets
        self.energy += targets.square().sum()

    @torch.no_grad()
    def apply(self) -> None:
        count, width = self.gram[-1, -1], len(self.gram) - 1
        # The second part matters when samples are few, as CLS tokens are: it stops an exact overfit.
        penalty = (RIDGE * count + 0.1 * width).repeat(width + 1)
        penalty[-1] = 0
        solution = torch.linalg.solve(self.gram + penalty.diag(), self.cross)
        factors = ((self.head.value, 1.0), (self.head.query, DIAGONAL_LOGIT * count / self.energy))
        for projection, factor in factors:
            if projection is not None:
                projection.linear.weight.copy_(factor * solution[:-1].T)
                projection.linear.bias.copy_(factor * solution[-1])
