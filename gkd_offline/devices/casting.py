"""Autocast's casts in fewer operations. Many small layers keep a GPU waiting while the host issues them."""

from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT = 8
"""Tensor cores need each weight to start at a multiple of so many values."""


def lowered(tensor: Tensor) -> Tensor:
    """In the dtype of autocast's products. Autocast casts it again for each product that reads it."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def with_weights_cast(module: nn.Module, *arguments: Any) -> Any:
    """`module(*arguments)`. When it trains on a GPU, its layers' weights are cast together, as are their gradients.

    Each of its linear layers and convolutions must run under autocast.
    """
    if not (module.training and torch.is_autocast_enabled("cuda")):
        return module(*arguments)
    weights = {
        name: weight
        for prefix, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        for name, weight in layer.named_parameters(prefix)
        if weight.numel() % ALIGNMENT == 0
    }
    joined = lowered(torch.cat([weight.flatten() for weight in weights.values()]))
    parts = joined.split([weight.numel() for weight in weights.values()])
    cast = {name: part.view_as(weight) for (name, weight), part in zip(weights.items(), parts, strict=True)}
    return torch.func.functional_call(module, cast, arguments, tie_weights=False)
