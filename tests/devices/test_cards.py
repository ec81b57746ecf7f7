"""Cards that torch cannot use, as torch reports them."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from gkd_offline import GkdError
from gkd_offline.devices.runtime import default_device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.fixture
def machine(monkeypatch):
    def set_up(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer if callable(answer) else lambda *_, answer=answer: answer)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return set_up


def complaining():
    warnings.warn(f"CUDA initialization: {TOO_OLD}", stacklevel=1)
    return False


def failing():
    raise RuntimeError(TOO_OLD)


@pytest.mark.parametrize(("available", "count"), [(complaining, 0), (False, 1)], ids=["first asked", "asked before"])
def test_an_old_driver_is_named_unless_the_cpu_was_chosen(machine, monkeypatch, available, count):
    machine(is_available=available, device_count=count, init=failing)
    with pytest.raises(GkdError, match=r"supports CUDA 12\.2, is too old.*Update the driver.*CUDA_VISIBLE_DEVICES=-1"):
        default_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert default_device().type == "cpu"


def test_no_card_is_no_error(machine):
    machine(is_available=False, device_count=0)
    assert default_device().type == "cpu"


@pytest.mark.parametrize(
    ("capability", "built", "cure"),
    [
        ((7, 0), CUDA_13, "an older CUDA"),
        ((12, 0), ["sm_70", "sm_90"], "a newer CUDA"),
        ((8, 9), CUDA_13, None),
        ((9, 0), CUDA_13, None),
        ((12, 0), ["sm_70", "compute_90"], None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_card_without_kernels_is_named(machine, capability, built, cure):
    card = SimpleNamespace(name="Some card", major=capability[0], minor=capability[1])
    machine(is_available=True, device_count=1, get_arch_list=built, get_device_properties=card)
    if cure is None:
        assert default_device().type == "cuda"
    else:
        with pytest.raises(GkdError, match=f"no kernels for the Some card.*{cure}"):
            default_device()
