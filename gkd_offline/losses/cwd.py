"""Channel-wise distillation (Shu et al., 2021). It is written as a user's own loss would be."""

import torch.nn.functional as F
from torch import Tensor, nn

TEMPERATURE = 4.0


class ChannelWise(nn.Module):
    """Each channel is a distribution over an image's patches, and the student's should be the teacher's."""

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(student_width), nn.Linear(student_width, teacher_width))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        found = (self.project(student[:, 1:]).float() / TEMPERATURE).log_softmax(1)
        wanted = (teacher[:, 1:] / TEMPERATURE).log_softmax(1)
        return TEMPERATURE**2 * F.kl_div(found, wanted, reduction="none", log_target=True).sum(1).mean()
