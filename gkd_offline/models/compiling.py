"""Compiling an encoder's blocks, with a way back to eager code."""

import logging

import torch
from torch import Tensor

from gkd_offline.models.encoder import Encoder, VitEncoder
from gkd_offline.runtime import autocast
from gkd_offline.settings.base import Precision

log = logging.getLogger(__name__)
TOLERANCE = 5e-3


def compile_blocks(encoder: Encoder, pixels: Tensor, precision: Precision) -> bool:
    """Compile a ViT's blocks, and keep them only if they run and agree with eager code on `pixels`."""
    if not isinstance(encoder, VitEncoder):
        return False

    def tokens() -> Tensor:
        with autocast(pixels.device, precision):
            output = encoder(pixels).tokens.float()
        if output.requires_grad:
            output.mean().backward()  # The backward graph is compiled on first use, and can fail too.
            encoder.zero_grad()
        return output.detach()

    expected = tokens()
    for block in encoder.model.blocks:
        block.forward = torch.compile(block.forward)
    try:
        error = float((tokens() - expected).square().sum() / expected.square().sum())
        if error < TOLERANCE:
            return True
        log.warning("Compiled blocks are off by %.2g, so the encoder runs uncompiled.", error)
    except Exception as failure:  # The compiler's toolchain can fail in any way.
        log.warning("Compiling failed (%s), so the encoder runs uncompiled.", type(failure).__name__)
    for block in encoder.model.blocks:
        del block.forward
    return False
