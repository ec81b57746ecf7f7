import pytest
import torch

from gkd_offline.devices.frozen import ready_twin
from gkd_offline.encoders.loading import load_encoder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["deit_tiny_patch16_224", "eva02_tiny_patch14_224", "vit_small_patch16_dinov3"])
def test_a_ready_twin_gives_autocasts_own_tokens(family, dtype):
    encoder, pixels = load_encoder(family, pretrained=False).keep_blocks(2).freeze(), torch.rand(2, 3, 40, 60) * 255
    twin = ready_twin(encoder, dtype)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in twin.modules())
    with torch.no_grad(), torch.autocast("cpu", dtype):
        torch.testing.assert_close(twin(pixels).tokens, encoder(pixels).tokens, atol=0.02, rtol=0.02)


def test_layers_that_still_learn_are_followed():
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    twin = ready_twin(layers, torch.bfloat16)
    torch.nn.init.zeros_(layers[0].weight)
    assert not twin(torch.ones(1, 4)).any()
