"""Attention as plain matrix products, which on a CPU in bf16 is twice as fast as torch's fused kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Scores computed at a time on a CPU, so that they are still in its cache when they are next read.
SCORES_AT_A_TIME = 3_300_000


def _packed(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An output for an operation that also packs and casts its input, which saves a pass over it."""
    return torch.empty(like.shape, dtype=dtype)


class _ChunkedAttention(torch.autograd.Function):
    """Attention over a few heads at a time, into outputs that are allocated once."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.step, ctx.scale = max(1, SCORES_AT_A_TIME // (query.shape[-2] * key.shape[-2])), scale
        key = torch.add(key.mean(-2, keepdim=True) * -scale, key, alpha=scale, out=_packed(key, query.dtype))
        query, value = query.contiguous(), value.to(query.dtype).contiguous()
        output, kept = value.new_empty(*query.shape[:-1], value.shape[-1]), []
        for q, k, v, out in _chunks(ctx.step, query, key, value, output):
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
        grad, keys_learn = grad.contiguous(), ctx.needs_input_grad[1]
        # Transposing the small factor, never the scores, makes these products a quarter faster.
        to_query, to_key, to_value = (_packed(part, query.dtype) for part in (query, key.mT, value.mT))
        chunks = _chunks(ctx.step, query, key, value, grad, to_query, to_key, to_value)
        for weights, (q, k, v, g, to_q, to_k, to_v) in zip(kept, chunks, strict=True):
            torch.bmm(g.mT.contiguous(), weights, out=to_v)
            scores = torch._softmax_backward_data(torch.bmm(g, v.mT), weights, -1, weights.dtype)
            torch.bmm(scores, k, out=to_q)
            if keys_learn:
                torch.bmm(q.mT.contiguous().mul(ctx.scale), scores, out=to_k)
        return to_query, to_key.mT if keys_learn else None, to_value.mT, None


def _chunks(step: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.flatten(0, -3).split(step) for tensor in tensors), strict=True)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float = 1.0) -> Tensor:
    """softmax(scale * query @ key.T) @ value for (..., N, C) tensors, in the query's precision.

    The keys are centred first. That changes no weight, and smaller scores lose less to rounding.
    """
    if query.device.type == "cpu" and not torch.compiler.is_compiling():
        return _ChunkedAttention.apply(query, key, value, scale)
    return (query @ ((key - key.detach().mean(-2, keepdim=True)) * scale).mT).softmax(-1) @ value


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
                return attend(query.to(torch.get_autocast_dtype("cpu")), key, value, query.shape[-1] ** -0.5)
        return func(*args, **kwargs)


def fastest_attention(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        return _PlainAttention()
    return nullcontext()
