"""Distillation losses, by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from gkd_offline import own_code
from gkd_offline.errors import GkdError
from gkd_offline.losses.cwd import ChannelWise
from gkd_offline.losses.loss import Loss, PlainLoss
from gkd_offline.losses.qsd import MseLoss, QueryLoss

LOSSES: dict[str, type[nn.Module]] = {"qsd": QueryLoss, "mse": MseLoss, "cwd": ChannelWise}


def make_loss(
    part: own_code.Part, student_width: int, teacher_width: int, options: Mapping[str, Any], unused: Iterable[str] = ()
) -> Loss:
    """`options` are the user's, which the loss must take. `unused` weights are 0, if it has them."""
    builder, name = own_code.find(part, LOSSES, "The loss"), own_code.name_of(part)
    options = {**options, **{weight: 0 for weight in unused if own_code.takes(builder, weight)}}
    if not isinstance(loss := own_code.build(builder, (student_width, teacher_width), options), nn.Module):
        raise GkdError(f"The loss {name} must be an nn.Module.")
    return loss if isinstance(loss, Loss) else PlainLoss(loss)
