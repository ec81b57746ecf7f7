"""Attention as plain matrix products, which on a CPU in bf16 is twice as fast as torch's fused kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Scores computed at a time on a CPU, so that they are still in its cache when they are next read.
SCORES_AT_A_TIME = 3_300_000


class _ChunkedAttention(torch.autograd.Function):
    """Attention over (G, N, C) tensors, a few of the G at a time, into outputs allocated once."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.step = max(1, SCORES_AT_A_TIME // (query.shape[1] * key.shape[1]))
        output, kept = value.new_empty(*query.shape[:2], value.shape[2]), []
        for q, k, v, out in zip(*(part.split(ctx.step) for part in (query, key, value, output)), strict=True):
            scores = torch.bmm(q, k.mT)
            weights = torch.softmax(scores, -1, out=scores)
            torch.bmm(weights, v, out=out)
            if any(ctx.needs_input_grad):
                kept.append(weights)
        ctx.save_for_backward(query, key, value, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        # Transposing the small factor, never the scores, makes these products a quarter faster.
        grads = torch.empty_like(query), key.new_empty(key.mT.shape), value.new_empty(value.mT.shape)
        parts = (query.mT.contiguous(), key, value, grad.contiguous(), grad.mT.contiguous(), *grads)
        for weights, q_t, k, v, g, g_t, to_q, to_k, to_v in zip(
            kept, *(part.split(ctx.step) for part in parts), strict=True
        ):
            torch.bmm(g_t, weights, out=to_v)
            scores = torch._softmax_backward_data(torch.bmm(g, v.mT), weights, -1, weights.dtype)
            torch.bmm(scores, k, out=to_q)
            if ctx.needs_input_grad[1]:
                torch.bmm(q_t, scores, out=to_k)
        return grads[0], grads[1].mT if ctx.needs_input_grad[1] else None, grads[2].mT


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """softmax(query @ key.T) @ value with no scale, for (..., N, C) tensors, in the query's precision."""
    # Shifting all keys alike changes no weight, and smaller scores lose less to rounding.
    key = key - key.detach().mean(-2, keepdim=True)
    if query.device.type != "cpu" or torch.compiler.is_compiling():
        return (query @ key.mT).softmax(-1) @ value
    parts = (part.to(query.dtype).contiguous().flatten(0, -3) for part in (query, key, value))
    return _ChunkedAttention.apply(*parts).unflatten(0, query.shape[:-2])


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
