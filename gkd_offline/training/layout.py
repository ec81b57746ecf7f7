"""How a run is laid out on its machine, and telling the user."""

import logging
import math
from dataclasses import dataclass

import torch

from gkd_offline.devices.loading import default_workers, to_device
from gkd_offline.devices.memory import activation_budget, kept_bytes
from gkd_offline.settings.training import Operation
from gkd_offline.training.gradients import LANES
from gkd_offline.training.method import Method
from gkd_offline.training.precision import MixedPrecision
from gkd_offline.training.sampler import Draw, Sampler

log = logging.getLogger(__name__)
COMPILE_FROM_STEPS = 1000
LONG_HOURS = 12
SMALL_SETTINGS = {
    "distill": "a cache of --size 224, --student deit_tiny_patch16_224 --blocks 6, or fewer --steps",
    "segment": "--head fast --crop 224, an encoder such as deit_tiny_patch16_224, or fewer --steps",
}


@dataclass(frozen=True)
class Layout:
    micro_batch: int
    lanes: int
    """Micro-batches that pass at once."""
    workers: int
    compiles: bool


def choose_layout(
    method: Method, sampler: Sampler, steps: int, operation: Operation, precision: MixedPrecision
) -> Layout:
    """Fill in what the user left open."""
    device = precision.device
    worthwhile = device.type == "cuda" and steps >= COMPILE_FROM_STEPS
    compiles = worthwhile if operation.compile is None else operation.compile
    alone_on_cpu = device.type == "cpu" and sampler.processes == 1 and not compiles
    divides = torch.get_num_threads() % LANES == 0 and sampler.batch_size >= 2 * LANES
    lanes = LANES if method.thread_safe and alone_on_cpu and divides else 1
    share = math.ceil(sampler.batch_size / sampler.processes)
    micro_batch = operation.micro_batch or _fitting(method, share, lanes, precision)
    workers = default_workers(device) if operation.workers is None else operation.workers
    return Layout(min(micro_batch, share), lanes, workers, compiles)


def _fitting(method: Method, share: int, lanes: int, precision: MixedPrecision) -> int:
    """The micro-batch that the memory has room for, judged from one of two samples."""
    count = min(2, share)
    probe = to_device(method.make_batch([Draw(0, position) for position in range(count)]), precision.device)
    probe["tally"] = method.tally(probe)
    with precision.autocast():
        each = kept_bytes(method, probe) / count
    fitting = int(activation_budget(method, precision.device) / max(1, each) / lanes)
    # Even sizes give every micro-batch of a distillation the same number of masked images.
    return max(1, min(fitting - fitting % 2, math.ceil(share / lanes)))


def warn_of_a_long_run(kind: str, seconds: float) -> None:
    """For a CPU, once a step has been timed."""
    if (hours := seconds / 3600) >= LONG_HOURS:
        length = f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.0f} hours"
        smaller = SMALL_SETTINGS.get(kind, "a smaller model, or fewer steps")
        log.warning(
            "At this pace the run takes about %s on this CPU. Use a GPU, or a new --out with %s.", length, smaller
        )
