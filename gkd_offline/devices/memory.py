"""Choosing a micro-batch that fits, from what one forward pass keeps for its backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# On a CPU larger batches are no faster, so a fixed budget serves.
CPU_BUDGET = 3 << 30
# The backward pass's own tensors and fragmentation, as a multiple of what is kept.
HEADROOM = 1.6
# A weight, its gradient, two moments and a half-precision copy.
BYTES_PER_WEIGHT = 18


@contextmanager
def unchanged_buffers(model: nn.Module) -> Iterator[None]:
    """For a trial pass, which must not count in batch-norm statistics."""
    buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)


def kept_bytes(model: nn.Module, batch: Any) -> int:
    """The activations that `model(batch)` keeps alive. The model's buffers are left as they were."""
    storages: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with unchanged_buffers(model), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(batch)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def activation_budget(model: nn.Module, device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_BUDGET
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return (0.9 * free - BYTES_PER_WEIGHT * trained) / HEADROOM
