"""The CPU's attention, against torch's own in fp32."""

import pytest
import torch
import torch.nn.functional as F

from gkd_offline.devices import attention
from tests.helpers import relative_error

CPU = torch.device("cpu")


def outputs_and_gradients(attend, keys_learn=True):
    """Heads are a transposed view, as a ViT's are. The keys are far from centred."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(3, count, 2, 8).bfloat16().float() for count in (7, 11, 11))
    inputs = [query.requires_grad_(), key.add_(4).requires_grad_(keys_learn), value.requires_grad_()]
    output = attend(*(part.transpose(1, 2) for part in inputs))
    learning = [part for part in inputs if part.requires_grad]
    return [output.detach(), *torch.autograd.grad((output * torch.randn(output.shape)).sum(), learning)]


@pytest.mark.parametrize("keys_learn", [True, False])
@pytest.mark.parametrize("heads_at_a_time", [1, 4, 6])
def test_bf16_attention_follows_fp32(monkeypatch, heads_at_a_time, keys_learn):
    def in_bf16(*parts):
        with torch.autocast("cpu", torch.bfloat16), attention.fastest_attention(CPU):
            output = F.scaled_dot_product_attention(*parts)
        assert "ChunkedAttention" in output.grad_fn.name()
        assert output.dtype == torch.bfloat16
        return output

    monkeypatch.setattr(attention, "SCORES_AT_A_TIME", heads_at_a_time * 7 * 11)
    wanted = outputs_and_gradients(F.scaled_dot_product_attention, keys_learn)
    for found, exact in zip(outputs_and_gradients(in_bf16, keys_learn), wanted, strict=True):
        assert relative_error(found, exact) < 2e-4
    in_fp32 = outputs_and_gradients(lambda *parts: attention.attend(*parts, 8**-0.5), keys_learn)
    torch.testing.assert_close(in_fp32, wanted)


@pytest.mark.parametrize("option", [{"attn_mask": torch.eye(5, dtype=torch.bool)}, {"is_causal": True}, {"scale": 2.0}])
def test_attention_with_options_is_left_to_torch(option):
    parts = torch.randn(3, 1, 2, 5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        wanted = F.scaled_dot_product_attention(*parts, **option)
        with attention.fastest_attention(CPU):
            assert torch.equal(F.scaled_dot_product_attention(*parts, **option), wanted)
