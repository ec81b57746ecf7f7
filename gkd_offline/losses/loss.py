"""What a distillation loss offers, and how a plain module becomes one."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from gkd_offline.devices.warm_up import warm_up
from gkd_offline.errors import GkdError


class Tokens(NamedTuple):
    """Each is (B, 1 + N, C), with CLS first."""

    student: Tensor
    teacher: Tensor
    masked_student: Tensor | None = None
    """The student's tokens for a batch of which half was masked, in another order."""
    masked_teacher: Tensor | None = None
    """Their targets."""


class Loss(nn.Module):
    """Built as `Class(student_width, teacher_width)`. Its parameters are trained with the student's."""

    masks = False
    """Whether it learns from masked views, which cost the student half a pass more."""
    thread_safe = False
    """Whether two micro-batches may pass through it at once: it draws nothing and changes no buffer."""

    def forward(self, tokens: Tokens) -> dict[str, Tensor]:
        """Named means over the images, of which "loss" is minimised."""
        raise NotImplementedError

    def warm_start(self, sample: Iterable[Tokens]) -> None:
        """Fit the loss's own parameters, so that their first gradients do not disturb a pretrained student."""
        batches = [Tokens._make(None if part is None else part.float() for part in tokens) for tokens in sample]
        warm_up(self, lambda tokens: self(tokens)["loss"], batches)

    def predict(self, tokens: Tokens) -> Tensor | None:
        """The teacher's (B, N, C) patches as the loss predicts them, if it does. The feature error is theirs."""
        return None


class PlainLoss(Loss):
    """A module whose `forward(student, teacher)` takes (B, 1 + N, C) tokens and returns a scalar."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, tokens: Tokens) -> dict[str, Tensor]:
        value = self.module(tokens.student, tokens.teacher)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise GkdError(f"{type(self.module).__name__}.forward must return one number as a tensor: a mean.")
        return {"loss": value.reshape(()).float()}
