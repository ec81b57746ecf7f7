"""A ridge regression from normalised student tokens to teacher tokens, from running sums."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.devices.runtime import full_precision

RIDGE = 1e-3


class Ridge:
    def __init__(self) -> None:
        self._gram = self._cross = self._energy = torch.zeros((), dtype=torch.float64)

    @staticmethod
    def normalised(student: Tensor) -> Tensor:
        return F.layer_norm(student.float(), student.shape[-1:])

    def add(self, student: Tensor, teacher: Tensor) -> None:
        """Add (..., Cs) student tokens and their (..., Ct) targets."""
        with full_precision(student.device):
            inputs, targets = F.pad(self.normalised(student).flatten(0, -2), (0, 1), value=1.0), teacher.flatten(0, -2)
            self._gram = self._gram + (inputs.T @ inputs).double()
            self._cross = self._cross + (inputs.T @ targets).double()
            self._energy = self._energy + targets.square().sum().double()

    @property
    def mean_square_norm(self) -> Tensor:
        """Of the targets."""
        return (self._energy / self._gram[-1, -1]).float()

    def solve(self) -> tuple[Tensor, Tensor]:
        """The (Ct, Cs) weight and the bias."""
        count, width = self._gram[-1, -1], len(self._gram) - 1
        # The second part matters when samples are few, as CLS tokens are: it stops an exact overfit.
        penalty = (RIDGE * count + 0.1 * width).repeat(width + 1)
        penalty[-1] = 0
        solution = torch.linalg.solve(self._gram + penalty.diag(), self._cross).float()
        return solution[:-1].T, solution[-1]
