"""Training a small module alone, on features that are held on the device."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from gkd_offline.devices.runtime import full_precision

B = TypeVar("B")


def warm_up(module: nn.Module, loss: Callable[[B], Tensor], batches: Sequence[B], passes: int = 8) -> None:
    """Adam in fp32, with a rate that falls to zero. It draws nothing, so every process gets the same weights."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        return
    optimiser, steps = torch.optim.Adam(parameters, 4e-3), passes * len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    with torch.enable_grad(), full_precision(parameters[0].device):
        for step in range(steps):
            loss(batches[step % len(batches)]).backward(inputs=parameters)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
