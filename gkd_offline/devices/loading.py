"""Making batches on other cores, and moving them to the device ahead of their use."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import Tensor

from gkd_offline.devices.host import spare_memory, usable_cores
from gkd_offline.devices.threads import in_order
from gkd_offline.devices.workers import Allocate, forks, in_workers

Batch = dict[str, Any]
K = TypeVar("K")
B = TypeVar("B")

MAX_WORKERS = 12
WORKER_BYTES = 512 << 20
MAX_BYTES_AHEAD = 2 << 30
# A batch on its way exists as samples, as their stack, and in pinned memory that is rounded up to a power of two.
COPIES = 4


def default_workers(device: torch.device, least: int = 0) -> int:
    """A GPU needs every spare core to feed it. On a CPU the model needs them more."""
    cores = usable_cores()
    wanted = cores - 1 if device.type == "cuda" else cores // 8
    return max(least, min(wanted, MAX_WORKERS, spare_memory() // WORKER_BYTES))


def load(make: Callable[[K], B], keys: Iterable[K], workers: int, device: torch.device) -> Generator[B, None, None]:
    """Yield `make(key)` for each key in order, with its tensors on `device`. Close it when done early.

    With no workers, a batch is made only when it is asked for.
    """
    if device.type != "cuda":
        return in_workers(make, keys, workers, _fitting_ahead(workers))
    allocate = _pinned_allocator(device)

    def make_pinned(key: K) -> B:
        return map_tensors(lambda tensor: _copy(tensor, allocate), make(key))

    # What a fork sends lands in pinned memory as it arrives.
    batches = in_workers(make if forks(workers) else make_pinned, keys, workers, _fitting_ahead(workers), allocate)
    return _copied_ahead(batches, device)


def read_ahead(read: Callable[[K], B], keys: Iterable[K], device: torch.device) -> Iterator[B]:
    """Yield `read(key)` in order, a few ahead, from threads. Image codecs release the interpreter lock."""
    threads = default_workers(device, least=1)
    return in_order([read] * threads, keys, threads)


def to_device(batch: B, device: torch.device) -> B:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value) if isinstance(value, Tensor) else value


def _fitting_ahead(workers: int) -> Callable[[Any], int]:
    """Two batches for each worker, or as many of the largest so far as fit in half of the spare memory."""
    budget = min(MAX_BYTES_AHEAD, spare_memory() // 2 // COPIES)
    largest = 1

    def ahead(batch: Any) -> int:
        nonlocal largest
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.nbytes), batch)
        largest = max(largest, sum(sizes))
        return min(2 * workers, max(1, budget // largest))

    return ahead


def _pinned_allocator(device: torch.device) -> Allocate:
    index = torch.cuda.current_device() if device.index is None else device.index

    def allocate(length: int) -> Tensor:
        torch.cuda.set_device(index)  # A new thread starts on GPU 0, and pinning would take memory there.
        return torch.empty(length, dtype=torch.uint8, pin_memory=True)

    return allocate


def _copy(tensor: Tensor, allocate: Allocate) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return allocate(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def _copied_ahead(batches: Generator[B, None, None], device: torch.device) -> Generator[B, None, None]:
    """Copy on a side stream, which overlaps the compute that is still queued for earlier batches."""
    side = torch.cuda.Stream(device)
    with closing(batches):
        for batch in batches:
            with torch.cuda.stream(side):
                moved = to_device(batch, device)
            torch.cuda.current_stream(device).wait_stream(side)
            map_tensors(lambda tensor: tensor.record_stream(torch.cuda.current_stream(device)), moved)
            yield moved
