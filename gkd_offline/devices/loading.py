"""Making batches in worker processes, and moving them to the device ahead of their use."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from gkd_offline.errors import GkdError

Batch = dict[str, Any]
K = TypeVar("K")
B = TypeVar("B")


def default_workers(device: torch.device, least: int = 0) -> int:
    """A GPU needs every spare core to feed it. On a CPU the model needs them more."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(least, min(12, cores - 1) if device.type == "cuda" else cores // 8)


class _Batches(Dataset[Any]):
    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.make(key)
        except GkdError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


def _unchanged(batch: B) -> B:
    return batch


def _leave_signals_to_parent(_: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load(make: Callable[[K], B], keys: Iterable[K], workers: int, device: torch.device) -> Generator[B, None, None]:
    """Yield `make(key)` for each key in order, with its tensors on `device`. Close it when done early."""
    on_gpu = device.type == "cuda"
    loader = DataLoader(
        _Batches(make),
        sampler=keys,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=on_gpu,
        # Forked workers start at once, share the parent's memory, and need no __main__ guard in scripts.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # Or each loader would draw from the global stream.
    )
    batches: Any = iter(loader)
    try:
        for batch in _copied_ahead(batches, device) if on_gpu else batches:
            if isinstance(batch, GkdError):
                raise batch
            yield batch
    finally:
        if workers:  # A traceback can keep the iterator alive, and Python would then wait for them at exit.
            batches._shutdown_workers()


def to_device(batch: B, device: torch.device) -> B:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def _copied_ahead(batches: Iterator[B], device: torch.device) -> Iterator[B]:
    """Copy on a side stream, which overlaps the compute that is still queued for earlier batches."""
    side = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(side):
            moved = to_device(batch, device)
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        tree_map_only(torch.Tensor, lambda tensor, main=main: tensor.record_stream(main), moved)  # type: ignore[misc]
        yield moved


def read_ahead(read: Callable[[K], B], keys: Iterable[K], device: torch.device) -> Iterator[B]:
    """Yield `read(key)` in order, a few ahead, from threads. Image codecs release the interpreter lock."""
    threads = default_workers(device, least=1)
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
