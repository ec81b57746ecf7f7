"""How large a learning rate a pretrained encoder bears.

Adam moves every weight by about the rate, whatever the weight's size or importance. The same move changes the features
of one model twenty times as much as another's, so the rate is set by measuring that change.
"""

import torch
from torch import Tensor
from torch.func import functional_call

from gkd_offline.encoders.encoder import Encoder

NUDGE = 3e-5
# What a move of 3e-4, their best rate in short runs, does to the features of DeiT-Ti and DeiT-S.
BEARABLE_CHANGE = 0.045
SMALL_KERNEL, SMALL_SHARE = 10_000, 0.01
"""A convolution that is below both, in weights, is not moved. A few hundred weights cause most of MobileNetV3's change,
yet it learns better at many times the rate that they would allow."""


@torch.no_grad()
def bearable_rate(encoder: Encoder, pixels: Tensor) -> float:
    """The size of a random move of the weights that changes the tokens of `pixels` by `BEARABLE_CHANGE`."""
    generator = torch.Generator().manual_seed(0)
    small = min(SMALL_KERNEL, SMALL_SHARE * sum(weight.numel() for weight in encoder.parameters()))
    moved = {
        name: weight + NUDGE * torch.randn(weight.shape, generator=generator).sign().to(weight.device)
        for name, weight in encoder.named_parameters()
        if weight.ndim != 4 or weight.numel() >= small
    }
    before = encoder.eval()(pixels).tokens[:, 1:]
    after = functional_call(encoder, moved, (pixels,)).tokens[:, 1:]
    # Against the tokens' spread, since what they all share says nothing about an image.
    change = ((after - before).square().mean() / before.var((0, 1)).mean()).sqrt()
    return NUDGE * BEARABLE_CHANGE / float(change.nan_to_num(0, 0).clamp(min=1e-6))
