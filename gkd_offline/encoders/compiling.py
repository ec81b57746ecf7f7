"""Compiling an encoder's blocks, with a way back to eager code."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gkd_offline.devices.runtime import autocast
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.settings.base import Precision

log = logging.getLogger(__name__)
TOLERANCE = 5e-3


def _compiled_or_eager(eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each new shape is compiled when it first comes, and may fail then."""
    compiled: Callable[..., Tensor] | None = torch.compile(eager)

    def forward(*arguments: Any, **options: Any) -> Tensor:
        nonlocal compiled
        if compiled is not None:
            try:
                return compiled(*arguments, **options)
            except torch._dynamo.exc.TorchDynamoException as failure:
                log.warning("Compiling failed (%s), so a block runs uncompiled.", type(failure).__name__)
                compiled = None
        return eager(*arguments, **options)

    return forward


def compile_blocks(encoder: VitEncoder, pixels: Tensor, precision: Precision) -> None:
    """Compile a ViT's blocks, and keep them only if they run and agree with eager code on `pixels`."""

    def tokens() -> Tensor:
        with autocast(pixels.device, precision):
            output = encoder(pixels).tokens.float()
        if output.requires_grad:
            output.mean().backward()  # The backward graph is compiled on first use, and can fail too.
            encoder.zero_grad()
        return output.detach()

    expected = tokens()
    for block in encoder.model.blocks:
        block.forward = _compiled_or_eager(block.forward)
    try:
        error = float((tokens() - expected).square().sum() / expected.square().sum())
        if error < TOLERANCE:
            return
        log.warning("Compiled blocks are off by %.2g, so the encoder runs uncompiled.", error)
    except Exception as failure:  # The compiler's toolchain can fail in any way.
        log.warning("Compiling failed (%s), so the encoder runs uncompiled.", type(failure).__name__)
    for block in encoder.model.blocks:
        del block.forward
