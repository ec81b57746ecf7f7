"""Attention as plain matrix products, which on a CPU in bf16 is twice as fast as torch's fused kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Scores computed at a time on a CPU: one image's heads at 512 px, which stay in the last-level cache.
SCORES_AT_A_TIME = 7_000_000


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """softmax(query @ key.T) @ value with no scale, for (B, ..., N, C) tensors."""
    scores = query[0].numel() // query.shape[-1] * key.shape[-2]
    images = max(1, SCORES_AT_A_TIME // scores)
    if query.device.type != "cpu" or images >= len(query):
        return (query @ key.mT).softmax(-1) @ value
    parts = zip(query.split(images), key.split(images), value.split(images), strict=True)
    return torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in parts])


class _PlainAttention(TorchFunctionMode):
    """Swaps the kernel under every timm architecture without repeating any of their attention modules."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            plain = all(not isinstance(value, Tensor) and not value for value in kwargs.values())
            if plain:
                query, key, value = args
                return attend(query * query.shape[-1] ** -0.5, key, value)
        return func(*args, **kwargs)


def fastest_attention(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        return _PlainAttention()
    return nullcontext()
