"""Answering, for the rest of the process, what torch would ask the driver."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.stand_in.backward import backward
from tests.stand_in.device import DEVICE, Factories, card
from tests.stand_in.kernels import fused_attention
from tests.stand_in.rules import device_generators

NAME, MEMORY = "Stand-in GPU", 24 << 30


class Stream:
    def __init__(self, device=None):
        self.device = DEVICE

    def wait_stream(self, other):
        """The host does not wait."""

    def is_capturing(self):
        return False


class Event:
    def record(self, stream=None):
        """Each operation has ended by the time that it returns."""

    def synchronize(self):
        card.wait()


class Generator(torch.Generator):
    """Draws on the CPU, and remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        device_generators.discard(generator._cdata)
        if torch.device(device).type == "cuda":
            device_generators.add(generator._cdata)
        return generator


def _always(answer):
    return lambda *_, **__: answer


def _on_the_device(replacement, original):
    return lambda first, *rest, **options: (replacement if first.is_cuda else original)(first, *rest, **options)


def _answer_for_the_card():
    properties = SimpleNamespace(name=NAME, major=8, minor=6, total_memory=MEMORY)
    answers = {
        **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache")),
        **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_80"],
        "get_device_properties": properties,
        "mem_get_info": (MEMORY, MEMORY),
        "is_current_stream_capturing": False,
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name, answer in {"is_available": True, "device_count": 1, "current_device_index": 0}.items():
        setattr(torch.accelerator, name, _always(answer))
    torch.accelerator.set_device_index = _always(None)
    torch.cuda.Stream = torch.cuda.current_stream = torch.accelerator.current_stream = Stream
    torch.cuda.Event = Event
    torch.cuda.synchronize = lambda device=None: card.wait()
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or card.has_bf16
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(card, "warns_of_waits", mode == "warn")


def _share_the_generator():
    torch.Generator, torch.cuda.default_generators = Generator, (torch.default_generator,)
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)


def _pin_nothing():
    empty = torch.empty
    torch.empty = lambda *shape, pin_memory=False, **options: empty(*shape, **options)
    torch.Tensor.pin_memory = torch.Tensor.clone


def install():
    """It cannot be undone."""
    import torch._dynamo  # Its import would ask the driver, were there a card by then.

    card.owner = os.getpid()
    # The first two let C++ code name a device that has no driver.
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    # `Module.to` must replace parameters, as it cannot turn a plain tensor into a subclass in place.
    torch._has_compatible_shallow_copy_type = lambda before, after: before.device == after.device
    torch.backends.cudnn.enabled = False
    F.scaled_dot_product_attention = _on_the_device(fused_attention, F.scaled_dot_product_attention)
    torch.Tensor.backward = _on_the_device(backward, torch.Tensor.backward)
    _answer_for_the_card()
    _share_the_generator()
    _pin_nothing()
    Factories().__enter__()
