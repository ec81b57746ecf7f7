"""Frozen linear layers whose weights are made ready once, and not at each pass.

Casting and packing a ViT's weights take a sixth of the time of a small picture on a CPU.
"""

import copy
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.runtime import has_bf16

M = TypeVar("M", bound=nn.Module)


class _ReadyLinear(nn.Module):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # Some attention modules read these themselves.
        self._weight, self._bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
        self._is_packed = self.weight.is_cpu and dtype == torch.bfloat16 and has_bf16(self.weight.device)
        if self._is_packed:  # With the operators that torch's compiler emits, but without needing a C++ compiler.
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._is_packed:
            lowered = inputs.to(self._weight.dtype)
            return torch.ops.mkldnn._linear_pointwise(lowered, self._weight, self._bias, "none", [], "")
        return F.linear(inputs, self._weight, self._bias)


def ready_twin(module: M, dtype: torch.dtype) -> M:
    """What `module` is under autocast to `dtype`, for inference alone. It shares all of the module's tensors."""
    stand_ins: dict[int, Any] = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    for layer in module.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            stand_ins[id(layer)] = _ReadyLinear(layer, dtype)
    return copy.deepcopy(module, stand_ins)
