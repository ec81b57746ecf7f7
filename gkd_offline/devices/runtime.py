"""The device, its precision, and the processes that share a job."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from gkd_offline.devices.cards import has_usable_card
from gkd_offline.settings.base import Precision

if TYPE_CHECKING:
    from accelerate import Accelerator

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def default_device() -> torch.device:
    return torch.device("cuda" if has_usable_card() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).name if device.type == "cuda" else device.type


def start_accelerator(**options: Any) -> "Accelerator":
    """Join the job's processes. Precision is applied by `autocast`: Accelerate fixes its own for good."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

    on_cpu = default_device().type == "cpu"
    handlers = [
        # One process may finish its shards, or validate, hours before or after the others.
        InitProcessGroupKwargs(backend=None, timeout=timedelta(days=7)),
        DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
    ]
    return Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=handlers, **options)


def local_device(accelerator: "Accelerator") -> torch.device:
    return torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def pick_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "fp16"
    return "bf16" if has_bf16(device) else "fp32"


def wider_precision(precision: Precision, device: torch.device) -> Precision | None:
    """What to try after an overflow. There is nothing after fp32."""
    precision = pick_precision(precision, device)
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_bf16(device) else "fp32"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    precision = pick_precision(precision, device)
    if precision == "fp32":
        return full_precision(device)
    return torch.autocast(device.type, DTYPES[precision])


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False)


def inference_batch(device: torch.device, tokens: int) -> int:
    """Images in a pass without gradients: enough to fill a GPU, few enough to stay in a CPU's cache."""
    return max(1, min(256, (32768 if device.type == "cuda" else 2400) // tokens))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and leave the caller's stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
