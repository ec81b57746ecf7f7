"""The stand-in must object where CUDA does, or the tests that pass on it would show nothing."""

import copy

import pytest
import torch
from torch import nn

from gkd_offline.devices.loading import load

pytestmark = pytest.mark.gpu


def test_host_and_device_do_not_mix():
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    for mistake in (lambda: there + here, lambda: torch.cat([there, here]), lambda: here.add_(there.sum())):
        with pytest.raises(RuntimeError, match="device"):
            mistake()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    with pytest.raises(TypeError):
        there.numpy()
    assert (there * here.sum()).tolist() == [3, 3, 3]


@pytest.mark.stand_in
def test_a_forked_worker_cannot_use_the_device():
    with pytest.raises(RuntimeError, match="forked"):
        list(load(lambda _: torch.ones(1, device="cuda").cpu(), [0], 1, torch.device("cpu")))


def test_fp16_overflows_and_autocast_keeps_norms_in_fp32():
    large = torch.full((2, 2), 200.0, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert (large @ large).isinf().all()
        assert nn.functional.layer_norm(large.half(), [2]).dtype == torch.float32


def test_gradients_equal_the_cpus():
    torch.manual_seed(0)
    here, inputs = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), torch.randn(3, 4)
    there = copy.deepcopy(here).cuda()
    for model, given in ((here, inputs), (there, inputs.cuda())):
        for _ in range(2):
            (model(model(given)) * given).sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in there.parameters()], [p.grad for p in here.parameters()])
